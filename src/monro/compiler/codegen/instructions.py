"""The LLVM instruction of each graph operation."""

import struct
from functools import cache

from monro.compiler.graph.expression import Kind

SCALAR_TYPES = {"float": "double", "int": "i64", "bool": "i1"}
# Without a frame pointer, LLVM spills vectors to a stack that straddles cache lines.
FUNCTION_ATTRIBUTES = 'nounwind "frame-pointer"="all"'


class Register:
    """An SSA value or literal. A shared value has `lane_count` 1; `depth` is the scope of its innermost operand."""

    __slots__ = ("depth", "kind", "lane_count", "text", "type")

    def __init__(self, text: str, kind: Kind, lane_count: int, depth: int) -> None:
        self.text, self.kind, self.lane_count, self.depth = text, kind, lane_count, depth
        self.type = format_type(kind, lane_count)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


@cache
def format_type(kind: Kind, lane_count: int) -> str:
    return SCALAR_TYPES[kind] if lane_count == 1 else f"<{lane_count} x {SCALAR_TYPES[kind]}>"


def format_literal(value: float, kind: Kind) -> str:
    return "0x" + struct.pack(">d", value).hex() if kind == "float" else str(value).lower()


def format_overload_suffix(kind: Kind, lane_count: int) -> str:
    """Return the type suffix of an overloaded intrinsic, such as v8f64."""
    return ("" if lane_count == 1 else f"v{lane_count}") + {"float": "f64", "int": "i64", "bool": "i1"}[kind]


# In a template, {0}, {1} and {2} are operands, {t} is the last operand's type, {r} the result's and {m} a mask's.
# `contract` lets LLVM fuse a multiplication with an addition; no other fast-math flag is set.
INSTRUCTIONS: dict[tuple[str, str], str] = {
    ("add", "float"): "fadd contract {t} {0}, {1}",
    ("subtract", "float"): "fsub contract {t} {0}, {1}",
    ("multiply", "float"): "fmul contract {t} {0}, {1}",
    ("divide", "float"): "fdiv {t} {0}, {1}",
    ("negative", "float"): "fneg {t} {0}",
    ("less", "float"): "fcmp olt {t} {0}, {1}",
    ("less_equal", "float"): "fcmp ole {t} {0}, {1}",
    ("equal", "float"): "fcmp oeq {t} {0}, {1}",
    ("to_int", "float"): "fptosi {t} {0} to {r}",
    ("to_bits", "float"): "bitcast {t} {0} to {r}",
    ("add", "int"): "add {t} {0}, {1}",
    ("subtract", "int"): "sub {t} {0}, {1}",
    ("multiply", "int"): "mul {t} {0}, {1}",
    ("floor_divide", "int"): "udiv {t} {0}, {1}",
    ("remainder", "int"): "urem {t} {0}, {1}",
    ("negative", "int"): "sub {t} zeroinitializer, {0}",
    ("less", "int"): "icmp slt {t} {0}, {1}",
    ("less_equal", "int"): "icmp sle {t} {0}, {1}",
    ("equal", "int"): "icmp eq {t} {0}, {1}",
    ("shift_left", "int"): "shl {t} {0}, {1}",
    ("shift_right", "int"): "lshr {t} {0}, {1}",
    ("to_float", "int"): "sitofp {t} {0} to {r}",
    ("from_bits", "int"): "bitcast {t} {0} to {r}",
    ("to_int", "bool"): "zext {t} {0} to {r}",
    **{(op, kind): op + " {t} {0}, {1}" for op in ("and", "or", "xor") for kind in ("int", "bool")},
    **{("where", kind): "select {m} {0}, {t} {1}, {t} {2}" for kind in SCALAR_TYPES},
}
INTRINSICS: dict[tuple[str, str], str] = {
    ("absolute", "float"): "fabs",
    ("sqrt", "float"): "sqrt",
    ("floor", "float"): "floor",
    ("minimum", "int"): "smin",
    ("maximum", "int"): "smax",
}
