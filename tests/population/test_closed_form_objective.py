"""The closed-form objective, against the dense multivariate normal density and its differences in mpmath."""

import math

import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal

import monro as mo
from monro.compiler import WorkerPool
from monro.kernels import EventTable
from monro.optimisation.objective import Request
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.closed_form.objective import ClosedFormObjective
from monro.population.objectives.closed_form.row_model import find_row_model
from monro.population.problem.problem import Problem

KEY = RandomKey(1)


def create_problem(model, rows, threads=1):
    return Problem(EventTable(model, mo.read(rows)), WorkerPool(threads))


def create_objective(model, rows, threads=1):
    problem = create_problem(model, rows, threads)
    return ClosedFormObjective(problem, problem.observed_subjects, problem.create_settings())


def evaluate_objective(objective, theta, order="information"):
    return objective.evaluate(theta, objective.init(theta, KEY), Request(order), KEY)[0]


def generate_rows(row_counts, seed=0, **columns):
    generator, ids = np.random.default_rng(seed), np.repeat(np.arange(len(row_counts)), row_counts)
    rows = pd.DataFrame({"ID": ids + 1, "TIME": generator.uniform(0, 3, len(ids))}).sort_values(["ID", "TIME"])
    return rows.assign(
        DV=np.exp(generator.normal(0.5, 0.5, len(ids))),
        X=generator.normal(size=len(ids)),
        WT=generator.uniform(0.5, 2, len(row_counts))[ids],
        OCC=rows.TIME.astype(int).to_numpy() + 1,
        ARM=generator.integers(1, 3, len(ids)),
        **columns,
    )


# Each model has a function that gives the mean, the slopes and the residual SD from the free typical values.
@mo.model(correlated=[("b2", "b0", "b1")])
def regression(TIME, X, WT, b0=mo.Normal(1, 0.7), b1=mo.Normal(0.3, 0.4), b2=mo.Normal(0.1, 0.3), c=mo.Real(0.2),
               a=mo.Positive(0.6)):  # fmt: skip
    return mo.observe.Normal(b0 + b1 * TIME + b2 * X + c * WT + 0.1 * TIME * WT, sd=a * WT)


def describe_regression(r, b0, b1, b2, c, log_a):
    mean = b0 + b1 * r.TIME + b2 * r.X + c * r.WT + 0.1 * r.TIME * r.WT
    return mean, [np.ones(len(r)), r.TIME, r.X], np.exp(log_a) * r.WT


@mo.model(correlated=[("b0", "b1")])
def nonlinear(TIME, X, b0=mo.Normal(1, 0.7), b1=mo.Normal(0.5, 0.4), k=mo.Positive(0.8), c=mo.Real(0.2),
              a=mo.Positive(0.6), s=mo.Real(0.1)):  # fmt: skip
    mean = b0 * mo.exp(-k * TIME) + b1 * np.sin(c * TIME + k) + c * c * X
    return mo.observe.Normal(mean, sd=a + s * s * TIME + 0.1 * k)


def describe_nonlinear(r, b0, b1, log_k, c, log_a, s):
    k = np.exp(log_k)
    slopes = [np.exp(-k * r.TIME), np.sin(c * r.TIME + k)]
    return b0 * slopes[0] + b1 * slopes[1] + c * c * r.X, slopes, np.exp(log_a) + s * s * r.TIME + 0.1 * k


@mo.model
def log_normal(TIME, WT, v=mo.LogNormal(2, 0.4), k=mo.Normal(0.2, 0.1), p=mo.Positive(0.5), a=mo.Positive(0.4)):
    return mo.observe.LogNormal(3 * WT**p * mo.exp(-k * TIME) / v, sd=a)


def describe_log_normal(r, log_v, k, log_p, log_a):
    mean = np.log(3) + np.exp(log_p) * np.log(r.WT) - k * r.TIME - log_v
    return mean, [-np.ones(len(r)), -r.TIME], np.exp(log_a) * np.ones(len(r))


