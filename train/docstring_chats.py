"""`python train/docstring_chats.py FILE.jsonl` writes conversations made from Python's docstrings, for the demo."""

import importlib
import inspect
import json
import sys
from collections.abc import Iterator
from pathlib import Path

MODULES = ["base64", "functools", "glob", "heapq", "json", "math", "random", "re", "shutil", "statistics", "textwrap"]
QUESTIONS = ["What does {} do?", "What is {}?", "Explain {}.", "Tell me about {}."]


def conversations() -> Iterator[list[dict[str, str]]]:
    for module in map(importlib.import_module, MODULES):
        for name, member in inspect.getmembers(module, inspect.isroutine):
            summary = " ".join((member.__doc__ or "").strip().split("\n\n")[0].split())
            if not name.startswith("_") and 0 < len(summary) <= 120:  # so that it fits the demo's short context
                for question in QUESTIONS:
                    asked = question.format(f"{module.__name__}.{name}")
                    yield [{"role": "user", "content": asked}, {"role": "assistant", "content": summary}]


if __name__ == "__main__":
    with Path(sys.argv[1]).open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"messages": messages}) + "\n" for messages in conversations())
