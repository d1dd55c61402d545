"""Residuals that are computed from the observation models: IWRES, CWRES, and the NPDE of events."""

from __future__ import annotations

import numpy as np

from monro.compiler import LANE_COUNT
from monro.population.diagnostics.npde import iterate_subject_batches
from monro.population.diagnostics.residual_covariance import ResidualCovariance
from monro.population.simulation.array_types import FloatArray
from monro.population.simulation.distributions import build_population
from monro.population.simulation.evaluator import ModelEvaluator

# The cost of whitening is cubic in a subject's row count, so a longer series is whitened in blocks.
_MAX_WHITENED_ROWS = 500
_DIFFERENCE_STEP = 1e-3  # In SDs of the random effect.


def _draw_quantile_residuals(
    log_below: FloatArray, log_above: FloatArray, log_mass: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Return the normal quantile of a uniform point within each outcome's probability mass.

    The arguments are the log probabilities of a lower outcome, of a higher one and of the outcome itself.
    """
    from scipy.special import ndtri_exp

    uniform = rng.uniform(1e-12, 1, len(log_below))
    log_cdf = np.logaddexp(log_below, log_mass + np.log(uniform))
    log_survival = np.logaddexp(log_above, log_mass + np.log1p(-uniform))
    return np.where(log_cdf < log_survival, ndtri_exp(log_cdf), -ndtri_exp(log_survival))


def _compute_log_mass(log_below: FloatArray, log_above: FloatArray) -> FloatArray:
    """Return the log of the probability that lies in neither tail."""
    mass: FloatArray = np.maximum(-np.expm1(log_below) - np.exp(log_above), 0)
    return np.log(mass)


def compute_iwres(evaluator: ModelEvaluator, arguments: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Return the randomised quantile residuals, which are (DV - IPRED) / SD for an independent normal error.

    `arguments` is (samples, arguments), at the conditional modes.
    """
    iwres = np.empty(len(arguments))
    for samples, is_censored, bound in evaluator.iterate_sample_groups(arguments):
        log_below, log_above = bound.log_tail_probabilities(is_censored)
        if bound.model.is_time_to_event:
            log_mass = _compute_log_mass(log_below, log_above)
        elif bound.model.is_continuous and not is_censored:
            log_mass = bound.evaluate(-np.inf)
        else:
            log_mass = bound.evaluate(bound.model.log_likelihood(is_censored))
        iwres[samples] = _draw_quantile_residuals(log_below, log_above, log_mass, rng)
    return iwres


def compute_cwres(
    evaluator: ModelEvaluator,
    modes: FloatArray,
    arguments: FloatArray,
    iwres: FloatArray,
    added_variances: FloatArray | None = None,
) -> FloatArray:
    """Return CWRES (Hooker and colleagues, 2007) with interaction, whitened by the symmetric root as NONMEM does.

    `arguments` and `iwres` are at the (subjects, effects) `modes`. The result is NaN except on continuous endpoints.
    `added_variances` are added to the variances of uncorrelated residuals in the whitening.
    """
    event_table = evaluator.event_table
    endpoints = [
        endpoint
        for endpoint, observation_model in enumerate(evaluator.observation_models)
        if observation_model.is_continuous and len(evaluator.samples_by_endpoint[endpoint])
    ]
    cwres, effect_factor = np.full(len(arguments), np.nan), build_population(event_table).cholesky_factors[0]
    if not endpoints:
        return cwres
    effect_count = len(effect_factor)
    steps = _DIFFERENCE_STEP * np.linalg.norm(effect_factor, axis=1)
    # The zero column keeps the draws axis non-empty for a model without random effects.
    offsets = np.hstack([np.diag(steps), -np.diag(steps), np.zeros((effect_count, 1))])
    offsets = np.pad(offsets, ((0, modes.shape[1] - effect_count), (0, 0)))  # A mixture's class follows the effects.
    perturbed_arguments = evaluator.compute_arguments_at_effects(modes[..., None] + offsets)
    residual_sd, jacobian = np.full(len(arguments), np.nan), np.zeros((len(arguments), effect_count))
    residual_means = np.zeros(len(arguments))
    for endpoint in endpoints:
        samples = evaluator.samples_by_endpoint[endpoint]
        at_modes = evaluator.bind_arguments(arguments, endpoint, samples)
        perturbed = evaluator.bind_arguments(perturbed_arguments, endpoint, samples)
        location = at_modes.model.location
        if correlation := at_modes.model.correlated_error:  # IWRES is conditional on the earlier residuals.
            location, residual_means[samples] = location - correlation.mean, at_modes.evaluate(correlation.mean)
        forward, backward = np.split(perturbed.evaluate(location)[:, :-1], 2, axis=1)
        residual_sd[samples] = at_modes.evaluate(at_modes.model.residual_sd)
        jacobian[samples] = (forward - backward) / np.maximum(2 * steps, 1e-300)
    subjects = event_table.dataset.subject[event_table.rows]
    residual_covariance = ResidualCovariance(evaluator, arguments)
    errors = residual_means + residual_sd * iwres + (jacobian * modes[subjects, :effect_count]).sum(axis=1)
    residual_sd = residual_sd if added_variances is None else np.sqrt(residual_sd**2 + added_variances)
    finite_samples = np.flatnonzero(np.isfinite(errors))
    for batch in iterate_subject_batches(subjects[finite_samples], effect_count, _MAX_WHITENED_ROWS):
        samples = finite_samples[batch]
        # Decomposing a factor of the covariance keeps the precision that squaring loses when the SDs differ widely.
        residual_factor = residual_covariance.compute_factors(samples, residual_sd[samples])
        factor = np.concatenate([residual_factor, jacobian[samples] @ effect_factor], axis=2)
        basis, singular_values, _ = np.linalg.svd(factor, full_matrices=False)
        coordinates = np.einsum("sji,sj->si", basis, errors[samples]) / singular_values
        cwres[samples] = np.einsum("sij,sj->si", basis, coordinates)
    return cwres


def compute_event_npde(
    evaluator: ModelEvaluator, endpoint: int, kernel_inputs: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Return each row's quantile residual under the population distribution, given the subject's earlier rows.

    `kernel_inputs` is (draws, subjects, inputs), from the population. Each draw is weighted by the likelihood of those
    earlier rows of `endpoint`.
    """
    event_table, samples = evaluator.event_table, evaluator.samples_by_endpoint[endpoint]
    subjects = event_table.dataset.subject[event_table.rows[samples]]
    first_samples = np.searchsorted(subjects, subjects)
    # The log sums over draws of the weight, and of the weight times the lower and the upper tail probability.
    log_sums = np.full((3, len(samples)), -np.inf)
    for start in range(0, len(kernel_inputs), LANE_COUNT):
        arguments = evaluator.compute_arguments(kernel_inputs[start : start + LANE_COUNT].transpose(1, 2, 0))
        log_terms = np.full((3, len(samples), arguments.shape[-1]), np.nan)
        for group, is_censored, bound in evaluator.iterate_sample_groups(arguments):
            if event_table.endpoint[group[0]] == endpoint:
                log_terms[:, np.searchsorted(samples, group)] = (
                    bound.evaluate(bound.model.log_likelihood(is_censored)),
                    *bound.log_tail_probabilities(is_censored),
                )
        log_likelihoods = np.fmax(log_terms[0], -1e4)
        exclusive_sums = np.cumsum(log_likelihoods, axis=0) - log_likelihoods
        log_terms[0] = 0
        weighted_terms = np.fmax(log_terms + exclusive_sums - exclusive_sums[first_samples], -np.inf)
        log_sums = np.logaddexp(log_sums, np.logaddexp.reduce(weighted_terms, axis=-1))
    log_below, log_above = log_sums[1:] - log_sums[0]
    return _draw_quantile_residuals(log_below, log_above, _compute_log_mass(log_below, log_above), rng)
