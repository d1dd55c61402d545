"""The intervals that are too narrow to be skewed, so that Wald's limits need no check against the likelihood."""

from __future__ import annotations

import numpy as np

from monro.optimisation.arrays import Array, Mask
from monro.optimisation.objective import S
from monro.population.estimation.maximum import MeasuredMaximum
from monro.population.problem.preconditioning import Preconditioner
from monro.population.problem.problem import Problem
from monro.population.sampling.input_basis import find_input_basis

# Over a shorter half-width in a logarithm, the log-likelihood is taken to be quadratic.
_MAX_QUADRATIC_WIDTH = 0.12


def find_narrow_intervals(
    maximum: MeasuredMaximum[S], preconditioner: Preconditioner, position: Array, errors: Array, critical_values: Array
) -> Mask:
    """Convert each half-width to the one in a logarithm that would be as skewed, where that is known.

    With the effects known, a correlation's likelihood is symmetric on its scale, where its variance is 4 / subjects.
    The rest of the variance comes from the residual error, and is symmetric in the correlation itself.
    """
    coordinates, widths = preconditioner.user.coordinates, critical_values * errors
    missing_fractions = np.abs(1 - 4 / (len(maximum.objective.subjects) * errors**2))
    for_correlations = widths * missing_fractions * np.tanh((np.abs(position) + widths) / 2) + widths**2 / 12
    log_widths = np.where(coordinates.is_log, widths, np.where(coordinates.is_correlation, for_correlations, np.inf))
    is_coefficient = ~coordinates.is_bounded & preconditioner.is_unchanged
    # Without Monte Carlo error, the check is about as quick as finding the covariates.
    if maximum.check.mc_error and is_coefficient.any():
        log_widths = np.where(is_coefficient, widths * compute_covariate_scales(maximum.route.problem), log_widths)
    is_narrow: Mask = log_widths < _MAX_QUADRATIC_WIDTH
    return is_narrow


def compute_covariate_scales(problem: Problem) -> Array:
    """Return how far a unit change in each coordinate moves the subjects' logarithms; inf if it has another effect.

    Skewness is a ratio of third to second derivatives, so this is that ratio of the covariate's absolute moments.
    """
    parameterisation = problem.parameterisation
    basis = find_input_basis(problem.event_table, parameterisation)
    weights = np.abs(basis.weights[problem.observed_subjects])
    is_log = np.array([parameterisation.active_parameters[index].scale == "log" for index in basis.independent], bool)
    changes = np.where(is_log | (weights == 0), weights, np.inf).sum(axis=2)
    _, indices, columns = np.intersect1d(parameterisation.active_indices, basis.dependent, return_indices=True)
    scales = np.full(len(parameterisation.names), np.inf)
    scales[indices] = ((changes**3).sum(axis=0) / (changes**2).sum(axis=0))[columns]
    return np.where(np.isnan(scales), np.inf, scales)
