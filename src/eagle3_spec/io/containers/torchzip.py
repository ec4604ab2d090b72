"""The tensors of a torch.save file: an uncompressed zip of one pickle and the raw storages."""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from eagle3_spec.io import faults
from eagle3_spec.io.containers import pickles
from eagle3_spec.io.containers.base import Checksum, Contents
from eagle3_spec.io.containers.pickles import MAX_PICKLE_BYTES, OtherTensor, TensorView
from eagle3_spec.io.containers.zips import LOCAL_HEADER, MAGIC, RESAVE, Archive, NoDirectory
from eagle3_spec.io.faults import FileFault, UnsupportedFile, corrupt, truncated
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.tensors.stored import BITS, MAX_TENSORS, StoredTensor
from eagle3_spec.wording import clip, listing

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_PICKLE_GUESS_BYTES = 256 * 1024
_LEGACY_PICKLES = 5
_NEWEST_VERSION = 10
_RECORDS = {
    **dict.fromkeys(("version", ".data/version"), rb"[1-9]\d{0,3}\s*"),
    **{"byteorder": rb"little|big", ".storage_alignment": rb"\d+\s*"},
    **dict.fromkeys((".format_version", ".data/serialization_id"), rb"[\0-\x7f]*"),
}


def read_torch_file(source: Source, name: str, skip_others: bool = False) -> Contents:
    """With `skip_others`, entries that are no tensors are left out, and are no fault."""
    nbytes = source.size(name)
    head = source.read(name, 0, min(nbytes, faults.SNIFF_BYTES))
    faults.check_placeholder(name, head)
    with _pickle_faults(name):
        if not head.startswith(MAGIC):
            raise _not_a_zip(source, name, head)
        archive = _open(source, name)
        raw = archive.read("data.pkl")
        pickles.check_tensor_count(raw)
        state = pickles.read_pickle(io.BytesIO(raw))
        if skip_others and isinstance(state, dict):
            state = {key: value for key, value in state.items() if isinstance(value, TensorView)}
    # torch ignores the checksums, so an unsafe pickle is named as that before any damage is.
    archive.verified("data.pkl", raw)
    archive.check_directory()
    _check_records(archive)
    views = _views(name, state)
    tensors = [_located(archive, key, view) for key, view in views.items()]
    contents = Contents(tensors, checksums=list(_checksums(archive, views)))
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
    return UnsupportedFile(f"{name} is in the legacy format of torch before 1.6. {RESAVE}")


def _views(name: str, state: Any) -> dict[str, TensorView]:
    if not isinstance(state, dict):
        raise corrupt(name, "it does not hold a dictionary of tensors")
    if len(state) > MAX_TENSORS:
        raise _too_many(name)
    if empty := [key for key, value in state.items() if value is OtherTensor.META]:
        message = f"{name} holds no values for {listing(empty)}: they were saved from the meta device."
        raise FileFault("weights-missing", name, message, "Load or gather the weights, and save them again.")
    if unread := [key for key, value in state.items() if value is OtherTensor.UNREAD]:
        message = f"{name} holds {listing(unread)} in a form that eagle3-spec does not read, such as a sparse one."
        raise UnsupportedFile(f"{message} Save plain dense tensors.")
    if others := [key for key, value in state.items() if not (isinstance(key, str) and isinstance(value, TensorView))]:
        shown = listing(key if isinstance(key, str) else "a number" for key in others)
        message = f"{name} is a raw training checkpoint, not an export: it holds {shown} where tensors belong."
        raise FileFault("weights-missing", name, message, faults.EXPORT_HINT)
    return state


def _too_many(name: str) -> FileFault:
    return faults.over_limit(name, "holds too many objects", f"{MAX_TENSORS:,} tensors")


def _open(source: Source, name: str) -> Archive:
    try:
        return Archive(source, name)
    except NoDirectory:
        nbytes = source.size(name)
        raise truncated(name, nbytes, max(_minimum_size(source, name), nbytes + 1), exact=False) from None


def _minimum_size(source: Source, name: str) -> int:
    """A cut zip has lost its directory, but the pickle at its start still lists the storages that should follow."""
    head = source.read(name, 0, min(source.size(name), _PICKLE_GUESS_BYTES))
    try:
        start: int = LOCAL_HEADER.size + sum(LOCAL_HEADER.unpack_from(head)[2:])
        state = pickles.read_pickle(io.BytesIO(head[start:]))
    except (struct.error, pickles.BadPickle):
        return 0
    views = [view for view in state.values() if isinstance(view, TensorView)] if isinstance(state, dict) else []
    return start + sum({view.storage: view.storage_bytes for view in views}.values())


def _check_records(archive: Archive) -> None:
    """The small entries that torch reads before the pickle."""
    records = {key: archive.verified(key, archive.read(key)) for key in _RECORDS if key in archive.entries}
    if not records.keys() & {"version", ".data/version"}:
        raise corrupt(archive.name, "its zip archive has no version")
    if wrong := [key for key, data in records.items() if not re.fullmatch(_RECORDS[key], data)]:
        raise corrupt(archive.name, f"torch cannot read its {wrong[0]}")
    if (version := int(records.get(".data/version") or records["version"])) > _NEWEST_VERSION:
        raise UnsupportedFile(f"{archive.name} is in version {version} of torch's format, which is too new. {RESAVE}")
    if records.get("byteorder") == b"big":
        raise UnsupportedFile(f"{archive.name} was saved on a big-endian machine. {RESAVE}")


def _located(archive: Archive, key: str, view: TensorView) -> StoredTensor:
    entry = f"data/{view.storage}"
    skipped = view.offset * BITS[view.dtype] // 8
    strides = None if _is_contiguous(view) else view.strides
    tensor = StoredTensor(key, view.dtype, view.shape, archive.name, archive.start(entry) + skipped, strides)
    capacity = archive.entries[entry].file_size
    # A stride of 0 could make a few bytes into a tensor of any size.
    if skipped + tensor.span > capacity or tensor.nbytes > capacity:
        raise corrupt(archive.name, f"{clip(key)} is larger than its storage")
    if view.storage_bytes != capacity:
        raise corrupt(archive.name, f"the storage of {clip(key)} does not have the size that the pickle states")
    return tensor


def _checksums(archive: Archive, views: dict[str, TensorView]) -> Iterator[Checksum]:
    for entry, key in {f"data/{view.storage}": key for key, view in views.items()}.items():
        if (info := archive.entries[entry]).CRC:  # torch can be told to write none
            yield Checksum(StoredTensor(key, "U8", (info.file_size,), archive.name, archive.start(entry)), info.CRC)


def _is_contiguous(view: TensorView) -> bool:
    expected = 1
    for length, stride in zip(reversed(view.shape), reversed(view.strides), strict=True):
        if length != 1 and stride != expected:
            return 0 in view.shape
        expected *= length
    return True
