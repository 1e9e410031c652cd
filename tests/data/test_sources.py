import json
import logging
from dataclasses import replace

import datasets
import pytest
import torch

from minilm import Config, InputError, Trainer
from minilm.data.files import standard_library
from minilm.data.held_out import open_data
from tests.helpers import assert_same_run, column, documents, fit, succeed, write_jsonl
from tests.saving import RECORD_FORMATS, read_all, read_documents, save, sources, whole_documents

TEXTS = documents(300)


@pytest.fixture(autouse=True)
def no_trace_outside(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False, raising=False)


@pytest.fixture
def repository(tmp_path):
    """Laid out as on the hub: two configurations, the first with two splits and three shards."""
    folder = tmp_path / "repository"
    folder.mkdir()
    for index in range(3):
        save(folder / f"en-train-{index}.parquet", TEXTS[index * 100 :][:100])
    save(folder / "en-validation.parquet", documents(5, seed=1))
    save(folder / "zh.parquet", ["猫"])
    splits = [{"split": split, "path": f"en-{split}*"} for split in ("train", "validation")]
    card = {"configs": [{"config_name": "en", "data_files": splits}, {"config_name": "zh", "data_files": "zh*"}]}
    (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    return folder


def test_a_folder_may_hold_every_format(tmp_path):
    for index, suffix in enumerate([*RECORD_FORMATS, ".jsonl.zst"]):
        save(tmp_path / f"{index}{suffix}", TEXTS[index * 30 :][:30])
    (tmp_path / "8.txt").write_text("last")
    assert read_documents(tmp_path) == [*TEXTS[:240], "last"]


def test_folders_and_globs_are_read_in_order_without_strays(tmp_path):
    strays = ("README.md", "a/readme_zh.MD", "x.png", "all.tar.gz", "dataset_info.json", "stats.json", "out/run.json")
    for name in ("b.txt", "a/z.md", "a/y.txt", ".DS_Store", "._b.txt", *strays):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('{\n "name": "ours"}' if name == "stats.json" else name)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    for paths in ([tmp_path], [tmp_path / "a/?.*", tmp_path / "b.txt", tmp_path / "a/y.txt"], [tmp_path / "*"]):
        assert read_documents(*paths) == ["a/y.txt", "a/z.md", "b.txt"]
    assert len(sources(tmp_path)[0].passed_over) == len(strays) + 1


@pytest.mark.parametrize("name", ["other.jsonl", "other.jsonl.gz", "other.parquet"])
def test_a_file_without_the_field_is_refused_before_training_reaches_it(tmp_path, name):
    (tmp_path / "a.jsonl").write_text('{"body": "x"}')
    save(tmp_path / name, TEXTS)
    with pytest.raises(InputError, match=f"{name} has no field"):
        sources(tmp_path, text_field="body")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("b.jsonl.gz", "", "empty"), ("b.parquet", "", "empty"), ("b.json", '{"rows": [{"text": "x"}]}', "rows.text")],
)
def test_data_in_a_folder_is_never_dropped_in_silence(tmp_path, name, content, message):
    (tmp_path / "possums.txt").write_text("kept")
    (tmp_path / "nothing.jsonl").touch()
    assert (read_documents(tmp_path), [*sources(tmp_path)[0].passed_over]) == (["kept"], [tmp_path / "nothing.jsonl"])
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        sources(tmp_path)


@pytest.mark.parametrize("flag", ["data_path", "tokenizer", "config"])
@pytest.mark.parametrize("path", ["~nobody-at-all/x.json", "x" * 300])
def test_an_impossible_path_gets_a_message(make_config, flag, path):
    with pytest.raises(InputError):
        Trainer(Config.from_args(["--config", path]) if flag == "config" else make_config(**{flag: path}))


def test_a_recursive_glob_leaves_out_run_folders(tmp_path):
    (tmp_path / "out").mkdir()
    for name in ("a.jsonl", "out/metrics.jsonl", "out/run.json"):
        write_jsonl(tmp_path / name, [name])
    assert read_documents(tmp_path / "**/*.json*") == ["a.jsonl"]


