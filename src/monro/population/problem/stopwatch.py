"""Elapsed time, summed over blocks of code."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """`seconds` is the time spent in `measure_block`. Nested blocks count once."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @contextmanager
    def measure_block(self) -> Iterator[None]:
        origin = time.perf_counter() - self.seconds
        try:
            yield
        finally:
            self.seconds = time.perf_counter() - origin
