"""The command for serving a draft: launch."""

import argparse

from eagle3_spec.cli import arguments as shared
from eagle3_spec.cli import console
from eagle3_spec.commands.launch import launch_command
from eagle3_spec.errors import EXIT_FAILED, EXIT_PASSED
from eagle3_spec.render.jsonlines import render_json
from eagle3_spec.render.markup import fenced
from eagle3_spec.render.summary import launch_refusal
from eagle3_spec.spec.settings import DRAFT_TOKENS


def add_launch_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_source(parser)
    shared.add_target(parser, required=True)
    parser.add_argument("--engine", required=True, metavar="NAME[@VERSION]", help=shared.ENGINE_HELP)
    shared.add_tp(parser)
    parser.add_argument(
        "--draft-tokens",
        type=shared.positive_number,
        metavar="N",
        help=f"the number of tokens to draft in each round (default: {DRAFT_TOKENS}, or a whole block)",
    )
    shared.add_ignore(parser)
    shared.add_format(parser)


def run_launch(arguments: argparse.Namespace) -> int:
    launch = launch_command(**shared.as_keywords(arguments))
    if arguments.format == "json":
        console.write(render_json([launch]))
    elif launch.command:
        text = fenced(launch.command, "sh") if arguments.format == "markdown" else launch.command
        console.write(f"{text}\n")
    # The notes go to standard error, so that a shell can run the standard output as it is.
    for note in launch.notes:
        console.write_stderr(note)
    if launch.command:
        return EXIT_PASSED
    console.write_stderr(launch_refusal(launch))
    return EXIT_FAILED
