"""Supervised fine-tuning: conversations in a chat template, of which only the answers are learnt."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from typing import Any, cast

import numpy as np
import torch

from minilm.batch import CountedBatch, Shown
from minilm.config.hardware import Hardware
from minilm.config.settings import (
    LENGTHS,
    Config,
    Layer,
    has_no_batch_flag,
    has_open_length,
    reads_pictures,
    refined,
    with_defaults,
)
from minilm.config.spec import Spec
from minilm.data import order
from minilm.data.items import Tally
from minilm.data.source import Source
from minilm.data.tokenizer import Tokenizer, template_of
from minilm.errors import InputError, log
from minilm.files import absolute_unless_hub, is_same_source, is_the_users_own
from minilm.finetune.chat.batches import ExamplePacker, ExampleSet, validation_rows
from minilm.finetune.chat.examples import Encoder, Row
from minilm.finetune.chat.sample import ENOUGH_STEPS, LONGEST_ROW, SHORTEST_ROW, USUAL_ROW, Sample, fitting_length
from minilm.finetune.chat.template import ChatTemplate
from minilm.finetune.chat.template_choice import choose_template, is_jinja, read_template, with_template
from minilm.finetune.init_from import LORA_RATE, tuning_rate
from minilm.pretrained.model import Pretrained
from minilm.run.job import Job
from minilm.run.record import RunRecord
from minilm.runtime.group import Runtime
from minilm.trainer.task import Inputs, Packing, Task

_LARGEST_BATCH = 1 << 15  # tokens
_FEWEST_STEPS, _MOST_EPOCHS = 60, 10  # in fewer steps a model may not learn to stop


class SFT(Task):
    has_pairs = False  # whether an example is a chosen and a rejected answer
    full_rate, lora_rate = 0.55, LORA_RATE  # see `tuning_rate`
    shortest_row = SHORTEST_ROW

    def check(self, config: Config, has_data: bool) -> None:
        if config.split:
            raise InputError("--split cuts token files, which hold no conversations; use --val_path")
        if not config.document_mask:
            raise InputError(f"under {config.stage} examples never see each other; omit --no_document_mask")
        if not config.init_from and not config.dry_run:
            raise InputError(
                f"{config.stage} tunes a trained model; give --init_from a run, or a transformers folder or hub name"
            )
        if not has_data and not config.dry_run:
            raise InputError(f"{config.stage} needs {'pairs' if self.has_pairs else 'conversations'}; give --data_path")

    def fill_settings(self, config: Config) -> Config:
        rate = tuning_rate(config, self.lora_rate if config.lora_rank else self.full_rate)
        return with_defaults(config, Layer.TASK, {"learning_rate": rate})

    def prepare(
        self, config: Config, inputs: Inputs, earlier: RunRecord | None, runtime: Runtime
    ) -> tuple[Config, Inputs]:
        if reads_pictures(config):
            from minilm.finetune.pictures import watch_pictures

            inputs = watch_pictures(inputs, [] if config.val_path else inputs.validation, runtime)
        changes, tokenizer, inherited = runtime.on_rank(
            0, lambda: settle_template(config, inputs.tokenizer, inputs.inherited, earlier)
        )
        template = tokenizer.settings["chat_template"].encode(errors="replace")
        fingerprints = inputs.fingerprints | {
            "tokenizer": tokenizer.fingerprint(),
            "chat_template": hashlib.sha256(template).hexdigest()[:16],
        }
        inputs = replace(inputs, tokenizer=tokenizer, inherited=inherited, fingerprints=fingerprints)
        return refined(config, **changes), inputs

    def packer(self, config: Config, tokenizer: Tokenizer, inherited: dict[str, Any]) -> ExamplePacker:
        chat = inherited.get("chat", {})
        began = date.fromisoformat(chat["date"]) if chat.get("date") else None
        template = ChatTemplate(tokenizer, began, chat.get("as_release_2", False))
        encoder = Encoder(template, config._vision if reads_pictures(config) else None)
        return ExamplePacker(encoder, config.max_seq_len, has_pairs=self.has_pairs, packing=config.packing)

    def packing(self, config: Config, inputs: Inputs, runtime: Runtime) -> Packing:
        packer = self.packer(config, inputs.tokenizer, inputs.inherited)
        seq_len, epoch_tokens, ids = runtime.on_rank(
            0, lambda: _look_at_samples(config, inputs.training, inputs.validation, packer, self.shortest_row)
        )
        packer = replace(packer, seq_len=seq_len)
        held_out = runtime.on_rank(0, lambda: _validation(config, inputs.validation, packer))
        return Packing(packer, ExampleSet(packer, *held_out), lambda: epoch_tokens, ids)

    def with_default_batch(self, config: Config, hardware: Hardware, epoch_tokens: int | None) -> Config:
        """Default the batch to a power of two of rows that leaves a few hundred steps in an epoch."""
        if not has_no_batch_flag(config):
            return config
        tokens = min(_LARGEST_BATCH, (epoch_tokens or math.inf) / ENOUGH_STEPS)
        chosen: dict[str, Any] = {"global_batch_size": 2 ** int(math.log2(max(1, tokens / config.max_seq_len)))}
        if epoch_tokens and not any(getattr(config, name) for name in LENGTHS):
            chosen["epochs"] = self.default_epochs(config, epoch_tokens)
        return with_defaults(config, Layer.TASK, chosen)

    def default_epochs(self, config: Config, epoch_tokens: int) -> int | None:
        return min(_MOST_EPOCHS, math.ceil(_FEWEST_STEPS * config.max_seq_len / epoch_tokens))

    def largest_batch(self, batch: CountedBatch, spec: Spec) -> CountedBatch:
        """Return the batch that needs the most memory: every token is a target, and one picture fills each row."""
        rows, length = batch.tokens.shape
        if reads_pictures(spec.config):
            batch = replace(batch, pictures=([Shown(range(length), torch.empty(0), (1, length, length))],) * rows)
        return replace(batch, answers=(length,) * rows)

    def describe_data(self, job: Job) -> str:
        chat = job.record.inherited["chat"]
        is_chatml = chat["added_tokens"] and not chat["source"]  # the model had no template, and was given none
        stage = f", for {job.spec.config.stage} in {'ChatML' if is_chatml else 'the chat template'}"
        if reads_pictures(job.spec.config):
            from minilm.finetune.pictures import describe_size

            return f"{stage}, {describe_size(job.spec.config)}"
        return stage

    def encode_prompt(self, job: Job, prompt: str) -> list[int]:
        return cast(ExamplePacker, job.packer).encoder.prompt([{"role": "user", "content": prompt}])


def settle_template(
    config: Config, tokenizer: Tokenizer, inherited: dict[str, Any], earlier: RunRecord | None
) -> tuple[dict[str, Any], Tokenizer, dict[str, Any]]:
    """Choose the chat template: the given one, or else the model's, or else ChatML. A resumed run keeps its own.

    Return the settings that this changes, the tokenizer with the template, and `RunRecord.inherited`.
    """
    tokenizer, given = tokenizer.parsing(bool(config.parse_special_tokens)), config.chat_template
    tokenizer.settings = tokenizer.settings | inherited.get("tokenizer", {})
    template, chat = template_of(tokenizer.settings), inherited.get("chat", {})
    has_its_copy = earlier and given and not is_jinja(given) and is_same_source(given, chat.get("source"))
    new = read_template(given) if given and (not has_its_copy or is_the_users_own(given)) else None
    if earlier:  # the pretrained model's tokenizer may have been read again
        tokenizer = with_template(tokenizer, new or template, chat["added_tokens"])
    else:
        tokenizer, added = choose_template(tokenizer, new)

    placeholder = 0
    if reads_pictures(config):
        from minilm.finetune.pictures import with_placeholder

        tokenizer, placeholder = with_placeholder(tokenizer, config._vision or "")
    entries, source = tokenizer.entries(), given if not given or is_jinja(given) else absolute_unless_hub(given)
    if not earlier:
        end = entries[ChatTemplate(tokenizer).end_token]
        chat = {"end_of_turn": end, "date": date.today().isoformat(), "source": source, "added_tokens": added}
    rows = max([config.vocab_size or 0, placeholder + 1, *(entries[token] + 1 for token in chat["added_tokens"])])
    roles = inherited.get("tokenizer", {}) | {"chat_template": tokenizer.settings["chat_template"]}
    return {"chat_template": source, "vocab_size": rows}, tokenizer, inherited | {"tokenizer": roles, "chat": chat}


def length_limit(config: Config) -> int:
    """Return the longest row that may be chosen. A run's context is only its length so far, so rows may exceed it."""
    pretrained = Pretrained(config.init_from or "")
    return min(LONGEST_ROW, max(pretrained.inherited["context"], USUAL_ROW if pretrained.run else 0))


