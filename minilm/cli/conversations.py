"""`minilm inspect` and `minilm eval` on conversations and preference pairs."""

import json
import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from minilm.cli.showing import file_rows, quoted, show_rows
from minilm.config.settings import Config, Layer, is_given, reads_pictures, with_defaults
from minilm.data.items import Parsed
from minilm.data.new_tokenizer import train_tokenizer
from minilm.data.source import Source
from minilm.data.sources import open_sources, require_every_field
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError, log
from minilm.files import RUN_FILE, user_path
from minilm.finetune.chat.examples import Encoder
from minilm.finetune.chat.sample import LONGEST_ROW, Sample, fitting_length
from minilm.finetune.chat.survey import ExampleSurvey
from minilm.finetune.chat.template import ChatTemplate, choose_template, read_template, template_of
from minilm.leaves import STAGES

if TYPE_CHECKING:
    from minilm.pretrained.model import Pretrained
    from minilm.runtime.group import Runtime


def inspect_examples(config: Config, sources: Sequence[Source], as_json: bool, dump: bool) -> None:
    has_length = is_given(config, "max_seq_len")
    config = with_defaults(config, Layer.TASK, STAGES[config.stage].defaults)
    for source in sources:
        require_every_field(source)
    tokenizer, given = _tokenizer(config), read_template(config.chat_template) if config.chat_template else None
    is_chatml = not (given or template_of(tokenizer.settings))
    tokenizer, vision = choose_template(tokenizer, given)[0], None
    if reads_pictures(config):
        from minilm.finetune.pictures import with_placeholder, with_vision_config

        vision = with_vision_config(replace(config, vision_tower=None))._vision or ""
        tokenizer, _ = with_placeholder(tokenizer, vision)
    encoder = Encoder(ChatTemplate(tokenizer), vision)
    seq_len = None  # without the model's tokenizer, lengths are unknown
    if config.init_from or config.tokenizer:
        seq_len = config.max_seq_len if has_length else _length_limit(config)
    samples = [Sample(source, encoder, seq_len) for source in sources]
    if seq_len and not has_length:
        seq_len = fitting_length(samples, [], seq_len)
    survey = ExampleSurvey(encoder, seq_len)
    if dump:
        for example in survey.read(sources, progress=False):
            print("\n".join(quoted(survey.marked(text)) for text in example))
        survey.tally.warn()
    else:
        deque(survey.read(sources), maxlen=0)
        found = survey.to_json() | {"stage": config.stage, "files": sum(len(source.files) for source in sources)}
        found["passed_over"] = [str(file) for source in sources for file in source.passed_over]
        found["unused_fields"] = list(dict.fromkeys(name for source in sources for name in source.unused_fields))
        if as_json:
            print(json.dumps(found))
        else:
            _show(found, sources, is_chatml)
    for sample in samples:
        for notice in sample.notices():
            log.warning("%s", notice)
        if refusal := sample.refusal(config.max_bad_records):
            log.warning("a run would stop: %s", refusal)
    survey.tally.require_documents(f"--data_path {sources[0].name}")
    survey.tally.check(config.max_bad_records)


def as_conversations(config: Config) -> tuple[Config, list[Source]] | None:
    """Open the data for SFT or DPO if either can read it, even if it has a `text` as Alpaca does; else return None."""
    has_answers = config.text_field and "+" in config.text_field and not re.search("reject|bad", config.text_field)
    for stage in ("sft", "dpo") if has_answers else ("dpo", "sft"):
        with suppress(InputError):
            sources = open_sources(replace(config, stage=stage), "data_path")
            sample = (item for source in sources for item in source.usual_sample)
            if any(isinstance(item, Parsed) or getattr(item, "advice", "") for item in sample):
                return replace(config, stage=stage), sources
    return None


def with_vision_of_model(config: Config) -> Config:
    """Add the model's vision config to the settings, since it decides whether records with pictures can be read."""
    from minilm.pretrained.model import open_model

    config = replace(config, _vision=open_model(config.init_from).settings.get("_vision") if config.init_from else None)
    if not config.vision_tower:
        return config
    from minilm.finetune.pictures import with_vision_config

    return with_vision_config(config)


def _length_limit(config: Config) -> int:
    if not config.init_from:
        return LONGEST_ROW
    from minilm.finetune.sft import length_limit

    return length_limit(config)


