"""Thompson sampling: allocation by the posterior probability that an arm is the best."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from operator import mul
from typing import Literal, Self

from monro.allocation.arm_statistics import (
    ArmStatistics,
    ExprRow,
    PatientResponse,
    make_equal_proportions,
    normalise_weights,
    select_row,
)
from monro.allocation.rules import DesignParameters, Rule, RuleContext
from monro.allocation.targets import apply_floor, validate_floor
from monro.compiler import Expr, exp, log, make_constant, maximum, minimum, normal_cdf, sqrt, sum_terms, where
from monro.errors import InputError
from monro.validation import set_frozen_fields, validate_real

# The state for binary outcomes has two numbers per subset of the arms.
MAX_THOMPSON_ARM_COUNT = 6
# If an ineligible arm is the best by far, the ratios of the other probabilities would be rounding error.
_MIN_ELIGIBLE_WEIGHT = 1e-6
_QUADRATURE_NODE_COUNT = 28
_POSTERIOR_HALF_WIDTH = 5.0  # Standard errors; the quadrature ignores the tails beyond.


def _list_arm_subsets(arm_count: int) -> list[frozenset[int]]:
    """Return the non-empty subsets by increasing size, so that entry k < `arm_count` is {k}."""
    return [frozenset(arms) for size in range(1, arm_count + 1) for arms in combinations(range(arm_count), size)]


@dataclass(frozen=True)
class Thompson(Rule):
    """Thompson sampling with flat priors: probabilities proportional to `Pr(arm is best) ** power`.

    Pr(best) is exact for binary outcomes. For normal ones, the posterior of each mean is
    approximated as normal with its estimated standard error. At most 6 arms are supported.

    Parameters
    ----------
    clip
        The minimum allocation probability of an arm, at least 0 and below 1 / arms.
    power
        The exponent, in (0, 51). `"thall-wathen"` increases it linearly from 0 at the first patient to 1/2 at the end.

    Raises
    ------
    InputError
        If `clip` or `power` is out of range.
    """

    # Binary outcomes: pool a subset of the arms by adding their Beta parameters. For every subset, the state holds the
    # probability that the pool exceeds all arms outside it, and the logarithm of its beta function. Integration by
    # parts gives the change of each probability after one outcome, in terms of the subsets with one more arm.

    clip: float = 0.1
    power: float | Literal["thall-wathen"] = 1.0

    def __post_init__(self) -> None:
        set_frozen_fields(self, clip=validate_real("Thompson's clip", self.clip, at_least=0, below=0.5))
        if self.power != "thall-wathen":
            power = validate_real("Thompson's power, unless thall-wathen,", self.power, above=0, below=51)
            set_frozen_fields(self, power=power)

    def needs_estimates(self, is_binary: bool) -> bool:
        return not is_binary

    def resolve_defaults(self, arm_count: int, is_binary: bool) -> Self:
        if arm_count > MAX_THOMPSON_ARM_COUNT:
            raise InputError(
                f"Thompson's rule supports at most {MAX_THOMPSON_ARM_COUNT} arms, and the trial has {arm_count}."
            )
        validate_floor("clip", self.clip, arm_count)
        return self

    def build_initial_state(self, design: DesignParameters) -> list[float]:
        if not design.is_binary:
            return []
        sizes = [len(subset) for subset in _list_arm_subsets(design.arm_count)]
        # The pool of all arms has the probability 1, which is not stored.
        best_probabilities = [math.prod((s + j) / (2 * s + j) for j in range(design.arm_count - s)) for s in sizes[:-1]]
        return best_probabilities + [2 * math.lgamma(s) - math.lgamma(2 * s) for s in sizes]

    def compute_probabilities(self, context: RuleContext) -> ExprRow:
        statistics, best_probabilities = context.statistics, compute_best_probabilities(context)
        if context.eligible_arms is not None:
            best_probabilities = context.mask_ineligible([maximum(p, _MIN_ELIGIBLE_WEIGHT) for p in best_probabilities])
        enrolled_count = (
            statistics.enrolled_count if context.total_enrolled_count is None else context.total_enrolled_count
        )
        power = enrolled_count / (2 * context.design.patients) if self.power == "thall-wathen" else self.power
        return apply_floor(normalise_weights(maximum(p, 0) ** power for p in best_probabilities), self.clip)

    def update_after_response(self, context: RuleContext, response: PatientResponse) -> ExprRow:
        statistics, indicators = context.statistics, response.arm_indicators
        if not statistics.is_binary:
            return []
        subsets, is_success = _list_arm_subsets(context.arm_count), response.outcome > 0
        best_probabilities = dict(zip(subsets, [*context.state[: len(subsets) - 1], make_constant(1)], strict=True))
        log_betas = dict(zip(subsets, context.state[len(subsets) - 1 :], strict=True))
        # Per arm, the one of its two Beta parameters that this outcome would increment.
        shapes = [n + 1 for n in select_row(is_success, statistics.success_counts, statistics.failure_counts)]
        sign = where(is_success, 1, -1)
        new_probabilities, new_log_betas = [], []

        def select_observed(values: ExprRow) -> Expr:
            return sum_terms(where(is_arm, value, 0) for is_arm, value in zip(indicators, values, strict=True))

        # Only the observed arm's own beta function changes, so the single arms share one logarithm.
        own_log_ratio = log(select_observed(shapes) / (select_observed(statistics.observed_counts) + 2))
        for pool in subsets:
            is_in_pool = sum_terms(indicators[k] for k in sorted(pool)) > 0
            pool_shape = sum_terms(shapes[k] for k in sorted(pool))
            pool_shape_sum = sum_terms(statistics.observed_counts[k] + 2 for k in sorted(pool))
            change = sum_terms(
                exp(log_betas[pool | {k}] - sum_terms(log_betas[part] for part in sorted((pool, subsets[k]), key=min)))
                * best_probabilities[pool | {k}]
                * where(is_in_pool, 1 / pool_shape, where(indicators[k], -1 / shapes[k], 0))
                for k in range(context.arm_count)
                if k not in pool
            )
            new_probabilities.append(best_probabilities[pool] + sign * change)
            log_ratio = log(pool_shape / pool_shape_sum) if len(pool) > 1 else own_log_ratio
            new_log_betas.append(log_betas[pool] + where(is_in_pool, log_ratio, 0))
        return new_probabilities[:-1] + new_log_betas

    def __str__(self) -> str:
        power = "Thall-Wathen" if self.power == "thall-wathen" else f"{self.power:g}"
        return f"Thompson (power {power}, clip {self.clip:g})"


def compute_best_probabilities(context: RuleContext) -> ExprRow:
    """Return each arm's posterior probability of the highest rate or mean. `context.state` is that of `Thompson`."""
    if context.statistics.is_binary:
        return context.state[: context.arm_count]
    return _compute_normal_best_probabilities(context.statistics)


