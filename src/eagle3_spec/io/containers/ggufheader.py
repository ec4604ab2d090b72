"""Read a GGUF file's header by byte range. The gguf package's reader needs a local file, and has no size limits."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from eagle3_spec.io.faults import SNIFF_BYTES, UnsupportedFile, check_placeholder, corrupt, over_limit, truncated
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.tensors.stored import MAX_TENSORS
from eagle3_spec.wording import clip

MAX_HEADER_BYTES = 100_000_000
MAX_STRINGS = 2_000_000
_MAX_KEYS = 10_000
_MAX_DIMENSIONS = 4
_MIN_READ_BYTES = 2**15
_MAX_READ_BYTES = 2**22
# Longer arrays and strings are skipped.
_MAX_KEPT_ITEMS = 64
_MAX_KEPT_BYTES = 2**16
# GGUF's ids for the types of metadata values.
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_STRUCT_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_TYPE_NAMES = "uint8 int8 uint16 int16 uint32 int32 float32 bool string array uint64 int64 float64".split()  # noqa: SIM905


@dataclass(frozen=True)
class LongList:
    """An array whose items were counted but not read, such as the list of tokens."""

    length: int
    start: int
    stop: int
    """The items are stored between the file offsets `start` and `stop`."""


@dataclass(frozen=True)
class Entry:
    """The header's description of one tensor."""

    name: str
    shape: tuple[int, ...]
    """The shape in torch's order, which is the reverse of the order in the file."""
    type_id: int
    offset: int
    """The position in bytes, counted from the start of the tensor data."""


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    types: dict[str, str]
    """The name of each key's type, such as "uint32" or "array of string"."""
    entries: list[Entry]
    end: int
    """The file offset at which the header ends."""


class _Reader:
    """A buffered cursor over the header, which checks every length before it reads."""

    def __init__(self, source: Source, name: str) -> None:
        self.source = source
        self.name = name
        self.size = source.size(name)
        self.position = 0
        self.buffer = b""
        self.buffer_start = 0
        self.strings_seen = 0

    def skip(self, length: int) -> None:
        self.position += length
        if self.position > max(self.size, MAX_HEADER_BYTES):
            raise corrupt(self.name, "its header declares a length that goes far beyond the end of the file")
        if self.position > self.size:
            raise truncated(self.name, self.size, self.position, exact=False)
        if self.position > MAX_HEADER_BYTES:
            raise over_limit(self.name, "has a very long header", f"{MAX_HEADER_BYTES // 10**6} MB")

    def take(self, length: int) -> bytes:
        first = self.position
        self.skip(length)
        if self.position > self.buffer_start + len(self.buffer):
            # Each read is larger than the last, because the tokenizer can make a header very long.
            wanted = max(length, min(max(first, _MIN_READ_BYTES), _MAX_READ_BYTES))
            self.buffer = self.source.read(self.name, first, min(wanted, self.size - first))
            self.buffer_start = first
        return self.buffer[first - self.buffer_start : self.position - self.buffer_start]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def string(self) -> str:
        if (length := self.number("Q")) > _MAX_KEPT_BYTES:
            self.skip(length)
            return ""
        return self.take(length).decode(errors="replace")

    def skip_strings(self, count: int) -> None:
        """Skip an array of strings. A tokenizer has hundreds of thousands, so the inner loop must stay minimal."""
        self.strings_seen += count
        if self.strings_seen > MAX_STRINGS:
            raise over_limit(self.name, "lists too many strings", f"{MAX_STRINGS:,}")
        length_at = _LENGTH.unpack_from
        while count:
            self.skip(self.number("Q"))  # reading this string's length refills the buffer
            count -= 1
            buffer = self.buffer
            offset = self.position - self.buffer_start
            with suppress(struct.error, OverflowError):  # raised at the end of the buffer
                while count:
                    offset += 8 + length_at(buffer, offset)[0]
                    count -= 1
            self.skip(self.buffer_start + offset - self.position)

    def value(self) -> tuple[Any, str]:
        """Read a value, and return it with the name of its type."""
        if (type_id := self.number("I")) == _ARRAY:
            item_type_id = self.number("I")
            return self._array(item_type_id, self.number("Q")), f"array of {_TYPE_NAMES[item_type_id]}"
        value = self.string() if type_id == _STRING else self.number(self._struct_code(type_id))
        return value, _TYPE_NAMES[type_id]

    def _array(self, type_id: int, length: int) -> list[Any] | LongList:
        start = self.position
        if type_id == _STRING:
            self.skip_strings(length)
            return LongList(length, start, self.position)
        code = self._struct_code(type_id)
        if length <= _MAX_KEPT_ITEMS:
            return list(struct.unpack(f"<{length}{code}", self.take(length * struct.calcsize(code))))
        self.skip(length * struct.calcsize(code))
        return LongList(length, start, self.position)

    def _struct_code(self, type_id: int) -> str:
        if type_id not in _STRUCT_CODES:  # llama.cpp rejects an array of arrays too
            raise corrupt(self.name, f"its metadata has a value of the unknown type {type_id}")
        return _STRUCT_CODES[type_id]

    def entry(self) -> Entry:
        name = self.string()
        dimensions = self.number("I")
        if dimensions > _MAX_DIMENSIONS:
            raise corrupt(self.name, f"{clip(name)} has {dimensions:,} dimensions")
        *shape, type_id, offset = struct.unpack(f"<{dimensions}QIQ", self.take(8 * dimensions + 12))
        return Entry(name, tuple(shape[::-1]), type_id, offset)


def read_header(source: Source, name: str) -> Header:
    reader = _Reader(source, name)
    check_placeholder(name, source.read(name, 0, min(reader.size, SNIFF_BYTES)))
    if not b"GGUF".startswith(reader.take(min(reader.size, 4))):  # if the file is just "GG", the next read fails
        raise corrupt(name, "it does not start with the GGUF magic bytes")
    _check_version(name, reader.number("I"))
    tensor_count = reader.number("Q")
    key_count = reader.number("Q")
    if tensor_count > MAX_TENSORS or key_count > _MAX_KEYS:
        raise over_limit(name, "lists too many tensors or keys", f"{MAX_TENSORS:,} tensors and {_MAX_KEYS:,} keys")
    metadata: dict[str, Any] = {}
    types = {}
    for _ in range(key_count):
        if (key := reader.string()) in metadata:
            raise corrupt(name, f"its metadata has the key {clip(key)} twice")
        metadata[key], types[key] = reader.value()
    return Header(metadata, types, [reader.entry() for _ in range(tensor_count)], reader.position)


def read_strings(source: Source, name: str, strings: LongList) -> Iterator[bytes]:
    """Read an array of strings that `read_header` has only counted."""
    raw = source.read(name, strings.start, strings.stop - strings.start)
    length_at = _LENGTH.unpack_from
    offset = 0
    with suppress(struct.error):  # the file changed after its header was read, which `unchanged` reports
        while offset < len(raw):
            first = offset + _LENGTH.size
            offset = first + length_at(raw, offset)[0]
            yield raw[first:offset]


def _check_version(name: str, version: int) -> None:
    if version in (2 << 24, 3 << 24):  # 2 or 3 with its bytes reversed
        raise UnsupportedFile(f"{name} is a big-endian GGUF, which eagle3-spec does not read.")
    if 3 < version < 100:
        raise UnsupportedFile(f"{name} uses GGUF version {version}, but eagle3-spec reads only versions 2 and 3.")
    if version not in (2, 3):
        raise corrupt(name, f"it declares GGUF version {version}, which llama.cpp does not read")
