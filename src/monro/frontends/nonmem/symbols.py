"""The leaves of the graph that abbreviated code produces. A data item's symbol is named by its heading."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, TypeAlias

from monro.compiler import Expr, find_symbols, make_symbol

# "A" is a compartment's amount, and "previous" the value that a variable had at the end of the previous record.
LeafKind: TypeAlias = Literal[
    "item", "THETA", "ETA", "EPS", "OMEGA", "SIGMA", "A", "T", "MPAST", "previous", "unassigned", "input", "unsupported"
]

SOLVER_TIME = make_symbol("T:")
RECORD_TIME, RECORD_DV = make_symbol("TIME"), make_symbol("DV")


def make_leaf(kind: LeafKind, key: object) -> Expr:
    return make_symbol(str(key) if kind == "item" else f"{kind}:{key}")


def get_kind(leaf: Expr) -> str:
    return str(leaf.data).partition(":")[0] if ":" in leaf.data else "item"


def get_key(leaf: Expr) -> str:
    return str(leaf.data).rpartition(":")[2]


def find_leaves(roots: Iterable[Expr], *kinds: LeafKind) -> list[Expr]:
    return [leaf for leaf in find_symbols(roots) if get_kind(leaf) in kinds]
