"""The expression graph: one immutable node type, interned so that equal subexpressions are one object."""

from __future__ import annotations

import numbers
import threading
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar, Literal, NoReturn, TypeAlias, cast

import numpy as np

from monro.compiler.graph.operations import COMPARISONS, UFUNC_OPERATIONS, get_numpy_function
from monro.errors import ModelError

Kind: TypeAlias = Literal["float", "int", "bool"]
Value: TypeAlias = "Expr | float"
Index: TypeAlias = "Expr | int"

CARET_ERROR_MESSAGE = "^ is not a power in Python. Write **, as in (WT / 70) ** 0.75."

# NumPy ufuncs that are compositions of graph operations, by name. The module `functions` registers them.
DERIVED_UFUNCS: dict[str, Callable[..., Expr]] = {}


class CompoundDispatch:
    """The operand types that consist of several expressions, and their handler. The module `compound` sets both."""

    types: ClassVar[tuple[type, ...]] = ()
    handler: ClassVar[Callable[..., object]]


class Expr:
    """A pure expression, known to users as a traced value. Operators and NumPy functions build new ones.

    `==` builds a comparison node, so test identity with `is`. Nodes hash by identity and can be dictionary keys.

    Attributes
    ----------
    op
        Name of the operation, or "constant" or "symbol" for a leaf.
    args
        The operands; empty for a leaf.
    data
        A constant's value, a symbol's name, or the serial number of a loaded value; otherwise None.
    kind
        Type of the result: "float", "int" or "bool".
    """

    __slots__ = ("__weakref__", "args", "data", "kind", "op")
    op: str
    args: tuple[Expr, ...]
    data: Any  # Its type follows from `op` and `kind`, which a type checker cannot narrow on.
    kind: Kind

    __hash__ = object.__hash__

    # fmt: off
    def __add__(self, other: Value) -> Expr: return apply_operation("add", self, other)
    def __radd__(self, other: Value) -> Expr: return apply_operation("add", other, self)
    def __sub__(self, other: Value) -> Expr: return apply_operation("subtract", self, other)
    def __rsub__(self, other: Value) -> Expr: return apply_operation("subtract", other, self)
    def __mul__(self, other: Value) -> Expr: return apply_operation("multiply", self, other)
    def __rmul__(self, other: Value) -> Expr: return apply_operation("multiply", other, self)
    def __truediv__(self, other: Value) -> Expr: return apply_operation("divide", self, other)
    def __rtruediv__(self, other: Value) -> Expr: return apply_operation("divide", other, self)
    def __floordiv__(self, other: Value) -> Expr: return apply_operation("floor_divide", self, other)
    def __rfloordiv__(self, other: Value) -> Expr: return apply_operation("floor_divide", other, self)
    def __mod__(self, other: Value) -> Expr: return apply_operation("remainder", self, other)
    def __rmod__(self, other: Value) -> Expr: return apply_operation("remainder", other, self)
    def __pow__(self, other: Value) -> Expr: return apply_operation("power", self, other)
    def __rpow__(self, other: Value) -> Expr: return apply_operation("power", other, self)
    def __neg__(self) -> Expr: return apply_operation("negative", self)
    def __pos__(self) -> Expr: return self
    def __abs__(self) -> Expr: return apply_operation("absolute", self)
    def __lt__(self, other: Value) -> Expr: return apply_operation("less", self, other)
    def __le__(self, other: Value) -> Expr: return apply_operation("less_equal", self, other)
    def __gt__(self, other: Value) -> Expr: return apply_operation("less", other, self)
    def __ge__(self, other: Value) -> Expr: return apply_operation("less_equal", other, self)
    def __eq__(self, other: Value) -> Expr: return apply_operation("equal", self, other)  # type: ignore[override]
    def __ne__(self, other: Value) -> Expr: return ~(self == other)  # type: ignore[override]
    def __and__(self, other: Value) -> Expr: return apply_operation("and", self, other)
    def __rand__(self, other: Value) -> Expr: return apply_operation("and", other, self)
    def __or__(self, other: Value) -> Expr: return apply_operation("or", self, other)
    def __ror__(self, other: Value) -> Expr: return apply_operation("or", other, self)
    def __xor__(self, other: Value) -> Expr: return _apply_xor(self, other)
    def __rxor__(self, other: Value) -> Expr: return _apply_xor(other, self)
    def __invert__(self) -> Expr: return apply_operation("not", self)
    def __lshift__(self, other: Value) -> Expr: return apply_operation("shift_left", self, other)
    def __rshift__(self, other: Value) -> Expr: return apply_operation("shift_right", self, other)
    # fmt: on

    def __bool__(self) -> NoReturn:
        raise ModelError(
            "Python cannot branch on a traced value (if, while, and, or, not, min, max, a < x < b). "
            "Write mo.where(condition, if_true, if_false); combine conditions, each in parentheses, with &, | and ~; "
            "use mo.minimum and mo.maximum."
        )

    def __float__(self) -> NoReturn:
        raise ModelError(
            "A traced value is not a Python number, so math.exp, float, int and range do not accept it. "
            "Use NumPy's functions or monro's: np.exp(x), mo.exp(x)."
        )

    __int__ = __index__ = __float__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: object) -> object:
        name = ufunc.__name__
        if any(isinstance(x, np.ndarray) and x.ndim for x in inputs):
            return ufunc(*(np.array(x, dtype=object) for x in inputs))
        if ufunc is np.bitwise_xor:
            return _apply_xor(*inputs)
        if method == "__call__" and name in DERIVED_UFUNCS:
            return DERIVED_UFUNCS[name](*inputs)
        if method == "__call__" and name in UFUNC_OPERATIONS:
            return apply_operation(name, *inputs)
        supported = ", ".join(sorted({*UFUNC_OPERATIONS, *DERIVED_UFUNCS}))
        raise ModelError(
            f"The function {name} cannot be traced. These NumPy functions can: {supported}, where and clip."
        )

    def __array_function__(
        self,
        function: Callable[..., object],
        types: Iterable[type],
        args: Sequence[object],
        options: Mapping[str, object],
    ) -> object:
        if function is np.where:
            return apply_operation("where", *args)
        if function is np.clip and len(args) == 3:
            value, lower, upper = args
            clipped_below = value if lower is None else apply_operation("maximum", value, lower)
            return clipped_below if upper is None else apply_operation("minimum", clipped_below, upper)
        raise ModelError(f"The function {function.__name__} cannot be traced; write it out with arithmetic.")

    def __repr__(self) -> str:
        return self._format_tree(max_depth=4)

    def _format_tree(self, max_depth: int) -> str:
        if not self.args:
            return self.op if self.data is None else str(self.data)
        return f"{self.op}({', '.join(a._format_tree(max_depth - 1) for a in self.args) if max_depth else '...'})"

    def __reduce__(self) -> tuple[Callable[..., Expr], tuple[object, ...]]:
        return make_node, (self.op, self.args, self.kind, self.data)


