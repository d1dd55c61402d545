"""Newton's method on a log-concave model, which needs none of the optimiser's safeguards to get near the maximum."""

from __future__ import annotations

import numpy as np

from monro.optimisation.arrays import Array, IntArray
from monro.optimisation.coordinates import Coordinates
from monro.population.objectives.quadrature.derivatives import ChainRule
from monro.population.objectives.quadrature.integrator import Integrals, Integrator, Nodes
from monro.population.objectives.quadrature.verification import select_levels

_MAX_ITERATIONS = 30
# Predicted decreases in deviance: under the first the rules are chosen, and under the second the search ends.
_SELECTION_DECREASE, _FINAL_DECREASE = 50.0, 1e-3
# The rules are chosen again near the maximum if a log variance has since increased by this.
_RESELECTION_INCREASE = 0.2
# The longest step in a logarithm or logit, the factor for a rejected one, and the margin for the rules' error.
_MAX_STEP, _BACKTRACK_FRACTION, _REJECTION_MARGIN = 1.5, 0.25, 1.0
# A direction with less information than this, when the diagonal is 1, is left as it is.
_MIN_EIGENVALUE = 1e-7
# The smallest start for a variance, times the information that a subject has about that effect.
_MIN_RELATIVE_VARIANCE = 1e-4
# A study of at least this many times the sample size begins with a sample of its subjects.
_SAMPLE_SIZE, _MIN_SAMPLING_RATIO = 300, 3


def run_newton_start(integrator: Integrator, theta: Array, subjects: IntArray) -> tuple[Array, Integrals]:
    """Return the last accepted iterate from `theta`, and its integrals of the order 2."""
    if is_sampled := (stride := len(subjects) // _SAMPLE_SIZE) >= _MIN_SAMPLING_RATIO:
        # An irregular stride does not follow a design's period. The sample's own maximum may be at infinity, so the
        # search ends within its sampling error.
        sample = subjects[
            np.arange(_SAMPLE_SIZE) * stride + np.random.default_rng(0).integers(stride, size=_SAMPLE_SIZE)
        ]
        theta = _run_newton(integrator, theta, sample, 2 * len(theta), 0, True)[2]
    return _run_newton(integrator, theta, subjects, _FINAL_DECREASE, _SELECTION_DECREASE, not is_sampled)[:2]


def _run_newton(
    integrator: Integrator,
    theta: Array,
    subjects: IntArray,
    final_decrease: float,
    selection_decrease: float,
    is_first_run: bool,
) -> tuple[Array, Integrals, Array]:
    """Return the last accepted iterate and its integrals, and the iterate that would be tried next."""
    coordinates = integrator.problem.parameterisation.coordinates
    integrals, step = integrator.integrate_subjects(theta[None], integrator.create_nodes(theta, subjects), 2), None
    if (raised := _raise_tiny_variances(integrator, theta, integrals.nodes)) is not None:
        theta, nodes = raised, integrator.create_nodes(raised, subjects)
        integrals = integrator.integrate_subjects(theta[None], nodes, 2)
    selection_theta, observation_count = None, integrator.problem.observation_counts[subjects].sum()
    for iteration in range(_MAX_ITERATIONS):
        nodes, has_new_rules = integrals.nodes, False
        if step is None:
            score, information = _build_model(ChainRule(integrator.problem, theta, integrals), theta, coordinates)
            step, decrease = _compute_step(score, information, coordinates)
            if is_first_run and not iteration and decrease > _SELECTION_DECREASE:
                # Until the typical values fit, the variances would move to absorb the misfit, and then have to return.
                is_typical = ~(coordinates.is_variance | coordinates.is_correlation)
                step, _ = _compute_step(score * is_typical, information * is_typical * is_typical[:, None], coordinates)
            # Where a logit saturates there is no curvature, and the step would predict a probability far above 1.
            max_decrease = abs(integrals.log_likelihoods.sum()) + observation_count
            step *= max_decrease / max(step @ score, max_decrease)
            is_due = selection_theta is None or (
                decrease < 1 and ((theta - selection_theta)[coordinates.is_variance] > _RESELECTION_INCREASE).any()
            )
            if is_due and decrease < selection_decrease:
                nodes, selection_theta = select_levels(integrator, theta, integrals)[0], theta
                has_new_rules = bool((nodes.levels != integrals.nodes.levels).any())
            if not (decrease > final_decrease or has_new_rules):
                break
        trial_theta = coordinates.clip_parameters(theta + step)
        trial = integrator.integrate_subjects(trial_theta[None], nodes, 2)
        increase = 2 * (integrals.log_likelihoods - trial.log_likelihoods).sum()
        if increase < _REJECTION_MARGIN + has_new_rules * selection_decrease:
            theta, integrals, step = trial_theta, trial, None
        else:
            step = step * _BACKTRACK_FRACTION
    return theta, integrals, theta if step is None else coordinates.clip_parameters(theta + step)


def _raise_tiny_variances(integrator: Integrator, theta: Array, nodes: Nodes) -> Array | None:
    """Return `theta` with each variance that the data cannot tell from 0 raised until they can, if there is one."""
    parameterisation, d = integrator.problem.parameterisation, len(nodes.factor)
    if not d or np.abs(nodes.precisions.mean(axis=0).diagonal() - 1).min() > _MIN_RELATIVE_VARIANCE:
        return None
    information = integrator.linearise_subjects(nodes)[0].gauss_newton.diagonal()[:d] / len(nodes.subjects)
    ratios = parameterisation.variance_membership @ (information * parameterisation.compute_effect_sds(theta) ** 2)
    # An effect that the data say nothing about has no floor.
    is_tiny = (ratios > 0) & (ratios < _MIN_RELATIVE_VARIANCE)
    log_variances, raised = theta[parameterisation.variances], theta.copy()
    # Where the start is so poor that the data seem to say nothing, a variance of 1 is enough.
    floors = np.minimum(log_variances + np.log(_MIN_RELATIVE_VARIANCE / ratios), 0)
    raised[parameterisation.variances] = np.where(is_tiny, np.maximum(log_variances, floors), log_variances)
    return raised if is_tiny.any() else None


def _build_model(chain_rule: ChainRule, theta: Array, coordinates: Coordinates) -> tuple[Array, Array]:
    """Return the score and minus the Hessian in theta; or a score of 0, if that is not finite."""
    score, information = chain_rule.score, chain_rule.compute_observed_information()
    # The observed information is for steps that are linear in variances and correlations, and these are not.
    information.flat[:: len(theta) + 1] -= score * (
        coordinates.is_variance - coordinates.is_correlation * np.tanh(theta * 0.5)
    )
    return (score, information) if np.isfinite(information).all() else (np.zeros(len(theta)), np.eye(len(theta)))


def _compute_step(score: Array, information: Array, coordinates: Coordinates) -> tuple[Array, float]:
    """Return the Newton step, uphill along every axis of the Hessian, and the predicted decrease in deviance."""
    scales = (np.abs(information.diagonal()) + 1e-200) ** -0.5
    eigenvalues, axes = np.linalg.eigh(information * scales * scales[:, None])
    axes, magnitudes = scales[:, None] * axes, np.abs(eigenvalues)
    step = axes @ (score @ axes / np.where(magnitudes > _MIN_EIGENVALUE, magnitudes, np.inf))
    return step / max(1, np.abs(step * coordinates.is_bounded).max(initial=0) / _MAX_STEP), float(step @ score)
