"""Which conditions make a parameter's whole range subject to a scan."""

import pytest

import monro as mo
from monro.population.problem.discontinuities import find_discontinuous_parameters


@pytest.mark.parametrize(
    ("transform", "is_discontinuous"),
    [
        (lambda x: mo.where(x < 1e-16, 1e-16, x), False),
        (lambda x: mo.where(x <= 0, 1e-4, x), False),
        (lambda x: mo.where(x == 0, 1, x), False),
        (lambda x: mo.where(x > 0, mo.log(x), 0), False),
        (lambda x: mo.where(x < 0, 5, x), True),
        (lambda x: mo.where(x > 2, mo.log(x), 0), True),
        (lambda x: mo.where(x < 0, 0, x) + (x < 0), True),
        (lambda x: x + (mo.floor(x) == 1), True),
    ],
)
def test_only_a_guard_is_no_discontinuity(transform, is_discontinuous):
    @mo.model
    def model(TIME, cutoff=mo.Real(1)):
        return transform(TIME - cutoff)

    assert find_discontinuous_parameters(model, [0]) == ([0] * is_discontinuous, [])
