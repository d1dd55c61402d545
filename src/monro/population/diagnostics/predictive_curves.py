"""The curves of a visual predictive check: statistics of the data, and bands of the same statistics of replicates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from monro.models import Model
from monro.population.diagnostics.bins import compute_bin_edges, split_into_bins
from monro.population.diagnostics.correction import apply_correction, has_additive_scale
from monro.population.diagnostics.monte_carlo_tests import compute_row_distances
from monro.population.diagnostics.quantiles import compute_row_quantiles
from monro.population.diagnostics.survival import compute_event_curves
from monro.population.simulation.array_types import BoolArray, FloatArray, IntArray
from monro.population.simulation.result import Simulation

CurveKind: TypeAlias = Literal["percentiles", "censored", "proportions", "survival", "incidence", "events"]
ScatterPoints: TypeAlias = tuple[FloatArray, FloatArray, BoolArray]

DEFAULT_PERCENTILES = (10, 50, 90)
DEFAULT_LEVEL = 0.95
_MAX_CATEGORY_COUNT = 6
_EVENT_CURVE_NAMES = {
    "survival": "without an event",
    "incidence": "cumulative incidence",
    "events": "mean number of events",
}


@dataclass(frozen=True, eq=False)
class Panel:
    """The curves of one kind, for one endpoint in one stratum.

    Attributes
    ----------
    endpoint
        The endpoint's name, or None if the model has a single unnamed endpoint.
    stratum
        The stratum's label, or "" without stratification.
    kind
        "percentiles", "censored" (fractions beyond a limit), "proportions" (of categories), "survival" (Kaplan-Meier),
        "incidence" (cumulative incidence, where another event competes) or "events" (mean cumulative count).
    names
        The name of each curve.
    x
        Each bin's median x or, for events, the time since entry.
    counts
        The number of observations in each bin or, for events, the number at risk.
    observed
        The data's (curves, bins) statistics. A percentile that censoring leaves undetermined is NaN.
    low
        The (curves, bins) lower edge of the replicates' band.
    median
        The (curves, bins) median of the replicates.
    high
        The (curves, bins) upper edge of the replicates' band.
    points
        For percentiles, each observation's x, its DV after any correction, and whether it is censored. Otherwise None.
    """

    endpoint: str | None
    stratum: str
    kind: CurveKind
    names: list[str]
    x: FloatArray
    counts: IntArray
    observed: FloatArray
    low: FloatArray
    median: FloatArray
    high: FloatArray
    points: ScatterPoints | None

    @property
    def outside(self) -> BoolArray:
        """Whether each of the (curves, bins) observed values is outside its band."""
        return (self.observed < self.low) | (self.observed > self.high)


class CurveSpec(NamedTuple):
    """What to compute. Arrays have one element per sample of the simulation."""

    dv: FloatArray
    x: FloatArray
    strata: Mapping[str, BoolArray]
    probabilities: FloatArray  # Of the percentile curves.
    level: float = DEFAULT_LEVEL
    bins: ArrayLike | None = None
    pred: FloatArray | None = None  # If set, continuous endpoints are prediction-corrected.


class _CurveStatistics(NamedTuple):
    kind: CurveKind
    names: list[str]
    x: FloatArray
    counts: IntArray
    values: FloatArray  # (1 + replicates, curves, bins), with the data's first.
    is_censored: BoolArray | bool = False  # Where censoring leaves the data's value undetermined.
    points: ScatterPoints | None = None


def list_categories(model: Model, endpoint: int) -> list[float]:
    """Return the endpoint's possible values if it is treated as categorical, and otherwise an empty list."""
    return model.observation_models[endpoint].list_categories(_MAX_CATEGORY_COUNT)


def drop_reference_category(categories: list[float]) -> list[float]:
    """Drop the first category of a binary outcome, whose proportion is the complement of the second's."""
    return categories[1:] if len(categories) == 2 else categories


def compute_panels(simulation: Simulation, spec: CurveSpec) -> tuple[list[Panel], dict[str | None, FloatArray]]:
    """Return the panels and, by endpoint name, the distance of the data's curves and then of each replicate's."""
    panels, distances = [], {}
    for endpoint in simulation.simulated_endpoints:
        name, _ = simulation.model.observations[endpoint]
        test_statistics = []
        for stratum, sample_mask in spec.strata.items():
            for curves in _iterate_curves(simulation, spec, endpoint, sample_mask):
                panels.append(_build_panel(name, stratum, curves, spec.level))
                test_statistics.append(curves.values.reshape(len(curves.values), -1))
        if test_statistics:
            distances[name] = compute_row_distances(np.hstack(test_statistics))
    return panels, distances


