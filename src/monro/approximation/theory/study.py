"""Replicated simulation of a schedule, one run per SIMD lane, compared with the exact moments."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monro.approximation.gains import Schedule, update_kesten_index
from monro.approximation.schedules import ScheduleLike, convert_to_schedule
from monro.approximation.theory.linear import Array, Linear, validate_start_error
from monro.approximation.theory.moments import compute_checkpoint_moments, iterate_gain_chunks
from monro.approximation.theory.rates import Rate, Regime, averaged_covariance, limiting_rate
from monro.errors import InputError
from monro.validation import validate_integer

if TYPE_CHECKING:
    from monro.compiler import Expr, Kernel, Value

_MAX_STEPS, _MAX_RUNS, _MAX_DIMENSION = 10**8, 10**6, 32
_CHECKPOINTS_PER_DECADE = 8
_STORED_PATH_COUNT = 8
# The rows of a run's state, each of length `dimension`. The last row uses only its first element.
_STATE_ROW_COUNT = 4
_ERROR, _ERROR_SUM, _PREVIOUS_DIRECTION, _GAIN_INDEX = range(_STATE_ROW_COUNT)


@dataclass(frozen=True, eq=False)
class Study:
    """The error of many simulated runs, with the theoretical values.

    Attributes
    ----------
    schedule
        The gain schedule.
    averaged
        Whether the errors are those of the mean of all iterates so far.
    steps
        The step numbers at which the error was recorded.
    error
        The root-mean-square error over the runs, at `steps`.
    mc_error
        The Monte Carlo standard error of `error`.
    exact
        The exact root-mean-square error at `steps`; None for an adaptive schedule.
    rate
        The asymptotic rate.
    slope
        The least-squares slope of log `error` against log n over the last nine tenths of the run.
    slope_interval
        The 95% confidence interval of `slope`.
    exact_slope
        The same slope for `exact`.
    final
        The last error of every run: shape (runs,), with a last axis of coordinates for a vector problem.
    paths
        The errors of the first eight runs at `steps`, with the same last axis.
    """

    schedule: Schedule
    averaged: bool
    steps: NDArray[np.int64]
    error: Array
    mc_error: Array
    exact: Array | None
    rate: Rate
    slope: float
    slope_interval: tuple[float, float]
    exact_slope: float | None
    final: Array
    paths: Array

    def __str__(self) -> str:
        low, high = self.slope_interval
        exact_error = "" if self.exact is None else f"; exact {self.exact[-1]:.4g}"
        exact_slope = "" if self.exact_slope is None else f"; exact {self.exact_slope:.3f}"
        limit_slope = "" if self.rate.exponent is None else f"; in the limit {0 - self.rate.exponent / 2:.3f}"
        return (
            f"{len(self.final):,} runs of {self.schedule}{', averaged' if self.averaged else ''}\n"
            f"Error at step {self.steps[-1]:,}: {self.error[-1]:.4g} +- {self.mc_error[-1]:.2g}{exact_error}\n"
            f"Slope: {self.slope:.3f} (95% interval {low:.3f} to {high:.3f}){exact_slope}{limit_slope}"
        )


class ErrorCurve(TypedDict):
    """The attributes of a `Study` that are computed from the squared errors."""

    steps: NDArray[np.int64]
    error: Array
    mc_error: Array
    exact: Array | None
    slope: float
    slope_interval: tuple[float, float]
    exact_slope: float | None


def replicate(
    schedule: ScheduleLike,
    problem: Linear,
    steps: int,
    runs: int = 1000,
    *,
    start_error: ArrayLike = 0.0,
    average: bool = False,
    seed: int = 0,
) -> Study:
    """Simulate independent runs of a schedule on a linear problem with normal noise.

    Parameters
    ----------
    schedule
        The gain schedule, which may be adaptive.
    problem
        The drift and the noise, with at most 32 coordinates.
    steps
        The length of a run, from 10 to 1e8.
    runs
        The number of runs, from 10 to 1e6.
    start_error
        The initial estimate minus the root: one number, or one per coordinate.
    average
        Whether to report the error of the mean of all iterates so far, instead of that of the last iterate.
    seed
        The random seed. A run depends only on the seed and its index.

    Returns
    -------
    Study
        The simulated and exact errors, and their slopes on log axes.

    Raises
    ------
    InputError
        If an argument is out of range or the runs diverge.
    """
    schedule, initial_error = convert_to_schedule(schedule), validate_start_error(problem, start_error)
    steps, runs = validate_integer("steps", steps, 10, _MAX_STEPS), validate_integer("runs", runs, 10, _MAX_RUNS)
    validate_integer("The number of coordinates", problem.dimension, 1, _MAX_DIMENSION)
    is_averaged, checkpoint_count = bool(average), 1 + math.ceil(_CHECKPOINTS_PER_DECADE * math.log10(steps))
    checkpoints = np.unique(np.geomspace(1, steps, checkpoint_count).round().astype(np.int64))
    squared_errors, paths, final_errors = _simulate_runs(
        schedule, problem, checkpoints.tolist(), runs, initial_error, is_averaged, seed
    )

    exact_errors = None
    if not schedule.adaptive:
        all_moments = compute_checkpoint_moments(schedule, problem, checkpoints.tolist(), initial_error, is_averaged)
        exact_errors = np.array([moments.error for moments in all_moments])
    if problem.scalar:
        final_errors, paths = final_errors[..., 0], paths[..., 0]
    curve = compute_error_curve(checkpoints, squared_errors, exact_errors, checkpoints >= steps // 10)
    rate = _compute_averaged_rate(schedule, problem) if is_averaged else limiting_rate(schedule, problem)
    return Study(schedule, is_averaged, rate=rate, final=final_errors, paths=paths, **curve)


def compute_error_curve(
    checkpoints: NDArray[np.int64], squared_errors: Array, exact_errors: Array | None, fit_mask: NDArray[np.bool_]
) -> ErrorCurve:
    """Summarise `squared_errors` (checkpoints, runs), overwriting it. Slopes use the checkpoints in `fit_mask`."""
    sqrt_run_count, mean_square = math.sqrt(squared_errors.shape[1]), squared_errors.mean(axis=1)
    error, log_steps = np.sqrt(mean_square), np.log(checkpoints[fit_mask])
    centred = log_steps - log_steps.mean()
    # An error of exactly zero, or a single checkpoint, gives a NaN slope.
    with np.errstate(divide="ignore", invalid="ignore"):
        weights = centred / (centred @ centred)
        squared_errors /= mean_square[:, None]
        slope = float(weights @ np.log(np.where(error > 0, error, np.nan)[fit_mask]))
        exact_slope = None if exact_errors is None else float(weights @ np.log(exact_errors[fit_mask]))
    # The checkpoints are correlated, so the interval uses each run's influence on the slope and not the residuals.
    half_width = 1.96 * float((weights @ squared_errors[fit_mask] / 2).std(ddof=1)) / sqrt_run_count
    return {
        "steps": checkpoints,
        "error": error,
        "mc_error": np.nan_to_num(error * squared_errors.std(axis=1, ddof=1) / (2 * sqrt_run_count)),
        "exact": exact_errors,
        "slope": slope,
        "slope_interval": (slope - half_width, slope + half_width),
        "exact_slope": exact_slope,
    }


def _compute_averaged_rate(schedule: Schedule, problem: Linear) -> Rate:
    rate = limiting_rate(schedule, problem)
    if rate.regime in (Regime.SLOW_DECAY, Regime.CONSTANT):
        return Rate(rate.regime, 1.0, averaged_covariance(problem))
    return Rate(rate.regime, rate.exponent)


def _simulate_runs(
    schedule: Schedule,
    problem: Linear,
    checkpoints: list[int],
    run_count: int,
    initial_error: Array,
    is_averaged: bool,
    seed: int,
) -> tuple[Array, Array, Array]:
    """Return squared errors (checkpoints, runs), paths (8, checkpoints, dimension), final errors (runs, dimension)."""
    from monro.compiler import LANE_COUNT

    block_count, dimension = -(-run_count // LANE_COUNT), problem.dimension
    state = np.zeros((block_count, _STATE_ROW_COUNT, dimension, LANE_COUNT))
    state[:, _ERROR] = initial_error[:, None]
    variances, eigenvectors = np.linalg.eigh(problem.covariance)
    advance_runs = _compile_step_kernel(dimension, schedule.adaptive).bind_arguments(
        state=state,
        block_count=block_count,
        seed=validate_integer("seed", seed, 0, 2**62),
        warm_up_steps=schedule.warm_up_steps,
        drift=np.ascontiguousarray(problem.drift),
        noise_factor=np.ascontiguousarray(eigenvectors * np.sqrt(variances.clip(0))),
    )
    base_gains = schedule.get_fixed_schedule().compute_gains(checkpoints[-1]) if schedule.adaptive else None

    squared_errors = np.empty((len(checkpoints), run_count))
    paths = np.empty((_STORED_PATH_COUNT, len(checkpoints), dimension))
    for row, (after_step, last_step) in enumerate(zip([0, *checkpoints], checkpoints, strict=False)):
        if base_gains is not None:
            advance_runs(gains=base_gains, after_step=after_step, step_count=last_step - after_step)
        else:
            for first_step, gains in iterate_gain_chunks(schedule, after_step, last_step):
                advance_runs(gains=gains, after_step=first_step - 1, step_count=len(gains))
        block_errors = state[:, _ERROR_SUM] / last_step if is_averaged else state[:, _ERROR]
        errors = block_errors.mT.reshape(-1, dimension)[:run_count]
        if not np.all(np.abs(errors) < 1e140):
            raise InputError(
                f"The runs diverged by step {last_step}: gains of {problem.gain_limit:.4g} or more are unstable at "
                "this drift. Lower the gain's scale or raise its offset."
            )
        squared_errors[row], paths[:, row] = np.square(errors).sum(axis=1), errors[:_STORED_PATH_COUNT]
    return squared_errors, paths, errors


@cache
def _compile_step_kernel(dimension: int, is_adaptive: bool) -> Kernel:
    """Compile a kernel that advances every run by `step_count` steps.

    Its `gains` are all the gains of the base schedule if `is_adaptive`, and only those of these steps otherwise.
    """
    from monro.compiler import FLOATS, LANE_INDEX, ModuleBuilder, convert_to_expr, draw_bits, draw_normal, where

    module = ModuleBuilder(inline_math=dimension == 1)
    kernel = module.add_function(
        "advance_runs",
        state=FLOATS,
        gains=FLOATS,
        drift=FLOATS,
        noise_factor=FLOATS,
        block_count=int,
        seed=int,
        warm_up_steps=int,
        after_step=int,
        step_count=int,
    )
    coordinates = range(dimension)

    def apply_matrix(name: str, vector: list[Expr]) -> list[Value]:
        return [sum(kernel.buffers[name][i * dimension + j] * vector[j] for j in coordinates) for i in coordinates]

    with kernel.emit_for(kernel.scalars["block_count"]) as block:
        block_state = kernel.buffers["state"].lanes + block * (_STATE_ROW_COUNT * dimension)
        used_indices = range(_GAIN_INDEX * dimension + 1 if is_adaptive else _PREVIOUS_DIRECTION * dimension)
        variables = [kernel.create_variable(block_state[i]) for i in used_indices]
        error, error_sum, previous_direction, gain_index = (
            variables[row * dimension : (row + 1) * dimension] for row in range(_STATE_ROW_COUNT)
        )
        run_key = kernel.emit_value(draw_bits(0, kernel.scalars["seed"], block * module.lane_count + LANE_INDEX))
        with kernel.emit_for(kernel.scalars["step_count"]) as offset:
            step = kernel.scalars["after_step"] + offset
            normal_draws = [draw_normal(draw_bits(run_key, step * dimension + i)) for i in coordinates]
            noise = apply_matrix("noise_factor", normal_draws)
            contraction = apply_matrix("drift", [error[i].get() for i in coordinates])
            direction = [noise[i] - contraction[i] for i in coordinates]
            gain = kernel.buffers["gains"][convert_to_expr(gain_index[0].get(), "int") if is_adaptive else offset]
            for i in coordinates:
                error[i].add(gain * direction[i])
                error_sum[i].add(error[i].get())
            if is_adaptive:
                is_warming_up = step < kernel.scalars["warm_up_steps"]
                inner_product = sum(previous_direction[i].get() * direction[i] for i in coordinates)
                gain_index[0].set(update_kesten_index(gain_index[0].get(), inner_product, is_warming_up))
                for i in coordinates:
                    previous_direction[i].set(where(is_warming_up, 0.0, direction[i]))
        for i in used_indices:
            block_state[i] = variables[i].get()
    return module.compile_kernels()["advance_runs"]
