"""Structural zeros, shared values and correlated occasion effects, against dense linear algebra."""

import itertools
from functools import cache

import numpy as np
import pytest
from linear_oracle import assert_matches_minimum, build_table, compute_deviance, minimise_objective
from scipy.linalg import block_diag

import monro as mo
from monro.frontends.source import generate_model_file
from monro.kernels import EventTable
from monro.population.problem.parameterisation import Parameterisation
from monro.population.workflows.nesting import has_nested_parameters

NAMES, SUBJECT_COUNT = "abcd", 60
# Each effect is observed twice.
EFFECT_INDICES = np.repeat(np.arange(4), 2)


def build_model(**options):
    @mo.model(**options)
    def profile(K, a=mo.Normal(1, 1), b=mo.Normal(1, 1), c=mo.Normal(1, 1), d=mo.Normal(1, 1), s=mo.Positive(0.4)):
        return mo.observe.Normal(a * (K == 0) + b * (K == 1) + c * (K == 2) + d * (K == 3), sd=s)

    return profile


@mo.model(correlated={("a|OCC", "b|OCC"): 0.6, ("a", "b"): -0.4})
def occasions(K, a=mo.Normal(1, 1, between={"OCC": 0.8}), b=mo.Normal(1, 1, between={"OCC": 0.6}), s=mo.Positive(0.4)):
    return mo.observe.Normal(a * (K == 0) + b * (K == 1), sd=s)


MODELS = {
    "band": build_model(correlated={("a", "b"): 0.5, ("b", "c"): -0.4, ("c", "d"): 0.5}),
    "cycle": build_model(correlated={("a", "b"): 0.4, ("b", "c"): 0.4, ("c", "d"): 0.4, ("d", "a"): -0.4}),
    "fixed inside": build_model(correlated={("a", "b", "c"): 0.4}).fixing(["corr(b,c)"]),
    "compound symmetry": build_model(correlated={tuple("abcd"): -0.2}, shared=["sd(a,b,c,d)", "corr(a,b,c,d)"]),
    "repeated": build_model(correlated={("a", "b"): 0.6, ("c", "d"): 0}, shared=[(("a", "b"), ("c", "d"))]),
    "equal SDs": build_model(shared=["sd(b,d)"]),
    "occasions": occasions,
}
# For the oracle: label -> the label of the same value.
REPEATS = {
    "compound symmetry": {f"sd({x})": "sd(a)" for x in "bcd"}
    | {f"corr({x},{y})": "corr(a,b)" for x, y in itertools.combinations(NAMES, 2)},
    "repeated": {"sd(c)": "sd(a)", "sd(d)": "sd(b)", "corr(c,d)": "corr(a,b)"},
    "equal SDs": {"sd(d)": "sd(b)"},
}
OCCASION_COLUMNS = {"K": np.tile([0, 0, 1, 1], 3), "OCC": np.repeat([1, 2, 3], 4)}


def build_covariance(values, names, suffix=""):
    sds = np.array([values[f"sd({name}{suffix})"] for name in names])
    correlations = [[values.get(f"corr({min(x, y)},{max(x, y)}{suffix})", float(x == y)) for x in names] for y in names]
    return np.outer(sds, sds) * correlations


def compute_moments(case, free_values):
    values = ({"corr(b,c)": 0.4} if case == "fixed inside" else {}) | free_values
    values |= {label: values[source] for label, source in REPEATS.get(case, {}).items()}
    names, indices = ("ab", OCCASION_COLUMNS["K"]) if case == "occasions" else (NAMES, EFFECT_INDICES)
    covariance = build_covariance(values, names)[np.ix_(indices, indices)] + values["s"] ** 2 * np.eye(len(indices))
    if case == "occasions":
        covariance += block_diag(*[build_covariance(values, names, "|OCC")[np.ix_(indices[:4], indices[:4])]] * 3)
    return np.array([values[name] for name in names])[indices], covariance


def get_truth(case):
    return {label: MODELS[case].starts[label] for label in MODELS[case].free}


@cache
def build_case(case):
    responses = np.random.default_rng(5).multivariate_normal(*compute_moments(case, get_truth(case)), SUBJECT_COUNT)
    table = build_table(responses, **(OCCASION_COLUMNS if case == "occasions" else {"K": EFFECT_INDICES}))
    return table, minimise_objective(lambda x: compute_deviance(responses, *compute_moments(case, x)), get_truth(case))


