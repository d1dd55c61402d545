"""NONMEM's .ext file: one table per estimation step, each with its iterations and then rows of final results."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from monro.data import RawTable, ReadSettings
from monro.data.text_table import parse_text_table
from monro.errors import DataError
from monro.formatting import format_list

# Rows numbered this or lower are results, not iterations.
FIRST_RESULT_ROW = -1_000_000_000
STANDARD_ERROR_ROW = -1_000_000_001

TITLE_PATTERN = re.compile(r"^\W*TABLE NO\.[ \t]*\d+:?[ \t]*([^:\n]*).*\n?", re.MULTILINE)
# The methods whose iterates follow a noisy recursion, in order of preference.
_STOCHASTIC_METHODS = ("Stochastic Approximation", "Importance Sampling")


@dataclass(frozen=True)
class _Section:
    method: str
    first_line: int
    text: str


def read_ext_tables(text: str, source: str, settings: ReadSettings, table: int | None) -> list[RawTable]:
    """Return the selected table, and the evaluations of its objective that follow, which may have standard errors.

    `table` counts from 1. The default is the last table of a stochastic method.
    """
    titles = list(TITLE_PATTERN.finditer(text))
    stops = [*(title.start() for title in titles[1:]), len(text)]
    sections = [
        _Section(title[1].strip(), text.count("\n", 0, title.end()) + 1, text[title.end() : stop])
        for title, stop in zip(titles, stops, strict=True)
    ]
    first = stop = _select_section(sections, source, table)
    while stop + 1 < len(sections) and sections[stop + 1].method.startswith("Objective Function Evaluation"):
        stop += 1
    return [
        _parse_section(sections[index], f"{source}, table {index + 1}", settings) for index in range(first, stop + 1)
    ]


def _select_section(sections: list[_Section], source: str, table: int | None) -> int:
    listing = format_list([f"{number} ({section.method or 'untitled'})" for number, section in enumerate(sections, 1)])
    if table is not None:
        if not 1 <= table <= len(sections):
            raise DataError(f"{source} has no table {table}. Its tables are {listing}.")
        return table - 1
    for method in _STOCHASTIC_METHODS:
        if indices := [index for index, section in enumerate(sections) if section.method.startswith(method)]:
            return indices[-1]
    raise DataError(
        f"{source} has no table of SAEM or importance sampling, and the check needs the noisy iterates of such a "
        f"method. Its tables are {listing}."
    )


def _parse_section(section: _Section, source: str, settings: ReadSettings) -> RawTable:
    text = section.text
    complete, _, last_line = text.rpartition("\n")
    if len(last_line) < len(complete.rpartition("\n")[2]):
        text = complete  # NONMEM is still writing the last line.
    table = parse_text_table(text, source, settings, ("ITERATION",), ())
    return replace(table, line=table.line + section.first_line - 1)


def renumber_iterations(iterations: NDArray[np.float64]) -> NDArray[np.float64]:
    """Count from 0. A burn-in has negative numbers, which restart in each phase and jump to 0 if it ends early."""
    gaps = np.diff(iterations)
    print_interval = np.floor(np.median(gaps[gaps > 0])) if np.any(gaps > 0) else 1
    is_phase_change = (iterations[:-1] < 0) & ((gaps < 0) | (iterations[1:] >= 0))
    return np.append(0, np.cumsum(np.where(is_phase_change, print_interval, gaps)))
