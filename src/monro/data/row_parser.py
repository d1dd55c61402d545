"""Parsing of delimited rows with Arrow's CSV reader.

Arrow reports no line numbers, accepts malformed quoting and has no aligned or ragged rows, so the text is normalised
and indexed first. Nothing here may import pandas or pyarrow.compute, which would slow every command's start-up; Arrow's
`to_numpy`, `is_valid`, `take` and `dictionary_encode` on arrays all import one of them.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from monro.data.cells import MISSING_TOKENS, RawColumn, is_data_line, is_number, normalise_labels
from monro.data.columns import FloatArray, IntArray, Labels
from monro.data.dialect import FileDialect, split_line
from monro.data.ditto import replace_lone_quotes
from monro.data.limits import check_size
from monro.data.options import format_option
from monro.errors import DataError
from monro.formatting import format_quoted
from monro.frozen import frozen_dataclass

ByteArray: TypeAlias = NDArray[np.uint8]
ArrowObject: TypeAlias = Any  # pyarrow has no type annotations.

_NEWLINE, _QUOTE, _SPACE = b'\n" '
_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 2**20, 2**31 - 1


@frozen_dataclass
class ParsedRows:
    columns: list[RawColumn]
    lines: IntArray  # the line number at which each row starts
    short_lines: list[int]  # the line numbers of rows with too few cells


@frozen_dataclass
class _RowIndex:
    """The non-empty rows of a text."""

    lines: IntArray
    starts: IntArray  # byte offsets
    ends: IntArray  # byte offsets of the terminating newlines
    has_quoted_newlines: bool


def parse_rows(
    text: str, dialect: FileDialect, float_columns: Collection[int], source: str, first_line: int
) -> ParsedRows:
    """Parse `text`, whose first line has the number `first_line`. Empty lines give no row.

    The columns with indices in `float_columns` become numbers if all their cells allow it; the others become labels.
    """
    content, quotes = _normalise_text(text, dialect, source, first_line)
    is_newline = content == _NEWLINE
    check_size(source, row_count=int(np.count_nonzero(is_newline)), column_count=len(dialect.headings))
    row_index = _build_row_index(np.flatnonzero(is_newline), quotes, first_line)
    del is_newline  # It is as large as the file.
    if not len(row_index.lines):
        return ParsedRows([Labels.create_empty(0) for _ in dialect.headings], row_index.lines, [])
    reader = _ArrowReader(dialect, row_index, source)
    columns = reader.read_columns(content, set(float_columns))
    if row_index.has_quoted_newlines:
        _validate_multiline_cells(columns, row_index.lines, source)
    columns = [normalise_labels(column) if isinstance(column, Labels) else column for column in columns]
    return ParsedRows(columns, row_index.lines, reader.short_lines)


def _normalise_text(text: str, dialect: FileDialect, source: str, first_line: int) -> tuple[ByteArray, IntArray]:
    """Return `text` as RFC 4180 bytes with the same lines and a final newline, and the offsets of its quotes."""
    text, separator = text if text.endswith("\n") else text + "\n", dialect.separator
    if separator == " ":
        text = text.replace("\t", " ")
    if '"' not in text:
        # A padded "." would make Arrow read its column as text, which is much slower.
        text = text.replace(f"{separator} ", separator) if separator != " " and " " in text else text
        content = np.frombuffer(text.encode(), np.uint8)
        return _remove_alignment(content, has_quotes=False) if separator == " " else content, np.empty(0, np.int64)
    content = np.frombuffer(text.encode(), np.uint8)
    quotes = np.flatnonzero(content == _QUOTE)
    if _has_lone_quotes(content, quotes, separator) and (replaced := _replace_ditto_quotes(text, dialect)) != text:
        return _normalise_text(replaced, dialect, source, first_line)
    if not _has_standard_quoting(content, quotes, separator):
        content = np.frombuffer(_normalise_quoting(text, separator, source, first_line).encode(), np.uint8)
        quotes = np.flatnonzero(content == _QUOTE)
    if separator == " ":
        content = _remove_alignment(content, has_quotes=True)
        quotes = np.flatnonzero(content == _QUOTE)
    return content, quotes


def _has_lone_quotes(content: ByteArray, quotes: IntArray, separator: str) -> bool:
    is_boundary = np.zeros(256, bool)
    is_boundary[[ord(separator), _NEWLINE, _SPACE]] = True
    return bool((is_boundary[content[quotes - 1]] & is_boundary[content[quotes + 1]]).any())


def _replace_ditto_quotes(text: str, dialect: FileDialect) -> str:
    """Return `text` with its lone quotes as ditto signs if every line is then a row, and otherwise unchanged."""
    lines = text.split("\n")
    for index, line in enumerate(lines):
        lines[index] = replaced = replace_lone_quotes(line, dialect.separator)
        if replaced == line:
            is_row = line.count('"') % 2 == 0
        else:
            cells = split_line(replaced, dialect.separator)
            is_row = len(cells) <= len(dialect.headings) and any(map(is_number, cells))
        if not is_row:
            return text
    return "\n".join(lines)


def _has_standard_quoting(content: ByteArray, quotes: IntArray, separator: str) -> bool:
    """Return whether the quotes pair up, each pair enclosing a cell or adjoining another pair (an escaped quote)."""
    is_boundary = np.zeros(256, bool)
    is_boundary[[ord(separator), _NEWLINE, _QUOTE]] = True
    # Offset -1 is the final newline, which stands for the start of the text.
    return bool(
        len(quotes) % 2 == 0
        and is_boundary[content[quotes[::2] - 1]].all()
        and is_boundary[content[quotes[1::2] + 1]].all()
    )


def _normalise_quoting(text: str, separator: str, source: str, first_line: int) -> str:
    """Remove spaces before opening quotes and escape quotes in unquoted cells. An unclosed quote raises DataError."""
    in_cell = f"[^{re.escape(separator)}\n]"
    padding = "" if separator == " " else " *+"
    quoted = rf'(?P<quoted>"(?:[^"]++|"")*+")(?!{in_cell})'
    unquoted = rf'(?P<unquoted>[^"{re.escape(separator)}\n]*+"{in_cell}*+)'

    def normalise_cell(match: re.Match[str]) -> str:
        if match["quoted"]:
            return match["quoted"]
        if match["unquoted"].startswith('"'):
            line = first_line + text.count("\n", 0, match.start())
            raise DataError(
                f"{source}, line {line}: the quoted cell {format_quoted(match['unquoted'])} has no closing quotation "
                "mark before a separator or line end. Check the quotation marks."
            )
        return '"' + match["unquoted"].replace('"', '""') + '"'

    return re.sub(rf"(?<!{in_cell}){padding}(?:{quoted}|{unquoted})", normalise_cell, text)


def _remove_alignment(content: ByteArray, *, has_quotes: bool) -> ByteArray:
    """Outside quotes, reduce each run of spaces to one, and remove it at the start or end of a line."""
    is_space = content == _SPACE
    if has_quotes:
        is_space &= ~np.logical_xor.accumulate(content == _QUOTE)
    is_needed = ~(is_space & np.roll(is_space | (content == _NEWLINE), 1))
    content = content[is_needed]
    is_trailing = (content == _SPACE) & np.roll(content == _NEWLINE, -1)
    if has_quotes:
        is_trailing &= is_space[is_needed]
    return np.delete(content, is_trailing) if is_trailing.any() else content


def _build_row_index(newlines: IntArray, quotes: IntArray, first_line: int) -> _RowIndex:
    """Return the rows of a text, from the byte offsets of its newlines and quotes."""
    ends, lines = newlines, np.arange(first_line, first_line + len(newlines))
    if len(quotes):
        ends_row = np.searchsorted(quotes, newlines) % 2 == 0
        ends, lines = newlines[ends_row], lines[np.roll(ends_row, 1)]
    starts = np.concatenate([[0], ends[:-1] + 1])
    has_quoted_newlines = len(ends) < len(newlines)
    if not (has_content := starts < ends).all():
        lines, starts, ends = lines[has_content], starts[has_content], ends[has_content]
    return _RowIndex(lines, starts, ends, has_quoted_newlines)


class _ArrowReader:
    """Arrow's CSV reader, with support for ragged rows and for numeric columns that turn out to contain text."""

    def __init__(self, dialect: FileDialect, row_index: _RowIndex, source: str) -> None:
        self.dialect, self.row_index, self.source = dialect, row_index, source
        self.short_lines: list[int] = []

    def read_columns(self, content: ByteArray, float_columns: set[int]) -> list[RawColumn]:
        """Return the columns of `content`. Labels are not normalised."""
        import pyarrow as pa

        while True:
            try:
                table, order = self._read_all_rows(content, float_columns)
                break
            except pa.ArrowInvalid as error:
                match = re.match(r"In CSV column #(\d+)", str(error))
                if not match or int(match[1]) not in float_columns:
                    raise DataError(f"{self.source} cannot be parsed: {format_quoted(str(error))}.") from None
                float_columns.remove(int(match[1]))
        columns: list[RawColumn] = [
            _convert_floats(table.select([index])) if index in float_columns else _convert_labels(column)
            for index, column in enumerate(table.columns)
        ]
        return columns if order is None else [_sort_rows(column, order) for column in columns]

    def _read_all_rows(self, content: ByteArray, float_columns: Collection[int]) -> tuple[ArrowObject, IntArray | None]:
        """Return a table with the ragged rows last, and the permutation to file order (None if there are none)."""
        import pyarrow as pa

        table, ragged_rows = self._read_regular_rows(content.data, float_columns)
        if not ragged_rows:
            return table, None
        self.short_lines = []
        resized = b"".join(self._make_row_regular(content, row, count) + b"\n" for row, count in ragged_rows.items())
        offsets = np.arange(len(ragged_rows))
        order = np.insert(np.arange(table.num_rows), np.array(list(ragged_rows)) - offsets, table.num_rows + offsets)
        return pa.concat_tables([table, self._read_regular_rows(memoryview(resized), float_columns)[0]]), order

    def _read_regular_rows(
        self, content: memoryview, float_columns: Collection[int]
    ) -> tuple[ArrowObject, dict[int, int]]:
        """Return the rows that have one cell per column, and row index -> cell count for the others."""
        import pyarrow as pa
        import pyarrow.csv

        ragged_rows: dict[int, int] = {}

        def record_ragged_row(row: ArrowObject) -> str:
            ragged_rows[row.number - 1] = row.actual_columns
            return "skip"

        label_type = pa.dictionary(pa.int32(), pa.string())
        types = {
            str(index): pa.float64() if index in float_columns else label_type
            for index in range(len(self.dialect.headings))
        }
        # A row must fit in one block. Padding adds at most three bytes per column.
        max_row_bytes = int((self.row_index.ends - self.row_index.starts).max()) + 3 * len(types) + 1
        block_size = min(max(_MIN_BLOCK_BYTES, max_row_bytes), _MAX_BLOCK_BYTES)
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(content)),
            # Arrow numbers the ragged rows only when it uses one thread.
            pyarrow.csv.ReadOptions(column_names=list(types), use_threads=False, block_size=block_size),
            pyarrow.csv.ParseOptions(
                delimiter=self.dialect.separator,
                newlines_in_values=self.row_index.has_quoted_newlines,
                invalid_row_handler=record_ragged_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=types,
                decimal_point=self.dialect.number_format.decimal or ".",
                null_values=list(MISSING_TOKENS),
                check_utf8=False,
            ),
        )
        return table, ragged_rows

    def _make_row_regular(self, content: ByteArray, row: int, cell_count: int) -> bytes:
        """Return a ragged row with empty cells added or removed at its end. Raise DataError if that would lose data."""
        separator, column_count = self.dialect.separator, len(self.dialect.headings)
        row_bytes, line = (
            content[self.row_index.starts[row] : self.row_index.ends[row]].tobytes(),
            int(self.row_index.lines[row]),
        )
        cells = split_line(row_bytes.decode(), separator)
        problem = (
            f"{self.source}, line {line}: the row has {cell_count} cells, but the table has {column_count} columns"
        )
        if surplus := [cell for cell in cells[column_count:] if cell]:
            raise DataError(
                f"{problem}; {format_quoted(surplus[0])} is under no heading. Quote a cell that contains the "
                f"separator, or give the separator, as in {format_option('separator', ';')}."
            )
        if separator == " " and any(map(is_number, cells)):
            raise DataError(f"{problem}. Spaces cannot delimit an empty cell: write '.' in it.")
        if cell_count > column_count:
            return row_bytes.rsplit(separator.encode(), cell_count - column_count)[0] or b'""'
        if cell_count > 1 and any(cells):
            self.short_lines.append(line)
        return row_bytes + separator.encode() * (column_count - cell_count)


