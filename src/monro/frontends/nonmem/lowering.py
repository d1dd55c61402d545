"""A problem's likelihood as a `Model`, with the `Dataset` that goes with it."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from monro.compiler import (
    Expr,
    Value,
    compute_derivatives,
    is_constant,
    substitute_nodes,
    where,
)
from monro.data import Dataset
from monro.data.columns import FloatArray, TableColumn
from monro.errors import DataError, ModelError
from monro.frontends.nonmem.data_flow import DataFlow, Demand, evaluate_items
from monro.frontends.nonmem.declarations import Declarations, list_zero_leaves
from monro.frontends.nonmem.dynamics import ITEM_BY_COLUMN, DynamicsLowering, declare_columns
from monro.frontends.nonmem.endpoints import Endpoint, find_endpoints, label_records
from monro.frontends.nonmem.evaluator import Purpose
from monro.frontends.nonmem.event_records import DataRecords, add_derived_columns
from monro.frontends.nonmem.interpreter import FAILURE
from monro.frontends.nonmem.observations import ObservationBuilder, has_truncation, list_residual_variables
from monro.frontends.nonmem.parameter_map import ParameterMap
from monro.frontends.nonmem.program import build_program
from monro.frontends.nonmem.quantities import collect_stream_quantities
from monro.frontends.nonmem.records import Line
from monro.frontends.nonmem.retained import RetainedVariables
from monro.frontends.nonmem.specification import Specification
from monro.frontends.nonmem.symbols import find_leaves, get_key, make_leaf
from monro.frontends.nonmem.typical_copy import add_copy, copy_formulas
from monro.frontends.nonmem.variable_names import find_variable_names
from monro.models import Model, ModelBuilder
from monro.models.stream_binding import StreamBinding

_MIXNUM = make_leaf("input", "MIXNUM")


@dataclass(frozen=True, eq=False)
class LoweredProblem:
    model: Model
    dataset: Dataset
    parameter_map: ParameterMap
    normal_count: int  # The observations with F_FLAG 0.
    has_interaction: bool  # A residual variance depends on an ETA.
    is_truncated: bool  # By YLO or YUP.
    notes: tuple[str, ...]
    find_variable_names: Callable[[], dict[Expr, str]]


@contextmanager
def locate_errors(line: Line) -> Iterator[None]:
    """Give `line` to each `ModelError` that has no location."""
    try:
        yield
    except ModelError as error:
        if str(error).startswith(line.location.rpartition(",")[0]):
            raise
        raise line.build_error(str(error)) from None


def compute_stream_key(model: Model) -> str:
    """Return what identifies the columns and the labels that the stream of `model` derives for a data set."""
    return hashlib.sha256(str(model.stream_binding).encode(errors="replace")).hexdigest()


def analyse_flow(specification: Specification, records: DataRecords, purpose: Purpose) -> DataFlow:
    program = build_program(specification, purpose, lambda condition: bool(evaluate_items(condition, records).any()))
    return DataFlow(program, records)


class LikelihoodPlan:
    """What the likelihood needs on `records`: the endpoints, the retained variables and the derived columns.

    Attributes
    ----------
    terms
        For each endpoint, Y and then its derivative with respect to each EPS. A likelihood has only Y.
    record_values
        The variables that all endpoints share: `FAILURE`, and then `list_residual_variables`.
    zeros
        The leaves that are 0 in the model: every EPS, and each ETA without variance.
    has_interaction
        Whether one of those derivatives depends on an ETA.
    """

    def __init__(self, specification: Specification, records: DataRecords) -> None:
        self.flow = analyse_flow(specification, records, "estimation")
        self.notes: list[str] = []
        self.endpoints, program = find_endpoints(specification, self.flow), self.flow.program
        residual_names = list_residual_variables(specification, self.flow)
        errors = [make_leaf("EPS", number) for number in range(1, specification.eps_count + 1)]
        zeros: dict[Expr, Value] = dict.fromkeys(list_zero_leaves(specification), 0.0)
        self.zeros = zeros | dict.fromkeys(errors, 0.0)
        self.terms = [[endpoint.y, *_list_slopes(endpoint, errors, zeros)] for endpoint in self.endpoints]
        etas = self.flow.trace_demands(self._list_demands(first_term=1)).list_leaves("ETA")
        self.has_interaction = not zeros.keys() >= set(etas)
        if self.has_interaction and specification.freezes_variances:
            self.terms = [[y, *copy_formulas(program, slopes)] for y, *slopes in self.terms]
            self.flow, self.has_interaction = DataFlow(add_copy(program), records), False
        self.record_values = {name: program.variables[name] for name in (FAILURE, *residual_names)}
        others = [(x, records.is_sample) for x in (*self.record_values.values(), *program.class_weights)]
        self.retained = RetainedVariables(self.flow, [*self._list_demands(first_term=0), *others])
        is_scored = records.is_observed if records.is_observed.any() else records.is_sample
        self.retained.resolve_inheritance(is_scored, self.notes)

    def _list_demands(self, first_term: int) -> list[Demand]:
        pairs = zip(self.endpoints, self.terms, strict=True)
        return [(formula, endpoint.rows) for endpoint, terms in pairs for formula in terms[first_term:]]

    def bind_dataset(self, model: Model, dataset: Dataset) -> Dataset:
        """Return `dataset`, which has the plan's records, with the columns and the labels that `model` needs."""
        records = self.flow.records
        columns = compute_derived_columns(model, records, self.retained)
        for column in model.columns:
            if column.name in records and column.name not in (*dataset.roles, *dataset.columns):
                columns[column.name] = records.get_values(column.name)
        if self.retained.has_copies:
            routes = TableColumn(np.where(records.is_dose, records.compartment_numbers, np.nan)).encode_labels()
            dataset = replace(dataset, route=routes)
        return add_derived_columns(dataset, columns, label_records(self.endpoints), compute_stream_key(model))


