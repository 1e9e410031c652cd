"""What `set_up` does besides for fine-tuning or LoRA: the template, the examples, and what a resume must keep."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from minilm.config.settings import Config
from minilm.config.tuning import LONGEST_ROW, USUAL_ROW, check_targets
from minilm.data import order
from minilm.data.chat.batches import ExamplePacker, ExampleSet, validation_rows
from minilm.data.chat.examples import Encoder, Row
from minilm.data.chat.sample import Sample, fitting_length
from minilm.data.chat.template import ChatTemplate, choose_template, is_jinja, read_template, template_of, with_template
from minilm.data.items import Tally
from minilm.data.source import Source
from minilm.data.sources import named_tokenizer, open_sources
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError, log
from minilm.files import absolute_unless_hub, is_hub_name, is_same_source, is_the_users_own
from minilm.run.base import describe_base, places_of, require_weights
from minilm.run.folder import RunFolder, RunRecord
from minilm.run.origin import inheritance
from minilm.run.saved import SavedModel
from minilm.runtime import launcher
from minilm.runtime.group import Runtime


def check(config: Config, has_data: bool) -> None:
    """Once the origin has given the shape, and before any data is read."""
    if not config.init_from:
        what = "--lora_rank" if config.stage == "pretrain" else config.stage
        raise InputError(f"{what} tunes a trained model; give --init_from a run, or a transformers folder or hub name")
    if config.stage != "pretrain" and not has_data:
        raise InputError(
            f"{config.stage} needs {'pairs' if config.stage == 'dpo' else 'conversations'}; give --data_path"
        )
    check_targets(config)
    if config.image_max_pixels and not config._sight and launcher.rank() == 0:
        log.warning("image_max_pixels has no effect here, since the model does not see")


def base_of(config: Config, folder: RunFolder, previous: RunRecord | None) -> dict[str, str]:
    """See `RunRecord.base`."""
    if not config.lora_rank and config.stage != "dpo":
        return {}
    source = absolute_unless_hub(config.init_from) or ""
    if previous and any(is_same_source(source, name) for name in _names_of(previous.base, folder)):
        base = previous.base | {"init_from": source}
        if is_hub_name(base["source"]) and "@" not in base["source"]:  # a stored run may lack the revision
            with suppress(InputError):  # which is said where the weights are needed
                base["source"] = require_weights(base["source"], base["checksum"])
        return base
    base = describe_base(source, folder) | {"init_from": source}
    if previous and previous.base["checksum"] != base["checksum"]:
        raise InputError(
            f"{folder.path} holds a different run: its base was {previous.base['source']}, with other weights. "
            "Omit --init_from to resume it; or use another --out_dir, or --overwrite"
        )
    return base


def _names_of(base: dict[str, str], folder: RunFolder) -> list[str | None]:
    """What --init_from may be for a run with this base, whatever lies there by now. A run stands for its checkpoint."""
    places = [Path(each) for each in places_of(base, folder)[1:]]
    runs = [each.parent.parent for each in places if each.parent.name == "checkpoints"]
    return [base.get("init_from"), *map(str, places + runs)]


def settle_template(
    config: Config, tokenizer: Tokenizer, inherited: dict[str, Any], previous: RunRecord | None
) -> tuple[dict[str, Any], Tokenizer, dict[str, Any]]:
    """The one that is given, or else the model's own, or else ChatML with its markers. A resume has the run's.

    Gives the settings that this changes, and the tokenizer and the inheritance with it.
    """
    tokenizer, given = tokenizer.parsing(bool(config.parse_special_tokens)), config.chat_template
    tokenizer.settings = tokenizer.settings | inherited.get("tokenizer", {})
    template, chat = template_of(tokenizer.settings), inherited.get("chat", {})
    has_its_copy = previous and given and not is_jinja(given) and is_same_source(given, chat.get("source"))
    new = read_template(given) if given and (not has_its_copy or is_the_users_own(given)) else None
    if previous:  # the origin's tokenizer may have been read again
        tokenizer = with_template(tokenizer, new or template, chat["added_tokens"])
    else:
        tokenizer, added = choose_template(tokenizer, new)

    placeholder = 0
    if config._sight and config.stage == "sft":
        from minilm.run.vision import with_placeholder

        tokenizer, placeholder = with_placeholder(tokenizer, config._sight)
    entries, source = tokenizer.entries(), given if not given or is_jinja(given) else absolute_unless_hub(given)
    if not previous:
        end = entries[ChatTemplate(tokenizer).end_token]
        chat = {"end_of_turn": end, "date": date.today().isoformat(), "source": source, "added_tokens": added}
    rows = max([config.vocab_size or 0, placeholder + 1, *(entries[token] + 1 for token in chat["added_tokens"])])
    roles = inherited.get("tokenizer", {}) | {"chat_template": tokenizer.settings["chat_template"]}
    return {"chat_template": source, "vocab_size": rows}, tokenizer, inherited | {"tokenizer": roles, "chat": chat}


def fixed_settings(config: Config, tokenizer: Tokenizer) -> dict[str, Any]:
    """Those that plain pretraining lacks."""
    fixed = {name: getattr(config, name) for name in ("stage", "lora_rank", "lora_alpha", "lora_targets", "quantize")}
    fixed |= {"markers": list(config._markers)} if config._markers or config.stage != "pretrain" else {}
    if config.stage != "pretrain":
        template = hashlib.sha256(tokenizer.settings["chat_template"].encode(errors="replace")).hexdigest()[:16]
        fixed |= {"chat_template": template, "packing": config.packing}
    if config._sight:
        fixed |= {"vision_tower": absolute_unless_hub(config.vision_tower), "image_max_pixels": config.image_max_pixels}
    return fixed


def example_packer(config: Config, tokenizer: Tokenizer, inherited: dict[str, Any]) -> ExamplePacker:
    chat = inherited.get("chat", {})
    began = date.fromisoformat(chat["date"]) if chat.get("date") else None
    template = ChatTemplate(tokenizer, began, chat.get("as_release_2", False))
    encoder = Encoder(template, config._sight if config.stage == "sft" else None)
    return ExamplePacker(encoder, config.max_seq_len, has_pairs=config.stage == "dpo", packing=config.packing)


def look_at_examples(
    config: Config,
    training: Sequence[Source],
    validation: Sequence[Source],
    tokenizer: Tokenizer,
    inherited: dict[str, Any],
    runtime: Runtime,
    fits_length: bool,
) -> tuple[ExamplePacker, ExampleSet, int | None, set[int]]:
    """Collective. Also an estimate of the tokens in an epoch's rows, and the ids that occur in a sample of them."""
    packer = example_packer(config, tokenizer, inherited)
    seq_len, tokens, ids = runtime.on_rank(
        0, lambda: _look_at_samples(config, training, validation, packer.encoder, fits_length)
    )
    packer = replace(packer, seq_len=seq_len)
    held_out = runtime.on_rank(0, lambda: _validation(config, validation, packer))
    return packer, ExampleSet(packer, *held_out), tokens, ids


