import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monro.allocation import DBCD, ERADE, Design, Scenario, StepSize, Target, paths, share_moments, theory
from monro.allocation.characteristics import EvaluationMethod
from monro.allocation.evaluation import DesignEvaluator
from monro.approximation import Geometric, Kesten, Power, Regime

RATE_STRATEGY = st.floats(0.05, 0.95)


def compute_theory(rule, rates):
    return theory(Design(rule, 100, len(rates)), rates)


@settings(max_examples=15)
@given(RATE_STRATEGY, RATE_STRATEGY)
def test_two_arm_limits_match_closed_forms(p1, p2):
    q1, q2, drift = 1 - p1, 1 - p2, 2 - p1 - p2
    multinomial, urn_bound = q1 * q2 / drift**2, q1 * q2 * (p1 + p2) / drift**3
    rsihr_bound = (q1 * p2**1.5 + q2 * p1**1.5) / (4 * (p1 * p2) ** 0.5 * (p1**0.5 + p2**0.5) ** 3)
    cases = [
        (ERADE("rsihr"), rsihr_bound),
        (DBCD("urn", 3), multinomial / 7 + 8 * urn_bound / 7),
        ("drop-the-loser", urn_bound),
        (StepSize(), urn_bound + multinomial / drift**2),
        (StepSize(Power(6, 1, 6)), urn_bound + 12 * multinomial / (drift * (12 * drift - 1))),
        (StepSize(target="urn"), multinomial + 2 * urn_bound),
    ]
    if drift > 0.51:
        cases.append(("rpw", q1 * q2 * (5 - 2 * drift) / ((2 * drift - 1) * drift**2)))
    for rule, variance in cases:
        assert compute_theory(rule, [p1, p2]).variance == pytest.approx([variance] * 2, rel=1e-9)
    result = compute_theory(StepSize(), [p1, p2])
    assert [result.target[0], result.drift, result.lower_bound[0]] == pytest.approx([q2 / drift, drift, urn_bound])
    assert result.chances_rate.covariance[0, 0] == pytest.approx(multinomial / (2 * drift))


def test_play_the_winner_limits_in_critical_and_weak_regimes():
    critical, weak = compute_theory("rpw", [0.8, 0.7]), compute_theory("rpw", [0.9, 0.8])
    assert (critical.regime, weak.regime) == (Regime.CRITICAL, Regime.WEAK)
    assert "at or below 1/2" in critical.warnings[0] and "c = 0.3 " in weak.warnings[0]
    assert critical.variance[0] == pytest.approx(4 * 0.6 * 0.4) and weak.rate.exponent == pytest.approx(0.6)
    sizes = np.array([10**6, 10**7])
    scaled_variances = share_moments("rpw", [0.9, 0.8], sizes)[1][:, 0, 0] * sizes**0.6
    # The distance to the limit decreases as n^-0.4.
    assert weak.variance[0] - scaled_variances[1] == pytest.approx(
        (weak.variance[0] - scaled_variances[0]) * 10**-0.4, rel=0.02
    )
    assert not compute_theory("rpw", [0.7, 0.5]).warnings


def test_boundary_targets_and_missing_limits_give_warnings():
    assert "on the boundary" in compute_theory(DBCD(Target("urn", 0.3)), [0.9, 0.3]).warnings[0]
    assert "on the boundary" in compute_theory("thompson", [0.6, 0.3]).warnings[0]
    assert "finite sum" in compute_theory(StepSize(Geometric()), [0.6, 0.3]).warnings[0]
    for rule, rates in [("rpw", [1, 0.5]), ("rpw", [1, 1]), ("dbcd", [0, 0.5]), ("thompson", [0.5, 0.5])]:
        result = compute_theory(rule, rates)
        assert result.variance is None and result.warnings and "Warning" in str(result)


