"""Idioms of published control streams, against quadrature and closed forms."""

import math

import numpy as np
import pytest
from control_streams import ORAL_DATA, ORAL_STREAM, evaluate_objective, load_problem, predict_samples, write_stream
from scipy import integrate, stats

import monro as mo

DES_STREAM = """\
$PROBLEM
$INPUT ID TIME AMT DV ARM
$DATA data.csv IGNORE=@
$SUBROUTINES ADVAN13
$MODEL COMP=(CENTRAL)
$PK
IF (AMT.GT.0) PODO = AMT
IF (AMT.GT.0) TDOS = TIME
F1 = 0
$DES
{}
$ERROR
Y = F + EPS(1)
$THETA 3 7
$SIGMA 1
"""
ARM_DATA = "ID,TIME,AMT,DV,ARM\n1,0,0,0,1\n1,2,0,1,1\n1,10,0,1,1\n2,0,0,0,2\n2,10,0,1,2\n"


@pytest.mark.parametrize(
    "density", ["EXP(LOG(10) + 40*LOG(10*U) - 10*U - GAMLN(41))", "10 * (10*U)**40 * EXP(-10*U) / EXP(GAMLN(41))"]
)
def test_transit_input_is_not_skipped_between_distant_records(tmp_path, density):
    code = f"U = T - TDOS\nX = 0\nIF (U.GT.0) X = {density}\nDADT(1) = PODO*X - 0.01*A(1)"
    data = "ID,TIME,AMT,DV,ARM\n1,0,100,0,1\n1,400,0,1,1\n1,500,50,0,1\n1,900,0,1,1\n"
    factor = integrate.quad(lambda t: stats.gamma.pdf(t, 41, scale=0.1) * math.exp(0.01 * t), 0, 20)[0]
    expected = factor * np.array([100 * math.exp(-4), 100 * math.exp(-9) + 50 * math.exp(-4)])
    assert predict_samples(load_problem(tmp_path, DES_STREAM.format(code), data)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("IF (T.GE.0.AND.T.LT.2) X=1\nIF (T.GT.2.AND.T.LT.5) X=2\nIF (T.GE.5) X=3", [2, 23, 23]),
        ("IF (T.LT.THETA(1)) X=1\nIF (T.GE.THETA(1).AND.T.LE.THETA(2)) X=2\nIF (T.GT.THETA(2)) X=4", [2, 23, 23]),
        ("IF (ARM.EQ.1) X=T\nIF (ARM.EQ.2.AND.T.GT.4) X=1\nIF (ARM.EQ.2.AND.T.LE.4) X=2", [2, 50, 14]),
        ("IF (A(1).LE.0) X=1\nIF (A(1).GT.0.AND.A(1).LT.4) X=1\nIF (A(1).GE.4) X=2", [2, 16, 16]),
    ],
)
def test_separate_conditions_that_cover_every_time_select_a_value(tmp_path, code, expected):
    problem = load_problem(tmp_path, DES_STREAM.format(f"{code}\nDADT(1) = X"), ARM_DATA)
    assert predict_samples(problem)[[1, 2, 4]] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "code",
    [
        "IF (T.LT.2) X=1\nIF (T.GT.3) X=2",
        "IF (T.LT.THETA(1)) X=1\nIF (T.GT.THETA(2)) X=2",
        "IF (ARM.EQ.1) X=T\nIF (ARM.EQ.2.AND.T.GT.4) X=1",
        "IF (A(1).LT.0) X=1\nIF (A(1).GT.0) X=2",
        "IF (INT(T).LT.2) X=1\nIF (INT(T).GT.2) X=2",
        "IF (T.GT.X) X=T",
    ],
)
def test_value_that_survives_a_solver_step_is_refused(tmp_path, code):
    problem = load_problem(tmp_path, DES_STREAM.format(f"{code}\nDADT(1) = X"), ARM_DATA)
    with pytest.raises(mo.ModelError, match="line 11: X keeps a value between the steps"):
        predict_samples(problem)


LINE_STREAM = (
    "$PROB\n$INPUT ID X DV\n$DATA data.csv IGNORE=@\n$PRED\nY=THETA(1)*X+EPS(1)\n$THETA {}\n$SIGMA 1 FIX\n$EST"
)


@pytest.mark.parametrize(("theta", "initial"), [("(0,0)", 0), ("(0,5,5)", 5)])
def test_initial_value_on_a_bound_is_evaluated_there_and_estimated(tmp_path, theta, initial):
    path = write_stream(tmp_path, LINE_STREAM.format(theta), "ID,X,DV\n1,1,2\n2,2,3\n3,3,7\n")
    x, y = np.array([1, 2, 3]), np.array([2, 3, 7])
    evaluated = mo.run_control_stream(path, evaluate=True, threads=1)
    assert evaluated.objective == pytest.approx(((y - initial * x) ** 2).sum())
    assert mo.run_control_stream(path, threads=1).problems[0].theta == pytest.approx([x @ y / (x @ x)], rel=1e-3)


