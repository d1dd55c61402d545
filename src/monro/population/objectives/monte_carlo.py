"""The exact marginal log-likelihood and its derivatives, estimated by importance sampling with their errors."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from monro.compiler import LANE_COUNT
from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, IntArray
from monro.optimisation.coordinates import Coordinates
from monro.optimisation.objective import (
    Comparison,
    ComparisonMode,
    Derivatives,
    Evaluation,
    MonteCarloError,
    NoiseReduction,
    Request,
)
from monro.optimisation.options import DEFAULT_TOLERANCES
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.comparison import JUMP_UPDATE, compare_deviances
from monro.population.objectives.information import (
    compute_sampler_information,
    compute_scoring_information,
    weight_units,
)
from monro.population.objectives.likelihood import (
    LikelihoodEstimate,
    PooledLikelihood,
    ReplicatePool,
    concatenate_likelihoods,
    estimate_likelihood,
)
from monro.population.objectives.observed_information import (
    InformationAccumulator,
    InformationTerms,
    compute_information_terms,
    draw_sum_weights,
)
from monro.population.objectives.pooling import extrapolate_likelihood, plan_pooled_precision, pool_checks
from monro.population.objectives.protocol import Conditionals
from monro.population.objectives.quadratic_controls import MAX_EFFECT_COUNT, QuadraticControls
from monro.population.objectives.replicates import (
    MAX_REPLICATES,
    MIN_REPLICATES,
    allocate_replicates,
    estimate_likelihood_precisely,
)
from monro.population.objectives.scores import AdjustedScores, compute_control_coefficients
from monro.population.objectives.second_differences import SecondDifferencePlan
from monro.population.problem.problem import LikelihoodSettings, Problem
from monro.population.sampling.local_proposals import update_local_proposals
from monro.population.sampling.runtime import SamplerRuntime
from monro.population.sampling.sampler import ChainUpdate, SampleBatch, SampleDetail, Sampler, initialise_sampler

# What was learned about a subject keeps at most the first of these weights at each evaluation. It keeps half of that
# after a step whose squared length, in standard errors, is the second of these per subject.
_MAX_FORGETTING_FACTOR, _HALVING_STEP = 0.9, 0.25
# A subject with fewer effective draws gets a mode search, and this many times its replicates.
_MIN_EFFECTIVE_DRAWS, _REPLICATE_GROWTH = 3 * DEFAULT_TOLERANCES.min_effective_draws, 4


@frozen_dataclass(eq=False)
class _BatchSummary:
    estimate: LikelihoodEstimate
    scores: Array  # (units, distinct moments)
    # For the order "information": the deviations of the score for theta, and the terms of the information.
    noise_and_information: tuple[Array, InformationTerms] | None


@frozen_dataclass(eq=False)
class MonteCarloState:
    """What adapts between evaluations. `sampler` and `control_moments` are updated in place."""

    sampler: Sampler
    # Per subject; see `compute_control_coefficients`.
    control_moments: Array
    # The last scoring information, and the squared length in that metric of the moves since.
    scoring_information: Array | None = None
    squared_step: float = 0.0
    # The last evaluation of the order "information"; and its theta, unless theta has jumped since.
    check: Evaluation | None = None
    check_theta: Array | None = None
    # Whether theta has jumped, so that the subjects may have other modes.
    needs_mode_search: bool = False

    @classmethod
    def create_state(cls, sampler: Sampler) -> MonteCarloState:
        """Return the state that begins with a single-start `sampler`."""
        d, n = sampler.parameterisation.effect_count, sampler.parameterisation.active_count
        return cls(sampler, np.zeros((len(sampler.subjects), d + n, 2 * d)))

    @property
    def mc_error(self) -> MonteCarloError | None:
        return self.check.mc_error if self.check else None

    def extrapolate_check(self) -> PooledLikelihood | None:
        """Return the last check's estimate of the likelihood, moved to the present theta if that is near enough."""
        if self.check is None or self.check_theta is None:
            return None
        step, coordinates = self.sampler.theta - self.check_theta, self.sampler.parameterisation.coordinates
        return None if step[coordinates.is_discontinuous].any() else extrapolate_likelihood(self.check, step)

    def move_state(self, theta: Array) -> MonteCarloState:
        """Return the state with its proposals moved to `theta`. This draws nothing."""
        step = theta - self.sampler.theta
        if not step.any():
            return self
        self.sampler.move_with_proposals(theta)
        squared_step = 0.0 if self.scoring_information is None else float(step @ self.scoring_information @ step)
        return replace(self, squared_step=self.squared_step + squared_step)


