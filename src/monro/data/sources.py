"""Loading of any supported file or data frame as a `RawTable`."""

from __future__ import annotations

import io
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import IO, TypeAlias

import numpy as np

from monro.data.compression import decompress_content, iterate_blocks, open_decompressed
from monro.data.decoding import SAMPLE_BYTES, decode_text, open_text
from monro.data.frames import DataFrameLike, convert_frame
from monro.data.limits import check_size
from monro.data.options import ReadSettings
from monro.data.signatures import OLE_SIGNATURE, PARQUET_SIGNATURE, SAS7BDAT_SIGNATURE, XPORT_SIGNATURE, ZIP_SIGNATURE
from monro.data.table import RawTable
from monro.data.text_table import parse_text_chunks, parse_text_table
from monro.errors import DataError
from monro.formatting import escape_unprintable
from monro.storage.guard import register_input_file

_SAS_SIGNATURES = (XPORT_SIGNATURE, SAS7BDAT_SIGNATURE)
_WORKBOOK_SIGNATURES = (OLE_SIGNATURE, ZIP_SIGNATURE)
_BINARY_SIGNATURES = (PARQUET_SIGNATURE, *_SAS_SIGNATURES, *_WORKBOOK_SIGNATURES)

TableSource: TypeAlias = str | os.PathLike[str] | DataFrameLike | Mapping[str, object]


def load_table(
    source: TableSource,
    settings: ReadSettings | None = None,
    expected_keys: Collection[str] = (),
    label_keys: Collection[str] | None = None,
) -> RawTable:
    """Load a text, workbook, SAS or Parquet file, a pandas, polars or Arrow table, or a dict of columns.

    `expected_keys` are the normalised headings that identify the header. `label_keys` are those of the columns whose
    text `RawTable.parse_labels` must preserve; None means all columns, which is slower on a large file.
    """
    settings = settings or ReadSettings()
    if not isinstance(source, str | os.PathLike):
        return convert_frame(source, "the table", settings)
    name = escape_unprintable(os.fsdecode(source))
    register_input_file(source)
    content = decompress_content(_read_file(source, name), name)
    if content.startswith((PARQUET_SIGNATURE, *_SAS_SIGNATURES)):
        return _read_typed_table(content, name, settings)
    if content.startswith(_WORKBOOK_SIGNATURES):
        from monro.data.workbook import read_sheet_text

        text = read_sheet_text(content, name, settings.sheet, expected_keys)
        settings = replace(settings, separator="tab")
    else:
        text = decode_text(content, settings.encoding)
    del content  # It is as large as the text.
    return parse_text_table(text, name, settings, expected_keys, label_keys)


def read_text(path: str | os.PathLike[str]) -> str:
    """Return the content of a text file, which may be compressed, with universal newlines."""
    name = escape_unprintable(os.fsdecode(path))
    register_input_file(path)
    return decode_text(decompress_content(_read_file(path, name), name), None)


def read_table_chunks(
    file: IO[bytes], source: str, settings: ReadSettings | None = None, chunk_rows: int = 50_000
) -> Iterator[RawTable]:
    """Yield the table in a stream, such as standard input, in chunks of about `chunk_rows` rows.

    Text, compressed or not, may have any length. The other formats are read into memory, within the size limits.
    """
    settings = settings or ReadSettings()
    stream = _buffer_stream(open_decompressed(_buffer_stream(file), source))
    if not stream.peek().startswith(_BINARY_SIGNATURES):
        yield from parse_text_chunks(open_text(stream, settings.encoding), source, settings, chunk_rows)
    elif (content := b"".join(iterate_blocks(stream, source))).startswith(_WORKBOOK_SIGNATURES):
        from monro.data.workbook import read_sheet_text

        text = io.StringIO(read_sheet_text(content, source, settings.sheet, ()))
        yield from parse_text_chunks(text, source, replace(settings, separator="tab"), chunk_rows)
    else:
        table = _read_typed_table(content, source, settings)
        for start in range(0, len(table.line), chunk_rows):
            yield table.select_rows(np.arange(start, min(start + chunk_rows, len(table.line))))


def _buffer_stream(file: IO[bytes]) -> io.BufferedReader:
    return io.BufferedReader(file, SAMPLE_BYTES)  # type: ignore[arg-type]  # IO[bytes] omits readinto.


def _read_file(path: str | os.PathLike[str], source: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            check_size(source, byte_count=(byte_count := os.fstat(file.fileno()).st_size))
            # The size of a pipe is unknown until it has been read.
            return b"".join([file.read(byte_count), *iterate_blocks(file, source)])
    except OSError as error:
        raise DataError(f"{source} cannot be read: {error.strerror or error}.") from None


def _read_typed_table(content: bytes, source: str, settings: ReadSettings) -> RawTable:
    """Return the table of a SAS or Parquet file."""
    if content.startswith(_SAS_SIGNATURES):
        from monro.data.sas import read_sas

        return read_sas(content, source, settings)
    import pyarrow as pa
    import pyarrow.parquet

    try:
        metadata = pyarrow.parquet.read_metadata(pa.BufferReader(content))
        byte_count = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
        check_size(source, byte_count=byte_count, row_count=metadata.num_rows, column_count=metadata.num_columns)
        # As a dictionary, a long text that many rows repeat is stored once.
        paths = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
        table = pyarrow.parquet.ParquetFile(pa.BufferReader(content), read_dictionary=paths).read()
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{source} cannot be read as Parquet: {escape_unprintable(str(error))}") from None
    return convert_frame(table, source, settings)
