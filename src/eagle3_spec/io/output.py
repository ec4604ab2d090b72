"""Write a new folder so that it appears whole or not at all."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from eagle3_spec.errors import CannotCheckError, UsageError
from eagle3_spec.wording import size


def refuse_existing(out: Path) -> None:
    if os.path.lexists(out):
        raise UsageError(f"{out} exists already, and nothing is ever overwritten. Name a new folder.")


@contextmanager
def _janitor(folder: str) -> Iterator[None]:
    """A process that removes the folder when its input closes, which happens even if this one is killed outright."""
    script = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-I", "-S", "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True):
        yield


@contextmanager
def new_folder(out: Path, nbytes: int) -> Iterator[Path]:
    """Yield a hidden folder beside `out`, and rename it to `out` if the block ends well."""
    refuse_existing(out)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        if nbytes > (free := shutil.disk_usage(out.parent).free):
            raise CannotCheckError(f"{out} needs {size(nbytes)}, but its disk has {size(free)} free.")
        with (
            tempfile.TemporaryDirectory(prefix=f".{out.name[:64]}.partial-", dir=out.parent) as holder,
            _janitor(holder),
        ):
            folder = Path(holder, "draft")  # made by mkdir, so that it gets the user's usual permissions
            folder.mkdir()
            yield folder
            refuse_existing(out)
            folder.rename(out)
    except OSError as error:
        raise CannotCheckError(f"Cannot write {out}: {error.strerror}. Nothing was left there.") from None
