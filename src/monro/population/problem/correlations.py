"""A block of correlations, parameterised by partial correlations: any values in (-1, 1) give a valid matrix."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from monro.errors import ModelError
from monro.models.correlation import CorrelationBlock
from monro.optimisation.arrays import Array, IntArray
from monro.optimisation.differences import estimate_hessian

# Added to the diagonal of a correlation matrix, so that a singular one has a Cholesky factor.
_JITTER = 1e-12
# Beyond this logit, rounding would decide the axes of a singular matrix.
_MAX_RESOLVED_LOGIT = 30.0
_HESSIAN_STEP = 1e-3


def compute_correlation_logits(correlations: Array) -> Array:
    """Return twice the inverse hyperbolic tangent, which stays finite at a correlation of 1 or -1."""
    logits: Array = 2.0 * np.arctanh(np.minimum(np.maximum(correlations, _JITTER - 1), 1 - _JITTER))
    return logits


class BlockCorrelations(ABC):
    """Converts between a block's matrix and its free coordinates. Arrays may have leading axes.

    Each row of `effect_indices` has the effects of one copy of the matrix: an occasion, or a repeated block.
    """

    # The positions in the matrix of the correlation that is reported for each coordinate.
    free_rows: IntArray
    free_columns: IntArray
    initial_logits: Array
    min_correlation = -1.0

    def __init__(self, matrix: Array, effect_indices: IntArray, coordinates: slice) -> None:
        self.initial_matrix, self.coordinates = matrix, coordinates
        self.rows, self.columns = effect_indices[:, :, None], effect_indices[:, None, :]

    @abstractmethod
    def compute_logits(self, matrix: Array) -> Array:
        """Return the free coordinates that give the correlation `matrix`."""

    @abstractmethod
    def compute_factor(self, logits: Array) -> Array:
        """Return the Cholesky factor of `compute_matrix`, which stays accurate where that is nearly singular."""

    @abstractmethod
    def compute_hessian(self, logits: Array, weights: Array) -> Array:
        """Return the Hessian of the matrix's sum under symmetric `weights`, for steps that are linear in the partials.

        A step of 1 changes a partial correlation as a step of 1 in its logit would to first order.
        """

    @abstractmethod
    def fill_matrix(self, correlations: Array) -> Array:
        """Return the matrix that has these reported `correlations`, one for each coordinate. It may be indefinite."""

    def compute_matrix(self, logits: Array) -> Array:
        """Return the correlation matrix for the free coordinates `logits`."""
        factor = self.compute_factor(logits)
        return factor @ factor.mT


class CommonCorrelation(BlockCorrelations):
    """One correlation for all n effects. It is linear in tanh(logit / 2), from -1 / (n - 1) to 1."""

    def __init__(self, block: CorrelationBlock, effect_indices: IntArray, first_coordinate: int) -> None:
        super().__init__(block.matrix, effect_indices, slice(first_coordinate, first_coordinate + 1))
        self.free_rows, self.free_columns, size = np.array([0]), np.array([1]), len(block.names)
        self.min_correlation, self._identity = -1 / (size - 1), np.eye(size)
        self._centre, self._half_range = (1 + self.min_correlation) / 2, (1 - self.min_correlation) / 2
        self._indices = np.arange(float(size))
        self._is_lower = self._indices[:, None] > self._indices
        self.initial_logits = self.compute_logits(self.initial_matrix)

    def compute_logits(self, matrix: Array) -> Array:
        correlations = matrix[..., self._is_lower]
        mean = correlations.sum(axis=-1, keepdims=True) / correlations.shape[-1]
        return compute_correlation_logits((mean - self._centre) / self._half_range)

    def compute_matrix(self, logits: Array) -> Array:
        return self.fill_matrix(self._centre + self._half_range * np.tanh(logits * 0.5))

    def compute_factor(self, logits: Array) -> Array:
        correlations = self.compute_matrix(logits) * self._is_lower
        # Given k other effects, the partial correlation is r / (1 + k r).
        return _convert_partials(correlations / (1.0 + self._indices * correlations) + self._identity)

    def compute_hessian(self, logits: Array, weights: Array) -> Array:
        return np.zeros((1, 1))

    def fill_matrix(self, correlations: Array) -> Array:
        return np.where(self._identity, 1.0, correlations[..., None])


class PartialCorrelations(BlockCorrelations):
    """A coordinate is the logit of the correlation of two effects, given some of those before them.

    An effect is conditioned first on those with which its correlation is fixed, so that those partials are constant.
    """

    def __init__(self, block: CorrelationBlock, effect_indices: IntArray, first_coordinate: int) -> None:
        self._is_free, order = np.array([label not in block.fixed for label in block.labels]), _order_effects(block)
        coordinates = slice(first_coordinate, first_coordinate + int(self._is_free.sum()))
        super().__init__(block.matrix[np.ix_(order, order)], effect_indices[:, order], coordinates)
        pairs = [(min(pair), max(pair)) for pair in ((order.index(i), order.index(j)) for i, j in block.pairs)]
        self.free_rows, self.free_columns = np.array(pairs)[self._is_free].T
        is_free = dict(zip(pairs, self._is_free.tolist(), strict=True))
        predecessors = [[i for _, i in sorted((is_free[i, j], i) for i in range(j))] for j in range(len(order))]
        # The rows of the factor whose conditioning is not in the order of the matrix, and each partial's position.
        self._permutations = {j: indices for j, indices in enumerate(predecessors) if indices != sorted(indices)}
        positions = np.array([(j, predecessors[j].index(i)) for i, j in pairs])[self._is_free]
        self._free_partials = (..., *positions.T)
        self._initial_partials = self._compute_partials(self.initial_matrix)
        self.initial_logits = compute_correlation_logits(self._initial_partials[self._free_partials])

    def compute_logits(self, matrix: Array) -> Array:
        return compute_correlation_logits(self._compute_partials(matrix)[self._free_partials])

    def fill_matrix(self, correlations: Array) -> Array:
        matrix = self.initial_matrix.copy()
        matrix[self.free_rows, self.free_columns] = matrix[self.free_columns, self.free_rows] = correlations
        return matrix

    def compute_hessian(self, logits: Array, weights: Array) -> Array:
        if self._permutations:

            def compute_sums(steps: Array) -> Array:
                sums: Array = (self.compute_matrix(logits + compute_logit_changes(logits, steps)) * weights).sum(
                    (-2, -1)
                )
                return sums

            return estimate_hessian(compute_sums, np.full(len(logits), _HESSIAN_STEP))
        factor, partials = self.compute_factor(logits), np.tanh(logits / 2)
        # Each coordinate moves one row of the factor: it sets the entry at its column, and scales those after it.
        rows, columns = self.free_columns, self.free_rows
        is_after = np.arange(len(factor)) > columns[:, None]
        tails, weighted_rows = factor[rows] * is_after, (weights @ factor)[rows]
        slopes = -partials[:, None] / 2 * tails
        slopes[np.arange(len(rows)), columns] = np.linalg.norm(tails, axis=1) * np.sqrt(1 - partials**2) / 2
        gradient = 2 * (weighted_rows * slopes).sum(axis=1)
        within_rows = np.outer(-partials / 2, gradient) * ((rows[:, None] == rows) & (columns[:, None] < columns))
        within_rows += within_rows.T - np.diag((weighted_rows * tails).sum(axis=1) / 2)
        hessian: Array = 2 * weights[np.ix_(rows, rows)] * (slopes @ slopes.T) + within_rows
        return hessian

    def compute_factor(self, logits: Array) -> Array:
        partials = np.empty((*logits.shape[:-1], *self.initial_matrix.shape))
        partials[...] = self._initial_partials
        if self._permutations:
            logits = np.clip(logits, -_MAX_RESOLVED_LOGIT, _MAX_RESOLVED_LOGIT)
        partials[self._free_partials] = np.tanh(logits * 0.5)
        factor = _convert_partials(partials)
        for j, indices in self._permutations.items():
            factor[..., j, :j] = (_orthogonalise_rows(factor[..., indices, :j]) @ factor[..., j, :j, None])[..., 0]
        return factor

    def _compute_partials(self, matrix: Array) -> Array:
        """Return the lower triangular matrix of the partial correlations, which has a unit diagonal."""
        factor = np.linalg.cholesky(matrix + _JITTER * np.eye(len(self.initial_matrix))).astype(float, copy=False)
        for j, indices in reversed(self._permutations.items()):
            factor[..., j, :j] = (factor[..., j, None, :j] @ _orthogonalise_rows(factor[..., indices, :j]))[..., 0, :]
        remainders = np.sqrt((factor[..., ::-1] ** 2).cumsum(axis=-1)[..., ::-1])
        partials: Array = factor / np.where(remainders > 0.0, remainders, 1.0)
        return partials


def _convert_partials(partials: Array) -> Array:
    """Turn lower triangular `partials` with a unit diagonal into the Cholesky factor, in place."""
    leading = partials[..., :-1]
    # Each entry takes its partial's fraction of what remains of the row's unit length.
    partials[..., 1:] *= np.sqrt(np.abs(1.0 - leading * leading).cumprod(axis=-1))
    return partials


def create_correlations(
    block: CorrelationBlock, effect_indices: Sequence[Sequence[int]], first_coordinate: int, free_count: int
) -> BlockCorrelations:
    """Return the parameterisation of a `block` that has `free_count` distinct estimated correlations."""
    is_common = free_count < len(block.labels) - len(block.fixed) or free_count == len(block.labels) == 1
    return (CommonCorrelation if is_common else PartialCorrelations)(block, np.array(effect_indices), first_coordinate)


def compute_logit_changes(logits: Array, steps: Array) -> Array:
    """Return the changes in `logits` for `steps` that are linear in the correlations, and equal them to first order."""
    correlations = np.tanh(logits / 2)
    changes: Array = np.log1p(steps / 2 * (1 - correlations)) - np.log1p(-steps / 2 * (1 + correlations))
    return changes


def _orthogonalise_rows(matrix: Array) -> Array:
    """Return the result of Gram-Schmidt on the rows of a square `matrix`, as columns."""
    basis, triangle = np.linalg.qr(matrix.mT)
    oriented: Array = basis * np.where(triangle.diagonal(0, -2, -1) < 0, -1.0, 1.0)[..., None, :]
    return oriented


def _order_effects(block: CorrelationBlock) -> list[int]:
    """Return an order in which the fixed correlations can hold whatever the free ones are.

    Zeros always can. An effect with another fixed value needs fixed correlations among the earlier effects concerned.
    """
    size, is_fixed = len(block.names), np.eye(len(block.names), dtype=bool)
    if not block.fixed:
        return list(range(size))
    for (i, j), label in zip(block.pairs, block.labels, strict=True):
        is_fixed[i, j] = is_fixed[j, i] = label in block.fixed
    is_nonzero = is_fixed & (block.matrix != 0) & ~np.eye(size, dtype=bool)
    # From the last position backwards: an effect that can be last of some effects can be last of any fewer.
    remaining, order = list(range(size)), []
    while remaining:
        for j in reversed(remaining):
            partners = [i for i in remaining if i != j and is_fixed[i, j]]
            if not is_nonzero[j, partners].any() or is_fixed[np.ix_(partners, partners)].all():
                break
        else:
            raise ModelError(
                f"With {', '.join(block.fixed)} fixed, some values of the block's other correlations would leave no "
                "valid matrix. Fix more of them, or fewer, or fix them at 0."
            )
        remaining.remove(j)
        order.append(j)
    return order[::-1]
