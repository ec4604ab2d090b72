"""The output of fix as a Source, so that it can be validated before a byte is written."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.commands.fix.release import left_out_entries, release_files
from eagle3_spec.commands.fix.rewrite import OutputTensor, Rewrite
from eagle3_spec.io.arrays import tensor_bytes, tensor_chunks
from eagle3_spec.io.containers import SAFETENSORS
from eagle3_spec.io.containers.safetensors import aligned_order, header_bytes
from eagle3_spec.io.locate import CONFIG, WEIGHTS
from eagle3_spec.io.sources.base import CHUNK_BYTES, Source
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.wording import listing

Part = bytes | OutputTensor
_MOST_LISTED = 100


class PlannedSource(Source):
    """Each file is a list of parts: new bytes, or a range in one of the original's files."""

    def __init__(self, original: Source, parts: dict[str, list[Part]]) -> None:
        self._original, self.parts = original, parts

    @property
    def names(self) -> list[str]:
        return sorted(name for name in self.parts if "/" not in name)

    def size(self, name: str) -> int:
        return sum(map(_length, self.parts[name]))

    def read(self, name: str, start: int, length: int) -> bytes:
        data = b""
        for part in self.parts[name]:
            if (first := max(start, 0)) < (last := min(start + length, _length(part))):
                data += self._slice(part, first, last)
            start -= _length(part)
        return data

    def _slice(self, part: Part, first: int, last: int) -> bytes:
        if isinstance(part, bytes):
            return part[first:last]
        if part.blocks is None:
            return tensor_bytes(self._original, part.tensor, first, last)
        row = part.tensor.nbytes // part.tensor.elements * part.tensor.shape[-1]
        size, skipped = row // len(part.blocks), first % row
        rows = tensor_bytes(self._original, part.tensor, first - skipped, math.ceil(last / row) * row)
        starts = (start + block * size for start in range(0, len(rows), row) for block in part.blocks)
        return b"".join(rows[start : start + size] for start in starts)[skipped : skipped + last - first]

    def stream(self, name: str) -> Iterator[bytes | memoryview]:
        for part in self.parts[name]:
            length = _length(part)
            if isinstance(part, bytes) or part.blocks:
                yield from (
                    self._slice(part, at, min(at + CHUNK_BYTES, length)) for at in range(0, length, CHUNK_BYTES)
                )
            else:
                yield from tensor_chunks(self._original, part.tensor, 0, length)


def _length(part: Part) -> int:
    return len(part) if isinstance(part, bytes) else part.tensor.nbytes


def _whole(source: Source, name: str) -> list[Part]:
    return [OutputTensor(StoredTensor(name, "U8", (source.size(name),), name, 0))]


def _config_file(rewrite: Rewrite) -> list[Part]:
    draft = rewrite.draft
    if rewrite.config is draft.parsed.data and not (draft.document and draft.document.faults):
        return _whole(draft.source, draft.location.config_name)
    return [(json.dumps(rewrite.config, indent=2) + "\n").encode()]


def plan_config(rewrite: Rewrite) -> PlannedSource:
    return PlannedSource(rewrite.draft.source, {CONFIG: _config_file(rewrite)})


def plan_files(rewrite: Rewrite) -> PlannedSource:
    draft = rewrite.draft
    source, weights = draft.source, draft.weights
    assert weights is not None
    own = [*dict.fromkeys(tensor.file for tensor in weights.tensors.values()), *filter(None, [weights.index])]
    inside, outside = source.tree()
    # The config and the weights have been validated, so they are copied even if they are links that lead outside.
    kept = {*own, CONFIG, *release_files(source, inside, rewrite.config)}
    files = {name: _whole(source, name) for name in sorted(kept)}
    files[CONFIG] = _config_file(rewrite)
    unchanged = {name: OutputTensor(tensor) for name, tensor in weights.tensors.items()}
    is_misnamed = not all(engine.opens(name, draft) for engine in rewrite.engines for name in own)
    if weights.container is not SAFETENSORS or rewrite.tensors != unchanged or is_misnamed:
        files = {name: parts for name, parts in files.items() if name not in own}
        files[WEIGHTS] = _weights_file(rewrite.tensors, {"format": "pt"} | weights.metadata)
        if own != [WEIGHTS]:
            rewrite.changes.append(f"{listing(own)} → {WEIGHTS}")
    links = [name for name in outside if name not in kept]
    others = left_out_entries(inside, kept)
    rewrite.left_out = sorted({*others, *links})
    if others:
        rewrite.changes.append(f"{listing(others, _MOST_LISTED)} left out (not needed in a release)")
    if links:
        rewrite.changes.append(f"{listing(links, _MOST_LISTED)} left out (not a file within the checkpoint)")
    return PlannedSource(source, files)


def _weights_file(outputs: dict[str, OutputTensor], metadata: dict[str, str]) -> list[Part]:
    tensors = aligned_order([replace(output.tensor, name=name) for name, output in sorted(outputs.items())])
    ordered = (outputs[tensor.name] for tensor in tensors)
    return [header_bytes(tensors, metadata), *(output.data or output for output in ordered)]
