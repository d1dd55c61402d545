"""The search for one limit of a profile-likelihood interval: extrapolation to a bracket, then regula falsi."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, TypedDict

from monro.data import Dataset
from monro.errors import ModelError
from monro.models import Model
from monro.models.parameters import Parameter
from monro.population.simulation.generators import create_generator
from monro.population.workflows.constraints import fix_parameters
from monro.population.workflows.fit_summary import (
    SE,
    VALUE,
    FitSummary,
    get_penalised_deviance,
    has_arrived,
    summarise_failure,
)
from monro.population.workflows.refit import refit_model
from monro.population.workflows.refit_options import RefitOptions

STATUS_CROSSED, STATUS_OPEN, STATUS_UNSURE = "found", "open", "unsure"

_MAX_FIT_COUNT = 20
_ROOT_TOLERANCE = 0.04  # In standard errors.
# The remaining distances are on the log or logit scale.
_MAX_INITIAL_STEP = 0.7
_MAX_STEP = 1.5
# A limit is open if the profile is below the threshold at this distance,
_MAX_DISTANCE = 7.0
# or, on the identity scale, at this multiple of the initial step.
_MAX_INITIAL_STEP_MULTIPLE = 1000.0
# Beyond this distance, the profile of an SD or a correlation is extrapolated to its bound, where fits converge poorly.
_MIN_EXTRAPOLATION_DISTANCE = 2.5

# The fixed value, the increase in -2LL there, and whether that fit arrived.
ProfilePoint: TypeAlias = tuple[float, float, bool]


class ProfileLimit(TypedDict):
    """The lower or upper limit of one profile-likelihood interval.

    Attributes
    ----------
    limit
        The limit, on the reported scale. It is the parameter's bound if open, and NaN if no crossing was bracketed.
    error
        The Monte Carlo standard error of `limit`, or NaN.
    status
        "found"; "open" if -2LL stayed below the threshold; or "unsure" if a fit next to the limit did not arrive.
    points
        For each fit: the fixed value, the increase in -2LL, and whether the fit arrived.
    """

    limit: float
    error: float
    status: str
    points: list[ProfilePoint]


class _BracketEnd(NamedTuple):
    distance: float  # From the estimate, on the unconstrained scale.
    root: float  # The square root of the increase in -2LL, which is nearly linear in `distance`.
    arrived: bool
    fitted_model: Model


def find_profile_limit(
    model: Model,
    data: Dataset,
    refit_options: RefitOptions,
    parent: FitSummary,
    target_root: float,
    seed: int,
    label: str,
    direction: int,
) -> ProfileLimit:
    """Return the value of `label` at which -2LL has increased by `target_root**2`.

    `model` starts at the estimates of `parent`. `direction` is -1 for the lower limit and 1 for the upper.
    """
    rng = create_generator(seed, f"profile {label} {direction}")
    transform = model.parameter_index.get_transform(label)
    centre = float(transform.convert_to_normal(transform.start))
    bound = transform.low if direction < 0 else transform.high
    can_extrapolate = model.parameter_index.ids[label].kind != "typical" and not math.isinf(bound)
    distance, max_distance = _choose_search_range(transform, centre, parent, target_root, direction)
    points: list[ProfilePoint] = []
    if parent["estimates"][label][VALUE] == bound:
        return ProfileLimit(limit=bound, error=math.nan, status=STATUS_OPEN, points=points)

    inner, outer = _BracketEnd(0.0, 0.0, True, model), None
    deviance_error = parent["error"]
    for _ in range(_MAX_FIT_COUNT):
        value = float(transform.convert_to_natural(centre + direction * distance))
        try:
            constrained_model = fix_parameters(inner.fitted_model, {label: value})
            summary, fitted_model = refit_model(constrained_model, data, refit_options, rng)
        except ModelError as error:
            summary, fitted_model = summarise_failure(error), inner.fitted_model
        deviance_increase = get_penalised_deviance(summary) - get_penalised_deviance(parent)
        points.append((value, deviance_increase, has_arrived(summary)))
        if math.isnan(deviance_increase):
            root = math.inf
        else:
            root = max(deviance_increase, 0) ** 0.5
            deviance_error = math.hypot(parent["error"], summary["error"])
        bracket_end = _BracketEnd(distance, root, has_arrived(summary), fitted_model)
        if root < target_root:
            inner = bracket_end
        else:
            outer = bracket_end

        if outer is None:
            if distance >= max_distance or (
                can_extrapolate
                and distance > _MIN_EXTRAPOLATION_DISTANCE
                and _is_below_threshold_at_bound(points, bound, target_root**2 - deviance_error)
            ):
                return ProfileLimit(limit=bound, error=math.nan, status=STATUS_OPEN, points=points)
            distance = min(_extrapolate_distance(inner, target_root, transform), max_distance)
            continue
        width = outer.distance - inner.distance
        root_tolerance = max(_ROOT_TOLERANCE, deviance_error / target_root / 2)
        if min(target_root - inner.root, outer.root - target_root) < root_tolerance or width < 0.01 * distance:
            break
        # Clipping makes the bracket shrink even if the profile is strongly curved.
        distance = inner.distance + width * min(max(_compute_crossing_fraction(inner, outer, target_root), 0.15), 0.85)

    if outer is None or math.isinf(outer.root):
        return ProfileLimit(limit=math.nan, error=math.nan, status=STATUS_UNSURE, points=points)
    width = outer.distance - inner.distance
    normal_limit = centre + direction * (inner.distance + width * _compute_crossing_fraction(inner, outer, target_root))
    normal_error = deviance_error / (2 * target_root) * width / (outer.root - inner.root)
    return ProfileLimit(
        limit=float(transform.convert_to_natural(normal_limit)),
        error=normal_error * transform.compute_natural_derivative(normal_limit),
        status=STATUS_CROSSED if inner.arrived and outer.arrived else STATUS_UNSURE,
        points=points,
    )


def _choose_search_range(
    transform: Parameter, centre: float, parent: FitSummary, target_root: float, direction: int
) -> tuple[float, float]:
    """Return the initial and the maximum distance from `centre`, on the unconstrained scale."""
    label = transform.name
    # Halfway to the Wald limit. It is NaN if the estimate has no standard error.
    step = target_root * parent["estimates"][label][SE] / transform.compute_natural_derivative(centre) / 2
    if transform.scale == "identity":
        step = step if step > 0 else 0.1 * (abs(centre) or 1)
        return step, _MAX_INITIAL_STEP_MULTIPLE * step
    # From an estimate near a bound, the range also covers the distance back to the interior.
    if transform.scale == "logit":
        distance_to_interior = max(-direction * centre, 0)
    else:
        distance_to_interior = _MAX_DISTANCE if label in parent["boundary"] else 0
    return min(step, _MAX_INITIAL_STEP) if step > 0 else _MAX_INITIAL_STEP, _MAX_DISTANCE + distance_to_interior


def _is_below_threshold_at_bound(points: Sequence[ProfilePoint], bound: float, threshold: float) -> bool:
    """Return whether the increase in -2LL stays below `threshold` if extrapolated to `bound` at twice its last slope.

    This relies on -2LL being smooth up to the bound, as it is at an SD of 0 or a correlation of ±1.
    """
    if len(points) < 2:
        return False
    (previous_value, previous_increase, previous_arrived), (value, increase, arrived) = points[-2:]
    remaining_increase = max(increase - previous_increase, 0) * (bound - value) / (value - previous_value)
    return previous_arrived and arrived and increase + 2 * remaining_increase < threshold


def _extrapolate_distance(inner: _BracketEnd, target_root: float, transform: Parameter) -> float:
    """Return a distance 3% past the linear estimate of the limit. The step is limited, so that warm starts work."""
    step = inner.distance * min(1.03 * target_root / max(inner.root, 1e-9) - 1, 1.5)
    return inner.distance + (step if transform.scale == "identity" else min(step, _MAX_STEP))


def _compute_crossing_fraction(inner: _BracketEnd, outer: _BracketEnd, target_root: float) -> float:
    return 0.5 if math.isinf(outer.root) else (target_root - inner.root) / (outer.root - inner.root)