@mo.model
def occasions(TIME, ARM, b0=mo.Normal(1, 0.7, between={"OCC": 0.3}), b1=mo.Normal(0.2, 0, between={"OCC": 0.2}),
              a=mo.Positive(0.6), b=mo.Positive(0.3)):  # fmt: skip
    return mo.observe.Normal(b0 + b1 * TIME, sd=mo.where(ARM == 1, a, b))


def describe_occasions(r, b0, b1, log_a, log_b):
    indicators = [1.0 * (pd.factorize(r.OCC)[0] == index) for index in range(3)]
    slopes = [np.ones(len(r)), *indicators, *(x * r.TIME for x in indicators)]
    return b0 + b1 * r.TIME, slopes, np.exp(np.where(r.ARM == 1, log_a, log_b))


@mo.model
def endpoints(TIME, b0=mo.Normal(1, 0.7, fixed=True), b1=mo.Normal(0.2, 0.3, fixed_sd=True), c=mo.Real(0.5),
              a=mo.Positive(0.6)):  # fmt: skip
    return {1: mo.observe.Normal(b0 + b1 * TIME, sd=a), 2: mo.observe.LogNormal(mo.exp(c * b0 - b1), sd=0.5)}


def describe_endpoints(r, b1, c, log_a):
    is_first = r.ARM == 1
    slopes = [np.where(is_first, 1, c), np.where(is_first, r.TIME, -1)]
    return slopes[0] + b1 * slopes[1], slopes, np.where(is_first, np.exp(log_a), 0.5)


@mo.model
def no_effects(TIME, b0=mo.Real(1), b1=mo.Real(0.2), a=mo.Positive(0.6)):
    return mo.observe.Normal(b0 + b1 * TIME, sd=a)


def describe_no_effects(r, b0, b1, log_a):
    return b0 + b1 * r.TIME, [], np.exp(log_a) * np.ones(len(r))


CASES = {
    "short regression": (regression, describe_regression, [1, 2, 3, 4, 2, 1, 5, 3, 3, 2]),
    "long regression": (regression, describe_regression, [25, 1, 12]),
    "nonlinear": (nonlinear, describe_nonlinear, [1, 6, 3, 4, 2, 1, 5, 3, 9]),
    "log-normal": (log_normal, describe_log_normal, [3, 1, 9, 4]),
    "occasions": (occasions, describe_occasions, [30, 2, 7]),
    "endpoints": (endpoints, describe_endpoints, [6, 1, 4, 5]),
    "no effects": (no_effects, describe_no_effects, [6, 1, 4]),
}


class DenseModel:
    """The marginal distribution of each subject's observations."""

    def __init__(self, name):
        model, self._describe, row_counts = CASES[name]
        rows = generate_rows(row_counts)
        self.objective = create_objective(model, rows.assign(DVID=rows.ARM) if name == "endpoints" else rows)
        is_log = (name == "log-normal") | ((name == "endpoints") & (rows.ARM == 2))
        rows = rows.assign(Y=np.where(is_log, np.log(rows.DV), rows.DV), LOG=is_log * np.log(rows.DV))
        self.subjects = [group.to_records() for _, group in rows.groupby("ID")]
        self.parameterisation = self.objective.problem.parameterisation
        initial = self.parameterisation.initial_theta
        self.theta = initial + np.random.default_rng(1).uniform(-0.4, 0.4, len(initial))

    def compute_moments(self, theta):
        """Return the mean, the covariance, and the covariance with the effects, of each subject."""
        covariance, moments = self.parameterisation.compute_covariance(theta), []
        for rows in self.subjects:
            mean, slopes, sd = self._describe(rows, *theta[self.parameterisation.typical])
            z = np.reshape(slopes, (-1, len(rows)))
            moments.append((mean, z.T @ covariance @ z + np.diag(sd**2), covariance @ z))
        return moments

    def compute_log_likelihoods(self, theta):
        pairs = zip(self.subjects, self.compute_moments(theta), strict=True)
        return np.array([multivariate_normal.logpdf(r.Y, mean, v) - r.LOG.sum() for r, (mean, v, _) in pairs])


