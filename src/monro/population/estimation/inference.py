"""Estimates, standard errors and intervals of the user's parameters, from a measured maximum."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce
from itertools import chain

import numpy as np

from monro.errors import InputError
from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, IntArray, Mask
from monro.optimisation.interval_paths import IntervalPaths, compute_boundary_directions
from monro.optimisation.intervals import LimitSearch, compute_wald_multipliers
from monro.optimisation.objective import ComparisonMode, S
from monro.optimisation.options import DEFAULT_TOLERANCES
from monro.optimisation.profiling import optimise_other_coordinates
from monro.optimisation.random_key import RandomKey
from monro.optimisation.range_scan import INTERVAL_DEVIANCE
from monro.population.estimation.group_intervals import compute_group_critical_values
from monro.population.estimation.maximum import MeasuredMaximum
from monro.population.estimation.narrow_intervals import find_narrow_intervals
from monro.population.problem.grouping import find_independent_units
from monro.population.problem.preconditioning import Preconditioner
from monro.population.problem.problem import Problem

# The probability beyond each limit.
_TAIL = 0.025
# Half of a maximum that is worse by this deviance has that mass.
MAX_COVERED_EXCESS = -2 * math.log(2 * _TAIL)
# A boundary coordinate is moved this far out to find the limit of the user's parameters. One that then moves by more
# than the second of these has gone to its own bound. Both are on the log or logit scale.
_LIMIT_OFFSET, _BOUND_OFFSET = 60.0, 10.0
# The points at which a nonlinear parameter is checked to be monotonic between its estimate and a limit.
_PATH_POINT_COUNT = 17
# A regular likelihood needs fewer replicates per subject, or has ratios of observed to scoring information that span a
# smaller factor.
_MAX_REGULAR_REPLICATES, _MAX_REGULAR_RATIO_RANGE = 20, 3.5
# The offsets in a logarithm at which a path with no limit is scanned for a better point.
_OPEN_PATH_OFFSETS = np.arange(1.0, 31.0)
# Maxima that differ by less than this in deviance, which is one standard error, fit equally well.
_EQUAL_FIT_DEVIANCE = 1.0
# A correlation with a larger logit is 1 or -1, to nine digits.
_MAX_CORRELATION_LOGIT = 21.0
_MIN_DATA_FRACTION = 1e-6


@frozen_dataclass(eq=False)
class Inference:
    """Arrays over the user's free parameters, on the reported scale. What is undefined is NaN."""

    # Infinite for a parameter that is on its bound.
    estimates: Array
    covariance: Array
    standard_errors: Array
    limits: Array  # (2, parameters)
    mc_errors: Array
    distances: Array
    is_on_boundary: Mask
    inseparable_groups: list[Mask]
    # A theta that the search for the limits found to fit better than the maximum.
    better_theta: Array | None

    def extend_limits(self, centres: Array, limits: Array, excess: float) -> Array:
        """Return limits that also cover the region around `centres`, where the deviance is `excess` higher.

        Which region holds the truth is one more unknown, so the likelihood ratio is not chi-square. The region is cut
        where the likelihood's mass beyond it is that beyond a limit of the best maximum.
        """
        if not excess < MAX_COVERED_EXCESS:
            return self.limits
        from statistics import NormalDist

        fraction = NormalDist().inv_cdf(1 - _TAIL * math.exp(max(excess, 0) / 2)) / INTERVAL_DEVIANCE**0.5
        limits = np.where(np.isinf(centres), limits, centres + fraction * (limits - centres))
        limits = np.where(np.isnan(limits), centres, limits)
        hull = np.array([np.fmin(self.limits[0], limits[0]), np.fmax(self.limits[1], limits[1])])
        return np.where(np.isnan(self.limits), np.nan, hull)

    def include_maximum(self, other: Inference, excess: float) -> Inference:
        """Return intervals that also cover the values that fit as well around another maximum, `excess` higher."""
        result = replace(self, limits=self.extend_limits(other.estimates, other.limits, excess))
        # Which of two equally good maxima is the best depends on the seed, and what is inseparable must not.
        return result.add_inseparable_groups(other.inseparable_groups) if excess < _EQUAL_FIT_DEVIANCE else result

    def add_inseparable_groups(self, new_groups: list[Mask]) -> Inference:
        """Return the inference with no errors or limits in `new_groups`, each merged with those that it overlaps."""
        if not new_groups:
            return self
        is_inseparable, groups = np.any(new_groups, axis=0), self.inseparable_groups
        for group in new_groups:
            merged = np.any([group, *(known for known in groups if (known & group).any())], axis=0)
            groups = [*(known for known in groups if not (known & group).any()), merged]
        return replace(
            self,
            standard_errors=np.where(is_inseparable, np.nan, self.standard_errors),
            limits=np.where(is_inseparable, np.nan, self.limits),
            inseparable_groups=[group for group in groups if not self.is_on_boundary[group].all()],
        )


