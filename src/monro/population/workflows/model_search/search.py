"""`search_models`: from a data set to a fitted model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, Unpack, cast

from monro.data import Dataset, DataSource, LloqSpec, ReadOptions, read
from monro.errors import InputError, ModelError
from monro.formatting import format_number, format_quoted
from monro.models import Model
from monro.population.estimation.fitting import fit
from monro.population.result.fit import Fit
from monro.population.workflows.covariate_candidates import build_candidate_effects
from monro.population.workflows.covariate_search import CovariateSearch, covariate_search
from monro.population.workflows.criteria import compute_corrected_bic
from monro.population.workflows.fit_summary import has_arrived, summarise_fit
from monro.population.workflows.job import Job, JobOptions
from monro.population.workflows.model_search.comparison import Evidence, list_admissible_models
from monro.population.workflows.model_search.layout import Layout, list_layouts
from monro.population.workflows.model_search.library import (
    ABSORPTIONS,
    ADDITIVE,
    COMPARTMENT_COUNTS,
    ELIMINATIONS,
    LIBRARY,
    NO_ABSORPTION,
    ModelSpec,
)
from monro.population.workflows.model_search.logarithms import compare_with_logarithms
from monro.population.workflows.model_search.result import SCREENED, CandidateModel, ModelSearch
from monro.population.workflows.model_search.selection import ModelSelector, create_spec
from monro.population.workflows.model_search.source import build_model, find_bolus_lags, update_source
from monro.validation import validate_integer

ChoiceT = TypeVar("ChoiceT", int, str)

# The most tasks in one round.
_MAX_TASK_COUNT = 5
_WRITTEN_DIGITS = 5


class SearchOptions(JobOptions, ReadOptions, total=False):
    """The keywords of `JobOptions` and of `ReadOptions`.

    Attributes
    ----------
    workers, executor, scheduler, save, progress
        As in `JobOptions`.
    columns, names, drop, ignore, keep, separator, decimal, encoding, comment, sheet, date_order, conventions
        As in `read`.
    covariates_between_rows, empty_cells, dose_with_dv, repeated_ids, unsorted_times
        As in `read`.
    """


def search_models(
    data: DataSource,
    *,
    covariates: str | Sequence[str] = (),
    compartments: int | Sequence[int] = COMPARTMENT_COUNTS,
    absorption: str | Sequence[str] = ABSORPTIONS,
    elimination: str | Sequence[str] = ELIMINATIONS,
    check_logarithms: bool = True,
    seed: int = 1,
    lloq: LloqSpec = None,
    **options: Unpack[SearchOptions],
) -> ModelSearch:
    """Select a pharmacokinetic model by BICc, with no model file and no starting values.

    The search is local: it changes the structure one feature at a time, and then the residual error, the random
    effects and their correlations. Short runs screen these models, and the best get a full fit.

    Parameters
    ----------
    data
        Doses and the concentrations of one drug, in any units and in any form that `read` accepts.
    covariates
        Columns for a `covariate_search` on the selected model's parameters that have a random effect.
    compartments
        The numbers of compartments to consider, from 1 to 3.
    absorption
        Those to consider of "none" (boluses and infusions), "first-order", "zero-order" and "transit". The second
        and third are tried with and without a lag.
    elimination
        Those to consider of "linear", "saturable" and "mixed".
    check_logarithms
        Whether to reject data whose DV the library explains better as the logarithm of a concentration.
    seed
        The random seed, a non-negative integer.
    lloq
        The lower limit of quantification, as in `read`.
    **options
        `workers`, `executor`, `scheduler`, `save` and `progress`, as in `JobOptions`; and the options of `read`.

    Returns
    -------
    ModelSearch
        The selected model and every candidate.

    Raises
    ------
    DataError
        If the data have no doses, several endpoints, logarithms or more than two routes, or no model fits them.
    InputError
        If an argument or a covariate is invalid, `save` belongs to another job, or the executor fails.
    """
    seed = validate_integer("seed", seed, 0)
    choices = (
        _validate_choices("compartments", compartments, COMPARTMENT_COUNTS),
        _validate_choices("absorption", absorption, ABSORPTIONS),
        _validate_choices("elimination", elimination, ELIMINATIONS),
    )
    job_options = cast(JobOptions, {key: x for key, x in options.items() if key in JobOptions.__optional_keys__})
    reading: dict[str, Any] = {key: x for key, x in options.items() if key not in job_options}
    dataset, columns = read(data, lloq=lloq, **reading), [covariates] if isinstance(covariates, str) else [*covariates]
    structures = [
        x
        for x in LIBRARY
        if x.compartments in choices[0] and x.absorption in choices[1] and x.elimination in choices[2]
    ]
    layouts = [x for x in list_layouts(dataset) if any(map(x.allows_structure, structures))]
    if not layouts:
        raise InputError(
            f"The doses of these data cannot have the absorption {' or '.join(map(repr, choices[1]))}: see their "
            "RATE and CMT. Omit that option."
        )
    if columns:  # This rejects a column before any fit.
        base_model = build_model(create_spec(structures[0], layouts[0]), layouts[0], {})
        build_candidate_effects(base_model, dataset, {"v": columns})
    with Job(ModelSearch.workflow, (dataset, seed), (choices, columns), _MAX_TASK_COUNT, job_options) as job:
        selector = ModelSelector(job, dataset, structures, layouts)
        selector.screen_first_models()
        selector.search_models()
        notes = compare_with_logarithms(job, dataset, structures, layouts, selector) if check_logarithms else []
        selector.fit_finalists()
        candidates = rank_candidates(selector)
        spec = next(iter(candidates))
        best_fit, search = selector.fits[spec], None
        summary, bicc = best_fit["summary"], best_fit["bicc"]
        model = update_source(build_model(spec, selector.layout, best_fit["values"]), dataset.source)
        if columns and has_arrived(summary):
            search, final_fit = _search_covariates(model, dataset, spec.effects, columns, seed, job_options)
            model, summary, bicc = final_fit.fitted_model, summarise_fit(final_fit), compute_corrected_bic(final_fit)
        return job.record_result(
            ModelSearch(
                data=dataset.fingerprint(),
                stored_model=update_source(_round_starts(model), dataset.source).to_dict(),
                candidates=list(candidates.values()),
                last=summary,
                bicc=bicc,
                stored_covariate_search=search.to_dict() if search else None,
                assumptions=notes + _list_assumptions(dataset, selector.layout, spec),
            )
        )


def _search_covariates(
    model: Model, data: Dataset, parameters: Sequence[str], columns: Sequence[str], seed: int, options: JobOptions
) -> tuple[CovariateSearch, Fit]:
    """Return the search from the estimates `model.starts`, and the fit of its result. It has a journal of its own."""
    parent = fit(model, data, starts=0, seed=seed, progress=False)
    parent = parent if parent.arrived else parent.resume()
    search = covariate_search(parent, parameters, columns, seed=seed, **(options | JobOptions(save=None)))
    return search, fit(search.model, data, starts=0, seed=seed, progress=False)


def _validate_choices(name: str, value: ChoiceT | Iterable[ChoiceT], choices: Sequence[ChoiceT]) -> list[ChoiceT]:
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not values or any(x not in choices for x in values):
        raise InputError(f"{name}={value!r} is not possible; give one or more of {', '.join(map(repr, choices))}.")
    return [choice for choice in choices if choice in values]


def rank_candidates(selector: ModelSelector) -> dict[ModelSpec, CandidateModel]:
    """Return the candidates in the order of `ModelSearch.candidates`."""
    evidence = {spec: selector.collect_evidence(spec) for spec in selector.screened}
    arrived, leaders = selector.list_arrived_specs(), selector.list_leaders()

    def compute_rank(spec: ModelSpec) -> tuple[bool, bool, float]:
        bicc = evidence[spec].bicc
        return spec not in arrived, spec not in selector.fits, math.inf if math.isnan(bicc) else bicc

    specs = sorted(evidence, key=compute_rank)
    best = next((spec for spec in list_admissible_models(leaders)[:1] if spec in arrived), specs[0])
    return {spec: _describe_candidate(selector, spec, evidence[spec], evidence[best]) for spec in (best, *specs)}


def _describe_candidate(selector: ModelSelector, spec: ModelSpec, evidence: Evidence, best: Evidence) -> CandidateModel:
    structure, verdict, deviance = spec.structure, SCREENED, selector.screened[spec].screen["deviance"]
    if full_fit := selector.fits.get(spec):
        verdict, deviance = full_fit["summary"]["verdict"], full_fit["summary"]["deviance"]
    return CandidateModel(
        compartments=structure.compartments,
        absorption=structure.absorption,
        lag=structure.lag,
        elimination=structure.elimination,
        residual=spec.residual,
        effects=list(spec.effects),
        correlated=[list(block) for block in spec.blocks],
        verdict=verdict,
        minus_2_log_likelihood=deviance,
        bicc=evidence.bicc,
        difference_se=evidence.compute_difference_se(best),
        close=evidence.is_close_to(best),
    )


def _round_starts(model: Model) -> Model:
    """Return `model` with short starting values, unless rounding makes a singular correlation matrix indefinite."""
    with suppress(ModelError):
        return model.starting_at({x: float(f"{value:.{_WRITTEN_DIGITS}g}") for x, value in model.starts.items()})
    return model


def _list_assumptions(data: Dataset, layout: Layout, spec: ModelSpec) -> list[str]:
    notes, route, has_absorption = [], layout.route, spec.structure.absorption != NO_ABSORPTION
    if layout.intravenous and has_absorption:
        notes.append(
            f"The doses with {data.roles[layout.route_role]} {format_quoted(layout.intravenous.label)} were taken as "
            "intravenous. The others have the absorption and the bioavailability f."
        )
    elif has_absorption and route.has_boluses and route.has_infusions:
        notes.append(
            "Boluses and infusions were taken as one route. If the infusions are intravenous and the other doses are "
            "not, give the two different values of ADM, and search again."
        )
    elif has_absorption and not route.rate_codes:
        notes.append("With no intravenous doses, the clearances and volumes are apparent ones, as in CL/F.")
    if not has_absorption and layout.route_role == "CMT" and layout.is_extravascular:
        notes.append("The doses and the samples have different compartments, but the samples do not show absorption.")
    if find_bolus_lags(spec.structure, layout):
        notes.append(
            "Most samples at the time of a bolus are too low to follow it. The model has a negligible lag, which "
            "makes them pre-dose samples. Remove it to predict the concentration just after a dose."
        )
    if layout.predose:
        notes.append(
            f"Most samples up to TIME {format_number(layout.predose.time)} are exactly 0, so these have a fixed "
            "residual SD, and add a constant to -2LL. Remove them to compare it with another model's."
        )
    if layout.min_sd and spec.residual != ADDITIVE:
        notes.append(
            f"Some observations are exactly 0, so the residual SD is kept above {format_number(layout.min_sd)}, "
            "without which the likelihood may have no maximum. If they are below a limit of quantification, give "
            "--lloq (lloq=)."
        )
    return notes
