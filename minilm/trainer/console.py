"""What the user sees of a run. Only the main rank prints."""

import shutil
import sys
from contextlib import suppress

from tqdm import tqdm

from minilm.config.layout import micro_steps
from minilm.data.stream import BatchStream, Position
from minilm.errors import printable
from minilm.run import Plan, StepStats
from minilm.runtime import Runtime


class Console:
    def __init__(self, plan: Plan, runtime: Runtime, own_model: bool) -> None:
        self.plan, self.runtime, self.own_model = plan, runtime, own_model
        self._bar: tqdm | None = None
        self._seconds_per_step: float | None = None

    def say(self, *lines: str) -> None:
        if self.runtime.is_main:
            with suppress(OSError):  # a closed pipe, a lost terminal or a full log is no reason to stop training
                tqdm.write("\n".join(map(printable, lines)), file=sys.stdout)
                sys.stdout.flush()

    def header(self, parameters: int, *only: str) -> str:
        plan, config, layout = self.plan, self.plan.config, self.runtime.layout
        steps, step_tokens = plan.record.steps, plan.global_batch_size * config.max_seq_len
        experts = f", top {config.experts_per_token} of {config.n_experts} experts" if config.use_moe else ""
        shape = f"{config.n_layers} layers of dim {config.dim}, {config.n_heads} heads ({config.n_kv_heads} KV), "
        shape += f"ffn {config.ffn_dim}{experts}"
        precision = "float32" if config.dtype == "float32" else f"{config.dtype} over float32 weights"
        epoch, is_mix = plan.record.epoch_tokens, len(plan.sources) > 1
        names = " + ".join(
            f"{source.weight:.1%} " * is_mix + source.name + f" ({len(source.files):,} files)" * (len(source.files) > 1)
            for source in plan.sources
        )
        validation = f"; validation on {plan.validation.tokens:,}" + ("" if config.val_path else " held out")
        epochs = f" ({steps * step_tokens / epoch:.2f} epochs)" if epoch else ""
        rows = {
            "model": f"{parameters:,} parameters: {'from model_fn' if self.own_model else shape}, "
            f"vocabulary {config.vocab_size:,}" + f", started from {config.init_from}" * bool(config.init_from),
            "data": f"{names}, {f'about {epoch:,} tokens' if epoch else 'of unknown size'}"
            + ("" if only else validation),
            "batch": f"{step_tokens:,} tokens per step: {layout.data_ranks} rank(s) x "
            f"{micro_steps(config, layout)} micro-step(s) x "
            f"{config.batch_size} sequences x {config.max_seq_len}",
            "schedule": f"{'' if steps == config.max_steps else 'about '}{steps:,} steps{epochs} of "
            f"{config.optimizer}, {config.lr_schedule} from {config.learning_rate:.3g} to {config.min_lr:.3g}",
            "device": f"{self.runtime.device}, {precision}, {'compiled' if config.compile == 'true' else 'eager'}, "
            + layout.describe(config.parallel),
            "folder": str(plan.folder.path),
        }
        return "\n".join(f"{name:9}{printable(rows[name])}" for name in only or rows)

    def begin(self, parameters: int) -> None:
        plan, steps = self.plan, self.plan.record.steps
        self.say(*self.header(parameters).splitlines())
        for source in plan.sources:
            if source.omissions:
                self.say(source.omissions)
            if not source.corpus.resumes_at_once:
                self.say(f"{source.name} cannot seek, so a resume reads up to its place; `minilm prepare` avoids that")
        if plan.previous:
            self.say(f"resuming from step {plan.first_step}" if plan.first_step else "no checkpoint; starting again")
            if (before := plan.previous.steps) != steps:
                verb = "extending" if steps > before else "shortening"
                self.say(f"{verb} the run from {before:,} to {steps:,} steps, on the new length's schedule")
        if self.runtime.is_main:
            plan.validation.tally.warn()
            if sys.stdout.isatty():
                columns, lines = shutil.get_terminal_size()  # tqdm shows nothing where the size is unknown
                layout = "{percentage:3.0f}% |{bar}| {n}/{total}{postfix}"
                self._bar = tqdm(
                    total=steps,
                    initial=plan.first_step,
                    file=sys.stdout,
                    bar_format=layout,
                    ncols=columns - 1,
                    nrows=lines,
                )

    def step(self, stats: StepStats) -> None:
        config, steps = self.plan.config, max(stats.step, self.plan.record.steps)
        # The first step warms up or compiles, so it says little about the rest.
        seconds, average = stats.step_time_ms / 1000, self._seconds_per_step
        average = seconds if average is None else 0.95 * average + 0.05 * seconds
        if stats.step > self.plan.first_step + 1:
            self._seconds_per_step = average
        speed = self.plan.global_batch_size * config.max_seq_len / average
        left = tqdm.format_interval((steps - stats.step) * average)
        status = f"loss {stats.loss:.4f}  {speed:,.0f} tokens/s  {left} left"
        if self._bar is not None:
            self._bar.total = steps
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(stats.step - self._bar.n)
        elif config.log_interval and (stats.step % config.log_interval == 0 or stats.step == 1):
            self.say(f"step {stats.step}/{steps}  {status}")
        if stats.val_loss is not None:
            self.say(f"step {stats.step}/{steps}  val_loss {stats.val_loss:.4f}  val_bpb {stats.val_bpb:.4f}")

    def data_read(self, stream: BatchStream, position: Position) -> None:
        if stream.tally.skipped:
            self.say(str(stream.tally))
        if is_mix := len(stream.sources) > 1:
            rows = sum(place.taken for place in position.places)
            for source, place in zip(stream.sources, position.places, strict=True):
                self.say(
                    f"{place.taken / rows:.1%} of the tokens ({place.taken * stream.seq_len:,}) came from {source.name}"
                )
        if stream.ended_by is not None:
            name = stream.ended_by.name if is_mix else "the data"
            self.say(f"{name} ended; its last {stream.unread_tokens:,} tokens fill no batch and were left unread")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
