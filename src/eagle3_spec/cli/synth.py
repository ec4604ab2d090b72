"""eagle3-spec synth"""

import argparse
import json
from pathlib import Path

from eagle3_spec.checkpoint import Checkpoint
from eagle3_spec.cli import console, status
from eagle3_spec.cli.arguments import AddCommand, whole_number
from eagle3_spec.io.locate import CONFIG, Location, locate
from eagle3_spec.io.source import MemorySource
from eagle3_spec.profiles import load_profile
from eagle3_spec.rules import Options, Selection, run_rules
from eagle3_spec.wording import size


def register(add_command: AddCommand) -> None:
    parser = add_command("synth", "Write a checkpoint with seeded random weights, for testing.")
    parser.set_defaults(run=run)
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    shape = parser.add_mutually_exclusive_group(required=True)
    shape.add_argument("--profile", metavar="NAME", help="take the shape from a profile's name or file")
    shape.add_argument("--config", metavar="FILE", help="take the shape from a config")
    parser.add_argument("--seed", type=whole_number, default=0, metavar="N", help="default: 0")


def run(arguments: argparse.Namespace) -> int:
    from eagle3_spec.synth import write_synthetic  # numpy is slow to import

    checkpoint = Checkpoint(_location(arguments), with_weights=False)
    run_rules(checkpoint, Options("config"), Selection()).raise_for_errors()
    assert checkpoint.document and checkpoint.declared and checkpoint.parameters
    with console.progress_bar() as progress:
        nbytes = write_synthetic(arguments.out, checkpoint.document.data, checkpoint.declared, arguments.seed, progress)
    terminal = console.terminal()
    lines = [
        f"Wrote {arguments.out}: {checkpoint.parameters.total:,} parameters, {size(nbytes)}.",
        f"These are random weights (seed {arguments.seed}). They have a draft's shape, and predict nothing.",
    ]
    console.write("".join(terminal.paragraph(line) + "\n" for line in lines))
    return status.PASSED


def _location(arguments: argparse.Namespace) -> Location:
    if arguments.config is not None:
        return locate(arguments.config)
    profile = load_profile(arguments.profile)
    source = MemorySource({CONFIG: json.dumps(profile.example()).encode()})
    return Location(f"The config made from the profile {profile.name}", source, lone_config=True)
