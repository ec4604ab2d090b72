"""eagle3-spec synth"""

import argparse
from pathlib import Path

from eagle3_spec.cli import console, status
from eagle3_spec.cli.arguments import AddCommand, whole_number
from eagle3_spec.wording import size


def register(add_command: AddCommand) -> None:
    parser = add_command("synth", "Write a checkpoint with seeded random weights, for testing.", run)
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    shape = parser.add_mutually_exclusive_group(required=True)
    shape.add_argument("--profile", metavar="NAME", help="take the shape from a profile's name or file")
    shape.add_argument("--config", metavar="FILE", help="take the shape from a config")
    parser.add_argument("--seed", type=whole_number, default=0, metavar="N", help="default: 0")


def run(arguments: argparse.Namespace) -> int:
    from eagle3_spec.commands.synth import synthesise  # numpy is slow to import

    with console.progress_bar() as progress:
        parameters, nbytes = synthesise(arguments.out, arguments.config, arguments.profile, arguments.seed, progress)
    terminal = console.terminal()
    lines = [
        f"Wrote {arguments.out}: {parameters:,} parameters, {size(nbytes)}.",
        f"These are random weights (seed {arguments.seed}). They have a draft's shape, and predict nothing.",
    ]
    console.write("".join(terminal.paragraph(line) + "\n" for line in lines))
    return status.PASSED
