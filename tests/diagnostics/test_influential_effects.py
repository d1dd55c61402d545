"""Effects and endpoints that carry no information, and -2LL on NONMEM's scale."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import monro as mo
from monro.kernels import EventTable
from monro.population.result.influence import InfluenceAnalysis
from monro.population.simulation.evaluator import ModelEvaluator
from monro.population.workflows.criteria import compute_corrected_bic


@mo.model(correlated={("ka", "cl"): 0.5})
def turnover(
    TIME,
    FED,
    ka=mo.LogNormal(0.05, between={"OCC": 0.2}),
    cl=mo.LogNormal(3, between={"OCC": 0.2}),
    lag=mo.LogNormal(0.1, sd=0.1),
    food=mo.LogitNormal(0.6),
    base=mo.LogNormal(10),
    kout=mo.LogNormal(0.2),
    ic50=mo.LogNormal(2),
    late=mo.LogNormal(0.1),
    a=mo.LogNormal(0.2),
):
    conc = mo.pk(ka=ka, cl=cl, v=30, lag=lag, bioavailability=mo.where(FED == 1, food, 1))
    response = mo.state(initial=base)
    production = base * kout * (1 - conc / (ic50 + conc)) + mo.where(TIME > 30, late, 0)
    mo.ode({response: production - kout * response})
    return {"pk": mo.observe.Normal(conc, sd=0.1), "pd": mo.observe.Normal(response, sd=a)}


def make_design(subject_count, seed):
    """Subjects differ in routes, placebo, occasions, resets and the endpoints that are sampled."""
    rng, rows = np.random.default_rng(seed), []
    for subject in range(subject_count):
        for occasion in range(rng.integers(1, 4)):
            keys = {"ID": subject, "OCC": occasion, "FED": rng.integers(2)}
            evid = rng.choice([1, 1, 2, 4])
            dose = {"AMT": 100, "CMT": rng.integers(1, 3)} if evid != 2 else {}
            rows.append(keys | dose | {"TIME": 24 * occasion, "EVID": evid})
            for time in (0, 2, 8):
                if rng.random() < 0.5:
                    rows.append(keys | {"TIME": 24 * occasion + time, "EVID": 0, "DVID": rng.choice(["pk", "pd"])})
    return pd.DataFrame(rows)


@pytest.mark.parametrize("convention", ["previous", "next"])
def test_influential_effects_are_those_that_change_solved_model(convention):
    dataset = mo.read(make_design(150, 1), covariates_between_rows=convention)
    event_table = EventTable(turnover, dataset, "samples")
    evaluator = ModelEvaluator(event_table, 1e-11)
    names = evaluator.parameterisation.effect_names
    effects = np.tile(np.eye(len(names), len(names) + 1), (150, 1, 1))
    arguments = evaluator.compute_arguments_at_effects(effects)
    expected = np.zeros((150, len(names)), bool)
    has_changed = np.abs(arguments[..., :-1] - arguments[..., -1:]).max(axis=1) > 1e-8
    np.logical_or.at(expected, dataset.subject[event_table.rows], has_changed)
    actual = InfluenceAnalysis(event_table).find_influential_effects(names)
    np.testing.assert_array_equal(actual, expected)
    assert expected.any(axis=0).all() and not expected.all(axis=0).any()


def test_tables_and_plots_omit_effects_without_influence(tmp_path, monkeypatch):
    @mo.model(correlated={("ka", "cl"): 0.5})
    def oral(ka=mo.LogNormal(1), cl=mo.LogNormal(3, between={"OCC": 0.2}), b=mo.Positive(0.1)):
        return mo.observe.LogNormal(mo.pk(ka=ka, cl=cl, v=30), sd=b)

    is_oral, has_two_occasions = np.arange(12) < 5, np.arange(12) % 2 == 0
    rows = [
        (subject, 24 * occasion + time, 100 * (time == 0), 1 if is_oral[subject] and not time else 2, occasion, subject)
        for subject in range(12)
        for occasion in range(1 + has_two_occasions[subject])
        for time in (0, 0.5, 2, 12)
    ]
    design = pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "CMT", "OCC", "WT"])
    mo.evaluate(oral, mo.simulate(oral, design).dataset(), threads=1).save(tmp_path / "run.fit")
    fit = mo.load(tmp_path / "run.fit")
    with monkeypatch.context() as patch:
        patch.delattr("monro.kernels.event_loop.runner.SubjectKernel")
        assert "shrinkage" in str(fit)
    table = mo.subjects(fit)
    for name, mask, sd in (("ka", is_oral, 0.5), ("cl|OCC[2]", has_two_occasions, 0.2)):
        modes = fit.effects.modes[mask, fit.effects.names.index(name)]
        assert fit.shrinkage[name] == pytest.approx(1 - np.sqrt(np.mean(modes**2)) / sd)
        for statistic in ("mode", "mean", "sd", "shrinkage"):
            np.testing.assert_array_equal(table[f"{statistic}({name})"].notna(), mask)
    np.testing.assert_array_equal(fit.individuals.notna(), np.column_stack([is_oral, np.ones(12)]))
    ka_panel, cl_panel, _ = mo.plots.covariates(fit, "WT").axes
    assert [round(axes.dataLim.x1) for axes in (ka_panel, cl_panel)] == [4, 11]


def test_corrected_bic_ignores_endpoint_without_estimated_parameter():
    @mo.model
    def model(cl=mo.LogNormal(3, fixed=True, fixed_sd=True), slope=mo.LogNormal(2), a=mo.Positive(0.5)):
        conc = mo.pk(cl=cl, v=30)
        return {1: mo.observe.LogNormal(conc, sd=0.1), 2: mo.observe.Normal(slope * conc, sd=a)}

    data = mo.simulate(model, mo.regimen(100, times=[1, 4, 8], subjects=10)).dataset()
    fit = mo.evaluate(model, data, threads=1)
    assert compute_corrected_bic(fit) - fit.minus_2_log_likelihood == pytest.approx(2 * math.log(10) + math.log(30))


def test_nonmem_objective_omits_constants_of_uncensored_normal_rows_only():
    @mo.model
    def model(level=mo.Normal(2, sd=1e-5)):
        distributions = mo.observe.Normal, mo.observe.LogNormal, lambda x, sd: mo.observe.Student(x, sd, 4)
        return dict(enumerate([*(create(level, 0.5) for create in distributions), mo.observe.Poisson(level)]))

    dv = [2.5, 1, 30, 1.5, 3, 4]
    table = {"ID": [1] * 6, "TIME": range(6), "DVID": [0, 0, 1, 1, 2, 3], "CENS": [0, 1, 0, 1, 0, 0], "DV": dv}
    normal_terms = 2 * math.log(0.25) + (0.5**2 + math.log(15) ** 2) / 0.25
    log_likelihoods = [
        *stats.norm.logcdf([-2, math.log(0.75) / 0.5]),
        stats.t.logpdf(3, 4, 2, 0.5),
        stats.poisson.logpmf(4, 2),
    ]
    fit, expected = mo.evaluate(model, table, threads=1), normal_terms - 2 * sum(log_likelihoods)
    assert fit.nonmem_objective == pytest.approx(expected, abs=0.01)
    assert f"NONMEM's OFV {fit.nonmem_objective:.2f} (of log DV)" in str(fit)
