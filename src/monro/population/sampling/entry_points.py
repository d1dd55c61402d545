"""Compiled: the functions that Python calls, each over a range of units."""

from functools import cache
from typing import NamedTuple

from monro.compiler import (
    FLOATS,
    INTS,
    Buffer,
    CompileTarget,
    Expr,
    FunctionBuilder,
    Kernel,
    ModuleBuilder,
    compile_static_module,
    convert_to_expr,
    draw_bits,
)
from monro.population.sampling import differences, draws, effect_windows, mode_search
from monro.population.sampling.buffers import OCCASION_DRAW_ARGUMENTS
from monro.population.sampling.kernel_builder import SamplerKernelBuilder
from monro.population.sampling.occasion_draws import build_occasion_module


class _Subroutines(NamedTuple):
    update_proposal: FunctionBuilder
    draw_weighted: FunctionBuilder
    update_moments: FunctionBuilder
    resample: FunctionBuilder
    redraw_coordinate: FunctionBuilder
    linearise: FunctionBuilder
    run_line_search: FunctionBuilder
    compute_gradients: FunctionBuilder
    compute_second_differences: FunctionBuilder
    search_modes: FunctionBuilder


@cache
def compile_sampler(target: CompileTarget) -> dict[str, Kernel]:
    """Return the entry points by name. `target` is the current one, and keys the cache."""
    return compile_static_module(build_sampler_module)


@cache
def compile_occasion_sampler(target: CompileTarget) -> dict[str, Kernel]:
    """As `compile_sampler`, for the functions of `occasion_draws`."""
    return compile_static_module(build_occasion_module)


def build_sampler_module() -> ModuleBuilder:
    module = ModuleBuilder()
    resample, assign_groups = draws.add_resampling(module), effect_windows.add_group_assignment(module)
    subroutines = _Subroutines(
        update_proposal=draws.add_proposal_update(module),
        draw_weighted=draws.add_weighted_draws(module),
        update_moments=draws.add_moment_update(module),
        resample=resample,
        redraw_coordinate=draws.add_coordinate_redraw(module, resample),
        linearise=differences.add_linearisation(module),
        run_line_search=differences.add_line_search(module),
        compute_gradients=differences.add_gradients(module, assign_groups),
        compute_second_differences=differences.add_second_differences(module),
        search_modes=mode_search.add_mode_search(module, assign_groups),
    )
    _add_unit_loop(module, "advance_chains", _add_chain_update(module, subroutines))
    _add_unit_loop(module, "draw_importance_samples", _add_importance_sampling(module, subroutines))
    _add_unit_loop(module, "draw_weighted_samples", _add_weighted_sampling(module, subroutines))
    _add_unit_loop(module, "search_modes", _add_selective_mode_search(module, subroutines))
    return module


def _add_unit_loop(module: ModuleBuilder, name: str, body: FunctionBuilder) -> None:
    signature = {argument: kind for argument, kind in body.signature.items() if argument != "unit"}
    f = module.add_function(name, first=int, stop=int, **signature)
    arguments: dict[str, Expr | Buffer] = {**f.buffers, **f.scalars}
    with f.emit_for(f.scalars["first"], f.scalars["stop"]) as unit:
        f.call_function(body, unit=unit, **{argument: arguments[argument] for argument in signature})


def _derive_unit_key(builder: SamplerKernelBuilder) -> Expr:
    return draw_bits(0, builder.function.scalars["key"], builder.arrays.stream_index[builder.unit])


def _add_chain_update(module: ModuleBuilder, subroutines: _Subroutines) -> FunctionBuilder:
    """Apply a `ChainUpdate`, whose fields are the arguments."""
    counts = dict.fromkeys(("key", "newton_steps", "markov_steps", "redraw_steps", "linearises_state"), int)
    builder = SamplerKernelBuilder(module, "advance_unit", {**counts, "forgetting_factor": float})
    f, call, arrays, key = builder.function, builder.call_function, builder.arrays, _derive_unit_key(builder)
    with f.emit_for(f.scalars["newton_steps"]):
        call(subroutines.linearise, point=arrays.mode)
        call(subroutines.run_line_search, point=arrays.mode)
    with f.emit_if((f.scalars["newton_steps"] > 0) & (builder.span_address != 0)):
        builder.call_address(builder.span_address, {})
    with f.emit_for(f.scalars["markov_steps"]) as step:
        with f.emit_if((step < f.scalars["redraw_steps"]) & (builder.effect_count > 0)):
            call(subroutines.redraw_coordinate, key=draw_bits(key, 2 * step))
        call(subroutines.update_proposal)
        call(subroutines.draw_weighted, key=draw_bits(key, 2 * step + 1), block_count=1, is_markov=1)
        call(subroutines.update_moments, weight=1, forgetting_factor=f.scalars["forgetting_factor"])
        call(subroutines.resample, key=draw_bits(key, 2 * step + 1), block_count=1)
        draws.update_chain_state(builder)
    with f.emit_if(f.scalars["linearises_state"] != 0):
        call(subroutines.linearise, point=arrays.chain_state)
        call(subroutines.run_line_search, point=arrays.chain_state)
    return f


