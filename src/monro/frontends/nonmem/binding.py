"""A control stream as a model file: its model, and other data sets as that model reads them."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from monro.data import Dataset, DataSource, ReadOptions, read
from monro.data.columns import FloatArray, TableColumn, find_run_starts
from monro.data.dataset import CONTROL_STREAM_KEY, EVID_SAMPLE
from monro.data.headings import resolve_heading
from monro.errors import DataError, ModelError
from monro.frontends.nonmem.data_file import DataItems, DataLayout, read_header, read_items
from monro.frontends.nonmem.lowering import LikelihoodPlan, compute_stream_key
from monro.frontends.nonmem.stream import StreamProblem, parse_control_stream, read_control_stream
from monro.models import Model

_BINARY_SUFFIXES = (".xlsx", ".xls", ".parquet", ".sas7bdat", ".xpt")


def load_stream(path: str, data: DataSource | None, reading: ReadOptions) -> tuple[Model, Dataset]:
    """Return the model of the first problem, built for `data` or else for the file of $DATA, and that data set."""
    problem = read_control_stream(path).problems[0]
    if data is None:
        return problem.model, problem.dataset
    header: tuple[str, ...] = ()
    with suppress(ModelError):  # The file of $DATA need not exist.
        header = read_header(problem.specification.layout.find_path())
    problem, dataset = _load_records(problem, header, data, reading)
    if dataset is None:
        return problem.model, problem.dataset
    assert problem.model.stream_binding
    model = replace(problem.model, stream_binding=replace(problem.model.stream_binding, header=header))
    return model, _bind_records(model, problem, dataset)


def bind_data(model: Model, data: DataSource, reading: ReadOptions) -> Dataset:
    """Read `data` for a model from a control stream, with the columns and the endpoints that its code derives."""
    assert model.stream_binding
    if isinstance(data, Dataset) and data.conventions.get(CONTROL_STREAM_KEY) == compute_stream_key(model):
        return read(data, **reading)
    problem = parse_control_stream(model.stream_binding.text, model.name).problems[model.stream_binding.problem]
    problem = problem.set_frozen_variances(model.stream_binding.freezes_variances)
    return _bind_records(model, *_load_records(problem, model.stream_binding.header, data, reading))


def _load_records(
    problem: StreamProblem, header: tuple[str, ...], data: DataSource, reading: ReadOptions
) -> tuple[StreamProblem, Dataset | None]:
    """Return the problem on `data`; and their data set, unless they are a file with the layout of $INPUT."""
    layout = problem.specification.layout
    is_text_file = isinstance(data, str | os.PathLike) and not os.fspath(data).lower().endswith(_BINARY_SUFFIXES)
    if is_text_file and not any(reading.values()) and _has_layout(read_header(path := Path(str(data))), header, layout):
        return problem.replace_data(read_items(layout, path)), None
    defaults: ReadOptions = {} if isinstance(data, Dataset) else {"conventions": "nonmem"}
    dataset = read(data, **(defaults | reading))
    return problem.replace_data(_extract_items(dataset, layout)), dataset


def _has_layout(header: tuple[str, ...], own_header: tuple[str, ...], layout: DataLayout) -> bool:
    if header in ((), own_header):
        return True
    pairs = zip(header, layout.headings, strict=False)
    return len(header) >= len(layout.headings) and all(not y or layout.labels.get(x) == y for x, y in pairs)


def _extract_items(dataset: Dataset, layout: DataLayout) -> DataItems:
    """Return the items of $INPUT that `dataset` has, under any of their labels."""
    is_scored = dataset.observed if dataset.observed.any() else dataset.evid == EVID_SAMPLE
    events = {"TIME": dataset.time, "EVID": dataset.evid, "MDV": ~is_scored, "DV": np.nan_to_num(dataset.dv)}
    events |= {"AMT": dataset.amount, "RATE": dataset.rate, "SS": dataset.steady, "II": dataset.interval}
    values: dict[str, FloatArray] = {name: np.asarray(column, float) for name, column in events.items()}
    for label, heading in layout.labels.items():
        # Under $PRED, the dose items are covariates of any record.
        if heading not in values or (heading not in ("TIME", "EVID", "MDV") and not values[heading].any()):
            with suppress(DataError):  # Reported if the model needs the item.
                values[heading] = _read_column(dataset, label)
    if "ID" not in values or not np.array_equal(find_run_starts(values["ID"]), find_run_starts(dataset.subject)):
        values["ID"] = dataset.subject.astype(float) + 1
    return DataItems(dataset.source, dataset.line, {name: TableColumn(x) for name, x in values.items()})


def _read_column(dataset: Dataset, label: str) -> FloatArray:
    heading = resolve_heading(label, dataset.columns, dataset.roles, dataset.source)
    if heading in dataset.roles.values() and dataset.columns[heading].text is None:
        return np.nan_to_num(dataset.columns[heading].numbers)
    return dataset.covariate(label)


def _bind_records(model: Model, problem: StreamProblem, dataset: Dataset | None) -> Dataset:
    assert model.stream_binding
    records = problem.records
    plan = LikelihoodPlan(problem.specification, records)
    if missing := sorted(plan.retained.requirements.difference(model.stream_binding.requirements)):
        raise DataError(
            f"{records.items.source}: on these data, the model {model.name} needs {missing[0]}, which it did not need "
            "on its own. Name this file in $DATA, or check the items that the code's conditions test."
        )
    for endpoint in plan.endpoints:
        if endpoint.label not in dict(model.observations):
            raise DataError(
                f"{records.items.source}, line {records.items.lines[endpoint.rows.argmax()]}: the model has no "
                f"endpoint {endpoint.label!r}, since its own data had no such sample. Name this file in $DATA."
            )
    if dataset is None:
        return plan.bind_dataset(model, records.dataset)
    conventions = {**dataset.conventions, "conventions": "nonmem", "covariates_between_rows": "next"}
    return plan.bind_dataset(model, replace(dataset, conventions=conventions))
