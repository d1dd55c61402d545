"""Starting values: from the data for the first models, and for any other from the estimates of a neighbour.

Every value is a ratio of the data's own times, doses and concentrations, so the units do not matter.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from monro.data import Dataset
from monro.population.workflows.model_search.library import (
    ADDITIVE,
    FIRST_ORDER,
    LINEAR,
    MIXED,
    PERIPHERAL_PARAMETERS,
    SATURABLE,
    TRANSIT,
    ZERO_ORDER,
    ModelSpec,
    Structure,
)

Values = dict[str, float]

_INITIAL_SD, _INITIAL_CV, _INITIAL_BIOAVAILABILITY = 0.3, 0.2, 0.6
_DELAY_SD_FRACTION = 0.05
# The least fraction of the mean absorption time that a start spends in the depot after transit compartments.
_MIN_DEPOT_FRACTION = 0.25
# A neighbour's SDs and bioavailability are moved within these limits, since a logarithm leaves a bound slowly.
_SD_LIMITS, _MAX_BIOAVAILABILITY, _MAX_CORRELATION = (0.15, 0.7), 0.95, 0.9


@dataclass(frozen=True)
class DataScales:
    """Typical magnitudes: of the times after a dose, of a dose over its peak, and quantiles of the concentrations."""

    peak_time: float
    last_time: float
    volume: float
    low: float
    median: float
    high: float


def measure_scales(data: Dataset) -> DataScales:
    """Return medians over the subjects, from the positive concentrations that follow a dose."""
    amounts = np.where(data.amount > 0, data.amount, np.nan)
    latest_doses = np.maximum.accumulate(np.where(data.is_dose, np.arange(len(data)), -1))
    is_measured = data.observed & (data.censored == 0) & (data.dv > 0)
    rows = np.flatnonzero(is_measured & (latest_doses >= data.starts[data.subject]))
    remedy = "No positive concentration follows a dose of its subject. Check the ID and TIME of the dose rows."
    data.reject_rows(np.flatnonzero(is_measured & (not len(rows))), "DV", remedy)
    doses = latest_doses[rows]
    delays, intervals = data.time[rows] - data.time[doses], data.interval[doses]
    delays -= intervals * np.minimum(data.additional[doses], delays // np.where(intervals > 0, intervals, np.inf))
    subject_rows = np.split(np.arange(len(rows)), np.flatnonzero(np.diff(data.subject[rows])) + 1)
    peaks = np.array([indices[data.dv[rows[indices]].argmax()] for indices in subject_rows])

    def find_median(values: np.typing.NDArray[np.float64], default: float) -> float:
        return float(np.median(values[values > 0])) if (values > 0).any() else default

    last_time = find_median(np.array([delays[indices].max() for indices in subject_rows]), find_median(intervals, 1))
    low, median, high = np.quantile(data.dv[rows], [0.1, 0.5, 0.9]).tolist()
    infused_volume = find_median(data.rate[doses], 1) * last_time / median
    volume = find_median(amounts[doses[peaks]] / data.dv[rows[peaks]], infused_volume)
    return DataScales(find_median(delays[peaks], last_time / 10), last_time, volume, low, median, high)


def derive_initial_values(spec: ModelSpec, scales: DataScales) -> Values:
    """Return rough values for `spec`, with absorption faster than elimination."""
    rate = 2 / scales.last_time
    values = {"v": scales.volume, "cl": rate * scales.volume, "ka": max(2.5 / scales.peak_time, 5 * rate)}
    values |= {"a": _INITIAL_CV * scales.low, "b": _INITIAL_CV}
    structure = Structure(1, FIRST_ORDER, False, LINEAR)
    return derive_neighbour_values(spec, structure, values, scales)[0]


def derive_neighbour_values(
    spec: ModelSpec, structure: Structure, estimates: Mapping[str, float], scales: DataScales
) -> list[Values]:
    """Return one or more starts for `spec`, from the `estimates` of a model with `structure`."""
    values, target = dict(estimates), spec.structure
    # With no additive error, a prediction that is 0 before a lag would make the start impossible.
    values["a"] = max(values.get("a", 0), 0.1 * _INITIAL_CV * scales.low) if target != structure else values.get("a", 0)
    values["a"] = values["a"] or _INITIAL_CV * scales.low
    values.setdefault("b", _INITIAL_CV)
    if spec.residual == ADDITIVE and "b" in estimates:
        values["a"] = math.hypot(values["a"], estimates["b"] * scales.median)
    if target == structure:
        return [values]
    values["f"] = min(values.get("f", _INITIAL_BIOAVAILABILITY), _MAX_BIOAVAILABILITY)
    values |= {x: float(np.clip(values.get(x, _INITIAL_SD), *_SD_LIMITS)) for x in spec.list_sd_labels()}
    renamed = find_renamed_parameters(structure, target)
    for label in [x for x in values if x.startswith("corr(")]:
        names = [renamed.get(name, name) for name in label.removeprefix("corr(").removesuffix(")").split(",")]
        values[f"corr({','.join(names)})"] = _MAX_CORRELATION * values[label]
    if (target.absorption, target.lag) != (structure.absorption, structure.lag):
        values |= _convert_absorption(target, values, scales)
        if target.lag or target.absorption == TRANSIT:
            # With a small additive error, the delay could not move past the time of a sample.
            values["a"] = max(values["a"], _DELAY_SD_FRACTION * scales.median)
    elif target.absorption == TRANSIT:
        # A wrong disposition can drive `ka` towards infinity, where it has no score and makes an ODE stiff.
        mean_time = values["mtt"] + 1 / values["ka"]
        depot_time = max(1 / values["ka"], _MIN_DEPOT_FRACTION * mean_time)
        values |= {"mtt": mean_time - depot_time, "ka": 1 / depot_time}
    clearance = values.get("cl", 0) + values.get("vmax", 0) / (values.get("km", 0) + scales.median)
    starts = [values]
    if target.elimination != structure.elimination:
        starts = [values | changes for changes in _convert_elimination(target, values, clearance, scales)]
    if (structure.elimination, target.elimination) == (
        SATURABLE,
        MIXED,
    ) and target.compartments < structure.compartments:
        # The flow into the slowest compartment becomes the linear clearance.
        peripherals = _sort_compartments(structure.compartments, values)
        return [values | {"cl": peripherals[-1][0], "q": peripherals[0][0], "vp": peripherals[0][1]}]
    for count in range(structure.compartments, target.compartments):
        starts = [start | changes for start in starts for changes in _add_compartment(count, start, clearance)]
    for count in range(structure.compartments, target.compartments, -1):
        starts = [start | changes for start in starts for changes in _remove_compartment(count, start)]
    return starts


def find_renamed_parameters(structure: Structure, target: Structure) -> dict[str, str]:
    """Return old -> new name of the elimination parameter, if `target` replaces it. Its correlations carry over."""
    if structure.elimination == LINEAR and target.elimination == SATURABLE:
        return {"cl": "vmax"}
    return {"vmax": "cl"} if structure.elimination == SATURABLE and target.elimination == LINEAR else {}


def _convert_absorption(target: Structure, values: Values, scales: DataScales) -> Values:
    """Return the values of `target` that keep the mean absorption time, and any delay within it."""
    delay = values.get("tlag", 0) + values.get("mtt", 0) * (1 - (1 + values.get("transit", 0)) ** -0.5)
    mean_time = values.get("tlag", 0) + values.get("mtt", 0) + values.get("duration", 0) / 2
    mean_time = mean_time + 1 / values.get("ka", math.inf) or scales.peak_time / 3
    delay = float(np.clip(delay / mean_time, 0.2, 0.7)) * mean_time
    if target.absorption == TRANSIT:
        transit_time = (mean_time + 2 * delay) / 3
        return {"mtt": transit_time, "transit": 3.0, "ka": 1 / (mean_time - transit_time)}
    remaining_time = mean_time - delay * target.lag
    is_converted = target.absorption == ZERO_ORDER and "duration" not in values
    # A zero-order input ends at the peak, which comes sooner than twice the mean of a first-order one.
    return {"tlag": delay, "ka": 1 / remaining_time, "duration": remaining_time * (1.6 if is_converted else 2)}


def _convert_elimination(target: Structure, values: Values, clearance: float, scales: DataScales) -> list[Values]:
    """Return the values of `target` that keep `clearance` at the median concentration."""
    if target.elimination == SATURABLE:
        return [{"km": scales.high, "vmax": clearance * (scales.high + scales.median)}]
    if target.elimination == MIXED:
        km = min(values.get("km", math.inf), scales.median) / 2
        return [{"cl": clearance / 2, "km": km, "vmax": clearance / 2 * (km + scales.median)}]
    return [{"cl": clearance}]


def _add_compartment(count: int, values: Values, clearance: float) -> list[Values]:
    """Return a compartment that equilibrates sooner than the `count` present ones, and one that does so later."""
    flow, volume = PERIPHERAL_PARAMETERS[count - 1]
    total_flow, total_volume = clearance + values.get("q", 0), values["v"] + values.get("vp", 0)
    fast = {"v": 0.6 * values["v"], volume: 0.5 * values["v"], flow: 1.5 * total_flow}
    return [fast, {volume: 0.7 * total_volume, flow: 0.25 * min(clearance, values.get("q", math.inf))}]


def _sort_compartments(count: int, values: Values) -> list[tuple[float, float]]:
    """Return the clearance and the volume of each peripheral compartment, the fastest first."""
    compartments = [(values[flow], values[volume]) for flow, volume in PERIPHERAL_PARAMETERS[: count - 1]]
    return sorted(compartments, key=lambda pair: pair[1] / pair[0])


def _remove_compartment(count: int, values: Values) -> list[Values]:
    """Return the fastest peripheral compartment merged with the central one, and the slowest left out."""
    compartments = _sort_compartments(count, values)
    (fast_flow, fast_volume), (slow_flow, slow_volume) = compartments[0], compartments[-1]
    merged = {"v": values["v"] + fast_volume / 2, "q": slow_flow, "vp": slow_volume}
    return [merged, {"q": fast_flow, "vp": fast_volume}][: count - 1]
