"""The gain schedules, and their construction from arguments, command-line text and stored fields."""

from __future__ import annotations

import numbers
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monro.approximation.gains import Schedule, Stepper, update_kesten_index
from monro.errors import InputError
from monro.storage.schema import JsonObject, Schema, SchemaRegistry, map_fields
from monro.validation import set_frozen_fields, validate_integer, validate_positive, validate_real

ScheduleLike: TypeAlias = Schedule | float | str | Callable[[int], float]
"""A schedule, a constant gain, text for `parse_schedule`, or a function of the step number."""

_SCHEDULE_SYNTAX = (
    "power:SCALE,EXPONENT,OFFSET, constant:GAIN, geometric:SCALE,RATIO, warmup:STEPS[,GAIN]:SCHEDULE or kesten:SCHEDULE"
)


class _RegisteredSchedule(Schedule):
    """A schedule whose stored form is in `_SCHEMAS`."""

    def to_dict(self) -> JsonObject:
        schema = next(_SCHEMAS.by_class[cls] for cls in type(self).__mro__ if cls in _SCHEMAS.by_class)
        fields = schema.extract_fields(self)
        encoded = {key: value.to_dict() if isinstance(value, Schedule) else value for key, value in fields.items()}
        # A user's subclass keeps its own name, so that it is never loaded as its base class.
        return {"kind": schema.tag if schema.cls is type(self) else type(self).__name__.lower(), **encoded}


@dataclass(frozen=True)
class Power(_RegisteredSchedule):
    """The gain `scale * (n + offset) ** -exponent` at step n.

    Parameters
    ----------
    scale
        A positive factor.
    exponent
        At least 0. The Robbins-Monro conditions hold for 1/2 < `exponent` <= 1.
    offset
        In steps, above -1. It reduces the first gains without changing the asymptotic rate.

    Raises
    ------
    InputError
        If a parameter is out of range.
    """

    scale: float = 1.0
    exponent: float = 0.7
    offset: float = 0.0

    def __post_init__(self) -> None:
        set_frozen_fields(
            self,
            scale=validate_positive("The gain's scale", self.scale),
            exponent=validate_real("The gain's exponent", self.exponent, at_least=0),
            offset=validate_real("The gain's offset", self.offset, above=-1),
        )

    @property
    def sum_diverges(self) -> bool:
        return self.exponent <= 1

    @property
    def squares_converge(self) -> bool:
        return self.exponent > 0.5

    @property
    def vanishes(self) -> bool:
        return self.exponent > 0

    def evaluate_formula(self, step: float | NDArray[np.float64]) -> float | NDArray[np.float64]:
        return self.scale * (step + self.offset) ** -self.exponent

    def __str__(self) -> str:
        base = f"(n {'+' if self.offset > 0 else '-'} {abs(self.offset):g})" if self.offset else "n"
        return f"{'' if self.scale == 1 else f'{self.scale:g} '}{base}^-{self.exponent:.10g}"


@dataclass(frozen=True)
class Constant(_RegisteredSchedule):
    """The same gain at every step.

    Parameters
    ----------
    gain
        A positive number.

    Raises
    ------
    InputError
        If `gain` is not positive and finite.
    """

    gain: float

    sum_diverges = True
    squares_converge = False
    vanishes = False

    def __post_init__(self) -> None:
        set_frozen_fields(self, gain=validate_positive("The gain, from step 1 on,", self.gain))

    def evaluate_formula(self, step: float | NDArray[np.float64]) -> float:
        return self.gain

    def __str__(self) -> str:
        return f"constant {self.gain:g}"


@dataclass(frozen=True)
class Geometric(_RegisteredSchedule):
    """The gain `scale * ratio ** n` at step n. Its sum is finite, so a run can stall.

    Parameters
    ----------
    scale
        A positive factor.
    ratio
        The ratio of successive gains, strictly between 0 and 1.

    Raises
    ------
    InputError
        If a parameter is out of range.
    """

    scale: float = 1.0
    ratio: float = 0.5

    sum_diverges = False
    squares_converge = True
    vanishes = True

    def __post_init__(self) -> None:
        set_frozen_fields(
            self,
            scale=validate_positive("The gain's scale", self.scale),
            ratio=validate_real("The gain's ratio", self.ratio, above=0, below=1),
        )

    def evaluate_formula(self, step: float | NDArray[np.float64]) -> float | NDArray[np.float64]:
        return self.scale * self.ratio**step

    def __str__(self) -> str:
        return f"{'' if self.scale == 1 else f'{self.scale:g} x '}{self.ratio:.15g}^n"


