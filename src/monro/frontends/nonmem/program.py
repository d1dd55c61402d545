"""A problem's code as formulas: $PK, then the advance of the compartments, then $ERROR; or else $PRED."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from monro.compiler import Expr, convert_to_expr, find_symbols, is_constant, substitute_nodes, sum_terms, where
from monro.errors import ModelError
from monro.frontends.nonmem.autocorrelation import name_count, name_rate
from monro.frontends.nonmem.compartments import (
    GENERAL_LINEAR_ADVANS,
    MICHAELIS_MENTEN_ADVAN,
    ODE_ADVANS,
    Compartments,
    compute_library_rates,
    find_general_rates,
)
from monro.frontends.nonmem.evaluator import ZERO, Purpose
from monro.frontends.nonmem.event_calls import (
    ACTIVE_TIME_PREFIX,
    MNOW,
    build_event_values,
    build_next_event,
    find_counting_names,
    list_active_times,
)
from monro.frontends.nonmem.event_records import SCALED_COMPARTMENT
from monro.frontends.nonmem.interpreter import Draw, Interpreter
from monro.frontends.nonmem.limits import MAX_CLASS_COUNT
from monro.frontends.nonmem.records import Line
from monro.frontends.nonmem.selections import complete_selection
from monro.frontends.nonmem.specification import Specification
from monro.frontends.nonmem.symbols import RECORD_TIME, SOLVER_TIME, find_leaves, get_key, make_leaf
from monro.frontends.nonmem.syntax import Statement, iterate_statements

_DOSING_PREFIXES = {"lag": "ALAG", "bioavailability": "F", "duration": "D", "rate": "R"}
_REFUSED_VARIABLES = {
    "I_SS": "Give the steady state as A_0.",
    "RPTO": "Repeat the records in the data file.",
    "PRED_IGNORE_DATA": "Use IGNORE in $DATA.",
}
# The variables that bound the observations, with their values on a record that does not assign them.
TRUNCATION_LIMITS = {"YLO": -math.inf, "YUP": math.inf}
_IS_LATER_RECORD = make_leaf("item", "NEWIND") == 2


@dataclass(frozen=True, eq=False)
class CompartmentFormulas:
    derivative: Expr
    initial: Expr = ZERO
    dosing: Mapping[str, Expr] = field(default_factory=dict)  # By the argument of `state`.

    @property
    def formulas(self) -> list[Expr]:
        return [self.derivative, self.initial, *self.dosing.values()]


@dataclass(frozen=True, eq=False)
class Program:
    """The formulas of one record, in the leaves of `symbols`."""

    variables: Mapping[str, Expr]  # Their values at the end of the record.
    compartments: Mapping[int, CompartmentFormulas]
    class_weights: Sequence[Expr]
    draws: Mapping[Expr, Draw]
    unsupported: Mapping[Expr, ModelError]
    assignment_lines: Mapping[str, Line]
    event_values: Mapping[str, Mapping[str, Expr]]  # See `build_event_values`.

    def get_final_value(self, previous: Expr) -> Expr:
        """Return the value that the leaf `previous` has on the next record."""
        return self.variables.get(get_key(previous), ZERO)

    def list_event_values(self, previous: Expr) -> dict[Expr, Expr]:
        """Return the MPAST of each event whose call of $PK changes the leaf `previous` -> the new value."""
        name = get_key(previous)
        return {make_leaf("MPAST", key): x[name] for key, x in self.event_values.items() if name in x}

    def list_autocorrelated_errors(self, eps_count: int) -> list[int]:
        """Return the numbers of the EPSs that have CORRL2."""
        return [number for number in range(1, eps_count + 1) if name_rate(number) in self.variables]

    def validate_leaves(self, leaves: Iterable[Expr]) -> None:
        for leaf in leaves:
            if leaf in self.unsupported:
                raise self.unsupported[leaf]


def build_program(specification: Specification, purpose: Purpose, holds_somewhere: Callable[[Expr], bool]) -> Program:
    """`holds_somewhere` is as for `Interpreter`."""
    return _ProgramBuilder(specification, purpose, holds_somewhere).build_program()


def mentions_name(statement: Statement, name: str) -> bool:
    """Return whether a condition of the block `statement` reads `name`."""
    branches = [statement, *statement.alternatives] if statement.kind == "IF" else []
    return any(instruction.text == name for branch in branches for instruction in branch.formula)


class _ProgramBuilder(Interpreter):
    def build_program(self) -> Program:
        specification, variables = self._specification, self.variables
        class_weights = self._run_mixture()
        self._run_initialisation()
        self._assign_defaults()
        compartments, pk_values = dict[int, CompartmentFormulas](), dict[str, Expr]()
        if specification.compartments:
            compartments, pk_values = self._run_predpp(specification.compartments)
        else:
            self.run_record("PRED")
        if "Y" not in variables and self.purpose == "estimation":
            raise specification.get_line("ERROR", "PRED").build_error("The code does not assign Y. Define it.")
        finals = {name: variables.get_value(name) for name in variables.values}
        finals |= {f"A({number})": make_leaf("A", number) for number in compartments}
        finals |= {name_rate(number): rate for number, rate in self.correlation_rates.items()}
        for name, remedy in _REFUSED_VARIABLES.items():
            if name in self.assignment_lines and not is_constant(finals.get(name, ZERO), 0):
                raise self.assignment_lines[name].build_error(f"{name} is not supported. {remedy}")
        event_values = build_event_values(pk_values)
        program = Program(
            finals, compartments, class_weights, self.draws, self.unsupported, self.assignment_lines, event_values
        )
        return _resolve_event_number(program, pk_values) if "MTIME" in specification.assigned_names else program

    def _run_mixture(self) -> list[Expr]:
        if not self._specification.code["MIX"]:
            return []
        line, mixture = (
            self._specification.get_line("MIX"),
            Interpreter(self._specification, self.purpose, self._holds_somewhere),
        )
        mixture.run_record("MIX")
        count = mixture.variables.get_value("NSPOP")
        if count.op != "constant" or count.data not in range(1, MAX_CLASS_COUNT + 1):
            raise line.build_error(f"$MIX must set NSPOP to a constant from 1 to {MAX_CLASS_COUNT}.")
        weights = [mixture.variables.get_value(f"P({number})") for number in range(1, int(count.data) + 1)]
        for number, weight in enumerate(weights, 1):
            if f"P({number})" not in mixture.variables or find_leaves([weight], "ETA", "EPS", "A", "unsupported"):
                raise line.build_error(f"$MIX must define P({number}) from THETAs and data items.")
            weights[number - 1] = substitute_nodes([weight], dict.fromkeys(find_leaves([weight], "previous"), 0))[0]
            self.variables.assign_value(f"MIXP({number})", weights[number - 1])
        if len(weights) == 1:
            self.constants["MIXNUM"] = convert_to_expr(1)
        return weights if len(weights) > 1 else []

    def _run_initialisation(self) -> None:
        """Run what executes once, where ICALL is 0 or 1. The variables that it sets are constants of every record."""
        code, icall = self._specification.code, self.constants["ICALL"]
        blocks = {name: [x for x in code[name] if mentions_name(x, "ICALL")] for name in ("PK", "ERROR", "PRED")}
        blocks = {name: [x for x in body if self._is_initialisation(x)] for name, body in blocks.items()}
        for number in (0, 1):
            self.constants["ICALL"] = convert_to_expr(number)
            for name, body in {"INFN": code["INFN"], **blocks}.items():
                self.run_record(
                    name, [Statement(x.kind, x.formula, x.target, x.text, x.body, [], x.line) for x in body]
                )
        self.constants["ICALL"] = icall
        initial_lines = {x.line for body in (code["INFN"], *blocks.values()) for x in iterate_statements(body)}
        for name in ("PK", "DES", "ERROR", "PRED"):
            for statement in iterate_statements(code[name]):
                key = statement.target[-1].text if statement.target else ""
                if key in self.variables and statement.line not in initial_lines:
                    if not is_constant(self.variables.values[key], 0):
                        message = f"{key} is set where ICALL is 0 or 1, and changed later. Set it where NEWIND is 0."
                        raise statement.line.build_error(message)
                    del self.variables.values[key]

    def _is_initialisation(self, statement: Statement) -> bool:
        """Return whether a condition on ICALL alone fails whenever the code runs for a record."""
        if any(instruction.kind == "name" and instruction.text != "ICALL" for instruction in statement.formula):
            return False
        results = []
        for number in (2, 4):
            self.constants["ICALL"] = convert_to_expr(number)
            results.append(self._evaluate_condition(statement))
        return all(is_constant(result, False) for result in results)

    def _assign_defaults(self) -> None:
        specification, variables = self._specification, self.variables
        for name in ("F_FLAG", "MDVRES", "MTDIFF"):
            variables.assign_value(name, ZERO)
        for name, limit in TRUNCATION_LIMITS.items():
            variables.assign_value(name, convert_to_expr(limit))
        for number in range(1, specification.eps_count + 1) if "CORRL2" in specification.assigned_names else ():
            variables.assign_value(name_count(number), ZERO)
        for label, heading in specification.layout.labels.items():
            if label in specification.assigned_names:
                variables.assign_value(heading, make_leaf("item", heading))
        if self.purpose != "simulation":
            return
        for number in range(1, specification.eps_count + 1):
            variables.assign_value(f"EPS({number})", self.add_draw("EPS", number, 0), True)
        calls = [x.text for body in specification.code.values() for x in iterate_statements(body) if x.kind == "CALL"]
        for number in range(1, specification.eta_count + 1) if "SIMETA(ETA)" in calls else ():
            key = f"ETA({number})"
            variables.assign_value(
                key, where(_IS_LATER_RECORD, variables.get_value(key), make_leaf("ETA", number)), True
            )

    def _get_call_flag(self, record_name: str) -> float:
        for statement in self._specification.code[record_name]:
            if statement.target and statement.target[-1].text == "CALLFL":
                self.line = statement.line
                if (flag := self.evaluate_operands(statement.formula)[0].value).op != "constant":
                    raise statement.line.build_error("CALLFL must be -2, -1, 0 or 1.")
                return float(flag.data)
        return -1

    def _run_on_records(self, record_name: str, is_called: Expr | None) -> None:
        """Run a record whose code is called only where `is_called` holds. On other records, its variables persist."""
        variables, values_before = self.variables, dict(self.variables.values)
        if is_called is None:
            self.run_record(record_name)
            return
        read_item = self.read_item

        def read_retained_item(heading: str) -> Expr:
            key = f"<{heading} at {record_name}>"
            retained_items[key] = where(is_called, read_item(heading), make_leaf("previous", key))
            return retained_items[key]

        retained_items: dict[str, Expr] = {}
        self.read_item = read_retained_item if record_name == "PK" else read_item
        self.run_record(record_name)
        self.read_item = read_item
        for name in [name for name, value in variables.values.items() if value is not values_before.get(name)]:
            value = variables.get_value(name)
            # A formula of parameters and held items already has the value of the latest call.
            if record_name != "PK" or any(get_key(x) not in retained_items for x in find_leaves([value], "previous")):
                variables.values[name] = where(is_called, value, make_leaf("previous", name))
        variables.values |= retained_items

    def _run_predpp(self, compartments: Compartments) -> tuple[dict[int, CompartmentFormulas], dict[str, Expr]]:
        """Return the formulas of the compartments, and the values of the variables after $PK."""
        variables, labels = self.variables, self._specification.layout.labels
        is_start, is_new_time = make_leaf("item", "A_0FLG") == 1, RECORD_TIME != make_leaf("previous", "<time>")  # noqa: SIM300
        is_called = {1.0: is_start, 0.0: is_start | is_new_time}.get(self._get_call_flag("PK"))
        if is_called is not None and "CALL" in labels:
            raise self.line.build_error("The item CALL is not supported with CALLFL=0 or 1. Remove CALLFL.")
        variables.assign_value("<time>", RECORD_TIME)
        for number in range(1, compartments.output):
            variables.assign_value(f"A_0({number})", ZERO)
        self.has_random_amounts = bool(self._specification.eta_count)
        self._run_on_records("PK", is_called)
        self.has_random_amounts = bool(variables.random_names)
        pk_values = {name: variables.get_value(name) for name in variables.values}
        parameters = {label: make_leaf("item", heading) for label, heading in labels.items()} | pk_values
        for name in {"TSCALE", "XSCALE"} & self.assignment_lines.keys():
            raise self.assignment_lines[name].build_error(f"{name} is not supported. Multiply the rates by it instead.")
        self._restrict_calls_between_records(parameters)
        formulas = self._build_compartments(compartments, parameters)
        variables.assign_value("F", self._build_scaled_amount(compartments, parameters), self.has_random_amounts)
        self._run_on_records("ERROR", make_leaf("item", "EVID") == 0 if self._get_call_flag("ERROR") == 0 else None)
        return formulas, pk_values

    def _restrict_calls_between_records(self, parameters: Mapping[str, Expr]) -> None:
        """NONMEM may also call $PK at event times and at additional and lagged doses. Refuse what that would change."""
        has_event_times = "MTIME" in self._specification.assigned_names
        if not (has_event_times or self._get_call_flag("PK") == -2):
            return
        has_later_doses = any(re.fullmatch(r"ALAG\d+", name) for name in parameters)
        has_later_doses |= "ADDL" in parameters and self._holds_somewhere(make_leaf("item", "ADDL") > 0)
        dose_items = {make_leaf("item", name) for name in ("AMT", "RATE", "EVID") if has_later_doses}
        leaves = find_leaves(parameters.values(), "previous") if has_later_doses or has_event_times else []
        counting_names = find_counting_names(parameters) if has_later_doses else []
        for leaf in leaves:
            name = get_key(leaf)
            uses_dose = not dose_items.isdisjoint(find_symbols([parameters.get(name, ZERO)]))
            if name.startswith("A(") or uses_dose or name in counting_names:
                self.unsupported[leaf] = self.assignment_lines.get(
                    name, self._specification.get_line("PK")
                ).build_error(
                    f"With MTIME or CALLFL=-2, {name} would also change between records, which is not supported. "
                    "Give each dose and each event time its own record."
                )

    def _build_compartments(
        self, compartments: Compartments, parameters: Mapping[str, Expr]
    ) -> dict[int, CompartmentFormulas]:
        output = compartments.output
        if compartments.advan in ODE_ADVANS:
            derivatives = self._run_equations(compartments)
        else:
            derivatives = _build_library_equations(compartments, parameters)
        fraction = next((parameters[x] for x in (f"F{output}", "F0", "FO") if x in parameters), 1.0)
        formulas = {output: CompartmentFormulas(fraction * derivatives[output])}
        for number in range(1, output):
            names = {keyword: f"{prefix}{number}" for keyword, prefix in _DOSING_PREFIXES.items()}
            dosing = {keyword: parameters[name] for keyword, name in names.items() if name in parameters}
            if "RATE" not in self._specification.layout.labels:
                dosing = {keyword: value for keyword, value in dosing.items() if keyword not in ("duration", "rate")}
            (initial,) = substitute_nodes([parameters[f"A_0({number})"]], {make_leaf("item", "A_0FLG"): 1})
            formulas[number] = CompartmentFormulas(derivatives[number], initial, dosing)
        return dict(sorted(formulas.items()))

    def _run_equations(self, compartments: Compartments) -> dict[int, Expr]:
        """Run $DES. Afterwards its variables have their values at the record's time."""
        variables, numbers = self.variables, range(1, compartments.output)
        for number in numbers:
            variables.assign_value(f"DADT({number})", ZERO)
        values_before, recursive_names = dict(variables.values), set(variables.recursive_names)
        has_random_amounts, self.has_random_amounts = self.has_random_amounts, True
        self.run_record("DES")
        self.has_random_amounts = has_random_amounts
        names = [name for name, value in variables.values.items() if value is not values_before.get(name)]
        values = dict(zip(names, map(variables.get_value, names), strict=True))
        for name in [name for name in names if name in variables.recursive_names - recursive_names]:
            if _is_updated_by_solver(values[name], previous := make_leaf("previous", name)):
                replacements = complete_selection(values[name], previous, self._holds_somewhere)
                message = (
                    f"{name} keeps a value between the steps of NONMEM's solver. Assign it under every condition, use "
                    "a compartment, or update it in $ERROR."
                )
                replacements[previous] = self.defer_error(message, self.assignment_lines[name])
                values = dict(zip(names, substitute_nodes(list(values.values()), replacements), strict=True))
        variables.values |= zip(names, substitute_nodes(list(values.values()), {SOLVER_TIME: RECORD_TIME}), strict=True)
        derivatives = {number: values.get(f"DADT({number})", ZERO) for number in numbers}
        return derivatives | {compartments.output: -sum_terms(derivatives.values())}

    def _build_scaled_amount(self, compartments: Compartments, parameters: Mapping[str, Expr]) -> Expr:
        """Return F."""

        def scale_amount(number: int) -> Expr:
            names = [f"S{number}", *["S0"] * (number == compartments.output)]
            names += ["SC"] * (compartments.names[number - 1 : number] == ("CENTRAL",))
            return make_leaf("A", number) / next((parameters[name] for name in names if name in parameters), 1.0)

        value = scale_amount(compartments.default_observation)
        if not {"CMT", "PCMT"}.isdisjoint(self._specification.layout.labels):
            for number in range(1, compartments.output + 1):
                if number != compartments.default_observation:
                    value = where(make_leaf("item", SCALED_COMPARTMENT) == number, scale_amount(number), value)
        return value


