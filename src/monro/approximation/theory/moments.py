"""The exact mean and variance of the error after any number of steps."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monro.approximation.gains import Schedule
from monro.approximation.schedules import Constant, Geometric, Power, ScheduleLike, convert_to_schedule
from monro.approximation.theory.linear import Array, FloatOrArray, Linear, unpack_scalar, validate_start_error
from monro.errors import InputError
from monro.validation import validate_integer

# The limit on steps x squared dimension when every step is computed.
_MAX_OPERATION_COUNT = 10**9
_CHUNK_SIZE = 2**16
_APPROXIMATE_BLOCK_COUNT = 200
# Longer runs of a closed-form schedule are computed in blocks of steps with a common gain.
_MAX_UNBLOCKED_STEPS = 10**7
_MAX_BLOCKED_STEPS = 10**15
# A block's length as a fraction of its distance from the nearest breakpoint.
_RELATIVE_BLOCK_LENGTH = 1e-4


@dataclass(frozen=True)
class Moments:
    """The moments of the error, estimate minus root.

    Attributes
    ----------
    mean
        The expected error.
    variance
        Its variance, or its covariance matrix for a vector problem.
    retained
        The fraction of the initial error that remains; for a vector problem, the maximum over initial directions.
    """

    mean: FloatOrArray
    variance: FloatOrArray
    retained: float

    @property
    def error(self) -> float:
        """The root mean square of the error's Euclidean norm."""
        return float(np.sqrt(np.sum(np.square(self.mean)) + np.trace(np.atleast_2d(self.variance))))


def exact_moments(
    schedule: ScheduleLike, problem: Linear, steps: int, *, start_error: ArrayLike = 0.0, average: int = 0
) -> Moments:
    """Compute the exact mean and variance of the error after a finite run.

    Parameters
    ----------
    schedule
        A non-adaptive gain schedule.
    problem
        The drift and the noise.
    steps
        The length of the run: up to 1e15 for the last iterate of a scalar problem under a power, constant or
        geometric schedule, and at most 1e9 otherwise.
    start_error
        The initial estimate minus the root: one number, or one per coordinate.
    average
        The estimate is the mean of this many final iterates; 0 selects the last iterate.

    Returns
    -------
    Moments
        The moments of the estimate's error.

    Raises
    ------
    InputError
        If the schedule is adaptive, an argument is out of range, or the error overflows.
    """
    schedule, initial_error = convert_to_schedule(schedule), validate_start_error(problem, start_error)
    state_size = problem.dimension * (2 if average else 1)
    max_steps = get_max_steps(schedule, 1) if state_size == 1 else _MAX_OPERATION_COUNT // state_size**2
    steps = validate_integer("steps", steps, 0, max_steps)
    average = validate_integer("average", average, 0, steps)
    if problem.dimension == 1 and not average:
        error_map = _compute_scalar_map(schedule, problem, steps)
    else:
        error_map = _compute_run_map(schedule, problem, steps, average, is_exact=True)
    return _compute_moments(error_map, problem, initial_error)


def estimate_moments(
    schedule: Schedule, problem: Linear, step_count: int, initial_error: Array, averaged_count: int
) -> Moments:
    """Approximate `exact_moments` to about 1% for a smooth schedule, in time logarithmic in `step_count`."""
    error_map = _compute_run_map(schedule, problem, step_count, averaged_count, is_exact=False)
    return _compute_moments(error_map, problem, initial_error)


def compute_checkpoint_moments(
    schedule: Schedule, problem: Linear, checkpoints: list[int], initial_error: Array, is_averaged: bool
) -> list[Moments]:
    """Return the exact moments at the increasing steps `checkpoints`, of the iterate or of the mean of all iterates."""
    error_map, moments = _make_identity_map(problem.dimension * (1 + is_averaged)), []
    for after_step, last_step in zip([0, *checkpoints], checkpoints, strict=False):
        segment = _compute_segment_map(schedule, problem, after_step, last_step, with_sum=is_averaged, is_exact=True)
        error_map = error_map.append_map(segment)
        estimate_map = error_map.extract_mean(last_step) if is_averaged else error_map
        moments.append(_compute_moments(estimate_map, problem, initial_error))
    return moments


def iterate_gain_chunks(
    schedule: Schedule, after_step: int, last_step: int, chunk_size: int = _CHUNK_SIZE
) -> Iterator[tuple[int, NDArray[np.float64]]]:
    """Yield (first step, gains) for consecutive chunks of the steps `after_step + 1` to `last_step`."""
    for first_step in range(after_step + 1, last_step + 1, chunk_size):
        yield first_step, schedule.compute_gains(min(chunk_size, last_step + 1 - first_step), first_step)


