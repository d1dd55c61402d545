"""The models of control streams, against closed forms, matrix exponentials and record-by-record Python."""

import itertools
import math

import numpy as np
import pytest
from control_streams import ORAL_DATA, ORAL_STREAM, evaluate_objective, load_problem, predict_samples, write_stream
from scipy import linalg, special, stats

import monro as mo
from monro.compiler import compute_derivatives, evaluate_graph, find_symbols
from monro.frontends.nonmem import ParameterValues
from monro.population.workflows.covariate_search import validate_python_source


def build_stream(subroutines, pk, rest="", items="ID TIME AMT DV WT", error="Y=F+EPS(1)"):
    header = f"$PROB\n$INPUT {items}\n$DATA data.csv IGNORE=@\n$SUB {subroutines}\n"
    return f"{header}$PK\n{pk.replace(' ', chr(10))}\n$ERROR\n{error}\n$SIGMA 1\n{rest}"


def build_pred_stream(code, items="ID X DV", rest="$THETA 2 3\n$OMEGA 0.1\n$SIGMA 1"):
    return f"$PROB\n$INPUT {items}\n$DATA data.csv IGNORE=@\n$PRED\n{code}\n{rest}"


def compute_rate_matrix(model):
    states = model.dynamics.states
    columns = [compute_derivatives([x.derivative for x in states], state.symbol) for state in states]
    return np.array([evaluate_graph(column, {}) for column in columns], float).T


TWO_COMPARTMENTS = np.array([[-0.5, 0.1], [0.3, -0.1]])
THREE_COMPARTMENTS = np.array([[-0.9, 0.1, 0.05], [0.3, -0.1, 0], [0.4, 0, -0.05]])
ALPHA, BETA = -np.sort(np.linalg.eigvals(TWO_COMPARTMENTS))
EXPONENTS = "ALPHA={} BETA={} GAMMA={}".format(*-np.sort(np.linalg.eigvals(THREE_COMPARTMENTS)))
RATIO = (ALPHA - 0.1) / (0.1 - BETA)


@pytest.mark.parametrize(
    ("advan", "trans", "pk"),
    [
        *[(advan, 1, "K=0.2") for advan in (1, 2)],
        *[(advan, 2, "CL=2 V=10") for advan in (1, 2)],
        *[(advan, 3, "CL=2 V=10 Q=3 VSS=40") for advan in (3, 4)],
        *[(advan, 5, f"AOB={RATIO} ALPHA={ALPHA} BETA={BETA}") for advan in (3, 4)],
        (3, 1, "K=0.2 K12=0.3 K21=0.1"),
        (4, 1, "K=0.2 K23=0.3 K32=0.1"),
        (3, 4, "CL=2 V1=10 Q=3 V2=30"),
        (4, 4, "CL=2 V2=10 Q=3 V3=30"),
        (3, 6, f"ALPHA={ALPHA} BETA={BETA} K21=0.1"),
        (4, 6, f"ALPHA={ALPHA} BETA={BETA} K32=0.1"),
        (11, 1, "K=0.2 K12=0.3 K21=0.1 K13=0.4 K31=0.05"),
        (12, 1, "K=0.2 K23=0.3 K32=0.1 K24=0.4 K42=0.05"),
        (11, 4, "CL=2 V1=10 Q2=3 V2=30 Q3=4 V3=80"),
        (12, 4, "CL=2 V2=10 Q3=3 V3=30 Q4=4 V4=80"),
        (11, 6, f"{EXPONENTS} K21=0.1 K31=0.05"),
        (12, 6, f"{EXPONENTS} K32=0.1 K42=0.05"),
        (5, 1, "K14=0.2 K12=0.3 K21=0.1 K1T3=0.4 K31=0.05"),
        (7, 1, "K10=0.2 K12=0.3 K21=0.1 K13=0.4 K3T1=0.05"),
    ],
)
def test_rate_constants_of_each_advan_and_trans(tmp_path, advan, trans, pk):
    stream = build_stream(f"ADVAN{advan} TRANS{trans}", f"{pk} KA=1.5", "$MODEL NCOMP=3" * (advan in (5, 7)))
    expected = np.array([[-0.2]]) if advan < 3 else TWO_COMPARTMENTS if advan < 5 else THREE_COMPARTMENTS
    if advan in (2, 4, 12):
        expected = linalg.block_diag(-1.5, expected)
        expected[1, 0] = 1.5
    np.testing.assert_allclose(compute_rate_matrix(load_problem(tmp_path, stream).model), expected, atol=1e-12)


