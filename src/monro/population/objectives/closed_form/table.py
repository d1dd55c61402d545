"""The subjects' rows, arranged so that each SIMD lane has one subject."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from monro.kernels import EventTable
from monro.optimisation.arrays import Array, IntArray

LANE_COUNT = 8
# Each group of blocks has its own sums, so results do not depend on which thread takes it. A group has at least this
# many rows per lane, and there are at most this many groups.
_MIN_GROUP_ROWS, _MAX_GROUP_COUNT = 128, 32


class LaneTable:
    """Blocks of `LANE_COUNT` subjects. Block i has the rows from `block_starts[i]` to `block_starts[i + 1]`.

    `values` is (columns, rows, lanes). `units` (blocks, lanes) has the index of each lane's results; a lane that has no
    subject has `unit_count`. `rows` (rows, lanes) has the rows of the data set, unless they have been reduced.
    The last blocks are `weighted_groups`: for each, its number of blocks, and its weight in sums over the units.
    """

    def __init__(
        self,
        values: Array,
        block_starts: IntArray,
        units: IntArray,
        unit_count: int,
        rows: IntArray | None = None,
        weighted_groups: Sequence[tuple[int, float]] = (),
    ) -> None:
        self._rows, self._weighted_groups = rows, weighted_groups
        self.values, self.block_starts, self.units, self.unit_count = values, block_starts, units, unit_count
        self.max_row_count = int((block_starts[1:] - block_starts[:-1]).max())

    def fill_columns(self, columns: Sequence[Array]) -> None:
        """Set the columns after `COUNT` to `columns`, which have a value per row of the data."""
        assert self._rows is not None
        for column, out in zip(columns, self.values[1:], strict=True):
            column.take(self._rows, out=out, mode="clip")  # Other modes write through a copy.

    def divide_blocks(self) -> tuple[IntArray, Array]:
        """Return the first block of each group and then the number of blocks; and each group's weight."""
        block_counts = [count for count, _ in self._weighted_groups]
        unweighted_count = len(self.units) - sum(block_counts)
        costs, starts = self.block_starts[: unweighted_count + 1] + np.arange(unweighted_count + 1), [0]
        if (group_count := min(int(costs[-1]) // _MIN_GROUP_ROWS, _MAX_GROUP_COUNT)) > 1:
            starts = np.searchsorted(costs, np.arange(group_count) * costs[-1] // group_count).tolist()
        weights = [1.0] * len(starts) + [weight for _, weight in self._weighted_groups]
        return np.array([*starts, *accumulate(block_counts, initial=unweighted_count)], np.int64), np.array(weights)


def arrange_rows(columns: Sequence[Array], event_table: EventTable, subjects: IntArray) -> LaneTable:
    """Return the table whose units are `subjects`, with `COUNT` and `columns`, which have a value per row of the data.

    Units of similar length share a block. A lane is filled with copies of a row, on which the formulas are defined.
    """
    unit_count, first_rows = len(subjects), event_table.row_starts[subjects]
    row_counts = event_table.row_starts[subjects + 1] - first_rows
    # NumPy's stable sort of 16-bit integers takes linear time.
    order = np.argsort((-row_counts).astype(np.int16 if row_counts.max() < 2**15 else np.int64), kind="stable")
    units = np.concatenate([order, np.full(-unit_count % LANE_COUNT, unit_count)])
    units = units.reshape(-1, LANE_COUNT)
    counts, firsts = (
        np.concatenate([row_counts, [0]])[units],
        np.concatenate([first_rows, first_rows[order[:1]]])[units],
    )
    lengths = counts[:, 0]
    block_starts = np.concatenate([[0], lengths.cumsum()])
    offsets = (np.arange(block_starts[-1]) - block_starts[:-1].repeat(lengths))[:, None]
    is_used = offsets < counts.repeat(lengths, axis=0)
    rows = event_table.rows.take(firsts.repeat(lengths, axis=0) + offsets * is_used, mode="clip")
    values = np.empty((1 + len(columns), *rows.shape))
    values[0] = is_used
    table = LaneTable(values, block_starts, units, unit_count, rows)
    table.fill_columns(columns)
    return table
