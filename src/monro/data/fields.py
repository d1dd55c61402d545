"""The fields of a data set, which its audit and its stored form are built from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from monro.data.audit import Note
from monro.data.columns import BoolArray, FloatArray, IntArray, Labels, TableColumn

# Stored keys, in stored and hashed order. Each is also the documented name of its attribute.
_DOSE_KEYS = ("amount", "rate", "duration", "interval", "additional", "steady")
HASHED_KEYS = ("time", "evid", "dv", "observed", *_DOSE_KEYS, "censored", "limit")
RECORD_KEYS = ("line", *HASHED_KEYS)
LABEL_KEYS = ("compartment", "route", "endpoint")
# Version 1 has no `dose_item_headings`, and other rules: see `DatasetFields.format_version`.
FORMAT_VERSION = 2


@dataclass(frozen=True, eq=False, repr=False)
class DatasetFields:
    """The content of a `Dataset`.

    Attributes
    ----------
    source
        The file name, or a description of the table.
    ids
        The label of each subject.
    starts
        Record offsets: subject `i` has the records `starts[i]:starts[i + 1]`.
    line
        The line number in the source. A stable sort on it restores the file order.
    time
        The time, in the file's unit, or in hours if the file has clock times or dates.
    evid
        The event type: 0 sample, 1 dose, 2 other, 3 reset, 4 reset and dose.
    dv
        The observed value; NaN unless `observed`.
    observed
        Whether the record enters the likelihood.
    amount
        The dose amount, in the file's unit.
    rate
        0 for a bolus, an infusion's amount per unit of time, -1 for the model's rate or -2 for the model's duration.
    duration
        An infusion's duration, in the unit of `time`. Where it is positive, `rate` is 0.
    interval
        The dosing interval of additional and steady-state doses, in the unit of `time`.
    additional
        The number of additional doses.
    steady
        0, 1 (the steady state replaces the state) or 2 (it is added to the state).
    compartment
        The `CMT` labels of doses and samples.
    route
        The `ADM` labels of doses.
    endpoint
        The `DVID` labels of samples.
    censored
        1 if the true value is below `dv`, -1 if it is above, otherwise 0.
    limit
        The other end of a censoring interval, in the unit of `dv`; NaN if there is none.
    columns
        Every column of the source, by heading.
    roles
        Reserved name -> the heading of its column.
    conventions
        The reading options in effect, with the detected separator and decimal mark.
    notes
        The findings that `audit` reports.
    dose_item_headings
        The covariates that describe the doses: they are 0 on all other rows of the source, and are not an indicator
        that is 1 on every dose. A subset of the subjects keeps them.
    format_version
        1 for data that monro 0.1.0 stored. They keep its rules, so that a stored fit keeps its likelihood: an empty
        covariate is filled across occasions and resets, and every dosing formula is evaluated on the dose's row.
    """

    source: str
    ids: tuple[str, ...]
    starts: IntArray
    line: IntArray
    time: FloatArray
    evid: IntArray
    dv: FloatArray
    observed: BoolArray
    amount: FloatArray
    rate: FloatArray
    duration: FloatArray
    interval: FloatArray
    additional: IntArray
    steady: IntArray
    compartment: Labels
    route: Labels
    endpoint: Labels
    censored: IntArray
    limit: FloatArray
    columns: Mapping[str, TableColumn]
    roles: Mapping[str, str]
    conventions: Mapping[str, object]
    notes: tuple[Note, ...] = ()
    dose_item_headings: tuple[str, ...] = ()
    format_version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(array := value.codes if isinstance(value, Labels) else value, np.ndarray):
                array.setflags(write=False)

    def __len__(self) -> int:
        return len(self.time)

    @cached_property
    def subject(self) -> IntArray:
        """Each record's index into `ids`."""
        return np.repeat(np.arange(len(self.ids)), np.diff(self.starts))
