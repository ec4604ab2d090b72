"""eagle3-spec inspect"""

import argparse
from typing import TYPE_CHECKING

from eagle3_spec.api import plan_launches
from eagle3_spec.checkpoint import Checkpoint
from eagle3_spec.cli import console, status
from eagle3_spec.cli.arguments import SOURCE_HELP, AddCommand, add_format, add_target
from eagle3_spec.engines import ENGINES
from eagle3_spec.io.locate import locate
from eagle3_spec.render.jsonlines import render_json
from eagle3_spec.rules import Options, Selection, run_rules
from eagle3_spec.target import Target, open_target

if TYPE_CHECKING:
    from eagle3_spec.sheet import Sheet


def register(add_command: AddCommand) -> None:
    parser = add_command("inspect", "Show a draft's spec sheet, or several side by side.")
    parser.set_defaults(run=run)
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=SOURCE_HELP)
    add_target(parser)
    add_format(parser)


def run(arguments: argparse.Namespace) -> int:
    from eagle3_spec.render.sheet import sheets_markdown, sheets_text  # rich is slow to import

    target = None if arguments.target is None else open_target(arguments.target)
    sheets = [_sheet(source, target) for source in arguments.sources]
    if arguments.format == "json":
        console.write(render_json(sheets))
    else:
        console.write(
            sheets_markdown(sheets) if arguments.format == "markdown" else sheets_text(sheets, console.terminal())
        )
    return status.PASSED


def _sheet(source: str, target: Target | None) -> "Sheet":
    from eagle3_spec.sheet import make_sheet

    checkpoint = Checkpoint(locate(source), with_weights=True)
    report = run_rules(
        checkpoint, Options("structure" if checkpoint.with_weights else "config", target=target), Selection()
    )
    if checkpoint.parameters is None:  # nothing to describe
        report.raise_for_errors()
    launches = plan_launches(checkpoint, target, [key for key in ENGINES if "@" not in key]) if target else {}
    return make_sheet(checkpoint, report, target, launches)
