"""Pipeline parallelism: a rank has one or two stages of layers, and a schedule of PyTorch's runs the micro-batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from minilm.batch import Batch
from minilm.config.spec import Spec
from minilm.model.decoder import OUTPUT_SUMS, Decoder, Sums
from minilm.parallel.model import LossOf, ParallelModel
from minilm.parallel.swap import PartialDecoder, converted
from minilm.runtime.shards import local_part

# The first stage and the last each hold these; the embedding only if it is tied.
_AT_BOTH_ENDS = ("embed_tokens.weight", "markers.rows")


def keep_stages(model: Decoder, stages: dict[int, range]) -> "Stages":
    """Drop what other ranks' stages hold. `stages` maps each of this rank's stages to its layers."""
    kept, own = converted(model, Stages, stages=stages), [index for layers in stages.values() for index in layers]
    kept.layers = nn.ModuleDict({str(index): model.layers[str(index)] for index in own})
    has_first, has_last = 0 in own, model.config.n_layers - 1 in own
    if not has_last:
        del kept.norm, kept.lm_head
    if not has_first and not (has_last and model.config.tie_embeddings):
        del kept.embed_tokens
    if not has_first and not has_last:
        kept.markers = None
    return kept


class Stages(PartialDecoder):
    stages: dict[int, range]

    def forward(self, batch: Any, x: Tensor | None = None, stage: int = 0) -> Any:  # type: ignore[override]
        """Run a stage on the previous one's output. Return the next one's input, and this stage's part of the sums."""
        if not isinstance(batch, Batch):
            return super().forward(batch)  # which refuses to give logits
        layers, sparse = self.stages[stage], self.config.moe_layers
        x = self.embed(batch.tokens) if x is None else x
        x, sums = self.run_blocks(x, batch.tokens, batch.positions, batch=batch, layers=layers)
        if sparse:  # zeros for the other stages' layers
            own = sums.get("tokens_per_expert", batch.tokens.new_zeros(0, self.config.n_experts))
            before = max(0, layers.start - sparse.start)
            sums["tokens_per_expert"] = F.pad(own, (0, 0, before, len(sparse) - before - len(own)))
        if layers.stop == self.config.n_layers:
            return None, self.output_sums(x, batch) | sums
        return x, {name: x.new_zeros((), dtype=torch.float32) for name in OUTPUT_SUMS} | sums


