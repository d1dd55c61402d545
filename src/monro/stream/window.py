"""Running means over the recent part of an unbounded stream, in constant memory."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from monro.approximation import update_estimate
from monro.stream.buffers import FloatArray

# Four epochs always contain at least 7/8 of the stream.
EPOCH_COUNT = 4


@dataclass
class EpochWindow:
    """The mean of a vector over each epoch; an epoch has as many rows as all earlier ones together.

    The last entry is the current epoch. Entry 0 pools the rows that have left the window, including the warm-up.
    """

    means: FloatArray
    row_counts: NDArray[np.int64]

    @classmethod
    def create_empty(cls, vector_size: int) -> EpochWindow:
        return cls(np.zeros((EPOCH_COUNT + 1, vector_size)), np.zeros(EPOCH_COUNT + 1, np.int64))

    @property
    def remaining_row_count(self) -> int:
        """The number of rows that would complete the current epoch."""
        return int(max(self.row_counts[:-1].sum(), 1) - self.row_counts[-1])

    def advance_epoch(self) -> None:
        self.means[0], self.row_counts[0] = self.compute_mean(0, 2), self.row_counts[:2].sum()
        self.means[1:-1], self.row_counts[1:-1] = self.means[2:], self.row_counts[2:]
        self.means[-1], self.row_counts[-1] = 0, 0

    def compute_mean(self, first_epoch: int = 1, stop_epoch: int | None = None) -> FloatArray:
        """Return the mean over the rows of the entries `first_epoch:stop_epoch`."""
        epochs, total_count = slice(first_epoch, stop_epoch), 0
        mean: FloatArray = np.zeros(self.means.shape[1])
        for epoch_mean, row_count in zip(self.means[epochs], self.row_counts[epochs], strict=True):
            total_count += row_count
            if row_count:
                mean = update_estimate(mean, epoch_mean, row_count / total_count)
        return mean
