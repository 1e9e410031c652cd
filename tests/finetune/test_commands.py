"""`inspect`, `eval` and `chat` on conversations."""

import io
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from minilm import Config, InputError, evaluate, generate, load
from minilm.tools.chat import Chat
from tests.finetune.parts import PLAIN, UNMARKED, conversations, their_model, turns, with_markers, write_records
from tests.foreign import saved_llama
from tests.helpers import documents, fit, fit_from_random_weights, metrics, write_jsonl

LESSON = [
    turns("the cat", "likes 猫", "and", "a small tree"),
    turns("a dog", "sees red", "and", "the house"),
    [{"role": "system", "content": "naïve"}, *turns("the cat", "finds a dog")],
]


@pytest.fixture(scope="module")
def taught(bases, tmp_path_factory):
    """A model that knows the lesson by heart."""
    folder = tmp_path_factory.mktemp("taught")
    path = write_records(folder / "lesson.jsonl", [{"messages": each} for each in LESSON] * 4)
    paths = {"data_path": path, "val_path": write_records(folder / "val.jsonl", conversations(2))}
    settings = {"max_seq_len": 128, "global_batch_size": 2, "max_steps": 150, "learning_rate": 1e-2, "dtype": "float32"}
    return fit(Config(stage="sft", init_from=bases / "tied", out_dir=folder / "run", **paths | settings)).out_dir


def test_inspect_marks_the_targets_and_names_what_is_left_out(minilm, bases, tmp_path):
    records = [{"messages": turns("a", "b")}, {"messages": turns("a")}, {"messages": turns("a", "cat " * 200)}]
    path = write_records(tmp_path / "data.jsonl", records)
    flags = ["inspect", "--data_path", path, "--init_from", bases / "chat", "--max_seq_len", 100]
    status, out, _ = minilm(*flags)
    assert status == 0 and "assistant\\n⟦b<|close|>⟧" in out and "% padding" in out
    assert "line 2: with no target" in out and "line 3: too long" in out

    found = json.loads(minilm(*flags, "--json")[1])
    tokens = len(their_model(bases / "chat")[1].apply_chat_template(turns("a", "b"))["input_ids"]) - 2
    assert (found["examples"], found["tokens"], found["trained_tokens"]) == (1, tokens, 2)
    assert found["padding"] == pytest.approx(1 - tokens / 100)


def test_inspect_needs_no_model_and_finds_the_stage(minilm, tmp_path):
    path = write_records(tmp_path / "data.jsonl", [{"prompt": "a", "chosen": "b\x1b", "rejected": "c"}] * 2)
    prompt = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    status, out, _ = minilm("inspect", "--data_path", path, "--dump")
    assert status == 0 and "\x1b" not in out
    assert list(map(json.loads, out.splitlines())) == [f"{prompt}⟦b\x1b<|im_end|>⟧", f"{prompt}⟦c<|im_end|>⟧"] * 2


@pytest.mark.parametrize("stage", ["sft", "dpo"])
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_eval_gives_the_runs_last_figures(minilm, tuning, stage, lora_rank):
    config = fit(tuning(stage, lora_rank=lora_rank))
    for flags in ([], ["--data_path", *config.val_path]):
        found, last = json.loads(minilm("eval", config.out_dir, "--json", *flags)[1]), metrics(config)[-1]
        for name in ["loss", "bpb"] if stage == "sft" else ["loss", "reward_accuracy", "reward_margin"]:
            assert found[name] == pytest.approx(last[f"val_{name}"], rel=1e-4)


def test_a_prompt_gets_the_answer_and_nothing_else(minilm, taught):
    assert minilm("chat", taught, "--temperature", 0, "--prompt", "the cat") == (0, "likes 猫\n", "")
    assert minilm("chat", taught, "--temperature", 0, "--prompt", "the cat", "--system", "naïve")[1] == "finds a dog\n"


def test_the_history_is_kept_until_it_is_cleared(minilm, taught, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("the cat\n\nand\n/clear\na dog\nand\n/exit\nthe cat\n"))
    status, out, _ = minilm("chat", taught, "--temperature", 0)
    assert (status, out.splitlines()) == (0, ["likes 猫", "a small tree", "sees red", "the house"])


