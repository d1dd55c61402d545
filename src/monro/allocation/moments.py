"""Exact means and covariances of the allocation proportions, for rules that are linear in their probabilities."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeGuard

import numpy as np
from numpy.typing import NDArray

from monro.allocation.design import Design
from monro.allocation.rules import Rule
from monro.allocation.scenario import Scenario
from monro.allocation.step_size import StepSize
from monro.allocation.urns import Urn, build_play_the_winner_matrices, build_replacement_matrices
from monro.approximation import Power, Schedule, update_estimate
from monro.approximation.theory.moments import iterate_gain_chunks
from monro.compiler import FLOATS, Kernel, ModuleBuilder
from monro.errors import InputError
from monro.validation import validate_integer


def is_linear_rule(rule: Rule) -> TypeGuard[Urn | StepSize]:
    """Return whether the expected step of the allocation probabilities is a fixed linear function of them."""
    if isinstance(rule, StepSize):
        return rule.target is None and not rule.gain.adaptive
    return isinstance(rule, Urn) and rule.is_path_independent


def get_gain_schedule(rule: Urn | StepSize, arm_count: int) -> Schedule:
    """Return the gains of the recursion on the probabilities. An urn's gain is 1 / its number of balls."""
    return rule.gain if isinstance(rule, StepSize) else Power(1, 1, arm_count * rule.balls)


def compute_step_targets(
    rule: Urn | StepSize, estimated_rates: NDArray[np.inexact]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return (success, failure) matrices whose row k is what the probabilities move towards after an outcome on arm k.

    A step-size rule must have no target. Complex `estimated_rates` propagate, for complex-step differentiation.
    """
    if isinstance(rule, Urn):
        success_matrix, failure_matrix = build_replacement_matrices(rule, list(estimated_rates))
    else:
        success_matrix, failure_matrix = build_play_the_winner_matrices([1.0] * len(estimated_rates))
    return np.array(success_matrix), np.array(failure_matrix)


def _compile_moment_kernel(rule: Urn | StepSize, rates: NDArray[np.float64]) -> Kernel:
    """Compile the recursion on `state` (2 + 3 arms, arms).

    Rows 0 and 1 are the means of the probabilities and of the arm sizes. Then follow three matrices: the covariance of
    the probabilities, their cross-covariance with the sizes, and the covariance of the sizes.
    """
    arm_count = len(rates)
    success_matrix, failure_matrix = compute_step_targets(rule, rates)
    mean_targets = rates[:, None] * success_matrix + (1 - rates[:, None]) * failure_matrix
    second_moments = np.einsum("k,ki,kj->ijk", rates, success_matrix, success_matrix)
    second_moments += np.einsum("k,ki,kj->ijk", 1 - rates, failure_matrix, failure_matrix)

    module = ModuleBuilder(1)
    f = module.add_function("advance", state=FLOATS, gains=FLOATS, step_count=int)
    with f.emit_for(f.scalars["step_count"]) as step:
        gain = np.array([f.buffers["gains"][step]], object)
        state_size = (2 + 3 * arm_count) * arm_count
        state = np.array([f.buffers["state"][i] for i in range(state_size)], object).reshape(-1, arm_count)
        probabilities, sizes = state[0], state[1]
        covariance, cross_covariance, size_covariance = state[2:].reshape(3, arm_count, arm_count)
        mean_target, target_cross_covariance = probabilities @ mean_targets, covariance @ mean_targets
        target_covariance = second_moments @ probabilities - np.outer(mean_target, mean_target)
        assignment_covariance = np.diag(probabilities) - np.outer(probabilities, probabilities)
        new_state = [
            update_estimate(probabilities, mean_target, gain),
            sizes + probabilities,
            (1 - gain) ** 2 * covariance
            + gain * (1 - gain) * (target_cross_covariance + target_cross_covariance.T)
            + gain**2 * target_covariance,
            update_estimate(
                cross_covariance + covariance, mean_targets.T @ (cross_covariance + assignment_covariance), gain
            ),
            size_covariance + cross_covariance + cross_covariance.T + assignment_covariance,
        ]
        for i, value in enumerate(np.vstack(new_state).flat):
            f.buffers["state"][i] = value
    return module.compile_kernels()["advance"]


def share_moments(
    rule: Rule | str, rates: Iterable[float], patients: Sequence[int]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Compute the exact means and covariances of the allocation proportions, with no burn-in and no delay.

    Parameters
    ----------
    rule
        An urn with fixed replacement matrices, or step-size allocation with no target and a non-adaptive gain; or the
        text form of one.
    rates
        The success probability of each arm.
    patients
        The trial sizes, in increasing order, each at most 10^9 / arms^3.

    Returns
    -------
    means : ndarray
        The mean proportions, (sizes, arms).
    covariances : ndarray
        Their covariance matrices, (sizes, arms, arms).

    Raises
    ------
    InputError
        If `rule` is of another kind, or `patients` is out of order or out of range.
    """
    scenario = Scenario(rates)
    arm_count = scenario.arm_count
    rule = Design(rule, arm_count, arm_count).rule
    if not is_linear_rule(rule):
        raise InputError(
            f"{rule} is not linear in its probabilities, so its moments have no exact recursion. Simulate it."
        )
    state = np.zeros((2 + 3 * arm_count, arm_count))
    state[0] = 1 / arm_count
    kernel = _compile_moment_kernel(rule, scenario.initial_means).bind_arguments(state=state)

    means, covariances, previous_size = [], [], 0
    for size in patients:
        size = validate_integer("The number of patients", size, max(previous_size, 1), 10**9 // arm_count**3)
        for _, gains in iterate_gain_chunks(get_gain_schedule(rule, arm_count), previous_size, size):
            kernel(gains=gains, step_count=len(gains))
        means.append(state[1] / size)
        covariances.append(state[-arm_count:] / size**2)
        previous_size = size
    return np.array(means), np.array(covariances)
