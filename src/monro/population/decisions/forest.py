"""The effects of covariates on a typical subject's parameters and exposure: the data of a forest plot."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Unpack, cast

import numpy as np

from monro.compiler import Expr, WorkerPool, find_symbols
from monro.errors import InputError
from monro.formatting import format_significant
from monro.kernels import EventTable
from monro.keywords import guard_keywords
from monro.models.columns import Column
from monro.models.mixture import CLASS_INDEX
from monro.population.decisions.attainment import TableRow
from monro.population.decisions.cohort import Cohort
from monro.population.decisions.dosing import Candidate, DosingOptions, PopulationOptions, find_dose_covariates
from monro.population.decisions.exposure import FAILURE_CAUSES
from monro.population.decisions.solver import Analyte
from monro.population.decisions.typical import (
    ReferenceSubject,
    decode_value,
    encode_value,
    evaluate_typical,
    find_column,
    is_discrete,
    list_typical_formulas,
)
from monro.population.decisions.uncertainty import ParameterUncertainty, UncertaintyArgument
from monro.population.result.classes import CLASS_HEADING
from monro.population.result.fit import Fit
from monro.population.result.saving import load
from monro.population.simulation.array_types import FloatArray
from monro.population.simulation.distributions import build_population
from monro.population.simulation.outputs import trace_curve_inputs
from monro.population.workflows.result import PrintedResult, TextTable
from monro.validation import validate_integer, validate_positive

if TYPE_CHECKING:
    import pandas as pd

_PERCENTILES = (5, 95)


@guard_keywords
@dataclass(frozen=True, repr=False)
class CovariateEffects(PrintedResult):
    """The result of `compute_covariate_effects`.

    Attributes
    ----------
    reference
        The covariates of the reference subject.
    description
        The regimen and the time of the exposure metrics, or "" if there are none.
    rows
        The rows of `table`.
    level
        The confidence level of the intervals, as a fraction.
    remarks
        What `notes` returns.
    """

    reference: dict[str, float | str]
    description: str
    rows: list[TableRow]
    level: float
    remarks: list[str]

    @property
    def table(self) -> pd.DataFrame:
        """A row per `quantity`, `covariate` and `setting` of that covariate.

        It has the quantity's `value` there, its value for the `reference`, and the `effect` with its limits `low` and
        `high`. The effect's `scale` is a ratio to the reference, or a difference if the quantity is not positive.
        """
        import pandas as pd

        return pd.DataFrame(self.rows)

    def format_headline(self) -> str:
        reference = ", ".join(f"{name} = {format_covariate_value(value)}" for name, value in self.reference.items())
        exposure = f" Exposure is that of {self.description}." if self.description else ""
        return f"Covariate effects on a typical subject, relative to {reference}.{exposure}"

    def format_tables(self) -> list[TextTable]:
        table: TextTable = [("quantity", "covariate", "value", "effect", f"{100 * self.level:g}% interval")]
        table += [
            (
                row["quantity"] + " (difference)" * (row["scale"] == "difference"),
                f"{row['covariate']} = {format_covariate_value(row['setting'])}",
                format_significant(row["value"]),
                format_significant(row["effect"], 3),
                " to ".join(format_significant(row[limit], 3) or "?" for limit in ("low", "high")),
            )
            for row in self.rows
        ]
        return [table if any(np.isfinite(row["low"]) for row in self.rows) else [row[:-1] for row in table]]

    def notes(self) -> list[str]:
        return list(self.remarks)


def format_covariate_value(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:g}"


class _Setting(NamedTuple):
    """One covariate's value, with all others at the reference. For a mixture's class, `symbol` is not the column's."""

    column: Column
    symbol: Expr
    value: float


