"""The integrand of a model without states. All nodes share a row's design, and matrix products give the Hessian."""

from __future__ import annotations

from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from monro.compiler import (
    Expr,
    Kernel,
    PointerTable,
    evaluate_graph,
    get_current_target,
)
from monro.kernels import EventTable
from monro.kernels.carried_values import compute_carried_values
from monro.models.columns import CENSORED, DV, LIMIT, SD_FLOOR, TIME
from monro.optimisation.arrays import Array
from monro.population.objectives.quadrature.integrand import IntegrandFunction
from monro.population.objectives.quadrature.row_kernels import PREVIOUS_TIME, RowModelKey, build_row_model
from monro.population.problem.problem import Problem

# Concavity is tested on this many rows, at this many values of the predictors, spread over these scales.
_PROBED_ROW_COUNT, _PROBE_COUNT, _PROBE_SCALES = 16, 32, (0.1, 12.0)
_ROUNDING = 1e-7
# A probability with a logarithm in this range may be 1 - p, of which few digits are left.
_COMPLEMENT_RANGE = (-38.0, -20.0)
# Matrix products take about this many numbers at a time, which stay in the cache.
_CHUNK_SIZE = 32_000
# The rows of fewer than this fraction of the subjects are copied first.
_MAX_GATHERED_FRACTION = 0.25


class RowIntegrand:
    """The `Integrand` of a problem that `has_independent_rows`."""

    def __init__(self, problem: Problem) -> None:
        self._problem, table, parameterisation = problem, problem.event_table, problem.parameterisation
        model, sample_types = table.model, table.features.sample_types
        codes = 2 * table.endpoint + (table.dataset.censored[table.rows] != 0)
        self._types = np.searchsorted([2 * endpoint + censored for endpoint, censored in sample_types], codes)
        inputs = tuple(parameterisation.input_indices.tolist())
        # A design column may be infinite where the formula is not, as in exp(b * log(DOSE)).
        for merges_terms in (True, False):
            with problem.compilation.measure_block():
                d, target = parameterisation.effect_count, get_current_target()
                key = RowModelKey(model.structure(), sample_types, inputs, d, merges_terms, target, model)
                self._model = build_row_model(key)
            self._matrix = np.empty((len(self._model.columns), len(table.rows)))
            self.reload_covariates()
            limits = accumulate(map(len, self._model.designs), initial=0)
            self._designs = [self._matrix[first:stop] for first, stop in pairwise(limits)]
            if all(np.isfinite(design).all() for design in self._designs):
                break
        self._blocks = [
            np.ix_(list(self._model.designs[k]), list(self._model.designs[m])) for k, m in self._model.pairs
        ]
        self.data = PointerTable([table.row_starts, self._types, self._matrix, np.array([len(table.rows)])])
        self.curvature_size = len(self._model.pairs) * len(table.rows)
        with problem.compilation.measure_block():
            self._kernels = self._model.kernels

    def reload_covariates(self) -> None:
        values, formulas = _read_symbols(self._problem.event_table), self._model.response_formulas
        if formulas:
            responses, indices = np.unique(values[DV], return_inverse=True)
            values |= zip(formulas, (x[indices] for x in evaluate_graph(formulas, {DV: responses})), strict=True)
        for index, column in enumerate(evaluate_graph(self._model.columns, values)):
            self._matrix[index] = column

    def get_function(self, name: IntegrandFunction) -> tuple[Kernel, int]:
        return self._kernels[name], 0

    def sum_curvatures(self, curvatures: Array, subject_count: int) -> Array:
        n, weights = self._problem.parameterisation.active_count, curvatures.reshape(-1, len(self._types))
        total, designs = np.zeros((n, n)), self._designs
        if subject_count < _MAX_GATHERED_FRACTION * len(self._problem.observed_subjects):
            rows = np.flatnonzero(weights.any(axis=0))
            weights, designs = weights[:, rows], [design[:, rows] for design in designs]
        for (k, m), block, row_weights in zip(self._model.pairs, self._blocks, weights, strict=True):
            chunk_size = _CHUNK_SIZE // len(designs[k])
            chunks = (slice(first, first + chunk_size) for first in range(0, len(row_weights), chunk_size))
            products = ((designs[k][:, x] * row_weights[x]) @ designs[m][:, x].T for x in chunks)
            total[block] += sum(products) / (1 + (k == m))
        return total + total.T

    @cached_property
    def is_log_concave(self) -> bool:
        """Whether no Hessian has a positive eigenvalue, at random predictors: any spelling gives the same answer."""
        model, parameterisation = self._model, self._problem.parameterisation
        if parameterisation.coordinates.is_discontinuous.any():
            return False
        symbols, parameters = model.location_symbols, parameterisation.active_parameters
        is_location = [j < parameterisation.effect_count or p.symbol in symbols for j, p in enumerate(parameters)]
        is_tested = np.array([any(is_location[j] for j in design) for design in model.designs], bool)
        tested = {p.symbol for p, is_selected in zip(model.active, is_tested, strict=True) if is_selected}
        # A fixed seed, so that the route depends on the model and the data alone.
        generator = np.random.default_rng(0)
        for sample_type, formulas in enumerate(model.hessians):
            rows = generator.choice(np.flatnonzero(self._types == sample_type), _PROBED_ROW_COUNT)
            hessians = np.empty((_PROBED_ROW_COUNT, _PROBE_COUNT, len(is_tested), len(is_tested)))
            values = self._draw_symbols(self._matrix[:, rows, None], tested, generator)
            log_densities, *entries = evaluate_graph([model.log_densities[sample_type], *formulas], values)
            for (k, m), entry in zip(model.pairs, entries, strict=True):
                hessians[:, :, k, m] = hessians[:, :, m, k] = entry
            is_inexact = (log_densities > _COMPLEMENT_RANGE[0]) & (log_densities < _COMPLEMENT_RANGE[1])
            hessians = hessians[np.isfinite(hessians).all(axis=(2, 3)) & ~is_inexact][:, is_tested][:, :, is_tested]
            if not hessians.size or not _are_negative_semidefinite(hessians):
                return False
        return True

    def _draw_symbols(self, matrix: Array, varied: set[Expr], generator: np.random.Generator) -> dict[Expr, Array]:
        """Return the symbols' values on the rows of `matrix`: at the start, or if `varied` around it."""
        model, parameterisation = self._model, self._problem.parameterisation
        columns = dict(zip(model.columns, matrix, strict=True))
        inputs = parameterisation.compute_typical_inputs(parameterisation.initial_theta)
        values = {symbol: columns[x] for symbol, x in model.data_terms.items()} | {SD_FLOOR: np.zeros(())}
        scales = np.linspace(*_PROBE_SCALES, _PROBE_COUNT)
        for p in model.predictors:
            value = columns.get(p.offset, np.zeros(())) + sum(inputs[j] * columns[x] for j, x in p.coefficients.items())
            offsets = scales * generator.uniform(-1, 1, (_PROBED_ROW_COUNT, _PROBE_COUNT))
            values[p.symbol] = value + (p.symbol in varied) * offsets
        return values


