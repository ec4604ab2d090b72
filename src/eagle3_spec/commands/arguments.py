"""Checks of the arguments that several commands take. Each raises `UsageError`."""

import re

from eagle3_spec.errors import UsageError

_DEVICE = re.compile(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?")


def check_device(device: str) -> None:
    if not _DEVICE.fullmatch(str(device)):
        raise UsageError(f"There is no device {device!r}. Use auto, cpu, cuda, cuda:N or mps.")


def check_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(filter(None, choices))}, not {value!r}.")


def check_positive(name: str, value: int | None) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise UsageError(f"{name} must be a positive integer, not {value!r}.")
