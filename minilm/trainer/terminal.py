"""What a run prints: its header, its progress, and a warning if it has to wait for data."""

import shutil
import statistics
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from tqdm import tqdm

from minilm.config.settings import reads_examples
from minilm.config.spec import Spec
from minilm.errors import log, printable
from minilm.optim.optimizer import repeat_decay
from minilm.run.job import Job
from minilm.run.metrics import StepStats

_TRAINING = (
    *("learning_rate", "min_lr", "lr_schedule", "warmup_iters", "decay_iters", "adam_betas"),
    *("weight_decay", "repeat_decay", "grad_clip", "aux_loss_weight", "bias_update_speed", "dpo_beta"),
)
_LONG_WAIT_MS, _LARGE_SHARE = 2000, 0.1  # the wait for data that earns a warning: in all, and as a share of the time


def header(job: Job, parameters: int, of_weights: str = "", of_data: str = "") -> list[str]:
    """Return the lines that say what a run will do. `of_weights` and `of_data` add to the model and data lines."""
    spec, shape, layout = job.spec, job.spec.model, job.spec.layout
    keys = f"latent {shape.kv_lora_rank}" if shape.kv_lora_rank else f"{shape.n_kv_heads} KV"
    model = f"{shape.n_layers} layers of dim {shape.dim}, {shape.n_heads} heads ({keys}), ffn {shape.ffn_dim}"
    if shape.use_moe:
        model += f", top {shape.experts_per_token} of {shape.n_experts} experts"
    hooks = job.record.hooks
    if "model_fn" in hooks:
        model = f"from model_fn, {hooks['model_fn']}"
    model = f"{parameters:,} parameters: {model}, vocabulary {shape.vocab_size:,}"
    has_trained_one = not (spec.config.tokenizer or job.resumed or job.record.branch)
    model += " (trained on this data)" * has_trained_one + of_weights

    names = []
    for source in job.sources:
        weight = f"{source.weight:.1%} " if len(job.sources) > 1 else ""
        names.append(weight + source.name + (f" ({len(source.files):,} files)" if len(source.files) > 1 else ""))
    remarks = [remark for source in job.sources for remark in source.remarks(not spec.config.val_path)]
    if job.validation.tally.skipped:
        remarks.append(f"for validation, {job.validation.tally}")
    epoch = job.record.epoch_tokens
    size = f"about {epoch:,} tokens" if epoch else "of unknown size"
    steps = f"{spec.steps:,} steps" if spec.steps == spec.max_steps else f"about {spec.steps:,} steps"
    if epoch:
        steps += f" ({(spec.start.read + spec.tokens_at(spec.steps) - spec.start.tokens) / epoch:.2f} epochs)"
    peak, final = (rate * hooks.get("rate_ratio", 1) for rate in (spec.learning_rate, spec.min_lr))
    rates = f"at {peak:.3g}" if spec.config.lr_schedule == "constant" else f"from {peak:.3g} to {final:.3g}"
    decay = 0 if "optimizer_fn" in hooks else repeat_decay(spec, spec.steps)
    if decay > spec.config.weight_decay:
        rates += f"; as the data repeats, weight decay rises to {decay:.3g}"
    optimizer = f"{hooks['optimizer_fn']} from optimizer_fn" if "optimizer_fn" in hooks else spec.config.optimizer
    precision = "float32" if spec.dtype == "float32" else f"{spec.dtype} over float32 weights"
    at_most = "" if spec.config.packing else "up to "
    padding = f", of which {spec.padding} sequence(s) are padding" if spec.padding else ""
    return [
        f"model    {model}",
        f"data     {' + '.join(names)}{of_data}, {size}; {_validation(job)}",
        *(f"         {remark}" for remark in remarks),
        f"batch    {at_most}{spec.tokens_per_step:,} tokens per step: "
        f"{layout.dp} rank(s) x {spec.micro_steps} micro-step(s) x "
        f"{spec.batch_size} sequences x {shape.max_seq_len}{padding}",
        f"schedule {steps} of {optimizer}, {spec.config.lr_schedule} {rates}",
        f"device   {job.runtime.device}, {precision}, {'compiled' if spec.compile else 'eager'}, {layout}",
        f"folder   {job.folder.path}",
        *(f"{'' if number else 'start':9}{line}" for number, line in enumerate(_start(job))),
    ]


def _validation(job: Job) -> str:
    data, given = job.validation, job.spec.config.val_path
    has_split = any(source.validates_on_its_split for source in job.sources)
    if data.tokens:
        return f"validation on {data.tokens:,}" + (
            "" if given else " of the validation split" if has_split else " held out"
        )
    if data.tally.skipped:
        cause = "what was held out cannot be used"
    elif job.record.data.earlier or given or has_split:
        cause = "the run may have trained already on all that it could validate on"
    else:
        cause = f"the data has too few different {'prompts' if reads_examples(job.spec.config) else 'documents'}"
    return f"no validation, since {cause}; to have one, give {'another ' * bool(given)}--val_path"


