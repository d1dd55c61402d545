"""The results of evaluating a design: its operating characteristics, and its type I error along the null line."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import overload

import numpy as np
from numpy.typing import NDArray

from monro.allocation.asymptotics import Theory, format_theory_rows, theory
from monro.allocation.boundary_table import tabulate_boundaries
from monro.allocation.design import Design
from monro.allocation.display import TextResult, format_decimals, format_text_table, format_warnings
from monro.allocation.inference import TEST_TITLES
from monro.allocation.metrics import EvaluatedMetrics
from monro.allocation.scenario import Scenario, describe_reversed_effect
from monro.allocation.simulation import validate_seed
from monro.errors import InputError
from monro.storage.schema import JsonObject
from monro.validation import set_frozen_fields, validate_integer

# The weighted estimates depend on the order of the patients, so an exact evaluation simulates them this many times.
EFFECT_RUN_COUNT = 40_000


@dataclass(frozen=True)
class EvaluationMethod:
    """How a result was computed.

    Parameters
    ----------
    runs
        The number of simulated trials, or None for an exact evaluation.
    seed
        The seed of the simulation.
    level
        The significance level of the tests.
    reruns
        The number of re-randomisations within each simulated trial; 0 omits that test.

    Raises
    ------
    InputError
        If a value is out of range, or `reruns` is positive without `runs`.
    """

    runs: int | None = None
    seed: int = 1
    level: float = 0.05
    reruns: int = 0

    def __post_init__(self) -> None:
        set_frozen_fields(
            self,
            seed=validate_seed(self.seed),
            reruns=validate_integer("The number of re-randomisations", self.reruns, 0),
        )
        if self.runs is not None:
            set_frozen_fields(self, runs=validate_integer("The number of runs", self.runs, 2))
        elif self.reruns:
            raise InputError("The re-randomisation test has no exact evaluation; give a number of runs.")

    def to_dict(self) -> JsonObject:
        """Return the method as JSON data.

        Returns
        -------
        dict
            `method` (`"exact"` or `"simulation"`) and `level`; for a simulation also `runs`, `seed` and `reruns`.
        """
        simulation = {"runs": self.runs, "seed": self.seed, "reruns": self.reruns} if self.runs else {}
        return {"method": "simulation" if self.runs else "exact", "level": self.level, **simulation}

    def __str__(self) -> str:
        if self.runs is None:
            return f"exact; a value with +- is from {EFFECT_RUN_COUNT:,} simulated trials, seed {self.seed}"
        reruns = f", each re-randomised {self.reruns:,} times" if self.reruns else ""
        return f"{self.runs:,} simulated trials{reruns}, seed {self.seed}; +- is one Monte Carlo error"


@dataclass(frozen=True)
class Characteristics(EvaluatedMetrics):
    """The operating characteristics of a design under one scenario. It has all attributes of `EvaluatedMetrics`.

    Attributes
    ----------
    fair_coin
        The same metrics under complete randomisation.
    design
        The evaluated design.
    scenario
        The true parameters.
    method
        The number of runs, the seed and the significance level.
    """

    fair_coin: EvaluatedMetrics
    design: Design
    scenario: Scenario
    method: EvaluationMethod

    @cached_property
    def theory(self) -> Theory:
        """The asymptotic theory of the design under the scenario."""
        return theory(self.design, self.scenario)

    @property
    def warnings(self) -> list[str]:
        """Those of `theory`, and one if the scenario's effect is opposite to the direction of a one-sided test."""
        return list(filter(None, [describe_reversed_effect(self.design, self.scenario), *self.theory.warnings]))

    def to_dict(self) -> JsonObject:
        return super().to_dict() | {
            "fair_coin": self.fair_coin.to_dict(),
            "theory": self.theory.to_dict(),
            "design": self.design.to_dict(),
            "scenario": self.scenario.to_dict(),
            **({"boundaries": tabulate_boundaries(self.design).to_dict()} if self.design.looks else {}),
            **self.method.to_dict(),
        }

    def __str__(self) -> str:
        theory_table = format_text_table(format_theory_rows(self.theory, self.design.patients))
        sections = [
            f"Design: {self.design}\nScenario: {self.scenario}\nMethod: {self.method}",
            str(tabulate_boundaries(self.design)) if self.design.looks else "",
            format_text_table(format_characteristics_rows(self)),
            theory_table and f"Asymptotic theory\n{theory_table}",
            "\n".join(format_warnings(self.warnings)),
        ]
        return "\n\n".join(filter(None, sections))


