"""The arguments and argument types that several commands share."""

import argparse
import json
import re
from pathlib import Path
from typing import Any, get_args

from eagle3_spec.engines import ENGINES
from eagle3_spec.io.sources.hubname import HUB_SYNTAX
from eagle3_spec.report.validation import FailOn

ParserOrGroup = argparse.ArgumentParser | argparse._ArgumentGroup

WEIGHTS_HELP = (
    "a draft's folder, a weights file in that folder, a SpecForge checkpoint, a GGUF file, or a Hub repository "
    f"({HUB_SYNTAX})"
)
SOURCE_HELP = f"{WEIGHTS_HELP}. A config file without weights also works"
ENGINE_HELP = (
    f"NAME is one of {', '.join(ENGINES)}. VERSION is a release number or 'installed' (default: the newest known)"
)
DEVICE_HELP = "cpu, cuda, cuda:N, mps, or auto, which tries CUDA, then MPS, then the CPU (default: auto)"
TAPS_HELP = "2,30,58 means that the draft reads the target's hidden states after 2, 30 and 58 layers"


def as_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments for the command's Python function. Each flag has the name of a parameter."""
    return {name: value for name, value in vars(arguments).items() if name not in ("run", "format")}


def add_source(parser: ParserOrGroup) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)


def add_draft_config(parser: ParserOrGroup) -> None:
    text = (
        "for a SpecForge training state, the config that the run was started with (default: the config.json in the "
        "checkpoint's folder, or else in the run's folder)"
    )
    parser.add_argument("--draft-config", metavar="FILE", help=text)


def add_target(parser: ParserOrGroup, required: bool = False) -> None:
    text = "the model that the draft speeds up: its folder, its Hub repository, or only its config file"
    parser.add_argument("--target", required=required, metavar="SOURCE", help=text)


def add_engines(parser: ParserOrGroup, purpose: str) -> None:
    text = f"{purpose}. Repeat the flag for several engines. {ENGINE_HELP}"
    parser.add_argument("--engine", action="append", default=[], dest="engines", metavar="NAME[@VERSION]", help=text)


def add_ignore(parser: ParserOrGroup) -> None:
    text = "do not count the findings of these rules or rule families"
    parser.add_argument("--ignore", action="append", default=[], metavar="RULE", help=text)


def add_fail_on(parser: ParserOrGroup, default: FailOn | None) -> None:
    text = "the lowest severity that fails the run (default: error)"
    parser.add_argument("--fail-on", choices=get_args(FailOn), default=default, help=text)


def add_tp(parser: ParserOrGroup) -> None:
    text = "the tensor-parallel size: the number of GPUs that the model is split over"
    parser.add_argument("--tp", type=positive_number, metavar="N", help=text)


def add_taps(parser: ParserOrGroup, purpose: str) -> None:
    parser.add_argument("--taps", type=tap_list, metavar="A,B,C", help=f"{purpose}. {TAPS_HELP}")


def add_set(parser: ParserOrGroup, text: str) -> None:
    parser.add_argument(
        "--set", type=_key_and_value, action="append", default=[], dest="settings", metavar="KEY=VALUE", help=text
    )


def _key_and_value(text: str) -> tuple[str, Any]:
    """Parse KEY=VALUE. The value is JSON in any letter case, or a single word such as silu."""
    key, _, value = (part.strip() for part in text.partition("="))
    try:
        return key, json.loads(value.lower())
    except (ValueError, RecursionError):
        if re.fullmatch(r"[A-Za-z]\w*", value):
            return key, value
        raise argparse.ArgumentTypeError(
            f"{text!r} is not of the form rope_theta=10000. The value must be a number, true, false, a word or JSON"
        ) from None


def add_format(parser: ParserOrGroup, formats: tuple[str, ...] = ("text", "json", "markdown")) -> None:
    parser.add_argument("--format", choices=formats, default="text", help="the output format (default: text)")


def add_new_file(parser: ParserOrGroup) -> None:
    text = "write to this new file (default: standard output)"
    parser.add_argument("--output", type=_file_name, metavar="FILE", help=text)


def _file_name(text: str) -> Path:
    if text.endswith("/"):
        raise argparse.ArgumentTypeError(f"{text!r} is a folder; name a file in it")
    return Path(text)


def tap_list(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\[? *[0-9]{1,5}( *, *[0-9]{1,5})* *\]?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of layer counts, such as 2,30,58")
    return tuple(map(int, re.findall("[0-9]+", text)))


def number_list(text: str) -> list[int]:
    if not re.fullmatch(r" *[1-9][0-9]{0,8}( *, *[1-9][0-9]{0,8})* *", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of positive numbers, such as 1,8,32")
    return list(map(int, text.split(",")))


def positive_number(text: str) -> int:
    if not (number := whole_number(text)):
        raise argparse.ArgumentTypeError("the number must be 1 or more")
    return number


def whole_number(text: str) -> int:
    """Parse a number. Its digits may be grouped in threes, as a report prints them."""
    if not re.fullmatch(r"[0-9]{1,20}|[0-9]{1,3}([,_][0-9]{3}){1,6}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text.replace(",", ""))
