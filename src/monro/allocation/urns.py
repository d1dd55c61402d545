"""Urn rules: the generalised urn, which includes play-the-winner, and drop-the-loser."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from monro.allocation.arm_statistics import ExprRow, PatientResponse, normalise_weights
from monro.allocation.rules import DesignParameters, Rule, RuleContext
from monro.allocation.targets import Target, estimate_target_proportions
from monro.compiler import Expr, Value, make_constant, maximum, sum_terms, where
from monro.errors import InputError
from monro.validation import set_frozen_fields, validate_integer, validate_positive

# Rates are expressions in a kernel, and real or complex numbers in the asymptotic theory.
Scalar = TypeVar("Scalar", Expr, float, complex)
# Row k is the composition of the ball that an outcome on arm k adds to the urn.
ReplacementMatrix: TypeAlias = Sequence[Sequence[Scalar | float]]
_FrozenMatrix: TypeAlias = tuple[tuple[float, ...], ...]
# A longer sequence of immigrations is less probable than the smallest uniform draw.
_MAX_IMMIGRATION_COUNT = 16


def build_play_the_winner_matrices(
    weights: Sequence[Scalar],
) -> tuple[ReplacementMatrix[Scalar], ReplacementMatrix[Scalar]]:
    """Return the (success, failure) matrices. A failure's ball is divided among the other arms by `weights`."""
    arms = range(len(weights))
    other_sums = [sum(weights[j] for j in arms if j != k) for k in arms]
    failure_matrix = [[0.0 if j == k else weights[j] / other_sums[k] for j in arms] for k in arms]
    return np.eye(len(weights)).tolist(), failure_matrix


def build_replacement_matrices(
    urn: Urn, rates: Sequence[Scalar]
) -> tuple[ReplacementMatrix[Scalar], ReplacementMatrix[Scalar]]:
    """Return the (success, failure) matrices of `urn` at the estimated success `rates`."""
    success_matrix: ReplacementMatrix[Scalar]
    failure_matrix: ReplacementMatrix[Scalar]
    if urn.is_path_independent:
        success_matrix, failure_matrix = build_play_the_winner_matrices([1.0] * len(rates))
    else:
        success_matrix, failure_matrix = build_play_the_winner_matrices(rates)
    return urn.success or success_matrix, urn.failure if isinstance(urn.failure, tuple) else failure_matrix


def select_replacement_row(
    success_matrix: Sequence[Sequence[Value]], failure_matrix: Sequence[Sequence[Value]], response: PatientResponse
) -> list[Expr]:
    """Return the row for the arm of `response`, from the matrix for its outcome."""
    arms, is_success = range(len(success_matrix)), response.outcome > 0
    return [
        sum_terms(
            where(response.arm_indicators[k], where(is_success, success_matrix[k][j], failure_matrix[k][j]), 0)
            for k in arms
        )
        for j in arms
    ]


def _require_binary_outcomes(rule: Rule, is_binary: bool) -> None:
    if not is_binary:
        raise InputError(f"{rule} needs binary outcomes. For normal outcomes use a rule with a target, or Thompson's.")


def _validate_replacement_matrix(name: str, value: ArrayLike | None) -> _FrozenMatrix | None:
    if value is None:
        return None
    try:
        matrix = np.array(value, float)
    except (TypeError, ValueError):
        matrix = np.zeros(0)
    is_square = matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1]
    if not is_square or not (matrix >= 0).all() or (abs(matrix.sum(axis=1) - 1) > 1e-9).any():
        raise InputError(
            f"The urn's {name} matrix is {value!r}. Give a square matrix, one row per arm, "
            "with no negative entry and each row adding up to 1."
        )
    return tuple(map(tuple, matrix.tolist()))


