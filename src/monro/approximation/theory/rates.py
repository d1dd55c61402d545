"""Asymptotic convergence rates, and the stationary error under a constant gain."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import ArrayLike

from monro.approximation.gains import Schedule
from monro.approximation.schedules import Constant, Power, ScheduleLike, convert_to_schedule
from monro.approximation.theory.linear import Array, FloatOrArray, Linear, unpack_scalar
from monro.approximation.theory.moments import exact_moments
from monro.errors import InputError
from monro.validation import validate_integer, validate_positive, validate_real

# Eigenvalues closer than this count as equal, since a repeated eigenvalue is computed to only half the digits.
_EIGENVALUE_TOLERANCE = 1e-7


class Regime(StrEnum):
    """The asymptotic behaviour of a run, where g is the gain's exponent and c its scale times the slowest drift.

    Attributes
    ----------
    SLOW_DECAY
        g < 1: the variance decays as n^-g.
    ROOT_N
        g = 1 and c > 1/2: the variance decays as 1/n.
    CRITICAL
        g = 1 and c = 1/2: the variance decays as ln(n)/n.
    WEAK
        g = 1 and c < 1/2: the variance decays as n^-2c.
    CONSTANT
        A stable constant gain: the variance tends to a positive limit.
    UNSTABLE
        A constant gain under which the error grows without limit.
    STALLS
        The gains have a finite sum.
    UNKNOWN
        The schedule is a custom function.
    """

    SLOW_DECAY = "g < 1"
    ROOT_N = "g = 1, c > 1/2"
    CRITICAL = "g = 1, c = 1/2"
    WEAK = "g = 1, c < 1/2"
    CONSTANT = "constant"
    UNSTABLE = "unstable"
    STALLS = "stalls"
    UNKNOWN = "unknown"


_REGIME_DESCRIPTIONS = {
    Regime.SLOW_DECAY: "the initial error decays quickly, and averaging the iterates gives the optimal rate, 1/n",
    Regime.ROOT_N: "the optimal rate, with the smallest constant at c = 1",
    Regime.CRITICAL: "slower than the optimal rate by a factor ln(n); raise the scale",
    Regime.WEAK: "the initial error decays no faster than the noise; raise the scale",
    Regime.CONSTANT: "the error converges to a noise floor",
    Regime.UNSTABLE: "gain x drift is too large, and the error grows without limit",
    Regime.STALLS: "the gains have a finite sum, so the error stops decreasing",
    Regime.UNKNOWN: "no limit can be derived from a function's values",
}


@dataclass(frozen=True)
class Rate:
    """The asymptotic covariance of the error: `covariance * n ** -exponent`, times ln(n) in the critical regime.

    Attributes
    ----------
    regime
        The kind of asymptotic behaviour.
    exponent
        The decay exponent of the variance; None in the unstable and unknown regimes.
    covariance
        The constant factor. It is None if the run stalls or is unstable, if c <= 1/2 and the drift is not
        diagonalisable, or if c < 1/2 and either the slowest eigenvalue is complex or the gains are adaptive.
    """

    regime: Regime
    exponent: float | None = None
    covariance: FloatOrArray | None = None

    def variance_at(self, steps: ArrayLike) -> FloatOrArray:
        """Evaluate the asymptotic variance, summed over coordinates.

        Parameters
        ----------
        steps
            A step number or an array of them.

        Returns
        -------
        float or array
            The variance, with the shape of `steps`.

        Raises
        ------
        InputError
            If `covariance` is None.
        """
        if self.covariance is None or self.exponent is None:
            raise InputError(f"There is no limiting variance in the regime '{self.regime}'; use exact_moments.")
        step_numbers = np.asarray(steps, float)
        log_factor = np.log(step_numbers) if self.regime is Regime.CRITICAL else 1
        variance: FloatOrArray = np.trace(np.atleast_2d(self.covariance)) * step_numbers**-self.exponent * log_factor
        return variance

    @property
    def variance_formula(self) -> str:
        """The asymptotic variance as a formula in n, such as `0.5 n^-0.7`."""
        if self.covariance is None and not self.exponent:
            return "none"
        constant = "C" if self.covariance is None else f"{np.trace(np.atleast_2d(self.covariance)):.4g}"
        log_factor = " ln(n)" if self.regime is Regime.CRITICAL else ""
        return constant + log_factor + (f" n^-{self.exponent:.4g}" if self.exponent else "")

    def __str__(self) -> str:
        return f"{self.regime}: {_REGIME_DESCRIPTIONS[self.regime]}"


def limiting_rate(schedule: ScheduleLike, problem: Linear) -> Rate:
    """Compute the asymptotic regime and covariance of the last iterate's error.

    Parameters
    ----------
    schedule
        The gain schedule. For Kesten's rule the noise is assumed to be symmetric.
    problem
        The drift and the noise.

    Returns
    -------
    Rate
        The regime, the decay exponent and the constant factor.
    """
    from scipy.linalg import solve_continuous_lyapunov

    schedule = convert_to_schedule(schedule)
    tail = schedule.innermost
    if tail.sum_diverges is False:
        return Rate(Regime.STALLS, 0.0)
    if not isinstance(tail, Power | Constant):
        return Rate(Regime.UNKNOWN)
    if isinstance(tail, Constant) or not tail.vanishes:
        if tail(1) >= problem.gain_limit:
            return Rate(Regime.UNSTABLE)
        return Rate(Regime.CONSTANT, 0.0, stationary_covariance(tail(1), problem))

    # Symmetric noise reverses half of the directions, so Kesten's index grows as n / 2.
    scale = tail.scale * (2**tail.exponent if schedule.adaptive else 1)
    if tail.exponent < 1:
        limit = solve_continuous_lyapunov(problem.drift, scale * problem.covariance)
        return Rate(Regime.SLOW_DECAY, tail.exponent, unpack_scalar(limit, problem.scalar))
    contraction_rate = scale * problem.slowest_drift
    if contraction_rate > 0.5 + _EIGENVALUE_TOLERANCE:
        limit = solve_continuous_lyapunov(scale * problem.drift - np.eye(problem.dimension) / 2, problem.covariance)
        return Rate(Regime.ROOT_N, 1.0, unpack_scalar(scale**2 * limit, problem.scalar))
    is_critical = contraction_rate > 0.5 - _EIGENVALUE_TOLERANCE
    slow_noise = _compute_slow_mode_noise(problem, allow_complex=is_critical)
    if is_critical:
        covariance = None if slow_noise is None else unpack_scalar(scale**2 * slow_noise, problem.scalar)
        return Rate(Regime.CRITICAL, 1.0, covariance)
    if slow_noise is None or schedule.adaptive:
        return Rate(Regime.WEAK, 2 * contraction_rate)
    constant = _compute_weak_regime_constant(schedule, tail, problem.slowest_drift)
    return Rate(Regime.WEAK, 2 * contraction_rate, unpack_scalar(constant * slow_noise, problem.scalar))


def _compute_slow_mode_noise(problem: Linear, allow_complex: bool) -> Array | None:
    """Project the noise covariance onto the slowest eigenvectors; None if no such projection gives the limit."""
    eigenvalues, eigenvectors = np.linalg.eig(problem.drift)
    tolerance = _EIGENVALUE_TOLERANCE * problem.slowest_drift
    is_slow = eigenvalues.real < eigenvalues.real.min() + tolerance
    if np.linalg.cond(eigenvectors) > 1e6 or (not allow_complex and np.any(abs(eigenvalues[is_slow].imag) > tolerance)):
        return None
    inverse = np.linalg.inv(eigenvectors)
    # Modes that rotate at different frequencies become uncorrelated.
    is_coherent = np.outer(is_slow, is_slow) & (np.abs(eigenvalues[:, None] - eigenvalues) < tolerance)
    modal_covariance = is_coherent * (inverse @ problem.covariance @ inverse.conj().T)
    return np.asarray((eigenvectors @ modal_covariance @ eigenvectors.conj().T).real)


def _compute_weak_regime_constant(schedule: Schedule, tail: Power, drift: float) -> float:
    """Return the limit of n^2c x variance at unit noise: the first steps exactly, the rest by a zeta function."""
    from scipy.special import poch, zeta

    exact_step_count, contraction_rate = 2000, tail.scale * drift
    next_index = exact_step_count + 1 + tail.offset
    variance = exact_moments(schedule, Linear(drift), schedule.warm_up_steps + exact_step_count).variance
    head = variance * poch(next_index - contraction_rate, contraction_rate) ** 2
    return float(head + tail.scale**2 * zeta(2 - 2 * contraction_rate, next_index - contraction_rate / 2))


def stationary_covariance(gain: float, problem: Linear) -> FloatOrArray:
    """Compute the limiting covariance of the error under a constant gain.

    Parameters
    ----------
    gain
        The constant gain, positive and below `problem.gain_limit`.
    problem
        The drift and the noise.

    Returns
    -------
    float or array
        The variance, or the covariance matrix for a vector problem.

    Raises
    ------
    InputError
        If `gain` is not positive or is unstable.
    """
    from scipy.linalg import solve_continuous_lyapunov

    gain = _validate_stable_gain(gain, problem)
    # The bilinear form of the discrete Lyapunov equation avoids rounding 1 - gain x drift when the gain is tiny.
    resolvent = np.linalg.inv(np.eye(problem.dimension) - gain * problem.drift / 2)
    noise = gain * resolvent @ problem.covariance @ resolvent.T
    return unpack_scalar(solve_continuous_lyapunov(resolvent @ problem.drift, noise), problem.scalar)


def averaged_covariance(problem: Linear, count: int = 1) -> FloatOrArray:
    """Compute the asymptotic covariance of the mean of iterates, for a gain exponent strictly between 1/2 and 1.

    It is the lower bound for any method that uses `count` directions.

    Parameters
    ----------
    problem
        The drift and the noise.
    count
        The number of averaged iterates.

    Returns
    -------
    float or array
        The variance, or the covariance matrix for a vector problem.

    Raises
    ------
    InputError
        If `count` is not a positive integer.
    """
    inverse = np.linalg.inv(problem.drift)
    return unpack_scalar(inverse @ problem.covariance @ inverse.T / validate_integer("count", count, 1), problem.scalar)


def tracking_error(gain: float, problem: Linear, *, wander: float = 0.0, slope: float = 0.0) -> float:
    """Compute the stationary mean squared error of a constant gain when the root moves.

    Parameters
    ----------
    gain
        The constant gain, positive and below `problem.gain_limit`.
    problem
        The drift and the noise.
    wander
        The SD of the random change in each coordinate of the root, per step.
    slope
        The mean change in each coordinate of the root, per step.

    Returns
    -------
    float
        The mean squared error, summed over coordinates.

    Raises
    ------
    InputError
        If `gain` is not positive or is unstable, or `wander` is negative.
    """
    gain, root_sd = _validate_stable_gain(gain, problem), validate_real("wander", wander, at_least=0)
    # The root moves before the step, so the step contracts that change like any other error.
    transition = np.eye(problem.dimension) - gain * problem.drift
    total_noise = problem.covariance + (root_sd / gain) ** 2 * transition @ transition.T
    covariance = stationary_covariance(gain, Linear(problem.drift, covariance=total_noise))
    lag = np.linalg.solve(gain * problem.drift, transition.sum(axis=1) * validate_real("slope", slope))
    return float(np.trace(np.asarray(covariance)) + lag @ lag)


def best_tracking_gain(problem: Linear, wander: float) -> float:
    """Find the constant gain that minimises `tracking_error` when the root is a random walk.

    Parameters
    ----------
    problem
        The drift and the noise.
    wander
        The SD of the random change in each coordinate of the root, per step.

    Returns
    -------
    float
        The gain.

    Raises
    ------
    InputError
        If `wander` is not positive.
    """
    root_sd = validate_positive("wander", wander)
    if problem.dimension == 1:
        noise_sd = math.sqrt(problem.covariance.item()) / problem.slowest_drift
        return 2 * root_sd / (root_sd + math.hypot(root_sd, 2 * noise_sd)) / problem.slowest_drift

    from scipy.optimize import minimize_scalar

    def compute_error(log_gain: float) -> float:
        return tracking_error(math.exp(log_gain), problem, wander=root_sd)

    max_log_gain = math.log(problem.gain_limit * 0.999)
    return math.exp(minimize_scalar(compute_error, bounds=(max_log_gain - 40, max_log_gain)).x)


def _validate_stable_gain(gain: float, problem: Linear) -> float:
    if validate_positive("The gain", gain) >= problem.gain_limit:
        raise InputError(
            f"A constant gain of {gain:g} is unstable from step 1 on, so the error has no stationary distribution. "
            f"At this drift keep it below {problem.gain_limit:.4g}."
        )
    return float(gain)
