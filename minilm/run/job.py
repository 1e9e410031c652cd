"""A job is one invocation of training: it begins a run, or resumes one."""

from dataclasses import dataclass
from typing import Any

from minilm.config.spec import Spec
from minilm.data.packing import AnyPacker
from minilm.data.source import Source
from minilm.data.stream import BatchStream
from minilm.data.tokenizer import Tokenizer
from minilm.data.validation import AnyValidationSet
from minilm.run.folder import RunFolder
from minilm.run.record import RunRecord, stops_of
from minilm.runtime.group import Runtime


@dataclass(frozen=True, kw_only=True)
class Job:
    """Everything that `set_up` has decided. No model has been built yet, and nothing has been written."""

    spec: Spec
    runtime: Runtime
    tokenizer: Tokenizer
    sources: list[Source]
    packer: AnyPacker
    validation: AnyValidationSet
    scorer: Any  # the evaluator of `--eval_tasks`, or None
    folder: RunFolder
    progress_found: object  # the folder's state at set-up, to notice if another job has trained there since
    record: RunRecord
    resumed: RunRecord | None  # the record already in the folder, if the run is resumed
    first_step: int  # the step of the checkpoint to start from, or 0

    @property
    def starts_from_parent(self) -> bool:
        return self.record.branch is not None and self.first_step == self.record.start.step

    @property
    def stops(self) -> set[int]:
        """The tokens that end what the model writes."""
        return {self.tokenizer.eos_id, *stops_of(self.record.inherited)}

    def batch_stream(self) -> BatchStream:
        spec, runtime = self.spec, self.runtime
        return BatchStream(
            sources=self.sources,
            packer=self.packer,
            global_batch_size=spec.global_batch_size,
            seed=spec.config.seed,
            epochs=spec.epochs,
            max_bad_records=spec.config.max_bad_records,
            num_workers=spec.config.num_workers,
            may_narrow=not spec.compile and spec.layout.axes.keys() <= {"ep"},  # other axes need a fixed shape
            dp_rank=runtime.dp_rank,
            dp=runtime.layout.dp,
            padding=spec.padding,
            rank=runtime.rank,
            world_size=runtime.world_size,
            on_rank=runtime.on_rank,
            on_all=runtime.on_all,
        )
