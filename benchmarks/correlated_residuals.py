"""Correlated residuals against dense covariance matrices, nlme's corCAR1 and stored NONMEM runs.

Arguments select the parts: exact, approximate, nlme (needs MONRO_R_PREFIX) and nonmem (needs MONRO_NONMEM).
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import numpy as np
import pandas as pd
from approximate_oracle import compute_normal_deviance
from nonmem_streams import NONMEM_DIRECTORY
from scipy import optimize, special
from timing import print_table

import monro as mo
from monro.population.simulation.result import Simulation

OPTIONS = {"threads": 1, "progress": False}
HEADER = ["Case", "Route", "Verdict", "-2LL, difference", "Largest difference, SE", "Largest error from the truth, SE"]
TIMES = np.array([0.5, 1, 2, 4, 7, 12])


@mo.model
def series(cl=mo.LogNormal(2, 0.3), v=mo.LogNormal(10, 0.2), b=mo.Positive(0.15), tau=mo.Positive(2)):
    f = mo.pk(cl=cl, v=v)
    return mo.observe.Normal(f, sd=0.05 + b * f, error=mo.error_term(correlation_time=tau))


@mo.model
def pairs(TIME, cl=mo.LogNormal(2, 0.3), v=mo.LogNormal(10, 0.2), b=mo.Positive(0.15), r=mo.Fraction(0.6, low=-1)):
    f, (e1, e2) = mo.pk(cl=cl, v=v), mo.correlated_errors(r, within=TIME)
    effect = 10 * f / (3 + f)
    return {1: mo.observe.Normal(f, sd=b * f, error=e1), 2: mo.observe.Normal(effect, sd=0.1 * effect, error=e2)}


def compute_moments(model: mo.Model, values: np.ndarray, effects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a subject's means and covariance matrix. The last axis of `effects` has those of cl and v."""
    cl, v = np.moveaxis(values[:2] * np.exp(effects), -1, 0)[..., None]
    f = 100 / v * np.exp(-cl / v * TIMES)
    if model is series:
        means, sds, correlations = f, 0.05 + values[2] * f, np.exp(-np.abs(TIMES[:, None] - TIMES) / values[3])
    else:
        means = np.stack([f, 10 * f / (3 + f)], axis=-1).reshape(*f.shape[:-1], -1)
        sds = means * np.tile([values[2], 0.1], len(TIMES))
        correlations = np.kron(np.eye(len(TIMES)), [[1, values[3]], [values[3], 1]])
    return means, sds[..., None] * sds[..., None, :] * correlations


def simulate_study(model: mo.Model, subject_count: int) -> Simulation:
    return mo.simulate(model, mo.regimen(100, times=TIMES, subjects=subject_count), threads=1)


def read_estimates(fit: mo.Fit) -> np.ndarray:
    """Return the values and the standard errors."""
    return np.transpose([(fit.estimates[label].value, fit.estimates[label].se) for label in fit.model.free])


def compare_fit(name: str, fit: mo.Fit, deviance: float, expected: np.ndarray, truth: list | None = None) -> list:
    values, errors = read_estimates(fit)
    distances = ["" if x is None else float(np.abs((values - x) / errors).max()) for x in (expected, truth)]
    return [name, fit.route, fit.verdict, fit.minus_2_log_likelihood - deviance, *distances]


def compare_exact(model: mo.Model) -> list:
    """The oracle is the trapezoidal rule on a grid of both effects."""
    simulation, axis = simulate_study(model, 100), np.linspace(-5, 5, 61)
    nodes, dv = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2), simulation.dv.reshape(100, -1)
    log_weights = special.log_softmax(-(nodes**2).sum(axis=1) / 2)

    def compute_deviance(values: np.ndarray) -> float:
        means, matrices = compute_moments(model, values, nodes * values[4:])
        squares = ((np.linalg.inv(np.linalg.cholesky(matrices)) @ (dv.T - means[..., None])) ** 2).sum(axis=1)
        log_densities = -(squares.T + np.linalg.slogdet(2 * np.pi * matrices)[1]) / 2
        return -2 * special.logsumexp(log_densities + log_weights, axis=1).sum()

    fit = mo.fit(model, simulation.dataset(), start={"cl": 1, "v": 30, "b": 0.5}, **OPTIONS)
    values, errors = read_estimates(fit)
    exact = optimize.minimize(lambda x: compute_deviance(values + errors * x), np.zeros(6), options={"gtol": 1e-3})
    return compare_fit(model.name, fit, exact.fun, values + errors * exact.x, list(model.starts.values()))


def compare_approximation(model: mo.Model, method: str) -> list:
    """The oracle is NONMEM's formula with a dense V. Its minimum is one Newton step from the estimates."""
    simulation = simulate_study(model, 12)

    def compute_deviance(values: np.ndarray) -> float:
        moments = [lambda effects, k=k: compute_moments(model, values, effects)[k] for k in range(2)]
        covariance = np.diag(values[4:] ** 2)
        return sum(compute_normal_deviance(method, dv, *moments, covariance) for dv in simulation.dv.reshape(12, -1))

    fit = mo.fit(model, simulation.dataset(), method=method, check_exact=False, **OPTIONS)
    values, errors = read_estimates(fit)
    slopes = np.array([compute_deviance(values + x) - compute_deviance(values - x) for x in np.diag(errors / 100)]) * 50
    return compare_fit(model.name, fit, compute_deviance(values), values - errors * slopes / 2)


