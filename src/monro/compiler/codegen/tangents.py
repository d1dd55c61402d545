"""Forward-mode differentiation of a function while it is built.

Values are computed and stored as usual. The loads and stores of a `DualBuffer` are also recorded, and at the end of
each basic block they are repeated for the derivatives: in one loop over the directions, and one over their pairs.
The size of the code is therefore independent of their number, and partial derivatives are hoisted out of both loops.
A few derivatives are written out instead, which keeps them in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import field, replace
from functools import partial
from typing import NamedTuple

from monro.compiler.codegen.emitter import Emitter, Scope
from monro.compiler.codegen.memory import Buffer
from monro.compiler.graph.expression import Expr, Value, convert_to_expr, make_constant, sort_topologically
from monro.compiler.graph.tangents import compute_curvature_terms, compute_tangent
from monro.frozen import frozen_dataclass

_ZERO = make_constant(0)
_MAX_UNROLLED_COMPONENT_COUNT = 4


@frozen_dataclass
class Tangents:
    """The components that follow each value: `count` directional derivatives, then a second derivative per pair.

    With `has_adjoints`, there is one direction, and a reverse sweep gives the second derivatives; see `adjoints`.
    """

    count: int = 0
    pairs: tuple[tuple[int, int], ...] = ()
    has_adjoints: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "pairs", tuple((int(i), int(j)) for i, j in self.pairs))
        if self.count < 0 or not all(0 <= index < self.count for pair in self.pairs for index in pair):
            raise ValueError(f"pairs {self.pairs} must contain indices of the {self.count} directions.")
        if self.has_adjoints and (self.count, self.pairs) != (1, ()):
            raise ValueError("has_adjoints requires a count of 1 and no pairs.")

    @property
    def component_count(self) -> int:
        return 1 + self.count + len(self.pairs)

    @property
    def order(self) -> int:
        """The order of the highest derivative."""
        return 2 if self.pairs or self.has_adjoints else min(self.count, 1)


NO_TANGENTS = Tangents()


@frozen_dataclass
class DualBuffer:
    """Rows of per-lane values with their derivatives. `buffer[i]` is the value of row i, and carries its derivatives.

    A row has one vector per component. The vectors are `spacing` vectors apart, which interleaves several passes.
    """

    memory: Buffer
    tape: TangentTape
    spacing: int = 1

    def get_row(self, index: Value) -> Buffer:
        """Return the vectors of row `index` as plain memory."""
        rows = index if isinstance(index, int) else convert_to_expr(index, "int")
        return self.memory.lanes + rows * (self.tape.tangents.component_count * self.spacing)

    def __add__(self, offset: Value) -> DualBuffer:
        return replace(self, memory=self.get_row(offset))

    def __getitem__(self, index: Value) -> Expr:
        return self.tape.load_row(self, index)

    def __setitem__(self, index: Value, value: Value) -> None:
        self.tape.store_row(self, index, value)


class _Statement(NamedTuple):
    """A load has no `source`, a store has no `leaf`, and a copy of an expression has no `row`."""

    leaf: Expr | None
    source: Expr | None
    row: Buffer | None = None
    spacing: int = 1

    def emit_component(
        self, component: Value, differentiate: Callable[[Expr], Expr], define_tangent: Callable[[Expr, Expr], None]
    ) -> None:
        """Repeat the statement for one derivative."""
        if self.source is not None:
            tangent = differentiate(self.source)
        elif self.row is not None:
            tangent = self.row[component * self.spacing]
        if self.leaf is not None:
            define_tangent(self.leaf, tangent)
        elif self.row is not None:
            self.row[component * self.spacing] = tangent


@frozen_dataclass(eq=False)
class _ComponentLoop:
    """The loop over the `components` of one order, for one basic block. Later blocks may add stores to it."""

    label: str
    components: range
    scopes: list[Scope]  # The last is its body.
    component: Expr
    tangents: dict[Expr, Expr] = field(default_factory=dict)
    saved_rows: dict[Expr, int] = field(default_factory=dict)

    def render_lines(self) -> list[str]:
        label, body = self.label, self.scopes[-1].lines
        if not any(line.startswith("store") for line in body):
            return []
        return [
            f"br label %{label}.entry",
            f"{label}.entry:",
            f"br label %{label}",
            f"{label}:",
            f"%{label}.index = phi i64 [{self.components.start}, %{label}.entry], [%{label}.next, %{label}]",
            *body,
            f"%{label}.next = add i64 %{label}.index, 1",
            f"%{label}.repeats = icmp slt i64 %{label}.next, {self.components.stop}",
            f"br i1 %{label}.repeats, label %{label}, label %{label}.exit",
            f"{label}.exit:",
        ]


class TangentTape:
    """Records the statements of one function. A variable, or a buffer that is not dual, keeps only the value."""

    def __init__(self, emitter: Emitter) -> None:
        self.tangents = NO_TANGENTS
        self._emitter = emitter
        self._statements: list[_Statement] = []
        self._has_tangent: dict[Expr, bool] = {}
        self._loops: dict[str, _ComponentLoop] = {}
        # By order, the loop that has computed each node's tangent.
        self._defining_loops: tuple[dict[Expr, _ComponentLoop], ...] = ({}, {})

    def enable_tangents(self, tangents: Tangents, scratch: Buffer, allocate_row: Callable[[], int]) -> None:
        """Tangents that outlive their loop are kept in `scratch`, in the dual rows that `allocate_row` returns."""
        self.tangents, self._scratch, self._allocate_row = tangents, scratch.lanes, allocate_row
        self._unrolled_tangents: list[dict[Expr, Expr]] = [{} for _ in range(1, tangents.component_count)]

    def load_row(self, buffer: DualBuffer, index: Value) -> Expr:
        row = buffer.get_row(index)
        leaf = row[0]
        self.record_statement(_Statement(leaf, None, row, buffer.spacing))
        return leaf

    def store_row(self, buffer: DualBuffer, index: Value, value: Value) -> None:
        row = buffer.get_row(index)
        row[0] = value
        self.record_statement(_Statement(None, convert_to_expr(value), row, buffer.spacing))

    def record_statement(self, statement: _Statement) -> None:
        if not self.tangents.count:
            return
        if statement.leaf is not None:
            self._has_tangent[statement.leaf] = True
        if self.tangents.component_count > _MAX_UNROLLED_COMPONENT_COUNT:
            self._statements.append(statement)
            return
        for component, tangents in enumerate(self._unrolled_tangents, 1):
            statement.emit_component(
                component, partial(self._compute_unrolled_tangent, component), tangents.__setitem__
            )

    def _compute_unrolled_tangent(self, component: int, root: Expr) -> Expr:
        tangents, pair_index = self._unrolled_tangents[component - 1], component - 1 - self.tangents.count

        def get_tangent_pair(node: Expr) -> tuple[Expr, Expr]:
            first, second = (self._unrolled_tangents[i][node] for i in self.tangents.pairs[pair_index])
            return first, second

        for node in sort_topologically([root], tangents):
            tangents[node] = _ZERO
            if self._is_differentiable(node):
                tangent = compute_tangent(node, [tangents[a] for a in node.args])
                tangents[node] = tangent + (compute_curvature_terms(node, get_tangent_pair) if pair_index >= 0 else 0)
        return tangents[root]

    def record_copy(self, leaf: Expr, source: Expr) -> None:
        if self.tangents.count and self._is_differentiable(source):
            self.record_statement(_Statement(leaf, source))

    def _is_differentiable(self, root: Expr) -> bool:
        has_tangent = self._has_tangent
        for node in () if root in has_tangent else sort_topologically([root], has_tangent):
            is_smooth = node.kind == "float" and node.op not in ("floor", "detach")
            has_tangent[node] = is_smooth and any(has_tangent[a] for a in node.args)
        return has_tangent[root]

    def end_block(self) -> None:
        """Emit the derivatives of the statements since the last call. Call this before any transfer of control."""
        statements, self._statements = self._statements, []
        first_pair = 1 + self.tangents.count
        component_ranges = (range(1, first_pair), range(first_pair, self.tangents.component_count))
        for order, components in enumerate(component_ranges[: self.tangents.order] if statements else ()):
            emitter, label = self._emitter, self._emitter.create_name("tangents")
            with self._use_scopes([*emitter.scopes, Scope(is_loop=True)]):
                loop = _ComponentLoop(
                    label, components, emitter.scopes, emitter.create_leaf(f"%{label}.index", "int", 1)
                )
                self._emit_statements(statements, loop, order)
            self._loops[label] = loop
            emitter.append_lines(label)

    def expand_loops(self, lines: Iterable[str]) -> list[str]:
        """Return `lines` with each loop in place of its label."""
        return [x for line in lines for x in (self._loops[line].render_lines() if line in self._loops else [line])]

    @contextmanager
    def _use_scopes(self, scopes: list[Scope]) -> Iterator[None]:
        previous = self._emitter.scopes
        self._emitter.set_scopes(scopes)
        yield
        self._emitter.set_scopes(previous)

    def _emit_statements(self, statements: list[_Statement], loop: _ComponentLoop, order: int) -> None:
        directions = self._load_pair(loop) if order else ()
        tangent_pairs: dict[Expr, tuple[Expr, Expr]] = {}

        def get_tangent_pair(node: Expr) -> tuple[Expr, Expr]:
            if not self._has_tangent[node]:
                return _ZERO, _ZERO
            if node not in tangent_pairs:
                first, second = (self._load_saved_tangent(node, 0, component) for component in directions)
                tangent_pairs[node] = first, second
            return tangent_pairs[node]

        def define_tangent(node: Expr, tangent: Expr) -> None:
            self._emitter.emit_expression(tangent)
            loop.tangents[node], self._defining_loops[order][node] = tangent, loop

        def compute_root_tangent(root: Expr) -> Expr:
            stack = [root] if self._is_differentiable(root) else []
            while stack:
                node = stack[-1]
                if node in loop.tangents:
                    stack.pop()
                elif self._is_available(node, order):
                    loop.tangents[node] = self._load_saved_tangent(node, order, loop.component)
                elif missing := [a for a in node.args if self._has_tangent[a] and a not in loop.tangents]:
                    stack.extend(missing)
                else:
                    tangent = compute_tangent(node, [loop.tangents.get(a, _ZERO) for a in node.args])
                    define_tangent(node, tangent + (compute_curvature_terms(node, get_tangent_pair) if order else 0))
            return loop.tangents.get(root, _ZERO)

        for statement in statements:
            statement.emit_component(loop.component, compute_root_tangent, define_tangent)

    def _load_pair(self, loop: _ComponentLoop) -> tuple[Expr, ...]:
        """Return the components of the two directions of the current pair."""
        entries = [f"i64 {1 + index}" for pair in self.tangents.pairs for index in pair]
        declaration = f"@monro.pairs = private constant [{len(entries)} x i64] [{', '.join(entries)}]"
        self._emitter.context.declarations["@monro.pairs"] = declaration
        pair = Buffer(self._emitter, "@monro.pairs", "int") + 2 * (loop.component - loop.components.start)
        return pair[0], pair[1]

    def _is_available(self, node: Expr, order: int) -> bool:
        """Return whether a loop that dominates the current one has computed the tangent of `node`."""
        loop = self._defining_loops[order].get(node)
        return loop is not None and loop.scopes[-2] in self._emitter.scopes

    def _load_saved_tangent(self, node: Expr, order: int, component: Expr) -> Expr:
        loop, row_length = self._defining_loops[order][node], self.tangents.component_count
        if node not in loop.saved_rows:
            loop.saved_rows[node] = self._allocate_row()
            with self._use_scopes(loop.scopes):
                (self._scratch + loop.component)[loop.saved_rows[node] * row_length] = loop.tangents[node]
        return (self._scratch + component)[loop.saved_rows[node] * row_length]
