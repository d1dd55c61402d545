"""The partition of a subject's effects into those that its occasions share, and those of each occasion.

The *groups* of `effect_windows` serve derivatives. These *segments* serve `occasion_draws`. Segment 0 has the shared
effects. Segments 1 to K have the effects that begin at the same row, in the order of those rows, and each owns the rows
up to the next. Segment K + 1 has the effects that act on no row.
"""

from __future__ import annotations

import numpy as np

from monro.compiler import Expr, Index
from monro.optimisation.arrays import IntArray
from monro.population.problem.problem import Problem
from monro.population.sampling.kernel_builder import SamplerKernelBuilder

# With fewer occasions, one lattice over all the effects is more precise for its cost.
MIN_OCCASION_COUNT = 4


def find_segments(problem: Problem, occasion_rows: IntArray) -> IntArray:
    """Return each subject's table for `Segments`, or no rows if no subject has MIN_OCCASION_COUNT occasions."""
    parameterisation, d = problem.parameterisation, problem.parameterisation.effect_count
    is_shared = parameterisation.input_indices[:d] < len(problem.event_table.model.parameters)
    no_table = np.zeros((0, 3, d + 3), np.int64)
    if (~is_shared).sum() < MIN_OCCASION_COUNT:
        return no_table
    row_counts = problem.observation_counts[:, None]
    first_rows = np.where(is_shared, -1, np.where(occasion_rows[:, :, 1] > 0, occasion_rows[:, :, 0], row_counts))
    order = np.argsort(first_rows, axis=1, kind="stable")
    first_rows = np.take_along_axis(first_rows, order, axis=1)
    segments = np.cumsum(np.diff(first_rows, axis=1, prepend=-1) > 0, axis=1)
    occasion_counts = np.where(first_rows < row_counts, segments, 0).max(axis=1)
    table, subjects = np.full((len(order), 3, d + 3), d), np.arange(len(order))[:, None]
    table[:, 0, :d], table[:, 0, d], table[:, 1, 0], table[:, 2] = order, occasion_counts, 0, row_counts
    np.minimum.at(table[:, 1], (subjects, segments), np.arange(d))
    table[subjects, 2, segments] = first_rows
    return table if occasion_counts.max() >= MIN_OCCASION_COUNT else no_table


class Segments:
    """A kernel's view of its subject's table. An effect's *rank* is its index in the order of the segments."""

    def __init__(self, builder: SamplerKernelBuilder) -> None:
        width = builder.effect_count + 3
        self.effects = builder.arrays.segments + builder.subject * 3 * width  # by rank
        self._first_ranks, self._first_rows = self.effects + width, self.effects + 2 * width
        self.occasion_count, self.shared_count = self.effects[builder.effect_count], self._first_ranks[1]

    def get_ranks(self, segment: Index) -> tuple[Expr, Expr]:
        """Return the first rank and the stop of a segment's effects."""
        return self._first_ranks[segment], self._first_ranks[segment + 1]

    def get_rows(self, segment: Index) -> tuple[Expr, Expr]:
        """Return the first row and the stop of an occasion's segment."""
        return self._first_rows[segment], self._first_rows[segment + 1]
