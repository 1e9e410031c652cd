"""One training step. Nothing here reads data or writes a file."""

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from minilm import parallel
from minilm.batch import Batch
from minilm.checkpoint.optimizers import OptimizerState
from minilm.checkpoint.state import model_weights
from minilm.config import Config
from minilm.config.settings import learning_rates
from minilm.errors import InputError
from minilm.model import Decoder, Losses
from minilm.model.loss import ChunkedCrossEntropy
from minilm.profiler import Timer, watch_waits
from minilm.runtime import Runtime, gauges
from minilm.runtime.group import seeded
from minilm.runtime.shards import local_part
from minilm.trainer.build import Hooks, build_optimizers, lay_out, plain_model, put_on_device


class Measurement(NamedTuple):
    """Of the global batch, and so the same on every rank; but for `local_loss`."""

    loss: float
    aux_loss: float
    grad_norm: float
    expert_load: list[list[float]]  # by layer and expert, 1 being an even share; empty without experts
    requests: list[float]
    local_loss: Tensor


class Objective:
    """Turns each micro-batch's `Losses` into its part of what is minimised, and keeps the figures."""

    def __init__(self, batch: Batch, aux_weight: float, scale: float) -> None:
        self.shape, self.aux_weight, self.scale = batch.targets.shape, aux_weight, scale
        self._parts: list[Tensor] = []

    def __call__(self, losses: Losses) -> Tensor:
        language, imbalance = losses.language / self.shape.numel(), losses.imbalance / self.shape[0]
        self._parts.append(torch.cat([language[None], imbalance[None], losses.visits.flatten()]).detach())
        return (language + self.aux_weight * imbalance) * self.scale

    def figures(self) -> Tensor:
        """The two mean losses, then the experts' visits."""
        return torch.stack(self._parts).sum(dim=0)


def forward_backward(model: nn.Module, micro_batches: list[Batch], objective: Objective, timer: Timer) -> None:
    if isinstance(model, parallel.Pipeline):
        return model.forward_backward(micro_batches, objective, timer)
    for batch in micro_batches:
        timer.enter("forward")
        with parallel.accumulating(model, more_to_come=batch is not micro_batches[-1]):
            loss = objective(model(**batch.tensors()))
            timer.enter("backward")
            loss.backward()


def step_seed(seed: int, step: int, rank: int) -> int:
    """Random numbers within a step follow from these alone, so there is no generator state to lose."""
    return zlib.crc32(f"{seed} {step} {rank}".encode())


