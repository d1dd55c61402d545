"""Exact maximum likelihood by quadrature and closed forms. Nothing here uses monro."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special, stats


@dataclass
class ExactFit:
    """The maximum-likelihood estimates and their standard errors by label, and -2LL at the maximum."""

    values: dict
    errors: dict
    deviance: float


def find_exact_fit(compute_deviance, start):
    """Minimise `compute_deviance`, whose positional arguments are the values of `start` (label -> value), in order."""
    labels, scale = list(start), np.array([abs(x) or 1.0 for x in start.values()])

    def compute_objective(x):
        with np.errstate(all="ignore"):
            value = compute_deviance(*(x * scale))
        return value if np.isfinite(value) else 1e12

    # The factor 0.03 keeps the optimiser's first step from crossing zero.
    origin = np.array(list(start.values())) / scale
    result = optimize.minimize(lambda step: compute_objective(origin + 0.03 * step), 0 * origin, options={"gtol": 1e-3})
    x, steps = origin + 0.03 * result.x, np.eye(len(labels)) * 2e-4
    forward, backward = (np.array([compute_objective(x + sign * step) for step in steps]) for sign in (1, -1))
    hessian = np.diag(forward + backward - 2 * result.fun)
    for i, j in zip(*np.triu_indices(len(x), 1), strict=True):
        second_difference = (
            compute_objective(x + steps[i] + steps[j]) + compute_objective(x - steps[i] - steps[j]) - 2 * result.fun
        )
        hessian[i, j] = hessian[j, i] = (second_difference - hessian[i, i] - hessian[j, j]) / 2
    covariance = np.linalg.inv(hessian / (2 * 4e-8))
    errors = np.sqrt(covariance.diagonal())
    assert np.abs(covariance @ (forward - backward) / 8e-4 / errors).max() < 0.01, "the oracle has not converged"
    return ExactFit(
        dict(zip(labels, x * scale, strict=True)), dict(zip(labels, errors * scale, strict=True)), result.fun
    )


def make_normal_grid(point_count=161):
    """Return nodes and log weights for an expectation over a standard normal variable."""
    z = np.linspace(-6.5, 6.5, point_count)
    return z, stats.norm.logpdf(z) + np.log(z[1] - z[0])


def integrate_deviance(log_densities, log_weights):
    """Return -2LL from `log_densities` of shape (nodes, subjects, observations)."""
    return -2 * special.logsumexp(log_densities.sum(axis=-1) + log_weights[:, None], axis=0).sum()


def log_normal_density(y, mean, sd):
    """Return the logarithm of the normal density at `y`."""
    return -0.5 * ((y - mean) / sd) ** 2 - np.log(np.abs(sd) * np.sqrt(2 * np.pi))


def compute_linear_deviance(y, mean, covariance):
    """Return -2LL of the rows of `y`, one per subject, under one multivariate normal distribution."""
    _, log_determinant = np.linalg.slogdet(2 * np.pi * covariance)
    return len(y) * log_determinant + np.sum(np.linalg.solve(covariance, (y - mean).T).T * (y - mean))


def make_table(y, times, dose=None, **columns):
    """Return data columns from `y` of shape (subjects, observations), with a bolus at time 0 if `dose` is given."""
    table = {"ID": np.arange(1, len(y) + 1)[:, None], "TIME": times, "DV": y, **columns}
    table = {name: np.broadcast_to(values, y.shape) for name, values in table.items()}
    if dose is not None:
        dose_row = {"TIME": 0, "DV": np.nan, "AMT": dose, "CENS": 0}
        table["AMT"] = np.zeros(y.shape)
        table = {
            name: np.column_stack([np.broadcast_to(dose_row.get(name, values[:, 0]), len(y)), values])
            for name, values in table.items()
        }
    return {name: values.ravel() for name, values in table.items()}


def assert_matches(fit, exact):
    """Assert the documented accuracy: estimates within 0.25 SE, SEs within 15%, and -2LL within 0.5."""
    assert fit.verdict == "arrived", fit
    for name, value in exact.values.items():
        estimate, se = fit.estimates[name], exact.errors[name]
        assert abs(estimate.value - value) < 0.25 * se, (name, value, fit)
        assert abs(estimate.se / se - 1) < 0.15, (name, se, fit)
    assert abs(fit.minus_2_log_likelihood - exact.deviance) < 0.5, (exact.deviance, fit)
