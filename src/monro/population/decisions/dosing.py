"""A candidate regimen, and the defaults that it takes from the doses of a data set."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, TypedDict

import numpy as np

from monro.compiler import Expr
from monro.data import Dataset, DataSource, Labels
from monro.data.headings import normalise_heading
from monro.errors import InputError, ModelError
from monro.formatting import format_number
from monro.kernels.ode_structure import analyse_ode_system
from monro.keywords import reject_unknown_names
from monro.models import Model
from monro.models.columns import TIME, Column, normalise_label
from monro.population.decisions.exposure import validate_interval
from monro.population.decisions.solver import Window
from monro.population.result.fit import Fit
from monro.population.simulation.array_types import FloatArray, IntArray
from monro.population.simulation.outputs import trace_curve_inputs
from monro.population.simulation.regimen import find_dose_columns
from monro.validation import validate_finite_array, validate_positive, validate_real

_TIME_SYMBOLS = frozenset({TIME, Column("RECORD_TIME").symbol})  # The second is a control stream's.
_MAX_DOSE_COUNT = 100_000


class DosingOptions(TypedDict, total=False):
    """How candidate doses are given, and how their exposure is measured.

    Attributes
    ----------
    per
        A covariate that multiplies the dose, such as "WT".
    duration
        The infusion duration; 0 for a bolus. The default is that of the data's doses, if they agree.
    cmt
        The dosed compartment. The default is that of the data's doses, if they agree.
    adm
        The administration route. The default is that of the data's doses, if they agree.
    interval
        The start and the end of the exposure, counted from the regimen's first dose. The default is one dosing
        interval at steady state.
    steady
        Whether the first dose is at steady state. The default is True without `interval`, and False with it.
    of
        The endpoint or the quantity to measure, as for `compute_exposure`.
    threshold
        The level of TIME_ABOVE and FRACTION_ABOVE: a number, or a covariate such as "MIC".
    seed
        The random seed. The default is 1.
    threads
        The number of threads. The default is the number of available cores.
    """

    per: str | None
    duration: float | None
    cmt: int | str | None
    adm: int | str | None
    interval: Sequence[float] | None
    steady: bool | None
    of: str | int | None
    threshold: float | str | None
    seed: int
    threads: int | None


class CohortOptions(TypedDict, total=False):
    """The simulated subjects. All regimens are given to the same subjects.

    Attributes
    ----------
    subjects
        The number of subjects. The default is 10,000, or 2,000 with `uncertainty`.
    like
        A fit or data whose subjects are resampled for their baseline covariates. The default is the fit's data.
    covariates
        Name -> one value for all subjects, or a list whose values are equally frequent, independently of other
        lists. They replace those of `like`.
    by
        A covariate, or "MIXCLASS", that divides the subjects into subgroups. A number with over 12 values is cut into
        tertiles.
    bins
        The values at which to cut `by` instead. A subgroup includes its lower limit.
    """

    subjects: int | None
    like: Fit | DataSource | None
    covariates: Mapping[str, float | str | Sequence[float | str]] | None
    by: str | None
    bins: Sequence[float] | None


class PopulationOptions(DosingOptions, CohortOptions):
    pass


@dataclass(frozen=True)
class Candidate:
    """A regimen. The fields are as in `regimen` and `DosingOptions`."""

    dose: float | Sequence[float]
    every: float | None = None
    doses: int | None = None
    at: Sequence[float] | None = None
    per: str | None = None
    duration: float | None = None
    rate: float | None = None
    cmt: int | str | None = None
    adm: int | str | None = None
    interval: Sequence[float] | None = None
    steady: bool | None = None

    @classmethod
    def create(cls, options: Mapping[str, Any], keywords: Mapping[str, Any]) -> Candidate:
        """Return the regimen of `keywords`, with the other fields from `options`."""
        names = [field.name for field in fields(cls)]
        reject_unknown_names(keywords, names, "A regimen has no keyword")
        if "dose" not in keywords:
            raise InputError('Each regimen needs a dose, as in {"dose": 100, "every": 12}.')
        return cls(**{name: options[name] for name in names if name in options} | dict(keywords))

    @property
    def is_steady(self) -> bool:
        return self.interval is None if self.steady is None else bool(self.steady)

    @property
    def window(self) -> Window:
        if self.interval is not None:
            window = validate_interval(self.interval)
            if self.every is not None and self.interval[1] > _MAX_DOSE_COUNT * validate_positive("every", self.every):
                raise InputError(
                    f"every={self.every:g} gives over {_MAX_DOSE_COUNT:,} doses by the interval's end, "
                    f"{self.interval[1]:g}. Give both in the unit of TIME."
                )
            return window
        if self.every is None:
            raise InputError(
                "Give every= (--every) for a dosing interval at steady state, or interval= (--interval) for a single "
                "dose."
            )
        return Window(0.0, validate_positive("every", self.every))

    def validate_steady_state(self, model: Model, formula: Expr) -> None:
        """Raise `InputError` if steady state is only the default, and the curve of `formula` is not periodic."""
        if self.steady is not None or not self.is_steady:
            return
        symbols, reachability = trace_curve_inputs(model, formula), analyse_ode_system(model.dynamics).reachability
        is_integral = reachability.any(axis=1) & ~reachability.diagonal()
        if any(model.dynamics.states[index].symbol in symbols for index in np.flatnonzero(is_integral)):
            raise InputError(
                f"The measured quantity of the model {model.name} accumulates over doses, so it has no steady state. "
                "Give interval= (--interval), counted from the first dose."
            )
        if not _TIME_SYMBOLS.isdisjoint(symbols):
            raise InputError(
                f"The model {model.name} depends on TIME, so a steady state at the first dose need not be that of long "
                "treatment. Give interval= (--interval), such as the last day of dosing. If the model repeats with the "
                "doses, give steady=True (--steady)."
            )

    def format_label(self) -> str:
        amounts = ", ".join(map(format_number, np.ravel(self.dose).tolist()))
        return amounts + f" per {self.per}" * bool(self.per) + ("" if self.every is None else f" every {self.every:g}")

    def format_window(self) -> str:
        if self.interval is None:
            return "one dosing interval at steady state" if self.is_steady else "the first dosing interval"
        return f"the time from {self.interval[0]:g} to {self.interval[1]:g}" + " at steady state" * self.is_steady

    def inherit_route(self, dataset: Dataset, rows: IntArray) -> Candidate:
        """Return a copy with the compartment, route and infusion of the doses `rows`, where it has none of its own."""
        candidate = self
        columns = {"cmt": dataset.compartment, "adm": dataset.route}
        if self.cmt is None and self.adm is None:
            for keyword, labels in columns.items():
                if len(levels := _list_levels(labels, rows)) > 1:
                    listed = ", ".join(x or "empty" for x in levels)
                    raise InputError(
                        f"The data's doses differ in {keyword.upper()} ({listed}). Give {keyword}= (--{keyword})."
                    )
                candidate = replace(candidate, **{keyword: levels[0] if levels else None})  # type: ignore[arg-type]
        for keyword, labels in columns.items():
            if (label := getattr(self, keyword)) is not None:
                rows = rows[np.array([*labels.levels, None], object)[labels.codes[rows]] == normalise_label(label)]
        if self.duration is not None or self.rate is not None or not len(rows):
            return candidate
        rates = dataset.rate[rows]
        durations = np.where(rates > 0, dataset.amount[rows] / np.where(rates > 0, rates, 1), dataset.duration[rows])
        if np.allclose(durations, np.median(durations), rtol=0.01, atol=0) and (rates >= 0).all():
            return replace(candidate, duration=float(np.median(durations)))
        if (rates == rates[0]).all() and rates[0]:
            return replace(candidate, rate=float(rates[0]))
        raise InputError(
            f"The data's doses have durations from {durations.min():g} to {durations.max():g}. Give duration= "
            "(--duration), which is 0 for a bolus."
        )

    def list_dose_columns(self) -> dict[str, float | str | None]:
        """Return the values of the columns DUR, RATE, CMT and ADM, or None for each that is not needed."""
        duration = None if self.duration is None else validate_real("duration", self.duration, at_least=0)
        return {"DUR": duration or None, "RATE": self.rate, "CMT": self.cmt, "ADM": self.adm}


def _list_levels(labels: Labels, rows: IntArray) -> list[str | None]:
    return [labels.levels[code] if code >= 0 else None for code in np.unique(labels.codes[rows]).tolist()]


def list_positive_values(name: str, values: float | Sequence[float]) -> list[float]:
    """Return the distinct numbers of an argument that has one or several, in increasing order."""
    numbers = [validate_positive(name, x) for x in np.unique(validate_finite_array(name, values)).tolist()]
    if not numbers:
        raise InputError(f"{name} is empty; give at least one value.")
    return numbers


def validate_dosed_model(model: Model) -> None:
    if not any(state.cmt or state.name or state.adm for state in model.dynamics.states):
        raise ModelError(
            f"The model {model.name} has no compartments, so its predictions do not follow from a regimen. Write it "
            "with mo.pk or mo.ode."
        )


class DoseCovariate(NamedTuple):
    """A covariate that is `factor` times the amount, or if it `is_per_unit`, times the dose per unit of `per`."""

    factor: float
    is_per_unit: bool

    def compute_value(self, dose: float, per_values: FloatArray | float) -> FloatArray:
        return np.where(self.is_per_unit, 1.0, per_values) * (self.factor * dose)


def list_dose_level_columns(model: Model, dataset: Dataset | None, per: str | None) -> list[Column]:
    """Return the model's covariates that hold a dose level, by their name or by being equal to varying amounts."""
    columns = [x for x in model.columns if not x.levels and x.name.upper() != "AMT" and x.name != per]
    if dataset is None or not (is_dose := dataset.amount > 0).any():
        return [x for x in columns if x.name.upper() == "DOSE"]
    names = {normalise_heading(name) for name in find_dose_columns(dataset)}
    columns = [x for x in columns if x.name.upper().startswith("DOS") or normalise_heading(x.name) in names]
    return [x for x in columns if (x.read_values(dataset)[is_dose] > 0).all()]


def find_dose_covariates(model: Model, dataset: Dataset | None, per: str | None) -> dict[str, DoseCovariate]:
    """Return the covariates that repeat the dose, in the unit of AMT or in one that differs by a power of 10."""
    columns = list_dose_level_columns(model, dataset, per)
    if dataset is None or not (is_dose := dataset.amount > 0).any():
        return {column.name: DoseCovariate(1.0, False) for column in columns}
    covariates: dict[str, DoseCovariate] = {}
    for column in columns:
        ratios = column.read_values(dataset)[is_dose] / dataset.amount[is_dose]
        for is_per_unit in (False, True) if per else (False,):
            scaled = ratios * dataset.covariate(str(per))[is_dose] if is_per_unit else ratios
            factor = 10.0 ** round(math.log10(max(np.median(scaled), 1e-300)))
            if np.allclose(scaled, factor, rtol=0.02, atol=0):  # Amounts are rounded.
                covariates.setdefault(column.name, DoseCovariate(factor, is_per_unit))
    return covariates
