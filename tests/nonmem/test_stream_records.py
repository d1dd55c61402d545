"""The records of a control stream and its data file, against values worked out from NONMEM's documentation."""

import math

import numpy as np
import pytest
from control_streams import ORAL_DATA, ORAL_STREAM, load_problem, write_stream

import monro as mo
from monro.frontends.nonmem import evaluator, parse_control_stream, read_control_stream
from monro.frontends.nonmem.declarations import derive_name

PRED_STREAM = (
    "$PROB\n$INPUT {items}\n$DATA data.csv {options}\n$PRED Y=THETA(1)+ETA(1)+EPS(1)\n$THETA 1\n$OMEGA 1\n$SIGMA 1"
)


def parse_specification(*replacements):
    text = ORAL_STREAM
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return parse_control_stream(text, "run.mod").problems[0].specification


def test_every_form_of_theta():
    record = (
        "$THETA 1 2 FIX (3 FIXED) (0,4) (-INF 5 9) FIX (0,,1) (6,6,6) (0,.5,1000000)x2 NAMES(A,B) 1D1, -2E-1 C=(0,7FIX)"
    )
    thetas = parse_specification("$OMEGA", f"{record}\n$OMEGA").thetas[3:]
    inf = math.inf
    assert [(x.low, x.initial, x.high, x.is_fixed, x.label) for x in thetas] == [
        *[(-inf, 1, inf, False, ""), (-inf, 2, inf, True, ""), (-inf, 3, inf, True, ""), (0, 4, inf, False, "")],
        *[(-inf, 5, 9, True, ""), (0, 0.5, 1, False, ""), (-inf, 6, inf, True, ""), *[(0, 0.5, inf, False, "")] * 2],
        *[(-inf, 10, inf, False, "A"), (-inf, -0.2, inf, False, "B"), (0, 7, inf, True, "C")],
    ]


@pytest.mark.parametrize(
    "record",
    [
        "BLOCK(2) 0.64 -0.24 0.58",
        "STANDARD BLOCK (2) 0.8\n-0.24 0.76158",
        "BLOCK(2) SD CORR 0.8 -0.39392 0.76158",
        "VARIANCE CORRELATION BLOCK(2) 0.64, -0.39392, 0.58",
        "CHOLESKY BLOCK(2) 0.8 -0.3 0.7",
        "BLOCK(2) ECL=0.64 EV=-0.24 0.58",
    ],
)
def test_equivalent_forms_of_an_omega_block(record):
    (block,) = parse_specification("0.09 0.04", record).eta_blocks
    np.testing.assert_allclose(block.initial, [[0.64, -0.24], [-0.24, 0.58]], atol=2e-5)


def test_repeated_and_fixed_omega_blocks():
    records = "0.1 (0.2 SD) 0 FIX (0.3 FIX)x2\n$OMEGA BLOCK(2) FIX VALUES(0.5,0.1)\n$OMEGA BLOCK SAME(2)"
    blocks = parse_specification("0.09 0.04", records).eta_blocks
    assert [x.initial[0, 0] for x in blocks] == pytest.approx([0.1, 0.04, 0, 0.3, 0.3, 0.5, 0.5, 0.5])
    assert [x.is_fixed for x in blocks] == [False, False, *[True] * 6]
    assert [x.is_same for x in blocks] == [*[False] * 6, True, True]


def test_options_carry_over_between_estimation_steps():
    records = (
        "$EST MAX=0 POSTHOC NOABORT\n$ESTM METH COND INTER MAXEVAL = 99\n$ESTIMATE LAPLACE\n$EST METHOD=IMP EONLY=1"
    )
    specification = parse_specification("$ESTIMATION METHOD=1 INTERACTION", f"{records}\n$COV MAT=S UNCOND")
    steps = [(x.method, x.is_evaluation) for x in specification.estimation_steps]
    assert steps == [("fo", True), ("focei", False), ("laplace", False), ("auto", True)]
    assert specification.covariance.matrix == "S"
    assert "run.mod, line 18: these options of $ESTIMATION have no effect: NOABORT." in specification.notes


def test_table_and_simulation_requests():
    records = """$TABLE ID, TIME COND WRES NPD IPRED=IP ETAS(LAST:1) ETA(1) NOPRINT ONEHEAD
        FORMAT=,1PE13.6 FILE='a;b.tab' EXCLUDE_BY WT
        $SIML (12 NEW) (34 UNIFORM) ONLYSIM NSUB=5"""
    specification = parse_specification("$SIGMA", f"{records}\n$SIGMA", "KA =", "COND = 1\nKA =")
    (table,) = specification.tables
    assert [heading for _, heading in table.items] == [
        "ID",
        "TIME",
        "COND",
        "WRES",
        "NPD",
        "IP",
        "ETA2",
        "ETA1",
        "ETA1",
    ]
    assert table.options == {"NOPRINT": "", "ONEHEADER": "", "FORMAT": ",1PE13.6", "FILE": "a;b.tab"}
    assert table.exclusion_items == ("WT",)
    simulation = specification.simulation
    assert [(x.seed, x.distribution) for x in simulation.sources] == [(12, "NORMAL"), (34, "UNIFORM")]
    assert simulation.subproblem_count == 5


