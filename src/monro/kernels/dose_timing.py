"""When the dosing formulas are evaluated, if their values change within a subject.

An ADDL series is normally one schedule, whose formulas are evaluated once. If they can change, each of its doses is a
separate event, as if it had a row. NONMEM differs: it takes the lag from the dose's row, also for ADDL doses, and the
other formulas from the first row at or after the time at which a dose enters. TIME is then that row's time.

A dose item is a column, such as AMT, that describes the dose of its row and is no function of time.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from monro.compiler import Expr, find_symbols
from monro.data import Dataset
from monro.data.columns import BoolArray, FloatArray, IntArray
from monro.data.headings import RESERVED_COLUMNS, SOURCE_TIME_HEADING, resolve_heading
from monro.data.limits import MAX_ROWS
from monro.models import Model
from monro.models.columns import TIME
from monro.models.dynamics import State

# Times that differ by less than this fraction of their magnitude are equal.
TIME_TOLERANCE = 1e-14
_MAX_EXPANDED_DOSE_COUNT = 100_000  # Per subject. Each dose reserves a schedule in the kernel's workspace.


def list_timing_formulas(state: State, is_infused: bool) -> list[Expr]:
    """Return the formulas that determine when the doses into `state` start and end.

    A dose in transit ends when nothing is left of it, so the solution has no jump and no derivative in that time.
    """
    duration_formulas = (state.duration, state.rate, state.zero_order, state.bioavailability) if is_infused else ()
    return [x for x in (state.lag, *duration_formulas) if x is not None]


class ExpandedDoses(NamedTuple):
    """ADDL doses as separate events, in order of time within a period."""

    row: IntArray  # The row that defines the series.
    state: IntArray
    time: FloatArray
    next_row: IntArray  # The first row at or after `time`.


def _is_nonmem(dataset: Dataset) -> bool:
    conventions = dataset.conventions
    return conventions.get("conventions") == "nonmem" and conventions.get("covariates_between_rows") == "next"


def get_row_times(dataset: Dataset) -> FloatArray:
    """Return the time of the row that supplies each row's covariates, so that an inserted sample changes no dose."""
    if SOURCE_TIME_HEADING not in dataset.columns:
        return dataset.time
    source_times = dataset.columns[SOURCE_TIME_HEADING].numbers
    return np.where(np.isnan(source_times), dataset.time, source_times)


def _find_dose_item_rows(dataset: Dataset, name: str, values: FloatArray) -> BoolArray:
    """Return the rows on which the column `name` is a dose item: it is reserved, or is 0 except on the doses.

    An indicator that falls from 1 to 0 after a dose is a function of time, unless it distinguishes the source's doses.
    """
    if name.upper() in RESERVED_COLUMNS:
        return np.ones(len(dataset), bool)
    is_listed = resolve_heading(name, dataset.columns, dataset.roles, dataset.source) in dataset.dose_item_headings
    if _is_nonmem(dataset) or (not is_listed and np.isin(values, (0, 1)).all()):
        return np.zeros(len(dataset), bool)
    is_other_value = (values != 0) & ~dataset.is_dose
    if SOURCE_TIME_HEADING in dataset.columns:
        is_other_value &= dataset.columns[SOURCE_TIME_HEADING].is_empty()
    has_other_value: BoolArray = np.logical_or.reduceat(is_other_value, dataset.starts[:-1])
    return ~has_other_value[dataset.subject]