def length_for_a_dry_run(config: Config) -> int:
    """The row that a run would choose for its data."""
    tokenizer = named_tokenizer(config)
    if tokenizer is None:
        raise InputError("the model has no tokenizer")
    _, tokenizer, inherited = settle_template(config, tokenizer, inheritance(config, tokenizer), None)
    encoder, limit = example_packer(config, tokenizer, inherited).encoder, length_limit(config)
    training, validation = (
        [Sample(source, encoder, limit) for source in open_sources(config, flag)] if getattr(config, flag) else []
        for flag in ("data_path", "val_path")
    )
    return fitting_length(training, validation, limit)


def length_limit(config: Config) -> int:
    """The longest row to fit to the data. A run's context is only the length that it has trained at so far."""
    origin = SavedModel(config.init_from or "")
    return min(LONGEST_ROW, max(origin.inherited["context"], USUAL_ROW if origin.run else 0))


def _look_at_samples(
    config: Config, sources: Sequence[Source], validation: Sequence[Source], encoder: Encoder, fits_length: bool
) -> tuple[int, int | None, set[int]]:
    """Says what will be left out, and stops if that is much. Gives the length of a row first."""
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
        seq_len = fitting_length(samples, [Sample(source, encoder, seq_len) for source in validation], seq_len)
    totals = [sample.epoch_tokens(seq_len, config.packing) for sample in samples]
    ids = np.concatenate([text.ids for sample in samples for example in sample.examples for text in example])
    return seq_len, None if None in totals else min(filter(None, totals), default=0), set(np.unique(ids).tolist())


def _validation(
    config: Config, validation: Sequence[Source], packer: ExamplePacker
) -> tuple[dict[str, list[Row]], Tally]:
    rows, tally = validation_rows(validation, packer, config.eval_tokens)
    if config.val_path and tally.records:  # a branch may have trained on them all
        tally.require_documents(f"--val_path {validation[0].name}")
        tally.check(config.max_bad_records)
    if tally.skipped:
        log.warning("for validation, %s", tally)
    return rows, tally
