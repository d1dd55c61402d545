"""Detection of a text table's header, separator, number format and comment prefixes."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache

from monro.data.cells import MISSING_TOKENS, NUMBER_FORMATS, NumberFormat, detect_number_format, is_data_line, is_number
from monro.data.ditto import replace_lone_quotes
from monro.data.headings import normalise_heading
from monro.data.options import NO_COMMENT, ReadSettings
from monro.frozen import frozen_dataclass

HEAD_LINE_COUNT = 1000  # The header must be among these first lines.

_SEPARATORS = {",": ",", "tab": "\t", ";": ";", "|": "|", "space": " "}
_SCORED_ROW_COUNT = 30
_TABLE_DELIMITERS = ("```", "TABLE NO.")
_COMMENT_PREFIXES = ("#", "@")
_HEADER_PREFIX = re.compile(r"^[#@]+\s*")
_UNIT_CELL = re.compile(r"-|[(\[].*[)\]]")
# The fragments of two adjacent cells that remain when a line is split at its decimal commas.
_JOINED_FRAGMENTS = re.compile(r"\d+ +[+-]?\d+|.*[;|\t] *[+-]?\d+|\d+ *[;|\t].*")


@frozen_dataclass
class FileDialect:
    """The structure of a text table."""

    separator: str  # " " is any run of spaces and tabs
    number_format: NumberFormat
    headings: tuple[str, ...]  # one per column; "" for an unnamed column
    numeric_columns: frozenset[int]  # the columns whose sampled cells are all missing or ungrouped numbers
    has_header: bool
    data_start: int  # the number of lines before the data
    comment_prefixes: tuple[str, ...]
    ambiguous_prefixes: tuple[str, ...]  # the comment prefixes that could also start a value


def build_comment_pattern(prefixes: Iterable[str]) -> str:
    """Return a regex for the start of a comment line. A spreadsheet error, such as #DIV/0!, does not match."""
    return rf'[ "]*+(?!#N/A|#[A-Z/0]+[!?])(?:{"|".join(map(re.escape, prefixes))})'


def split_line(line: str, separator: str) -> list[str]:
    """Return the stripped cells of one line, to detect the dialect or to word an error."""
    line = replace_lone_quotes(line[: csv.field_size_limit()].rstrip("\n"), separator)
    if separator == " ":
        line = line.replace("\t", " ").strip()
    if '"' not in line and separator != " ":  # Several times faster than a CSV reader for each line.
        return list(map(str.strip, line.split(separator))) if line else []
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def detect_dialect(lines: Sequence[str], settings: ReadSettings, expected_keys: Collection[str]) -> FileDialect:
    """Return the dialect of a table from `lines`: its first HEAD_LINE_COUNT lines, then any sample of the others.

    `expected_keys` are the normalised headings that identify the header. Without them, the header is the last row of
    text above the numbers.
    """
    head = lines[:HEAD_LINE_COUNT]
    marks: tuple[str, ...] = () if settings.comment == NO_COMMENT else _COMMENT_PREFIXES
    prefixes = (*_TABLE_DELIMITERS, *marks, *filter(None, [settings.comment_prefix]))
    separators = [_SEPARATORS[settings.separator]] if settings.separator else _list_candidate_separators(head)
    candidates: dict[str, _DialectCandidate] = {}
    text, line_count = "".join(head), 0
    # A separator that does not occur finds no row of numbers to stop at, so it is scored on the lines of the others.
    for separator in sorted(separators, key=lambda mark: mark not in text):
        scored_lines = head if separator in text or not line_count else head[:line_count]
        candidates[separator] = _DialectCandidate(scored_lines, separator, prefixes, expected_keys)
        line_count = max(line_count, len(candidates[separator].rows))
    best = max((candidates[separator] for separator in separators), key=_DialectCandidate.compute_score)

    headings = [*settings.names, *best.headings[len(settings.names) :]]
    if not settings.comment and (best.has_c_prefix or best.has_comment_column()):
        prefixes += ("C", "c")
        marks += () if best.has_comment_column() else ("C", "c")
    ambiguous_prefixes = tuple(mark for mark in marks if mark != settings.comment and settings.conventions != "nonmem")
    data_lines = itertools.filterfalse(re.compile(build_comment_pattern(prefixes)).match, lines[best.data_start :])
    rows = (split_line(line, best.separator) for line in data_lines)
    columns = [set(column) - MISSING_TOKENS for column in itertools.zip_longest(*rows, fillvalue="")]
    if settings.decimal:
        number_format = NUMBER_FORMATS[settings.decimal]
    else:
        number_format = detect_number_format(set().union(*columns), best.separator)
    # A longer exponent may overflow, and the error message then needs the cell's text.
    # A leading zero, as in the clock times 0800 and 08.30, also needs the text.
    number_pattern = re.compile(rf"(?!0\d{{3}}|0\d\.\d\d$)[\d+{number_format.decimal or ''}-]+(?:[eE][+-]?\d\d?)?")
    numeric_columns = frozenset(
        index
        for index, cells in enumerate(columns[: len(headings)])
        if number_format.decimal and all(map(number_pattern.fullmatch, cells))
    )
    return FileDialect(
        best.separator,
        number_format,
        tuple(headings),
        numeric_columns,
        best.has_header,
        best.data_start,
        prefixes,
        ambiguous_prefixes,
    )