def _tokenizer(config: Config) -> Tokenizer:
    """Load the tokenizer. If none is named, make one with a token per byte, which still shows what is trained on."""
    from minilm.pretrained.model import Pretrained, open_model

    source, parses = config.tokenizer or config.init_from, bool(config.parse_special_tokens)
    if config.tokenizer and config.init_from:  # as in a run, the model says what the tokens are for
        own = Pretrained(config.init_from, tokenizer=config.tokenizer).require_tokenizer()
        given = Tokenizer.load(config.tokenizer, config.eos_token or own.eos_token, config.bos_token or own.bos_token)
        given.settings = own.settings | given.settings
        return given.parsing(parses)
    if not source:
        return train_tokenizer(["a"], 512, config.eos_token, parse_special_tokens=parses)
    if config.tokenizer and not (user_path(source) / RUN_FILE).exists():
        return Tokenizer.load(source, config.eos_token, config.bos_token, parses)
    return open_model(source).require_tokenizer().parsing(parses)


def _show(found: dict[str, Any], sources: Sequence[Source], is_chatml: bool) -> None:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in found["skipped"].items())
    rows = {
        **file_rows(sources),
        "stage": [f"{found['stage']}, in {'ChatML' if is_chatml else 'the chat template'}"],
        "examples": [f"{found['examples']:,}, from {found['documents']:,} records"],
        "tokens": ["give --init_from to count them, and the padding"],
        "unused": [", ".join(name[:40] for name in found["unused_fields"][:20])] if found["unused_fields"] else [],
        "skipped": [reasons or "none", *found["skipped_examples"]],
        "samples": ["the model learns what lies between ⟦ and ⟧", *map(quoted, found["samples"])],
    }
    if found["max_seq_len"]:
        rows["tokens"] = [
            f"{found['tokens']:,}, of which {found['trained_tokens']:,} are trained on",
            f"{found['longest']:,} in the longest example",
            f"{found['rows']:,} rows of {found['max_seq_len']:,}, with {found['padding'] or 0:.1%} padding",
        ]
    show_rows(rows)


def evaluate_examples(
    saved: "Pretrained", config: Config, sources: Sequence[Source], runtime: "Runtime"
) -> dict[str, float]:
    """Measure the loss on the answers' tokens, or for DPO score the pairs against the model that the run began with."""
    from minilm.finetune import dpo
    from minilm.finetune.chat.batches import ExampleSet, validation_rows
    from minilm.pretrained.load import load_saved
    from minilm.pretrained.model import Pretrained
    from minilm.tools.inference import figures, with_progress
    from minilm.trainer.task import find_task

    tokenizer = saved.require_tokenizer().parsing(bool(config.parse_special_tokens))
    if template_of(tokenizer.settings) is None:
        raise InputError(
            f"{saved.source} has no chat template, so conversations cannot be measured; `minilm sft` gives it one"
        )
    if config._vision and not saved.run:  # as a run from it would see the pictures
        from minilm.finetune.pictures import with_vision_config

        config = with_vision_config(config)
    task: Any = find_task(config)
    packer = task.packer(config, tokenizer, saved.inherited)
    if packer.has_pairs and not (saved.run and saved.run.record().base):
        raise InputError(f"{saved.source} is no run of `minilm dpo`, so there is no reference to measure pairs against")
    data = ExampleSet(packer, *validation_rows(sources, packer, max_tokens=0))
    data.tally.require_documents(f"--data_path {sources[0].name}")
    data.tally.check(config.max_bad_records)
    data.tally.warn()
    skipped = {"skipped": sum(data.tally.skipped.values())}
    if packer.has_pairs:
        reference, _ = load_saved(Pretrained(saved.source, untrained=True), str(runtime.device))
        packer.reference.update(
            dpo.score_pairs(reference, dpo.Preference(config.dpo_beta, 0, runtime), data.batches(1), runtime)
        )
        del reference  # before the other is loaded
    with with_progress(load_saved(saved, str(runtime.device))[0], sources[0].name, data.tokens) as forward:
        found = task.validate(forward, data, config, 1, runtime)
    return (found | {"pairs": data.examples} if packer.has_pairs else figures(found, data.tokens, data.bytes)) | skipped
