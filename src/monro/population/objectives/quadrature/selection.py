"""Which models quadrature can fit, and for which it is the default."""

from __future__ import annotations

from monro.compiler import find_symbols, sort_topologically
from monro.errors import ModelError
from monro.kernels import EventTable
from monro.models.dynamics import time_after_dose
from monro.population.objectives.quadrature.rules import MAX_EFFECT_COUNT
from monro.population.problem.problem import Problem

# With three effects, quadrature is at best twice as fast as sampling, and much slower if some subjects need many nodes.
_MAX_DEFAULT_EFFECT_COUNT = 2
_MIN_NORMAL_SUBJECT_COUNT = 100


def has_independent_rows(event_table: EventTable) -> bool:
    """Return whether each row's log density is a formula in its own data and the parameters."""
    model = event_table.model
    uses_doses = time_after_dose in set(find_symbols(model.formulas))
    return not (model.has_row_dependence or event_table.occasion_inputs or uses_doses)


def is_quadrature_preferred(problem: Problem) -> bool:
    """Return whether quadrature is cheaper than sampling, and the graph shows no jump in a random effect."""
    parameterisation = problem.parameterisation
    if parameterisation.effect_count > _MAX_DEFAULT_EFFECT_COUNT or not has_independent_rows(problem.event_table):
        return False
    endpoints = parameterisation.model.observation_models
    if all(x.is_continuous for x in endpoints):
        # Measurements give nearly normal conditional distributions, for which sampling needs few draws.
        is_normal = problem.is_continuous and all(x.gaussian_sd is not None for x in endpoints)
        is_small = len(problem.observed_subjects) < _MIN_NORMAL_SUBJECT_COUNT
        if parameterisation.effect_count != 1 or (is_normal and is_small):
            return False
    steps = (x for x in sort_topologically(parameterisation.model.formulas) if x.op in ("less", "less_equal", "floor"))
    effects = {p.symbol for p in parameterisation.active_parameters[: parameterisation.effect_count]}
    return effects.isdisjoint(find_symbols(steps))


def validate_effect_count(problem: Problem) -> None:
    """Raise `ModelError` if a subject has too many random effects for a product rule."""
    if len(names := problem.parameterisation.effect_names) > MAX_EFFECT_COUNT:
        raise ModelError(
            f'The method "quadrature" integrates over at most {MAX_EFFECT_COUNT} random effects, and a subject has '
            f'{len(names)}: {", ".join(names)}. Use the default method, which is also exact, or "laplace".'
        )