class Learner:
    """The model, laid out over the ranks, and its optimizers. `config` has nothing left to derive."""

    def __init__(self, config: Config, runtime: Runtime, hooks: Hooks, initialise: bool = True) -> None:
        self.config, self.runtime, self.hooks, layout = config, runtime, hooks, runtime.layout
        self.timer = Timer(gauges.marker(runtime.device) if config.profile else None)
        self.model = plain_model(config, hooks)
        self.shapes = {name: weight.shape for name, weight in model_weights(self.model).items()}  # of all stages
        self.size = sum(parameter.numel() for parameter in self.model.parameters())
        self.scored = lay_out(self.model, config, runtime, hooks)
        put_on_device(self.model, config, runtime, hooks, initialise)
        # Held here because FSDP swaps the modules' own for gathered ones, and leaves those after a failure.
        self.parameters: dict[str, Tensor] = dict(self.model.named_parameters())
        self.own_names = parallel.own_names(self.weights(), runtime)
        self.optimizers = build_optimizers(config, runtime, self.model, hooks)  # before DDP, since it may freeze some
        self._buffers_before = {name: each for name, each in self.weights().items() if name not in self.parameters}
        self.wrapped = self.scored
        if isinstance(self.model, Decoder) and layout.pp > 1:
            self.wrapped = self.scored = parallel.Pipeline(self.model, runtime)
        elif runtime.meshes.data is not None and not layout.cuts_weights:
            self.wrapped = parallel.replicate(self.scored, runtime.meshes.data, 2 * layout.cp, bool(hooks.model_fn))
        if config.profile:
            if isinstance(loss := getattr(self.model, "loss", None), ChunkedCrossEntropy):
                loss.gradient_scope = self.timer.backward_within_forward
            if runtime.world_size > 1:
                watch_waits(self.scored, self.timer.waiting, is_first_stage=layout.stage(runtime.rank) == 0)
        self.optimizer_state = OptimizerState(self.parameters, self.optimizers)
        peak = learning_rates(config)[0] or 1
        groups = [group for each in self.optimizers for group in each.param_groups if group.get("lr") is not None]
        self._rate_ratios = [(group, float(group["lr"]) / peak) for group in groups]

    def measure(
        self, batch: Batch, step: int, loss_scale: float, requests: Callable[[], Sequence[bool]] = tuple
    ) -> Measurement:
        """Compute the gradients; `update` or `discard` follows. `requests` ride on the step's one host read."""
        config, runtime, timer = self.config, self.runtime, self.timer
        micro_batches = batch.map(runtime.send).split(config.batch_size)
        timer.enter("optimizer")
        self.clear_gradients()
        if not self.model.training:  # the caller may have sampled from it
            self.model.train()
        self._buffers_before = {name: self.model.get_buffer(name).clone() for name in self._buffers_before}
        # Gradients are averaged over the stretches of a sequence too, where they should be added.
        objective = Objective(batch, config.aux_loss_weight, loss_scale * runtime.layout.cp)
        with seeded(runtime.device, step_seed(config.seed, step, runtime.data_rank)):
            forward_backward(self.wrapped, micro_batches, objective, timer)
        timer.waiting(runtime.world_size > 1)
        parallel.reconcile_gradients(self.parameters, runtime, config.tie_embeddings)

        timer.enter("optimizer")
        square, losses = (self._gradient_norm() / loss_scale).square(), objective.figures()
        asked = runtime.send(torch.tensor(requests(), dtype=torch.float32))
        timer.waiting(runtime.world_size > 1)
        # Each share of the batch has equally many targets, so the mean of their means is the mean over all.
        sums = runtime.read_sum(torch.cat([asked, square[None], losses / runtime.layout.data_ranks]))
        timer.waiting(False)
        total, loss, aux_loss, *visits = sums[len(asked) :]
        layers = [visits[at : at + config.n_experts] for at in range(0, len(visits), config.n_experts)]
        load = [[count / even for count in layer] for layer in layers for even in [sum(layer) / len(layer)]]
        return Measurement(loss, aux_loss, total**0.5, load, sums[: len(asked)], losses[0])

    @torch.no_grad()
    def _gradient_norm(self) -> Tensor:
        """Of the parts that no earlier rank holds too, so that the ranks' squares add up to the whole."""
        own = (p.grad for name, p in self.parameters.items() if name in self.own_names)
        nothing = torch.zeros(1, device=self.runtime.device)
        return nn.utils.get_total_norm([local_part(each) for each in own if each is not None] or nothing).float()

    def update(self, lr: float, grad_norm: float, loss_scale: float) -> None:
        clip = self.config.grad_clip
        factor = (clip / grad_norm if 0 < clip < grad_norm else 1) / loss_scale
        if factor != 1:
            torch._foreach_mul_(self.gradients(), factor)
        for group, ratio in self._rate_ratios:
            group["lr"] = lr * ratio
        for optimizer in self.optimizers:
            optimizer.step()

    def discard(self) -> None:
        """In place of `update`. A forward pass may have put what went wrong into the buffers."""
        for name, before in self._buffers_before.items():
            self.model.get_buffer(name).copy_(before)

    def check_unchanged(self) -> None:
        now, is_sharded = dict(self.model.named_parameters()), self.runtime.layout.shards > 1
        if now.keys() != self.parameters.keys() or not (is_sharded or all(now[k] is self.parameters[k] for k in now)):
            raise InputError("the model has new parameters, which no optimizer knows; replace layers within model_fn")

    def clear_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def gradients(self) -> list[Tensor]:
        return [local_part(p.grad) for p in self.parameters.values() if p.grad is not None]

    def weights(self) -> dict[str, Tensor]:
        return model_weights(self.model) | self.parameters

    def weights_to_save(self) -> dict[str, Tensor]:
        """Where every rank holds them all, any may be the one to write."""
        is_alone = self.runtime.writers == 1
        return {name: weight for name, weight in self.weights().items() if is_alone or name in self.own_names}

    def held_tensors(self) -> list[Tensor]:
        return [*self.parameters.values(), *self.model.buffers(), *self.gradients(), *self.optimizer_state.tensors()]
