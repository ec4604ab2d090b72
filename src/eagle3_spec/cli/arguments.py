"""Argument types that several commands share."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import get_args

from eagle3_spec.engines import ENGINES
from eagle3_spec.io.sources.hubname import HUB_SYNTAX
from eagle3_spec.report.validation import FailOn

Handler = Callable[[argparse.Namespace], int]
AddCommand = Callable[[str, str, Handler], argparse.ArgumentParser]

SOURCE_HELP = f"a folder, a weights file in one, a GGUF, a lone config, or a Hub repository ({HUB_SYNTAX})"
WEIGHTS_HELP = f"a folder, a weights file in one, a GGUF, or a Hub repository ({HUB_SYNTAX})"
ENGINE_HELP = f"{', '.join(ENGINES)}; VERSION is any release, or installed, and by default the newest known"
DEVICE_HELP = "auto (CUDA, then MPS, then the CPU), cpu, cuda, cuda:N or mps"


def add_format(parser: argparse.ArgumentParser, formats: tuple[str, ...] = ("text", "json", "markdown")) -> None:
    parser.add_argument("--format", choices=formats, default="text", help="default: text")


def add_target(parser: argparse.ArgumentParser, required: bool = False) -> None:
    text = "the model that the draft is for: a folder, a Hub repository or a lone config"
    parser.add_argument("--target", required=required, metavar="SOURCE", help=text)


def add_engines(parser: argparse.ArgumentParser, purpose: str) -> None:
    text = f"{purpose}: {ENGINE_HELP}"
    parser.add_argument("--engine", action="append", default=[], dest="engines", metavar="NAME[@VERSION]", help=text)


def add_ignore(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="R", help="do not count these rules or families"
    )


def add_fail_on(parser: argparse.ArgumentParser, default: FailOn | None) -> None:
    text = "the lowest severity that fails the run; default: error"
    parser.add_argument("--fail-on", choices=get_args(FailOn), default=default, help=text)


def add_tp(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tp", type=positive_number, metavar="N", help="the tensor-parallel size")


def add_new_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=_file_name, metavar="FILE", help="a new file; by default, standard output")


def _file_name(text: str) -> Path:
    if text.endswith("/"):
        raise argparse.ArgumentTypeError(f"{text!r} is a folder; name a file in it")
    return Path(text)


def add_taps(parser: argparse.ArgumentParser, purpose: str) -> None:
    text = f"{purpose}: tap t is the target's hidden state after t layers"
    parser.add_argument("--taps", type=tap_list, metavar="A,B,C", help=text)


def tap_list(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\[? *[0-9]{1,5}( *, *[0-9]{1,5})* *\]?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of layer counts, such as 2,30,58")
    return tuple(map(int, re.findall("[0-9]+", text)))


def positive_number(text: str) -> int:
    if not (number := whole_number(text)):
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return number


def whole_number(text: str) -> int:
    """Digits, which may be grouped in threes as a report prints them."""
    if not re.fullmatch(r"[0-9]{1,20}|[0-9]{1,3}([,_][0-9]{3}){1,6}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text.replace(",", ""))
