"""A Hub on loopback that serves one folder, counts what it sends, and misbehaves on request."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

REPO, COMMIT = "org/draft", "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    request_queue_size = 64  # with the default of 5, a burst of connections waits a second for a retry

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = Path(folder), f"http://127.0.0.1:{self.server_port}"
        self.sent, self.requests = 0, []
        self.ranges, self.sizes, self.token = True, True, None
        self.checksums = False  # a full-size draft would take seconds to list
        self.mishaps = {}
        """By a word in the path: what happens to the next requests, in turn."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may hang up."""


def large_file(path):
    return {"size": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest(), "pointerSize": 130}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        """Quiet."""

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        self.mishap = next((queue.pop(0) for word, queue in hub.mishaps.items() if word in path and queue), None)
        if self.mishap == "hang":
            time.sleep(1)
        elif isinstance(self.mishap, int):
            self.reply(self.mishap, b"{}", {"Retry-After": "0"})
        elif self.mishap == "html":
            self.reply(200, b"<html>")
        elif isinstance(self.mishap, dict | list):
            self.reply(200, json.dumps(self.mishap).encode())
        elif listing := re.fullmatch(f"/api/models/{REPO}(?:/revision/(.+))?", path):
            self.list_files(listing[1])
        elif file := re.fullmatch(f"/{REPO}/resolve/{COMMIT}/(.+)", path):
            self.send_file(hub.folder / file[1])
        else:
            self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def list_files(self, revision):
        if revision not in (None, "main", "refs/pr/1", COMMIT):
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files = [
            {
                "rfilename": path.relative_to(self.server.folder).as_posix(),
                "size": path.stat().st_size if self.server.sizes else None,
                "lfs": large_file(path) if self.server.checksums and path.suffix != ".json" else None,
            }
            for path in self.server.folder.rglob("*")
            if path.is_file()
        ]
        return self.reply(200, json.dumps({"id": REPO, "sha": COMMIT, "siblings": files}).encode())

    def send_file(self, path):
        if self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            return self.reply(403, b"{}", {"X-Error-Code": "GatedRepo"})
        size = path.stat().st_size
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(path.name.encode()).hexdigest()}"'}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "") if self.server.ranges else None
        start, end = (int(asked[1]), min(int(asked[2] or size), size - 1)) if asked else (0, size - 1)
        if asked and start >= size:
            return self.reply(416, b"")
        if asked:
            headers["Content-Range"] = f"bytes {start}-{end}/{size}"
        with path.open("rb") as file:
            file.seek(start)
            return self.reply(206 if asked else 200, file.read(end + 1 - start), headers)

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            body = body[: len(body) // 2] if self.mishap == "cut" else body
            body = body[:-1] + bytes([body[-1] ^ 1]) if self.mishap == "flip" and status == 200 else body
            self.server.sent += len(body)
            while self.mishap == "drip" and body:
                self.wfile.write(body[:1])
                body = body[1:]
                time.sleep(0.05)
            self.wfile.write(body)
