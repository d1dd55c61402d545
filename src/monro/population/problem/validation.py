"""Before a fit: does every observation have a likelihood at all? If not, which one has none, and why?"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from monro.compiler import LANE_COUNT, Expr
from monro.data.censoring import LLOQ_REMEDY
from monro.errors import DataError, ModelError
from monro.kernels import EventTable, compile_subject_kernel
from monro.models.observation_model import ObservationModel
from monro.optimisation.arrays import Array, IntArray, Mask
from monro.population.problem.parameterisation import Parameterisation
from monro.population.problem.problem import COMPARISON_TOLERANCE, Problem

# The thorough search: its number of draws, and the SD of the widest, on a log or logit scale.
_SEARCH_DRAWS, _SEARCH_WIDTH = 8 * LANE_COUNT, 5.0
# A prediction can be negative if it is so in this fraction of those draws. Fewer may be numerical errors.
_MIN_NEGATIVE_FRACTION = 0.02
_MAX_PROBED_SUBJECT_COUNT = 8


def validate_initial_likelihood(problem: Problem) -> None:
    """Raise if some subject is infeasible. A poor start is no fault: a fit can leave predictions that underflow.

    A subject is infeasible if no value of its effects gives a finite log-likelihood even with a floor under the
    residual SD, or if no value of any parameter does so without that floor.
    """
    if problem.is_validated:
        return
    parameterisation = problem.parameterisation
    inputs = _draw_dispersed_inputs(parameterisation, parameterisation.effect_count, LANE_COUNT, 1.0)
    if _find_infeasible_subjects(problem, inputs, 0.0).size:
        for input_count, sd_floor in ((parameterisation.effect_count, 1.0), (parameterisation.active_count, 0.0)):
            inputs = _draw_dispersed_inputs(parameterisation, input_count, _SEARCH_DRAWS, _SEARCH_WIDTH)
            if (infeasible := _find_infeasible_subjects(problem, inputs, sd_floor)).size:
                raise_infeasible_subject(problem.event_table, int(infeasible[0]), inputs, len(infeasible) - 1)
    problem.is_validated = True


def find_impossible_subjects(problem: Problem) -> IntArray:
    """Return the subjects that no value of any parameter gives a finite log-likelihood, even with a residual floor."""
    parameterisation, subjects = problem.parameterisation, problem.observed_subjects
    for draw_count, max_width in ((LANE_COUNT, 1.0), (_SEARCH_DRAWS, _SEARCH_WIDTH)):
        if subjects.size:
            inputs = _draw_dispersed_inputs(parameterisation, parameterisation.active_count, draw_count, max_width)
            subjects = np.intersect1d(subjects, _find_infeasible_subjects(problem, inputs, 1.0))
    return subjects


def _find_infeasible_subjects(problem: Problem, inputs: Array, sd_floor: float) -> IntArray:
    output = problem.compute_log_likelihoods(inputs, problem.create_settings(COMPARISON_TOLERANCE, sd_floor))
    is_feasible: Mask = np.any(np.isfinite(output.log_likelihood) & ~output.failed, axis=1)
    return problem.observed_subjects[~is_feasible[problem.observed_subjects]]


def validate_censoring_limits(event_table: EventTable) -> None:
    """Reject a value that is censored below 0 or less, if the prediction cannot be that low, as a concentration's."""
    dataset = event_table.dataset
    if not (rows := np.flatnonzero((dataset.censored == 1) & (dataset.dv <= 0))).size:
        return
    parameterisation = Parameterisation(event_table)
    inputs = _draw_dispersed_inputs(parameterisation, parameterisation.active_count, _SEARCH_DRAWS, _SEARCH_WIDTH)
    for endpoint in np.unique(event_table.endpoint[np.searchsorted(event_table.rows, rows)]):
        endpoint_rows = rows[np.isin(rows, event_table.rows[event_table.endpoint == endpoint])]
        negative_counts = np.zeros(_SEARCH_DRAWS)
        for subject in np.unique(dataset.subject[endpoint_rows])[:_MAX_PROBED_SUBJECT_COUNT].tolist():
            subject_table = event_table.slice_subjects(subject, subject + 1)
            output = compile_subject_kernel(subject_table, _list_row_details).run_subjects(inputs)
            predictions = output.recorded[subject_table.endpoint == endpoint, 1]
            margins = COMPARISON_TOLERANCE * np.fmax.reduce(np.abs(predictions), axis=0)
            negative_counts += (predictions <= -margins).any(axis=0) & (margins > 0)
        if np.mean(negative_counts > 0) < _MIN_NEGATIVE_FRACTION:
            remedy = (
                "The row is censored, so DV is its limit of quantification, but the model's prediction cannot be "
                f"below that. Put the limit in DV, or {LLOQ_REMEDY}."
            )
            dataset.reject_rows(endpoint_rows, "DV", remedy, dataset.dv)


