"""Product rules of increasing size for the standard normal distribution. A subject's *level* is its rule's index."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from monro.optimisation.arrays import Array, IntArray

# Nodes are evaluated in blocks of this many SIMD lanes.
BLOCK_SIZE = 8
# Nodes per effect at each level, by number of effects. Fewer than 5 would not give the information about a small
# variance, which is a fourth moment. The last rule only checks the one before it.
_ORDERS = (
    (1, 1),
    (8, 16, 24, 40, 64, 128, 256),
    (8, 12, 16, 24, 36, 52, 76),
    (6, 8, 12, 16, 24, 34),
    (6, 8, 10, 14, 18),
)
MAX_EFFECT_COUNT = len(_ORDERS) - 1
# From this order the nodes are sinh(rate * t) / rate at equally spaced t, out to this multiple of sqrt(order).
_MIN_TRAPEZOIDAL_ORDER, _SINH_RATE, _SPAN_FACTOR = 24, 0.35, 1.5
_EXACT_DEGREE = 10


class Rules(NamedTuple):
    # By level, the increasing nodes along each axis.
    axes: list[Array]
    # Level i has the blocks from `block_starts[i]` to `block_starts[i + 1]`.
    block_starts: IntArray
    # (blocks, d + 1, lanes): each node z, then the logarithm of its weight times exp(z'z / 2).
    blocks: Array

    @property
    def max_level(self) -> int:
        """The highest level that a larger rule can check."""
        return len(self.axes) - 2


def _build_axis(order: int) -> tuple[Array, Array]:
    """Return the nodes and weights of a rule in one dimension.

    A subject that needs many nodes has a skewed density, on which Gauss-Hermite rules converge slowly: most of their
    nodes are far out. A trapezoidal rule that is densest in the middle is then about 30 times as accurate.
    """
    from numpy.polynomial.hermite_e import hermegauss, hermevander

    if order < _MIN_TRAPEZOIDAL_ORDER:
        nodes, weights = hermegauss(order)
        return nodes, weights / weights.sum()
    grid = np.linspace(-1, 1, order) * math.asinh(_SINH_RATE * _SPAN_FACTOR * order**0.5)
    nodes = np.sinh(grid) / _SINH_RATE
    weights = np.cosh(grid) * np.exp(-(nodes**2) / 2)
    weights /= weights.sum()
    # The smallest relative change that makes the rule exact for polynomials.
    basis = hermevander(nodes, _EXACT_DEGREE) / np.sqrt([math.factorial(k) for k in range(_EXACT_DEGREE + 1)])
    errors = weights @ basis - np.eye(_EXACT_DEGREE + 1)[0]
    return nodes, weights * np.exp(-np.tanh(basis @ errors))


@cache
def build_rules(effect_count: int) -> Rules:
    """Return every level's rule. Unused lanes have no weight."""
    axes, levels = [], []
    for order in _ORDERS[effect_count]:
        (nodes, weights), node_count = _build_axis(order), order**effect_count
        indices = np.indices((order,) * effect_count).reshape(effect_count, node_count)
        table = np.zeros((effect_count + 1, math.ceil(node_count / BLOCK_SIZE) * BLOCK_SIZE))
        table[:, :node_count] = [*nodes[indices], (np.log(weights) + nodes**2 / 2)[indices].sum(axis=0)]
        table[-1, node_count:] = -np.inf
        axes.append(nodes)
        levels.append(table.reshape(effect_count + 1, -1, BLOCK_SIZE).transpose(1, 0, 2))
    block_starts = np.cumsum([0, *map(len, levels)], dtype=np.int64)
    return Rules(axes, block_starts, np.ascontiguousarray(np.concatenate(levels)))
