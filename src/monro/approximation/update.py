"""The stochastic approximation update."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from monro.compiler import Expr


@overload
def update_estimate(estimate: float, target: float, gain: float) -> float: ...
@overload
def update_estimate(estimate: Expr, target: Expr | float, gain: Expr | float) -> Expr: ...
@overload
def update_estimate(estimate: float, target: Expr, gain: Expr | float) -> Expr: ...
@overload
def update_estimate(estimate: float, target: float, gain: Expr) -> Expr: ...
@overload
def update_estimate(
    estimate: NDArray[np.floating], target: NDArray[np.floating] | float, gain: NDArray[np.floating] | float
) -> NDArray[np.float64]: ...
@overload
def update_estimate(
    estimate: float, target: NDArray[np.floating], gain: NDArray[np.floating] | float
) -> NDArray[np.float64]: ...
def update_estimate(estimate: Any, target: Any, gain: Any) -> Any:
    """Return `estimate + gain * (target - estimate)`, for numbers, arrays or traced expressions.

    Parameters
    ----------
    estimate
        The current estimate. It is not modified.
    target
        A noisy target, in the units of `estimate`.
    gain
        The fraction of the distance to `target` to move.

    Returns
    -------
    float, array or expression
        The updated estimate.
    """
    return estimate + gain * (target - estimate)
