"""Read and process weights in several threads. This helps because file reads and numpy both release the GIL."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from eagle3_spec.io.faults import unreadable

T = TypeVar("T")
R = TypeVar("R")
_MAX_THREADS = 8
_MIN_THREAD_BYTES = 2**16
_BYTES_PER_READ = 4 * 2**20


@contextmanager
def thread_pool(threads: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool whose waiting tasks are cancelled after an error or an interrupt."""
    pool = ThreadPoolExecutor(threads or min(os.cpu_count() or 1, _MAX_THREADS))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def map_large(
    pool: ThreadPoolExecutor, work: Callable[[T], R], tasks: list[T], nbytes: Callable[[T], int]
) -> Iterator[R]:
    """Work like `pool.map`, but run small tasks in this thread, because passing them to the pool takes longer."""
    futures = [pool.submit(work, task) if nbytes(task) > _MIN_THREAD_BYTES else None for task in tasks]
    return (future.result() if future else work(task) for task, future in zip(tasks, futures, strict=True))


def read_in_parallel(path: Path, name: str, start: int, buffer: memoryview) -> None:
    """Fill the buffer from a local file, beginning at `start`, on every core."""

    def fill(offset: int) -> None:
        part = buffer[offset : offset + _BYTES_PER_READ]
        with path.open("rb") as file:
            file.seek(start + offset)
            if file.readinto(part) < len(part):
                raise unreadable(name, "it became shorter while it was being read")

    offsets = list(range(0, len(buffer), _BYTES_PER_READ))
    try:
        with thread_pool() as pool:
            list(map_large(pool, fill, offsets, lambda _: len(buffer)))
    except OSError as error:
        raise unreadable(name, error.strerror) from None
