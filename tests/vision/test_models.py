"""Models that see, against `transformers`: coming in, training, answering and going out."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from minilm import InputError, Trainer, dry_run, load
from minilm.finetune.chat.batches import ExamplePacker
from minilm.finetune.chat.examples import Encoder, usable
from minilm.finetune.chat.fields import Shape
from minilm.finetune.chat.template import ChatTemplate
from minilm.pretrained.adapter import export_adapter
from minilm.pretrained.export import export
from tests.finetune.parts import assert_close, gradients_at, turns, write_records
from tests.helpers import assert_same_run, at_steps, column, first_batch, fit, metrics, succeed
from tests.trainer.test_hooks import fit_with_idle_hooks
from tests.vision.parts import noise, save_qwen, stock, their_inputs

BASES = ["qwen", "qwen-moe", "idefics", "plain+siglip", "plain-moe+clip"]


def records_in(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def logits_of(source, file, records, length=1024):
    """Each record's tokens and their logits, with all of them packed into one row."""
    model, tokenizer = load(source)
    packer = ExamplePacker(Encoder(ChatTemplate(tokenizer), model.config._vision), length, has_pairs=False)
    items = [Shape("sft", sees=True).to_item((1, record, 1), file, "line") for record in records]
    examples = usable(packer.screen(items))
    batch = packer.batch([examples], slice(0, 1))
    with torch.no_grad():
        logits = model._logits(
            model.run_blocks(model.embed(batch.tokens), batch.tokens, batch.positions, batch=batch)[0]
        )
    lengths = batch.documents[0]
    return list(zip(batch.tokens[0].split(lengths), logits[0].split(lengths), strict=True))[: len(records)]


def assert_their_logits(source, folder, file, model=None, tolerance=1e-4, count=None, length=1024):
    records, model = records_in(file)[:count], model or stock(folder)
    for record, (tokens, logits) in zip(records, logits_of(source, file, records, length), strict=True):
        images = [Image.open(file.parent / name).convert("RGBA") for name in record["images"]]
        images = [Image.alpha_composite(Image.new("RGBA", each.size, "white"), each).convert("RGB") for each in images]
        inputs = their_inputs(folder, record["messages"], images)
        assert inputs["input_ids"][0, : len(tokens)].tolist() == tokens.tolist()
        with torch.no_grad():
            torch.testing.assert_close(logits, model(**inputs).logits[0, : len(tokens)], atol=tolerance, rtol=0)


@pytest.mark.parametrize("base", BASES[:3])
def test_their_model_has_their_logits(models, album, base):
    assert {len(record["images"]) for record in records_in(album / "val.jsonl")} == {0, 1, 2}
    assert_their_logits(models / base, models / base, album / "val.jsonl")


@pytest.mark.parametrize("base", BASES)
def test_a_run_trains_all_but_the_tower_and_exports_to_its_stock_class(seeing, album, tmp_path, base):
    trainer = Trainer(seeing(base))
    before = {name: weight.clone() for name, weight in trainer.model.state_dict().items()}
    trainer.fit()
    for name, weight in trainer.model.state_dict().items():
        assert torch.equal(weight, before[name]) == name.startswith("vision.tower."), name
    family = {"qwen": "Qwen3VL", "qwen-moe": "Qwen3VLMoe", "idefics": "Idefics3"}.get(base, "Llava")
    assert export(tmp_path / "run", tmp_path / "hf") == f"{family}ForConditionalGeneration"
    assert "auto_map" not in (tmp_path / "hf/config.json").read_text()
    for source in (tmp_path / "run", tmp_path / "hf"):
        assert_their_logits(source, tmp_path / "hf", album / "val.jsonl")
    again = seeing(name="again", init_from=tmp_path / "hf", learning_rate=0, max_steps=1)
    assert metrics(fit(again))[-1]["val_loss"] == pytest.approx(metrics(seeing())[-1]["val_loss"], rel=1e-5)


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_a_new_tower_has_the_weights_of_its_source(seeing, models, family):
    tower, source = (
        Trainer(seeing(f"plain+{family}")).model.vision.tower,
        load_file(models / family / "model.safetensors"),
    )
    torch.testing.assert_close(
        tower.state_dict(), {name: source[f"vision_model.{name}"] for name in tower.state_dict()}
    )


def test_a_tower_may_be_a_pickle(seeing, models, tmp_path):
    tower = shutil.copytree(models / "clip", tmp_path / "tower", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(models / "clip/model.safetensors"), tower / "pytorch_model.bin")
    towers = (Trainer(seeing("plain", vision_tower=each)).model.vision.tower for each in (tower, models / "clip"))
    torch.testing.assert_close(*(each.state_dict() for each in towers))


