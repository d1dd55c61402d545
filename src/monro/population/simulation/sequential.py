"""Simulate a subject's samples in order, where covariates are computed from the earlier ones."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from monro.compiler import Expr, find_symbols
from monro.data import Dataset
from monro.errors import DataError, InputError
from monro.kernels import EventTable
from monro.models import Model
from monro.models.columns import Column
from monro.models.expression_tree import collect_expressions
from monro.population.result.influence import InfluenceAnalysis
from monro.population.simulation.array_types import FloatArray, IntArray
from monro.population.simulation.evaluator import ModelEvaluator
from monro.population.simulation.feedback import draw_outcomes
from monro.population.simulation.history import (
    DerivedColumn,
    History,
    LookupMap,
    Rule,
    RuleEvaluator,
    convert_levels,
    split_by_rank,
)
from monro.population.simulation.history_detection import (
    DerivedColumnError,
    find_groups,
    read_rule_values,
    resolve_heading,
)
from monro.population.simulation.limits import QuantificationLimits
from monro.population.simulation.records import encode_cells


class _BoundRule(NamedTuple):
    rule: Rule
    history: History
    positions: IntArray  # For each record, the last observation that it uses, or -1 if the rule does not apply to it.


class BoundColumn:
    """A derived column's rules on the records of one design, whose simulated samples are `rows`.

    A forecast gives `history_rows`, the samples that later rows refer to. Its observed rows keep their values.
    """

    def __init__(
        self,
        derived: DerivedColumn,
        model: Model,
        dataset: Dataset,
        rows: IntArray,
        history_rows: IntArray | None = None,
    ) -> None:
        self.column, self.heading = Column(derived.name, derived.levels), resolve_heading(dataset, derived.name)
        self.is_used = self.column in model.columns
        self._values = read_rule_values(self.column, dataset)
        groups, records = find_groups(model, dataset, rows), np.arange(len(dataset))
        has_rule = np.isin(groups, [group for group, rule in derived.rules.items() if rule])
        # The record whose rule gives each record's value.
        anchors = np.where(np.isin(groups, list(derived.rules)), records, np.maximum.accumulate(records * has_rule))
        history_groups = groups if history_rows is None else find_groups(model, dataset, history_rows)
        self.rules: list[_BoundRule] = []
        for group, rule in derived.rules.items():
            if rule:
                history = History(dataset, history_groups, rule)
                positions = history.find_positions(rule.alignment)
                if history_rows is not None:
                    positions[dataset.observed] = -1
                elif np.isfinite(rule.exception_tolerance):
                    errors = np.abs(dataset.dv[history.rows[positions]] - self._values)
                    positions[errors > rule.exception_tolerance] = -1
                applies = (groups[anchors] == group) & (dataset.subject[anchors] == dataset.subject)
                self.rules.append(_BoundRule(rule, history, np.where(applies, positions[anchors], -1)))

    def find_source_rows(self) -> IntArray:
        """Return the samples that are the latest source of some record's value."""
        sources = [history.rows[positions[positions >= 0]] for _, history, positions in self.rules]
        return np.concatenate([np.empty(0, np.int64), *sources])

    def create_evaluators(self, replicate_count: int) -> list[RuleEvaluator]:
        return [RuleEvaluator(rule, history, self._values, replicate_count) for rule, history, _ in self.rules]

    def compute_values(self, evaluators: Sequence[RuleEvaluator], rows: IntArray) -> FloatArray:
        """Return the (rows, replicates) values of the covariate's symbol, given the observations in `evaluators`."""
        defaults = self._values[rows]
        values = defaults[:, None]
        for bound, evaluator in zip(self.rules, evaluators, strict=True):
            positions = bound.positions[rows]
            values = np.where((positions >= 0)[:, None], evaluator.get_values(positions, defaults), values)
        if not self.column.levels:
            return values
        level_values = convert_levels(self.column.levels)
        order = np.argsort(level_values)
        return LookupMap(level_values[order], order.astype(float))(values)


