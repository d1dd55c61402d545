"""The compiled loop over a trial's patients, with one trial per SIMD lane."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monro.allocation.arm_statistics import (
    ArmStatistics,
    ExprRow,
    PatientResponse,
    increment_counts,
    make_equal_proportions,
    select_row,
)
from monro.allocation.design import Design
from monro.allocation.event_tables import Cutoff, FollowUp
from monro.allocation.inference import compute_rerandomisation_statistic
from monro.allocation.monitor import Monitor
from monro.allocation.rules import Rule, RuleContext, compute_quota_probabilities
from monro.allocation.scores import ContrastScores, PosteriorScores, StageScore
from monro.compiler import (
    FLOATS,
    INTS,
    LANE_INDEX,
    Expr,
    FunctionBuilder,
    Kind,
    convert_to_expr,
    lane_any,
    make_constant,
    make_symbol,
    maximum,
    sum_terms,
    where,
)
from monro.errors import InputError

# The parameters that `TrialLoop` requires of its kernel. Those after `workspace` are the fields of `PatientArrays`.
TRIAL_LOOP_SIGNATURE = {
    "patient_count": int,
    "lookup_table": FLOATS,
    "workspace": FLOATS,
    "outcomes": FLOATS,
    "arms": FLOATS,
    "first_observed": INTS,
    "next_observed": INTS,
    "nominal_probabilities": FLOATS,
    "baseline_values": FLOATS,
    "follow_up": FLOATS,
    "cutoffs": FLOATS,
}
# (patient index, draw index) -> uniform random number. A rule uses these two draws per patient.
UniformSource: TypeAlias = Callable[[Expr, int], Expr]
ARM_DRAW, STATE_DRAW = 0, 1


@dataclass(frozen=True)
class PatientArrays:
    """Per-patient storage of a `TrialLoop`, each (patients, lanes); `nominal_probabilities` has a row per arm too.

    The outcomes observed between the enrolments of patients i and i + 1 form a linked list of patient indices: its head
    is `first_observed[i]`, its links are `next_observed`, and -1 ends it. A missing outcome is in no list.

    `baseline_values` has a row per patient and baseline variable. For time-to-event outcomes, `follow_up` has the rows
    of a `FollowUp` per patient, and `cutoffs` those of a `Cutoff` per look and for the final estimates.
    """

    outcomes: NDArray[np.float64]
    arms: NDArray[np.float64]
    first_observed: NDArray[np.int64]
    next_observed: NDArray[np.int64]
    nominal_probabilities: NDArray[np.float64]
    baseline_values: NDArray[np.float64]
    follow_up: NDArray[np.float64]
    cutoffs: NDArray[np.float64]

    @classmethod
    def allocate_empty(cls, design: Design, patient_count: int, lane_count: int) -> PatientArrays:
        shape, has_times = (patient_count, lane_count), design.is_time_to_event
        lists = np.full(shape, -1, np.int64), np.full(shape, -1, np.int64)
        row_counts = (
            patient_count * design.arm_count,
            patient_count * len(design.baseline.variables),
            patient_count * len(FollowUp._fields) * has_times,
            (design.look_schedule.look_count + 1) * len(Cutoff._fields) if has_times else 0,
        )
        return cls(np.zeros(shape), np.zeros(shape), *lists, *(np.zeros((n, lane_count)) for n in row_counts))

    def copy_to_lanes(self, lane_count: int) -> PatientArrays:
        """Return arrays with this single lane repeated `lane_count` times."""
        return PatientArrays(*(np.repeat(array, lane_count, axis=1) for array in vars(self).values()))


class ResponseObserver(Protocol):
    """A statistic that a `TrialLoop` updates at each outcome. In an inactive lane, no arm indicator is true."""

    def emit_response(self, response: PatientResponse, is_active: Expr) -> None: ...


class StageScores(ResponseObserver, Protocol):
    """The source of a monitor's scores. It starts a new stage in the lanes where `is_due`."""

    def emit_stage_scores(self, is_due: Expr) -> Sequence[StageScore]: ...


