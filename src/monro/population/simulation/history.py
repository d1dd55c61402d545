"""Rules that compute a data column from a subject's earlier observations, such as the previous DV."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from monro.data import Dataset
from monro.frozen import frozen_dataclass
from monro.population.simulation.array_types import BoolArray, FloatArray, IntArray

# The group of the records that are not simulated samples. Any other group is an endpoint's index.
OTHER_RECORDS = -1
# The observations that a record's value uses: those before it, or those through it, its time or its subject's end.
Alignment: TypeAlias = Literal["before", "record", "time", "subject"]


class Window(NamedTuple):
    """What a statistic is updated from, at a set of observations."""

    state: FloatArray  # The statistic at the previous observation, or 0 at the first.
    rank: IntArray  # The number of earlier observations.
    get_lagged: Callable[[int | IntArray], FloatArray]  # The DV that many observations earlier, or NaN.


# Each is NaN until there are enough observations.
STATISTICS: Mapping[str, Callable[[Window], FloatArray]] = {
    "last": lambda w: w.get_lagged(0),
    "second last": lambda w: w.get_lagged(1),
    "third last": lambda w: w.get_lagged(2),
    "first": lambda w: w.get_lagged(w.rank),
    "sum": lambda w: w.state + w.get_lagged(0),
    "mean": lambda w: w.state + (w.get_lagged(0) - w.state) / (w.rank[:, None] + 1),
    "maximum": lambda w: np.where(w.rank[:, None] > 0, np.maximum(w.state, w.get_lagged(0)), w.get_lagged(0)),
    "minimum": lambda w: np.where(w.rank[:, None] > 0, np.minimum(w.state, w.get_lagged(0)), w.get_lagged(0)),
    "last change": lambda w: w.get_lagged(0) - w.get_lagged(1),
    "change from first": lambda w: w.get_lagged(0) - w.get_lagged(w.rank),
    "ratio to first": lambda w: w.get_lagged(0) / w.get_lagged(w.rank),
    "sum of last two": lambda w: w.get_lagged(0) + w.get_lagged(1),
    "sum of last three": lambda w: w.get_lagged(0) + w.get_lagged(1) + w.get_lagged(2),
    "run length": lambda w: np.where(w.get_lagged(0) == w.get_lagged(1), w.state + 1, 1),
    "run of zeros": lambda w: np.where(w.get_lagged(0) == 0, w.state + 1, 0),
    "run of non-zeros": lambda w: np.where(w.get_lagged(0) != 0, w.state + 1, 0),
}
TRANSFORMS: Mapping[str, Callable[[FloatArray], FloatArray]] = {
    "identity": np.positive,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "square": np.square,
    "exp": np.exp,
}


@frozen_dataclass
class AffineMap:
    """`intercept + slope * TRANSFORMS[transform](x)`."""

    transform: str = "identity"
    slope: float = 1.0
    intercept: float = 0.0
    is_integer: bool = False  # Rounding keeps a model's tests for equality exact.

    def __call__(self, x: FloatArray) -> FloatArray:
        values = self.intercept + self.slope * TRANSFORMS[self.transform](x)
        return np.rint(values) if self.is_integer else values


@frozen_dataclass(eq=False)
class LookupMap:
    """The element of `values` at the nearest of the sorted `keys`."""

    keys: FloatArray
    values: FloatArray

    def __call__(self, x: FloatArray) -> FloatArray:
        return self.values[np.searchsorted((self.keys[1:] + self.keys[:-1]) / 2, x)]


@frozen_dataclass
class Rule:
    """After each observation of `source`: value = `decay` * (previous value) + `mapping`(`statistic`)."""

    source: int | None  # An endpoint's index, or None for all endpoints.
    # The history restarts with each "subject", each "period", or each change of the column with this heading.
    scope: tuple[Literal["subject", "period", "column"], str] = ("subject", "")
    statistic: str = "last"
    mapping: AffineMap | LookupMap = field(default_factory=AffineMap)
    decay: float = 0.0
    alignment: Alignment = "before"
    exception_tolerance: float = math.inf  # A record of the data that is further from the rule keeps its value.


class DerivedColumn(NamedTuple):
    """A column that is computed from observations.

    `rules` has the rule of each group of records, or None if the group keeps its values. A record of any other group
    repeats the value of the latest record that has a rule.
    """

    name: str
    rules: Mapping[int, Rule | None]
    levels: tuple[str, ...] = ()  # Of a categorical covariate.


def convert_levels(levels: tuple[str, ...]) -> FloatArray:
    """Return the number that a rule uses for each of `levels`: its value or, if any is text, its index."""
    try:
        return np.array(levels, float)
    except ValueError:
        return np.arange(len(levels), dtype=float)


def find_scope_starts(dataset: Dataset, scope: tuple[str, str]) -> BoolArray:
    """Return whether the history restarts at each record."""
    kind, heading = scope
    is_start: BoolArray = np.diff(dataset.subject, prepend=-1) != 0
    if kind == "period":
        return dataset.is_period_start | (np.diff(dataset.time, prepend=0) < 0)
    return is_start | (np.diff(dataset.labels(heading).codes, prepend=0) != 0) if kind == "column" else is_start


def split_by_rank(ranks: IntArray) -> list[IntArray]:
    """Return the indices into `ranks` of the value 0, then of 1, and so on."""
    return np.split(np.argsort(ranks, kind="stable"), np.cumsum(np.bincount(ranks))[:-1])


class History:
    """The observations of one rule's source and scope. A position is an index into `rows`."""

    def __init__(self, dataset: Dataset, groups: IntArray, rule: Rule) -> None:
        """`groups` has each record's endpoint, or `OTHER_RECORDS`."""
        self._dataset, records = dataset, np.arange(len(dataset))
        self.rows = np.flatnonzero(groups != OTHER_RECORDS if rule.source is None else groups == rule.source)
        # For each record, the first record of its scope.
        self.scope_starts = np.maximum.accumulate(np.where(find_scope_starts(dataset, rule.scope), records, 0))
        self.ranks = np.arange(len(self.rows)) - np.searchsorted(self.rows, self.scope_starts[self.rows])

    def find_positions(self, alignment: Alignment) -> IntArray:
        """Return the position of the last observation that each record uses, or -1 if it uses none."""
        dataset, last_rows = self._dataset, np.arange(len(self._dataset)) - (alignment == "before")
        if alignment in ("time", "subject"):
            is_last = np.diff(self.scope_starts, append=-1) != 0
            if alignment == "time":
                is_last |= np.diff(dataset.time, append=0) != 0
            last_rows = np.flatnonzero(is_last)[np.cumsum(is_last) - is_last]
        positions = np.searchsorted(self.rows, last_rows, "right") - 1
        return np.where(positions >= np.searchsorted(self.rows, self.scope_starts), positions, -1)


