from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter

from torch import Tensor

IGNORE = -100  # a target that counts for nothing; only evaluation's last rows have any


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [sequences, time]
    targets: Tensor  # [sequences, time], the next tokens
    positions: Tensor | None = None  # [sequences, time], back to 0 at each document; None without masking

    def split(self, size: int) -> list["Batch"]:
        return [self.map(itemgetter(slice(start, start + size))) for start in range(0, len(self.tokens), size)]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(**{name: change(tensor) for name, tensor in self.tensors().items()})

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}
