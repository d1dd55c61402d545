import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monro.approximation import (
    Constant,
    Custom,
    Geometric,
    Kesten,
    Power,
    WarmUp,
    convert_to_schedule,
    decode_schedule,
    parse_schedule,
    update_kesten_index,
)
from monro.compiler import evaluate_graph, make_symbol
from monro.errors import InputError

gain_values = st.floats(0.01, 3)
closed_form_schedules = (
    st.builds(Power, gain_values, st.floats(0, 2), st.floats(-0.9, 50))
    | st.builds(Constant, gain_values)
    | st.builds(Geometric, gain_values, st.floats(0.1, 0.99))
)
fixed_schedules = closed_form_schedules | st.builds(WarmUp, st.integers(0, 12), closed_form_schedules, gain_values)
schedules = (
    fixed_schedules
    | st.builds(Kesten, fixed_schedules)
    | st.builds(WarmUp, st.integers(0, 12), st.builds(Kesten, fixed_schedules))
)


@pytest.mark.parametrize(
    ("schedule", "gains"),
    [
        (Power(2, 1, 1), [1, 2 / 3, 1 / 2, 2 / 5]),
        (Constant(0.3), [0.3] * 4),
        (Geometric(), [1 / 2, 1 / 4, 1 / 8, 1 / 16]),
        (WarmUp(2, Power(1, 1), 0.8), [0.8, 0.8, 1, 1 / 2]),
        (WarmUp(1, lambda n: 1 / n), [1, 1, 1 / 2, 1 / 3]),
    ],
)
def test_gains_match_their_formulas(schedule, gains):
    assert schedule.compute_gains(4) == pytest.approx(gains)
    assert schedule(4) == pytest.approx(gains[-1])


@given(fixed_schedules, st.integers(0, 30))
def test_stepper_matches_gains_computed_in_chunks(schedule, split):
    stepper = schedule.start()
    chunks = [*schedule.compute_gains(split), *schedule.compute_gains(30 - split, first_step=split + 1)]
    assert [stepper.next() for _ in range(30)] == pytest.approx(chunks, rel=1e-14)


@given(schedules, st.integers(0, 30))
def test_resumed_stepper_matches_an_uninterrupted_stepper(schedule, split):
    directions = np.random.default_rng(0).normal(size=(30, 2))
    uninterrupted, paused = schedule.start(), schedule.start()
    before = [paused.next(direction) for direction in directions[:split]]
    stored, state = json.loads(json.dumps([schedule.to_dict(), paused.get_state()]))
    assert decode_schedule(stored) == schedule == pickle.loads(pickle.dumps(schedule))
    resumed = decode_schedule(stored).start(state)
    assert before + [resumed.next(direction) for direction in directions[split:]] == [
        uninterrupted.next(direction) for direction in directions
    ]


def test_kesten_advances_only_after_a_reversal():
    stepper = Kesten(Power(1, 1)).start()
    assert [stepper.next(direction) for direction in (5, 3, -1, -1, 2, -2, 0, 1)] == [
        1,
        1,
        1,
        1 / 2,
        1 / 2,
        1 / 3,
        1 / 4,
        1 / 4,
    ]
    with pytest.raises(InputError, match="depend on the run"):
        Kesten().compute_gains(3)


@pytest.mark.parametrize("is_warming_up", [False, True])
def test_kesten_update_is_equal_for_numbers_arrays_and_expressions(is_warming_up):
    inner_products = np.array([-2.0, 0.0, 3.0, np.nan])
    expected = [6, 6, 6, 6] if is_warming_up else [6, 5, 5, 5]
    assert [update_kesten_index(5, value, is_warming_up) for value in inner_products.tolist()] == expected
    assert update_kesten_index(np.full(4, 5), inner_products, is_warming_up).tolist() == expected
    index, inner_product = make_symbol("index"), make_symbol("inner_product")
    traced = update_kesten_index(index, inner_product, is_warming_up)
    (actual,) = evaluate_graph([traced], {index: np.full(4, 5.0), inner_product: inner_products})
    assert actual.tolist() == expected


def test_kesten_copies_a_reused_direction_array():
    stepper, direction = Kesten(Power(1, 1)).start(), np.ones(2)
    for _ in range(4):
        direction *= -1
        gain = stepper.next(direction)
    assert gain == 1 / 3


def test_custom_schedule_has_unknown_limits_and_is_stored_without_code():
    schedule = convert_to_schedule(lambda n: 1 / n)
    assert (schedule.sum_diverges, schedule.squares_converge, WarmUp(3, schedule).sum_diverges) == (None, None, None)
    assert schedule.consequence.startswith("Unknown")
    with pytest.raises(InputError, match="holds no code"):
        decode_schedule(schedule.to_dict()).start().next()


@pytest.mark.parametrize("invalid_gain", [-0.5, float("nan"), float("inf"), None, "0.1", [0.1]])
def test_invalid_gain_error_names_the_step(invalid_gain):
    schedule = WarmUp(2, Custom(lambda n: invalid_gain if n == 3 else 0.1))
    stepper = schedule.start()
    for action in (lambda: schedule.compute_gains(9), lambda: [stepper.next() for _ in range(9)]):
        with pytest.raises(InputError) as raised:
            action()
        assert f"step {5 if isinstance(invalid_gain, float) else 3} is {invalid_gain!r}" in str(raised.value)


def test_stepper_rejects_a_gain_above_its_maximum():
    with pytest.raises(InputError, match=r"step 1 is 2\.0.*between 0 and 1"):
        Power(2).start(at_most=1).next()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Constant(-0.1), "step 1 on, is -0.1"),
        (lambda: Constant(float("nan")), "is nan"),
        (lambda: Power(scale=-1), "scale is -1"),
        (lambda: Power(exponent=-0.7), "exponent is -0.7"),
        (lambda: Power(offset=-1), "offset is -1"),
        (lambda: Geometric(ratio=1), "ratio is 1"),
        (lambda: WarmUp(2.5, Power()), "length is 2.5"),
        (lambda: Kesten(Kesten()), "adaptive"),
        (lambda: convert_to_schedule(Power), "call it"),
        (lambda: convert_to_schedule([1, 2]), "not a gain"),
        (lambda: decode_schedule({"kind": "os.system"}), "not a stored"),
        (lambda: parse_schedule("power:1,2,3,4"), "Cannot read"),
        (lambda: parse_schedule("powr"), "Cannot read"),
    ],
)
def test_invalid_schedule_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("text", "schedule"),
    [
        ("power:1,0.7,0", Power()),
        (" Power: 2, 1", Power(2, 1)),
        ("0.1", Constant(0.1)),
        ("geometric:1,0.5", Geometric()),
        ("warmup:5,0.5:kesten:constant:0.1", WarmUp(5, Kesten(Constant(0.1)), 0.5)),
    ],
)
def test_parse_schedule_reads_every_kind(text, schedule):
    assert parse_schedule(text) == schedule


def test_review_merges_ranges_across_chunks_and_handles_complex_eigenvalues():
    assert Power(150_000.5, 1).review(200_000).overshooting == (range(1, 150_001),)
    assert "2, 4, 6, 8 and 6 more" in str(Custom(lambda n: 0.1 if n % 2 else 1.5).review(20))
    review = Constant(0.5).review(3, [[1, 3], [-3, 1]])
    assert (review.overshooting, review.amplifying, review.unstable) == ((), (range(1, 4),), (range(1, 4),))


def test_import_loads_no_heavy_dependency():
    code = "import sys, monro.approximation, monro.report.gains; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"scipy", "pandas", "matplotlib", "llvmlite"} & set(loaded)
