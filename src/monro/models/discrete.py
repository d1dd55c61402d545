"""Observation models for binary outcomes, counts and ordered categories."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from monro.compiler import (
    Expr,
    Value,
    convert_to_expr,
    exp,
    expit,
    expm1,
    is_constant,
    log,
    log1p,
    maximum,
    minimum,
    softplus,
    where,
)
from monro.errors import ModelError
from monro.models.columns import DV
from monro.models.counts import (
    limit_dispersion,
    log_binomial_probability,
    log_binomial_tails,
    log_count_tails,
    log_negative_binomial_probability,
    log_poisson_probability,
)
from monro.models.observation_model import (
    FloatArray,
    IndexArray,
    InformationTerm,
    ObservationModel,
    RowEvaluator,
    has_valid_column,
    log_power,
)
from monro.validation import set_frozen_fields

if TYPE_CHECKING:
    from monro.data import Dataset

# Larger means and trial counts give NaN draws, well before NumPy's generators raise an error.
_MAX_DRAWN_COUNT = 1e15
# Rounding error distorts NumPy's draws for a larger mean. The distribution is then normal, so a draw is rescaled.
_MAX_POISSON_MEAN = 1e10
# Beyond this magnitude of the log odds, the smaller probability is exp(-magnitude), and is near to underflow.
_MAX_LOGIT = 600.0


def validate_counts(dataset: Dataset, rows: IndexArray, max_count: float = math.inf) -> None:
    """Raise `DataError` unless DV on `rows` is an integer from 0 to `max_count`."""
    dv = dataset.dv[rows]
    support = {1: "0 or 1", math.inf: "a count: 0, 1, 2, ..."}.get(max_count, f"a count from 0 to {max_count:g}")
    is_invalid = (dv < 0) | (dv > max_count) | (dv != np.floor(dv))
    dataset.reject_rows(rows[is_invalid], "DV", f"It must be {support}. Correct or drop the row.", dataset.dv)


def _draw_poisson(mean: FloatArray, rng: np.random.Generator) -> FloatArray:
    is_valid = (mean >= 0) & (mean < _MAX_DRAWN_COUNT)
    drawn_mean = np.where(is_valid, np.minimum(mean, _MAX_POISSON_MEAN), 0)
    counts = rng.poisson(drawn_mean)
    draws = np.where(is_valid, counts, np.nan)
    if (is_large := is_valid & (mean > _MAX_POISSON_MEAN)).any():
        scales = np.sqrt(mean[is_large] / _MAX_POISSON_MEAN)
        draws[is_large] = np.rint(mean[is_large] + (counts[is_large] - _MAX_POISSON_MEAN) * scales)
    return draws


def compute_safe_reciprocal(value: Value) -> Expr:
    """Return 1 / value, which stays finite where `value` is 0."""
    return 1 / maximum(value, 1e-100)


@dataclass(frozen=True, eq=False)
class Binomial(ObservationModel):
    """DV is the number of successes in independent trials. The prediction is `trials * p`.

    Parameters
    ----------
    p
        The success probability, from 0 to 1.
    logit
        The log odds of success, in place of `p`.
    trials
        The number of trials: a number, a data column or a formula.

    Raises
    ------
    ModelError
        Unless exactly one of `p` and `logit` is given.
    """

    p: Value | None = None
    _: KW_ONLY
    logit: Value | None = None
    trials: Value

    expression_fields: ClassVar[tuple[str, ...]] = ("p", "logit", "trials")
    is_discrete: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if (self.p is None) == (self.logit is None):
            raise ModelError(f"{self.distribution_name} needs either p= or logit=, not both.")
        super().__post_init__()

    @property
    def probability(self) -> Expr:
        """The success probability."""
        return convert_to_expr(self.p) if self.logit is None else expit(self.logit)

    @property
    def prediction(self) -> Expr:
        """The expected number of successes."""
        return self.trials * self.probability

    def _split_probabilities(self) -> tuple[Expr, Expr, Expr, Expr]:
        """Return the probabilities of a success and a failure, then the log factors that each omits to stay above 0."""
        if self.logit is None:
            return self.probability, 1 - self.probability, convert_to_expr(0), convert_to_expr(0)
        logit = minimum(maximum(self.logit, -_MAX_LOGIT), _MAX_LOGIT)
        p, excess = expit(logit), self.logit - logit
        return p, p * exp(-logit), minimum(excess, 0), minimum(-excess, 0)

    def log_density(self) -> Expr:
        trials = convert_to_expr(self.trials)
        if not is_constant(trials, 1):
            p, complement, log_success, log_failure = self._split_probabilities()
            log_omitted = log_power(DV, log_success) + log_power(trials - DV, log_failure)
            return log_binomial_probability(DV, trials, p, complement) + log_omitted
        if self.logit is None:
            p = self.probability
            return where((p >= 0) & (p <= 1), where(DV == 0, log1p(-p), log(p)), math.nan)
        # The two kinks cancel in the derivatives too, even at a logit of exactly 0.
        logit = where(DV == 0, -convert_to_expr(self.logit), self.logit)
        return minimum(logit, 0) - log1p(exp(-abs(logit)))

    def compute_information_terms(self, censored: bool) -> list[InformationTerm]:
        p, complement, _, _ = self._split_probabilities()
        if self.logit is None:
            return [(p, self.trials * compute_safe_reciprocal(p * complement))]
        return [(convert_to_expr(self.logit), self.trials * p * complement)]

    def draw_observations(self, evaluate: RowEvaluator, rng: np.random.Generator) -> FloatArray:
        trials, p = evaluate(self.trials), evaluate(self.probability)
        is_valid = (p >= 0) & (p <= 1) & (trials >= 0) & (trials < _MAX_DRAWN_COUNT) & (trials == np.floor(trials))
        successes = rng.binomial(np.where(is_valid, trials, 0).astype(int), np.where(is_valid, p, 0))
        return np.where(is_valid, successes, np.nan)

    def log_tail_probabilities(self, evaluate: RowEvaluator, censored: bool) -> tuple[FloatArray, FloatArray]:
        trials, (p, complement, log_success, log_failure) = convert_to_expr(self.trials), self._split_probabilities()
        below, above = log_binomial_tails(evaluate, DV, trials, p, complement)
        return below + evaluate((trials - DV + 1) * log_failure), above + evaluate((DV + 1) * log_success)

    def list_categories(self, max_count: int) -> list[float]:
        trials = convert_to_expr(self.trials)
        return list(np.arange(trials.data + 1.0)) if trials.op == "constant" and trials.data < max_count else []

    def validate_rows(self, dataset: Dataset, rows: IndexArray) -> None:
        trials = convert_to_expr(self.trials)
        validate_counts(dataset, rows, trials.data if trials.op == "constant" else math.inf)
        if trials.op == "symbol" and has_valid_column(dataset, trials.data):
            name, trial_counts = trials.data, dataset.covariate(trials.data)
            remedy = "A number of trials must be an integer."
            dataset.reject_rows(rows[trial_counts[rows] % 1 != 0], name, remedy, trial_counts)
            remedy = f"That exceeds the number of trials in column {name}. Correct or drop the row."
            dataset.reject_rows(rows[dataset.dv[rows] > trial_counts[rows]], "DV", remedy, dataset.dv)
        super().validate_rows(dataset, rows)


@dataclass(frozen=True, eq=False)
class Bernoulli(Binomial):
    """DV is 1 or 0. The prediction is the probability of 1.

    Parameters
    ----------
    p
        The probability that DV is 1.
    logit
        The log odds that DV is 1, in place of `p`.
    trials
        Leave it at 1; use `Binomial` for more trials.

    Raises
    ------
    ModelError
        Unless exactly one of `p` and `logit` is given.
    """

    _: KW_ONLY
    trials: Value = 1.0


@dataclass(frozen=True, eq=False)
class Poisson(ObservationModel):
    """DV is a Poisson count.

    Parameters
    ----------
    mean
        The expected count on the natural scale, at least 0.
    """

    mean: Value

    expression_fields: ClassVar[tuple[str, ...]] = ("mean",)
    is_discrete: ClassVar[bool] = True

    @property
    def prediction(self) -> Expr:
        """The expected count."""
        return convert_to_expr(self.mean)

    @property
    def variance(self) -> Expr:
        """The variance of the count."""
        return self.prediction

    def log_density(self) -> Expr:
        return log_poisson_probability(DV, self.prediction)

    def compute_information_terms(self, censored: bool) -> list[InformationTerm]:
        return [(self.prediction, compute_safe_reciprocal(self.variance))]

    def draw_observations(self, evaluate: RowEvaluator, rng: np.random.Generator) -> FloatArray:
        return _draw_poisson(evaluate(self.mean), rng)

    def log_tail_probabilities(self, evaluate: RowEvaluator, censored: bool) -> tuple[FloatArray, FloatArray]:
        return log_count_tails(evaluate, DV, self.prediction)

    def validate_rows(self, dataset: Dataset, rows: IndexArray) -> None:
        validate_counts(dataset, rows)
        super().validate_rows(dataset, rows)


@dataclass(frozen=True, eq=False)
class NegativeBinomial(Poisson):
    """DV is an overdispersed count, with variance `mean + dispersion * mean**2`.

    Parameters
    ----------
    mean
        The expected count on the natural scale, at least 0.
    dispersion
        The reciprocal of the size parameter, at least 0. At 0 the count is Poisson.
    """

    dispersion: Value

    expression_fields: ClassVar[tuple[str, ...]] = ("mean", "dispersion")

    @property
    def variance(self) -> Expr:
        """The variance of the count."""
        return self.prediction * (1 + self.dispersion * self.prediction)

    def log_density(self) -> Expr:
        return log_negative_binomial_probability(DV, self.prediction, convert_to_expr(self.dispersion))

    def compute_information_terms(self, censored: bool) -> list[InformationTerm]:
        # The dispersion's exact information is an infinite sum; this is its value near the Poisson limit, tapered.
        weight = (self.prediction / (1 + self.dispersion * self.prediction)) ** 2 / (2 + self.dispersion)
        return [*super().compute_information_terms(censored), (convert_to_expr(self.dispersion), weight)]

    def draw_observations(self, evaluate: RowEvaluator, rng: np.random.Generator) -> FloatArray:
        shape = evaluate(1 / limit_dispersion(self.dispersion))
        return _draw_poisson(evaluate(self.mean) * rng.gamma(shape) / shape, rng)

    def log_tail_probabilities(self, evaluate: RowEvaluator, censored: bool) -> tuple[FloatArray, FloatArray]:
        return log_count_tails(evaluate, DV, self.prediction, self.dispersion)


@dataclass(frozen=True, eq=False)
class Ordered(ObservationModel):
    """Proportional odds: `P(DV <= levels[k]) = expit(cutpoints[k] - predictor)`. The prediction is the mean level.

    Parameters
    ----------
    predictor
        The linear predictor, on the logit scale. Larger values favour higher levels.
    cutpoints
        Increasing thresholds on the logit scale, one fewer than the levels. A cutpoint below an earlier one is
        raised to it, so that its level has probability 0.
    levels
        The values of DV, lowest category first. The default is 0, 1, 2, ...

    Raises
    ------
    ModelError
        If `cutpoints` is empty, a level is repeated, or the lengths do not match.
    """

    predictor: Value
    cutpoints: Sequence[Value]
    levels: Sequence[float] = ()

    expression_fields: ClassVar[tuple[str, ...]] = ("predictor",)
    is_discrete: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        cutpoints = tuple(map(convert_to_expr, self.cutpoints))
        levels = tuple(map(float, self.levels if len(self.levels) else range(len(cutpoints) + 1)))
        if not cutpoints or len(set(levels)) != len(cutpoints) + 1 or len(set(levels)) != len(levels):
            raise ModelError(f"Ordered needs one cutpoint fewer than it has different levels; its levels are {levels}.")
        set_frozen_fields(self, cutpoints=cutpoints, levels=levels)

    def _log_tails(self, low: Value, high: Value) -> tuple[Expr, Expr]:
        """Return the log probabilities that the latent logistic variable is above `low`, and below `high`."""
        # An infinite predictor, such as the logarithm of a dose of 0, is still within the outer intervals.
        lower_logit = where(convert_to_expr(low) == -math.inf, low, low - self.predictor)
        upper_logit = where(convert_to_expr(high) == math.inf, high, high - self.predictor)
        return -softplus(lower_logit), -softplus(-upper_logit)

    def _log_interval_probability(self, low: Value, high: Value) -> Expr:
        log_above_low, log_below_high = self._log_tails(low, high)
        return log(-expm1(low - high)) + log_above_low + log_below_high

    @property
    def _intervals(self) -> list[tuple[Value, Value]]:
        # Crossed cutpoints would give probabilities that sum to more than 1, and so a spuriously high likelihood.
        monotone_cutpoints = itertools.accumulate(self.cutpoints, maximum)
        return list(itertools.pairwise([-math.inf, *monotone_cutpoints, math.inf]))

    @property
    def probabilities(self) -> list[Expr]:
        """The probability of each of `levels`."""
        return [exp(self._log_interval_probability(low, high)) for low, high in self._intervals]

    @property
    def prediction(self) -> Expr:
        """The expected value of DV."""
        return convert_to_expr(sum(level * p for level, p in zip(self.levels, self.probabilities, strict=True)))

    def compute_ranks(self, dv: FloatArray) -> IndexArray:
        """Map values of DV to category indices.

        Parameters
        ----------
        dv
            Values from `levels`.

        Returns
        -------
        IndexArray
            The index of each value in `levels`.
        """
        return sum((rank * (dv == level) for rank, level in enumerate(self.levels)), np.zeros(dv.shape, int))

    @property
    def _observed_interval(self) -> tuple[Value, Value]:
        low, high = self._intervals[0]
        for level, interval in zip(self.levels[1:], self._intervals[1:], strict=True):
            low, high = where(level == DV, interval[0], low), where(level == DV, interval[1], high)
        return low, high

    def log_density(self) -> Expr:
        return self._log_interval_probability(*self._observed_interval)

    def compute_information_terms(self, censored: bool) -> list[InformationTerm]:
        return [(p, compute_safe_reciprocal(p)) for p in self.probabilities]

    def draw_observations(self, evaluate: RowEvaluator, rng: np.random.Generator) -> FloatArray:
        cumulative = np.cumsum([evaluate(p) for p in self.probabilities], axis=0)
        ranks = (rng.random(cumulative.shape[1:]) > cumulative[:-1]).sum(axis=0)
        return np.where(np.isnan(cumulative[-1]), np.nan, np.array(self.levels)[ranks])

    def log_tail_probabilities(self, evaluate: RowEvaluator, censored: bool) -> tuple[FloatArray, FloatArray]:
        low, high = self._observed_interval
        above, below = self._log_tails(high, low)
        is_lowest, is_highest = self.levels[0] == DV, self.levels[-1] == DV
        return evaluate(where(is_lowest, -math.inf, below)), evaluate(where(is_highest, -math.inf, above))

    def list_categories(self, max_count: int) -> list[float]:
        return list(self.levels)

    def convert_to_residual_scale(self, dv: FloatArray) -> FloatArray:
        return self.compute_ranks(dv).astype(float)

    def validate_rows(self, dataset: Dataset, rows: IndexArray) -> None:
        level_list = ", ".join(f"{level:g}" for level in self.levels)
        remedy = f"The model's categories are {level_list}. Correct the row, or list the categories with levels=."
        dataset.reject_rows(rows[~np.isin(dataset.dv[rows], self.levels)], "DV", remedy, dataset.dv)
        super().validate_rows(dataset, rows)
