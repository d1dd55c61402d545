"""Gaussian mixtures with diagonal, spherical or tied covariances.

Spherical and tied covariances have the statistics of diagonal and full ones. Their local coordinates are an orthonormal
basis of a subspace of the unconstrained ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from monro.compiler import Buffer, Expr, FunctionBuilder, Index, log, maximum, sqrt, sum_terms
from monro.compiler.linalg import emit_sum, iterate_indices
from monro.stream.buffers import FloatArray, NamedParts, Shape, emit_copy, emit_increment
from monro.stream.mixtures.family import TINY, IncompleteRow
from monro.stream.mixtures.gaussian import RELATIVE_ROUNDING_ERROR, GaussianFamily, emit_scatter

# Columns per iteration of the density's loop. Their terms are independent, which hides the latency of the sum.
_COLUMNS_PER_ITERATION = 4


@dataclass(frozen=True)
class DiagonalGaussianFamily(GaussianFamily):
    """Every matrix is stored as its diagonal."""

    @property
    def covariance_shape(self) -> Shape:
        return (self.column_count,)

    @cached_property
    def packed_indices(self) -> tuple[NDArray[np.intp], ...]:
        return np.diag_indices(self.column_count)

    def emit_log_joint(self, f: FunctionBuilder, parameters: Buffer, row: Buffer, latent: Expr) -> Expr:
        component = self.parameter_layout.split_buffer(parameters, latent)

        def emit_squares(first: Index, count: int) -> Expr:
            values, means, scales = row + first, component.means + first, component.inverse_factors + first
            return sum_terms(((values[i] - means[i]) * scales[i]) ** 2 for i in range(count))

        width = _COLUMNS_PER_ITERATION
        group_count, remainder = divmod(self.column_count, width)
        total = emit_sum(
            f, lambda i: emit_squares(i * width, width), group_count, shared=False, unrolled=self.is_unrolled
        )
        return component.offsets[0] - 0.5 * (total + emit_squares(group_count * width, remainder))

    def emit_moments(
        self, f: FunctionBuilder, parameters: Buffer, row: Buffer, latent: Expr, responsibility: Expr, sums: Buffer
    ) -> None:
        anchors = self.parameter_layout.split_buffer(parameters, latent).anchors
        moments = self.moment_layout.split_buffer(sums, latent)
        emit_increment(moments.zeroth, 0, responsibility)
        for i in iterate_indices(f, self.column_count, unrolled=self.is_unrolled):
            centred = row[i] - anchors[i]
            emit_increment(moments.first, i, responsibility * centred)
            emit_increment(moments.second, i, responsibility * centred * centred)

    def emit_completion(self, f: FunctionBuilder, parameters: Buffer, row: IncompleteRow, latent: Expr) -> Expr:
        component = self.parameter_layout.split_buffer(parameters, latent)

        def complete_value(index: Index) -> Expr:
            column = row.missing_columns[index]
            row.target[column * row.stride], sd = component.means[column], component.factors[column]
            emit_increment(row.covariance_sums, column * row.stride, row.covariance_weight * sd * sd)
            return log(math.sqrt(2 * math.pi) * sd)

        return emit_sum(f, complete_value, row.missing_count)

    def _emit_covariance(self, f: FunctionBuilder, moments: NamedParts[Buffer], component: NamedParts[Buffer]) -> None:
        for i in iterate_indices(f, self.column_count):
            variance, rounding_error = _emit_variance(moments, i)
            component.covariances[i] = maximum(variance, moments.floors[i], rounding_error)
        self._emit_scales(f, lambda i: component.covariances[i], moments.floors, component)

    def _emit_scales(
        self, f: FunctionBuilder, read_variance: Callable[[Index], Expr], floors: Buffer, component: NamedParts[Buffer]
    ) -> None:
        for i in iterate_indices(f, self.column_count):
            sd = sqrt(read_variance(i))
            component.factors[i], component.inverse_factors[i] = sd, 1 / sd
        component.penalties[0] = emit_sum(f, lambda i: floors[i] / read_variance(i), self.column_count)

    def _transform_vectors(self, matrices: FloatArray, vectors: FloatArray) -> FloatArray:
        return vectors * matrices[..., None, :]

    def _transform_symmetric(self, matrices: FloatArray, packed: FloatArray) -> FloatArray:
        return matrices * packed * matrices

    def _pack_symmetric(self, matrices: FloatArray) -> FloatArray:
        return matrices

    def _compute_scatter(self, centred: FloatArray, row_weights: FloatArray) -> FloatArray:
        return row_weights @ centred**2

    def _is_positive_definite(self, covariances: FloatArray) -> bool:
        return bool(covariances.min() > 0)


def _emit_variance(moments: NamedParts[Buffer], i: Index) -> tuple[Expr, Expr]:
    """Return a column's variance, floor included, and the size of its rounding error."""
    inverse_mass = 1 / (moments.zeroth[0] + TINY)
    scatter = moments.second[i] - moments.first[i] * inverse_mass * moments.first[i]
    return scatter * inverse_mass + moments.floors[i], RELATIVE_ROUNDING_ERROR * inverse_mass * moments.second[i]


