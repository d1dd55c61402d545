"""The information of the linearised model, which scales steps."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from monro.optimisation.arrays import Array, IntArray, make_symmetric
from monro.population.problem.parameterisation import Parameterisation
from monro.population.problem.problem import Problem
from monro.population.sampling.sampler import Sampler

# Subjects are summed in chunks of about this many numbers.
_CHUNK_SIZE = 100_000
# A matrix product over all pairs of entries is faster than selecting pairs, if more than this fraction is not zero.
_MIN_DENSE_FRACTION = 0.3
# The residual degrees of freedom that a subject keeps, however many effects it has.
MIN_DEGREES_OF_FREEDOM = 1e-3


def compute_sampler_information(sampler: Sampler) -> Array:
    """Return `compute_linearised_information` for each unit, from its last linearisation."""
    arrays = sampler.arrays
    precision, swept = arrays.prior_precision[arrays.start_index], arrays.swept[:, :, :-1]
    return compute_linearised_information(sampler.problem, arrays.subject_index, precision, arrays.gauss_newton, swept)


def compute_linearised_information(
    problem: Problem, subjects: IntArray, precision: Array, gauss_newton: Array, swept: Array
) -> Array:
    """Return each subject's information about the active inputs (subjects, n, n), were the model linear in them.

    `precision` is the prior's, and `swept` is `gauss_newton` after the sweep of `add_linearisation`.
    """
    d, information = problem.parameterisation.effect_count, swept.copy()
    information[:, :d] = precision @ information[:, :d]
    # Effects absorb part of the residuals, and with them part of what the data say about the residual error.
    negated_shrinkage, counts = information[:, :d, :d], problem.observation_counts[subjects]
    degrees_of_freedom = counts - d + (negated_shrinkage * negated_shrinkage.mT).sum(axis=(1, 2))
    fractions = np.maximum(degrees_of_freedom, MIN_DEGREES_OF_FREEDOM) / counts
    scales = np.where(problem.is_residual_input, np.sqrt(fractions)[:, None], 1)
    information *= scales[:, :, None] * scales[:, None]
    information[:, d:, :d] = information[:, :d, d:].mT
    # P C A equals P - P C P, which would lose every digit for a small variance.
    information[:, :d, :d] = -negated_shrinkage @ gauss_newton[:, :d, :d]
    return information


def weight_units(values: Array, weights: Array | None) -> Array:
    """Return `values` (units, ...) times `weights`, if there are any. A unit of weight 0 may have undefined values."""
    return values if weights is None else np.where(weights > 0, values.T * weights, 0).T


def compute_scoring_information(
    parameterisation: Parameterisation, linearised: Array, jacobian: Array, weights: Array | None = None
) -> Array:
    """Return the information about theta, from the subjects' `linearised` information and the moments' `jacobian`."""
    d, n = parameterisation.effect_count, parameterisation.active_count
    jacobian, effect_information = jacobian[parameterisation.distinct_moments], linearised[:, :d, :d]
    if weights is not None:
        effect_information = weight_units(effect_information, np.sqrt(weights))
    information = np.zeros((len(jacobian), len(jacobian)))
    information[:n, :n] = weight_units(linearised, weights).sum(axis=0)
    information[n:, n:] = sum_entry_traces(effect_information, effect_information[None], parameterisation)[0] / 2
    return make_symmetric(jacobian.T @ information @ jacobian)


def sum_entry_traces(first: Array, second: Array, parameterisation: Parameterisation) -> Array:
    """Return the sums over units of trace(E first F second), for the symmetric unit matrices E, F of the lower entries.

    `first` is (units, d, d), and `second` is (sums, units, d, d).
    """
    d, (rows, columns) = parameterisation.effect_count, parameterisation.list_lower_entries()
    first_indices, second_indices, weights = _index_entry_products(d, tuple(rows.tolist()), tuple(columns.tolist()))
    first, second = first.reshape(len(first), d * d), second.reshape(*second.shape[:2], d * d)
    products: Any
    if len(parameterisation.entry_rows) > _MIN_DENSE_FRACTION * d * d:
        products = (first.T @ second).reshape(len(second), -1).take(first_indices * d * d + second_indices, axis=1)
    else:
        chunk_size = 1 + _CHUNK_SIZE // (1 + 4 * len(second) * len(rows) ** 2)
        products = sum(
            np.einsum(
                "u...,su...->s...",
                first[i : i + chunk_size, first_indices],
                second[:, i : i + chunk_size, second_indices],
            )
            for i in range(0, len(first), chunk_size)
        )
    traces: Array = products.sum(axis=(1, 2)) * weights
    return traces


@lru_cache(maxsize=4)
def _index_entry_products(d: int, rows: tuple[int, ...], columns: tuple[int, ...]) -> tuple[IntArray, IntArray, Array]:
    """Return flat indices of first[b, c] and second[e, a], for (a, b) and (c, e) in both orders; and the weights."""
    ends = np.array([rows, columns], np.int64)
    a, b, c, e = ends[:, None, :, None], ends[::-1, None, :, None], ends[None, :, None], ends[None, ::-1, None]
    multiplicities = np.where(ends[0] == ends[1], 0.5, 1.0)
    return b * d + c, e * d + a, np.outer(multiplicities, multiplicities)