@mo.model
def ovary(TIME, mean=mo.Normal(10, 3), sine=mo.Normal(0), cosine=mo.Real(0), a=mo.Positive(2), tau=mo.Positive(0.1)):
    follicles = mean + sine * np.sin(2 * np.pi * TIME) + cosine * np.cos(2 * np.pi * TIME)
    return mo.observe.Normal(follicles, sd=a, error=mo.error_term(correlation_time=tau))


@mo.model
def weights(TIME, base=mo.Normal(300), slope=mo.Normal(1), a=mo.Positive(5), tau=mo.Positive(5), growth=mo.Real(0)):
    error = mo.error_term(correlation_time=tau)
    return mo.observe.Normal(base + slope * TIME, sd=a * mo.exp(growth * TIME), error=error)


def compare_nlme() -> Iterator[list]:
    command = ["micromamba", "run", "-p", os.environ["MONRO_R_PREFIX"], "Rscript", Path(__file__).with_suffix(".R")]
    results = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    for (name, result), model in zip(results.items(), (ovary, weights), strict=True):
        fit = mo.fit(model, pd.DataFrame(result["data"]), **OPTIONS)
        yield compare_fit(name, fit, result["deviance"], np.array(result["values"]))


@mo.model
def total_and_unbound(FREE, L2, cl=mo.LogNormal(0.977516, 0.110390**0.5, between={"OCC": 0.0350388**0.5}), v=9.96803):
    f, eps = mo.pk(cl=cl, v=v), mo.correlated_errors([[0.0119830], [0.0142640, 0.0445881]], within=L2, by_run=True)
    return mo.observe.Normal(f, sd=1, error=f * ((1 - FREE) * eps[0] + FREE * eps[1]))


@mo.model
def autocorrelation(
    TIME,
    cl=mo.LogNormal(2, 0.1**0.5),
    v=mo.LogNormal(20, 0.1**0.5),
    ka=mo.LogNormal(0.2, 0.1**0.5),
    a=mo.Positive(0.1),
    half_life=mo.Positive(4),
):
    error = mo.error_term(correlation_time=half_life / 0.6931)
    return mo.observe.Normal(mo.pk(ka=ka, cl=cl, v=v), sd=a * mo.where(TIME < 4, 2, 1), error=error)


def compare_nonmem() -> Iterator[list]:
    directory = NONMEM_DIRECTORY / "runs/l2_block_sigma_evaluation"
    data = mo.read(directory / "block_sigma_iov.csv", conventions="nonmem")
    modes = mo.evaluate(total_and_unbound, data, method="focei", check_exact=False, threads=1).effects.modes
    expected = pd.read_csv(directory / "block_sigma_iov_eval.tab", sep=r"\s+", skiprows=1).filter(like="ETA")
    yield [directory.name, "Largest difference in an ETA", float(np.abs(modes - expected.to_numpy()).max())]

    directory = NONMEM_DIRECTORY / "runs/autocorrelation_simulation"
    table = pd.read_csv(directory / "simdata.dat", sep=r"\s+", skiprows=1)
    # NONMEM's evaluation step ignores the correlation, which the run applies only in its simulation.
    fit = mo.evaluate(autocorrelation.fixing({"half_life": 1e-9}), table, method="fo", check_exact=False, threads=1)
    stored = float((directory / "sim.ext").read_text().splitlines()[2].split()[-1])
    yield [directory.name, "FO objective without correlation, difference", fit.nonmem_objective - stored]
    # The run sets CORRL2 but has no L2 column, and its simulated table is no oracle: it shows no correlation.
    replicate = mo.simulate(autocorrelation, table, threads=1).dataset()
    for source, data in (("NONMEM's", table), ("monro's", replicate)):
        estimate = mo.fit(autocorrelation, data, **OPTIONS).estimates["half_life"]
        result = f"{estimate.value:.2f} ({estimate.low:.2f} to {estimate.high:.2f})"
        yield [directory.name, f"Half-life (4) from {source} simulation", result]


if __name__ == "__main__":
    parts = sys.argv[1:] or ["exact", "approximate", "nlme", "nonmem"]
    if "exact" in parts:
        print_table(HEADER, map(compare_exact, (series, pairs)))
    if "approximate" in parts:
        methods = ("fo", "foce", "focei", "laplace")
        print_table(HEADER, (compare_approximation(model, method) for model in (series, pairs) for method in methods))
    if "nlme" in parts:
        print_table(HEADER, compare_nlme())
    if "nonmem" in parts:
        print_table(["Run", "Check", "Result"], compare_nonmem())
