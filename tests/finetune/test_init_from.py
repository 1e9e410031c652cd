"""A model that is trained on stays what it was, and every command takes any saved model."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from minilm import Config, InputError, Trainer, load
from minilm.cli import main
from minilm.data.new_tokenizer import train_tokenizer
from minilm.pretrained.export import export
from tests.foreign import SMOLLM2, byte_fallback_tokenizer, saved_llama
from tests.helpers import (
    as_flags,
    assert_same_weights,
    curve,
    documents,
    first_batch,
    fit,
    metrics,
    succeed,
    whole,
    write_jsonl,
)
from tests.pretrained.test_huggingface import continuing, stock, trained
from tests.release_1 import store_as_release_1

TEMPLATE = "{% for each in messages %}{{ bos_token }}{{ each.role }}: {{ each.content }}{{ eos_token }}{% endfor %}"
CHAT = [{"role": "user", "content": "Name  12 cats"}]
LONG = torch.randint(3, 300, (2, 200), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def llama(tmp_path):
    model = saved_llama(tmp_path / "llama", byte_fallback_tokenizer(), TEMPLATE)
    model.generation_config.update(do_sample=True, temperature=0.6, eos_token_id=[2, 7])
    model.generation_config.save_pretrained(tmp_path / "llama")
    return tmp_path / "llama", model


def assert_alike(origin, exported, new_tokens):
    before, after = (transformers.AutoTokenizer.from_pretrained(each) for each in (origin, exported))
    assert after.special_tokens_map == before.special_tokens_map
    for text in [*documents(3), " in  12 days\n\n1 猫", f"a{before.eos_token}b"]:
        assert after(text).input_ids == before(text).input_ids
    prompt = before.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    assert after.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"] == prompt["input_ids"][0].tolist()
    old, new = stock(origin), stock(exported)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id", "max_position_embeddings"):
        assert getattr(new.config, name) == getattr(old.config, name)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id", "temperature", "do_sample", "suppress_tokens"):
        assert getattr(new.generation_config, name) == getattr(old.generation_config, name)
    assert torch.equal(*(each.generate(**prompt, max_new_tokens=new_tokens, do_sample=False) for each in (old, new)))


@pytest.mark.parametrize(("lora_rank", "is_its_own"), [(0, True), (2, True), (0, False), (2, False)])
def test_a_tokenizer_whose_end_token_has_no_usual_name_takes_eos_token(
    tokenizer, corpus, tmp_path, minilm, lora_rank, is_its_own
):
    model, run = tmp_path / "model", tmp_path / "run"
    saved_llama(model, tokenizers.Tokenizer.from_str(tokenizer.definition), eos_token_id=None)
    for file in model.glob("*token*.json"):
        file.unlink()
    unusual = (model if is_its_own else tmp_path) / "tokenizer.json"
    unusual.write_text(tokenizer.definition.replace("<|", "<").replace("|>", ">"), encoding="utf-8")
    flags = ["--init_from", model, "--data_path", corpus, *([] if is_its_own else ["--tokenizer", unusual])]
    short = ["--out_dir", run, "--max_steps", 1, "--max_seq_len", 16, "--lora_rank", lora_rank]
    assert "--eos_token" in minilm("pretrain", *flags, *short)[2]
    for command in (["inspect"], ["pretrain", *short]):
        assert minilm(*command, *flags, "--eos_token", "<endoftext>")[0] == 0
    assert load(run)[1].eos_token == "<endoftext>"

    # These commands have no --eos_token, so the message must name a way that they do have.
    named = [model, *([] if is_its_own else ["--tokenizer", unusual])]
    commands = [["eval", *named, "--data_path", corpus], ["generate", *named], ["export", *named, tmp_path / "export"]]
    assert all("tokenizer_config.json" in minilm(*command)[2] for command in commands)
    unusual.with_name("tokenizer_config.json").write_text('{"eos_token": "<endoftext>"}', encoding="utf-8")
    assert [minilm(*command)[0] for command in commands] == [0, 0, 0]


def test_an_export_is_its_origin_again_through_any_number_of_runs(llama, make_config, tmp_path):
    kept = shutil.copytree(llama[0], tmp_path / "kept")
    first = fit(continuing(llama[0], make_config, learning_rate=0, stop_step=1))
    shutil.rmtree(llama[0])
    fit(replace(first, stop_step=None, init_from=None))
    second = fit(continuing(first.out_dir, make_config, "second", learning_rate=0))
    for source in (kept, first.out_dir, second.out_dir):
        export(source, tmp_path / "hf", overwrite=True)
        assert_alike(kept, tmp_path / "hf", 10)


@pytest.mark.parametrize("bos_token", [None, "none"])
def test_documents_begin_with_the_origins_start_token_unless_refused(llama, make_config, tmp_path, bos_token):
    config = continuing(llama[0], make_config, bos_token=bos_token, batch_size=32)
    batch = first_batch(Trainer(config))
    after_an_end = batch.targets[batch.tokens == 2]
    assert len(after_an_end) > 10 and set((after_an_end == 1).tolist()) == {bos_token is None}
    assert (batch.targets == 1).sum() == (after_an_end == 1).sum()
    export(fit(config).out_dir, tmp_path / "hf")
    assert (transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")("a").input_ids[0] == 1) == (bos_token is None)


def test_a_run_that_began_without_a_start_token_goes_on_without(llama, make_config):
    at_once, halves = (continuing(llama[0], make_config, name, bos_token="none") for name in "ab")
    store_as_release_1(fit(replace(halves, stop_step=2)))
    assert curve(fit(replace(halves, bos_token=None))) == curve(fit(at_once))
    with pytest.raises(InputError, match="bos_token was None and is now <s>"):
        Trainer(replace(halves, bos_token="<s>"))


def test_a_tokenizers_roles_and_template_reach_the_export(make_config, tmp_path):
    """MiniMind's eval_llm.py begins a prompt with `bos_token`, or else applies the template."""
    inner = tokenizers.Tokenizer.from_str(train_tokenizer(documents(400), 300).definition)
    roles = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE, **roles)
    theirs.save_pretrained(tmp_path / "tokenizer")
    export(trained(make_config(tokenizer=tmp_path / "tokenizer")), tmp_path / "hf")
    ours = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert ours.special_tokens_map == roles
    assert ours.apply_chat_template(CHAT, tokenize=False) == theirs.apply_chat_template(CHAT, tokenize=False)
    assert ours(ours.bos_token + "the cat").input_ids == theirs(theirs.bos_token + "the cat").input_ids


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 0.5, "high_freq_factor": 7.0},
        {"rope_type": "yarn", "factor": 8.0},
        {"rope_type": "yarn", "factor": 8.0, "beta_fast": 4, "beta_slow": 0.5, "attention_factor": 1.5},
        {"rope_type": "yarn", "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 0.5},
    ],
    ids=str,
)
def test_a_scaled_rope_has_transformers_logits_beyond_the_original_context(make_config, tmp_path, rope):
    rope = rope | {"original_max_position_embeddings": 64, "rope_theta": 1000.0}
    expected = saved_llama(tmp_path / "llama", byte_fallback_tokenizer(), rope_parameters=rope)(LONG).logits
    export(fit(continuing(tmp_path / "llama", make_config, learning_rate=0, max_steps=1)).out_dir, tmp_path / "hf")
    assert stock(tmp_path / "hf").config.max_position_embeddings == 512
    for logits in (load(tmp_path / "llama")[0](LONG), stock(tmp_path / "hf")(LONG).logits):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama3", "yarn"])
