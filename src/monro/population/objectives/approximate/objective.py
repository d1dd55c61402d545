"""The `DeterministicObjective` of an approximate method."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from monro.formatting import escape_unprintable
from monro.optimisation.arrays import Array, IntArray, Mask, make_symmetric
from monro.optimisation.coordinates import Coordinates
from monro.optimisation.objective import Comparison, ComparisonMode, Derivatives, Evaluation, Request
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.approximate.approximation import APPROXIMATIONS
from monro.population.objectives.approximate.score_differences import ScoreDifferences
from monro.population.objectives.approximate.scores import (
    HAS_MODE,
    IS_VALID,
    LOG_LIKELIHOOD,
    OutputRows,
    count_output_rows,
)
from monro.population.objectives.approximate.slope_information import SlopeInformation
from monro.population.objectives.information import (
    compute_linearised_information,
    compute_scoring_information,
    weight_units,
)
from monro.population.objectives.modes.finder import ModeFinder, Modes, Priors
from monro.population.objectives.modes.search import MAX_DISTANCE, MIN_IMPROVEMENT, Detail, Thoroughness
from monro.population.objectives.protocol import Conditionals, NumericalError
from monro.population.problem.problem import LikelihoodSettings, Problem

# A batch of subjects and thetas has about this many floats of output.
_BATCH_SIZE = 1 << 20
# Modes at a theta whose deviance is higher by more than this are no start for later searches.
_MAX_START_EXCESS = 1.0
# A Hessian is nearly singular if it has less than this fraction of the Gauss-Newton curvature in some direction, and
# a score of its subject alone exceeds this many standard errors.
_MIN_CURVATURE_RATIO, _MAX_SUBJECT_SCORE = 0.1, 5.0
# A thorough search holds within this many standard errors, and this increase in any log variance.
_MAX_SEARCHED_DISTANCE, _MAX_SEARCHED_LOG_INCREASE = 2.5, 1.0
# The tolerances of the search, in conditional SDs, where points are compared.
_COMPARISON_TOLERANCES = {"near": 1e-4, "precise": 1e-4, "far": 3e-3, "conditional": 3e-3}
_THOROUGHNESSES = {"near": Thoroughness.NONE, "far": Thoroughness.ROUGH, "conditional": Thoroughness.BRIEF}


@dataclass(eq=False)
class ApproximateState:
    """The modes at `theta`, from which searches start, and the subjects' results there."""

    theta: Array
    modes: Modes
    output: OutputRows[Array]
    priors: Priors
    deviance: float
    settings: LikelihoodSettings
    # Where all the subjects were last searched from all starts. `verify_state` updates it, and the flags of `modes`.
    searched_theta: Array | None
    # With no unit weights. It is set on first use.
    scoring_information: Array | None = None


