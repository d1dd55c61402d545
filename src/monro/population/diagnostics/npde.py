"""Normalised prediction distribution errors (Brendel and colleagues, 2006), and the model check that uses them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from monro.population.diagnostics.bins import compute_bin_edges, split_into_bins
from monro.population.diagnostics.monte_carlo_tests import (
    BORDERLINE_LEVEL,
    FLAGGED_LEVEL,
    compute_p_value,
    compute_row_distances,
    compute_z_scores,
)
from monro.population.simulation.array_types import FloatArray, IntArray
from monro.population.simulation.result import Simulation

_BATCH_VALUE_COUNT = 200_000
_VARIANCE_ADVICE = "look at the error model and the random effects."
# The predictive check's distance is capped at this many SDs when choosing the problem to report.
_MAX_GENERIC_DISTANCE = 3


def iterate_subject_batches(subjects: IntArray, values_per_row: int, max_row_count: int) -> Iterator[IntArray]:
    """Yield (blocks, rows) arrays of indices into the sorted `subjects`, in batches of bounded memory.

    A block is one subject's rows, or `max_row_count` consecutive ones if the subject has more.
    """
    row_numbers = np.arange(len(subjects)) - np.searchsorted(subjects, subjects)
    block_starts = np.flatnonzero(row_numbers % max_row_count == 0)
    block_sizes = np.diff(block_starts, append=len(subjects))
    for block_size in np.unique(block_sizes).tolist():
        starts = block_starts[block_sizes == block_size]
        batch_size = max(_BATCH_VALUE_COUNT // (block_size * max(values_per_row, block_size)), 1)
        for offset in range(0, len(starts), batch_size):
            yield starts[offset : offset + batch_size, None] + np.arange(block_size)


def compute_npde_matrix(simulation: Simulation, dv: FloatArray, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return (samples, 1 + replicates) NPDE, with those of the data `dv` first.

    They are NaN for event endpoints and for endpoints that were not simulated.
    """
    from scipy.special import ndtri

    column_count = simulation.replicates + 1
    normal_scores = ndtri((np.arange(column_count) + 0.5) / column_count).astype(np.float32)
    npde = np.full((len(simulation.rows), column_count), np.nan, np.float32)
    endpoints = set(simulation.simulated_endpoints) - set(simulation.risk_intervals)
    eligible_samples = np.flatnonzero(np.isin(simulation.endpoint, list(endpoints)))
    subjects = simulation.data.subject[simulation.rows[eligible_samples]]
    for batch in iterate_subject_batches(subjects, column_count, max_row_count=column_count // 4):
        samples = eligible_samples[batch.ravel()]
        values = np.empty((len(samples), column_count))
        values[:, 0], values[:, 1:] = dv[samples], simulation.dv.take(samples, axis=1).T
        _impute_censored_values(values, simulation, samples, rng)
        _transform_to_continuous(values, simulation, samples, rng)
        is_tied = np.ptp(values, axis=1) == 0  # As for a censored pre-dose sample with a proportional error.
        values[is_tied] = rng.random((is_tied.sum(), column_count))
        # The data contribute to the mean and the covariance, which keeps them exchangeable with the replicates.
        blocks = values.reshape(*batch.shape, column_count)
        blocks -= blocks.mean(axis=-1, keepdims=True)
        blocks /= np.maximum(np.linalg.norm(blocks, axis=-1, keepdims=True), 1e-300)
        cholesky_factors = np.linalg.cholesky(blocks @ blocks.transpose(0, 2, 1) + 1e-12 * np.eye(batch.shape[1]))
        whitened = (np.linalg.inv(cholesky_factors) @ blocks).reshape(-1, column_count)
        npde[samples[:, None], np.argsort(whitened, axis=1)] = normal_scores
    return npde


def _impute_censored_values(
    values: FloatArray, simulation: Simulation, samples: IntArray, rng: np.random.Generator
) -> None:
    """In place, replace each censored value by a random replicate from the same censoring interval.

    `values` is (samples, 1 + replicates). The data and the replicates are treated alike.
    """
    floor, lower, upper, ceiling, data_cens = (array[samples] for array in simulation.limits)
    for cens, low, high in ((1, floor, lower), (-1, upper, ceiling)):
        if (with_limit := np.flatnonzero(low < high)).size:
            selected = values[with_limit]
            is_censored = (selected >= low[with_limit, None]) & (selected <= high[with_limit, None])
            is_censored[:, 0] = data_cens[with_limit] == cens
            first_ranks = (selected[:, 1:] < low[with_limit, None]).sum(axis=1)
            donor_counts = is_censored[:, 1:].sum(axis=1)
            rows, columns = np.nonzero(is_censored & (donor_counts > 0)[:, None])
            donor_ranks = first_ranks[rows] + rng.integers(donor_counts[rows])
            selected[rows, columns] = np.sort(selected[:, 1:], axis=1)[rows, donor_ranks]
            values[with_limit] = selected


def _transform_to_continuous(
    values: FloatArray, simulation: Simulation, samples: IntArray, rng: np.random.Generator
) -> None:
    """In place, convert `values` to the residual scale, and add uniform jitter to discrete outcomes to break ties."""
    endpoints = simulation.endpoint[samples]
    for endpoint in np.unique(endpoints).tolist():
        observation_model, mask = simulation.model.observation_models[endpoint], endpoints == endpoint
        converted = observation_model.convert_to_residual_scale(values[mask])
        values[mask] = converted if observation_model.is_continuous else converted + rng.random(converted.shape)


@dataclass(frozen=True)
class Finding:
    """The result of the model check for one endpoint.

    Attributes
    ----------
    endpoint
        The endpoint's name, or None if the model has a single unnamed endpoint.
    p_value
        The fraction of replicates whose largest deviation is at least the data's.
    problem
        A sentence on the statistic in which the data deviate most from the replicates.
    npde_mean
        The mean of the endpoint's NPDE, which is 0 under the model.
    npde_sd
        The SD of the endpoint's NPDE, which is 1 under the model.
    """

    endpoint: str | None
    p_value: float
    problem: str
    npde_mean: float
    npde_sd: float

    @property
    def flagged(self) -> bool:
        """Whether `p_value` is at most 0.01."""
        return self.p_value <= FLAGGED_LEVEL

    @property
    def verdict(self) -> str:
        """One of "flagged" (p at most 0.01), "borderline" (p at most 0.05) and "no misfit found"."""
        return "flagged" if self.flagged else "borderline" if self.p_value <= BORDERLINE_LEVEL else "no misfit found"

    def __str__(self) -> str:
        prefix = "The observations" + ("" if self.endpoint is None else f" of endpoint {self.endpoint}")
        if self.p_value > BORDERLINE_LEVEL:
            return f"{prefix} look like those that the model simulates (p = {self.p_value:.2g})."
        verb = "differ" if self.flagged else "may differ"
        return f"{prefix} {verb} from those that the model simulates (p = {self.p_value:.2g}). {self.problem}"


def compute_npde_distances(npde: NDArray[np.float32], axes: Mapping[str, FloatArray]) -> dict[str, FloatArray]:
    """Return the test statistics for the mean, the variance and their trends along each of `axes`.

    `npde` is (samples, 1 + replicates). Each key describes a problem, and its value has one distance per column.
    """
    squares = npde * npde
    mean_scores = compute_z_scores(npde.mean(axis=0, dtype=float))
    variance_scores = compute_z_scores(squares.mean(axis=0, dtype=float))
    bias, dispersion = "high" if mean_scores[0] > 0 else "low", "more" if variance_scores[0] > 0 else "less"
    distances = {
        f"They run too {bias} on the whole.": np.abs(mean_scores),
        f"They vary {dispersion} than the model says: {_VARIANCE_ADVICE}": np.abs(variance_scores),
    }
    for axis_name, x in axes.items():
        bins = split_into_bins(x, compute_bin_edges(x, max_bin_count=12))
        trends = {
            f"The NPDE drift with {axis_name}: look at the structural model.": npde,
            f"The NPDE's variance changes with {axis_name}: {_VARIANCE_ADVICE}": squares,
        }
        for problem, values in trends.items():
            bin_means = np.column_stack([values[members].mean(axis=0, dtype=float) for members in bins])
            centred_means = bin_means - values.mean(axis=0, dtype=float)[:, None]
            distances[problem] = compute_row_distances(centred_means) * (len(bins) > 1)
    return distances


def run_model_check(
    endpoint_name: str | None, curve_distances: FloatArray, npde_distances: Mapping[str, FloatArray], npde: FloatArray
) -> Finding:
    """Test the maximum of all distances, which controls the family-wise error rate.

    `curve_distances` are the predictive check's. It is the least specific statistic, so any other that is clearly
    significant is reported in preference to it.
    """
    data_distances = {
        "The predictive check's curves leave their bands.": min(curve_distances[0], _MAX_GENERIC_DISTANCE)
    }
    data_distances |= {problem: distances[0] for problem, distances in npde_distances.items()}
    problem = max(data_distances, key=data_distances.__getitem__)
    max_distances = np.max([curve_distances, *npde_distances.values()], axis=0)
    return Finding(endpoint_name, compute_p_value(max_distances), problem, float(npde.mean()), float(npde.std()))
