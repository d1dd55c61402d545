"""The probability of target attainment, across regimens and subgroups."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack

import numpy as np

from monro.compiler import WorkerPool
from monro.errors import InputError, ModelError
from monro.formatting import format_significant
from monro.keywords import guard_keywords
from monro.population.decisions.cohort import Cohort
from monro.population.decisions.dosing import Candidate, PopulationOptions, list_positive_values
from monro.population.decisions.exposure import FAILURE_CAUSES
from monro.population.decisions.target import Target
from monro.population.decisions.uncertainty import ParameterUncertainty, UncertaintyArgument
from monro.population.simulation.array_types import BoolArray, FloatArray
from monro.population.simulation.distributions import PopulationDistribution
from monro.population.simulation.loading import ModelOrFit, load_model_and_fit
from monro.population.workflows.result import PrintedResult, TextTable
from monro.validation import validate_integer

if TYPE_CHECKING:
    import pandas as pd

TableRow: TypeAlias = dict[str, Any]  # Column -> a number or a text.

_MAX_REGIMEN_COUNT = 1000
_UNCERTAIN_SUBJECT_COUNT = 2000
# The number of curves in one call. That takes a closed form about 15 minutes, and one metric 800 MB.
_MAX_CURVE_COUNT = 10**8
_MAX_UNREPORTED_ERROR = 0.01


@guard_keywords
@dataclass(frozen=True, repr=False)
class Attainment(PrintedResult):
    """The result of `compute_attainment`.

    Attributes
    ----------
    target
        The target's text.
    description
        What was measured, and over which time.
    rows
        The rows of `table`.
    is_grid
        Whether the regimens are the combinations of some doses and dosing intervals.
    level
        The confidence level of the intervals, as a fraction.
    remarks
        What `notes` returns.
    """

    target: str
    description: str
    rows: list[TableRow]
    is_grid: bool
    level: float
    remarks: list[str]

    @property
    def table(self) -> pd.DataFrame:
        """A row per regimen and subgroup.

        It has the `probability` of the target, with `low` and `high` if there is uncertainty; `mc_error`, a bound on
        its Monte Carlo error; the probability of each condition, if there are several; the median of each metric; and
        the fraction of subjects for which the solver `failed`.
        """
        import pandas as pd

        return pd.DataFrame(self.rows)

    def format_headline(self) -> str:
        return f"Probability of {self.target}, for {self.description}."

    def format_tables(self) -> list[TextTable]:
        return [format_attainment_rows(self.rows, self.level)]

    def notes(self) -> list[str]:
        return list(self.remarks)


def format_percentage(probability: float) -> str:
    return "" if math.isnan(probability) else f"{probability:.1%}"


def format_attainment_rows(rows: Sequence[TableRow], level: float) -> TextTable:
    columns = {"regimen": [row["regimen"] for row in rows]}
    if len({row["subgroup"] for row in rows}) > 1:
        columns |= {"subgroup": [row["subgroup"] for row in rows], "subjects": [f"{row['subjects']:,}" for row in rows]}
    columns["probability"] = [format_percentage(row["probability"]) for row in rows]
    if "low" in rows[0]:
        limits = ([format_percentage(row[name]) for name in ("low", "high")] for row in rows)
        columns[f"{100 * level:g}% interval"] = [" to ".join(filter(None, pair)) for pair in limits]
    for name in rows[0]:
        if name.startswith("p("):
            columns[name[2:-1]] = [format_percentage(row[name]) for row in rows]
        elif name.startswith("median("):
            columns[f"median {name[7:-1]}"] = [format_significant(row[name], 3) for row in rows]
    return [tuple(columns), *zip(*columns.values(), strict=True)]


def summarise_attainment(
    target: Target, label: str, candidate: Candidate, subgroup: str, values: Mapping[str, FloatArray]
) -> TableRow:
    """Return a row of `Attainment.table`. `values` has the metrics and covariates of the subgroup's subjects."""
    is_attained, is_failed = target.find_attained(values), np.isnan(values[target.metric_names[0]])
    probability = float(is_attained.mean())
    row: TableRow = {
        "regimen": label,
        "dose": float(np.ravel(candidate.dose)[-1]),
        "every": math.nan if candidate.every is None else float(candidate.every),
        "subgroup": subgroup,
        "subjects": len(is_attained),
        "probability": probability,
        "mc_error": math.sqrt(probability * (1 - probability) / len(is_attained)),
    }
    for condition in target.conditions if len(target.conditions) > 1 else ():
        row[f"p({condition.text})"] = float(target.find_attained(values, condition).mean())
    for name in target.metric_names:
        row[f"median({name})"] = math.nan if is_failed.all() else float(np.median(values[name][~is_failed]))
    return row | {"failed": float(is_failed.mean())}


