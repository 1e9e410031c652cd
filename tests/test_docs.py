"""The manual against the product. `python -m tests.test_docs` writes again the parts that come from it."""

import inspect
import io
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import pytest

from minilm import Config
from minilm.cli import main
from minilm.config.counterparts import COUNTERPARTS
from minilm.config.spec import resolve
from minilm.trainer.step import train_step
from tests.finetune.parts import conversations, write_records
from tests.helpers import ROOT, WORDS, documents, write_jsonl

PAGES = [*sorted(ROOT.glob("README*.md")), ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def help_of(command):
    with redirect_stdout(io.StringIO()) as text, patch.dict(os.environ, COLUMNS="200"), suppress(SystemExit):
        main([command, "--help", "all"])
    return text.getvalue()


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


def test_the_help_has_every_setting():
    assert all(f"  --{name} " in help_of("pretrain") for name in vars(Config()) if not name.startswith("_"))


def test_the_readme_leads_to_every_page_and_none_compares_releases():
    for page in ROOT.glob("docs/**/*.md"):
        assert f"({page.relative_to(ROOT).as_posix()})" in (ROOT / "README.md").read_text(encoding="utf-8")
        assert not re.search(r"[Rr]eleases? \d", page.read_text(encoding="utf-8")), page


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
            assert set(re.findall(r"--\w+", " ".join(args))) <= {"--help", *re.findall(r"--\w+", help_of(command))}, (
                line
            )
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


def follow(page, folder, changes=()):
    """Save a page's scripts and run its commands in `folder`, with some words changed. Return what they print."""
    text = (ROOT / page).read_text(encoding="utf-8")
    for old, new in dict(changes).items():
        assert old in text
        text = text.replace(old, new)
    for name, script in re.findall(r"Save it as `(\S+)`:\s+```py\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        (folder / name).write_text(script, encoding="utf-8")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = ""
    for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        code = re.sub(r"(?m)^make .*", "", code)
        command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=folder, env=environment, input="", capture_output=True, encoding="utf-8")
        assert done.returncode == 0, f"{code}\n{done.stderr}"
        printed += done.stdout
    return printed


def write_books(folder, count, seed=0):
    rng, words = random.Random(seed), [word for word in WORDS if word.isascii()]
    folder.mkdir()
    sentences = [f"The {' '.join(sorted(rng.choices(words, k=rng.randint(8, 16))))}." for _ in range(count)]
    (folder / "a.txt").write_text("\n".join(sentences), encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(("page", "folder"), [("README.md", "out-two"), ("docs/python.md", "out-hidden")])
def test_a_newcomer_can_follow(page, folder, tmp_path):
    write_jsonl(tmp_path / "corpus.jsonl", documents(500))
    write_records(tmp_path / "chats.jsonl", conversations(100))
    follow(page, tmp_path)
    assert (tmp_path / folder / "loss.png").exists()


@pytest.mark.slow
def test_the_tutorial_and_its_guides(tmp_path):
    """On little text, with the tutorial's own model for the published one, and smaller runs in the guides."""
    for seed, (name, count) in enumerate({"books": 3000, "held-out": 100, "small": 600}.items()):
        write_books(tmp_path / name, count, seed)
    write_records(tmp_path / "instructions.jsonl", conversations(40))
    published, llama = {"HuggingFaceTB/SmolLM2-135M": "base"}, shutil.which("llama-cli")
    printed = follow("docs/tutorial.md", tmp_path, published | ({} if llama else {"llama-cli": "true"}))
    began, ended = map(float, re.findall(r"began at (\S+) and ended at (\S+)", printed)[-1])
    assert float(re.search(r"^base +256 +(\S+) \+-", printed, re.MULTILINE)[1]) > 60 and ended < began
    assert not llama or re.search(r"begins with: The king\s.*\w.*Generation:", printed, re.DOTALL)

    printed = follow("docs/guides/variant.md", tmp_path, {"--max_steps 150": "--max_steps 3"})
    assert len(re.findall(r"^[12] .* \+- .* 3 +gain-[14]/seed-\* +[14]$", printed, re.MULTILINE)) == 2
    assert "weight decay rises" in follow("docs/guides/small-corpus.md", tmp_path)
    assert "wrote smol.gguf" in follow("docs/guides/published-model.md", tmp_path, published)
    printed = follow("docs/guides/rented-gpu.md", tmp_path, {"--preset minimind-26m": "--dim 32 --n_layers 1"})
    assert "device-hours, which cost" in printed and "wrote first-hf" in printed


@pytest.mark.slow
def test_a_researcher_can_follow_the_branches(tmp_path):
    for seed, name in enumerate(["corpus", "better"]):
        write_jsonl(tmp_path / f"{name}.jsonl", documents(500, seed))
    assert re.search(r"cooldown .*trunk at step 20", follow("docs/studies.md", tmp_path))
    assert "val_loss/better" in (tmp_path / "stages/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_grpo_teaches_the_manuals_model_to_sort(tmp_path):
    (tmp_path / "train").symlink_to(ROOT / "train")
    began, ended = map(float, re.findall(r"began at (\S+) and ended at (\S+)", follow("docs/grpo.md", tmp_path))[-1])
    assert ended < 1.2 * began < 0


if __name__ == "__main__":
    page = ROOT / "docs/migrating.md"
    page.write_text(with_counterparts(page.read_text(encoding="utf-8")), encoding="utf-8")
    tour = ROOT / "docs/architecture.md"
    text = tour.read_text(encoding="utf-8").replace(blocks(tour, "python")[0], inspect.getsource(train_step))
    tour.write_text(text, encoding="utf-8")
