import math
from typing import NamedTuple

import torch
from torch import nn

from minilm.config import Config
from minilm.data.validation import ValidationSet
from minilm.runtime import Runtime


class Evaluation(NamedTuple):
    loss: float  # nats per token, end-of-document tokens included
    bpb: float  # the same total in bits, per UTF-8 byte of text


@torch.no_grad()
def evaluate(model: nn.Module, data: ValidationSet, config: Config, runtime: Runtime) -> Evaluation:
    """`model` gives `Losses`."""
    batches = data.batches(
        config.max_seq_len, config.batch_size, config.document_mask, runtime.data_rank, runtime.layout.data_ranks
    )
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        # Compiling a second graph would cost more than it saves.
        with torch.compiler.set_stance("force_eager"):
            losses = [model(**batch.map(runtime.send).tensors()).language for batch in batches]
    finally:
        for module, mode in modes.items():
            module.training = mode
    (total,) = runtime.read_sum(torch.stack(losses).sum()[None])
    return Evaluation(total / data.tokens, total / math.log(2) / max(data.bytes, 1))