def test_validation_files_are_taken_out_of_training(tmp_path):
    train, val = (write_jsonl(tmp_path / name, documents(5, seed)) for seed, name in enumerate(["a.jsonl", "b.jsonl"]))
    assert [source.files for (source,) in open_data(Config(data_path=tmp_path, val_path=val))[:2]] == [[train], [val]]
    with pytest.raises(InputError, match="covers all"):
        open_data(Config(data_path=val, val_path=val))


def test_the_built_in_corpus_is_the_standard_library():
    files = standard_library()
    assert files == sorted(files)
    assert any(file.match("json/decoder.py") for file in files)
    assert not any(file.match(f"{name}/*") for file in files for name in ("test", "tests", "site-packages/*"))
    assert 5e6 < sum(file.stat().st_size for file in files) < 25e6


def test_weights_go_before_their_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b", "2024"):
        write_jsonl(tmp_path / name, [name])
    assert [(each.weight, len(each.files)) for each in sources("3", "a", "2024", "1", "b")] == [(0.75, 2), (0.25, 1)]
    assert read_documents("2024", "a") == ["2024", "a"]
    for paths, message in [
        (["1", "a", "2"], "goes before"),
        (["0", "a"], "above 0"),
        (["a", "0.5"], "goes before"),
        (["1", "a", "b", "2", "a"], "two sources"),
    ]:
        with pytest.raises(InputError, match=message):
            sources(*paths)


def test_a_save_to_disk_folder_gives_each_row_once(tmp_path):
    train, test = (datasets.Dataset.from_dict({"text": texts}) for texts in (TEXTS, ["held out"]))
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "saved", num_shards={"train": 3, "test": 1})
    datasets.load_from_disk(tmp_path / "saved/train").map(lambda row: {"more": 1})
    assert list(tmp_path.glob("saved/train/cache-*.arrow"))
    assert read_documents(tmp_path / "saved") == read_documents(tmp_path / "saved/train") == TEXTS
    for pattern in ("saved/*", "saved/train/*", "saved/train/*.arrow"):
        assert read_documents(tmp_path / pattern) == TEXTS
    _, (validation,), _ = open_data(Config(data_path=tmp_path / "saved", val_path=tmp_path / "saved"))
    assert whole_documents(validation.corpus.items()) == ["held out"]


def test_a_hub_name_takes_a_configuration_and_a_split(repository):
    assert read_documents(f"hf:{repository}:en") == TEXTS
    assert read_documents(f"hf:{repository}:en:validation") == documents(5, seed=1)
    assert read_documents(f"hf:{repository}:zh") == ["猫"]
    (training,), (validation,), _ = open_data(Config(data_path=f"hf:{repository}:en", val_path=f"hf:{repository}:en"))
    assert (len(training.corpus.parts), whole_documents(validation.corpus.items())) == (3, documents(5, seed=1))
    with pytest.raises(InputError, match="same data set"):
        open_data(Config(data_path=f"hf:{repository}:zh", val_path=f"hf:{repository}:zh"))


@pytest.mark.parametrize(
    ("tail", "message"),
    [("", "'en', 'zh'"), (":fr", "'en', 'zh'"), (":en:dev", "'train', 'validation'"), (":a:b:c", "form")],
)
def test_a_wrong_hub_name_gets_the_choices(repository, tail, message):
    with pytest.raises(InputError, match=message):
        read_all(f"hf:{repository}{tail}")


def test_a_hub_stream_needs_a_length_unless_its_card_gives_one(make_config, repository, capsys):
    config = make_config(data_path=f"hf:{repository}:en", max_steps=None, stop_step=1)
    with pytest.raises(InputError, match="--max_steps"):
        Trainer(config)
    card = json.loads((repository / "README.md").read_text().strip("-\n"))
    card["dataset_info"] = [{"config_name": "en", "splits": [{"name": "train", "num_examples": 300}]}]
    (repository / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    fit(config)
    assert "epochs) of muon" in capsys.readouterr().out


class TorchRows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"content": text} for text in TEXTS)


