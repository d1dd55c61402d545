"""One column of a table, as numbers and as labels."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from monro.formatting import format_number, format_quoted
from monro.frozen import frozen_dataclass
from monro.keywords import guard_keywords

BoolArray: TypeAlias = NDArray[np.bool_]
FloatArray: TypeAlias = NDArray[np.float64]
IntArray: TypeAlias = NDArray[np.int64]
RowSelector: TypeAlias = NDArray[np.integer] | BoolArray | slice

_MAX_SUMMARY_LEVELS = 4


def find_run_starts(values: NDArray[np.generic]) -> BoolArray:
    """Return a mask of the first element and of every element that differs from its predecessor."""
    return np.concatenate([[True], values[1:] != values[:-1]])


@guard_keywords
@dataclass(frozen=True, eq=False)
class Labels:
    """A categorical column: the label of a row is `levels[codes[row]]`.

    Attributes
    ----------
    codes
        Each row's index into `levels`, or -1 if the row has no label.
    levels
        The distinct labels.
    """

    codes: IntArray
    levels: tuple[str, ...]

    @classmethod
    def create_empty(cls, row_count: int) -> Labels:
        """Create a column in which no row has a label.

        Parameters
        ----------
        row_count
            The number of rows.

        Returns
        -------
        Labels
            A column with no levels.
        """
        return cls(np.broadcast_to(np.int64(-1), row_count), ())

    def take(self, rows: RowSelector) -> Labels:
        """Select rows.

        Parameters
        ----------
        rows
            Row indices, a mask or a slice.

        Returns
        -------
        Labels
            The selected rows, with the same levels.
        """
        return Labels(self.codes[rows], self.levels)

    def replace_levels(self, new_levels: Iterable[str | None]) -> Labels:
        """Rename the levels.

        Parameters
        ----------
        new_levels
            One name per level. Levels with equal names are merged, and None removes a level.

        Returns
        -------
        Labels
            The same rows with the new labels.
        """
        code_by_level: dict[str, int] = {}
        codes = [-1 if level is None else code_by_level.setdefault(level, len(code_by_level)) for level in new_levels]
        if len(code_by_level) == len(self.levels):
            return Labels(self.codes, tuple(code_by_level))
        return Labels(np.array([*codes, -1], np.int64)[self.codes], tuple(code_by_level))

    def apply_mask(self, mask: BoolArray) -> Labels:
        """Remove the labels outside a mask.

        Parameters
        ----------
        mask
            True for the rows that keep their label.

        Returns
        -------
        Labels
            The same rows, with only the levels that are still in use.
        """
        codes = np.where(mask, self.codes, -1)
        counts = np.bincount(codes + 1, minlength=len(self.levels) + 1)[1:]
        used_levels = (level if count else None for level, count in zip(self.levels, counts, strict=True))
        return Labels(codes, self.levels).replace_levels(used_levels)


@frozen_dataclass(eq=False)
class TableColumn:
    """A column whose cells are numbers, text or empty."""

    numbers: FloatArray  # NaN where the cell is empty or text
    text: Labels | None = None  # the text cells, if there are any

    def take(self, rows: RowSelector) -> TableColumn:
        return TableColumn(self.numbers[rows], None if self.text is None else self.text.take(rows))

    def remove_unused_levels(self) -> TableColumn:
        """Return the same cells, without the text of the rows that `take` omitted."""
        text = None if self.text is None else self.text.apply_mask(self.is_text())
        return TableColumn(self.numbers, text if text is not None and text.levels else None)

    def is_text(self) -> BoolArray:
        return np.zeros(len(self.numbers), bool) if self.text is None else self.text.codes >= 0

    def is_empty(self) -> BoolArray:
        return np.isnan(self.numbers) & ~self.is_text()

    def format_cell(self, row: int) -> str:
        """Return the cell as text, or "." if it is empty."""
        if self.text is not None and (code := int(self.text.codes[row])) >= 0:
            return self.text.levels[code]
        return "." if np.isnan(self.numbers[row]) else format_number(self.numbers[row])

    def summarise_cells(self) -> str:
        """Return the range of the numbers, the first texts and the count of empty cells."""
        parts = []
        if (numbers := self.numbers[~np.isnan(self.numbers)]).size:
            low, high = numbers.min(), numbers.max()
            parts.append(f"{low:g} to {high:g}" if low < high else f"always {low:g}")
        if self.text is not None and (levels := self.text.apply_mask(self.is_text()).levels):
            examples = ", ".join(map(format_quoted, levels[:_MAX_SUMMARY_LEVELS]))
            omitted_count = len(levels) - _MAX_SUMMARY_LEVELS
            parts.append(f"text {examples}" + (f" and {omitted_count:,} more" if omitted_count > 0 else ""))
        if empty_count := np.count_nonzero(self.is_empty()):
            parts.append(f"{empty_count:,} empty")
        return "; ".join(parts)

    def encode_labels(self) -> Labels:
        """Return the cells as labels. The levels are the sorted numbers, then the sorted texts."""
        is_number = ~np.isnan(self.numbers)
        # The starts of runs are fewer to sort. Without `return_counts`, NumPy spends 8 ms on importing numpy.ma.
        values = np.unique(self.numbers[is_number & find_run_starts(self.numbers)], return_counts=True)[0]
        codes = np.where(is_number, np.searchsorted(values, self.numbers), -1).astype(np.int64, copy=False)
        levels = [format_number(value) for value in values.tolist()]
        if self.text is None:
            return Labels(codes, tuple(levels))
        text = self.text.apply_mask(self.is_text())
        code_by_text = {level: code for code, level in enumerate(sorted(text.levels), len(levels))}
        text_codes = np.array([*(code_by_text[level] for level in text.levels), -1], np.int64)[text.codes]
        return Labels(np.maximum(codes, text_codes), (*levels, *code_by_text))
