"""Central differences of a cheap function that takes many points at once."""

from collections.abc import Callable

import numpy as np

from monro.optimisation.arrays import Array


def estimate_hessian(compute_values: Callable[[Array], Array], steps: Array) -> Array:
    """Return the Hessian at 0 of a function of offsets (..., coordinates). It is 0 where an element of `steps` is."""
    indices = np.flatnonzero(steps)
    rows, columns = indices[np.array(np.triu_indices(len(indices)))]
    first, second = np.diag(steps)[rows], np.diag(steps)[columns]
    values = compute_values(np.array([first + second, -first - second, first - second, second - first]))
    hessian = np.zeros((len(steps), len(steps)))
    differences = (values[0] - values[2]) + (values[1] - values[3])
    hessian[rows, columns] = hessian[columns, rows] = differences / (4 * steps[rows] * steps[columns])
    return hessian