def test_transformers_gives_the_same_answer_from_the_export_and_stops(minilm, taught, tmp_path):
    minilm("export", taught, tmp_path / "out")
    model, tokenizer = their_model(tmp_path / "out")
    asked = tokenizer.apply_chat_template(LESSON[0][:3], add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        answer = model.generate(**asked, max_new_tokens=30, do_sample=False)[0, asked["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "a small tree<|im_end|>"


def test_generate_answers_messages_alone_or_in_a_batch(taught, bases):
    model, tokenizer = load(taught)
    ask = partial(generate, model, tokenizer, temperature=0)
    assert ask(LESSON[0][:3]) == "a small tree"
    assert ask([LESSON[0][:1], LESSON[2][:2], LESSON[1][:3]]) == ["likes 猫", "finds a dog", "the house"]
    assert ask([LESSON[1][:1], "doc"])[0] == "sees red"
    for prompts, message in [
        (LESSON[0], "nothing to answer"),
        (turns("cat " * 600), "shorten it"),
        (LESSON[0][0], "a list of messages"),
        ([{"from": "human", "value": "a"}], "a list of messages"),
    ]:
        with pytest.raises(InputError, match=message):
            ask(prompts)
    with pytest.raises(InputError, match="no chat template"):
        generate(*load(bases / "tied"), turns("a"))


def test_a_full_context_forgets_the_oldest_turns(taught, caplog):
    chat = Chat(taught, "cpu", None, "naïve", False, max_new_tokens=8, temperature=0)
    chat.context = 100
    for number in range(6):
        list(chat.answer(f"the cat {number}"))
        assert len(chat.encoder.prompt(chat.system + chat.history[:-1])) <= 100 - 8
    assert 2 <= len(chat.history) < 12 and chat.history[-2]["content"] == "the cat 5"
    assert "the context is full" in caplog.text


def test_a_message_beyond_the_context_does_not_end_the_conversation(minilm, taught, monkeypatch, caplog):
    long = "猫 tree " * 3000
    status, out, error = minilm("chat", taught, "--prompt", long)
    assert (status, out) == (2, "") and "shorten it" in error
    monkeypatch.setattr("sys.stdin", io.StringIO(f"the cat\n{long}\nand\n"))
    assert minilm("chat", taught, "--temperature", 0)[1].splitlines() == ["likes 猫", "a small tree"]


def test_an_answer_that_is_cut_off_says_so(minilm, taught, caplog):
    out = minilm("chat", taught, "--temperature", 0, "--prompt", "a dog", "--max_new_tokens", 2)[1]
    assert "sees red".startswith(out.strip()) and "cut off by --max_new_tokens 2" in caplog.text


def test_a_base_model_is_sent_to_sft(minilm, bases):
    status, _, error = minilm("chat", bases / "tied", "--prompt", "a")
    assert status == 2 and "`minilm sft`" in error


@pytest.mark.slow
def test_in_a_terminal_it_streams_and_ctrl_c_ends_only_the_answer(tuning):
    pty = pytest.importorskip("pty")
    endless = fit(replace(tuning(max_steps=1), max_seq_len=8192)).out_dir  # random weights, which hardly ever stop
    terminal, its_side = pty.openpty()
    command = [sys.executable, "-m", "minilm", "chat", endless, "--temperature", "0", "--max_new_tokens", "8000"]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a job in the background inherits that it is ignored
    with subprocess.Popen(command, stdin=its_side, stdout=its_side, stderr=its_side, preexec_fn=heed) as process:
        os.close(its_side)

        def read_until(is_done):
            seen = b""
            while not is_done(seen):
                seen += os.read(terminal, 1)
            return seen

        try:
            read_until(lambda seen: seen.endswith(b"> "))
            os.write(terminal, b"the cat\n")
            read_until(lambda seen: len(seen) > 40)
            process.send_signal(signal.SIGINT)
            assert b"cut off" not in read_until(lambda seen: seen.endswith(b"\n> "))
            os.write(terminal, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(terminal)


@pytest.mark.parametrize(("context", "length"), [(512, 512), (8192, 2048)])
def test_unchanged_weights_measure_the_same_after_any_stage(tokenizer, tuning, minilm, tmp_path, context, length):
    base, text = tmp_path / "base", write_jsonl(tmp_path / "text.jsonl", documents(60))
    saved_llama(base, with_markers(tokenizer.definition), PLAIN, max_position_embeddings=context)
    still = {"init_from": base, "learning_rate": 0, "max_steps": 1}
    further = tuning("pretrain", name="further", data_path=text, val_path=(), max_seq_len=32, batch_size=4, **still)
    models = [base, fit(tuning(**still)).out_dir, fit(further).out_dir]
    for path in (text, tuning().val_path[0]):
        first, *others = (json.loads(minilm("eval", each, "--data_path", path, "--json")[1]) for each in models)
        first, *others = (each | {"by_source": 0} for each in (first, *others))
        assert first["max_seq_len"] == length and others == [pytest.approx(first, rel=1e-5)] * 2
    first, *others = (evaluate(*load(each), text) for each in models)
    assert first["max_seq_len"] == length and others == [pytest.approx(first, rel=1e-5)] * 2
    assert f"at a length of {length:,}" in minilm("eval", base, "--data_path", text)[1]


@pytest.mark.parametrize("document_mask", [False, True])
def test_so_do_they_with_or_without_a_document_mask(make_config, tuning, minilm, tmp_path, corpus, document_mask):
    first = fit_from_random_weights(make_config("first", document_mask=document_mask, max_steps=1, max_seq_len=192))
    minilm("export", first.out_dir, tmp_path / "hf")
    still = {"learning_rate": 0, "max_steps": 1, "batch_size": 4}
    tuned = fit(tuning(init_from=tmp_path / "hf", chat_template=UNMARKED, **still))
    further = fit(tuning("pretrain", name="further", init_from=tuned.out_dir, data_path=corpus, val_path=(), **still))
    losses = [evaluate(*load(tmp_path / name), documents(30))["loss"] for name in ("first", "hf", "run", "further")]
    assert losses == pytest.approx([losses[0]] * 4, rel=1e-5)
    assert load(further.out_dir)[0].config.document_mask == document_mask
