"""The `DeterministicObjective` of adaptive quadrature."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

import numpy as np

from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, IntArray
from monro.optimisation.coordinates import Coordinates
from monro.optimisation.objective import Comparison, ComparisonMode, Derivatives, Evaluation, Request
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.protocol import Conditionals, NumericalError
from monro.population.objectives.quadrature.derivatives import ChainRule
from monro.population.objectives.quadrature.integrator import Integrals, Integrator, Nodes
from monro.population.objectives.quadrature.start import run_newton_start
from monro.population.objectives.quadrature.verification import verify_integrals
from monro.population.problem.problem import LikelihoodSettings, Problem

_ORDERS: dict[str, Literal[0, 1, 2]] = {"value": 0, "score": 1, "information": 2}
# The squared last step, in conditional SDs, towards a mode that is reported.
_MODE_TOLERANCE = 2e-4


@frozen_dataclass(eq=False)
class _Result:
    """Integrals up to `order`, kept because successive stages ask for the same point."""

    integrator: Integrator
    theta: Array
    order: int
    integrals: Integrals
    evaluation: Evaluation | None = None


@frozen_dataclass(eq=False)
class QuadratureState:
    nodes: Nodes
    last_result: _Result | None = None


class QuadratureObjective:
    """The exact log-likelihood of `subjects`, to the accuracy that `verify_state` measures."""

    def __init__(self, problem: Problem, subjects: IntArray, settings: LikelihoodSettings) -> None:
        self.problem, self.subjects, self.settings = problem, subjects, settings
        self._integrator = Integrator(problem, settings)
        # The work of `improve_start`, which `init` takes over.
        self._start: _Result | None = None

    @property
    def coordinates(self) -> Coordinates:
        return self.problem.parameterisation.coordinates

    @property
    def has_single_maximum(self) -> bool:
        return self._integrator.integrand.is_log_concave

    def improve_start(self, theta: Array) -> Array:
        if not self.has_single_maximum:
            return theta
        theta, integrals = run_newton_start(self._integrator, theta, self.subjects)
        self._start = _Result(self._integrator, theta, 2, integrals)
        return theta

    def init(self, theta: Array, key: RandomKey, warm_start: QuadratureState | None = None) -> QuadratureState:
        if warm_start:
            return warm_start
        if self._start and np.array_equal(self._start.theta, theta):
            return QuadratureState(self._start.integrals.nodes, self._start)
        return QuadratureState(self._integrator.create_nodes(theta, self.subjects))

    def reload_covariates(self, theta: Array, state: QuadratureState) -> QuadratureState:
        self._integrator.integrand.reload_covariates()
        self._start = None
        return QuadratureState(state.nodes)

    def evaluate(
        self, theta: Array, state: QuadratureState, request: Request, key: RandomKey
    ) -> tuple[Evaluation, QuadratureState]:
        result = self._compute_result(theta, state, _ORDERS[request.order])
        assert result.evaluation is not None
        # A point that will be rejected must not cost the subjects their nodes.
        is_feasible = np.isfinite(result.evaluation.deviance)
        return result.evaluation, QuadratureState(result.integrals.nodes if is_feasible else state.nodes, result)

    def _compute_result(self, theta: Array, state: QuadratureState, order: Literal[0, 1, 2]) -> _Result:
        integrator, result = self._integrator, state.last_result
        if not (result and result.integrator is integrator and result.order >= order and (result.theta == theta).all()):
            integrals = integrator.integrate_subjects(theta[None], state.nodes, order)
            result = _Result(integrator, theta.copy(), order, integrals)
        if result.evaluation:
            return result
        integrals, derivatives = result.integrals, None
        if result.order:
            chain_rule = ChainRule(self.problem, theta, integrals)
            nodes, swept = integrator.linearise_subjects(integrals.nodes)
            derivatives = Derivatives(
                chain_rule.compute_subject_scores(),
                chain_rule.compute_scoring_information(nodes, swept),
                chain_rule.hessian_correction,
                chain_rule.compute_observed_information() if result.order == 2 else None,
            )
            integrals = integrals._replace(nodes=nodes)
        return replace(result, integrals=integrals, evaluation=Evaluation(integrals.log_likelihoods[:, 0], derivatives))

    def compare_points(
        self, theta: Array, points: Array, state: QuadratureState, mode: ComparisonMode, key: RandomKey
    ) -> Comparison:
        # The reference is integrated again, so that its nodes and their error are those of the other points.
        values = self._integrator.integrate_subjects(np.concatenate([theta[None], points]), state.nodes).log_likelihoods
        return Comparison.from_exact_changes(2 * (values[:, :1] - values[:, 1:]).sum(axis=0), values.T)

    def compute_conditionals(self, theta: Array, state: QuadratureState) -> Conditionals:
        nodes, factor = state.nodes, state.nodes.factor
        modes = self._integrator.search_modes(nodes, nodes.means[:, None], _MODE_TOLERANCE)[0][:, 0]
        # LAPACK takes 0.2 microseconds for each matrix, even of one element.
        if len(factor) == 1:
            covariances = factor * factor / nodes.precisions
        else:
            covariances = factor @ np.linalg.inv(nodes.precisions) @ factor.T
        information = (
            nodes if nodes.gauss_newton.any() else self._integrator.linearise_subjects(nodes)[0]
        ).gauss_newton.diagonal()
        return Conditionals(modes @ factor.T, nodes.means @ factor.T, covariances, information)

    def verify_state(self, theta: Array, state: QuadratureState) -> tuple[NumericalError, QuadratureState | None]:
        result = self._compute_result(theta, state, 2)
        assert result.evaluation is not None
        assert result.evaluation.derivatives is not None
        information = result.evaluation.derivatives.scoring_information
        error, nodes = verify_integrals(self._integrator, theta, result.integrals, information)
        return error, QuadratureState(nodes) if nodes else None
