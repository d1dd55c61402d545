"""One fit of a job, with retries, and the checks on the fit that a workflow starts from."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from monro.data import Dataset
from monro.errors import InputError
from monro.models import Model
from monro.population.estimation.fitting import fit
from monro.population.result.fit import Fit
from monro.population.workflows.fit_summary import FitSummary, summarise_failure, summarise_fit
from monro.population.workflows.refit_options import RefitOptions

# The `starts` of each attempt: a local optimisation, its continuation, and then a multistart search.
_DEFAULT_START_COUNTS = (0, 0, 3)
_MAX_REFINEMENT_COUNT = 3
# An arrived fit is refined while its remaining step significantly exceeds this many standard errors.
_MAX_REMAINING_STEP = 0.1


def refit_model(
    model: Model,
    data: Dataset,
    options: RefitOptions,
    rng: np.random.Generator,
    start_counts: Sequence[int] = _DEFAULT_START_COUNTS,
) -> tuple[FitSummary, Model]:
    """Return the summary of a fit from `model.starts`, and the model at its estimates.

    There is one attempt per entry of `start_counts`, until one arrives. If all raise an error, as on a resample that
    lacks a required endpoint, the summary has the verdict "failed" and `model` is returned unchanged.
    """

    def run_fit(initial_model: Model, start_count: int) -> Fit:
        seed = int(rng.integers(2**62))
        return fit(
            initial_model,
            data,
            method=options.method,
            covariance=options.covariance,
            check_exact=False,
            starts=start_count,
            seed=seed,
            tolerance=options.tolerance,
            threads=1,
            progress=False,
        )

    best: Fit | None = None
    for start_count in start_counts:
        try:
            candidate = run_fit(best.fitted_model if best and not start_count else model, start_count)
        except (ValueError, ArithmeticError) as error:
            failure = summarise_failure(error)
            continue
        if best is None or _is_no_worse(candidate, best):
            best = candidate
        if best.arrived:
            break
    if best is None:
        return failure, model
    with suppress(ValueError, ArithmeticError):
        for _ in range(_MAX_REFINEMENT_COUNT):
            if best.arrived and _needs_refinement(best):
                candidate = run_fit(best.fitted_model, 0)
                if candidate.arrived and _is_no_worse(candidate, best):
                    best = candidate
    return summarise_fit(best), best.fitted_model


def _is_no_worse(candidate: Fit, best: Fit) -> bool:
    """Compare -2LL, with a margin of 1 for an arrived `candidate`. Arrival at a lower maximum is thus rejected."""
    margin = 1 if candidate.arrived else 0
    return not candidate.penalised_deviance > best.penalised_deviance + margin


def _needs_refinement(candidate: Fit) -> bool:
    # A refit stops on the side where it started, which would bias replicates towards the parent fit.
    return any(
        abs(estimate.distance) > _MAX_REMAINING_STEP + 2 * estimate.mc_error / estimate.se
        for estimate in candidate.estimates.values()
        if estimate.se > 0
    )


def require_arrival(parent: Fit, workflow_description: str) -> None:
    if not parent.arrived:
        raise InputError(
            f"{workflow_description} starts from the maximum, but the verdict on this fit is {parent.verdict!r}. "
            "Continue it first: `monro resume FIT --save FILE`, or fit.resume()."
        )


def resolve_free_label(model: Model, name: str) -> str:
    """Return the label of the estimated parameter that the user's `name` refers to."""
    label = model.parameter_index.get_source(model.resolve_name(name))
    if label in model.fixed:
        free_labels = ", ".join(model.free)
        raise InputError(f"{label} is fixed in the model {model.name}. The estimated parameters are {free_labels}.")
    return label
