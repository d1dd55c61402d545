"""The asymptotic theory of a rule: its target, the drift towards it, the convergence rate and the limiting variance."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from monro.allocation.design import Design
from monro.allocation.display import TextResult, format_decimals, format_text_table, format_warnings
from monro.allocation.moments import compute_step_targets, get_gain_schedule, is_linear_rule, share_moments
from monro.allocation.rules import DBCD, ERADE, FairCoin, RatioRule
from monro.allocation.scenario import Scenario, ScenarioLike, validate_scenario
from monro.allocation.step_size import StepSize
from monro.allocation.targets import Target, compute_target_proportions, make_parameter_symbols
from monro.allocation.thompson import Thompson
from monro.allocation.trial_loop import check_finite_probabilities
from monro.allocation.urns import DropTheLoser, Urn
from monro.approximation import Linear, Power, Rate, Regime, Schedule, limiting_rate
from monro.compiler import compute_derivatives, evaluate_graph
from monro.errors import InputError
from monro.storage.schema import JsonObject

_FloatArray: TypeAlias = NDArray[np.float64]
# Rates and proportions are kept this far from 0 and 1.
_BOUNDARY_MARGIN = 1e-12
# A target this near its floor counts as on the boundary.
_BOUNDARY_TOLERANCE = 1e-5
# Added to a diagonal, so that rounding cannot make a singular covariance indefinite.
_COVARIANCE_JITTER = 1e-15
_UNKNOWN_RATE = Rate(Regime.UNKNOWN)


@dataclass(frozen=True, eq=False)
class Theory(TextResult):
    """The asymptotic theory of the allocation proportions. A value that the theory does not determine is None.

    Attributes
    ----------
    target
        Per arm, the limit of the allocation proportion.
    rate
        The convergence regime, exponent and limiting covariance of the proportions.
    drift
        The contraction rate of the slowest error component at the target. Infinite for ERADE.
    c
        `drift` times the scale of the gain. At or below 1/2, a gain of order 1/n converges more slowly than 1/sqrt(n).
    lower_bound
        Per arm, the minimum of n times the variance of the proportion, over all rules with this target.
    chances_rate
        As `rate`, for the allocation probabilities of an urn or of step-size allocation with no target.
    warnings
        The conditions under which the limit is slow, absent or unreliable.
    """

    target: NDArray[np.float64] | None
    rate: Rate = _UNKNOWN_RATE
    drift: float | None = None
    c: float | None = None
    lower_bound: NDArray[np.float64] | None = None
    chances_rate: Rate = _UNKNOWN_RATE
    warnings: tuple[str, ...] = ()

    @property
    def regime(self) -> Regime:
        """The convergence regime of the proportions."""
        return self.rate.regime

    @property
    def variance(self) -> NDArray[np.float64] | None:
        """Per arm, the limit of `scaling` times the variance of the proportion."""
        return None if self.rate.covariance is None else np.diag(self.rate.covariance).clip(0)

    @property
    def scaling(self) -> str:
        """The normalisation of `variance`, as a formula in the number of patients n."""
        if self.regime is Regime.WEAK:
            return f"n^{self.rate.exponent:.3g}"
        return "n / ln n" if self.regime is Regime.CRITICAL else "n"

    def share_sd(self, patients: int) -> NDArray[np.float64] | None:
        """Compute the SD of the proportions from the limiting distribution. It is inaccurate near c = 1/2.

        Parameters
        ----------
        patients
            The number of patients.

        Returns
        -------
        ndarray or None
            One SD per arm, or None if `variance` is None.
        """
        if self.variance is None:
            return None
        return np.sqrt(self.variance * replace(self.rate, covariance=1.0).variance_at(patients))

    def to_dict(self) -> JsonObject:
        """Return the result as JSON data.

        Returns
        -------
        dict
            The entry `theory` of `monro trial --json`.
        """
        names = ("target", "drift", "c", "regime", "variance", "scaling", "lower_bound", "warnings")
        values = {name: getattr(self, name) for name in names}
        return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in values.items()}

    def __str__(self) -> str:
        return "\n".join([format_text_table(format_theory_rows(self)), *format_warnings(self.warnings)]).strip()


def format_theory_rows(result: Theory, patient_count: int | None = None) -> list[list[str]]:
    """Return a [title, value] row for each known value. With `patient_count`, also the SD at that size."""
    is_discontinuous = result.drift == math.inf
    drift = "unbounded: the probabilities jump at the target" if is_discontinuous else format_decimals(result.drift, 3)
    sds = None if patient_count is None else result.share_sd(patient_count)
    rows = {
        "Target": format_decimals(result.target, 4),
        "Local drift": drift + (f" (c = {result.c:.3g})" if result.c and result.c < math.inf else ""),
        "Rate regime": "-" if result.c is None else str(result.regime),
        f"Limit of {result.scaling} x variance of a share": format_decimals(result.variance, 4),
        "Lower bound on n x variance": format_decimals(result.lower_bound, 4),
        f"SD of a share by that limit, at n = {patient_count or 0:,}": format_decimals(
            sds if sds is not None and sds.max() < 0.5 else None, 4
        ),
    }
    return [[title, text] for title, text in rows.items() if text != "-"]


def theory(design: Design, scenario: ScenarioLike) -> Theory:
    """Compute the limits of a design's allocation proportions as the number of patients grows.

    Parameters
    ----------
    design
        The design.
    scenario
        A `Scenario`, or one success rate per arm. Missing outcomes are allowed for, a delay does not change the limits,
        and a trend is replaced by the average rates or means.

    Returns
    -------
    Theory
        The target, drift, convergence regime, limiting variance and its lower bound.

    Raises
    ------
    InputError
        If `scenario` does not match `design`, or the target gives an invalid weight at the true parameters.
    """
    scenario, rule, arm_count = validate_scenario(design, scenario), design.rule, design.arm_count
    if design.control_share is not None or (arm_count > 2 and design.look_schedule.look_count > 1):
        return Theory(None)  # The limits below assume that the rule allocates among all arms throughout.
    if design.allocation_rule is not rule:
        scenario = _reverse_outcomes(scenario)
    if isinstance(rule, RatioRule):
        parts = np.array(rule.ratio or [1] * arm_count)
        target, zeros = parts / parts.sum(), np.zeros(arm_count)
        if isinstance(rule, FairCoin):
            rate = Rate(Regime.ROOT_N, 1.0, _compute_multinomial_covariance(target))
            return Theory(target, rate, drift=1.0, c=1.0, lower_bound=zeros)
        return Theory(target, Rate(Regime.ROOT_N, 1.0, np.diag(zeros)), lower_bound=zeros)
    if design.strata or scenario.has_dropout or (scenario.sds and scenario.baseline_effects):
        return Theory(None)  # The limits below assume one distribution of outcomes per arm, observed equally often.
    if isinstance(rule, Thompson):
        return _add_warnings(_compute_thompson_limit(rule, scenario), scenario, rule.clip)
    if isinstance(rule, DropTheLoser):
        # A missing outcome does not replace the ball, so it acts as a failure.
        target, bound = _compute_target_and_bound(
            Target("urn"), Scenario(scenario.average_means * (1 - scenario.missing))
        )
        return _add_warnings(Theory(target, Rate(Regime.ROOT_N, 1.0, bound), lower_bound=np.diag(bound)), scenario)
    if isinstance(rule, DBCD | ERADE | StepSize) and rule.target is not None:
        return _add_warnings(_compute_targeted_limit(rule, rule.target, scenario), scenario, rule.target.floor)
    if isinstance(rule, Urn | StepSize):
        return _add_warnings(_compute_urn_limit(rule, design, scenario), scenario)
    raise InputError(f"There is no asymptotic theory for the rule class {type(rule).__name__}.")


def _reverse_outcomes(scenario: Scenario) -> Scenario:
    """Return `scenario` for one minus a binary outcome, or for the negative of a normal one."""
    trend = tuple(-change for change in scenario.trend)
    if scenario.is_binary:
        return replace(scenario, rates=tuple(1 - scenario.initial_means), trend=trend)
    return replace(scenario, means=tuple(-scenario.initial_means), trend=trend)


def _add_warnings(result: Theory, scenario: Scenario, floor: float | tuple[float, ...] = 0.0) -> Theory:
    """Add the warnings that apply, and remove the variances that do not hold on a boundary."""
    warnings = list(result.warnings)
    if result.regime in (Regime.CRITICAL, Regime.WEAK):
        warnings.append(
            f"c = {result.c:.3g} is at or below 1/2: the shares converge more slowly than 1/sqrt(n), and early "
            "outcomes affect the entire trial. Step-size allocation with an exponent below 1, DBCD and ERADE "
            "converge as 1/sqrt(n)."
        )
    if result.regime is Regime.STALLS:
        warnings.append("The gains have a finite sum, so the allocation stops changing before it reaches the target.")
    if result.target is not None and (result.target - floor).min() < _BOUNDARY_TOLERANCE:
        warnings.append(
            "The target is on the boundary (an arm has its minimum proportion), where the local theory is inaccurate. "
            "Use the exact or simulated values."
        )
    has_degenerate_rate = scenario.is_binary and (abs(scenario.average_means - 0.5) > 0.5 - _BOUNDARY_MARGIN).any()
    if has_degenerate_rate:
        warnings.append("A rate of 0 or 1 is on the boundary, where the limiting variances do not hold.")
    if has_degenerate_rate or (result.target is not None and result.target.min() < _BOUNDARY_TOLERANCE):
        result = replace(result, rate=replace(result.rate, covariance=None), lower_bound=None)
    if scenario.has_trend:
        warnings.append("The theory takes each arm as constant at its average over the trial; it ignores the trend.")
    return replace(result, warnings=tuple(warnings))


def _compute_multinomial_covariance(probabilities: _FloatArray) -> _FloatArray:
    return np.diag(probabilities) - np.outer(probabilities, probabilities)


def _compute_target_and_bound(target: Target, scenario: Scenario) -> tuple[_FloatArray, _FloatArray]:
    """Return `target` at the true parameters, and the Cramer-Rao bound on n times the covariance of its estimate."""
    if scenario.sds is None:
        parameters = scenario.average_means.clip(_BOUNDARY_MARGIN, 1 - _BOUNDARY_MARGIN)
        unit_variances = parameters * (1 - parameters)
    else:
        parameters = np.concatenate([scenario.average_means, scenario.sds])
        unit_variances = np.outer([1, 0.5], np.square(scenario.sds)).ravel()
    symbols = make_parameter_symbols(scenario.arm_count, scenario.is_binary)
    expressions = compute_target_proportions(target, scenario.arm_count, symbols)
    bindings = dict(zip(symbols, parameters, strict=True))
    proportions = np.array(evaluate_graph(expressions, bindings))
    check_finite_probabilities(target, proportions)
    jacobian = np.array([evaluate_graph(compute_derivatives(expressions, symbol), bindings) for symbol in symbols])
    observed_fractions = np.resize(proportions, len(parameters)).clip(_BOUNDARY_MARGIN) * (1 - scenario.missing)
    return proportions, jacobian.T * (unit_variances / observed_fractions) @ jacobian


def _compute_thompson_limit(rule: Thompson, scenario: Scenario) -> Theory:
    is_best = scenario.average_means == scenario.average_means.max()
    if is_best.sum() > 1:
        return Theory(None, warnings=("With arms tied for best, Thompson's shares do not converge to a fixed target.",))
    target = np.where(is_best, 1 - rule.clip * (len(is_best) - 1), rule.clip)
    return Theory(target, Rate(Regime.ROOT_N, 1.0, _compute_multinomial_covariance(target)))


def _build_embedding(arm_count: int) -> _FloatArray:
    """Return the (arms, arms - 1) matrix that completes the errors of all arms but the last to a sum of zero."""
    return np.vstack([np.eye(arm_count - 1), -np.ones(arm_count - 1)])


def _expand_to_all_arms(rate: Rate, arm_count: int) -> Rate:
    """Return the marginal of the last `arm_count - 1` coordinates of `rate`, completed by the last arm."""
    if rate.covariance is None:
        return rate
    embedding, marginal = _build_embedding(arm_count), np.asarray(rate.covariance)[1 - arm_count :, 1 - arm_count :]
    return replace(rate, covariance=embedding @ marginal @ embedding.T)


def _get_gain_scale(schedule: Schedule) -> float:
    return float(getattr(schedule.innermost, "scale", None) or schedule.innermost(1))


def _compute_proportion_rate(drift: _FloatArray, noise_covariance: _FloatArray, arm_count: int) -> Rate:
    """Return the rate of the proportions, given a recursion with gain 1/n whose last coordinates are the probabilities.

    `noise_covariance` has `arm_count - 1` more coordinates than `drift`, for the random assignment.
    """
    size, joint_size = len(drift), len(noise_covariance)
    joint_drift = np.eye(joint_size)
    joint_drift[:size, :size] = drift
    joint_drift[size:, size + 1 - arm_count : size] = -np.eye(arm_count - 1)
    problem = Linear(joint_drift, covariance=noise_covariance + _COVARIANCE_JITTER * np.eye(joint_size))
    return _expand_to_all_arms(limiting_rate(Power(1, 1), problem), arm_count)


def _compute_targeted_limit(rule: DBCD | ERADE | StepSize, target: Target, scenario: Scenario) -> Theory:
    proportions, bound = _compute_target_and_bound(target, scenario)
    multinomial, arm_count = _compute_multinomial_covariance(proportions), len(proportions)
    result = Theory(proportions, lower_bound=np.diag(bound))
    if isinstance(rule, ERADE):
        return replace(result, rate=Rate(Regime.ROOT_N, 1.0, bound), drift=math.inf, c=math.inf)
    if isinstance(rule, DBCD):
        drift = 1 + rule.exponent
        covariance = (multinomial + 2 * drift * bound) / (2 * drift - 1)
        return replace(result, rate=Rate(Regime.ROOT_N, 1.0, covariance), drift=drift, c=drift)
    regime, gain_scale = limiting_rate(rule.gain, Linear(1.0)).regime, _get_gain_scale(rule.gain)
    if regime in (Regime.SLOW_DECAY, Regime.CONSTANT):
        return replace(result, rate=Rate(regime, 1.0, multinomial + 2 * bound), drift=1.0, c=gain_scale)
    if regime is Regime.STALLS:
        return replace(result, rate=Rate(regime, 0.0), drift=1.0, c=gain_scale)
    if regime is Regime.UNKNOWN or rule.gain.adaptive:
        return replace(result, drift=1.0)
    # The coordinates are the estimated target, the probabilities and the proportions.
    noise_covariance = np.kron(np.diag([1, 0, 0]), bound[:-1, :-1]) + np.kron(np.diag([0, 0, 1]), multinomial[:-1, :-1])
    drift_matrix = np.kron(np.array([[1, 0], [-gain_scale, gain_scale]]), np.eye(arm_count - 1))
    rate = _compute_proportion_rate(drift_matrix, noise_covariance, arm_count)
    return replace(result, rate=replace(rate, covariance=None) if gain_scale < 0.5 else rate, drift=1.0, c=gain_scale)


def _compute_urn_limit(rule: Urn | StepSize, design: Design, scenario: Scenario) -> Theory:
    """Return the theory of an urn, or of step-size allocation with no target."""
    p, arm_count = scenario.average_means.clip(_BOUNDARY_MARGIN, 1 - _BOUNDARY_MARGIN), design.arm_count
    observed_fraction, schedule = 1 - scenario.missing, get_gain_schedule(rule, arm_count)
    identity, free_count = np.eye(arm_count), arm_count - 1

    def compute_generating_matrix(
        rates: NDArray[np.inexact], estimated_rates: NDArray[np.inexact]
    ) -> NDArray[np.inexact]:
        success_matrix, failure_matrix = compute_step_targets(rule, estimated_rates)
        return success_matrix.T * rates + failure_matrix.T * (1 - rates)

    def solve_fixed_point(rates: NDArray[np.inexact]) -> NDArray[np.inexact]:
        return np.linalg.solve(identity - compute_generating_matrix(rates, rates) + 1, np.ones(arm_count))

    drift = (identity - compute_generating_matrix(p, p))[:-1] @ _build_embedding(arm_count)
    min_drift = float(np.linalg.eigvals(drift).real.min())
    if min_drift < 1e-9:
        return Theory(None, warnings=("The drift is zero, so the shares do not converge to a fixed target.",))
    target = solve_fixed_point(p).astype(np.float64).clip(0)
    if target.min() < _BOUNDARY_MARGIN:
        return Theory(target, drift=min_drift)
    # Complex-step differentiation is accurate to machine precision.
    perturbed_rates = p + 1e-20j * identity
    jacobian = np.array([solve_fixed_point(rates).imag for rates in perturbed_rates]) * 1e20
    estimate_jacobian = (
        np.array([compute_generating_matrix(p, rates) @ target for rates in perturbed_rates]).imag.T[:-1] * 1e20
    )
    lower_bound = np.diag(jacobian.T * (p * (1 - p) / target / observed_fraction) @ jacobian)

    # One row per (outcome, arm). The columns are its increments to the estimated rates, probabilities and proportions.
    event_probabilities, indicators = np.concatenate([target * p, target * (1 - p)]), np.tile(identity, (2, 1))
    directions = np.vstack(compute_step_targets(rule, p)) - target
    rate_increments = indicators * (np.repeat([1, 0], arm_count)[:, None] - p) / target
    increments = np.hstack([rate_increments, directions[:, :-1], (indicators - target)[:, :-1]])
    noise_covariance = increments.T * event_probabilities @ increments
    gain_scale = _get_gain_scale(schedule)
    if schedule.adaptive and isinstance(base_schedule := schedule.innermost, Power):
        # Kesten's index advances at the rate of the reversals.
        reversal_probability = event_probabilities @ (directions @ directions.T < 0) @ event_probabilities
        gain_scale /= max(reversal_probability, _BOUNDARY_MARGIN) ** base_schedule.exponent
        schedule = Power(gain_scale, base_schedule.exponent)
    probability_columns = slice(arm_count, arm_count + free_count)
    step_covariance = noise_covariance[probability_columns, probability_columns]
    probability_rate = limiting_rate(
        schedule, Linear(drift, covariance=step_covariance + _COVARIANCE_JITTER * np.eye(free_count))
    )
    regime = probability_rate.regime
    if regime is Regime.CONSTANT:
        noise_covariance[arm_count:, arm_count:] -= _compute_constant_gain_correction(
            gain_scale, drift, step_covariance, observed_fraction
        )
    noise_covariance[: probability_columns.stop, : probability_columns.stop] /= observed_fraction

    rate = Rate(regime, probability_rate.exponent)
    has_exact_moments = not (design.burn_in_length or scenario.has_pending_outcomes)
    if regime in (Regime.SLOW_DECAY, Regime.CONSTANT):
        averaging = np.hstack([np.linalg.inv(drift), np.eye(free_count)])
        covariance = averaging @ noise_covariance[arm_count:, arm_count:] @ averaging.T
        rate = _expand_to_all_arms(Rate(regime, 1.0, covariance), arm_count)
    elif regime in (Regime.ROOT_N, Regime.CRITICAL):
        joint_drift = np.block(
            [[identity, np.zeros((arm_count, free_count))], [-gain_scale * estimate_jacobian, gain_scale * drift]]
        )
        scales = np.repeat([1, gain_scale, 1], [arm_count, free_count, free_count])
        rate = _compute_proportion_rate(joint_drift, noise_covariance * np.outer(scales, scales), arm_count)
    elif regime is Regime.WEAK and arm_count == 2 and is_linear_rule(rule) and has_exact_moments:
        rate = replace(rate, covariance=_extrapolate_weak_covariance(rule, p, gain_scale * min_drift))

    # The linearisation of the probabilities holds only if they converge to the target and use no estimates.
    converges = regime in (Regime.SLOW_DECAY, Regime.ROOT_N, Regime.CRITICAL)
    if not converges or estimate_jacobian.any() or observed_fraction != 1:
        probability_rate = replace(probability_rate, covariance=None)
    c = None if rate.regime is Regime.UNKNOWN else gain_scale * min_drift
    return Theory(target, rate, min_drift, c, lower_bound, _expand_to_all_arms(probability_rate, arm_count))


def _compute_constant_gain_correction(
    gain: float, drift: _FloatArray, step_covariance: _FloatArray, observed_fraction: float
) -> _FloatArray:
    """Return the part of the increments' covariance that is due to the stationary variation of the probabilities.

    That part is predictable from the past, so it is not innovation noise.
    """
    size = len(drift)
    generating_matrix, transition = np.eye(size) - drift, np.eye(size) - gain * drift
    lyapunov_operator = (
        np.eye(size**2) - np.kron(transition, transition) + gain**2 * np.kron(generating_matrix, generating_matrix)
    )
    stationary_covariance = np.linalg.solve(lyapunov_operator, gain**2 * step_covariance.ravel()).reshape(size, size)
    loadings = np.vstack([generating_matrix, np.eye(size)])
    correction: _FloatArray = loadings @ stationary_covariance @ loadings.T
    # With outcomes missing at random, the drift term itself contributes noise.
    correction[:size, :size] -= (1 - observed_fraction) * drift @ stationary_covariance @ drift.T
    return correction


def _extrapolate_weak_covariance(rule: Urn | StepSize, rates: _FloatArray, c: float) -> _FloatArray | None:
    """Return the limiting covariance of two arms for `c` < 1/2, or None if the initial transient is too long.

    The limit depends on every early step, so it comes from exact variances by Richardson extrapolation.
    """
    schedule = get_gain_schedule(rule, 2)
    transient_length = 1 + getattr(schedule.innermost, "offset", 0) + schedule.warm_up_steps
    if transient_length > 2000:
        return None
    multiples = np.array([1, 2, 4, 8])
    sizes = multiples * max(20_000, round(300 * transient_length))
    scaled_variances = share_moments(rule, rates.tolist(), sizes.tolist())[1][:, 0, 0] * sizes ** (2 * c)
    variance = float(np.linalg.solve(multiples[:, None] ** np.array([0, 2 * c - 1, c - 1, -1]), scaled_variances)[0])
    return np.array([[variance, -variance], [-variance, variance]])