def _resolve_event_number(program: Program, pk_values: Mapping[str, Expr]) -> Program:
    """Return `program` with the active event times, and without MNOW, which is 0 except during an advance."""
    times = list_active_times(pk_values)
    variables = {**program.variables, **{ACTIVE_TIME_PREFIX + key: time for key, time in times.items()}}
    compartments = {}
    for number, formulas in program.compartments.items():
        (derivative,) = substitute_nodes([formulas.derivative], {MNOW: build_next_event(list(times))})
        initial, *dosing = substitute_nodes(formulas.formulas[1:], {MNOW: 0.0})
        compartments[number] = CompartmentFormulas(derivative, initial, dict(zip(formulas.dosing, dosing, strict=True)))
    return replace(
        program,
        variables=dict(zip(variables, substitute_nodes(list(variables.values()), {MNOW: 0.0}), strict=True)),
        compartments=compartments,
        class_weights=substitute_nodes(program.class_weights, {MNOW: 0.0}),
    )


def _is_updated_by_solver(value: Expr, previous: Expr) -> bool:
    leaves = find_symbols([value])
    return previous in set(leaves) and bool(find_leaves(leaves, "A", "T"))


def _build_library_equations(compartments: Compartments, parameters: Mapping[str, Expr]) -> dict[int, Expr]:
    def get_parameter(names: str) -> Expr:
        for name in names.split("|"):
            if name in parameters:
                return parameters[name]
        raise compartments.line.build_error(
            f"ADVAN{compartments.advan} TRANS{compartments.trans} needs {re.sub('[|].*', '', names)}. Define it in "
            "$PK, or choose the TRANS for your parameters."
        )

    if compartments.advan == MICHAELIS_MENTEN_ADVAN:
        rates = {(1, 0): get_parameter("VM") / (get_parameter("KM") + make_leaf("A", 1))}
    elif compartments.advan in GENERAL_LINEAR_ADVANS:
        rates = find_general_rates(compartments, parameters)
    else:
        rates = compute_library_rates(compartments, get_parameter)
    derivatives = dict.fromkeys(range(1, compartments.output + 1), ZERO)
    for (source, target), rate in rates.items():
        derivatives[source] -= (flow := rate * make_leaf("A", source))
        derivatives[target or compartments.output] += flow
    return derivatives
