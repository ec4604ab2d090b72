"""A local stand-in for the Hugging Face Hub. It serves one folder, counts the bytes sent, and can simulate errors."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

REPO = "org/draft"
COMMIT = "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    request_queue_size = 64  # with the default of 5, a burst of connections waits a second for a retry

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = Path(folder)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sent = 0
        self.requests = []
        self.ranges = True  # whether Range requests are supported
        self.sizes = True  # whether the listing includes file sizes
        self.checksums = False  # off by default, because hashing a full-size draft takes seconds
        self.token = None  # if set, the repository is gated and needs this token
        self.errors = {}
        """A map from a part of the URL path to the errors for the next matching requests, one per request.

        An error is an HTTP status, a JSON body to send instead, "hang", "html", "cut" (send half of the body), "flip"
        (change one bit of a download) or "drip" (send the body very slowly). None answers normally.
        """

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Ignore errors, because a client may close the connection early."""


def lfs_info(path):
    return {"size": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest(), "pointerSize": 130}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        """Log nothing."""

    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        self.error = next(
            (queue.pop(0) for path_part, queue in hub.errors.items() if path_part in path and queue), None
        )
        if self.error == "hang":
            time.sleep(1)
        elif isinstance(self.error, int):
            self.reply(self.error, b"{}", {"Retry-After": "0"})
        elif self.error == "html":
            self.reply(200, b"<html>")
        elif isinstance(self.error, dict | list):
            self.reply(200, json.dumps(self.error).encode())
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
                "lfs": lfs_info(path) if self.server.checksums and path.suffix != ".json" else None,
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
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "") if self.server.ranges else None
        start, end = (int(byte_range[1]), min(int(byte_range[2] or size), size - 1)) if byte_range else (0, size - 1)
        if byte_range and start >= size:
            return self.reply(416, b"")
        if byte_range:
            headers["Content-Range"] = f"bytes {start}-{end}/{size}"
        with path.open("rb") as file:
            file.seek(start)
            return self.reply(206 if byte_range else 200, file.read(end + 1 - start), headers)

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            body = body[: len(body) // 2] if self.error == "cut" else body
            body = body[:-1] + bytes([body[-1] ^ 1]) if self.error == "flip" and status == 200 else body
            self.server.sent += len(body)
            while self.error == "drip" and body:
                self.wfile.write(body[:1])
                body = body[1:]
                time.sleep(0.05)
            self.wfile.write(body)
