"""What must hold on every card, in every dtype and under every layout, as far as counts can show it."""

import json
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from bench.stub.environment import CARDS, PYTHON, ROOT, Crashed, prepare, run_ranks

Counts = dict[str, Any]

LAYERS, MICRO_STEPS = 4, 2
_SHAPE = (
    f"--dim 768 --n_layers {LAYERS} --n_heads 8 --max_seq_len 512 --batch_size 8 --accumulation_steps {MICRO_STEPS}"
)
_RING, _INTERLEAVED = "--cp 2 --cp_method ring", "--pp 2 --pp_schedule interleaved"
_DUALPIPEV = "--pp 2 --pp_schedule dualpipev"
_DEEPSEEK = "--use_moe --scoring_func sigmoid --n_shared_experts 1 --kv_lora_rank 128"
_ALLOCATED, _RESERVED_LOW, _RESERVED_HIGH = 0.005, 0.01, 0.03  # the dry run's errors that are allowed


class Case(NamedTuple):
    card: str
    flags: str
    ranks: int = 1

    def __str__(self) -> str:
        return " ".join(filter(None, [self.card, f"x {self.ranks}" if self.ranks > 1 else "", self.flags]))


def cases() -> Iterator[Case]:
    for card in CARDS:
        for flags in ("", "--use_moe", "--document_mask", "--dtype float32 --optimizer adamw"):
            yield Case(card, flags)
        if card != "t4":  # whose default that is
            yield Case(card, "--dtype float16 --use_moe --document_mask")
    yield Case("h100", "--recompute full --use_moe")
    yield Case("h100", "--recompute selective --document_mask")
    for flags in ("", "--parallel zero2", "--parallel fsdp", "--tp 2", "--cp 2 --document_mask", "--pp 2"):
        yield Case("h100", flags, ranks=2)
    for flags in ("", "--parallel fsdp", "--ep 2"):
        yield Case("h100", f"--use_moe {flags}".strip(), ranks=2)
    for flags in ("", "--shard_size 2", "--tp 2 --pp 2", "--parallel fsdp --use_moe --ep 2 --cp 2"):
        yield Case("h100", flags, ranks=4)
    for flags in (_RING, f"{_RING} --document_mask", _INTERLEAVED, _DUALPIPEV, "--use_moe --tp 2 --ep 2"):
        yield Case("h100", flags, ranks=2)
    yield Case("t4", f"{_RING} --document_mask", ranks=2)
    yield Case("h100", _DEEPSEEK)
    for flags in (f"{_DEEPSEEK} {_DUALPIPEV} --tp 2 --ep 2", f"--use_moe --tp 2 --ep 2 --parallel fsdp {_RING}"):
        yield Case("h100", flags, ranks=4)
    for card, flags in (("h100", ""), ("h100", "--use_moe --document_mask"), ("a100", "--use_moe"), ("t4", "")):
        yield Case(card, f"--compile true {flags}".strip())
    for flags in ("", "--parallel fsdp", "--tp 2"):
        yield Case("h100", f"--compile true {flags}".strip(), ranks=2)
    yield Case("t4", "--compile true --document_mask --recompute selective")  # attention with a mask
    qlora = "--lora_rank 16 --quantize nf4"
    for card, flags in (("h100", "sft"), ("t4", f"sft {qlora}"), ("h100", "dpo"), ("h100", "dpo --lora_rank 16")):
        yield Case(card, f"--stage {flags}")
    for flags in ("--lora_rank 16", f"{qlora} --parallel fsdp"):
        yield Case("h100", f"--stage sft {flags}", ranks=2)
    yield Case("h100", f"--compile true --stage sft {qlora}")


def problems(case: Case, ranks: Sequence[Counts]) -> Iterator[str]:
    for rank, counts in enumerate(ranks):
        yield from (f"rank {rank}: {problem}" for problem in _of_one_rank(case, counts))
    yield from unmatched_collectives([counts["collectives"] for counts in ranks])


