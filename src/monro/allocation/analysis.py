"""Estimates, confidence intervals and the p-value of an observed trial."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple, TypedDict, Unpack

import numpy as np

from monro.allocation.arm_statistics import ArmStatistics, ExprRow
from monro.allocation.design import Design, apply_level
from monro.allocation.display import TextResult, format_text_table
from monro.allocation.event_history import EventHistory
from monro.allocation.history import TrialHistory
from monro.allocation.inference import (
    TEST_TITLES,
    compute_normal_critical_value,
    compute_test_statistics,
    estimate_arm_means,
    estimate_effects,
    is_as_extreme,
    parse_test_name,
)
from monro.allocation.look_results import (
    LookResult,
    compute_adjusted_p_values,
    format_look_results,
    list_critical_values,
)
from monro.allocation.loop_factory import LoopFactory
from monro.allocation.monitor import Monitor
from monro.allocation.patient_columns import BaselineColumns, build_history_from_columns
from monro.allocation.simulation import (
    TRIALS_PER_BLOCK,
    check_assignment_limit,
    count_blocks,
    make_uniform_source,
    validate_seed,
)
from monro.allocation.trial_loop import TRIAL_LOOP_SIGNATURE, check_finite_probabilities
from monro.allocation.weighting import has_equal_weights
from monro.compiler import FLOATS, LANE_INDEX, ModuleBuilder, WorkerPool, draw_bits, lane_sum
from monro.errors import InputError
from monro.storage.schema import JsonObject
from monro.validation import validate_integer


class AnalysisOptions(TypedDict, total=False):
    """The keyword options of `analyse`, `analyse_table` and `Trial.analyse`.

    Attributes
    ----------
    test
        `"rerandomisation"` (default), `"sequential"`, `"score"` or `"wald"`. The first reruns the design, with its
        looks, on the observed sequence of outcomes. If no arm affects an outcome or its observation time, it holds its
        level under any rule and trend. The second is the large-sample test that the looks apply.
    level
        The significance level; None (default) gives that of the design. Intervals have the confidence level
        `1 - level`, or `1 - 2 * level` with one-sided tests.
    reruns
        The number of re-randomisations (default 99,999).
    seed
        The seed of the re-randomisations (default 1).
    threads
        The number of threads; None (default) uses every available core. The result does not depend on it.
    """

    test: str
    level: float | None
    reruns: int
    seed: int
    threads: int | None


@dataclass(frozen=True)
class Analysis(TextResult):
    """The analysis of one trial.

    Attributes
    ----------
    design
        The design of the trial.
    assigned
        Per arm, the number of patients.
    seen
        Per arm, the number of observed outcomes, or of events.
    estimates
        Per arm, the observed rate or mean; NaN if it has no outcome. For times, the Kaplan-Meier median.
    effects
        Per arm after the first, its adaptively weighted difference from the first, or its hazard ratio. Both are
        adjusted for the design's strata and covariates.
    intervals
        Per effect, the (low, high) limits. They allow for the adaptation, for a time trend and for the looks.
    test
        The name of the test.
    p_value
        The p-value for the hypothesis that all arms are equal, one-sided if the design is.
    mc_error
        The Monte Carlo standard error of `p_value`; 0 for a large-sample test.
    level
        The significance level.
    reruns
        The number of re-randomisations; 0 for a large-sample test.
    seed
        The seed of the re-randomisations.
    notes
        The limitations that apply to this analysis.
    adjusted_p_values
        Per arm after the first, the p-value against the control, adjusted for the other comparisons. None for a global
        test.
    looks
        The looks taken, with their statistics from the outcomes as they now stand.
    unadjusted_effects
        Per arm after the first, its observed rate or mean minus that of the first. Empty for times.
    unadjusted_intervals
        Their large-sample limits, which allow neither for the adaptation nor for a trend.
    """

    design: Design
    assigned: tuple[int, ...]
    seen: tuple[int, ...]
    estimates: tuple[float, ...]
    effects: tuple[float, ...]
    intervals: tuple[tuple[float, ...], ...]
    test: str
    p_value: float
    mc_error: float
    level: float
    reruns: int
    seed: int
    notes: tuple[str, ...]
    adjusted_p_values: tuple[float, ...] | None = None
    looks: tuple[LookResult, ...] = ()
    unadjusted_effects: tuple[float, ...] = ()
    unadjusted_intervals: tuple[tuple[float, ...], ...] = ()

    @property
    def reject(self) -> bool:
        """Whether `p_value` is at most `level`."""
        return self.p_value <= self.level * (1 + 1e-12)

    def to_dict(self) -> JsonObject:
        """Return the result as JSON data.

        Returns
        -------
        dict
            The output of `monro live analyse --json`.
        """
        return vars(self) | {
            "design": self.design.to_dict(),
            "reject": self.reject,
            "looks": [asdict(look) for look in self.looks],
        }

    def __str__(self) -> str:
        names = self.design.arm_names
        effects = [
            f"{x:.4g} ({low:.4g} to {high:.4g})" for x, (low, high) in zip(self.effects, self.intervals, strict=True)
        ]
        has_times, confidence = self.design.is_time_to_event, 100 - 100 * self.level * (3 - self.design.sided)
        header = ["Arm", "Assigned", "Events" if has_times else "Outcomes", self.design.parameter_name.capitalize()]
        rows = [[*header, f"{'Hazard ratio to' if has_times else 'Minus'} {names[0]} ({confidence:g}% interval)"]]
        for name, assigned_count, observed_count, estimate, effect in zip(
            names, self.assigned, self.seen, self.estimates, ["", *effects], strict=True
        ):
            rows.append([name, str(assigned_count), str(observed_count), f"{estimate:.4g}", effect])
        if self.adjusted_p_values and len(names) > 2:
            for row, cell in zip(rows, ["Adjusted p", "", *(f"{p:.3g}" for p in self.adjusted_p_values)], strict=True):
                row.append(cell)
        error = f" +- {self.mc_error:.1g} ({self.reruns:,} reruns, seed {self.seed})" if self.reruns else ""
        conclusion = "The arms differ" if self.reject else "No difference is shown"
        if self.design.sided == 1:
            conclusion = f"{'An arm is' if self.reject else 'No arm is shown to be'} better than {names[0]}"
        decision = f"{conclusion} at the {100 * self.level:g}% level."
        title = "log-rank" if has_times and self.test == "score" else TEST_TITLES[self.test]
        test_line = f"{title.capitalize()} test: p = {self.p_value:.3g}{error}. {decision}"
        notes = [f"Note: {note}" for note in self.notes]
        looks = [format_look_results(self.looks), ""] if self.looks and self.design.looks else []
        return "\n".join([f"Design: {self.design}", "", *looks, format_text_table(rows), "", test_line, *notes])


def analyse(
    design: Design,
    arms: Iterable[str | float],
    outcomes: Iterable[float | str | None],
    delays: Iterable[int] | int = 0,
    *,
    baseline: BaselineColumns | None = None,
    events: Iterable[bool | float | str] | None = None,
    entry_times: Iterable[float] | None = None,
    **options: Unpack[AnalysisOptions],
) -> Analysis:
    """Analyse a trial from its patients' arms and outcomes, in order of enrolment.

    Parameters
    ----------
    design
        The design that the trial used.
    arms
        Each patient's arm: its name, ignoring case, or its zero-based index.
    outcomes
        Each patient's outcome: 1 or `"success"`, 0 or `"failure"`, or a measurement. None or NaN is missing.
        For time-to-event outcomes, the time from entry to the event or to the last contact.
    delays
        The number of later patients who were enrolled before the outcome was observed: one for all, or one per patient.
    baseline
        By the name of each factor and covariate of `design`, each patient's level or number. It may be a data frame.
    events
        For time-to-event outcomes, whether each time ended with the event (1) or was censored (0).
    entry_times
        For time-to-event outcomes, each patient's time of enrolment. Only a design with looks needs them.
    **options
        `test`, `level`, `reruns`, `seed` and `threads`; see `AnalysisOptions`.

    Returns
    -------
    Analysis
        The estimates, intervals and p-value.

    Raises
    ------
    InputError
        If the lengths differ, a value is invalid, the assignments are impossible under `design`, or fewer than two arms
        have an outcome.
    """
    history = build_history_from_columns(design, arms, outcomes, delays, baseline, events, entry_times)
    return analyse_history(history, **options)


def _extract_constants(row: ExprRow) -> tuple[float, ...]:
    return tuple(expression.data for expression in row)


class _ArmSummary(NamedTuple):
    """The estimates of an `Analysis`, each effect as (value, low, high), and the large-sample test statistics."""

    estimates: tuple[float, ...]
    adjusted: Sequence[Sequence[float]]
    unadjusted: Sequence[Sequence[float]]
    test_statistics: Mapping[str, Sequence[float]]
    notes: list[str]


def _summarise_arms(history: TrialHistory, statistics: ArmStatistics, critical_values: Sequence[float]) -> _ArmSummary:
    design, notes = history.design, []
    adjusted: Sequence[Sequence[float]]
    tests: Mapping[str, Sequence[float]]
    if design.is_adjusted:
        adjusted, tests = history.compute_adjusted_results(critical_values)
    else:
        effects = estimate_effects(statistics, critical_values, history.compute_weighted_pairs())
        adjusted = [_extract_constants(effect) for effect in effects]
        tests = {
            x: _extract_constants(row) for x, row in compute_test_statistics(statistics, design.alternative).items()
        }
    if design.baseline.names:
        notes.append(f"The tests and the comparisons are adjusted for {', '.join(design.baseline.names)}.")
    if isinstance(history, EventHistory):
        if history.unreported_count:
            notes.append(
                f"Patients with no record are taken as event-free to the latest time: {history.unreported_count}."
            )
        if any(math.isnan(effect[0]) for effect in adjusted):
            notes.append("A hazard ratio has no finite estimate, as when an arm has no event. The test is still valid.")
        return _ArmSummary(history.estimate_medians(), np.exp(adjusted).tolist(), [], tests, notes)
    if not has_equal_weights(design):
        notes.append("The differences weight each outcome, to allow for the adaptive allocation and for a time trend.")
    if missing_count := history.enrolled_count - len(history.list_observed_indices()):
        notes.append(f"Patients with no outcome are left out: {missing_count}.")
    unadjusted = [_extract_constants(effect) for effect in estimate_effects(statistics, critical_values)]
    return _ArmSummary(_extract_constants(estimate_arm_means(statistics)), adjusted, unadjusted, tests, notes)


def analyse_history(
    history: TrialHistory,
    *,
    test: str = "rerandomisation",
    level: float | None = None,
    reruns: int = 99_999,
    seed: int = 1,
    threads: int | None = None,
) -> Analysis:
    """Analyse `history`. The keywords are those of `AnalysisOptions`."""
    design, statistics = apply_level(history.design, level), history.compute_statistics()
    enrolled_count = history.enrolled_count
    test, level = parse_test_name(test, design.is_monitored), design.level
    rerun_count, seed = validate_integer("The number of re-randomisations", reruns, 1), validate_seed(seed)
    assigned_counts = tuple(map(int, _extract_constants(statistics.assigned_counts)))
    observed_counts = tuple(map(int, _extract_constants(statistics.observed_counts)))
    if design.is_time_to_event:
        if not any(observed_counts) or np.count_nonzero(assigned_counts) < 2:
            raise InputError("There is nothing to compare yet: that needs patients on two arms, and an event.")
    elif np.count_nonzero(observed_counts) < 2:
        raise InputError("There is nothing to compare yet: fewer than two arms have an outcome.")

    notes, is_full, changed_looks = [], history.is_complete, history.list_changed_looks()
    has_ended = any(look.ends_trial for look in history.list_looks())
    looks = history.replay_looks(is_complete=is_full or len(history.due_counts) == 1)
    if len(history.due_counts) > 1 and not (is_full or has_ended):
        notes.append("The trial has not ended, so the test is the sequential one, over the looks taken so far.")
        test = "sequential"
    elif not (is_full or has_ended):
        progress = f"{enrolled_count} of {design.patients} are enrolled"
        if enrolled_count == design.patients:
            progress = "some patients' follow-up has ended"
        notes.append(f"Only {progress}. Repeated looks raise the type I error.")
    elif design.looks and not has_ended:
        notes.append(
            "The final look takes the unrecorded outcomes as missing. It is valid only if no more will arrive."
        )
    if changed_looks:
        notes.append(f"The corrected outcomes would change the decision of look {changed_looks[0]}, which is kept.")
        # The reruns would continue or stop where the trial did not, so they are no reference distribution for it.
        if test == "rerandomisation" and changed_looks[0] < len(history.due_counts):
            notes.append("The trial has thus left its stopping rule, so the test is the sequential one.")
            test = "sequential"

    critical_values = (
        list_critical_values(design, looks)
        if design.is_monitored
        else [compute_normal_critical_value(level)] * (design.arm_count - 1)
    )
    mc_error, p_values = 0.0, compute_adjusted_p_values(design, looks) if design.is_monitored else None
    summary = _summarise_arms(history, statistics, critical_values)
    if test == "rerandomisation":
        check_assignment_limit(rerun_count, enrolled_count)
        extreme_count = _count_extreme_reruns(history, history.compute_test_statistic(), rerun_count, seed, threads)
        p_value = (1 + extreme_count) / (1 + rerun_count)
        mc_error = math.sqrt(p_value * (1 - p_value) / rerun_count)
        if history.fixed_count and (design.looks or not has_equal_weights(design)):
            notes.append(
                f"The first {history.fixed_count} patients were assigned before the latest correction, and the reruns "
                "use the corrected outcomes throughout. So the test is approximate."
            )
        # A rerun tests only that all arms are equal. The comparisons of several arms must pass their own tests too.
        p_values = p_values and [max(p_value, p) if design.arm_count > 2 else p_value for p in p_values]
        has_rejection = any(look.has_rejection for look in looks)
        if design.looks and not changed_looks and has_rejection != (p_value <= level * (1 + 1e-12)):
            notes.append("The decisions at the looks differ from this test, which is exact; theirs is not.")
    else:
        if test != "sequential" or p_values is None:
            p_values = _compute_large_sample_p_values(design, summary.test_statistics[test])
            causes = "an adaptive rule, a time trend or looks" if design.looks else "an adaptive rule or a time trend"
            notes.append(f"The {TEST_TITLES[test]} test can far exceed its level under {causes}.")
        p_value, rerun_count = min(p_values), 0
    return Analysis(
        design=design,
        assigned=assigned_counts,
        seen=observed_counts,
        estimates=summary.estimates,
        effects=tuple(effect[0] for effect in summary.adjusted),
        intervals=tuple(tuple(effect[1:]) for effect in summary.adjusted),
        unadjusted_effects=tuple(effect[0] for effect in summary.unadjusted),
        unadjusted_intervals=tuple(tuple(effect[1:]) for effect in summary.unadjusted),
        test=test,
        p_value=p_value,
        mc_error=mc_error,
        level=level,
        reruns=rerun_count,
        seed=seed,
        notes=(*notes, *summary.notes),
        adjusted_p_values=tuple(p_values) if p_values and design.is_monitored else None,
        looks=tuple(looks),
    )


def _compute_large_sample_p_values(design: Design, values: Sequence[float]) -> list[float]:
    """Return a global chi-squared statistic's p-value, or those of the arms' z with Bonferroni's correction."""
    from scipy.special import chdtrc, ndtr

    if design.is_monitored:
        return [min(float(ndtr(-z)) * design.sided * len(values), 1.0) for z in values]
    return [float(chdtrc(design.arm_count - 1, values[0]))]


