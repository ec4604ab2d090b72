"""eagle3-spec profile"""

import argparse

from eagle3_spec.cli import console, status
from eagle3_spec.cli.arguments import SOURCE_HELP, AddCommand, add_ignore, add_new_file
from eagle3_spec.commands.profile import profile_of


def register(add_command: AddCommand) -> None:
    parser = add_command("profile", "Write a profile from a good draft, for validate --profile and init --like.", run)
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    add_ignore(parser)
    add_new_file(parser)


def run(arguments: argparse.Namespace) -> int:
    with console.progress_bar() as progress:
        profile = profile_of(arguments.source, progress, arguments.ignore)
    console.write_document(profile, arguments.output)
    if arguments.output:
        console.write_stderr(f"Wrote {arguments.output}. Check later drafts against it with `validate --profile`.")
    return status.PASSED