def test_simulation_can_set_mdv(tmp_path):
    stream = ORAL_STREAM.replace("WT\n", "WT MDV\n", 1).replace("IPRED = F", "IF (ICALL.EQ.4.AND.TIME.GT.5) MDV = 1")
    stream += "$SIMULATION (1) ONLYSIMULATION\n$TABLE MDV NOAPPEND NOHEADER FILE=table\n"
    mo.run_control_stream(write_stream(tmp_path, stream, ORAL_DATA.replace("\n", ",0\n").replace("WT,0", "WT,MDV")))
    assert np.loadtxt(tmp_path / "table").tolist() == [0, 0, 0, 1, 0, 0, 1]


def test_continued_verbatim_declaration_is_accepted(tmp_path):
    verbatim = '$PK\n"FIRST\n" COMMON /PRCOMG/ IDUM1,IDUM2,IMAX,\n" & IDUM4\n" DOUBLE PRECISION X\n" IMAX=100000\n'
    assert "step limit" in load_problem(tmp_path, ORAL_STREAM.replace("$PK\n", verbatim)).notes[0]


def test_likelihood_without_laplacian_is_refused_with_its_line(tmp_path):
    stream = ORAL_STREAM.replace("IPRED = F", "IF (DV.LT.2) F_FLAG = 1")
    with pytest.raises(mo.ModelError, match=r"line 18: Y is a likelihood .* METHOD=1 LAPLACIAN"):
        evaluate_objective(load_problem(tmp_path, stream))


@pytest.mark.parametrize(("rate", "name"), [(-1, "R1"), (-2, "D1")])
def test_modelled_rate_without_its_variable_names_it(tmp_path, rate, name):
    data = f"ID,TIME,AMT,DV,WT,RATE\n1,0,100,0,70,{rate}\n1,1,0,2,70,0\n"
    with pytest.raises(mo.DataError, match=rf"line 2: column RATE .* {name} in \$PK"):
        predict_samples(load_problem(tmp_path, ORAL_STREAM.replace("WT\n", "WT RATE\n", 1), data))


def test_table_of_nonmem_with_the_suffix_of_a_fit_is_replaced_only_on_request(tmp_path):
    path, table = write_stream(tmp_path, ORAL_STREAM), tmp_path / "run.fit"
    table.write_text("TABLE NO.  1\n")
    with pytest.raises(mo.InputError, match=r"would replace run\.fit"):
        mo.run_control_stream(path, evaluate=True, threads=1)
    assert table.read_text() == "TABLE NO.  1\n"
    for overwrite in (True, False):
        run = mo.run_control_stream(path, evaluate=True, overwrite=overwrite, threads=1)
        assert mo.load(table).nonmem_objective == run.objective


def test_pred_retains_values_in_the_order_of_the_file_when_time_decreases(tmp_path):
    code = "IF (NEWIND.NE.2) PDV=0\nY=PDV+THETA(1)*TIME+EPS(1)\nPDV=DV"
    stream = LINE_STREAM.format(2).replace("ID X", "ID TIME").replace("Y=THETA(1)*X+EPS(1)", code)
    problem = load_problem(tmp_path, stream, "ID,TIME,DV\n1,3,5\n1,1,9\n1,2,10\n2,1,4\n2,0,3\n")
    assert evaluate_objective(problem) == pytest.approx(sum(x**2 for x in (5 - 6, 9 - 7, 10 - 13, 4 - 2, 3 - 4)))


@pytest.mark.parametrize(("option", "expected"), [("", [2, 7, 6]), ("NOPREDICTION", [-1, 7, -1])])
def test_simulated_dv_is_y_on_the_records_where_the_code_does_not_assign_it(tmp_path, option, expected):
    code = "Y=THETA(1)*X+0*EPS(1)\nIF (ICALL.EQ.4.AND.X.EQ.2) DV=7"
    stream = LINE_STREAM.format(2).replace("Y=THETA(1)*X+EPS(1)", code)
    stream += f"\n$SIMULATION (1) ONLYSIMULATION {option}\n$TABLE DV NOAPPEND NOHEADER FILE=table\n"
    mo.run_control_stream(write_stream(tmp_path, stream, "ID,X,DV\n1,1,-1\n1,2,-1\n1,3,-1\n"))
    assert np.loadtxt(tmp_path / "table").tolist() == expected
