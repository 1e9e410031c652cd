"""Write a task whose answers can be checked, sorting six digits: `python train/sorting.py FOLDER`."""

import json
import random
import sys
from pathlib import Path


def main(folder: Path) -> None:
    questions = [" ".join(f"{number:06d}") for number in random.Random(0).sample(range(10**6), 3200)]
    records = [{"question": question, "answer": " ".join(sorted(question.split()))} for question in questions]
    files = {
        "text": [{"text": question} for question in questions[:1000]],
        "solved": records[:1000],
        "prompts": records[1000:3000],
        "held-out": records[3000:],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
