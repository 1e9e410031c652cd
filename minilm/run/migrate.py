"""Converting what releases 1 and 2 stored into the current format."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from minilm.config.settings import SETTINGS, Config, stored_settings, stored_shape
from minilm.data.choices import Choices, DataRecord
from minilm.errors import InputError

# Release 1 did not store the settings' defaults. It had these.
RELEASE_1_DEFAULTS: dict[str, Any] = yaml.safe_load("""{
    dim: 128, n_layers: 4, max_seq_len: 256, rope_theta: 10000.0, norm_eps: 1.0e-6, tie_embeddings: true, qk_norm: true,
    qkv_bias: false, use_flash_attn: true, document_mask: false, use_moe: false, n_experts: 4, experts_per_token: 2,
    n_shared_experts: 0, shared_expert_gate: false, aux_loss_weight: 0.01, max_bad_records: 0.01, eval_tokens: 1000000,
    num_workers: 1, epochs: null, batch_size: 16, global_batch_size: null, optimizer: muon, lr_schedule: wsd,
    learning_rate: null, min_lr: null, warmup_iters: 0.02, weight_decay: 0.1, grad_clip: 1.0, seed: 0, dtype: auto,
    compile: auto, recompute: none, parallel: ddp, log_interval: 10, eval_interval: 250, save_interval: 250,
    keep_checkpoints: 2, parse_special_tokens: false,
}""")

# How both releases read every source.
_EARLY_CHOICES = Choices(
    unpacks=False,
    picks_files=False,
    cuts_at_ends=False,
    text_suffixes=[".txt", ".md", ".markdown"],
    reads_every_field=False,
    held_out_share=0.01,
)

# Both releases described the data in one sentence, as `DataRecord.identity` still does for messages.
_DATA_SENTENCE = re.compile(
    r"(?P<mix>.*?)(, encoding (?P<encoding>.+?))?(, split (?P<split>.+?))?(, quoting (?P<quoting>none))?"
    r", (?P<validation>all|less a part held out)",
    re.DOTALL,
)
_FINGERPRINTS = ("tokenizer", "chat_template", "pictures")


def upgraded(stored: bytes, config_file: Path) -> dict[str, Any]:
    """Return the fields of a `RunRecord` from the bytes of a run.json of any format so far."""
    content = json.loads(stored)
    version = content.pop("format")
    if version < 2:
        run_id = hashlib.sha256(stored).hexdigest()[:21]
        content = {"id": run_id} | content | {"recipe": {}, "defaults": RELEASE_1_DEFAULTS}
    return _from_format_2(content, config_file) if version < 3 else content


def data_of_position(state: dict[str, Any]) -> DataRecord | None:
    """Return how to read the data so that a `PackedDataset`'s saved position is valid, or None for the current way."""
    return None if "reading" in state else DataRecord([_EARLY_CHOICES], [_EARLY_CHOICES])


def _from_format_2(old: dict[str, Any], config_file: Path) -> dict[str, Any]:
    fixed, defaults, inherited = old["fixed"], old.get("defaults", {}), old.get("inherited", {})
    sentence = _DATA_SENTENCE.fullmatch(fixed["data_path"])
    if not sentence:
        raise ValueError
    if "markers" in fixed:  # a run of fine-tuning. Only ChatML had special tokens that were new to the model
        added = ["<|im_start|>", "<|im_end|>"] if fixed["markers"] else []
        inherited = inherited | {"chat": inherited["chat"] | {"added_tokens": added, "as_release_2": True}}
    return {
        **{name: old[name] for name in ("id", "recipe", "auto", "steps", "epoch_tokens")},
        "settings": _settings(old, sentence, config_file),
        "defaults": defaults,
        "vision": fixed.get("_sight"),
        "extensions": old.get("extensions", []),
        "data": asdict(_data_record(old, sentence)),
        "fingerprints": {name: fixed[name] for name in _FINGERPRINTS if name in fixed},
        "owns_tokenizer": old.get("owns_tokenizer", True),
        "branch": _branch(old["branch"]) if old.get("branch") else None,
        "inherited": inherited,
        "base": old.get("base", {}),
        "trained_tokens": fixed.get("markers", []),
        "hooks": old.get("own", {}),
        "follows_llama_factory": False,
    }


def _settings(old: dict[str, Any], sentence: re.Match[str], config_file: Path) -> dict[str, Any]:
    """Join the settings of config.yaml, which may be lost or edited, with those that run.json held fixed."""
    fixed, settings = old["fixed"], {}
    with suppress(InputError):
        settings = stored_settings(Config.from_args(["--config", str(config_file)]))
    known = asdict(stored_shape(fixed)) | fixed
    settings |= {name: known[name] for name in known if name in SETTINGS and name not in (*_FINGERPRINTS, "data_path")}
    return settings | {
        "tokenizer": old["tokenizer_source"],
        "bos_token": fixed.get("bos_token") or ("none" if settings.get("init_from") else None),
        "parse_special_tokens": fixed.get("parse_special_tokens") or None,
        "text_field": None if fixed["text_field"] == "text" else fixed["text_field"],
        "encoding": sentence["encoding"],
        "split": sentence["split"],
        "quoting": sentence["quoting"] or settings.get("quoting", "auto"),
    }


def _data_record(old: dict[str, Any], sentence: re.Match[str]) -> DataRecord:
    names, weights = re.split(r" and (?=[\d.e+-]+ of )", sentence["mix"]), [1.0]
    if len(names) > 1:
        weights = [float(name.partition(" of ")[0]) for name in names]
        names = [name.partition(" of ")[2] for name in names]
    early = replace(_EARLY_CHOICES, as_release_1=old.get("reading", 1) == 1)
    trains_on_all = sentence["validation"] == "all"
    from_parent, sources = dict(enumerate(old.get("branch", {}).get("sources", []))), []
    for place, name in enumerate(names):
        kept = from_parent.get(place) or {}
        seq_len = kept.get("seq_len", old["fixed"]["max_seq_len"])
        holds_out = bool(kept.get("holds_out")) or not trains_on_all
        sources.append(replace(early, fingerprint=name, seq_len=seq_len, holds_out=holds_out))
    from_python = bool(re.match(r"\w+ rows that begin ", names[0]))
    return DataRecord(sources, [early], weights, trains_on_all, from_python)


def _branch(old: dict[str, Any]) -> dict[str, Any]:
    return {name: old[name] for name in ("ended_epochs", "is_same_mix", "ancestry")} | {
        "parent": old["trunk"],
        "parent_id": old["trunk_id"],
        "start": [old["step"], old["tokens"], old["read"]],
        "settings": old["settings"],
        "sources": [each and [each["index"], each["read"], each["taken"]] for each in old["sources"]],
    }
