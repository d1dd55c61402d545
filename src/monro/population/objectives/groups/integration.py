"""Integrates the groups' effects out of their leaves' likelihoods, which are interpolated between a few shifts.

The effects *follow* theta: they are written as `z + R (theta - theta0)`, with R the derivative of their conditional
mean. That change of variables leaves the integral as it is, and takes out of the scores what would otherwise cancel in
Louis' formula, which for a large group is all but a small fraction.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, IntArray, make_symmetric
from monro.population.objectives.groups.rules import MAX_POLYNOMIAL_SIZE, Rule, get_rule
from monro.population.objectives.groups.tree import GroupTree, NormalTree, solve_normal_tree

# In the nodes' SDs. Beyond this, or the last node, a log-likelihood keeps its distance from its quadratic part.
_MIN_TRUSTED_DISTANCE = 3.0
# The rule on the interpolants has this many more nodes per axis.
EXTRA_NODE_COUNT = 2


class Nodes(NamedTuple):
    """Each leaf's shifts are `centres + factors @ x` for the nodes x of `rule`."""

    rule: Rule
    centres: Array  # (leaves, k)
    factors: Array  # (leaves, k, k)

    def compute_shifts(self) -> Array:
        """Return (leaves, nodes, k)."""
        return self.centres[:, None] + self.rule.nodes @ self.factors.mT


@frozen_dataclass(eq=False)
class LeafLikelihoods:
    """The log-likelihoods (leaves, nodes) and scores (leaves, nodes, p) of the leaves, given their shifts.

    The scores at `shift_indices` are those of the grouped parameters, and so also of the shifts.
    """

    nodes: Nodes
    values: Array
    scores: Array
    shift_indices: IntArray

    @cached_property
    def inverse_factors(self) -> Array:
        return np.asarray(np.linalg.inv(self.nodes.factors), float)

    @cached_property
    def gradients(self) -> Array:
        """(leaves, k): the mean over the nodes of the derivative in the shift."""
        return self.nodes.rule.weights @ self.scores[:, :, self.shift_indices]

    @cached_property
    def slopes(self) -> Array:
        """(leaves, k, p): the mean over the nodes of the scores' derivatives in the shift."""
        return self.slope_weights @ self.scores

    @cached_property
    def precisions(self) -> Array:
        """(leaves, k, k): the concave part of the log-likelihood's curvature."""
        curvatures = make_symmetric(self.nodes.factors.mT @ -self.slopes[:, :, self.shift_indices] @ self.nodes.factors)
        eigenvalues, axes = np.linalg.eigh(curvatures)
        axes = self.inverse_factors.mT @ axes
        precisions: Array = (axes * np.maximum(eigenvalues, 0)[:, None]) @ axes.mT
        return precisions

    @cached_property
    def slope_weights(self) -> Array:
        """(leaves, k, nodes): the weights that turn values at the nodes into a mean derivative, by Stein's identity."""
        rule = self.nodes.rule
        return self.inverse_factors.mT @ (rule.nodes.T * rule.weights)

    def compute_quadratic(self, offsets: Array) -> Array:
        """Return the quadratic part of the log-likelihood at `offsets` (leaves, count, k) from the centres."""
        values: Array = ((self.gradients[:, None] - offsets @ self.precisions / 2) * offsets).sum(axis=2)
        return values

    def standardise_shifts(self, shifts: Array) -> Array:
        """Return the x of `shifts` (leaves, count, k)."""
        points: Array = (shifts - self.nodes.centres[:, None]) @ self.inverse_factors.mT
        return points

    def interpolate_values(self, points: Array) -> Array:
        """Return the log-likelihoods at the x of `points` (leaves, count, k)."""
        rule, factors = self.nodes.rule, self.nodes.factors
        limit = max(rule.half_width, _MIN_TRUSTED_DISTANCE)
        inner = points.clip(-limit, limit)
        if rule.size > MAX_POLYNOMIAL_SIZE:
            values = (rule.compute_value_basis(inner) @ self.values[:, :, None])[:, :, 0]
        else:
            gradients = (self.scores[:, :, self.shift_indices] @ factors).reshape(len(points), -1, 1)
            values = rule.integrate_gradients(inner, gradients)[:, :, 0] + (self.values @ rule.weights)[:, None]
        if (inner != points).any():
            values += self.compute_quadratic(points @ factors.mT) - self.compute_quadratic(inner @ factors.mT)
        return values

    def solve_tree(self, tree: GroupTree, loadings: Sequence[Array], theta_step: Array | None = None) -> NormalTree:
        """Return the normal approximation, after `theta_step` if any. Columns 1 on of its means are R."""
        linear = self.gradients[:, :, None] + self.precisions @ self.nodes.centres[:, :, None]
        if theta_step is not None:
            return solve_normal_tree(tree, loadings, self.precisions, linear + self.slopes @ theta_step[:, None])
        return solve_normal_tree(tree, loadings, self.precisions, np.concatenate([linear, self.slopes], axis=2))


