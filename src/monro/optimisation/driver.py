"""The one iteration loop, and the trace that records it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array
from monro.optimisation.random_key import RandomKey

T = TypeVar("T")
Info = TypeVar("Info")

# The labels that traces show and saved fits store.
SCORING_PHASE, REFINEMENT_PHASE, CLASSIC_PHASE = "approach", "check", "classic"


@frozen_dataclass
class Failure:
    """The status of a run that cannot go on. `reason` is a clause that can follow "because"."""

    reason: str

    @classmethod
    def describe_error(cls, error: np.linalg.LinAlgError) -> Failure:
        """Return the status for an error of NumPy's linear algebra."""
        return cls(f"a matrix factorisation failed ({error})")


@frozen_dataclass
class TraceEntry:
    """One iteration. `distance` is to the maximum, in standard errors. What was not measured is NaN."""

    phase: str
    gain: float
    theta: Array
    deviance: float = math.nan
    distance: float = math.nan


@dataclass
class Trace:
    """The iterations that led to one estimate, over all stages. `callback` gets the count and each new entry."""

    max_iterations: int
    callback: Callable[[int, TraceEntry], None] | None = None
    entries: list[TraceEntry] = field(default_factory=list)

    @property
    def remaining_iterations(self) -> int:
        return self.max_iterations - len(self.entries)

    def add_entry(self, entry: TraceEntry) -> None:
        self.entries.append(entry)
        if self.callback:
            self.callback(len(self.entries), entry)

    def copy_trace(self) -> Trace:
        return replace(self, entries=list(self.entries))


def run_iterations(
    step: Callable[[T, RandomKey], tuple[T, Info] | Failure],
    state: T,
    *,
    max_iterations: int,
    key: RandomKey,
    record: Callable[[Info], None],
    is_finished: Callable[[T], bool] = lambda _: False,
) -> T | Failure:
    """Apply `step` to `state` until `is_finished` or `max_iterations`, and return the last state or the failure.

    Iteration i gets the key `key.derive_key(i)`, and what it reports beside the state is passed to `record`.
    """
    for iteration in range(max_iterations):
        try:
            result = step(state, key.derive_key(iteration))
        except np.linalg.LinAlgError as error:
            return Failure.describe_error(error)
        if isinstance(result, Failure):
            return result
        state, info = result
        record(info)
        if is_finished(state):
            break
    return state
