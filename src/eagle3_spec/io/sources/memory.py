"""Files that exist only as bytes, as a Source."""

from collections.abc import Iterator
from pathlib import Path

from eagle3_spec.io.sources.base import Source


class MemorySource(Source):
    def __init__(self, files: dict[str, bytes]) -> None:
        self._files = files

    @property
    def names(self) -> list[str]:
        return sorted(self._files)

    def size(self, name: str) -> int:
        return len(self._files[name])

    def read(self, name: str, start: int, length: int) -> bytes:
        return self._files[name][start : start + length]


class WithFile(Source):
    """Another source, with one of its files replaced."""

    def __init__(self, original: Source, name: str, data: bytes) -> None:
        self._original, self._replaced = original, MemorySource({name: data})
        self.revision, self.partial = original.revision, original.partial

    def _holder(self, name: str) -> Source:
        return self._replaced if name in self._replaced.names else self._original

    @property
    def names(self) -> list[str]:
        return self._original.names

    def size(self, name: str) -> int:
        return self._holder(name).size(name)

    def read(self, name: str, start: int, length: int) -> bytes:
        return self._holder(name).read(name, start, length)

    def chunks(self, name: str, start: int, stop: int) -> Iterator[bytes | memoryview]:
        return self._holder(name).chunks(name, start, stop)

    def path(self, name: str) -> Path | None:
        return self._holder(name).path(name)

    def changed_files(self) -> list[str]:
        return self._original.changed_files()

    def tree(self) -> tuple[list[str], list[str]]:
        return self._original.tree()
