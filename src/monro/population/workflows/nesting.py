"""Checks of whether a reduced model is a special case of a full model."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from monro.compiler import Expr, evaluate_graph, find_symbols, make_symbol
from monro.data import Dataset
from monro.models import Model, ParameterId
from monro.models.expression_tree import collect_expressions, rewrite_expressions
from monro.models.mixture import CLASS_INDEX
from monro.models.storage import encode_tree
from monro.population.result.fit import Fit
from monro.population.workflows.likelihood_ratio import collect_free_ids

_POINT_COUNT = 64
_MAX_NULL_COMBINATION_COUNT = 1024


def has_nested_parameters(reduced: Model, full: Model) -> bool:
    """Return whether `full` estimates a strict superset of `reduced`'s parameters, and fixes none at another value.

    The scales of the random effects and the distributions of the endpoints must also agree.
    """
    full_ranges = {p.name: (p.low, p.high) for p in full.parameters if p.has_random_effect}
    reduced_starts, full_starts = _collect_starts_by_id(reduced), _collect_starts_by_id(full)
    full_free_ids = collect_free_ids(full)
    repeated_ids = {
        full.parameter_index.ids[x].sort_names() for x in full.parameter_index.sources if x not in full.fixed
    }
    # A missing SD or correlation is 0. A missing typical value may be a constant in the formulas, so it is skipped.
    fixed_ids = [
        parameter_id
        for parameter_id in {*reduced_starts, *full_starts} - full_free_ids - repeated_ids
        if parameter_id.kind != "typical" or (parameter_id in reduced_starts and parameter_id in full_starts)
    ]
    return (
        collect_free_ids(reduced) < full_free_ids
        and all(
            full_ranges.get(parameter.name) == (parameter.low, parameter.high)
            for parameter in reduced.parameters
            if parameter.has_random_effect
        )
        and all(reduced_starts.get(fixed_id, 0) == full_starts.get(fixed_id, 0) for fixed_id in fixed_ids)
        and all(_shares_value(reduced, group) for group in full.shared)
        and _collect_distribution_names(reduced) == _collect_distribution_names(full)
    )


def _shares_value(model: Model, labels: Sequence[str]) -> bool:
    """Return whether `labels` are one parameter of `model`, or are all fixed at one value. A missing one is 0."""
    index = model.parameter_index
    known_labels = [parameter_id.label if (parameter_id := index.find_id(label)) else None for label in labels]
    values = {0 if x is None else index.starts[x] if x in index.fixed else index.get_source(x) for x in known_labels}
    return len(values) == 1


def _collect_starts_by_id(model: Model) -> dict[ParameterId, float]:
    return {model.parameter_index.ids[label].sort_names(): start for label, start in model.starts.items()}


def _collect_distribution_names(model: Model) -> dict[str | None, str]:
    return {endpoint: observation_model.distribution_name for endpoint, observation_model in model.observations}


def find_differing_covariates(reduced: Fit, full: Fit) -> list[str]:
    """Return the covariates that both models use and whose values differ. Both fits must have the same records."""

    def read_covariate(data: Dataset, name: str, is_categorical: bool) -> NDArray[np.float64] | NDArray[np.str_]:
        if not is_categorical:
            return data.covariate(name)
        labels = data.labels(name)
        return np.array([level.casefold() for level in labels.levels], np.str_).take(labels.codes)

    full_names = {column.name for column in full.model.columns}
    return [
        column.name
        for column in reduced.model.columns
        if column.name in full_names
        and not np.array_equal(
            read_covariate(reduced.data, column.name, bool(column.levels)),
            read_covariate(full.data, column.name, bool(column.levels)),
        )
    ]


def find_irregular_mixture_reason(reduced: Fit, full: Fit) -> str | None:
    """Return why the mixtures of two fits rule out a chi-square test, or None."""
    remedy = "Use BIC, or simulate the decrease in -2LL from the smaller model."
    if count_distinct_classes(reduced.model, reduced.data) != count_distinct_classes(full.model, full.data):
        return f"they differ in their number of classes, for which no chi-square distribution holds. {remedy}"
    return None


def count_distinct_classes(model: Model, data: Dataset) -> int:
    """Return the number of a mixture's classes that differ from each other and can occur, given the fixed values."""
    if model.mixture is None:
        return 1
    rng, rows = np.random.default_rng(0), np.linspace(0, len(data) - 1, _POINT_COUNT).astype(np.int64)
    inputs = {leaf: rng.uniform(0.1, 0.9, _POINT_COUNT) for leaf in find_symbols(model.formulas)}
    inputs |= {column.symbol: column.read_values(data)[rows] for column in model.columns}
    for parameter in model.parameters:
        if parameter.name in model.fixed and not parameter.has_random_effect:
            inputs[parameter.symbol] = np.full(_POINT_COUNT, parameter.start)
    distinct: list[NDArray[np.float64]] = []
    for class_model, weight in zip(model.class_models, model.mixture.weights, strict=True):
        with np.errstate(all="ignore"):
            outputs = evaluate_graph([weight, *class_model.formulas], inputs)
        weights, *values = (np.broadcast_to(output, _POINT_COUNT) for output in outputs)
        # A probability that depends on covariates may be positive on rows that were not sampled.
        can_occur = weights.any() or not {column.symbol for column in model.columns}.isdisjoint(find_symbols([weight]))
        if can_occur and not any(np.allclose(values, other, rtol=1e-9, atol=0, equal_nan=True) for other in distinct):
            distinct.append(np.array(values))
    return len(distinct)


