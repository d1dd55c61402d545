"""The case bootstrap: refits to subjects drawn with replacement."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Unpack

import numpy as np
from numpy.typing import NDArray

from monro.data import Dataset
from monro.errors import DataError, InputError
from monro.formatting import escape_unprintable, format_significant
from monro.keywords import guard_keywords
from monro.models import Model
from monro.population.problem.grouping import find_independent_units, take_independent_units
from monro.population.result.fit import Fit
from monro.population.result.saving import load
from monro.population.simulation.generators import create_generator
from monro.population.workflows.fit_summary import (
    MIN_ARRIVED_FRACTION,
    VALUE,
    FitSummary,
    build_fit_table,
    collect_estimates,
    compute_fit_digest,
    describe_unconverged_fits,
    get_objective,
    has_arrived,
    summarise_fit,
)
from monro.population.workflows.job import MAX_REPLICATE_COUNT, Job, JobOptions
from monro.population.workflows.refit import refit_model
from monro.population.workflows.refit_options import RefitOptions
from monro.population.workflows.result import TextTable, WorkflowResult, format_interval
from monro.storage.schema import JsonObject, map_fields
from monro.validation import validate_fraction, validate_integer

if TYPE_CHECKING:
    import pandas as pd

# Resampling n subjects from n retains (n - 1) / n of a stratum's variance, so small strata bias the SEs downwards.
_MIN_MEAN_STRATUM_SIZE = 4


@guard_keywords
@dataclass(frozen=True, repr=False)
class Bootstrap(WorkflowResult):
    """The result of `bootstrap`. Standard errors and percentile intervals use the replicates that arrived.

    Attributes
    ----------
    model
        The model's name.
    origin
        The digest of the original fit.
    parent
        The summary of the original fit.
    outcomes
        The summary of each replicate's fit.
    level
        The confidence level of the intervals, as a fraction.
    seed
        The random seed.
    stratify
        The columns that define the strata.
    """

    workflow = "bootstrap"
    _stored_fields = map_fields("model", "origin", "parent", "outcomes", "level", "seed", "stratify")

    model: str
    origin: str
    parent: FitSummary
    outcomes: list[FitSummary]
    level: float
    seed: int
    stratify: list[str]

    @property
    def _arrived_fits(self) -> list[FitSummary]:
        return [summary for summary in self.outcomes if has_arrived(summary)]

    @property
    def arrived(self) -> int:
        """The number of replicates that arrived."""
        return len(self._arrived_fits)

    @property
    def sound(self) -> bool:
        """Whether at least 90% of the replicates arrived."""
        return self.arrived >= MIN_ARRIVED_FRACTION * len(self.outcomes)

    def values(self, name: str, include_unconverged: bool = False) -> NDArray[np.float64]:
        """Return the replicates' estimates of one parameter.

        A replicate is omitted if the parameter is unidentified in it and still at its starting value.

        Parameters
        ----------
        name
            The parameter's label, such as "cl" or "sd(cl)".
        include_unconverged
            Whether to include the replicates that did not arrive. Failed replicates are never included.

        Returns
        -------
        NDArray[np.float64]
            The estimates, on the reported scale.

        Raises
        ------
        KeyError
            If `name` is not an estimated parameter.
        """
        fits = [fit for fit in self.outcomes if fit["estimates"] and (include_unconverged or has_arrived(fit))]
        values = collect_estimates(fits, name)
        is_unidentified = np.array([name in summary["inseparable"] for summary in fits], bool)
        is_at_start = np.isclose(values, self.parent["estimates"][name][VALUE], rtol=1e-6, atol=0)
        return values.compress(~(is_unidentified & is_at_start))

    def list_parameter_draws(self, fit: Fit) -> dict[str, NDArray[np.float64]]:
        """Return the estimates of the replicates that arrived, which `uncertainty=` uses as draws.

        Parameters
        ----------
        fit
            The fit that was resampled.

        Returns
        -------
        dict
            Label -> one estimate per replicate, on the reported scale.

        Raises
        ------
        InputError
            If this is the bootstrap of another fit, under two replicates arrived, or a parameter is `undetermined`.
        """
        if self.origin != compute_fit_digest(fit):
            raise InputError("This bootstrap is of another fit. Give the fit that was resampled.")
        if self.arrived < 2:
            raise InputError(f"Only {self.arrived} of the bootstrap's replicates arrived, and at least 2 are needed.")
        if self.undetermined:
            raise InputError(
                f"The bootstrap does not determine {', '.join(self.undetermined)}, so its replicates would understate "
                "the uncertainty. Fix or remove those parameters, and fit again."
            )
        return {label: collect_estimates(self._arrived_fits, label) for label in fit.free}

    @property
    def undetermined(self) -> list[str]:
        """The parameters that are unidentified in the original fit or in over 10% of the arrived replicates.

        A refit does not move along a likelihood ridge, so the SD of their replicates would be far too small.
        """
        fits = self._arrived_fits
        return [
            label
            for label in self.parent["estimates"]
            if label in self.parent["inseparable"]
            or sum(label not in summary["inseparable"] for summary in fits) < MIN_ARRIVED_FRACTION * len(fits)
        ]

    @property
    def estimates(self) -> dict[str, dict[str, float]]:
        """Parameter -> its statistics, on the reported scale.

        `value` and `se_information` are the original fit's estimate and standard error. `se`, `low`, `high` and
        `median` come from `used` replicates. `se_error` is the Monte Carlo error of `se`, and `se_all` also includes
        the replicates that did not arrive. These six are NaN for the parameters in `undetermined`.
        """
        rows, undetermined = {}, self.undetermined
        probabilities = [(1 - self.level) / 2, 0.5, (1 + self.level) / 2]
        for label, (value, information_se, *_) in self.parent["estimates"].items():
            values = self.values(label)
            # Of B replicates, the k-th smallest estimates the k / (B + 1) quantile.
            quantiles = np.quantile(values, probabilities, method="weibull") if len(values) > 1 else [math.nan] * 3
            low, median, high = map(float, quantiles)
            rows[label] = {
                "value": value,
                "se": _compute_sd(values),
                "low": low,
                "high": high,
                "median": median,
                "se_error": _compute_sd_error(values),
                "se_all": _compute_sd(self.values(label, include_unconverged=True)),
                "se_information": information_se,
                "used": len(values),
            }
            if label in undetermined:
                rows[label] |= dict.fromkeys(("se", "low", "high", "median", "se_error", "se_all"), math.nan)
        return rows

    @property
    def table(self) -> pd.DataFrame:
        """`estimates`, with one row per parameter."""
        import pandas as pd

        return pd.DataFrame.from_dict(self.estimates, orient="index").rename_axis("parameter")

    @property
    def replicates(self) -> pd.DataFrame:
        """Every replicate's verdict, -2LL and estimates."""
        return build_fit_table(self.outcomes, self.parent["estimates"], "replicate")

    @property
    def objective(self) -> str:
        return get_objective(self.parent)

    def _build_summary(self) -> JsonObject:
        return {
            "model": self.model,
            "replicates": len(self.outcomes),
            "arrived": self.arrived,
            "not_arrived": [number for number, summary in enumerate(self.outcomes, 1) if not has_arrived(summary)],
            "level": self.level,
            "seed": self.seed,
            "stratify": self.stratify,
            "estimates": self.estimates,
        }

    def format_headline(self) -> str:
        strata = f" within {', '.join(self.stratify)}" if self.stratify else ""
        counts = f"{self.arrived:,} of {len(self.outcomes):,}"
        return f"Bootstrap of {self.model}{self._method_phrase}{strata}: {counts} replicates arrived."

    def format_tables(self) -> list[TextTable]:
        interval_heading = f"{100 * self.level:g}% interval"
        table: TextTable = [("parameter", "estimate", "median", "SE", "its MC error", interval_heading, "fit's SE")]
        table += [
            (
                label,
                format_significant(row["value"]),
                format_significant(row["median"]),
                format_significant(row["se"], 3),
                format_significant(row["se_error"], 2),
                format_interval(row["low"], row["high"]),
                format_significant(row["se_information"], 3),
            )
            for label, row in self.estimates.items()
        ]
        return [table]

    def notes(self) -> list[str]:
        notes = describe_unconverged_fits(self.outcomes, "replicates", "are not in the table")
        se_changes = {label: row["se_all"] / row["se"] - 1 for label, row in self.estimates.items() if row["se"] > 0}
        if notes and se_changes:
            label, change = max(se_changes.items(), key=lambda item: abs(item[1]))
            notes[0] += (
                f" With their last iterates included, the largest change in an SE is {change:+.0%}, for {label}."
            )
        if not self.sound:
            notes.append("Too few arrived: the most extreme resamples are missing, so the intervals may be too narrow.")
        if not has_arrived(self.parent):
            notes.append("The original fit did not arrive, so its estimates and standard errors are unreliable.")
        fits = self._arrived_fits
        for condition, counts in (
            ("On the boundary", Counter(label for fit in fits for label in fit["boundary"])),
            ("Not determined by the resample", Counter(label for fit in fits for label in fit["inseparable"])),
        ):
            if counts:
                occurrences = ", ".join(f"{label} in {count:,}" for label, count in counts.items())
                notes.append(f"{condition}: {occurrences} of the replicates.")
        if self.undetermined:
            notes.append(
                f"The data, or too many resamples, do not determine {', '.join(self.undetermined)}, so there is no SE "
                "or interval. Use a profile, or stratify if a small group is the cause."
            )
        min_count = round(2 / (1 - self.level)) - 1
        if self.arrived < min_count:
            notes.append(
                f"With fewer than {min_count:,} replicates, the intervals are only their range, and too narrow."
            )
        return notes


