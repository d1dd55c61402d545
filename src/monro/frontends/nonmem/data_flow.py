"""Which leaves of a program matter on a data set, and the values of those that the data determine.

Most variables that code reads before it certainly assigns them never take a value from an earlier record: the
conditions cover every record. Finding that out leaves those models without carried variables.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from monro.compiler import Expr, evaluate_graph, find_symbols, get_numpy_function, sort_topologically
from monro.data.columns import BoolArray, FloatArray, IntArray, find_run_starts
from monro.frontends.nonmem.event_calls import ACTIVE_TIME_PREFIX
from monro.frontends.nonmem.event_records import DataRecords
from monro.frontends.nonmem.program import Program
from monro.frontends.nonmem.symbols import RECORD_DV, find_leaves, get_key, get_kind, make_leaf

# A formula, and the records on which its value is needed.
Demand: TypeAlias = tuple[Expr, BoolArray]

# Passes over all records at once, before a recursion is run record by record.
_VECTOR_PASS_COUNT = 3
# Rounds of tracing, after which a variable is taken to be needed on every record.
_MAX_ROUND_COUNT = 30


@dataclass
class Trace:
    """`rows` has the records on which each leaf is needed."""

    rows: dict[Expr, BoolArray] = field(default_factory=dict)

    def list_leaves(self, kind: str) -> list[Expr]:
        return [leaf for leaf in self.rows if get_kind(leaf) == kind]


def evaluate_items(value: Expr, records: DataRecords) -> NDArray[Any]:
    """Return a formula of data items on each record."""
    items = {leaf: records.get_values(get_key(leaf)) for leaf in find_symbols([value])}
    return np.broadcast_to(evaluate_graph([value], items)[0], len(records))


class DataFlow:
    """The analysis of `program` on `records`."""

    def __init__(self, program: Program, records: DataRecords) -> None:
        self.program, self.records = program, records
        self._retained_values: dict[Expr, FloatArray] = {}
        self._masks: dict[Expr, BoolArray | None] = {}
        self._sources: dict[Expr, set[Expr]] = {}
        self._is_known: dict[Expr, bool] = {}

    def list_sources(self, leaf: Expr) -> set[Expr]:
        """Return `leaf` and, for a previous value, the leaves from which it is computed over all earlier records."""
        if leaf not in self._sources:
            sources, pending = {leaf}, [leaf]
            while pending:
                if get_kind(source := pending.pop()) == "previous":
                    events = self.program.list_event_values(source)
                    added = {*find_symbols([self.program.get_final_value(source), *events.values()]), *events} - sources
                    sources |= added
                    pending += added
            self._sources[leaf] = sources
        return self._sources[leaf]

    def is_known(self, value: Expr) -> bool:
        """Return whether the data determine `value`."""
        for node in sort_topologically([value], self._is_known):
            sources = self.list_sources(node) if node.op == "symbol" else ()
            self._is_known[node] = all(get_kind(x) in ("item", "previous") for x in sources) and all(
                self._is_known[operand] for operand in node.args
            )
        return self._is_known[value]

    def uses_dv(self, value: Expr) -> bool:
        return any(RECORD_DV in self.list_sources(leaf) for leaf in find_symbols([value]))

    def evaluate_known(self, value: Expr) -> NDArray[Any]:
        """Return a formula that the data determine, on each record."""
        leaves = {leaf: self._get_leaf_values(leaf) for leaf in find_symbols([value])}
        return np.broadcast_to(evaluate_graph([value], leaves)[0], len(self.records))

    def _get_leaf_values(self, leaf: Expr) -> FloatArray:
        if get_kind(leaf) == "item":
            return self.records.get_values(get_key(leaf))
        if leaf not in self._retained_values:
            self._run_recursion([x for x in self.list_sources(leaf) if get_kind(x) == "previous"])
        return self._retained_values[leaf]

    def _run_recursion(self, leaves: Sequence[Expr]) -> None:
        """Compute these previous values. They start at 0, and continue from one subject to the next."""
        finals, record_count = list(map(self.program.get_final_value, leaves)), len(self.records)
        values: dict[Expr, Any] = {leaf: self._get_leaf_values(leaf) for leaf in find_leaves(finals, "item")}
        previous = np.zeros((len(leaves), record_count))
        for _ in range(_VECTOR_PASS_COUNT):
            results = evaluate_graph(finals, values | dict(zip(leaves, previous, strict=True)))
            shifted = np.array([np.append(0, np.broadcast_to(x, record_count)[:-1]) for x in results], float)
            is_converged, previous = np.array_equal(shifted, previous, equal_nan=True), shifted
            if is_converged:
                break
        else:
            _run_by_record(leaves, finals, values, previous)
        self._retained_values |= zip(leaves, previous, strict=True)

    def _find_nonzero_rows(self, value: Expr) -> BoolArray | None:
        """Return where a condition holds or a factor is not 0; None if the data do not determine that."""
        if value not in self._masks:
            self._masks[value] = self.evaluate_known(value) != 0 if self.is_known(value) else None
        return self._masks[value]

    def propagate_demands(self, demands: Iterable[Demand], is_certain: bool = False) -> dict[Expr, BoolArray]:
        """Return the records on which each leaf is needed, within one record.

        With `is_certain`, nothing is needed in a branch whose condition the data do not determine.
        """
        masks: dict[Expr, BoolArray] = {}
        for root, mask in demands:
            masks[root] = masks.get(root, False) | mask
        for node in reversed(sort_topologically(list(masks))):
            if node.op == "symbol" or node not in masks or not (mask := masks.pop(node)).any():
                continue
            for operand, operand_mask in zip(node.args, self._split_mask(node, mask, is_certain), strict=True):
                masks[operand] = masks[operand] | operand_mask if operand in masks else operand_mask
        return {leaf: mask for leaf, mask in masks.items() if mask.any()}

    def _split_mask(self, node: Expr, mask: BoolArray, is_certain: bool) -> list[BoolArray]:
        if node.op == "where":
            if (holds := self._find_nonzero_rows(node.args[0])) is None:
                return [mask, *[mask & (not is_certain)] * 2]
            return [mask, mask & holds, mask & ~holds]
        if node.op in ("multiply", "and", "or") and not self.is_known(node):
            others = [self._find_nonzero_rows(operand) for operand in node.args[::-1]]
            return [mask if other is None else mask & (other ^ (node.op == "or")) for other in others]
        return [mask] * len(node.args)

    def trace_demands(self, demands: Iterable[Demand], is_strict: bool = False, is_certain: bool = False) -> Trace:
        """Follow `demands` through retained variables, compartments and event times.

        With `is_strict`, a compartment's formulas are needed only on the records where they act.
        """
        trace, pending, round_count = Trace(), list(demands), 0
        while pending:
            masks, pending, round_count = self.propagate_demands(pending, is_certain), [], round_count + 1
            for leaf, mask in masks.items():
                if leaf in trace.rows and not (mask & ~trace.rows[leaf]).any():
                    continue
                kind, is_new = get_kind(leaf), leaf not in trace.rows
                trace.rows[leaf] = mask = mask | trace.rows.get(leaf, False) | (round_count > _MAX_ROUND_COUNT)
                if kind == "previous":
                    final = self.program.get_final_value(leaf)
                    pending.append((final, self._find_defining_rows(leaf, mask, is_certain)))
                    pending += self._list_event_demands(leaf) if is_new else []
                elif kind == "A" and is_new:
                    pending += self._list_compartment_demands(int(get_key(leaf)), is_strict)
                elif kind == "MPAST" and is_new:
                    pending.append((self.get_event_time(leaf), np.ones_like(mask)))
        return trace

    def _list_event_demands(self, previous: Expr) -> list[Demand]:
        """A model has events between its rows only if it has a compartment."""
        events, is_later = self.program.list_event_values(previous), ~self.records.is_first
        return [(x, is_later) for x in (*events, *events.values(), make_leaf("A", 1))] if events else []

    @cached_property
    def has_changing_events(self) -> bool:
        """Whether an MTIME changes within a subject, or the call of $PK for one changes a retained variable."""
        names = [name for values in self.program.event_values.values() for name in values]
        leaves = find_symbols([self.program.variables[name] for name in names])
        return not all(name.startswith(ACTIVE_TIME_PREFIX) for name in names) or any(map(self._varies, leaves))

    def _varies(self, leaf: Expr) -> bool:
        if get_kind(leaf) == "item":
            return bool((find_run_starts(self._get_leaf_values(leaf)) & ~self.records.is_first).any())
        return get_kind(leaf) in ("previous", "MPAST") or leaf in self.program.draws

    def get_event_time(self, leaf: Expr) -> Expr:
        """Return the time at which the MPAST `leaf` becomes 1."""
        if self.has_changing_events:
            return make_leaf("previous", ACTIVE_TIME_PREFIX + get_key(leaf))
        number, separator, suffix = get_key(leaf).partition(" ")  # The suffix is that of `typical_copy`.
        return self.program.get_final_value(make_leaf("previous", f"MTIME({number}){separator}{suffix}"))

    def _find_retaining_rows(self, leaf: Expr, is_certain: bool) -> BoolArray:
        """Return the records whose final value of a variable needs its previous one, `leaf`."""
        everywhere = np.ones(len(self.records), bool)
        return self.propagate_demands([(self.program.get_final_value(leaf), everywhere)], is_certain).get(
            leaf, ~everywhere
        )

    def _find_defining_rows(self, leaf: Expr, mask: BoolArray, is_certain: bool) -> BoolArray:
        """Return the records of the same subjects whose final values reach `leaf` on the records `mask`."""
        runs = np.cumsum(~self._find_retaining_rows(leaf, is_certain) | self.records.is_first)
        rows, last_rows = np.flatnonzero(mask & ~self.records.is_first) - 1, np.full(runs[-1] + 1, -1)
        last_rows[runs[rows]] = rows
        is_defining: BoolArray = np.arange(len(mask)) <= last_rows[runs]
        return is_defining

    def find_source_rows(self, leaf: Expr) -> IntArray:
        """Return, for each record, the latest record of an earlier subject that assigns a variable anew, or -1."""
        rows = np.arange(len(self.records))
        latest = np.maximum.accumulate(np.where(self._find_retaining_rows(leaf, False), -1, rows))
        source_rows: IntArray = np.append(-1, latest)[np.maximum.accumulate(rows * self.records.is_first)]
        return source_rows

    def _list_compartment_demands(self, number: int, is_strict: bool) -> list[Demand]:
        records, formulas = self.records, self.program.compartments[number]
        is_advance = is_dose = np.ones(len(records), bool)
        if is_strict:
            is_advance = ~records.is_period_start & (np.diff(records.get_values("TIME"), prepend=0) > 0)
            is_advance |= records.get_values("SS") > 0
            assert records.compartments
            is_dose = records.is_dose & (records.compartment_numbers == records.compartments.get_original(number))
        dosing = [(formula, is_dose) for formula in formulas.dosing.values()]
        return [(formulas.derivative, is_advance), (formulas.initial, records.is_period_start), *dosing]


@np.errstate(all="ignore")
def _run_by_record(leaves: Sequence[Expr], finals: Sequence[Expr], items: dict[Expr, Any], output: FloatArray) -> None:
    """Fill `output` (leaves, records) with the previous values of variables whose new ones are `finals`."""
    recursive = dict.fromkeys(leaves)
    for node in sort_topologically(finals):
        if any(operand in recursive for operand in node.args):
            recursive[node] = None
    inputs = list(dict.fromkeys(x for x in (*finals, *(a for n in recursive for a in n.args)) if x not in recursive))
    columns = [np.broadcast_to(x, output.shape[1]) for x in evaluate_graph(inputs, items)]
    steps = [(node, get_numpy_function(node.op)) for node in recursive if node.args]
    for row in range(output.shape[1] - 1):
        values = dict(zip(inputs, (x[row] for x in columns), strict=True))
        values |= zip(leaves, output[:, row], strict=True)
        for node, function in steps:
            values[node] = function(*(values[operand] for operand in node.args))
        output[:, row + 1] = [values[final] for final in finals]
