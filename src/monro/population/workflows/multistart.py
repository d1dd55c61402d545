"""Fits from random starting values, grouped by the local maximum at which they arrive."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypedDict, Unpack

import numpy as np

from monro.compiler import WorkerPool
from monro.data import Dataset
from monro.formatting import format_significant
from monro.kernels import EventTable
from monro.models import Model
from monro.population.estimation.rate_exchange import FlipFlopDetector
from monro.population.problem.problem import Problem
from monro.population.result.fit import Fit
from monro.population.result.saving import load
from monro.population.simulation.generators import create_generator
from monro.population.workflows.fit_summary import (
    SE,
    VALUE,
    FitSummary,
    build_fit_table,
    compute_fit_digest,
    describe_unconverged_fits,
    get_objective,
    get_penalised_deviance,
    has_arrived,
    summarise_fit,
)
from monro.population.workflows.job import MAX_REPLICATE_COUNT, Job, JobOptions
from monro.population.workflows.refit import refit_model
from monro.population.workflows.refit_options import RefitOptions
from monro.population.workflows.result import TextTable, WorkflowResult
from monro.storage.schema import JsonObject, map_fields
from monro.validation import validate_integer, validate_real

if TYPE_CHECKING:
    import pandas as pd

_MAX_PRINTED_MAXIMA = 6
# The `starts` of each attempt: a fit from the random start, and up to two continuations.
_START_COUNTS = (1, 0, 0)


class MultiStartMaximum(TypedDict):
    """One distinct local maximum.

    Attributes
    ----------
    minus_2_log_likelihood
        -2LL at the maximum.
    excess
        -2LL minus that of the original fit, both with the penalty of any priors.
    starts
        The starts that arrived here, numbered from 1.
    is_fit
        Whether this is the original fit's maximum.
    mirrored
        Whether absorption and elimination are swapped relative to the original fit (flip-flop).
    values
        The estimates, on the reported scale.
    """

    minus_2_log_likelihood: float
    excess: float
    starts: list[int]
    is_fit: bool
    mirrored: bool
    values: dict[str, float]


@dataclass(frozen=True, repr=False)
class MultiStart(WorkflowResult):
    """The result of `multistart`.

    Attributes
    ----------
    model
        The model's name.
    origin
        The digest of the original fit.
    parent
        The summary of the original fit.
    origins
        The starting values of each start, on the reported scale.
    outcomes
        The summary of each start's fit.
    mirrored
        For each start that arrived, whether it is a flip-flop solution relative to the original fit.
    spread
        The maximum factor between a starting value and its estimate.
    """

    workflow = "multistart"
    _stored_fields = map_fields("model", "origin", "parent", "origins", "outcomes", "mirrored", "spread")

    model: str
    origin: str
    parent: FitSummary
    origins: list[dict[str, float]]
    outcomes: list[FitSummary]
    mirrored: list[bool]
    spread: float

    @property
    def _arrived_count(self) -> int:
        return sum(map(has_arrived, self.outcomes))

    @property
    def maxima(self) -> list[MultiStartMaximum]:
        """The distinct local maxima, in ascending order of -2LL."""
        # Each group is a representative fit and the indices of the starts that match it.
        groups: list[tuple[FitSummary, list[int]]] = [(self.parent, [])] if has_arrived(self.parent) else []
        arrived_fits = [(index, summary) for index, summary in enumerate(self.outcomes) if has_arrived(summary)]
        for index, summary in sorted(arrived_fits, key=lambda item: get_penalised_deviance(item[1])):
            for representative, indices in groups:
                if _is_same_maximum(representative, summary):
                    indices.append(index)
                    break
            else:
                groups.append((summary, [index]))
        return [
            {
                "minus_2_log_likelihood": representative["deviance"],
                "excess": get_penalised_deviance(representative) - get_penalised_deviance(self.parent),
                "starts": sorted(index + 1 for index in indices),
                "is_fit": representative is self.parent,
                "mirrored": representative is not self.parent and self.mirrored[indices[0]],
                "values": {label: estimate[VALUE] for label, estimate in representative["estimates"].items()},
            }
            for representative, indices in sorted(groups, key=lambda group: get_penalised_deviance(group[0]))
        ]

    @property
    def better(self) -> dict[str, float] | None:
        """The estimates at a higher maximum than the original fit's, or None. Flip-flop solutions are ignored."""
        margin = _compute_deviance_margin(self.parent, self.parent) if has_arrived(self.parent) else -math.inf
        for maximum in self.maxima:
            if not (maximum["mirrored"] or maximum["excess"] >= -margin):
                return maximum["values"]
        return None

    @property
    def sound(self) -> bool:
        """Whether a start arrived and `better` is None."""
        return self._arrived_count > 0 and self.better is None

    @property
    def table(self) -> pd.DataFrame:
        """Every start's verdict, -2LL and estimates."""
        return build_fit_table(self.outcomes, self.parent["estimates"], "start")

    @property
    def _has_priors(self) -> bool:
        return "penalty" in self.parent

    @property
    def objective(self) -> str:
        return get_objective(self.parent)

    def _build_summary(self) -> JsonObject:
        return {
            "model": self.model,
            "starts": len(self.outcomes),
            "arrived": self._arrived_count,
            "maxima": self.maxima,
            "better": self.better,
        }

    def format_headline(self) -> str:
        matching_count = sum(len(maximum["starts"]) for maximum in self.maxima if maximum["is_fit"])
        return (
            f"{len(self.outcomes):,} starts of {self.model}{self._method_phrase}, within a factor of {self.spread:g}: "
            f"{self._arrived_count:,} arrived, {matching_count:,} of them at the fit's maximum."
        )

    def format_tables(self) -> list[TextTable]:
        maxima = self.maxima[:_MAX_PRINTED_MAXIMA]
        table: TextTable = [
            ("maximum", *map(_describe_maximum, maxima)),
            ("starts", *(str(len(maximum["starts"])) for maximum in maxima)),
            ("-2LL", *(f"{maximum['minus_2_log_likelihood']:.2f}" for maximum in maxima)),
        ]
        for label in self.parent["estimates"]:
            table.append((label, *(format_significant(maximum["values"][label]) for maximum in maxima)))
        return [table]

    def notes(self) -> list[str]:
        notes = describe_unconverged_fits(self.outcomes, "starts", "are not in the table")
        if self.better:
            notes.append("A start found a higher maximum than the fit's. Fit again from its values.")
        threshold = get_penalised_deviance(self.parent) - 2
        if any(not has_arrived(fit) and get_penalised_deviance(fit) < threshold for fit in self.outcomes):
            notes.append("A start that did not arrive has a lower -2LL than the fit, so a higher maximum may exist.")
        if any(maximum["mirrored"] for maximum in self.maxima):
            notes.append(
                "A flip-flop solution has absorption and elimination swapped. Oral data cannot distinguish it from the "
                "fit, whatever its -2LL: choose by prior knowledge of the drug."
            )
        if len(self.maxima) > _MAX_PRINTED_MAXIMA:
            notes.append(f"The table shows the best {_MAX_PRINTED_MAXIMA} of {len(self.maxima):,} maxima.")
        return notes


