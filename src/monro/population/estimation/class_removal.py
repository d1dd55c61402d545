"""Whether the data need each class of a mixture: how much worse they are fitted without it."""

from __future__ import annotations

import math
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from monro.formatting import format_count
from monro.optimisation.driver import Failure, Trace
from monro.optimisation.objective import Request
from monro.optimisation.options import ScoringOptions
from monro.optimisation.random_key import RandomKey
from monro.optimisation.stages import run_fisher_scoring
from monro.optimisation.trust_region import OptimiserState
from monro.population.estimation.maximum import MeasuredMaximum
from monro.population.estimation.mixture_route import find_mixture_route
from monro.population.result.fit import Fit
from monro.population.result.parts import ClassRemoval

_OPTIONS = ScoringOptions(max_iterations=15)
# A class with a smaller sum of posterior probabilities is empty.
_MIN_CLASS_SIZE = 0.5


def assess_classes(fit: Fit, maximum: MeasuredMaximum[Any], key: RandomKey) -> Fit:
    """Return the `fit` of a mixture, with a sentence under its verdict if the data do not need some class."""
    if fit.free and fit.settings.starts and not maximum.is_frozen:
        fit = replace(fit, class_removals=_measure_class_removals(maximum, key))
    return replace(fit, explanation=f"{fit.explanation} {_describe_needless_classes(fit)}".rstrip())


def _describe_needless_classes(fit: Fit) -> str:
    mixture, probabilities = fit.model.mixture, fit.effects.class_probabilities
    assert mixture is not None
    assert probabilities is not None
    sizes = probabilities[fit.observed_subjects].sum(axis=0)
    if sizes.min() < _MIN_CLASS_SIZE:
        return (
            f"The class {mixture.names[sizes.argmin()]} is empty (it holds {sizes.min():.2f} subjects), so its own "
            "parameters mean nothing. Remove it."
        )
    if not (removals := [x for x in fit.class_removals if x.name in fit.unsupported_classes]):
        return ""
    removal = min(removals, key=lambda x: x.increase)
    return (
        f"The data do not support {len(sizes)} classes: without {removal.name}, -2LL is only "
        f"{max(removal.increase, 0):.1f} higher, with {format_count(removal.parameter_count, 'parameter')} fewer, so "
        "BIC prefers that. Do not interpret the classes."
    )


def _measure_class_removals(maximum: MeasuredMaximum[Any], key: RandomKey) -> tuple[ClassRemoval, ...]:
    """Maximise the likelihood from `maximum` without each class in turn."""
    route, objective, theta = find_mixture_route(maximum.route), maximum.objective, maximum.theta
    mixture, usage = route.problem.event_table.model.mixture, route.coordinate_usage
    assert mixture is not None
    probability_count = math.ceil((~usage.any(axis=0)).sum() / (len(usage) - 1))
    removals = []
    for index, name in enumerate(mixture.names):
        class_key, increase = key.derive_key(index), math.inf
        state = replace(objective.init(theta, class_key.derive_key("init"), maximum.state), removed_class=index)
        evaluation, state = objective.evaluate(theta, state, Request("value"), class_key.derive_key("start"))
        if math.isfinite(evaluation.deviance):
            result = run_fisher_scoring(
                objective, OptimiserState(theta, state), _OPTIONS, Trace(sys.maxsize), class_key
            )
            if not isinstance(result, Failure):
                end = result.optimiser
                evaluation, _ = objective.evaluate(end.theta, end.objective_state, Request("value"), class_key)
            increase = float(np.fmin(evaluation.deviance - maximum.evaluation.deviance, math.inf))
        class_parameter_count = int((usage[index] & (usage.sum(axis=0) == 1)).sum())
        removals.append(ClassRemoval(name, increase, class_parameter_count + probability_count))
    return tuple(removals)
