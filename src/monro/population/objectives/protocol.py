"""What the stages of a fit need from a likelihood, besides what the optimiser does."""

from __future__ import annotations

from typing import Protocol, runtime_checkable

from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, IntArray
from monro.optimisation.objective import Objective, S
from monro.population.problem.problem import LikelihoodSettings, Problem
from monro.population.result.groups import GroupEffects


@frozen_dataclass(eq=False)
class Conditionals:
    """Each subject's random effects given its data, as deviations from the population's centre."""

    modes: Array  # (subjects, d)
    means: Array  # (subjects, d)
    covariances: Array  # (subjects, d, d)
    # (n,) the Gauss-Newton information about each active input if the effects were known, summed over the subjects.
    input_information: Array
    # (subjects, classes) in a mixture. The other arrays are then those of the most probable class.
    class_probabilities: Array | None = None
    # With effects above the subject: those; and for each free SD of one, the information from between its groups.
    groups: GroupEffects | None = None
    group_information: tuple[Array, ...] = ()


@frozen_dataclass
class NumericalError:
    """Estimates of how far a deterministic objective is from the function that it stands for."""

    deviance: float = 0.0
    # Why the objective's maximum may not be that function's; empty if it is.
    failure_reason: str = ""


class PopulationObjective(Objective[S], Protocol[S]):
    """An objective whose units are `subjects`, which index the data set of `problem`."""

    @property
    def problem(self) -> Problem: ...

    @property
    def subjects(self) -> IntArray: ...

    @property
    def settings(self) -> LikelihoodSettings: ...

    def compute_conditionals(self, theta: Array, state: S) -> Conditionals:
        """Return the conditional distributions. The last evaluation with `state` was at `theta`."""


class DeterministicObjective(PopulationObjective[S], Protocol[S]):
    """An objective without Monte Carlo error. Its class is called with `(problem, subjects, settings)`."""

    @property
    def has_single_maximum(self) -> bool:
        """Whether the model's structure makes other starts unnecessary."""

    def improve_start(self, theta: Array) -> Array:
        """Return a start that is cheaper to compute than the iterations that it saves, or else `theta`."""

    def verify_state(self, theta: Array, state: S) -> tuple[NumericalError, S | None]:
        """Check the modes or nodes of `state`, whose last evaluation was at the maximum `theta`, by a thorough search.

        Return the error, and a better state if the maximum must be refined again with it.
        """


@runtime_checkable
class ReloadableObjective(Protocol[S]):
    """An objective that keeps a copy of the covariates, and can renew it for less than a new objective would cost."""

    def reload_covariates(self, theta: Array, state: S) -> S:
        """Read the covariates again, which have changed in place. Return a new state that begins with `state`."""
