"""Builds the module of a subject kernel: the event loop in passes over the lanes, and a loop over subjects."""

from monro.compiler import FLOATS, INTS, LANE_COUNT, ModuleBuilder
from monro.kernels.dosing.schedules import SLOTS_PER_SCHEDULE
from monro.kernels.event_loop.builder import ALIGNMENT_PADDING, EventLoopBuilder
from monro.kernels.event_loop.interface import KernelKey
from monro.kernels.lowering import lower_dynamics
from monro.kernels.ode_structure import analyse_ode_system

_TANGENT_PASS_WIDTH = 8
_MIN_NARROW_TANGENT_STATES = 4  # Integrated states, from which one AVX2 register per value runs as fast as two.
_HALF_WIDTH_SIZE, _QUARTER_WIDTH_SIZE = 6, 18  # In linear states.


def _choose_pass_width(key: KernelKey) -> int:
    """Narrower passes spill fewer registers, wait less for the slowest lane, and compile faster."""
    structure = analyse_ode_system(lower_dynamics(key.model, key.features.switched_states))
    if key.tangents.count:
        is_large = key.tangents.order > 1 or len(structure.integrated_states) >= _MIN_NARROW_TANGENT_STATES
        return _TANGENT_PASS_WIDTH // 2 if is_large and not key.target.has_avx512 else _TANGENT_PASS_WIDTH
    width = LANE_COUNT if key.target.has_avx512 else LANE_COUNT // 2
    # An integrated state needs about three times the registers of a linear one.
    integrated_size = 3 * len(structure.integrated_states)
    if integrated_size >= _QUARTER_WIDTH_SIZE:
        return width // 4
    return width // 2 if integrated_size + len(structure.linear_states) >= _HALF_WIDTH_SIZE else width


def build_subject_module(key: KernelKey) -> ModuleBuilder:
    """Return the module. Its `sizes` are in floats: the workspace without dose schedules, and each schedule."""
    pass_count = max(key.lane_count // _choose_pass_width(key), 1)
    module, row_size = ModuleBuilder(key.lane_count // pass_count), key.lane_count * key.tangents.component_count
    builder = EventLoopBuilder(
        module,
        key.model,
        key.features,
        key.outputs,
        key.record_width,
        pass_count,
        key.tangents,
        key.is_resumable,
        key.exposure,
    )
    f = module.add_function(
        "run_subjects",
        event_table=INTS,
        row_starts=INTS,
        **dict.fromkeys(("first", "stop", "input_count", "recording"), int),
        **dict.fromkeys(("inputs", "settings", "out", "record", "workspace"), FLOATS),
    )
    buffers, scalars = f.buffers, f.scalars
    workspace_stride = pass_count * builder.compute_pass_stride(buffers["event_table"])
    with f.emit_for(scalars["first"], scalars["stop"]) as subject:
        f.call_function(
            builder.function,
            subject=subject,
            lane_count=key.lane_count,
            inputs=buffers["inputs"] + subject * scalars["input_count"] * row_size,
            out=buffers["out"] + subject * (2 * row_size),
            record=buffers["record"] + buffers["row_starts"][subject] * (key.record_width * row_size),
            recording=scalars["recording"],
            workspace=buffers["workspace"] + subject * workspace_stride,
            **{name: buffers[name] for name in ("event_table", "settings")},
        )
    slot_size, workspace_count = module.lane_count * key.tangents.component_count, pass_count if key.is_resumable else 1
    module.sizes["workspace"] = workspace_count * (builder.slot_count * slot_size + ALIGNMENT_PADDING)
    module.sizes["schedule"] = workspace_count * SLOTS_PER_SCHEDULE * slot_size
    if builder.adjoints:
        f = module.add_function("propagate_adjoints", memory=FLOATS)
        builder.adjoints.emit_reverse_sweep(f, f.buffers["memory"])
        module.sizes["record"] = builder.adjoints.max_record_size
    return module
