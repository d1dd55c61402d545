import io
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

import monro as mo
from monro.cli import main

UNSAFE_LABELS = ["<script>alert(1)</script>", "=1+1", r"$\frac{$", "a\x1b[31m"]


@mo.model
def joint(cl=mo.LogNormal(1, sd=0.3, between={"OCC": 0.1}), b=mo.Positive(0.2), h=mo.Positive(0.01), k=mo.Real(0.3)):
    conc = mo.pk(cl=cl, v=10)
    return {
        "<i>conc</i>": mo.observe.LogNormal(conc, sd=b),
        "pain": mo.observe.Ordered(k * conc, [0.5, 2]),
        "stroke": mo.observe.Event(h * conc),
    }


@pytest.fixture(scope="module")
def theophylline(project_root):
    table = pd.read_csv(project_root / "examples/data/theophylline.csv")
    table["SITE"] = table.ID.map(lambda number: UNSAFE_LABELS[number % 3])
    table["ID"] = table.ID.map(lambda number: UNSAFE_LABELS[number - 1] if number < 5 else f"{number:03}")
    return mo.fit(project_root / "examples/theophylline.py", table.rename(columns={"TIME": "Time (h)"}), progress=False)


@pytest.fixture(scope="module")
def report_directory(theophylline, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    theophylline.save(directory / "run.fit")
    arguments = [
        "report",
        directory / "run.fit",
        "--out",
        directory / "page.html",
        "--tables",
        directory,
        "--by",
        "SITE",
    ]
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    assert not exit_info.value.code
    return directory


@pytest.fixture(scope="module")
def joint_diagnosis():
    subject_count = 16
    subject_records = {"TIME": [0, 1, 6, 30, 0, 2, 30], "EVID": [1, 0, 0, 0, 4, 0, 0], "OCC": [1] * 4 + [2] * 3}
    design = {
        name: values * subject_count for name, values in (subject_records | {"AMT": [100, 0, 0, 0, 100, 0, 0]}).items()
    }
    data = mo.simulate(joint, design | {"ID": np.repeat(range(subject_count), 7)}, lloq={"<i>conc</i>": 0.6}).dataset()
    return mo.diagnose(mo.evaluate(joint, data), replicates=100)


def test_report_orders_sections_and_escapes_user_text(report_directory, theophylline):
    page = (report_directory / "page.html").read_text()
    fragments = [
        "Verdict: arrived",
        '<h2 id="estimates',
        f"{theophylline.values['cl']:.3f}<",
        '<h2 id="data',
        "def theoph",
    ]
    assert [page.index(fragment) for fragment in fragments] == sorted(page.index(fragment) for fragment in fragments)
    assert "<script" not in page and "&lt;script&gt;" in page and "\x1b" not in page


def test_exported_tables_match_fit(report_directory, theophylline):
    subjects = pd.read_csv(report_directory / "subjects.csv", dtype={"ID": str})
    assert subjects.ID.tolist()[:5] == [UNSAFE_LABELS[0], "'=1+1", UNSAFE_LABELS[2], r"a\x1b[31m", "005"]
    assert subjects.minus_2LL.sum() == pytest.approx(theophylline.minus_2_log_likelihood)
    residuals = pd.read_csv(report_directory / "residuals.csv")
    np.testing.assert_allclose(residuals.IWRES, (residuals.DV - residuals.IPRED) / theophylline.values["a"], atol=1e-9)
    assert pd.read_csv(report_directory / "estimates.csv", index_col=0).value.to_dict() == pytest.approx(
        theophylline.values
    )


def test_browser_renders_report_without_errors_or_requests(report_directory):
    playwright_api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    page_url, events = (report_directory / "page.html").as_uri(), []
    with playwright_api.sync_playwright() as playwright:
        offline_flags = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=chromium, args=offline_flags).new_page(
            viewport={"width": 420, "height": 800}
        )
        for event_type in ("console", "pageerror", "dialog"):
            page.on(event_type, lambda event: events.append(event))
        page.on("request", lambda request: request.url.startswith((page_url, "data:")) or events.append(request.url))
        page.goto(page_url)
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
    assert not events and len(widths) >= 9 and min(widths) > 0


