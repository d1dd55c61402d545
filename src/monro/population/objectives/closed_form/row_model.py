"""Finds whether a model's likelihood has a closed form, and if so writes it as formulas for one row of data."""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from monro.compiler import (
    Expr,
    compute_derivatives,
    find_affine_form,
    find_symbols,
    is_constant,
    log,
    logit,
    make_constant,
    make_symbol,
    substitute_nodes,
    sum_terms,
    where,
)
from monro.frozen import frozen_dataclass
from monro.kernels import EventTable
from monro.kernels.carried_values import compute_carried_values
from monro.models.columns import TIME
from monro.models.parameters import Parameter, Scale
from monro.optimisation.arrays import Array, IntArray
from monro.population.objectives.closed_form.autoregression import (
    condition_on_previous,
    find_persistence,
    is_autoregressive,
    make_previous_symbol,
    read_previous_columns,
)
from monro.population.problem.problem import Problem

# The observation, on the scale where its error is additive; and the index of its observation model.
RESPONSE, ENDPOINT = make_symbol("<response>"), make_symbol("<endpoint>")
# The number of observations that a row stands for. It is 0 on the rows that only fill a lane.
COUNT = make_symbol("<count>")


def make_input_symbol(index: int) -> Expr:
    """Return the symbol for input `index` of `Parameterisation.compute_typical_inputs`."""
    return make_symbol(f"<input {index}>")


def make_occasion_symbol(index: int) -> Expr:
    """Return the symbol for column `index` of `EventTable.occasion_indices`."""
    return make_symbol(f"<occasion {index}>")


class Layout(NamedTuple):
    """What the formulas depend on in a `Parameterisation`."""

    parameter_count: int
    # The indices of the inputs that are estimated.
    free_inputs: tuple[int, ...]
    # The symbol of each active input: the effects' means first.
    active_inputs: tuple[Expr, ...]


@frozen_dataclass(eq=False)
class RowModel:
    """`RESPONSE = mean + slopes @ effects + sd * error`, where the effects have mean 0, on the rows that `is_used`.

    The formulas use the symbols of the inputs, and those of a table's `columns`, of which the first is `COUNT`.
    """

    layout: Layout
    columns: tuple[Expr, ...]
    mean: Expr
    slopes: tuple[Expr, ...]
    sd: Expr
    is_used: Expr
    # Whether `mean` has the previous row's response, and so depends on the effects too.
    is_autoregressive: bool = False

    @cached_property
    def inputs(self) -> list[Expr]:
        return [make_input_symbol(index) for index in range(self.layout.parameter_count)]

    @cached_property
    def free_inputs(self) -> list[Expr]:
        return [self.inputs[index] for index in self.layout.free_inputs]

    @cached_property
    def gradients(self) -> Gradients:
        gradients, d = Gradients({}, {}, {}), len(self.slopes)
        for index, symbol in enumerate(self.layout.active_inputs):
            if symbol not in set(self.free_inputs):
                continue
            mean, sd, *slopes = compute_derivatives([self.mean, self.sd, *self.slopes], symbol)
            if index >= d and not is_constant(mean, 0):
                gradients.mean[index] = mean
            if not all(is_constant(slope, 0) for slope in slopes):
                gradients.slopes[index] = slopes
            if not is_constant(sd, 0):
                gradients.log_sd[index] = sd / self.sd
        return gradients

    @cached_property
    def is_regression(self) -> bool:
        """Whether the mean is linear in the free inputs, and the observations' covariance depends on none in it."""
        covariance_symbols = set(find_symbols([*self.slopes, self.sd]))
        form = find_affine_form(self.mean, self.free_inputs)
        return form is not None and not covariance_symbols & form.keys()


class Gradients(NamedTuple):
    """The derivatives that are not identically 0, by the index of a fixed-effect-only input among the active ones.

    The derivative of the mean with respect to an effect's own mean is that effect's slope.
    """

    mean: dict[int, Expr]
    slopes: dict[int, list[Expr]]
    log_sd: dict[int, Expr]


def find_row_model(problem: Problem) -> RowModel | None:
    """Return the formulas if every error is normal and uncensored, and only its mean has effects, linearly."""
    table, parameterisation = problem.event_table, problem.parameterisation
    model = table.model
    if any(is_censored for _, is_censored in table.features.sample_types):
        return None
    persistence, covariates = None, [x.symbol for x in model.columns]
    if is_autoregressive(model) and not model.dynamics.states:
        persistence = find_persistence(model)
        covariates += [make_previous_symbol(x) for x in (TIME, *covariates)]
    elif model.has_row_dependence or model.correlated_errors:
        return None
    else:
        covariates += [x.symbol for x in model.dynamics.carried]
    endpoints = []
    for index, _ in table.features.sample_types:
        endpoint = model.observation_models[index]
        if (sd := error.loadings[0] if (error := endpoint.correlated_error) else endpoint.gaussian_sd) is None:
            return None
        endpoints.append((index, log(endpoint.prediction) if endpoint.is_log_scale else endpoint.prediction, sd))
    fixed, d = model.fixed, parameterisation.effect_count
    return _build_row_model(
        tuple(endpoints),
        tuple((p.name, p.scale, p.low, p.high, p.name in fixed) for p in model.parameters),
        frozenset(covariates),
        tuple((name, inputs) for (name, _), inputs in table.occasion_inputs.items()),
        tuple(parameterisation.input_indices[:d].tolist()),
        tuple(parameterisation.input_indices[d:].tolist()),
        persistence,
    )


