"""What a model needs of a program on a data set: its compartments, carried variables and derived columns."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from monro.compiler import Expr, Value, find_symbols, sort_topologically, substitute_nodes, where
from monro.data.columns import BoolArray, FloatArray
from monro.frontends.nonmem.data_flow import DataFlow, Demand
from monro.frontends.nonmem.evaluator import ZERO
from monro.frontends.nonmem.symbols import get_key, get_kind, make_leaf

# The prefixes of derived columns: a variable before and after a record, and an item where an earlier subject set one.
_PREVIOUS, _RETAINED, _INHERITED = "PREVIOUS_", "RETAINED_", "INHERITED_"
COPY_SUFFIX = "_ITEM_"  # Of a column that repeats an item.


def _format_identifier(leaf: Expr) -> str:
    return re.sub(r"\W+", "_", get_key(leaf)).upper()


class RetainedVariables:
    """The previous values and the compartments that `demands` need.

    A retained variable that the data determine becomes a column. One that depends on parameters, or on DV, which a
    simulation replaces, becomes a carried variable.

    Attributes
    ----------
    compartments
        The numbers of the compartments that are needed, or that the data dose or switch.
    has_copies
        Whether some of them belong to `typical_copy`.
    initial_values
        The leaf of each carried variable -> its value at a subject's first record.
    """

    def __init__(self, flow: DataFlow, demands: Sequence[Demand]) -> None:
        self._flow, self._demands = flow, demands
        self._trace = flow.trace_demands(demands)
        if self._trace.list_leaves("A"):
            numbers, records = flow.records.compartment_numbers, flow.records
            addressed = np.unique(np.abs(numbers[(numbers < 0) | records.is_dose])).astype(int).tolist()
            self._trace = flow.trace_demands([*demands, *((make_leaf("A", x), records.is_first) for x in addressed)])
        flow.program.validate_leaves(self._trace.rows)
        self.compartments = sorted(int(get_key(leaf)) for leaf in self._trace.list_leaves("A"))
        self.has_copies = self._validate_copies()
        previous = self._trace.list_leaves("previous")
        self.initial_values = {leaf: ZERO for leaf in previous if not flow.is_known(leaf) or flow.uses_dv(leaf)}
        self._columns = self._map_columns([leaf for leaf in previous if leaf not in self.initial_values])
        self._inherited_columns: dict[str, FloatArray] = {}

    def _map_columns(self, leaves: Sequence[Expr]) -> dict[Expr, Expr]:
        """Return the column of each of the previous values `leaves`, and of each variable that selects among them.

        Those variables change on fewer records than the items of their conditions do.
        """
        flow = self._flow
        columns = {leaf: make_leaf("item", _PREVIOUS + _format_identifier(leaf)) for leaf in leaves}
        for name, value in flow.program.variables.items() if leaves else ():
            is_selection = value.op == "where" and flow.is_known(value) and not flow.uses_dv(value)
            if is_selection and not set(leaves).isdisjoint(find_symbols([value])):
                columns[value] = make_leaf("item", _RETAINED + _format_identifier(make_leaf("previous", name)))
        return columns

    def _validate_copies(self) -> bool:
        records = self._flow.records
        if not records.compartments or max(self.compartments, default=0) <= records.compartments.output:
            return False
        copied = [records.compartments.get_original(x) for x in self.compartments if x > records.compartments.output]
        is_switch = np.isin(np.abs(records.compartment_numbers), copied) & ~records.is_dose
        is_off = np.isin(
            records.compartment_numbers, [records.compartments.output, *records.compartments.initially_off]
        )
        remedy = "Without INTERACTION, this method cannot switch a compartment. Add INTERACTION to $ESTIMATION."
        records.reject_records(
            is_switch & ((records.compartment_numbers < 0) | is_off & ~records.is_sample), "CMT", remedy
        )
        return True

    @property
    def requirements(self) -> frozenset[str]:
        """What a model must have for these data. Anything that is not needed is left out of it."""
        names = [f"the previous value of {get_key(leaf)}" for leaf in self._trace.list_leaves("previous")]
        names += [
            f"the value of {get_key(x)} from an earlier subject"
            for x, y in self.initial_values.items()
            if y is not ZERO
        ]
        if self._trace.list_leaves("MPAST") and self._flow.has_changing_events:
            names.append("an MTIME that changes")
        return frozenset([*names, *(f"compartment {number}" for number in self.compartments)])

    def remove_unneeded(self, formulas: Sequence[Expr]) -> list[Expr]:
        """Return `formulas` with columns for the variables that the data determine, and without unneeded leaves."""
        replacements: dict[Expr, Value] = dict(self._columns)
        for node in sort_topologically(formulas, replacements):
            if (
                node.op == "symbol"
                and node not in self._trace.rows
                and get_kind(node) in ("previous", "A", "MPAST", "unsupported")
            ):
                replacements[node] = ZERO
        return substitute_nodes(formulas, replacements)

    def compute_column(self, name: str) -> FloatArray:
        """Return a derived column or a data item."""
        flow = self._flow
        for key in flow.program.variables if name.startswith((_PREVIOUS, _RETAINED)) else ():
            if name.partition("_")[2] == _format_identifier(leaf := make_leaf("previous", key)):
                formula = leaf if name.startswith(_PREVIOUS) else flow.program.get_final_value(leaf)
                return np.array(flow.evaluate_known(formula), float)
        if name.startswith((_PREVIOUS, _RETAINED, _INHERITED)):
            return self._inherited_columns.get(name, np.zeros(len(flow.records)))
        return flow.records.get_values(name.removesuffix(COPY_SUFFIX))

    def resolve_inheritance(self, is_scored: BoolArray, notes: list[str] | None) -> None:
        """Set `initial_values` where the records `is_scored` depend on what earlier subjects left behind.

        A value that cannot be reproduced is 0. With `notes`, that is an error if it certainly matters, else a note.
        """
        if not self.initial_values:
            return
        flow, demands = self._flow, [(formula, mask & is_scored) for formula, mask in self._demands]
        possible, certain = (flow.trace_demands(demands, True, is_certain).rows for is_certain in (False, True))
        is_later_start = flow.records.is_first & (np.arange(len(flow.records)) > 0)
        for leaf in self.initial_values:
            name, line = get_key(leaf), flow.program.assignment_lines.get(get_key(leaf))
            if line is None or not (is_inherited := possible.get(leaf, False) & is_later_start).any():
                continue
            if (value := self._build_inherited_value(leaf, is_inherited)) is not None:
                self.initial_values[leaf] = value
            elif notes is not None and (certain.get(leaf, False) & is_later_start).any():
                raise line.build_error(
                    f"{name} is read before it is assigned for the subject at line "
                    f"{flow.records.items.lines[is_inherited.argmax()]} of the data, so it would depend on the "
                    f"previous subject's ETAs or amounts. Initialise it: IF (NEWIND.NE.2) {name}=0."
                )
            elif notes is not None:
                notes.append(
                    f"{line.location}: {name} starts at 0 in each subject, not at the previous subject's value."
                )

    def _build_inherited_value(self, leaf: Expr, is_inherited: BoolArray) -> Expr | None:
        """Return the formula of what the earlier subjects left, or None if it needs more than THETAs and their data."""
        flow = self._flow
        if flow.is_known(leaf):
            has_value = flow.evaluate_known(leaf)[is_inherited].any()
            return make_leaf("item", _PREVIOUS + _format_identifier(leaf)) if has_value else ZERO
        source_rows, final = flow.find_source_rows(leaf), flow.program.get_final_value(leaf)
        is_source = np.isin(np.arange(len(source_rows)), source_rows[is_inherited])
        needed = flow.propagate_demands([(final, is_source)])
        is_recursive = any(get_kind(x) in ("ETA", "A") for x in flow.list_sources(leaf)) and not is_source.any()
        if is_recursive or not all(get_kind(x) == "THETA" or flow.is_known(x) for x in needed):
            return None
        prefix = f"{_INHERITED}{_format_identifier(leaf)}_"
        replacements: dict[Expr, Value] = {x: ZERO for x in find_symbols([final]) if x not in needed}
        for source in filter(flow.is_known, needed):
            name = f"{prefix}{get_kind(source).upper()}_{_format_identifier(source)}"
            self._inherited_columns[name] = flow.evaluate_known(source)[source_rows]
            replacements[source] = make_leaf("item", name)
        self._inherited_columns[prefix] = (source_rows >= 0).astype(float)
        return where(make_leaf("item", prefix) == 1, substitute_nodes([final], replacements)[0], 0)
