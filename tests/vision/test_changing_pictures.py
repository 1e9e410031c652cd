"""A picture is data: one that changes makes a run save and exit 2, and is refused at a resume."""

import os
import shutil
from dataclasses import replace

import datasets
import pytest

from minilm import InputError, Trainer
from tests.data.test_changing_data import change_at_step_3
from tests.finetune.parts import turns, write_records
from tests.helpers import assert_same_run, checkpoints, column, fit, spawn
from tests.vision.parts import illustrated, noise


def repaint(path):
    """Of the same size, in pixels and in bytes."""
    noise(16, 16, seed=2).save(path)


@pytest.fixture
def picture(tmp_path):
    """One among many, in the last record."""
    (folder := tmp_path / "album").mkdir()
    noise(16, 16, seed=1).save(folder / "last.bmp")
    last = {"messages": turns("<image>the", "cat"), "images": ["last.bmp"]}
    write_records(folder / "train.jsonl", [*illustrated(folder, 30), last])
    return folder / "last.bmp"


@pytest.fixture
def config(seeing, picture):
    return seeing(data_path=picture.with_name("train.jsonl"), max_steps=6, global_batch_size=2)


@pytest.mark.parametrize("change", [repaint, os.remove])
def test_under_a_run(config, picture, tmp_path, change):
    content = picture.read_bytes()
    with pytest.raises(InputError, match=r"last\.bmp changed"):
        change_at_step_3(config, picture, change)
    assert checkpoints(config) == column(config, "step")[-1:]
    picture.write_bytes(content)
    assert_same_run(fit(config), fit(replace(config, out_dir=tmp_path / "whole")))


def test_all_ranks_stop_together(config, picture):
    for error in spawn(2, change_at_step_3, config, picture, repaint):
        assert isinstance(error, InputError) and "last.bmp changed" in str(error)


@pytest.mark.parametrize("change", [repaint, os.remove])
def test_before_a_resume(config, picture, change):
    fit(replace(config, stop_step=1))
    change(picture)
    with pytest.raises(InputError, match="pictures"):
        fit(config)
    assert checkpoints(config) == [1]


def test_pictures_that_are_touched_or_moved_with_their_data_stop_nothing(config, picture, tmp_path):
    change_at_step_3(replace(config, stop_step=4), picture, lambda path: os.utime(path, (1, 1)))
    moved = shutil.move(picture.parent, tmp_path / "moved")
    assert checkpoints(fit(replace(config, data_path=moved / "train.jsonl")))[-1] == 6


def test_a_stream_is_known_by_its_first_records_pictures(config, picture):
    rows = [{"messages": turns("<image>the", "cat"), "images": [str(picture)]}] * 20
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset()
    Trainer(replace(config, stop_step=1), data=stream).fit()
    repaint(picture)
    with pytest.raises(InputError, match="pictures"):
        Trainer(config, data=stream)
