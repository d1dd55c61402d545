"""Behaviour common to all commands: imports, help, encodings, list options and usage errors."""

import importlib.util
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import monro as mo
from monro.cli import COMMAND_MODULES, build_app

PROGRAM = [sys.executable, "-c", "from monro.cli import main; main()"]
HEAVY_MODULES = {"numpy", "llvmlite", "pandas", "scipy", "matplotlib", "jinja2", "pyarrow", "openpyxl", "rich", "loky"}
HEAVY_MODULES |= {"distributed", "sklearn", "sqlite3", "monro.population", "monro.stream", "monro.allocation"}
HEAVY_MODULES |= {"pydantic", "chardet"}
FIT_MODULES = "numpy llvmlite monro.population"
TABLE_MODULES = f"{FIT_MODULES} pandas pyarrow"  # pandas imports Arrow
TRIAL_MODULES = "numpy llvmlite monro.allocation"
ALLOWED_MODULES = {
    "--help": "",
    "fit --help": "",
    "example copy": "",
    "data data.csv": "numpy pyarrow",
    "gain": "numpy scipy rich",
    "trace data.csv --columns DV": "numpy pyarrow scipy",
    "fit model.py data.csv --save new.fit": f"{FIT_MODULES} pyarrow",
    "resume run.fit": FIT_MODULES,
    "show run.fit": "numpy monro.population",
    "predict model.py data.csv": TABLE_MODULES,
    "simulate run.fit": f"{TABLE_MODULES} scipy",
    "forecast run.fit data.csv --draws 100": f"{TABLE_MODULES} scipy",
    "report run.fit --replicates 100": f"{TABLE_MODULES} scipy matplotlib jinja2",
    "compare run.fit other.fit": f"{TABLE_MODULES} scipy",
    "bootstrap run.fit --replicates 2 --workers 1": TABLE_MODULES,
    "multistart run.fit --starts 2 --workers 1": TABLE_MODULES,
    "profile run.fit a --workers 1": TABLE_MODULES,
    "covariates run.fit --effect cl=WT --workers 1": f"{TABLE_MODULES} scipy",
    "power run.fit --replicates 2 --workers 1": f"{TABLE_MODULES} scipy",
    "stream data.csv -k 1 --columns WT": "numpy llvmlite pyarrow monro.stream",
    "trial --rule dbcd --rates 0.7 0.5 --patients 20": TRIAL_MODULES,
    "live start trial.sqlite --rule dbcd --patients 20": f"{TRIAL_MODULES} sqlite3",
}
OPTIONAL_MODULES = {"concurrent.futures", "html", "numpy.ma", "pyarrow.compute"}
OPTIONAL_MODULES |= {"monro.data.sas", "monro.data.workbook", "monro.frontends.nonmem", "monro.storage.archive"}
OPTIONAL_MODULES |= {"monro.population.simulation", "monro.population.objectives.approximate", "monro.kernels.exposure"}
OPTIONAL_MODULES |= {
    f"monro.population.estimation.{name}"
    for name in ("classic", "deterministic_route", "exact_distance", "group_route", "mixture_route", "penalised_route")
}


