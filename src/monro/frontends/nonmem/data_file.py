"""$INPUT and $DATA: a data file as NM-TRAN splits, filters and translates it.

These rules differ from those of `monro.data.read`, which detects a file's layout. Here the stream states it.
"""

from __future__ import annotations

import datetime
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from monro.data.cell_error import CellError
from monro.data.columns import BoolArray, FloatArray, IntArray, Labels, TableColumn, find_run_starts
from monro.data.dataset import EVID_RESET
from monro.data.dates import SECONDS_PER_HOUR, parse_clock_time
from monro.data.headings import find_role
from monro.data.limits import check_size
from monro.data.sources import read_text
from monro.errors import DataError
from monro.formatting import escape_unprintable, format_quoted
from monro.frontends.nonmem.options import (
    Option,
    OptionNames,
    group_options,
    parse_number,
    reject_options,
    remove_quotes,
    split_tokens,
    validate_option,
)
from monro.frontends.nonmem.records import Line, Record
from monro.keywords import format_suggestion

EVENT_LABELS = ("TIME", "EVID", "AMT", "RATE", "SS", "II", "ADDL", "CMT", "PCMT", "CALL", "CONT")
_DATE_ORDERS = {"DATE": "mdy", "DAT1": "dmy", "DAT2": "ymd", "DAT3": "ydm"}
_RESERVED_LABELS = ("ID", "L1", "L2", "DV", "MDV", *EVENT_LABELS, *_DATE_ORDERS)
_OPTIONS = OptionNames(
    "NOWIDE WIDE CHECKOUT|CHECKDATA REWIND NOREWIND NOOPEN BLANKOK NOFDATACSV PRED_IGNORE_DATA",
    "IGNORE ACCEPT NULL RECORDS|NRECORDS|RECS|NRECS LRECL LAST20 TRANSLATE MISDAT REPL FDATACSV",
)
_REFUSED_OPTIONS = {
    "CHECKOUT": "Remove it. `monro data` describes a data set.",
    "PRED_IGNORE_DATA": "Select the records with IGNORE=(...).",
    "REPL": "Repeat the subjects in the file.",
}
_CONDITION = re.compile(
    r"""([A-Z_]\w*?)\s*(\.\s*(?:EQN?|NEN?|[GL][TE])\s*\.|==|/=|<=|>=|=|<|>|\s)\s*('[^']*'|"[^"]*"|[^\s,]+)[\s,]*""",
    re.IGNORECASE,
)
_OPERATOR_NAMES = {"": "EQ", "=": "EQ", "==": "EQ", "/=": "NE", "<": "LT", "<=": "LE", ">": "GT", ">=": "GE"}
_SEPARATOR = re.compile(r" *[,\t] *| +")
_NULL_CELLS = ("", ".")
_DEFAULT_TIME_DIGITS = 2  # NM-TRAN rounds the times that it computes.
_DEFAULT_LAST20 = 50


class Condition(NamedTuple):
    column: int
    operator: str
    value: str


@dataclass(frozen=True)
class DataLayout:
    """What $INPUT and $DATA say of a file."""

    headings: tuple[str, ...]  # For each column, its reserved label if it has one; "" if it is dropped.
    labels: Mapping[str, str]  # Each label and synonym of an item that is not dropped -> its heading.
    date: tuple[int, str] | None  # The column and its label, which gives the order of the fields.
    file_name: str
    conditions: tuple[Condition, ...]
    options: tuple[Option, ...]
    has_events: bool  # False under $PRED, where EVID has no meaning.
    line: Line

    def list_values(self, name: str) -> list[str]:
        return [option.value or "" for option in self.options if option.name == name]

    def find_path(self) -> Path:
        """Return the data file. A stream from Windows may have backslashes, another letter case or a drive."""
        directory, windows_path = Path(self.line.path).parent, PureWindowsPath(self.file_name)
        try:
            if (path := directory / self.file_name).is_file():
                return path
            path = Path("/") if windows_path.root else directory
            for part in windows_path.parts[bool(windows_path.anchor) :]:
                is_exact = (path / part).exists() or not path.is_dir()
                matches = [] if is_exact else [x for x in path.iterdir() if x.name.casefold() == part.casefold()]
                path = matches[0] if len(matches) == 1 else path / part
            if path.is_file():
                return path
        except (OSError, ValueError):
            pass
        raise self.line.build_error(
            f"There is no data file {format_quoted(self.file_name)}. Correct the path, which is relative to the "
            "directory of the control stream."
        )


