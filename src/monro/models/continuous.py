"""Observation models for measurements: normal, log-normal and Student errors, with censoring and truncation."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from monro.compiler import (
    Expr,
    Value,
    compute_beta_fraction,
    compute_stirling_error,
    convert_to_expr,
    evaluate_graph,
    exp,
    expm1,
    log,
    log1p,
    log_normal_cdf,
    make_symbol,
    maximum,
    minimum,
    sqrt,
    where,
)
from monro.models.columns import CENSORED, DV, LIMIT, SD_FLOOR
from monro.models.error_terms import CorrelatedError
from monro.models.observation_model import (
    FloatArray,
    IndexArray,
    InformationTerm,
    ObservationModel,
    RowEvaluator,
)

if TYPE_CHECKING:
    from monro.data import Dataset

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
# LIMIT, or an infinite bound where LIMIT is NaN.
_OPPOSITE_BOUND = where(LIMIT == LIMIT, LIMIT, -CENSORED * math.inf)
_CENSORING_INTERVAL = minimum(DV, _OPPOSITE_BOUND), maximum(DV, _OPPOSITE_BOUND)
# With these degrees of freedom, a Student variable equals a normal one to rounding error.
_MAX_DF = 1e100
# On an interval narrower than this fraction of the density's local scale, the midpoint rule is the more accurate.
_MAX_NARROW_WIDTH = 1e-4
# Beyond these z-scores of `truncated_below`: draws invert the tail by iteration, and a normal's tail is asymptotic.
_MIN_TAIL_Z, _MIN_ASYMPTOTIC_Z = 5.0, 1e3
_TAIL_ITERATION_COUNT = 8


@np.errstate(all="ignore")
def _compute_tail_excess(bound: FloatArray, df: FloatArray, survival: FloatArray) -> FloatArray:
    """Return t - bound such that P(T > t | T > bound) = `survival`, for a Student variable T and a large `bound`.

    P(T > t) is a power of df + t**2 times a factor that varies slowly, so fixed-point iteration converges.
    """
    odds_symbol, df_symbol = make_symbol("odds"), make_symbol("df")
    log_factor = log1p(odds_symbol) / 2 - log(compute_beta_fraction(df_symbol / 2, 0.5, odds_symbol))

    def compute_log_factor(odds: FloatArray) -> FloatArray:
        return evaluate_graph([log_factor], {odds_symbol: odds, df_symbol: df})[0]

    # `growth` is (t / bound)**2 - 1.
    odds, growth = df / bound / bound, np.zeros(len(bound))
    log_target = np.log(survival) + compute_log_factor(odds)
    for _ in range(_TAIL_ITERATION_COUNT):
        growth = (odds + 1) * np.expm1(2 * (compute_log_factor(odds / (1 + growth)) - log_target) / df)
    excess: FloatArray = bound * np.expm1(np.log1p(growth) / 2)
    return excess


@dataclass(frozen=True, eq=False)
class ContinuousModel(ObservationModel):
    """A location-scale model: `transform(DV) = transform(centre) + sd * error`, for a symmetric standardised error.

    Parameters
    ----------
    centre
        The prediction, in the unit of DV.
    sd
        The scale of the error, on the transformed scale. Its sign is ignored.
    truncated_below
        A lower bound in the unit of DV. Every observation is conditioned on exceeding it (Beal's M4).
    """

    centre: Value
    sd: Value
    _: KW_ONLY
    truncated_below: Value | None = None

    expression_fields: ClassVar[tuple[str, ...]] = ("centre", "sd", "truncated_below")
    can_be_censored: ClassVar[bool] = True
    is_continuous: ClassVar[bool] = True

    @abstractmethod
    def _log_standard_density(self, z: Expr) -> Expr: ...

    @abstractmethod
    def _log_standard_cdf(self, z: Expr) -> Expr: ...

    @abstractmethod
    def _compute_standard_quantile(self, evaluate: RowEvaluator, probability: FloatArray) -> FloatArray: ...

    def _apply_transform(self, dv: Value) -> Expr:
        return convert_to_expr(dv)

    def _invert_transform(self, transformed: FloatArray) -> FloatArray:
        return transformed

    @property
    def prediction(self) -> Expr:
        """The `centre` argument."""
        return convert_to_expr(self.centre)

    @property
    def location(self) -> Expr:
        """`centre`, on the scale where the residual error is additive."""
        return self._apply_transform(self.centre)

    @property
    def residual_sd(self) -> Expr:
        """The absolute value of `sd`, which a proportional error on a negative prediction needs, plus the SD floor."""
        return abs(convert_to_expr(self.sd)) + SD_FLOOR

    @property
    def structural_expressions(self) -> list[Expr]:
        """The `centre` argument alone."""
        return [self.prediction]

    @property
    def _degrees_of_freedom(self) -> Expr:
        return convert_to_expr(_MAX_DF)

    def _compute_z_score(self, dv: Value) -> Expr:
        return (self._apply_transform(dv) - self.location) * (1 / self.residual_sd)

    def _compute_bound_z_score(self, bound: Value) -> Expr:
        """As `_compute_z_score`, but an infinite `bound` stays infinite even if `location` is too."""
        transformed = self._apply_transform(bound)
        return where(abs(transformed) == math.inf, transformed, self._compute_z_score(bound))

    def _compute_z_width(self, low: Value, high: Value) -> Expr:
        """Return the difference of two z-scores, without the rounding error of a distant `location`."""
        return (self._apply_transform(high) - self._apply_transform(low)) * (1 / self.residual_sd)

    def _log_truncated_mass(self) -> Value:
        """Return the log probability of exceeding `truncated_below`, which normalises the density."""
        if self.truncated_below is None:
            return 0
        return self._log_standard_cdf(-self._compute_bound_z_score(self.truncated_below))

    def _log_interval_probability(self, low: Value, high: Value) -> Expr:
        """Return the log probability that DV is between `low` and `high`, which may be infinite."""
        if self.truncated_below is not None:
            low = maximum(low, self.truncated_below)
        lower_z, upper_z = self._compute_bound_z_score(low), self._compute_bound_z_score(high)
        # Reflect the interval into the lower tail, where small probabilities keep their relative precision.
        is_reflected = lower_z > -upper_z
        larger_z, smaller_z = where(is_reflected, -lower_z, upper_z), where(is_reflected, -upper_z, lower_z)
        log_larger = self._log_standard_cdf(larger_z)
        fraction = -expm1(self._log_standard_cdf(smaller_z) - log_larger)
        # The two distribution functions cancel on a narrow interval, or where rounding makes the z-scores equal.
        width, middle_z = self._compute_z_width(low, high), (lower_z + upper_z) / 2
        weight = self._compute_robust_weight(middle_z)
        is_narrow = width * width * weight * (1 + weight * middle_z * middle_z) < _MAX_NARROW_WIDTH**2
        is_narrow |= fraction <= 0
        log_mass = where(is_narrow, self._log_standard_density(middle_z), log_larger)
        log_mass += log(where(is_narrow, width, fraction)) - self._log_truncated_mass()
        return where((convert_to_expr(high) <= low) | (log_larger == -math.inf), -math.inf, log_mass)

    def _compute_robust_weight(self, z: Expr) -> Value:
        return 1

    def _log_transformed_density(self) -> Expr:
        log_normaliser = log(self.residual_sd) + self._log_truncated_mass()
        return self._log_standard_density(self._compute_z_score(DV)) - log_normaliser

    def log_density(self) -> Expr:
        log_density = self._log_transformed_density()
        return log_density if self.truncated_below is None else where(self.truncated_below > DV, -math.inf, log_density)

    def log_censored_probability(self) -> Expr:
        return self._log_interval_probability(*_CENSORING_INTERVAL)

    def compute_information_terms(self, censored: bool) -> list[InformationTerm]:
        z = self._compute_z_score(DV)
        if censored:
            signed_z = minimum(maximum(CENSORED * z, -30), 40)
            inverse_mills_ratio = exp(-signed_z * signed_z / 2 - _LOG_ROOT_TWO_PI - log_normal_cdf(signed_z))
            return [(z, inverse_mills_ratio * (signed_z + inverse_mills_ratio))]
        # The mean of 1 + z**2 is the Fisher weight 2, and it shortens the steps while the residuals are large.
        precision = 1 / (self.residual_sd * self.residual_sd)
        weight = self._compute_robust_weight(z)
        return [(self.location, weight * precision), (self.residual_sd, weight * (1 + z * z) * precision)]

    def draw_observations(self, evaluate: RowEvaluator, rng: np.random.Generator) -> FloatArray:
        location = evaluate(self.location)
        sd, survival = evaluate(self.residual_sd), rng.uniform(2.0**-53, 1 - 2.0**-53, location.shape)
        quantile = self._compute_standard_quantile(evaluate, survival * evaluate(exp(self._log_truncated_mass())))
        transformed = location - sd * quantile
        if (bound := self.truncated_below) is not None:
            bound_z = evaluate(self._compute_bound_z_score(bound))
            if (is_far := bound_z > _MIN_TAIL_Z).any():
                df = evaluate(self._degrees_of_freedom)
                excess = _compute_tail_excess(bound_z[is_far], df[is_far], survival[is_far])
                transformed[is_far] = evaluate(self._apply_transform(bound))[is_far] + sd[is_far] * excess
        return self._invert_transform(transformed)

    def log_tail_probabilities(self, evaluate: RowEvaluator, censored: bool) -> tuple[FloatArray, FloatArray]:
        low, high = _CENSORING_INTERVAL if censored else (DV, DV)
        below = evaluate(self._log_interval_probability(-math.inf, low))
        above = evaluate(self._log_interval_probability(high, math.inf))
        # A row on which the solver failed has NaN arguments, and no probability.
        return np.fmax(below, -np.inf), np.fmax(above, -np.inf)

    def validate_rows(self, dataset: Dataset, rows: IndexArray) -> None:
        dv, censoring, limit = dataset.dv[rows], dataset.censored[rows], dataset.limit[rows]
        remedy = "The censoring interval is empty. LIMIT goes below DV when CENS is 1, and above when it is -1."
        dataset.reject_rows(rows[(censoring != 0) & (censoring * (dv - limit) <= 0)], "LIMIT", remedy, dataset.limit)
        if isinstance(self.truncated_below, Expr) and self.truncated_below.op == "constant":
            bound = self.truncated_below.data
            is_impossible = np.where(censoring == 1, dv <= bound, (censoring == 0) & (dv < bound))
            remedy = f"The model is truncated below {bound:g}. Correct or drop the row."
            dataset.reject_rows(rows[is_impossible], "DV", remedy, dataset.dv)


@dataclass(frozen=True, eq=False)
class Normal(ContinuousModel):
    """DV is normally distributed. Rows may be censored with CENS and LIMIT.

    Parameters
    ----------
    centre
        The mean, in the unit of DV.
    sd
        The residual SD in the unit of DV, such as `a + b * centre`. Its sign is ignored.
    truncated_below
        A lower bound in the unit of DV. Every observation is conditioned on exceeding it (Beal's M4).
    error
        What `sd` multiplies: a linear formula in terms from `error_term` or `correlated_errors`. The default is an
        independent standard normal term. Rows whose terms are shared cannot be censored or truncated.
    lowered_error
        What building the model makes of `error`. It is not for users to give.
    """

    _: KW_ONLY
    error: Value | None = None
    lowered_error: CorrelatedError | None = None

    expression_fields: ClassVar[tuple[str, ...]] = (*ContinuousModel.expression_fields, "error")
    is_additive_normal: ClassVar[bool] = True

    @property
    def correlated_error(self) -> CorrelatedError | None:
        """The `lowered_error` argument."""
        return self.lowered_error

    @property
    def _transformed_centre(self) -> Expr:
        return self.prediction

    @property
    def residual(self) -> Expr:
        """DV minus `centre`, on the scale where the error is additive."""
        return self._apply_transform(DV) - self._transformed_centre

    @property
    def location(self) -> Expr:
        """`centre` on the scale where the error is additive, plus the residual's mean given the earlier ones."""
        return self._transformed_centre + self.lowered_error.mean if self.lowered_error else self._transformed_centre

    @property
    def residual_sd(self) -> Expr:
        """The residual's SD given the earlier ones, with the SD floor."""
        return self.lowered_error.sd if self.lowered_error else super().residual_sd

    @property
    def gaussian_sd(self) -> Expr | None:
        """The `sd` argument, or a correlated residual's conditional SD. None if the distribution is truncated."""
        if self.lowered_error:
            return self.lowered_error.sd
        return convert_to_expr(self.sd) if self.truncated_below is None else None

    @property
    def structural_expressions(self) -> list[Expr]:
        """The `centre` argument, and any correlation times, which a search must not treat as SDs."""
        terms = self.lowered_error.terms if self.lowered_error else ()
        return [self.prediction, *(term.correlation_time for term in terms if term.correlation_time is not None)]

    def validate_rows(self, dataset: Dataset, rows: IndexArray) -> None:
        remedy = (
            "An endpoint with correlated residuals (error=) cannot have censored observations. Drop those rows, or "
            "replace a term that a sample's rows share by a random effect with between=, which allows censoring."
        )
        if self.lowered_error:
            dataset.reject_rows(rows[dataset.censored[rows] != 0], "CENS" if "CENS" in dataset.roles else "DV", remedy)
        super().validate_rows(dataset, rows)

    def _log_standard_density(self, z: Expr) -> Expr:
        return -0.5 * z * z - _LOG_ROOT_TWO_PI

    def _log_standard_cdf(self, z: Expr) -> Expr:
        return log_normal_cdf(z)

    def _compute_standard_quantile(self, evaluate: RowEvaluator, probability: FloatArray) -> FloatArray:
        from scipy.special import ndtri

        return ndtri(probability)

    def _log_far_survival(self, bound: Value, low: Value, high: Value) -> tuple[Expr, Expr]:
        """Return whether `bound` is far in the upper tail, and there, log P(DV > high | DV > low) for low >= `bound`.

        The logarithms of the two probabilities are too large to subtract. The hazard is z + 1 / z.
        """
        z, width = self._compute_z_score(low), self._compute_z_width(low, high)
        return self._compute_bound_z_score(bound) > _MIN_ASYMPTOTIC_Z, -width * (z + 1 / z + width / 2)

    def _log_transformed_density(self) -> Expr:
        log_density, bound = super()._log_transformed_density(), self.truncated_below
        if bound is None:
            return log_density
        z, (is_far, log_survival) = self._compute_z_score(DV), self._log_far_survival(bound, bound, DV)
        return where(is_far, log_survival + log((z + 1 / z) / self.residual_sd), log_density)

    def _log_interval_probability(self, low: Value, high: Value) -> Expr:
        log_probability, bound = super()._log_interval_probability(low, high), self.truncated_below
        if bound is None:
            return log_probability
        low = maximum(low, bound)
        is_far, log_survival = self._log_far_survival(bound, bound, low)
        log_fraction = log(-expm1(self._log_far_survival(bound, low, high)[1]))
        return where(is_far & (low < high), log_survival + log_fraction, log_probability)


@dataclass(frozen=True, eq=False)
class LogNormal(Normal):
    """log DV is normally distributed. Rows may be censored with CENS and LIMIT.

    The density is that of DV itself, so -2LL is comparable with other observation models.

    Parameters
    ----------
    centre
        The median, in the unit of DV.
    sd
        The residual SD, on the log scale. Its sign is ignored.
    truncated_below
        A lower bound in the unit of DV. Every observation is conditioned on exceeding it (Beal's M4).
    error
        What `sd` multiplies: a linear formula in terms from `error_term` or `correlated_errors`. The default is an
        independent standard normal term. Rows whose terms are shared cannot be censored or truncated.
    lowered_error
        What building the model makes of `error`. It is not for users to give.
    """

    is_log_scale: ClassVar[bool] = True
    is_additive_normal: ClassVar[bool] = False

    def _apply_transform(self, dv: Value) -> Expr:
        return log(maximum(dv, 0))

    def _invert_transform(self, transformed: FloatArray) -> FloatArray:
        return np.exp(transformed)

    @property
    def _transformed_centre(self) -> Expr:
        # With a positive SD floor, a prediction of zero does not give a draw zero likelihood.
        return log(self.centre + SD_FLOOR * DV)

    def log_density(self) -> Expr:
        return super().log_density() - self._apply_transform(DV)

    def convert_to_residual_scale(self, dv: FloatArray) -> FloatArray:
        return np.log(np.maximum(dv, 1e-300))

    def validate_rows(self, dataset: Dataset, rows: IndexArray) -> None:
        remedy = (
            "A log-normal observation must be positive. Censor it at the limit of quantification with --lloq (lloq=), "
            "drop it, or use mo.observe.Normal."
        )
        dataset.reject_rows(rows[dataset.dv[rows] <= 0], "DV", remedy, dataset.dv)
        super().validate_rows(dataset, rows)


@dataclass(frozen=True, eq=False)
class Student(ContinuousModel):
    """DV is `centre` plus `sd` times a Student t variable. Rows may be censored with CENS and LIMIT.

    Parameters
    ----------
    centre
        The location, in the unit of DV.
    sd
        The scale, in the unit of DV. Its sign is ignored.
    df
        The degrees of freedom, above 0. At infinity the error is normal.
    truncated_below
        A lower bound in the unit of DV. Every observation is conditioned on exceeding it (Beal's M4).
    """

    df: Value

    expression_fields: ClassVar[tuple[str, ...]] = (*ContinuousModel.expression_fields, "df")

    @property
    def _degrees_of_freedom(self) -> Expr:
        return minimum(self.df, _MAX_DF)

    def _log_standard_density(self, z: Expr) -> Expr:
        df = self._degrees_of_freedom
        # The two log gamma functions of the usual form cancel for a large df.
        log_constant = compute_stirling_error((df + 1) / 2) - compute_stirling_error(df / 2)
        log_constant += (df * log1p(1 / df) - 1) / 2 - _LOG_ROOT_TWO_PI
        ratio = abs(z) * (1 / sqrt(df))
        would_overflow = ratio > 1e100
        exponent = where(would_overflow, df + 1, (df + 1) / 2)
        return log_constant - exponent * log1p(where(would_overflow, ratio, ratio * ratio))

    def _log_standard_cdf(self, z: Expr) -> Expr:
        """Evaluate the incomplete beta function I_x(a, b), or its complement if that converges faster."""
        df, magnitude = self._degrees_of_freedom, abs(z)
        is_in_tail = z * z > 3 * df / (df + 2)
        a, b = where(is_in_tail, df / 2, 0.5), where(is_in_tail, 0.5, df / 2)
        odds = where(is_in_tail, df / (z * z), z * z / df)
        log_half_beta = self._log_standard_density(z)
        log_half_beta += log(magnitude * (1 + odds) / (2 * a * compute_beta_fraction(a, b, odds)))
        log_tail = where(is_in_tail, log_half_beta, log(0.5 - exp(log_half_beta)))
        log_tail = where(abs(z) == math.inf, -math.inf, log_tail)
        # At 0, log(magnitude) has no derivative, and the tangent line is exact to second order.
        complement = where(z == 0, 0.5 - z * exp(self._log_standard_density(z)), exp(log_tail))
        return where(z < 0, log_tail, log1p(-complement))

    def _compute_standard_quantile(self, evaluate: RowEvaluator, probability: FloatArray) -> FloatArray:
        from scipy.special import stdtrit

        return stdtrit(evaluate(self._degrees_of_freedom), probability)

    def _compute_robust_weight(self, z: Expr) -> Value:
        return (self._degrees_of_freedom + 1) / (self._degrees_of_freedom + z * z)
