"""The first stage: stochastic EM from several starts at once, with variances that may only shrink slowly."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from monro.approximation import update_estimate
from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, Mask
from monro.optimisation.driver import Failure, Trace, TraceEntry, run_iterations
from monro.optimisation.random_key import RandomKey
from monro.population.estimation.correlation_times import find_timing_parameters
from monro.population.problem.problem import COMPARISON_TOLERANCE, Problem
from monro.population.sampling.sampler import ChainUpdate, Sampler

ANNEALING_PHASE = "explore"
_MAX_ITERATIONS = 12
# The solver's relative tolerance while the starts are moving.
_ODE_TOLERANCE = 1e-2
# A floor under the residual SD lets a start leave predictions of zero, as before a lag. Its first value, as a multiple
# of a typical observation, and its decay per iteration.
_INITIAL_SD_FLOOR, _SD_FLOOR_DECAY = 0.3, 0.4
_MAX_NEGLIGIBLE_SD_FLOOR = 1e-3
# The largest decrease per iteration in a log variance, and in the logarithm of a residual parameter.
_MAX_VARIANCE_DECREASE, _MAX_RESIDUAL_DECREASE = 0.4, 0.5
# Correlations start within plus and minus one half.
_MAX_CORRELATION_LOGIT = 1.1
# After these iterations, a start is dropped if its typical values are this near those of an earlier one: on the log or
# logit scale, or else relative to the starts' dispersion.
_MERGE_ITERATIONS, _MERGE_DISTANCE = (3, 5, 8), 0.15
# Levenberg-Marquardt damping, as a fraction of the information's diagonal.
_RELATIVE_DAMPING = 0.01
# The fraction that is retained of a step that made some subjects infeasible (by crossing two cutpoints, for example).
_BACKTRACK_FRACTION = 0.3


@frozen_dataclass(eq=False)
class _AnnealingState:
    sampler: Sampler
    traces: Sequence[Trace]
    iteration: int
    # Per start: the last fixed-effect-only values at which no subject had become infeasible, and the feasible count.
    feasible_values: Array
    max_feasible_counts: Array


def draw_starts(problem: Problem, count: int, key: RandomKey) -> Array:
    """Return the user's start, then antithetic pairs around it. All have large variances, so the data lead at first."""
    parameterisation = problem.parameterisation
    thetas = np.tile(parameterisation.initial_theta, (count, 1))
    jitter_sds = [
        1.0 if p.scale != "identity" else max(p.sd, abs(p.start) / 4) for p in parameterisation.free_parameters
    ]
    offsets = key.create_generator().normal(size=(count // 2, len(jitter_sds))) * jitter_sds
    offsets *= ~(problem.is_residual_parameter | find_timing_parameters(parameterisation))
    pairs = np.stack([offsets, -offsets], axis=1).reshape(2 * len(offsets), len(jitter_sds))
    thetas[1:, parameterisation.typical] += pairs[: count - 1]
    effect_parameters = parameterisation.active_parameters[: parameterisation.effect_count]
    min_sds = [1.0 if p.scale != "identity" else max(1.5 * p.sd, abs(p.start) / 2) for p in effect_parameters]
    min_log_variances = 2 * np.log((parameterisation.variance_membership * min_sds).max(axis=1, initial=1e-100))
    thetas[:, parameterisation.variances] = np.maximum(thetas[:, parameterisation.variances], min_log_variances)
    correlations = parameterisation.correlations
    thetas[:, correlations] = np.clip(thetas[:, correlations], -_MAX_CORRELATION_LOGIT, _MAX_CORRELATION_LOGIT)
    return thetas


def run_annealed_em(
    sampler: Sampler, traces: Sequence[Trace], key: RandomKey
) -> tuple[Sampler, Sequence[Trace]] | Failure:
    """Move each start of `sampler`, and record it in its trace. Return those that have not merged with an earlier one.

    Correlations stay at their starts: EM on chains that have not mixed drives them to plus or minus one. So do the
    correlation times of residuals, which would grow until the residuals replaced the random effects.
    """
    problem, parameterisation = sampler.problem, sampler.parameterisation
    coordinates, indices = parameterisation.coordinates, parameterisation.fixed_effect_only
    iteration_count = min(_MAX_ITERATIONS, traces[0].remaining_iterations // 2)
    # While the floor exceeds the residuals, it drives the SD to zero. Nothing else limits these parameters' steps.
    is_unlimited = np.isinf(coordinates.compute_step_scales(coordinates.initial_theta))[parameterisation.typical]
    is_timing, is_unlimited = find_timing_parameters(parameterisation), is_unlimited & problem.is_residual_parameter

    def take_em_step(state: _AnnealingState, key: RandomKey) -> tuple[_AnnealingState, _AnnealingState]:
        sampler, iteration, is_last = state.sampler, state.iteration, state.iteration == iteration_count - 1
        settings = problem.create_settings(_ODE_TOLERANCE, _INITIAL_SD_FLOOR * _SD_FLOOR_DECAY**iteration)
        if iteration == 0:
            sampler.advance_chains(
                ChainUpdate(markov_steps=1, forgetting_factor=0.0), settings, key.derive_key("first")
            )
        update = ChainUpdate(2 * (iteration == 0), 2, iteration % 2, forgetting_factor=0.5, linearises_state=True)
        sampler.advance_chains(update, settings, key)
        sampler.rescale_difference_steps()
        thetas = _run_m_step(sampler)
        feasible_values, max_counts = state.feasible_values, state.max_feasible_counts
        if len(indices):
            counts = sampler.split_by_start(sampler.arrays.is_feasible).sum(axis=1)
            is_worse, max_counts = (counts < max_counts)[:, None], np.maximum(counts, max_counts)
            feasible_values = np.where(is_worse, feasible_values, thetas[:, indices])
            fixed_mask = is_timing | (is_unlimited & (settings.sd_floor > _MAX_NEGLIGIBLE_SD_FLOOR))
            # No later iteration could take back the last step of a full run.
            step = (
                0 if is_last and iteration_count == _MAX_ITERATIONS else _compute_fixed_effect_step(sampler, fixed_mask)
            )
            backtracked = update_estimate(feasible_values, thetas[:, indices], 0.0 if is_last else _BACKTRACK_FRACTION)
            thetas[:, indices] = np.where(is_worse, backtracked, feasible_values + step)
        thetas = coordinates.clip_parameters(np.where(np.isfinite(thetas), thetas, sampler.thetas))
        sampler.move_population(thetas)
        state = _AnnealingState(sampler, state.traces, iteration + 1, feasible_values, max_counts)
        return (_drop_merged_starts(state, merge_distances) if iteration in _MERGE_ITERATIONS else state), state

    def record_thetas(state: _AnnealingState) -> None:
        for trace, theta in zip(state.traces, state.sampler.thetas, strict=True):
            trace.add_entry(TraceEntry(ANNEALING_PHASE, 1.0, theta))

    ranges = np.ptp(sampler.thetas, axis=0)
    merge_distances = np.where(
        coordinates.is_bounded, _MERGE_DISTANCE, np.where(ranges > 0, _MERGE_DISTANCE * ranges / 2, np.inf)
    )
    merge_distances[parameterisation.typical.stop :] = np.inf
    initial = _AnnealingState(sampler, traces, 0, sampler.thetas[:, indices], np.zeros(sampler.start_count))
    final = run_iterations(take_em_step, initial, max_iterations=iteration_count, key=key, record=record_thetas)
    if isinstance(final, Failure):
        return final
    settings = problem.create_settings(COMPARISON_TOLERANCE)
    final.sampler.advance_chains(ChainUpdate(1, 2, 1, forgetting_factor=0.5), settings, key.derive_key("last"))
    return final.sampler, final.traces


def _drop_merged_starts(state: _AnnealingState, max_distances: Array) -> _AnnealingState:
    thetas = state.sampler.thetas
    is_near = (np.abs(thetas[:, None] - thetas) <= max_distances).all(axis=2)
    indices = np.flatnonzero(~np.tril(is_near, -1).any(axis=1))
    if len(indices) == len(thetas):
        return state
    sampler, traces = state.sampler.select_starts(indices), [state.traces[index] for index in indices.tolist()]
    return _AnnealingState(
        sampler, traces, state.iteration, state.feasible_values[indices], state.max_feasible_counts[indices]
    )


def _run_m_step(sampler: Sampler) -> Array:
    """Return each start's theta after EM's M-step for the effects' means and variances, with the variances annealed."""
    parameterisation, thetas, prior_means = sampler.parameterisation, sampler.thetas.copy(), sampler.prior_means.copy()
    moments, variances = sampler.split_by_start(sampler.arrays.latest_moments), parameterisation.variances
    effects = parameterisation.active_indices[parameterisation.effect_means]
    subject_means, subject_variances = moments[:, :, 0], np.diagonal(moments[:, :, 1:], axis1=2, axis2=3)
    prior_means[:, effects] = thetas[:, parameterisation.effect_means] = subject_means.mean(axis=1)[:, effects]
    mean_squares = ((subject_means - prior_means[:, None]) ** 2 + subject_variances).mean(axis=1)
    # The log variance of a logarithm or logit stays under 1, unless the user started it higher.
    is_unitless = parameterisation.coordinates.is_unitless_variance[variances]
    upper = np.where(is_unitless, np.maximum(parameterisation.initial_theta[variances], 1.0), np.inf)
    log_variances = np.minimum(parameterisation.estimate_log_variances(mean_squares), upper)
    thetas[:, variances] = np.maximum(log_variances, thetas[:, variances] - _MAX_VARIANCE_DECREASE)
    return thetas


def _compute_fixed_effect_step(sampler: Sampler, is_fixed: Mask) -> Array:
    """Return each start's damped Gauss-Newton step in the fixed-effect-only parameters but those that `is_fixed`."""
    parameterisation, d = sampler.parameterisation, sampler.parameterisation.effect_count
    indices = parameterisation.fixed_effect_only
    is_bounded = parameterisation.coordinates.is_bounded[indices]
    swept = sampler.split_by_start(sampler.arrays.swept)[:, :, d:, d:].sum(axis=1)
    is_moved = ~is_fixed[indices, None]
    information, score = swept[:, :, :-1] * (is_moved & is_moved.T), swept[:, :, -1:] * is_moved
    max_step = parameterisation.coordinates.compute_step_scales(sampler.thetas)[:, indices] * np.where(
        is_bounded, 1, 0.5
    )
    damping = _RELATIVE_DAMPING * np.abs(np.diagonal(information, axis1=1, axis2=2)) + 1 / max_step**2 + 1e-200
    step = np.linalg.solve(information + damping[:, :, None] * np.eye(len(indices)), score)[:, :, 0]
    step /= np.maximum((np.abs(step) / max_step).max(axis=1, keepdims=True), 1)
    is_annealed = is_bounded & sampler.problem.is_residual_parameter[indices]
    return np.where(is_annealed, np.maximum(step, -_MAX_RESIDUAL_DECREASE), step)
