"""The covariance matrix of correlated residuals, which CWRES needs in place of their conditional SDs."""

from __future__ import annotations

import numpy as np

from monro.population.simulation.array_types import FloatArray, IntArray
from monro.population.simulation.evaluator import ModelEvaluator

_MIN_PERSISTENCE = 1e-30


class ResidualCovariance:
    """That of the samples of `evaluator`, whose `arguments` are (samples, arguments)."""

    def __init__(self, evaluator: ModelEvaluator, arguments: FloatArray) -> None:
        table, correlations = evaluator.event_table, evaluator.event_table.model.correlated_errors
        term_counts = {x.component: len(x.terms) for x in correlations.values()}
        self._periods, self._is_correlated = table.dataset.period_indices[table.rows], np.zeros(len(arguments), bool)
        self._independent_variances = np.zeros(len(arguments))
        # By component: the (terms, samples) loadings and log persistences. Both are 0 on other components' samples.
        self._terms = {component: np.zeros((2, count, len(arguments))) for component, count in term_counts.items()}
        for endpoint in correlations:
            samples = evaluator.samples_by_endpoint[endpoint]
            bound = evaluator.bind_arguments(arguments, endpoint, samples) if len(samples) else None
            if bound and (correlation := bound.model.correlated_error):
                loadings, log_persistences = self._terms[correlation.component]
                loadings[:, samples] = [bound.evaluate(x) for x in correlation.loadings]
                persistences = [bound.evaluate(x) for x in correlation.persistences]
                log_persistences[:, samples] = np.log(np.maximum(persistences, _MIN_PERSISTENCE))
                self._independent_variances[samples] = bound.evaluate(correlation.independent_variance)
                self._is_correlated[samples] = True

    def compute_factors(self, samples: IntArray, residual_sds: FloatArray) -> FloatArray:
        """Return a square root of the matrix of each block of the (blocks, rows) `samples`.

        The samples of a block are consecutive in their components. `residual_sds` apply to the uncorrelated ones.
        """
        identity = np.eye(samples.shape[1])
        if not self._terms:
            return residual_sds[..., None] * identity
        variances = np.where(self._is_correlated[samples], self._independent_variances[samples], residual_sds**2)
        covariance, periods = variances[..., None] * identity, self._periods[samples]
        for component_terms in self._terms.values():
            for loadings, log_persistences in zip(*component_terms[:, :, samples], strict=True):
                positions = np.cumsum(log_persistences, axis=1)
                correlations = np.exp(-np.abs(positions[:, None] - positions[..., None]))
                covariance += loadings[:, None] * loadings[..., None] * correlations
        covariance *= periods[:, None] == periods[..., None]
        sds = np.sqrt(covariance.diagonal(0, 1, 2))[..., None]
        eigenvalues, eigenvectors = np.linalg.eigh(covariance / (sds * sds.mT))
        factors: FloatArray = sds * eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))[:, None]
        return factors
