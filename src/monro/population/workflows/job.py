"""A job runs tasks on an executor, reports progress, and records each finished task in a journal."""

from __future__ import annotations

import itertools
import os
import pickle
import queue
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from functools import lru_cache
from types import TracebackType
from typing import TypeAlias, TypedDict, TypeVar

from monro.errors import InputError
from monro.executors import DaskClient, ExecutorError, open_executor, translate_executor_errors
from monro.population.workflows.journal import Journal, compute_digest
from monro.population.workflows.progress import ProgressTracker
from monro.population.workflows.result import WorkflowResult

MAX_REPLICATE_COUNT = 100_000
# Each submitted task carries the model and the data, so the number of pending tasks is limited.
_MAX_PENDING_BYTES = 2**29
_MIN_PENDING_COUNT = 16
_MAX_PENDING_COUNT = 2000
_POLL_INTERVAL_SECONDS = 0.5

Arguments: TypeAlias = tuple[object, ...]
TaskResultT = TypeVar("TaskResultT")
WorkflowResultT = TypeVar("WorkflowResultT", bound=WorkflowResult)


class JobOptions(TypedDict, total=False):
    """The keywords of every workflow that runs fits. None of them affects the numerical results.

    Specify at most one of `workers`, `executor` and `scheduler`.

    Attributes
    ----------
    workers
        The number of local processes; 1 means the calling process. The default is one per core.
    executor
        A `concurrent.futures.Executor` or a Dask client. It is left running.
    scheduler
        The address of a Dask scheduler, as in "tcp://HOST:8786".
    save
        The file that stores each finished task and then the result. A repeated job resumes from it.
    progress
        Whether to report progress on standard error. The default is True.
    """

    workers: int | None
    executor: Executor | DaskClient | None
    scheduler: str | None
    save: str | os.PathLike[str] | None
    progress: bool


class Job:
    """A resumable set of tasks, each the call `function(*shared_arguments, *task_arguments)`.

    The digest of `shared_arguments` and `key_options` is the job key, which identifies the journal. Their order and
    values are therefore part of the file format. `max_task_count` limits the number of local processes.
    """

    def __init__(
        self, workflow: str, shared_arguments: Arguments, key_options: object, max_task_count: int, options: JobOptions
    ) -> None:
        if unknown_keywords := sorted(options.keys() - JobOptions.__optional_keys__):
            raise TypeError(f"The {workflow} takes no keyword {unknown_keywords[0]!r}.")
        self._workflow = workflow
        self._shared_arguments = shared_arguments
        self._max_task_count = max_task_count
        self._options = options
        self._journal = Journal(workflow, compute_digest(*shared_arguments, key_options), options.get("save"))
        self._shows_progress = options.get("progress", True)

    def __enter__(self) -> Job:
        options, journal = self._options, self._journal
        with ExitStack() as exit_stack:
            exit_stack.callback(journal.close_file)
            journal.open_file()
            self._executor = exit_stack.enter_context(
                open_executor(
                    options.get("executor"), options.get("scheduler"), options.get("workers"), self._max_task_count
                )
            )
            self._exit_stack = exit_stack.pop_all()
        if journal.task_results and self._shows_progress:
            print(f"Resuming: {len(journal.task_results):,} tasks are in {journal.path}.", file=sys.stderr)
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        journal = self._journal
        try:
            # Invalid input fails again on each repetition, and the corrected input is another job.
            if isinstance(error, InputError) and not isinstance(error, ExecutorError):
                journal.discard_tasks()
            elif error and journal.write_pending_entries():
                print(
                    f"Stopped. The {len(journal.task_results):,} finished tasks are stored in {journal.path}; "
                    "repeat the same call or command to resume.",
                    file=sys.stderr,
                )
        finally:
            self._exit_stack.__exit__(error_type, error, traceback)

    def run_tasks(
        self, function: Callable[..., TaskResultT], tasks: Mapping[str, Arguments], progress_label: str = ""
    ) -> list[TaskResultT]:
        """Return the results of `tasks` (key -> arguments) in order, running only those not in the journal.

        The results pass through JSON, so tuples in them become lists.
        """
        journal = self._journal
        remaining_tasks = {key: arguments for key, arguments in tasks.items() if key not in journal.task_results}
        resumed_count = len(tasks) - len(remaining_tasks)
        label = progress_label or self._workflow
        with ProgressTracker(label, len(tasks), resumed_count, self._shows_progress) as tracker:
            if self._executor is None:
                for key, arguments in remaining_tasks.items():
                    journal.record_task(key, function(*self._shared_arguments, *arguments))
                    tracker.record_task()
            elif remaining_tasks:
                self._run_on_executor(self._executor, function, remaining_tasks, tracker)
        return [journal.task_results[key] for key in tasks]

    def _run_on_executor(
        self,
        executor: Executor,
        function: Callable[..., object],
        tasks: Mapping[str, Arguments],
        tracker: ProgressTracker,
    ) -> None:
        pickled_arguments = pickle.dumps(self._shared_arguments)
        window_size = min(max(_MAX_PENDING_BYTES // len(pickled_arguments), _MIN_PENDING_COUNT), _MAX_PENDING_COUNT)
        unsubmitted_keys = iter(tasks)
        pending_keys: dict[Future[object], str] = {}
        completed_futures: queue.SimpleQueue[Future[object]] = queue.SimpleQueue()
        try:
            while True:
                for key in itertools.islice(unsubmitted_keys, window_size - len(pending_keys)):
                    with translate_executor_errors():
                        future = executor.submit(_run_task, function, pickled_arguments, tasks[key])
                    pending_keys[future] = key
                    future.add_done_callback(completed_futures.put)
                if not pending_keys:
                    return
                try:
                    future = completed_futures.get(timeout=_POLL_INTERVAL_SECONDS)
                except queue.Empty:
                    tracker.print_progress()
                    continue
                key = pending_keys.pop(future)
                with translate_executor_errors():
                    task_result = future.result()
                self._journal.record_task(key, task_result)
                tracker.record_task()
        finally:
            for future, key in pending_keys.items():
                if future.done() and not future.cancelled() and not future.exception():
                    self._journal.record_task(key, future.result())
                elif self._options.get("executor") is not None:  # Other executors drop their tasks on shutdown.
                    future.cancel()

    def record_result(self, result: WorkflowResultT) -> WorkflowResultT:
        """Complete the journal with `result`, and return `result`."""
        self._journal.record_result(result.to_dict())
        return result


@lru_cache(maxsize=1)
def _unpack_arguments(pickled_arguments: bytes) -> Arguments:
    return tuple(pickle.loads(pickled_arguments))


def _run_task(function: Callable[..., object], pickled_arguments: bytes, task_arguments: Arguments) -> object:
    """Run one task in a worker. A model is pickled as its graph; the worker compiles and caches it."""
    return function(*_unpack_arguments(pickled_arguments), *task_arguments)
