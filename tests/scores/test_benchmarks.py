"""The tasks that have a name, through the real `datasets`, from a stand-in for the hub on this machine."""

import json
import subprocess
import sys

import pytest

from tests.hub import environment_for, serving

pytestmark = pytest.mark.slow
ARC = {"question": "Why?", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"}
SCIQ = {"question": "Why?", "correct_answer": "d", "support": ""} | {f"distractor{n}": str(n) for n in (1, 2, 3)}
STORY = {"activity_label": "Tea", "ctx_a": "Boil it.", "ctx_b": "she", "endings": ["pours.", "sings."], "label": "0"}
GAP = {"sentence": "As _ fell.", "option1": "it", "option2": "he", "answer": "2"}
EXAM = {"question": "一加一 ", "A": "1", "B": "2", "C": "3", "D": "4", "answer": "B"}
EXAM_PROMPT = "以下是中国关于逻辑学的单项选择题，请选出其中的正确答案。\n\n一加一\nA. 1\nB. 2\nC. 3\nD. 4\n答案："
ASKED = "Question: Why?\nAnswer:"

# As lm-eval 0.4.13 has them: the repository, configuration and split; then a row, and its right choice.
TASKS = {
    "arc_easy": ("allenai/ai2_arc", "ARC-Easy", "test", ARC, [ASKED, " y"]),
    "arc_challenge": ("allenai/ai2_arc", "ARC-Challenge", "test", ARC | {"answerKey": "A"}, [ASKED, " x"]),
    "piqa": (
        "baber/piqa",
        "default",
        "validation",
        {"goal": "Why?", "sol1": "x", "sol2": "y", "label": 0},
        [ASKED, " x"],
    ),
    "sciq": ("allenai/sciq", "default", "test", SCIQ, ["\n" + ASKED, " d"]),
    "hellaswag": ("Rowan/hellaswag", "default", "validation", STORY, ["Tea: Boil it. She", " pours."]),
    "winogrande": ("allenai/winogrande", "winogrande_xl", "validation", GAP, ["As he", " fell."]),
    "lambada": ("EleutherAI/lambada_openai", "default", "test", {"text": "The very end"}, ["The very", " end"]),
    "blimp": (
        "nyu-mll/blimp",
        "wh_island",
        "train",
        {"sentence_good": "I am.", "sentence_bad": "I is."},
        ["", " I am."],
    ),
    "ceval": ("ceval/ceval-exam", "logic", "val", EXAM, [EXAM_PROMPT, " B"]),
}
# Reading all 119 subjects would take minutes, so the two tasks that have many keep one each.
PROGRAM = """
import json, sys
from minilm import Config
from minilm.scores.tasks import BENCHMARKS, open_tasks
sizes = {name: len(subsets) for name, subsets in BENCHMARKS.items() if subsets[1:]}
for name in sizes:
    BENCHMARKS[name] = [each for each in BENCHMARKS[name] if each.configuration in ("wh_island", "logic")]
tasks = open_tasks(sys.argv[1:], Config())
print(json.dumps([sizes, {name: [each.choices[each.answer] for each in own] for name, own in tasks.items()}]))
"""


def repositories():
    """Each split but the right one has two rows."""
    found, configs = {}, {}
    for repository, configuration, wanted, row, _ in TASKS.values():
        paths = {split: f"{configuration}/{split}.jsonl" for split in dict.fromkeys(["train", "test", wanted])}
        files = found.setdefault(repository, {})
        files |= {path: (json.dumps(row) + "\n").encode() * (1 + (split != wanted)) for split, path in paths.items()}
        data_files = [{"split": split, "path": path} for split, path in paths.items()]
        configs.setdefault(repository, []).append({"config_name": configuration, "data_files": data_files})
        files["README.md"] = f"---\n{json.dumps({'configs': configs[repository]})}\n---\n".encode()
    return found


def test_each_name_gives_its_split_in_its_prompt_and_then_needs_no_hub(tmp_path):
    command = [sys.executable, "-c", PROGRAM, *TASKS]
    with serving(repositories()) as hub:
        environment = environment_for(hub, tmp_path)
        online = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert online.returncode == 0, online.stderr
    assert json.loads(online.stdout) == [{"blimp": 67, "ceval": 52}, {name: [each[4]] for name, each in TASKS.items()}]
    offline = subprocess.run(command, env=environment | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert offline.stdout == online.stdout, offline.stderr


def test_a_benchmark_that_the_hub_lacks_gets_one_message(reference_run, tmp_path):
    command = [sys.executable, "-m", "minilm", "eval", reference_run.out_dir, "--tasks", "piqa"]
    with serving({}) as hub:
        done = subprocess.run(command, env=environment_for(hub, tmp_path), capture_output=True, text=True, timeout=100)
    assert done.returncode == 2 and done.stderr.startswith("minilm: cannot read hf:baber/piqa::validation: ")
