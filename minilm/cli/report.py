"""`minilm report`, which ranks runs in the terminal and plots them in an HTML file."""

import json
from pathlib import Path

from minilm.cli.printing import say_table
from minilm.errors import InputError
from minilm.files import write_bytes
from minilm.tools import study
from minilm.tools.report import SIGNATURE, page


def report(runs: list[Path], out: Path | None, rank_by: str, as_json: bool) -> None:
    groups = study.ranked(study.find_runs(runs), rank_by)
    out = out or runs[0] / "report.html"
    try:
        if out.is_dir() or (out.exists() and not SIGNATURE.encode().startswith(out.read_bytes()[: len(SIGNATURE)])):
            raise InputError(f"{out} exists and is not a report of minilm; remove it, or change --out")
        write_bytes(out, page(groups).encode(errors="replace"))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}; change --out") from None
    if as_json:
        print(json.dumps({"groups": [group.to_json() for group in groups], "notes": study.cautions(groups)}))
    else:
        say_table(study.ranking(groups), [*study.cautions(groups), f"wrote {out}"])