@pytest.fixture(scope="module")
def study_directory(project_root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("commands")
    (directory / "model.py").write_bytes((project_root / "examples/theophylline.py").read_bytes())
    (directory / "data.csv").write_bytes((project_root / "examples/data/theophylline.csv").read_bytes())
    model = mo.load_model(directory / "model.py")
    mo.fit(model, directory / "data.csv").save(directory / "run.fit")
    mo.fit(model.fixing({"a": 0.7}), directory / "data.csv").save(directory / "other.fit")
    return directory


def list_imported_modules(command, directory):
    code = "import sys; from monro.cli import main\ntry: main()\nfinally: print(*sys.modules, file=sys.stderr)"
    result = subprocess.run([sys.executable, "-c", code, *command.split()], capture_output=True, cwd=directory)
    assert result.returncode in (0, 1) and result.stdout, result.stderr[:500]
    return set(result.stderr.decode().split())


@pytest.mark.parametrize("command", ALLOWED_MODULES)
def test_command_imports_only_the_heavy_modules_that_it_uses(command, study_directory):
    assert HEAVY_MODULES & list_imported_modules(command, study_directory) <= set(ALLOWED_MODULES[command].split())


def test_file_that_a_model_file_leaves_open_is_flushed(study_directory):
    source = (study_directory / "model.py").read_text() + "\nlog = open('model.log', 'w')\nlog.write('loaded')\n"
    source += "with open('other.log', 'w') as closed_log: pass\n"
    (study_directory / "logging_model.py").write_text(source)
    subprocess.run([*PROGRAM, "fit", "logging_model.py", "data.csv"], cwd=study_directory, capture_output=True)
    assert (study_directory / "model.log").read_text() == "loaded"


def test_plain_fit_imports_no_optional_feature(study_directory):
    assert all(map(importlib.util.find_spec, OPTIONAL_MODULES))
    assert not OPTIONAL_MODULES & list_imported_modules("fit model.py data.csv --threads 1", study_directory)


@pytest.mark.parametrize("commands", COMMAND_MODULES.values())
def test_module_registers_its_listed_commands(commands):
    assert set(typer.main.get_command(build_app(commands.split()[0])).commands) == set(commands.split())


@pytest.mark.parametrize(
    ("group", "sentence_suffix"), [([], "by simulating and refitting it."), (["live"], "check every assignment.")]
)
def test_help_lists_complete_sentences(run_cli, group, sentence_suffix):
    command_list = " ".join(run_cli(*group, "--help").stdout.partition("Commands:")[2].split())
    assert sentence_suffix in command_list and "..." not in command_list


@pytest.mark.skipif(sys.platform == "win32", reason="Windows reports a closed pipe as an invalid argument")
@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("command", ["predict model.py data.csv", "data data.csv"])
def test_closed_pipe_exits_without_a_message(command, unbuffered, study_directory):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    result = subprocess.run(
        [*PROGRAM, *command.split()],
        stdout=write_descriptor,
        stderr=subprocess.PIPE,
        cwd=study_directory,
        env=environment,
    )
    os.close(write_descriptor)
    assert (result.returncode, result.stderr) == (1, b"")


def test_output_is_utf8_in_a_legacy_locale():
    command = [*PROGRAM, "trial", "--rule", "dbcd", "--rates", "0.7", "0.5", "--patients", "20", "--arms", "薬", "Ω"]
    result = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert result.returncode == 0 and "薬" in result.stdout.decode()


def test_predict_reports_the_line_of_an_undefined_prediction(run_cli, tmp_path):
    (tmp_path / "model.py").write_text(
        "import monro as mo\n@mo.model\ndef root(TIME, a=mo.LogNormal(1)):\n"
        "    return mo.observe.Normal(a * mo.sqrt(2 - TIME), sd=1)\n"
    )
    (tmp_path / "data.csv").write_text("ID,TIME,DV\n1,1,1\n1,3,1\n2,1,1\n2,4,1\n")
    result = run_cli("predict", tmp_path / "model.py", tmp_path / "data.csv")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "line 3 (subject 1)" in result.stderr and "1 more" in result.stderr


@pytest.mark.parametrize("option", ["--drift 1e-200", "--drift 1e200", "--drift 1e-90 --noise 1e90"])
def test_gain_rejects_an_out_of_range_drift(run_cli, option):
    result = run_cli("gain", *option.split())
    assert result.exit_code == 2 and "drift" in result.stderr and "units" in result.stderr


@pytest.fixture
def in_study_directory(study_directory, monkeypatch):
    monkeypatch.chdir(study_directory)


@pytest.mark.parametrize(
    "command",
    [
        "model.py data.csv --fix ka=1.4 sd(v) --start cl=3 sd(v)=0.2",
        "--fix ka=1.4 sd(v) model.py:theophylline --start cl=3 sd(v)=0.2 data.csv",
        "model.py data.csv --fix ka=1.4 --start=cl=3 --fix sd(v) --start sd(v)=0.2",
    ],
)
def test_list_option_ends_at_the_next_option_or_file(run_cli, in_study_directory, command):
    assert run_cli("fit", *command.split(), "--save", "listed.fit").exit_code == 0
    fit = mo.load("listed.fit")
    assert fit.model.starts["cl"] == 3
    assert (fit.values["ka"], fit.values["sd(v)"]) == pytest.approx((1.4, 0.2))


def test_show_prints_the_same_output_as_fit(run_cli, in_study_directory):
    assert run_cli("fit", "model.py", "data.csv", "--save", "shown.fit").stdout == run_cli("show", "shown.fit").stdout


def test_predict_accepts_a_fit_and_overrides_its_values(run_cli, in_study_directory):
    assert run_cli("predict", "run.fit", "data.csv", "--set", "ka=1", "cl=3", "--out", "pred.csv").exit_code == 0
    v, (_, time, prediction) = (
        mo.load("run.fit").values["v"],
        map(float, Path("pred.csv").read_text().split()[2].split(",")),
    )
    assert prediction == pytest.approx(319.992 / (v - 3) * (math.exp(-3 / v * time) - math.exp(-time)))


def test_model_file_output_is_excluded_from_the_predictions(run_cli, in_study_directory):
    Path("printing.py").write_text(Path("model.py").read_text() + "print('loaded')\n")
    assert run_cli("predict", "printing.py", "data.csv").stdout.startswith("ID,TIME,PRED")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bootstrap model.py", "monro fit model.py DATA --save"),
        ("report absent.fit", "Error: absent.fit: "),
        ("report run.fit --out run.pdf", "--out run.html"),
        ("predict model.py data.csv --out data.csv", "overwrite"),
        ("fit model.py:theophylline data.csv --save model.py", "overwrite"),
        ("simulate model.py:theophylline --dose 100 --times 1 --out model.py", "overwrite"),
        ("simulate run.fit --times 1 --covariate dose=5", "cannot be named"),
    ],
)
def test_common_usage_errors_name_a_remedy(run_cli, in_study_directory, command, message):
    result = run_cli(*command.split())
    assert result.exit_code == 2 and message in result.stderr


def test_version_option_prints_the_version(run_cli):
    assert run_cli("--version").stdout == f"monro {mo.__version__}\n"


@pytest.mark.parametrize("command", " ".join(COMMAND_MODULES.values()).split())
def test_every_command_has_help(run_cli, command):
    result = run_cli(command, "-h")
    assert result.exit_code == 0 and result.stdout.startswith(f"Usage: monro {command} ")
    assert "None" not in result.stdout and "<path>" not in result.stdout
