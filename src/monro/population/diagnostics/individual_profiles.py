"""Predictions on a dense time grid, for the plots of individual subjects."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from monro.kernels import EventTable
from monro.population.diagnostics.result import Diagnosis
from monro.population.simulation.array_types import FloatArray, IntArray
from monro.population.simulation.evaluator import ModelEvaluator, append_classes
from monro.population.simulation.records import insert_samples

_POINTS_PER_PERIOD = 400


class IndividualProfiles(NamedTuple):
    """One element per time point."""

    subject: IntArray  # An index into the requested subjects.
    period: IntArray
    time: FloatArray
    pred: FloatArray
    ipred: FloatArray


def compute_individual_profiles(diagnosis: Diagnosis, subjects: IntArray, endpoint: int) -> IndividualProfiles:
    """Return PRED and IPRED through each period in which one of `subjects` has an observation of `endpoint`."""
    dataset = diagnosis.data.take(subjects)
    observed_table = EventTable(diagnosis.model, dataset)
    rows, periods = observed_table.rows[observed_table.endpoint == endpoint], dataset.period_indices
    last_rows = rows[np.append(np.diff(periods[rows]) != 0, True)]
    start_times = np.minimum.reduceat(dataset.time, np.flatnonzero(np.diff(periods, prepend=-1)))[periods[last_rows]]
    end_times = np.maximum.reduceat(dataset.time[rows], np.searchsorted(periods[rows], periods[last_rows]))
    times = np.linspace(start_times, end_times, _POINTS_PER_PERIOD).T.ravel()
    template_rows = np.repeat(last_rows, _POINTS_PER_PERIOD)
    design, new_rows = insert_samples(dataset, template_rows, times, np.zeros(len(times), bool))
    sample_rows = np.sort(np.append(new_rows[rows], new_rows[len(dataset) :]))
    evaluator = ModelEvaluator(EventTable(diagnosis.model, design, sample_rows), diagnosis.fit.settings.tolerance)
    # These subjects may have fewer occasions, and so fewer effects, than the full data.
    effect_indices = [diagnosis.effects.names.index(name) for name in evaluator.parameterisation.effect_names]
    modes = append_classes(diagnosis.effects.modes[:, effect_indices], diagnosis.effects.classes)[subjects]
    pred = evaluator.compute_population_predictions()
    inputs = evaluator.compute_kernel_inputs(modes[..., None])
    if groups := diagnosis.effects.groups:
        inputs[:, np.flatnonzero([bool(x.groups) for x in diagnosis.model.parameters]), 0] += groups.shifts[subjects]
    ipred = evaluator.compute_predictions(evaluator.compute_arguments(inputs))[:, 0]
    grid_rows = evaluator.event_table.rows
    return IndividualProfiles(
        design.subject[grid_rows], design.period_indices[grid_rows], design.time[grid_rows], pred, ipred
    )
