"""What a data set says about its routes and its endpoint, which every candidate model must match."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

import numpy as np

from monro.data import Dataset, Labels
from monro.data.censoring import list_dropped_keys
from monro.data.columns import BoolArray, IntArray
from monro.data.headings import normalise_heading
from monro.data.options import format_mapping, format_option
from monro.errors import DataError
from monro.formatting import escape_unprintable, format_list
from monro.kernels.dose_timing import TIME_TOLERANCE
from monro.kernels.matching import MODEL_DURATION, MODEL_RATE
from monro.population.workflows.model_search.library import FIRST_ORDER, NO_ABSORPTION, ZERO_ORDER, Structure

# Where a dose with an empty CMT or ADM goes.
_DEFAULT_LABEL = "1"
_ROUTE_HEADINGS = ("ROUTE", "EXROUTE", "IV", "ORAL")
# The lower bound on the additive SD where some observation is exactly 0, relative to the smallest other magnitude.
_ZERO_SD_FRACTION = 0.25
# The limits on the SD of pre-dose samples: relative to that magnitude, and to the median concentration.
_PREDOSE_SD_FRACTION, _MAX_PREDOSE_FRACTION = 1e-3, 0.1
# Samples at the time of a bolus preceded it if most are below this fraction of the next sample, or if a sign test
# finds them lower by this many standard errors.
_PREDOSE_RATIO, _SIGN_TEST_LIMIT = 0.5, 3.0
# `Route.bolus_lag`, relative to the shortest interval between rows.
_BOLUS_LAG_FRACTION = 1e-5
_LOGARITHM_HEADING = re.compile(r"(ln|log)(e|10)?([\W_]|dv|conc|c?$|cp)|l(dv|conc)$", re.IGNORECASE)
# Residual error gives no negative value whose magnitude exceeds this fraction of the largest value.
_MAX_NEGATIVE_FRACTION = 0.5


@dataclass(frozen=True)
class Route:
    """The doses with one ADM or CMT `label`. `rate_codes` has the negative values of their RATE.

    `bolus_lag` is 0, or a negligible lag that puts intravenous boluses after the samples at their own time.
    """

    label: str
    has_boluses: bool
    has_infusions: bool
    rate_codes: tuple[int, ...]
    bolus_lag: float


@dataclass(frozen=True)
class PredoseSamples:
    """The samples up to `time`, which were recorded as 0 and so say nothing about the error. They get a fixed `sd`."""

    time: float
    sd: float


@dataclass(frozen=True)
class Layout:
    """`route` is the one whose absorption is searched, and `intravenous` a second one into the central compartment.

    `route_role` is the column of their labels. `sample_compartment` and `endpoint` are the samples' CMT and DVID.
    `min_sd` is 0, or the lower bound on the additive residual SD.
    """

    route_role: str
    route: Route
    intravenous: Route | None
    sample_compartment: str | None
    endpoint: str | None
    predose: PredoseSamples | None
    min_sd: float

    @property
    def is_dosed_where_sampled(self) -> bool:
        return self.route_role == "CMT" and self.route.label.casefold() == (self.sample_compartment or "").casefold()

    @property
    def is_extravascular(self) -> bool:
        """Whether CMT puts the doses of `route` and the samples in different compartments."""
        return self.sample_compartment is not None and not self.is_dosed_where_sampled

    @property
    def rejects_depot(self) -> bool:
        """Whether the samples have the CMT that a depot would need, which no endpoint label can override."""
        return self.is_dosed_where_sampled and self.endpoint is not None

    def allows_structure(self, structure: Structure) -> bool:
        if self.route.rate_codes:
            return structure.absorption == ZERO_ORDER
        if structure.has_depot and self.rejects_depot:
            return False
        if not self.route.has_boluses:
            return structure.absorption in (NO_ABSORPTION, *[FIRST_ORDER] * self.is_extravascular)
        return not self.route.has_infusions or structure.absorption in (NO_ABSORPTION, FIRST_ORDER, ZERO_ORDER)


def list_layouts(data: Dataset) -> list[Layout]:
    """Return the layout of `data`; or two, if only the concentrations can show which of two routes is intravenous."""
    sample_rows, dose_rows = np.flatnonzero(data.observed), np.flatnonzero(data.is_dose)
    source = escape_unprintable(data.source)
    if not (data.amount[dose_rows] > 0).any() and not (data.rate[dose_rows] > 0).any():
        raise DataError(
            f"{source} has no doses, and the search needs concentrations after doses. Doses need a positive AMT on "
            "separate rows; if that column has another heading, give --column AMT=HEADING."
        )
    if not len(sample_rows):
        raise DataError(
            f"{source} has no observations. Check any --keep (keep=) or --ignore (ignore=); `monro data FILE` shows "
            "which rows they removed."
        )
    measured = data.dv[sample_rows[data.censored[sample_rows] == 0]]
    if not (measured > 0).any():
        raise DataError(
            f"{source} has no positive concentration that is not censored. The search needs a DV column with "
            "concentrations, not their logarithms; `monro data FILE` shows how the file was read."
        )
    _reject_logarithms(data, sample_rows, float(measured.max()))
    if len(np.unique(data.subject[sample_rows])) < 2:
        raise DataError(f"{source} has observations of one subject, and a population model needs at least 2.")
    endpoint = _get_single_label(data, "DVID", data.endpoint, sample_rows)
    sample_compartment = _get_single_label(data, "CMT", data.compartment, sample_rows)
    route_role, routes = _find_routes(data, dose_rows)
    predose, min_sd = _choose_sds_for_zeros(data)
    layout = Layout(route_role, routes[0], None, sample_compartment, endpoint, predose, min_sd)
    if len(routes) == 1:
        _reject_unused_route_column(data, dose_rows)
        return [layout]
    layouts = [replace(layout, route=first, intravenous=second) for first, second in (routes, routes[::-1])]
    layouts = [x for x in layouts if x.intravenous and not x.intravenous.rate_codes and not x.is_dosed_where_sampled]
    if not layouts:
        remedy = "The search takes a modelled rate or duration only for the route that is not intravenous. Give a rate."
        data.reject_rows(dose_rows[data.rate[dose_rows] < 0], "RATE", remedy)
    return [x for x in layouts if not x.route.has_infusions] or layouts


def _reject_logarithms(data: Dataset, sample_rows: IntArray, max_value: float) -> None:
    """Raise `DataError` if the heading or the negative values of DV show that it is not a concentration."""
    if _LOGARITHM_HEADING.match(data.roles["DV"]):
        remedy = (
            "That heading names a logarithm, and the search needs concentrations; it tries a log-normal residual "
            "error itself. Give another column with --column DV=HEADING, or rename this one if it has concentrations."
        )
        data.reject_rows(sample_rows, "DV", remedy)
    remedy = (
        f"That is too far below 0 for a concentration, when the largest is {max_value:.3g}. If DV has logarithms, give "
        "the concentrations. If it is a code for a missing or censored value, use --ignore (ignore=) or --lloq (lloq=)."
    )
    data.reject_rows(sample_rows[data.dv[sample_rows] < -_MAX_NEGATIVE_FRACTION * max_value], "DV", remedy)


def _choose_bolus_lag(data: Dataset, bolus_rows: IntArray) -> float:
    """Return `Route.bolus_lag`. It is positive if pre-dose samples would follow `bolus_rows` or their ADDL doses."""
    rows, periods = np.flatnonzero(data.observed), data.period_indices
    latest_boluses = np.full(len(data), -1)
    latest_boluses[bolus_rows] = bolus_rows
    boluses = np.maximum.accumulate(latest_boluses)[rows]
    times, dose_intervals = data.time[rows], data.interval[boluses]
    repeats = np.rint((times - data.time[boluses]) / np.where(dose_intervals > 0, dose_intervals, np.inf))
    dose_times = data.time[boluses] + np.minimum(repeats, data.additional[boluses]) * dose_intervals
    is_tied = (boluses >= 0) & (periods[boluses] == periods[rows])
    is_tied &= np.abs(times - dose_times) <= TIME_TOLERANCE * np.abs(times)
    values = np.where(data.censored[rows] > 0, 0, data.dv[rows])
    # Another sample at the time of a bolus may be a trough too, so it is no reference.
    has_reference = np.append((np.diff(periods[rows]) == 0) & ~is_tied[1:], False)
    is_compared = is_tied & (has_reference | (values <= 0))
    values, references = values[is_compared], np.where(has_reference, np.roll(values, -1), 0)[is_compared]
    is_much_lower = (values <= _PREDOSE_RATIO * references).sum() > len(values) / 2
    is_significantly_lower = np.sign(references - values).sum() > _SIGN_TEST_LIMIT * math.sqrt(len(values))
    if not (is_much_lower or is_significantly_lower) or not ((intervals := np.diff(data.time)) > 0).any():
        return 0.0
    # A shorter lag would be lost in the rounding of TIME.
    lag = max(_BOLUS_LAG_FRACTION * intervals[intervals > 0].min(), 1e3 * TIME_TOLERANCE * np.abs(data.time).max())
    return float(f"1e{math.floor(math.log10(lag))}")


def _choose_sds_for_zeros(data: Dataset) -> tuple[PredoseSamples | None, float]:
    """Return `Layout.predose` and `Layout.min_sd`. Exact zeros would otherwise drive the additive SD to 0."""
    is_measured, first_dose_time = data.observed & (data.censored == 0), float(data.time[data.is_dose].min())
    values, is_predose = data.dv[is_measured], data.time[is_measured] <= first_dose_time
    resolution, predose = float(np.abs(values[values != 0]).min()), None
    if (values[is_predose] == 0).sum() > is_predose.sum() / 2:
        sd = max(float(np.sqrt(np.mean(values[is_predose] ** 2))), _PREDOSE_SD_FRACTION * resolution)
        # Larger values are from a bolus or a steady state at that time.
        if sd < _MAX_PREDOSE_FRACTION * np.median(values[values > 0]):
            predose, values = PredoseSamples(first_dose_time, float(f"{sd:.3g}")), values[~is_predose]
    return predose, float(f"{_ZERO_SD_FRACTION * resolution:.3g}") if (values == 0).any() else 0.0


def _list_used_levels(labels: Labels, rows: IntArray) -> list[str]:
    return [labels.levels[code] for code in np.unique(labels.codes[rows]).tolist() if code >= 0]


def _get_single_label(data: Dataset, role: str, labels: Labels, rows: IntArray) -> str | None:
    """Return the label of the samples `rows`, or None if they have none. Raise `DataError` if they have several."""
    levels = _list_used_levels(labels, rows)
    if len(levels) > 1:
        heading, codes = data.roles[role], labels.codes[rows]
        option = format_option("keep", f"{heading}={levels[0]}")
        if role == "CMT":  # A condition to keep would remove the doses too.
            option = format_option("ignore", f"{heading}={levels[-1]}")
        remedy = (
            f"The samples have the endpoints {format_list(levels)}, and the search takes one, the drug's "
            f"concentration. Select it, as in {escape_unprintable(option)}."
        )
        data.reject_rows(rows[(codes >= 0) & (codes != codes[codes >= 0][0])], role, remedy)
    return levels[0] if levels else None


def _find_routes(data: Dataset, rows: IntArray) -> tuple[str, list[Route]]:
    """Return the column that separates the doses `rows`, and its one or two routes."""

    def read_labels(labels: Labels) -> np.typing.NDArray[np.str_]:
        return np.array([*labels.levels, _DEFAULT_LABEL])[labels.codes[rows]]

    role = "ADM" if len(set(read_labels(data.route))) > 1 else "CMT"
    labels = read_labels(data.route if role == "ADM" else data.compartment)
    levels = list(dict.fromkeys(labels.tolist()))
    remedy = (
        f"The doses have the routes {format_list(levels)}, and the search takes at most two, of which one is "
        "intravenous. Give routes with the same absorption one label, or remove subjects with --ignore (ignore=)."
    )
    data.reject_rows(rows[~np.isin(labels, levels[:2])], role, remedy)
    rates = data.rate[rows]
    is_infusion = (rates > 0) | (data.duration[rows] > 0)

    def describe_route(label: str, is_selected: BoolArray) -> Route:
        codes = tuple(code for code in (MODEL_RATE, MODEL_DURATION) if (rates[is_selected] == code).any())
        boluses = rows[is_selected & ~is_infusion & (rates == 0) & (data.amount[rows] > 0)]
        has_infusions = bool(is_infusion[is_selected].any())
        return Route(label, len(boluses) > 0, has_infusions, codes, _choose_bolus_lag(data, boluses))

    return role, [describe_route(label, labels == label) for label in sorted(levels)]


def _reject_unused_route_column(data: Dataset, dose_rows: IntArray) -> None:
    """Raise `DataError` if a covariate named like a route differs between doses that would all be treated alike."""
    for heading in data.covariate_headings:
        key = normalise_heading(heading)
        if key in map(normalise_heading, _ROUTE_HEADINGS) and key not in list_dropped_keys(data):
            codes = data.columns[heading].encode_labels().codes[dose_rows]
            rows, codes = dose_rows[codes >= 0], codes[codes >= 0]
            remedy = (
                f"Earlier doses have another value. If it is the route, give {format_mapping('ADM', heading)}; "
                f"otherwise {format_option('drop', heading)}."
            )
            data.reject_rows(rows[codes != codes[:1]], heading, escape_unprintable(remedy))