def bind_columns(derived: Sequence[DerivedColumn], model: Model, dataset: Dataset, rows: IntArray) -> list[BoundColumn]:
    """Bind the columns to a design. One that `model` does not use is omitted if the design lacks it."""
    columns = []
    for column in derived:
        is_used = Column(column.name, column.levels) in model.columns
        with suppress(*[] if is_used else [DataError]):
            columns.append(BoundColumn(column, model, dataset, rows))
    return columns


def replace_derived_columns(dataset: Dataset, columns: Sequence[BoundColumn], dv: FloatArray) -> Dataset:
    """Return `dataset` with `columns` computed from `dv`, which has a value per record."""
    cells = dict(dataset.columns)
    for column in columns:
        evaluators = [evaluator.add_all_observations(dv) for evaluator in column.create_evaluators(1)]
        cells[column.heading] = encode_cells(
            column.column, column.compute_values(evaluators, np.arange(len(dataset)))[:, 0]
        )
    return replace(dataset, columns=cells) if columns else dataset


def reject_derived_column(dataset: Dataset, columns: Sequence[BoundColumn], option: str, name: str | None) -> None:
    """Raise `InputError` if the argument `option`, which groups samples, names one of `columns`."""
    try:
        heading = resolve_heading(dataset, name or "")
    except DataError:  # An axis such as PRED is no column.
        return
    if name is not None and any(column.heading == heading for column in columns):
        raise InputError(
            f"{option}={name!r} is computed from earlier DVs, so it differs between replicates and cannot group their "
            "samples. Use a column of the design, or group the rows of the simulation's table, which has its values."
        )


