"""Dense linear algebra inside kernels: sums, dot products, Cholesky factorisation and triangular solves.

Matrices are row-major. A buffer may be shared by all lanes or per lane (`buffer.lanes`). With `unrolled`, loops are
written out at build time, which requires sizes that are Python integers.
"""

import operator
from collections.abc import Callable, Iterator

from monro.compiler.codegen.function import FunctionBuilder
from monro.compiler.codegen.memory import Buffer
from monro.compiler.graph.expression import Expr, Index, Value
from monro.compiler.graph.functions import sqrt


def iterate_indices(f: FunctionBuilder, stop: Index, *, first: Index = 0, unrolled: bool = False) -> Iterator[Index]:
    """Yield every index from `first` up to `stop` if `unrolled`, and otherwise the index of one compiled loop."""
    if unrolled:
        yield from range(operator.index(first), operator.index(stop))
    else:
        with f.emit_for(first, stop) as index:
            yield index


def emit_sum(
    f: FunctionBuilder,
    compute_term: Callable[[Index], Value],
    stop: Index,
    *,
    first: Index = 0,
    shared: bool = True,
    unrolled: bool = False,
) -> Expr:
    """Return the sum of `compute_term(index)` from `first` up to `stop`. Per-lane terms require `shared=False`."""
    accumulator = f.create_variable(0.0, shared=shared)
    for index in iterate_indices(f, stop, first=first, unrolled=unrolled):
        term = compute_term(index)
        if unrolled and index == first:
            accumulator.set(term)
        else:
            accumulator.add(term)
    return accumulator.get()


def emit_dot_product(
    f: FunctionBuilder, left: Buffer, right: Buffer, count: Index, *, left_stride: Index = 1, unrolled: bool = False
) -> Expr:
    """Return the sum of `left[i * left_stride] * right[i]` over the first `count` indices."""
    shared = left.stride == right.stride == 1
    return emit_sum(f, lambda i: left[i * left_stride] * right[i], count, shared=shared, unrolled=unrolled)


def emit_cholesky(
    f: FunctionBuilder,
    matrix: Buffer | Callable[[Index, Index], Expr],
    factor: Buffer,
    size: Index,
    *,
    select_pivot: Callable[[Index, Expr, Expr], Expr] | None = None,
    inverse_diagonal: bool = False,
    unrolled: bool = False,
) -> None:
    """Write the lower Cholesky factor of a symmetric matrix to the lower triangle of `factor` (size, size).

    `matrix` is a buffer, of which only the lower triangle is read, or a function from (i, j <= i) to the entry.
    `select_pivot(i, pivot, diagonal_entry)` returns the value whose square root becomes diagonal element i; without
    it, a negative pivot gives NaN. With `inverse_diagonal`, the diagonal holds reciprocals, which avoids divisions.
    """

    def read_entry(i: Index, j: Index) -> Expr:
        return matrix[i * size + j] if isinstance(matrix, Buffer) else matrix(i, j)

    for i in iterate_indices(f, size, unrolled=unrolled):
        row = factor + i * size
        for j in iterate_indices(f, i, unrolled=unrolled):
            previous_row = factor + j * size
            residual = read_entry(i, j) - emit_dot_product(f, row, previous_row, j, unrolled=unrolled)
            row[j] = residual * previous_row[j] if inverse_diagonal else residual / previous_row[j]
        diagonal_entry = read_entry(i, i)
        pivot = diagonal_entry - emit_dot_product(f, row, row, i, unrolled=unrolled)
        diagonal = sqrt(pivot if select_pivot is None else select_pivot(i, pivot, diagonal_entry))
        row[i] = 1 / diagonal if inverse_diagonal else diagonal


def _divide_by_diagonal(numerator: Expr, factor: Buffer, index: Index, vector: Buffer, inverse_diagonal: bool) -> Expr:
    if inverse_diagonal:
        return numerator * factor[index]
    # With a shared factor, one scalar division serves all lanes.
    return numerator * (1 / factor[index]) if factor.stride < vector.stride else numerator / factor[index]


def emit_forward_substitution(
    f: FunctionBuilder,
    factor: Buffer,
    vector: Buffer,
    size: Index,
    *,
    right_hand_side: Callable[[Index], Expr] | None = None,
    inverse_diagonal: bool = False,
    unrolled: bool = False,
) -> Expr:
    """Solve `factor @ x = b`, write x to `vector`, and return `x @ x`.

    Element i of b is `right_hand_side(i)`, or by default `vector[i]`. LLVM removes the norm if it is not used.
    """
    squared_norm = f.create_variable(0.0, shared=vector.stride == 1)
    for i in iterate_indices(f, size, unrolled=unrolled):
        element = vector[i] if right_hand_side is None else right_hand_side(i)
        residual = element - emit_dot_product(f, factor + i * size, vector, i, unrolled=unrolled)
        vector[i] = solution = _divide_by_diagonal(residual, factor, i * size + i, vector, inverse_diagonal)
        squared_norm.add(solution * solution)
    return squared_norm.get()


def emit_back_substitution(
    f: FunctionBuilder,
    factor: Buffer,
    vector: Buffer,
    size: Index,
    *,
    inverse_diagonal: bool = False,
    unrolled: bool = False,
) -> None:
    """Solve `factor.T @ x = vector` in place."""
    for solved_count in iterate_indices(f, size, unrolled=unrolled):
        i = size - 1 - solved_count
        column = factor + ((i + 1) * size + i)
        product = emit_dot_product(f, column, vector + (i + 1), solved_count, left_stride=size, unrolled=unrolled)
        vector[i] = _divide_by_diagonal(vector[i] - product, factor, i * size + i, vector, inverse_diagonal)


def emit_cholesky_solve(
    f: FunctionBuilder,
    factor: Buffer,
    vector: Buffer,
    size: Index,
    *,
    inverse_diagonal: bool = False,
    unrolled: bool = False,
) -> None:
    """Solve `factor @ factor.T @ x = vector` in place."""
    emit_forward_substitution(f, factor, vector, size, inverse_diagonal=inverse_diagonal, unrolled=unrolled)
    emit_back_substitution(f, factor, vector, size, inverse_diagonal=inverse_diagonal, unrolled=unrolled)
