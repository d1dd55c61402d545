"""The interface of gain schedules, a run's position in a schedule, and Kesten's rule. Steps are numbered from 1."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monro.errors import InputError
from monro.storage.schema import JsonObject
from monro.validation import validate_integer

if TYPE_CHECKING:
    from monro.approximation.theory.review import Review
    from monro.compiler import Expr


class Schedule(ABC):
    """The base class of gain schedules: immutable rules for the gain in `estimate += gain * direction`.

    `schedule(n)` is the gain at step n, counted from 1.
    """

    @property
    def adaptive(self) -> bool:
        """Whether the gains depend on the run's directions, so that only `start` can provide them."""
        return False

    @property
    def sum_diverges(self) -> bool | None:
        """Whether the sum of the gains is infinite; None if unknown."""
        return None

    @property
    def squares_converge(self) -> bool | None:
        """Whether the sum of the squared gains is finite; None if unknown."""
        return None

    @property
    def vanishes(self) -> bool | None:
        """Whether the gains tend to zero; None if unknown."""
        return None

    @property
    def innermost(self) -> Schedule:
        """The schedule inside all warm-ups and adaptive rules, which determines the asymptotic behaviour."""
        return self

    @property
    def warm_up_steps(self) -> int:
        """The number of warm-up steps before the main gains, or any adaptation, begin."""
        return 0

    @property
    def consequence(self) -> str:
        """One sentence on what `sum_diverges` and `squares_converge` imply for a run."""
        if self.sum_diverges is None:
            return "Unknown: no finite list of gains determines whether they or their squares have a finite sum."
        if not self.sum_diverges:
            return "The gains have a finite sum, so part of the initial error is never removed: the run can stall."
        if self.squares_converge:
            return "Both Robbins-Monro conditions hold: the initial error and the variance tend to zero."
        if self.vanishes:
            return "The initial error vanishes, but the variance decays slowly and the usual proofs do not apply."
        return "The initial error vanishes and a moving target is tracked, but the estimate never stops fluctuating."

    @abstractmethod
    def evaluate_formula(self, step: float | NDArray[np.float64]) -> float | NDArray[np.float64]:
        """Evaluate the gain formula without validating its result.

        Parameters
        ----------
        step
            A step number or an array of them. Closed-form schedules accept fractional steps.

        Returns
        -------
        float or array
            The gains, broadcastable to the shape of `step`.

        Raises
        ------
        InputError
            If the schedule is adaptive.
        """

    @abstractmethod
    def to_dict(self) -> JsonObject:
        """Encode the schedule for storage. `decode_schedule` is the inverse.

        Returns
        -------
        dict
            JSON values: the schedule's `kind` and its fields.
        """

    def __call__(self, step: int) -> float:
        return float(self.compute_gains(1, first_step=step)[0])

    def compute_gains(self, count: int, first_step: int = 1, *, at_most: float = math.inf) -> NDArray[np.float64]:
        """Compute and validate the gains of consecutive steps.

        Parameters
        ----------
        count
            The number of steps.
        first_step
            The number of the first step, at least 1.
        at_most
            The largest valid gain.

        Returns
        -------
        array
            The gains, of shape (count,).

        Raises
        ------
        InputError
            If the schedule is adaptive, or a gain is negative, not finite or above `at_most`.
        """
        count, first_step = validate_integer("count", count, 0), validate_integer("first_step", first_step, 1)
        gains = np.empty(count)
        gains[:] = self.evaluate_formula(np.arange(first_step, first_step + count, dtype=float))
        invalid = np.flatnonzero(~(np.isfinite(gains) & (gains >= 0) & (gains <= at_most)))
        if invalid.size:
            raise _make_gain_error(self, float(gains[invalid[0]]), first_step + int(invalid[0]), at_most)
        return gains

    def start(self, state: JsonObject | None = None, *, at_most: float = math.inf) -> Stepper:
        """Create a stepper, which provides the gains of one run in order.

        Parameters
        ----------
        state
            The result of `Stepper.get_state`, to resume a run. By default the run starts at step 1.
        at_most
            The largest valid gain.

        Returns
        -------
        Stepper
            The stepper.
        """
        return Stepper(self, at_most, **(state or {}))

    def review(self, steps: int, drift: ArrayLike = 1.0) -> Review:
        """Find the steps that overshoot, amplify noise or are unstable.

        Parameters
        ----------
        steps
            The length of the run.
        drift
            The change in the mean direction per unit of error: a positive number or a square matrix.

        Returns
        -------
        Review
            The ranges of such steps, the effective memory at the last step, and the sums of the gains.

        Raises
        ------
        InputError
            If `steps` is out of range, or `drift` has an eigenvalue whose real part is not positive.
        """
        from monro.approximation.theory.review import review_schedule

        return review_schedule(self, steps, drift)

    def get_fixed_schedule(self) -> Schedule:
        """Return the non-adaptive schedule from which an adaptive rule takes its gains.

        Returns
        -------
        Schedule
            That schedule, with any warm-up. For a non-adaptive schedule, an equal schedule.
        """
        return self

    def _advance_stepper(self, stepper: Stepper, direction: ArrayLike | None, warm_up_steps: int = 0) -> float:
        """Return the gain at `stepper.step`, when `warm_up_steps` steps precede this schedule's first."""
        return float(self.evaluate_formula(stepper.step - warm_up_steps))