def validate_covariance(problem: Problem, estimator: str) -> None:
    """Refuse a singular sandwich: the independent units' scores sum to zero, so their rank is below their number."""
    if estimator == "information":
        return
    noun, units = find_independent_units(problem.event_table.model, problem.event_table.dataset)
    unit_count = len(np.unique(units[problem.observed_subjects]))
    if unit_count <= (parameter_count := len(problem.parameterisation.names)):
        raise InputError(
            f'covariance="{estimator}" needs more {noun}s with observations ({unit_count}) than estimated parameters '
            f'({parameter_count}). Use covariance="information" (--covariance information).'
        )


def infer_parameters(
    maximum: MeasuredMaximum[S], preconditioner: Preconditioner, estimator: str, key: RandomKey | None
) -> Inference:
    """With a `key`, check the likelihood at the ends of each interval; without, the intervals are Wald's.

    `estimator` is `Settings.covariance`. Except from the information, the intervals are Wald's.
    """
    theta, diagnostics = maximum.theta, maximum.diagnostics
    position, jacobian = preconditioner.convert_to_position(theta), preconditioner.compute_position_jacobian(theta)
    covariance = jacobian @ diagnostics.covariance @ jacobian.T
    if estimator == "sandwich":
        assert maximum.check.derivatives is not None
        influences = maximum.check.derivatives.scores @ diagnostics.covariance @ jacobian.T
        # The priors stand for earlier data, whose scores have the variance that their information implies.
        loadings = jacobian @ diagnostics.covariance
        covariance, key = influences.T @ influences + loadings @ maximum.prior_information @ loadings.T, None
    elif estimator == "scores":
        covariance, key = jacobian @ _invert_score_products(maximum) @ jacobian.T, None
    # Without the last step, that step counts as an error.
    variances = (jacobian @ diagnostics.step_covariance @ jacobian.T).diagonal()
    mc_errors = np.sqrt(variances + (0 if maximum.is_corrected else (jacobian @ diagnostics.step) ** 2))
    # For each of the user's parameters, the coordinate that it owes most of its uncertainty to.
    contributions = np.abs(jacobian) * np.sqrt(diagnostics.covariance.diagonal()) + 1e-300 * np.eye(len(theta))
    is_direct = diagnostics.is_on_boundary | preconditioner.is_unchanged
    sources = (
        np.where(is_direct, np.arange(len(theta)), contributions.argmax(axis=1)) if len(theta) else np.zeros(0, int)
    )

    estimates, is_on_boundary = _move_to_limit(maximum, preconditioner, position)
    is_on_boundary |= maximum.is_divergent | maximum.is_divergent[sources]
    groups = [np.isin(np.arange(len(theta)), group) for group in diagnostics.inseparable_groups]
    groups = [group | group[sources] for group in groups]
    flat_groups = _select_testable_groups(maximum, groups, sources, is_on_boundary) if key is not None else []
    is_flat = reduce(np.logical_or, flat_groups, np.zeros(len(theta), bool))
    has_error = ~(is_on_boundary | diagnostics.is_inseparable | diagnostics.is_inseparable[sources])
    errors = np.where(has_error, np.sqrt(covariance.diagonal()), np.nan)
    critical_values = compute_group_critical_values(maximum, _estimate_sample_sizes(maximum))[sources]
    half_widths = compute_wald_multipliers(critical_values) * errors
    limits = np.array([position - half_widths, position + half_widths])
    is_narrow = find_narrow_intervals(maximum, preconditioner, position, errors, critical_values)
    is_additive, better_theta = _find_additive(maximum), None
    leaves_bound = diagnostics.is_on_boundary & is_additive & preconditioner.is_unchanged & np.isneginf(estimates)
    # An SD that leaves zero can widen any other interval.
    is_checked = ((errors > 0) & (~is_narrow | leaves_bound.any())) | leaves_bound | is_flat
    if key is not None and (indices := np.flatnonzero(is_checked)).size:
        directions = (jacobian @ diagnostics.covariance)[indices] / np.sqrt(covariance.diagonal())[indices, None]
        if leaves_bound.any():
            directions[leaves_bound[indices]] = compute_boundary_directions(
                diagnostics, theta, np.flatnonzero(leaves_bound)
            )
        paths = IntervalPaths(
            diagnostics, theta, directions, sources[indices], is_additive, leaves_bound[indices], is_flat[indices]
        )
        distances, is_adjusted, better_theta = _search_limits(maximum, paths, critical_values[indices], key)
        rows = np.flatnonzero(is_adjusted | preconditioner.is_nonlinear[indices])
        if rows.size:
            limits[:, indices[rows]] = _convert_limits(paths, rows, indices[rows], distances[:, rows], preconditioner)

    # Where two maxima merge, the likelihood has no curvature and yet bounds every parameter. Zero may bound one SD;
    # two that may each be zero can replace each other.
    for group in flat_groups:
        is_open = group & np.isinf(limits[0])
        if np.isfinite(limits[1, group]).all() and is_open.sum() <= 1 and is_additive[is_open].all():
            groups = [other for other in groups if other is not group]
        else:
            limits[:, group] = np.nan

    # A cut-off has no derivative, and yet the data may determine it.
    for scan in maximum.scans:
        (index, *others), scan_ends = np.flatnonzero(scan.direction), scan.find_limits()
        if scan_ends and not others and maximum.objective.coordinates.is_discontinuous[index] and not has_error[index]:
            limits[:, index] = np.sort(preconditioner.convert_to_position(np.array(scan_ends))[:, index])
            groups = [group for group in groups if np.flatnonzero(group).tolist() != [index]]

    if not diagnostics.is_local:
        groups, is_on_boundary = [], maximum.is_divergent
    return Inference(
        estimates=estimates if maximum.is_corrected else position,
        covariance=covariance,
        standard_errors=errors,
        limits=limits,
        mc_errors=mc_errors,
        distances=np.where(
            is_direct | ~has_error, diagnostics.step / diagnostics.scale, jacobian @ diagnostics.step / errors
        ),
        is_on_boundary=is_on_boundary,
        inseparable_groups=[group for group in groups if not is_on_boundary[group].all()],
        better_theta=better_theta,
    )


