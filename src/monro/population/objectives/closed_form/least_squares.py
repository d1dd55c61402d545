"""Iterative generalised least squares, which finds the maxima of a regression.

Fisher scoring in the coefficients and in the entries of the covariance matrices needs few iterations from anywhere. The
likelihood has several maxima where the variation between subjects and that within them disagree about a coefficient or
a variance, so the iterations start from the extremes: with the variances of the effects negligible, and dominant.
"""

from __future__ import annotations

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from monro.compiler import find_affine_form, log
from monro.optimisation.arrays import Array
from monro.population.objectives.closed_form.evaluator import Evaluator
from monro.population.objectives.closed_form.reduction import Design
from monro.population.problem.problem import Problem

_MAX_ITERATIONS = 80
# Squared lengths in standard errors: Newton's method takes over from a shorter step than the first, a run ends with a
# shorter step than the second, and within the third of an earlier run's maximum it has reached that one.
_NEWTON_DISTANCE, _CONVERGED_DISTANCE, _SAME_MAXIMUM_DISTANCE = 1.0, 2e-3, 0.25
# Variances of the effects, in units of the error variance of one subject's least-squares estimate. No variance becomes
# smaller than the first.
_NEGLIGIBLE_VARIANCE, _DOMINANT_VARIANCE = 1e-3, 1e3
_MIN_RESIDUAL_VARIANCE_RATIO = 1e-4
# A parameter whose information the others explain but for this fraction is not determined.
_MIN_PIVOT_FRACTION = 1e-8


class _Maximum(NamedTuple):
    point: Array
    log_likelihood: float
    information: Array
    is_interior: bool


