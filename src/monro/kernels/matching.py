"""Assigns each sample row to an endpoint and each dose row to states, and rejects the rows that match none."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from monro.compiler import find_symbols, is_constant, substitute_nodes
from monro.data import Dataset
from monro.data.columns import Labels
from monro.data.options import format_option
from monro.errors import DataError
from monro.formatting import escape_unprintable, format_quoted
from monro.kernels.lowering import lower_dynamics
from monro.kernels.ode_structure import analyse_ode_system
from monro.models import Model, ObservationModel
from monro.models.columns import Column
from monro.models.dynamics import State

# The values of RATE that select the model's rate and the model's duration.
MODEL_RATE, MODEL_DURATION = -1, -2

Indices = NDArray[np.int64]


def _list_compartment_labels(state: State) -> list[str]:
    """Return the CMT values that refer to `state`, case-folded: its number and its name."""
    return [str(label).casefold() for label in (state.cmt, state.name) if label is not None]


def _find_used_codes(labels: Labels, rows: Indices) -> list[int]:
    """Return the codes of the levels that occur in `rows`, in increasing order."""
    return [int(code) for code in np.flatnonzero(np.bincount(labels.codes[rows] + 1)[1:])] if labels.levels else []


def match_endpoints(model: Model, dataset: Dataset, rows: Indices) -> Indices:
    """Return the index into `model.observations` of each of `rows`, from DVID or, without DVID, from CMT."""
    by_compartment = not _find_used_codes(dataset.endpoint, rows) and bool(_find_used_codes(dataset.compartment, rows))
    role, labels = ("CMT", dataset.compartment) if by_compartment else ("DVID", dataset.endpoint)
    codes, used_codes = labels.codes[rows], _find_used_codes(labels, rows)
    model_endpoints = Column(role, tuple(name for name, _ in model.observations if name is not None))

    def list_synonyms(level: str) -> list[str]:
        compartments = (_list_compartment_labels(state) for state in model.dynamics.states if by_compartment)
        return [level, *next((synonyms for synonyms in compartments if level.casefold() in synonyms), [])]

    if not model_endpoints.levels:
        if len(used_codes) > 1:
            first_level = labels.levels[codes[codes >= 0][0]]
            synonyms = set(list_synonyms(first_level))
            valid_codes = [code for code in used_codes if synonyms.intersection(list_synonyms(labels.levels[code]))]
            remedy = (
                f"Earlier samples have {format_quoted(first_level)}, and the model has one endpoint. Select one with "
                f"--keep or --ignore (as in --ignore {dataset.roles[role]}=VALUE), or return a dict with an "
                "observation model for each value."
            )
            dataset.reject_rows(rows[(codes >= 0) & ~np.isin(codes, valid_codes)], role, remedy)
        return np.zeros(len(rows), np.int64)
    endpoint_by_code = [max(map(model_endpoints.find_level_index, list_synonyms(level))) for level in labels.levels]
    # A missing label has the code -1, and so takes the last element.
    endpoint_by_code.append(0 if len(model_endpoints.levels) == 1 else -1)
    endpoints: Indices = np.array(endpoint_by_code, np.int64)[codes]
    remedy = (
        f"The model's endpoints are {', '.join(map(format_quoted, model_endpoints.levels))}. Give each sample one of "
        "those as its DVID, add an observation model for it, or exclude the row with --ignore."
    )
    dataset.reject_rows(rows[endpoints < 0], role, remedy)
    return endpoints


def _find_observed_states(model: Model, observation_model: ObservationModel) -> list[int]:
    symbols = set(find_symbols([observation_model.prediction]))
    return [index for index, state in enumerate(model.dynamics.states) if state.symbol in symbols]


def validate_sample_compartments(model: Model, dataset: Dataset, rows: Indices, endpoints: Indices) -> None:
    """Reject the samples `rows` whose CMT is not a compartment that the model observes, and selects no endpoint."""
    has_dvid, is_labelled = bool(_find_used_codes(dataset.endpoint, rows)), model.observations[0][0] is not None
    if is_labelled and not has_dvid:
        return
    state_labels = [_list_compartment_labels(state) for state in model.dynamics.states]
    observed = {index for x in model.observation_models for index in _find_observed_states(model, x)}
    observed_labels = [state_labels[index] for index in sorted(observed) if state_labels[index]]
    # The CMT of a count or an event is no compartment.
    is_amount = np.array([x.is_continuous or not x.has_likelihood for x in model.observation_models])
    rows = rows[is_amount[endpoints]]
    for code in _find_used_codes(dataset.compartment, rows) if observed_labels else ():
        level = dataset.compartment.levels[code]
        matches = [index for index, labels in enumerate(state_labels) if level.casefold() in labels]
        if observed.intersection(matches) or (is_labelled and not matches):
            continue
        invalid_rows = rows[dataset.compartment.codes[rows] == code]
        problem = "The model does not observe that compartment" if matches else "The model has no such compartment"
        remedy = (
            f"{problem}; it observes {', '.join(' or '.join(labels) for labels in observed_labels)}. Correct the "
            "column or the model's cmt=, or send every dose to the default compartment with "
            f"{format_option('drop', dataset.roles.get('CMT', 'CMT'))}."
        )
        if not is_labelled:
            label = dataset.endpoint.levels[dataset.endpoint.codes[rows].max()] if has_dvid else level
            remedy += f" If the prediction is meant for these samples, label it: return {{{label!r}: ...}}."
        dataset.reject_rows(invalid_rows, "CMT", remedy)


def find_dosed_sources(model: Model, observation_model: ObservationModel) -> set[int]:
    """Return the states of which one needs a dose for the prediction to differ from 0. Empty if none is needed."""
    states, observed = model.dynamics.states, _find_observed_states(model, observation_model)
    sources = {
        *observed,
        *np.flatnonzero(analyse_ode_system(model.dynamics).reachability[observed].any(axis=0)).tolist(),
    }
    source_states = [states[index] for index in sources]
    (prediction,) = substitute_nodes([observation_model.prediction], {state.symbol: 0.0 for state in source_states})
    return sources if is_constant(prediction, 0) and _is_zero_equilibrium(source_states, source_states) else set()


def match_doses(model: Model, dataset: Dataset, *, requires_dose: bool = True) -> dict[int, Indices]:
    """Return the dose rows that enter each state, by state index. A model without compartments takes no doses."""
    states, rows = model.dynamics.states, np.flatnonzero(dataset.is_dose)
    if not any(_list_compartment_labels(state) or state.adm for state in states):
        return {}
    if requires_dose and not len(rows) and _is_zero_equilibrium(states, states):
        raise DataError(
            f"{escape_unprintable(dataset.source)} has no dose rows, and without doses the model's states stay at 0. "
            "Doses need a positive AMT on separate rows; if that column has another heading, give --column AMT=HEADING."
        )
    is_target = _find_dose_targets(states, dataset, rows)
    dose_rows = {index: rows[mask] for index, mask in enumerate(is_target) if mask.any()}
    for index, state_rows in dose_rows.items():
        _validate_dose_rates(model, states[index], dataset, state_rows)
    if (dataset.steady == 2).any():
        _validate_additive_steady_states(model, dataset, dose_rows)
    return dose_rows


def _find_dose_targets(states: Sequence[State], dataset: Dataset, rows: Indices) -> NDArray[np.bool_]:
    """Return a (states, rows) mask: by ADM if the model has routes, else by CMT, else the default compartment."""
    compartment_codes, route_codes = dataset.compartment.codes[rows], dataset.route.codes[rows]
    routes = {index: state.adm.casefold() for index, state in enumerate(states) if state.adm is not None}
    is_target = np.zeros((len(states), len(rows)), bool)

    by_route = (route_codes >= 0) & bool(routes)
    for code in _find_used_codes(dataset.route, rows[by_route]):
        targets = [index for index, adm in routes.items() if adm == dataset.route.levels[code].casefold()]
        is_target[targets] |= route_codes == code
    remedy = (
        f"The model's states have adm={', '.join(sorted(set(routes.values())))}. "
        "Correct the row, or give a state that adm=."
    )
    dataset.reject_rows(rows[by_route & ~is_target.any(axis=0)], "ADM", remedy)

    by_compartment = ~by_route & (compartment_codes >= 0)
    state_labels = [_list_compartment_labels(state) for state in states]
    for code in _find_used_codes(dataset.compartment, rows[by_compartment]):
        level = dataset.compartment.levels[code].casefold()
        is_target[[level in labels for labels in state_labels]] |= by_compartment & (compartment_codes == code)
    compartments = ", ".join(" or ".join(labels) for labels in state_labels if labels)
    remedy = f"The model has no such compartment; it has {compartments}. Correct the row, or give a state that cmt=."
    dataset.reject_rows(rows[by_compartment & ~is_target.any(axis=0)], "CMT", remedy)

    by_default = ~by_route & ~by_compartment
    has_ignored_route = by_default & (route_codes >= 0)
    ignored_routes = route_codes[has_ignored_route]
    remedy = (
        "Other doses have another route, and the model does not distinguish routes. Give adm= to mo.pk or mo.state."
    )
    dataset.reject_rows(rows[has_ignored_route][ignored_routes != ignored_routes[:1]], "ADM", remedy)
    numbered = sorted((state.cmt, index) for index, state in enumerate(states) if state.cmt is not None)
    default_targets = [index for index, adm in routes.items() if adm == "1"] or [index for _, index in numbered[:1]]
    is_target[default_targets] |= by_default
    dataset.reject_rows(rows[~is_target.any(axis=0)], "CMT", "The dose needs a target. Give it a CMT or an ADM.")
    return is_target


def _validate_dose_rates(model: Model, state: State, dataset: Dataset, rows: Indices) -> None:
    name, rates = f"compartment {state.name or state.cmt or state.adm}", dataset.rate[rows]
    parameter_symbols = {parameter.symbol for parameter in model.parameters}
    for code, key, formula in ((MODEL_RATE, "rate", state.rate), (MODEL_DURATION, "duration", state.duration)):
        if formula is None:
            remedy = f"The model gives {name} no {key}. Give {key}= to mo.pk or mo.state, or use a positive RATE."
            dataset.reject_rows(rows[rates == code], "RATE", remedy)
        elif "RATE" not in dataset.roles and parameter_symbols.intersection(find_symbols([formula])):
            remedy = f"The model's {key}= applies only to doses with RATE {code}. Add that column, or use zero_order=."
            dataset.reject_rows(rows, "RATE", remedy)
    if state.transit is not None:
        remedy = f"The transit absorption of {name} accepts only boluses. Send infusions to another compartment."
        dataset.reject_rows(rows[rates != 0], "RATE", remedy)
        dataset.reject_rows(rows[dataset.duration[rows] > 0], "DUR", remedy)


def _is_zero_equilibrium(selected_states: Sequence[State], all_states: Sequence[State]) -> bool:
    """Return whether `selected_states` start at zero, and have zero derivatives while `all_states` are zero."""
    zeros = {state.symbol: 0.0 for state in all_states}
    derivatives = substitute_nodes([state.derivative for state in selected_states], zeros)
    return all(is_constant(x, 0) for x in (*derivatives, *(state.initial for state in selected_states)))


def _validate_additive_steady_states(model: Model, dataset: Dataset, dosed_states: Collection[int]) -> None:
    states = model.dynamics.states
    structure = analyse_ode_system(lower_dynamics(model, ()))
    excluded = structure.find_steady_state_excluded(dosed_states)
    if excluded.issuperset(structure.integrated_states):
        return
    if not _is_zero_equilibrium([state for index, state in enumerate(states) if index not in excluded], states):
        remedy = (
            "The model has a state with a baseline, which adding a second steady state would count twice, and its "
            "equations are not linear with constant rates. Specify the regimen with ADDL."
        )
        dataset.reject_rows(np.flatnonzero(dataset.steady == 2), "SS", remedy)
