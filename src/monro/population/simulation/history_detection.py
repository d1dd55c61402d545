"""Find, from their values alone, the columns of a data set that were computed from its observations.

A rule is accepted if it reproduces a column on every sample of an endpoint, and the design does not: a column that is
a simple function of time, of the visit number or of the subject is a true covariate, whatever else it agrees with.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import TypeAlias

import numpy as np

from monro.data import Dataset
from monro.data.headings import find_heading
from monro.errors import DataError, ModelError
from monro.formatting import escape_unprintable, format_count
from monro.kernels import EventTable, match_endpoints
from monro.models import Model
from monro.models.columns import Column
from monro.population.result.influence import InfluenceAnalysis
from monro.population.simulation.array_types import BoolArray, FloatArray, IntArray
from monro.population.simulation.history import (
    OTHER_RECORDS,
    STATISTICS,
    TRANSFORMS,
    AffineMap,
    Alignment,
    DerivedColumn,
    History,
    LookupMap,
    Rule,
    RuleEvaluator,
    convert_levels,
    find_scope_starts,
    split_by_rank,
)

# The evidence for a rule is the number of the column's changes that the design does not explain. A true covariate
# agrees with a rule at each of them with a probability of at most about 1/2.
_MIN_EVIDENCE = 12
_MIN_INTEGER_EVIDENCE = 3  # For the previous DV itself. One suffices if the values are not integers.
_MAX_CATEGORY_COUNT = 3
_EVIDENCE_PER_PIECE = 4  # Required in addition, for each monotone piece of a lookup table.
_ROUNDING_TOLERANCE = 0.05  # As a fraction of the SD of the column's changes between samples.
# The fraction of changes at which a column with exceptions, as after excluded rows, must equal the previous DV.
_MIN_AGREEMENT = 0.8
_SCREENING_ROW_COUNT = 256

_FitFunction: TypeAlias = Callable[[FloatArray, FloatArray], AffineMap | LookupMap | None]


class HistoryError(ModelError):
    """The model depends on earlier observations in a way that cannot be simulated."""


class DerivedColumnError(HistoryError):
    """The model uses a column that is computed from observations, and that cannot be simulated."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(escape_unprintable(f"Column {name} is computed from DV and cannot be simulated: {reason}"))


def resolve_heading(dataset: Dataset, name: str) -> str:
    """Return the heading of the column that `Dataset.covariate` reads for `name`."""
    return dataset.roles.get(name.upper()) or find_heading(name, dataset.columns, dataset.source)


def read_rule_values(column: Column, dataset: Dataset) -> FloatArray:
    """Return each record's value of `column`, as a rule computes it."""
    values = column.read_values(dataset)
    return convert_levels(column.levels)[values.astype(int)] if column.levels else values


def find_groups(model: Model, dataset: Dataset, rows: IntArray) -> IntArray:
    """Return each record's endpoint if it is among the samples `rows`, and otherwise `OTHER_RECORDS`."""
    groups = np.full(len(dataset), OTHER_RECORDS)
    groups[rows] = match_endpoints(model, dataset, rows)
    return groups


def detect_derived_columns(model: Model, *datasets: Dataset, for_forecast: bool = False) -> list[DerivedColumn]:
    """Return the columns that are computed from observations, each from the first of `datasets` that shows it.

    A column that `model` does not use is tested only for being the previous DV. Raises `DerivedColumnError` for one
    that it uses, if the data show that it is derived but not how. With `for_forecast`, unused columns are skipped, and
    no rule has exceptions.
    """
    derived: dict[str, DerivedColumn] = {}
    for dataset in dict.fromkeys(datasets):
        if not dataset.observed.any() or not (headings := dataset.covariate_headings):
            continue
        observations = _Observations(model, dataset)
        used_columns = {resolve_heading(dataset, column.name): column for column in model.columns}
        for heading in headings:
            column, is_used = used_columns.get(heading, Column(heading)), heading in used_columns
            if column.name not in derived and (is_used or not for_forecast):
                with suppress(*[] if is_used else [DataError]):  # An unused column may be text, or empty.
                    is_design = dataset is datasets[0] and not for_forecast
                    if rules := _ColumnDetector(observations, column, is_used, is_design).find_rules():
                        derived[column.name] = DerivedColumn(column.name, rules, column.levels)
    return list(derived.values())