def compute_covariate_effects(
    fit: Fit | str | os.PathLike[str],
    *,
    dose: float | None = None,
    every: float | None = None,
    values: Mapping[str, float | str | Sequence[float | str]] | None = None,
    reference: Mapping[str, float | str] | None = None,
    uncertainty: UncertaintyArgument = True,
    level: float = 0.95,
    draws: int = 2000,
    **options: Unpack[DosingOptions],
) -> CovariateEffects:
    """Compute how each covariate changes a typical subject's parameters and exposure. `plots.forest` draws it.

    One covariate changes at a time, and the random effects are 0. The class of a mixture counts as a covariate.

    Parameters
    ----------
    fit
        A fit, or the path of a saved fit.
    dose
        The dose for AUC, CMAX and CMIN, and with a `threshold` TIME_ABOVE. Without it, there are only the parameters
        and other named quantities.
    every
        The dosing interval. Without it there is a single dose, which needs `interval`.
    values
        Covariate -> the values to show. The default is every other category, or the 5th and 95th percentiles at
        baseline, to three significant digits.
    reference
        Covariate -> the reference subject's value. The default is the median, or the most frequent category.
    uncertainty
        The source of the intervals: True for the fit's covariance; a bootstrap or a resampling, or the path of one; or
        False for none.
    level
        The confidence level of the intervals, as a fraction.
    draws
        The maximum number of draws of the population parameters.
    **options
        See `DosingOptions`.

    Returns
    -------
    CovariateEffects
        The effects. Those that the formulas rule out are omitted.

    Raises
    ------
    InputError
        If an option is invalid, no reported quantity depends on a covariate, or `uncertainty` has nothing to draw from.
    ModelError
        If there is a `dose` and the model has no compartments.
    """
    fitted, per = load(fit), options.get("per")
    model, intervals = fitted.fitted_model, ParameterUncertainty(fitted, uncertainty, level, draws)
    given = [
        name for name, x in {"every": every, **options}.items() if x is not None and name not in ("seed", "threads")
    ]
    if dose is None and given:
        raise InputError(f"{given[0]} describes the exposure, which also needs dose= (--dose).")
    added_names = [x for x in (per, options.get("threshold")) if isinstance(x, str)]
    model_keys = {column.name.casefold() for column in model.columns}
    columns = [*model.columns, *(Column(name) for name in added_names if name.casefold() not in model_keys)]
    subject = ReferenceSubject(replace(model, columns=tuple(columns)), fitted.data, reference or {})
    if dose is not None:
        dose_covariates = find_dose_covariates(model, fitted.data, per)
        columns = [x for x in columns if x.name not in dose_covariates and x.name.upper() != "AMT"]
    settings = _list_settings(columns, subject, values or {})
    references = {column.name: decode_value(column, subject.values[column.symbol]) for column in columns}
    if model.mixture and (classes := fitted.effects.class_probabilities) is not None:
        column, usual = Column(CLASS_HEADING, model.mixture.names), int(np.nansum(classes, axis=0).argmax())
        subject.values[CLASS_INDEX], references[CLASS_HEADING] = usual, model.mixture.names[usual]
        settings += [_Setting(column, CLASS_INDEX, index) for index in range(len(column.levels)) if index != usual]
    # The reference subject is the first, and the estimates are the first draw.
    covariates = {
        symbol: np.array([x, *(s.value if s.symbol is symbol else x for s in settings)], float)
        for symbol, x in subject.values.items()
    }
    table = EventTable(model, fitted.data)
    inputs = build_population(table).typical_inputs
    if intervals:
        seed = validate_integer("seed", options.get("seed", 1), 0)
        inputs = np.vstack([inputs, intervals.draw_populations(table, seed).typical_inputs])
    inputs = np.repeat(inputs[:, None], len(settings) + 1, axis=1)
    if model.mixture:
        inputs[..., table.class_input] = covariates[CLASS_INDEX]
    rows, notes, description = [], intervals.list_notes(), ""
    for name, formula in list_typical_formulas(model).items():
        results = evaluate_typical(model, formula, inputs, covariates)
        rows += _list_rows(name, results, settings, set(find_symbols([formula])), intervals)
    if dose is not None and settings:
        candidate = Candidate.create(options, {"dose": validate_positive("dose", dose), "every": every})
        labelled = {x.name: [decode_value(x, value) for value in covariates[x.symbol]] for x in columns}
        analyte, metrics = _compute_typical_exposure(fitted, candidate, labelled, inputs, options)
        symbols = trace_curve_inputs(model, analyte.formula) | {find_column(columns, x).symbol for x in added_names}
        rows += [row for name, x in metrics.items() for row in _list_rows(name, x, settings, symbols, intervals)]
        description = f"{analyte.description} with {candidate.format_label()}, over {candidate.format_window()}"
        if np.isnan(metrics["AUC"]).any():
            notes.append(f"An exposure or its interval is missing where {FAILURE_CAUSES}.")
    if not rows:
        raise InputError(
            f"No quantity of the model {model.name} depends on a covariate that differs between subjects. Name the "
            "formulas that have covariates with mo.name_quantities, or give dose= (--dose) for exposure."
        )
    return CovariateEffects(references, description, rows, intervals.level, notes)


