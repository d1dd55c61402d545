"""Monte Carlo tests. Row 0 of an array holds the data's statistics, and each further row those of one replicate.

Under the model the rows are exchangeable, so a p-value needs no assumption of independence or normality.
"""

import numpy as np

from monro.population.simulation.array_types import FloatArray

# Significance levels.
FLAGGED_LEVEL, BORDERLINE_LEVEL = 0.01, 0.05


def compute_z_scores(statistics: FloatArray) -> FloatArray:
    """Standardise each column. A constant column becomes 0."""
    sd: FloatArray = statistics.std(axis=0)
    centred: FloatArray = statistics - statistics.mean(axis=0)
    return centred / np.where(sd > 0, sd, np.inf)


def compute_row_distances(statistics: FloatArray) -> FloatArray:
    """Return the Euclidean norm of each row's z-scores, itself standardised over the rows."""
    return compute_z_scores(np.sqrt((compute_z_scores(statistics) ** 2).sum(axis=1)))


def compute_p_value(distances: FloatArray) -> float:
    return float((distances >= distances[0]).mean())
