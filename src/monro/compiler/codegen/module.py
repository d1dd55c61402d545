"""A set of functions that are compiled together."""

import re
from collections.abc import Mapping

from monro.compiler.codegen.emitter import ModuleContext
from monro.compiler.codegen.function import FunctionBuilder
from monro.compiler.runtime.kernel import Kernel, Signature
from monro.compiler.runtime.native import NativeLibrary, load_library

# Wide enough to hide the latency of an ODE step. LLVM splits the vectors to fit the processor's registers.
LANE_COUNT = 32
_GLOBAL_NAME = re.compile(r"@[\w.]+")


class CompiledModule(dict[str, Kernel]):
    """A module's kernels by function name, and the `sizes` of its builder."""

    def __init__(self, library: NativeLibrary, signatures: Mapping[str, Signature], sizes: dict[str, int]) -> None:
        super().__init__({name: Kernel(library, name, signature) for name, signature in signatures.items()})
        self.sizes = sizes


class ModuleBuilder:
    """Builds one LLVM module. `inline_math` expands exp, log etc. at each use: faster to run, slower to compile."""

    def __init__(self, lane_count: int = LANE_COUNT, *, inline_math: bool = False) -> None:
        self.lane_count = lane_count
        self.sizes: dict[str, int] = {}  # What callers must know besides the signatures, such as a workspace's size.
        self._context = ModuleContext(lane_count, inline_math)
        self._functions: list[FunctionBuilder] = []
        self._separate_groups: list[tuple[FunctionBuilder, ...]] = []

    def add_function(self, name: str, /, **signature: type) -> FunctionBuilder:
        """Start a function. Each parameter's type is `int`, `float`, `FLOATS` or `INTS`."""
        self._functions.append(FunctionBuilder(self._context, name, signature))
        return self._functions[-1]

    def separate_functions(self, *functions: FunctionBuilder) -> None:
        """Compile `functions` as a unit of their own, whose machine code serves every module with the same text."""
        self._separate_groups.append(functions)

    def render_units(self) -> tuple[str, ...]:
        """Return the IR of each unit of compilation. The mathematical functions are one, which most modules share."""
        definitions = {f"@{f.name}": f.render_ir() for f in self._functions} | self._context.math_functions
        declarations = self._context.declarations | {
            name: "declare" + text[len("define") : text.index(" {\n")] for name, text in definitions.items()
        }
        groups = [sorted(self._context.math_functions)]
        groups += [[f"@{f.name}" for f in functions] for functions in self._separate_groups]
        groups.append([name for name in definitions if not any(name in group for group in groups)])
        units = []
        for group in filter(None, groups):
            text = "\n".join(definitions[name] for name in group)
            external_names = sorted(set(_GLOBAL_NAME.findall(text)).difference(group))
            units.append("\n".join([*(declarations[name] for name in external_names), text]))
        return tuple(units)

    def compile_kernels(self) -> CompiledModule:
        """Return the kernels for this processor, by function name. Identical IR is compiled only once."""
        library = load_library(self.render_units())
        return CompiledModule(library, {f.name: f.signature for f in self._functions}, self.sizes)
