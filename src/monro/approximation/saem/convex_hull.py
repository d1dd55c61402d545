"""Points in the convex hull of simulated statistics, and coordinates around them.

The set on which an M-step is defined is unknown, but it is convex and contains every mean of simulated statistics. So
a point is represented by weights on draws, and is moved by changing those weights.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from monro.approximation.saem.callback_model import Array, CallbackModel

# A value's variation is measured against its SD plus this fraction of its magnitude, and a direction whose singular
# value is then below `_RANK_TOLERANCE` is dropped. Together they remove rounding error and redundant values.
# The tolerance is near rounding error, because weighted sums of 1, y and y^2 are collinear to (SD / mean)^2.
_MAGNITUDE_FRACTION = 0.1
_RANK_TOLERANCE = 1e-12
# The step of the M-step's central differences, in SDs of the draws.
_DIFFERENCE_STEP = 0.1
# The penalty on the tilt, which keeps it finite for a target outside the hull.
_TILT_PENALTY = 1e-3
_MAX_TILT_ITERATIONS = 50
# Draws with less weight than this are dropped when sets are combined.
_MIN_WEIGHT = 1e-9


@dataclass(frozen=True, eq=False)
class WeightedDraws:
    """Simulated statistics, one per row of `draws`, with non-negative `weights` that sum to 1."""

    draws: Array
    weights: Array

    @classmethod
    def create_uniform(cls, draws: Array) -> WeightedDraws:
        return cls(draws, np.full(len(draws), 1 / len(draws)))

    @property
    def mean(self) -> Array:
        # Relative to one draw, so that a constant statistic keeps its exact value.
        return np.asarray(self.draws[0] + self.weights @ (self.draws - self.draws[0]))

    def combine_equally(self, other: WeightedDraws) -> WeightedDraws:
        """Return the draws of both sets, with the mean midway between their means."""
        weights = np.concatenate([self.weights, other.weights])
        is_selected = weights > _MIN_WEIGHT
        return WeightedDraws(
            np.vstack([self.draws, other.draws])[is_selected], weights[is_selected] / weights[is_selected].sum()
        )

    def tilt_weights(self, projection: Array, shift: Array) -> WeightedDraws:
        """Move `mean @ projection` by `shift`, or as far as the hull allows, with the least relative entropy."""
        offsets = (self.draws - self.mean) @ projection - shift
        log_weights = np.log(np.maximum(self.weights, 1e-300))

        def evaluate_dual(tilt: Array) -> tuple[float, Array]:
            exponents = log_weights + offsets @ tilt
            terms = np.exp(exponents - exponents.max())
            return exponents.max() + np.log(terms.sum()) + _TILT_PENALTY * (tilt @ tilt) / 2, terms / terms.sum()

        tilt = np.zeros(len(shift))
        value, weights = evaluate_dual(tilt)
        for _ in range(_MAX_TILT_ITERATIONS):
            mean = weights @ offsets
            gradient, centred = mean + _TILT_PENALTY * tilt, offsets - mean
            step = np.linalg.solve(centred.T * weights @ centred + _TILT_PENALTY * np.eye(len(tilt)), gradient)
            if gradient @ step < 1e-8:
                break
            while (trial := evaluate_dual(tilt - step))[0] > value and np.abs(step).max() > 1e-12:
                step = step / 2
            tilt, (value, weights) = tilt - step, trial
        return WeightedDraws(self.draws, weights)


@dataclass(frozen=True, eq=False)
class Basis:
    """Coordinates for the changes of the statistics that change the parameters, with unit covariance over some draws.

    A change of the statistics has the coordinates `change @ projection`. Coordinates `x` change the parameters by
    `loadings @ x`. Units, redundant statistics and constraints on the parameters have no effect on them.
    """

    projection: Array
    loadings: Array

    @property
    def dimension(self) -> int:
        return int(self.projection.shape[1])


def compute_basis(model: CallbackModel, pool: WeightedDraws) -> Basis:
    """Whiten the draws of `pool`, and differentiate the M-step at its mean along each resulting axis."""
    mean = pool.mean
    deviations, parameters = pool.draws - mean, model.maximise_parameters(mean)
    weighted = np.sqrt(pool.weights)[:, None] * deviations
    units, sds, axes = _find_principal_axes(weighted, mean, axis=0)
    whitening = axes.T / sds / units[:, None]
    scores = deviations @ whitening
    derivative = np.empty((parameters.size, len(sds)))
    for index, score in enumerate(scores.T):
        # The two points have the weights `pool.weights * (1 +- step * score)`, which are positive.
        step = min(_DIFFERENCE_STEP, 0.5 / np.abs(score).max())
        change = step * (pool.weights * score) @ deviations
        difference = model.maximise_parameters(mean + change) - model.maximise_parameters(mean - change)
        derivative[:, index] = difference / (2 * step)
    rotation = _find_principal_axes(derivative, parameters, axis=1)[2].T
    return Basis(whitening @ rotation, derivative @ rotation)


def _find_principal_axes(variation: Array, values: Array, axis: int) -> tuple[Array, Array, Array]:
    """Return the unit of each of `values`, and the significant singular values and right singular vectors.

    `variation` has the deviations of one value along `axis`, and is divided by the units before it is decomposed.
    """
    units = np.hypot.reduce(variation, axis=axis, initial=0) + _MAGNITUDE_FRACTION * np.abs(values) + 1e-300
    _, singular_values, axes = np.linalg.svd(variation / np.expand_dims(units, axis), full_matrices=False)
    is_significant = singular_values > _RANK_TOLERANCE
    return units, singular_values[is_significant], axes[is_significant]