def test_report_command_rejects_invalid_input_without_writing(run_cli, report_directory, tmp_path):
    fit_bytes = (report_directory / "run.fit").read_bytes()
    for content in (fit_bytes[: len(fit_bytes) // 2], b"ID,TIME\n1,0\n"):
        (tmp_path / "bad.fit").write_bytes(content)
        result = run_cli("report", tmp_path / "bad.fit", "--out", tmp_path / "page.html")
        assert (
            result.exit_code == 2
            and "not a fit saved by monro" in result.stderr
            and not (tmp_path / "page.html").exists()
        )
    for invalid_options in (
        ["--out", report_directory / "run.fit"],
        ["--by", "NOPE"],
        ["--unit", "h"],
        ["--unit", "TIEM=h"],
    ):
        assert run_cli("report", report_directory / "run.fit", *invalid_options).exit_code == 2
    assert (report_directory / "run.fit").read_bytes() == fit_bytes


def test_plots_show_expected_values_labels_and_units(theophylline):
    diagnosis = mo.diagnose(theophylline, replicates=100)
    axis_options = {"labels": {"DV": "Theophylline"}, "units": {"DV": "mg/L"}}
    axes = mo.plots.predictive_check(diagnosis, log=True, **axis_options).axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel(), axes.get_yscale()) == ("Time (h)", "Theophylline (mg/L)", "log")
    points = mo.plots.predictions(diagnosis).axes[1].lines[0]
    np.testing.assert_array_equal(points.get_xydata(), diagnosis.residuals[["IPRED", "DV"]])
    time, curve = mo.plots.individuals(diagnosis, ["005"]).axes[0].lines[1].get_data()
    ka, cl, v = theophylline.individuals.loc["005"]
    dose = theophylline.data.amount[theophylline.data.starts[4]]
    np.testing.assert_allclose(
        curve, dose * ka / (v * ka - cl) * (np.exp(-cl / v * time) - np.exp(-ka * time)), atol=1e-9
    )
    with pytest.raises(mo.InputError, match="ID '99'"):
        mo.plots.individuals(diagnosis, [99])


def test_simulation_and_forecast_plots_show_expected_values(theophylline):
    result = mo.simulate(theophylline, mo.regimen(4, per="WT", WT=[50, 90] * 20, times=range(5)))
    figure = mo.plots.simulation(result, by="WT")
    np.testing.assert_allclose(figure.axes[0].lines[1].get_ydata(), np.median(result.dv.reshape(40, 5)[1::2], axis=0))
    table = mo.forecast(theophylline, theophylline.data.take([2]), times=[30], draws=200)
    figure = mo.plots.forecast(table, log=True)
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata(), table.IPRED)
    figure.savefig(io.BytesIO())


def test_report_covers_all_endpoint_types_and_custom_sections(joint_diagnosis, tmp_path):
    kinds = [panel.kind for panel in mo.predictive_check(joint_diagnosis).panels]
    assert kinds == ["percentiles", "censored", "proportions", "survival"]
    assert np.isfinite(joint_diagnosis.residuals[["IWRES", "NPDE"]]).all(axis=None)
    section = mo.Section(
        "<b>Bootstrap", "Some text.", [pd.DataFrame({"se": [0.123456]}, index=["cl"]), [["a"], ["<u>"]]]
    )
    mo.write_report(joint_diagnosis, tmp_path / "page.html", sections=[section])
    page = (tmp_path / "page.html").read_text()
    assert all(text in page for text in ("&lt;b&gt;Bootstrap", "Some text.", "0.1235", "&lt;u&gt;", "&lt;i&gt;conc"))
    assert "<i>" not in page


def test_interrupted_fit_is_diagnosed_at_last_values(theophylline):
    missing_effects = replace(theophylline.effects, modes=np.full_like(theophylline.effects.modes, np.nan))
    diagnosis = mo.diagnose(replace(theophylline, verdict="interrupted", effects=missing_effects))
    np.testing.assert_allclose(diagnosis.ipred, mo.diagnose(theophylline).ipred, atol=0.01)


def test_report_supports_log_density_model_without_random_effects(run_cli, tmp_path):
    @mo.model
    def log_density_model(DV, m=mo.Real(0)):
        return mo.observe.LogDensity(-((DV - m) ** 2) / 2)

    mo.fit(log_density_model, {"ID": [1, 1, 2], "TIME": [0, 1, 0], "DV": [1, 2, 6]}, progress=False).save(
        tmp_path / "run.fit"
    )
    result = run_cli("report", tmp_path / "run.fit", "--json", "--tables", tmp_path)
    assert json.loads(result.stdout) == {"page": str(tmp_path / "run.html"), "verdict": "arrived", "checks": []}
    assert "gives no draws" in (tmp_path / "run.html").read_text()


def test_report_shows_no_value_of_an_unused_text_column(tmp_path, monkeypatch):
    @mo.model
    def by_arm(ARM=mo.Categorical("placebo", "active"), level=mo.Normal(5, sd=1), shift=mo.Real(1), a=mo.Positive(1)):
        return mo.observe.Normal(level + shift * (ARM == "active"), sd=a)

    rng = np.random.default_rng(1)
    subjects = {"ID": range(6), "NAME": [f"Zq{index}" for index in range(6)], "RECORD": [7654321] * 5 + ["Zq-lost"]}
    table = pd.DataFrame(subjects | {"Arm": ["placebo", "active"] * 3}).loc[np.repeat(range(6), 4)]
    table = table.assign(TIME=[0, 1, 2, 3] * 6, DV=table["ID"] + rng.normal(size=24))
    figure_texts = []

    def record_figure_texts(figure):
        figure_texts.extend(text.get_text() for text in figure.findobj(Text))
        return ""

    monkeypatch.setattr("monro.report.page._encode_data_uri", record_figure_texts)
    diagnosis = mo.write_report(
        mo.fit(by_arm, table.sort_values("TIME"), progress=False), tmp_path / "page.html", replicates=100
    )
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert not [value for value in ("Zq", "7654321", "7.65432e+06") if value in page + "".join(figure_texts)]
    assert "unused text, 6 distinct values" in page
    assert {"NAME", "#6", "placebo"} <= set(figure_texts)

    mo.write_tables(diagnosis, tmp_path)
    assert not [path for path in tmp_path.glob("*.csv") if re.search(r"Zq|,7654321", path.read_text())]
    residuals = pd.read_csv(tmp_path / "residuals.csv")
    assert residuals["NAME"].tolist() == [f"#{subject + 1}" for subject in residuals["ID"]]
    assert set(residuals["Arm"]) == {"placebo", "active"}
