"""Parameters: what a model function declares as its default values."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NoReturn, TypeAlias, cast, overload

import numpy as np
from numpy.typing import NDArray

from monro.compiler import Expr, exp, expit, logit, make_symbol
from monro.errors import ModelError
from monro.frozen import frozen_dataclass

Scale: TypeAlias = Literal["identity", "log", "shifted log", "logit"]

# An SD of 0 is held as this fraction of the typical value on the normal scale, which rounding still resolves, or as
# this minimum. The effect thus keeps its index, and the other effects their random numbers.
_NEGLIGIBLE_SD_RATIO, _MIN_NEGLIGIBLE_SD = 1e-10, 1e-40


@frozen_dataclass
class Parameter:
    """A model parameter and its starting values.

    Attributes
    ----------
    name
        The name of the model function's argument.
    scale
        The transform from the natural scale to the normal scale, on which random effects are normally distributed.
        Each is increasing: "shifted log" is `log(value - low)` or `-log(high - value)`, whichever bound is finite.
    start
        The starting typical value, on the natural scale. It may equal a finite bound.
    sd
        The starting between-subject SD on the normal scale, or 0 for no such random effect.
    between
        (occasion column, starting between-occasion SD on the normal scale) pairs.
    low
        The lower bound, on the natural scale.
    high
        The upper bound, on the natural scale.
    fixed
        The components that are not estimated, among "value", "sd" and "sd|COLUMN".
    groups
        (level, starting SD between its groups of subjects on the normal scale) pairs.
    """

    name: str
    scale: Scale
    start: float
    sd: float = 0.0
    between: tuple[tuple[str, float], ...] = ()
    low: float = -math.inf
    high: float = math.inf
    fixed: tuple[str, ...] = ()
    groups: tuple[tuple[str, float], ...] = ()

    def __post_init__(self) -> None:
        if not (math.isfinite(self.start) and self.low <= self.start <= self.high):
            self.raise_invalid_start()
        for sd in (self.sd, *(sd for _, sd in (*self.between, *self.groups))):
            if not 0 <= sd < math.inf:
                raise ModelError(f"The starting SD {self._qualifier}is {sd:g}, but it must be finite and not negative.")

    @property
    def _qualifier(self) -> str:
        return f"of {self.name} " if self.name else ""

    def raise_invalid_start(self) -> NoReturn:
        """Raise the `ModelError` that gives the range of `start`."""
        constraint = {
            "identity": "a finite number",
            "log": "above 0",
            "shifted log": f"above {self.low:g}" if self.bound_side < 0 else f"below {self.high:g}",
            "logit": f"between {self.low:g} and {self.high:g}",
        }[self.scale]
        raise ModelError(f"The starting value {self._qualifier}is {self.start:g}, but it must be {constraint}.")

    @property
    def is_on_bound(self) -> bool:
        """Whether `start` equals `low` or `high`."""
        return self.start in (self.low, self.high)

    @property
    def bound_side(self) -> int:
        """-1 if only `low` is finite, 1 if only `high` is, and otherwise 0."""
        return math.isfinite(self.high) - math.isfinite(self.low)

    @property
    def single_bound(self) -> float:
        """The finite bound, if `bound_side` is not 0."""
        return self.high if self.bound_side > 0 else self.low

    @property
    def negligible_sd(self) -> float:
        """The SD that represents 0 in a random effect that is retained."""
        return max(_NEGLIGIBLE_SD_RATIO * abs(float(self.convert_to_normal(self.start))), _MIN_NEGLIGIBLE_SD)

    @property
    def symbol(self) -> Expr:
        """The graph leaf for the individual value, on the natural scale."""
        return make_symbol(self.name)

    @property
    def has_random_effect(self) -> bool:
        """Whether the parameter varies between subjects, occasions or groups."""
        return self.sd > 0 or bool(self.between or self.groups)

    @property
    def is_value_fixed(self) -> bool:
        """Whether the typical value is not estimated."""
        return "value" in self.fixed

    @property
    def is_sd_fixed(self) -> bool:
        """Whether the between-subject SD is not estimated."""
        return "sd" in self.fixed

    @property
    def occasion_columns(self) -> tuple[str, ...]:
        """The columns of `between`."""
        return tuple(column for column, _ in self.between)

    @overload
    def convert_to_natural(self, normal_value: float) -> float: ...
    @overload
    def convert_to_natural(self, normal_value: NDArray[np.float64]) -> NDArray[np.float64]: ...
    @overload
    def convert_to_natural(self, normal_value: Expr) -> Expr: ...
    def convert_to_natural(
        self, normal_value: float | NDArray[np.float64] | Expr
    ) -> float | NDArray[np.float64] | Expr:
        """Return `normal_value` on the natural scale."""
        if self.scale == "identity":
            return normal_value
        if self.scale == "shifted log":
            exponent = -self.bound_side * normal_value
            distance = exp(exponent) if isinstance(exponent, Expr) else np.exp(exponent)
            return self.single_bound - self.bound_side * distance
        width = self.high - self.low
        if isinstance(normal_value, Expr):
            return exp(normal_value) if self.scale == "log" else self.low + width * expit(normal_value)
        natural_value: float | NDArray[np.float64] = (
            np.exp(normal_value) if self.scale == "log" else self.low + width * np.exp(-np.logaddexp(0, -normal_value))
        )
        return natural_value

    @overload
    def convert_to_normal(self, natural_value: float) -> float: ...
    @overload
    def convert_to_normal(self, natural_value: NDArray[np.float64]) -> NDArray[np.float64]: ...
    def convert_to_normal(self, natural_value: float | NDArray[np.float64]) -> float | NDArray[np.float64]:
        """Return `natural_value` on the normal scale. A bound maps to a finite value that converts back to it."""
        if self.scale == "identity":
            return natural_value
        normal_value: float | NDArray[np.float64] = 0.0
        if math.isfinite(self.low):
            normal_value = np.log(np.maximum(natural_value - self.low, 1e-300))
        if math.isfinite(self.high):
            normal_value = normal_value - np.log(np.maximum(self.high - natural_value, 1e-300))
        return normal_value

    def shift_normal_value(self, offset: Expr) -> Expr:
        """Return the individual value on the natural scale, after `offset` is added to it on the normal scale."""
        if self.scale == "identity":
            return self.symbol + offset
        if self.scale == "log":
            return self.symbol * exp(offset)
        if self.scale == "shifted log":
            return self.single_bound + (self.symbol - self.single_bound) * exp(-self.bound_side * offset)
        width = self.high - self.low
        return self.low + width * expit(logit((self.symbol - self.low) / width) + offset)

    def compute_natural_derivative(self, normal_value: float) -> float:
        """Return the derivative of `convert_to_natural` at `normal_value`."""
        if self.scale == "logit":
            return (self.high - self.low) * math.exp(-np.logaddexp(0, normal_value) - np.logaddexp(0, -normal_value))
        return 1.0 if self.scale == "identity" else math.exp(-self.bound_side * normal_value)


def select_scale(low: float, high: float) -> Scale:
    """Return the scale that maps the range from `low` to `high` to all real numbers."""
    if not _validate_number(low, "low") < _validate_number(high, "high"):
        raise ModelError(f"low={low!r} must be below high={high!r}.")
    if math.isfinite(low) and math.isfinite(high):
        return "logit"
    if math.isinf(low) and math.isinf(high):
        return "identity"
    return "log" if low == 0 else "shifted log"


if TYPE_CHECKING:

    class ParameterDeclaration(Expr, Parameter):
        """A `Parameter` as a default value, which is an `Expr` inside the model function."""

else:
    ParameterDeclaration = Parameter


def _validate_number(value: object, description: str) -> float:
    if isinstance(value, Expr):
        raise ModelError(f"{description} must be a number, not a formula. For an observation, write mo.observe.Normal.")
    if not isinstance(value, numbers.Real):
        raise ModelError(f"{description} is {value!r}, but it must be a number.")
    return float(value)


def _validate_level_sds(option: str, sds: Mapping[str, float] | None, example: str) -> tuple[tuple[str, float], ...]:
    if not isinstance(sds, Mapping | None) or not all(isinstance(column, str) for column in sds or ()):
        column = "an occasion column" if option == "between" else "a column"
        raise ModelError(f"{option}={sds!r} should map {column} to a starting SD, as {{{example!r}: 0.2}} does.")
    return tuple((column, _validate_number(sd, "A starting SD")) for column, sd in (sds or {}).items() if sd != 0)


def _create_declaration(
    scale: Scale,
    start: float,
    bounds: tuple[float, float],
    fixed: bool,
    sd: float,
    between: Mapping[str, float] | None,
    fixed_sd: bool,
    groups: Mapping[str, float] | None = None,
) -> ParameterDeclaration:
    occasion_sds, group_sds = (
        _validate_level_sds("between", between, "OCC"),
        _validate_level_sds("groups", groups, "SITE"),
    )
    if shared := dict(occasion_sds).keys() & dict(group_sds):
        raise ModelError(
            f"{min(shared)} is in both between= and groups=. It either changes within a subject, or does not."
        )
    fixed_components = ("value",) * bool(fixed) + ("sd",) * bool(fixed_sd)
    start, sd = _validate_number(start, "A starting value"), _validate_number(sd, "A starting SD")
    parameter = Parameter(
        "", scale, start, sd, occasion_sds, float(bounds[0]), float(bounds[1]), fixed_components, group_sds
    )
    # A declared start gives the parameter its scale, which a bound does not. A constant needs none.
    if parameter.is_on_bound and (parameter.has_random_effect or not fixed):
        parameter.raise_invalid_start()
    return cast(ParameterDeclaration, parameter)  # The same class at run time.


def Normal(
    start: float,
    sd: float | None = None,
    *,
    between: Mapping[str, float] | None = None,
    groups: Mapping[str, float] | None = None,
    fixed: bool = False,
    fixed_sd: bool = False,
) -> ParameterDeclaration:
    """Declare a parameter that is normally distributed between subjects.

    Parameters
    ----------
    start
        The starting typical value (the mean), in the parameter's unit.
    sd
        The starting between-subject SD, in the parameter's unit; 0 for no such effect. The default is
        `abs(start) / 2`, or 1 if `start` is 0.
    between
        Occasion column -> starting SD between its occasions, on the scale of `sd`.
    groups
        Column, such as a study or a site -> starting SD between its groups of subjects, on the scale of `sd`.
    fixed
        Whether to fix the typical value at `start`.
    fixed_sd
        Whether to fix the between-subject SD at `sd`.

    Returns
    -------
    ParameterDeclaration
        The default value for an argument of a model function. Inside the function, the argument is an expression.

    Raises
    ------
    ModelError
        If `start` is not a finite number, or an SD is negative or not finite.
    """
    sd = (abs(_validate_number(start, "A starting value")) / 2 or 1.0) if sd is None else sd
    return _create_declaration("identity", start, (-math.inf, math.inf), fixed, sd, between, fixed_sd, groups)


def LogNormal(
    start: float,
    sd: float = 0.5,
    *,
    low: float | None = None,
    high: float | None = None,
    between: Mapping[str, float] | None = None,
    groups: Mapping[str, float] | None = None,
    fixed: bool = False,
    fixed_sd: bool = False,
) -> ParameterDeclaration:
    """Declare a parameter with one bound, by default 0, whose distance from it is log-normal between subjects.

    Parameters
    ----------
    start
        The starting typical value (the median), on the natural scale.
    sd
        The starting between-subject SD, on the log scale; 0 for no such effect.
    low
        A lower bound in place of 0: `log(value - low)` is normal.
    high
        An upper bound, with no lower one: `-log(high - value)` is normal, so a positive effect raises the value.
    between
        Occasion column -> starting SD between its occasions, on the scale of `sd`.
    groups
        Column, such as a study or a site -> starting SD between its groups of subjects, on the scale of `sd`.
    fixed
        Whether to fix the typical value at `start`.
    fixed_sd
        Whether to fix the between-subject SD at `sd`.

    Returns
    -------
    ParameterDeclaration
        The default value for an argument of a model function. Inside the function, the argument is an expression.

    Raises
    ------
    ModelError
        If `start` is out of range, an SD is negative or not finite, or there is not exactly one finite bound.
    """
    bounds = (0 if high is None else -math.inf) if low is None else low, math.inf if high is None else high
    if (scale := select_scale(*bounds)) in ("identity", "logit"):
        raise ModelError(
            f"mo.LogNormal takes one finite bound, not low={bounds[0]!r} and high={bounds[1]!r}. "
            "For two, use mo.LogitNormal; for none, mo.Normal."
        )
    return _create_declaration(scale, start, bounds, fixed, sd, between, fixed_sd, groups)


def LogitNormal(
    start: float,
    sd: float = 0.5,
    *,
    low: float = 0.0,
    high: float = 1.0,
    between: Mapping[str, float] | None = None,
    groups: Mapping[str, float] | None = None,
    fixed: bool = False,
    fixed_sd: bool = False,
) -> ParameterDeclaration:
    """Declare a bounded parameter whose logit is normally distributed between subjects.

    Parameters
    ----------
    start
        The starting typical value (the median), on the natural scale.
    sd
        The starting between-subject SD of `logit((value - low) / (high - low))`; 0 for no such effect.
    low
        The finite lower bound, on the natural scale.
    high
        The finite upper bound, on the natural scale.
    between
        Occasion column -> starting SD between its occasions, on the scale of `sd`.
    groups
        Column, such as a study or a site -> starting SD between its groups of subjects, on the scale of `sd`.
    fixed
        Whether to fix the typical value at `start`.
    fixed_sd
        Whether to fix the between-subject SD at `sd`.

    Returns
    -------
    ParameterDeclaration
        The default value for an argument of a model function. Inside the function, the argument is an expression.

    Raises
    ------
    ModelError
        Unless `low < start < high` with finite bounds, or if an SD is negative or not finite.
    """
    if not -math.inf < low < high < math.inf:
        raise ModelError(
            f"low={low!r} and high={high!r} must be finite, with low below high. "
            "For one bound, use mo.Real or mo.LogNormal."
        )
    return _create_declaration("logit", start, (low, high), fixed, sd, between, fixed_sd, groups)


def Real(start: float, *, low: float = -math.inf, high: float = math.inf, fixed: bool = False) -> ParameterDeclaration:
    """Declare a parameter with no random effect, and with any bounds.

    Parameters
    ----------
    start
        The starting value, in the parameter's unit. It may equal a bound only if `fixed`.
    low
        The lower bound. By default there is none.
    high
        The upper bound. By default there is none.
    fixed
        Whether to fix the value at `start`.

    Returns
    -------
    ParameterDeclaration
        The default value for an argument of a model function. Inside the function, the argument is an expression.

    Raises
    ------
    ModelError
        If `start` is not a finite number between `low` and `high`.
    """
    return _create_declaration(select_scale(low, high), start, (low, high), fixed, 0.0, None, False)


def Positive(start: float, *, fixed: bool = False) -> ParameterDeclaration:
    """Declare a positive parameter with no random effect.

    Parameters
    ----------
    start
        The starting value, on the natural scale. It may be 0 only if `fixed`.
    fixed
        Whether to fix the value at `start`.

    Returns
    -------
    ParameterDeclaration
        The default value for an argument of a model function. Inside the function, the argument is an expression.

    Raises
    ------
    ModelError
        If `start` is out of range or not a number.
    """
    return LogNormal(start, 0.0, fixed=fixed)


def Fraction(start: float, *, low: float = 0.0, high: float = 1.0, fixed: bool = False) -> ParameterDeclaration:
    """Declare a bounded parameter with no random effect.

    Parameters
    ----------
    start
        The starting value, on the natural scale. It may equal a bound only if `fixed`.
    low
        The finite lower bound, on the natural scale.
    high
        The finite upper bound, on the natural scale.
    fixed
        Whether to fix the value at `start`.

    Returns
    -------
    ParameterDeclaration
        The default value for an argument of a model function. Inside the function, the argument is an expression.

    Raises
    ------
    ModelError
        If `start` is out of range, a bound is not finite, or `low` is not below `high`.
    """
    return LogitNormal(start, 0.0, low=low, high=high, fixed=fixed)
