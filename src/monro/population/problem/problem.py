"""A model bound to its data and compiled: what every stage of a fit shares, and none changes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from monro.compiler import Expr, WorkerPool, compute_derivatives, find_symbols
from monro.errors import DataError
from monro.frozen import frozen_dataclass
from monro.kernels import DEFAULT_TOLERANCE, EventTable, KernelOutput, SubjectKernel, compile_subject_kernel
from monro.models.columns import CENSORED, DV, LIMIT
from monro.models.expression_tree import collect_expressions
from monro.models.observation_model import ObservationModel
from monro.optimisation.arrays import Array, IntArray
from monro.population.problem.parameterisation import Parameterisation
from monro.population.problem.penalty import Penalty
from monro.population.problem.stopwatch import Stopwatch

# The ODE solver's relative tolerance where log-likelihoods are only compared.
COMPARISON_TOLERANCE = 1e-3
# Draws are cheap with fewer observations than this and no ODE solver.
_MAX_CHEAP_OBSERVATIONS = 1000


@frozen_dataclass
class LikelihoodSettings:
    """How exactly the conditional log-likelihood is computed."""

    # Relative.
    ode_tolerance: float
    # Added to each residual SD, as a multiple of the endpoint's typical observation.
    sd_floor: float = 0.0


class Problem:
    """`tolerance` is the ODE solver's relative tolerance that the user requested.

    Kernels are compiled when they are first needed, in a block of `compilation`.
    """

    def __init__(
        self,
        event_table: EventTable,
        workers: WorkerPool,
        tolerance: float = DEFAULT_TOLERANCE,
        parameterisation: Parameterisation | None = None,
    ) -> None:
        dataset, model = event_table.dataset, event_table.model
        if not len(event_table.rows):
            raise DataError(
                f"{dataset.source} has no observations to fit. It needs a DV column with values on rows that are not "
                "doses; `monro data FILE` shows how the file was read."
            )
        self.event_table, self.workers, self.tolerance = event_table, workers, tolerance
        self.parameterisation = parameterisation = parameterisation or Parameterisation(event_table)
        self.compilation = Stopwatch()
        # Priors are on the user's parameters, of which `event_table` may have a transform. So a fit sets this.
        self.penalty: Penalty | None = None
        # Whether `validate_initial_likelihood` has accepted it, which each route that samples asks for.
        self.is_validated = False
        self.observation_counts = np.diff(event_table.row_starts)
        # A subject with no observations adds nothing to the likelihood.
        self.observed_subjects = np.flatnonzero(self.observation_counts)

        endpoints, magnitudes = model.observation_models, np.abs(dataset.dv[event_table.rows])
        # For each endpoint, on the scale of its residuals.
        self.typical_magnitudes = np.array(
            [
                1.0 if endpoint.is_log_scale else _find_positive_median(magnitudes[event_table.endpoint == index])
                for index, endpoint in enumerate(endpoints)
            ]
        )
        self.is_continuous = all(endpoint.is_continuous for endpoint in endpoints) and not dataset.censored.any()
        expressions = [expression for endpoint in endpoints for expression in endpoint.structural_expressions]
        dynamics = model.dynamics.select_carried(expressions)
        structural_symbols = set(find_symbols([*collect_expressions((dynamics, model.mixture)), *expressions]))
        # Whether each free typical value, and each fixed-effect-only input, acts on the residual error alone.
        self.is_residual_parameter = np.array(
            [p.symbol not in structural_symbols for p in parameterisation.free_parameters], bool
        )
        self.is_residual_input = np.array(
            [p.symbol not in structural_symbols for p in parameterisation.active_parameters], bool
        )
        self.is_residual_input[: parameterisation.effect_count] = False

    @cached_property
    def has_cheap_draws(self) -> bool:
        return len(self.event_table.rows) < _MAX_CHEAP_OBSERVATIONS and not self.event_table.uses_ode_solver

    @cached_property
    def subject_kernel(self) -> SubjectKernel:
        with self.compilation.measure_block():
            return compile_subject_kernel(self.event_table, list_information_terms)

    def create_settings(self, ode_tolerance: float = 0.0, sd_floor: float = 0.0) -> LikelihoodSettings:
        """Return settings that are no tighter than the user's. The defaults give the user's likelihood."""
        return LikelihoodSettings(max(ode_tolerance, self.tolerance), sd_floor)

    def compute_penalty(self, theta: Array) -> float:
        return float(self.penalty.compute_values(theta)) if self.penalty else 0.0

    def build_inputs(self, theta: Array, subjects: IntArray, effects: Array) -> Array:
        """Return the kernel's inputs for the whole data set, given the effects (subjects, d, draws) of `subjects`."""
        parameterisation, subject_count = self.parameterisation, len(self.event_table.dataset.ids)
        inputs = np.tile(parameterisation.compute_typical_inputs(theta)[:, None], (subject_count, 1, effects.shape[2]))
        inputs[subjects[:, None], parameterisation.input_indices[: parameterisation.effect_count]] += effects
        return inputs

    def compute_log_likelihoods(self, inputs: Array, settings: LikelihoodSettings) -> KernelOutput:
        """Run the kernel on `inputs`, which broadcast to (subjects, kernel inputs, draws), and record nothing."""
        return self.subject_kernel.run_subjects(
            inputs,
            tolerance=settings.ode_tolerance,
            sd_floors=settings.sd_floor * self.typical_magnitudes,
            recording=False,
            workers=self.workers,
        )


@lru_cache(64)
def list_information_terms(observation_model: ObservationModel, censored: bool) -> Sequence[Expr]:
    """Return the values that an observation is informative about, each followed by that information.

    A value that the observation model does not declare (a Student's df, for example) gets its squared score.
    """
    log_likelihood = observation_model.log_likelihood(censored)
    terms = observation_model.compute_information_terms(censored)
    declared = {DV, CENSORED, LIMIT, *find_symbols([value for value, _ in terms])}
    undeclared = [symbol for symbol in find_symbols([log_likelihood]) if symbol not in declared]
    terms += [(symbol, compute_derivatives([log_likelihood], symbol)[0] ** 2) for symbol in undeclared]
    return tuple(expression for term in terms for expression in term)


def _find_positive_median(magnitudes: Array) -> float:
    positive = magnitudes[magnitudes > 0]
    return float(np.partition(positive, len(positive) // 2)[len(positive) // 2]) if len(positive) else 1.0
