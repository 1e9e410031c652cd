"""The real `datasets` and `huggingface_hub`, against a stand-in for the hub on this machine."""

import json
import re
import subprocess
import sys

import pytest

from tests.helpers import documents
from tests.hub import environment_for, serving
from tests.saving import save

pytestmark = pytest.mark.slow
WITHOUT_PAUSES = """
import sys, datasets, minilm.cli
datasets.config.STREAMING_READ_RETRY_INTERVAL = 0
sys.exit(minilm.cli.main(sys.argv[1:]))
"""


@pytest.fixture
def hub(tmp_path):
    shards = [save(tmp_path / f"train-{index}.parquet", documents(100, seed=index)) for index in range(2)]
    with serving({"us/books": {shard.name: shard.read_bytes() for shard in shards}}) as server:
        yield server


def dump(hub, tmp_path, name):
    command = [sys.executable, "-c", WITHOUT_PAUSES, "inspect", "--dump", "--data_path", name]
    return subprocess.run(command, env=environment_for(hub, tmp_path), capture_output=True, text=True, timeout=100)


def test_a_broken_connection_is_tried_again(hub, tmp_path):
    hub.broken = range(2, 99, 2)
    result = dump(hub, tmp_path, "hf:us/books")
    assert result.returncode == 0, result.stderr
    assert list(map(json.loads, result.stdout.splitlines())) == documents(100, seed=0) + documents(100, seed=1)
    assert hub.requests > 4


def test_a_missing_data_set_gets_one_message(hub, tmp_path):
    result = dump(hub, tmp_path, "hf:us/nothing")
    assert result.returncode == 2
    assert re.fullmatch(r"minilm: cannot read hf:us/nothing: .*doesn't exist.*\n", result.stderr)
