"""List the tensors of a torch.save file, which is an uncompressed zip archive of one pickle and the raw storages."""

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
from eagle3_spec.io.containers.specforge import is_specforge_state, split_state
from eagle3_spec.io.containers.zips import LOCAL_HEADER, MAGIC, RESAVE, Archive, NoDirectory
from eagle3_spec.io.faults import FileFault, UnsupportedFile, corrupt, truncated
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.tensors.stored import BITS, MAX_TENSORS, StoredTensor
from eagle3_spec.wording import clip, listing

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_TRUNCATED_PICKLE_BYTES = 256 * 1024  # how much of a truncated file is read to find its pickle
_LEGACY_PICKLES = 5
_NEWEST_VERSION = 10
# The small entries that torch reads before the pickle, and the content that it accepts in each.
_RECORDS = {
    **dict.fromkeys(("version", ".data/version"), rb"[1-9]\d{0,3}\s*"),
    "byteorder": rb"little|big",
    ".storage_alignment": rb"\d+\s*",
    **dict.fromkeys((".format_version", ".data/serialization_id"), rb"[\0-\x7f]*"),
}


def read_torch_file(source: Source, name: str, only_tensors: bool = False) -> Contents:
    """List the tensors of a .bin or .pt file. With `only_tensors`, values that are not tensors are ignored."""
    nbytes = source.size(name)
    first_bytes = source.read(name, 0, min(nbytes, faults.SNIFF_BYTES))
    faults.check_placeholder(name, first_bytes)
    with _pickle_faults(name):
        if not first_bytes.startswith(MAGIC):
            raise _not_a_zip(source, name, first_bytes)
        archive = _open_archive(source, name)
        raw = archive.read("data.pkl")
        pickles.check_tensor_count(raw)
        state = pickles.read_pickle(io.BytesIO(raw))
        if only_tensors and isinstance(state, dict):
            state = {key: value for key, value in state.items() if isinstance(value, TensorView)}
    # Check for damage only after reading the pickle: torch ignores checksums, so it would still run an unsafe one.
    archive.verify("data.pkl", raw)
    archive.check_directory()
    _check_records(archive)
    state, training = split_state(state) if is_specforge_state(name) else (state, None)
    views = _tensor_views(name, state)
    tensors = [_locate_tensor(archive, key, view) for key, view in views.items()]
    contents = Contents(tensors, checksums=list(_checksums(archive, views)), training=training)
    if not training and raw.startswith((b"\x80\x04", b"\x80\x05")):  # the opcode PROTO and its argument
        message = f"{name} uses pickle protocol {raw[1]}, which torch.load(weights_only=True) rejects."
        hint = "Save the weights as safetensors."
        contents.faults.append(FileFault("file-corrupt", name, message, hint, severity="warning"))
    return contents


@contextmanager
def _pickle_faults(name: str) -> Iterator[None]:
    """Turn the pickle reader's exceptions into a FileFault for this file."""
    try:
        yield
    except pickles.UnsafePickle as error:
        effect = f"loading it would import {clip(str(error))}, which no tensor needs"
        message = f"{name} is an unsafe pickle: {effect}. eagle3-spec did not run any of it."
        hint = "Do not load this file unless you made it. If you did, export only its tensors, as safetensors."
        raise FileFault("unsafe-pickle", name, message, hint) from None
    except pickles.HugePickle:
        raise _too_many(name) from None
    except pickles.BadPickle as error:
        raise corrupt(name, f"it is not a torch.save file of tensors ({clip(str(error))})") from None


def _not_a_zip(source: Source, name: str, first_bytes: bytes) -> Exception:
    """Work out what the file is instead of a zip archive, and return the error to raise."""
    if first_bytes[8:10] == b'{"':
        message = f"{name} is a safetensors file with the wrong suffix."
        return FileFault("file-corrupt", name, message, "Rename it to model.safetensors.")
    stream = io.BytesIO(source.read(name, 0, min(source.size(name), MAX_PICKLE_BYTES)))
    first = pickles.read_pickle(stream)
    if not isinstance(first, int) or first != _LEGACY_MAGIC:
        return corrupt(name, "it is a plain pickle, not a torch.save file")
    for _ in range(_LEGACY_PICKLES - 1):  # a legacy file has several pickles, and any of them could be unsafe
        pickles.read_pickle(stream)
    return UnsupportedFile(f"{name} is in the legacy format of torch before 1.6. {RESAVE}")