class _ScheduleWrapper(_RegisteredSchedule):
    """A schedule with the asymptotic properties of the schedule that it contains."""

    @property
    @abstractmethod
    def _inner(self) -> Schedule: ...

    @property
    def innermost(self) -> Schedule:
        return self._inner.innermost

    @property
    def sum_diverges(self) -> bool | None:
        return self._inner.sum_diverges

    @property
    def squares_converge(self) -> bool | None:
        return self._inner.squares_converge

    @property
    def vanishes(self) -> bool | None:
        return self._inner.vanishes


@dataclass(frozen=True)
class WarmUp(_ScheduleWrapper):
    """A constant gain for the first steps, followed by another schedule.

    Parameters
    ----------
    steps
        The length of the warm-up, at least 0.
    then
        The schedule after the warm-up. It begins at its own step 1.
    gain
        The positive gain during the warm-up.

    Raises
    ------
    InputError
        If a parameter is out of range.
    """

    steps: int
    then: Schedule
    gain: float = 1.0

    def __post_init__(self) -> None:
        set_frozen_fields(
            self,
            steps=validate_integer("The warm-up's length", self.steps, 0),
            then=convert_to_schedule(self.then),
            gain=validate_positive("The warm-up's gain, from step 1 on,", self.gain),
        )

    @property
    def _inner(self) -> Schedule:
        return self.then

    @property
    def adaptive(self) -> bool:
        return self.then.adaptive

    @property
    def warm_up_steps(self) -> int:
        return self.steps + self.then.warm_up_steps

    def get_fixed_schedule(self) -> Schedule:
        return WarmUp(self.steps, self.then.get_fixed_schedule(), self.gain)

    def evaluate_formula(self, step: float | NDArray[np.float64]) -> float | NDArray[np.float64]:
        if not isinstance(step, np.ndarray):
            return self.gain if step <= self.steps else self.then.evaluate_formula(step - self.steps)
        gains, is_after_warm_up = np.full(step.shape, self.gain), step > self.steps
        gains[is_after_warm_up] = self.then.evaluate_formula(step[is_after_warm_up] - self.steps)
        return gains

    def _advance_stepper(self, stepper: Stepper, direction: ArrayLike | None, warm_up_steps: int = 0) -> float:
        warm_up_steps += self.steps
        if stepper.step <= warm_up_steps:
            return self.gain
        return self.then._advance_stepper(stepper, direction, warm_up_steps)

    def __str__(self) -> str:
        return f"{self.gain:g} for {self.steps} steps, then {self.then}"


@dataclass(frozen=True)
class Kesten(_ScheduleWrapper):
    """Kesten's rule: advance to the next gain only when two successive directions have a negative inner product.

    Near a root, noise reverses a fixed fraction of the directions, so the asymptotic properties are those of `base`.

    Parameters
    ----------
    base
        The non-adaptive schedule that provides the gains.

    Raises
    ------
    InputError
        If `base` is adaptive.
    """

    base: Schedule = field(default_factory=Power)

    adaptive = True

    def __post_init__(self) -> None:
        set_frozen_fields(self, base=convert_to_schedule(self.base))
        if self.base.adaptive:
            raise InputError(f"Kesten's rule needs a fixed schedule as its base, and {self.base} is adaptive.")

    @property
    def _inner(self) -> Schedule:
        return self.base

    def get_fixed_schedule(self) -> Schedule:
        return self.base

    def evaluate_formula(self, step: float | NDArray[np.float64]) -> float:
        raise InputError(f"The gains of {self} depend on the run and cannot be precomputed; use a fixed schedule.")

    def _advance_stepper(self, stepper: Stepper, direction: ArrayLike | None, warm_up_steps: int = 0) -> float:
        if direction is None:
            raise InputError(f"{self} needs the direction of step {stepper.step}.")
        gain = float(self.base.evaluate_formula(stepper.reversals + 1))
        current = np.array(direction)
        if np.iscomplexobj(current):
            current = np.stack([current.real, current.imag])
        if stepper.previous is not None:
            stepper.reversals = update_kesten_index(stepper.reversals, float(np.vdot(stepper.previous, current)))
        stepper.previous = current
        return gain

    def __str__(self) -> str:
        return f"Kesten's rule on {self.base}"