def _count_extreme_reruns(
    history: TrialHistory, observed_statistic: float, rerun_count: int, seed: int, thread_count: int | None
) -> int:
    """Return the number of re-randomisations whose statistic is at least `observed_statistic`."""
    design, module = history.design, ModuleBuilder(TRIALS_PER_BLOCK)
    patient_arrays = history.patient_arrays.copy_to_lanes(TRIALS_PER_BLOCK)
    f = module.add_function(
        "count", **TRIAL_LOOP_SIGNATURE, seed=int, start=int, stop=int, rerun_count=int, observed=float, out=FLOATS
    )
    factory = LoopFactory(f, design)
    with f.emit_for(f.scalars["start"], f.scalars["stop"]) as block_index:
        rerun_index = block_index * TRIALS_PER_BLOCK + LANE_INDEX
        uniform_source = make_uniform_source(draw_bits(1, f.scalars["seed"], rerun_index))
        monitor = Monitor(f, design, history.due_counts.tolist()) if design.is_monitored else None
        statistic, checksum = factory.emit_rerandomisation(uniform_source, monitor)
        is_extreme = is_as_extreme(statistic, f.scalars["observed"])
        f.buffers["out"][0] += lane_sum(is_extreme & (rerun_index < f.scalars["rerun_count"]))
        f.buffers["out"][1] += lane_sum(checksum)
    kernel = module.compile_kernels()["count"].bind_arguments(
        patient_count=history.enrolled_count,
        lookup_table=design.rule.build_lookup_table(design),
        seed=seed,
        rerun_count=rerun_count,
        observed=observed_statistic,
        **vars(patient_arrays),
    )
    partial_sums = []

    def run_blocks(start: int, stop: int) -> None:
        partial_sums.append(out := np.zeros(2))
        scratch = {name: np.empty_like(getattr(patient_arrays, name)) for name in ("arms", "nominal_probabilities")}
        kernel(start=start, stop=stop, out=out, workspace=factory.workspace.allocate_argument(), **scratch)

    with WorkerPool(thread_count) as workers:
        # The pool times one block first, and then keeps each call short enough to interrupt.
        workers.run_chunks(run_blocks, 1)
        workers.run_chunks(lambda start, stop: run_blocks(start + 1, stop + 1), count_blocks(rerun_count) - 1)
    extreme_count, checksum_total = np.sum(partial_sums, axis=0)
    check_finite_probabilities(design, checksum_total)
    return int(extreme_count)
