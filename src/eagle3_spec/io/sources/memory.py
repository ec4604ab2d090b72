"""Files that exist only as bytes, as a Source."""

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