def _build_panel(endpoint_name: str | None, stratum: str, curves: _CurveStatistics, level: float) -> Panel:
    probabilities = [(1 - level) / 2, 0.5, (1 + level) / 2]
    low, median, high = np.quantile(curves.values[1:], probabilities, axis=0, method="weibull")
    observed = np.where(curves.is_censored, np.nan, curves.values[0])
    kind, names, x, counts = curves[:4]
    return Panel(endpoint_name, stratum, kind, names, x, counts, observed, low, median, high, curves.points)


def _iterate_curves(
    simulation: Simulation, spec: CurveSpec, endpoint: int, sample_mask: BoolArray
) -> Iterator[_CurveStatistics]:
    if endpoint in simulation.risk_intervals:
        for kind, curves in compute_event_curves(simulation, endpoint, sample_mask).items():
            yield _CurveStatistics(kind, [_EVENT_CURVE_NAMES[kind]], *curves[:2], curves.values[:, None])
        return
    samples = np.flatnonzero(sample_mask & (simulation.endpoint == endpoint) & ~np.isnan(spec.x))
    if not len(samples):
        return
    binned = _BinnedSamples(simulation, spec, samples)
    if categories := list_categories(simulation.model, endpoint):
        yield binned.compute_proportions(drop_reference_category(categories))
    else:
        pred, is_additive = None, False
        if spec.pred is not None and simulation.model.observation_models[endpoint].is_continuous:
            pred = spec.pred[samples]
            is_additive = has_additive_scale(simulation.model, endpoint, spec.pred[simulation.endpoint == endpoint])
        yield from binned.compute_percentiles(spec.probabilities, pred, is_additive)


class _BinnedSamples:
    """The samples of one endpoint in one stratum, binned along x."""

    def __init__(self, simulation: Simulation, spec: CurveSpec, samples: IntArray) -> None:
        self._simulation, self._dv, self._samples = simulation, spec.dv, samples
        self._x = x = spec.x[samples]
        subjects = simulation.data.subject[simulation.rows[samples]]
        self._bins = split_into_bins(x, compute_bin_edges(x, spec.bins, subjects=subjects))
        self._centres = np.array([np.median(x[members]) for members in self._bins])
        self._counts = np.array([len(members) for members in self._bins])

    def _stack_values(self, members: IntArray) -> FloatArray:
        """Return one bin's (1 + replicates, members) values, with the data's first."""
        samples = self._samples[members]
        return np.vstack([self._dv[samples], self._simulation.dv[:, samples]])

    def compute_proportions(self, categories: list[float]) -> _CurveStatistics:
        proportions = [
            np.column_stack([(values == category).mean(axis=1) for category in categories])
            for values in map(self._stack_values, self._bins)
        ]
        names = [f"DV = {category:g}" for category in categories]
        return _CurveStatistics("proportions", names, self._centres, self._counts, np.stack(proportions, axis=-1))

    def compute_percentiles(
        self, probabilities: FloatArray, pred: FloatArray | None, is_additive: bool
    ) -> Iterator[_CurveStatistics]:
        """Yield the percentiles, prediction-corrected if `pred` is set, then any fractions beyond the limits."""
        _, lower, upper, _, data_cens = (array[self._samples] for array in self._simulation.limits)
        limits = {"below the limit": (1, lower), "above the limit": (-1, upper)}
        sides = {name: side for name, (side, limit) in limits.items() if np.isfinite(limit).any()}
        percentiles, censored_fractions, censored_percentiles = [], [], []
        point_dv, is_point_censored = np.empty(len(self._x)), np.zeros(len(self._x), bool)
        for members in self._bins:
            values, bin_limits = self._stack_values(members), np.array([lower[members], upper[members]], np.float64)
            cens = np.zeros(values.shape, np.int8)
            if sides:
                # The data and the replicates are censored alike, so their percentiles stay comparable.
                cens += values < bin_limits[0]
                cens -= values > bin_limits[1]
                cens[0] = np.where(data_cens[members] != 0, data_cens[members], cens[0])
                values = np.clip(values, *bin_limits)
                censored_fractions.append(np.column_stack([(cens == side).mean(axis=1) for side in sides.values()]))
            if pred is not None:
                values, bin_limits = (apply_correction(x, pred[members], is_additive) for x in (values, bin_limits))
            point_dv[members], is_point_censored[members] = values[0], cens[0] != 0
            bin_percentiles, is_undetermined = compute_row_quantiles(values, cens, bin_limits, probabilities)
            percentiles.append(bin_percentiles)
            censored_percentiles.append(is_undetermined)
        yield _CurveStatistics(
            "percentiles",
            [f"P{100 * probability:g}" for probability in probabilities],
            self._centres,
            self._counts,
            np.stack(percentiles, axis=-1),
            is_censored=np.transpose(censored_percentiles),
            points=(self._x, point_dv, is_point_censored),
        )
        if sides:
            fractions = np.stack(censored_fractions, axis=-1)
            yield _CurveStatistics("censored", list(sides), self._centres, self._counts, fractions)
