import torch
from torch import nn

from minilm.optim.muon import Muon
from minilm.optim.schedule import Schedule

__all__ = ["Muon", "Schedule", "build_optimizers"]


def build_optimizers(
    model: nn.Module, kind: str, weight_decay: float, dtype: torch.dtype, fused: bool
) -> list[torch.optim.Optimizer]:
    """The blocks' projections go to `kind`; embeddings, routers, norms and biases to AdamW without decay."""
    matrices: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        (matrices if "_proj" in name and parameter.ndim >= 2 else others).append(parameter)
    adamw = torch.optim.AdamW(others, betas=(0.9, 0.95), eps=1e-10, weight_decay=0, fused=fused or None)
    if kind == "muon":
        return [Muon(matrices, weight_decay=weight_decay, dtype=dtype), adamw]
    adamw.add_param_group({"params": matrices, "weight_decay": weight_decay})
    return [adamw]
