"""Gaussian mixtures with full covariance; `constrained` derives the other covariance types.

Each component's moments are taken about its anchor, a point near its mean, which avoids cancellation however far the
clusters are from the origin or from each other. A floor is added to every variance. During fitting the log-density
includes the penalty -trace(floor @ precision) / 2, for which that is the exact M-step, so EM stays monotone.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from monro.compiler import Buffer, Expr, FunctionBuilder, Index, log, maximum
from monro.compiler.linalg import emit_cholesky, emit_dot_product, emit_sum, iterate_indices
from monro.stream.buffers import FloatArray, NamedParts, Shape, emit_copy, emit_increment
from monro.stream.mixtures.clusters import ClusterFamily, estimate_robust_scales
from monro.stream.mixtures.family import TINY, Completion, IncompleteRow, PartShapes
from monro.stream.mixtures.gaussian_completion import compute_product_covariance, emit_conditional_normal

# The default variance floor, as a fraction of the square of each column's robust scale.
_RELATIVE_FLOOR = 1e-8
# A pivot below this fraction of its second moment is rounding error.
RELATIVE_ROUNDING_ERROR = 1e-13


@dataclass(frozen=True)
class GaussianFamily(ClusterFamily):
    """Full covariance. `variance_floor` is absolute; None derives it from the data.

    `factors` are the Cholesky factors of the covariances. Second moments are stored as packed lower triangles.
    """

    variance_floor: float | None = None

    @property
    def covariance_shape(self) -> Shape:
        """The shape in which one component's covariance is stored."""
        return (self.column_count, self.column_count)

    @property
    def reported_covariance_shape(self) -> Shape:
        return (self.component_count, *self.covariance_shape)

    @property
    def has_correlations(self) -> bool:
        return len(self.covariance_shape) == 2

    @property
    def second_moment_count(self) -> int:
        return self.column_count * (self.column_count + 1) // 2 if self.has_correlations else self.column_count

    @property
    def min_component_rows(self) -> int:
        return self.column_count + 1 if self.has_correlations else 2

    @cached_property
    def packed_indices(self) -> tuple[NDArray[np.intp], ...]:
        """The row and column indices of the stored second moments."""
        return np.tril_indices(self.column_count)

    @property
    def shapes(self) -> PartShapes:
        scalars, vectors = (self.component_count,), (self.component_count, self.column_count)
        matrices = (self.component_count, *self.covariance_shape)
        return PartShapes(
            moments={"zeroth": scalars, "first": vectors, "second": (*scalars, self.second_moment_count)},
            constants={"anchors": vectors, "floors": vectors},
            values={"weights": scalars, "means": vectors, "covariances": self.reported_covariance_shape},
            precomputed={
                "factors": matrices,
                "inverse_factors": matrices,
                "anchors": vectors,
                "offsets": scalars,
                "penalties": scalars,
            },
        )

    def emit_log_joint(self, f: FunctionBuilder, parameters: Buffer, row: Buffer, latent: Expr) -> Expr:
        component = self.parameter_layout.split_buffer(parameters, latent)
        residual, factor = self._emit_difference(f, row, component.means), component.inverse_factors

        def emit_square(i: Index) -> Expr:
            return emit_dot_product(f, factor + i * self.column_count, residual, i + 1, unrolled=self.is_unrolled) ** 2

        offset = component.offsets[0]
        return offset - 0.5 * emit_sum(f, emit_square, self.column_count, shared=False, unrolled=self.is_unrolled)

    def _emit_difference(self, f: FunctionBuilder, row: Buffer, centre: Buffer) -> Buffer:
        difference = f.allocate_buffer(self.column_count * f.lane_count).lanes
        for i in iterate_indices(f, self.column_count, unrolled=self.is_unrolled):
            difference[i] = row[i] - centre[i]
        return difference

    def emit_moments(
        self, f: FunctionBuilder, parameters: Buffer, row: Buffer, latent: Expr, responsibility: Expr, sums: Buffer
    ) -> None:
        centred = self._emit_difference(f, row, self.parameter_layout.split_buffer(parameters, latent).anchors)
        moments = self.moment_layout.split_buffer(sums, latent)
        emit_increment(moments.zeroth, 0, responsibility)
        for i in iterate_indices(f, self.column_count, unrolled=self.is_unrolled):
            weighted = responsibility * centred[i]
            emit_increment(moments.first, i, weighted)
            for j in iterate_indices(f, i + 1, unrolled=self.is_unrolled):
                emit_increment(moments.second, i * (i + 1) // 2 + j, weighted * centred[j])

    def emit_completion(self, f: FunctionBuilder, parameters: Buffer, row: IncompleteRow, latent: Expr) -> Expr:
        component = self.parameter_layout.split_buffer(parameters, latent)
        return emit_conditional_normal(f, component.means, component.inverse_factors, self.column_count, row)

    def emit_m_step(self, f: FunctionBuilder, statistics: Buffer, parameters: Buffer, penalty_weight: Expr) -> None:
        total_mass = emit_sum(f, lambda k: statistics[k] + TINY, self.component_count)
        self._emit_covariances(f, statistics, parameters)
        for k in iterate_indices(f, self.component_count):
            moments = self.statistic_layout.split_buffer(statistics, k)
            component = self.parameter_layout.split_buffer(parameters, k)
            mass = moments.zeroth[0] + TINY
            component.weights[0] = mass / total_mass
            emit_copy(f, moments.anchors, component.anchors, self.column_count)
            for i in iterate_indices(f, self.column_count):
                component.means[i] = moments.anchors[i] + moments.first[i] / mass
            stride = self.column_count + 1 if self.has_correlations else 1
            log_determinant = emit_sum(f, lambda i: log(component.factors[i * stride]), self.column_count)  # noqa: B023
            constant = self.column_count * math.log(2 * math.pi) / 2
            penalty = penalty_weight * component.penalties[0] / 2
            component.offsets[0] = log(mass / total_mass) - log_determinant - constant - penalty

    def _emit_covariances(self, f: FunctionBuilder, statistics: Buffer, parameters: Buffer) -> None:
        """Write the covariances, and each component's factor, inverse factor and penalty."""
        for k in iterate_indices(f, self.component_count):
            moments = self.statistic_layout.split_buffer(statistics, k)
            self._emit_covariance(f, moments, self.parameter_layout.split_buffer(parameters, k))

    def _emit_covariance(self, f: FunctionBuilder, moments: NamedParts[Buffer], component: NamedParts[Buffer]) -> None:
        inverse_mass = 1 / (moments.zeroth[0] + TINY)
        self._emit_factors(
            f,
            lambda i, j: emit_scatter(moments, i, j) * inverse_mass,
            lambda i: moments.second[i * (i + 3) // 2] * inverse_mass,
            moments.floors,
            component,
        )

    def _emit_factors(
        self,
        f: FunctionBuilder,
        read_covariance: Callable[[Index, Index], Expr],
        read_second_moment: Callable[[Index], Expr],
        floors: Buffer,
        component: NamedParts[Buffer],
    ) -> None:
        size, covariance = self.column_count, component.covariances
        factor, inverse_factor = component.factors, component.inverse_factors
        for i in iterate_indices(f, size):
            for j in iterate_indices(f, i + 1):
                covariance[i * size + j] = covariance[j * size + i] = read_covariance(i, j)
            emit_increment(covariance, i * size + i, floors[i])

        def limit_pivot(i: Index, pivot: Expr, diagonal_entry: Expr) -> Expr:
            limited = maximum(pivot, floors[i], RELATIVE_ROUNDING_ERROR * read_second_moment(i))
            emit_increment(covariance, i * size + i, limited - pivot)
            return limited

        emit_cholesky(f, covariance, factor, size, select_pivot=limit_pivot)
        component.penalties[0] = 0.0
        for i in iterate_indices(f, size):
            reciprocal = inverse_factor[i * size + i] = 1 / factor[i * size + i]
            emit_increment(component.penalties, 0, reciprocal * reciprocal * floors[i])
            for j in iterate_indices(f, i):
                column, row = inverse_factor + (j * size + j), factor + (i * size + j)
                partial_sum = emit_dot_product(f, column, row, i - j, left_stride=size)
                entry = inverse_factor[i * size + j] = -partial_sum * reciprocal
                emit_increment(component.penalties, 0, entry * entry * floors[j])

    def _transform_vectors(self, matrices: FloatArray, vectors: FloatArray) -> FloatArray:
        """Multiply each matrix with its `vectors`, which are rows."""
        return vectors @ matrices.mT

    def _transform_symmetric(self, matrices: FloatArray, packed: FloatArray) -> FloatArray:
        """Return matrix @ symmetric @ matrix.T, for `packed` symmetric matrices."""
        return matrices @ self._unpack_symmetric(packed) @ matrices.mT

    def _unpack_symmetric(self, packed: FloatArray) -> FloatArray:
        return packed.take(self._unpacking_indices, axis=-1)

    @cached_property
    def _unpacking_indices(self) -> NDArray[np.intp]:
        """The packed index of each entry of a symmetric matrix."""
        indices = np.empty(self.covariance_shape, np.intp)
        indices[self.packed_indices] = indices[self.packed_indices[::-1]] = np.arange(len(self.packed_indices[0]))
        return indices

    def _pack_symmetric(self, matrices: FloatArray) -> FloatArray:
        return matrices[..., self.packed_indices[0], self.packed_indices[1]]

    def _pack_outer_products(self, left: FloatArray, right: FloatArray) -> FloatArray:
        return left[..., self.packed_indices[0]] * right[..., self.packed_indices[1]]

    def _pack_floors(self, floors: FloatArray) -> FloatArray:
        return floors[..., self.packed_indices[0]] * self._is_diagonal

    def _compute_scatter(self, centred: FloatArray, row_weights: FloatArray) -> FloatArray:
        return self._pack_symmetric(centred.T * row_weights @ centred)

    def _is_positive_definite(self, covariances: FloatArray) -> bool:
        try:
            np.linalg.cholesky(covariances)
        except np.linalg.LinAlgError:
            return False
        return True

    @cached_property
    def _is_diagonal(self) -> NDArray[np.bool_]:
        """A mask of the packed entries."""
        return np.equal(*self.packed_indices)

    @cached_property
    def _product_sds(self) -> FloatArray:
        """For each packed entry, the SD of the product of two coordinates of a standard normal vector."""
        return np.where(self._is_diagonal, math.sqrt(2), 1)

    def expand_covariances(self, covariances: FloatArray) -> FloatArray:
        """Return the reported `covariances` with one entry of `covariance_shape` per component."""
        return covariances

    def reduce_covariances(self, covariances: FloatArray) -> FloatArray:
        """Invert `expand_covariances`, after the first axis."""
        return covariances

    def _project_block(self, block: FloatArray, weight: float) -> FloatArray:
        """Convert the first axis from a component's unconstrained local coordinates to those of this family."""
        return block

    def _project_blocks(self, blocks: FloatArray, weights: FloatArray) -> FloatArray:
        """Convert the unconstrained `blocks` (components, coordinates) to one vector of local coordinates."""
        return blocks.ravel()

    def _expand_steps(self, steps: FloatArray, weights: FloatArray) -> FloatArray:
        """Return the unconstrained blocks (steps, components, coordinates); the adjoint of `_project_blocks`."""
        return steps.reshape(len(steps), self.component_count, -1)

    def _compute_unconstrained_scores(self, model: NamedParts[FloatArray], rows: FloatArray, latent: int) -> FloatArray:
        """Return shape (coordinates, rows), so that every operation runs along contiguous memory."""
        scores = np.empty((1 + self.column_count + self.second_moment_count, len(rows)))
        whitened, products = scores[1 : 1 + self.column_count], scores[1 + self.column_count :]
        scores[0] = scale = 1 / math.sqrt(model.weights[latent])
        whitened[:] = self._transform_vectors(model.inverse_factors[latent], rows - model.means[latent]).T
        np.multiply(whitened[self.packed_indices[0]], whitened[self.packed_indices[1]], out=products)
        products[self._is_diagonal] = (products[self._is_diagonal] - 1) / math.sqrt(2)
        scores[1:] *= scale
        return scores

    def compute_scores(
        self, parameters: FloatArray, rows: FloatArray, latent: int
    ) -> tuple[NDArray[np.intp], FloatArray]:
        model = self.parameter_layout.split_vector(parameters)
        scores = self._compute_unconstrained_scores(model, rows, latent)
        return self.get_coordinate_indices(latent), self._project_block(scores, model.weights[latent]).T

    def compute_completion_terms(
        self, parameters: FloatArray, completion: Completion, row_weights: FloatArray, latent: int
    ) -> tuple[FloatArray, FloatArray]:
        model = self.parameter_layout.split_vector(parameters)
        scores, weight = self._compute_unconstrained_scores(model, completion.means, latent), model.weights[latent]
        whitened = self._transform_symmetric(model.inverse_factors[latent], completion.covariances)
        scores[1 + self.column_count :] += (self._pack_symmetric(whitened) / self._product_sds).T / math.sqrt(weight)
        if self.has_correlations:
            means = scores[1 : 1 + self.column_count].T * math.sqrt(weight)
            covariance = compute_product_covariance(means, whitened, row_weights)
        else:
            covariance = np.diag(np.append(0, np.tile(row_weights @ completion.is_missing, 2)))
        covariance = self._project_block(self._project_block(covariance / weight, weight).T, weight)
        return self._project_block(scores, weight).T, covariance

    def compute_gradient(self, parameters: FloatArray, expected_statistics: FloatArray) -> FloatArray:
        model = self.parameter_layout.split_vector(parameters)
        moments = self.statistic_layout.split_vector(expected_statistics)
        masses, weights = moments.zeroth[:, None], model.weights[:, None]
        first, second = self._shift_moments(moments, model.means - moments.anchors)
        second += masses * self._pack_floors(moments.floors)
        whitened_first = self._transform_vectors(model.inverse_factors, first[:, None])[:, 0]
        whitened_second = self._pack_symmetric(self._transform_symmetric(model.inverse_factors, second))
        blocks = [masses - weights, whitened_first, (whitened_second - masses * self._is_diagonal) / self._product_sds]
        return self._project_blocks(np.hstack(blocks) / np.sqrt(weights), model.weights)

    def _shift_moments(self, moments: NamedParts[FloatArray], shift: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the first and second moments about the anchors plus `shift`."""
        first = moments.first - moments.zeroth[..., None] * shift
        second = moments.second - self._pack_outer_products(first, shift)
        return first, second - self._pack_outer_products(shift, moments.first)

    def centre_statistics(self, statistics: FloatArray, reference: FloatArray | None = None) -> FloatArray:
        moments = self.statistic_layout.split_vector(centred := statistics.copy())
        if reference is None:
            anchors = moments.anchors + moments.first / (moments.zeroth[..., None] + TINY)
        else:
            anchors = self.statistic_layout.get_part(reference, "anchors")
        moments.first[:], moments.second[:] = self._shift_moments(moments, anchors - moments.anchors)
        moments.anchors[:] = anchors
        return centred

    def compute_value_changes(self, parameters: FloatArray, steps: FloatArray) -> FloatArray:
        model = self.parameter_layout.split_vector(parameters)
        blocks = self._expand_steps(steps, model.weights)
        scaled = blocks / np.sqrt(model.weights)[:, None]
        mean_steps, covariance_steps = scaled[..., 1 : 1 + self.column_count], scaled[..., 1 + self.column_count :]
        covariance_changes = self._transform_symmetric(model.factors, covariance_steps * self._product_sds)
        return self.value_layout.pack_parts(
            len(steps),
            weights=self.compute_weight_changes(parameters, blocks[..., 0]),
            means=self._transform_vectors(model.factors, mean_steps.swapaxes(0, 1)).swapaxes(0, 1),
            covariances=self.reduce_covariances(covariance_changes),
        )

    def build_statistics(self, values: FloatArray, template: FloatArray) -> FloatArray | None:
        model, floors = self.value_layout.split_vector(values), self.statistic_layout.get_part(template, "floors")
        covariances = self.expand_covariances(model.covariances)
        if not (model.weights.min() > 0 and self._is_positive_definite(covariances)):
            return None
        second = model.weights[:, None] * (self._pack_symmetric(covariances) - self._pack_floors(floors))
        return self.statistic_layout.pack_parts(zeroth=model.weights, second=second, anchors=model.means, floors=floors)

    def compute_floors(self, values: FloatArray) -> FloatArray:
        if self.variance_floor is not None:
            return np.full(self.column_count, self.variance_floor)
        return _RELATIVE_FLOOR * estimate_robust_scales(values) ** 2

    def build_start(
        self, weights: FloatArray, means: FloatArray, variances: FloatArray, floors: FloatArray
    ) -> FloatArray:
        second = np.outer(weights, self._pack_floors(variances))
        return self.statistic_layout.pack_parts(zeroth=weights, second=second, anchors=means, floors=floors)

    def set_component(self, statistics: FloatArray, component: int, values: FloatArray, masses: FloatArray) -> None:
        moments, mass = self.statistic_layout.split_vector(statistics), masses.sum()
        mean = moments.anchors[component] = masses @ values / mass
        moments.zeroth[component], moments.first[component] = mass, 0
        moments.second[component] = self._compute_scatter(values - mean, masses)

    def find_collapsed_components(
        self, parameters: FloatArray, row_count: float, max_floor_fraction: float = 0.5
    ) -> NDArray[np.bool_]:
        """A penalty is the floor's fraction of the variance, summed over directions."""
        is_at_floor = self.parameter_layout.get_part(parameters, "penalties") > max_floor_fraction
        # A floor that the user set is part of the model, so reaching it is not a collapse.
        return (is_at_floor & (self.variance_floor is None)) | super().find_collapsed_components(parameters, row_count)

    def count_singular_components(self, parameters: FloatArray, row_count: float) -> int:
        """A cluster that is merely as thin as the floor is reported as collapsed, but is no spurious maximum."""
        return int(self.find_collapsed_components(parameters, row_count, 0.999).sum())

    def find_redundant_columns(self, statistics: FloatArray) -> list[int]:
        """Return the columns that are constant over all components or, with correlations, linear in earlier ones."""
        moments = self.statistic_layout.split_vector(self.centre_statistics(statistics))
        reference = self.statistic_layout.pack_parts(anchors=moments.zeroth @ moments.anchors / moments.zeroth.sum())
        second = self.statistic_layout.get_part(self.centre_statistics(statistics, reference), "second").sum(axis=0)
        floors, redundant = moments.floors[0], []
        if not self.has_correlations:
            return [int(column) for column in np.flatnonzero(second < floors)]
        scatter = self._unpack_symmetric(second)
        for column in range(self.column_count):
            if (pivot := scatter[column, column]) < floors[column]:
                redundant.append(column)
            else:
                scatter = scatter - np.outer(scatter[column], scatter[column]) / pivot
        return redundant

    def build_positivity_mask(self) -> NDArray[np.bool_]:
        diagonal = np.eye(self.column_count) if self.has_correlations else 1
        return self.value_layout.pack_parts(weights=1, covariances=diagonal) > 0

    def draw_rows(self, parameters: FloatArray, latent: int, row_count: int, rng: np.random.Generator) -> FloatArray:
        model = self.parameter_layout.split_vector(parameters)
        mean: FloatArray = model.means[latent]
        noise = rng.standard_normal((row_count, self.column_count))
        return mean + self._transform_vectors(model.factors[latent], noise)


def emit_scatter(moments: NamedParts[Buffer], i: Index, j: Index) -> Expr:
    """Return entry (i, j <= i) of a component's covariance, times its mass."""
    mean_offset = moments.first[i] * (1 / (moments.zeroth[0] + TINY))
    return moments.second[i * (i + 1) // 2 + j] - mean_offset * moments.first[j]
