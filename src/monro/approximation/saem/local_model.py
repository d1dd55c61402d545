"""The EM map, linearised at one point: the Newton step to its fixed point, with errors and a statistical scale.

In the coordinates of a `Basis`, let J be the Jacobian of the EM map and V the covariance of one draw. The eigenvalues
of J are the fractions of missing information, and the drift of the recursion is I - J. By Louis' identity, the
covariance of the maximum-likelihood estimate is ((I - J)^-1 + J^-1) V. That needs no likelihood, but J^-1 is
ill-determined where little information is missing. Replacing it by I gives a lower bound, the `scale`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_continuous_lyapunov

from monro.approximation.saem.callback_model import Array, CallbackModel
from monro.approximation.saem.convex_hull import WeightedDraws, compute_basis
from monro.approximation.saem.frozen_sample import FrozenSample
from monro.approximation.saem.jacobian import DriftEstimator, compute_jackknife_error

# The longest move of the statistics, in SDs of the draws. A longer one would put all the weight on a few draws.
TRUST_RADIUS = 2.0
# A smaller drift is rounding error in a direction that the data do not identify.
_MIN_DRIFT = 1e-9
_MAX_RELATIVE_ERROR = 0.5


@dataclass(frozen=True, eq=False)
class NewtonStep:
    """A step towards the fixed point. Arrays are per parameter, in its units.

    `fixed_point` is `distance` from the parameters of the sample. `destination` is the nearest point to it in the
    trust region, and `shift_norm` the length of the full step in the units of `TRUST_RADIUS`. `sampling_error` and
    `jacobian_error` are the two parts of the Monte Carlo error of `fixed_point`. `relative_error` is the largest
    relative error that the Jacobian causes in `scale`, in `sampling_error` or in the slowest drift.
    """

    fixed_point: Array
    distance: Array
    destination: WeightedDraws
    shift_norm: float
    sampling_error: Array
    jacobian_error: Array
    scale: Array
    relative_error: float
    missing_information: Array

    @property
    def mc_error(self) -> Array:
        return np.hypot(self.sampling_error, self.jacobian_error)

    @property
    def is_usable(self) -> bool:
        """Whether the Jacobian is precise enough to take the step."""
        return self.relative_error <= _MAX_RELATIVE_ERROR


class LocalModel:
    """The measurements at the mean of `centre`. `resolution` is the change per parameter that counts as rounding."""

    def __init__(self, model: CallbackModel, centre: WeightedDraws, batch_length: int, resolution: Array) -> None:
        self._model, self._centre, self._resolution = model, centre, resolution
        self.sample = FrozenSample(model, model.maximise_parameters(centre.mean), batch_length)
        self._choose_basis()

    def double_sample(self) -> None:
        self.sample.double_length()
        if not self.drift_estimator.call_count:
            self._choose_basis()

    def _build_pool(self) -> WeightedDraws:
        # The centre's draws, made at other parameters, span directions in which the simulation has no noise. With
        # equal weights, the M-step is linearised midway between the centre and its image, which cancels its curvature.
        return self._centre.combine_equally(self.sample.pool)

    def _choose_basis(self) -> None:
        pool = self._build_pool()
        self.basis = compute_basis(self._model, pool)
        self.drift_estimator = DriftEstimator(self._model, pool, self.basis.projection)

    def is_repelling(self) -> bool:
        """Whether the drift is significantly negative in some direction, as near a saddle point."""
        slowest = _compute_slowest_drifts(self.drift_estimator.compute_drifts())
        return bool(slowest[0] + 2 * compute_jackknife_error(slowest) < _MIN_DRIFT)

    def compute_newton_step(self) -> NewtonStep | None:
        """Return the step, or None unless the drift is positive in every direction and every jackknife sample."""
        drifts = self.drift_estimator.compute_drifts()
        slowest = _compute_slowest_drifts(drifts)
        if slowest.min() < _MIN_DRIFT:
            return None
        centre, projection, loadings = self._centre.mean, self.basis.projection, self.basis.loadings
        residuals = (self.sample.batch_means - centre) @ projection
        draws = (self.sample.draws - centre) @ projection
        noise = _compute_deviations(draws).T @ _compute_deviations(draws)

        inverses = np.linalg.inv(drifts)
        steps = inverses @ residuals.mean(axis=0)
        error_factors = loadings @ inverses @ _compute_deviations(residuals).T / math.sqrt(len(residuals))
        sampling_errors = np.hypot.reduce(error_factors, axis=-1)
        scales = np.array([self._compute_scale(drift, noise) for drift in drifts])
        logarithms = np.log(np.column_stack([scales, sampling_errors + self._resolution, slowest]))
        relative_errors = compute_jackknife_error(logarithms)

        pool = self._build_pool()
        shift = steps[0] + (centre - pool.mean) @ projection
        shift_norm = float(np.linalg.norm(shift))
        destination = pool.tilt_weights(projection, shift * TRUST_RADIUS / max(shift_norm, TRUST_RADIUS))
        shortfall = shift - (destination.mean - pool.mean) @ projection
        return NewtonStep(
            fixed_point=self._model.maximise_parameters(destination.mean) + loadings @ shortfall,
            distance=loadings @ steps[0],
            destination=destination,
            shift_norm=shift_norm,
            sampling_error=sampling_errors[0],
            jacobian_error=compute_jackknife_error(steps @ loadings.T),
            # Reduced by its own error, so that it remains a lower bound.
            scale=scales[0] * np.exp(-relative_errors[: len(loadings)]),
            relative_error=float(relative_errors.max()),
            missing_information=np.sort(1 - np.linalg.eigvals(drifts[0]).real)[::-1],
        )

    def _compute_scale(self, drift: Array, noise: Array) -> Array:
        # The solution equals inv(drift) @ noise at a maximum, and stays positive semi-definite when both are noisy.
        covariance = noise + solve_continuous_lyapunov(drift, 2 * noise) if drift.size else noise
        lengths = np.hypot.reduce(self.basis.loadings, axis=1) + 1e-300
        directions = self.basis.loadings / lengths[:, None]
        variances = np.abs((directions @ covariance * directions).sum(axis=1))
        return np.asarray(np.maximum(lengths * np.sqrt(variances), self._resolution))


def _compute_slowest_drifts(drifts: Array) -> Array:
    return np.asarray(np.linalg.eigvals(drifts).real.min(axis=-1, initial=1.0))


def _compute_deviations(rows: Array) -> Array:
    """Return D such that D.T @ D is the sample covariance of `rows`."""
    return np.asarray((rows - rows.mean(axis=0)) / math.sqrt(len(rows) - 1))
