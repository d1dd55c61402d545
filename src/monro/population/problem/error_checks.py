"""The rows that share error terms: their groups, and the rejection of an order that the filter would misread."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from monro.compiler import Expr, evaluate_graph, find_symbols
from monro.data.censoring import list_dropped_keys
from monro.data.columns import BoolArray, FloatArray, IntArray
from monro.data.headings import normalise_heading
from monro.data.options import format_option
from monro.errors import DataError, InputError
from monro.kernels import EventTable
from monro.models import Model
from monro.models.columns import TIME
from monro.models.error_terms import ErrorTerm


def iterate_components(event_table: EventTable) -> Iterator[tuple[int, tuple[ErrorTerm, ...], IntArray]]:
    """Yield each `CorrelatedError.component` that has rows in `event_table`, with its terms and those rows."""
    correlations = event_table.model.correlated_errors
    for component, terms in {x.component: x.terms for x in correlations.values()}.items():
        endpoints = [endpoint for endpoint, x in correlations.items() if x.component == component]
        if len(rows := event_table.rows[np.isin(event_table.endpoint, endpoints)]):
            yield component, terms, rows


def _list_terms(model: Model) -> list[ErrorTerm]:
    return [term for correlation in model.correlated_errors.values() for term in correlation.terms]


def _read_groups(event_table: EventTable, term: ErrorTerm, rows: IntArray) -> FloatArray:
    """Return the value of `term.within` on `rows`. It is 0 if there is none, or if the data do not determine it."""
    columns = zip(event_table.model.columns, event_table.covariates[rows].T, strict=True)
    values: dict[Expr, FloatArray] = {TIME: event_table.dataset.time[rows]} | {x.symbol: y for x, y in columns}
    if term.within is None or not values.keys() >= set(find_symbols([term.within])):
        return np.zeros(len(rows))
    return np.broadcast_to(evaluate_graph([term.within], values)[0], len(rows))


def find_group_starts(event_table: EventTable, term: ErrorTerm, rows: IntArray) -> BoolArray:
    """Return which of a component's `rows` do not share `term` with the row before."""
    groups, periods = _read_groups(event_table, term, rows), event_table.dataset.period_indices[rows]
    return np.append(True, (groups[1:] != groups[:-1]) | (periods[1:] != periods[:-1]))


def validate_error_order(event_table: EventTable) -> None:
    """Raise `DataError` unless each group's rows are consecutive, and in time order if their correlation decays."""
    dataset = event_table.dataset
    for _, terms, rows in iterate_components(event_table):
        for term in terms:
            is_start = find_group_starts(event_table, term, rows)
            if term.correlation_time is not None:
                remedy = (
                    "That is before the subject's previous observation, and an error term with correlation_time= needs "
                    "them in time order. Sort each subject's rows by time, or mark a new period with EVID 3 or 4."
                )
                is_earlier = ~is_start[1:] & (np.diff(dataset.time[rows]) < 0)
                dataset.reject_rows(rows[1:][is_earlier], "TIME", remedy, dataset.time)
            if term.within is not None and not term.by_run:
                groups = _read_groups(event_table, term, rows[is_start])
                first_runs = np.unique(dataset.period_indices[rows[is_start]] + 1j * groups, return_index=True)[1]
                if len(returning_rows := np.delete(rows[is_start], first_runs)):
                    raise DataError(
                        f"{dataset.where(int(returning_rows[0]))}: the value of within= returns after another, but the "
                        "observations that share an error term must be consecutive. Sort each subject's rows by that "
                        "value or, if this row starts a new group, give the error term by_run=True."
                    )


def reject_unused_groups(event_table: EventTable) -> None:
    """Raise `DataError` if NONMEM's column L2 groups observations that the model would treat as independent."""
    model, dataset = event_table.model, event_table.dataset
    heading = dataset.roles.get("L2") or next((x for x in dataset.columns if x.upper() == "L2"), None)
    if (
        heading is None
        or any(x.within is not None for x in _list_terms(model))
        or normalise_heading(heading) in list_dropped_keys(dataset)
    ):
        return
    if not any(column.name.upper() in ("L2", heading.upper()) for column in model.columns):
        column = dataset.columns[heading].take(event_table.rows)
        remedy = (
            "NONMEM's L2 marks observations with correlated residuals, and the model has no such groups. Use "
            f"mo.correlated_errors(..., within=L2) or, to ignore it, give {format_option('drop', heading)}."
        )
        dataset.reject_rows(event_table.rows[~column.is_empty() & (column.numbers != 0)], heading, remedy)


def validate_added_times(model: Model) -> None:
    """Raise `InputError` if a sample that is added at a time, and has no row of its own, has no known group."""
    groups = [term.within for term in _list_terms(model) if term.within is not None]
    if any(TIME not in set(find_symbols([group])) for group in groups):
        raise InputError(
            "times= cannot be used where a column groups the residuals (within=), since the added samples have no "
            "value of it. Add them to the data as rows with that column and no DV."
        )
