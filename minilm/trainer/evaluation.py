"""Measuring a model on validation data. A run, `minilm eval` and `minilm.evaluate` all use `evaluate`."""

from collections.abc import Callable

import torch

from minilm.batch import Batch
from minilm.data.validation import AnyValidationSet
from minilm.model.decoder import Sums
from minilm.runtime.group import Runtime
from minilm.trainer.objective import Metrics, add_up

Forward = Callable[[Batch], Sums]


@torch.no_grad()
def evaluate(
    measure: Callable[[Batch], Metrics], data: AnyValidationSet, batch_size: int, runtime: Runtime
) -> dict[str, list[float]]:
    """Add up each metric over all batches and ranks, and return a total for each source. Every rank must call this."""
    sources = []
    for part in data.parts.values():
        batches = part.batches(batch_size, runtime.dp_rank, runtime.layout.dp)
        sources.append(add_up([measure(batch.map(runtime.to_device)) for batch in batches]))
    return runtime.sum_over_ranks({name: torch.stack([each[name] for each in sources]) for name in sources[0]})


def language_loss(forward: Forward, data: AnyValidationSet, batch_size: int, runtime: Runtime) -> dict[str, float]:
    """Return the mean `loss` in nats and as `bpb`, bits per byte; and with several sources, the loss of each."""
    totals = evaluate(lambda batch: {"loss": forward(batch)["cross_entropy"]}, data, batch_size, runtime)["loss"]
    figures = {"loss": sum(totals) / data.tokens, "bpb": data.bits_per_byte(sum(totals))}
    if len(totals) > 1:
        figures |= {
            f"loss/{name}": total / part.tokens for (name, part), total in zip(data.parts.items(), totals, strict=True)
        }
    return figures
