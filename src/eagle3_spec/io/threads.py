"""Threads for reading weights and working on them. Reads and numpy's arithmetic both release the GIL."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_MAX_THREADS, _MIN_THREAD_BYTES = 8, 2**16


@contextmanager
def thread_pool(threads: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """By default one for each core. After an error or an interrupt, the tasks that have not begun are dropped."""
    pool = ThreadPoolExecutor(threads or min(os.cpu_count() or 1, _MAX_THREADS))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def map_large(
    pool: ThreadPoolExecutor, work: Callable[[T], R], tasks: list[T], nbytes: Callable[[T], int]
) -> Iterator[R]:
    """As `pool.map`, but a small task is done in this thread, since handing it over would take longer."""
    futures = [pool.submit(work, task) if nbytes(task) > _MIN_THREAD_BYTES else None for task in tasks]
    return (future.result() if future else work(task) for task, future in zip(tasks, futures, strict=True))
