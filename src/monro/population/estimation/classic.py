"""Textbook SAEM: S += gain * (s - S) on the sufficient statistics, then the M-step, with the user's gains."""

from __future__ import annotations

import numpy as np

from monro.approximation import Schedule, update_estimate
from monro.approximation.saem.recursion import SaemState, take_saem_step
from monro.compiler import Expr, find_symbols
from monro.errors import ModelError
from monro.models import Model
from monro.optimisation.arrays import Array
from monro.optimisation.driver import CLASSIC_PHASE, Failure, Trace, TraceEntry, run_iterations
from monro.optimisation.quadratic import compute_whitening
from monro.optimisation.random_key import RandomKey
from monro.optimisation.trust_region import describe_overflow
from monro.population.problem.problem import Problem
from monro.population.sampling.runtime import SamplerRuntime
from monro.population.sampling.sampler import ChainUpdate, Sampler, initialise_sampler

# The information only scales steps, so it keeps following the draws after the gain has decayed.
_MIN_INFORMATION_GAIN = 0.02
# The lowest ratio of a residual variance's statistic to its current value.
_MIN_VARIANCE_RATIO = 1e-4


class _PopulationModel:
    """A population model as a `LatentModel`.

    Its statistics are the first and second moments of the effects about their initial means, which preserves their
    digits, and one value per fixed-effect-only parameter. That is the variance, relative to its initial value, for a
    pure residual scale. Any other has no sufficient statistic: its value is the target of a scoring step.
    """

    def __init__(self, runtime: SamplerRuntime, key: RandomKey) -> None:
        problem = runtime.problem
        self._parameterisation = parameterisation = problem.parameterisation
        self._settings, self._key, self._iteration = problem.create_settings(), key, 0
        self._indices, theta = parameterisation.fixed_effect_only, parameterisation.initial_theta
        self._scaled_counts = _count_scaled_observations(problem)[self._indices]
        self._is_scale = self._scaled_counts > 0
        self._max_step = np.where(parameterisation.coordinates.is_bounded[self._indices], 1.0, np.inf)
        self._initial_log_scales = theta[self._indices][self._is_scale]
        init_key = key.derive_key("init")
        self.sampler = initialise_sampler(runtime, problem.observed_subjects, theta, self._settings, init_key)
        self._origin = self.sampler.prior_means[0]
        self._information = self._sum_swept()[:, :-1]
        moments = np.zeros(parameterisation.effect_count), parameterisation.compute_covariance(theta).ravel()
        self.initial_state = SaemState(np.concatenate([*moments, self._convert_to_statistics(theta)]), theta)

    def sample_statistics(self, parameters: Array) -> Array:
        """Advance the chains, which `accept_state` has moved to `parameters`."""
        update = ChainUpdate(0, 1, self._iteration % 2, forgetting_factor=0.8, linearises_state=True)
        self.sampler.advance_chains(update, self._settings, self._key.derive_key(self._iteration))
        moments, score = self.sampler.arrays.latest_moments, self._sum_swept()[:, -1]
        deviations, is_scale = moments[:, 0] - self._origin, self._is_scale
        second_moments = deviations.T @ deviations / len(deviations) + moments[:, 1:].mean(axis=0)

        # The information of earlier draws: this draw's would be correlated with its score, and bias the root.
        basis, _ = compute_whitening(self._information)
        current = self._convert_to_statistics(parameters)
        targets = current + np.clip(basis @ (basis.T @ score), -self._max_step, self._max_step)
        # For a pure scale, 1 + score / count is the mean squared residual over the current variance.
        variance_ratios = np.maximum(1 + score[is_scale] / self._scaled_counts[is_scale], _MIN_VARIANCE_RATIO)
        targets[is_scale] = current[is_scale] * variance_ratios
        return np.concatenate([deviations.mean(axis=0), second_moments.ravel(), targets])

    def maximise_parameters(self, statistics: Array) -> Array:
        parameterisation, (first, second, targets) = self._parameterisation, self._split_statistics(statistics)
        effects = parameterisation.active_indices[parameterisation.effect_means]
        theta, means = parameterisation.initial_theta.copy(), np.zeros(len(first))
        means[effects] = first[effects]
        theta[parameterisation.effect_means] = (self._origin + means)[effects]
        cross = np.outer(means, first)
        centred = second - cross - cross.T + np.outer(means, means)
        theta[parameterisation.typical.stop :] = parameterisation.estimate_covariance_coordinates(centred)
        values = targets.copy()
        values[self._is_scale] = self._initial_log_scales + np.log(targets[self._is_scale]) / 2
        theta[self._indices] = values
        return theta

    def scale_direction(self, direction: Array, statistics: Array) -> Array:
        return self._split_statistics(direction)[0] / np.sqrt(self._split_statistics(statistics)[1].diagonal())

    def accept_state(self, state: SaemState) -> None:
        """Complete an iteration: update the information, and move the chains to the new parameters."""
        information_gain = max(state.gain, _MIN_INFORMATION_GAIN)
        self._information = update_estimate(self._information, self._sum_swept()[:, :-1], information_gain)
        self.sampler.move_population(state.parameters)
        self._iteration += 1

    def _sum_swept(self) -> Array:
        """Return the information about the fixed-effect-only parameters, with their score as a last column."""
        d = self._parameterisation.effect_count
        return np.asarray(self.sampler.arrays.swept[:, d:, d:].sum(axis=0))

    def _convert_to_statistics(self, theta: Array) -> Array:
        values = theta[self._indices].copy()
        values[self._is_scale] = np.exp(2 * (values[self._is_scale] - self._initial_log_scales))
        return values

    def _split_statistics(self, statistics: Array) -> tuple[Array, Array, Array]:
        d = self._parameterisation.effect_count
        return statistics[:d], statistics[d : d + d * d].reshape(d, d), statistics[d + d * d :]


