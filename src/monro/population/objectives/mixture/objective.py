"""The log-likelihood of a mixture: for each subject, the log of the sum over classes of probability times likelihood.

With w the posterior probabilities and g each class's score, including that of its log probability, the subject's score
is the mean of g under w. The information is that with the classes known, less the covariance of g (Louis' formula).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, IntArray, make_symmetric
from monro.optimisation.objective import Comparison, ComparisonMode, Derivatives, Evaluation, Request
from monro.optimisation.quadratic import compute_whitening
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.mixture.component import Component
from monro.population.objectives.mixture.noise import add_derivative_errors, combine_likelihood_errors
from monro.population.objectives.protocol import Conditionals
from monro.population.problem.class_probabilities import ClassProbabilities, normalise_log_weights
from monro.population.problem.problem import LikelihoodSettings, Problem

# The scoring information loses at most this fraction of any direction's information to the unknown classes. It thus
# stays positive at a saddle, and keeps the rank that it has with the classes known.
_MAX_MISSING_FRACTION = 0.8
# Modes and nodes at a theta whose deviance is higher by more than this are no start for later evaluations.
_MAX_START_EXCESS = 1.0


class ClassTerms(NamedTuple):
    """One evaluation, as (classes, subjects) arrays."""

    # Without the classes' probabilities; -inf where the subject is impossible.
    log_likelihoods: Array
    variances: Array
    log_priors: Array
    log_posteriors: Array
    posteriors: Array


@frozen_dataclass(eq=False)
class MixtureState:
    """`class_states` are the states of the classes' objectives, by class index."""

    class_states: Mapping[int, object]
    # Of the last evaluation.
    terms: ClassTerms | None = None
    # The deviance where `class_states` were last replaced.
    deviance: float = np.inf
    # Of the last one with derivatives: the information with the classes known, and the part that is missing.
    complete_information: Array | None = None
    missing_information: Array | None = None
    # (classes, subjects): each class's fraction of the noise in a subject's score.
    noise_fractions: Array | None = None
    # (classes, subjects). If given, they replace the posteriors: the objective is then that of EM's M-step.
    assignments: Array | None = None
    # If given, the probability of this class is shared among the others.
    removed_class: int | None = None