def compute_allocation_probabilities(
    rule: Rule, context: RuleContext, control_share: float | None = None, is_nominal: bool = False
) -> ExprRow:
    """Return the next patient's probabilities: those of the burn-in until it ends, then those of `rule`."""
    design, statistics = context.design, context.statistics
    probabilities = context.restrict_probabilities(
        rule.compute_nominal_probabilities(context) if is_nominal else rule.compute_probabilities(context)
    )
    if control_share is not None:
        assert context.eligible_arms is not None
        probabilities = [make_constant(control_share), *((1 - control_share) * p for p in probabilities[1:])]
        context = replace(context, eligible_arms=[make_constant(True, "bool"), *context.eligible_arms[1:]])
    if not design.burn_in_length:
        return probabilities
    burn_in_probabilities = context.restrict_probabilities(
        make_equal_proportions(design.arm_count)
        if is_nominal
        else compute_quota_probabilities(design.burn_in_per_arm, statistics)
    )
    return select_row(statistics.enrolled_count < design.burn_in_length, burn_in_probabilities, probabilities)


def make_symbolic_context(design: Design) -> RuleContext:
    """Return a context of symbols, to find out what the probabilities of `design` depend on."""

    def make_row(name: str, length: int = design.arm_count, kind: Kind = "float") -> ExprRow:
        return [make_symbol(f"{name}{k}", kind) for k in range(length)]

    rows = [make_row(f"row{i}_") for i in range(ArmStatistics.count_rows(design.is_binary))]
    has_ineligible_arms = design.control_share is not None or _can_close_arms(design)
    return RuleContext(
        design,
        ArmStatistics.build_from_rows(make_symbol("enrolled_count"), rows),
        make_row("state", len(design.allocation_rule.build_initial_state(design))),
        eligible_arms=make_row("is_eligible", kind="bool") if has_ineligible_arms else None,
    )


def _can_close_arms(design: Design) -> bool:
    return design.arm_count > 2 and design.look_schedule.look_count > 1


def draw_arm(probabilities: ExprRow, uniform_draw: Expr) -> Expr:
    """Return a zero-based arm index, by inversion of the cumulative probabilities."""
    scaled_draw = uniform_draw * sum_terms(probabilities)
    return sum_terms(scaled_draw >= sum_terms(probabilities[:k]) for k in range(1, len(probabilities)))


def check_finite_probabilities(source: object, probabilities: ArrayLike) -> None:
    """Raise InputError unless `probabilities`, or a sum of them, are finite. `source` is their design or target."""
    if not np.isfinite(probabilities).all():
        raise InputError(
            "The target gave a negative, infinite or undefined weight, or only zeros, at estimates that are possible "
            f"in this trial ({source}). Make every weight positive, for example with np.maximum."
        )


