"""LoRA and QLoRA: what trains, what is stored, and what others make of it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from minilm import InputError, Trainer, load
from minilm.pretrained import nf4
from minilm.pretrained.huggingface_weights import their_name
from tests.finetune.parts import (
    PLAIN,
    assert_close,
    conversations,
    gradients_at,
    their_loss,
    their_model,
    turns,
    write_records,
)
from tests.helpers import assert_same_run, column, fit, snapshot

LORA = {"lora_rank": 3, "lora_alpha": 5, "learning_rate": 0.02}


def trained_logits(config):
    """Of the very model that was trained, on every token of its vocabulary."""
    trainer = Trainer(config)
    trainer.fit()
    rows = trainer.model.config.vocab_size
    tokens = torch.arange(rows).flip(0)[: rows // 10 * 10].view(-1, 10)
    with torch.no_grad():
        return tokens, trainer.model(tokens)


@pytest.mark.filterwarnings("error:.*adapter keys")
@pytest.mark.parametrize(
    ("base", "changes"),
    [
        *[(base, {}) for base in ("chat", "tied", "untied", "moe", "unseen", "instruct")],
        ("chat", {"lora_targets": ["q_proj", "down_proj"]}),
        ("instruct", {"quantize": "nf4"}),
        ("tied", {"chat_template": PLAIN}),
    ],
    ids=lambda each: str(each)[:40],
)
def test_peft_and_the_merged_export_give_our_logits(tuning, bases, tmp_path, minilm, base, changes):
    config = tuning(base=base, **LORA | changes)
    tokens, ours = trained_logits(config)
    assert minilm("export", config.out_dir, tmp_path / "merged")[0] == 0
    assert minilm("export", config.out_dir, tmp_path / "adapter", "--adapter")[0] == 0
    assert (tmp_path / "adapter/base").exists() == (base != "instruct" or bool(changes))

    merged, adapted = their_model(tmp_path / "merged")[0], with_adapter(tmp_path / "adapter")
    with adapted.disable_adapter():
        assert (adapted(tokens).logits - ours).abs().max() > 0.1
    for model in (merged, adapted):
        torch.testing.assert_close(model(tokens).logits, ours, rtol=0, atol=1e-4)
    assert adapted.generation_config.eos_token_id == merged.generation_config.eos_token_id


def with_adapter(folder):
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder)


def test_overwriting_an_adapter_replaces_its_base_and_nothing_else(tuning, tmp_path, minilm):
    grown, plain = (fit(tuning(base=base, name=base, max_steps=1, **LORA)).out_dir for base in ("tied", "instruct"))
    out = tmp_path / "adapter"
    assert minilm("export", grown, out, "--adapter")[0] == 0
    assert "add --overwrite" in minilm("export", grown, out, "--adapter")[2]
    assert minilm("export", grown, out, "--adapter", "--overwrite")[0] == 0 and with_adapter(out)
    assert minilm("export", plain, out, "--adapter", "--overwrite")[0] == 0 and not (out / "base").exists()

    minilm("export", plain, out / "base")  # the user's own
    before = snapshot(out)
    assert minilm("export", grown, out, "--adapter", "--overwrite")[0] == 2 and snapshot(out) == before


def moved_rows(tuning, **settings):
    """Of the embedding and of the head."""
    before, after = (
        load(fit(tuning(name=name, **LORA | settings | changes)).out_dir)[0].state_dict()
        for name, changes in [("still", {"learning_rate": 1e-12}), ("run", {})]
    )
    names = sorted(after.keys() & {"embed_tokens.weight", "lm_head.weight"})
    assert all(torch.equal(after[name], before[name]) for name in after if "_proj" not in name and name not in names)
    return [((after[name] - before[name]).abs().amax(dim=1) > 1e-4).nonzero().flatten().tolist() for name in names]


@pytest.mark.parametrize(
    ("base", "template", "rows"),
    [
        ("chat", None, []),
        ("instruct", None, []),
        ("tied", None, [300, 301]),
        ("untied", None, [300, 301]),
        ("unseen", None, [300, 301]),
        ("untied", PLAIN, [300, 301]),
    ],
    ids=lambda each: str(each)[:12],
)
def test_only_the_markers_that_the_base_never_learnt_train(tuning, base, template, rows):
    assert all(each == rows for each in moved_rows(tuning, base=base, chat_template=template))


@pytest.mark.parametrize(("stage", "count"), [("sft", 2), ("sft", 100), ("pretrain", 100)])
def test_the_entries_that_a_tokenizer_adds_train_and_travel(tuning, bases, tmp_path, minilm, stage, count):
    extended, added = their_model(bases / "chat")[1], [f"<{number}>" for number in range(count)]
    extended.add_tokens(added)
    extended.save_pretrained(tmp_path / "extended")
    records = [{"messages": turns(f"a {each}", each * 9)} if stage == "sft" else {"text": each * 99} for each in added]
    path = write_records(tmp_path / "data.jsonl", records)
    settings = {"stage": stage, "tokenizer": tmp_path / "extended", "data_path": path, "val_path": (), "batch_size": 4}
    assert moved_rows(tuning, **settings)[-1] == extended.convert_tokens_to_ids(added)

    tokens, ours = trained_logits(tuning(name="again", **LORA | settings))
    minilm("export", tmp_path / "again", tmp_path / "adapter", "--adapter")
    torch.testing.assert_close(with_adapter(tmp_path / "adapter")(tokens).logits, ours, rtol=0, atol=1e-4)


def test_the_adapters_gradients_are_pefts(tuning, bases, tmp_path, minilm):
    records = conversations(6)
    path = write_records(tmp_path / "few.jsonl", records)
    config = fit(tuning(data_path=path, max_seq_len=512, global_batch_size=1, grad_clip=0, stop_step=1, **LORA))
    minilm("export", config.out_dir, tmp_path / "adapter", "--adapter")
    ours = gradients_at(2, replace(config, stop_step=None))

    model, tokenizer = their_model(bases / "chat")
    model = peft.PeftModel.from_pretrained(model, tmp_path / "adapter", is_trainable=True)
    losses, counts = zip(*(their_loss(model, tokenizer, each["messages"]) for each in records), strict=True)
    (sum(losses) / sum(counts)).backward()
    assert len(ours) == sum(each.requires_grad for each in model.parameters()) == 3 * 7 * 2
    theirs = {name: model.get_parameter(f"base_model.model.{their_name(name)}.default.weight").grad for name in ours}
    assert_close(ours, theirs, 1e-4)


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_what_is_frozen_costs_nothing_more(tuning, quantize):
    config = tuning(dtype="bfloat16", quantize=quantize, **LORA)
    trainer = Trainer(config)
    for _ in trainer.steps():
        parameters = dict(trainer.model.named_parameters())
        assert {name for name, each in parameters.items() if each.grad is not None} == {
            name for name in parameters if ".lora_" in name
        }
    frozen = sum(each.nbytes for name, each in parameters.items() if "_proj." in name and ".lora_" not in name)
    assert frozen == 3 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 32 * 48) * (2 if quantize == "none" else 4.5 / 8)
    assert parameters["embed_tokens.weight"].dtype == torch.bfloat16
    (file,) = Path(config.out_dir).glob("checkpoints/*/*.safetensors")
    assert [name for name, each in load_file(file).items() if ".lora_" not in name and each.is_floating_point()] == []


@pytest.mark.parametrize("base", ["tied", "moe"])
def test_qlora_is_merged_into_the_base_as_it_was_rounded(tuning, base):
    config = tuning(base=base, quantize="nf4", **LORA)
    tokens, ours = trained_logits(config)
    torch.testing.assert_close(load(config.out_dir)[0](tokens), ours, rtol=0, atol=1e-4)
    assert column(config, "loss") != pytest.approx(column(fit(tuning(base=base, name="plain", **LORA)), "loss"))


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(1, 9), st.integers(1, 150), st.sampled_from([0, 1e-20, 1, 1e20]))
def test_nf4_takes_the_nearest_quantile_of_each_block(rows, columns, scale):
    weight = scale * torch.randn(rows, columns, generator=torch.Generator().manual_seed(columns))
    # The paper's levels: seven quantiles below zero and eight above.
    normal, end = torch.distributions.Normal(0, 1), 1 - (1 / 30 + 1 / 32) / 2
    levels = torch.cat([-normal.icdf(torch.linspace(end, 0.5, 8)), normal.icdf(torch.linspace(end, 0.5, 9)[:-1])])
    rounded = nf4.dequantize(*nf4.quantize(weight), weight.shape)
    for block, ours in zip(weight.flatten().split(64), rounded.flatten().split(64), strict=True):
        choices = levels / levels.max() * block.abs().max()
        expected = choices[(block[:, None] - choices).abs().argmin(dim=1)]
        torch.testing.assert_close(ours, expected, rtol=1e-5, atol=0)


def test_lora_serves_pretraining_too(make_config, bases):
    config = fit(make_config(init_from=bases / "moe", use_moe=True, lora_rank=2, learning_rate=0.02))
    before, after = (load(each)[0].state_dict() for each in (bases / "moe", config.out_dir))
    changed = {name for name in after if not torch.equal(after[name], before[name])}
    assert len(changed) == 2 * 7 and all(name.endswith("_proj.weight") for name in changed)
    assert column(config, "loss")[-1] < column(config, "loss")[0]


def test_another_base_is_refused_and_the_same_one_elsewhere_is_not(tuning, bases, tmp_path):
    halves = fit(tuning(base="tied", stop_step=2, **LORA))
    with pytest.raises(InputError, match="with other weights"):
        fit(replace(halves, init_from=fit(tuning(base="tied", name="other")).out_dir))
    moved = replace(halves, init_from=shutil.copytree(bases / "tied", tmp_path / "copy"), stop_step=None)
    assert_same_run(fit(moved), fit(tuning(base="tied", name="whole", **LORA)))


def test_one_lora_run_is_the_base_of_the_next(tuning, tmp_path, minilm):
    first = fit(tuning(base="tied", name="sft", **LORA))
    second = tuning("dpo", init_from=first.out_dir, **LORA)
    tokens, ours = trained_logits(second)
    assert "markers" not in "".join(dict(Trainer(second).model.named_parameters()))
    minilm("export", second.out_dir, tmp_path / "merged")
    torch.testing.assert_close(their_model(tmp_path / "merged")[0](tokens).logits, ours, rtol=0, atol=1e-4)


def test_an_export_has_the_template_and_stops_at_the_end_of_a_turn(tuning, tmp_path, minilm):
    config = fit(tuning(base="tied"))
    minilm("export", config.out_dir, tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": "a"}], add_generation_prompt=True, tokenize=False
    )
    assert asked == "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    for name in ("config.json", "generation_config.json"):
        stops = json.loads((tmp_path / "out" / name).read_text())["eos_token_id"]
        assert tokenizer.convert_ids_to_tokens(stops) == ["<|endoftext|>", "<|im_end|>"]
    status, _, error = minilm("export", config.out_dir, tmp_path / "adapter", "--adapter")
    assert status == 2 and "has no adapter" in error


def test_a_template_with_a_start_token_is_exported_for_a_model_without_one(tuning, tmp_path, minilm):
    config = fit(tuning(base="tied", chat_template="{{ bos_token + '>' }}" + PLAIN, max_steps=1))
    minilm("export", config.out_dir, tmp_path / "out")
    assert their_model(tmp_path / "out")[1].apply_chat_template(turns("a"), tokenize=False).startswith("><|open|>")
