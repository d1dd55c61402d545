"""Conversion of cell text to numbers, in the locales and notations that data files use."""

from __future__ import annotations

import datetime
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from monro.data.columns import Labels, TableColumn
from monro.frozen import frozen_dataclass

# A column before parsing: numbers, or text whose cells may be numbers.
RawColumn: TypeAlias = NDArray[np.float64 | np.int64 | np.bool_] | Labels

_MISSING_WORDS = ("", ".", "NA", "N/A", "#N/A", "NaN", "NULL", "<NA>", "NaT")
MISSING_TOKENS = frozenset(token for word in _MISSING_WORDS for token in (word, word.lower(), word.upper()))

_BOOLEANS = {"true": 1.0, "false": 0.0}
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_UNGROUPED_NUMBER = re.compile(r"[+-]?(?:\d+(?:([.,])\d*)?|([.,])\d+)(?:[eEdD][+-]?\d+)?")
_GROUPED_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}([.,' ])(?:\d{2,3}\1)*\d{3}(?:(?!\1)([.,])\d+)?")
# The typographic minus, no-break spaces, the Swiss apostrophe and the full-width stop.
_TO_ASCII = str.maketrans("\u2212\u00a0\u202f\u2009\u2019\uff0e", "-   '.")


def is_ambiguous_number(cell: str) -> bool:
    """Return whether the value of `cell` depends on the decimal mark, as that of 1,234 or 1.234 does."""
    return bool(_AMBIGUOUS_NUMBER.fullmatch(cell))


@frozen_dataclass
class NumberFormat:
    """The decimal and thousands marks of a file. None means that the file does not determine the mark."""

    decimal: str | None = "."
    thousands: str | None = None

    def parse_number(self, cell: str) -> float | None:
        """Return the value of a stripped cell: NaN if it is missing, None if it is text or ambiguous."""
        if cell in MISSING_TOKENS:
            return math.nan
        if cell[0].isalpha():
            return _BOOLEANS.get(cell.lower())
        if len(cell) < 300 and (cell.replace(".", "", 1) if self.decimal == "." else cell).isdecimal():
            return float(cell)
        if not cell.isascii():
            cell = cell.translate(_TO_ASCII)
        if (match := _AMBIGUOUS_NUMBER.fullmatch(cell)) and match[1] != self.decimal:
            return float(cell.replace(match[1], "")) if match[1] == self.thousands else None
        if not _UNGROUPED_NUMBER.fullmatch(cell):
            if not (match := _GROUPED_NUMBER.fullmatch(cell)):
                return _BOOLEANS.get(cell.lower())
            cell = cell.replace(match[1], "")
        value = float(cell.replace(",", ".").lower().replace("d", "e"))
        return value if math.isfinite(value) else None


NUMBER_FORMATS = {".": NumberFormat(".", ","), ",": NumberFormat(",", ".")}  # by decimal mark


def detect_number_format(cells: Iterable[str], separator: str) -> NumberFormat:
    """Return the format that the unambiguous numbers among `cells` imply."""
    decimal_counts: Counter[str] = Counter()
    ambiguous_marks = set()
    for cell in cells:
        if match := _AMBIGUOUS_NUMBER.fullmatch(cell):
            ambiguous_marks.add(match[1])
        elif match := _UNGROUPED_NUMBER.fullmatch(cell):
            decimal_counts[match[1] or match[2]] += 1
        elif match := _GROUPED_NUMBER.fullmatch(cell):
            decimal_counts[match[2]] += 1
    point_count, comma_count = decimal_counts["."], decimal_counts[","]
    if point_count and comma_count:
        return NumberFormat("." if point_count >= comma_count else ",")
    if comma_count and separator == "," and "." in ambiguous_marks:
        return NumberFormat(None)  # "1,2" may be a list in a file that otherwise has decimal points.
    if point_count or comma_count:
        return NUMBER_FORMATS["." if point_count else ","]
    # Locales that separate cells with semicolons write a thousand as 1.000.
    return NumberFormat(None if separator == ";" and "." in ambiguous_marks else ".")


def is_number(cell: str) -> bool:
    value = NUMBER_FORMATS["."].parse_number(cell)
    return value is not None and not math.isnan(value)


def is_data_line(line: str, column_count: int) -> bool:
    """Return whether `line`, split at any separator, has at least `column_count` cells, mostly numbers."""
    cells = re.split(r" *[,;|\t] *| +", line[:100_000].strip(" \n").replace('"', ""))
    number_count = sum(map(is_number, cells))
    filled_count = sum(cell not in MISSING_TOKENS for cell in cells)
    return len(cells) >= column_count and number_count > 1 and 2 * number_count >= filled_count


def format_cell_value(value: object) -> str:
    """Return a spreadsheet or data frame value as text that is unambiguous under either decimal mark."""
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(abs(value.total_seconds()), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    text = "" if value is None else str(value)
    return text + "0" if isinstance(value, float) and is_ambiguous_number(text) else text


def has_only_digits(cells: Sequence[str]) -> bool:
    """Test all cells in one pass. This is the fast path for an ID column, which has very many levels."""
    return "".join(cells).encode("ascii", "replace").isdigit() and all(cells)


def normalise_labels(labels: Labels) -> Labels:
    """Return `labels` with the levels stripped and in composed form, and no label on missing cells."""
    if has_only_digits(labels.levels):
        return labels
    stripped = tuple(map(str.strip, labels.levels))
    if not (text := "".join(stripped)).isascii() or "\0" in text:
        # macOS stores an accent as a separate character, and fixed-width exports pad with NUL.
        stripped = tuple(unicodedata.normalize("NFC", level).strip("\0").strip() for level in stripped)
    if stripped == labels.levels and MISSING_TOKENS.isdisjoint(stripped):
        return labels
    return labels.replace_levels(None if level in MISSING_TOKENS else level for level in stripped)


def encode_cells(cells: Sequence[str]) -> Labels:
    """Return `cells` as normalised labels, with the levels in order of first appearance."""
    code_by_level = {level: code for code, level in enumerate(dict.fromkeys(cells))}
    codes = np.fromiter(map(code_by_level.__getitem__, cells), np.int64, len(cells))
    return normalise_labels(Labels(codes, tuple(code_by_level)))


def parse_cells(cells: RawColumn, number_format: NumberFormat) -> TableColumn:
    """Split `cells` into finite numbers and text."""
    if isinstance(cells, np.ndarray):
        numbers = cells.astype(np.float64, copy=False)
        if not (is_infinite := np.isinf(numbers)).any():
            return TableColumn(numbers)
        text = Labels(np.where(is_infinite, numbers > 0, -1), ("-inf", "inf"))
        return TableColumn(np.where(is_infinite, np.nan, numbers), text)
    if has_only_digits(cells.levels):
        integers = np.fromstring(" ".join(cells.levels), np.int64, sep=" ")
        if integers.max() < 2**53:  # An overflow saturates at the largest integer.
            return TableColumn(np.append(integers, np.nan)[cells.codes])
    values = [number_format.parse_number(level) for level in cells.levels]
    if values and values.count(None) == len(values):
        return TableColumn(np.full(len(cells.codes), np.nan), cells)
    numbers = np.array([*values, np.nan], np.float64)[cells.codes]
    if None not in values:
        return TableColumn(numbers)
    text_levels = (level if value is None else None for level, value in zip(cells.levels, values, strict=True))
    return TableColumn(numbers, cells.replace_levels(text_levels))
