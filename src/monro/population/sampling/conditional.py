"""Draws of each subject's effects given that subject's data, for a population that is fixed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.random import Generator

from monro.compiler import LANE_COUNT
from monro.optimisation.arrays import Array, IntArray, Mask
from monro.optimisation.options import DEFAULT_TOLERANCES
from monro.optimisation.random_key import RandomKey
from monro.population.problem.problem import Problem
from monro.population.problem.validation import raise_infeasible_subject, validate_initial_likelihood
from monro.population.sampling.buffers import MAX_BLOCK_COUNT
from monro.population.sampling.local_proposals import update_local_proposals
from monro.population.sampling.runtime import SamplerRuntime
from monro.population.sampling.sampler import ChainUpdate, SampleDetail, Sampler, initialise_sampler
from monro.population.sampling.tempering import draw_tempered_effects

_MIN_REPLICATES = 8
_BURN_IN = ChainUpdate(newton_steps=1, markov_steps=8, redraw_steps=4, forgetting_factor=0.9)
# The effective sample size to aim for, and the smallest that is accepted, as fractions of the requested draws.
_TARGET_FRACTION, _MIN_FRACTION = 0.5, 0.2
# Ratios of the data's information to the prior's, in the best determined direction. Over the first, a curved
# distribution is too thin for importance sampling. Over the second, the mode search can miss a mode.
_MAX_CURVED_INFORMATION, _MAX_INFORMATION = 400.0, 1e6
# A distribution is curved if its log density decreases by over ten times the normal's at this many SDs on both sides.
_PROBE_DISTANCE, _MAX_LOG_DECREASE = 2.0, 20.0
# A curved distribution needs no tempering if the proposal's prior component, an eighth of the draws, can put this many
# in its volume within the limit on the draws, and the effective sample size then exceeds the third. A single such draw
# in a part that the other components miss has a weight of 1/30, and limits that size to 900.
_MIN_PRIOR_HITS, _MAX_EXHAUSTIVE_DRAWS, _MIN_CURVED_EFFECTIVE_DRAWS = 30, 2**20, 10_000
# Tempering evaluates the model more often than a sample of this size does.
_MAX_DRAWS = 2**22
# Where a ridge curves out of the proposal, the weights increase along it until there are no draws. The largest weight
# shows that long before the effective sample size does. It may be this multiple of the mean in a weighted sample.
_MAX_RELATIVE_WEIGHT = 5.0
# Otherwise the sample grows until the largest weight is as small a part of the total, to at most these multiples of its
# size, and this many draws. At each limit, it starts again if it can get a local proposal at its heavy draws.
_MAX_GROWTHS, _MAX_POOLED_DRAWS = (2, 8, 16, 64), 2**17
# A local proposal may be replaced if its Kullback-Leibler divergence from another proposal is under this. A dozen of
# the other's draws then fall in its region, so that their weights would show a need for it.
_MAX_REDUNDANT_DIVERGENCE = 3.0
# In a sample that is resampled, it may be that of this many of the requested draws, or else this fraction of the total.
_MAX_COPY_COUNT, _SMALL_WEIGHT = 2.0, 1e-3
_NEGLIGIBLE_WEIGHT = 1e-12

# A result of `Sampler.draw_weighted_samples`.
_Lattice: TypeAlias = tuple[Array, Array]


def draw_conditional_effects(problem: Problem, count: int, seed: int) -> Array:
    """Return (subjects, effects, count) deviations from the typical values, at the model's starting values.

    They are resampled from a larger importance sample, or come from tempering where that would degenerate. A subject
    with no observations gets draws from the prior.
    """
    parameterisation, subjects = problem.parameterisation, problem.observed_subjects
    theta, settings, key = parameterisation.initial_theta, problem.create_settings(), RandomKey(seed)
    generator = key.derive_key("resampling").create_generator()
    normals = generator.normal(size=(len(problem.event_table.dataset.ids), parameterisation.effect_count, count))
    draws: Array = np.linalg.cholesky(parameterisation.compute_covariance(theta)) @ normals
    sampler, is_curved = _adapt_sampler(problem, key)
    volume_ratios = np.exp(np.minimum(np.log1p(_decompose_information(sampler)[0]).sum(axis=1) / 2, 100))
    exhaustive_draws = 8 * _MIN_PRIOR_HITS * volume_ratios
    can_exhaust = exhaustive_draws <= _MAX_EXHAUSTIVE_DRAWS
    is_thin, is_curved = is_curved & ~can_exhaust, is_curved & can_exhaust
    effective_draws, max_weights = np.zeros((2, len(subjects)))

    def resample_subjects(mask: Mask, replicate_count: int, block_count: int, sample_key: RandomKey) -> None:
        counts = replicate_count * mask
        plan = sampler.plan_importance_samples(counts, block_count, SampleDetail.DRAWS, settings, sample_key)
        for batch in (draw_batch() for draw_batch in plan):
            units = np.flatnonzero(mask[batch.units]) + batch.units.start
            log_weights = batch.log_mean_weights.reshape(-1, replicate_count)
            if (is_infeasible := ~np.isfinite(log_weights).any(axis=1)).any():
                inputs = parameterisation.compute_typical_inputs(theta)[:, None]
                raise_infeasible_subject(problem.event_table, int(subjects[units[is_infeasible.argmax()]]), inputs)
            weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
            weights /= weights.sum(axis=1, keepdims=True)
            squares = weights**2 / batch.effective_draws.reshape(weights.shape)
            effective_draws[units] = 1 / squares.sum(axis=1)
            # The kernel returns only sums. The heaviest draw is the excess of its replicate over a typical one.
            max_weights[units] = np.sqrt(squares.max(axis=1) - np.median(squares, axis=1))
            resampled = _resample_replicates(batch.draws, weights, count, generator)
            draws[subjects[units]] = resampled - sampler.prior_means[0][:, None]

    replicate_count, block_count = max(_MIN_REPLICATES, -(-2 * count // LANE_COUNT)), sampler.runtime.block_count
    is_pending, weight_limit = ~is_thin, max(_MAX_COPY_COUNT / count, _SMALL_WEIGHT)
    while is_pending.any() and block_count < MAX_BLOCK_COUNT:
        resample_subjects(is_pending, replicate_count, block_count, key.derive_key("sample", block_count))
        is_pending &= is_curved | (max_weights > weight_limit) | (effective_draws < _TARGET_FRACTION * count)
        with np.errstate(all="ignore"):
            update_local_proposals(sampler, key.derive_key("modes", block_count), is_pending)
        block_count = min(4 * block_count, MAX_BLOCK_COUNT)

    # The proposal does not cover the subjects that remain, so its prior component must, where it can.
    is_curved = is_pending & can_exhaust
    replicate_size = MAX_BLOCK_COUNT * LANE_COUNT
    replicate_count = max(replicate_count, int(exhaustive_draws[is_curved].max(initial=0) / replicate_size))
    while is_pending.any():
        resample_subjects(is_pending, replicate_count, MAX_BLOCK_COUNT, key.derive_key("exhaustive", replicate_count))
        replicate_count *= 4
        # The prior leaves no part without draws, so a heavy draw is only noise, and may be heavier.
        is_uneven = (max_weights > 2 * weight_limit) | (effective_draws < _MIN_CURVED_EFFECTIVE_DRAWS)
        is_pending = is_curved & is_uneven & (replicate_count * replicate_size <= _MAX_DRAWS)

    min_effective_draws = min(DEFAULT_TOLERANCES.min_effective_draws, _MIN_FRACTION * count)
    is_accepted = effective_draws >= np.where(is_curved, _MIN_CURVED_EFFECTIVE_DRAWS, min_effective_draws)
    for subject in subjects[~is_accepted].tolist():
        tempering_generator = key.derive_key("tempering", subject).create_generator()
        draws[subject] = draw_tempered_effects(problem, subject, count, tempering_generator)
    return draws


class WeightedEffects(NamedTuple):
    """Importance samples of some subjects' effects."""

    subjects: IntArray
    deviations: Array  # (subjects, effects, draws): from the typical values.
    weights: Array  # (subjects, draws). Each row sums to 1.