def raise_infeasible_subject(event_table: EventTable, subject: int, inputs: Array, other_count: int = 0) -> NoReturn:
    """Raise an error for the subject's first row that no column of `inputs` makes possible. Column 0 is the start."""
    model = event_table.model
    subject_table = EventTable(model, event_table.dataset.take([subject]))
    dataset, subject_inputs = subject_table.dataset, np.zeros((subject_table.input_count, inputs.shape[1]))
    subject_inputs[: len(model.parameters)] = inputs[: len(model.parameters)]
    output = compile_subject_kernel(subject_table, _list_row_details).run_subjects(subject_inputs)
    if output.failed.all():
        raise ModelError(
            f"{dataset.where(0)}: the model cannot be solved for this subject at the starting values. A state "
            "diverges, is not a number or has no steady state, a rate is extreme, or a lag or duration is negative. "
            "Check the equations, the starting values and the subject's covariates."
        )
    index = int(np.isfinite(output.recorded[:, 0]).mean(axis=1).argmin())
    row, (_, prediction, residual_sd) = subject_table.rows[index], output.recorded[index, :, 0]
    cell = f"{dataset.where(row)}: column {dataset.roles.get('DV', 'DV')} holds {dataset.dv[row]:g}"
    others = f" {other_count} more subject{'s have' if other_count > 1 else ' has'} such a row." if other_count else ""
    if residual_sd == 0 and prediction != 0 and subject_table.endpoint[index] in model.correlated_errors:
        raise DataError(
            f"{cell}, but the earlier observations determine its residual, as for a repeated measurement at the same "
            "time or in the same group, so the row has no likelihood. Add an independent term to error=, as in "
            f"error=e + c * mo.error_term(), or drop the row (MDV 1).{others}"
        )
    if residual_sd == 0 or (model.observation_models[subject_table.endpoint[index]].is_log_scale and prediction == 0):
        cause = "the residual SD is zero" if residual_sd == 0 else "a log-normal error has no variance"
        example = "Y = F + F*EPS(1) + EPS(2)" if model.stream_binding else "mo.observe.Normal(f, sd=a + b * f)"
        raise DataError(
            f"{cell}, but {cause} there (the prediction is {prediction:g}), so the row has no likelihood. "
            f"Use a combined error, such as {example}, or drop the row (MDV 1).{others}"
        )
    raise ModelError(
        f"{cell}, which is impossible at the starting values (the prediction is {prediction:g}). Check the "
        f"starting values, the row's covariates, and any log, root or division in the model.{others}"
    )


def _draw_dispersed_inputs(
    parameterisation: Parameterisation, input_count: int, draw_count: int, max_width: float
) -> Array:
    """Return (kernel inputs, draws): the start, then draws of the first `input_count` active inputs, ever wider."""
    inputs = np.repeat(parameterisation.compute_typical_inputs(parameterisation.initial_theta)[:, None], draw_count, 1)
    parameters = parameterisation.active_parameters[:input_count]
    scales = [1.0 if p.scale != "identity" else max(p.sd, abs(p.start) / 2, 0.1) for p in parameters]
    widths = np.outer(scales, np.linspace(0, max_width, draw_count))
    # A fixed seed, so that whether input is valid does not depend on the user's.
    inputs[parameterisation.input_indices[:input_count]] += np.random.default_rng(0).normal(size=widths.shape) * widths
    if mixture := parameterisation.model.mixture:
        inputs[len(parameterisation.model.parameters)] = np.arange(draw_count) % len(mixture.names)
    return inputs


def _list_row_details(observation_model: ObservationModel, censored: bool) -> Sequence[Expr]:
    return [observation_model.log_likelihood(censored), observation_model.prediction, observation_model.residual_sd]
