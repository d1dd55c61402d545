"""A data set, validated against a model and converted to the events that the compiled loop processes.

Each event first advances the clock to its `advance_time`, and then applies its action. A row without effect has none.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from monro.compiler import Expr, PointerTable, find_symbols
from monro.data import Dataset
from monro.data.columns import find_run_starts
from monro.data.dataset import EVID_RESET, EVID_SAMPLE
from monro.errors import DataError
from monro.frozen import frozen_dataclass
from monro.kernels.compartment_status import find_compartment_statuses, find_emptied_states
from monro.kernels.dose_timing import DoseTiming, get_row_times
from monro.kernels.lowering import lower_dynamics
from monro.kernels.matching import match_doses, match_endpoints
from monro.kernels.ode_structure import analyse_ode_system
from monro.kernels.row_updates import RowUpdates, list_source_endpoints, reads_other_rows
from monro.models import Model
from monro.models.carried_variables import OBSERVATION_ROW
from monro.models.columns import TIME
from monro.models.dynamics import MAX_STATE_COUNT, time_after_dose

# Action codes. A dose is DOSE + its state's index; a sample is OBSERVE + 2 * endpoint + (1 if censored, else 0).
# UPDATE_COVARIATES applies the values at its row, and UPDATE_INTERVAL those between the previous row and its row.
# UPDATE_CARRIED follows a row, and UPDATE_ADDITIONAL each additional dose of its row.
START_PERIOD, UPDATE_COVARIATES, UPDATE_INTERVAL, UPDATE_CARRIED, UPDATE_ADDITIONAL = range(5)
BEGIN_STEADY_STATE, END_CYCLE, DOSE = range(5, 8)
NO_STATE = MAX_STATE_COUNT  # The target of a dose that only resets the time after dose.
OBSERVE = DOSE + NO_STATE + 1

_Floats = NDArray[np.float64]
_Mask = NDArray[np.bool_]
_Integers = NDArray[np.int64]


class EventArrays(NamedTuple):
    """The arrays of `EventTable.pointer_table`, in order."""

    schedule_capacity: _Integers  # One element.
    # Per subject:
    event_starts: _Integers
    time_scale: _Floats  # The largest absolute time or dosing interval.
    max_dose: _Floats
    # Per event:
    action: _Integers
    advance_time: _Floats
    time: _Floats
    row: _Integers
    # Per row of the data set:
    row_time: _Floats
    covariates: _Floats
    dose_items: _Floats  # A column for each of `DataFeatures.dose_items`.
    occasions: _Integers  # Input indices; see `EventTable.occasion_inputs`.
    dv: _Floats
    observed: _Integers
    censored: _Floats
    limit: _Floats
    amount: _Floats
    rate: _Floats
    duration: _Floats
    interval: _Floats
    dose_count: _Floats  # ADDL + 1; 1 if the series is expanded; 0 for a steady-state infusion at a constant rate.
    steady_state: _Integers
    clock_time: _Floats  # The row's TIME. It differs from `row_time` on an inserted row.
    row_type: _Integers  # See `RowUpdates`.
    # See `CompartmentStatus`. A column for each of `DataFeatures.switched_states`:
    is_on: _Integers
    on_time: _Floats


INTEGER_ARRAYS = frozenset(
    {
        "schedule_capacity",
        "event_starts",
        "action",
        "row",
        "occasions",
        "observed",
        "steady_state",
        "row_type",
        "is_on",
    }
)


@frozen_dataclass
class DataFeatures:
    """The properties of a data set that the generated code depends on."""

    sample_types: tuple[tuple[int, bool], ...]  # The (endpoint, is censored) pairs that occur.
    has_unobserved_samples: bool  # Some samples have an observation and some have none.
    dosed_states: tuple[int, ...]
    infused_states: tuple[int, ...]
    has_schedules: bool  # Some doses act between rows.
    has_steady_state: bool
    has_additive_steady_state: bool  # Some dose has SS 2.
    has_varying_covariates: bool  # A covariate, an occasion or a carried variable of the states changes in a period.
    uses_next_row: bool  # Between rows, the later row's covariates apply, unless a covariate has its own interpolation.
    switched_states: tuple[int, ...]  # The compartments that are off at some time.
    # See `DoseTiming`:
    entry_states: tuple[int, ...]
    uses_row_time: bool
    dose_items: tuple[str, ...]


class _EventGroup(NamedTuple):
    """Events of one type, one for each element of `row`. Scalars broadcast."""

    row: _Integers
    action: _Integers | int
    advance_time: _Floats | float
    time: _Floats
    sort_row: _Integers | None = None  # The row among whose events each is applied. The default is `row`.


def gather_ranges(starts: _Integers, indices: _Integers) -> tuple[_Integers, _Integers]:
    """Return the concatenation of `range(starts[i], starts[i + 1])` over `indices`, and the ranges' offsets in it."""
    counts = starts[indices + 1] - starts[indices]
    offsets = np.append(0, np.cumsum(counts))
    return np.arange(offsets[-1]) + np.repeat(starts[indices] - offsets[:-1], counts), offsets


