"""`minilm grpo`, against REINFORCE on `transformers`, and with rewards as people write them for TRL."""

import json
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from minilm import InputError, Trainer, dry_run
from minilm.finetune.grpo.rewards import exact, number
from tests.finetune.parts import assert_close, their_model, turns, write_records
from tests.helpers import as_flags, assert_same_run, checkpoints, column, curve, spawn, stream_of, succeed, whole

QUESTIONS = [{"question": f"the cat {index}", "answer": str(index), "level": index % 3} for index in range(40)]


def length(completions, **_):
    return [len(each) / 10 for each in completions]


@pytest.fixture
def grpo(tuning, tmp_path):
    def make(records=QUESTIONS, **changes):
        paths = {"data_path": write_records(tmp_path / "prompts.jsonl", records)}
        paths["val_path"] = write_records(tmp_path / "val.jsonl", [{"question": "a dog", "answer": "1", "level": 0}])
        return tuning("grpo", **paths | {"num_generations": 3, "max_new_tokens": 12, "max_seq_len": 64} | changes)

    return make


def fit(config, reward=length):
    Trainer(config, reward_fn=reward).fit()
    return config


def gradients_at(step, config, reward=length):
    trainer = Trainer(config, reward_fn=reward)
    for stats in trainer.steps():
        if stats.step == step:
            return {name: whole(each.grad) for name, each in trainer.model.named_parameters() if each.requires_grad}


def recording(calls, reward=length):
    def recorded(**arguments):
        calls.append(arguments)
        return reward(**arguments)

    return recorded


@pytest.mark.parametrize("changes", [{"batch_size": 4, "max_seq_len": 80}, {"temperature": 0.6, "max_seq_len": 192}])
def test_the_gradient_is_that_of_reinforce_with_the_groups_mean(grpo, changes):
    def reward(completions, level, **_):
        """Some groups are all alike, and some answers have no reward."""
        return [
            None if at % 5 == 0 else len(text) * kind
            for at, (text, kind) in enumerate(zip(completions, level, strict=True))
        ]

    config, calls = grpo(grad_clip=0, max_new_tokens=30, **changes), []
    found = gradients_at(1, config, recording(calls, reward))
    (model, tokenizer), call = their_model(config.init_from), calls[1]  # the first was the validation's
    rewards = torch.tensor([math.nan if each is None else each for each in reward(**call)]).view(4, 3)
    advantages = (rewards - rewards.nanmean(dim=1, keepdim=True)).nan_to_num().flatten()
    assert 0 < advantages.count_nonzero() < 9
    for question, ids, advantage in zip(call["prompts"], call["completion_ids"], advantages, strict=True):
        prompt = tokenizer.apply_chat_template(turns(question), add_generation_prompt=True)["input_ids"]
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / config.temperature
        likelihood = logits.log_softmax(-1)[range(len(ids)), ids].sum()
        (-advantage * likelihood / sum(map(len, call["completion_ids"]))).backward()
    assert_close(found, {name.removeprefix("model."): each.grad for name, each in model.named_parameters()}, 1e-4)

    line, stops = curve(config)[0], tokenizer.convert_tokens_to_ids(["<|close|>", "<|endoftext|>"])
    assert (line["reward"], line["loss"]) == pytest.approx((rewards.nanmean().item(), -rewards.nanmean().item()))
    assert line["completion_length"] == pytest.approx(sum(map(len, call["completion_ids"])) / 12)
    assert line["stopped"] == pytest.approx(sum(ids[-1] in stops for ids in call["completion_ids"]) / 12)


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 4}, {"lora_rank": 4, "quantize": "nf4"}, {"base": "deepseek"}])
def test_the_answers_come_from_the_present_weights(grpo, changes):
    calls = []
    trainer = Trainer(
        grpo(temperature=0.01, num_generations=2, learning_rate=0.03, **changes), reward_fn=recording(calls, by_place)
    )
    trainer.fit()
    prompt = stream_of(trainer).packer.encoder.prompt(turns("a dog"))
    first, last = (call["completion_ids"][0] for call in (calls[0], calls[-1]))
    logits = trainer.model(torch.tensor([prompt + last]))[0, len(prompt) - 1 : -1]
    assert first != last or "quantize" in changes  # which happens to keep its answer
    assert (logits.amax(-1) - logits[range(len(last)), last]).max() < 0.1


def by_place(prompts, **_):
    return list(range(len(prompts)))


