"""A Source lists files, gives their sizes and reads byte ranges. No rule knows where they lie."""

import io
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.faults import FileFault, truncated

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

Progress = Callable[[str, int, int], None]
"""Told the task's name, the work done and the work in all."""


def no_progress(task: str, done: int, total: int) -> None:
    """For callers that do not watch."""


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
        """Exactly these bytes. The caller has held the range against the file's size."""

    @abstractmethod
    def path(self, name: str) -> Path:
        """The whole file on this machine, downloaded if need be."""

    def tree(self) -> tuple[list[str], list[str]]:
        """Every file at any depth, and apart from them those that a copy must leave out."""
        return self.names, []


class LocalSource(Source):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def names(self) -> list[str]:
        try:
            return sorted(entry.name for entry in os.scandir(self.folder) if not os.path.isdir(entry))  # noqa: PTH112
        except OSError as error:
            raise CannotCheckError(f"Cannot list {self.folder}: {error.strerror}. Check its permissions.") from None

    def size(self, name: str) -> int:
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
            raise truncated(name, self.size(name), start + length, exact=False)
        return data

    def path(self, name: str) -> Path:
        return self.folder / name

    def tree(self) -> tuple[list[str], list[str]]:
        """A link that leads out of the folder could put a private file into what is published."""
        root = self.folder.resolve()
        homes = [root, *([root.parent.parent] if root.parent.name == "snapshots" else [])]  # the Hub's cache
        inside: list[str] = []
        outside: list[str] = []
        for parent, folders, files in os.walk(root):
            links = [name for name in folders if Path(parent, name).is_symlink()]
            folders[:] = [name for name in folders if name not in (".git", ".cache")]
            for path in (Path(parent, name) for name in (*files, *links)):
                is_own = path.is_file() and any(path.resolve().is_relative_to(home) for home in homes)
                (inside if is_own else outside).append(path.relative_to(root).as_posix())
        return sorted(inside), sorted(outside)


class MemorySource(Source):
    """Files that exist only as bytes."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self._files = files

    @property
    def names(self) -> list[str]:
        return sorted(self._files)

    def size(self, name: str) -> int:
        return len(self._files[name])

    def read(self, name: str, start: int, length: int) -> bytes:
        return self._files[name][start : start + length]

    def path(self, name: str) -> Path:
        raise CannotCheckError(f"{name} is not on disk.")


def unreadable(name: str, reason: str | None) -> FileFault:
    hint = "Check its permissions. If it was copied from the Hub's cache, copy with `cp -L` to follow the links."
    return FileFault("file-unreadable", name, f"{name} cannot be read: {reason}.", hint)


class RangeFile(io.RawIOBase):
    """A seekable view of one file, for readers such as zipfile. `guard` sees each read's length first."""

    def __init__(self, source: Source, name: str, guard: Callable[[int], None]) -> None:
        self._source, self._name, self._guard = source, name, guard
        self._size = source.size(name)
        self._position = 0

    def readable(self) -> bool:
        return True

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

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
