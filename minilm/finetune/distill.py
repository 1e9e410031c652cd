"""Distillation (Hinton et al., 2015): `--teacher` mixes the KL divergence from a frozen model into a stage's loss."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from minilm.batch import IGNORE, Batch
from minilm.config.settings import Config, Layer, reads_examples, refined, with_defaults
from minilm.config.spec import Spec
from minilm.errors import InputError, log
from minilm.files import absolute_unless_hub, explaining
from minilm.finetune.init_from import is_in_own_folder
from minilm.model.custom import reshard
from minilm.model.decoder import Decoder, Sums
from minilm.model.loss import ChunkedCrossEntropy
from minilm.parallel.parallelize import parallelize
from minilm.pretrained.model import Pretrained, open_model
from minilm.run.record import RunRecord
from minilm.runtime.gauges import Timer
from minilm.runtime.group import Runtime
from minilm.trainer.objective import Metrics, Objective
from minilm.trainer.task import Inputs, Task


class Distilled(Task):
    """What a teacher adds to a task. `find_task` puts this class before the stage's own."""

    def fill_settings(self, config: Config) -> Config:
        if config.tp * config.cp * config.ep * config.pp > 1:
            raise InputError("--teacher works with none of --tp, --cp, --ep and --pp; use --parallel fsdp")
        if config._vision:
            raise InputError("a model that sees takes no --teacher")
        if is_in_own_folder(config.teacher or "", config):
            raise InputError(f"--teacher {config.teacher} is in the run's own folder; change --out_dir")
        teacher = _open(config)
        if not config.tokenizer:
            own = teacher.require_tokenizer()
            named = {"tokenizer": str(teacher.folder), "eos_token": own.eos_token, "bos_token": own.bos_token}
            config = with_defaults(config, Layer.PRETRAINED, named | {"vocab_size": own.vocab_size})
        if teacher.inherited["context"] < config.max_seq_len:  # beyond that its predictions are worth nothing
            config = with_defaults(config, Layer.PRETRAINED, {"max_seq_len": teacher.inherited["context"]})
        return refined(super().fill_settings(config), teacher=absolute_unless_hub(teacher.source))

    def prepare(
        self, config: Config, inputs: Inputs, earlier: RunRecord | None, runtime: Runtime
    ) -> tuple[Config, Inputs]:
        config, inputs = super().prepare(config, inputs, earlier, runtime)

        def check() -> str:
            teacher = _open(config)
            tokenizer = teacher.tokenizer() or inputs.tokenizer
            theirs, ours = tokenizer.entries(), inputs.tokenizer.entries()
            unshared = theirs.keys() - ours.keys() - set(tokenizer.added_tokens)
            if unshared or not ours.items() <= theirs.items() or len(ours) > teacher.settings["vocab_size"]:
                raise InputError(
                    f"--teacher {config.teacher} has another tokenizer than the student. To train a student with the "
                    f"teacher's, pretrain it with --tokenizer {config.teacher}, and tune it in the teacher's template"
                )
            if config.max_seq_len > (context := teacher.inherited["context"]) and not reads_examples(config):
                log.warning("the teacher has seen no more than %d tokens at once; give that as --max_seq_len", context)
            with teacher.held() as held:
                return f"the weights {teacher.checksum(held)[:12]}"

        return config, replace(inputs, fingerprints=inputs.fingerprints | {"teacher": runtime.on_rank(0, check)})

    def install_loss(self, model: nn.Module, spec: Spec, runtime: Runtime) -> nn.Module:
        teacher = _load(spec, runtime)
        model.loss = DistillationLoss(teacher, spec.config.distill_weight, spec.config.distill_temperature)
        return teacher

    def objective(self, spec: Spec, runtime: Runtime) -> Objective:
        plain = super().objective(spec, runtime)

        def with_kl(sums: Sums, batch: Any) -> tuple[Tensor, Metrics]:
            loss, metrics = plain(sums, batch)
            return loss, metrics | {"kl": sums["kl"] / max(1, batch.counts.targets)}

        return with_kl


def _open(config: Config) -> Pretrained:
    with explaining("--teacher"):
        return open_model(config.teacher or "")


def _load(spec: Spec, runtime: Runtime) -> Decoder:
    """Build the teacher in the run's dtype, sharded as the student is. In place of a loss it gives its last states."""
    saved = _open(spec.config)
    with saved.held() as held:
        shape = saved.stock_shape(held)
        with torch.device("meta"):
            teacher = Decoder(shape).requires_grad_(False).eval()
        for weight in teacher.parameters():  # not the buffers: a router's bias needs its precision
            weight.data = weight.data.to(getattr(torch, spec.dtype))
        teacher.loss = _IntoHead()
        frozen = replace(spec, model=shape, compile=False, config=replace(spec.config, recompute="none"))
        divided = parallelize(teacher, frozen, runtime, Timer())
        if runtime.has_values:
            runtime.on_all(lambda: saved.read_all(held, divided.shapes, divided.weights()))
    return teacher


class _IntoHead(nn.Module):
    def forward(self, hidden: Tensor, weight: Tensor, batch: Batch) -> Sums:
        return {"hidden": hidden, "head": weight.detach()}


class DistillationLoss(ChunkedCrossEntropy):
    """(1 - weight) * cross-entropy + weight * temperature² * KL(teacher || student), a chunk of logits at a time."""

    def __init__(self, teacher: Decoder, weight: float, temperature: float) -> None:
        super().__init__()
        self.teacher_weight, self.temperature = weight, temperature
        self._teacher = [teacher]  # in a list, or it would count as a part of the student

    def forward(self, hidden: Tensor, weight: Tensor, batch: Batch, *_: Tensor) -> Any:
        if not self.training:
            return super().forward(hidden, weight, batch)
        (teacher,) = self._teacher
        with torch.no_grad():
            theirs = teacher(batch)
        # The two embeddings may be padded differently, and only the rows that both have are tokens.
        self._their_head = theirs["head"][: len(weight)]
        self._kl = kl = hidden.new_zeros((), dtype=torch.float32)
        total = super().forward(hidden, weight, batch, theirs["hidden"])
        del self._their_head, self._kl
        reshard(teacher)
        return {"cross_entropy": total, "kl": kl}

    def forward_chunk(self, hidden: Tensor, head: Tensor, targets: Tensor, total: Tensor, *theirs: Tensor) -> Tensor:
        if not theirs:
            return super().forward_chunk(hidden, head, targets, total)
        weight, temperature, shared = self.teacher_weight, self.temperature, len(self._their_head)
        logits, correct, counts = (hidden @ head.T).float(), targets.clamp(min=0), targets != IGNORE
        student = (logits[:, :shared] / temperature).log_softmax(dim=-1)
        teacher = ((theirs[0] @ self._their_head.T).float() / temperature).log_softmax(dim=-1)
        kl = (teacher.exp() * (teacher - student)).sum(dim=-1, keepdim=True).where(counts, 0).sum()
        logits = logits.log_softmax(dim=-1)
        cross_entropy = -logits.gather(1, correct).where(counts, 0).sum()
        total += (1 - weight) * cross_entropy + weight * temperature**2 * kl
        self._kl += kl

        gradient = logits.exp_().scatter_add_(1, correct, -counts.float()).mul_(1 - weight)
        gradient[:, :shared] += student.exp_().sub_(teacher.exp_()).mul_(weight * temperature)
        return gradient.to(hidden.dtype)
