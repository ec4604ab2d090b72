"""The output of fix as a Source, so that it can be validated before a byte is written."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from eagle3_spec.errors import CannotCheckError
from eagle3_spec.fix.draft import Piece, Rewrite
from eagle3_spec.io.arrays import chunks
from eagle3_spec.io.locate import CONFIG, WEIGHTS
from eagle3_spec.io.safetensors import aligned_order, header_bytes
from eagle3_spec.io.source import Source
from eagle3_spec.spec.tensors import StoredTensor
from eagle3_spec.wording import listing

# Beside safetensors, no loader opens any other .bin or .pt.
_COMPETING = re.compile(
    r"[^/.][^/]*\.safetensors|model\.safetensors\.index\.json|pytorch_model[^/]*\.bin(\.index\.json)?"
)
Part = bytes | StoredTensor


class PlannedSource(Source):
    """Each file is a list of parts: new bytes, or a stretch of one of the original's files."""

    def __init__(self, original: Source, files: dict[str, list[Part]]) -> None:
        self._original, self.files = original, files

    @property
    def names(self) -> list[str]:
        return sorted(name for name in self.files if "/" not in name)

    def size(self, name: str) -> int:
        return sum(map(_length, self.files[name]))

    def read(self, name: str, start: int, length: int) -> bytes:
        data = b""
        for part in self.files[name]:
            if (first := max(start, 0)) < (last := min(start + length, _length(part))):
                data += self._slice(part, first, last)
            start -= _length(part)
        return data

    def _slice(self, part: Part, first: int, last: int) -> bytes:
        if isinstance(part, bytes):
            return part[first:last]
        if part.strides is None:
            return self._original.read(part.file, part.offset + first, last - first)
        return b"".join(map(bytes, chunks(self._original.path(part.file), part, first, last)))

    def path(self, name: str) -> Path:
        raise CannotCheckError(f"{name} has not been written.")

    def stream(self, name: str) -> Iterator[bytes | memoryview]:
        for part in self.files[name]:
            yield from [part] if isinstance(part, bytes) else chunks(self._original.path(part.file), part)


def _length(part: Part) -> int:
    return len(part) if isinstance(part, bytes) else part.nbytes


def _whole(source: Source, name: str) -> list[Part]:
    return [StoredTensor(name, "U8", (source.size(name),), name, 0)]


def plan_files(rewrite: Rewrite) -> PlannedSource:
    checkpoint = rewrite.case.checkpoint
    source, weights = checkpoint.source, checkpoint.weights
    assert weights is not None
    own = [*dict.fromkeys(tensor.file for tensor in weights.tensors.values()), *filter(None, [weights.index])]
    inside, outside = source.tree()
    # The config and the weights have been validated, so they are what they seem wherever they lie.
    inside, outside = sorted({*inside, *own, CONFIG}), [name for name in outside if name not in (*own, CONFIG)]
    strays = [name for name in inside if name not in own and _COMPETING.fullmatch(name)]
    files = {name: _whole(source, name) for name in inside if name not in strays}
    if rewrite.changes:
        files[CONFIG] = [(json.dumps(rewrite.config, indent=2) + "\n").encode()]
    pickled = not own[0].endswith(".safetensors")
    if pickled or rewrite.pieces != {name: Piece(tensor) for name, tensor in weights.tensors.items()}:
        files = {name: parts for name, parts in files.items() if name not in own}
        files[WEIGHTS] = _weights_file(rewrite.pieces, {"format": "pt"} | weights.metadata)
        if own != [WEIGHTS]:
            rewrite.changes.append(f"{listing(own)} → {WEIGHTS}")
    if strays:
        rewrite.changes.append(f"{listing(strays)} left out (no part of the draft, but a loader could take it for one)")
    if outside:
        rewrite.changes.append(f"{listing(outside)} left out (not a file within the checkpoint)")
    return PlannedSource(source, files)


def _weights_file(pieces: dict[str, Piece], metadata: dict[str, str]) -> list[Part]:
    tensors = aligned_order([replace(piece.tensor, name=name) for name, piece in sorted(pieces.items())])
    return [
        header_bytes(tensors, metadata),
        *(pieces[tensor.name].data or pieces[tensor.name].tensor for tensor in tensors),
    ]