class DoseTiming:
    """The rules for the rows `dose_rows` of each state.

    `covariates` has the values of `model.columns`. `changes` has, for each symbol of a covariate or a parameter that
    changes within a period, the rows at which it does. `emptied_states` are those that some row switches off: each
    additional dose switches one on again, so it is a separate event.

    Attributes
    ----------
    is_expanded
        For each row, whether its ADDL doses are separate events.
    entry_states
        The states whose formulas, except the lag, are evaluated again when a lagged dose enters.
    row_lag_states
        The states whose expanded doses are scheduled on the row of their series, so that they get its lag.
    uses_row_time
        Whether TIME in the formulas is the time of the row whose covariates apply, and not that of the dose.
    dose_items
        Column name -> its values on the rows where it is a dose item, and otherwise NaN. Empty if that has no effect.
    """

    def __init__(
        self,
        model: Model,
        dataset: Dataset,
        dose_rows: Mapping[int, IntArray],
        covariates: FloatArray,
        changes: Mapping[Expr, BoolArray],
        emptied_states: Collection[int],
    ) -> None:
        self._dataset, self._dose_rows, self.emptied_states = dataset, dose_rows, emptied_states
        is_nonmem, varying_symbols, dose_items = _is_nonmem(dataset), {TIME, *changes}, {}
        for column, values in zip(model.columns, covariates.T, strict=True):
            if column.symbol in changes and (is_nonmem or dataset.additional.any()):
                if (is_item := _find_dose_item_rows(dataset, column.name, values)).any():
                    dose_items[column.name] = np.where(is_item, values, np.nan)
                if is_item[changes[column.symbol]].all():
                    varying_symbols.remove(column.symbol)
        if dataset.format_version == 1:  # The formulas are evaluated once, on the dose's row.
            varying_symbols.clear()
        self.is_expanded = np.zeros(len(dataset), bool)
        self.entry_states: list[int] = []
        self.row_lag_states: list[int] = []
        uses_time = False
        for index, rows in dose_rows.items():
            state = model.dynamics.states[index]
            formulas = (state.bioavailability, state.duration, state.rate, state.zero_order, state.transit, state.mtt)
            lag_inputs, other_inputs = (
                varying_symbols & set(find_symbols([x for x in group if x is not None]))
                for group in ([state.lag], formulas)
            )
            uses_time |= TIME in lag_inputs or TIME in other_inputs
            if other_inputs or (lag_inputs and not is_nonmem) or index in emptied_states:
                self.is_expanded[rows] = dataset.additional[rows] > 0
            if is_nonmem and other_inputs and state.lag is not None:
                self.entry_states.append(index)
            if is_nonmem and lag_inputs:
                self.row_lag_states.append(index)
        self.uses_row_time = is_nonmem and uses_time and self.uses_later_rows
        self.dose_items: dict[str, FloatArray] = dose_items if self.uses_later_rows else {}

    @property
    def uses_later_rows(self) -> bool:
        """Whether a dose may depend on the covariates of rows after its own."""
        return bool(self.entry_states or self.is_expanded.any())

    def expand_doses(self, sample_rows: IntArray, markers: Mapping[int, IntArray]) -> ExpandedDoses:
        """Return the additional doses that precede a row of `sample_rows`, and are not cancelled by SS 1 or a reset.

        Each additional dose of the rows `markers[key]` is followed by an element whose `state` is `key`.
        """
        dataset = self._dataset
        series_by_state = {index: rows[self.is_expanded[rows]] for index, rows in self._dose_rows.items()}
        series_by_state |= markers
        rows = np.concatenate(list(series_by_state.values()))
        states = np.repeat(list(series_by_state), list(map(len, series_by_state.values())))
        stop_rows = self._find_stop_rows(rows, sample_rows)
        origins, stop_times, intervals = dataset.time[rows], dataset.time[stop_rows], dataset.interval[rows]
        tolerances = TIME_TOLERANCE * np.maximum(np.abs(origins), np.abs(stop_times))
        counts = np.minimum(dataset.additional[rows], (stop_times - origins + tolerances) // intervals).astype(np.int64)
        self._validate_counts(rows, counts)

        series = np.repeat(np.arange(len(rows)), counts)
        times = (
            origins[series] + (np.arange(len(series)) - (np.cumsum(counts) - counts)[series] + 1) * intervals[series]
        )
        # Complex numbers sort by their real part first.
        periods = dataset.period_indices
        next_rows = np.searchsorted(
            periods + 1j * dataset.time, periods[rows[series]] + 1j * (times - tolerances[series])
        )
        next_rows = np.clip(next_rows, rows[series] + 1, stop_rows[series])
        times = np.where(dataset.time[next_rows] - times <= tolerances[series], dataset.time[next_rows], times)
        order = np.lexsort((rows[series], times, next_rows))
        return ExpandedDoses(rows[series[order]], states[series[order]], times[order], next_rows[order])

    def _find_stop_rows(self, rows: IntArray, sample_rows: IntArray) -> IntArray:
        """Return the last row that each series can affect: the next with SS 1, or its period's last sample."""
        dataset, periods = self._dataset, self._dataset.period_indices
        last_sample_rows = np.zeros(periods[-1] + 1, np.int64)
        last_sample_rows[periods[sample_rows]] = sample_rows
        steady_rows = np.append(np.flatnonzero(dataset.steady == 1), len(dataset))
        next_steady_rows = steady_rows[np.searchsorted(steady_rows, rows, "right")]
        stop_rows: IntArray = np.clip(last_sample_rows[periods[rows]], rows, next_steady_rows)
        return stop_rows

    def _validate_counts(self, rows: IntArray, counts: IntArray) -> None:
        subjects = self._dataset.subject[rows]
        is_excessive: BoolArray = np.bincount(subjects, counts)[subjects] > _MAX_EXPANDED_DOSE_COUNT
        remedy = (
            "The model's dosing formulas or compartments change over time, so each ADDL dose is a separate event. The "
            f"limits are {_MAX_EXPANDED_DOSE_COUNT:,} per subject and {MAX_ROWS:,} in total. Use SS 1 for a long "
            "run-in."
        )
        self._dataset.reject_rows(rows[is_excessive | (np.cumsum(counts) > MAX_ROWS)], "ADDL", remedy)