class _Observations:
    """The statistics of a data set's observations, which the tests of all its columns share."""

    def __init__(self, model: Model, dataset: Dataset) -> None:
        self.model, self.dataset = model, dataset
        self.groups = find_groups(model, dataset, np.flatnonzero(dataset.observed))
        self.endpoints: list[int] = np.unique(self.groups[dataset.observed]).tolist()
        self._histories: dict[object, History] = {}
        self._statistics: dict[object, FloatArray] = {}

    @cached_property
    def scope_rules(self) -> list[Rule]:
        """One rule for each distinct way in which the history could restart, with at least two samples in each."""
        dataset, rules = self.dataset, dict[bytes, Rule]()
        candidates = [Rule(None, ("column", heading)) for heading in dataset.covariate_headings]
        for rule in (Rule(None), Rule(None, ("period", "")), *candidates):
            with suppress(DataError):
                is_start = find_scope_starts(dataset, rule.scope)
                if not rules or 2 * is_start.sum() <= dataset.observed.sum():
                    rules.setdefault(is_start.tobytes(), rule)
        return list(rules.values())

    def get_history(self, rule: Rule) -> History:
        if (key := (rule.source, rule.scope)) not in self._histories:
            self._histories[key] = History(self.dataset, self.groups, rule)
        return self._histories[key]

    def get_statistics(self, rule: Rule) -> FloatArray:
        """Return the statistic that each record uses, or NaN."""
        if (key := (rule.source, rule.scope, rule.statistic, rule.alignment)) not in self._statistics:
            history, dv = self.get_history(rule), self.dataset.dv
            statistics = dv[history.rows]
            if rule.statistic == "first":
                statistics = statistics[np.arange(len(statistics)) - history.ranks]
            elif rule.statistic != "last":
                statistics = RuleEvaluator(rule, history, dv).add_all_observations(dv).statistics[:, 0]
            self._statistics[key] = np.append(statistics, np.nan)[history.find_positions(rule.alignment)]
        return self._statistics[key]


