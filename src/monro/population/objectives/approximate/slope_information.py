"""The information that FO has because the predictions' slopes in the effects depend on the active inputs.

A subject's observations have the covariance matrix G V G' + R. An input such as s in `cl * exp(s * eta)` changes only
the slopes G, so the Gauss-Newton matrix has no information about it. With the rows of G divided by the residual SDs,
P = (I + G V G')^-1, K = G' P G, the derivative G_k of G in input k, and H_k = G' P G_k, the expected information is

    between inputs k and l:            trace(H_k V H_l V) + trace(G_k' P G_l V K V)
    between input k and a change dV:   trace(dV H_k V K)
"""

from __future__ import annotations

import numpy as np

from monro.kernels import SubjectKernel
from monro.optimisation.arrays import Array, IntArray, make_symmetric
from monro.population.objectives.modes.memory import ALONG_FIRST, ALONG_SECOND, COMPONENT_COUNT, MIXED, VALUE
from monro.population.problem.problem import LikelihoodSettings, Problem

# An array of second derivatives for one batch of subjects has about this many floats.
_BATCH_SIZE = 1 << 18


class SlopeInformation:
    """For `subjects`. `kernel` records each row's terms and their weights, with a mixed second derivative."""

    def __init__(
        self, problem: Problem, subjects: IntArray, settings: LikelihoodSettings, kernel: SubjectKernel
    ) -> None:
        self._problem, self._settings = problem, settings
        d, n = problem.parameterisation.effect_count, problem.parameterisation.active_count
        self._first, self._second = np.triu_indices(d, 0, n)
        self._pair_indices = np.zeros((d, n), np.int64)
        self._pair_indices[self._first, self._second] = np.arange(len(self._first))
        self._pair_indices[:, :d] = np.maximum(self._pair_indices[:, :d], self._pair_indices[:, :d].T)
        # A batch is padded to the row count of its first subject, so the subjects are sorted by that.
        counts, self._batches = problem.observation_counts[subjects] * (kernel.record_width // 2), []
        remaining = np.argsort(-counts, kind="stable")
        while remaining.size:
            batch, remaining = np.split(remaining, [1 + _BATCH_SIZE // ((counts[remaining[0]] + d) * d * n)])
            self._batches.append((batch, kernel.select_subjects(subjects[batch])))

    def compute_information(self, theta: Array, conditional_covariances: Array, jacobian: Array) -> Array:
        """Return the information about theta, given each subject's (1/V + G' G)^-1 and the moments' `jacobian`."""
        parameterisation = self._problem.parameterisation
        d, n = parameterisation.effect_count, parameterisation.active_count
        prior = parameterisation.compute_covariance(theta)
        between_inputs, with_covariance = np.zeros((n, n)), np.zeros((n, d, d))
        for batch, kernel in self._batches:
            slopes, changes = self._compute_slopes(theta, kernel)
            projected = changes - (slopes @ conditional_covariances[batch])[:, None] @ (slopes.mT[:, None] @ changes)
            curvatures = slopes.mT @ slopes
            curvatures -= curvatures @ conditional_covariances[batch] @ curvatures
            products = slopes.mT[:, None] @ projected @ prior
            weighted = projected @ (prior @ curvatures @ prior)[:, None]
            between_inputs += np.tensordot(products, products.mT, ((0, 2, 3), (0, 2, 3))).real
            between_inputs += np.tensordot(changes, weighted, ((0, 2, 3), (0, 2, 3))).real
            with_covariance += (products @ curvatures[:, None]).sum(axis=0).real
        cross = with_covariance[:, parameterisation.entry_rows, parameterisation.entry_columns] @ jacobian[n:]
        return make_symmetric(jacobian[:n].T @ (between_inputs @ jacobian[:n] + 2 * cross))

    def _compute_slopes(self, theta: Array, kernel: SubjectKernel) -> tuple[Array, Array]:
        """Return G (subjects, rows, d) and its derivatives (subjects, n, rows, d). Padding rows are 0.

        The row of a term with a negative weight is imaginary, which gives its square the right sign.
        """
        problem, table, pairs = self._problem, kernel.event_table, np.arange(len(self._first))
        inputs = np.zeros((table.input_count, COMPONENT_COUNT, len(pairs)))
        inputs[:, VALUE] = problem.parameterisation.compute_typical_inputs(theta)[:, None]
        inputs[problem.parameterisation.input_indices[self._first], ALONG_FIRST, pairs] = 1
        inputs[problem.parameterisation.input_indices[self._second], ALONG_SECOND, pairs] = 1
        recorded = kernel.run_subjects(
            inputs,
            tolerance=self._settings.ode_tolerance,
            sd_floors=self._settings.sd_floor * problem.typical_magnitudes,
            workers=problem.workers,
        ).recorded
        counts = np.diff(table.row_starts) * (kernel.record_width // 2)
        terms = recorded.reshape(-1, 2, *recorded.shape[2:])
        scaled = terms[:, 0, [ALONG_FIRST, MIXED]] * np.emath.sqrt(terms[:, 1, VALUE, None])
        padded = np.zeros((len(counts), counts.max(), 2, len(pairs)), scaled.dtype)
        padded[np.arange(counts.max()) < counts[:, None]] = np.nan_to_num(scaled, posinf=0, neginf=0)
        changes = np.moveaxis(padded[:, :, 1, self._pair_indices], -1, 1)
        return padded[:, :, 0, self._pair_indices.diagonal()], changes
