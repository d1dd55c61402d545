"""The observation model for single and repeated time-to-event data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from monro.compiler import Expr, Value, compute_derivatives, convert_to_expr, expm1, find_symbols, log, maximum, where
from monro.errors import DataError, ModelError
from monro.models.columns import DV, PREVIOUS, TIME
from monro.models.counts import log_count_tails, log_poisson_probability
from monro.models.discrete import compute_safe_reciprocal, validate_counts
from monro.models.dynamics import integral
from monro.models.mixture import CLASS_INDEX
from monro.models.observation_model import (
    FloatArray,
    IndexArray,
    InformationTerm,
    ObservationModel,
    RowEvaluator,
    has_valid_column,
    log_power,
)
from monro.validation import set_frozen_fields

if TYPE_CHECKING:
    from monro.data import Dataset


@dataclass(frozen=True, eq=False)
class Event(ObservationModel):
    """DV is 1 for an event at the row's time, and 0 for none since the previous row, as at the end of follow-up.

    The prediction is the hazard.

    Parameters
    ----------
    hazard
        The hazard, in events per unit of TIME. It may depend on states and on time.
    cumulative
        The cumulative hazard, in place of `hazard`: a formula in TIME and in values that are constant within a
        subject. It needs no ODE solver.
    repeated
        Whether a subject may have several events.
    interval_censored
        Whether DV counts events at unknown times since the previous row. CENS 1 means the same for one row.
    gap_times
        Whether each row's TIME is the length of a separate risk interval that starts at 0. It requires `cumulative`.
    terminal
        Whether the event ends the subject's follow-up on every endpoint, as death or dropout does. Several terminal
        events are competing risks, and each `hazard` is cause-specific.

    Raises
    ------
    ModelError
        If neither `hazard` nor `cumulative` is given, if `cumulative` uses a state or does not use TIME, if
        `gap_times` is set without `cumulative`, or if `terminal` is set with `repeated`.
    """

    hazard: Value | None = None
    _: KW_ONLY
    cumulative: Value | None = None
    repeated: bool = False
    interval_censored: bool = False
    gap_times: bool = False
    terminal: bool = False

    expression_fields: ClassVar[tuple[str, ...]] = ("hazard", "cumulative")
    can_be_censored: ClassVar[bool] = True
    is_time_to_event: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.terminal and self.repeated:
            raise ModelError("A terminal event cannot be repeated. Give the recurrent events a separate endpoint.")
        if self.hazard is None and self.cumulative is not None:
            # Only parameters and columns are named by identifiers. The derivative would omit a state's contribution.
            symbols = set(find_symbols([self.cumulative_hazard])) - {CLASS_INDEX}
            if {leaf for leaf in symbols if not leaf.data.isidentifier()} != {TIME}:
                raise ModelError(
                    "cumulative= must be a formula in TIME, with no states or carried variables. Otherwise, give "
                    "hazard=."
                )
            set_frozen_fields(self, hazard=compute_derivatives([self.cumulative_hazard], TIME)[0])
        elif self.cumulative is None:
            if self.hazard is None or self.gap_times:
                raise ModelError("Event needs hazard= or cumulative=; with gap_times=True it needs cumulative=.")
            set_frozen_fields(self, cumulative=integral(self.hazard))

    @property
    def prediction(self) -> Expr:
        """The hazard."""
        return convert_to_expr(self.hazard)

    @property
    def cumulative_hazard(self) -> Expr:
        """The `cumulative` argument, or the integral of `hazard`."""
        return convert_to_expr(self.cumulative)

    @property
    def carried_state(self) -> Expr | None:
        """The cumulative hazard, or None with `gap_times`."""
        return None if self.gap_times else self.cumulative_hazard

    @property
    def hazard_increment(self) -> Expr:
        """The increase of the cumulative hazard since the previous row."""
        return self.cumulative_hazard if self.gap_times else self.cumulative_hazard - PREVIOUS

    @property
    def allows_multiple_events(self) -> bool:
        """Whether one interval between rows can contain several events."""
        return self.repeated and not self.gap_times

    @property
    def time_invariant_names(self) -> list[str]:
        """The parameters and covariates of a `cumulative` formula, which treats them as constants."""
        leaves = [] if self.gap_times else find_symbols([self.cumulative_hazard])
        return [leaf.data for leaf in leaves if leaf.data.isidentifier()]

    def _reject_negative_hazard(self, log_likelihood: Expr) -> Expr:
        """Return NaN for a negative hazard increment, which would give a spuriously high likelihood."""
        return where(self.hazard_increment > -1e-9, log_likelihood, np.nan)

    def log_density(self) -> Expr:
        if self.interval_censored:
            return self.log_censored_probability()
        return self._reject_negative_hazard(log_power(DV, log(self.prediction)) - self.hazard_increment)

    def log_censored_probability(self) -> Expr:
        increment = maximum(self.hazard_increment, 0)
        if self.allows_multiple_events:
            return self._reject_negative_hazard(log_poisson_probability(DV, increment))
        return self._reject_negative_hazard(where(DV == 0, -increment, log(-expm1(-increment))))

    def compute_information_terms(self, censored: bool) -> list[InformationTerm]:
        weight = compute_safe_reciprocal(self.hazard_increment)
        if censored or self.interval_censored:
            return [(self.hazard_increment, weight)]
        # The events and the hazard increment each estimate the information; their mean has less variance than either.
        log_hazard = where(DV > 0, log(self.prediction), 0)
        return [(log_hazard, convert_to_expr(0.5)), (self.hazard_increment, weight / 2)]

    def log_tail_probabilities(self, evaluate: RowEvaluator, censored: bool) -> tuple[FloatArray, FloatArray]:
        # More events, or an earlier event, are the higher outcome.
        increment = maximum(self.hazard_increment, 0)
        below, above = log_count_tails(evaluate, DV, increment)
        if censored or self.interval_censored:
            return below, above if self.allows_multiple_events else np.where(evaluate(DV) > 0, -np.inf, above)
        return below, evaluate(log(-expm1(-increment)))

    def validate_rows(self, dataset: Dataset, rows: IndexArray) -> None:
        self._validate_constant_covariates(dataset)
        censoring, dv = dataset.censored[rows], dataset.dv[rows]
        remedy = "An event row takes CENS 1 (some time since the previous row) or 0. For the end of follow-up use DV 0."
        dataset.reject_rows(rows[(censoring == -1) & (dv != 0)], "CENS", remedy, dataset.censored)
        is_count = (self.interval_censored | (censoring == 1)) & self.allows_multiple_events
        validate_counts(dataset, rows[is_count])
        validate_counts(dataset, rows[~is_count], 1)
        if self.gap_times:
            dataset.reject_rows(rows[dataset.time[rows] < 0], "TIME", "A gap time cannot be negative.", dataset.time)
            return
        is_same_period = np.diff(dataset.period_indices[rows]) == 0
        remedy = "That is before the subject's previous row. Sort by time, or give Event gap_times=True."
        dataset.reject_rows(rows[1:][is_same_period & (np.diff(dataset.time[rows]) < 0)], "TIME", remedy, dataset.time)
        if not self.repeated:
            remedy = "The subject's event has already happened. Drop the later rows, or give Event repeated=True."
            dataset.reject_rows(rows[1:][is_same_period & (dv[:-1] > 0)], "DV", remedy, dataset.dv)

    def _validate_constant_covariates(self, dataset: Dataset) -> None:
        is_same_period = ~dataset.is_period_start[1:]
        for name in (name for name in self.time_invariant_names if has_valid_column(dataset, name)):
            has_changed = is_same_period & (np.diff(dataset.labels(name).codes) != 0)
            if has_changed.any():
                raise DataError(
                    f"{dataset.where(int(has_changed.argmax()) + 1)}: column {name} changes within the subject, but "
                    "a formula for the cumulative hazard treats it as constant. Give Event hazard= instead of "
                    "cumulative=."
                )


def validate_terminal_combinations(events: Sequence[Event]) -> None:
    """Raise `ModelError` if the product of the likelihoods of a model's `events` is not their joint likelihood."""
    terminal = [event for event in events if event.terminal]
    if terminal and any(event.gap_times for event in events):
        raise ModelError(
            "terminal=True needs one time axis for all endpoints, so it cannot be combined with gap_times=True. "
            "Give the times since the subject's entry."
        )
    if len(terminal) > 1 and any(event.interval_censored for event in terminal):
        raise ModelError(
            "Competing events (several with terminal=True) cannot have interval_censored=True. Give exact times, or "
            "use one terminal event whose hazard is the sum of the causes' hazards."
        )


def require_event(observation_model: ObservationModel) -> Event:
    """Return `observation_model` with the type `Event`. Raises TypeError unless it `is_time_to_event`."""
    if not isinstance(observation_model, Event):
        raise TypeError(f"Expected an Event observation model, not {observation_model.distribution_name}.")
    return observation_model
