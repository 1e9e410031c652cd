"""The decoder, with Qwen3's architecture and names. Without QK-norm it is Llama, and with a QKV bias too, Qwen2."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minilm.batch import Batch, has_targets
from minilm.config.model import ModelConfig, model_config
from minilm.config.settings import Config
from minilm.errors import InputError
from minilm.leaves import VISION_ENCODER, load_leaf
from minilm.model.attention import Attention, DocumentMask, KVCache, Rotary, document_mask
from minilm.model.first_weights import initialise_in_place
from minilm.model.latent_attention import LatentAttention
from minilm.model.layers import LAST_GAIN, VOCABULARY, Embedding, Kernels, Linear, RMSNorm, SwiGLU, use_kernels
from minilm.model.loss import ChunkedCrossEntropy
from minilm.model.moe import MoE, Routing

# What the model returns for a batch: losses that are summed and not averaged, so that micro-batches and ranks add up.
#   cross_entropy      summed over the targets; for preference pairs, each token's loss instead, [batch, time]
#   imbalance          of the experts' load, summed over the sequences; 0 without experts
#   tokens_per_expert  [layers with experts, experts]; only if there are any
Sums = dict[str, Tensor]
OUTPUT_SUMS = ("cross_entropy",)  # the keys of `Decoder.output_sums`, which are 0 on a pipeline's earlier stages


class Block(nn.Module):
    def __init__(self, config: ModelConfig, attention: Callable[[ModelConfig], nn.Module] = Attention) -> None:
        super().__init__()
        if config.kv_lora_rank and attention is Attention:
            attention = LatentAttention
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
    """A decoder-only transformer. `block` or `attention` builds a custom layer from a `ModelConfig`, in place of ours.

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
            raise InputError("a custom block builds its own attention; give Decoder one of the two")
        settings = config if isinstance(config, Config) else Config()
        if (settings.init_from or settings.branch_from) and not settings.n_heads:  # a Trainer would have filled that in
            raise InputError("only a Trainer follows init_from or branch_from; for a run's model, use minilm.load")
        self.config = config = model_config(config) if isinstance(config, Config) else config
        block = block or partial(Block, attention=attention)

        self.embed_tokens = Embedding(config.vocab_size, config.dim)
        self.rotary = Rotary(config)
        self.document_mask: nn.Module = DocumentMask(config)
        # Keyed by number, so that names stay the same when a process holds only some layers.
        self.layers = nn.ModuleDict({str(index): block(config.of_layer(index)) for index in range(config.n_layers)})
        self.norm = RMSNorm(config.dim, config.norm_eps)
        self.norm.roles = {"weight": LAST_GAIN}
        # With tied embeddings `head` is the embedding's weight. There is no second module, which sharding could untie.
        self.lm_head = None if config.tie_embeddings else Linear(config.dim, config.vocab_size, VOCABULARY)
        self.loss: nn.Module = ChunkedCrossEntropy()
        # Context parallelism replaces this by a module that keeps only this rank's slice of each sequence.
        self.context_slice: nn.Module = nn.Identity()
        self.markers: Any = None  # None but under LoRA, which adds trained rows to a frozen embedding here
        self.vision: Any = None
        if config._vision:
            self.vision = load_leaf(VISION_ENCODER)(config._vision, config.dim)

        self.compute_dtype: torch.dtype | None = None  # by default that of the weights
        self.autocast_blocks = False  # for custom layers, which do not cast their own weights
        use_kernels(self, Kernels(fused_attention=settings.use_flash_attn))
        if not self.embed_tokens.weight.is_meta:
            initialise_in_place(self, settings.seed)

    def forward(
        self,
        tokens: Tensor | Batch,
        targets: Tensor | None = None,
        positions: Tensor | None = None,
        cache: list[KVCache] | None = None,
    ) -> Any:
        """Return the `Sums` of a `Batch`, or the logits [batch, time, vocabulary] of `tokens` [batch, time].

        With `targets`, the tensors count as a `Batch`.
        Each 0 in `positions` starts a document that cannot see earlier ones.
        With a `cache`, one for each layer, `tokens` continue those given before.
        """
        if isinstance(tokens, Batch):
            return self.sums(tokens)
        if targets is not None:
            return self.sums(Batch(tokens, targets, positions))
        return self._logits(self.run_blocks(self.embed(tokens), tokens, positions, cache)[0])

    def _logits(self, x: Tensor) -> Tensor:
        hidden, head = self._into_head(x)
        return F.linear(hidden, head.to(x.dtype))

    def sums(self, batch: Batch) -> Sums:
        x, sums = self.run_blocks(self.embed(batch.tokens), batch.tokens, batch.positions, batch=batch)
        return self.output_sums(x, batch) | sums

    def output_sums(self, x: Tensor, batch: Batch) -> Sums:
        """Return the sums that come from the output layer. The last stage of a pipeline calls this too."""
        sums = self.loss(*self._into_head(x), batch.map(self.context_slice))
        return sums if isinstance(sums, dict) else {"cross_entropy": sums}

    def _into_head(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.markers.widen(self.norm(x), self.head) if self.markers else (self.norm(x), self.head)

    @property
    def head(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def embed(self, tokens: Tensor) -> Tensor:
        tokens = self.context_slice(tokens)
        x = self.embed_tokens(tokens).to(dtype=self.compute_dtype)
        return self.markers.embed(x, tokens) if self.markers else x

    def run_blocks(
        self,
        x: Tensor,
        tokens: Tensor,
        positions: Tensor | None,
        cache: list[KVCache] | None = None,
        batch: Batch | None = None,
        layers: Iterable[int] | None = None,
    ) -> tuple[Tensor, Sums]:
        """Return the last block's output [batch, time, dim], and the sums that come from the blocks.

        In training the tokens come with their `batch`, and a pipeline runs only some `layers` at a time.
        """
        seen, time = cache[0].length if cache else 0, tokens.shape[1]
        if positions is None:
            positions = torch.arange(seen, seen + time, device=tokens.device)[None]
            mask = cache[0].mask(time, tokens.device) if cache else None
        else:
            mask = document_mask(positions) if cache else self.document_mask(batch or Batch(tokens, tokens, positions))
        if self.vision:
            x, rotary, additions = self.vision(self, x, positions, batch, seen)
        else:
            rotary, additions = self.rotary(self.context_slice(positions), x.dtype), []

        routings = []
        with torch.autocast(x.device.type, x.dtype) if self.autocast_blocks else nullcontext():
            for index in self.layers if layers is None else map(str, layers):
                out = self.layers[index](x, rotary, mask, cache[int(index)] if cache else None)
                x, routing = out if isinstance(out, tuple) else (out, None)
                x = x.to(rotary.dtype)  # a custom block may have returned a wider dtype
                if additions:
                    x = x + additions.pop(0)
                if routing is not None:
                    routings.append(routing)
        if not routings:
            return x, {"imbalance": x.new_zeros((), dtype=torch.float32)}
        return x, self._routing_sums(routings, batch)

    def _routing_sums(self, routings: list[Routing], batch: Batch | None) -> Sums:
        counts, probabilities = (torch.stack(each) for each in zip(*routings, strict=True))  # [layers, batch, experts]
        imbalance = Routing(counts, probabilities).imbalance()
        if batch:  # sequences that only fill a batch up count for nothing
            is_real = has_targets(batch)
            imbalance, counts = imbalance * is_real, counts * is_real[:, None]
        layers = self.config.n_layers - self.config.first_k_dense_replace
        return {"imbalance": imbalance.sum() / layers, "tokens_per_expert": counts.sum(dim=1)}
