"""Choose a device. One that is not available is an error, and nothing falls back to another."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from eagle3_spec.errors import CannotCheckError, UsageError

_OUT_OF_MEMORY = "out of memory|can't allocate memory|cannot allocate memory|alloc_failed"


def choose_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "mps" if _has_mps() else "cpu")
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise UsageError(f"There is no device {name!r}. Use auto, cpu, cuda, cuda:N or mps.") from None
    if device.type == "cuda" and (device.index or 0) >= (found := torch.cuda.device_count()):
        cause = f"torch sees {found} CUDA GPUs" if torch.version.cuda else "this build of torch has no CUDA"
        raise CannotCheckError(f"The device {name} is not available: {cause}. Use --device cpu, or a GPU machine.")
    if device.type not in ("cpu", "cuda", "mps", "meta"):
        raise UsageError(f"The device {name} is not supported. Use auto, cpu, cuda, cuda:N or mps.")
    if device.type == "mps" and not _has_mps():
        raise CannotCheckError("The device mps is not available: it needs Apple silicon. Use --device cpu.")
    return device


def _has_mps() -> bool:
    return bool(torch.backends.mps.is_available())


@contextmanager
def device_failures(device: torch.device) -> Iterator[None]:
    """Turn a failure of the device into CannotCheckError, since it says nothing about the draft."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        detail = next(iter(str(error).strip().splitlines()), type(error).__name__)
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or re.search(_OUT_OF_MEMORY, detail.lower()):
            advice = "Free some, or choose another --device."
            raise CannotCheckError(f"The device {device} ran out of memory ({detail}). {advice}") from None
        if isinstance(error, OSError):
            raise CannotCheckError(f"A file could not be read or written: {detail}. Check the disk.") from None
        raise CannotCheckError(f"torch could not run on {device}: {detail}") from error
