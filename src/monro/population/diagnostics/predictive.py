"""The result of a visual predictive check."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from monro.formatting import escape_unprintable
from monro.population.diagnostics.monte_carlo_tests import BORDERLINE_LEVEL, FLAGGED_LEVEL, compute_p_value
from monro.population.diagnostics.predictive_curves import Panel
from monro.population.diagnostics.result import Diagnosis
from monro.population.simulation.array_types import FloatArray

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class PredictiveCheck:
    """A visual predictive check as numbers, as returned by `predictive_check`.

    Attributes
    ----------
    panels
        The curves and their bands, by endpoint and stratum.
    distances
        By endpoint name, the standardised distance from the mean curves: the data's first, then each replicate's.
    x
        The name of the x axis.
    corrected
        Whether continuous endpoints are prediction-corrected.
    level
        The fraction of replicates that each band contains.
    replicates
        The number of simulated studies.
    diagnosis
        The diagnosis that holds the fit and the simulation.
    """

    panels: list[Panel]
    distances: Mapping[str | None, FloatArray]
    x: str
    corrected: bool
    level: float
    replicates: int
    diagnosis: Diagnosis

    @property
    def p_values(self) -> dict[str | None, float]:
        """By endpoint name, the fraction of replicates whose distance is at least the data's."""
        return {name: compute_p_value(distances) for name, distances in self.distances.items()}

    @property
    def flagged(self) -> bool:
        """Whether any endpoint's p-value is at most 0.01."""
        return min(self.p_values.values()) <= FLAGGED_LEVEL

    @property
    def table(self) -> pd.DataFrame:
        """One row per curve and bin: endpoint, stratum, curve, x, count, observed, low, median, high and outside."""
        import pandas as pd

        tables = [
            pd.DataFrame(
                {"endpoint": panel.endpoint, "stratum": panel.stratum, "curve": name, "x": panel.x}
                | {"count": panel.counts}
                | {column: getattr(panel, column)[index] for column in ("observed", "low", "median", "high", "outside")}
            )
            for panel in self.panels
            for index, name in enumerate(panel.names)
        ]
        return pd.concat(tables, ignore_index=True)

    def __repr__(self) -> str:
        return "\n".join(map(escape_unprintable, format_endpoint_summaries(self)))


def format_endpoint_summaries(check: PredictiveCheck) -> list[str]:
    """Return one sentence per endpoint, with the number of points outside their bands and the p-value."""
    summaries = []
    for endpoint, p_value in check.p_values.items():
        panels = [panel for panel in check.panels if panel.endpoint == endpoint]
        outside_count = sum(panel.outside.sum() for panel in panels)
        point_count = sum((~np.isnan(panel.observed)).sum() for panel in panels)
        prefix = "" if endpoint is None else f"Endpoint {endpoint}: "
        if p_value <= FLAGGED_LEVEL:
            conclusion = "a significant deviation"
        else:
            conclusion = "borderline" if p_value <= BORDERLINE_LEVEL else "no significant deviation"
        summaries.append(
            f"{prefix}{outside_count} of {point_count} points are outside their bands; "
            f"overall, {conclusion} (p = {p_value:.2g})."
        )
    return summaries
