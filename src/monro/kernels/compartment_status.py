"""When each compartment is on. One that is off is empty, and its equation does not apply."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from monro.data import Dataset
from monro.data.columns import BoolArray, FloatArray, IntArray, find_run_starts
from monro.kernels.dose_timing import DoseTiming
from monro.models import Model


class CompartmentStatus(NamedTuple):
    """One compartment on each row. A row switches it on before its dose or sample, and off after it."""

    is_on: BoolArray
    # The time from which it is on until the next row: that of an additional dose (ADDL), or infinite.
    on_times: FloatArray

    def find_changes(self) -> BoolArray:
        """Return the rows at which the status differs from that on the previous row, or in the interval before."""
        is_on_after = self.on_times == -np.inf
        changes: BoolArray = find_run_starts(self.is_on) | find_run_starts(is_on_after) | (self.is_on != is_on_after)
        return changes


def find_emptied_states(model: Model, dataset: Dataset) -> list[int]:
    """Return the states that some row switches off."""
    states = model.dynamics.states
    numbers = {index: state.cmt for index, state in enumerate(states) if state.cmt is not None}
    if not (numbers and dataset.has_negative_compartments):
        return []
    switches = dataset.compartment_switches
    listed_numbers = ", ".join(map(str, numbers.values()))
    remedy = f"A negative CMT switches that compartment off, and the model's are {listed_numbers}."
    dataset.reject_rows(np.flatnonzero((switches < 0) & ~np.isin(-switches, list(numbers.values()))), "CMT", remedy)
    return [index for index, number in numbers.items() if -number in switches]


def find_compartment_statuses(
    model: Model, dataset: Dataset, dose_rows: Mapping[int, IntArray], dose_timing: DoseTiming
) -> dict[int, CompartmentStatus]:
    """Return the status of every state that is ever off."""
    statuses = {}
    for index, state in enumerate(model.dynamics.states):
        if not (state.off or index in dose_timing.emptied_states):
            continue
        is_start, rows = dataset.is_period_start, np.arange(len(dataset))
        turns_on, turns_off = (dataset.compartment_switches == sign * (state.cmt or np.nan) for sign in (1, -1))
        turns_on[dose_rows.get(index, rows[:0])] = True
        on_times = np.full(len(dataset), np.inf)
        if index in dose_timing.emptied_states and dose_timing.is_expanded.any():
            doses = dose_timing.expand_doses(rows, {})
            next_rows, times = doses.next_row[doses.state == index], doses.time[doses.state == index]
            turns_on[next_rows] = True
            np.minimum.at(on_times, next_rows - 1, times)
        latest_rows = np.maximum.accumulate(np.where(turns_on | turns_off | is_start, rows, 0))
        is_on_after = (~turns_off & (turns_on | (not state.off)))[latest_rows]
        is_on = turns_on | np.where(is_start, not state.off, np.roll(is_on_after, 1))
        _validate_samples(dataset, int(state.cmt or 0), is_on)
        statuses[index] = CompartmentStatus(is_on, np.where(is_on_after, -np.inf, on_times))
    return statuses


def _validate_samples(dataset: Dataset, number: int, is_on: BoolArray) -> None:
    levels = dataset.compartment.levels
    if str(number) in levels:
        is_sampled = dataset.observed & (dataset.compartment.codes == levels.index(str(number)))
        remedy = f"That compartment is off, and so empty. Switch it on with an earlier row of EVID 2 and CMT {number}."
        dataset.reject_rows(np.flatnonzero(is_sampled & ~is_on), "CMT", remedy)