def get_max_steps(schedule: Schedule, dimension: int) -> int:
    """Return the longest run that `iterate_gain_blocks` supports."""
    is_closed_form = isinstance(schedule, Power | Constant | Geometric)
    return _MAX_BLOCKED_STEPS if is_closed_form else _MAX_OPERATION_COUNT // dimension


def iterate_gain_blocks(
    schedule: Schedule, step_count: int, gain_thresholds: Sequence[float]
) -> Iterator[tuple[Array, Array]]:
    """Yield (block lengths, gains) for consecutive chunks of blocks. The steps of a block have a common gain.

    Blocks are single steps, except in a long run of a closed-form schedule. There they grow with the distance from the
    breakpoints: the ends of the run, and the steps where the gain crosses one of `gain_thresholds`. Sums over such
    blocks are accurate to about nine digits.
    """
    if step_count <= _MAX_UNBLOCKED_STEPS or get_max_steps(schedule, 1) < _MAX_BLOCKED_STEPS:
        yield from ((np.ones(len(gains)), gains) for _, gains in iterate_gain_chunks(schedule, 0, step_count))
        return
    crossings = (
        bisect(range(1, step_count + 1), False, key=lambda step: schedule(step) < threshold)
        for threshold in gain_thresholds
    )
    distances = np.append(0, np.unique(np.exp(np.arange(0, np.log(step_count), _RELATIVE_BLOCK_LENGTH)).round()))
    breakpoints = np.array([*{0, step_count, *crossings}])[:, None]
    edges = np.unique(np.clip([breakpoints - distances, breakpoints + distances], 0, step_count))
    for first_index in range(0, len(edges) - 1, _CHUNK_SIZE):
        chunk_edges = edges[first_index : first_index + _CHUNK_SIZE + 1]
        lengths = np.diff(chunk_edges)
        yield lengths, schedule.evaluate_formula(chunk_edges[1:] - (lengths - 1) / 2) * np.ones(len(lengths))


def compute_log_factors(contraction_rates: NDArray[np.inexact]) -> Array:
    """Return log |1 - rate| for rates gain x drift, accurately for tiny real rates; minus infinity at a rate of 1."""
    with np.errstate(all="ignore"):
        if np.iscomplexobj(contraction_rates):
            return np.log(np.abs(1 - contraction_rates))
        return np.log1p(np.where(contraction_rates > 1, contraction_rates - 2, -contraction_rates))


class _ErrorMap(NamedTuple):
    """The effect of consecutive steps: the error is multiplied by `transition`, and noise of `covariance` is added.

    Both have shape (state, state), or (batch, state, state) for a batch of maps. The state is the error, optionally
    followed by the sum of the errors.
    """

    transition: Array
    covariance: Array

    def append_map(self, later: _ErrorMap) -> _ErrorMap:
        """Return the composition that applies this map and then `later`."""
        factor = later.transition
        with np.errstate(all="ignore"):
            return _ErrorMap(factor @ self.transition, factor @ self.covariance @ factor.mT + later.covariance)

    def select_maps(self, index: int | slice) -> _ErrorMap:
        return _ErrorMap(self.transition[index], self.covariance[index])

    def combine_batch(self) -> _ErrorMap:
        """Compose the maps of a batch in order, pairwise, so that the work is vectorised."""
        map_count = len(self.transition)
        if map_count == 1:
            return self.select_maps(0)
        pairs = self.select_maps(slice(0, map_count - 1, 2)).append_map(self.select_maps(slice(1, map_count, 2)))
        combined = pairs.combine_batch()
        return combined.append_map(self.select_maps(-1)) if map_count % 2 else combined

    def compute_powers(self, exponents: NDArray[np.int64]) -> _ErrorMap:
        """Compose map i of a batch with itself `exponents[i]` times, by repeated squaring."""
        identity = product = _make_identity_map(self.transition.shape[-1])
        square = self
        for bit in range(int(exponents.max()).bit_length()):
            has_bit = (exponents >> bit & 1)[:, None, None]
            factor = _ErrorMap(*(np.where(has_bit, *pair) for pair in zip(square, identity, strict=True)))
            product = product.append_map(factor)
            square = square.append_map(square)
        return product

    def extract_mean(self, iterate_count: int) -> _ErrorMap:
        """Convert a map of (error, sum of errors) to the map from the initial error to the mean error."""
        dimension = len(self.transition) // 2
        return _ErrorMap(
            self.transition[dimension:, :dimension] / iterate_count,
            self.covariance[dimension:, dimension:] / iterate_count**2,
        )


def _make_identity_map(state_size: int) -> _ErrorMap:
    return _ErrorMap(np.eye(state_size), np.zeros((state_size, state_size)))


