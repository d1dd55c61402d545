"""The observed information, from differences of each subject's exact scores."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from monro.optimisation.arrays import Array, IntArray, make_symmetric
from monro.optimisation.coordinates import Coordinates
from monro.optimisation.objective import Derivatives
from monro.optimisation.quadratic import compute_whitening
from monro.population.objectives.information import weight_units

# The longest step in standard errors, the longest in a logarithm or logit, and the shortest in standard errors that
# rounding leaves measurable.
_MAX_STEP, _MAX_BOUNDED_STEP, _MIN_MEASURABLE_STEP = 0.03, 0.02, 1e-10
# One-sided differences are accepted if their asymmetry is under this fraction of the information in every direction.
# Their error is about a third of it. With fewer coordinates, a matrix has too few pairs to show its error.
_MAX_ASYMMETRY, _MIN_ONE_SIDED_COUNT = 0.075, 6
# Central differences along the weakest directions alone cost two scores each, so they serve up to this fraction.
_MAX_WEAK_FRACTION = 0.25
# In units of the scoring information's diagonal, an asymmetry of central differences that no smooth score has.
_SHARP_ASYMMETRY = 1.0
# The floats of the differences that are kept until their accuracy is known.
_MAX_STORED_COUNT = 1 << 22


class ScoreDifferences:
    """`compute_scores(offsets, indices)` returns (offsets, subjects, scores), which are inf where undefined.

    `tolerance` is the noise in those scores, in standard errors.
    """

    def __init__(
        self,
        compute_scores: Callable[[Array, IntArray], Array],
        at_theta: Derivatives,
        unit_weights: Array | None,
        coordinates: Coordinates,
        theta: Array,
        tolerance: float,
    ) -> None:
        self._compute_scores, self._at_theta, self._unit_weights = compute_scores, at_theta, unit_weights
        root_information = np.sqrt(np.abs(at_theta.scoring_information.diagonal()))
        scales = np.where(coordinates.is_bounded, _MAX_BOUNDED_STEP, coordinates.magnitudes + np.abs(theta))
        self._steps = np.minimum(min(math.sqrt(tolerance), _MAX_STEP) / np.maximum(root_information, 1e-300), scales)
        self._measured = np.flatnonzero(self._steps * root_information > _MIN_MEASURABLE_STEP)
        self._norm_weights = np.zeros(len(theta))
        self._norm_weights[self._measured] = 1 / root_information[self._measured]

    def compute_information(self, batch_size: int) -> Array:
        """Return the information from one-sided differences if they are accurate, and otherwise from central ones.

        Alternate subjects step in opposite directions, which cancels most of the error of one side.
        """
        subject_count, count = len(self._at_theta.scores), len(self._measured)
        matrix, chunk_size = np.zeros((count, count)), 1 + _MAX_STORED_COUNT // (1 + count * len(self._steps))
        offsets, steps = np.diag(self._steps)[self._measured], self._steps[self._measured, None]
        for indices in np.split(np.arange(subject_count), range(chunk_size, subject_count, chunk_size)):
            signs = 1 - 2 * (indices % 2)
            differences = self._compute_differences(offsets, indices, signs, batch_size)
            part = self._sum_differences(differences, indices) / steps
            if (axes := self._find_inaccurate_axes(part)) is None:
                opposite = self._compute_differences(offsets, indices, -signs, batch_size)
                part = self._sum_differences(self._combine_differences(differences, opposite), indices) / steps
                part = self._remove_asymmetry(part)
            elif axes.size:
                part = self._correct_axes(make_symmetric(part), axes, indices, batch_size)
            matrix += part
        information = self._at_theta.scoring_information.copy()
        information[np.ix_(self._measured, self._measured)] = matrix
        return make_symmetric(information)

    def _remove_asymmetry(self, matrix: Array) -> Array:
        """Return `matrix`, unless a score changes so sharply within the steps that it is far from symmetric.

        That error is along the subject's score, where the mean with the transpose would spread it and make a false flat
        direction. So each pair of singular axes takes the change in the weaker one's score along the stronger one.
        """
        scales = np.outer(*[self._norm_weights[self._measured]] * 2)
        scaled = matrix * scales
        if not (scaled.size and np.isfinite(scaled).all() and np.linalg.norm(scaled - scaled.T, 2) > _SHARP_ASYMMETRY):
            return matrix
        axes = np.linalg.svd(scaled)[2]
        upper = np.triu(axes @ scaled @ axes.T)
        symmetric: Array = axes.T @ (upper + np.triu(upper, 1).T) @ axes / scales
        return symmetric

    def _correct_axes(self, matrix: Array, axes: Array, indices: IntArray, batch_size: int) -> Array:
        """Return the symmetric `matrix`, with central differences along the result of `_find_inaccurate_axes`."""
        scales, signs = self._norm_weights[self._measured], np.ones(len(indices), np.int64)
        directions, loadings = axes * scales, axes / scales
        lengths = 1 / np.abs(directions / self._steps[self._measured]).max(axis=1, keepdims=True)
        offsets = np.zeros((len(axes), len(self._steps)))
        offsets[:, self._measured] = lengths * directions
        sides = (self._compute_differences(offsets, indices, sign * signs, batch_size) for sign in (1, -1))
        errors = self._sum_differences(self._combine_differences(*sides), indices) / lengths - directions @ matrix
        correction = loadings.T @ errors
        corrected: Array = matrix + correction + correction.T - correction @ directions.T @ loadings
        return corrected

    def _compute_differences(self, offsets: Array, indices: IntArray, signs: IntArray, batch_size: int) -> Array:
        """Return (offsets, subjects, scores): each subject's change over an offset, measured on the side `signs`."""
        differences = np.zeros((len(offsets), len(indices), len(self._steps)))
        for sign in (1, -1):
            positions = np.flatnonzero(signs == sign)
            for first in range(0, len(positions), batch_size):
                batch = positions[first : first + batch_size]
                scores = self._compute_scores(sign * offsets, indices[batch])
                differences[:, batch] = sign * (scores - self._at_theta.scores[indices[batch]])
        return differences

    def _combine_differences(self, first: Array, second: Array) -> Array:
        """Return central differences, or those of the smaller side where the other has a jump."""
        first_norm, second_norm = np.abs(first) @ self._norm_weights, np.abs(second) @ self._norm_weights
        is_smooth = np.abs(first - second) @ self._norm_weights < (first_norm + second_norm) / 4
        is_first = (first_norm < second_norm) | np.isnan(second_norm)
        return np.where(is_smooth[..., None], (first + second) / 2, np.where(is_first[..., None], first, second))

    def _sum_differences(self, differences: Array, indices: IntArray) -> Array:
        """Return each offset times the subjects' information about the measured coordinates."""
        weights = None if self._unit_weights is None else self._unit_weights[indices]
        changes = weight_units(differences.swapaxes(0, 1), weights).sum(axis=0)
        products: Array = -changes[:, self._measured]
        return products

    def _find_inaccurate_axes(self, matrix: Array) -> Array | None:
        """Return the axes with too little information for the error of `matrix`, or None if they are many.

        They are orthonormal rows, where the scoring information has a unit diagonal. The exact matrix is symmetric, and
        the errors of truncation, of noise and of a jump are not.
        """
        if len(matrix) < _MIN_ONE_SIDED_COUNT or not np.isfinite(matrix).all():
            return None
        basis, null_basis = compute_whitening(make_symmetric(matrix))
        if not null_basis.size and np.linalg.norm(basis.T @ (matrix - matrix.T) @ basis, 2) < _MAX_ASYMMETRY:
            return np.empty((0, len(matrix)))
        scaled = matrix * np.outer(*[self._norm_weights[self._measured]] * 2)
        eigenvalues, axes = np.linalg.eigh(make_symmetric(scaled))
        for count in range(1, 1 + int(_MAX_WEAK_FRACTION * len(matrix))):
            if eigenvalues[count] > 0:
                basis = axes[:, count:] / np.sqrt(eigenvalues[count:])
                if np.linalg.norm(basis.T @ (scaled - scaled.T), 2) < _MAX_ASYMMETRY * np.sqrt(eigenvalues[count]):
                    return axes[:, :count].T
        return None
