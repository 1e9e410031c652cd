"""Out to `transformers` and in from it."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from minilm import Config, Decoder, InputError, PackedDataset, Trainer, dry_run, load
from minilm.cli import main
from minilm.model.custom import cross_entropy
from minilm.pretrained.export import export
from minilm.trainer.setup import layered
from tests.helpers import column, curve, documents, fit, metrics, randomise, snapshot, succeed, whole

TOKENS = torch.randint(300, (2, 24), generator=torch.Generator().manual_seed(0))
MOE = {"use_moe": True, "experts_per_token": 2}


def trained(config):
    trainer = Trainer(replace(config, max_steps=1))
    randomise(trainer.model)
    trainer.fit()
    return Path(config.out_dir)


def stock(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not any(report.values()), report
    return model


def continuing(source, make_config, name="continued", **changes):
    """Without the settings of a shape."""
    given = make_config(name)
    kept = {key: getattr(given, key) for key in ("data_path", "out_dir", "device", "dtype", "compile", "batch_size")}
    return Config(**kept | {"max_seq_len": 32, "max_steps": 4, "init_from": source} | changes)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Qwen3", {"head_dim": 12, "norm_eps": 0.01, "rope_theta": 500.0, "vocab_size": 320}),
        ("Qwen3", {"qkv_bias": True, "tie_embeddings": False, "document_mask": True}),
        ("Llama", {"qk_norm": False}),
        ("Llama", {"qk_norm": False, "qkv_bias": True}),
        ("Qwen3Moe", MOE),
        ("Qwen3Moe", MOE | {"experts_per_token": 1}),
        ("Qwen2Moe", MOE | {"qk_norm": False}),
        ("Qwen2Moe", MOE | {"qk_norm": False, "n_shared_experts": 2}),
        ("Qwen2Moe", MOE | {"qk_norm": False, "qkv_bias": True, "n_shared_experts": 1, "shared_expert_gate": True}),
    ],
    ids=str,
)
def test_an_export_has_our_logits_and_ids_and_comes_back(make_config, tmp_path, family, changes):
    run, out = trained(make_config(**changes)), tmp_path / "hf"
    assert export(run, out) == f"{family}ForCausalLM"
    (model, tokenizer), theirs = load(run), transformers.AutoTokenizer.from_pretrained(out)
    torch.testing.assert_close(stock(out)(TOKENS).logits, model(TOKENS), atol=1e-4, rtol=0)
    for text in [*documents(3), " 12345 e\u0301 DON'T\n\n  x .", ""]:
        assert theirs(text).input_ids == tokenizer.encode(text) and theirs.decode(tokenizer.encode(text)) == text
    assert theirs.eos_token_id == tokenizer.eos_id and len(theirs) == tokenizer.vocab_size
    torch.testing.assert_close(Trainer(continuing(out, make_config)).model(TOKENS), model(TOKENS), atol=1e-4, rtol=0)


def test_with_qwen2s_kind_of_tokenizer_a_model_with_biases_is_a_qwen2(make_config, tmp_path):
    transformers.Qwen2Tokenizer().train_new_from_iterator(documents(400), 300).save_pretrained(tmp_path / "qwen")
    run = trained(make_config(qk_norm=False, qkv_bias=True, tokenizer=tmp_path / "qwen"))
    assert export(run, tmp_path / "hf") == "Qwen2ForCausalLM"
    (model, tokenizer), text = load(run), "doc 12345 e\u0301 DON'T\n\n  x ."
    torch.testing.assert_close(stock(tmp_path / "hf")(TOKENS).logits, model(TOKENS), atol=1e-4, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(text).input_ids == tokenizer.encode(text)


def test_a_qwen2_moe_has_every_tensor_that_vllm_expects(make_config, tmp_path):
    export(trained(make_config(**MOE, qk_norm=False)), tmp_path / "hf")
    tensors = load_file(tmp_path / "hf/model.safetensors")
    assert {f"model.layers.{layer}.self_attn.{each}_proj.bias" for layer in (0, 1) for each in "qkv"} <= tensors.keys()
    assert all(each.numel() for each in tensors.values())


def test_a_tokenizer_that_transformers_5_saved_is_exported_in_words_that_4_knows(make_config, tokenizer_file, tmp_path):
    """`.ci/wheel` loads such an export in 4.57."""
    extra = {"eos_token": "<|endoftext|>", "extra_special_tokens": ["<|a|>", "<|b|>"]}
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tokenizer_file), **extra)
    theirs.save_pretrained(tmp_path / "tokenizer")
    export(trained(make_config(tokenizer=tmp_path / "tokenizer")), tmp_path / "hf")
    settings = json.loads((tmp_path / "hf/tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in settings
    assert {*transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").all_special_tokens} >= {"<|a|>", "<|b|>"}


def test_generation_stops_at_the_end_of_a_document(make_config, tmp_path):
    config = fit(make_config(max_steps=60, vocab_size=320))
    assert main(["export", config.out_dir, str(tmp_path / "hf")]) == 0
    torch.manual_seed(0)
    prompt = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")("doc 0-7: the", return_tensors="pt")
    (ids,) = stock(tmp_path / "hf").generate(**prompt, max_new_tokens=400, do_sample=True).tolist()
    assert ids.index(load(config.out_dir)[1].eos_id) == len(ids) - 1 and max(ids) < 300


def test_a_large_export_from_a_divided_checkpoint_takes_several_files(make_config, tmp_path, monkeypatch):
    monkeypatch.setattr("minilm.pretrained.export._FILE_ELEMENTS", 20_000)
    run, *_ = succeed(4, trained, make_config(**MOE, tp=2, pp=2))
    export(run, tmp_path / "hf")
    assert len(list(tmp_path.glob("hf/model-*.safetensors"))) > 2
    model = Trainer(continuing(tmp_path / "hf", make_config)).model
    plain = load(trained(make_config("plain", **MOE)))[0]
    for logits in (stock(tmp_path / "hf")(TOKENS).logits, model(TOKENS)):
        torch.testing.assert_close(logits, plain(TOKENS), atol=1e-4, rtol=0)
    monkeypatch.undo()
    export(run, tmp_path / "hf", "bfloat16", overwrite=True)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").eos_token == "<|endoftext|>"
    (file,) = tmp_path.glob("hf/model*")
    assert {each.dtype for each in load_file(file).values()} == {torch.bfloat16}


def test_what_cannot_be_exported_is_refused_and_nothing_written(make_config, tmp_path):
    shared, plain, own = trained(make_config("a", **MOE, n_shared_experts=1)), trained(make_config()), make_config("b")
    Trainer(own, model_fn=Decoder).fit()
    before = snapshot(tmp_path)
    for run, out, message in [
        (shared, tmp_path / "hf", "n_shared_experts and qk_norm"),
        (Path(own.out_dir), tmp_path / "hf", "model_fn"),
        (tmp_path, tmp_path / "hf", "not a run folder"),
        (plain, shared, "belongs to a run"),
        (plain, tmp_path, "not empty"),
        (plain, plain / "run.json", "is a file"),
    ]:
        with pytest.raises(InputError, match=message):
            export(run, out)
    assert snapshot(tmp_path) == before


@pytest.fixture
def saved(tmp_path, tokenizer_file):
    """A model that `transformers` has made and saved."""

    def save(family, original_format=True, **settings):
        shape = {"vocab_size": 304, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
        shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-3}
        if family.endswith("moe"):
            shape |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        config = transformers.AutoConfig.for_model(family, **shape | settings)
        model = randomise(transformers.AutoModelForCausalLM.from_config(config)).eval()
        model.save_pretrained(folder := tmp_path / family, max_shard_size="40KB", save_original_format=original_format)
        (folder / "tokenizer.json").write_bytes(tokenizer_file.read_bytes())
        return folder, model

    return save


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 77.0}}),
        ("qwen2", {}),
        ("qwen3", {}),  # with heads of 128, in a width of 32
        ("qwen3_moe", {}),  # whose routing weights are not normalised
        ("qwen3_moe", {"norm_topk_prob": True, "original_format": False}),
        ("qwen2_moe", {"shared_expert_intermediate_size": 32}),
    ],
    ids=str,
)
def test_a_model_of_transformers_keeps_its_logits(saved, make_config, family, settings):
    folder, theirs = saved(family, **settings)
    ours = Trainer(continuing(folder, make_config)).model
    torch.testing.assert_close(ours(TOKENS), theirs(TOKENS).logits, atol=1e-4, rtol=0)


def weights_and_largest_tensor(config):
    with torch.profiler.profile(profile_memory=True) as profile:
        model = Trainer(config).model
    mapped = {file.stat().st_size for file in Path(config.init_from).iterdir()}  # which are not read as a whole
    largest = max({event.nbytes() for event in profile.profiler.kineto_results.events()} - mapped)
    return {name: whole(parameter) for name, parameter in model.named_parameters()}, largest


@pytest.mark.parametrize(
    "layout", [{"tp": 2}, *(pytest.param({"ep": 2, axis: 2}, marks=pytest.mark.slow) for axis in ("pp", "tp"))], ids=str
)
def test_each_rank_reads_only_its_part(saved, make_config, layout):
    folder, _ = saved("qwen2_moe", shared_expert_intermediate_size=32, vocab_size=5000)
    expected = Trainer(continuing(folder, make_config)).model.state_dict()
    config = continuing(folder, make_config, parallel="fsdp", **layout)
    for weights, largest in succeed(4, weights_and_largest_tensor, config):
        assert all(torch.equal(weight, expected[name]) for name, weight in weights.items())
        assert largest < expected["embed_tokens.weight"].nbytes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 8.0}}, "rope_scaling"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_scaling"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "truncate": False}}, "rope_scaling.*yarn"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"hidden_act": "gelu"}, "hidden_act gelu"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"intermediate_size": 64}, r"has shape \[48, 32\], where config.json calls for \[64, 32\]"),
        ({"num_hidden_layers": 1}, "layers.1.* has no place"),
        ({"num_hidden_layers": 3}, "no weights for layers.2"),
        ({"tie_word_embeddings": True}, "lm_head.weight has no place"),
        ({"hidden_size": None}, "init_from"),
    ],
    ids=str,
)
def test_a_feature_that_we_lack_is_refused(saved, make_config, tmp_path, changes, message):
    file = saved("qwen2")[0] / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        Trainer(continuing(file.parent, make_config)).fit()
    assert not (tmp_path / "continued").exists()


def test_settings_that_contradict_the_origin_are_refused(saved, make_config, tmp_path):
    folder, _ = saved("qwen2")
    with pytest.raises(InputError, match="dim is 32, not 128"):  # though that is the default
        layered(Config.from_args(["--init_from", folder, "--dim", "128"]), None)
    assert layered(Config.from_args(["--init_from", folder, "--dim", "32", "--rope_theta", "9"]), None).rope_theta == 9
    with pytest.raises(InputError, match="it is not a run folder"):
        layered(Config(init_from=tmp_path / "absent"), None)
    next(folder.glob("model-*")).write_bytes(b"cut short")
    with pytest.raises(InputError, match="missing or damaged"):
        Trainer(continuing(folder, make_config))
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="give --tokenizer"):
        Trainer(continuing(folder, make_config))


def test_a_model_of_transformers_as_model_fn_takes_its_own_weights(saved, make_config):
    folder, theirs = saved("qwen2")
    model = Trainer(continuing(folder, make_config), model_fn=lambda _: type(theirs)(theirs.config)).model
    torch.testing.assert_close(model.state_dict(), theirs.state_dict())


def test_a_run_continues_another_and_resumes_without_it(make_config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = fit(make_config("first", **MOE, max_steps=30))
    at_once, halves = (continuing("first", make_config, name, seed=1) for name in ("whole", "halves"))
    assert column(fit(at_once), "loss")[0] < column(first, "loss")[0] - 1.5 and column(at_once, "step")[0] == 1
    fit(replace(halves, stop_step=2))
    Path(first.out_dir).rename(tmp_path / "moved")
    fit(replace(halves, stop_step=3))
    assert curve(fit(replace(halves, init_from=None))) == curve(at_once)  # its shape and gentle rate stay
    with pytest.raises(InputError, match="holds a different run: init_from was"):
        Trainer(replace(halves, init_from=at_once.out_dir))
    with pytest.raises(InputError, match="the run's own folder"):
        Trainer(replace(halves, init_from=halves.out_dir, overwrite=True))


@pytest.mark.slow
def test_a_dry_run_takes_the_origins_shape(saved):
    folder, model = saved("qwen3")
    assert dry_run(Config(init_from=folder)).parameters == sum(each.numel() for each in model.parameters())


@pytest.mark.slow
def test_smollm2_keeps_its_logits_learns_and_exports_again(real_text, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    data = {"data_path": real_text / "en.train.jsonl", "val_path": real_text / "en.val.jsonl", "eval_tokens": 1024}
    run = {"max_seq_len": 128, "batch_size": 2, "max_steps": 3, "eval_interval": 0}
    config = Config(init_from=name, out_dir=tmp_path / "run", dtype="float32", optimizer="adamw", **data, **run)
    trainer = Trainer(config)
    ids = torch.tensor([trainer.tokenizer.encode("It was the best of times, it was the worst of times, 1859.")])
    with torch.no_grad():
        torch.testing.assert_close(trainer.model(ids), theirs(ids).logits, atol=1e-3, rtol=0)
    batches = list(PackedDataset(replace(config, tokenizer=name)).validation())
    with torch.no_grad():
        before = [cross_entropy(theirs(batch.tokens).logits, batch) for batch in batches]
    trainer.fit()
    assert metrics(config)[-1]["val_loss"] < sum(before) / 1024 - 0.005
    export(tmp_path / "run", tmp_path / "hf")
    with torch.no_grad():
        torch.testing.assert_close(stock(tmp_path / "hf")(ids).logits, trainer.model(ids), atol=1e-3, rtol=0)


EMBEDDING = torch.randn(300, 32, generator=torch.Generator().manual_seed(0))


def first_embedding(config):
    return whole(Trainer(config).model.embed_tokens.weight)


def test_a_pretrained_embedding_in_either_format(make_config, tmp_path):
    torch.save({"weight": EMBEDDING}, tmp_path / "e.pth")
    save_file({"anything": EMBEDDING.half()}, tmp_path / "e.safetensors")
    assert torch.equal(first_embedding(make_config(pretrained_embedding_path=tmp_path / "e.pth")), EMBEDDING)
    config = make_config(pretrained_embedding_path=tmp_path / "e.safetensors", parallel="fsdp")
    assert torch.equal(succeed(2, first_embedding, config)[1], EMBEDDING.half().float())


@pytest.mark.parametrize("beside", [{"model": "bert-base"}, {"model": {"dim": 32}}, {0: EMBEDDING + 1}], ids=len)
def test_what_lies_beside_an_embedding_is_ignored(make_config, tmp_path, beside):
    torch.save(beside | {"weight": EMBEDDING}, tmp_path / "e.pth")
    assert torch.equal(first_embedding(make_config(pretrained_embedding_path=tmp_path / "e.pth")), EMBEDDING)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is not a file"),
        ({"weight": EMBEDDING[:, :16]}, r"has shape \[300, 16\], but .* are \[300, 32\]"),
        ({"weights": EMBEDDING}, "holds no embedding"),
        (EMBEDDING, '{"weight": tensor}'),
        ({"weight": EMBEDDING / 0}, "finite"),
        (MakesAFolder, "other than a state_dict"),
    ],
    ids=["missing", "shape", "key", "bare", "infinite", "code"],
)
def test_a_bad_embedding_is_an_error(make_config, tmp_path, content, message):
    if content is not None:
        torch.save(content(tmp_path / "made") if callable(content) else content, tmp_path / "e.pth")
    with pytest.raises(InputError, match=message):
        Trainer(make_config(pretrained_embedding_path=tmp_path / "e.pth")).fit()
    assert {path.name for path in tmp_path.iterdir()} <= {"e.pth"}