def _add_importance_sampling(module: ModuleBuilder, subroutines: _Subroutines) -> FunctionBuilder:
    """Draw independent importance samples, and write the arrays of a `SampleBatch` that begins at `first_unit`."""
    counts = dict.fromkeys(
        ("key", "block_count", "detail", "difference_interval", "direction_count", "is_final", "first_unit"), int
    )
    outputs = dict.fromkeys(("summaries", "samples", "directions", "second_differences"), FLOATS)
    builder = SamplerKernelBuilder(module, "sample_unit", {**counts, "offsets": INTS, **outputs})
    f, call, unit_key = builder.function, builder.call_function, _derive_unit_key(builder)
    d, n, q = builder.effect_count, builder.active_count, f.scalars["direction_count"]
    block_count, detail, interval = f.scalars["block_count"], f.scalars["detail"], f.scalars["difference_interval"]
    index = builder.unit - f.scalars["first_unit"]
    first = f.buffers["offsets"][index]
    with f.emit_for(first, f.buffers["offsets"][index + 1]) as replicate:
        key = draw_bits(unit_key, replicate - first)
        call(subroutines.update_proposal)
        with f.emit_if((builder.arrays.occasion_span[0] > 0) & (builder.count_local_proposals() == 0)):
            builder.call_address(
                builder.occasion_draw_address, OCCASION_DRAW_ARGUMENTS, key=key, block_count=block_count
            )
        with f.emit_else():
            call(subroutines.draw_weighted, key=key, block_count=block_count, is_markov=0)
        with f.emit_if((f.scalars["is_final"] == 0) | (replicate + 1 < f.buffers["offsets"][index + 1])):
            call(subroutines.update_moments, weight=block_count, forgetting_factor=1.0)
        with f.emit_for(3) as j:
            f.buffers["summaries"][3 * replicate + j] = builder.scratch.summary[j]
        with f.emit_if(detail > 0):
            sample = f.buffers["samples"] + replicate * (d + n) * f.lane_count
            call(subroutines.resample, key=key, block_count=convert_to_expr(builder.scratch.summary[3], "int"))
            with f.emit_for(d) as j:
                sample.lanes[j] = builder.scratch.resampled.lanes[j]
            with f.emit_if(detail > 1):
                call(subroutines.compute_gradients, key=draw_bits(key, -1), output=sample + d * f.lane_count)
            with f.emit_if((interval > 0) & ((replicate - first) % interval == 0)):
                call(
                    subroutines.compute_second_differences,
                    direction_count=q,
                    directions=f.buffers["directions"] + index * q * n,
                    output=f.buffers["second_differences"] + replicate * q * q,
                )
    return f


def _add_weighted_sampling(module: ModuleBuilder, subroutines: _Subroutines) -> FunctionBuilder:
    """Write one importance sample per unit from `first_unit`, as `Sampler.draw_weighted_samples` returns it."""
    counts = dict.fromkeys(("key", "block_count", "first_unit"), int)
    builder = SamplerKernelBuilder(module, "weight_unit", {**counts, "samples": FLOATS, "log_mean_weights": FLOATS})
    f, d, scratch = builder.function, builder.effect_count, builder.scratch
    block_count, index = f.scalars["block_count"], builder.unit - f.scalars["first_unit"]
    builder.call_function(subroutines.update_proposal)
    builder.call_function(
        subroutines.draw_weighted, key=_derive_unit_key(builder), block_count=block_count, is_markov=0
    )
    f.buffers["log_mean_weights"][index] = scratch.summary[0]
    sample = f.buffers["samples"].lanes + index * (d + 1) * block_count
    with f.emit_for(block_count) as block:
        with f.emit_for(d) as j:
            sample[j * block_count + block] = scratch.draws.lanes[block * d + j]
        sample[d * block_count + block] = scratch.weights.lanes[block]
    return f


def _add_selective_mode_search(module: ModuleBuilder, subroutines: _Subroutines) -> FunctionBuilder:
    """Search the modes of each unit that `is_selected`, and write `reports`, which begin at `first_unit`."""
    signature = {"key": int, "first_unit": int, "is_selected": INTS, "reports": FLOATS}
    builder = SamplerKernelBuilder(module, "search_unit", signature)
    f, row_count = builder.function, mode_search.count_report_rows(builder.effect_count)
    with f.emit_if(f.buffers["is_selected"][builder.unit] != 0):
        builder.call_function(subroutines.update_proposal)
        report = f.buffers["reports"].lanes + (builder.unit - f.scalars["first_unit"]) * row_count
        builder.call_function(subroutines.search_modes, key=_derive_unit_key(builder), output=report)
    return f
