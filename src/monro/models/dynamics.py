"""States, their differential equations, and how doses enter them."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import TypeAlias, TypeVar

from monro.compiler import (
    Expr,
    Value,
    convert_to_expr,
    find_symbols,
    is_constant,
    make_constant,
    make_symbol,
    sort_topologically,
    substitute_nodes,
)
from monro.errors import ModelError
from monro.frozen import frozen_dataclass
from monro.models.carried_variables import CarriedVariable, Update
from monro.models.expression_tree import collect_expressions, rewrite_expressions

MAX_STATE_COUNT = 60

time_after_dose = make_symbol("time after dose")
"""The time since the latest dose record, in the unit of TIME; 0 before the first. ADDL doses count, and lags do not."""

Option = TypeVar("Option", Expr | float, int | str)
# A value for the first compartment, or compartment number or name -> value.
PerCompartment: TypeAlias = Expr | float | Mapping[int | str, Expr | float] | None


@frozen_dataclass(eq=False)
class State:
    """A state variable of the ODE system. The fields after `closed_form` are the arguments of `state`."""

    symbol: Expr
    derivative: Expr  # With respect to time, without doses.
    initial: Expr
    closed_form: bool = True  # Whether a linear equation may be solved analytically.
    cmt: int | None = None
    name: str | None = None
    adm: str | None = None
    lag: Expr | None = None
    bioavailability: Expr | None = None
    duration: Expr | None = None
    rate: Expr | None = None
    zero_order: Expr | None = None
    transit: Expr | None = None
    mtt: Expr | None = None
    off: bool = False


@frozen_dataclass(eq=False)
class Dynamics:
    """What a model keeps over time: its ODE system and its carried variables."""

    states: tuple[State, ...] = ()
    carried: tuple[CarriedVariable, ...] = ()
    updates: tuple[Update, ...] = ()
    event_conditions: tuple[Expr, ...] = ()  # The results of `after`: `time <= TIME`.

    @property
    def state_formulas(self) -> list[Expr]:
        """The expressions of the states, with their dosing formulas and the times at which their rates change."""
        return collect_expressions((self.states, self.event_conditions))

    def trace_inputs(self, formulas: Iterable[Expr]) -> set[Expr]:
        """Return the symbols of `formulas`, and those from which the carried variables among them are computed."""
        symbols, previous_count = set(find_symbols(formulas)), 0
        while self.carried and previous_count != (previous_count := len(symbols)):
            symbols.update(find_symbols([x.initial for x in self.carried if x.symbol in symbols]))
            symbols.update(find_symbols([x.formula for x in self.updates if x.variable in symbols]))
        return symbols

    def separate_event_times(self) -> Dynamics:
        """Return a copy for analysis, with each event's time in place of its condition, which the rates see as unknown.

        The amounts are continuous in such a time, as in a lag, so it must not count as the threshold of a jump.
        """
        if not self.event_conditions:
            return self
        unknowns = {x: make_symbol(f"<condition {index}>") > 1 for index, x in enumerate(self.event_conditions)}
        states = tuple(replace(x, derivative=substitute_nodes([x.derivative], unknowns)[0]) for x in self.states)
        times = tuple(x.args[0] for x in self.event_conditions)
        return replace(self, states=states, updates=self.rewrite_event_updates(unknowns), event_conditions=times)

    def rewrite_event_updates(self, replacements: Mapping[Expr, Value]) -> tuple[Update, ...]:
        """Return `updates`, with `replacements` in those that apply at an event."""
        rewrite = partial(substitute_nodes, replacements=replacements)
        return tuple(x if x.event is None else rewrite_expressions(x, rewrite) for x in self.updates)

    def select_carried(self, outputs: Iterable[Expr]) -> Dynamics:
        """Return these dynamics without the carried variables on which neither `outputs` nor the states depend."""
        symbols = self.trace_inputs([*outputs, *self.state_formulas]) if self.carried else set()
        return replace(
            self,
            carried=tuple(x for x in self.carried if x.symbol in symbols),
            updates=tuple(x for x in self.updates if x.variable in symbols),
        )


class StateRecorder:
    """The states that the model under construction has declared, keyed by symbol."""

    def __init__(self) -> None:
        self.states: dict[Expr, State] = {}
        self.states_with_equation: set[Expr] = set()
        self.integrals: dict[Expr, Expr] = {}  # Integrand -> state symbol.
        self.unnumbered_states: set[Expr] = set()  # Like integrals, these are not compartments.
        self.carried: dict[Expr, CarriedVariable] = {}
        self.updates: list[Update] = []
        self.baselines: set[Expr] = set()  # The carried variables that need no update.
        self.needs_single_endpoint = False  # Some update uses DV without selecting endpoints.
        self.event_conditions: list[Expr] = []
        self.named_formulas: dict[str, Expr] = {}
        self.pk_arguments: list[dict[str, object]] = []  # For each call, by keyword.

    def build_dynamics(self) -> Dynamics:
        """Check that every state has an equation, and number the compartments in order if none has a number."""
        states = list(self.states.values())
        for number, variable in enumerate(states, 1):
            if variable.symbol not in self.states_with_equation:
                raise ModelError(
                    f"The model's state {variable.name or number} has no equation. "
                    "Give it one: mo.ode({state: its rate of change})."
                )
        if all(variable.cmt is None for variable in states):
            skipped = {*self.integrals.values(), *self.unnumbered_states}
            compartment_numbers = iter(range(1, len(states) + 1))
            states = [
                variable if variable.symbol in skipped else replace(variable, cmt=next(compartment_numbers))
                for variable in states
            ]
        event_updates = [x for x in self.updates if x.event is not None]
        if event_updates and not states:
            raise ModelError("mo.update with on=mo.after(...) needs a model with a state. Use a formula in TIME.")
        # A condition that neither a state nor an event's update uses is only compared at rows.
        formulas = collect_expressions((*states, *event_updates)) if self.event_conditions else []
        nodes = set(sort_topologically(formulas))
        conditions = tuple(x for x in dict.fromkeys(self.event_conditions) if x in nodes)
        return Dynamics(tuple(states), tuple(self.carried.values()), tuple(self.updates), conditions)

    def validate_new_state(self, cmt: object, name: object, adm: object) -> None:
        """Raise `ModelError` if the state limit is reached, or an identifier is invalid or already in use."""
        if len(self.states) >= MAX_STATE_COUNT:
            raise ModelError(f"The model has more than {MAX_STATE_COUNT} states, which is the limit.")
        if cmt is not None and not (isinstance(cmt, numbers.Integral) and int(cmt) > 0):
            raise ModelError(f"cmt={cmt!r} is not possible; give an integer from 1 up, or a name.")
        if not isinstance(name, str | None):
            raise ModelError(f"name={name!r} is not possible; give a string.")
        if not isinstance(adm, numbers.Integral | str | None):
            raise ModelError(f"adm={adm!r} is not possible; give an integer or a string from the data's ADM column.")
        for other in self.states.values():
            if cmt is not None and cmt == other.cmt:
                raise ModelError(
                    f"Two states have cmt={cmt}. Give each a unique number; adm= sends one dose to several states."
                )
            if name is not None and name.casefold() == (other.name or "").casefold():
                raise ModelError(f"Two states are named {name!r}. Give each a unique name.")

    def validate_state_independent(self, keyword: str, value: Value) -> Expr:
        """Return the argument `keyword` as an expression. It must not use a state or `time_after_dose`."""
        formula = convert_to_expr(value)
        if any(leaf in self.states or leaf is time_after_dose for leaf in find_symbols([formula])):
            raise ModelError(f"{keyword}= may use parameters and columns, but not a state or the time after dose.")
        return formula


_ACTIVE_RECORDER: ContextVar[StateRecorder | None] = ContextVar("active_recorder", default=None)


@contextmanager
def activate_recorder(recorder: StateRecorder) -> Iterator[None]:
    """Make `recorder` the target of `state`, `ode`, `integral` and `pk` within the block."""
    token = _ACTIVE_RECORDER.set(recorder)
    try:
        yield
    finally:
        _ACTIVE_RECORDER.reset(token)


def get_active_recorder() -> StateRecorder:
    if (recorder := _ACTIVE_RECORDER.get()) is None:
        raise ModelError(
            "States can only be declared inside a function that is decorated with @mo.model, as can carried variables."
        )
    return recorder


def state(
    cmt: int | str | None = None,
    *,
    name: str | None = None,
    adm: int | str | None = None,
    initial: Value = 0.0,
    lag: Value | None = None,
    bioavailability: Value | None = None,
    duration: Value | None = None,
    rate: Value | None = None,
    zero_order: Value | None = None,
    transit: Value | None = None,
    mtt: Value | None = None,
    off: bool = False,
) -> Expr:
    """Declare a state variable inside a model function. `ode` gives its equation.

    The formulas may use parameters and columns, but no state and not `time_after_dose`.

    Parameters
    ----------
    cmt
        The compartment's number in the CMT column, from 1, or its name. If no state has a number, they are
        numbered in order.
    name
        The compartment's name in the CMT column.
    adm
        The value of the ADM column whose doses it receives. Several states may have the same value.
    initial
        The initial amount, in the unit of AMT.
    lag
        The delay of each dose, in the unit of TIME.
    bioavailability
        The factor on each dose's amount.
    duration
        The infusion duration of doses with RATE -2, in the unit of TIME.
    rate
        The infusion rate of doses with RATE -1, in AMT per unit of TIME.
    zero_order
        The duration over which every bolus is infused, in the unit of TIME.
    transit
        The number of transit compartments for boluses, any real number from 0. The delay has a gamma distribution
        with shape `transit + 1`.
    mtt
        The mean transit time, in the unit of TIME. It is required with `transit`.
    off
        Whether the compartment starts off, and so stays empty until a dose or a row with EVID 2 has its CMT.

    Returns
    -------
    Expr
        The state's amount at the current time.

    Raises
    ------
    ModelError
        If it is called outside a model function, `cmt` or `name` is already in use, the dosing arguments are
        negative or incompatible, or the model has more than 60 states.
    """
    recorder = get_active_recorder()
    if isinstance(cmt, str) and name is None:
        cmt, name = None, cmt
    recorder.validate_new_state(cmt, name, adm)
    if (transit is None) != (mtt is None):
        raise ModelError("Transit absorption needs both transit= (how many compartments) and mtt= (their mean time).")
    if transit is not None and not (duration is rate is zero_order is None):
        raise ModelError("transit= takes boluses, so it cannot go with duration=, rate= or zero_order=.")
    if off and not is_constant(convert_to_expr(initial), 0):
        raise ModelError("A compartment with off=True starts empty, so it cannot have initial=.")

    def validate_dosing(keyword: str, value: Value | None) -> Expr | None:
        if value is None:
            return None
        formula = recorder.validate_state_independent(keyword, value)
        if formula.op == "constant" and not formula.data >= 0:
            raise ModelError(f"{keyword}={formula.data:g} is not possible; give a value that is not negative.")
        return formula

    amount = make_symbol(f"state {len(recorder.states) + 1}")
    recorder.states[amount] = State(
        symbol=amount,
        derivative=make_constant(0),
        cmt=None if cmt is None else int(cmt),
        name=name,
        adm=None if adm is None else str(adm),
        lag=validate_dosing("lag", lag),
        bioavailability=validate_dosing("bioavailability", bioavailability),
        duration=validate_dosing("duration", duration),
        rate=validate_dosing("rate", rate),
        zero_order=validate_dosing("zero_order", zero_order),
        transit=validate_dosing("transit", transit),
        mtt=validate_dosing("mtt", mtt),
        initial=recorder.validate_state_independent("initial", initial),
        off=bool(off),
    )
    return amount


def ode(equations: Mapping[Expr, Value], *, closed_form: bool = True) -> None:
    """Define the differential equations of states: `ode({gut: -ka * gut, body: ka * gut - k * body})`.

    Parameters
    ----------
    equations
        State -> its derivative without the doses, in amount per unit of TIME.
    closed_form
        Whether to solve linear equations analytically. If False, they are integrated numerically like the others.

    Raises
    ------
    ModelError
        If it is called outside a model function, a key is not a state, or a state already has an equation.
    """
    recorder = get_active_recorder()
    if not isinstance(equations, Mapping):
        raise ModelError("mo.ode takes a dict of states and their rates of change: mo.ode({body: -k * body}).")
    for amount, derivative in equations.items():
        if not isinstance(amount, Expr) or amount not in recorder.states:
            raise ModelError(f"mo.ode was given {amount!r} as a key, which is not a state. Make one with mo.state().")
        if amount in recorder.states_with_equation:
            raise ModelError(f"{str(amount).capitalize()} already has an equation. Sum the terms in one equation.")
        recorder.states_with_equation.add(amount)
        recorder.states[amount] = replace(
            recorder.states[amount], derivative=convert_to_expr(derivative), closed_form=closed_form
        )


def integral(integrand: Value) -> Expr:
    """Integrate a formula over time, as for an AUC or a cumulative hazard. This adds one state.

    Parameters
    ----------
    integrand
        Any formula in states, time, parameters and columns.

    Returns
    -------
    Expr
        The integral since the clock's start or the last reset, in the integrand's unit times the unit of TIME.

    Raises
    ------
    ModelError
        If it is called outside a model function.
    """
    recorder, integrand = get_active_recorder(), convert_to_expr(integrand)
    if integrand not in recorder.integrals:
        recorder.integrals[integrand] = state()
        ode({recorder.integrals[integrand]: integrand})
    return recorder.integrals[integrand]


def pk(
    *,
    cl: Value,
    v: Value,
    ka: Value | None = None,
    q: Value | None = None,
    vp: Value | None = None,
    q2: Value | None = None,
    vp2: Value | None = None,
    lag: PerCompartment = None,
    bioavailability: PerCompartment = None,
    duration: PerCompartment = None,
    rate: PerCompartment = None,
    zero_order: PerCompartment = None,
    transit: Value | None = None,
    mtt: Value | None = None,
    adm: int | str | Mapping[int | str, int | str] | None = None,
    cmt: int | None = None,
) -> Expr:
    """Declare a linear model of one to three compartments inside a model function.

    The compartments are "depot" (with `ka` only), "central", "peripheral" and "peripheral2", numbered in that order.
    Each argument from `lag` to `adm` applies to the first compartment, or to those that a dict names by number or
    name: `lag={"central": 2}`.

    Parameters
    ----------
    cl
        The clearance, in volume per unit of TIME.
    v
        The central volume.
    ka
        The first-order absorption rate constant, per unit of TIME. Without it there is no depot.
    q
        The intercompartmental clearance of the first peripheral compartment, in the unit of `cl`.
    vp
        The volume of the first peripheral compartment, in the unit of `v`.
    q2
        The intercompartmental clearance of the second peripheral compartment, in the unit of `cl`.
    vp2
        The volume of the second peripheral compartment, in the unit of `v`.
    lag
        The delay of each dose, in the unit of TIME.
    bioavailability
        The factor on each dose's amount.
    duration
        The infusion duration of doses with RATE -2, in the unit of TIME.
    rate
        The infusion rate of doses with RATE -1, in AMT per unit of TIME.
    zero_order
        The duration over which every bolus is infused, in the unit of TIME.
    transit
        The number of transit compartments for boluses, any real number from 0.
    mtt
        The mean transit time, in the unit of TIME. It is required with `transit`.
    adm
        The value of the ADM column whose doses the compartment receives.
    cmt
        The number of the first compartment. The default is the next unused number.

    Returns
    -------
    Expr
        The central concentration, in the unit of AMT divided by that of `v`.

    Raises
    ------
    ModelError
        If a peripheral compartment lacks its clearance or volume, a dict names an unknown compartment, or `state`
        rejects an argument.
    """
    recorder = get_active_recorder()
    if (q is None) != (vp is None) or (q2 is None) != (vp2 is None) or (q is None and q2 is not None):
        raise ModelError("A second compartment needs both q= and vp=, and a third needs q2= and vp2= as well.")
    names = ["depot"] * (ka is not None) + ["central"] + ["peripheral"] * (q is not None)
    names += ["peripheral2"] * (q2 is not None)
    declared = list(recorder.states.values())
    first_number = max((variable.cmt or 0 for variable in declared), default=0) + 1 if cmt is None else cmt
    compartments: dict[int | str, str] = {first_number + offset: name for offset, name in enumerate(names)}
    # The compartments of a second drug have numbers only.
    has_names = not any((variable.name or "").casefold() in names for variable in declared)

    def select_option(keyword: str, option: Option | Mapping[int | str, Option] | None, name: str) -> Option | None:
        values: Mapping[int | str, Option | None] = option if isinstance(option, Mapping) else {first_number: option}
        for target in values:
            if compartments.get(target, target) not in names:
                choices = ", ".join(f"{number} or {choice!r}" for number, choice in compartments.items())
                raise ModelError(f"{keyword}= names the compartment {target!r}, but this model's are {choices}.")
        return {compartments.get(target, target): value for target, value in values.items()}.get(name)

    amounts = {
        name: state(
            number,
            name=name if has_names else None,
            adm=select_option("adm", adm, name),
            lag=select_option("lag", lag, name),
            bioavailability=select_option("bioavailability", bioavailability, name),
            duration=select_option("duration", duration, name),
            rate=select_option("rate", rate, name),
            zero_order=select_option("zero_order", zero_order, name),
            transit=select_option("transit", transit, name),
            mtt=select_option("mtt", mtt, name),
        )
        for number, name in compartments.items()
    }
    recorder.pk_arguments.append(
        {"cl": cl, "v": v, "ka": ka, "q": q, "vp": vp, "q2": q2, "vp2": vp2, "lag": lag}
        | {"bioavailability": bioavailability, "duration": duration, "rate": rate, "zero_order": zero_order}
        | {"transit": transit, "mtt": mtt}
    )
    central = amounts["central"]
    concentration = central / v
    equations = {central: -cl * concentration}
    if ka is not None:
        equations[amounts["depot"]] = -ka * amounts["depot"]
        equations[central] += ka * amounts["depot"]
    for name, clearance, volume in (("peripheral", q, vp), ("peripheral2", q2, vp2)):
        if clearance is not None and volume is not None:
            equations[amounts[name]] = clearance * (concentration - amounts[name] / volume)
            equations[central] -= equations[amounts[name]]
    ode(equations)
    return concentration
