"""Launches Inductor's kernels in Triton's interpreter, and fills in what that lacks."""

import inspect
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.hints import TRITON_MAX_BLOCK
from triton.language.extra import libdevice
from triton.runtime import interpreter

launches: Counter[tuple[str, ...]] = Counter()  # by the names of the functions that were under way

# On a GPU these come from NVIDIA's library. One that is missing here gives None, and so fails its kernel.
_LIBDEVICE: dict[str, Callable[..., np.ndarray]] = {
    "cos": np.cos,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "mul_rn": np.multiply,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
}


class Kernel:
    """Stands in for Inductor's launcher, which would time several block sizes on the device."""

    def __init__(self, function: Any, inductor_meta: dict[str, Any], size_hints: Any = None, **_: Any) -> None:
        self._function, self._meta = function, inductor_meta
        # Half of each dimension, so that a kernel has several programs, and a reduction's loop several turns.
        self._blocks = {}
        for dimension, size in (size_hints or {}).items():
            name = dimension.upper()
            if f"{name}BLOCK" in function.arg_names:
                self._blocks[f"{name}BLOCK"] = min(max(1, size // 2), TRITON_MAX_BLOCK[name])

    def run(self, *arguments: Any, stream: Any = None) -> None:
        launches[tuple(frame.f_code.co_qualname for frame, _ in traceback.walk_stack(inspect.currentframe()))] += 1
        sizes = dict(zip(self._function.arg_names, arguments, strict=False))
        grid = triton_heuristics.GridExpr.from_meta(self._meta, self._blocks).eval_slow(sizes)
        with np.errstate(all="ignore"):  # lanes that are masked off may divide by zero
            self._function[grid](*arguments, **self._blocks)


def install() -> None:
    """Send Inductor's kernels to the interpreter for the rest of the process."""
    for kind in ("pointwise", "reduction", "persistent_reduction", "foreach"):
        setattr(triton_heuristics, kind, lambda **description: partial(Kernel, **description))
    triton_helpers.set_driver_to_cpu = lambda: None
    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, partial(_elementwise, function))

    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, debug=True, sanitize_overflow=False)  # `debug` checks the indices
    builder.cast_impl = partial(_cast, builder.cast_impl)
    builder.get_bf16 = lambda value: builder.cast_impl(builder.get_fp32(value), tl.bfloat16)
    interpreter.ReduceOps.generic_reduce = _reduce_by_halves


def _elementwise(function: Callable[..., np.ndarray], *arguments: Any) -> Any:
    tensors = [interpreter.interpreter_semantic.to_tensor(each) for each in arguments]
    first, *_ = tensors = tl.broadcast(*tensors) if len(tensors) > 1 else tensors
    values = function(*(each.handle.data for each in tensors))
    return tl.tensor(interpreter.TensorHandle(values, first.dtype), first.type)


def _cast(original: Callable[[Any, Any], Any], source: Any, to: Any) -> Any:
    """A GPU rounds to the nearest bfloat16. The interpreter cuts the bits off, and takes only float32."""
    if source.dtype.scalar == tl.bfloat16:
        wide = torch.tensor(source.data).view(torch.bfloat16).float()
        source = interpreter.TensorHandle(wide.numpy(), tl.float32)
    if to.scalar == tl.bfloat16:
        return interpreter.TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
    return original(source, to)


def _reduce_by_halves(self: Any, tensors: Any) -> list[Any]:
    """The interpreter's own calls the combining function for each element, which takes minutes."""
    arrays, dtypes = [each.handle.data for each in tensors], [each.dtype for each in tensors]
    while arrays[0].shape[self.axis] > 1:  # a block's sizes are powers of two
        left, right = zip(*(np.split(each, 2, self.axis) for each in arrays), strict=True)
        combined = self.combine_fn.fn(*map(self.to_tensor, left + right, dtypes * 2))
        arrays = [each.handle.data for each in (combined if len(tensors) > 1 else [combined])]
    if not self.keep_dims:
        arrays = [each.squeeze(self.axis) for each in arrays]
    return list(map(self.to_tensor, arrays, dtypes))
