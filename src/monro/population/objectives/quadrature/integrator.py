"""Runs the quadrature kernels on a set of subjects. The symbols are those of the module `kernels`."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from monro.compiler import KernelArgument, get_current_target
from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, IntArray
from monro.population.objectives.quadrature.event_integrand import EventIntegrand
from monro.population.objectives.quadrature.integrand import Integrand, IntegrandFunction
from monro.population.objectives.quadrature.kernels import (
    compile_quadrature_kernels,
    count_score_rows,
    count_workspace_floats,
)
from monro.population.objectives.quadrature.row_integrand import RowIntegrand
from monro.population.objectives.quadrature.rules import build_rules
from monro.population.objectives.quadrature.selection import has_independent_rows
from monro.population.problem.problem import LikelihoodSettings, Problem

# Sums over subjects are formed in at most this many groups, which are the items that threads share.
_MAX_GROUP_COUNT = 64


@frozen_dataclass(eq=False)
class Nodes:
    """Where each subject's nodes are at one theta."""

    subjects: IntArray
    levels: IntArray
    # Further integrals at this theta keep the axes of u.
    theta: Array | None
    # The kernel's inputs for a subject whose effects are zero.
    inputs: Array
    # L and its inverse.
    factor: Array
    inverse_factor: Array
    # (subjects, d + d * d): m, then the precision of u.
    posteriors: Array
    # (subjects, d, n): the effects' rows of the last Gauss-Newton matrix, by which m follows the other inputs.
    gauss_newton_rows: Array
    # (n, n): the sum of those matrices.
    gauss_newton: Array

    @property
    def means(self) -> Array:
        return self.posteriors[:, : len(self.factor)]

    @property
    def precisions(self) -> Array:
        return self.posteriors[:, len(self.factor) :].reshape(len(self.subjects), *self.factor.shape)

    def select_units(self, units: IntArray, levels: IntArray, posteriors: Array) -> Nodes:
        """Return the nodes of `units`, with their elements of other `levels` and `posteriors`."""
        geometry = self.theta, self.inputs, self.factor, self.inverse_factor, posteriors.take(units, axis=0)
        rows = self.gauss_newton_rows.take(units, axis=0)
        return Nodes(self.subjects[units], levels[units], *geometry, rows, self.gauss_newton)


class Integrals(NamedTuple):
    # At the last point.
    nodes: Nodes
    log_likelihoods: Array  # (subjects, points)
    # From the order 1: (subjects, m); see `count_score_rows`.
    scores: Array
    # At the order 2: (m, m), minus the sum of the scores' conditional covariance and the conditional mean Hessian.
    information: Array