def _compute_sd(values: NDArray[np.float64]) -> float:
    return float(values.std(ddof=1)) if len(values) > 1 else math.nan


def _compute_sd_error(values: NDArray[np.float64]) -> float:
    """Return the standard error of the sample SD, by the delta method."""
    sd = _compute_sd(values)
    return float(np.std((values - values.mean()) ** 2) / (2 * sd * len(values) ** 0.5)) if sd > 0 else sd


def bootstrap(
    fit: Fit | str | os.PathLike[str],
    replicates: int = 200,
    *,
    stratify: str | Sequence[str] = (),
    level: float = 0.95,
    seed: int = 1,
    **job_options: Unpack[JobOptions],
) -> Bootstrap:
    """Estimate standard errors and percentile intervals by refitting to subjects drawn with replacement.

    With group effects, it draws whole groups of the outermost level instead.

    Parameters
    ----------
    fit
        A fit, or the path of a saved fit.
    replicates
        The number of resamples, from 2 to 100,000. With the `save` file of a smaller job, only the new ones are fitted.
    stratify
        One or more columns that are constant within subjects. Subjects are drawn within each combination of values.
    level
        The confidence level of the intervals, as a fraction.
    seed
        The random seed, a non-negative integer.
    **job_options
        `workers`, `executor`, `scheduler`, `save` and `progress`; see `JobOptions`.

    Returns
    -------
    Bootstrap
        Every replicate's fit, and the statistics of each estimated parameter.

    Raises
    ------
    DataError
        If a `stratify` column is missing or varies within a subject, the strata average under four subjects, or the
        fit has only one subject.
    InputError
        If an argument is out of range, `save` belongs to another job, or the executor fails.
    """
    parent = load(fit)
    replicates = validate_integer("replicates", replicates, 2, MAX_REPLICATE_COUNT)
    level = validate_fraction("level", level)
    seed = validate_integer("seed", seed, 0)
    columns = [stratify] if isinstance(stratify, str) else list(stratify or ())
    strata = build_strata(parent, columns)
    refit_options = RefitOptions.from_settings(parent.settings)
    shared_arguments = (parent.fitted_model, parent.data, refit_options, strata, seed)
    with Job(Bootstrap.workflow, shared_arguments, None, replicates, job_options) as job:
        summaries = job.run_tasks(_fit_replicate, {str(index): (index,) for index in range(replicates)})
        return job.record_result(
            Bootstrap(
                model=parent.model.name,
                origin=compute_fit_digest(parent),
                parent=summarise_fit(parent),
                outcomes=summaries,
                level=level,
                seed=seed,
                stratify=columns,
            )
        )


