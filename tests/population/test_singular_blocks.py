"""A block of three effects whose maximum-likelihood covariance matrix is singular."""

import numpy as np
import pytest
from oracles import compute_linear_deviance, make_table

import monro as mo

FIT_OPTIONS = {"threads": 1, "progress": False}
# Orthonormal columns, so that the maximum under the constraint truncates eigenvalues.
DESIGN = np.linalg.qr(np.vander(np.linspace(-1, 1, 6), 3, increasing=True))[0]
SUBJECT_COUNT, MEANS = 40, np.array([6.0, -2, 3])


@mo.model(correlated=[("b0", "b1", "b2")])
def curve(X0, X1, X2, b0=mo.Normal(5, sd=1), b1=mo.Normal(-1, sd=1), b2=mo.Normal(2, sd=1), a=mo.Positive(1)):
    return mo.observe.Normal(b0 * X0 + b1 * X1 + b2 * X2, sd=a)


def simulate_singular_case(loadings):
    """Return data whose sample covariance is too small in the null space of `loadings`, and the exact maximum."""
    loadings, rng = np.array(loadings, float), np.random.default_rng(401)
    noise = rng.normal(size=(SUBJECT_COUNT, 6))
    noise = np.linalg.qr(noise - noise.mean(axis=0))[0] * np.sqrt(SUBJECT_COUNT)
    null_basis = DESIGN @ np.linalg.svd(loadings)[0][:, loadings.shape[1] :]
    signal = DESIGN @ loadings @ loadings.T @ DESIGN.T
    sample_covariance = signal + 0.25 * (np.eye(6) - 0.5 * null_basis @ null_basis.T)
    y = DESIGN @ MEANS + noise @ np.linalg.cholesky(sample_covariance).T
    # Probabilistic PCA: the residual variance is the mean of the discarded eigenvalues.
    eigenvalues, axes = np.linalg.eigh(sample_covariance)
    rank = loadings.shape[1]
    variance, axes = eigenvalues[:-rank].mean(), DESIGN.T @ axes[:, -rank:]
    return y, (axes * (eigenvalues[-rank:] - variance)) @ axes.T, variance


def compute_deviance(y, means, omega, variance):
    return compute_linear_deviance(y, DESIGN @ means, DESIGN @ omega @ DESIGN.T + variance * np.eye(6))


@pytest.mark.parametrize(
    "loadings",
    [
        pytest.param([[1.5], [-1], [0.8]], id="rank 1"),
        pytest.param([[1.5, 0], [0.3, 1.2], [0.9, -0.8]], id="rank 2, no pair dependent"),
        pytest.param([[1.5, 0], [-1, 0], [0.6, 1.1]], id="rank 2, b0 and b1 dependent"),
        pytest.param([[1.5, 0], [0.6, 1.1], [1, 0]], id="rank 2, b0 and b2 dependent"),
        pytest.param([[0.6, 1.1], [1.5, 0], [-1, 0]], id="rank 2, b1 and b2 dependent"),
    ],
)
def test_reported_matrix_is_the_singular_maximum_and_is_valid_input(loadings):
    y, omega, variance = simulate_singular_case(loadings)
    minimum = compute_deviance(y, MEANS, omega, variance)
    data = make_table(y, np.arange(6), **{f"X{index}": column for index, column in enumerate(DESIGN.T)})
    fit = mo.fit(curve, data, **FIT_OPTIONS)
    assert fit.arrived and fit.boundary, fit
    assert fit.minus_2_log_likelihood == pytest.approx(minimum, abs=0.3), fit

    values, correlation = fit.values, np.eye(3)
    for i, j in zip(*np.triu_indices(3, 1), strict=True):
        correlation[i, j] = correlation[j, i] = values[f"corr(b{i},b{j})"]
    means, sds = np.array([[values[f"b{i}"], values[f"sd(b{i})"]] for i in range(3)]).T
    reported = correlation * np.outer(sds, sds)
    assert np.linalg.eigvalsh(correlation)[0] == pytest.approx(0, abs=1e-8), fit
    np.testing.assert_allclose(reported, omega, atol=0.1)
    np.testing.assert_allclose(reported, fit.effects.population, atol=0.02)
    deviance = compute_deviance(y, means, reported, values["a"] ** 2)
    assert deviance == pytest.approx(minimum, abs=0.3)

    evaluation = mo.evaluate(curve, data, at=values, threads=1)
    assert evaluation.minus_2_log_likelihood == pytest.approx(deviance, abs=0.3)
    for result in (evaluation, mo.fit(curve, data, start=values, starts=0, **FIT_OPTIONS)):
        assert result.arrived, result
        assert result.minus_2_log_likelihood == pytest.approx(minimum, abs=0.3)
