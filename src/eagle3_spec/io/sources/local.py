"""The Source for a folder on this machine."""

import os
import stat
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

from eagle3_spec.caching import cached_property
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.faults import truncated, unreadable
from eagle3_spec.io.sources.base import CHUNK_BYTES, Source

_CONTENT_FIELDS = attrgetter("st_ino", "st_size", "st_mtime_ns")
_ATTRIBUTE_FIELDS = attrgetter("st_nlink", "st_mode", "st_uid", "st_gid")


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None


def _has_changed(before: os.stat_result | None, now: os.stat_result | None) -> bool:
    if before is None or now is None:
        return before is not now
    if _CONTENT_FIELDS(before) != _CONTENT_FIELDS(now):
        return True
    # A copy over the file can restore the mtime, but not the ctime. However, a new hard link, mode or owner also
    # changes the ctime, and those are harmless.
    return before.st_ctime_ns != now.st_ctime_ns and _ATTRIBUTE_FIELDS(before) == _ATTRIBUTE_FIELDS(now)


class LocalSource(Source):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sizes: dict[str, int] = {}
        self._first_status: dict[str, os.stat_result | None] = {}

    @cached_property
    def names(self) -> list[str]:
        try:
            return sorted(entry.name for entry in os.scandir(self.folder) if not os.path.isdir(entry))  # noqa: PTH112
        except OSError as error:
            raise CannotCheckError(f"Cannot list {self.folder}: {error.strerror}. Check its permissions.") from None

    def size(self, name: str) -> int:
        """Return the size that the file had on the first call. `changed_files` reports any later change."""
        if name not in self._sizes:
            self._sizes[name] = self._current_size(name)
        return self._sizes[name]

    def _current_size(self, name: str) -> int:
        try:
            status = self.path(name).stat()
        except OSError as error:
            is_broken_link = self.path(name).is_symlink() and isinstance(error, FileNotFoundError)
            raise unreadable(name, "it is a broken symbolic link" if is_broken_link else error.strerror) from None
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would block forever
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
            raise truncated(name, self._current_size(name), start + length, exact=False)
        return data

    def chunks(self, name: str, start: int, stop: int) -> Iterator[memoryview]:
        buffer = memoryview(bytearray(min(CHUNK_BYTES, stop - start)))
        try:
            with self.path(name).open("rb") as file:
                file.seek(start)
                for position in range(start, stop, CHUNK_BYTES):
                    chunk = buffer[: stop - position]
                    if file.readinto(chunk) < len(chunk):
                        raise truncated(name, self._current_size(name), stop, exact=False)
                    yield chunk
        except OSError as error:
            raise unreadable(name, error.strerror) from None

    def path(self, name: str) -> Path:
        """Return the file's path. The first call records the file's status, for `changed_files`."""
        if name not in self._first_status:
            self._first_status.setdefault(name, _status(self.folder / name))
        return self.folder / name

    def changed_files(self) -> list[str]:
        statuses = self._first_status.items()
        return [name for name, before in statuses if _has_changed(before, _status(self.folder / name))]

    def tree(self) -> tuple[list[str], list[str]]:
        # Copying a link that points outside the folder could publish a private file, so such links get their own list.
        # .git and .cache are single entries with a trailing slash, so that `fix` can report that it leaves them out.
        root = self.folder.resolve()
        allowed_roots = [root]
        if root.parent.name == "snapshots":  # in the Hub's cache, every file is a link to ../../blobs
            allowed_roots.append(root.parent.parent)
        inside: list[str] = []
        outside: list[str] = []
        for parent, folders, files in os.walk(root):
            links = [name for name in folders if Path(parent, name).is_symlink()]
            not_walked = [name for name in folders if name in (".git", ".cache") and name not in links]
            inside += [f"{Path(parent, name).relative_to(root).as_posix()}/" for name in not_walked]
            folders[:] = [name for name in folders if name not in not_walked]
            for path in (Path(parent, name) for name in (*files, *links)):
                is_inside = path.is_file() and any(map(path.resolve().is_relative_to, allowed_roots))
                (inside if is_inside else outside).append(path.relative_to(root).as_posix())
        return sorted(inside), sorted(outside)
