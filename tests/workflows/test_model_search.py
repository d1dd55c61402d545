"""The model search: its library against SciPy, its layouts, and whole searches of small studies."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import integrate, stats

import monro as mo
from monro.population.workflows.criteria import compute_corrected_bic
from monro.population.workflows.model_search import selection
from monro.population.workflows.model_search.layout import list_layouts
from monro.population.workflows.model_search.library import LIBRARY, Structure
from monro.population.workflows.model_search.logarithms import screen_logarithmic_model
from monro.population.workflows.model_search.neighbours import Outcome, list_neighbours
from monro.population.workflows.model_search.screening import ScreenTask
from monro.population.workflows.model_search.search import rank_candidates
from monro.population.workflows.model_search.selection import ModelSelector, ScreenedModel, create_spec
from monro.population.workflows.model_search.source import build_model
from monro.population.workflows.model_search.starts import derive_initial_values, measure_scales

VALUES = {"f": 0.6, "tlag": 0.4, "duration": 1.5, "mtt": 1.2, "transit": 2.5, "ka": 1.3, "cl": 2.0, "vmax": 9.0}
VALUES |= {"km": 1.5, "v": 20.0, "q": 6.0, "vp": 30.0, "q2": 1.0, "vp2": 80.0}
TIMES = [0.25, 0.5, 1, 1.5, 2, 3, 5, 8, 12, 24]


def build_rows(dose_labels=({}, {}), sample_labels=(), times=TIMES):
    """Return one subject for each of `dose_labels`, with a dose of 100."""
    rows = []
    for subject, labels in enumerate(dose_labels, 1):
        rows.append({"ID": subject, "TIME": 0, "AMT": 100, "DV": None, **labels})
        rows += [{"ID": subject, "TIME": time, "AMT": 0, "DV": 1.0, **dict(sample_labels)} for time in times]
    return {key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}


def solve_concentrations(structure, values, is_intravenous):
    p = dict.fromkeys(("cl", "vmax", "q", "q2", "tlag", "ka"), 0.0) | {"km": 1, "vp": 1, "vp2": 1, "f": 1} | values
    absorption, dose = ("none", 100) if is_intravenous else (structure.absorption, 100 * p["f"])
    lag = 0 if is_intravenous else p["tlag"]

    def compute_rates(time, amounts):
        depot, central, first, second = amounts
        conc, transit_rate, infusion_rate = central / p["v"], 0, 0
        if absorption == "transit":
            transit_rate = dose * stats.gamma.pdf(time, p["transit"] + 1, scale=p["mtt"] / (p["transit"] + 1))
        if absorption == "zero-order" and time < p["duration"]:
            infusion_rate = dose / p["duration"]
        flows = [p["q"] * (conc - first / p["vp"]), p["q2"] * (conc - second / p["vp2"])]
        loss = p["cl"] * conc + p["vmax"] * conc / (p["km"] + conc) + sum(flows)
        return [transit_rate - p["ka"] * depot, infusion_rate + p["ka"] * depot - loss, *flows]

    initial = [dose * (absorption == "first-order"), dose * (absorption == "none"), 0, 0]
    solution = integrate.solve_ivp(compute_rates, (0, 24), initial, rtol=1e-9, atol=1e-10, dense_output=True)
    return np.array([solution.sol(time - lag)[1] / p["v"] if time > lag else 0 for time in TIMES])


@pytest.mark.parametrize(
    ("structure", "dose_labels", "sample_labels"),
    [
        (Structure(3, "first-order", False, "mixed"), [{}, {}], {}),
        (Structure(2, "zero-order", True, "linear"), [{"CMT": 1}] * 2, {"CMT": 2, "DVID": 1}),
        (Structure(1, "first-order", True, "linear"), [{"CMT": 1}] * 2, {"CMT": 1}),
        (Structure(2, "zero-order", True, "saturable"), [{"CMT": 1}, {"CMT": 2}], {"CMT": 2}),
        (Structure(1, "transit", False, "linear"), [{"ADM": 'a"): oral'}, {"ADM": "iv\\"}], {}),
        (Structure(2, "first-order", False, "linear"), [{"CMT": "gut'"}, {"CMT": 'plasma"'}], {"CMT": 'plasma"'}),
    ],
)
def test_generated_model_matches_scipy(structure, dose_labels, sample_labels):
    data = mo.read(build_rows(dose_labels, sample_labels))
    layout = list_layouts(data)[0]
    spec = create_spec(structure, layout)
    values = {name: VALUES[name] for name in spec.parameters}
    expected = [solve_concentrations(structure, values, flag) for flag in (False, dose_labels[0] != dose_labels[1])]
    predictions = mo.predict(build_model(spec, layout, values), data, threads=1)["PRED"]
    np.testing.assert_allclose(predictions, np.concatenate(expected), rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(
    ("structure", "dose_labels", "first_dv"),
    [
        (Structure(1, "none", False, "linear"), [{}, {}], 0),
        (Structure(1, "none", False, "linear"), [{}, {}], 0.9),
        (Structure(1, "first-order", True, "linear"), [{"ADM": 1}, {"ADM": 2}], "<0.6"),
        (Structure(2, "zero-order", True, "saturable"), [{"CMT": 1}, {"CMT": 2}], 0.1),
    ],
)
def test_low_sample_at_the_time_of_a_bolus_precedes_it(structure, dose_labels, first_dv):
    rows = build_rows(dose_labels, times=[0, *TIMES])
    rows["DV"] = [dv and (dv if time else first_dv) for dv, time in zip(rows["DV"], rows["TIME"], strict=True)]
    data = mo.read(rows, lloq=0.6 if isinstance(first_dv, str) else None)
    layout = list_layouts(data)[0]
    spec = create_spec(structure, layout)
    values = {name: VALUES[name] for name in spec.parameters}
    first = 100 / VALUES["v"] if first_dv == 0.9 else 0
    expected = [[first, *solve_concentrations(structure, values, flag)] for flag in (False, True)]
    predictions = mo.predict(build_model(spec, layout, values), data, threads=1)["PRED"]
    np.testing.assert_allclose(predictions, np.concatenate(expected), rtol=1e-5, atol=1e-9)


def test_troughs_at_additional_boluses_precede_them():
    times = np.array([12, 24, 36, 37, 48])
    expected = sum(5 * np.exp(-0.02 * (times - dose_time)) * (times > dose_time) for dose_time in (0, 12, 24, 36))
    data = mo.read(build_rows([{"ADDL": 3, "II": 12}] * 10, times=times) | {"DV": [None, *expected] * 10})
    layout = list_layouts(data)[0]
    model = build_model(create_spec(Structure(1, "none", False, "linear"), layout), layout, {"cl": 0.4, "v": 20})
    np.testing.assert_allclose(mo.predict(model, data, threads=1)["PRED"], np.tile(expected, 10), rtol=1e-5)


def test_absorption_with_unlabelled_infusions_is_rejected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = build_rows([{"RATE": 0}, {"RATE": 400}] * 2)
    oral = solve_concentrations(Structure(1, "first-order", False, "linear"), {"ka": 0.5, "cl": 2, "v": 20}, False)
    infused = 200 * -math.expm1(-0.025) * np.exp(-0.1 * (np.array(TIMES) - 0.25))
    rows["DV"] = [None, *oral, None, *infused, None, *(1.2 * oral), None, *(0.9 * infused)]
    with pytest.raises(mo.DataError, match=r"line 13.*column ADM"):
        mo.search_models(rows, workers=1, progress=False, absorption="first-order")


def test_initial_values_follow_the_units():
    rows = build_rows()
    rows["DV"] = [
        None if dv is None else math.exp(-time / 5) - math.exp(-time)
        for dv, time in zip(rows["DV"], rows["TIME"], strict=True)
    ]
    data = mo.read(rows)
    converted = replace(data, time=60 * data.time, amount=1e3 * data.amount, dv=1e-6 * data.dv)
    spec = create_spec(Structure(2, "transit", False, "mixed"), list_layouts(data)[0])
    values, converted_values = (derive_initial_values(spec, measure_scales(x)) for x in (data, converted))
    factors = {"mtt": 60, "transit": 1, "ka": 1 / 60, "vmax": 1e3 / 60, "km": 1e-6, "a": 1e-6, "b": 1}
    factors |= {"v": 1e9, "vp": 1e9, "cl": 1e9 / 60, "q": 1e9 / 60}
    assert {name: converted_values[name] / values[name] for name in factors} == pytest.approx(factors)


def test_mixed_elimination_is_screened_only_if_saturation_lowers_the_deviance():
    linear, saturable, mixed = (Structure(1, "none", False, x) for x in ("linear", "saturable", "mixed"))
    outcomes = {linear: Outcome(100, 120)}
    assert list_neighbours("elimination", linear, LIBRARY, outcomes) == [saturable]
    assert list_neighbours("elimination", linear, LIBRARY, outcomes | {saturable: Outcome(99.5, 127)}) == []
    assert list_neighbours("elimination", linear, LIBRARY, outcomes | {saturable: Outcome(95, 122)}) == [mixed]
    assert list_neighbours("elimination", linear, [linear, mixed], outcomes) == [mixed]


def test_special_cases_are_the_limits_of_a_structure():
    structure = Structure(1, "transit", False, "saturable")
    special_cases = [x for x in LIBRARY if structure.extends(x)]
    absorptions = [("none", False), ("first-order", False), ("first-order", True), ("transit", False)]
    expected = [Structure(1, *x, elimination) for elimination in ("linear", "saturable") for x in absorptions]
    assert special_cases == expected[:-1]


@pytest.mark.parametrize(
    ("structure", "decreases", "verdict", "is_selected"),
    [
        (Structure(2, "first-order", False, "linear"), [9, 10, 11], "arrived", True),
        (Structure(2, "first-order", False, "linear"), [9, 10, 11], "not arrived", False),
        (Structure(2, "first-order", False, "linear"), [0, 0, 30], "arrived", False),
        (Structure(2, "first-order", False, "linear"), [1, 1, 1], "arrived", False),
        (Structure(1, "zero-order", False, "linear"), [0, 0, 3], "arrived", True),
    ],
)
def test_extension_is_selected_only_if_clearly_better(structure, decreases, verdict, is_selected):
    data = mo.read(build_rows([{}] * 3))
    selector = ModelSelector(None, data, LIBRARY, list_layouts(data))
    results = {Structure(1, "first-order", False, "linear"): ([0] * 3, "arrived"), structure: (decreases, verdict)}
    for fitted_structure, (changes, fit_verdict) in results.items():
        spec, deviances = create_spec(fitted_structure, selector.layout), [40.0 - x for x in changes]
        bicc = sum(deviances)
        selector.screened[spec] = ScreenedModel(spec, {"deviance": bicc}, bicc, bicc)
        summary = {"verdict": fit_verdict, "deviance": bicc}
        selector.fits[spec] = {"summary": summary, "bicc": bicc, "deviances": deviances}
    (best_spec, _), (_, other) = rank_candidates(selector).items()
    assert (best_spec.structure == structure) == is_selected
    assert other["difference_se"] == pytest.approx(3 * stats.sem(decreases))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (build_rows([{"AMT": 0}] * 2), {}, "has no doses"),
        (build_rows([{}]), {}, "at least 2"),
        (build_rows(sample_labels={"DVID": 1}), {"keep": "DVID=2"}, "has no observations"),
        (build_rows(sample_labels={"DV": -1.0}), {}, "no positive concentration"),
        (build_rows(times=[1, 2]) | {"DV": [None, 1.1, -1.4] * 2}, {}, "line 4.*If DV has logarithms"),
        (build_rows(sample_labels={"LNDV": 2}), {"columns": {"DV": "LNDV"}, "drop": "DV"}, "names a logarithm"),
        (build_rows(times=[1, 2]) | {"DVID": [0, 1, 2] * 2}, {}, "line 4.*--keep 'DVID=1'"),
        (build_rows([{"ADM": 1}, {"ADM": 2}, {"ADM": 3}]), {}, "line 24.*at most two"),
        (build_rows([{"Route": "IV"}, {"Route": "PO"}]), {}, "line 13.*--column ADM=Route"),
        (build_rows([{"RATE": 50}] * 2), {"absorption": "transit"}, "cannot have the absorption 'transit'"),
        (build_rows(), {"elimination": "fast"}, "elimination='fast' is not possible"),
        (build_rows(), {"covariates": "WT"}, "WT"),
    ],
)
def test_bad_input_is_rejected_before_any_fit(rows, options, message):
    with pytest.raises(mo.InputError, match=message):
        mo.search_models(rows, workers=1, **options)


def test_search_has_one_result_on_two_workers_and_from_its_journal(tmp_path, monkeypatch):
    rng, rows = np.random.default_rng(1), build_rows([{}] * 8, times=[1, 4, 8, 16])
    volumes, rates = (x * rng.lognormal(0, 0.3, 8).repeat(5) for x in (20, 0.1))
    concentrations = 100 / volumes * np.exp(-rates * rows["TIME"] + rng.normal(0, 0.1, 40))
    rows["DV"] = [dv and conc for dv, conc in zip(rows["DV"], concentrations, strict=True)]
    options = {"compartments": 1, "absorption": "none", "elimination": "linear", "progress": False}
    expected = mo.search_models(rows, workers=2, **options).to_dict()

    def interrupt_fit(*_):
        raise KeyboardInterrupt

    options |= {"workers": 1, "save": tmp_path / "search.jsonl"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(selection, "fit_model", interrupt_fit)
        mo.search_models(rows, **options)
    monkeypatch.setattr(selection, "screen_model", lambda *_: pytest.fail("A finished screen was repeated."))
    np.testing.assert_equal(mo.search_models(rows, **options).to_dict(), expected)


@pytest.mark.parametrize("base", [math.e, 10])
def test_positive_logarithms_are_rejected_by_their_fit(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, rows = np.random.default_rng(1), build_rows([{"AMT": 30}, {"AMT": 300}] * 6, times=[1, 4, 12, 24])
    volumes, rates = (x * rng.lognormal(0, 0.2, 12).repeat(5) for x in (0.05, 0.15))
    logarithms = np.log(np.repeat([30, 300] * 6, 5) / volumes) - rates * rows["TIME"] + rng.normal(0, 0.1, 60)
    rows["DV"] = [dv and x / math.log(base) for dv, x in zip(rows["DV"], logarithms, strict=True)]
    options = {"compartments": 1, "absorption": "none", "elimination": "linear", "progress": False, "workers": 1}
    with pytest.raises(mo.DataError, match="column DV seems to hold logarithms"):
        mo.search_models(rows, **options)
    assert not list(tmp_path.iterdir())


def test_screen_of_logarithms_gives_the_likelihood_of_dv():
    rng, rows = np.random.default_rng(2), build_rows([{}] * 8, times=[1, 4, 8, 16])
    logarithms = 3 + rng.normal(0, 0.1, 8).repeat(5) - 0.05 * np.array(rows["TIME"]) + rng.normal(0, 0.04, 40)
    data = mo.read(rows | {"DV": [dv and x for dv, x in zip(rows["DV"], logarithms, strict=True)]})
    (layout,) = list_layouts(data)
    spec = replace(create_spec(Structure(1, "none", False, "linear"), layout), residual="log-normal", constant=("cl",))
    task = ScreenTask(layout, spec, [{"cl": 15, "v": 150, "b": 0.1}], math.inf)
    screen = screen_logarithmic_model(data, 1, 10, task)
    values, times = screen["values"], np.array([1, 4, 8, 16])
    effects, weights = np.polynomial.hermite_e.hermegauss(150)
    volumes = values["v"] * np.exp(values["sd(v)"] * effects)[:, None]
    means = np.nanmax(data.dv) + np.log10(100 / volumes) - values["cl"] / volumes * times / math.log(10)
    densities = stats.norm.pdf(data.dv[data.observed].reshape(8, 1, 4), means, values["b"] / math.log(10))
    expected = -2 * np.log(densities.prod(axis=2) @ weights / weights.sum())
    np.testing.assert_allclose(screen["deviances"], expected, atol=0.15)
    assert screen["deviance"] == pytest.approx(expected.sum(), abs=0.3)


def simulate_oral_rows():
    """Return a study in minutes and ng/mL with a lag, zeros before the dose, and an effect of weight on clearance."""
    rng, rows = np.random.default_rng(3), []
    for subject in range(24):
        weight = rng.uniform(40, 120)
        ka, cl, v, lag = np.array([0.02, 0.05 * (weight / 80) ** 1.5, 30, 35]) * np.exp(rng.normal(0, 0.2, 4))
        delays = np.maximum(60 * np.array(TIMES) - lag, 0)
        conc = 1e5 / v * ka / (ka - cl / v) * (np.exp(-cl / v * delays) - np.exp(-ka * delays))
        conc += np.hypot(20, 0.1 * conc) * rng.normal(size=len(conc))
        rows += [(subject, 0, 0, 0.0, weight), (subject, 0, 100, ".", weight)]
        rows += [(subject, 60 * time, 0, dv, weight) for time, dv in zip(TIMES, conc, strict=True)]
    return "ID,TIME,AMT,DV,Body weight\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)


def test_command_selects_the_true_model_and_writes_it(run_cli, tmp_path):
    data_path, model_path, journal_path = tmp_path / "study.csv", tmp_path / "best.py", tmp_path / "search.jsonl"
    data_path.write_text(simulate_oral_rows())
    arguments = ["search", data_path, "--out", model_path, "--save", journal_path, "--workers", 1, "--json"]
    arguments += ["--compartments", "1", "--absorption", "none,first-order", "--elimination", "linear"]
    arguments += ["--covariates", "Body weight"]
    result = run_cli(*arguments)
    summary = json.loads(result.stdout)
    expected = {"compartments": 1, "absorption": "first-order", "lag": True, "elimination": "linear"}
    assert {key: summary["best"][key] for key in expected} == expected
    assert summary["verdict"] == "arrived"
    assert summary["estimates"]["tlag"]["value"] == pytest.approx(35, rel=0.15)
    assert summary["estimates"]["a"]["value"] == pytest.approx(20, rel=0.4)
    (coefficient,) = next(x["coefficients"] for x in summary["covariates"] if x["parameter"] == "cl")
    assert summary["estimates"][coefficient]["low"] < 1.5 < summary["estimates"][coefficient]["high"]
    assert any("exactly 0" in note for note in summary["notes"])

    refit = mo.fit(model_path, data_path, starts=0, threads=1)
    assert refit.minus_2_log_likelihood == pytest.approx(summary["minus_2_log_likelihood"], abs=0.5)
    assert compute_corrected_bic(refit) == pytest.approx(summary["bicc"], abs=0.5)
    # The screens use a penalty from the specification alone.
    spec = create_spec(Structure(**expected), list_layouts(refit.data)[0])
    constant = tuple(name for name in spec.parameters if name not in summary["best"]["effects"])
    spec = spec.replace_fields(constant=constant, blocks=tuple(map(tuple, summary["best"]["correlated"])))
    penalty = replace(spec, residual=summary["best"]["residual"]).compute_penalty(24, 24 * 11)
    assert penalty == pytest.approx(summary["best"]["bicc"] - summary["best"]["minus_2_log_likelihood"])

    assert sum('"task"' in line for line in journal_path.read_text().splitlines()) > len(summary["candidates"])
    (section,) = mo.workflow_sections(refit, [journal_path])
    assert section.tables[0][1][-1] == "selected"
