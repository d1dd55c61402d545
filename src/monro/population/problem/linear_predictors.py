"""Finds the linear predictors of a model from its derivatives, however they are spelled.

A parameter is a *coefficient* if, on every row of the data, changing it does the same as changing some other
parameters (the *intercepts*) by amounts that depend on that row's covariates and not on the parameters. In
`cl * exp(beta * YEAR)`, changing beta by 1 is changing log(cl) by YEAR.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from monro.compiler import (
    Expr,
    compute_derivatives,
    evaluate_graph,
    exp,
    find_affine_form,
    find_symbols,
    log,
    substitute_nodes,
)
from monro.frozen import frozen_dataclass
from monro.kernels import EventTable
from monro.models import Model
from monro.models.columns import TIME
from monro.models.expression_tree import collect_expressions
from monro.models.parameters import Parameter
from monro.optimisation.arrays import Array, IntArray, Mask

# A covariate is well scaled if its spread is within this factor of 1.
MAX_SCALE = 30.0
# A preconditioner needs only the rough distribution of the covariates.
_MAX_ROW_COUNT = 64
# Derivatives are exact, so a relative residual under this is rounding; and so is a relative weight under the second.
_ROUNDING, _MIN_WEIGHT = 1e-8, 1e-5
# The random parameter values change a logarithm, or the formulas, by about this fraction.
_PERTURBATION = 0.3
# Random parameter values beyond those that a least-squares fit needs.
_EXTRA_POINT_COUNT = 3
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@frozen_dataclass(eq=False)
class JacobianSample:
    """The derivatives of a model's formulas with respect to its parameters, at random values of those."""

    # (parameters, data rows, formulas, points)
    derivatives: Array
    # (parameters, points), on the normal scale.
    normal_values: Array

    def remove_bounds(self, parameters: Sequence[Parameter], is_selected: Mask) -> JacobianSample:
        """Return the sample in which the selected parameters are on their natural scales."""
        derivatives, values = self.derivatives.copy(), self.normal_values.copy()
        for index in np.flatnonzero(is_selected).tolist():
            derivatives[index] /= [parameters[index].compute_natural_derivative(x) for x in values[index]]
            values[index] = parameters[index].convert_to_natural(values[index])
        return JacobianSample(derivatives, values)


def find_design_columns(derivatives: Array) -> tuple[list[int], Array] | None:
    """Return the indices of the coefficients, and the joint design matrix of all the predictors.

    `derivatives` are a sample's. The matrix has a column per parameter, on its normal scale, and a row per intercept
    and sampled data row. Earlier parameters are preferred as intercepts. Return None if there is no coefficient.
    """
    jacobian = derivatives.reshape(*derivatives.shape[:2], -1)
    parameter_count, row_count, _ = jacobian.shape
    norms = np.linalg.norm(jacobian, axis=2)
    inverse_norms = 1 / np.where(norms > 0, norms, np.inf)
    # Gram-Schmidt in every row at once. Each vector carries the combination of the columns that it is made of.
    identities = np.broadcast_to(np.eye(parameter_count)[:, None], (parameter_count, row_count, parameter_count))
    columns = np.concatenate([jacobian * inverse_norms[:, :, None], identities], axis=2)
    basis = np.zeros((row_count, 0, columns.shape[2]))
    design, intercepts, coefficients = np.zeros((parameter_count, row_count, parameter_count)), [], []
    for index, column in enumerate(columns):
        for _ in range(2):
            products = basis[:, :, :-parameter_count] @ column[:, :-parameter_count, None]
            column = column - (products.mT @ basis)[:, 0]
        residuals = np.linalg.norm(column[:, :-parameter_count], axis=1)
        if norms[index].any() and residuals.max() < _ROUNDING:
            weights = np.where(np.abs(column[:, -parameter_count:]) > _MIN_WEIGHT, -column[:, -parameter_count:], 0)
            design[:, :, index] = weights.T * inverse_norms * norms[index]
            coefficients.append(index)
        else:
            unit = column / np.where(residuals < _ROUNDING, np.inf, residuals)[:, None]
            basis = np.concatenate([basis, unit[:, None]], axis=1)
            design[index, :, index] = norms[index] > 0
            intercepts.append(index)
    return (coefficients, design[intercepts].reshape(-1, parameter_count)) if coefficients else None


