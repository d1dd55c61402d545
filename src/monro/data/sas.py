"""Reading of SAS transport (.xpt) and .sas7bdat files."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from monro.data.frames import convert_frame
from monro.data.limits import check_size
from monro.data.options import ReadSettings
from monro.data.signatures import XPORT_SIGNATURE
from monro.data.table import RawTable
from monro.errors import DataError
from monro.formatting import escape_unprintable

_XPORT_RECORD_BYTES = 80
_XPORT_MEMBER_HEADER = b"HEADER RECORD*******MEMB"
_EPOCH = np.datetime64("1960-01-01", "ms")
# The names of SAS formats, without their width. A date counts days; the others count seconds.
_DATETIME_FORMAT = re.compile(r"DATETIME|DATEAMPM|MDYAMPM|DT\w+|NLDATM\w*|(?:[BE]|IS)8601(?:D[NTXZ]|LX)")
_DATE_FORMAT = re.compile(r"DATE|(?:YYMMDD|MMDDYY|DDMMYY)\w?|(?:WEEK|WORD)DAT[EX]|NLDATE\w*|JULIAN|(?:[BE]|IS)8601DA")
_TIME_FORMAT = re.compile(r"TIME|TIMEAMPM|HHMM|HOUR|MMSS|TOD|NLTIM\w+|(?:[BE]|IS)8601(?:T[MXZ]|LZ)")


def read_sas(content: bytes, source: str, settings: ReadSettings) -> RawTable:
    """Return the table of a SAS file. Its variable labels become `RawTable.descriptions`."""
    import pyreadstat

    is_xport = content.startswith(XPORT_SIGNATURE)
    if is_xport:
        _validate_xport(content, source)
    read_file: Any = pyreadstat.read_xport if is_xport else pyreadstat.read_sas7bdat
    # A transport file declares no encoding. Latin-1 preserves its bytes, for `convert_frame` to decode.
    preserves_bytes = is_xport or settings.encoding is not None
    options = {
        "encoding": "ISO-8859-1" if preserves_bytes else None,
        "output_format": "dict",
        "disable_datetime_conversion": True,  # pyreadstat would turn the time 26:00 into 02:00.
    }
    try:
        _, metadata = read_file(io.BytesIO(content), metadataonly=True, **options)
        row_bytes = max(sum(metadata.variable_storage_width.values()), 1)
        row_count = len(content) // row_bytes if is_xport else metadata.number_rows or 0
        check_size(source, byte_count=row_count * row_bytes, row_count=row_count, column_count=metadata.number_columns)
        columns, metadata = read_file(io.BytesIO(content), **options)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise DataError(
            f"{source} cannot be read as a SAS file ({escape_unprintable(str(error))}). Copy or export it again."
        ) from None
    frame: dict[str, object] = {}
    for name, values in columns.items():
        if metadata.readstat_variable_types[name] != "string":
            frame[name] = _convert_numbers(values, metadata.original_variable_types[name] or "")
        else:
            frame[name] = [value.encode("latin-1") for value in values] if preserves_bytes else list(values)
    table = convert_frame(frame, source, settings)
    labels = zip(table.cells, metadata.column_labels, strict=True)
    descriptions = {heading: [*table.descriptions[heading], label or ""] for heading, label in labels}
    return replace(table, descriptions=descriptions)


def _validate_xport(content: bytes, source: str) -> None:
    """Reject the two faults that pyreadstat reads without an error."""
    if len(content) % _XPORT_RECORD_BYTES:
        raise DataError(f"{source} is a truncated or damaged SAS transport file. Copy it again, in binary mode.")
    if (member_count := content.count(_XPORT_MEMBER_HEADER)) > 1:
        raise DataError(f"{source} contains {member_count} SAS data sets. Export each one to its own file.")


def _convert_numbers(values: Sequence[float | None], sas_format: str) -> object:
    """Return a numeric variable as floats, or as timestamps or durations if its format says so."""
    numbers, name = np.array(values, float), sas_format.upper().rstrip("0123456789.")
    is_date, is_time = _DATE_FORMAT.fullmatch(name), _TIME_FORMAT.fullmatch(name)
    if not (is_date or is_time or _DATETIME_FORMAT.fullmatch(name)):
        return numbers
    with np.errstate(invalid="ignore", over="ignore"):
        offsets = np.round(numbers * (86_400_000 if is_date else 1000)).astype("m8[ms]")
    return offsets if is_time else _EPOCH + offsets
