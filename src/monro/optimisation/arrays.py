"""Array types, and small matrix helpers."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]
IntArray: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]


def make_symmetric(matrices: Array) -> Array:
    """Return the symmetric part of each matrix in the last two axes."""
    return (matrices + matrices.mT) / 2
