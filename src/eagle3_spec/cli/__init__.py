"""The eagle3-spec command."""

import argparse
import gc
import os
import signal
import threading
from collections.abc import Sequence

from eagle3_spec.cli import (
    console,
    diff,
    fix,
    init,
    inspect,
    launch,
    probe,
    profile,
    reference,
    status,
    synth,
    validate,
)
from eagle3_spec.cli.arguments import Handler
from eagle3_spec.errors import Eagle3SpecError
from eagle3_spec.version import __version__

_COMMANDS = (validate, init, inspect, diff, launch, fix, probe, profile, synth, reference)
_EPILOG = "Exit status: 0 passed, 1 failed, 2 usage error, 3 could not check."


def build_parser() -> argparse.ArgumentParser:
    summary = "Check EAGLE-3 draft checkpoints before you publish or serve them."
    parser = argparse.ArgumentParser(prog="eagle3-spec", description=summary, epilog=_EPILOG, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"eagle3-spec {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(name: str, summary: str, run: Handler) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, epilog=_EPILOG, allow_abbrev=False)
        command.set_defaults(run=run)
        return command

    for module in _COMMANDS:
        module.register(add_command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    console.prepare_streams()
    arguments = build_parser().parse_args(argv)
    if argv is None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that half-written output is removed
        gc.freeze()  # otherwise the collector walks all that was imported, again and again, and once more at exit
    try:
        return int(arguments.run(arguments))
    except Eagle3SpecError as error:
        console.write_stderr(str(error))
        return status.of_error(error)
    except KeyboardInterrupt:
        console.write_stderr("Interrupted.")
        return 128 + signal.SIGINT
    except Exception as error:
        if os.environ.get("EAGLE3_SPEC_DEBUG"):
            raise
        advice = "Please report it, with the traceback that EAGLE3_SPEC_DEBUG=1 prints."
        console.write_stderr(f"An unexpected {type(error).__name__} ended the run: {error}. {advice}")
        return status.COULD_NOT_CHECK
