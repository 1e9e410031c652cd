"""Direct preference optimisation (Rafailov et al., 2023), with no second model.

The loss needs only one score of the reference model for each pair. Before the first step the model still equals the
reference, so it computes all the scores then, and the run folder keeps them.
"""

import math
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from minilm.batch import Batch, CountedBatch
from minilm.config.settings import Config
from minilm.config.spec import Spec
from minilm.data.waiting import waiting
from minilm.errors import InputError
from minilm.files import staged, writing
from minilm.finetune.chat.batches import ExamplePacker, pair_keys
from minilm.finetune.sft import SFT
from minilm.model.decoder import Sums
from minilm.parallel.context import ContextSlice
from minilm.run.job import Job
from minilm.runtime.group import Runtime
from minilm.trainer.evaluation import Forward, evaluate
from minilm.trainer.hooks import Hooks
from minilm.trainer.loop import TrainingLoop
from minilm.trainer.objective import Metrics
from minilm.trainer.progress import Progress
from minilm.trainer.step import TrainState


class DPO(SFT):
    has_pairs = True
    full_rate, lora_rate = 0.0275, 0.44
    needs_first_weights = True

    def check(self, config: Config, has_data: bool) -> None:
        if config.pretrained_embedding_path:
            raise InputError("dpo starts from its reference; omit --pretrained_embedding_path")
        super().check(config, has_data)

    def default_epochs(self, config: Config, epoch_tokens: int) -> None:
        return None

    def check_hooks(self, hooks: Hooks) -> None:
        if hooks.model_fn:
            raise InputError("dpo reads its reference from init_from again, so it takes no model_fn")
        if hooks.loss_fn:
            raise InputError("dpo has a loss of its own; omit loss_fn")
        super().check_hooks(hooks)

    def objective(self, spec: Spec, runtime: Runtime) -> "Preference":
        return Preference(spec.config.dpo_beta, spec.config.aux_loss_weight, runtime)

    def largest_batch(self, batch: CountedBatch, spec: Spec) -> CountedBatch:
        pairs, reference = torch.empty_like(batch.tokens), torch.empty(batch.tokens.shape)
        return replace(super().largest_batch(batch, spec), pairs=pairs, reference=reference)

    def before_training(self, loop: TrainingLoop) -> None:
        """Score the pairs with the reference. A resumed run has the scores stored, unless it now meets new pairs."""
        if _find_reference(loop) and loop.job.first_step:
            loop.restore()

    def validate(
        self, forward: Forward, data: Any, config: Config, batch_size: int, runtime: Runtime
    ) -> dict[str, float]:
        """Return the mean loss and rewards over the pairs."""
        objective = Preference(config.dpo_beta, 0, runtime)

        def measure(batch: Any) -> Metrics:
            batch = replace(batch, counts=batch.counts._replace(targets=data.examples))
            metrics = objective(forward(batch), batch)[1]
            return {name: metrics[name] for name in ("loss", "reward_accuracy", "reward_margin")}

        return {name: sum(totals) for name, totals in evaluate(measure, data, batch_size, runtime).items()}


@dataclass(frozen=True)
class Preference:
    """DPO's objective: the mean over the pairs of -log sigmoid(margin), plus the experts' balancing loss."""

    beta: float
    aux_loss_weight: float
    runtime: Runtime

    def __call__(self, sums: Sums, batch: Batch) -> tuple[Tensor, Metrics]:
        assert isinstance(batch, CountedBatch) and batch.pairs is not None and batch.reference is not None
        own, whole = self.preferences(sums, batch)
        margins = self.beta * (whole - batch.reference)
        is_pair = torch.arange(margins.shape[1], device=margins.device) < batch.pairs.amax(dim=1, keepdim=True)
        # The ranks that divide a row all know its margins, and a pipeline's earlier stages know none.
        layout = self.runtime.layout
        weights = is_pair * (sums["cross_entropy"].ndim > 0) / max(1, batch.counts.targets)
        by_pair = {"loss": -F.logsigmoid(margins), "reward_accuracy": margins > 0, "reward_margin": margins}
        metrics = {name: (values * weights).sum() / (layout.tp * layout.cp) for name, values in by_pair.items()}
        metrics["aux_loss"] = sums["imbalance"] / batch.counts.sequences
        if "tokens_per_expert" in sums:
            metrics["tokens_per_expert"] = sums["tokens_per_expert"]
        # `tangent` has the same gradient as the loss, and is linear in this rank's sums.
        tangent = (-self.beta * (-margins).sigmoid() * weights * own).sum()
        return tangent.add(metrics["aux_loss"], alpha=self.aux_loss_weight), metrics

    def preferences(self, sums: Sums, batch: CountedBatch) -> tuple[Tensor, Tensor]:
        """Return log p(chosen) - log p(rejected), a row's nth pair at [row, n - 1]: this rank's part, and the total."""
        assert batch.pairs is not None
        pairs, losses, meshes = batch.pairs, sums["cross_entropy"], self.runtime.meshes
        own = torch.zeros_like(pairs, dtype=torch.float32)
        if not losses.ndim:  # on a pipeline's earlier stages
            return own, own
        if meshes.cp is not None:
            pairs = ContextSlice(meshes.cp.get_group(), self.runtime.layout.cp_method)(pairs)
        own = own.scatter_add(1, (pairs.abs() - 1).clamp(min=0), -pairs.sign() * losses)
        whole = own.detach().clone()
        for mesh in (meshes.tp, meshes.cp):
            if mesh is not None:
                dist.all_reduce(whole, group=mesh.get_group())
        return own, whole


