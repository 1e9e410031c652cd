"""Has Inductor treat the CPU as a GPU, and gives the CPU the operators that only a GPU has.

This reaches into Inductor, and is written against the torch in constraints.txt.
"""

import inspect
import textwrap
from typing import Any

import torch
import torch._inductor.config
import torch.nn.attention.varlen
from torch import Tensor
from torch._dynamo.device_interface import CpuDeviceProperties, CpuInterface
from torch._inductor import ir, lowering, scheduler
from torch._inductor.fx_passes import post_grad
from torch.utils import _triton
from triton.backends import backends

operators: set[str] = set()  # in the graphs that were compiled

_MULTIPROCESSORS = 132  # an H100's. Inductor splits a long reduction by their number
_library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


def install() -> None:
    """Patch Inductor and the CPU's operators for the rest of the process."""
    _write_triton()
    _decide_as_for_a_gpu()
    lowering.lowerings[torch.ops.aten.mm.dtype] = lowering.fallback_handler(torch.ops.aten.mm.dtype)
    _library.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
    _library.impl(
        "addmm.dtype_out", lambda x, a, b, dtype, out: torch.addmm(x, a.to(dtype), b.to(dtype), out=out), "CPU"
    )
    torch.library.register_kernel("torch_attn::_varlen_attn", "cpu", _varlen_forward)
    torch.library.register_kernel("torch_attn::_varlen_attn_backward", "cpu", _varlen_backward)


def _set(owner: Any, **values: Any) -> None:
    """Set attributes, but fail where PyTorch has renamed one, which an assignment would let pass."""
    for name, value in values.items():
        getattr(owner, name)
        setattr(owner, name, value)


def _write_triton() -> None:
    _set(torch._inductor.config, cpu_backend="triton", fx_graph_cache=False)
    _set(torch._inductor.config, post_grad_custom_post_pass=_note_operators)
    _set(torch._functorch.config, enable_autograd_cache=False)
    _set(torch._dynamo.config, fail_on_recompile_limit_hit=True)  # it would go on in eager mode
    _set(_triton, triton_hash_with_backend=lambda: "interpreter")
    backends["cpu"] = backends["nvidia"]  # PyTorch only looks for the name
    _triton.has_triton.cache_clear()


def _note_operators(graph: torch.fx.Graph) -> None:
    operators.update(str(node.target) for node in graph.nodes)


def _decide_as_for_a_gpu() -> None:
    """Even when it writes Triton, Inductor fuses less for a CPU. What is fused decides what is read when."""
    _set(torch._inductor.config, disable_padding_cpu=False)
    _set(CpuInterface.Worker, get_device_properties=lambda *_: CpuDeviceProperties(_MULTIPROCESSORS))
    _set(post_grad, is_gpu=lambda _: True, prepare_softmax_extra_check=lambda _: True)

    # Loops are reordered for the sake of fusion.
    _set(ir, is_gpu=lambda _: True)
    _set(scheduler, is_gpu=lambda _: True)
    _set(scheduler.BaseSchedulerNode, is_cpu=lambda _: False)
    _set(scheduler.Scheduler, update_zero_dim_cpu_tensor=lambda _: None)  # it would pass every scalar by value
    _rewrite(scheduler.Scheduler.create_backend, "device.index is not None", "True")

    # A `cat` or a `stack` is fused into its neighbours.
    _rewrite(inspect.unwrap(lowering.cat), 'inputs[0].get_device().type == "cpu"', "False")


def _rewrite(function: Any, old: str, new: str) -> None:
    """Replaces a test of the device that lies in the middle of a function."""
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1, f"{function.__qualname__} has changed"
    module = compile(source.replace(old, new), function.__code__.co_filename, "exec")
    function.__code__ = next(each for each in module.co_consts if inspect.iscode(each))


def _attention_weights(q: Tensor, k: Tensor, starts: Tensor, longest: int, is_causal: bool) -> Tensor:
    """Gives [heads, tokens, tokens], from queries and keys of [heads, tokens, head size]."""
    assert starts.dtype == torch.int32 and starts[-1] == q.shape[1] and starts.diff().max() <= longest
    document = torch.repeat_interleave(starts.diff())
    visible = document[:, None] == document
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return scores.masked_fill(~(visible.tril() if is_causal else visible), -torch.inf).softmax(dim=-1)


def _heads_first(heads: int, *tensors: Tensor) -> list[Tensor]:
    """Shared heads are repeated, and all is in float32, in which FlashAttention sums."""
    return [each.float().repeat_interleave(heads // each.shape[1], dim=1).transpose(0, 1) for each in tensors]


def _shaped_like(like: Tensor, values: Tensor) -> Tensor:
    """Goes back to [tokens, heads, head size]. The heads that were repeated add up."""
    return torch.empty_like(like).copy_(values.unflatten(0, (like.shape[1], -1)).sum(dim=1).transpose(0, 1))


def _varlen_forward(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, ...]:
    starts, _, longest, _, is_causal, *_ = others
    q, k, v = _heads_first(query.shape[1], query, key, value)
    out = _attention_weights(q, k, starts, longest, is_causal) @ v
    return _shaped_like(query, out), torch.zeros(q.shape[:2]), torch.zeros(2, dtype=torch.uint64)


def _varlen_backward(grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, ...]:
    """It reads the saved output, as FlashAttention does, so it would notice if that had been overwritten."""
    output, _, starts, _, longest, _, is_causal, *_ = others
    grad, q, k, v, out = _heads_first(query.shape[1], grad_out, query, key, value, output)
    weights = _attention_weights(q, k, starts, longest, is_causal)
    grad_scores = weights * (grad @ v.mT - (grad * out).sum(dim=-1, keepdim=True)) * q.shape[-1] ** -0.5
    return tuple(map(_shaped_like, (query, key, value), (grad_scores @ k, grad_scores.mT @ q, weights.mT @ grad)))
