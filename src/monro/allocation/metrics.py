"""The metrics of a design under one scenario, from exact evaluation or from simulation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from monro.allocation.display import TextResult
from monro.allocation.inference import TEST_TITLES
from monro.storage.schema import JsonObject

# Keyed as the result of `compute_measures`.
MeasureValues: TypeAlias = Mapping[str, NDArray[np.float64]]


@dataclass(frozen=True)
class TrialMetrics(TextResult):
    """Means and SDs over repeated trials, or the Monte Carlo standard errors of these.

    Attributes
    ----------
    share
        Per arm, the mean allocation proportion.
    share_sd
        Per arm, the SD of the allocation proportion.
    failures
        The mean number of failures, including missing outcomes. None for normal outcomes.
    failures_sd
        The SD of the number of failures. None for normal outcomes.
    mean_response
        The mean outcome over all patients, including missing outcomes. None for binary outcomes.
    mean_response_sd
        The SD of a trial's mean outcome. None for binary outcomes.
    reject
        By test name, the probability of rejecting the hypothesis that the arms are equal; or, if each arm is
        compared with the control, of rejecting for at least one arm.
    bias
        Per arm, the bias of the observed rate or mean, over the trials in which the arm has an outcome.
    effect_bias
        Per arm after the first, the bias of its estimated difference from the first, which is adaptively weighted.
    coverage
        Per arm after the first, the coverage probability of the interval for that difference.
    interval_width
        Per arm after the first, the mean width of that interval, over the trials in which it is finite.
    unadjusted_effect_bias
        As `effect_bias`, for the difference of the observed rates or means.
    unadjusted_coverage
        As `coverage`, for the interval that allows neither for the adaptation nor for a trend.
    unadjusted_interval_width
        As `interval_width`, for that interval.
    patients_mean
        The mean number of enrolled patients. This and the attributes below are None unless the design has looks, a
        one-sided test or comparisons with the control. They describe the sequential test.
    patients_sd
        The SD of the number of enrolled patients.
    stop_probability
        Per look, the probability that the trial ends there.
    stop_with_rejection
        Per look, the probability that the trial ends there and has rejected for at least one arm.
    reject_by_arm
        Per arm after the first, the probability of rejecting its null hypothesis.
    familywise_error
        The probability of rejecting at least one null hypothesis that is true throughout the scenario.
    dropped
        Per arm after the first, the probability that it is dropped for futility or is not selected.
    events_mean
        For time-to-event outcomes, the mean number of events. `patients_mean` is then given too, `bias` is empty, and
        the effects are logarithms of hazard ratios.
    duration_mean
        For time-to-event outcomes, the mean time from the first enrolment to the end of the trial.
    """

    share: tuple[float, ...]
    share_sd: tuple[float, ...]
    failures: float | None
    failures_sd: float | None
    mean_response: float | None
    mean_response_sd: float | None
    reject: dict[str, float]
    bias: tuple[float, ...]
    effect_bias: tuple[float, ...]
    coverage: tuple[float, ...]
    _: KW_ONLY
    interval_width: tuple[float, ...] | None = None
    unadjusted_effect_bias: tuple[float, ...] | None = None
    unadjusted_coverage: tuple[float, ...] | None = None
    unadjusted_interval_width: tuple[float, ...] | None = None
    patients_mean: float | None = None
    patients_sd: float | None = None
    stop_probability: tuple[float, ...] | None = None
    stop_with_rejection: tuple[float, ...] | None = None
    reject_by_arm: tuple[float, ...] | None = None
    familywise_error: float | None = None
    dropped: tuple[float, ...] | None = None
    events_mean: float | None = None
    duration_mean: float | None = None

    def to_dict(self) -> JsonObject:
        """Return the result as JSON data.

        Returns
        -------
        dict
            The values under the keys of `monro trial --json`.
        """
        return {field.name: getattr(self, field.name) for field in fields(TrialMetrics)}


@dataclass(frozen=True)
class EvaluatedMetrics(TrialMetrics):
    """`TrialMetrics` with their Monte Carlo errors.

    Attributes
    ----------
    mc_error
        The Monte Carlo standard error of each metric; 0 for an exact value.
    """

    mc_error: TrialMetrics

    def to_dict(self) -> JsonObject:
        return super().to_dict() | {"mc_error": self.mc_error.to_dict()}


def build_metrics(
    is_binary: bool, measure_lengths: Mapping[str, int], summary: NDArray[np.float64]
) -> EvaluatedMetrics:
    """Build the metrics from `summary` (4, measure entries): means, SDs, and the standard errors of these two."""
    boundaries = np.cumsum(list(measure_lengths.values()))[:-1]
    means, sds, mean_errors, sd_errors = (
        dict(zip(measure_lengths, np.split(row, boundaries), strict=True)) for row in summary
    )
    return EvaluatedMetrics(
        **vars(_collect_metrics(is_binary, means, sds)), mc_error=_collect_metrics(is_binary, mean_errors, sd_errors)
    )


def _collect_metrics(is_binary: bool, means: MeasureValues, sds: MeasureValues) -> TrialMetrics:
    response_mean, response_sd = float(means["response"][0]), float(sds["response"][0])
    has_times = "duration" in means

    def get_mean_row(name: str) -> tuple[float, ...] | None:
        return tuple(means[name].tolist()) if name in means else None

    return TrialMetrics(
        share=tuple(means["proportion"].tolist()),
        share_sd=tuple(sds["proportion"].tolist()),
        failures=response_mean if is_binary else None,
        failures_sd=response_sd if is_binary else None,
        mean_response=None if is_binary or has_times else response_mean,
        mean_response_sd=None if is_binary or has_times else response_sd,
        reject={test: float(means[test][0]) for test in TEST_TITLES if test in means},
        bias=tuple(means["bias"].tolist()),
        effect_bias=tuple(means["effect_bias"].tolist()),
        coverage=tuple(means["coverage"].tolist()),
        interval_width=get_mean_row("interval_width"),
        unadjusted_effect_bias=get_mean_row("unadjusted_effect_bias"),
        unadjusted_coverage=get_mean_row("unadjusted_coverage"),
        unadjusted_interval_width=get_mean_row("unadjusted_interval_width"),
        patients_mean=float(means["patients"][0]) if "patients" in means else None,
        patients_sd=float(sds["patients"][0]) if "patients" in means else None,
        stop_probability=get_mean_row("stop_probability"),
        stop_with_rejection=get_mean_row("stop_with_rejection"),
        reject_by_arm=get_mean_row("reject_by_arm"),
        familywise_error=float(means["familywise_error"][0]) if "familywise_error" in means else None,
        dropped=get_mean_row("dropped"),
        events_mean=response_mean if has_times else None,
        duration_mean=float(means["duration"][0]) if has_times else None,
    )