@pytest.mark.parametrize("kind", ["dataset", "selected", "iterable", "list", "torch"])
def test_rows_from_python(kind):
    dataset = datasets.Dataset.from_dict({"text": TEXTS})
    data, expected = {
        "dataset": (datasets.concatenate_datasets([dataset] * 8), TEXTS * 8),
        "selected": (dataset.select([5, 3, 9]).with_format("torch"), [TEXTS[5], TEXTS[3], TEXTS[9]]),
        "iterable": (dataset.to_iterable_dataset(4).skip(7).take(50), TEXTS[7:57]),
        "list": (TEXTS, TEXTS),
        "torch": (TorchRows(), TEXTS),
    }[kind]
    (training,), (validation,), _ = open_data(Config(), data)
    kept, held_out = (whole_documents(source.corpus.items()) for source in (training, validation))
    assert held_out and sorted(kept + held_out) == sorted(expected)
    assert (training.corpus.size is None) == (kind in ("iterable", "torch"))


@pytest.mark.parametrize(
    ("data", "message"),
    [(iter(TEXTS), "only once"), ({"train": TEXTS}, "'train'"), ("a.jsonl", "data_path"), ([], "no usable")],
)
def test_what_is_not_rows_is_refused(make_config, data, message):
    with pytest.raises(InputError, match=message):
        Trainer(make_config(), data=data)


def test_a_run_on_an_iterable_dataset_resumes_and_knows_its_data(make_config):
    data = datasets.Dataset.from_dict({"text": TEXTS}).to_iterable_dataset(2)
    whole, stopped = make_config("whole", tokenizer=None, vocab_size=280), make_config(tokenizer=None, vocab_size=280)
    for config in (whole, replace(stopped, stop_step=5), stopped):
        Trainer(config, data=data).fit()
    assert_same_run(whole, stopped)
    with pytest.raises(InputError, match="different run"):
        Trainer(stopped, data=data.skip(1))


def fit_in_small_windows(config):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("minilm.data.order.WINDOW_BYTES", 1000)
        patch.setattr("minilm.data.order.BUFFER_BYTES", 5000)
        patch.setattr("minilm.data.order.SAMPLE_BYTES", 1000)
        return fit(config)


@pytest.mark.slow
def test_a_mix_is_the_same_on_any_ranks_and_logs_its_shares(make_config, tmp_path, corpus, capsys):
    packed, table = save(tmp_path / "a.jsonl.gz", documents(40, 1)), save(tmp_path / "b.parquet", documents(300, 2))
    settings = {"data_path": [2, corpus, 1, packed, 1, table], "max_steps": None, "global_batch_size": 12}
    one = fit_in_small_windows(make_config("one", **settings))
    log = capsys.readouterr().out
    for line in ("50.0% of the tokens", f"came from {table}", f"{packed}, which ran out"):
        assert line in log

    several = make_config("several", batch_size=2, **settings)
    succeed(2, fit_in_small_windows, replace(several, stop_step=7))
    fit_in_small_windows(Config.from_args(["--config", tmp_path / "several/config.yaml"]))
    assert len(column(one, "loss")) > 10
    assert column(several, "loss") == pytest.approx(column(one, "loss"), rel=1e-4)
    with pytest.raises(InputError, match="different run"):
        Trainer(replace(one, data_path=[3, corpus, 1, packed, 1, table]))


def test_an_archive_that_turns_out_truncated_saves_the_run(make_config, tmp_path, caplog):
    path = save(tmp_path / "a.jsonl.gz", documents(3000))
    path.write_bytes(path.read_bytes()[:25_000])
    config = make_config(
        data_path=path, val_path=save(tmp_path / "b.jsonl", TEXTS[:5]), max_steps=9999, batch_size=256, dim=8
    )
    with pytest.MonkeyPatch.context() as patch, caplog.at_level(logging.WARNING):
        patch.setattr("minilm.data.formats.text.TextFile._expansion", lambda _: 5)
        patch.setattr("minilm.data.order.MAX_PASS_BYTES", 0)  # or it would be found before the first step
        with pytest.raises(InputError, match="truncated gzip"):
            fit_in_small_windows(config)
    assert f"saved step {column(config, 'step')[-1]}" in caplog.text