def test_the_flag_stretches_the_origins_context(make_config, tmp_path, kind):
    origin = trained(make_config("short"))
    longer = continuing(origin, make_config, rope_scaling=kind, max_seq_len=128, batch_size=2)
    fit(replace(longer, stop_step=1))
    export(fit(longer).out_dir, tmp_path / "hf")
    theirs = stock(tmp_path / "hf")
    expected = {"rope_type": kind, "factor": 4, "original_max_position_embeddings": 32}
    assert theirs.config.rope_parameters.items() >= expected.items() and theirs.config.max_position_embeddings == 128
    torch.testing.assert_close(load(longer.out_dir)[0](LONG), theirs(LONG).logits, atol=1e-4, rtol=0)
    for changes, factor in (({"rope_scaling": kind, "max_seq_len": 512}, 16), ({}, 4)):
        assert Trainer(continuing(longer.out_dir, make_config, "next", **changes)).model.config.rope_factor == factor
    with pytest.raises(InputError, match="nothing to extend"):
        Trainer(continuing(origin, make_config, "same", rope_scaling=kind))
    with pytest.raises(InputError, match="needs --rope_factor"):
        Config(rope_scaling=kind)


def vocabulary_weights(config):
    model = Trainer(config).model
    return [whole(model.embed_tokens.weight), whole(model.head)]


def test_added_entries_grow_the_embedding_from_their_spelling(llama, make_config, tmp_path, tokenizer_file):
    folder, theirs = llama
    extended = byte_fallback_tokenizer()
    spelt = extended.encode("水獭", add_special_tokens=False).ids
    extended.add_tokens(["水獭", "otter"])
    extended.save(str(tmp_path / "extended.json"))
    config = continuing(folder, make_config, tokenizer=tmp_path / "extended.json")
    divided = succeed(2, vocabulary_weights, replace(config, parallel="fsdp"))[1]
    for weights in (vocabulary_weights(config), divided):
        for new, old in zip(weights, (theirs.model.embed_tokens.weight, theirs.lm_head.weight), strict=True):
            assert len(new) == len(old) + 2 and torch.equal(new[:-2], old)
            torch.testing.assert_close(new[-2], old[spelt].mean(dim=0))
    export(fit(config).out_dir, tmp_path / "hf")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert exported("水獭").input_ids == extended.encode("水獭").ids and exported.chat_template == TEMPLATE
    with pytest.raises(InputError, match=r"does not keep the ids|no end-of-document"):
        Trainer(continuing(folder, make_config, "other", tokenizer=tokenizer_file))