def test_michaelis_menten_advan(tmp_path):
    problem = load_problem(tmp_path, build_stream("ADVAN10", "VM=9 KM=20 S1=2"))
    times = np.array([1, 4, 12, 2, 8])
    expected = 20 * special.lambertw(100 / 20 * np.exp((100 - 9 * times) / 20)).real / 2
    np.testing.assert_allclose(predict_samples(problem), expected, rtol=1e-6)


def test_pk_uses_the_next_record_and_des_uses_continuous_time(tmp_path):
    rest = """$MODEL COMP=(AUC) COMP=(CENTRAL, DEFDOSE) COMP=(CLOCK)
        $DES
        DADT(AUC) = A(2)
        DADT(CENTRAL) = -K * A(CENTRAL)
        DADT(3) = T + TIME"""
    stream = build_stream("ADVAN=ADVAN13 TOL=9", "K=WT/1000+TIME/100 A_0(3)=WT", rest, error="Y=F+A(3)+EPS(1)")
    problem = load_problem(tmp_path, stream, "1,0,100,.,10\n1,2,.,1,50\n1,5,.,1,20\n")
    expected = 100 * np.exp(-np.cumsum([0.07 * 2, 0.07 * 3])) + 10 + np.array([2 + 4, 12.5 + 4 + 15])
    np.testing.assert_allclose(predict_samples(problem), expected, rtol=1e-6)
    assert [state.cmt for state in problem.model.dynamics.states] == [2, 3]


def test_urine_in_the_output_compartment(tmp_path):
    stream = build_stream("ADVAN1", "K=0.1 F0=0.4 S1=10 S2=UVOL", items="ID TIME AMT DV EVID CMT UVOL")
    data = "1,0,100,.,1,0,1\n1,1,.,.,2,2,1\n1,3,.,1,0,0,1\n1,4,.,1,0,-2,5\n1,4,.,.,2,2,1\n1,9,.,1,0,100,2\n"
    amount = {time: 100 * math.exp(-0.1 * time) for time in (1, 3, 4, 9)}
    expected = [amount[3] / 10, 0.4 * (amount[1] - amount[4]) / 5, 0.4 * (amount[4] - amount[9]) / 2]
    np.testing.assert_allclose(predict_samples(load_problem(tmp_path, stream, data)), expected)


@pytest.mark.parametrize(
    ("pk", "step", "slope"), [("MTIME(1)=3 K=0.1+0.2*MPAST(1)", 0.2, 0), ("K=0.1+A(1)/1000", 0, 1e-3)]
)
def test_event_time_and_amount_in_pk(tmp_path, pk, step, slope):
    problem = load_problem(tmp_path, build_stream("ADVAN1", pk))
    expected = []
    for times in ([0, 1, 4, 12], [0, 2, 8]):
        amount = 100
        for start, stop in itertools.pairwise(times):
            amount *= math.exp(-(0.1 + slope * amount) * (stop - start) - step * max(stop - max(start, 3), 0))
            expected.append(amount)
    np.testing.assert_allclose(predict_samples(problem), expected)


CYCLE_DATA = "1,0,100,.,1\n1,3,.,1,1\n1,23,.,1,1\n1,41,.,1,1\n2,0,100,.,1\n2,15,.,1,1\n"
FIRST_CYCLE = "MTIME(1)=MTIME(1) MTIME(2)=MTIME(2) IF(NEWIND<2)MTIME(1)=2 IF(NEWIND<2)MTIME(2)=6 "
IN_WINDOW = " K=0.01+0.1*(MPAST(1)-MPAST(2))"


