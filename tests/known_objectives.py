"""Objectives whose maximum, information and Monte Carlo noise are known exactly."""

from dataclasses import dataclass

import numpy as np

from monro.optimisation.constraints import compute_constraints
from monro.optimisation.coordinates import CoordinateKind, Coordinates
from monro.optimisation.diagnostics import diagnose_convergence
from monro.optimisation.objective import Comparison, Derivatives, Evaluation, MonteCarloError, Request
from monro.optimisation.options import RefinementOptions, ReplicateBudget, Tolerances
from monro.optimisation.random_key import RandomKey

REFINEMENT_OPTIONS = RefinementOptions(ReplicateBudget(256, 64, 1074), ReplicateBudget(16, 8, 48))
KEY = RandomKey(1)


def create_coordinates(initial_theta, kinds=None):
    kinds = kinds or [CoordinateKind.REAL] * len(initial_theta)
    return Coordinates([f"p{index}" for index in range(len(kinds))], kinds, np.array(initial_theta, float))


@dataclass(frozen=True)
class ExactObjective:
    """`compute_terms(theta)` returns the log-likelihood, the score, and the scoring and observed information."""

    coordinates: Coordinates
    compute_terms: object

    def init(self, theta, key, warm_start=None):
        return None

    def evaluate(self, theta, state, request, key):
        log_likelihood, score, scoring, observed = map(np.array, self.compute_terms(theta))
        derivatives = Derivatives(score[None], scoring, observed_information=observed)
        return Evaluation(log_likelihood[None], None if request.order == "value" else derivatives), state

    def compare_points(self, theta, points, state, mode, key):
        changes = [2 * (self.compute_terms(theta)[0] - self.compute_terms(point)[0]) for point in points]
        return Comparison(np.array(changes), np.zeros(len(points)))


def create_quadratic(information, maximum, initial_theta=None, scoring_information=None, kinds=None):
    information, maximum = np.array(information, float), np.array(maximum, float)
    scoring = information if scoring_information is None else np.array(scoring_information, float)

    def compute_terms(theta):
        score = information @ (maximum - theta)
        return -score @ (maximum - theta) / 2, score, scoring, information

    initial_theta = np.zeros(len(maximum)) if initial_theta is None else initial_theta
    return ExactObjective(create_coordinates(initial_theta, kinds), compute_terms)


def create_variance_component(mean_square, count, known_variance=1.0):
    """`count` normal values with this `mean_square`, and the variance `known_variance + exp(theta)`."""

    def compute_terms(theta):
        variance = np.exp(theta[0])
        total = known_variance + variance
        # The information is about the variance itself, in units of its current value, as the optimiser's steps are.
        expected = count / 2 * (variance / total) ** 2
        return (
            -count / 2 * (np.log(total) + mean_square / total),
            [count / 2 * variance * (mean_square - total) / total**2],
            [[expected]],
            [[expected * (2 * mean_square / total - 1)]],
        )

    return ExactObjective(create_coordinates([0.0], [CoordinateKind.UNITLESS_LOG_VARIANCE]), compute_terms)


@dataclass(frozen=True)
class NoisyObjective:
    """An exact objective whose score is a mean of replicates. One replicate moves the step by `noise` SEs."""

    exact: ExactObjective
    noise: float
    unit_count: int = 25
    draws_per_replicate: int = 32

    @property
    def coordinates(self):
        return self.exact.coordinates

    def init(self, theta, key, warm_start=None):
        return 4

    def compare_points(self, theta, points, state, mode, key):
        return self.exact.compare_points(theta, points, state, mode, key)

    def evaluate(self, theta, state, request, key):
        log_likelihood, score, scoring, observed = map(np.array, self.exact.compute_terms(theta))
        count, reduction = 1 if request.order == "score" else 4, request.noise_reduction
        if reduction:
            count = int(max(4, min(state * reduction.factor, reduction.max_mean_replicates)))
        eigenvalues, axes = np.linalg.eigh(scoring)
        factor = self.noise * (axes * np.sqrt(np.maximum(eigenvalues, 0) / self.unit_count)).T
        replicates = key.create_generator().normal(size=(self.unit_count, count, len(theta))) @ factor
        means = replicates.mean(axis=1)
        deviations = (replicates - means[:, None]).reshape(-1, len(theta)) / np.sqrt(count * max(count - 1, 1))
        mc_error = MonteCarloError(
            log_likelihood_variances=np.full(self.unit_count, self.noise**2 / self.unit_count / count),
            effective_sample_sizes=np.full(self.unit_count, float(count * self.draws_per_replicate)),
            replicate_counts=np.full(self.unit_count, count),
            draws_per_replicate=self.draws_per_replicate,
            score_deviations=deviations,
            information_deviations=np.zeros((1, *observed.shape)),
        )
        derivatives = Derivatives(score / self.unit_count + means, scoring, observed_information=observed)
        return Evaluation(np.full(self.unit_count, log_likelihood / self.unit_count), derivatives, mc_error), count


def diagnose_point(objective, theta, key=KEY):
    theta = np.array(theta, float)
    evaluation, _ = objective.evaluate(theta, objective.init(theta, key), Request("information"), key)
    constraints = compute_constraints(objective.coordinates, theta, evaluation.derivatives.scoring_information)
    return diagnose_convergence(evaluation, constraints, Tolerances())
