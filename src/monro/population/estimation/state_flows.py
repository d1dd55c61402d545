"""Which states of an ODE system act on which."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from monro.compiler import Expr, compute_derivatives, is_constant
from monro.models.dynamics import State
from monro.optimisation.arrays import Mask


def compute_state_flows(states: Sequence[State]) -> tuple[list[list[Expr]], Mask]:
    """Return the rates by [source][target], and which of those between two different states are not zero."""
    return _compute_flows(tuple(state.derivative for state in states), tuple(state.symbol for state in states))


@lru_cache(maxsize=64)
def _compute_flows(derivatives: tuple[Expr, ...], symbols: tuple[Expr, ...]) -> tuple[list[list[Expr]], Mask]:
    rates = [compute_derivatives(derivatives, symbol) for symbol in symbols]
    has_flow = np.array([[not is_constant(rate, 0) for rate in row] for row in rates])
    np.fill_diagonal(has_flow, False)
    has_flow.flags.writeable = False
    return rates, has_flow
