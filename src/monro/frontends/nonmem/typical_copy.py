"""A second copy of a program with every ETA at 0. Without INTERACTION, the residual variances come from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from monro.compiler import Expr, Value, substitute_nodes
from monro.frontends.nonmem.program import CompartmentFormulas, Program
from monro.frontends.nonmem.symbols import find_leaves, get_key, get_kind, make_leaf

_SUFFIX = " typical"


def copy_formulas(program: Program, formulas: Sequence[Expr]) -> list[Expr]:
    """Return `formulas` of the original `program` in the leaves of the copy. Its compartments follow the originals."""
    replacements: dict[Expr, Value] = {}
    for leaf in find_leaves(formulas, "ETA", "A", "previous", "MPAST"):
        kind, key = get_kind(leaf), get_key(leaf)
        if kind == "A":
            replacements[leaf] = make_leaf("A", int(key) + len(program.compartments))
        else:
            replacements[leaf] = (
                0.0 if kind == "ETA" else make_leaf("MPAST" if kind == "MPAST" else "previous", key + _SUFFIX)
            )
    return substitute_nodes(formulas, replacements)


def add_copy(program: Program) -> Program:
    """Return `program` with the copies of its variables and compartments."""
    names = {name: name + _SUFFIX for name in program.variables}
    variables = dict(zip(names.values(), copy_formulas(program, list(program.variables.values())), strict=True))
    compartments = dict(program.compartments)
    for number, original in program.compartments.items():
        derivative, initial, *dosing = copy_formulas(program, original.formulas)
        copy = CompartmentFormulas(derivative, initial, dict(zip(original.dosing, dosing, strict=True)))
        compartments[number + len(program.compartments)] = copy
    lines = {names[name]: line for name, line in program.assignment_lines.items() if name in names}
    event_values = {
        key + _SUFFIX: dict(zip(map(names.__getitem__, x), copy_formulas(program, list(x.values())), strict=True))
        for key, x in program.event_values.items()
    }
    return replace(
        program,
        event_values={**program.event_values, **event_values},
        variables={**program.variables, **variables},
        compartments=compartments,
        assignment_lines={**program.assignment_lines, **lines},
    )
