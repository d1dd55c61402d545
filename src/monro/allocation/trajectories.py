"""Sample paths of the allocation in simulated trials, and their convergence to the target."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from monro.allocation.asymptotics import Theory, theory
from monro.allocation.design import Design
from monro.allocation.moments import get_gain_schedule, is_linear_rule, share_moments
from monro.allocation.scenario import Scenario, ScenarioLike, validate_scenario
from monro.allocation.simulation import TrialSimulator, validate_seed
from monro.approximation import Power, Schedule, Study
from monro.approximation.theory.study import compute_error_curve
from monro.errors import InputError
from monro.validation import validate_integer

_MAX_CHECKPOINT_COUNT = 50
_EXAMPLE_PATH_COUNT = 8


@dataclass(frozen=True, eq=False)
class Paths:
    """Simulated trials, observed at checkpoints.

    Attributes
    ----------
    design
        The simulated design.
    scenario
        The true parameters.
    seed
        The seed of the simulation.
    patients
        The number of enrolled patients at each checkpoint, geometrically spaced.
    shares
        The allocation proportions, (runs, checkpoints, arms). After a trial has stopped they stay as they were.
    chances
        The allocation probabilities of the last patient before each checkpoint, (runs, checkpoints, arms). NaN
        after a trial has stopped.
    theory
        The asymptotic theory of the design under the scenario.
    """

    design: Design
    scenario: Scenario
    seed: int
    patients: NDArray[np.int64]
    shares: NDArray[np.float64]
    chances: NDArray[np.float64]
    theory: Theory

    def study(self, arm: int = 0, *, chances: bool = False) -> Study:
        """Compute the root-mean-square distance from the target at each checkpoint.

        Parameters
        ----------
        arm
            The zero-based index of the arm.
        chances
            If True, use the arm's allocation probability instead of its proportion.

        Returns
        -------
        Study
            The error curve and its log-log slope, with the limiting and exact curves where they are known.

        Raises
        ------
        InputError
            If the rule has no fixed target under the scenario, the design has interim looks, or `arm` is out of range.
        """
        design, scenario, target, use_probabilities = self.design, self.scenario, self.theory.target, chances
        if design.look_schedule.look_count > 1:
            raise InputError("Trials that stop at a look do not converge. Study the design without its looks.")
        if target is None:
            raise InputError(f"Under {scenario}, {design.rule} has no target to measure an error from.")
        arm = validate_integer("The arm", arm, 0, len(target) - 1)
        errors = (self.chances if use_probabilities else self.shares)[:, :, arm] - target[arm]
        rate = self.theory.chances_rate if use_probabilities else self.theory.rate
        variance = None if rate.covariance is None else float(np.asarray(rate.covariance)[arm, arm])
        # A proportion is the running mean of the assignments, which is the recursion with gain 1/n.
        schedule: Schedule = Power(1, 1)
        exact_errors = None
        if is_linear_rule(design.rule):
            if use_probabilities:
                schedule = get_gain_schedule(design.rule, design.arm_count)
            elif not (design.burn_in_length or scenario.has_pending_outcomes or scenario.has_trend):
                rates = scenario.initial_means if design.better == "higher" else 1 - scenario.initial_means
                means, covariances = share_moments(design.rule, rates, self.patients.tolist())
                exact_errors = np.sqrt((means[:, arm] - target[arm]) ** 2 + covariances[:, arm, arm])
        slope_mask = self.patients >= min(max(design.patients / 10, design.burn_in_length), design.patients / 2)
        # A proportion that equals its target by design has only a rounding error, which has no meaningful slope.
        squared_errors = np.where(np.abs(errors) > 1e-12, errors**2, 0).T
        return Study(
            schedule=schedule,
            averaged=False,
            rate=replace(rate, covariance=variance if variance and variance > 1e-12 else None),
            final=errors[:, -1],
            paths=errors[:_EXAMPLE_PATH_COUNT],
            **compute_error_curve(self.patients, squared_errors, exact_errors, slope_mask),
        )


def paths(
    design: Design, scenario: ScenarioLike, runs: int = 2000, *, seed: int = 1, threads: int | None = None
) -> Paths:
    """Simulate trials, and store their allocation proportions and probabilities at up to 50 checkpoints.

    Parameters
    ----------
    design
        The design to simulate.
    scenario
        A `Scenario`, or one success rate per arm.
    runs
        The number of trials, from 40 to 50,000.
    seed
        The seed. The trials are the first `runs` trials of `evaluate` with the same seed.
    threads
        The number of threads; None uses every available core. The result does not depend on it.

    Returns
    -------
    Paths
        The sample paths, with the asymptotic theory.

    Raises
    ------
    InputError
        If `scenario` does not match `design`, `runs` is out of range, or the target gives an invalid weight.
    """
    scenario = validate_scenario(design, scenario)
    run_count, seed = validate_integer("The number of runs to store", runs, 40, 50_000), validate_seed(seed)
    checkpoints = np.unique(np.geomspace(2, design.patients, _MAX_CHECKPOINT_COUNT).round().astype(np.int64))
    simulator = TrialSimulator(design, scenario, checkpoints=checkpoints.tolist())
    batches = simulator.iterate_batches(scenario, run_count, seed, threads)
    row_count = simulator.locate_measure("patients") + 1 if design.looks else simulator.checkpoint_row_count
    rows = np.hstack([batch[:row_count].copy() for batch in batches])
    values = rows[: simulator.checkpoint_row_count].T.reshape(run_count, len(checkpoints), 2, design.arm_count)
    if design.looks:
        values[checkpoints > rows[-1, :, None], 1] = np.nan
    return Paths(design, scenario, seed, checkpoints, values[:, :, 0], values[:, :, 1], theory(design, scenario))
