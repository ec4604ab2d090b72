"""A folder on this machine as a Source."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from eagle3_spec.caching import cached_property
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.faults import truncated, unreadable
from eagle3_spec.io.sources.base import CHUNK_BYTES, Source


def _version(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns  # a copy can keep the mtime


class LocalSource(Source):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sizes: dict[str, int] = {}
        self._versions: dict[str, tuple[int, ...] | None] = {}

    @cached_property
    def names(self) -> list[str]:
        try:
            return sorted(entry.name for entry in os.scandir(self.folder) if not os.path.isdir(entry))  # noqa: PTH112
        except OSError as error:
            raise CannotCheckError(f"Cannot list {self.folder}: {error.strerror}. Check its permissions.") from None

    def size(self, name: str) -> int:
        """As it was at first. If it changes, `changed_files` says so."""
        if name not in self._sizes:
            self._sizes[name] = self._measure(name)
        return self._sizes[name]

    def _measure(self, name: str) -> int:
        try:
            status = self.path(name).stat()
        except OSError as error:
            broken = self.path(name).is_symlink() and isinstance(error, FileNotFoundError)
            raise unreadable(name, "it is a symbolic link to nothing" if broken else error.strerror) from None
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would block for ever
            raise unreadable(name, "it is not a regular file")
        return status.st_size

    def read(self, name: str, start: int, length: int) -> bytes:
        try:
            with self.path(name).open("rb") as file:
                file.seek(start)
                data = file.read(length)
        except OSError as error:
            raise unreadable(name, error.strerror) from None
        if len(data) < length:
            raise truncated(name, self._measure(name), start + length, exact=False)
        return data

    def chunks(self, name: str, start: int, stop: int) -> Iterator[memoryview]:
        buffer = memoryview(bytearray(min(CHUNK_BYTES, stop - start)))
        try:
            with self.path(name).open("rb") as file:
                file.seek(start)
                for position in range(start, stop, CHUNK_BYTES):
                    chunk = buffer[: stop - position]
                    if file.readinto(chunk) < len(chunk):
                        raise truncated(name, self._measure(name), stop, exact=False)
                    yield chunk
        except OSError as error:
            raise unreadable(name, error.strerror) from None

    def path(self, name: str) -> Path:
        if name not in self._versions:
            self._versions.setdefault(name, _version(self.folder / name))
        return self.folder / name

    def changed_files(self) -> list[str]:
        return [name for name, version in self._versions.items() if _version(self.folder / name) != version]

    def tree(self) -> tuple[list[str], list[str]]:
        """Links that lead out of the folder are left out, because they could publish a private file."""
        root = self.folder.resolve()
        roots = [root, *([root.parent.parent] if root.parent.name == "snapshots" else [])]  # the Hub's cache
        inside: list[str] = []
        outside: list[str] = []
        for parent, folders, files in os.walk(root):
            links = [name for name in folders if Path(parent, name).is_symlink()]
            folders[:] = [name for name in folders if name not in (".git", ".cache")]
            for path in (Path(parent, name) for name in (*files, *links)):
                is_own = path.is_file() and any(path.resolve().is_relative_to(allowed) for allowed in roots)
                (inside if is_own else outside).append(path.relative_to(root).as_posix())
        return sorted(inside), sorted(outside)
