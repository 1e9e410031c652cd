import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from minilm import Interrupted, MinilmError, Trainer
from minilm.cli import main
from tests.helpers import (
    ROOT,
    as_flags,
    assert_same_run,
    at_steps,
    checkpoints,
    column,
    fit,
    free_port,
    rank,
    spawn,
    succeed,
)


def signal_in_step_5(config, signum, victim, hangup=signal.SIG_DFL):
    signal.signal(signal.SIGHUP, hangup)
    trainer = Trainer(config)
    if rank() == victim:
        at_steps(trainer, [5], "norm", lambda _: os.kill(os.getpid(), signum))
    trainer.fit()


@pytest.mark.parametrize(
    ("signum", "world_size", "parallel"),
    [
        (signal.SIGTERM, 1, "ddp"),
        (signal.SIGINT, 1, "ddp"),
        (signal.SIGHUP, 1, "ddp"),
        (signal.SIGUSR1, 2, "ddp"),
        (signal.SIGTERM, 2, "fsdp"),
    ],
)
def test_a_signal_to_one_rank_finishes_the_step_and_saves(make_config, signum, world_size, parallel):
    config, whole = (make_config(name, parallel=parallel, eval_interval=5, max_steps=7) for name in ("run", "whole"))
    for error in spawn(world_size, signal_in_step_5, config, signum, world_size - 1):
        assert isinstance(error, Interrupted) and error.exit_status == 128 + signum
    assert checkpoints(config) == [5] and column(config, "step") == [1, 2, 3, 4, 5]
    for each in (config, whole):
        succeed(world_size, fit, each)
    assert_same_run(config, whole)


def test_under_nohup_a_hangup_is_ignored(make_config):
    succeed(1, signal_in_step_5, config := make_config(), signal.SIGHUP, 0, signal.SIG_IGN)
    assert checkpoints(config) == [12]


def train_with_lost_output(config, how):
    screen, terminal = pty.openpty()
    for stream in (1, 2):
        os.dup2(os.open("/dev/full", os.O_WRONLY) if how == "full" else terminal, stream)
    sys.stdout, sys.stderr = os.fdopen(1, "w"), os.fdopen(2, "w")
    steps = Trainer.steps

    def hanging_up(trainer):
        for stats in steps(trainer):
            if stats.step == 2:
                os.close(screen)
            yield stats

    Trainer.steps = hanging_up
    status = main(["pretrain", *as_flags(config)])
    sys.stdout.flush()  # as at the interpreter's exit
    return [status]


@pytest.mark.parametrize("how", ["full", "gone"])
def test_a_full_log_or_a_lost_terminal_does_not_end_training(make_config, how):
    config = make_config(log_interval=1, eval_interval=3, profile=True, profile_interval=4)
    assert succeed(1, train_with_lost_output, config, how) == [[0]]
    assert checkpoints(config) == [9, 12]  # 9 was saved as the best so far, and is the newest proven


def print_to_a_full_disk(*args):
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)
    return [main(args)]


def test_output_that_is_the_result_is_not_lost_in_silence(corpus):
    assert succeed(1, print_to_a_full_disk, "inspect", "--json", "--data_path", str(corpus)) == [[1]]


def start_without_the_other_rank(config):
    os.environ["WORLD_SIZE"] = "2"
    Trainer(config)


def test_a_rank_that_never_comes_is_a_timeout(make_config):
    (error,) = spawn(1, start_without_the_other_rank, make_config(dist_timeout=0.2))
    assert type(error) is MinilmError and "--dist_timeout" in str(error)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_rank_dies_the_other_exits(make_config, parallel, victim):
    results = spawn(2, signal_in_step_5, make_config(parallel=parallel), signal.SIGKILL, victim)
    assert results[victim] == -signal.SIGKILL and isinstance(results[1 - victim], RuntimeError)


@pytest.fixture
def torchrun(tmp_path):
    """Starts two workers. The launcher's output ends only when all who inherited it are gone."""
    launchers = []

    def start(config, *options, until=None):
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={free_port()}"]
        command += [*options, str(ROOT / "train/pretrain.py"), *as_flags(config)]
        launchers.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        while not (until(launchers[-1]) if until else checkpoints(config)):
            assert launchers[-1].poll() is None, launchers[-1].stdout.read()
            time.sleep(0.02)
        return launchers[-1]

    yield start
    for launcher in launchers:
        launcher.kill()


@pytest.mark.slow
@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_torchrun_saves_and_leaves_no_worker(make_config, torchrun, signum):
    config = make_config(max_steps=10**6, save_interval=20, log_interval=0, max_minutes=2, parallel="fsdp")
    launcher = torchrun(config)
    launcher.send_signal(signum)
    output = launcher.communicate(timeout=60)[0]
    assert output.count(f"and saved step {checkpoints(config)[-1]};") == 1
    assert column(config, "step")[-1] == checkpoints(config)[-1]


@pytest.mark.slow
def test_workers_that_are_still_starting_end_with_torchrun(make_config, torchrun):
    def importing_torch(launcher):
        with suppress(psutil.NoSuchProcess):
            workers = [each for each in psutil.Process(launcher.pid).children() if each.cmdline()[1:2] == ["-u"]]
            return sum(each.memory_info().rss > 100e6 for each in workers) == 2

    config = make_config(max_steps=10**6, max_minutes=2)
    launcher = torchrun(config, until=importing_torch)
    launcher.kill()
    launcher.communicate(timeout=30)
    assert not checkpoints(config)


@pytest.mark.slow
def test_torchrun_restarts_from_the_last_checkpoint(make_config, torchrun):
    config = make_config(max_steps=150, save_interval=10, overwrite=True)
    launcher = torchrun(config, "--max-restarts=1")
    psutil.Process(launcher.pid).children()[-1].kill()
    output = launcher.communicate(timeout=120)[0]
    assert launcher.returncode == 0 and "resuming from step" in output
    assert_same_run(config, succeed(2, fit, make_config("whole", max_steps=150))[0])


@pytest.mark.parametrize("overwrite", [False, True])
def test_the_advice_to_repeat_a_command_never_leads_to_overwriting(make_config, capsys, overwrite):
    fit(make_config(stop_step=1, overwrite=overwrite))
    assert ("same command (without --overwrite) resumes" in capsys.readouterr().out) == overwrite
    with pytest.raises(Interrupted) as stopped:
        at_steps(
            Trainer(make_config(overwrite=overwrite)), [2], "norm", lambda _: signal.raise_signal(signal.SIGINT)
        ).fit()
    assert ("without --overwrite" in str(stopped.value)) == overwrite