def build_strata(fit: Fit, columns: Sequence[str]) -> list[list[int]]:
    """Return the indices of each stratum's subjects, or outermost groups. Those with no observations are omitted."""
    data, (noun, subject_units) = fit.data, find_independent_units(fit.model, fit.data)
    units, row_units = np.unique(subject_units[fit.observed_subjects]), subject_units[data.subject]
    first_rows = data.starts[np.unique(subject_units, return_index=True)[1]]
    # The extra column of zeros gives one stratum if `columns` is empty.
    unit_keys = np.zeros((len(first_rows), len(columns) + 1), np.int64)
    for column_index, name in enumerate(columns):
        codes = data.labels(name).codes
        unit_keys[:, column_index] = codes[first_rows]
        if (changed_rows := np.flatnonzero(codes != unit_keys[row_units, column_index])).size:
            raise DataError(
                f"{data.where(changed_rows[0])}: column {escape_unprintable(name)} changes within the {noun}, so it "
                f"cannot define strata. Use a column with one value per {noun}."
            )
    _, stratum_indices, sizes = np.unique(unit_keys[units], axis=0, return_inverse=True, return_counts=True)
    if columns and len(sizes) > len(units) / _MIN_MEAN_STRATUM_SIZE:
        raise DataError(
            f"Stratifying by {escape_unprintable(', '.join(columns))} splits {len(units):,} {noun}s into "
            f"{len(sizes):,} strata. With a mean size below {_MIN_MEAN_STRATUM_SIZE}, the standard errors would be too "
            "small: use a column with a few large groups."
        )
    if len(units) < 2:
        raise DataError(f"A bootstrap resamples {noun}s, and this fit has only one.")
    sorted_units = units[np.argsort(stratum_indices.ravel(), kind="stable")]
    return [stratum.tolist() for stratum in np.split(sorted_units, sizes.cumsum()[:-1])]


def resample_subjects(strata: Sequence[Sequence[int]], rng: np.random.Generator) -> NDArray[np.int64]:
    return np.concatenate([rng.choice(stratum, len(stratum)) for stratum in strata])


def _fit_replicate(
    model: Model, data: Dataset, refit_options: RefitOptions, strata: list[list[int]], seed: int, replicate_index: int
) -> FitSummary:
    rng = create_generator(seed, "bootstrap", replicate_index)
    if model.priors:  # With the same priors in each replicate, what they determine would seem to have no uncertainty.
        model = model.with_priors([prior.resample_centre(rng) for prior in model.priors])
    summary, _ = refit_model(
        model, take_independent_units(model, data, resample_subjects(strata, rng)), refit_options, rng
    )
    return summary
