"""Which parameters get which optimizer, and at what rate."""

import torch
from torch import nn
from torch.distributed import ProcessGroup

from minilm.config import Config
from minilm.config.settings import learning_rates
from minilm.hardware import Hardware
from minilm.model.foreign import find_blocks
from minilm.optim.muon import Muon


def default_optimizers(
    model: nn.Module, config: Config, hardware: Hardware, group: ProcessGroup | None
) -> list[torch.optim.Optimizer]:
    """The blocks' projections go to `config.optimizer`; embeddings, routers, norms and biases to AdamW."""
    lr, in_blocks = learning_rates(config)[0], {p for block in find_blocks(model) for p in block.parameters()}
    matrices: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    for name, p in model.named_parameters():
        is_projection = p in in_blocks and p.ndim in (2, 3) and not name.endswith(".gate.weight")
        (matrices if is_projection else others).append(p)
    groups = [{"params": others, "weight_decay": 0}]
    muon = []
    if matrices and config.optimizer == "muon":
        dtype = torch.bfloat16 if config.dtype == "bfloat16" else torch.float32
        muon = [Muon(matrices, lr, weight_decay=config.weight_decay, dtype=dtype, group=group)]
    else:
        groups.append({"params": matrices, "weight_decay": config.weight_decay})
    return [*muon, torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), eps=1e-10, fused=hardware.has_fused_adamw or None)]
