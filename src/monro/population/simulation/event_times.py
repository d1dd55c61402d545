"""Simulate event times by inverting the cumulative hazard: first on a coarse grid, then on finer ones."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from monro.data import Dataset
from monro.data.dataset import EVID_RESET
from monro.errors import ModelError
from monro.kernels import EventTable
from monro.models import Model
from monro.models.events import Event, require_event
from monro.population.simulation.array_types import BoolArray, FloatArray, IntArray
from monro.population.simulation.evaluator import ModelEvaluator
from monro.population.simulation.records import insert_samples

# Fractions of the follow-up. They are densest at the start, where a hazard may be infinite and where most events of a
# long follow-up may lie.
GRID_FRACTIONS = np.linspace(0, 1, 97)[1:] ** 3
# (rounds, steps per round). Both narrow a bracket 13,000-fold or more. A round has a fixed cost, and a step has a cost
# per event.
_SMALL_BATCH_REFINEMENT, _LARGE_BATCH_REFINEMENT = (3, 24), (6, 5)
_LARGE_BATCH_EVENT_COUNT = 500
_MAX_EXPECTED_EVENTS = 10_000_000


class RiskIntervals(NamedTuple):
    """The intervals of follow-up of one event endpoint: one per subject and period or, with gap times, one per row."""

    last_row: IntArray
    period: IntArray  # As in `Dataset.period_indices`.
    start: FloatArray
    end: FloatArray
    is_ended_by_event: BoolArray  # If so, the planned end of follow-up is unknown.
    row_intervals: IntArray  # The interval of each of the endpoint's rows.
    # Interval index + 1j * time, which NumPy sorts and searches lexicographically. Empty if event times are exact.
    visits: NDArray[np.complex128]

    @property
    def grid_times(self) -> FloatArray:
        """(intervals, grid points) times, up to the latest possible end of each interval."""
        horizon = np.where(self.is_ended_by_event, self.start + (self.end - self.start).max(initial=0), self.end)
        return self.start[:, None] + (horizon - self.start)[:, None] * GRID_FRACTIONS

    def compute_censoring_times(self, uniforms: FloatArray) -> FloatArray:
        """Return the planned end of each interval, given a uniform random number for each.

        Where it is unknown, it is drawn from the Kaplan-Meier estimate of the censoring distribution, conditional on
        exceeding the observed end.
        """
        lengths, length_indices = np.unique(self.end - self.start, return_inverse=True)
        censored_counts = np.bincount(length_indices, ~self.is_ended_by_event)
        longer_counts = len(length_indices) - np.cumsum(np.bincount(length_indices))
        survival = np.cumprod(1 - censored_counts / np.maximum(longer_counts + censored_counts, 1))
        targets = np.append(1.0, survival)[length_indices] * uniforms
        drawn_lengths = lengths[np.minimum(np.searchsorted(-survival, -targets), len(lengths) - 1)]
        return np.where(self.is_ended_by_event, self.start + drawn_lengths, self.end)


def build_risk_intervals(
    model: Model, event_model: Event, dataset: Dataset, rows: IntArray, exit_times: FloatArray | None
) -> RiskIntervals:
    """`rows` are all the records of the endpoint `event_model`. `exit_times` are those of `follow_up.Exits`."""
    has_event, times, periods = dataset.dv[rows] > 0, dataset.time[rows], dataset.period_indices
    if event_model.gap_times:
        is_last, start = np.ones(len(rows), bool), np.zeros(len(rows))
        is_ended_by_event = has_event & (not event_model.interval_censored)
    else:
        is_last = np.append(np.diff(periods[rows]) != 0, True)
        first_rows = np.searchsorted(periods, periods[rows[is_last]])
        start, is_ended_by_event = dataset.time[first_rows], has_event[is_last] & (not event_model.repeated)
        if model.start_time is not None:
            start = np.where(dataset.evid[first_rows] < EVID_RESET, np.minimum(start, model.start_time), start)
    end, row_intervals, visits = times[is_last], np.cumsum(is_last) - is_last, np.empty(0, complex)
    if exit_times is not None:
        exit_times = exit_times[periods[rows[is_last]]]
        is_ended_by_event |= np.isfinite(exit_times) & ((end >= exit_times) | event_model.interval_censored)
    if event_model.interval_censored:
        # An interval that an event ended gets the remaining visits of the longest interval.
        longest = np.argmax(end - start)
        planned_visits = start[:, None] + (times[row_intervals == longest] - start[longest])
        intervals, visit_indices = np.nonzero(is_ended_by_event[:, None] & (planned_visits > end[:, None]))
        added_visits = intervals + 1j * planned_visits[intervals, visit_indices]
        visits = np.sort(np.append(row_intervals + 1j * times, added_visits))
    return RiskIntervals(rows[is_last], periods[rows[is_last]], start, end, is_ended_by_event, row_intervals, visits)


class SurvivalRecords(NamedTuple):
    """The rows that a study records for one event endpoint."""

    interval: IntArray
    time: FloatArray
    dv: FloatArray

    def find_previous_times(self, intervals: RiskIntervals) -> FloatArray:
        """Return the time of the row before each, or else its interval's start. The rows must be sorted."""
        return np.where(np.diff(self.interval, prepend=-1) > 0, intervals.start[self.interval], np.roll(self.time, 1))


