"""How an axis changes a model: it puts a module of a subclass in a layer's place, and the weights keep their names."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from minilm.errors import InputError
from minilm.model.decoder import Decoder

Module = TypeVar("Module", bound=nn.Module)


def converted(module: nn.Module, kind: type[Module], **attributes: Any) -> Module:
    """Return a module of class `kind` that takes over the weights and the children of `module`."""
    new = kind.__new__(kind)
    vars(new).update(vars(module))
    for name, value in attributes.items():
        setattr(new, name, value)
    return new


def swap_all(model: nn.Module, old: type[nn.Module], make_new: Callable[[Any], nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, old):
                setattr(parent, name, make_new(child))


def distribute(module: nn.Module, name: str, mesh: DeviceMesh, dim: int) -> None:
    """Divide a parameter among the ranks. As a DTensor it is understood by FSDP, optimizers and checkpoints."""
    part = distribute_tensor(getattr(module, name).detach(), mesh, [Shard(dim)], src_data_rank=None)
    module.register_parameter(name, nn.Parameter(part, getattr(module, name).requires_grad))


class PartialDecoder(Decoder):
    """One rank's part of a decoder. It returns its part of the sums, and refuses to return its incomplete logits."""

    def forward(self, tokens: Any, targets: Tensor | None = None, *args: Any, **named: Any) -> Any:
        if isinstance(tokens, Tensor) and targets is None:
            raise InputError(
                "under --tp, --cp or --pp no rank has the whole logits; minilm.load gives a model that does"
            )
        return super().forward(tokens, targets, *args, **named)
