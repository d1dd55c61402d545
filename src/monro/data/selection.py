"""Row selection: removal of annotation rows, and the user's `ignore` and `keep` filters."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from monro.data.audit import Note
from monro.data.cells import MISSING_TOKENS, NumberFormat, is_data_line
from monro.data.columns import BoolArray, IntArray, Labels, TableColumn
from monro.data.headings import RESERVED_COLUMNS, normalise_heading, resolve_heading
from monro.data.options import NO_COMMENT, format_option
from monro.data.rows import RowSet, explain_non_number
from monro.errors import DataError

_TOTAL_LABEL = "(grand |sub)?totals?|sum|mean|average"
_SUMMARY_LABEL = re.compile(f"({_TOTAL_LABEL}|median|sd|sem?|cv ?%?|min|max|n|count):?", re.IGNORECASE)
_MAX_SUMMARY_ROWS = 12
_C_COMMENT = re.compile(r"C[\s\d.]*|C\s.*")

_CONDITION = re.compile(r"(.+?)(==|!=|/=|<=|>=|=|<|>|\.(?:EQN?|NEN?|[GL][TE])\.)(.*)", re.IGNORECASE)
_QUOTED_VALUE = re.compile(r"""(["'])(.*)\1""")
_OPERATOR_NAMES = {"=": "eq", "==": "eq", "!=": "ne", "/=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


def _match_text(column: TableColumn, predicate: Callable[[str], object]) -> BoolArray:
    """Return a mask of the text cells for which `predicate` is true."""
    if column.text is None:
        return np.zeros(len(column.numbers), bool)
    return np.array([*(bool(predicate(level)) for level in column.text.levels), False])[column.text.codes]


def _match_heading(column: TableColumn, heading: str, ignored_prefixes: str = "") -> BoolArray:
    """Return a mask of the text cells that repeat `heading`."""
    key = normalise_heading(heading)
    return _match_text(column, lambda cell: normalise_heading(cell.lstrip(ignored_prefixes)) == key)


def drop_annotation_rows(rows: RowSet) -> RowSet:
    """Drop the rows that are not data: comments, empty rows, units, repeated headers, footnotes and totals."""
    rows = _drop_comment_rows(rows)
    has_number = np.zeros(len(rows), bool)
    for column in rows.columns.values():
        has_number |= ~np.isnan(column.numbers)
        if has_number.all():
            break
    else:
        rows = _drop_text_rows(rows, np.flatnonzero(~has_number))
    if not len(rows):
        return rows

    heading, first_column = next(iter(rows.columns.items()))
    is_summary = _find_summary_rows(first_column) | _find_summary_rows(rows.get_column("ID"))
    is_data = ~first_column.is_text() & ~is_summary
    if (
        rows.settings.comment is None
        and first_column.text is not None
        and heading not in rows.settings.drop
        and is_data.any()
    ):
        is_marked = _match_text(first_column, _C_COMMENT.fullmatch)
        if np.array_equal(is_marked, ~is_data & ~is_summary):
            rows.reject_rows(
                is_marked,
                heading,
                f"A leading C may mark a comment, as in NONMEM. Give {format_option('comment', 'C')} to skip such "
                f"rows, or {format_option('comment', NO_COMMENT)} to read them.",
            )
    return rows.drop_rows(is_summary, "totals", "Totals and other statistics below the table")


def _find_summary_rows(column: TableColumn) -> BoolArray:
    """Return the trailing rows labelled as statistics. One must be a total, as SD or Max alone could be an ID."""
    start = row_count = len(column.numbers)
    while start > max(1, row_count - _MAX_SUMMARY_ROWS) and _SUMMARY_LABEL.fullmatch(column.format_cell(start - 1)):
        start -= 1
    mask = np.zeros(row_count, bool)
    mask[start:] = any(
        re.match(_TOTAL_LABEL, column.format_cell(row), re.IGNORECASE) for row in range(start, row_count)
    )
    return mask


def _drop_comment_rows(rows: RowSet) -> RowSet:
    """Drop the comments that the text parser does not see: those of a data frame, and those in a column C."""
    if prefix := rows.settings.comment_prefix:
        column, pattern = next(iter(rows.columns.values())), re.escape(prefix)
    elif not rows.settings.comment and "C" in rows.columns and "C" not in (*rows.settings.drop, *rows.roles.values()):
        column, pattern = rows.columns["C"], "[Cc]$"
    else:
        return rows
    is_comment = _match_text(column, re.compile(pattern).match)
    if not rows.settings.comment and (column.is_text() & ~is_comment).any():
        return rows  # The column is categorical, and one of its levels is C.
    return rows.drop_rows(is_comment, "comment", "Comments")


def _drop_text_rows(rows: RowSet, indices: IntArray) -> RowSet:
    """Among the rows at `indices`, which contain no number, drop those that are not data."""
    candidates = rows.select_rows(indices)
    columns = candidates.columns
    text_counts = np.sum([column.is_text() for column in columns.values()], axis=0)
    is_header = np.sum([_match_heading(column, heading, "#@") for heading, column in columns.items()], axis=0) > 1
    has_time = _match_text(candidates.get_column("TIME"), lambda cell: any(map(str.isdigit, cell)))
    is_footnote = (text_counts == 1) & ~candidates.get_column("DV").is_text()
    for heading, column in columns.items():
        is_unsplit = is_footnote & _match_text(column, partial(is_data_line, column_count=len(columns)))
        remedy = "The row has another separator than the rest of the file. Use one throughout."
        candidates.reject_rows(is_unsplit, heading, remedy)
    if not rows.settings.names:
        _validate_repeated_headers(candidates, is_header & (indices > 0))
    first_id = rows.subject.codes[0]
    starts_with_subject = first_id >= 0 and ("TIME" not in rows or np.count_nonzero(rows.subject.codes == first_id) > 1)
    is_units = (indices == 0) & (text_counts > 0) & ~has_time & (not starts_with_subject) & ~is_header & (len(rows) > 1)
    candidates.add_note(is_units, "skipped", "units", "A row of units or descriptions under the header")
    candidates.add_note(is_header, "skipped", "header", "The header again")
    candidates.add_note(is_footnote & ~is_units, "skipped", "remark", "Rows with a lone piece of text")
    is_data = np.ones(len(rows), bool)
    is_data[indices[(text_counts == 0) | is_footnote | is_header | is_units]] = False
    return rows if is_data.all() else rows.select_rows(np.flatnonzero(is_data))


def _validate_repeated_headers(rows: RowSet, is_header: BoolArray) -> None:
    """Require concatenated files to have the same columns in the same order."""
    remedy = "The header is repeated here with other columns. Give the tables the same columns, in the same order."
    for position, (heading, column) in enumerate(rows.columns.items(), 1):
        # The first heading may have a comment prefix, and an empty heading is named by its position.
        if position > 1 and heading != f"column {position}":
            rows.reject_rows(is_header & column.is_text() & ~_match_heading(column, heading), heading, remedy)


def apply_filters(rows: RowSet) -> RowSet:
    """Drop the rows where any `ignore` condition is true, any `keep` condition is false, or IGNOREDLINE is 1.

    The result contains no text of those rows, and its settings have the redacted conditions.
    """
    if "IGNOREDLINE" in rows:
        flags = rows.get_numbers("IGNOREDLINE", 0.0)
        rows.reject_rows((flags != 0) & (flags != 1), "IGNOREDLINE", "It must be 0, or 1 to ignore the row.")
        rows = rows.drop_rows(flags == 1, "ignored_line", f"Rows that {rows.roles['IGNOREDLINE']} leaves out")
    recorded: dict[str, list[str]] = {"ignore": [], "keep": []}
    has_dropped_rows = False
    for option, conditions in (("ignore", rows.settings.ignore), ("keep", rows.settings.keep)):
        for condition in conditions:
            heading, is_match = _evaluate_condition(condition, rows)
            is_dropped = is_match if option == "ignore" else ~is_match
            if heading in (rows.roles.get(role) for role in ("DV", "DVID", "CENS", "LIMIT")):
                # These columns describe observations, so an empty or zero cell does not filter a dose.
                column = rows.columns[heading]
                is_dropped &= ~(_find_event_rows(rows) & (column.is_empty() | (column.numbers == 0)))
            has_dropped_rows |= bool(is_dropped.any())
            recorded[option].append(
                _redact_condition(condition, option, heading, rows) if has_dropped_rows else condition
            )
            if not is_dropped.any():
                text = f"The filter {option} {recorded[option][-1]} removes no row"
                rows.notes.append(Note("warnings", "idle_filter", text, 0, []))
            rows = rows.drop_rows(is_dropped, "filter", f"Rows removed by the filter {option} {recorded[option][-1]}")
    columns = {heading: column.remove_unused_levels() for heading, column in rows.columns.items()}
    return replace(
        rows, columns=columns, settings=replace(rows.settings, ignore=recorded["ignore"], keep=recorded["keep"])
    )


def _get_operator_name(match: re.Match[str]) -> str:
    return _OPERATOR_NAMES.get(match[2], match[2][1:3].lower())


def _redact_condition(condition: str, option: str, heading: str, rows: RowSet) -> str:
    """Return `condition` without values that could identify the removed rows: IDs, and covariates other than flags."""
    match = _CONDITION.fullmatch(condition.strip())
    assert match is not None
    if _get_operator_name(match) != ("eq" if option == "ignore" else "ne"):
        return condition
    is_event_column = any(
        rows.roles.get(role) == heading for role in RESERVED_COLUMNS if role not in ("ID", "TIME", "DATE")
    )
    is_flag = heading != rows.roles["ID"] and match[3].strip() in (*MISSING_TOKENS, "0", "1")
    return condition if is_event_column or is_flag else f"{match[1]}{match[2]}(withheld)"


def _find_event_rows(rows: RowSet) -> BoolArray:
    """Return a mask of the rows that are not samples, before any validation."""
    evid, amount = rows.get_column("EVID").numbers, rows.get_column("AMT").numbers
    if "AMT" not in rows:
        doses = (column.numbers for heading, column in rows.columns.items() if normalise_heading(heading) == "DOSE")
        amount = next(doses, amount)
        amount = amount if not (amount > 0).all() else np.zeros(len(rows))
    return np.where(np.isnan(evid), amount > 0, evid > 0)


def _evaluate_condition(condition: str, rows: RowSet) -> tuple[str, BoolArray]:
    """Return the heading that `condition` tests, and a mask of the rows where it is true."""
    match = _CONDITION.fullmatch(condition.strip())
    values = [value.strip() for value in match[3].split("|")] if match else []
    if not match or _CONDITION.fullmatch("|".join(value for value in values if not _QUOTED_VALUE.fullmatch(value))):
        hint = f" For NONMEM's IGNORE={condition}, give {format_option('comment', condition)}." * (len(condition) == 1)
        raise DataError(
            f"The filter {condition!r} is not one comparison. Write it like 'DVID=2', 'WT<40' or 'ID=3|7', and quote "
            f"""a label that contains an operator: 'GROUP="age<65"'.{hint}"""
        )
    name, operator_name = match[1].strip(), _get_operator_name(match)
    heading = resolve_heading(name, rows.columns, rows.roles, rows.source)
    column = rows.columns[heading]
    values = [quoted[2] if (quoted := _QUOTED_VALUE.fullmatch(value)) else value for value in values]
    if operator_name in ("eq", "ne"):
        ids = rows.subject if heading == rows.roles["ID"] else None
        is_equal = np.logical_or.reduce([_match_value(column, value, ids) for value in values])
        return heading, is_equal if operator_name == "eq" else ~is_equal
    if len(values) > 1 or (bound := NumberFormat().parse_number(values[0])) is None or np.isnan(bound):
        raise DataError(f"The filter {condition!r} must compare with one number.")
    if (is_text := column.is_text()).any():
        remedy = explain_non_number(column.format_cell(int(is_text.argmax())))
        rows.reject_rows(is_text, heading, f"The filter {condition!r} compares it with a number. {remedy}")
    return heading, getattr(operator, operator_name)(column.numbers, bound)


def _match_value(column: TableColumn, value: str, ids: Labels | None) -> BoolArray:
    """Return a mask of the cells equal to `value`. In the ID column, an exact match in `ids` takes precedence."""
    if value in MISSING_TOKENS:
        return column.is_empty()
    if ids is not None and value in ids.levels:
        return np.equal(ids.codes, ids.levels.index(value))
    if (number := NumberFormat().parse_number(value)) is not None:
        return np.equal(column.numbers, number)
    return _match_text(column, lambda cell: cell.casefold() == value.casefold())