@pytest.fixture(scope="module", params=CASES)
def dense(request):
    return DenseModel(request.param)


def compute_differences(function, theta, step=1e-5):
    return np.array([(function(theta + x) - function(theta - x)) / (2 * step) for x in step * np.eye(len(theta))])


def test_values_scores_and_comparisons_match_dense_normal(dense):
    objective, theta = dense.objective, dense.theta
    expected, evaluation = dense.compute_log_likelihoods(theta), evaluate_objective(objective, theta)
    np.testing.assert_allclose(evaluation.log_likelihoods, expected, rtol=1e-11)
    np.testing.assert_allclose(evaluate_objective(objective, theta, "value").log_likelihoods, expected, rtol=1e-11)
    scores = compute_differences(dense.compute_log_likelihoods, theta).T
    np.testing.assert_allclose(evaluation.derivatives.scores, scores, rtol=1e-6, atol=1e-7)
    points = theta + np.random.default_rng(2).normal(size=(3, len(theta)))
    changes = [-2 * (dense.compute_log_likelihoods(point) - expected).sum() for point in points]
    comparison = objective.compare_points(theta, points, objective.init(theta, KEY), "far", KEY)
    np.testing.assert_allclose(comparison.changes, changes, rtol=1e-10)


def test_observed_information_matches_differences_of_scores(dense):
    objective, theta, coordinates = dense.objective, dense.theta, dense.objective.coordinates
    derivatives = evaluate_objective(objective, theta).derivatives
    hessian = compute_differences(lambda x: evaluate_objective(objective, x).derivatives.score, theta)
    # Steps are linear in a variance and in a correlation, and not in its logarithm or logit.
    curvatures = coordinates.is_variance - coordinates.is_correlation * np.tanh(theta / 2)
    expected = np.diag(curvatures * derivatives.score) - hessian
    np.testing.assert_allclose(derivatives.observed_information, expected, rtol=1e-5, atol=1e-5)


def test_scoring_information_is_fishers(dense):
    expected = 0
    for index, (_, covariance, _) in enumerate(dense.compute_moments(dense.theta)):
        means, covariances = (
            compute_differences(lambda x, i=index, k=k: dense.compute_moments(x)[i][k], dense.theta) for k in (0, 1)
        )
        precision = np.linalg.inv(covariance)
        products = precision @ covariances
        expected += means @ precision @ means.T + np.einsum("kab,lba->kl", products, products) / 2
    information = evaluate_objective(dense.objective, dense.theta).derivatives.scoring_information
    np.testing.assert_allclose(information, expected, rtol=1e-6, atol=1e-7)


def test_conditionals_match_dense_normal(dense):
    conditionals = dense.objective.compute_conditionals(dense.theta, dense.objective.init(dense.theta, KEY))
    prior = dense.parameterisation.compute_covariance(dense.theta)
    for index, (mean, covariance, crossed) in enumerate(dense.compute_moments(dense.theta)):
        gain = crossed @ np.linalg.inv(covariance)
        np.testing.assert_allclose(conditionals.means[index], gain @ (dense.subjects[index].Y - mean), atol=1e-11)
        np.testing.assert_allclose(conditionals.covariances[index], prior - gain @ crossed.T, atol=1e-11)


def test_input_information_is_that_of_known_effects():
    dense = DenseModel("nonlinear")
    modes = (conditionals := dense.objective.compute_conditionals(dense.theta, None)).modes
    expected = 0
    for rows, mode in zip(dense.subjects, modes, strict=True):
        inputs = dense.theta[:6] + np.append(mode, np.zeros(4))
        means, sds = (compute_differences(lambda x, r=rows, k=k: describe_nonlinear(r, *x)[k], inputs) for k in (0, 2))
        expected += ((means**2 + 2 * sds**2) / describe_nonlinear(rows, *inputs)[2] ** 2).sum(axis=1)
    np.testing.assert_allclose(conditionals.input_information, expected, rtol=1e-7)