_INTERNED_NODES: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_INTERN_LOCK = threading.RLock()


def make_node(op: str, args: tuple[Expr, ...], kind: Kind, data: float | str | None = None) -> Expr:
    """Return the interned node with these fields, without simplification."""
    # The hexadecimal text of a float distinguishes -0.0 from 0.0, and makes NaN equal to itself.
    key = (op, kind, data.hex() if isinstance(data, float) else data, *map(id, args))
    if (node := _INTERNED_NODES.get(key)) is not None:
        return node
    node = Expr()
    node.op, node.args, node.kind, node.data = op, args, kind, data
    with _INTERN_LOCK:
        return _INTERNED_NODES.setdefault(key, node)


def make_constant(value: float, kind: Kind = "float") -> Expr:
    """Return a constant leaf. An integer wraps around to 64 signed bits."""
    if kind == "int":
        return make_node("constant", (), kind, (int(value) + 2**63) % 2**64 - 2**63)
    return make_node("constant", (), kind, float(value) if kind == "float" else bool(value))


# Kernels repeat a few numbers, whose nodes would otherwise be freed and created again.
_get_recent_constant = lru_cache(maxsize=1024, typed=True)(make_constant)


def make_symbol(name: str, kind: Kind = "float") -> Expr:
    """Return a named leaf, which `substitute_nodes` must replace before the expression is compiled."""
    return make_node("symbol", (), kind, name)


_TEXT_ADVICE = (
    " To use a column, make it an argument of the model function, and write it without quotes."
    ' Declare a column of text with its levels: SEX=mo.Categorical("M", "F").'
)


def convert_to_expr(value: object, kind: Kind = "float") -> Expr:
    """Return a number or expression as an expression of `kind`. Floats truncate towards zero; non-zero is true."""
    if not isinstance(value, Expr):
        if type(value) is int or (type(value) is float and value):  # As keys, 0.0 and -0.0 are equal.
            return _get_recent_constant(value, kind)
        if isinstance(value, np.ndarray) and value.ndim == 0:
            return convert_to_expr(value.item(), kind)
        if not isinstance(value, numbers.Real | np.bool_):
            advice = _TEXT_ADVICE * isinstance(value, str)
            raise ModelError(f"{value!r} is not a number or a traced value, so a formula cannot use it.{advice}")
        return make_constant(cast(float, value), kind)  # Type checkers do not relate `numbers.Real` to `float`.
    if value.kind == kind:
        return value
    if value.op == "constant":
        return make_constant(value.data, kind)
    return value != 0 if kind == "bool" else make_node(f"to_{kind}", (value,), kind)


def is_constant(expression: Expr, value: float) -> bool:
    """Return whether `expression` is a constant leaf that equals `value`."""
    return expression.op == "constant" and expression.data == value


_INTEGER_PRESERVING_OPERATIONS = frozenset(
    {"add", "subtract", "multiply", "negative", "floor_divide", "remainder", "minimum", "maximum", "where"}
    | {"lane_sum", "lane_min", "lane_max"}
    | COMPARISONS
)
_INTEGER_OPERAND_TYPES = (Expr, int, numbers.Integral)  # The test for the last is slow.
_BITCAST_KINDS: dict[str, Kind] = {"to_bits": "int", "from_bits": "float"}