def test_later_problem_inherits_the_code_and_reads_the_earlier_estimates(tmp_path):
    second = "$PROB second\n$DATA data.csv IGNORE=@ ACCEPT=(ID=2) REWIND\n$MSFI first.msf\n$SIM (1) ONLYSIM"
    first, later = read_control_stream(write_stream(tmp_path, f"{ORAL_STREAM} MSFO=first.msf\n{second}")).problems
    assert later.specification.initial_problem == 0
    assert not later.specification.estimation_steps
    assert (later.dataset.ids, later.model.starts) == (("2",), first.model.starts)


@pytest.mark.parametrize(
    ("comment", "expected"),
    [
        ("TVCL", "TVCL"),
        ("[LN(CL)]", "LN_CL"),
        ("3 - log_CIRC0", "log_CIRC0"),
        ("th2: V (L/kg)", "V"),
        ("THETA(4) Prop. Err", "Prop_Err"),
        ("; 5 ; KA ; 1/h", "KA"),
        ("[P]", ""),
        ("0.25", ""),
    ],
)
def test_name_from_a_comment(comment, expected):
    assert derive_name(comment) == expected


def test_untidy_file_gives_the_same_model(tmp_path):
    expected = load_problem(tmp_path, ORAL_STREAM)
    (tmp_path / "Data").mkdir()
    (tmp_path / "Data" / "Oral.CSV").write_bytes(ORAL_DATA.replace(",", " \t").replace("\n", "\r").encode())
    text = ORAL_STREAM.lower().replace("$problem oral", ";; 1. Größe in µg\n  $PRBLEM oral").replace(" * ", "\t*&\n ")
    text = text.replace("data.csv", r".\data\oral.csv").replace(
        "$pk", '$PK\n"FIRST\n" USE PRDATA, ONLY: MXSTEP\n" MXSTEP=9'
    )
    text = text.replace("; cl", "; CL").replace("; v", "; V").replace("; ka", "; KA")
    (path := tmp_path / "untidy.ctl").write_bytes(text.replace("\n", "\r\n").encode("latin-1") + b"\x1a")
    stream = read_control_stream(path)
    assert stream.problems[0].model.structure() == expected.model.structure()
    assert stream.problems[0].dataset.fingerprint() == expected.dataset.fingerprint()
    assert "line 2: $PRBLEM is read as $PROBLEM" in stream.notes[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("IGNORE=C", [1, 2, 3, 4]),
        ("IGNORE=@ IGNORE=(X.EQ.1)", [2, 3, 4]),
        ("IGN='C' IGN(X.EQN.1)", [3, 4]),
        ("IGNORE=C IGNORE=(SEX='M', X>=2)", [2, 4]),
        ("IGNORE=C ACCEPT=(SEX.EQ.M,\nX.LT.1)", [1, 4]),
        ("IGNORE=C RECORDS=3 IGNORE=(DV 2)", [1, 3]),
        ("IGNORE=C RECORDS=ID", [1, 2]),
    ],
)
def test_selection_of_records(tmp_path, options, expected):
    data = "C,ID,X,SEX,DV\n.,1,1,M,1\n.,1,1.0,F,2\nC,1,1,F,9\n,2,2,F,3\n.,1,,F,4\n"
    problem = load_problem(tmp_path, PRED_STREAM.format(items="C ID X SEX=DROP Y1=DV", options=options), data)
    assert problem.dataset.dv.tolist() == expected


def test_nulls_are_zero_and_a_returning_id_is_a_new_subject(tmp_path):
    stream = PRED_STREAM.format(items="ID DV X DOSE CENS", options="")
    dataset = load_problem(tmp_path, stream, "1,2-1,5,1,1\n1,.,,1,1\n2 1D1\n1\t\t3\n").dataset
    assert dataset.ids == ("1", "2", "1#2")
    assert dataset.dv.tolist() == [0.2, 0, 10, 0]
    assert dataset.covariate("X").tolist() == [5, 0, 0, 3]
    assert dataset.observed.all() and not dataset.censored.any()


