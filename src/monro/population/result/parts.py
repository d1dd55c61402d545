"""The parts of a fit's result."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from monro.population.result.groups import GroupEffects

ARRIVED, NOT_ARRIVED, INTERRUPTED = "arrived", "not arrived", "interrupted"


@dataclass(frozen=True)
class Estimate:
    """One parameter's estimate. What is undefined (for a fixed, boundary or inseparable parameter) is NaN.

    Attributes
    ----------
    value
        The estimate: a typical value on the natural scale, an SD on the scale of its effect, or a correlation.
    se
        The standard error, from the observed information or the sandwich, in the units of `value`.
    low
        The lower limit of the 95% interval. It is Wald's, on the log or logit scale where there is one, if the
        log-likelihood is quadratic there; otherwise it is likelihood-based, and may be the parameter's bound.
    high
        The upper limit of that interval.
    mc_error
        The Monte Carlo standard error: how much `value` would change with another seed. It is 0 except with SAEM.
    distance
        The last measured distance to the maximum, in standard errors.
    """

    value: float
    se: float = math.nan
    low: float = math.nan
    high: float = math.nan
    mc_error: float = math.nan
    distance: float = math.nan


@dataclass(frozen=True)
class OtherMaximum:
    """A different maximum, at which another start ended.

    Attributes
    ----------
    values
        The parameters there, by label, on the natural scale.
    excess
        Its -2LL minus that of the chosen maximum, on the subjects that both were last tried on.
    subjects
        The number of those subjects.
    mirrored
        Whether it has absorption and elimination exchanged (flip-flop). Then `excess` may be negative, as it may
        be where a mixture's classes have their names exchanged.
    """

    values: Mapping[str, float]
    excess: float
    subjects: int
    mirrored: bool


@dataclass(frozen=True)
class ExactDistance:
    """How far an approximate method's estimates are from the maximum of the exact likelihood.

    Attributes
    ----------
    distances
        The signed distance from each free parameter's estimate to that maximum, in standard errors, by label.
    error
        The largest Monte Carlo error of a distance.
    minus_2_log_likelihood
        The exact -2LL at the estimates.
    minus_2_log_likelihood_error
        Its Monte Carlo standard error.
    decrease
        How much lower the exact -2LL is at its maximum.
    is_local
        Whether the search for the maximum arrived. If not, `distances` are NaN and `decrease` is a lower bound.
    """

    distances: Mapping[str, float]
    error: float
    minus_2_log_likelihood: float
    minus_2_log_likelihood_error: float
    decrease: float
    is_local: bool


@dataclass(frozen=True, eq=False)
class Effects:
    """Each subject's random effects, conditional on its data, as deviations on the normal scale.

    Rows follow `data.ids`. A subject with no observations has the population's distribution.

    Attributes
    ----------
    names
        The effects, such as `"cl"`, or `"cl|OCC[1]"` for an occasion's.
    modes
        The conditional modes, (subjects, effects).
    means
        The conditional means, (subjects, effects).
    covariances
        The conditional covariance matrices, (subjects, effects, effects).
    contributions
        Each subject's part of -2LL.
    population
        The covariance matrix between subjects, (effects, effects).
    class_probabilities
        In a mixture, the posterior probabilities (subjects, classes). The modes, means and covariances are then those
        in each subject's most probable class.
    groups
        The effects above the subject, if the model has any. A subject's own effects are deviations from its groups'.
    """

    names: tuple[str, ...]
    modes: NDArray[np.float64]
    means: NDArray[np.float64]
    covariances: NDArray[np.float64]
    contributions: NDArray[np.float64]
    population: NDArray[np.float64]
    class_probabilities: NDArray[np.float64] | None = None
    groups: GroupEffects | None = None

    @property
    def classes(self) -> NDArray[np.int64] | None:
        """In a mixture, the index of each subject's most probable class."""
        return None if self.class_probabilities is None else self.class_probabilities.argmax(axis=1)


@dataclass(frozen=True)
class ClassRemoval:
    """How a mixture fits without one of its classes.

    Attributes
    ----------
    name
        The class.
    increase
        How much higher -2LL is, after the other classes have been fitted again.
    parameter_count
        The number of parameters that the removal saves.
    """

    name: str
    increase: float
    parameter_count: int


@dataclass(frozen=True, eq=False)
class History:
    """The path of a fit, with one element per iteration. What was not measured is NaN.

    Attributes
    ----------
    phases
        `"explore"`, `"approach"`, `"check"` or `"classic"`.
    gains
        The gain of each iteration; 0 for a rejected scoring step and for a check that may not move.
    values
        The free parameters on the natural scale, (iterations, parameters).
    deviances
        The estimates of -2LL.
    distances
        The estimated distances to the maximum, in standard errors.
    """

    phases: tuple[str, ...]
    gains: NDArray[np.float64]
    values: NDArray[np.float64]
    deviances: NDArray[np.float64]
    distances: NDArray[np.float64]
