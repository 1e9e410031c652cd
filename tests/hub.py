"""A stand-in for the hub's data sets, on this machine."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        match = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([^/]+)/[^/]+/?(.*))?", path)
        repository, kind, name = match.groups() if match else (None, None, None)
        files = self.server.repositories.get(repository)
        if files is None:
            self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif kind in ("tree", "paths-info"):
            self.answer(200, json.dumps(listing(files, name, self.path) if kind == "tree" else []).encode())
        elif path.startswith("/api/"):
            self.answer(200, json.dumps({"id": repository, "sha": COMMIT}).encode())
        elif name not in files:
            self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        else:
            first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
            content = files[name][int(first) : int(last) + 1 if last else None]
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(files[name]).hexdigest()[:40]}
            self.server.requests += 1
            is_cut = self.server.requests in self.server.broken
            self.answer(206 if "Range" in self.headers else 200, content, headers, is_cut)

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


def listing(files, folder, query):
    entries = {os.path.split(name)[0]: {"type": "directory"} for name in files if "/" in name}
    entries |= {name: {"type": "file", "size": len(content)} for name, content in files.items()}
    is_deep = not folder and "recursive=true" in query.lower()
    names = [name for name in entries if is_deep or os.path.split(name)[0] == folder]
    return [entries[name] | {"path": name, "oid": COMMIT} for name in names]


@contextmanager
def serving(repositories):
    """Serve each repository's files, by their paths. The answers whose numbers are in `broken` are cut short."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repositories, server.requests, server.broken = repositories, 0, ()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def environment_for(hub, folder):
    return {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(folder / "home"),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