@pytest.mark.parametrize(
    ("pk", "data", "window_times"),
    [
        (
            FIRST_CYCLE + "IF(MNOW==2)THEN MTIME(1)=MTIME(1)+10 MTIME(2)=MTIME(2)+10 MTDIFF=1 ENDIF" + IN_WINDOW,
            CYCLE_DATA,
            {3: 1, 23: 9, 41: 16, 15: 7},
        ),
        # The call for the advance to MTIME(1) already has the new count.
        (
            "IF(NEWIND<2)N=0 N=N+MNEXT(1) MTIME(1)=10*(N+1) MTDIFF=1 K=0.01+0.1*N",
            CYCLE_DATA,
            {3: 0, 23: 7 + 2 * 13, 41: 7 + 2 * 13 + 3 * 7 + 4 * 11, 15: 15},
        ),
        # Each call counts, for a record or for an event.
        ("IF(NEWIND<2)N=0 N=N+1 MTIME(1)=10 K=0.01+0.1*N", CYCLE_DATA, {3: 6, 23: 6 + 21 + 52, 41: 79 + 90, 15: 35}),
        # The times that the record at 20 assigns apply only after the advance to it.
        (
            "IF(WT==1)TD=TIME MTIME(1)=TD+2 MTIME(2)=TD+30 MTDIFF=1" + IN_WINDOW,
            "1,0,100,.,1\n1,3,.,1,0\n1,20,.,1,1\n1,25,.,1,0\n",
            {3: 1, 20: 18, 25: 21},
        ),
    ],
    ids=["cycle", "counter", "calls", "record"],
)
def test_event_times_that_change(tmp_path, pk, data, window_times):
    problem = load_problem(tmp_path, build_stream("ADVAN1", pk), data)
    expected = [100 * math.exp(-0.01 * time - 0.1 * duration) for time, duration in window_times.items()]
    np.testing.assert_allclose(predict_samples(problem), expected)


def test_repeating_event_has_the_objective_of_separate_ones(tmp_path):
    start = "MTIME(1)=MTIME(1) IF(NEWIND<2)MTIME(1)=16*EXP(ETA(1)) IF(NEWIND<2)N=0 K=0.01*(1+N) "
    repeating = start + "IF(MNOW==1)N=N+1 IF(MNOW==1)MTIME(1)=2*MTIME(1)"
    separate = "MTIME(1)=16*EXP(ETA(1)) MTIME(2)=2*MTIME(1) K=0.01*(1+MPAST(1)+MPAST(2))"
    rest, data = "$OMEGA 0.01\n$EST METHOD=0", "1,0,100,.,1\n1,23,.,70,1\n1,41,.,50,1\n"
    actual, expected = (
        evaluate_objective(load_problem(tmp_path, build_stream("ADVAN1", pk, rest), data))
        for pk in (repeating, separate)
    )
    assert actual == pytest.approx(expected, rel=1e-10)


def test_only_the_steps_with_interaction_have_etas_in_their_variances(tmp_path):
    rest = "$THETA 2\n$OMEGA 0.3\n$SIGMA 0.1\n$EST METHOD=1 LAPLACE MAXEVAL=0\n$EST INTER\n$EST NOINTER"
    stream = build_pred_stream("Y=(THETA(1)+ETA(1))*(1+EPS(1))", rest=rest)
    mo.run_control_stream(write_stream(tmp_path, stream, "1,0,3\n2,0,1\n"), threads=1)
    rows = [line.split() for line in (tmp_path / "run.ext").read_text().splitlines()]
    objectives = [float(row[-1]) for row in rows if row[0] == "-1000000000"]
    # Without INTERACTION the model is linear, with a residual variance of 0.1 * 2 ** 2.
    expected = 2 * (math.log(0.7) + 1 / 0.7)
    assert [x == pytest.approx(expected) for x in objectives] == [True, False, True]


def test_pk_that_is_called_once_keeps_the_first_record(tmp_path):
    stream = build_stream("ADVAN1", "K=WT/1000 S1=WT").replace("$PK", "$PK (ONCE PER IND. REC.)")
    problem = load_problem(tmp_path, stream, "1,0,100,.,50\n1,2,.,1,.\n2,0,100,.,20\n2,5,.,1,99\n")
    np.testing.assert_allclose(predict_samples(problem), [2 * math.exp(-0.1), 5 * math.exp(-0.1)])


RETAINED_DATA = "1,0,5\n1,1,6\n1,0,7\n1,2,8\n2,0,9\n2,3,4\n2,0,3\n"


