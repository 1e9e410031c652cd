"""A rank's part of the model, behind the few methods that the step calls under any layout."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from minilm.batch import Batch
from minilm.config.spec import Spec
from minilm.errors import InputError
from minilm.model.attention import without_cudnn
from minilm.model.biased_router import find_routers, move_biases
from minilm.model.custom import evaluating
from minilm.model.decoder import Decoder, Sums
from minilm.model.layers import model_weights
from minilm.model.loss import ChunkedCrossEntropy
from minilm.parallel.data_parallel import reduce_remaining_gradients, replicate, time_waits
from minilm.runtime.gauges import Timer
from minilm.runtime.group import Runtime
from minilm.runtime.shards import local_part, shardings

LossOf = Callable[[Sums, Batch], Tensor]  # from a micro-batch's sums to the loss that is minimised


class ParallelModel:
    """This rank's part of the model. The step calls the same methods on one process and under any layout."""

    def __init__(
        self,
        module: nn.Module,
        wrapped: nn.Module,
        runtime: Runtime,
        timer: Timer,
        shapes: dict[str, torch.Size],
        size: int,
    ) -> None:
        self.module = module  # what `trainer.model` gives
        self.wrapped = wrapped  # from a Batch to its Sums: `module` itself, or with DDP or an adapter around it
        self.runtime, self.timer = runtime, timer
        self.shapes, self.size = shapes, size  # the whole model's shapes of weights, and number of parameters
        # Held here because FSDP swaps the modules' own for gathered ones, and leaves those after a failure.
        self.parameters: dict[str, Tensor] = dict(module.named_parameters())
        # Of the ranks that hold the same part of a weight, one owns it: that one counts its gradient and saves it.
        self.owned = {name for name, weight in self.weights().items() if self._holds_first_copy(weight)}
        self._buffers_before = {
            name: each.detach().clone() for name, each in self.weights().items() if name not in self.parameters
        }
        self._choice_of_attention: Callable[[], AbstractContextManager[object]] = nullcontext
        self._biased_routers: dict[int, Any] = {}
        if isinstance(module, Decoder) and module.config.scoring_func == "sigmoid":
            self._biased_routers = find_routers(module.layers, module.config)

    @property
    def has_frozen_base(self) -> bool:
        """Whether some weights never train, and so are in no checkpoint."""
        return not self.parameters.keys() <= self.shapes.keys()

    def finish_setup(self, spec: Spec, has_model_fn: bool) -> None:
        """Wrap the model in DDP where that applies, and add the profiler's hooks.

        Call this after the optimizers are made, since an `optimizer_fn` may freeze parameters. Every rank must call it.
        """
        if has_model_fn:  # its attention may have any mask, also when it is recomputed in the backward pass
            self._choice_of_attention = without_cudnn
        loss = getattr(self.module, "loss", None)
        if spec.config.profile and isinstance(loss, ChunkedCrossEntropy):
            loss.gradient_scope = self.timer.backward_within_forward
        if self.runtime.world_size > 1:
            if not self.runtime.layout.divides_weights:
                self.wrapped = replicate(self.wrapped, self.runtime, may_skip_parameters=has_model_fn)
            if spec.config.profile:
                time_waits(self.module, self.runtime, self.timer)

    def forward_backward(self, micro_batches: list[Batch], loss_of: LossOf) -> None:
        """Compute the gradients of `loss_of`, summed over the micro-batches of all ranks."""
        layout = self.runtime.layout
        if not self.module.training:  # the caller may have sampled from it
            self.module.train()
        for name, before in self._buffers_before.items():
            buffer = self.module.get_buffer(name).detach()
            before.resize_as_(buffer).copy_(buffer)  # in place, or measuring a step's memory on a CPU would warn
        # DDP and FSDP divide the sum of the gradients by the number of ranks, which this factor undoes.
        scaled = loss_of if layout.dp_cp == 1 else lambda sums, batch: loss_of(sums, batch) * layout.dp_cp
        with self._choice_of_attention():
            self.run_micro_batches(micro_batches, scaled)
        self.timer.waiting(layout.world_size > 1)
        self.reduce_gradients()

    def run_micro_batches(self, micro_batches: list[Batch], loss_of: LossOf) -> None:
        for batch in micro_batches:
            self.timer.enter("forward")
            with self.accumulating(more_to_come=batch is not micro_batches[-1]):
                loss = loss_of(self.wrapped(batch), batch)
                self.timer.enter("backward")
                loss.backward()

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[None]:
        """Return a context for a micro-batch that puts off once-a-step communication until the last one."""
        layout, fsdp = self.runtime.layout, cast(Any, self.module)
        if layout.shard_size > 1:
            # FSDP can put this off only if each pass gives the same gradients, and a rank's two stages do not.
            fsdp.set_requires_all_reduce(not more_to_come or layout.stages > layout.pp)
            fsdp.set_reshard_after_backward(not (more_to_come and layout.zero2))
        if more_to_come and isinstance(self.wrapped, DistributedDataParallel):
            return self.wrapped.no_sync()
        return nullcontext()

    def reduce_gradients(self) -> None:
        if self.runtime.layout.axes.keys() - {"cp"}:
            reduce_remaining_gradients([p.grad for p in self.parameters.values() if p.grad is not None], self.runtime)

    @torch.no_grad()
    def grad_norm(self) -> Tensor:
        """Return the norm of the gradients that this rank owns, so that the ranks' squares add up to the whole."""
        gradients = [
            local_part(p.grad) for name, p in self.parameters.items() if name in self.owned and p.grad is not None
        ]
        return nn.utils.get_total_norm(gradients or torch.zeros(1, device=self.runtime.device)).float()

    @torch.no_grad()
    def gradients(self) -> list[Tensor]:
        return [local_part(p.grad) for p in self.parameters.values() if p.grad is not None]

    def scale_gradients(self, factor: float) -> None:
        if factor != 1:
            torch._foreach_mul_(self.gradients(), factor)

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def balance_experts(self, totals: dict[str, Any], speed: float | None) -> None:
        """Move the routers' balancing biases, if they have any, after an update."""
        if self._biased_routers and speed and "tokens_per_expert" in totals:
            move_biases(self._biased_routers, totals["tokens_per_expert"], speed, self.runtime.to_device)

    def restore_buffers(self) -> None:
        """Restore the buffers after a skipped step, whose forward pass may have put bad values into them."""
        for name, before in self._buffers_before.items():
            self.module.get_buffer(name).copy_(before)

    @contextmanager
    def evaluating(self) -> Iterator[Callable[[Batch], Sums]]:
        """Enter evaluation mode, and yield the function from a batch to its sums."""
        with evaluating(self.module):
            yield self.evaluate

    def evaluate(self, batch: Batch) -> Sums:
        is_ddp = isinstance(self.wrapped, DistributedDataParallel)
        return (cast(nn.Module, self.wrapped.module) if is_ddp else self.wrapped)(batch)

    def check_unchanged(self) -> None:
        now = dict(self.module.named_parameters())
        is_sharded = self.runtime.layout.shard_size > 1  # FSDP may have swapped in gathered ones
        if now.keys() != self.parameters.keys() or not (is_sharded or all(now[k] is self.parameters[k] for k in now)):
            raise InputError("the model has new parameters, which no optimizer knows; replace layers within model_fn")

    def weights(self) -> dict[str, Tensor]:
        """Return the weights that belong in a checkpoint."""
        weights = model_weights(self.module) | self.parameters
        return {name: weight for name, weight in weights.items() if name in self.shapes}

    def weights_to_save(self) -> dict[str, Tensor]:
        """Return the weights that this rank owns or, if each rank holds them all and so any may write, all of them."""
        holds_all = self.runtime.writers == 1
        return {name: weight for name, weight in self.weights().items() if holds_all or name in self.owned}

    def _holds_first_copy(self, weight: Tensor) -> bool:
        """Tell whether this rank owns its shard of `weight`. Exactly one of the ranks that hold the shard does."""
        # That is the rank whose shard belongs to the same copy of the weight as the shard of the stage's first rank.
        rank, layout = self.runtime.rank, self.runtime.layout
        steps_back = sum(rank - dist.get_global_rank(sharding.group, 0) for sharding in shardings(weight))
        return rank - steps_back == layout.pp_rank(rank) * layout.stage_ranks
