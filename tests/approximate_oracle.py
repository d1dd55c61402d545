"""FO, FOCE, FOCEI and Laplace for one subject, from their textbook formulas, in NumPy and SciPy alone."""

import numpy as np
from scipy.optimize import minimize, root
from scipy.stats import multivariate_normal


def differentiate(function, point):
    """Return the Jacobian by complex steps, with the inputs on the last axis."""
    return np.stack([np.imag(function(point + 1e-30j * axis)) * 1e30 for axis in np.eye(len(point))], axis=-1)


def compute_hessian(function, point, step=1e-5):
    gradients = [
        differentiate(function, point + step * x) - differentiate(function, point - step * x)
        for x in np.eye(len(point))
    ]
    return np.array(gradients) / (2 * step)


def find_minimum(function, start):
    def compute_gradient(point):
        return differentiate(function, point)

    return root(compute_gradient, minimize(function, start, jac=compute_gradient).x, tol=1e-14).x


def compute_laplace_deviance(compute_conditional_deviance, covariance):
    precision = np.linalg.inv(covariance)

    def compute_joint(effects):
        return compute_conditional_deviance(effects) + effects @ precision @ effects

    mode = find_minimum(compute_joint, np.zeros(len(covariance)))
    return compute_joint(mode) + np.linalg.slogdet(covariance @ compute_hessian(compute_joint, mode) / 2)[1]


def compute_normal_deviance(method, observations, compute_means, compute_variances, covariance):
    """`compute_means` and `compute_variances` map the effects to one value for each observation.

    For correlated residuals, `compute_variances` returns their covariance matrix.
    """
    zero, precision = np.zeros(len(covariance)), np.linalg.inv(covariance)

    def compute_matrix(effects):
        variances = compute_variances(effects)
        return variances if variances.ndim == 2 else np.diag(variances)

    def compute_conditional(effects):
        matrix, residuals = compute_matrix(zero if method == "foce" else effects), observations - compute_means(effects)
        return np.log(np.linalg.det(2 * np.pi * matrix)) + residuals @ np.linalg.solve(matrix, residuals)

    def compute_joint(effects):
        return compute_conditional(effects) + effects @ precision @ effects

    if method == "laplace":
        return compute_laplace_deviance(compute_conditional, covariance)
    mode = zero if method == "fo" else find_minimum(compute_joint, zero)
    slopes = differentiate(compute_means, mode)
    if method != "focei":
        marginal = slopes @ covariance @ slopes.T + compute_matrix(zero)
        return -2 * multivariate_normal(compute_means(mode) - slopes @ mode, marginal).logpdf(observations)
    inverse = np.linalg.inv(compute_matrix(mode))
    changes = np.einsum("ij,jka->ika", inverse, differentiate(compute_matrix, mode))
    information = slopes.T @ inverse @ slopes + np.einsum("ija,jib->ab", changes, changes) / 2
    return compute_joint(mode) + np.linalg.slogdet(covariance @ (precision + information))[1]
