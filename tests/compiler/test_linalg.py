"""Compiled Cholesky factorisation and triangular solves against NumPy, and reachability against SciPy."""

import numpy as np
import pytest
from scipy.sparse.csgraph import shortest_path

from monro.compiler import FLOATS, ModuleBuilder, compute_reachability, maximum
from monro.compiler.linalg import emit_cholesky, emit_cholesky_solve, emit_forward_substitution

SIZE, LANE_COUNT = 5, 4


@pytest.mark.parametrize("inverse_diagonal", [False, True])
@pytest.mark.parametrize("unrolled", [False, True])
@pytest.mark.parametrize(("matrix_count", "vector_count"), [(1, 1), (1, LANE_COUNT), (LANE_COUNT, LANE_COUNT)])
def test_factor_and_solutions_match_numpy(matrix_count, vector_count, unrolled, inverse_diagonal):
    module = ModuleBuilder(LANE_COUNT)
    f = module.add_function("solve", size=int, **dict.fromkeys(("matrix", "factor", "x", "whitened", "norm"), FLOATS))
    matrix, factor = (f.buffers[name].lanes if matrix_count > 1 else f.buffers[name] for name in ("matrix", "factor"))
    x, whitened, norm = (
        f.buffers[name].lanes if vector_count > 1 else f.buffers[name] for name in ("x", "whitened", "norm")
    )
    size = SIZE if unrolled else f.scalars["size"]
    options = {"unrolled": unrolled, "inverse_diagonal": inverse_diagonal}
    emit_cholesky(f, matrix, factor, size, **options)
    norm[0] = emit_forward_substitution(f, factor, whitened, size, right_hand_side=lambda i: x[i], **options)
    emit_cholesky_solve(f, factor, x, size, **options)

    rng = np.random.default_rng(1)
    samples = rng.normal(size=(matrix_count, SIZE, 2 * SIZE))
    matrices, vectors = samples @ samples.transpose(0, 2, 1), rng.normal(size=(vector_count, SIZE, 1))
    arrays = {
        "matrix": np.tril(matrices).transpose(1, 2, 0).copy(),
        "factor": np.zeros((SIZE, SIZE, matrix_count)),
        "x": vectors[..., 0].T.copy(),
        "whitened": np.zeros((SIZE, vector_count)),
        "norm": np.zeros(vector_count),
    }
    module.compile_kernels()["solve"](size=SIZE, **arrays)

    expected_factors = np.linalg.cholesky(matrices)
    expected_whitened = np.linalg.solve(expected_factors, vectors)[..., 0]
    if inverse_diagonal:
        expected_factors[:, range(SIZE), range(SIZE)] **= -1
    np.testing.assert_allclose(arrays["factor"].transpose(2, 0, 1), expected_factors, rtol=1e-11)
    np.testing.assert_allclose(arrays["whitened"].T, expected_whitened, rtol=1e-11)
    np.testing.assert_allclose(arrays["norm"], (expected_whitened**2).sum(axis=1), rtol=1e-11)
    np.testing.assert_allclose(arrays["x"].T, np.linalg.solve(matrices, vectors)[..., 0], rtol=1e-11)


def test_selected_pivot_regularises_singular_matrix_given_as_function():
    def select_pivot(index, pivot, diagonal_entry):
        return maximum(pivot, diagonal_entry / 16)

    module = ModuleBuilder(1)
    f = module.add_function("factorise", vector=FLOATS, factor=FLOATS)
    vector = f.buffers["vector"]
    emit_cholesky(f, lambda i, j: vector[i] * vector[j], f.buffers["factor"], 2, select_pivot=select_pivot)
    factor = np.zeros((2, 2))
    module.compile_kernels()["factorise"](vector=np.array([2.0, 8.0]), factor=factor)
    assert factor.tolist() == [[2, 0], [8, 2]]


@pytest.mark.parametrize("seed", range(5))
def test_reachability_matches_shortest_paths(seed):
    adjacency = np.random.default_rng(seed).random((12, 12)) < 0.12
    original = adjacency.copy()
    expected = np.isfinite(shortest_path(adjacency))
    np.testing.assert_array_equal(compute_reachability(adjacency, reflexive=True), expected)
    np.testing.assert_array_equal(compute_reachability(adjacency), adjacency @ expected)
    np.testing.assert_array_equal(adjacency, original)
