"""The steps of a trace as noisy directions: each increment divided by its gain, which is estimated if unknown."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from monro.approximation.theory.linear import Array
from monro.approximation.trace.matrices import compute_whitening

# Step k has collapsed if its size is below this fraction of that of step k / 2.
_COLLAPSE_RATIO = 1e-3


@dataclass(frozen=True)
class Steps:
    """The regression data of `directions[k] = drift @ (target - positions[k]) + noise[k] / weights[k]`.

    `positions` has one more row than `directions`. `gains` converts a direction to an increment.
    """

    positions: Array
    directions: Array
    gains: Array
    weights: Array


def build_steps(positions: Array, gains: Array | None, gaps: NDArray[np.int64]) -> Steps:
    """Derive the directions from `positions`, whose rows are `gaps` iterations apart.

    Unknown `gains` are estimated from the size of the noise. So are those of a thinned trace: many steps between two
    rows remove at most the whole error, so their effect is not proportional to the sum of their gains.
    """
    increments = np.diff(positions, axis=0)
    if gains is not None and gaps.max() == 1:
        gains = gains / gains.max()
        directions = increments / gains[:, None]
        return Steps(positions, directions, gains, 1 / estimate_noise_profile(directions))
    weights = np.sqrt(gaps)
    noise_scales = estimate_step_sizes(increments / weights[:, None]) * weights
    gains = noise_scales * estimate_noise_profile(increments / noise_scales[:, None]) * weights
    return Steps(positions, increments / gains[:, None], gains, weights)


def count_active_steps(positions: Array) -> int:
    """Return the number of steps before their size collapses, as under geometric gains.

    Later steps add little evidence, and how many of them are above rounding error depends on the coordinates.
    """
    from scipy.optimize import isotonic_regression

    increments = np.diff(positions, axis=0)
    variances = isotonic_regression(
        np.square(increments @ compute_whitening(increments)).sum(axis=1), increasing=False
    ).x
    is_active = variances >= _COLLAPSE_RATIO**2 * variances[np.arange(len(variances)) // 2]
    return int(np.flatnonzero(is_active)[-1]) + 1


def estimate_step_sizes(increments: Array) -> Array:
    """Return the non-increasing scale of the noise in `increments`, relative to the first."""
    from scipy.optimize import isotonic_regression

    differences = _compute_differences(increments)
    sizes = np.ones(len(increments))
    for _ in range(4):
        variances = np.square(differences @ compute_whitening(differences / sizes[:, None])).mean(axis=1)
        variances = isotonic_regression(variances, increasing=False).x
        sizes = np.sqrt(np.maximum(variances, variances[variances > 0].min(initial=np.inf).clip(max=1)))
    return np.asarray(sizes / sizes[0])


def estimate_noise_profile(directions: Array) -> Array:
    """Return the local scale of the noise in `directions`, as a moving average, relative to its median."""
    differences = _compute_differences(directions)
    row_count, dimension = differences.shape
    half_width = max(row_count // 32, 50 // dimension, 10)
    indices = np.arange(row_count)
    starts, stops = np.maximum(indices - half_width, 0), np.minimum(indices + half_width + 1, row_count)
    profile = np.ones(row_count)
    for _ in range(2):
        variances = np.square(differences @ compute_whitening(differences / profile[:, None])).mean(axis=1)
        # Summed from the end, so that a large initial transient does not absorb the later terms.
        tail_sums = np.append(np.cumsum(variances[::-1])[::-1], 0)
        profile = np.sqrt(np.maximum((tail_sums[starts] - tail_sums[stops]) / (stops - starts), 1e-12))
    return np.asarray(profile / np.median(profile))


def _compute_differences(values: Array) -> Array:
    """Return one first difference per row. Differences contain the noise of `values` but not their trend."""
    differences = np.diff(values, axis=0)
    return np.concatenate([differences[:1], differences])