@dataclass(frozen=True)
class Custom(_RegisteredSchedule):
    """The gain `function(n)` at step n.

    Parameters
    ----------
    function
        Maps a step number, from 1, to a gain. Files store no code, so it is None in a loaded schedule.
    name
        The name to display and store; by default that of `function`.

    Raises
    ------
    InputError
        If `function` is not callable.
    """

    function: Callable[[int], float] | None = None
    name: str = ""

    def __post_init__(self) -> None:
        if not (callable(self.function) or (self.function is None and self.name)):
            raise InputError(f"A custom gain must be a function of the step number, not {self.function!r}.")
        set_frozen_fields(self, name=str(self.name or getattr(self.function, "__name__", type(self.function).__name__)))

    def evaluate_formula(self, step: float | NDArray[np.float64]) -> float | NDArray[np.float64]:
        if isinstance(step, np.ndarray):
            return np.array([self._call_function(int(step_number)) for step_number in step])
        return self._call_function(int(step))

    def _call_function(self, step: int) -> float:
        if self.function is None:
            raise InputError(f"The gain was {self}, and a saved file holds no code. Pass the schedule again to resume.")
        gain: object = self.function(step)
        if isinstance(gain, numbers.Real) or (isinstance(gain, np.ndarray) and gain.shape == ()):
            return float(gain)
        raise InputError(f"The gain at step {step} is {gain!r} by {self}, which must return one number.")

    def __str__(self) -> str:
        return f"the function {self.name!r}"


_SCHEMAS: SchemaRegistry[Schedule] = SchemaRegistry(
    [
        Schema(Power, "power", map_fields("scale", "exponent", "offset")),
        Schema(Constant, "constant", map_fields("gain")),
        Schema(Geometric, "geometric", map_fields("scale", "ratio")),
        Schema(WarmUp, "warmup", map_fields("steps", "then", "gain")),
        Schema(Kesten, "kesten", map_fields("base")),
        Schema(Custom, "custom", map_fields("name")),
    ]
)


def convert_to_schedule(value: ScheduleLike) -> Schedule:
    """Convert a `gain` or `schedule` argument to a schedule.

    Parameters
    ----------
    value
        A schedule, a number (a constant gain), text for `parse_schedule`, or a function of the step number.

    Returns
    -------
    Schedule
        The schedule.

    Raises
    ------
    InputError
        If `value` is none of these.
    """
    if isinstance(value, Schedule):
        return value
    if isinstance(value, str):
        return parse_schedule(value)
    if isinstance(value, numbers.Real):
        return Constant(float(value))
    _reject_schedule_class(value)
    if callable(value):
        return Custom(value)
    raise InputError(f"{value!r} is not a gain. Pass a schedule such as Power(), a number or a function of the step.")


def _reject_schedule_class(value: object) -> None:
    if isinstance(value, type) and issubclass(value, Schedule):
        raise InputError(f"{value.__name__} is a schedule class; call it to create a schedule: {value.__name__}(...).")


def decode_schedule(stored: Mapping[str, object]) -> Schedule:
    """Construct a schedule from its stored form. No stored code is run.

    Parameters
    ----------
    stored
        The result of `Schedule.to_dict`.

    Returns
    -------
    Schedule
        The schedule.

    Raises
    ------
    InputError
        If `stored` has an unknown kind or invalid fields.
    """
    try:
        fields = {key: decode_schedule(value) if isinstance(value, Mapping) else value for key, value in stored.items()}
        return _SCHEMAS.by_tag[str(fields.pop("kind"))].build_instance(fields)
    except (AttributeError, KeyError, TypeError):
        raise InputError(f"{stored!r} is not a stored gain schedule; the file may be damaged.") from None


def parse_schedule(text: str) -> Schedule:
    """Parse the command-line form of a schedule.

    Parameters
    ----------
    text
        For example `power:1,0.7,0`, `geometric:1,0.5`, `0.1` or `warmup:100:kesten:power:1,1`.

    Returns
    -------
    Schedule
        The schedule.

    Raises
    ------
    InputError
        If the syntax is invalid or a parameter is out of range.
    """
    kind, _, arguments = (part.strip() for part in text.lower().partition(":"))
    try:
        if kind == "kesten":
            return Kesten(parse_schedule(arguments or "power"))
        if kind == "warmup":
            warm_up_arguments, _, inner_text = arguments.partition(":")
            steps, *gain = warm_up_arguments.split(",")
            return WarmUp(int(steps), parse_schedule(inner_text or "power"), *map(float, gain))
        if kind in ("power", "constant", "geometric"):
            return _SCHEMAS.by_tag[kind].cls(*map(float, arguments.split(",") if arguments else ()))
        return Constant(float(text))
    except InputError:
        raise
    except (TypeError, ValueError):
        raise InputError(f"Cannot read the gain schedule {text!r}. Write {_SCHEDULE_SYNTAX}.") from None