def _invert_score_products(maximum: MeasuredMaximum[S]) -> Array:
    """Return the inverse of the summed outer products of the scores, given the coordinates with no standard error."""
    diagnostics, derivatives = maximum.diagnostics, maximum.check.derivatives
    assert derivatives is not None
    products = derivatives.scores.T @ derivatives.scores + maximum.prior_information
    is_interior = ~(diagnostics.is_on_boundary | diagnostics.is_inseparable) & (products.diagonal() > 0)
    block, roots = np.ix_(is_interior, is_interior), np.sqrt(products.diagonal()[is_interior])
    covariance = np.diag(diagnostics.covariance.diagonal())
    covariance[block] = np.linalg.inv(products[block] / np.outer(roots, roots)) / np.outer(roots, roots)
    return covariance


def _select_testable_groups(
    maximum: MeasuredMaximum[S], groups: list[Mask], sources: IntArray, is_on_boundary: Mask
) -> list[Mask]:
    """Return the inseparable `groups` that the design may separate, so that the profile likelihood must decide.

    An SD's logarithm loses its information towards zero, so only exact flatness shows that an SD is confounded.
    """
    diagnostics, curvature = maximum.diagnostics, maximum.diagnostics.curvature
    if not groups or not _can_profile(maximum):
        return []

    def find_members(directions: Array) -> Mask:
        subset = replace(curvature, flat_directions=directions)
        members = subset.find_inseparable_groups(diagnostics.covariance, DEFAULT_TOLERANCES)
        return np.isin(np.arange(len(sources)), list(chain(*members)))

    is_null = find_members(curvature.null_directions) & ~_find_additive(maximum)
    is_null |= find_members(curvature.null_directions[:, curvature.is_exactly_flat])
    is_null |= is_on_boundary | diagnostics.constraints.is_unidentified
    return [group for group in groups if not (is_null | is_null[sources])[group].any()]


