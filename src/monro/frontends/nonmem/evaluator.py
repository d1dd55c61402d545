"""The value of a formula of abbreviated code, as an expression: its names, subscripts, functions and operators."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from monro.compiler import Expr, convert_to_expr, find_symbols, where
from monro.errors import ModelError
from monro.frontends.nonmem.event_calls import MNOW
from monro.frontends.nonmem.event_records import GENERATED_ITEMS
from monro.frontends.nonmem.functions import (
    BINARY_OPERATORS,
    MULTIARY_FUNCTIONS,
    PROTECTED_OPERATORS,
    UNARY_FUNCTIONS,
    UNARY_OPERATORS,
)
from monro.frontends.nonmem.limits import MAX_ARRAY_SIZE, MAX_OPERATION_COUNT
from monro.frontends.nonmem.records import Line
from monro.frontends.nonmem.specification import Specification
from monro.frontends.nonmem.symbols import SOLVER_TIME, LeafKind, find_leaves, get_kind, make_leaf
from monro.frontends.nonmem.syntax import Formula
from monro.frontends.nonmem.variables import Variables
from monro.keywords import format_suggestion

# The pass over the data: for the likelihood, for the items of a table, or for $SIMULATION.
Purpose: TypeAlias = Literal["estimation", "table", "simulation"]

ZERO = convert_to_expr(0.0)
_UNSUPPORTED_VARIABLES = {
    **dict.fromkeys(("DOSTIM", "DOSREC"), "Give each dose its own record, and use TIME and AMT."),
    **dict.fromkeys(("PR_Y", "PR_CT"), "Compute the probability with PHI."),
    **dict.fromkeys(("PRED_", "RES_", "WRES_"), "List PRED, RES or WRES in $TABLE."),
    **dict.fromkeys(("TSTATE", "ISFINL"), "Use TIME, and keep its previous value in a variable."),
    **dict.fromkeys(
        ("OBJECT", "IERE", "IERC", "SETHET", "SEOMEG", "SESIGM", "NREP", "NPROB", "IPROB", "ITER_REPORT"), "Remove it."
    ),
}


class Operand(NamedTuple):
    value: Expr
    is_random: bool = False  # In NM-TRAN's sense: its formula names an ETA, an EPS or a random variable.


class Evaluator:
    """Evaluates formulas in `variables`. `record_name` and `line` are those of the current statement.

    Attributes
    ----------
    constants
        The reserved variables that the current pass defines.
    unsupported
        Leaf -> the error to raise if a result depends on it.
    """

    def __init__(self, specification: Specification, purpose: Purpose) -> None:
        self._specification, self.purpose = specification, purpose
        self.variables = Variables()
        self.record_name, self.line = "", specification.get_line()
        self.constants = {
            "ICALL": convert_to_expr(4 if purpose == "simulation" else 2),
            "COMACT": convert_to_expr(purpose == "table"),
            **dict.fromkeys(("NPDE_MODE", "BAYES_EXTRA"), ZERO),
            "MIXNUM": make_leaf("input", "MIXNUM") if specification.code["MIX"] else convert_to_expr(1),
            "MIXEST": make_leaf("input", "MIXEST"),
            "MNOW": MNOW if "MTIME" in specification.assigned_names else ZERO,
            "IREP": ZERO if purpose == "estimation" else make_leaf("input", "IREP"),
        }
        self.unsupported: dict[Expr, ModelError] = {}
        self.read_item: Callable[[str], Expr] = lambda heading: make_leaf("item", heading)
        self.has_random_amounts = False
        self._operation_count = 0

    def count_operations(self, count: int) -> None:
        self._operation_count += count
        if self._operation_count > MAX_OPERATION_COUNT:
            raise self.line.build_error(
                f"With loops unrolled, the code exceeds the limit of {MAX_OPERATION_COUNT:,} operations. Shorten it."
            )

    def defer_error(self, message: str, line: Line | None = None) -> Expr:
        """Return a leaf for a value that is not supported, which is an error only if a result depends on it."""
        leaf = make_leaf("unsupported", len(self.unsupported))
        self.unsupported[leaf] = (line or self.line).build_error(message)
        return leaf

    def evaluate_operands(self, formula: Formula) -> list[Operand]:
        """Return the values that the instructions leave on the stack."""
        self.count_operations(len(formula))
        stack: list[Operand] = []
        for kind, text, count in formula:
            operands = [stack.pop() for _ in range(count)][::-1]
            values, is_random = [x.value for x in operands], any(x.is_random for x in operands)
            if kind == "number":
                stack.append(Operand(convert_to_expr(float(text))))
            elif kind == "operator":
                stack.append(Operand(self._apply_operator(text, values), is_random))
            elif (result := self._call_function(text, values) if count else None) is not None:
                stack.append(Operand(result, is_random))
            else:
                stack.append(self._read_element(text, values) if count else self._read_scalar(text))
        return stack

    def _needs_protection(self, value: Expr, *kinds: LeafKind) -> bool:
        """A formula of the parameters alone is left as it is, so that its structure can be recovered."""
        return self._specification.abbreviations.is_protected and bool(find_leaves([value], "A", "T", *kinds))

    def _apply_operator(self, name: str, values: Sequence[Expr]) -> Expr:
        values = [convert_to_expr(x, "bool" if name in ("AND", "OR", "NOT") else "float") for x in values]
        if len(values) == 1:
            return UNARY_OPERATORS[name](values[0])
        is_protected = name in PROTECTED_OPERATORS and self._needs_protection(values[name == "/"], "item")
        return (PROTECTED_OPERATORS if is_protected else BINARY_OPERATORS)[name](*values)

    def _call_function(self, name: str, arguments: Sequence[Expr]) -> Expr | None:
        """Return None if `name` is not a function."""
        values = [convert_to_expr(argument) for argument in arguments]
        if name in self._specification.abbreviations.array_sizes:
            return None
        if name in UNARY_FUNCTIONS and len(values) == 1:
            protected_name = f"P{name.removeprefix('D')}"
            kinds: tuple[LeafKind, ...] = () if protected_name == "PEXP" else ("item",)
            is_protected = protected_name in UNARY_FUNCTIONS and self._needs_protection(values[0], *kinds)
            return UNARY_FUNCTIONS[protected_name if is_protected else name](values[0])
        if name in MULTIARY_FUNCTIONS and 2 <= len(values) <= MULTIARY_FUNCTIONS[name][1]:
            return MULTIARY_FUNCTIONS[name][0](*values)
        if name in UNARY_FUNCTIONS or name in MULTIARY_FUNCTIONS:
            raise self.line.build_error(f"{name} cannot take {len(values)} arguments. Check its parentheses.")
        return None

    def _read_variable(self, name: str) -> Operand:
        return Operand(self.variables.read_value(name), name in self.variables.random_names)

    def _read_scalar(self, name: str) -> Operand:
        specification = self._specification
        if name == "T" and self.record_name == "DES":
            return Operand(SOLVER_TIME)
        heading = specification.layout.labels.get(name, name)
        if heading in self.variables:
            return self._read_variable(heading)
        if name in specification.layout.labels:
            return Operand(self.read_item(heading))
        if name in self.constants:
            return Operand(self.constants[name])
        if name in specification.assigned_names:
            return self._read_variable(name)
        if name in GENERATED_ITEMS:
            return Operand(self.read_item(name))
        if name == "T" and self.record_name == "ERROR":
            return Operand(self.read_item("TIME"))
        if name in _UNSUPPORTED_VARIABLES:
            return self._read_unsupported(name)
        suggestion = format_suggestion(name, [*sorted(specification.assigned_names), *specification.layout.labels])
        raise self.line.build_error(f"{name} is not defined.{suggestion} Assign it, or list it in $INPUT without DROP.")

    def _read_unsupported(self, name: str) -> Operand:
        has_lag = any(re.fullmatch(r"ALAG\d+", x) for x in self._specification.assigned_names)
        if name.startswith("DOS") and not has_lag and "ADDL" not in self._specification.layout.labels:
            return Operand(ZERO)
        return Operand(self.defer_error(f"{name} is not supported. {_UNSUPPORTED_VARIABLES[name]}"))

    def _get_array_size(self, name: str) -> int | None:
        specification = self._specification
        if name == "THETA":
            return len(specification.thetas)
        if name in ("ETA", "OMEGA") and not specification.is_single_subject:
            return specification.eta_count
        if name in ("ETA", "OMEGA", "EPS", "ERR", "SIGMA"):
            return specification.eps_count
        if name in ("A", "A_0", "DADT") and specification.compartments:
            return specification.compartments.output - (name != "A")
        return specification.abbreviations.array_sizes.get(name)

    def list_elements(self, name: str, subscripts: Sequence[Expr]) -> list[tuple[Expr, tuple[int, ...]]]:
        """Return each element that `subscripts` can select, with the condition under which they do."""
        size, elements = self._get_array_size(name), [(convert_to_expr(True, "bool"), tuple[int, ...]())]
        for position, subscript in enumerate(subscripts):
            if subscript.op == "constant":
                limit = size if size is not None and (position == 0 or name in ("OMEGA", "SIGMA")) else MAX_ARRAY_SIZE
                if subscript.data not in range(1, limit + 1):
                    raise self.line.build_error(
                        f"{name}({subscript.data:g}) does not exist: the largest subscript is {limit}. Correct it, or "
                        "add the element to the record that defines the array."
                    )
                numbers = [int(subscript.data)]
            elif size is None or size * len(elements) > MAX_ARRAY_SIZE:
                raise self.line.build_error(
                    f"{name} has a variable subscript, so it needs a size of at most {MAX_ARRAY_SIZE:,}, as in "
                    f"$ABBREVIATED DECLARE {name}(50)."
                )
            else:
                numbers = list(range(1, size + 1))
            elements = [(x & (subscript == number), (*index, number)) for x, index in elements for number in numbers]
        self.count_operations(len(elements))
        return elements

    def _read_element(self, name: str, subscripts: Sequence[Expr]) -> Operand:
        if name in _UNSUPPORTED_VARIABLES:
            return self._read_unsupported(name)
        is_known = name in self._specification.assigned_names or name in ("MPAST", "MNEXT", "MIXP", "COM")
        if not is_known and self._get_array_size(name) is None:
            remedy = format_suggestion(name, [*UNARY_FUNCTIONS, "THETA", "ETA", "EPS"]) or " Write out its formula."
            raise self.line.build_error(f"{name} is neither a built-in function nor an array.{remedy}")
        value, is_random = convert_to_expr(float("nan")), False
        for condition, index in self.list_elements(name, subscripts):
            operand = self._read_constant_element(name, index)
            value, is_random = where(condition, operand.value, value), is_random or operand.is_random
        return Operand(value, is_random)

    def _read_constant_element(self, name: str, index: tuple[int, ...]) -> Operand:
        is_single_subject = self._specification.is_single_subject
        name = "EPS" if name == "ERR" or (name == "ETA" and is_single_subject) else name
        if (key := format_element(name, index)) in self.variables:
            return self._read_variable(key)
        if name in ("OMEGA", "SIGMA"):
            kind: LeafKind = "OMEGA" if name == "OMEGA" and not is_single_subject else "SIGMA"
            return Operand(make_leaf(kind, f"{max(index)}_{min(index)}"))
        if name == "MNEXT":
            return Operand(where(self.constants["MNOW"] == index[0], 1.0, 0.0))
        leaf_kinds: dict[str, LeafKind] = {"THETA": "THETA", "ETA": "ETA", "EPS": "EPS", "MPAST": "MPAST"}
        if name in leaf_kinds:
            return Operand(make_leaf(leaf_kinds[name], index[0]), name in ("ETA", "EPS"))
        if name == "A" and self._specification.compartments:
            leaf = make_leaf("previous", key) if self.record_name == "PK" else make_leaf("A", index[0])
            return Operand(leaf, self.has_random_amounts)
        return self._read_variable(key)


def format_element(name: str, index: Sequence[int]) -> str:
    return f"{name}({','.join(map(str, index))})" if index else name


def has_only_items(value: Expr) -> bool:
    return all(get_kind(leaf) == "item" for leaf in find_symbols([value]))