@dataclass(frozen=True, eq=False)
class DataItems:
    """The retained records. An empty cell is 0, and the times are translated."""

    source: str
    lines: IntArray
    columns: Mapping[str, TableColumn]  # By heading.
    header: tuple[str, ...] = ()  # See `read_header`.
    notes: tuple[str, ...] = ()


def parse_layout(inputs: Sequence[Record], data_records: Sequence[Record], has_events: bool) -> DataLayout:
    headings: list[str] = []
    columns: dict[str, int] = {}
    labels, date = {}, None
    for index, item in enumerate(group_options(split_tokens(inputs), OptionNames())):
        spellings = [text.upper() for text in (item.spelling, item.value) if text is not None]
        names = [name for name in spellings if name not in ("DROP", "SKIP")]
        heading = next((name for name in names if name in _RESERVED_LABELS), names[0] if names else "")
        if heading in _DATE_ORDERS:
            date = index, heading
        if len(names) < len(spellings):
            columns |= {name: index for name in names if name not in columns}
            headings.append("")
            continue
        for name in names:
            if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) or name in labels:
                problem = "is used twice" if name in labels else "is not a valid name"
                raise item.line.build_error(f"The label {format_quoted(name)} {problem}. Rename it, or write DROP.")
            labels[name], columns[name] = "ID" if heading == "L1" and "ID" not in labels else heading, index
        headings.append(labels[heading])

    line, tokens = data_records[0].line, split_tokens(data_records)
    if not tokens:
        raise line.build_error("$DATA names no file. Give its path.")
    options = list(group_options(tokens[1:], _OPTIONS))
    conditions = []
    for option in options:
        if option.spelling.startswith("("):
            raise option.line.build_error("A Fortran format is not supported. Remove it, and separate the items.")
        validate_option(option, "DATA", _OPTIONS)
        if option.name == "ACCEPT" or (option.name == "IGNORE" and len(option.value or "") != 1):
            conditions += _parse_conditions(option, columns)
    reject_options(options, _REFUSED_OPTIONS)
    if len({option.name for option in options if (option.value or "").startswith("(")} & {"IGNORE", "ACCEPT"}) > 1:
        raise line.build_error("$DATA has lists for both IGNORE and ACCEPT. Use one of them.")
    file_name = remove_quotes(tokens[0].text)
    return DataLayout(tuple(headings), labels, date, file_name, tuple(conditions), tuple(options), has_events, line)


def _parse_conditions(option: Option, columns: Mapping[str, int]) -> list[Condition]:
    text = (option.value or "").removeprefix("(").removesuffix(")").strip()
    text = re.sub(r"\.OR\.", ",", text, flags=re.IGNORECASE)
    conditions: list[Condition] = []
    while text or not conditions:
        if not (match := _CONDITION.match(text)) or ".AND." in match[3].upper():
            raise option.line.build_error(
                f"{format_quoted(str(option))} is not valid. Give one character, or comparisons of which any may hold, "
                "as in IGNORE=(DV.EQ.0, WT.GT.100)."
            )
        if (label := match[1].upper()) not in columns:
            raise option.line.build_error(f"$INPUT has no item {label}.{format_suggestion(label, columns)}")
        name, value = re.sub(r"[.\s]", "", match[2].upper()), remove_quotes(match[3])
        conditions.append(Condition(columns[label], _OPERATOR_NAMES.get(name, name), value))
        if conditions[-1].operator not in ("EQ", "NE") and parse_number(value) is None:
            raise option.line.build_error(f"The condition on {label} needs a number, and has {format_quoted(value)}.")
        text = text[match.end() :]
    return conditions


def split_fields(line: str) -> list[str]:
    """Return the items of a line. Commas, tabs and runs of spaces all separate them."""
    fields = _SEPARATOR.split(line.strip(" ")) if " " in line or "\t" in line else line.split(",")
    return [field.strip('"') for field in fields] if '"' in line else fields


def is_header(fields: Sequence[str]) -> bool:
    return all(_parse_cell(field) is None for field in fields if field)


def read_header(path: Path) -> tuple[str, ...]:
    """Return the fields of a file's first line in upper case, if it is a header with an ID; otherwise ()."""
    return _parse_header(read_text(path))


def _parse_header(text: str) -> tuple[str, ...]:
    fields = split_fields(text.lstrip("\ufeff#@ \n").partition("\n")[0].upper())
    return tuple(fields) if is_header(fields) and "ID" in map(find_role, fields) else ()


