"""The options that control how a data set is read."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field
from typing import TypedDict

from monro.errors import DataError
from monro.frozen import frozen_dataclass
from monro.keywords import format_suggestion, reject_unknown_names
from monro.storage.schema import Schema, map_fields

NO_COMMENT = "none"  # the value of `comment` with which no prefix marks a comment
CHOICES = {
    "separator": (",", ";", "tab", "space", "|"),
    "decimal": (".", ","),
    "date_order": ("dmy", "mdy", "ymd", "ydm"),
    "conventions": ("monro", "nonmem", "monolix"),
    "covariates_between_rows": ("previous", "next"),
    "empty_cells": ("missing", "zero"),
    "dose_with_dv": ("dose", "both"),
    "repeated_ids": ("same", "new"),
    "unsorted_times": ("sort", "reset"),
}

_PRESETS: dict[str, dict[str, str]] = {
    "monro": {},
    "nonmem": {"covariates_between_rows": "next", "empty_cells": "zero", "dose_with_dv": "dose", "repeated_ids": "new"},
    "monolix": {"dose_with_dv": "both", "repeated_ids": "same", "unsorted_times": "sort"},
}
_SEPARATOR_NAMES = {"\t": "tab", "\\t": "tab", " ": "space"}
_LIST_OPTIONS = ("names", "drop", "ignore", "keep")


class ReadOptions(TypedDict, total=False):
    """The keyword options of `read`, and of every function that reads data. None selects the default.

    Attributes
    ----------
    columns
        Reserved name or model covariate -> heading in the file, as in `{"DV": "LNDV"}`.
    names
        Column names by position, as a sequence or one comma-separated string. They replace any header. As in
        NONMEM's `$INPUT`, an item may be `CONC=DV` or `DATE=DROP`.
    drop
        Headings that get no reserved meaning. The columns remain covariates.
    ignore
        Conditions such as `"DVID=2"`. A row is removed if any is true.
    keep
        Conditions such as `"WT>=40"`. A row is removed unless all are true.
    separator
        `","`, `";"`, `"|"`, `"tab"` or `"space"`. Default: detected.
    decimal
        The decimal mark, `"."` or `","`. Default: detected.
    encoding
        The Python codec name of a text file. Default: detected.
    comment
        A further prefix that marks comment rows. It replaces the rule for `C`. With `"none"`, rows that
        start with `#`, `@` or `C` are data.
    sheet
        The sheet of a workbook. Default: the sheet that has a header.
    date_order
        The order of a date's fields: `"dmy"`, `"mdy"`, `"ymd"` or `"ydm"`. Default: detected.
    conventions
        `"monro"` (default), `"nonmem"` or `"monolix"`. It sets the defaults of the options below.
    covariates_between_rows
        Whether a covariate has the value of the `"previous"` (default) or the `"next"` row between two rows.
    empty_cells
        Whether an empty `DV` or covariate is `"missing"` (default) or `"zero"`.
    dose_with_dv
        Whether a row with `AMT` and `DV` is a `"dose"`, or `"both"` a dose and an observation. Default: an error
        where that is ambiguous.
    repeated_ids
        Whether an ID that recurs after other subjects is the `"same"` subject or a `"new"` one. Default: the same
        subject, and an error if its dosing restarts.
    unsorted_times
        Whether to `"sort"` the rows or insert a `"reset"` where time decreases. Default: an error.
    """

    columns: Mapping[str, str] | None
    names: str | Sequence[str] | None
    drop: str | Sequence[str] | None
    ignore: str | Sequence[str] | None
    keep: str | Sequence[str] | None
    separator: str | None
    decimal: str | None
    encoding: str | None
    comment: str | None
    sheet: str | None
    date_order: str | None
    conventions: str | None
    covariates_between_rows: str | None
    empty_cells: str | None
    dose_with_dv: str | None
    repeated_ids: str | None
    unsorted_times: str | None


def format_option(name: str, value: str) -> str:
    """Return an option in its command-line and Python spellings, for error messages."""
    return f"--{name.replace('_', '-')} {value if value.isalnum() else repr(value)} ({name}={value!r})"


def format_mapping(name: str, heading: str) -> str:
    """Return the option that maps `name` to `heading`, in its command-line and Python spellings."""
    pair = f"{name}={heading}"
    return f"--column {pair if heading.isalnum() else repr(pair)} (columns={{{name!r}: {heading!r}}})"


@frozen_dataclass
class ReadSettings:
    """Validated `ReadOptions`. A field that is None is detected from the file; an ambiguous file is an error."""

    columns: Mapping[str, str] = field(default_factory=dict)
    names: Sequence[str] = ()
    drop: Sequence[str] = ()
    ignore: Sequence[str] = ()
    keep: Sequence[str] = ()
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    comment: str | None = None
    sheet: str | None = None
    date_order: str | None = None
    conventions: str = "monro"
    covariates_between_rows: str = "previous"
    empty_cells: str = "missing"
    dose_with_dv: str | None = None
    repeated_ids: str | None = None
    unsorted_times: str | None = None

    @property
    def comment_prefix(self) -> str | None:
        """The prefix that the user gave for comments."""
        return None if self.comment == NO_COMMENT else self.comment

    @staticmethod
    def parse_options(**options: object) -> ReadSettings:
        """Validate `options`, which are `ReadOptions`, and add the defaults that `conventions` implies."""
        reject_unknown_names(options, SETTINGS_SCHEMA.fields, "There is no reading option", DataError)
        values = {name: _parse_option(name, value) for name, value in options.items() if value is not None}
        return SETTINGS_SCHEMA.build_instance({**_PRESETS[str(values.get("conventions", "monro"))], **values})


# The keys are the option names, and also the keys of `Dataset.conventions`, which saved fits contain.
SETTINGS_SCHEMA = Schema(
    ReadSettings,
    "Options",
    map_fields(
        "columns",
        "names",
        "drop",
        "ignore",
        "keep",
        "separator",
        "decimal",
        "encoding",
        "comment",
        "sheet",
        "date_order",
        "conventions",
        "covariates_between_rows",
        "empty_cells",
        "dose_with_dv",
        "repeated_ids",
        "unsorted_times",
    ),
)


def _split_names(text: str) -> list[str]:
    """Split at commas and spaces, as $INPUT does. Between commas, an item in mixed case or with a unit is a heading."""
    items = re.sub(r"\s*=\s*", "=", re.sub(r"^\s*\$INP\w*|\s;.*", "", text)).split(",")
    heading_flags = [len(items) > 1 and not re.fullmatch(r"[A-Z\d_=\s]*|[a-z\d_=\s]*", item) for item in items]
    groups = (
        [item.strip()] if is_heading else item.split() for item, is_heading in zip(items, heading_flags, strict=True)
    )
    return [name for group in groups for name in group]


def _parse_option(name: str, value: object) -> object:
    """Return the canonical form of one option's value."""
    if name in CHOICES:
        choice = (_SEPARATOR_NAMES.get(str(value), str(value)) if name == "separator" else str(value)).lower()
        if choice not in CHOICES[name]:
            suggestion = format_suggestion(choice, CHOICES[name])
            raise DataError(
                f"{name} cannot be {value!r}.{suggestion} Choose from {', '.join(map(repr, CHOICES[name]))}."
            )
        return choice
    if name in _LIST_OPTIONS:
        if isinstance(value, str):
            return _split_names(value) if name == "names" else [value]
        if not isinstance(value, Iterable):
            raise DataError(f"{name} must be a string or a sequence of strings, not {value!r}.")
        return [str(item) for item in value]
    if name == "columns":
        if not isinstance(value, Mapping):
            raise DataError("columns maps names to headings, as in {'DV': 'LNDV'}. Give a list by position as names=.")
        return {str(role).upper(): str(heading) for role, heading in value.items()}
    if name == "encoding":
        try:
            codecs.lookup(str(value))
        except LookupError:
            raise DataError(f"There is no encoding {value!r}. Try 'utf-8' or 'cp1252'.") from None
    return value
