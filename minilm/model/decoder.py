"""The decoder. Its shape and names are Qwen3's: Llama's without QK-norm, Qwen2's with QKV bias."""

import re
import zlib
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minilm.batch import Batch
from minilm.config import Config, ModelConfig
from minilm.config.settings import model_config
from minilm.errors import InputError
from minilm.model.attention import Attention, KVCache, causal_mask, document_mask, rotary_angles
from minilm.model.kernels import Kernels, use_kernels
from minilm.model.layers import Linear, RMSNorm, SwiGLU
from minilm.model.loss import ChunkedCrossEntropy, Losses
from minilm.model.moe import MoE, Routing

# The parameters that `initial_value` knows. Any other keeps what its layer gave it.
_OURS = re.compile(
    r"\b(embed_tokens|lm_head|([qkvo]|gate|up|down)_proj|mlp\.gate|shared_expert_gate)(\.weight|\.bias|$)"
)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, attention: Callable[[ModelConfig], nn.Module] = Attention) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.self_attn = attention(config)
        self.post_attention_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.mlp: nn.Module = MoE(config) if config.use_moe else SwiGLU(config.dim, config.ffn_dim)

    def forward(
        self, x: Tensor, rotary: Tensor, mask: Tensor | None, cache: KVCache | None
    ) -> tuple[Tensor, Routing | None]:
        x = x + self.self_attn(self.input_layernorm(x), rotary, mask, cache)
        out = self.mlp(self.post_attention_layernorm(x))
        out, routing = out if isinstance(out, tuple) else (out, None)
        return x + out, routing


class Decoder(nn.Module):
    """`block` or `attention` builds each such layer from the model's shape, in place of ours.

    Its initial weights are those that a `Trainer` would start from. On the meta device it has none.
    """

    def __init__(
        self,
        config: Config | ModelConfig,
        *,
        block: Callable[[ModelConfig], nn.Module] | None = None,
        attention: Callable[[ModelConfig], nn.Module] = Attention,
    ) -> None:
        super().__init__()
        if block and attention is not Attention:
            raise InputError("a block of your own builds its own attention; give Decoder one of the two")
        settings = config if isinstance(config, Config) else Config()
        if settings.init_from and not settings.n_heads:  # a Trainer would have filled that in
            raise InputError("only a Trainer follows init_from; for a run's model, use minilm.load")
        self.config = config = model_config(config) if isinstance(config, Config) else config
        self.compute_dtype: torch.dtype | None = None  # by default that of the weights
        block = block or partial(Block, attention=attention)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.dim)
        # Keyed by number, so that names stay the same when a process holds only some layers.
        self.layers = nn.ModuleDict({str(index): block(config) for index in range(config.n_layers)})
        self.norm = RMSNorm(config.dim, config.norm_eps)
        # A tied head is no module at all, so that nothing can untie it.
        self.lm_head = None if config.tie_embeddings else Linear(config.dim, config.vocab_size, bias=False)
        self.loss: nn.Module = ChunkedCrossEntropy()
        use_kernels(self, Kernels(fused_attention=settings.use_flash_attn))
        for name, parameter in self.named_parameters():
            if not parameter.is_meta and _OURS.search(name):
                parameter.detach().copy_(initial_value(name, parameter.shape, settings.seed))

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        positions: Tensor | None = None,
        cache: list[KVCache] | None = None,
    ) -> Tensor | Losses:
        """Logits [batch, time, vocabulary] for `tokens` [batch, time] or, given `targets`, the losses.

        Each 0 in `positions` starts a document that cannot see earlier ones.
        With a `cache`, one for each layer, `tokens` continue those given before.
        """
        x, imbalance, visits = self.run_blocks(self.embed(tokens), tokens, positions, cache)
        x = self.norm(x)
        if targets is None:
            return F.linear(x, self.head.to(x.dtype))
        return Losses(self.loss(x, self.head, Batch(tokens, targets, positions)), imbalance, visits)

    @property
    def head(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embed_tokens(tokens).to(dtype=self.compute_dtype)

    def run_blocks(
        self, x: Tensor, tokens: Tensor, positions: Tensor | None, cache: list[KVCache] | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The last block's output, and the `imbalance` and `visits` of `Losses`."""
        seen, time = cache[0].length if cache else 0, tokens.shape[1]
        mask: Tensor | None
        if positions is not None:
            mask = document_mask(positions)
        else:
            mask = causal_mask(time, seen + time, tokens.device) if seen else None
        places = torch.arange(seen, seen + time, device=tokens.device)[None] if positions is None else positions
        rotary = rotary_angles(places, self.config.head_dim, self.config.rope_theta).to(x.dtype)

        imbalance, visits = x.new_zeros((), dtype=torch.float32), []
        for index, block in self.layers.items():
            out = block(x, rotary, mask, cache[int(index)] if cache else None)
            x, routing = out if isinstance(out, tuple) else (out, None)
            x = x.to(rotary.dtype)  # a block of one's own may have widened it
            if routing is not None:
                imbalance = imbalance + routing.imbalance().sum() / self.config.n_layers
                visits.append(routing.counts.sum(dim=0))
        return x, imbalance, torch.stack(visits) if visits else tokens.new_empty(0, 0)


def initial_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """A whole parameter, drawn from its name, so that it is the same however the model is sharded."""
    if "norm" in name:
        return torch.ones(shape)
    if any(part in name for part in ("bias", "o_proj", "down_proj")):
        return torch.zeros(shape)  # every block starts as the identity
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    std = 0.2 * shape[-1] ** -0.5 if "_proj" in name else 0.02
    return std * torch.randn(shape, generator=generator)
