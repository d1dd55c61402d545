"""The statements of one function: declarations, control flow and calls."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise

from monro.compiler.codegen.emitter import Emitter, ModuleContext, Scope
from monro.compiler.codegen.instructions import FUNCTION_ATTRIBUTES, SCALAR_TYPES, format_type
from monro.compiler.codegen.memory import Buffer, Variable
from monro.compiler.codegen.tangents import TangentTape
from monro.compiler.graph.expression import Expr, Kind, Value, convert_to_expr
from monro.compiler.runtime.kernel import FLOATS, INTS, Signature

_SCALAR_KINDS: dict[type, Kind] = {bool: "bool", int: "int", float: "float"}
_BUFFER_KINDS: dict[type, Kind] = {FLOATS: "float", INTS: "int"}
# In instructions. LLVM takes minutes for a basic block of 30,000, and seconds for its pieces.
_MAX_BLOCK_LENGTH, _PIECE_LENGTH = 5000, 500


def _format_parameter_type(parameter_type: type) -> str:
    return "ptr" if parameter_type in _BUFFER_KINDS else SCALAR_TYPES[_SCALAR_KINDS[parameter_type]]


class FunctionBuilder:
    """Builds one function, whose array arguments are `buffers` and whose numeric arguments are `scalars`.

    The conditions of control flow must be shared by all lanes: reduce a per-lane condition with `lane_any`.
    """

    def __init__(self, context: ModuleContext, name: str, signature: Signature) -> None:
        self.name, self.signature, self.lane_count = name, signature, context.lane_count
        self._emitter = Emitter(context)
        self.tape = TangentTape(self._emitter)
        self._allocations: list[str] = []
        self._loop_exit_labels: list[str] = []
        self._last_conditions: dict[Scope, Expr] = {}
        self.buffers: dict[str, Buffer] = {}
        self.scalars: dict[str, Expr] = {}
        for key, parameter_type in signature.items():
            if parameter_type in _BUFFER_KINDS:
                self.buffers[key] = Buffer(self._emitter, f"%a.{key}", _BUFFER_KINDS[parameter_type])
            else:
                self.scalars[key] = self._emitter.create_leaf(f"%a.{key}", _SCALAR_KINDS[parameter_type], 1)

    def create_variable(self, initial: Value, *, shared: bool = False) -> Variable:
        """Return a variable of the kind of `initial` (0 is an integer, 0.0 a float), per lane unless `shared`."""
        kind = initial.kind if isinstance(initial, Expr) else _SCALAR_KINDS.get(type(initial), "float")
        variable = Variable(self._emitter, self._emitter.create_name(), kind, 1 if shared else self.lane_count)
        self._allocations.append(f"{variable.address} = alloca {format_type(kind, variable.lane_count)}")
        variable.set(initial)
        return variable

    def allocate_buffer(self, element_count: int, kind: Kind = "float") -> Buffer:
        """Return uninitialised stack memory. A thread's stack can be only 512 kB: pass large buffers as arguments."""
        name = self._emitter.create_name()
        self._allocations.append(f"{name} = alloca [{max(element_count, 1)} x {SCALAR_TYPES[kind]}], align 64")
        return Buffer(self._emitter, name, kind)

    def emit_value(self, value: Value) -> Expr:
        """Compute `value` now. Expressions that depend on the result are never hoisted out of the current block."""
        source = value if isinstance(value, Expr) else convert_to_expr(value)
        register = self._emitter.emit_expression(source)
        leaf = self._emitter.create_leaf(register.text, register.kind, register.lane_count)
        self.tape.record_copy(leaf, source)
        return leaf

    @contextmanager
    def use_fast_power(self) -> Iterator[None]:
        """In the `with` block, `x ** y` has a relative error of about `abs(y * log(x))` ulp, at half the cost."""
        previous, self._emitter.uses_fast_power = self._emitter.uses_fast_power, True
        yield
        self._emitter.uses_fast_power = previous

    @contextmanager
    def _open_scope(self, label: str, exit_label: str, is_loop: bool) -> Iterator[None]:
        self.tape.end_block()
        self._emitter.scopes.append(Scope(is_loop))
        yield
        self.tape.end_block()
        body = self._emitter.close_scope().lines
        entry = [f"br label %{label}"] if is_loop else []
        terminator = f"br label %{label if is_loop else exit_label}"
        self._emitter.append_lines(*entry, f"{label}:", *body, terminator, f"{exit_label}:")

    def _emit_branch(self, condition: Value, true_label: str, false_label: str) -> None:
        self.tape.end_block()
        operand = self._emitter.emit_operand(condition, "bool", 1)
        self._emitter.append_lines(f"br {operand}, label %{true_label}, label %{false_label}")

    @contextmanager
    def emit_if(self, condition: Value) -> Iterator[None]:
        """Run the `with` block only if `condition` holds."""
        body_label, exit_label = self._emitter.create_name("then"), self._emitter.create_name("after")
        self._emit_branch(condition, body_label, exit_label)
        with self._open_scope(body_label, exit_label, is_loop=False):
            yield
        self._last_conditions[self._emitter.scopes[-1]] = convert_to_expr(condition, "bool")

    @contextmanager
    def emit_else(self) -> Iterator[None]:
        """Run the `with` block only if the condition of the preceding `emit_if` was false."""
        with self.emit_if(~self._last_conditions[self._emitter.scopes[-1]]):
            yield

    @contextmanager
    def emit_loop(self) -> Iterator[None]:
        """Repeat the `with` block until a `break_if` in it exits."""
        self._loop_exit_labels.append(self._emitter.create_name("exit"))
        with self._open_scope(self._emitter.create_name("loop"), self._loop_exit_labels[-1], is_loop=True):
            yield
        self._loop_exit_labels.pop()

    def break_if(self, condition: Value) -> None:
        """Exit the innermost loop if `condition` holds."""
        continue_label = self._emitter.create_name("continue")
        self._emit_branch(condition, self._loop_exit_labels[-1], continue_label)
        self._emitter.append_lines(f"{continue_label}:")

    @contextmanager
    def emit_for(self, first: Value, stop: Value | None = None) -> Iterator[Expr]:
        """Repeat the `with` block for each index that Python's `range` gives for the same arguments."""
        first, stop = (0, first) if stop is None else (first, stop)
        counter = self.create_variable(convert_to_expr(first, "int"), shared=True)
        with self.emit_loop():
            index = counter.get()
            self.break_if(index >= convert_to_expr(stop, "int"))
            yield index
            counter.set(index + 1)

    def call_function(self, callee: FunctionBuilder, **arguments: Buffer | Value) -> None:
        """Call another function of this module. It returns its results through buffers."""
        self._emit_call(f"@{callee.name}", callee.signature, arguments)

    def call_address(self, address: Expr, signature: Signature, /, **arguments: Buffer | Value) -> None:
        """Call a kernel of another module through its `Kernel.address`."""
        pointer = self._emitter.create_name()
        self._emitter.append_lines(f"{pointer} = inttoptr {self._emitter.emit_expression(address)} to ptr")
        self._emit_call(pointer, signature, arguments)

    def _emit_call(self, callee: str, signature: Signature, arguments: Mapping[str, Buffer | Value]) -> None:
        if arguments.keys() != signature.keys():
            raise TypeError(f"The call requires the arguments {list(signature)}, but received {list(arguments)}.")
        self.tape.end_block()
        operands = []
        for key, parameter_type in signature.items():
            argument, expects_buffer = arguments[key], parameter_type in _BUFFER_KINDS
            if isinstance(argument, Buffer) != expects_buffer:
                raise TypeError(f"The argument {key} must be a {'buffer' if expects_buffer else 'scalar'}.")
            if isinstance(argument, Buffer):
                operands.append(f"ptr {argument.address}")
            else:
                operands.append(str(self._emitter.emit_operand(argument, _SCALAR_KINDS[parameter_type], 1)))
        self._emitter.append_lines(f"call void {callee}({', '.join(operands)})")

    def render_ir(self) -> str:
        parameters = ", ".join(f"{_format_parameter_type(type_)} %a.{key}" for key, type_ in self.signature.items())
        self.tape.end_block()
        lines = self.tape.expand_loops(_split_long_blocks(self._emitter.scopes[0].lines))
        body = [*self._allocations, *lines, "ret void"]
        return "\n".join([f"define void @{self.name}({parameters}) {FUNCTION_ATTRIBUTES} {{", *body, "}"])


def _split_long_blocks(lines: list[str]) -> list[str]:
    """Return `lines` with each long basic block in pieces. LLVM would join them again across an ordinary branch."""
    if len(lines) <= _MAX_BLOCK_LENGTH:
        return lines
    limits = [0, *(index for index, line in enumerate(lines) if line.endswith(":")), len(lines)]
    result = lines.copy()
    for first, stop in pairwise(limits):
        if stop - first > _MAX_BLOCK_LENGTH:
            for index in range(first + _PIECE_LENGTH, stop, _PIECE_LENGTH):
                branch = f'callbr void asm sideeffect "", ""() to label %piece.{index} []'
                result[index] = f"{branch}\npiece.{index}:\n{lines[index]}"
    return result
