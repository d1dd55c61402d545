"""Symbolic cancellation, against the same formulas without the terms that cancel."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monro.compiler import cancel_terms, evaluate_graph, exp, make_symbol

CL, Q, V, WT = SYMBOLS = [make_symbol(name) for name in ("cl", "q", "v", "wt")]
SCALE = (WT / 70) ** 0.75


@pytest.mark.parametrize(
    ("total", "parts", "expected"),
    [
        (-(CL + Q) / V, [Q / V], -CL / V),
        (-CL / V - Q / V, [Q * (1 / V)], -CL / V),
        (-(CL * SCALE + Q * SCALE) / (V * WT), [Q * SCALE / (V * WT)], -CL * SCALE / (V * WT)),
        (-(exp(CL) + 2 * Q + Q * WT) / 1000, [Q / 500, Q * WT / 1000], -exp(CL) / 1000),
        (-Q / V, [Q / V], 0 * V),
    ],
)
@given(st.lists(st.floats(0.1, 10), min_size=4, max_size=4))
def test_large_terms_leave_no_rounding_error(total, parts, expected, values):
    inputs = dict(zip(SYMBOLS, values, strict=True))
    inputs[Q] *= 1e30
    actual, reference = evaluate_graph([cancel_terms(total, parts), expected], inputs)
    assert actual == pytest.approx(reference, rel=1e-14)


@pytest.mark.parametrize("part", [Q, Q / WT, 2 * Q / V, exp(Q) / V])
def test_part_that_is_no_term_gives_none(part):
    assert cancel_terms(-(CL + Q) / V, [part]) is None