@pytest.mark.parametrize(
    ("code", "expected", "carried_count"),
    [
        ("IF (X.EQ.0) Z=THETA(1)\nIF (X.GT.0) Z=THETA(2)", [2, 3, 2, 3, 2, 3, 2], 0),
        ("IF (X.GT.0) Z=X", [0, 1, 1, 2, 2, 3, 3], 0),
        ("IF (X.GT.0) Z=X*THETA(1)", [0, 2, 2, 4, 4, 6, 6], 1),
        ("IF (X.GT.0) Z=X*EXP(ETA(1))", [0, 1, 0, 2, 0, 3, 0], 0),
        ("IF (NEWIND.NE.2) Z=0\nIF (X.GT.0) THEN\nZ=X*EXP(ETA(1))\nELSE\nZ=Z\nENDIF", [0, 1, 1, 2, 0, 3, 3], 1),
        ("IF (NEWIND.LT.2) OLD=1\nZ=OLD\nOLD=OLD*THETA(1)+ETA(1)", [1, 2, 4, 8, 1, 2, 4], 1),
        ("Z=PDV\nPDV=DV", [0, 5, 6, 7, 8, 9, 4], 1),
        ("N=N+1\nZ=N*NEWIND", [0, 4, 6, 8, 5, 12, 14], 0),
        ("Z=1\nI=1\nDO WHILE (I.LE.X)\nZ=Z*I*THETA(1)\nI=I+1\nEND DO", [1, 2, 1, 8, 1, 48, 1], 0),
        (
            "IF (X==0) THEN\nZ=-2**2\nELSE IF (X<2.OR.X>2.AND.DV>5) THEN\nZ=2**-1\nELSE\nZ=8/2/2\nEND IF",
            [-4, 0.5, -4, 2, -4, 2, -4],
            0,
        ),
        ("Z=THETA(MIN(X+1,2))", [2, 3, 2, 3, 2, 3, 2], 0),
        ("IF (ICALL.EQ.1) C=7\nZ=C\nIF (ICALL.EQ.4) Z=0", [7] * 7, 0),
    ],
)
def test_retained_and_conditional_variables(tmp_path, code, expected, carried_count):
    problem = load_problem(tmp_path, build_pred_stream(f"{code}\nY=Z+EPS(1)"), RETAINED_DATA)
    np.testing.assert_allclose(predict_samples(problem), expected)
    assert len(problem.model.dynamics.carried) == carried_count


@pytest.mark.parametrize(
    ("formula", "function"),
    [
        ("ATAN(40*X)", lambda x: np.arctan(40 * x)),
        ("ASIN(X)+2*DACOS(X)+TAN(X)", lambda x: np.arcsin(x) + 2 * np.arccos(x) + np.tan(x)),
        ("INT(3*X)+MOD(7*X,2.)", lambda x: np.trunc(3 * x) + np.fmod(7 * x, 2)),
        ("PHI(X)*GAMLN(X+2.D0)-LOG10(X+2)", lambda x: special.ndtr(x) * special.gammaln(x + 2) - np.log10(x + 2)),
        ("PSQRT(X)+PLOG(X)", lambda x: np.sqrt(x.clip(0)) + np.log(x.clip(2.8e-103))),
    ],
)
def test_built_in_functions(tmp_path, formula, function):
    (prediction,) = [
        x.prediction
        for x in load_problem(
            tmp_path, build_pred_stream(f"Y={formula}+EPS(1)"), RETAINED_DATA
        ).model.observation_models
    ]
    x = np.linspace(-1, 1, 21)
    np.testing.assert_allclose(
        evaluate_graph([prediction], dict.fromkeys(find_symbols([prediction]), x))[0], function(x), atol=1e-13
    )