def _describe_maximum(maximum: MultiStartMaximum) -> str:
    if maximum["is_fit"]:
        return "the fit's"
    return "flip-flop" if maximum["mirrored"] else "another"


def _compute_deviance_margin(first: FitSummary, second: FitSummary) -> float:
    """Return the smallest difference in -2LL that distinguishes two fits."""
    return 0.5 + 3 * math.hypot(first["error"], second["error"])


def _is_same_maximum(first: FitSummary, second: FitSummary) -> bool:
    """Return whether -2LL agrees within the margin, and each estimate within its standard error, if it has one."""
    estimates_differ = any(
        abs(left[VALUE] - right[VALUE]) > (left[SE] + right[SE]) / 2
        for left, right in zip(first["estimates"].values(), second["estimates"].values(), strict=True)
    )
    deviance_difference = abs(get_penalised_deviance(first) - get_penalised_deviance(second))
    return not estimates_differ and deviance_difference < _compute_deviance_margin(first, second)


def multistart(
    fit: Fit | str | os.PathLike[str],
    starts: int = 20,
    *,
    spread: float = 5.0,
    seed: int = 1,
    **job_options: Unpack[JobOptions],
) -> MultiStart:
    """Search for other local maxima by refitting from random starting values.

    Parameters
    ----------
    fit
        A fit, or the path of a saved fit.
    starts
        The number of random starts, from 1 to 100,000.
    spread
        The maximum factor, above 1, between a starting value and its estimate. For a bounded parameter it applies to
        the odds. An unbounded parameter is shifted by up to `log(spread)` times the largest of half its magnitude,
        its between-subject SD and its standard error.
    seed
        The random seed, a non-negative integer.
    **job_options
        `workers`, `executor`, `scheduler`, `save` and `progress`; see `JobOptions`.

    Returns
    -------
    MultiStart
        Every start's fit, and the distinct maxima.

    Raises
    ------
    InputError
        If an argument is out of range, `save` belongs to another job, or the executor fails.
    """
    parent = load(fit)
    starts = validate_integer("starts", starts, 1, MAX_REPLICATE_COUNT)
    seed = validate_integer("seed", seed, 0)
    max_factor = validate_real("spread", spread, above=1, below=1e6)
    # Two kinds of parameter return to the model's starting values: an estimate on a bound, which cannot be perturbed
    # on its unconstrained scale, and the correlations, which then form a valid matrix.
    reset_values = {
        label: start
        for label, start in parent.model.starts.items()
        if label in parent.boundary or parent.model.parameter_index.ids[label].kind == "correlation"
    }
    model, parent_summary = parent.fitted_model.starting_at(reset_values), summarise_fit(parent)
    if model.mixture and (classes := parent.effects.classes) is not None:
        model = replace(model, mixture=replace(model.mixture, reference_classes=tuple(classes.tolist())))
    starting_values = [
        _draw_starting_values(model, parent_summary, max_factor, create_generator(seed, "origin", index))
        for index in range(starts)
    ]
    refit_options = RefitOptions.from_settings(parent.settings)
    shared_arguments = (model, parent.data, refit_options, seed)
    with Job(MultiStart.workflow, shared_arguments, max_factor, starts, job_options) as job:
        tasks = {str(index): (index, values) for index, values in enumerate(starting_values)}
        task_results = job.run_tasks(_fit_start, tasks)
        summaries = [summary for summary, _ in task_results]
        is_parent_slow = _has_slow_absorption(parent.fitted_model, parent.data)
        is_flip_flop = [is_slow != is_parent_slow for _, is_slow in task_results]
        parent_digest = compute_fit_digest(parent)
        return job.record_result(
            MultiStart(model.name, parent_digest, parent_summary, starting_values, summaries, is_flip_flop, max_factor)
        )


