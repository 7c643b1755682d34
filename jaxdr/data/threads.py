"""Passes over long columns, side by side: NumPy lets go of the interpreter while it works."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

ROWS_PER_THREAD = 2**16  # shorter columns are done before a thread has started
MOST_THREADS = 8  # memory is no faster with more


def map_columns[T](function: Callable[[Any], T], columns: Iterable[Any], rows: int) -> list[T]:
    """`map` over columns of this many rows."""
    threads = min(rows // ROWS_PER_THREAD, os.cpu_count() or 1, MOST_THREADS)
    if threads < 2:
        return list(map(function, columns))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, columns))
