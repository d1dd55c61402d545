"""The probabilities of a mixture's classes for each subject, before any observation is seen."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from monro.compiler import Expr, compute_derivatives, evaluate_graph, find_symbols, log, substitute_nodes
from monro.errors import ModelError
from monro.kernels import EventTable
from monro.optimisation.arrays import Array, IntArray


class ClassProbabilities:
    """For the mixture of `event_table.model`. A point is a row of `Parameterisation.compute_typical_inputs`.

    Raises an `InputError` if a covariate of the probabilities changes within a subject, or they are invalid at the
    starting values. `free_names` are the estimated parameters that they depend on.
    """

    def __init__(self, event_table: EventTable) -> None:
        model, dataset = event_table.model, event_table.dataset
        assert model.mixture is not None
        self._parameters, symbols = model.parameters, set(find_symbols(model.mixture.weights))
        self._free = [p for p in model.parameters if p.symbol in symbols and p.name not in model.fixed]
        self.free_names = [parameter.name for parameter in self._free]
        self._names, self._dataset = model.mixture.names, dataset
        self._covariates: dict[Expr, Array] = {}
        for column, values in zip(model.columns, event_table.covariates.T, strict=False):
            if column.symbol in symbols:
                self._covariates[column.symbol] = first_values = values[dataset.starts[:-1]]
                remedy = (
                    "It differs from the subject's first row, but a class probability depends on it, and a subject "
                    "has one class. Use a column that holds the baseline value."
                )
                dataset.reject_rows(np.flatnonzero(values != first_values[dataset.subject]), column.name, remedy)
        # From here on, a parameter's symbol stands for its value on the normal scale.
        natural_values = {p.symbol: p.convert_to_natural(p.symbol) for p in model.parameters}
        self._weights = substitute_nodes(model.mixture.weights, natural_values)
        starts = np.array([parameter.convert_to_normal(parameter.start) for parameter in model.parameters])
        logarithms = self.compute_logarithms(starts[None])
        self._validate_logarithms(logarithms, starts[None])
        self.initial_probabilities: Array = np.exp(logarithms[:, 0])  # (classes, subjects)

    def _validate_logarithms(self, logarithms: Array, points: Array) -> None:
        """Raise `ModelError` if the result of `compute_logarithms` is invalid for any of `points` (count, inputs)."""
        for point, subject in np.argwhere(np.isneginf(logarithms).all(axis=0))[:1].tolist():
            weights = self._evaluate_formulas(self._weights, points[point], np.array([subject]))[:, 0]
            listed = ", ".join(f"{name} {x:g}" for name, x in zip(self._names, weights, strict=True))
            raise ModelError(
                f"{self._dataset.where(self._dataset.starts[subject])}: the class probabilities are {listed}. Each "
                "must be finite and not negative, and one must be positive. Declare a probability with mo.Fraction, "
                "or compute it with mo.expit."
            )

    def draw_classes(self, points: Array, rngs: Sequence[np.random.Generator]) -> IntArray:
        """Return (replicates, subjects). `points` has a row for each of `rngs`, or one for them all."""
        self._validate_logarithms(logarithms := self.compute_logarithms(points), points)
        return choose_classes(np.exp(logarithms), np.array([rng.random(logarithms.shape[-1]) for rng in rngs]))

    def average_classes(self, values: Array, subjects: IntArray) -> Array:
        """Return the mean of `values` (rows, classes) at the starting values, given each row's subject."""
        probabilities = self.initial_probabilities.T[subjects]
        means: Array = (np.where(probabilities > 0, values, 0) * probabilities).sum(axis=1)
        return means

    @np.errstate(all="ignore")
    def compute_logarithms(self, points: Array, subjects: IntArray | None = None) -> Array:
        """Return (classes, ..., subjects) for `points` (..., inputs). All are -inf where one is invalid."""
        weights = self._evaluate_formulas(self._weights, points, subjects)
        logarithms = np.log(weights / weights.sum(axis=0))
        return np.where((weights >= 0).all(axis=0) & ~np.isnan(logarithms).any(axis=0), logarithms, -np.inf)

    def compute_gradients(self, point: Array, subjects: IntArray) -> Array:
        """Return the logarithms' derivatives (classes, subjects, free), on the normal scale."""
        values = self._evaluate_formulas(self._gradients, point, subjects)
        return np.moveaxis(values.reshape(len(self._free), len(self._weights), len(subjects)), 0, -1)

    def compute_hessians(self, point: Array, subjects: IntArray) -> Array:
        """Return their second derivatives (classes, subjects, free, free)."""
        values, count = self._evaluate_formulas(self._hessians, point, subjects), len(self._free)
        return values.reshape(count, count, len(self._weights), len(subjects)).transpose(2, 3, 0, 1)

    @cached_property
    def _gradients(self) -> list[Expr]:
        log_total = log(sum(self._weights[1:], self._weights[0]))
        return self._differentiate_formulas([log(weight) - log_total for weight in self._weights])

    @cached_property
    def _hessians(self) -> list[Expr]:
        return self._differentiate_formulas(self._gradients)

    def _differentiate_formulas(self, formulas: Sequence[Expr]) -> list[Expr]:
        return [x for parameter in self._free for x in compute_derivatives(formulas, parameter.symbol)]

    @np.errstate(all="ignore")
    def _evaluate_formulas(self, formulas: Sequence[Expr], points: Array, subjects: IntArray | None) -> Array:
        subjects = np.arange(len(self._dataset.ids)) if subjects is None else subjects
        values = {p.symbol: points[..., index, None] for index, p in enumerate(self._parameters)}
        values |= {symbol: column[subjects] for symbol, column in self._covariates.items()}
        results = np.empty((len(formulas), *points.shape[:-1], len(subjects)))
        for index, result in enumerate(evaluate_graph(formulas, values)):
            results[index] = result
        return results


def normalise_log_weights(log_weights: Array) -> tuple[Array, Array]:
    """Return the log of the sum over the first axis, and each element's fraction of it (0 where the sum is 0)."""
    totals = np.logaddexp.reduce(log_weights, axis=0)
    return totals, np.exp(log_weights - np.where(np.isfinite(totals), totals, np.inf))


def choose_classes(probabilities: Array, uniforms: Array) -> IntArray:
    """Return the class in which each of `uniforms` falls. `probabilities` is (classes, ...), and broadcasts."""
    classes: IntArray = (uniforms >= np.cumsum(probabilities, axis=0)[:-1]).sum(axis=0)
    return classes