def _list_candidate_separators(lines: Sequence[str]) -> list[str]:
    """Return the comma, the separators that occur, and one that does not: all of those give a single column."""
    text = "," + "".join(lines)
    absent = [mark for mark in _SEPARATORS.values() if mark not in text and not (mark == " " and "\t" in text)]
    return [mark for mark in _SEPARATORS.values() if mark not in absent[1:]]


class _DialectCandidate:
    """The first rows of a file, split with one separator, and the header that this implies."""

    def __init__(
        self, lines: Sequence[str], separator: str, comment_prefixes: Iterable[str], expected_keys: Collection[str]
    ) -> None:
        self.separator, self.expected_keys = separator, frozenset(expected_keys)
        self.rows: list[list[str]] = []
        self.number_counts: list[int] = []  # per row; 0 for a comment
        comment_pattern = re.compile(build_comment_pattern(comment_prefixes))
        is_number_cached, numeric_row_count = cache(is_number), 0
        for line in lines:
            row = split_line(line, separator)
            self.rows.append(row)
            self.number_counts.append(
                0 if not row or comment_pattern.match(row[0]) else sum(map(is_number_cached, row))
            )
            numeric_row_count += self.number_counts[-1] > 1
            if numeric_row_count == _SCORED_ROW_COUNT:
                break
        lengths = Counter(len(row) for row, count in zip(self.rows, self.number_counts, strict=True) if count)
        self.column_count = max(lengths, key=lengths.__getitem__, default=0)
        self.has_c_prefix = False
        self.matched_key_count = 0
        header = self._find_header_by_keys()
        if header is None and self.expected_keys:
            self._split_space_separated_headers()
            header = self._find_header_by_keys()
        header, self.data_start = self._find_header_by_shape() if header is None else (header, header + 1)
        self.has_header = header is not None
        self.headings = [""] * self.column_count if header is None else self._remove_header_prefix(self.rows[header])
        if self.has_header and self._has_row_names(lines):
            self.headings.insert(0, "")

    def _split_space_separated_headers(self) -> None:
        """NONMEM never reads the header, so it may have spaces where the data have commas."""
        for index, row in enumerate(self.rows):
            if len(row) == 1 and len(words := _HEADER_PREFIX.sub("", row[0]).split()) == self.column_count:
                self.rows[index] = row if self.expected_keys.isdisjoint(map(normalise_heading, words)) else words

    def _has_row_names(self, lines: Sequence[str]) -> bool:
        """R's write.table starts each row with its quoted number, and gives that column no heading."""
        rows = [row for row in self.rows[self.data_start :] if row]
        return (
            {len(row) for row in rows} == {len(self.headings) + 1}
            and len({row[0] for row in rows if row[0].isdecimal()}) == len(rows)
            and any(row[-1] for row in rows)
            and lines[self.data_start].startswith('"')
        )

    def _count_expected_keys(self, row: Iterable[str]) -> int:
        words = (_HEADER_PREFIX.sub("", cell) for cell in row if cell[:1].isalpha() or cell[:1] in "#@")
        return len(self.expected_keys.intersection(map(normalise_heading, words)))

    def _find_header_by_keys(self) -> int | None:
        """Return the index of the row with the largest number of expected keys, if it has at least two."""
        if not self.expected_keys:
            return None
        # A data row may also contain words such as "Dose" and "Conc".
        key_counts = [
            key_count if key_count > number_count else 0
            for key_count, number_count in zip(
                map(self._count_expected_keys, self.rows), self.number_counts, strict=True
            )
        ]
        self.matched_key_count = max(key_counts, default=0)
        if self.matched_key_count < 2:
            return None
        header = key_counts.index(self.matched_key_count)
        # A comment above the header may list the same names.
        for index in range(header + 1, len(key_counts)):
            if self.number_counts[index] > 1:
                break
            if key_counts[index] == self.matched_key_count and _HEADER_PREFIX.match(self.rows[header][0]):
                header = index
        return header

    def _find_header_by_shape(self) -> tuple[int | None, int]:
        """Return the indices of the last text row above the numbers (or None) and of the first data row."""
        value_counts = {
            index: number_count + sum(cell in MISSING_TOKENS for cell in row if cell)
            for index, (row, number_count) in enumerate(zip(self.rows, self.number_counts, strict=True))
            if number_count
        }
        median_count = sorted(value_counts.values())[len(value_counts) // 2] if value_counts else 1
        if not self.expected_keys and value_counts and self._is_range_header(first := min(value_counts)):
            return first, first + 1
        start = next((index for index, count in value_counts.items() if count >= median_count), len(self.rows))
        # R and pandas leave the heading of the row names empty. So may a units row, which a full header outranks.
        for has_row_names, index in itertools.product((False, True), reversed(range(start))):
            row = self.rows[index]
            name_count = sum(map(bool, row)) + (has_row_names and len(row) == self.column_count and not row[0])
            if name_count >= median_count and not any(map(is_number, row)) and not set(row) <= MISSING_TOKENS:
                is_units = index and len(self.rows[index - 1]) == len(row) and any(map(_UNIT_CELL.fullmatch, row))
                return (index - 1 if is_units and all(self.rows[index - 1]) else index), index + 1
        while start and self.number_counts[start - 1] and len(self.rows[start - 1]) == self.column_count:
            start -= 1
        return None, start

    def _is_range_header(self, index: int) -> bool:
        """pandas names unnamed columns 0, 1, 2. Above integers only, such a row could equally be data."""
        row, later_cells = self.rows[index], itertools.chain(*self.rows[index + 1 :])
        names = row if row[0] else row[1:]
        if names != list(map(str, range(len(names)))):
            return False
        return not row[0] or (len(row) > 1 and any(is_number(cell) and not cell.isdecimal() for cell in later_cells))

    def _remove_header_prefix(self, row: list[str]) -> list[str]:
        """Return the header without the prefix that hides it from NONMEM: #ID, # ID, @ID, C ID or CID."""
        first = _HEADER_PREFIX.sub("", row[0])
        if self.separator == " " and first in ("", "C") and len(row) != self.column_count:
            self.has_c_prefix = first == "C"
            return row[1:]
        if (
            first.startswith("C")
            and normalise_heading(first) not in self.expected_keys
            and normalise_heading(first[1:]) in self.expected_keys
        ):
            self.has_c_prefix = first[1] == " "
            if self.has_c_prefix or (first.upper() == "CID" and "ID" not in map(normalise_heading, row)):
                first = first[1:].strip()
        return [first, *row[1:]]

    def has_comment_column(self) -> bool:
        """NONMEM's first column, named C, is empty on data rows."""
        return self.headings[:1] == ["C"] and any(
            any(row) and row[0] in (*MISSING_TOKENS, "0") for row in self.rows[self.data_start :]
        )

    def _compute_row_scores(self) -> Iterator[float]:
        """Yield each data row's count of numbers: halved if the row fits the header badly, and 0 if it is too long."""
        heading_count = len(self.headings)
        for row, number_count in list(zip(self.rows, self.number_counts, strict=True))[self.data_start :]:
            if number_count and not any(row[heading_count:]):
                is_missplit = (
                    self.separator == "," and not self.has_header and any(map(_JOINED_FRAGMENTS.fullmatch, row))
                )
                yield number_count if len(row) == heading_count and not is_missplit else number_count / 2
            elif any(row):
                yield 0

    def compute_score(self) -> tuple[float, int, bool]:
        """Return the sort key of this candidate: its mean row score, its matched keys, and whether it has a header."""
        scores = list(self._compute_row_scores())
        if any(scores):
            scores += [0 for row in self.rows[: self.data_start] if is_data_line(",".join(row), self.column_count)]
        # Spaces also occur inside cells ("3 mg"), so that separator needs a clearly higher score.
        weight = 0.7 if self.separator == " " else 1.0
        return weight * sum(scores) / max(len(scores), 1), self.matched_key_count, self.has_header
