"""The correspondence between THETA, OMEGA, SIGMA and ETA, and the labels of a `Model`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from monro.data.columns import FloatArray
from monro.frontends.nonmem.initial_values import convert_to_correlations


class ParameterValues(NamedTuple):
    """THETA, and the full symmetric matrices OMEGA and SIGMA."""

    theta: FloatArray
    omega: FloatArray
    sigma: FloatArray


@dataclass(frozen=True, eq=False)
class ParameterMap:
    """Indices are from 0. An element that the likelihood does not use has no label, and keeps its initial value.

    Attributes
    ----------
    initial_values
        The values of $THETA, $OMEGA and $SIGMA, without those of a prior.
    theta_labels
        Index -> the label of the typical value that equals this THETA.
    omega_labels, sigma_labels
        (row, column), with row >= column -> the label of an SD on the diagonal, and of a correlation below it.
    effect_labels
        Index -> the parameter whose random effect equals this ETA. An ETA without one is 0.
    """

    initial_values: ParameterValues
    theta_labels: Mapping[int, str]
    omega_labels: Mapping[tuple[int, int], str]
    sigma_labels: Mapping[tuple[int, int], str]
    effect_labels: Mapping[int, str]

    def convert_to_model(self, values: ParameterValues) -> dict[str, float]:
        """Return label -> value, as `Model.starting_at` takes them."""
        converted = {label: float(values.theta[index]) for index, label in self.theta_labels.items()}
        for matrix, labels in ((values.omega, self.omega_labels), (values.sigma, self.sigma_labels)):
            correlations = np.clip(convert_to_correlations(matrix), -1, 1)
            for (row, column), label in labels.items():
                converted[label] = math.sqrt(matrix[row, row]) if row == column else float(correlations[row, column])
        return converted

    def convert_to_nonmem(self, values: Mapping[str, float]) -> ParameterValues:
        """Invert `convert_to_model`. `values` has every label, as `Fit.values` does."""
        theta = self.initial_values.theta.copy()
        for index, label in self.theta_labels.items():
            theta[index] = values[label]
        omega = _build_covariance(self.initial_values.omega, self.omega_labels, values)
        return ParameterValues(theta, omega, _build_covariance(self.initial_values.sigma, self.sigma_labels, values))


def _build_covariance(
    initial: FloatArray, labels: Mapping[tuple[int, int], str], values: Mapping[str, float]
) -> FloatArray:
    sds, correlations = np.sqrt(np.diag(initial)), convert_to_correlations(initial)
    for (row, column), label in labels.items():
        if row == column:
            sds[row] = values[label]
        else:
            correlations[row, column] = correlations[column, row] = values[label]
    covariance: FloatArray = correlations * np.outer(sds, sds)
    return covariance
