"""The commands for the time before training: init and synth."""

import argparse
from pathlib import Path

from eagle3_spec.algorithms import DEFAULT_ALGORITHM
from eagle3_spec.cli import arguments as shared
from eagle3_spec.cli import console
from eagle3_spec.commands.init import propose
from eagle3_spec.errors import EXIT_PASSED
from eagle3_spec.wording import size


def add_init_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_target(parser, required=True)
    parser.add_argument(
        "--like",
        metavar="SOURCE|PROFILE",
        help="copy the sizes of this draft or profile, and scale its taps to the target",
    )
    parser.add_argument(
        "--trainer",
        choices=tuple(DEFAULT_ALGORITHM.trainers),
        default="specforge",
        help="the trainer that will read the config (default: specforge)",
    )
    parser.add_argument(
        "--draft-vocab-size",
        type=shared.positive_number,
        metavar="N",
        help="how many of the target's tokens the draft can propose (default: 32000)",
    )
    shared.add_taps(parser, "the taps to train on (default: an early, the middle and a late layer)")
    shared.add_new_file(parser)


def run_init(arguments: argparse.Namespace) -> int:
    proposal = propose(arguments.target, arguments.like, arguments.trainer, arguments.draft_vocab_size, arguments.taps)
    console.write_document(proposal.config, arguments.output)
    start = f"Wrote {arguments.output}, a" if arguments.output else "This is a"
    trainer = DEFAULT_ALGORITHM.trainers[arguments.trainer]
    lines = [f"{start} {trainer.title} config for a draft of {proposal.parameters:,} parameters."]
    lines += [f"  {reason}" for reason in proposal.reasons]
    lines += [f"Caution: {caution}" for caution in proposal.cautions]
    console.write_stderr("\n".join(lines))
    return EXIT_PASSED


def add_synth_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    shape = parser.add_mutually_exclusive_group(required=True)
    shape.add_argument("--profile", metavar="NAME", help="use the sizes of this profile, given by its name or its file")
    shape.add_argument("--config", metavar="FILE", help="use the sizes in this draft config")
    parser.add_argument("--seed", type=shared.whole_number, default=0, metavar="N", help="the random seed (default: 0)")


def run_synth(arguments: argparse.Namespace) -> int:
    from eagle3_spec.commands.synth import synthesise  # numpy is slow to import

    with console.progress_bar() as progress:
        parameters, nbytes = synthesise(arguments.out, arguments.config, arguments.profile, arguments.seed, progress)
    lines = [
        f"Wrote {arguments.out}: {parameters:,} parameters, {size(nbytes)}.",
        f"These are random weights (seed {arguments.seed}). They have a draft's shapes, but predict nothing.",
    ]
    console.write("".join(console.terminal().paragraph(line) + "\n" for line in lines))
    return EXIT_PASSED
