"""The interface between the optimiser and a log-likelihood."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Literal, Protocol, TypeAlias, TypeVar

import numpy as np

from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, IntArray
from monro.optimisation.coordinates import Coordinates
from monro.optimisation.random_key import RandomKey

S = TypeVar("S")


@frozen_dataclass(eq=False)
class NoiseReduction:
    """How much more precise an evaluation should be than the previous one of the order "information"."""

    # The factor by which the Monte Carlo variance of the Newton step should decrease. Under 1, it may increase.
    factor: float
    # (units,) each unit's contribution to that variance.
    unit_variances: Array
    # The limit on the mean number of replicates per unit.
    max_mean_replicates: float
    # Whether units with few effective draws are worth extra work. Far from the maximum they are not.
    is_near_maximum: bool
    # If given, the previous draws may be reused, as long as `MonteCarloError.information_offset` stays within these.
    max_offsets: Array | None = None


@frozen_dataclass(eq=False)
class Request:
    """What to evaluate. A deterministic objective ignores `target_error` and `noise_reduction`."""

    order: Literal["value", "score", "information"]
    # For "value": the Monte Carlo standard error to aim for in the deviance (-2 log-likelihood).
    target_error: float = math.inf
    # For "information". None asks for the smallest sample that gives Monte Carlo errors.
    noise_reduction: NoiseReduction | None = None
    # (units,) the weights of the units in the matrices of `Derivatives`, for an objective that has `accepts_weights`.
    unit_weights: Array | None = None


@frozen_dataclass(eq=False)
class MonteCarloError:
    """The noise of an evaluation.

    Deviations are stored as rows: the variance of any linear function is the sum of its squares over the rows. They
    are present for the order "information" only.
    """

    log_likelihood_variances: Array  # (units,)
    effective_sample_sizes: Array  # (units,)
    replicate_counts: IntArray  # (units,)
    draws_per_replicate: int
    score_deviations: Array | None = None  # (replicates, parameters), in the order of the units
    information_deviations: Array | None = None  # (any, parameters, parameters)
    # If earlier draws are included: their mean count, and theta less the weighted mean of the thetas of all the draws.
    # The observed information is that at this mean.
    reused_replicates: float = 0.0
    information_offset: Array | float = 0.0

    def compute_slope_variances(self, directions: Array) -> Array:
        """Return (units, directions): the variance of a unit's score along each direction, in one replicate."""
        assert self.score_deviations is not None
        counts, squares = self.replicate_counts, (self.score_deviations @ directions.T) ** 2
        variances: Array = np.add.reduceat(squares, np.cumsum(counts) - counts) * counts[:, None]
        return variances


@frozen_dataclass(eq=False)
class Derivatives:
    """The derivatives of the log-likelihood with respect to theta."""

    scores: Array  # (units, parameters)
    # Positive semi-definite (Gauss-Newton). It is smooth and its rank is exact, but its magnitude need not be.
    scoring_information: Array
    # What the curvature of the parameterisation adds to the Hessian; `observed_information` has it already.
    hessian_correction: Array | None = None
    # Minus the Hessian; present for the order "information".
    observed_information: Array | None = None

    @cached_property
    def score(self) -> Array:
        """The gradient of the total log-likelihood."""
        total: Array = np.ones(len(self.scores)) @ self.scores  # `sum` would add one short row at a time.
        return total


@frozen_dataclass(eq=False)
class Evaluation:
    """The log-likelihood at one theta, by independent unit (a subject, for example)."""

    log_likelihoods: Array  # (units,)
    derivatives: Derivatives | None = None  # None for the order "value"
    mc_error: MonteCarloError | None = None  # None for a deterministic objective
    # For the order "information": whether theta is next to a pole, towards which the deviance falls without limit.
    is_singular: bool = False

    @cached_property
    def deviance(self) -> float:
        """-2 log-likelihood."""
        return -2 * float(self.log_likelihoods.sum())

    @cached_property
    def deviance_error(self) -> float:
        """The Monte Carlo standard error of `deviance`."""
        return 2 * float(np.sqrt(self.mc_error.log_likelihood_variances.sum())) if self.mc_error else 0.0


@frozen_dataclass(eq=False)
class Comparison:
    """The deviance at several points minus that at a reference point. Where it is undefined, the change is inf."""

    changes: Array
    # Monte Carlo standard errors; 0 if they were not measured.
    errors: Array
    # If the objective has them at no cost: (1 + points, units), the reference first, less any constant per unit.
    log_likelihoods: Array | None = None
    # With errors: (points, units), the Monte Carlo variances of the changes in those.
    variances: Array | None = None

    @classmethod
    def from_exact_changes(cls, changes: Array, log_likelihoods: Array | None = None) -> Comparison:
        return cls(np.where(np.isnan(changes), np.inf, changes), np.zeros(len(changes)), log_likelihoods)


# How a noisy objective compares points. "near": they are within a few standard errors of the reference, and the result
# must be smooth within one call. "far": they may be anywhere, and a rough result will do. "precise": with errors.
# "conditional": the latent variables may keep their values, which is cheap and mostly understates a decrease.
ComparisonMode: TypeAlias = Literal["near", "far", "precise", "conditional"]


class Objective(Protocol[S]):
    """A log-likelihood to maximise. The objective is immutable; whatever adapts is in its state `S`.

    Equal arguments give equal results.
    """

    @property
    def coordinates(self) -> Coordinates:
        """The names and kinds of theta's coordinates."""

    def init(self, theta: Array, key: RandomKey, warm_start: S | None = None) -> S:
        """Return a new state that is ready at `theta`. It may begin as a copy of `warm_start`, which stays valid."""

    def evaluate(self, theta: Array, state: S, request: Request, key: RandomKey) -> tuple[Evaluation, S]:
        """Return the evaluation at `theta` and the next state, which may reuse the buffers of `state`."""

    def compare_points(self, theta: Array, points: Array, state: S, mode: ComparisonMode, key: RandomKey) -> Comparison:
        """Compare `points` (count, parameters) with `theta`, by common random numbers. `state` stays valid."""
