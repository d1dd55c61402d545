"""Invalid input stops a fit with its location, cause and remedy; the command line keeps its contract."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest

import monro as mo

HEADER = "ID,TIME,AMT,DV,WT\n"
ROWS = "1,0,100,.,70\n1,1,.,8.1,70\n1,4,.,6.4,70\n2,0,100,.,60\n2,1,.,9.5,60\n2,4,.,7.2,60\n"
MODEL = """import math
import monro as mo

@mo.model
def m(WT, ka=mo.Positive(2), cl=mo.LogNormal({start}), b=mo.Positive(0.2)):
    conc = mo.pk(ka=ka, cl={cl}, v=10)
    return {observation_model}
"""
DEFAULTS = {"start": 1, "cl": "cl * WT / 70", "observation_model": "mo.observe.Normal(conc, sd=b * conc)"}


@pytest.mark.parametrize(
    ("changes", "data", "options", "expected_phrases"),
    [
        ({}, HEADER.replace("WT", "KG") + ROWS, [], ["no column WT", "KG"]),
        ({"cl": "cl * (WT / 70)^0.75"}, None, [], ["line 6", "Write **"]),
        ({"cl": "cl * WT / (10^2)"}, None, [], ["10 ^ 2", "Write **"]),
        ({"cl": "cl * AGE"}, None, [], ["line 6", "AGE", "argument with no default"]),
        ({"start": "1, omega=0.1"}, None, [], ["line 5", "omega", "It takes start, sd"]),
        ({"observation_model": "mo.Normal(conc, sd=b)"}, None, [], ["line 7", "mo.observe.Normal"]),
        ({}, HEADER + ROWS.replace("6.4", "high"), [], ["line 4", "DV", "high"]),
        ({}, HEADER + ROWS.replace(",60", ",."), [], ["subject 2", "WT"]),
        (
            {},
            HEADER + ROWS.replace("1,1,.,8.1", "1,0,.,0.3"),
            [],
            ["line 3", "DV", "0.3", "SD is zero", "combined error"],
        ),
        ({}, HEADER + ROWS.replace(",60", ",-60"), [], ["line 5", "subject 2", "at the starting values"]),
        ({}, "ID,TIME,AMT,WT\n1,0,100,70\n1,1,0,70\n", [], ["no observations"]),
        ({}, "ID,TIME,DV,WT\n1,1,8,70\n", [], ["no dose rows", "AMT"]),
        ({"start": -1}, None, [], ["m.py, line 5", "-1", "above 0"]),
        ({}, None, ["--start", "cl=-1"], ["starting value of cl", "above 0"]),
        ({}, None, ["--start", "sd(cl)=-1"], ["sd(cl)", "above 0"]),
        ({}, None, ["--start", "clearance=1"], ["clearance", "ka, cl, b, sd(cl)"]),
        ({}, None, ["--start", "cl=fast"], ["cl=fast", "NAME=NUMBER"]),
        ({}, None, ["--threads", "0"], ["threads is 0"]),
        ({}, None, ["--seed", "-1"], ["seed is -1"]),
        ({}, None, ["--method", "its"], ["its", "classic", "focei"]),
        ({}, None, ["--save", "no/such/directory.fit"], ["no directory"]),
        ({"cl": "cl if WT > 65 else cl / 2"}, None, [], ["m.py, line 6", "mo.where"]),
        ({"cl": "math.exp(cl)"}, None, [], ["m.py, line 6", "np.exp"]),
        ({"cl": "cl * wt"}, None, [], ["m.py, line 6", "'wt' is not defined"]),
        ({"cl": "cl *"}, None, [], ["m.py, line 6", "SyntaxError"]),
        ({"cl": "WT"}, None, [], ["never uses the parameter cl"]),
        ({"observation_model": "conc * b"}, None, [], ["bare prediction", "mo.observe.Normal"]),
        (
            {"observation_model": "mo.observe.Poisson(b * conc)"},
            HEADER + "1,0,100,.,70\n1,1,.,-2,70\n",
            [],
            ["line 3", "-2", "count"],
        ),
        (
            {"observation_model": "mo.observe.Ordered(conc, [0, b])"},
            HEADER + "1,0,9,.,70\n1,1,.,7,70\n",
            [],
            ["line 3", "7", "0, 1, 2"],
        ),
        (
            {"observation_model": "mo.observe.LogNormal(conc, b)"},
            HEADER + ROWS.replace("6.4", "0"),
            [],
            ["line 4", "positive"],
        ),
        (
            {"observation_model": "mo.observe.Event(b * conc)"},
            HEADER + "1,0,9,.,70\n1,1,.,1,70\n1,2,.,1,70\n",
            [],
            ["line 4", "repeated"],
        ),
        (
            {"observation_model": "{1: mo.observe.Normal(conc, sd=b)}"},
            "ID,TIME,AMT,DV,WT,DVID\n1,0,100,.,70,.\n1,1,.,8,70,1\n1,1,.,8,70,2\n",
            [],
            ["line 4", "DVID", "'2'"],
        ),
        ({}, "ID,TIME,AMT,DV,WT,CENS\n1,0,100,.,70,0\n1,1,.,8,70,0\n1,9,.,.,70,1\n", [], ["line 4", "DV", "limit"]),
    ],
)
def test_invalid_input_exits_with_status_2_and_an_explanation(
    run_cli, tmp_path, changes, data, options, expected_phrases
):
    changes = DEFAULTS | ({"cl": "cl * mo.sqrt(WT / 70)"} if data and "-60" in data else {}) | changes
    (tmp_path / "m.py").write_text(MODEL.format(**changes))
    (tmp_path / "d.csv").write_text(data or HEADER + ROWS)
    result = run_cli("fit", tmp_path / "m.py", tmp_path / "d.csv", *options, "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert [phrase for phrase in expected_phrases if phrase not in result.stderr] == [], result.stderr


def test_undeclared_category_is_rejected():
    @mo.model
    def categorical_model(SEX=mo.Categorical("F", "M"), level=mo.Normal(1), male=mo.Real(0), a=mo.Positive(1)):
        return mo.observe.Normal(level + male * (SEX == "M"), sd=a)

    with pytest.raises(mo.DataError, match=r"subject 3.*SEX holds 'U'"):
        mo.fit(categorical_model, {"ID": [1, 2, 3], "DV": [1, 2, 3], "SEX": ["F", "M", "U"]})


def test_too_many_random_effects_are_rejected():
    @mo.model
    def occasion_model(level=mo.Normal(1, between={"OCC": 1}), a=mo.Positive(1)):
        return mo.observe.Normal(level, sd=a)

    with pytest.raises(mo.ModelError, match=r"301 random effects.*limit is 200"):
        mo.fit(occasion_model, {"ID": np.ones(300), "DV": np.ones(300), "OCC": np.arange(300)})


@pytest.fixture
def example_paths(project_root):
    return project_root / "examples/theophylline.py", project_root / "examples/data/theophylline.csv"


def test_fit_command_in_a_subprocess(example_paths):
    code = "import sys; from monro.cli import main\ntry: main()\nfinally: print(*sys.modules, file=sys.stderr)"
    process = subprocess.run(
        [sys.executable, "-c", code, "fit", *example_paths, "--json"], capture_output=True, text=True
    )
    result = json.loads(process.stdout)
    assert (process.returncode, result["verdict"], result["boundary"]) == (0, "arrived", [])
    assert list(result["estimates"]) == ["ka", "cl", "v", "a", "sd(ka)", "sd(cl)", "sd(v)"]
    assert all(
        0 < estimate["mc_error"] < estimate["se"] < estimate["value"] for estimate in result["estimates"].values()
    )
    assert min(result["seconds"]["compile"], result["seconds"]["estimate"]) > 0
    assert result["minus_2_log_likelihood"] == mo.fit(*example_paths).minus_2_log_likelihood
    assert not {"scipy", "matplotlib", "jinja2", "monro.stream", "monro.allocation"} & set(process.stderr.split())


def test_unconverged_fit_prints_its_results_and_can_be_resumed(run_cli, example_paths, tmp_path):
    result = run_cli("fit", *example_paths, "--start", "ka=9", "cl=20", "--iterations", 2, "--save", tmp_path / "a.fit")
    assert result.exit_code == 1
    assert "Verdict: not arrived" in result.stdout
    assert "sd(ka)" in result.stdout
    assert mo.load(tmp_path / "a.fit").model.starts["cl"] == 20
    assert run_cli("resume", tmp_path / "a.fit").exit_code == 0


def test_saving_never_overwrites_an_input(run_cli, example_paths, tmp_path):
    data = tmp_path / "d.csv"
    data.write_bytes(example_paths[1].read_bytes())
    assert run_cli("fit", example_paths[0], data, "--save", data).exit_code == 2
    assert data.read_bytes() == example_paths[1].read_bytes()


def test_subject_without_observations_does_not_change_the_fit(example_paths, tmp_path):
    (tmp_path / "d.csv").write_text(example_paths[1].read_text() + "13,0,0,320,1,1,1,70\n")
    fit, baseline = mo.fit(example_paths[0], tmp_path / "d.csv"), mo.fit(*example_paths)
    assert (fit.values, fit.subjects, fit.bic) == (baseline.values, 12, baseline.bic)
    assert fit.individuals.loc["13", "cl"] == pytest.approx(fit.values["cl"])


def test_html_representation_escapes_names(example_paths):
    from dataclasses import replace

    fit = mo.fit(replace(mo.load_model(example_paths[0]), name="<script>"), example_paths[1])
    assert "<script>" not in fit._repr_html_()
    assert f"<td>{fit.values['cl']:.3f}</td>" in fit._repr_html_()
    assert fit.nonmem_objective == pytest.approx(fit.minus_2_log_likelihood - 132 * math.log(2 * math.pi))


def test_long_run_prints_progress(example_paths, capsys, monkeypatch):
    monkeypatch.setattr("monro.progress.INITIAL_DELAY_SECONDS", 0)
    mo.fit(*example_paths)
    assert "iteration 1: explore" in capsys.readouterr().err


def test_example_command_never_overwrites_modified_files(run_cli, tmp_path):
    assert run_cli("example", tmp_path).exit_code == 0
    assert run_cli("fit", tmp_path / "theophylline.py", tmp_path / "theophylline.csv").exit_code == 0
    (tmp_path / "theophylline.py").write_text("# my changes")
    assert run_cli("example", tmp_path).exit_code == 2
    assert (tmp_path / "theophylline.py").read_text() == "# my changes"
