"""The transitive closure of a directed graph that is given by its adjacency matrix."""

import numpy as np
from numpy.typing import NDArray


def compute_reachability(adjacency: NDArray[np.bool_], *, reflexive: bool = False) -> NDArray[np.bool_]:
    """Return the (n, n) matrix whose element [i, j] is true if a path of one or more edges leads from i to j.

    With `reflexive`, the diagonal is true as well. Warshall's algorithm, O(n**3).
    """
    reachability = np.array(adjacency, dtype=bool)
    for intermediate in range(len(reachability)):
        reachability[reachability[:, intermediate].copy()] |= reachability[intermediate]
    if reflexive:
        np.fill_diagonal(reachability, True)
    return reachability
