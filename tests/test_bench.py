import json
import subprocess
import sys

import pytest

from bench.timing import endless_run
from minilm import Trainer
from tests.config.test_defaults import command, defaults_of_a_gpu
from tests.helpers import ROOT, as_flags


def test_a_timed_run_has_the_batch_of_plentiful_data(make_config):
    config = command(make_config(max_steps=None), "--max_seq_len", "32", "--dim", "128", "--ffn_dim", "1024")
    with defaults_of_a_gpu(), endless_run(*as_flags(config)) as (_, step):
        assert (step().tokens, next(Trainer(config).steps()).tokens) == (256 * 32, 64 * 32)


@pytest.mark.slow
def test_the_benchmark_runs_in_the_dtype_that_is_given(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # compiling would take a minute
    flags = "--device cpu --size tiny --workloads dense --rounds 1 --dtype float16 --json"
    done = subprocess.run([sys.executable, "-m", "bench.speed", *flags.split()], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    figures = json.loads(done.stdout)["workloads"]["dense"]
    assert figures["settings"]["dtype"] == "float16" and figures["peers"]["best"].startswith("float16")