def screen_relative_coefficients(sample: JacobianSample, candidates: Sequence[int]) -> Mask:
    """Return the pairs (any scale, one of `candidates`) that `find_relative_coefficients` may find; most it cannot.

    In a factor, the derivatives for the two are parallel, in a ratio that depends on the parameters. That is tested at
    a few points, on the row where the candidate has the largest effect.
    """
    derivatives = sample.derivatives[..., : 1 + _EXTRA_POINT_COUNT]
    rows = np.abs(derivatives[candidates, :, :, 0]).max(axis=2).argmax(axis=1)
    scales, changes = derivatives[:, rows], derivatives[candidates, rows]
    squares = (scales * scales).sum(axis=2)
    ratios = (scales * changes).sum(axis=2) / np.where(squares > 0, squares, np.inf)
    residuals = np.abs(changes - ratios[:, :, None] * scales).max(axis=(2, 3))
    is_varying = np.ptp(ratios, axis=2) > _ROUNDING * np.abs(ratios[:, :, 0])
    is_possible: Mask = is_varying & (residuals <= _MIN_WEIGHT * np.abs(changes).max(axis=(1, 2)))
    return is_possible


def find_relative_coefficients(
    sample: JacobianSample, scale_index: int, is_log: bool, candidates: Sequence[int]
) -> list[tuple[list[int], Array]]:
    """Return each factor 1 + sum(b * X) of the parameter `scale_index`: the indices of its b, and X (indices, rows).

    With r the change in the logarithm of the scale that does the same as a unit change in b, X = r / (1 - sum(b * r)).
    """
    scale = sample.derivatives[scale_index] * (1 if is_log else sample.normal_values[scale_index])
    indices = np.array([index for index in candidates if index != scale_index], int)
    derivatives, squares = sample.derivatives[indices], (scale**2).sum(axis=1)
    is_affected = (squares > 0).all(axis=1)
    if not indices.size or not is_affected.any():
        return []
    ratios = (derivatives * scale).sum(axis=2) / np.where(squares > 0, squares, np.inf)
    is_parallel = _is_negligible(derivatives - ratios[:, :, None] * scale, derivatives) & ratios.any(axis=(1, 2))
    indices, ratios, factors = indices[is_parallel], ratios[is_parallel][:, is_affected], []
    # The coefficients of one factor have proportional ratios, on every row.
    largest_rows = np.abs(ratios).sum(axis=2).argmax(axis=1)
    is_pending = np.ones(len(indices), bool)
    for first in range(len(indices)):
        if not is_pending[first]:
            continue
        shared = ratios[first, largest_rows[first]]
        others = ratios[:, largest_rows[first]]
        is_member = is_pending & _is_negligible(others * shared[0] - others[:, :1] * shared, others * shared[0])
        is_pending &= ~is_member
        members = ratios[is_member]
        covariates = members / (1 - (sample.normal_values[indices[is_member], None] * members).sum(axis=0))
        is_constant = _is_negligible(covariates - covariates[:, :, :1], covariates)
        if is_constant.all() and not _is_negligible(covariates - covariates[:, :1], covariates).any():
            factors.append((indices[is_member].tolist(), covariates[:, :, 0]))
    return factors


def _is_negligible(residuals: Array, references: Array) -> Mask:
    """Compare the largest magnitudes over all the axes but the first."""
    axes = tuple(range(1, residuals.ndim))
    is_negligible: Mask = np.abs(residuals).max(axis=axes) <= _ROUNDING * np.abs(references).max(axis=axes)
    return is_negligible


