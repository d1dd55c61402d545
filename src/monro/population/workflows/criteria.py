"""The BIC corrected for mixed models (Delattre, Lavielle and Poursat, 2014).

A parameter of the distribution of individual parameters has the penalty log(subjects). A parameter that acts on the
observations directly has the penalty log(observations). Neither count includes an endpoint that depends on no estimated
parameter, since it adds only a constant to -2LL. In the same way, a parameter of the distribution of a level's groups
has the penalty log(groups).
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from monro.compiler import Expr, evaluate_graph, find_symbols
from monro.kernels import EventTable
from monro.models import Model
from monro.models.columns import DV, TIME
from monro.models.dynamics import time_after_dose
from monro.models.parameters import Parameter
from monro.population.problem.grouping import find_levels
from monro.population.result.fit import Fit
from monro.population.result.influence import InfluenceAnalysis

_SUBJECT_COUNT = 24  # Synthetic subjects at which the formulas are differentiated.
_DIFFERENCE_STEP = 1e-5  # On the normal scale.


def compute_corrected_bic(fit: Fit) -> float:
    if fit.model.priors:
        return math.nan
    rows, data = _find_informative_rows(fit), fit.data
    sizes = dict.fromkeys(fit.free, len(np.unique(data.subject[rows])))
    sizes |= dict.fromkeys(find_observation_level_parameters(fit), len(rows))
    for level in reversed(find_levels(fit.model, data)):
        first_rows = data.starts[np.unique(level.subject_groups, return_index=True)[1]]
        random = [x for x in fit.model.parameters if x.name in level.parameters]
        others = [x for x in fit.model.parameters if x.name in fit.free and x.name not in level.parameters]
        spanned = _find_spanned_parameters(fit, random, others, first_rows[level.subject_groups[data.subject]])
        labels = sizes.keys() & {*level.parameters, *level.sd_labels, *spanned}
        sizes |= dict.fromkeys(labels, len(np.unique(level.subject_groups[data.subject[rows]])))
    return fit.minus_2_log_likelihood + sum(math.log(max(size, 1)) for size in sizes.values())


def _find_informative_rows(fit: Fit) -> NDArray[np.int64]:
    """Return the observations of the endpoints that depend on an estimated value, SD or correlation."""
    event_table = EventTable(fit.model, fit.data)
    analysis = InfluenceAnalysis(event_table)
    names = {name for label in fit.free for name in fit.model.parameter_index.ids[label].names}
    symbols = {parameter.symbol for parameter in fit.model.parameters if parameter.name in names}
    endpoints = [
        endpoint
        for endpoint in range(len(fit.model.observations))
        if any(mask.any() for symbol, mask in analysis.find_influential_rows([endpoint]).items() if symbol in symbols)
    ]
    return event_table.rows[np.isin(event_table.endpoint, endpoints)]


def find_observation_level_parameters(fit: Fit) -> list[str]:
    """Return the estimated parameters whose effect on a subject no change of its random effects can reproduce.

    The test is numerical, so the algebraic form of a covariate model does not matter. With one subject's covariates,
    at random states and times, the derivative of the formulas with respect to a subject-level parameter lies in the
    span of their derivatives with respect to the random effects.
    """
    model = fit.model
    random_parameters = [parameter for parameter in model.parameters if parameter.sd or parameter.between]
    # A parameter of a mixture's probabilities alone is at the level of the subject.
    symbols = set(find_symbols(_list_formulas(model))) if model.mixture else {x.symbol for x in model.parameters}
    fixed_effect_parameters = [
        x for x in model.parameters if not (x.sd or x.between) and x.name in fit.free and x.symbol in symbols
    ]
    spanned = _find_spanned_parameters(
        fit, random_parameters, fixed_effect_parameters, fit.data.starts[fit.data.subject]
    )
    return [parameter.name for parameter in fixed_effect_parameters if parameter.name not in spanned]


def _find_spanned_parameters(
    fit: Fit, random: list[Parameter], others: list[Parameter], first_rows: NDArray[np.int64]
) -> list[str]:
    """Return those of `others` that `random` can imitate in a subject or group. `first_rows` has each row's unit's."""
    if not (random and others):
        return []
    jacobians = _compute_scaled_jacobians(fit, random + others, 4 * len(random) + 8, first_rows)
    basis, derivatives = jacobians[:, :, : len(random)], jacobians[:, :, len(random) :]
    residual_norms = np.linalg.norm(derivatives - basis @ (np.linalg.pinv(basis) @ derivatives), axis=(0, 1))
    in_span = residual_norms < 1e-5 * np.linalg.norm(derivatives, axis=(0, 1))
    return [parameter.name for index, parameter in enumerate(others) if in_span[index]]


def _list_formulas(model: Model) -> list[Expr]:
    return [x for class_model in model.class_models for x in class_model.formulas if x.kind == "float"]


def _compute_scaled_jacobians(
    fit: Fit, parameters: Sequence[Parameter], point_count: int, first_rows: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return central differences of the model's formulas, of shape (subjects, formulas * points, parameters)."""
    formulas = _list_formulas(fit.model)
    inputs = _draw_formula_inputs(fit, formulas, parameters, point_count, first_rows)
    shape = (len(parameters), 2, _SUBJECT_COUNT, point_count)
    outputs = np.concatenate([np.broadcast_to(output, shape) for output in evaluate_graph(formulas, inputs)], axis=-1)
    outputs = np.where(np.isfinite(outputs).all(axis=(0, 1)), outputs, 0)
    jacobians: NDArray[np.float64] = (outputs[:, 0] - outputs[:, 1]).transpose(1, 2, 0)
    # Each row is scaled to a maximum of 1, or set to 0 if its differences are only rounding error.
    row_maxima = np.abs(jacobians).max(axis=2, keepdims=True)
    jacobians /= np.where(row_maxima > 1e-8 * np.abs(outputs[0, 0])[:, :, None], row_maxima, np.inf)
    return jacobians