def select_subjects(values: Mapping[str, FloatArray], mask: BoolArray) -> dict[str, FloatArray]:
    return {name: x[mask] for name, x in values.items()}


def compute_probability_limits(
    cohort: Cohort,
    target: Target,
    candidate: Candidate,
    populations: PopulationDistribution,
    uncertainty: ParameterUncertainty,
) -> dict[str, dict[str, float]]:
    """Return subgroup -> the `low` and `high` limits of its probability, over the draws `populations`."""
    covariates = cohort.read_covariates(target.covariate_names)
    probabilities = {label: list[float]() for label in cohort.subgroups}
    for metrics, masks in cohort.iterate_uncertain_metrics(candidate, populations):
        is_attained = target.find_attained(metrics | covariates)
        for label, draws in probabilities.items():
            counts = np.broadcast_to(masks[label], is_attained.shape).sum(axis=1)
            draws += ((is_attained & masks[label]).sum(axis=1)[counts > 0] / counts[counts > 0]).tolist()
    limits = {label: uncertainty.compute_limits(np.array(draws)).tolist() for label, draws in probabilities.items()}
    return {label: {"low": low, "high": high} for label, (low, high) in limits.items()}


def list_simulation_notes(target: Target, candidates: Collection[Candidate], rows: Sequence[TableRow]) -> list[str]:
    notes, worst, error = [], max(rows, key=lambda row: row["failed"]), max(row["mc_error"] for row in rows)
    if worst["failed"]:
        notes.append(
            f"Up to {worst['failed']:.1%} of the subjects, with {worst['regimen']}, count as not attaining the target "
            f"because {FAILURE_CAUSES}."
        )
    lengths = {float(np.subtract(x.window.end, x.window.start)) for x in candidates}
    if len(lengths) > 1 and (names := [x for x in ("AUC", "TIME_ABOVE") if x in target.metric_names]):
        notes.append(
            f"{names[0]} covers times from {min(lengths):g} to {max(lengths):g}, so the target differs between the "
            "regimens. CAVG and FRACTION_ABOVE are comparable: a daily AUC is 24 * CAVG."
        )
    if error > _MAX_UNREPORTED_ERROR:
        notes.append(f"The probabilities have Monte Carlo errors of up to {error:.1%}. More subjects reduce them.")
    return notes


def resolve_subject_count(
    options: PopulationOptions, curves_per_subject: int, uncertainty: ParameterUncertainty, default: int = 10_000
) -> PopulationOptions:
    """Return `options` with a number of subjects. Raise `InputError` if the request is too large."""
    default = _UNCERTAIN_SUBJECT_COUNT if uncertainty else default
    count = default if (given := options.get("subjects")) is None else validate_integer("subjects", given, 1)
    if count * curves_per_subject > _MAX_CURVE_COUNT:
        raise InputError(
            f"{count:,} subjects with {curves_per_subject:,} curves each exceed the limit of {_MAX_CURVE_COUNT:,} "
            "curves. Use fewer subjects, regimens or draws."
        )
    return {**options, "subjects": count}


def list_dosing_intervals(dose_count: int, every: float | Sequence[float] | None) -> Sequence[float | None]:
    """Return the dosing intervals, with None for a single dose, if they give few enough regimens."""
    intervals: Sequence[float | None] = [None] if every is None else list_positive_values("every", every)
    _validate_regimen_count(dose_count * len(intervals))
    return intervals


def _validate_regimen_count(count: int) -> None:
    if not 0 < count <= _MAX_REGIMEN_COUNT:
        raise InputError(f"There are {count:,} regimens; give from 1 to {_MAX_REGIMEN_COUNT:,}.")


