"""The true parameters under which a design is evaluated."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from monro.allocation.design import MAX_ARM_COUNT, Design
from monro.allocation.labels import MAX_OUTCOME_MAGNITUDE, normalise_label, validate_label
from monro.errors import InputError
from monro.storage.schema import JsonObject
from monro.validation import set_frozen_fields, validate_integer, validate_real

# On the scale of log odds or log hazards. The intercepts that give the marginal rates are tabulated over a fixed range.
MAX_LOG_EFFECT = 10.0

# (variable's name, one number per level) pairs.
LevelValues: TypeAlias = tuple[tuple[str, tuple[float, ...]], ...]
LevelValuesLike: TypeAlias = Mapping[str, float | Iterable[float]] | Iterable[tuple[str, float | Iterable[float]]]


def _validate_arm_values(
    name: str,
    values: float | Iterable[float] | None,
    arm_count: int = 0,
    **limits: float,
) -> tuple[float, ...]:
    """Return one number per arm, within the `limits` of `validate_real`. With `arm_count`, one is broadcast."""
    lower_limit = {} if "at_least" in limits else {"above": -MAX_OUTCOME_MAGNITUDE}
    limits = lower_limit | {"below": MAX_OUTCOME_MAGNITUDE} | limits
    items = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if arm_count and len(items) not in (1, arm_count):
        raise InputError(f"There are {arm_count} arms and {len(items)} values of the {name}; give one, or one per arm.")
    numbers = [validate_real(f"The {name} of arm {k}", item, **limits) for k, item in enumerate(items, 1)]
    return tuple(numbers * arm_count if arm_count and len(numbers) == 1 else numbers)


def _validate_level_values(
    argument: str, values: LevelValuesLike | None, min_value: float, limit: float
) -> LevelValues:
    try:
        items = list((values if isinstance(values, Mapping) else dict(values or ())).items())
    except (TypeError, ValueError):
        raise InputError(f"The {argument} are {values!r:.60}; give a mapping, as in {{'site': [1, 2]}}.") from None
    validated = []
    for name, numbers in items:
        if isinstance(numbers, Mapping):
            raise InputError(f"The {argument} of {name} are a mapping; give a list, in the order of the levels.")
        label, row = f"A value of {name} in the {argument}", numbers if isinstance(numbers, Iterable) else [numbers]
        validated.append(
            (
                validate_label(f"A name in the {argument}", name),
                tuple(validate_real(label, number, at_least=min_value, below=limit) for number in row),
            )
        )
    return tuple(validated)


def _format_values(values: Iterable[float]) -> str:
    return ", ".join(f"{value:g}" for value in values)


@dataclass(frozen=True, init=False)
class Scenario:
    """The true outcome distributions of the arms, and how outcomes are delayed or lost.

    Parameters
    ----------
    rates
        For binary outcomes, each arm's success probability at the first patient, in [0, 1].
    means
        For normal outcomes, each arm's mean at the first patient.
    sds
        For normal outcomes, the standard deviations: one for all arms, or one per arm.
    trend
        The linear change of the rate, mean or median from the first patient to the last: one, or one per arm.
    delay
        The mean number of patients enrolled while an outcome is pending. Delays are exponentially distributed.
    fixed_delay
        If True, every delay equals `delay`, which must be an integer.
    missing
        The fraction of outcomes that are missing completely at random, in [0, 1).
    dropout
        The probability that a patient drops out: one for all arms, or one per arm. The outcome is then missing. For
        time-to-event outcomes it is the probability per unit of time, and the outcome is censored.
    medians
        For time-to-event outcomes, each arm's median time at the first patient. The times are exponential.
    accrual
        For time-to-event outcomes, the mean number of patients enrolled per unit of time, as a Poisson process.
    follow_up
        For time-to-event outcomes, the time after the last enrolment at which the trial ends, if it has not reached
        the design's `events`. None sets no limit.
    prevalences
        By the name of a factor, the relative frequency of each level; by default equal. Variables are independent, and
        a numeric covariate is standard normal.
    baseline_effects
        By the name of a variable, the effect of each level, or that of one SD of a numeric covariate: on the log odds,
        the mean or the log hazard. `rates` and `means` remain averages over all patients, `sds` exclude these effects,
        and `medians` are those at the average log hazard.

    Raises
    ------
    InputError
        Unless exactly one of `rates`, `means` with `sds`, or `medians` with `accrual` is given; or if a value is out of
        range.
    """

    rates: tuple[float, ...] | None
    means: tuple[float, ...] | None
    sds: tuple[float, ...] | None
    trend: tuple[float, ...]
    delay: float
    fixed_delay: bool
    missing: float
    dropout: tuple[float, ...] | None = None
    medians: tuple[float, ...] | None = None
    accrual: float | None = None
    follow_up: float | None = None
    prevalences: LevelValues = ()
    baseline_effects: LevelValues = ()

    def __init__(
        self,
        rates: Iterable[float] | None = None,
        means: Iterable[float] | None = None,
        sds: float | Iterable[float] | None = None,
        trend: float | Iterable[float] = 0.0,
        delay: float = 0.0,
        fixed_delay: bool = False,
        missing: float = 0.0,
        *,
        dropout: float | Iterable[float] | None = None,
        medians: Iterable[float] | None = None,
        accrual: float | None = None,
        follow_up: float | None = None,
        prevalences: LevelValuesLike | None = None,
        baseline_effects: LevelValuesLike | None = None,
    ) -> None:
        kind_count = sum(values is not None for values in (rates, means, medians))
        if kind_count != 1 or (means is None) != (sds is None) or (medians is None) != (accrual is None):
            raise InputError(
                "A scenario needs either rates (binary outcomes), or means and sds (normal outcomes), or medians and "
                "accrual (time-to-event outcomes)."
            )
        is_binary, min_positive = rates is not None, 1 / MAX_OUTCOME_MAGNITUDE
        name = "rate" if is_binary else "median" if means is None else "mean"
        if is_binary:
            initial_means = _validate_arm_values(name, rates, above=-math.inf, below=math.inf)
        elif means is None:
            initial_means = _validate_arm_values(name, medians, above=0)
        else:
            initial_means = _validate_arm_values(name, means)
        max_effect = MAX_LOG_EFFECT if means is None else MAX_OUTCOME_MAGNITUDE
        arm_count = validate_integer(f"The number of {name}s, one per arm,", len(initial_means), 2, MAX_ARM_COUNT)
        set_frozen_fields(
            self,
            rates=initial_means if is_binary else None,
            means=None if means is None else initial_means,
            sds=None if sds is None else _validate_arm_values("SD", sds, arm_count, above=min_positive),
            trend=_validate_arm_values("trend", trend, arm_count),
            delay=validate_real("The delay", delay, at_least=0),
            fixed_delay=fixed_delay,
            missing=validate_real("The missing fraction", missing, at_least=0, below=1),
            dropout=None
            if dropout is None
            else _validate_arm_values("dropout", dropout, arm_count, at_least=0, below=1),
            medians=None if medians is None else initial_means,
            accrual=None if accrual is None else validate_real("The accrual", accrual, above=min_positive),
            follow_up=None if follow_up is None else validate_real("The follow-up", follow_up, at_least=0),
            prevalences=_validate_level_values("prevalences", prevalences, 0, MAX_OUTCOME_MAGNITUDE),
            baseline_effects=_validate_level_values("baseline effects", baseline_effects, -max_effect, max_effect),
        )
        self._validate_times()
        if fixed_delay:
            validate_integer("A fixed delay", self.delay, 0)
        for k, (rate, change) in enumerate(zip(initial_means, self.trend, strict=True) if is_binary else (), 1):
            if not 0 <= rate <= 1:
                raise InputError(f"The rate of arm {k} is {rate:g}; it must lie between 0 and 1 (70% is 0.7).")
            if not -1e-12 <= rate + change <= 1 + 1e-12:
                raise InputError(f"A trend of {change:g} takes arm {k} from {rate:g} out of the range 0 to 1.")

    def _validate_times(self) -> None:
        if self.medians is None:
            if self.follow_up is not None:
                raise InputError("The follow-up is for time-to-event outcomes; for others give delay.")
            return
        if self.delay or self.missing:
            raise InputError("Time-to-event outcomes take no delay or missing fraction; give dropout to censor them.")
        for k, (median, change) in enumerate(zip(self.medians, self.trend, strict=True), 1):
            if median + change <= 0:
                raise InputError(f"A trend of {change:g} takes the median of arm {k} from {median:g} to 0 or below.")

    @property
    def outcome(self) -> str:
        """The type of the outcomes, as in `Design`."""
        return "binary" if self.rates else "normal" if self.means else "time-to-event"

    @property
    def parameter_name(self) -> str:
        """The argument that has the true value of each arm: `"rates"`, `"means"` or `"medians"`."""
        return "rates" if self.rates else "means" if self.means else "medians"

    @property
    def has_dropout(self) -> bool:
        """Whether any arm has a positive `dropout`."""
        return any(self.dropout or ())

    @property
    def is_binary(self) -> bool:
        """Whether the outcomes are binary."""
        return self.rates is not None

    @property
    def arm_count(self) -> int:
        """The number of arms."""
        return len(self.trend)

    @property
    def initial_means(self) -> NDArray[np.float64]:
        """The rates, means or medians at the first patient."""
        return np.array(getattr(self, self.parameter_name))

    @property
    def average_means(self) -> NDArray[np.float64]:
        """The rates or means averaged over the trial, which are the true values for bias and coverage."""
        return np.asarray(self.initial_means + np.array(self.trend) / 2)

    @property
    def has_pending_outcomes(self) -> bool:
        """Whether an outcome can be unobserved when the next patient is enrolled."""
        return bool(self.delay or self.missing or self.has_dropout)

    @property
    def has_trend(self) -> bool:
        """Whether any rate or mean changes during the trial."""
        return any(self.trend)

    def to_dict(self) -> JsonObject:
        """Return the scenario as JSON data.

        Returns
        -------
        dict
            The fields that are neither None nor empty.
        """
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values |= {name: dict(values[name]) or None for name in ("prevalences", "baseline_effects")}
        return {name: value for name, value in values.items() if value is not None}

    def __str__(self) -> str:
        means = f"{self.parameter_name} {_format_values(self.initial_means)}"
        return "; ".join([means, *describe_conditions(self)])


ScenarioLike: TypeAlias = Scenario | Iterable[float]


def describe_conditions(scenario: Scenario) -> list[str]:
    """Return a phrase for each setting of `scenario` other than the arms' rates, means or medians."""
    trend = scenario.trend[:1] if len(set(scenario.trend)) == 1 else scenario.trend
    phrases = {
        f"SDs {_format_values(scenario.sds or ())}": scenario.sds,
        f"trend {_format_values(trend)}": scenario.has_trend,
        f"{'fixed' if scenario.fixed_delay else 'mean'} delay {scenario.delay:g}": scenario.delay,
        f"{100 * scenario.missing:g}% missing": scenario.missing,
        f"dropout {_format_values(scenario.dropout or ())}": scenario.has_dropout,
        f"accrual {scenario.accrual or 0:g}": scenario.accrual,
        f"follow-up {scenario.follow_up or 0:g}": scenario.follow_up is not None,
        **{f"prevalences of {name} {_format_values(values)}": True for name, values in scenario.prevalences},
        **{f"effects of {name} {_format_values(values)}": True for name, values in scenario.baseline_effects},
    }
    return [phrase for phrase, is_present in phrases.items() if is_present]