class LeastSquaresSearch:
    """A point of the search has the free typical values, then the free variances, then the covariances."""

    def __init__(self, problem: Problem, evaluator: Evaluator, design: Design | None, subject_count: int) -> None:
        self._parameterisation = parameterisation = problem.parameterisation
        self._evaluator, self._subject_count = evaluator, subject_count
        model, d, self._typical = evaluator.model, parameterisation.effect_count, parameterisation.typical
        rows, columns = evaluator.entries.T
        # The change in each of the covariance's entries, and in each of the kernel's coordinates, per coordinate.
        variances = parameterisation.variance_membership[:, rows].T * (rows == columns)[:, None]
        entry_basis = np.concatenate([variances, np.eye(len(rows))[:, rows != columns]], axis=1)
        input_count, size = len(evaluator.coordinate_inputs), self._typical.stop + entry_basis.shape[1]
        self._covariance_basis = np.zeros((d, d, size))
        self._covariance_basis[rows, columns, self._typical.stop :] = entry_basis
        self._covariance_basis[columns, rows, self._typical.stop :] = entry_basis
        self._basis = np.zeros((evaluator.coordinate_count, size))
        self._basis[:input_count, self._typical] = (
            evaluator.coordinate_inputs[:, None] == parameterisation.active_indices
        )
        self._basis[input_count:, self._typical.stop :] = entry_basis * (1 + (rows != columns))[:, None]
        self._coefficients = np.flatnonzero(self._basis[: d + len(model.gradients.mean)].any(axis=0))
        with problem.compilation.measure_block():
            self._is_regression = model.is_regression
            powers = _find_variance_powers(design) if design and self._is_regression else None
        fixed_count = len(parameterisation.model.fixed)
        has_free_covariance = fixed_count == model.layout.parameter_count - len(model.free_inputs)
        # Each covariance is a coordinate of its own, and each block has its own scale.
        has_free_covariance &= not parameterisation.model.shared and not any(
            x.level for x in parameterisation.model.blocks
        )
        self._can_iterate = powers is not None and has_free_covariance and size > 0
        # A residual variance is proportional to the exponential of its coordinate times this; 0 for the others.
        self._powers = np.zeros(size)
        self._powers[self._typical] = powers or 0
        self._residuals = self._powers.nonzero()[0]

    def solve_coefficients(self, theta: Array) -> Array:
        """Return `theta` with the generalised least-squares coefficients, or unchanged unless this is a regression."""
        if not self._is_regression:
            return theta
        solution = self._solve_coefficients(theta, self._parameterisation.compute_covariance_factor(theta))[0]
        return solution if np.isfinite(solution).all() else theta

    @cached_property
    def maxima(self) -> list[Array]:
        """The theta of each maximum, best first. Empty if the search does not apply, or some run has not converged."""
        parameterisation, thetas = self._parameterisation, []
        for maximum in sorted(self._find_maxima(), key=lambda maximum: -maximum.log_likelihood):
            coordinates = parameterisation.estimate_covariance_coordinates(self._covariance_basis @ maximum.point)
            thetas.append(np.concatenate([maximum.point[self._typical], coordinates]))
        return [parameterisation.coordinates.clip_parameters(theta) for theta in thetas]

    def _solve_coefficients(self, point: Array, factor: Array) -> tuple[Array, Array]:
        """Return a point or a theta with the best coefficients, and the information about each effect's mean."""
        totals = self._evaluator.compute_totals(self._parameterisation.compute_typical_inputs(point), factor)
        basis, point = self._basis[:, self._coefficients], point.copy()
        if (root := _invert_root(basis.T @ totals.information[0] @ basis)) is not None:
            point[self._coefficients] += root @ (totals.score @ basis) @ root
        return point, totals.information[0].diagonal()[: len(factor)]

    def _find_maxima(self) -> list[_Maximum]:
        if not self._can_iterate:
            return []
        parameterisation, membership = self._parameterisation, self._parameterisation.variance_membership
        point, variances = np.zeros(len(self._powers)), parameterisation.variances
        point[self._typical] = parameterisation.initial_theta[self._typical]
        point, information = self._solve_coefficients(point, np.zeros((parameterisation.effect_count,) * 2))
        # The units of the variances are these times the geometric mean of the residual variances.
        log_units = np.log(self._subject_count * membership.sum(axis=1) / (membership @ information))
        log_units -= self._compute_log_scale(point)
        point[variances] = _NEGLIGIBLE_VARIANCE * np.exp(log_units + self._compute_log_scale(point))
        if not (first := self._run_iterations(point, log_units, [])):
            return []
        units, maxima = np.exp(log_units + self._compute_log_scale(first.point)), [first]
        dominant = _DOMINANT_VARIANCE * np.maximum(units, first.point[variances])
        for index, is_dominant in enumerate(_list_extremes(len(units))):
            if index and len(maxima) == 1 and first.is_interior:
                break
            point = np.zeros(len(point))
            point[self._typical] = first.point[self._typical]
            point[variances] = np.where(is_dominant, dominant, _NEGLIGIBLE_VARIANCE * units)
            point, _ = self._solve_coefficients(point, np.diag(np.sqrt(point[variances] @ membership)))
            if not (maximum := self._run_iterations(point, log_units, maxima)):
                return []
            maxima += [] if any(maximum is known for known in maxima) else [maximum]
        return maxima

    def _compute_log_scale(self, point: Array) -> float:
        return float(self._powers @ point) / max(len(self._residuals), 1)

    def _run_iterations(self, point: Array, log_units: Array, known: list[_Maximum]) -> _Maximum | None:
        """Return the maximum that `point` leads to, which may be one of `known`; or None if there is no convergence."""
        accepted, log_likelihood, information, is_interior = point, -math.inf, None, True
        for _ in range(_MAX_ITERATIONS):
            if (factor := _factorise_matrix(self._covariance_basis @ point)) is None:
                return None
            inputs = self._parameterisation.compute_typical_inputs(point)
            totals = self._evaluator.compute_totals(inputs, factor)
            if totals.log_likelihood > log_likelihood:
                accepted, log_likelihood = point, float(totals.log_likelihood)
                information, observed = self._basis.T @ totals.information @ self._basis
                if not (
                    proposal := self._propose_point(point, totals.score @ self._basis, information, observed, log_units)
                ):
                    return None
                point, is_interior = proposal
            else:
                point = (point + accepted) / 2
            for maximum in known:
                if (point - maximum.point) @ maximum.information @ (point - maximum.point) < _SAME_MAXIMUM_DISTANCE:
                    return maximum
            if information is None:
                return None
            if (point - accepted) @ information @ (point - accepted) < _CONVERGED_DISTANCE:
                return _Maximum(point, log_likelihood, information, is_interior)
        return None

    def _propose_point(
        self, point: Array, score: Array, scoring: Array, observed: Array, log_units: Array
    ) -> tuple[Array, bool] | None:
        """Return the next point, and whether no variance is at its lower limit; or None if it is not determined."""
        if (root := _invert_root(scoring)) is None:
            return None
        step = root @ score @ root
        if step @ score < _NEWTON_DISTANCE and (newton_root := _invert_root(observed)) is not None:
            root, step = newton_root, newton_root @ score @ newton_root
        moved = self._apply_step(point, step)
        units = np.exp(log_units + self._compute_log_scale(moved)) @ self._parameterisation.variance_membership
        if not (np.isfinite(moved).all() and np.isfinite(units).all() and units.all()):
            return None
        if _factorise_matrix(self._covariance_basis @ moved - np.diag(_NEGLIGIBLE_VARIANCE * units)) is not None:
            return moved, True
        return self._constrain_step(point, step, root, _NEGLIGIBLE_VARIANCE * units), False

    def _apply_step(self, point: Array, step: Array) -> Array:
        """The step is linear in a residual variance, and not in its logarithm."""
        moved: Array = point + step
        for index in self._residuals.tolist():
            power = self._powers[index]
            moved[index] = point[index] + np.log(max(1 + power * step[index], _MIN_RESIDUAL_VARIANCE_RATIO)) / power
        return moved

    def _constrain_step(self, point: Array, step: Array, root: Array, floors: Array) -> Array:
        """Return the point after the best step that leaves the covariance at least the diagonal matrix `floors`.

        `step` is the unconstrained one, and `root` is `_invert_root` of its information.
        """
        scales = np.sqrt(np.outer(floors, floors))
        basis = self._covariance_basis / scales[:, :, None]
        eigenvalues, axes = np.linalg.eigh(basis @ (point + step))
        is_active = eigenvalues < 1
        constraints = np.einsum("ak,bk,abp->kp", axes[:, is_active], axes[:, is_active], basis)
        point = self._apply_step(
            point, step + np.linalg.lstsq(constraints @ root.T, 1 - eigenvalues[is_active])[0] @ root
        )
        # The correction has turned the axes, and may have made another variance too small.
        eigenvalues, axes = np.linalg.eigh(basis @ point)
        change = (axes * np.maximum(1 - eigenvalues, 0)) @ axes.T * scales
        multiplicities = np.maximum(self._covariance_basis.sum(axis=(0, 1)), 1)
        projected: Array = point + np.einsum("ab,abp->p", change, self._covariance_basis) / multiplicities
        return projected


