"""The safetensors header, read without the library: by byte range, and with a reason for each refusal."""

import json
import re
from collections import Counter
from typing import Any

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
    """A JSON object, with its repeated keys."""


def read_safetensors(source: Source, name: str) -> Contents:
    nbytes = source.size(name)
    length = _header_length(name, source.read(name, 0, min(nbytes, faults.SNIFF_BYTES)), nbytes)
    pairs = _parse(name, source.read(name, 8, length))
    metadata = _metadata(name, [value for key, value in pairs if key == METADATA])
    entries = {key: _entry(name, key, value) for key, value in pairs if key != METADATA}
    contents = Contents(_locate_tensors(name, entries, 8 + length), metadata=metadata)
    end = 8 + length + sum(tensor.nbytes for tensor in contents.tensors)
    if nbytes < end:
        contents.faults.append(truncated(name, nbytes, end))
    elif nbytes > end:
        contents.faults.append(corrupt(name, f"{count(nbytes - end, 'byte')} follow its last tensor"))
    if repeated := [key for key, times in Counter(key for key, _ in pairs).items() if times > 1]:
        message = f"The header of {name} has a duplicate name: {listing(repeated)}. Loaders silently take the last."
        fault = FileFault("file-corrupt", name, message, faults.FETCH_AGAIN, tensors=repeated, fatal=False)
        contents.faults.append(fault)
    return contents


def _header_length(name: str, head: bytes, nbytes: int) -> int:
    length = int.from_bytes(head[:8], "little")
    if nbytes >= 8 and length <= min(nbytes - 8, MAX_HEADER_BYTES):
        return length
    faults.check_placeholder(name, head)
    if head.startswith((b"PK\x03\x04", b"\x80\x02")):
        message = f"{name} is a torch.save file under a safetensors name."
        raise FileFault("file-corrupt", name, message, "Name it pytorch_model.bin, or export to safetensors.")
    if nbytes < 8:
        raise truncated(name, nbytes, 8, exact=False)
    if length <= nbytes - 8 or head[8:9] == b"{":
        faults.check_size(name, "declares a header of", length, MAX_HEADER_BYTES)
    if length > MAX_HEADER_BYTES:
        raise corrupt(name, f"it is not a safetensors file, and starts with {head[:24]!r}")
    raise truncated(name, nbytes, 8 + length, exact=False)


def _parse(name: str, raw: bytes) -> _Pairs:
    if raw.count(b'"data_offsets"') > MAX_TENSORS:  # quicker than parsing
        raise _too_many(name)
    check_values(name, raw, MAX_TENSORS * _VALUES_PER_TENSOR)
    try:
        text = raw.decode()
        pairs = json.loads(
            text, object_pairs_hook=_Pairs, parse_constant=_refuse, parse_int=_integer, parse_float=_float
        )
    except UnicodeDecodeError:
        raise corrupt(name, "its header is not UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise corrupt(name, f"its header is not valid JSON ({clip(str(error))})") from None
    if not isinstance(pairs, _Pairs):
        raise corrupt(name, "its header is not a JSON object")
    if len(pairs) - any(key == METADATA for key, _ in pairs) > MAX_TENSORS:
        raise _too_many(name)
    return pairs


def _too_many(name: str) -> FileFault:
    return faults.over_limit(name, "lists too many tensors", f"{MAX_TENSORS:,}")


def _refuse(text: str) -> None:
    raise ValueError(f"{text} is not a JSON value")


def _integer(text: str) -> int | float:
    return _float(text) if text == "-0" or len(text) > 20 else int(text)  # the library reads these as floats


def _float(text: str) -> float:
    if abs(value := float(text)) == float("inf"):
        _refuse(text)
    return value


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not _LONE_SURROGATE.search(value)


def _is_parsable(value: Any, depth: int) -> bool:
    """Whether the library can parse an unknown field. It must, although it then ignores the value."""
    if not isinstance(value, list | _Pairs):
        return not isinstance(value, str) or _is_text(value)
    members = [part for pair in value for part in pair] if isinstance(value, _Pairs) else value
    return depth > 0 and all(_is_parsable(member, depth - 1) for member in members)


def _metadata(name: str, values: list[Any]) -> dict[str, str]:
    if not values or values == [None]:
        return {}
    if len(values) > 1 or not isinstance(values[0], _Pairs):
        raise corrupt(name, f"{METADATA} is not one object")
    if not all(_is_text(key) and _is_text(value) for key, value in values[0]):
        raise corrupt(name, f"{METADATA} holds a value that is not a string")
    return dict(values[0])


def _is_sizes(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int and 0 <= item <= _MAX_UNSIGNED for item in value)


def _entry(name: str, key: str, value: Any) -> tuple[str, tuple[int, ...], int, int]:
    if isinstance(value, list) and len(value) == len(_FIELDS):  # the library also takes them as a list
        value = _Pairs(zip(_FIELDS, value, strict=True))
    known = [pair for pair in value if pair[0] in _FIELDS] if isinstance(value, _Pairs) else []
    members = dict(known)
    if not _is_text(key) or not len(known) == len(members) == len(_FIELDS):
        raise corrupt(name, f"the entry {clip(key)} needs one dtype, one shape and one data_offsets")
    if len(value) > len(known) and not _is_parsable(value, _MAX_ENTRY_DEPTH):
        raise corrupt(name, f"the entry {clip(key)} is nested too deeply, or holds invalid text")
    dtype, shape, offsets = (members[field] for field in _FIELDS)
    if isinstance(dtype, _Pairs) and len(dtype) == 1 and dtype[0][1] is None:  # and it takes {"U8": null} for "U8"
        dtype = dtype[0][0]
    if not isinstance(dtype, str) or dtype not in BITS:
        raise corrupt(name, f"{clip(key)} has the unknown dtype {show(dtype)}")
    if not _is_sizes(shape) or not _is_sizes(offsets) or len(offsets) != 2:
        raise corrupt(name, f"the shape or offsets of {clip(key)} are not whole numbers of 0 or more")
    return dtype, tuple(shape), offsets[0], offsets[1]


def _bits(dtype: str, shape: tuple[int, ...]) -> int | None:
    total = 1
    for factor in (*shape, BITS[dtype]):
        total *= factor
        if total > _MAX_UNSIGNED:
            return None
    return total


def _locate_tensors(
    name: str, entries: dict[str, tuple[str, tuple[int, ...], int, int]], base: int
) -> list[StoredTensor]:
    tensors, position = [], 0
    for key, (dtype, shape, start, end) in sorted(entries.items(), key=lambda item: item[1][2:]):
        if start != position:
            fault = "leaves a gap after" if start > position else "overlaps"
            raise corrupt(name, f"{clip(key)} {fault} the bytes before it")
        if _bits(dtype, shape) != 8 * (end - start):
            raise corrupt(name, f"{clip(key)} has {end - start:,} bytes, which is not {dtype} {show(shape)}")
        tensors.append(StoredTensor(key, dtype, shape, name, base + start))
        position = end
    return tensors


def header_bytes(tensors: list[StoredTensor], metadata: dict[str, str]) -> bytes:
    """The start of a file that holds these tensors in this order. The same input gives the same bytes."""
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
    """Widest types first, so that each tensor starts on a multiple of its element size."""
    return sorted(tensors, key=lambda tensor: -BITS[tensor.dtype])
