"""Starting values from the data: a global search on the likelihood with every random effect at zero.

It is for starts that are wrong by orders of magnitude, as after a change of units, where there is no gradient.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from monro.compiler import LANE_COUNT
from monro.kernels import EventTable
from monro.optimisation.arrays import Array, IntArray, Mask
from monro.optimisation.random_key import RandomKey
from monro.population.estimation.correlation_times import find_timing_parameters
from monro.population.problem.problem import LikelihoodSettings, Problem
from monro.population.sampling.runtime import SamplerRuntime
from monro.population.sampling.sampler import ChainUpdate, Sampler

# Differential evolution runs on independent populations of this size, because each tends to collapse onto one maximum.
_POPULATION_SIZE, _GENERATION_COUNT = 2 * LANE_COUNT, 35
# A member moves towards one of this many best members, in about this fraction of its coordinates.
_ELITE_COUNT, _CROSSOVER_PROBABILITY = 10, 0.8
# The fraction of trials that draw one coordinate afresh.
_REDRAW_PROBABILITY = 0.2
# The search uses subjects that have about this many observations between them, and at least this many subjects.
_OBSERVATION_COUNT, _MIN_SUBJECT_COUNT = 150, 12
# The solver's relative tolerance, and the floor under residual SDs as a fraction of a typical observation.
_ODE_TOLERANCE, _SD_FLOOR = 1e-2, 0.01
# The error of a prediction is relative above this fraction of a typical observation, and absolute below it.
_RELATIVE_ERROR_SCALE = 0.1
# The scale of the heavy-tailed offsets from the user's start, on the log scale.
_OFFSET_SCALE = 2.0
# Exponents of (time, observation, dose) in the units that parameters usually have.
_DIMENSIONS = np.array(
    [(1, 0, 0), (-1, 0, 0), (0, 1, 0), (-1, 1, 0), (0, 0, 1), (-1, 0, 1), (0, -1, 1), (-1, -1, 1), (0, 0, 0)]
)
# A logarithm with less information per observation has no effect.
_MIN_CURVATURE = 1e-3
# The indices of the location and of the residual SD among the terms that a continuous observation records.
_LOCATION_TERM, _SD_TERM = 0, 2
# Stands for a variance of zero.
_MIN_LOG_VARIANCE = -60.0


def search_pooled_starts(runtime: SamplerRuntime, subjects: IntArray, count: int, key: RandomKey) -> Array:
    """Return `count` thetas, each from a search of its own, with variances that explain the residuals there."""
    problem, generator = runtime.problem, key.create_generator()
    subject_count = max(int(_OBSERVATION_COUNT / problem.observation_counts[subjects].mean()), _MIN_SUBJECT_COUNT)
    thetas = np.tile(problem.parameterisation.initial_theta, (count, 1))
    selected = np.sort(generator.permutation(subjects)[:subject_count])
    thetas[:, problem.parameterisation.typical] = _run_differential_evolution(problem, selected, count, generator)
    thetas[:, problem.parameterisation.correlations] = 0
    thetas = problem.parameterisation.coordinates.clip_parameters(thetas)
    thetas[:, problem.parameterisation.variances] = _MIN_LOG_VARIANCE
    _replace_idle_values(problem, thetas, _measure_curvatures(runtime, selected, thetas, key))
    _choose_variances(problem, thetas, _measure_curvatures(runtime, selected, thetas, key))
    return thetas


def is_dominated_by_noise(problem: Problem, theta: Array) -> bool:
    """Return whether most continuous observations have a residual SD over their typical prediction at `theta`."""
    indices, is_log_scale = select_measured_rows(problem.event_table)
    if not indices.size:
        return False
    locations, sds = predict_typical_observations(problem, theta[None], indices)
    return bool((sds > np.where(is_log_scale, 1, np.abs(locations))).mean() > 0.5)


def predict_typical_observations(problem: Problem, thetas: Array, indices: IntArray) -> tuple[Array, Array]:
    """Return the locations and residual SDs (indices, thetas) of measured observations, with no random effects."""
    inputs = problem.parameterisation.compute_typical_inputs(thetas).T
    terms = problem.subject_kernel.run_subjects(inputs, tolerance=_ODE_TOLERANCE, workers=problem.workers).recorded
    return terms[indices, _LOCATION_TERM], terms[indices, _SD_TERM]


def select_measured_rows(table: EventTable) -> tuple[IntArray, Mask]:
    """Return the indices of the uncensored continuous observations, and as a column which are on the log scale."""
    endpoints = table.model.observation_models
    is_continuous = np.array([endpoint.is_continuous for endpoint in endpoints])[table.endpoint]
    indices = np.flatnonzero(is_continuous & (table.dataset.censored[table.rows] == 0))
    return indices, np.array([endpoint.is_log_scale for endpoint in endpoints])[table.endpoint[indices], None]


def _run_differential_evolution(problem: Problem, subjects: IntArray, count: int, generator: Generator) -> Array:
    """Return the best typical values of each of `count` populations.

    The predictions are fitted first, with no residual model: an SD such as `b * f` can imitate the data while `f` is
    too small by any factor, which is a wide local maximum of the likelihood.
    """
    parameterisation, typical = problem.parameterisation, problem.parameterisation.typical
    event_table = EventTable(problem.event_table.model, problem.event_table.dataset.take(subjects))
    subset = Problem(event_table, problem.workers, problem.tolerance)
    settings = problem.create_settings(_ODE_TOLERANCE, _SD_FLOOR)

    # With no random effects, a long correlation time of the residuals would stand in for them.
    is_timing, start = find_timing_parameters(parameterisation), parameterisation.initial_theta[typical]

    def build_inputs(members: Array) -> Array:
        thetas = np.tile(parameterisation.initial_theta, (len(members), 1))
        thetas[:, typical] = np.where(is_timing, start, members)
        return subset.parameterisation.compute_typical_inputs(parameterisation.coordinates.clip_parameters(thetas)).T

    def compute_likelihood_losses(members: Array) -> Array:
        losses: Array = -subset.compute_log_likelihoods(build_inputs(members), settings).log_likelihood.sum(axis=0)
        return losses

    pool = _draw_plausible_values(problem, 16 * _POPULATION_SIZE * count, generator)
    initial = pool[: count * _POPULATION_SIZE].reshape(count, _POPULATION_SIZE, -1).copy()
    # A coefficient that starts at 0 has that value in every unit. Arbitrary values would mask the other parameters.
    initial[:, :, (start == 0) & ~parameterisation.coordinates.is_bounded[typical]] = 0
    initial[:, 0] = start
    members = initial
    if compute_prediction_losses := _build_prediction_loss(subset, settings):
        members = _evolve_populations(initial, lambda x: compute_prediction_losses(build_inputs(x)), pool, generator)
        members = np.where(problem.is_residual_parameter, initial, members)
    return np.where(is_timing, start, _evolve_populations(members, compute_likelihood_losses, pool, generator)[:, 0])


def _build_prediction_loss(problem: Problem, settings: LikelihoodSettings) -> Callable[[Array], Array] | None:
    """Return the sum of squared relative errors as a function of the kernel's inputs; None if no row is continuous."""
    table = problem.event_table
    indices, is_log_scale = select_measured_rows(table)
    if not indices.size:
        return None
    observations = table.dataset.dv[table.rows[indices], None]
    scales = _RELATIVE_ERROR_SCALE * problem.typical_magnitudes[table.endpoint[indices], None]
    targets = np.where(is_log_scale, np.log(observations), np.arcsinh(observations / scales))

    def compute_losses(inputs: Array) -> Array:
        output = problem.subject_kernel.run_subjects(inputs, tolerance=settings.ode_tolerance, workers=problem.workers)
        locations = output.recorded[indices, _LOCATION_TERM]
        losses: Array = ((np.where(is_log_scale, locations, np.arcsinh(locations / scales)) - targets) ** 2).sum(axis=0)
        return losses

    return compute_losses


