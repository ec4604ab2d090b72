"""The Source interface, which lets a reader list and read files without knowing where they are stored."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path

from eagle3_spec.caching import cached_property

# A chunk is small enough to stay in the CPU cache between being read and being processed. With smaller
# chunks, the threads spend more time waiting for the GIL.
CHUNK_BYTES = 2 * 2**20
_SHARED_BUFFERS = 4

Range = tuple[int, int]
"""A byte range as (start, stop). The byte at `stop` is not included."""

Progress = Callable[[str, int, int], None]
"""A callback that receives the name of a task, the work done so far and the total work."""


def no_progress(task: str, done: int, total: int) -> None:
    """Ignore a progress update."""


class Source(ABC):
    """A folder of files that can be read by byte range."""

    revision: str | None = None
    """The Hub commit that every read is pinned to. None if the files do not come from the Hub."""
    may_lack_files: bool = False
    """Whether files may be missing only because they were never downloaded, as in the Hub's cache."""

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The sorted names of the top-level files. The engines do not look in subfolders."""

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def read(self, name: str, start: int, length: int) -> bytes:
        """Return exactly `length` bytes. The caller must first check that the range lies within the file."""

    def read_ranges(self, name: str, ranges: list[Range]) -> Iterator[bytes]:
        """Yield the bytes of many short ranges, in the order of `ranges`."""
        return (self.read(name, start, stop - start) for start, stop in ranges)

    def chunks(self, name: str, start: int, stop: int) -> Iterator[bytes | memoryview]:
        """Yield a long range in chunks of CHUNK_BYTES. Each chunk may be overwritten by the next one."""
        for position in range(start, stop, CHUNK_BYTES):
            yield self.read(name, position, min(CHUNK_BYTES, stop - position))

    def buffer(self, name: str, start: int, length: int) -> memoryview:
        """Return a range as memory that torch can wrap. Do not write to it, because the source may still use it.

        Files are never memory-mapped: if a mapped file is truncated, the process dies with a bus error.
        """
        import numpy as np  # numpy allocates huge pages, which are much faster to fill

        buffer = np.empty(length, np.uint8).data
        self.read_into(name, start, buffer)
        return buffer

    def read_into(self, name: str, start: int, buffer: memoryview) -> None:
        """Fill the buffer with the file's bytes, beginning at `start`."""
        if (path := self.path(name)) is None:
            buffer[:] = self.read(name, start, len(buffer))
            return
        from eagle3_spec.io.threads import read_in_parallel  # concurrent.futures would slow down start-up

        read_in_parallel(path, name, start, buffer)

    @cached_property
    def shared_buffer(self) -> Callable[[str, int, int], memoryview]:
        """A version of `buffer` that caches the last few ranges.

        Reading one row of a transposed tensor needs all of the tensor's bytes, so they should be read only once.
        """
        source = weakref.proxy(self)  # avoids a reference cycle, so the memory is freed together with the source
        return lru_cache(_SHARED_BUFFERS)(lambda name, start, length: source.buffer(name, start, length))

    def path(self, name: str) -> Path | None:
        """Return the file's local path, downloading the file if necessary. Return None for an in-memory source."""
        return None

    def is_on_disk(self, name: str) -> bool:
        """Return whether `path` can return the file without downloading it."""
        return True

    def changed_files(self) -> list[str]:
        """Return the files that were modified, replaced or removed after they were first used."""
        return []

    def tree(self) -> tuple[list[str], list[str]]:
        """Return (the paths of the files, the links that lead outside the folder), including those in subfolders."""
        return self.names, []
