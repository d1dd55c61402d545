"""Emits the expansions of the scaled incomplete gamma function, G(a, x) = exp(x) x^-a gamma(a, x), for any real x.

Each sums a block of terms with one division at most, and the series share a block's coefficients between arguments.
A lane's terms end by its own test, so that its sum does not depend on the other lanes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import accumulate
from operator import mul, or_
from typing import NamedTuple

from monro.compiler import Expr, convert_to_expr, lane_any, log, where
from monro.kernels.workspace import TOLERANCE, Cell, Workspace, select_max

# A sum ends at a remainder of this relative size: the modes' responses can lose four digits to cancellation.
_TERM_TOLERANCE = 1e-4 * TOLERANCE
# Near x = a, a series takes about 10 + 7 sqrt(a) terms.
_BLOCK_SIZE, _MAX_TERM_COUNT = 8, 100_000


class GammaSum(NamedTuple):
    """An expansion at `x` is multiplied by `scale` and added to `total`, in the lanes of `mask`."""

    mask: Expr
    x: Expr
    scale: Expr
    total: Cell


def compute_series_limits(workspace: Workspace, a: Expr) -> tuple[Expr, Expr]:
    """Return the range of x for the power series.

    Below it, its terms cancel. Above it, the asymptotic series has a term of exp(-2 x) of the sum, which is negligible.
    """
    return -2 - a, select_max(a, workspace.load_expression(1.5 - log(_TERM_TOLERANCE) / 2))


@contextmanager
def _emit_block_loop(workspace: Workspace) -> Iterator[tuple[Expr, list[Expr]]]:
    """Yield the number of terms so far, and a list for the masks of the lanes that need more than this block."""
    f, masks = workspace.f, list[Expr]()
    count = f.create_variable(0.0, shared=True)
    with f.emit_loop():
        yield count.get(), masks
        count.add(_BLOCK_SIZE)
        f.break_if(~lane_any(reduce(or_, masks)))
        with f.emit_if(count.get() > _MAX_TERM_COUNT):
            workspace.record_failure(reduce(or_, masks))
        f.break_if(count.get() > _MAX_TERM_COUNT)


def _create_cell(workspace: Workspace, value: Expr, differentiable: bool = True) -> Cell:
    cell = workspace.allocate_cell(differentiable=differentiable)
    cell.set(value)
    return cell


def _evaluate_horner(x: Expr, coefficients: Sequence[Expr | float]) -> Expr:
    """The first coefficient is that of the highest power."""
    return reduce(lambda total, c: total * x + c, coefficients[1:], convert_to_expr(coefficients[0]))


def _compute_block_power(x: Expr) -> Expr:
    return reduce(lambda power, _: power * power, range(_BLOCK_SIZE.bit_length() - 1), x)


def add_power_series(workspace: Workspace, a: Expr, sums: Sequence[GammaSum]) -> None:
    """Add G, which is the sum of x^j / (a (a + 1) ... (a + j))."""
    tolerance = workspace.load_expression(_TERM_TOLERANCE)
    # Each is the next term times the last factor of its denominator.
    numerators = [_create_cell(workspace, where(s.mask, s.scale, 0.0)) for s in sums]
    with _emit_block_loop(workspace) as (count, masks):
        *coefficients, denominator = accumulate((a + (count + j) for j in reversed(range(_BLOCK_SIZE))), mul)
        for s, numerator in zip(sums, numerators, strict=True):
            x, factor = where(s.mask, s.x, 0.0), numerator.get() * (1 / denominator)
            total = s.total.get() + factor * _evaluate_horner(x, [1.0, *coefficients])
            next_numerator = factor * _compute_block_power(x)
            # The remainder is about that of a geometric series.
            masks.append(abs(next_numerator) > tolerance * (a + (count + _BLOCK_SIZE) - x) * abs(total))
            s.total.set(total)
            numerator.set(where(masks[-1], next_numerator, 0.0))


def subtract_asymptotic_series(workspace: Workspace, a: Expr, sums: Sequence[GammaSum]) -> None:
    """Subtract the sum of (a - 1) ... (a - j) / x^(j + 1), which is exp(x) x^-a Gamma(a) - G, from totals of that."""
    tolerance = workspace.load_expression(_TERM_TOLERANCE)
    masks = [s.mask & (abs(s.scale) > tolerance * (s.x - a) * abs(s.total.get())) for s in sums]
    with workspace.f.emit_if(lane_any(reduce(or_, masks))):
        # Each is the next term times x.
        numerators = [_create_cell(workspace, where(mask, s.scale, 0.0)) for s, mask in zip(sums, masks, strict=True)]
        # The series ends at an integer `a`, but its derivative does not: these bounds have no factor of 0.
        has_bounds = workspace.tangents.count > 0
        bounds = [_create_cell(workspace, cell.get(), False) if has_bounds else cell for cell in numerators]
        with _emit_block_loop(workspace) as (count, masks):
            factors = [a - (count + j) for j in range(1, _BLOCK_SIZE + 1)]
            *coefficients, product = accumulate(factors, mul)
            product_bound = math.prod(select_max(abs(x), 1.0) for x in factors) if has_bounds else product
            for s, numerator, bound in zip(sums, numerators, bounds, strict=True):
                y, first = 1 / where(s.mask, s.x, 1.0), numerator.get()
                total = s.total.get() - first * y * _evaluate_horner(y, [*reversed(coefficients), 1.0])
                power = _compute_block_power(y)
                next_values = {bound: bound.get() * (power * product_bound), numerator: first * (power * product)}
                is_large = abs(next_values[bound]) > tolerance * (s.x - factors[-1]) * abs(total)
                masks.append(is_large & (s.x > -factors[-1]))  # From there on, the terms would increase.
                s.total.set(total)
                for cell, value in next_values.items():
                    cell.set(where(masks[-1], value, 0.0))


def add_continued_fraction(workspace: Workspace, a: Expr, s: GammaSum) -> None:
    """Add G for x < 0, by Perron's fraction: 1 / (a - x + x / (a - x + 1 + 2 x / (a - x + 2 + ...)))."""
    tolerance, x = workspace.load_expression(_TERM_TOLERANCE), where(s.mask, s.x, 0.0)
    unit = 1 / (a - x)  # In this unit, no product of a block's coefficients overflows.
    first_term = where(s.mask, s.scale * unit, 0.0)
    s.total.add(first_term)
    # The ratio of the last two convergents' denominators, and its product with the difference of the convergents.
    ratio, change = _create_cell(workspace, convert_to_expr(1.0)), _create_cell(workspace, first_term)
    with _emit_block_loop(workspace) as (count, masks):
        # The recurrence of the convergents, less the sum so far. Each pair has the previous value and the current one.
        numerators, denominators = (-change.get(), convert_to_expr(0.0)), (ratio.get(), convert_to_expr(1.0))
        indices, slope = [count + j for j in range(1, _BLOCK_SIZE + 1)], x * unit * unit
        for j in indices:
            numerators, denominators = ((y, (1 + j * unit) * y + j * slope * z) for z, y in (numerators, denominators))
        inverse = 1 / denominators[1]
        total, next_ratio = s.total.get() + numerators[1] * inverse, denominators[0] * inverse
        next_change = change.get() * (_compute_block_power(slope) * math.prod(indices) * inverse * inverse)
        masks.append(abs(next_change) > tolerance * next_ratio * abs(total))
        s.total.set(total)
        ratio.set(next_ratio)
        change.set(where(masks[-1], next_change, 0.0))
