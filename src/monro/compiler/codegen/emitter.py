"""Translates expressions into the instructions of one function.

An expression is emitted where it is first used, and at most once per scope. A loop-invariant expression is hoisted
out of the loop, so a kernel can state each formula where it is easiest to read.
"""

from __future__ import annotations

import itertools
from dataclasses import field
from operator import attrgetter

from monro.compiler.codegen.instructions import (
    FUNCTION_ATTRIBUTES,
    INSTRUCTIONS,
    INTRINSICS,
    Register,
    format_literal,
    format_overload_suffix,
    format_type,
)
from monro.compiler.graph.elementary import EXPANSIONS
from monro.compiler.graph.expression import (
    Expr,
    Kind,
    Value,
    convert_to_expr,
    make_constant,
    make_node,
    sort_topologically,
)
from monro.compiler.graph.functions import where
from monro.frozen import frozen_dataclass

_LEAF_SERIAL_NUMBERS = itertools.count()
_get_depth, _get_lane_count, _get_text = attrgetter("depth"), attrgetter("lane_count"), attrgetter("text")


@frozen_dataclass(eq=False)
class Scope:
    """A function body, branch or loop body, with the values that are available until it ends."""

    is_loop: bool
    lines: list[str] = field(default_factory=list)
    registers: dict[Expr, Register] = field(default_factory=dict)
    broadcasts: dict[str, Register] = field(default_factory=dict)


@frozen_dataclass(eq=False)
class ModuleContext:
    """The options, declarations and mathematical functions that are common to the functions of one module."""

    lane_count: int
    inline_math: bool
    declarations: dict[str, str] = field(default_factory=dict)  # Of intrinsics and constants, by name.
    math_functions: dict[str, str] = field(default_factory=dict)  # Definitions by name.

    def declare_function(self, result_type: str, name: str, *parameter_types: str) -> None:
        self.declarations[name] = f"declare {result_type} {name}({', '.join(parameter_types)})"

    def ensure_math_function(self, op: str, lane_counts: tuple[int, ...]) -> str:
        """Return the name of the function that computes `op` on operands with these lane counts; define it once."""
        name = f"@monro.{op}.{'.'.join(map(str, lane_counts))}"
        if name not in self.math_functions:
            emitter = Emitter(self)
            operands = [emitter.create_leaf(f"%x{i}", "float", count) for i, count in enumerate(lane_counts)]
            result = emitter.emit_expression(EXPANSIONS[op](*operands))
            parameters = ", ".join(f"{format_type('float', count)} %x{i}" for i, count in enumerate(lane_counts))
            attributes = f"{FUNCTION_ATTRIBUTES} willreturn memory(none)"
            header = f"define fastcc {result.type} {name}({parameters}) {attributes} {{"
            self.math_functions[name] = "\n".join([header, *emitter.scopes[0].lines, f"ret {result}", "}"])
        return name


