"""One training step. Nothing here reads data or writes a file."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from minilm import parallel
from minilm.batch import Batch
from minilm.config import Config
from minilm.config.settings import learning_rates
from minilm.model.loss import ChunkedCrossEntropy
from minilm.profiler import Timer, watch_waits
from minilm.runtime import Runtime, gauges
from minilm.runtime.group import local_part, seeded
from minilm.trainer.build import Hooks, build_model, build_optimizers


class Measurement(NamedTuple):
    """Of the global batch, and so the same on every rank; but for `local_loss`."""

    loss: float
    aux_loss: float
    grad_norm: float
    expert_load: list[list[float]]  # by layer and expert, 1 being an even share; empty without experts
    requests: list[float]
    local_loss: Tensor


def forward_backward(
    model: nn.Module, micro_batches: list[Batch], aux_weight: float, scale: float, timer: Timer
) -> Tensor:
    """Add the gradient of `scale` times the mean loss. Gives the two mean losses, then the experts' visits."""
    sequences = sum(len(batch.tokens) for batch in micro_batches)
    means = []
    for batch in micro_batches:
        timer.enter("forward")
        quiet = isinstance(model, DistributedDataParallel) and batch is not micro_batches[-1]
        with model.no_sync() if quiet else nullcontext():  # type: ignore[operator]
            losses = model(**batch.tensors())
            language = losses.language / (sequences * batch.targets.shape[1])
            imbalance = losses.imbalance / sequences
            timer.enter("backward")
            ((language + aux_weight * imbalance) * scale).backward()
        means.append(torch.cat([language[None], imbalance[None], losses.visits.flatten()]).detach())
    return torch.stack(means).sum(dim=0)


def step_seed(seed: int, step: int, rank: int) -> int:
    """Random numbers within a step follow from these alone, so there is no generator state to lose."""
    return zlib.crc32(f"{seed} {step} {rank}".encode())


class Learner:
    """The model, laid out over the ranks, and its optimizers. `config` has nothing left to derive."""

    def __init__(self, config: Config, runtime: Runtime, hooks: Hooks, initialise: bool = True) -> None:
        self.config, self.runtime, mesh = config, runtime, runtime.mesh
        self.timer = Timer(gauges.marker(runtime.device) if config.profile else None)
        self.model, self.scored = build_model(config, runtime, hooks, initialise)
        self.sharded = mesh is not None and config.parallel == "fsdp"
        # Held here because FSDP swaps the modules' own for gathered ones, and leaves those after a failure.
        self.parameters: dict[str, Tensor] = dict(self.model.named_parameters())
        self.wrapped = self.scored if mesh is None or self.sharded else parallel.replicate(self.scored, mesh)
        if config.profile:
            if isinstance(loss := getattr(self.scored, "loss", None), ChunkedCrossEntropy):
                loss.gradient_scope = self.timer.backward_within_forward
            if mesh is not None:
                watch_waits(self.scored, self.timer.waiting)
        self.optimizers = build_optimizers(config, runtime, self.model, hooks)
        peak = learning_rates(config)[0] or 1
        self._rate_ratios = [float(group["lr"]) / peak for each in self.optimizers for group in each.param_groups]

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters.values())

    def measure(
        self, batch: Batch, step: int, loss_scale: float, requests: Callable[[], Sequence[bool]] = tuple
    ) -> Measurement:
        """Compute the gradients, and change nothing else. `requests` ride on the step's one host read."""
        config, runtime, timer = self.config, self.runtime, self.timer
        micro_batches = batch.map(runtime.send).split(config.batch_size)
        timer.enter("optimizer")
        self.clear_gradients()
        with seeded(runtime.device, step_seed(config.seed, step, runtime.rank)):
            losses = forward_backward(self.wrapped, micro_batches, config.aux_loss_weight, loss_scale, timer)

        timer.enter("optimizer")
        # Ranks have equally many targets, so the mean of their means is the mean over all targets.
        norm = nn.utils.get_total_norm(self.gradients()).float() / loss_scale
        square = norm.square() / (1 if self.sharded else runtime.world_size)
        asked = runtime.send(torch.tensor(requests(), dtype=torch.float32))
        timer.waiting(runtime.world_size > 1)
        sums = runtime.read_sum(torch.cat([asked, square[None], losses / runtime.world_size]))
        timer.waiting(False)
        total, loss, aux_loss, *visits = sums[len(asked) :]
        layers = [visits[at : at + config.n_experts] for at in range(0, len(visits), config.n_experts)]
        load = [[count / even for count in layer] for layer in layers for even in [sum(layer) / len(layer)]]
        return Measurement(loss, aux_loss, total**0.5, load, sums[: len(asked)], losses[0])

    def update(self, lr: float, grad_norm: float, loss_scale: float) -> None:
        clip = self.config.grad_clip
        factor = (clip / grad_norm if 0 < clip < grad_norm else 1) / loss_scale
        if factor != 1:
            torch._foreach_mul_(self.gradients(), factor)
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        for group, ratio in zip(groups, self._rate_ratios, strict=True):
            group["lr"] = lr * ratio
        for optimizer in self.optimizers:
            optimizer.step()

    def clear_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def gradients(self) -> list[Tensor]:
        return [local_part(p.grad) for p in self.parameters.values() if p.grad is not None]

    def weights(self) -> dict[str, Tensor]:
        """The parameters, and the buffers that belong in a checkpoint."""
        stored = self.model.state_dict().keys() if any(True for _ in self.model.buffers()) else ()
        return self.parameters | {name: buffer for name, buffer in self.model.named_buffers() if name in stored}

    def optimizer_state(self) -> Iterator[Tensor]:
        states = (state for optimizer in self.optimizers for state in optimizer.state.values())
        return (value for state in states for value in state.values() if isinstance(value, Tensor))

    def held_tensors(self) -> list[Tensor]:
        return [*self.parameters.values(), *self.model.buffers(), *self.gradients(), *self.optimizer_state()]
