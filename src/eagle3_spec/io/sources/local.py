"""A folder on this machine as a Source."""

import os
import stat
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

from eagle3_spec.caching import cached_property
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.faults import truncated, unreadable
from eagle3_spec.io.sources.base import CHUNK_BYTES, Source


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None


def _has_changed(then: os.stat_result | None, now: os.stat_result | None) -> bool:
    if then is None or now is None:
        return then is not now
    content, attributes = (
        attrgetter("st_ino", "st_size", "st_mtime_ns"),
        attrgetter("st_nlink", "st_mode", "st_uid", "st_gid"),
    )
    # A copy can restore the mtime, but not the ctime. That also moves with a new hard link, mode or owner.
    return content(then) != content(now) or (
        then.st_ctime_ns != now.st_ctime_ns and attributes(then) == attributes(now)
    )


class LocalSource(Source):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sizes: dict[str, int] = {}
        self._seen: dict[str, os.stat_result | None] = {}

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
        if name not in self._seen:
            self._seen.setdefault(name, _status(self.folder / name))
        return self.folder / name

    def changed_files(self) -> list[str]:
        return [name for name, then in self._seen.items() if _has_changed(then, _status(self.folder / name))]

    def tree(self) -> tuple[list[str], list[str]]:
        """Links that lead out of the folder are left out, because they could publish a private file.

        The folders .git and .cache are listed by their names, with a slash at the end, and are not searched.
        """
        root = self.folder.resolve()
        roots = [root, *([root.parent.parent] if root.parent.name == "snapshots" else [])]  # the Hub's cache
        inside: list[str] = []
        outside: list[str] = []
        for parent, folders, files in os.walk(root):
            links = [name for name in folders if Path(parent, name).is_symlink()]
            hidden = [name for name in folders if name in (".git", ".cache") and name not in links]
            inside += [f"{Path(parent, name).relative_to(root).as_posix()}/" for name in hidden]
            folders[:] = [name for name in folders if name not in hidden]
            for path in (Path(parent, name) for name in (*files, *links)):
                is_own = path.is_file() and any(path.resolve().is_relative_to(allowed) for allowed in roots)
                (inside if is_own else outside).append(path.relative_to(root).as_posix())
        return sorted(inside), sorted(outside)
