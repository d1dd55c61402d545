"""Differences in deviance between many values of theta at once, by common random numbers."""

from __future__ import annotations

import numpy as np

from monro.optimisation.arrays import Array, IntArray
from monro.optimisation.objective import Comparison, ComparisonMode, Evaluation
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.replicates import MIN_REPLICATES, allocate_by_variance, choose_block_count
from monro.population.problem.problem import COMPARISON_TOLERANCE, LikelihoodSettings
from monro.population.sampling.sampler import ChainUpdate, SampleDetail, Sampler

# Brings the chains to a theta that is far from their last.
JUMP_UPDATE = ChainUpdate(newton_steps=2, markov_steps=4, redraw_steps=2, forgetting_factor=0.3)
# Finds the modes there, and no more.
_MODE_UPDATE = ChainUpdate(newton_steps=2)
# Across a jump, and for a precise comparison, it is repeated up to this often, until no mode moves by this many SDs.
_MAX_MODE_UPDATES, _MODE_TOLERANCE = 16, 0.5
# The influence of a logarithm levels off, so extrapolating further can put a mode where Newton steps fail.
_MAX_LINEAR_LOG_CHANGE = 1.0
# A precise comparison may be several times as noisy as the check of arrival: it has this fraction of the replicates.
_REFINED_FRACTION = 1 / 24
# Near the maximum, the error to aim for in the slope towards each point, in standard errors. The mean number of blocks
# per subject is limited to a fraction of the check's, and to a maximum.
_SLOPE_ERROR, _NEAR_BUDGET_FRACTION, _MAX_NEAR_BUDGET = 0.04, 1 / 16, 48
# Points are compared in chunks whose samplers hold about this many numbers.
_CHUNK_SIZE = 4_000_000


