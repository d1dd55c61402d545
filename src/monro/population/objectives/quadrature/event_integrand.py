"""The integrand of any model, from the event loop and its forward-mode derivatives."""

from __future__ import annotations

from functools import lru_cache
from typing import get_args

import numpy as np

from monro.compiler import (
    Buffer,
    CompileTarget,
    Expr,
    Kernel,
    ModuleBuilder,
    PointerTable,
    Value,
    compile_static_module,
    convert_to_expr,
    get_current_target,
    is_finite,
    lane_any,
    lane_sum,
    where,
)
from monro.kernels import SUBJECT_KERNEL_SIGNATURE, Tangents, compile_subject_kernel
from monro.optimisation.arrays import Array
from monro.population.objectives.quadrature.integrand import INTEGRAND_SIGNATURE, NEGLIGIBLE_WEIGHT, IntegrandFunction
from monro.population.objectives.quadrature.rules import BLOCK_SIZE
from monro.population.problem.problem import Problem, list_information_terms

_FUNCTION_NAMES: tuple[IntegrandFunction, ...] = get_args(IntegrandFunction)
# The integers that describe each function's subject kernel.
_FIELDS = ("address", "effect_count", "active_count", "input_count", "component_count", "record_width", "kernel_size")


class EventIntegrand:
    """An `Integrand` whose `curvatures` are the lower triangle of each subject's matrix."""

    is_log_concave = False

    def __init__(self, problem: Problem) -> None:
        self._problem, table, parameterisation = problem, problem.event_table, problem.parameterisation
        self._rows, self._columns = np.tril_indices(parameterisation.active_count)
        self._fields = np.zeros((len(_FUNCTION_NAMES), len(_FIELDS)), np.int64)
        arrays = [self._fields, table.pointer_table.addresses, parameterisation.input_indices, table.row_starts]
        self.data = PointerTable(arrays)
        self.curvature_size = len(table.dataset.ids) * len(self._rows)
        # Each function with the size of its workspace, and the subject kernel whose code it keeps alive.
        self._functions: dict[str, tuple[Kernel, int, object]] = {}

    def reload_covariates(self) -> None:
        """The kernels read the event table itself."""

    def get_function(self, name: IntegrandFunction) -> tuple[Kernel, int]:
        if name not in self._functions:
            with self._problem.compilation.measure_block():
                self._functions[name] = self._compile_function(name)
        return self._functions[name][:2]

    def _compile_function(self, name: IntegrandFunction) -> tuple[Kernel, int, object]:
        table, parameterisation = self._problem.event_table, self._problem.parameterisation
        d, n = parameterisation.effect_count, parameterisation.active_count
        pairs = tuple(zip(self._rows.tolist(), self._columns.tolist(), strict=True)) if name == "hessians" else ()
        tangents, lane_count = Tangents(0 if name == "values" else n, pairs), 1 if name == "linearised" else BLOCK_SIZE
        record = list_information_terms if name == "linearised" else None
        kernel = compile_subject_kernel(table, record, lane_count=lane_count, tangents=tangents)
        component_count, width, size = tangents.component_count, kernel.record_width, kernel.workspace_size
        fields = kernel.kernel.address, d, n, table.input_count, component_count, width, size
        self._fields[_FUNCTION_NAMES.index(name)] = fields
        row_count = table.input_count + 2 + width * int(self._problem.observation_counts.max())
        size += BLOCK_SIZE + row_count * component_count * lane_count
        return _compile_adapter(name, get_current_target()), size, kernel

    def sum_curvatures(self, curvatures: Array, subject_count: int) -> Array:
        total = np.zeros((self._problem.parameterisation.active_count,) * 2)
        sums = curvatures.reshape(len(self._problem.observation_counts), len(self._rows)).sum(axis=0)
        total[self._rows, self._columns] = total[self._columns, self._rows] = sums
        return total