class PipelinedModel(ParallelModel):
    module: Stages

    def __init__(self, spec: Spec, *args: Any) -> None:
        super().__init__(*args)
        assert self.runtime.meshes.pp is not None
        self._group, self._layout = self.runtime.meshes.pp.get_group(), self.runtime.layout
        # NCCL wants all of a group's ranks in its first call, and the transfers that follow involve only two.
        dist.all_reduce(torch.zeros(1, device=self.runtime.device), group=self._group)
        self._runners = {stage: _StageRunner(self, stage) for stage in self.module.stages}
        self._schedule: Any = None
        self._backward_passes_left = 0
        # DualPipeV puts some of the weights' gradients off, to fill its bubbles. That takes a second pass over the
        # graph, for which FSDP would have let go of the weights, and recomputation would run once for each of them.
        may_defer = spec.layout.shard_size == 1 and spec.config.recompute == "none" and not spec.compile
        self._defers = may_defer and spec.layout.pp_schedule == "dualpipev"
        if 0 not in self.module.stages:
            self.owned -= set(_AT_BOTH_ENDS)

    def run_micro_batches(self, micro_batches: list[Batch], loss_of: LossOf) -> None:
        """Run the pipeline's schedule. Every step must have the same number and shape of micro-batches."""
        self._schedule = self._schedule or self._make_schedule(micro_batches)
        if self._defers:  # the schedule keeps a first gradient as it is, even transposed, which fused AdamW misreads
            for parameter in filter(lambda each: each.requires_grad, self.parameters.values()):
                parameter.grad = torch.zeros_like(parameter)
        # The schedule wants an input and a target to cut up. Each stage has the real ones already.
        nothing = torch.empty(len(micro_batches), 0, dtype=torch.long, device=self.runtime.device)
        inputs = [nothing] if 0 in self._runners else []
        try:
            with self._feeding(micro_batches, loss_of):
                self._schedule.step(*inputs, target=nothing, return_outputs=False)
        except RuntimeError as error:  # the schedule wraps whatever a stage raises
            raise (error.__cause__ or error) from None

    @contextmanager
    def _feeding(self, micro_batches: list[Batch], loss_of: LossOf) -> Iterator[None]:
        for runner in self._runners.values():
            runner.waiting, runner.loss_of = list(micro_batches), loss_of
        self._backward_passes_left = len(self._runners) * len(micro_batches)
        self.timer.enter("forward")
        self.timer.waiting(True)
        yield
        for runner in self._runners.values():
            del runner.loss_of  # it holds the step's figures

    def before_backward(self, _gradient: Tensor) -> None:
        self.timer.enter("backward")
        self._backward_passes_left -= 1
        self.accumulating(self._backward_passes_left > 0)  # a pipeline has no DDP, so there is no context to enter

    @torch.no_grad()
    def reduce_gradients(self) -> None:
        super().reduce_gradients()
        last = self._layout.holder(self._layout.stages - 1)
        if last == 0:  # under DualPipeV one rank has both ends
            return
        names = _AT_BOTH_ENDS if self.module.config.tie_embeddings else _AT_BOTH_ENDS[1:]
        gradients = [self.parameters[name].grad for name in names if name in self.parameters]
        for ours in [local_part(gradient) for gradient in gradients if gradient is not None]:
            theirs = torch.empty_like(ours)
            transfers = [(dist.isend, ours), (dist.irecv, theirs)]
            for work in dist.batch_isend_irecv(
                [dist.P2POp(*each, group=self._group, group_peer=last - self._group.rank()) for each in transfers]
            ):
                work.wait()
            ours += theirs

    def evaluate(self, batch: Batch) -> Sums:
        x, total = None, Sums()
        for stage in self._runners:
            if stage > 0 and stage - 1 not in self._runners:
                x = self._empty_activations(batch.tokens)
                dist.recv(x, group=self._group, group_src=self._layout.holder(stage - 1))
            x, sums = self.module(batch, x, stage)
            if x is not None and stage + 1 not in self._runners:
                dist.send(x.contiguous(), group=self._group, group_dst=self._layout.holder(stage + 1))
            total = {name: value + total.get(name, 0) for name, value in sums.items()}
        return total

    def _make_schedule(self, micro_batches: list[Batch]) -> Any:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleDualPipeV, ScheduleInterleaved1F1B

        count, name, stages = self._layout.stages, self._layout.pp_schedule, []
        options: dict[str, Any] = {"group": self._group}
        if name == "dualpipev" and not self._defers:  # the first pass does it all, and leaves nothing for later
            options["dw_builder"] = lambda: lambda: None
        for index, runner in self._runners.items():
            with torch.device("meta"):  # given shapes, it need not run the model to learn them
                hidden = self._empty_activations(micro_batches[0].tokens.to("meta")).requires_grad_()
                given = hidden if index else torch.empty(1, 0, dtype=torch.long)
                made = hidden if index < count - 1 else torch.empty((), requires_grad=True)
            stages.append(PipelineStage(runner, index, count, self.runtime.device, (given,), (made,), **options))
        kind: Any = {"1f1b": Schedule1F1B, "interleaved": ScheduleInterleaved1F1B, "dualpipev": ScheduleDualPipeV}[name]
        return kind(stages if stages[1:] else stages[0], len(micro_batches), lambda loss, _: loss, scale_grads=False)

    def _empty_activations(self, tokens: Tensor) -> Tensor:
        """Return an empty tensor like the activations that pass between two stages."""
        (sequences, length), layout = tokens.shape, self.runtime.layout
        shape = sequences, length // (layout.tp * layout.cp), self.module.config.dim
        return tokens.new_empty(shape, dtype=self.module.compute_dtype)


class _StageRunner(nn.Module):
    """A stage as the schedule calls it. However the stages take turns, each gets its micro-batches in their order.

    It also hides FSDP, which the schedule would tell to keep whole weights and gradients for the whole step.
    """

    waiting: list[Batch]
    loss_of: LossOf

    def __init__(self, model: PipelinedModel, stage: int) -> None:
        super().__init__()
        self.module, self._model, self._stage = model.module, model, stage

    def forward(self, x: Tensor) -> Tensor:
        batch, timer = self.waiting.pop(0), self._model.timer
        timer.enter("forward")
        if self._stage > 0:
            x = x.view_as(x)  # the schedule's own tensor would keep the hook for later steps
            x.register_hook(lambda _: timer.waiting(True))
        hidden, sums = self.module(batch, x if self._stage > 0 else None, self._stage)
        loss = self.loss_of(sums, batch)
        output = loss if hidden is None else _AlsoMinimise.apply(hidden, loss)
        output.register_hook(self._model.before_backward)
        timer.waiting(True)
        return output


class _AlsoMinimise(torch.autograd.Function):
    """An identity on `hidden` whose backward pass, from the next stage, also starts that of this stage's `loss`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor) -> Tensor:
        return hidden.clone(memory_format=torch.contiguous_format)  # a schedule may detach it, which no view allows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=torch.float32)
