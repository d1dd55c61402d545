"""Choosing the ODE solver's tolerance by its measured effect on the likelihood."""

from __future__ import annotations

import numpy as np

from monro.compiler import LANE_COUNT
from monro.optimisation.arrays import Array
from monro.optimisation.objective import S
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.protocol import PopulationObjective
from monro.population.objectives.replicates import REFERENCE_SUBJECT_COUNT
from monro.population.problem.problem import LikelihoodSettings

# Over all subjects: the largest shift in the log-likelihood, and its largest SD between a subject's plausible draws.
# The second bounds the shift in the estimates, in standard errors, to about the same number.
_MAX_SHIFT, _MAX_VARIATION = 0.01, 0.01
# Any looser, and the roughness that a solver leaves in derivatives can pass for curvature along a flat direction.
_MAX_TOLERANCE, _MIN_TOLERANCE = 1e-4, 3e-12
_LOOSENING_FACTORS, _TIGHTENING_FACTOR = (60, 10), 30
# A draw is plausible within this, plus the number of effects, of the subject's highest log-likelihood.
_PLAUSIBLE_RANGE = 10


def choose_ode_tolerance(
    objective: PopulationObjective[S], theta: Array, modes: Array, covariances: Array, key: RandomKey
) -> float:
    """Return the loosest tolerance that a tighter one confirms, searching from the one that the user requested."""
    problem, d = objective.problem, objective.problem.parameterisation.effect_count
    tolerance = problem.tolerance
    variances, axes = np.linalg.eigh(covariances)
    deviations = axes * np.sqrt(np.abs(variances))[:, None] @ key.create_generator().normal(size=(d, LANE_COUNT))
    inputs = problem.build_inputs(theta, objective.subjects, modes[:, :, None] + deviations)

    def compute_log_likelihoods(ode_tolerance: float) -> Array:
        output = problem.compute_log_likelihoods(inputs, LikelihoodSettings(ode_tolerance))
        return output.log_likelihood[objective.subjects]

    reference = compute_log_likelihoods(tolerance)
    for factor in _LOOSENING_FACTORS:
        looser = tolerance * factor
        if looser <= _MAX_TOLERANCE and _is_accurate(compute_log_likelihoods(looser), reference, d):
            return looser
    while tolerance > _MIN_TOLERANCE:
        tighter = compute_log_likelihoods(tolerance / _TIGHTENING_FACTOR)
        if _is_accurate(reference, tighter, d):
            break
        tolerance, reference = tolerance / _TIGHTENING_FACTOR, tighter
    return tolerance


def _is_accurate(log_likelihoods: Array, reference: Array, effect_count: int) -> bool:
    """Compare two arrays of (subjects, draws)."""
    is_plausible = reference > np.fmax.reduce(reference, axis=1, keepdims=True) - _PLAUSIBLE_RANGE - effect_count
    errors, counts = np.where(is_plausible, log_likelihoods - reference, 0), np.maximum(is_plausible.sum(axis=1), 1)
    shifts = errors.sum(axis=1) / counts
    variation = np.sqrt(((is_plausible * (errors - shifts[:, None]) ** 2).sum(axis=1) / counts).sum())
    # The limit grows as the Monte Carlo error of the deviance does.
    max_shift = _MAX_SHIFT * max(1.0, len(counts) / REFERENCE_SUBJECT_COUNT) ** 0.5
    return bool(abs(shifts.sum()) < max_shift and variation < _MAX_VARIATION)
