"""The nested groups of subjects, such as studies and sites, that a model's group effects refer to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np

from monro.data import Dataset
from monro.data.columns import TableColumn
from monro.errors import DataError
from monro.formatting import escape_unprintable
from monro.frozen import frozen_dataclass
from monro.kernels.event_table import gather_ranges
from monro.models import Model
from monro.models.columns import Column
from monro.models.parameter_id import LEVEL_SEPARATOR, format_sd_label
from monro.optimisation.arrays import Array, IntArray

# This column tells the copies of a resampled group apart. Its own columns may be covariates, so they cannot change.
_COPY_HEADING = "<group copy>"


@frozen_dataclass(eq=False)
class Level:
    """One partition of a data set's subjects. `parameters` are the names of those with an effect at this level."""

    name: str
    parameters: tuple[str, ...]
    labels: tuple[str, ...]
    # For each subject, an index into `labels`.
    subject_groups: IntArray

    @property
    def sd_labels(self) -> list[str]:
        return [format_sd_label(name, self.name) for name in self.parameters]


def find_levels(model: Model, dataset: Dataset) -> list[Level]:
    """Return the model's levels, outermost first. Raise `DataError` unless they are nested."""
    levels = [
        Level(name, parameters, *read_groups(dataset, name))
        for name, parameters in model.parameter_index.group_levels.items()
    ]
    levels.sort(key=lambda level: len(level.labels))
    for outer, inner in pairwise(levels):
        first_subjects = np.unique(inner.subject_groups, return_index=True)[1][inner.subject_groups]
        if (crossed := np.flatnonzero(outer.subject_groups != outer.subject_groups[first_subjects])).size:
            subject = crossed[0]
            first, second = (outer.labels[outer.subject_groups[x]] for x in (first_subjects[subject], subject))
            # The numbers of labels do not show which level numbers the other's groups.
            parent, child = (name for name in model.parameter_index.group_levels if name in (outer.name, inner.name))
            finding = (
                f"{inner.name} {inner.labels[inner.subject_groups[subject]]} is in both {outer.name} {first} and "
                f"{outer.name} {second}. Crossed groups are not supported. If each {parent} numbers its own {child}, "
                f'write "{parent}{LEVEL_SEPARATOR}{child}" for "{child}" in groups=, and conversely; otherwise make '
                "one of the two a categorical covariate."
            )
            raise DataError(f"{dataset.where(dataset.starts[subject])}: {escape_unprintable(finding)}")
    return levels


def read_groups(dataset: Dataset, level: str) -> tuple[tuple[str, ...], IntArray]:
    """Return the labels of the groups that have a subject, and each subject's index into them."""
    names = [_COPY_HEADING] * (_COPY_HEADING in dataset.columns) + level.split(LEVEL_SEPARATOR)
    columns = [dataset.labels(name) for name in names]
    codes = np.array([column.codes[dataset.starts[:-1]] for column in columns])
    for name, column, first_codes in zip(names, columns, codes, strict=True):
        if (rows := np.flatnonzero(column.codes != first_codes[dataset.subject])).size:
            row = int(rows[0])
            finding = (
                f"column {name} changes from {column.levels[column.codes[row - 1]]} to "
                f"{column.levels[column.codes[row]]} within subject {dataset.ids[dataset.subject[row]]}, but groups= "
                "needs each subject in one group. Give different subjects different IDs; for occasions, use between=."
            )
            raise DataError(f"{dataset.where(row)}: {escape_unprintable(finding)}")
    keys = np.ravel_multi_index(tuple(codes), [len(column.levels) for column in columns])
    _, first_subjects, subject_groups = np.unique(keys, return_index=True, return_inverse=True)
    labels = (
        LEVEL_SEPARATOR.join(column.levels[code] for column, code in zip(columns, group_codes, strict=True))
        for group_codes in codes[:, first_subjects].T.tolist()
    )
    return tuple(labels), subject_groups


def find_independent_units(model: Model, dataset: Dataset) -> tuple[str, IntArray]:
    """Return a noun for the independent units (subjects, or else the outermost groups), and each subject's unit."""
    if levels := find_levels(model, dataset):
        return f"{escape_unprintable(levels[0].name)} group", levels[0].subject_groups
    return "subject", np.arange(len(dataset.ids))


def take_independent_units(model: Model, dataset: Dataset, indices: IntArray) -> Dataset:
    """As `Dataset.take`, for the units of `find_independent_units`. A repeated group becomes a new group."""
    if not model.parameter_index.group_levels:
        return dataset.take(indices)
    units = find_independent_units(model, dataset)[1]
    positions, offsets = gather_ranges(np.append(0, np.bincount(units).cumsum()), indices)
    resample = dataset.take(np.argsort(units, kind="stable")[positions])
    copies = np.arange(len(indices), dtype=float).repeat(np.diff(offsets))[resample.subject]
    return replace(resample, columns={**resample.columns, _COPY_HEADING: TableColumn(copies)})


def make_shift_column(name: str) -> Column:
    """Return the column that holds the sum of the group effects on the parameter `name`."""
    return Column(f"<group effects on {name}>")


def condition_on_groups(model: Model, dataset: Dataset, shifts: Array | None = None) -> tuple[Model, Dataset]:
    """Return a model without group effects, and data in which their sums are the covariates of `make_shift_column`.

    `shifts` is (subjects, grouped parameters), on the normal scale. The default is 0. The model has no priors either.
    """
    grouped = model.parameter_index.grouped_parameters
    columns = [make_shift_column(parameter.name) for parameter in grouped]
    values = np.zeros((len(grouped), len(dataset.ids))) if shifts is None else shifts.T
    replacements = {p.symbol: p.shift_normal_value(x.symbol) for p, x in zip(grouped, columns, strict=True)}
    conditional = replace(
        model.substitute_symbols(replacements),
        parameters=tuple(replace(parameter, groups=()) for parameter in model.parameters),
        columns=(*model.columns, *columns),
        priors=(),
    )
    return conditional, add_subject_columns(dataset, dict(zip(columns, values, strict=True)))


def add_subject_columns(dataset: Dataset, values: Mapping[Column, Array]) -> Dataset:
    """Return `dataset` with further columns, given a value for each subject."""
    columns = {column.name: TableColumn(x[dataset.subject]) for column, x in values.items()}
    return replace(dataset, columns={**dataset.columns, **columns})
