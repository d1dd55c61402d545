"""The log-likelihood's exact gradient at each draw, from one pass of the derivative kernel."""

from __future__ import annotations

from monro.compiler import (
    FLOATS,
    Expr,
    FunctionBuilder,
    ModuleBuilder,
    is_finite,
    sort_topologically,
    where,
)
from monro.kernels import SUBJECT_KERNEL_SIGNATURE, EventTable
from monro.kernels.dose_timing import list_timing_formulas
from monro.models import Model
from monro.models.continuous import ContinuousModel
from monro.models.expression_tree import collect_expressions
from monro.population.sampling.kernel_builder import SamplerKernelBuilder


def list_switches(model: Model) -> list[Expr]:
    """Return the conditions and floors in the model's formulas."""
    return [node for node in sort_topologically(model.formulas) if node.kind == "bool" or node.op == "floor"]


def may_jump(event_table: EventTable) -> bool:
    """Return whether the likelihood may be discontinuous in a parameter, which no derivative would show."""
    model, states = event_table.model, event_table.model.dynamics.states
    switches = list_switches(model)
    for index, state in enumerate(states):
        switches += list_timing_formulas(state, is_infused=False) * (index in event_table.features.dosed_states)
    switches += collect_expressions(
        tuple(x.truncated_below for x in model.observation_models if isinstance(x, ContinuousModel))
    )
    varying_symbols = {parameter.symbol for parameter in model.parameters} | {state.symbol for state in states}
    return not varying_symbols.isdisjoint(model.dynamics.trace_inputs(switches))


def add_exact_gradients(module: ModuleBuilder) -> FunctionBuilder:
    """Write the derivative in each independent input, at the subject kernel's current inputs, to `output`."""
    builder = SamplerKernelBuilder(module, "compute_exact_gradients", {"output": FLOATS})
    f, arrays, scratch, m = builder.function, builder.arrays, builder.scratch, builder.independent_count
    inputs, out = scratch.tangent_inputs.lanes, scratch.tangent_output.lanes
    # The seeds of the directions never change, and the other components stay zero.
    with f.emit_for(builder.input_count) as index:
        inputs[index * (m + 1)] = scratch.lane_inputs.lanes[index]
    with f.emit_for(m) as index:
        inputs[arrays.input_indices[arrays.basis_order[index]] * (m + 1) + 1 + index] = 1.0
    f.call_address(
        builder.tangent_kernel_address,
        SUBJECT_KERNEL_SIGNATURE,
        event_table=arrays.event_table,
        subject=builder.subject,
        lane_count=f.lane_count,
        inputs=scratch.tangent_inputs,
        settings=arrays.settings,
        out=scratch.tangent_output,
        record=scratch.record,
        recording=0,
        workspace=scratch.kernel_workspace,
    )
    is_feasible = is_finite(out[0])
    with f.emit_for(m) as index:
        derivative = out[1 + index]
        f.buffers["output"].lanes[arrays.basis_order[index]] = where(is_feasible & is_finite(derivative), derivative, 0)
    return f
