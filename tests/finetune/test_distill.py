"""`--teacher`, against a plain loss on whole logits of `transformers`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tokenizers
import torch.nn.functional as F

from minilm import Config, InputError, Trainer, dry_run, evaluate, load
from minilm.batch import IGNORE
from minilm.finetune.distill import DistillationLoss
from tests.finetune.parts import PLAIN, assert_close, batches_of, gradients_at, their_logits, their_model, with_markers
from tests.foreign import byte_fallback_tokenizer, saved_llama
from tests.helpers import TINY, as_flags, assert_same_run, column, curve, fit, succeed


@pytest.fixture(scope="module")
def teacher(tokenizer, tmp_path_factory):
    """Wider than the students, and with rows that only pad its embedding."""
    folder = tmp_path_factory.mktemp("teacher")
    saved_llama(folder, with_markers(tokenizer.definition), PLAIN, hidden_size=48, vocab_size=320)
    return folder


@pytest.fixture
def taught(tuning, teacher, corpus):
    def make(stage, **changes):
        text = {"data_path": corpus, "val_path": None} if stage == "pretrain" else {}
        return replace(tuning(teacher=teacher, max_steps=2, grad_clip=0), stage=stage, **text | changes)

    return make


@pytest.mark.parametrize(
    ("stage", "changes"),
    [
        ("pretrain", {}),
        ("pretrain", {"batch_size": 1, "distill_weight": 1, "distill_temperature": 3, "document_mask": True}),
        ("sft", {"batch_size": 2, "distill_weight": 0.3, "distill_temperature": 0.5}),
    ],
)
def test_the_loss_and_its_gradient_are_those_of_whole_logits(taught, teacher, monkeypatch, stage, changes):
    monkeypatch.setattr(DistillationLoss, "rows", lambda *_: 32)  # several chunks
    config = taught(stage, **{"batch_size": 4} | changes)
    (batch,), student = batches_of(config, 1), their_model(config.init_from)[0]
    counts, weight, temperature = batch.targets != IGNORE, config.distill_weight, config.distill_temperature
    own, theirs = (their_logits(model, batch)[counts] for model in (student, their_model(teacher)[0]))
    softened = [(each[:, : own.shape[1]] / temperature).log_softmax(-1) for each in (own, theirs.detach())]
    kl = F.kl_div(*softened, reduction="batchmean", log_target=True)
    loss = (1 - weight) * F.cross_entropy(own, batch.targets[counts]) + weight * temperature**2 * kl
    loss.backward()

    expected = {name.removeprefix("model."): each.grad for name, each in student.named_parameters()}
    assert_close(gradients_at(1, config), expected, 1e-4)
    assert (curve(config)[0]["loss"], curve(config)[0]["kl"]) == pytest.approx((loss.item(), kl.item()), rel=1e-5)


@pytest.mark.parametrize("layout", [{}, {"parallel": "fsdp", "lora_rank": 4}, {"parallel": "zero2"}])
def test_two_ranks_have_the_gradients_of_one(taught, tmp_path, layout):
    config = taught("sft", **layout)
    found = succeed(2, gradients_at, 2, config)[0]
    assert_close(found, gradients_at(2, replace(config, out_dir=tmp_path / "alone")), 1e-4)


@pytest.mark.parametrize("changes", [{"distill_weight": 1}, {"vocab_size": 330}, {"dtype": "bfloat16"}])
def test_a_teachers_copy_has_no_kl(taught, bases, changes):
    config = fit(taught("pretrain", teacher=bases / "chat", batch_size=4, **changes))
    assert column(config, "kl")[0] == pytest.approx(0, abs=1e-3 if "dtype" in changes else 1e-6)
    assert not any(column(config, "skipped"))


def test_a_student_takes_the_tokenizer_resumes_and_then_needs_no_teacher(finished_run, corpus, tmp_path, minilm):
    def student(name, **changes):
        settings = TINY | {"dim": 16, "data_path": corpus, "val_path": held_out, "teacher": finished_run.out_dir}
        return Config(**settings | changes, out_dir=tmp_path / name)

    held_out = tmp_path / "val.txt"
    held_out.write_text("the cat sees a dog")
    whole = fit(student("whole"))
    fit(student("parts", stop_step=5))
    with pytest.raises(InputError, match=r"teacher was the weights .* and is now None"):
        Trainer(student("parts", teacher=None))
    assert_same_run(fit(student("parts")), whole)

    fit(replace(finished_run, max_steps=13))
    with pytest.raises(InputError, match=r"teacher was the weights .* and is now the weights"):
        Trainer(student("parts", max_steps=20))
    shutil.rmtree(finished_run.out_dir)
    assert curve(whole)[-1]["val_loss"] == pytest.approx(evaluate(*load(whole.out_dir), held_out)["loss"])
    assert minilm("eval", whole.out_dir)[0] == minilm("export", whole.out_dir, tmp_path / "hf")[0] == 0
    assert (
        minilm(
            "pretrain",
            "--init_from",
            whole.out_dir,
            "--max_steps",
            1,
            "--data_path",
            corpus,
            "--out_dir",
            tmp_path / "on",
        )[0]
        == 0
    )


def test_a_student_keeps_to_a_teachers_short_context_unless_told_otherwise(reference_run, corpus, tmp_path, caplog):
    config = Config(teacher=reference_run.out_dir, data_path=corpus, dim=16, device="cpu", out_dir=tmp_path / "run")
    assert Trainer(config).model.config.max_seq_len == 32 and not caplog.messages
    assert Trainer(replace(config, max_seq_len=64)).model.config.max_seq_len == 64
    assert "no more than 32 tokens" in caplog.text


def test_another_tokenizer_is_refused_with_the_way_out(make_config, tokenizer, tmp_path, minilm):
    saved_llama(tmp_path / "other", byte_fallback_tokenizer())
    status, _, error = minilm("pretrain", *as_flags(make_config(teacher=tmp_path / "other")))
    assert status == 2 and f"--tokenizer {tmp_path / 'other'}" in error

    larger = tokenizers.Tokenizer.from_str(tokenizer.definition).to_str().replace('"vocab":{', '"vocab":{"zzz":300,')
    saved_llama(tmp_path / "larger", tokenizers.Tokenizer.from_str(larger))  # whose entries include the student's
    with pytest.raises(InputError, match="another tokenizer"):
        Trainer(make_config(teacher=tmp_path / "larger"))


def test_what_cannot_have_a_teacher_is_refused_by_name(taught, tuning, teacher):
    with pytest.raises(InputError, match="--teacher belongs to `minilm pretrain` and `minilm sft`"):
        Trainer(tuning("dpo", teacher=teacher))
    with pytest.raises(InputError, match="--teacher works with none of --tp"):
        Trainer(taught("sft", tp=2))
    with pytest.raises(InputError, match="is in the run's own folder"):
        Trainer(taught("sft", out_dir=teacher, overwrite=True))
    with pytest.raises(InputError, match="omit loss_fn"):
        Trainer(taught("sft"), loss_fn=F.cross_entropy)


@pytest.mark.slow
def test_the_dry_run_counts_the_teacher_and_no_whole_logits_exist(make_config, corpus, tmp_path):
    large = fit(make_config("large", dim=256, vocab_size=20_000, max_seq_len=64, max_steps=1))
    config = make_config(teacher=large.out_dir, vocab_size=20_000, max_seq_len=64, batch_size=64, max_steps=3)
    usage = json.loads(Path(fit(config).out_dir, "usage.json").read_text())
    peak = usage["memory"][0]["step_peak_allocated_bytes"]
    assert dry_run(config).ranks[0].peak_allocated_bytes == pytest.approx(peak, rel=0.005)
    assert peak < 4 * 64 * 64 * 20_000

    weights = 4 * sum(each.numel() for each in load(large.out_dir)[0].parameters())
    for ranks, changes in ((1, {}), (2, {"parallel": "fsdp"})):
        with_it, without = (
            dry_run(replace(config, teacher=name, **changes), world_size=ranks) for name in (large.out_dir, None)
        )
        added = with_it.ranks[0].breakdown["parameters"] - without.ranks[0].breakdown["parameters"]
        assert added == pytest.approx(weights / ranks, rel=0.01)
