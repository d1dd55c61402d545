"""Complete-data scores with most of their noise removed by control variates.

Fisher's identity makes the log-likelihood's gradient a conditional mean of complete-data scores. Those are noisy where
the data say little, and unusable for a variance near zero. The gradient t of the log conditional density has mean zero
and E[x t'] = -I (Stein's identity), and is linear in x when that density is normal; regressed out of the scores, it
removes nearly all their noise and adds no bias.

Per draw x, with P the prior precision and g the log-likelihood's gradient: the prior's score is a = P (x - mean), the
control variate is t = g - a over the effects, and the coefficients R are minus the regression on t of a and of the
fixed-effect-only part of g.
"""

from __future__ import annotations

import numpy as np

from monro.compiler import LANE_COUNT
from monro.optimisation.arrays import Array, make_symmetric
from monro.population.objectives.likelihood import ReplicatePool, compute_lane_means
from monro.population.problem.parameterisation import Parameterisation
from monro.population.sampling.sampler import SampleBatch, Sampler


def compute_control_coefficients(sampler: Sampler, moments: Array) -> Array:
    """Return R (subjects, n, d), shrunk towards its Gauss-Newton value.

    `moments` are sums of `AdjustedScores.moments` from earlier draws only, so that R adds no bias.
    """
    d, n, arrays = sampler.parameterisation.effect_count, sampler.parameterisation.active_count, sampler.arrays
    precision, identity = arrays.prior_precision[0], np.eye(n)
    # Linear maps from (x, g).
    to_control = np.concatenate([-precision, identity[:d]], axis=1)
    to_prior_score = np.concatenate([precision, 0 * identity[:d]], axis=1)
    to_fixed_score = np.concatenate([np.zeros((n - d, d)), identity[d:]], axis=1)
    to_scores, pseudo_count = np.concatenate([to_prior_score, to_fixed_score, to_control]), 2 * d + 2

    def regress_scores(units: slice) -> Array:
        products, gauss_newton = to_scores @ moments[units] @ to_control[:, : 2 * d].T, arrays.gauss_newton[units]
        products[:, :d] -= pseudo_count * precision
        products[:, d:n] += pseudo_count * gauss_newton[:, d:, :d]
        products[:, n:] += pseudo_count * (gauss_newton[:, :d, :d] + precision)
        products[:, n:] *= 1 + 1e-12 * identity[:d, :d]
        coefficients: Array = -np.linalg.solve(products[:, n:].mT, products[:, :n].mT).mT
        return coefficients

    return np.concatenate(sampler.map_units(regress_scores))


def multiply_entries(vectors: Array, parameterisation: Parameterisation) -> Array:
    """Return the outer products of `vectors` (replicates, d, lanes), at the covariance's lower entries."""
    rows, columns = parameterisation.list_lower_entries()
    products = vectors.take(rows, axis=1)
    products *= vectors.take(columns, axis=1)
    return products


class AdjustedScores:
    """A batch's scores for the distinct moments. Arrays per draw are (replicates, coordinates, lanes)."""

    def __init__(self, sampler: Sampler, batch: SampleBatch, pool: ReplicatePool, coefficients: Array) -> None:
        parameterisation, precision = sampler.parameterisation, sampler.arrays.prior_precision[0]
        d, n = parameterisation.effect_count, parameterisation.active_count
        rows, columns = parameterisation.list_lower_entries()
        self.coefficients = pool.broadcast_to_replicates(coefficients)
        self.prior_scores = precision @ (batch.draws - sampler.prior_means[0][:, None])
        self.adjustments = self.coefficients @ (batch.gradients[:, :d] - self.prior_scores)
        self.per_draw = np.empty((len(batch.draws), n + len(rows), LANE_COUNT))
        mean_scores = np.concatenate([self.prior_scores, batch.gradients[:, d:]], axis=1) + self.adjustments
        self.per_draw[:, :n], self.mean_prior_scores = mean_scores, pool.compute_draw_means(mean_scores[:, :d])

        # With m the mean of a + R t, an entry's score is the symmetric part of a (a + R t)' + m (R t)' + R P - P. That
        # is a difference of squares, and an entry on the diagonal has half of it.
        halves = self.adjustments[:, :d] / 2
        entry_scores = multiply_entries(self.prior_scores + halves, parameterisation)
        entry_scores -= multiply_entries(self.mean_prior_scores - halves, parameterisation)
        constants = pool.broadcast_to_replicates(make_symmetric(coefficients[:, :d] @ precision) - precision)
        constants = constants + self.mean_prior_scores * self.mean_prior_scores.mT
        np.add(entry_scores, constants[:, rows, columns, None], out=self.per_draw[:, n:])
        self.per_draw[:, n + np.flatnonzero(rows == columns)] /= 2
        self.per_replicate = compute_lane_means(self.per_draw)
        self.per_subject = pool.compute_means(self.per_replicate)

        # Moments of (x, g), unlike those of the scores, stay valid when the prior changes.
        joint = np.concatenate([batch.draws, batch.gradients], axis=1)
        joint -= pool.compute_draw_means(joint)
        self.moments: Array = (pool.compute_means(joint @ joint[:, : 2 * d].mT).T * np.sqrt(pool.replicate_counts)).T