@pytest.mark.parametrize(
    "changes",
    [{}, {"parallel": "fsdp", "lora_rank": 4}, {"parallel": "fsdp", "global_batch_size": 2}, {"base": "moe", "ep": 2}],
)
def test_two_ranks_have_the_gradients_and_figures_of_one(grpo, tmp_path, changes):
    config = grpo(max_steps=2, **changes)
    alone = replace(config, out_dir=tmp_path / "alone", ep=1)
    assert_close(succeed(2, gradients_at, 2, config, uneven)[0], gradients_at(2, alone, uneven), 1e-4)
    for ours, theirs in zip(curve(config), curve(alone), strict=True):
        names = [name for name in ours if not name.startswith(("expert_load", "aux_loss"))]  # which count padding
        assert [ours[name] for name in names] == pytest.approx([theirs[name] for name in names], rel=1e-4)


def uneven(completions, level, **_):
    """Leaves the ranks unequal numbers of rows."""
    return [len(text) * (kind != 1) for text, kind in zip(completions, level, strict=True)]


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 4, "dtype": "bfloat16"}])
def test_a_run_resumes_bit_for_bit(grpo, changes):
    config, unbroken = (grpo(name=name, eval_interval=2, max_steps=5, **changes) for name in ("run", "unbroken"))
    fit(replace(config, stop_step=3))
    assert_same_run(fit(config), fit(unbroken))


@pytest.mark.parametrize("base", ["chat", "moe"])
def test_steps_without_a_gradient_do_not_upset_the_guard_and_are_told_of(grpo, caplog, base):
    def late(completions, trainer_state, **_):
        return length(completions) if trainer_state.global_step >= 12 else [0.1] * len(completions)

    config = fit(grpo(base=base, max_steps=14, max_new_tokens=4, save_interval=2), late)
    assert not any(column(config, "skipped")) and len(checkpoints(config)) == 2
    assert [norm > 0 for norm in column(config, "grad_norm")] == [False] * 12 + [True] * 2
    assert sum("learns nothing" in message for message in caplog.messages) == 1


def breaks(how, completions, prompts, trainer_state, **_):
    rewards = length(completions)
    if trainer_state.global_step < 2 or "the cat 3" not in prompts:
        return rewards
    rewards[prompts.index("the cat 3")] = {"nan": math.nan, "text": "1"}.get(how, 0)
    return 1 / 0 if how == "raises" else rewards[1:] if how == "short" else rewards


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", r"raised ZeroDivisionError \(division by zero\), on the prompt 'the cat 3'"),
        ("nan", "gave nan and no finite number, on the prompt 'the cat 3'"),
        ("text", "gave '1' and no finite number"),
        ("short", r"gave 11 value\(s\) for 12 completions, on the prompt 'the cat"),
    ],
)
def test_a_reward_that_fails_saves_the_run_and_is_named(grpo, how, message):
    config = grpo(QUESTIONS[:4])
    with pytest.raises(InputError, match=f"the reward breaks {message}"):
        fit(config, partial(breaks, how))
    assert checkpoints(config) == [2]
    assert_same_run(fit(config), fit(grpo(QUESTIONS[:4], name="unbroken")))


def test_a_reward_that_fails_on_one_rank_stops_and_saves_all(grpo):
    config = grpo(QUESTIONS[:4], parallel="fsdp")
    errors = spawn(2, fit, config, partial(breaks, "raises"))
    assert all("the cat 3" in str(error) for error in errors) and checkpoints(config) == [2]


@pytest.mark.parametrize(
    ("record", "prompt", "columns"),
    [
        (
            {"question": "Why?", "answer": 4, "hint": "It is a long story."},
            "Why?",
            {"answer": 4, "hint": "It is a long story."},
        ),
        ({"instruction": "Add", "input": "1 2", "output": "3"}, "Add\n1 2", {"answer": "3", "input": "1 2"}),
        ({"prompt": "Why?", "label": 0, "tests": [1, 2]}, "Why?", {"label": 0, "tests": [1, 2]}),
        ({"prompt": turns("Hi", "Yes", "Why?"), "solution": "So."}, turns("Hi", "Yes", "Why?"), {"solution": "So."}),
        ({"messages": turns("Why?", "#### 4")}, turns("Why?"), {"answer": "#### 4"}),
        ({"conversations": [{"from": "human", "value": "Why?"}]}, turns("Why?"), {}),
    ],
)
def test_a_reward_gets_prompts_completions_and_columns_as_in_trl(grpo, record, prompt, columns):
    calls = []
    fit(grpo([record], max_steps=1, global_batch_size=1, max_seq_len=128), recording(calls))
    call = calls[1]
    assert call["prompts"] == [prompt] * 3 and {name: call[name] for name in columns} == {
        k: [v] * 3 for k, v in columns.items()
    }
    first = call["completions"][0]
    assert (
        isinstance(first, str) if isinstance(prompt, str) else [list(each) for each in first] == [["role", "content"]]
    )