@frozen_dataclass(eq=False)
class MonteCarloObjective:
    """The `Objective` of the log-likelihood of `subjects`, whose units are those subjects."""

    runtime: SamplerRuntime
    subjects: IntArray
    settings: LikelihoodSettings
    accepts_weights = True

    @property
    def coordinates(self) -> Coordinates:
        return self.runtime.problem.parameterisation.coordinates

    @property
    def problem(self) -> Problem:
        return self.runtime.problem

    def init(self, theta: Array, key: RandomKey, warm_start: MonteCarloState | None = None) -> MonteCarloState:
        if warm_start is None:
            return self.create_chains(theta, key)
        sampler, moments = warm_start.sampler.copy_start(), warm_start.control_moments.copy()
        state = replace(warm_start, sampler=sampler, control_moments=moments, check_theta=None, needs_mode_search=True)
        state = state.move_state(theta)
        sampler.advance_chains(JUMP_UPDATE, self.settings, key)
        return state

    def create_chains(self, theta: Array, key: RandomKey, difference_steps: Array | None = None) -> MonteCarloState:
        """Return a state with new chains. It may take the `difference_steps` that another sampler has adapted."""
        sampler = initialise_sampler(self.runtime, self.subjects, theta, self.settings, key, difference_steps)
        return MonteCarloState.create_state(sampler)

    def evaluate(
        self, theta: Array, state: MonteCarloState, request: Request, key: RandomKey
    ) -> tuple[Evaluation, MonteCarloState]:
        state = state.move_state(theta)
        if request.order == "value":
            return self._estimate_value(state, request.target_error, key), state
        if request.order == "score":
            return self._estimate_derivatives(state, None, key, request.unit_weights)
        if state.needs_mode_search:
            update_local_proposals(state.sampler, key.derive_key("all modes"))
        evaluation, state = self._estimate_information(state, request.noise_reduction, key, request.unit_weights)
        # Weighted information cannot extrapolate the units' likelihoods, so such draws are not reused.
        check_theta = theta.copy() if request.unit_weights is None else None
        return evaluation, replace(state, check=evaluation, check_theta=check_theta, needs_mode_search=False)

    def compare_points(
        self, theta: Array, points: Array, state: MonteCarloState, mode: ComparisonMode, key: RandomKey
    ) -> Comparison:
        return compare_deviances(state.sampler, theta, points, mode, self.settings, key, state.check)

    def compute_conditionals(self, theta: Array, state: MonteCarloState) -> Conditionals:
        arrays, prior_means = state.sampler.arrays, state.sampler.prior_means
        information = arrays.gauss_newton.diagonal(0, 1, 2).sum(axis=0)
        return Conditionals(arrays.mode - prior_means, arrays.mean - prior_means, arrays.covariance.copy(), information)

    def adapt_proposals(self, state: MonteCarloState, key: RandomKey) -> Array:
        """Adapt the proposals to the state's theta in place, and return the subjects' linearised information."""
        factor = _MAX_FORGETTING_FACTOR / (1 + state.squared_step / (_HALVING_STEP * len(self.subjects)))
        state.control_moments[:] *= factor
        state.sampler.advance_chains(ChainUpdate(1, 1, 1, forgetting_factor=factor), self.settings, key)
        state.sampler.rescale_difference_steps()
        return compute_sampler_information(state.sampler)

    def _estimate_value(self, state: MonteCarloState, target_error: float, key: RandomKey) -> Evaluation:
        sampler = state.sampler
        if math.isfinite(target_error):
            pooled = estimate_likelihood_precisely(sampler, target_error, self.settings, key, state.extrapolate_check())
            mc_error = _build_error(pooled.estimate, pooled.block_counts, 1)
            return Evaluation(pooled.estimate.log_likelihoods, mc_error=mc_error)
        counts, block_count = np.full(len(self.subjects), MIN_REPLICATES), self.runtime.block_count
        estimate = estimate_likelihood(sampler, counts, block_count, self.settings, key)
        return Evaluation(estimate.log_likelihoods, mc_error=_build_error(estimate, counts, block_count))

    def _estimate_information(
        self, state: MonteCarloState, reduction: NoiseReduction | None, key: RandomKey, unit_weights: Array | None
    ) -> tuple[Evaluation, MonteCarloState]:
        """Subjects that had few effective draws get a mode search. If there are none, the last draws may be reused."""
        if reduction is None or (check := state.check) is None or (previous := check.mc_error) is None:
            return self._estimate_derivatives(state, np.full(len(self.subjects), MIN_REPLICATES), key, unit_weights)

        def allocate(factor: float) -> IntArray:
            counts = previous.replicate_counts
            return allocate_replicates(counts, reduction.unit_variances, factor, reduction.max_mean_replicates)

        min_draws = weight_units(np.full(len(self.subjects), _MIN_EFFECTIVE_DRAWS), unit_weights)
        is_undersampled = (previous.effective_sample_sizes < min_draws) & reduction.is_near_maximum
        if is_undersampled.any():
            update_local_proposals(state.sampler, key.derive_key("modes"), is_undersampled)
        elif reduction.max_offsets is not None and (likelihood := state.extrapolate_check()):
            assert state.check_theta is not None
            step = state.sampler.theta - state.check_theta
            if precision := plan_pooled_precision(previous, step, reduction.factor, reduction.max_offsets):
                evaluation, state = self._estimate_derivatives(state, allocate(precision), key)
                return pool_checks(check, likelihood, step, evaluation), state
        min_counts = is_undersampled * np.minimum(_REPLICATE_GROWTH * previous.replicate_counts, MAX_REPLICATES)
        return self._estimate_derivatives(state, np.maximum(allocate(reduction.factor), min_counts), key, unit_weights)

    def _estimate_derivatives(
        self,
        state: MonteCarloState,
        replicate_counts: IntArray | None,
        key: RandomKey,
        unit_weights: Array | None = None,
    ) -> tuple[Evaluation, MonteCarloState]:
        """Without `replicate_counts`, take one small replicate per subject, and estimate the scores only."""
        sampler, parameterisation = state.sampler, state.sampler.parameterisation
        linearised = self.adapt_proposals(state, key.derive_key("proposals"))
        jacobian = parameterisation.compute_jacobian(sampler.theta)
        scoring_information = compute_scoring_information(parameterisation, linearised, jacobian, unit_weights)
        coefficients = compute_control_coefficients(sampler, state.control_moments)
        distinct_jacobian = jacobian[parameterisation.distinct_moments]
        if replicate_counts is None:
            counts, block_count = np.ones(len(self.subjects), np.int64), max(self.runtime.block_count // 2, 1)
            plan, directions, interval = None, None, 0
        else:
            counts, block_count = replicate_counts, self.runtime.block_count
            plan = SecondDifferencePlan(sampler, linearised, coefficients)
            directions, interval = plan.directions, plan.interval
        # A jump gives a few draws very large gradients, on which a regression only adds noise.
        has_controls = plan and 0 < parameterisation.effect_count <= MAX_EFFECT_COUNT and not self.runtime.may_jump
        controls = QuadraticControls(sampler) if has_controls else None

        def summarise_batch(draw_batch: Callable[[], SampleBatch]) -> _BatchSummary:
            pool = ReplicatePool(batch := draw_batch())
            scores = AdjustedScores(sampler, batch, pool, coefficients[batch.units])
            state.control_moments[batch.units] += scores.moments
            per_replicate = controls.adjust_scores(batch, pool, scores) if controls else scores.per_replicate
            per_subject = pool.compute_means(per_replicate)
            if plan is None:
                return _BatchSummary(pool.estimate, per_subject, None)
            batch_weights = None if unit_weights is None else unit_weights[batch.units]
            weights = draw_sum_weights(pool, batch_weights, key.derive_key("sketches", batch.units.start))
            hessians = plan.compute_hessians(pool, batch.units, batch.second_differences) if interval else None
            terms = compute_information_terms(sampler, pool, scores, hessians, weights)
            deviations = pool.compute_deviations(per_replicate, per_subject) @ distinct_jacobian
            return _BatchSummary(pool.estimate, per_subject, (deviations, terms))

        batches = sampler.plan_importance_samples(
            counts, block_count, SampleDetail.GRADIENTS, self.settings, key, directions, interval
        )
        estimates, score_batches, deviation_batches = [], [], []
        accumulator = InformationAccumulator(sampler) if plan else None
        for summary in self.problem.workers.map_items(summarise_batch, batches):
            estimates.append(summary.estimate)
            score_batches.append(summary.scores)
            if accumulator and summary.noise_and_information:
                deviations, terms = summary.noise_and_information
                deviation_batches.append(deviations)
                accumulator.add_terms(terms)

        estimate, scores = concatenate_likelihoods(estimates), np.concatenate(score_batches)
        mc_error, observed_information = _build_error(estimate, counts, block_count), None
        moment_score = np.zeros(len(jacobian))
        moment_score[parameterisation.distinct_moments] = weight_units(scores, unit_weights).sum(axis=0)
        correction = parameterisation.compute_hessian_correction(sampler.theta, jacobian, moment_score)
        if accumulator:
            sums = accumulator.compute_sums(distinct_jacobian)
            observed_information = sums[0] if correction is None else sums[0] - correction
            mc_error = replace(
                mc_error, score_deviations=np.concatenate(deviation_batches), information_deviations=sums[1:]
            )
        derivatives = Derivatives(scores @ distinct_jacobian, scoring_information, correction, observed_information)
        state = replace(state, scoring_information=scoring_information, squared_step=0.0)
        return Evaluation(estimate.log_likelihoods, derivatives, mc_error), state


def _build_error(estimate: LikelihoodEstimate, replicate_counts: IntArray, block_count: int) -> MonteCarloError:
    return MonteCarloError(estimate.variances, estimate.effective_draws, replicate_counts, block_count * LANE_COUNT)