class GroupIntegral:
    """The integral over the effects of `tree`, by an adaptive product rule along each path from the root to a leaf.

    A *path* is a choice of one node at each level so far. Derivatives are with respect to the p coordinates of the
    leaves' scores, and then each effect's log variance, level by level.
    """

    def __init__(self, tree: GroupTree, loadings: Sequence[Array], leaves: LeafLikelihoods) -> None:
        self.tree, self.leaves, self.normal = tree, leaves, leaves.solve_tree(tree, loadings)
        # For each level, z as (groups, paths above, nodes, effects).
        self._effects: list[Array] = []
        # And the sums of the effects so far, as (groups, paths, k).
        self._shifts: list[Array] = []
        shifts, log_weights = np.zeros((1, 1, len(loadings[0]))), []
        for parents, level in zip(tree.parents, self.normal.levels, strict=True):
            rule = get_rule(leaves.nodes.rule.size + EXTRA_NODE_COUNT, level.loading.shape[1])
            shifts, factors = shifts[parents.indices], np.linalg.cholesky(level.covariances)
            means = level.offsets[:, None, :, 0] - shifts @ level.gains.mT
            self._effects.append(effects := means[:, :, None] + (rule.nodes @ factors.mT)[:, None])
            log_volumes = np.log(factors.diagonal(0, 1, 2)).sum(axis=1)[:, None, None] + np.log(rule.weights)
            log_weights.append(log_volumes + ((rule.nodes**2).sum(axis=1) - (effects**2).sum(axis=3)) / 2)
            shifts = (shifts[:, :, None] + effects @ level.loading.T).reshape(len(shifts), -1, shifts.shape[2])
            self._shifts.append(shifts)
        self._points = leaves.standardise_shifts(shifts)

        # For each level, the probabilities of a group's nodes given the path above it.
        self._probabilities: list[Array] = []
        values = leaves.interpolate_values(self._points)
        for parents, terms in zip(reversed(tree.parents), reversed(log_weights), strict=True):
            terms = terms + values.reshape(terms.shape)
            peaks = terms.max(axis=2, keepdims=True)
            weights = np.exp(terms - peaks)
            totals = weights.sum(axis=2, keepdims=True)
            self._probabilities.insert(0, weights / totals)
            subtotals = (peaks + np.log(totals))[:, :, 0]
            values = parents.sum_members(subtotals)
        # Of the outermost groups.
        self.log_likelihoods: Array = subtotals[:, 0]

    @cached_property
    def _path_weights(self) -> list[Array]:
        """For each level, the conditional probabilities (groups, paths above, nodes) of whole paths."""
        weights, above = [], np.ones((1, 1))
        for parents, probabilities in zip(self.tree.parents, self._probabilities, strict=True):
            weights.append(above[parents.indices, :, None] * probabilities)
            above = weights[-1].reshape(len(probabilities), -1)
        return weights

    @cached_property
    def _value_basis(self) -> Array:
        return self.leaves.nodes.rule.compute_value_basis(self._points)

    def _average_paths(self, values: Array) -> Array:
        means: Array = (self._path_weights[-1].reshape(len(values), 1, -1) @ values)[:, 0]
        return means

    @cached_property
    def node_weights(self) -> Array:
        """(leaves, nodes): the weights that turn values at the nodes into conditional means."""
        return self._average_paths(self._value_basis)

    def compute_slope_weights(self) -> Array:
        """As `LeafLikelihoods.slope_weights`, for the mean over the conditional distribution."""
        basis = self.leaves.nodes.rule.compute_slope_basis(self._points)
        means = self._average_paths(basis.reshape(*basis.shape[:2], -1)).reshape(len(basis), *basis.shape[2:])
        return self.leaves.inverse_factors.mT @ means

    def select_coordinates(self, matrices: Array, indices: IntArray) -> Array:
        """Return these rows and columns of `matrices` (..., p, p), which are 0 for the log variances."""
        size, p = self._variance_slices[-1].stop, matrices.shape[-1]
        padded = np.zeros((*matrices.shape[:-2], size, size))
        padded[..., :p, :p] = matrices
        return padded[..., indices[:, None], indices]

    @property
    def following(self) -> Array:
        """R of the leaves' shifts: (leaves, k, p)."""
        return self.normal.means[:, :, 1:]

    @cached_property
    def effect_moments(self) -> list[tuple[Array, Array]]:
        """For each level, the conditional means (groups, effects) and covariances of z."""
        return list(map(_compute_moments, self._effects, self._path_weights))

    def compute_shift_moments(self, level_index: int) -> tuple[Array, Array]:
        """Return the conditional means (groups, k) and covariances of the sums of the effects down to a level."""
        return _compute_moments(self._shifts[level_index], self._path_weights[level_index])

    @cached_property
    def _variance_slices(self) -> list[slice]:
        stops = self.leaves.scores.shape[2] + np.cumsum([0, *(effects.shape[3] for effects in self._effects)])
        return [slice(first, stop) for first, stop in zip(stops[:-1].tolist(), stops[1:].tolist(), strict=True)]

    @cached_property
    def _score_terms(self) -> tuple[Array, list[Array]]:
        """The outermost groups' scores; and for each level, what a group's node adds to the expected total score."""
        leaves, p = self.leaves, self.leaves.scores.shape[2]
        scores = np.zeros((*self._points.shape[:2], self._variance_slices[-1].stop))
        scores[:, :, :p] = self._value_basis @ (
            leaves.scores + leaves.scores[:, :, leaves.shift_indices] @ self.following
        )
        increments: list[Array] = []
        for index in reversed(range(len(self._effects))):
            effects = self._effects[index]
            scores = scores.reshape(*effects.shape[:3], -1)
            scores[..., :p] -= effects @ self.normal.levels[index].marginal_means[:, None, :, 1:]
            scores[..., self._variance_slices[index]] += (effects**2 - 1) / 2
            means = self._probabilities[index][:, :, None] @ scores
            increments.insert(0, scores - means)
            scores = self.tree.parents[index].sum_members(means)
        return means[:, 0, 0], increments

    @property
    def scores(self) -> Array:
        return self._score_terms[0]

    @cached_property
    def effect_information(self) -> Array:
        """For each effect of each level, the information (p, p) that comes from the differences between its groups."""
        rows = [level.marginal_means[:, :, 1:].swapaxes(0, 1) for level in self.normal.levels]
        return np.concatenate([x.mT @ x for x in rows])

    def compute_variance_information(self) -> Array:
        """Return the expected information about the log variances, without the terms between different groups."""
        first = self._variance_slices[0].start
        information = np.zeros((self._variance_slices[-1].stop,) * 2)
        for level, indices in zip(self.normal.levels, self._variance_slices, strict=True):
            fractions = np.eye(level.loading.shape[1]) - level.marginal_covariances
            information[indices, indices] = (fractions**2).sum(axis=0) / 2
        return information[first:, first:]

    def compute_following_information(self, information: Array, slopes: Array) -> Array:
        """Return the leaves' summed `information` (..., p, p) if the shifts follow theta: a linear function.

        `slopes` (..., leaves, k, p) are first made to add up to the rows of `information` that they are terms of. Noise
        in either then cancels along the grouped parameters, as the information itself does.
        """
        shift_indices, sizes = self.leaves.shift_indices, self.tree.leaves.sizes
        discrepancy = information[..., None, shift_indices, :] + slopes.sum(axis=-3, keepdims=True)
        slopes = slopes - discrepancy * (sizes / sizes.sum())[:, None, None]
        terms = self.following.mT @ (2 * slopes + slopes[..., shift_indices] @ self.following)
        return make_symmetric(information - terms.sum(axis=-3))

    def compute_observed_information(self, information: Array, slopes: Array) -> Array:
        """Return Louis' information, from those of `compute_following_information`. Steps are linear in a variance."""
        p, (scores, increments) = len(information), self._score_terms
        total = np.zeros((scores.shape[1],) * 2)
        total[:p, :p] = self.compute_following_information(information, slopes) + self.effect_information.sum(axis=0)
        for index, (level, indices) in enumerate(zip(self.normal.levels, self._variance_slices, strict=True)):
            flat = increments[index].reshape(-1, len(total))
            total -= (flat.T * self._path_weights[index].ravel()) @ flat
            means = self.effect_moments[index][0]
            cross = (means[:, :, None] * level.marginal_means[:, :, 1:]).sum(axis=0)
            total[indices, :p] -= cross
            total[:p, indices] -= cross.T
            total[indices, indices] += np.diag(2 * scores[:, indices].sum(axis=0) + len(means) / 2)
        return total

    def compute_score_sensitivities(self) -> Array:
        """Return (leaves, nodes, k, all): the total score's derivatives in the shifts' scores at the nodes.

        These are the terms through R and through the conditional distribution. `node_weights` gives the rest.
        """
        rule, p = self.leaves.nodes.rule, self.following.shape[2]
        deviations = np.zeros((1, 1, self.scores.shape[1]))
        for parents, increments in zip(self.tree.parents, self._score_terms[1], strict=True):
            deviations = (deviations[parents.indices, :, None] + increments).reshape(
                len(increments), -1, self.scores.shape[1]
            )
        limit = max(rule.half_width, _MIN_TRUSTED_DISTANCE)
        basis = rule.integrate_gradients(self._points.clip(-limit, limit), np.eye(rule.nodes.size))
        covariances = basis.mT @ (deviations * self._path_weights[-1].reshape(len(basis), -1, 1))
        sensitivities = self.leaves.nodes.factors[:, None] @ covariances.reshape(len(basis), *rule.nodes.shape, -1)
        sensitivities[..., :p] += self.node_weights[:, :, None, None] * self.following[:, None]
        result: Array = sensitivities
        return result


def _compute_moments(values: Array, weights: Array) -> tuple[Array, Array]:
    """Return each group's weighted mean and covariance of `values` (groups, ..., size)."""
    values, weights = values.reshape(len(values), -1, values.shape[-1]), weights.reshape(len(values), 1, -1)
    means = weights @ values
    return means[:, 0], ((values - means).mT * weights) @ (values - means)
