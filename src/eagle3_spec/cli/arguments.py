"""Argument types that several commands share."""

import argparse
import re
from collections.abc import Callable

AddCommand = Callable[[str, str], argparse.ArgumentParser]

SOURCE_HELP = "a folder, a weights file in one, a lone config, or a Hub repository (hf://org/name[@revision])"
DEVICE_HELP = "auto (CUDA, then MPS, then the CPU), cpu, cuda, cuda:N or mps"


def add_format(parser: argparse.ArgumentParser, formats: tuple[str, ...] = ("text", "json", "markdown")) -> None:
    parser.add_argument("--format", choices=formats, default="text", help="default: text")


def whole_number(text: str) -> int:
    """Digits, which may be grouped in threes as a report prints them."""
    if not re.fullmatch(r"[0-9]{1,20}|[0-9]{1,3}([,_][0-9]{3}){1,6}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text.replace(",", ""))
