import json

import pytest


@pytest.fixture
def epoch(make_config):
    """Settings for one quick epoch."""
    small = {"dim": 8, "n_layers": 1, "n_heads": 1, "n_kv_heads": 1, "max_seq_len": 128, "max_steps": None, "epochs": 1}
    return lambda name="run", **changes: make_config(name, **small | {"batch_size": 8} | changes)


@pytest.fixture
def dump(minilm):
    """The documents that `inspect` finds."""

    def run(*args):
        status, out, err = minilm("inspect", "--dump", "--data_path", *args)
        assert status == 0, err
        return list(map(json.loads, out.splitlines()))

    return run
