"""eagle3-spec inspect"""

import argparse

from eagle3_spec.cli import console, status
from eagle3_spec.cli.arguments import SOURCE_HELP, AddCommand, add_format, add_target, add_tp, positive_number
from eagle3_spec.commands.inspect import spec_sheet
from eagle3_spec.render.inspection import sheets_markdown, sheets_text


def register(add_command: AddCommand) -> None:
    parser = add_command("inspect", "Show a draft's spec sheet, or several side by side.", run)
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=SOURCE_HELP)
    add_target(parser)
    add_tp(parser)
    text = "the tokens in the server's key/value cache, for the memory on each GPU"
    parser.add_argument("--cached-tokens", type=positive_number, metavar="N", help=text)
    add_format(parser)


def run(arguments: argparse.Namespace) -> int:
    target, tp, tokens = arguments.target, arguments.tp, arguments.cached_tokens
    sheets = [spec_sheet(source, target, tp, tokens, arguments.format == "markdown") for source in arguments.sources]
    console.show(arguments.format, sheets, sheets_text, sheets_markdown)
    return status.PASSED
