"""The body of a model function, written from a model's graph. It serves models that have no Python source."""

from __future__ import annotations

import keyword
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import NamedTuple

from monro.compiler import Expr, Value, convert_to_expr, is_constant, sort_topologically
from monro.errors import ModelError
from monro.formatting import format_number
from monro.frontends.source import format_string_literal
from monro.models import Model, ObservationModel, observe
from monro.models.expression_tree import collect_expressions
from monro.models.mixture import CLASS_INDEX

# Python's precedences, in ascending order.
_COMPARISON, _OR, _AND, _SUM, _PRODUCT, _UNARY, _POWER, _ATOM = range(8)
_OPERATORS = {
    "less": ("<", _COMPARISON),
    "less_equal": ("<=", _COMPARISON),
    "equal": ("==", _COMPARISON),
    "or": ("|", _OR),
    "and": ("&", _AND),
    "add": ("+", _SUM),
    "subtract": ("-", _SUM),
    "multiply": ("*", _PRODUCT),
    "divide": ("/", _PRODUCT),
    "power": ("**", _POWER),
}
_OPPOSITE_COMPARISONS = {"less": ">=", "less_equal": ">", "equal": "!="}
_MIRRORED_COMPARISONS = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_FUNCTIONS = "exp expm1 log log1p sqrt sin cos floor log_gamma minimum maximum where"
_TEMPLATES = {name: f"mo.{name}({{}})" for name in _FUNCTIONS.split()} | {
    "absolute": "abs({})",
    "to_float": "mo.where({}, 1, 0)",
    "log_normal_cdf": "mo.log(mo.normal_cdf({}))",
}
# A part of a formula gets a variable if it is longer than this; or than the second, if it is used more than once.
_MAX_LENGTH, _MAX_REPEATED_LENGTH = 70, 14


class _Text(NamedTuple):
    text: str
    precedence: int = _ATOM

    def enclose(self, min_precedence: int) -> str:
        return self.text if self.precedence >= min_precedence else f"({self.text})"


class _BodyWriter:
    def __init__(self, model: Model, arguments: Mapping[Expr, str], names: Mapping[Expr, str]) -> None:
        self.lines: list[str] = []
        self._event_conditions, self._names = set(model.dynamics.event_conditions), names
        self._texts = {symbol: _Text(name) for symbol, name in arguments.items()}
        self._used_names = {"mo", "abs", "float", *arguments.values()}
        roots = collect_expressions((model.dynamics, model.observations, model.mixture))
        operands = (x for node in sort_topologically(roots) for x in dict.fromkeys(node.args))
        self._use_counts = Counter([*dict.fromkeys(roots), *operands])

    def assign_variable(self, name: str, text: str, node: Expr | None = None) -> str:
        """Append an assignment to a new variable, which is named `name` if possible, and which stands for `node`."""
        name = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
        stem, number = name if name.isidentifier() else f"x{name}", 1
        while (name := f"{stem}_{number}" if number > 1 or stem == "term" else stem) in self._used_names:
            number += 1
        self._used_names.add(name := name + "_" * keyword.iskeyword(name))
        self.lines.append(f"{name} = {text}")
        if node is not None:
            self._texts[node] = _Text(name)
        return name

    def declare_symbol(self, symbol: Expr, default_name: str, text: str) -> None:
        self.assign_variable(self._names.get(symbol, default_name), text, symbol)

    def declare_mixture(self, names: tuple[str, ...], weights: tuple[Expr, ...]) -> None:
        pairs = (f"class_{k}={self.format_formula(x)}" for k, x in zip(range(1, len(names) + 1), weights, strict=True))
        name = self.assign_variable("subpopulation", f"mo.mixture({', '.join(pairs)})")
        self._texts |= {CLASS_INDEX: _Text(f"{name}.number - 1", _SUM), CLASS_INDEX + 1: _Text(f"{name}.number")}

    def format_formula(self, value: Value, min_precedence: int = _COMPARISON) -> str:
        """Return the text of `value`, after appending the assignments that it needs."""
        root = value if isinstance(value, Expr) else convert_to_expr(value)
        for node in sort_topologically([root], self._texts):
            self._texts[node] = text = self._format_node(node)
            max_length = (
                _MAX_REPEATED_LENGTH if self._use_counts[node] > 1 else math.inf if node is root else _MAX_LENGTH
            )
            if node.args and (node in self._names or (len(text.text) > max_length and node.op != "log_normal_cdf")):
                self.assign_variable(self._names.get(node, "term"), text.text, node)
        return self._texts[root].enclose(min_precedence)

    def _format_node(self, node: Expr) -> _Text:
        op, operands = node.op, [self._texts[x] for x in node.args]
        if op == "constant":
            text = format_number(float(node.data)) if math.isfinite(node.data) else f'float("{node.data}")'
            return _Text(str(node.data) if node.kind == "bool" else text, _UNARY if text[0] == "-" else _ATOM)
        if node in self._event_conditions:
            return _Text(f"mo.after({operands[0].text})")
        if op == "exp" and node.args[0].op == "log_normal_cdf":
            return _Text(f"mo.normal_cdf({self._texts[node.args[0].args[0]].text})")
        if op == "not" and node.args[0].op in _OPPOSITE_COMPARISONS and operands[0].precedence == _COMPARISON:
            return self._format_operator(_OPPOSITE_COMPARISONS[node.args[0].op], _COMPARISON, *node.args[0].args)
        if op in ("not", "negative"):
            return _Text(f"{'~' if op == 'not' else '-'}{operands[0].enclose(_POWER)}", _UNARY)
        if op == "multiply" and node.args[0] is node.args[1]:
            return _Text(f"{operands[0].enclose(_ATOM)} ** 2", _POWER)
        if op in _OPERATORS:
            return self._format_operator(*_OPERATORS[op], *node.args)
        if op in _TEMPLATES:
            return _Text(_TEMPLATES[op].format(", ".join(x.text for x in operands)))
        raise ModelError(f"The model uses {node.data or op}, which cannot be written in Python. Use the original.")

    def _format_operator(self, symbol: str, precedence: int, left: Expr, right: Expr) -> _Text:
        if left.op == "constant" and symbol in _MIRRORED_COMPARISONS:
            symbol, left, right = _MIRRORED_COMPARISONS[symbol], right, left
        left_text = self._texts[left].enclose(precedence + (precedence in (_COMPARISON, _POWER)))
        return _Text(f"{left_text} {symbol} {self._texts[right].enclose(precedence + 1)}", precedence)

    def append_entries(self, start: str, entries: Mapping[str, str], end: str) -> None:
        if len(entries) == 1:
            self.lines += [f"{start}{{{key}: {value}}}{end}" for key, value in entries.items()]
        elif entries:
            self.lines += [f"{start}{{", *(f"    {key}: {value}," for key, value in entries.items()), f"}}{end}"]


