"""The commands for the time before training: init and synth."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from eagle3_spec.algorithms import DEFAULT_ALGORITHM
from eagle3_spec.algorithms.training import TRAINING_DATA, Step
from eagle3_spec.cli import arguments as shared
from eagle3_spec.cli import console
from eagle3_spec.commands.init import ALGORITHM_NAMES, ATTENTION_KINDS, Proposal, propose
from eagle3_spec.commands.init.next_steps import next_steps
from eagle3_spec.engines import engine_for
from eagle3_spec.errors import EXIT_PASSED
from eagle3_spec.wording import listing, size

_USUAL_CONFIG_PATH = "draft/config.json"


def add_init_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_target(parser, required=True)
    parser.add_argument(
        "--like",
        metavar="SOURCE|PROFILE",
        help="copy the sizes of this draft or profile, and scale its taps to the target",
    )
    parser.add_argument(
        "--algorithm", choices=ALGORITHM_NAMES, help="the drafting algorithm (default: eagle3, or that of --like)"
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
        help="how many of the target's tokens the draft can propose (default: 32000, or all of them for TorchSpec, "
        "DFlash and DSpark)",
    )
    parser.add_argument(
        "--attention",
        choices=ATTENTION_KINDS,
        help="mla is the multi-head latent attention of DeepSeek and Kimi, which needs --trainer torchspec (default: "
        "standard, or the attention of --like)",
    )
    shared.add_taps(parser, "the taps to train on (default: layers from early to late in the target)")
    shared.add_set(
        parser,
        "replace a chosen value, such as num_key_value_heads=4. A setting that the trainer would ignore is refused",
    )
    shared.add_new_file(parser)


def run_init(arguments: argparse.Namespace) -> int:
    arguments.settings = dict(arguments.settings)
    options = shared.as_keywords(arguments)
    output = options.pop("output")
    proposal = propose(**options)
    steps = next_steps(proposal, str(output or _USUAL_CONFIG_PATH))
    console.write_document(proposal.config, output)
    console.write_stderr("\n".join([*_describe(proposal, output), "", *_describe_steps(steps, output)]))
    return EXIT_PASSED


def _describe(proposal: Proposal, output: Path | None) -> Iterator[str]:
    title = proposal.trainer.title
    start = f"Wrote {output}, a" if output else "This is a"
    summary = f"{start} {title} config for {proposal.spec.algorithm.a_draft} of {proposal.parameters:,} parameters."
    if embedding := proposal.embedding_parameters:
        summary += f" Of those, {embedding:,} are the target's embedding table, which {title} saves with the draft."
    yield summary
    yield from (f"  {reason}" for reason in proposal.reasons)
    if proposal.changed_defaults:
        yield proposal.changed_defaults
    if engines := proposal.serving_engines:
        labels = listing(engine_for(key).label for key in engines)
        yield f"{labels} will serve the trained draft, with the command that `eagle3-spec launch` prints."
    yield from (f"Caution: {caution}" for caution in proposal.cautions)


def _describe_steps(steps: list[Step], output: Path | None) -> Iterator[str]:
    save_config = "" if output else f"Save this config as {_USUAL_CONFIG_PATH}, or name its file with --output. "
    yield f"{save_config}The next steps assume that your chats are in {TRAINING_DATA}."
    for number, step in enumerate(steps, 1):
        yield f"{number}. {step.text}"
        yield from (f"   {command}" for command in step.commands)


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
