"""Measures the error of quadrature at a maximum, and adds nodes where it is too large.

There are three checks. The next larger rule must give the same -2LL, scores and information. Integration by parts
(Stein's identity) must hold, which it does not across a jump or a kink, whatever the rule. And a search from dispersed
starts must find no mode that the nodes miss.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from monro.formatting import escape_unprintable
from monro.optimisation.arrays import Array, IntArray, Mask
from monro.optimisation.quadratic import compute_whitening
from monro.population.objectives.protocol import NumericalError
from monro.population.objectives.quadrature.derivatives import ChainRule
from monro.population.objectives.quadrature.integrator import Integrals, Integrator, Nodes
from monro.population.problem.problem import Problem

# Nodes are added until the errors are under these: in -2LL, summed over the subjects without cancellation; in the
# estimate, in standard errors; and relative, in the information. Beyond the reference number of subjects the first
# grows, as the error of any estimate of -2LL must.
_DEVIANCE_TARGET, _ESTIMATE_TARGET, _INFORMATION_TARGET = 0.02, 0.01, 0.02
_REFERENCE_SUBJECT_COUNT = 1000
# Quadrature has failed if no rule brings the errors under this multiple of their targets.
_FAILURE_RATIO = 5.0
# Stein's identity fails for lack of smoothness, not of nodes, if the next rule keeps this fraction of its error.
_PERSISTENT_FRACTION = 0.5
# Less information than this, per squared large step in a coordinate or per subject in u, is none.
_MIN_STEP_INFORMATION, _MIN_SUBJECT_INFORMATION = 1e-6, 1e-9
# The search for other modes: its starts per effect, their range in prior SDs, and its squared final step.
_STARTS_PER_EFFECT, _START_RANGE, _SEARCH_TOLERANCE = 8, 4.0, 0.01
# A mode shows in the difference between two rules if the nodes near it are at most this many of its SDs apart.
_MAX_SPACING = 3.0


class _Modes(NamedTuple):
    """Local maxima of the subjects' conditional densities, (subjects, starts, ...), in u."""

    points: Array
    precisions: Array
    # Laplace's approximation of the integral around each.
    log_masses: Array


def select_levels(integrator: Integrator, theta: Array, integrals: Integrals) -> tuple[Nodes, Array]:
    """Return the nodes of `integrals` at the levels where the next rule confirms -2LL, and each subject's error."""
    nodes, max_level = integrals.nodes, integrator.rules.max_level
    levels, values, posteriors = nodes.levels.copy(), integrals.log_likelihoods[:, 0].copy(), nodes.posteriors.copy()
    differences, errors = np.zeros((2, len(levels)))
    units = np.arange(len(levels))
    while units.size:
        coarse = nodes.select_units(units, levels + 1, posteriors)
        fine = integrator.integrate_subjects(theta[None], coarse)
        differences[units] = changes = 2.0 * np.abs(fine.log_likelihoods[:, 0] - values[units])
        # A rule's error oscillates with the nodes' position. Where that of the integral is 0, the mean's is not.
        shifts = fine.nodes.means - coarse.means
        squared_shifts = np.einsum("ij,ijk,ik->i", shifts, fine.nodes.precisions, shifts)
        errors[units] = np.sqrt(changes * changes + np.abs(squared_shifts))
        values[units], posteriors[units] = fine.log_likelihoods[:, 0], fine.nodes.posteriors
        units = _find_inaccurate_subjects(errors, levels < max_level).nonzero()[0]
        levels[units] += 1
    return replace(nodes, levels=levels, posteriors=posteriors), differences


def verify_integrals(
    integrator: Integrator, theta: Array, integrals: Integrals, scoring_information: Array
) -> tuple[NumericalError, Nodes | None]:
    """Check `integrals`, which have the order 2. Return their error, or that of better nodes with those nodes."""
    if not np.isfinite(integrals.log_likelihoods).all():
        return _describe_failure(math.inf, "some subject's observations are impossible at every node"), None
    modes = None if integrator.integrand.is_log_concave else _search_other_modes(integrator, integrals.nodes)
    coarse, problem, subjects = integrals, integrator.problem, integrals.nodes.subjects
    if modes and (moved := _move_to_better_modes(integrator, integrals, modes)):
        coarse = integrator.integrate_subjects(theta[None], moved, 2)
    while True:
        levels = coarse.nodes.levels
        fine = integrator.integrate_subjects(theta[None], replace(coarse.nodes, levels=levels + 1), 2)
        check = _ErrorEstimate(integrator, theta, coarse, fine, scoring_information, modes)
        is_selected = check.select_subjects(levels < integrator.rules.max_level)
        if not is_selected.any():
            error = check.describe_error()
            return error, None if coarse is integrals or error.failure_reason else coarse.nodes
        nodes = replace(fine.nodes, levels=levels + is_selected)
        if check.deviance_ratio > 1:
            # Derivatives cost many times as much as values, and are of no use if no rule gives the values.
            nodes, errors = select_levels(integrator, theta, integrator.integrate_subjects(theta[None], nodes))
            if not errors.sum() <= _FAILURE_RATIO * _compute_deviance_target(len(subjects)):
                return _describe_disagreement(problem, subjects, errors), None
        coarse = integrator.integrate_subjects(theta[None], nodes, 2)


