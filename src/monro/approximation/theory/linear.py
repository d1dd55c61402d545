"""The linearisation of a problem at its root, which determines its convergence rates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monro.errors import InputError
from monro.validation import set_frozen_fields, validate_finite_array

Array: TypeAlias = NDArray[np.floating]
FloatOrArray: TypeAlias = float | Array
"""A result that is a float for a scalar problem and an array otherwise."""


@dataclass(frozen=True, init=False, eq=False)
class Linear:
    """A problem whose direction is `-drift @ error + noise`, with noise that is independent between steps.

    Results for this problem are floats if `drift` is a number, and arrays if it is a matrix.

    Parameters
    ----------
    drift
        The change in the mean direction per unit of error: a number or a square matrix. Every eigenvalue must have a
        positive real part.
    noise
        The SD of the direction: one number, or one per coordinate. The default is 1.
    covariance
        The covariance matrix of the direction, instead of `noise`.

    Attributes
    ----------
    drift
        The drift as a matrix.
    covariance
        The covariance matrix of the direction.
    scalar
        Whether `drift` was passed as a number.

    Raises
    ------
    InputError
        If the drift is unstable, the shapes disagree, the covariance is not positive semidefinite, both `noise` and
        `covariance` are passed, or the variances would overflow.
    """

    drift: Array
    covariance: Array
    scalar: bool

    def __init__(
        self, drift: ArrayLike = 1.0, noise: ArrayLike | None = None, *, covariance: ArrayLike | None = None
    ) -> None:
        matrix = validate_drift(drift)
        if covariance is None:
            sd = validate_finite_array("noise", 1.0 if noise is None else noise)
            if sd.shape not in ((), (len(matrix),)) or np.any(sd < 0) or np.any(sd > 1e150):
                raise InputError(
                    f"noise is {sd.tolist()}; it must be an SD from 0 to 1e150, or one for each coordinate of the "
                    "drift. Pass a matrix as covariance=."
                )
            covariance = np.eye(len(matrix)) * sd**2
        elif noise is not None:
            raise InputError("Pass noise (an SD) or covariance (a matrix), not both.")
        covariance = _validate_covariance(covariance, len(matrix))
        set_frozen_fields(self, drift=matrix, covariance=covariance, scalar=np.ndim(drift) == 0)
        # Variances scale as (noise / drift) ** 2, which must not overflow.
        max_sd = np.sqrt(self.covariance.max())
        if not 1e-100 <= self.slowest_drift <= 1e100 or max_sd > 1e150 * self.slowest_drift:
            raise InputError(
                f"A drift of {self.slowest_drift:g} with noise {max_sd:g} is out of range: the drift must be from "
                "1e-100 to 1e100, and the noise at most 1e150 times that. Measure the problem in other units."
            )

    @property
    def dimension(self) -> int:
        """The number of coordinates."""
        return len(self.drift)

    @property
    def eigenvalues(self) -> NDArray[np.inexact]:
        """The eigenvalues of the drift, which may be complex."""
        return np.linalg.eigvals(self.drift)

    @property
    def slowest_drift(self) -> float:
        """The smallest real part of an eigenvalue of the drift."""
        return float(self.eigenvalues.real.min())

    @property
    def gain_limit(self) -> float:
        """The smallest gain that does not contract the error: 2 / drift for a scalar problem."""
        return 2 * float((1 / self.eigenvalues).real.min())


def validate_start_error(problem: Linear, start_error: ArrayLike) -> Array:
    """Return `start_error`, one number or one per coordinate, with shape (dimension,)."""
    return validate_finite_array("start_error", start_error, (), (problem.dimension,)) * np.ones(problem.dimension)


def unpack_scalar(result: Array, is_scalar: bool) -> FloatOrArray:
    """Return the only element of `result` if `is_scalar`, and `result` otherwise."""
    return result.item() if is_scalar else result


def validate_drift(drift: ArrayLike, description: str = "The drift") -> Array:
    """Return `drift` as a square matrix whose eigenvalues have positive real parts. Errors begin with `description`."""
    matrix = np.atleast_2d(validate_finite_array("drift", drift))
    if matrix.shape != (len(matrix), len(matrix)):
        raise InputError(f"drift has shape {np.shape(drift)}; it must be a number or a square matrix.")
    eigenvalue = min(np.linalg.eigvals(matrix), key=lambda value: value.real)
    if eigenvalue.real <= 0:
        eigenvalue = eigenvalue if eigenvalue.imag else eigenvalue.real
        evidence = f"it is {eigenvalue:.4g}" if matrix.size == 1 else f"it has the eigenvalue {eigenvalue:.4g}"
        raise InputError(
            f"{description} is unstable: {evidence}, so from step 1 on no gain contracts the error. Every eigenvalue "
            "needs a positive real part; check the signs."
        )
    return matrix


def _validate_covariance(covariance: ArrayLike, dimension: int) -> Array:
    shapes = [(dimension, dimension), *([()] if dimension == 1 else [])]
    matrix = np.atleast_2d(validate_finite_array("covariance", covariance, *shapes))
    # Test the correlation matrix, so that the tolerances do not depend on the units of a coordinate.
    sd = np.sqrt(np.abs(np.diag(matrix)))
    sd[sd == 0] = 1
    correlation = matrix / np.outer(sd, sd)
    if not np.allclose(correlation, correlation.T, atol=1e-8) or np.linalg.eigvalsh(correlation)[0] < -1e-8:
        raise InputError(f"covariance is {matrix.tolist()}; it must be symmetric with no negative eigenvalue.")
    return matrix