class WeightedEffectSampler:
    """Draws importance samples of at least `count` points, at the model's starting values.

    They need a fraction of the evaluations that `draw_conditional_effects` does, because every draw is kept, and only
    a sample with uneven weights is extended and resampled.
    """

    def __init__(self, problem: Problem, count: int, seed: int) -> None:
        self._key, self._count, self._settings = RandomKey(seed), count, problem.create_settings()
        self._sampler, self._is_thin = _adapt_sampler(problem, self._key)
        block_count = -(-count // LANE_COUNT)
        self._lattice_count = -(-block_count // MAX_BLOCK_COUNT)
        # Only a power of two of the points is a lattice.
        self._block_count = 1 << (-(-block_count // self._lattice_count) - 1).bit_length()
        self._size = self._lattice_count * self._block_count * LANE_COUNT
        self._offsets = self._key.derive_key("resampling").create_generator().random(self._sampler.unit_count)
        self._local_rows = _reserve_local_proposals(self._sampler)

    @np.errstate(all="ignore")
    def draw_effects(self, first: int, stop: int) -> WeightedEffects:
        """Return the samples of subjects `first` to `stop`, except those that have no observation or degenerate."""
        sampler = self._sampler
        units = range(*np.searchsorted(sampler.subjects, [first, stop]).tolist())
        lattices = [self._draw_lattice(units, index) for index in range(self._lattice_count)]
        samples = _pool_lattices(lattices)
        is_accepted = ~self._is_thin[units]
        for row in np.flatnonzero(is_accepted & ~(self._compute_shortfalls(samples[:, -1]) <= 1)).tolist():
            pool = [(sample[row : row + 1], log_means[row : row + 1]) for sample, log_means in lattices]
            extended = self._extend_sample(units[row], pool)
            is_accepted[row] = extended is not None
            if extended is not None:
                samples[row] = extended
        if not is_accepted.all():
            samples = samples[is_accepted]
        deviations, weights = samples[:, :-1], samples[:, -1]
        deviations -= sampler.prior_means[0][:, None]
        # The model may be slow or impossible to solve at a draw that has no weight.
        heaviest = np.take_along_axis(deviations, weights.argmax(axis=1)[:, None, None], axis=2)
        np.copyto(deviations, heaviest, where=weights[:, None] < _NEGLIGIBLE_WEIGHT)
        return WeightedEffects(sampler.subjects[units][is_accepted], deviations, weights)

    def _draw_lattice(self, units: range, index: int) -> _Lattice:
        key = self._key.derive_key("weighted", index)
        return self._sampler.draw_weighted_samples(units, self._block_count, self._settings, key)

    def _compute_shortfalls(self, weights: Array) -> Array:
        """Return the factors by which the samples are too small, for their largest weights or their effective sizes."""
        by_weight = weights.max(axis=1) * self._size / _MAX_RELATIVE_WEIGHT
        shortfalls: Array = np.maximum(by_weight, _TARGET_FRACTION * self._count * np.vecdot(weights, weights))
        return shortfalls

    def _extend_sample(self, unit: int, lattices: list[_Lattice]) -> Array | None:
        """Return a sample of the usual size for a `unit` whose `lattices` are too few, or None at the last limit."""
        indices, max_count = itertools.count(len(lattices)), _MAX_POOLED_DRAWS // (self._block_count * LANE_COUNT)

        def draw_lattices(count: int) -> list[_Lattice]:
            return [self._draw_lattice(range(unit, unit + 1), next(indices)) for _ in range(count)]

        for growth in _MAX_GROWTHS:
            lattices = lattices or draw_lattices(self._lattice_count)
            while True:
                pooled = _pool_lattices(lattices)
                if (shortfall := self._compute_shortfalls(pooled[:, -1])[0]) <= 1:
                    return self._thin_sample(pooled[0], self._offsets[unit])
                count = np.ceil(len(lattices) * max(shortfall, 2))
                if not count <= min(growth * self._lattice_count, max_count):
                    break
                lattices += draw_lattices(int(count) - len(lattices))
            if growth < _MAX_GROWTHS[-1] and self._cover_heavy_draws(unit, pooled[0]):
                lattices = []
        return None

    def _thin_sample(self, sample: Array, offset: float) -> Array:
        """Resample systematically to the usual size, if `sample` is larger."""
        if sample.shape[1] > self._size:
            cumulative, quantiles = sample[-1].cumsum(), (np.arange(self._size) + offset) / self._size
            sample = sample.take(np.searchsorted(cumulative / cumulative[-1], quantiles), axis=1)
            sample[-1] = 1 / self._size
        return sample

    def _cover_heavy_draws(self, unit: int, sample: Array) -> bool:
        """Return whether a redundant local proposal could be moved to the draws of excess weight."""
        arrays, excess = self._sampler.arrays, sample[-1] * sample.shape[1] - _MAX_RELATIVE_WEIGHT
        main_proposal, proposals = arrays.proposal[unit], arrays.local_proposals[self._local_rows[unit]]
        if arrays.local_proposal_index[unit] < 0:
            proposals[:] = main_proposal
        divergences = _compute_min_divergences(np.concatenate([proposals, main_proposal[None]]))[:-1]
        if not ((is_heavy := excess > 0).any() and divergences.min() < _MAX_REDUNDANT_DIVERGENCE):
            return False
        points, weights = sample[:-1, is_heavy].T, excess[is_heavy] / excess[is_heavy].sum()
        centre = weights @ points
        # The covariance is the sum of those draws' and the main proposal's.
        upper = np.linalg.qr(np.vstack([np.sqrt(weights)[:, None] * (points - centre), np.tril(main_proposal[1:]).T])).R
        proposals[divergences.argmin()] = np.vstack([centre, upper.T * np.sign(upper.diagonal())])
        arrays.local_proposal_index[unit] = self._local_rows[unit]
        return True


def _compute_min_divergences(location_scales: Array) -> Array:
    """Return the Kullback-Leibler divergence of each of these normal distributions from the nearest other."""
    centres, factors = location_scales[:, 0], np.tril(location_scales[:, 1:])
    inverses, log_volumes = np.linalg.inv(factors), np.log(factors.diagonal(axis1=1, axis2=2)).sum(axis=1)
    offsets = inverses @ (centres[:, None] - centres)[..., None]
    distances = (offsets**2).sum(axis=(2, 3)) + ((inverses @ factors[:, None]) ** 2).sum(axis=(2, 3))
    divergences = (distances - centres.shape[1]) / 2 + log_volumes - log_volumes[:, None]
    np.fill_diagonal(divergences, np.inf)
    smallest: Array = divergences.min(axis=1)
    return smallest


def _reserve_local_proposals(sampler: Sampler) -> IntArray:
    """Return a row of `local_proposals` for every unit, so that threads can give their units some in place."""
    units = np.flatnonzero(sampler.arrays.local_proposal_index < 0)
    sampler.add_local_proposals(units, np.zeros((len(units), *sampler.arrays.local_proposals.shape[1:])))
    rows = sampler.arrays.local_proposal_index.copy()
    sampler.arrays.local_proposal_index[units] = -1
    return rows


def _pool_lattices(lattices: Sequence[_Lattice]) -> Array:
    """Return the joint sample of `lattices`, whose weights sum to 1 for each unit."""
    if len(lattices) == 1:
        return lattices[0][0]
    log_means = np.array([log_mean for _, log_mean in lattices])
    samples = np.stack([sample for sample, _ in lattices], axis=2)
    samples[:, -1] *= np.exp(log_means - np.logaddexp.reduce(log_means)).T[:, :, None]
    return samples.reshape(*samples.shape[:2], -1)


def _adapt_sampler(problem: Problem, key: RandomKey) -> tuple[Sampler, Mask]:
    """Return a sampler of the observed subjects, and which of them have a thin or curved distribution."""
    subjects, theta, settings = (
        problem.observed_subjects,
        problem.parameterisation.initial_theta,
        problem.create_settings(),
    )
    validate_initial_likelihood(problem)
    with np.errstate(all="ignore"):
        sampler = initialise_sampler(SamplerRuntime(problem), subjects, theta, settings, key.derive_key("init"))
        sampler.advance_chains(_BURN_IN, settings, key.derive_key("burn-in"))
        is_thin = _decompose_information(sampler)[0].max(axis=1) > _MAX_INFORMATION
        update_local_proposals(sampler, key.derive_key("modes"), ~is_thin)
        sampler.advance_chains(ChainUpdate(newton_steps=1), settings, key)
        is_thin |= _find_thin_distributions(sampler)
    return sampler, is_thin


def _decompose_information(sampler: Sampler) -> tuple[Array, Array]:
    """Return the eigenvalues of each subject's information relative to the prior's, and the axes, one prior SD long."""
    d, factor = sampler.parameterisation.effect_count, sampler.arrays.prior_factor[0]
    eigenvalues, eigenvectors = np.linalg.eigh(
        np.nan_to_num(factor.T @ sampler.arrays.gauss_newton[:, :d, :d] @ factor)
    )
    return np.maximum(eigenvalues, 0), factor @ eigenvectors


def _find_thin_distributions(sampler: Sampler) -> Mask:
    """Return the subjects whose draws would miss a part of the distribution, which no effective sample size shows."""
    problem, arrays, (eigenvalues, axes) = sampler.problem, sampler.arrays, _decompose_information(sampler)
    information = eigenvalues.max(axis=1)
    is_thin: Mask = information > _MAX_CURVED_INFORMATION
    if is_thin.any():
        offsets = _PROBE_DISTANCE * axes / np.sqrt(1 + eigenvalues[:, None])
        points = arrays.mode[:, :, None] + np.concatenate([0 * offsets[:, :, :1], offsets, -offsets], axis=2)
        effects = points - sampler.prior_means[0][:, None]
        inputs = problem.build_inputs(sampler.theta, sampler.subjects, effects)
        output = problem.compute_log_likelihoods(inputs, problem.create_settings())
        normals = np.linalg.inv(arrays.prior_factor[0]) @ effects
        log_densities = output.log_likelihood[sampler.subjects] - (normals**2).sum(axis=1) / 2
        decreases = (log_densities[:, :1] - log_densities[:, 1:]).reshape(len(points), 2, -1)
        is_thin &= (decreases > _MAX_LOG_DECREASE).all(axis=1).any(axis=1) | (information > _MAX_INFORMATION)
    return is_thin


def _resample_replicates(draws: Array, weights: Array, count: int, generator: Generator) -> Array:
    """Resample systematically over all of a subject's replicates and lanes, and shuffle the result."""
    cumulative, offsets = np.repeat(weights, LANE_COUNT, axis=1).cumsum(axis=1), np.arange(len(weights))[:, None]
    quantiles = (np.arange(count) + generator.uniform(size=(len(weights), 1))) / count + offsets
    indices = np.searchsorted((cumulative / cumulative[:, -1:] + offsets).ravel(), quantiles)
    indices = generator.permuted(indices, axis=1)
    return draws[indices // LANE_COUNT, :, indices % LANE_COUNT].mT
