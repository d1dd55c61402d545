"""Regularisation of a noisy observed information: which directions are curved, flat, or curved the wrong way."""

from __future__ import annotations

import numpy as np

from monro.compiler import compute_reachability
from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, IntArray, Mask
from monro.optimisation.constraints import NEAR_BOUND_DISTANCE, StepConstraints
from monro.optimisation.options import Tolerances

# A fraction of the scoring information's diagonal that is no more than the rounding of its finite differences.
_ROUNDING_FRACTION = 1e-7
# A null direction is exactly flat under this fraction of the information that would determine it.
_EXACTLY_FLAT_FRACTION = 1e-2
# Monte Carlo errors that establish a curvature. A slight one is tested at every iteration, so it needs more.
_ERROR_COUNT, _STRICT_ERROR_COUNT = 2.0, 4.0
# Near its bound a variance keeps its observed curvature if, in units of the scoring information, that curvature has a
# smaller error than the first of these, and its score towards the bound is under the second.
_MAX_CURVATURE_ERROR, _MAX_OUTWARD_SCORE = 0.1, 0.15
# Two inseparable coordinates are in one group if flat directions correlate them by more than this.
_GROUP_CORRELATION = 0.1


@frozen_dataclass(eq=False)
class NoisyDerivatives:
    """A score and an observed information, with deviations as in `MonteCarloError` (no rows if they are exact)."""

    score: Array
    score_deviations: Array
    information: Array
    information_deviations: Array


@frozen_dataclass(eq=False)
class RegularisedInformation:
    """The observed information as `loadings @ diag(ratios) @ loadings.T`, which is positive definite.

    The ratios are of observed to scoring information, along axes that make the scoring information the identity.
    """

    loadings: Array
    ratios: Array
    # The regularised matrix and its deviations, and the score without the noise along exactly flat directions.
    derivatives: NoisyDerivatives
    # (parameters, flat directions), each scaled to its nominal standard error.
    flat_directions: Array
    # Those of them along which the scoring information is flat too, and which of those are exactly flat.
    null_directions: Array
    is_exactly_flat: Mask
    # Coordinates whose observed cross-information is used.
    is_coupled: Mask
    is_saddle: bool
    # Whether more draws might show curvature where none is established.
    needs_more_draws: bool
    # The decrease in deviance that the scoring information predicts along the axes that have a steep observed one.
    ridge_decrease: float

    @property
    def is_rank_deficient(self) -> bool:
        return bool(self.null_directions.size)

    def clip_information(self, min_ratio: float | Array) -> Array:
        """Return the information with no direction under `min_ratio` times the scoring information."""
        clipped: Array = (self.loadings * np.maximum(self.ratios, min_ratio)) @ self.loadings.T
        return clipped

    def find_inseparable_groups(self, covariance: Array, tolerances: Tolerances) -> list[IntArray]:
        """Return the groups of coordinates that owe much of their `covariance` to the same flat directions."""
        if not self.flat_directions.size:
            return []
        flat_covariance, variances = self.flat_directions @ self.flat_directions.T, covariance.diagonal()
        flat_variances = flat_covariance.diagonal()
        is_flat = (flat_variances > tolerances.flat_variance_fraction * variances) & (variances > 0)
        if not is_flat.any():
            return []
        is_correlated = flat_covariance**2 > _GROUP_CORRELATION**2 * np.outer(flat_variances, flat_variances)
        reachability = compute_reachability(np.outer(is_flat, is_flat) & is_correlated, reflexive=True)[is_flat]
        return [np.array(group) for group in sorted({tuple(np.flatnonzero(row)) for row in reachability})]


