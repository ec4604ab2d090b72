"""Read and write safetensors headers.

The reader accepts the same files as the safetensors library. Unlike the library, it reads by byte range and explains
why it rejects a file.
"""

import json
import re
from collections import Counter
from typing import Any, NamedTuple

from eagle3_spec.io import faults
from eagle3_spec.io.containers.base import Contents
from eagle3_spec.io.faults import FileFault, corrupt, truncated
from eagle3_spec.io.jsondoc import check_values
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.tensors.stored import BITS, MAX_TENSORS, StoredTensor
from eagle3_spec.wording import clip, count, listing, show

MAX_HEADER_BYTES = 100_000_000
METADATA = "__metadata__"
_FIELDS = ("dtype", "shape", "data_offsets")
_MAX_UNSIGNED = 2**64 - 1
_MAX_ENTRY_DEPTH = 126
_VALUES_PER_TENSOR = 12
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class _Pairs(tuple[tuple[str, Any], ...]):
    """A JSON object as (key, value) pairs, which keeps any duplicate keys."""


class _Entry(NamedTuple):
    """The header's description of one tensor. The offsets count from the end of the header."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


def read_safetensors(source: Source, name: str) -> Contents:
    nbytes = source.size(name)
    length = _header_length(name, source.read(name, 0, min(nbytes, faults.SNIFF_BYTES)), nbytes)
    pairs = _parse_header(name, source.read(name, 8, length))
    metadata = _metadata(name, [value for key, value in pairs if key == METADATA])
    entries = {key: _parse_entry(name, key, value) for key, value in pairs if key != METADATA}
    contents = Contents(_locate_tensors(name, entries, 8 + length), metadata=metadata)
    end = 8 + length + sum(tensor.nbytes for tensor in contents.tensors)
    if nbytes < end:
        contents.faults.append(truncated(name, nbytes, end))
    elif nbytes > end:
        contents.faults.append(corrupt(name, f"it has {count(nbytes - end, 'extra byte')} after its last tensor"))
    if duplicates := [key for key, times in Counter(key for key, _ in pairs).items() if times > 1]:
        message = f"The header of {name} has a duplicate name: {listing(duplicates)}. Loaders silently use the last."
        fault = FileFault("file-corrupt", name, message, faults.FETCH_AGAIN, tensors=duplicates, fatal=False)
        contents.faults.append(fault)
    return contents


def _header_length(name: str, first_bytes: bytes, nbytes: int) -> int:
    """Return the header's length. If the length is impossible, raise a FileFault with the most likely cause."""
    length = int.from_bytes(first_bytes[:8], "little")
    if nbytes >= 8 and length <= min(nbytes - 8, MAX_HEADER_BYTES):
        return length
    faults.check_placeholder(name, first_bytes)
    if first_bytes.startswith((b"PK\x03\x04", b"\x80\x02")):
        message = f"{name} is a torch.save file, although its name ends in .safetensors."
        raise FileFault("file-corrupt", name, message, "Rename it to pytorch_model.bin, or export to safetensors.")
    if nbytes < 8:
        raise truncated(name, nbytes, 8, exact=False)
    may_be_real_header = length <= nbytes - 8 or first_bytes[8:9] == b"{"
    if may_be_real_header:
        faults.check_size(name, "declares a header of", length, MAX_HEADER_BYTES)
    if length > MAX_HEADER_BYTES:
        raise corrupt(name, f"it is not a safetensors file, and starts with {first_bytes[:24]!r}")
    raise truncated(name, nbytes, 8 + length, exact=False)