def _list_candidates(
    dose: float | Sequence[float] | None,
    every: float | Sequence[float] | None,
    regimens: Mapping[str, Mapping[str, Any]] | None,
    options: PopulationOptions,
) -> dict[str, Candidate]:
    if (dose is None) == (regimens is None) or (regimens is not None and every is not None):
        raise InputError("Give either dose= (--dose), with any every=, or regimens=.")
    if dose is not None:
        doses = list_positive_values("dose", dose)
        pairs = product(list_dosing_intervals(len(doses), every), doses)
        grid = [Candidate.create(options, {"dose": amount, "every": interval}) for interval, amount in pairs]
        candidates = {candidate.format_label(): candidate for candidate in grid}
    elif isinstance(regimens, Mapping) and all(isinstance(x, Mapping) for x in regimens.values()):
        _validate_regimen_count(len(regimens))
        candidates = {str(label): Candidate.create(options, keywords) for label, keywords in regimens.items()}
    else:
        raise InputError('regimens must map labels to keywords, as in {"loading": {"dose": [400, 100], "every": 12}}.')
    return candidates


def compute_attainment(
    source: ModelOrFit,
    target: str,
    *,
    dose: float | Sequence[float] | None = None,
    every: float | Sequence[float] | None = None,
    regimens: Mapping[str, Mapping[str, Any]] | None = None,
    uncertainty: UncertaintyArgument = False,
    level: float = 0.95,
    draws: int = 200,
    **options: Unpack[PopulationOptions],
) -> Attainment:
    """Compute the fraction of a population whose exposure meets a target, for each regimen and subgroup.

    Parameters
    ----------
    source
        A fit or a model, or the path of either.
    target
        Comparisons of AUC, CMAX, TMAX, CMIN, CAVG, TIME_ABOVE, FRACTION_ABOVE, covariates and numbers, as in
        `"CMIN > 10 and CMAX < 40"` or `"400 < 24 * CAVG / MIC < 600"`.
    dose
        One or more doses, in the unit of AMT. Each is combined with each of `every`.
    every
        One or more dosing intervals. Without it there is a single dose, which needs `interval`.
    regimens
        Instead of `dose` and `every`: label -> keywords, which are `dose`, `every`, `doses`, `at`, `per`, `duration`,
        `rate`, `cmt` and `adm` as in `regimen`, and `interval` and `steady`.
    uncertainty
        The source of an interval for each probability: True for the fit's covariance; or a bootstrap or a resampling,
        or the path of one.
    level
        The confidence level of the intervals, as a fraction.
    draws
        The maximum number of draws of the population parameters. Each simulates all subjects again.
    **options
        See `DosingOptions` and `CohortOptions`.

    Returns
    -------
    Attainment
        The probabilities.

    Raises
    ------
    InputError
        If the target or an option is invalid, or the data's doses differ in a way that needs an option.
    DataError
        If a covariate is missing.
    ModelError
        If the model has no compartments, or the solver fails for every subject and regimen.
    """
    model, fit = load_model_and_fit(source)
    goal = Target(target, options.get("threshold") is not None)
    intervals = ParameterUncertainty(fit, uncertainty, level, draws)
    candidates, rows = _list_candidates(dose, every, regimens, options), list[TableRow]()
    options = resolve_subject_count(options, len(candidates) * (1 + intervals.max_count), intervals)
    with WorkerPool(options.get("threads")) as workers:
        cohort = Cohort(model, fit, next(iter(candidates.values())), options, goal.covariate_names, workers)
        covariates = cohort.read_covariates(goal.covariate_names)
        populations = cohort.draw_populations(intervals) if intervals else None
        for label, candidate in candidates.items():
            values = cohort.compute_metrics(candidate) | covariates
            limits = compute_probability_limits(cohort, goal, candidate, populations, intervals) if populations else {}
            rows += [
                summarise_attainment(goal, label, candidate, name, select_subjects(values, mask)) | limits.get(name, {})
                for name, mask in cohort.subgroups.items()
            ]
    if all(row["failed"] == 1 for row in rows):
        raise ModelError(f"No subject's exposure can be computed, because {FAILURE_CAUSES}.")
    windows = " or ".join(dict.fromkeys(candidate.format_window() for candidate in candidates.values()))
    description = f"{cohort.analyte.description} over {windows}, in {cohort.subject_count:,} simulated subjects"
    notes = list_simulation_notes(goal, candidates.values(), rows) + intervals.list_notes()
    return Attainment(goal.text, description, rows, regimens is None, intervals.level, notes)