def compute_derived_columns(
    model: Model, records: DataRecords, retained: RetainedVariables, excluded: Container[str] = ()
) -> dict[str, FloatArray]:
    names = [column.name for column in model.columns if column.name not in records and column.name not in excluded]
    return {name: retained.compute_column(ITEM_BY_COLUMN.get(name, name)) for name in names}


def lower_problem(specification: Specification, records: DataRecords, source: str) -> LoweredProblem:
    if not records.is_sample.any():
        raise DataError(f"{records.items.source} has no record with EVID 0. Check the order of the items in $INPUT.")
    plan = LikelihoodPlan(specification, records)
    _validate_modelled_rates(plan)
    with locate_errors(specification.get_line("ERROR", "PRED")):
        model, parameter_map, dynamics = _build_model(specification, plan, source)
    requirements = tuple(sorted(plan.retained.requirements))
    binding = StreamBinding(
        source, specification.index, records.items.header, requirements, specification.freezes_variances
    )
    quantities = collect_stream_quantities(model, plan.flow, dynamics, parameter_map)
    model = replace(model, stream_binding=binding, quantities=quantities)
    pairs = zip(plan.endpoints, model.observation_models, strict=True)
    normal_count = sum(int((x.rows & records.is_observed).sum()) for x, y in pairs if y.is_additive_normal)
    is_truncated = has_truncation(plan.record_values)
    notes = (*records.items.notes, *plan.notes, *_list_unused_parameters(specification, parameter_map))
    dataset = plan.bind_dataset(model, records.dataset)
    find_names = partial(find_variable_names, plan.flow, dynamics, plan.endpoints)
    return LoweredProblem(
        model, dataset, parameter_map, normal_count, plan.has_interaction, is_truncated, notes, find_names
    )


def _validate_modelled_rates(plan: LikelihoodPlan) -> None:
    records = plan.flow.records
    for number in plan.retained.compartments if "RATE" in records else ():
        is_dose = records.is_dose & (records.compartment_numbers == number) & (records.get_values("AMT") > 0)
        for code, keyword, name in ((-1, "rate", f"R{number}"), (-2, "duration", f"D{number}")):
            if keyword not in plan.flow.program.compartments[number].dosing:
                remedy = f"Define the {keyword} {name} in $PK, or give a RATE that is not negative."
                records.reject_records(is_dose & (records.get_values("RATE") == code), "RATE", remedy)


def _build_model(
    specification: Specification, plan: LikelihoodPlan, source: str
) -> tuple[Model, ParameterMap, DynamicsLowering]:
    program, records = plan.flow.program, plan.flow.records
    outputs = [*itertools.chain(*plan.terms), *plan.record_values.values()]
    dynamics = DynamicsLowering(specification, plan.flow, plan.retained, outputs, plan.zeros)
    inputs = find_leaves(dynamics.formulas, "input")
    if any(leaf is not _MIXNUM for leaf in inputs):
        raise ModelError("The likelihood cannot depend on MIXEST. Use MIXNUM.")
    weights = program.class_weights if inputs else ()
    terms = _group_terms(dynamics.outputs, plan)
    used_errors = [make_leaf("EPS", k) for x in terms for k, slope in enumerate(x[1:], 1) if not is_constant(slope, 0)]
    formulas = [*dynamics.formulas, *weights, *used_errors]
    item_names = [*records.items.columns, *map(get_key, find_leaves(formulas, "item")), *ITEM_BY_COLUMN]
    builder = ModelBuilder(Path(specification.get_line().path).stem)
    declarations = Declarations(specification, builder, formulas, item_names)
    replacements = dict(declarations.replacements)
    declare_columns(builder, formulas)
    with builder.record_states():
        if weights:
            classes = {str(number): x for number, x in enumerate(substitute_nodes(weights, replacements), 1)}
            replacements[_MIXNUM] = builder.add_mixture(classes).number
        values = dynamics.declare_dynamics(replacements, has_dv=True)
        shared = dict(zip(plan.record_values, values[-len(plan.record_values) :], strict=True))
        residuals = ObservationBuilder(declarations, plan.flow, plan.endpoints, shared)
        observations = {
            endpoint.label: residuals.build_observation(endpoint, where(shared[FAILURE] != 0, math.nan, y), slopes)
            for endpoint, (y, *slopes) in zip(plan.endpoints, _group_terms(values, plan), strict=True)
        }
        return *declarations.build_model(observations.get(None, observations), source), dynamics


def _group_terms(values: Sequence[Expr], plan: LikelihoodPlan) -> list[list[Expr]]:
    """Return the first of `values` in the shape of `plan.terms`."""
    remaining = iter(values)
    return [list(itertools.islice(remaining, len(terms))) for terms in plan.terms]


def _list_slopes(endpoint: Endpoint, errors: Sequence[Expr], zeros: Mapping[Expr, Value]) -> list[Expr]:
    """Return the derivatives of Y with respect to each EPS at 0; none for a likelihood."""
    (y,) = substitute_nodes([endpoint.y], zeros)
    slopes = [compute_derivatives([y], error)[0] for error in errors if is_constant(endpoint.flag, 0)]
    return substitute_nodes(slopes, dict.fromkeys(errors, 0.0))


def _list_unused_parameters(specification: Specification, parameter_map: ParameterMap) -> Iterator[str]:
    for index, theta in enumerate(specification.thetas):
        if index not in parameter_map.theta_labels and not theta.is_fixed:
            yield f"{theta.line.location}: the likelihood does not depend on THETA({index + 1}), which keeps its value."
