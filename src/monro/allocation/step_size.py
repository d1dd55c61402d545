"""Step-size allocation: a stochastic approximation recursion on the allocation probabilities."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from monro.allocation.arm_statistics import ExprRow, PatientResponse, select_row
from monro.allocation.rules import DesignParameters, Rule, RuleContext
from monro.allocation.targets import Target, TargetLike, convert_to_target, estimate_target_proportions, resolve_target
from monro.allocation.urns import build_play_the_winner_matrices, select_replacement_row
from monro.approximation import Power, Schedule, ScheduleLike, convert_to_schedule, update_estimate, update_kesten_index
from monro.compiler import convert_to_expr, sum_terms
from monro.validation import set_frozen_fields

_DEFAULT_GAIN = Power(1, 0.7, 2)


@dataclass(frozen=True, init=False)
class StepSize(Rule):
    """Step-size allocation: each outcome applies `probabilities += gain * (step_target - probabilities)`.

    Parameters
    ----------
    gain
        A gain schedule, its text form, a constant, or a function of the step number. Every gain must be at most 1. The
        default is `(n + 2) ** -0.7`.
    target
        A `Target`, or the `weights` of one; `step_target` is then its current estimate. With None and binary outcomes,
        `step_target` is the patient's arm after a success and the other arms after a failure, which converges to the
        urn target. With None and normal outcomes the target is Neyman's.

    Raises
    ------
    InputError
        If `gain` or `target` is invalid.
    """

    gain: Schedule
    target: Target | None

    def __init__(self, gain: ScheduleLike = _DEFAULT_GAIN, target: TargetLike = None) -> None:
        set_frozen_fields(
            self, gain=convert_to_schedule(gain), target=None if target is None else convert_to_target(target)
        )

    @property
    def is_path_independent(self) -> bool:
        return False

    def needs_estimates(self, is_binary: bool) -> bool:
        return self.target is not None

    def resolve_defaults(self, arm_count: int, is_binary: bool) -> Self:
        if self.target is None and is_binary:
            return self
        return replace(self, target=resolve_target(convert_to_target(self.target), arm_count, is_binary))

    def build_lookup_table(self, design: DesignParameters) -> NDArray[np.float64]:
        return self.gain.get_fixed_schedule().compute_gains(design.patients + 1, at_most=1)

    def build_initial_state(self, design: DesignParameters) -> list[float]:
        # The probabilities, the index into the table of gains and, for Kesten's rule, the previous direction.
        arm_count = design.arm_count
        return [1 / arm_count] * arm_count + [0.0] * (1 + arm_count * self.gain.adaptive)

    def compute_probabilities(self, context: RuleContext) -> ExprRow:
        return context.state[: context.arm_count]

    def update_after_response(self, context: RuleContext, response: PatientResponse) -> ExprRow:
        assert context.read_table is not None
        probabilities = context.state[: context.arm_count]
        gain_index, *previous_direction = context.state[context.arm_count :]
        if self.target is None:
            step_target = select_replacement_row(*build_play_the_winner_matrices([1.0] * context.arm_count), response)
        else:
            step_target = estimate_target_proportions(self.target, context.statistics.add_response(response))
        gain = context.read_table(convert_to_expr(gain_index, "int"))
        updated = [update_estimate(p, target, gain) for p, target in zip(probabilities, step_target, strict=True)]
        if not self.gain.adaptive:
            return [*updated, gain_index + 1]
        is_warm_up = gain_index < self.gain.warm_up_steps
        direction = [target - p for p, target in zip(probabilities, step_target, strict=True)]
        inner_product = sum_terms(a * b for a, b in zip(previous_direction, direction, strict=True))
        next_index = update_kesten_index(gain_index, inner_product, is_warm_up)
        return [*updated, next_index, *select_row(is_warm_up, previous_direction, direction)]

    def __str__(self) -> str:
        return f"step-size allocation (gain {self.gain}{'' if self.target is None else f', target {self.target}'})"
