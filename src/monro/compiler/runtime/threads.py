"""Parallel loops over independent items. Kernels release the GIL, so a thread pool is sufficient."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar, copy_context
from itertools import pairwise
from typing import TYPE_CHECKING, TypeVar

from monro.validation import validate_integer

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREAD_COUNT = 1024
# Waking a thread takes tens of microseconds, so shorter loops run on the calling thread.
_MIN_PARALLEL_SECONDS = 4e-4
# Python handles Ctrl-C only between kernel calls.
_MAX_CHUNK_SECONDS = 0.1
_MIN_CHUNK_SECONDS = 1e-4
_INITIAL_SECONDS_PER_ITEM = 2e-5
# This bounds the memory of the results that wait for an earlier one.
_MAX_PENDING_PER_THREAD = 2
# A worker that waited for further items could deadlock the pool.
_IS_WORKER = ContextVar("is_worker", default=False)


def count_available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _split_chunks(item_count: int, seconds_per_item: float, thread_count: int) -> list[tuple[int, int]]:
    """Return (first, stop) pairs. With several threads the chunks shrink, so that all threads finish together."""
    min_size, max_size = _MIN_CHUNK_SECONDS / seconds_per_item, _MAX_CHUNK_SECONDS / seconds_per_item
    boundaries = [0]
    while remaining := item_count - boundaries[-1]:
        size = remaining if thread_count == 1 else max(remaining / (1.5 * thread_count), min_size)
        boundaries.append(boundaries[-1] + max(int(min(size, max_size, remaining)), 1))
    return list(pairwise(boundaries))


def _create_executor(thread_count: int) -> ThreadPoolExecutor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(thread_count)


def _submit_call(executor: ThreadPoolExecutor, function: Callable[..., Result], *arguments: object) -> Future[Result]:
    context = copy_context()  # It has NumPy's handling of floating-point errors.
    context.run(_IS_WORKER.set, True)
    return executor.submit(context.run, function, *arguments)


def _stop_futures(futures: Iterable[Future[Result]]) -> list[Future[Result]]:
    """Cancel the futures that have not started. Wait for the others, and return them."""
    started = [future for future in futures if not future.cancel()]
    for future in started:
        future.exception()  # Waits for it, and does not raise its exception.
    return started


class WorkerPool:
    """Runs up to `threads` threads at a time, which may include the caller's; by default one per available core."""

    def __init__(self, threads: int | None = None) -> None:
        self.thread_count = (
            count_available_cores() if threads is None else validate_integer("threads", threads, 1, MAX_THREAD_COUNT)
        )
        self.elapsed_seconds = 0.0
        self._executor = _create_executor(self.thread_count) if self.thread_count > 1 else None
        self._is_stopping = False
        self._seconds_per_item: dict[Hashable, float] = {}

    def __enter__(self) -> WorkerPool:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self._executor:
            self._executor.shutdown()

    def run_chunks(
        self, process_chunk: Callable[[int, int], object], item_count: int, cost_key: Hashable = None
    ) -> None:
        """Call `process_chunk(first, stop)` on chunks that cover `range(item_count)`.

        The results must not depend on the chunk boundaries, which follow from the time per item of the previous call
        with the same `cost_key`.
        """
        if not item_count:
            return
        seconds_per_item = max(self._seconds_per_item.get(cost_key, _INITIAL_SECONDS_PER_ITEM), 1e-12)
        thread_count = self.thread_count if seconds_per_item * item_count > _MIN_PARALLEL_SECONDS else 1
        chunks = iter(_split_chunks(item_count, seconds_per_item, thread_count))

        def run_remaining_chunks() -> None:
            for first, stop in chunks:
                if self._is_stopping:
                    raise InterruptedError
                process_chunk(first, stop)

        start_time = time.perf_counter()
        executor = self._executor
        futures = [_submit_call(executor, run_remaining_chunks) for _ in range(thread_count - 1)] if executor else []
        try:
            run_remaining_chunks()
        finally:
            list(chunks)  # After an exception, the other threads must not start further chunks.
            started = _stop_futures(futures)
        for future in started:
            future.result()
        elapsed = time.perf_counter() - start_time
        self.elapsed_seconds += elapsed
        self._seconds_per_item[cost_key] = elapsed * (1 + len(started)) / item_count

    def map_items(self, function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """Yield `function` of each item, in order. It may call `run_chunks`, in which any idle threads take part."""
        if self._executor is None or len(items) < 2 or _IS_WORKER.get():
            yield from map(function, items)
            return
        pending: deque[Future[Result]] = deque()
        previous_seconds = self.elapsed_seconds
        try:
            for index, item in enumerate(items):
                pending.append(_submit_call(self._executor, function, item))
                while len(pending) > _MAX_PENDING_PER_THREAD * self.thread_count * (index + 1 < len(items)):
                    yield pending[0].result()
                    pending.popleft()
        finally:
            self._is_stopping = bool(pending)
            _stop_futures(pending)
            self._is_stopping = False
        # The threads' calls of `run_chunks` have overlapped.
        self.elapsed_seconds = previous_seconds + (self.elapsed_seconds - previous_seconds) / self.thread_count
