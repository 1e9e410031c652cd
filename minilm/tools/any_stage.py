"""Opening data for `inspect` and `eval`, which are not told whether it is text, conversations or pairs."""

import re
from contextlib import suppress
from dataclasses import replace

from minilm.config.settings import Config
from minilm.data.formats.records import NoTextField
from minilm.data.items import Parsed
from minilm.data.source import Source
from minilm.data.sources import open_sources
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError
from minilm.files import DATASET_INFO


def open_any_stage(
    config: Config, tokenizer: Tokenizer | None, prefers_examples: bool = False
) -> tuple[Config, list[Source]]:
    """Open `data_path`. If `config`'s stage cannot read it, switch to the stage that its records' keys suggest.

    With `prefers_examples`, records that SFT or DPO can read are theirs, even if they have a `text` as Alpaca's do.
    """

    def opened(stage: str) -> tuple[Config, list[Source]]:
        own = replace(config, stage=stage)
        return own, open_sources(own, "data_path", tokenizer)

    fields = config.text_field or ""
    if prefers_examples:
        names_an_answer = "+" in fields and not re.search("reject|bad", fields)
        for stage in ("sft", "dpo") if names_an_answer else ("dpo", "sft"):
            with suppress(InputError):
                own, sources = opened(stage)
                sample = (item for source in sources for item in source.usual_sample)
                if any(isinstance(item, Parsed) or getattr(item, "advice", "") for item in sample):
                    return own, sources

    adds_or_drops = re.search(r"(^|,)\s*[+-]", fields)  # which only conversations take
    is_described = any(f"{DATASET_INFO}:" in path for path in config.data_path)
    try:
        return opened("sft" if adds_or_drops or is_described else config.stage)
    except NoTextField as refusal:
        if not refusal.stage or (fields and not adds_or_drops):
            raise
        return opened(refusal.stage)
