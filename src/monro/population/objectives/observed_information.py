"""The observed information by Louis' formula with the adjusted score, and its Monte Carlo error.

That is minus the score's explicit derivative, minus its covariance with the unadjusted score. The symbols are those of
the module `scores`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from monro.compiler import LANE_COUNT
from monro.optimisation.arrays import Array, make_symmetric
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.information import sum_entry_traces
from monro.population.objectives.likelihood import ReplicatePool
from monro.population.objectives.scores import AdjustedScores, multiply_entries
from monro.population.sampling.sampler import Sampler

# The information's deviations are summed under this many sets of random signs, so memory does not grow with the study.
_SKETCH_COUNT = 24
# The replicates' matrices are formed in strips of about this many numbers, which stay in the cache.
_STRIP_SIZE = 250_000
# Traces are deferred until their factors hold this many numbers.
_MAX_PENDING_SIZE = 1_000_000


class InformationTerms(NamedTuple):
    """A batch's part of the information about the distinct moments. The sums are the total, and then its sketches."""

    sums: Array
    # The arguments of `sum_entry_traces`, whose cost hardly depends on the number of units.
    first_factors: Array
    second_factors: Array


def draw_sum_weights(pool: ReplicatePool, unit_weights: Array | None, key: RandomKey) -> Array:
    """Return (sums, replicates): the replicates' weights in the total, and then in each sketch."""
    is_positive = key.create_generator().random((_SKETCH_COUNT, pool.replicate_counts.sum())) < 0.5
    weights = pool.compute_sketch_weights(np.where(is_positive, _SKETCH_COUNT**-0.5, -(_SKETCH_COUNT**-0.5)))
    return weights if unit_weights is None else weights * pool.broadcast_to_replicates(unit_weights)


def compute_information_terms(
    sampler: Sampler, pool: ReplicatePool, scores: AdjustedScores, hessians: Array | None, weights: Array
) -> InformationTerms:
    """`hessians` are each replicate's second derivatives of the likelihood in the fixed-effect-only inputs."""
    parameterisation, precision = sampler.parameterisation, sampler.arrays.prior_precision[0]
    d, n, size = parameterisation.effect_count, parameterisation.active_count, scores.per_draw.shape[1]
    rows, columns = parameterisation.list_lower_entries()
    multiplicities = np.where(rows == columns, 0.5, 1.0)
    prior_scores, mean_scores, coefficients = scores.prior_scores, scores.mean_prior_scores, scores.coefficients
    entry_scores = multiply_entries(prior_scores, parameterisation)
    unadjusted = np.concatenate([prior_scores, scores.per_draw[:, d:n], entry_scores], axis=1)
    unadjusted -= pool.compute_draw_means(unadjusted)
    unadjusted *= np.concatenate([np.ones(n), multiplicities])[:, None] / LANE_COUNT
    # A covariance about the sample's means lacks the covariance of those means.
    means, counts = map(pool.broadcast_to_replicates, (scores.per_subject, pool.replicate_counts - 1.0))
    negated = (means + (means - scores.per_replicate) / counts[:, None])[:, :, None] - scores.per_draw

    input_rows = negated[:, :n] @ unadjusted.mT
    missing = coefficients @ precision
    retained = np.eye(n, d) @ precision - missing
    input_rows[:, :, :d] += retained
    input_rows[:, d:, d:n] += missing[:, d:] @ coefficients[:, d:].mT - (0 if hessians is None else hessians)
    input_rows[:, :, n:] += multiplicities * (
        retained[:, :, rows] * mean_scores[:, None, columns, 0]
        + retained[:, :, columns] * mean_scores[:, None, rows, 0]
    )
    sums = np.empty((len(weights), size, size))
    sums[:, :n] = np.tensordot(weights, input_rows, 1)
    sums[:, :d, d:n], sums[:, n:, :n] = sums[:, d:n, :d].mT, sums[:, :n, n:].mT
    row_count = 1 + _STRIP_SIZE // (1 + len(negated) * size)
    for first in range(n, size, row_count):
        strip = slice(first, first + row_count)
        sums[:, strip, n:] = np.tensordot(weights, negated[:, strip] @ unadjusted[:, n:].mT, 1)

    missing, mean_squares = missing[:, :d], mean_scores @ mean_scores.mT
    squares = prior_scores @ scores.per_draw[:, :d].mT + mean_scores * scores.adjustments[:, None, :d].sum(axis=3)
    squares = make_symmetric(squares / LANE_COUNT + missing.mT)
    # The trace of (P - M / 2) S - M Q / 2 - P P / 2, in which only S and Q vary between a unit's replicates.
    varying = pool.compute_unit_sums(weights, (squares + mean_squares) / -2)
    constant = np.tensordot(weights, squares - precision / 2, 1)[:, None]
    first_factors = np.concatenate([pool.compute_means(missing), precision[None]])
    return InformationTerms(sums, first_factors, np.concatenate([varying, constant], axis=1))


class InformationAccumulator:
    """Adds up the batches' terms."""

    def __init__(self, sampler: Sampler) -> None:
        self._parameterisation, self._workers = sampler.parameterisation, sampler.problem.workers
        size = len(sampler.parameterisation.distinct_moments)
        self._sums = np.zeros((1 + _SKETCH_COUNT, size, size))
        self._first_factors: list[Array] = []
        self._second_factors: list[Array] = []

    def add_terms(self, terms: InformationTerms) -> None:
        if sum(factors.size for factors in self._second_factors) > _MAX_PENDING_SIZE:
            self._add_pending_traces()
        self._sums += terms.sums
        self._first_factors.append(terms.first_factors)
        self._second_factors.append(terms.second_factors)

    def _list_sum_groups(self) -> list[slice]:
        count = 1 + _STRIP_SIZE // (1 + 8 * self._sums[0].size)
        return [slice(first, first + count) for first in range(0, len(self._sums), count)]

    def _add_pending_traces(self) -> None:
        n, first, second = (
            self._parameterisation.active_count,
            np.concatenate(self._first_factors),
            self._second_factors,
        )

        def add_traces(group: slice) -> None:
            factors = np.concatenate([x[group] for x in second], axis=1)
            self._sums[group, n:, n:] += sum_entry_traces(first, factors, self._parameterisation)

        list(self._workers.map_items(add_traces, self._list_sum_groups()))
        self._first_factors, self._second_factors = [], []

    def compute_sums(self, jacobian: Array) -> Array:
        """Return the information about theta and then its sketches, given the distinct moments' `jacobian`."""
        self._add_pending_traces()
        groups = self._workers.map_items(
            lambda group: make_symmetric(jacobian.T @ self._sums[group] @ jacobian), self._list_sum_groups()
        )
        return np.concatenate(list(groups))
