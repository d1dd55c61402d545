"""The samples in groups that each have one observation model: by F_FLAG, compartment, DVID, or a branch of Y."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from monro.compiler import Expr, Value, convert_to_expr, find_symbols, substitute_nodes
from monro.data import Labels
from monro.data.columns import BoolArray
from monro.data.dataset import EVID_SAMPLE
from monro.formatting import format_number
from monro.frontends.nonmem.data_flow import DataFlow
from monro.frontends.nonmem.event_records import SCALED_COMPARTMENT
from monro.frontends.nonmem.specification import Specification
from monro.frontends.nonmem.symbols import find_leaves, get_key, make_leaf

# Beyond this number of conditions, the branches of Y stay in one endpoint.
_MAX_CONDITION_COUNT = 12
_SYMBOLS = {"equal": ("=", "/="), "less": ("<", ">="), "and": (" and ",), "or": (" or ",)}


@dataclass(frozen=True, eq=False)
class Endpoint:
    """`conditions` selects the samples `rows` on any data set. `y` and `flag` are Y and F_FLAG under them."""

    conditions: tuple[str, ...]
    rows: BoolArray
    y: Expr
    flag: Expr

    @property
    def label(self) -> str | None:
        """A lone compartment or DVID is labelled by its number."""
        if len(self.conditions) == 1 and self.conditions[0].startswith(("CMT=", "DVID=")):
            return self.conditions[0].partition("=")[2]
        return ", ".join(self.conditions) or None

    def select_rows(self, mask: BoolArray, condition: str, values: Mapping[Expr, Value]) -> Endpoint:
        y, flag = substitute_nodes([self.y, self.flag], values)
        return Endpoint((*self.conditions, condition), self.rows & mask, y, flag)


def find_endpoints(specification: Specification, flow: DataFlow) -> list[Endpoint]:
    """Return the endpoints that occur in the data, each with a constant `flag`."""
    variables, records = flow.program.variables, flow.records
    flag = convert_to_expr(specification.likelihood_flag or variables["F_FLAG"])
    # A limit of quantification may be a fixed THETA.
    thetas = {leaf: specification.thetas[int(get_key(leaf)) - 1] for leaf in find_leaves([flag], "THETA")}
    constants = {leaf: theta.initial for leaf, theta in thetas.items() if theta.is_fixed}
    if specification.compartments:
        constants[make_leaf("item", "EVID")] = EVID_SAMPLE
    y, flag = substitute_nodes([variables["Y"], flag], constants)
    endpoints = [Endpoint((), records.is_sample, y, flag)]
    leaves, scaled = set(find_symbols([y, flag])), make_leaf("item", SCALED_COMPARTMENT)
    for name in ("CMT", "DVID"):
        items = [x for x in (make_leaf("item", name), *[scaled] * (name == "CMT")) if x in leaves]
        if items and len(np.unique(flow.evaluate_known(items[0])[records.is_sample])) <= 4 * _MAX_CONDITION_COUNT:
            endpoints = [x for endpoint in endpoints for x in _split_by_value(endpoint, flow, name, items)]
    finished = []
    while endpoints:
        endpoint = endpoints.pop(0)
        if (condition := _find_condition(endpoint, flow)) is not None:
            endpoints[:0] = _split_by_condition(endpoint, flow, condition)
        elif endpoint.flag.op != "constant" and flow.is_known(endpoint.flag):
            endpoints[:0] = _split_by_value(endpoint, flow, "F_FLAG", [endpoint.flag])
        elif endpoint.flag.op == "constant" and endpoint.flag.data in (0, 1, 2):
            finished.append(endpoint)
        else:
            line = flow.program.assignment_lines.get("F_FLAG", specification.get_line())
            raise line.build_error("F_FLAG must be 0, 1 or 2, and may depend only on the data. Correct its conditions.")
    labels = [endpoint.label for endpoint in finished]
    return [
        replace(x, conditions=(*x.conditions, str(i))) if labels.count(x.label) > 1 else x
        for i, x in enumerate(finished, 1)
    ]


def _split_by_value(endpoint: Endpoint, flow: DataFlow, name: str, formulas: list[Expr]) -> Iterator[Endpoint]:
    """Split by the first of `formulas`, which determines the others."""
    columns = [np.nan_to_num(flow.evaluate_known(formula), nan=-1) for formula in formulas]
    for value in np.unique(columns[0][endpoint.rows]).tolist():
        mask = columns[0] == value
        row = int((mask & endpoint.rows).argmax())
        values = {formula: float(column[row]) for formula, column in zip(formulas, columns, strict=True)}
        yield endpoint.select_rows(mask, f"{name}={format_number(value)}", values)


def _find_condition(endpoint: Endpoint, flow: DataFlow) -> Expr | None:
    flag, y = endpoint.flag, endpoint.y
    if flag.op == "where" and flow.is_known(flag.args[0]):
        return flag.args[0]
    if flag.op != "constant" or y.op != "where" or len(endpoint.conditions) >= _MAX_CONDITION_COUNT:
        return None
    is_selection = flag.data == 0 and find_leaves([y], "EPS") and flow.is_known(y.args[0])
    return y.args[0] if is_selection and not flow.uses_dv(y.args[0]) else None


def _split_by_condition(endpoint: Endpoint, flow: DataFlow, condition: Expr) -> Iterator[Endpoint]:
    holds = flow.evaluate_known(condition)
    names = {value: name for name, value in reversed([*flow.program.variables.items()]) if value.op == "where"}
    for truth in (True, False):
        if (endpoint.rows & (holds == truth)).any():
            values = {condition: truth, ~condition: not truth}
            yield endpoint.select_rows(
                holds == truth, _format_formula(condition if truth else ~condition, names), values
            )


def _format_formula(node: Expr, names: Mapping[Expr, str], depth: int = 4) -> str:
    if node in names:
        return names[node]
    if not node.args:
        return format_number(float(node.data)) if node.op == "constant" else get_key(node)
    if not depth:
        return "..."
    if node.op == "not" and node.args[0].op in ("equal", "less"):
        return _SYMBOLS[node.args[0].op][1].join(_format_formula(x, names, depth - 1) for x in node.args[0].args)
    operands = [_format_formula(operand, names, depth - 1) for operand in node.args]
    return _SYMBOLS[node.op][0].join(operands) if node.op in _SYMBOLS else f"{node.op}({', '.join(operands)})"


def label_records(endpoints: list[Endpoint]) -> Labels | None:
    """Return the endpoint of each record, or None if the only one has no label."""
    if not endpoints or endpoints[0].label is None:
        return None
    codes = np.select([endpoint.rows for endpoint in endpoints], range(len(endpoints)), -1)
    return Labels(codes.astype(np.int64), tuple(endpoint.label or "" for endpoint in endpoints))
