"""eagle3-spec fix"""

import argparse
import re
from pathlib import Path

from eagle3_spec.cli import console, status
from eagle3_spec.cli.arguments import ENGINE_HELP, WEIGHTS_HELP, AddCommand, add_format, add_target
from eagle3_spec.engines import ALWAYS_SHOWN, engine_keys
from eagle3_spec.io.locate import locate
from eagle3_spec.render.jsonlines import dump_json
from eagle3_spec.render.markup import escape
from eagle3_spec.render.text import render_text
from eagle3_spec.rules import Options
from eagle3_spec.target import open_target


def register(add_command: AddCommand) -> None:
    parser = add_command("fix", "Write a copy of a draft that is right for the engines.")
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("source", metavar="SOURCE", help=WEIGHTS_HELP)
    add("out", metavar="OUT", type=Path, help="a folder that does not exist yet")
    add_target(parser)
    add(
        "--engine", action="append", default=[], metavar="NAME[@VERSION]", help=f"{ENGINE_HELP}; default: the first two"
    )
    add("--taps", type=_taps, metavar="A,B,C", help="the trained taps: tap t is the target's state after t layers")
    add("--dry-run", action="store_true", help="only print the changes")
    add_format(parser)


def _taps(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\[? *[0-9]{1,5}( *, *[0-9]{1,5})* *\]?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of layer counts, such as 2,30,58")
    taps = tuple(map(int, re.findall("[0-9]+", text)))
    if list(taps) != sorted(set(taps)):
        raise argparse.ArgumentTypeError("the taps must be distinct and ascending, as the engines join them")
    return taps


def run(arguments: argparse.Namespace) -> int:
    from eagle3_spec.fix import fix_checkpoint  # kept off the usual path, for start-up time

    engines, dry_run = engine_keys(arguments.engine) or ALWAYS_SHOWN, arguments.dry_run
    target = None if arguments.target is None else open_target(arguments.target)
    location = locate(arguments.source, may_download=not dry_run)
    with console.progress_bar() as progress:
        options = Options(
            location.default_depth if dry_run else "values", progress=progress, target=target, engines=engines
        )
        fixed = fix_checkpoint(location, arguments.out, options, arguments.taps, dry_run)
    changes = fixed.changes or ["nothing needed changing"]
    title = f"Would write {arguments.out}:" if dry_run else f"Wrote {arguments.out}:"
    if arguments.format == "json":
        console.write(
            dump_json(
                {"written": not dry_run, "changes": fixed.changes, "report": fixed.report.model_dump(mode="json")}
            )
        )
    elif arguments.format == "markdown":
        from eagle3_spec.render.markdown import render_markdown

        console.write(
            "\n".join(
                [escape(title), "", *(f"- {escape(item)}" for item in changes), "", render_markdown([fixed.report])]
            )
        )
    else:
        terminal = console.terminal()
        lines = [terminal.paint(title, "bold"), *(terminal.row("-", item, 4) for item in changes), ""]
        console.write("\n".join([*lines, render_text([fixed.report], terminal)]))
    return status.PASSED
