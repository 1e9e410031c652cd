"""Mixtral and DeepSeek-V3 against `transformers`, and the bias that balances the experts."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from minilm import Config, Decoder, InputError, Trainer, load
from minilm.config.model import model_config
from minilm.config.settings import Layer, with_defaults
from minilm.model.attention import KVCache
from minilm.model.generate import generate_rows
from minilm.pretrained import huggingface, huggingface_weights
from minilm.pretrained.adapter import export_adapter
from minilm.pretrained.export import export
from minilm.pretrained.gguf_file import export_gguf
from tests.helpers import DEEPSEEK, assert_same_run, at_steps, column, curve, fit, randomise, succeed
from tests.pretrained.test_huggingface import TOKENS, continuing, stock, trained

SMALL = {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
THEIR_DEEPSEEK = SMALL | {
    **{"num_key_value_heads": 4, "intermediate_size": 56, "moe_intermediate_size": 24, "rms_norm_eps": 0.01},
    **{"kv_lora_rank": 12, "q_lora_rank": 20, "qk_nope_head_dim": 8, "qk_rope_head_dim": 6, "v_head_dim": 10},
    **{"n_routed_experts": 16, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1},
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 8}
MIXTRAL = "--preset mixtral-8x7b --dim 32 --n_layers 2 --n_heads 4 --n_kv_heads 2 --ffn_dim 48 --max_seq_len 32"


def their_model(family, folder, tokenizer_file, save=None, **settings):
    config = getattr(transformers, f"{family}Config")(**settings)
    model = randomise(getattr(transformers, f"{family}ForCausalLM")(config)).eval()
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(3, 0.2, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(folder, **save or {})
    fast = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tokenizer_file), eos_token="<|endoftext|>")
    fast.save_pretrained(folder)
    return model


def biases(model):
    return torch.stack([bias for name, bias in model.named_buffers() if name.endswith("router.bias")])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("DeepseekV3", {}),
        ("DeepseekV3", {"q_lora_rank": None, "v_head_dim": 20, "norm_topk_prob": False, "n_shared_experts": 2}),
        ("DeepseekV3", {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1, "tie_word_embeddings": True}),
        ("DeepseekV3", {"first_k_dense_replace": 3}),
        ("DeepseekV3", {"rope_parameters": YARN}),
        ("DeepseekV3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
        ("DeepseekV3", {"rope_parameters": YARN | {"mscale": 1.3, "mscale_all_dim": 0.707}}),
        ("DeepseekV3", {"rope_parameters": YARN | {"mscale_all_dim": 0.707}}),
        ("DeepseekV3", {"save": {"save_original_format": False}}),
        ("Mixtral", {}),
        ("Mixtral", {"num_experts_per_tok": 1, "head_dim": 12, "save": {"save_original_format": False}}),
    ],
    ids=str,
)
def test_their_model_comes_in_and_goes_out_with_its_logits(tmp_path, tokenizer_file, make_config, family, settings):
    usual = THEIR_DEEPSEEK if family == "DeepseekV3" else SMALL | {"num_key_value_heads": 2, "intermediate_size": 48}
    expected = their_model(family, tmp_path / "in", tokenizer_file, **usual | settings)(TOKENS).logits
    torch.testing.assert_close(load(tmp_path / "in")[0](TOKENS), expected, atol=1e-4, rtol=0)
    run = fit(continuing(tmp_path / "in", make_config, max_steps=1, learning_rate=0, bias_update_speed=0))
    assert export(run.out_dir, tmp_path / "out") == f"{family}ForCausalLM"
    torch.testing.assert_close(stock(tmp_path / "out")(TOKENS).logits, expected, atol=1e-4, rtol=0)
    if "save" not in settings and "tie_word_embeddings" not in settings:
        assert (
            load_file(tmp_path / "out/model.safetensors").keys() == load_file(tmp_path / "in/model.safetensors").keys()
        )
    scaling = json.loads((tmp_path / "out/config.json").read_text()).get("rope_scaling", {})
    if "mscale" in settings.get("rope_parameters", {}):
        assert scaling["mscale"] == pytest.approx(settings["rope_parameters"]["mscale"])


@pytest.mark.parametrize(
    "changes",
    [DEEPSEEK, DEEPSEEK | {"q_lora_rank": None, "n_shared_experts": 0}, {"kv_lora_rank": 8}],
    ids=["whole", "plain query, nothing shared", "dense"],
)
def test_one_trained_by_flags_is_exported_and_generates_alike_with_its_cache(make_config, tmp_path, changes):
    run = trained(make_config(**changes, bias_update_speed=0.1))
    assert export(run, tmp_path / "hf") == "DeepseekV3ForCausalLM"
    model, theirs = load(run)[0], stock(tmp_path / "hf")
    torch.testing.assert_close(theirs(TOKENS).logits, model(TOKENS), atol=1e-4, rtol=0)

    cache = [KVCache() for _ in model.layers]
    with torch.no_grad():
        pieces = [model(piece, cache=cache) for piece in TOKENS.split([9, 1, 1, 13], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(TOKENS), atol=1e-4, rtol=0)
    per_token = sum(each[0, :, 0].numel() for each in cache[0]._held)
    assert per_token == model.config.kv_lora_rank + model.config.qk_rope_head_dim

    prompts = [TOKENS[0, :7].tolist(), TOKENS[1, :3].tolist()]
    rows = zip(*generate_rows(model, prompts, 300, 8, temperature=0, context=32), strict=True)
    for prompt, row in zip(prompts, rows, strict=True):
        uncached = theirs(torch.tensor([[*prompt, *row]])).logits[0, len(prompt) - 1 : -1].argmax(dim=-1)
        assert list(row) == uncached.tolist()


def test_the_gradients_are_those_of_transformers(tmp_path, tokenizer_file):
    theirs, ours = their_model("DeepseekV3", tmp_path, tokenizer_file, **THEIR_DEEPSEEK), load(tmp_path)[0]
    for logits in (theirs(TOKENS).logits, ours(TOKENS)):
        logits.square().mean().backward()
    for name, parameter in ours.named_parameters():
        if ".experts." not in name:  # theirs are joined
            expected = theirs.get_parameter(huggingface_weights.their_name(name, "deepseek_v3")).grad
            assert (parameter.grad - expected).abs().max() <= 1e-4 * expected.abs().max(), name


def test_only_a_run_from_its_preset_or_origin_is_a_mixtral(corpus, tokenizer_file, tmp_path, make_config):
    flags = f"{MIXTRAL} --vocab_size 300 --device cpu --data_path {corpus} --tokenizer {tokenizer_file} --out_dir"
    run = trained(Config.from_args([*flags.split(), tmp_path / "preset"]))
    assert export(run, tmp_path / "hf") == "MixtralForCausalLM"
    torch.testing.assert_close(stock(tmp_path / "hf")(TOKENS).logits, load(run)[0](TOKENS), atol=1e-4, rtol=0)
    assert export(fit(continuing(run, make_config)).out_dir, tmp_path / "again") == "MixtralForCausalLM"
    assert export(trained(make_config(use_moe=True, qk_norm=False)), tmp_path / "same") == "Qwen2MoeForCausalLM"
    other = trained(Config.from_args([*flags.split(), tmp_path / "other", "--qk_norm"]))
    assert export(other, tmp_path / "qwen") == "Qwen3MoeForCausalLM"


@pytest.mark.parametrize(("preset", "family"), [("deepseek-v3", "DeepseekV3"), ("mixtral-8x7b", "Mixtral")])
def test_a_preset_is_the_model_that_transformers_has_by_default(preset, family):
    shape, config = model_config(Config.from_args(["--preset", preset])), getattr(transformers, f"{family}Config")()
    assert model_config(Config(**huggingface.from_config(config.to_dict()), max_seq_len=shape.max_seq_len)) == shape
    with torch.device("meta"):
        ours, theirs = Decoder(shape), getattr(transformers, f"{family}ForCausalLM")(config)
    assert sum(p.numel() for p in ours.parameters()) == theirs.num_parameters()
    assert shape.parameters == sum(p.numel() for k, p in ours.named_parameters() if p.ndim > 1 and ".gate." not in k)


def test_layers_for_multi_token_prediction_are_dropped_with_a_word(tmp_path, tokenizer_file, caplog):
    expected = their_model("DeepseekV3", tmp_path, tokenizer_file, **THEIR_DEEPSEEK)(TOKENS).logits
    own_code = {"auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}}
    config = json.loads((tmp_path / "config.json").read_text()) | own_code | {"num_nextn_predict_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(tensors | {"model.layers.3.eh_proj.weight": torch.ones(32, 64)}, tmp_path / "model.safetensors")
    huggingface_weights.warn_once.cache_clear()
    torch.testing.assert_close(load(tmp_path)[0](TOKENS), expected, atol=1e-4, rtol=0)
    assert caplog.text.count("multi-token prediction are dropped") == 1
    save_file(tensors | {"model.layers.4.eh_proj.weight": torch.ones(32, 64)}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="has no place"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        *(("deepseek_v3", *each) for each in [("scoring_func", "softmax"), ("topk_method", "greedy")]),
        *(("deepseek_v3", *each) for each in [("moe_layer_freq", 2), ("rope_interleave", False)]),
        *(("deepseek_v3", *each) for each in [("attention_bias", True), ("quantization_config", {"fmt": "e4m3"})]),
        *(("mixtral", *each) for each in [("sliding_window", 16), ("router_jitter_noise", 0.1)]),
    ],
)
def test_what_would_be_another_function_is_refused(family, key, value):
    with pytest.raises(InputError, match=key):
        huggingface.from_config(transformers.AutoConfig.for_model(family).to_dict() | {key: value})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--q_lora_rank 8", "--q_lora_rank needs --kv_lora_rank"),
        ("--scoring_func sigmoid", "needs --use_moe"),
        ("--use_moe --n_group 2", "needs --scoring_func sigmoid"),
        ("--intermediate_size 64", "every other MLP has --ffn_dim"),
        ("--kv_lora_rank 8 --qk_rope_head_dim 5", "qk_rope_head_dim 5 is odd"),
        ("--kv_lora_rank 8 --qkv_bias", "no biases"),
        ("--kv_lora_rank 8 --mscale_all_dim 1", "needs --rope_scaling"),
        ("--use_moe --first_k_dense_replace 4", "none of the 4 layer(s)"),
        ("--use_moe --scoring_func sigmoid --n_group 4", "use one of [1, 2]"),
        ("--use_moe --scoring_func sigmoid --n_group 2 --topk_group 3", "exceeds n_group 2"),
        ("--use_moe --scoring_func sigmoid --n_group 2 --topk_group 1 --experts_per_token 3", "the 2 experts"),
    ],
)
def test_settings_that_do_not_fit_are_refused(minilm, flags, message):
    status, _, error = minilm("pretrain", *shlex.split(flags))
    assert status == 2 and message in error and error.count("\n") == 1


def test_what_has_no_stock_class_or_gguf_is_refused(make_config, tmp_path):
    for name, parts in enumerate([{"kv_lora_rank": 8}, {"scoring_func": "sigmoid"}, {"first_k_dense_replace": 1}]):
        with pytest.raises(InputError, match="only some of DeepSeek-V3's parts"):
            export(trained(make_config(str(name), use_moe=True, **parts)), tmp_path / "hf")
    with pytest.raises(InputError, match="not written for DeepSeek-V3"):
        export_gguf(str(trained(make_config(**DEEPSEEK))), tmp_path / "model.gguf")


def test_the_bias_moves_against_the_load_and_rests_in_a_skipped_step(make_config):
    trainer = Trainer(make_config(**DEEPSEEK, bias_update_speed=0.25, max_steps=4))
    at_steps(trainer, [2], "layers.0.mlp", lambda output: output * torch.nan)
    chosen = []
    trainer.model.layers["1"].mlp.router.register_forward_hook(lambda *values: chosen.append(values[2][1]))
    after = [biases(trainer.model)[0].clone() for _ in trainer.steps()]
    counts = chosen[0].flatten().bincount(minlength=8).float()
    assert torch.equal(after[0], 0.25 * (counts.mean() - counts).sign()) and after[0].any()
    assert torch.equal(after[1], after[0]) and not torch.equal(after[2], after[1])


def test_the_bias_is_checkpointed_and_exported_in_full_precision(make_config, tmp_path):
    whole, halves = fit(make_config("whole", **DEEPSEEK)), make_config(**DEEPSEEK)
    fit(replace(halves, stop_step=5))
    assert_same_run(fit(halves), whole)
    export(whole.out_dir, tmp_path / "hf", "bfloat16")
    saved = load_file(tmp_path / "hf/model.safetensors")["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert saved.any() and torch.equal(saved, biases(load(whole.out_dir)[0])[0])


def test_sequences_that_fill_a_batch_up_do_not_move_the_bias(make_config):
    plain = make_config("plain", **DEEPSEEK, global_batch_size=3, batch_size=1, max_steps=4, aux_loss_weight=0)
    padded = replace(plain, out_dir=f"{plain.out_dir}-padded", global_batch_size=None)
    padded = with_defaults(padded, Layer.DEVICE, {"global_batch_size": 3})
    succeed(2, fit, padded)
    assert torch.equal(biases(load(fit(plain).out_dir)[0]), biases(load(padded.out_dir)[0]))


def test_nor_do_they_count_in_the_balancing_loss(make_config, tmp_path):
    parent = fit(make_config(use_moe=True, aux_loss_weight=1, global_batch_size=3, batch_size=1, stop_step=1))
    # A branch keeps its parent's batch at any number of processes.
    plain, padded = (Config(branch_from=parent.out_dir, out_dir=tmp_path / name, stop_step=3) for name in "ab")
    succeed(2, fit, padded)
    assert curve(padded) == [pytest.approx(line, rel=1e-4) for line in curve(fit(plain))]


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_lora_adapts_latent_attention_and_keeps_the_bias(tmp_path, tokenizer_file, make_config, quantize):
    import peft

    base = their_model("DeepseekV3", tmp_path / "in", tokenizer_file, **THEIR_DEEPSEEK)
    trainer = Trainer(continuing(tmp_path / "in", make_config, lora_rank=2, learning_rate=0.02, quantize=quantize))
    trainer.fit()
    merged, run = load(tmp_path / "continued")[0], Path(tmp_path, "continued")
    assert {"kv_a_proj_with_mqa", "q_b_proj"} < {
        name.split(".")[-2] for name in trainer.model.state_dict() if "lora" in name
    }
    assert torch.equal(biases(merged), biases(load(tmp_path / "in")[0]))
    torch.testing.assert_close(merged(TOKENS), trainer.model(TOKENS), atol=1e-4, rtol=0)
    if quantize == "none":
        export_adapter(str(run), tmp_path / "adapter")
        adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
        torch.testing.assert_close(adapted(TOKENS).logits, merged(TOKENS), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_on_real_text_the_bias_evens_the_load_without_a_loss(make_config, real_text):
    data = {"data_path": real_text / "en.train.jsonl", "tokenizer": real_text / "en-6400.tokenizer.json"}
    settings = DEEPSEEK | data | {"aux_loss_weight": 0, "max_steps": 300, "batch_size": 16, "eval_tokens": 1000}
    with_bias, without = fit(make_config(**settings)), fit(make_config("without", **settings, bias_update_speed=0))
    busiest = [sum(column(config, "expert_load_max")[-20:]) / 20 for config in (with_bias, without)]
    assert busiest[0] < 1.4 and busiest[1] > 1.5 * busiest[0]