def _list_extremes(variance_count: int) -> list[tuple[bool, ...]]:
    """Return the sets of variances that are dominant at a start: all, then each one alone, then all but each one."""
    singles = [tuple(index == other for other in range(variance_count)) for index in range(variance_count)]
    complements = [tuple(not is_member for is_member in single) for single in singles]
    return list(filter(any, dict.fromkeys([(True,) * variance_count, *singles, *complements])))


@lru_cache(maxsize=64)
def _find_variance_powers(design: Design) -> tuple[float, ...] | None:
    """Return k for each free input, if each stratum's variance is constant or a multiple of one exp(k * input)."""
    powers = dict.fromkeys(design.model.free_inputs, 0.0)
    for scale in design.scales:
        form = find_affine_form(log(scale), powers)
        slopes = {symbol: slope for symbol, slope in (form or {}).items() if symbol is not None}
        if form is None or len(slopes) > 1 or any(slope.op != "constant" for slope in slopes.values()):
            return None
        powers |= {symbol: 2 * slope.data for symbol, slope in slopes.items()}
    return tuple(powers.values())


def _factorise_matrix(matrix: Array) -> Array | None:
    """Return the Cholesky factor, or None unless `matrix` is positive definite."""
    try:
        return np.linalg.cholesky(matrix).astype(float, copy=False)
    except np.linalg.LinAlgError:
        return None


def _invert_root(information: Array) -> Array | None:
    """Return R such that R' R is the inverse, or None unless `information` is positive definite beyond rounding."""
    factor = _factorise_matrix(information)
    if factor is None or not (factor.diagonal() ** 2 > _MIN_PIVOT_FRACTION * information.diagonal()).all():
        return None
    return np.linalg.inv(factor).astype(float, copy=False)