def _compute_normal_best_probabilities(statistics: ArmStatistics) -> list[Expr]:
    """Return Pr(best) per arm under normal posteriors; equal probabilities until every arm has an SD."""
    means, variances = statistics.means, statistics.sample_variances
    standard_errors = [sqrt(variance / n) for variance, n in zip(variances, statistics.observed_counts, strict=True)]
    if len(means) == 2:
        z = (means[0] - means[1]) / sqrt(standard_errors[0] ** 2 + standard_errors[1] ** 2)
        probabilities = [normal_cdf(z), normal_cdf(-z)]
    else:
        probabilities = integrate_best_probabilities(means, standard_errors)
    return select_row(statistics.has_positive_variances, probabilities, make_equal_proportions(len(means)))


def integrate_best_probabilities(means: ExprRow, sds: ExprRow) -> list[Expr]:
    """Return, for independent normal variables, the probability that each is the largest.

    Integrates each density times the other CDFs on one geometric grid. The maximum is almost surely above
    `lower_limit`, and each variable's mass above that limit lies within ten of its SDs from it. Steps proportional to
    the distance from `lower_limit` therefore resolve both narrow and wide distributions.
    """
    supports = [
        (mean - _POSTERIOR_HALF_WIDTH * sd, mean + _POSTERIOR_HALF_WIDTH * sd)
        for mean, sd in zip(means, sds, strict=True)
    ]
    lower_limit = reduce(maximum, (low for low, _ in supports))
    span = reduce(maximum, (high - lower_limit for _, high in supports))
    first_distance = 2 * reduce(
        minimum, (where(high > lower_limit, sd, span) for (_, high), sd in zip(supports, sds, strict=True))
    )
    ratio, distance = exp(log(1 + span / first_distance) / _QUADRATURE_NODE_COUNT), first_distance
    shifts, inverse_sds = [lower_limit - mean - first_distance for mean in means], [1 / sd for sd in sds]
    sums = [make_constant(0)] * len(means)
    for _ in range(_QUADRATURE_NODE_COUNT):
        distance = distance * ratio
        values = [
            _compute_normal_density_and_cdf((shift + distance) * inverse_sd)
            for shift, inverse_sd in zip(shifts, inverse_sds, strict=True)
        ]
        for k, (density, _) in enumerate(values):
            sums[k] += distance * density * reduce(mul, (cdf for j, (_, cdf) in enumerate(values) if j != k))
    return normalise_weights(map(mul, sums, inverse_sds))


def _compute_normal_density_and_cdf(z: Expr) -> tuple[Expr, Expr]:
    """Use one exponential for both. The CDF is accurate to 1e-7 (Abramowitz and Stegun, 26.2.17)."""
    density, t = exp(-0.5 * z * z) * (2 * math.pi) ** -0.5, 1 / (1 + 0.2316419 * abs(z))
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return density, where(z > 0, 1 - tail, tail)
