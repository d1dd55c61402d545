from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats

import monro as mo
from monro.population.diagnostics.bins import compute_bin_edges, split_into_bins

TIMES = np.array([0.0, 1, 2, 4])


@mo.model(correlated={("start", "slope"): 0.4})
def linear_growth(TIME, start=mo.Normal(10, sd=2), slope=mo.Normal(1, sd=0.5), a=mo.Positive(0.8)):
    return mo.observe.Normal(start + slope * TIME, sd=a)


@mo.model
def one_compartment(cl=mo.LogNormal(2, sd=0.3), v=mo.LogNormal(10, sd=0.2), b=mo.Positive(0.15)):
    return mo.observe.LogNormal(mo.pk(cl=cl, v=v), sd=b)


@mo.model
def two_compartments(cl=mo.LogNormal(2, sd=0.3), v=mo.LogNormal(10, sd=0.2), b=mo.Positive(0.15)):
    return mo.observe.LogNormal(mo.pk(cl=cl, v=v, q=3, vp=15), sd=b)


@mo.model
def ordinal(TIME, level=mo.Normal(0, sd=1.5), slope=mo.Real(0.1)):
    return mo.observe.Ordered(level + slope * TIME, [0, 1.5])


def make_design(subject_count=40):
    return mo.regimen(1, per="DOSE", DOSE=[100, 400] * (subject_count // 2), times=[0.5, 2, 4, 8, 12, 18])


def test_linear_model_residuals_and_conditional_distributions_match_closed_forms():
    data = mo.simulate(linear_growth, mo.regimen(times=TIMES, subjects=30)).dataset()
    diagnosis = mo.diagnose(mo.evaluate(linear_growth, data), replicates=20_000)
    table, subject_table = diagnosis.residuals, diagnosis.subjects
    design_matrix, omega = np.column_stack([np.ones(4), TIMES]), np.array([[4, 0.4], [0.4, 0.25]])
    covariance, errors = (
        design_matrix @ omega @ design_matrix.T + 0.64 * np.eye(4),
        data.dv.reshape(30, 4) - (10 + TIMES),
    )
    gain = omega @ design_matrix.T @ np.linalg.inv(covariance)
    modes, posterior_variances = errors @ gain.T, (omega - gain @ design_matrix @ omega).diagonal()
    np.testing.assert_allclose(table.PRED, np.tile(10 + TIMES, 30))
    np.testing.assert_allclose(table.IWRES, (errors - modes @ design_matrix.T).ravel() / 0.8, atol=1e-3)
    np.testing.assert_allclose(table.CWRES, (errors @ linalg.inv(linalg.sqrtm(covariance))).ravel(), atol=1e-6)
    whitened = linalg.solve_triangular(np.linalg.cholesky(covariance), errors.T, lower=True).T.ravel()
    assert np.abs(stats.norm.cdf(table.NPDE) - stats.norm.cdf(whitened)).max() < 0.02
    np.testing.assert_allclose(subject_table[["mode(start)", "mode(slope)"]], modes, atol=1e-3)
    np.testing.assert_allclose(subject_table["shrinkage(slope)"], posterior_variances[1] / 0.25, rtol=0.15)
    np.testing.assert_allclose(
        subject_table.minus_2LL, -2 * stats.multivariate_normal(cov=covariance).logpdf(errors), atol=0.1
    )
    draws = mo.conditional_draws(diagnosis, 2000).groupby("ID", sort=False).slope
    np.testing.assert_allclose(draws.mean(), 1 + modes[:, 1], atol=0.1 * posterior_variances[1] ** 0.5)
    np.testing.assert_allclose(draws.std(), posterior_variances[1] ** 0.5, rtol=0.08)


def test_phenobarbital_residuals_match_nonmem_table(shared_directory):
    @mo.model
    def pheno(
        WGT,
        APGR,
        cl=mo.LogNormal(0.00469555, sd=0.0293508**0.5),
        v=mo.LogNormal(0.984258, sd=0.027906**0.5),
        low=mo.Real(0.15892),
        b=mo.Positive(0.013241**0.5),
    ):
        conc = mo.pk(cl=cl * WGT, v=v * WGT * mo.where(APGR < 5, 1 + low, 1))
        return mo.observe.Normal(conc, sd=b * conc)

    actual = mo.residuals(mo.evaluate(pheno, shared_directory / "wild/nm_pheno.dta"))
    nonmem_table = pd.read_csv(shared_directory / "wild/results/nm_pheno_focei.tab", sep=r"\s+", skiprows=1)
    expected = nonmem_table.iloc[actual.LINE - 2]
    np.testing.assert_allclose(actual.TAD, expected.TAD, atol=1e-9)
    np.testing.assert_allclose(actual.PRED, expected.PRED, rtol=1e-4)
    np.testing.assert_allclose(actual.IPRED, expected.IPRED, rtol=2e-4)
    np.testing.assert_allclose(actual.CWRES, expected.CWRES, atol=1e-3)


@pytest.mark.parametrize(("model", "lloq"), [(one_compartment, None), (one_compartment, 2.0), (ordinal, None)])
def test_npde_are_normal_and_bands_have_nominal_coverage_under_true_model(model, lloq):
    studies = mo.simulate(model, make_design(), replicates=25, lloq=lloq)
    npde, outside_fractions, p_values = [], [], []
    for replicate in range(25):
        diagnosis = mo.diagnose(mo.evaluate(model, studies.dataset(replicate)), replicates=200, seed=replicate)
        table = mo.predictive_check(diagnosis, corrected=True, level=0.8).table.dropna(subset="observed")
        npde.append(diagnosis.npde)
        outside_fractions.append(table.outside[table.high > table.low].mean())
        p_values.append(diagnosis.findings[0].p_value)
    assert stats.kstest(np.concatenate(npde), "norm").statistic < 0.025
    # A value on a band's edge counts as inside, so bands for proportions exceed their nominal coverage.
    assert (0.15 if model is one_compartment and not lloq else 0.09) < np.mean(outside_fractions) < 0.25
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


def test_model_check_flags_missing_compartment():
    data = mo.simulate(two_compartments, make_design()).dataset()
    misspecified, correct = (
        mo.diagnose(mo.fit(model, data, starts=0, progress=False)) for model in (one_compartment, two_compartments)
    )
    assert (
        misspecified.findings[0].flagged
        and "structural" in str(misspecified)
        and mo.predictive_check(misspecified, by="DOSE").flagged
    )
    assert not correct.findings[0].flagged and not mo.predictive_check(correct, by="DOSE").flagged


def test_observed_curves_match_data_percentiles():
    data = mo.simulate(one_compartment, make_design(), lloq=2).dataset()
    diagnosis = mo.diagnose(mo.evaluate(one_compartment, data), replicates=400)
    dv, censored = (values[data.observed].reshape(40, 6) for values in (data.dv, data.censored))
    low_dose, _, high_dose, censored_panel = mo.predictive_check(diagnosis, by="DOSE").panels
    assert (low_dose.stratum, high_dose.stratum, censored_panel.kind) == ("DOSE = 100", "DOSE = 400", "censored")
    expected = np.percentile(np.where(censored, -1e9, dv)[::2], [10, 50, 90], axis=0)
    np.testing.assert_allclose(low_dose.observed, np.where(expected > 0, expected, np.nan))
    np.testing.assert_allclose(censored_panel.observed[0], censored[1::2].mean(axis=0))
    # Concentrations are proportional to the dose, so the correction scales every subject to the median dose.
    corrected = mo.predictive_check(diagnosis, corrected=True).panels[0]
    np.testing.assert_allclose(corrected.observed[1, 0], np.median(dv[:, 0] * np.tile([2.5, 0.625], 20)))


def test_residual_table_has_line_numbers_ids_and_time_after_dose(tmp_path):
    rows = [
        "ID,TIME,AMT,ADDL,II,DV",
        "007,0,100,2,12,.",
        "007,26,.,.,.,5",
        "007,40,.,.,.,1",
        "A-3,0,100,.,.,.",
        "A-3,3,.,.,.,6",
    ]
    (data_path := tmp_path / "data.csv").write_text("\n".join(rows))
    table = mo.residuals(mo.evaluate(one_compartment, data_path), replicates=100)
    assert table[["LINE", "ID", "TAD"]].values.tolist() == [[3, "007", 2], [4, "007", 16], [6, "A-3", 3]]


def test_automatic_bins_match_nominal_visits():
    nominal, subjects = np.tile([1, 2, 4, 8, 12, 24], 100), np.repeat(range(100), 6)
    actual = nominal * np.random.default_rng(0).normal(1, 0.04, 600)
    bins = split_into_bins(actual, compute_bin_edges(actual, subjects=subjects))
    assert [set(nominal[members]) for members in bins] == [{1}, {2}, {4}, {8}, {12}, {24}]


@given(st.lists(st.integers(-50, 400), min_size=1, max_size=700), st.none() | st.integers(1, 30))
def test_bins_partition_values_without_splitting_ties(values, bin_count):
    x = np.array(values) / 4
    bins = split_into_bins(x, compute_bin_edges(x, bin_count, subjects=np.arange(len(x))))
    assert sorted(np.concatenate(bins)) == list(range(len(x))) and len(bins) <= (bin_count or 12)
    assert all(x[left].max() < x[right].min() for left, right in pairwise(bins))


def test_rounding_intervals_are_not_treated_as_quantification_limits():
    records = mo.simulate(linear_growth, mo.regimen(times=TIMES, subjects=200)).records()
    rounded = records.assign(DV=np.ceil(2 * records.DV) / 2, LIMIT=np.floor(2 * records.DV) / 2, CENS=1)
    diagnosis = mo.diagnose(mo.evaluate(linear_growth, rounded), replicates=400)
    assert not diagnosis.findings[0].flagged and stats.kstest(diagnosis.npde, "norm").pvalue > 0.01
    assert not mo.simulate(diagnosis.fit).dataset().censored.any()


def test_lloq_column_sets_limit_per_row():
    design = mo.regimen(100, times=[1, 8, 18], LLOQ=[0.3, 2.5] * 50)
    resimulated = mo.simulate(
        one_compartment, mo.simulate(one_compartment, design, lloq="LLOQ").dataset(), seed=2
    ).table
    assert (resimulated.DV >= resimulated.LLOQ).all() and (
        (resimulated.DV == resimulated.LLOQ) == (resimulated.CENS == 1)
    ).all()
    assert resimulated.DV.min() == 0.3


def test_diagnose_with_new_seed_preserves_other_options():
    diagnosis = mo.diagnose(
        mo.evaluate(one_compartment, mo.simulate(one_compartment, make_design()).dataset()), replicates=200, lloq=2.0
    )
    assert mo.diagnose(diagnosis, seed=2).replicates == 200
    assert "censored" in [panel.kind for panel in mo.predictive_check(diagnosis, seed=2).panels]