class Integrator:
    """The integrals of the subjects of `problem`."""

    def __init__(self, problem: Problem, settings: LikelihoodSettings) -> None:
        self.problem, self._parameterisation = problem, problem.parameterisation
        self._d, self._n = self._parameterisation.effect_count, self._parameterisation.active_count
        is_row_wise = has_independent_rows(problem.event_table)
        self.integrand: Integrand = RowIntegrand(problem) if is_row_wise else EventIntegrand(problem)
        with problem.compilation.measure_block():
            self.rules, kernels = build_rules(self._d), compile_quadrature_kernels(self._d, get_current_target())
        arguments: dict[str, KernelArgument] = {
            "active_count": self._n,
            "input_count": problem.event_table.input_count,
            "data": self.integrand.data,
            "settings": np.array([settings.ode_tolerance, *settings.sd_floor * problem.typical_magnitudes]),
        }
        self._kernels = {name: kernel.bind_arguments(**arguments) for name, kernel in kernels.items()}
        rules = {"block_starts": self.rules.block_starts, "rules": self.rules.blocks}
        self._kernels["integrate"] = self._kernels["integrate"].bind_arguments(**rules)
        self._block_counts = np.diff(self.rules.block_starts)
        self._identity = np.eye(self._d)
        self._is_lower = np.tri(count_score_rows(self._d, self._n), dtype=bool)

    def create_nodes(self, theta: Array, subjects: IntArray) -> Nodes:
        """Return the smallest rule, ready for a first integral at `theta`."""
        d, n, count = self._d, self._n, len(subjects)
        nodes = Nodes(
            np.asarray(subjects, np.int64),
            np.zeros(count, np.int64),
            None,
            self._parameterisation.compute_typical_inputs(theta),
            *self._factorise_covariance(theta),
            np.concatenate([np.zeros(d), self._identity.ravel()])[None].repeat(count, axis=0),
            np.zeros((count, d, n)),
            np.zeros((n, n)),
        )
        # Several axes can be oriented only once the posteriors are known.
        return replace(self.integrate_subjects(theta[None], nodes).nodes, theta=None) if d > 1 else nodes

    def integrate_subjects(self, thetas: Array, nodes: Nodes, order: Literal[0, 1, 2] = 0) -> Integrals:
        """Adapt `nodes` to each of `thetas`, and integrate. Derivatives, up to `order`, require a single theta."""
        d, n, count, point_count = self._d, self._n, len(nodes.subjects), len(thetas)
        if nodes.theta is not None and (thetas == nodes.theta).all():
            inputs, factors, inverses = (
                x[None].repeat(point_count, axis=0) for x in (nodes.inputs, nodes.factor, nodes.inverse_factor)
            )
        else:
            inputs = self._parameterisation.compute_typical_inputs(thetas)
            factors, inverses = self._orient_factors(thetas, nodes)
        changes = (inputs - nodes.inputs)[:, self._parameterisation.input_indices]
        moves = (nodes.inverse_factor @ factors).reshape(point_count, d * d), changes[:, :d] @ nodes.inverse_factor.T
        m, group_size = len(self._is_lower), -(-count // _MAX_GROUP_COUNT)
        group_count, block_count = -(-count // group_size), int(self._block_counts[nodes.levels.max()])
        log_likelihoods, posteriors = np.empty((count, point_count)), np.empty_like(nodes.posteriors)
        scores, covariances = np.zeros((count if order else 1, m)), np.empty((group_count if order == 2 else 1, m, m))
        curvatures = self._run_kernel(
            "integrate",
            ("values", "gradients", "hessians")[order],
            group_count,
            block_count,
            (order, point_count, group_size, block_count),
            subjects=nodes.subjects,
            points=np.concatenate([factors.reshape(point_count, d * d), inputs, *moves, changes], axis=1),
            subject_count=count,
            group_size=group_size,
            point_count=point_count,
            max_block_count=block_count,
            order=order,
            levels=nodes.levels,
            previous_posteriors=nodes.posteriors,
            previous_rows=nodes.gauss_newton_rows,
            log_likelihoods=log_likelihoods,
            posteriors=posteriors,
            scores=scores,
            covariances=covariances,
        )
        information = covariances[0]
        if order == 2:
            information = -covariances.sum(axis=0)
            information = np.where(self._is_lower, information, information.T)
            information[:n, :n] -= self.integrand.sum_curvatures(curvatures, count)
        geometry = thetas[-1].copy(), inputs[-1], factors[-1], inverses[-1], posteriors
        adapted = Nodes(nodes.subjects, nodes.levels, *geometry, nodes.gauss_newton_rows, nodes.gauss_newton)
        return Integrals(adapted, log_likelihoods, scores, information)

    def linearise_subjects(self, nodes: Nodes) -> tuple[Nodes, Array]:
        """Return `nodes` with the Gauss-Newton matrices at their means, and the swept rows of `_add_linearisation`."""
        rows, swept = np.empty((2, *nodes.gauss_newton_rows.shape))
        arguments: dict[str, KernelArgument] = {"posteriors": nodes.posteriors, "rows": rows, "swept": swept}
        point = np.append(nodes.factor, nodes.inputs)
        curvatures = self._run_kernel(
            "linearise", "values", len(rows), 0, (), subjects=nodes.subjects, points=point, **arguments
        )
        return replace(
            nodes, gauss_newton_rows=rows, gauss_newton=self.integrand.sum_curvatures(curvatures, len(rows))
        ), swept

    def search_modes(self, nodes: Nodes, starts: Array, tolerance: float) -> tuple[Array, Array, Array]:
        """From `starts` (subjects, count, d) in u, return the modes, their precisions and their log densities."""
        d, (count, start_count, _) = self._d, starts.shape
        modes = np.concatenate([starts, np.empty((count, start_count, d * d + 1))], axis=2)
        arguments: dict[str, KernelArgument] = {"start_count": start_count, "tolerance": tolerance, "modes": modes}
        point = np.append(nodes.factor, nodes.inputs)
        self._run_kernel(
            "search_modes", "values", count, 0, (start_count,), subjects=nodes.subjects, points=point, **arguments
        )
        return modes[..., :d], modes[..., d:-1].reshape(count, start_count, d, d), modes[..., -1]

    def _factorise_covariance(self, thetas: Array) -> tuple[Array, Array]:
        """Return square roots of the effects' covariance, and their inverses."""
        sds = self._parameterisation.compute_effect_sds(thetas)[..., None]
        if not self._parameterisation.model.blocks:
            return self._identity * sds, self._identity / sds
        factors = self._parameterisation.compute_covariance_factor(thetas)
        return factors, np.linalg.inv(factors / sds) / sds.mT

    def _orient_factors(self, thetas: Array, nodes: Nodes) -> tuple[Array, Array]:
        """Return each L and its inverse, with the axes of u in order of increasing information.

        A direction with almost no variance is then an axis of the rule, and is integrated exactly. Otherwise the error
        in other directions would outweigh its moments, which differ from the prior's in the eighth digit.
        """
        factors, inverses = self._factorise_covariance(thetas)
        if self._d < 2:
            return factors, inverses
        moves = nodes.inverse_factor @ factors
        information = moves.mT @ (nodes.precisions.mean(axis=0) - self._identity) @ moves
        axes = np.linalg.eigh(np.where(np.isfinite(information), information, 0)).eigenvectors
        return factors @ axes, axes.mT @ inverses

    def _run_kernel(
        self,
        name: str,
        derivatives: IntegrandFunction,
        item_count: int,
        block_count: int,
        cost_key: tuple[int, ...],
        **arguments: KernelArgument,
    ) -> Array:
        """Run the kernel `name`, with the integrand's function `derivatives`. Return the integrand's `curvatures`."""
        names: dict[str, IntegrandFunction] = {
            "values": "values",
            "derivatives": derivatives,
            "linearised": "linearised",
        }
        functions = {f"{role}_address": self.integrand.get_function(x) for role, x in names.items()}
        addresses = {role: function.address for role, (function, _) in functions.items()}
        curvatures, kernel = np.zeros(self.integrand.curvature_size), self._kernels[name]
        size = count_workspace_floats(self._d, self._n, block_count)
        integrand_size = max(size for _, size in functions.values())

        def run_chunk(first: int, stop: int) -> None:
            workspaces = {"workspace": np.empty(size), "integrand_workspace": np.empty(integrand_size)}
            kernel(first=first, stop=stop, curvatures=curvatures, **workspaces, **addresses, **arguments)

        self.problem.workers.run_chunks(run_chunk, item_count, (name, *cost_key))
        return curvatures
