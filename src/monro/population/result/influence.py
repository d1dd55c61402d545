"""Which parameters, random effects and covariates can affect which observations. Nothing is compiled.

This is constant propagation over the records, followed by a liveness analysis. Covariates, sample times and fixed
values are constants, and so is a state until a dose or an inflow changes it. The result is conservative: what it
excludes has no effect at any value of the parameters.

Each record is two steps: step 2 * row advances the clock to the record, and step 2 * row + 1 applies the record.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from monro.compiler import Expr, sort_topologically
from monro.compiler.graph.operations import get_numpy_function
from monro.data.columns import BoolArray, FloatArray, IntArray
from monro.data.dataset import EVID_RESET
from monro.kernels import EventTable
from monro.kernels.event_table import EventArrays
from monro.kernels.matching import MODEL_DURATION, MODEL_RATE, match_doses
from monro.kernels.row_updates import group_updates
from monro.models import EffectId
from monro.models.carried_variables import ADDITIONAL_DOSE
from monro.models.columns import CENSORED, DV, LIMIT, SD_FLOOR, TIME
from monro.models.dynamics import time_after_dose
from monro.models.expression_tree import collect_expressions
from monro.models.mixture import CLASS_INDEX

_Mask: TypeAlias = BoolArray | np.bool_  # By step. A scalar applies to every step.
_FALSE, _TRUE = np.False_, np.True_
_ROUNDING_ERROR = 1e-14  # Relative.
# Operation -> (operand index, constant operand that determines the result, that result).
_ABSORBING_OPERANDS = {
    "multiply": ((0, 0, 0), (1, 0, 0)),
    "divide": ((0, 0, 0),),
    "power": ((0, 0, 0), (0, 1, 1), (1, 0, 1)),
    "and": ((0, False, False), (1, False, False)),
    "or": ((0, True, True), (1, True, True)),
}
_PIECEWISE_OPERATIONS = frozenset({"minimum", "maximum", "absolute", "floor", "less", "less_equal", "equal"})


class _AbstractValue(NamedTuple):
    """What is known of an expression at each step."""

    probe: NDArray[Any]  # Its value at one random point near the starting values.
    dependencies: Mapping[Expr, _Mask]  # The steps at which it depends on each symbol.
    # Where it is piecewise, or depends on a changing state or time, so that a probe of 0 proves no identity.
    is_opaque: _Mask = _FALSE

    @property
    def is_constant(self) -> _Mask:
        return ~reduce(np.logical_or, self.dependencies.values(), self.is_opaque)


def _apply_operation(op: str, operands: Sequence[_AbstractValue], cancels_terms: bool = False) -> _AbstractValue:
    probe = get_numpy_function(op)(*(operand.probe for operand in operands))
    is_used: list[_Mask] = [_TRUE] * len(operands)
    if op == "where":
        condition = operands[0]
        is_used[1:] = ~condition.is_constant | condition.probe, ~condition.is_constant | ~condition.probe
    is_opaque: _Mask = _FALSE
    for operand, mask in zip(operands, is_used, strict=True):
        is_opaque = is_opaque | mask & (~operand.is_constant if op in _PIECEWISE_OPERATIONS else operand.is_opaque)
    is_variable: _Mask = _TRUE
    for index, constant, result in _ABSORBING_OPERANDS.get(op, ()):
        if (is_absorbed := operands[index].is_constant & (operands[index].probe == constant)).any():
            probe, is_variable = np.where(is_absorbed, result, probe), is_variable & ~is_absorbed
    if cancels_terms and op in ("add", "subtract"):
        # Terms that cancel at a random point cancel everywhere, as a state's production and loss do at its baseline.
        cancels = ~is_opaque & (np.abs(probe) < _ROUNDING_ERROR * np.abs(operands[0].probe))
        if cancels.any():
            probe, is_variable = np.where(cancels, 0, probe), ~cancels
    dependencies: dict[Expr, _Mask] = {}
    for operand, mask in zip(operands, is_used, strict=True):
        is_retained = mask & is_variable
        for symbol, depends in operand.dependencies.items():
            dependencies[symbol] = dependencies.get(symbol, _FALSE) | depends & is_retained
    return _AbstractValue(probe, dependencies, is_opaque & is_variable)


class InfluenceAnalysis:
    """The dependence of the samples of `event_table` on its model's parameters, and on the covariates `variables`."""

    def __init__(self, event_table: EventTable, variables: Collection[Expr] = ()) -> None:
        self._event_table = event_table
        model, dataset = event_table.model, event_table.dataset
        self._arrays = EventArrays._make(event_table.pointer_table.arrays)
        self._states, self._step_count = model.dynamics.states, 2 * len(dataset)
        rows, is_start = np.arange(len(dataset)), dataset.is_period_start
        start_times = dataset.time
        if model.start_time is not None:
            start_times = np.where(dataset.evid >= EVID_RESET, start_times, np.minimum(start_times, model.start_time))
        previous_times = np.where(is_start, start_times, np.roll(dataset.time, 1))
        self._is_advance = _interleave(np.ones(len(rows), bool), False)
        self._has_flow = _interleave(dataset.time > previous_times, dataset.steady > 0)
        self._time_range = _interleave(previous_times, dataset.time), np.repeat(dataset.time, 2)
        self._is_steady = _interleave(np.zeros(len(rows), bool), dataset.steady > 0)
        uses_next = dataset.conventions.get("covariates_between_rows") == "next"
        self._covariate_rows = _interleave(rows if uses_next else rows - ~is_start, rows)
        start_rows, periods = np.flatnonzero(is_start), np.repeat(dataset.period_indices, 2)
        self._first_steps = 2 * start_rows[periods]
        self._last_steps = 2 * np.append(start_rows[1:], len(rows))[periods] - 1
        self._is_first_step = self._first_steps == np.arange(self._step_count)

        self._inputs = self._create_inputs(variables)
        self._initials = self._evaluate([state.initial for state in self._states], self._inputs, at_start=True)
        self._dosing: list[tuple[int, BoolArray, _AbstractValue]] = []  # (state, steps, formula)
        is_changing = np.zeros((len(self._states), self._step_count), bool)
        for index, dose_rows in match_doses(model, dataset).items():
            is_changing[index] = self._accumulate_forward(self._add_doses(index, dose_rows))
        is_changing[list(event_table.features.switched_states)] = True
        self._derivatives, self._bindings = self._propagate_changes(is_changing)

    def _create_inputs(self, variables: Collection[Expr]) -> dict[Expr, _AbstractValue]:
        table, rng = self._event_table, np.random.default_rng(0)
        fixed, offsets = table.model.fixed, rng.uniform(-0.1, 0.1, table.input_count)
        occasions = dict(zip(table.occasion_inputs, self._arrays.occasions[self._covariate_rows].T, strict=True))
        inputs = {
            TIME: _AbstractValue(self._time_range[1], {}, self._is_advance | self._is_steady),
            time_after_dose: _AbstractValue(np.array(1.0), {}, _TRUE),
            **dict.fromkeys((DV, CENSORED, LIMIT, SD_FLOOR, CLASS_INDEX), _AbstractValue(np.array(1.0), {}, _TRUE)),
            **{x.symbol: _AbstractValue(np.array(1.0), {x.symbol: _TRUE}, _TRUE) for x in table.model.dynamics.carried},
        }
        for index, parameter in enumerate(table.model.parameters):
            if parameter.name in fixed and not parameter.has_random_effect:
                inputs[parameter.symbol] = _AbstractValue(np.array(parameter.start), {})
                continue
            occasion_offsets = (offsets[occasions[parameter.name, column]] for column in parameter.occasion_columns)
            unit = (parameter.scale == "identity" and abs(parameter.start)) or 1.0
            offset = sum(occasion_offsets, np.array(offsets[index]))
            normal_value = parameter.convert_to_normal(parameter.start) + unit * offset
            inputs[parameter.symbol] = _AbstractValue(
                np.asarray(parameter.convert_to_natural(normal_value)), {parameter.symbol: _TRUE}
            )
        for column, values in zip(table.model.columns, self._arrays.covariates.T, strict=True):
            is_variable = column.symbol in variables
            dependencies = {column.symbol: _TRUE} if is_variable else {}
            is_opaque = is_variable | self._is_advance & (column.interpolation is not None)
            inputs[column.symbol] = _AbstractValue(values[self._covariate_rows], dependencies, is_opaque)
        return inputs

    @np.errstate(all="ignore")
    def _evaluate(
        self,
        roots: Sequence[Expr],
        bindings: Mapping[Expr, _AbstractValue],
        at_start: bool = False,
        cancels_terms: bool = False,
    ) -> list[_AbstractValue]:
        """With `at_start`, TIME is the beginning of the step and not all of it."""
        values = dict(bindings)
        if at_start:
            values[TIME] = _AbstractValue(self._time_range[0], {})
        for node in sort_topologically(roots, values):
            if node.op == "constant":
                values[node] = _AbstractValue(np.asarray(node.data), {})
                continue
            operands = [values[argument] for argument in node.args]
            values[node] = _apply_operation(node.op, operands, cancels_terms)
            if node.op in ("less", "less_equal") and any(argument is TIME for argument in node.args) and not at_start:
                values[node] = self._compare_with_time(node, operands, values[node])
        return [values[root] for root in roots]

    def _compare_with_time(
        self, node: Expr, operands: Sequence[_AbstractValue], at_end: _AbstractValue
    ) -> _AbstractValue:
        """A comparison of TIME with a constant is constant over a step if it is the same at both ends."""
        start = _AbstractValue(self._time_range[0], {})
        at_start = _apply_operation(
            node.op, [start if argument is TIME else x for argument, x in zip(node.args, operands, strict=True)]
        )
        return at_end._replace(is_opaque=at_start.is_opaque | (at_start.probe != at_end.probe) | self._is_steady)

    def _add_doses(self, index: int, rows: IntArray) -> BoolArray:
        """Record the dosing formulas of state `index` on the `rows` where they apply. Return the steps with input."""
        state, dataset = self._states[index], self._event_table.dataset
        is_dose = np.isin(np.arange(len(dataset)), rows) & ((dataset.amount > 0) | (dataset.rate > 0))

        def find_steps(is_row: BoolArray) -> BoolArray:
            steps = _interleave(np.zeros(len(dataset), bool), is_dose & is_row)
            return self._accumulate_forward(steps) if self._event_table.dose_timing.uses_later_rows else steps

        has_input = find_steps(is_dose)
        if state.bioavailability is not None:
            (fraction,) = self._evaluate([state.bioavailability], self._inputs)
            has_input &= ~(fraction.is_constant & (fraction.probe == 0))
        for formula, applies in (
            *((formula, is_dose) for formula in (state.bioavailability, state.lag, state.transit, state.mtt)),
            (state.duration, dataset.rate == MODEL_DURATION),
            (state.rate, dataset.rate == MODEL_RATE),
            (state.zero_order, (dataset.rate == 0) & (dataset.duration == 0)),
        ):
            if formula is not None:
                (value,) = self._evaluate([formula], self._inputs)
                self._dosing.append((index, has_input & find_steps(applies), value))
        return has_input

    def _propagate_changes(self, is_changing: BoolArray) -> tuple[list[_AbstractValue], dict[Expr, _AbstractValue]]:
        """Extend the (states, steps) mask `is_changing` to a fixed point. Return the derivatives and the bindings."""
        while True:
            bindings = dict(self._inputs)
            for state, initial, has_changed in zip(self._states, self._initials, is_changing, strict=True):
                probe, is_constant, is_opaque = (
                    np.broadcast_to(array, self._step_count)[self._first_steps]
                    for array in (initial.probe, initial.is_constant, initial.is_opaque)
                )
                dependencies = {state.symbol: has_changed | ~is_constant}
                bindings[state.symbol] = _AbstractValue(probe, dependencies, has_changed | is_opaque)
            derivatives = self._evaluate([state.derivative for state in self._states], bindings, cancels_terms=True)
            previous_count = is_changing.sum()
            for has_changed, derivative in zip(is_changing, derivatives, strict=True):
                is_zero = derivative.is_constant & (derivative.probe == 0)
                has_changed |= self._accumulate_forward(self._has_flow & ~is_zero)
            if is_changing.sum() == previous_count:
                return derivatives, bindings

    def _accumulate_forward(self, mask: BoolArray) -> BoolArray:
        """Return whether `mask` is true at each step or at an earlier one of its period."""
        latest: IntArray = np.maximum.accumulate(np.where(mask, np.arange(len(mask)), -1))
        return latest >= self._first_steps

    def _accumulate_backward(self, mask: BoolArray) -> BoolArray:
        """Return whether `mask` is true at each step or at a later one of its period."""
        earliest: IntArray = np.minimum.accumulate(np.where(mask, np.arange(len(mask)), len(mask))[::-1])[::-1]
        is_before: BoolArray = earliest <= self._last_steps
        return is_before

    def _precedes_in_subject(self, mask: BoolArray) -> BoolArray:
        """Return whether `mask` is true at a later step of the subject or, for an advance, at that step itself."""
        dataset = self._event_table.dataset
        last_steps = np.maximum.reduceat(np.where(mask, np.arange(len(mask)), -1), 2 * dataset.starts[:-1])
        is_before: BoolArray = np.arange(len(mask)) < np.repeat(last_steps[dataset.subject], 2) + self._is_advance
        return is_before

    def _evaluate_carried_inputs(self) -> list[tuple[Expr, BoolArray, _AbstractValue]]:
        """Return (variable, steps, formula) for the initial values and the updates of the carried variables."""
        table, dynamics = self._event_table, self._event_table.model.dynamics
        assignments = [(x.symbol, np.repeat(table.dataset.is_period_start, 2), x.initial) for x in dynamics.carried]
        for row_type, updates in group_updates(table.model, dynamics).items():
            steps = _interleave(np.zeros(len(table.dataset), bool), table.row_types == row_type)
            steps |= row_type == ADDITIONAL_DOSE and table.dataset.additional.any()
            assignments += [(x.variable, steps, x.formula) for x in updates.values()]
        values = self._evaluate([formula for _, _, formula in assignments], self._bindings)
        return [(variable, steps, value) for (variable, steps, _), value in zip(assignments, values, strict=True)]

    def find_influential_rows(
        self, endpoints: Collection[int] | None = None, until_record: bool = False
    ) -> dict[Expr, BoolArray]:
        """Return, for each parameter and covariate, the records on which it can affect a sample of `endpoints`.

        The default is all endpoints. With `until_record`, a value does not count for the time after its record.
        """
        table, is_used = self._event_table, dict[Expr, BoolArray]()

        def mark_used(value: _AbstractValue, steps: BoolArray) -> None:
            for symbol, depends in value.dependencies.items():
                is_used[symbol] = is_used.get(symbol, _FALSE) | depends & steps

        for endpoint, observation_model in enumerate(table.model.observation_models):
            if endpoints is None or endpoint in endpoints:
                is_sample = np.zeros(self._step_count, bool)
                is_sample[2 * table.rows[table.endpoint == endpoint] + 1] = True
                for value in self._evaluate(collect_expressions(observation_model), self._bindings):
                    mark_used(value, is_sample)
        is_live = np.zeros((len(self._states), self._step_count), bool)
        previous_count = -1
        carried_inputs = self._evaluate_carried_inputs()
        while previous_count != (previous_count := sum(int(steps.sum()) for steps in is_used.values())):
            for index, state in enumerate(self._states):
                if state.symbol in is_used:
                    is_live[index] = self._accumulate_backward(is_used[state.symbol])
                    mark_used(self._derivatives[index], is_live[index] & self._has_flow)
            for initial, steps in zip(self._initials, is_live, strict=True):
                mark_used(initial, steps & self._is_first_step)
            for index, steps, formula in self._dosing:
                mark_used(formula, steps & is_live[index])
            for variable, steps, formula in carried_inputs:
                if variable in is_used:
                    mark_used(formula, steps & self._precedes_in_subject(is_used[variable]))
        for column in table.model.columns:
            if column.interpolation and column.symbol in is_used:  # An interval may use the row at either end.
                in_interval = is_used[column.symbol] & self._is_advance
                is_used[column.symbol] = is_used[column.symbol] | np.roll(in_interval, -1) | np.roll(in_interval, 1)
        is_counted = (self._covariate_rows == np.arange(self._step_count) // 2) | (not until_record)
        return {
            symbol: np.bincount(
                self._covariate_rows[is_used.get(symbol, _FALSE) & is_counted], minlength=len(table.dataset)
            )
            > 0
            for symbol in self._inputs
        }

    def find_influential_effects(self, names: Sequence[str]) -> BoolArray:
        """Return (subjects, effects): whether each of the random effects `names` can affect each subject's samples."""
        table, influential_rows = self._event_table, self.find_influential_rows()
        symbols = {parameter.name: parameter.symbol for parameter in table.model.parameters}
        occasions = dict(zip(table.occasion_inputs, self._arrays.occasions.T, strict=True))
        is_influential = np.zeros((len(table.dataset.ids), len(names)), bool)
        for index, effect in enumerate(map(EffectId.parse_label, names)):
            mask = influential_rows[symbols[effect.name]]
            if effect.level is not None and effect.occasion is not None:
                key = effect.name, effect.level
                mask = mask & (occasions[key] == table.occasion_inputs[key][effect.occasion - 1])
            is_influential[table.dataset.subject[mask], index] = True
        return is_influential


def _interleave(at_advance: NDArray[Any], at_record: FloatArray | IntArray | BoolArray | bool) -> NDArray[Any]:
    return np.column_stack(np.broadcast_arrays(at_advance, at_record)).ravel()
