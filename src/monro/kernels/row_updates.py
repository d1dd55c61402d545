"""The rows after which a model's carried variables are updated."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from monro.compiler import Expr, find_symbols
from monro.data import Dataset
from monro.data.columns import BoolArray, IntArray
from monro.data.dataset import EVID_SAMPLE
from monro.kernels.matching import match_endpoints
from monro.kernels.ode_structure import analyse_ode_system
from monro.models import Model
from monro.models.carried_variables import ADDITIONAL_DOSE, DOSE_ROW, OBSERVATION_ROW, OTHER_ROW, Update
from monro.models.dynamics import Dynamics
from monro.models.expression_tree import collect_expressions

NO_ROW = -1  # The type of a row that was inserted only for its prediction.


def group_updates(model: Model, dynamics: Dynamics) -> dict[int, dict[Expr, Update]]:
    """Return, for each type of row of `model` that has any, the update of each variable of `dynamics`."""
    labels, groups = [label for label, _ in model.observations], dict[int, dict[Expr, Update]]()
    for update in dynamics.updates:
        for row_type in update.list_row_types(labels):
            groups.setdefault(row_type, {})[update.variable] = update
    return groups


def group_output_updates(model: Model) -> dict[int, dict[Expr, Update]]:
    """As `group_updates`, for the variables that reach a state or an observation model's arguments."""
    return group_updates(model, model.dynamics.select_carried(collect_expressions(model.observations)))


def list_source_endpoints(model: Model) -> list[int]:
    """Return the endpoints whose DV reaches a state or an observation model's arguments through a carried variable."""
    groups = group_output_updates(model)
    return [key - OBSERVATION_ROW for key in groups if any(x.uses_observation for x in groups[key].values())]


def reads_other_rows(model: Model, dataset: Dataset) -> bool:
    """Return whether the model's own formulas use a row's neighbours, which must then be its neighbours in time."""
    # The variables of correlated errors have names in angle brackets, and their own check of each series' order.
    has_variables = any(not variable.symbol.data.startswith("<") for variable in model.dynamics.carried)
    has_variables &= dataset.conventions.get("conventions") != "nonmem"  # $PRED carries values in the file's order.
    has_time_axis = not any(event.gap_times for event in model.event_models.values())
    return has_time_axis and (has_variables or any(column.interpolation for column in model.columns))


class RowUpdates:
    """The updates of `model` on `dataset`.

    `is_visit` selects the samples that count as observations. The default is those that have one or, in a design
    without observations, all.

    Attributes
    ----------
    row_types
        The type of each row. Empty if the model has no updates.
    rows
        The rows after which some variable is updated.
    series_rows
        The rows after each of whose additional doses some variable is updated.
    changes
        For each updated variable, the rows on which its value can differ from that on the row before.
    """

    def __init__(self, model: Model, dataset: Dataset, is_visit: BoolArray | None = None) -> None:
        self.row_types: IntArray = np.empty(0, np.int64)
        self.rows: IntArray = np.empty(0, np.int64)
        self.series_rows: IntArray = np.empty(0, np.int64)
        self.changes: dict[Expr, BoolArray] = {}
        if not (groups := group_updates(model, model.dynamics)):
            return
        if is_visit is None:
            has_observations = dataset.observed.any()
            is_visit = dataset.observed if has_observations else (dataset.evid == EVID_SAMPLE) & ~dataset.is_inserted
        self.row_types = np.select([dataset.is_inserted, dataset.is_dose], [NO_ROW, DOSE_ROW], OTHER_ROW)
        self.row_types[is_visit] = OBSERVATION_ROW + match_endpoints(model, dataset, np.flatnonzero(is_visit))
        self.rows = np.flatnonzero(np.isin(self.row_types, list(groups)))
        for variable in model.dynamics.carried:
            is_updated = np.isin(self.row_types, [x for x in groups if variable.symbol in groups[x]])
            if (is_change := np.roll(is_updated, 1) & ~dataset.is_period_start).any():
                self.changes[variable.symbol] = is_change
        if ADDITIONAL_DOSE in groups:
            self.series_rows = np.flatnonzero(dataset.additional)

    def validate_steady_states(self, model: Model, dataset: Dataset, dosed_states: Collection[int]) -> None:
        """Reject SS if its earlier doses, which update nothing, would have changed the formulas that it solves."""
        dynamics = model.dynamics
        if not (dynamics.updates and dosed_states and dataset.steady.any()):
            return
        excluded = analyse_ode_system(dynamics).find_steady_state_excluded(dosed_states)
        states = tuple(replace(x, initial=x.symbol) for i, x in enumerate(dynamics.states) if i not in excluded)
        dose_updates = group_updates(model, dynamics).get(ADDITIONAL_DOSE, {})
        # NONMEM defines a steady state without its model event times.
        event_inputs = () if dataset.conventions.get("conventions") == "nonmem" else dynamics.event_conditions
        changing = {*self.changes, *(x.variable for x in dynamics.updates if x.event is not None)}
        if any(x in dose_updates for x in find_symbols(collect_expressions(states))) or any(
            x in changing for x in find_symbols(event_inputs)
        ):
            remedy = (
                "A rate, a dosing formula or mo.after uses a carried variable, which the earlier doses of a steady "
                "state do not update. Give those doses with ADDL or as rows. For the time since a dose, "
                "mo.time_after_dose is valid at a steady state."
            )
            dataset.reject_rows(np.flatnonzero(dataset.steady), "SS", remedy)

    def list_needed_rows(self, dataset: Dataset, sample_rows: IntArray) -> IntArray:
        """Return `sample_rows`, and the rows that set a variable before one of them, if only in an earlier period."""
        last_sample_rows = np.full(len(dataset.ids), -1)
        last_sample_rows[dataset.subject[sample_rows]] = sample_rows
        is_needed = np.zeros(len(dataset), bool)
        is_needed[np.concatenate([sample_rows, self.rows, dataset.starts[:-1]])] = True
        return np.flatnonzero(is_needed & (np.arange(len(dataset)) <= last_sample_rows[dataset.subject]))
