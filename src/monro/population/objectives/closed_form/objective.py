"""The exact marginal log-likelihood and its derivatives, where they have a closed form."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from monro.compiler import Expr, get_current_target
from monro.optimisation.arrays import Array, IntArray, make_symmetric
from monro.optimisation.objective import Comparison, ComparisonMode, Derivatives, Evaluation, Request
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.closed_form.batch_scoring import advance_starts, choose_cutoffs
from monro.population.objectives.closed_form.equal_designs import merge_equal_designs
from monro.population.objectives.closed_form.evaluator import Evaluator
from monro.population.objectives.closed_form.least_squares import LeastSquaresSearch
from monro.population.objectives.closed_form.reduction import Design, compile_reduction, find_design, reduce_table
from monro.population.objectives.closed_form.row_model import (
    RESPONSE,
    find_log_scale_rows,
    find_row_model,
    read_columns,
)
from monro.population.objectives.closed_form.table import LaneTable, arrange_rows
from monro.population.objectives.protocol import Conditionals, NumericalError
from monro.population.problem.problem import LikelihoodSettings, Problem

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class ClosedFormState(NamedTuple):
    """The last evaluation, which the next stage of a fit often requests again."""

    theta: Array
    evaluation: Evaluation | None = None


class ClosedFormObjective:
    """The `DeterministicObjective` of a `problem` that has a `RowModel`. Nothing in `settings` affects it."""

    def __init__(self, problem: Problem, subjects: IntArray, settings: LikelihoodSettings) -> None:
        self.problem, self.subjects, self.settings = problem, subjects, settings
        self._parameterisation = parameterisation = problem.parameterisation
        self.coordinates, event_table = parameterisation.coordinates, problem.event_table
        with problem.compilation.measure_block():
            model = find_row_model(problem)
            assert model is not None
            design = find_design(model)
        self._entries = np.array(parameterisation.list_lower_entries()).T.copy()
        values, dataset = read_columns(problem), event_table.dataset
        # The part of each subject's log-likelihood that no parameter changes.
        self._constants = -_LOG_ROOT_TWO_PI * problem.observation_counts[subjects]
        if (rows := find_log_scale_rows(event_table)).size:
            self._constants -= np.bincount(dataset.subject[rows], values[RESPONSE][rows], len(dataset.ids))[subjects]
        values |= zip(
            model.inputs, parameterisation.compute_typical_inputs(parameterisation.initial_theta), strict=False
        )
        self._design: Design | None = None
        self._model, self._unweighted_constants = model, self._constants.copy()
        self._unreduced_table: LaneTable | None = None
        if design and (result := design.compute_columns(values, event_table.rows)):
            self._design, (columns, weights), rows = design, result, event_table.rows
            if weights.ndim:
                self._constants -= np.bincount(dataset.subject[rows], np.log(weights[rows]), len(dataset.ids))[subjects]
            else:
                self._constants -= math.log(weights) * problem.observation_counts[subjects]
            self._by_subject, self._pooled = self._reduce_rows(design, columns)
        else:
            self._use_unreduced_rows(values)
        self._map_coordinates()

    def _use_unreduced_rows(self, values: Mapping[Expr, Array]) -> None:
        columns = [values[symbol] for symbol in self._model.columns[1:]]
        if self._unreduced_table:
            self._unreduced_table.fill_columns(columns)
            return
        self._unreduced_table = arrange_rows(columns, self.problem.event_table, self.subjects)
        self._design, self._constants = None, self._unweighted_constants
        self._by_subject = self._pooled = Evaluator(self.problem, self._model, self._entries, self._unreduced_table)

    def reload_covariates(self, theta: Array, state: ClosedFormState) -> ClosedFormState:
        """Rows that change at every evaluation are not worth reducing."""
        was_reduced = self._design is not None
        self._use_unreduced_rows(read_columns(self.problem))
        if was_reduced:
            self._map_coordinates()
        return ClosedFormState(theta)

    def _reduce_rows(self, design: Design, columns: list[Array]) -> tuple[Evaluator, Evaluator]:
        """Return an evaluator for each subject's results, and one for their sums."""
        with self.problem.compilation.measure_block():
            kernel = compile_reduction(get_current_target())
        table, stratum_count = arrange_rows(columns, self.problem.event_table, self.subjects), len(design.scales)
        counts, strata = table.values[:2]
        strata[counts == 0] = -1
        if stratum_count * (len(columns) - 1) * len(table.units) < len(counts):
            table = reduce_table(kernel, table, stratum_count, len(columns) - 1)
        effect_count = len(design.model.slopes)
        pooled = merge_equal_designs(kernel, reduce_table(kernel, table, stratum_count, effect_count), effect_count)
        create_evaluator = partial(Evaluator, self.problem, design.model, self._entries)
        return create_evaluator(table), create_evaluator(pooled)

    def _map_coordinates(self) -> None:
        """Relate the kernel's coordinates to the moment coordinates, which have both triangles of the covariance."""
        parameterisation, evaluator = self._parameterisation, self._by_subject
        rows, columns = parameterisation.entry_rows, parameterisation.entry_columns
        lower, first_entry = parameterisation.lower_entries, len(evaluator.coordinate_inputs)
        self._moment_indices = np.concatenate([evaluator.coordinate_inputs, parameterisation.active_count + lower])
        self._multiplicities = np.ones((evaluator.coordinate_count, 1))
        self._multiplicities[first_entry:, 0] += (rows > columns)[lower]
        self._entry_coordinates = np.empty(len(rows), np.int64)
        for entries in (lower, parameterisation.upper_entries):
            self._entry_coordinates[entries] = np.arange(first_entry, evaluator.coordinate_count)

    def _convert_point(self, theta: Array) -> tuple[Array, Array]:
        return self._parameterisation.compute_typical_inputs(theta), self._parameterisation.compute_covariance_factor(
            theta
        )

    def _add_constants(self, log_likelihoods: Array) -> Array:
        return np.where(np.isfinite(log_likelihoods), log_likelihoods + self._constants, -np.inf)

    def init(self, theta: Array, key: RandomKey, warm_start: ClosedFormState | None = None) -> ClosedFormState:
        return ClosedFormState(theta)

    def evaluate(
        self, theta: Array, state: ClosedFormState, request: Request, key: RandomKey
    ) -> tuple[Evaluation, ClosedFormState]:
        evaluation = state.evaluation if (theta == state.theta).all() else None
        if evaluation is None or (request.order != "value" and evaluation.derivatives is None):
            if request.order == "value":
                evaluation = Evaluation(
                    self._add_constants(self._by_subject.compute_values(*self._convert_point(theta)))
                )
            else:
                evaluation = self._evaluate_derivatives(theta)
        return evaluation, ClosedFormState(theta.copy(), evaluation)

    def _evaluate_derivatives(self, theta: Array) -> Evaluation:
        parameterisation = self._parameterisation
        totals, log_likelihoods, scores = self._by_subject.compute_derivatives(*self._convert_point(theta))
        moment_jacobian = parameterisation.compute_jacobian(theta)
        jacobian = moment_jacobian[self._moment_indices] * self._multiplicities
        scoring, observed = make_symmetric(jacobian.T @ totals.information @ jacobian)
        moment_score = np.zeros(parameterisation.moment_count)
        moment_score[parameterisation.active_count :] = totals.score[self._entry_coordinates]
        correction = parameterisation.compute_hessian_correction(theta, moment_jacobian, moment_score)
        if correction is not None:
            observed -= correction
        derivatives = Derivatives(scores @ jacobian, scoring, correction, observed)
        return Evaluation(self._add_constants(log_likelihoods), derivatives)

    def compare_points(
        self, theta: Array, points: Array, state: ClosedFormState, mode: ComparisonMode, key: RandomKey
    ) -> Comparison:
        totals = self._pooled.compute_total_values(*self._convert_point(np.concatenate([theta[None], points])))
        deviances = np.where(np.isfinite(totals), -2 * totals, np.inf)
        return Comparison.from_exact_changes(deviances[1:] - deviances[0])

    def compute_conditionals(self, theta: Array, state: ClosedFormState) -> Conditionals:
        means, covariances, input_information = self._by_subject.compute_conditionals(*self._convert_point(theta))
        return Conditionals(means, means, covariances, input_information)

    def verify_state(self, theta: Array, state: ClosedFormState) -> tuple[NumericalError, ClosedFormState | None]:
        return NumericalError(), None

    @cached_property
    def _search(self) -> LeastSquaresSearch:
        return LeastSquaresSearch(self.problem, self._pooled, self._design, len(self.subjects))

    @property
    def has_single_maximum(self) -> bool:
        """No structure proves it: even a balanced random-intercept model can have two. So it is what a search finds."""
        return len(self.find_maxima()) == 1

    def find_maxima(self) -> list[Array]:
        """Return the theta of each maximum of a regression, best first; or none, if that takes the general search."""
        return self._search.maxima

    def improve_start(self, theta: Array) -> Array:
        return choose_cutoffs(self.problem, self._pooled, self._search.solve_coefficients(theta))

    def advance_starts(self, starts: Array) -> Array:
        """Return the distinct thetas that `starts` lead to, best first."""
        return advance_starts(self.problem, self._pooled, starts)
