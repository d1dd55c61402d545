"""Metropolis moves that follow a thin, curved conditional distribution, as a small residual error gives.

Each row is informative about a few values (`compute_information_terms`). Scaled by the root of that information, and
appended to the standardised effects, they define a surface on which the distribution has about unit width in every
direction. A move takes a normal step in the surface's tangent space, and projects it back (Zappa, Holmes-Cerfon and
Goodman, 2018). The acceptance ratio uses the exact likelihood, so the information only affects efficiency.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from monro.optimisation.arrays import Array, IntArray, Mask

# Of the central differences, in prior SDs.
_DIFFERENCE_STEP = 1e-5
# A projection's iteration limit and tolerance, and the distance at which the reverse projection has returned. Both
# distances are in conditional SDs.
_MAX_ITERATIONS, _PROJECTION_TOLERANCE, _RETURN_TOLERANCE = 12, 1e-3, 5e-2
# The number of normal components in the proposal of a jump between modes.
_COMPONENT_COUNT = 32


class PointValues(NamedTuple):
    """The likelihood at points that are standardised effects. The first axis is the point."""

    log_likelihoods: Array
    values: Array  # (points, terms)
    weights: Array  # (points, terms): the information about each value


PointEvaluator = Callable[[Array], PointValues]


class Particles(NamedTuple):
    """Points (particles, effects), their `PointValues`, and the values' derivatives (particles, terms, effects)."""

    points: Array
    log_likelihoods: Array
    values: Array
    weights: Array
    jacobians: Array

    def select_particles(self, selection: IntArray) -> Particles:
        return Particles(*(array[selection] for array in self))

    def accept_proposals(self, proposals: Particles, is_accepted: Mask) -> None:
        for current, proposed in zip(self, proposals, strict=True):
            current[is_accepted] = proposed[is_accepted]

    def compute_log_density(self, exponent: float) -> Array:
        """Return the log of the prior times the likelihood to the power `exponent`, up to a constant."""
        log_density: Array = exponent * self.log_likelihoods - (self.points**2).sum(axis=1) / 2
        return log_density


def create_particles(evaluate: PointEvaluator, points: Array) -> Particles:
    columns = [
        (evaluate(points + step).values - evaluate(points - step).values) / (2 * _DIFFERENCE_STEP)
        for step in _DIFFERENCE_STEP * np.eye(points.shape[1])
    ]
    return Particles(points, *evaluate(points), np.stack(columns, axis=2))


def _multiply_vectors(matrices: Array, vectors: Array) -> Array:
    products: Array = np.einsum("pij,pj->pi", matrices, vectors)
    return products


class _TangentSpaces:
    """An orthonormal basis of the surface's tangent space at each particle."""

    def __init__(self, particles: Particles, exponent: float) -> None:
        self._particles, (count, d) = particles, particles.points.shape
        roots = np.sqrt(exponent * particles.weights)[:, :, None]
        # QR, since the Gauss-Newton matrix has the square of this condition number.
        basis, _ = np.linalg.qr(np.hstack([roots * particles.jacobians, np.broadcast_to(np.eye(d), (count, d, d))]))
        # `inverse_factors` maps tangent coordinates to effects, to first order.
        self._value_basis, self.inverse_factors = (roots * basis[:, :-d]).mT, basis[:, -d:]

    def compute_coordinates(self, points: Array, values: Array, selection: Mask | slice = slice(None)) -> Array:
        """Return the orthogonal projection of each point of the surface on its particle's tangent space."""
        origin = self._particles
        from_values = _multiply_vectors(self._value_basis[selection], values - origin.values[selection])
        return from_values + _multiply_vectors(self.inverse_factors[selection].mT, points - origin.points[selection])

    def find_points(self, evaluate: PointEvaluator, coordinates: Array) -> tuple[Array, Mask]:
        """Invert `compute_coordinates` by Broyden's method. Return the points, and which have converged."""
        points, is_active = self._particles.points.copy(), np.ones(len(coordinates), bool)
        has_converged, inverses, residuals = ~is_active, self.inverse_factors, coordinates
        corrections = np.tile(np.eye(points.shape[1]), (len(points), 1, 1))
        for _ in range(_MAX_ITERATIONS):
            steps = _multiply_vectors(corrections, residuals)
            points[is_active] = trial = points[is_active] + _multiply_vectors(inverses, steps)
            previous = residuals
            residuals = coordinates[is_active] - self.compute_coordinates(trial, evaluate(trial).values, is_active)
            changes, norms = previous - residuals, np.linalg.norm(residuals, axis=1)
            errors = (steps - _multiply_vectors(corrections, changes)) / (changes**2).sum(axis=1, keepdims=True)
            corrections += errors[:, :, None] * changes[:, None]
            has_converged[is_active] = norms < _PROJECTION_TOLERANCE
            is_active[is_active] = continues = (norms >= _PROJECTION_TOLERANCE) & np.isfinite(norms)
            if not continues.any():
                break
            inverses, corrections, residuals = inverses[continues], corrections[continues], residuals[continues]
        return points, has_converged

    def compute_log_proposal(self, targets: Particles, step_size: float) -> Array:
        """Return the log density with which each particle proposes its target, up to a constant."""
        coordinates = self.compute_coordinates(targets.points, targets.values)
        log_volumes = np.linalg.slogdet(self._value_basis @ targets.jacobians + self.inverse_factors.mT)[1]
        log_density: Array = log_volumes - (coordinates**2).sum(axis=1) / (2 * step_size**2)
        return log_density

    def compute_distances(self, points: Array) -> Array:
        """Return the distance of each of `points` from its particle, to first order."""
        offsets = points - self._particles.points
        values = self._particles.values + _multiply_vectors(self._particles.jacobians, offsets)
        distances: Array = np.linalg.norm(self.compute_coordinates(points, values), axis=1)
        return distances


