"""A job's progress line: the number of finished tasks and the estimated remaining time."""

from __future__ import annotations

from datetime import timedelta

from monro.progress import StatusLine

_MIN_TIMED_TASK_COUNT = 5


class ProgressTracker:
    """Reports the progress of `task_count` tasks, of which `resumed_count` were already in the journal."""

    def __init__(self, label: str, task_count: int, resumed_count: int, is_visible: bool) -> None:
        self._label = label
        self._task_count = task_count
        self._resumed_count = self._finished_count = resumed_count
        self._is_visible = is_visible
        self._status_line = StatusLine()
        self._first_task_seconds = 0.0

    def __enter__(self) -> ProgressTracker:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._status_line.clear_line()

    def record_task(self) -> None:
        if self._finished_count == self._resumed_count:
            # The first task includes worker start-up and compilation, so it is excluded from the rate.
            self._first_task_seconds = self._status_line.elapsed_seconds
        self._finished_count += 1
        self.print_progress()

    def print_progress(self) -> None:
        if not (self._is_visible and self._status_line.is_due):
            return
        text = f"{self._label}: {self._finished_count:,} of {self._task_count:,} done"
        timed_count = self._finished_count - self._resumed_count - 1
        if timed_count >= _MIN_TIMED_TASK_COUNT:
            timed_seconds = self._status_line.elapsed_seconds - self._first_task_seconds
            remaining_seconds = timed_seconds * (self._task_count - self._finished_count) / timed_count
            text += f", about {timedelta(seconds=round(remaining_seconds))} left"
        self._status_line.print_line(text)
