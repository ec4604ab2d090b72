"""eagle3-spec diff"""

import argparse

from eagle3_spec.cli import console, status
from eagle3_spec.cli.arguments import SOURCE_HELP, AddCommand, add_fail_on, add_format
from eagle3_spec.commands.diff import compare_checkpoints
from eagle3_spec.render.diff import diff_markdown, diff_text


def register(add_command: AddCommand) -> None:
    parser = add_command("diff", "Compare two drafts, such as two epochs, or a draft and its conversion.", run)
    parser.add_argument("a", metavar="A", help=f"the earlier draft: {SOURCE_HELP}")
    parser.add_argument("b", metavar="B", help="the later draft")
    add_fail_on(parser, default="error")
    add_format(parser)


def run(arguments: argparse.Namespace) -> int:
    with console.progress_bar() as progress:
        comparison = compare_checkpoints(arguments.a, arguments.b, fail_on=arguments.fail_on, progress=progress)
    console.show(arguments.format, comparison, diff_text, diff_markdown)
    return status.PASSED if comparison.ok else status.FAILED
