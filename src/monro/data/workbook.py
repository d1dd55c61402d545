"""Conversion of a sheet of an xlsx or xls workbook to tab-separated text."""

from __future__ import annotations

import csv
import io
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

from monro.data.cells import format_cell_value
from monro.data.dialect import HEAD_LINE_COUNT, detect_dialect
from monro.data.headings import normalise_heading
from monro.data.limits import check_size
from monro.data.options import ReadSettings, format_option
from monro.data.signatures import OLE_SIGNATURE
from monro.errors import DataError
from monro.formatting import escape_unprintable

# openpyxl's stubs describe the sheets and cells of a writable workbook, not the read-only ones used here.
Sheet: TypeAlias = Any
SheetCell: TypeAlias = Any
# A function that iterates over a sheet's rows of values, from the first.
RowReader: TypeAlias = Callable[[], Iterable[Iterable[object]]]


def read_sheet_text(content: bytes, source: str, sheet_name: str | None, expected_keys: Collection[str]) -> str:
    """Return the data sheet as tab-separated text, with one line per row of the sheet."""
    read_workbook, kind = (_read_xls, "xls") if content.startswith(OLE_SIGNATURE) else (_read_xlsx, "xlsx")
    try:
        with warnings.catch_warnings(action="ignore"):  # They concern styles and other parts without data.
            return read_workbook(content, source, sheet_name, expected_keys)
    except (DataError, MemoryError):
        raise
    except Exception as error:  # For a damaged file, both libraries raise errors of many built-in types.
        raise DataError(
            f"{source} cannot be read as an {kind} workbook ({escape_unprintable(str(error))}). "
            "Remove any password, or save it as CSV."
        ) from None


def _read_xlsx(content: bytes, source: str, sheet_name: str | None, expected_keys: Collection[str]) -> str:
    import openpyxl

    file = io.BytesIO(content)
    check_size(source, byte_count=sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
    workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
    readers = {sheet.title: partial(_iterate_xlsx_values, sheet) for sheet in workbook.worksheets}
    title = _select_sheet(readers, source, sheet_name, expected_keys)
    text = _format_sheet(readers[title](), source)
    _validate_formulas(workbook[title], openpyxl.load_workbook(file, read_only=True)[title], source)
    return text


def _iterate_rows(sheet: Sheet) -> Iterator[Sequence[SheetCell]]:
    sheet.reset_dimensions()  # Some programs store wrong dimensions, which would truncate the sheet.
    yield from sheet.iter_rows()


def _iterate_xlsx_values(sheet: Sheet) -> Iterator[list[object]]:
    return ([cell.value for cell in row] for row in _iterate_rows(sheet))


def _read_xls(content: bytes, source: str, sheet_name: str | None, expected_keys: Collection[str]) -> str:
    import xlrd

    workbook = xlrd.open_workbook(file_contents=content, logfile=io.StringIO(), formatting_info=True, ragged_rows=True)
    readers = {sheet.name: partial(_iterate_xls_values, sheet) for sheet in workbook.sheets()}
    return _format_sheet(readers[_select_sheet(readers, source, sheet_name, expected_keys)](), source)


def _iterate_xls_values(sheet: Sheet) -> Iterator[list[object]]:
    """Yield rows of the values that openpyxl gives for the same cells in an xlsx workbook."""
    import xlrd
    from openpyxl.styles.numbers import is_timedelta_format
    from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel

    workbook = sheet.book

    def convert_cell(cell: SheetCell) -> object:
        if cell.ctype == xlrd.XL_CELL_DATE:
            pattern = workbook.format_map[workbook.xf_list[cell.xf_index].format_key].format_str
            epoch = MAC_EPOCH if workbook.datemode else WINDOWS_EPOCH
            return from_excel(cell.value, epoch, timedelta=is_timedelta_format(pattern))
        if cell.ctype == xlrd.XL_CELL_ERROR:
            return xlrd.error_text_from_code[cell.value]
        if cell.ctype == xlrd.XL_CELL_BOOLEAN:
            return bool(cell.value)
        return int(cell.value) if cell.ctype == xlrd.XL_CELL_NUMBER and cell.value.is_integer() else cell.value

    return (list(map(convert_cell, row)) for row in sheet.get_rows())


def _format_sheet(value_rows: Iterable[Iterable[object]], source: str) -> str:
    rows: list[list[str]] = []
    column_count = character_count = 0
    for values in value_rows:
        row = [" ".join(format_cell_value(value).split()) for value in values]
        while row and not row[-1]:
            row.pop()
        rows.append(row[:])  # The copy releases the capacity of the removed cells.
        # A workbook stores a repeated text once, so its size does not bound the size of the sheet.
        column_count, character_count = max(column_count, len(row)), character_count + sum(map(len, row))
        check_size(source, byte_count=character_count, row_count=len(rows), column_count=column_count)
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerows(row and row + [""] * (column_count - len(row)) for row in rows)
    return text.getvalue()


def _select_sheet(
    readers: Mapping[str, RowReader], source: str, sheet_name: str | None, expected_keys: Collection[str]
) -> str:
    """Return the title `sheet_name`, else that of the only sheet with a header, else of the only one with cells."""

    def has_header(text: str) -> bool:
        headings = detect_dialect(text.split("\n"), ReadSettings(separator="tab"), expected_keys).headings
        return sum(normalise_heading(heading) in expected_keys for heading in headings) > 1

    titles = list(readers)
    if sheet_name is not None:
        matches = [title for title in titles if title.casefold() == str(sheet_name).casefold()]
    elif len(titles) == 1:
        matches = titles
    else:
        heads = {title: _format_sheet(islice(readers[title](), HEAD_LINE_COUNT), source) for title in titles}
        filled_titles = [title for title in titles if heads[title].strip()]
        matches = [title for title in filled_titles if has_header(heads[title])] or filled_titles or titles[:1]
    if len(matches) != 1:
        titles = matches or titles
        problem = (
            "several sheets could contain the data" if matches else f"there is no sheet {sheet_name!r}, only these"
        )
        example = format_option("sheet", "".join(titles[:1]))
        raise DataError(f"{source}: {problem}: {titles}. Choose one, as in {example}.")
    return matches[0]


def _validate_formulas(value_sheet: Sheet, formula_sheet: Sheet, source: str) -> None:
    """Raise DataError for a formula that was never evaluated, which would be read as an empty cell."""
    coordinates = {cell.coordinate for row in _iterate_rows(formula_sheet) for cell in row if cell.data_type == "f"}
    for row in _iterate_rows(value_sheet) if coordinates else ():
        for cell in row:
            if cell.value is None and cell.data_type == "n" and getattr(cell, "coordinate", None) in coordinates:
                raise DataError(
                    f"{source}, line {cell.row}: cell {cell.coordinate} holds a formula with no saved value. "
                    "Open the workbook in a spreadsheet program and save it again."
                )
