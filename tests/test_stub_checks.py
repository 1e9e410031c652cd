"""`make gpu-stub` needs a CUDA build of PyTorch, so only its judgement and its data are tested here."""

import pytest

from bench.stub.checks import Case, problems, unmatched_collectives, write_records
from minilm import Config
from tests.helpers import column, fit

SOUND = {
    **{"dtype": "bfloat16", "syncs": 1, "pageable_uploads": 0, "attention": ["flash"], "collectives": []},
    **{"graph_breaks": [], "late_graphs": 0, "allocated_bytes": 1000, "reserved_bytes": 1000},
    **{"dry_run_allocated_bytes": 1004, "dry_run_reserved_bytes": 1025},
}


@pytest.mark.parametrize(
    "fault",
    [
        {"syncs": 2},
        {"pageable_uploads": 1},
        {"attention": []},
        {"attention": ["efficient"]},
        {"graph_breaks": ["item"]},
        {"late_graphs": 1},
        {"dry_run_allocated_bytes": 990},
        {"dry_run_reserved_bytes": 985},
        {"dry_run_reserved_bytes": 1035},
    ],
    ids=str,
)
def test_each_fault_is_found(fault):
    case = Case("h100", "", ranks=2)
    assert not list(problems(case, [SOUND, SOUND]))
    assert [problem[:6] for problem in problems(case, [SOUND, SOUND | fault])] == ["rank 1"]


def calls(rank, *lines):
    return [["7", "2", str(rank), *line.split()] for line in lines]


def test_collectives_must_match_in_kind_size_and_order():
    gather, reduce = "-1 all_gather 8 9", "-1 all_reduce 8 7"
    first = calls(0, gather, reduce, "1 send 4 9")
    assert not list(unmatched_collectives([first, calls(1, "0 receive 4 9", gather, reduce)]))
    for other in ([reduce, gather, "0 receive 4 9"], [gather, reduce, "0 receive 5 9"], ["0 receive 4 9"]):
        assert len(list(unmatched_collectives([first, calls(1, *other)]))) == 1


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_each_stage_trains_on_its_records(reference_run, tmp_path, stage):
    write_records(tmp_path)
    paths = {"init_from": reference_run.out_dir, "data_path": tmp_path / f"{stage}.jsonl", "out_dir": tmp_path / "run"}
    config = Config(stage=stage, max_seq_len=1024, batch_size=1, max_steps=1, eval_tokens=1, device="cpu", **paths)
    assert column(fit(config), "skipped") == [False]
