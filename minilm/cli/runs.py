"""The commands that read run folders and baselines."""

import json
from collections.abc import Sequence

from minilm.cli import between, say, say_table
from minilm.config.flags import Parser
from minilm.errors import InputError, MinilmError
from minilm.files import user_path, write_bytes, write_json

_KEYS = {"loss": "lm loss", "grad_norm": "grad norm", "time": "time info", "memory": "memo info"}


def report(args: Sequence[str]) -> None:
    """Rank runs by validation loss or a score, with their seeds grouped, and plot them in an HTML file"""
    parser = Parser("report", report.__doc__)
    parser.add_argument(
        "runs", nargs="+", type=user_path, metavar="run", help="a run folder, or a folder with runs in it"
    )
    parser.flag("out", "the file; by default report.html in the first folder", type=user_path)
    parser.flag("rank_by", "a metric, such as score/blimp or score_bpb/blimp", default="val_loss")
    parser.flag("json", "print the ranking as one JSON object", action="store_true")
    options = parser.read(args)

    from minilm.tools import study
    from minilm.tools.report import SIGNATURE, page

    groups = study.ranked(study.find_runs(options.runs), options.rank_by)
    out = options.out or options.runs[0] / "report.html"
    try:
        if out.is_dir() or (out.exists() and not SIGNATURE.encode().startswith(out.read_bytes()[: len(SIGNATURE)])):
            raise InputError(f"{out} exists and is not a report of minilm; remove it, or change --out")
        out.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(out, page(groups).encode(errors="replace"))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}; change --out") from None
    if options.json:
        print(json.dumps({"groups": [group.to_json() for group in groups], "notes": study.cautions(groups)}))
        return
    say_table(study.ranking(groups), [*study.cautions(groups), f"wrote {out}"])


def baseline(args: Sequence[str]) -> None:
    """Write a run's curves as a baseline for `compare`"""
    parser = Parser("baseline", baseline.__doc__)
    parser.add_argument("run", type=user_path, help="a run folder")
    parser.add_argument("file", type=user_path, help="to write; a baseline that is there keeps its other keys")
    options = parser.read(args)

    from minilm.tools.compare import Baseline

    if not options.run.is_dir():
        raise InputError(f"{options.run} is not a run folder; give the out_dir of a training run")
    content, file = Baseline.read(options.run).to_json(), options.file
    if file.is_dir():
        raise InputError(f"{file} is a folder; name the file to write")
    try:
        if file.exists() and file.stat().st_size:
            Baseline.read(file)
            content = json.loads(file.read_bytes(), parse_constant=lambda _: None) | content
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, content)
    except InputError as error:
        raise InputError(f"{error}; so it is not replaced") from None
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from None
    has_gaps = None in content["lm loss"] + content["grad norm"]
    gaps = "; some are not finite, so nothing will pass against it" if has_gaps else ""
    say(f"wrote {file} with {len(content['lm loss']):,} steps{gaps}")


def compare(args: Sequence[str]) -> None:
    """A regression check: exit 1 if run or baseline B departs from A. To rank runs, use `report`"""
    parser = Parser("compare", compare.__doc__)
    parser.add_argument("a", type=user_path, metavar="A", help="the reference: a run folder or a baseline")
    parser.add_argument("b", type=user_path, metavar="B", help="what is judged: a run folder or a baseline")
    for name, key in _KEYS.items():
        share = between(float, 0, 0.5 if name == "loss" else 100)  # 2 would be meant as 2%
        parser.flag(f"{name}_margin", f"share by which {key!r} may depart, such as 0.01", type=share)
    parser.flag("skip", "what not to judge; may be repeated", action="append", choices=list(_KEYS), default=[])
    options = vars(parser.read(args))

    from minilm.tools import compare as rules
    from minilm.tools.compare import Baseline

    margins = {key: options[f"{name}_margin"] for name, key in _KEYS.items() if options[f"{name}_margin"] is not None}
    a, b = Baseline.read(options["a"]), Baseline.read(options["b"])
    findings = rules.compare(a, b, margins, [_KEYS[name] for name in options["skip"]])
    print(rules.table(findings))
    failed = [each.key for each in findings if each.passed is False]
    if failed:
        advice = "this is a regression check, which expects the same curve; `minilm report A B` tells which is better"
        raise MinilmError(f"regression in {', '.join(failed)} ({advice})")
    if not any(each.passed for each in findings):
        raise MinilmError("there was nothing to compare")
