"""A table of unparsed cells, with the line number of each row."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import field, replace

import numpy as np

from monro.data.audit import Note
from monro.data.cells import NumberFormat, RawColumn, parse_cells
from monro.data.columns import IntArray, Labels, TableColumn
from monro.data.dialect import FileDialect
from monro.formatting import format_number
from monro.frozen import frozen_dataclass


@frozen_dataclass
class RawTable:
    """The cells of any source, before the columns have roles."""

    source: str
    cells: dict[str, RawColumn]  # by heading
    line: IntArray
    number_format: NumberFormat = field(default_factory=NumberFormat)
    dialect: FileDialect | None = None  # of a text file
    notes: list[Note] = field(default_factory=list)
    # Heading -> other text about the column that may state its unit: a replaced heading, a units row, a SAS label.
    descriptions: dict[str, list[str]] = field(default_factory=dict)

    def select_rows(self, rows: IntArray) -> RawTable:
        cells = {heading: column.take(rows) for heading, column in self.cells.items()}
        return replace(self, cells=cells, line=self.line[rows])

    def parse_column(self, heading: str) -> TableColumn:
        return parse_cells(self.cells[heading], self.number_format)

    def parse_labels(self, heading: str) -> Labels:
        """Return a column as labels that keep their text (007), except that an integral 12.0 becomes 12."""
        cells = self.cells[heading]
        if isinstance(cells, np.ndarray):
            values, codes = np.unique(cells, return_inverse=True)
            levels = [
                format_number(value) if isinstance(value, float) else str(int(value)) for value in values.tolist()
            ]
            return Labels(codes, tuple(levels)).replace_levels(None if level == "nan" else level for level in levels)
        if not re.search("[.,]", "".join(cells.levels)):
            return cells
        numbers = (
            self.number_format.parse_number(level) if "." in level or "," in level else None for level in cells.levels
        )
        return cells.replace_levels(
            format_number(number) if number is not None and number.is_integer() and abs(number) < 2**53 else level
            for level, number in zip(cells.levels, numbers, strict=True)
        )


def make_headings_unique(headings: Sequence[str]) -> list[str]:
    """Add the position to empty and repeated headings, so that no name silently selects one of two columns."""
    headings = [" ".join(unicodedata.normalize("NFC", heading).split()) for heading in headings]
    headings = ["" if heading in ("DROP", "SKIP") else heading for heading in headings]
    counts = Counter(headings)
    return [
        f"column {position}" if not heading else f"{heading} [{position}]" if counts[heading] > 1 else heading
        for position, heading in enumerate(headings, 1)
    ]
