"""The one place where the trunk names the leaves: the stages of training, and a few optional parts.

A leaf is imported only when a run needs it, so plain pretraining works without the leaves' folders.
"""

import pkgutil
from collections.abc import Mapping
from typing import Any, NamedTuple

from minilm.errors import InputError


class Stage(NamedTuple):
    """A kind of training. Its name is a command, and a value of `--stage`."""

    summary: str  # its line in `minilm --help`
    task: str  # its subclass of `Task`
    reader: str | None = None  # of records, if it trains on whole examples and not on running text
    defaults: Mapping[str, Any] = {}  # of settings, where they differ from pretraining's
    flags: tuple[str, ...] = ()  # the settings that other stages refuse, unless they list them too


_TUNING = {
    **{"max_seq_len": 1024, "batch_size": 1, "document_mask": True, "eval_tokens": 50_000},
    **{"optimizer": "adamw", "warmup_iters": 0.05, "aux_loss_weight": 0.0, "bias_update_speed": 0.0},
}

_TEACHER = ("teacher", "distill_weight", "distill_temperature")

STAGES = {
    "pretrain": Stage("Train a model, or resume the run in --out_dir", "minilm.trainer.task:Task", flags=_TEACHER),
    "sft": Stage(
        "Fine-tune the model of --init_from on conversations, with pretrain's flags",
        "minilm.finetune.sft:SFT",
        "minilm.finetune.chat.dataset_info:read_conversations",
        _TUNING,
        flags=("chat_template", "packing", "vision_tower", *_TEACHER),
    ),
    "dpo": Stage(
        "Fine-tune the model of --init_from on preference pairs, with pretrain's flags",
        "minilm.finetune.dpo:DPO",
        "minilm.finetune.chat.dataset_info:read_pairs",
        _TUNING,
        flags=("chat_template", "packing", "dpo_beta"),
    ),
    "grpo": Stage(
        "Train the model of --init_from on prompts, towards a reward, with sft's flags",
        "minilm.finetune.grpo.task:GRPO",
        "minilm.finetune.grpo.prompts:read_prompts",
        _TUNING | {"weight_decay": 0.0, "eval_tokens": 20_000},
        flags=("chat_template", "reward", "num_generations", "max_new_tokens", "temperature"),
    ),
}

DISTILLED = "minilm.finetune.distill:Distilled"  # a subclass of `Task` that goes before the stage's, for `--teacher`

# A subclass of `Initialiser`, for a run that has any of these settings.
INIT_FROM = "minilm.finetune.init_from:InitFrom"
INIT_FROM_FLAGS = ("init_from", "pretrained_embedding_path", "lora_rank", "lora_alpha", "lora_targets", "quantize")

LLAMA_FACTORY = "minilm.finetune.llama_factory:translate"  # for the settings of any stage but pretraining
TRACKERS = "minilm.tools.trackers:Trackers"  # for `--report_to` and `--use_wandb`
LOSS_PLOT = "minilm.tools.plots:save_loss"  # draws loss.png when a run has finished
SCORER = "minilm.scores.during_a_run:Scorer"  # for `--eval_tasks`
VISION_ENCODER = "minilm.vision.tower:Vision"  # for a model that reads pictures
DATASET_INFO_TEXT = "minilm.finetune.chat.dataset_info:text_paths"  # finds text that a dataset_info.json names
STAGE_FOR_KEYS = "minilm.finetune.chat.fields:stage_for"  # tells which stage reads records that hold no plain text


def load_leaf(name: str) -> Any:
    """Import and return one of the classes or functions that are named above."""
    try:
        return pkgutil.resolve_name(name)
    except ModuleNotFoundError as error:
        if not name.startswith(str(error.name)):
            raise
        raise InputError(f"this needs {error.name}, which this copy of minilm lacks") from None
