"""The options that all fits of a job share."""

from __future__ import annotations

from dataclasses import dataclass

from monro.kernels import DEFAULT_TOLERANCE
from monro.population.result.settings import EXACT_OBJECTIVE, Settings, get_objective_name


@dataclass(frozen=True)
class RefitOptions:
    """The keywords of `fit` that a workflow inherits from the fit that it starts from."""

    method: str = "auto"
    covariance: str = "information"
    tolerance: float = DEFAULT_TOLERANCE

    @classmethod
    def from_settings(cls, settings: Settings) -> RefitOptions:
        return cls(settings.refit_method, settings.covariance, settings.tolerance)

    @property
    def objective(self) -> str:
        return get_objective_name(self.method)

    @property
    def job_key(self) -> object:
        """What identifies these options in a journal. The exact routes agree, so they share one key."""
        if self.objective == EXACT_OBJECTIVE and self.covariance == "information":
            return self.tolerance  # The whole key in journals of 0.1.0.
        return self.tolerance, self.objective, self.covariance