def find_regression_design(event_table: EventTable, parameters: Sequence[Parameter]) -> tuple[list[int], Array] | None:
    """Return what `find_design_columns` would, from the graph alone, if that shows a single linear predictor.

    The first of `parameters` that is in the predictor must be its intercept. Otherwise, return None.
    """
    model, row_count = event_table.model, len(event_table.rows)
    slopes = _find_predictor_slopes(
        _list_formulas(model),
        tuple((p.symbol, p.scale == "log") if p.scale in ("identity", "log") else None for p in parameters),
        frozenset(p.symbol for p in model.parameters),
        frozenset([TIME, *(column.symbol for column in model.columns)]),
    )
    if slopes is None or not row_count:
        return None
    # Multiples of the golden ratio are spread evenly, and share no period with a balanced design.
    fractions = np.arange(_MAX_ROW_COUNT) * _GOLDEN_RATIO % 1
    rows = event_table.rows if row_count <= _MAX_ROW_COUNT else event_table.rows[(fractions * row_count).astype(int)]
    rows = _add_extreme_rows(event_table, rows)
    design = np.zeros((len(rows), len(parameters)))
    for index, column in zip(slopes, evaluate_graph([*slopes.values()], _read_symbols(event_table, rows)), strict=True):
        design[:, index] = column
    return ([index for index in slopes if design[:, index].any()][1:], design) if np.isfinite(design).all() else None


@lru_cache(maxsize=64)
def _find_predictor_slopes(
    formulas: tuple[Expr, ...],
    parameters: tuple[tuple[Expr, bool] | None, ...],
    parameter_symbols: frozenset[Expr],
    data_symbols: frozenset[Expr],
) -> dict[int, Expr] | None:
    """Return the slopes by index in `parameters`, each of which is a symbol and whether it has the log scale."""
    symbols = {formula: set(find_symbols([formula])) for formula in formulas}
    predictors = [formula for formula in formulas if not symbols[formula] <= parameter_symbols]
    if len(predictors) != 1 or None in parameters or not symbols[predictors[0]] <= parameter_symbols | data_symbols:
        return None
    variables = {x[0]: index for index, x in enumerate(parameters) if x and x[0] in symbols[predictors[0]]}
    if not variables or any(
        symbols[formula] & variables.keys() for formula in formulas if formula is not predictors[0]
    ):
        return None
    (predictor,) = substitute_nodes(predictors, {x[0]: exp(x[0]) for x in parameters if x and x[1]})
    form = find_affine_form(predictor, variables) or find_affine_form(log(predictor), variables) or {}
    intercept = form.get(next(iter(variables)))
    if intercept is None or intercept.op != "constant" or not intercept.data:
        return None
    return {index: form.get(symbol, 0.0) / intercept for symbol, index in variables.items()}


def _list_formulas(model: Model) -> tuple[Expr, ...]:
    formulas = [x for class_model in model.class_models for x in class_model.formulas]
    formulas += collect_expressions(model.mixture)
    return tuple(formula for formula in dict.fromkeys(formulas) if formula.op != "constant")


@lru_cache(maxsize=64)
def _differentiate_formulas(formulas: tuple[Expr, ...], symbols: tuple[Expr, ...]) -> tuple[Expr, ...]:
    return tuple(derivative for symbol in symbols for derivative in compute_derivatives(formulas, symbol))


def _add_extreme_rows(event_table: EventTable, rows: IntArray) -> IntArray:
    """A covariate may differ from its usual value in a few rows only, so its extremes are included."""
    columns = read_observed_covariates(event_table)
    extremes = np.concatenate([columns.argmin(axis=1), columns.argmax(axis=1)])
    return np.array(sorted({*rows.tolist(), *event_table.rows[extremes].tolist()}), np.int64)


