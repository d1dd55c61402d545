"""Rows with their weights, and the sample size that the weights imply."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from monro.errors import DataError
from monro.stream.buffers import FloatArray
from monro.stream.inputs import compute_variance_weights


class UnobservedColumnError(DataError):
    """A column has no value in the rows on which the start is selected."""


@dataclass(frozen=True)
class SampleSize:
    """The sums over rows of 1, of the weights, and of `compute_variance_weights`."""

    row_count: int = 0
    weight_sum: float = 0.0
    variance_weight_sum: float = 0.0
    pass_count: int = 1  # How often the same rows were given.

    def __add__(self, other: SampleSize) -> SampleSize:
        return SampleSize(
            self.row_count + other.row_count,
            self.weight_sum + other.weight_sum,
            self.variance_weight_sum + other.variance_weight_sum,
        )

    @property
    def effective_count(self) -> float:
        """The n of standard errors and information criteria."""
        return self.weight_sum * (self.weight_sum / self.variance_weight_sum) / self.pass_count


@dataclass(frozen=True)
class WeightedRows:
    """Contiguous `values` (rows, columns), in which NaN is a missing value, and positive `weights` (rows,)."""

    values: FloatArray
    weights: FloatArray

    @classmethod
    def create(cls, values: FloatArray, weights: FloatArray | None = None) -> WeightedRows:
        return cls(values, np.ones(len(values)) if weights is None else weights)

    @classmethod
    def concatenate(cls, parts: Iterable[WeightedRows]) -> WeightedRows:
        values, weights = zip(*((part.values, part.weights) for part in parts), strict=True)
        return cls(np.concatenate(values), np.concatenate(weights))

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, rows: slice) -> WeightedRows:
        return WeightedRows(self.values[rows], self.weights[rows])

    def take(self, indices: NDArray[np.integer]) -> WeightedRows:
        return WeightedRows(self.values.take(indices, axis=0), self.weights.take(indices))

    def select_evenly(self, max_row_count: int) -> WeightedRows:
        return self if len(self) <= max_row_count else self.take(np.arange(max_row_count) * len(self) // max_row_count)

    @cached_property
    def size(self) -> SampleSize:
        weights = self.weights
        return SampleSize(len(weights), float(weights.sum()), float(compute_variance_weights(weights).sum()))

    @property
    def kish_count(self) -> float:
        """The number of unweighted rows whose mean is as precise as the weighted mean of these rows."""
        return self.size.weight_sum**2 / float(self.weights @ self.weights)

    @cached_property
    def has_missing_values(self) -> bool:
        return bool(np.isnan(np.vdot(self.values, self.values)))

    def require_observed_columns(self) -> None:
        """Raise if a column is missing in all of these rows, on which the start is selected."""
        if self.has_missing_values and (is_empty := np.isnan(self.values).all(axis=0)).any():
            raise UnobservedColumnError(
                f"Column {is_empty.argmax()} is missing in all {len(self):,} rows on which the start is selected. "
                "Omit the column, or increase buffer_size."
            )
