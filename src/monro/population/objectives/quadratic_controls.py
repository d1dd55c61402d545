"""Control variates of the second order, which remove the noise of scores that are quadratic in the effects.

The score of a residual SD is one. With t the gradient of the log conditional density, Stein's identity gives
E[f t + grad f] = 0 for any function f of the effects. Here f is each whitened effect, and 1, times a taper.
"""

from __future__ import annotations

import numpy as np

from monro.compiler import LANE_COUNT
from monro.optimisation.arrays import Array
from monro.population.objectives.likelihood import ReplicatePool, compute_lane_means
from monro.population.objectives.replicates import MIN_REPLICATES
from monro.population.objectives.scores import AdjustedScores
from monro.population.sampling.sampler import SampleBatch, Sampler

# With more effects, the controls are too many for a regression on the smallest sample.
MAX_EFFECT_COUNT = 6
# The taper falls to 1 / e at a squared distance of this multiple of the dimension, plus the second. Without it, the
# regression would be extrapolated to any second mode.
_TAPER_PER_EFFECT, _TAPER_OFFSET = 4, 24
# The ridge penalty, relative to the diagonal and to the number of controls per draw. The second is per draw: it
# excludes the controls that a normal distribution makes zero, and that hold only the error of a finite difference.
_RELATIVE_PENALTY, _ABSOLUTE_PENALTY = 0.5, 1e-4
# Row i selects the folds that fold i takes its coefficients from. No two use each other, so their errors are
# uncorrelated, and the variation between replicates gives the whole Monte Carlo error.
_TRAINING_FOLDS = np.array([[0.0, 1, 1, 0], [0, 0, 1, 1], [0, 0, 0, 1], [1, 0, 0, 0]])


class QuadraticControls:
    """Create it before drawing: the controls have a mean of zero only if their centre is independent of the draws."""

    def __init__(self, sampler: Sampler) -> None:
        self._centres = sampler.arrays.proposal[:, 0, :, None].copy()
        self._factors: Array = np.tril(sampler.arrays.proposal[:, 1:])
        self._inverse_factors = np.linalg.inv(self._factors).astype(np.float64, copy=False)

    def adjust_scores(self, batch: SampleBatch, pool: ReplicatePool, scores: AdjustedScores) -> Array:
        """Return `scores.per_replicate` with the controls regressed out.

        A unit's replicates form MIN_REPLICATES folds. Each takes its coefficients from others, which adds no bias.
        """
        controls = self._compute_controls(batch, pool, scores)
        control_count, control_means = controls.shape[1], compute_lane_means(controls)
        controls -= control_means[:, :, None]
        products = controls @ np.concatenate([controls, scores.per_draw], axis=1).mT
        group_counts = pool.replicate_counts // MIN_REPLICATES
        products = products.reshape(len(products) // MIN_REPLICATES, MIN_REPLICATES, -1)
        if len(products) > len(group_counts):
            products = np.add.reduceat(products, batch.offsets[:-1] // MIN_REPLICATES)
        products = (_TRAINING_FOLDS @ products).reshape(len(products), MIN_REPLICATES, control_count, -1)

        draw_counts = LANE_COUNT * np.outer(group_counts, _TRAINING_FOLDS.sum(axis=1))[:, :, None]
        diagonal = np.einsum("...ii->...i", products[..., :control_count])
        diagonal += _RELATIVE_PENALTY * control_count / draw_counts * diagonal + _ABSOLUTE_PENALTY * draw_counts
        coefficients = np.linalg.solve(products[..., :control_count], products[..., control_count:])
        corrections = control_means.reshape(-1, MIN_REPLICATES, 1, control_count) @ coefficients.repeat(group_counts, 0)
        adjusted: Array = scores.per_replicate - corrections.reshape(scores.per_replicate.shape)
        return np.where(np.isfinite(adjusted), adjusted, scores.per_replicate)

    def _compute_controls(self, batch: SampleBatch, pool: ReplicatePool, scores: AdjustedScores) -> Array:
        """Return (replicates, d * (d + 1), lanes)."""
        count, d, _ = batch.draws.shape
        centres, factors, inverse_factors = (
            pool.broadcast_to_replicates(array[batch.units])
            for array in (self._centres, self._factors, self._inverse_factors)
        )
        whitened = inverse_factors @ (batch.draws - centres)
        gradients = factors.mT @ (batch.gradients[:, :d] - scores.prior_scores)
        scale = _TAPER_PER_EFFECT * d + _TAPER_OFFSET
        distances = np.einsum("rjl,rjl->rl", whitened, whitened)[:, None] / scale
        tapers = np.exp(-(distances**2))
        controls = np.empty((count, d + 1, d, LANE_COUNT))
        controls[:, d] = tapers * (gradients - 4 / scale * distances * whitened)
        np.multiply(whitened[:, :, None], controls[:, d:], out=controls[:, :d])
        controls = controls.reshape(count, -1, LANE_COUNT)
        controls[:, : d * d : d + 1] += tapers
        return controls
