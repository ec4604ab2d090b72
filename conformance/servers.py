"""Run a command that starts a server, on loopback, and talk to it."""

import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from offline import OFFLINE

NEW_TOKENS, _PATIENCE = 32, 900


@contextmanager
def started(command: str, variables: dict[str, str], log: Path) -> Iterator[Callable]:
    """It runs in the log's folder. The result sends a request, and raises OSError if the server has failed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path: str, body: dict | None = None):
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        with opener.open(
            urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers), None, _PATIENCE
        ) as got:
            return json.load(got) if body else got.read().decode()

    line = ["sh", "-c", f"{command} --host 127.0.0.1 --port {port}"]
    options = {"env": os.environ | OFFLINE | variables, "cwd": log.parent, "process_group": 0}
    with log.open("w") as out, subprocess.Popen(line, stdout=out, stderr=out, **options) as process:
        try:
            _wait_for(ask, process)
            yield ask
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def whole_answer(prompt: list[int], answer: list[int], accepted: int, rounds: int, generate: Callable) -> dict:
    """Return an answer in the probe's format, with every token that the server counted.

    The prefill gives one token, and each round gives one more than it accepts. The server cuts the last round's tokens
    off at the end of the answer, but still counts them. `generate(tokens, count)` asks the server for them again.
    """
    tokens = prompt + answer
    if (missing := 1 + accepted + rounds - len(answer)) > 0:
        tokens += generate(tokens, missing)
    return {"token_ids": tokens, "prompt_length": len(prompt)}


def _wait_for(ask: Callable, process: subprocess.Popen) -> None:
    deadline = time.monotonic() + _PATIENCE
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            ask("/health")
            return
        time.sleep(1)
    raise ConnectionError("The server exited.") if process.poll() else RuntimeError("The server did not start in time.")
