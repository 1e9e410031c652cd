"""Made-up tasks, and a reference that scores one continuation at a time by lm-evaluation-harness's rules."""

import json
import math
import random

import torch

from tests.helpers import WORDS


def phrase(rng, most):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))


def quiz_rows(count, seed=0, words=12):
    rng = random.Random(seed)
    rows = []
    for index in range(count):
        choices = [f"{phrase(rng, 3)} {place}" for place in range(rng.randint(2, 4))]
        rows.append({"question": f"{phrase(rng, words)} {index}?", "choices": choices, "answer": rng.choice(choices)})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


@torch.no_grad()
def log_likelihood(model, tokenizer, context, continuation, length):
    """For a model and a tokenizer of `transformers`."""
    if context:
        before = tokenizer.encode(context.rstrip())
        after = tokenizer.encode(context + continuation)[len(before) :]
    else:
        before = [tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id]
        after = tokenizer.encode(continuation, add_special_tokens=False)
    logits = model(torch.tensor([(before + after)[-length - 1 : -1]])).logits[0, -len(after) :]
    return logits.log_softmax(-1)[range(len(after)), after].sum().item(), logits.argmax(-1).tolist() == after


def quiz_scores(model, tokenizer, rows, length):
    right, right_by_character, nats, size = [], [], 0, 0
    for row in rows:
        context, choices, answer = f"Question: {row['question']}\nAnswer:", row["choices"], row["answer"]
        values = {each: log_likelihood(model, tokenizer, context, " " + each, length)[0] for each in choices}
        right.append(max(choices, key=values.get) == answer)
        right_by_character.append(max(choices, key=lambda each: values[each] / len(each)) == answer)
        nats, size = nats - values[answer], size + len(f" {answer}".encode())
    accuracy = sum(right) / len(rows)
    return {
        "accuracy": accuracy,
        "accuracy_norm": sum(right_by_character) / len(rows),
        "stderr": math.sqrt(accuracy * (1 - accuracy) / (len(rows) - 1)),
        "chance": sum(1 / len(row["choices"]) for row in rows) / len(rows),
        "bpb": nats / math.log(2) / size,
        "count": len(rows),
    }
