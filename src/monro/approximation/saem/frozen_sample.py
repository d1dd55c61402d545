"""Draws from several chains at fixed parameters, and whether those chains have mixed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import fdtri

from monro.approximation.saem.callback_model import Array, CallbackModel
from monro.approximation.saem.convex_hull import Basis, WeightedDraws

BATCHES_PER_CHAIN = 8
# A batch mean is treated as independent of the next if the batch is this many autocorrelation times long.
_MIN_BATCH_LENGTH_RATIO = 5
# The significance level of the test that the halves of all chains have one mean.
_MIXING_TEST_LEVEL = 0.01
# Coupled chains have a slow component if their offsets change by less than this fraction from one batch to the next.
_MIN_OFFSET_CHANGE = 0.25
# A coordinate of a `Basis` with a smaller SD than this has only rounding error.
_MIN_NOISE_SD = 1e-7


@dataclass(frozen=True)
class Mixing:
    """The longest integrated `autocorrelation_time`, in draws. It is only a lower bound unless `is_mixed`."""

    autocorrelation_time: float
    is_mixed: bool


def compute_thinning_stride(draw_count: int, statistic_count: int) -> int:
    """Return the power of 2 that keeps enough draws to span the statistics and to estimate their covariance."""
    return 1 << max((draw_count // max(512, 4 * statistic_count)).bit_length() - 1, 0)


class FrozenSample:
    """The batch means of each chain at `parameters`, and a thinned subset of the draws, in constant memory."""

    def __init__(self, model: CallbackModel, parameters: Array, batch_length: int) -> None:
        self._model, self._parameters, self.batch_length = model, parameters, batch_length
        self._chain_count, self._statistic_count = len(model.latents), model.latest_draws.shape[1]
        self._may_have_hidden_component = model.has_latent_state
        # One batch is discarded, since the chains come from other parameters.
        self._draw_batches(1)
        self._batch_means, self._thinned = self._draw_batches(BATCHES_PER_CHAIN)

    @property
    def draw_count(self) -> int:
        return self._chain_count * BATCHES_PER_CHAIN * self.batch_length

    @property
    def batch_means(self) -> Array:
        return self._batch_means.reshape(-1, self._statistic_count)

    @property
    def draws(self) -> Array:
        return self._thinned.reshape(-1, self._statistic_count)

    @property
    def pool(self) -> WeightedDraws:
        """The thinned draws, and the batch means, which include any rare outcome that thinning dropped."""
        return WeightedDraws.create_uniform(np.vstack([self.draws, self.batch_means]))

    @property
    def _stride(self) -> int:
        return min(compute_thinning_stride(self.draw_count, self._statistic_count), self.batch_length)

    def double_length(self) -> None:
        previous_stride = self._stride
        self.batch_length *= 2
        means, thinned = self._draw_batches(BATCHES_PER_CHAIN // 2)
        merged_means = (self._batch_means[:, ::2] + self._batch_means[:, 1::2]) / 2
        self._batch_means = np.hstack([merged_means, means])
        self._thinned = np.hstack([self._thinned[:, :: self._stride // previous_stride], thinned])

    def assess_mixing(self, basis: Basis) -> Mixing:
        """Compare the variances of draws, of batches and of half chains, per parameter and per axis of `basis`."""
        lengths = np.hypot.reduce(basis.loadings, axis=1, initial=0)
        directions = np.vstack([np.eye(basis.dimension), basis.loadings[lengths > 0] / lengths[lengths > 0, None]])
        projection, origin = basis.projection @ directions.T, self.draws[0]
        variances = ((self.pool.draws - origin) @ projection).var(axis=0)
        is_noisy = variances > _MIN_NOISE_SD**2
        if not is_noisy.any():
            return Mixing(1.0, is_mixed=True)
        means = (self.batch_means - origin) @ projection[:, is_noisy]
        time = float((self.batch_length * means.var(axis=0, ddof=1) / variances[is_noisy]).max())
        # Analysis of variance finds a slow component that faster noise hides from the autocorrelation time.
        halves = means.reshape(2 * self._chain_count, BATCHES_PER_CHAIN // 2, -1)
        between = halves.shape[1] * halves.mean(axis=1).var(axis=0, ddof=1)
        within = halves.var(axis=1, ddof=1).mean(axis=0)
        critical_ratio = fdtri(len(halves) - 1, len(means) - len(halves), 1 - _MIXING_TEST_LEVEL / means.shape[1])
        is_mixed = time * _MIN_BATCH_LENGTH_RATIO <= self.batch_length and np.all(between <= critical_ratio * within)
        if is_mixed and self._may_have_hidden_component:
            if self._has_persistent_offsets(projection):
                return Mixing(float(self.batch_length), is_mixed=False)
            self._may_have_hidden_component = False
        return Mixing(max(time, 1.0), bool(is_mixed))

    def _has_persistent_offsets(self, projection: Array) -> bool:
        """Whether the chains keep their differences under common random numbers, which cancel the faster noise.

        This finds latent variables that move too slowly to have spread out, and so add almost nothing to any variance.
        """
        runs = ((self._parameters, chain) for chain in range(self._chain_count))
        means = self._model.simulate_coupled_runs(runs, self.batch_length)
        offsets = (means - means[0]) @ projection
        sd, change_sd = offsets[:, 0].std(axis=0), (offsets[:, 1] - offsets[:, 0]).std(axis=0)
        return bool(np.any((sd > _MIN_NOISE_SD) & (change_sd < _MIN_OFFSET_CHANGE * sd)))

    def _draw_batches(self, batch_count: int) -> tuple[Array, Array]:
        """Return the batch means and the thinned draws, each with the axes (chain, time, statistic)."""
        means, thinned = [], []
        for chain in range(self._chain_count):
            for _ in range(batch_count):
                batch = np.array([self._model.advance_chain(chain, self._parameters) for _ in range(self.batch_length)])
                means.append(WeightedDraws.create_uniform(batch).mean)
                thinned.append(batch[:: self._stride].copy())
        shape = (self._chain_count, -1, self._statistic_count)
        return np.reshape(means, shape), np.reshape(thinned, shape)
