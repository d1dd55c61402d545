"""Several designs evaluated side by side, across scenarios."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from monro.allocation.characteristics import Characteristics, EvaluationMethod, format_characteristics_rows
from monro.allocation.design import Design
from monro.allocation.display import TextResult, format_text_table
from monro.allocation.evaluation import DesignEvaluator
from monro.allocation.labels import validate_label
from monro.allocation.metrics import EvaluatedMetrics
from monro.allocation.power_analysis import choose_rerun_count
from monro.allocation.power_estimation import PowerEstimator
from monro.allocation.scenario import Scenario, ScenarioLike, convert_to_scenario, validate_scenario
from monro.errors import InputError
from monro.storage.schema import JsonObject
from monro.validation import validate_integer

DesignsLike: TypeAlias = Mapping[str, Design] | Sequence[Design]
ScenariosLike: TypeAlias = Mapping[str, ScenarioLike] | Sequence[ScenarioLike] | ScenarioLike
DEFAULT_COMPARISON_RUN_COUNT = 40_000
MAX_DESIGN_COUNT = 12
_MIN_TEST_RUN_COUNT = 1000
_MAX_HEADING_LENGTH = 20
_Metrics = TypeVar("_Metrics", bound=EvaluatedMetrics)


class SummaryValue(NamedTuple):
    value: float
    mc_error: float


@dataclass(frozen=True)
class DesignComparison(TextResult):
    """The result of `compare_designs`.

    Attributes
    ----------
    designs
        The designs, by name.
    scenarios
        The scenarios, by name.
    results
        By scenario name and then design name, the operating characteristics. `reject` includes `"rerandomisation"`.
    runs
        The number of simulated trials of each design under each scenario.
    seed
        The seed, which all simulations share.
    """

    designs: dict[str, Design]
    scenarios: dict[str, Scenario]
    results: dict[str, dict[str, Characteristics]]
    runs: int
    seed: int

    def to_dict(self) -> JsonObject:
        """Return the result as JSON data.

        Returns
        -------
        dict
            The output of `monro compare-trials --json`. Its `results` are by scenario and then by design.
        """
        results = {
            scenario_name: {name: result.to_dict() for name, result in results.items()}
            for scenario_name, results in self.results.items()
        }
        return {"runs": self.runs, "seed": self.seed, "results": results}

    def __str__(self) -> str:
        # Long names would make the table too wide for a terminal, so the columns are then numbered.
        has_long_name = max(map(len, self.designs)) > _MAX_HEADING_LENGTH
        prefixes = [f"[{number}] " * has_long_name for number in range(1, len(self.designs) + 1)]
        header = ["", *(prefix.strip() or name for prefix, name in zip(prefixes, self.designs, strict=True))]
        sections = [
            "\n".join(f"{x}{name}: {design}" for x, (name, design) in zip(prefixes, self.designs.items(), strict=True)),
            *(
                f"{name}: {self.scenarios[name]}\n{format_text_table([header, *format_comparison_rows(results)[1:]])}"
                for name, results in self.results.items()
            ),
            f"{self.runs:,} simulated trials each, seed {self.seed}; +- is one Monte Carlo error.",
        ]
        return "\n\n".join(sections)


def format_comparison_rows(results: Mapping[str, Characteristics]) -> list[list[str]]:
    """Return a header, and one row for each metric of any design, with a dash for a design that lacks it."""
    titles: list[str] = []
    columns = []
    for result in results.values():
        cells = {"Patients": f"{result.design.patients:,}"}
        if any(other.design.looks for other in results.values()):
            cells["SD of patients"] = "0"
        for title, cell, _ in format_characteristics_rows(result)[1:]:
            # The position of a look differs between designs, so it moves from the title to a row of its own.
            if position := re.fullmatch(r"Ends at (look \d+) \((.*)\)", title):
                cells[position[1].capitalize()] = position[2]
            cells[f"Ends at {position[1]}" if position else title] = cell
        index = len(titles)
        for title in reversed(cells):
            if title in titles:
                index = titles.index(title)
            else:
                titles.insert(index, title)
        columns.append(cells)
    return [["", *results], *([title, *(cells.get(title, "-") for cells in columns)] for title in titles)]


def summarise_result(result: Characteristics) -> dict[str, SummaryValue]:
    """Return the main metrics of `result` by title. With several comparisons, those of the intervals are the worst."""
    errors = result.mc_error
    widths, width_errors = result.interval_width or (math.nan,), errors.interval_width or (math.nan,)
    lowest, widest = int(np.argmin(result.coverage)), int(np.argmax(widths))
    pairs = {
        "Rejection by the default test": (result.reject["rerandomisation"], errors.reject["rerandomisation"]),
        "Expected patients": (result.patients_mean or result.design.patients, errors.patients_mean or 0.0),
        "Expected duration": (result.duration_mean, errors.duration_mean),
        "Expected failures": (result.failures, errors.failures),
        "Mean response": (result.mean_response, errors.mean_response),
        "Coverage of the intervals": (result.coverage[lowest], errors.coverage[lowest]),
        "Width of the intervals": (widths[widest], width_errors[widest]),
    }
    return {title: SummaryValue(value, error or 0.0) for title, (value, error) in pairs.items() if value is not None}


def _name_items(kind: str, items: Mapping[str, object] | Iterable[object]) -> dict[str, object]:
    pairs = list(items.items()) if isinstance(items, Mapping) else [(f"{kind} {i}", x) for i, x in enumerate(items, 1)]
    named_items = {validate_label(f"A {kind.lower()}'s name", name): item for name, item in pairs}
    if not named_items:
        raise InputError(f"There is no {kind.lower()}; give at least one {kind.lower()}.")
    if len(named_items) < len(pairs):
        raise InputError(f"The {kind.lower()}s {', '.join(repr(name) for name, _ in pairs)} need different names.")
    return named_items


def parse_scenarios(scenarios: ScenariosLike) -> dict[str, Scenario]:
    """Return the scenarios by name, from one scenario, a list of them or a mapping from their names."""
    is_collection = isinstance(scenarios, Mapping) or (
        isinstance(scenarios, Sequence) and all(isinstance(x, Scenario) or np.asarray(x).ndim for x in scenarios)
    )
    # mypy cannot narrow the union by a test of the elements.
    items = _name_items("Scenario", cast("Iterable[object]", scenarios if is_collection else [scenarios]))
    return {name: convert_to_scenario(cast("ScenarioLike", item)) for name, item in items.items()}


def _parse_designs(designs: DesignsLike, scenarios: Mapping[str, Scenario]) -> dict[str, Design]:
    parsed: dict[str, Design] = {}
    for name, design in _name_items("Design", designs if isinstance(designs, Iterable) else [designs]).items():
        if not isinstance(design, Design):
            raise InputError(f"{name} is {design!r}, which is not a design. Give one such as Design('dbcd', 200).")
        first_name, first_design = next(iter(parsed.items()), (name, design))
        if design.arm_names != first_design.arm_names:
            raise InputError(
                f"{name} has the arms {', '.join(design.arm_names)}, and {first_name} has "
                f"{', '.join(first_design.arm_names)}. Give every design the same arms."
            )
        for scenario_name, scenario in scenarios.items():
            try:
                validate_scenario(design, scenario)
            except InputError as error:
                raise InputError(f"{name}, under {scenario_name}: {error}") from None
        parsed[name] = design
    validate_integer("The number of designs", len(parsed), 1, MAX_DESIGN_COUNT)
    return parsed


def _add_rerandomisation(metrics: _Metrics, power: float, mc_error: float) -> _Metrics:
    errors = replace(metrics.mc_error, reject=metrics.mc_error.reject | {"rerandomisation": mc_error})
    return replace(metrics, reject=metrics.reject | {"rerandomisation": power}, mc_error=errors)


def _evaluate_design(
    design: Design, scenario: Scenario, run_count: int, seed: int, thread_count: int | None
) -> Characteristics:
    method = EvaluationMethod(run_count, seed, design.level)
    result = DesignEvaluator(design, scenario, method, thread_count).compute_characteristics()
    is_null = np.ptp(scenario.initial_means) == np.ptp(scenario.trend) == 0
    rerun_count = choose_rerun_count(design.level, is_null)
    test_run_count = max(run_count // (5 if is_null else 20), min(run_count, _MIN_TEST_RUN_COUNT))
    test_method = replace(method, runs=test_run_count, reruns=rerun_count)
    estimator = PowerEstimator(design, scenario, "rerandomisation", test_method, thread_count)
    result = replace(result, fair_coin=_add_rerandomisation(result.fair_coin, math.nan, math.nan))
    return _add_rerandomisation(result, *estimator.estimate_power(design.patients))


def compare_designs(
    designs: DesignsLike,
    scenarios: ScenariosLike,
    runs: int = DEFAULT_COMPARISON_RUN_COUNT,
    *,
    seed: int = 1,
    threads: int | None = None,
) -> DesignComparison:
    """Simulate every design under every scenario.

    Parameters
    ----------
    designs
        Up to 12 designs with the same arms and outcome type: a list, or a mapping from their names.
    scenarios
        One scenario, a list of them, or a mapping from their names. Each is a `Scenario`, or one success rate per arm.
    runs
        The number of simulated trials of each pair. The power of the re-randomisation test has the precision of a
        twentieth as many, and its type I error of a fifth.
    seed
        The seed of every simulation, so that the designs treat the same simulated patients.
    threads
        The number of threads; None uses every available core. The result does not depend on it.

    Returns
    -------
    DesignComparison
        The operating characteristics, which print as one table per scenario with a column per design.

    Raises
    ------
    InputError
        If the designs have different arms, a scenario does not match a design, or for the reasons of `evaluate`.
    """
    scenario_by_name = parse_scenarios(scenarios)
    design_by_name, run_count = (
        _parse_designs(designs, scenario_by_name),
        validate_integer("The number of runs", runs, 2),
    )
    results = {
        scenario_name: {
            name: _evaluate_design(design, scenario, run_count, seed, threads)
            for name, design in design_by_name.items()
        }
        for scenario_name, scenario in scenario_by_name.items()
    }
    return DesignComparison(design_by_name, scenario_by_name, results, run_count, seed)
