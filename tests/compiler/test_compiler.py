"""The expression graph, code generation and the thread pool."""

import doctest
import json
import math
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lanes import map_lanes
from scipy import special, stats

from monro import compiler
from monro.errors import ModelError

X, Y = compiler.make_symbol("x"), compiler.make_symbol("y")
UNARY = [np.sin, np.cos, np.tanh, special.expit, special.log_ndtr, operator.neg, lambda x: np.log1p(x * x)]
UNARY += [lambda x: np.sqrt(1 + x**2), lambda x: np.exp(-x * x), lambda x: special.gammaln(1 + x * x)]
BINARY = [operator.add, operator.sub, operator.mul, np.logaddexp, lambda a, b: a / (1 + b * b)]
BINARY += [lambda a, b: (1 + a * a) ** np.sin(b), lambda a, b: np.where(a > 0, a * a * b, 0 * b)]
FORMULAS = st.recursive(
    st.sampled_from([lambda x, y: x, lambda x, y: y, lambda x, y: 0.7 + 0 * x]),
    lambda inner: (
        st.builds(lambda f, a: lambda x, y: f(a(x, y)), st.sampled_from(UNARY), inner)
        | st.builds(lambda f, a, b: lambda x, y: f(a(x, y), b(x, y)), st.sampled_from(BINARY), inner, inner)
    ),
    max_leaves=6,
)
POINTS = np.random.default_rng(0).normal(size=(2, 40))


