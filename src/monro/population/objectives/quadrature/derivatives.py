"""Carries the integrals' derivatives to theta.

The kernels differentiate with respect to the active inputs, and to E in the covariance L (I + E) L'. For E they need
only moments of u, which have no unit and no pole at a variance of zero.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from monro.optimisation.arrays import Array, make_symmetric
from monro.population.objectives.information import MIN_DEGREES_OF_FREEDOM
from monro.population.objectives.quadrature.integrator import Integrals, Nodes
from monro.population.problem.problem import Problem


@cache
def build_duplication_matrix(d: int) -> Array:
    """Return the (d * d, d * (d + 1) / 2) matrix that turns a lower triangle into its symmetric matrix."""
    matrix, (rows, columns) = np.zeros((d, d, d * (d + 1) // 2)), np.tril_indices(d)
    matrix[rows, columns, np.arange(len(rows))] = matrix[columns, rows, np.arange(len(rows))] = 1
    return matrix.reshape(d * d, len(rows))


class ChainRule:
    """The derivatives with respect to `theta`, at which `integrals` were computed with an order of at least 1."""

    def __init__(self, problem: Problem, theta: Array, integrals: Integrals) -> None:
        self._problem, self._integrals, parameterisation = problem, integrals, problem.parameterisation
        d, n, inverse = parameterisation.effect_count, parameterisation.active_count, integrals.nodes.inverse_factor
        rows, columns = parameterisation.entry_rows, parameterisation.entry_columns
        jacobian, duplication = parameterisation.compute_jacobian(theta), build_duplication_matrix(d)
        # (d * d, entries): the change in E for a unit change in each entry of the covariance.
        whitening = (inverse[:, None, rows] * inverse[None, :, columns]).reshape(d * d, len(rows))
        self._input_jacobian, self._whitened_jacobian = jacobian[:n], whitening @ jacobian[n:]
        self._jacobian = np.concatenate([jacobian[:n], duplication.T @ self._whitened_jacobian])
        total = np.ones(len(integrals.scores)) @ integrals.scores
        self.score: Array = total @ self._jacobian
        # The summed scores of the active inputs, and of E.
        self.input_score, self.whitened_score = total[:n], (duplication @ total[n:]).reshape(d, d)
        moment_score = np.concatenate([total[:n], self.whitened_score.ravel() @ whitening])
        self.hessian_correction = parameterisation.compute_hessian_correction(theta, jacobian, moment_score)

    def compute_subject_scores(self) -> Array:
        return self._integrals.scores @ self._jacobian

    def compute_observed_information(self) -> Array:
        """Return Louis' information, for steps that are linear in the covariance. It requires the order 2."""
        d, count = len(self.whitened_score), len(self._integrals.scores)
        # Minus the conditional mean Hessian of the log prior is trace(E F (E[u u'] - I / 2)).
        changes = self._whitened_jacobian.reshape(d, d * len(self.score))
        weighted = 2.0 * self.whitened_score @ changes + count / 2 * changes
        information = self._jacobian.T @ self._integrals.information @ self._jacobian
        information += self._whitened_jacobian.T @ weighted.reshape(self._whitened_jacobian.shape)
        return make_symmetric(information if self.hessian_correction is None else information - self.hessian_correction)

    def compute_scoring_information(self, nodes: Nodes, swept: Array) -> Array:
        """Return the information if the model were linear in its inputs, from `Integrator.linearise_subjects`.

        It is that of `compute_linearised_information`, summed without forming a matrix for each subject.
        """
        (count, d, n), problem = swept.shape, self._problem
        products = nodes.gauss_newton_rows.reshape(count, d * n).T @ swept.reshape(count, d * n)
        information = nodes.gauss_newton - np.einsum("ajbk,ab->jk", products.reshape(d, n, d, n), nodes.factor)
        # That difference would lose every digit for effects that the data determine.
        information[:d] = nodes.inverse_factor.T @ (np.ones(count) @ swept.reshape(count, d * n)).reshape(d, n)
        information[d:, :d] = information[:d, d:].T
        # The fraction of the variance of u that the data remove.
        fractions = (swept[:, :, :d].reshape(count * d, d) @ nodes.factor).reshape(count, d * d)
        squares = fractions.T @ fractions
        if problem.is_residual_input.any():
            # Effects absorb part of the residuals, and with them part of what the data say about the residual error.
            row_count = problem.observation_counts[nodes.subjects].sum()
            absorbed = 2 * fractions[:, :: d + 1].sum() - squares.trace()
            fraction = max(row_count - absorbed, MIN_DEGREES_OF_FREEDOM * count) / row_count
            scales = np.where(problem.is_residual_input, fraction**0.5, 1)
            information *= scales * scales[:, None]
        traces = squares.reshape(d, d, d, d).transpose(0, 2, 1, 3).reshape(d * d, d * d)
        return make_symmetric(
            self._input_jacobian.T @ information @ self._input_jacobian
            + self._whitened_jacobian.T @ traces @ self._whitened_jacobian / 2
        )
