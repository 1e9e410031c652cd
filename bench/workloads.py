"""The shapes that are timed, as settings of minilm."""

from typing import Any

import torch

from minilm.config.hardware import GIB

_NAMES = ("dim", "n_layers", "n_heads", "n_kv_heads", "ffn_dim", "vocab_size", "batch_size", "max_seq_len")
_SHAPES = {  # the dense model's, and the MoE's if it is more than the same with experts of half the width
    "tiny": ((64, 1, 2, 1, 128, 512, 2, 64),),
    "cpu": ((512, 4, 8, 4, 1664, 6400, 4, 512),),
    "gpu": ((768, 8, 12, 4, 2048, 32000, 4, 1024),),
    "large-gpu": ((2560, 12, 20, 4, 7168, 32000, 4, 2048), (1024, 8, 8, 4, 3328, 32000, 8, 2048)),  # 0.9B; 0.4B
}
SIZES = list(_SHAPES)


def size_for(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    is_large = device.type != "mps" and torch.get_device_module(device).mem_get_info(device)[1] > 70 * GIB
    return "large-gpu" if is_large else "gpu"


def workload(name: str, size: str) -> dict[str, Any]:
    settings: dict[str, Any] = dict(zip(_NAMES, _SHAPES[size][-1 if name == "moe" else 0], strict=True))
    if name == "moe":
        settings |= {"use_moe": True, "n_experts": 8, "experts_per_token": 2, "ffn_dim": settings["ffn_dim"] // 2}
    return settings | {"optimizer": "adamw"}