def _parse_header(name: str, raw: bytes) -> _Pairs:
    if raw.count(b'"data_offsets"') > MAX_TENSORS:  # faster than parsing
        raise _too_many(name)
    check_values(name, raw, MAX_TENSORS * _VALUES_PER_TENSOR)
    try:
        text = raw.decode()
        pairs = json.loads(
            text, object_pairs_hook=_Pairs, parse_constant=_reject, parse_int=_integer, parse_float=_float
        )
    except UnicodeDecodeError:
        raise corrupt(name, "its header is not UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise corrupt(name, f"its header is not valid JSON ({clip(str(error))})") from None
    if not isinstance(pairs, _Pairs):
        raise corrupt(name, "its header is not a JSON object")
    if len(pairs) - any(key == METADATA for key, _ in pairs) > MAX_TENSORS:  # the metadata is not a tensor
        raise _too_many(name)
    return pairs


def _too_many(name: str) -> FileFault:
    return faults.over_limit(name, "lists too many tensors", f"{MAX_TENSORS:,}")


def _reject(text: str) -> None:
    raise ValueError(f"{text} is not a JSON value")


def _integer(text: str) -> int | float:
    """Parse an integer like the library, which reads -0 and any number too long for 64 bits as a float."""
    return _float(text) if text == "-0" or len(text) > 20 else int(text)


def _float(text: str) -> float:
    if abs(value := float(text)) == float("inf"):
        _reject(text)
    return value


def _is_text(value: Any) -> bool:
    """Return whether the value is a string that can be encoded as UTF-8."""
    return isinstance(value, str) and not _LONE_SURROGATE.search(value)


def _is_parsable(value: Any, depth: int) -> bool:
    """Return whether the library can parse an unknown field. It ignores such a field, but has to parse it first."""
    if not isinstance(value, list | _Pairs):
        return not isinstance(value, str) or _is_text(value)
    members = [part for pair in value for part in pair] if isinstance(value, _Pairs) else value
    return depth > 0 and all(_is_parsable(member, depth - 1) for member in members)


def _metadata(name: str, values: list[Any]) -> dict[str, str]:
    """Return the header's metadata. `values` has one item for each time that its key occurs."""
    if not values or values == [None]:
        return {}
    if len(values) > 1 or not isinstance(values[0], _Pairs):
        raise corrupt(name, f"{METADATA} is not a single JSON object")
    if not all(_is_text(key) and _is_text(value) for key, value in values[0]):
        raise corrupt(name, f"{METADATA} has a value that is not a string")
    return dict(values[0])


def _is_list_of_sizes(value: Any) -> bool:
    return isinstance(value, list) and all(type(size) is int and 0 <= size <= _MAX_UNSIGNED for size in value)


def _parse_entry(name: str, key: str, value: Any) -> _Entry:
    if isinstance(value, list) and len(value) == len(_FIELDS):  # the library also accepts the fields as a list
        value = _Pairs(zip(_FIELDS, value, strict=True))
    known = [pair for pair in value if pair[0] in _FIELDS] if isinstance(value, _Pairs) else []
    members = dict(known)
    if not _is_text(key) or not len(known) == len(members) == len(_FIELDS):
        raise corrupt(name, f"the entry {clip(key)} needs one dtype, one shape and one data_offsets")
    if len(value) > len(known) and not _is_parsable(value, _MAX_ENTRY_DEPTH):
        raise corrupt(name, f"the entry {clip(key)} is nested too deeply, or contains invalid text")
    dtype, shape, offsets = (members[field] for field in _FIELDS)
    if isinstance(dtype, _Pairs) and len(dtype) == 1 and dtype[0][1] is None:  # the library accepts {"U8": null}
        dtype = dtype[0][0]
    if not isinstance(dtype, str) or dtype not in BITS:
        raise corrupt(name, f"{clip(key)} has the unknown dtype {show(dtype)}")
    if not _is_list_of_sizes(shape) or not _is_list_of_sizes(offsets) or len(offsets) != 2:
        raise corrupt(name, f"the shape or offsets of {clip(key)} are not non-negative integers")
    return _Entry(dtype, tuple(shape), offsets[0], offsets[1])


def _size_in_bits(dtype: str, shape: tuple[int, ...]) -> int | None:
    """Return a tensor's size in bits, or None if computing it overflows 64 bits in the library."""
    total = 1
    for factor in (*shape, BITS[dtype]):
        total *= factor
        if total > _MAX_UNSIGNED:
            return None
    return total


def _locate_tensors(name: str, entries: dict[str, _Entry], data_start: int) -> list[StoredTensor]:
    """Return the tensors in file order, and check that they have no gaps or overlaps between them."""
    tensors = []
    position = 0
    for key, (dtype, shape, start, end) in sorted(entries.items(), key=lambda pair: (pair[1].start, pair[1].end)):
        if start != position:
            problem = "leaves a gap after" if start > position else "overlaps"
            raise corrupt(name, f"{clip(key)} {problem} the bytes before it")
        if _size_in_bits(dtype, shape) != 8 * (end - start):
            raise corrupt(name, f"{clip(key)} has {end - start:,} bytes, which is wrong for {dtype} {show(shape)}")
        tensors.append(StoredTensor(key, dtype, shape, name, data_start + start))
        position = end
    return tensors


def header_bytes(tensors: list[StoredTensor], metadata: dict[str, str]) -> bytes:
    """Return the header of a file that stores these tensors in this order. The output is deterministic."""
    entries: dict[str, Any] = {METADATA: metadata}
    position = 0
    for tensor in tensors:
        offsets = [position, position + tensor.nbytes]
        entries[tensor.name] = dict(zip(_FIELDS, (tensor.dtype, tensor.shape, offsets), strict=True))
        position += tensor.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def aligned_order(tensors: list[StoredTensor]) -> list[StoredTensor]:
    """Sort the tensors by dtype, widest first, so that each starts on a multiple of its element size."""
    return sorted(tensors, key=lambda tensor: -BITS[tensor.dtype])
