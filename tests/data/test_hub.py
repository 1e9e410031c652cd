"""The real `datasets` and `huggingface_hub`, against a stand-in for the hub on this machine."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.helpers import documents
from tests.saving import save

pytestmark = pytest.mark.slow
COMMIT = "a" * 40
WITHOUT_PAUSES = """
import sys, datasets, minilm.cli
datasets.config.STREAMING_READ_RETRY_INTERVAL = 0
sys.exit(minilm.cli.main(sys.argv[1:]))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name = path.rpartition("/")[2]
        if "/us/books" not in path:
            self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path or "/paths-info/" in path:
            listing = [{"type": "file", "path": each, "size": len(files[each]), "oid": COMMIT} for each in files]
            self.answer(200, json.dumps(listing if name in ("main", COMMIT) and "/tree/" in path else []).encode())
        elif path.startswith("/api/"):
            self.answer(200, json.dumps({"id": "us/books", "sha": COMMIT}).encode())
        elif name not in files:
            self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        else:
            first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
            content = files[name][int(first) : int(last) + 1 if last else None]
            self.server.requests += 1
            self.answer(
                206 if "Range" in self.headers else 200, content, cut=self.server.requests in self.server.broken
            )

    do_HEAD = do_POST = do_GET

    def answer(self, status, body, headers=None, cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        shards = [save(tmp_path / f"train-{index}.parquet", documents(100, seed=index)) for index in range(2)]
        server.files, server.requests, server.broken = {shard.name: shard.read_bytes() for shard in shards}, 0, ()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def dump(hub, tmp_path, name):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    command = [sys.executable, "-c", WITHOUT_PAUSES, "inspect", "--dump", "--data_path", name]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)


def test_a_broken_connection_is_tried_again(hub, tmp_path):
    hub.broken = range(2, 99, 2)
    result = dump(hub, tmp_path, "hf:us/books")
    assert result.returncode == 0, result.stderr
    assert list(map(json.loads, result.stdout.splitlines())) == documents(100, seed=0) + documents(100, seed=1)
    assert hub.requests > 4


def test_a_missing_data_set_gets_one_message(hub, tmp_path):
    result = dump(hub, tmp_path, "hf:us/nothing")
    assert result.returncode == 2
    assert re.fullmatch(r"minilm: cannot read hf:us/nothing: .*doesn't exist.*\n", result.stderr)