class Emitter:
    """Appends instructions to a stack of open `scopes`, outermost first. Only a new scope may be appended to it."""

    def __init__(self, context: ModuleContext) -> None:
        self.context = context
        self.scopes = [Scope(is_loop=False)]
        self._registers: dict[Expr, Register] = {}  # Those of all open scopes.
        self._name_counter = itertools.count()
        self.uses_fast_power = False

    def set_scopes(self, scopes: list[Scope]) -> None:
        """Replace the open `scopes`. A scope that is opened again has kept its registers."""
        self.scopes, self._registers = scopes, {}
        for scope in scopes:
            self._registers.update(scope.registers)

    def close_scope(self) -> Scope:
        scope = self.scopes.pop()
        for node in scope.registers:
            self._registers.pop(node, None)
        return scope

    def create_name(self, prefix: str = "%r") -> str:
        return f"{prefix}{next(self._name_counter)}"

    def append_lines(self, *lines: str) -> None:
        self.scopes[-1].lines.extend(lines)

    def create_leaf(self, register_name: str, kind: Kind, lane_count: int) -> Expr:
        """Return an expression for an existing register. It is valid until the current scope ends."""
        leaf = make_node("loaded", (), kind, next(_LEAF_SERIAL_NUMBERS))
        register = Register(register_name, kind, lane_count, len(self.scopes) - 1)
        self.scopes[-1].registers[leaf] = self._registers[leaf] = register
        return leaf

    def emit_load(self, instruction: str, kind: Kind, lane_count: int) -> Expr:
        """Emit `instruction` at the current position, without hoisting, and return its result."""
        name = self.create_name()
        self.append_lines(f"{name} = {instruction}")
        return self.create_leaf(name, kind, lane_count)

    def emit_expression(self, root: Expr) -> Register:
        """Emit the nodes under `root` that no open scope has computed, and return the register of `root`."""
        if root not in (registers := self._registers):
            for node in sort_topologically([root], registers):
                if node not in registers:
                    register = self._emit_node(node, [registers[a] for a in node.args])
                    self._find_insertion_scope(register.depth).registers[node] = registers[node] = register
        return registers[root]

    def emit_operand(self, value: Value, kind: Kind, lane_count: int) -> Register:
        """Return a register that holds `value`, converted to `kind` and broadcast to `lane_count` lanes."""
        return self._emit_broadcast(self.emit_expression(convert_to_expr(value, kind)), lane_count)

    def _emit_broadcast(self, value: Register, lane_count: int) -> Register:
        if value.lane_count == lane_count:
            return value
        if lane_count == 1:
            raise TypeError("A per-lane value was used where a value shared by all lanes is required.")
        if not value.text.startswith("%"):
            return Register(f"splat ({value})", value.kind, lane_count, value.depth)
        for scope in self.scopes:
            if value.text in scope.broadcasts:
                return scope.broadcasts[value.text]
        vector_type = format_type(value.kind, lane_count)
        insertion = f"insertelement {vector_type} poison, {value}, i32 0"
        first_lane = self._emit_instruction(insertion, value.kind, lane_count, value.depth)
        shuffle = f"shufflevector {first_lane}, {vector_type} poison, <{lane_count} x i32> zeroinitializer"
        broadcast = self._emit_instruction(shuffle, value.kind, lane_count, value.depth)
        self._find_insertion_scope(value.depth).broadcasts[value.text] = broadcast
        return broadcast

    def _find_insertion_scope(self, depth: int) -> Scope:
        """Return the scope that encloses the outermost loop in which a value of this `depth` is invariant."""
        for level in range(depth + 1, len(self.scopes)):
            if self.scopes[level].is_loop:
                return self.scopes[level - 1]
        return self.scopes[-1]

    def _emit_instruction(self, instruction: str, kind: Kind, lane_count: int, depth: int) -> Register:
        register = Register(self.create_name(), kind, lane_count, depth)
        self._find_insertion_scope(depth).lines.append(f"{register.text} = {instruction}")
        return register

    def _emit_node(self, node: Expr, args: list[Register]) -> Register:
        if not args:
            return self._emit_leaf(node)
        lowered = _lower_operation(node)
        if lowered is not None:
            return self.emit_expression(lowered)
        if node.op.startswith("lane_"):
            return self._emit_reduction(node, args)
        lane_count = max(map(_get_lane_count, args))
        if node.op in EXPANSIONS:
            op = "fast_power" if node.op == "power" and self.uses_fast_power else node.op
            if self.context.inline_math:
                return self.emit_expression(EXPANSIONS[op](*node.args))
            callee = self.context.ensure_math_function(op, tuple(a.lane_count for a in args))
            call = f"call fastcc {format_type('float', lane_count)} {callee}({', '.join(map(str, args))})"
            return self._emit_instruction(call, "float", lane_count, max(map(_get_depth, args)))
        if node.op in ("floor_divide", "remainder"):
            # A division that was hoisted out of its guard must not trap.
            args = [args[0], self.emit_expression(where(node.args[1] == 0, 1, node.args[1]))]
        return self._emit_operation(node.op, [self._emit_broadcast(a, lane_count) for a in args], node.kind)

    def _emit_operation(self, op: str, args: list[Register], kind: Kind) -> Register:
        last, depth = args[-1], max(map(_get_depth, args))
        result_type = format_type(kind, last.lane_count)
        if (op, last.kind) in INTRINSICS:
            callee = f"@llvm.{INTRINSICS[op, last.kind]}.{format_overload_suffix(kind, last.lane_count)}"
            self.context.declare_function(result_type, callee, *(a.type for a in args))
            instruction = f"call {result_type} {callee}({', '.join(map(str, args))})"
        else:
            template, mask_type = INSTRUCTIONS[op, last.kind], format_type("bool", last.lane_count)
            instruction = template.format(*map(_get_text, args), t=last.type, r=result_type, m=mask_type)
        return self._emit_instruction(instruction, kind, last.lane_count, depth)

    def _emit_leaf(self, leaf: Expr) -> Register:
        lane_count = self.context.lane_count
        if leaf.op == "constant":
            return Register(format_literal(leaf.data, leaf.kind), leaf.kind, 1, 0)
        if leaf.op == "lane":
            indices = f"<{', '.join(f'i64 {i}' for i in range(lane_count))}>" if lane_count > 1 else "0"
            return Register(indices, "int", lane_count, 0)
        if leaf.op == "symbol":
            raise TypeError(f"The symbol {leaf.data} was not substituted before it was compiled.")
        raise TypeError("A value was used outside the block that loaded it; store it in a variable.")

    def _emit_reduction(self, node: Expr, args: list[Register]) -> Register:
        value = args[0]
        if value.lane_count == 1:
            return self.emit_expression(node.args[0] * self.context.lane_count) if node.op == "lane_sum" else value
        if node.op == "lane_get":
            depth = max(a.depth for a in args)
            return self._emit_instruction(f"extractelement {value}, {args[1]}", node.kind, 1, depth)
        if node.op == "lane_any":
            bits = self._emit_instruction(f"bitcast {value} to i{value.lane_count}", "int", 1, value.depth)
            return self._emit_instruction(f"icmp ne i{value.lane_count} {bits.text}, 0", "bool", 1, value.depth)
        # An explicit pairwise reduction gives a sum the same order on every processor.
        while value.lane_count > 1:
            low, high = self._extract_half(value, 0), self._extract_half(value, value.lane_count // 2)
            if node.op == "lane_sum":
                value = self._emit_operation("add", [low, high], node.kind)
            else:
                take_low = self._emit_operation("less", [low, high] if node.op == "lane_min" else [high, low], "bool")
                value = self._emit_operation("where", [take_low, low, high], node.kind)
        return value

    def _extract_half(self, value: Register, first_lane: int) -> Register:
        lane_count = value.lane_count // 2
        if lane_count == 1:
            return self._emit_instruction(f"extractelement {value}, i32 {first_lane}", value.kind, 1, value.depth)
        mask = ", ".join(f"i32 {first_lane + i}" for i in range(lane_count))
        instruction = f"shufflevector {value}, {value.type} poison, <{lane_count} x i32> <{mask}>"
        return self._emit_instruction(instruction, value.kind, lane_count, value.depth)


def _lower_operation(node: Expr) -> Expr | None:
    """Return `node` in terms of other operations if it has no instruction itself, and otherwise None."""
    a, b = node.args[0], node.args[-1]
    if node.op == "detach":
        return a
    if node.op == "not":
        return a ^ make_constant(-1, node.kind)
    if node.op == "to_float" and a.kind == "bool":
        return where(a, 1.0, 0.0)  # One mask operation on x86, where uitofp also shuffles and converts.
    if node.op in ("minimum", "maximum") and node.kind == "float":
        if a.op == "constant":
            a, b = b, a
        selected = where(b < a if node.op == "minimum" else b > a, b, a)
        return selected if b.op == "constant" else where(b == b, selected, b)
    return None
