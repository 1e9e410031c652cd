"""What the loop does when a step goes wrong."""

from dataclasses import dataclass
from typing import NoReturn

from minilm.batch import Batch
from minilm.checkpoint import Saver
from minilm.config.settings import stored_settings
from minilm.errors import Diverged, MinilmError, log
from minilm.guard import Incident, Verdict, record_incident
from minilm.guard.incidents import RECORDED_IN_A_ROW
from minilm.guard.judge import is_usable
from minilm.run import Plan
from minilm.trainer.progress import Progress
from minilm.trainer.step import Learner, Measurement


@dataclass
class Recovery:
    """All but `salvage` are collective."""

    plan: Plan
    learner: Learner
    progress: Progress
    saver: Saver

    def record_skip(self, verdict: Verdict, measured: Measurement, batch: Batch, loss_scale: float) -> str:
        """Write an incident, and return a line for the user."""
        plan, learner, step = self.plan, self.learner, self.progress.step
        message = f"step {step} skipped: {verdict.value}"
        if self.progress.guard.failures_in_a_row > RECORDED_IN_A_ROW:
            return message
        incident = Incident(
            step=step,
            reason=verdict.value,
            loss=str(measured.loss),
            grad_norm=str(measured.grad_norm),
            loss_scale=loss_scale,
            world_size=learner.runtime.layout.data_ranks,
            config=stored_settings(plan.config),
            hooks=learner.hooks.names,
        )
        evidence = (batch, measured.local_loss.item(), learner.parameters, learner.weights_to_save(), plan.tokenizer)
        try:
            folder = record_incident(plan.folder.incidents, incident, *evidence, learner.runtime)
        except MinilmError as error:  # losing the record is no reason to lose the run
            return f"{message}; it was not recorded: {error}"
        return f"{message}; see {folder}"

    def weights_work(self) -> bool:
        """When a run must stop on a skipped step: was that the batch's fault, or are the weights ruined?"""
        config, runtime = self.plan.config, self.learner.runtime
        ranks = runtime.layout.data_ranks
        sequence = next(
            self.plan.validation.batches(config.max_seq_len, 1, config.document_mask, runtime.data_rank, ranks)
        )
        batch = sequence.map(lambda row: row.repeat(self.plan.global_batch_size // ranks, 1))  # a step's shape
        measured = self.learner.measure(batch, self.progress.step, loss_scale=1)
        self.learner.discard()
        return is_usable(measured.loss, measured.grad_norm)

    def give_up(self, cause: str) -> NoReturn:
        """Leave the newest proven checkpoint as the one to resume from, and say how."""
        config, shelf = self.plan.config, self.saver.shelf

        def go_back() -> int:
            shelf.set_aside(shelf.newest_proven(), "diverged")
            return shelf.newest_proven()

        self.saver.wait()
        proven = self.learner.runtime.on_rank(0, go_back)
        advice = f"Run the same command with a --learning_rate below {config.learning_rate:.3g}"
        if config.dtype == "float16":
            advice += ", or with --dtype bfloat16 or float32,"
        advice += f" to continue from step {proven}, the last proven checkpoint" if proven else " to start again"
        if self.plan.folder.incidents.steps():
            advice += f". `minilm replay` on a folder in {self.plan.folder.incidents.root} shows where it began"
        raise Diverged(f"training diverged at step {self.progress.step}: {cause}. {advice}")

    def salvage(self, all_ranks: bool) -> None:
        """Save the last finished step without a word to the other ranks, which may never answer."""
        progress, guard = self.progress, self.progress.guard
        if progress.step == self.plan.first_step or self.saver.failed:
            return
        try:
            if not progress.intact or guard.failures_in_a_row or guard.spikes:
                cause = "steps were being skipped" if progress.intact else "an update was half done"
                log.warning("step %d was not saved: %s", progress.step, cause)
            elif self.saver.salvage(progress.step, progress.contents(self.learner), all_ranks):
                log.warning("saved step %d", progress.step)
        except Exception as error:  # must not hide the failure that led here
            log.warning("could not save step %d: %s", progress.step, error)
