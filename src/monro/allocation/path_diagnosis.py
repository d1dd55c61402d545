"""Checks of an observed allocation path against the paths that its design should give."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from typing import TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monro.allocation.design import Design
from monro.allocation.display import TextResult, format_decimals, format_warnings
from monro.allocation.history import TrialHistory
from monro.allocation.path_reference import PathBatch, extract_observed_path, iterate_reference_paths
from monro.allocation.path_statistics import ROUNDING_TOLERANCE, PathMeasurer, PathValues, estimate_parameters
from monro.allocation.patient_columns import build_history_from_columns
from monro.allocation.simulation import validate_seed
from monro.allocation.step_size import StepSize
from monro.errors import InputError
from monro.storage.schema import JsonObject
from monro.validation import validate_integer, validate_real

_QUESTIONS = {
    "target": "Is the target stable?",
    "rate": "Is the error falling at the promised rate?",
    "steps": "Are the late steps small enough?",
}
# Logged probabilities that were rounded to two decimals differ from the exact ones by less than this.
_LOGGED_PROBABILITY_TOLERANCE = 0.0051
_MAX_RUN_COUNT = 100_000


class DiagnosisOptions(TypedDict, total=False):
    """The keyword options of `diagnose_path`, `diagnose_table` and `Trial.diagnose`.

    Attributes
    ----------
    false_alarm_rate
        The probability that any check fails when nothing is wrong (default 0.05). Each of the three gets a third.
    runs
        The number of simulated reference paths (default 999).
    seed
        The seed of the reference paths (default 1).
    """

    false_alarm_rate: float
    runs: int
    seed: int


@dataclass(frozen=True)
class PathCheck:
    """One check of an allocation path.

    Attributes
    ----------
    passed
        Whether the check found no fault.
    p_value
        The fraction of the paths, reference and observed, that are at least as extreme as the observed one.
    finding
        The measured values, as text.
    """

    passed: bool
    p_value: float
    finding: str


@dataclass(frozen=True, eq=False)
class PathCurve:
    """A root-mean-square quantity along the observed path and along the reference paths.

    Attributes
    ----------
    patients
        The number of enrolled patients at each point.
    observed
        The value on the observed path.
    expected
        The root mean square over the reference paths.
    upper
        The 95% quantile over the reference paths.
    """

    patients: NDArray[np.int64]
    observed: NDArray[np.float64]
    expected: NDArray[np.float64]
    upper: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class PathDiagnosis(TextResult):
    """The diagnosis of one trial's allocation path.

    Attributes
    ----------
    design
        The design of the trial.
    checks
        The checks `"target"`, `"rate"` and `"steps"`.
    target
        Per arm, the target at the final estimates. If the theory has none, the reference paths' mean final share.
    shares
        The allocation proportions after each patient, (patients, arms).
    errors
        The distance of the shares from `target`.
    steps
        The change in the allocation probabilities from one patient to the next, in windows that end at each point.
    runs
        The number of reference paths.
    seed
        The seed of the reference paths.
    warnings
        The theory's warnings at the estimates, and other findings.
    """

    design: Design
    checks: dict[str, PathCheck]
    target: tuple[float, ...]
    shares: NDArray[np.float64]
    errors: PathCurve
    steps: PathCurve
    runs: int
    seed: int
    warnings: tuple[str, ...]

    @property
    def passed(self) -> bool:
        """Whether every check passed."""
        return all(check.passed for check in self.checks.values())

    def to_dict(self) -> JsonObject:
        """Return the result as JSON data.

        Returns
        -------
        dict
            The output of `monro live diagnose --json`.
        """
        curves = {"errors": self.errors, "steps": self.steps}
        return {
            "design": self.design.to_dict(),
            "patients": len(self.shares),
            "share": self.shares[-1].tolist(),
            "checks": {name: asdict(check) for name, check in self.checks.items()},
            **{name: {key: row.tolist() for key, row in vars(curve).items()} for name, curve in curves.items()},
            **{name: getattr(self, name) for name in ("passed", "target", "runs", "seed", "warnings")},
        }

    def __str__(self) -> str:
        header = (
            f"Design: {self.design}\nShares of {', '.join(self.design.arm_names)} after {len(self.shares):,} patients: "
            f"{format_decimals(self.shares[-1], 3)}. Target: {format_decimals(self.target, 3)}.\n"
            f"Reference: {self.runs:,} paths of the design with constant outcome distributions, seed {self.seed}"
        )
        answers = [
            f"{_QUESTIONS[name]} {'No fault found' if check.passed else 'NO'} (p = {check.p_value:.2g}).\n"
            f"  {check.finding}"
            for name, check in self.checks.items()
        ]
        return "\n".join([header, "", *answers, *format_warnings(self.warnings)])


def diagnose_path(
    design: Design,
    arms: Iterable[str | float],
    outcomes: Iterable[float | str | None],
    delays: Iterable[int] | int = 0,
    probabilities: ArrayLike | None = None,
    **options: Unpack[DiagnosisOptions],
) -> PathDiagnosis:
    """Check whether a trial's target is stable, its error falls at the promised rate and its late steps are small.

    Parameters
    ----------
    design
        The design that the trial was meant to use.
    arms
        Each patient's arm, in order of enrolment, as for `analyse`.
    outcomes
        Each patient's outcome, as for `analyse`.
    delays
        The number of later patients who were enrolled before the outcome was observed: one for all, or one per patient.
    probabilities
        The allocation probabilities that the trial logged, (patients, arms); the first arm's may be omitted. None
        computes them from `design`.
    **options
        `false_alarm_rate`, `runs` and `seed`; see `DiagnosisOptions`.

    Returns
    -------
    PathDiagnosis
        The three checks, and the curves that they summarise.

    Raises
    ------
    InputError
        If there are fewer than 20 patients after the burn-in, an arm has too few outcomes for an estimate,
        `probabilities` is invalid, `design` has strata or time-to-event outcomes, or for the reasons of `analyse`.
    """
    history = build_history_from_columns(require_single_path(design), arms, outcomes, delays)
    logged = None if probabilities is None else validate_logged_probabilities(history, probabilities, lambda *_: "")
    return diagnose_history(history, logged, **options)


def require_single_path(design: Design) -> Design:
    if design.is_time_to_event:
        raise InputError("A time-to-event trial does not adapt its allocation to outcomes, so it has no path to check.")
    if design.strata:
        raise InputError(
            "A stratified trial has a separate path in each stratum. Diagnose one stratum's patients at a time, with "
            "diagnose_path or monro diagnose-trial and the design without its strata."
        )
    return design


def validate_logged_probabilities(
    history: TrialHistory, probabilities: ArrayLike, format_location: Callable[[int, int], str]
) -> NDArray[np.float64]:
    """Return `probabilities` as (patients, arms). `format_location(patient, column)` is the prefix of an error."""
    patient_count, arm_count = history.enrolled_count, history.design.arm_count
    try:
        values = np.array(probabilities, float)
    except (TypeError, ValueError):
        values = np.zeros(0)
    values = values[:, None] if values.ndim == 1 else values
    if values.shape not in ((patient_count, arm_count - 1), (patient_count, arm_count)):
        raise InputError(
            f"The probabilities must be numbers in {patient_count} rows, one per patient, with a column for each of "
            f"the {arm_count} arms or for each arm after the first."
        )
    completed = values if values.shape[1] == arm_count else np.column_stack([1 - values.sum(axis=1), values])
    tolerance = arm_count * _LOGGED_PROBABILITY_TOLERANCE
    is_invalid = ~((values >= 0) & (values <= 1))
    is_invalid[:, -1] |= (abs(completed.sum(axis=1) - 1) > tolerance) | (completed[:, 0] < -tolerance)
    if is_invalid.any():
        index, column = map(int, np.argwhere(is_invalid)[0])
        raise InputError(
            f"{format_location(index, column)}Patient {index + 1} has the probabilities "
            f"{', '.join(f'{value:g}' for value in values[index])}. Each must be between 0 and 1 (70% is 0.7), and "
            "those of all arms must sum to 1."
        )
    return completed


def _make_check(statistics: NDArray[np.float64], level: float, finding: str) -> PathCheck:
    """`statistics` has the observed value first. A large value is extreme."""
    p_value = float(np.mean(statistics >= statistics[0] - ROUNDING_TOLERANCE))
    return PathCheck(p_value > level * (1 + 1e-12), p_value, finding)


def _make_curve(patient_counts: NDArray[np.int64], squares: NDArray[np.float64]) -> PathCurve:
    """`squares` is (points, paths), with the observed path first."""
    rows = squares[:, 0], squares[:, 1:].mean(axis=1), np.quantile(squares[:, 1:], 0.95, axis=1)
    return PathCurve(patient_counts, *np.sqrt(rows))


def _check_target(measurer: PathMeasurer, observed: PathBatch, changes: NDArray[np.float64], level: float) -> PathCheck:
    design, split = measurer.design, int(measurer.splits[changes[:, 0].argmax()])
    if measurer.has_constant_target:
        return PathCheck(True, 1.0, "The target does not depend on the outcomes near their estimates.")
    quantity = "target" if measurer.has_smooth_target else f"difference from {design.arm_names[0]}"
    texts = []
    for patients in (slice(split), slice(split, None)):
        arm_outcomes, values = observed.list_arm_outcomes(patients), None
        if all(outcomes.size and (design.is_binary or np.ptp(outcomes)) for outcomes in arm_outcomes):
            parameters = estimate_parameters(design, arm_outcomes)
            differences = parameters[0, 1:] - parameters[0, 0]
            values = measurer.compute_theory(parameters).target if measurer.has_smooth_target else differences
        texts.append("unknown" if values is None else ", ".join(f"{value:.3g}" for value in values))
    finding = (
        f"The estimated {quantity} is {texts[0]} from patients 1 to {split:,}, and {texts[1]} from the later ones."
    )
    return _make_check(changes.max(axis=0), level, finding)


def _check_rate(measurer: PathMeasurer, squared_errors: NDArray[np.float64], level: float) -> PathCheck:
    checkpoints, exponent = measurer.checkpoints, measurer.theory.rate.exponent
    is_late = checkpoints >= checkpoints[-1] / 2
    late_squares = squared_errors[is_late]
    scales = np.maximum(late_squares.mean(axis=1, keepdims=True), ROUNDING_TOLERANCE**2)
    finding = (
        f"From patient {checkpoints[is_late][0]:,} the shares are {np.sqrt(late_squares[:, 0].mean()):.2g} from the "
        f"target (root mean square), and {np.sqrt(late_squares[:, 1:].mean()):.2g} is expected."
    )
    if exponent and measurer.theory.target is not None:
        finding += f" The promised rate is n^-{exponent / 2:.2g}."
    return _make_check((late_squares / scales).mean(axis=0), level, finding)


def _check_steps(measurer: PathMeasurer, squared_steps: NDArray[np.float64], level: float) -> PathCheck:
    rule, window_count = measurer.design.rule, len(squared_steps) // 4
    first, last = (np.sqrt(rows.mean(axis=0)) for rows in (squared_steps[:window_count], squared_steps[-window_count:]))
    finding = (
        f"In the last quarter the probabilities change by {last[0]:.2g} per patient (root mean square), and "
        f"{np.sqrt(np.mean(last[1:] ** 2)):.2g} is expected. In the first they change by {first[0]:.2g}."
    )
    check = _make_check(last, level, finding)
    if isinstance(rule, StepSize) and rule.gain.vanishes is False:
        reason = f"The gain {rule.gain} does not tend to 0, so the probabilities never converge."
        return replace(check, passed=False, finding=f"{reason} {finding}")
    return check


def diagnose_history(
    history: TrialHistory,
    logged_probabilities: NDArray[np.float64] | None = None,
    *,
    false_alarm_rate: float = 0.05,
    runs: int = 999,
    seed: int = 1,
) -> PathDiagnosis:
    """Diagnose `history`. The keywords are those of `DiagnosisOptions`."""
    level = validate_real("The false-alarm rate", false_alarm_rate, at_least=1e-4, below=0.5) / len(_QUESTIONS)
    min_run_count = int(np.ceil(1 / level - 1 - 1e-9))
    run_count, seed = validate_integer("The number of runs", runs, min_run_count, _MAX_RUN_COUNT), validate_seed(seed)
    design, observed = require_single_path(history.design), extract_observed_path(history)
    measurer, patient_count = PathMeasurer(replace(design, looks=None), observed), len(observed.arms)
    warnings = list(measurer.theory.warnings)
    if patient_count < history.enrolled_count:
        warnings.append(f"Only the first {patient_count:,} patients are diagnosed, since a look then closed an arm.")
    if logged_probabilities is not None:
        logged = logged_probabilities[:patient_count].T[:, :, None]
        differences = np.abs(logged - observed.probabilities).max(axis=(0, 2))
        if (indices := np.flatnonzero(differences > _LOGGED_PROBABILITY_TOLERANCE)).size:
            warnings.append(
                f"The logged probabilities differ from those that the design gives with these delays, first at patient "
                f"{indices[0] + 1:,} and by up to {differences.max():.2g}."
            )
        # Rounding in the log is not a step.
        is_rounded = differences[:, None] <= _LOGGED_PROBABILITY_TOLERANCE
        observed = replace(observed, probabilities=np.where(is_rounded, observed.probabilities, logged))
    batches = [measurer.measure_paths(observed)]
    batches += map(measurer.measure_paths, iterate_reference_paths(history, observed, run_count, seed))
    values = PathValues(*(np.concatenate(arrays, axis=-1) for arrays in zip(*batches, strict=True)))
    target = values.shares[:, -1, 1:].mean(axis=1) if measurer.theory.target is None else measurer.theory.target
    # Each path is compared with the target at its own estimates, as the observed one is.
    own_targets = target[:, None] + values.target_shifts - values.target_shifts[:, :1]
    squared_errors = ((values.shares - own_targets[:, None]) ** 2).mean(axis=0)
    return PathDiagnosis(
        design=design,
        checks={
            "target": _check_target(measurer, observed, values.changes, level),
            "rate": _check_rate(measurer, squared_errors, level),
            "steps": _check_steps(measurer, values.squared_steps, level),
        },
        target=tuple(target.tolist()),
        shares=observed.arm_indicators[:, :, 0].cumsum(axis=1).T / np.arange(1, patient_count + 1)[:, None],
        errors=_make_curve(measurer.checkpoints, squared_errors),
        steps=_make_curve(measurer.window_edges[1:], values.squared_steps),
        runs=run_count,
        seed=seed,
        warnings=tuple(warnings),
    )
