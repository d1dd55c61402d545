"""Further starts that are constructed from a maximum that shows signs of another."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from monro.kernels import EventTable
from monro.optimisation.arrays import Array, IntArray
from monro.optimisation.constraints import StepConstraints
from monro.optimisation.quadratic import compute_whitening
from monro.population.estimation.pooled_search import predict_typical_observations, select_measured_rows
from monro.population.problem.problem import COMPARISON_TOLERANCE, Problem

# A logarithm with a larger standard error is undetermined.
MAX_DETERMINED_ERROR = 1.0

# A direction of the logarithms is a ridge if its variance is this many times what its coordinates have one at a time,
# and it has at least this standard error. It is tried at this offset.
_RIDGE_RATIO, _MIN_RIDGE_ERROR, _RIDGE_OFFSET = 4.0, 0.05, 0.7

# Of this many random points, those with the highest scores are eligible, and the most distant of those are returned.
_DRAW_COUNT, _ELIGIBLE_COUNT, _ACTIVE_START_COUNT = 256, 16, 4
# The SD of a drawn logarithm around the value that it copies, and the probability that it keeps its own value.
_DRAW_SD, _RETENTION_PROBABILITY = 1.5, 0.3
# The points are scored on subjects that have about this many observations between them.
_OBSERVATION_COUNT = 60

# Of the observations within one residual SD of zero, normal errors put at most the second of these fractions within
# the first fraction of that SD.
_SMALL_FRACTION, _MAX_SMALL_PROBABILITY = 0.1, 0.12


def list_small_sd_starts(problem: Problem, theta: Array) -> list[Array]:
    """Return starts with a lower additive residual SD, if too many observations are far nearer to zero than that SD.

    With data that span many decades, a combined error has a maximum for each decade that it can treat as noise.
    """
    table, parameterisation = problem.event_table, problem.parameterisation
    residuals = np.flatnonzero(
        parameterisation.coordinates.is_log[parameterisation.typical] & problem.is_residual_parameter
    )
    indices, is_log_scale = select_measured_rows(table)
    indices = indices[~is_log_scale[:, 0] & (table.dataset.dv[table.rows[indices]] != 0)]
    if len(residuals) < 2 or not indices.size:
        return []
    steps, starts = np.eye(len(theta))[residuals], []
    _, sds = predict_typical_observations(problem, np.concatenate([theta[None], theta - steps]), indices)
    for endpoint in np.unique(table.endpoint[indices]):
        is_selected = table.endpoint[indices] == endpoint
        magnitudes = np.abs(table.dataset.dv[table.rows[indices[is_selected]]])
        min_sd, *lowered_sds = sds[is_selected].min(axis=0)
        small = magnitudes[magnitudes < _SMALL_FRACTION * min_sd]
        expected_count = _MAX_SMALL_PROBABILITY * (magnitudes < min_sd).sum()
        exponents = np.log(min_sd / np.array(lowered_sds))
        if len(small) > expected_count + 3 * expected_count**0.5 and exponents.max() > _SMALL_FRACTION:
            direction = steps[exponents.argmax()] / exponents.max()
            starts += [theta + np.log(sd / min_sd) * direction for sd in np.unique(np.quantile(small, [0, 0.5]))]
    return [parameterisation.coordinates.clip_parameters(start) for start in starts]


def list_ridge_starts(problem: Problem, theta: Array, constraints: StepConstraints) -> list[Array]:
    """Return a start on each side along the longest ridge at `theta`, if it has one.

    Large variances merge maxima that lie near each other on a ridge, so all the starts tend to end at one of them.
    """
    is_interior = (constraints.coordinates.is_bounded & ~constraints.is_near_bound)[problem.parameterisation.typical]
    indices = np.flatnonzero(is_interior & ~problem.is_residual_parameter)
    if len(indices) < 2:
        return []
    basis = compute_whitening(constraints.scoring_information)[0][indices]
    variances, axes = np.linalg.eigh(basis @ basis.T)
    ridge, offset = axes[:, -1], np.zeros(len(theta))
    conditional_variance = 1 / (ridge**2 @ constraints.root_information[indices] ** 2)
    if not max(_MIN_RIDGE_ERROR**2, _RIDGE_RATIO * conditional_variance) < variances[-1] < MAX_DETERMINED_ERROR**2:
        return []
    offset[indices] = _RIDGE_OFFSET * ridge / np.abs(ridge).max()
    return [theta + offset, theta - offset]


def draw_active_starts(problem: Problem, theta: Array, standard_errors: Array, generator: Generator) -> list[Array]:
    """If several structural logarithms are undetermined, return diverse starts at which each has an effect.

    A compartment that has collapsed has no gradient towards any of the rates at which it could improve the fit. The
    values are drawn around those of the other parameters, since some have the same unit. A point scores by the smallest
    effect of a logarithm there, relative to how far its predictions are from those at `theta`.
    """
    parameterisation = problem.parameterisation
    structural = np.flatnonzero(
        parameterisation.coordinates.is_log[parameterisation.typical] & ~problem.is_residual_parameter
    )
    if len(indices := structural[standard_errors[structural] > MAX_DETERMINED_ERROR]) < 2:
        return []
    shape, points = (_DRAW_COUNT, len(indices)), np.tile(theta, (_DRAW_COUNT, 1))
    values = generator.choice(np.append(theta[structural], parameterisation.initial_theta[structural]), shape)
    is_retained = generator.random(shape) < _RETENTION_PROBABILITY
    points[:, indices] = np.where(is_retained, theta[indices], generator.normal(values, _DRAW_SD))

    subject_count = int(np.ceil(_OBSERVATION_COUNT / problem.observation_counts[problem.observed_subjects].mean()))
    subjects = np.sort(generator.permutation(problem.observed_subjects)[:subject_count])
    scores = _score_activity(problem, subjects, theta, points, indices)
    eligible = points[np.argsort(-scores, kind="stable")[: min(_ELIGIBLE_COUNT, (scores > 0).sum())]]
    starts = list(eligible[:1])
    while len(starts) < min(_ACTIVE_START_COUNT, len(eligible)):
        starts.append(eligible[np.linalg.norm(eligible[:, None] - starts, axis=2).min(axis=1).argmax()])
    return starts


def _score_activity(problem: Problem, subjects: IntArray, theta: Array, points: Array, indices: IntArray) -> Array:
    """Return the score of each of `points`. Distances are weighted by the observations' information at `theta`."""
    event_table = EventTable(problem.event_table.model, problem.event_table.dataset.take(subjects))
    subset = Problem(event_table, problem.workers, problem.tolerance)

    def record_terms(thetas: Array) -> Array:
        inputs = subset.parameterisation.compute_typical_inputs(thetas).T
        return subset.subject_kernel.run_subjects(
            inputs, tolerance=COMPARISON_TOLERANCE, workers=problem.workers
        ).recorded

    # The first information term: a value, which is the location of a continuous observation, and its weight.
    reference, weights = record_terms(theta[None])[:, :2, 0].T
    weights, values = np.nan_to_num(weights, posinf=0), record_terms(points)[:, 0]
    effects = [weights @ (record_terms(points + step)[:, 0] - values) ** 2 for step in np.eye(len(theta))[indices] / 2]
    distances = weights @ (values - reference[:, None]) ** 2
    scores: Array = np.nan_to_num(np.min(effects, axis=0) / (distances + len(weights)), posinf=0)
    return scores