class SimulatedEvents(NamedTuple):
    """The events of one endpoint in one replicate. Each is bracketed by the times `low` and `high`."""

    interval: IntArray
    low: FloatArray
    high: FloatArray
    hazard_fraction: FloatArray  # The fraction of the bracket's cumulative hazard that precedes the event.
    censoring_times: FloatArray  # One per risk interval.

    @property
    def time(self) -> FloatArray:
        return self.low + self.hazard_fraction * (self.high - self.low)

    def build_records(self, event_model: Event, intervals: RiskIntervals) -> SurvivalRecords:
        """Apply censoring. Within an interval, the rows are in time order."""
        if event_model.interval_censored:
            return self._build_visit_records(intervals, event_model.allows_multiple_events)
        is_observed = self.time <= self.censoring_times[self.interval]
        is_censored = np.ones(len(self.censoring_times), bool)
        is_censored[self.interval[is_observed]] = event_model.allows_multiple_events
        row_intervals = np.append(self.interval[is_observed], np.flatnonzero(is_censored))
        times = np.append(self.time[is_observed], self.censoring_times[is_censored])
        return SurvivalRecords(row_intervals, times, (np.arange(len(times)) < is_observed.sum()).astype(float))

    def _build_visit_records(self, intervals: RiskIntervals, allows_multiple_events: bool) -> SurvivalRecords:
        visit_intervals, visit_times = intervals.visits.real.astype(int), intervals.visits.imag
        next_visits = np.searchsorted(intervals.visits, self.interval + 1j * self.time)
        next_visits = next_visits[np.append(visit_intervals, -1)[next_visits] == self.interval]
        exit_times = self.censoring_times.copy()
        if not allows_multiple_events:
            with_event = visit_intervals[next_visits]
            exit_times[with_event] = np.minimum(exit_times[with_event], visit_times[next_visits])
        is_attended = visit_times <= exit_times[visit_intervals] + 1e-12 * np.abs(visit_times)
        event_counts = np.bincount(next_visits, minlength=len(visit_times))[is_attended].astype(float)
        return SurvivalRecords(visit_intervals[is_attended], visit_times[is_attended], event_counts)


