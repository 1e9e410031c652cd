"""Models on the hub: the real `huggingface_hub`, against a stand-in on this machine."""

# ruff: noqa: F811 (fixtures that are imported)

import hashlib
import json
import threading
from dataclasses import replace
from http.server import ThreadingHTTPServer

import pytest
import torch

from minilm import InputError, load
from tests.finetune.conftest import bases, data, tuning  # noqa: F401
from tests.finetune.parts import UNMARKED, with_markers
from tests.foreign import saved_llama
from tests.helpers import assert_same_run, checkpoints, files_in, fit
from tests.hub import Hub

NAME, OLD, NEW = "us/model", "a" * 40, "b" * 40
TOKENS = torch.arange(20)[None]


class ModelHub(Hub):
    def do_GET(self):
        hub = self.server
        revision, _, name = self.path.partition("?")[0].removeprefix(f"/{NAME}/resolve/").partition("/")
        commit = {"main": hub.main, "v1": OLD, "v2": NEW}.get(revision, revision)
        file = hub.revisions[commit] / name if commit in hub.revisions else None
        if name in hub.down:
            self.answer(503, b"", {})
        elif file and file.is_file():
            etag = f'"{hashlib.sha256(file.read_bytes()).hexdigest()}"'
            self.answer(200, file.read_bytes(), {"X-Repo-Commit": commit, "ETag": etag})
        else:
            self.answer(404, b"", {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})
        if name == hub.moves_on_after and self.command == "GET":
            hub.main = NEW

    do_HEAD = do_GET


@pytest.fixture(scope="module")
def newer(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("newer")
    saved_llama(folder, with_markers(tokenizer.definition), "{{ messages }}", num_hidden_layers=1)
    return folder


@pytest.fixture
def hub(bases, newer, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), ModelHub) as server:
        server.revisions, server.main = {OLD: bases / "chat", NEW: newer}, OLD
        server.down, server.moves_on_after = set(), None
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between its retries
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def expected(bases, minilm, tmp_path):
    minilm("export", bases / "chat", tmp_path / "expected")
    return files_in(tmp_path / "expected")


@pytest.mark.parametrize(
    "file", ["chat_template.jinja", "generation_config.json", "tokenizer_config.json", "tokenizer.json"]
)
def test_an_outage_for_one_file_is_an_error_and_leaves_no_trace(hub, expected, minilm, tmp_path, file):
    hub.down = {file}
    status, _, error = minilm("export", NAME, tmp_path / "out")
    assert status == 2 and f"the hub is down or out of reach, so {file} cannot be had" in error
    hub.down = set()
    assert minilm("export", NAME, tmp_path / "out")[0] == 0 and files_in(tmp_path / "out") == expected


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json"])
def test_all_files_come_from_one_revision(hub, expected, minilm, tmp_path, file):
    hub.moves_on_after = file
    assert minilm("export", NAME, tmp_path / "out")[0] == 0
    assert hub.main == NEW and files_in(tmp_path / "out") == expected


def test_a_model_that_was_downloaded_needs_the_hub_no_more(hub, expected, minilm, tmp_path):
    load(NAME)
    hub.down = {*(file.name for file in hub.revisions[OLD].iterdir()), "special_tokens_map.json"}
    assert minilm("export", NAME, tmp_path / "out")[0] == 0 and files_in(tmp_path / "out") == expected


@pytest.mark.parametrize(
    ("stage", "kind"), [("sft", {"lora_rank": 2, "chat_template": UNMARKED}), ("dpo", {})], ids=["lora", "dpo"]
)
def test_a_run_holds_its_base_by_the_revision(hub, tuning, minilm, monkeypatch, tmp_path, stage, kind):
    halves = fit(tuning(stage, init_from=NAME, stop_step=2, **kind))
    hub.main = NEW
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "on-another-machine"))
    assert_same_run(fit(replace(halves, stop_step=None)), fit(tuning(stage, name="whole", **kind)))
    assert minilm("eval", halves.out_dir)[0] == 0
    if kind:
        assert minilm("export", halves.out_dir, tmp_path / "adapter", "--adapter")[0] == 0
        config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
        assert (config["base_model_name_or_path"], config["revision"]) == (NAME, OLD)


def test_a_revision_can_be_named(hub, bases):
    hub.main = NEW
    assert torch.equal(load(f"{NAME}@{OLD}")[0](TOKENS), load(bases / "chat")[0](TOKENS))
    assert load(NAME)[0].config.n_layers == 1


def test_a_run_that_began_from_a_tag_resumes_with_that_tag_alone(hub, tuning):
    config = fit(tuning(init_from=f"{NAME}@v1", stop_step=1))
    with pytest.raises(InputError, match="init_from was us/model@v1"):
        fit(replace(config, init_from=f"{NAME}@v2"))
    assert checkpoints(fit(replace(config, stop_step=2)))[-1] == 2