def read_observed_covariates(event_table: EventTable) -> Array:
    """Return each covariate (covariates, rows) on `event_table.rows`."""
    values = event_table.covariates
    return (values if len(values) == len(event_table.rows) else values.take(event_table.rows, axis=0)).T.copy()


def _read_symbols(event_table: EventTable, rows: IntArray) -> dict[Expr, Array]:
    """Return the parameters' starting values, and the time and the covariates on `rows` of the data set."""
    model, covariates = event_table.model, event_table.covariates[rows]
    values = {parameter.symbol: np.array(parameter.start) for parameter in model.parameters}
    values |= {column.symbol: covariates[..., index] for index, column in enumerate(model.columns)}
    return values | {TIME: event_table.dataset.time[rows]}


def sample_jacobian(
    event_table: EventTable, parameters: Sequence[Parameter], centre: Mapping[str, float]
) -> JacobianSample | None:
    """Sample around the natural values in `centre`, and around the starting values of the other `parameters`.

    Return None if no formula reads the data, or if some derivative is not finite.
    """
    if not parameters or not len(event_table.rows):
        return None
    parameters = [replace(p, start=centre[p.name]) if p.name in centre else p for p in parameters]
    model = event_table.model
    formulas = _list_formulas(model)
    symbols = find_symbols(formulas)
    if not {TIME, *(column.symbol for column in model.columns)} & set(symbols):
        return None
    # A fixed seed, so that the coordinates depend on the model and the data alone.
    generator, point_count = np.random.default_rng(0), len(parameters) + _EXTRA_POINT_COUNT
    rows = _add_extreme_rows(event_table, generator.permutation(event_table.rows)[:_MAX_ROW_COUNT])
    # States and other inputs may take any value.
    arbitrary = {symbol: generator.uniform(0.5, 1.5, point_count) for symbol in symbols}
    values = _read_symbols(event_table, rows[:, None])
    derivatives = _differentiate_formulas(formulas, tuple(parameter.symbol for parameter in parameters))

    def evaluate_derivatives(normal_values: Array) -> tuple[Array, Array]:
        """Return the formulas (formulas, rows, points) and their derivatives (parameters, formulas, rows, points)."""
        point_count = normal_values.shape[1]
        slopes = np.empty((len(parameters), 1, 1, point_count))
        for index, parameter in enumerate(parameters):
            values[parameter.symbol] = parameter.convert_to_natural(normal_values[index])
            slopes[index] = [parameter.compute_natural_derivative(x) for x in normal_values[index]]
        results = np.empty((len(formulas) + len(derivatives), len(rows), point_count))
        for index, result in enumerate(
            evaluate_graph([*formulas, *derivatives], {s: x[:point_count] for s, x in arbitrary.items()} | values)
        ):
            results[index] = result
        return results[: len(formulas)], results[len(formulas) :].reshape(
            len(parameters), -1, *results.shape[1:]
        ) * slopes

    starts = np.array([[parameter.convert_to_normal(parameter.start)] * point_count for parameter in parameters])
    with np.errstate(all="ignore"):
        levels, jacobian = evaluate_derivatives(starts[:, :1])
        # A step that is moderate for a parameter may be huge for a formula, as when it multiplies a calendar year.
        steps = np.abs(levels).max(axis=(1, 2)) / np.abs(jacobian).max(axis=(2, 3))
        defaults = [1.0 if p.scale != "identity" else max(abs(p.start), 1.0) for p in parameters]
        steps = np.minimum(np.where(steps > 0, steps, np.inf).min(axis=1), defaults)
        offsets = _PERTURBATION * steps[:, None] * generator.uniform(-1, 1, starts.shape)
        levels, jacobian = evaluate_derivatives(starts + offsets)
        # Formulas differ in their units.
        jacobian /= np.maximum(np.abs(levels).max(axis=2, keepdims=True), 1e-300)
    if not np.isfinite(jacobian).all():
        return None
    return JacobianSample(jacobian.transpose(0, 2, 1, 3), starts + offsets)
