"""Standard output and standard error: colour, width and progress."""

import errno
import io
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.output import write_new_file
from eagle3_spec.io.sources.base import Progress, no_progress
from eagle3_spec.render.jsonlines import render_json
from eagle3_spec.render.terminal import Terminal, safe_line

if TYPE_CHECKING:
    from eagle3_spec.report.base import Result

T = TypeVar("T", bound="Result | list[Any]")
_MAX_WIDTH = 110


def prepare_streams() -> None:
    """A console that cannot show a character must not end the run."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def terminal() -> Terminal:
    if not _is_terminal(sys.stdout):
        return Terminal()
    colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return Terminal(min(shutil.get_terminal_size().columns, _MAX_WIDTH), colour)


def _send(stream: TextIO | None, text: str) -> OSError | None:
    """Return what kept the text from being written. Python has None for a stream that was closed at its start."""
    if stream is None:
        return OSError(errno.EBADF, "it is closed") if text else None
    try:
        if text:  # even an empty write fails on a full device
            stream.write(text)
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or else Python fails on it again at exit
        return error
    return None


def write(text: str) -> None:
    error = _send(sys.stdout, text)
    if error and not isinstance(error, BrokenPipeError):  # a reader such as head may stop early
        raise CannotCheckError(f"Cannot write to standard output: {error.strerror}. Send it to another place.")


def write_document(document: dict[str, Any], output: Path | None) -> None:
    """JSON for a person to keep: into a new file, or else to standard output."""
    text = json.dumps(document, indent=2) + "\n"
    if output:
        write_new_file(output, text.encode())
    else:
        write(text)


def show(form: str, results: T, text: Callable[[T, Terminal], str], markdown: Callable[[T], str]) -> None:
    """Print one result, or a list of them, in the format that was asked for."""
    if form == "json":
        write(render_json(results if isinstance(results, list) else [results]))
    else:
        write(markdown(results) if form == "markdown" else text(results, terminal()))


def write_stderr(message: str) -> None:
    first, *rest = message.split("\n")
    _send(sys.stderr, "".join(f"{safe_line(line)}\n" for line in (f"eagle3-spec: {first}", *rest)))


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on standard error, if that is a terminal, from the first call until the block ends."""
    if not _is_terminal(sys.stderr):
        yield no_progress
        return
    from rich import progress  # slow to import
    from rich.console import Console

    columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()
    label = progress.TextColumn("{task.description}", markup=False)
    bar = progress.Progress(label, *columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    row = bar.add_task("")

    def update(task: str, done: int, total: int) -> None:
        bar.update(row, description=safe_line(task), completed=done, total=total)
        bar.start()  # it does nothing after the first call

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()
