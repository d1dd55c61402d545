"""The Monte Carlo error of a mixture, from the independent errors of its classes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from monro.optimisation.arrays import Array
from monro.optimisation.objective import MonteCarloError
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.information import weight_units
from monro.population.objectives.mixture.component import Component


def combine_likelihood_errors(errors: Mapping[Component, MonteCarloError], posteriors: Array) -> MonteCarloError:
    """Return the error of the log-likelihoods. `posteriors` is (classes, subjects)."""
    variances, inverse_sizes = np.zeros((2, posteriors.shape[1]))
    counts = np.ones(posteriors.shape[1], np.int64)
    for component, error in errors.items():
        units, squares = component.units, posteriors[component.index, component.units] ** 2
        variances[units] += weight_units(error.log_likelihood_variances, squares)
        inverse_sizes[units] += weight_units(1 / error.effective_sample_sizes, squares)
        counts[units] = np.maximum(counts[units], error.replicate_counts)
    draw_count = min(error.draws_per_replicate for error in errors.values())
    return MonteCarloError(variances, 1 / np.maximum(inverse_sizes, 1e-100), counts, draw_count)


def add_derivative_errors(
    combined: MonteCarloError,
    errors: Mapping[Component, MonteCarloError],
    posteriors: Array,
    score_differences: Array,
    information: Array,
    key: RandomKey,
) -> tuple[MonteCarloError, Array]:
    """Return `combined` with its deviations, and each class's fraction of each subject's noise, in `information`.

    `score_differences` (classes, subjects, parameters) are the classes' scores less the subject's. Through them, the
    noise of a class's likelihood reaches the score. Independent deviations of mean zero may share a row.
    """
    counts, size, generator = combined.replicate_counts, len(information), key.create_generator()
    first_rows, deviations = np.cumsum(counts) - counts, np.zeros((counts.sum(), size))
    metric, noise = 1 / np.where(information.diagonal() > 0, information.diagonal(), np.inf), np.zeros_like(posteriors)
    sketches = []
    for component, error in errors.items():
        assert error.score_deviations is not None
        assert error.information_deviations is not None
        class_counts, units, weights = error.replicate_counts, component.units, posteriors[component.index]
        offsets = np.cumsum(class_counts) - class_counts
        row_units, sds = units.repeat(class_counts), np.sqrt(error.log_likelihood_variances / class_counts)
        sds = sds.repeat(class_counts) * generator.choice([-1.0, 1.0], len(row_units))
        rows = score_differences[component.index, row_units] * sds[:, None]
        rows[:, component.coordinate_indices] += error.score_deviations
        rows = weight_units(rows, weights[row_units])
        deviations[np.arange(len(rows)) + (first_rows[units] - offsets).repeat(class_counts)] += rows
        noise[component.index, units] = np.add.reduceat(rows**2 @ metric, offsets)
        sketches.append(component.expand_matrices(error.information_deviations, size))
    combined = replace(combined, score_deviations=deviations, information_deviations=np.concatenate(sketches))
    return combined, noise / np.maximum(noise.sum(axis=0), 1e-300)