@pytest.mark.parametrize(
    ("code", "theta", "expected_scale"),
    [
        ("P=THETA(1)*X**2*EXP(ETA(1))", "(0,2)", "log"),
        ("MU_1=LOG(THETA(1)/24)+X\nP=EXP(ETA(1)+MU_1)", "(0,2)", "log"),
        ("TV=THETA(1)\nIF (X.GT.0) TV=TV*THETA(2)\nP=TV*EXP(ETA(1))", "(0,2)", "log"),
        ("P=EXP(THETA(1)+X*THETA(2)+ETA(1))", "2", "identity"),
        ("P=1/(1+EXP(-LOG(THETA(1)/(1-THETA(1)))-ETA(1)))", "(0,0.2,1)", "logit"),
        ("P=THETA(1)*EXP(ETA(1))", "(1,2,5)", None),
        ("P=THETA(1)*EXP(ETA(1))+THETA(1)", "(0,2)", None),
        ("P=THETA(1)*EXP(2*ETA(1))", "(0,2)", None),
        ("P=THETA(1)*(1+ETA(1))", "(0,2)", None),
        ("P=THETA(1)*EXP(ETA(1))\nIF (ETA(1).GT.0) P=2*P", "(0,2)", None),
    ],
)
def test_theta_and_eta_merge_only_where_that_is_an_identity(tmp_path, code, theta, expected_scale):
    rest = f"$THETA {theta} (1,3)\n$OMEGA 0.09\n$SIGMA 1"
    problem = load_problem(tmp_path, build_pred_stream(f"{code}\nY=P+EPS(1)", rest=rest), RETAINED_DATA)
    (effect,) = [parameter for parameter in problem.model.parameters if parameter.sd]
    assert (effect.scale if effect.name == "THETA1" else None) == expected_scale
    # The formula with the effect at 0.4 equals the code's own with ETA(1) at 0.4.
    inputs = {"X": 1.5, "THETA1": problem.initial_values.theta[0], "THETA2": 3, "ETA1": 0.4}
    values = inputs | {effect.name: effect.convert_to_natural(effect.convert_to_normal(effect.start) + 0.4)}
    formulas = problem.model.observation_models[0].prediction, problem.lower_outputs(["P"]).formulas["P"]
    actual, expected = (
        evaluate_graph([formula], {leaf: x[leaf.data] for leaf in find_symbols([formula])})[0]
        for formula, x in zip(formulas, (values, inputs), strict=True)
    )
    assert actual == pytest.approx(expected)


def test_linear_model_with_occasions_and_correlated_residuals(tmp_path):
    code = "Y=THETA(1)+ETA(1)+ETA(OCC)+X*EPS(1)+EXP(EPS(2))-1"
    rest = """$ABBR REPLACE ETA(OCC)=ETA(2,3)
        $THETA 5
        $OMEGA 0.5
        $OMEGA BLOCK(1) 0.2
        $OMEGA BLOCK(1) SAME
        $SIGMA BLOCK(2) 0.3 0.1 0.4
        $EST METHOD=1 INTER"""
    occasion, x, group, dv = np.array([[1, 1, 1, 2, 2], [0, 1, 2, 1, 0], [1, 1, 2, 1, 1], [5.5, 6, 4, 7, 6.2]])
    data = "".join(
        f"{subject},{','.join(map(str, row))}\n"
        for subject in (1, 2)
        for row in zip(occasion, x, group, dv, strict=True)
    )
    problem = load_problem(tmp_path, build_pred_stream(code, "ID OCC X L2 DV", rest), data)
    slopes, runs = np.column_stack([x, np.ones(5)]), np.array([0, 0, 1, 2, 2])
    covariance = 0.5 + 0.2 * np.equal.outer(occasion, occasion)
    covariance += slopes @ [[0.3, 0.1], [0.1, 0.4]] @ slopes.T * np.equal.outer(runs, runs)
    expected = -4 * stats.multivariate_normal(np.full(5, 5), covariance).logpdf(dv) + problem.objective_offset
    assert evaluate_objective(problem) == pytest.approx(expected, abs=1e-6)
    values = ParameterValues(np.array([4.0]), np.diag([0.3, 0.7, 0.7]), np.array([[2, -1], [-1, 3.0]]))
    model = problem.model.starting_at(problem.parameter_map.convert_to_model(values))
    for actual, original in zip(problem.parameter_map.convert_to_nonmem(model.starts), values, strict=True):
        np.testing.assert_allclose(actual, original)
    assert len(model.free) == 6


def test_mixture_with_a_prior(tmp_path):
    rest = """$MIX
        NSPOP=2
        P(1)=THETA(2)
        P(2)=1-THETA(2)
        $PRIOR NWPRI
        $THETA 2 (0,0.3,1)
        $THETAP 3 FIX
        $THETAPV 4 FIX
        $OMEGA 0.5
        $SIGMA 2
        $EST METHOD=1"""
    problem = load_problem(
        tmp_path, build_pred_stream("EST=MIXEST\nY=THETA(1)*MIXNUM+ETA(1)+EPS(1)", rest=rest), "1,0,1\n2,0,5\n"
    )
    likelihoods = stats.norm([[2], [4]], math.sqrt(2.5)).pdf([1, 5]).T @ [0.3, 0.7]
    expected = -2 * np.log(likelihoods).sum() + problem.objective_offset + (2 - 3) ** 2 / 4
    assert evaluate_objective(problem) == pytest.approx(expected, abs=1e-6)


