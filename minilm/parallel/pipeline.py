"""Pipeline parallelism: a rank has some of the layers, and PyTorch's 1F1B schedule runs the micro-batches."""

from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from minilm.batch import Batch
from minilm.model import Decoder, Losses
from minilm.parallel.data_parallel import accumulating
from minilm.profiler import Timer
from minilm.runtime import Runtime

Objective = Callable[[Losses], Tensor]


def keep_stage(model: Decoder, layers: range) -> None:
    """Drop the rest. A tied embedding stays in the first stage and the last, whose gradients are then added."""
    n_layers, is_first = model.config.n_layers, layers.start == 0
    model.layers = nn.ModuleDict({str(index): model.layers[str(index)] for index in layers})
    if not (is_last := layers.stop == n_layers):
        del model.norm, model.lm_head
    if not is_first and not (is_last and model.config.tie_embeddings):
        del model.embed_tokens

    def forward(model: Decoder, x: Tensor | None, batch: Batch) -> tuple[Tensor | None, Losses]:
        """From the previous stage's output to the next one's input, and this one's share of the losses."""
        x = model.embed(batch.tokens) if x is None else x
        x, imbalance, visits = model.run_blocks(x, batch.tokens, batch.positions)
        visits = F.pad(visits, (0, 0, layers.start, n_layers - layers.stop))
        if is_last:
            return None, Losses(model.loss(model.norm(x), model.head, batch), imbalance, visits)
        return x, Losses(imbalance.new_zeros(()), imbalance, visits)

    model.forward = MethodType(forward, model)  # type: ignore[method-assign]


class Pipeline(nn.Module):
    """Called as a Decoder is, it passes one batch through the stages, for evaluation."""

    def __init__(self, stage: Decoder, runtime: Runtime) -> None:
        super().__init__()
        assert runtime.meshes.pp is not None
        self.stage, self.runtime, self.group = stage, runtime, runtime.meshes.pp.get_group()
        self._turns, self._schedule = _Turns(stage), None

    def forward(self, **tensors: Tensor) -> Losses:
        batch, index, x = Batch(**tensors), self.group.rank(), None
        if index:
            dist.recv(x := self._between_stages(batch.tokens), group=self.group, group_src=index - 1)
        x, losses = self.stage(x, batch)
        if x is not None:
            dist.send(x.contiguous(), group=self.group, group_dst=index + 1)
        return losses

    def forward_backward(self, micro_batches: list[Batch], objective: Objective, timer: Timer) -> None:
        """Every step must have equally many `micro_batches`, of the same shape."""
        self._schedule = self._schedule or self._make_schedule(micro_batches)
        self._turns.begin(micro_batches, objective, timer)
        # The schedule wants an input and a target to cut up. Each stage has the real ones already.
        nothing = torch.empty(len(micro_batches), 0, dtype=torch.long, device=self.runtime.device)
        self._schedule.step(*[nothing] * (self.group.rank() == 0), target=nothing, return_outputs=False)
        self._turns.end()

    def _make_schedule(self, micro_batches: list[Batch]) -> Any:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        index, stages = self.group.rank(), self.group.size()
        with torch.device("meta"):  # given shapes, it need not run the model to learn them
            hidden = self._between_stages(micro_batches[0].tokens.to("meta")).requires_grad_()
            given = hidden if index else torch.empty(1, 0, dtype=torch.long)
            made = hidden if index < stages - 1 else torch.empty((), requires_grad=True)
        stage = PipelineStage(self._turns, index, stages, self.runtime.device, (given,), (made,), group=self.group)
        return Schedule1F1B(stage, len(micro_batches), loss_fn=lambda loss, _: loss, scale_grads=False)

    def _between_stages(self, tokens: Tensor) -> Tensor:
        (sequences, time), layout = tokens.shape, self.runtime.layout
        shape = sequences, time // (layout.tp * layout.cp), self.stage.config.dim
        return tokens.new_empty(shape, dtype=self.stage.compute_dtype)


class _Turns(nn.Module):
    """A stage as the schedule calls it, on one micro-batch after another.

    It also hides FSDP, which the schedule would tell to keep whole weights and gradients for the whole step.
    """

    def __init__(self, stage: Decoder) -> None:
        super().__init__()
        self.stage, self._syncing = stage, ExitStack()

    def begin(self, micro_batches: list[Batch], objective: Objective, timer: Timer) -> None:
        self._left, self._objective, self._timer = list(micro_batches), objective, timer
        timer.enter("forward")
        timer.waiting(True)

    def end(self) -> None:
        self._syncing.close()

    def forward(self, x: Tensor) -> Tensor:
        batch, timer = self._left.pop(0), self._timer
        is_first_stage, is_last_turn = not x.is_floating_point(), not self._left

        def before_backward(_gradient: Tensor) -> None:
            timer.enter("backward")
            self._syncing.close()
            self._syncing.enter_context(accumulating(self.stage, not is_last_turn))

        timer.enter("forward")
        if not is_first_stage:
            x = x.view_as(x)  # the schedule's own tensor would keep the hook for later steps
            x.register_hook(lambda _: timer.waiting(True))
        hidden, losses = self.stage(None if is_first_stage else x, batch)
        loss = self._objective(losses)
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
