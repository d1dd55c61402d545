"""CSV output in which user text cannot become a spreadsheet formula or a terminal control sequence."""

from __future__ import annotations

import itertools
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from monro.formatting import escape_unprintable
from monro.storage.archive import open_atomic_writer
from monro.storage.guard import RESULT_HEADINGS, OutputKind, check_replaceable
from monro.storage.provenance import is_unchanged_output

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
# In locales whose list separator is a semicolon, a spreadsheet starts a new cell after one.
_FORMULA_START = re.compile(r'(^|;)(?=[ "]*[=+@-])')
_OUTPUT_DESCRIPTION = "a table of results"
_DATA_ROLES = ("TIME", "DV", "AMT")
_BLOCK_ROW_COUNT = 2**16


def escape_cell(value: object) -> object:
    """Return `value` with an apostrophe before any formula. Numbers, signed or not, are unchanged."""
    if not isinstance(value, str) or _NUMBER.fullmatch(value):
        return value
    return _FORMULA_START.sub(r"\1'", escape_unprintable(value))


def flatten_index(table: pd.DataFrame) -> pd.DataFrame:
    """Return a shallow copy of `table`, with the index as columns if it has a name or contains text."""
    has_name = any(name is not None for name in table.index.names)
    return table.reset_index() if has_name or table.index.dtype.kind == "O" else table.copy(deep=False)


def _format_chunks(chunks: Iterable[pd.DataFrame], missing: str) -> Iterator[str]:
    for chunk_index, chunk in enumerate(chunks):
        table = flatten_index(chunk)
        table.columns = [str(escape_cell(str(name))) for name in table.columns]
        if not chunk_index:
            yield table.head(0).to_csv(index=False, lineterminator="\n")
        for start in range(0, len(table), _BLOCK_ROW_COUNT):
            yield _format_rows(table.iloc[start : start + _BLOCK_ROW_COUNT], missing)


def _format_rows(table: pd.DataFrame, missing: str) -> str:
    """Return the text of `DataFrame.to_csv` without a header, with each text cell escaped."""
    import pyarrow.compute as pc

    columns = [_format_cells(table.iloc[:, index], missing) for index in range(table.shape[1])]
    # An empty line would be no row.
    return "".join((line or '""') + "\n" for line in pc.binary_join_element_wise(*columns, ",").to_pylist())


def _quote_cell(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if re.search('[,"\r\n]', text) else text


def _format_cells(column: pd.Series, missing: str) -> pa.Array:
    """Format a column as pandas does. Arrow is several times faster at that."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc

    if column.dtype.name not in ("float64", "int64"):
        codes, levels = column.factorize(use_na_sentinel=True)
        labels = (levels if column.dtype.kind == "O" else levels.astype(str)).tolist()
        texts = [_quote_cell(str(text)) for text in (*map(escape_cell, labels), missing)]
        return pa.array(texts, pa.string()).take(codes % len(texts))
    values = column.to_numpy()
    cells = pa.array(values).cast(pa.string())
    if column.dtype.kind == "i":
        return cells
    if (is_integer := values == np.trunc(values)).any():
        cells = pc.binary_join_element_wise(cells, pc.if_else(is_integer, ".0", ""), "")
    # Outside this range, Python or Arrow writes an exponent, each in its own way.
    is_extreme = ~((np.abs(values) >= 1e-4) & (np.abs(values) < 1e9)) & (values != 0)
    missing_cell = _quote_cell(missing)
    texts = [missing_cell if math.isnan(value) else repr(value) for value in values[is_extreme].tolist()]
    return pc.replace_with_mask(cells, is_extreme, pa.array(texts, pa.string())) if texts else cells


def _parse_header(head: bytes) -> str:
    return head.decode(errors="replace").partition("\n")[0].removesuffix("\r")


def _is_data_set_header(header: str) -> bool:
    from monro.data.headings import RESERVED_COLUMNS, normalise_heading

    keys = set(map(normalise_heading, header.split(",")))
    roles = {role for role, (_, synonyms) in RESERVED_COLUMNS.items() if keys & {role, *synonyms}}
    return "ID" in roles and bool(roles.intersection(_DATA_ROLES)) and not keys & RESULT_HEADINGS


def _define_table_output(first_text: str) -> OutputKind:
    """Return the output kind of the table whose CSV text starts with `first_text`."""
    new_header = _parse_header(first_text.encode())

    def has_same_header(path: Path, head: bytes) -> bool:
        return _parse_header(head) == new_header

    def can_replace(path: Path, head: bytes) -> bool:
        is_earlier_table = is_unchanged_output(path, _OUTPUT_DESCRIPTION) or has_same_header(path, head)
        return is_earlier_table and not _is_data_set_header(_parse_header(head))

    return OutputKind(_OUTPUT_DESCRIPTION, can_replace, is_rewrite=has_same_header)


def check_table_path(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Raise `InputError` unless `write_csv` may write `table` at `path`."""
    check_replaceable(path, _define_table_output(next(_format_chunks([table.head(1)], ""))))


def write_csv(
    table: pd.DataFrame | Iterable[pd.DataFrame], path: str | os.PathLike[str] | None = None, *, missing: str = ""
) -> None:
    """Write a table as UTF-8 CSV. Text that would start a spreadsheet formula gets a leading apostrophe.

    Parameters
    ----------
    table
        A data frame, or an iterable of its consecutive chunks. The index is written if it has a name or contains text.
    path
        The output file. An earlier table is replaced atomically. None writes to standard output.
    missing
        The text for a missing value.

    Raises
    ------
    InputError
        If `path` cannot be written, or is a fit's data file or any other file than an earlier table.
    """
    import pandas as pd

    chunks = [pd.DataFrame(table)] if isinstance(table, pd.DataFrame | pd.Series) else table
    texts = _format_chunks(chunks, missing)
    if path is None:
        sys.stdout.writelines(texts)
        return
    first_text = next(texts, "")
    with open_atomic_writer(path, _define_table_output(first_text)) as file:
        file.writelines(text.encode() for text in itertools.chain([first_text], texts))
