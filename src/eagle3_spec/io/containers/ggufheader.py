"""Read a GGUF file's header by byte range. The gguf package's own reader maps a local file, and has no limits."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from eagle3_spec.io.faults import SNIFF_BYTES, UnsupportedFile, check_placeholder, corrupt, over_limit, truncated
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.tensors.stored import MAX_TENSORS
from eagle3_spec.wording import clip

MAX_HEADER_BYTES, MAX_STRINGS = 100_000_000, 2_000_000
_FIRST_READ, _MAX_READ = 2**15, 2**22
_MAX_KEPT_ITEMS, _MAX_KEPT_BYTES, _MAX_DIMENSIONS, _MAX_KEYS = 64, 2**16, 4, 10_000
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_TYPE_NAMES = "uint8 int8 uint16 int16 uint32 int32 float32 bool string array uint64 int64 float64".split()  # noqa: SIM905


@dataclass(frozen=True)
class LongList:
    """An array that is only counted, such as the tokenizer's."""

    length: int
    start: int
    stop: int
    """Its items lie between these two places in the file."""


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]
    """With the rows first, which is the reverse of the file's order."""
    type_id: int
    offset: int
    """From the start of the data."""


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    types: dict[str, str]
    """The name of each key's type, such as "uint32" or "array of string"."""
    entries: list[Entry]
    end: int


class _Reader:
    def __init__(self, source: Source, name: str) -> None:
        self.source, self.name, self.size = source, name, source.size(name)
        self.position = self.start = self.strings = 0
        self.buffer = b""

    def skip(self, length: int) -> None:
        self.position += length
        if self.position > max(self.size, MAX_HEADER_BYTES):
            raise corrupt(self.name, "its header gives a length far beyond the end of the file")
        if self.position > self.size:
            raise truncated(self.name, self.size, self.position, exact=False)
        if self.position > MAX_HEADER_BYTES:
            raise over_limit(self.name, "has too long a header", f"{MAX_HEADER_BYTES // 10**6} MB")

    def take(self, length: int) -> bytes:
        first = self.position
        self.skip(length)
        if self.position > self.start + len(self.buffer):  # the reads grow, since most of a header is the tokenizer
            wanted = max(length, min(max(first, _FIRST_READ), _MAX_READ))
            self.start, self.buffer = first, self.source.read(self.name, first, min(wanted, self.size - first))
        return self.buffer[first - self.start : self.position - self.start]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def string(self) -> str:
        if (length := self.number("Q")) > _MAX_KEPT_BYTES:
            self.skip(length)
            return ""
        return self.take(length).decode(errors="replace")

    def skip_strings(self, number: int) -> None:
        """A tokenizer has hundreds of thousands, so the inner loop does as little as it can."""
        self.strings += number
        if self.strings > MAX_STRINGS:
            raise over_limit(self.name, "lists too many strings", f"{MAX_STRINGS:,}")
        length_at = _LENGTH.unpack_from
        while number:
            self.skip(self.number("Q"))
            buffer, place, number = self.buffer, self.position - self.start, number - 1
            with suppress(struct.error, OverflowError):  # at the end of the buffer
                while number:
                    place += 8 + length_at(buffer, place)[0]
                    number -= 1
            self.skip(self.start + place - self.position)

    def value(self) -> tuple[Any, str]:
        """Read a value, and return it with the name of its type."""
        if (kind := self.number("I")) == _ARRAY:
            item_kind = self.number("I")
            return self._array(item_kind, self.number("Q")), f"array of {_TYPE_NAMES[item_kind]}"
        return self.string() if kind == _STRING else self.number(self._code(kind)), _TYPE_NAMES[kind]

    def _array(self, kind: int, length: int) -> list[Any] | LongList:
        start = self.position
        if kind == _STRING:
            self.skip_strings(length)
            return LongList(length, start, self.position)
        code = self._code(kind)
        if length <= _MAX_KEPT_ITEMS:
            return list(struct.unpack(f"<{length}{code}", self.take(length * struct.calcsize(code))))
        self.skip(length * struct.calcsize(code))
        return LongList(length, start, self.position)

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:  # llama.cpp refuses an array of arrays too
            raise corrupt(self.name, f"its metadata holds a value of the unknown type {kind}")
        return _NUMBERS[kind]

    def entry(self) -> Entry:
        name, dimensions = self.string(), self.number("I")
        if dimensions > _MAX_DIMENSIONS:
            raise corrupt(self.name, f"{clip(name)} has {dimensions:,} dimensions")
        *shape, type_id, offset = struct.unpack(f"<{dimensions}QIQ", self.take(8 * dimensions + 12))
        return Entry(name, tuple(shape[::-1]), type_id, offset)


def read_header(source: Source, name: str) -> Header:
    reader = _Reader(source, name)
    check_placeholder(name, source.read(name, 0, min(reader.size, SNIFF_BYTES)))
    if not b"GGUF".startswith(reader.take(min(reader.size, 4))):
        raise corrupt(name, "it does not start as a GGUF file does")
    _check_version(name, reader.number("I"))
    tensors, keys = reader.number("Q"), reader.number("Q")
    if tensors > MAX_TENSORS or keys > _MAX_KEYS:
        raise over_limit(name, "lists too many tensors or keys", f"{MAX_TENSORS:,} and {_MAX_KEYS:,}")
    metadata: dict[str, Any] = {}
    types = {}
    for _ in range(keys):
        if (key := reader.string()) in metadata:
            raise corrupt(name, f"its metadata has the key {clip(key)} twice")
        metadata[key], types[key] = reader.value()
    return Header(metadata, types, [reader.entry() for _ in range(tensors)], reader.position)


def read_strings(source: Source, name: str, strings: LongList) -> Iterator[bytes]:
    """Read an array of strings that `read_header` has only counted."""
    raw, length_at, place = source.read(name, strings.start, strings.stop - strings.start), _LENGTH.unpack_from, 0
    with suppress(struct.error):  # the file has changed, which the caller's check for that reports
        while place < len(raw):
            first = place + _LENGTH.size
            place = first + length_at(raw, place)[0]
            yield raw[first:place]


def _check_version(name: str, version: int) -> None:
    if version in (2 << 24, 3 << 24):
        raise UnsupportedFile(f"{name} is a big-endian GGUF, which eagle3-spec does not read.")
    if 3 < version < 100:
        raise UnsupportedFile(f"{name} has the GGUF version {version}, and eagle3-spec reads only 2 and 3.")
    if version not in (2, 3):
        raise corrupt(name, f"it gives the GGUF version {version}, which llama.cpp does not read")
