"""The graph's operations, and their NumPy equivalents. The names are stored in saved files and must not change."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

COMPARISONS = frozenset({"less", "less_equal", "equal"})

# Operations that have the name and the meaning of a NumPy ufunc.
UFUNC_OPERATIONS = COMPARISONS | {
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "negative", "absolute", "power"),
    *("minimum", "maximum", "floor", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos"),
}
_SCIPY_FUNCTION_NAMES = {"log_gamma": "gammaln", "log_normal_cdf": "log_ndtr", "normal_quantile": "ndtri"}
_OTHER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "where": np.where,
    "detach": np.asarray,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": lambda x, n: (np.asarray(x).astype(np.uint64) >> np.asarray(n).astype(np.uint64)).astype(np.int64),
    "to_float": lambda x: np.asarray(x).astype(np.float64),
    "to_int": lambda x: np.asarray(x).astype(np.int64),
    "to_bits": lambda x: np.asarray(x, np.float64).view(np.int64),
    "from_bits": lambda x: np.asarray(x, np.int64).view(np.float64),
}
OPERATIONS = frozenset({*UFUNC_OPERATIONS, *_SCIPY_FUNCTION_NAMES, *_OTHER_FUNCTIONS})


def get_numpy_function(op: str) -> Callable[..., Any]:
    """Return the array function that evaluates `op`. SciPy is imported only if `op` needs it."""
    function: Callable[..., Any]  # The result is an array or a scalar, with the dtype of the node's kind.
    if op in _SCIPY_FUNCTION_NAMES:
        function = getattr(importlib.import_module("scipy.special"), _SCIPY_FUNCTION_NAMES[op])
    else:
        function = getattr(np, op) if op in UFUNC_OPERATIONS else _OTHER_FUNCTIONS[op]
    return function
