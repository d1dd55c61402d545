"""The current time of each lane, and the time of its last dose."""

import math

from monro.compiler import Expr, Value, convert_to_expr, make_symbol, where
from monro.kernels.workspace import Workspace
from monro.models.columns import TIME
from monro.models.dynamics import time_after_dose

HAS_BEEN_DOSED = make_symbol("<dosed>", "bool")  # Before the first dose, the time after dose is constant at 0.
ALL_LANES = convert_to_expr(True, "bool")


class Clock:
    """The time is `shared` by all lanes unless the time of some dose event depends on a parameter.

    A `differentiable` time has the derivatives of the dose event that it is at, and none at a row.
    """

    def __init__(self, workspace: Workspace, *, shared: bool, differentiable: bool, tracks_doses: bool) -> None:
        self.shared, self.differentiable = shared, differentiable
        self.time = workspace.allocate_cell(shared=shared, differentiable=differentiable)
        self._last_dose_time = workspace.allocate_cell(shared=shared, differentiable=False) if tracks_doses else None
        self.steady_state_flag = workspace.allocate_cell(shared=True)

    @property
    def tracks_doses(self) -> bool:
        return self._last_dose_time is not None

    def reset_time(self, time: Expr) -> None:
        self.time.set(time)
        self.steady_state_flag.set(0.0)
        self.record_dose(math.inf)

    def record_dose(self, time: Value, mask: Expr = ALL_LANES) -> None:
        if self._last_dose_time:
            self._last_dose_time.set_where(mask, time)

    def is_solving_steady_state(self) -> Expr:
        """Return whether the kernel is running the dosing cycles that determine a steady state."""
        return self.steady_state_flag.get() > 0

    def get_bindings(self, offset: Value = 0.0, time: Expr | None = None) -> dict[Expr, Expr]:
        """Return the values of the time symbols at `offset` after `time`, which defaults to the current time."""
        time = self.time.get() if time is None else time
        if self._last_dose_time is None:
            return {TIME: time + offset}
        last_dose_time = self._last_dose_time.get()
        # The offset is added last, so that a very small one just after a dose keeps its precision.
        elapsed = (time - last_dose_time) + offset
        return {
            TIME: time + offset,
            time_after_dose: where(elapsed >= 0, elapsed, 0.0),
            HAS_BEEN_DOSED: last_dose_time < math.inf,
        }
