"""A regimen as one schedule and a row of covariates per subject, from which its records are read on demand."""

from __future__ import annotations

from dataclasses import fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from monro.data import Dataset, read
from monro.data.censoring import list_dropped_keys
from monro.data.headings import REGIMEN_SOURCE, normalise_heading
from monro.data.missing_codes import find_missing_codes
from monro.population.simulation.array_types import FloatArray, IntArray
from monro.population.simulation.records import ColumnArrays
from monro.population.simulation.regimen_covariates import Regimen

_FIELD_NAMES = frozenset(field.name for field in fields(Regimen))


class CovariateOrigin(NamedTuple):
    """The fields that `Regimen` adds to `Dataset`."""

    keywords: tuple[str, ...]
    unknown_names: tuple[str, ...]
    copied_names: tuple[str, ...]


class RegimenPlan:
    """`schedule` has one subject's records, whose AMT is multiplied by the subject's element of `dose_scales`.

    `subject_columns` has ID and the covariates. `population` is the data set of `like`.
    """

    def __init__(
        self,
        schedule: ColumnArrays,
        subject_columns: ColumnArrays,
        dose_scales: FloatArray,
        origin: CovariateOrigin,
        population: Dataset | None,
    ) -> None:
        self._schedule, self._subject_columns, self._origin = schedule, subject_columns, origin
        self.dose_scales, self.subject_count = dose_scales, len(dose_scales)
        self._covariate_names = [name for name in subject_columns if name != "ID"]
        self._dropped_keys = list_dropped_keys(population) if population else set()

    @cached_property
    def first_subject(self) -> Regimen:
        return self.read_subjects(slice(1))

    @cached_property
    def covariates(self) -> Regimen:
        """The covariates of subject i, as record i of a data set with a single ID, if there are covariates."""
        if not self._covariate_names:
            return self.first_subject
        return self._read_table({**self._subject_columns, "ID": np.ones(self.subject_count, int)})

    def read_subjects(self, subjects: IntArray | slice) -> Regimen:
        """Return the records of `subjects`."""
        record_count, scales = len(self._schedule["TIME"]), self.dose_scales[subjects]
        table = {name: np.repeat(values[subjects], record_count) for name, values in self._subject_columns.items()}
        table |= {name: np.tile(values, len(scales)) for name, values in self._schedule.items()}
        table["AMT"] = np.repeat(scales, record_count) * table["AMT"].astype(float, copy=False)
        return self._read_table(table)

    def _read_table(self, table: ColumnArrays) -> Regimen:
        """Read `table`, with no reserved meaning for its covariates."""
        dataset = read(table, drop=self._covariate_names)
        # `drop` also accepts a missing-value code, which only the option that `population` was read with may do.
        coded_keys = {
            normalise_heading(heading)
            for heading in dataset.covariate_headings
            if find_missing_codes(np.unique(dataset.columns[heading].numbers)).any()
        } - self._dropped_keys
        dropped_names = [name for name in self._covariate_names if normalise_heading(name) not in coded_keys]
        dataset = replace(dataset, source=REGIMEN_SOURCE, conventions={**dataset.conventions, "drop": dropped_names})
        return Regimen(
            **{field.name: getattr(dataset, field.name) for field in fields(dataset)}, **self._origin._asdict()
        )


class _DeferredRegimen(Regimen):
    """A regimen that reads its records at the first use of a field. A simulation needs only its plan."""

    def __getattribute__(self, name: str) -> object:
        if name in _FIELD_NAMES and name not in (attributes := vars(self)):
            attributes.update(vars(attributes["plan"].read_subjects(slice(None))))
        return super().__getattribute__(name)


def defer_regimen(plan: RegimenPlan) -> Regimen:
    """Return the regimen of `plan` without reading its records. Raises the errors that reading them would."""
    _ = plan.first_subject, plan.covariates
    if (extremes := np.unique([plan.dose_scales.argmin(), plan.dose_scales.argmax()])).any():
        plan.read_subjects(extremes)
    design = object.__new__(_DeferredRegimen)
    vars(design)["plan"] = plan
    return design


def get_plan(design: Dataset) -> RegimenPlan | None:
    """Return the plan of a deferred regimen. A modified copy has none."""
    plan: RegimenPlan | None = vars(design).get("plan")
    return plan


def get_covariate_table(design: Dataset) -> Dataset:
    """Return a data set with the covariate values and observations of `design`. It reads no deferred records."""
    return plan.covariates if (plan := get_plan(design)) else design
