"""A cache of what operations make of fake tensors, which is what lets a 7B model be simulated in seconds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor


class Memo:
    """Repeats the answer to an operation on tensors of the same layout. PyTorch's own cache is several times slower."""

    def __init__(self) -> None:
        self._known: dict[Any, Callable[[Tensor], Tensor]] = {}  # from the first argument to the result

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            key = (func, _layout(args), *kwargs, _layout([*kwargs.values()]))
            repeat = self._known.get(key)
            if repeat:
                return repeat(args[0])
        except TypeError:
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        changes_layout = torch.Tag.inplace_view in func.tags or any(each.is_out for each in func._schema.arguments)
        is_plain = isinstance(result, FakeTensor) and result.constant is None and not result.is_sparse
        if is_plain and not changes_layout and result.untyped_storage().nbytes():
            self._known[key] = _repeater(result, args[0])
        return result


def _layout(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_layout, value))
    if not isinstance(value, Tensor):
        return type(value), value
    if not isinstance(value, FakeTensor) or value.constant is not None or value.is_sparse or value.is_complex():
        raise TypeError("more than its layout may matter")
    is_freed = not value.untyped_storage().nbytes()
    return value.shape, value.stride(), value.storage_offset(), value.dtype, value.fake_device, is_freed


def _repeater(result: FakeTensor, first: Any) -> Callable[[Tensor], Tensor]:
    if result is first:
        return lambda first: first
    storage, attributes = result.untyped_storage(), dict(vars(result))
    is_view, size = isinstance(first, Tensor) and storage is first.untyped_storage(), storage.nbytes()
    layout, dtype, device = (result.storage_offset(), result.shape, result.stride()), result.dtype, result.fake_device

    def repeat(first: Tensor) -> Tensor:
        with torch._C._DisableTorchDispatch():
            storage = first.untyped_storage() if is_view else torch.UntypedStorage(size, device="meta")
            meta = torch.empty(0, dtype=dtype, device="meta").set_(storage, *layout)
            fake = Tensor._make_subclass(FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=device)
        vars(fake).update(attributes)
        return fake

    return repeat
