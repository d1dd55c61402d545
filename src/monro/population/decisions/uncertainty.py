"""The `uncertainty` argument of the functions in this package."""

from __future__ import annotations

import os
import warnings
from typing import TypeAlias

import numpy as np

from monro.errors import InputError
from monro.formatting import format_list
from monro.kernels import EventTable
from monro.population.result.fit import Fit
from monro.population.simulation.array_types import FloatArray
from monro.population.simulation.distributions import EstimateDistribution, PopulationDistribution
from monro.population.simulation.loading import describe_verdict
from monro.population.simulation.parameter_draws import DrawSource, Uncertainty, get_draw_source
from monro.population.workflows.result import WorkflowResult
from monro.validation import validate_fraction, validate_integer

UncertaintyArgument: TypeAlias = Uncertainty | str | os.PathLike[str]


def warn_unless_arrived(fit: Fit) -> None:
    """For a result that is a table, and so has no notes."""
    if not fit.arrived:
        warnings.warn(describe_verdict(fit), stacklevel=3)


class ParameterUncertainty:
    """Draws of a fit's parameters, and percentile intervals from them. It is false if there is no uncertainty."""

    def __init__(self, fit: Fit | None, uncertainty: UncertaintyArgument, level: float, draw_count: int) -> None:
        loaded: object = uncertainty
        if isinstance(uncertainty, str | os.PathLike):
            from monro.population.workflows.loading import load_workflow  # It imports every workflow.

            loaded = load_workflow(uncertainty)
        self.source: DrawSource | None = get_draw_source(loaded)
        self.level = validate_fraction("level", level)
        self._fit, self._is_requested = fit, bool(loaded)
        self.max_count, self._count = validate_integer("draws", draw_count, 2, 100_000) * self._is_requested, 0
        if self._is_requested and fit is None:
            raise InputError("Parameter uncertainty comes from a fit, and this is a model. Give uncertainty=False.")

    def __bool__(self) -> bool:
        return self._is_requested

    def draw_populations(self, event_table: EventTable, seed: int) -> PopulationDistribution:
        populations = EstimateDistribution(self._fit, event_table, {}, self.source).draw_sample(self.max_count, seed)
        self._count = len(populations.natural_values)
        return populations

    def compute_limits(self, draws: FloatArray) -> FloatArray:
        """Return the lower and the upper limit along the first axis, as a bootstrap computes its own."""
        limits: FloatArray = np.quantile(draws, [(1 - self.level) / 2, (1 + self.level) / 2], axis=0, method="weibull")
        return limits

    def list_notes(self) -> list[str]:
        """Return what qualifies a result, after `draw_populations`."""
        notes = [describe_verdict(self._fit)] if self._fit and not self._fit.arrived else []
        if self._fit and (names := [name for group in self._fit.inseparable for name in group]):
            notes.append(
                f"The data do not determine {format_list(names)}. Other values fit as well, and may change this."
            )
        if self and self._fit and self._fit.boundary and not self.source:
            notes.append(f"The intervals treat {format_list(self._fit.boundary)}, on the boundary, as known.")
        if self:
            origin = (
                f"the {self.source.workflow}" if isinstance(self.source, WorkflowResult) else "the fit's covariance"
            )
            notes.append(f"The {100 * self.level:g}% intervals are from {self._count:,} draws of {origin}.")
            if self._count < round(2 / (1 - self.level)) - 1:
                notes.append("With so few draws, the intervals are only their range, and too narrow.")
            if isinstance(self.source, WorkflowResult) and not self.source.sound:
                notes += self.source.notes()
        return notes
