"""That a model learns to see, and that a published one is read rightly."""

import json
import random

import pytest

from minilm import Config, InputError
from minilm.files import download
from minilm.tools.chat import Chat
from tests.finetune.parts import turns, write_records
from tests.helpers import fit, metrics
from tests.vision.parts import COLOURS, SHAPES, figure
from tests.vision.test_models import assert_their_logits

pytestmark = pytest.mark.slow
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def drawn(folder, count, seed):
    rng, records = random.Random(seed), []
    for number in range(count):
        colour, shape, name = rng.choice(COLOURS), rng.choice(SHAPES), f"{seed}-{number}.png"
        figure(colour, shape, rng).save(folder / name)
        records.append({"messages": turns("<image>What?", f"{colour} {shape}"), "images": [name]})
    return records


def test_a_small_decoder_learns_colours_and_shapes_from_the_pictures(make_config, models, tmp_path):
    base = fit(make_config("base", dim=64, ffn_dim=128, max_steps=20))
    data, unseen = write_records(tmp_path / "train.jsonl", drawn(tmp_path, 2000, 0)), drawn(tmp_path, 60, 1)
    paths = {"init_from": base.out_dir, "vision_tower": models / "siglip", "out_dir": tmp_path / "run"}
    sizes = {"max_seq_len": 512, "global_batch_size": 2, "batch_size": 2, "max_steps": 500, "eval_interval": 0}
    run = fit(Config(**paths | sizes, stage="sft", data_path=data, device="cpu", dtype="float32", compile="false"))

    def named_rightly(pictures):
        flags = {"temperature": 0, "max_new_tokens": 20}
        answers = [
            "".join(Chat(run.out_dir, "cpu", None, None, False, [tmp_path / name], **flags).answer("What?"))
            for name in pictures
        ]
        return sum(answer == record["messages"][1]["content"] for answer, record in zip(answers, unseen, strict=True))

    pictures = [record["images"][0] for record in unseen]
    right, shuffled = named_rightly(pictures), named_rightly(pictures[1:] + pictures[:1])
    assert right >= 42 and shuffled <= 15  # of 60; guessing gets 5


@pytest.fixture
def emoji(real_text):
    try:
        download(SMOLVLM, "config.json")
    except InputError:
        pytest.skip(f"{SMOLVLM} cannot be downloaded")
    return real_text.parent / "tuning"


def test_smolvlm_has_the_logits_of_transformers_and_lora_lowers_its_loss(emoji, tmp_path, minilm):
    records = [json.loads(line) for line in (emoji / "emoji.val.jsonl").read_text(encoding="utf-8").splitlines()[:6]]
    few = [record | {"images": [str(emoji / name) for name in record["images"]]} for record in records]
    data = {"data_path": emoji / "emoji.train.jsonl", "val_path": write_records(tmp_path / "val.jsonl", few)}
    run = Config(**data, stage="sft", init_from=SMOLVLM, out_dir=tmp_path / "run", lora_rank=8, max_seq_len=192)
    vars(run).update(max_steps=4, device="cpu", dtype="float32", compile="false")
    # At the run's length a picture is one tile, as the run sees it. A longer row would take seventeen.
    before = json.loads(minilm("eval", SMOLVLM, "--data_path", data["val_path"], "--max_seq_len", 192, "--json")[1])
    assert metrics(fit(run))[-1]["val_loss"] < 0.9 * before["loss"]
    assert minilm("export", run.out_dir, tmp_path / "hf")[0] == 0
    # Over its 30 layers a logit differs by up to 7e-5, twenty times as much as in the small models.
    assert_their_logits(run.out_dir, tmp_path / "hf", emoji / "emoji.val.jsonl", tolerance=3e-4, count=1, length=128)
