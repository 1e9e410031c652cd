"""What a run prints: the lines that it starts with, its progress, and a word if the data holds it up."""

import shutil
import statistics
import sys
from collections import deque
from contextlib import suppress

from tqdm import tqdm

from minilm.config.spec import Spec
from minilm.errors import InputError, printable
from minilm.run.metrics import StepStats
from minilm.run.setup import Setup

_TRAINING = (
    *("learning_rate", "min_lr", "lr_schedule", "warmup_iters", "decay_iters", "adam_betas"),
    *("weight_decay", "grad_clip", "aux_loss_weight", "bias_update_speed", "dpo_beta"),
)
_LONG_WAIT_MS, _LARGE_SHARE = 2000, 0.1  # of waiting for data, in all and of the steps' time


def header(setup: Setup, parameters: int, own_model: bool = False, trained: int = 0) -> list[str]:
    """The lines that say what a run is about to do."""
    spec, shape, layout = setup.spec, setup.spec.model, setup.spec.layout
    keys = f"latent {shape.kv_lora_rank}" if shape.kv_lora_rank else f"{shape.n_kv_heads} KV"
    model = f"{shape.n_layers} layers of dim {shape.dim}, {shape.n_heads} heads ({keys}), ffn {shape.ffn_dim}"
    if shape.use_moe:
        model += f", top {shape.experts_per_token} of {shape.n_experts} experts"
    own = setup.record.own
    if own_model:
        model = f"from model_fn, {own['model_fn']}"
    model = f"{parameters:,} parameters: {model}, vocabulary {shape.vocab_size:,}"
    if spec.init_from:
        model += f", started from {spec.init_from}"
    if spec.lora_rank:
        model += f"; frozen{' in NF4' if spec.quantize == 'nf4' else ''}, with LoRA of rank {spec.lora_rank}"
        model += f" ({trained:,} parameters)" if trained else ""

    names = []
    for source in setup.sources:
        weight = f"{source.weight:.1%} " if len(setup.sources) > 1 else ""
        names.append(weight + source.name + (f" ({len(source.files):,} files)" if len(source.files) > 1 else ""))
    epoch = setup.record.epoch_tokens
    size = f"about {epoch:,} tokens" if epoch else "of unknown size"
    if spec.stage != "pretrain":
        names[-1] += f", for {spec.stage} in {'ChatML' if _is_chatml(setup) else 'the chat template'}"
    steps = f"{spec.steps:,} steps" if spec.steps == spec.max_steps else f"about {spec.steps:,} steps"
    if epoch:
        steps += f" ({(spec.start.read + spec.tokens_at(spec.steps) - spec.start.tokens) / epoch:.2f} epochs)"
    peak, final = (rate * own.get("rate_ratio", 1) for rate in (spec.learning_rate, spec.min_lr))
    rates = f"at {peak:.3g}" if spec.lr_schedule == "constant" else f"from {peak:.3g} to {final:.3g}"
    optimizer = f"{own['optimizer_fn']} from optimizer_fn" if "optimizer_fn" in own else spec.optimizer
    precision = "float32" if spec.dtype == "float32" else f"{spec.dtype} over float32 weights"
    at_most = "" if spec.as_config().packing else "up to "
    padding = f", of which {spec.padding} sequence(s) are padding" if spec.padding else ""
    return [
        f"model    {model}",
        f"data     {' + '.join(names)}, {size}; {_validation(setup)}",
        *(f"         {remark}" for each in setup.sources for remark in each.remarks(not spec.as_config().val_path)),
        f"batch    {at_most}{spec.tokens_per_step:,} tokens per step: "
        f"{layout.dp} rank(s) x {spec.micro_steps} micro-step(s) x "
        f"{spec.batch_size} sequences x {shape.max_seq_len}{padding}",
        f"schedule {steps} of {optimizer}, {spec.lr_schedule} {rates}",
        f"device   {setup.runtime.device}, {precision}, {'compiled' if spec.compile else 'eager'}, {layout}",
        f"folder   {setup.folder.path}",
    ]


def _is_chatml(setup: Setup) -> bool:
    """Whether the model had no template, and was given none."""
    chat = setup.record.inherited["chat"]
    return bool(chat["added_tokens"]) and not chat["source"]


def _validation(setup: Setup) -> str:
    data, given = setup.validation, setup.spec.as_config().val_path
    has_split = any(source.validates_on_its_split for source in setup.sources)
    if data.tokens:
        return f"validation on {data.tokens:,}" + (
            "" if given else " of the validation split" if has_split else " held out"
        )
    if data.tally.skipped:
        cause = "what was held out cannot be used"
    elif setup.record.data.earlier or given or has_split:
        cause = "the run may have trained already on all that it could validate on"
    else:
        cause = f"the data has too few different {'documents' if setup.spec.stage == 'pretrain' else 'prompts'}"
    return f"no validation, since {cause}; to have one, give {'another ' * bool(given)}--val_path"


def unused_changes(setup: Setup) -> list[str]:
    """For a run that has nothing left to do: the settings of training that differ from those it had."""
    with suppress(InputError):  # its config.yaml is lost
        before, now = vars(setup.folder.config()), vars(setup.spec.as_config())
        changes = [f"{name} was {before[name]}, not {now[name]}" for name in _TRAINING if before[name] != now[name]]
        if changes:
            advice = "use another --out_dir or --overwrite; to go on from it, add --branch_from and a greater length"
            return [f"{', and '.join(changes)}. That changes nothing now: to train anew, {advice}"]
    return []


class ProgressBar:
    """A bar on a terminal, and elsewhere a line every `log_interval` steps."""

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
        steps, interval = max(stats.step, self._spec.steps), self._spec.log_interval
        if stats.step > self._first_step + 1:  # the first warms up or compiles, so it says nothing about the rest
            self._recent_ms.append(stats.step_time_ms)
            self._recent_speeds.append(stats.tokens_per_s)
        status = f"loss {stats.loss:.4f}  lr {stats.lr:.3g}  grad_norm {stats.grad_norm:.3g}"
        if len(self._recent_ms) > 1:
            seconds = statistics.median_low(self._recent_ms) / 1000  # which one slow step does not move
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
    """Says once in a job that the data cannot keep up."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._waited_ms = self._total_ms = 0.0
        self._has_spoken = False

    def advice(self, stats: StepStats, wait_ms: float) -> list[str]:
        if self._has_spoken or stats.step == self._setup.first_step + 1:  # nothing can be read ahead of the first
            return []
        self._waited_ms += wait_ms
        self._total_ms += stats.step_time_ms
        if self._waited_ms < max(_LONG_WAIT_MS, _LARGE_SHARE * self._total_ms):
            return []
        self._has_spoken = True
        workers = f"--num_workers {self._setup.spec.num_workers + 1}"
        if self._setup.spec.stage != "pretrain":
            remedy = f"Try {workers}"
        elif all(source.tokenised for source in self._setup.sources):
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
