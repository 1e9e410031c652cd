import json
from dataclasses import asdict, dataclass

import pytest
import torch

from minilm import Config, InputError
from minilm.config.layout import Layout, batch_sizes
from minilm.config.model import model_config
from minilm.model.decoder import Decoder
from tests.helpers import TINY, column, fit


def parse(line):
    return Config.from_args(line.split())


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--use_moe", True),
        ("--use-moe TRUE", True),
        ("--use_moe=1", True),
        ("--use_moe False", False),
        ("--use_moe 0", False),
        ("--use_moe --no-use-moe", False),
    ],
)
def test_booleans(line, expected):
    assert parse(line).use_moe is expected


def test_flags_beat_the_file_which_beats_the_preset(tmp_path):
    file = tmp_path / "settings.yaml"
    file.write_text("n_layers: 3\nmax_seq_len: 64\n")
    config = parse(f"--max_seq_len 16 --config {file} --preset minimind-26m")
    assert (config.dim, config.n_layers, config.max_seq_len, config.seed) == (512, 3, 16, 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_means_what_was_typed(tmp_path, encoding):
    file = tmp_path / "settings.yaml"
    lines = ["learning-rate: 3e-4", "use_moe: yes", "out_dir: no", "seed: 010", "max_steps: 1e3", "compile: off"]
    file.write_bytes("\r\n".join([*lines, "data_path: 语料.jsonl", "val_path:"]).encode(encoding))
    assert parse(f"--config {file}") == Config(
        learning_rate=3e-4, use_moe=True, out_dir="no", seed=10, max_steps=1000, compile="false", data_path="语料.jsonl"
    )


def test_a_batch_flag_replaces_the_files_other_spelling(tmp_path):
    file = tmp_path / "settings.yaml"
    file.write_text("batch_size: 4\nglobal_batch_size: 4\n")
    assert batch_sizes(parse(f"--config {file} --accumulation_steps 3"), Layout()) == (4, 12)


def test_minimind_command_line():
    line = "--ddp --local_rank -1 --disable_db --hidden_size 512 --num_hidden_layers 8 --save_dir ../o --use_compile 1"
    assert parse(line + " --from_resume 1") == Config(dim=512, n_layers=8, out_dir="../o", compile="true")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--learning_rat 1", "did you mean --learning_rate"),
        ("--dim", "needs a value"),
        ("--dim 1.5", "whole number"),
        ("--dim 64 128", "takes one value"),
        ("--dim 7", "make dim even"),
        ("--learning_rate nan", "finite"),
        ("--max_steps 0", "at least 1"),
        ("--use_moe maybe", "true or false"),
        ("--dtype int8", "bfloat16"),
        ("--preset huge", "llama3-8b"),
        ("--dim 100 --n_heads 3", r"does not divide dim 100.*\[1, 2, 5, 10, 25, 50\]"),
        ("--dim 12 --n_heads 4", "even size"),
        ("--n_heads 4 --n_kv_heads 3", "does not divide n_heads"),
        ("--use_moe --n_experts 2 --experts_per_token 3", "exceeds"),
        ("--learning_rate 1e-4 --min_lr 1e-3", "above learning_rate"),
        ("--config nowhere.yaml", "cannot read"),
        ("corpus.jsonl", "unexpected argument"),
    ],
)
def test_bad_flags(line, message):
    with pytest.raises(InputError, match=message):
        parse(line)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n_layer: 2", "did you mean n_layers"),
        ("dim: [1", "not valid YAML"),
        ("- dim", "key: value"),
        ("", "holds no settings"),
        ("dim: wide", "settings.yaml: dim must be"),
        ("dim: 64\ndim: 32", "twice"),
    ],
)
def test_bad_yaml(tmp_path, text, message):
    (tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        parse(f"--config {tmp_path / 'settings.yaml'}")


@pytest.mark.parametrize(
    ("line", "world_size"),
    [
        ("--global_batch_size 9 --batch_size 3", 2),
        ("--global_batch_size 6 --batch_size 4", 1),
        ("--global_batch_size 8 --batch_size 4 --accumulation_steps 3", 1),
    ],
)
def test_batches_that_do_not_divide(line, world_size):
    with pytest.raises(InputError, match="global_batch_size"):
        batch_sizes(parse(line), Layout(world_size))


@pytest.mark.parametrize(
    ("dim", "expected"), [(32, (1, 1, 128)), (96, (2, 1, 256)), (512, (8, 4, 1408)), (4096, (64, 32, 10944))]
)
def test_shape_follows_from_dim(dim, expected):
    shape = model_config(Config(dim=dim))
    assert (shape.n_heads, shape.n_kv_heads, shape.ffn_dim) == expected


@pytest.mark.parametrize(
    ("preset", "published", "within"),
    [
        ("minimind-26m", 26e6, 5e5),
        ("minimind-64m", 64e6, 5e5),
        ("minimind-moe", 198e6, 5e5),
        ("tinyllama-1b", 1_100_048_384, 0),
        ("internlm-7b", 7.3e9, 5e7),
        ("qwen2.5-7b", 7_615_616_512, 0),
        ("llama3-8b", 8_030_261_248, 0),
    ],
)
def test_presets_have_the_published_size(preset, published, within):
    with torch.device("meta"):
        model = Decoder(model_config(parse(f"--preset {preset}")))
    assert abs(sum(parameter.numel() for parameter in model.parameters()) - published) <= within


def test_values_may_follow_an_equals_sign_and_begin_with_a_dash():
    line = "--data-path=0.7 a 0.3 b --data_path c --out_dir -out --eos_token=--a-b --no-use-compile"
    assert parse(line) == Config(
        data_path=["0.7", "a", "0.3", "b", "c"], out_dir="-out", eos_token="--a-b", compile="false"
    )


def test_a_value_counts_however_it_got_into_the_config(make_config):
    @dataclass(kw_only=True)
    class Gentle(Config):
        learning_rate: float | None = 1e-5

    plain = make_config(max_steps=1)
    copied = Config(**json.loads(json.dumps(asdict(plain))) | {"learning_rate": 1e-5, "out_dir": f"{plain.out_dir}-2"})
    subclassed = Gentle(**{name: getattr(plain, name) for name in (*TINY, "data_path", "tokenizer", "out_dir")})
    for config in (copied, subclassed):
        assert column(fit(config), "lr") == [1e-5]
