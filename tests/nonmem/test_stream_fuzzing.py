"""Damaged control streams give a model or an `InputError` with a location, and nothing else."""

import random
import re

from control_streams import write_stream

import monro as mo
from monro.frontends.nonmem import parse_control_stream

DATA = """ID,DATE,TIME,AMT,DV,CMT,OCC,L2
1,1/2/03,8:00,9,.,1,1,1
1,1/2/03,9:30,.,2,2,1,2
2,1/3/03,7,9,.,1,1,1
2,1/4/03,7,.,1,2,2,2
"""
STREAM = """$SIZES LVR=30
$PROBLEM fuzz
$INPUT ID DATE=DROP TIME DOSE=AMT DV CMT OCC L2
$DATA data.csv IGNORE=@ IGNORE=(DV.GT.50,OCC=9) TRANSLATE=(TIME/24/3) RECORDS=9
$ABBR REPLACE ETA(OCC)=ETA(2,3)
$ABBR DECLARE INTEGER I, W(3)
$SUBROUTINES ADVAN13 TOL=6
$MODEL COMP=(DEPOT,DEFDOSE) COMP=(CENTRAL DEFOBS)
$PRIOR NWPRI
$MIX
NSPOP=2
P(1)=THETA(3)
P(2)=1-P(1)
$PK
IF (NEWIND.NE.2) OLD=0
MTIME(1)=2
K=THETA(1)*EXP(ETA(1)+ETA(OCC))*MIXNUM+OLD
ALAG1=0.1
A_0(2)=1
I=1
DO WHILE (I.LE.OCC)
W(I)=LOG(I+K)
I=I+1
ENDDO
$DES
DADT(1)=-THETA(KA)*A(1)*MPAST(1)
DADT(2)=-DADT(1)-K*A(2)**W(1)
$ERROR
OLD=A(2)/100
IF (DV.LT.2.AND.CMT==2) THEN
F_FLAG=1
Y=PHI((2-F)/SQRT(SIGMA(1,1)))
ELSE
Y=F+F*EPS(1)+ERR(2)
ENDIF
IF (ICALL.EQ.4) CALL RANDOM(2,R)
$THETA (0,1) KA=(0,2,9) (0,.5,1) FIX ; name
$OMEGA 0.1
$OMEGA BLOCK(1) 0.2
$OMEGA BLOCK(1) SAME
$SIGMA BLOCK(2) VALUES(0.1,0.01)
$THETAP (1 FIX)x2
$THETAPV BLOCK(2) 1 0 1 FIX
$OMEGAP 0.1 FIX
$OMEGAPD 3
$SIM (1) (2 UNIFORM) NSUB=2
$EST METHOD=1 LAPLACE INTER MAXEVAL=0
$COV MATRIX=R
$TABLE ID K ETAS(1:LAST) FILE=out
"""
TOKENS = re.findall(r"\w+|\W", STREAM)
HOSTILE_TOKENS = [
    "0",
    "-1",
    "1E999",
    "9" * 30,
    "0.5",
    "NAN",
    "INF",
    "\0",
    "é",
    "٣",
    '"',
    "'",
    "&",
    "((",
    "\n",
    "$",
    "\\",
]


def mutate_stream(rng: random.Random) -> str:
    tokens = list(TOKENS) if rng.random() < 0.8 else STREAM.splitlines(keepends=True)
    for _ in range(rng.choice([1, 1, 2, 4])):
        index = rng.randrange(len(tokens))
        tokens[index : index + rng.choice([0, 1, 1, 2])] = rng.choice(
            [[], [rng.choice(tokens)], [rng.choice(HOSTILE_TOKENS)]]
        )
    return "".join(tokens)


def find_outcome(text: str, path: str) -> str:
    try:
        for problem in parse_control_stream(text, path).problems:
            problem.lower_outputs(["Y"], is_simulation=True)
            assert problem.model.starts is not None
    except mo.InputError as error:
        assert re.match(r".*(run\.mod|data\.csv), line \d+", str(error)), error
        return "refused"
    return "accepted"


def test_only_located_errors_come_out(tmp_path):
    path, rng = str(write_stream(tmp_path, STREAM, DATA)), random.Random(1)
    assert find_outcome(STREAM, path) == "accepted"
    outcomes = [find_outcome(mutate_stream(rng), path) for _ in range(100)]
    assert 5 < outcomes.count("accepted") < 80
