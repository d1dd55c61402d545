"""Kaplan-Meier curves, cumulative incidences and mean event counts, for the data and for each replicate."""

from __future__ import annotations

from itertools import chain
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from monro.population.simulation.array_types import BoolArray, FloatArray, IntArray
from monro.population.simulation.event_times import SurvivalRecords
from monro.population.simulation.follow_up import Exits, FollowUp
from monro.population.simulation.generators import create_generator
from monro.population.simulation.result import Simulation

EventCurveKind: TypeAlias = Literal["survival", "incidence", "events"]

_GRID_STEP_COUNT = 100


class EventCurves(NamedTuple):
    """One statistic on a time grid."""

    times: FloatArray
    at_risk_counts: IntArray  # In the data.
    values: FloatArray  # (1 + replicates, times), with the data's first.


def _count_at_risk(exit_times: FloatArray, times: FloatArray) -> IntArray:
    return len(exit_times) - np.searchsorted(np.sort(exit_times), times)


def _estimate_hazard_increments(
    times: FloatArray, event_counts: FloatArray | BoolArray, exit_times: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the distinct `times`, and at each the number of events divided by the number at risk."""
    distinct_times, time_indices = np.unique(times, return_inverse=True)
    at_risk_counts = _count_at_risk(exit_times, distinct_times)
    return distinct_times, np.bincount(time_indices, event_counts, len(distinct_times)) / np.maximum(at_risk_counts, 1)


def compute_kaplan_meier(exit_times: FloatArray, has_event: BoolArray, grid: FloatArray) -> FloatArray:
    distinct_times, increments = _estimate_hazard_increments(exit_times, has_event, exit_times)
    return np.append(1, np.cumprod(1 - increments))[np.searchsorted(distinct_times, grid, "right")]


def _estimate_mean_count(
    times: FloatArray, counts: FloatArray | BoolArray, exit_times: FloatArray, is_absorbed: BoolArray, grid: FloatArray
) -> FloatArray:
    """Sum the hazard increments of the events, each times the probability of no absorbing exit before it."""
    distinct_times, increments = _estimate_hazard_increments(times, counts, exit_times)
    if is_absorbed.any():
        increments *= compute_kaplan_meier(exit_times, is_absorbed, np.nextafter(distinct_times, -np.inf))
    return np.append(0, np.cumsum(increments))[np.searchsorted(distinct_times, grid, "right")]


class RiskSample(NamedTuple):
    """One endpoint's `records` in one study, and an element per risk interval with rows. Times are since entry."""

    records: SurvivalRecords
    exit_times: FloatArray  # Of the first event, or else the end.
    has_event: BoolArray
    end_times: FloatArray
    is_terminated: BoolArray  # Whether the end is a competing event.

    @property
    def is_censored(self) -> BoolArray:
        return ~(self.has_event | self.is_terminated)

    def compute_survival(self, grid: FloatArray) -> FloatArray:
        return compute_kaplan_meier(self.exit_times, self.has_event, grid)

    def compute_incidence(self, grid: FloatArray) -> FloatArray:
        """Return the Aalen-Johansen estimate of the probability of a first event."""
        return _estimate_mean_count(self.exit_times, self.has_event, self.exit_times, ~self.is_censored, grid)

    def compute_mean_count(self, grid: FloatArray) -> FloatArray:
        """Return the Ghosh-Lin estimate, which without competing events is Nelson-Aalen's."""
        return _estimate_mean_count(self.records.time, self.records.dv, self.end_times, self.is_terminated, grid)


def build_risk_sample(follow_up: FollowUp, endpoint: int, records: SurvivalRecords, exits: Exits) -> RiskSample:
    starts = follow_up.intervals[endpoint].start
    records = records._replace(time=records.time - starts[records.interval])
    intervals, interval_indices = np.unique(records.interval, return_inverse=True)
    end_times, first_times, is_event = np.full(len(intervals), -np.inf), np.full(len(intervals), np.inf), records.dv > 0
    np.maximum.at(end_times, interval_indices, records.time)
    np.minimum.at(first_times, interval_indices[is_event], records.time[is_event])
    is_terminated = end_times >= (follow_up.find_competing_times(endpoint, exits) - starts)[intervals]
    return RiskSample(records, np.minimum(first_times, end_times), np.isfinite(first_times), end_times, is_terminated)


def _build_observed_records(simulation: Simulation, endpoint: int) -> SurvivalRecords:
    """Return the data's rows, with a time imputed for each event with CENS 1, since the replicates' times are exact.

    The time is that of a random simulated event between the same two rows, or uniform if there is none.
    """
    dataset, intervals = simulation.data, simulation.risk_intervals[endpoint]
    rows = simulation.rows[simulation.endpoint == endpoint]
    row_intervals, times, dv = intervals.row_intervals, dataset.time[rows], dataset.dv[rows]
    is_inexact = (dataset.censored[rows] == 1) & (dv > 0)
    if simulation.model.event_models[endpoint].interval_censored or not is_inexact.any():
        return SurvivalRecords(row_intervals, times, dv)
    previous_times = SurvivalRecords(row_intervals, times, dv).find_previous_times(intervals)
    event_rows = np.repeat(np.flatnonzero(is_inexact), dv[is_inexact].astype(int))
    event_intervals, low, high = row_intervals[event_rows], previous_times[event_rows], times[event_rows]
    # Complex keys sort by interval, then by time.
    donors = np.sort(
        np.concatenate([events[endpoint].interval + 1j * events[endpoint].time for events in simulation.events])
    )
    start, stop = (np.searchsorted(donors, event_intervals + 1j * bound, "right") for bound in (low, high))
    uniform = create_generator(0, "intervals").random(len(event_rows))
    donor_times = np.append(donors.imag, np.nan)[start + (uniform * (stop - start)).astype(int)]
    imputed_times = np.where(stop > start, donor_times, low + uniform * (high - low))
    return SurvivalRecords(
        np.append(row_intervals, event_intervals),
        np.append(times, imputed_times),
        np.append(np.where(is_inexact, 0, dv), np.ones(len(event_rows))),
    )


def compute_event_curves(
    simulation: Simulation, endpoint: int, sample_mask: BoolArray
) -> dict[EventCurveKind, EventCurves]:
    """Return the curves of the first event and, for repeated events, the mean counts, against time since entry.

    They cover the risk intervals whose first row is in `sample_mask`. There are none if there is no such interval.
    """
    follow_up, intervals = simulation.follow_up, simulation.risk_intervals[endpoint]
    samples = np.flatnonzero(simulation.endpoint == endpoint)
    is_selected = sample_mask[samples[np.searchsorted(intervals.row_intervals, np.arange(len(intervals.start)))]]
    if not (follow_up and is_selected.any()):
        return {}

    def select_sample(records: SurvivalRecords, exits: Exits) -> RiskSample:
        selected = SurvivalRecords._make(column[is_selected[records.interval]] for column in records)
        return build_risk_sample(follow_up, endpoint, selected, exits)

    observed = select_sample(
        _build_observed_records(simulation, endpoint), follow_up.find_exits(follow_up.read_records())
    )
    replicates = (follow_up.build_records(events) for events in simulation.events)
    grid = np.linspace(0, (intervals.end - intervals.start)[is_selected].max(), _GRID_STEP_COUNT + 1)
    has_competing_event, first_events, mean_counts = follow_up.has_competing_event(endpoint), [], []
    for study in chain([observed], (select_sample(records[endpoint], exits) for records, exits in replicates)):
        first_events.append(study.compute_incidence(grid) if has_competing_event else study.compute_survival(grid))
        if simulation.model.event_models[endpoint].allows_multiple_events:
            mean_counts.append(study.compute_mean_count(grid))
    first_curves = EventCurves(grid, _count_at_risk(observed.exit_times, grid), np.array(first_events))
    curves: dict[EventCurveKind, EventCurves] = {"incidence" if has_competing_event else "survival": first_curves}
    if mean_counts:
        curves["events"] = EventCurves(grid, _count_at_risk(observed.end_times, grid), np.array(mean_counts))
    return curves