def compare_deviances(
    sampler: Sampler,
    theta: Array,
    points: Array,
    mode: ComparisonMode,
    settings: LikelihoodSettings,
    key: RandomKey,
    check: Evaluation | None = None,
) -> Comparison:
    """See `Objective.compare_points`. The proposals start from those of the single-start `sampler`.

    The last `check` of arrival, if there has been one, shows how many draws the subjects need.
    """
    counts, block_count = _plan_sample(sampler, points - theta, mode, check)
    d = sampler.parameterisation.effect_count
    chunk_size = max(_CHUNK_SIZE // (len(sampler.subjects) * (6 * d * d + 16)), 1)
    thetas = np.concatenate([theta[None], points])
    if mode in ("far", "conditional"):
        settings = sampler.problem.create_settings(COMPARISON_TOLERANCE)
    if mode == "conditional":
        deviances = _compute_conditional_deviances(sampler, thetas, settings)
        return Comparison(_subtract_first(deviances.sum(axis=0)), np.zeros(len(points)), deviances.T / -2)
    log_weights, log_controls = np.concatenate(
        [
            _draw_log_weights(sampler, thetas[first : first + chunk_size], counts, block_count, mode, settings, key)
            for first in range(0, len(thetas), chunk_size)
        ],
        axis=1,
    )
    offsets = np.cumsum(counts) - counts
    weight_sums, control_sums = (np.logaddexp.reduceat(x, offsets, axis=1) for x in (log_weights, log_controls))
    log_likelihoods = weight_sums - control_sums
    changes = _subtract_first(-2 * log_likelihoods.sum(axis=1))
    if mode != "precise":
        return Comparison(changes, np.zeros(len(points)), log_likelihoods)
    deviations = np.exp(log_weights - weight_sums.repeat(counts, axis=1))
    deviations -= np.exp(log_controls - control_sums.repeat(counts, axis=1))
    variances = np.add.reduceat((deviations[1:] - deviations[0]) ** 2, offsets, axis=1) * counts / (counts - 1)
    return Comparison(changes, 2 * np.sqrt(np.nan_to_num(variances.sum(axis=1))), log_likelihoods, variances)


def _plan_sample(
    sampler: Sampler, steps: Array, mode: ComparisonMode, check: Evaluation | None
) -> tuple[IntArray, int]:
    """Return each subject's number of replicates, and the blocks in a replicate."""
    counts, block_count = np.ones(len(sampler.subjects), np.int64), sampler.runtime.block_count
    mc_error = check.mc_error if check else None
    if mode == "precise":
        refined_counts = np.rint(_REFINED_FRACTION * mc_error.replicate_counts) if mc_error else counts
        return np.maximum(refined_counts, MIN_REPLICATES).astype(np.int64), max(block_count, 4)
    if mode != "near":
        return counts, max(block_count // 4, 1)
    budget = max(block_count // 2, 2)
    if not (check and mc_error):
        return counts, budget

    assert check.derivatives and check.derivatives.observed_information is not None
    squared_distances = np.abs((steps @ check.derivatives.observed_information * steps).sum(axis=1))
    # The proposals follow a step to first order, so a long one in a logarithm or logit adds noise.
    coordinates = sampler.parameterisation.coordinates
    log_steps = np.abs(steps * np.where(coordinates.is_variance, 0.5, coordinates.is_bounded)).max(axis=1, initial=0)
    variances = mc_error.compute_slope_variances(steps) * ((1 + log_steps**2) / (squared_distances + 1e-100))
    variances = np.nan_to_num(variances, posinf=0.0)
    profile = variances.sum(axis=1) + 1e-300
    blocks = allocate_by_variance(profile * (variances.sum(axis=0).max() / profile.sum()), _SLOPE_ERROR**2) + 1e-9
    check_blocks = block_count * float(mc_error.replicate_counts.mean())
    blocks *= min(1.0, np.clip(_NEAR_BUDGET_FRACTION * check_blocks, budget, _MAX_NEAR_BUDGET) / blocks.mean())
    # Where occasions are sampled separately, a smaller replicate costs no less.
    block_count = max(choose_block_count(blocks), budget * (sampler.count_separate_samples() > sampler.unit_count))
    return np.maximum(np.rint(blocks / block_count).astype(np.int64), 1), block_count


def _subtract_first(deviances: Array) -> Array:
    changes: Array = np.nan_to_num(deviances[1:] - deviances[0], nan=np.inf, posinf=np.inf, neginf=-np.inf)
    return changes


def _compute_conditional_deviances(sampler: Sampler, thetas: Array, settings: LikelihoodSettings) -> Array:
    """Return -2 times the log-likelihoods (subjects, thetas) given the random effects, which stay at their modes."""
    parameterisation, subject_count = sampler.parameterisation, len(sampler.problem.event_table.dataset.ids)
    inputs = np.tile(parameterisation.compute_typical_inputs(thetas).T, (subject_count, 1, 1))
    effect_inputs = parameterisation.input_indices[: parameterisation.effect_count]
    inputs[sampler.subjects[:, None], effect_inputs] += (sampler.arrays.mode - sampler.prior_means)[:, :, None]
    log_likelihoods = sampler.problem.compute_log_likelihoods(inputs, settings).log_likelihood
    deviances: Array = -2 * log_likelihoods[sampler.subjects]
    return deviances


def _update_modes(sampler: Sampler, max_count: int, settings: LikelihoodSettings, key: RandomKey) -> None:
    arrays, d = sampler.arrays, sampler.parameterisation.effect_count
    for _ in range(max_count):
        previous = arrays.mode.copy()
        sampler.advance_chains(_MODE_UPDATE, settings, key)
        steps = arrays.mode - previous
        has_moved = (steps[:, None] @ arrays.gauss_newton[:, :d, :d] @ steps[:, :, None])[:, 0, 0] > _MODE_TOLERANCE**2
        if not has_moved.any():
            break
        # A proposal that stayed behind would lie where the subject's density is negligible.
        sampler.shift_proposals(steps * has_moved[:, None])


def _draw_log_weights(
    source: Sampler,
    thetas: Array,
    counts: IntArray,
    block_count: int,
    mode: ComparisonMode,
    settings: LikelihoodSettings,
    key: RandomKey,
) -> Array:
    """Return the logarithms of the mean weights and of the control variates: (2, thetas, all the replicates)."""
    sampler = source.copy_to_points(thetas, _MAX_LINEAR_LOG_CHANGE if mode == "precise" else np.inf)
    if mode != "near":
        # The running moments belong to the old theta.
        sampler.arrays.moment_weights[:] = 0
        # No linear shift anticipates a jump, which can leave a mode hundreds of conditional SDs away.
        may_jump = (thetas != source.theta)[:, source.parameterisation.coordinates.is_discontinuous].any()
        _update_modes(sampler, _MAX_MODE_UPDATES if may_jump or mode == "precise" else 1, settings, key)
    if mode == "precise":
        sampler.advance_chains(JUMP_UPDATE, settings, key.derive_key("chains"))
    plan = sampler.plan_importance_samples(
        np.tile(counts, len(thetas)), block_count, SampleDetail.WEIGHTS, settings, key, is_final=True
    )
    batches = (draw_batch() for draw_batch in plan)
    logs = np.concatenate([[batch.log_mean_weights, np.log(batch.control_variates)] for batch in batches], axis=1)
    return logs.reshape(2, len(thetas), -1)
