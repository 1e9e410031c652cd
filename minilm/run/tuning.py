"""What `set_up` does besides for fine-tuning or LoRA: the template, the examples, and what a resume must keep."""

import hashlib
import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from minilm.config.settings import Config
from minilm.config.tuning import check_targets
from minilm.data import order
from minilm.data.chat.batches import ExamplePacker, ExampleSet, validation_rows
from minilm.data.chat.examples import Encoder, Row, length, pack, usable
from minilm.data.chat.template import CHATML_MARKERS, ChatTemplate, is_jinja, read_template, template_of, with_template
from minilm.data.items import BEYOND_A_ROW, Parsed, Skipped, Tally
from minilm.data.order import BlockCorpus
from minilm.data.source import Source
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError, log
from minilm.files import absolute_unless_hub, is_hub_name, is_same_source, is_the_users_own
from minilm.run.base import describe_base, places_of, require_weights
from minilm.run.folder import RunFolder, RunRecord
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
    if previous and previous.fixed.get("markers"):
        tokenizer = with_template(tokenizer, None)  # the origin's tokenizer may have been read again
    has_its_copy = previous and given and not is_jinja(given) and is_same_source(given, chat.get("source"))
    if given and (not has_its_copy or is_the_users_own(given)):
        if template is None and config.lora_rank:
            log.warning(
                "LoRA leaves this template's markers frozen, and a model that never saw them may not learn to stop. "
                "Without --chat_template it gets ChatML, whose markers are trained"
            )
        template = read_template(given)

    tokenizer = with_template(tokenizer, template)
    placeholder = 0
    if config._sight and config.stage == "sft":
        from minilm.run.vision import with_placeholder

        tokenizer, placeholder = with_placeholder(tokenizer, config._sight)
    entries = tokenizer.entries()
    markers = [entries[marker] for marker in CHATML_MARKERS] if template is None else []
    source = given if not given or is_jinja(given) else absolute_unless_hub(given)
    markers = previous.fixed.get("markers", []) if previous else markers
    rows = max([config.vocab_size or 0, *(each + 1 for each in [*markers, placeholder])])
    changes = {"chat_template": source, "vocab_size": rows, "_markers": tuple(markers)}
    if not previous:
        end = entries[ChatTemplate(tokenizer).end_token]
        chat = {"end_of_turn": end, "date": date.today().isoformat(), "source": source}
    roles = inherited.get("tokenizer", {}) | {"chat_template": tokenizer.settings["chat_template"]}
    return changes, tokenizer, inherited | {"tokenizer": roles, "chat": chat}


def fixed_settings(config: Config, tokenizer: Tokenizer) -> dict[str, Any]:
    """Those that plain pretraining lacks."""
    fixed = {name: getattr(config, name) for name in ("stage", "lora_rank", "lora_alpha", "lora_targets", "quantize")}
    if config.stage != "pretrain":
        template = hashlib.sha256(tokenizer.settings["chat_template"].encode(errors="replace")).hexdigest()[:16]
        fixed |= {"chat_template": template, "markers": list(config._markers)}
    if config._sight:
        fixed |= {"vision_tower": absolute_unless_hub(config.vision_tower), "image_max_pixels": config.image_max_pixels}
    return fixed


def example_packer(config: Config, tokenizer: Tokenizer, inherited: dict[str, Any]) -> ExamplePacker:
    began = inherited.get("chat", {}).get("date")
    template = ChatTemplate(tokenizer, date.fromisoformat(began) if began else None)
    encoder = Encoder(template, config._sight if config.stage == "sft" else None)
    return ExamplePacker(encoder, config.max_seq_len, has_pairs=config.stage == "dpo")


def look_at_examples(
    config: Config,
    training: Sequence[Source],
    validation: Sequence[Source],
    tokenizer: Tokenizer,
    inherited: dict[str, Any],
    runtime: Runtime,
) -> tuple[ExamplePacker, ExampleSet, int | None]:
    """Collective. The last is an estimate of the tokens in an epoch's rows."""
    packer = example_packer(config, tokenizer, inherited)
    tokens = runtime.on_rank(0, lambda: _look_at_samples(config, training, packer))
    held_out = runtime.on_rank(0, lambda: _validation(config, validation, packer))
    return packer, ExampleSet(packer, *held_out), tokens


def _look_at_samples(config: Config, sources: Sequence[Source], packer: ExamplePacker) -> int | None:
    """Says what a sample shows will be left out. Gives the tokens in an epoch's rows, or None if a size is unknown."""
    totals = []
    for source in sources:
        records = source.documents(source.usual_sample)
        items = packer.screen(records)
        for notice in [*source.notices.values(), *_left_out(source, records, items, packer)]:
            log.warning("%s", notice)
        tally = Tally.of(items, examples=2)
        tally.require_documents(f"--data_path {source.name}")
        tally.check(config.max_bad_records, fraction_read=min(1, order.SAMPLE_BYTES / (source.corpus.size or 1)))
        if source.corpus.size is not None:
            totals.append(epoch_tokens(source, packer, items))
    return min(totals) if len(totals) == len(sources) else None


def epoch_tokens(source: Source, packer: ExamplePacker, screened_sample: Sequence[Any]) -> int:
    """In the rows of the whole mix, until this source ends."""
    scale = 1 if _sample_is_all(source) else (source.corpus.size or 0) / sum(item.size for item in source.usual_sample)
    return round(len(pack(usable(screened_sample), packer.seq_len)) * scale / source.weight) * packer.seq_len


def _sample_is_all(source: Source) -> bool:
    size = sum(item.size for item in source.usual_sample)
    return size < order.SAMPLE_BYTES and (isinstance(source.corpus, BlockCorpus) or size == source.corpus.size)


def _left_out(source: Source, records: Sequence[Any], items: Sequence[Any], packer: ExamplePacker) -> list[str]:
    """`items` are the `records` as they are screened."""
    notices, encoder, is_all = [], packer.encoder, _sample_is_all(source)
    for reason, count in Tally.of(items, examples=0).skipped.items():
        places = [place for place, item in enumerate(items) if isinstance(item, Skipped) and item.reason == reason]
        notice = f"{count:,} of {len(items):,} records {'in' if is_all else 'sampled from'} {source.name} are left out"
        notice += f", such as {min((items[place] for place in places), key=lambda item: item.place).describe()}"
        if reason == BEYOND_A_ROW:
            longest = max(map(length, usable(encoder.examples([records[at] for at in places], None))))
            notice += f" {packer.seq_len}; --max_seq_len {2 ** math.ceil(math.log2(longest))} would hold them"
        notices.append(notice)
    sides = (side for item in source.usual_sample if isinstance(item, Parsed) for side in item.value)
    if not encoder.template.shows_reasoning and any(
        "reasoning_content" in each for side in sides for each in side.messages
    ):
        notices.append(
            f"the chat template does not show the reasoning in {source.name}, so only the answers are learnt"
        )
    return notices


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
