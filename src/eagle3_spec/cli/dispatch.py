"""Parse the command line, load only the command that it names, and turn its errors into an exit status."""

import argparse
import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module

from eagle3_spec.cli import console
from eagle3_spec.cli.catalog import COMMANDS, GROUPS
from eagle3_spec.errors import EXIT_COULD_NOT_CHECK, Eagle3SpecError
from eagle3_spec.version import __version__

# A command creates many long-lived objects and few reference cycles, so frequent garbage collection only costs time.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_EXIT_STATUSES = "Exit status: 0 passed, 1 failed, 2 usage error, 3 could not check."


def _overview() -> str:
    blocks = ["Check EAGLE-3 draft checkpoints before you publish or serve them."]
    for job, commands in GROUPS.items():
        lines = (f"  {name:<10}{command.summary}" for name, command in commands.items())
        blocks.append("\n".join([f"{job}:", *lines]))
    return "\n\n".join(blocks)


def build_parser(loaded: Collection[str] = COMMANDS) -> argparse.ArgumentParser:
    """Build the parser. Only the commands in `loaded` get their arguments, because that imports their code."""
    parser = argparse.ArgumentParser(
        prog="eagle3-spec",
        usage="%(prog)s COMMAND [options]",
        description=_overview(),
        epilog=f"Run `eagle3-spec COMMAND --help` for a command's options.\n{_EXIT_STATUSES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"eagle3-spec {__version__}")
    subparsers = parser.add_subparsers(prog=parser.prog, metavar="COMMAND", required=True, help=argparse.SUPPRESS)
    for name, command in COMMANDS.items():
        epilog = f"Example: eagle3-spec {name} {command.example}".strip()
        subparser = subparsers.add_parser(name, description=command.summary, epilog=epilog, allow_abbrev=False)
        if name in loaded:
            module = import_module(f"eagle3_spec.cli.{command.module}")
            getattr(module, f"add_{name}_arguments")(subparser)
            subparser.set_defaults(run=getattr(module, f"run_{name}"))
    return parser


def dispatch(argv: Sequence[str] | None) -> int:
    console.prepare_streams()
    try:
        # Parsing imports the command's code, which is faster without garbage collection. If another program calls
        # this function with `argv`, leave that program's garbage collection and signal handlers alone.
        with _tuned_process() if argv is None else nullcontext():
            arguments = _parse(sys.argv[1:] if argv is None else argv)
        return int(arguments.run(arguments))
    except Eagle3SpecError as error:
        console.write_stderr(str(error))
        return error.exit_status
    except Exception as error:
        if os.environ.get("EAGLE3_SPEC_DEBUG"):
            raise
        console.write_stderr(_unexpected_error_message(error))
        return EXIT_COULD_NOT_CHECK


def _unexpected_error_message(error: Exception) -> str:
    try:
        os.getcwd()  # noqa: PTH109
    except OSError:
        return "The working directory no longer exists. Change to another directory, and run the command again."
    advice = "Please report it, with the traceback that EAGLE3_SPEC_DEBUG=1 prints."
    return f"An unexpected {type(error).__name__} ended the run: {error}. {advice}"


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    try:
        parser = build_parser(loaded=[word for word in argv if word in COMMANDS][:1])
        arguments, unknown = parser.parse_known_args(argv)
        if unknown:
            parser.error(_unknown_arguments_message(unknown))
        return arguments
    finally:
        console.write("")  # argparse does not flush its help


def _unknown_arguments_message(words: list[str]) -> str:
    """Name the unknown options. Leave out their values, because an unquoted serving command may contain an API key."""
    if options := [word.split("=")[0].split()[0] for word in words if word.startswith("--")]:
        return f"unrecognized arguments: {' '.join(options)}. If they belong to --command, quote that command."
    return "unrecognized arguments. Put the drafts before the options, and quote the whole value of --command."


@contextmanager
def _tuned_process() -> Iterator[None]:
    """Treat SIGTERM like Ctrl-C, and tune the interpreter for a short run. Pause garbage collection in the block."""
    if threading.current_thread() is threading.main_thread():
        # SIGTERM then raises KeyboardInterrupt, so that the clean-up code deletes half-written files.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # the search for plugins reads every package's metadata
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's own threads would compete with our thread pool
    atexit.register(gc.freeze)  # otherwise the collector scans every object once more at exit
    gc.disable()  # otherwise the collector scans every imported module many times
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        gc.enable()