def describe_reversed_effect(design: Design, scenario: Scenario) -> str | None:
    """Return a message if the arms differ only in the direction that a one-sided design does not test."""
    advantages = design.direction * (scenario.average_means[1:] - scenario.average_means[0])
    if design.sided == 2 or advantages.max() > 0 or not advantages.any():
        return None
    return (
        f"With {scenario} no arm is better than the control, so a one-sided test has no power. Give the control "
        "first, and check whether higher or lower outcomes are better."
    )


def convert_to_scenario(scenario: ScenarioLike) -> Scenario:
    return scenario if isinstance(scenario, Scenario) else Scenario(scenario)


def validate_scenario(design: Design, scenario: ScenarioLike) -> Scenario:
    """Return `scenario`, or the scenario of a list of rates, if its outcome type and arms match `design`."""
    scenario = convert_to_scenario(scenario)
    if scenario.outcome != design.outcome:
        arguments = "medians=..., accrual=..." if design.is_time_to_event else "means=..., sds=..."
        remedy = f"give the design outcome={scenario.outcome!r}" if design.is_binary else f"give Scenario({arguments})"
        raise InputError(f"The design has {design.outcome} outcomes and the scenario has {scenario}; {remedy}.")
    if scenario.arm_count != design.arm_count:
        raise InputError(f"The design has {design.arm_count} arms and the scenario has {scenario.arm_count}.")
    list_true_variables(design, scenario)
    return scenario


