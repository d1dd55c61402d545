"""The update rules, and the vectors that the kernels share with NumPy."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from monro.approximation import Constant, Power, Schedule
from monro.stream.buffers import BufferLayout
from monro.stream.recursive.density import TracedDensity

AVERAGED_MATRICES = ("observed", "outer", "complete")


@dataclass(frozen=True)
class UpdateRule:
    """How a score becomes a step: `theta += gain * information^-1 @ score`.

    With `uses_complete_information`, the information is evaluated at the current estimate; see `scoring`. Otherwise it
    is the running mean of `information_term`, or of `fallback_term` while that is not positive definite. Both name
    parts of `term_layout`. The means have the gain `information_gain_scale / n`; 2 discounts the terms that were
    evaluated at early estimates.
    """

    default_gain: Schedule
    uses_complete_information: bool = False
    information_term: str | None = None
    fallback_term: str | None = None
    information_gain_scale: float = 2.0
    is_averaged: bool = False


UPDATE_RULES = {
    "online_em": UpdateRule(Power(1, 0.6, 1), uses_complete_information=True, is_averaged=True),
    "sequential_em": UpdateRule(Power(1, 1), uses_complete_information=True),
    "newton": UpdateRule(Power(1, 1), information_term="observed", fallback_term="outer", information_gain_scale=1.0),
    "scoring": UpdateRule(Power(1, 1), information_term="outer", fallback_term="complete_outer"),
    "steepest": UpdateRule(Constant(0.01)),
    "tracking": UpdateRule(Constant(0.01), uses_complete_information=True),
}

_SCALAR_PARTS = (
    # The sum of the sample weights of the current mini-batch, and their running mean over the stream.
    "batch_weight",
    "mean_weight",
    "has_weight_below_one",
    # See `ScoringBuilder`.
    "staleness",
    "stale_row_count",
    "dispersion",
    "has_high_leverage",
    "is_saturated",
    # See `RecursiveState`.
    "is_extended",
    "time_scale",
    "omits_first_epoch",
    "merge_count",
    "shard_z_score",
)


@lru_cache(maxsize=32)
def build_state_layout(density: TracedDensity) -> BufferLayout:
    """`row_counts` is (all rows, rows of the current epoch). `origin` is theta at the start of the recursion.

    `batch_mean` accumulates the current mini-batch's score, or its statistics. `factor` is the Cholesky factor of the
    complete-data information. The order of the parts is stored; format 1 ends after `batch_mean`.
    """
    size, statistic_shape = density.free_count, (density.statistic_count,)
    return BufferLayout(
        row_counts=(2,),
        **dict.fromkeys(("theta", "origin", "gain_scales", "last_score"), (size,)),
        **dict.fromkeys(("information", "fallback_information"), (size, size)),
        statistics=statistic_shape,
        batch_mean=statistic_shape if density.m_step else (size,),
        factor=(size, size),
        **dict.fromkeys(("score_squares", "typical_pivots"), (size,)),
        **dict.fromkeys(_SCALAR_PARTS, (1,)),
    )


@lru_cache(maxsize=32)
def build_means_layout(density: TracedDensity) -> BufferLayout:
    """`origin_score` is each row's score, extrapolated to the origin with that row's Hessian.

    `lag_product` is the product of consecutive scores. Every part is multiplied by the row's sample weight w, so
    `weight`, `squared_weight` and `variance_weight` are means of w, of its square and of `compute_variance_weights`.
    `excess_outer` is `(min(w, 1) - 1) * outer`. The order of the parts is stored; format 1 lacks the last five.
    """
    size = density.free_count
    vectors = dict.fromkeys(("theta", "score", "origin_score", "lag_product"), (size,))
    matrices = dict.fromkeys(AVERAGED_MATRICES, (size, size))
    weights = dict.fromkeys(("weight", "squared_weight", "variance_weight"), (1,))
    return BufferLayout(**vectors, **matrices, **weights, excess_outer=(size, size), kink_excess=density.kink_shape)
