"""The looks that an observed trial has taken, and the p-values that allow for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from monro.allocation.boundaries import compute_repeated_p_value
from monro.allocation.design import Design
from monro.allocation.display import format_decimals, format_text_table
from monro.allocation.monitor import ArmStatus


@dataclass(frozen=True)
class LookResult:
    """One look of an observed trial. The mappings have a key for each arm, except the control, that was open before it.

    Attributes
    ----------
    number
        The look's position in the plan, from 1.
    outcome_count
        The number of observed outcomes.
    patient_count
        The number of enrolled patients.
    statistics
        The z statistic against the control; positive if the arm is better.
    posterior_probabilities
        The probability that the arm is better than the control. None unless the design has a posterior criterion.
    decisions
        `"open"`, `"better"`, `"worse"`, `"futile"`, `"not selected"`, or `"inconclusive"` at the end of the trial.
    count_unit
        `"events"` if the `outcome_count` is a number of events, and otherwise `"outcomes"`.
    """

    number: int
    outcome_count: int
    patient_count: int
    statistics: dict[str, float]
    posterior_probabilities: dict[str, float] | None
    decisions: dict[str, str]
    count_unit: str = "outcomes"

    @property
    def ends_trial(self) -> bool:
        """Whether no arm is open after this look."""
        return "open" not in self.decisions.values()

    @property
    def has_rejection(self) -> bool:
        """Whether an arm crossed an efficacy boundary at this look."""
        return not {"better", "worse"}.isdisjoint(self.decisions.values())

    def __str__(self) -> str:
        decisions = ", ".join(f"arm {name} is {decision}" for name, decision in self.decisions.items())
        action = "Enrolment has ended" if self.ends_trial else "The trial continues"
        return f"Look {self.number}, at {self.outcome_count:,} {self.count_unit}: {decisions}. {action}."


def build_look_results(
    design: Design, records: NDArray[np.float64], counts: Sequence[tuple[int, int]]
) -> list[LookResult]:
    """Convert a monitor's `records` (looks, rows, comparisons), which are NaN for a look that was not taken.

    `counts` has the numbers of outcomes and of patients at each look.
    """
    schedule, results = design.look_schedule, []
    has_posterior = schedule.has_posterior_efficacy or schedule.has_posterior_futility
    open_arms = dict(enumerate(design.arm_names[1:]))
    for index, (statuses, statistics, quantiles, _) in enumerate(records.tolist()):
        if math.isnan(statuses[0]):
            continue
        results.append(
            LookResult(
                index + 1,
                *counts[index],
                {name: statistics[k] for k, name in open_arms.items()},
                {name: NormalDist().cdf(quantiles[k]) for k, name in open_arms.items()} if has_posterior else None,
                {name: ArmStatus(statuses[k]).name.lower().replace("_", " ") for k, name in open_arms.items()},
                design.count_unit,
            )
        )
        open_arms = {k: name for k, name in open_arms.items() if statuses[k] == ArmStatus.OPEN}
    return results


def list_critical_values(design: Design, looks: Sequence[LookResult]) -> list[float]:
    """Return, per later arm, the multiplier of its repeated confidence interval: that of its latest look."""
    critical_values = design.look_schedule.compute_critical_values()
    return [
        critical_values[max((look.number - 1 for look in looks if name in look.decisions), default=0)]
        for name in design.arm_names[1:]
    ]


def compute_adjusted_p_values(design: Design, looks: Sequence[LookResult]) -> list[float]:
    """Return, per later arm, the smallest level at which Holm's procedure rejects it at one of `looks`."""
    schedule, names = design.look_schedule, design.arm_names[1:]
    repeated_p_values = [
        sorted(
            (compute_repeated_p_value(schedule.spending, schedule.fractions[: look.number], z, design.sided), name)
            for name, z in look.statistics.items()
        )
        for look in looks
    ]
    sequence = [pair for look_pairs in repeated_p_values for pair in look_pairs]
    adjusted = dict.fromkeys(names, 1.0)
    for level in {p * count for p, _ in sequence for count in range(1, len(names) + 1)}:
        unrejected = set(names)
        for p_value, name in sequence:
            if name in unrejected and p_value * len(unrejected) <= level:
                unrejected.remove(name)
                adjusted[name] = min(adjusted[name], level)
    return list(adjusted.values())


def format_look_results(looks: Sequence[LookResult]) -> str:
    """Return a table with one row for each arm at each look."""
    posterior_title = ["Pr(better)"] if any(look.posterior_probabilities for look in looks) else []
    rows = [["Look", looks[0].count_unit.capitalize(), "Patients", "Arm", "z", *posterior_title, "Decision"]]
    for look in looks:
        counts = [str(look.number), str(look.outcome_count), str(look.patient_count)]
        for name, decision in look.decisions.items():
            posterior = [format_decimals(look.posterior_probabilities[name], 4)] if look.posterior_probabilities else []
            rows.append([*counts, name, format_decimals(look.statistics[name], 3), *posterior, decision])
    return format_text_table(rows)
