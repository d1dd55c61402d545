"""The critical values of estimates that rest on the differences between a few groups."""

from __future__ import annotations

import numpy as np

from monro.models import ParameterId
from monro.optimisation.arrays import Array
from monro.optimisation.intervals import compute_critical_values
from monro.optimisation.objective import S
from monro.population.estimation.maximum import MeasuredMaximum


def compute_group_critical_values(maximum: MeasuredMaximum[S], sample_sizes: Array) -> Array:
    """Return `compute_critical_values`, with Satterthwaite's degrees of freedom for the SDs between groups.

    With balanced groups they are exact for a mean, and for the coefficient of a covariate of the groups.
    """
    groups, covariance = maximum.conditionals.groups, maximum.diagnostics.covariance
    if groups is None:
        return compute_critical_values(sample_sizes)
    parameterisation, counts = maximum.route.problem.parameterisation, {x.name: x.observed_count for x in groups.levels}
    reciprocals, biases = 1 / sample_sizes, np.zeros(len(sample_sizes))
    indices = range(len(sample_sizes))[parameterisation.group_variances]
    for index, information in zip(indices, maximum.conditionals.group_information, strict=True):
        count = counts[ParameterId.parse_label(parameterisation.names[index]).level or ""]
        # The effect's part of the variance of a group's own estimate. The groups' scatter measures all that variance.
        reliability = maximum.diagnostics.constraints.root_information[index] * (2 / count) ** 0.5
        parts = (covariance @ information @ covariance).diagonal() / covariance.diagonal()
        fractions = np.nan_to_num(parts / reliability).clip(0, 1)
        fractions[index] = 1
        # Each coefficient that only these groups determine takes a degree of freedom, and biases the variance.
        coefficient_count = np.clip(np.nan_to_num(np.trace(covariance @ information) / reliability), 1, count - 1)
        reciprocals = np.maximum(reciprocals, fractions**2 / (count - coefficient_count + 1))
        biases = np.maximum(biases, fractions * (coefficient_count - 1) / (count - coefficient_count + 1))
    return compute_critical_values(1 / reciprocals) * np.sqrt(1 + biases)
