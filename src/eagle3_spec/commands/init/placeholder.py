"""A stand-in for the checkpoint that training will produce, so that `validate` and `fix` can be tried on it.

Some verdicts depend on the tensors' names, which a config alone does not have. The stand-in takes no memory for its
weights, because they are all zero.
"""

import json
import struct
from typing import Any

from eagle3_spec.io.containers.safetensors import aligned_order, header_bytes
from eagle3_spec.io.locate import CONFIG, WEIGHTS, Location
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.tensors.table import usual_tensors

_MAX_MAP_ENTRIES = 2**21  # `validate` does not read a longer map


class _Placeholder(Source):
    def __init__(self, config: dict[str, Any], spec: DraftSpec) -> None:
        # d2t is stored first, so its bytes follow the header. A d2t of all ones is valid, and t2d is optional.
        tensors = aligned_order([tensor for tensor in usual_tensors(spec) if tensor.name != "t2d"])
        header = header_bytes(tensors, {})
        offsets = struct.pack("<q", 1) * min(spec.draft_vocab_size, _MAX_MAP_ENTRIES) if spec.has_reduced_vocab else b""
        self._leading_bytes = {CONFIG: json.dumps(config, indent=2).encode(), WEIGHTS: header + offsets}
        self._sizes = {CONFIG: len(self._leading_bytes[CONFIG]), WEIGHTS: len(header) + sum(t.nbytes for t in tensors)}

    @property
    def names(self) -> list[str]:
        return [CONFIG, WEIGHTS]

    def size(self, name: str) -> int:
        return self._sizes[name]

    def read(self, name: str, start: int, length: int) -> bytes:
        return self._leading_bytes[name][start : start + length].ljust(length, b"\0")


def placeholder_checkpoint(config: dict[str, Any], spec: DraftSpec) -> Location:
    return Location("The trained draft", _Placeholder(config, spec))
