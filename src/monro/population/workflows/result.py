"""The base class of workflow results. All fields are JSON values, so one file format stores every result."""

from __future__ import annotations

import os
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self, TypeAlias

from monro.formatting import (
    escape_unprintable,
    format_aligned_rows,
    format_html_elements,
    format_html_table,
    format_significant,
)
from monro.keywords import guard_keywords
from monro.population.result.settings import APPROXIMATION_NAMES
from monro.population.result.text import MIN_PRINTED_ERROR
from monro.population.workflows.journal import save_result_file
from monro.storage.schema import JsonObject, Schema

if TYPE_CHECKING:
    import pandas as pd

_TEXT_WIDTH = 100

# Rows of formatted cells. The first row is the header.
TextTable: TypeAlias = list[tuple[str, ...]]


def format_interval(low: float, high: float) -> str:
    return f"{format_significant(low) or '?'} to {format_significant(high) or '?'}"


def format_error(error: float) -> str:
    """Return the suffix that gives the numerical error of a difference in -2LL, unless it rounds to zero."""
    return f" ± {error:.2f}" if error >= MIN_PRINTED_ERROR else ""


def format_p_value(p_value: float) -> str:
    return "<1e-16" if p_value < 1e-16 else format_significant(p_value, 2)


@guard_keywords
class PrintedResult(ABC):
    """A result that prints as tables with notes, in a terminal or a notebook."""

    @property
    @abstractmethod
    def table(self) -> pd.DataFrame:
        """The main table, which `--csv` writes."""

    @abstractmethod
    def notes(self) -> list[str]:
        """Return the warnings that qualify the result, such as fits that did not arrive.

        Returns
        -------
        list[str]
            One paragraph per warning.
        """

    @abstractmethod
    def format_headline(self) -> str:
        """Return the description that precedes the printed tables.

        Returns
        -------
        str
            One or two sentences.
        """

    @abstractmethod
    def format_tables(self) -> list[TextTable]:
        """Return the printed tables.

        Returns
        -------
        list[TextTable]
            Each table is a list of rows of formatted cells, with the header first.
        """

    def _format_source(self) -> str:
        """Return the source code that is printed after the tables, if any."""
        return ""

    def __repr__(self) -> str:
        headline, *notes = (
            textwrap.fill(escape_unprintable(text), _TEXT_WIDTH) for text in (self.format_headline(), *self.notes())
        )
        tables = map(_format_text_table, self.format_tables())
        source = "\n".join(map(escape_unprintable, self._format_source().expandtabs(4).splitlines()))
        return "\n\n".join(filter(None, [headline, *tables, source, "\n".join(notes)]))

    def _repr_html_(self) -> str:
        parts = [format_html_elements("p", self.format_headline())]
        parts += [format_html_table(header, rows) for header, *rows in self.format_tables()]
        if source := self._format_source():
            parts.append(format_html_elements("pre", source))
        return "".join([*parts, format_html_elements("p", *self.notes())])


@guard_keywords
@dataclass(frozen=True, repr=False)
class WorkflowResult(PrintedResult):
    """The result of a workflow. It prints as tables with notes, in a terminal or a notebook.

    Attributes
    ----------
    workflow
        The workflow's name in messages and in stored files.
    """

    workflow: ClassVar[str]
    _stored_fields: ClassVar[Mapping[str, str]]

    @property
    @abstractmethod
    def sound(self) -> bool:
        """Whether the result passed its workflow's checks. If not, the command exits with status 1."""

    @property
    @abstractmethod
    def objective(self) -> str:
        """The function that the fits maximised: `"exact"`, or an approximate method."""

    @property
    def _method_phrase(self) -> str:
        """The words that name an approximate method, and any priors, in the headline."""
        phrase = f" by {APPROXIMATION_NAMES[self.objective]}" if self.objective in APPROXIMATION_NAMES else ""
        return phrase + " (with priors: tests and limits use -2LL plus their penalty)" * self._has_priors

    @property
    def _has_priors(self) -> bool:
        return False

    def summary(self) -> JsonObject:
        """Return the result as JSON data, which `--json` prints.

        Returns
        -------
        dict
            The workflow's figures by name, its "objective", and the warnings under "notes".
        """
        return self._build_summary() | {"objective": self.objective, "notes": self.notes()}

    @abstractmethod
    def _build_summary(self) -> JsonObject: ...

    @classmethod
    def get_schema(cls) -> Schema[Self]:
        """Return the stored form of this class.

        Returns
        -------
        Schema
            The tag and the field names, which are part of the file format.
        """
        return Schema(cls, cls.workflow, cls._stored_fields)

    def to_dict(self) -> JsonObject:
        """Return the fields as they are stored.

        Returns
        -------
        dict
            Stored field name -> JSON value.
        """
        return self.get_schema().extract_fields(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `load_workflow` opens and `monro report --add` includes.

        Parameters
        ----------
        path
            The output file. An existing file is replaced only if it is empty or this method wrote it.

        Raises
        ------
        InputError
            If `path` is not writable, is a job's journal, or is a file of another kind.
        """
        save_result_file(path, self.workflow, self.to_dict())


def _format_text_table(table: TextTable) -> str:
    """Return `table` as text, with numeric columns right-aligned."""
    header, *rows = table
    numeric_columns = [
        index
        for index in range(1, len(header))
        if all(row[index][:1] in "0123456789+-<?" or row[index].startswith("inf") for row in rows)
    ]
    return "\n".join(format_aligned_rows(table, numeric_columns))
