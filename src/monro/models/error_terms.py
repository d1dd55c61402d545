"""Standard normal residual terms that several observations share, and their declaration in a model function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextvars import ContextVar

from monro.compiler import Expr, Value, convert_to_expr, find_symbols, make_symbol, maximum, sqrt, sum_terms
from monro.errors import ModelError
from monro.frozen import frozen_dataclass
from monro.models.columns import DV

# This fraction of a variance keeps rounding from making a singular matrix indefinite. A variance of 0 is allowed too.
_PIVOT_TOLERANCE, _MIN_PIVOT = 2e-15, 1e-100


@frozen_dataclass(eq=False)
class ErrorTerm:
    """The arguments of `error_term`."""

    within: Expr | None = None
    correlation_time: Expr | None = None
    by_run: bool = False

    @property
    def is_shared(self) -> bool:
        """Whether the term's values on different rows can be correlated."""
        return self.within is not None or self.correlation_time is not None


@frozen_dataclass(eq=False)
class CorrelatedError:
    """A row's residual, on the scale where it is additive, as a step of the Kalman filter of its shared terms.

    The residual is `loadings @ terms` plus an independent error. The endpoints that share terms have the same
    `component`, and the same `terms`. The tuples have an element per term.
    """

    component: int
    terms: tuple[ErrorTerm, ...]
    loadings: tuple[Expr, ...]
    independent_variance: Expr
    # Each term's correlation with its value at the component's previous observation.
    persistences: tuple[Expr, ...]
    # The residual's mean and SD, given the earlier residuals; and each term's change per unit of innovation.
    mean: Expr
    sd: Expr
    gains: tuple[Expr, ...]
    # See `approximate.block_terms`. A stored model has none.
    lags: tuple[tuple[Expr, ...], ...] = ()

    @property
    def marginal_variance(self) -> Expr:
        return sum_terms([self.independent_variance, *(loading * loading for loading in self.loadings)])


# Symbol -> term, for the model that is being built.
ACTIVE_TERMS: ContextVar[dict[Expr, ErrorTerm] | None] = ContextVar("error_terms", default=None)


def error_term(*, within: Value | None = None, correlation_time: Value | None = None, by_run: bool = False) -> Expr:
    """Declare a standard normal residual term, for the argument `error` of `Normal` or `LogNormal`.

    Different terms are independent. With no argument, a term is independent between observations too. It starts anew
    in each subject, and at each reset.

    Parameters
    ----------
    within
        A numeric column, TIME, or a formula in those. Observations with equal values share the term.
    correlation_time
        A positive formula, in the unit of TIME. The term's values at two times have the correlation
        `exp(-abs(t1 - t2) / correlation_time)`; with `within`, only inside a group.
    by_run
        Whether a value of `within` that returns after another starts a new group, as NONMEM's L2 does. By default
        that is an error.

    Returns
    -------
    Expr
        The term.

    Raises
    ------
    ModelError
        If it is called outside a model function, an argument uses DV, or `correlation_time` is a number below 0.
    """
    if (terms := ACTIVE_TERMS.get()) is None:
        raise ModelError("Error terms can only be declared inside a function that is decorated with @mo.model.")
    group, time = (None if value is None else convert_to_expr(value) for value in (within, correlation_time))
    if DV in set(find_symbols(x for x in (group, time) if x is not None)):
        raise ModelError("within= and correlation_time= cannot use DV.")
    if time is not None and time.op == "constant" and not time.data >= 0:
        raise ModelError(f"correlation_time={time.data:g} must be positive.")
    symbol = make_symbol(f"<error term {len(terms) + 1}>")
    terms[symbol] = ErrorTerm(group, time, bool(by_run))
    return symbol


def correlated_errors(
    covariance: Value | Sequence[Sequence[Value]],
    *,
    within: Value | None = None,
    correlation_time: Value | None = None,
    by_run: bool = False,
) -> tuple[Expr, ...]:
    """Declare normal residual terms that are correlated with each other: `e1, e2 = correlated_errors(r, within=TIME)`.

    Parameters
    ----------
    covariance
        The correlation of two standard normal terms; or a covariance or correlation matrix of any size, as the rows of
        its lower triangle: `[[1], [r12, 1], [r13, r23, 1]]`. Values at which it is not positive semi-definite have no
        likelihood.
    within
        As for `error_term`. Without it or `correlation_time`, the terms are correlated only within one observation.
    correlation_time
        As for `error_term`.
    by_run
        As for `error_term`.

    Returns
    -------
    tuple[Expr, ...]
        One term for each row of the matrix.

    Raises
    ------
    ModelError
        If `covariance` is not a lower triangle, or `error_term` rejects an argument.
    """
    rows: Sequence[Sequence[Value]]
    rows = covariance if isinstance(covariance, Sequence) else [[1], [covariance, 1]]
    if not rows or any(not isinstance(row, Sequence) or len(row) != index + 1 for index, row in enumerate(rows)):
        raise ModelError(
            "correlated_errors takes one correlation, or the rows of a lower triangle: [[1], [r12, 1], [r13, r23, 1]]."
        )
    factor = _compute_cholesky(rows)
    if any(x.op == "constant" and math.isnan(x.data) for row in factor for x in row):
        raise ModelError(f"correlated_errors({covariance!r}) is not a correlation or a positive semi-definite matrix.")
    terms = [error_term(within=within, correlation_time=correlation_time, by_run=by_run) for _ in rows]
    return tuple(sum_terms(x * term for x, term in zip(row, terms, strict=False)) for row in factor)


def _compute_cholesky(rows: Sequence[Sequence[Value]]) -> list[list[Expr]]:
    """Return the rows of the Cholesky factor of a lower triangle. It has NaN if the matrix is indefinite."""
    factor: list[list[Expr]] = []
    for *covariances, variance in rows:
        row: list[Expr] = []
        for covariance, (*earlier, pivot) in zip(covariances, factor, strict=True):
            remainder = covariance - sum_terms(x * y for x, y in zip(row, earlier, strict=True))
            row.append(remainder / maximum(pivot, _MIN_PIVOT))
        factor.append([*row, sqrt(variance - (1 - _PIVOT_TOLERANCE) * sum_terms(x * x for x in row))])
    return factor
