"""Adaptive multiple importance sampling (Cornuet, Marin, Mira and Robert, 2012) with Student proposals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from monro.optimisation.arrays import Array

# The tails are polynomial, so the weights are bounded for a target whose tails are exponential.
_DEGREES_OF_FREEDOM = 8
# In an update, the previous proposal counts as this many effective draws per dimension.
_PRIOR_DRAWS_PER_DIMENSION = 2


@dataclass(frozen=True, eq=False)
class StudentProposal:
    """A multivariate Student distribution, with the scale matrix `factor @ factor.T`."""

    location: Array
    factor: Array

    def draw_points(self, count: int, rng: np.random.Generator) -> Array:
        normals = rng.standard_normal((count, len(self.location)))
        radii = np.sqrt(_DEGREES_OF_FREEDOM / rng.chisquare(_DEGREES_OF_FREEDOM, (count, 1)))
        points: Array = self.location + radii * normals @ self.factor.T
        return points

    def compute_log_densities(self, points: Array) -> Array:
        """Return the log densities, less a constant that depends only on the dimension."""
        squares = (np.linalg.solve(self.factor, (points - self.location).T) ** 2).sum(axis=0)
        exponent = (_DEGREES_OF_FREEDOM + len(self.location)) / 2
        log_densities: Array = -exponent * np.log1p(squares / _DEGREES_OF_FREEDOM) - np.linalg.slogdet(self.factor)[1]
        return log_densities

    def adapt_to_sample(self, points: Array, weights: Array) -> StudentProposal:
        """Return the proposal with the weighted sample's moments, shrunk towards this one if that sample is small."""
        effective_size = compute_effective_size(weights)
        fraction = effective_size / (effective_size + _PRIOR_DRAWS_PER_DIMENSION * len(self.location))
        # In this proposal's own coordinates, the matrices are well conditioned whatever the units.
        standardised = np.linalg.solve(self.factor, (points - self.location).T).T
        shift = fraction * weights @ standardised
        deviations = standardised - shift
        covariance = fraction * (deviations.T * weights) @ deviations + (1 - fraction) * np.eye(len(shift))
        return StudentProposal(self.location + self.factor @ shift, self.factor @ np.linalg.cholesky(covariance))


def compute_mixture_log_densities(proposals: Sequence[StudentProposal], counts: Sequence[int], points: Array) -> Array:
    """Return the log density, less a constant, of the mixture in which each proposal has its number of draws."""
    terms = [np.log(count) + x.compute_log_densities(points) for x, count in zip(proposals, counts, strict=True)]
    log_densities: Array = np.logaddexp.reduce(terms, axis=0)
    return log_densities


def normalise_weights(log_weights: Array) -> Array:
    weights: Array = np.exp(log_weights - np.logaddexp.reduce(log_weights))
    return weights


def compute_effective_size(weights: Array) -> float:
    """Return Kish's effective sample size of normalised `weights`."""
    return float(1 / (weights @ weights))
