"""A linear mixed model's exact likelihood from dense matrices, maximised by SciPy."""

import numpy as np
from scipy.optimize import minimize


def compute_deviance(responses, mean, covariance):
    """Return -2LL of the rows of `responses`, which are independent normal vectors; inf if that is undefined."""
    if np.linalg.eigvalsh(covariance)[0] <= 0:
        return np.inf
    residuals = responses - mean
    quadratic = (residuals * np.linalg.solve(covariance, residuals.T).T).sum()
    return quadratic + len(responses) * np.linalg.slogdet(2 * np.pi * covariance)[1]


def build_table(responses, **columns):
    """Return the records of `responses` (subjects, samples). A column has one value per sample."""
    subject_count, sample_count = responses.shape
    columns = {"TIME": np.arange(sample_count), **columns}
    table = {name: np.tile(values, subject_count) for name, values in columns.items()}
    return table | {"ID": np.repeat(np.arange(subject_count), sample_count), "DV": responses.ravel()}


def minimise_objective(compute_objective, start):
    """Return the minimum, and the values and standard errors there by label. The objective takes a dict."""

    def compute_value(point):
        return compute_objective(dict(zip(start, point, strict=True)))

    with np.errstate(invalid="ignore"):
        result = minimize(compute_value, list(start.values()), method="BFGS")
    steps = 1e-4 * np.eye(len(start))
    hessian = [
        [sum(s * t * compute_value(result.x + s * a + t * b) for s in (-1, 1) for t in (-1, 1)) / 4e-8 for a in steps]
        for b in steps
    ]
    errors = np.sqrt(2 * np.linalg.inv(hessian).diagonal())
    return result.fun, dict(zip(start, result.x, strict=True)), dict(zip(start, errors, strict=True))


def assert_matches_minimum(fit, expected):
    minimum, values, errors = expected
    is_noisy = fit.route == "saem"
    assert fit.arrived
    assert set(fit.free) == set(values)
    assert abs(fit.penalised_deviance - minimum) < (0.5 if is_noisy else 0.02)
    for label, value in values.items():
        assert abs(fit.values[label] - value) < (0.25 if is_noisy else 0.05) * errors[label], label
        assert abs(fit.estimates[label].se / errors[label] - 1) < (0.1 if is_noisy else 0.05), label
