"""CV, epsilon shrinkage, correlations and demographics against independent values; the data report; label layout."""

import re
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from scipy import stats

import monro as mo
from monro.population.result.parts import OtherMaximum

SUBJECT_COUNT, TIMES = 60, np.array([1.0, 2, 4, 7])


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(2)
    subjects = pd.DataFrame(
        {
            "ID": np.arange(SUBJECT_COUNT),
            "WT": rng.normal(70, 10, SUBJECT_COUNT).round(1),
            "AGE": np.where(np.arange(SUBJECT_COUNT) < 3, np.nan, rng.integers(20, 80, SUBJECT_COUNT)),
            "ARM": ["low dose in the fasted state", "high dose in the fed state", "placebo in the fed state"] * 20,
            "SITE": [f"University Hospital, ward {index % 20}" for index in range(SUBJECT_COUNT)],
            "level": 10 * np.exp(0.5 * rng.normal(size=SUBJECT_COUNT)),
        }
    )
    table = subjects.loc[subjects.index.repeat(len(TIMES))].assign(TIME=np.tile(TIMES, SUBJECT_COUNT))
    table["DV"] = table.pop("level") * np.exp(-0.2 * table.TIME + 0.3 * rng.normal(size=len(table)))
    return table.reset_index(drop=True)


@pytest.fixture(scope="module")
def fit(table):
    @mo.model
    def decay(TIME, WT, level=mo.LogNormal(10, sd=0.5), rate=mo.Real(0.2), slope=mo.Real(0), b=mo.Positive(0.3)):
        return mo.observe.LogNormal(level * mo.exp(slope * WT - rate * TIME), sd=b)

    return mo.fit(decay, table, threads=1, progress=False)


def test_cv_and_epsilon_shrinkage_match_closed_forms(fit, table):
    values, distribution = fit.values, stats.lognorm(fit.values["sd(level)"])
    assert fit.cv == pytest.approx({"sd(level)": distribution.std() / distribution.mean()})
    residuals = np.log(table.DV / values["level"]) - values["slope"] * table.WT + values["rate"] * table.TIME
    reliability = 1 / (1 + values["b"] ** 2 / (len(TIMES) * values["sd(level)"] ** 2))
    iwres = (residuals - reliability * residuals.groupby(table.ID).transform("mean")) / values["b"]
    assert mo.diagnose(fit).epsilon_shrinkage == pytest.approx({None: 1 - iwres.std()}, abs=1e-3)


def test_correlations_match_generalised_least_squares(fit, table):
    design = np.c_[np.ones(len(table)), -table.TIME, table.WT].reshape(SUBJECT_COUNT, len(TIMES), 3)
    precision = np.linalg.inv(fit.values["sd(level)"] ** 2 + fit.values["b"] ** 2 * np.eye(len(TIMES)))
    covariance = np.linalg.inv((design.mT @ precision @ design).sum(axis=0))
    expected = np.eye(4)
    expected[:3, :3] = covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
    assert fit.correlations.index.tolist() == ["level", "rate", "slope", "b", "sd(level)"]
    np.testing.assert_allclose(fit.correlations.iloc[:4, :4], expected, atol=0.005)
    eigenvalues = np.linalg.eigvalsh(expected)
    assert fit.summary()["condition_number"] == pytest.approx(eigenvalues[-1] / eigenvalues[0], rel=0.02)


def test_demographics_match_pandas(table):
    summary = mo.summarise_covariates(table, by="ARM").set_index(["covariate", "level", "group"])
    subjects = table.groupby("ID").first()
    for arm, group in subjects.groupby("ARM"):
        expected = group.AGE.agg(["mean", "std", "median", "min", "max"]).tolist()
        assert summary.loc["AGE", "", f"ARM = {arm}"].tolist() == pytest.approx([19, 0.95, *expected])
    assert summary.loc["AGE", "(missing)", "All"].subjects == 3
    assert summary.loc["SITE", subjects.SITE[0], "All"].fraction == pytest.approx(0.05)


def test_demographics_omit_columns_that_describe_records(table):
    extended = table.assign(ROW=table.index + 1, LNDV=np.log(table.DV), SUBJID=7919 * table.ID % 1009)
    extended = extended.assign(HEIGHT=140 + table.ID, CRCL=table.WT + table.TIME / 7)
    assert set(mo.summarise_covariates(extended).covariate) == {"WT", "AGE", "ARM", "SITE", "HEIGHT", "CRCL"}
    assert mo.summarise_covariates(extended, "ROW").maximum.item() == len(table) - len(TIMES) + 1