def _of_one_rank(case: Case, counts: Counts) -> Iterator[str]:
    # The step's one read; one in each layer where experts run one by one; and two there when tokens change ranks.
    has_grouped_kernel = case.card == "h100" and counts["dtype"] == "bfloat16"
    reads_counts = "--use_moe" in case.flags and not has_grouped_kernel
    syncs = 1 + LAYERS * MICRO_STEPS * (reads_counts + 2 * ("--ep" in case.flags))
    if counts["syncs"] != syncs:
        yield f"{counts['syncs']} syncs, not {syncs}"
    if counts["pageable_uploads"]:
        yield f"{counts['pageable_uploads']} copies from pageable memory"

    kernel = "efficient" if case.card == "t4" or counts["dtype"] == "float32" else "flash"
    is_plain = kernel == "efficient" and _RING in case.flags  # a ring has no other fused kernel than flash
    if counts["attention"] != ([] if is_plain else [kernel]):
        yield f"attention by {counts['attention'] or 'plain matmuls'}, not by the {kernel} kernel"
    if counts["graph_breaks"] and not reads_counts:
        yield f"graph breaks: {counts['graph_breaks']}"
    if counts["late_graphs"]:
        yield f"{counts['late_graphs']} graphs were compiled after the first step"

    if "dry_run_allocated_bytes" in counts:
        allocated, reserved = dry_run_errors(counts)
        if abs(allocated) > _ALLOCATED or not -_RESERVED_LOW <= reserved <= _RESERVED_HIGH:
            yield f"the dry run is off by {allocated:+.2%} allocated and {reserved:+.2%} reserved"


def dry_run_errors(counts: Counts) -> list[float]:
    return [counts[f"dry_run_{kind}_bytes"] / counts[f"{kind}_bytes"] - 1 for kind in ("allocated", "reserved")]


def unmatched_collectives(by_rank: Sequence[Sequence[Sequence[str]]]) -> Iterator[str]:
    """NCCL hangs unless a group's members make the same calls in the same order, and each send meets its receive."""
    calls: dict[tuple[str, int], dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    transfers: dict[tuple[str, str, str], dict[str, list[Any]]] = defaultdict(lambda: {"send": [], "receive": []})
    for trace in by_rank:
        for group, size, rank, peer, operation, *payload in trace:
            if operation in ("send", "receive"):
                ends = (rank, peer) if operation == "send" else (peer, rank)
                transfers[group, *ends][operation].append(payload)
            else:
                calls[group, int(size)][rank].append([operation, *payload])
    for (_, members), made in calls.items():
        first, *others = made.values()
        if len(made) < members or any(each != first for each in others):
            yield f"the {members} members of a group make different collectives"
    for (_, sender, receiver), both in transfers.items():
        if both["send"] != both["receive"]:
            yield f"what rank {sender} of a group sends is not what rank {receiver} receives"


def write_records(folder: Path) -> None:
    """A file for each stage, since a stage refuses text that it would not train on."""
    for stage, fields in (("sft", ["completion"]), ("dpo", ["chosen", "rejected"])):
        with (folder / f"{stage}.jsonl").open("w") as file:
            for number in range(2000):
                answers = {name: f"{name} " * (10 + number % 30) for name in fields}
                print(json.dumps({"prompt": f"question {number}", **answers}), file=file)


def _prepare_tuning(folder: Path) -> None:
    """A base model from one step on the CPU, and the records."""
    base = f"{_SHAPE} --batch_size 1 --optimizer adamw --max_steps 1 --eval_tokens 1 --device cpu --compile false"
    command = [PYTHON, "-m", "minilm", "pretrain", *base.split(), "--out_dir", folder / "base"]
    subprocess.run(list(map(str, command)), cwd=ROOT, check=True, capture_output=True)
    write_records(folder)


def _check(case: Case, folder: Path) -> tuple[bool, str]:
    began = time.monotonic()
    flags = f"{_SHAPE} --compile false {case.flags}".split()
    if "--stage" in flags:
        stage = flags[flags.index("--stage") + 1]
        flags += ["--init_from", str(folder / "base"), "--data_path", str(folder / f"{stage}.jsonl")]
    try:
        ranks = run_ranks(case.card, case.ranks, flags)
    except Crashed as crash:
        return False, f"FAILED {case}\n{crash}"
    found, first = list(problems(case, ranks)), ranks[0]
    line = f"{'FAILED' if found else 'passed'} {case!s:62}{first['launches']:6,} launches {first['syncs']:3} syncs"
    if "dry_run_allocated_bytes" in first:
        line += "  dry run {:+.2%} {:+.2%}".format(*dry_run_errors(first))
    return not found, "\n  ".join([f"{line}  {time.monotonic() - began:.0f} s", *found])


def run(words: Sequence[str]) -> int:
    """Gives an exit status."""
    chosen = [case for case in cases() if any(word in str(case) for word in words)]
    prepare()
    print(f"{len(chosen)} checks, by counts on a stub that computes nothing; none is a run on a GPU", flush=True)
    failures = 0
    with TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        if any("--stage" in case.flags for case in chosen):
            _prepare_tuning(Path(folder))
        for passed, report in pool.map(partial(_check, folder=Path(folder)), chosen):
            print(report, flush=True)
            failures += not passed
    print(f"{failures} failed")
    return 1 if failures or not chosen else 0