def test_every_command_takes_a_checkpoint_from_the_middle_of_a_run(make_config, tmp_path, capsys):
    config = fit(make_config(save_interval=4, eval_interval=4, keep_checkpoints=0))
    middle, stopped = f"{config.out_dir}/checkpoints/step-00000004", fit(make_config("stopped", stop_step=4))
    assert_same_weights(replace(config, out_dir=middle), stopped)
    expected = load(stopped.out_dir)[0](LONG)
    capsys.readouterr()
    assert main(["eval", middle, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(metrics(config)[3]["val_loss"])
    assert main(["generate", middle, "--max_new_tokens", "2"]) == main(["export", middle, str(tmp_path / "hf")]) == 0
    for logits in (stock(tmp_path / "hf")(LONG).logits, Trainer(continuing(middle, make_config)).model(LONG)):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)

    with pytest.raises(InputError, match="the run's own folder"):
        Trainer(replace(config, init_from=middle, overwrite=True))
    with pytest.raises(InputError, match="without its run"):
        load(shutil.copytree(middle, tmp_path / "copy"))
    Path(middle, "shard-00000.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="is damaged"):
        load(middle)


def test_a_model_of_transformers_is_measured_and_sampled_as_it_is(llama, tmp_path, capsys):
    (folder, theirs), text = llama, "the cat sees a dog"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([[2, *tokenizer(text).input_ids, 2]])
    assert main(["eval", str(folder), "--data_path", str(write_jsonl(tmp_path / "a.jsonl", [text])), "--json"]) == 0
    result, loss = json.loads(capsys.readouterr().out), theirs(ids, labels=ids).loss.item()
    assert result["loss"] == pytest.approx(loss, abs=1e-4)
    assert result["bpb"] == pytest.approx(loss * (ids.numel() - 1) / math.log(2) / len(text), rel=1e-4)

    assert main(["generate", str(folder), "--prompt", text, "--temperature", "0", "--max_new_tokens", "12"]) == 0
    (expected,) = theirs.generate(ids[:, 1:-1], do_sample=False, max_new_tokens=12).tolist()
    ours = load(folder)[1]
    new = [each for each in expected[ids.numel() - 2 :] if each not in (2, 7)]
    assert capsys.readouterr().out == text + "".join(ours.decode_stream([9], new)) + "\n"
    assert main(["eval", str(folder)]) == main(["export", str(folder), str(folder), "--overwrite"]) == 2


@pytest.mark.slow
def test_smollm2_after_a_step_at_rate_0_is_smollm2(make_config, tmp_path):
    try:
        transformers.AutoConfig.from_pretrained(SMOLLM2)
    except OSError:
        pytest.skip(f"{SMOLLM2} cannot be downloaded")
    run = {"learning_rate": 0, "max_steps": 1, "batch_size": 1, "eval_tokens": 32, "optimizer": "adamw"}
    export(fit(continuing(SMOLLM2, make_config, **run)).out_dir, tmp_path / "hf")
    assert_alike(SMOLLM2, tmp_path / "hf", 8)


def by_assignment(**settings):
    config = Config()
    for name, value in settings.items():
        setattr(config, name, value)
    return config


WAYS_TO_GIVE = {
    "flags": lambda **settings: Config.from_args([f"--{name}={value}" for name, value in settings.items()]),
    "keywords": Config,
    "replace": lambda **settings: replace(Config(), **settings),
    "replaced again": lambda **settings: replace(Config(**settings), seed=1),
    "assignment": by_assignment,
}


@pytest.mark.parametrize("way", WAYS_TO_GIVE)
def test_a_setting_that_is_given_counts_though_it_equals_the_default(reference_run, corpus, tmp_path, way):
    def shape(**changes):
        given = {"init_from": reference_run.out_dir, "data_path": corpus, "out_dir": tmp_path, "batch_size": 2}
        return Trainer(WAYS_TO_GIVE[way](**given | changes)).model.config

    assert (shape().max_seq_len, shape(max_seq_len=Config.max_seq_len).max_seq_len) == (32, Config.max_seq_len)
    with pytest.raises(InputError, match="dim is 32, not 128"):
        shape(dim=Config.dim)


@pytest.mark.parametrize(("context", "length", "batch"), [(128, 128, 16), (512, 512, 8), (8192, 2048, 2)])
def test_continued_pretraining_takes_the_origins_context(corpus, tmp_path, context, length, batch):
    saved_llama(tmp_path / "llama", byte_fallback_tokenizer(), max_position_embeddings=context)
    config = Config(init_from=tmp_path / "llama", data_path=corpus, out_dir=tmp_path / "run", max_steps=2, device="cpu")
    fit(replace(config, stop_step=1))
    shutil.rmtree(tmp_path / "llama")
    trainer = Trainer(config)
    assert (trainer.model.config.max_seq_len, trainer.fit().tokens) == (length, 2 * batch * length)


def test_a_preset_leaves_the_origin_its_own_rope(make_config):
    origin = fit(make_config("origin", rope_theta=500, max_steps=1))
    flags = [*as_flags(make_config()), "--init_from", origin.out_dir, "--preset", "gpt2-124m", "--vocab_size", "300"]
    assert Trainer(Config.from_args([*flags, "--qk_norm"])).model.config.rope_theta == 500
