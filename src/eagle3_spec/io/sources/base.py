"""A Source lists files, gives their sizes and reads byte ranges. Its readers do not know where the files are."""

import io
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path

from eagle3_spec.caching import cached_property

# Small enough to stay in the processor's cache between the read and the work on it.
CHUNK_BYTES = 512 * 1024
_SHARED_BUFFERS = 4

Range = tuple[int, int]
"""The first byte, and the one after the last."""

Progress = Callable[[str, int, int], None]
"""Called with the task's name, the work done and the total work."""


def no_progress(task: str, done: int, total: int) -> None:
    """The default for callers that show no progress."""


class Source(ABC):
    revision: str | None = None
    """The commit that every read is pinned to, on the Hub."""
    partial: bool = False
    """True for the Hub's cache, where a file may be absent because it was never downloaded."""

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The files at the top level, sorted. Engines look no deeper."""

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def read(self, name: str, start: int, length: int) -> bytes:
        """Exactly these bytes. The caller has checked the range against the file's size."""

    def read_ranges(self, name: str, ranges: list[Range]) -> Iterator[bytes]:
        """Many short ranges, in the order given."""
        return (self.read(name, start, stop - start) for start, stop in ranges)

    def chunks(self, name: str, start: int, stop: int) -> Iterator[bytes | memoryview]:
        """A long range, in pieces of CHUNK_BYTES. Each piece is valid only until the next is asked for."""
        for position in range(start, stop, CHUNK_BYTES):
            yield self.read(name, position, min(CHUNK_BYTES, stop - position))

    def buffer(self, name: str, start: int, length: int) -> memoryview:
        """A range as memory that torch can wrap. It may be the source's own, so nothing may write to it.

        A file is read and never mapped: if a mapped file is cut short, the system ends the process with a bus error.
        """
        import numpy as np  # it asks the system for large pages, which are much quicker to fill

        buffer = np.empty(length, np.uint8).data
        self.read_into(name, start, buffer)
        return buffer

    def read_into(self, name: str, start: int, buffer: memoryview) -> None:
        """Fill the buffer with the bytes from `start` on."""
        if (path := self.path(name)) is None:
            buffer[:] = self.read(name, start, len(buffer))
            return
        from eagle3_spec.io.sources.parallel import read_in_parallel  # kept off the usual path, for start-up time

        read_in_parallel(path, name, start, buffer)

    @cached_property
    def shared_buffer(self) -> Callable[[str, int, int], memoryview]:
        """Like `buffer`, but it keeps the last few ranges, for a tensor whose rows are spread over all its bytes."""
        source = weakref.proxy(self)  # without a cycle, the memory is freed as soon as the source is
        return lru_cache(_SHARED_BUFFERS)(lambda name, start, length: source.buffer(name, start, length))

    def path(self, name: str) -> Path | None:
        """The file on this machine, downloaded if need be. None for a source without files."""
        return None

    def changed_files(self) -> list[str]:
        """The files that have been written to, replaced or removed since they were first used."""
        return []

    def tree(self) -> tuple[list[str], list[str]]:
        """The files at any depth that a copy should take, and those that it must leave out."""
        return self.names, []


class RangeFile(io.RawIOBase):
    """A seekable view of one file, for readers such as zipfile. `guard` sees each read's length first."""

    def __init__(self, source: Source, name: str, guard: Callable[[int], None]) -> None:
        self._source, self._name, self._guard = source, name, guard
        self._size = source.size(name)
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError("a position before the file's start")
        self._position = position
        return position

    def read(self, size: int = -1, /) -> bytes:
        left = max(self._size - self._position, 0)
        length = left if size < 0 else min(size, left)
        self._guard(length)
        data = self._source.read(self._name, self._position, length) if length else b""
        self._position += length
        return data
