"""eagle3-spec init"""

import argparse

from eagle3_spec.algorithms import DEFAULT_ALGORITHM
from eagle3_spec.cli import console, status
from eagle3_spec.cli.arguments import AddCommand, add_new_file, add_taps, add_target, positive_number
from eagle3_spec.commands.init import propose


def register(add_command: AddCommand) -> None:
    parser = add_command("init", "Write the config of a new draft for a target.", run)
    add = parser.add_argument
    add_target(parser, required=True)
    add("--like", metavar="SOURCE|PROFILE", help="a draft or a profile whose geometry and relative taps to take")
    add("--trainer", choices=tuple(DEFAULT_ALGORITHM.trainers), default="specforge", help="default: specforge")
    add("--draft-vocab-size", type=positive_number, metavar="N", help="the tokens that it can propose (default: 32000)")
    add_taps(parser, "the taps to train on (by default an early, the middle and a late one)")
    add_new_file(parser)


def run(arguments: argparse.Namespace) -> int:
    proposal = propose(arguments.target, arguments.like, arguments.trainer, arguments.draft_vocab_size, arguments.taps)
    console.write_document(proposal.config, arguments.output)
    done = f"Wrote {arguments.output}, a" if arguments.output else "This is a"
    trainer = DEFAULT_ALGORITHM.trainers[arguments.trainer]
    lines = [f"{done} {trainer.title} config for a draft of {proposal.parameters:,} parameters."]
    lines += [f"  {reason}" for reason in proposal.reasons]
    lines += [f"Caution: {caution}" for caution in proposal.cautions]
    console.write_stderr("\n".join(lines))
    return status.PASSED