def _list_settings(
    columns: Sequence[Column], subject: ReferenceSubject, values: Mapping[str, float | str | Sequence[float | str]]
) -> list[_Setting]:
    requested = {
        find_column(columns, name): [x] if isinstance(x, str) or not np.ndim(x) else x for name, x in values.items()
    }
    settings = []
    for column in columns:
        baselines = subject.baselines[column.symbol]
        if column in requested:
            numbers = [encode_value(column, x) for x in np.asarray(requested[column], object)]
        else:
            rounded = [float(f"{x:.3g}") for x in np.percentile(baselines, _PERCENTILES)]
            distinct = np.unique(baselines if is_discrete(column, baselines) or np.ptp(baselines) == 0 else rounded)
            numbers = [x for x in distinct.tolist() if x != subject.values[column.symbol]]
        settings += [_Setting(column, column.symbol, x) for x in numbers]
    return settings


def _compute_typical_exposure(
    fit: Fit,
    candidate: Candidate,
    covariates: Mapping[str, Sequence[float | str]],
    inputs: FloatArray,
    options: DosingOptions,
) -> tuple[Analyte, dict[str, FloatArray]]:
    """Return the analyte, and the (draws, subjects) metrics to report. CMIN is omitted if it can be 0."""
    population = cast(PopulationOptions, {**options, "subjects": inputs.shape[1], "covariates": covariates})
    with WorkerPool(options.get("threads")) as workers:
        cohort = Cohort(fit.fitted_model, fit, candidate, population, [], workers)
        # The regimen may have fewer occasions than the data. Their effects come last, and are all 0.
        metrics = cohort.create_solver(candidate).compute_metrics(
            inputs[..., : cohort.event_table.input_count], workers
        )
    names = ["AUC", "CMAX", *["CMIN"] * bool((metrics["CMIN"][0] != 0).all()), "TIME_ABOVE"]
    return cohort.analyte, {name: metrics[name] for name in names if name in metrics}


@np.errstate(all="ignore")
def _list_rows(
    name: str, values: FloatArray, settings: list[_Setting], symbols: set[Expr], intervals: ParameterUncertainty
) -> list[TableRow]:
    """`values` is (1 + draws, 1 + settings). Only the settings of `symbols` get a row."""
    is_ratio = not ((values[:, 0] <= 0).any() or (values[0] <= 0).any())
    effects = values[:, 1:] / values[:, :1] if is_ratio else values[:, 1:] - values[:, :1]
    limits = intervals.compute_limits(effects[1:]) if intervals else np.full((2, len(settings)), np.nan)
    return [
        {"quantity": name, "covariate": setting.column.name, "setting": decode_value(setting.column, setting.value)}
        | {"value": float(values[0, index + 1]), "reference": float(values[0, 0])}
        | {"scale": "ratio" if is_ratio else "difference", "effect": float(effects[0, index])}
        | {"low": float(limits[0, index]), "high": float(limits[1, index])}
        for index, setting in enumerate(settings)
        if setting.symbol in symbols
    ]
