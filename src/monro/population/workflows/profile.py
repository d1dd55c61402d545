"""Profile-likelihood intervals: fix one parameter, refit the others, and find where -2LL crosses a threshold."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import TYPE_CHECKING, TypedDict, Unpack

from monro.formatting import format_significant
from monro.keywords import guard_keywords
from monro.population.result.fit import Fit
from monro.population.result.saving import load
from monro.population.result.text import MIN_PRINTED_ERROR
from monro.population.workflows.fit_summary import VALUE, FitSummary, compute_fit_digest, get_objective, summarise_fit
from monro.population.workflows.job import Job, JobOptions
from monro.population.workflows.profile_limits import (
    STATUS_CROSSED,
    STATUS_OPEN,
    STATUS_UNSURE,
    ProfileLimit,
    ProfilePoint,
    find_profile_limit,
)
from monro.population.workflows.refit import require_arrival, resolve_free_label
from monro.population.workflows.refit_options import RefitOptions
from monro.population.workflows.result import TextTable, WorkflowResult, format_interval
from monro.storage.schema import JsonObject, map_fields
from monro.validation import validate_fraction, validate_integer

if TYPE_CHECKING:
    import pandas as pd


class ProfileInterval(TypedDict):
    """One parameter's interval, on the reported scale.

    Attributes
    ----------
    value
        The original fit's estimate.
    low
        The lower limit.
    high
        The upper limit.
    low_error
        The Monte Carlo standard error of `low`.
    high_error
        The Monte Carlo standard error of `high`.
    low_status
        "found", "open" or "unsure"; see `ProfileLimit`.
    high_status
        The same for `high`.
    """

    value: float
    low: float
    high: float
    low_error: float
    high_error: float
    low_status: str
    high_status: str


@guard_keywords
@dataclass(frozen=True, repr=False)
class Profile(WorkflowResult):
    """The result of `profile`.

    Attributes
    ----------
    model
        The model's name.
    origin
        The digest of the original fit.
    parent
        The summary of the original fit.
    sides
        Parameter -> its lower and upper limit.
    level
        The confidence level of the intervals, as a fraction.
    """

    workflow = "profile"
    _stored_fields = map_fields("model", "origin", "parent", "sides", "level")

    model: str
    origin: str
    parent: FitSummary
    sides: dict[str, list[ProfileLimit]]
    level: float

    @property
    def threshold(self) -> float:
        """The increase in -2LL at the limits."""
        return _compute_critical_value(self.level) ** 2

    @property
    def estimates(self) -> dict[str, ProfileInterval]:
        """Parameter -> its interval."""
        return {
            label: ProfileInterval(
                value=self.parent["estimates"][label][VALUE],
                low=lower["limit"],
                high=upper["limit"],
                low_error=lower["error"],
                high_error=upper["error"],
                low_status=lower["status"],
                high_status=upper["status"],
            )
            for label, (lower, upper) in self.sides.items()
        }

    @property
    def table(self) -> pd.DataFrame:
        """`estimates`, with one row per parameter."""
        import pandas as pd

        return pd.DataFrame.from_dict(self.estimates, orient="index").rename_axis("parameter")

    def points(self, name: str) -> list[ProfilePoint]:
        """Return the evaluated points of one parameter's profile, including the estimate.

        Parameters
        ----------
        name
            The parameter's label, such as "cl" or "sd(cl)".

        Returns
        -------
        list[tuple[float, float, bool]]
            (value on the reported scale, increase in -2LL, whether the fit arrived), in ascending order of value.

        Raises
        ------
        KeyError
            If `name` was not profiled.
        """
        points = [(self.parent["estimates"][name][VALUE], 0.0, True)]
        for limit in self.sides[name]:
            points += [(value, increase, arrived) for value, increase, arrived in limit["points"]]
        return sorted(points)

    @property
    def _statuses(self) -> set[str]:
        return {limit["status"] for limits in self.sides.values() for limit in limits}

    @property
    def _arrival_flags(self) -> list[bool]:
        return [arrived for limits in self.sides.values() for limit in limits for _, _, arrived in limit["points"]]

    def _find_better_point(self) -> tuple[float, str, float] | None:
        """Return (change in -2LL, label, value) of the best point, if it is significantly better than the fit."""
        margin = 0.5 + 5 * self.parent["error"]
        better_points = (
            (change, label, value)
            for label in self.sides
            for value, change, _ in self.points(label)
            if change < -margin
        )
        return min(better_points, default=None)

    @property
    def sound(self) -> bool:
        """Whether no limit is unsure, and no point has a significantly lower -2LL than the original fit."""
        return self._find_better_point() is None and STATUS_UNSURE not in self._statuses

    @property
    def _has_priors(self) -> bool:
        return "penalty" in self.parent

    @property
    def objective(self) -> str:
        return get_objective(self.parent)

    def _build_summary(self) -> JsonObject:
        return {
            "model": self.model,
            "level": self.level,
            "fits": len(self._arrival_flags),
            "arrived": sum(self._arrival_flags),
            "estimates": self.estimates,
            "points": {label: self.points(label) for label in self.sides},
        }

    def format_headline(self) -> str:
        flags = self._arrival_flags
        counts = f"{sum(flags):,} of {len(flags):,}"
        return f"Profile likelihood of {self.model}{self._method_phrase}: {counts} fits arrived."

    def format_tables(self) -> list[TextTable]:
        interval_heading = f"{100 * self.level:g}% interval"
        error_headings = ["numerical errors"] if self.parent["error"] >= MIN_PRINTED_ERROR else []
        table: TextTable = [("parameter", "estimate", interval_heading, *error_headings, "fit's 95% interval", "")]
        for label, (lower, upper) in self.sides.items():
            value, se, wald_low, wald_high = self.parent["estimates"][label]
            statuses = {"lower": lower["status"], "upper": upper["status"]}
            errors = ", ".join(format_significant(limit["error"], 2) or "-" for limit in (lower, upper))
            table.append(
                (
                    label,
                    format_significant(value),
                    format_interval(lower["limit"], upper["limit"]),
                    *([errors] if error_headings else []),
                    "" if math.isnan(se) else format_interval(wald_low, wald_high),
                    ", ".join(
                        f"{side} limit {status}" for side, status in statuses.items() if status != STATUS_CROSSED
                    ),
                )
            )
        return [table]

    def notes(self) -> list[str]:
        notes = []
        if better_point := self._find_better_point():
            deviance_change, label, value = better_point
            notes.append(
                f"With {label} at {format_significant(value)}, -2LL is lower than the fit's by {-deviance_change:.1f}. "
                "The fit is not at the highest maximum, so these intervals are invalid: fit again from there."
            )
        if STATUS_OPEN in self._statuses:
            notes.append("An open limit is the parameter's bound: on that side the data exclude no evaluated value.")
        if STATUS_UNSURE in self._statuses:
            notes.append("A fit next to an unsure limit did not arrive, so the true interval may be wider.")
        return notes


def _compute_critical_value(level: float) -> float:
    """Return the two-sided standard normal critical value."""
    return NormalDist().inv_cdf((1 + level) / 2)


def profile(
    fit: Fit | str | os.PathLike[str],
    parameters: str | Sequence[str] | None = None,
    *,
    level: float = 0.95,
    seed: int = 1,
    **job_options: Unpack[JobOptions],
) -> Profile:
    """Compute profile-likelihood confidence intervals.

    Parameters
    ----------
    fit
        A fit that arrived, or the path of one.
    parameters
        One or more labels, such as "cl" or "sd(cl)". The default is every estimated parameter.
    level
        The confidence level of the intervals, as a fraction.
    seed
        The random seed, a non-negative integer.
    **job_options
        `workers`, `executor`, `scheduler`, `save` and `progress`; see `JobOptions`.

    Returns
    -------
    Profile
        Each parameter's limits, and the evaluated points of its profile.

    Raises
    ------
    InputError
        If the fit did not arrive, a parameter is unknown or fixed, an argument is out of range, `save` belongs to
        another job, or the executor fails.
    """
    parent = load(fit)
    names = [parameters] if isinstance(parameters, str) else parameters or parent.free
    labels = list(dict.fromkeys(resolve_free_label(parent.model, name) for name in names))
    level = validate_fraction("level", level)
    seed = validate_integer("seed", seed, 0)
    require_arrival(parent, "A profile")
    parent_summary, target_root = summarise_fit(parent), _compute_critical_value(level)
    refit_options = RefitOptions.from_settings(parent.settings)
    shared_arguments = (parent.fitted_model, parent.data, refit_options, parent_summary, target_root, seed)
    tasks = {f"{label} {direction:+}": (label, direction) for label in labels for direction in (-1, 1)}
    with Job(Profile.workflow, shared_arguments, None, len(tasks), job_options) as job:
        limits = job.run_tasks(find_profile_limit, tasks)
        sides = {label: limits[2 * index : 2 * index + 2] for index, label in enumerate(labels)}
        return job.record_result(Profile(parent.model.name, compute_fit_digest(parent), parent_summary, sides, level))
