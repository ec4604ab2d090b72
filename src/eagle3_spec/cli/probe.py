"""eagle3-spec probe"""

import argparse

from eagle3_spec.cli import console, status
from eagle3_spec.cli.arguments import (
    DEVICE_HELP,
    WEIGHTS_HELP,
    AddCommand,
    add_format,
    add_ignore,
    positive_number,
    tap_list,
)
from eagle3_spec.commands.probe import DTYPES, MAX_STEPS, probe_checkpoint
from eagle3_spec.render.probe import probe_markdown, probe_text

_PASSED_ON = ("prompts", "hidden_states", "steps", "diagnose", "min_accept_length", "device", "dtype", "engine")


def register(add_command: AddCommand) -> None:
    parser = add_command("probe", "Measure acceptance without a server, and recover the trained settings.", run)
    add = parser.add_argument
    add("source", metavar="SOURCE", help=WEIGHTS_HELP)
    add("--target", required=True, metavar="SOURCE", help="the model that it is for: a folder or a Hub repository")
    add("--engine", metavar="NAME", help="measure the draft as this engine reads it; default: as its config means it")
    add("--prompts", metavar="FILE", help="plain text with a prompt a line, or JSON Lines; default: a built-in set")
    add("--hidden-states", metavar="DIR", help="states that SpecForge or vLLM captured, in place of running the target")
    text = "the taps that those files hold, in their order: tap t is the target's hidden state after t layers"
    add("--captured-taps", type=tap_list, metavar="A,B,C", help=text)
    add(
        "--steps",
        type=positive_number,
        default=3,
        metavar="N",
        help=f"the chain's length, up to {MAX_STEPS}; default: 3",
    )
    add("--diagnose", action="store_true", help="try other taps and RoPE bases too, and say what cannot be told apart")
    add(
        "--min-accept-length",
        type=float,
        metavar="X",
        help="exit 1 below this; a draft that predicts almost nothing always does",
    )
    add("--device", default="auto", metavar="DEV", help=DEVICE_HELP)
    add("--dtype", choices=DTYPES, help="default: float32 on a CPU, and else the stored type")
    add("--trust-remote-code", action="store_true", help="let transformers run the target's own code")
    add_ignore(parser)
    add_format(parser)


def run(arguments: argparse.Namespace) -> int:
    options = {name: getattr(arguments, name) for name in (*_PASSED_ON, "trust_remote_code", "captured_taps", "ignore")}
    with console.progress_bar() as progress:
        report = probe_checkpoint(arguments.source, arguments.target, progress=progress, **options)
    console.show(arguments.format, report, probe_text, probe_markdown)
    return status.PASSED if report.ok else status.FAILED
