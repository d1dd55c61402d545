"""Reduces the rows of a regression to sufficient statistics, which are a table of fewer rows for the same kernel.

Where the mean is a sum of columns of data times functions of the parameters, an orthogonal transformation of the rows
that share a residual SD (a *stratum*) changes no likelihood. A subject then needs one row per column; and in the sum
over subjects only one per effect, since the rows on which the slopes have become 0 can be pooled.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from monro.compiler import (
    FLOATS,
    INTS,
    AffineForm,
    CompileTarget,
    Expr,
    Kernel,
    ModuleBuilder,
    Tensor,
    allocate_aligned_zeros,
    compile_static_module,
    emit_contraction,
    emit_einsum,
    evaluate_graph,
    find_affine_form,
    find_symbols,
    is_constant,
    make_constant,
    make_symbol,
    sort_topologically,
    sqrt,
    sum_terms,
    where,
)
from monro.optimisation.arrays import Array, IntArray
from monro.population.objectives.closed_form.row_model import COUNT, RESPONSE, RowModel
from monro.population.objectives.closed_form.table import LANE_COUNT, LaneTable

# The index of a row's stratum, or -1 on a row that only fills a lane.
STRATUM = make_symbol("<stratum>")
# A column with a smaller squared norm is left as it is, because the reciprocal would overflow.
_MIN_SQUARED_NORM = 1e-290


class Design:
    """`model` is the given one in the columns `COUNT`, `STRATUM`, the slopes, the other regressors and `RESPONSE`.

    `scales` are the functions of the parameters that the residual SD is proportional to, one per stratum.
    """

    def __init__(self, source_model: RowModel, mean_form: AffineForm, sd_form: AffineForm) -> None:
        terms = {factor: x for factor, x in mean_form.items() if factor is not None}
        slope_indices = {slope: index for index, slope in enumerate(source_model.slopes)}
        regressors = [*source_model.slopes, *(x for x in dict.fromkeys(terms.values()) if x not in slope_indices)]
        symbols = [make_symbol(f"<regressor {index}>") for index in range(len(regressors))]
        regressor_symbols = dict(zip(regressors, symbols, strict=True))
        regressor_symbols |= {x: symbols[index] for x, index in slope_indices.items()}
        self._formulas = [*regressors, RESPONSE - mean_form.get(None, 0.0)]
        sd_terms = {make_constant(1) if x is None else x: y for x, y in sd_form.items() if not is_constant(y, 0)}
        self.scales, self._weights = list(sd_terms), list(sd_terms.values())
        sd = self.scales[0]
        for index, scale in enumerate(self.scales[1:], 1):
            sd = where(index == STRATUM, scale, sd)
        mean = sum_terms(factor * regressor_symbols[regressor] for factor, regressor in terms.items())
        columns = (COUNT, STRATUM, *symbols, RESPONSE)
        self.model = RowModel(
            source_model.layout, columns, mean, columns[2 : 2 + len(source_model.slopes)], sd, STRATUM >= 0
        )

    @np.errstate(all="ignore")
    def compute_columns(self, values: Mapping[Expr, Array], rows: IntArray) -> tuple[list[Array], Array] | None:
        """Return the columns after `COUNT`, and the weight that each row was divided by, from the symbols' `values`.

        Return None if one of `rows` has an SD that is not proportional to one of `scales`.
        """
        shape, count = values[RESPONSE].shape, len(self.scales)
        results = evaluate_graph([*self._weights, *self._formulas], values)
        weights, columns = np.abs(np.array(np.broadcast_arrays(*results[:count]))), results[count:]
        weight = weights.sum(axis=0)
        if weight.ndim or weight != 1:
            columns = [column / weight for column in columns]
        is_valid = ((weights != 0).sum(axis=0) == 1) & np.isfinite(weight)
        if not (is_valid[rows] if weight.ndim else is_valid).all():
            return None
        strata = weights.argmax(axis=0).astype(float)
        return [x if x.ndim else np.full(shape, x) for x in (strata, *columns)], weight


@lru_cache(maxsize=64)
def find_design(model: RowModel) -> Design | None:
    """Return the design if the slopes are data, and the mean and the SD are sums of data times functions of inputs."""
    if set(find_symbols(model.slopes)) & set(model.free_inputs):
        return None
    mean_form = find_affine_form(model.mean, model.free_inputs) or _separate_data(model, model.mean)
    sd_form = _separate_data(model, model.sd)
    if mean_form is None or sd_form is None or all(is_constant(x, 0) for x in sd_form.values()):
        return None
    return Design(model, mean_form, sd_form)


def _separate_data(model: RowModel, formula: Expr) -> AffineForm | None:
    """Return `formula` as an affine function of its largest parts that have free inputs and no column."""
    has_column, has_input = set(model.columns), set(model.free_inputs)
    for node in (nodes := sort_topologically([formula])):
        for dependants in (has_column, has_input):
            if not dependants.isdisjoint(node.args):
                dependants.add(node)
    return find_affine_form(formula, [node for node in nodes if node in has_input and node not in has_column])


def reduce_table(kernel: Kernel, table: LaneTable, stratum_count: int, own_count: int) -> LaneTable:
    """Triangularise a `Design`'s `table`. A unit keeps `own_count` rows per stratum, and the others are pooled.

    If any are pooled, they are a last block, and only the sum over the units has a meaning.
    """
    block_count, column_count = len(table.units), len(table.values) - 2
    own_rows, pooled_rows = stratum_count * own_count, stratum_count * (column_count - own_count)
    values = np.zeros((len(table.values), block_count * own_rows + pooled_rows, LANE_COUNT))
    kernel(
        values=table.values,
        block_starts=table.block_starts,
        block_count=block_count,
        stratum_count=stratum_count,
        column_count=column_count,
        own_count=own_count,
        out=values,
        out_row_count=values.shape[1],
        workspace=allocate_aligned_zeros(column_count * table.max_row_count * LANE_COUNT),
    )
    block_starts = np.arange(block_count + 1) * own_rows
    if not pooled_rows:
        return LaneTable(values, block_starts, table.units, table.unit_count)
    return LaneTable(
        values, np.append(block_starts, values.shape[1]), np.zeros((block_count + 1, LANE_COUNT), np.int64), 0
    )


@lru_cache(maxsize=4)
def compile_reduction(target: CompileTarget) -> Kernel:
    """Return the kernel of `reduce_table` for the current `target`. It serves every model."""
    return compile_static_module(build_reduction_module)["reduce"]


def build_reduction_module() -> ModuleBuilder:
    module = ModuleBuilder(LANE_COUNT)
    f = module.add_function(
        "reduce",
        block_starts=INTS,
        **dict.fromkeys(("values", "out", "workspace"), FLOATS),
        **dict.fromkeys(("block_count", "stratum_count", "column_count", "own_count", "out_row_count"), int),
    )
    block_count, stratum_count, column_count, own_count, out_row_count = f.scalars.values()
    starts = f.buffers["block_starts"]
    table = Tensor.create_contiguous(f.buffers["values"].lanes, 2 + column_count, starts[block_count])
    out = Tensor.create_contiguous(f.buffers["out"].lanes, 2 + column_count, out_row_count)
    with f.emit_for(block_count) as block, f.emit_for(stratum_count) as stratum:
        rows, count = table[:, starts[block] : starts[block + 1]], f.create_variable(0.0)
        columns = Tensor.create_contiguous(f.buffers["workspace"].lanes, column_count, rows.shape[1])
        with f.emit_for(rows.shape[1]) as row:
            is_member = rows.get(1, row) == stratum
            count.add(where(is_member, rows.get(0, row), 0.0))
            with f.emit_for(column_count) as index:
                columns.set(where(is_member, rows.get(2 + index, row), 0.0), index, row)
        first_own = (block * stratum_count + stratum) * own_count
        first_pooled = block_count * stratum_count * own_count + stratum * (column_count - own_count) - own_count
        with f.emit_for(column_count) as index:
            # Householder's reflection moves the column into the diagonal of this row, which stays positive.
            pivot, vector = out[:, where(index < own_count, first_own, first_pooled) + index], columns[index]
            diagonal = pivot.get(2 + index)
            norm = sqrt(diagonal * diagonal + emit_contraction(f, "j,j", vector, vector))
            head = diagonal + norm
            scale = where(norm * head < _MIN_SQUARED_NORM, 0.0, 1 / (norm * head))
            pivot.add(where(index == column_count - 1, count.get(), 0.0), 0)
            pivot.set(stratum, 1)
            pivot.set(norm, 2 + index)
            with f.emit_for(index + 1, column_count) as other:
                value = pivot.get(2 + other)
                component = (head * value + emit_contraction(f, "j,j", vector, columns[other])) * scale
                pivot.set(component * head - value, 2 + other)
                emit_einsum(f, "j->j", vector, out=columns[other], scale=-component, accumulate=True)
    return module
