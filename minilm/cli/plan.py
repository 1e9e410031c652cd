"""`minilm plan`, which searches for settings that fit the devices and prints them as commands."""

import json
import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from minilm.cli.train import read_config
from minilm.config.flags import without
from minilm.config.hardware import TARGETS, show_bytes
from minilm.config.settings import DRY_RUN_SETTINGS, Config, Layer, layer_of
from minilm.errors import InputError, MinilmError, printable
from minilm.simulate.budget import Budget
from minilm.simulate.estimates import NODE
from minilm.simulate.plan import SEARCHED, Option, search
from minilm.simulate.request import expandable_segments


def plan(args: Sequence[str]) -> None:
    config = read_config("plan", args)
    if config is None:
        return
    if not config.target:
        raise InputError(f"a plan needs --target: one of {', '.join(TARGETS)}, or a size such as 24GiB")
    kept = without(args, [*SEARCHED, *DRY_RUN_SETTINGS])
    real = Config.from_args(kept)
    for name in DRY_RUN_SETTINGS:
        if getattr(real, name):
            raise InputError(f"the --config file sets {name}, so it could not serve the real run; give that as a flag")
    if config.target.lower() == "cpu":
        kept = [*without(kept, ["device"]), "--device", "cpu"]
    fitting, more, notes = search(config)
    shown = [more] if more else fitting
    options = [_describe(option, kept) for option in shown]
    if config.json:
        quickest = asdict(shown[0].report.budget) if shown else dict.fromkeys(Budget.__dataclass_fields__)
        answer = {"options": options if fitting else [], "on_more_devices": options[0] if more else None}
        print(json.dumps({"fits": bool(fitting)} | answer | {"notes": notes} | quickest))
    elif shown:
        blocks = [_show(number, option) for number, option in enumerate(options, 1)]
        blocks.append("with the first:\n" + "\n".join(shown[0].report.budget.lines()))
        print("\n\n".join([*blocks, *(textwrap.fill(note, 110) for note in notes)]))
    if more:
        ranks, batch = more.report.world_size, more.spec.global_batch_size
        raise MinilmError(f"nothing fits; {ranks} devices would, at a global batch of {batch}")
    if not fitting:
        raise MinilmError("nothing fits, and more devices would not help; lower --max_seq_len or the model's width")


def _describe(option: Option, kept: list[str]) -> dict[str, Any]:
    spec, report, ranks = option.spec, option.report, option.report.world_size
    settings = {
        "batch_size": spec.batch_size,
        "global_batch_size": spec.global_batch_size,
        "recompute": spec.config.recompute,
    }
    settings |= {"parallel": spec.config.parallel} if ranks > 1 else {}
    flags = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
    if layer_of(spec.config, "epochs") == Layer.TASK:  # a batch flag would turn this default off
        flags += ["--epochs", str(spec.epochs)]
    environment = "PYTORCH_ALLOC_CONF=expandable_segments:True" if expandable_segments() else ""
    words = [environment, _launcher(ranks), shlex.join(["minilm", spec.config.stage, *kept, *flags])]
    return settings | {
        "accumulation_steps": spec.micro_steps,
        "data_parallel_ranks": spec.layout.dp,
        "world_size": ranks,
        "estimated_step_seconds": option.seconds,
        "peak_allocated_bytes": max(rank.peak_allocated_bytes for rank in report.ranks),
        "peak_reserved_bytes": max(rank.peak_reserved_bytes for rank in report.ranks),
        "headroom_bytes": report.headroom_bytes,
        "verdict": report.verdict,
        **asdict(report.budget),
        "command": " ".join(filter(None, words)),
    }


def _launcher(ranks: int) -> str:
    if ranks <= NODE:
        return f"torchrun --nproc_per_node {ranks} -m" if ranks > 1 else ""
    each = max(count for count in range(1, NODE + 1) if ranks % count == 0)
    meeting = '--rdzv_backend c10d --rdzv_endpoint "$MASTER_ADDR"'
    return f"torchrun --nnodes {ranks // each} --nproc_per_node {each} {meeting} -m"


def _show(number: int, option: dict[str, Any]) -> str:
    hours = "" if option["hours"] is None else f", {option['hours']:.3g} hours in all"
    return (
        f"{number}. about {option['estimated_step_seconds']:.3g} s a step{hours}: "
        f"{option['data_parallel_ranks']} rank(s) x "
        f"{option['accumulation_steps']} micro-step(s) x {option['batch_size']} sequences\n"
        f"   the dry run reserves {show_bytes(option['peak_reserved_bytes'])}, and {option['verdict']}\n"
        f"   {printable(option['command'])}"
    )
