"""What `--dtype auto` and `--compile auto` become."""

from typing import Any

from minilm.config import Config
from minilm.errors import InputError, log
from minilm.runtime import Runtime, devices


def resolve_auto(
    config: Config, runtime: Runtime, flops: float, kept: dict[str, str]
) -> tuple[dict[str, str], dict[str, Any]]:
    """What `auto` stands for from now on, and the dtype and compile settings of this job."""
    fresh = {
        "dtype": runtime.on_rank(0, lambda: runtime.hardware.fastest_dtype),
        "compile": str(runtime.hardware.compiling_repays(flops)).lower(),
    }
    kept = fresh | kept
    chosen = {name: kept[name] if getattr(config, name) == "auto" else getattr(config, name) for name in fresh}
    if chosen["compile"] == "true":
        problems = runtime.on_all(lambda: devices.compiler_problem(runtime.device))
        if problem := next(filter(None, problems), None):
            if config.compile == "true":
                raise InputError(f"torch.compile does not work here ({problem}); use --compile false")
            if runtime.is_main:
                log.warning("going on without torch.compile, which does not work here (%s)", problem)
            kept["compile"] = chosen["compile"] = "false"
    return kept, chosen
