"""Standard output and standard error: colour, width and progress."""

import io
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from eagle3_spec.io.source import Progress, no_progress
from eagle3_spec.render.terminal import Terminal, inert

_WIDEST = 110


def prepare_streams() -> None:
    """A console that cannot show a character must not end the run."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def terminal() -> Terminal:
    if not sys.stdout.isatty():
        return Terminal()
    colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return Terminal(min(shutil.get_terminal_size().columns, _WIDEST), colour)


def write(text: str) -> None:
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has left, as head does: the exit status still counts
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def complain(message: str) -> None:
    first, *rest = message.split("\n")
    print("\n".join(map(inert, [f"eagle3-spec: {first}", *rest])), file=sys.stderr)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on standard error, if that is a terminal, from the first call until the block ends."""
    if not sys.stderr.isatty():
        yield no_progress
        return
    bars: list[Any] = []

    def update(task: str, done: int, total: int) -> None:
        if not bars:
            bars.append(_start_bar())
        bars[0].update(bars[0].task_ids[0], description=inert(task), completed=done, total=total)

    try:
        yield update
    finally:
        for bar in bars:
            bar.stop()


def _start_bar() -> Any:
    from rich import progress  # slow to import
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task("")
    bar.start()
    return bar
