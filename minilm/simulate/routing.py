"""The margin that a dry run allows for uneven routing under `--ep`. `bench/routing.py` holds it against real runs."""

import math

from minilm.config.spec import Spec

_SPREAD = 2.5  # the most that the measured runs needed, rounded up


def routing_margin(spec: Spec) -> float:
    """Return how many times an even share of the tokens a rank is simulated to receive, in each of its layers."""
    shape, layout = spec.model, spec.layout
    # Layers favour different ranks, so those whose activations a rank keeps together partly even out.
    layers = _fewest_expert_layers(spec) if spec.config.recompute == "none" else 1
    most_possible = min(layout.ep, shape.n_experts / shape.experts_per_token)
    return min(1 + _SPREAD * math.sqrt(layout.ep / layers), most_possible)


def _fewest_expert_layers(spec: Spec) -> int:
    """Count the layers with experts on the pipeline's rank that has the fewest, but has some."""
    shape, layout = spec.model, spec.layout
    ranks = (layout.layers(rank, shape.n_layers).values() for rank in range(layout.pp))
    counts = (sum(layer in shape.moe_layers for stage in stages for layer in stage) for stages in ranks)
    return min((count for count in counts if count), default=1)