def _evolve_populations(
    members: Array, compute_losses: Callable[[Array], Array], pool: Array, generator: Generator
) -> Array:
    """Return `members` (populations, size, parameters) after differential evolution, sorted by increasing loss."""
    shape, parameter_count = members.shape[:2], members.shape[2]

    def evaluate_members(members: Array) -> Array:
        losses = compute_losses(members.reshape(-1, parameter_count))
        return np.where(np.isfinite(losses), losses, np.inf).reshape(shape)

    members, losses, populations = members.copy(), evaluate_members(members), np.arange(len(members))[:, None]
    for _ in range(_GENERATION_COUNT):
        ranks = np.argsort(losses, axis=1, kind="stable")
        elite = members[populations, ranks[populations, generator.integers(_ELITE_COUNT, size=shape)]]
        first, second = members[populations, generator.integers(_POPULATION_SIZE, size=(2, *shape))]
        mutants = members + generator.uniform(0.3, 1, (*shape, 1)) * (elite - members + first - second)
        trials = np.where(generator.random(members.shape) < _CROSSOVER_PROBABILITY, mutants, members)
        is_redrawn = generator.random(members.shape) < _REDRAW_PROBABILITY / parameter_count
        redrawn = np.where(is_redrawn, pool[generator.integers(len(pool), size=shape)], elite)
        trials = np.where(is_redrawn.any(axis=2, keepdims=True), redrawn, trials)
        trial_losses = evaluate_members(trials)
        is_better = trial_losses <= losses
        members[is_better], losses[is_better] = trials[is_better], trial_losses[is_better]
    return members[populations, np.argsort(losses, axis=1, kind="stable")]