@pytest.mark.parametrize(
    ("case", "method"),
    [*((case, "auto") for case in MODELS), ("cycle", "newton"), ("repeated", "foce"), ("occasions", "newton")],
)
def test_fit_matches_exact_maximum(case, method):
    table, expected = build_case(case)
    assert_matches_minimum(mo.fit(MODELS[case], table, method=method, check_exact=False, threads=1), expected)


@pytest.mark.parametrize("case", ["cycle", "repeated", "occasions"])
def test_simulated_observations_have_the_covariance(case):
    table, _ = build_case(case)
    simulated = mo.simulate(MODELS[case], table, replicates=100, threads=1).table["DV"].to_numpy()
    _, expected = compute_moments(case, get_truth(case))
    assert np.cov(simulated.reshape(-1, len(expected)).T) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("case", ["band", "cycle", "fixed inside", "compound symmetry"])
def test_every_theta_gives_a_semi_definite_matrix_with_the_structure(case):
    model = MODELS[case]
    parameterisation = Parameterisation(EventTable(model, mo.read(build_case(case)[0])))
    generator = np.random.default_rng(0)
    for scale in (1, 1, 4, 4, 40, 40):
        theta = parameterisation.initial_theta.copy()
        theta[parameterisation.correlations] = scale * generator.normal(size=len(theta))[parameterisation.correlations]
        covariance, reported = parameterisation.compute_covariance(theta), parameterisation.build_model(theta).starts
        assert build_covariance(reported, NAMES) == pytest.approx(covariance, abs=1e-9)
        assert np.linalg.eigvalsh(covariance)[0] > -1e-12
        if scale == 1:
            estimated = parameterisation.estimate_covariance_coordinates(covariance)
            assert estimated == pytest.approx(theta[parameterisation.typical.stop :], abs=1e-6)


def test_shared_values_are_reported_saved_and_written(tmp_path):
    fit = mo.fit(MODELS["repeated"], build_case("repeated")[0], threads=1)
    assert fit.estimates["sd(d)"] == fit.estimates["sd(b)"]
    assert "same as corr(a,b)" in str(fit)
    assert fit.summary()["fixed"] == []
    drawn = mo.simulate(fit, replicates=3, uncertainty=True, at={"sd(c)": 2}, threads=1).parameters
    assert (drawn["sd(d)"] == drawn["sd(b)"]).all()
    assert (drawn["sd(b)"].nunique(), set(drawn["sd(a)"])) == (3, {2})
    fit.save(tmp_path / "fit")
    assert mo.load(tmp_path / "fit").fitted_model.free == list(fit.free)
    for model in (fit.fitted_model, MODELS["cycle"], MODELS["compound symmetry"], occasions):
        (path := tmp_path / "model.py").write_text(generate_model_file(model).text)
        written = mo.load_model(path)
        assert (written.starts, written.free, written.fixed) == (model.starts, model.free, model.fixed)


def test_shared_labels_are_set_fixed_and_removed_together():
    model = MODELS["repeated"]
    assert model.starting_at({"sd(c)": 2}).starts["sd(a)"] == 2
    assert model.fixing(["corr(d,c)"]).fixed == {"corr(a,b)", "corr(c,d)"}
    assert model.fixing({"sd(c)": 0}).free == ["a", "b", "c", "d", "s", "sd(b)"]
    assert occasions.fixing({"sd(a|OCC)": 0}).free[-2:] == ["sd(b|OCC)", "corr(a,b)"]


def test_sharing_is_nested_in_no_sharing_and_not_in_other_sharing():
    unshared, equal_sds = build_model(), MODELS["equal SDs"]
    assert has_nested_parameters(equal_sds, unshared)
    assert has_nested_parameters(equal_sds.fixing({"sd(b)": 0.5}), equal_sds)
    assert not has_nested_parameters(unshared.fixing(["sd(d)", "a"]), equal_sds)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: build_model(correlated=[("a", "b|OCC")]), "mixes levels"),
        (lambda: build_model(correlated=[("a|OCC", "b|OCC")]), "no random effect between the occasions of OCC"),
        (lambda: build_model(shared=[("a", "b")]), "use one parameter in both"),
        (lambda: build_model(shared=["sd(a,e)"]), r"has no parameter 'sd\(e\)'"),
        (lambda: build_model(correlated=[tuple("abc")], shared=[("corr(a,b)", "corr(b,c)")]), "shared in part"),
        (lambda: MODELS["equal SDs"].starting_at({"sd(b)": 1, "sd(d)": 2}), "cannot be 1 and 2"),
        (lambda: mo.fit(MODELS["repeated"], build_case("band")[0], method="classic"), "Use the default method"),
    ],
)
def test_invalid_structures_are_rejected(declare, message):
    with pytest.raises(mo.ModelError, match=message):
        declare()
