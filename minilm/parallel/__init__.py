"""What is done to a plain model from outside, an axis to a file. `trainer/build.py` has the order.

Under any layout a rank's `Losses` are its share: summed over the ranks that work on the same sequences, they
are those of one process.
"""

from minilm.parallel.blocks import compile_model, recompute_blocks
from minilm.parallel.context import split_context
from minilm.parallel.copies import own_names, reconcile_gradients
from minilm.parallel.data_parallel import accumulating, replicate, reshard, shard
from minilm.parallel.expert import spread_experts
from minilm.parallel.pipeline import Pipeline, keep_stage
from minilm.parallel.tensor import split_tensors

__all__ = [
    "Pipeline",
    "accumulating",
    "compile_model",
    "keep_stage",
    "own_names",
    "recompute_blocks",
    "reconcile_gradients",
    "replicate",
    "reshard",
    "shard",
    "split_context",
    "split_tensors",
    "spread_experts",
]
