"""An export replaces only an earlier export of minilm, and then all of it."""

# ruff: noqa: F811 (fixtures that are imported)

import json
import os
import shutil
import signal

import gguf
import peft
import pytest
import transformers

from minilm.cli import main
from tests.finetune.conftest import bases, data, tuning  # noqa: F401
from tests.finetune.parts import their_model
from tests.helpers import files_in, fit, snapshot, spawn
from tests.run.test_ownership import put
from tests.vision.conftest import models  # noqa: F401


@pytest.fixture
def assert_refused(minilm, tmp_path):
    def check(message, *args):
        before = snapshot(tmp_path)
        for flags in ([], ["--overwrite"]):
            status, _, error = minilm("export", *args, *flags)
            assert status == 2 and message in error and "--overwrite" not in error and error.count("\n") == 1
        assert snapshot(tmp_path) == before

    return check


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "tokenizer.json/a", "chat_template.jinja", "special_tokens_map.json"]
)
def test_a_users_file_is_neither_replaced_nor_made_part_of_the_model(reference_run, tmp_path, assert_refused, name):
    put(tmp_path / "project", name, json.dumps({"mine": 1}, indent=1) + "\n")
    assert_refused("is in the way", reference_run.out_dir, tmp_path / "project")


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "preprocessor_config.json", "chat_template.jinja"])
def test_nor_is_one_that_was_put_into_an_export(reference_run, tmp_path, assert_refused, name):
    main(["export", reference_run.out_dir, str(tmp_path / "hf")])
    assert_refused(f"{put(tmp_path / 'hf', name)} is in the way", reference_run.out_dir, tmp_path / "hf")


def test_a_model_that_transformers_saved_stays_even_if_it_began_as_ours(reference_run, tmp_path, assert_refused):
    main(["export", reference_run.out_dir, str(tmp_path / "hf")])
    their_model(tmp_path / "hf")[0].save_pretrained(tmp_path / "hf")
    assert_refused("is in the way", reference_run.out_dir, tmp_path / "hf")


@pytest.mark.parametrize("is_an_export", [False, True])
def test_a_runs_base_stays(tuning, bases, tmp_path, assert_refused, is_an_export):
    base = tmp_path / "here/base"
    main(["export", str(bases / "chat"), str(base)]) if is_an_export else shutil.copytree(bases / "chat", base)
    assert_refused("its base's", fit(tuning(name="here/run", init_from=base, lora_rank=2, max_steps=1)).out_dir, base)
    there = (tmp_path / "here").rename(tmp_path / "there")
    assert_refused("its base's", there / "run", there / "base")


def test_an_adapter_replaces_ours_and_not_pefts(tuning, bases, minilm, tmp_path, assert_refused):
    run, out = fit(tuning(lora_rank=2, max_steps=1)).out_dir, tmp_path / "adapter"
    assert minilm("export", run, out, "--adapter")[0] == minilm("export", run, out, "--adapter", "--overwrite")[0] == 0
    peft.PeftModel.from_pretrained(their_model(bases / "chat")[0], out).save_pretrained(out)
    assert_refused("is in the way", run, out, "--adapter")


@pytest.mark.parametrize("earlier", ["shards", "adapter", "pictures"])
def test_nothing_of_the_earlier_export_is_left(reference_run, tuning, models, minilm, tmp_path, monkeypatch, earlier):
    with monkeypatch.context() as patch:
        patch.setattr("minilm.pretrained.export._FILE_ELEMENTS", 5000)
        model = {"shards": reference_run.out_dir, "pictures": models / "idefics"}.get(earlier)
        args = [model] if model else ["--adapter", fit(tuning(lora_rank=2, max_steps=1)).out_dir]
        assert minilm("export", *args, tmp_path / "out")[0] == 0
    theirs = {name: put(tmp_path / "out", name).read_bytes() for name in ("README.md", "model_best.safetensors")}
    assert minilm("export", reference_run.out_dir, tmp_path / "out")[0] == 2
    for name in ("out", "fresh"):
        assert minilm("export", reference_run.out_dir, tmp_path / name, "--overwrite")[0] == 0
    assert files_in(tmp_path / "out") == files_in(tmp_path / "fresh") | theirs
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template is None


def test_a_gguf_replaces_only_ours(reference_run, minilm, tmp_path, assert_refused):
    command = ["export", reference_run.out_dir, tmp_path / "a.gguf", "--overwrite"]
    assert minilm(*command)[0] == minilm(*command, "--dtype", "float16")[0] == 0
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_type("model")
    writer.add_name("theirs")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert_refused("is in the way", *command[1:3])


def test_a_new_tokenizer_never_replaces_a_models(bases, corpus, minilm, tmp_path):
    before = snapshot(shutil.copytree(bases / "chat", tmp_path / "model"))
    assert minilm("tokenizer", "--data_path", corpus, "--out_dir", tmp_path / "model", "--overwrite")[0] == 2
    assert snapshot(tmp_path / "model") == before


def export_until_killed(run, out, countdown):
    def deadly(*args, replace=os.replace):
        if calls.append(1) or len(calls) == countdown:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(*args)

    calls, os.replace = [], deadly
    main(["export", run, str(out)])


@pytest.mark.parametrize("countdown", [1, 4, 5, 7, 9])  # four files are staged, and then five moved into place
def test_a_killed_export_is_in_nobodys_way(reference_run, minilm, tmp_path, countdown):
    assert spawn(1, export_until_killed, reference_run.out_dir, tmp_path / "hf", countdown) == [-signal.SIGKILL]
    for name in ("hf", "undisturbed"):
        assert minilm("export", reference_run.out_dir, tmp_path / name)[0] == 0
    assert files_in(tmp_path / "hf") == files_in(tmp_path / "undisturbed")
