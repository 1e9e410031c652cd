"""An objective turns the model's sums for one micro-batch into that micro-batch's part of the loss.

It divides by the counts of the global batch. So the parts of all micro-batches and ranks add up to the step's mean,
however unevenly the targets are spread among them. Under tp, cp and pp a rank has only a part of each sum, so
there the loss must be linear in the sums.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from minilm.batch import Batch, CountedBatch
from minilm.model.decoder import Sums

Metrics = dict[str, Tensor]

# Returns the loss, and the metrics to add up over the step. Those must include "loss", which is logged and guarded.
Objective = Callable[[Sums, Batch], tuple[Tensor, Metrics]]
USUAL_METRICS = ("loss", "aux_loss", "tokens_per_expert")  # any other is a single number, and is logged by its name


@dataclass(frozen=True)
class NextToken:
    """The mean cross-entropy over the targets, plus the mean imbalance of the experts over the sequences."""

    aux_loss_weight: float

    def __call__(self, sums: Sums, batch: Batch) -> tuple[Tensor, Metrics]:
        assert isinstance(batch, CountedBatch), "a batch made by hand goes through `counted` first"
        loss = sums["cross_entropy"] / max(1, batch.counts.targets)
        aux_loss = sums["imbalance"] / batch.counts.sequences
        metrics = {"loss": loss, "aux_loss": aux_loss}
        if "tokens_per_expert" in sums:
            metrics["tokens_per_expert"] = sums["tokens_per_expert"]
        return loss.add(aux_loss, alpha=self.aux_loss_weight), metrics


def add_up(metrics: list[Metrics]) -> Metrics:
    """Sum each metric over the micro-batches. They are concatenated first, so that one kernel sums them all."""
    first, *others = metrics
    if not others:
        return first
    total = torch.stack([torch.cat([each[name].flatten() for name in first]) for each in metrics]).sum(dim=0)
    parts = total.split([value.numel() for value in first.values()])
    return {name: part.view(first[name].shape) for name, part in zip(first, parts, strict=True)}