def test_several_rewards_add_up_however_they_are_written(grpo):
    async def waits(completions, log_metric, **_):
        log_metric("calls", 5)
        return torch.full([len(completions)], 2.0)

    def plain(level):
        return [None if each else True for each in level]

    line = curve(fit(grpo(QUESTIONS[:4], max_steps=1), [waits, plain]))[0]
    assert [line[f"reward{name}"] for name in ("", "/waits", "/plain", "/calls", "_std")] == [2.5, 2, 1, 5, 0]


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("So 48+24 = 72 clips.", "48/2 = 24.\n#### 72", 1),
        ("It is 72, not 7", "#### 72", 0),
        ("#### 1,200\nThat is 3 more.", "1200", 1),
        ("She pays $1,200.00.", 1200, 1),
        ("It is -3", "-3", 1),
        ("It is 10-3", "-3", 0),
        ("\\boxed{0.5}", "1/2", 1),
        ("about .5", 0.5, 1),
        ("<think>7</think>no idea", "7", 0),
        ("1/0 " + "9" * 9000, "7", 0),
        ("7", "seven", None),
    ],
)
def test_the_number_reward(completion, answer, reward):
    assert number([completion], [answer]) == number([turns("", completion)[1:]], [answer]) == [reward]


def test_the_exact_reward():
    assert exact(["<think>b</think> a\n", "A", "4", "a"], ["a", "a", 4, None]) == [1, 0, 1, None]


def test_only_a_grpo_command_that_names_a_reward_file_runs_it(grpo, minilm, corpus, tmp_path):
    ran, file = tmp_path / "ran", tmp_path / "mine.py"
    (tmp_path / "beside.py").write_text("def size(completions): return [len(each) for each in completions]")
    file.write_text(f"from beside import size\nopen({str(ran)!r}, 'w').close()")
    config = grpo(reward=[f"{file}:size", "number"], max_steps=2)
    status, out, _ = minilm("grpo", *as_flags(config))
    assert status == 0 and ran.exists() and "val_reward" in out
    ran.unlink()

    run = Path(config.out_dir)
    record = json.loads((run / "run.json").read_text())
    record["defaults"]["reward"] = record["settings"]["reward"]
    (run / "run.json").write_text(json.dumps(record))
    assert minilm("chat", run, "--prompt", "Hi", "--max_new_tokens", 2)[0] == minilm("report", run)[0] == 0
    assert minilm("export", run, tmp_path / "hf")[0] == minilm("eval", run, "--data_path", config.val_path[0])[0] == 0
    assert "only grpo runs" in minilm("eval", run)[2]
    assert "only `minilm grpo`" in minilm("profile", *as_flags(config))[2]
    for command in (
        ["grpo", *as_flags(replace(config, reward=[], max_steps=3))],
        ["grpo", "--config", run / "config.yaml", "--out_dir", tmp_path / "again"],
        ["pretrain", "--branch_from", run, "--max_steps", 3, "--out_dir", tmp_path / "branch"],
    ):
        status, _, error = minilm(*command)
        assert status == 2 and "if you trust it" in error, command
    assert not ran.exists()
    assert "<th>reward</th>" in (run / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "grpo needs a reward"),
        ({"reward": "exakt"}, "takes exact, number or FILE.py:FUNCTION"),
        ({"reward": "missing.py:f"}, "missing.py cannot be run: FileNotFoundError"),
        ({"reward": "exact", "records": [{"prompt": "Why?"}]}, "has no answers"),
        ({"reward": "exact", "max_new_tokens": 60}, "with --max_seq_len 128 they would fit"),
        ({"reward": "exact", "tp": 2}, "none of --tp"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(grpo, changes, message):
    with pytest.raises(InputError, match=message):
        Trainer(config := grpo(**changes))
    assert not Path(config.out_dir).exists()


@pytest.mark.slow
def test_the_dry_run_counts_the_cache_of_sampling(grpo):
    config = grpo(max_seq_len=512, max_new_tokens=400, num_generations=16, max_steps=3, reward="exact")
    cache = 64 * 513 * 3 * 2 * 16 * 4  # answers, tokens, layers, keys and values, their width, bytes
    assert cache < dry_run(config).ranks[0].peak_allocated_bytes < 2.5 * cache
    assert (
        dry_run(replace(config, parallel="fsdp", lora_rank=4), world_size=2).ranks[0].peak_allocated_bytes > cache / 2
    )
