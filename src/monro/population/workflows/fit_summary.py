"""The summary that a job stores for each of its fits."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from monro.errors import InputError
from monro.formatting import format_list
from monro.population.result.fit import Fit
from monro.population.result.parts import ARRIVED
from monro.population.result.settings import EXACT_OBJECTIVE
from monro.population.workflows.journal import compute_digest

if TYPE_CHECKING:
    import pandas as pd

FAILED = "failed"
# The fraction of a job's replicates that must arrive for `sound` to be true.
MIN_ARRIVED_FRACTION = 0.9
# Indices into each list of `FitSummary.estimates`.
VALUE, SE, LOW, HIGH = range(4)


class FitSummary(TypedDict):
    """One fit of a workflow. The keys are part of the file format.

    Attributes
    ----------
    verdict
        The fit's verdict, or "failed" if fitting raised an error.
    explanation
        Why the fit did not arrive, or "" if it did.
    deviance
        -2LL, or NaN for a failed fit.
    error
        The numerical error of `deviance`: with SAEM, its Monte Carlo standard error.
    estimates
        Estimated parameter -> [value, standard error, lower and upper 95% limits]. Empty for a failed fit.
    boundary
        The parameters estimated on a bound.
    inseparable
        The parameters that the data do not identify.
    objective
        The approximate method that `deviance` is a value of. It is absent for the exact likelihood.
    penalty
        What the priors add to `deviance`. It is absent for a model without priors.
    """

    verdict: str
    explanation: str
    deviance: float
    error: float
    estimates: dict[str, list[float]]
    boundary: list[str]
    inseparable: list[str]
    objective: NotRequired[str]
    penalty: NotRequired[float]


def summarise_fit(fit: Fit) -> FitSummary:
    summary = FitSummary(
        verdict=fit.verdict,
        explanation="" if fit.arrived else fit.explanation,
        deviance=fit.minus_2_log_likelihood,
        error=fit.minus_2_log_likelihood_error,
        estimates={
            label: [estimate.value, estimate.se, estimate.low, estimate.high]
            for label, estimate in fit.estimates.items()
            if label in fit.free
        },
        boundary=list(fit.boundary),
        inseparable=[label for group in fit.inseparable for label in group],
    )
    if fit.objective != EXACT_OBJECTIVE:
        summary["objective"] = fit.objective
    if fit.model.priors:
        summary["penalty"] = fit.penalty
    return summary


def get_penalised_deviance(summary: FitSummary) -> float:
    """Return the value that the fit minimised, by which fits with the same priors are compared."""
    return summary["deviance"] + summary.get("penalty", 0.0)


def get_objective(*summaries: FitSummary) -> str:
    """Return the objective that `summaries` share. A failed fit records none."""
    return next((summary["objective"] for summary in summaries if "objective" in summary), EXACT_OBJECTIVE)


def summarise_failure(error: Exception) -> FitSummary:
    return FitSummary(
        verdict=FAILED,
        explanation=str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}",
        deviance=math.nan,
        error=math.nan,
        estimates={},
        boundary=[],
        inseparable=[],
    )


def has_arrived(summary: FitSummary) -> bool:
    return summary["verdict"] == ARRIVED


def collect_estimates(summaries: Sequence[FitSummary], label: str, component: int = VALUE) -> NDArray[np.float64]:
    """Return one `component` of the estimate of `label` per fit, with NaN for a failed fit."""
    return np.array(
        [summary["estimates"][label][component] if summary["estimates"] else math.nan for summary in summaries], float
    )


def build_fit_table(summaries: Sequence[FitSummary], labels: Iterable[str], index_name: str) -> pd.DataFrame:
    """Return one row per fit, numbered from 1, with its verdict, its -2LL and its estimates of `labels`."""
    import pandas as pd

    status_columns = {
        "verdict": [summary["verdict"] for summary in summaries],
        "-2LL": [summary["deviance"] for summary in summaries],
    }
    if any("penalty" in summary for summary in summaries):
        status_columns["prior penalty"] = [summary.get("penalty", math.nan) for summary in summaries]
    estimate_columns = {label: collect_estimates(summaries, label) for label in labels}
    # Concatenated, since a parameter may be named "verdict".
    table = pd.concat([pd.DataFrame(status_columns), pd.DataFrame(estimate_columns)], axis=1)
    return table.set_axis(pd.RangeIndex(1, len(summaries) + 1, name=index_name))


def compute_fit_digest(fit: Fit) -> str:
    """Return the digest by which a stored result refers to the fit that it was computed from."""
    return compute_digest(fit.values, fit.free, fit.data.fingerprint())


def describe_unconverged_fits(summaries: Sequence[FitSummary], plural_noun: str, consequence: str) -> list[str]:
    """Return a note that counts and lists the fits that did not arrive, or no note if all arrived."""
    unconverged = {number: summary for number, summary in enumerate(summaries, 1) if not has_arrived(summary)}
    if not unconverged:
        return []
    note = (
        f"{len(unconverged):,} of {len(summaries):,} {plural_noun} did not arrive "
        f"(number {format_list(list(unconverged))}) and {consequence}."
    )
    if causes := Counter(summary["explanation"] for summary in unconverged.values() if summary["verdict"] == FAILED):
        note += f" Of those, {causes.total():,} failed with an error, most often: {causes.most_common(1)[0][0]}"
    return [note]