class SequentialSampler:
    """Draws every subject's first sample, then its second, and so on, and updates the derived columns in between.

    A column that only observation models use is applied in NumPy, to the results of one kernel run. One that the
    differential equations use needs a run per step. A sample that has an observation, as in a forecast, keeps it.

    Parameters
    ----------
    event_table
        The samples to predict: those of the design, and any points of hazard grids.
    design_rows
        For each record of `event_table.dataset`, the design's record that has its covariates.
    rows
        The design's records that are simulated.
    sample_indices
        The index in `event_table.rows` of each of `rows`.
    """

    def __init__(
        self,
        columns: Sequence[BoundColumn],
        event_table: EventTable,
        design_rows: IntArray,
        rows: IntArray,
        sample_indices: IntArray,
    ) -> None:
        self._columns, self._event_table = columns, event_table
        self._design_rows, self._rows, self._sample_indices = design_rows, rows, sample_indices
        model, self._endpoints = event_table.model, event_table.endpoint[sample_indices]
        self._symbols = frozenset(column.column.symbol for column in columns)
        samples = np.flatnonzero(~np.isin(self._endpoints, list(model.event_models)))
        subjects = event_table.dataset.subject[event_table.rows[sample_indices[samples]]]
        ranks = np.arange(len(samples)) - np.searchsorted(subjects, subjects)
        self._steps = [samples[indices] for indices in split_by_rank(ranks)]
        self._affects_states = not self._symbols.isdisjoint(_find_state_inputs(model))
        # Which of `rows` each history has.
        self._is_source = {history: np.isin(rows, history.rows) for x in columns for _, history, _ in x.rules}
        for column in columns:
            self._validate_rules(column)

    def _validate_rules(self, column: BoundColumn) -> None:
        table, name = self._event_table, column.column.name
        symbol, endpoints = column.column.symbol, set(range(len(table.model.observations)))
        analysis = InfluenceAnalysis(table, {symbol})
        # Events are drawn last, when every value is known.
        used_rows, early_rows = (
            self._design_rows[
                analysis.find_influential_rows(endpoints - table.model.event_models.keys(), until_record)[symbol]
            ]
            for until_record in (False, True)
        )
        for rule, history, positions in column.rules:
            for endpoint in np.unique(self._endpoints[self._is_source[history]]).tolist():
                observation_model = table.model.observation_models[endpoint]
                if observation_model.is_time_to_event:
                    raise DerivedColumnError(
                        name,
                        "it depends on earlier events, whose rows differ between replicates. Remove it from the "
                        "model, or describe the events as counts at fixed visits.",
                    )
                if observation_model.has_likelihood and not observation_model.can_be_simulated:
                    raise DerivedColumnError(name, "its endpoint is a formula in DV. Use a built-in distribution.")
            rows = used_rows[positions[used_rows] >= 0]
            source_rows = history.rows[positions[rows] - history.ranks[positions[rows]] * (rule.statistic == "first")]
            if (circular_rows := rows[source_rows + np.isin(rows, early_rows) > rows]).size:
                location = table.dataset.where(int((self._design_rows == circular_rows[0]).argmax()))
                raise DerivedColumnError(
                    name,
                    f"at {location} the model uses it, and it holds the DV of that row or a later one. Put the "
                    "source row first; or give a baseline row MDV 1, so that the column is a true covariate.",
                )

    def draw_samples(
        self,
        evaluator: ModelEvaluator,
        kernel_inputs: FloatArray,
        rng: np.random.Generator,
        limits: QuantificationLimits,
        with_residual: bool,
    ) -> tuple[FloatArray, FloatArray]:
        """Simulate the (replicates, subjects, inputs) `kernel_inputs`.

        Returns the (samples, replicates) DV, which is NaN for events, and the arguments of `evaluator` at the simulated
        covariates. Without `with_residual`, a continuous DV is its prediction. A discrete one is still drawn, since a
        later row needs an outcome and not its mean.
        """
        states = {column: column.create_evaluators(len(kernel_inputs)) for column in self._columns}
        dv = np.full((len(self._rows), len(kernel_inputs)), np.nan)
        copies = self._event_table.dataset.take(np.tile(np.arange(kernel_inputs.shape[1]), len(kernel_inputs)))

        def compute_arguments(base: ModelEvaluator) -> FloatArray:
            # The lanes of a kernel share their covariates, so each replicate is a copy of the subjects.
            cells = {
                column.heading: encode_cells(
                    column.column, column.compute_values(evaluators, self._design_rows).T.ravel()
                )
                for column, evaluators in states.items()
            }
            dataset = replace(copies, columns={**copies.columns, **cells})
            table = EventTable(self._event_table.model, dataset, "samples", parent=self._event_table)
            inputs = kernel_inputs.reshape(len(copies.ids), -1, 1)
            arguments = base.create_variant(table, lane_count=1).compute_arguments(inputs)
            return arguments.reshape(len(kernel_inputs), len(self._event_table.rows), -1).transpose(1, 2, 0)

        partial = evaluator.create_variant(self._event_table, unbound_symbols=self._symbols)
        arguments = partial.compute_arguments(kernel_inputs.transpose(1, 2, 0))
        for step in self._steps:
            if self._affects_states:
                arguments = compute_arguments(partial)
            for endpoint in np.unique(self._endpoints[step]).tolist():
                samples = step[self._endpoints[step] == endpoint]
                covariates = {x.column.symbol: x.compute_values(states[x], self._rows[samples]) for x in self._columns}
                bound = partial.bind_arguments(arguments, endpoint, self._sample_indices[samples], unbound=covariates)
                dv[samples] = draw_outcomes(bound, rng, with_residual)
            recorded_dv = np.clip(dv[step], limits.lower[step, None], limits.upper[step, None])
            observed_dv = self._event_table.dataset.dv[self._event_table.rows[self._sample_indices[step]], None]
            recorded_dv = np.where(np.isnan(observed_dv), recorded_dv, observed_dv)
            for column, evaluators in states.items():
                for (_, history, _), rule_evaluator in zip(column.rules, evaluators, strict=True):
                    is_source = self._is_source[history][step]
                    positions = np.searchsorted(history.rows, self._rows[step][is_source])
                    rule_evaluator.add_observations(positions, recorded_dv[is_source])
        return dv, compute_arguments(evaluator)


def _find_state_inputs(model: Model) -> set[Expr]:
    """Return the symbols that the states depend on, without the states that only event endpoints need."""
    states = model.dynamics.states
    endpoints = tuple(x for x in model.observation_models if not x.is_time_to_event)
    outputs, inputs = set(find_symbols(collect_expressions(endpoints))), set[Expr]()
    if model.dynamics.carried:  # The kernel evaluates their updates too.
        return set(find_symbols(collect_expressions(model.dynamics)))
    for _ in states:
        inputs = set(find_symbols(collect_expressions(tuple(x for x in states if x.symbol in outputs | inputs))))
    return inputs