def _describe_failure(deviance_error: float, cause: str) -> NumericalError:
    reason = f'quadrature is inaccurate here: {cause}. The method "newton" samples the effects instead'
    return NumericalError(deviance_error, reason)


def _name_worst_subject(problem: Problem, subjects: IntArray, errors: Array) -> str:
    return f"subject {escape_unprintable(problem.event_table.dataset.ids[subjects[errors.argmax()]])}"


def _describe_disagreement(problem: Problem, subjects: IntArray, errors: Array) -> NumericalError:
    total, subject = float(errors.sum()), _name_worst_subject(problem, subjects, errors)
    return _describe_failure(total, f"its largest rules differ by {total:.2g} in -2LL, most for {subject}")


def _compute_deviance_target(subject_count: int) -> float:
    return _DEVIANCE_TARGET * math.sqrt(max(1, subject_count / _REFERENCE_SUBJECT_COUNT))


def _find_inaccurate_subjects(errors: Array, can_grow: Mask) -> Mask:
    """Return the fewest subjects without which the other `errors` sum to a quarter of the target, as a margin."""
    errors = np.where(can_grow, np.fmax(errors, 0.0), 0.0)
    ascending = np.sort(errors)
    excess = ascending[ascending.cumsum() > _compute_deviance_target(len(errors)) / 4]
    return errors >= (excess[0] if excess.size else np.inf)


class _ErrorEstimate:
    """The errors of `coarse`, judged by `fine`. Each ratio is an error over its target."""

    def __init__(
        self,
        integrator: Integrator,
        theta: Array,
        coarse: Integrals,
        fine: Integrals,
        scoring_information: Array,
        modes: _Modes | None,
    ) -> None:
        self._problem, self._subjects = integrator.problem, coarse.nodes.subjects
        self._mode_errors = np.zeros(len(self._subjects))
        if modes:
            self._mode_errors = 2 * np.logaddexp(0, _compute_missed_fractions(integrator, fine, modes).max(axis=1))
        self._deviance_errors = 2 * np.abs(fine.log_likelihoods - coarse.log_likelihoods)[:, 0] + self._mode_errors
        self.deviance_ratio = self._deviance_errors.sum() / _compute_deviance_target(len(self._subjects))

        first, second = ChainRule(self._problem, theta, coarse), ChainRule(self._problem, theta, fine)
        coordinates = self._problem.parameterisation.coordinates
        steps = np.where(coordinates.is_bounded, 1, np.maximum(np.abs(theta), coordinates.magnitudes))
        # The mean of two estimates of the information, either of which may vanish in some direction.
        scores = second.compute_subject_scores()
        metric = (scoring_information + scores.T @ scores) / 2 + np.diag(_MIN_STEP_INFORMATION / steps**2)
        self._derivative_ratio = _compute_error_ratio(
            first.score - second.score,
            first.compute_observed_information() - second.compute_observed_information(),
            metric,
        )
        self._stein_ratio = _check_stein_identity(coarse, first)
        self._is_rough = self._stein_ratio > _FAILURE_RATIO and (
            _check_stein_identity(fine, second) > _PERSISTENT_FRACTION * self._stein_ratio
        )

    def select_subjects(self, can_grow: Mask) -> Mask:
        """Return the subjects that need the next rule."""
        if not self.deviance_ratio <= 1:
            is_selected = _find_inaccurate_subjects(self._deviance_errors, can_grow)
            if is_selected.any() or not self.deviance_ratio <= _FAILURE_RATIO:
                return is_selected
        return can_grow & (max(self._derivative_ratio, self._stein_ratio) > 1 and not self._is_rough)

    def describe_error(self) -> NumericalError:
        total = float(self._deviance_errors.sum())
        if self.deviance_ratio <= _FAILURE_RATIO:
            if self._derivative_ratio <= _FAILURE_RATIO and self._stein_ratio <= _FAILURE_RATIO:
                return NumericalError(total)
            return _describe_failure(total, "the likelihood is not smooth enough in the random effects")
        if self._mode_errors.sum() > total / 2:
            subject = _name_worst_subject(self._problem, self._subjects, self._mode_errors)
            return _describe_failure(total, f"the random effects of {subject} have a second mode")
        return _describe_disagreement(self._problem, self._subjects, self._deviance_errors)


