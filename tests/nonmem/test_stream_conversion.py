"""`monro convert`."""

import numpy as np
import pytest
from control_streams import ORAL_STREAM, write_stream

import monro as mo

BOLUS_STREAM = """\
$PROBLEM coding: rot13
$INPUT ID TIME AMT DV WT CONC
$DATA data.csv IGNORE=@ IGNORE=(WT.GT.200)
$SUBROUTINES ADVAN1 TRANS2
$PK
CL = THETA(1) * (WT / 70) ** (-(1 - THETA(3))) * EXP(ETA(1))
V = THETA(2) - (CONC - 1)
IF (.NOT. (WT.GE.60 .AND. CONC.NE.2)) V = V / (2 * 1.5)
S1 = V
MTIME(1) = 3
CL = CL * (1 + MPAST(1))
$ERROR
IF (NEWIND.NE.2) PDV = 0
Y = F + 0.1 * PDV + EPS(1)
IF (EVID.EQ.0) PDV = DV
$THETA (0, 3) (0, 30) 1.5
$OMEGA 0.09
$SIGMA 0.01
$ESTIMATION METHOD=1
"""
BOLUS_DATA = "ID\n1,0,100,.,70,1\n1,1,.,3,80,1\n1,2,.,2,300,1\n1,4,.,2,90,1\n2,0,100,.,55,3\n2,2,.,5,55,3\n"


def test_converted_files_have_the_predictions_of_the_stream(tmp_path):
    conversion = mo.convert_control_stream(write_stream(tmp_path, BOLUS_STREAM, BOLUS_DATA))
    clearances = 3 * (np.array([80, 90, 55]) / 70) ** 0.5
    amounts = 100 * np.exp(
        -np.array([clearances[0], clearances[0] + 4 * clearances[1], 2 * clearances[2]]) / [30, 30, 28 / 3]
    )
    predicted = mo.predict(conversion.model_path, conversion.data_path, conventions=conversion.conventions).PRED
    assert predicted.to_numpy() == pytest.approx(amounts / [30, 30, 28 / 3] + [0, 0.3, 0])
    assert "    CL = " in conversion.model_path.read_text()


def test_conversion_replaces_only_unedited_conversions(tmp_path, run_cli):
    path = write_stream(tmp_path, ORAL_STREAM)
    assert "monro fit run.py run_data.csv --method focei\n" in run_cli("convert", path).stdout
    assert run_cli("convert", write_stream(tmp_path, ORAL_STREAM + "$COV")).exit_code == 0
    (tmp_path / "run.py").write_text("# edited")
    assert run_cli("convert", path).exit_code == 2
    assert (tmp_path / "run.py").read_text() == "# edited"
