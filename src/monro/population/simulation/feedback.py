"""Simulate the samples of a model whose carried variables are computed from its observations."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from monro.compiler import Expr
from monro.kernels import EventTable
from monro.kernels.event_table import gather_ranges
from monro.kernels.row_updates import group_output_updates, list_source_endpoints
from monro.models import Model
from monro.models.carried_variables import OBSERVATION_ROW
from monro.population.simulation.array_types import FloatArray, IntArray
from monro.population.simulation.evaluator import BoundObservationModel, ModelEvaluator
from monro.population.simulation.history import split_by_rank
from monro.population.simulation.history_detection import HistoryError
from monro.population.simulation.limits import QuantificationLimits

# Each subject that is paused keeps a workspace, of up to some tens of kilobytes for 32 draws.
_MAX_PAUSED_SUBJECT_COUNT = 2048


def draw_outcomes(bound: BoundObservationModel, rng: np.random.Generator, with_residual: bool) -> FloatArray:
    """Without `with_residual`, return a continuous prediction, but draw a discrete outcome: a later row needs one."""
    is_drawn = bound.model.can_be_simulated and (with_residual or bound.model.is_discrete)
    return bound.draw_observations(rng) if is_drawn else bound.evaluate(bound.model.prediction)


def validate_sources(model: Model, derived_names: list[str]) -> None:
    """Raise `HistoryError` if the observations that the updates use cannot be simulated one after another."""
    for endpoint in list_source_endpoints(model):
        observation_model = model.observation_models[endpoint]
        if observation_model.is_time_to_event:
            raise HistoryError(
                "A carried variable uses the DV of an event endpoint, whose rows differ between replicates, so the "
                "model cannot be simulated. Restrict the update with endpoint=, or use counts at fixed visits."
            )
        if observation_model.has_likelihood and not observation_model.can_be_simulated:
            raise HistoryError(
                "A carried variable uses the DV of an endpoint that is a formula in DV, such as LogDensity, so the "
                "model cannot be simulated. Use a built-in distribution."
            )
        if derived_names:
            raise HistoryError(
                f"Column {derived_names[0]} is computed from DV, and cannot be simulated together with a carried "
                "variable that is. Compute it in the model too, with mo.previous or mo.carried."
            )


def validate_event_updates(model: Model, endpoints: list[int]) -> None:
    """Raise `HistoryError` if a simulated row of the event `endpoints` would update a variable for a later sample."""
    groups = group_output_updates(model)
    for endpoint in endpoints:
        event = model.event_models[endpoint]
        is_last_sample = len(model.event_models) == 1 and (event.terminal or len(model.observations) == 1)
        has_several_rows = event.allows_multiple_events or event.interval_censored
        if OBSERVATION_ROW + endpoint in groups and (has_several_rows or not is_last_sample):
            raise HistoryError(
                "A carried variable is updated on the rows of an event endpoint, which differ between replicates, so "
                'the model cannot be simulated. Restrict the update with endpoint=, on="doses" or on="other", or use '
                "counts at fixed visits."
            )


class FeedbackSampler:
    """Pauses each subject after each sample whose DV an update uses, and draws that DV. An observed DV is kept.

    `sample_indices` are the indices in `event_table.rows` of the samples to simulate. `constants` has the values of the
    evaluator's unbound symbols.
    """

    def __init__(
        self, event_table: EventTable, sample_indices: IntArray, constants: Mapping[Expr, float] | None = None
    ) -> None:
        self._event_table, self._sample_indices, self._constants = event_table, sample_indices, constants

    def draw_samples(
        self,
        evaluator: ModelEvaluator,
        kernel_inputs: FloatArray,
        rng: np.random.Generator,
        limits: QuantificationLimits,
        with_residual: bool,
    ) -> tuple[FloatArray, FloatArray]:
        """Simulate the (replicates, subjects, inputs) `kernel_inputs`. `limits` has a value per simulated sample.

        Returns the (samples, replicates) DV, which is NaN for events, and the arguments of `evaluator`.
        """

        def draw_endpoints(arguments: FloatArray, endpoints: IntArray) -> FloatArray:
            values = np.full((len(arguments), len(kernel_inputs)), np.nan)
            for endpoint in np.unique(endpoints).tolist():
                if not evaluator.observation_models[endpoint].is_time_to_event:
                    indices = np.flatnonzero(endpoints == endpoint)
                    bound = evaluator.bind_arguments(arguments, endpoint, indices, unbound=self._constants)
                    values[indices] = draw_outcomes(bound, rng, with_residual)
            return values

        table, subject_count = self._event_table, kernel_inputs.shape[1]
        dv, chunk_arguments = np.full((len(table.rows), len(kernel_inputs)), np.nan), []
        limit_indices = np.full(len(table.rows), -1)
        limit_indices[self._sample_indices] = np.arange(len(self._sample_indices))
        for first in range(0, subject_count, _MAX_PAUSED_SUBJECT_COUNT):
            subjects = np.arange(first, min(first + _MAX_PAUSED_SUBJECT_COUNT, subject_count))
            chunk = table if len(subjects) == subject_count else table.select_subjects(subjects)
            samples = gather_ranges(table.row_starts, subjects)[0]
            run = evaluator.start_resumable_run(chunk, kernel_inputs[:, subjects].transpose(1, 2, 0))
            sources = chunk.find_source_samples()
            source_subjects = chunk.dataset.subject[chunk.rows[sources]]
            ranks = np.arange(len(sources)) - np.searchsorted(source_subjects, source_subjects)
            for step in (sources[indices] for indices in split_by_rank(ranks)):
                run.advance_subjects()
                step_dv = draw_endpoints(run.get_recorded(step), chunk.endpoint[step])
                dv[samples[step]] = step_dv
                step_limits = QuantificationLimits._make(x[limit_indices[samples[step]], None] for x in limits)
                recorded_dv, censored, _ = step_limits.apply_censoring(step_dv)
                # A limit of quantification does not change the residual that later ones are correlated with.
                is_correlated = np.isin(chunk.endpoint[step, None], list(table.model.correlated_errors))
                recorded_dv = np.where(is_correlated, step_dv, recorded_dv)
                dataset, rows = chunk.dataset, chunk.rows[step, None]
                run.set_observations(
                    step,
                    np.where(dataset.observed[rows], dataset.dv[rows], recorded_dv),
                    np.where(dataset.observed[rows], dataset.censored[rows], censored),
                )
            run.advance_subjects()
            chunk_arguments.append(run.get_recorded(np.arange(len(samples))))
        arguments = np.concatenate(chunk_arguments)
        others = np.setdiff1d(self._sample_indices, table.find_source_samples(), assume_unique=True)
        dv[others] = draw_endpoints(arguments[others], table.endpoint[others])
        return dv[self._sample_indices], arguments
