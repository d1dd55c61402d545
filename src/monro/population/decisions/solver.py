"""Runs the exposure kernel for the subjects of a design, at any number of parameter draws each."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from monro.compiler import LANE_COUNT, Expr, WorkerPool
from monro.data import Dataset
from monro.data.columns import TableColumn
from monro.kernels import DEFAULT_TOLERANCE, EventTable, compile_subject_kernel
from monro.kernels.event_table import gather_ranges
from monro.kernels.exposure.scanner import ExposureFormulas
from monro.kernels.exposure.statistics import PEAK_TOLERANCE, STATISTICS
from monro.models import Model
from monro.models.columns import TIME, Column
from monro.population.simulation.array_types import BoolArray, FloatArray, IntArray
from monro.population.simulation.design import RegimenDesign, create_design
from monro.population.simulation.outputs import build_output_model
from monro.population.simulation.packing import assign_lanes, convert_to_parameters, group_subjects, select_templates
from monro.population.simulation.records import insert_endpoint_samples, label_endpoints, validate_design_size

METRIC_NAMES = ("AUC", "CMAX", "TMAX", "CMIN", "CAVG")
THRESHOLD_METRIC_NAMES = ("TIME_ABOVE", "FRACTION_ABOVE")

_ODE_TOLERANCE = 1e-10
# The number of lanes that one call runs, unless a single draw has more. It bounds the memory use.
_CHUNK_LANE_COUNT = 2**16
# The number of records that one call holds, at about 300 bytes each. Each block of lanes has a copy of its subject's.
_MAX_RECORD_COUNT = 2_000_000
# With fewer items per group than this, a scalar kernel is faster.
_MIN_ITEMS_PER_GROUP = 4
_START, _END, _THRESHOLD, _MAGNITUDE = (Column(f"<exposure {x}>") for x in ("start", "end", "threshold", "scale"))


class Analyte(NamedTuple):
    """The formula whose exposure is measured, and the level for the time above: a number, a column or None."""

    formula: Expr
    threshold: float | Column | None
    description: str

    @property
    def metric_names(self) -> tuple[str, ...]:
        return METRIC_NAMES + THRESHOLD_METRIC_NAMES * (self.threshold is not None)


class Window(NamedTuple):
    """The interval of all subjects, or of each. With `last_period_only`, it refers to the last period's clock."""

    start: float | FloatArray
    end: float | FloatArray
    last_period_only: bool = False


