"""Summaries of the subjects' covariates at baseline, and the groups of a data set by a column or by dose."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from monro.data import Dataset, DataSource, Labels, read
from monro.data.headings import resolve_heading
from monro.errors import DataError
from monro.models import Model
from monro.population.diagnostics.bins import build_strata, find_headings
from monro.population.diagnostics.covariates import MAX_LEVEL_COUNT, MAX_NUMERIC_LEVEL_COUNT
from monro.population.diagnostics.diagnosis import FitOrDiagnosis
from monro.population.diagnostics.result import Diagnosis
from monro.population.result.fit import Fit
from monro.population.result.saving import load
from monro.population.simulation.array_types import BoolArray, IntArray
from monro.storage.archive import read_archive_header

if TYPE_CHECKING:
    import pandas as pd

FitOrData: TypeAlias = FitOrDiagnosis | DataSource

ALL_GROUP, MISSING_LEVEL, OTHER_LEVEL = "All", "(missing)", "(other)"
# A numeric column has a group per value if that gives at most this many groups, of at least this mean size.
_MAX_GROUP_COUNT, _MIN_MEAN_GROUP_SIZE = 12, 3
_IDENTIFIER_HEADING = re.compile(r"(ID|NO|NR|NUM|NUMBER|SUBJ|SUBJECT)\W*$", re.IGNORECASE)


class CovariateSummary(NamedTuple):
    """A row of `summarise_covariates`."""

    covariate: str
    level: str
    group: str
    subjects: int
    fraction: float
    mean: float = math.nan
    sd: float = math.nan
    median: float = math.nan
    minimum: float = math.nan
    maximum: float = math.nan


def load_data_and_model(source: FitOrData) -> tuple[Dataset, Model | None]:
    """Return the data, and the fitted model if `source` is a fit."""
    if isinstance(source, Diagnosis):
        return source.data, source.model
    if isinstance(source, Fit) or (isinstance(source, str | os.PathLike) and read_archive_header(source, "fit")):
        fit = load(source)
        return fit.data, fit.fitted_model
    return read(source), None


def build_groups(data: Dataset, rows: IntArray, by: str | None) -> dict[str, BoolArray]:
    """Return `build_strata`, with a group for each of more values if there are enough subjects."""
    return build_strata(data, rows, by, min(len(data.ids) // _MIN_MEAN_GROUP_SIZE, _MAX_GROUP_COUNT))


def summarise_covariates(
    source: FitOrData, names: str | Sequence[str] | None = None, *, by: str | None = None
) -> pd.DataFrame:
    """Summarise the covariates at baseline of the subjects that have an observation: a demographics table.

    A column is categorical if it has text or at most four values, or if the fit's model declares it so.

    Parameters
    ----------
    source
        A data file, a table or a `Dataset`; or a fit, the path of a saved fit, or the result of `monro.diagnose`.
    names
        The columns. The default is every covariate that describes the subjects, as opposed to the records.
    by
        A column, or `"dose"` for the first dose. Each of its groups is summarised beside the group `"All"`.

    Returns
    -------
    pandas.DataFrame
        A row per `covariate`, `level` and `group`, with the number of `subjects` and their `fraction` of the group. A
        continuous covariate has the level `""`, with its `mean`, `sd`, `median`, `minimum` and `maximum`. Subjects with
        no value are in the level `"(missing)"`, and levels beyond the 30 most frequent in `"(other)"`.

    Raises
    ------
    DataError
        If the data cannot be read, or a name is not a column.
    """
    import pandas as pd

    data, model = load_data_and_model(source)
    headings = list_subject_headings(data) if names is None else resolve_headings(data, names)
    return pd.DataFrame(list_covariate_summaries(data, model, headings, by), columns=list(CovariateSummary._fields))


def resolve_headings(data: Dataset, names: str | Sequence[str]) -> list[str]:
    names = [names] if isinstance(names, str) else names
    return list(dict.fromkeys(resolve_heading(name, data.columns, data.roles, data.source) for name in names))


def list_baseline_headings(data: Dataset) -> list[str]:
    """Return the covariates, without those such as an occasion's number, whose first value describes no subject."""
    return [
        heading
        for heading in data.covariate_headings
        if np.ptp(_read_baseline(data, heading).codes) or len(data.columns[heading].encode_labels().levels) == 1
    ]


