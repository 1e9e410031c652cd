"""`parallelize` divides a plain model among the ranks, behind an object that hides how.

Each axis (tensor, context, expert, pipeline and data parallelism) has a file, which a reader of one process can skip.
Under any layout a rank's `Sums` are its part of the whole: added over all ranks, they are those of one process.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch
from torch import nn

from minilm.config.settings import reads_examples
from minilm.config.spec import Spec
from minilm.model.custom import LossFn, adapt
from minilm.model.decoder import Decoder
from minilm.model.layers import Kernels, model_weights, use_kernels
from minilm.parallel import context, expert, pipeline, swap, tensor
from minilm.parallel.blocks import recompute_and_compile
from minilm.parallel.data_parallel import shard
from minilm.parallel.model import ParallelModel
from minilm.runtime.gauges import Timer
from minilm.runtime.group import Runtime
from minilm.runtime.shards import local_part


def parallelize(
    model: nn.Module,
    spec: Spec,
    runtime: Runtime,
    timer: Timer,
    loss_fn: LossFn | None = None,
    freeze: Callable[[nn.Module], dict[str, torch.Size] | None] = lambda _: None,
) -> ParallelModel:
    """Divide a model among the ranks. One on the meta device is divided before it takes memory, and gets no values.

    `freeze` may change the model first, and then returns the shapes of the weights that checkpoints still hold.
    """
    layout, dtype = runtime.layout, getattr(torch, spec.dtype)
    size = sum(parameter.numel() for parameter in model.parameters())
    unfrozen = freeze(model)
    shapes = unfrozen or {name: weight.shape for name, weight in model_weights(model).items()}

    kernels = _kernels(spec, runtime, is_ours=next(model.parameters()).is_meta)
    wrapped = adapt(model, dtype, loss_fn)
    if layout.axes:
        model = wrapped = _swap_modules(cast(Decoder, model), runtime)
    use_kernels(model, kernels)
    if spec.config.recompute != "none" or spec.compile:
        recompute_and_compile(model, spec, runtime.hardware)
    if layout.shard_size > 1:
        shard(model, runtime, None if unfrozen else dtype)  # a cast would spoil quantised weights
    _move_to_device(model, runtime)

    if layout.pp > 1:
        return pipeline.PipelinedModel(spec, model, wrapped, runtime, timer, shapes, size)
    return ParallelModel(model, wrapped, runtime, timer, shapes, size)


def _kernels(spec: Spec, runtime: Runtime, is_ours: bool) -> Kernels:
    kernels = Kernels.fastest(runtime.hardware, spec.dtype, spec.config.use_flash_attn)
    kernels = replace(kernels, read_counts=runtime.read_counts, routing_margin=runtime.routing_margin)
    if reads_examples(spec.config) and runtime.hardware.is_host:  # rows are long here, and the examples in them short
        kernels = replace(kernels, variable_length=spec.config.use_flash_attn)
    if not is_ours:  # a custom model may read the mask anywhere, so it needs a real one
        kernels = replace(kernels, variable_length=False)
    if spec.compile and not runtime.hardware.is_host:  # a compiled loss keeps no logits in float32, so it has room
        kernels = replace(kernels, logits_at_once=2 * kernels.logits_at_once)
    if spec.config.recompute == "selective":  # which keeps every second matmul, and would then keep too little
        kernels = replace(kernels, joined_projections=False)
    return kernels


def _swap_modules(model: Decoder, runtime: Runtime) -> Decoder:
    layout, meshes = runtime.layout, runtime.meshes
    if meshes.tp is not None:
        tensor.split_tensors(model, meshes.tp, whole_experts=layout.ep > 1)
    if meshes.cp is not None:
        context.split_context(model, meshes.cp, layout.cp_method)
    if meshes.ep is not None:
        expert.split_experts(model, meshes.ep)
    if meshes.pp is not None:
        return pipeline.keep_stages(model, layout.layers(layout.pp_rank(runtime.rank), model.config.n_layers))
    return swap.converted(model, swap.PartialDecoder) if layout.tp * layout.cp > 1 else model


def _move_to_device(model: nn.Module, runtime: Runtime) -> None:
    tensors = [*model.parameters(), *model.buffers()]
    if tensors[0].is_meta:
        runtime.require_room(sum(local_part(tensor).nbytes for tensor in tensors))
        model.to_empty(device=runtime.device)
    elif any(tensor.device != runtime.device for tensor in tensors):
        model.to(runtime.device)