class Stepper:
    """One run's position in a schedule. Create it with `Schedule.start`.

    Parameters
    ----------
    schedule
        The gain schedule.
    at_most
        The largest valid gain.
    step
        The number of gains returned so far.
    reversals
        For Kesten's rule, the number of direction reversals so far.
    previous
        For Kesten's rule, the last direction.
    """

    __slots__ = ("at_most", "previous", "reversals", "schedule", "step")

    def __init__(
        self, schedule: Schedule, at_most: float, step: int = 0, reversals: int = 0, previous: ArrayLike | None = None
    ) -> None:
        self.schedule, self.at_most = schedule, at_most
        self.step, self.reversals = validate_integer("step", step, 0), validate_integer("reversals", reversals, 0)
        self.previous = None if previous is None else np.array(previous)

    def next(self, direction: ArrayLike | None = None) -> float:
        """Advance by one step.

        Parameters
        ----------
        direction
            The direction that the gain will multiply. Only adaptive schedules need it.

        Returns
        -------
        float
            The gain of this step.

        Raises
        ------
        InputError
            If the gain is negative, not finite or above `at_most`, or an adaptive schedule gets no `direction`.
        """
        self.step += 1
        gain = self.schedule._advance_stepper(self, direction)
        if not 0 <= gain <= self.at_most or gain == math.inf:
            raise _make_gain_error(self.schedule, gain, self.step, self.at_most)
        return gain

    def get_state(self) -> JsonObject:
        """Return the state from which `Schedule.start` resumes.

        Returns
        -------
        dict
            JSON values under `step`, `reversals` and `previous`.
        """
        previous = None if self.previous is None else self.previous.tolist()
        return {"step": self.step, "reversals": self.reversals, "previous": previous}


@overload
def update_kesten_index(index: int, inner_product: float, is_warming_up: bool = False) -> int: ...
@overload
def update_kesten_index(index: float, inner_product: float, is_warming_up: bool = False) -> float: ...
@overload
def update_kesten_index(index: Expr, inner_product: Expr | float, is_warming_up: Expr | bool = False) -> Expr: ...
@overload
def update_kesten_index(index: float, inner_product: Expr, is_warming_up: Expr | bool = False) -> Expr: ...
@overload
def update_kesten_index(
    index: NDArray[np.int64], inner_product: NDArray[np.float64], is_warming_up: NDArray[np.bool_] | bool = False
) -> NDArray[np.int64]: ...
def update_kesten_index(index: Any, inner_product: Any, is_warming_up: Any = False) -> Any:
    """Apply Kesten's rule, elementwise, to numbers, arrays or traced expressions.

    Take a step's gain from the index before this update: a gain that depended on the noise of its own step would bias
    the estimate.

    Parameters
    ----------
    index
        The current index into the gains of the base schedule.
    inner_product
        The inner product of the current and the previous direction; 0 if there is no previous direction.
    is_warming_up
        Whether the step belongs to a warm-up, in which the index always advances.

    Returns
    -------
    number, array or expression
        `index + 1` in a warm-up or if `inner_product` is negative, and `index` otherwise.
    """
    return index + (is_warming_up | (inner_product < 0))


def _make_gain_error(schedule: Schedule, gain: float, step: int, at_most: float) -> InputError:
    requirement = "a finite number, 0 or more" if at_most == math.inf else f"between 0 and {at_most:g} here"
    return InputError(f"The gain at step {step} is {gain!r} (schedule: {schedule}). A gain must be {requirement}.")
