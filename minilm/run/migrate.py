"""Turning a run.json of an earlier format into today's."""

from dataclasses import asdict, replace
from typing import Any

from minilm.config.spec import RELEASE_1_DEFAULTS
from minilm.data.choices import EARLY_CHOICES, DataRecord


def upgraded(content: dict[str, Any], version: int, run_id: str) -> dict[str, Any]:
    """`run_id` is for a run that has none."""
    if version < 2:
        content = {"id": run_id} | content | {"recipe": {}, "defaults": RELEASE_1_DEFAULTS}
    if version < 3:
        content = content | {"data": asdict(_data_record(content))}
        if "markers" in content["fixed"]:  # it is a run of fine-tuning
            content = _tuned_as_release_2(content)
    return content


def _data_record(content: dict[str, Any]) -> DataRecord:
    fixed, from_trunk = content["fixed"], dict(enumerate(content.get("branch", {}).get("sources", [])))
    sources = []
    for place, description in enumerate(fixed["data_path"].split(" and ")):
        kept = from_trunk.get(place) or {}
        holds_out = bool(kept.get("holds_out")) or not fixed["data_path"].endswith(", all")
        seq_len = kept.get("seq_len", fixed["max_seq_len"])
        sources.append(replace(EARLY_CHOICES, fingerprint=description, seq_len=seq_len, holds_out=holds_out))
    return DataRecord(sources, [EARLY_CHOICES])


def _tuned_as_release_2(content: dict[str, Any]) -> dict[str, Any]:
    """Only ChatML had markers that were new to the model, and examples were always packed."""
    added = ["<|im_start|>", "<|im_end|>"] if content["fixed"]["markers"] else []
    chat = content["inherited"]["chat"] | {"added_tokens": added, "as_release_2": True}
    return content | {"inherited": content["inherited"] | {"chat": chat}, "fixed": content["fixed"] | {"packing": True}}
