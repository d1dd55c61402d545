"""The search for the fixed point of the EM map: stages of SAEM, then Newton steps on growing samples.

It is both the default estimator and the convergence check of a run with the user's gains.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from monro.approximation.saem.callback_model import Array, CallbackModel
from monro.approximation.saem.convex_hull import WeightedDraws
from monro.approximation.saem.frozen_sample import BATCHES_PER_CHAIN, Mixing, compute_thinning_stride
from monro.approximation.saem.local_model import TRUST_RADIUS, LocalModel, NewtonStep
from monro.approximation.saem.recursion import SaemState, take_saem_step
from monro.approximation.schedules import Constant

# Distances and errors are in standard errors, as bounded by `NewtonStep.scale`.
TOLERANCE = 0.25
# The Monte Carlo error to aim for, and the largest that is accepted when the draws run out.
_TARGET_ERROR, _MAX_ERROR = TOLERANCE / 5, TOLERANCE / 3
# The linearisation is trusted over this distance. The sample is moved if the fixed point is farther away.
_LINEAR_RANGE = 0.2
# The same for `NewtonStep.relative_error`.
_TARGET_RELATIVE_ERROR, _MAX_RELATIVE_ERROR = 0.15, 0.25
# Beyond this many trust radii, SAEM approaches the fixed point in fewer draws than Newton steps do.
_MAX_TRUST_RADII = 3
# Enough chains that they are unlikely all to start in the same one of two modes.
_MIN_CHAIN_COUNT = 8
# Chains are abandoned if `max_draws` is less than this many autocorrelation times.
_MIN_EFFECTIVE_DRAW_COUNT = 2000

_FIRST_STAGE_LENGTH, _MIN_STAGE_LENGTH, _FIRST_BATCH_LENGTH = 16, 4, 8
# A gain below 1 keeps the statistics off the boundary of their set. It decays in longer stages, because noise biases
# the iterates towards a boundary where the drift is weak, as at a small variance.
_FIRST_GAIN, _GAIN_DECAY_LENGTH, _GAIN_DECAY_EXPONENT = 0.8, 64, 0.4
# A stage of this length is followed by a measurement even if it has a trend.
_MAX_UNMEASURED_STAGE_LENGTH = 1024
# A stage takes at most this fraction of the remaining iterations, which leaves the others for Newton steps.
_MAX_STAGE_FRACTION = 0.75


@dataclass(frozen=True)
class SearchFailure:
    """Why the fixed point was not located, and what to change."""

    explanation: str
    advice: str


class FixedPointSearch:
    """One search from `state`, which may call the simulation step about `max_draws` times.

    `states` lists its iterates; that after an average or a Newton step has a gain of NaN. `step` and `mixing` are the
    last measurements. The search tries to finish within `max_iterations`, and otherwise continues past it.
    """

    def __init__(
        self, model: CallbackModel, state: SaemState, initial_parameters: Array, max_draws: int, max_iterations: float
    ) -> None:
        self._model, self._initial_parameters, self._max_iterations = model, initial_parameters, max_iterations
        self._first_call, self._max_draws = model.call_count, max_draws
        self._state, self._stage_length = state, _FIRST_STAGE_LENGTH // 2
        # Whether each statistic has ever differed between the chains, and whether any has changed at all.
        self._was_noisy, self._has_changed = np.zeros(state.statistics.size, bool), False
        self.states: list[SaemState] = []
        self.step: NewtonStep | None = None
        self.mixing = Mixing(math.nan, is_mixed=False)

    @property
    def _call_count(self) -> int:
        return self._model.call_count - self._first_call

    def locate_fixed_point(self, is_sufficient: Callable[[NewtonStep], bool]) -> NewtonStep | SearchFailure:
        """Search until the fixed point is precise, or until a less precise step `is_sufficient` for the caller."""
        self._model.latents += [None] * (_MIN_CHAIN_COUNT - len(self._model.latents))
        centre = self._run_stages()
        # The sample must span the statistics.
        min_batch_length = 2 * self._state.statistics.size / (BATCHES_PER_CHAIN * len(self._model.latents))
        batch_length = max(_FIRST_BATCH_LENGTH, 1 << math.ceil(min_batch_length).bit_length())
        while True:
            self._record_point(centre)
            local = LocalModel(self._model, centre, batch_length, self._compute_resolution())
            failure = self._measure_locally(local, is_sufficient)
            step, batch_length = self.step, local.sample.batch_length
            if failure:
                return failure
            if step and (is_sufficient(step) or _is_precise(step, _MAX_ERROR, _MAX_RELATIVE_ERROR)):
                self._record_point(step.destination)
                return step
            if step and self._is_newton_feasible(step, local):
                if _get_error(step) > _TARGET_ERROR and self._is_within_budget(3 * local.sample.draw_count):
                    batch_length *= 2
                if not self._is_within_budget(local.sample.draw_count):
                    return self._describe_exhaustion()
                centre = step.destination
            elif 4 * self._call_count < self._max_draws:
                centre = self._run_stages()
            else:
                # Every attempt costs as much as all earlier ones, so the remaining draws could not finish another.
                return self._describe_exhaustion()

    def _run_stages(self) -> WeightedDraws:
        """Run stages of doubling length until one has no trend, and return its draws."""
        model = self._model
        while True:
            length = self._stage_length = max(2 * self._stage_length, self._call_count // (4 * len(model.latents)))
            max_length = _MAX_STAGE_FRACTION * (self._max_iterations - len(self.states))
            if is_truncated := _MIN_STAGE_LENGTH <= max_length < length:
                length = int(max_length)
            stepper = Constant(_FIRST_GAIN * min(_GAIN_DECAY_LENGTH / length, 1) ** _GAIN_DECAY_EXPONENT).start()
            stride = compute_thinning_stride(length * len(model.latents), self._state.statistics.size)
            path, draws = [self._state.parameters], []
            for index in range(length):
                self._state = take_saem_step(model, self._state, stepper)
                self.states.append(self._state)
                path.append(self._state.parameters)
                if index % stride == 0:
                    draws.append(model.latest_draws)
            pool = WeightedDraws.create_uniform(np.vstack(draws))
            self._was_noisy |= np.ptp(draws, axis=1).any(axis=0)
            self._has_changed |= bool(np.ptp(pool.draws, axis=0).any())
            # A trend is a net change beyond that of a random walk with the same increments.
            random_walk_sd = np.hypot.reduce(np.diff(path, axis=0), axis=0)
            has_trend = np.any(np.abs(path[-1] - path[0]) > 1.5 * random_walk_sd + self._compute_resolution())
            is_last = length >= _MAX_UNMEASURED_STAGE_LENGTH or 4 * self._call_count > self._max_draws
            # The first stage includes the chains' transient from their initial state.
            if is_last or is_truncated or (not has_trend and length > _FIRST_STAGE_LENGTH):
                return pool

    def _measure_locally(self, local: LocalModel, is_sufficient: Callable[[NewtonStep], bool]) -> SearchFailure | None:
        """Enlarge the sample or the Jacobian's runs, whichever limits `self.step`, while that is of use."""
        sample, earlier_call_count = local.sample, self._call_count
        self.step, needs_runs = None, False
        while True:
            if failure := self._sample_until_mixed(local):
                return failure
            estimator, time = local.drift_estimator, self.mixing.autocorrelation_time
            run_calls = max(estimator.call_count, estimator.count_min_calls(time), sample.draw_count // 4)
            # Runs that grow with the sample also have a growing burn-in, for any slow component of the chains.
            if needs_runs or 8 * estimator.call_count < sample.draw_count:
                if not self._is_within_budget(run_calls):
                    return None
                estimator.add_runs(run_calls, time)
            step = self.step = local.compute_newton_step()
            if step is None or not step.is_usable:
                if not 0 < estimator.call_count <= earlier_call_count + sample.draw_count or local.is_repelling():
                    return None
                needs_runs = True
                continue
            is_finished = is_sufficient(step) or _is_precise(step, _TARGET_ERROR, _TARGET_RELATIVE_ERROR)
            if is_finished or _needs_move(step) or not self._is_newton_feasible(step, local):
                return None
            is_jacobian_dominant = (step.jacobian_error / step.scale).max() > (step.sampling_error / step.scale).max()
            needs_runs = _get_error(step) <= _TARGET_ERROR or is_jacobian_dominant
            if not needs_runs:
                if not self._is_within_budget(sample.draw_count):
                    return None
                local.double_sample()

    def _sample_until_mixed(self, local: LocalModel) -> SearchFailure | None:
        if failure := self._diagnose_degenerate_draws(local.sample.pool.draws):
            return failure
        while not (mixing := local.sample.assess_mixing(local.basis)).is_mixed:
            self.mixing = mixing
            is_too_slow = mixing.autocorrelation_time * _MIN_EFFECTIVE_DRAW_COUNT > self._max_draws
            if is_too_slow or not self._is_within_budget(2 * local.sample.draw_count):
                return SearchFailure(
                    f"The Markov chains have not mixed after {local.sample.draw_count:,} draws at fixed parameters: "
                    f"their autocorrelation time is at least {mixing.autocorrelation_time:.0f} draws.",
                    "Use a sampler that mixes faster, take several of its steps per call, or raise max_draws.",
                )
            local.double_sample()
        self.mixing = mixing
        return None

    def _diagnose_degenerate_draws(self, draws: Array) -> SearchFailure | None:
        """Recognise the absorbing states of the recursion, which are fixed points but need not be maxima."""
        # An exact E-step has no noise either, but it uses no random numbers and responds to the parameters.
        is_stuck_chain = self._model.has_latent_state and (self._model.has_used_generator or not self._has_changed)
        if np.all(draws == draws[0]) and (is_stuck_chain or self._was_noisy.any()):
            return SearchFailure(
                f"sample_statistics returned the same statistics in all {len(draws):,} draws that were compared.",
                "Check that the sampler accepts moves, and that no class is empty and no variance is zero.",
            )
        is_absorbed = self._was_noisy & ~draws.any(axis=0)
        if is_absorbed.any():
            return SearchFailure(
                f"statistics[{is_absorbed.argmax()}] has become 0 in every draw, as the count of an empty class does. "
                "EM cannot leave such a boundary, whether or not it is a maximum.",
                "Start elsewhere, or remove that part of the model.",
            )
        return None

    def _is_newton_feasible(self, step: NewtonStep, local: LocalModel) -> bool:
        """Whether Newton steps can reach the fixed point, and `max_draws` can measure it, if `step` is right."""
        relative_sampling_error = float((step.sampling_error / step.scale).max())
        return (
            step.is_usable
            and step.shift_norm <= _MAX_TRUST_RADII * TRUST_RADIUS
            and local.sample.draw_count * (relative_sampling_error / _MAX_ERROR) ** 2 < self._max_draws
            # Without noise the draws do not surround the fixed point, so no weights reach it.
            and relative_sampling_error > 1e-6
        )

    def _is_within_budget(self, call_count: int) -> bool:
        return self._call_count + call_count <= self._max_draws

    def _record_point(self, point: WeightedDraws) -> None:
        self._state = SaemState(point.mean, self._model.maximise_parameters(point.mean))
        self.states.append(self._state)

    def _compute_resolution(self) -> Array:
        """Return the change per parameter that counts as rounding error. It matters only where there is no noise."""
        parameters = self._state.parameters
        return np.asarray(1e-10 * (np.abs(parameters) + np.abs(parameters - self._initial_parameters)) + 1e-300)

    def _describe_exhaustion(self) -> SearchFailure:
        step, draw_text = self.step, f"{self._call_count:,} draws"
        advice = (
            "Check that the parameters are identifiable and that the maximum is not on a boundary, "
            "start nearer to it, or raise max_draws."
        )
        if step is None or not step.is_usable:
            return SearchFailure(f"After {draw_text}, the missing information is not measurably below 100%.", advice)
        return SearchFailure(
            f"After {draw_text}, the fixed point is not located precisely enough: the last Newton step is "
            f"{np.abs(step.distance / step.scale).max():.2g} standard errors long, and its Monte Carlo error of "
            f"{_get_error(step):.2g} is itself uncertain by {step.relative_error:.0%}. "
            f"The missing information is about {step.missing_information.max(initial=0):.1%}, and the "
            f"autocorrelation time {self.mixing.autocorrelation_time:.0f}.",
            advice,
        )


def _get_error(step: NewtonStep) -> float:
    return float((step.mc_error / step.scale).max())


def _is_precise(step: NewtonStep, max_error: float, max_relative_error: float) -> bool:
    is_near = np.all(np.abs(step.distance) <= _LINEAR_RANGE * step.scale) and step.shift_norm <= TRUST_RADIUS
    return bool(is_near and _get_error(step) <= max_error and step.relative_error <= max_relative_error)


def _needs_move(step: NewtonStep) -> bool:
    """Whether the fixed point is significantly beyond the range of the linearisation."""
    is_far = np.abs(step.distance) > np.maximum(_LINEAR_RANGE * step.scale, 2 * step.mc_error)
    return bool(is_far.any() or (step.shift_norm > TRUST_RADIUS and _get_error(step) <= _LINEAR_RANGE / 2))