def _compute_run_map(
    schedule: Schedule, problem: Linear, step_count: int, averaged_count: int, *, is_exact: bool
) -> _ErrorMap:
    """Return the map to the error of the last iterate, or of the mean of the last `averaged_count` iterates."""
    split_step = step_count - averaged_count
    head = _compute_segment_map(schedule, problem, 0, split_step, with_sum=False, is_exact=is_exact)
    if not averaged_count:
        return head
    padded_head = _ErrorMap(*(np.pad(matrix, (0, problem.dimension)) for matrix in head))
    tail = _compute_segment_map(schedule, problem, split_step, step_count, with_sum=True, is_exact=is_exact)
    return padded_head.append_map(tail).extract_mean(averaged_count)


def _compute_segment_map(
    schedule: Schedule, problem: Linear, after_step: int, last_step: int, *, with_sum: bool, is_exact: bool
) -> _ErrorMap:
    """Return the map of steps `after_step + 1` to `last_step`. Unless `is_exact`, gains are constant within blocks."""
    state_size = problem.dimension * (1 + with_sum)
    if is_exact or last_step - after_step <= _APPROXIMATE_BLOCK_COUNT:
        error_map = _make_identity_map(state_size)
        for _, gains in iterate_gain_chunks(schedule, after_step, last_step, max(_CHUNK_SIZE // state_size**2, 16)):
            error_map = error_map.append_map(_compute_step_maps(gains, problem, with_sum).combine_batch())
        return error_map
    edges = np.unique(np.geomspace(after_step + 1, last_step + 1, _APPROXIMATE_BLOCK_COUNT).round().astype(np.int64))
    gains = schedule.evaluate_formula((edges[:-1] + edges[1:] - 1) / 2) * np.ones(len(edges) - 1)
    return _compute_step_maps(gains, problem, with_sum).compute_powers(np.diff(edges)).combine_batch()


def _compute_step_maps(gains: Array, problem: Linear, with_sum: bool) -> _ErrorMap:
    gains, identity = gains[:, None, None], np.eye(problem.dimension)
    with np.errstate(all="ignore"):
        transition, covariance = identity - gains * problem.drift, gains**2 * problem.covariance
    if not with_sum:
        return _ErrorMap(transition, covariance)
    zero = np.zeros_like(transition)
    return _ErrorMap(np.block([[transition, zero], [transition, zero + identity]]), np.tile(covariance, (2, 2)))


def _compute_scalar_map(schedule: Schedule, problem: Linear, step_count: int) -> _ErrorMap:
    """Work in logarithms, so that the result is correct even if the error exceeds the float range in early steps."""
    sign, log_transition, log_variance = 1, 0.0, -np.inf
    with np.errstate(all="ignore"):
        for lengths, gains in iterate_gain_blocks(schedule, step_count, [problem.gain_limit / 2, problem.gain_limit]):
            contraction_rates = gains * problem.drift.item()
            log_factors = compute_log_factors(contraction_rates)
            log_suffix_products = np.append(np.cumsum((lengths * log_factors)[::-1])[::-1], 0)
            log_block_variances = 2 * (np.log(gains) + log_suffix_products[1:])
            if lengths.max() > 1:
                log_block_variances += _log_geometric_sum(2 * log_factors, lengths)
            log_terms = np.append(log_block_variances, log_variance + 2 * log_suffix_products[0])
            shift = log_terms.max()
            log_variance = shift + np.log(np.exp(log_terms - shift).sum()) if np.isfinite(shift) else shift
            log_transition += log_suffix_products[0]
            sign *= (-1) ** int(lengths[contraction_rates > 1].sum())
        transition = np.full((1, 1), sign * np.exp(log_transition))
        return _ErrorMap(transition, np.exp(log_variance + np.log(problem.covariance)))


def _log_geometric_sum(log_ratio: Array, term_count: Array) -> Array:
    log_decay = -np.abs(log_ratio)
    decaying_sum = np.where(log_decay == 0, term_count, np.expm1(term_count * log_decay) / np.expm1(log_decay))
    log_largest_term = np.where(term_count > 1, np.maximum(log_ratio, 0) * (term_count - 1), 0)
    return np.asarray(np.log(decaying_sum) + log_largest_term)


def _compute_moments(error_map: _ErrorMap, problem: Linear, initial_error: Array) -> Moments:
    if problem.dimension == 1 and not np.isnan(error_map).any():
        factor = error_map.transition.item()
        mean, retained = np.array([factor * initial_error.item() if initial_error.item() else 0.0]), abs(factor)
    elif np.isfinite(error_map).all():
        mean, retained = error_map.transition @ initial_error, float(np.linalg.norm(error_map.transition, 2))
    else:
        raise InputError(
            f"The error overflows: gains of {problem.gain_limit:.4g} or more are unstable at this drift. "
            "Lower the gain's scale or raise its offset."
        )
    return Moments(unpack_scalar(mean, problem.scalar), unpack_scalar(error_map.covariance, problem.scalar), retained)
