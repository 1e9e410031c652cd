"""More than one number: each source's loss, samples, and `generate` and `evaluate` from Python."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from minilm import Attention, Decoder, InputError, PackedDataset, Trainer, evaluate, generate, load
from minilm.model.attention import KVCache
from minilm.model.custom import cross_entropy
from minilm.run.folder import RunFolder
from tests.finetune.conftest import bases, data, tuning  # noqa: F401 (fixtures)
from tests.finetune.parts import assert_close, conversations, their_model, write_records
from tests.helpers import (
    WORDS,
    assert_same_run,
    documents,
    fit,
    fit_from_random_weights,
    metrics,
    randomise,
    succeed,
    whole,
    write_jsonl,
)
from tests.simulate.test_accuracy import Mixer, transformers_model

PROMPTS = ["the cat", "", "a small red house and 猫 sees"]


class Windowed(Attention):
    def attend(self, q, k, v, mask):
        time = q.shape[2]
        return super().attend(q, k, v, torch.ones(time, time, dtype=torch.bool).tril().triu(-3))


def windowed(config):
    return Decoder(config, attention=Windowed)


def by_source(config):
    return {key: value for key, value in metrics(config)[-1].items() if key.startswith("val_loss/")}


@pytest.fixture
def two_files(tmp_path):
    return write_jsonl(tmp_path / "en.val.jsonl", documents(9, 1)), write_jsonl(tmp_path / "z z.jsonl", ["Z Z"] * 30)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_each_source_has_its_own_loss(make_config, two_files, is_weighted):
    first, second = two_files
    config = fit(make_config(val_path=[3, first, 1, second] if is_weighted else two_files))
    alone = [evaluate(*load(config.out_dir), path) for path in two_files]
    assert by_source(config) == pytest.approx({"val_loss/en.val": alone[0]["loss"], "val_loss/z_z": alone[1]["loss"]})
    total = sum(each["loss"] * each["tokens"] for each in alone) / sum(each["tokens"] for each in alone)
    assert metrics(config)[-1]["val_loss"] == pytest.approx(total)


def test_so_has_what_is_held_out_of_a_mix(make_config, corpus, tmp_path, reference_run):
    (tmp_path / "other").mkdir()
    mix = [1, corpus, 1, write_jsonl(tmp_path / "other/corpus.jsonl", documents(300, 2))]
    assert by_source(fit(make_config(data_path=mix))).keys() == {
        f"val_loss/{corpus.parent.name}_corpus",
        "val_loss/other_corpus",
    }
    assert not by_source(reference_run)


def test_so_have_conversations_and_their_samples_are_answers(tuning, tmp_path):  # noqa: F811
    paths = [write_records(tmp_path / f"{seed}.jsonl", conversations(4, seed)) for seed in (5, 6)]
    config = fit(tuning(val_path=paths, sample_prompt="the cat"))
    assert by_source(config)["val_loss/6"] == pytest.approx(
        metrics(fit(tuning(name="one", val_path=paths[1])))[-1]["val_loss"]
    )
    assert [each["prompt"] for each in RunFolder(config.out_dir).samples()] == ["the cat"]


def test_samples_are_the_commands_and_change_nothing(make_config, reference_run, capsys):
    config = make_config(sample_prompt=["the cat", "a\x1b"], eval_interval=5)
    fit(replace(config, stop_step=7))
    fit(config)
    assert_same_run(config, fit(make_config("plain", eval_interval=5)))
    samples, said = RunFolder(config.out_dir).samples(), capsys.readouterr().out
    assert [each["step"] for each in samples] == [5, 5, 10, 10, 12, 12]
    assert "\x1b" not in said and all(repr(each["text"]) in said for each in samples)
    texts = generate(*load(config.out_dir), config.sample_prompt, max_new_tokens=64, seed=0)
    assert texts == [each["prompt"] + each["text"] for each in samples[-2:]]
    fit(replace(config, overwrite=True, sample_prompt=()))
    assert not Path(config.out_dir, "samples.jsonl").exists()


@pytest.mark.parametrize(
    "layout",
    [
        {"parallel": "fsdp"},
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"ep": 2, "use_moe": True}, marks=pytest.mark.slow),
        pytest.param({"pp": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_samples_on_several_ranks(make_config, layout):
    settings = layout | {"max_steps": 4, "eval_interval": 2}
    config = succeed(2, fit, make_config(sample_prompt="the cat", **settings))[0]
    assert_same_run(config, succeed(2, fit, make_config("plain", **settings))[0])
    expected = generate(*load(config.out_dir), ["the cat"], max_new_tokens=64, seed=0) * ("pp" not in layout)
    assert ["the cat" + each["text"] for each in RunFolder(config.out_dir).samples()[-1:]] == expected


def test_somebody_elses_samples_are_left_alone(make_config):
    config = make_config(sample_prompt="a")
    Path(config.out_dir).mkdir()
    mine = write_jsonl(Path(config.out_dir, "samples.jsonl"), ["mine"])
    with pytest.raises(InputError, match=r"samples\.jsonl is in the way"):
        fit(config)
    fit(replace(fit(replace(config, sample_prompt=())), overwrite=True))
    assert "mine" in mine.read_text()


@pytest.fixture(scope="module")
def lively(reference_run, tmp_path_factory):
    """Its next token depends on the whole context."""
    return fit_from_random_weights(
        replace(reference_run, max_steps=1, out_dir=tmp_path_factory.mktemp("lively"))
    ).out_dir


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.lists(st.lists(st.sampled_from(WORDS), max_size=20).map(" ".join), min_size=1, max_size=4, unique=True))
def test_a_batch_gives_what_each_prompt_gets_alone(lively, prompts):
    """Past the context too, which is 32."""
    model, tokenizer = load(lively)
    flags = {"max_new_tokens": 40, "seed": 1}
    assert generate(model, tokenizer, prompts, **flags) == [
        generate(model, tokenizer, each, **flags) for each in prompts
    ]


def test_generate_is_the_command_and_transformers(minilm, lively, tmp_path):
    texts = generate(*load(lively), PROMPTS, max_new_tokens=8, seed=3)
    assert [
        minilm("generate", lively, "--prompt", each, "--max_new_tokens", 8, "--seed", 3)[1] for each in PROMPTS
    ] == [f"{each}\n" for each in texts]
    assert len(set(generate(*load(lively), ["the"] * 3, seed=0, max_new_tokens=8))) == 3
    minilm("export", lively, tmp_path / "out")
    (theirs, their_tokenizer), (ours, tokenizer) = their_model(tmp_path / "out"), load(lively)
    ids = theirs.generate(**their_tokenizer("the cat", return_tensors="pt"), max_new_tokens=12, do_sample=False)
    for model in (ours, theirs):
        assert generate(model, tokenizer, PROMPTS, temperature=0, max_new_tokens=12)[0] == their_tokenizer.decode(
            ids[0]
        )


def test_the_cache_is_allocated_once():
    cache, keys = KVCache(8), torch.randn(2, 1, 9, 4)
    places = {cache.extend(*[keys[:, :, at : at + 1]] * 2)[0].data_ptr() for at in range(8)}
    assert len(places) == 1 and cache.extend(keys[:, :, 8:], keys[:, :, 8:])[1].equal(keys)


@pytest.mark.parametrize("model_fn", [None, windowed, Mixer, transformers_model])
def test_any_model_in_training_or_loaded(make_config, two_files, model_fn):
    config = make_config(val_path=two_files[0], max_steps=4, learning_rate=0.05)
    trainer = Trainer(config, model_fn=model_fn)
    last = trainer.fit()
    assert last.step == 4 and Trainer(config, model_fn=model_fn).fit() == last
    for model, tokenizer in [(trainer.model, trainer.tokenizer), load(config.out_dir, model_fn=model_fn)]:
        was_training, figures = model.training, evaluate(model, tokenizer, two_files[0])
        assert (figures["loss"], figures["bpb"]) == pytest.approx((last.val_loss, last.val_bpb), rel=1e-5)
        text = generate(model, tokenizer, PROMPTS, temperature=0, max_new_tokens=6)[0]
        assert model.training == was_training

        ids = tokenizer.encode(PROMPTS[0])
        for _ in range(6):
            output = model(torch.tensor([ids]))
            ids.append(int(getattr(output, "logits", output)[0, -1].argmax()))
        assert text == tokenizer.decode(ids).partition(tokenizer.eos_token)[0]


def test_evaluate_is_the_command_on_files_and_rows(minilm, reference_run, two_files):
    printed = json.loads(minilm("eval", reference_run.out_dir, "--data_path", two_files[0], "--json")[1])
    assert [printed.pop("by_source")["en.val"]] == [printed]
    for given_as in (two_files[0], str(two_files[0]), [str(two_files[0])], documents(9, 1)):
        assert evaluate(*load(reference_run.out_dir), given_as) == pytest.approx(printed)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, tokenizer: generate(model, tokenizer, [1]),
        lambda model, tokenizer: generate(model, tokenizer, "a", top_p=2),
        lambda model, tokenizer: generate(tokenizer, model, "a"),
        lambda model, tokenizer: evaluate(model, tokenizer, "absent.jsonl"),
        lambda model, tokenizer: evaluate(model, tokenizer, ["1", "absent.jsonl", "1", "other.jsonl"]),
        lambda model, tokenizer: evaluate(model, tokenizer, []),
    ],
)
def test_bad_calls_get_a_message(reference_run, call):
    with pytest.raises(InputError):
        call(*load(reference_run.out_dir))


def with_a_hidden_loss(model, kept):
    model.layers["0"].register_forward_hook(lambda _block, _inputs, output: kept.update(hidden=output[0]))
    return randomise(model)


def trainers_gradients(config):
    kept = {}
    trainer = Trainer(config, loss_fn=lambda *args: cross_entropy(*args) + kept.pop("hidden").square().sum())
    with_a_hidden_loss(trainer.model, kept)
    trainer.fit()
    return {name: whole(each.grad) for name, each in trainer.model.named_parameters()}


@pytest.mark.parametrize(("ranks", "changes"), [(1, {"recompute": "full"}), (2, {"parallel": "fsdp"})], ids=str)
def test_a_loss_on_hidden_states_has_a_plain_loops_gradients(make_config, ranks, changes):
    config, kept = make_config(max_steps=1, grad_clip=0, global_batch_size=8, vocab_size=300, **changes), {}
    model, (batch,) = with_a_hidden_loss(Decoder(config), kept), PackedDataset(config)
    ((cross_entropy(model(batch.tokens), batch) + kept["hidden"].square().sum()) / batch.targets.numel()).backward()
    expected = {name: each.grad for name, each in model.named_parameters()}
    assert_close(succeed(ranks, trainers_gradients, config)[0], expected, 1e-4)


def test_a_layer_in_another_wrapper_of_torch_distributed_is_not_taken_for_sharded(make_config):
    def wrapped(config):
        model = Mixer(config)
        model.layers[0] = checkpoint_wrapper(model.layers[0])
        return model

    config = make_config(max_steps=2)
    assert Trainer(config, model_fn=wrapped).fit().val_loss == metrics(config)[-1]["val_loss"] > 0
