"""A text or Parquet table of any length as chunks of numbers, in bounded memory."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from monro.data import RawTable, ReadSettings, load_table, read_table_chunks
from monro.data.cells import is_ambiguous_number
from monro.data.columns import TableColumn
from monro.data.headings import RESERVED_COLUMNS, find_heading, normalise_heading
from monro.errors import DataError
from monro.formatting import escape_unprintable, format_quoted
from monro.storage.guard import register_input_file
from monro.stream.buffers import FloatArray
from monro.stream.inputs import RowError

_CHUNK_ROWS = 20_000
_ID_KEYS = frozenset({"ID", *RESERVED_COLUMNS["ID"][1], "ROWNAME", "ROWNAMES", "ROWID", "ROWNUMBER", "UNNAMED0"})
# ID as a word of its own, as in "customer_id", "ID number" and "userId", but not "humid".
_ID_WORD = re.compile(r"(?i:(?<![a-z])(id|uuid|guid)(?![a-z]))|[a-z](Id|ID)$")
# Among this many measurements that span at most twice as many integers, some would be equal.
_MIN_SERIAL_ROWS = 50


@dataclass(frozen=True)
class NumericChunk:
    """Rows with their line numbers. Estimators take it for a data frame, because of `columns` and `__array__`."""

    columns: list[str]
    rows: FloatArray
    line_numbers: NDArray[np.int64]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> FloatArray:
        return self.rows

    @property
    def incomplete_row_count(self) -> int:
        is_missing = np.isnan(self.rows)
        return int(is_missing.any(axis=1).sum()) if is_missing.any() else 0


@dataclass
class ChunkReader:
    """A function that returns the chunks of a file; `path` is "-" for standard input. An empty cell is NaN.

    If `columns` is empty, the numeric columns that are not identifiers are used. The column `weight_heading` is last.
    """

    path: str
    columns: Sequence[str] = ()
    settings: ReadSettings = field(default_factory=ReadSettings)
    weight_heading: str | None = None
    is_empty_allowed: bool = False
    unused_columns_note: str = ""
    _last_chunk: NumericChunk | None = None
    _location_unit: str = "line"

    @property
    def source_name(self) -> str:
        return "standard input" if self.path == "-" else escape_unprintable(self.path)

    def __call__(self) -> Iterator[NumericChunk]:
        headings: list[str] = []
        register_input_file(self.path)
        with contextlib.nullcontext(sys.stdin.buffer) if self.path == "-" else open(self.path, "rb") as file:
            if hasattr(file, "peek") and file.peek(4)[:4] == b"PAR1":
                tables = self._read_parquet_chunks(file)
            else:
                tables = read_table_chunks(file, self.source_name, self.settings, _CHUNK_ROWS)
            for table in tables:
                headings = headings or self._select_headings(table)
                if not headings or not len(table.line):
                    continue
                columns = [table.parse_column(heading) for heading in headings]
                rows = np.column_stack([column.numbers for column in columns])
                self._reject_invalid_cells(np.isnan(rows), table, headings, columns)
                names = headings if self.weight_heading is None else [*headings[:-1], self.weight_heading]
                self._last_chunk = NumericChunk(names, rows, table.line)
                yield self._last_chunk
        if self._last_chunk is None and not self.is_empty_allowed:
            raise DataError(f"{self.source_name} has no rows of numbers.")

    def _read_parquet_chunks(self, file: IO[bytes]) -> Iterator[RawTable]:
        import pyarrow as pa
        import pyarrow.parquet

        if not file.seekable():
            raise DataError(f"{self.source_name} is Parquet, which cannot be read from a pipe. Pass the file's path.")
        self._location_unit, row_count = "row", 0
        try:
            parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
            # pandas stores its index as a column, which is not data.
            index_columns = (parquet.schema_arrow.pandas_metadata or {}).get("index_columns", ())
            names = [name for name in parquet.schema_arrow.names if self.columns or name not in index_columns]
            requested = [*self.columns, *([] if self.weight_heading is None else [self.weight_heading])]
            if self.columns and set(requested) <= set(names):
                names = list(dict.fromkeys(requested))
            for batch in parquet.iter_batches(_CHUNK_ROWS, columns=names, use_threads=False):
                row_numbers = np.arange(row_count, row_count + len(batch)) + 1
                yield replace(load_table(batch, self.settings), line=row_numbers)
                row_count += len(batch)
        except pa.ArrowException as error:
            raise DataError(f"{self.source_name} cannot be read as Parquet: {escape_unprintable(str(error))}") from None

    def _find_heading(self, name: str, table: RawTable) -> str:
        try:
            return find_heading(name, table.cells, self.source_name)
        except DataError:
            available = ", ".join(map(format_quoted, table.cells))
            raise DataError(
                f"{self.source_name} has no single column {format_quoted(name)}. Its columns are {available}."
            ) from None

    def _select_headings(self, table: RawTable) -> list[str]:
        weights = [] if self.weight_heading is None else [self._find_heading(self.weight_heading, table)]
        selected = [self._find_heading(name, table) for name in self.columns]
        selected = selected or self._select_numeric_headings(table, [x for x in table.cells if x not in weights])
        return selected and [heading for heading in selected if heading not in weights] + weights

    def _select_numeric_headings(self, table: RawTable, headings: list[str]) -> list[str]:
        """Select each column with at least one number, so that a text cell is an error and does not drop its column."""
        numeric = [heading for heading in headings if _has_numbers(table.parse_column(heading))]
        selected = [heading for heading in numeric if not self._is_identifier(heading, table, len(numeric) > 1)]
        if numeric and not selected:
            raise DataError(
                f"{self.source_name} has numbers only in {', '.join(map(format_quoted, numeric))}, which look like "
                "identifiers. Choose the columns with --columns."
            )
        if selected and (unused := [heading for heading in headings if heading not in selected]):
            unused_names = ", ".join(map(format_quoted, unused))
            self.unused_columns_note = f"Not used: {unused_names}. Choose the columns with --columns."
        return selected

    def _is_identifier(self, heading: str, table: RawTable, has_other_columns: bool) -> bool:
        """Identifiers have a heading that says so, or are serial numbers in any order."""
        numbers = table.parse_column(heading).numbers
        is_integer = not (numbers > np.floor(numbers)).any()
        if normalise_heading(heading) in _ID_KEYS or (is_integer and _ID_WORD.search(heading)):
            return True
        # pandas and R write row numbers under an empty heading.
        dialect = table.dialect
        is_unnamed = dialect and dialect.has_header and not dialect.headings[0] and heading == next(iter(table.cells))
        is_dense = is_integer and len(numbers) >= _MIN_SERIAL_ROWS and np.ptp(numbers) <= 2 * len(numbers)
        return has_other_columns and bool(is_unnamed or (is_dense and len(np.unique(numbers)) == len(numbers)))

    def _reject_invalid_cells(
        self, is_invalid: NDArray[np.bool_], table: RawTable, headings: list[str], columns: list[TableColumn]
    ) -> None:
        for index in np.flatnonzero(is_invalid.any(axis=0)):
            is_invalid[:, index] &= ~columns[index].is_empty()
        if not is_invalid.any():
            return
        row_index, column_index = divmod(int(is_invalid.argmax()), len(headings))
        location = self._format_location(table.line[row_index], headings[column_index])
        raise DataError(
            f"{location} holds {format_quoted(columns[column_index].format_cell(row_index))}, where a finite number or "
            "an empty cell is required. Correct or remove the row, choose other --columns, or set the --decimal mark."
        )

    def locate_error(self, error: RowError) -> DataError:
        """Return an estimator's `error` about the last chunk, with the line and column of the file."""
        chunk = self._last_chunk
        assert chunk is not None
        heading = chunk.columns[-1 if error.column is None else error.column]
        return DataError(
            f"{self._format_location(chunk.line_numbers[error.row], heading)} holds {error.value}; {error.rule}."
        )

    def _format_location(self, line_number: int, heading: str) -> str:
        return f"{self.source_name}, {self._location_unit} {line_number}: column {format_quoted(heading)}"


