"""Attention to some of the keys, in a form that can be joined with attention to the others.

Forward gives the output and each query's log-sum-exp of its scores. Backward takes those two for all the keys, and
gives the part of the gradients that comes from these. Tensors are [batch, heads, time, head size].
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from minilm.model.attention import FLASH_HEAD_SIZES, causal_mask
from minilm.model.layers import Kernels

aten = torch.ops.aten


class Kernel(NamedTuple):
    forward: Callable[..., Sequence[Tensor]]
    backward: Callable[..., Sequence[Tensor]]


def choose_kernel(kernels: Kernels, head_size: int) -> Kernel:
    """Choose a kernel that returns the log-sum-exp, as only the operators behind `scaled_dot_product_attention` do."""
    if kernels.fused_attention and kernels.chunked_attention:
        return Kernel(_cpu_forward, _cpu_backward)
    if kernels.variable_length and head_size in FLASH_HEAD_SIZES:
        return Kernel(_flash_forward, _flash_backward)
    return Kernel(_plain_forward, _plain_backward)


def _cpu_forward(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Sequence[Tensor]:
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal)


def _cpu_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, is_causal: bool
) -> Sequence[Tensor]:
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(grad, q, k, v, out, lse, 0.0, is_causal)


def _flash_forward(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Sequence[Tensor]:
    return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal)[:2]


def _flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, is_causal: bool
) -> Sequence[Tensor]:
    no_offsets, no_dropout = (None, None, q.shape[2], k.shape[2]), q.new_empty(2, dtype=torch.uint64)
    return aten._scaled_dot_product_flash_attention_backward(
        grad, q, k, v, out, lse.contiguous(), *no_offsets, 0.0, is_causal, no_dropout, no_dropout
    )


def _plain_forward(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Sequence[Tensor]:
    scores = _scores(q, k, is_causal)
    lse = scores.logsumexp(dim=-1, keepdim=True)
    return ((scores - lse).exp_().to(v.dtype) @ v[:, :, None]).flatten(1, 2), lse[..., 0].flatten(1, 2)


def _plain_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, is_causal: bool
) -> Sequence[Tensor]:
    weights = (_scores(q, k, is_causal) - _by_kv_head(lse, k)[..., None]).exp_()
    grad, q, out = (_by_kv_head(each, k) for each in (grad, q, out))
    mean = (grad.float() * out).sum(dim=-1, keepdim=True)  # of the weights' gradients, under the whole softmax
    grad_scores = (((grad @ v[:, :, None].mT) - mean) * weights * q.shape[-1] ** -0.5).to(q.dtype)
    grad_k, grad_v = grad_scores.mT @ q, weights.to(q.dtype).mT @ grad
    return (grad_scores @ k[:, :, None]).flatten(1, 2), grad_k.sum(dim=2), grad_v.sum(dim=2)


def _scores(q: Tensor, k: Tensor, is_causal: bool) -> Tensor:
    """Return the attention scores, [batch, KV heads, query heads per KV head, queries, keys]."""
    scores = (_by_kv_head(q * q.shape[-1] ** -0.5, k) @ k[:, :, None].mT).float()
    return scores.masked_fill(~causal_mask(q.shape[2], k.shape[2], q.device), -torch.inf) if is_causal else scores


def _by_kv_head(x: Tensor, k: Tensor) -> Tensor:
    return x.unflatten(1, (k.shape[1], -1))
