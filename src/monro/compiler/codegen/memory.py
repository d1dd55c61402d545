"""Mutable storage in generated code: variables and buffers."""

from __future__ import annotations

from monro.compiler.codegen.emitter import Emitter
from monro.compiler.codegen.instructions import SCALAR_TYPES, Register, format_overload_suffix, format_type
from monro.compiler.graph.expression import Expr, Kind, Value, convert_to_expr
from monro.frozen import frozen_dataclass


@frozen_dataclass
class Variable:
    """A stack variable. `get` returns its value at the current point of the program."""

    emitter: Emitter
    address: str
    kind: Kind
    lane_count: int

    def get(self) -> Expr:
        instruction = f"load {format_type(self.kind, self.lane_count)}, ptr {self.address}"
        return self.emitter.emit_load(instruction, self.kind, self.lane_count)

    def set(self, value: Value) -> None:
        operand = self.emitter.emit_operand(value, self.kind, self.lane_count)
        self.emitter.append_lines(f"store {operand}, ptr {self.address}")

    def add(self, value: Value) -> None:
        self.set(self.get() + value)


@frozen_dataclass
class Buffer:
    """A pointer to 64-bit floats or integers, without bounds checks.

    `buffer[i]` is one element, shared by all lanes; a per-lane index gathers or scatters.
    `buffer.lanes[i]` is the elements from `i * lane_count` onwards, one per lane.
    `buffer + i` is the buffer that starts at index i.
    """

    emitter: Emitter
    address: str
    kind: Kind
    stride: int = 1

    @property
    def lanes(self) -> Buffer:
        """The same memory, indexed in vectors of one element per lane."""
        return Buffer(self.emitter, self.address, self.kind, self.emitter.context.lane_count)

    def __add__(self, offset: Value) -> Buffer:
        address, lane_count = self._emit_address(offset)
        if lane_count > 1:
            raise TypeError("A buffer's offset must be shared by all lanes.")
        return Buffer(self.emitter, address, self.kind, self.stride)

    def __getitem__(self, index: Value) -> Expr:
        address, lane_count = self._emit_address(index)
        if lane_count == 1:
            instruction = f"load {format_type(self.kind, self.stride)}, ptr {address}, align 8"
            return self.emitter.emit_load(instruction, self.kind, self.stride)
        vector, pointers, mask = format_type(self.kind, lane_count), f"<{lane_count} x ptr>", f"<{lane_count} x i1>"
        callee = f"@llvm.masked.gather.{format_overload_suffix(self.kind, lane_count)}.v{lane_count}p0"
        self.emitter.context.declare_function(vector, callee, pointers, "i32", mask, vector)
        operands = f"{pointers} {address}, i32 8, {mask} splat (i1 true), {vector} poison"
        return self.emitter.emit_load(f"call {vector} {callee}({operands})", self.kind, lane_count)

    def __setitem__(self, index: Value, value: Value) -> None:
        address, lane_count = self._emit_address(index)
        operand = self.emitter.emit_operand(value, self.kind, max(lane_count, self.stride))
        if lane_count == 1:
            # LLVM would turn a selection into a masked store, which takes six times as long on AMD's processors.
            qualifier = "volatile " if isinstance(value, Expr) and value.op == "where" else ""
            self.emitter.append_lines(f"store {qualifier}{operand}, ptr {address}, align 8")
            return
        pointers, mask = f"<{lane_count} x ptr>", f"<{lane_count} x i1>"
        callee = f"@llvm.masked.scatter.{format_overload_suffix(self.kind, lane_count)}.v{lane_count}p0"
        self.emitter.context.declare_function("void", callee, operand.type, pointers, "i32", mask)
        self.emitter.append_lines(f"call void {callee}({operand}, {pointers} {address}, i32 8, {mask} splat (i1 true))")

    def advance_to_cache_line(self) -> Buffer:
        """Return the buffer from its first 64-byte boundary, which skips up to 7 elements. Vectors load faster."""
        name, padded = self.emitter.create_name(), Buffer(self.emitter, self.address, self.kind) + 7
        self.emitter.context.declare_function("ptr", "@llvm.ptrmask.p0.i64", "ptr", "i64")
        self.emitter.append_lines(f"{name} = call ptr @llvm.ptrmask.p0.i64(ptr {padded.address}, i64 -64)")
        return Buffer(self.emitter, name, self.kind, self.stride)

    def load_buffer(self, index: Value, kind: Kind = "float") -> Buffer:
        """Return the buffer whose address is stored at `index`; see `PointerTable`."""
        name = self.emitter.create_name()
        self.emitter.append_lines(f"{name} = load ptr, ptr {self._emit_address(index)[0]}")
        return Buffer(self.emitter, name, kind)

    def store_buffer(self, index: Value, buffer: Buffer) -> None:
        """Store the address of `buffer` at `index`."""
        self.emitter.append_lines(f"store ptr {buffer.address}, ptr {self._emit_address(index)[0]}")

    def _emit_address(self, index: Value) -> tuple[str, int]:
        """Return the register that holds the address of element `index`, and that register's lane count."""
        index = convert_to_expr(index, "int")
        if index.op != "constant":
            offset = self.emitter.emit_expression(index * self.stride)
        elif index.data:
            offset = Register(str(index.data * self.stride), "int", 1, 0)
        else:
            return self.address, 1
        if offset.lane_count > 1 and self.stride > 1:
            raise TypeError("An index into .lanes must be shared by all lanes.")
        name = self.emitter.create_name()
        self.emitter.append_lines(f"{name} = getelementptr {SCALAR_TYPES[self.kind]}, ptr {self.address}, {offset}")
        return name, offset.lane_count
