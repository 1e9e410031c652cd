"""lm-eval on local files, with its own prompts. `bench.scores` runs this in a process of its own."""

import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import PreTrainedTokenizerFast

# By a file's stem: the harness's definition of the task, and the split that it reads.
DEFINITIONS = {
    "arc_easy": ("arc/arc_easy.yaml", "test"),
    "blimp": ("blimp/_template_yaml", "train"),
    "lambada": ("lambada/lambada_openai.yaml", "test"),
    "piqa": ("piqa/piqa.yaml", "validation"),
    "sciq": ("sciq/sciq.yaml", "test"),
}


def define(file: Path, folder: Path) -> str:
    """Write a task that is the harness's own but for where its data lies, and return its name."""
    definition, split = DEFINITIONS[file.stem]
    task = {"include": str(Path(lm_eval.__file__).parent / "tasks" / definition), "task": f"local_{file.stem}"}
    data = {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": {split: str(file)}}}
    splits: dict[str, object] = {"tag": [], "training_split": None, "validation_split": None, "test_split": split}
    (folder / f"{file.stem}.yaml").write_text(json.dumps(task | data | splits))
    return task["task"]


def main() -> None:
    model, device, batch_size, out, *files = sys.argv[1:]
    # The model's own class, in `transformers` 5, drops the step of SmolLM2's tokenizer.json that splits digits.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    loaded = HFLM(model, tokenizer=tokenizer, device=device, dtype="float32", batch_size=int(batch_size))
    with TemporaryDirectory() as folder:
        names = [define(Path(file), Path(folder)) for file in files]
        manager = TaskManager(include_path=folder, include_defaults=False)
        began = time.perf_counter()
        found = lm_eval.simple_evaluate(loaded, tasks=names, task_manager=manager, bootstrap_iters=0)
        seconds = time.perf_counter() - began
    tasks = {}
    for name in names:
        samples = sorted(found["samples"][name], key=lambda sample: sample["doc_id"])
        tasks[name.removeprefix("local_")] = {
            "accuracy": found["results"][name]["acc,none"],
            "accuracy_norm": found["results"][name].get("acc_norm,none"),
            "log_likelihoods": [value for sample in samples for value, _ in sample["filtered_resps"]],
        }
    Path(out).write_text(json.dumps({"seconds": seconds, "tasks": tasks}))


if __name__ == "__main__":
    main()
