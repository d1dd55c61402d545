"""The baseline variables of a design: its stratification factors and its covariates."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from monro.allocation.arm_statistics import ExprRow
from monro.allocation.labels import make_value_error, normalise_label, parse_number, validate_label
from monro.allocation.workspace import compute_lane_offset
from monro.compiler import Expr, FunctionBuilder, convert_to_expr, make_constant
from monro.errors import InputError

MAX_STRATUM_COUNT = 1000
MAX_REGRESSOR_COUNT = 30

# (name, levels) pairs. A numeric covariate has no levels.
Variables: TypeAlias = tuple[tuple[str, tuple[str, ...]], ...]
LevelsLike: TypeAlias = Iterable[str | int] | None
VariablesLike: TypeAlias = Mapping[str, LevelsLike] | Iterable[str | tuple[str, LevelsLike]]
# One patient's level or number for each variable, by name.
BaselineValues: TypeAlias = Mapping[str, str | float]


def validate_variables(argument: str, variables: VariablesLike | None) -> Variables:
    """Return the `strata` or `covariates` of a design as pairs. `argument` is the name of that parameter."""
    example = f"{argument}={{'site': ['north', 'south']}}"
    if isinstance(variables, str):
        variables = [variables]
    if not isinstance(variables, Iterable | None):
        raise InputError(f"The {argument} are {variables!r}; give each name with its levels, as in {example}.")
    validated = []
    for item in variables.items() if isinstance(variables, Mapping) else () if variables is None else variables:
        name, levels = item if isinstance(item, tuple | list) and len(item) == 2 else (item, None)
        name = validate_label(f"A name in the {argument}", name)
        if isinstance(levels, str) or not isinstance(levels, Iterable | None):
            raise InputError(f"The levels of {name} are {levels!r}; give a list of them, as in {example}.")
        labels = tuple(validate_label(f"A level of {name}", level) for level in (() if levels is None else levels))
        if len(labels) == 1 or (not labels and argument == "strata"):
            raise InputError(f"The factor {name} needs two or more levels, as in {example}.")
        if len(set(map(normalise_label, labels))) < len(labels):
            raise InputError(f"The levels {', '.join(labels):.200} of {name} need different names.")
        validated.append((name, labels))
    return tuple(validated)


@dataclass(frozen=True)
class Baseline:
    """The variables of a design, as columns: the factors, then the covariates. A level is stored as its index.

    The analysis compares arms within strata and adjusts for regressors. A stratum is a combination of the levels of all
    factors. With `is_marginal` (minimisation), it is a level of the largest factor, and the others are regressors.
    """

    factors: Variables
    covariates: Variables
    is_marginal: bool

    def __post_init__(self) -> None:
        if len(set(map(normalise_label, self.names))) < len(self.names):
            raise InputError(
                f"The strata and covariates {', '.join(self.names)} need different names. The analysis adjusts for the "
                "strata already."
            )
        if self.stratum_count > MAX_STRATUM_COUNT:
            raise InputError(
                f"The design has {self.stratum_count:,} strata, and the limit is {MAX_STRATUM_COUNT:,}. Merge levels, "
                "or balance the factors separately with the rule minimisation."
            )
        if self.regressor_count > MAX_REGRESSOR_COUNT:
            raise InputError(
                f"The baseline variables need {self.regressor_count} coefficients in the analysis, and the limit "
                f"is {MAX_REGRESSOR_COUNT}. Merge levels, or make the variable with most levels a factor of the strata."
            )

    @property
    def variables(self) -> Variables:
        return self.factors + self.covariates

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.variables]

    @property
    def level_counts(self) -> list[int]:
        return [len(levels) for _, levels in self.variables]

    @property
    def stratum_columns(self) -> Sequence[int]:
        columns = range(len(self.factors))
        return [max(columns, key=self.level_counts.__getitem__)] if self.is_marginal and columns else columns

    @property
    def stratum_count(self) -> int:
        return math.prod(self.level_counts[column] for column in self.stratum_columns)

    @property
    def regressor_count(self) -> int:
        counts = enumerate(self.level_counts)
        return sum(max(count - 1, 1) for column, count in counts if column not in self.stratum_columns)

    def load_values(self, f: FunctionBuilder, patient_index: Expr | int, *, per_lane: bool = False) -> list[Expr]:
        """Read a row of the argument `baseline_values`. With `per_lane`, `patient_index` may differ between lanes."""
        buffer, columns = f.buffers["baseline_values"], range(len(self.variables))
        indices = [patient_index * len(columns) + column for column in columns]
        return [buffer[compute_lane_offset(f, index)] if per_lane else buffer.lanes[index] for index in indices]

    def compute_stratum_index(self, values: ExprRow) -> Expr:
        index = make_constant(0.0)
        for column in self.stratum_columns:
            index = index * self.level_counts[column] + values[column]
        return index

    def emit_regressors(self, f: FunctionBuilder, values: ExprRow) -> list[Expr]:
        """Return an indicator per level after the first, and each number minus the first patient's, for accuracy."""
        regressors, origins = [], self.load_values(f, 0)
        for column, level_count in enumerate(self.level_counts):
            if not level_count:
                regressors.append(values[column] - origins[column])
            elif column not in self.stratum_columns:
                regressors += [convert_to_expr(values[column] == level) for level in range(1, level_count)]
        return regressors

    def select_values(self, values: Mapping[str, object] | None, subject: str) -> list[object]:
        """Return the entries of `values` in column order. `subject` is their owner, for the error message."""
        if not isinstance(values, Mapping | None):
            raise InputError(f"The baseline values of {subject} are {values!r:.60}; give a mapping from their names.")
        keys, names = [normalise_label(name) for name in values or ()], ", ".join(self.names)
        for name, key in zip(values or (), keys, strict=True):
            if key not in map(normalise_label, self.names):
                raise InputError(f"The design has no baseline variable {name!r}; it has {names or 'none'}.")
            if keys.count(key) > 1:
                raise InputError(f"The baseline variable {name} is given twice for {subject}.")
        value_by_key = dict(zip(keys, (values or {}).values(), strict=True))
        if absent_names := [name for name in self.names if normalise_label(name) not in value_by_key]:
            raise InputError(
                f"No {' or '.join(absent_names)} is given for {subject}. The design needs {names}: give "
                "baseline={NAME: VALUE}, or --baseline NAME=VALUE."
            )
        return [value_by_key[normalise_label(name)] for name in self.names]

    def parse_value(self, column: int, value: object, patient_label: str | int) -> float:
        """Return the index of a level, matched ignoring case, or the number of a numeric covariate."""
        name, levels = self.variables[column]
        if not levels:
            if math.isnan(number := parse_number(value)):
                raise make_value_error(name, patient_label, value, "a finite number, with a point for decimals")
            return number
        if (index := self._level_indices[column].get(normalise_label(value))) is None or value is None:
            raise make_value_error(name, patient_label, value, f"one of {', '.join(levels):.300}")
        return index

    @cached_property
    def _level_indices(self) -> list[dict[str, int]]:
        return [{normalise_label(level): k for k, level in enumerate(levels)} for _, levels in self.variables]

    def parse_values(self, values: Mapping[str, object] | None, patient_label: str) -> list[float]:
        selected = self.select_values(values, f"patient {patient_label}")
        return [self.parse_value(column, value, patient_label) for column, value in enumerate(selected)]

    def decode_values(self, values: Sequence[float]) -> dict[str, str | float]:
        """Invert `parse_values`."""
        pairs = zip(self.variables, values, strict=True)
        return {name: levels[int(value)] if levels else value for (name, levels), value in pairs}

    def __str__(self) -> str:
        factors, covariates = (" and ".join(name for name, _ in part) for part in (self.factors, self.covariates))
        phrases = [factors and f"{'balanced' if self.is_marginal else 'stratified'} by {factors}"]
        return ", ".join(filter(None, [*phrases, covariates and f"adjusted for {covariates}"]))
