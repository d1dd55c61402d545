"""The derivatives of the likelihood of the groups, and their Monte Carlo errors, from evaluations at the nodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from monro.optimisation.arrays import Array, IntArray, make_symmetric
from monro.optimisation.objective import Derivatives, MonteCarloError
from monro.optimisation.quadratic import compute_whitening
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.groups.integration import GroupIntegral
from monro.population.objectives.groups.solver import Solution
from monro.population.objectives.groups.tree import Partition

# The least fraction of the information in any direction that is taken to lie within the groups.
_MIN_WITHIN_FRACTION = 1e-12


def combine_derivatives(solution: Solution, indices: IntArray) -> Derivatives:
    """`indices` select theta's among the full coordinates; see `ConditionalProblem`."""
    integral, at_nodes, selection = solution.integral, solution.derivatives, np.ix_(indices, indices)
    inner_scoring = _sum_nodes(solution, [x.scoring_information for x in at_nodes])
    p, scoring = len(inner_scoring), np.zeros((integral.scores.shape[1],) * 2)
    scoring[:p, :p] = _compute_scoring_information(integral, inner_scoring, np.array([x.scores for x in at_nodes]))
    scoring[p:, p:] = integral.compute_variance_information()
    derivatives = Derivatives(integral.scores[:, indices], scoring[selection])
    if at_nodes[0].hessian_correction is not None:
        correction = _sum_nodes(solution, [x.hessian_correction for x in at_nodes])
        derivatives = replace(derivatives, hessian_correction=integral.select_coordinates(correction, indices))
    if at_nodes[0].observed_information is None:
        return derivatives
    inner_observed = _sum_nodes(solution, [x.observed_information for x in at_nodes])
    observed = integral.compute_observed_information(
        inner_observed, _get_slope_weights(solution) @ integral.leaves.scores
    )
    return replace(derivatives, observed_information=observed[selection])


def _sum_nodes(solution: Solution, matrices: Sequence[Array | None]) -> Array:
    weights = np.ones(len(matrices)) if solution.is_weighted else solution.target.rule.weights
    return np.tensordot(weights, np.array(matrices), 1)


def _get_slope_weights(solution: Solution) -> Array:
    """The slopes are terms of the information, so they are averaged over the same distribution."""
    return solution.integral.compute_slope_weights() if solution.is_weighted else solution.integral.leaves.slope_weights


def _compute_scoring_information(integral: GroupIntegral, information: Array, scores: Array) -> Array:
    """Return the information between the groups, plus the part of `information` that lies within them.

    That part is the fraction of the subjects' squared `scores` (nodes, subjects, p) that is left when the shifts follow
    theta. No subtraction is needed, and the rank stays that of `information`.
    """
    basis, leaves = compute_whitening(information)[0], integral.leaves
    following = integral.following[integral.tree.leaves.indices]
    adjusted = scores + np.einsum("nik,ikp->nip", scores[:, :, leaves.shift_indices], following)
    roots = np.sqrt(leaves.nodes.rule.weights)[:, None, None]
    total, within = ((roots * x).reshape(-1, len(information)) @ basis for x in (scores, adjusted))
    total, within = total.T @ total, within.T @ within
    padding = _MIN_WITHIN_FRACTION * np.diag(1 + total.diagonal())
    factor = np.linalg.cholesky(total + padding)
    inverse, whitening = np.linalg.inv(factor), basis.T @ information
    fractions, axes = np.linalg.eigh(inverse @ (within + padding) @ inverse.T)
    root = inverse.T @ (axes * np.sqrt(fractions.clip(_MIN_WITHIN_FRACTION, 1))) @ axes.T @ factor.T @ whitening
    projection = basis @ whitening
    return make_symmetric(root.T @ root + projection.T @ integral.effect_information.sum(axis=0) @ projection)


def combine_errors(solution: Solution, indices: IntArray, key: RandomKey | None) -> MonteCarloError | None:
    """Return the errors by subject. With a `key` the nodes shared their random numbers; without, they did not."""
    integral, errors = solution.integral, [x.mc_error for x in solution.at_nodes if x.mc_error]
    if not errors:
        return None
    rule, leaf_indices = integral.leaves.nodes.rule, integral.tree.leaves.indices
    variances = np.array([error.log_likelihood_variances for error in errors])
    combined = replace(
        errors[rule.centre_index],
        log_likelihood_variances=(rule.weights @ np.sqrt(variances)) ** 2 if key else rule.weights**2 @ variances,
        effective_sample_sizes=rule.weights @ np.array([error.effective_sample_sizes for error in errors]),
    )
    if key is None or combined.score_deviations is None:
        return combined
    deviations = np.array([error.score_deviations for error in errors]).swapaxes(0, 1)
    replicates, p = Partition(leaf_indices.repeat(combined.replicate_counts)), deviations.shape[2]
    sensitivities = integral.compute_score_sensitivities()
    rows = np.zeros((len(deviations), sensitivities.shape[3]))
    for node, position in np.ndindex(*rule.nodes.shape):
        shift_deviations = deviations[:, node, integral.leaves.shift_indices[position], None]
        rows += shift_deviations * sensitivities[replicates.indices, node, position]
    rows[:, :p] += np.einsum("rn,rnp->rp", integral.node_weights[replicates.indices], deviations)

    sketches = _sum_nodes(solution, [error.information_deviations for error in errors])
    signs = key.create_generator().choice([-1, 1], (len(sketches), len(deviations), 1, 1)) / len(sketches) ** 0.5
    slopes = _get_slope_weights(solution) @ np.array([replicates.sum_members(x * deviations) for x in signs])
    information = integral.select_coordinates(integral.compute_following_information(sketches, slopes), indices)
    return replace(combined, score_deviations=rows[:, indices], information_deviations=information)
