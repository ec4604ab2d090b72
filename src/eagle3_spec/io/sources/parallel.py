"""Read a large range of a local file on every core."""

from pathlib import Path

from eagle3_spec.io.faults import unreadable
from eagle3_spec.io.threads import map_large, thread_pool

_TASK_BYTES = 4 * 2**20


def read_in_parallel(path: Path, name: str, start: int, buffer: memoryview) -> None:
    def fill(first: int) -> None:
        part = buffer[first : first + _TASK_BYTES]
        with path.open("rb") as file:
            file.seek(start + first)
            if file.readinto(part) < len(part):
                raise unreadable(name, "it has become shorter")

    try:
        with thread_pool() as pool:
            list(map_large(pool, fill, list(range(0, len(buffer), _TASK_BYTES)), lambda _: len(buffer)))
    except OSError as error:
        raise unreadable(name, error.strerror) from None
