"""What is done to a plain model from outside. Order: recomputation, compilation, then DDP or FSDP."""

from minilm.parallel.blocks import compile_blocks, recompute_blocks
from minilm.parallel.data_parallel import fill, replicate, shard

__all__ = ["compile_blocks", "fill", "recompute_blocks", "replicate", "shard"]