@mo.model(correlated=[("b0", "b1")])
def line(TIME, WT, b0=mo.Normal(1, 1), b1=mo.Normal(1, 1), c=mo.Positive(1), a=mo.Positive(1)):
    return mo.observe.Normal(b0 + c * WT + b1 * TIME, sd=a)


@mo.model(correlated=[("b0", "b1")])
def curve(TIME, WT, b0=mo.Normal(1, 1), b1=mo.Normal(1, 1), c=mo.Positive(1), a=mo.Positive(1)):
    return mo.observe.Normal(b0 + c * WT + b1 * TIME**c, sd=a)


@pytest.mark.parametrize("model", [line, curve])
@pytest.mark.parametrize(
    ("residual_sd", "slope_sd", "logit"), [(1e-8, 1.0, 0.5), (0.5, 1e-7, 0.5), (0.5, 1.0, 12.0), (1e-6, 1.0, -12.0)]
)
def test_extreme_values_match_high_precision(model, residual_sd, slope_sd, logit):
    rows, generator = generate_rows([1, 4, 3]), np.random.default_rng(3)
    theta = np.array([1, 1, 0, math.log(residual_sd), 0, 2 * math.log(slope_sd), logit])
    factor = create_problem(model, rows).parameterisation.compute_covariance_factor(theta)
    b0, b1 = 1 + (factor @ generator.normal(size=(2, 3)))[:, rows.ID - 1]
    rows["DV"] = b0 + rows.WT + b1 * rows.TIME + residual_sd * generator.normal(size=len(rows))

    def compute_log_likelihood(step):
        b0, b1, log_c, log_a = (mpmath.mpf(x) + y for x, y in zip(theta[:4], step, strict=False))
        sds = [mpmath.sqrt(mpmath.exp(theta[i]) * (1 + step[i])) for i in (4, 5)]
        correlation, c, total = mpmath.tanh(logit / 2), mpmath.exp(log_c), 0
        correlation += (1 - correlation**2) * step[6] / 2
        prior = mpmath.diag(sds) * mpmath.matrix([[1, correlation], [correlation, 1]]) * mpmath.diag(sds)
        for _, r in rows.groupby("ID"):
            z = mpmath.matrix([[1, mpmath.mpf(time) ** (c if model is curve else 1)] for time in r.TIME])
            residuals = mpmath.matrix(list(r.DV)) - c * mpmath.matrix(list(r.WT)) - z * mpmath.matrix([b0, b1])
            v = z * prior * z.T + mpmath.exp(2 * log_a) * mpmath.eye(len(r))
            total -= (mpmath.log(mpmath.det(2 * mpmath.pi * v)) + (residuals.T * mpmath.lu_solve(v, residuals))[0]) / 2
        return total

    evaluation = evaluate_objective(create_objective(model, rows), theta)
    derivatives = evaluation.derivatives
    errors = derivatives.scoring_information.diagonal() ** -0.5
    with mpmath.workdps(90):
        centre, h = compute_log_likelihood(np.zeros(7)), mpmath.mpf(2) ** -80
        assert evaluation.log_likelihoods.sum() == pytest.approx(float(centre), abs=1e-6)
        # Random directions, in standard errors, have a part of every entry of the score and the information.
        for direction in generator.normal(size=(4, 7)) * errors:
            upper, lower = (compute_log_likelihood([x * y for y in direction]) for x in (h, -h))
            assert derivatives.score @ direction == pytest.approx(float((upper - lower) / (2 * h)), abs=1e-5)
            expected = float((2 * centre - upper - lower) / h**2)
            assert direction @ derivatives.observed_information @ direction == pytest.approx(expected, 1e-4, 1e-4)


