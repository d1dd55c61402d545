"""The $TABLE records: their columns, their rows and their text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from monro.data.columns import BoolArray, FloatArray
from monro.formatting import format_quoted
from monro.frontends.nonmem.requests import TableRequest
from monro.frontends.nonmem.stream import StreamProblem
from monro.nonmem.field_format import FieldFormat, parse_field_format
from monro.nonmem.residuals import DERIVATIVE_ITEM, ITEM_NAMES
from monro.nonmem.variables import find_unavailable_variables

_APPENDED_NAMES = ("DV", "PRED", "RES", "WRES")
# Items that NONMEM defines and monro does not compute.
_OTHER_ITEM = re.compile(r"EC?WRES|EI(PRED|RES|WRES)|[GH]\d\d+|COM\(\d+\)|\w+_SE")
_UNUSED_OPTIONS = ("LFORMAT", "RFORMAT", "WRESCHOL", "VARCALC", "FIXEDETAS", "NPDTYPE", "INTERPTYPE", "RANMETHOD")


class Column(NamedTuple):
    """`name` is a data item's label, a variable, or a value of `ITEM_NAMES`. A "missing" column is NaN."""

    kind: Literal["data", "variable", "diagnostic", "missing"]
    name: str
    heading: str


@dataclass(frozen=True, eq=False)
class Table:
    number: int
    request: TableRequest
    columns: tuple[Column, ...]
    sort_columns: tuple[Column, ...]
    exclusion_columns: tuple[Column, ...]
    field_format: FieldFormat

    @property
    def all_columns(self) -> tuple[Column, ...]:
        return (*self.columns, *self.exclusion_columns)

    def format_text(self, compute_column: Callable[[Column], FloatArray], is_first: BoolArray, subproblem: int) -> str:
        """Return the table of one subproblem. `is_first` marks each subject's first record."""
        options = self.request.options
        is_selected = np.full(len(is_first), not {"FIRSTONLY", "LASTONLY", "FIRSTLASTONLY"} & options.keys())
        is_selected |= is_first & bool({"FIRSTONLY", "FIRSTLASTONLY"} & options.keys())
        is_selected |= np.roll(is_first, -1) & bool({"LASTONLY", "FIRSTLASTONLY"} & options.keys())
        for column in self.exclusion_columns:
            is_selected &= compute_column(column) == 0
        rows = np.flatnonzero(is_selected)
        if self.sort_columns:
            rows = rows[np.lexsort([compute_column(column)[rows] for column in reversed(self.sort_columns)])]
        has_header = "NOHEADER" not in options and not ("ONEHEADERALL" in options and subproblem > 1)
        text = f"TABLE NO.{self.number:3d}\n" * (has_header and "NOTITLE" not in options)
        if has_header and "NOLABEL" not in options:
            text += self.field_format.format_labels([column.heading for column in self.columns])
        # Five digits would merge the subjects of a large study.
        has_id_format = "IDFORMAT" in options
        specifiers = [
            f"%{self.field_format.width or ''}.15g"
            if has_id_format and column.name == "ID"
            else self.field_format.number
            for column in self.columns
        ]
        return text + self.field_format.format_rows(
            np.array([compute_column(x)[rows] for x in self.columns]).T, specifiers
        )


def plan_tables(problem: StreamProblem, is_simulation: bool, notes: list[str], warnings: list[str]) -> list[Table]:
    """Resolve every table's items. With `is_simulation`, the variables have their simulated values."""
    requests = problem.specification.tables
    item_lists = [[_resolve_item(problem, *item) for item in _iterate_items(request)] for request in requests]
    names = dict.fromkeys(column.name for columns in item_lists for column in columns if column.kind == "variable")
    reasons = find_unavailable_variables(problem, list(names), is_simulation) if names else {}
    tables = []
    for number, (request, columns) in enumerate(zip(requests, item_lists, strict=True), 1):
        for index, column in enumerate(columns):
            if column.kind == "variable" and column.name in reasons:
                _report_missing_item(problem, request, column.name, reasons[column.name], warnings)
                columns[index] = column._replace(kind="missing")
        _validate_options(request, notes)
        shown_count = len(columns) - len(request.exclusion_items)
        if not shown_count:
            raise request.line.build_error("$TABLE has no items. List some, or remove NOAPPEND.")
        field_format = parse_field_format(request.options.get("FORMAT"), "s1PE11.4", request.line)
        parts = columns[:shown_count], columns[: len(request.sort_items)], columns[shown_count:]
        tables.append(Table(number, request, tuple(parts[0]), tuple(parts[1]), tuple(parts[2]), field_format))
    return tables


def _iterate_items(request: TableRequest) -> Iterator[tuple[str, str]]:
    """Yield (name, heading): the items of BY, the listed ones, the appended ones, and those of EXCLUDE_BY."""
    appended = () if "NOAPPEND" in request.options else _APPENDED_NAMES
    yield from ((name, name) for name in request.sort_items)
    yield from (x for x in request.items if x[0] not in request.sort_items and not (x[0] == x[1] in appended[1:]))
    yield from ((name, name) for name in (*appended, *request.exclusion_items))


def _resolve_item(problem: StreamProblem, name: str, heading: str) -> Column:
    specification = problem.specification
    if heading in ITEM_NAMES and name not in ITEM_NAMES:
        name, heading = heading, name  # A synonym may be on either side.
    if name in specification.assigned_names:
        return Column("variable", name, heading)
    if name in specification.layout.labels or name == "DV":
        return Column("data", specification.layout.labels.get(name, name), heading)
    counts = {"G": specification.eta_count, "H": specification.eps_count}
    if (match := DERIVATIVE_ITEM.fullmatch(name)) and 1 <= int(match[2]) <= counts[match[1]]:
        return Column("diagnostic", name, heading)
    return Column("diagnostic", ITEM_NAMES[name], heading) if name in ITEM_NAMES else Column("variable", name, heading)


def _report_missing_item(
    problem: StreamProblem, request: TableRequest, name: str, reason: str, warnings: list[str]
) -> None:
    """Raise for a name that nothing defines. One that monro cannot compute must not cost the run its estimates."""
    records = [record for record in problem.specification.records if record.name not in ("TABLE", "PROBLEM", "INPUT")]
    words = set(re.findall(r"\w+", " ".join(line.text.upper() for record in records for line in record.lines)))
    if _OTHER_ITEM.fullmatch(name):
        reason = "monro does not compute this item."
    elif name.partition("(")[0] not in words:
        raise request.line.build_error(f"In $TABLE, {reason.partition(': ')[2] or reason}")
    warnings.append(f"{request.line.location}: the column {name} of this table is NaN. {reason}")


def _validate_options(request: TableRequest, notes: list[str]) -> None:
    options: Mapping[str, str] = request.options
    for name in ("ESAMPLE", "SEED"):
        if not re.fullmatch(r"[0-9]{1,10}", options.get(name, "0")):
            raise request.line.build_error(f"{name} is {format_quoted(options[name])}. Give a positive integer.")
    if unused := [name for name in _UNUSED_OPTIONS if name in options]:
        notes.append(f"{request.line.location}: these options of $TABLE have no effect: {' '.join(unused)}.")