def test_fit_report_summarises_only_used_and_requested_columns(fit, table, tmp_path, monkeypatch):
    monkeypatch.setattr("monro.report.page._encode_data_uri", lambda figure: "")
    fit = replace(fit, other_maxima=tuple(OtherMaximum(fit.values, x, SUBJECT_COUNT, True) for x in (2.0, 120.0)))
    diagnosis = mo.write_report(fit, tmp_path / "page.html", covariates="ARM", replicates=100)
    page, weights = (tmp_path / "page.html").read_text(encoding="utf-8"), table.groupby("ID").WT.first()
    expected_texts = [
        f"{weights.mean():.1f} ({weights.std():#.3g})",
        "20 (33%)",
        "not in the model: AGE, SITE.",
        f"{fit.cv['sd(level)']:.1%}",
        f"Epsilon shrinkage {diagnosis.epsilon_shrinkage[None]:.0%}",
        f"is {fit.condition_number:.0f}. The strongest correlation is -0.99, between level and slope",
    ]
    assert [text for text in expected_texts if text not in page] == []
    assert "University Hospital" not in page
    assert re.findall(r'class="(\w+)">Another start.*-2LL (\S+)\.', page) == [("warning", "+2.0"), ("muted", "+120.0")]


def test_data_report_needs_no_fit_and_hides_text(table, run_cli, tmp_path):
    table.to_csv(tmp_path / "study.csv", index=False)
    result = run_cli("data", tmp_path / "study.csv", "--report", tmp_path / "page.html", "--by", "ARM", "--json")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert result.exit_code == 0 and result.stdout.startswith("{")
    assert page.count("<img") == 2 and "placebo in the fed state (n=20)" in page and "University Hospital" not in page
    for options in (
        ["--by", "ARM"],
        ["--report", tmp_path / "study.csv"],
        ["--report", tmp_path / "x.html", "--by", "X"],
    ):
        assert run_cli("data", tmp_path / "study.csv", *options).exit_code == 2


def test_data_plot_splits_by_first_dose_and_uses_time_after_dose():
    rows = {"ID": [1] * 4 + [2] * 4, "TIME": [0, 1, 12, 15] * 2, "AMT": [50, 0, 25, 0, 200, 0, 25, 0]}
    figure = mo.plots.data(rows | {"DV": [np.nan, 1.5, np.nan, 2.5, np.nan, 6.5, np.nan, 7.5]}, by="dose", x="TAD")
    assert [axes.get_title() for axes in figure.axes] == ["First dose = 50 (n=1)", "First dose = 200 (n=1)"]
    np.testing.assert_array_equal(figure.axes[1].lines[1].get_xydata(), [[1, 6.5], [3, 7.5]])
    assert figure.axes[0].get_ylim() == figure.axes[1].get_ylim()


def test_long_labels_of_many_levels_do_not_overlap(fit):
    figure = mo.plots.covariates(fit, ["ARM", "SITE", "WT"], labels={"WT": "Body weight at the screening visit " * 2})
    renderer = FigureCanvasAgg(figure).get_renderer()
    texts = [text for axes in figure.axes for text in (*axes.get_xticklabels(), axes.xaxis.label, axes.yaxis.label)]
    figure.draw(renderer)
    boxes = [text.get_window_extent(renderer) for text in texts]
    assert len({text.get_text() for text in figure.axes[1].get_xticklabels()}) == 20
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)


def test_report_command_adds_quantities_exposure_and_decisions(run_cli, tmp_path, monkeypatch):
    @mo.model
    def bolus(WT, cl=mo.LogNormal(3, sd=0.2), v=30.0, b=mo.Positive(0.1)):
        conc = mo.pk(cl=cl * WT / 70, v=v)
        mo.name_quantities(half_life=np.log(2) * v / (cl * WT / 70))
        return mo.observe.LogNormal(conc, sd=b)

    monkeypatch.setattr("monro.report.page._encode_data_uri", lambda figure: "")
    design = mo.regimen(300, times=[1, 4, 12], WT=np.linspace(50, 90, 11))
    fit = mo.fit(bolus, mo.simulate(bolus, design).dataset(), threads=1, progress=False)
    fit.save(tmp_path / "run.fit")
    options = ["--interval", 0, 1000, "--target", "AUC > 100", "--dose", 200, 450, 900, "--every", 12]
    assert run_cli("report", tmp_path / "run.fit", "--replicates", 100, *options).exit_code == 0
    page = (tmp_path / "run.html").read_text(encoding="utf-8")
    expected_texts = [
        f"half_life</th><td>{np.log(2) * fit.values['v'] / fit.values['cl']:.3f}<",
        f"AUC</th><td>{(300 / fit.individuals.cl).mean():.3g}<",
        "Best regimen: 450 every 12",
        ">Target attainment</h2>",
    ]
    assert [text for text in expected_texts if text not in page] == []
    assert page.count(">Covariate effects</h2>") == 1
    assert run_cli("report", tmp_path / "run.fit", "--target", "AUC > 100").exit_code == 2
