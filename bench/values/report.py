"""Runs the cases, judges them, and prints a line for each."""

import time
import traceback
from collections.abc import Sequence

import torch

from bench.values import inductor, interpreter
from bench.values.cases import Case
from minilm.config.hardware import TARGETS
from minilm.runtime.group import Runtime


def run(cases: Sequence[Case]) -> bool:
    """Return whether all the cases passed."""
    interpreter.install()
    inductor.install()
    print("Triton's interpreter runs these kernels on the CPU. This is no run on a GPU.")
    print("Each figure is the largest relative error of its kind, against eager mode.")
    passed = 0
    for case in cases:
        began = time.perf_counter()
        try:
            figures, faults = _check(case)
        except Exception:  # one crash must not cost the others their turn
            figures, faults = "", [traceback.format_exc()]
        verdict = "FAILED" if faults else "passed"
        print(f"{case.name:30}{verdict} in {time.perf_counter() - began:2.0f} s  {figures}", flush=True)
        for fault in faults:
            print(f"  {fault}")
        passed += not faults
    print(f"{passed} of {len(cases)} passed")
    return passed == len(cases)


def _check(case: Case) -> tuple[str, list[str]]:
    """Return the case's figures, and what is wrong."""
    torch.compiler.reset()
    interpreter.launches.clear()
    inductor.operators.clear()
    largest, faults = case.check(_h100())
    figures = f"{interpreter.launches.total():3} launches"
    figures += "".join(f"  {kind} {error:.1e}" for kind, error in largest.items())

    # A launch counts for the innermost of the functions, since the backward pass may call the others.
    launched = {next((each for each in stack if each in case.functions), None) for stack in interpreter.launches}
    faults += [f"no Triton kernel ran in {name}" for name in case.functions if name not in launched]
    faults += [f"no compiled graph has {name}" for name in case.operators if name not in inductor.operators]
    return figures, faults


def _h100() -> Runtime:
    """Return a runtime on which minilm chooses as for an H100, while the tensors stay on the CPU."""
    runtime = Runtime("cpu")
    runtime.hardware = TARGETS["h100"].hardware
    return runtime
