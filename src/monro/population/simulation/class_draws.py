"""Draws of a mixture's classes, with the random effects that go with them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from monro.compiler import WorkerPool
from monro.kernels import EventTable
from monro.optimisation.random_key import RandomKey
from monro.population.estimation.mixture_route import find_mixture_route
from monro.population.estimation.routes import iterate_routes
from monro.population.problem.class_probabilities import ClassProbabilities, choose_classes
from monro.population.problem.problem import Problem
from monro.population.problem.validation import raise_infeasible_subject
from monro.population.simulation.array_types import FloatArray
from monro.population.simulation.generators import create_generator


def draw_conditional_classes(
    event_table: EventTable,
    draw_count: int,
    seed: int,
    tolerance: float,
    workers: WorkerPool,
    draw_effects: Callable[[EventTable, int, int, float, WorkerPool], FloatArray],
) -> FloatArray:
    """Return (subjects, effects + 1, draws) given the observations: each draw's effects, and then its class.

    `draw_effects` does the same for a model without a mixture.
    """
    rng, posteriors = create_generator(seed, "classes"), _estimate_posteriors(event_table, seed, tolerance, workers)
    # Stratified, so that each class has its fraction of a subject's draws.
    uniforms = (np.arange(draw_count) + rng.random((posteriors.shape[1], 1))) / draw_count
    classes, effects = choose_classes(posteriors[..., None], rng.permuted(uniforms, axis=1)), None
    for index, model in enumerate(event_table.model.class_models):
        if (subjects := np.flatnonzero((classes == index).any(axis=1))).size:
            table = EventTable(model, event_table.dataset.take(subjects), parent=event_table)
            class_effects = draw_effects(table, draw_count, int(rng.integers(2**62)), tolerance, workers)
            effects = np.zeros((len(classes), *class_effects.shape[1:])) if effects is None else effects
            effects[subjects] = np.where(classes[subjects, None] == index, class_effects, effects[subjects])
    assert effects is not None
    return np.concatenate([effects, classes[:, None]], axis=1)


@np.errstate(all="ignore")
def _estimate_posteriors(event_table: EventTable, seed: int, tolerance: float, workers: WorkerPool) -> FloatArray:
    """Return (classes, subjects) at the model's starting values. A subject with no observations has the prior."""
    posteriors = ClassProbabilities(event_table).initial_probabilities.copy()
    if not len(event_table.rows):
        return posteriors
    problem, key = Problem(event_table, workers, tolerance), RandomKey(seed)
    route, theta = find_mixture_route(next(iterate_routes(problem, "newton"))), problem.parameterisation.initial_theta
    objective = route.create_objective(problem.observed_subjects, problem.create_settings())
    state = route.search_modes(objective, theta, objective.init(theta, key), key.derive_key("modes"))
    evaluation, state = route.evaluate_estimate(objective, theta, state, False, key.derive_key("value"))
    if (infeasible := problem.observed_subjects[~np.isfinite(evaluation.log_likelihoods)]).size:
        inputs = problem.parameterisation.compute_typical_inputs(theta)[:, None]
        raise_infeasible_subject(event_table, int(infeasible[0]), inputs)
    assert state.terms is not None
    posteriors[:, problem.observed_subjects] = state.terms.posteriors
    return posteriors
