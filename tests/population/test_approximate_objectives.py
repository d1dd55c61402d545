"""FO, FOCE, FOCEI and Laplace against their formulas in NumPy, closed forms, and glmmTMB."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
from approximate_oracle import compute_laplace_deviance, compute_normal_deviance
from scipy.optimize import minimize
from scipy.special import gammaln, log_ndtr
from scipy.stats import multivariate_normal

import monro as mo
from monro.compiler import WorkerPool
from monro.compiler.runtime import adjoint_memory
from monro.kernels import EventTable
from monro.optimisation.objective import Request
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.approximate.objective import ApproximateObjective
from monro.population.objectives.modes import finder
from monro.population.objectives.protocol import NumericalError
from monro.population.problem.problem import Problem

KEY, METHODS = RandomKey(1), ["fo", "foce", "focei", "laplace"]
TIMES, WEIGHTS = np.array([0.3, 1, 2.5, 6, 12, 24]), np.array([0.7, 1.0, 1.4])


@mo.model(correlated={("v", "cl"): 0.4})
def oral(
    WT,
    ka=mo.LogNormal(1.5, sd=0.5),
    cl=mo.LogNormal(3, sd=0.4),
    v=mo.LogNormal(30, sd=0.2),
    beta=mo.Real(0.7),
    a=mo.Positive(0.2),
    b=mo.Positive(0.15),
):
    conc = mo.pk(ka=ka, cl=cl * WT**beta, v=v)
    return mo.observe.Normal(conc, sd=a + b * conc)


def predict_oral(ka, cl, v, times=TIMES):
    return 300 * ka / (v * ka - cl) * (np.exp(-cl / v * times) - np.exp(-ka * times))


def simulate_oral():
    generator = np.random.default_rng(3)
    parameters = np.exp(np.log([1.5, 3, 30]) + 0.4 * generator.normal(size=(len(WEIGHTS), 3)))
    return np.array([predict_oral(*row) * np.exp(0.2 * generator.normal(size=len(TIMES))) for row in parameters])


OBSERVATIONS = simulate_oral()


def build_table(observations, times=TIMES, **covariates):
    samples = pd.DataFrame({"ID": np.repeat(np.arange(len(observations)), len(times)), "DV": observations.ravel()})
    samples = samples.assign(TIME=np.tile(times, len(observations)), AMT=0.0)
    doses = pd.DataFrame({"ID": np.arange(len(observations)), "TIME": 0.0, "AMT": 300.0})
    table = pd.concat([doses, samples]).sort_values("ID", kind="stable")
    return table.assign(**{name: values[table.ID] for name, values in covariates.items()})


def create_objective(model, table, method, threads=1):
    problem = Problem(EventTable(model, mo.read(table)), WorkerPool(threads))
    return ApproximateObjective(problem, problem.observed_subjects, problem.create_settings(), method)


def evaluate(objective, theta, order="score"):
    return objective.evaluate(theta, objective.init(theta, KEY), Request(order), KEY)[0]


def compute_oral_log_likelihoods(method, theta):
    sds, correlation = np.exp(theta[6:9] / 2), np.eye(3)
    correlation[1, 2] = correlation[2, 1] = np.tanh(theta[9] / 2)

    def compute_subject(observations, weight):
        def compute_means(effects):
            ka, cl, v = np.exp(theta[:3] + effects)
            return predict_oral(ka, cl * weight ** theta[3], v)

        def compute_variances(effects):
            return (np.exp(theta[4]) + np.exp(theta[5]) * compute_means(effects)) ** 2

        covariance = correlation * np.outer(sds, sds)
        return -compute_normal_deviance(method, observations, compute_means, compute_variances, covariance) / 2

    return np.array(list(map(compute_subject, OBSERVATIONS, WEIGHTS)))


def differentiate_numerically(function, theta, step):
    return np.array([function(theta + x) - function(theta - x) for x in step * np.eye(len(theta))]).T / (2 * step)


@pytest.mark.parametrize(("method", "is_reverse_mode"), [*product(METHODS, [False]), *product(METHODS[1:], [True])])
def test_values_and_scores_match_the_formula(method, is_reverse_mode, monkeypatch):
    monkeypatch.setattr(finder, "prefers_reverse_mode", lambda *_: is_reverse_mode)
    monkeypatch.setattr(adjoint_memory, "_INITIAL_STACK_SIZE", 64)  # The stack must grow.
    objective = create_objective(oral, build_table(OBSERVATIONS, WT=WEIGHTS), method)
    theta, compute_expected = objective.coordinates.initial_theta, partial(compute_oral_log_likelihoods, method)
    evaluation = evaluate(objective, theta)
    np.testing.assert_allclose(evaluation.log_likelihoods, compute_expected(theta), atol=1e-7)
    expected_scores = differentiate_numerically(compute_expected, theta, 1e-4)
    np.testing.assert_allclose(evaluation.derivatives.scores, expected_scores, atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_observed_information_is_the_hessian_without_the_curvature_of_log_variances(method):
    objective = create_objective(oral, build_table(OBSERVATIONS, WT=WEIGHTS), method)
    theta = objective.coordinates.initial_theta
    derivatives = evaluate(objective, theta, "information").derivatives
    hessian = differentiate_numerically(lambda x: evaluate(objective, x).derivatives.score, theta, 1e-4)
    # A step is linear in a variance, and in a correlation.
    slopes = np.concatenate([np.zeros(6), np.ones(3), -np.tanh(theta[9:] / 2)])
    np.testing.assert_allclose(
        derivatives.observed_information, np.diag(slopes * derivatives.score) - hessian, atol=2e-4, rtol=1e-4
    )


@mo.model
def oral_by_solver(WT, ka=mo.LogNormal(1.5, sd=0.5), cl=mo.LogNormal(3, sd=0.4), a=mo.Positive(0.2)):
    gut, body = mo.state(cmt=1), mo.state(cmt=2)
    # The saturation is too weak to matter, and makes the equations nonlinear.
    mo.ode({gut: -ka * gut, body: ka * gut - cl * WT / 30 * body / (1 + body / 1e15)})
    return mo.observe.LogNormal(body / 30, sd=a)


@pytest.mark.parametrize("method", ["foce", "laplace"])
def test_log_normal_errors_are_linearised_on_the_log_scale_with_an_ode_solver(method):
    def compute_expected(theta):
        def compute_subject(observations, weight):
            deviance = compute_normal_deviance(
                method,
                np.log(observations),
                lambda effects: np.log(predict_oral(*np.exp(theta[:2] + effects) * [1, weight], 30)),
                lambda effects: np.full(len(TIMES), np.exp(2 * theta[2])),
                np.diag(np.exp(theta[3:])),
            )
            return -deviance / 2 - np.log(observations).sum()

        return np.array(list(map(compute_subject, OBSERVATIONS, WEIGHTS)))

    objective = create_objective(oral_by_solver, build_table(OBSERVATIONS, WT=WEIGHTS), method)
    theta = objective.coordinates.initial_theta
    evaluation = evaluate(objective, theta)
    np.testing.assert_allclose(evaluation.log_likelihoods, compute_expected(theta), atol=1e-3)
    expected_scores = differentiate_numerically(compute_expected, theta, 1e-4)
    np.testing.assert_allclose(evaluation.derivatives.scores, expected_scores, atol=3e-3)


@mo.model
def occasions(mean=mo.Normal(2.0, sd=1.0, between={"OCC": 0.5}), a=mo.Positive(0.4)):
    return mo.observe.Normal(mean, sd=a)


@pytest.mark.parametrize(
    ("method", "occasion_count", "sd"), [("focei", 60, 1.0), ("fo", 9, 1e-7), ("laplace", 9, 1e-7)]
)
def test_a_linear_model_is_exact_with_many_effects_or_a_tiny_variance(method, occasion_count, sd):
    labels = np.repeat(np.arange(occasion_count), 2)
    observations = np.random.default_rng(2).normal(2, 1, (2, len(labels)))
    table = pd.DataFrame({"ID": np.repeat([1, 2], len(labels)), "OCC": np.tile(labels, 2), "DV": observations.ravel()})
    objective = create_objective(occasions.starting_at({"sd(mean)": sd}), table, method)
    evaluation = evaluate(objective, objective.coordinates.initial_theta)
    covariance = sd**2 + 0.25 * (labels[:, None] == labels) + 0.16 * np.eye(len(labels))
    expected = multivariate_normal(np.full(len(labels), 2.0), covariance).logpdf(observations)
    np.testing.assert_allclose(evaluation.log_likelihoods, expected, atol=1e-8)
    ones = np.linalg.solve(covariance, np.ones(len(labels)))
    variance_scores = (((observations - 2) @ ones) ** 2 - ones.sum()) / 2
    np.testing.assert_allclose(evaluation.derivatives.scores[:, 2] / sd**2, variance_scores, rtol=1e-6)


@mo.model
def regression(TIME, intercept=mo.Real(1), slope=mo.Real(0), a=mo.Positive(1)):
    return mo.observe.Normal(intercept + slope * TIME, sd=a)


@pytest.mark.parametrize("method", METHODS)
def test_a_model_without_random_effects_gives_least_squares(method):
    table = build_table(OBSERVATIONS).query("AMT == 0").drop(columns="AMT")
    fit = mo.fit(regression, table, method=method, threads=1, check_exact=False)
    (slope, intercept), (squares,), *_ = np.polyfit(table.TIME, table.DV, 1, full=True)
    assert (fit.verdict, fit.route) == ("arrived", method)
    expected = {"intercept": intercept, "slope": slope, "a": np.sqrt(squares / len(table))}
    assert fit.values == pytest.approx(expected, rel=1e-3)


@mo.model
def hinge(TIME, start=mo.Normal(0.8, sd=0.5), level=mo.Normal(0.0, sd=0.3), slope=mo.Real(2), a=mo.Positive(0.3)):
    return mo.observe.Normal(level + slope * mo.maximum(TIME - start, 0), sd=a)


def test_a_mode_on_a_kink_is_found_and_has_exact_scores():
    # The sample at time 1 is below the level, and the later ones need an earlier start.
    times, observations = np.array([0, 1, 2, 3]), np.array([0.2, -1.2, 2.3, 4.3])
    objective = create_objective(hinge, pd.DataFrame({"ID": 1, "TIME": times, "DV": observations}), "focei")

    def compute_expected(theta):
        sd, variances = np.exp(theta[3]), np.exp(theta[4:])

        def compute_joint(point):
            means = point[1] + theta[2] * np.maximum(times - point[0], 0)
            squares = (((observations - means) / sd) ** 2).sum() + ((point - theta[:2]) ** 2 / variances).sum()
            return squares + 4 * np.log(2 * np.pi * sd**2)

        joint = minimize(lambda level: compute_joint(np.array([1, level[0]])), [0.0]).fun
        assert joint <= minimize(compute_joint, [1.1, 0.0], method="Nelder-Mead").fun + 1e-9
        # On one side of the kink the sample at time 1 has a slope, and on the other none.
        slopes = [np.array([-theta[2] * (times > start), np.ones(4)]) / sd for start in (0.99, 1.01)]
        return -(joint + np.array([np.linalg.slogdet(np.eye(2) + x @ x.T * variances)[1] for x in slopes])) / 2

    theta = objective.coordinates.initial_theta
    assert objective.init(theta, KEY).modes.is_on_kink.all()
    evaluation = evaluate(objective, theta)
    side = np.abs(compute_expected(theta) - evaluation.log_likelihoods).argmin()
    assert evaluation.log_likelihoods == pytest.approx(compute_expected(theta)[side], abs=1e-6)
    expected_score = differentiate_numerically(compute_expected, theta, 1e-4)[side]
    np.testing.assert_allclose(evaluation.derivatives.score, expected_score, atol=1e-4)
    # The side does not depend on where the search started.
    for other in theta + 0.3 * np.random.default_rng(1).normal(size=(10, len(theta))):
        state = replace(objective.init(other, KEY), deviance=np.inf)
        assert objective.evaluate(theta, state, Request("value"), KEY)[0].deviance == pytest.approx(evaluation.deviance)


@mo.model
def cubic(x=mo.Normal(-0.2, sd=1.5), a=mo.Positive(0.3)):
    return mo.observe.Normal(x**3 - 3 * x, sd=a)


def test_the_check_replaces_a_minor_mode_by_the_highest():
    objective = create_objective(cubic, pd.DataFrame({"ID": [7], "DV": [4.0]}), "focei")
    theta, grid = objective.coordinates.initial_theta, np.linspace(-5, 5, 100_001)
    expected = grid[(((grid**3 - 3 * grid - 4) / 0.3) ** 2 + ((grid + 0.2) / 1.5) ** 2).argmin()] + 0.2
    local_state = objective.create_local_state(theta)
    assert local_state.modes.effects.item() < 0 < expected
    error, better_state = objective.verify_state(theta, local_state)
    assert "subject 7 has a better conditional mode" in error.failure_reason
    for state in (better_state, objective.init(theta, KEY)):
        assert objective.compute_conditionals(theta, state).modes.item() == pytest.approx(expected, abs=1e-4)
        assert objective.verify_state(theta, state) == (NumericalError(), None)


@mo.model
def asymmetric_square(x=mo.Normal(0.0, sd=1.0), a=mo.Positive(0.1)):
    return mo.observe.Normal(mo.where(x < 0, 4, 1) * x**2, sd=a)


@pytest.mark.parametrize(("method", "side"), [("foce", 1), ("focei", 1), ("laplace", -1)])
def test_foce_takes_the_mode_with_the_lowest_objective_and_laplace_the_highest(method, side):
    """The mode at -0.5 is higher than that at 1, and half as wide."""
    objective = create_objective(asymmetric_square, pd.DataFrame({"ID": [1], "DV": [1.0]}), method)
    theta, grid = objective.coordinates.initial_theta, side * np.linspace(0, 2, 200_001)
    expected = grid[((((1 if side > 0 else 4) * grid**2 - 1) / 0.1) ** 2 + grid**2).argmin()]
    assert objective.init(theta, KEY).modes.effects.item() == pytest.approx(expected, abs=1e-4)


@mo.model
def threshold(x=mo.Normal(0.0, sd=1.0), a=mo.Positive(0.2)):
    return mo.observe.Normal(x + mo.where(x > 1, 3, 0), sd=a)


def test_a_density_that_is_highest_at_a_jump_is_reported():
    objective = create_objective(threshold, pd.DataFrame({"ID": [1, 2], "DV": [0.1, 2.0]}), "focei")
    theta = objective.coordinates.initial_theta
    error, _ = objective.verify_state(theta, objective.init(theta, KEY))
    assert "subject 2 has a conditional density that is highest at a jump" in error.failure_reason


@mo.model
def shifted(x=mo.Normal(0.0, sd=1.0, fixed=True), shift=mo.Real(0.0), a=mo.Positive(0.2)):
    return mo.observe.Normal(x + shift * (x > 0), sd=a)


def test_a_point_at_which_a_subject_has_no_mode_is_not_confirmed_as_better():
    objective = create_objective(shifted, pd.DataFrame({"ID": [1], "DV": [1.0]}), "focei")
    theta = objective.coordinates.initial_theta
    state, points = objective.init(theta, KEY), theta + np.outer([0.5, 1.05], np.eye(len(theta))[0])
    changes = objective.compare_points(theta, points, state, "precise", KEY).changes
    np.testing.assert_allclose(changes, [(0.5**2 - 1) / 1.04, np.inf], atol=1e-6)


@mo.model
def square(x=mo.Normal(0.0, sd=1.0), a=mo.Positive(1.0)):
    return mo.observe.Normal(x**2, sd=a)


def test_a_pole_of_the_laplace_objective_is_reported():
    # The log density's second derivative at zero is 2 DV - 1.
    objective = create_objective(square, pd.DataFrame({"ID": [1, 2], "DV": [-0.3, 0.4995]}), "laplace")
    theta = objective.coordinates.initial_theta
    error, _ = objective.verify_state(theta, objective.init(theta, KEY))
    assert "subject 2 has a mode at which the Hessian is singular" in error.failure_reason
    assert evaluate(objective, theta, "information").is_singular


@mo.model
def positive_mean(x=mo.Normal(-0.5, sd=1.0), shift=mo.Real(0.0), a=mo.Positive(0.3)):
    return mo.observe.LogNormal(mo.minimum(x, 5) + shift, sd=a)


def test_an_infeasible_start_is_left_and_an_infeasible_point_has_infinite_deviance():
    objective = create_objective(positive_mean, pd.DataFrame({"ID": [1], "DV": [1.2]}), "focei")
    theta = objective.coordinates.initial_theta
    state = objective.create_local_state(theta)
    changes = objective.compare_points(theta, theta + np.outer([0, -9], np.eye(4)[1]), state, "far", KEY).changes
    np.testing.assert_allclose(changes, [0, np.inf], atol=1e-6)


@mo.model
def counts(TIME, log_rate=mo.Normal(0.5, sd=0.8), trend=mo.Real(0.05), dispersion=mo.Positive(0.3)):
    return mo.observe.NegativeBinomial(mo.exp(log_rate + trend * TIME), dispersion=dispersion)


def test_laplace_takes_the_observed_hessian_of_counts():
    observations, size = np.array([0, 4, 1, 9, 3, 12]), 1 / 0.3

    def compute_conditional(effects):
        means = np.exp(0.5 + effects + 0.05 * TIMES)
        log_probabilities = size * np.log(size / (size + means)) + observations * np.log(means / (size + means))
        return -2 * (log_probabilities + gammaln(observations + size) - gammaln(size) - gammaln(observations + 1)).sum()

    objective = create_objective(counts, pd.DataFrame({"ID": 1, "TIME": TIMES, "DV": observations}), "laplace")
    expected = compute_laplace_deviance(compute_conditional, np.array([[0.64]]))
    assert evaluate(objective, objective.coordinates.initial_theta).deviance == pytest.approx(expected, abs=1e-7)


def test_laplace_takes_censored_rows():
    def compute_conditional(effects):
        z = (np.array([0.5, 0.3]) - (effects - 0.2) ** 3 + 3 * (effects - 0.2)) / 0.3
        return z[0] ** 2 + np.log(2 * np.pi * 0.09) - 2 * log_ndtr(z[1])

    objective = create_objective(cubic, pd.DataFrame({"ID": 1, "DV": [0.5, 0.3], "CENS": [0, 1]}), "laplace")
    expected = compute_laplace_deviance(compute_conditional, np.array([[2.25]]))
    assert evaluate(objective, objective.coordinates.initial_theta).deviance == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("method", ["fo", "foce", "focei"])
def test_rows_that_are_not_normal_are_refused_with_the_alternative(method):
    with pytest.raises(mo.ModelError, match=f'"{method}" needs Normal .* NegativeBinomial .*"laplace"'):
        mo.fit(counts, pd.DataFrame({"ID": 1, "TIME": TIMES, "DV": 1}), method=method)
    with pytest.raises(mo.DataError, match=f'CENS.*"{method}" cannot fit censored .*"laplace"'):
        mo.fit(cubic, pd.DataFrame({"ID": [1, 1, 2], "DV": [0.5, 0.3, 0.9], "CENS": [0, 1, 0]}), method=method)


def test_results_do_not_depend_on_the_number_of_threads():
    table = build_table(np.tile(OBSERVATIONS, (20, 1)), WT=np.linspace(0.5, 2, 60))
    single, threaded = (create_objective(oral, table, "focei", threads) for threads in (1, 3))
    first, second = (evaluate(x, x.coordinates.initial_theta, "information").derivatives for x in (single, threaded))
    np.testing.assert_array_equal(first.scores, second.scores)
    np.testing.assert_array_equal(first.observed_information, second.observed_information)


# glmmTMB's -2LL, and its estimate and standard error of the intercept.
@pytest.mark.parametrize(
    ("case", "expected"),
    [("toenail", (1255.61787, -2.52334, 0.78827)), ("epilepsy", (1330.71747, 1.83384, 0.10536))],
)
def test_laplace_matches_glmmtmb(project_root, shared_directory, case, expected):
    paths = project_root / f"examples/{case}.py", shared_directory / f"reference/data/{case}.csv"
    fit = mo.fit(*paths, method="laplace", threads=1, check_exact=False)
    intercept = fit.estimates["intercept"]
    assert fit.arrived
    assert (fit.minus_2_log_likelihood, intercept.value, intercept.se) == pytest.approx(expected, abs=1e-3)


def test_a_focei_fit_is_at_the_minimum_of_the_formula(project_root):
    table = pd.read_csv(project_root / "examples/data/theophylline.csv", na_values=".")
    fit = mo.fit(project_root / "examples/theophylline.py", table, method="focei", threads=1, check_exact=False)
    subjects = [(rows.AMT.max(), rows.query("EVID == 0")) for _, rows in table.groupby("ID")]
    subjects = [(dose, rows.TIME.to_numpy(), rows.DV.to_numpy()) for dose, rows in subjects]

    def compute_deviance(logarithms):
        def compute_subject(dose, times, observations):
            return compute_normal_deviance(
                "focei",
                observations,
                lambda effects: predict_oral(*np.exp(logarithms[:3] + effects), times) * dose / 300,
                lambda effects: np.full(len(times), np.exp(2 * logarithms[3])),
                np.diag(np.exp(2 * logarithms[4:])),
            )

        return sum(compute_subject(*subject) for subject in subjects)

    logarithms = np.log(list(fit.values.values()))
    assert fit.arrived
    assert fit.minus_2_log_likelihood == pytest.approx(compute_deviance(logarithms), abs=1e-6)
    relative_errors = np.array([estimate.se / estimate.value for estimate in fit.estimates.values()])
    assert np.abs(differentiate_numerically(compute_deviance, logarithms, 1e-4) * relative_errors).max() < 0.01


@mo.model
def one_way(mean=mo.Normal(0.0, sd=1.0), a=mo.Positive(1.0)):
    return mo.observe.Normal(mean, sd=a)


def test_a_fit_at_a_bound_leaves_under_a_thousandth_of_deviance():
    observations = np.random.default_rng(4).normal(size=(60, 3))
    observations -= 0.8 * observations.mean(axis=1, keepdims=True)
    table = pd.DataFrame({"ID": np.repeat(np.arange(60), 3), "DV": observations.ravel()})
    fit = mo.fit(one_way, table, method="focei", threads=1, check_exact=False)
    assert (fit.verdict, fit.boundary) == ("arrived", ("sd(mean)",))
    expected = observations.size * (np.log(2 * np.pi * observations.var()) + 1)
    assert fit.minus_2_log_likelihood == pytest.approx(expected, abs=1e-3)
