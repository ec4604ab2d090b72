"""Parse the command line, load only the command that it names, and turn that command's errors into a status."""

import argparse
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module

from eagle3_spec.cli import console, status
from eagle3_spec.errors import Eagle3SpecError
from eagle3_spec.version import __version__

_MODULES = {
    name: name for name in ("validate", "init", "inspect", "diff", "launch", "fix", "probe", "profile", "synth")
}
_MODULES |= {"rules": "reference", "explain": "reference", "schema": "schema"}
_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # a command makes many objects that last, and few cycles
_EPILOG = "Exit status: 0 passed, 1 failed, 2 usage error, 3 could not check."


def build_parser(names: Iterable[str] = _MODULES) -> argparse.ArgumentParser:
    summary = "Check EAGLE-3 draft checkpoints before you publish or serve them."
    parser = argparse.ArgumentParser(prog="eagle3-spec", description=summary, epilog=_EPILOG, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"eagle3-spec {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(name: str, summary: str, run: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, epilog=_EPILOG, allow_abbrev=False)
        command.set_defaults(run=run)
        return command

    for module in dict.fromkeys(_MODULES[name] for name in names):
        import_module(f"eagle3_spec.cli.{module}").register(add_command)
    return parser


def dispatch(argv: Sequence[str] | None) -> int:
    console.prepare_streams()
    try:
        with _own_process() if argv is None else nullcontext():
            arguments = _parse(sys.argv[1:] if argv is None else argv)
        return int(arguments.run(arguments))
    except Eagle3SpecError as error:
        console.write_stderr(str(error))
        return status.of_error(error)
    except Exception as error:
        if os.environ.get("EAGLE3_SPEC_DEBUG"):
            raise
        console.write_stderr(_unexpected(error))
        return status.COULD_NOT_CHECK


def _unexpected(error: Exception) -> str:
    try:
        os.getcwd()  # noqa: PTH109
    except OSError:
        return "The working directory no longer exists, so its settings and paths cannot be found. Change to another."
    advice = "Please report it, with the traceback that EAGLE3_SPEC_DEBUG=1 prints."
    return f"An unexpected {type(error).__name__} ended the run: {error}. {advice}"


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    try:
        parser = build_parser(_commands_needed(next(iter(argv), "")))
        arguments, unknown = parser.parse_known_args(argv)
        if unknown:
            parser.error(_unrecognised(unknown))
        return arguments
    finally:
        console.write("")  # argparse does not flush its help


def _unrecognised(words: list[str]) -> str:
    """Name the options but not their values. A serving command that lost its quotes may have put a key among them."""
    if options := [word.split("=")[0].split()[0] for word in words if word.startswith("--")]:
        return f"unrecognized arguments: {' '.join(options)}. If they belong to --command, put its line in quotes."
    return "unrecognized arguments. Put every SOURCE before the options, and the line after --command in quotes."


def _commands_needed(first: str) -> Iterable[str]:
    if first in _MODULES:
        return [first]
    return [] if first == "--version" else _MODULES


@contextmanager
def _own_process() -> Iterator[None]:
    """The command has the process to itself, so it takes SIGTERM and tunes the interpreter for a short run."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that half-written output is removed
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # looking for them reads the metadata of every package
    gc.disable()  # otherwise it walks all that is imported, again and again, and once more at exit
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        gc.enable()