class TrueVariable(NamedTuple):
    """A baseline variable's probability and centred effect per level. A numeric one has only a slope."""

    probabilities: NDArray[np.float64]
    effects: NDArray[np.float64]


def list_true_variables(design: Design, scenario: Scenario) -> list[TrueVariable]:
    """Return the variables of `design`, and then those that only `scenario` has, which affect just the outcomes."""
    prevalences, effects = (
        {normalise_label(name): values for name, values in pairs}
        for pairs in (scenario.prevalences, scenario.baseline_effects)
    )
    level_counts = {name: len(levels) for name, levels in design.baseline.variables}
    unmentioned_names = [name for name in level_counts if normalise_label(name) not in prevalences | effects]
    for name, values in (*scenario.prevalences, *scenario.baseline_effects):
        if normalise_label(name) not in map(normalise_label, level_counts):
            if unmentioned_names:  # The name may be one of these, misspelt.
                raise InputError(
                    f"The scenario has the variable {name!r}, which the design lacks, and omits the design's "
                    f"{', '.join(unmentioned_names)}. Correct the name, or list every variable of the design too."
                )
            level_counts[name] = len(values) if len(values) > 1 else 0
    variables = []
    for name, level_count in level_counts.items():
        weights = np.array(prevalences.get(normalise_label(name), [1.0] * level_count))
        level_effects = np.array(effects.get(normalise_label(name), [0.0] * max(level_count, 1)))
        if not level_count and (len(weights) or len(level_effects) != 1):
            raise InputError(f"The covariate {name} is numeric; give it one effect, per SD, and no prevalences.")
        if level_count:
            if len(weights) != level_count or len(level_effects) != level_count or not weights.any():
                raise InputError(
                    f"The factor {name} has {level_count} levels; give that many effects, and that many prevalences "
                    "that are not all 0."
                )
            weights = weights / weights.sum()
            level_effects = level_effects - weights @ level_effects
        variables.append(TrueVariable(weights, level_effects))
    return variables
