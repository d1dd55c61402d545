"""The names that a stream gives to the parts of its model's formulas."""

from __future__ import annotations

import re
from collections.abc import Sequence

from monro.compiler import Expr, Value, find_symbols, substitute_nodes
from monro.frontends.nonmem.data_flow import DataFlow
from monro.frontends.nonmem.dynamics import DynamicsLowering
from monro.frontends.nonmem.endpoints import Endpoint
from monro.frontends.nonmem.event_records import SCALED_COMPARTMENT
from monro.frontends.nonmem.symbols import find_leaves, get_key, make_leaf

# Of several variables with one value, these say the least.
_GENERIC_NAME = re.compile(r"[FWY]|S[C\d]+|TV.*|MU_\d+")


def find_variable_names(flow: DataFlow, dynamics: DynamicsLowering, endpoints: Sequence[Endpoint]) -> dict[Expr, str]:
    """Return a node of the model -> the variable that has its value at the end of a record."""
    variables = {name: value for name, value in flow.program.variables.items() if name.isidentifier()}
    variables |= {f"PREVIOUS_{get_key(x)}": x for x in find_leaves(variables.values(), "previous")}
    selectors = set(find_symbols(variables.values())) & {
        make_leaf("item", x) for x in ("CMT", "DVID", SCALED_COMPARTMENT)
    }
    candidates: list[tuple[Expr, str, Expr]] = []
    for rows in (None, *(endpoint.rows for endpoint in endpoints)):
        constants: dict[Expr, Value] = {}
        if rows is not None:
            constants |= {x: float(flow.evaluate_known(x)[rows.argmax()]) for x in selectors}
        formulas = substitute_nodes(list(variables.values()), constants)
        for nodes in dynamics.lower_formulas(formulas):
            candidates += zip(nodes, variables, formulas, strict=True)
    # A typical value and its individual parameter are one node if the ETA has become a THETA's random effect.
    candidates.sort(key=lambda x: (-len(find_leaves([x[2]], "ETA")), bool(_GENERIC_NAME.fullmatch(x[1]))))
    return {node: name for node, name, _ in reversed(candidates)}