def _draw_formula_inputs(
    fit: Fit,
    formulas: Sequence[Expr],
    perturbed_parameters: Sequence[Parameter],
    point_count: int,
    first_rows: NDArray[np.int64],
) -> dict[Expr, NDArray[np.float64]]:
    """Return random values of every symbol, broadcastable to (perturbed parameters, 2 signs, subjects, points)."""
    data, rng, shape = fit.data, np.random.default_rng(0), (_SUBJECT_COUNT, point_count)
    inputs = {leaf: 10 ** rng.uniform(-2, 3, shape) for leaf in find_symbols(formulas)}
    times = data.time[data.observed]
    for leaf, observed_values in ((TIME, times), (time_after_dose, np.abs(times)), (DV, data.dv[data.observed])):
        inputs[leaf] = rng.choice(observed_values, shape)
    for parameter in fit.model.parameters:
        indicator = [parameter is perturbed for perturbed in perturbed_parameters]
        steps = np.outer(indicator, [_DIFFERENCE_STEP, -_DIFFERENCE_STEP])[:, :, None, None]
        jitter = 0.01 * rng.normal(size=(_SUBJECT_COUNT, 1)) * any(indicator)
        centre = parameter.convert_to_normal(parameter.start) + jitter
        inputs[parameter.symbol] = parameter.convert_to_natural(centre + steps)
    for covariate in fit.model.columns:
        values = covariate.read_values(data)
        distinct_values = np.unique(values)
        if (values == values[first_rows]).all():  # Constant within the units.
            indices = np.linspace(0, len(distinct_values) - 1, _SUBJECT_COUNT).astype(int)
            inputs[covariate.symbol] = rng.permutation(distinct_values[indices])[:, None]
        else:
            inputs[covariate.symbol] = rng.choice(distinct_values, shape)
    return inputs