def _tensor_views(name: str, state: Any) -> dict[str, TensorView]:
    """Check that the unpickled object is a state dict of readable tensors, and return it."""
    if not isinstance(state, dict):
        raise corrupt(name, "it does not hold a dictionary of tensors")
    if len(state) > MAX_TENSORS:
        raise _too_many(name)
    if meta_tensors := [key for key, value in state.items() if value is OtherTensor.META]:
        shown = listing(meta_tensors)
        message = f"{name} has no values for {shown}, because the weights were saved from the meta device."
        raise FileFault("weights-missing", name, message, "Load or gather the weights, and save them again.")
    if unread := [key for key, value in state.items() if value is OtherTensor.UNSUPPORTED]:
        message = f"{name} stores {listing(unread)} in an unsupported form, such as a sparse tensor."
        raise UnsupportedFile(f"{message} Save plain dense tensors.")
    non_tensors = [key for key, value in state.items() if not (isinstance(key, str) and isinstance(value, TensorView))]
    if non_tensors:
        shown = listing(key if isinstance(key, str) else "a number" for key in non_tensors)
        message = f"{name} is a raw training checkpoint, not an export: it has {shown} where tensors are expected."
        raise FileFault("weights-missing", name, message, faults.EXPORT_HINT)
    return state


def _too_many(name: str) -> FileFault:
    return faults.over_limit(name, "contains too many objects", f"{MAX_TENSORS:,} tensors")


def _open_archive(source: Source, name: str) -> Archive:
    try:
        return Archive(source, name)
    except NoDirectory:
        nbytes = source.size(name)
        raise truncated(name, nbytes, max(_minimum_size(source, name), nbytes + 1), exact=False) from None


def _minimum_size(source: Source, name: str) -> int:
    """Return a lower bound on a truncated file's full size, from the storages that the pickle at its start lists."""
    first_bytes = source.read(name, 0, min(source.size(name), _TRUNCATED_PICKLE_BYTES))
    try:
        start: int = LOCAL_HEADER.size + sum(LOCAL_HEADER.unpack_from(first_bytes)[2:])
        state, _ = split_state(pickles.read_pickle(io.BytesIO(first_bytes[start:])))
    except (struct.error, pickles.BadPickle):
        return 0
    views = [view for view in state.values() if isinstance(view, TensorView)] if isinstance(state, dict) else []
    return start + sum({view.storage: view.storage_bytes for view in views}.values())


def _check_records(archive: Archive) -> None:
    """Check the small entries that torch reads before the pickle."""
    records = {key: archive.verify(key, archive.read(key)) for key in _RECORDS if key in archive.entries}
    if not records.keys() & {"version", ".data/version"}:
        raise corrupt(archive.name, "its zip archive has no version entry")
    if invalid := [key for key, data in records.items() if not re.fullmatch(_RECORDS[key], data)]:
        raise corrupt(archive.name, f"torch cannot read its entry {invalid[0]}")
    if (version := int(records.get(".data/version") or records["version"])) > _NEWEST_VERSION:
        raise UnsupportedFile(f"{archive.name} is in version {version} of torch's format, which is too new. {RESAVE}")
    if records.get("byteorder") == b"big":
        raise UnsupportedFile(f"{archive.name} was saved on a big-endian machine. {RESAVE}")


def _locate_tensor(archive: Archive, key: str, view: TensorView) -> StoredTensor:
    """Find the tensor's bytes in the file, and check that they fit in its storage."""
    entry = f"data/{view.storage}"
    offset_bytes = view.offset * BITS[view.dtype] // 8
    strides = None if _is_contiguous(view) else view.strides
    tensor = StoredTensor(key, view.dtype, view.shape, archive.name, archive.start(entry) + offset_bytes, strides)
    capacity = archive.entries[entry].file_size
    # A stride of 0 could turn a few bytes into a tensor of any size.
    if offset_bytes + tensor.span > capacity or tensor.nbytes > capacity:
        raise corrupt(archive.name, f"{clip(key)} is larger than its storage")
    if view.storage_bytes != capacity:
        raise corrupt(archive.name, f"the storage of {clip(key)} does not have the size that the pickle declares")
    return tensor


def _checksums(archive: Archive, views: dict[str, TensorView]) -> Iterator[Checksum]:
    tensor_in = {f"data/{view.storage}": key for key, view in views.items()}  # several tensors may share a storage
    for entry, key in tensor_in.items():
        if (info := archive.entries[entry]).CRC:  # 0 means that checksums were turned off in torch
            yield Checksum(StoredTensor(key, "U8", (info.file_size,), archive.name, archive.start(entry)), info.CRC)


def _is_contiguous(view: TensorView) -> bool:
    expected = 1
    for length, stride in zip(reversed(view.shape), reversed(view.strides), strict=True):
        if length != 1 and stride != expected:
            return 0 in view.shape  # the strides of an empty tensor do not matter
        expected *= length
    return True
