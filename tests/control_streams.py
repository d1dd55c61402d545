"""Control streams and data files for the tests of the NONMEM front end."""

import textwrap
from pathlib import Path

import numpy as np

import monro as mo
from monro.frontends.nonmem import StreamProblem, read_control_stream

ORAL_DATA = """\
ID,TIME,AMT,DV,WT
1,0,100,.,70
1,1,.,2.1,70
1,4,.,2.4,70
1,12,.,1.0,70
2,0,100,.,55
2,2,.,3.3,55
2,8,.,1.9,55
"""
ORAL_STREAM = """\
$PROBLEM oral
$INPUT ID TIME AMT DV WT
$DATA data.csv IGNORE=@
$SUBROUTINES ADVAN2 TRANS2
$PK
CL = THETA(1) * (WT / 70) ** 0.75 * EXP(ETA(1))
V = THETA(2) * EXP(ETA(2))
KA = THETA(3)
S2 = V
$ERROR
IPRED = F
Y = F * (1 + EPS(1))
$THETA (0, 3) ; CL
(0, 30) ; V
(0, 1.2) ; KA
$OMEGA 0.09 0.04
$SIGMA 0.01
$ESTIMATION METHOD=1 INTERACTION
"""


def write_stream(directory: Path, stream: str, data: str = ORAL_DATA) -> Path:
    (directory / "data.csv").write_text(textwrap.dedent(data))
    (path := directory / "run.mod").write_text(textwrap.dedent(stream))
    return path


def load_problem(directory: Path, stream: str, data: str = ORAL_DATA) -> StreamProblem:
    return read_control_stream(write_stream(directory, stream, data)).problems[0]


def predict_samples(problem: StreamProblem) -> np.ndarray:
    return mo.predict(problem.model, problem.dataset, threads=1).PRED.to_numpy()


def evaluate_objective(problem: StreamProblem) -> float:
    problem, model, method = problem.prepare_step(problem.specification.estimation_steps[-1])
    return mo.evaluate(model, problem.dataset, method=method, check_exact=False, threads=1).nonmem_objective
