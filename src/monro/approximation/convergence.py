"""The convergence check: whether a run is at its target, and if not, why."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monro.approximation.gains import Schedule
from monro.errors import InputError
from monro.storage.schema import JsonObject, Schema, map_fields
from monro.validation import validate_positive

# A run has stalled if ten times as many steps would not halve its distance, which decays as exp(-drift x sum of gains).
_HORIZON_FACTOR = 10
_HALVING_CONTRACTION = math.log(2)
# Under a constant gain, a distance within this many stationary SDs is attributed to noise.
_NOISE_FLOOR_SDS = 4.0
# The value of drift x sum of gains above which the initial error is negligible.
_STATIONARY_CONTRACTION = 10.0


class Verdict(StrEnum):
    """The outcome of a convergence check. Each member equals its string value.

    Attributes
    ----------
    ARRIVED
        `"arrived"`: the distance plus two Monte Carlo errors is within the tolerance in every coordinate.
    STILL_MOVING
        `"still moving"`: more steps would help, or the check is too noisy to decide.
    STALLED
        `"stalled"`: ten times as many steps would not halve the distance, or a bound excludes the target.
    NOISE_FLOOR
        `"noise floor"`: the gain is constant, and the stationary noise explains the distance.
    CANNOT_TELL
        `"cannot tell"`: a recorded path does not determine the drift, so the distance is unknown.
    """

    ARRIVED = "arrived"
    STILL_MOVING = "still moving"
    STALLED = "stalled"
    NOISE_FLOOR = "noise floor"
    CANNOT_TELL = "cannot tell"


@dataclass(frozen=True)
class Arrival:
    """The verdict of a convergence check, with its evidence.

    Attributes
    ----------
    verdict
        The outcome.
    distance
        Target minus estimate, per coordinate, in that coordinate's units.
    low
        `distance` minus two Monte Carlo standard errors.
    high
        `distance` plus two Monte Carlo standard errors.
    scale
        The unit in which each coordinate's distance is compared with `tolerance`.
    bound
        The largest absolute value of `low` or `high`, in units of `scale`; infinite if a distance is unknown.
    tolerance
        The run has arrived if `bound` is below this.
    explanation
        The reason for the verdict.
    advice
        What to change; empty after arrival.
    """

    verdict: Verdict
    distance: tuple[float, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    scale: tuple[float, ...]
    bound: float
    tolerance: float
    explanation: str
    advice: str

    @property
    def arrived(self) -> bool:
        """Whether the verdict is `"arrived"`."""
        return self.verdict is Verdict.ARRIVED

    def __str__(self) -> str:
        return f"{self.verdict}: {self.explanation} {self.advice}".rstrip()

    def to_dict(self) -> JsonObject:
        """Encode the result for storage.

        Returns
        -------
        dict
            The attributes as JSON values.
        """
        fields = _ARRIVAL_SCHEMA.extract_fields(self)
        encoded = {key: list(value) if isinstance(value, tuple) else value for key, value in fields.items()}
        return encoded | {"verdict": self.verdict.value}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Arrival:
        """Decode a stored result.

        Parameters
        ----------
        stored
            The result of `to_dict`. A JSON null is read as NaN, or as infinity for `bound`.

        Returns
        -------
        Arrival
            The result.
        """
        fields = {key: stored[key] for key in _ARRIVAL_SCHEMA.fields}
        fields |= {key: _convert_to_floats(stored[key]) for key in ("distance", "low", "high", "scale")}
        fields["verdict"] = Verdict(stored["verdict"])
        fields["bound"] = math.inf if stored["bound"] is None else stored["bound"]
        return _ARRIVAL_SCHEMA.build_instance(fields)


_ARRIVAL_SCHEMA = Schema(
    Arrival,
    "arrival",
    map_fields("verdict", "distance", "low", "high", "scale", "bound", "tolerance", "explanation", "advice"),
)


def judge(
    step: ArrayLike,
    step_error: ArrayLike,
    scale: ArrayLike,
    *,
    tolerance: float = 0.25,
    schedule: Schedule | None = None,
    steps: int | None = None,
    drift: float = 1.0,
    gains: ArrayLike | None = None,
    stationary_sd: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> Arrival:
    """Decide from an estimated Newton step whether a run has converged.

    The run has arrived if `(|step| + 2 * step_error) / scale < tolerance` in every coordinate. The arguments from
    `schedule` on only distinguish the other three verdicts; pass all that are known.

    Parameters
    ----------
    step
        The Newton step from the estimate to the target, per coordinate.
    step_error
        The Monte Carlo standard error of `step`, in the same units.
    scale
        The unit of `tolerance` per coordinate, such as the estimate's standard error.
    tolerance
        The largest accepted distance, in units of `scale`.
    schedule
        The run's gain schedule.
    steps
        The number of steps taken.
    drift
        The fraction of the error that a gain of 1 removes in the slowest direction; 1 for Newton steps.
    gains
        The gains applied. They are used if `schedule` is adaptive, custom or None.
    stationary_sd
        The stationary SD of each coordinate at the last gain, in the units of `step`.
    names
        The names of the coordinates, for the explanation.

    Returns
    -------
    Arrival
        The verdict and its evidence.

    Raises
    ------
    InputError
        If `step`, `step_error` and `scale` differ in length, or `tolerance` is not positive.
    """
    tolerance = validate_positive("tolerance", tolerance)
    try:
        distance, error, unit = np.broadcast_arrays(*(np.asarray(x, float).ravel() for x in (step, step_error, scale)))
    except ValueError:
        raise InputError(f"step {step!r}, step_error {step_error!r} and scale {scale!r} need one length.") from None
    with np.errstate(all="ignore"):
        is_measured = np.isfinite(distance) & (error >= 0) & np.isfinite(unit) & (unit > 0)
        bounds = np.where(is_measured, (np.abs(distance) + 2 * error) / unit, np.inf)
        low, high, min_distance = distance - 2 * error, distance + 2 * error, np.abs(distance) - 2 * error
    bound = float(bounds.max(initial=0))

    def build_arrival(verdict: Verdict, explanation: str, advice: str = "") -> Arrival:
        distances, lows, highs, scales = map(_convert_to_floats, (distance, low, high, unit))
        return Arrival(verdict, distances, lows, highs, scales, bound, tolerance, explanation, advice)

    if bound < tolerance:
        explanation = f"The remaining distance is at most {bound / tolerance:.0%} of the tolerance."
        return build_arrival(Verdict.ARRIVED, explanation)

    worst = int(bounds.argmax())
    location = f" in {names[worst]}" if names is not None else f" in coordinate {worst}" if distance.size > 1 else ""
    if bound == math.inf:
        return build_arrival(
            Verdict.STILL_MOVING,
            f"The distance to the target could not be measured{location}.",
            "Check that it is identifiable, or change the starting value.",
        )

    distance_text = (
        f"about {abs(distance[worst]):.3g} {'short of' if distance[worst] > 0 else 'above'} the target{location} "
        f"(margin of error {2 * error[worst]:.2g}; tolerance {tolerance * unit[worst]:.2g})"
    )
    gain_sums = _compute_gain_sums(schedule, steps, gains)
    sd = None if stationary_sd is None else np.broadcast_to(np.asarray(stationary_sd, float).ravel(), distance.shape)
    # A more precise check is of no use if the estimate itself fluctuates by more than the check's error.
    is_run_noisier = gain_sums.is_constant and sd is not None and sd[worst] > 2 * error[worst]
    if not is_run_noisier and (np.all(np.abs(distance) < tolerance * unit) or np.all(min_distance <= 0)):
        return build_arrival(
            Verdict.STILL_MOVING,
            f"The check is too noisy to confirm arrival: it puts the estimate {distance_text}.",
            "Take more steps, or more draws for the check.",
        )

    if gain_sums.is_constant:
        if sd is not None:
            is_stationary = bool(np.all(min_distance <= _NOISE_FLOOR_SDS * sd))
        else:
            is_stationary = drift * gain_sums.past > _STATIONARY_CONTRACTION
        if is_stationary:
            return build_arrival(
                Verdict.NOISE_FLOOR,
                f"The gain does not decay, so the estimate keeps fluctuating and is now {distance_text}.",
                "Average the iterates, lower the gain, or let it decay, as n^-0.7 does.",
            )
    elif drift * gain_sums.future < _HALVING_CONTRACTION:
        return build_arrival(
            Verdict.STALLED,
            f"The gains became negligible with the estimate {distance_text}.",
            "More steps will hardly help: use larger gains that decay more slowly, such as n^-0.7.",
        )
    return build_arrival(Verdict.STILL_MOVING, f"The estimate is {distance_text}.", "Take more steps, or larger gains.")


def build_unmeasured_arrival(
    dimension: int, explanation: str, advice: str, verdict: Verdict = Verdict.STILL_MOVING
) -> Arrival:
    """Return a result whose distances are NaN."""
    unknown = (math.nan,) * dimension
    return Arrival(verdict, unknown, unknown, unknown, unknown, math.inf, 1.0, explanation, advice)


@dataclass(frozen=True)
class _GainSums:
    """The sum of the `past` gains, and of the `future` gains of a run `_HORIZON_FACTOR` times as long."""

    is_constant: bool = False
    past: float = math.inf
    future: float = math.inf


def _compute_gain_sums(schedule: Schedule | None, step_count: int | None, gains: ArrayLike | None) -> _GainSums:
    if gains is not None and (schedule is None or schedule.adaptive or schedule.vanishes is None):
        return _extrapolate_gain_sums(np.asarray(gains, float))
    if step_count is None and gains is not None:
        step_count = np.size(gains)
    if schedule is None:
        return _GainSums()
    if not step_count:
        return _GainSums(schedule.vanishes is False, future=0 if schedule.sum_diverges is False else math.inf)
    fixed = schedule.get_fixed_schedule()
    if schedule.vanishes is None:
        # A custom function may be undefined beyond the steps that were taken.
        return _extrapolate_gain_sums(fixed.compute_gains(step_count))
    past = _estimate_gain_sum(fixed, 0, step_count)
    return _GainSums(not schedule.vanishes, past, _estimate_gain_sum(fixed, step_count, _HORIZON_FACTOR * step_count))


def _extrapolate_gain_sums(gains: NDArray[np.float64]) -> _GainSums:
    """Extrapolate the power function through the last gain and the gain at three quarters of the run."""
    step_count = gains.size
    if step_count < 4:
        return _GainSums()
    reference_step = 3 * step_count // 4
    if gains[-1] == 0 or gains[reference_step - 1] == 0:
        return _GainSums(False, gains.sum(), gains[-1] * step_count)
    exponent = (math.log(gains[reference_step - 1]) - math.log(gains[-1])) / math.log(step_count / reference_step)
    step_ratios = np.geomspace(1, _HORIZON_FACTOR, 200)
    future = gains[-1] * step_count * np.trapezoid(step_ratios ** -max(exponent, 0), step_ratios)
    return _GainSums(exponent < 0.01, gains.sum(), float(future))


def _estimate_gain_sum(schedule: Schedule, after_step: int, last_step: int) -> float:
    """Sum the gains of steps `after_step + 1` to `last_step` on a geometric grid, in constant time."""
    edges = after_step + np.unique(np.geomspace(1, last_step - after_step + 1, 400).round()) - 1
    return float(np.sum(np.diff(edges) * schedule.evaluate_formula(np.ceil((edges[:-1] + edges[1:]) / 2))))


def _convert_to_floats(values: ArrayLike) -> tuple[float, ...]:
    return tuple(np.asarray(values, float).tolist())