@pytest.mark.parametrize("model", [regression, nonlinear])
def test_results_do_not_depend_on_thread_count(model):
    rows = generate_rows(np.random.default_rng(0).integers(1, 12, 3000))
    results = []
    for threads in (1, 3):
        objective = create_objective(model, rows, threads)
        evaluation = evaluate_objective(objective, objective.coordinates.initial_theta)
        results.append((evaluation.derivatives.scores, evaluation.derivatives.observed_information))
    for first, second in zip(*results, strict=True):
        np.testing.assert_array_equal(first, second)


def test_undefined_formula_makes_only_its_subject_infeasible():
    @mo.model
    def model(WT, b=mo.Normal(1), c=mo.Real(1), a=mo.Positive(1)):
        return mo.observe.Normal(b * mo.sqrt(WT - c), sd=a)

    rows = generate_rows([3, 2, 4, 1, 2])
    rows["WT"] = np.where(rows.ID % 2, 2.0, 0.5)
    objective = create_objective(model, rows)
    log_likelihoods = evaluate_objective(objective, objective.coordinates.initial_theta).log_likelihoods
    is_infeasible = np.array([False, True, False, True, False])
    np.testing.assert_array_equal(np.isneginf(log_likelihoods), is_infeasible)
    np.testing.assert_array_equal(np.isfinite(log_likelihoods), ~is_infeasible)


def build_model(observe):
    @mo.model
    def model(TIME, u=mo.Normal(0.5, 0.3), v=mo.LogNormal(1.5, 0.2), p=mo.LogitNormal(0.4, 0.3), a=mo.Positive(0.7)):
        return {1: observe(TIME + 1, u, v, p, a), 2: mo.observe.Normal(u + mo.log(v) + mo.logit(p), sd=a)}

    return model


Normal, LogNormal = mo.observe.Normal, mo.observe.LogNormal
LINEAR = [
    lambda t, u, v, p, a: Normal((2 - u) * mo.exp(a * t) / t - (-u), sd=a * t),
    lambda t, u, v, p, a: Normal(mo.where(t > 2 * a, u * t, mo.log(v**3)), sd=a),
    lambda t, u, v, p, a: Normal(mo.log(p / (1 - p)) * t + mo.log(mo.exp(u) / mo.sqrt(v)), sd=a),
    lambda t, u, v, p, a: LogNormal(v * mo.exp(-a * t) + v * t, sd=a),
    lambda t, u, v, p, a: LogNormal(t**u * abs(-2 * v) ** a, sd=a),
    lambda t, u, v, p, a: LogNormal(mo.where(t > 2, mo.exp(u + a) + t * mo.exp(u + t), 1 / v), sd=a),
]
NONLINEAR = [
    lambda t, u, v, p, a: Normal(v * t, sd=a),
    lambda t, u, v, p, a: Normal(p * t, sd=a),
    lambda t, u, v, p, a: Normal(u * mo.log(v), sd=a),
    lambda t, u, v, p, a: Normal(t / u, sd=a),
    lambda t, u, v, p, a: Normal(abs(u), sd=a),
    lambda t, u, v, p, a: Normal(mo.maximum(u, 0), sd=a),
    lambda t, u, v, p, a: Normal(mo.where(u > 0, t, 0), sd=a),
    lambda t, u, v, p, a: Normal(u + (v > 1), sd=a),
    lambda t, u, v, p, a: Normal(u + np.floor(u), sd=a),
    lambda t, u, v, p, a: Normal(u, sd=a + 0.1 * u),
    lambda t, u, v, p, a: Normal(u, sd=mo.where(v > 1, a, 1)),
    lambda t, u, v, p, a: Normal(u, sd=a, truncated_below=0),
    lambda t, u, v, p, a: Normal(u + mo.integral(u * t), sd=a),
    lambda t, u, v, p, a: Normal(u * mo.time_after_dose, sd=a),
    lambda t, u, v, p, a: LogNormal(u, sd=a),
    lambda t, u, v, p, a: LogNormal(v + 1, sd=a),
    lambda t, u, v, p, a: LogNormal(v + v * v, sd=a),
    lambda t, u, v, p, a: LogNormal(v**u, sd=a),
    lambda t, u, v, p, a: LogNormal(mo.where(u > 0, v, 2 * v), sd=a),
    lambda t, u, v, p, a: mo.observe.Student(u, sd=a, df=4),
]


