"""The estimated effects above the subject."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from monro.models import Model

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class LevelEffects:
    """The effects of one level's groups, conditional on all the data, on the normal scale.

    Attributes
    ----------
    name
        The level, as in `groups=`.
    labels
        The groups.
    subject_counts
        For each group, the number of its subjects that have an observation.
    means
        The conditional means, (groups, parameters with an effect at this level).
    covariances
        The conditional covariance matrices of those effects.
    total_means
        As `means`, for the sum of a group's effects and those of the groups that contain it. It has a column for each
        parameter with an effect at any level.
    total_covariances
        The conditional covariance matrices of those sums.
    """

    name: str
    labels: tuple[str, ...]
    subject_counts: NDArray[np.int64]
    means: NDArray[np.float64]
    covariances: NDArray[np.float64]
    total_means: NDArray[np.float64]
    total_covariances: NDArray[np.float64]

    @property
    def observed_count(self) -> int:
        """The number of groups that have an observation."""
        return int(np.count_nonzero(self.subject_counts))


@dataclass(frozen=True, eq=False)
class GroupEffects:
    """The effects above the subject. A subject's *shift* is their sum, for each parameter that has `groups=`.

    Attributes
    ----------
    levels
        The effects at each level, outermost first.
    shifts
        The conditional means of the shifts, (subjects, parameters).
    leave_out_means
        As `shifts`, given the other subjects' data alone, in a normal approximation.
    leave_out_covariances
        The covariance matrices of that approximation.
    """

    levels: tuple[LevelEffects, ...]
    shifts: NDArray[np.float64]
    leave_out_means: NDArray[np.float64]
    leave_out_covariances: NDArray[np.float64]


def build_group_columns(model: Model, level: LevelEffects) -> dict[str, NDArray[np.generic]]:
    """Return the columns of one table of `Fit.groups`, for the `model` at its estimates."""
    index, columns = model.parameter_index, dict[str, NDArray[np.generic]](subjects=level.subject_counts)
    names = index.group_levels[level.name]
    for parameter, totals in zip(index.grouped_parameters, level.total_means.T, strict=True):
        if parameter.name in names:
            columns[parameter.name] = parameter.convert_to_natural(
                parameter.convert_to_normal(parameter.start) + totals
            )
    for position, name in enumerate(names):
        columns[f"mean({name})"] = level.means[:, position]
        columns[f"sd({name})"] = np.sqrt(level.covariances[:, position, position])
    return columns


def build_group_tables(model: Model, effects: GroupEffects | None) -> dict[str, pd.DataFrame]:
    import pandas as pd

    return {
        level.name: pd.DataFrame(build_group_columns(model, level), index=pd.Index(level.labels, name=level.name))
        for level in (effects.levels if effects else ())
    }


def get_shifts_by_name(model: Model, effects: GroupEffects | None) -> dict[str, NDArray[np.float64] | float]:
    """Return the subjects' shifts for each parameter that has `groups=`; NaN if they were not estimated."""
    parameters = model.parameter_index.grouped_parameters
    return {p.name: effects.shifts[:, index] if effects else np.nan for index, p in enumerate(parameters)}
