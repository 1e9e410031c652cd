import shutil
from pathlib import Path

import pytest


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The stored runs, as if release 2 had made them in this folder, which becomes the working directory."""
    folder = shutil.copytree(Path(__file__).with_name("runs"), tmp_path / "runs")
    for file in [*folder.glob("*/run.json"), *folder.glob("*/config.yaml")]:
        file.write_bytes(file.read_bytes().replace(b"/ROOT", folder.as_posix().encode()))
    monkeypatch.chdir(folder)
    return folder
