"""Replaces many subjects that have the same slopes by a few, for sums over the subjects.

A subject's log-likelihood and its derivatives are quadratic in the other columns of a `Design`. Their sum over subjects
of equal slopes therefore depends only on those columns' means and covariances, which a few weighted units can match.
With a random intercept alone, the reduced slopes are equal wherever the numbers of rows are.
"""

from __future__ import annotations

import math

import numpy as np

from monro.compiler import Kernel
from monro.optimisation.arrays import Array, IntArray
from monro.population.objectives.closed_form.reduction import reduce_table
from monro.population.objectives.closed_form.table import LANE_COUNT, LaneTable

# Subjects are merged if there are this many, and the second number for each unit that replaces them.
_MIN_SUBJECT_COUNT, _MIN_REDUCTION_FACTOR = 256, 4
_BLOCK_ROW_COUNT = 32


def merge_equal_designs(kernel: Kernel, table: LaneTable, effect_count: int) -> LaneTable:
    """Return a table with the sums of `table`, which `reduce_table` and its `kernel` left with a row per effect."""
    block_count, row_count = len(table.units) - 1, int(table.block_starts[1])
    # `COUNT`, `STRATUM` and the slopes come first.
    column_count, key_count = len(table.values), 2 + effect_count
    unit_count = LANE_COUNT * math.ceil((row_count * (column_count - key_count) + 1) / LANE_COUNT)
    min_count = max(_MIN_SUBJECT_COUNT, _MIN_REDUCTION_FACTOR * unit_count)
    if not row_count or block_count * LANE_COUNT < min_count:
        return table
    blocks = table.values[:, : block_count * row_count].reshape(column_count, block_count, row_count, LANE_COUNT)
    keys = blocks[:key_count].swapaxes(1, 2).reshape(key_count * row_count, -1)
    if not (groups := _find_equal_columns(keys, min_count)):
        return table
    data = blocks[key_count:].swapaxes(1, 2).reshape(-1, keys.shape[1])
    is_retained, merged = np.ones(keys.shape[1], bool), []
    for members in groups:
        is_retained[members] = False
        points = _match_moments(kernel, data.take(members, axis=1), unit_count)
        merged.append(np.concatenate([keys[:, members[:1]].repeat(unit_count, axis=1), points]))
    retained = np.concatenate([keys[:, is_retained], data[:, is_retained]])
    # A lane of zeros has a log-likelihood of 0.
    units = np.concatenate([retained, np.zeros((len(retained), -retained.shape[1] % LANE_COUNT)), *merged], axis=1)
    values = units.reshape(column_count, row_count, -1, LANE_COUNT).swapaxes(1, 2).reshape(column_count, -1, LANE_COUNT)
    pooled = table.values[:, block_count * row_count :]
    block_starts = np.append(0, pooled.shape[1] + np.arange(0, values.shape[1] + 1, row_count))
    return LaneTable(
        np.concatenate([pooled, values], axis=1),
        block_starts,
        np.zeros((len(block_starts) - 1, LANE_COUNT), np.int64),
        0,
        weighted_groups=[(unit_count // LANE_COUNT, len(members) / unit_count) for members in groups],
    )


def _find_equal_columns(keys: Array, min_count: int) -> list[IntArray]:
    """Return the indices of each set of at least `min_count` equal columns."""
    hashes = np.einsum("k,kn->n", np.log(np.arange(2.5, len(keys) + 2)), keys)
    ordered, groups = np.sort(hashes), []
    # Every run of `min_count` equal hashes has one of these.
    values = ordered[::min_count]
    counts = ordered.searchsorted(values, "right") - ordered.searchsorted(values)
    for value in dict.fromkeys(values[counts >= min_count].tolist()):
        indices = (hashes == value).nonzero()[0]
        groups.append(indices[(keys.take(indices, axis=1) == keys[:, indices[:1]]).all(axis=0)])
    return [indices for indices in groups if len(indices) >= min_count]


def _match_moments(kernel: Kernel, points: Array, count: int) -> Array:
    """Return `count` columns with the mean and covariance of those of `points`, which has fewer than `count` rows."""
    (size, point_count), means = points.shape, points.mean(axis=1, keepdims=True)
    # The kernel triangularises each lane's share of the points, several times as fast as LAPACK does them all.
    block_count = math.ceil(point_count / (_BLOCK_ROW_COUNT * LANE_COUNT))
    values = np.zeros((2 + size, block_count * _BLOCK_ROW_COUNT * LANE_COUNT))
    np.subtract(points, means, out=values[2:, :point_count])
    block_starts, units = np.arange(block_count + 1) * _BLOCK_ROW_COUNT, np.zeros((block_count, LANE_COUNT), np.int64)
    table = reduce_table(kernel, LaneTable(values.reshape(2 + size, -1, LANE_COUNT), block_starts, units, 0), 1, 0)
    root = np.transpose(np.linalg.qr(table.values[2:].reshape(size, -1).T, "r")) * math.sqrt(2 / point_count)
    # These rows are orthogonal to each other and to a constant, and their mean squares are 1 / 2.
    cosines = np.cos(np.outer(np.arange(1, size + 1), np.arange(0.5, count) * math.pi / count))
    matched: Array = means + root @ cosines
    return matched
