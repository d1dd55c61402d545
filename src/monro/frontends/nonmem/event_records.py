"""The retained records as events: the items that NM-TRAN generates, and the `Dataset` of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from monro.data import CellError, Dataset, Labels, ReadSettings
from monro.data.columns import BoolArray, FloatArray, TableColumn, find_run_starts
from monro.data.dataset import CONTROL_STREAM_KEY, EVID_DOSE, EVID_OTHER, EVID_RESET, EVID_SAMPLE, is_dose_event
from monro.data.events import classify_rows
from monro.data.headings import build_heading_error
from monro.data.options import SETTINGS_SCHEMA
from monro.data.ordering import EventRecords, sort_records
from monro.data.reader import build_dataset
from monro.data.rows import RowSet
from monro.frontends.nonmem.compartments import Compartments
from monro.frontends.nonmem.data_file import EVENT_LABELS, DataItems

# Items that the data determine, and that code may read besides those of $INPUT.
SCALED_COMPARTMENT = "SCALED_COMPARTMENT_"  # The compartment whose scaled amount is F.
GENERATED_ITEMS = ("ID", "EVID", "MDV", "NEWIND", "NEWL2", "A_0FLG", "NIREC", "NDREC", "LIREC", "NINDR")
_PREDPP_ROLES = ("EVID", "AMT", "RATE", "SS", "II", "ADDL", "CMT")
_UNSUPPORTED_ITEMS = ("CONT", "RAW_", "MRG_", "RPT_", "REPL_", "XVID1", "XVID2", "XVID3", "XVID4", "XVID5")
_OUTPUT_COMPARTMENT_CODES = (100, 1000)


class DataRecords:
    """The records of a problem, in the order of the file. `compartments` is None under $PRED."""

    def __init__(self, items: DataItems, compartments: Compartments | None) -> None:
        self.items, self.compartments = items, compartments
        self._columns = dict(items.columns)
        for heading in _UNSUPPORTED_ITEMS:
            self.reject_records(self._get_optional(heading) != 0, heading, "This item is not supported. DROP it.")
        # Without ID, PREDPP has one subject, and $PRED has independent records.
        self._add_default("ID", np.ones(len(self)) if compartments else np.arange(1.0, len(self) + 1))
        if compartments:
            is_dose = (self._get_optional("AMT") != 0) | (self._get_optional("RATE") != 0)
            is_other = self._get_optional("MDV") != 0
            self._add_default("EVID", np.select([is_dose, is_other], [EVID_DOSE, EVID_OTHER], EVID_SAMPLE) * 1.0)
        self.evid = self.get_values("EVID").astype(np.int64) if compartments else np.zeros(len(self), np.int64)
        self._add_default("MDV", (self.evid != EVID_SAMPLE) * 1.0)
        self.is_first: BoolArray = find_run_starts(self.get_values("ID"))
        self.is_period_start: BoolArray = self.is_first | (self.evid >= EVID_RESET)
        self.is_sample: BoolArray = self.evid == EVID_SAMPLE
        self.is_observed: BoolArray = self.is_sample & (self.get_values("MDV") == 0)
        self.is_dose = is_dose_event(self.evid)

    def __len__(self) -> int:
        return len(self.items.lines)

    def __contains__(self, heading: str) -> bool:
        return heading in self._columns

    def _add_default(self, heading: str, values: FloatArray) -> None:
        self._columns.setdefault(heading, TableColumn(values))

    def _get_optional(self, heading: str) -> FloatArray:
        return self.get_values(heading) if heading in self else np.zeros(len(self))

    def reject_records(self, is_invalid: BoolArray, heading: str, remedy: str) -> None:
        if is_invalid.any():
            row = int(is_invalid.argmax())
            cell = self._columns[heading].format_cell(row) if heading in self else None
            raise CellError(f"{self.items.source}, line {self.items.lines[row]}", heading, cell, remedy)

    def get_values(self, name: str) -> FloatArray:
        """Return the item with this heading, or a generated one. Raises `DataError` if it contains text."""
        if name not in self:
            if name not in (*self._generated_items, *EVENT_LABELS, *GENERATED_ITEMS, "DV", "DVID"):
                raise build_heading_error(name, (), self._columns, self.items.source)
            return self._generated_items.get(name, np.zeros(len(self)))
        remedy = (
            "It must be a number. Correct it, or skip the record with IGNORE in $DATA; commas, tabs and spaces "
            "separate the items, in the order of $INPUT."
        )
        self.reject_records(self._columns[name].is_text(), name, remedy)
        return self._columns[name].numbers

    @cached_property
    def compartment_numbers(self) -> FloatArray:
        """CMT, with the default compartment of each dose and sample in place of 0."""
        assert self.compartments
        numbers = self._resolve_compartments("CMT", self.evid != EVID_RESET)
        defaults = self.compartments.default_dose, self.compartments.default_observation
        return np.where(numbers != 0, numbers, np.select([self.is_dose, self.is_sample], defaults, 0))

    def _resolve_compartments(self, heading: str, is_used: BoolArray) -> FloatArray:
        assert self.compartments
        numbers, output = self._get_optional(heading) * is_used, self.compartments.output
        numbers = np.where(np.isin(np.abs(numbers), _OUTPUT_COMPARTMENT_CODES), np.sign(numbers) * output, numbers)
        remedy = f"The model's compartments are 1 to {output - 1}, and the output compartment {output}."
        self.reject_records(~np.isin(np.abs(numbers), np.arange(output + 1)), heading, remedy)
        return numbers

    @cached_property
    def _generated_items(self) -> dict[str, FloatArray]:
        rows, subjects = np.arange(len(self)), np.cumsum(self.is_first)
        items = {
            "NEWIND": np.where(self.is_first, rows > 0, 2),
            "NEWL2": np.where(self.is_first | (find_run_starts(self.get_values("L2")) if "L2" in self else True), 1, 2),
            "A_0FLG": self.is_period_start,
            "NIREC": subjects,
            "NDREC": rows + 1 - np.maximum.accumulate(rows * self.is_first),
            "LIREC": np.bincount(subjects)[subjects],
            "NINDR": np.full(len(self), subjects[-1]),
        }
        if self.compartments:
            numbers = self._resolve_compartments("PCMT", ~self.is_sample)
            numbers = np.where(numbers != 0, numbers, self.compartments.default_observation)
            items[SCALED_COMPARTMENT] = np.abs(np.where(self.is_sample, self.compartment_numbers, numbers))
        return {name: np.asarray(values, float) for name, values in items.items()}

    @cached_property
    def dataset(self) -> Dataset:
        """The records and their items, in the same order. `add_derived_columns` adapts it to a model."""
        columns = dict(self._columns)
        roles = {role: role for role in ("ID", "TIME", "DV", "MDV") if role in self}
        if self.compartments:
            roles |= {role: role for role in _PREDPP_ROLES if role in self}
            if "CMT" in self:
                is_code = np.isin(np.abs(self.get_values("CMT")), _OUTPUT_COMPARTMENT_CODES) | (self.evid == EVID_RESET)
                columns["CMT"] = TableColumn(np.where(is_code, self.compartment_numbers, self.get_values("CMT")))
            time = self.get_values("TIME")
            remedy = "Time decreases here. Sort the subject's records, or start a new period with EVID 3 or 4."
            self.reject_records((time < np.roll(time, 1)) & ~self.is_period_start, "TIME", remedy)
        for role in roles:
            self.get_values(role)
        # With `drop`, no other heading has a meaning.
        settings = ReadSettings.parse_options(conventions="nonmem", drop=[x for x in columns if x not in roles])
        rows = RowSet(self.items.source, settings, self.items.lines, columns["ID"].encode_labels(), columns, roles, [])
        events = EventRecords(rows, *classify_rows(rows), self._get_optional("TIME"))
        conventions = SETTINGS_SCHEMA.extract_fields(settings) | {"time": "as written"}
        return build_dataset(sort_records(events, may_pass_midnight=False), conventions)


def add_derived_columns(
    dataset: Dataset, columns: Mapping[str, FloatArray], endpoint: Labels | None, stream_key: str
) -> Dataset:
    """Return `dataset` with further covariates, and with `endpoint` alone selecting each sample's observation model.

    `stream_key` identifies the stream that derived them.
    """
    dropped = [heading for heading in (*dataset.columns, *columns) if heading not in dataset.roles.values()]
    return replace(
        dataset,
        columns={**dataset.columns, **{name: TableColumn(values) for name, values in columns.items()}},
        conventions={**dataset.conventions, "drop": list(dict.fromkeys(dropped)), CONTROL_STREAM_KEY: stream_key},
        compartment=dataset.compartment.apply_mask(dataset.is_dose),
        endpoint=endpoint or Labels.create_empty(len(dataset)),
    )
