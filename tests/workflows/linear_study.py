"""A balanced linear mixed model, whose likelihood has a closed form."""

import numpy as np
import pandas as pd
from scipy import optimize

import monro as mo

TIMES = np.arange(5.0)


@mo.model(correlated=[("b0", "b1")])
def random_slope(TIME, b0=mo.Normal(10, sd=2), b1=mo.Normal(1, sd=0.5), a=mo.Positive(1)):
    return mo.observe.Normal(b0 + b1 * TIME, sd=a)


@mo.model
def random_intercept(TIME, b0=mo.Normal(10, sd=2), b1=mo.Real(1), a=mo.Positive(1)):
    return mo.observe.Normal(b0 + b1 * TIME, sd=a)


def simulate_study(subject_count, seed, slope_sd=0.5, intercept_shift=0.0, slope_shift=0.0, **covariates):
    """Return a data table. The shifts and `covariates` have one value per subject, or one for all."""
    rng = np.random.default_rng(seed)
    b0 = 10 + intercept_shift + 2 * rng.normal(size=subject_count)
    b1 = 1 + slope_shift + slope_sd * rng.normal(size=subject_count)
    dv = b0[:, None] + b1[:, None] * TIMES + rng.normal(size=(subject_count, len(TIMES)))
    subject_columns = {"ID": np.arange(1, subject_count + 1), **covariates}
    columns = {name: np.repeat(values, len(TIMES)) for name, values in subject_columns.items()}
    return pd.DataFrame({**columns, "TIME": np.tile(TIMES, subject_count), "DV": dv.ravel()})


def compute_deviance(table, values):
    """Return the exact -2LL. An SD or correlation that is not in `values` is 0."""
    intercept_sd, slope_sd, correlation = (values.get(name, 0.0) for name in ("sd(b0)", "sd(b1)", "corr(b0,b1)"))
    design = np.c_[np.ones(len(TIMES)), TIMES]
    covariance = design @ np.array(
        [[intercept_sd**2, correlation * intercept_sd * slope_sd], [correlation * intercept_sd * slope_sd, slope_sd**2]]
    ) @ design.T + values["a"] ** 2 * np.eye(len(design))
    residuals = table["DV"].to_numpy().reshape(-1, len(design)) - design @ [values["b0"], values["b1"]]
    quadratic_form = (residuals.T * np.linalg.solve(covariance, residuals.T)).sum()
    return quadratic_form + len(residuals) * np.linalg.slogdet(2 * np.pi * covariance)[1]


def minimise_deviance(table, start, fixed=None):
    """Return the minimum -2LL over the parameters in `start` that are not `fixed`, and the minimiser."""
    fixed = fixed or {}
    free = [name for name in start if name not in fixed]
    bounds = {"co": (-1, 1), "sd": (0, None), "a": (1e-3, None)}
    solution = optimize.minimize(
        lambda x: compute_deviance(table, dict(zip(free, x, strict=True)) | fixed),
        [start[name] for name in free],
        bounds=[bounds.get(name[:2], (None, None)) for name in free],
        options={"ftol": 1e-12},
    )
    return solution.fun, dict(zip(free, solution.x, strict=True))


def fit_model(model, table):
    return mo.fit(model, table, threads=1, progress=False)