def _list_look_rows(design: Design) -> list[tuple[str, str, int | None, int]]:
    """Return the row specifications of `format_characteristics_rows` for the interim looks."""
    schedule = design.look_schedule
    rows: list[tuple[str, str, int | None, int]] = [
        ("Patients", "patients_mean", None, 1),
        ("SD of patients", "patients_sd", None, 1),
    ]
    if schedule.look_count == 1:
        return rows if design.events else []
    for k, count in enumerate(schedule.outcome_counts):
        rows.append((f"Ends at look {k + 1} ({count:,} {design.count_unit})", "stop_probability", k, 4))
        rows.append((f"Ends at look {k + 1} with a rejection", "stop_with_rejection", k, 4))
    if design.arm_count > 2 and (schedule.futility or schedule.looks.max_arms):
        rows += [(f"Arm {name} is dropped", "dropped", k, 4) for k, name in enumerate(design.arm_names[1:])]
    return rows


def format_characteristics_rows(result: Characteristics) -> list[list[str]]:
    """Return a header, and one row per metric with the values of the design and of the fair coin."""
    names, level, scenario = result.design.arm_names, result.method.level, result.scenario
    template = "log HR {} : {}" if result.design.is_time_to_event else "{} - {}"
    effects = [template.format(name, names[0]) for name in names[1:]]
    compared_effects = list(enumerate(effects)) if len(effects) > 1 else []
    confidence = 100 - 100 * level * (3 - result.design.sided)
    rejection_title = "Type I error" if np.ptp(scenario.initial_means) == np.ptp(scenario.trend) == 0 else "Power"
    outcome_scale = min(scenario.sds) if scenario.sds else 1
    outcome_decimals = int(np.clip(4 - np.floor(np.log10(outcome_scale) + 0.5), 0, 15))
    # The proportions of two arms have the same SD.
    sd_names = names[:1] if len(names) == 2 else names
    # (title, attribute, index or key within it, decimal count)
    row_specs: list[tuple[str, str, int | str | None, int]] = [
        *((f"Share on {name}", "share", k, 4) for k, name in enumerate(names)),
        *((f"SD of the share on {name}", "share_sd", k, 4) for k, name in enumerate(sd_names)),
        *_list_look_rows(result.design),
        ("Events", "events_mean", None, 2),
        ("Duration", "duration_mean", None, 2),
        ("Failures", "failures", None, 2),
        ("SD of failures", "failures_sd", None, 2),
        ("Mean response", "mean_response", None, outcome_decimals),
        ("SD of the mean response", "mean_response_sd", None, outcome_decimals),
        *(
            (f"{rejection_title}, {TEST_TITLES[test]} test at {100 * level:g}%", "reject", test, 4)
            for test in result.reject
        ),
        *((f"Rejection of {effect}, sequential test", "reject_by_arm", k, 4) for k, effect in compared_effects),
        *([("Family-wise error, sequential test", "familywise_error", None, 4)] if compared_effects else []),
        *((f"Bias on {name}", "bias", k, outcome_decimals) for k, name in enumerate(names) if result.bias),
        *((f"Bias of {effect}", "effect_bias", k, outcome_decimals) for k, effect in enumerate(effects)),
        *((f"Coverage of {effect}, {confidence:g}% interval", "coverage", k, 4) for k, effect in enumerate(effects)),
        *((f"Width of the interval of {x}", "interval_width", k, outcome_decimals) for k, x in enumerate(effects)),
        *((f"Coverage of {x}, unadjusted interval", "unadjusted_coverage", k, 4) for k, x in enumerate(effects)),
    ]

    def format_cell(metrics: EvaluatedMetrics, attribute: str, key: int | str | None, decimal_count: int) -> str:
        value, mc_error = getattr(metrics, attribute), getattr(metrics.mc_error, attribute)
        if key is not None:
            value, mc_error = value[key], mc_error[key]
        return format_decimals(value, decimal_count, mc_error)

    return [["", "This design", "Fair coin"]] + [
        [title, *(format_cell(metrics, attribute, key, decimal_count) for metrics in (result, result.fair_coin))]
        for title, attribute, key, decimal_count in row_specs
        if getattr(result, attribute) is not None
    ]