def read_columns(problem: Problem) -> dict[Expr, Array]:
    """Return the values of the symbols that `find_row_model` may use, but `COUNT`, on each row of the data set."""
    table = problem.event_table
    dataset, model = table.dataset, table.model
    columns = {TIME: dataset.time, RESPONSE: dataset.dv}
    columns |= {column.symbol: values for column, values in zip(model.columns, table.covariates.T, strict=True)}
    columns |= {make_occasion_symbol(i): values.astype(float) for i, values in enumerate(table.occasion_indices.T)}
    for symbol, values in ({} if model.correlated_errors else compute_carried_values(table)).items():
        columns[symbol] = np.zeros(len(dataset))
        columns[symbol][table.rows] = values
    if len(model.observations) > 1:
        columns[ENDPOINT] = np.zeros(len(dataset))
        columns[ENDPOINT][table.rows] = table.endpoint
    if (rows := find_log_scale_rows(table)).size:
        columns[RESPONSE] = dataset.dv.copy()
        columns[RESPONSE][rows] = np.log(dataset.dv[rows])
    return columns | read_previous_columns(table, columns) if model.correlated_errors else columns


def find_log_scale_rows(table: EventTable) -> IntArray:
    """Return the rows of the data set whose `RESPONSE` is the logarithm of the observation."""
    is_log_scale = np.array([endpoint.is_log_scale for endpoint in table.model.observation_models])
    return table.rows[is_log_scale[table.endpoint]] if is_log_scale.any() else table.rows[:0]


@lru_cache(maxsize=64)
def _build_row_model(
    endpoints: tuple[tuple[int, Expr, Expr], ...],
    declarations: tuple[tuple[str, Scale, float, float, bool], ...],
    covariates: frozenset[Expr],
    occasions: tuple[tuple[str, range], ...],
    effect_inputs: tuple[int, ...],
    other_inputs: tuple[int, ...],
    persistence: Expr | None,
) -> RowModel | None:
    _, location, sd = endpoints[0]
    for index, other_location, other_sd in endpoints[1:]:
        location, sd = where(index == ENDPOINT, other_location, location), where(index == ENDPOINT, other_sd, sd)
    inputs = {name: make_input_symbol(index) for index, (name, *_) in enumerate(declarations)}
    correlations = [] if persistence is None else [persistence]
    if not set(find_symbols([location, sd, *correlations])) <= {TIME, ENDPOINT, *covariates, *map(make_symbol, inputs)}:
        return None
    replacements = {}
    for name, scale, low, high, _ in declarations:
        parameter = Parameter(name, scale, max(low, min(high, 0.0)), low=low, high=high)
        replacements[parameter.symbol] = parameter.convert_to_natural(inputs[name])
        if scale == "logit":
            fraction = (parameter.symbol - low) / (high - low)
            replacements[logit(fraction)] = replacements[log(fraction / (1 - fraction))] = inputs[name]
    location, sd, *correlations = substitute_nodes([location, sd, *correlations], replacements)

    # For each effect, the input that it is added to, and the rows on which it is.
    effects = {index: (make_input_symbol(index), make_constant(True, "bool")) for index in effect_inputs}
    for column, (name, indices) in enumerate(occasions):
        effects |= {index: (inputs[name], make_occasion_symbol(column) == index) for index in indices}
    variables = dict.fromkeys(symbol for symbol, _ in effects.values())
    form = find_affine_form(location, variables)
    if form is None or variables.keys() & find_symbols([sd, *correlations]):
        return None
    layout = Layout(
        len(declarations),
        tuple(index for index, (*_, is_fixed) in enumerate(declarations) if not is_fixed),
        tuple(map(make_input_symbol, effect_inputs + other_inputs)),
    )
    mean = sum_terms(coefficient if symbol is None else coefficient * symbol for symbol, coefficient in form.items())
    slopes = [where(is_active, form.get(symbol, 0.0), 0.0) for symbol, is_active in effects.values()]
    input_symbols = set(inputs.values())
    if correlations:
        mean, slopes, sd = condition_on_previous(RESPONSE, mean, slopes, sd, correlations[0], input_symbols)
    columns = [x for x in find_symbols([COUNT, RESPONSE, mean, *slopes, sd]) if x not in input_symbols]
    return RowModel(layout, tuple(columns), mean, tuple(slopes), sd, COUNT > 0, bool(correlations))