def read_items(layout: DataLayout, path: Path) -> DataItems:
    source = escape_unprintable(str(path))
    lines = (text := read_text(path)).lstrip("\ufeff").rstrip("\x1a").split("\n")
    check_size(source, row_count=len(lines), column_count=len(layout.headings))
    markers = [value for value in layout.list_values("IGNORE") if len(value) == 1] + ["#"]
    is_comment = re.compile("|".join(r"\s*[A-Za-z@#]" if x == "@" else re.escape(x) for x in markers)).match
    line_numbers = [number for number, x in enumerate(lines, 1) if x.strip(",.- \t") and not is_comment(x)]
    rows = [split_fields(lines[number - 1]) for number in line_numbers]
    if rows and is_header(rows[0]) and len(rows[0]) > 1:
        del rows[0], line_numbers[0]
    width = len(layout.headings)
    cells = [_encode_cells(column) for column in zip(*((row + [""] * width)[:width] for row in rows), strict=True)]
    table = _Table(layout, source, np.array(line_numbers, np.int64), cells)
    if rows:
        table.filter_records()
    if not len(table.lines):
        raise DataError(f"{layout.line.location}: no record of {source} is retained. Check IGNORE and ACCEPT.")
    header, notes = _parse_header(text), []
    headings = [layout.labels.get(label) for label in header[:width]]
    if set(headings) == set(layout.headings) and tuple(headings) != layout.headings:
        notes.append(f"{layout.line.location}: the header has the items of $INPUT in another order. $INPUT holds.")
    if missing := [heading for heading in layout.headings[max(map(len, rows)) :] if heading]:
        notes.append(f"{layout.line.location}: no record is long enough to have {missing[0]}, which is therefore 0.")
    return DataItems(source, table.lines, table.parse_columns(), header, tuple(notes))


def _encode_cells(cells: Sequence[str]) -> Labels:
    codes = {cell: code for code, cell in enumerate(dict.fromkeys(cells))}
    return Labels(np.fromiter(map(codes.__getitem__, cells), np.int64, len(cells)), tuple(codes))


def _parse_cell(cell: str) -> float | None:
    """In Fortran, a lone sign is 0, and an exponent needs no letter: 2-1 is 0.2."""
    if (number := parse_number(cell)) is not None:
        return number
    return 0.0 if cell in ("+", "-") else parse_number(re.sub(r"(?<=[\d.])(?=[+-]\d\d?$)", "E", cell))


