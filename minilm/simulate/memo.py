"""A cache of what operations make of fake tensors, which is what lets a 7B model be simulated in seconds."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

_META = torch.device("meta")
Repeat = Callable[[Any], Any]  # from an operation's first argument to its result


class Memo:
    """A cache of operations' results, by the layout of their arguments. PyTorch's own is several times slower."""

    def __init__(self) -> None:
        self._known: dict[Any, Repeat] = {}
        self._works: dict[Any, Any] = {}

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            key = (func, _layouts(args), *kwargs, _layouts(kwargs.values())) if kwargs else (func, _layouts(args))
            repeat = self._known.get(key)
            if repeat:
                return repeat(args[0] if args else None)
        except TypeError:
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        changes_layout = torch.Tag.inplace_view in func.tags or any(each.is_out for each in func._schema.arguments)
        results = result if isinstance(result, list | tuple) else [result]
        if not changes_layout and all(_is_plain(each) for each in results) and _are_apart(results, args):
            self._known[key] = _repeater(result, args[0] if args else None)
        return result

    def communicate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a collective only once, and reuse its handle: it fills existing tensors and is done at once."""
        if func not in self._works:
            result = func(*args, **kwargs)
            gives_tensors = isinstance(result, tuple)
            self._works[func] = gives_tensors, result[-1] if gives_tensors else result
        gives_tensors, work = self._works[func]
        return (args[0], work) if gives_tensors else work


def _layouts(values: Iterable[Any]) -> tuple[Any, ...]:
    found: list[Any] = []
    last: Any = None
    for value in values:
        kind = type(value)
        if found and value is last:  # a list may hold one tensor thousands of times
            found.append(found[-1])
        elif kind is FakeTensor and value.constant is None:
            found.append(_layout(value))
        elif kind is list or kind is tuple or kind is torch.Size:
            found.append(_layouts(value))
        elif isinstance(value, Tensor):
            raise TypeError("more than its layout may matter")
        else:
            found.append((kind, value))
        last = value
    return tuple(found)


def _layout(value: FakeTensor) -> Any:
    if value.is_sparse or value.dtype.is_complex:
        raise TypeError("more than its layout may matter")
    is_freed = not value.untyped_storage().nbytes()
    return value.shape, value.stride(), value.storage_offset(), value.dtype, value.fake_device, is_freed


def _is_plain(result: Any) -> bool:
    """Tell whether a result can be cached: a plain fake tensor, or an integer or None, which attention also returns."""
    if not isinstance(result, Tensor):
        return result is None or type(result) is int
    is_freed = result.numel() and not result.is_sparse and not result.untyped_storage().nbytes()
    return isinstance(result, FakeTensor) and result.constant is None and not result.is_sparse and not is_freed


def _are_apart(results: Any, args: Any) -> bool:
    """Tell whether each result is a view of the first argument, or has a storage of its own."""

    def storages(values: Any) -> list[int]:
        return [id(each.untyped_storage()) for each in tree_leaves(values) if isinstance(each, Tensor)]

    first = storages(args[:1]) if args and isinstance(args[0], Tensor) else []
    new = [each for each in storages(results) if each not in first]
    return len(set(new) - set(storages(args))) == len(new)


def _repeater(result: Any, first: Any) -> Repeat:
    if isinstance(result, list | tuple):
        kind, parts = list if isinstance(result, list) else tuple, [_repeater(each, first) for each in result]
        return lambda first: kind([part(first) for part in parts])
    if result is first:
        return lambda first: first
    if not isinstance(result, FakeTensor):
        return lambda _: result
    storage, attributes = result.untyped_storage(), dict(vars(result))
    is_view, size = isinstance(first, Tensor) and storage is first.untyped_storage(), storage.nbytes()
    layout, dtype, device = (result.storage_offset(), result.shape, result.stride()), result.dtype, result.fake_device

    def repeat(first: Tensor) -> Tensor:
        with torch._C._DisableTorchDispatch():
            storage = first.untyped_storage() if is_view else torch.UntypedStorage(size, device=_META)
            meta = torch.empty(0, dtype=dtype, device=_META).set_(storage, *layout)
            fake = Tensor._make_subclass(FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=device)
        vars(fake).update(attributes)
        return fake

    return repeat
