"""`--eval_tasks`: an evaluator that scores the model while it trains."""

import re
from functools import partial

from tqdm import tqdm

from minilm.config.settings import Config
from minilm.data.paths import absolute_sources
from minilm.errors import printable
from minilm.run.job import Job
from minilm.runtime.group import Runtime
from minilm.scores.benchmarks import BENCHMARKS
from minilm.scores.scoring import EncodedTask
from minilm.scores.tasks import open_tasks
from minilm.trainer.step import TrainState


class Scorer:
    """Every rank must construct and call this. The tasks are read at once, so that a bad one costs no training."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        entries = config.eval_tasks
        self._tasks = runtime.on_rank(0, lambda: open_tasks(entries, config, "eval_tasks"))
        self._encoded: dict[str, EncodedTask] = {}
        self.entries = [each if each in BENCHMARKS else absolute_sources([each], "eval_tasks")[0] for each in entries]

    def __call__(self, job: Job, state: TrainState) -> dict[str, float]:
        spec, runtime = job.spec, job.runtime
        metrics: dict[str, float] = {}
        context = job.record.passed_on()["context"]
        self._encoded = self._encoded or {
            name: EncodedTask(questions, job.tokenizer, context) for name, questions in self._tasks.items()
        }
        for name, task in self._encoded.items():
            progress = partial(
                tqdm, desc=printable(name), delay=2, leave=False, disable=None if runtime.is_main else True
            )
            # No more tokens at once than in training, so that the run's memory is enough.
            found = task.likelihoods(state.model.module, runtime, spec.batch_size * spec.model.max_seq_len, progress)
            scores = task.scores(found)
            key = re.sub(r"[^\w ./-]", "_", name)  # MLflow takes no other characters
            metrics |= {f"score/{key}": scores["accuracy"], f"score_bpb/{key}": scores["bpb"]}
        return metrics