def generate_function_body(model: Model, arguments: Mapping[Expr, str], names: Mapping[Expr, str]) -> list[str]:
    """Return the statements of a function that defines `model`, whose endpoints must be `Normal` or `LogDensity`.

    `arguments` has the name of each symbol that is an argument, and `names` those that suit other nodes.
    """
    writer, dynamics = _BodyWriter(model, arguments, names), model.dynamics
    if model.mixture:
        writer.declare_mixture(model.mixture.names, model.mixture.weights)
    # The others are those of correlated residuals, which building the model adds again.
    carried = {x.symbol: x for x in dynamics.carried if x.symbol.data.startswith("carried")}
    for symbol, variable in carried.items():
        initial = writer.format_formula(variable.initial)
        writer.declare_symbol(symbol, "previous", f"mo.carried({initial}{', reset=True' * variable.reset})")
    for state in dynamics.states:
        options = []
        for name, value in ((field.name, getattr(state, field.name)) for field in fields(state)[2:]):
            if isinstance(value, Expr):
                options += (
                    [] if name == "initial" and is_constant(value, 0) else [f"{name}={writer.format_formula(value)}"]
                )
            elif value and name != "closed_form":
                options.append(f"{name}={format_string_literal(value) if isinstance(value, str) else value}")
        writer.declare_symbol(state.symbol, f"A{state.cmt}", f"mo.state({', '.join(options)})")
    equations = {writer.format_formula(x.symbol): writer.format_formula(x.derivative) for x in dynamics.states}
    writer.append_entries("mo.ode(", equations, ")")
    for selection, event in dict.fromkeys((update.on, update.event) for update in dynamics.updates):
        updates = [x for x in dynamics.updates if x.on == selection and x.event is event and x.variable in carried]
        formulas = {writer.format_formula(x.variable): writer.format_formula(x.formula) for x in updates}
        argument = f'"{selection}"' if event is None else writer.format_formula(event)
        writer.append_entries("mo.update(", formulas, f", on={argument})")
    terms: dict[tuple[int, int], str] = {}
    endpoints = {label: _format_observation(writer, x, terms) for label, x in model.observations}
    if None in endpoints:
        return [*writer.lines, f"return {endpoints[None]}"]
    writer.append_entries("return ", {format_string_literal(str(label)): x for label, x in endpoints.items()}, "")
    return writer.lines


def _format_observation(writer: _BodyWriter, model: ObservationModel, terms: dict[tuple[int, int], str]) -> str:
    """`terms` has the variables of the error terms so far, by component and index."""
    prediction = writer.format_formula(model.prediction)
    if isinstance(model, observe.LogDensity):
        return f"mo.observe.LogDensity({writer.format_formula(model.formula)}, predicted={prediction})"
    assert isinstance(model, observe.Normal)
    if not model.correlated_error:
        limit = model.truncated_below
        option = "" if limit is None else f", truncated_below={writer.format_formula(limit)}"
        return f"mo.observe.Normal({prediction}, sd={writer.format_formula(model.sd)}{option})"
    return f"mo.observe.Normal({prediction}, sd=1, error={' + '.join(_iterate_error_terms(writer, model, terms))})"


def _iterate_error_terms(
    writer: _BodyWriter, model: observe.Normal, terms: dict[tuple[int, int], str]
) -> Iterator[str]:
    error = model.correlated_error
    assert error
    for index, (term, loading) in enumerate(zip(error.terms, error.loadings, strict=True)):
        if (error.component, index) not in terms:
            formulas = {"within": term.within, "correlation_time": term.correlation_time}
            options = [f"{name}={writer.format_formula(x)}" for name, x in formulas.items() if x is not None]
            text = f"mo.error_term({', '.join(options)}{', by_run=True' * term.by_run})"
            terms[error.component, index] = writer.assign_variable(f"error_{len(terms) + 1}", text)
        if not is_constant(loading, 0):
            yield f"{writer.format_formula(loading, _PRODUCT)} * {terms[error.component, index]}"
    if not is_constant(error.independent_variance, 0):
        yield f"mo.sqrt({writer.format_formula(error.independent_variance)}) * mo.error_term()"