class RuleEvaluator:
    """Applies a rule to one observation after another, in several replicates at once.

    Attributes
    ----------
    statistics
        The (positions, replicates) statistic after each observation. It is NaN until it is known.
    """

    def __init__(self, rule: Rule, history: History, column_values: FloatArray, replicate_count: int = 1) -> None:
        self._rule, self._history, self._initial_values = rule, history, column_values[history.scope_starts]
        self._dv, self.statistics, self._values = np.full((3, len(history.rows), replicate_count), np.nan)

    @np.errstate(all="ignore")
    def add_observations(self, positions: IntArray, dv: FloatArray) -> None:
        """Add the (positions, replicates) `dv`. The earlier observations of their scopes must have been added."""
        rule, ranks = self._rule, self._history.ranks[positions]
        self._dv[positions], is_first = dv, (ranks == 0)[:, None]

        def get_lagged(lag: int | IntArray) -> FloatArray:
            return np.where((ranks >= lag)[:, None], self._dv[np.maximum(positions - lag, 0)], np.nan)

        window = Window(np.where(is_first, 0, self.statistics[positions - 1]), ranks, get_lagged)
        self.statistics[positions] = statistics = STATISTICS[rule.statistic](window)
        values = rule.mapping(statistics)
        if rule.decay:
            initial_values = self._initial_values[self._history.rows[positions], None]
            values = values + rule.decay * np.where(is_first, initial_values, self._values[positions - 1])
        self._values[positions] = values

    def add_all_observations(self, dv: FloatArray) -> RuleEvaluator:
        """Add the one replicate `dv`, which has a value per record."""
        for positions in split_by_rank(self._history.ranks):
            self.add_observations(positions, dv[self._history.rows[positions], None])
        return self

    def get_values(self, positions: IntArray, defaults: FloatArray) -> FloatArray:
        """Return the (positions, replicates) values, with `defaults` where the position is -1 or is not yet known."""
        if not len(self._values):
            return np.tile(defaults[:, None], self._values.shape[1])
        is_known = (positions >= 0)[:, None] & ~np.isnan(self.statistics[positions])
        return np.where(is_known, self._values[positions], defaults[:, None])
