"""Results and workflows of an approximate method, against FO's closed form for one log-normal effect."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import monro as mo
from monro.population.result.parts import ExactDistance

SUBJECT_COUNT, SAMPLE_COUNT = 30, 3
JOB_OPTIONS = {"workers": 1, "progress": False}


@mo.model
def level(mean=mo.LogNormal(10, sd=0.8), a=mo.Positive(1)):
    return mo.observe.Normal(mean, sd=a)


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(1)
    subject, group = np.repeat(np.arange(SUBJECT_COUNT), SAMPLE_COUNT), np.arange(SUBJECT_COUNT) % 2
    dv = rng.normal(10 * rng.lognormal(group, 0.6)[subject])
    return pd.DataFrame({"ID": subject, "DV": dv, "GROUP": group[subject]})


@pytest.fixture(scope="module")
def fo_fit(rows):
    return mo.fit(level, rows, method="fo", covariance="sandwich", threads=1, progress=False)


def compute_fo_deviance(dv, mean, sd, a):
    """Linearised at an effect of 0, a subject's samples are jointly normal."""
    covariance = (mean * sd) ** 2 + a**2 * np.eye(SAMPLE_COUNT)
    return -2 * stats.multivariate_normal(cov=covariance).logpdf(np.reshape(dv - mean, (-1, SAMPLE_COUNT))).sum()


def minimise_fo_deviance(dv, mean=None):
    """The design is balanced, so the estimates are those of a one-way analysis of variance."""
    samples = np.reshape(dv, (-1, SAMPLE_COUNT))
    mean, variance = mean or samples.mean(), samples.var(axis=1, ddof=1).mean()
    between_variance = ((samples.mean(axis=1) - mean) ** 2).mean() - variance / SAMPLE_COUNT
    return compute_fo_deviance(np.asarray(dv), mean, between_variance**0.5 / mean, variance**0.5)


def test_printed_fit_names_the_approximation_and_has_no_monte_carlo_error(fo_fit, rows, tmp_path):
    mo.write_report(fo_fit, tmp_path / "report.html")
    for text in (str(fo_fit), fo_fit._repr_html_(), (tmp_path / "report.html").read_text(encoding="utf-8")):
        text = " ".join(text.split())
        assert float(re.search(r"FO -2LL ([\d.]+)", text)[1]) == pytest.approx(minimise_fo_deviance(rows.DV), abs=0.02)
        assert "The verdict and -2LL are about this approximation" in text
        assert "from the sandwich" in text
        assert "The default method finds that maximum" in text
        assert "MC error is" not in text
        assert ">Gain<" not in text
    assert "MC error" not in str(fo_fit).split("FO -2LL")[0]


@pytest.mark.parametrize(
    ("distance", "expected"),
    [
        (-0.1, "it is 2.00 lower, and the estimates differ by up to 0.10 standard errors (mean)."),
        (3.0, "it is 2.00 lower, and the estimates differ by up to 3.00 standard errors (mean). The default"),
    ],
)
def test_exact_distance_is_printed_and_saved(fo_fit, distance, expected, tmp_path):
    exact = ExactDistance({"mean": distance, "a": 0.05, "sd(mean)": np.nan}, 0.0, 100.0, 0.0, 2.0, True)
    replace(fo_fit, exact_distance=exact).save(tmp_path / "a.fit")
    text = " ".join(str(mo.load(tmp_path / "a.fit")).split())
    assert expected in text
    assert f"{distance:+.2f} SE" in text
    assert ("default method" in text) == (distance > 1)


def test_unfinished_search_for_the_exact_maximum_gives_only_a_bound(rows, monkeypatch, tmp_path):
    monkeypatch.setattr("monro.population.estimation.exact_distance._MAX_ITERATIONS", 2)
    mo.evaluate(level, rows, at={"mean": 1e3, "a": 30}, method="fo", threads=1).save(tmp_path / "a.fit")
    result = mo.load(tmp_path / "a.fit")
    assert not result.exact_distance.is_local
    assert np.isnan(list(result.exact_distance.distances.values())).all()
    assert "lower; the search for it did not arrive" in " ".join(str(result).split())
    assert "to exact" not in str(result)


def test_sandwich_is_refused_unless_subjects_outnumber_parameters(rows):
    with pytest.raises(mo.InputError, match=r"more subjects with observations \(3\) than estimated parameters \(3\)"):
        mo.fit(level, rows[rows.ID < 3], covariance="sandwich")


def test_sandwich_matches_differences_of_the_formula(fo_fit, rows):
    def compute_deviances(offsets):
        return np.array([compute_fo_deviance(dv, *(values + offsets)) for dv in samples])

    labels, samples = ("mean", "sd(mean)", "a"), rows.DV.to_numpy().reshape(-1, SAMPLE_COUNT)
    values, steps = np.array([fo_fit.values[label] for label in labels]), 1e-3 * np.eye(3)
    scores = np.array([compute_deviances(x) - compute_deviances(-x) for x in steps]).T / 2e-3
    signs = ((1, 1), (1, -1), (-1, 1), (-1, -1))
    hessian = [[sum(i * j * compute_deviances(i * x + j * y).sum() for i, j in signs) for x in steps] for y in steps]
    expected = np.linalg.norm(scores @ np.linalg.inv(np.array(hessian) / 4e-6), axis=0)
    assert [fo_fit.estimates[label].se for label in labels] == pytest.approx(expected, rel=0.01)


