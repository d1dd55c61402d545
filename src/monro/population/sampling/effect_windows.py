"""Which of a subject's rows each effect acts on, so that one call can differentiate in several effects at once.

An occasion's effect acts on no row before its occasion, and its influence fades after it. Its *window* is the range of
rows in between. Effects whose windows do not overlap form a *group*: they are perturbed together, and each gets the
change in the rows of its own window. How slowly an effect fades sets the number of groups, not the occasions.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from monro.compiler import (
    Expr,
    FunctionBuilder,
    Index,
    ModuleBuilder,
    convert_to_expr,
    log,
    maximum,
    where,
)
from monro.optimisation.arrays import IntArray
from monro.population.problem.problem import Problem
from monro.population.sampling.exact_gradients import list_switches
from monro.population.sampling.kernel_builder import SamplerKernelBuilder

# A window ends where the effect's derivatives on all later rows have this fraction of the norm of those on every row.
# The omitted part of its gradient is of that relative size, and has a mean of zero over subjects.
_MAX_OMITTED_INFLUENCE = 1e-3


def find_occasion_rows(problem: Problem) -> IntArray:
    """Return (subjects, d, 2): the first of a subject's rows that each effect can act on, and its window's least stop.

    Both are 0 for an occasion that the subject does not have, or that begins after its last row.
    """
    table, parameterisation = problem.event_table, problem.parameterisation
    dataset, counts, d = table.dataset, problem.observation_counts[:, None], parameterisation.effect_count
    windows = np.zeros((len(counts), d, 2), np.int64)
    windows[:, :, 1] = counts
    if table.occasion_inputs:
        # For each row of the data set, the index among its subject's observed rows of the next one.
        ranks = (np.searchsorted(table.rows, np.arange(len(dataset))) - table.row_starts[dataset.subject])[:, None]
        first, last = np.tile(counts, table.input_count), np.zeros((len(counts), table.input_count), np.int64)
        np.minimum.at(first, (dataset.subject[:, None], table.occasion_indices), ranks)
        np.maximum.at(last, (dataset.subject[:, None], table.occasion_indices), ranks)
        # States carry an occasion's values on to the next row at least.
        stops = np.minimum(last + 1 + table.model.has_row_dependence, counts)
        # No derivative shows how long the states remember a jump.
        switch_symbols = table.model.dynamics.trace_inputs(list_switches(table.model) * table.model.has_row_dependence)
        inputs = parameterisation.input_indices[:d]
        jumping_inputs = inputs[[p.symbol in switch_symbols for p in parameterisation.active_parameters[:d]]]
        stops[:, jumping_inputs] = counts
        is_occasion = inputs >= len(table.model.parameters)
        windows[:, is_occasion] = (np.stack([first, stops], axis=2) * (first < counts)[:, :, None])[
            :, inputs[is_occasion]
        ]
    return windows


def emit_window_measurement(builder: SamplerKernelBuilder, stride: Expr) -> None:
    """Set `faded_row_counts` from the linearisation's scratch `jacobian`, whose rows have this `stride`."""
    f, arrays, d, n = builder.function, builder.arrays, builder.effect_count, builder.active_count
    row_count, terms_per_row = builder.count_rows(), builder.count_row_terms()
    with f.emit_for(d) as j:
        min_stop = arrays.occasion_rows[2 * (builder.subject * d + j) + 1]
        # An effect that has no influence at this point may have one at others, so it does not fade.
        max_influence = _MAX_OMITTED_INFLUENCE**2 * arrays.gauss_newton[j * (n + 1)]
        count, influence = f.create_variable(0, shared=True), f.create_variable(0.0, shared=True)
        with f.emit_loop():
            row = row_count - 1 - count.get()
            f.break_if(row < min_stop)
            with f.emit_for(row * terms_per_row, (row + 1) * terms_per_row) as term:
                influence.add(builder.scratch.jacobian[term * stride + j] ** 2)
            f.break_if(~(influence.get() < max_influence))
            count.add(1)
        arrays.faded_row_counts[j] = where(min_stop == 0, row_count, count.get())


def get_window(builder: SamplerKernelBuilder, effect: Index) -> tuple[Expr, Expr]:
    """Return the first row and the stop of an effect's window."""
    first = builder.arrays.occasion_rows[2 * (builder.subject * builder.effect_count + effect)]
    return first, builder.count_rows() - convert_to_expr(builder.arrays.faded_row_counts[effect], "int")


def add_group_assignment(module: ModuleBuilder) -> FunctionBuilder:
    """Write each effect's group, and each group's size, to the scratch. The groups that are not empty come first."""
    builder = SamplerKernelBuilder(module, "assign_groups")
    f, d, scratch = builder.function, builder.effect_count, builder.scratch
    with f.emit_for(d) as group:
        scratch.group_sizes[group] = scratch.group_stops[group] = 0.0
    with f.emit_for(d) as j:
        (first, stop), candidate = get_window(builder, j), f.create_variable(0, shared=True)
        with f.emit_loop():
            f.break_if((scratch.group_stops[candidate.get()] <= first) | (stop == 0))
            candidate.add(1)
        group = scratch.effect_groups[j] = candidate.get()
        scratch.group_stops[group] = maximum(scratch.group_stops[group], stop)
        scratch.group_sizes[group] = scratch.group_sizes[group] + 1
    return f


@contextmanager
def emit_member_loop(builder: SamplerKernelBuilder, group: Expr) -> Iterator[Expr]:
    f = builder.function
    with f.emit_for(builder.effect_count) as j, f.emit_if(builder.scratch.effect_groups[j] == group):
        yield j


def emit_baseline_copy(builder: SamplerKernelBuilder) -> None:
    """Keep the rows' log densities from the last call, which had the recording level `RECORD_DENSITIES`."""
    with builder.function.emit_for(2 * builder.count_rows()) as index:
        builder.scratch.baseline_densities.lanes[index] = builder.scratch.output.lanes[2 + index]


def compute_window_change(builder: SamplerKernelBuilder, effect: Expr, first_lane: Index = 0) -> Expr:
    """Return the change from the baseline in the log-likelihood of an effect's window.

    Lane i of the baseline is compared with lane `first_lane` + i of the last call.
    """
    f, baseline = builder.function, builder.scratch.baseline_densities.lanes
    latest = (builder.scratch.output + first_lane).lanes + 2
    change, sd_ratio = f.create_variable(0.0), f.create_variable(1.0)
    with f.emit_for(*get_window(builder, effect)) as row:
        change.add(latest[2 * row] - baseline[2 * row])
        sd_ratio.set(sd_ratio.get() * (latest[2 * row + 1] / baseline[2 * row + 1]))
    return change.get() - log(sd_ratio.get())
