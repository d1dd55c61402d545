"""Data with nested groups, and their likelihoods computed without monro."""

import numpy as np
import pandas as pd
from scipy.stats import norm


def build_nested_design(study_count, site_count, subject_count, times, seed=0):
    """Return rows for sites of 1 to `2 * subject_count - 1` subjects. X is a covariate of the site."""
    generator = np.random.default_rng(seed)
    sites = np.arange(study_count * site_count)
    subject_sites = generator.permutation(sites.repeat(generator.integers(1, 2 * subject_count, len(sites))))
    rows = subject_sites.repeat(len(times))
    return pd.DataFrame(
        {
            "ID": np.arange(len(subject_sites)).repeat(len(times)),
            "TIME": np.tile(np.asarray(times, float), len(subject_sites)),
            "STUDY": rows // site_count,
            "SITE": rows,
            "X": generator.normal(size=len(sites))[rows],
        }
    )


def draw_effects(generator, labels, sd):
    return generator.normal(0, sd, labels.max() + 1)[labels]


def compute_normal_deviance(residuals, residual_sd, terms):
    """`terms` has a (labels, regressor, SD) triple for each random effect."""
    covariance = residual_sd**2 * np.eye(len(residuals))
    for labels, regressor, sd in terms:
        covariance += sd**2 * np.equal.outer(labels, labels) * np.outer(regressor, regressor)
    factor = np.linalg.cholesky(covariance)
    whitened = np.linalg.solve(factor, residuals)
    return whitened @ whitened + 2 * np.log(factor.diagonal()).sum() + len(residuals) * np.log(2 * np.pi)


def compute_nested_deviance(log_densities, grid, mean, levels):
    """Integrate nested effects on one parameter by trapezoidal rules.

    `log_densities` (rows, grid) are at each value of the parameter's normal scale. `levels` has each row's label and
    the SD, from the innermost level out.
    """
    members = np.arange(len(log_densities))
    for index, (labels, sd) in enumerate(levels):
        _, first_members, inverse = np.unique(labels[members], return_index=True, return_inverse=True)
        sums = (inverse == np.arange(len(first_members))[:, None]) @ log_densities
        centres = grid if index + 1 < len(levels) else np.array([mean])
        weights, peaks = norm.pdf(grid[:, None], centres, sd) * (grid[1] - grid[0]), sums.max(axis=1, keepdims=True)
        log_densities, members = np.log(np.exp(sums - peaks) @ weights + 1e-300) + peaks, members[first_members]
    return -2 * log_densities.sum()


def measure_maximum(compute_deviance, values, steps):
    """Return Newton's step from `values` in standard errors, and those errors, by differences with these `steps`."""
    offsets, centre = np.diag(steps), compute_deviance(values)
    upper, lower = (np.array([compute_deviance(values + sign * x) for x in offsets]) for sign in (1, -1))
    hessian = np.diag(upper + lower - 2 * centre)
    for i, j in zip(*np.triu_indices(len(values), 1), strict=True):
        both = compute_deviance(values + offsets[i] + offsets[j]) + compute_deviance(values - offsets[i] - offsets[j])
        hessian[i, j] = hessian[j, i] = (both - 2 * centre - hessian[i, i] - hessian[j, j]) / 2
    covariance = 2 * np.linalg.inv(hessian)
    errors = np.sqrt(covariance.diagonal())
    return covariance @ (lower - upper) / 4 / errors, errors * steps
