"""The problem given the group effects, which any route can evaluate."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from monro.errors import DataError, ModelError
from monro.kernels import EventTable
from monro.models.parameter_id import format_sd_label
from monro.optimisation.arrays import Array, IntArray
from monro.population.problem.grouping import condition_on_groups, find_levels, make_shift_column
from monro.population.problem.problem import Problem

# The rule has 5 ** this many nodes or more for each leaf.
MAX_GROUP_EFFECT_COUNT = 4


class ConditionalProblem:
    """`inner` is `outer` with each subject's shift as a covariate, which `write_shifts` changes in place.

    Every grouped parameter is free in `inner`, since its score is that of the shift. The *full* coordinates are those
    of `inner`, followed by the log variance of each effect of each level.
    """

    def __init__(self, outer: Problem) -> None:
        self.outer, model, dataset = outer, outer.event_table.model, outer.event_table.dataset
        self.levels = find_levels(model, dataset)
        self._validate_levels()
        names = [parameter.name for parameter in model.parameter_index.grouped_parameters]
        with outer.compilation.measure_block():
            inner_model, inner_data = condition_on_groups(model, dataset)
            parameters = tuple(
                replace(p, fixed=tuple(flag for flag in p.fixed if flag != "value" or p.name not in names))
                for p in inner_model.parameters
            )
            table = EventTable(replace(inner_model, parameters=parameters), inner_data)
        self.inner = Problem(table, outer.workers, outer.tolerance)
        self.inner.compilation, inner = outer.compilation, self.inner.parameterisation
        self.shift_indices: IntArray = np.array([inner.names.index(name) for name in names])
        self._columns = [make_shift_column(name) for name in names]
        self._selectors = [np.eye(len(names))[:, list(map(names.index, level.parameters))] for level in self.levels]
        sd_labels = [label for level in self.levels for label in level.sd_labels]
        self._full_start = np.append(inner.initial_theta, [2 * np.log(model.starts[label]) for label in sd_labels])
        # The index of each coordinate of theta among the full ones.
        self.indices: IntArray = np.array([*map([*inner.names, *sd_labels].index, outer.parameterisation.names)], int)

    def _validate_levels(self) -> None:
        model, subjects = self.outer.event_table.model, self.outer.observed_subjects
        labels = [label for level in self.levels for label in level.sd_labels]
        if len(labels) > MAX_GROUP_EFFECT_COUNT:
            raise ModelError(
                f"A fit takes at most {MAX_GROUP_EFFECT_COUNT} group effects, and the model has {len(labels)}: "
                f"{', '.join(labels)}. Remove some, or make a column with few groups a categorical covariate."
            )
        # Of nested partitions, those with equal counts are the same.
        estimated = {
            (p.name, len(subjects)): format_sd_label(p.name) for p in model.parameters if p.sd and not p.is_sd_fixed
        }
        for level in self.levels:
            count = len(np.unique(level.subject_groups[subjects]))
            for name, label in zip(level.parameters, level.sd_labels, strict=True):
                if label in model.fixed:
                    continue
                if count == 1:
                    raise DataError(
                        f"{label} needs observations in two or more groups, and {level.name} has one. Remove it from "
                        "groups=, or fix the SD."
                    )
                if (other := estimated.setdefault((name, count), label)) != label:
                    raise DataError(
                        f"The data cannot separate {label} from {other}: both divide the subjects into the same "
                        f"{count:,} groups. Remove one of the two effects."
                    )

    def expand_theta(self, theta: Array) -> Array:
        """Return the full coordinates. `theta` may have leading axes."""
        full = np.tile(self._full_start, (*theta.shape[:-1], 1))
        full[..., self.indices] = theta
        return full

    def convert_to_inner(self, theta: Array) -> Array:
        return self.expand_theta(theta)[..., : len(self.inner.parameterisation.names)]

    def replace_inner(self, theta: Array, inner_theta: Array) -> Array:
        """Return `theta` with the coordinates that it shares with `inner_theta` taken from that."""
        return np.append(inner_theta, self.expand_theta(theta)[len(inner_theta) :])[self.indices]

    def compute_loadings(self, theta: Array) -> list[Array]:
        """Return, for each level, the matrix from its standardised effects to the shift."""
        sds = iter(np.exp(self.expand_theta(theta)[len(self.inner.parameterisation.names) :] / 2))
        return [selector * np.fromiter(sds, float, selector.shape[1]) for selector in self._selectors]

    def write_shifts(self, subjects: IntArray, shifts: Array) -> None:
        """Set the covariates of `subjects` to `shifts` (subjects, k), and those of the others to 0."""
        table = self.inner.event_table
        values = np.zeros((len(self._columns), len(table.dataset.ids)))
        values[:, subjects] = shifts.T
        for column, rows in zip(self._columns, values[:, table.dataset.subject], strict=True):
            table.dataset.columns[column.name].numbers[:] = table.covariates[:, table.model.columns.index(column)] = (
                rows
            )

    def convert_to_inputs(self, shifts: Array) -> Array:
        """Return `shifts` (subjects, k) as changes in the inner problem's active inputs."""
        parameterisation = self.inner.parameterisation
        changes = np.zeros((len(shifts), parameterisation.active_count))
        changes[:, parameterisation.active_indices[self.shift_indices]] = shifts
        return changes
