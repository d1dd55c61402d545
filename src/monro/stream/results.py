"""Estimates with a verdict, and with standard errors only where normal intervals are valid."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import TypeAlias

import numpy as np

from monro.approximation import Arrival
from monro.errors import InputError
from monro.formatting import format_aligned_rows
from monro.stream.buffers import FloatArray, InexactArray
from monro.validation import validate_fraction

_MAX_SUMMARY_LINES = 60
# In standard errors.
_MIN_DISTANCE_TO_BOUND = 3.0
# In complete-data rows.
_MIN_EFFECTIVE_SIZE = 50
# The effective size at which standard errors are inflated e-fold. It and the exponents in `compute_inflation` were
# fitted to simulated coverage.
_INFLATION_SCALE = 72

NamedValues: TypeAlias = dict[str, InexactArray]


@dataclass(frozen=True)
class EffectiveSampleSize:
    """Each parameter's information, counted in complete-data rows."""

    sizes: FloatArray
    observed_fractions: FloatArray  # Of the complete-data information.
    squared_correlations: FloatArray  # With the parameter of smallest size.

    @classmethod
    def build_from_influence(
        cls, sizes: FloatArray, observed_fractions: FloatArray, influence: FloatArray, weighted_influence: FloatArray
    ) -> EffectiveSampleSize:
        """The covariance of the estimates is proportional to `influence.T @ weighted_influence`."""
        smallest = sizes.argmin()
        sds = np.sqrt(np.abs(compute_column_products(weighted_influence, influence))) + 1e-150
        correlations = weighted_influence[:, smallest] @ influence / sds / sds[smallest]
        return cls(sizes, np.clip(observed_fractions, 0, 1), np.minimum(correlations**2, 1))

    def compute_inflation(self) -> FloatArray:
        """Return the factor for each standard error that corrects for selection near the minimum size.

        Runs that only just pass the threshold mostly overestimate their information: without inflation, a third of
        their intervals covered. Parameters correlated with the least determined one inherit its error.
        """
        factors: FloatArray = np.exp((1 - 0.9 * self.observed_fractions**2) * (_INFLATION_SCALE / self.sizes) ** 4)
        inherited: FloatArray = np.sqrt(1 + self.squared_correlations * (factors[self.sizes.argmin()] ** 2 - 1))
        return np.maximum(factors, inherited)


@dataclass(frozen=True)
class StreamDiagnostics:
    """`standard_errors` is None if they are withheld; `withheld_reason` is set if that happens despite arrival."""

    arrival: Arrival
    standard_errors: FloatArray | None = None
    withheld_reason: str = ""


def build_diagnostics(
    arrival: Arrival,
    standard_errors: FloatArray,
    distances_to_bound: FloatArray,
    labels: Sequence[str],
    effective_size: EffectiveSampleSize,
) -> StreamDiagnostics:
    """Return the verdict with inflated `standard_errors`, or with the reason for withholding them."""
    if not arrival.arrived:
        return StreamDiagnostics(arrival)
    if (is_near_bound := distances_to_bound < _MIN_DISTANCE_TO_BOUND * standard_errors).any():
        reason = (
            f"{labels[int(is_near_bound.argmax())]} is within {_MIN_DISTANCE_TO_BOUND:g} standard errors of its bound, "
            "where normal intervals are invalid."
        )
        return StreamDiagnostics(arrival, None, reason)
    if not effective_size.sizes.min() > _MIN_EFFECTIVE_SIZE:
        reason = (
            f"a parameter's effective sample size is {_MIN_EFFECTIVE_SIZE} or less, too small for normal intervals."
        )
        return StreamDiagnostics(arrival, None, reason)
    return StreamDiagnostics(arrival, standard_errors * effective_size.compute_inflation())


def compute_column_products(left: FloatArray, right: FloatArray) -> FloatArray:
    """Return the inner product of each column of `left` with the same column of `right`."""
    products: FloatArray = np.einsum("ij,ij->j", left, right)
    return products


