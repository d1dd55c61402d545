"""A residual SD that passes through zero on the data. The likelihood then has a pole at each row, and many maxima."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

import numpy as np

from monro.compiler import Expr, convert_to_expr, find_symbols, sort_topologically
from monro.data import Dataset
from monro.kernels import compile_subject_kernel
from monro.models import Model
from monro.models.columns import DV, TIME
from monro.models.continuous import ContinuousModel
from monro.models.observation_model import ObservationModel
from monro.optimisation.arrays import Array, IntArray, Mask
from monro.optimisation.objective import S
from monro.population.objectives.protocol import PopulationObjective

# A factor touches zero where it is under this fraction both of its median and of the terms that cancel in it.
_MIN_RELATIVE_MAGNITUDE = 1e-2
_MAX_LISTED_ROWS = 5
# The operations whose result is not negative, and those for which that holds if it does for their operands.
_NONNEGATIVE_OPERATIONS = frozenset({"absolute", "exp", "sqrt", "to_float"})
_SIGN_PRESERVING_OPERATIONS = frozenset({"add", "multiply", "divide", "minimum", "maximum"})


def diagnose_sd_zeros(objective: PopulationObjective[S], theta: Array, state: S) -> str:
    """Return the rows where a residual SD crosses or touches zero at the conditional modes, or an empty string."""
    problem, event_table = objective.problem, objective.problem.event_table
    model, dataset = event_table.model, event_table.dataset
    if not any(_list_signed_factors(model, endpoint) for endpoint in model.observation_models):
        return ""
    conditionals = objective.compute_conditionals(theta, state)
    inputs = problem.build_inputs(theta, objective.subjects, conditionals.modes[:, :, None])
    if conditionals.class_probabilities is not None:
        inputs[objective.subjects, event_table.class_input, 0] = conditionals.class_probabilities.argmax(axis=1)
    # The likelihood of a censored row is a probability, which has no pole.
    is_measured = dataset.censored[event_table.rows] == 0
    samples = [np.flatnonzero(is_measured & (event_table.endpoint == i)) for i in range(len(model.observations))]
    # The first information term is the location. If that is not negative, as in most models, nothing is compiled.
    locations = problem.subject_kernel.run_subjects(inputs, tolerance=problem.tolerance).recorded[:, 0, 0]
    factors = {
        endpoint: _list_signed_factors(model, endpoint, endpoint.is_log_scale or bool((locations[indices] >= 0).all()))
        for endpoint, indices in zip(model.observation_models, samples, strict=True)
    }
    if not any(factors.values()):
        return ""

    def list_recorded(endpoint: ObservationModel, _: bool) -> Sequence[Expr]:
        return [value for factor in factors[endpoint] for value in (factor, _sum_magnitudes(factor))]

    kernel = compile_subject_kernel(event_table, list_recorded, with_likelihood=False, lane_count=1)
    recorded = kernel.run_subjects(inputs, tolerance=problem.tolerance).recorded[:, :, 0]
    free_parameters = zip(problem.parameterisation.free_parameters, problem.is_residual_parameter, strict=True)
    residual_symbols = {parameter.symbol for parameter, is_residual in free_parameters if is_residual}
    for endpoint, indices in zip(model.observation_models, samples, strict=True):
        rows = event_table.rows[indices]
        for k, factor in enumerate(factors[endpoint] if len(rows) else ()):
            # A zero that no residual parameter moves, as in b * f, matters only if a subject's profile crosses it.
            is_movable = not residual_symbols.isdisjoint(find_symbols([factor]))
            groups = np.zeros_like(rows) if is_movable else dataset.subject[rows]
            values, term_magnitudes = recorded[indices, 2 * k], recorded[indices, 2 * k + 1]
            if (is_crossed := _find_minority_signs(values, groups)).any():
                return _describe_rows("changes sign", dataset, rows[is_crossed])
            scales = np.minimum(term_magnitudes, np.median(np.abs(values)))
            if is_movable and (is_zero := np.abs(values) < _MIN_RELATIVE_MAGNITUDE * scales).any():
                return _describe_rows("is almost zero", dataset, rows[is_zero])
    return ""


def _list_signed_factors(model: Model, endpoint: ObservationModel, has_nonnegative_centre: bool = False) -> list[Expr]:
    """Return the factors of the endpoint's SD that may take either sign, and do not depend on the data alone."""
    if not isinstance(endpoint, ContinuousModel):
        return []
    sd, data_symbols = convert_to_expr(endpoint.sd), {TIME, DV, *(column.symbol for column in model.columns)}
    nonnegative = {parameter.symbol for parameter in model.parameters if parameter.low >= 0}
    nonnegative |= {endpoint.prediction} if has_nonnegative_centre else set()
    for node in sort_topologically([sd]):
        if _is_nonnegative(node, nonnegative):
            nonnegative.add(node)
    factors = dict.fromkeys(_iterate_factors(sd, {endpoint.prediction} & nonnegative))
    return [x for x in factors if x not in nonnegative and not data_symbols.issuperset(find_symbols([x]))]


def _is_nonnegative(node: Expr, nonnegative: Container[Expr]) -> bool:
    """Decide from the operation, and from which operands are in `nonnegative`."""
    if node.op == "constant":
        return bool(node.data >= 0)
    if node.op in _NONNEGATIVE_OPERATIONS or (node.op == "multiply" and node.args[0] is node.args[1]):
        return True
    operands = {"power": node.args[:1], "where": node.args[1:]}.get(node.op, node.args)
    is_preserving = node.op in _SIGN_PRESERVING_OPERATIONS or node.op in ("power", "where")
    return is_preserving and all(operand in nonnegative for operand in operands)


def _iterate_factors(expression: Expr, leaves: Container[Expr]) -> Iterator[Expr]:
    """Yield the subexpressions whose zeros are those of `expression`, so that `abs` or a square hides no crossing."""
    if expression in leaves or expression.op not in ("multiply", "divide", "negative", "absolute", "sqrt", "power"):
        yield expression
        return
    for operand in expression.args if expression.op == "multiply" else expression.args[:1]:
        yield from _iterate_factors(operand, leaves)


def _sum_magnitudes(expression: Expr) -> Expr:
    if expression.op in ("add", "subtract"):
        return _sum_magnitudes(expression.args[0]) + _sum_magnitudes(expression.args[1])
    return abs(expression)


def _find_minority_signs(values: Array, groups: IntArray) -> Mask:
    """Return which of `values` have the less frequent sign in their group."""
    is_mostly_positive = np.bincount(groups, np.sign(np.nan_to_num(values)))[groups] >= 0
    return np.where(is_mostly_positive, values < 0, values > 0)


def _describe_rows(predicate: str, dataset: Dataset, rows: IntArray) -> str:
    location = dataset.where(int(rows[0]))
    if len(rows) > 1:
        lines = ", ".join(map(str, dataset.line[rows[1:_MAX_LISTED_ROWS]]))
        location += f" and line{'s' * (len(rows) > 2)} {lines}"
    if len(rows) > _MAX_LISTED_ROWS:
        location += f" ({len(rows):,} rows in all)"
    return (
        f"the formula for the residual SD {predicate} at {location}. The likelihood is singular where the SD is zero, "
        "so it may have many maxima. Use an SD that stays positive, such as a + b * abs(f) or "
        "mo.sqrt(a**2 + (b * f)**2), with a and b declared as mo.Positive"
    )