def test_values_off_the_maximum_have_distances_without_a_margin(fo_fit, rows):
    result = mo.evaluate(level, rows, at=fo_fit.values | {"a": 2}, method="fo", check_exact=False)
    assert "from the maximum: a " in result.explanation
    assert "±" not in str(result)


def test_command_line_keeps_the_objective(rows, run_cli, tmp_path):
    rows.to_csv("data.csv", index=False)
    (tmp_path / "level.py").write_text(f"import monro as mo\n{level.source}")
    options = ("--method", "fo", "--covariance", "sandwich", "--no-check-exact")
    assert run_cli("fit", "level.py", "data.csv", *options, "--save", "a.fit").exit_code == 0
    summary = json.loads(run_cli("resume", "a.fit", "--json").stdout)
    assert (summary["route"], summary["objective"], summary["exact_distance"]) == ("fo", "fo", None)
    assert summary["settings"]["covariance"] == "sandwich"
    expected = minimise_fo_deviance(rows.DV) - len(rows) * np.log(2 * np.pi)
    assert summary["nonmem_objective"] == pytest.approx(expected, abs=0.01)
    assert run_cli("resume", "a.fit", "--method", "auto", "--save", "exact.fit").exit_code == 0
    comparison = run_cli("compare", "a.fit", "exact.fit")
    assert comparison.exit_code == 2
    assert "a.fit has the FO objective and exact.fit the exact objective" in comparison.stderr
    search = ("--effect", "mean=GROUP", "--workers", 1, "--save-fit", "final.fit")
    assert run_cli("covariates", "a.fit", *search).exit_code == 0
    assert "2 fits by FO" in run_cli("compare", "a.fit", "final.fit").stdout


def test_gain_selects_saem_and_is_refused_by_a_deterministic_method(rows):
    fit = mo.fit(level, rows, gain=1.0, starts=0, iterations=1, threads=1)
    assert (fit.settings.method, fit.route) == ("newton", "saem")
    for method in ("fo", "quadrature"):
        with pytest.raises(mo.InputError, match=f"method='{method}' is deterministic and has no gain"):
            mo.fit(level, rows, method=method, gain=1.0)


def test_profile_limits_are_those_of_the_approximation(fo_fit, rows):
    result = mo.profile(fo_fit, "mean", **JOB_OPTIONS)
    for side in ("low", "high"):
        increase = minimise_fo_deviance(rows.DV, result.estimates["mean"][side]) - minimise_fo_deviance(rows.DV)
        assert increase == pytest.approx(stats.chi2(1).ppf(0.95), abs=0.05)
    assert "by FO" in str(result)
    assert "errors" not in str(result)


def test_covariate_test_is_that_of_the_approximation(fo_fit, rows):
    def compute_deviance(x):
        mean, ratio, sd, a = np.exp(x)
        return sum(compute_fo_deviance(rows.DV[rows["GROUP"] == g].to_numpy(), mean * ratio**g, sd, a) for g in (0, 1))

    expected = minimise_fo_deviance(rows.DV) - optimize.minimize(compute_deviance, np.log([10, 2, 0.6, 1])).fun
    result = mo.covariate_search(fo_fit, "mean", "GROUP", **JOB_OPTIONS)
    assert result.steps[0]["fall"] == pytest.approx(expected, abs=0.02)
    assert result.steps[0]["screen"] > 0
    assert "±" not in str(result)


@pytest.mark.parametrize(
    "run_workflow",
    [
        lambda fit: mo.bootstrap(fit, 2, **JOB_OPTIONS),
        lambda fit: mo.multistart(fit, 2, **JOB_OPTIONS),
        lambda fit: mo.power(fit, replicates=2, **JOB_OPTIONS),
        lambda fit: mo.power(fit.fitted_model, fit.data, replicates=2, method="fo", **JOB_OPTIONS),
    ],
    ids=["bootstrap", "multistart", "power of a fit", "power of a model"],
)
def test_refits_minimise_the_approximation_without_the_exact_check(fo_fit, run_workflow, monkeypatch):
    refits = []

    def record_fit(*arguments, **options):
        refits.append(mo.fit(*arguments, **options))
        return refits[-1]

    monkeypatch.setattr("monro.population.workflows.refit.fit", record_fit)
    run_workflow(fo_fit).save("result")
    assert mo.load_workflow("result").summary()["objective"] == "fo"
    assert len(refits) >= 2
    for refit in refits:
        assert refit.minus_2_log_likelihood == pytest.approx(minimise_fo_deviance(refit.data.dv), abs=0.02)
        assert refit.exact_distance is None


def test_journal_of_another_objective_is_refused(fo_fit):
    mo.power(fo_fit, replicates=2, save="job", **JOB_OPTIONS)
    with pytest.raises(mo.InputError, match="belongs to another job"):
        mo.power(fo_fit, replicates=2, method="foce", save="job", **JOB_OPTIONS)
