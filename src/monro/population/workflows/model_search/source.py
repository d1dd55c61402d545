"""The Python source of a candidate. The model is traced from that source, so the written file is what was fitted."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import PureWindowsPath
from typing import Any

import monro
from monro.formatting import format_number
from monro.frontends.source import format_string_literal, generate_model_source
from monro.kernels.matching import MODEL_DURATION, MODEL_RATE
from monro.models import Model
from monro.population.workflows.model_search.layout import Layout
from monro.population.workflows.model_search.library import (
    ADDITIVE,
    LINEAR,
    LOG_NORMAL,
    MIXED,
    NO_ABSORPTION,
    PERIPHERAL_PARAMETERS,
    PROPORTIONAL,
    RESIDUAL_PARAMETERS,
    SATURABLE,
    SUMMED,
    TRANSIT,
    ZERO_ORDER,
    ModelSpec,
    Structure,
)

_DEFAULT_NAME = "pk_model"
_PERIPHERAL_STATES = ("peripheral", "peripheral2")
_CLEARANCES = {LINEAR: "cl", SATURABLE: "vmax / (km + conc)", MIXED: "cl + vmax / (km + conc)"}
_BOLUS_LAG_COMMENT = "# The negligible lag makes a sample at the time of a bolus a pre-dose sample."
# Keyword -> the text of its value.
_Arguments = dict[str, str]


def build_model(spec: ModelSpec, layout: Layout, values: Mapping[str, float]) -> Model:
    """Return the model of `spec`, starting at those of `values` that it has. Its source has placeholder starts."""
    model = _trace_model(spec, layout)
    return model.starting_at({label: value for label, value in values.items() if label in model.free})


def update_source(model: Model, data_source: str) -> Model:
    """Return `model` with its starting values in its source, and named after the data file if that name is simple."""
    stem = re.fullmatch(r"([A-Za-z][\w-]*)(\.\w+)+", PureWindowsPath(data_source).name, re.ASCII)
    model = replace(model, name=f"{stem[1].replace('-', '_')}_model" if stem else _DEFAULT_NAME)
    return replace(model, source=generate_model_source(model, []))


@lru_cache(maxsize=128)
def _trace_model(spec: ModelSpec, layout: Layout) -> Model:
    source = _generate_source(spec, layout)
    namespace: dict[str, Any] = {"mo": monro}
    # Text from the data occurs in the source only as the literals of `_format_label`.
    exec(compile(source, "<model search>", "exec"), namespace)
    model: Model = namespace[_DEFAULT_NAME]
    return replace(model, source=source)


def _generate_source(spec: ModelSpec, layout: Layout) -> str:
    arguments = ["TIME"] * bool(layout.predose) + ["AMT"] * (MODEL_RATE in layout.route.rate_codes)
    for name in spec.parameters:
        declarations = ("Fraction", "LogitNormal") if name == "f" else ("Positive", "LogNormal")
        arguments.append(f"{name}=mo.{declarations[name in spec.effects]}(0.5)")
    for name in RESIDUAL_PARAMETERS[spec.residual]:
        is_bounded = name == "a" and layout.min_sd and spec.residual != ADDITIVE
        declaration = f"Real({2 * layout.min_sd!r}, low={layout.min_sd!r})" if is_bounded else "Positive(0.5)"
        arguments.append(f"{name}=mo.{declaration}")
    labels = _assign_compartment_labels(spec.structure, layout)
    *sd_statements, observation = _format_observation(spec, layout)
    if layout.sample_compartment and labels.get("central") != layout.sample_compartment:
        observation = f"{{{_format_label(layout.endpoint or layout.sample_compartment)}: {observation}}}"
    body = [
        f'"""{spec.structure.format_description()}; in the units of the data."""',
        *[_BOLUS_LAG_COMMENT] * bool(find_bolus_lags(spec.structure, layout)),
        *_format_dynamics(spec, layout, labels),
        *sd_statements,
        f"return {observation}",
    ]
    header = f"@mo.model(correlated={list(spec.blocks)})\ndef {_DEFAULT_NAME}({', '.join(arguments)}):\n"
    return header + "".join(f"    {line}\n" for line in body)


def _format_label(label: str) -> str:
    return label if _is_compartment_number(label) else format_string_literal(label)


def _is_compartment_number(label: str) -> bool:
    return label.isascii() and label.isdecimal() and not label.startswith("0")


def _format_observation(spec: ModelSpec, layout: Layout) -> list[str]:
    """Return any statements that define the residual SD, and then the observation model."""
    if spec.residual == LOG_NORMAL:
        return ["mo.observe.LogNormal(conc, sd=b)"]
    additive = format_number(layout.min_sd) if spec.residual == PROPORTIONAL else "a"
    sds = {ADDITIVE: "a", SUMMED: "a + b * conc"} | ({} if layout.min_sd else {PROPORTIONAL: "b * conc"})
    sd = sds.get(spec.residual, f"mo.sqrt({additive}**2 + (b * conc) ** 2)")
    if layout.predose is None:
        return [f"mo.observe.Normal(conc, sd={sd})"]
    return [
        "# The pre-dose samples are recorded as 0, so they say nothing about the residual error.",
        f"sd = mo.where(TIME <= {format_number(layout.predose.time)}, {format_number(layout.predose.sd)}, {sd})",
        "mo.observe.Normal(conc, sd=sd)",
    ]


def _list_states(structure: Structure, layout: Layout) -> list[str]:
    """Return the states, of which the first takes the doses of `layout.route`.

    A state has one dosing rule, so two routes without a depot need a second state in the central compartment.
    """
    first = ["depot"] if structure.has_depot else ["direct"] * bool(layout.intravenous)
    return [*first, "central", *_PERIPHERAL_STATES[: structure.compartments - 1]]


def _assign_compartment_labels(structure: Structure, layout: Layout) -> dict[str, str]:
    """Return state -> the CMT that the data require it to have."""
    labels = {}
    if layout.route_role == "CMT":
        labels[_list_states(structure, layout)[0]] = layout.route.label
        if layout.intravenous:
            labels["central"] = layout.intravenous.label
    if layout.sample_compartment and not layout.is_dosed_where_sampled:
        labels.setdefault("central", layout.sample_compartment)
    return labels


def find_bolus_lags(structure: Structure, layout: Layout) -> dict[str, float]:
    """Return state -> the `bolus_lag` of its doses, where they are intravenous and it is positive."""
    routes = {"central": layout.intravenous} if layout.intravenous else {}
    if structure.absorption == NO_ABSORPTION:
        routes[_list_states(structure, layout)[0]] = layout.route
    return {state: route.bolus_lag for state, route in routes.items() if route.bolus_lag}


def _list_dosing_arguments(spec: ModelSpec, layout: Layout) -> _Arguments:
    arguments = {"bioavailability": "f"} if "f" in spec.parameters else {}
    if spec.structure.lag:
        arguments["lag"] = "tlag"
    if spec.structure.absorption == TRANSIT:
        arguments |= {"transit": "transit", "mtt": "mtt"}
    if spec.structure.absorption == ZERO_ORDER and layout.route.has_boluses:
        arguments["zero_order"] = "duration"
    if MODEL_DURATION in layout.route.rate_codes:
        arguments["duration"] = "duration"
    if MODEL_RATE in layout.route.rate_codes:
        arguments["rate"] = "AMT / duration"
    return arguments


def _format_call(function: str, arguments: _Arguments) -> str:
    return f"mo.{function}({', '.join(f'{keyword}={text}' for keyword, text in arguments.items())})"


def _format_dynamics(spec: ModelSpec, layout: Layout, labels: Mapping[str, str]) -> list[str]:
    """Return the statements that define `conc`: a call of `mo.pk` if it can express the model."""
    states, dosing = _list_states(spec.structure, layout), _list_dosing_arguments(spec, layout)
    lags = {name: {"lag": format_number(lag)} for name, lag in find_bolus_lags(spec.structure, layout).items()}
    dosing |= lags.pop(states[0], {})
    routes = {}
    if layout.route_role == "ADM" and layout.intravenous:
        routes = {states[0]: _format_label(layout.route.label), "central": _format_label(layout.intravenous.label)}
    has_default_labels = all(label in (name, str(states.index(name) + 1)) for name, label in labels.items())
    # With a DVID, a sample's CMT may be unknown to the model, but must not be a state that it does not observe.
    is_sample_misplaced = layout.endpoint and layout.sample_compartment not in (None, labels.get("central"))
    is_standard = spec.structure.elimination == LINEAR and "direct" not in states
    if is_standard and has_default_labels and not is_sample_misplaced:
        arguments = {name: name for name in spec.parameters if name not in ("f", "tlag", "duration")} | dosing
        if lags:
            depot_lag = '"depot": tlag, ' * spec.structure.lag
            arguments["lag"] = f'{{{depot_lag}"central": {lags["central"]["lag"]}}}'
        if routes:
            arguments["adm"] = f'{{"depot": {routes["depot"]}, "central": {routes["central"]}}}'
        return [f"conc = {_format_call('pk', arguments)}"]

    used_labels = {*labels.values(), layout.sample_compartment}
    free_numbers = (number for number in map(str, itertools.count(1)) if number not in used_labels)
    lines = []
    for name in states:
        label = labels.get(name) or next(free_numbers)
        is_number = _is_compartment_number(label)
        arguments = {"cmt": label} if is_number else {"cmt": next(free_numbers), "name": _format_label(label)}
        arguments |= {"adm": routes[name]} if name in routes else {}
        arguments |= dosing if name == states[0] else lags.get(name, {})
        lines.append(f"{name} = {_format_call('state', arguments)}")
    return lines + _format_equations(spec.structure, states)


def _format_equations(structure: Structure, states: list[str]) -> list[str]:
    peripherals = list(zip(_PERIPHERAL_STATES[: structure.compartments - 1], PERIPHERAL_PARAMETERS, strict=False))
    lines, equations = ["conc = central / v"], {"central": "-clearance * conc"}
    if "depot" in states:
        equations = {"depot": "-ka * depot", "central": "ka * depot - clearance * conc"}
    if "direct" in states:
        lines = ["conc = (direct + central) / v  # The two routes enter the central compartment as two states."]
        outflow = f"({' + '.join(['clearance', *(x for _, (x, _) in peripherals)])})" if peripherals else "clearance"
        equations = {"direct": f"-{outflow} * direct / v", "central": f"-{outflow} * central / v"}
    for name, (clearance, volume) in peripherals:
        equations[name] = f"{clearance} * (conc - {name} / {volume})"
        equations["central"] += f" + {clearance} * {name} / {volume}" if "direct" in states else f" - {equations[name]}"
    entries = [f"    {name}: {equation}," for name, equation in equations.items()]
    return [*lines, f"clearance = {_CLEARANCES[structure.elimination]}", "mo.ode({", *entries, "})"]
