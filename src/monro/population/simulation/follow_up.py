"""The end of follow-up at a terminal event, for all of a subject's endpoints.

Each event endpoint is drawn from its own hazard as if no other existed. The first terminal event then censors the
others, which gives competing events the distribution that their cause-specific hazards define.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from monro.compiler import sum_terms
from monro.data import Dataset
from monro.models import Model, ObservationModel
from monro.population.simulation.array_types import BoolArray, FloatArray, IntArray
from monro.population.simulation.event_times import (
    RiskIntervals,
    SimulatedEvents,
    SurvivalRecords,
    build_risk_intervals,
)


class Exits(NamedTuple):
    """For each period of a data set: where a terminal event ends it, and that event's endpoint or -1."""

    # The event's time or, if it is interval-censored, that of the last visit without it. It is inf without an event,
    # and -inf in the subject's later periods.
    time: FloatArray
    endpoint: IntArray


class FollowUp:
    """The risk intervals of the event endpoints among the samples `rows` of `dataset`, which have `endpoints`."""

    def __init__(self, model: Model, dataset: Dataset, rows: IntArray, endpoints: IntArray) -> None:
        self._event_models, self._dataset = model.event_models, dataset
        self._rows = {x: selected for x in self._event_models if len(selected := rows[endpoints == x])}
        self.terminal_endpoints = [x for x in self._rows if self._event_models[x].terminal]
        self._period_subjects = dataset.subject[dataset.is_period_start]
        self.intervals = self._build_intervals(model, None)
        if self.terminal_endpoints:
            self.intervals = self._build_intervals(model, self.find_exits(self.read_records()).time)

    def _build_intervals(self, model: Model, exit_times: FloatArray | None) -> dict[int, RiskIntervals]:
        return {
            endpoint: build_risk_intervals(model, self._event_models[endpoint], self._dataset, rows, exit_times)
            for endpoint, rows in self._rows.items()
        }

    def read_records(self) -> dict[int, SurvivalRecords]:
        """Return the data set's own rows, by endpoint."""
        return {
            endpoint: SurvivalRecords(intervals.row_intervals, self._dataset.time[rows], self._dataset.dv[rows])
            for (endpoint, rows), intervals in zip(self._rows.items(), self.intervals.values(), strict=True)
        }

    def has_competing_event(self, endpoint: int) -> bool:
        """Return whether another endpoint's terminal event can precede an exactly timed event of `endpoint`."""
        return not self._event_models[endpoint].interval_censored and bool({*self.terminal_endpoints} - {endpoint})

    def find_exits(self, records: Mapping[int, SurvivalRecords]) -> Exits:
        """Return each subject's first terminal event in `records`."""
        subjects = self._period_subjects
        exits = Exits(np.full(len(subjects), np.inf), np.full(len(subjects), -1))
        if not self.terminal_endpoints:
            return exits
        for endpoint in self.terminal_endpoints:
            intervals, (row_intervals, times, dv) = self.intervals[endpoint], records[endpoint]
            if self._event_models[endpoint].interval_censored:
                times = records[endpoint].find_previous_times(intervals)
            periods = intervals.period[row_intervals]
            is_first = (dv > 0) & (times < exits.time[periods])
            exits.time[periods[is_first]], exits.endpoint[periods[is_first]] = times[is_first], endpoint
        earlier_counts: IntArray = np.cumsum(exits.endpoint >= 0) - (exits.endpoint >= 0)
        is_later: BoolArray = earlier_counts > earlier_counts[np.searchsorted(subjects, subjects)]
        exits.time[is_later], exits.endpoint[is_later] = -np.inf, -1
        return exits

    def share_censoring_times(self, events: dict[int, SimulatedEvents], rng: np.random.Generator) -> None:
        """In place, redraw the unknown planned ends with one random number per period, so that they agree."""
        uniforms, terminal_ends = rng.random(len(self._period_subjects)), np.full(len(self._period_subjects), np.inf)
        for endpoint in sorted(events, key=lambda x: x not in self.terminal_endpoints):
            intervals = self.intervals[endpoint]
            ends = intervals.compute_censoring_times(uniforms[intervals.period])
            ends = np.where(intervals.is_ended_by_event, np.minimum(ends, terminal_ends[intervals.period]), ends)
            if endpoint in self.terminal_endpoints:
                terminal_ends[intervals.period] = ends
            events[endpoint] = events[endpoint]._replace(censoring_times=ends)

    def build_records(self, events: Mapping[int, SimulatedEvents]) -> tuple[dict[int, SurvivalRecords], Exits]:
        """Return the rows that a study records of one replicate's `events`, by endpoint, and its exits."""
        records = {x: events[x].build_records(self._event_models[x], self.intervals[x]) for x in events}
        exits = self.find_exits(records)
        for endpoint in events if self.terminal_endpoints else ():
            intervals, ends = self.intervals[endpoint], events[endpoint].censoring_times
            is_cause = exits.endpoint[intervals.period] == endpoint
            ends = np.where(is_cause, ends, np.minimum(ends, exits.time[intervals.period]))
            censored = events[endpoint]._replace(censoring_times=ends)
            row_intervals, times, dv = censored.build_records(self._event_models[endpoint], intervals)
            is_recorded = times >= intervals.start[row_intervals]
            records[endpoint] = SurvivalRecords(row_intervals[is_recorded], times[is_recorded], dv[is_recorded])
        return records, exits

    def find_competing_times(self, endpoint: int, exits: Exits) -> FloatArray:
        """Return the time of the competing event in each risk interval of `endpoint`, or inf."""
        periods = self.intervals[endpoint].period
        if not self.has_competing_event(endpoint):
            return np.full(len(periods), np.inf)
        return np.where(exits.endpoint[periods] != endpoint, exits.time[periods], np.inf)


def find_later_rows(dataset: Dataset, exits: Exits) -> BoolArray:
    """Return which records of `dataset` follow their subject's exit."""
    return dataset.time > exits.time[dataset.period_indices]


def pool_competing_hazards(model: Model) -> Model:
    """Return a model whose terminal endpoints keep their hazards, but share the all-cause cumulative hazard."""
    terminal = [event for event in model.event_models.values() if event.terminal]
    if len(terminal) < 2:
        return model
    total = sum_terms(event.cumulative_hazard for event in terminal)
    pooled: dict[ObservationModel, ObservationModel] = {event: replace(event, cumulative=total) for event in terminal}
    return replace(model, observations=tuple((label, pooled.get(x, x)) for label, x in model.observations))
