"""The quantiles of each row of an array whose values may be censored, at limits that differ between its columns."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from monro.population.simulation.array_types import BoolArray, FloatArray


def compute_row_quantiles(
    values: FloatArray, cens: NDArray[np.int8], limits: FloatArray, probabilities: FloatArray
) -> tuple[FloatArray, BoolArray]:
    """Return the (rows, probabilities) quantiles, and whether the first row's are undetermined.

    `limits` is (2, columns): the lower and the upper limits. A censored value equals its limit, and its `cens` is 1
    (below) or -1 (above). The quantiles are those of the Kaplan-Meier estimate, which assumes that the values'
    distribution is independent of the limits. Where censoring cannot affect a quantile, it equals `np.quantile`.

    A quantile is undetermined if it falls on a censored value, or if half of the values could be on either side of it.
    """
    all_values, all_cens = values[0], cens[0]
    if (limits == limits[:, :1]).all():
        # `np.quantile` takes several times longer than this sort.
        sorted_values, sorted_cens = np.sort(values, axis=1), -np.sort(-all_cens)
        ranks = probabilities * (values.shape[1] - 1)
        low_indices, high_indices = (rounded.astype(int)[None] for rounded in (np.floor(ranks), np.ceil(ranks)))
    else:
        columns = _select_overlapping_ranges(*limits)
        values, cens = values[:, columns], cens[:, columns]
        order = np.lexsort((-cens, values))
        sorted_values, ordered_cens = np.take_along_axis(values, order, 1), np.take_along_axis(cens, order, 1)
        counts, sorted_cens = _estimate_cumulative_counts(ordered_cens), ordered_cens[0]
        ranks = probabilities * (values.shape[1] - 1)
        low_indices, high_indices = (
            (counts[:, None] < rounded[:, None] + 0.5).sum(axis=2) for rounded in (np.floor(ranks), np.ceil(ranks))
        )
    low, high = (np.take_along_axis(sorted_values, indices, axis=1) for indices in (low_indices, high_indices))
    quantiles = low + (high - low) * (ranks % 1)
    ambiguous_counts = (all_cens * all_values > all_cens * quantiles[0, :, None]).sum(axis=1)
    is_censored = (sorted_cens[low_indices[0]] != 0) | (sorted_cens[high_indices[0]] != 0)
    return quantiles, is_censored | (2 * ambiguous_counts >= len(all_values))


def _select_overlapping_ranges(lower: FloatArray, upper: FloatArray) -> BoolArray:
    """Return the largest set of ranges with a common point. Within it, no upper limit is below a lower one."""
    range_counts = np.searchsorted(np.sort(lower), lower, "right") - np.searchsorted(np.sort(upper), lower)
    point: float = lower[range_counts.argmax()]
    return (lower <= point) & (point <= upper)


def _estimate_cumulative_counts(cens: NDArray[np.int8]) -> FloatArray:
    """Return the estimated number of true values at or below each sorted value, given their (rows, columns) `cens`."""
    column_count = cens.shape[1]
    positions = np.arange(column_count)

    def estimate_counts_below(is_below: BoolArray) -> FloatArray:
        """The product-limit estimate of the number of true values strictly below each value, for one-sided limits."""
        factors = np.where(is_below & (positions > 0), 1, positions / (positions + 1))
        counts: FloatArray = column_count * np.cumprod(factors[:, ::-1], axis=1, dtype=np.float64)[:, ::-1]
        return counts

    # The two kinds of censoring act on disjoint parts of the range, so their changes to the counts add.
    at_or_below = np.column_stack([estimate_counts_below(cens > 0)[:, 1:], np.full(len(cens), column_count)])
    above = estimate_counts_below(cens[:, ::-1] < 0)[:, ::-1]
    counts: FloatArray = at_or_below + (column_count - above) - (positions + 1)
    return counts