def _are_negative_semidefinite(matrices: Array) -> bool:
    """Return whether all `matrices` are, to rounding error, once each has a unit diagonal."""
    diagonals = -matrices.diagonal(0, 1, 2)
    if (diagonals < -_ROUNDING * np.abs(diagonals).mean(axis=0).clip(max=1)).any():
        return False
    if matrices.shape[1] == 1:
        return True
    scales = (np.abs(diagonals) + _ROUNDING * np.median(np.abs(diagonals), axis=0) + 1e-300) ** -0.5
    return bool(np.linalg.eigvalsh(matrices * scales[:, None] * scales[:, :, None]).max() < _ROUNDING**0.5)


def _read_symbols(table: EventTable) -> dict[Expr, Array]:
    """Return the value of each symbol of the data, on the observed rows."""
    dataset, model = table.dataset, table.model
    values = {column.symbol: column.read_values(dataset) for column in model.columns}
    values |= {TIME: dataset.time, DV: dataset.dv, CENSORED: dataset.censored.astype(float), LIMIT: dataset.limit}
    if len(table.rows) < len(dataset):
        values = {symbol: column[table.rows] for symbol, column in values.items()}
    values |= compute_carried_values(table)
    if any(x.carried_state is not None for x in model.observation_models):
        periods = np.cumsum(dataset.is_period_start)[table.rows] - 1
        values[PREVIOUS_TIME] = table.compute_period_start_times()[periods]
        for endpoint in range(len(model.observations)):
            rows = np.flatnonzero(table.endpoint == endpoint)
            has_previous = np.diff(periods[rows]) == 0
            values[PREVIOUS_TIME][rows[1:][has_previous]] = values[TIME][rows[:-1][has_previous]]
    return values