def move_particles(
    evaluate: PointEvaluator, particles: Particles, exponent: float, step_size: float, generator: Generator
) -> float:
    """Apply one move to each particle in place, with the likelihood raised to `exponent`. Return the accepted rate."""
    spaces = _TangentSpaces(particles, exponent)
    points, has_converged = spaces.find_points(evaluate, step_size * generator.normal(size=particles.points.shape))
    proposals = create_particles(evaluate, np.where(has_converged[:, None], points, particles.points))
    reverse_spaces = _TangentSpaces(proposals, exponent)
    log_ratios = proposals.compute_log_density(exponent) + reverse_spaces.compute_log_proposal(particles, step_size)
    log_ratios -= particles.compute_log_density(exponent) + spaces.compute_log_proposal(proposals, step_size)
    is_accepted = has_converged & (-generator.exponential(size=len(points)) < log_ratios)
    # A projection may have several solutions. Detailed balance requires that the reverse move finds this one.
    coordinates = reverse_spaces.compute_coordinates(particles.points, particles.values)
    returned, has_returned = reverse_spaces.find_points(evaluate, np.where(is_accepted[:, None], coordinates, 0))
    is_accepted &= has_returned & (spaces.compute_distances(returned) < _RETURN_TOLERANCE)
    particles.accept_proposals(proposals, is_accepted)
    return float(is_accepted.mean())


def jump_between_modes(evaluate: PointEvaluator, particles: Particles, exponent: float, generator: Generator) -> None:
    """Apply an independence move in place, which restores the proportions of separate modes.

    The proposal is a mixture of the Gauss-Newton normal distributions at a few of the particles.
    """
    count = len(particles.points)
    centres = particles.select_particles(generator.choice(count, _COMPONENT_COUNT, replace=False))
    factors = _TangentSpaces(centres, exponent).inverse_factors
    whitenings, log_volumes = np.linalg.inv(factors), np.linalg.slogdet(factors)[1]

    def compute_log_weights(targets: Particles) -> Array:
        normals = whitenings @ (targets.points.T - centres.points[:, :, None])
        log_densities = -(normals**2).sum(axis=1) / 2 - log_volumes[:, None]
        log_weights: Array = targets.compute_log_density(exponent) - np.logaddexp.reduce(log_densities, axis=0)
        return log_weights

    components = generator.integers(_COMPONENT_COUNT, size=count)
    offsets = _multiply_vectors(factors[components], generator.normal(size=particles.points.shape))
    proposals = create_particles(evaluate, centres.points[components] + offsets)
    log_ratios = compute_log_weights(proposals) - compute_log_weights(particles)
    particles.accept_proposals(proposals, -generator.exponential(size=count) < log_ratios)
