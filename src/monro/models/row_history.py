"""The functions by which a model carries values from one row of a subject to the later ones, and times events."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import get_args

from monro.compiler import Expr, Value, convert_to_expr, find_symbols, make_symbol, where
from monro.errors import ModelError
from monro.models.carried_variables import CarriedVariable, RowSelection, Update
from monro.models.columns import TIME, normalise_label
from monro.models.dynamics import get_active_recorder
from monro.models.mixture import CLASS_INDEX


def _uses_only(formula: Expr, *symbols: Expr) -> bool:
    """Return whether `formula` uses only `symbols`, the class, and parameters and columns, which are identifiers."""
    return all(leaf in {CLASS_INDEX, *symbols} or leaf.data.isidentifier() for leaf in find_symbols([formula]))


def carried(initial: Value = 0.0, *, reset: bool = False) -> Expr:
    """Declare a variable that keeps its value from row to row, inside a model function. `update` changes it.

    Parameters
    ----------
    initial
        The value at each subject's start: a formula in parameters, and in the columns and TIME of the first row.
    reset
        Whether a reset (EVID 3 or 4) returns it to `initial`, evaluated on that row.

    Returns
    -------
    Expr
        On a row, the value from before that row's update. Between rows, the value after the earlier row's.

    Raises
    ------
    ModelError
        If it is called outside a model function, or `initial` uses DV, a state or a carried variable.
    """
    recorder, formula = get_active_recorder(), convert_to_expr(initial)
    if not _uses_only(formula, TIME):
        raise ModelError("initial= may use parameters, columns and TIME, but not DV, a state or a carried variable.")
    symbol = make_symbol(f"carried {len(recorder.carried) + 1}")
    recorder.carried[symbol] = CarriedVariable(symbol, formula, bool(reset))
    return symbol


def update(
    formulas: Mapping[Expr, Value], *, on: RowSelection | Expr | None = None, endpoint: str | float | None = None
) -> None:
    """Give carried variables new values after rows: `update({peak: maximum(peak, DV)})`.

    A row's updates follow its dose or observation. They are simultaneous: each formula sees the values from before the
    row. If several updates of one variable apply to a row, the last one counts.

    Parameters
    ----------
    formulas
        Carried variable -> a formula in parameters, states, carried variables, and the row's columns, TIME and DV.
    on
        The rows: "doses", "observations", "other" (neither of those), or "rows" for all. The default is "observations"
        if one of `formulas` uses DV, and otherwise "rows". Only "doses" includes additional doses (ADDL), each at its
        own TIME and with the columns of its row. A result of `after` selects no row, but the moment at which that
        condition begins to hold; an update that moves its time later makes the event repeat.
    endpoint
        The label of the endpoint to whose observations the update is restricted.

    Raises
    ------
    ModelError
        If it is called outside a model function, a key is not a carried variable, or `on` is invalid or selects rows
        without a DV for a formula that uses it.
    """
    recorder = get_active_recorder()
    if not isinstance(formulas, Mapping):
        raise ModelError("mo.update takes a dict of carried variables and their new values: mo.update({n: n + 1}).")
    is_event = any(on is condition for condition in recorder.event_conditions)
    if on is not None and not (is_event or (isinstance(on, str) and on in get_args(RowSelection))):
        choices = ", ".join(map(repr, get_args(RowSelection)))
        raise ModelError(
            f"on={on!r} is not possible; give one of {choices} or a result of mo.after, or select an endpoint with "
            "endpoint=."
        )
    for variable in formulas:
        if not isinstance(variable, Expr) or variable not in recorder.carried:
            raise ModelError(
                f"mo.update was given {variable!r} as a key, which is not a carried variable. Make one with "
                "mo.carried()."
            )
    label = None if endpoint is None else normalise_label(endpoint)
    template = partial(Update, on="event", event=on) if isinstance(on, Expr) else partial(Update, on=on or "rows")
    updates = [template(variable, convert_to_expr(x), endpoint=label) for variable, x in formulas.items()]
    if label is not None or any(x.uses_observation for x in updates):
        if is_event or on not in (None, "observations"):
            raise ModelError(f'on={on!r} selects rows that have no DV and no endpoint. Give on="observations".')
        recorder.needs_single_endpoint |= on is None and label is None
        updates = [replace(x, on="observations") for x in updates]
    recorder.updates += updates


def after(time: Value) -> Expr:
    """Return the condition `TIME >= time`, at which the solver stops exactly: `where(after(t_meal), k_release, 0)`.

    Linear equations whose rates depend on it keep their closed form. It is NONMEM's MTIME and MPAST.

    Parameters
    ----------
    time
        A formula in parameters, columns and carried variables, in the unit of TIME.

    Returns
    -------
    Expr
        A condition, which also counts as 0 or 1.

    Raises
    ------
    ModelError
        If it is called outside a model function, or `time` uses TIME, DV, a state or the time after dose.
    """
    recorder, formula = get_active_recorder(), convert_to_expr(time)
    if not _uses_only(formula, *recorder.carried):
        raise ModelError(
            "mo.after takes a formula in parameters, columns and carried variables. For a time that follows each dose, "
            'write mo.after(mo.previous(TIME, on="doses") + delay).'
        )
    recorder.event_conditions.append(condition := formula <= TIME)
    return condition


def _choose_initial(function_name: str, formula: Expr, initial: Value | None) -> Value:
    if initial is None and not _uses_only(formula, TIME):
        raise ModelError(
            f"mo.{function_name} of DV, a state or a carried variable needs its value before the first row, as in "
            f"mo.{function_name}(DV, initial=0)."
        )
    return formula if initial is None else initial


def previous(
    formula: Value,
    initial: Value | None = None,
    *,
    on: RowSelection | None = None,
    endpoint: str | float | None = None,
    reset: bool = False,
) -> Expr:
    """Return the value that a formula had on the subject's latest earlier row: `previous(DV, initial=0)`.

    Parameters
    ----------
    formula
        A column, DV, or any formula that `update` accepts.
    initial
        The value until there is such a row. The default is the value on the first row; DV and states need one.
    on
        The rows that count, as in `update`: by default the observations for DV, and otherwise all rows.
    endpoint
        The label of the only endpoint whose observations count.
    reset
        Whether a reset (EVID 3 or 4) returns it to `initial`.

    Returns
    -------
    Expr
        A carried variable.

    Raises
    ------
    ModelError
        If `initial` is needed and missing, or `carried` or `update` rejects an argument.
    """
    variable = carried(_choose_initial("previous", convert_to_expr(formula), initial), reset=reset)
    update({variable: formula}, on=on, endpoint=endpoint)
    return variable


def baseline(
    formula: Value,
    initial: Value | None = None,
    *,
    on: RowSelection | None = None,
    endpoint: str | float | None = None,
    reset: bool = False,
) -> Expr:
    """Return the value that a formula had on the subject's first row: `WT - baseline(WT)`.

    Parameters
    ----------
    formula
        A column, DV, or any formula that `update` accepts.
    initial
        The value until after the first row that counts. The default is the value on the first row; DV and states
        need one.
    on
        The rows that count, as in `update`: by default the observations for DV, and otherwise all rows.
    endpoint
        The label of the only endpoint whose observations count.
    reset
        Whether a reset (EVID 3 or 4) starts a new baseline.

    Returns
    -------
    Expr
        A carried variable.

    Raises
    ------
    ModelError
        If `initial` is needed and missing, or `carried` or `update` rejects an argument.
    """
    formula = convert_to_expr(formula)
    variable = carried(_choose_initial("baseline", formula, initial), reset=reset)
    if initial is None and on is None and endpoint is None:
        get_active_recorder().baselines.add(variable)
    else:
        is_set = carried(reset=reset)
        update({variable: where(is_set > 0, variable, formula), is_set: 1}, on=on, endpoint=endpoint)
    return variable
