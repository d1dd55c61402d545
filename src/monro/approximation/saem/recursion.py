"""The SAEM recursion: S += gain * (s - S) on the sufficient statistics, then the M-step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from monro.approximation.gains import Stepper
from monro.approximation.update import update_estimate


class LatentModel(Protocol):
    """A model as the recursion sees it. It holds its own latent variables and random numbers."""

    def sample_statistics(self, parameters: NDArray[np.float64]) -> NDArray[np.float64]:
        """Simulate the latent variables at `parameters`, and return the complete-data sufficient statistics."""

    def maximise_parameters(self, statistics: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the parameters that maximise the complete-data likelihood at `statistics`."""

    def scale_direction(self, direction: NDArray[np.float64], statistics: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return a change of `statistics` without its units, for an adaptive schedule."""


@dataclass(frozen=True, eq=False)
class SaemState:
    """The running `statistics`, the `parameters` of the next simulation, and the `gain` of the last step."""

    statistics: NDArray[np.float64]
    parameters: NDArray[np.float64]
    gain: float = np.nan


def take_saem_step(model: LatentModel, state: SaemState, stepper: Stepper) -> SaemState:
    """Simulate, update the statistics with the next gain of `stepper`, and maximise."""
    drawn = model.sample_statistics(state.parameters)
    is_adaptive = stepper.schedule.adaptive
    gain = stepper.next(model.scale_direction(drawn - state.statistics, state.statistics) if is_adaptive else None)
    statistics = update_estimate(state.statistics, drawn, gain)
    return SaemState(statistics, model.maximise_parameters(statistics), gain)
