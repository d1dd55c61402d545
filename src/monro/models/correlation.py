"""Blocks of correlated random effects."""

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from monro.errors import ModelError
from monro.frozen import frozen_dataclass
from monro.models.parameter_id import ParameterId, format_sd_label
from monro.models.parameters import Parameter

# Blocks of effects, each a parameter's name or "name|COLUMN" for its occasions; or block -> starting correlation.
CorrelationSpec: TypeAlias = Sequence[Sequence[str]] | Mapping[tuple[str, ...], float]

# The rounding error that is accepted in each correlation of a singular matrix: that of three decimals.
_MAX_ROUNDING_ERROR = 5e-4
# A singular matrix is shrunk to this minimum eigenvalue, at which its inverse is still accurate.
_MIN_EIGENVALUE = 1e-8


@frozen_dataclass
class CorrelationBlock:
    """Parameters whose random effects are correlated.

    Attributes
    ----------
    names
        The parameters.
    starts
        The starting correlation of each of `pairs`. The matrix must be positive semi-definite, up to rounding.
    fixed
        The labels of the correlations that are not estimated.
    level
        The occasion column, if the effects are those of one occasion. None for the between-subject effects.
    """

    names: tuple[str, ...]
    starts: tuple[float, ...]
    fixed: tuple[str, ...] = ()
    level: str | None = None

    def __post_init__(self) -> None:
        tolerance = (len(self.names) - 1) * _MAX_ROUNDING_ERROR
        if not all(abs(start) <= 1 for start in self.starts) or self._min_eigenvalue < -tolerance:
            values = ", ".join(f"{label}={start:g}" for label, start in zip(self.labels, self.starts, strict=True))
            raise ModelError(f"No correlation matrix has {values}. Start each between -1 and 1, nearer to 0.")

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The index pairs (i, j) into `names` with i < j, in row-major order."""
        return list(itertools.combinations(range(len(self.names)), 2))

    @property
    def ids(self) -> list[ParameterId]:
        """The identifier of the correlation of each of `pairs`."""
        return [ParameterId("correlation", pair, self.level) for pair in itertools.combinations(self.names, 2)]

    @cached_property
    def labels(self) -> list[str]:
        """The label of the correlation of each of `pairs`."""
        return [parameter_id.label for parameter_id in self.ids]

    @property
    def sd_labels(self) -> list[str]:
        """The label of the SD of each of `names`."""
        return [format_sd_label(name, self.level) for name in self.names]

    @property
    def is_singular(self) -> bool:
        """Whether the starting matrix is on the boundary of the positive definite matrices."""
        return self._min_eigenvalue < _MIN_EIGENVALUE

    @property
    def matrix(self) -> NDArray[np.float64]:
        """The starting correlation matrix. A singular one is shrunk just enough to be positive definite."""
        shift = max(_MIN_EIGENVALUE - self._min_eigenvalue, 0)
        return (self._build_matrix() + shift * np.eye(len(self.names))) / (1 + shift)

    @cached_property
    def _min_eigenvalue(self) -> float:
        if len(self.starts) == 1:
            return 1 - abs(self.starts[0])
        return float(np.linalg.eigvalsh(self._build_matrix())[0])

    def _build_matrix(self) -> NDArray[np.float64]:
        matrix = np.eye(len(self.names))
        for (i, j), start in zip(self.pairs, self.starts, strict=True):
            matrix[i, j] = matrix[j, i] = start
        return matrix


def parse_block_names(effects: Sequence[str]) -> tuple[list[str], str | None]:
    """Return the parameters and the one occasion column of `effects`, such as ("cl|OCC", "v|OCC")."""
    parts = [str(effect).partition("|") for effect in effects]
    if len(levels := {level or None for _, _, level in parts}) != 1:
        raise ModelError(
            f"The block {tuple(effects)!r} mixes levels. Its effects must all be between subjects, as in ('cl', 'v'), "
            "or between the occasions of one column, as in ('cl|OCC', 'v|OCC')."
        )
    return [name for name, _, _ in parts], levels.pop()


def declare_blocks(correlated: CorrelationSpec, parameters: Mapping[str, Parameter]) -> tuple[CorrelationBlock, ...]:
    """Return the blocks of `correlated`. Entries that overlap form one, in which pairs that none has are fixed at 0."""
    starts: dict[frozenset[str], float] = {}
    for effects in correlated:
        if isinstance(effects, str) or len(effects) < 2 or len(set(effects)) < len(effects):
            raise ModelError("correlated= takes blocks of two or more names, as in correlated=[('cl', 'v')].")
        names, level = parse_block_names(effects)
        for effect, name in zip(effects, names, strict=True):
            parameter = parameters.get(name)
            if parameter and level in dict(parameter.groups):
                raise ModelError(f"{effect!r} cannot be correlated: effects between groups are independent.")
            if not (parameter and (level in parameter.occasion_columns if level else parameter.sd)):
                raise ModelError(
                    f"{effect!r} cannot be correlated: it has no random effect between "
                    + (f"the occasions of {level}." if level else "subjects. For occasions, write 'name|COLUMN'.")
                )
        start = float(correlated[tuple(effects)]) if isinstance(correlated, Mapping) else 0.0
        starts |= {frozenset(pair): start for pair in itertools.combinations(effects, 2)}
    return tuple(_build_block(group, starts) for group in merge_overlapping_groups(list(correlated)))


def merge_overlapping_groups(entries: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    """Return the unions of the `entries` that have a member in common, with the members in order of appearance."""
    groups: list[tuple[str, ...]] = []
    for entry in entries:
        overlapping = [group for group in groups if not set(group).isdisjoint(entry)]
        merged = tuple(dict.fromkeys(itertools.chain(*overlapping, entry)))
        groups = [*(group for group in groups if group not in overlapping), merged]
    return groups


def _build_block(effects: Sequence[str], starts: Mapping[frozenset[str], float]) -> CorrelationBlock:
    names, level = parse_block_names(effects)
    pairs = list(map(frozenset, itertools.combinations(effects, 2)))
    labels = [ParameterId("correlation", pair, level).label for pair in itertools.combinations(names, 2)]
    zeros = tuple(label for label, pair in zip(labels, pairs, strict=True) if pair not in starts)
    return CorrelationBlock(tuple(names), tuple(starts.get(pair, 0.0) for pair in pairs), zeros, level)
