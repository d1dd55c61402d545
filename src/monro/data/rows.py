"""The rows of a table once its columns have roles, with validation that locates the invalid cell."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from monro.data.audit import Note, NoteKind, build_notes, format_line_numbers
from monro.data.cell_error import CellError
from monro.data.cells import is_ambiguous_number
from monro.data.columns import BoolArray, FloatArray, IntArray, Labels, TableColumn
from monro.data.headings import build_heading_error, find_heading
from monro.data.options import ReadSettings, format_option
from monro.formatting import MAX_LISTED_ITEMS
from monro.frozen import frozen_dataclass


def explain_non_number(cell: str) -> str:
    """Return the remedy for a text `cell` where a number is required."""
    if is_ambiguous_number(cell):
        choices = f"{format_option('decimal', '.')} or {format_option('decimal', ',')}"
        return f"Its mark may separate decimals or thousands. Give {choices}."
    return "It must be a number. Correct it, write '.' if it is missing, or remove the row with --ignore (ignore=)."


@frozen_dataclass
class RowSet:
    """Parsed columns of equal length. `role in rows` tests whether a column has that role."""

    source: str
    settings: ReadSettings
    line: IntArray
    subject: Labels
    columns: dict[str, TableColumn]  # by heading
    roles: dict[str, str]  # role -> heading
    notes: list[Note]  # shared with every subset of these rows

    def __len__(self) -> int:
        return len(self.line)

    def __contains__(self, role: str) -> bool:
        return role in self.roles

    def select_rows(self, indices: IntArray) -> RowSet:
        columns = {heading: column.take(indices) for heading, column in self.columns.items()}
        return replace(self, line=self.line[indices], subject=self.subject.take(indices), columns=columns)

    def drop_rows(self, mask: BoolArray, topic: str, text: str) -> RowSet:
        """Return the rows outside `mask`, and note the others as skipped."""
        self.add_note(mask, "skipped", topic, text)
        return self.select_rows(np.flatnonzero(~mask)) if mask.any() else self

    def add_note(self, mask: BoolArray, kind: NoteKind, topic: str, text: str) -> None:
        """Add an audit note on the rows in `mask`, if there are any."""
        self.notes.extend(build_notes(self.line[mask], kind, topic, text))

    def list_unassigned_headings(self) -> list[str]:
        """Return the headings that have no role, and that the option `drop` does not name."""
        excluded = {
            *self.roles.values(),
            *(find_heading(name, self.columns, self.source) for name in self.settings.drop),
        }
        return [heading for heading in self.columns if heading not in excluded]

    def require_column(self, role: str) -> None:
        if role not in self:
            raise build_heading_error(role, (), self.columns, self.source)

    def get_column(self, role: str) -> TableColumn:
        """Return the column with this role, or an empty column if there is none."""
        return self.columns[self.roles[role]] if role in self else TableColumn(np.broadcast_to(np.nan, len(self)))

    def get_numbers(self, role: str, fill_value: float = np.nan) -> FloatArray:
        """Return the column's numbers, with `fill_value` in empty cells. A text cell raises CellError."""
        if role not in self:
            return np.broadcast_to(fill_value, len(self))
        column = self.get_column(role)
        if column.text is not None and (is_text := column.is_text()).any():
            self.reject_rows(is_text, role, explain_non_number(column.format_cell(int(is_text.argmax()))))
        if np.isnan(fill_value) or not (is_empty := np.isnan(column.numbers)).any():
            return column.numbers
        return np.where(is_empty, fill_value, column.numbers)

    def reject_rows(self, is_invalid: BoolArray, role_or_heading: str, remedy: str) -> None:
        """Raise CellError for the invalid row with the lowest line number, if any row is invalid."""
        if not is_invalid.any():
            return
        indices = np.flatnonzero(is_invalid)
        indices = indices[np.argsort(self.line[indices], kind="stable")]
        row, heading = int(indices[0]), self.roles.get(role_or_heading, role_or_heading)
        location = f"{self.source}, line {self.line[row]}"
        if self.subject.codes[row] >= 0:
            location += f" (subject {self.subject.levels[self.subject.codes[row]]})"
        if len(others := indices[1:]):
            remedy += f" See also {format_line_numbers(self.line[others[:MAX_LISTED_ITEMS]].tolist(), len(others))}."
        cell = self.columns[heading].format_cell(row) if heading in self.columns else None
        raise CellError(location, heading, cell, remedy)