def _draw_starting_values(
    model: Model, parent: FitSummary, max_factor: float, rng: np.random.Generator
) -> dict[str, float]:
    """Return `model.starts` with a uniform offset on the unconstrained scale, for all but the correlations."""
    values = {}
    for label in model.free:
        if model.parameter_index.ids[label].kind == "correlation":
            continue
        transform, step_unit = model.parameter_index.get_transform(label), 1.0
        if transform.scale == "identity":  # A factor is meaningless for a parameter of either sign.
            step_unit = (
                float(np.nanmax([abs(transform.start) / 2, transform.sd, parent["estimates"][label][SE]])) or 1.0
            )
        offset = step_unit * math.log(max_factor) * rng.uniform(-1, 1)
        values[label] = float(transform.convert_to_natural(transform.convert_to_normal(transform.start) + offset))
    return values


def _has_slow_absorption(model: Model, data: Dataset) -> bool:
    problem = Problem(EventTable(model, data), WorkerPool(1))
    return FlipFlopDetector(problem).has_slow_absorption(problem.parameterisation.initial_theta)


def _fit_start(
    model: Model,
    data: Dataset,
    refit_options: RefitOptions,
    seed: int,
    start_index: int,
    starting_values: dict[str, float],
) -> tuple[FitSummary, bool]:
    """Return the fit's summary, and whether it arrived with absorption slower than elimination."""
    rng = create_generator(seed, "multistart", start_index)
    summary, fitted_model = refit_model(model.starting_at(starting_values), data, refit_options, rng, _START_COUNTS)
    return summary, has_arrived(summary) and _has_slow_absorption(fitted_model, data)
