"""eagle3-spec fix"""

import argparse
import re
from pathlib import Path

from eagle3_spec.cli import console, status
from eagle3_spec.cli.arguments import WEIGHTS_HELP, AddCommand, add_engines, add_format, add_target
from eagle3_spec.commands.fix import fix_checkpoint
from eagle3_spec.render.fix import fix_markdown, fix_text


def register(add_command: AddCommand) -> None:
    parser = add_command("fix", "Write a copy of a draft that is right for the engines.", run)
    add = parser.add_argument
    add("source", metavar="SOURCE", help=WEIGHTS_HELP)
    add("out", metavar="OUT", type=Path, help="a folder that does not exist yet")
    add_target(parser)
    add_engines(parser, "an engine that must serve the copy; default: sglang and vllm")
    add("--taps", type=_taps, metavar="A,B,C", help="the trained taps: tap t is the target's state after t layers")
    add("--dry-run", action="store_true", help="only print the changes")
    add_format(parser)


def _taps(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\[? *[0-9]{1,5}( *, *[0-9]{1,5})* *\]?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of layer counts, such as 2,30,58")
    return tuple(map(int, re.findall("[0-9]+", text)))


def run(arguments: argparse.Namespace) -> int:
    given = arguments.source, arguments.out, arguments.target, arguments.engines, arguments.taps, arguments.dry_run
    with console.progress_bar() as progress:
        result = fix_checkpoint(*given, progress=progress)
    console.show(arguments.format, result, fix_text, fix_markdown)
    return status.PASSED
