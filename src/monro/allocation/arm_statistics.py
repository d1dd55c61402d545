"""The per-arm sufficient statistics of a trial, as expressions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from monro.approximation import update_estimate
from monro.compiler import Expr, Value, make_constant, maximum, sum_terms, where

ExprRow: TypeAlias = Sequence[Expr]


def normalise_weights(weights: Iterable[Value]) -> list[Expr]:
    """Return `weights` scaled to a sum of 1."""
    weights = list(weights)
    scale = 1 / sum_terms(weights)
    return [weight * scale for weight in weights]


def select_row(condition: Value, if_true: Iterable[Value], if_false: Iterable[Value]) -> list[Expr]:
    return [where(condition, a, b) for a, b in zip(if_true, if_false, strict=True)]


def increment_counts(counts: ExprRow, indicators: ExprRow) -> list[Expr]:
    return [n + is_arm for n, is_arm in zip(counts, indicators, strict=True)]


def make_equal_proportions(arm_count: int) -> list[Expr]:
    return [make_constant(1 / arm_count)] * arm_count


@dataclass(frozen=True)
class PatientResponse:
    """One observed outcome. `arm_indicators[k]` is true if its patient is on arm k; `patient_index` is zero-based.

    `nominal_probabilities` are those at the patient's assignment. Only the observers of a `TrialLoop` receive them.
    """

    arm_indicators: ExprRow
    outcome: Expr
    patient_index: Expr
    nominal_probabilities: ExprRow = ()


@dataclass(frozen=True)
class ArmStatistics:
    """Rows with one entry per arm. Binary outcomes fill `success_counts`; normal ones `means` and `sums_of_squares`.

    `sums_of_squares` are about the running mean (Welford's method), so a large offset or tied values lose no accuracy.
    """

    enrolled_count: Expr
    assigned_counts: ExprRow
    observed_counts: ExprRow
    success_counts: ExprRow = ()
    means: ExprRow = ()
    sums_of_squares: ExprRow = ()

    @classmethod
    def build_from_rows(cls, enrolled_count: Expr, rows: Sequence[ExprRow]) -> ArmStatistics:
        """Invert the property `rows`."""
        assigned_counts, observed_counts, *outcome_rows = rows
        if len(outcome_rows) == 1:
            return cls(enrolled_count, assigned_counts, observed_counts, success_counts=outcome_rows[0])
        means, sums_of_squares = outcome_rows
        return cls(enrolled_count, assigned_counts, observed_counts, means=means, sums_of_squares=sums_of_squares)

    @staticmethod
    def count_rows(is_binary: bool) -> int:
        return 3 if is_binary else 4

    @property
    def rows(self) -> list[ExprRow]:
        """The rows that the outcome type uses, in field order."""
        outcome_rows = [self.success_counts] if self.is_binary else [self.means, self.sums_of_squares]
        return [self.assigned_counts, self.observed_counts, *outcome_rows]

    @property
    def arm_count(self) -> int:
        return len(self.assigned_counts)

    @property
    def is_binary(self) -> bool:
        return bool(self.success_counts)

    @property
    def failure_counts(self) -> list[Expr]:
        return [n - s for n, s in zip(self.observed_counts, self.success_counts, strict=True)]

    @property
    def smoothed_rates(self) -> list[Expr]:
        """The success rates that the rules use: (successes + 1/2) / (outcomes + 1), which is never 0 or 1."""
        return [(s + 0.5) / (n + 1) for n, s in zip(self.observed_counts, self.success_counts, strict=True)]

    @property
    def sample_means(self) -> ExprRow:
        """The observed rate or mean of each arm; 0 for an arm with no outcome."""
        if self.is_binary:
            return [s / maximum(n, 1) for n, s in zip(self.observed_counts, self.success_counts, strict=True)]
        return self.means

    @property
    def sample_variances(self) -> list[Expr]:
        if self.is_binary:
            return [p * (1 - p) for p in self.sample_means]
        return [s / maximum(n - 1, 1) for n, s in zip(self.observed_counts, self.sums_of_squares, strict=True)]

    @property
    def has_positive_variances(self) -> Expr:
        """Whether every arm has two different normal outcomes."""
        return sum_terms(s > 0 for s in self.sums_of_squares) == len(self.sums_of_squares)

    def add_response(self, response: PatientResponse) -> ArmStatistics:
        """Return the statistics with `response` included."""
        indicators, y = response.arm_indicators, response.outcome
        observed_counts = increment_counts(self.observed_counts, indicators)
        if self.is_binary:
            successes = [s + is_arm * y for is_arm, s in zip(indicators, self.success_counts, strict=True)]
            return replace(self, observed_counts=observed_counts, success_counts=successes)
        means = [
            where(is_arm, update_estimate(mean, y, 1 / n), mean)
            for is_arm, mean, n in zip(indicators, self.means, observed_counts, strict=True)
        ]
        sums_of_squares = [
            where(is_arm, s + (y - old_mean) * (y - new_mean), s)
            for is_arm, s, old_mean, new_mean in zip(indicators, self.sums_of_squares, self.means, means, strict=True)
        ]
        return replace(self, observed_counts=observed_counts, means=means, sums_of_squares=sums_of_squares)
