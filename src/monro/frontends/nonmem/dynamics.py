"""A program's compartments, carried variables and event times, declared through a `ModelBuilder`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from monro.compiler import Expr, Value, convert_to_expr, find_symbols, is_constant, make_symbol, substitute_nodes
from monro.frontends.nonmem.data_flow import DataFlow
from monro.frontends.nonmem.event_calls import ACTIVE_TIME_PREFIX
from monro.frontends.nonmem.retained import RetainedVariables
from monro.frontends.nonmem.specification import Specification
from monro.frontends.nonmem.symbols import RECORD_DV, RECORD_TIME, SOLVER_TIME, find_leaves, get_key, make_leaf
from monro.models import ModelBuilder
from monro.models.columns import DV, TIME
from monro.models.dynamics import ode, state
from monro.models.row_history import after, carried, update

# The columns that have a record's TIME and DV where the model's own symbols mean something else: between records,
# and on records without an observation.
ITEM_BY_COLUMN = {"RECORD_TIME": "TIME", "RECORD_DV": "DV"}
_TIME_COLUMN, _DV_COLUMN = map(make_symbol, ITEM_BY_COLUMN)


def declare_columns(builder: ModelBuilder, formulas: Sequence[Expr]) -> None:
    """Declare the items of `formulas`, and the columns that lowering may add. The builder drops the unused ones."""
    for name in dict.fromkeys([*map(get_key, find_leaves(formulas, "item")), "L2", *ITEM_BY_COLUMN]):
        if name not in ITEM_BY_COLUMN.values():
            builder.add_covariate(name)


class DynamicsLowering:
    """Holds the formulas that `outputs` need, after `constants` replaces some of their leaves."""

    def __init__(
        self,
        specification: Specification,
        flow: DataFlow,
        retained: RetainedVariables,
        outputs: Sequence[Expr],
        constants: Mapping[Expr, Value],
    ) -> None:
        self._specification, program = specification, flow.program
        self._has_copies = retained.has_copies

        def simplify_formulas(formulas: Sequence[Expr]) -> list[Expr]:
            return substitute_nodes(retained.remove_unneeded(formulas), constants)

        self.outputs, self._simplify_formulas = simplify_formulas(outputs), simplify_formulas
        self._contexts: list[Mapping[Expr, Value]] = []
        self._compartments = {}
        for number in retained.compartments:
            formulas = program.compartments[number]
            derivative, initial, *dosing = simplify_formulas(formulas.formulas)
            dosing_formulas = dict(zip(formulas.dosing, dosing, strict=True))
            self._compartments[number] = replace(
                formulas, derivative=derivative, initial=initial, dosing=dosing_formulas
            )
        self._initial_values: dict[Expr, Expr] = {}
        self._final_values: dict[Expr, Expr] = {}
        self._event_times: dict[Expr, Expr] = {}
        self._event_updates: list[tuple[Expr, Expr, Expr]] = []  # An MPAST, a previous value, and its new value.
        while leaves := [
            leaf
            for leaf in find_leaves(self.formulas, "previous", "MPAST")
            if leaf not in self._final_values and leaf not in self._event_times
        ]:
            for leaf in leaves:
                if leaf in retained.initial_values:
                    is_time = get_key(leaf).startswith(ACTIVE_TIME_PREFIX)
                    self._initial_values[leaf] = convert_to_expr(math.inf) if is_time else retained.initial_values[leaf]
                    events = program.list_event_values(leaf)
                    final, *values = simplify_formulas([program.get_final_value(leaf), *events.values()])
                    self._final_values[leaf] = final
                    self._event_updates += [(x, leaf, y) for x, y in zip(events, values, strict=True) if y is not leaf]
                else:
                    self._event_times[leaf] = simplify_formulas([flow.get_event_time(leaf)])[0]
        for leaf, time in self._event_times.items():
            if get_key(leaf) not in program.event_values or find_leaves([time], "A"):
                raise specification.get_line("PK", "PRED").build_error(
                    f"MPAST({get_key(leaf)}) needs MTIME({get_key(leaf)}). Assign it in $PK, and only there."
                )

    @property
    def formulas(self) -> list[Expr]:
        """Every formula that the model will have."""
        formulas = [*self.outputs, *self._initial_values.values(), *self._final_values.values()]
        for compartment in self._compartments.values():
            formulas += compartment.formulas
        return [*formulas, *self._event_times.values(), *(x for entry in self._event_updates for x in entry)]

    def declare_dynamics(self, replacements: Mapping[Expr, Value], has_dv: bool) -> list[Expr]:
        """Return `outputs` in the model's symbols. `replacements` has the parameters. Call it in `record_states`.

        With `has_dv`, DV on an observation is the model's own symbol, and otherwise a column.
        """
        symbols: dict[Expr, Value] = {**replacements, RECORD_TIME: TIME, RECORD_DV: _DV_COLUMN, SOLVER_TIME: TIME}
        for leaf, initial in self._initial_values.items():
            symbols[leaf] = carried(substitute_nodes([initial], symbols)[0])
        # Between two records, TIME is that of the later one.
        between_records: dict[Expr, Value] = {RECORD_TIME: _TIME_COLUMN}
        for leaf, time in self._event_times.items():
            symbols[leaf] = after(substitute_nodes([time], symbols | between_records)[0])
        for number in self._compartments:
            symbols[make_leaf("A", number)] = self._declare_state(number, symbols)
        for number, compartment in self._compartments.items():
            amount, derivative = substitute_nodes(
                [make_leaf("A", number), compartment.derivative], symbols | between_records
            )
            ode({amount: derivative})
        on_observations = symbols | {RECORD_DV: DV} if has_dv else symbols
        for leaf, final in self._final_values.items():
            update(dict([substitute_nodes([leaf, final], symbols)]), on="rows")  # type: ignore[list-item]
            if has_dv and RECORD_DV in set(find_symbols([final])):
                update(dict([substitute_nodes([leaf, final], on_observations)]), on="observations")  # type: ignore[list-item]
        for event, leaf, value in self._event_updates:
            variable, value = substitute_nodes([leaf, value], symbols | between_records)
            update({variable: value}, on=convert_to_expr(symbols[event], "bool"))
        self._contexts = [on_observations, symbols, symbols | between_records]
        return substitute_nodes(self.outputs, on_observations)

    def lower_formulas(self, formulas: Sequence[Expr]) -> list[list[Expr]]:
        """After `declare_dynamics`, return `formulas` on observations, on other records and between records."""
        return [substitute_nodes(self._simplify_formulas(formulas), symbols) for symbols in self._contexts]

    def _declare_state(self, number: int, symbols: Mapping[Expr, Value]) -> Expr:
        compartments, formulas = self._specification.compartments, self._compartments[number]
        assert compartments
        initial, *values = substitute_nodes([formulas.initial, *formulas.dosing.values()], symbols)
        dosing = dict(zip(formulas.dosing, values, strict=True))
        original = compartments.get_original(number)
        is_off = original == compartments.output or original in compartments.initially_off
        # A dose without CMT goes to the route 1, or else to the first compartment. A copy shares its original's route.
        route = 1 if number == compartments.default_dose != min(self._compartments) else None
        return state(
            number,
            adm=original if self._has_copies else route,
            initial=initial,
            off=is_off and is_constant(initial, 0),
            **{key: x for key, x in dosing.items() if not is_constant(x, 1 if key == "bioavailability" else 0)},  # type: ignore[arg-type]
        )