class _ColumnDetector:
    def __init__(self, observations: _Observations, column: Column, is_used: bool, is_design: bool) -> None:
        """`is_design` says that this data set is the one to simulate, so that its exceptions to a rule apply."""
        self._is_design = is_design
        self._observations, self._dataset, self._column = observations, observations.dataset, column
        self._is_used, self._values = is_used, read_rule_values(column, observations.dataset)
        self._rows_by_group = {group: np.flatnonzero(observations.groups == group) for group in observations.endpoints}
        changes, later_changes = (
            np.concatenate(
                [
                    np.diff(self._values[rows])[lag - 1 :][self._is_same_subject(rows, lag)]
                    for rows in self._rows_by_group.values()
                ]
            )
            for lag in (1, 2)
        )
        self._is_constant = not changes.any()
        # A subject's first value may be a placeholder, far from the others.
        changes = later_changes if later_changes.any() else changes
        self._is_integer = bool((self._values % 1 == 0).all())
        self._exact_tolerance = 1e-9 * float(np.abs(self._values).max())
        self._tolerance = self._exact_tolerance + (0 if self._is_constant else _ROUNDING_TOLERANCE * changes.std())

    def _is_same_subject(self, rows: IntArray, lag: int) -> BoolArray:
        return np.equal(self._dataset.subject[rows[lag:]], self._dataset.subject[rows[:-lag]])

    def find_rules(self) -> Mapping[int, Rule | None]:
        """Return `DerivedColumn.rules`, which is empty for a true covariate."""
        rules: dict[int, Rule | None] = {}
        for group, rows in self._rows_by_group.items():
            if rule := next(self._iterate_rules(group, rows), None):
                rules[group] = rule
        if not rules:
            if self._is_used and not self._is_constant:
                self._reject_function_of_history()
            return {}
        groups, detected = self._observations.groups, [rule for rule in rules.values() if rule]
        has_rule = np.isin(groups, list(rules))
        for group in sorted(set(np.unique(groups).tolist()) - rules.keys(), reverse=True):
            rows = np.flatnonzero(groups == group)
            variants = (x for rule in detected for x in (rule, replace(rule, alignment="record")))
            if rule := next((x for x in variants if self._reproduces_column(x, rows)), None):
                rules[group], has_rule[rows] = rule, True
                continue
            latest = np.maximum.accumulate(np.where(has_rule, np.arange(len(groups)), -1))[rows]
            is_after_rule = latest >= self._dataset.starts[self._dataset.subject[rows]]
            if (self._values[rows] != self._values[latest])[is_after_rule].any():
                rules[group] = None
                self._reject_unexplained_rows(rows[is_after_rule])
        return rules

    def _iterate_rules(self, group: int, rows: IntArray) -> Iterator[Rule]:
        """Yield the rules that the samples `rows` of the endpoint `group` support, the simplest first."""
        endpoints, values = self._observations.endpoints, self._values[rows]
        sources = [group, *(x for x in endpoints if x != group), *([None] if len(endpoints) > 1 else [])]
        if self._is_constant:
            if self._is_used and np.ptp(values) and self._could_be_copy(rows):
                baselines = (Rule(source, statistic="first", alignment="subject") for source in sources)
                yield from (rule for rule in baselines if self._is_identity(rule, rows))
            return
        has_previous = self._is_same_subject(rows, 1)
        # An age or an alternating treatment follows from its own previous value. So does a count of event rows.
        is_visit = group not in self._observations.model.event_models and has_previous.any()
        if is_visit and self._fit_affine_map(values[:-1][has_previous], values[1:][has_previous]):
            return
        base_rules = [replace(rule, source=source) for rule in self._observations.scope_rules for source in sources]
        min_evidence = _MIN_INTEGER_EVIDENCE if self._is_integer else 1
        for rule in base_rules:
            if self._is_identity(rule, rows) and self._measure_evidence(rule, rows) >= min_evidence:
                yield rule
        if not self._is_used:
            return
        alignments: tuple[Alignment, ...] = ("record", "time") if self._could_be_copy(rows) else ()
        for rule in (Rule(source, alignment=alignment) for alignment, source in product(alignments, sources)):
            if self._is_identity(rule, rows) and self._measure_evidence(rule, rows) >= _MIN_EVIDENCE:
                yield rule
        base_rules = [rule for rule in base_rules if self._measure_evidence(rule, rows) >= _MIN_EVIDENCE]
        candidates = [replace(rule, statistic=name) for rule, name in product(base_rules, STATISTICS)]
        # A lookup table comes last, since it can approximate a function of a related statistic.
        for fit_function in (self._fit_affine_map, self._fit_lookup_map):
            for candidate in candidates:
                yield from self._fit_mapping(candidate, rows, values, fit_function)
            for base_rule in base_rules:
                yield from self._fit_recursion(base_rule, rows, fit_function)
                if self._is_mostly_identity(base_rule, rows):
                    yield self._allow_exceptions(base_rule, rows) if self._is_design else base_rule

    def _is_identity(self, rule: Rule, rows: IntArray) -> bool:
        errors = np.abs(self._observations.get_statistics(rule)[rows] - self._values[rows])
        return not (errors > self._tolerance).any() and not np.isnan(errors).all()

    def _could_be_copy(self, rows: IntArray) -> bool:
        """Whether equality with a DV would show a copy. A covariate with few values may just predict DV very well."""
        values, subject_count = self._values[rows], len(np.unique(self._dataset.subject[rows]))
        expected_mismatch_count = subject_count * (values != self._dataset.dv[rows]).mean()
        return len(np.unique(values)) > _MAX_CATEGORY_COUNT or 2 * expected_mismatch_count >= _MIN_EVIDENCE

    def _is_mostly_identity(self, rule: Rule, rows: IntArray) -> bool:
        previous, values = self._observations.get_statistics(rule)[rows], self._values[rows]
        # Between changes, a covariate that only predicts DV would agree as well.
        is_change = (np.diff(values) != 0) | (np.diff(previous) != 0)
        is_tested = is_change & self._is_same_subject(rows, 1) & ~np.isnan(previous[1:])
        agrees = (np.abs(previous - values) <= self._tolerance)[1:][is_tested]
        return self._measure_evidence(rule, rows) >= 2 * _MIN_EVIDENCE and agrees.mean() >= _MIN_AGREEMENT

    def _allow_exceptions(self, rule: Rule, rows: IntArray) -> Rule:
        """A value that is not the previous DV of the data set is a true covariate on its row."""
        rows = rows[np.abs(self._observations.get_statistics(rule) - self._values)[rows] > self._tolerance]
        message = (
            f"Column {self._column.name} is simulated as the previous DV, except on {format_count(len(rows), 'row')} "
            f"where the data have another value, such as {self._dataset.where(rows[0])}."
        )
        warnings.warn(escape_unprintable(message), stacklevel=2)
        return replace(rule, exception_tolerance=self._tolerance)

    def _reproduces_column(self, rule: Rule, rows: IntArray) -> bool:
        history, values = self._observations.get_history(rule), self._values[rows]
        evaluator = RuleEvaluator(rule, history, self._values).add_all_observations(self._dataset.dv)
        computed = evaluator.get_values(history.find_positions(rule.alignment)[rows], values)[:, 0]
        return bool((np.abs(computed - values) <= self._tolerance).all())

    def _measure_evidence(self, rule: Rule, rows: IntArray, targets: FloatArray | None = None) -> int:
        """Return the fewest changes or turns of `targets` (default: the column) at `rows`, in any order of design."""
        targets = self._values[rows] if targets is None else targets
        has_history = ~np.isnan(self._observations.get_statistics(rule)[rows]) & ~np.isnan(targets)
        subjects = self._dataset.subject[rows]
        sort_keys = [rows, self._dataset.time[rows]]
        # The number of an event's row is an outcome, and no part of the design.
        if rule.source not in self._observations.model.event_models:
            sort_keys.append(np.arange(len(rows)) - np.searchsorted(subjects, subjects))
        counts = [
            _count_pieces(targets[has_history][np.argsort(key[has_history], kind="stable")], self._tolerance)
            for key in sort_keys
        ]
        is_change = self._is_same_subject(rows, 1) & ~(np.abs(np.diff(targets)) <= self._tolerance) & has_history[1:]
        return min(*counts, int(is_change.sum()))

    def _fit_mapping(
        self, rule: Rule, rows: IntArray, targets: FloatArray, fit_function: _FitFunction
    ) -> Iterator[Rule]:
        """Yield `rule` with a mapping that takes its statistic to `targets`, which may have NaN, if there is one."""
        statistics = self._observations.get_statistics(rule)[rows]
        is_known = np.isfinite(statistics) & ~np.isnan(targets)
        x, y = statistics[is_known], targets[is_known]
        # A prefix of the samples rejects nearly every candidate.
        if not (len(x) and fit_function(x[:_SCREENING_ROW_COUNT], y[:_SCREENING_ROW_COUNT])):
            return
        if not (mapping := fit_function(x, y)):
            return
        # A column that already differs between subjects before the statistic exists, as by arm, could be its cause.
        is_early = np.isnan(statistics) & ~np.isnan(
            self._observations.get_statistics(replace(rule, statistic="last"))[rows]
        )
        if mapping != AffineMap() and len(np.unique(targets[is_early])) > 1:
            return
        piece_count = _count_pieces(mapping.values, self._exact_tolerance) if isinstance(mapping, LookupMap) else 0
        if self._measure_evidence(rule, rows, targets) >= _MIN_EVIDENCE + _EVIDENCE_PER_PIECE * piece_count:
            yield replace(rule, mapping=mapping)

    @np.errstate(all="ignore")
    def _fit_affine_map(self, x: FloatArray, y: FloatArray) -> AffineMap | None:
        if np.abs(x - y).max() <= self._tolerance:
            return AffineMap()
        for name, transform in TRANSFORMS.items():
            centred = transform(x) - (mean := transform(x).mean())
            slope = float(centred @ y / (centred @ centred or 1))
            if np.abs(y.mean() + slope * centred - y).max() <= self._tolerance:
                return AffineMap(name, slope, float(y.mean() - slope * mean), self._is_integer and not (y % 1).any())
        return None

    def _fit_lookup_map(self, x: FloatArray, y: FloatArray) -> LookupMap | None:
        keys, first_indices, key_indices = np.unique(x, return_index=True, return_inverse=True)
        values = y[first_indices]
        is_function = np.abs(values[key_indices] - y).max() <= self._exact_tolerance
        is_simple = _EVIDENCE_PER_PIECE * _count_pieces(values, self._exact_tolerance) <= len(x)
        return LookupMap(keys, values) if is_function and is_simple else None

    def _fit_recursion(self, rule: Rule, rows: IntArray, fit_function: _FitFunction) -> Iterator[Rule]:
        """Yield the rules that add a function of the last DV to a multiple of the previous value."""
        history, values = self._observations.get_history(rule), self._values[rows]
        positions = history.find_positions("before")[rows]
        last_positions = np.where(history.ranks[positions] > 0, positions - 1, -1)
        is_next = (positions >= 0) & (np.roll(positions, 1) == last_positions)
        is_next &= np.roll(history.scope_starts[rows], 1) == history.scope_starts[rows]
        if is_next.sum() < _MIN_EVIDENCE:
            return
        previous = np.where(is_next, np.roll(values, 1), np.nan)
        regressors = np.column_stack([previous, self._observations.get_statistics(rule)[rows]])[is_next]
        coefficients = np.linalg.lstsq(regressors - regressors.mean(axis=0), values[is_next])[0]
        for decay in (1.0, float(coefficients[0])):
            candidates = self._fit_mapping(replace(rule, decay=decay), rows, values - decay * previous, fit_function)
            yield from (candidate for candidate in candidates if self._reproduces_column(candidate, rows))

    def _reject_unexplained_rows(self, rows: IntArray) -> None:
        if self._is_used and np.ptp(self._values[rows]):
            analysis = InfluenceAnalysis(EventTable(self._observations.model, self._dataset), {self._column.symbol})
            is_influential = analysis.find_influential_rows()[self._column.symbol]
            if (used_rows := rows[is_influential[rows]]).size:
                raise DerivedColumnError(
                    self._column.name,
                    f"on records such as {self._dataset.where(used_rows[0])}, it neither follows the rule of the "
                    "samples nor repeats the last sample's value. Compute it in the same way on every record.",
                )

    def _reject_function_of_history(self) -> None:
        """Raise if subjects whose earlier observations are equal always have equal values, though others do not."""
        for rows in self._rows_by_group.values():
            subjects, values, dv = self._dataset.subject[rows], self._values[rows], self._dataset.dv[rows]
            first_visit, *later_visits = split_by_rank(np.arange(len(rows)) - np.searchsorted(subjects, subjects))
            # Equal for the samples of one visit that have the same initial value and the same earlier observations.
            classes, evidence = np.zeros(len(rows)), 0
            classes[first_visit] = values[first_visit]
            for visit in later_visits:
                keys = classes[visit - 1] + 1j * dv[visit - 1]
                _, representatives, classes[visit] = np.unique(keys, return_index=True, return_inverse=True)
                representative_samples = visit[representatives[classes[visit].astype(int)]]
                if (values[visit] != values[representative_samples]).any():
                    evidence = 0
                    break
                # A value is evidence if it is not the commonest successor of the previous value at this visit.
                pairs = (values[visit - 1] + 1j * values[visit])[visit != representative_samples]
                if not len(pairs):
                    break
                distinct_pairs, counts = np.unique(pairs, return_counts=True)
                run_starts = np.unique(distinct_pairs.real, return_index=True)[1]
                evidence += len(pairs) - int(np.maximum.reduceat(counts, run_starts).sum())
            if evidence >= _MIN_EVIDENCE:
                raise DerivedColumnError(
                    self._column.name,
                    "earlier observations determine it, by a rule that was not identified. Give the model columns "
                    "with the earlier DVs themselves, and compute it from those in the model function.",
                )


def _count_pieces(values: FloatArray, tolerance: float) -> int:
    """Return the number of monotone runs of `values`, or 0 if they are constant."""
    changes = np.diff(values)
    signs = np.sign(changes[np.abs(changes) > tolerance])
    return int(np.count_nonzero(np.diff(signs, prepend=0)))
