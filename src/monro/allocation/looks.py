"""The plan of a trial's interim looks, and the boundaries that it gives for one design."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple, TypeAlias

from monro.allocation.boundaries import SpendingFunction, compute_boundaries
from monro.errors import InputError
from monro.formatting import format_count
from monro.storage.schema import JsonObject
from monro.validation import set_frozen_fields, validate_fraction, validate_integer, validate_real

MAX_LOOK_COUNT = 50
# The cost of the boundaries' quadrature grows as the inverse of the smallest step between looks.
_MIN_FRACTION_STEP = 0.005
_EFFICACY_SYNTAX = "obrien-fleming, pocock, power:RHO, hsd:GAMMA, none, or posterior:THRESHOLD"
_FUTILITY_SYNTAX = "a z value, z:VALUE, conditional-power:MINIMUM or posterior:MINIMUM"
_SPENDING_TITLES = {
    "obrien-fleming": "O'Brien-Fleming spending",
    "pocock": "Pocock spending",
    "none": "no early stop for efficacy",
}


class Criterion(NamedTuple):
    """A parsed efficacy or futility criterion, `name:value,value`."""

    name: str
    values: tuple[float, ...]

    @classmethod
    def parse_text(cls, kind: str, text: object, syntax: str) -> Criterion:
        """Parse `text`. Numbers with no name are z values."""
        name, _, arguments = str(text).strip().lower().partition(":")
        if not (arguments or name[:1].isalpha()):
            name, arguments = "z", name
        try:
            values = tuple(float(part) for part in arguments.split(",")) if arguments else ()
        except ValueError:
            raise InputError(f"The {kind} criterion is {text!r}; it must be {syntax}.") from None
        return cls(name.strip().replace("'", ""), values)

    def broadcast_values(self, look_count: int, look_name: str) -> tuple[float, ...]:
        if len(self.values) not in (1, look_count):
            raise InputError(
                f"The setting {self} has {len(self.values)} values, and the design has "
                f"{format_count(look_count, look_name)}; give one value, or one per {look_name}."
            )
        return self.values * look_count if len(self.values) == 1 else self.values

    def __str__(self) -> str:
        return f"{self.name}:{','.join(f'{value:.15g}' for value in self.values)}" if self.values else self.name


def _parse_efficacy(text: str) -> Criterion:
    name, values = criterion = Criterion.parse_text("efficacy", text, _EFFICACY_SYNTAX)
    if name == "posterior" and values:
        if not all(0.5 < value <= 1 for value in values):
            raise InputError(f"The efficacy criterion is {text!r}; a threshold must be above 0.5 and at most 1.")
    elif name == "power" and len(values) == 1:
        validate_real("The exponent of power spending", values[0], above=0, below=50)
    elif name == "hsd" and len(values) == 1:
        validate_real("The gamma of Hwang-Shih-DeCani spending", values[0], above=-50, below=10)
    elif name not in _SPENDING_TITLES or values:
        remedy = " calibrate_threshold, or monro trial, computes a threshold." if name == "posterior" else ""
        raise InputError(f"The efficacy criterion is {text!r}; it must be {_EFFICACY_SYNTAX}.{remedy}")
    return criterion


def _parse_futility(futility: str | float | Iterable[float]) -> Criterion:
    if not isinstance(futility, str):
        futility = ",".join(map(str, futility)) if isinstance(futility, Iterable) else str(futility)
    name, values = criterion = Criterion.parse_text("futility", futility, _FUTILITY_SYNTAX)
    if name not in ("z", "conditional-power", "posterior") or not values:
        raise InputError(f"The futility criterion is {futility!r}; it must be {_FUTILITY_SYNTAX}.")
    for value in values:
        if name == "z":
            validate_real("A futility boundary", value)
        else:
            validate_fraction(f"The minimum of the futility criterion {name}", value)
    return criterion


def _validate_positions(at: int | Iterable[float]) -> int | tuple[float, ...]:
    if isinstance(at, str) or not isinstance(at, Iterable):
        return validate_integer("The number of looks", at, 1, MAX_LOOK_COUNT)
    positions = tuple(validate_real(f"The position of look {k}", value, above=0) for k, value in enumerate(at, 1))
    validate_integer("The number of looks", len(positions), 1, MAX_LOOK_COUNT)
    for number, (previous, position) in enumerate(pairwise(positions), 2):
        if position <= previous:
            raise InputError(
                f"Look {number} is at {position:g}, which is not after look {number - 1} at {previous:g}. "
                "Give the looks in increasing order."
            )
    if positions[-1] <= 1:
        return positions
    if not all(position > 1 and position.is_integer() for position in positions):
        raise InputError(
            f"The looks are at {', '.join(f'{position:g}' for position in positions)}; give either fractions of the "
            "trial up to 1, or whole numbers of outcomes or events."
        )
    return tuple(map(int, positions))


@dataclass(frozen=True, init=False)
class Looks:
    """The interim looks of a trial. At each, every open arm is compared with the control, which is the first arm.

    Parameters
    ----------
    at
        The number of equally spaced looks, including the final one; or their increasing positions, as fractions of the
        planned outcomes or as numbers of observed outcomes or events. A final look is added if it is not listed.
    efficacy
        The alpha-spending function: `"obrien-fleming"`, `"pocock"`, `"power:RHO"` (Kim and DeMets), `"hsd:GAMMA"`
        (Hwang, Shih and DeCani), or `"none"` for no early rejection. `"posterior:0.99"` instead rejects when the
        posterior probability that the arm is better than the control reaches 0.99; it takes one threshold, or one per
        look. See `calibrate_threshold`.
    futility
        An arm is dropped if its z statistic is below this number: one, or one per interim look.
        `"conditional-power:0.1"` and `"posterior:0.1"` set a minimum for those quantities instead. The efficacy
        boundaries do not rely on it (it is non-binding). None drops no arm for futility.
    max_arms
        The number of arms other than the control that may continue after an interim look: one number, or one per
        interim look. Those with the largest statistics continue. None sets no limit.
    stop
        `"any"` ends the trial when any arm is better than the control. `"all"` closes that arm only. The trial also
        ends when no arm but the control is open.

    Raises
    ------
    InputError
        If the looks are out of order, or a criterion is unknown or out of range.
    """

    at: int | tuple[float, ...]
    efficacy: str
    futility: str | None
    max_arms: tuple[int, ...] | None
    stop: str

    def __init__(
        self,
        at: int | Iterable[float],
        efficacy: str = "obrien-fleming",
        futility: str | float | Iterable[float] | None = None,
        max_arms: int | Iterable[int] | None = None,
        stop: str = "any",
    ) -> None:
        if stop not in ("any", "all"):
            raise InputError(f"The setting stop is {stop!r}; it must be 'any' or 'all'.")
        arm_limits = None
        if max_arms is not None:
            values = max_arms if isinstance(max_arms, Iterable) else [max_arms]
            arm_limits = tuple(validate_integer("The number of arms that continue", value, 1) for value in values)
        set_frozen_fields(
            self,
            at=_validate_positions(at),
            efficacy=str(_parse_efficacy(efficacy)),
            futility=None if futility is None else str(_parse_futility(futility)),
            max_arms=arm_limits,
            stop=stop,
        )

    def to_dict(self) -> JsonObject:
        """Return the stored form.

        Returns
        -------
        dict
            The arguments of `Looks`.
        """
        return asdict(self)

    def __str__(self) -> str:
        if isinstance(self.at, int):
            positions = format_count(self.at, "look")
        else:
            positions = f"looks at {', '.join(f'{position:g}' for position in self.at)}"
        settings = [
            _SPENDING_TITLES.get(self.efficacy, f"efficacy {self.efficacy}"),
            self.futility and f"futility {self.futility}",
            self.max_arms and f"best {', '.join(map(str, self.max_arms))} continuing",
            "each arm stopping separately" if self.stop == "all" else None,
        ]
        return f"{positions} ({'; '.join(setting for setting in settings if isinstance(setting, str))})"


LooksLike: TypeAlias = Looks | int | Iterable[float]


def list_fractions(looks: Looks, outcome_count: int, count_unit: str = "outcomes") -> list[float]:
    """Return the position of every look, including the final one, as a fraction of `outcome_count`."""
    if isinstance(looks.at, int):
        return [k / looks.at for k in range(1, looks.at + 1)]
    if looks.at[-1] > outcome_count:
        raise InputError(
            f"The last look is at {looks.at[-1]:,} {count_unit}, and the trial has only {outcome_count:,}."
        )
    fractions = [position / outcome_count if looks.at[-1] > 1 else position for position in looks.at]
    return fractions if fractions[-1] == 1 else [*fractions, 1.0]


def compute_min_outcome_count(looks: Looks, arm_count: int) -> int:
    """Return a trial size from which every stage is long enough for `LookSchedule`."""
    if not isinstance(looks.at, int) and looks.at[-1] > 1:
        raise InputError("The looks are at fixed counts. To find a sample size, give them as fractions.")
    min_step = min(later - earlier for earlier, later in pairwise([0, *list_fractions(looks, 1)]))
    return math.ceil(2 * arm_count / min_step) + 1


def _compute_normal_quantile(probability: float) -> float:
    return NormalDist().inv_cdf(probability) if probability < 1 else math.inf


class LookSchedule:
    """The looks of one design. Boundaries are on the scale of a standard normal statistic, where higher is better."""

    def __init__(
        self, looks: Looks, outcome_count: int, count_unit: str, arm_count: int, sided: int, level: float
    ) -> None:
        self.looks, self.comparison_count, self.sided, self.level = looks, arm_count - 1, sided, level
        self.count_unit, planned_fractions = count_unit, list_fractions(looks, outcome_count, count_unit)
        self.outcome_counts = [math.floor(x * outcome_count + 0.5 + 1e-9) for x in planned_fractions]
        self.fractions = tuple(count / outcome_count for count in self.outcome_counts)
        self.look_count = len(self.fractions)
        self.efficacy = _parse_efficacy(looks.efficacy)
        self.futility = None if looks.futility is None else _parse_futility(looks.futility)
        self.has_posterior_efficacy = self.efficacy.name == "posterior"
        self.has_posterior_futility = self.futility is not None and self.futility.name == "posterior"

    def validate_settings(self) -> None:
        """Raise InputError unless the looks suit the size and the arms of the design."""
        looks, interim_count = self.looks, self.look_count - 1
        min_length = max(2 * (self.comparison_count + 1), math.floor(_MIN_FRACTION_STEP * self.outcome_counts[-1]))
        for number, (previous, count) in enumerate(pairwise([0, *self.outcome_counts]), 1):
            if count - previous < min_length and interim_count:
                raise InputError(
                    f"Look {number} is at {count:,} {self.count_unit}, only {count - previous:,} after "
                    f"{f'look {number - 1}' if number > 1 else 'the start'}; this design needs at least {min_length:,} "
                    "between looks. Use fewer looks, or a larger trial."
                )
        if not interim_count and (looks.futility or looks.max_arms):
            raise InputError("Futility and max_arms apply at interim looks, and the design has none; give 2 or more.")
        if self.has_posterior_efficacy:
            self.efficacy.broadcast_values(self.look_count, "look")
        if self.futility:
            self._validate_futility()
        if looks.max_arms and min(self.arm_limits) >= self.comparison_count:
            raise InputError(
                f"A max_arms of {min(looks.max_arms)} drops no arm: the design has "
                f"{format_count(self.comparison_count, 'arm')} other than the control."
            )

    def _validate_futility(self) -> None:
        efficacy, futility = self.compute_efficacy_boundaries(self.comparison_count), self.compute_futility_boundaries()
        for number, (lower, upper) in enumerate(zip(futility, efficacy, strict=True), 1):
            if lower >= upper:
                raise InputError(
                    f"At look {number} the futility boundary {lower:.3g} is not below the efficacy boundary "
                    f"{upper:.3g}, as z values, so no trial would continue. Lower the futility criterion."
                )

    @property
    def arm_limits(self) -> Sequence[float]:
        """Per interim look, the number of arms other than the control that may continue."""
        limits = Criterion("max_arms", self.looks.max_arms or (self.comparison_count,))
        return limits.broadcast_values(self.look_count - 1, "interim look")

    @property
    def spending(self) -> SpendingFunction:
        """The spending function of the p-values. A constant posterior threshold resembles Pocock's."""
        if self.has_posterior_efficacy:
            return SpendingFunction("pocock")
        return SpendingFunction(self.efficacy.name, *self.efficacy.values)

    def compute_efficacy_boundaries(self, hypothesis_count: int) -> Sequence[float]:
        """Return the boundary at each look while `hypothesis_count` comparisons are unrejected (Holm's procedure)."""
        if self.has_posterior_efficacy:
            thresholds = self.efficacy.broadcast_values(self.look_count, "look")
            return [_compute_normal_quantile(threshold) for threshold in thresholds]
        return compute_boundaries(self.spending, self.fractions, self.level / hypothesis_count, self.sided)

    def compute_futility_boundaries(self) -> list[float]:
        """Return the boundary at each look; minus infinity at the final look, and without a futility criterion."""
        if self.futility is None:
            return [-math.inf] * self.look_count
        boundaries = list(self.futility.broadcast_values(self.look_count - 1, "interim look"))
        if self.futility.name != "z":
            boundaries = [_compute_normal_quantile(value) for value in boundaries]
        if self.futility.name == "conditional-power":
            # Under the current trend, the final statistic has the mean z / sqrt(t) and the variance 1 - t.
            final = self.compute_efficacy_boundaries(self.comparison_count)[-1]
            steps = zip(self.fractions[:-1], boundaries, strict=True)
            boundaries = [math.sqrt(t) * (final + math.sqrt(1 - t) * quantile) for t, quantile in steps]
        return [*boundaries, -math.inf]

    def compute_critical_values(self) -> Sequence[float]:
        """Return, per look, the multiplier of intervals that hold simultaneously over all looks and comparisons."""
        # Spending nothing at an interim look would make the interval of a dropped arm unbounded.
        spending = SpendingFunction("obrien-fleming") if self.efficacy.name == "none" else self.spending
        return compute_boundaries(spending, self.fractions, self.level / self.comparison_count, self.sided)
