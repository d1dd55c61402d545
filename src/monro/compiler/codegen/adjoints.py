"""Reverse-mode differentiation of functions that carry one tangent. It gives a row of second derivatives per lane.

As the functions run, each basic block pushes a record on a stack: the partial derivatives of its operations, each with
its tangent, and the addresses of the dual rows that it loads and stores. The reverse function pops the records. It
needs no other value, so it keeps each row's adjoint, and that adjoint's tangent, in the row itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from monro.compiler.codegen.emitter import Emitter
from monro.compiler.codegen.function import FunctionBuilder
from monro.compiler.codegen.memory import Buffer
from monro.compiler.codegen.tangents import DualBuffer, TangentTape
from monro.compiler.graph.expression import Expr, Value, convert_to_expr, is_constant, sort_topologically
from monro.compiler.graph.functions import is_finite, maximum, minimum, where
from monro.compiler.graph.passes import SELECTION_CONDITIONS
from monro.compiler.graph.tangents import compute_partial
from monro.compiler.runtime.adjoint_memory import ADJOINT_HEADER_SIZE, LIMIT, PEAK, START, TOP

# A value and its tangent.
_Dual = tuple[Expr, Expr]


class _Partial(NamedTuple):
    """Where a record has a partial derivative. With `is_complement`, the derivative is 1 minus what is stored."""

    offset: int
    is_shared: bool
    has_tangent: bool
    is_complement: bool = False


class _Operation(NamedTuple):
    node: Expr
    operands: list[tuple[Expr, _Partial | Expr]]  # A constant partial derivative is not stored.


class _Access(NamedTuple):
    """The load of `node` from a row, or its store. `offset` is that of the row's address in the record."""

    node: Expr | None
    offset: int
    spacing: int
    is_store: bool


@dataclass(eq=False)
class _Block:
    """A basic block. Its record has `size` floats, of which the last is the block's index."""

    top: Expr
    record: Buffer
    size: int = 0
    free_offsets: list[int] = field(default_factory=list)
    steps: list[_Operation | _Access] = field(default_factory=list)
    nodes: set[Expr] = field(default_factory=set)
    partials: dict[Expr, _Partial] = field(default_factory=dict)
    loaded_rows: dict[tuple[str, Value], Expr] = field(default_factory=dict)

    def allocate_vectors(self, count: int) -> int:
        offset, self.size = self.size, self.size + count * self.record.lanes.stride
        return offset

    def allocate_scalar(self) -> int:
        if not self.free_offsets:
            self.free_offsets = list(range(self.allocate_vectors(1), self.size))
        return self.free_offsets.pop()


def _view_integers(buffer: Buffer) -> Buffer:
    return Buffer(buffer.emitter, buffer.address, "int")


