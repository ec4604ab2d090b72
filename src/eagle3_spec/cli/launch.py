"""eagle3-spec launch"""

import argparse

from eagle3_spec.api import plan_launches
from eagle3_spec.checkpoint import Checkpoint
from eagle3_spec.cli import console, status
from eagle3_spec.cli.arguments import ENGINE_HELP, SOURCE_HELP, AddCommand, add_format, add_target, add_tp
from eagle3_spec.engines import ENGINES, engine_key
from eagle3_spec.io.locate import locate
from eagle3_spec.render.jsonlines import render_json
from eagle3_spec.render.markup import fenced
from eagle3_spec.target import open_target


def register(add_command: AddCommand) -> None:
    parser = add_command("launch", "Print the command that serves a draft as intended.")
    parser.set_defaults(run=run)
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    add_target(parser, required=True)
    parser.add_argument("--engine", required=True, metavar="NAME[@VERSION]", help=ENGINE_HELP)
    add_tp(parser)
    add_format(parser)


def run(arguments: argparse.Namespace) -> int:
    key, target = engine_key(arguments.engine), open_target(arguments.target)
    checkpoint = Checkpoint(locate(arguments.source), with_weights=True)
    launch = plan_launches(checkpoint, target, [key], arguments.tp, checkpoint.location.default_depth)[key]
    if arguments.format == "json":
        console.write(render_json([launch]))
    elif launch.command:
        console.write(f"{fenced(launch.command, 'sh') if arguments.format == 'markdown' else launch.command}\n")
    # Standard output holds the command alone, so that a shell can take it.
    for note in launch.notes:
        console.complain(note)
    if launch.command:
        return status.PASSED
    reasons = "".join(f"\n  - {reason}" for reason in launch.obstacles)
    console.complain(f"{ENGINES[key].label} cannot serve this draft as intended, with any flag:{reasons}")
    return status.FAILED
