"""eagle3-spec validate"""

import argparse

from eagle3_spec.api import validate_checkpoint
from eagle3_spec.cli import console, status
from eagle3_spec.cli.arguments import DEVICE_HELP, SOURCE_HELP, AddCommand, whole_number
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.render.jsonlines import render_json
from eagle3_spec.render.text import render_text
from eagle3_spec.report import DEPTHS, Report


def register(add_command: AddCommand) -> None:
    parser = add_command("validate", "Check drafts against the contract.")
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help=SOURCE_HELP)
    add(
        "--depth",
        choices=DEPTHS,
        help="default: values for a folder, structure for the Hub, config for a config",
    )
    add("--device", default="auto", metavar="DEV", help=f"for depth forward: {DEVICE_HELP}")
    add("--profile", metavar="NAME|FILE", help="pin the values of one model, such as kimi-k2-instruct")
    add("--expect-parameters", type=whole_number, metavar="N", help="the total, vocabulary maps included")
    add("--contract", choices=("v1", "v2"), help="v1 demands a classic draft")
    add("--format", choices=("text", "json"), default="text", help="default: text")


def run(arguments: argparse.Namespace) -> int:
    reports = [_validate(source, arguments) for source in arguments.sources]
    console.write(render_json(reports) if arguments.format == "json" else render_text(reports, console.terminal()))
    return status.of_reports(reports)


def _validate(source: str, arguments: argparse.Namespace) -> Report:
    names = ("depth", "device", "profile", "expect_parameters", "contract")
    try:
        with console.progress_bar() as progress:
            return validate_checkpoint(source, progress=progress, **{name: getattr(arguments, name) for name in names})
    except CannotCheckError as error:
        console.complain(f"{source}: {error}")
        return error.report or Report(source=source, ok=False, depth=arguments.depth or "config", incomplete=str(error))
