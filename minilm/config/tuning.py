"""The defaults of fine-tuning and of LoRA, and what they cannot be combined with."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from minilm.config.settings import LENGTHS, PROJECTIONS, Config, is_given
from minilm.errors import InputError, log

# The default peak rate is this over the model's width and the root of its depth. By stage: in full, and with LoRA.
_RATES = {"pretrain": (None, 4.4), "sft": (0.55, 4.4), "dpo": (0.0275, 0.44)}
_HIGHEST_RATE = 0.005
ENOUGH_STEPS, _LARGEST_BATCH = 200, 1 << 15  # the latter in tokens
_FEWEST_STEPS, _MOST_EPOCHS = 60, 10  # of sft; in fewer steps a model may not learn to stop
USUAL_ROW, LONGEST_ROW = 1024, 4096  # tokens in a row whose length is not given


def stage_defaults(config: Config) -> dict[str, Any]:
    """In the place of pretraining's."""
    defaults: dict[str, Any] = {"optimizer": "adamw", "bias_update_speed": 0.0}
    if config.stage != "pretrain":
        defaults |= {"max_seq_len": USUAL_ROW, "batch_size": 1, "document_mask": True, "aux_loss_weight": 0.0}
        defaults |= {"warmup_iters": 0.05, "eval_tokens": 50_000}
    if config.quantize != "none":  # or the activations would take as much as the weights
        defaults["recompute"] = "full"
    return defaults


def with_stage_defaults(config: Config, stored: Mapping[str, Any]) -> Config:
    """A run that is resumed has `stored` its own."""
    _refuse_combinations(config)
    if config.lora_rank and config.optimizer == "muon" and is_given(config, "optimizer"):
        log.warning("Muon does not suit LoRA's thin factors, so AdamW trains them")
        config = replace(config, optimizer="adamw")
    chosen = {
        name: stored.get(name, value) for name, value in stage_defaults(config).items() if not is_given(config, name)
    }
    if "batch_size" in chosen:
        chosen["_unasked_batch_size"] = chosen["batch_size"]
    if config.lora_rank:
        names = [name for name in PROJECTIONS if {name, "all"} & set(config.lora_targets or ["all"])]
        chosen |= {"lora_alpha": config.lora_alpha or 2 * config.lora_rank, "lora_targets": names}
    return replace(config, **chosen)


def _refuse_combinations(config: Config) -> None:
    lora, chats = config.lora_rank, config.stage != "pretrain"
    rules = [
        (config.chat_template and not chats, "--chat_template belongs to `minilm sft` and `minilm dpo`; omit it"),
        (not config.packing and not chats, "pretraining always packs its documents; omit --no_packing"),
        (config.vision_tower and config.stage != "sft", "--vision_tower belongs to `minilm sft`; omit it"),
        (config.dpo_beta != Config.dpo_beta and config.stage != "dpo", "--dpo_beta belongs to `minilm dpo`; omit it"),
        ((config.lora_alpha or config.lora_targets) and not lora, "--lora_alpha and --lora_targets need --lora_rank"),
        (config.quantize != "none" and not lora, "--quantize freezes the weights, so it needs --lora_rank, such as 16"),
        (lora and config.bias_update_speed, "--lora_rank freezes the routers; omit --bias_update_speed"),
        (lora and config.tp > 1, "--lora_rank together with --tp is not supported; use --parallel fsdp in its place"),
        (
            config.quantize != "none" and config.ep > 1,
            "--quantize together with --ep is not supported; use --parallel fsdp in its place",
        ),
        (
            lora and config.pretrained_embedding_path,
            "--lora_rank freezes the embedding; omit --pretrained_embedding_path",
        ),
        (
            config.stage == "dpo" and config.pretrained_embedding_path,
            "dpo starts from its reference; omit --pretrained_embedding_path",
        ),
        (chats and config.split, "--split cuts token files, which hold no conversations; use --val_path"),
        (
            chats and is_given(config, "document_mask") and not config.document_mask,
            f"under {config.stage} examples never see each other; omit --no_document_mask",
        ),
    ]
    for broken, message in rules:
        if broken:
            raise InputError(message)


def check_targets(config: Config) -> None:
    """Once the origin has given the shape."""
    has_mlps = not config.use_moe or config.n_shared_experts or config.first_k_dense_replace
    if config.lora_rank and not has_mlps and not set(config.lora_targets) & set(PROJECTIONS[:4]):
        raise InputError("routed experts get no adapters, so --lora_targets names nothing here; add q_proj or v_proj")


def default_rate(config: Config) -> float:
    in_full, with_lora = _RATES[config.stage]
    rate = (with_lora if config.lora_rank or not in_full else in_full) / (config.dim * config.n_layers**0.5)
    return float(f"{min(rate, _HIGHEST_RATE):.2g}")


def default_batch(config: Config, epoch_tokens: int | None) -> dict[str, int]:
    """A power of two of rows that leaves a few hundred steps in an epoch. Data with few rows gets more epochs."""
    tokens = min(_LARGEST_BATCH, (epoch_tokens or math.inf) / ENOUGH_STEPS)
    chosen = {"global_batch_size": 2 ** int(math.log2(max(1, tokens / config.max_seq_len)))}
    if config.stage == "sft" and epoch_tokens and not any(getattr(config, name) for name in LENGTHS):
        chosen["epochs"] = min(_MOST_EPOCHS, math.ceil(_FEWEST_STEPS * config.max_seq_len / epoch_tokens))
    return chosen
