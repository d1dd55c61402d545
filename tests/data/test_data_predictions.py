"""From a file, through the reading options, to predictions with a known value."""

import io
from math import exp

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

BOLUS = """
import monro as mo

@mo.model
def bolus(CL):
    return mo.pk(cl=CL, v=10.0)
"""

PHENOBARBITAL = """
import monro as mo

@mo.model
def phenobarbital(WGT, APGR):
    return mo.pk(cl=0.00469555 * WGT, v=0.984258 * WGT * mo.where(APGR < 5, 1.15892, 1.0))
"""


@pytest.fixture
def predict(run_cli, tmp_path):
    def run_predict(model, data, *options):
        (tmp_path / "model.py").write_text(model)
        result = run_cli("predict", tmp_path / "model.py", data, *options)
        assert result.exit_code == 0, result.stderr
        return pd.read_csv(io.StringIO(result.stdout), dtype={"ID": str})

    return run_predict


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("ID,TIME,AMT,CL 1,0,100,1 1,10,.,2", "", [10 * exp(-1)]),
        ("ID,TIME,AMT,CL 1,0,100,1 1,10,.,2", "--conventions nonmem", [10 * exp(-2)]),
        ("ID,TIME,AMT,CL 1,0,100,1 1,12,.,. 1,12,100,.", "", [10 * exp(-1.2)]),
        ("ID,TIME,AMT,CL 1,0,100,1 1,12,.,. 1,12,100,.", "--conventions monolix", [10 + 10 * exp(-1.2)]),
        ("ID,TIME,AMT,CL 1,0,100,1 1,2,.,. 1,0,100,. 1,2,.,.", "--unsorted-times reset", [10 * exp(-0.2)] * 2),
        ("ID,TIME,AMT,DV,CL 1,0,100,9,1", "--dose-with-dv both", [10]),
        ("ID;TIME;AMT;TINF;CL 1;8:00;100;2:00;1,0 1;9:00;;;", "", [50 * (1 - exp(-0.1))]),
    ],
)
def test_conventions_determine_prediction(predict, tmp_path, text, options, expected):
    (tmp_path / "study.csv").write_text(text.replace(" ", "\n"))
    assert_allclose(predict(BOLUS, tmp_path / "study.csv", *options.split()).PRED, expected, rtol=1e-9)


def test_predictions_keep_file_order_and_ids(predict, tmp_path):
    (tmp_path / "study.csv").write_text("ID,TIME,AMT,CL\n007,0,100,1\n7,0,200,1\n7,1,.,.\n007,2,.,.\n7,3,.,.\n")
    table = predict(BOLUS, tmp_path / "study.csv")
    assert (table.ID.tolist(), table.TIME.tolist()) == (["7", "007", "7"], [1, 2, 3])
    assert_allclose(table.PRED, [20 * exp(-0.1), 10 * exp(-0.2), 20 * exp(-0.3)], rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "options"),
    [("nm_pheno.dta", ""), ("mlx_phenobarbital.csv", "--column WGT=WEIGHT --column APGR=APGAR")],
)
def test_phenobarbital_matches_nonmem_table(predict, shared_directory, name, options):
    nonmem = np.loadtxt(shared_directory / "wild" / "results" / "nm_pheno_focei.tab", skiprows=2)
    table = predict(PHENOBARBITAL, shared_directory / "wild" / name, *options.split())
    assert_allclose(table.PRED, nonmem[nonmem[:, 2] == 0, 6], rtol=1e-4)  # The table has five digits.