def _compute_error_ratio(score_error: Array, information_error: Array, metric: Array) -> float:
    """Return the larger of the two errors, each in units of the information `metric` and of its target."""
    if not all(np.isfinite(x).all() for x in (score_error, information_error, metric)):
        return math.inf
    basis, _ = compute_whitening(metric)
    relative_errors = np.abs(np.linalg.eigvalsh(basis.T @ information_error @ basis))
    distance = float(np.linalg.norm(score_error @ basis))
    return max(distance / _ESTIMATE_TARGET, float(relative_errors.max(initial=0)) / _INFORMATION_TARGET)


def _check_stein_identity(integrals: Integrals, chain_rule: ChainRule) -> float:
    """Compare the derivatives for the effects' means from the likelihood with those from the prior, as a ratio."""
    factor, means, d = integrals.nodes.factor, integrals.nodes.means, len(integrals.nodes.factor)
    squares = means.T @ means
    prior_information = squares - 2 * chain_rule.whitened_score
    eigenvalues, axes = np.linalg.eigh(np.where(np.isfinite(prior_information), prior_information, 0.0))
    return _compute_error_ratio(
        factor.T @ chain_rule.input_score[:d] - means.sum(axis=0),
        factor.T @ integrals.information[:d, :d] @ factor - prior_information,
        ((axes * (np.abs(eigenvalues) + _MIN_SUBJECT_INFORMATION * len(means))) @ axes.T + squares) / 2,
    )


def _search_other_modes(integrator: Integrator, nodes: Nodes) -> _Modes | None:
    if not (d := len(nodes.factor)):
        return None
    # A Latin hypercube with a fixed seed, so that the verdict depends on the model and the data alone.
    grid = np.linspace(-_START_RANGE, _START_RANGE, _STARTS_PER_EFFECT * d)
    starts = np.random.default_rng(0).permuted(np.tile(grid, (d, 1)), axis=1).T
    starts = np.broadcast_to(starts, (len(nodes.subjects), *starts.shape))
    points, precisions, log_densities = integrator.search_modes(nodes, starts, _SEARCH_TOLERANCE)
    is_valid = np.asarray(np.isfinite(precisions).all(axis=(2, 3)))
    precisions = np.where(is_valid[..., None, None], precisions, np.eye(d))
    log_determinants = np.maximum(np.linalg.slogdet(precisions).logabsdet, 0)
    return _Modes(points, precisions, np.where(is_valid, log_densities - log_determinants / 2, -np.inf))


def _compute_missed_fractions(integrator: Integrator, integrals: Integrals, modes: _Modes) -> Array:
    """Return the log of each mode's mass over the subject's integral; -inf if the nodes around it are close enough."""
    nodes, d = integrals.nodes, len(integrals.nodes.factor)
    offsets = modes.points - nodes.means[:, None]
    distances = np.sqrt(((offsets @ nodes.precisions) * offsets).sum(axis=2))
    spacings = np.empty_like(distances)
    for level, axis in enumerate(integrator.rules.axes):
        is_level = nodes.levels == level
        spacings[is_level] = np.interp(distances[is_level], axis[:-1], np.diff(axis), right=np.inf)
    # The mean over the rule's axes of the mode's precision.
    relative_precisions = (np.linalg.pinv(nodes.precisions)[:, None] * modes.precisions).sum(axis=(2, 3)) / d
    is_resolved = spacings * np.sqrt(relative_precisions) < _MAX_SPACING
    return np.where(is_resolved, -np.inf, modes.log_masses - integrals.log_likelihoods)


def _move_to_better_modes(integrator: Integrator, integrals: Integrals, modes: _Modes) -> Nodes | None:
    """Return nodes around each missed mode that has more mass than the subject's integral, if there is one."""
    fractions = np.nan_to_num(_compute_missed_fractions(integrator, integrals, modes), nan=-np.inf)
    if not (units := np.flatnonzero(fractions.max(axis=1) > 0)).size:
        return None
    best, posteriors = (units, fractions[units].argmax(axis=1)), integrals.nodes.posteriors.copy()
    posteriors[units] = np.concatenate([modes.points[best], modes.precisions[best].reshape(len(units), -1)], axis=1)
    return replace(integrals.nodes, posteriors=posteriors)
