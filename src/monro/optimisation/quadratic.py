"""Maximisation of a concave quadratic that may be singular, within a box."""

from __future__ import annotations

import numpy as np

from monro.optimisation.arrays import Array, Mask

# An eigenvalue of the information, scaled to a unit diagonal, that only rounding keeps from zero.
_ROUNDING_EIGENVALUE = 1e-8
TINY_INFORMATION = 1e-200


def compute_whitening(information: Array) -> tuple[Array, Array]:
    """Return a basis W of the determined directions, with W' information W = I, and a basis of the null space.

    The null basis is orthonormal in the coordinates that give `information` a unit diagonal.
    """
    diagonal = information.diagonal()
    scale = (diagonal > TINY_INFORMATION) / np.sqrt(np.maximum(diagonal, TINY_INFORMATION))
    column = scale[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(information * scale * column)
    null_count = len(eigenvalues) - np.count_nonzero(eigenvalues > _ROUNDING_EIGENVALUE)
    return column * eigenvectors[:, null_count:] / np.sqrt(eigenvalues[null_count:]), eigenvectors[:, :null_count]


def invert_information(information: Array, is_free: Mask | None = None) -> Array:
    """Return the inverse on the determined directions, with the coordinates that are not `is_free` fixed."""
    if is_free is not None:
        information = np.where(is_free & is_free[:, None], information, 0)
    basis, _ = compute_whitening(information)
    return basis @ basis.T


def solve_bounded_newton(
    information: Array, score: Array, lower: Array, upper: Array, inverse: Array | None = None
) -> tuple[Array, Mask]:
    """Return the step in [lower, upper] that maximises score' step - step' information step / 2, and the active set.

    `inverse` is `invert_information(information)`, if the caller has it.
    """
    step, is_active = np.minimum(np.maximum(lower, 0.0), upper), np.zeros(len(score), bool)
    inverse = invert_information(information) if inverse is None else inverse
    # The limit only guards against cycling by rounding.
    for iteration in range(3 * len(score)):
        if iteration:
            inverse = invert_information(information, ~is_active)
        target = step + inverse @ (score - information @ step)
        clipped = np.minimum(np.maximum(target, lower), upper)
        if (violations := (clipped != target).nonzero()[0]).size:
            fractions = (clipped - step)[violations] / (target - step)[violations]
            blocking_index = violations[nearest := fractions.argmin()]
            step += max(fractions[nearest], 0) * (target - step)
            step[blocking_index], is_active[blocking_index] = clipped[blocking_index], True
            continue
        step = target
        if not iteration:
            break
        gradient = score - information @ step
        points_inward = is_active & (lower < upper) & np.where(step == lower, gradient > 0, gradient < 0)
        if not points_inward.any():
            break
        is_active[points_inward.argmax()] = False
    return step, is_active
