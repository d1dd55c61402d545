"""Nested groups, and the normal approximation to their effects' conditional distribution.

A *leaf* is a group of the innermost level. Its *shift* is the sum of its own and its ancestors' effects on each of the
k grouped parameters. A level's effects are `loading @ z`, where z is standard normal in the population.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from monro.optimisation.arrays import Array, IntArray
from monro.population.problem.grouping import Level


class Partition:
    """Sums over consecutive groups. `indices` gives each member's group, and every group has a member."""

    def __init__(self, indices: IntArray) -> None:
        self.indices, self.sizes = indices, np.bincount(indices)
        self._order = np.argsort(indices, kind="stable") if (np.diff(indices) < 0).any() else slice(None)
        self._starts = np.cumsum(self.sizes) - self.sizes

    def sum_members(self, values: Array) -> Array:
        return np.add.reduceat(values[self._order], self._starts)


class GroupTree:
    """The groups that contain any of `subjects`. Each list has an element per level, outermost first."""

    def __init__(self, levels: Sequence[Level], subjects: IntArray) -> None:
        # Each group's index into its level's labels; and its parent, which for the outermost level is a common root.
        self.label_indices: list[IntArray] = []
        self.parents: list[Partition] = []
        indices = np.zeros(len(subjects), np.int64)
        for level in levels:
            labels, first, inverse = np.unique(level.subject_groups[subjects], return_index=True, return_inverse=True)
            self.label_indices.append(labels)
            self.parents.append(Partition(indices[first]))
            indices = inverse
        # Of the subjects.
        self.leaves = Partition(indices)
        roots = np.arange(len(self.label_indices[0]))
        for parents in self.parents[1:]:
            roots = roots[parents.indices]
        # The subjects' groups at the outermost level, which are independent.
        self.units = Partition(roots[indices])


class NormalLevel(NamedTuple):
    """Given its parent's shift c, a group's z is normal with the mean `offsets - gains @ c` and `covariances`."""

    loading: Array  # (k, effects)
    gains: Array  # (groups, effects, k)
    offsets: Array  # (groups, effects, columns)
    covariances: Array  # (groups, effects, effects)
    # Of z, whatever the parent's shift.
    marginal_means: Array
    marginal_covariances: Array


class NormalTree(NamedTuple):
    levels: list[NormalLevel]
    # Of the leaves' shifts: (leaves, k, columns) and (leaves, k, k).
    means: Array
    covariances: Array


def solve_normal_tree(tree: GroupTree, loadings: Sequence[Array], precisions: Array, slopes: Array) -> NormalTree:
    """Return the conditional distribution if each leaf's log-likelihood is `b' s - s' precisions s / 2` in its shift s.

    `slopes` (leaves, k, columns) holds b in each column. The means are linear in it.
    """
    conditionals = []
    for parents, loading in zip(reversed(tree.parents), reversed(loadings), strict=True):
        coupling = loading.T @ precisions
        covariances = np.linalg.inv(np.eye(loading.shape[1]) + coupling @ loading)
        gains, offsets = covariances @ coupling, covariances @ loading.T @ slopes
        conditionals.append((loading, gains, offsets, covariances))
        precisions = parents.sum_members(precisions - coupling.mT @ gains)
        slopes = parents.sum_members(slopes - coupling.mT @ offsets)

    levels, means, shift_covariances = [], np.zeros_like(slopes), np.zeros_like(precisions)
    for parents, (loading, gains, offsets, covariances) in zip(tree.parents, reversed(conditionals), strict=True):
        means, shift_covariances = means[parents.indices], shift_covariances[parents.indices]
        marginal = offsets - gains @ means, covariances + gains @ shift_covariances @ gains.mT
        levels.append(NormalLevel(loading, gains, offsets, covariances, *marginal))
        means, retained = means + loading @ marginal[0], np.eye(len(loading)) - loading @ gains
        shift_covariances = retained @ shift_covariances @ retained.mT + loading @ covariances @ loading.T
    return NormalTree(levels, means, shift_covariances)