def _can_profile(maximum: MeasuredMaximum[S]) -> bool:
    """Along a flat direction scoring takes all its iterations, which an ODE solver makes too expensive."""
    return not (maximum.diagnostics.inseparable_groups and maximum.route.problem.event_table.uses_ode_solver)


def _convert_limits(
    paths: IntervalPaths, rows: IntArray, indices: IntArray, distances: Array, preconditioner: Preconditioner
) -> Array:
    """Return the user's parameters `indices` at the signed `distances` (2, rows) along the paths `rows`."""
    is_nonlinear, is_open = preconditioner.is_nonlinear[indices], np.isinf(distances)
    fractions = np.linspace(0, 1, _PATH_POINT_COUNT) if is_nonlinear.any() else np.ones(1)
    steps = np.where(np.isfinite(distances), distances, 0.0) * fractions[:, None, None]
    flat_indices = np.arange(steps.size)
    columns = flat_indices % len(rows)
    points, _ = paths.compute_points(rows[columns], steps.ravel())
    values = preconditioner.convert_to_position(points)[flat_indices, indices[columns]].reshape(steps.shape)
    if len(values) > 1:
        # A ratio whose denominator may be zero passes through infinity, and comes back from the other side.
        has_turned = (np.diff(values, axis=0) * distances < 0).any(axis=0) & is_nonlinear
        is_open |= has_turned | (has_turned[::-1] & ~preconditioner.user.coordinates.is_bounded[indices])
    return np.where(is_open, np.copysign(np.inf, distances), values[-1])


def _estimate_sample_sizes(maximum: MeasuredMaximum[S]) -> Array:
    """Return each coordinate's effective sample size, between the numbers of subjects and of observations.

    The subjects count for the fraction of its variance that would vanish if their random effects were known.
    """
    problem, constraints = maximum.route.problem, maximum.diagnostics.constraints
    active_indices, fractions = problem.parameterisation.active_indices, np.ones(len(maximum.theta))
    indices = np.flatnonzero(active_indices >= 0)
    within_subjects = maximum.conditionals.input_information[active_indices[indices]]
    fractions[indices] = np.minimum(
        np.fmax(1.0 - constraints.root_information[indices] ** 2 / within_subjects, 0.0), 1.0
    )
    sizes = 1 / (fractions / len(maximum.objective.subjects) + (1 - fractions) / len(problem.event_table.rows))
    if problem.penalty:  # The priors' part of a variance is known, not estimated.
        covariance = maximum.diagnostics.covariance
        prior_fractions = (covariance @ maximum.prior_information * covariance).sum(axis=1) / covariance.diagonal()
        sizes = sizes / np.clip(1 - np.nan_to_num(prior_fractions), _MIN_DATA_FRACTION, 1)
    return sizes


def _find_additive(maximum: MeasuredMaximum[S]) -> Mask:
    """Return the log variances, and the logarithms of residual parameters."""
    coordinates, problem = maximum.objective.coordinates, maximum.route.problem
    is_additive = coordinates.is_variance.copy()
    typical = problem.parameterisation.typical
    is_additive[typical] = problem.is_residual_parameter & coordinates.is_log[typical]
    return is_additive


