"""The dose and the dosing interval that best meet a target, for a population or for one person."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Unpack

import numpy as np

from monro.compiler import WorkerPool
from monro.data import DataSource
from monro.errors import InputError
from monro.formatting import format_list
from monro.keywords import guard_keywords
from monro.population.decisions.attainment import (
    TableRow,
    compute_probability_limits,
    format_attainment_rows,
    format_percentage,
    list_dosing_intervals,
    list_simulation_notes,
    resolve_subject_count,
    select_subjects,
    summarise_attainment,
)
from monro.population.decisions.cohort import ALL_SUBJECTS, Cohort
from monro.population.decisions.dose_search import PROBABILITY_TOLERANCE, DoseSearch, list_rounded_doses
from monro.population.decisions.dosing import Candidate, PopulationOptions, list_positive_values
from monro.population.decisions.patient import Patient
from monro.population.decisions.target import Target
from monro.population.decisions.uncertainty import ParameterUncertainty, UncertaintyArgument
from monro.population.result.fit import Fit
from monro.population.simulation.array_types import FloatArray
from monro.population.simulation.loading import ModelOrFit, load_model_and_fit
from monro.population.workflows.result import PrintedResult, TextTable
from monro.validation import validate_finite_array, validate_fraction

if TYPE_CHECKING:
    import pandas as pd

_DEFAULT_PROBABILITY = 0.9
_PATIENT_DRAW_COUNT = 4000
_MAX_RANGE_RATIO = 1e6
# About how many doses of a range are solved, per dosing interval.
_RANGE_SOLUTION_COUNT = 20


@guard_keywords
@dataclass(frozen=True, repr=False)
class DoseChoice(PrintedResult):
    """The result of `choose_dose`.

    Attributes
    ----------
    target
        The target's text.
    description
        What was measured, over which time, and in whom.
    criterion
        The rule by which the regimen is the best.
    required_probability
        The probability that a regimen had to reach, or None if the probability was maximised.
    rows
        The rows of `table`.
    curves
        (subgroup, dosing interval) -> dose -> probability. In a range, it is interpolated between the solved doses.
    level
        The confidence level of the intervals, as a fraction.
    remarks
        What `notes` returns.
    """

    target: str
    description: str
    criterion: str
    required_probability: float | None
    rows: list[TableRow]
    curves: dict[tuple[str, float | None], dict[float, float]]
    level: float
    remarks: list[str]

    @property
    def _best(self) -> TableRow:
        return next(row for row in self.rows if row["chosen"])

    @property
    def dose(self) -> float:
        """The chosen dose for all subjects, per unit of `per` if that was given."""
        return float(self._best["dose"])

    @property
    def every(self) -> float | None:
        """The chosen dosing interval, or None for a single dose."""
        return None if math.isnan(self._best["every"]) else float(self._best["every"])

    @property
    def probability(self) -> float:
        """The probability that the chosen regimen meets the target."""
        return float(self._best["probability"])

    @property
    def subgroups(self) -> pd.DataFrame:
        """The chosen `dose`, `every` and `probability`, indexed by subgroup. The first is "all".

        If no regimen meets the target in any subject of a subgroup, its `dose` and `every` are NaN.
        """
        table = self.table.set_index("subgroup")
        chosen = table.loc[table["chosen"], ["dose", "every", "probability"]]
        return chosen.reindex(table.index.unique()).fillna({"probability": 0.0})

    @property
    def chosen_rows(self) -> dict[str, TableRow | None]:
        """Subgroup -> its chosen row, or None if no regimen meets the target in any of its subjects."""
        return {x["subgroup"]: None for x in self.rows} | {x["subgroup"]: x for x in self.rows if x["chosen"]}

    @property
    def table(self) -> pd.DataFrame:
        """The best dose for each subgroup and interval, as in `Attainment.table`. The best has `chosen`."""
        import pandas as pd

        return pd.DataFrame(self.rows)

    @property
    def overall_headline(self) -> str:
        """The headline without the subgroups' regimens."""
        return (
            f"Best regimen: {self._best['regimen']}, which meets {self.target} with probability "
            f"{format_percentage(self.probability)}. That is {self.criterion}, for {self.description}."
        )

    def format_headline(self) -> str:
        listed = [
            f"{row['regimen']} for {name} ({format_percentage(row['probability'])})" if row else f"none for {name}"
            for name, row in list(self.chosen_rows.items())[1:]
        ]
        return self.overall_headline + f" By subgroup: {format_list(listed)}." * bool(listed)

    def format_tables(self) -> list[TextTable]:
        marks = ["chosen", *("yes" * row["chosen"] for row in self.rows)]
        return [[(*row, mark) for row, mark in zip(format_attainment_rows(self.rows, self.level), marks, strict=True)]]

    def notes(self) -> list[str]:
        return list(self.remarks)