def regularise_information(
    measured: NoisyDerivatives, constraints: StepConstraints, tolerances: Tolerances
) -> RegularisedInformation:
    """Replace what noise or a bound makes unreliable in the observed information by the scoring information."""
    is_coupled, is_reliable = _find_reliable_entries(measured, constraints)
    substitute = np.diag(constraints.root_information**2)
    scoring = np.where(is_reliable, constraints.scoring_information, substitute)
    # With less than its established curvature, a coordinate's observed cross-information could make a false saddle.
    substitute = np.maximum(substitute, np.diag(np.where(is_coupled, _compute_min_curvatures(measured), 0)))
    observed = np.where(is_reliable, measured.information, substitute)
    deviations = np.where(is_reliable, measured.information_deviations, 0)

    # A direction with less information is undetermined, whatever is measured along it.
    is_interior_log = constraints.coordinates.is_log_or_logit & ~constraints.is_near_bound
    min_information = (
        _ROUNDING_FRACTION * scoring.diagonal()
        + NEAR_BOUND_DISTANCE**2 * is_interior_log
        + constraints.min_information
        + constraints.min_identified_root**2 * constraints.is_unidentified
    )
    roots = np.sqrt(min_information)
    eigenvalues, basis = np.linalg.eigh(scoring / roots / roots[:, None])
    basis /= roots[:, None] * np.sqrt(np.maximum(eigenvalues, 1.0))
    null_basis, basis = basis[:, eigenvalues <= 1.0], basis[:, eigenvalues > 1.0]
    is_exactly_flat = eigenvalues[: null_basis.shape[1]] < _EXACTLY_FLAT_FRACTION
    null_loadings = min_information[:, None] * null_basis

    ratios, rotation = np.linalg.eigh(basis.T @ observed @ basis)
    axes = basis @ rotation
    ratio_errors = np.sqrt((((deviations @ axes) * axes).sum(axis=1) ** 2).sum(axis=0))
    # Slightly off the maximum, a ridge that curves on the log scale appears to have curvature along its length.
    if np.abs(measured.score @ axes).max(initial=0) < 1:
        ratio_errors += (is_interior_log * np.abs(measured.score)) @ axes**2
    margins, strict_margins = _ERROR_COUNT * ratio_errors, _STRICT_ERROR_COUNT * ratio_errors
    is_positive = ratios > margins + tolerances.flat_ratio
    is_negative = ratios < tolerances.negative_ratio - strict_margins
    is_slight = ratios + margins < tolerances.slight_ratio
    is_uncertain = ~is_negative & (~is_positive | (is_slight & (ratios < strict_margins + tolerances.flat_ratio)))
    # Where noise hides the curvature, take the ratio nearest to 1 that the noise allows.
    nearest_ratios = np.maximum(np.minimum(np.abs(ratios) + margins, 1), tolerances.flat_ratio)
    ratios = np.where(is_negative, np.maximum(-ratios, 1), np.where(is_uncertain, nearest_ratios, ratios))
    is_flat = is_uncertain & is_slight

    score, score_deviations, loadings = measured.score, measured.score_deviations, scoring @ axes
    if null_basis.size:
        # Along an exactly flat direction, a step on a score that noise explains would leave the ridge.
        is_noise = is_exactly_flat & (
            np.abs(score @ null_basis) < _STRICT_ERROR_COUNT * np.linalg.norm(score_deviations @ null_basis, axis=0)
        )
        projection = np.eye(len(score)) - null_basis[:, is_noise] @ null_loadings[:, is_noise].T
        score, score_deviations = score @ projection, score_deviations @ projection
        # Noise along a null direction reaches no standard error.
        projection = loadings @ axes.T
        deviations = projection @ deviations @ projection.T

    loadings = np.concatenate([loadings, null_loadings], axis=1)
    all_ratios = np.concatenate([ratios, np.ones(null_basis.shape[1])])
    return RegularisedInformation(
        loadings=loadings,
        ratios=all_ratios,
        derivatives=NoisyDerivatives(score, score_deviations, (loadings * all_ratios) @ loadings.T, deviations),
        flat_directions=np.concatenate([axes[:, is_flat] / np.sqrt(ratios[is_flat]), null_basis], axis=1),
        null_directions=null_basis,
        is_exactly_flat=is_exactly_flat,
        is_coupled=is_coupled,
        is_saddle=bool(is_negative.any()),
        needs_more_draws=bool((is_uncertain & (is_positive | (ratio_errors > tolerances.flat_ratio))).any()),
        ridge_decrease=float(((measured.score @ axes[:, ratios > tolerances.steep_ratio]) ** 2).sum()),
    )


def _compute_min_curvatures(measured: NoisyDerivatives) -> Array:
    """Return the diagonal of the information, less its noise and the most that a log or logit scale can add to it."""
    errors = np.linalg.norm(measured.information_deviations.diagonal(axis1=1, axis2=2), axis=0)
    curvatures: Array = measured.information.diagonal() - np.abs(measured.score) - _STRICT_ERROR_COUNT * errors
    return curvatures


def _find_reliable_entries(measured: NoisyDerivatives, constraints: StepConstraints) -> tuple[Mask, Mask]:
    """Return the coordinates whose cross-information is reliable, and the reliable entries of the whole matrix.

    Near a bound, a coordinate's observed curvature is mostly noise, or an artefact of its scale.
    """
    roots, is_near_bound = constraints.root_information, constraints.is_near_bound
    errors = np.sqrt((measured.information_deviations**2).sum(axis=0)) / roots / roots[:, None]
    is_precise = constraints.coordinates.is_variance & (errors.max(axis=1, initial=0) < _MAX_CURVATURE_ERROR)
    is_precise &= measured.score * constraints.bound_direction < _MAX_OUTWARD_SCORE * roots
    is_coupled = (~is_near_bound | (roots > NEAR_BOUND_DISTANCE / 2) | is_precise) & ~constraints.is_unidentified
    return is_coupled, is_coupled & is_coupled[:, None] & ~np.diag(is_near_bound & ~is_precise)