def _convert_floats(table: ArrowObject) -> FloatArray:
    """Return the only column of `table`, with NaN for null."""
    batches = [batch.to_tensor(null_to_nan=True).to_numpy().ravel() for batch in table.to_batches() if len(batch)]
    return np.concatenate(batches)


def _convert_labels(column: ArrowObject) -> Labels:
    chunks = column.unify_dictionaries().chunks
    codes = np.concatenate([np.from_dlpack(chunk.indices) for chunk in chunks if len(chunk)], dtype=np.int64)
    return Labels(codes, tuple(chunks[0].dictionary.to_pylist()))


def _sort_rows(column: RawColumn, order: IntArray) -> RawColumn:
    """Return the rows of `column` in `order`. Labels get their levels in the new order of first appearance."""
    if not isinstance(column, Labels):
        return column[order]
    codes = column.codes[order]
    first_rows = np.empty(len(column.levels), np.int64)
    first_rows[codes[::-1]] = np.arange(len(codes))[::-1]
    level_order = np.argsort(first_rows)
    return Labels(np.argsort(level_order)[codes], tuple(column.levels[code] for code in level_order.tolist()))


def _validate_multiline_cells(columns: list[RawColumn], lines: IntArray, source: str) -> None:
    """Raise DataError if a quoted cell contains data rows, as between two stray quotation marks."""
    for index, column in enumerate(columns):
        if not isinstance(column, Labels):
            continue
        for code, cell in enumerate(column.levels):
            for position, inner_line in enumerate(cell.split("\n") if "\n" in cell else ()):
                # A mark in the first column encloses its own row; any other encloses the start of a later row.
                if (position or not index) and is_data_line(inner_line, index + 1 if index else len(columns)):
                    raise DataError(
                        f"{source}, line {lines[np.argmax(column.codes == code)]}: a quotation mark opens a cell that "
                        f"includes the cells {format_quoted(inner_line)}. Remove the mark, or the line breaks in "
                        "the cell."
                    )
