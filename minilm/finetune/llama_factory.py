"""Translation of LLaMA-Factory's keys, and of MiniMind's flags for fine-tuning, into minilm's settings."""

import json
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from minilm.config.counterparts import counterpart
from minilm.config.settings import SETTINGS, coerce, to_boolean
from minilm.errors import InputError, brief, log, suggestion
from minilm.files import DATASET_INFO, is_hub_name, reading, user_path
from minilm.leaves import STAGES
from minilm.runtime import launcher

SAME = {
    "beta": "dpo_beta",
    "pref_beta": "dpo_beta",
    "model_name_or_path": "init_from",
    "output_dir": "out_dir",
    "cutoff_len": "max_seq_len",
    "lora_target": "lora_targets",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "accumulation_steps",
    "num_train_epochs": "epochs",
    "warmup_ratio": "warmup_iters",
    "warmup_steps": "warmup_iters",
    "max_grad_norm": "grad_clip",
    "logging_steps": "log_interval",
    "save_steps": "save_interval",
    "eval_steps": "eval_interval",
    "save_total_limit": "keep_checkpoints",
    "ddp_timeout": "dist_timeout",
    "torch_compile": "compile",
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel_size": "pp",
    "context_parallel_size": "cp",
    "expert_model_parallel_size": "ep",
}

NO_EFFECT = {
    *("preprocessing_num_workers", "preprocessing_batch_size", "dataloader_num_workers", "dataloader_pin_memory"),
    *("overwrite_cache", "cache_dir", "tokenized_path", "streaming", "buffer_size", "neat_packing"),
    *("flash_attn", "use_v1_kernels", "enable_liger_kernel", "use_unsloth", "use_unsloth_gc", "use_reentrant_gc"),
    *("use_fast_tokenizer", "low_cpu_mem_usage", "trust_remote_code", "gradient_checkpointing_kwargs"),
    *("plot_loss", "run_name", "save_only_model", "save_safetensors", "overwrite_output_dir", "do_eval"),
    *("eval_strategy", "save_strategy", "per_device_eval_batch_size", "include_num_input_tokens_seen"),
    *("ddp_find_unused_parameters", "double_quantization", "upcast_layernorm", "template"),
    *("image_min_pixels", "video_max_pixels", "video_min_pixels", "video_fps", "video_maxlen"),
    *("ddp", "local_rank", "disable_db", "from_resume"),
}

# For each key, the values that minilm supports. Any other is refused with the advice in `REFUSED`.
_BY_VALUE: dict[str, dict[Any, dict[str, Any]]] = {
    "finetuning_type": {"lora": {}, "full": {}},
    "lr_scheduler_type": {
        **{"cosine": {"lr_schedule": "cosine", "min_lr": 0}, "linear": {"lr_schedule": "linear", "min_lr": 0}},
        "warmup_stable_decay": {"lr_schedule": "wsd", "min_lr": 0},
        "constant": {"lr_schedule": "constant", "warmup_iters": 0},
        "constant_with_warmup": {"lr_schedule": "constant"},
    },
    "optim": {name: {"optimizer": "adamw"} for name in ("adamw_torch", "adamw_torch_fused")},
    "use_muon": {True: {"optimizer": "muon"}, False: {}},
    "bf16": {True: {"dtype": "bfloat16"}, False: {}},
    "fp16": {True: {"dtype": "float16"}, False: {}},
    "gradient_checkpointing": {True: {"recompute": "full"}, False: {"recompute": "none"}},
    "disable_gradient_checkpointing": {False: {"recompute": "full"}, True: {"recompute": "none"}},
    "quantization_bit": {"4": {"quantize": "nf4"}},
    "quantization_type": {"nf4": {}},
    "quantization_method": {"bnb": {}, "bitsandbytes": {}},
    "pref_loss": {"sigmoid": {}},
    "do_train": {True: {}},
    **{name: {True: {}} for name in ("freeze_vision_tower", "freeze_multi_modal_projector")},
}