def invert_information(matrix: FloatArray) -> tuple[FloatArray, bool]:
    """Return the inverse of a symmetric `matrix` with entries of order 1, and whether it is positive definite.

    If it is not, its eigenvalues are replaced by their absolute values first.
    """
    try:
        if np.linalg.cholesky(matrix).diagonal().min() > 1e-5:
            return np.asarray(np.linalg.inv(matrix), float), True
    except np.linalg.LinAlgError:
        pass
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors / np.maximum(np.abs(eigenvalues), 1e-6) @ eigenvectors.T, False


class WithheldError(InputError):
    """Intervals were requested where they would not reach their nominal coverage."""


class InferenceMixin(ABC):
    """The verdict, standard errors and intervals of a likelihood-based stream estimator.

    Every member raises `NotFittedError` until the estimator has seen rows.
    """

    @property
    @abstractmethod
    def _diagnostics(self) -> StreamDiagnostics: ...

    @abstractmethod
    def _split_values(self, values: FloatArray) -> NamedValues:
        """Return a flat vector of reported values by parameter name."""

    @property
    @abstractmethod
    def estimates_(self) -> NamedValues:
        """The estimates by parameter name, on the natural scale. A scalar parameter is a NumPy scalar."""

    @property
    def arrival_(self) -> Arrival:
        """The verdict on whether the estimate maximises the likelihood of the rows that it averages."""
        return self._diagnostics.arrival

    @property
    def standard_errors_(self) -> NamedValues | None:
        """The standard errors, shaped like `estimates_`; None if they are withheld.

        A complex entry contains the standard errors of the real and the imaginary part.
        """
        standard_errors = self._diagnostics.standard_errors
        return None if standard_errors is None else self._split_values(standard_errors)

    @property
    def withheld_(self) -> str:
        """The reason why `standard_errors_` is None; empty if it is not."""
        diagnostics = self._diagnostics
        if diagnostics.standard_errors is not None:
            return ""
        return diagnostics.withheld_reason if diagnostics.arrival.arrived else "the run has not arrived."

    def intervals(self, level: float = 0.95) -> dict[str, tuple[InexactArray, InexactArray]]:
        """Return normal confidence intervals.

        Parameters
        ----------
        level
            The confidence level, a fraction between 0 and 1.

        Returns
        -------
        dict
            The lower and upper limits by parameter name, each shaped like its entry in `estimates_`.

        Raises
        ------
        WithheldError
            If the standard errors are withheld.
        InputError
            If `level` is not between 0 and 1.
        """
        quantile = NormalDist().inv_cdf((1 + validate_fraction("level", level)) / 2)
        standard_errors = self.standard_errors_
        if standard_errors is None:
            raise WithheldError(f"Intervals are withheld: {self.withheld_} Verdict: {self.arrival_}")
        return {
            name: (estimate - quantile * standard_errors[name], estimate + quantile * standard_errors[name])
            for name, estimate in self.estimates_.items()
        }

    def summary(self) -> str:
        """Format the estimates, their standard errors and the verdict.

        Returns
        -------
        str
            A table of at most 60 estimates, followed by the verdict.
        """
        standard_errors, table = self.standard_errors_, []
        for name, values in self.estimates_.items():
            for index, value in np.ndenumerate(values):
                if len(index) < 3 or index[1] >= index[2]:  # Covariance matrices are symmetric.
                    error = "" if standard_errors is None else f"{np.asarray(standard_errors[name])[index]:.2g}"
                    table.append((f"{name}{list(index) if index else ''}", f"{value:.6g}", error))
        header = ("parameter", "estimate", "" if standard_errors is None else "standard error")
        lines = format_aligned_rows([header, *table[:_MAX_SUMMARY_LINES]], right_aligned=(1, 2))
        if len(table) > _MAX_SUMMARY_LINES:
            lines.append(f"... and {len(table) - _MAX_SUMMARY_LINES:,} more")
        lines += ["", f"Verdict: {self.arrival_}"]
        if standard_errors is None:
            lines.append(f"Standard errors are withheld: {self.withheld_}")
        return "\n".join(lines)
