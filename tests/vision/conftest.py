import pytest

from minilm import Config
from tests.finetune.parts import write_records
from tests.helpers import TINY, fit_from_random_weights
from tests.vision.parts import illustrated, save_idefics, save_qwen, save_tower


@pytest.fixture(scope="session")
def models(tokenizer, tokenizer_file, corpus, tmp_path_factory):
    """`plain` and `plain-moe` are decoders of ours, which do not see. Do not change them."""
    folder = tmp_path_factory.mktemp("seeing")
    save_qwen(folder / "qwen", tokenizer.definition, tied=True)
    save_qwen(folder / "qwen-moe", tokenizer.definition, expert_width=24)
    save_idefics(folder / "idefics", tokenizer.definition)
    save_tower(folder / "siglip", "Siglip")
    save_tower(folder / "clip", "CLIP")
    for name, experts in [("plain", False), ("plain-moe", True)]:
        paths = {"data_path": corpus, "tokenizer": tokenizer_file, "out_dir": folder / name}
        fit_from_random_weights(Config(**TINY | paths | {"max_steps": 1, "use_moe": experts}))
    return folder


@pytest.fixture(scope="session")
def album(tmp_path_factory):
    folder = tmp_path_factory.mktemp("album")
    write_records(folder / "train.jsonl", illustrated(folder, 60))
    write_records(folder / "val.jsonl", illustrated(folder, 6, seed=1))
    return folder


@pytest.fixture
def seeing(models, album, tmp_path):
    """Settings for a short run in the folder `name`. A `base` such as `plain+siglip` gets that tower."""

    def make(base="qwen", name="run", **changes):
        base, _, tower = base.partition("+")
        paths = {"data_path": album / "train.jsonl", "val_path": album / "val.jsonl", "out_dir": tmp_path / name}
        paths |= {"init_from": models / base, "vision_tower": models / tower if tower else None}
        small = {"max_seq_len": 192, "global_batch_size": 4, "max_steps": 4, "learning_rate": 2e-3}
        return Config(**paths | small | {"stage": "sft", "device": "cpu", "dtype": "float32"} | changes)

    return make
