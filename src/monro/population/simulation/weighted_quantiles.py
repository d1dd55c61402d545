"""Compiled: quantiles of weighted samples, by an interpolation search that needs no sort."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from monro.compiler import (
    FLOATS,
    INTS,
    LANE_INDEX,
    Buffer,
    CompileTarget,
    Expr,
    FunctionBuilder,
    Kernel,
    ModuleBuilder,
    convert_to_expr,
    extract_lane,
    get_current_target,
    lane_any,
    lane_max,
    lane_min,
    lane_sum,
    log,
    maximum,
    minimum,
    sqrt,
    where,
)
from monro.kernels.workspace import select_max
from monro.population.simulation.array_types import FloatArray, IntArray

_LANE_COUNT = 8
# The pivot is at least this fraction of the bracket from either end, so that a skewed sample does not stall the search.
_MIN_PIVOT_FRACTION = 0.1
# The whole sample is read until a bracket has this fraction of the weight, for this many passes at most.
_BRACKET_WEIGHT, _MAX_PASS_COUNT = 0.03, 8
# The quantiles that share those passes, one in each lane.
_GROUP_SIZE = 3


class _Sample(NamedTuple):
    values: Buffer
    weights: Buffer
    block_count: Expr


class _Summary(NamedTuple):
    total: Expr  # Of the weights.
    smallest: Expr
    largest: Expr
    mean: Expr
    sd: Expr


def _build_quantile_module() -> ModuleBuilder:
    module = ModuleBuilder(_LANE_COUNT)
    f = module.add_function(
        "compute_quantiles",
        **dict.fromkeys(("row_count", "block_count", "probability_count"), int),
        **dict.fromkeys(("values", "weights", "probabilities", "scratch", "out"), FLOATS),
        **dict.fromkeys(("weight_rows", "block_indices"), INTS),
    )
    row_count, block_count = f.scalars["row_count"], f.scalars["block_count"]
    with f.emit_for(row_count) as row:
        values = f.buffers["values"].lanes + row * block_count
        sample = _Sample(values, f.buffers["weights"].lanes + f.buffers["weight_rows"][row] * block_count, block_count)
        summary = _summarise_sample(f, sample)
        targets = f.buffers["probabilities"].lanes[0] * summary.total
        bracket = _find_brackets(f, sample, summary, targets)
        with f.emit_for(f.scalars["probability_count"]) as index:
            target, low, high, low_weight = (extract_lane(x, index) for x in (targets, *bracket))
            quantile = _find_quantile(f, _select_values(f, sample, low, high), target - low_weight)
            f.buffers["out"][index * row_count + row] = where(summary.total > 0, quantile, math.nan)
    return module


def _summarise_sample(f: FunctionBuilder, sample: _Sample) -> _Summary:
    """The mean and the SD only guide the search, and may be NaN."""
    smallest, largest, *sums = (f.create_variable(x) for x in (math.inf, -math.inf, 0.0, 0.0, 0.0))
    with f.emit_for(sample.block_count) as block:
        value = sample.values[block]
        weight = where(value <= math.inf, sample.weights[block], 0)
        for variable, term in zip(sums, (weight, weight * value, weight * value * value), strict=True):
            variable.add(term)
        smallest.set(where(value < smallest.get(), value, smallest.get()))
        largest.set(where(value > largest.get(), value, largest.get()))
    total, value_sum, square_sum = (lane_sum(variable.get()) for variable in sums)
    mean = value_sum / total
    return _Summary(total, lane_min(smallest.get()), lane_max(largest.get()), mean, sqrt(square_sum / total - mean**2))


def _find_brackets(f: FunctionBuilder, sample: _Sample, summary: _Summary, target: Expr) -> tuple[Expr, Expr, Expr]:
    """Return, by lane, `low`, which is under the quantile or NaN, `high`, which is not, and the weight up to `low`.

    The search takes secant steps in the logit of the cumulative weight, from a logistic distribution's line.
    """
    total = summary.total
    low, high, low_weight, high_weight, previous, previous_logit, slope = (
        f.create_variable(x)
        for x in (math.nan, summary.largest, 0.0, total, summary.mean, 0.0, summary.sd * (math.sqrt(3) / math.pi))
    )
    with f.emit_for(_MAX_PASS_COUNT) as index:
        below, above = target - low_weight.get(), high_weight.get() - target
        f.break_if(~lane_any(below + above > _BRACKET_WEIGHT * total))
        # Aiming past the target makes both ends approach it.
        aim = target + minimum(select_max(above, below) / 2, _BRACKET_WEIGHT / 4 * total) * where(above > below, 1, -1)
        pivot = previous.get() + slope.get() * (log(aim / (total - aim)) - previous_logit.get())
        start = select_max(low.get(), summary.smallest)
        pivot = where((pivot > start) & (pivot < high.get()), pivot, start / 2 + high.get() / 2)
        pivot = f.emit_value(where(pivot < high.get(), pivot, low.get()))  # After rounding or an infinity.
        sums = [f.create_variable(0.0) for _ in range(_GROUP_SIZE)]
        with f.emit_for(sample.block_count) as block:
            values, weights = sample.values[block], sample.weights[block]
            for lane, variable in enumerate(sums):
                variable.add(where(values <= extract_lane(pivot, lane), weights, 0))
        weight = convert_to_expr(0.0)
        for lane, variable in enumerate(sums):
            weight = where(lane <= LANE_INDEX, lane_sum(variable.get()), weight)
        for lower, upper, value in ((low, high, pivot), (low_weight, high_weight, weight)):
            lower.set(where(weight > target, lower.get(), value))
            upper.set(where(weight > target, value, upper.get()))
        logit = log(weight / (total - weight))
        slope.set(where(index > 0, (pivot - previous.get()) / (logit - previous_logit.get()), slope.get()))
        previous.set(pivot)
        previous_logit.set(logit)
    return low.get(), high.get(), low_weight.get()


def _select_values(f: FunctionBuilder, sample: _Sample, low: Expr, high: Expr) -> _Sample:
    """Copy the blocks that have a value over `low` and up to `high` to the scratch, with NaN for the other values."""
    indices, count = f.buffers["block_indices"], f.create_variable(0, shared=True)
    with f.emit_for(sample.block_count) as block:
        indices[count.get()] = block
        count.add(convert_to_expr(lane_any(~(sample.values[block] <= low) & (sample.values[block] <= high)), "int"))
    values, weights = f.buffers["scratch"].lanes, f.buffers["scratch"].lanes + sample.block_count
    with f.emit_for(count.get()) as index:
        value, weights[index] = sample.values[indices[index]], sample.weights[indices[index]]
        values[index] = where(~(value <= low) & (value <= high), value, math.nan)
    return _Sample(values, weights, count.get())


def _find_quantile(f: FunctionBuilder, sample: _Sample, target: Expr) -> Expr:
    """Return the smallest value whose cumulative weight exceeds `target`."""
    total, first, last, _, _ = _summarise_sample(f, sample)
    # The quantile is one of the values from `low` to `high`, whose cumulative weight spans the other two.
    low, high, low_weight, high_weight = (f.create_variable(x, shared=True) for x in (first, last, 0.0, total))
    with f.emit_for(sample.block_count * _LANE_COUNT):
        f.break_if(low.get() >= high.get())
        fraction = (target - low_weight.get()) / (high_weight.get() - low_weight.get())
        fraction = minimum(maximum(fraction, _MIN_PIVOT_FRACTION), 1 - _MIN_PIVOT_FRACTION)
        pivot = low.get() + fraction * (high.get() - low.get())
        pivot = f.emit_value(where(pivot < high.get(), pivot, low.get()))  # After rounding or an infinity.
        sums, below, above = (f.create_variable(x) for x in (0.0, -math.inf, math.inf))
        with f.emit_for(sample.block_count) as block:
            value = sample.values[block]
            sums.add(where(value <= pivot, sample.weights[block], 0))
            lower, upper = where(value <= pivot, value, -math.inf), where(value <= pivot, math.inf, value)
            below.set(where(lower > below.get(), lower, below.get()))
            above.set(where(upper < above.get(), upper, above.get()))
        weight = lane_sum(sums.get())
        is_below = weight > target
        low.set(where(is_below, low.get(), lane_min(above.get())))
        high.set(where(is_below, lane_max(below.get()), high.get()))
        low_weight.set(where(is_below, low_weight.get(), weight))
        high_weight.set(where(is_below, weight, high_weight.get()))
    return high.get()


@cache
def _compile_kernel(target: CompileTarget) -> Kernel:
    """`target` is the current one, and keys the cache."""
    return _build_quantile_module().compile_kernels()["compute_quantiles"]


def compute_weighted_quantiles(
    values: FloatArray, weights: FloatArray, weight_rows: IntArray, probabilities: Sequence[float]
) -> FloatArray:
    """Return (probabilities, rows): the smallest of each row's `values` whose cumulative weight exceeds a probability.

    Row i has the weights `weights[weight_rows[i]]`. NaN is ignored. The quantiles of counts are integers.
    """
    if padding := -values.shape[1] % _LANE_COUNT:
        values, weights = (np.pad(x, ((0, 0), (0, padding)), constant_values=np.nan) for x in (values, weights))
    quantiles = np.empty((len(probabilities), len(values)))
    for first in range(0, len(probabilities), _GROUP_SIZE):
        group = list(probabilities[first : first + _GROUP_SIZE])
        _compile_kernel(get_current_target())(
            row_count=len(values),
            block_count=values.shape[1] // _LANE_COUNT,
            probability_count=len(group),
            values=np.ascontiguousarray(values, float),
            weights=np.ascontiguousarray(weights),
            probabilities=np.array(group + group[-1:] * _LANE_COUNT),
            scratch=np.empty(2 * values.shape[1]),
            out=quantiles[first:],
            weight_rows=np.ascontiguousarray(weight_rows, np.int64),
            block_indices=np.empty(values.shape[1] // _LANE_COUNT, np.int64),
        )
    return quantiles
