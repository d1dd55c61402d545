"""The reference distributions of the checks in a model with terminal events.

The data have no rows after a subject's terminal event, and that event is informative about its random effects. So
replicates of the other endpoints are conditional on the terminal endpoints' rows, which makes them exchangeable with
the data, row for row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from monro.compiler import WorkerPool
from monro.errors import ModelError
from monro.kernels import EventTable
from monro.models import Model
from monro.models.columns import Column
from monro.models.expression_tree import collect_expressions
from monro.population.problem.terminal_checks import list_terminal_endpoints
from monro.population.simulation.array_types import FloatArray, IntArray
from monro.population.simulation.evaluator import ModelEvaluator
from monro.population.simulation.follow_up import pool_competing_hazards
from monro.population.simulation.forecast import draw_individual_effects
from monro.population.simulation.history import DerivedColumn
from monro.population.simulation.records import clear_observations


class UnknownScheduleError(ModelError):
    """A replicate would need the samples that were planned after the data's terminal events."""


def validate_exit_hazards(model: Model, derived_columns: Sequence[DerivedColumn]) -> None:
    """Raise `UnknownScheduleError` if the hazard of a terminal event depends on earlier observations.

    So it does if other endpoints would have to be conditional on the terminal events of a whole group.
    """
    hazards = [model.event_models[endpoint] for endpoint in list_terminal_endpoints(model)]
    if model.parameter_index.group_levels and 0 < len(hazards) < len(model.observations):
        raise UnknownScheduleError(
            "With group effects (groups=), the other endpoints cannot be simulated given the data's terminal events. "
            "Compare the data with monro.simulate on a design that has every planned sample."
        )
    dynamics = model.dynamics
    symbols = dynamics.trace_inputs(collect_expressions(tuple(hazards)))
    for _ in dynamics.states if hazards else ():
        symbols |= dynamics.trace_inputs(collect_expressions(tuple(x for x in dynamics.states if x.symbol in symbols)))
    if any(x.variable in symbols and x.uses_observation for x in dynamics.updates) or any(
        Column(column.name).symbol in symbols for column in derived_columns
    ):
        raise UnknownScheduleError(
            "The hazard of a terminal event depends on earlier observations, and the data lack the samples that were "
            "planned after each event. Compare the data with monro.simulate on a design that has every planned sample."
        )


def _select_terminal_rows(event_table: EventTable) -> IntArray:
    return event_table.rows[np.isin(event_table.endpoint, list_terminal_endpoints(event_table.model))]


def draw_inputs_given_exits(
    evaluator: ModelEvaluator, count: int, seed: int, tolerance: float, workers: WorkerPool
) -> FloatArray:
    """Return (`count`, subjects, inputs) kernel inputs, conditional on the terminal endpoints' rows alone."""
    table, dataset = evaluator.event_table, evaluator.event_table.dataset
    rows = _select_terminal_rows(table)
    is_terminal = np.isin(np.arange(len(dataset)), rows)
    censored = dataset.censored * is_terminal
    selected = replace(clear_observations(dataset, rows), dv=dataset.dv, observed=is_terminal, censored=censored)
    effects = draw_individual_effects(
        EventTable(table.model, selected, is_visit=dataset.observed), count, seed, tolerance, workers
    )
    return evaluator.compute_kernel_inputs(effects).transpose(2, 0, 1)


def create_all_cause_evaluator(evaluator: ModelEvaluator) -> ModelEvaluator:
    """Return an evaluator in which each terminal endpoint is the first terminal event of any cause."""
    table, dataset = evaluator.event_table, evaluator.event_table.dataset
    if len(terminal_endpoints := list_terminal_endpoints(table.model)) < 2:
        return evaluator
    dv, periods = dataset.dv.copy(), dataset.period_indices
    terminal_rows = _select_terminal_rows(table)
    has_event = np.bincount(periods[terminal_rows], dv[terminal_rows], periods[-1] + 1) > 0
    for endpoint in terminal_endpoints:
        rows = table.rows[table.endpoint == endpoint]
        last_rows = rows[np.diff(periods[rows], append=-1) != 0]
        dv[last_rows] = has_event[periods[last_rows]]
    return evaluator.create_variant(EventTable(pool_competing_hazards(table.model), replace(dataset, dv=dv)))
