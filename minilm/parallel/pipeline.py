"""Pipeline parallelism: a rank has some of the layers, and PyTorch's 1F1B schedule runs the micro-batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from minilm.batch import Batch
from minilm.model.decoder import OUTPUT_SUMS, Decoder, Sums
from minilm.parallel import LossOf, ParallelModel
from minilm.parallel.swap import PartialDecoder, converted
from minilm.runtime.shards import local_part

# The first stage and the last each hold these; the embedding only if it is tied.
_AT_BOTH_ENDS = ("embed_tokens.weight", "markers.rows")


def keep_stage(model: Decoder, layers: range) -> "Stage":
    stage = converted(model, Stage, own_layers=layers)
    stage.layers = nn.ModuleDict({str(index): model.layers[str(index)] for index in layers})
    if not stage.is_last:
        del stage.norm, stage.lm_head
    if layers.start > 0 and not (stage.is_last and model.config.tie_embeddings):
        del stage.embed_tokens
    if layers.start > 0 and not stage.is_last:
        stage.markers = None
    return stage


class Stage(PartialDecoder):
    own_layers: range

    @property
    def is_last(self) -> bool:
        return self.own_layers.stop == self.config.n_layers

    def forward(self, batch: Any, x: Tensor | None = None) -> Any:  # type: ignore[override]
        """From the previous stage's output to the next one's input, and this stage's part of the sums."""
        if not isinstance(batch, Batch):
            return super().forward(batch)  # which refuses to give logits
        x = self.embed(batch.tokens) if x is None else x
        x, sums = self.run_blocks(x, batch.tokens, batch.positions, documents=batch.document_count)
        if "tokens_per_expert" in sums:  # zeros for the other stages' layers
            others = self.own_layers.start, self.config.n_layers - self.own_layers.stop
            sums["tokens_per_expert"] = F.pad(sums["tokens_per_expert"], (0, 0, *others))
        if self.is_last:
            return None, self.output_sums(x, batch) | sums
        return x, {name: x.new_zeros((), dtype=torch.float32) for name in OUTPUT_SUMS} | sums


class PipelinedModel(ParallelModel):
    module: Stage

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        assert self.runtime.meshes.pp is not None
        self._group = self.runtime.meshes.pp.get_group()
        self._index, self._stages = self._group.rank(), self._group.size()
        # NCCL wants all of a group's ranks in its first call, and the transfers that follow involve only two.
        dist.all_reduce(torch.zeros(1, device=self.runtime.device), group=self._group)
        self._runner = _StageRunner(self)
        self._schedule: Any = None
        if self._index > 0:
            self.owned -= set(_AT_BOTH_ENDS)

    def run_micro_batches(self, micro_batches: list[Batch], loss_of: LossOf) -> None:
        """Every step must have equally many, of the same shape."""
        self._schedule = self._schedule or self._make_schedule(micro_batches)
        # The schedule wants an input and a target to cut up. Each stage has the real ones already.
        nothing = torch.empty(len(micro_batches), 0, dtype=torch.long, device=self.runtime.device)
        inputs = [nothing] if self._index == 0 else []
        try:
            with self._runner.feeding(micro_batches, loss_of):
                self._schedule.step(*inputs, target=nothing, return_outputs=False)
        except RuntimeError as error:  # the schedule wraps whatever a stage raises
            raise (error.__cause__ or error) from None

    @torch.no_grad()
    def reduce_gradients(self) -> None:
        super().reduce_gradients()
        names = _AT_BOTH_ENDS if self.module.config.tie_embeddings else _AT_BOTH_ENDS[1:]
        gradients = [self.parameters[name].grad for name in names if name in self.parameters]
        for ours in [local_part(gradient) for gradient in gradients if gradient is not None]:
            theirs, other_end = torch.empty_like(ours), self._stages - 1 - self._index
            transfers = [(dist.isend, ours), (dist.irecv, theirs)]
            for work in dist.batch_isend_irecv(
                [dist.P2POp(*each, group=self._group, group_peer=other_end) for each in transfers]
            ):
                work.wait()
            ours += theirs

    def evaluate(self, batch: Batch) -> Sums:
        x = None
        if self._index > 0:
            x = self._empty_activations(batch.tokens)
            dist.recv(x, group=self._group, group_src=self._index - 1)
        x, sums = self.module(batch, x)
        if x is not None:
            dist.send(x.contiguous(), group=self._group, group_dst=self._index + 1)
        return sums

    def _make_schedule(self, micro_batches: list[Batch]) -> Any:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        index, stages = self._index, self._stages
        with torch.device("meta"):  # given shapes, it need not run the model to learn them
            hidden = self._empty_activations(micro_batches[0].tokens.to("meta")).requires_grad_()
            given = hidden if index else torch.empty(1, 0, dtype=torch.long)
            made = hidden if index < stages - 1 else torch.empty((), requires_grad=True)
        stage = PipelineStage(self._runner, index, stages, self.runtime.device, (given,), (made,), group=self._group)
        return Schedule1F1B(stage, len(micro_batches), loss_fn=lambda loss, _: loss, scale_grads=False)

    def _empty_activations(self, tokens: Tensor) -> Tensor:
        """Like those that pass between two stages."""
        (sequences, length), layout = tokens.shape, self.runtime.layout
        shape = sequences, length // (layout.tp * layout.cp), self.module.config.dim
        return tokens.new_empty(shape, dtype=self.module.compute_dtype)


class _StageRunner(nn.Module):
    """A stage as the schedule calls it, on one micro-batch after another.

    It also hides FSDP, which the schedule would tell to keep whole weights and gradients for the whole step.
    """

    def __init__(self, model: PipelinedModel) -> None:
        super().__init__()
        self.stage, self._model = model.module, model

    @contextmanager
    def feeding(self, micro_batches: list[Batch], loss_of: LossOf) -> Iterator[None]:
        self._waiting, self._loss_of = list(micro_batches), loss_of
        self._model.timer.enter("forward")
        self._model.timer.waiting(True)
        yield
        del self._loss_of  # it holds the step's figures

    def forward(self, x: Tensor) -> Tensor:
        batch, timer = self._waiting.pop(0), self._model.timer
        is_first_stage, more_to_come = not x.is_floating_point(), bool(self._waiting)

        def before_backward(_gradient: Tensor) -> None:
            timer.enter("backward")
            self._model.accumulating(more_to_come)  # a pipeline has no DDP, so there is no context to enter

        timer.enter("forward")
        if not is_first_stage:
            x = x.view_as(x)  # the schedule's own tensor would keep the hook for later steps
            x.register_hook(lambda _: timer.waiting(True))
        hidden, sums = self.stage(batch, None if is_first_stage else x)
        loss = self._loss_of(sums, batch)
        output = loss if hidden is None else _AlsoMinimise.apply(hidden.contiguous(), loss)
        output.register_hook(before_backward)
        timer.waiting(True)
        return output


class _AlsoMinimise(torch.autograd.Function):
    """The backward pass that comes from the next stage also starts that of this one's balancing loss."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor) -> Tensor:
        return hidden

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=torch.float32)