def _start(job: Job) -> Iterator[str]:
    """Yield the header's lines about where the job starts, unless that is the beginning of a new run."""
    spec, branch = job.spec, job.record.branch
    if branch and job.starts_from_parent:
        yield f"branching from step {job.first_step} of {branch.parent}"
        for source, kept in zip(job.sources, branch.sources, strict=True):
            yield f"{source.name} {'goes on from where it was' if kept else 'is new, and starts at its beginning'}"
            if not (kept or source.choices.holds_out or source.open_validation or spec.config.val_path):
                yield "none of it is held out, since the parent may have trained on it; to validate, give --val_path"
    elif job.resumed:
        yield f"resuming from step {job.first_step}" if job.first_step else "anew, since the run has no checkpoint"
        if (before := job.resumed.steps) != spec.steps:
            verb = "extending" if spec.steps > before else "shortening"
            yield f"{verb} the run from {before:,} to {spec.steps:,} steps, on the new length's schedule"
    if any(each.step == job.first_step and each.rate is not None for each in spec.extensions[-1:]):
        yield "the rate had decayed, so it warms up again"


def warn_of_idle_settings(spec: Spec) -> None:
    config = spec.config
    if config.sample_prompt and not spec.writes_samples:
        log.warning("there will be no samples under --tp, --cp or --pp; use `minilm generate` on the checkpoints")
    decay = config.decay_iters if config.lr_schedule in ("linear", "cosine") else None
    if decay is not None and (decay * spec.steps if decay < 1 else decay) <= max(1, spec.start.step):
        log.warning(
            "the rate is min_lr throughout, since --decay_iters %g is the step that reaches it; omit that", decay
        )


def unused_changes(job: Job) -> list[str]:
    """Return a notice, for a run with nothing left to do, of changed training settings that will have no effect."""
    before, now = job.resumed.settings if job.resumed else {}, job.record.settings
    changes = [
        f"{name} was {before[name]}, not {now[name]}" for name in _TRAINING if before.get(name, now[name]) != now[name]
    ]
    advice = "use another --out_dir or --overwrite; to go on from it, add --branch_from and a greater length"
    return [f"{', and '.join(changes)}. That changes nothing now: to train anew, {advice}"] if changes else []


class ProgressBar:
    """Shows progress as a bar on a terminal, and elsewhere as a line every `log_interval` steps."""

    def __init__(self, spec: Spec, first_step: int) -> None:
        self._spec, self._first_step = spec, first_step
        self._recent_ms: deque[float] = deque(maxlen=30)
        self._recent_speeds: deque[float] = deque(maxlen=30)
        self._bar = None
        if sys.stdout.isatty():
            columns, lines = shutil.get_terminal_size()  # tqdm shows nothing where the size is unknown
            style = "{percentage:3.0f}% |{bar}| {n}/{total}{postfix}"
            self._bar = tqdm(
                total=spec.steps, initial=first_step, file=sys.stdout, bar_format=style, ncols=columns - 1, nrows=lines
            )

    def show(self, stats: StepStats) -> None:
        steps, interval = max(stats.step, self._spec.steps), self._spec.config.log_interval
        if stats.step > self._first_step + 1:  # the first warms up or compiles, so it says nothing about the rest
            self._recent_ms.append(stats.step_time_ms)
            self._recent_speeds.append(stats.tokens_per_s)
        status = f"loss {stats.loss:.4f}  lr {stats.lr:.3g}  grad_norm {stats.grad_norm:.3g}"
        if len(self._recent_ms) > 1:
            seconds = statistics.median_low(self._recent_ms) / 1000  # a median, so one slow step does not move it
            left = tqdm.format_interval((steps - stats.step) * seconds)
            status += f"  {statistics.median_high(self._recent_speeds):,.0f} tokens/s  {left} left"
        if self._bar is not None:
            self._bar.total = steps
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(stats.step - self._bar.n)
        elif interval and (stats.step % interval == 0 or stats.step == 1):
            say(f"step {stats.step}/{steps}  {status}")

    def close(self) -> None:
        if self._bar is not None:
            with suppress(OSError):
                self._bar.close()
            self._bar = None


class DataWatch:
    """Warns, once in a job, if the data cannot keep up with training."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._waited_ms = self._total_ms = 0.0
        self._has_spoken = False

    def advice(self, stats: StepStats, wait_ms: float) -> list[str]:
        if self._has_spoken or stats.step == self._job.first_step + 1:  # nothing can be read ahead of the first
            return []
        self._waited_ms += wait_ms
        self._total_ms += stats.step_time_ms
        if self._waited_ms < max(_LONG_WAIT_MS, _LARGE_SHARE * self._total_ms):
            return []
        self._has_spoken = True
        workers = f"--num_workers {self._job.spec.config.num_workers + 1}"
        if reads_examples(self._job.spec.config):
            remedy = f"Try {workers}"
        elif all(source.tokenised for source in self._job.sources):
            remedy = f"These are token files already, as from `minilm prepare`, so try a faster disk, or {workers}"
        else:
            remedy = (
                f"`minilm prepare` tokenises it once, into files that read over ten times as fast; or try {workers}"
            )
        share = self._waited_ms / self._total_ms
        return [f"the data cannot keep up: the steps so far have spent {share:.0%} of their time waiting. {remedy}"]


def say(*lines: str) -> None:
    with suppress(OSError):  # a closed pipe, a lost terminal or a full log is no reason to stop training
        for line in lines:
            tqdm.write(printable(line), file=sys.stdout)
        sys.stdout.flush()
