"""Rejection of rows that contradict a terminal event, or that leave part of the competing hazards uncounted."""

from __future__ import annotations

import numpy as np

from monro.data import Dataset
from monro.data.columns import IntArray
from monro.errors import DataError
from monro.formatting import format_number, format_quoted
from monro.models import Model


def list_terminal_endpoints(model: Model) -> list[int]:
    return [endpoint for endpoint, event in model.event_models.items() if event.terminal]


def validate_terminal_events(model: Model, dataset: Dataset, rows: IntArray, endpoints: IntArray) -> None:
    """Raise `DataError` unless the samples `rows`, which have `endpoints`, end at each subject's terminal event."""
    if not (terminal_endpoints := list_terminal_endpoints(model)):
        return
    terminal_rows = rows[np.isin(endpoints, terminal_endpoints)]
    event_rows = terminal_rows[dataset.dv[terminal_rows] > 0]
    remedy = "The subject has had a terminal event, and can have only one. Give the other causes DV 0."
    dataset.reject_rows(event_rows[1:][np.diff(dataset.subject[event_rows]) == 0], "DV", remedy, dataset.dv)
    if len(model.event_models) > 1:
        remedy = (
            "With several event endpoints, a terminal event cannot be censored row by row. Give it a time and CENS 0 "
            "or, if it is the only terminal event, give Event interval_censored=True."
        )
        dataset.reject_rows(event_rows[dataset.censored[event_rows] != 0], "CENS", remedy, dataset.censored)
    # Complex keys compare by period, then by time.
    keys, exit_keys = dataset.period_indices + 1j * dataset.time, np.full(len(dataset.ids), np.inf, complex)
    exit_keys[dataset.subject[event_rows]] = keys[event_rows]
    remedy = (
        "That is after the subject's terminal event, which ends all its endpoints. Drop the row or, if follow-up "
        "continues after the event, remove terminal=True."
    )
    dataset.reject_rows(rows[keys[rows] > exit_keys[dataset.subject[rows]]], "TIME", remedy, dataset.time)
    for endpoint in terminal_endpoints:
        end_times, endpoint_rows = np.full(dataset.period_indices[-1] + 1, -np.inf), rows[endpoints == endpoint]
        np.maximum.at(end_times, dataset.period_indices[endpoint_rows], dataset.time[endpoint_rows])
        is_unmatched = dataset.time[terminal_rows] > end_times[dataset.period_indices[terminal_rows]]
        if is_unmatched.any():
            row, label = int(terminal_rows[is_unmatched.argmax()]), format_quoted(model.observations[endpoint][0] or "")
            raise DataError(
                f"{dataset.where(row)}: the subject is followed to time {format_number(dataset.time[row])}, but the "
                f"competing endpoint {label} ends earlier or has no row, so its hazard would not count. At each "
                "subject's last time give every terminal endpoint a row: DV 1 for the cause, and DV 0 for the others."
            )
