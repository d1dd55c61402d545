"""The equations that a kernel solves: the model's, with what changes between rows made explicit."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from monro.compiler import Expr, Value, make_symbol, maximum, substitute_nodes
from monro.models import Model
from monro.models.columns import TIME
from monro.models.dynamics import Dynamics
from monro.models.expression_tree import rewrite_expressions

# The time at which a linearly interpolated covariate has the value of its symbol.
ANCHOR_TIME = make_symbol("<anchor time>")


def make_slope_symbol(column_name: str) -> Expr:
    return make_symbol(f"<slope of {column_name}>")


def make_status_symbol(state: int) -> Expr:
    """Return the symbol that is 1 while the compartment is on, and 0 while it is off."""
    return make_symbol(f"<status {state}>")


def make_passed_symbol(event_index: int) -> Expr:
    """Return the symbol that is 0 before an element of `Dynamics.event_conditions` holds, and then 1."""
    return make_symbol(f"<passed {event_index}>")


def lower_condition(event_index: int) -> Expr:
    return make_passed_symbol(event_index) > 0


def lower_dynamics(model: Model, switched_states: tuple[int, ...]) -> Dynamics:
    """Return the dynamics of `model` on data that switch off the compartments `switched_states`."""
    linear_names = _list_linear_names(model)
    if not (linear_names or switched_states or model.dynamics.event_conditions):
        return model.dynamics
    return _rewrite_states(model.dynamics, linear_names, switched_states)


def lower_formula(model: Model, formula: Expr) -> Expr:
    """Return `formula` as it applies between two rows."""
    return substitute_nodes(
        [formula], _list_replacements(model.dynamics, _list_linear_names(model), TIME - ANCHOR_TIME)
    )[0]


def _list_linear_names(model: Model) -> tuple[str, ...]:
    return tuple(column.name for column in model.columns if column.interpolation == "linear")


def _list_replacements(dynamics: Dynamics, linear_names: tuple[str, ...], elapsed: Expr) -> dict[Expr, Value]:
    lines = {make_symbol(x): make_symbol(x) + make_slope_symbol(x) * elapsed for x in linear_names}
    return {**lines, **{x: lower_condition(index) for index, x in enumerate(dynamics.event_conditions)}}


@lru_cache(maxsize=64)
def _rewrite_states(dynamics: Dynamics, linear_names: tuple[str, ...], switched_states: tuple[int, ...]) -> Dynamics:
    # A lagged dose is evaluated when it enters, which can be in a later interval than that of its TIME.
    for_doses = _list_replacements(dynamics, linear_names, maximum(TIME - ANCHOR_TIME, 0))
    for_rates = _list_replacements(dynamics, linear_names, TIME - ANCHOR_TIME)
    states = []
    for index, state in enumerate(dynamics.states):
        (derivative,) = substitute_nodes([state.derivative], for_rates)
        if index in switched_states:
            derivative = make_status_symbol(index) * derivative
        rewritten = rewrite_expressions(state, lambda formulas: substitute_nodes(formulas, for_doses))
        states.append(replace(rewritten, derivative=derivative, initial=state.initial))
    return replace(dynamics, states=tuple(states), updates=dynamics.rewrite_event_updates(for_rates))
