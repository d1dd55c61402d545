"""Each rule against a reference implementation, on histories with delayed and missing outcomes."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from monro.allocation import DBCD, ERADE, Design, DropTheLoser, PermutedBlocks, StepSize, Target, Thompson, Urn, paths
from monro.allocation.history import TrialHistory
from monro.allocation.targets import apply_floor
from monro.allocation.thompson import integrate_best_probabilities
from monro.approximation import Constant, Geometric, Kesten, Power, WarmUp
from monro.compiler import make_constant
from monro.errors import InputError


def simulate_history(design, seed=0):
    """Yield, for each patient, the probabilities, the arm sizes and the (arm, outcome) pairs observed so far."""
    rng, history, arms, observed, pending = np.random.default_rng(seed), TrialHistory(design), [], [], []
    history.uniform_draws[:] = rng.random(history.uniform_draws.shape)
    for patient in range(design.patients):
        arm = int(history.draw_arms(patient + 1)[-1])
        yield history.probabilities[patient].copy(), np.bincount(arms, minlength=design.arm_count), list(observed)
        history.add_assignment(arm)
        arms.append(arm)
        outcome = float(rng.random() < 0.7 - 0.15 * arm) if design.is_binary else 1e6 + rng.normal(arm / 3, 1 + arm)
        pending.append((patient, outcome))
        for observed_index, outcome in [pending.pop(rng.integers(len(pending))) for _ in pending[: rng.integers(3)]]:
            history.add_outcome(observed_index, outcome)
            observed.append((arms[observed_index], outcome))


def split_by_arm(observed, arm_count):
    return [np.array([y for arm, y in observed if arm == k]) for k in range(arm_count)]


def estimate_rates(observed, arm_count):
    return np.array([(y.sum() + 0.5) / (y.size + 1) for y in split_by_arm(observed, arm_count)])


def normalise_weights(weights):
    return weights / np.sum(weights)


TARGETS = [
    ("rsihr", np.sqrt),
    ("neyman", lambda p: np.sqrt(p * (1 - p))),
    ("urn", lambda p: 1 / (1 - p)),
    ("fixed:3,2,1", lambda p: np.array([3, 2, 1])),
]


@pytest.mark.parametrize(("target", "weights"), TARGETS)
def test_dbcd_matches_formula_after_burn_in(target, weights):
    for probabilities, sizes, observed in simulate_history(Design(DBCD(target, exponent=1.5), 40, 3, burn_in=2)):
        proportions = normalise_weights(weights(estimate_rates(observed, 3)))
        expected = 2 - sizes if sizes.sum() < 6 else proportions * (proportions / sizes) ** 1.5
        np.testing.assert_allclose(probabilities, normalise_weights(expected), atol=1e-13)


def test_dbcd_with_target_function_assigns_empty_arms_first():
    def compute_weights(p):
        return np.clip(np.where(p > 0.9 * p.mean(), p**2, np.sqrt(p)), 0.3, 1) / p.max()

    for probabilities, sizes, observed in simulate_history(Design(DBCD(compute_weights), 40, 3, burn_in=0)):
        proportions = normalise_weights(compute_weights(estimate_rates(observed, 3)))
        np.testing.assert_allclose(
            probabilities, normalise_weights(proportions**3 / sizes**2 if sizes.all() else sizes == 0), atol=1e-13
        )


def test_erade_matches_formula_for_three_arms():
    for probabilities, sizes, observed in simulate_history(Design(ERADE("urn", alpha=0.3), 60, 3, burn_in=0)):
        proportions = normalise_weights(1 / (1 - estimate_rates(observed, 3)))
        excess = np.round(sizes - proportions * sizes.sum(), 9)
        expected = np.where(excess > 0, 0.3 * proportions, proportions)
        expected[excess < 0] += (1 - expected.sum()) / max((excess < 0).sum(), 1)
        np.testing.assert_allclose(probabilities, expected, atol=1e-13)


def test_normal_neyman_target_is_accurate_with_large_offset():
    for probabilities, _, observed in simulate_history(Design(DBCD(exponent=0), 50, outcome="normal", burn_in=1)):
        groups = split_by_arm(observed, 2)
        if min(map(len, groups)) > 1:
            np.testing.assert_allclose(probabilities, normalise_weights([y.std(ddof=1) for y in groups]), rtol=1e-7)
    assert probabilities[1] > 0.55


@pytest.mark.parametrize("urn_type", ["wei", "estimates", "table"])
def test_urn_probabilities_match_ball_counts(urn_type):
    table = np.array([[0.2, 0.8, 0], [0.5, 0, 0.5], [0.1, 0.3, 0.6]])
    rule = {
        "wei": Urn(2),
        "estimates": Urn(2, failure="estimates"),
        "table": Urn(2, table.T / table.sum(0)[:, None], table),
    }
    for probabilities, _, observed in simulate_history(Design(rule[urn_type], 40, 3)):
        balls = np.full(3, 2.0)
        for i, (arm, y) in enumerate(observed):
            indicators = np.eye(3)[arm]
            if urn_type == "table":
                balls += normalise_weights(table[:, arm]) if y else table[arm]
            else:
                balls += (
                    indicators
                    if y
                    else normalise_weights(
                        (1 - indicators) * (estimate_rates(observed[:i], 3) if urn_type == "estimates" else 1)
                    )
                )
        np.testing.assert_allclose(probabilities, normalise_weights(balls), atol=1e-13)


@pytest.mark.parametrize(
    "gain",
    [Power(1, 0.7, 2), Constant(0.2), Geometric(), WarmUp(5, Kesten(Power(1, 1, 1)), 0.4), lambda n: 1 / (3 + n % 4)],
    ids=["power", "constant", "geometric", "kesten", "function"],
)
@pytest.mark.parametrize("target", [None, "rsihr"])
def test_step_size_matches_schedule_stepper_after_round_trip(gain, target):
    design = Design(StepSize(gain, target), 40, 3, burn_in=0)
    stepper, expected, applied_count = design.rule.gain.start(), np.full(3, 1 / 3), 0
    for probabilities, _, observed in simulate_history(Design.from_dict(json.loads(json.dumps(design.to_dict())))):
        for i, (arm, y) in enumerate(observed[applied_count:], applied_count + 1):
            indicators = np.eye(3)[arm]
            step_target = (
                normalise_weights(np.sqrt(estimate_rates(observed[:i], 3)))
                if target
                else indicators
                if y
                else (1 - indicators) / 2
            )
            expected = expected + stepper.next(step_target - expected) * (step_target - expected)
        applied_count = len(observed)
        np.testing.assert_allclose(probabilities, expected, atol=1e-13)


def integrate_reference_probabilities(distributions, low, high):
    x = np.linspace(low, high, 4001)
    cdfs = np.array([distribution.cdf(x) for distribution in distributions])
    return np.array(
        [
            integrate.simpson(distribution.pdf(x) * np.delete(cdfs, k, 0).prod(0), x=x)
            for k, distribution in enumerate(distributions)
        ]
    )


@pytest.mark.parametrize(("arms", "power"), [(2, "thall-wathen"), (4, 1)])
def test_thompson_matches_quadrature(arms, power):
    for probabilities, sizes, observed in list(simulate_history(Design(Thompson(0, power), 150, arms)))[::49]:
        best = integrate_reference_probabilities(
            [stats.beta(1 + y.sum(), 1 + y.size - y.sum()) for y in split_by_arm(observed, arms)], 0, 1
        )
        np.testing.assert_allclose(
            probabilities, normalise_weights(best ** (1 if power == 1 else sizes.sum() / 300)), atol=1e-8
        )


@pytest.mark.parametrize("arms", [2, 3])
def test_thompson_matches_quadrature_for_normal_outcomes(arms):
    *_, (probabilities, _, observed) = simulate_history(Design(Thompson(0), 60, arms, "normal", burn_in=10))
    distributions = [stats.norm(y.mean() - 1e6, stats.sem(y)) for y in split_by_arm(observed, arms)]
    np.testing.assert_allclose(probabilities, integrate_reference_probabilities(distributions, -8, 8), atol=1e-4)


@pytest.mark.parametrize("arms", [3, 6])
@pytest.mark.parametrize("sd_ratio", [1, 10, 100])
def test_best_probabilities_are_accurate_for_unequal_sds(arms, sd_ratio):
    rng, grid = np.random.default_rng([arms, sd_ratio]), np.linspace(-7, 7, 20_001)[:, None]
    for _ in range(5):
        sds = sd_ratio ** rng.random(arms)
        means = sds * rng.standard_normal(arms)
        actual = [
            expression.data
            for expression in integrate_best_probabilities([*map(make_constant, means)], [*map(make_constant, sds)])
        ]
        for k in range(arms):
            others_cdf = np.delete(stats.norm.cdf(means[k] + sds[k] * grid, means, sds), k, axis=1).prod(axis=1)
            assert actual[k] == pytest.approx(np.average(others_cdf, weights=stats.norm.pdf(grid[:, 0])), abs=1e-3)


def test_permuted_blocks_balance_after_every_block():
    for _, sizes, _ in simulate_history(Design(PermutedBlocks(6), 40, 3, burn_in=1)):
        assert np.ptp(sizes) <= (2 if sizes.sum() % 6 != 3 else 0)


def test_drop_the_loser_matches_explicit_urn_simulation():
    rng, proportions = np.random.default_rng(3), []
    for _ in range(1500):
        urn, first_arm_size = [0, 1, "immigration"], 0
        for _ in range(20):
            while (ball := urn[int(rng.random() * len(urn))]) == "immigration":
                urn += [0, 1]
            first_arm_size += ball == 0
            if rng.random() >= (0.9, 0.2)[ball]:
                urn.remove(ball)
        proportions.append(first_arm_size / 20)
    simulated = paths(Design(DropTheLoser(), 20), [0.9, 0.2], 20000).shares[:, -1, 0]
    assert abs(simulated.mean() - np.mean(proportions)) < 4 * stats.sem(proportions) < 0.01
    assert simulated.std() == pytest.approx(np.std(proportions), rel=0.07)


@given(st.lists(st.tuples(st.floats(1e-6, 1), st.floats(0.01, 1)), min_size=2, max_size=6), st.floats(0.01, 0.99))
def test_floor_is_respected_and_preserves_other_ratios(pairs, floor_sum):
    proportions, floor = map(normalise_weights, np.transpose(pairs))
    floor *= floor_sum
    actual = np.array([x.data for x in apply_floor([make_constant(x) for x in proportions], floor)])
    assert actual.sum() == pytest.approx(1) and (actual >= floor - 1e-12).all()
    np.testing.assert_allclose(actual, np.maximum(floor, proportions * (actual / proportions).min()), rtol=1e-9)


@pytest.mark.parametrize(
    ("action", "expected_message"),
    [
        (lambda: Design("dbcd", 30, burn_in=16), "takes 32 patients"),
        (lambda: Design("dbdc", 30), "no rule 'dbdc'"),
        (lambda: Design("erade:alpha=1", 30), "alpha"),
        (lambda: Design("erade:beta=1", 30), "no setting 'beta'"),
        (lambda: Design("dbcd", 10**9), "100,000"),
        (lambda: Design("dbcd", 30, ["a", "A"]), "different names"),
        (lambda: Design("rpw", 30, outcome="normal"), "needs binary"),
        (lambda: Design(DBCD("urn"), 30, outcome="normal"), "for binary"),
        (lambda: Design(DBCD(Target(floor=0.4)), 30, 3), "below 0.333"),
        (lambda: Design(DBCD([1, 2]), 30, 3), "2 weights"),
        (lambda: Design(DBCD(lambda p: p[0]), 30), "must return 2"),
        (lambda: Design(DBCD(lambda p: [1, 2] if p[0] > p[1] else [2, 1]), 30), "cannot branch"),
        (lambda: Design(StepSize(Power(3, 1)), 30), "step 1 is 3"),
        (lambda: Design(PermutedBlocks(5), 30), "multiple of 2"),
        (lambda: Design("thompson", 30, 7), "at most 6"),
        (lambda: Urn(failure=[[0, 2], [1, 0]]), "adding up to 1"),
        (lambda: DBCD(exponent=math.nan), "exponent"),
    ],
)
def test_invalid_design_raises_input_error(action, expected_message):
    with pytest.raises(InputError, match=expected_message):
        action()