def _is_irregular(maximum: MeasuredMaximum[S]) -> bool:
    """Return whether the linearised model describes neither the curvature nor the conditional distributions."""
    ratios, mc_error = maximum.diagnostics.curvature.ratios, maximum.check.mc_error
    needs_many_draws = mc_error is None or mc_error.replicate_counts.mean() > _MAX_REGULAR_REPLICATES
    return bool(needs_many_draws and ratios.max() > _MAX_REGULAR_RATIO_RANGE * ratios.min())


def _search_limits(
    maximum: MeasuredMaximum[S], paths: IntervalPaths, critical_values: Array, key: RandomKey
) -> tuple[Array, Mask, Array | None]:
    """Return the result of `LimitSearch.find_limits`, and the best point on the way if it beats the maximum."""
    objective, state = maximum.objective, maximum.state
    promising: list[Array] = []

    def compare_points(points: Array, mode: ComparisonMode, key: RandomKey) -> Array:
        changes = objective.compare_points(maximum.theta, points, state, mode, key).changes
        if changes.min() < -_EQUAL_FIT_DEVIANCE:
            promising.append(points[changes.argmin()])
        return changes

    def compute_changes(points: Array) -> Array:
        return compare_points(points, "near", key)

    def optimise_points(points: Array, indices: IntArray) -> tuple[Array, Array]:
        if not _can_profile(maximum):
            return points, np.full(len(points), np.inf)
        profile_key = key.derive_key("profile")
        points = optimise_other_coordinates(objective, state, paths.constraints, points, indices, profile_key)
        return points, compare_points(points, "precise", profile_key)

    mc_error = maximum.check.mc_error
    noises = np.sqrt(mc_error.compute_slope_variances(paths.directions).sum(axis=0)) if mc_error else None
    search = LimitSearch(paths, compute_changes, optimise_points, noises)
    distances, is_adjusted = search.find_limits(critical_values, _is_irregular(maximum))
    # A path with no limit is on a plateau, which may end in a better maximum.
    is_structural = (objective.coordinates.is_log & ~paths.is_additive)[paths.indices]
    for side, row in zip(*(np.isinf(distances) & is_structural).nonzero(), strict=True):
        offsets = np.sign(distances[side, row]) * _OPEN_PATH_OFFSETS / abs(paths.directions[row, paths.indices[row]])
        compare_points(paths.compute_points(np.full(len(offsets), row), offsets)[0], "conditional", key)
    if not promising:
        return distances, is_adjusted, None
    comparison = objective.compare_points(maximum.theta, np.array(promising), state, "precise", key.derive_key("best"))
    upper_limits = comparison.changes + 2 * comparison.errors
    return distances, is_adjusted, promising[upper_limits.argmin()] if upper_limits.min() < 0 else None


def _move_to_limit(maximum: MeasuredMaximum[S], preconditioner: Preconditioner, position: Array) -> tuple[Array, Mask]:
    """Return the position with the boundary coordinates on their bounds, and the parameters that are on the boundary.

    A partial correlation on its bound makes a block singular, and need not make any correlation 1 or -1.
    """
    is_bound, constraints = maximum.diagnostics.is_on_boundary, maximum.diagnostics.constraints
    if not is_bound.any():
        return position, is_bound.copy()
    is_correlation = constraints.coordinates.is_correlation
    limit = preconditioner.convert_to_position(maximum.theta + _LIMIT_OFFSET * is_bound * constraints.bound_direction)
    has_diverged = np.where(
        is_correlation, np.abs(limit) > _MAX_CORRELATION_LOGIT, np.abs(limit - position) > _BOUND_OFFSET
    )
    return np.where(
        has_diverged, np.copysign(np.inf, np.where(is_correlation, limit, limit - position)), limit
    ), has_diverged | (is_bound & is_correlation)