def _invert_cumulative_hazard(
    times: FloatArray, cumulative_hazard: FloatArray, grid_indices: IntArray, fractions: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Find by bisection where each event's grid reaches `fractions` of its total hazard.

    `times` and `cumulative_hazard` are (grids, points). Returns the start and end of each event's grid step, and the
    fraction of that step's hazard that precedes the event.
    """
    cdf = np.maximum.accumulate(cumulative_hazard, axis=1) - cumulative_hazard[:, :1]
    cdf = cdf / np.maximum(cdf[:, -1:], 1e-300)
    low, high = np.zeros(len(grid_indices), int), np.full(len(grid_indices), times.shape[1] - 1)
    while (high - low > 1).any():
        middle = (low + high) // 2
        is_in_lower_half = (cdf[grid_indices, middle] >= fractions) & (middle > low)
        low, high = np.where(is_in_lower_half, low, middle), np.where(is_in_lower_half, middle, high)
    cdf_low, cdf_high = cdf[grid_indices, low], cdf[grid_indices, high]
    step_fractions = (fractions - cdf_low) / np.maximum(cdf_high - cdf_low, 1e-300)
    return times[grid_indices, low], times[grid_indices, high], np.clip(step_fractions, 0, 1)


def draw_events(
    event_model: Event, intervals: RiskIntervals, hazard_increments: FloatArray, rng: np.random.Generator
) -> SimulatedEvents:
    """`hazard_increments` is the integral of the hazard over each step of `intervals.grid_times`."""
    cumulative_hazard = np.cumsum(np.pad(np.maximum(hazard_increments, 0), ((0, 0), (1, 0))), axis=1)
    total_hazard = cumulative_hazard[:, -1]
    if event_model.allows_multiple_events:
        if total_hazard.sum() > _MAX_EXPECTED_EVENTS:
            raise ModelError(f"The model expects {total_hazard.sum():.3g} events in one data set. Check its hazard.")
        event_intervals = np.repeat(np.arange(len(total_hazard)), rng.poisson(total_hazard))
        fractions = rng.random(len(event_intervals))
        fractions = fractions[np.lexsort((fractions, event_intervals))]
    else:
        thresholds = rng.exponential(size=len(total_hazard))
        event_intervals = np.flatnonzero(thresholds < total_hazard)
        fractions = thresholds[event_intervals] / total_hazard[event_intervals]
    times = np.column_stack([intervals.start, intervals.grid_times])
    low, high, step_fractions = _invert_cumulative_hazard(times, cumulative_hazard, event_intervals, fractions)
    censoring_times = intervals.compute_censoring_times(rng.random(len(total_hazard)))
    return SimulatedEvents(event_intervals, low, high, step_fractions, censoring_times)


def refine_event_times(
    model: Model,
    endpoint: int,
    dataset: Dataset,
    intervals: RiskIntervals,
    events: SimulatedEvents,
    kernel_inputs: FloatArray,
    tolerance: float,
) -> SimulatedEvents:
    """Narrow each bracket to a few millionths of its risk interval. `kernel_inputs` is (subjects, inputs).

    `dataset` has the simulated observations, on which the hazard may depend.
    """
    event_count = len(events.interval)
    is_small_batch = event_count < _LARGE_BATCH_EVENT_COUNT
    round_count, step_count = _SMALL_BATCH_REFINEMENT if is_small_batch else _LARGE_BATCH_REFINEMENT
    template_rows = np.repeat(intervals.last_row[events.interval], step_count + 1)
    is_gap_time = np.full(len(template_rows), model.event_models[endpoint].gap_times)
    for _ in range(round_count if event_count else 0):
        times = events.low[:, None] + (events.high - events.low)[:, None] * np.linspace(0, 1, step_count + 1)
        extended, new_rows = insert_samples(dataset, template_rows, times.ravel(), is_gap_time)
        grid_rows = new_rows[len(dataset) :]
        event_table = EventTable(model, extended, np.sort(grid_rows), is_visit=extended.observed)
        evaluator = ModelEvaluator(event_table, tolerance, lane_count=1)
        arguments = evaluator.compute_arguments(kernel_inputs[..., None])[..., 0]
        bound = evaluator.bind_arguments(arguments, endpoint, np.searchsorted(event_table.rows, grid_rows))
        cumulative_hazard = np.nan_to_num(bound.evaluate(require_event(bound.model).cumulative_hazard))
        low, high, fractions = _invert_cumulative_hazard(
            times, cumulative_hazard.reshape(times.shape), np.arange(event_count), events.hazard_fraction
        )
        events = events._replace(low=low, high=high, hazard_fraction=fractions)
    return events