class EventTable:
    """The events of every subject of `dataset` under `model`.

    Attributes
    ----------
    rows
        The data set's rows that the kernel reports on: those with an observation ("observed"), all samples, or these.
    row_starts
        Subject i has `rows[row_starts[i] : row_starts[i + 1]]`.
    endpoint
        For each of `rows`, its index into `model.observations`.
    input_count
        Number of kernel inputs per subject: the parameters on the normal scale, then the occasion effects.
    class_input
        In a mixture, the input between those two that holds the index of the subject's class. Otherwise None.
    occasion_inputs
        For each (parameter name, occasion column), the input indices of its effects, in order of occurrence.
    dose_timing
        When the dosing formulas are evaluated.
    schedule_capacity
        The maximum number of dose schedules of one subject.
    """

    def __init__(
        self,
        model: Model,
        dataset: Dataset,
        rows: Literal["observed", "samples"] | _Integers = "observed",
        *,
        parent: EventTable | None = None,
        is_visit: NDArray[np.bool_] | None = None,
    ) -> None:
        """With `parent`, `dataset` has some of its subjects, and the kernel takes the same inputs.

        `is_visit` is as for `RowUpdates`.
        """
        self.model, self.dataset = model, dataset
        if isinstance(rows, str):
            rows = np.flatnonzero(dataset.observed if rows == "observed" else dataset.evid == EVID_SAMPLE)
        self.rows: _Integers = rows
        self.row_starts = np.searchsorted(self.rows, dataset.starts).astype(np.int64)
        self.endpoint = match_endpoints(model, dataset, self.rows)
        is_observed = dataset.observed[self.rows]
        for endpoint, observation_model in enumerate(model.observation_models):
            observation_model.validate_rows(dataset, self.rows[is_observed & (self.endpoint == endpoint)])
        self._is_period_start = dataset.is_period_start
        used_symbols = set(find_symbols(model.formulas))
        if "TIME" not in dataset.roles and (TIME in used_symbols or model.dynamics.states):
            dataset.covariate("TIME")  # Raises the error for a missing column.
        if model.dynamics.states or time_after_dose in used_symbols:
            self._validate_time_order("states")
        elif reads_other_rows(model, dataset):
            self._validate_time_order("carried variables or interpolation")
        self._dose_rows = dose_rows = match_doses(model, dataset, requires_dose=not parent)
        if time_after_dose in used_symbols:
            self._dose_rows = dose_rows or {NO_STATE: np.flatnonzero(dataset.is_dose)}

        covariates = np.empty((len(dataset), len(model.columns)))
        for index, column in enumerate(model.columns):
            covariates[:, index] = column.read_values(dataset)
        self.class_input = len(model.parameters) if model.mixture else None
        self.input_count = len(model.parameters) + bool(model.mixture)
        self.occasion_inputs: dict[tuple[str, str], range] = {}
        occasions = self._assign_occasion_inputs(parent)
        changes = self._find_changes(covariates, occasions)
        self._updates = RowUpdates(model, dataset, is_visit)
        self._needed_rows = self._updates.list_needed_rows(dataset, rows) if model.dynamics.carried else rows
        self._updates.validate_steady_states(model, dataset, dose_rows)
        self.dose_timing = DoseTiming(
            model, dataset, dose_rows, covariates, changes | self._updates.changes, find_emptied_states(model, dataset)
        )
        self._statuses = find_compartment_statuses(model, dataset, dose_rows, self.dose_timing)
        is_change, is_interval_change = self._find_cache_updates(changes)
        self._sample_codes = 2 * self.endpoint + (dataset.censored[self.rows] != 0)
        self.features = self._find_features(
            bool(is_change.any() or is_interval_change.any()), bool(is_observed.any() and not is_observed.all())
        )
        events = self._generate_events(np.flatnonzero(is_change), np.flatnonzero(is_interval_change))
        arrays = self._build_arrays(list(events), covariates, occasions)
        self.schedule_capacity = int(arrays.schedule_capacity[0])
        self._arrays = EventArrays._make(
            np.ascontiguousarray(array, np.int64 if name in INTEGER_ARRAYS else np.float64)
            for name, array in arrays._asdict().items()
        )
        self.pointer_table = PointerTable(self._arrays)

    @property
    def uses_ode_solver(self) -> bool:
        """Whether some state is integrated numerically, so that the tolerance affects the results."""
        return bool(analyse_ode_system(lower_dynamics(self.model, tuple(self._statuses))).integrated_states)

    @property
    def covariates(self) -> _Floats:
        """The values of `model.columns` on each row of the data set."""
        return self._arrays.covariates

    @property
    def occasion_indices(self) -> _Integers:
        """The input index of the effect that applies on each row of the data set, for each of `occasion_inputs`."""
        return self._arrays.occasions

    @property
    def row_types(self) -> _Integers:
        """The type of each row of the data set, if the model updates carried variables. See `RowUpdates`."""
        return self._arrays.row_type

    def find_source_samples(self) -> _Integers:
        """Return the indices into `rows` of the samples whose DV a later row can depend on."""
        source_types = [OBSERVATION_ROW + endpoint for endpoint in list_source_endpoints(self.model)]
        return np.flatnonzero(np.isin(self.row_types[self.rows], source_types) if source_types else [])

    def slice_subjects(self, first: int, stop: int) -> EventTable:
        """Return the table of subjects `first` to `stop`, with the same features and inputs, and so the same kernel."""
        return self.select_subjects(np.arange(first, stop))

    def select_subjects(self, subjects: _Integers) -> EventTable:
        """As `slice_subjects`, for any indices. They may repeat."""
        subset, arrays, dataset = copy.copy(self), self._arrays, self.dataset.take(subjects)
        samples, subset.row_starts = gather_ranges(self.row_starts, subjects)
        row_shifts = dataset.starts[:-1] - self.dataset.starts[subjects]
        subset.rows = self.rows[samples] + np.repeat(row_shifts, np.diff(subset.row_starts))
        subset.dataset, subset.endpoint = dataset, self.endpoint[samples]
        events, event_starts = gather_ranges(arrays.event_starts, subjects)
        rows = gather_ranges(self.dataset.starts, subjects)[0]
        subset._is_period_start = self._is_period_start[rows]
        row_names = EventArrays._fields[EventArrays._fields.index("row_time") :]
        subset._arrays = arrays._replace(
            event_starts=event_starts,
            row=arrays.row[events] + np.repeat(row_shifts, np.diff(event_starts)),
            **{name: getattr(arrays, name)[subjects] for name in ("time_scale", "max_dose")},
            **{name: getattr(arrays, name)[events] for name in ("action", "advance_time", "time")},
            **{name: array[rows] for name in row_names if len(array := getattr(arrays, name))},
        )
        subset.pointer_table = PointerTable(subset._arrays)
        return subset

    def _validate_time_order(self, feature: str) -> None:
        dataset = self.dataset
        decreasing_rows = np.flatnonzero((np.diff(dataset.time) < 0) & ~self._is_period_start[1:]) + 1
        if decreasing_rows.size:
            row = int(decreasing_rows[0])
            raise DataError(
                f"{dataset.where(row)}: column {dataset.roles.get('TIME', 'TIME')} decreases from "
                f"{dataset.time[row - 1]:g} to {dataset.time[row]:g}, which a model with {feature} does not allow. "
                "Sort each subject's rows by time, or mark a new period with EVID 3 or 4."
            )

    def _assign_occasion_inputs(self, parent: EventTable | None) -> _Integers:
        """Fill `occasion_inputs`, extend `input_count`, and return each row's input indices (rows, occasion_inputs)."""
        dataset = self.dataset
        pairs = [(parameter.name, column) for parameter in self.model.parameters for column, _ in parameter.between]
        input_indices = np.empty((len(dataset), len(pairs)), np.int64)
        for index, pair in enumerate(pairs):
            labels = dataset.labels(pair[1])
            keys = dataset.subject * len(labels.levels) + labels.codes
            run_starts = np.flatnonzero(find_run_starts(keys))  # Only these rows need sorting.
            run_lengths = np.diff(run_starts, append=len(keys))
            _, first_runs, key_indices = np.unique(keys[run_starts], return_index=True, return_inverse=True)
            is_first = np.bincount(first_runs, minlength=len(key_indices))
            ranks = np.repeat(np.cumsum(is_first)[first_runs[key_indices]], run_lengths)
            occasions = ranks - np.repeat(ranks[dataset.starts[:-1]], np.diff(dataset.starts))
            input_indices[:, index] = self.input_count + occasions
            occasion_count = len(parent.occasion_inputs[pair]) if parent else int(occasions.max()) + 1
            self.occasion_inputs[pair] = range(self.input_count, self.input_count + occasion_count)
            self.input_count = self.occasion_inputs[pair].stop
        return input_indices

    def _find_changes(self, covariates: _Floats, occasions: _Integers) -> dict[Expr, NDArray[np.bool_]]:
        """Return, for each covariate or parameter that changes within a period, the rows at which it does."""
        symbols = [column.symbol for column in self.model.columns]
        symbols += [parameter.symbol for parameter in self.model.parameters for _ in parameter.between]
        changes: dict[Expr, NDArray[np.bool_]] = {}
        for symbol, values in zip(symbols, [*covariates.T, *occasions.T], strict=True):
            if (is_change := find_run_starts(values) & ~self._is_period_start).any():
                changes[symbol] = is_change | changes.get(symbol, False)
        return changes

    def _find_cache_updates(self, changes: dict[Expr, _Mask]) -> tuple[_Mask, _Mask]:
        """Return the rows of UPDATE_COVARIATES and of UPDATE_INTERVAL, given the result of `_find_changes`."""
        is_later, dynamics = ~self._is_period_start, self.model.dynamics
        is_change = np.logical_or.reduce([is_later & self.dose_timing.uses_row_time, *changes.values()])
        for status in self._statuses.values():
            is_change |= is_later & status.find_changes()
        has_own_interpolation = any(x.interpolation and x.symbol in changes for x in self.model.columns)
        # If all values are the next row's, UPDATE_COVARIATES can come before the interval. With the previous row's,
        # the interval needs no update.
        uses_next_row = self.dataset.conventions.get("covariates_between_rows") == "next"
        needs_both = has_own_interpolation or bool(self._statuses)
        self._updates_early = uses_next_row and not needs_both
        state_inputs = find_symbols(dynamics.state_formulas) if dynamics.updates else ()
        carried_changes = [self._updates.changes[x] for x in state_inputs if x in self._updates.changes]
        is_interval_change = np.logical_or.reduce([is_change & needs_both, *carried_changes])
        return is_change, is_interval_change & ~(is_change & self._updates_early)

    def _find_features(self, has_varying_covariates: bool, has_unobserved_samples: bool) -> DataFeatures:
        dataset, states = self.dataset, self.model.dynamics.states
        dose_rows = {index: rows for index, rows in self._dose_rows.items() if index != NO_STATE}
        infused_states = tuple(
            index
            for index, rows in dose_rows.items()
            if states[index].zero_order is not None or dataset.rate[rows].any() or dataset.duration[rows].any()
        )
        has_delay = any(states[index].lag is not None or states[index].transit is not None for index in dose_rows)
        has_steady_state = bool(dose_rows) and bool(dataset.steady.any())
        repeats_cycles = has_steady_state and self.uses_ode_solver
        has_additional_doses = bool(self._dose_rows) and bool(dataset.additional[~self.dose_timing.is_expanded].any())
        has_event_times = bool(self.model.dynamics.event_conditions)
        sample_codes = np.flatnonzero(np.bincount(self._sample_codes)).tolist()
        return DataFeatures(
            sample_types=tuple((code // 2, bool(code % 2)) for code in sample_codes),
            has_unobserved_samples=has_unobserved_samples,
            dosed_states=tuple(self._dose_rows),
            infused_states=infused_states,
            has_schedules=bool(infused_states)
            or has_delay
            or repeats_cycles
            or has_additional_doses
            or has_event_times,
            has_steady_state=has_steady_state,
            has_additive_steady_state=has_steady_state and bool((dataset.steady == 2).any()),
            has_varying_covariates=has_varying_covariates,
            uses_next_row=has_varying_covariates and dataset.conventions.get("covariates_between_rows") == "next",
            switched_states=tuple(self._statuses),
            entry_states=tuple(self.dose_timing.entry_states),
            uses_row_time=self.dose_timing.uses_row_time,
            dose_items=tuple(self.dose_timing.dose_items),
        )

    def compute_period_start_times(self) -> _Floats:
        """Return the time at which each period's states are initialised."""
        start_times = self.dataset.time[self._is_period_start]
        if self.model.start_time is None:
            return start_times
        is_reset = self.dataset.evid[self._is_period_start] >= EVID_RESET
        return np.where(is_reset, start_times, np.minimum(start_times, self.model.start_time))

    def _generate_events(self, changed_rows: _Integers, interval_rows: _Integers) -> Iterator[_EventGroup]:
        """Yield all events, in the order in which the events of one row are applied."""
        dataset, time, features = self.dataset, self.dataset.time, self.features
        yield _EventGroup(
            np.flatnonzero(self._is_period_start), START_PERIOD, -np.inf, self.compute_period_start_times()
        )
        yield _EventGroup(interval_rows, UPDATE_INTERVAL, time[interval_rows - 1], time[interval_rows])
        row_offset = int(self._updates_early)
        before_update, after_update, after_dose = self._group_expanded_doses(uses_next_row=bool(row_offset))
        yield from before_update
        yield _EventGroup(changed_rows, UPDATE_COVARIATES, time[changed_rows - row_offset], time[changed_rows])
        yield from after_update
        steady_rows = np.flatnonzero(dataset.steady * features.has_steady_state)
        yield _EventGroup(steady_rows, BEGIN_STEADY_STATE, time[steady_rows], time[steady_rows])
        for index, rows in self._dose_rows.items():
            # A steady-state schedule must exist before its cycle runs; a bolus without a schedule ends the cycle.
            precedes_cycle = (dataset.steady[rows] > 0) & (features.has_steady_state and features.has_schedules)
            yield _EventGroup(rows, DOSE + index, np.where(precedes_cycle, -np.inf, time[rows]), time[rows])
        yield _EventGroup(steady_rows, END_CYCLE, time[steady_rows], time[steady_rows])
        yield from after_dose
        yield _EventGroup(self.rows, OBSERVE + self._sample_codes, time[self.rows], time[self.rows])
        yield _EventGroup(self._updates.rows, UPDATE_CARRIED, time[self._updates.rows], time[self._updates.rows])

    def _group_expanded_doses(self, uses_next_row: bool) -> list[list[_EventGroup]]:
        """Return the ADDL events before their next row's covariates apply, after that, and after their first dose."""
        series_rows = self._updates.series_rows
        if not (self.dose_timing.is_expanded.any() or len(series_rows)):
            return [[], [], []]
        markers = {UPDATE_ADDITIONAL - DOSE: series_rows}
        if self.features.has_varying_covariates:
            switching_rows = [rows for i, rows in self._dose_rows.items() if i in self.dose_timing.emptied_states]
            rows = np.unique(np.concatenate([series_rows, *switching_rows]))
            markers[UPDATE_INTERVAL - DOSE] = rows[self.dataset.additional[rows] > 0]
        row, state, time, next_row = self.dose_timing.expand_doses(self._needed_rows, markers)
        has_row_lag = np.isin(state, self.dose_timing.row_lag_states)
        has_next_covariates = uses_next_row | (time == self.dataset.time[next_row])
        sort_row, advance_time = np.where(has_row_lag, row, next_row), np.where(has_row_lag, -np.inf, time)
        updates_cache = DOSE + state == UPDATE_INTERVAL
        action = np.where(updates_cache & has_next_covariates, UPDATE_COVARIATES, DOSE + state)
        row = np.where(updates_cache, next_row, row)
        return [
            [_EventGroup(row[mask], action[mask], advance_time[mask], time[mask], sort_row[mask])]
            for mask in (~has_row_lag & ~has_next_covariates, ~has_row_lag & has_next_covariates, has_row_lag)
        ]

    def _sort_events(self, groups: list[_EventGroup]) -> tuple[_Integers, _Integers, _Floats, _Floats]:
        """Return the four columns in order of application, without the events after a period's last needed row."""
        row, action, advance_time, time = (
            np.concatenate([np.broadcast_to(group[:4][i], group.row.shape) for group in groups]) for i in range(4)
        )
        sort_row = np.concatenate([group.row if group.sort_row is None else group.sort_row for group in groups])
        periods = np.cumsum(self._is_period_start)
        last_sample_rows = np.full(periods[-1] + 1, -1)
        last_sample_rows[periods[self._needed_rows]] = self._needed_rows
        order = np.argsort(sort_row, kind="stable")
        sorted_rows = sort_row[order]
        order = order[sorted_rows <= last_sample_rows[periods[sorted_rows]]]
        return row[order], action[order], advance_time[order], time[order]

    def _build_arrays(self, events: list[_EventGroup], covariates: _Floats, occasions: _Integers) -> EventArrays:
        dataset = self.dataset
        row, action, advance_time, time = self._sort_events(events)
        first_rows = dataset.starts[:-1]
        magnitudes = np.zeros(len(dataset))
        magnitudes[row] = np.maximum(np.abs(dataset.time), dataset.interval)[row]
        time_scale = np.maximum(np.maximum.reduceat(magnitudes, first_rows), abs(self.model.start_time or 0))
        time_scale[time_scale == 0] = 1
        is_dose = (action >= DOSE) & (action < OBSERVE)
        max_dose_rows = int(np.bincount(dataset.subject[row[is_dose]], minlength=1).max())
        # A constant-rate steady state is a schedule of contiguous infusions, whose interval is arbitrary.
        is_constant_rate = (dataset.steady > 0) & (dataset.interval == 0)
        return EventArrays(
            schedule_capacity=np.array([max_dose_rows * self.features.has_schedules]),
            event_starts=np.searchsorted(dataset.subject[row], np.arange(len(dataset.starts))),
            time_scale=time_scale,
            max_dose=np.maximum.reduceat(dataset.amount, first_rows),
            action=action,
            advance_time=advance_time,
            time=time,
            row=row,
            row_time=get_row_times(dataset),
            covariates=covariates,
            dose_items=np.transpose(list(self.dose_timing.dose_items.values())),
            occasions=occasions,
            dv=dataset.dv,
            observed=dataset.observed.astype(np.int64),
            censored=dataset.censored.astype(float),
            limit=dataset.limit,
            amount=dataset.amount,
            rate=dataset.rate,
            duration=dataset.duration,
            interval=np.where(is_constant_rate, time_scale[dataset.subject], dataset.interval),
            dose_count=dataset.additional * ~self.dose_timing.is_expanded + 1.0 - is_constant_rate,
            steady_state=dataset.steady.astype(np.int64),
            clock_time=dataset.time,
            row_type=self._updates.row_types,
            is_on=np.transpose([status.is_on for status in self._statuses.values()]),
            on_time=np.transpose([status.on_times for status in self._statuses.values()]),
        )
