"""`minilm export --adapter`: what a LoRA run has learnt, in the layout that peft loads."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from minilm.config.model import ModelConfig
from minilm.errors import InputError
from minilm.files import is_hub_name, name_and_revision, staged, write_json
from minilm.pretrained import huggingface, huggingface_weights
from minilm.pretrained.export import exporting, generation_settings, stock_shape, write_model, write_tokenizer
from minilm.pretrained.merging import plain_shapes, read_trained
from minilm.pretrained.model import Pretrained, open_model, require_weights
from minilm.pretrained.overwrite import BASE, files_to_replace, remove

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def export_adapter(
    source: str, out: Path, dtype: str = "float32", overwrite: bool = False, tokenizer_path: str | None = None
) -> str:
    saved = open_model(source, tokenizer_path)
    if not saved.run or not saved.has_adapters:
        raise InputError(f"{source} was not trained with --lora_rank, so it has no adapter; omit --adapter")
    if (out / "config.json").exists():
        raise InputError(f"{out} holds a whole model; give the adapter a folder of its own")
    if saved.run.record().settings.get("vision_tower"):
        raise InputError(f"{source} has a tower that its base lacks, which no adapter can hold; omit --adapter")
    earlier = files_to_replace(saved, out, overwrite)
    record = saved.run.record()
    settings, tokenizer, base = record.settings, saved.require_tokenizer(), Pretrained(_base_for_peft(saved))
    base_name, revision = name_and_revision(base.source) if is_hub_name(base.source) else (base.source, None)
    difference = _difference(saved, base)
    if difference:
        if any(file not in earlier for file in files_to_replace(saved, out / BASE, overwrite=True)):
            raise InputError(
                f"{out / BASE} is in the way, and is no earlier adapter's; move it, or give another folder"
            )
        base_name, revision = str((out / BASE).absolute()), None
    with saved.held() as held:
        shape, trained = stock_shape(saved, held), read_trained(held)
        family, factors = huggingface.family_of(shape), [name for name in trained if ".lora_" in name]
        tensors = {f"{huggingface_weights.their_name(name, family)}.weight": trained[name] for name in factors}
        layers = {name.rsplit(".", 2)[0] for name in tensors}
        config: dict[str, Any] = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_name,
            "revision": revision,
            "r": settings["lora_rank"],
            "lora_alpha": int(settings["lora_alpha"])
            if float(settings["lora_alpha"]).is_integer()
            else settings["lora_alpha"],
            "target_modules": sorted({layer.rpartition(".")[2] for layer in layers}),
            "lora_dropout": 0.0,
            "bias": "none",
            "inference_mode": True,
        }
        if shape.use_moe:
            config["target_modules"] = _for_experts(config["target_modules"], layers, tensors, shape.shared_expert_gate)
        if shape._vision:  # by their whole names, since the tower has layers that are called the same
            config["target_modules"] = sorted(_within_vlm(layer, shape) for layer in layers)
        if "markers.rows" in trained:  # peft keeps the rows themselves, not what was added to them
            shapes = plain_shapes(shape)
            whole = {
                name: torch.empty(size) for name, size in shapes.items() if name.startswith(("embed_tokens", "lm_head"))
            }
            saved.read_all(held, shapes, whole)
            config["trainable_token_indices"] = {name.removesuffix(".weight"): record.trained_tokens for name in whole}
            for name, matrix in whole.items():
                layer = huggingface_weights.their_name(name).removesuffix(".weight")
                tensors[f"{layer}.token_adapter.trainable_tokens_delta"] = matrix[record.trained_tokens]
    with exporting(out), staged(out / _CONFIG) as stage:
        write_json(stage / _CONFIG, config)
        write_json(stage / "generation_config.json", generation_settings(tokenizer, shape, saved.inherited))
        write_tokenizer(stage, tokenizer, saved.inherited)
        named = {
            f"base_model.model.{_within_vlm(name, shape)}": each.to(getattr(torch, dtype))
            for name, each in tensors.items()
        }
        save_file(named, stage / _WEIGHTS, {"format": "pt"})
        shutil.copymode(stage / _CONFIG, stage / _WEIGHTS)  # safetensors makes its files private
        of_its_base = [file for file in earlier if file.parent != out]
        if difference:
            write_model(Pretrained(saved.source, untrained=True), out / BASE, dtype, of_its_base)
        remove([file for file in earlier if not difference or file not in of_its_base])

    return f"LoRA adapter for the model in {out / BASE}, since {difference}" if difference else "LoRA adapter"


def _difference(saved: Pretrained, base: Pretrained) -> str | None:
    """Return why peft would not give the run's answers on the original base, or None if it would."""
    assert saved.run
    settings, tokenizer = saved.run.record().settings, saved.require_tokenizer()
    reasons = {
        "peft cannot read a run": base.run,
        "the original is no stock class of transformers": base.is_minimind,
        "it was trained on weights that were rounded to NF4": settings["quantize"] != "none",
        "the original lacks some of its tokens": settings["vocab_size"] > base.settings["vocab_size"],
        # peft's `generate` goes by the base's settings.
        "the original does not stop where it does": not {tokenizer.eos_id, *saved.stops()} <= set(base.stops()),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _base_for_peft(saved: Pretrained) -> str:
    """Return the original base, which may outlive the run, or the run's copy if the original is gone or changed."""
    assert saved.run
    base = saved.run.record().base
    with suppress(InputError):
        return require_weights(base["source"], base["checksum"])
    return saved.base


def _within_vlm(name: str, shape: ModelConfig) -> str:
    """Return a decoder tensor's name in the whole model. A vision-language model holds its decoder one level down."""
    if not shape._vision or not name.startswith("model."):
        return name
    from minilm.vision.config import VisionConfig

    holder = "text_model" if VisionConfig.parse(shape._vision).family == "idefics3" else "language_model"
    return name.replace("model.", f"model.{holder}.", 1)


def _for_experts(targets: list[str], layers: set[str], tensors: dict[str, Tensor], has_gate: bool) -> list[str]:
    """Return peft's targets for a model with experts, and rescale the shared expert's factors in `tensors`.

    If an MLP is among them, the targets are whole names: to peft, a plain `up_proj` means the routed experts' too.
    """
    for name, factor in tensors.items():
        if name.endswith("shared_expert.down_proj.lora_B.weight") and not has_gate:
            factor *= 2  # as `to_tensors` doubles the weight itself
    return sorted(layers) if any(".mlp." in layer for layer in layers) else targets
