"""Prediction correction (Bergstrand and colleagues, 2011): a scaling or, on an additive scale, a shift."""

from __future__ import annotations

from functools import cache

import numpy as np

from monro.compiler import Expr, find_symbols
from monro.models import Model
from monro.models.columns import TIME
from monro.population.simulation.array_types import FloatArray


def has_additive_scale(model: Model, endpoint: int, pred: FloatArray) -> bool:
    """Return whether differences between the endpoint's predictions `pred` are meaningful, and ratios are not.

    That holds if some are negative, or if the prediction has a term that can have either sign: a logarithm, or a
    normally distributed parameter on which the residual SD does not depend.
    """
    observation_model = model.observation_models[endpoint]
    if observation_model.is_log_scale:
        return False
    if pred.min() < -1e-6 * np.abs(pred).max():
        return True
    states = {state.symbol: state for state in model.dynamics.states}
    variables = {*states, *(parameter.symbol for parameter in model.parameters)}
    constants = {parameter.symbol for parameter in model.parameters if not parameter.has_random_effect}
    normal_parameters = {parameter.symbol for parameter in model.parameters if parameter.scale == "identity"}
    normal_parameters -= {*constants, *find_symbols([observation_model.residual_sd])}

    def is_common_factor(node: Expr) -> bool:
        symbols = set(find_symbols([node]))
        return symbols <= constants or symbols == {TIME}

    @cache
    def has_signed_term(node: Expr) -> bool:
        if node.op in ("log", "log1p"):
            return not variables.isdisjoint(find_symbols([node]))
        if node.op in ("add", "subtract", "negative", "minimum", "maximum", "where"):
            return any(map(has_signed_term, node.args[node.op == "where" :]))
        if node.op in ("multiply", "divide"):
            orders = [node.args, node.args[::-1]] if node.op == "multiply" else [node.args]
            return any(has_signed_term(term) and is_common_factor(factor) for term, factor in orders)
        if node in states:
            # A state that decays or grows in proportion to itself is multiplicative in a normal initial value.
            initial, is_autonomous = states[node].initial, node not in set(find_symbols([states[node].derivative]))
            return has_signed_term(initial) and (is_autonomous or initial not in normal_parameters)
        return node in normal_parameters

    return has_signed_term(observation_model.prediction)


def apply_correction(values: FloatArray, pred: FloatArray, is_additive: bool) -> FloatArray:
    """Correct one bin's (..., samples) `values` from each sample's `pred` to the median of `pred`."""
    if is_additive:
        return values + (np.median(pred) - pred)
    is_positive = pred > 0
    if not is_positive.any():
        return values
    return values * np.where(is_positive, np.median(pred[is_positive]) / np.where(is_positive, pred, 1), 1)
