"""The pipeline from a file or table to a `Dataset`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias, Unpack

import numpy as np

from monro.data.audit_notes import generate_audit_notes
from monro.data.cells import NumberFormat
from monro.data.censoring import LloqSpec, apply_lloq, replace_censored_cells
from monro.data.columns import FloatArray, TableColumn, find_run_starts
from monro.data.dataset import EVID_SAMPLE, Dataset, is_dose_event
from monro.data.dates import SECONDS_PER_DAY, SECONDS_PER_HOUR
from monro.data.events import (
    assign_dose_column,
    classify_rows,
    read_censoring,
    read_doses,
    read_labels,
    reject_unsupported_columns,
)
from monro.data.headings import (
    DAYS_PER_TIME_UNIT,
    assign_roles,
    build_heading_error,
    collect_header_keys,
    collect_label_keys,
    match_time_unit,
    reject_misspelt_names,
)
from monro.data.input_names import expand_input_synonyms
from monro.data.options import SETTINGS_SCHEMA, ReadOptions, ReadSettings, format_option
from monro.data.ordering import EventRecords, sort_records
from monro.data.rows import RowSet
from monro.data.selection import apply_filters, drop_annotation_rows
from monro.data.sources import TableSource, load_table
from monro.data.times import read_times, restore_time_text
from monro.data.units import collect_units, convert_dose_units, find_time_unit
from monro.errors import DataError

DataSource: TypeAlias = TableSource | Dataset


def read(source: DataSource, *, lloq: LloqSpec = None, **options: Unpack[ReadOptions]) -> Dataset:
    """Read and validate a data set in NONMEM or Monolix format.

    Parameters
    ----------
    source
        The path of a text, xlsx, xls, SAS or Parquet file, which may be compressed; a pandas, polars or Arrow table;
        or a dict of columns. A `Dataset` is returned unchanged.
    lloq
        The lower limit of quantification, in the unit of DV: a number, a column name, or a mapping from endpoints to
        either. Lower values, cells such as `BLQ` and `<0.1`, and rows flagged by a column such as BLQ are censored.
        It also applies to a `Dataset`.
    **options
        The reading options, which `ReadOptions` lists. An unambiguous file needs none.

    Returns
    -------
    Dataset
        The records, grouped by subject. Times keep the file's unit; clock times and dates become hours.

    Raises
    ------
    DataError
        If the source is unreadable, invalid or ambiguous, if an option is invalid, or if options accompany a
        `Dataset`. The message gives the line, column and value, and any option that resolves the error.
    """
    settings = ReadSettings.parse_options(**options)
    if isinstance(source, Dataset):
        if names := [name for name, value in options.items() if value]:
            raise DataError(f"The data have been read already. Give {', '.join(names)} to monro.data.read instead.")
        return apply_lloq(source, lloq)
    rows, conventions, units = _load_rows(source, expand_input_synonyms(settings))
    reject_unsupported_columns(rows)
    assign_dose_column(rows)
    replace_censored_cells(rows, lloq, NumberFormat(mark if isinstance(mark := conventions["decimal"], str) else None))
    evid, observed = classify_rows(rows)
    time_unit = find_time_unit(units.get("TIME", ()))
    time, is_clock_time = read_times(rows, evid, time_unit)
    convert_dose_units(rows, is_dose_event(evid), units, "hours" if is_clock_time else time_unit)
    may_pass_midnight = is_clock_time and bool(time.max() <= SECONDS_PER_DAY)
    records = sort_records(EventRecords(rows, evid, observed, time), may_pass_midnight=may_pass_midnight)
    if is_clock_time:
        records = replace(records, time=_compute_elapsed_hours(records))
    conventions["time"] = "hours, from clock times or dates" if is_clock_time else "as written"
    dataset = apply_lloq(build_dataset(records, conventions), lloq)
    notes = (*dataset.notes, *generate_audit_notes(dataset))
    return replace(dataset, notes=notes, dose_item_headings=tuple(_find_dose_item_headings(dataset)))


def read_design(data: DataSource, lloq: LloqSpec, reading: ReadOptions) -> Dataset:
    """Read a design. `lloq` is for the simulated values, so it applies to the design only if its cells need one."""
    try:
        return read(data, **reading)
    except DataError:
        if lloq is None:
            raise
    return read(data, lloq=lloq, **reading)


def _load_rows(source: TableSource, settings: ReadSettings) -> tuple[RowSet, dict[str, object], dict[str, list[str]]]:
    """Return the data rows, the conventions (`settings` with the detected marks), and the result of `collect_units`."""
    table = load_table(source, settings, collect_header_keys(settings), label_keys=collect_label_keys(settings))
    if table.dialect and not table.dialect.has_header and not settings.names:
        example = format_option("names", "ID,TIME,AMT,DV")
        raise DataError(f"{table.source} has no header row. Name the columns in order, as in {example}.")
    columns = {heading: table.parse_column(heading) for heading in table.cells}
    covariates = [
        heading
        for heading, column in columns.items()
        if _is_sas_row_counter(heading, column) or _is_duration_covariate(heading, column)
    ]
    roles = assign_roles(columns, replace(settings, drop=[*settings.drop, *covariates]), table.source)
    if "ID" not in roles:
        raise build_heading_error("ID", (), table.cells, table.source)
    units = collect_units(table, roles)
    columns |= restore_time_text(table, roles, find_time_unit(units.get("TIME", ())))
    rows = RowSet(table.source, settings, table.line, table.parse_labels(roles["ID"]), columns, roles, table.notes)
    if settings.conventions != "nonmem":  # There, any other label is a covariate.
        # A name that repeats the table's own heading is no misspelling.
        names = (x for x in rows.list_unassigned_headings() if x not in table.descriptions.get(x, ()))
        reject_misspelt_names([name for name in names if name in settings.names], roles)
    if len(rows):
        rows = drop_annotation_rows(rows)
    if not len(rows):
        raise DataError(f"{table.source} has a header but no rows of data.")
    if not len(rows := apply_filters(rows)):
        raise DataError(f"{table.source}: the filters leave no rows.")
    rows.reject_rows(rows.subject.codes < 0, "ID", "Every row needs its subject's ID.")
    detected = {"decimal": table.number_format.decimal, "separator": table.dialect and table.dialect.separator}
    return rows, SETTINGS_SCHEMA.extract_fields(rows.settings) | detected, units


def _is_sas_row_counter(heading: str, column: TableColumn) -> bool:
    """SAS numbers its rows in a column named Obs, which is also a synonym of DV."""
    row_count = len(column.numbers)
    return heading.upper() == "OBS" and row_count > 4 and np.array_equal(column.numbers, np.arange(1, row_count + 1))


def _is_duration_covariate(heading: str, column: TableColumn) -> bool:
    """DUR_days or DUR_yrs on every row is the duration of a disease or a treatment, and not of an infusion."""
    match = re.fullmatch(r"DUR[\s_.-]+(\w+)", heading, re.IGNORECASE)
    unit = match_time_unit(match[1]) if match else None
    return unit is not None and DAYS_PER_TIME_UNIT[unit] >= 1 and bool((column.numbers > 0).all())


def _find_dose_item_headings(dataset: Dataset) -> Iterator[str]:
    """Yield `Dataset.dose_item_headings`. An indicator that is 1 on every dose cannot distinguish the doses."""
    is_dose = dataset.is_dose
    for heading in dataset.covariate_headings if is_dose.any() else ():
        numbers = dataset.columns[heading].numbers
        if (((numbers > 0) | (numbers < 0)) & ~is_dose).any() or not ((numbers == 0) & ~is_dose).any():
            continue
        if (dose_values := np.nan_to_num(numbers[is_dose])).any() and (dose_values != 1).any():
            yield heading


def _compute_elapsed_hours(records: EventRecords) -> FloatArray:
    """Return hours since the start of each period; for Monolix, since midnight of the subject's first day."""
    is_monolix = records.rows.settings.conventions == "monolix"
    is_start = find_run_starts(records.rows.subject.codes) if is_monolix else records.is_period_start
    origins: FloatArray = np.minimum.reduceat(records.time, np.flatnonzero(is_start))
    if is_monolix:
        origins = origins // SECONDS_PER_DAY * SECONDS_PER_DAY
    elapsed_seconds: FloatArray = records.time - origins[np.cumsum(is_start) - 1]
    return elapsed_seconds / SECONDS_PER_HOUR


