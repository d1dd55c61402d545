"""A section of a report, and the text of its tables."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias, TypeGuard, cast

from monro.export import flatten_index
from monro.formatting import escape_unprintable, format_significant

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from monro.population.workflows.result import PrintedResult, TextTable

TableRows: TypeAlias = Sequence[Sequence[object]]


@dataclass(frozen=True)
class Section:
    """A section to append to a report with `write_report`. All of its text is HTML-escaped.

    Parameters
    ----------
    title
        The heading.
    text
        One paragraph, or a sequence of paragraphs.
    tables
        Tables, each a DataFrame or a sequence of rows with the header row first.
    figures
        Pairs of a Matplotlib figure and its caption.
    """

    title: str
    text: str | Sequence[str] = ()
    tables: Sequence[pd.DataFrame | TableRows] = field(default_factory=list)
    figures: Sequence[tuple[Figure, str]] = field(default_factory=list)

    @property
    def paragraphs(self) -> Sequence[str]:
        """`text` as a sequence of paragraphs."""
        return [self.text] if isinstance(self.text, str) else self.text

    @property
    def rows(self) -> list[TableRows]:
        """Each of `tables` as rows of cells, with the header row first."""
        return [
            _format_data_frame(table) if _is_data_frame(table) else cast("TableRows", table) for table in self.tables
        ]


def _is_data_frame(table: object) -> TypeGuard[pd.DataFrame]:
    """A report needs no pandas unless the caller has imported it."""
    return "pandas" in sys.modules and isinstance(table, sys.modules["pandas"].DataFrame)


def format_cell(cell: object, format_spec: str | None = None) -> str:
    if format_spec:
        return format(cell, format_spec)
    return format_significant(cell) if isinstance(cell, float) else escape_unprintable(str(cell))


def _format_data_frame(table: pd.DataFrame) -> list[list[str]]:
    table = flatten_index(table)
    return [list(map(str, table.columns)), *(list(map(format_cell, row)) for row in table.itertuples(index=False))]


def build_result_section(
    title: str, result: PrintedResult, tables: Sequence[TextTable], figure: Figure, caption: str
) -> Section:
    cells = [[[escape_unprintable(cell) for cell in row] for row in table] for table in tables]
    paragraphs = [escape_unprintable(text) for text in (result.format_headline(), *result.notes())]
    return Section(title, paragraphs, cells, [(figure, caption)])
