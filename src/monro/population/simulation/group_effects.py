"""Effects above the subject in simulations, and in distributions that are conditional on one subject's data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from monro.compiler import sum_terms
from monro.data import Dataset
from monro.data.headings import normalise_heading
from monro.kernels import EventTable
from monro.models import Model
from monro.models.columns import Column
from monro.models.parameter_id import LEVEL_SEPARATOR
from monro.models.parameters import Parameter
from monro.population.problem.grouping import (
    add_subject_columns,
    condition_on_groups,
    find_levels,
    make_shift_column,
    read_groups,
)
from monro.population.problem.parameterisation import Parameterisation
from monro.population.result.groups import GroupEffects
from monro.population.simulation.array_types import FloatArray


class GroupSampler:
    """Draws one effect for each group of `dataset`, parameter and level."""

    def __init__(self, model: Model, dataset: Dataset) -> None:
        self._levels, names = find_levels(model, dataset), [parameter.name for parameter in model.parameters]
        self._input_indices = [[names.index(name) for name in level.parameters] for level in self._levels]

    def draw_offsets(
        self, shape: tuple[int, ...], values: Sequence[Mapping[str, float]], rngs: Sequence[np.random.Generator]
    ) -> FloatArray:
        """Return what to add to the kernel inputs, of this `shape`: (replicates, subjects, inputs).

        `values` has the population parameters, once or for each replicate.
        """
        offsets = np.zeros(shape)
        for level, indices in zip(self._levels, self._input_indices, strict=True):
            sds = np.array([[replicate[label] for label in level.sd_labels] for replicate in values])
            normals = np.array([rng.standard_normal((len(level.labels), len(indices))) for rng in rngs])
            offsets[:, :, indices] += (sds[:, None] * normals)[:, level.subject_groups]
        return offsets


def find_shift_priors(
    model: Model, dataset: Dataset, fitted_data: Dataset | None, effects: GroupEffects | None
) -> tuple[FloatArray, FloatArray]:
    """Return the means and covariances of the subjects' shifts, before their own observations are considered.

    A group that is in `effects` has its estimate, and any other the population's distribution. A subject that is in
    `fitted_data` gets the estimate from the others, so that its observations do not count twice.
    """
    index, count = model.parameter_index, len(dataset.ids)
    names = [parameter.name for parameter in index.grouped_parameters]
    variances = {
        level: np.diag([dict(parameter.groups).get(level, 0.0) ** 2 for parameter in index.grouped_parameters])
        for level in index.group_levels
    }
    means, covariances = np.zeros((count, len(names))), np.zeros((count, len(names), len(names)))
    if effects is None or fitted_data is None:
        return means, covariances + sum(variances.values())
    for level in effects.levels:
        covariances += variances[level.name]
        if not all(_has_column(dataset, name) for name in level.name.split(LEVEL_SEPARATOR)):
            groups = np.full(count, -1)
            continue
        positions, (labels, subject_groups) = _index_labels(level.labels), read_groups(dataset, level.name)
        groups = np.array([positions.get(label, -1) for label in labels])[subject_groups]
        is_known = groups >= 0
        means[is_known] = level.total_means[groups[is_known]]
        covariances[is_known] = level.total_covariances[groups[is_known]]
    positions = _index_labels(fitted_data.ids)
    subjects = np.array([positions.get(subject_id, -1) for subject_id in dataset.ids])
    is_fitted = (subjects >= 0) & (read_groups(fitted_data, effects.levels[-1].name)[1][subjects] == groups)
    means[is_fitted] = effects.leave_out_means[subjects[is_fitted]]
    covariances[is_fitted] = effects.leave_out_covariances[subjects[is_fitted]]
    return means, covariances


def _index_labels(labels: Sequence[str]) -> dict[str, int]:
    return {label: index for index, label in enumerate(labels)}


def _has_column(dataset: Dataset, name: str) -> bool:
    return name.upper() in dataset.roles or normalise_heading(name) in map(normalise_heading, dataset.columns)


class IndependentSubjects:
    """`model` and `dataset` give each subject a shift of its own, with these normal `means` and `covariances`.

    The shift comes from standard normal subject effects.
    """

    def __init__(self, model: Model, dataset: Dataset, means: FloatArray, covariances: FloatArray) -> None:
        names = [parameter.name for parameter in model.parameter_index.grouped_parameters]
        variances, axes = np.linalg.eigh(covariances)
        self._means, self._factors = means, axes * np.sqrt(np.maximum(variances, 0))[:, None]
        self._effect_names = [f"<group effect {index}>" for index in range(len(names))]
        effects = [Parameter(name, "identity", 0.0, 1.0, fixed=("value", "sd")) for name in self._effect_names]
        conditional, dataset = condition_on_groups(model, dataset, means)
        values, replacements = dict[Column, FloatArray](), {}
        for row, name in enumerate(names):
            columns = [Column(f"<loading of {name} on {index}>") for index in range(len(names))]
            values |= dict(zip(columns, self._factors[:, row].T, strict=True))
            terms = [column.symbol * effect.symbol for column, effect in zip(columns, effects, strict=True)]
            replacements[make_shift_column(name).symbol] = sum_terms([make_shift_column(name).symbol, *terms])
        self.model = replace(
            conditional.substitute_symbols(replacements),
            parameters=(*conditional.parameters, *effects),
            columns=(*conditional.columns, *values),
        )
        self.dataset = add_subject_columns(dataset, values)

    def draw_effects_and_shifts(self, draw_effects: Callable[[EventTable], FloatArray]) -> FloatArray:
        """Return (subjects, rows, draws): the original model's effects and then the shifts, from a draw of all."""
        table = EventTable(self.model, self.dataset)
        effects, is_added = draw_effects(table), np.isin(Parameterisation(table).effect_names, self._effect_names)
        shifts = self._means[:, :, None] + self._factors @ effects[:, is_added]
        return np.concatenate([effects[:, ~is_added], shifts], axis=1)
