"""The medians and intervals of a forecast, from weighted draws of the observation models' arguments."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import numpy as np

from monro.compiler import Expr, find_symbols
from monro.errors import ModelError
from monro.models import Model
from monro.models.continuous import ContinuousModel
from monro.models.events import require_event
from monro.models.expression_tree import collect_expressions
from monro.population.simulation.array_types import FloatArray, IntArray
from monro.population.simulation.evaluator import BoundObservationModel, ModelEvaluator
from monro.population.simulation.generators import StratifiedGenerator
from monro.population.simulation.weighted_quantiles import compute_weighted_quantiles

STATISTIC_NAMES = ("IPRED", "LOW", "HIGH", "DV_LOW", "DV_HIGH", "SURVIVAL")
_MAX_FAILED_FRACTION = 0.01  # Of the weight of a sample's draws.


def find_residual_constants(model: Model) -> dict[Expr, float]:
    """Return the parameters that act only on residual errors and have no random effect. No draw needs their copy."""
    expressions = collect_expressions(model.dynamics)
    for endpoint in model.observation_models:
        expressions += [endpoint.prediction] if endpoint.is_continuous else collect_expressions(endpoint)
    symbols = set(find_symbols(expressions))
    return {x.symbol: x.start for x in model.parameters if not (x.sd or x.between or x.symbol in symbols)}


@np.errstate(all="ignore")
def summarise_draws(
    evaluator: ModelEvaluator,
    arguments: FloatArray,
    constants: Mapping[Expr, float],
    weights: FloatArray,
    level: float,
    rng: np.random.Generator,
    has_observations: bool,
) -> FloatArray:
    """Return (statistics, samples), in the order of `STATISTIC_NAMES`. Each subject's row of `weights` sums to 1.

    `constants` has the values of the evaluator's unbound symbols.
    """
    event_table, dataset = evaluator.event_table, evaluator.event_table.dataset
    subjects = dataset.subject[event_table.rows]
    if np.isnan(arguments[:, :1].min(initial=0)):
        has_failed = (np.isnan(arguments[:, 0]) * weights[subjects]).sum(axis=1) > _MAX_FAILED_FRACTION
        if has_failed.any():
            location = dataset.where(event_table.rows[has_failed.argmax()])
            raise ModelError(f"{location}: the model cannot be solved for this individual.")
    statistics = np.full((len(STATISTIC_NAMES), len(arguments)), np.nan)
    probabilities = [0.5, (1 - level) / 2, (1 + level) / 2]
    for endpoint, samples in enumerate(evaluator.samples_by_endpoint):
        if not len(samples):
            continue
        observation_model, rows = evaluator.observation_models[endpoint], event_table.rows[samples]
        bound = evaluator.bind_arguments(arguments, endpoint, samples, unbound=constants)
        predictions = np.ascontiguousarray(bound.evaluate(bound.model.prediction))
        statistics[:3, samples] = compute_weighted_quantiles(predictions, weights, subjects[samples], probabilities)
        if observation_model.is_time_to_event:
            hazard = bound.evaluate(require_event(bound.model).hazard_increment)
            if not has_observations and observation_model.carried_state is not None:
                # In data with no observation, the kernel gives the increment since the previous sample.
                hazard = _accumulate_within_periods(hazard, dataset.period_indices[rows])
            valid_weights = weights[subjects[samples]] * ~np.isnan(hazard)
            survival = np.nansum(valid_weights * np.exp(-hazard), axis=1) / valid_weights.sum(axis=1)
            statistics[5, samples] = np.where(dataset.observed[rows], np.nan, survival)
        elif observation_model.can_be_simulated:
            dv = _draw_observations(bound, predictions, rng)
            statistics[3:5, samples] = compute_weighted_quantiles(dv, weights, subjects[samples], probabilities[1:])
    return statistics


def _draw_observations(bound: BoundObservationModel, predictions: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Return (samples, draws) observations. Only each row's distribution matters, so rows may share residual errors."""
    model = bound.model
    if not isinstance(model, ContinuousModel) or model.truncated_below is not None:
        return bound.draw_observations(rng)

    # StratifiedGenerator has the one distribution that a continuous observation model draws from.
    generator = cast(np.random.Generator, StratifiedGenerator(rng, predictions.shape[1]))
    errors = replace(model, centre=float(model.is_log_scale)).draw_observations(bound.evaluate_compactly, generator)
    if not model.is_log_scale:
        return predictions + errors
    dv = predictions * errors
    if not predictions.min() >= 0:
        dv[predictions < 0] = np.nan
    return dv


def _accumulate_within_periods(increments: FloatArray, periods: IntArray) -> FloatArray:
    """Return the cumulative sum along axis 0, restarted wherever the sorted `periods` change."""
    cumulative = np.cumsum(np.nan_to_num(increments), axis=0)
    return cumulative - (cumulative - increments)[np.searchsorted(periods, periods)]