def list_subject_headings(data: Dataset) -> list[str]:
    """Return `list_baseline_headings` without row numbers, numeric identifiers, and transforms of DV or TIME."""
    return [heading for heading in list_baseline_headings(data) if not _is_bookkeeping_column(data, heading)]


def _is_bookkeeping_column(data: Dataset, heading: str) -> bool:
    numbers = data.columns[heading].numbers
    baselines = numbers[data.starts[:-1]]
    if (numbers == baselines[data.subject]).all():
        is_unique = len(np.unique(baselines)) == len(baselines) and not (baselines % 1).any()
        return is_unique and bool(_IDENTIFIER_HEADING.search(heading))
    if len(np.unique(numbers)) == len(numbers) and not (numbers % 1).any():
        return True
    rows = np.flatnonzero(data.observed & np.isfinite(numbers))
    return len(np.unique(numbers[rows])) > len(baselines) and any(
        (np.diff(numbers[rows][np.lexsort((numbers[rows], x[rows]))]) >= 0).all() for x in (data.dv, data.time)
    )


def _read_baseline(data: Dataset, heading: str) -> Labels:
    """Return each subject's first value."""
    try:
        return data.labels(heading).take(data.starts[:-1])
    except DataError:  # A subject has no value.
        labels = data.columns[heading].encode_labels()
        first_rows = np.minimum.reduceat(np.where(labels.codes < 0, len(data), np.arange(len(data))), data.starts[:-1])
        return Labels(np.append(labels.codes, -1)[first_rows], labels.levels)


def list_covariate_summaries(
    data: Dataset, model: Model | None, headings: Collection[str], by: str | None
) -> list[CovariateSummary]:
    """Return the rows of `summarise_covariates`. A subject is in the group of its first observation."""
    observed_rows = np.flatnonzero(data.observed)
    subjects, first_indices = np.unique(data.subject[observed_rows], return_index=True)
    if not len(subjects):
        return []
    groups = {ALL_GROUP: np.ones(len(subjects), bool)}
    groups |= build_groups(data, observed_rows[first_indices], by) if by else {}
    declared_names = [column.name for column in model.columns if column.levels] if model else []
    declared_names += model.parameter_index.group_columns if model else []
    declared = find_headings(data, declared_names)
    return [
        summary
        for heading in headings
        for summary in _summarise_column(
            heading,
            _read_baseline(data, heading).take(subjects),
            heading in declared or bool(data.columns[heading].is_text().any()),
            groups,
        )
    ]


def _summarise_column(
    heading: str, labels: Labels, is_categorical: bool, groups: dict[str, BoolArray]
) -> Iterator[CovariateSummary]:
    is_present = labels.codes >= 0
    codes, counts = np.unique(labels.codes[is_present], return_counts=True)
    is_continuous = not is_categorical and len(codes) > MAX_NUMERIC_LEVEL_COUNT
    listed_codes = np.sort(codes[np.argsort(-counts, kind="stable")[:MAX_LEVEL_COUNT]])
    levels = [("", is_present)]
    if not is_continuous:
        levels = [(labels.levels[code], labels.codes == code) for code in listed_codes]
        levels.append((OTHER_LEVEL, is_present & ~np.isin(labels.codes, listed_codes)))
    numbers = np.array(labels.levels, float)[labels.codes] if is_continuous else np.zeros(len(is_present))
    for level, level_mask in filter(lambda pair: pair[1].any(), [*levels, (MISSING_LEVEL, ~is_present)]):
        for group, group_mask in groups.items():
            x, statistics = numbers[level_mask & group_mask], list[float]()
            if is_continuous and not level and len(x):
                statistics = [x.mean(), x.std(ddof=1) if len(x) > 1 else math.nan, np.median(x), x.min(), x.max()]
            yield CovariateSummary(heading, level, group, len(x), len(x) / int(group_mask.sum()), *statistics)