def test_repeated_events_without_any_eta(tmp_path):
    stream = """
        $PROB Weibull
        $INPUT ID TIME DV EVID
        $DATA data.csv IGNORE=#
        $SUBR ADVAN=6 TOL=9
        $MODEL COMP=(HAZARD)
        $PK
        LAM=THETA(1)*EXP(ETA(1))
        SHP=THETA(2)
        $DES
        DADT(1)=LAM*SHP*(LAM*T)**(SHP-1)
        $ERROR
        IF (NEWIND.NE.2) OLDCHZ=0
        CHZ=A(1)-OLDCHZ
        OLDCHZ=A(1)
        SUR=EXP(-CHZ)
        IF (DV.EQ.0) Y=SUR
        IF (DV.NE.0) Y=SUR*LAM*SHP*(LAM*TIME)**(SHP-1)
        IF (ICALL.EQ.4) THEN
          CALL RANDOM(2,R)
          DV=0
          IF (R.GT.SUR) DV=1
        ENDIF
        $THETA (0,0.1) 2 FIX
        $OMEGA 0 FIX
        $SIM (1) (2 UNIFORM)
        $EST METHOD=0 LIKE
    """
    problem = load_problem(tmp_path, stream, "1,0,.,3\n1,4,1,0\n1,9,1,0\n1,12,0,0\n2,0,.,3\n2,7,1,0\n2,10,0,0\n")
    _, model, method = problem.prepare_step(problem.specification.estimation_steps[0])
    fit = mo.fit(model, problem.dataset, method=method, threads=1)
    rate = math.sqrt(3 / (12**2 + 10**2))
    assert fit.arrived and fit.values["THETA1"] == pytest.approx(rate, rel=1e-2)
    assert fit.nonmem_objective == pytest.approx(6 - 2 * np.log(2 * rate**2 * np.array([4, 9, 7])).sum(), abs=1e-3)
    assert [(x.kind, x.number) for x in problem.lower_outputs(["DV"], is_simulation=True).draws] == [("RANDOM", 2)]


def test_each_record_has_the_likelihood_of_its_flag(tmp_path):
    code = """M=THETA(1)+X
        IF (DV.GE.THETA(2)) Y=M+2*ERR(1)
        IF (DV.LT.THETA(2)) THEN
        F_FLAG=1
        Y=PHI((5-M)/2)
        ENDIF
        IF (DV.GT.8) THEN
        F_FLAG=2
        Y=M**2
        ENDIF
        IF (M.GT.100) EXIT 1 10"""
    rest = "$THETA 4 5 FIX\n$OMEGA 0 FIX\n$SIGMA 1 FIX\n$EST METHOD=1 LAPLACE"
    problem = load_problem(tmp_path, build_pred_stream(code, rest=rest), RETAINED_DATA)
    normal = ((np.array([5, 6, 7, 8]) - [4, 5, 4, 6]) / 2) ** 2 + math.log(4)
    expected = normal.sum() + 16 - 2 * special.log_ndtr([-1, 0.5]).sum()
    assert evaluate_objective(problem) == pytest.approx(expected)


def test_laplace_without_interaction_keeps_the_variances_at_eta_zero(tmp_path):
    rest = "$THETA 0.1\n$OMEGA 0.3\n$EST METHOD=1 LAPLACE"
    stream = build_stream("ADVAN1", "K=THETA(1) F1=1+ETA(1) S1=30", rest, error="Y=F+F*EPS(1)/5")
    expected = 0
    for times, dv in (([1, 4, 12], [2.1, 2.4, 1.0]), ([2, 8], [3.3, 1.9])):
        typical = 100 / 30 * np.exp(-0.1 * np.array(times))
        covariance = 0.3 * np.outer(typical, typical) + np.diag(typical / 5) ** 2
        expected += -2 * stats.multivariate_normal(typical, covariance).logpdf(dv) - len(dv) * math.log(math.tau)
    assert evaluate_objective(load_problem(tmp_path, stream)) == pytest.approx(expected, abs=1e-6)
    assert len(mo.load_model(tmp_path / "run.mod").dynamics.states) == 1


