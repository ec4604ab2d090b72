"""Check the arguments that several commands share. Each function raises `UsageError` for an invalid value."""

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


def checked_taps(taps: Sequence[int] | None, any_order: bool = False, order_hint: str = "Sort them.") -> Taps | None:
    """Return the taps as a tuple. They must be distinct, and ascending unless `any_order` is true."""
    if taps is None:
        return None
    if not isinstance(taps, Sequence) or not taps or not all(type(tap) is int and tap >= 0 for tap in taps):
        raise UsageError(f"taps must be a list of layer numbers, such as [2, 30, 58], not {clip(repr(taps))}.")
    if len(set(taps)) < len(taps):
        raise UsageError(f"The taps must be distinct, but {show(list(taps))} repeats a layer.")
    if list(taps) != sorted(taps) and not any_order:
        raise UsageError(
            f"The taps {show(list(taps))} are not in ascending order, which the engines require. {order_hint}"
        )
    return tuple(taps)