@torch.no_grad()
def score_pairs(
    forward: Callable[[Batch], Sums], objective: Any, batches: Iterable[Any], runtime: Runtime
) -> dict[int, float]:
    """Return log p(chosen) - log p(rejected) for each pair, by the pair's key."""
    found: dict[int, float] = {}
    for batch in batches:
        on_device = batch.map(runtime.to_device)
        sums = forward(on_device)
        if sums["cross_entropy"].ndim:
            values = objective.preferences(sums, on_device)[1].cpu().numpy()
            keys = pair_keys(batch.tokens.numpy(), batch.targets.numpy(), batch.pairs.numpy())
            found |= {key: float(values[place]) for place, key in keys.items()}
    return found


def score_missing(
    job: Job, state: TrainState, batches: Iterable[Any], become_the_reference: Callable[[], None]
) -> bool:
    """Add the missing reference scores to the packer, and tell whether there were any. Every rank must call this."""
    assert isinstance(job.packer, ExamplePacker)
    runtime, has_begun = state.runtime, False
    found: dict[int, float] = {}
    for batch in batches:
        # Under FSDP all ranks compute, or none.
        if runtime.sum_over_ranks({"missing": runtime.to_device(batch.reference.isnan().sum().float())})["missing"]:
            if not has_begun:
                become_the_reference()
                has_begun = True
            with state.model.evaluating() as forward:
                found |= score_pairs(forward, state.objective, batch.split(state.spec.batch_size), runtime)
    for part in runtime.on_all(lambda: found):
        job.packer.reference.update(part | job.packer.reference)
    return has_begun


def _find_reference(loop: TrainingLoop) -> bool:
    """Load or compute the reference score of every pair that the run will meet, and tell whether any was computed.

    A resumed run has the reference's weights after that. Every rank must call this.
    """
    job, runtime = loop.job, loop.job.runtime
    assert isinstance(job.packer, ExamplePacker)
    file, reference = job.folder.reference_file(job.record.id), job.packer.reference
    length = [job.spec.epochs or 0, job.spec.max_steps or 0]

    def read() -> tuple[dict[int, float], list[int]]:
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(file) as stored:
            return dict(zip(stored["keys"].tolist(), stored["values"].tolist(), strict=True)), stored["length"].tolist()
        return {}, []  # lost scores are computed again

    def become_the_reference() -> None:
        if job.first_step:
            loop.initialiser.fill(loop.state, job, loop.hooks)

    def write() -> None:
        values = np.array(list(reference.values()), np.float32)
        with writing(file), staged(file) as stage:
            np.savez(stage / file.name, keys=np.array(list(reference)), values=values, length=length)

    stored, covered = runtime.on_rank(0, read)
    reference.update(stored)
    validation = job.validation.batches(job.spec.batch_size, runtime.dp_rank, runtime.layout.dp)
    batches = validation if covered == length else chain(validation, _training_batches(loop))
    has_scored = score_missing(job, loop.state, batches, become_the_reference)
    if has_scored or covered != length:
        runtime.on_rank(0, write)
    return has_scored


def _training_batches(loop: TrainingLoop) -> Iterator[Batch]:
    """Yield batches that hold every pair that the run will train on, with a progress bar."""
    job, spec, runtime, stop = loop.job, loop.job.spec, loop.job.runtime, loop.stop_requests
    # One source has all its pairs in the first epoch. In a mix some are reached only later.
    stream = replace(job.batch_stream(), epochs=spec.epochs if job.sources[1:] or job.record.branch else 1, warns=False)
    start = loop.progress if job.record.branch else Progress()  # a branch cannot read from the beginning again
    epoch = 0 if job.sources[1:] else math.ceil((job.record.epoch_tokens or 0) / spec.tokens_per_step)
    total = min(spec.steps, epoch or spec.steps)
    bar = waiting("scoring the pairs with the reference model", runtime.is_main, total=total)
    with bar, closing(stream.batches(start.position)) as steps:
        for batch, _ in islice(steps, spec.max_steps and max(0, spec.max_steps - start.step)):
            if stop.signal_in(runtime.sum_over_ranks({}, stop.events())):
                raise KeyboardInterrupt  # there is nothing to save yet
            yield batch
            bar.update()
