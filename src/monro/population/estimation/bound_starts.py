"""Values on a bound, such as a boundary fit's own estimates, as input to a fit or an evaluation.

Every bound is at infinity in theta, where the score is zero. So such a value is moved inside, by a distance that is
measured in standard errors and therefore does not depend on the units.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from monro.compiler import WorkerPool
from monro.data import Dataset
from monro.errors import ModelError
from monro.kernels import EventTable
from monro.models import CorrelationBlock, Model
from monro.models.parameters import Parameter
from monro.optimisation.constraints import MIN_BOUND_DISTANCE
from monro.optimisation.objective import Request
from monro.optimisation.random_key import RandomKey
from monro.population.estimation.initialisation import measure_constraints
from monro.population.estimation.routes import iterate_routes
from monro.population.objectives.monte_carlo import MonteCarloObjective
from monro.population.problem.correlations import create_correlations
from monro.population.problem.problem import COMPARISON_TOLERANCE, Problem
from monro.population.result.fit import Fit
from monro.population.sampling.runtime import SamplerRuntime

# The distance from the bound at which a fit starts, in standard errors.
_START_DISTANCE = 1.0
# A distance within this factor of its target is accepted.
_DISTANCE_FACTOR = 1.5
# The offsets that are searched for a parameter with units, and the least offset as a fraction of a finite range.
_MIN_OFFSET, _MAX_OFFSET, _MIN_RELATIVE_OFFSET = 1e-30, 1e30, 1e-7
# The largest factor by which an offset grows in one round. Finite differences detect a smaller offset than the target
# divided by this, so the search does not step over it.
_MAX_GROWTH = 1e4
_MAX_ROUNDS = 30
# The increase in deviance from a bound to the point at which derivatives are taken.
_MAX_INTERIOR_EXCESS = 0.1


class _InwardPath(NamedTuple):
    """Values that are `origin + offset * direction`, by label, where `origin` is on the bound."""

    origin: Mapping[str, float]
    direction: Mapping[str, float]
    min_offset: float
    max_offset: float

    def compute_values(self, offset: float) -> dict[str, float]:
        return {label: value + offset * self.direction[label] for label, value in self.origin.items()}


def move_inside_bounds(model: Model, dataset: Dataset, distance: float = _START_DISTANCE) -> Model:
    """Return `model` with each estimated value that is on a bound moved about `distance` standard errors inside.

    Raises `ModelError` if the likelihood has no limit at such a bound, as for the only residual SD.
    """
    if fixed_zeros := model.parameter_index.zero_sds & model.fixed:
        model = model.fixing(fixed_zeros)
    if not (paths := list(_iterate_paths(model, distance >= _START_DISTANCE))):
        return model

    def move_values(offsets: list[float]) -> Model:
        moves = (path.compute_values(offset) for path, offset in zip(paths, offsets, strict=True))
        return model.starting_at({label: value for values in moves for label, value in values.items()})

    min_offsets, max_offsets = np.array([(path.min_offset, path.max_offset) for path in paths]).T
    offsets = min_offsets
    for _ in range(_MAX_ROUNDS):
        roots = _measure_root_information(move_values(offsets.tolist()), dataset)
        ratios = distance / np.array([min(roots[label] for label in path.origin) for path in paths])
        # The distance grows as the offset or as its square.
        factors = np.minimum(np.sqrt(ratios), _MAX_GROWTH)
        previous, offsets = offsets, np.clip(offsets * factors, min_offsets, max_offsets)
        if (np.abs(np.log(offsets / previous)) < math.log(_DISTANCE_FACTOR) / 2).all():
            break
    for path, offset, ratio in zip(paths, offsets, ratios, strict=True):
        if offset == _MIN_OFFSET and distance / ratio > _START_DISTANCE:
            label, value = next(iter(path.origin.items()))
            raise ModelError(
                f"The starting value of {label} is {value:g}, where the likelihood of these data is degenerate. "
                f"It must be above {value:g}."
            )
    # A parameter that has no effect at any offset needs only an ordinary value.
    return move_values(np.where(offsets == _MAX_OFFSET, 1.0, offsets).tolist())


def evaluate_on_bounds(model: Model, dataset: Dataset, evaluate_model: Callable[[Model], Fit]) -> Fit:
    """Return `evaluate_model(model)`, but with the derivatives taken just inside any bound that a value is on."""
    if (interior_model := move_inside_bounds(model, dataset, MIN_BOUND_DISTANCE)) is model:
        return evaluate_model(model)
    result, zero_sds = evaluate_model(interior_model), model.parameter_index.zero_sds
    requested_values = {label: 0.0 if label in zero_sds else model.starts[label] for label in result.estimates}
    exact = evaluate_model(interior_model.fixing(interior_model.free).starting_at(requested_values))
    excess = result.penalised_deviance - exact.penalised_deviance
    if not result.arrived and _MAX_INTERIOR_EXCESS < excess < math.inf:
        # The likelihood is steep at the bound, so the verdict was about the move inside.
        result = evaluate_model(move_inside_bounds(model, dataset, MIN_BOUND_DISTANCE * _MAX_INTERIOR_EXCESS / excess))
    if math.isnan(exact.minus_2_log_likelihood):
        result = replace(result, verdict=exact.verdict, explanation=exact.explanation)
    return replace(
        result,
        estimates={label: replace(result.estimates[label], value=value) for label, value in requested_values.items()},
        minus_2_log_likelihood=exact.minus_2_log_likelihood,
        minus_2_log_likelihood_error=exact.minus_2_log_likelihood_error,
        penalty=exact.penalty,
        effects=exact.effects,
    )


def _iterate_paths(model: Model, is_start: bool) -> Iterator[_InwardPath]:
    parameters, index = {parameter.name: parameter for parameter in model.parameters}, model.parameter_index
    for label in model.free:
        if label in index.zero_sds:
            parameter = parameters[index.ids[label].names[0]]
            max_sd = _MAX_OFFSET if parameter.scale == "identity" else 1.0
            yield _InwardPath({label: 0.0}, {label: 1.0}, max(10 * parameter.negligible_sd, _MIN_OFFSET), max_sd)
        elif label in parameters and parameters[label].is_on_bound:
            yield _create_typical_path(parameters[label])
    for block in model.blocks:
        if block.is_singular and (free_labels := set(block.labels) & set(model.free)):
            path = _create_block_path(block, free_labels)
            # Annealing leaves correlations at their starts, so those must be far from singular.
            yield path._replace(min_offset=path.max_offset) if is_start else path


def _create_typical_path(parameter: Parameter) -> _InwardPath:
    origin = {parameter.name: parameter.start}
    if parameter.bound_side:
        min_offset = max(_MIN_OFFSET, _MIN_RELATIVE_OFFSET * abs(parameter.start))
        return _InwardPath(origin, {parameter.name: -parameter.bound_side}, min_offset, _MAX_OFFSET)
    to_middle = (parameter.low + parameter.high) / 2 - parameter.start
    return _InwardPath(origin, {parameter.name: to_middle}, _MIN_RELATIVE_OFFSET, 1.0)


def _create_block_path(block: CorrelationBlock, free_labels: set[str]) -> _InwardPath:
    """Lead towards the matrix that has the same fixed correlations, and free coordinates of 0."""
    correlations = create_correlations(block, [range(len(block.names))], 0, len(free_labels))
    target = np.empty_like(block.matrix)
    target[correlations.rows, correlations.columns] = correlations.compute_matrix(np.zeros(len(free_labels)))
    free_pairs = {label: pair for label, pair in zip(block.labels, block.pairs, strict=True) if label in free_labels}
    origin = {label: float(block.matrix[pair]) for label, pair in free_pairs.items()}
    direction = {label: float(target[pair]) - origin[label] for label, pair in free_pairs.items()}
    return _InwardPath(origin, direction, _MIN_RELATIVE_OFFSET, 0.5)


@np.errstate(all="ignore")
def _measure_root_information(model: Model, dataset: Dataset) -> dict[str, float]:
    """Return each free label's distance from its bound, in standard errors, at the starting values."""
    problem, key = Problem(EventTable(model, dataset), WorkerPool(1)), RandomKey(0)
    settings = problem.create_settings(COMPARISON_TOLERANCE)
    theta = problem.parameterisation.initial_theta
    if model.mixture:
        mixed = next(iterate_routes(problem, "newton")).create_objective(problem.observed_subjects, settings)
        derivatives = mixed.evaluate(theta, mixed.init(theta, key), Request("score"), key)[0].derivatives
        assert derivatives is not None
        roots = np.sqrt(derivatives.scoring_information.diagonal())
    else:
        objective = MonteCarloObjective(SamplerRuntime(problem), problem.observed_subjects, settings)
        state = objective.create_chains(theta, key.derive_key("chains"), None)
        roots = measure_constraints(objective, state, key.derive_key("constraints")).root_information
    return dict(zip(problem.parameterisation.names, np.fmax(roots, 1e-100).tolist(), strict=True))