def _draw_plausible_values(problem: Problem, count: int, generator: Generator) -> Array:
    """Return (count, typical values): each is near its start, or is a quantity of the data in some usual unit."""
    dataset, model, rows = problem.event_table.dataset, problem.event_table.model, problem.event_table.rows
    parameters = problem.parameterisation.free_parameters
    shape, starts = (count, len(parameters)), problem.parameterisation.initial_theta[: len(parameters)]

    def draw_magnitudes(values: Array) -> Array:
        magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
        return generator.choice(magnitudes, shape) if len(magnitudes) else np.ones(shape)

    times = dataset.time[rows]
    durations = draw_magnitudes(times - dataset.time[dataset.starts[dataset.subject[rows]]])
    bases = np.stack(
        [durations, draw_magnitudes(dataset.dv[rows]), draw_magnitudes(dataset.amount[dataset.is_dose])], -1
    )
    quantities = (bases ** generator.choice(_DIMENSIONS, shape)).prod(axis=-1) * np.exp(generator.normal(size=shape))
    # A midpoint or a cut-off lies among the values of its column.
    columns = [times, dataset.dv[rows], *(column.read_values(dataset)[rows] for column in model.columns)]
    cells = generator.choice(np.nan_to_num(np.concatenate(columns)), shape)
    signs, offsets = generator.choice([-1.0, 1.0], shape), _OFFSET_SCALE * generator.standard_t(3, shape)
    source = generator.choice(3, shape, p=[0.45, 0.35, 0.2])
    on_log_scale = np.choose(source, [starts + offsets, np.log(quantities), np.log(np.abs(cells) + 1e-300)])
    near_start = starts * np.exp(np.clip(offsets, -30, 30)) * np.where(generator.random(shape) < 0.8, 1, -1)
    unbounded = np.choose(source, [near_start, signs * quantities, cells])
    scales = np.array([parameter.scale for parameter in parameters])
    on_log_scale = np.where(on_log_scale > -600, on_log_scale, starts)
    values: Array = np.select([scales == "log", scales != "identity"], [on_log_scale, starts + offsets], unbounded)
    return values


def _measure_curvatures(runtime: SamplerRuntime, subjects: IntArray, thetas: Array, key: RandomKey) -> Array:
    """Return the Gauss-Newton information per observation about each active input: (thetas, inputs)."""
    sampler, settings = Sampler(runtime, subjects, thetas), runtime.problem.create_settings(sd_floor=_SD_FLOOR)
    for _ in range(2):
        sampler.advance_chains(ChainUpdate(linearises_state=True), settings, key)
        sampler.rescale_difference_steps()
    totals: Array = sampler.split_by_start(sampler.arrays.gauss_newton).diagonal(0, 2, 3).sum(axis=1)
    return totals / float(runtime.problem.observation_counts[subjects].sum())


def _replace_idle_values(problem: Problem, thetas: Array, curvatures: Array) -> None:
    """Move each logarithm that has no effect next to the one whose start was nearest, which may have the same unit.

    Half of the thetas keep the ratio of the two starts, and the others take the value itself.
    """
    parameterisation, start = problem.parameterisation, problem.parameterisation.initial_theta
    is_structural_log = parameterisation.coordinates.is_log[parameterisation.typical] & ~problem.is_residual_parameter
    indices = np.flatnonzero(is_structural_log & (parameterisation.active_indices >= 0))
    for row, theta in enumerate(thetas):
        is_idle = curvatures[row, parameterisation.active_indices[indices]] < _MIN_CURVATURE
        if (determined := indices[~is_idle]).size:
            idle = indices[is_idle]
            nearest = determined[np.abs(start[idle, None] - start[determined]).argmin(axis=1)]
            theta[idle] = theta[nearest] + (row % 2) * (start[idle] - start[nearest])


def _choose_variances(problem: Problem, thetas: Array, curvatures: Array) -> None:
    """Give each effect the SD that moves a subject's predictions by about one pooled residual SD."""
    parameterisation, variances = problem.parameterisation, problem.parameterisation.variances
    log_variances = parameterisation.estimate_log_variances(1 / curvatures[:, : parameterisation.effect_count])
    log_variances = np.where(np.isfinite(log_variances), log_variances, parameterisation.initial_theta[variances])
    is_unitless = parameterisation.coordinates.is_unitless_variance[variances]
    thetas[:, variances] = np.where(is_unitless, np.clip(log_variances, -2, 0), log_variances)