@pytest.mark.parametrize(
    ("label", "dates", "options", "expected"),
    [
        ("DATE=DROP", "12/31/99 1/1/00 3/1/2000", "", [0, 24.33, 61 * 24 - 2]),
        ("DAT1=DROP", "31-12-99 1-1-00 1-3-00", "TRANSLATE=(TIME/24/4)", [0, 1.0139, 60.9167]),
        ("DAT2=DROP", "99.12.31 00.01.01 00.03.01", "", [0, 24.33, 61 * 24 - 2]),
        ("DATE", "1 2 4", "", [0, 24.33, 70]),
    ],
)
def test_dates_and_clock_times(tmp_path, label, dates, options, expected):
    data = "".join(f"1,{date},{time},1\n" for date, time in zip(dates.split(), ("8:00", "8:20", "6"), strict=True))
    problem = load_problem(tmp_path, PRED_STREAM.format(items=f"ID {label} TIME DV", options=options), data)
    assert problem.dataset.time.tolist() == expected


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("METHOD=1", "METHOD=BAYES", 18, "METHOD=IMP"),
        ("METHOD=1", "METHOD=1 CENTERING", 18, "not supported"),
        ("INTERACTION", "INTERACTON", 18, "Did you mean 'INTERACTION'"),
        ("METHOD=1", "METHOD=0", 18, "Use METHOD=1"),
        ("TRANS2", "TRANS2 OTHER=code.f90", 4, "no Fortran routine is executed"),
        ("TRANS2", "TRANS4", 4, "no TRANS4"),
        ("ADVAN2 TRANS2", "ADVAN2", 4, "needs K"),
        ("S2 = V", '" CALL SYSTEM("ls")', 9, "verbatim"),
        ("S2 = V", "S2 = VOLUME", 9, "VOLUME is not defined"),
        ("S2 = V", "S2 = (V", 9, "incomplete"),
        ("S2 = V", "S2 = THETA(4)", 9, r"THETA\(4\) does not exist"),
        ("S2 = V", "IF (WT > 1) THEN", 9, "no ENDIF"),
        ("S2 = V", "DO WHILE (1 > 0)\nENDDO", 9, "exceeds 1,000 iterations"),
        ("S2 = V", "IF (WT > 1) THEN\n" * 51, 59, "nested blocks is 50"),
        ("S2 = V", "S2 = V" + "+1" * 10_000, 9, "20,000 characters"),
        ("S2 = V", "TIME = TIME / 24", 9, "cannot change TIME"),
        ("IPRED = F", "IF (F < 1) F_FLAG = 1", 11, "only on the data"),
        ("S2 = V", "TSCALE = 24", 9, "TSCALE is not supported"),
        ("S2 = V", "MTIME(1) = 2\nS2 = V + A(1)", 5, "between records"),
        ("S2 = V", "MTIME(1) = 2\nALAG1 = 1\nN = N + 1\nS2 = V * N", 11, "between records"),
        ("IPRED = F", "YLO = 0.1", 18, "cannot take YLO"),
        ("Y = F *", "SUM = SUM + F\nY = SUM *", 12, r"IF \(NEWIND.NE.2\) SUM=0"),
        ("(0, 30)", "(40, 30)", 14, "between its bounds"),
        ("0.09 0.04", "BLOCK(2) 0.09 0.1 0.04", 16, "not positive definite"),
        ("0.09 0.04", "0.09 0", 16, "0 with FIX"),
        ("$SIGMA", "$NONPARAMETRIC\n$SIGMA", 17, "not supported"),
        ("$SIGMA", "$MSFI old.msf\n$SIGMA", 17, "Copy the estimates"),
        ("$SIGMA", "$XYZ\n$SIGMA", 17, "no record"),
        ("data.csv", "other.csv", 3, "no data file"),
        ("IGNORE=@", "IGNORE=(WGT.GT.1)", 3, "Did you mean 'WT'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusal_has_the_file_the_line_and_a_remedy(tmp_path, old, new, line, message):
    with pytest.raises(mo.ModelError, match=rf"run\.mod, line {line}: .*{message}"):
        problem = load_problem(tmp_path, ORAL_STREAM.replace(old, new))
        problem.prepare_step(problem.specification.estimation_steps[0])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2.4,70", "2.4,NA", "line 4.*WT.*NA"),
        ("1,12,", "1,3,", "line 5.*TIME.*decreases"),
        ("2.1", "BLQ", "line 3.*DV"),
    ],
)
def test_invalid_cell_is_located(tmp_path, old, new, message):
    with pytest.raises(mo.DataError, match=message):
        mo.fit(write_stream(tmp_path, ORAL_STREAM, ORAL_DATA.replace(old, new)))


def test_nested_loops_reach_the_limit_on_operations(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluator, "MAX_OPERATION_COUNT", 3_000)
    loops = "I=0\nDO WHILE (I<99)\nI=I+1\nJ=0\nDO WHILE (J<99)\nJ=J+1\nENDDO\nENDDO"
    with pytest.raises(mo.ModelError, match=r"line 1[34]: .*limit of 3,000 operations"):
        mo.load_model(write_stream(tmp_path, ORAL_STREAM.replace("S2 = V", loops)))


def test_header_that_contradicts_input_is_noted(tmp_path):
    problem = load_problem(tmp_path, ORAL_STREAM, ORAL_DATA.replace("DV,WT", "WT,DV"))
    assert "in another order" in problem.notes[0]
