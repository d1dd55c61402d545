"""The stability of each step of a schedule at a stated drift."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monro.approximation.gains import Schedule
from monro.approximation.theory.linear import Array, Linear
from monro.approximation.theory.moments import compute_log_factors, get_max_steps, iterate_gain_blocks
from monro.validation import validate_integer

_MAX_LISTED_RANGES = 4


@dataclass(frozen=True)
class Review:
    """The result of `Schedule.review`. For Kesten's rule, step numbers refer to its base schedule.

    Attributes
    ----------
    steps
        The length of the run.
    overshooting
        The ranges of steps where gain x drift exceeds 1.
    amplifying
        The ranges of steps that add more noise than a full step to the noisy target. They differ from `overshooting`
        only if the drift has complex eigenvalues.
    unstable
        The ranges of steps that do not contract the error: gain x drift is 2 or more.
    memory
        1 / (last gain x slowest drift): approximately the number of recent steps that determine the estimate.
    peak
        The largest factor by which the initial error is multiplied along an eigenvector, at any step.
    total
        The sum of the gains.
    total_of_squares
        The sum of the squared gains.
    """

    steps: int
    overshooting: tuple[range, ...]
    amplifying: tuple[range, ...]
    unstable: tuple[range, ...]
    memory: float
    peak: float
    total: float
    total_of_squares: float

    def format_rows(self) -> list[tuple[str, str]]:
        """Format the review for a table.

        Returns
        -------
        list of (str, str)
            A label and a value per row.
        """
        memory_note = " (more than the run: its first steps still count)" if self.memory > 1.01 * self.steps else ""
        return [
            ("Steps that overshoot", _format_ranges(self.overshooting)),
            ("Steps that amplify noise", _format_ranges(self.amplifying)),
            ("Unstable steps", _format_ranges(self.unstable)),
            ("Peak of the starting error", f"x {self.peak:.4g}"),
            ("Effective memory", f"{self.memory:,.6g} steps{memory_note}"),
        ]

    def __str__(self) -> str:
        return "\n".join(f"{label}: {value}" for label, value in self.format_rows())


def review_schedule(schedule: Schedule, step_count: int, drift: ArrayLike) -> Review:
    """Implement `Schedule.review`."""
    problem, fixed = Linear(drift), schedule.get_fixed_schedule()
    step_count = validate_integer("steps", step_count, 1, get_max_steps(fixed, problem.dimension))
    eigenvalues = problem.eigenvalues
    overshooting: list[range] = []
    amplifying: list[range] = []
    unstable: list[range] = []
    log_retained, log_peak, gain_sum, square_sum = np.zeros((len(eigenvalues), 1)), 0.0, 0.0, 0.0
    gain_thresholds = [1 / eigenvalues.real.max(), 1 / np.abs(eigenvalues).max(), problem.gain_limit]
    edges = np.ones(1)
    with np.errstate(over="ignore"):
        for lengths, gains in iterate_gain_blocks(fixed, step_count, gain_thresholds):
            edges = edges[-1] + np.append(0, np.cumsum(lengths))
            _extend_ranges(overshooting, gains * eigenvalues.real.max() > 1, edges)
            _extend_ranges(amplifying, gains * np.abs(eigenvalues).max() > 1, edges)
            _extend_ranges(unstable, gains >= problem.gain_limit, edges)
            log_factors = compute_log_factors(np.outer(eigenvalues, gains))
            log_retained = log_retained[:, -1:] + np.cumsum(lengths * log_factors, axis=1)
            log_peak = max(log_peak, log_retained.max())
            gain_sum += float((lengths * gains).sum())
            square_sum += float((lengths * gains**2).sum())
        peak = float(np.exp(log_peak))
    contraction_rate = fixed(step_count) * problem.slowest_drift
    memory = 1 / contraction_rate if contraction_rate else math.inf
    return Review(
        step_count, tuple(overshooting), tuple(amplifying), tuple(unstable), memory, peak, gain_sum, square_sum
    )


def _extend_ranges(ranges: list[range], block_mask: NDArray[np.bool_], edges: Array) -> None:
    """Append the steps of the masked blocks, merging adjacent ranges. Block i is steps `edges[i]:edges[i + 1]`."""
    boundaries = edges[np.flatnonzero(np.diff(block_mask, prepend=False, append=False))].astype(np.int64)
    for start, stop in boundaries.reshape(-1, 2).tolist():
        ranges.append(range(ranges.pop().start if ranges and ranges[-1].stop == start else start, stop))


def _format_ranges(ranges: tuple[range, ...]) -> str:
    listed, omitted = ranges[:_MAX_LISTED_RANGES], ranges[_MAX_LISTED_RANGES:]
    parts = [f"{steps.start:,}" if len(steps) == 1 else f"{steps.start:,} to {steps[-1]:,}" for steps in listed]
    return ", ".join(parts) + (f" and {sum(map(len, omitted)):,} more" if omitted else "") or "none"