class TrialLoop:
    """Emits the steps of a trial into `f`, which has the parameters of `TRIAL_LOOP_SIGNATURE`.

    With `has_pending_outcomes`, outcomes are observed as the linked lists of `PatientArrays` specify; otherwise each is
    observed before the next enrolment. The variable `checksum` becomes non-finite if any probability does.

    A monitored design takes its looks in `monitor`, which is created unless it is given. Once a lane's trial has ended,
    its patients get the arm -1, while pending outcomes still arrive.
    """

    def __init__(
        self,
        f: FunctionBuilder,
        design: Design,
        has_pending_outcomes: bool,
        observers: Sequence[ResponseObserver] = (),
        monitor: Monitor | None = None,
    ) -> None:
        self.f, self.design, self.has_pending_outcomes = f, design, has_pending_outcomes
        self.rule, self.observers = design.allocation_rule, list(observers)
        self._statistic_rows = [
            [f.create_variable(0.0) for _ in range(design.arm_count)]
            for _ in range(ArmStatistics.count_rows(design.is_binary))
        ]
        self._rule_state = [f.create_variable(float(value)) for value in self.rule.build_initial_state(design)]
        self.checksum = f.create_variable(0.0)
        self._stores_assignments = has_pending_outcomes
        self._nominal_probabilities: ExprRow = ()  # Of the latest patient.
        self.monitor = monitor or (Monitor(f, design) if design.is_monitored else None)
        if self.monitor:
            self._outcome_count, self._scores = f.create_variable(0.0), self.create_scores()
            self._posterior = self.create_posterior()
            self.observers += filter(None, [self._scores, self._posterior])

    def create_scores(self) -> StageScores:
        return ContrastScores(self.f, self.design)

    def create_posterior(self) -> PosteriorScores | None:
        schedule = self.design.look_schedule
        uses_posterior = schedule.has_posterior_efficacy or schedule.has_posterior_futility
        return PosteriorScores(self.f, self.design) if uses_posterior else None

    def emit_for_patients(self) -> AbstractContextManager[Expr]:
        """Repeat the `with` block for the index of each patient."""
        return self.f.emit_for(self.f.scalars["patient_count"])

    def load_is_running(self) -> Expr | None:
        """Return whether the next patient is enrolled; None if the trial cannot end early."""
        return self.monitor.get_is_running() if self.monitor else None

    def load_open_arms(self) -> ExprRow:
        """Return whether each later arm may receive the next patient."""
        assert self.monitor
        return self.monitor.get_open_arms()

    def load_eligible_arms(self) -> ExprRow | None:
        """Return `RuleContext.eligible_arms`. In a lane whose trial has ended, it keeps the probabilities finite."""
        design, is_control_eligible = self.design, make_constant(self.design.control_share is None, "bool")
        if _can_close_arms(design) and (is_running := self.load_is_running()) is not None:
            return [is_control_eligible, *(is_open | ~is_running for is_open in self.load_open_arms())]
        if design.control_share is None:
            return None
        return [is_control_eligible, *[make_constant(True, "bool")] * (design.arm_count - 1)]

    def load_context(self, enrolled_count: Expr) -> RuleContext:
        rows = [[variable.get() for variable in row] for row in self._statistic_rows]
        rule_state = [variable.get() for variable in self._rule_state]
        statistics = ArmStatistics.build_from_rows(convert_to_expr(enrolled_count), rows)
        read_table = self.f.buffers["lookup_table"].__getitem__
        return RuleContext(self.design, statistics, rule_state, read_table, self.load_eligible_arms())

    def load_final_statistics(self) -> ArmStatistics:
        """Return the statistics of the patients who were enrolled before the trial ended."""
        statistics = self.load_context(self.f.scalars["patient_count"]).statistics
        return replace(statistics, enrolled_count=sum_terms(statistics.assigned_counts)) if self.monitor else statistics

    def load_test_statistic(self) -> Expr:
        """Return the statistic of the re-randomisation test, after `emit_final_look`."""
        if self.monitor:
            return self.monitor.get_evidence()
        return compute_rerandomisation_statistic(self.load_final_statistics())

    def emit_final_look(self) -> None:
        """End the trial in the lanes that have not reached the planned number of outcomes."""
        if self.monitor:
            is_running = self.monitor.get_is_running()
            with self.f.emit_if(lane_any(is_running)):
                self._emit_look(self.monitor, is_running, is_final=True)

    def _emit_due_looks(self) -> None:
        if self.monitor:
            with self.monitor.emit_if_due(self._outcome_count.get()) as is_due:
                self._emit_look(self.monitor, is_due)

    def _emit_look(self, monitor: Monitor, is_due: Expr, is_final: bool = False) -> None:
        quantiles = self._posterior.compute_quantiles() if self._posterior else ()
        monitor.emit_look(is_due, self._scores.emit_stage_scores(is_due), quantiles, is_final)

    def _store_state(self, statistics: ArmStatistics, rule_state: ExprRow) -> None:
        for variables, values in zip(
            [*self._statistic_rows, self._rule_state], [*statistics.rows, rule_state], strict=True
        ):
            for variable, value in zip(variables, values, strict=True):
                variable.set(value)

    def _make_indicators(self, arm: Expr) -> ExprRow:
        return [arm == k for k in range(self.design.arm_count)]

    def emit_enrolment(
        self, patient_index: Expr, uniform_source: UniformSource, forced_arm: Expr | None = None
    ) -> tuple[ExprRow, ExprRow]:
        """Assign a patient at random, or to `forced_arm` where that is not negative.

        Returns the allocation probabilities and the indicators of the assigned arm.
        """
        previous, rule, burn_in_length = self.load_context(patient_index), self.rule, self.design.burn_in_length
        position = previous.statistics.enrolled_count  # Within the stratum.
        is_burn_in = position < burn_in_length if burn_in_length else make_constant(False, "bool")
        rule_state = rule.update_before_assignment(previous, uniform_source(patient_index, STATE_DRAW))
        context = replace(previous, state=select_row(is_burn_in, previous.state, rule_state))
        probabilities = compute_allocation_probabilities(rule, context, self.design.control_share)
        arm = draw_arm(probabilities, uniform_source(patient_index, ARM_DRAW))
        if forced_arm is not None:
            arm = where(forced_arm < 0, arm, forced_arm)
        probability_sum = sum_terms(probabilities)
        if (is_running := self.load_is_running()) is not None:
            arm, probability_sum = where(is_running, arm, -1), where(is_running, probability_sum, 1)
        if self.observers:
            self._nominal_probabilities = compute_allocation_probabilities(
                rule, context, self.design.control_share, is_nominal=True
            )
        indicators, statistics = self._make_indicators(arm), context.statistics
        self._store_state(
            replace(statistics, assigned_counts=increment_counts(statistics.assigned_counts, indicators)),
            select_row(is_burn_in, context.state, rule.update_after_assignment(context, indicators)),
        )
        self.checksum.add(probability_sum)
        if self._stores_assignments:
            self.f.buffers["arms"].lanes[patient_index] = arm
            for k, probability in enumerate(self._nominal_probabilities):
                self.f.buffers["nominal_probabilities"].lanes[patient_index * self.design.arm_count + k] = probability
        return probabilities, indicators

    def emit_observations(self, patient_index: Expr, arm_indicators: ExprRow, outcome: Expr) -> None:
        """Apply the outcomes observed after this enrolment: the patient's own, or those in the linked list."""
        if not self.has_pending_outcomes:
            response = PatientResponse(arm_indicators, outcome, patient_index, self._nominal_probabilities)
            self._emit_response(patient_index, response, make_constant(True, "bool"))
            self._emit_due_looks()
            return
        f, buffers = self.f, self.f.buffers
        cursor = f.create_variable(buffers["first_observed"].lanes[patient_index])
        with f.emit_loop():
            self._emit_due_looks()
            observed_index = cursor.get()
            is_active = observed_index >= 0
            f.break_if(~lane_any(is_active))
            offset = maximum(observed_index, 0) * f.lane_count + LANE_INDEX
            indicators = self._make_indicators(where(is_active, buffers["arms"][offset], -1))
            row_offset = maximum(observed_index, 0) * (self.design.arm_count * f.lane_count) + LANE_INDEX
            nominal_probabilities = [
                buffers["nominal_probabilities"][row_offset + k * f.lane_count]
                for k in range(len(self._nominal_probabilities))
            ]
            response = PatientResponse(indicators, buffers["outcomes"][offset], observed_index, nominal_probabilities)
            self._emit_response(patient_index, response, is_active)
            cursor.set(where(is_active, buffers["next_observed"][offset], -1))

    def _emit_rule_update(self, last_enrolled_index: Expr, response: PatientResponse, is_active: Expr) -> None:
        context = self.load_context(last_enrolled_index + 1)
        self._store_state(
            context.statistics.add_response(response),
            select_row(is_active, self.rule.update_after_response(context, response), context.state),
        )

    def _emit_response(self, last_enrolled_index: Expr, response: PatientResponse, is_active: Expr) -> None:
        self._emit_rule_update(last_enrolled_index, response, is_active)
        for observer in self.observers:
            observer.emit_response(response, is_active)
        if self.monitor:
            self._outcome_count.add(convert_to_expr(is_active))
