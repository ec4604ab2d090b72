"""Choose the torch device, and turn its failures into this package's errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from eagle3_spec.errors import CannotCheckError, UsageError

_OUT_OF_MEMORY = "out of memory|can't allocate memory|cannot allocate memory|alloc_failed"


def dtype_name(dtype: torch.dtype) -> str:
    """Return a name such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def choose_device(name: str | torch.device) -> torch.device:
    """Return the device of that name. A device that is not available is an error, so nothing falls back to the CPU."""
    if name == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise UsageError(f"There is no device {name!r}. Use auto, cpu, cuda, cuda:N or mps.") from None
    if device.type == "cuda" and (device.index or 0) >= (gpus := torch.cuda.device_count()):
        cause = f"torch sees {gpus} CUDA GPUs" if torch.version.cuda else "this build of torch has no CUDA support"
        hint = "Use --device cpu, or run on a machine that has this GPU."
        raise CannotCheckError(f"The device {name} is not available: {cause}. {hint}")
    if device.type not in ("cpu", "cuda", "mps", "meta"):
        raise UsageError(f"The device {name} is not supported. Use auto, cpu, cuda, cuda:N or mps.")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise CannotCheckError("The device mps is not available: it needs Apple silicon. Use --device cpu.")
    return device


@contextmanager
def device_failures(device: torch.device) -> Iterator[None]:
    """Turn a device or disk failure into CannotCheckError, because it does not show that the draft is wrong."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        detail = next(iter(str(error).strip().splitlines()), type(error).__name__)
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or re.search(_OUT_OF_MEMORY, detail.lower()):
            hint = "Free some memory, or choose another --device."
            raise CannotCheckError(f"The device {device} ran out of memory ({detail}). {hint}") from None
        if isinstance(error, OSError):
            raise CannotCheckError(f"A file could not be read or written: {detail}. Check the disk.") from None
        raise CannotCheckError(f"torch could not run on {device}: {detail}") from error
