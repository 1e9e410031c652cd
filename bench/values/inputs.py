"""Random weights and batches."""

import zlib
from dataclasses import replace

import torch
from torch import Tensor, nn

from minilm.batch import IGNORE, Batch, CountedBatch, counted
from minilm.config.spec import Spec
from minilm.pretrained import nf4


@torch.no_grad()
def randomise(model: nn.Module) -> None:
    """Draw every weight from its name. A fresh block's output projections are zero, which would hide most errors."""

    def drawn(name: str, shape: torch.Size) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values = ("norm" in name) + 0.1 * torch.randn(shape, generator=generator)
        return values.bfloat16().float()  # so that a frozen weight is the same in every dtype

    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        tensor.copy_(drawn(name, tensor.shape))
    for name, module in model.named_modules():
        if isinstance(module, nf4.Quantized):
            packed = nf4.quantize(drawn(name, module.shape))
            for tensor, values in zip((module.codes, module.scales, module.byte_values), packed, strict=True):
                tensor.copy_(values)


def random_batch(spec: Spec) -> CountedBatch:
    """Draw a batch with its own number of documents, and with some targets that do not count."""
    shape = spec.global_batch_size, spec.model.max_seq_len
    tokens, targets = torch.randint(spec.model.vocab_size, (2, *shape))
    for marker in spec.trained_tokens:
        tokens[torch.rand(shape) < 0.03] = marker
        targets[torch.rand(shape) < 0.03] = marker
    targets[torch.rand(shape) < (0.05 if spec.config.stage == "pretrain" else 0.3)] = IGNORE
    if not spec.model.document_mask:
        return counted(Batch(tokens, targets))

    is_start, places = torch.rand(shape) < 0.04, torch.arange(shape[1])
    is_start[:, 0] = True
    positions = places - (places * is_start).cummax(dim=1).values
    batch = counted(Batch(tokens, targets, positions))
    if spec.config.stage != "pretrain":
        batch = replace(batch, answers=tuple((targets != IGNORE).sum(dim=1).tolist()))
    if spec.config.stage == "grpo":  # mostly of one sign, or the loss would be too near 0 for a relative error
        batch = replace(batch, weights=torch.randn(shape) + 1)
    if spec.config.stage == "dpo":  # a row's documents are chosen and rejected in turn
        document = is_start.cumsum(dim=1) - 1
        pairs = (document // 2 + 1) * (1 - document % 2 * 2)
        counts = batch.counts._replace(targets=int(pairs.amax(dim=1).sum()))
        batch = replace(batch, pairs=pairs, reference=torch.randn(shape), counts=counts)
    return batch
