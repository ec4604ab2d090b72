"""The tensors of a torch.save file: an uncompressed zip of one pickle and the raw storages."""

import io
import math
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from eagle3_spec.io import faults
from eagle3_spec.io.containers import pickles
from eagle3_spec.io.containers.base import Checksum, Contents
from eagle3_spec.io.containers.pickles import MAX_PICKLE_BYTES, TensorView
from eagle3_spec.io.faults import FileFault, UnsupportedFile, corrupt, truncated
from eagle3_spec.io.sources.base import RangeFile, Source
from eagle3_spec.spec.tensors.stored import BITS, MAX_TENSORS, StoredTensor
from eagle3_spec.wording import clip, listing

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_PICKLE_GUESS_BYTES = 256 * 1024
_LEGACY_PICKLES = 5
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_RESAVE = "Load it with torch.load(weights_only=True) and save it as safetensors."


def read_torch_file(source: Source, name: str, skip_others: bool = False) -> Contents:
    """With `skip_others`, entries that are no tensors are left out, and are no fault."""
    nbytes = source.size(name)
    head = source.read(name, 0, min(nbytes, faults.SNIFF_BYTES))
    faults.check_placeholder(name, head)
    with _pickle_faults(name):
        if not head.startswith(_ZIP_MAGIC):
            raise _not_a_zip(source, name, head)
        archive = _Archive(source, name)
        raw = archive.read("data.pkl")
        pickles.check_tensor_count(raw)
        state = pickles.read_pickle(io.BytesIO(raw))
        if skip_others and isinstance(state, dict):
            state = {key: value for key, value in state.items() if isinstance(value, TensorView)}
    if "byteorder" in archive.entries and archive.read("byteorder") != b"little":
        raise UnsupportedFile(f"{name} was saved on a big-endian machine. {_RESAVE}")
    tensors = [archive.locate(key, view) for key, view in _views(name, state).items()]
    contents = Contents(tensors, checksums=list(archive.checksums.values()))
    if raw.startswith((b"\x80\x04", b"\x80\x05")):
        message = f"{name} uses pickle protocol {raw[1]}, which torch.load refuses with weights_only."
        contents.faults.append(FileFault("file-corrupt", name, message, "Save it as safetensors.", severity="warning"))
    return contents


@contextmanager
def _pickle_faults(name: str) -> Iterator[None]:
    try:
        yield
    except pickles.UnsafePickle as error:
        effect = f"loading it would import {clip(str(error))}, which is no part of a tensor"
        message = f"{name} is an unsafe pickle: {effect}. None of it was run."
        hint = "Do not load this file unless you made it. If you did, export only its tensors, as safetensors."
        raise FileFault("unsafe-pickle", name, message, hint) from None
    except pickles.HugePickle:
        raise _too_many(name) from None
    except pickles.BadPickle as error:
        raise corrupt(name, f"it is not a torch.save file of tensors ({clip(str(error))})") from None


def _not_a_zip(source: Source, name: str, head: bytes) -> Exception:
    if head[8:10] == b'{"':
        message = f"{name} is a safetensors file under another name."
        return FileFault("file-corrupt", name, message, "Name it model.safetensors.")
    stream = io.BytesIO(source.read(name, 0, min(source.size(name), MAX_PICKLE_BYTES)))
    first = pickles.read_pickle(stream)
    if not isinstance(first, int) or first != _LEGACY_MAGIC:
        return corrupt(name, "it is a plain pickle, not a torch.save file")
    for _ in range(_LEGACY_PICKLES - 1):  # any of them could be unsafe
        pickles.read_pickle(stream)
    return UnsupportedFile(f"{name} is in the legacy format of torch before 1.6. {_RESAVE}")


def _views(name: str, state: Any) -> dict[str, TensorView]:
    if not isinstance(state, dict):
        raise corrupt(name, "it does not hold a dictionary of tensors")
    if len(state) > MAX_TENSORS:
        raise _too_many(name)
    if others := [key for key, value in state.items() if not (isinstance(key, str) and isinstance(value, TensorView))]:
        shown = listing(key if isinstance(key, str) else "a number" for key in others)
        message = f"{name} is a raw training checkpoint, not an export: it holds {shown} where tensors belong."
        raise FileFault("weights-missing", name, message, faults.EXPORT_HINT)
    return state


