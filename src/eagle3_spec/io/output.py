"""Write a folder or a file atomically, so that a failure never leaves half of it behind."""

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from eagle3_spec.errors import CannotCheckError, UsageError
from eagle3_spec.wording import size

_TEMP_PREFIX = ".eagle3-spec-partial-"


def refuse_existing(out: Path, allow_empty: bool = False) -> None:
    if os.path.lexists(out) and not (allow_empty and out.is_dir() and not any(out.iterdir())):
        raise UsageError(f"{out} exists already, and eagle3-spec does not overwrite it. Give a new path.")


@contextmanager
def _remove_at_exit(folder: str) -> Iterator[None]:
    """Start a process that deletes the folder when its stdin closes, which happens even if this process is killed."""
    import subprocess  # slow to import, and `validate` does not need it

    script = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-I", "-S", "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True):
        yield


@contextmanager
def new_folder(out: Path, nbytes: int, allow_empty: bool = False) -> Iterator[Path]:
    """Yield a temporary folder to write `nbytes` into. If the block succeeds, move the content to `out`.

    With `allow_empty`, `out` may be an empty folder. That folder is kept, and the files are moved into it.
    """
    try:
        refuse_existing(out, allow_empty)
        parent = out if out.is_dir() else out.parent
        parent.mkdir(parents=True, exist_ok=True)
        if nbytes > (free := shutil.disk_usage(parent).free):
            raise CannotCheckError(f"{out} needs {size(nbytes)}, but its disk has {size(free)} free.")
        with tempfile.TemporaryDirectory(prefix=_TEMP_PREFIX, dir=parent) as temp, _remove_at_exit(temp):
            folder = Path(temp, "draft")  # unlike `temp`, this folder gets the user's usual permissions
            folder.mkdir()
            yield folder
            moves = {path: out / path.name for path in folder.iterdir()} if parent == out else {folder: out}
            for written, destination in moves.items():
                refuse_existing(destination)
                written.rename(destination)
    except OSError as error:
        raise _cannot_write(out, error) from None


def write_new_file(out: Path, data: bytes) -> None:
    refuse_existing(out)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_TEMP_PREFIX, dir=out.parent) as temp:
            Path(temp, "file").write_bytes(data)
            refuse_existing(out)
            Path(temp, "file").rename(out)
    except OSError as error:
        raise _cannot_write(out, error) from None


def replace_file(out: Path, data: bytes) -> None:
    """Write a file, replacing any existing one. If the write fails, the existing file is kept."""
    try:
        if not _replace_by_renaming(out, data):
            out.write_bytes(data)
    except OSError as error:
        raise CannotCheckError(f"Cannot write {out}: {error.strerror}. Give another path.") from None


def _replace_by_renaming(out: Path, data: bytes) -> bool:
    """Write a temporary file and rename it to `out`.

    Return False if `out` is a device, a pipe, a mounted file, a read-only file or in a read-only folder.
    """
    destination = out.resolve()
    is_stream = out.absolute().match("/dev/std*") or out.parent.name == "fd"  # even if redirected to a file
    if is_stream or (out.exists() and not (out.is_file() and os.access(out, os.W_OK))):
        return False
    try:
        with tempfile.TemporaryDirectory(prefix=_TEMP_PREFIX, dir=destination.parent) as temp:
            Path(temp, "file").write_bytes(data)
            if destination.exists():
                shutil.copymode(destination, Path(temp, "file"))
            Path(temp, "file").replace(destination)
    except OSError as error:
        if error.errno in (errno.EBUSY, errno.EACCES, errno.EPERM, errno.EROFS):
            return False
        raise
    return True


def _cannot_write(out: Path, error: OSError) -> CannotCheckError:
    return CannotCheckError(f"Cannot write {out}: {error.strerror}. No partial output was left behind.")