def build_dataset(records: EventRecords, conventions: dict[str, object]) -> Dataset:
    """Validate the doses and the labels of sorted records, and return their data set."""
    rows, observed, is_dose, is_sample = records.rows, records.observed, records.is_dose, records.evid == EVID_SAMPLE
    doses = read_doses(rows, is_dose)
    censored, limit = read_censoring(rows, is_sample, observed)
    endpoint = read_labels(rows, "DVID", is_sample)
    if len(endpoint.levels) > 1:
        remedy = "With several endpoints, every observation needs an endpoint label."
        rows.reject_rows(observed & (endpoint.codes < 0), "DVID", remedy)
    if "TIME" in rows:
        rows.columns[rows.roles["TIME"]] = TableColumn(records.time)
    return Dataset(
        source=rows.source,
        ids=rows.subject.levels,
        starts=np.append(np.flatnonzero(find_run_starts(rows.subject.codes)), len(rows)).astype(np.int64),
        line=rows.line,
        time=records.time,
        evid=records.evid,
        dv=np.where(observed, rows.get_numbers("DV", 0.0), np.nan),
        observed=observed,
        amount=doses.amount,
        rate=doses.rate,
        duration=doses.duration,
        interval=doses.interval,
        additional=doses.additional,
        steady=doses.steady,
        compartment=read_labels(rows, "CMT", is_sample | is_dose),
        route=read_labels(rows, "ADM", is_dose),
        endpoint=endpoint,
        censored=censored,
        limit=limit,
        columns=rows.columns,
        roles=rows.roles,
        conventions={name: list(value) if isinstance(value, tuple) else value for name, value in conventions.items()},
        notes=tuple(rows.notes),
    )
