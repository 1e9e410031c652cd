"""MiniMind's weights. Its models compute what stock classes of `transformers` do, so those are the reference."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers

from minilm import Config, InputError, Trainer, load
from minilm.data.new_tokenizer import train_tokenizer
from minilm.pretrained.huggingface_weights import warn_once
from tests.finetune.parts import conversations, write_records
from tests.foreign import saved_llama
from tests.helpers import documents, fit, randomise

SHAPE = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "rope_theta": 1e6}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 4, "tie_word_embeddings": True}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 24, "norm_topk_prob": True}
KINDS = {
    "3": ("Qwen3", {"rms_norm_eps": 1e-6, "num_attention_heads": 4, "head_dim": 6}),
    "3-moe": ("Qwen3Moe", EXPERTS | {"rms_norm_eps": 1e-6, "num_experts_per_tok": 1}),
    "2": ("Llama", {"rms_norm_eps": 1e-5}),
    "2-moe": (
        "Qwen2Moe",
        EXPERTS
        | {"rms_norm_eps": 1e-5, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 48, "qkv_bias": False},
    ),
}
TOKENS = torch.randint(300, (2, 40), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def nothing_said_yet():
    warn_once.cache_clear()


def minimind(kind, **changes):
    """Return the tensors as MiniMind names them, and the logits."""
    family, settings = KINDS[kind]
    config = getattr(transformers, f"{family}Config")(**SHAPE | settings | changes)
    model, tensors = randomise(getattr(transformers, f"{family}ForCausalLM")(config)).eval(), {}
    for name, weight in model.state_dict().items():
        layer, _, part = name.partition(".mlp.")
        if part == "shared_expert_gate.weight":  # MiniMind has none. One of zeros halves the output
            weight.zero_()
        elif part.startswith("shared_expert."):
            is_down, matrix = "down" in part, part.partition(".")[2]
            for index, each in enumerate(weight.chunk(2, dim=int(is_down))):
                tensors[f"{layer}.mlp.shared_experts.{index}.{matrix}"] = each / 2 if is_down else each
        elif part.startswith("experts."):
            for index, expert in enumerate(weight):
                matrices = (
                    {"down": expert} if "down" in part else dict(zip(("gate", "up"), expert.chunk(2), strict=True))
                )
                tensors |= {f"{layer}.mlp.experts.{index}.{key}_proj.weight": each for key, each in matrices.items()}
        else:
            tensors[name] = weight
    with torch.no_grad():
        return tensors, model(TOKENS).logits


def assert_gives(source, logits, **options):
    with torch.no_grad():
        torch.testing.assert_close(load(source, **options)[0](TOKENS), logits, atol=1e-4, rtol=0)


@pytest.fixture
def pth(tmp_path):
    torch.save(minimind("3")[0], tmp_path / "full_sft_32.pth")
    return tmp_path / "full_sft_32.pth"


def test_a_file_that_minimind_wrote_gives_its_logits(real_text):
    fixtures = real_text.parent / "fixtures"
    expected = json.loads((fixtures / "minimind_64.json").read_bytes())
    model, _ = load(fixtures / "minimind_64.pth", tokenizer=real_text / "en-6400.tokenizer.json")
    assert model(torch.tensor([expected["ids"]]))[0, -1, :64].tolist() == pytest.approx(
        expected["last_logits"], abs=2e-5
    )


@pytest.mark.parametrize("kind", KINDS)
def test_the_shape_is_read_from_the_tensors_and_the_rest_is_said(kind, tmp_path, tokenizer_file, caplog):
    tensors, logits = minimind(kind)
    torch.save(tensors, tmp_path / "a.pth")
    assert_gives(tmp_path / "a.pth", logits, tokenizer=tokenizer_file)
    assert '"rope_theta": 1000000.0' in caplog.text and "rms_norm_eps" in caplog.text
    assert ("num_attention_heads" in caplog.text) == kind.startswith("2")
    assert ("num_experts_per_tok" in caplog.text) == kind.endswith("moe")

    torch.save(
        {"model": {f"_orig_mod.{key}": each for key, each in tensors.items()}, "step": 7}, tmp_path / "resume.pth"
    )
    assert_gives(tmp_path / "resume.pth", logits, tokenizer=tokenizer_file)


def test_a_config_json_or_a_flag_states_what_the_tensors_cannot(tmp_path, tokenizer_file, make_config, caplog):
    stated = {"num_attention_heads": 4, "num_experts_per_tok": 3, "rope_theta": 500.0, "rms_norm_eps": 0.1}
    tensors, logits = minimind("2-moe", **stated, head_dim=8, tie_word_embeddings=False)
    (folder := tmp_path / "model").mkdir()
    torch.save(tensors, folder / "a.pth")
    flags = {"n_heads": 4, "experts_per_token": 3, "rope_theta": 500.0, "norm_eps": 0.1, "norm_topk_prob": True}
    shape = dict.fromkeys(("n_kv_heads", "ffn_dim", "head_dim")) | {"dim": 32, "n_layers": 2}
    run = fit(make_config(init_from=folder / "a.pth", learning_rate=0, max_steps=1, **shape | flags))
    assert_gives(run.out_dir, logits)

    config = stated | {"model_type": "minimind", "norm_topk_prob": True, "auto_map": {"AutoConfig": "absent.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert_gives(folder / "a.pth", logits, tokenizer=tokenizer_file)
    (folder / "a.pth").rename(folder / "pytorch_model.bin")
    shutil.copy(tokenizer_file, folder)
    assert_gives(folder, logits)
    assert "assumed" not in caplog.text


def test_every_command_takes_it_with_a_tokenizer_and_asks_for_one(minilm, pth, tokenizer_file, corpus, tmp_path):
    template = "{% for each in messages %}{{ each.content }}<|endoftext|>{% endfor %}"
    training = ["--max_steps", 1, "--max_seq_len", 128, "--batch_size", 2, "--eval_tokens", 200, "--overwrite"]
    training += ["--out_dir", tmp_path / "run"]
    chats = write_records(tmp_path / "chats.jsonl", conversations(40))
    for command in [
        ["generate", pth, "--max_new_tokens", 2],
        ["chat", pth, "--prompt", "a", "--max_new_tokens", 2, "--chat_template", template],
        ["eval", pth, "--data_path", corpus, "--max_seq_len", 32],
        ["export", pth, tmp_path / "hf"],
        ["export", pth, tmp_path / "a.gguf", "--dtype", "q8_0"],
        ["inspect", "--init_from", pth, "--data_path", chats],
        ["pretrain", "--init_from", pth, "--data_path", corpus, *training],
        ["pretrain", "--teacher", pth, "--data_path", corpus, "--dim", 16, *training],
        ["sft", "--from_weight", pth, "--data_path", chats, *training],
    ]:
        status, _, errors = minilm(*command)
        assert status == 2 and "give --tokenizer" in errors, command
        assert minilm(*command, "--tokenizer", tokenizer_file)[0] == 0, command
    assert_gives(tmp_path / "hf", minimind("3")[1])


def test_a_lora_run_keeps_the_file_and_documents_begin_as_minimind_has_them(minilm, pth, make_config, tokenizer_file):
    (folder := pth.with_name("model")).mkdir()
    shutil.copy(tokenizer_file, folder)
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<|endoftext|>", "add_bos_token": false}')
    shape = dict.fromkeys(("n_heads", "n_kv_heads", "ffn_dim", "head_dim")) | {"dim": 32, "n_layers": 2}
    config = make_config(init_from=pth, tokenizer=folder, lora_rank=2, learning_rate=0, max_steps=2, **shape)
    fit(replace(config, stop_step=1))
    pth.unlink()
    assert_gives(fit(config).out_dir, minimind("3")[1])
    assert load(config.out_dir)[1].bos_token == "<|endoftext|>"
    assert minilm("export", config.out_dir, folder / "adapter", "--adapter")[0] == 0
    assert_gives(folder / "adapter/base", minimind("3")[1])


class Harmful:
    def __reduce__(self):
        return print, ("ran",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": Harmful()}, "other than a state_dict"),
        (torch.ones(3), "other than a state_dict"),
        ({"model.layers.0.self_attn.q_proj.lora.A.weight": torch.ones(2, 2)}, "LoRA"),
        ({"tok_embeddings.weight": torch.ones(2, 2)}, "until April 2025"),
        (lambda whole: whole | {"model.layers.0.bonus": torch.ones(2)}, "bonus has no place"),
        (lambda whole: {key: each for key, each in whole.items() if "1.mlp.up" not in key}, "no weights for"),
    ],
)
def test_another_file_is_refused_by_its_cause(content, message, tmp_path, tokenizer_file, capsys):
    torch.save(content(minimind("3")[0]) if callable(content) else content, tmp_path / "a.pth")
    with pytest.raises(InputError, match=message):
        load(tmp_path / "a.pth", tokenizer=tokenizer_file)
    assert "ran" not in capsys.readouterr().out


def test_a_tokenizer_that_cannot_be_the_models_is_refused(tmp_path, tokenizer_file, reference_run):
    smaller = dict.fromkeys(("lm_head.weight", "model.embed_tokens.weight"), torch.ones(200, 32))
    torch.save(minimind("3")[0] | smaller, tmp_path / "a.pth")
    with pytest.raises(InputError, match=r"300 entries, and .* only 200"):
        load(tmp_path / "a.pth", tokenizer=tokenizer_file)
    with pytest.raises(InputError, match=r"300 entries, and .* only 200"):
        Trainer(Config(init_from=tmp_path / "a.pth", tokenizer=tokenizer_file, out_dir=tmp_path / "run"))
    (tmp_path / "other.json").write_text(train_tokenizer(documents(50), 280).definition, encoding="utf-8")
    with pytest.raises(InputError, match="a tokenizer of its own"):
        load(reference_run.out_dir, tokenizer=tmp_path / "other.json")
    load(reference_run.out_dir, tokenizer=tokenizer_file)


def test_a_stock_folder_may_hold_a_pickle_as_minimind_converts_to(tmp_path, tokenizer):
    model = saved_llama(tmp_path, tokenizer.with_offsets(False))
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_gives(tmp_path, model(TOKENS).logits.detach())