def run_classic_saem(runtime: SamplerRuntime, schedule: Schedule, trace: Trace, key: RandomKey) -> Sampler | Failure:
    """Use all the iterations of `trace`. The fit's own convergence check follows, since it has the likelihood."""
    parameterisation = runtime.problem.parameterisation
    if runtime.problem.penalty:
        raise ModelError('method="classic" cannot take priors, which are not in its M-step. Use the default method.')
    _validate_fixed_blocks(parameterisation.model)
    model, stepper = _PopulationModel(runtime, key), schedule.start(at_most=1.0)

    def take_step(state: SaemState, _: RandomKey) -> tuple[SaemState, TraceEntry] | Failure:
        state = take_saem_step(model, state, stepper)
        if not np.isfinite(state.parameters).all():
            return describe_overflow("step in", state.parameters, parameterisation.coordinates)
        model.accept_state(state)
        return state, TraceEntry(CLASSIC_PHASE, state.gain, state.parameters)

    final = run_iterations(
        take_step, model.initial_state, max_iterations=trace.remaining_iterations, key=key, record=trace.add_entry
    )
    return final if isinstance(final, Failure) else model.sampler


def _validate_fixed_blocks(model: Model) -> None:
    for block in model.blocks:
        labels = {*block.labels, *block.sd_labels}
        if shared := labels & {label for group in model.shared for label in group}:
            raise ModelError(
                f"With {', '.join(sorted(shared))} shared in a correlated block, the classic M-step has no closed "
                "form. Use the default method."
            )
        if (fixed := labels & model.fixed) and fixed != labels:
            raise ModelError(
                f"With {', '.join(sorted(fixed))} fixed in a correlated block, the classic M-step has no closed form. "
                "Use the default method."
            )


def _count_scaled_observations(problem: Problem) -> Array:
    """For each free typical value, count the observations whose normal error it multiplies, if that is all it does."""
    event_table, parameters = problem.event_table, problem.parameterisation.free_parameters
    is_censored, counts = event_table.dataset.censored[event_table.rows] != 0, np.zeros(len(parameters))
    for index, parameter in enumerate(parameters):
        if parameter.scale != "log" or not problem.is_residual_parameter[index]:
            continue
        for endpoint, observation_model in enumerate(event_table.model.observation_models):
            if _has_symbol(observation_model.log_density(), parameter.symbol):
                sd, is_endpoint = observation_model.gaussian_sd, event_table.endpoint == endpoint
                is_scale = sd is not None and not is_censored[is_endpoint].any() and _is_factor(sd, parameter.symbol)
                counts[index] += is_endpoint.sum() if is_scale else np.nan
    return np.nan_to_num(counts)


def _has_symbol(expression: Expr, symbol: Expr) -> bool:
    return symbol in set(find_symbols([expression]))


def _is_factor(expression: Expr, symbol: Expr) -> bool:
    if expression.op != "multiply":
        return expression is symbol
    orders = expression.args, expression.args[::-1]
    return any(_is_factor(first, symbol) and not _has_symbol(second, symbol) for first, second in orders)
