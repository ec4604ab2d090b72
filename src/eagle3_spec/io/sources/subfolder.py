"""A folder within another Source."""

from collections.abc import Iterator
from pathlib import Path

from eagle3_spec.caching import cached_property
from eagle3_spec.io.sources.base import Range, Source


class Subfolder(Source):
    def __init__(self, whole: Source, folder: str) -> None:
        self._whole, self._prefix = whole, f"{folder}/"
        self.revision, self.partial = whole.revision, whole.partial

    @cached_property
    def _files(self) -> list[str]:
        return [name.removeprefix(self._prefix) for name in self._whole.tree()[0] if name.startswith(self._prefix)]

    @property
    def names(self) -> list[str]:
        return [name for name in self._files if "/" not in name]

    def tree(self) -> tuple[list[str], list[str]]:
        return self._files, []

    def changed_files(self) -> list[str]:
        return self._whole.changed_files()

    def size(self, name: str) -> int:
        return self._whole.size(self._prefix + name)

    def read(self, name: str, start: int, length: int) -> bytes:
        return self._whole.read(self._prefix + name, start, length)

    def read_ranges(self, name: str, ranges: list[Range]) -> Iterator[bytes]:
        return self._whole.read_ranges(self._prefix + name, ranges)

    def chunks(self, name: str, start: int, stop: int) -> Iterator[bytes | memoryview]:
        return self._whole.chunks(self._prefix + name, start, stop)

    def path(self, name: str) -> Path | None:
        return self._whole.path(self._prefix + name)
