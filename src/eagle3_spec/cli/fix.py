"""eagle3-spec fix"""

import argparse
import json
from pathlib import Path
from typing import Any

from eagle3_spec.cli import console, status
from eagle3_spec.cli.arguments import SOURCE_HELP, AddCommand, add_engines, add_format, add_ignore, add_taps, add_target
from eagle3_spec.commands.fix import fix_checkpoint
from eagle3_spec.commands.fix.overrides import SETTABLE
from eagle3_spec.render.fix import fix_markdown, fix_text


def register(add_command: AddCommand) -> None:
    parser = add_command("fix", "Write a copy of a draft that is right for the engines.", run)
    add = parser.add_argument
    add("source", metavar="SOURCE", help=SOURCE_HELP)
    add("out", metavar="OUT", type=Path, help="a folder that does not exist yet, or for a lone config a new .json file")
    add_target(parser)
    add_engines(parser, "an engine that must serve the copy (by default sglang and vllm)")
    add_taps(parser, "the trained taps")
    add("--reorder-fc", action="store_true", help="fc reads the taps in the order given: make that ascending")
    add("--set", type=_setting, action="append", default=[], metavar="KEY=VALUE", help=f"one of {', '.join(SETTABLE)}")
    add("--drop-embedding", action="store_true", help="remove the stored embedding table, so that the target's is used")
    add("--dry-run", action="store_true", help="only print the changes")
    add_ignore(parser)
    add_format(parser)


def _setting(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    try:
        return key.strip(), json.loads(value.lower())
    except (ValueError, RecursionError):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form rope_theta=10000 or norm_output=true") from None


def run(arguments: argparse.Namespace) -> int:
    given = arguments.source, arguments.out, arguments.target, arguments.engines, arguments.taps, arguments.dry_run
    asked = {"reorder_fc": arguments.reorder_fc, "drop_embedding": arguments.drop_embedding}
    with console.progress_bar() as progress:
        result = fix_checkpoint(
            *given, settings=dict(arguments.set), **asked, ignore=arguments.ignore, progress=progress
        )
    console.show(arguments.format, result, fix_text, fix_markdown)
    return status.PASSED
