"""Published data sets, against exact maxima and other programs' results."""

import csv
import json

import numpy as np
import pytest
from oracles import ExactFit, assert_matches

import monro as mo

PK_CASES = ["theophylline", "phenobarbital", "warfarin_pk", "oral_2cpt", "oral_1cpt_mm"]


@pytest.fixture
def load_reference_case(shared_directory, project_root):
    def load_case(name):
        case = json.loads((shared_directory / f"reference/cases/{name}.json").read_text())
        return (
            mo.load_model(project_root / f"examples/{name}.py"),
            mo.read(shared_directory / "reference" / case["data"]),
            case,
        )

    return load_case


def get_exact_fit(case):
    columns = (
        {name: estimate[key] for name, estimate in case["exact"]["estimates"].items()} for key in ("value", "se")
    )
    return ExactFit(*columns, case["exact"]["minus_2_log_likelihood"])


@pytest.mark.parametrize("name", [*PK_CASES, "sleepstudy", "orange", "toenail", "epilepsy", "kidney"])
def test_fit_matches_the_exact_maximum(load_reference_case, name):
    model, data, case = load_reference_case(name)
    for seed in (1, 2):
        fit = mo.fit(model, data, seed=seed)
        assert set(fit.free) == set(case["exact"]["estimates"])
        assert_matches(fit, get_exact_fit(case))


@pytest.mark.parametrize("factor", [4, 0.25])
@pytest.mark.parametrize("name", PK_CASES)
def test_fit_converges_from_starts_scaled_by_four(load_reference_case, name, factor):
    model, data, case = load_reference_case(name)
    start = {p.name: p.start * factor for p in model.parameters}
    assert_matches(mo.fit(model, data, start=start), get_exact_fit(case))


def test_start_that_follows_a_pole_with_noisy_steps_is_not_chosen(load_reference_case):
    """Zeros before the lag time make the likelihood grow without limit as the additive SD decreases."""
    model, data, case = load_reference_case("warfarin_pk")
    start = {p.name: p.start * (0.25 if p.name == "b" else 4) for p in model.parameters}
    assert_matches(mo.fit(model, data, start=start, seed=7), get_exact_fit(case))
    # FOCEI's modes jump on the way to the pole. At the regular maximum, its own bias is half a standard error.
    fit = mo.fit(model, data, start=start, seed=7, method="focei", check_exact=False)
    exact = case["exact"]["estimates"]["a"]
    assert fit.arrived
    assert fit.values["a"] == pytest.approx(exact["value"], abs=exact["se"])


@pytest.mark.parametrize("name", ["warfarin_pkpd", "mavoglurant", "nimotuzumab"])
def test_likelihood_is_no_worse_than_at_nlmixr2_estimates(load_reference_case, name):
    model, data, case = load_reference_case(name)
    fit, peer = mo.fit(model, data), mo.evaluate(model, data, at=case["peers"][0]["estimates"])
    error = np.hypot(fit.minus_2_log_likelihood_error, peer.minus_2_log_likelihood_error)
    assert fit.minus_2_log_likelihood < peer.minus_2_log_likelihood + 3 * error


def test_ode_solver_noise_is_not_mistaken_for_curvature(load_reference_case):
    model, data, _ = load_reference_case("nimotuzumab")
    fit = mo.fit(model, data, seed=28)
    precise_evaluation = mo.evaluate(model, data, at=fit.table.value.to_dict(), tolerance=1e-8)
    for result in (fit, precise_evaluation):
        assert result.table.se[["kss", "kint", "kdeg"]].isna().all()
    assert fit.table.se["ksyn"] == pytest.approx(precise_evaluation.table.se["ksyn"], rel=0.4)


def test_likelihood_at_peer_estimates_matches_the_reference(load_reference_case):
    model, data, case = load_reference_case("warfarin_pk")
    for peer in case["peers"]:
        evaluation = mo.evaluate(model, data, at=peer["estimates"])
        assert evaluation.minus_2_log_likelihood == pytest.approx(peer["minus_2_log_likelihood_at_estimates"], abs=0.5)
        assert evaluation.verdict == "not arrived"


def test_pkpd_model_with_lag_has_imax_on_the_boundary(load_reference_case):
    fit = mo.fit(*load_reference_case("warfarin_pkpd_lag")[:2])
    assert (fit.verdict, fit.boundary, fit.values["imax"]) == ("arrived", ("imax",), 1)


def test_time_reset_gives_the_same_likelihood(load_reference_case, shared_directory):
    model, data, _ = load_reference_case("mavoglurant")
    fits = [mo.fit(model, source) for source in (data, shared_directory / "reference/data/mavoglurant_timereset.csv")]
    assert fits[0].minus_2_log_likelihood == pytest.approx(fits[1].minus_2_log_likelihood, abs=0.5)


