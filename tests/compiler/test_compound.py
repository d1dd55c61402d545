"""Traced complex numbers and arrays, and prepared kernel calls."""

import numpy as np
import pytest

from monro.compiler import FLOATS, ComplexExpr, ExprArray, ModuleBuilder, evaluate_graph, make_symbol
from monro.errors import ModelError

A, B, X = make_symbol("a"), make_symbol("b"), make_symbol("x")
FORMULAS = [
    lambda z, x, v: z * z.conjugate() + x * 2j - (1 + 1j) / z,
    lambda z, x, v: np.exp(1j * x) * z**3 - np.conj(-z) + abs(z),
    lambda z, x, v: (x * v).sum() + np.array([1, 2j, 3]) @ v.conj() + np.exp(v.real)[0] + np.sum(np.abs(v) ** 2),
    lambda z, x, v: np.complex128(2 - 1j) * z + (v / z).imag[1] + np.where(x > 0, z, 1j),
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_traced_complex_numbers_and_arrays_agree_with_numpy(formula):
    traced = formula(ComplexExpr(A, B), X, ExprArray.from_elements([X, ComplexExpr(B, A), 2.0]))
    real, imaginary = evaluate_graph([traced.real, traced.imag], {A: 0.3, B: -1.2, X: 0.7})
    assert real + 1j * imaginary == pytest.approx(formula(0.3 - 1.2j, 0.7, np.array([0.7, -1.2 + 0.3j, 2])))


def test_comparison_of_complex_value_raises_model_error():
    with pytest.raises(ModelError, match="less cannot take a complex value"):
        ComplexExpr(A, B) < 1  # noqa: B015


def test_prepared_call_retains_arrays_and_reads_their_updates():
    module = ModuleBuilder(1)
    f = module.add_function("add", total=FLOATS, step=FLOATS, times=int)
    f.buffers["total"][0] = f.buffers["total"][0] + f.buffers["step"][0] * f.scalars["times"]
    total = np.zeros(1)
    call = module.compile_kernels()["add"].prepare_call(total=total, step=np.array([1.5]), times=2)
    call()
    total[0] *= 10
    call()
    assert total[0] == 33
