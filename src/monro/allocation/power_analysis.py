"""The number of patients that gives a required power."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from monro.allocation.characteristics import EvaluationMethod
from monro.allocation.design import MAX_PATIENT_COUNT, Design, apply_level, make_fair_coin_design
from monro.allocation.display import TextResult, format_decimals
from monro.allocation.inference import TEST_TITLES, compute_normal_critical_value, parse_test_name, validate_level
from monro.allocation.looks import compute_min_outcome_count
from monro.allocation.power_estimation import PowerEstimator
from monro.allocation.rules import Rule
from monro.allocation.scenario import ScenarioLike, convert_to_scenario, describe_reversed_effect, validate_scenario
from monro.errors import InputError
from monro.storage.schema import JsonObject
from monro.validation import validate_real

DEFAULT_SAMPLE_SIZE_RUN_COUNT = 5000
# At the 5% level, this many re-randomisations lose about one percentage point of power against the analysis's 99,999.
_RERUN_COUNT_AT_5_PERCENT = 199
# After this many evaluations, the search bisects instead of extrapolating.
_MAX_EXTRAPOLATION_COUNT = 5


@dataclass(frozen=True)
class SampleSize(TextResult):
    """The result of `sample_size`.

    With binary outcomes, power is not strictly monotone in the size. An exact result is a size that has the required
    power while one patient fewer does not.

    Attributes
    ----------
    design
        The design with the required number of patients.
    power
        Its power.
    mc_error
        The Monte Carlo standard error of `power`; 0 after an exact evaluation.
    fair_coin
        The number of patients that complete randomisation needs.
    test
        The name of the test.
    method
        The number of runs per evaluation, the seed and the significance level.
    """

    design: Design
    power: float
    mc_error: float
    fair_coin: int
    test: str
    method: EvaluationMethod

    @property
    def patients(self) -> int:
        """The required number of patients."""
        return self.design.patients

    def to_dict(self) -> JsonObject:
        """Return the result as JSON data.

        Returns
        -------
        dict
            The entry `sample_size` of `monro trial --json`.
        """
        values = {name: getattr(self, name) for name in ("patients", "power", "mc_error", "fair_coin", "test")}
        return values | self.method.to_dict()

    def __str__(self) -> str:
        return (
            f"{self.patients:,} patients give the {TEST_TITLES[self.test]} test a power of "
            f"{format_decimals(self.power, 3, self.mc_error)}. A fair coin needs {self.fair_coin:,}."
        )


class _PowerAtSize(NamedTuple):
    patient_count: int
    power: float
    mc_error: float


def sample_size(
    design: Design | Rule | str,
    scenario: ScenarioLike,
    power: float = 0.8,
    *,
    test: str = "rerandomisation",
    runs: int | None = DEFAULT_SAMPLE_SIZE_RUN_COUNT,
    seed: int = 1,
    level: float | None = None,
    reruns: int | None = None,
    threads: int | None = None,
) -> SampleSize:
    """Find the number of patients that gives a test the required power, for a design and for a fair coin.

    Parameters
    ----------
    design
        A design, whose number of patients is ignored, or a rule or its text form.
    scenario
        The alternative hypothesis: a `Scenario`, or one success rate per arm.
    power
        The required power, above `level` and below 1.
    test
        `"rerandomisation"`, `"sequential"`, `"score"` or `"wald"`.
    runs
        The precision of the power, as a number of simulated trials; the default determines the size to about 2%. None
        evaluates exactly, which needs the score or Wald test.
    seed
        The seed of the simulation.
    level
        The significance level; None gives that of `design`, or 0.05 for a rule.
    reruns
        The number of re-randomisations within each simulated trial. None gives `10 / level - 1`, rounded up.
    threads
        The number of threads; None uses every available core. The result does not depend on it.

    Returns
    -------
    SampleSize
        The sizes, and the power at the design's size.

    Raises
    ------
    InputError
        If `power` needs more than 100,000 patients, or for the reasons of `evaluate`.
    """
    if not isinstance(design, Design):
        scenario = convert_to_scenario(scenario)
        design = Design(design, scenario.arm_count, scenario.arm_count, scenario.outcome)
    scenario, test = validate_scenario(design, scenario), parse_test_name(test, design.is_monitored)
    design = apply_level(design, level)
    level = design.level
    power = validate_real("The required power", power, above=level, below=1)
    rerun_count = reruns or choose_rerun_count(level)
    method = EvaluationMethod(runs, seed, level, rerun_count if test == "rerandomisation" else 0)

    # The normal approximation under equal allocation gives the first size to evaluate.
    means = scenario.average_means
    outcome_variance = np.mean(np.square(scenario.sds)) if scenario.sds else means.mean() * (1 - means.mean())
    if design.is_time_to_event:
        if (design.events or 1) > 1:
            raise InputError(
                f"The design ends at {design.events} events, which fixes its power. To find a sample size, give the "
                "events as a fraction of the patients, such as 0.7."
            )
        means, outcome_variance = np.log(means), 1 / (design.events or 1)  # Schoenfeld's formula.
    required_signal = _compute_noncentrality(power, design) ** 2 * outcome_variance
    signal_per_patient = means.var() * (1 - scenario.missing)
    if np.ptp(means) == 0 or required_signal > signal_per_patient * MAX_PATIENT_COUNT:
        raise InputError(
            f"With {scenario} the arms differ too little: a power of {power:g} would need over "
            f"{MAX_PATIENT_COUNT:,} patients."
        )
    if message := describe_reversed_effect(design, scenario):
        raise InputError(message)
    results = []
    for candidate in (design, make_fair_coin_design(design)):
        initial_size = float(required_signal / signal_per_patient)
        estimator = PowerEstimator(candidate, scenario, test, method, threads)
        if estimator.proxy:
            initial_size = _search_size(estimator.proxy, power, initial_size).patient_count
        results.append(_search_size(estimator, power, initial_size))
    result, fair_coin_result = results
    sized_design = replace(design, patients=result.patient_count)
    return SampleSize(sized_design, result.power, result.mc_error, fair_coin_result.patient_count, test, method)


def choose_rerun_count(level: float, is_null: bool = False) -> int:
    """Return the number of re-randomisations that puts as many ranks in the rejection region as 199 do at 5%.

    The type I error does not depend on that number, so with `is_null` a tenth as many serve.
    """
    rank_count = (_RERUN_COUNT_AT_5_PERCENT + 1) // (10 if is_null else 1)
    return math.ceil(rank_count * 0.05 / validate_level(level) - 1e-9) - 1


def _compute_noncentrality(power: float, design: Design) -> float:
    """Return the mean of a normal statistic with this `power`, at least 0.3. It is proportional to sqrt(patients)."""
    critical_value = compute_normal_critical_value(design.level * (3 - design.sided))
    return max(critical_value + NormalDist().inv_cdf(min(max(power, 1e-9), 1 - 1e-9)), 0.3)


def _search_size(estimator: PowerEstimator, required_power: float, initial_size: float) -> _PowerAtSize:
    """Narrow a bracket on the size: to one patient if the power is exact, otherwise to about the Monte Carlo error."""
    design, relative_tolerance = estimator.design, estimator.size_tolerance
    required_noncentrality = _compute_noncentrality(required_power, design)
    # `lower_size` has too little power, and `upper_size` enough if `best` is set.
    lower_size, upper_size = design.arm_count * max(design.burn_in or 0, 1) - 1, MAX_PATIENT_COUNT + 1
    if design.looks:
        min_size = compute_min_outcome_count(design.looks, design.arm_count) / (design.events or 1)
        lower_size = max(lower_size, math.ceil(min_size) - 1)
    best: _PowerAtSize | None = None
    next_size, evaluation_count = initial_size, 0
    while upper_size - lower_size > (max(1, relative_tolerance * upper_size) if best else 1):
        size = int(np.clip(round(next_size), lower_size + 1, upper_size - 1))
        (power, mc_error), evaluation_count = estimator.estimate_power(size), evaluation_count + 1
        next_size = size * min((required_noncentrality / _compute_noncentrality(power, design)) ** 2, 4)
        if power >= required_power:
            upper_size, best = size, _PowerAtSize(size, power, mc_error)
            next_size *= 1 - relative_tolerance / 2
        else:
            lower_size = size
            next_size *= 1 + relative_tolerance / 2
        if evaluation_count > _MAX_EXTRAPOLATION_COUNT:
            growth = 0.02 * 2 ** (evaluation_count - _MAX_EXTRAPOLATION_COUNT)
            next_size = (lower_size + upper_size) / 2 if best else lower_size * (1 + growth)
    if best is None:
        raise InputError(
            f"{design.rule} does not reach a power of {required_power:g} with {MAX_PATIENT_COUNT:,} patients."
        )
    return best