def assert_no_worse_than_peer(fit, peer_estimates):
    """Evaluate `peer_estimates` with monro's likelihood, since each program's reported -2LL has its own error."""
    peer_evaluation = mo.evaluate(fit.model, fit.data, at=peer_estimates)
    error = np.hypot(fit.minus_2_log_likelihood_error, peer_evaluation.minus_2_log_likelihood_error)
    assert fit.arrived
    assert fit.minus_2_log_likelihood < peer_evaluation.minus_2_log_likelihood + 3 * error
    for parameter in fit.model.parameters:
        assert abs(fit.values[parameter.name] - peer_estimates[parameter.name]) < fit.estimates[parameter.name].se


def read_monolix_estimates(path):
    with path.open() as file:
        values = {row["parameter"].lower().removesuffix("_pop"): float(row["value"]) for row in csv.DictReader(file)}
    return {f"sd({name[6:]})" if name.startswith("omega_") else name: value for name, value in values.items()}


def test_monolix_theophylline(shared_directory):
    @mo.model
    def oral(ka=mo.LogNormal(1), v=mo.LogNormal(1), cl=mo.LogNormal(0.1), a=mo.Positive(1), b=mo.Positive(0.3)):
        conc = mo.pk(ka=ka, cl=cl, v=v)
        return mo.observe.Normal(conc, sd=a + b * conc)

    fit = mo.fit(oral, shared_directory / "wild/mlx_theophylline.txt")
    assert_no_worse_than_peer(
        fit, read_monolix_estimates(shared_directory / "wild/results/mlx_theophylline_populationParameters.txt")
    )


def test_monolix_warfarin(shared_directory):
    @mo.model
    def oral(
        tlag=mo.LogNormal(1),
        ka=mo.LogNormal(1),
        v=mo.LogNormal(5),
        cl=mo.LogNormal(0.1),
        a=mo.Positive(1),
        b=mo.Positive(0.3),
    ):
        conc = mo.pk(ka=ka, cl=cl, v=v, lag=tlag)
        return mo.observe.Normal(conc, sd=a + b * conc)

    fit = mo.fit(oral, shared_directory / "wild/mlx_warfarin.csv", ignore=["dvid=2"])
    assert_no_worse_than_peer(
        fit, read_monolix_estimates(shared_directory / "wild/results/mlx_warfarin1_populationParameters.txt")
    )


def test_nonmem_saem_with_covariates(shared_directory):
    @mo.model(correlated=[("cl", "v")])
    def infusion(
        WT, AGE, SEX, cl=mo.LogNormal(1), cl_wt=mo.Real(0), cl_age=mo.Real(0), cl_sex=mo.Real(0),
        v=mo.LogNormal(10), v_wt=mo.Real(0), v_age=mo.Real(0), v_sex=mo.Real(0), b=mo.Positive(0.3),
    ):  # fmt: skip
        conc = mo.pk(
            cl=cl * (WT / 70) ** cl_wt * (AGE / 50) ** cl_age * mo.exp(cl_sex * SEX),
            v=v * (WT / 70) ** v_wt * (AGE / 50) ** v_age * mo.exp(v_sex * SEX),
        )
        return mo.observe.Normal(conc, sd=b * conc)

    typical = [np.exp(1.0713), 0.6443, -0.5438, -0.1008, np.exp(3.4671), 1.3113, 0.0601, -0.0567]
    peer_estimates = [*typical, *np.sqrt([0.04986, 0.02955, 0.04986]), 0.0003 / np.sqrt(0.02955 * 0.04986)]
    assert_no_worse_than_peer(
        mo.fit(infusion, shared_directory / "wild/nm_bauer_501.csv"),
        dict(zip(infusion.starts, peer_estimates, strict=True)),
    )


def test_nonmem_focei_phenobarbital(shared_directory):
    @mo.model
    def neonates(WGT, APGR, cl=mo.LogNormal(0.01), v=mo.LogNormal(1), apgar=mo.Real(0), b=mo.Positive(0.3)):
        conc = mo.pk(cl=cl * WGT, v=v * WGT * (1 + apgar * (APGR < 5)))
        return mo.observe.Normal(conc, sd=b * conc)

    peer_estimates = [0.00469555, 0.984258, 0.15892, *np.sqrt([0.013241, 0.0293508, 0.027906])]
    assert_no_worse_than_peer(
        mo.fit(neonates, shared_directory / "wild/nm_pheno.dta"),
        dict(zip(neonates.starts, peer_estimates, strict=True)),
    )


def test_limits_on_a_rough_likelihood_hardly_depend_on_the_seed(load_reference_case):
    """A few subjects have a thin, curved ridge in the lag and the rate of absorption."""
    model, data, _ = load_reference_case("warfarin_pk")
    tables = [mo.fit(model, data, seed=seed).table for seed in range(6)]
    limits = np.log([table.loc[["tlag", "ka", "sd(tlag)", "sd(ka)"], ["low", "high"]] for table in tables])
    assert limits.var(axis=0, ddof=1).mean() ** 0.5 < 0.065