@pytest.mark.parametrize("width", [16, 32, 24], ids=["square gate and up", "square down", "neither"])
def test_experts_as_qwen_published_them_are_transposed(tokenizer, album, tmp_path, width):
    save_qwen(tmp_path / "new", tokenizer.definition, expert_width=width)
    shutil.copytree(tmp_path / "new", tmp_path / "old")
    weights = {name: each.detach() for name, each in stock(tmp_path / "new").state_dict().items()}
    old = {name: each.mT.contiguous() if ".experts." in name else each for name, each in weights.items()}
    save_file(old, tmp_path / "old/model.safetensors")
    export(tmp_path / "old", tmp_path / "out")
    for source, folder in [("new", "new"), ("old", "new"), ("new", "out")]:
        assert_their_logits(tmp_path / source, tmp_path / folder, album / "val.jsonl", count=2)


def test_stacked_experts_without_their_down_proj_are_refused(tokenizer, tmp_path):
    save_qwen(tmp_path, tokenizer.definition, expert_width=24)
    weights = {name: each.detach().clone() for name, each in stock(tmp_path).state_dict().items()}
    kept = {name: each for name, each in weights.items() if not name.endswith(".experts.down_proj")}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="down_proj"):
        load(tmp_path)


@pytest.mark.parametrize("base", ["qwen-moe", "idefics", "plain+siglip"])
def test_lora_resumes_exactly_and_exports(seeing, models, album, tmp_path, base):
    import peft

    whole, halves = (
        fit(seeing(base, "whole", lora_rank=2, learning_rate=0.02)),
        seeing(base, lora_rank=2, learning_rate=0.02),
    )
    fit(replace(halves, stop_step=2))
    assert_same_run(fit(halves), whole)
    export(whole.out_dir, tmp_path / "hf")
    assert_their_logits(whole.out_dir, tmp_path / "hf", album / "val.jsonl", count=3)
    again = seeing(name="again", init_from=tmp_path / "hf", learning_rate=0, max_steps=1)
    assert metrics(fit(again))[-1]["val_loss"] == pytest.approx(metrics(whole)[-1]["val_loss"], rel=1e-5)
    if "+" in base:
        with pytest.raises(InputError, match="a tower that its base lacks"):
            export_adapter(whole.out_dir, tmp_path / "adapter")
        return
    export_adapter(whole.out_dir, tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(stock(models / base), tmp_path / "adapter")
    assert_their_logits(whole.out_dir, models / base, album / "val.jsonl", adapted, count=3)


def test_a_run_resumes_and_branches_without_its_tower(seeing, models, tmp_path, minilm):
    tower = shutil.copytree(models / "siglip", tmp_path / "tower")
    whole, halves = (seeing("plain", name, vision_tower=tower) for name in ("whole", "run"))
    fit(whole)
    fit(replace(halves, stop_step=2))
    shutil.rmtree(tower)
    assert minilm("sft", "--branch_from", halves.out_dir, "--out_dir", tmp_path / "branch")[0] == 0
    assert_same_run(fit(halves), whole)
    assert column(replace(whole, out_dir=tmp_path / "branch"), "loss") == column(whole, "loss")[2:]
    with pytest.raises(InputError, match="image_max_pixels was None and is now 100"):
        Trainer(replace(halves, image_max_pixels=100))


@pytest.mark.parametrize(
    ("ranks", "base", "layout"),
    [
        (2, "qwen-moe", {"parallel": "fsdp", "cp": 2}),
        (2, "plain+siglip", {"parallel": "fsdp"}),
        pytest.param(4, "qwen", {"parallel": "fsdp", "cp": 2, "recompute": "full"}, marks=pytest.mark.slow),
        pytest.param(2, "qwen-moe", {"cp": 2, "cp_method": "ring", "ep": 2}, marks=pytest.mark.slow),
        pytest.param(2, "idefics", {"parallel": "fsdp", "cp": 2}, marks=pytest.mark.slow),
        pytest.param(4, "idefics", {}, marks=pytest.mark.slow),
        pytest.param(2, "plain+clip", {"parallel": "zero2", "lora_rank": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_layout_gives_one_process_its_gradients(seeing, album, tmp_path, ranks, base, layout):
    """Of a step's four rows one has pictures, so some ranks go without. Its second lies across the middle."""
    noise(40, 33).save(tmp_path / "a.png")
    records = [{"messages": turns("x" * (90 + number), "cat")} for number in range(3)]
    records.append({"messages": turns(f"<image>{'x' * 50}<image>", "a tree"), "images": ["a.png"] * 2})
    same = {"data_path": write_records(tmp_path / "few.jsonl", records), "lora_rank": layout.get("lora_rank", 0)}

    def pictures_by_row(config):
        return first_batch(Trainer(config)).pictures

    alone = write_records(tmp_path / "alone.jsonl", records[-1:])
    half = pictures_by_row(seeing(base, data_path=alone))[0][1].places[2] // 2 * 2
    same |= {"max_seq_len": 2 * half, "max_steps": 3}
    plain, other = seeing(base, "plain", **same), seeing(base, **same | layout)
    ((_, second),) = filter(None, pictures_by_row(plain))
    assert second.places[0] < half <= second.places[-1]
    expected = gradients_at(1, plain)
    for gradients in succeed(ranks, gradients_at, 1, other):
        assert gradients.keys() == expected.keys()
        assert_close(gradients, expected, 1e-5)
    assert column(other, "loss") == pytest.approx(column(plain, "loss"), rel=1e-4)
    assert metrics(other)[-1]["val_loss"] == pytest.approx(metrics(plain)[-1]["val_loss"], rel=1e-4)


@pytest.mark.parametrize("base", ["qwen-moe", "idefics"])
def test_chat_answers_as_transformers_does(models, album, minilm, base):
    paths = sorted(album.glob("1-*.png"))[:2]
    question = {"role": "user", "content": "<image><image>a cat"}
    inputs = their_inputs(models / base, [question], [Image.open(path) for path in paths], prompting=True)
    new = stock(models / base).generate(**inputs, max_new_tokens=12, do_sample=False, eos_token_id=-1)[0, -12:]
    flags = ["--prompt", "a cat", "--temperature", 0, "--max_new_tokens", 12]
    status, answer, _ = minilm("chat", models / base, "--image", *paths, *flags)
    assert (status, answer) == (0, "".join(load(models / base)[1].decode_stream([], new.tolist())) + "\n")
    assert minilm("chat", models / base, *flags)[1] != answer


def test_eval_and_inspect_read_the_pictures(seeing, models, album, minilm):
    run = fit(seeing("idefics", learning_rate=0, max_steps=1))
    for model in ([run.out_dir], [models / "idefics", "--data_path", album / "val.jsonl"]):
        assert json.loads(minilm("eval", *model, "--json")[1])["loss"] == pytest.approx(metrics(run)[-1]["val_loss"])
    for model in ([models / "idefics"], [models / "plain", "--vision_tower", models / "siglip"]):
        found = json.loads(minilm("inspect", "--data_path", album / "val.jsonl", "--json", "--init_from", *model)[1])
        assert (found["examples"], found["skipped"]) == (6, {})


def test_the_guard_skips_a_step_and_replay_says_what_it_lacks(seeing, minilm):
    config = seeing("plain+siglip")
    at_steps(Trainer(config), [2], "vision.projector", lambda output: output * torch.nan).fit()
    assert column(config, "skipped") == [False, True, False, False]
    status, _, error = minilm("replay", Path(config.out_dir, "incidents/step-00000002"))
    assert status == 2 and "comes from a model that sees" in error


@pytest.mark.parametrize("base", ["qwen-moe", "plain+siglip"])
def test_a_dry_run_counts_the_tower(seeing, base):
    config = seeing(base, parallel="fsdp", cp=2, dtype="bfloat16")
    model = Trainer(seeing(base)).model
    report = dry_run(config, world_size=4, target="h100")
    assert report.parameters == sum(each.numel() for each in model.parameters())
    assert report.ranks[0].breakdown["parameters"] > 4 * sum(each.numel() for each in model.vision.tower.parameters())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sft --init_from {m}/qwen --data_path {a}/val.jsonl --vision_tower {m}/siglip", "has a tower already"),
        ("sft --init_from {m}/plain --data_path {a}/val.jsonl --vision_tower {m}/qwen", "must be a siglip or a clip"),
        ("sft --init_from {m}/plain --data_path {a}/val.jsonl --vision_tower {a}", "not a folder with a config.json"),
        ("sft --init_from {m}/plain --data_path {a}/train.jsonl", "see --vision_tower"),
        ("sft --init_from {m}/siglip --data_path {a}/train.jsonl", "minilm has only"),
        ("pretrain --init_from {m}/plain --vision_tower {m}/siglip", "belongs to `minilm sft`"),
        ("sft --init_from {m}/idefics --data_path {a}/val.jsonl --dry_run --world_size 2 --pp 2", "neither --tp nor"),
        ("chat {m}/plain --chat_template {m}/qwen --image {a}/val.jsonl --prompt a", "does not see"),
        ("chat {m}/qwen --image {a}/val.jsonl --prompt a", "broken, or in no usual format"),
        ("chat {m}/qwen --image https://example.org/a.png --prompt a", "none is fetched"),
        ("export {m}/qwen model.gguf", "not written for a model that sees"),
    ],
)
def test_what_cannot_be_done_is_refused(minilm, models, album, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    status, _, error = minilm(*command.format(m=models, a=album).split())
    assert status == 2 and message in error and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("base", "flags", "most"), [("qwen", {"image_max_pixels": 256}, 4), ("idefics", {"image_max_pixels": 2000}, 4)]
)
def test_pictures_are_shrunk_and_the_exported_processor_knows(seeing, album, tmp_path, capsys, base, flags, most):
    batch = first_batch(Trainer(seeing(base, max_steps=1, **flags)))
    assert max(len(each.places) for row in batch.pictures for each in row) == most
    export(fit(seeing(base, max_steps=1, **flags)).out_dir, tmp_path / "hf")
    assert f"pictures scaled to at most {most} tokens" in capsys.readouterr().out
    assert_their_logits(tmp_path / "run", tmp_path / "hf", album / "val.jsonl", count=3)


def test_a_hook_that_does_nothing_leaves_the_pictures_in(seeing):
    assert_same_run(fit_with_idle_hooks(seeing(name="hooked", max_steps=2)), fit(seeing(max_steps=2)))