class _Table:
    """The cells of the records that are still retained."""

    def __init__(self, layout: DataLayout, source: str, lines: IntArray, cells: list[Labels]) -> None:
        self._layout, self._source, self.lines, self._cells = layout, source, lines, cells
        self._null_value = _parse_cell("".join(layout.list_values("NULL")[-1:])) or 0.0

    def _select_records(self, mask: BoolArray) -> None:
        self.lines, self._cells = self.lines[mask], [column.take(mask) for column in self._cells]

    def _parse_numbers(self, column: int) -> FloatArray:
        """Return a column as numbers, with NaN for text."""
        cells = self._cells[column]
        values = [self._null_value if cell in _NULL_CELLS else _parse_cell(cell) for cell in cells.levels]
        return np.array(values, float)[cells.codes]

    def _reject_cells(self, is_invalid: BoolArray, column: int, remedy: str) -> None:
        if is_invalid.any():
            row, cells = int(is_invalid.argmax()), self._cells[column]
            heading = self._layout.headings[column] or str(column + 1)
            raise CellError(f"{self._source}, line {self.lines[row]}", heading, cells.levels[cells.codes[row]], remedy)

    def filter_records(self) -> None:
        layout = self._layout
        for option in (option for option in layout.options if option.name == "RECORDS"):
            label = (option.value or "").upper()
            heading = layout.labels.get("ID" if label in ("IR", "INDREC", "INDIVIDUALRECORD") else label)
            if heading:
                self._select_records(np.cumsum(find_run_starts(self._cells[layout.headings.index(heading)].codes)) == 1)
            else:
                self._select_records(np.arange(len(self.lines)) < min(option.parse_integer(1), len(self.lines)))
        is_matched = np.zeros(len(self.lines), bool)
        for column, name, value in layout.conditions:
            if name in ("EQ", "NE"):
                levels = self._cells[column].levels
                is_equal = np.array([(cell or ".") == value for cell in levels])[self._cells[column].codes]
                is_matched |= is_equal == (name == "EQ")
            else:
                numbers = self._parse_numbers(column)
                remedy = "A condition of $DATA compares it with a number. Correct it, or ignore the record earlier."
                self._reject_cells(np.isnan(numbers) & ~is_matched, column, remedy)
                is_matched |= getattr(operator, name[:2].lower())(numbers, parse_number(value))
        self._select_records(is_matched == bool(layout.list_values("ACCEPT")))

    def parse_columns(self) -> dict[str, TableColumn]:
        headings = self._layout.headings
        numbers = {heading: self._parse_numbers(index) for index, heading in enumerate(headings) if heading}
        for code in map(parse_number, self._layout.list_values("MISDAT")):
            numbers = {heading: np.where(values == code, 0.0, values) for heading, values in numbers.items()}
        if "II" in numbers:
            numbers["II"] = self._translate_unit("II", *self._parse_hours("II"))
        if "TIME" in numbers:
            numbers["TIME"] = self._translate_unit("TIME", *self._compute_times(numbers))
        columns = {}
        for heading, values in numbers.items():
            is_text, cells = np.isnan(values), self._cells[headings.index(heading)]
            columns[heading] = TableColumn(values, cells.apply_mask(is_text) if is_text.any() else None)
        return columns

    def _parse_hours(self, heading: str) -> tuple[FloatArray, bool]:
        """Return a column of numbers and clock times, and whether it has a clock time."""
        column = self._layout.headings.index(heading)
        hours, cells = self._parse_numbers(column), self._cells[column]
        if has_clock_times := bool((is_text := np.isnan(hours)).any()):
            seconds = [parse_clock_time(re.sub(r"(?<=:)(\d)\b|^(?=:)", r"0\1", cell)) for cell in cells.levels]
            hours = np.where(is_text, np.array(seconds)[cells.codes] / SECONDS_PER_HOUR, hours)
            self._reject_cells(np.isnan(hours), column, "It must be a number, or a clock time such as 8:30.")
        return hours, has_clock_times

    def _compute_times(self, numbers: Mapping[str, FloatArray]) -> tuple[FloatArray, bool]:
        """Return the times, and whether they were made relative to the first record or the latest reset."""
        hours, has_clock_times = self._parse_hours("TIME")
        if date := self._layout.date:
            cells, last20 = self._cells[date[0]], _DEFAULT_LAST20
            for option in (option for option in self._layout.options if option.name == "LAST20"):
                last20 = option.parse_integer(-1, 99)
            days = np.array([_parse_day(cell, _DATE_ORDERS[date[1]], last20) for cell in cells.levels])[cells.codes]
            remedy = f"{date[1]} needs a day's number, or a date in the order {'/'.join(_DATE_ORDERS[date[1]])}."
            self._reject_cells(np.isnan(days), date[0], remedy)
            hours = hours + 24 * (days - days[0])
        elif not has_clock_times:
            return hours, False
        is_start = find_run_starts(numbers.get("ID", np.zeros(len(hours))))
        is_start |= (numbers.get("EVID", 0) >= EVID_RESET) & self._layout.has_events
        return hours - hours[np.maximum.accumulate(np.arange(len(hours)) * is_start)], True

    def _translate_unit(self, heading: str, values: FloatArray, is_computed: bool) -> FloatArray:
        text = ",".join(self._layout.list_values("TRANSLATE")).upper()
        if not (match := re.search(rf"\b{heading}\s*/\s*(\d*\.?(\d*))(?:\s*/\s*(\d{{1,2}}))?", text)):
            return np.round(values, _DEFAULT_TIME_DIGITS) if is_computed else values
        if not (divisor := parse_number(match[1])):
            raise self._layout.line.build_error(f"TRANSLATE needs a positive divisor, as in ({heading}/24).")
        return np.round(values / divisor, min(int(match[3] or len(match[2])) or _DEFAULT_TIME_DIGITS, 12))


def _parse_day(cell: str, order: str, last20: int) -> float:
    """Return the number of the day, or NaN. Two fields have no year, and one is the number itself."""
    if (number := 0.0 if cell in _NULL_CELLS else parse_number(cell)) is not None:
        return number
    fields = re.split(r"[^0-9]", cell)
    keys = order if len(fields) == 3 else order.replace("y", "")
    try:
        parts = dict(zip(keys, map(int, fields), strict=True))
        year = parts.get("y", 1)
        year += 0 if year >= 100 else 2000 if year <= last20 else 1900
        return datetime.date(year, parts["m"], parts["d"]).toordinal()
    except (ValueError, OverflowError):
        return np.nan
