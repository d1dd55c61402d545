"""The validated records that the estimation and simulation code reads."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monro.data.audit import Audit
from monro.data.audit_summary import build_audit
from monro.data.cell_error import CellError
from monro.data.columns import BoolArray, FloatArray, IntArray, Labels, TableColumn, find_run_starts
from monro.data.fields import HASHED_KEYS, LABEL_KEYS, RECORD_KEYS, DatasetFields
from monro.data.headings import LLOQ_HEADING, RESERVED_COLUMNS, SOURCE_TIME_HEADING, resolve_heading
from monro.data.occasions import OCCASION_OR_PERIOD_KEY, find_fill_rows, find_occasion_starts, list_occasion_headings
from monro.data.rows import explain_non_number
from monro.data.serialisation import decode_dataset_fields, encode_dataset
from monro.errors import DataError
from monro.formatting import escape_unprintable, format_list
from monro.keywords import guard_keywords
from monro.storage.schema import JsonObject

ScalarT = TypeVar("ScalarT", bound=np.generic)

EVID_SAMPLE, EVID_DOSE, EVID_OTHER, EVID_RESET, EVID_RESET_AND_DOSE = range(5)
# The key of `Dataset.conventions` that marks data whose meaning a NONMEM control stream states.
CONTROL_STREAM_KEY = "control_stream"


def is_dose_event(evid: IntArray) -> BoolArray:
    return np.equal(evid, EVID_DOSE) | np.equal(evid, EVID_RESET_AND_DOSE)


def make_labels_unique(labels: Sequence[str]) -> tuple[str, ...]:
    """Return `labels` with a suffix on each repeat: "7", then "7#2"."""
    unique: dict[str, None] = {}
    copy_counts: dict[str, int] = {}
    for original in labels:
        label = original
        while label in unique:
            copy_counts[original] = copy_counts.get(original, 1) + 1
            label = f"{original}#{copy_counts[original]}"
        unique[label] = None
    return tuple(unique)


@guard_keywords
@dataclass(frozen=True, eq=False, repr=False)
class Dataset(DatasetFields):
    """A validated data set, as `read` returns it: read-only arrays with one element per record.

    Records are grouped by subject, in event order. Within a subject, time decreases only at a reset, or in data
    without doses. A row with both a dose and an observation is two records with the same `line`. The dose arrays,
    `amount` to `steady`, are 0 on records that are not doses. `DatasetFields` lists the attributes.
    """

    def __repr__(self) -> str:
        return f"<Dataset {self.source!r}: {len(self.ids)} subjects, {self.observed.sum()} observations>"

    @property
    def is_dose(self) -> BoolArray:
        """Whether each record is a dose."""
        return is_dose_event(self.evid)

    @property
    def is_period_start(self) -> BoolArray:
        """Whether each record starts a period: it is its subject's first record, or a reset."""
        is_start = self.evid >= EVID_RESET
        is_start[self.starts[:-1]] = True
        return is_start

    @property
    def period_indices(self) -> IntArray:
        """Each record's period, numbered from 0 across all subjects."""
        return np.cumsum(self.is_period_start) - 1

    @property
    def is_inserted(self) -> BoolArray:
        """Whether each record is not from the source, but was added for a prediction or a simulated event."""
        if SOURCE_TIME_HEADING not in self.columns:
            return np.zeros(len(self), bool)
        return ~self.columns[SOURCE_TIME_HEADING].is_empty()

    @property
    def has_negative_compartments(self) -> bool:
        """Whether some record has a negative CMT, which switches a compartment off."""
        return "CMT" in self.roles and bool((self.columns[self.roles["CMT"]].numbers < 0).any())

    @property
    def compartment_switches(self) -> FloatArray:
        """For each record, n if it switches compartment n on (EVID 2), -n if it switches it off, and otherwise 0."""

        def read_numbers(role: str) -> FloatArray:
            return self.columns[self.roles[role]].numbers if role in self.roles else np.zeros(len(self))

        # The cells are read because `evid` also marks the samples that a simulation leaves out.
        is_other = read_numbers("EVID") == EVID_OTHER if "EVID" in self.roles else read_numbers("MDV") > 0
        numbers = read_numbers("CMT")
        return np.where(((numbers < 0) | (numbers > 0) & is_other) & ~self.is_dose & ~self.is_inserted, numbers, 0.0)

    @property
    def covariate_headings(self) -> list[str]:
        """The headings of the columns that have no reserved meaning."""
        reserved = {heading for role, heading in self.roles.items() if role in RESERVED_COLUMNS}
        reserved |= {LLOQ_HEADING, SOURCE_TIME_HEADING}
        return [heading for heading in self.columns if heading not in reserved]

    @cached_property
    def audit(self) -> Audit:
        """The report of how the source was interpreted."""
        return build_audit(self, int(self.is_dose.sum()))

    def where(self, row: int) -> str:
        """Describe the location of a record, for messages.

        Parameters
        ----------
        row
            The index of the record.

        Returns
        -------
        str
            The source, line and subject.
        """
        return escape_unprintable(f"{self.source}, line {self.line[row]} (subject {self.ids[self.subject[row]]})")

    def reject_rows(
        self, rows: NDArray[np.integer], role: str, remedy: str, values: NDArray[np.number] | None = None
    ) -> None:
        """Raise an error for the first of `rows`. Do nothing if `rows` is empty.

        Parameters
        ----------
        rows
            Indices of the invalid records.
        role
            The reserved name or the heading of the invalid column.
        remedy
            Complete sentences that state the violated rule and the correction.
        values
            One number per record, to report in place of the cell's text.

        Raises
        ------
        DataError
            With the location, column and value of the first invalid record.
        """
        if not len(rows):
            return
        row, heading = int(rows[0]), self.roles.get(role, role)
        if values is not None:
            raise CellError(self.where(row), heading, float(values[row]), remedy)
        cell = self.columns[heading].format_cell(row) if heading in self.columns else None
        raise CellError(self.where(row), heading, cell, remedy)

    def covariate(self, name: str) -> FloatArray:
        """Return a column as numbers.

        An empty cell takes the previous value of its occasion, else the next one. If the occasion has no value, the
        same applies to the period between resets, then to the subject. With `empty_cells="zero"` it is 0.

        Parameters
        ----------
        name
            A heading in any letter case, a reserved name, or a name mapped by the `columns` option.

        Returns
        -------
        ndarray
            One value per record, in the file's unit.

        Raises
        ------
        DataError
            If no single column matches, if it contains text, or if a subject has no value in it.
        """
        heading = self._resolve_heading(name)
        column = self.columns[heading]
        if (is_text := column.is_text()).any():
            row = int(is_text.argmax())
            cell = column.format_cell(row)
            raise CellError(self.where(row), heading, cell, f"The model uses this column. {explain_non_number(cell)}")
        if self.conventions.get("empty_cells") == "zero":
            return np.nan_to_num(column.numbers)
        is_empty = np.isnan(column.numbers)
        return column.numbers[self._find_fill_rows(heading, ~is_empty)] if is_empty.any() else column.numbers.copy()

    def labels(self, name: str) -> Labels:
        """Return a column as categories, with empty cells filled as in `covariate`.

        Parameters
        ----------
        name
            A heading in any letter case, a reserved name, or a name mapped by the `columns` option.

        Returns
        -------
        Labels
            One label per record. The levels are the sorted numbers, then the sorted texts.

        Raises
        ------
        DataError
            If no single column matches, or if a subject has no value in it.
        """
        heading = self._resolve_heading(name)
        column = self.columns[heading]
        if self.conventions.get("empty_cells") == "zero":
            column = TableColumn(np.where(column.is_empty(), 0.0, column.numbers), column.text)
        labels = column.encode_labels()
        return labels.take(self._find_fill_rows(heading, labels.codes >= 0))

    def _resolve_heading(self, name: str) -> str:
        return resolve_heading(name, self.columns, self.roles, self.source)

    def _find_fill_rows(self, heading: str, has_value: BoolArray) -> IntArray:
        """Return, for each record, the index of the record whose value it uses."""
        rows = np.arange(len(self))
        if has_value.all():
            return rows
        first_filled = np.minimum.reduceat(np.where(has_value, rows, len(self)), self.starts[:-1])
        if (empty_subjects := np.flatnonzero(first_filled == len(self))).size:
            ids = format_list([self.ids[subject] for subject in empty_subjects])
            raise DataError(
                f"{self.where(self.starts[empty_subjects[0]])}: column {escape_unprintable(heading)} is empty on every "
                f"row of subject{'s' * (len(empty_subjects) > 1)} {ids}, and the model uses it. "
                "Fill it in, or remove those rows with --ignore (ignore=)."
            )
        return find_fill_rows(has_value, self._fill_scopes)

    @cached_property
    def _fill_scopes(self) -> list[BoolArray]:
        """The records that start an occasion, a period and a subject."""
        scopes = [self.is_period_start, find_run_starts(self.subject)]
        if self.format_version == 1:
            return scopes[1:]
        headings = list_occasion_headings(self.covariate_headings, self.roles, OCCASION_OR_PERIOD_KEY)
        return [find_occasion_starts((self.columns[heading] for heading in headings), scopes), *scopes]

    def take(self, subject_indices: Sequence[int] | NDArray[np.integer]) -> Dataset:
        """Select or resample subjects.

        Parameters
        ----------
        subject_indices
            Indices into `ids`. A repeated index becomes a new subject: "7", then "7#2".

        Returns
        -------
        Dataset
            The records of these subjects, in this order.

        Raises
        ------
        IndexError
            If an index is out of range.
        """
        subjects = np.arange(len(self.ids))[np.asarray(subject_indices, np.int64)]
        record_counts = np.diff(self.starts)[subjects]
        starts = np.concatenate([[0], np.cumsum(record_counts)]).astype(np.int64)
        rows = np.arange(starts[-1]) + np.repeat(self.starts[subjects] - starts[:-1], record_counts)
        return replace(
            self,
            ids=make_labels_unique([self.ids[subject] for subject in subjects.tolist()]),
            starts=starts,
            columns={heading: column.take(rows) for heading, column in self.columns.items()},
            **{key: getattr(self, key)[rows] for key in RECORD_KEYS},
            **{key: getattr(self, key).take(rows) for key in LABEL_KEYS},
        )

    def with_dv(self, values: ArrayLike, censored: ArrayLike | None = None) -> Dataset:
        """Replace the observations.

        Parameters
        ----------
        values
            One value per record, or one per observation, in the unit of `dv`. NaN removes an observation. In a
            design without observations, every sample counts as one.
        censored
            Censoring codes (0, 1 or -1), per record or per observation. None keeps the current codes.

        Returns
        -------
        Dataset
            The same design with the new observations.

        Raises
        ------
        DataError
            If an array has neither length.
        """
        is_scored = self.observed if self.observed.any() else self.evid == EVID_SAMPLE

        def fill_scored_records(output: NDArray[ScalarT], new_values: ArrayLike) -> NDArray[ScalarT]:
            array = np.asarray(new_values)
            if array.shape not in {(len(self),), (is_scored.sum(),)}:
                expected = f"{len(self)} values (records) or {is_scored.sum()} (observations)"
                raise DataError(f"Give {expected}, not shape {array.shape}.")
            output[is_scored] = array[is_scored] if len(array) == len(self) else array
            return output

        dv = fill_scored_records(np.full(len(self), np.nan), values)
        observed = ~np.isnan(dv)
        codes = fill_scored_records(np.zeros(len(self), np.int64), self.censored if censored is None else censored)
        heading = self.roles.get("DV", "DV")
        columns, roles = {**self.columns, heading: TableColumn(dv)}, {**self.roles, "DV": heading}
        return replace(self, dv=dv, observed=observed, censored=observed * codes, columns=columns, roles=roles)

    def fingerprint(self) -> str:
        """Hash the events and observations.

        Returns
        -------
        str
            A hexadecimal SHA-256 digest. It does not depend on the file's name, dialect or covariate columns.
        """
        labels: list[Labels] = [getattr(self, key) for key in LABEL_KEYS]
        digest = hashlib.sha256(json.dumps([column.levels for column in labels]).encode())
        for array in (self.starts, *(getattr(self, key) for key in HASHED_KEYS), *(column.codes for column in labels)):
            # NaN and zero each have several bit patterns.
            digest.update((np.where(np.isnan(array), np.inf, array) + 0.0).astype("<f8").tobytes())
        if self.has_negative_compartments:
            digest.update(self.compartment_switches.astype("<f8").tobytes())
        return digest.hexdigest()

    def to_arrays(self) -> tuple[JsonObject, dict[str, NDArray[Any]]]:
        """Convert the data set to its stored form.

        Returns
        -------
        header : dict
            The text and metadata, as JSON values.
        arrays : dict
            The numeric arrays, by name.
        """
        return encode_dataset(self)

    @classmethod
    def from_arrays(cls, header: JsonObject, arrays: Mapping[str, NDArray[Any]]) -> Dataset:
        """Restore a data set from its stored form.

        Parameters
        ----------
        header
            The header that `to_arrays` returned.
        arrays
            The arrays that `to_arrays` returned.

        Returns
        -------
        Dataset
            The stored data set.

        Raises
        ------
        DataError
            If the format version is not supported.
        """
        return cls(**decode_dataset_fields(header, arrays))