def test_single_subject_data_take_their_residuals_from_omega(tmp_path):
    stream = build_pred_stream("Y=THETA(1)+ETA(1)", "DV", "$THETA 2\n$OMEGA 4\n$EST")
    problem = load_problem(tmp_path, stream, "1\n2\n6\n")
    assert evaluate_objective(problem) == pytest.approx(17 / 4 + 3 * math.log(4))
    assert problem.parameter_map.omega_labels == {(0, 0): "EPS1_SD"}


def test_level_gives_an_eta_to_each_group(tmp_path):
    stream = build_pred_stream(
        "Y=THETA(1)+ETA(1)+ETA(2)+EPS(1)", rest="$THETA 2\n$OMEGA 1 4\n$SIGMA 1\n$LEVEL X=(2[1])"
    )
    model = load_problem(tmp_path, stream, RETAINED_DATA).model
    assert model.starts["sd(ETA2|X)"] == 2 and model.starts["sd(THETA1)"] == 1


def test_stream_equals_its_python_twin_and_its_saved_fit_reads_other_data(tmp_path):
    @mo.model
    def oral(WT, CL=mo.LogNormal(3, 0.3), V=mo.LogNormal(30, 0.2), KA=mo.Positive(1.2), EPS1_SD=mo.Positive(0.1)):
        f = mo.pk(ka=KA, cl=CL * (WT / 70) ** 0.75, v=V)
        return mo.observe.Normal(f, sd=EPS1_SD * f)

    path = write_stream(tmp_path, ORAL_STREAM)
    fit = mo.evaluate(path, method="fo", check_exact=False, threads=1)
    assert fit.model.parameters == oral.parameters
    fit.save(tmp_path / "fit.mod")
    model = mo.load(tmp_path / "fit.mod").model
    (by_position := tmp_path / "position.csv").write_text("7 0 50 . 35\n7 3 . . 35\n")
    (by_heading := tmp_path / "heading.csv").write_text("ID,WT,TIME,AMT\n7,35,0,50\n7,35,3,0\n")
    expected = mo.predict(oral, by_heading).PRED[0]
    for data in (by_position, by_heading, mo.regimen(50, times=[3], WT=35)):
        assert mo.predict(model, data, threads=1).PRED[0] == pytest.approx(expected)


def test_other_data_that_need_a_retained_value_are_refused(tmp_path):
    code = "IF (WT.EQ.70) Z=THETA(1)\nIF (WT.EQ.55) Z=THETA(2)\nY=Z+EPS(1)"
    model = mo.load_model(write_stream(tmp_path, build_pred_stream(code, "ID TIME AMT DV WT")))
    (other := tmp_path / "other.csv").write_text(ORAL_DATA.replace("2.4,70", "2.4,60"))
    with pytest.raises(mo.DataError, match="needs the previous value of Z"):
        mo.predict(model, other)
    assert mo.predict(tmp_path / "run.mod", other, threads=1).PRED.tolist() == [2, 2, 2, 2, 3, 3, 3]


@pytest.mark.parametrize(("sigma", "is_correlated"), [("1 1", False), ("BLOCK(2) 1 0.5 1", True)])
def test_l2_correlates_only_records_that_share_an_error(tmp_path, sigma, is_correlated):
    stream = build_pred_stream("Y=THETA(1)+X*EPS(1)+(1-X)*EPS(2)", "ID X DV L2", f"$THETA 1\n$SIGMA {sigma}")
    assert bool(load_problem(tmp_path, stream, "1,0,5,1\n1,1,6,1\n").model.correlated_errors) == is_correlated


def test_model_with_an_added_covariate_still_reads_the_data_as_its_stream_does(tmp_path):
    path = write_stream(tmp_path, ORAL_STREAM, ORAL_DATA.replace("DV,WT", "CONC,WEIGHT"))
    model = mo.add_covariates(path, tmp_path / "data.csv", {"V": ["WT"]})
    assert len(model.free) == 7
    with pytest.raises(mo.InputError, match="monro convert"):
        validate_python_source(model)
    np.testing.assert_allclose(mo.predict(model, tmp_path / "data.csv", threads=1).PRED, mo.predict(path).PRED)
