"""The manual against the product. `python -m tests.test_docs` writes again the parts that come from it."""

import inspect
import io
import os
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import pytest

from minilm import Config
from minilm.cli import COMMANDS, find_command, main
from minilm.config.counterparts import COUNTERPARTS
from minilm.config.spec import resolve
from minilm.leaves import STAGES
from minilm.trainer.step import train_step
from tests.finetune.parts import conversations, pairs, write_records
from tests.helpers import ROOT, documents, write_jsonl

PAGES = [*sorted(ROOT.glob("README*.md")), ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def help_of(command):
    with redirect_stdout(io.StringIO()) as text, patch.dict(os.environ, COLUMNS="200"), suppress(SystemExit):
        main([command, "--help", "all"])
    return text.getvalue()


def flag_reference():
    """In a layout of its own, since that of argparse differs between versions of Python."""
    parts = [
        "# Flags\n\nAs `minilm COMMAND --help all` has them. Each is spelled with `_` or `-`; defaults are in brackets."
    ]
    for name in [*STAGES, *COMMANDS]:
        summary = STAGES[name].summary if name in STAGES else find_command(name).__doc__
        parts.append(f"## `minilm {name}`\n\n{summary}.")
        if name == "pretrain" or name not in (*STAGES, "plan", "profile"):
            rows = re.findall(r"^  (--\w+|\w+)(?:\S| \S)*\s{2,}(\S.*)$", help_of(name), re.MULTILINE)
            rows = [(flag, re.sub(r"[|<]", r"\\\g<0>", text)) for flag, text in rows]
            parts.append("| Flag | Meaning |\n|---|---|\n" + "\n".join(f"| `{flag}` | {text} |" for flag, text in rows))
    return "\n\n".join(parts) + "\n"


def with_counterparts(page):
    for tool, rows in COUNTERPARTS.items():
        table = "".join(
            f"| {', '.join(f'`{flag}`' for flag in row.split())} | {ours} |\n" for row, ours in rows.items()
        )
        head = f"| {tool} | Here |\n|---|---|\n"
        page, count = re.subn(re.escape(head) + r"(\|.*\n)*", head + table, page)
        assert count == 1, tool
    return page


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def test_the_flag_reference_is_current():
    reference = (ROOT / "docs/flags.md").read_text(encoding="utf-8")
    assert reference == flag_reference(), "run python -m tests.test_docs"
    assert all(f"| `--{name}` |" in reference for name in vars(Config()) if not name.startswith("_"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_have_real_flags(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["make"]:
            assert re.search(rf"^{words[1]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        elif "minilm" in words and "--train-iters" not in words:  # which is there to be refused
            command, *args = words[words.index("minilm") + 1 :]
            assert set(re.findall(r"--\w+", " ".join(args))) <= set(re.findall(r"--\w+", help_of(command))), line
            if "--world_size" in args and command == "pretrain":
                resolve(config := Config.from_args(args), config.world_size)


def test_the_chinese_readme_has_the_same_commands_links_and_figures():
    def facts(page):
        text = page.read_text(encoding="utf-8")
        commands = [shlex.split(line, comments=True) for line in "".join(blocks(page, "sh")).splitlines()]
        inline = set(re.findall(r"(?<!`)`([^`\n]+)`", text))
        links, figures = re.findall(r"\]\((docs/.*?)\)", text), re.findall(r"\d+\.\d+|\d+%|\de-\d", text)
        return commands, blocks(page, "python"), inline, links, sorted(figures)

    assert facts(ROOT / "README.zh-CN.md") == facts(ROOT / "README.md")


def test_the_tour_shows_the_step_as_it_is_and_names_real_files():
    tour = ROOT / "docs/architecture.md"
    assert blocks(tour, "python") == [inspect.getsource(train_step)], "run python -m tests.test_docs"
    for name in re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", tour.read_text(encoding="utf-8")):
        assert (ROOT / "minilm" / name).exists() or (ROOT / name).exists(), name


def test_the_flags_that_newcomers_are_sent_to_exist():
    page = (ROOT / "docs/migrating.md").read_text(encoding="utf-8")
    assert page == with_counterparts(page), "run python -m tests.test_docs"
    rows = re.findall(r"^\|.*\|(.*)\|$", page, re.MULTILINE)
    ours = {flag.removeprefix("no_") for flag in re.findall(r"--(\w+)", " ".join(rows))}
    assert len(ours) > 40 and ours <= set(vars(Config()))


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_a_newcomer_can_follow(page, tmp_path):
    """As written, but that the 8B model's dry run and plan get one layer."""
    write_jsonl(tmp_path / "corpus.jsonl", documents(500))
    write_records(tmp_path / "chats.jsonl", conversations(100))
    write_records(tmp_path / "pairs.jsonl", pairs(100))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    lines = [line for block in blocks(ROOT / page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if not line.startswith(("make", "source"))]
    commands += [[sys.executable, "-c", block] for block in blocks(ROOT / page, "python")]
    assert len(commands) >= 3
    for command in commands:
        subprocess.run(
            command + ["--n_layers", "1"] * ("llama3-8b" in command), cwd=tmp_path, env=environment, check=True
        )


@pytest.mark.slow
def test_a_researcher_can_follow_the_study(tmp_path):
    for seed, name in enumerate(["corpus", "better"]):
        write_jsonl(tmp_path / f"{name}.jsonl", documents(500, seed))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = "".join(blocks(ROOT / "docs/studies.md", "sh"))
    done = subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    assert (
        len(re.findall(r"^[12] .* \+- .* 3 +rate-", done.stdout, re.MULTILINE)) == 2 and "device-hours" in done.stdout
    )
    assert "val_loss/better" in (tmp_path / "stages/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_grpo_teaches_the_manuals_model_to_sort(tmp_path):
    (tmp_path / "train").symlink_to(ROOT / "train")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = "".join(blocks(ROOT / "docs/grpo.md", "sh"))
    done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    began, ended = map(float, re.findall(r"began at (\S+) and ended at (\S+)", done.stdout)[-1])
    assert ended < 1.2 * began < 0


if __name__ == "__main__":
    page = ROOT / "docs/migrating.md"
    page.write_text(with_counterparts(page.read_text(encoding="utf-8")), encoding="utf-8")
    (ROOT / "docs/flags.md").write_text(flag_reference(), encoding="utf-8")
    tour = ROOT / "docs/architecture.md"
    text = tour.read_text(encoding="utf-8").replace(blocks(tour, "python")[0], inspect.getsource(train_step))
    tour.write_text(text, encoding="utf-8")