# These would change the result, so they are refused with this advice unless they are off.
REFUSED = {
    "from_weight": "give --init_from a run, or a transformers folder or hub name",
    "adapter_name_or_path": "give --init_from the LoRA run, or the merged model",
    "resume_from_checkpoint": "the run in --out_dir resumes by itself, and --branch_from takes a checkpoint",
    "ref_model": "the reference is the model of --init_from",
    "finetuning_type": "use lora or full",
    "lr_scheduler_type": "use cosine, linear, constant or warmup_stable_decay",
    "optim": "use --optimizer adamw or muon",
    "quantization_bit": "use 4, which is --quantize nf4",
    "quantization_type": "use nf4",
    "quantization_method": "use bnb, which is --quantize nf4",
    "pref_loss": "use sigmoid",
    "do_train": "use `minilm eval` to measure without training",
    "freeze_vision_tower": "the tower is always frozen",
    "freeze_multi_modal_projector": "a projector trains in a full run, and is frozen under LoRA",
    "freeze_language_model": "use --lora_rank to change it less",
    "val_size": "use --val_path, or omit it to have a part held out",
    "interleave_probs": "put a weight before each source in --data_path",
    "mix_strategy": "put a weight before each source in --data_path",
    "fsdp": "use --parallel fsdp",
    "pure_bf16": "use --dtype bfloat16, which keeps what trains in float32",
    "mask_history": 'give the earlier answers "weight": 0',
    "default_system": "put a system message in the data",
    "train_on_prompt": "only answers are learnt; `minilm pretrain` learns whole texts",
    "use_rslora": "set --lora_alpha to alpha times the root of the rank",
    **dict.fromkeys(
        ("lora_dropout", "use_dora", "pissa_init", "loraplus_lr_ratio", "additional_target"), "omit it, for plain LoRA"
    ),
    **dict.fromkeys(("pref_ftx", "dpo_label_smoothing"), "omit it, for the plain sigmoid loss"),
    **dict.fromkeys(
        ("use_galore", "use_apollo", "use_badam", "use_adam_mini"), "use --optimizer, or --lora_rank to save memory"
    ),
    **dict.fromkeys(("do_predict", "predict_with_generate"), "use `minilm chat --prompt`"),
    "neftune_noise_alpha": "omit it, for plain embeddings",
}
_SPECIAL = ("dataset", "eval_dataset", "dataset_dir", "adam_beta1", "adam_beta2", "deepspeed")

# LLaMA-Factory's defaults. It packs only in pretraining, so its batches count examples.
_THEIR_DEFAULTS: dict[str, Any] = {"max_seq_len": 2048, "epochs": 3, "batch_size": 8, "packing": False}
_THEIR_DEFAULTS |= {"optimizer": "adamw", "adam_betas": [0.9, 0.999], "weight_decay": 0, "compile": "false"}
_THEIR_DEFAULTS |= {"learning_rate": 5e-5, "lr_schedule": "linear", "min_lr": 0, "warmup_iters": 0}


