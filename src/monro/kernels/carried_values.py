"""Carried variables that depend on the data alone, as columns for the routes that treat rows as independent."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from monro.compiler import Expr
from monro.kernels.event_loop.runner import compile_subject_kernel
from monro.kernels.event_table import EventTable


def compute_carried_values(event_table: EventTable) -> dict[Expr, NDArray[np.float64]]:
    """Return each carried variable on `event_table.rows`, for a model that has no `has_row_dependence`."""
    if not (symbols := [variable.symbol for variable in event_table.model.dynamics.carried]):
        return {}
    kernel = compile_subject_kernel(event_table, lambda *_: symbols, with_likelihood=False, lane_count=1)
    recorded = kernel.run_subjects(np.zeros((event_table.input_count, 1))).recorded
    return dict(zip(symbols, recorded[:, :, 0].T, strict=True))