@pytest.mark.parametrize("observe", LINEAR)
def test_linear_spelling_has_the_density_of_its_formula(observe):
    rows = generate_rows([5]).assign(DVID=1)
    objective = create_objective(build_model(observe), rows)
    sds = np.array([0.3, 0.2, 0.3])
    inputs = objective.problem.parameterisation.compute_typical_inputs(theta := objective.coordinates.initial_theta)
    # Gauss-Hermite quadrature of the event loop's conditional likelihood.
    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    grid = np.array(np.meshgrid(nodes, nodes, nodes)).reshape(3, -1)
    draws = inputs[:, None] + np.vstack([sds[:, None] * grid, np.zeros(grid.shape[1])])
    conditional = objective.problem.compute_log_likelihoods(draws, objective.settings).log_likelihood[0]
    expected = np.log(np.exp(conditional) @ np.einsum("a,b,c", weights, weights, weights).ravel() / weights.sum() ** 3)
    assert evaluate_objective(objective, theta, "value").log_likelihoods[0] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("observe", NONLINEAR)
def test_nonlinear_model_has_no_closed_form(observe):
    assert not find_row_model(create_problem(build_model(observe), generate_rows([5]).assign(DVID=1)))


def test_censored_row_has_no_closed_form():
    assert find_row_model(create_problem(line, generate_rows([3], CENS=0)))
    assert not find_row_model(create_problem(line, generate_rows([3], CENS=[0, 1, 0])))


@mo.model(correlated=[("b0", "b1")])
def stratified(TIME, X, WT, ARM, b0=mo.Normal(1, 0.7), b1=mo.Normal(0.3, 0.4), c=mo.Positive(0.5), e=mo.Real(0.1),
               a=mo.Positive(0.6), b=mo.Positive(0.3)):  # fmt: skip
    return mo.observe.Normal(b0 + b1 * TIME + c * X + e * c * WT, sd=mo.where(ARM == 1, a, b))


@pytest.mark.parametrize(("coefficient", "irregular_count"), [(0.5, 0), (0.5, 45), (1e6, 45)])
def test_sums_over_merged_subjects_match_those_over_all_subjects(coefficient, irregular_count):
    rows = generate_rows([2] * 300 + [5] * (333 + irregular_count))
    visits = rows.groupby("ID").cumcount()
    rows = rows.assign(TIME=rows.TIME.where(rows.ID > 633, visits), ARM=1 + visits % 2)
    objective = create_objective(stratified, rows.assign(DV=rows.DV + coefficient * rows.X))
    theta = objective.coordinates.initial_theta + np.random.default_rng(1).uniform(-0.4, 0.4, 9)
    theta[2:4] = math.log(coefficient), 0.1 / coefficient
    assert objective._pooled._row_count < objective._by_subject._row_count / 5
    point = objective._convert_point(theta)
    # The tests above compare the sums by subject with the dense normal density.
    merged, expected = objective._pooled.compute_totals(*point), objective._by_subject.compute_totals(*point)
    roots = np.sqrt(expected.information[0].diagonal())
    assert merged.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-5)
    np.testing.assert_allclose(merged.score / roots, expected.score / roots, atol=1e-6)
    np.testing.assert_allclose((merged.information - expected.information) / np.outer(roots, roots), 0, atol=1e-7)
