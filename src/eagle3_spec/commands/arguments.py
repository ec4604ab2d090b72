"""Checks of the arguments that several commands take. Each raises `UsageError`."""

import re
from collections.abc import Sequence

from eagle3_spec.errors import UsageError
from eagle3_spec.spec.draft import Taps
from eagle3_spec.wording import clip, show

_DEVICE = re.compile(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?")


def check_device(device: str) -> None:
    if not _DEVICE.fullmatch(str(device)):
        raise UsageError(f"There is no device {device!r}. Use auto, cpu, cuda, cuda:N or mps.")


def check_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(filter(None, choices))}, not {value!r}.")


def check_positive(name: str, value: float | None) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise UsageError(f"{name} must be a positive integer, not {value!r}.")


def checked_taps(taps: Sequence[int] | None, any_order: bool = False, mend: str = "Sort them.") -> Taps | None:
    if taps is None:
        return None
    if not isinstance(taps, Sequence) or not taps or not all(type(tap) is int and tap >= 0 for tap in taps):
        raise UsageError(f"taps must be a list of layer counts, such as [2, 30, 58], not {clip(repr(taps))}.")
    if len(set(taps)) < len(taps):
        raise UsageError(f"The taps must be distinct, not {show(list(taps))}.")
    if list(taps) != sorted(taps) and not any_order:
        raise UsageError(f"The taps must be ascending, as the engines join them, not {show(list(taps))}. {mend}")
    return tuple(taps)
