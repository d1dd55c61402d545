"""Evaluates the inner objective at each leaf's nodes, and repeats that until they suit its conditional distribution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, Protocol

import numpy as np

from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, IntArray
from monro.optimisation.objective import Derivatives, Evaluation, Request, S
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.groups.conditional import ConditionalProblem
from monro.population.objectives.groups.integration import GroupIntegral, LeafLikelihoods, Nodes
from monro.population.objectives.groups.placement import (
    backtrack_nodes,
    find_overshoots,
    is_quadratic,
    limit_move,
    measure_mismatch,
    place_nodes,
)
from monro.population.objectives.groups.rules import SMALLEST_RULE_SIZE, get_rule
from monro.population.objectives.groups.tree import GroupTree
from monro.population.objectives.protocol import PopulationObjective
from monro.population.problem.problem import LikelihoodSettings

SCORE = Request("score")
# The limits on passes over the nodes at one theta, and on those with a likelihood of zero. After the last of these
# many, the nodes move halfway, since they may oscillate.
_MAX_PASSES, _MAX_INFEASIBLE_PASSES, _UNDAMPED_PASSES = 30, 5, 4
# How far nodes may be from their targets, in SDs: for a rough or noisy value, for others, and for the information.
ROUGH_MISMATCH, _MISMATCH, _INFORMATION_MISMATCH = 0.5, 0.15, 0.01
_NOISY_INFORMATION_MISMATCH = 0.08
# The least SD of the nodes, as a fraction of the standard error of a leaf's shift, without and with Monte Carlo noise.
_MIN_NODE_SD, _MIN_NOISY_NODE_SD = 0.02, 0.2


class ConditionalRoute(Protocol[S]):
    """What the solver needs of the `Route` of `ConditionalProblem.inner`."""

    def create_objective(self, subjects: IntArray, settings: LikelihoodSettings) -> PopulationObjective[S]: ...

    def discard_objectives(self) -> None: ...

    def follow_covariates(
        self, objective: PopulationObjective[S], theta: Array, state: S, input_changes: Array, key: RandomKey
    ) -> tuple[PopulationObjective[S], S]: ...


@frozen_dataclass(eq=False)
class Solution:
    """One pass over the nodes."""

    theta: Array
    settings: LikelihoodSettings
    integral: GroupIntegral
    at_nodes: Sequence[Evaluation]
    # Whether the information at the nodes has `GroupIntegral.node_weights`, and not the rule's own.
    is_weighted: bool
    min_variances: Array
    # Where the nodes should be, and their `measure_mismatch` from there; 0 if that does not matter.
    target: Nodes
    mismatch: float

    @property
    def is_noisy(self) -> bool:
        return self.at_nodes[0].mc_error is not None

    @property
    def is_adapted(self) -> bool:
        return self.mismatch < 2 * ROUGH_MISMATCH

    @property
    def derivatives(self) -> list[Derivatives]:
        return _list_derivatives(self.at_nodes)


@frozen_dataclass(eq=False)
class GroupState(Generic[S]):
    """`inner` is the inner objective's state at the leaves' `shifts`."""

    inner: S
    shifts: Array
    rule_size: int = SMALLEST_RULE_SIZE
    solution: Solution | None = None
    # Whether `solution` is that of `inner` and `rule_size`, so that a deterministic objective need not repeat it.
    is_current: bool = False


class GroupSolver(Generic[S]):
    """No method changes a state that it is given."""

    def __init__(
        self,
        conditional: ConditionalProblem,
        route: ConditionalRoute[S],
        subjects: IntArray,
        settings: LikelihoodSettings,
    ) -> None:
        self.conditional, self.subjects, self.settings, self._route = conditional, subjects, settings, route
        self.tree = GroupTree(conditional.levels, subjects)
        self._inner = self.create_unshifted()

    def create_unshifted(self) -> PopulationObjective[S]:
        """Return the inner objective with every group effect at 0. It is valid until another shift is used."""
        self.conditional.write_shifts(
            self.subjects, np.zeros((len(self.subjects), len(self.conditional.shift_indices)))
        )
        self._route.discard_objectives()
        return self._route.create_objective(self.subjects, self.settings)

    def wrap_state(self, inner: S) -> GroupState[S]:
        """Return the state that begins with one of `create_unshifted`."""
        return GroupState(inner, np.zeros((len(self.tree.leaves.sizes), len(self.conditional.shift_indices))))

    def move_inner(
        self, theta: Array, state: GroupState[S], key: RandomKey, shifts: Array | None = None
    ) -> tuple[PopulationObjective[S], Array, S]:
        """Return the inner objective, theta and a copy of its state at `shifts`, by default those of `state`."""
        shifts, leaf_indices = state.shifts if shifts is None else shifts, self.tree.leaves.indices
        self.conditional.write_shifts(self.subjects, shifts[leaf_indices])
        changes = self.conditional.convert_to_inputs((shifts - state.shifts)[leaf_indices])
        inner_theta = self.conditional.convert_to_inner(theta)
        objective, inner = self._route.follow_covariates(self._inner, inner_theta, state.inner, changes, key)
        return objective, inner_theta, inner

    def predict_nodes(self, theta: Array, state: GroupState[S]) -> Nodes:
        """Return where the nodes should be at `theta`, if the last solution's scores are linear in the shifts."""
        rule, loadings = get_rule(state.rule_size, state.shifts.shape[1]), self.conditional.compute_loadings(theta)
        if (last := state.solution) is None:
            sds = np.sqrt(sum((loading**2).sum(axis=1) for loading in loadings))
            return Nodes(rule, state.shifts, np.diag(sds) / np.sqrt(self.tree.leaves.sizes)[:, None, None])
        step = self.conditional.convert_to_inner(theta) - self.conditional.convert_to_inner(last.theta)
        before, after = (
            place_nodes(rule, normal.means[:, :, 0], normal.covariances, last.min_variances)
            for normal in (last.integral.normal, last.integral.leaves.solve_tree(self.tree, loadings, step))
        )
        # The conditional moments keep their offset from the normal approximation's, in its SDs.
        transform = after.factors @ np.linalg.inv(before.factors)
        centres = after.centres + (transform @ (last.target.centres - before.centres)[:, :, None])[:, :, 0]
        return limit_move(last.integral.leaves.nodes, Nodes(rule, centres, transform @ last.target.factors), loadings)

    def get_solution(self, theta: Array, state: GroupState[S]) -> Solution | None:
        """Return the solution of `state` if it is current, and is that of `theta` and these settings."""
        last = state.solution
        is_valid = last and state.is_current and last.settings == self.settings and (last.theta == theta).all()
        return last if is_valid else None

    def solve_groups(
        self, theta: Array, state: GroupState[S], request: Request, key: RandomKey, tolerance: float = _MISMATCH
    ) -> GroupState[S] | None:
        """Return the state with nodes adapted to `theta`, or None if the likelihood is 0."""
        is_information = request.order == "information"
        tolerance = _INFORMATION_MISMATCH if is_information else tolerance
        if (last := self.get_solution(theta, state)) and not last.is_noisy:
            is_complete = not is_information or last.derivatives[0].observed_information is not None
            if is_complete and last.mismatch < tolerance:
                return state
        is_weighted = is_information and state.rule_size > SMALLEST_RULE_SIZE
        if reduction := request.noise_reduction:
            # Draws at other shifts cannot be reused, and every node must take the same replicates, whatever its weight.
            reduction = replace(reduction, max_offsets=None, is_near_maximum=reduction.is_near_maximum > is_weighted)
        loadings, nodes = self.conditional.compute_loadings(theta), self.predict_nodes(theta, state)
        previous, solved, infeasible_count = None, None, 0
        for index in range(_MAX_PASSES):
            weights = state.solution.integral.node_weights if is_weighted and state.solution else None
            request = replace(request, noise_reduction=reduction)
            leaves, at_nodes, inner = self.run_pass(theta, state, nodes, request, key, weights)
            is_feasible = np.isfinite(leaves.values).all(axis=1) & np.isfinite(leaves.scores).all(axis=(1, 2))
            is_rejected = np.logical_or(~is_feasible, find_overshoots(previous, leaves) if previous else False)
            if (infeasible_count := infeasible_count + (not is_feasible.all())) == _MAX_INFEASIBLE_PASSES:
                break
            if is_rejected.any():
                nodes = backtrack_nodes(nodes, state.shifts, is_rejected)
                continue
            solution = self._build_solution(theta, GroupIntegral(self.tree, loadings, leaves), at_nodes, is_weighted)
            if solution.is_noisy:
                # One more pass removes a poor prediction. What is left after it may be noise.
                tolerance = _NOISY_INFORMATION_MISMATCH if is_information and not index else ROUGH_MISMATCH
            is_done = solution.mismatch < tolerance
            if not (is_done or is_information) and (is_done := is_quadratic(leaves, solution.target)):
                solution = replace(solution, mismatch=2 * _INFORMATION_MISMATCH)
            state = solved = GroupState(inner, nodes.centres, state.rule_size, solution, is_current=True)
            if is_done:
                break
            previous, reduction = leaves, reduction and replace(reduction, factor=1.0)
            nodes = limit_move(nodes, solution.target, loadings, 1 if index < _UNDAMPED_PASSES else 0.5)
        return solved

    def run_pass(
        self,
        theta: Array,
        state: GroupState[S],
        nodes: Nodes,
        request: Request,
        key: RandomKey,
        weights: Array | None = None,
    ) -> tuple[LeafLikelihoods, list[Evaluation], S]:
        """Evaluate every node with the same random numbers. Also return the inner state at the centre.

        `weights` (leaves, nodes) multiply the leaves' information.
        """
        at_nodes, centre = [], state.inner
        for node, shifts in enumerate(nodes.compute_shifts().swapaxes(0, 1)):
            objective, inner_theta, inner = self.move_inner(theta, state, key, shifts)
            if weights is not None:
                request = replace(request, unit_weights=np.maximum(weights[self.tree.leaves.indices, node], 0))
            evaluation, inner = objective.evaluate(inner_theta, inner, request, key)
            at_nodes.append(evaluation)
            centre = inner if node == nodes.rule.centre_index else centre
        values = self.sum_by_leaf([x.log_likelihoods for x in at_nodes])
        scores = self.sum_by_leaf([x.scores for x in _list_derivatives(at_nodes)])
        return LeafLikelihoods(nodes, values, scores, self.conditional.shift_indices), at_nodes, centre

    def sum_by_leaf(self, at_nodes: Sequence[Array]) -> Array:
        """Map an array (subjects, ...) for each node to (leaves, nodes, ...)."""
        return self.tree.leaves.sum_members(np.stack(at_nodes, axis=1))

    def _build_solution(
        self, theta: Array, integral: GroupIntegral, at_nodes: Sequence[Evaluation], is_weighted: bool
    ) -> Solution:
        nodes, indices, sizes = integral.leaves.nodes, self.conditional.shift_indices, self.tree.leaves.sizes
        coordinates, centre = self._inner.coordinates, _list_derivatives(at_nodes)[nodes.rule.centre_index]
        information = np.outer(sizes / sizes.sum(), centre.scoring_information.diagonal()[indices])
        scales = np.where(coordinates.is_bounded, 1, coordinates.magnitudes)[indices]
        min_sd = _MIN_NOISY_NODE_SD if at_nodes[0].mc_error else _MIN_NODE_SD
        min_variances = min_sd**2 / np.fmax(information, scales**-2.0)
        target = place_nodes(nodes.rule, integral.normal.means[:, :, 0], integral.normal.covariances, min_variances)
        # From further away, the conditional moments would rest on extrapolation.
        if measure_mismatch(nodes, target) < 2 * ROUGH_MISMATCH:
            target = place_nodes(nodes.rule, *integral.compute_shift_moments(-1), min_variances)
        mismatch = measure_mismatch(nodes, target)
        return Solution(theta.copy(), self.settings, integral, at_nodes, is_weighted, min_variances, target, mismatch)


def _list_derivatives(evaluations: Sequence[Evaluation]) -> list[Derivatives]:
    return [evaluation.derivatives for evaluation in evaluations if evaluation.derivatives]