@dataclass(frozen=True, init=False)
class Urn(Rule):
    """A generalised urn for binary outcomes. Each outcome adds one ball, which may be divided among the arms.

    The default is randomised play-the-winner, or Wei's urn with more than two arms: a success adds the ball to the
    patient's arm, and a failure divides it equally among the other arms.

    Parameters
    ----------
    balls
        The initial number of balls per arm, above 0.
    success
        The replacement matrix for a success, (arms, arms): row k divides the ball after an outcome on arm k, and sums
        to 1.
    failure
        The replacement matrix for a failure. `"estimates"` gives Bai, Hu and Shen's urn, which divides the ball among
        the other arms in proportion to their estimated success rates.

    Raises
    ------
    InputError
        If `balls` is not positive, or a matrix is not square and row-stochastic.
    """

    balls: float
    success: _FrozenMatrix | None
    failure: _FrozenMatrix | Literal["estimates"] | None

    def __init__(
        self,
        balls: float = 1.0,
        success: ArrayLike | None = None,
        failure: ArrayLike | Literal["estimates"] | None = None,
    ) -> None:
        uses_estimates = isinstance(failure, str) and failure == "estimates"
        set_frozen_fields(
            self,
            balls=validate_positive("The number of balls per arm", balls),
            success=_validate_replacement_matrix("success", success),
            failure=failure if uses_estimates else _validate_replacement_matrix("failure", failure),
        )

    @property
    def is_path_independent(self) -> bool:
        return self.failure != "estimates"

    def resolve_defaults(self, arm_count: int, is_binary: bool) -> Self:
        _require_binary_outcomes(self, is_binary)
        for matrix in (self.success, self.failure):
            if isinstance(matrix, tuple) and len(matrix) != arm_count:
                raise InputError(
                    f"The urn's replacement matrix has {len(matrix)} rows and the trial has {arm_count} arms."
                )
        # With two arms, the other arm gets the ball whatever the estimates are.
        return replace(self, failure=None) if arm_count == 2 and not self.is_path_independent else self

    def build_initial_state(self, design: DesignParameters) -> list[float]:
        return [] if self.is_path_independent else [self.balls] * design.arm_count

    def compute_probabilities(self, context: RuleContext) -> ExprRow:
        if not self.is_path_independent:
            return normalise_weights(context.state)
        statistics, arms = context.statistics, range(context.arm_count)
        success_matrix, failure_matrix = build_replacement_matrices(self, statistics.smoothed_rates)
        successes, failures = statistics.success_counts, statistics.failure_counts
        return normalise_weights(
            self.balls
            + sum_terms(successes[k] * success_matrix[k][j] + failures[k] * failure_matrix[k][j] for k in arms)
            for j in arms
        )

    def update_after_response(self, context: RuleContext, response: PatientResponse) -> ExprRow:
        if self.is_path_independent:
            return []
        increments = select_replacement_row(
            *build_replacement_matrices(self, context.statistics.smoothed_rates), response
        )
        return [ball_count + increment for ball_count, increment in zip(context.state, increments, strict=True)]

    def __str__(self) -> str:
        if not self.is_path_independent:
            name = "Bai-Hu-Shen urn"
        else:
            name = "generalised urn" if self.success or self.failure else "randomised play-the-winner"
        return f"{name} ({self.balls:g} per arm to start)"


@dataclass(frozen=True)
class DropTheLoser(Rule):
    """Ivanova's urn for binary outcomes. A drawn ball assigns a patient, and is replaced only after a success.

    The urn also has one immigration ball. Drawing it adds a ball to every arm, and the draw is repeated.

    Parameters
    ----------
    balls
        The initial number of balls per arm, 0 or more.

    Raises
    ------
    InputError
        If `balls` is not a non-negative integer.
    """

    balls: int = 1

    def __post_init__(self) -> None:
        set_frozen_fields(self, balls=validate_integer("The number of balls per arm", self.balls, 0))

    @property
    def is_path_independent(self) -> bool:
        return False

    def resolve_defaults(self, arm_count: int, is_binary: bool) -> Self:
        _require_binary_outcomes(self, is_binary)
        return self

    def build_initial_state(self, design: DesignParameters) -> list[float]:
        return [float(self.balls)] * design.arm_count

    def update_before_assignment(self, context: RuleContext, uniform_draw: Expr) -> ExprRow:
        # There are at least i immigrations if the draw is below the product of the first i immigration probabilities.
        ball_count, immigration_count = sum_terms(context.mask_ineligible(context.state)) + 1, make_constant(0)
        scaled_draw = uniform_draw
        arm_count = context.arm_count if context.eligible_arms is None else sum_terms(context.eligible_arms)
        for previous_count in range(_MAX_IMMIGRATION_COUNT):
            scaled_draw = scaled_draw * (ball_count + previous_count * arm_count)
            immigration_count = immigration_count + (scaled_draw < 1)
        return [n + immigration_count for n in context.state]

    def compute_probabilities(self, context: RuleContext) -> ExprRow:
        return normalise_weights(context.state)

    def compute_nominal_probabilities(self, context: RuleContext) -> ExprRow:
        return estimate_target_proportions(Target("urn"), context.statistics)

    def update_after_assignment(self, context: RuleContext, arm_indicators: ExprRow) -> ExprRow:
        # After a corrected outcome, a replay can assign a patient to an arm that has no ball.
        return [maximum(n - is_arm, 0) for n, is_arm in zip(context.state, arm_indicators, strict=True)]

    def update_after_response(self, context: RuleContext, response: PatientResponse) -> ExprRow:
        # An assignment in the burn-in removed no ball.
        replaced_count = where(response.patient_index >= context.design.burn_in_length, response.outcome, 0)
        return [
            where(is_arm, n + replaced_count, n)
            for n, is_arm in zip(context.state, response.arm_indicators, strict=True)
        ]

    def __str__(self) -> str:
        return f"drop-the-loser ({self.balls} per arm to start)"
