"""THETA, SIGMA and OMEGA as one vector, in the order of the columns of NONMEM's .ext file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from monro.data.columns import BoolArray, FloatArray
from monro.frontends.nonmem.initial_values import convert_to_correlations
from monro.frontends.nonmem.parameter_map import ParameterMap, ParameterValues
from monro.models import Model
from monro.population.result.fit import Fit

_DIFFERENCE_STEP = 1e-4  # In standard errors.


def list_triangle_names(prefix: str, size: int) -> list[str]:
    return [f"{prefix}({row + 1},{column + 1})" for row in range(size) for column in range(row + 1)]


def list_element_names(values: ParameterValues) -> list[str]:
    thetas = [f"THETA{index + 1}" for index in range(len(values.theta))]
    return thetas + list_triangle_names("SIGMA", len(values.sigma)) + list_triangle_names("OMEGA", len(values.omega))


def flatten_values(values: ParameterValues) -> FloatArray:
    return np.concatenate([values.theta, *(x[np.tril_indices(len(x))] for x in (values.sigma, values.omega))])


def unflatten_values(elements: FloatArray, template: ParameterValues) -> ParameterValues:
    """Invert `flatten_values`, for the sizes of `template`."""
    sizes = len(template.sigma), len(template.omega)
    theta, *triangles = np.split(elements, np.cumsum([len(template.theta), sizes[0] * (sizes[0] + 1) // 2]))
    sigma, omega = (np.empty((size, size)) for size in sizes)
    for matrix, triangle in zip((sigma, omega), triangles, strict=True):
        matrix[np.tril_indices(len(matrix))] = matrix.T[np.tril_indices(len(matrix))] = triangle
    return ParameterValues(theta, omega, sigma)


def convert_to_sd_form(covariance: FloatArray) -> FloatArray:
    """Return the matrix with SDs on the diagonal, and correlations off it."""
    return np.where(
        np.eye(len(covariance), dtype=bool), np.sqrt(np.abs(covariance)), convert_to_correlations(covariance)
    )


def flatten_sd_form(values: ParameterValues) -> FloatArray:
    """As `flatten_values`, with SDs and correlations, and with 0 for each THETA."""
    matrices = map(convert_to_sd_form, (values.omega, values.sigma))
    return flatten_values(ParameterValues(np.zeros(len(values.theta)), *matrices))


def list_element_sources(parameter_map: ParameterMap, model: Model) -> list[str | None]:
    """Return the free label of `model` that each element stands for, or None if the element is not estimated."""
    values = parameter_map.initial_values
    labels = [parameter_map.theta_labels.get(index) for index in range(len(values.theta))]
    for matrix, by_index in ((values.sigma, parameter_map.sigma_labels), (values.omega, parameter_map.omega_labels)):
        labels += [by_index.get((row, column)) for row in range(len(matrix)) for column in range(row + 1)]
    sources = [label and model.parameter_index.get_source(label) for label in labels]
    free_labels = set(model.free)
    return [source if source in free_labels else None for source in sources]


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """The covariance matrix of the elements. One that is fixed, or on a bound, has a row of zeros.

    `is_distinct` selects those that have a variance and do not repeat another, as under BLOCK SAME.
    """

    covariance: FloatArray
    sd_form_errors: FloatArray  # The standard errors of `flatten_sd_form`.
    is_distinct: BoolArray

    @property
    def standard_errors(self) -> FloatArray:
        return np.sqrt(self.covariance.diagonal())

    @cached_property
    def _correlations(self) -> FloatArray:
        return convert_to_correlations(self.covariance[np.ix_(self.is_distinct, self.is_distinct)])

    @property
    def eigenvalues(self) -> FloatArray:
        """Those of the correlation matrix, in ascending order."""
        return np.asarray(np.linalg.eigvalsh(self._correlations), float)

    @property
    def inverse(self) -> FloatArray:
        inverse, errors = np.zeros_like(self.covariance), self.standard_errors[self.is_distinct]
        inverse[np.ix_(self.is_distinct, self.is_distinct)] = np.linalg.pinv(self._correlations) / np.outer(
            errors, errors
        )
        return inverse


def convert_uncertainty(fit: Fit, parameter_map: ParameterMap) -> Uncertainty | None:
    """Apply the delta method to the covariance of `fit`. Return None if no parameter has a standard error."""
    indices = [index for index, label in enumerate(fit.free) if fit.estimates[label].se > 0]
    labels: Sequence[str] = [fit.free[index] for index in indices]
    if not labels:
        return None

    def compute_elements(changes: Mapping[str, float]) -> FloatArray:
        values = parameter_map.convert_to_nonmem(fit.values | fit.model.parameter_index.expand_shared(changes))
        return np.array([flatten_values(values), flatten_sd_form(values)])

    differences = []
    for label in labels:
        value, step = fit.estimates[label].value, _DIFFERENCE_STEP * fit.estimates[label].se
        differences.append(compute_elements({label: value + step}) - compute_elements({label: value - step}))
    sources = list_element_sources(parameter_map, fit.model)
    jacobians = np.stack(differences, axis=-1) / (2 * _DIFFERENCE_STEP) * np.array([[x in labels] for x in sources])
    covariances = jacobians @ convert_to_correlations(fit.covariance[np.ix_(indices, indices)]) @ jacobians.mT
    is_distinct = np.array([x in labels and sources.index(x) == index for index, x in enumerate(sources)])
    return Uncertainty(covariances[0], np.sqrt(covariances[1].diagonal()), is_distinct)
