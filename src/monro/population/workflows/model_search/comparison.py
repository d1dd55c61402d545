"""The rule that selects among structures, and the comparison of two models that it uses."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from monro.population.workflows.model_search.library import ModelSpec

# Of a one-sided test at the 5% level.
CRITICAL_VALUE = 1.645
# A smaller difference in BICc is not strong evidence (Kass and Raftery, 1995).
CLOSE_EXCESS = 6.0


class Evidence(NamedTuple):
    """The result of a screen or a full fit. `deviances` has each subject's -2LL, unless they were not measured."""

    bicc: float
    deviances: Sequence[float]

    def compute_difference_se(self, other: Evidence) -> float:
        """Return the standard error of the difference in BICc, from its variation between subjects."""
        if not (self.deviances and other.deviances):
            return math.nan
        with np.errstate(invalid="ignore"):
            differences = np.subtract(self.deviances, other.deviances)
            return math.sqrt(len(differences) * differences.var(ddof=1))

    def is_close_to(self, other: Evidence) -> bool:
        """Return whether the data fail to show that this model is worse than `other`."""
        excess = self.bicc - other.bicc
        return excess <= CLOSE_EXCESS or excess <= CRITICAL_VALUE * self.compute_difference_se(other)


def list_admissible_models(models: Mapping[ModelSpec, Evidence]) -> list[ModelSpec]:
    """Return the models that are clearly better than each special case of theirs, by BICc. The first is selected.

    BICc alone would add a compartment for a few subjects' outliers, since it takes the distributions as exact.
    """

    def is_reducible(spec: ModelSpec) -> bool:
        return any(spec.structure.extends(x.structure) and models[x].is_close_to(models[spec]) for x in models)

    return sorted((spec for spec in models if not is_reducible(spec)), key=lambda spec: models[spec].bicc)
