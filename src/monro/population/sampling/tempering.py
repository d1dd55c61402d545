"""Sequential Monte Carlo for one subject: from the prior to the conditional distribution, by raising an exponent."""

from __future__ import annotations

import math
from functools import cache

import numpy as np
from numpy.random import Generator

from monro.compiler import LANE_COUNT
from monro.errors import ModelError
from monro.kernels import SubjectKernel, compile_subject_kernel
from monro.optimisation.arrays import Array
from monro.population.problem.problem import Problem, list_information_terms
from monro.population.sampling.manifold_moves import (
    Particles,
    PointEvaluator,
    PointValues,
    create_particles,
    jump_between_modes,
    move_particles,
)

# One run has this many particles. More draws come from further moves, and fewer from a subset.
_PARTICLE_COUNT = 2048
# Each increase of the exponent retains this fraction of the effective sample size.
_RETAINED_FRACTION = 0.5
_MAX_STAGE_COUNT = 300
# The mean squared distance to move in each direction, in conditional variances, and the limit on the number of moves:
# after an intermediate stage, and after the last.
_STAGE_MIXING, _FINAL_MIXING = (1.0, 8), (8.0, 100)
# The number of local moves for each jump between modes.
_JUMP_INTERVAL = 3
_TARGET_ACCEPTANCE, _MIN_STEP_SIZE, _MAX_STEP_SIZE = 0.35, 0.02, 2.4
# If the final moves cover less than this, the particles are still copies of a few.
_MIN_FINAL_DISTANCE = 0.5
# Larger values and information weights have overflowed.
_MAX_MAGNITUDE = 1e100


@np.errstate(all="ignore")
def draw_tempered_effects(problem: Problem, subject: int, count: int, generator: Generator) -> Array:
    """Return (effects, count) deviations from the typical values for `subject`. Raises `ModelError` on failure."""
    parameterisation, dataset = problem.parameterisation, problem.event_table.dataset
    factor = np.linalg.cholesky(parameterisation.compute_covariance(parameterisation.initial_theta)).astype(float)
    evaluate = _create_evaluator(problem, subject, factor)
    particles = create_particles(evaluate, generator.normal(size=(_PARTICLE_COUNT, len(factor))))
    chains, exponent = _MarkovChains(evaluate, len(factor), generator), 0.0
    for _ in range(_MAX_STAGE_COUNT if np.isfinite(particles.log_likelihoods).any() else 0):
        log_likelihoods = particles.log_likelihoods - particles.log_likelihoods.max()
        increment = _choose_increment(log_likelihoods, 1 - exponent)
        exponent = 1.0 if increment == 1 - exponent else exponent + increment
        cumulative = np.exp(increment * log_likelihoods).cumsum()
        quantiles = (np.arange(_PARTICLE_COUNT) + generator.uniform()) / _PARTICLE_COUNT
        particles = particles.select_particles(np.searchsorted(cumulative / cumulative[-1], quantiles))
        if exponent == 1:
            break
        chains.mix_particles(particles, exponent, *_STAGE_MIXING)
    samples = []
    for _ in range(-(-count // _PARTICLE_COUNT)):
        if exponent < 1 or chains.mix_particles(particles, 1.0, *_FINAL_MIXING) < _MIN_FINAL_DISTANCE:
            raise ModelError(
                f"{dataset.where(dataset.starts[subject])}: this subject's random effects could not be sampled: the "
                "observations are too far from every prediction, or too precise. Check the residual SD and the units "
                "of DV."
            )
        samples.append(particles.points.copy())
    effects: Array = factor @ generator.permutation(np.concatenate(samples))[:count].T
    return effects


class _MarkovChains:
    """Moves the particles, and adapts the step size between moves."""

    def __init__(self, evaluate: PointEvaluator, effect_count: int, generator: Generator) -> None:
        self._evaluate, self._generator = evaluate, generator
        self._step_size = _MAX_STEP_SIZE / math.sqrt(effect_count)

    def mix_particles(self, particles: Particles, exponent: float, target_distance: float, max_moves: int) -> float:
        """Move `particles` in place, and return the mean squared distance that they covered in each direction."""
        distance = 0.0
        for index in range(max_moves):
            if index % _JUMP_INTERVAL == 0:
                jump_between_modes(self._evaluate, particles, exponent, self._generator)
            acceptance = move_particles(self._evaluate, particles, exponent, self._step_size, self._generator)
            distance += acceptance * min(self._step_size, 1) ** 2
            step_size = self._step_size * math.exp(2 * (acceptance - _TARGET_ACCEPTANCE))
            self._step_size = min(max(step_size, _MIN_STEP_SIZE), _MAX_STEP_SIZE)
            if distance >= target_distance:
                break
        return distance


def _choose_increment(log_likelihoods: Array, max_increment: float) -> float:
    """Return the largest increase in the exponent that retains `_RETAINED_FRACTION` of the feasible particles."""
    min_effective_count = _RETAINED_FRACTION * np.isfinite(log_likelihoods).sum()

    def is_acceptable(increment: float) -> bool:
        weights = np.exp(increment * log_likelihoods)
        return bool(weights.sum() ** 2 >= min_effective_count * (weights**2).sum())

    if is_acceptable(max_increment):
        return max_increment
    low, high = math.log(1e-300), math.log(max_increment)
    while high - low > 0.01:
        middle = (low + high) / 2
        low, high = (middle, high) if is_acceptable(math.exp(middle)) else (low, middle)
    return math.exp(low)


def _create_evaluator(problem: Problem, subject: int, factor: Array) -> PointEvaluator:
    """`factor` maps standardised effects to effects."""
    parameterisation = problem.parameterisation
    typical_inputs = parameterisation.compute_typical_inputs(parameterisation.initial_theta)

    @cache
    def create_kernel(block_count: int) -> SubjectKernel:
        """Each block of points is a copy of the subject, so that one call evaluates all of them."""
        table = problem.event_table.select_subjects(np.full(block_count, subject))
        return compile_subject_kernel(table, list_information_terms)

    def evaluate_points(points: Array) -> PointValues:
        block_count = -(-len(points) // LANE_COUNT)
        inputs = np.tile(typical_inputs[:, None], block_count * LANE_COUNT)
        inputs[parameterisation.input_indices[: len(factor)], : len(points)] += factor @ points.T
        blocks = inputs.reshape(-1, block_count, LANE_COUNT).swapaxes(0, 1)
        output = create_kernel(block_count).run_subjects(blocks, tolerance=problem.tolerance)
        terms = np.where(np.abs(output.recorded) < _MAX_MAGNITUDE, output.recorded, 0)
        terms = terms.reshape(block_count, -1, 2, LANE_COUNT).transpose(2, 0, 3, 1)
        values, weights = terms.reshape(2, block_count * LANE_COUNT, -1)[:, : len(points)]
        log_likelihoods = output.log_likelihood.ravel()[: len(points)]
        return PointValues(np.where(np.isfinite(log_likelihoods), log_likelihoods, -np.inf), values, weights)

    return evaluate_points
