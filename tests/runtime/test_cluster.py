"""Jobs that real launchers start."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.helpers import ROOT, as_flags, checkpoints, column, fit, free_port

pytestmark = pytest.mark.slow


def test_two_torchrun_launchers_train_one_job(make_config):
    config = make_config(shard_size=2, batch_size=1, max_steps=4)
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc_per_node=2"]
    command += ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    nodes = [
        subprocess.Popen([*command, f"--node_rank={node}", str(ROOT / "train/pretrain.py"), *as_flags(config)])
        for node in range(2)
    ]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    assert column(config, "loss") == pytest.approx(column(fit(make_config("plain", max_steps=4)), "loss"), rel=1e-5)


# As much of Slurm as the script uses: srun starts two tasks, and gives the highest of their statuses.
SRUN = """
while [[ $1 == --* ]]; do shift; done
for task in 0 1; do SLURM_PROCID=$task SLURM_LOCALID=$task SLURM_NTASKS=2 "$@" & echo $! >> "$NOTES/tasks"; done
for task in $(cat "$NOTES/tasks"); do wait "$task"; each=$?; highest=$((each > highest ? each : highest)); done
exit $highest
"""
SCONTROL = 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" > "$NOTES/asked"; fi'


@pytest.mark.skipif(sys.platform == "win32", reason="Slurm does not run on Windows")
def test_the_slurm_script_requeues_after_the_signal(make_config, tmp_path):
    for name, text in (("srun", SRUN), ("scontrol", SCONTROL)):
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{text}")
        (tmp_path / name).chmod(0o755)
    path, job = f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}", str(os.getpid())
    environment = os.environ | {"PATH": path, "NOTES": str(tmp_path), "SLURM_JOB_ID": job, "SLURM_JOB_NODELIST": "n"}
    config = make_config(tp=2, max_steps=10**6, save_interval=5, max_minutes=2)
    script = subprocess.Popen(["bash", ROOT / "train/slurm.sh", *as_flags(config)], env=environment)
    while not checkpoints(config):
        assert script.poll() is None
        time.sleep(0.05)
    for task in (tmp_path / "tasks").read_text().split():
        os.kill(int(task), signal.SIGUSR1)
    assert script.wait(60) == 128 + signal.SIGUSR1
    assert (tmp_path / "asked").read_text() == f"requeue {job}\n"
    assert column(config, "step")[-1] == checkpoints(config)[-1]


# As on a busy machine, gloo's threads run only while the main thread waits.
ENDS_WITH_LATE_THREADS = """
import atexit, ctypes, os, sys
from pathlib import Path
atexit.register(ctypes.PyDLL(None).usleep, 100_000)  # the last thing before shutdown: a wait that holds the GIL
import torch.distributed as dist
from minilm.runtime.group import Runtime

connects_itself = sys.argv[1] == "True"
if connects_itself:
    dist.init_process_group("gloo")
runtime = Runtime("cpu")
held = dist.group.WORLD  # as DDP holds it
cores = sorted(os.sched_getaffinity(0))
threads = {int(each.name): (each / "comm").read_text() for each in Path("/proc/self/task").iterdir()}
late = [thread for thread, name in threads.items() if "gloo_runloop" in name]
assert late
for thread in [0, *late]:
    os.sched_setaffinity(thread, [cores[runtime.rank % len(cores)]])
for thread in late:
    os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
runtime.on_all(int)
if connects_itself:
    dist.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
@pytest.mark.parametrize("connects_itself", [False, True])
def test_a_job_that_has_finished_does_not_abort_at_exit(connects_itself):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", "--no_python"]
    command += [sys.executable, "-c", ENDS_WITH_LATE_THREADS, str(connects_itself)]
    subprocess.run(command, cwd=ROOT, check=True, timeout=120)
