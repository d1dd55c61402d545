"""The user's variables as formulas, for tables and for $SIMULATION."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from monro.compiler import Expr, Value, compute_derivatives, find_symbols, sort_topologically, sum_terms, where
from monro.data import Dataset, Labels
from monro.frontends.nonmem.dynamics import DynamicsLowering, declare_columns
from monro.frontends.nonmem.evaluator import Purpose
from monro.frontends.nonmem.event_records import GENERATED_ITEMS, DataRecords, add_derived_columns
from monro.frontends.nonmem.interpreter import Draw
from monro.frontends.nonmem.lowering import analyse_flow, compute_derived_columns, locate_errors
from monro.frontends.nonmem.program import Program, mentions_name
from monro.frontends.nonmem.retained import COPY_SUFFIX, RetainedVariables
from monro.frontends.nonmem.specification import Specification
from monro.frontends.nonmem.symbols import find_leaves, get_key, get_kind, make_leaf
from monro.frontends.nonmem.syntax import iterate_statements
from monro.keywords import format_suggestion
from monro.models import Model, ModelBuilder, observe
from monro.models.parameters import Real

SIMULATED_DV = "<simulated DV>"
_PARAMETER_NAME = re.compile(r"(THETA|ETA|OMEGA|SIGMA)[\d_]+|MIXNUM|MIXEST|IREP")


@dataclass(frozen=True, eq=False)
class OutputModel:
    """A model whose kernel can record `formulas` on every record of `dataset`.

    Attributes
    ----------
    model
        Its parameters are those of THETA1, ETA1, OMEGA2_1, SIGMA1_1, MIXNUM, MIXEST and IREP, and so on, that the
        formulas use. All are on the identity scale, without random effects. Its one prediction has no meaning.
    dataset
        The records, with zeros in the columns of `draws`.
    formulas
        Name -> its value at the end of a record. Outside a simulation, EPS is 0.
    draws
        The columns to fill with random numbers. Those with a `call_index` of 0 are each record's EPS.
    typical_names
        The variables of a block with COMACT, which a table shows with every ETA at 0.
    """

    model: Model
    dataset: Dataset
    formulas: Mapping[str, Expr]
    draws: tuple[Draw, ...]
    typical_names: frozenset[str]


def lower_outputs(
    specification: Specification, records: DataRecords, names: Sequence[str], purpose: Purpose
) -> OutputModel:
    flow, line = analyse_flow(specification, records, purpose), specification.get_line("TABLE", "ERROR", "PRED")
    program, labels = flow.program, specification.layout.labels
    values = {name: make_leaf("item", name) for name in GENERATED_ITEMS}
    values |= {name: make_leaf("input", name) for name in ("MIXNUM", "MIXEST", "IREP")}
    values |= {name: flow.program.get_final_value(make_leaf("previous", name)) for name in specification.assigned_names}
    values |= program.variables
    values |= {label: program.variables.get(x, make_leaf("item", x)) for label, x in labels.items()}
    for number in range(1, specification.eta_count + 1):
        values[f"ETA{number}"] = values.get(f"ETA{number}", values.get(f"ETA({number})", make_leaf("ETA", number)))
    values |= {f"P({number})": weight for number, weight in enumerate(program.class_weights, 1)}
    for number in range(1, specification.eps_count + 1):
        if (name := f"dY/dEPS{number}") in names:
            values[name] = compute_derivatives([values["Y"]], make_leaf("EPS", number))[0]
    if SIMULATED_DV in names:
        values[SIMULATED_DV] = _build_simulated_dv(specification, program)
    for name in names:
        if name not in values:
            raise line.build_error(f"{name} is not a data item or a variable.{format_suggestion(name, values)}")
    outputs = [values[name] for name in names]
    retained = RetainedVariables(flow, [(output, np.ones(len(records), bool)) for output in outputs])
    retained.resolve_inheritance(np.ones(len(records), bool), None)
    constants: dict[Expr, Value] = {make_leaf("EPS", x): 0.0 for x in range(1, specification.eps_count + 1)}
    # An item may have the name of a parameter, as ETA1 does in a table that serves as data.
    constants |= {
        make_leaf("item", x): make_leaf("item", x + COPY_SUFFIX)
        for x in records.items.columns
        if _PARAMETER_NAME.fullmatch(x)
    }
    constants |= {leaf: make_leaf("item", draw.column) for leaf, draw in program.draws.items()}
    dynamics = DynamicsLowering(specification, flow, retained, outputs, constants)

    builder, replacements = ModelBuilder("outputs"), dict[Expr, Value]()
    for leaf in find_leaves(dynamics.formulas, "THETA", "ETA", "OMEGA", "SIGMA", "input"):
        kind = "OMEGA" if get_kind(leaf) == "SIGMA" and specification.is_single_subject else get_kind(leaf)
        replacements[leaf] = builder.add_parameter(kind.replace("input", "") + get_key(leaf), Real(0, fixed=True))
    declare_columns(builder, dynamics.formulas)
    with locate_errors(line), builder.record_states():
        formulas = dynamics.declare_dynamics(replacements, has_dv=False)
        model = builder.build_model(observe.Prediction(_combine_formulas(formulas)), start_time="first row")
    column_names = {column.name for column in model.columns}
    draws = tuple(draw for draw in program.draws.values() if draw.column in column_names)
    zeros = {draw.column: np.zeros(len(records)) for draw in draws}
    # Without a label, the CMT of a dose record would select its endpoint.
    endpoint = Labels(np.zeros(len(records), np.int64), ("outputs",))
    columns = compute_derived_columns(model, records, retained, zeros) | zeros
    dataset = add_derived_columns(records.dataset, columns, endpoint, "")
    blocks = [x for body in specification.code.values() for x in body if mentions_name(x, "COMACT")]
    typical_names = frozenset(x.target[-1].text for x in iterate_statements(blocks) if x.target)
    return OutputModel(model, dataset, dict(zip(names, formulas, strict=True)), draws, typical_names)


def _build_simulated_dv(specification: Specification, program: Program) -> Expr:
    """Return DV where the code assigns it. Elsewhere it is Y, unless Y is a likelihood or NOPREDICTION is given."""
    item, y = make_leaf("item", "DV"), program.get_final_value(make_leaf("previous", "Y"))
    if "DV" not in program.variables:
        return y
    request = specification.simulation
    if (request and "NOPREDICTION" in request.options) or specification.likelihood_flag or not specification.eps_count:
        return program.variables["DV"]
    results = {item: where(program.variables["F_FLAG"] == 0, y, item)}
    for node in sort_topologically([value := program.variables["DV"]]):
        if node.op == "where":
            results[node] = where(node.args[0], *(results.get(x, x) for x in node.args[1:]))
    return results.get(value, value)


def _combine_formulas(formulas: Sequence[Expr]) -> Expr:
    """Return a formula with every leaf of `formulas`, so that the model keeps their columns and carried variables."""
    return sum_terms(find_symbols(formulas))