class ExposureSolver:
    """A *series* is a run of a subject's periods in which TIME does not restart. Each has its own result.

    With `can_group`, subjects with equal records share lanes. That needs a window that is the same for all.

    Attributes
    ----------
    subjects, periods
        Each series' subject, and the number of its first period within that subject, from 1.
    """

    def __init__(
        self, model: Model, dataset: Dataset, analyte: Analyte, window: Window, *, can_group: bool = False
    ) -> None:
        threshold = analyte.threshold if isinstance(analyte.threshold, Column) else _THRESHOLD
        if threshold is not _THRESHOLD and threshold not in model.columns:
            model = replace(model, columns=(*model.columns, threshold))
        design = create_design(model, dataset)
        groups = group_subjects(design) if can_group else None
        if isinstance(design, RegimenDesign):
            template_count = len(groups.first_subjects) if groups else design.subject_count
            validate_design_size(template_count, len(design.first_subject.data), 0, _MAX_RECORD_COUNT)
        if groups:
            dataset, self._groups = select_templates(design, groups).data, groups.indices
        else:
            dataset, self._groups = design.data, np.arange(design.subject_count)
        self._covariates, self._parameter_count = groups.covariates if groups else {}, len(model.parameters)
        self._metric_names = analyte.metric_names
        dataset, rows, columns, is_first = _insert_closing_samples(model, dataset, window)
        if threshold is _THRESHOLD:
            columns[_THRESHOLD] = np.full(len(dataset), np.inf if analyte.threshold is None else analyte.threshold)
        dataset = replace(dataset, columns={**dataset.columns, **{x.name: TableColumn(y) for x, y in columns.items()}})
        model = build_output_model(replace(model, columns=(*model.columns, *columns)), [analyte.formula, TIME])
        self._table = EventTable(convert_to_parameters(model, [*self._covariates, _MAGNITUDE]), dataset, rows)
        symbols = (column.symbol for column in (threshold, _START, _END, _MAGNITUDE))
        self._formulas = ExposureFormulas(analyte.formula, *symbols)

        template_rows, offsets = gather_ranges(self._table.row_starts, self._groups)
        self._series_starts = np.flatnonzero(is_first[template_rows])
        self.subjects: IntArray = np.searchsorted(offsets, self._series_starts, "right") - 1
        self.periods: IntArray = self._series_starts - offsets[self.subjects] + 1
        self._durations = np.broadcast_to(np.subtract(window.end, window.start), len(self._groups))[self.subjects]

    def compute_metrics(self, kernel_inputs: FloatArray, workers: WorkerPool) -> dict[str, FloatArray]:
        """Map (draws, subjects, inputs) to (draws, series) for each metric. They are NaN where the solver failed."""
        items_per_group = len(kernel_inputs) * len(self._groups) / len(self._table.dataset.ids)
        lane_count = LANE_COUNT if items_per_group >= _MIN_ITEMS_PER_GROUP else 1
        chunk_size = max(_CHUNK_LANE_COUNT // len(self._groups), 1)
        if len(self._groups) < LANE_COUNT * len(self._table.dataset.ids):  # The draws must fill the lanes.
            chunk_size = -(-chunk_size // lane_count) * lane_count
        records_per_draw = np.diff(self._table.dataset.starts)[self._groups].sum() / lane_count
        chunk_size = max(min(chunk_size, int(_MAX_RECORD_COUNT / records_per_draw)), 1)
        chunks = [
            self._run_kernel(kernel_inputs[first : first + chunk_size], lane_count, workers)
            for first in range(0, len(kernel_inputs), chunk_size)
        ]
        integrals, maxima, maximum_times, minima, times_above, _ = np.moveaxis(np.concatenate(chunks), -1, 0)
        starts = self._series_starts
        auc, time_above = (np.add.reduceat(x, starts, axis=1) for x in (integrals, times_above))
        cmax, cmin = np.maximum.reduceat(maxima, starts, axis=1), np.minimum.reduceat(minima, starts, axis=1)
        peaks = np.repeat(cmax, np.diff(starts, append=maxima.shape[1]), axis=1)
        is_peak = np.isclose(maxima, peaks, rtol=PEAK_TOLERANCE, atol=0)
        tmax = np.fmin.reduceat(np.where(is_peak, maximum_times, np.nan), starts, axis=1)
        time_above = np.minimum(time_above, self._durations)
        # Rounding in the sum of the panels must not fail a target such as FRACTION_ABOVE >= 1.
        time_above = np.where(time_above > (1 - 1e-12) * self._durations, self._durations, time_above)
        values = auc, cmax, tmax, cmin, auc / self._durations, time_above, time_above / self._durations
        return dict(zip(self._metric_names, values, strict=False))

    def _run_kernel(self, kernel_inputs: FloatArray, lane_count: int, workers: WorkerPool) -> FloatArray:
        """Return (draws, periods, statistics)."""
        draw_count, first_added = len(kernel_inputs), self._parameter_count
        layout = assign_lanes(np.tile(self._groups, draw_count), lane_count)
        table = self._table.select_subjects(layout.block_groups)
        kernel = compile_subject_kernel(
            table, lambda *_: STATISTICS, with_likelihood=False, lane_count=lane_count, exposure=self._formulas
        )
        added = np.column_stack([*self._covariates.values(), np.full(len(self._groups), np.inf)])
        inputs = np.insert(kernel_inputs, [first_added] * added.shape[1], added, axis=2)
        inputs = inputs.reshape(-1, inputs.shape[-1]).take(layout.items, axis=0).mT
        # The first run gives the magnitude of the formula, to which the second's tolerance is relative.
        magnitudes = kernel.run_subjects(inputs, tolerance=DEFAULT_TOLERANCE, workers=workers).recorded[:, -1]
        inputs[:, first_added + len(self._covariates)] = np.maximum.reduceat(magnitudes, table.row_starts[:-1])
        recorded = kernel.run_subjects(inputs, tolerance=_ODE_TOLERANCE, workers=workers).recorded
        rows, offsets = gather_ranges(table.row_starts, layout.blocks)
        return recorded[rows, :, np.repeat(layout.lanes, np.diff(offsets))].reshape(draw_count, -1, len(STATISTICS))


def _insert_closing_samples(
    model: Model, dataset: Dataset, window: Window
) -> tuple[Dataset, IntArray, dict[Column, FloatArray], BoolArray]:
    """Add a sample at which each period's part of the window ends.

    Returns the data set, the rows of those samples, each row's part of the window, and which periods start a series.
    """
    dataset.covariate("TIME")  # Raises the error for a missing column.
    first_rows = np.flatnonzero(dataset.is_period_start)
    last_rows, subjects = np.append(first_rows[1:], len(dataset)) - 1, dataset.subject[first_rows]
    start_times, is_later = dataset.time[first_rows], np.diff(subjects, prepend=-1) == 0
    is_continued = is_later & (start_times >= dataset.time[first_rows - 1])
    starts, ends = (np.broadcast_to(x, len(dataset.ids))[subjects] for x in (window.start, window.end))
    starts = np.where(is_continued, np.maximum(starts, start_times), starts)
    ends = np.where(np.roll(is_continued, -1), np.minimum(ends, np.roll(start_times, -1)), ends)
    if window.last_period_only:
        ends = np.where(np.roll(is_later, -1), np.minimum(starts, start_times), ends)
    extended, rows = insert_endpoint_samples(
        label_endpoints(model, dataset), last_rows, np.maximum(ends, start_times), np.zeros(len(ends), np.int64)
    )
    columns = {_START: starts[extended.period_indices], _END: ends[extended.period_indices]}
    return extended, rows, columns, ~(is_later if window.last_period_only else is_continued)