def _apply_xor(a: object, b: object) -> Expr:
    """Reject ^ on floats: R and Monolix write powers with it, and Python would compute an exclusive or."""
    kinds = {getattr(x, "kind", type(x).__name__) for x in (a, b)}
    if kinds != {"bool"} and not any(isinstance(x, Expr) and x.kind == "int" for x in (a, b)):
        raise ModelError(CARET_ERROR_MESSAGE)
    return apply_operation("xor", a, b)


def _find_operand_kind(op: str, operands: tuple[object, ...]) -> Kind:
    """Python numbers take the kind of the traced operands, so a user's formula never becomes integer arithmetic."""
    kinds = [x.kind for x in operands if isinstance(x, Expr)]
    if op in ("and", "or", "xor", "not"):
        return "int" if "int" in kinds else "bool"
    if op in ("shift_left", "shift_right", "from_bits"):
        return "int"
    if op == "lane_any" or (op == "where" and all(getattr(x, "kind", type(x).__name__) == "bool" for x in operands)):
        return "bool"
    if "float" in kinds or "int" not in kinds or op not in _INTEGER_PRESERVING_OPERATIONS:
        return "float"
    return "int" if all(isinstance(x, _INTEGER_OPERAND_TYPES) for x in operands) else "float"


def apply_operation(op: str, *operands: object) -> Expr:
    """Return the node for `op` of `operands`, with constants folded and identities removed."""
    for operand in operands:
        if isinstance(operand, CompoundDispatch.types):
            # Only users' untyped formulas pass compound operands, and receive a compound result.
            return cast(Expr, CompoundDispatch.handler(op, *operands))
    if op in ("to_float", "to_int"):
        return convert_to_expr(operands[0], "float" if op == "to_float" else "int")
    if op == "lane_get":
        vector = operands[0] if isinstance(operands[0], Expr) else convert_to_expr(operands[0])
        return make_node(op, (vector, convert_to_expr(operands[1], "int")), vector.kind)
    args: tuple[Expr, ...] = ()
    if op == "where":
        args, operands = (convert_to_expr(operands[0], "bool"),), operands[1:]
    operand_kind = _find_operand_kind(op, operands)
    for operand in operands:
        args += (convert_to_expr(operand, operand_kind),)
    result_kind: Kind = "bool" if op in COMPARISONS else _BITCAST_KINDS.get(op, operand_kind)
    if args[0].op == args[-1].op == "constant" and all(a.op == "constant" for a in args) and not op.startswith("lane_"):
        with np.errstate(all="ignore"):
            return make_constant(get_numpy_function(op)(*(np.asarray(a.data) for a in args)), result_kind)
    simplified = _apply_identities(op, args, operand_kind)
    return make_node(op, args, result_kind) if simplified is None else simplified


def _apply_identities(op: str, args: tuple[Expr, ...], kind: Kind) -> Expr | None:
    """Return a simpler equivalent, or None. 0 * x is 0 even for NaN, which keeps derivatives sparse."""
    a, b = args[0], args[-1]
    if op == "where":
        if a.op == "constant":
            return args[1] if a.data else b
        return b if args[1] is b else None
    if a.op != "constant" and b.op != "constant" and op in ("add", "subtract", "multiply", "divide"):
        return None
    if op in ("add", "multiply", "and", "or"):
        for constant, other in ((a, b), (b, a)):
            if constant.op != "constant" or (op in ("and", "or") and kind != "bool"):
                continue
            if constant.data == (1 if op in ("multiply", "and") else 0):
                return other
            if op != "add" and constant.data == (1 if op == "or" else 0):
                return constant
    if (op == "subtract" and is_constant(b, 0)) or (op == "divide" and (is_constant(b, 1) or is_constant(a, 0))):
        return a
    if op == "subtract" and is_constant(a, 0):
        return -b
    if op in ("negative", "not") and a.op == op:
        return a.args[0]
    if op == "power" and b.op == "constant" and b.data in (0, 1, 2, 3, 4, -1, -2):
        square = a * a
        powers = {0: make_constant(1), 1: a, 2: square, 3: square * a, 4: square * square, -1: 1 / a, -2: 1 / square}
        return powers[b.data]
    if op == "floor_divide" and kind == "float":
        return apply_operation("floor", a / b)
    if op == "remainder" and kind == "float":
        return a - b * (a // b)
    return None


def sort_topologically(roots: Iterable[Expr], excluded: Container[Expr] = frozenset()) -> list[Expr]:
    """Return every node under `roots`, operands first. Nodes in `excluded` are neither returned nor traversed."""
    visited: dict[Expr, None] = {}
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if node not in visited and node not in excluded:
                if node.args:
                    stack.append((node, iter(node.args)))
                    break
                visited[node] = None
        else:
            if (parent := stack.pop()[0]) is not None:
                visited[parent] = None
    return list(visited)