class AdjointProgram:
    """The basic blocks of one module's functions. Their `memory` has the layout of `AdjointMemory`."""

    def __init__(self) -> None:
        self.blocks: list[_Block] = []
        # The index of each leaf that is used beyond the block that defines it.
        self.shared_leaves: dict[Expr, int] = {}

    @property
    def max_record_size(self) -> int:
        return max(block.size for block in self.blocks)

    def attach_function(self, f: FunctionBuilder, memory: Buffer) -> None:
        """Record the statements of `f`. Call this before its first one, and before its tangents are enabled."""
        f.tape = _AdjointTape(memory.emitter, self, memory)

    def emit_reverse_sweep(self, f: FunctionBuilder, memory: Buffer) -> None:
        """Propagate the adjoints of all rows outside `memory` through the records, unless they have overflowed."""
        header, leaf_count = _view_integers(memory), 2 * len(self.shared_leaves)
        leaves = f.allocate_buffer(leaf_count * f.lane_count).lanes
        with f.emit_for(leaf_count) as index:
            leaves[index] = 0.0
        start, top = header[START], header[TOP]
        header[PEAK], header[TOP] = maximum(header[PEAK], top), start
        with f.emit_for(ADJOINT_HEADER_SIZE // f.lane_count, start // f.lane_count) as index:
            memory.lanes[index] = 0.0
        end = f.create_variable(where(top > header[LIMIT], start, top), shared=True)

        def emit_blocks(first: int, stop: int) -> None:
            if stop - first == 1:
                end.set(record_start := record_end - self.blocks[first].size)
                _ReverseBlock(memory + record_start, leaves, self.shared_leaves).emit_steps(self.blocks[first].steps)
                return
            with f.emit_if(block_index < (middle := (first + stop) // 2)):
                emit_blocks(first, middle)
            with f.emit_else():
                emit_blocks(middle, stop)

        with f.emit_loop():
            f.break_if((record_end := end.get()) <= start)
            block_index = header[record_end - 1]
            emit_blocks(0, len(self.blocks))


class _AdjointTape(TangentTape):
    def __init__(self, emitter: Emitter, program: AdjointProgram, memory: Buffer) -> None:
        super().__init__(emitter)
        self._program, self._memory, self._header = program, memory, _view_integers(memory)
        self._block: _Block | None = None

    def _open_block(self) -> _Block:
        """Beyond the limit, records overwrite one another, and only their total size is kept."""
        if self._block is None:
            top = self._header[TOP]
            self._block = _Block(top, self._memory + minimum(top, self._header[LIMIT]))
        return self._block

    def end_block(self) -> None:
        block, self._block = self._block, None
        if block:
            block.allocate_vectors(1)
            _view_integers(block.record)[block.size - 1] = len(self._program.blocks)
            self._header[TOP] = block.top + block.size
            self._program.blocks.append(block)

    def load_row(self, buffer: DualBuffer, index: Value) -> Expr:
        """Repeated loads give one leaf, so that it is pushed once."""
        block, key = self._open_block(), (buffer.memory.address, index)
        if key not in block.loaded_rows:
            block.loaded_rows[key] = leaf = super().load_row(buffer, index)
            block.nodes.add(leaf)
            self._record_access(leaf, buffer, index, is_store=False)
        return block.loaded_rows[key]

    def store_row(self, buffer: DualBuffer, index: Value, value: Value) -> None:
        source = convert_to_expr(value)
        self._record_operations(source)
        self._record_access(source if self._is_differentiable(source) else None, buffer, index, is_store=True)
        self._open_block().loaded_rows.clear()
        super().store_row(buffer, index, source)

    def record_copy(self, leaf: Expr, source: Expr) -> None:
        super().record_copy(leaf, source)
        if self._is_differentiable(source):
            self._record_operations(source)
            block = self._open_block()
            block.nodes.add(leaf)
            block.steps.append(_Operation(leaf, [(source, convert_to_expr(1.0))]))

    def _record_access(self, node: Expr | None, buffer: DualBuffer, index: Value, is_store: bool) -> None:
        block = self._open_block()
        block.record.store_buffer(offset := block.allocate_scalar(), buffer.get_row(index))
        block.steps.append(_Access(node, offset, buffer.spacing, is_store))

    def _record_operations(self, root: Expr) -> None:
        block, shared_leaves = self._open_block(), self._program.shared_leaves
        is_used = {root: self._is_differentiable(root)}
        nodes = [] if root in block.nodes else list(sort_topologically([root], block.nodes))
        for node in reversed(nodes):
            if is_used.get(node):
                is_used.update({x: self._is_differentiable(x) for x in node.args})
        for node in filter(is_used.get, nodes):
            block.nodes.add(node)
            if node.args:
                block.steps.append(_Operation(node, self._push_partials(node)))
            else:
                shared_leaves.setdefault(node, len(shared_leaves))

    def _push_partials(self, node: Expr) -> list[tuple[Expr, _Partial | Expr]]:
        if node.op in SELECTION_CONDITIONS:
            mask = self._push_partial(where(SELECTION_CONDITIONS[node.op](*node.args), 1.0, 0.0), is_bounded=True)
            branches = zip(node.args[-2:], (mask, mask._replace(is_complement=True)), strict=True)
            return [(x, partial) for x, partial in branches if self._is_differentiable(x)]
        partials = [(x, compute_partial(node, (i,))) for i, x in enumerate(node.args) if self._is_differentiable(x)]
        return [(x, partial if partial.op == "constant" else self._push_partial(partial)) for x, partial in partials]

    def _push_partial(self, partial: Expr, is_bounded: bool = False) -> _Partial:
        """One that is not finite counts as 0, since a branch that is not selected has the adjoint 0."""
        block = self._open_block()
        if partial not in block.partials:
            tangent = self._compute_unrolled_tangent(1, partial)
            components = [partial] if is_constant(tangent, 0) else [partial, tangent]
            if not is_bounded:
                components = [where(is_finite(partial + tangent), x, 0.0) for x in components]
            is_shared = len(components) == 1 and self._emitter.emit_expression(partial).lane_count == 1
            offset = block.allocate_scalar() if is_shared else block.allocate_vectors(len(components))
            target = block.record + offset
            for index, component in enumerate(components):
                (target if is_shared else target.lanes)[index] = component
            block.partials[partial] = _Partial(offset, is_shared, len(components) > 1)
        return block.partials[partial]


class _ReverseBlock:
    """`leaves` has the adjoints of `shared_leaves` between blocks."""

    def __init__(self, record: Buffer, leaves: Buffer, shared_leaves: dict[Expr, int]) -> None:
        self._record, self._leaves, self._shared_leaves = record, leaves, shared_leaves
        self._adjoints: dict[Expr, _Dual] = {}

    def emit_steps(self, steps: Sequence[_Operation | _Access]) -> None:
        for step in reversed(steps):
            if isinstance(step, _Access) and step.is_store:
                self._move_adjoint(self._record.load_buffer(step.offset).lanes, step.spacing, step.node)
            elif step.node is not None and (adjoint := self._pop_adjoint(step.node)):
                if isinstance(step, _Access):
                    _add_to_row(self._record.load_buffer(step.offset).lanes, step.spacing, adjoint)
                else:
                    for operand, partial in step.operands:
                        self._add_adjoint(operand, self._multiply_partial(partial, adjoint))
        for leaf, adjoint in self._adjoints.items():
            _add_to_row(self._leaves + 2 * self._shared_leaves[leaf], 1, adjoint)

    def _move_adjoint(self, row: Buffer, spacing: int, node: Expr | None) -> None:
        if node is not None:
            self._add_adjoint(node, (row[0], row[spacing]))
        row[0] = row[spacing] = 0.0

    def _pop_adjoint(self, node: Expr) -> _Dual | None:
        if node in self._shared_leaves:
            self._move_adjoint(self._leaves + 2 * self._shared_leaves[node], 1, node)
        return self._adjoints.pop(node, None)

    def _add_adjoint(self, node: Expr, term: _Dual) -> None:
        if total := self._adjoints.get(node):
            term = total[0] + term[0], total[1] + term[1]
        for component in term:  # Computed now, while the operands are in registers.
            self._record.emitter.emit_expression(component)
        self._adjoints[node] = term

    def _multiply_partial(self, partial: _Partial | Expr, adjoint: _Dual) -> _Dual:
        if isinstance(partial, Expr):
            first, second = (-x if is_constant(partial, -1) else partial * x for x in adjoint)
            return first, second
        source = self._record + partial.offset
        value = (source if partial.is_shared else source.lanes)[0]
        value = 1 - value if partial.is_complement else value
        tangent = value * adjoint[1]
        return value * adjoint[0], tangent + source.lanes[1] * adjoint[0] if partial.has_tangent else tangent


def _add_to_row(row: Buffer, spacing: int, adjoint: _Dual) -> None:
    row[0] += adjoint[0]
    row[spacing] += adjoint[1]