def _too_many(name: str) -> FileFault:
    return faults.over_limit(name, "holds too many objects", f"{MAX_TENSORS:,} tensors")


class _Archive:
    def __init__(self, source: Source, name: str) -> None:
        self._source, self._name = source, name
        self._starts: dict[str, int] = {}
        self.checksums: dict[str, Checksum] = {}
        entries = self._directory()
        self.entries = {entry.filename.partition("/")[2]: entry for entry in entries}
        # With two of a name, torch could load another pickle than the one that was checked.
        if len({key.lower() for key in self.entries}) < len(entries):
            raise corrupt(name, "its zip directory holds one name twice")

    def _directory(self) -> list[zipfile.ZipInfo]:
        def guard(length: int) -> None:
            faults.check_size(self._name, "has a zip directory of", length, MAX_PICKLE_BYTES)

        try:
            with zipfile.ZipFile(RangeFile(self._source, self._name, guard)) as archive:
                return archive.infolist()
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error) as error:
            if "not a zip file" not in str(error):
                raise corrupt(self._name, f"its zip directory cannot be read ({clip(str(error))})") from None
        nbytes = self._source.size(self._name)
        raise truncated(self._name, nbytes, max(self._minimum_size(), nbytes + 1), exact=False)

    def _minimum_size(self) -> int:
        """A cut zip has lost its directory, but the pickle at its start still lists the storages that should follow."""
        head = self._source.read(self._name, 0, min(self._source.size(self._name), _PICKLE_GUESS_BYTES))
        try:
            start: int = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(head)[1:])
            state = pickles.read_pickle(io.BytesIO(head[start:]))
        except (struct.error, pickles.BadPickle):
            return 0
        views = [view for view in state.values() if isinstance(view, TensorView)] if isinstance(state, dict) else []
        return start + sum({view.storage: math.prod(view.shape) * BITS[view.dtype] // 8 for view in views}.values())

    def read(self, key: str) -> bytes:
        if key in self.entries:
            faults.check_size(self._name, "holds a pickle of", self.entries[key].file_size, MAX_PICKLE_BYTES)
        start, length = self._start(key), self.entries[key].file_size
        return self._source.read(self._name, start, length)

    def _start(self, key: str) -> int:
        if key not in self._starts:
            self._starts[key] = self._find(key)
        return self._starts[key]

    def _find(self, key: str) -> int:
        entry, nbytes = self.entries.get(key), self._source.size(self._name)
        if entry is None:
            raise corrupt(self._name, f"its zip archive has no {clip(key)}")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise UnsupportedFile(f"{self._name} is a compressed zip, which torch.save does not write. {_RESAVE}")
        if 0 <= entry.header_offset <= nbytes - _LOCAL_HEADER.size:
            header = self._source.read(self._name, entry.header_offset, _LOCAL_HEADER.size)
            magic, *lengths = _LOCAL_HEADER.unpack(header)
            start: int = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
            if magic == _ZIP_MAGIC and start + entry.file_size <= nbytes:
                return start
        raise corrupt(self._name, f"its zip entry {clip(key)} is not where the directory says")

    def locate(self, key: str, view: TensorView) -> StoredTensor:
        entry = f"data/{view.storage}"
        skipped = view.offset * BITS[view.dtype] // 8
        strides = None if _is_contiguous(view) else view.strides
        tensor = StoredTensor(key, view.dtype, view.shape, self._name, self._start(entry) + skipped, strides)
        capacity = self.entries[entry].file_size
        # A stride of 0 could make a few bytes into a tensor of any size.
        if skipped + tensor.span > capacity or tensor.nbytes > capacity:
            raise corrupt(self._name, f"{clip(key)} is larger than its storage")
        if crc := self.entries[entry].CRC:  # torch can be told to write none
            covered = StoredTensor(key, "U8", (capacity,), self._name, self._start(entry))
            self.checksums.setdefault(entry, Checksum(covered, crc))
        return tensor


def _is_contiguous(view: TensorView) -> bool:
    expected = 1
    for length, stride in zip(reversed(view.shape), reversed(view.strides), strict=True):
        if length != 1 and stride != expected:
            return 0 in view.shape
        expected *= length
    return True
