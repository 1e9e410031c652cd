"""Which parameters get which optimizer, and at what rate."""

from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

from minilm.config import Config
from minilm.config.settings import learning_rates
from minilm.errors import log
from minilm.hardware import Hardware
from minilm.model.foreign import find_blocks
from minilm.optim.muon import Muon

# Beside Muon. Most tokens are rare, so an embedding wants little momentum and a long memory for its gradient's size.
_BETAS_BESIDE_MUON = (0.5, 0.99)
_EMBEDDING_RATE, _VECTOR_RATE = 1.5, 3  # times the learning rate


def default_optimizers(
    model: nn.Module, config: Config, hardware: Hardware, group: ProcessGroup | None
) -> list[torch.optim.Optimizer]:
    """The blocks' projections go to `config.optimizer`; embeddings, routers, norms and biases to AdamW."""
    in_blocks = {p for block in find_blocks(model) for p in block.parameters()}
    kinds: dict[str, list[nn.Parameter]] = {"projections": [], "routers": [], "embeddings": [], "vectors": []}
    for name, p in model.named_parameters():
        is_projection = p.ndim <= 3 and not name.endswith((".gate.weight", ".shared_expert_gate.weight"))
        in_block = "projections" if is_projection else "routers"
        kinds["vectors" if p.ndim < 2 else in_block if p in in_blocks else "embeddings"].append(p)

    lr, projections = learning_rates(config)[0], kinds.pop("projections")
    options: dict[str, Any] = {"lr": lr, "eps": 1e-10, "weight_decay": 0, "fused": hardware.has_fused_adamw or None}
    groups: list[dict[str, Any]] = [{"params": params} for params in kinds.values()]
    if config.optimizer == "muon" and not projections:
        log.warning(
            "Muon found no blocks in this model, so AdamW trains all of it; keep its layers in an nn.ModuleList"
        )
    if config.optimizer == "adamw" or not projections:
        groups.append({"params": projections, "weight_decay": config.weight_decay})
        return [torch.optim.AdamW(groups, betas=(0.9, 0.95), **options)]
    for each, ratio in zip(groups, (1, _EMBEDDING_RATE, _VECTOR_RATE), strict=True):
        each["lr"] = ratio * lr
    dtype = torch.bfloat16 if config.dtype == "bfloat16" else torch.float32
    muon = Muon(projections, lr, weight_decay=config.weight_decay, dtype=dtype, group=group)
    return [muon, torch.optim.AdamW(groups, betas=_BETAS_BESIDE_MUON, **options)]
