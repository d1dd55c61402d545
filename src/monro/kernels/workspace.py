"""The kernel's working memory, and the cache of expressions that change only with the covariates.

All persistent values are stored in the workspace, not in variables: 32 lanes would spill from the registers anyway,
subroutines can share the workspace, and LLVM compiles it much faster. A slot holds one float per lane
for the value, and one for each of its derivatives.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from monro.compiler import (
    FLOATS,
    INTS,
    AdjointProgram,
    Buffer,
    DualBuffer,
    Expr,
    FunctionBuilder,
    ModuleBuilder,
    Tangents,
    Value,
    convert_to_expr,
    find_symbols,
    make_symbol,
    sort_topologically,
    substitute_nodes,
    where,
)
from monro.frozen import frozen_dataclass
from monro.kernels.event_table import INTEGER_ARRAYS, EventArrays

# Per subject; see `EventArrays`.
TIME_SCALE = make_symbol("<time scale>")
MAX_DOSE = make_symbol("<max dose>")
TOLERANCE = make_symbol("<tolerance>")
ROW_TIME = make_symbol("<row time>")  # The time of the row whose covariates apply.

# How an expression varies: not at all, with the covariates, also between lanes, or also in time.
_CONSTANT, _SHARED, _PER_LANE, _TIME_VARYING = range(4)

# Expressions by state or mode index.
StateValues = dict[int, Expr]


@frozen_dataclass
class Cell:
    """A float in the workspace, with the interface of `Variable`. It is per lane unless `shared`.

    A cell keeps the derivatives of what is stored in it only if it is `differentiable`.
    """

    workspace: Workspace
    slot: int
    shared: bool = False
    differentiable: bool = True

    def get(self) -> Expr:
        memory, index = self.workspace.locate_slot(self.workspace.memory, self.slot, self.shared, self.differentiable)
        return memory[index]

    def set(self, value: Value) -> None:
        memory, index = self.workspace.locate_slot(self.workspace.memory, self.slot, self.shared, self.differentiable)
        memory[index] = value

    def get_component(self, component: Value) -> Expr:
        """Return the value or one derivative, as an expression without derivatives."""
        return self.workspace.get_buffer(self.slot).lanes[component]

    def add(self, value: Value) -> None:
        self.set(self.get() + value)

    def set_where(self, mask: Expr, value: Value) -> None:
        self.set(where(mask, value, self.get()))


def load_event_array(event_table: Buffer, name: str) -> Buffer:
    """Return the field `name` of `EventArrays` from the kernel argument `event_table`."""
    return event_table.load_buffer(EventArrays._fields.index(name), "int" if name in INTEGER_ARRAYS else "float")


class Workspace:
    """Allocates slots of `memory`. `f`, `memory` and `event_table` belong to the function that is being emitted."""

    def __init__(
        self,
        module: ModuleBuilder,
        f: FunctionBuilder,
        memory: Buffer,
        shared_symbols: Iterable[Expr],
        per_lane_symbols: Iterable[Expr],
        tangents: Tangents,
    ) -> None:
        self._module, self.lane_count, self.tangents = module, module.lane_count, tangents
        self.slot_size = module.lane_count * tangents.component_count
        self.adjoints = AdjointProgram() if tangents.has_adjoints else None
        self._enable_tangents(f, memory)
        self.f, self.memory, self.event_table = f, memory, f.buffers["event_table"]
        self.slot_count = 0
        self.cached_expressions: dict[Expr, Cell] = {}
        self.variables: dict[Expr, Cell] = {}
        self._variability = dict.fromkeys((TIME_SCALE, MAX_DOSE, TOLERANCE, ROW_TIME, *shared_symbols), _SHARED)
        self._variability |= dict.fromkeys(per_lane_symbols, _PER_LANE)
        self.failed = self.allocate_cell(differentiable=False)

    def _enable_tangents(self, f: FunctionBuilder, memory: Buffer) -> None:
        if self.adjoints:
            self.adjoints.attach_function(f, f.buffers["workspace"])
        f.tape.enable_tangents(self.tangents, memory, partial(self.allocate_slots, 1))

    def allocate_slots(self, count: int) -> int:
        """Return the first of `count` new consecutive slots."""
        self.slot_count += count
        return self.slot_count - count

    def allocate_cell(self, *, shared: bool = False, differentiable: bool = True) -> Cell:
        return Cell(self, self.allocate_slots(1), shared, differentiable)

    def allocate_cells(self, keys: Iterable[int], *, differentiable: bool = True) -> dict[int, Cell]:
        """Return per-lane cells in consecutive slots, in the order of `keys`."""
        return {key: self.allocate_cell(differentiable=differentiable) for key in keys}

    def add_variable(self, symbol: Expr, *, is_cached: bool) -> Cell:
        """Return a new cell that holds `symbol`. If it `is_cached`, the cache must be updated after each change."""
        self._variability[symbol] = _PER_LANE if is_cached else _TIME_VARYING
        self.variables[symbol] = self.allocate_cell()
        return self.variables[symbol]

    def load_variables(self) -> dict[Expr, Value]:
        return {symbol: cell.get() for symbol, cell in self.variables.items()}

    def get_buffer(self, first_slot: Value) -> Buffer:
        return self.memory + convert_to_expr(first_slot, "int") * self.slot_size

    def view_slots(self, memory: Buffer) -> DualBuffer:
        """Return a part of the workspace as per-lane, differentiable slots."""
        return DualBuffer(memory, self.f.tape)

    def locate_slot(
        self, memory: Buffer, slot: int, shared: bool, differentiable: bool
    ) -> tuple[Buffer | DualBuffer, int]:
        """Return the view of `memory`, and the index into it, for the value in `slot`."""
        if shared:
            return memory, slot * self.slot_size
        if differentiable and self.tangents.count:
            return self.view_slots(memory), slot
        return memory.lanes, slot * self.tangents.component_count

    def read_table(self, name: str, index: Value) -> Expr:
        """Return element `index` of the field `name` of `EventArrays`."""
        return load_event_array(self.event_table, name)[index]

    def record_failure(self, mask: Expr) -> None:
        self.failed.set_where(mask, 1.0)

    def _classify_nodes(self, roots: Sequence[Expr]) -> None:
        for node in sort_topologically(roots, self._variability):
            leaf_variability = _CONSTANT if node.op == "constant" else _TIME_VARYING
            self._variability[node] = max((self._variability[a] for a in node.args), default=leaf_variability)

    def is_time_varying(self, expression: Expr) -> bool:
        """Return whether `expression` depends on more than parameters and covariates."""
        self._classify_nodes([expression])
        return self._variability[expression] == _TIME_VARYING

    def depends_on_parameters(self, expression: Expr) -> bool:
        return any(self._variability.get(symbol) == _PER_LANE for symbol in find_symbols([expression]))

    def load_expressions(
        self, expressions: Iterable[Value], bindings: Mapping[Expr, Value] | None = None
    ) -> list[Expr]:
        """Return the current values of `expressions`, given `bindings` for their time-varying symbols.

        Subexpressions of only parameters and covariates are loaded from `cached_expressions`, and added if absent.
        """
        roots = [x if isinstance(x, Expr) else convert_to_expr(x) for x in expressions]
        self._classify_nodes(roots)
        replacements = dict(bindings or {})
        visited: set[Expr] = set()
        stack = roots.copy()
        while stack:
            if (node := stack.pop()) in visited:
                continue
            visited.add(node)
            variability = self._variability[node]
            if node in self.variables:
                replacements[node] = self.variables[node].get()
            elif variability == _TIME_VARYING:
                stack.extend(node.args)
            elif variability != _CONSTANT:
                if node not in self.cached_expressions:
                    self.cached_expressions[node] = self.allocate_cell(shared=variability == _SHARED)
                replacements[node] = self.cached_expressions[node].get()
        return substitute_nodes(roots, replacements)

    def load_expression(self, expression: Value, bindings: Mapping[Expr, Value] | None = None) -> Expr:
        return self.load_expressions([expression], bindings)[0]

    def add_subroutine(self, name: str, **signature: type) -> FunctionBuilder:
        """Return a new function that receives the event table and this workspace, besides `signature`."""
        signature |= {"workspace": FLOATS} if self.adjoints else {}
        subroutine = self._module.add_function(name, event_table=INTS, memory=FLOATS, **signature)
        self._enable_tangents(subroutine, subroutine.buffers["memory"])
        return subroutine

    def separate_subroutines(self, *subroutines: FunctionBuilder) -> None:
        """Compile `subroutines` apart from the rest; see `ModuleBuilder.separate_functions`."""
        self._module.separate_functions(*subroutines)

    @contextmanager
    def open_subroutine(self, subroutine: FunctionBuilder) -> Iterator[None]:
        """Emit the statements of the `with` block into `subroutine`."""
        previous = self.f, self.memory, self.event_table
        self.f, self.memory = subroutine, subroutine.buffers["memory"]
        self.event_table = subroutine.buffers["event_table"]
        yield
        subroutine.tape.end_block()
        self.f, self.memory, self.event_table = previous

    def call_subroutine(self, subroutine: FunctionBuilder, **arguments: Buffer | Value) -> None:
        arguments |= {"workspace": self.f.buffers["workspace"]} if self.adjoints else {}
        self.f.call_function(subroutine, event_table=self.event_table, memory=self.memory, **arguments)


def store_cells(cells: Mapping[int, Cell], values: Mapping[int, Value]) -> None:
    for key, value in values.items():
        cells[key].set(value)


def clear_cells(cells: Mapping[int, Cell]) -> None:
    for cell in cells.values():
        cell.set(0.0)


def load_cells(cells: Mapping[int, Cell]) -> StateValues:
    return {key: cell.get() for key, cell in cells.items()}


def select_max(a: Value, b: Value) -> Expr:
    """Return the maximum, or `b` if either is NaN. One instruction; `maximum` needs three to propagate every NaN."""
    return where(convert_to_expr(a) > b, a, b)


def select_min(a: Value, b: Value) -> Expr:
    """Return the minimum, or `b` if either is NaN."""
    return where(convert_to_expr(a) < b, a, b)