class _AdapterBuilder:
    """Adds the function `name` of the integrand, which seeds and calls a subject kernel."""

    def __init__(self, module: ModuleBuilder, name: IntegrandFunction) -> None:
        self._f = f = module.add_function(name, **INTEGRAND_SIGNATURE)
        data, first = f.buffers["data"], _FUNCTION_NAMES.index(name) * len(_FIELDS)
        fields = [data.load_buffer(0, "int")[first + index] for index in range(len(_FIELDS))]
        self._address, self._d, self._n, input_count, self._components, self._record_width, kernel_size = fields
        self._input_indices = data.load_buffer(2, "int")
        self._inputs = (f.buffers["workspace"] + kernel_size).advance_to_cache_line().lanes
        self._out = self._inputs + input_count * self._components
        self._record = self._out + 2 * self._components
        self._pair_count = self._n * (self._n + 1) // 2
        self._curvatures = f.buffers["curvatures"] + f.scalars["subject"] * self._pair_count

        with f.emit_for(input_count) as index, f.emit_for(self._components) as component:
            self._inputs[index * self._components + component] = where(component == 0, f.buffers["inputs"][index], 0)
        if name != "values":
            with f.emit_for(self._n) as j:
                self._inputs[self._input_indices[j] * self._components + 1 + j] = 1.0
        if name in ("hessians", "linearised"):
            with f.emit_for(self._pair_count) as pair:
                self._curvatures[pair] = 0.0
        if name == "linearised":
            self._emit_linearised()
        else:
            with f.emit_for(f.scalars["block_count"]) as block:
                self._emit_block(name, block)

    def _call_kernel(self, effects: Buffer, recording: Value) -> None:
        f = self._f
        with f.emit_for(self._d) as j:
            index = self._input_indices[j]
            self._inputs[index * self._components] = f.buffers["inputs"][index] + effects[j]
        f.call_address(
            self._address,
            SUBJECT_KERNEL_SIGNATURE,
            event_table=f.buffers["data"].load_buffer(1, "int"),
            subject=f.scalars["subject"],
            lane_count=f.lane_count,
            inputs=self._inputs,
            settings=f.buffers["settings"],
            out=self._out,
            record=self._record,
            recording=convert_to_expr(recording, "int"),
            workspace=f.buffers["workspace"],
        )

    def _emit_block(self, name: IntegrandFunction, block: Expr) -> None:
        f, n, out, effects = self._f, self._n, self._f.buffers["out"].lanes, self._f.buffers["effects"].lanes
        if name == "values":
            self._call_kernel(effects + block * self._d, recording=0)
            out[block] = self._out[0]
            return
        weight = f.buffers["weights"].lanes[block]
        with f.emit_if(lane_any(weight > NEGLIGIBLE_WEIGHT)):
            self._call_kernel(effects + block * self._d, recording=0)
            with f.emit_for(n) as j:
                out[block * n + j] = self._out[1 + j]
            with f.emit_for(self._pair_count * int(name == "hessians")) as pair:
                terms = where(weight > NEGLIGIBLE_WEIGHT, weight * self._out[1 + n + pair], 0)
                self._curvatures[pair] = self._curvatures[pair] + lane_sum(terms)

    def _emit_linearised(self) -> None:
        f, d, n, curvatures, subject = self._f, self._d, self._n, self._curvatures, self._f.scalars["subject"]
        row_starts = f.buffers["data"].load_buffer(3, "int")
        self._call_kernel(f.buffers["effects"], recording=1)
        with f.emit_for((row_starts[subject + 1] - row_starts[subject]) * self._record_width // 2) as term:
            value = self._record + 2 * term * self._components
            with f.emit_for(n) as j, f.emit_for(j + 1) as k:
                pair, product = j * (j + 1) // 2 + k, value[1 + j] * (value[self._components] * value[1 + k])
                curvatures[pair] = curvatures[pair] + where(is_finite(product), product, 0)
        with f.emit_for(d) as j:
            f.buffers["out"][j] = self._out[1 + j]
            with f.emit_for(n) as k:
                pair = where(k < j, j * (j + 1) // 2 + k, k * (k + 1) // 2 + j)
                f.buffers["out"][d + j * n + k] = curvatures[pair]


def build_adapter_module(name: IntegrandFunction) -> ModuleBuilder:
    module = ModuleBuilder(1 if name == "linearised" else BLOCK_SIZE)
    _AdapterBuilder(module, name)
    return module


@lru_cache(maxsize=16)
def _compile_adapter(name: IntegrandFunction, target: CompileTarget) -> Kernel:
    return compile_static_module(build_adapter_module, name)[name]
