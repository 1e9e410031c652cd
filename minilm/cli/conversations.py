"""`minilm inspect` with a model, and on conversations and preference pairs."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minilm.cli.printing import quoted, show_survey, skipped_lines
from minilm.config.settings import Config, Layer, is_given, reads_pictures, with_defaults
from minilm.data.new_tokenizer import train_tokenizer
from minilm.data.source import Source
from minilm.data.sources import named_tokenizer, require_every_field
from minilm.data.tokenizer import Tokenizer
from minilm.errors import log
from minilm.files import explaining
from minilm.finetune.chat.examples import Encoder
from minilm.finetune.chat.sample import LONGEST_ROW, Sample, fitting_length
from minilm.finetune.chat.survey import ExampleSurvey
from minilm.finetune.chat.template import ChatTemplate, template_of
from minilm.finetune.chat.template_choice import choose_template, read_template
from minilm.finetune.sft import length_limit
from minilm.leaves import STAGES
from minilm.pretrained.model import Pretrained


def follow_model(config: Config) -> tuple[Config, Tokenizer | None]:
    """Return the settings with the model's vision config, which lets pictures be read, and a run's tokenizer."""
    config, tokenizer = _of_model(config, config.init_from) if config.init_from else (config, named_tokenizer(config))
    if config.vision_tower:
        from minilm.finetune.pictures import with_vision_config  # pictures are an extra

        config = with_vision_config(config)
    return config, tokenizer


def _of_model(config: Config, model: str) -> tuple[Config, Tokenizer]:
    with explaining(f"--init_from {model}"):
        saved = Pretrained(model, tokenizer=config.tokenizer, eos_token=config.eos_token)
        own, config = saved.require_tokenizer(), replace(config, _vision=saved.settings.get("_vision"))
    # The model says what the tokens are for, even if --tokenizer adds entries.
    eos_token, bos_token = config.eos_token or own.eos_token, config.bos_token or own.bos_token
    given = Tokenizer.load(config.tokenizer, eos_token) if config.tokenizer else own
    parses = bool(config.parse_special_tokens)
    return config, Tokenizer(given.definition, eos_token, bos_token, parses, own.settings | given.settings)


def inspect_examples(
    config: Config, tokenizer: Tokenizer | None, sources: Sequence[Source], as_json: bool, dump: bool
) -> None:
    fits_length = not is_given(config, "max_seq_len")
    config = with_defaults(config, Layer.TASK, STAGES[config.stage].defaults)
    for source in sources:
        require_every_field(source)
    seq_len: int | None = config.max_seq_len
    if tokenizer is None:  # lengths are unknown, but a token for each byte still shows what is trained on
        parses = bool(config.parse_special_tokens)
        tokenizer, seq_len = train_tokenizer(["a"], 512, config.eos_token, parse_special_tokens=parses), None
    elif fits_length:
        seq_len = length_limit(config) if config.init_from else LONGEST_ROW

    template = read_template(config.chat_template) if config.chat_template else None
    is_chatml = not (template or template_of(tokenizer.settings))
    tokenizer, vision = choose_template(tokenizer, template)[0], None
    if reads_pictures(config):
        from minilm.finetune.pictures import with_placeholder, with_vision_config

        vision = with_vision_config(replace(config, vision_tower=None))._vision or ""
        tokenizer, _ = with_placeholder(tokenizer, vision)
    encoder = Encoder(ChatTemplate(tokenizer), vision)
    samples = [Sample(source, encoder, seq_len) for source in sources]
    survey = ExampleSurvey(encoder, fitting_length(samples, [], seq_len) if seq_len and fits_length else seq_len)

    if dump:
        for example in survey.read(sources, progress=False):
            print("\n".join(quoted(survey.marked(text)) for text in example))
        survey.tally.warn()
    else:
        deque(survey.read(sources), maxlen=0)
        unused = list(dict.fromkeys(name for source in sources for name in source.unused_fields))
        found = survey.to_json() | {"stage": config.stage, "unused_fields": unused}
        show_survey(sources, found, _rows(found, is_chatml), as_json)
    for sample in samples:
        for notice in sample.notices():
            log.warning("%s", notice)
        if refusal := sample.refusal(config.max_bad_records):
            log.warning("a run would stop: %s", refusal)
    survey.tally.require_documents(f"--data_path {sources[0].name}")
    survey.tally.check(config.max_bad_records)


def _rows(found: dict[str, Any], is_chatml: bool) -> dict[str, list[str]]:
    tokens = ["give --init_from to count them, and the padding"]
    if found["max_seq_len"]:
        tokens = [
            f"{found['tokens']:,}, of which {found['trained_tokens']:,} are trained on",
            f"{found['longest']:,} in the longest example",
            f"{found['rows']:,} rows of {found['max_seq_len']:,}, with {found['padding'] or 0:.1%} padding",
        ]
    return {
        "stage": [f"{found['stage']}, in {'ChatML' if is_chatml else 'the chat template'}"],
        "examples": [f"{found['examples']:,}, from {found['documents']:,} records"],
        "tokens": tokens,
        "unused": [", ".join(name[:40] for name in found["unused_fields"][:20])] if found["unused_fields"] else [],
        "skipped": skipped_lines(found),
        "samples": ["the model learns what lies between ⟦ and ⟧", *map(quoted, found["samples"])],
    }
