"""Recomputation and compilation of each block. Both wrap its `forward`, so that parameters keep their names."""

from collections.abc import Iterable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import SAC_IGNORED_OPS, CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from minilm.config.hardware import Hardware
from minilm.config.spec import Spec
from minilm.errors import InputError
from minilm.model.custom import find_blocks
from minilm.model.decoder import Decoder
from minilm.model.loss import ChunkedCrossEntropy

_MATMULS = {torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten._grouped_mm.default}
_PROFILER_LABELS = (
    torch.ops.profiler._record_function_enter_new.default,
    torch.ops.profiler._record_function_exit._RecordFunction,
)


def recompute_and_compile(model: nn.Module, spec: Spec, hardware: Hardware) -> None:
    blocks = find_blocks(model)
    if spec.config.recompute != "none":
        if not blocks:
            raise InputError("--recompute found no blocks in this model; keep its layers in an nn.ModuleList")
        _recompute(blocks, selective=spec.config.recompute == "selective")
    if spec.compile:
        _compile(model, blocks or [model], hardware)


def _recompute(blocks: Iterable[nn.Module], selective: bool) -> None:
    options: dict[str, Any] = {"use_reentrant": False}
    if selective:
        # The hooks of experts that FSDP holds run inside a block, and label their work differently the second time.
        SAC_IGNORED_OPS.update(_PROFILER_LABELS)
        options["context_fn"] = _keep_attention_and_every_second_matmul

    def forward(block: nn.Module, *args: Any, **named: Any) -> Any:
        return checkpoint(partial(type(block).forward, **named), block, *args, **options)

    for block in blocks:
        if "forward" in vars(block):  # a researcher has replaced it on this block alone
            block.forward = partial(checkpoint, block.forward, **options)
        else:
            block.forward = MethodType(forward, block)


def _keep_attention_and_every_second_matmul() -> Any:
    """Return the contexts for selective recomputation. A dense block keeps the keys, attention's output and `up`."""
    matmuls = {False: 0, True: 0}  # so far, in the first pass and in the recomputation

    def policy(context: Any, operation: Any, *args: Any, **named: Any) -> CheckpointPolicy:
        keep = "_scaled_dot_product_" in str(operation) or "_varlen_attn" in str(operation)
        if operation in _MATMULS:
            matmuls[context.is_recompute] += 1
            keep = matmuls[context.is_recompute] % 2 == 0
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def _compile(model: nn.Module, blocks: Iterable[nn.Module], hardware: Hardware) -> None:
    """Compile each block and the loss. The blocks are alike, so one compilation serves them all."""
    parts: list[tuple[Any, str]] = [(block, "forward") for block in blocks]
    loss = getattr(model, "loss", None)
    if isinstance(loss, ChunkedCrossEntropy):
        parts.append((loss, "forward_chunk"))
        if isinstance(model, Decoder) and not hardware.is_host:  # these are many launches, but little work
            parts += [(model.rotary, "forward"), (getattr(model, "norm", None), "forward")]
    # Dynamo would cut each graph at DDP's buckets, for an overlap that separate blocks have anyway.
    whole = torch._dynamo.config.patch(optimize_ddp=False)
    for owner, name in parts:
        if owner is not None:  # only a pipeline's last stage has the norm
            setattr(owner, name, whole(torch.compile(getattr(owner, name), dynamic=False)))
