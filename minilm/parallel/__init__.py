"""What is done to a plain model from outside. Order: recomputation, compilation, then DDP or FSDP."""

from minilm.parallel.blocks import compile_model, recompute_blocks
from minilm.parallel.data_parallel import fill, replicate, reshard, shard

__all__ = ["compile_model", "fill", "recompute_blocks", "replicate", "reshard", "shard"]