class ApproximateObjective:
    """The log-likelihood of `subjects` by `method`, with its constants. See `Approximation.validate_rows`."""

    has_single_maximum, accepts_weights = False, True

    def __init__(self, problem: Problem, subjects: IntArray, settings: LikelihoodSettings, method: str) -> None:
        self.problem, self.subjects, self.settings = problem, subjects, settings
        self.approximation = APPROXIMATIONS[method]
        self._constants = self.approximation.compute_constants(problem.event_table)[subjects]
        self._value_detail = Detail.EFFECT_HESSIAN if self.approximation.uses_hessian else Detail.GRADIENT

    @cached_property
    def _finder(self) -> ModeFinder:
        return ModeFinder(self.problem, self.settings, *self.approximation.bind_table(self.problem.event_table))

    @cached_property
    def _row_limits(self) -> list[int]:
        row_counts = count_output_rows(self.problem.parameterisation.effect_count, self._finder.basis_size)
        return list(accumulate(map(int, row_counts), initial=0))

    @cached_property
    def _slope_information(self) -> SlopeInformation:
        return SlopeInformation(self.problem, self.subjects, self.settings, self._finder.hessian_kernel)

    @property
    def coordinates(self) -> Coordinates:
        return self.problem.parameterisation.coordinates

    def improve_start(self, theta: Array) -> Array:
        return theta

    def init(self, theta: Array, key: RandomKey, warm_start: ApproximateState | None = None) -> ApproximateState:
        if warm_start is None:
            return self._solve_subjects(theta, None, Thoroughness.ALL)
        return self._solve_subjects(theta, warm_start, self._choose_thoroughness(theta[None], warm_start))

    def create_local_state(self, theta: Array) -> ApproximateState:
        """Return a state with the modes that a search from zero effects finds. `init` also tries other starts."""
        return self._solve_subjects(theta, None, Thoroughness.NONE)

    def evaluate(
        self, theta: Array, state: ApproximateState, request: Request, key: RandomKey
    ) -> tuple[Evaluation, ApproximateState]:
        solution = self._move_state(theta, state)
        log_likelihoods = solution.output.value[:, 0, LOG_LIKELIHOOD] + self._constants
        derivatives = None
        if request.order != "value":
            derivatives = self._differentiate(solution, request.order != "score", request.unit_weights)
        is_worse = solution.deviance > state.deviance + _MAX_START_EXCESS and state.settings == self.settings
        is_worse &= request.unit_weights is None  # Otherwise only the caller knows which point is better.
        is_singular = request.order == "information" and self.approximation.uses_hessian
        is_singular = is_singular and bool(self._find_undefined_subjects(solution)[1])
        return Evaluation(log_likelihoods, derivatives, is_singular=is_singular), state if is_worse else solution

    def compare_points(
        self, theta: Array, points: Array, state: ApproximateState, mode: ComparisonMode, key: RandomKey
    ) -> Comparison:
        reference = self._move_state(theta, state)
        thoroughness = self._choose_thoroughness(points, reference) if mode == "precise" else _THOROUGHNESSES[mode]
        return self.search_points(reference, points, mode, thoroughness)

    def search_points(
        self, reference: ApproximateState, points: Array, mode: ComparisonMode, thoroughness: Thoroughness
    ) -> Comparison:
        """Do `compare_points` with this `thoroughness`. `reference` must have the settings of this objective."""
        batch_size = 1 + _BATCH_SIZE // (len(self.subjects) * self._finder.stride)
        values = reference.output.value[None, :, 0, LOG_LIKELIHOOD].repeat(1 + len(points), axis=0)
        for first in range(0, len(points), batch_size):
            output = self._finder.run_task(
                self._finder.build_priors(points[first : first + batch_size]),
                self.subjects,
                reference.modes,
                1,
                self._value_detail,
                thoroughness=thoroughness,
                tolerance=_COMPARISON_TOLERANCES[mode],
            )
            batch = values[1 + first : 1 + first + batch_size]
            batch[:] = output[:, :, 0, LOG_LIKELIHOOD]
            if mode == "precise":
                # At an extreme theta the model may be rounding noise, which has no mode and can seem to fit better.
                has_lost_mode = output[:, :, 0, HAS_MODE] < reference.output.value[:, 0, HAS_MODE]
                batch[has_lost_mode & (batch.sum(axis=1, keepdims=True) > values[0].sum())] = -np.inf
        return Comparison.from_exact_changes(-2 * values[1:].sum(axis=1) - reference.deviance, values)

    def compute_conditionals(self, theta: Array, state: ApproximateState) -> Conditionals:
        """Return the method's own normal distributions. FO has none at the modes, and takes those of FOCE."""
        if self.approximation.is_linearised:
            objective = ApproximateObjective(self.problem, self.subjects, self.settings, "foce")
            solution = objective.init(theta, RandomKey(0))
        else:
            solution = self._move_state(theta, state)
        d, n = self.problem.parameterisation.effect_count, self.problem.parameterisation.active_count
        output, effects = solution.output, solution.modes.effects.copy()
        information = (output.gauss_newton + output.variance_information).sum(axis=0)[:, :n].diagonal()
        return Conditionals(effects, effects, make_symmetric(output.covariance[:, :, :d]), information)

    def verify_state(self, theta: Array, state: ApproximateState) -> tuple[NumericalError, ApproximateState | None]:
        solution = self._move_state(theta, state)
        if self.approximation.is_linearised:
            return NumericalError(), None
        searched = solution
        if self._choose_thoroughness(theta[None], solution) == Thoroughness.ALL:
            searched = self._solve_subjects(theta, solution, Thoroughness.ALL)
        if (is_improved := self._find_improved_subjects(solution, searched)).any():
            reason = f"{self._name_subjects(is_improved)} a better conditional mode than the one that was used"
            return NumericalError(abs(searched.deviance - solution.deviance), reason), searched
        state.searched_theta, state.modes.is_multimodal[:] = searched.searched_theta, searched.modes.is_multimodal
        is_undefined, cause = self._find_undefined_subjects(solution)
        remedy = f'the method "{self.approximation.name}" is undefined there, and the default method is not'
        reason = f"{self._name_subjects(is_undefined)} {cause}: {remedy}" if cause else ""
        return NumericalError(0.0, reason), None

    def _find_improved_subjects(self, before: ApproximateState, after: ApproximateState) -> Mask:
        """Return the subjects that have moved to another mode, which is better by the rule of `find_mode`."""
        densities, values = (
            [state.modes.log_densities for state in (before, after)],
            [state.output.value[:, 0, LOG_LIKELIHOOD] for state in (before, after)],
        )
        is_improved: Mask = densities[1] > densities[0] + MIN_IMPROVEMENT
        if not self.approximation.uses_hessian:
            is_improved |= (densities[1] < densities[0] - MIN_IMPROVEMENT) & (values[1] > values[0] + MIN_IMPROVEMENT)
        return is_improved

    def _find_undefined_subjects(self, solution: ApproximateState) -> tuple[Mask, str]:
        """Return the subjects whose densities no normal one approximates, and the cause; empty if there are none."""
        modes, output = solution.modes, solution.output
        if (is_selected := np.isfinite(modes.log_densities) & ~(modes.distances < MAX_DISTANCE)).any():
            return is_selected, "a conditional density that is highest at a jump, or at the edge of its domain"
        if not math.isfinite(solution.deviance):
            return is_selected, ""
        is_selected = modes.is_definite * output.value[:, 0, IS_VALID] == 0
        if self.approximation.uses_hessian and not is_selected.any():
            # The deviance falls without limit as the Hessian becomes singular, which attracts the optimiser.
            whitened = [self._whiten(solution, x) for x in (output.gauss_newton, modes.curvatures)]
            ratios = np.linalg.eigvals(np.linalg.solve(*whitened)).real.min(axis=1, initial=1)
            if (is_selected := ratios < _MIN_CURVATURE_RATIO).any():
                derivatives = self._differentiate(solution, needs_information=False)
                max_scores = _MAX_SUBJECT_SCORE * np.sqrt(derivatives.scoring_information.diagonal())
                is_selected &= (np.abs(derivatives.scores) > max_scores).any(axis=1)
        return is_selected, "a mode at which the Hessian is singular or indefinite" * bool(is_selected.any())

    def _name_subjects(self, is_selected: Mask) -> str:
        """Return the beginning of a clause about the selected subjects, up to its verb."""
        subject_id = escape_unprintable(self.problem.event_table.dataset.ids[self.subjects[is_selected.argmax()]])
        other_count = int(is_selected.sum()) - 1
        return f"subject {subject_id} and {other_count} more have" if other_count else f"subject {subject_id} has"

    def _whiten(self, solution: ApproximateState, curvatures: Array) -> Array:
        """Return I + L' A L for each subject's matrix A, which begins with the effects."""
        d, factor = solution.modes.effect_count, solution.priors.get_matrices(0)[0]
        whitened: Array = np.eye(d) + factor.T @ curvatures[:, :d, :d] @ factor
        return whitened

    def _split_output(self, output: Array) -> OutputRows[Array]:
        return OutputRows(*[output[..., first:stop, :] for first, stop in pairwise(self._row_limits)])

    def _choose_thoroughness(self, points: Array, state: ApproximateState) -> Thoroughness:
        """Near the theta of the last thorough search, a subject that had one mode there still has one."""
        if state.searched_theta is None:
            return Thoroughness.ALL
        steps = points - state.searched_theta
        distances = ((steps @ self._compute_scoring_information(state)) * steps).sum(axis=1)
        is_near = (distances < _MAX_SEARCHED_DISTANCE**2).all()
        is_near &= (steps[:, self.coordinates.is_variance] < _MAX_SEARCHED_LOG_INCREASE).all()
        return Thoroughness.MULTIMODAL if is_near else Thoroughness.ALL

    def _solve_subjects(
        self, theta: Array, state: ApproximateState | None, thoroughness: Thoroughness
    ) -> ApproximateState:
        finder, theta = self._finder, theta.copy()
        priors, last = (
            finder.build_priors(theta[None]),
            state.modes if state else finder.create_modes(len(self.subjects)),
        )
        # With many effects the scores cost far more than the value, and fixed parameters need none.
        detail = Detail.MODEL if len(theta) else self._value_detail
        modes, output = finder.find_modes(
            priors, self.subjects, last, self._row_limits[-1], detail, thoroughness=thoroughness
        )
        deviance = -2 * float(output[:, 0, LOG_LIKELIHOOD].sum())
        searched_theta = theta if thoroughness == Thoroughness.ALL else state.searched_theta if state else None
        rows = self._split_output(output)
        rows = rows._replace(
            gauss_newton=self._expand_matrices(rows.gauss_newton),
            variance_information=self._expand_matrices(rows.variance_information),
        )
        return ApproximateState(theta, modes, rows, priors, deviance, self.settings, searched_theta)

    def _expand_matrices(self, matrices: Array) -> Array:
        """Apply `ModeFinder.expand_rows` to both sides of each subject's matrix."""
        return self._finder.expand_rows(self._finder.expand_rows(matrices, self.subjects).mT, self.subjects).mT

    def _move_state(self, theta: Array, state: ApproximateState) -> ApproximateState:
        """A subject that is known to be multimodal is searched from all starts, so that its best mode counts."""
        is_current = state.settings == self.settings and (theta == state.theta).all()
        return state if is_current else self._solve_subjects(theta, state, Thoroughness.MULTIMODAL)

    def _get_moment_scores(self, output: OutputRows[Array], subjects: IntArray) -> Array:
        parameterisation = self.problem.parameterisation
        entries = output.covariance_score[..., parameterisation.entry_rows, parameterisation.entry_columns]
        return np.concatenate([self._finder.expand_rows(output.mean_score, subjects)[..., 0, :], entries], axis=-1)

    def _differentiate(
        self, solution: ApproximateState, needs_information: bool, unit_weights: Array | None = None
    ) -> Derivatives:
        parameterisation, theta = self.problem.parameterisation, solution.theta
        jacobian = parameterisation.compute_jacobian(theta)
        moment_scores = self._get_moment_scores(solution.output, self.subjects)
        scoring_information = self._compute_scoring_information(solution, jacobian, unit_weights)
        moment_score = weight_units(moment_scores, unit_weights).sum(axis=0)
        correction = parameterisation.compute_hessian_correction(theta, jacobian, moment_score)
        derivatives = Derivatives(moment_scores @ jacobian, scoring_information, correction)
        if not needs_information:
            return derivatives
        information = scoring_information
        total = weight_units(solution.output.value[:, 0, LOG_LIKELIHOOD], unit_weights).sum()
        if math.isfinite(total) and np.isfinite(scoring_information).all():
            information = self._compute_observed_information(solution, derivatives, jacobian, unit_weights)
        return replace(
            derivatives, observed_information=information if correction is None else information - correction
        )

    def _compute_scoring_information(
        self, solution: ApproximateState, jacobian: Array | None = None, unit_weights: Array | None = None
    ) -> Array:
        if unit_weights is None and solution.scoring_information is not None:
            return solution.scoring_information
        parameterisation, output = self.problem.parameterisation, solution.output
        jacobian = parameterisation.compute_jacobian(solution.theta) if jacobian is None else jacobian
        d, n = parameterisation.effect_count, parameterisation.active_count
        gauss_newton, covariances = output.gauss_newton[:, :, :n], output.covariance[:, :, :d]
        factor, inverse_factor = solution.priors.get_matrices(0)
        if self.approximation.uses_hessian:
            covariances = factor @ np.linalg.inv(self._whiten(solution, gauss_newton)) @ factor.T
        regression = covariances @ gauss_newton[:, :d]
        swept = gauss_newton - gauss_newton[:, :, :d] @ regression
        swept[:, :d, d:], swept[:, :d, :d] = regression[:, :, d:], -covariances
        precision = inverse_factor.T @ inverse_factor
        linearised = compute_linearised_information(self.problem, self.subjects, precision, gauss_newton, swept)
        information = compute_scoring_information(parameterisation, linearised, jacobian, unit_weights)
        if self.approximation.has_frozen_weights:
            variance_information = weight_units(output.variance_information, unit_weights).sum(axis=0)
            information += jacobian[:n].T @ variance_information[:, :n] @ jacobian[:n]
        if self.approximation.is_linearised and d:
            # This term completes the rank. It depends on the design alone, so the mean weight serves every subject.
            fraction = 1.0 if unit_weights is None else unit_weights.mean()
            information += fraction * self._slope_information.compute_information(solution.theta, covariances, jacobian)
        if unit_weights is None:
            solution.scoring_information = information
        return information

    def _compute_observed_information(
        self, solution: ApproximateState, at_theta: Derivatives, jacobian: Array, unit_weights: Array | None
    ) -> Array:
        """Return J' I J, from differences of the exact scores in the moment coordinates along each element of theta."""
        theta, finder, row_count = solution.theta, self._finder, self._row_limits[-1]

        def compute_scores(offsets: Array, indices: IntArray) -> Array:
            priors, subjects = finder.build_priors(theta + offsets), self.subjects[indices]
            last = replace(solution.modes, rows=solution.modes.rows[indices])
            output = self._split_output(finder.run_task(priors, subjects, last, row_count, Detail.MODEL))
            scores: Array = self._get_moment_scores(output, subjects) @ jacobian
            scores[output.value[:, :, 0, LOG_LIKELIHOOD] == -np.inf] = np.inf
            return scores

        differences = ScoreDifferences(
            compute_scores, at_theta, unit_weights, self.coordinates, theta, finder.tolerance
        )
        return differences.compute_information(1 + _BATCH_SIZE // (1 + len(theta) * row_count * finder.stride))