def create_file_readers(paths: Sequence[str | os.PathLike[str]], template: ChunkReader) -> list[ChunkReader]:
    """Return a reader like `template` for each file, in directories too. The first with rows sets the columns."""
    files = [str(file) for path in paths for file in _list_files(Path(path).absolute())]
    for file in files:
        register_input_file(file)
    for file in files:
        reader = replace(template, path=file, is_empty_allowed=True)
        if (chunk := next(reader(), None)) is not None:
            columns = chunk.columns if template.weight_heading is None else chunk.columns[:-1]
            return [replace(reader, path=path, columns=columns, _last_chunk=None) for path in files]
    raise DataError(f"{', '.join(escape_unprintable(str(path)) for path in paths)} has no rows of numbers.")


def _list_files(path: Path) -> list[Path]:
    """Return a directory's Parquet files or, if it has none, its CSV files, or else all its files."""
    if not path.exists():
        raise DataError(f"{escape_unprintable(str(path))} does not exist.")
    if not path.is_dir():
        return [path]
    # Spark, Dask and Arrow begin the names of their metadata with these characters.
    files = [x for x in path.rglob("*") if x.is_file() and not any(y[0] in "._" for y in x.relative_to(path).parts)]
    for suffixes in ({".parquet", ".parq", ".pq"}, {".csv", ".tsv"}):
        if tables := [file for file in files if suffixes & {suffix.lower() for suffix in file.suffixes}]:
            return sorted(tables)
    return sorted(files)


def _has_numbers(column: TableColumn) -> bool:
    levels = () if column.text is None else column.text.levels
    return not np.isnan(column.numbers).all() or any(map(is_ambiguous_number, levels))