@dataclass(frozen=True, eq=False)
class TypeOneError(TextResult):
    """The type I error of each test along the null line, where all arms have the same rate or mean.

    Attributes
    ----------
    design
        The evaluated design.
    conditions
        The SDs, trend, delay and missing fraction of the null scenarios, as phrases.
    method
        The number of runs per point, the seed and the significance level.
    common
        The common rate or mean at each point, at the first patient.
    reject
        By test name, the rejection probability at each point.
    fair_coin
        The same under complete randomisation.
    """

    design: Design
    conditions: list[str]
    method: EvaluationMethod
    common: NDArray[np.float64]
    reject: dict[str, NDArray[np.float64]]
    fair_coin: dict[str, NDArray[np.float64]]

    @overload
    def mc_error(self, rejected: float) -> float: ...

    @overload
    def mc_error(self, rejected: NDArray[np.float64]) -> NDArray[np.float64]: ...

    def mc_error(self, rejected: float | NDArray[np.float64]) -> float | NDArray[np.float64]:
        """Compute the Monte Carlo standard error of rejection probabilities from this scan.

        Parameters
        ----------
        rejected
            One probability, or an array of them.

        Returns
        -------
        float or ndarray
            The binomial standard errors; 0 after an exact evaluation.
        """
        return np.sqrt(rejected * (1 - rejected) / self.method.runs) if self.method.runs else 0 * rejected

    @property
    def worst(self) -> dict[str, float]:
        """By test name, the maximum type I error over the points."""
        return {test: float(rates.max()) for test, rates in self.reject.items()}

    @property
    def warnings(self) -> list[str]:
        """A message for each large-sample test that exceeds its level by over 20% and over 3.5 Monte Carlo errors."""
        level = self.method.level
        return [
            f"The {TEST_TITLES[test]} test does not hold its level of {100 * level:g}% under this design: it reaches "
            f"{max_rate:.1%}. Analyse with the re-randomisation test."
            for test, max_rate in self.worst.items()
            if max_rate > max(1.2 * level, level + 3.5 * self.mc_error(level)) and test != "rerandomisation"
        ]

    def to_dict(self) -> JsonObject:
        """Return the result as JSON data.

        Returns
        -------
        dict
            The entry `type_one_error` of `monro trial --json`.
        """

        def encode_curves(curves: dict[str, NDArray[np.float64]]) -> JsonObject:
            return {
                "worst": {test: float(rates.max()) for test, rates in curves.items()},
                "reject": {test: rates.tolist() for test, rates in curves.items()},
                "mc_error": {test: self.mc_error(rates).tolist() for test, rates in curves.items()},
            }

        return {
            **encode_curves(self.reject),
            "common": self.common.tolist(),
            "fair_coin": encode_curves(self.fair_coin),
            "warnings": self.warnings,
            **self.method.to_dict(),
        }

    def __str__(self) -> str:
        return "\n".join([format_text_table(format_type_one_error_rows(self)), *format_warnings(self.warnings)])


def format_type_one_error_rows(scan: TypeOneError) -> list[list[str]]:
    """Return a header, and one row per test with the maximum type I error of the design and of the fair coin."""

    def format_maximum(rates: NDArray[np.float64]) -> str:
        location = f"{scan.design.parameter_name} {scan.common[rates.round(12).argmax()]:.3g}"
        return f"{format_decimals(rates.max(), 4, scan.mc_error(rates.max()))} at {location}"

    return [["Largest type I error", "This design", "Fair coin"]] + [
        [f"{TEST_TITLES[test]} test", format_maximum(rates), format_maximum(scan.fair_coin[test])]
        for test, rates in scan.reject.items()
    ]