def choose_dose(
    source: ModelOrFit,
    target: str,
    *,
    dose: float | Sequence[float] | None = None,
    dose_range: Sequence[float] | None = None,
    every: float | Sequence[float] | None = None,
    probability: float | None = None,
    patient: DataSource | None = None,
    start: float | None = None,
    uncertainty: UncertaintyArgument = False,
    level: float = 0.95,
    draws: int = 200,
    **options: Unpack[PopulationOptions],
) -> DoseChoice:
    """Choose the dose and the dosing interval that best meet a target, for a population or for one person.

    If the target bounds the exposure from both sides, the best regimen has the highest probability. If it has only
    lower bounds, the best is the lowest dose per time with a probability of 90%; with only upper bounds, the highest.
    Of intervals that are within 1% of the best, the longest is chosen.

    Parameters
    ----------
    source
        A fit or a model, or the path of either.
    target
        As for `compute_attainment`.
    dose
        The available doses, in the unit of AMT.
    dose_range
        Instead of `dose`: the lowest and the highest dose. The result has three significant digits.
    every
        One or more dosing intervals. Without it there is a single dose, which needs `interval`.
    probability
        The probability to reach with the lowest dose per time, also for a target with bounds on both sides. If no
        regimen reaches it, the best has the highest probability.
    patient
        One person's covariates, doses and samples so far, in any form that `read` accepts. The probability is then
        over `subjects` draws, by default 4,000, from that person's conditional distribution.
    start
        The TIME of the patient's first new dose. Earlier doses still act, unless the regimen is at steady state. The
        default is the time of the last record; if that is a dose which still acts, `start` is required.
    uncertainty
        As for `compute_attainment`. It gives intervals for the chosen regimens, and needs a population.
    level
        The confidence level of the intervals, as a fraction.
    draws
        The maximum number of draws of the population parameters.
    **options
        See `DosingOptions` and `CohortOptions`. With `by`, each subgroup gets its own regimen too.

    Returns
    -------
    DoseChoice
        The best regimen, and the best dose at each interval.

    Raises
    ------
    InputError
        If the target or an option is invalid, or no subject meets the target at any dose.
    DataError
        If a covariate is missing, or the patient's data are invalid.
    ModelError
        If the model has no compartments, or the patient's random effects cannot be sampled.
    """
    model, fit = load_model_and_fit(source)
    goal = Target(target, options.get("threshold") is not None)
    intervals = ParameterUncertainty(fit, uncertainty, level, draws)
    doses = _list_doses(dose, dose_range)
    required = None if probability is None else validate_fraction("probability", probability)
    solution_count = _RANGE_SOLUTION_COUNT if dose is None else len(doses)
    spacings = list_dosing_intervals(solution_count, every)
    candidates = [Candidate.create(options, {"dose": doses[0], "every": spacing}) for spacing in spacings]
    if patient is None and start is not None:
        raise InputError("start is the time of a patient's first new dose. Give patient= (--patient), or omit it.")
    if patient is not None and intervals:
        raise InputError("A patient's probability treats the population values as known. Omit uncertainty.")
    with WorkerPool(options.get("threads")) as workers:
        subjects: Cohort | Patient
        curve_count = (solution_count + intervals.max_count) * len(spacings)
        if patient is None:
            options = resolve_subject_count(options, curve_count, intervals)
            subjects = Cohort(model, fit, candidates[0], options, goal.covariate_names, workers)
        else:
            options = resolve_subject_count(options, curve_count, intervals, _PATIENT_DRAW_COUNT)
            subjects = Patient(model, fit, patient, start, candidates[0], options, workers)
        searches = [_create_search(subjects, goal, x, doses, dose is not None) for x in candidates]
        direction = int(np.sign(sum(search.find_direction() for search in searches)))
        required = _DEFAULT_PROBABILITY if required is None and direction else required
        rows, best_rows, curves = list[TableRow](), list[TableRow](), {}
        populations = subjects.draw_populations(intervals) if intervals and isinstance(subjects, Cohort) else None
        for name, mask in subjects.subgroups.items():
            group_rows = []
            for candidate, search in zip(candidates, searches, strict=True):
                best = replace(candidate, dose=(amount := search.find_dose(mask, required, direction)))
                values = select_subjects(search.solutions[amount], mask)
                group_rows.append(summarise_attainment(goal, best.format_label(), best, name, values))
                if populations and isinstance(subjects, Cohort):
                    group_rows[-1] |= compute_probability_limits(subjects, goal, best, populations, intervals)[name]
                curves[name, candidate.every] = search.compute_curve(mask)
            best_rows.append(_select_interval(group_rows, required, direction))
            rows += [row | {"chosen": row is best_rows[-1] and row["probability"] > 0} for row in group_rows]
    if not best_rows[0]["probability"]:
        raise InputError(
            f"No dose from {doses[0]:g} to {doses[-1]:g} meets the target {goal.text} in any subject. Check the units "
            "of the target, or give other doses or intervals."
        )
    is_reached = required is not None and best_rows[0]["probability"] >= required
    criterion = f"the {'highest' if direction < 0 else 'lowest'} dose per time that reaches {100 * (required or 0):g}%"
    who = subjects.description if isinstance(subjects, Patient) else f"{subjects.subject_count:,} simulated subjects"
    description = f"{subjects.analyte.description} over {candidates[0].format_window()}, in {who}"
    notes = [*subjects.notes] if isinstance(subjects, Patient) else []
    notes += _list_notes(best_rows, doses, required, None if options.get("per") else fit)
    notes += list_simulation_notes(goal, candidates, rows) + intervals.list_notes()
    criterion = criterion if is_reached else "the highest probability"
    return DoseChoice(goal.text, description, criterion, required, rows, curves, intervals.level, notes)


