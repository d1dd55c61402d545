"""The four approximations as variations of one formula, and the rows that each can take.

A subject's deviance is -2 log p(y | effects) + u'u + log |I + L' A L| at the u that minimises the first two terms.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import field, replace

import numpy as np

from monro.compiler import Buffer, Expr, log
from monro.errors import ModelError
from monro.frozen import frozen_dataclass
from monro.kernels import EventTable
from monro.models.columns import DV
from monro.models.continuous import Normal
from monro.models.observation_model import ObservationModel
from monro.optimisation.arrays import Array
from monro.population.objectives.approximate import block_terms
from monro.population.objectives.approximate.scores import emit_deviance_and_score
from monro.population.objectives.modes.finder import SearchArguments
from monro.population.objectives.modes.memory import ModeKernelBuilder
from monro.population.problem.problem import list_information_terms


@frozen_dataclass
class Approximation:
    """The `SubjectTask` of the method `name`."""

    name: str
    # Whether the residual variances stay at their values at zero effects: no interaction.
    has_frozen_weights: bool = False
    # Whether the predictions are linearised at zero effects, so that no search is needed.
    is_linearised: bool = False
    # Whether A is minus the log-likelihood's Hessian. Otherwise it is the expectation of that.
    uses_hessian: bool = False
    # See `block_terms`. The compiled search does not depend on it.
    lag_count: int = field(default=0, compare=False, repr=False)

    @property
    def precision_term_count(self) -> int:
        return block_terms.count_precision_terms(self.lag_count)

    def bind_table(self, event_table: EventTable) -> tuple[Approximation, EventTable]:
        """Return the task for `event_table`, and the table whose model has the variables that its terms use."""
        lag_counts = {} if self.uses_hessian else block_terms.count_lags(event_table, self.is_linearised)
        if not any(lag_counts.values()):
            return self, event_table
        return replace(self, lag_count=max(lag_counts.values())), block_terms.add_lags(event_table, lag_counts)

    def list_terms(self, observation_model: ObservationModel, censored: bool) -> Sequence[Expr]:
        if self.uses_hessian:
            return list_information_terms(observation_model, censored)
        if self.lag_count and isinstance(observation_model, Normal):
            return block_terms.list_block_terms(observation_model, self.has_frozen_weights, self.lag_count)
        location, sd = observation_model.location, observation_model.residual_sd
        precision = 1 / (sd * sd)
        if self.has_frozen_weights:
            return [location - (log(DV) if observation_model.is_log_scale else DV), precision]
        return [location, precision, sd, 2 * precision]

    def emit_task(self, builder: ModeKernelBuilder, arguments: SearchArguments, output: Buffer) -> None:
        emit_deviance_and_score(builder, arguments, output, self.is_linearised, self.uses_hessian)

    def compute_constants(self, event_table: EventTable) -> Array:
        """Return what each subject's log-likelihood has besides the compiled part."""
        dataset, rows = event_table.dataset, event_table.rows
        if not self.has_frozen_weights:
            return np.zeros(len(dataset.ids))
        is_log_scale = np.array([model.is_log_scale for model in event_table.model.observation_models])
        jacobians = np.where(is_log_scale[event_table.endpoint], dataset.dv[rows], 1.0)
        return np.bincount(dataset.subject[rows], -np.log(math.tau**0.5 * jacobians), len(dataset.ids)).astype(float)

    def validate_rows(self, event_table: EventTable) -> None:
        """Raise an error if the method needs normal rows and some are not."""
        if self.uses_hessian:
            return
        alternative = 'Use method="laplace" (--method laplace), or the default method, which is exact.'
        for endpoint in np.unique(event_table.endpoint):
            model = event_table.model.observation_models[endpoint]
            if model.gaussian_sd is None:
                kind = "truncated " * (getattr(model, "truncated_below", None) is not None) + model.distribution_name
                raise ModelError(
                    f'The method "{self.name}" needs Normal or LogNormal observations, and the model has {kind} ones. '
                    + alternative
                )
        block_terms.validate_group_sizes(event_table, self.name, alternative)
        dataset = event_table.dataset
        censored_rows = event_table.rows[dataset.censored[event_table.rows] != 0]
        remedy = f'The method "{self.name}" cannot fit censored observations. {alternative}'
        dataset.reject_rows(censored_rows, "CENS" if "CENS" in dataset.roles else "DV", remedy)


APPROXIMATIONS = {
    approximation.name: approximation
    for approximation in (
        Approximation("fo", has_frozen_weights=True, is_linearised=True),
        Approximation("foce", has_frozen_weights=True),
        Approximation("focei"),
        Approximation("laplace", uses_hessian=True),
    )
}
