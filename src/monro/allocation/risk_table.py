"""The log-rank statistic and Cox's model, as compiled passes over patients who are sorted by follow-up time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from monro.allocation.arm_statistics import ExprRow
from monro.allocation.workspace import (
    Workspace,
    emit_factorisation,
    emit_sort,
    iterate_lower_triangle,
    iterate_range,
)
from monro.compiler import (
    Buffer,
    Expr,
    FunctionBuilder,
    Value,
    convert_to_expr,
    exp,
    lane_any,
    log,
    maximum,
    sum_terms,
    where,
)
from monro.compiler.linalg import emit_back_substitution, emit_forward_substitution

# The columns of a row. The first two are the sort keys.
_STRATUM, _NEGATIVE_TIME, _IS_EVENT, _PATIENT, _WEIGHT = range(5)
ROW_LENGTH = 5
_MAX_NEWTON_ITERATION_COUNT = 50
# Twice the increase of the log-likelihood that the next Newton step would give.
_NEWTON_TOLERANCE = 1e-11
_MIN_RISK_SUM = 1e-300


class RiskRow(NamedTuple):
    """One patient of a `RiskTable`. `is_last_tie` is true if the next row has another time or stratum."""

    row_index: Expr
    patient_index: Expr
    is_event: Expr
    weight: Expr
    starts_stratum: Expr
    is_last_tie: Expr


@dataclass(frozen=True)
class RiskTable:
    """Rows sorted by stratum and then by decreasing time, so the risk set at a time is the stratum's rows so far.

    `rows` has space for one row more than `row_count`. A patient who is not yet enrolled has a negative time.
    """

    f: FunctionBuilder
    rows: Buffer
    row_count: Expr

    def emit_rows(self, read_patient: Callable[[Expr], tuple[Value, Value, Value]]) -> None:
        """Fill and sort the table. `read_patient(index)` gives the stratum, the time and the event indicator."""
        with self.f.emit_for(self.row_count) as index:
            stratum, time, is_event = read_patient(index)
            for column, value in enumerate([stratum, -time, is_event, convert_to_expr(index), 1.0]):
                self.rows[index * ROW_LENGTH + column] = value
        for column in (_STRATUM, _NEGATIVE_TIME):
            self.rows[self.row_count * ROW_LENGTH + column] = math.inf
        emit_sort(self.f, self.rows, self.row_count, ROW_LENGTH, key_count=2)

    def emit_weights(self, compute_weight: Callable[[Expr], Expr]) -> None:
        """Give each patient, by index, a relative hazard in the log-rank statistic."""
        with self.emit_for_rows() as row:
            self.rows[row.row_index * ROW_LENGTH + _WEIGHT] = compute_weight(row.patient_index)

    @contextmanager
    def emit_for_rows(self) -> Iterator[RiskRow]:
        previous_stratum = self.f.create_variable(-1.0)
        with self.f.emit_for(self.row_count) as index:
            row = self.rows + index * ROW_LENGTH
            stratum = row[_STRATUM]
            is_last_tie = (row[ROW_LENGTH + _STRATUM] != stratum) | (
                row[ROW_LENGTH + _NEGATIVE_TIME] != row[_NEGATIVE_TIME]
            )
            starts_stratum = stratum != previous_stratum.get()
            yield RiskRow(index, row[_PATIENT], row[_IS_EVENT] > 0, row[_WEIGHT], starts_stratum, is_last_tie)
            previous_stratum.set(stratum)


class LogRank(NamedTuple):
    """Expected minus observed events in each arm of a set but the first, and the lower triangle of their covariance."""

    scores: list[Expr]
    covariance: list[Expr]


def emit_log_rank(
    table: RiskTable, read_arm: Callable[[Expr], Expr], arm_sets: Sequence[Sequence[int]]
) -> list[LogRank]:
    """Return the stratified log-rank statistic of each set of arms, with the hypergeometric variance for ties."""
    f, arms = table.f, range(max(map(max, arm_sets)) + 1)
    risk_counts, risk_weights, event_counts = ([f.create_variable(0.0) for _ in arms] for _ in range(3))
    scores = [[f.create_variable(0.0) for _ in arm_set[1:]] for arm_set in arm_sets]
    covariances = [[[f.create_variable(0.0) for _ in range(i)] for i in range(1, len(x))] for x in arm_sets]
    with table.emit_for_rows() as row:
        arm, tied_events = read_arm(row.patient_index), []
        for k in arms:
            risk_counts[k].set(where(row.starts_stratum, 0, risk_counts[k].get()) + (arm == k))
            risk_weights[k].set(where(row.starts_stratum, 0, risk_weights[k].get()) + where(arm == k, row.weight, 0))
            event_count = event_counts[k].get() + (row.is_event & (arm == k))
            tied_events.append(where(row.is_last_tie, event_count, 0))
            event_counts[k].set(where(row.is_last_tie, 0, event_count))
        counts, weights = [x.get() for x in risk_counts], [x.get() for x in risk_weights]
        for arm_set, score_row, covariance in zip(arm_sets, scores, covariances, strict=True):
            n, d, weight_sum = (sum_terms(values[k] for k in arm_set) for values in (counts, tied_events, weights))
            fractions = [weights[k] / maximum(weight_sum, _MIN_RISK_SUM) for k in arm_set[1:]]
            scale = d * (n - d) / maximum(n - 1, 1)
            for i, k in enumerate(arm_set[1:]):
                score_row[i].add(d * fractions[i] - tied_events[k])
                for j, entry in enumerate(covariance[i]):
                    entry.add(scale * fractions[i] * (int(i == j) - fractions[j]))
    return [
        LogRank([x.get() for x in score_row], [x.get() for entries in covariance for x in entries])
        for score_row, covariance in zip(scores, covariances, strict=True)
    ]


class CoxModel:
    """Emits the maximisation of the stratified partial likelihood, with Efron's method for ties.

    `read_regressors(patient_index)` returns `size` values.
    """

    def __init__(
        self, workspace: Workspace, table: RiskTable, read_regressors: Callable[[Expr], ExprRow], size: int
    ) -> None:
        self._workspace, self._table, self._read_regressors, self.size = workspace, table, read_regressors, size
        f, self._factor = table.f, workspace.allocate_buffer(size * size).lanes
        self._solution = workspace.allocate_buffer(size).lanes
        accepted, step = ([f.create_variable(0.0) for _ in range(size)] for _ in range(2))
        best_log_likelihood = f.create_variable(-math.inf)
        with f.emit_for(_MAX_NEWTON_ITERATION_COUNT):
            candidate = [x.get() + dx.get() for x, dx in zip(accepted, step, strict=True)]
            log_likelihood, gradient, information, scales = self._emit_derivatives(candidate)
            is_better = log_likelihood >= best_log_likelihood.get() - 1e-9 * (1 + abs(log_likelihood))
            is_better &= log_likelihood < math.inf
            emit_factorisation(f, information, self._factor, size, scales.__getitem__)
            decrement = emit_forward_substitution(f, self._factor, gradient, size)
            emit_back_substitution(f, self._factor, gradient, size)
            best_log_likelihood.set(where(is_better, log_likelihood, best_log_likelihood.get()))
            for i, (x, dx) in enumerate(zip(accepted, step, strict=True)):
                x.set(where(is_better, candidate[i], x.get()))
                dx.set(where(is_better, gradient[i], dx.get() / 2))
            f.break_if(~lane_any(~(is_better & (decrement < _NEWTON_TOLERANCE))))
        self.coefficients = [x.get() for x in accepted]

    def _emit_derivatives(self, coefficients: ExprRow) -> tuple[Expr, Buffer, Buffer, Buffer]:
        """Return the log-likelihood, its gradient, the information, and the scales of the information's diagonal."""
        f, size, order = self._table.f, self.size, self.size + 1
        gradient, information, scales, means, vector, risk_sums, event_sums = (
            self._workspace.allocate_zeros(length).lanes
            for length in (size, size * size, size, size, order, order * order, order * order)
        )
        log_likelihood, event_count = f.create_variable(0.0), f.create_variable(0.0)
        with self._table.emit_for_rows() as row:
            regressors = self._read_regressors(row.patient_index)
            predictor = sum_terms(b * x for b, x in zip(coefficients, regressors, strict=True))
            weight, has_ties = f.emit_value(exp(predictor)), event_count.get() > 0
            # With a leading 1, one matrix holds the weighted sums of 1, of the regressors and of their products.
            vector[0] = 1
            for i, regressor in enumerate(regressors):
                vector[i + 1] = regressor
                gradient[i] += where(row.is_event, regressor, 0)
            for a, b in iterate_lower_triangle(f, order):
                term, index = weight * vector[a] * vector[b], a * order + b
                risk_sums[index] = where(row.starts_stratum, 0, risk_sums[index]) + term
                event_sums[index] = where(has_ties, event_sums[index], 0) + where(row.is_event, term, 0)
            log_likelihood.add(where(row.is_event, predictor, 0))
            event_count.add(row.is_event)
            tie_count, tie_index = where(row.is_last_tie, event_count.get(), 0), f.create_variable(0.0)
            with f.emit_loop():
                is_active = tie_index.get() < tie_count
                f.break_if(~lane_any(is_active))
                fraction = tie_index.get() / maximum(tie_count, 1)
                denominator = where(is_active, risk_sums[0] - fraction * event_sums[0], 1)
                scale = f.emit_value(where(is_active, 1 / denominator, 0))
                log_likelihood.add(-log(denominator))
                for a in iterate_range(f, size):
                    first, diagonal = (a + 1) * order, (a + 1) * (order + 1)
                    means[a] = mean = (risk_sums[first] - fraction * event_sums[first]) * scale
                    gradient[a] -= mean
                    scales[a] += risk_sums[diagonal] * scale
                for a, b in iterate_lower_triangle(f, size):
                    index = (a + 1) * order + b + 1
                    product = (risk_sums[index] - fraction * event_sums[index]) * scale
                    information[a * size + b] += product - means[a] * means[b]
                tie_index.add(1)
            event_count.set(where(row.is_last_tie, 0, event_count.get()))
        return log_likelihood.get(), gradient, information, scales

    def emit_variance(self, index: int) -> Expr:
        """Return the variance of a coefficient, from the inverse of the information."""
        return emit_forward_substitution(
            self._table.f,
            self._factor,
            self._solution,
            self.size,
            right_hand_side=lambda i: convert_to_expr(i == index),
        )

    def compute_wald_statistic(self, first_index: int) -> Expr:
        """Return the chi-squared statistic for the hypothesis that the coefficients from `first_index` on are 0."""
        return sum_terms(
            sum_terms(self._factor[i * self.size + j] * self.coefficients[i] for i in range(j, self.size)) ** 2
            for j in range(first_index, self.size)
        )