@dataclass(frozen=True)
class SphericalGaussianFamily(DiagonalGaussianFamily):
    """Each component has one variance. Its local coordinates are the weight, the mean and that variance."""

    @property
    def reported_covariance_shape(self) -> Shape:
        return (self.component_count,)

    @property
    def coordinate_count(self) -> int:
        return self.component_count * (self.column_count + 2)

    def _emit_covariance(self, f: FunctionBuilder, moments: NamedParts[Buffer], component: NamedParts[Buffer]) -> None:
        size = self.column_count
        total = emit_sum(f, lambda i: _emit_variance(moments, i)[0], size)
        min_total = emit_sum(f, lambda i: maximum(moments.floors[i], _emit_variance(moments, i)[1]), size)
        variance = component.covariances[0] = maximum(total, min_total) / size
        self._emit_scales(f, lambda i: variance, moments.floors, component)

    def expand_covariances(self, covariances: FloatArray) -> FloatArray:
        return np.repeat(covariances[:, None], self.column_count, axis=1)

    def reduce_covariances(self, covariances: FloatArray) -> FloatArray:
        return covariances[..., 0]

    def _project_block(self, block: FloatArray, weight: float) -> FloatArray:
        head, variances = np.split(block, [1 + self.column_count])
        return np.concatenate([head, variances.sum(axis=0, keepdims=True) / math.sqrt(self.column_count)])

    def _project_blocks(self, blocks: FloatArray, weights: FloatArray) -> FloatArray:
        return self._project_block(blocks.T, 1).T.ravel()

    def _expand_steps(self, steps: FloatArray, weights: FloatArray) -> FloatArray:
        blocks, size = super()._expand_steps(steps, weights), self.column_count
        return np.concatenate([blocks[..., :-1], np.repeat(blocks[..., -1:] / math.sqrt(size), size, axis=-1)], axis=-1)


@dataclass(frozen=True)
class TiedGaussianFamily(GaussianFamily):
    """The components share one covariance. Its local coordinates follow the weights and means of all components."""

    @property
    def reported_covariance_shape(self) -> Shape:
        return self.covariance_shape

    @property
    def min_component_rows(self) -> int:
        return 1

    @property
    def coordinate_count(self) -> int:
        return self._unshared_count + self.second_moment_count

    @property
    def _unshared_count(self) -> int:
        return self.component_count * (1 + self.column_count)

    def get_coordinate_indices(self, component: int) -> NDArray[np.intp]:
        component_indices = component * (1 + self.column_count) + np.arange(1 + self.column_count)
        return np.concatenate([component_indices, np.arange(self._unshared_count, self.coordinate_count)])

    def _emit_covariances(self, f: FunctionBuilder, statistics: Buffer, parameters: Buffer) -> None:
        total_mass = emit_sum(f, lambda k: statistics[k] + TINY, self.component_count)

        def emit_pooled(read_term: Callable[[NamedParts[Buffer]], Expr]) -> Expr:
            split_buffer = self.statistic_layout.split_buffer
            return emit_sum(f, lambda k: read_term(split_buffer(statistics, k)), self.component_count) / total_mass

        first = self.parameter_layout.split_buffer(parameters)
        self._emit_factors(
            f,
            lambda i, j: emit_pooled(lambda moments: emit_scatter(moments, i, j)),
            lambda i: emit_pooled(lambda moments: moments.second[i * (i + 3) // 2]),
            self.statistic_layout.split_buffer(statistics).floors,
            first,
        )
        for k in iterate_indices(f, self.component_count, first=1):
            component = self.parameter_layout.split_buffer(parameters, k)
            emit_copy(f, first.factors, component.factors, self.column_count**2)
            emit_copy(f, first.inverse_factors, component.inverse_factors, self.column_count**2)
            component.penalties[0] = first.penalties[0]

    def expand_covariances(self, covariances: FloatArray) -> FloatArray:
        return np.repeat(covariances[None], self.component_count, axis=0)

    def reduce_covariances(self, covariances: FloatArray) -> FloatArray:
        return covariances[:, 0]

    def _project_block(self, block: FloatArray, weight: float) -> FloatArray:
        head, shared = np.split(block, [1 + self.column_count])
        return np.concatenate([head, shared * math.sqrt(weight)])

    def _project_blocks(self, blocks: FloatArray, weights: FloatArray) -> FloatArray:
        heads, shared = np.split(blocks, [1 + self.column_count], axis=1)
        return np.append(heads, np.sqrt(weights) @ shared)

    def _expand_steps(self, steps: FloatArray, weights: FloatArray) -> FloatArray:
        heads, shared = np.split(steps, [self._unshared_count], axis=1)
        blocks = [super()._expand_steps(heads, weights), shared[:, None] * np.sqrt(weights)[:, None]]
        return np.concatenate(blocks, axis=-1)


GAUSSIAN_FAMILIES: dict[str, type[GaussianFamily]] = {
    "full": GaussianFamily,
    "tied": TiedGaussianFamily,
    "diag": DiagonalGaussianFamily,
    "spherical": SphericalGaussianFamily,
}