def _look_at_samples(
    config: Config, sources: Sequence[Source], validation: Sequence[Source], packer: ExamplePacker, shortest: int
) -> tuple[int, int | None, set[int]]:
    """Report the records left out, and refuse too many. Return the row length, an epoch's tokens and the ids seen."""
    encoder, fits_length = packer.encoder, has_open_length(config)
    seq_len = length_limit(config) if fits_length else config.max_seq_len
    samples = [Sample(source, encoder, seq_len) for source in sources]
    for sample in samples:
        source = sample.source
        if not source.is_known and (refusal := sample.refusal(config.max_bad_records)):
            other_way = ". A branch keeps its length and its template; --init_from takes only the weights"
            raise InputError(refusal + other_way * bool(config.branch_from))
        sample.tally.require_documents(f"--data_path {source.name}")
        sample.tally.check(config.max_bad_records, fraction_read=min(1, order.SAMPLE_BYTES / (source.corpus.size or 1)))
        for notice in sample.notices() + sample.left_out():
            log.warning("%s", notice)
    if fits_length:
        seq_len = fitting_length(
            samples, [Sample(source, encoder, seq_len) for source in validation], seq_len, shortest
        )
    totals = [sample.epoch_tokens(seq_len, packer.packing) for sample in samples]
    ids = np.concatenate([text.ids for sample in samples for example in sample.examples for text in example])
    return seq_len, None if None in totals else min(filter(None, totals), default=0), set(np.unique(ids).tolist())


def _validation(
    config: Config, validation: Sequence[Source], packer: ExamplePacker
) -> tuple[dict[str, list[Row]], Tally]:
    rows, tally = validation_rows(validation, packer, config.eval_tokens)
    if config.val_path and tally.records:  # a branch may have trained on them all
        tally.require_documents(f"--val_path {validation[0].name}")
        tally.check(config.max_bad_records)
    return rows, tally
