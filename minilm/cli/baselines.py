"""`minilm baseline` and `minilm compare`."""

import json
from pathlib import Path

from minilm.cli.commands import BASELINE_KEYS
from minilm.cli.printing import say
from minilm.errors import InputError, MinilmError
from minilm.files import write_json
from minilm.tools.compare import Baseline, judge, table


def baseline(run: Path, file: Path) -> None:
    content = Baseline.of_run(run).to_json()
    try:
        if file.is_dir() or (file.exists() and file.stat().st_size):
            Baseline.of_file(file)
            content = json.loads(file.read_bytes(), parse_constant=lambda _: None) | content
        write_json(file, content)
    except InputError as error:
        raise InputError(f"{error}; so it is not replaced") from None
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from None
    has_gaps = None in content["lm loss"] + content["grad norm"]
    gaps = "; some are not finite, so nothing will pass against it" if has_gaps else ""
    say(f"wrote {file} with {len(content['lm loss']):,} steps{gaps}")


def compare(a: Path, b: Path, skip: list[str], **flags: float | None) -> None:
    margins = {key: flag for name, key in BASELINE_KEYS.items() if (flag := flags[f"{name}_margin"]) is not None}
    before, after = (Baseline.of_run(path) if path.is_dir() else Baseline.of_file(path) for path in (a, b))
    findings = judge(before, after, margins, [BASELINE_KEYS[name] for name in skip])
    print(table(findings))
    failed = [each.key for each in findings if each.passed is False]
    if failed:
        advice = "this is a regression check, which expects the same curve; `minilm report A B` tells which is better"
        raise MinilmError(f"regression in {', '.join(failed)} ({advice})")
    if not any(each.passed for each in findings):
        raise MinilmError("there was nothing to compare")
