"""`minilm export --adapter`: what a LoRA run has learnt, in the layout that peft loads."""

import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from minilm.config.model import ModelConfig
from minilm.errors import InputError
from minilm.files import is_hub_name, name_and_revision, staged, write_json
from minilm.pretrained.export import exporting, generation_settings, write_model, write_tokenizer
from minilm.pretrained.huggingface import family_of
from minilm.pretrained.huggingface_weights import their_name
from minilm.pretrained.merging import plain_shapes, read_trained
from minilm.pretrained.model import Pretrained, open_model
from minilm.pretrained.model_files import require_weights
from minilm.pretrained.overwrite import BASE, files_to_replace, remove

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def export_adapter(
    source: str, out: Path, dtype: str = "float32", overwrite: bool = False, tokenizer_path: str | None = None
) -> str:
    saved = open_model(source, tokenizer_path)
    if not saved.has_adapters:
        raise InputError(f"{source} was not trained with --lora_rank, so it has no adapter; omit --adapter")
    if (out / "config.json").exists():
        raise InputError(f"{out} holds a whole model; give the adapter a folder of its own")
    if saved.record.settings.get("vision_tower"):
        raise InputError(f"{source} has a tower that its base lacks, which no adapter can hold; omit --adapter")
    earlier, tokenizer = files_to_replace(saved, out, overwrite), saved.require_tokenizer()

    try:  # the original base is preferred, since it may outlive the run
        base = Pretrained(require_weights(saved.record.base["source"], saved.record.base["checksum"]))
    except InputError:
        base = Pretrained(saved.base)
    base_name, revision = name_and_revision(base.source) if is_hub_name(base.source) else (base.source, None)
    difference = _difference(saved, base)
    if difference:
        if any(file not in earlier for file in files_to_replace(saved, out / BASE, overwrite=True)):
            raise InputError(
                f"{out / BASE} is in the way, and is no earlier adapter's; move it, or give another folder"
            )
        base_name, revision = str((out / BASE).absolute()), None

    with saved.held() as held:
        shape = saved.stock_shape(held)
        config, tensors = _for_peft(saved, held, shape)
    with exporting(out), staged(out / _CONFIG) as stage:
        write_json(stage / _CONFIG, config | {"base_model_name_or_path": base_name, "revision": revision})
        write_json(stage / "generation_config.json", generation_settings(tokenizer, shape, saved.inherited))
        write_tokenizer(stage, tokenizer, saved.inherited)
        named = {f"base_model.model.{name}": each.to(getattr(torch, dtype)) for name, each in tensors.items()}
        save_file(named, stage / _WEIGHTS, {"format": "pt"})
        shutil.copymode(stage / _CONFIG, stage / _WEIGHTS)  # safetensors makes its files private
        if difference:
            of_its_base = [file for file in earlier if file.parent != out]
            write_model(Pretrained(saved.source, untrained=True), out / BASE, dtype, of_its_base)
        remove([file for file in earlier if file.parent == out or not difference])
    return f"LoRA adapter for the model in {out / BASE}, since {difference}" if difference else "LoRA adapter"


def _for_peft(saved: Pretrained, held: Path, shape: ModelConfig) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return an adapter's config and its tensors, by their names in the stock class."""

    def renamed(name: str) -> str:
        name = their_name(name, family_of(shape))
        if not saved.vision:
            return name
        holder = "text_model" if saved.vision.family == "idefics3" else "language_model"
        return name.replace("model.", f"model.{holder}.", 1)

    trained, settings = read_trained(held), saved.record.settings
    tensors = {f"{renamed(name)}.weight": factor for name, factor in trained.items() if ".lora_" in name}
    for name, factor in tensors.items():
        if name.endswith("shared_expert.down_proj.lora_B.weight") and not shape.shared_expert_gate:
            factor *= 2  # as `to_tensors` doubles the weight itself
    layers = {name.rsplit(".", 2)[0] for name in tensors}
    # To peft, a short name such as `up_proj` would mean the routed experts' layers too, and a vision tower's.
    needs_whole_names = saved.vision or (shape.use_moe and any(".mlp." in layer for layer in layers))
    alpha = float(settings["lora_alpha"])
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": settings["lora_rank"],
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "target_modules": sorted(layers if needs_whole_names else {layer.rpartition(".")[2] for layer in layers}),
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    if ids := saved.record.trained_tokens:  # peft keeps the rows themselves, not what was added to them
        shapes = plain_shapes(shape)
        layers = {"embed_tokens"} if shape.tie_embeddings else {"embed_tokens", "lm_head"}
        whole = {f"{layer}.weight": torch.empty(shapes[f"{layer}.weight"]) for layer in layers}
        saved.read_all(held, shapes, whole)
        config["trainable_token_indices"] = dict.fromkeys(sorted(layers), ids)
        for layer in layers:
            tensors[f"{renamed(layer)}.token_adapter.trainable_tokens_delta"] = whole[f"{layer}.weight"][ids]
    return config, tensors


def _difference(saved: Pretrained, base: Pretrained) -> str | None:
    """Return why peft would not give the run's answers on the original base, or None if it would."""
    settings, tokenizer = saved.record.settings, saved.require_tokenizer()
    reasons = {
        "peft cannot read a run": base.run,
        "the original is no stock class of transformers": base.is_minimind,
        "it was trained on weights that were rounded to NF4": settings["quantize"] != "none",
        "the original lacks some of its tokens": settings["vocab_size"] > base.settings["vocab_size"],
        # peft's `generate` goes by the base's settings.
        "the original does not stop where it does": not {tokenizer.eos_id, *saved.stops()} <= set(base.stops()),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
