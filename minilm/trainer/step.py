"""One training step. Nothing here reads data or writes a file."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from minilm import parallel
from minilm.batch import Batch
from minilm.config import Config
from minilm.config.settings import model_config
from minilm.model import Decoder, initial_value
from minilm.optim import build_optimizers
from minilm.profiler import Timer, watch_waits
from minilm.runtime import Runtime, devices, gauges
from minilm.runtime.group import local_part, seeded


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


def empty_model(config: Config, device: torch.device) -> Decoder:
    dtype = getattr(torch, config.dtype)
    with torch.device("meta"):
        return Decoder(model_config(config), dtype, config.use_flash_attn, devices.has_grouped_matmul(device, dtype))


class Learner:
    """The model, laid out over the ranks, and its optimizers. `config` has no `auto` left in it."""

    def __init__(self, config: Config, runtime: Runtime, initialise: bool = True) -> None:
        self.config, self.runtime = config, runtime
        self.timer = Timer(gauges.marker(runtime.device) if config.profile else None)
        self.model = model = empty_model(config, runtime.device)
        if config.recompute != "none":
            parallel.recompute_blocks(model.layers.values(), selective=config.recompute == "selective")
        if config.compile == "true":
            parallel.compile_blocks(model.layers.values())
        mesh = runtime.mesh
        self.sharded = mesh is not None and config.parallel == "fsdp"
        if mesh is not None and self.sharded:
            parallel.shard(model, mesh)
        model.to_empty(device=runtime.device)

        # Held here because FSDP swaps the modules' own for gathered ones, and leaves those after a failure.
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        if initialise:
            for name, parameter in self.parameters.items():
                parallel.fill(parameter, initial_value(name, parameter.shape, config.seed))
        self.wrapped = model if mesh is None or self.sharded else parallel.replicate(model, mesh)
        if config.profile:
            model.loss.gradient_scope = self.timer.backward_within_forward
            if mesh is not None:
                watch_waits(model, self.timer.waiting)
        muon_dtype = torch.bfloat16 if config.dtype == "bfloat16" else torch.float32
        fused = devices.has_fused_adamw(runtime.device)
        self.optimizers = build_optimizers(model, config.optimizer, config.weight_decay, muon_dtype, fused)

    def measure(
        self, batch: Batch, step: int, loss_scale: float, requests: Callable[[], Sequence[bool]] = tuple
    ) -> Measurement:
        """Compute the gradients, and change nothing else. `requests` ride on the step's one host read."""
        config, runtime, timer = self.config, self.runtime, self.timer
        micro_batches = batch.to(runtime.device).split(config.batch_size)
        timer.enter("optimizer")
        for parameter in self.parameters.values():
            parameter.grad = None
        with seeded(runtime.device, step_seed(config.seed, step, runtime.rank)):
            losses = forward_backward(self.wrapped, micro_batches, config.aux_loss_weight, loss_scale, timer)

        timer.enter("optimizer")
        # Ranks have equally many targets, so the mean of their means is the mean over all targets.
        norm = nn.utils.get_total_norm(self._gradients()) / loss_scale
        square = norm.square() / (1 if self.sharded else runtime.world_size)
        asked = torch.tensor(requests(), dtype=torch.float32).to(runtime.device, non_blocking=True)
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
            torch._foreach_mul_(self._gradients(), factor)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()

    @torch.no_grad()
    def _gradients(self) -> list[Tensor]:
        return [local_part(p.grad) for p in self.parameters.values() if p.grad is not None]