def test_aligned_buffer_starts_at_next_64_byte_boundary():
    module = compiler.ModuleBuilder(4)
    module.add_function("mark", memory=compiler.FLOATS).buffers["memory"].advance_to_cache_line()[0] = 1.0
    for offset in range(8):
        memory = np.zeros(16)[offset:]
        module.compile_kernels()["mark"](memory=memory)
        assert np.flatnonzero(memory).tolist() == [-memory.ctypes.data % 64 // 8]


def test_long_basic_block_is_split_and_keeps_its_result():
    module, shifts = compiler.ModuleBuilder(1), np.arange(1800) / 7
    f = module.add_function("iterate", values=compiler.FLOATS)
    value, expected = f.buffers["values"][0], 0.3
    for shift in shifts.tolist():
        value, expected = abs(value * 0.5 - shift), abs(expected * 0.5 - shift)
    f.buffers["values"][0], values = value, np.array([0.3])
    module.compile_kernels()["iterate"](values=values)
    assert values[0] == pytest.approx(expected, rel=1e-14)
    units = module.render_units()
    assert units[-1].count("callbr") == 10
    for target in (("x86_64-pc-windows-msvc", "x86-64-v3"), ("arm64-apple-darwin", "apple-m1")):
        assert "iterate" in compiler.compile_to_assembly(units, compiler.CompileTarget(*target))


def test_package_docstring_example_runs():
    assert doctest.testmod(compiler) == (0, 9)


@given(FORMULAS)
def test_compiled_formulas_and_derivatives_match_numpy(formula):
    x, y = POINTS
    traced = formula(X, Y)
    value, derivative = map_lanes([traced, *compiler.compute_derivatives([traced], X)], {X: x, Y: y}, lane_count=4)
    np.testing.assert_allclose(value, formula(x, y), rtol=1e-11, atol=1e-12)
    np.testing.assert_allclose(derivative, (formula(x + 1e-6, y) - formula(x - 1e-6, y)) / 2e-6, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(compiler.evaluate_graph([traced], {X: x, Y: y})[0], value, rtol=1e-11, atol=1e-12)


@given(FORMULAS)
def test_encoded_graph_decodes_to_identical_nodes(formula):
    traced = compiler.where(math.inf < X, math.nan, formula(X, Y))
    rows, (root,) = json.loads(json.dumps(compiler.encode_graph([traced]), allow_nan=False))
    assert compiler.decode_graph(rows)[root] is traced


def test_minimum_and_maximum_propagate_nan():
    x, y = np.array([[1, 2, np.nan, 0], [2, 1, 0, np.nan]])
    actual = map_lanes([compiler.minimum(X, Y), compiler.maximum(X, Y), compiler.maximum(1.5, X)], {X: x, Y: y})
    np.testing.assert_array_equal(actual, [np.minimum(x, y), np.maximum(x, y), np.maximum(1.5, x)])


def test_branching_and_math_module_raise_errors_with_remedy():
    with pytest.raises(ModelError, match=r"mo\.where"):
        max(X, 0)
    with pytest.raises(ModelError, match=r"np\.exp"):
        math.exp(X)


@pytest.mark.parametrize("formula", [lambda: X ^ 2, lambda: 10 ^ X, lambda: (X / 70) ^ Y, lambda: np.int64(2) ^ X])
def test_caret_on_floats_raises_model_error(formula):
    with pytest.raises(ModelError, match=r"Write \*\*"):
        formula()


@pytest.mark.parametrize("lane_count", [1, 8, 32])
def test_reductions_gathers_and_calls_match_numpy(lane_count):
    module = compiler.ModuleBuilder(lane_count)
    inner = module.add_function("reduce", x=compiler.FLOATS, out=compiler.FLOATS)
    x = inner.buffers["x"].lanes[0]
    for i, value in enumerate(
        [
            compiler.lane_sum(x),
            compiler.lane_min(x),
            compiler.lane_max(x),
            compiler.lane_any(x > 1),
            compiler.extract_lane(x, lane_count - 1),
        ]
    ):
        inner.buffers["out"][i] = value
    f = module.add_function("outer", table=compiler.INTS, out=compiler.FLOATS)
    values, order = f.buffers["table"].load_buffer(0), f.buffers["table"].load_buffer(1, "int")
    f.call_function(inner, x=values, out=f.buffers["out"])
    (f.buffers["out"] + 5)[lane_count - 1 - compiler.LANE_INDEX] = values[order.lanes[0]]
    rng = np.random.default_rng(lane_count)
    x, order, out = rng.normal(size=lane_count), rng.permutation(lane_count), np.zeros(5 + lane_count)
    module.compile_kernels()["outer"](table=compiler.PointerTable([x, order]), out=out)
    np.testing.assert_allclose(out, [x.sum(), x.min(), x.max(), (x > 1).any(), x[-1], *x[order][::-1]], rtol=1e-13)


def test_lanes_finish_loop_after_different_iteration_counts():
    module = compiler.ModuleBuilder()
    f = module.add_function("collatz", steps=compiler.INTS)
    number, steps = f.create_variable(compiler.LANE_INDEX + 1), f.create_variable(0)
    with f.emit_loop():
        n = number.get()
        f.break_if(~compiler.lane_any(n > 1))
        number.set(compiler.where(n > 1, compiler.where(n % 2 == 0, n // 2, 3 * n + 1), n))
        steps.add(n > 1)
    f.buffers["steps"].lanes[0] = steps.get()
    actual = np.zeros(32, int)
    module.compile_kernels()["collatz"](steps=actual)
    assert actual[[0, 1, 2, 6, 26]].tolist() == [0, 1, 7, 16, 111]


def test_value_used_outside_its_block_raises_type_error():
    f = compiler.ModuleBuilder().add_function("leak", x=compiler.FLOATS)
    with f.emit_for(3) as i:
        value = f.buffers["x"][i]
    with pytest.raises(TypeError, match="outside the block"):
        f.buffers["x"][0] = value


def test_random_numbers_are_normal_and_independent_across_keys():
    seed, index = compiler.convert_to_expr(X, "int"), compiler.convert_to_expr(Y, "int")
    (draws,) = map_lanes(
        [compiler.draw_normal(compiler.draw_bits(0, seed, index))], {X: np.arange(4)[:, None], Y: np.arange(50000)}
    )
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.01
    shifted = np.vstack([draws[:, 1:], draws[:, :-1]])
    assert np.abs(np.corrcoef(shifted) - np.eye(8)).max() < 4 / math.sqrt(50000)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_worker_pool_processes_every_item_once(threads):
    visit_counts = np.zeros(1001, int)
    with compiler.WorkerPool(threads) as workers:
        workers.run_chunks(lambda first, stop: np.add.at(visit_counts, np.arange(first, stop), 1), visit_counts.size)
    assert (visit_counts == 1).all()


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_mapped_items_keep_their_order_and_may_run_chunks(threads):
    def sum_reciprocals(count):
        terms = np.ones(count)
        workers.run_chunks(lambda first, stop: np.add.at(terms, np.arange(first, stop), 1), count)
        return terms.sum(), np.float64(1) / count

    with compiler.WorkerPool(threads) as workers, np.errstate(divide="ignore"):
        results = list(workers.map_items(sum_reciprocals, range(0, 3000, 100)))
    assert results == [(2 * count, 1 / count if count else math.inf) for count in range(0, 3000, 100)]


@pytest.mark.parametrize("threads", [1, 3])
def test_exception_in_a_mapped_item_stops_the_rest_and_leaves_the_pool_usable(threads):
    started, chunks = [], []

    def invert(value):
        started.append(value)
        return 1 / value

    with compiler.WorkerPool(threads) as workers:
        with pytest.raises(ZeroDivisionError):
            list(workers.map_items(invert, range(-2, 100)))
        workers.run_chunks(lambda first, stop: chunks.append(stop - first), 10)
    assert max(started) < 10 and sum(chunks) == 10


def test_mapped_items_may_map_further_items():
    with compiler.WorkerPool(2) as workers:
        sums = list(workers.map_items(lambda count: sum(workers.map_items(abs, range(count))), range(2, 8)))
    assert sums == [count * (count - 1) // 2 for count in range(2, 8)]


def test_call_with_wrong_argument_type_raises_type_error():
    module = compiler.ModuleBuilder()
    callee = module.add_function("callee", values=compiler.FLOATS, count=int)
    f = module.add_function("caller", values=compiler.FLOATS)
    with pytest.raises(TypeError, match="values must be a buffer"):
        f.call_function(callee, values=1.0, count=1)
    with pytest.raises(TypeError, match="count must be a scalar"):
        f.call_function(callee, values=f.buffers["values"], count=f.buffers["values"])
