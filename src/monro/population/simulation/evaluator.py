"""Run the subject kernel for specified random effects, and evaluate the observation models with NumPy.

The kernel records only the arguments of each row's observation model. Predictions, densities and draws are then
computed from those arguments, so one kernel serves all of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from typing import TypeAlias

import numpy as np

from monro.compiler import (
    LANE_COUNT,
    Expr,
    Value,
    WorkerPool,
    convert_to_expr,
    evaluate_graph,
    make_symbol,
    sort_topologically,
    substitute_nodes,
)
from monro.kernels import DEFAULT_TOLERANCE, EventTable, SubjectKernel, compile_subject_kernel
from monro.kernels.event_loop.resumable import ResumableRun
from monro.models import ObservationModel
from monro.models.columns import CENSORED, DV, LIMIT, PREVIOUS, SD_FLOOR
from monro.models.expression_tree import collect_expressions, rewrite_expressions
from monro.population.problem.class_probabilities import ClassProbabilities
from monro.population.problem.parameterisation import Parameterisation
from monro.population.simulation.array_types import FloatArray, IntArray

_Bindings: TypeAlias = dict[Expr, FloatArray | IntArray | float]


@lru_cache(maxsize=256)
def _replace_arguments_with_symbols(
    observation_model: ObservationModel, unbound_symbols: frozenset[Expr]
) -> tuple[ObservationModel, dict[Expr, Expr]]:
    """Return a copy whose non-constant arguments are symbols, and the expression to record for each symbol.

    Of an argument that depends on `unbound_symbols`, the largest parts that do not are replaced instead.
    """
    roots, unbound_nodes = collect_expressions(observation_model), set(unbound_symbols)
    parts = list(roots)
    for node in sort_topologically(roots):
        if not unbound_nodes.isdisjoint(node.args):
            unbound_nodes.add(node)
            parts += node.args
    arguments = dict.fromkeys(node for node in parts if node.op != "constant" and node not in unbound_nodes)
    symbols = {argument: make_symbol(f"<argument {index}>", argument.kind) for index, argument in enumerate(arguments)}
    symbolic_model = rewrite_expressions(observation_model, lambda nodes: substitute_nodes(nodes, symbols))
    recorded = {symbol: argument for argument, symbol in symbols.items()}
    if observation_model.carried_state is not None:
        recorded[PREVIOUS] = PREVIOUS
    return symbolic_model, recorded


class BoundObservationModel:
    """An observation model whose arguments are bound to their values on a set of rows."""

    def __init__(self, model: ObservationModel, bindings: _Bindings, shape: tuple[int, ...]) -> None:
        self.model, self._bindings, self._shape = model, bindings, shape

    def evaluate(self, expression: Value) -> FloatArray:
        """Evaluate an expression of `self.model` on every row. The result is read-only."""
        return np.broadcast_to(evaluate_graph([convert_to_expr(expression)], self._bindings)[0], self._shape)

    def evaluate_compactly(self, expression: Value) -> FloatArray:
        """As `evaluate`, but a result that depends on no array has a single element."""
        return np.atleast_2d(evaluate_graph([convert_to_expr(expression)], self._bindings)[0])

    def draw_observations(self, rng: np.random.Generator) -> FloatArray:
        return self.model.draw_observations(self.evaluate, rng)

    def log_tail_probabilities(self, is_censored: bool) -> tuple[FloatArray, FloatArray]:
        return self.model.log_tail_probabilities(self.evaluate, is_censored)


class ModelEvaluator:
    """The compiled model on one event table. A sample index is an index into `event_table.rows`.

    Where an observation model uses one of `unbound_symbols`, its value is an argument of `bind_arguments`.
    """

    def __init__(
        self,
        event_table: EventTable,
        tolerance: float = DEFAULT_TOLERANCE,
        workers: WorkerPool | None = None,
        lane_count: int = LANE_COUNT,
        unbound_symbols: frozenset[Expr] = frozenset(),
    ) -> None:
        self._lane_count, self._unbound_symbols = lane_count, unbound_symbols
        self.event_table, self._tolerance, self._workers = event_table, tolerance, workers
        self.observation_models = event_table.model.observation_models
        self.samples_by_endpoint = [
            np.flatnonzero(event_table.endpoint == endpoint) for endpoint in range(len(self.observation_models))
        ]
        self._kernel = self._compile_kernel(event_table, is_resumable=False)

    def _compile_kernel(self, event_table: EventTable, is_resumable: bool) -> SubjectKernel:
        return compile_subject_kernel(
            event_table,
            lambda model, _: list(_replace_arguments_with_symbols(model, self._unbound_symbols)[1].values()),
            with_likelihood=False,
            lane_count=self._lane_count,
            is_resumable=is_resumable,
        )

    def start_resumable_run(self, event_table: EventTable, kernel_inputs: FloatArray) -> ResumableRun:
        """Return a run that records what `compute_arguments` does, for some subjects of this evaluator's table."""
        return ResumableRun(self._compile_kernel(event_table, is_resumable=True), kernel_inputs, self._tolerance)

    def create_variant(
        self, event_table: EventTable, lane_count: int | None = None, unbound_symbols: frozenset[Expr] | None = None
    ) -> ModelEvaluator:
        """Return an evaluator of `event_table`, with this one's options where the arguments are None."""
        symbols = self._unbound_symbols if unbound_symbols is None else unbound_symbols
        return ModelEvaluator(event_table, self._tolerance, self._workers, lane_count or self._lane_count, symbols)

    @cached_property
    def parameterisation(self) -> Parameterisation:
        return Parameterisation(self.event_table)

    def compute_arguments(self, kernel_inputs: FloatArray) -> FloatArray:
        """Map (subjects, inputs, draws) to the observation models' arguments, as (samples, arguments, draws).

        They are NaN for a subject on which the solver failed.
        """
        return self._kernel.run_subjects(kernel_inputs, tolerance=self._tolerance, workers=self._workers).recorded

    def compute_arguments_at_effects(self, effects: FloatArray) -> FloatArray:
        """As `compute_arguments`, from (subjects, effects, draws) random effects on the normal scale."""
        return self.compute_arguments(self.compute_kernel_inputs(effects))

    def compute_kernel_inputs(self, effects: FloatArray) -> FloatArray:
        """Map (subjects, effects, draws) random effects to (subjects, inputs, draws), at the model's values.

        In a mixture, the effects are followed by the index of the class; see `append_classes`.
        """
        parameterisation = self.parameterisation
        typical_inputs = parameterisation.compute_typical_inputs(parameterisation.initial_theta)
        kernel_inputs = np.empty((len(effects), len(typical_inputs), effects.shape[-1]))
        kernel_inputs[:] = typical_inputs[:, None]
        for effect, input_index in enumerate(parameterisation.input_indices[: parameterisation.effect_count]):
            kernel_inputs[:, input_index] += effects[:, effect]
        if (class_input := self.event_table.class_input) is not None:
            kernel_inputs[:, class_input] = effects[:, parameterisation.effect_count]
        return kernel_inputs

    def bind_arguments(
        self,
        arguments: FloatArray,
        endpoint: int,
        sample_indices: IntArray | None = None,
        with_data: bool = False,
        unbound: Mapping[Expr, FloatArray | float] | None = None,
    ) -> BoundObservationModel:
        """Bind an endpoint's observation model at `sample_indices`, by default at every row of `arguments`.

        The draws axis of `arguments` is optional. `with_data` also binds the rows' DV, CENS and LIMIT.
        """
        symbolic_model, symbols = _replace_arguments_with_symbols(
            self.observation_models[endpoint], self._unbound_symbols
        )
        selected = arguments
        if sample_indices is not None and not np.array_equal(sample_indices, np.arange(len(arguments))):
            selected = arguments.take(sample_indices, axis=0)
        bindings: _Bindings = {symbol: selected[:, k] for k, symbol in enumerate(symbols)}
        bindings |= {SD_FLOOR: 0.0, DV: 1.0, **(unbound or {})}
        if with_data:
            dataset = self.event_table.dataset
            rows = self.event_table.rows[sample_indices].reshape(-1, *[1] * (arguments.ndim - 2))
            bindings |= {DV: dataset.dv[rows], CENSORED: dataset.censored[rows], LIMIT: dataset.limit[rows]}
        return BoundObservationModel(symbolic_model, bindings, (len(selected), *arguments.shape[2:]))

    def iterate_sample_groups(self, arguments: FloatArray) -> Iterator[tuple[IntArray, bool, BoundObservationModel]]:
        """Yield (sample indices, is censored, model bound with the data) per endpoint and censoring status."""
        censored_mask = self.event_table.dataset.censored[self.event_table.rows] != 0
        for endpoint, is_censored in self.event_table.features.sample_types:
            endpoint_samples = self.samples_by_endpoint[endpoint]
            indices = endpoint_samples[censored_mask[endpoint_samples] == is_censored]
            yield indices, is_censored, self.bind_arguments(arguments, endpoint, indices, with_data=True)

    def compute_predictions(self, arguments: FloatArray) -> FloatArray:
        """Map (samples, arguments, ...) to (samples, ...)."""
        predictions = np.empty((len(arguments), *arguments.shape[2:]))
        for endpoint, _ in self.event_table.features.sample_types:
            sample_indices = self.samples_by_endpoint[endpoint]
            bound = self.bind_arguments(arguments, endpoint, sample_indices)
            predictions[sample_indices] = bound.evaluate(bound.model.prediction)
        return predictions

    def compute_population_predictions(self) -> FloatArray:
        """Return PRED: each sample's prediction with every random effect at 0, averaged over a mixture's classes."""
        table, class_count = self.event_table, len(self.event_table.model.class_models)
        effects = np.zeros((len(table.dataset.ids), self.parameterisation.effect_count + 1, class_count))
        effects[:, -1] = np.arange(class_count)
        predictions = self.compute_predictions(self.compute_arguments_at_effects(effects))
        if table.model.mixture is None:
            return predictions[:, 0]
        return ClassProbabilities(table).average_classes(predictions, table.dataset.subject[table.rows])


def append_classes(effects: FloatArray, classes: IntArray | None) -> FloatArray:
    """Return `effects` (subjects, effects), followed by a column of `classes` if the model has them."""
    return effects if classes is None else np.column_stack([effects, classes])