class MixtureObjective:
    """The `PopulationObjective` of `subjects`. A class that none of them can be in has no component."""

    def __init__(
        self,
        problem: Problem,
        subjects: IntArray,
        settings: LikelihoodSettings,
        probabilities: ClassProbabilities,
        components: Sequence[Component],
    ) -> None:
        self.problem, self.subjects, self.settings, self.components = problem, subjects, settings, components
        self._probabilities, self._parameterisation = probabilities, problem.parameterisation
        self.coordinates = self._parameterisation.coordinates
        self._shape = (len(problem.event_table.model.class_models), len(subjects))
        names = self._parameterisation.names
        self._probability_indices = np.array([names.index(name) for name in probabilities.free_names], np.int64)

    def init(self, theta: Array, key: RandomKey, warm_start: MixtureState | None = None) -> MixtureState:
        earlier = warm_start.class_states if warm_start else {}
        return MixtureState(
            {
                x.index: x.objective.init(x.select_coordinates(theta), key.derive_key(x.index), earlier.get(x.index))
                for x in self.components
            }
        )

    def evaluate(
        self, theta: Array, state: MixtureState, request: Request, key: RandomKey
    ) -> tuple[Evaluation, MixtureState]:
        components, previous = [x for x in self.components if x.index != state.removed_class], state
        if request.order != "value" and state.assignments is None and any(x.accepts_weights for x in components):
            # The weights must be known first. For a noisy scoring step, those of the previous point are near enough.
            has_noise = state.terms is not None and state.terms.variances.any()
            if request.order == "information" or not has_noise:
                state = self._evaluate_classes(theta, state, components, Request("value"), key.derive_key("weights"))[1]
        evaluation, state = self._evaluate_classes(theta, state, components, request, key)
        if evaluation.mc_error is None and not evaluation.deviance < previous.deviance + _MAX_START_EXCESS:
            return evaluation, replace(state, class_states=previous.class_states, deviance=previous.deviance)
        return evaluation, state

    def _evaluate_classes(
        self, theta: Array, state: MixtureState, components: Sequence[Component], request: Request, key: RandomKey
    ) -> tuple[Evaluation, MixtureState]:
        weights = state.terms.posteriors if state.terms else np.ones(self._shape)
        weights = weights if state.assignments is None else state.assignments
        results = {}
        for component in components:
            index, class_request = component.index, request
            if reduction := request.noise_reduction:
                fractions = 1.0 if state.noise_fractions is None else state.noise_fractions[index]
                variances = (reduction.unit_variances * fractions)[component.units]
                class_request = replace(request, noise_reduction=replace(reduction, unit_variances=variances))
            results[component] = component.evaluate_class(
                theta, state.class_states[index], class_request, weights[index], key
            )
        evaluation, state = self.combine_classes(theta, state, results)
        if request.order == "value":
            return evaluation, state
        evaluations = {component: result[0] for component, result in results.items()}
        return self._add_derivatives(theta, state, evaluation, evaluations, request.order == "information", key)

    def combine_classes(
        self, theta: Array, state: MixtureState, results: Mapping[Component, tuple[Evaluation, object]]
    ) -> tuple[Evaluation, MixtureState]:
        """Return the value at `theta` and the next state, from each class's evaluation and next state."""
        log_likelihoods, variances = np.full(self._shape, -np.inf), np.zeros(self._shape)
        errors = {component: x.mc_error for component, (x, _) in results.items() if x.mc_error}
        for component, (evaluation, _) in results.items():
            log_likelihoods[component.index, component.units] = np.fmax(evaluation.log_likelihoods, -np.inf)
        for component, error in errors.items():
            variances[component.index, component.units] = np.nan_to_num(error.log_likelihood_variances)
        log_priors = self._compute_log_probabilities(theta, state)
        joint = log_likelihoods + log_priors
        totals, posteriors = normalise_log_weights(joint)
        terms = ClassTerms(log_likelihoods, variances, log_priors, joint - totals, posteriors)
        if state.assignments is not None:
            posteriors = state.assignments
            totals = np.where(posteriors > 0, posteriors * joint, 0).sum(axis=0)
        evaluation = Evaluation(totals, mc_error=combine_likelihood_errors(errors, posteriors) if errors else None)
        class_states = {**state.class_states, **{component.index: x for component, (_, x) in results.items()}}
        return evaluation, replace(state, class_states=class_states, terms=terms, deviance=evaluation.deviance)

    def _compute_log_probabilities(self, thetas: Array, state: MixtureState) -> Array:
        points = self._parameterisation.compute_typical_inputs(thetas)
        logarithms = self._probabilities.compute_logarithms(points, self.subjects)
        if state.removed_class is not None:
            logarithms[state.removed_class] = -np.inf
            logarithms = np.fmax(logarithms - normalise_log_weights(logarithms)[0], -np.inf)
        return logarithms

    def _add_derivatives(
        self,
        theta: Array,
        state: MixtureState,
        value: Evaluation,
        evaluations: Mapping[Component, Evaluation],
        needs_information: bool,
        key: RandomKey,
    ) -> tuple[Evaluation, MixtureState]:
        assert state.terms is not None
        weights, size = state.terms.posteriors if state.assignments is None else state.assignments, len(theta)
        class_scores, complete, observed = self._differentiate_probabilities(theta, state, weights, needs_information)
        correction = None
        for component, evaluation in evaluations.items():
            assert evaluation.derivatives is not None
            index = component.index
            class_derivatives = component.weight_derivatives(
                theta, state.class_states[index], evaluation.derivatives, weights[index], needs_information
            )
            class_scores[index, component.units[:, None], component.coordinate_indices] += class_derivatives.scores
            complete += component.expand_matrices(class_derivatives.scoring_information, size)
            if class_derivatives.observed_information is not None:
                observed += component.expand_matrices(class_derivatives.observed_information, size)
            if class_derivatives.hessian_correction is not None:
                expanded = component.expand_matrices(class_derivatives.hessian_correction, size)
                correction = expanded if correction is None else correction + expanded
        class_scores[weights == 0] = 0
        scores = np.einsum("ki,kij->ij", weights, class_scores)
        differences = class_scores - scores
        missing = _sum_outer_products(differences, weights * (state.assignments is None))
        scoring = _subtract_missing_information(complete, missing)
        derivatives = Derivatives(scores, scoring, correction, observed - missing if needs_information else None)
        mc_error, fractions = value.mc_error, state.noise_fractions
        if mc_error and needs_information:
            errors = {component: x.mc_error for component, x in evaluations.items() if x.mc_error}
            mc_error, fractions = add_derivative_errors(mc_error, errors, weights, differences, scoring, key)
        state = replace(state, complete_information=complete, missing_information=missing, noise_fractions=fractions)
        return Evaluation(value.log_likelihoods, derivatives, mc_error), state

    def _differentiate_probabilities(
        self, theta: Array, state: MixtureState, weights: Array, needs_information: bool
    ) -> tuple[Array, Array, Array]:
        """Return the log probabilities' scores (classes, subjects, parameters), and their two information matrices."""
        indices, point = self._probability_indices, self._parameterisation.compute_typical_inputs(theta)
        assert state.terms is not None
        probabilities = np.exp(state.terms.log_priors)
        gradients = self._probabilities.compute_gradients(point, self.subjects)
        gradients[probabilities == 0] = 0
        # This mean is 0 unless a class has been removed.
        gradients -= np.einsum("ki,kij->ij", probabilities, gradients)
        scores, (expected, observed) = np.zeros((*self._shape, len(theta))), np.zeros((2, len(theta), len(theta)))
        scores[..., indices] = gradients
        expected[indices[:, None], indices] = _sum_outer_products(gradients, probabilities)
        if needs_information:
            hessians = self._probabilities.compute_hessians(point, self.subjects)
            observed[indices[:, None], indices] = -np.tensordot(weights[weights > 0], hessians[weights > 0], 1)
        return scores, expected, observed

    def compare_points(
        self, theta: Array, points: Array, state: MixtureState, mode: ComparisonMode, key: RandomKey
    ) -> Comparison:
        thetas, shape = np.concatenate([theta[None], points]), (self._shape[0], 1 + len(points), self._shape[1])
        joint, variances = np.full(shape, -np.inf), np.zeros(shape)
        for component in self.components:
            values, class_variances = component.compare_subjects(thetas, state.class_states[component.index], mode, key)
            joint[component.index][:, component.units] = values
            if class_variances is not None:
                variances[component.index][1:, component.units] = np.nan_to_num(class_variances)
        joint = np.fmax(joint + self._compute_log_probabilities(thetas, state), -np.inf)
        if mode == "conditional" and state.terms:
            # Likelihoods given the effects are not comparable between classes, but their changes are.
            is_possible = np.isfinite(joint[:, :1])
            joint = np.where(is_possible, joint - joint[:, :1] + state.terms.log_posteriors[:, None], -np.inf)
        totals, posteriors = normalise_log_weights(joint)
        changes = 2 * (totals[0] - totals[1:]).sum(axis=1)
        errors = 2 * np.sqrt((posteriors**2 * variances).sum(axis=(0, 2)))[1:]
        return Comparison(np.where(np.isnan(changes), np.inf, changes), errors)

    def compute_conditionals(self, theta: Array, state: MixtureState) -> Conditionals:
        """Return each subject's distribution in its most probable class."""
        assert state.terms is not None
        parameterisation, posteriors = self._parameterisation, state.terms.posteriors
        modes, means = np.zeros((2, len(self.subjects), parameterisation.effect_count))
        covariances = np.tile(parameterisation.compute_covariance(theta), (len(self.subjects), 1, 1))
        information = np.zeros(len(theta))
        # Only subjects are informative about the probabilities, however many observations they have.
        information[self._probability_indices] = np.inf
        for component in self.components:
            conditionals = component.objective.compute_conditionals(
                component.select_coordinates(theta), state.class_states[component.index]
            )
            is_member = posteriors.argmax(axis=0)[component.units] == component.index
            members, effects = component.units[is_member, None], component.effect_indices
            modes[members, effects], means[members, effects] = (
                conditionals.modes[is_member],
                conditionals.means[is_member],
            )
            covariances[members[:, :, None], effects[:, None], effects] = conditionals.covariances[is_member]
            active_indices = component.objective.problem.parameterisation.active_indices
            indices, fraction = np.flatnonzero(active_indices >= 0), posteriors[component.index, component.units].mean()
            information[component.coordinate_indices[indices]] += (
                fraction * conditionals.input_information[active_indices[indices]]
            )
        input_information, indices = (
            np.zeros(parameterisation.active_count),
            np.flatnonzero(parameterisation.active_indices >= 0),
        )
        input_information[parameterisation.active_indices[indices]] = information[indices]
        return Conditionals(modes, means, covariances, input_information, posteriors.T)


def _sum_outer_products(vectors: Array, weights: Array) -> Array:
    """Return the weighted sum of v v' over `vectors` (classes, subjects, size)."""
    scaled = (vectors * np.sqrt(weights)[..., None]).reshape(weights.size, vectors.shape[-1])
    return scaled.T @ scaled


def _subtract_missing_information(complete: Array, missing: Array) -> Array:
    if not (np.isfinite(complete).all() and np.isfinite(missing).all()):
        return complete
    basis, _ = compute_whitening(complete)
    fractions, axes = np.linalg.eigh(basis.T @ missing @ basis)
    loadings = complete @ basis @ axes
    return make_symmetric(complete - (loadings * np.clip(fractions, 0, _MAX_MISSING_FRACTION)) @ loadings.T)
