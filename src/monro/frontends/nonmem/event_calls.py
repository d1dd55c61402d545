"""The calls of $PK for model event times.

PREDPP calls $PK before each advance, with the items of the next record. MNOW is i if that advance ends at MTIME(i). A
value that the call assigns to any MTIME takes effect only after the advance.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from monro.compiler import Expr, convert_to_expr, find_symbols, substitute_nodes, where
from monro.frontends.nonmem.symbols import RECORD_TIME, find_leaves, get_key, get_kind, make_leaf

MNOW = make_leaf("input", "MNOW")
# Followed by the key of an MPAST, it names the variable with the time to which the system advances.
ACTIVE_TIME_PREFIX = "ACTIVE MTIME "


def list_active_times(pk_values: Mapping[str, Expr]) -> dict[str, Expr]:
    """Return the key of each MTIME -> its time after a call. An MTIME of 0 has always passed."""
    numbers = sorted(int(match[1]) for name in pk_values if (match := re.fullmatch(r"MTIME\((\d+)\)", name)))
    return {str(x): where((time := pk_values[f"MTIME({x})"]) == 0, -math.inf, time) for x in numbers}


def build_next_event(keys: Sequence[str]) -> Expr:
    """Return MNOW between two records: the first of the earliest events that are pending, or 0."""
    number, earliest = convert_to_expr(0.0), RECORD_TIME
    for key in reversed(keys):
        time = make_leaf("previous", ACTIVE_TIME_PREFIX + key)
        is_next = (make_leaf("MPAST", key) == 0) & (time <= earliest)
        number, earliest = where(is_next, int(key), number), where(is_next, time, earliest)
    return number


def build_event_values(pk_values: Mapping[str, Expr]) -> dict[str, dict[str, Expr]]:
    """Return the key of each MTIME -> the values after its call, of the variables for which that call matters."""
    times = list_active_times(pk_values)
    values = {name: pk_values[name] for name in _find_call_dependent_names(pk_values)} if times else {}
    values |= {ACTIVE_TIME_PREFIX + key: time for key, time in times.items()}
    return {
        key: dict(zip(values, substitute_nodes(list(values.values()), {MNOW: int(key)}), strict=True)) for key in times
    }


def find_counting_names(pk_values: Mapping[str, Expr]) -> list[str]:
    """Return the retained variables that depend on the number of calls, even without a model event between them."""
    constants = dict.fromkeys([MNOW, *find_leaves(pk_values.values(), "MPAST")], 0.0)
    values = substitute_nodes(list(pk_values.values()), constants)
    return _find_call_dependent_names(dict(zip(pk_values, values, strict=True)))


def _iterate_assignments(value: Expr, previous: Expr) -> Iterator[Expr]:
    """Yield the conditions and the new values of a variable that otherwise keeps its value, `previous`."""
    pending, visited = [value], {previous}
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            yield node.args[0] if node.op == "where" else node
            pending += node.args[1:] if node.op == "where" else ()


def _find_call_dependent_names(pk_values: Mapping[str, Expr]) -> list[str]:
    """Return the retained variables whose previous value matters in another way after a further call for one record.

    `IF (AMT.GT.0) TDOS=TIME` has none, unless the code reads TDOS before it.
    """
    dependencies: dict[Expr, set[Expr]] = {}
    dependent: set[Expr] = {MNOW}
    for leaf in find_leaves(pk_values.values(), "previous"):
        if (value := pk_values.get(get_key(leaf), leaf)) is not leaf:
            uses = [*_iterate_assignments(value, leaf), *substitute_nodes(list(pk_values.values()), {value: 0.0})]
            dependencies[leaf] = set(find_symbols([value]))
            if leaf in set(find_symbols(uses)) or any(get_kind(x) == "MPAST" for x in dependencies[leaf]):
                dependent.add(leaf)
    while added := {x for x, symbols in dependencies.items() if x not in dependent and symbols & dependent}:
        dependent |= added
    return [get_key(leaf) for leaf in dependencies if leaf in dependent]
