"""The limits of quantification that apply to each sample, censored or not."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from monro.data import Dataset, LloqSpec
from monro.data.headings import LLOQ_HEADING
from monro.errors import DataError, InputError
from monro.models import Model
from monro.models.columns import normalise_label
from monro.population.simulation.array_types import BoolArray, FloatArray, IntArray
from monro.validation import validate_real


class QuantificationLimits(NamedTuple):
    """Per sample, the two censoring intervals: [`floor`, `lower`] and [`upper`, `ceiling`]."""

    floor: FloatArray
    lower: FloatArray
    upper: FloatArray
    ceiling: FloatArray
    censored: IntArray  # The data's CENS where it denotes a limit of quantification, and otherwise 0.

    @property
    def can_censor(self) -> bool:
        return bool(np.isfinite(self.lower).any() or np.isfinite(self.upper).any())

    def apply_censoring(self, values: FloatArray) -> tuple[FloatArray, IntArray, FloatArray]:
        """Return DV, CENS and LIMIT. A value beyond `floor` or `ceiling` is censored at that bound."""
        cens = (values < self.lower).astype(np.int64) - (values > self.upper)
        dv = np.select(
            [values < self.floor, values > self.ceiling],
            [self.floor, self.ceiling],
            np.clip(values, self.lower, self.upper),
        )
        outer_bound = np.where(cens > 0, self.floor, self.ceiling)
        return dv, cens, np.where((cens != 0) & np.isfinite(outer_bound) & (outer_bound != dv), outer_bound, np.nan)


def resolve_limits(
    model: Model, dataset: Dataset, rows: IntArray, endpoints: IntArray, lloq: LloqSpec = None
) -> QuantificationLimits:
    """Return the limits at `rows`, whose endpoint indices are `endpoints`.

    A censored row keeps its limit. Any other row gets the most frequent limit that its DV does not cross. The lower
    limits are overridden by `lloq`, or else by those that `read` was given, or else by a column LLOQ or LOQ that agrees
    with the censored rows.
    """
    if lloq is None and LLOQ_HEADING not in dataset.columns and not dataset.censored.any():
        return QuantificationLimits._make(np.broadcast_to(x, len(rows)) for x in (-np.inf, -np.inf, np.inf, np.inf, 0))
    censored = np.zeros(len(rows), np.int64)
    floor, lower, upper, ceiling = (np.full(len(rows), sign * np.inf) for sign in (-1, -1, 1, 1))
    by_name = {normalise_label(name): value for name, value in lloq.items()} if isinstance(lloq, Mapping) else {}
    continuous = {
        index: name for index, (name, observation_model) in enumerate(model.observations)
        if observation_model.is_continuous
    }  # fmt: skip
    if unknown_names := by_name.keys() - continuous.values():
        raise InputError(f"lloq names {min(unknown_names)!r}, which is not one of the model's continuous endpoints.")
    for endpoint, name in continuous.items():
        indices = np.flatnonzero(endpoints == endpoint)
        endpoint_rows = rows[indices]
        dv, outer_bound = dataset.dv[endpoint_rows], dataset.limit[endpoint_rows]
        is_below, is_above = (
            _drop_rounded_rows(dataset.censored[endpoint_rows] == cens, outer_bound) for cens in (1, -1)
        )
        censored[indices] = is_below.astype(int) - is_above
        lower[indices], floor[indices] = _find_lower_intervals(dv, is_below, outer_bound)
        upper[indices], ceiling[indices] = -_find_lower_intervals(-dv, is_above, -outer_bound)
        override = by_name.get(name or "") if isinstance(lloq, Mapping) else lloq
        overrides = _read_lower_limits(dataset, endpoint_rows, is_below, override)
        lower[indices] = np.where(np.isnan(overrides), lower[indices], overrides)
        floor[indices] = np.where(floor[indices] < lower[indices], floor[indices], -np.inf)
    return QuantificationLimits(floor, lower, np.maximum(upper, lower), ceiling, censored)


def _read_lower_limits(
    dataset: Dataset, rows: IntArray, is_censored: BoolArray, lloq: float | str | None
) -> FloatArray | float:
    """Return the stated limits of one endpoint's `rows`, with NaN where they must be inferred."""
    read_limits = dataset.columns.get(LLOQ_HEADING)
    if lloq is None and read_limits and not np.isnan(read_limits.numbers[rows]).all():
        return np.where(is_censored, dataset.dv[rows], read_limits.numbers[rows])
    if lloq is None and (lloq := _find_lloq_column(dataset, rows[is_censored])) is None:
        return np.nan
    return dataset.covariate(lloq)[rows] if isinstance(lloq, str) else validate_real("lloq", lloq)


def _drop_rounded_rows(is_censored: BoolArray, outer_bound: FloatArray) -> BoolArray:
    """Intervals whose LIMIT differs between rows come from rounding DV, not from a limit of quantification."""
    is_interval = is_censored & ~np.isnan(outer_bound)
    return is_censored & ~is_interval if len(np.unique(outer_bound[is_interval])) > 1 else is_censored


def _find_lloq_column(dataset: Dataset, censored_rows: IntArray) -> str | None:
    for heading in dataset.columns:
        if heading.upper() in ("LLOQ", "LOQ") and len(censored_rows):
            with suppress(DataError):
                if np.array_equal(dataset.covariate(heading)[censored_rows], dataset.dv[censored_rows]):
                    return heading
    return None


def _find_lower_intervals(dv: FloatArray, is_censored: BoolArray, outer_bound: FloatArray) -> FloatArray:
    """Return (2, rows): each row's lower limit, and the floor of its censoring interval."""
    if not is_censored.any():
        return np.full((2, len(dv)), -np.inf)
    row_intervals = np.array([dv, np.where(np.isnan(outer_bound), -np.inf, outer_bound)])
    intervals, counts = np.unique(row_intervals[:, is_censored], axis=1, return_counts=True)
    running_argmax = np.maximum.accumulate(np.arange(len(counts)) * (counts == np.maximum.accumulate(counts)))
    modal_intervals = intervals[:, running_argmax[np.maximum(np.searchsorted(intervals[0], dv, "right") - 1, 0)]]
    return np.where(is_censored, row_intervals, modal_intervals)
