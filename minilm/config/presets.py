"""Named sets of settings. A run stores the values, not the name."""

from typing import Any

_SHAPE = ("n_layers", "dim", "n_heads", "n_kv_heads", "ffn_dim", "max_seq_len", "rope_theta")


def _preset(*shape: float, **others: Any) -> dict[str, Any]:
    return dict(zip(_SHAPE, shape, strict=True)) | others


_LARGE = {"tie_embeddings": False, "qk_norm": False, "batch_size": 1, "learning_rate": 3e-4}

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {},  # the defaults
    "minimind-26m": _preset(8, 512, 8, 2, 1408, 512, 1e6, qk_norm=False),
    "minimind-64m": _preset(8, 768, 8, 4, 2432, 512, 1e6),
    "minimind-moe": _preset(8, 768, 8, 4, 2432, 512, 1e6, use_moe=True, n_experts=4, experts_per_token=1),
    "tinyllama-1b": _preset(22, 2048, 32, 4, 5632, 2048, 1e4, vocab_size=32000, **_LARGE),
    "internlm-7b": _preset(32, 4096, 32, 32, 11008, 2048, 1e4, vocab_size=103168, **_LARGE),
    "qwen2.5-7b": _preset(28, 3584, 28, 4, 18944, 4096, 1e6, vocab_size=152064, qkv_bias=True, **_LARGE),
    "llama3-8b": _preset(32, 4096, 32, 8, 14336, 8192, 5e5, vocab_size=128256, **_LARGE),
}