def translate(
    file: Mapping[str, Any], flags: Mapping[str, Any], unknown: Sequence[str], stage: str | None
) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Return a YAML file's settings and the flags under our names, and what LLaMA-Factory would take them to imply.

    `unknown` has the command line's words that our parser did not recognise.
    """
    flags = {**_as_flags(unknown), **flags}
    everything, refusals, idle = {**file, **flags}, [], []
    own = everything.get("stage", "pretrain")
    if stage and own not in (stage, "pretrain"):
        advice = f"; use `minilm {own.replace('pt', 'pretrain')}`" if own in ("pt", *STAGES) else ""
        raise InputError(f"the settings are for the stage {brief(own)}, and the command is {stage}{advice}")
    stage = stage or ("pretrain" if own == "pt" else None)
    folder = user_path(str(everything.get("dataset_dir") or "data"))

    def ours(name: str, value: Any) -> dict[str, Any]:
        is_off = value is None or to_boolean(value) is False or value in ("0.0", "none")
        if name in SETTINGS or name == "preset":
            return {} if (name, value) in (("max_steps", "-1"), ("packing", None), ("stage", "pt")) else {name: value}
        if name in NO_EFFECT:
            idle.append(name)
        elif name in ("dataset", "eval_dataset") and value:
            return {"data_path" if name == "dataset" else "val_path": _data_sets(folder, value)}
        elif name == "deepspeed" and not is_off:
            return {"parallel": _sharding_of(user_path(str(value)))}
        elif name in ("adam_beta1", "adam_beta2"):
            return {"adam_betas": [everything.get("adam_beta1", 0.9), everything.get("adam_beta2", 0.999)]}
        elif name in SAME:
            return {} if value is None or (name == "warmup_steps" and is_off) else {SAME[name]: value}
        elif name == "from_weight" and _is_a_model(str(value)):
            return {"init_from": value}
        elif name in _BY_VALUE and value is not None:
            meaning = _BY_VALUE[name].get(str(value).lower(), _BY_VALUE[name].get(to_boolean(value)))
            if meaning is not None:
                return meaning
            refusals.append(f"--{name} {brief(value)} ({REFUSED.get(name, 'use true or false')})")
        elif name in REFUSED and not is_off:
            refusals.append(f"--{name} ({REFUSED[name]})")
        elif name not in (*REFUSED, *_BY_VALUE, *_SPECIAL):
            advice = counterpart(name) or "unknown" + suggestion(name, [*SETTINGS, *SAME], "--")
            refusals.append(f"--{name[:80]} ({advice})")
        return {}

    def translated(given: Mapping[str, Any]) -> dict[str, Any]:
        theirs_first = sorted(given, key=lambda name: name in SETTINGS)
        return {key: value for name in theirs_first for key, value in ours(name, given[name]).items()}

    file, flags = translated(file), translated(flags)
    if refusals:
        raise InputError(f"these settings cannot be used: {'; '.join(refusals)}")
    if idle and launcher.rank() == 0:
        remark = "; the model's own chat template is used, or --chat_template" if "template" in idle else ""
        log.warning(
            "these settings have no effect here, and may be removed: %s%s", ", ".join(dict.fromkeys(idle)), remark
        )

    # LLaMA-Factory's default is LoRA of rank 8, and in a full run it ignores LoRA's keys.
    kind = everything.get("finetuning_type") or ("lora" if "model_name_or_path" in everything else None)
    if kind == "lora":
        flags = flags if "lora_rank" in file else {"lora_rank": 8} | flags
    elif kind == "full":
        file = {name: value for name, value in file.items() if not name.startswith("lora_")}
    flags |= {"stage": stage} if stage else {}
    return file, flags, _implied(everything, file | flags) if "model_name_or_path" in everything else {}


def _implied(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
    """Return LLaMA-Factory's defaults for what is not given, and its choice where two keys set the same thing."""
    implied = {name: value for name, value in _THEIR_DEFAULTS.items() if name not in ours}
    if "global_batch_size" in ours:
        implied.pop("batch_size", None)
    if ours.get("stage") == "pretrain" or to_boolean(theirs.get("neat_packing")):
        implied.pop("packing", None)
    if ours.get("stage") == "dpo" and "max_seq_len" not in theirs:  # theirs limits one side; our row has both
        implied["max_seq_len"] = 2 * coerce("max_seq_len", {**implied, **ours}["max_seq_len"])
    if (ours.get("max_steps") or ours.get("max_tokens")) and "epochs" not in theirs:
        implied["epochs"] = None
    if to_boolean(theirs.get("warmup_steps") or 0) is not False and "warmup_iters" not in theirs:
        implied["warmup_iters"] = theirs["warmup_steps"]
    if theirs.get("lr_scheduler_type") == "constant" and "warmup_iters" not in theirs:
        implied["warmup_iters"] = 0
    return implied


def _sharding_of(path: Path) -> str:
    """Return the value of `--parallel` for a DeepSpeed config, of which only the ZeRO stage matters here."""
    try:
        with reading(f"--deepspeed {path}"):
            zero = json.loads(path.read_bytes()).get("zero_optimization", {})
        if any(key.startswith("offload") and each.get("device", "none") != "none" for key, each in zero.items()):
            raise InputError(f"--deepspeed {path} offloads, which minilm lacks; omit it, and give --parallel fsdp")
        return ("ddp", "zero2", "zero2", "fsdp")[zero.get("stage", 0)]
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"--deepspeed {path} is no config of DeepSpeed; omit it, and give --parallel") from None


def _as_flags(words: Sequence[str]) -> dict[str, str]:
    flags: dict[str, str] = {}
    for before, word in pairwise(["", *words]):
        if word.startswith("--"):
            flags[word[2:]] = "true"
        elif before.startswith("--"):
            flags[before[2:]] = word
        else:
            raise InputError(
                f"unexpected argument {brief(word)}; give settings as flags, of which each takes one value"
            )
    return flags


def _data_sets(folder: Path, names: Any) -> list[str]:
    words = ",".join(map(str, names)) if isinstance(names, list) else str(names)
    return [f"{folder / DATASET_INFO}:{name.strip()}" for name in words.split(",") if name.strip()]


def _is_a_model(source: str) -> bool:
    """Tell whether `--from_weight` names a model. MiniMind's values, such as `pretrain`, are prefixes of .pth files."""
    return user_path(source).is_dir() or source.endswith(".pth") or ("/" in source and is_hub_name(source))