def _list_doses(dose: float | Sequence[float] | None, dose_range: Sequence[float] | None) -> list[float]:
    if dose is not None and dose_range is None:
        return list_positive_values("dose", dose)
    if dose is not None or dose_range is None:
        raise InputError("Give either the available doses with dose= (--dose), or dose_range= (--range).")
    low, high = validate_finite_array("dose_range", dose_range, (2,)).tolist()
    if not 0 < low < high <= _MAX_RANGE_RATIO * low:
        raise InputError(
            f"dose_range is from {low:g} to {high:g}; it must be positive and increasing, by a factor of at most "
            f"{_MAX_RANGE_RATIO:,.0f}."
        )
    return list_rounded_doses(low, high)


def _create_search(
    subjects: Cohort | Patient, target: Target, candidate: Candidate, doses: list[float], is_exhaustive: bool
) -> DoseSearch:
    covariates = subjects.read_covariates(target.covariate_names)

    def solve_dose(dose: float) -> dict[str, FloatArray]:
        metrics = subjects.compute_metrics(replace(candidate, dose=dose))
        return {name: metrics[name] for name in target.metric_names} | covariates

    return DoseSearch(target, doses, solve_dose, is_exhaustive)


def _select_interval(rows: list[TableRow], required: float | None, direction: int) -> TableRow:
    """Return the best of `rows`, which are in order of increasing interval."""
    sufficient = [row for row in rows if required is not None and row["probability"] >= required]
    rates = [row["dose"] / np.nan_to_num(row["every"], nan=1.0) for row in sufficient]
    scores = [x if direction < 0 else 1 / x for x in rates] or [row["probability"] for row in rows]
    pairs = zip(sufficient or rows, scores, strict=True)
    return [row for row, score in pairs if score >= (1 - PROBABILITY_TOLERANCE) * max(scores)][-1]


def _list_notes(rows: list[TableRow], doses: list[float], required: float | None, fit: Fit | None) -> list[str]:
    """`rows` are each subgroup's best. `fit` is None unless its amounts are comparable with `doses`."""
    notes, amounts = [], fit.data.amount[fit.data.amount > 0] if fit else np.empty(0)
    for row in rows:
        suffix = "" if row["subgroup"] == ALL_SUBJECTS else f" for {row['subgroup']}"
        if not row["probability"]:
            notes.append(f"No regimen meets the target in any subject{suffix}.")
            continue
        if required is not None and row["probability"] < required:
            notes.append(f"No regimen reaches {100 * required:g}%{suffix}.")
        if len(doses) > 1 and row["dose"] in (doses[0], doses[-1]):
            side = "lowest" if row["dose"] == doses[0] else "highest"
            notes.append(f"The dose{suffix} is the {side} that was allowed, so a better one may lie beyond it.")
    if len(amounts) and any(x["probability"] and not amounts.min() <= x["dose"] <= amounts.max() for x in rows):
        studied = " to ".join(dict.fromkeys(f"{x:g}" for x in (amounts.min(), amounts.max())))
        notes.append(f"This extrapolates the model beyond the data's doses of {studied}.")
    return notes
