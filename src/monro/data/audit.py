"""The report of how a data set was interpreted, which `monro data` prints."""

from __future__ import annotations

import copy
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypedDict

import numpy as np

from monro.data.columns import IntArray
from monro.formatting import MAX_LISTED_ITEMS, escape_unprintable, format_aligned_rows, format_count, format_list
from monro.storage.schema import JsonObject, Schema, map_fields

NoteKind: TypeAlias = Literal["skipped", "differences", "warnings"]

_SECTION_TITLES: dict[NoteKind, str] = {
    "skipped": "Skipped",
    "differences": "Where NONMEM or Monolix would read the file differently",
    "warnings": "Worth checking",
}
# The keys of `monro data --json`, other than those of the notes.
_AUDIT_FIELDS = map_fields(
    "source", "subjects", "observations", "doses", "additional_doses", "censored", "endpoints", "columns", "conventions"
)


def format_line_numbers(first_lines: Sequence[int], line_count: int) -> str:
    return f"line{'s' * (line_count > 1)} {format_list(first_lines, line_count)}"


@dataclass(frozen=True)
class Note:
    """One finding of the audit.

    Attributes
    ----------
    kind
        `"skipped"` for input that was not used, `"differences"` from NONMEM or Monolix, or `"warnings"`.
    topic
        A stable key for programs, such as `"empty_dv"`.
    text
        The message.
    count
        The number of affected lines.
    lines
        The first few of their line numbers.
    """

    kind: NoteKind
    topic: str
    text: str
    count: int
    lines: list[int]

    def __str__(self) -> str:
        location = f" ({format_line_numbers(self.lines, self.count)})" if self.count else ""
        return f"{escape_unprintable(self.text)}{location}."


NOTE_SCHEMA = Schema(Note, "Note", map_fields("kind", "topic", "text", "count", "lines"))


def build_notes(lines: IntArray | Sequence[int], kind: NoteKind, topic: str, text: str) -> list[Note]:
    """Return one note on these line numbers, or no note if there are none."""
    return [Note(kind, topic, text, len(lines), np.sort(lines)[:MAX_LISTED_ITEMS].tolist())] if len(lines) else []


class ColumnDescription(TypedDict):
    """One entry of `Audit.columns`."""

    name: str
    role: str | None
    meaning: str
    content: str


@dataclass(frozen=True, repr=False)
class Audit:
    """How a data set was interpreted. Printing it gives the report of `monro data`.

    Attributes
    ----------
    source
        The file name, or a description of the table.
    subjects
        The number of subjects.
    observations
        The number of observations that enter the likelihood.
    doses
        The number of dose rows.
    additional_doses
        The number of further doses that `ADDL` implies.
    censored
        The number of censored observations.
    endpoints
        Endpoint label -> its counts of `subjects`, `observations` and `censored` observations.
    columns
        For each column, its `name`, its reserved `role` or None, its `meaning` and a summary of its `content`.
    conventions
        The reading options in effect, with the detected separator and decimal mark.
    notes
        Skipped rows, differences from NONMEM and Monolix, and warnings.
    """

    source: str
    subjects: int
    observations: int
    doses: int
    additional_doses: int
    censored: int
    endpoints: dict[str, dict[str, int]]
    columns: list[ColumnDescription]
    conventions: Mapping[str, object]
    notes: tuple[Note, ...]

    def to_dict(self) -> JsonObject:
        """Convert the audit to the object that `monro data --json` prints.

        Returns
        -------
        dict
            The attributes, with the notes under `skipped`, `differences` and `warnings`.
        """
        json_data = {key: getattr(self, attribute) for key, attribute in _AUDIT_FIELDS.items()}
        for kind in _SECTION_TITLES:
            json_data[kind] = [NOTE_SCHEMA.extract_fields(note) for note in self.notes if note.kind == kind]
        return copy.deepcopy(json_data)

    def __repr__(self) -> str:
        totals = f"{format_count(self.subjects, 'subject')}, {format_count(self.observations, 'observation')}"
        totals += f" ({self.censored:,} censored)" * bool(self.censored) + f", {format_count(self.doses, 'dose row')}"
        totals += f" and {format_count(self.additional_doses, 'additional dose')}" * bool(self.additional_doses)
        sections = {
            "Columns": format_aligned_rows(
                (entry["name"], entry["meaning"], entry["content"]) for entry in self.columns
            ),
            "Endpoints": format_aligned_rows(
                (endpoint, *(f"{count:,} {noun}" for noun, count in counts.items()))
                for endpoint, counts in self.endpoints.items()
            ),
        }
        for kind, title in _SECTION_TITLES.items():
            notes = (note for note in self.notes if note.kind == kind)
            sections[title] = [textwrap.fill(f"- {note}", 100, subsequent_indent="    ") for note in notes]
        sections["Conventions"] = format_aligned_rows(
            (name, repr(value)) for name, value in self.conventions.items() if value
        )
        blocks = ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines]
        return "\n\n".join([f"{escape_unprintable(self.source)}: {totals}", *blocks])
