"""Write to standard output and standard error, with colour, wrapping and progress bars on a terminal."""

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
STEP_SUMMARY = "GITHUB_STEP_SUMMARY"
STEP_OUTPUTS = "EAGLE3_SPEC_STEP_OUTPUTS"  # action.yml sets this variable
_MAX_WIDTH = 110


def prepare_streams() -> None:
    """Escape the characters that the console cannot show, instead of failing on them."""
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
    """Write the text, and return the error if that fails. The stream is None if it was closed when Python started."""
    if stream is None:
        return OSError(errno.EBADF, "it is closed") if text else None
    try:
        if text:  # even an empty write fails on a full device
            stream.write(text)
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # otherwise Python fails on the stream again at exit
        return error
    return None


def write(text: str) -> None:
    error = _send(sys.stdout, text)
    if error and not isinstance(error, BrokenPipeError):  # a program such as `head` may stop reading early
        raise CannotCheckError(f"Cannot write to standard output: {error.strerror}. Redirect it somewhere else.")


def write_as_utf8(text: str) -> None:
    """Write the content of a file that must be UTF-8, whatever the encoding of the console is."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    write(text)


def write_document(document: dict[str, Any], output: Path | None) -> None:
    text = json.dumps(document, indent=2) + "\n"
    if output:
        write_new_file(output, text.encode())
    else:
        write(text)


def show(output_format: str, results: T, text: Callable[[T, Terminal], str], markdown: Callable[[T], str]) -> None:
    """Print one result, or a list of them. `text` and `markdown` render those two formats."""
    if output_format == "json":
        write(render_json(results if isinstance(results, list) else [results]))
    else:
        write(markdown(results) if output_format == "markdown" else text(results, terminal()))


def write_stderr(message: str) -> None:
    first, *rest = message.split("\n")
    _send(sys.stderr, "".join(f"{safe_line(line)}\n" for line in (f"eagle3-spec: {first}", *rest)))


def append_to(variable: str, render: Callable[[], str]) -> None:
    """Append text to the file that an environment variable names, if the variable is set."""
    if path := os.environ.get(variable):
        try:
            with Path(path).open("a", encoding="utf-8") as file:
                file.write(render() + "\n")
        except OSError as error:  # losing this file must not change the exit status
            write_stderr(f"Cannot write {path}, which {variable} names: {error.strerror}.")


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Yield a progress callback. If standard error is a terminal, its first call starts a bar there."""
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
        bar.start()  # this does nothing if the bar is already shown

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()