def has_nested_formulas(reduced: Fit, full: Fit) -> bool | None:
    """Return whether the full model's formulas equal the reduced model's with each added parameter at 0 or 1.

    The test is numerical, so algebraic form does not matter. None means that the states or the observation models
    differ in structure, so that the formulas cannot be paired.
    """
    trees = [(fit.model.dynamics, fit.model.observations, fit.model.mixture) for fit in (reduced, full)]
    reduced_structure, full_structure = (
        encode_tree(rewrite_expressions(tree, lambda formulas: [make_symbol("formula")] * len(formulas)))
        for tree in trees
    )
    if reduced_structure != full_structure:
        return None
    reduced_formulas, full_formulas = map(collect_expressions, trees)

    rng = np.random.default_rng(0)
    inputs = {leaf: rng.uniform(0.1, 10, _POINT_COUNT) for leaf in find_symbols([*reduced_formulas, *full_formulas])}
    inputs[CLASS_INDEX] = np.arange(_POINT_COUNT, dtype=float) % len(full.model.class_models)
    rows = rng.integers(len(reduced.data), size=_POINT_COUNT)
    for parameter in reduced.fitted_model.parameters:
        if parameter.has_random_effect or parameter.name in reduced.free:
            normal_values = parameter.convert_to_normal(parameter.start) + 0.1 * rng.normal(size=_POINT_COUNT)
            inputs[parameter.symbol] = parameter.convert_to_natural(normal_values)
        else:
            inputs[parameter.symbol] = np.array(parameter.start)

    added_parameters = [parameter for parameter in full.model.parameters if parameter.name not in reduced.model.starts]
    null_choices = [(0.0, 1.0) if parameter.name in full.free else (parameter.start,) for parameter in added_parameters]
    null_combinations = np.array(list(itertools.islice(itertools.product(*null_choices), _MAX_NULL_COMBINATION_COUNT)))
    null_inputs = {
        parameter.symbol: values[:, None]
        for parameter, values in zip(added_parameters, null_combinations.T, strict=True)
    }

    def evaluate_formulas(
        fit: Fit, formulas: list[Expr], overrides: dict[Expr, NDArray[np.float64]]
    ) -> NDArray[np.float64]:
        """Return an array of shape (formulas, null combinations, points)."""
        covariates = {column.symbol: column.read_values(fit.data)[rows] for column in fit.model.columns}
        outputs = evaluate_graph(formulas, inputs | covariates | overrides)
        return np.array([np.broadcast_to(output, (len(null_combinations), _POINT_COUNT)) for output in outputs])

    is_equal = np.isclose(
        evaluate_formulas(reduced, reduced_formulas, {}),
        evaluate_formulas(full, full_formulas, null_inputs),
        rtol=1e-7,
        atol=0,
        equal_nan=True,
    )
    return bool(np.any(is_equal.all(axis=(0, 2))))
