"""The conditional distributions of the groups' effects, for every group and subject of the data set."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from monro.optimisation.arrays import Array, IntArray, make_symmetric
from monro.population.objectives.groups.integration import GroupIntegral, LeafLikelihoods
from monro.population.problem.grouping import Level
from monro.population.result.groups import GroupEffects, LevelEffects


def describe_groups(
    levels: Sequence[Level], subjects: IntArray, integral: GroupIntegral, scores: Array
) -> GroupEffects:
    """`scores` (subjects, nodes, k) are the derivatives in their shifts. A group without data has its prior."""
    subject_count, k = len(levels[0].subject_groups), scores.shape[2]
    results, shifts, covariances = [], np.zeros((subject_count, k)), np.zeros((subject_count, k, k))
    for index, level in enumerate(levels):
        loading, observed = integral.normal.levels[index].loading, integral.tree.label_indices[index]
        first_subjects, sds = np.unique(level.subject_groups, return_index=True)[1], loading.sum(axis=0)
        means, effect_covariances = (
            np.zeros((len(level.labels), len(sds))),
            np.tile(np.eye(len(sds)), (len(level.labels), 1, 1)),
        )
        totals, total_covariances = shifts[first_subjects], covariances[first_subjects] + loading @ loading.T
        means[observed], effect_covariances[observed] = integral.effect_moments[index]
        totals[observed], total_covariances[observed] = integral.compute_shift_moments(index)
        counts = np.bincount(level.subject_groups[subjects], minlength=len(level.labels))
        moments = means * sds, effect_covariances * np.outer(sds, sds), totals, total_covariances
        results.append(LevelEffects(level.name, level.labels, counts, *moments))
        shifts, covariances = totals[level.subject_groups], total_covariances[level.subject_groups]
    leave_out_means = shifts.copy()
    leave_out_means[subjects], covariances[subjects] = _leave_out_subjects(integral, scores)
    return GroupEffects(tuple(results), shifts, leave_out_means, covariances)


def _leave_out_subjects(integral: GroupIntegral, scores: Array) -> tuple[Array, Array]:
    """Replace the quadratic log-likelihood of each subject's leaf by that of the leaf's other subjects."""
    leaves, indices = integral.leaves, integral.tree.leaves.indices
    nodes = leaves.nodes._replace(centres=leaves.nodes.centres[indices], factors=leaves.nodes.factors[indices])
    other_scores = leaves.scores[:, :, leaves.shift_indices][indices] - scores
    others = LeafLikelihoods(nodes, leaves.values[indices], other_scores, np.arange(scores.shape[2]))
    means, covariances = integral.normal.means[indices, :, :1], integral.normal.covariances[indices]
    precisions = leaves.precisions[indices] - others.precisions
    gradients = (leaves.gradients[indices] - others.gradients)[:, :, None] - precisions @ (
        means - nodes.centres[:, :, None]
    )
    retained = np.eye(scores.shape[2]) - covariances @ precisions
    covariances = make_symmetric(np.asarray(np.linalg.solve(retained, covariances), float))
    return (means - covariances @ gradients)[:, :, 0], covariances