@pytest.mark.parametrize(
    ("rule", "scenario"),
    [
        (DBCD("neyman"), Scenario(means=[0, 0, 1], sds=[1, 2, 1.5])),
        (ERADE(lambda p: p**2 + 0.1), Scenario([0.7, 0.5], delay=3, missing=0.3)),
        ("rpw", Scenario([0.4, 0.2], missing=0.4)),
        ("bhs", Scenario([0.3, 0.25, 0.25])),
        ("drop-the-loser", Scenario([0.9, 0.7], missing=0.3)),
        (StepSize(0.5), Scenario([0.7, 0.2], missing=0.5)),
        (StepSize(Kesten(Power(1, 1, 2))), Scenario([0.6, 0.3])),
        (StepSize(Power(3, 1, 3), "rsihr"), Scenario([0.7, 0.5])),
    ],
    ids=lambda value: str(value).split()[0],
)
def test_limits_without_closed_form_match_simulation(rule, scenario):
    design = Design(rule, 1200, scenario.arm_count, "binary" if scenario.is_binary else "normal")
    result, simulated = (
        theory(design, scenario),
        DesignEvaluator(design, scenario, EvaluationMethod(5000)).compute_metrics(),
    )
    np.testing.assert_allclose(simulated.share, result.target, atol=0.004)
    np.testing.assert_allclose(simulated.share_sd, result.share_sd(1200), rtol=0.04)


def test_log_log_slopes_match_convergence_rates():
    trials = paths(Design(StepSize(Power(1, 0.6, 2)), 3000), [0.7, 0.5], 2000)
    proportions, probabilities = trials.study(), trials.study(chances=True)
    assert (abs(proportions.error - proportions.exact) < 4 * proportions.mc_error).all()
    assert proportions.slope == pytest.approx(-0.5, abs=0.03) and probabilities.slope == pytest.approx(-0.3, abs=0.03)
    assert 0.005 < np.ptp(proportions.slope_interval) < 0.08


def test_limits_match_reference_values(shared_directory):
    reference = json.loads((shared_directory / "reference/values.json").read_text())["allocation_limits"]
    rule_factories = {
        "plug-in": lambda t: DBCD(t, 0),
        "DBCD2": DBCD,
        "ERADE.5": ERADE,
        "smoothed.7": lambda t: StepSize(target=t),
    }
    for row in reference["coins"]["rows"]:
        result = compute_theory(rule_factories[row["rule"]](row["target"]), [0.7, 0.5])
        assert [result.target[0], result.lower_bound[0], result.variance[0]] == pytest.approx(
            [row["rho"], row["B"], row["theory"]]
        )
    for row in reference["step_size_and_rpw"]["rows"]:
        rule = StepSize(Power(row["a"], row["g"], row["k0"]))
        result, (means, covariances) = compute_theory(rule, row["p"]), share_moments(rule, row["p"], [200, 4000, 10**6])
        assert [means[0, 0], covariances[0, 0, 0] ** 0.5] == pytest.approx([row["mean200"], row["sd200"]])
        scaled_variances = [
            covariances[i, 0, 0] * result.variance[0] / result.share_sd(n)[0] ** 2 for i, n in ((1, 4000), (2, 10**6))
        ]
        assert scaled_variances == pytest.approx([row["exact"], row["exact1e6"]])
        assert row["theory"] is None or result.variance[0] == pytest.approx(row["theory"])
    three_arms = reference["three_arms"]
    for row, rule in zip(three_arms["rows"], (DBCD("urn"), ERADE("urn"), "wei", "bhs"), strict=True):
        result = compute_theory(rule, three_arms["p"])
        assert result.target == pytest.approx(row["limit"])
        assert row["theory"] is None or result.variance == pytest.approx(row["theory"])
    assert 3000 * np.diag(share_moments("wei", three_arms["p"], [3000])[1][0]) == pytest.approx(
        three_arms["wei_exact_n3000"]
    )
    for rule, row in reference["normal_neyman_sd_2_1"].items():
        result = theory(Design(rule, 100, outcome="normal"), Scenario(means=[0, 0], sds=[2, 1]))
        assert result.variance[0] == pytest.approx(row["theory"])
