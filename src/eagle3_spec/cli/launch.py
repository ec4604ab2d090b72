"""eagle3-spec launch"""

import argparse

from eagle3_spec.cli import console, status
from eagle3_spec.cli.arguments import (
    ENGINE_HELP,
    SOURCE_HELP,
    AddCommand,
    add_format,
    add_ignore,
    add_target,
    add_tp,
    positive_number,
)
from eagle3_spec.commands.launch import launch_command
from eagle3_spec.engines.flags import DRAFT_TOKENS
from eagle3_spec.render.jsonlines import render_json
from eagle3_spec.render.markup import fenced
from eagle3_spec.render.summary import launch_refusal


def register(add_command: AddCommand) -> None:
    parser = add_command("launch", "Print the command that serves a draft as intended.", run)
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    add_target(parser, required=True)
    parser.add_argument("--engine", required=True, metavar="NAME[@VERSION]", help=ENGINE_HELP)
    add_tp(parser)
    text = f"the tokens to draft in each round; default: {DRAFT_TOKENS}"
    parser.add_argument("--draft-tokens", type=positive_number, default=DRAFT_TOKENS, metavar="N", help=text)
    add_ignore(parser)
    add_format(parser)


def run(arguments: argparse.Namespace) -> int:
    launch = launch_command(
        arguments.source,
        arguments.target,
        arguments.engine,
        arguments.tp,
        arguments.draft_tokens,
        ignore=arguments.ignore,
    )
    if arguments.format == "json":
        console.write(render_json([launch]))
    elif launch.command:
        console.write(f"{fenced(launch.command, 'sh') if arguments.format == 'markdown' else launch.command}\n")
    # Standard output holds the command alone, so that a shell can take it.
    for note in launch.notes:
        console.write_stderr(note)
    if launch.command:
        return status.PASSED
    console.write_stderr(launch_refusal(launch))
    return status.FAILED
