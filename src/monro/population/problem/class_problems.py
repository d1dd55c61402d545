"""A mixture as one ordinary problem for each class."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from monro.compiler import find_symbols
from monro.kernels import EventTable
from monro.models import Model
from monro.models.correlation import merge_overlapping_groups
from monro.optimisation.arrays import IntArray
from monro.population.problem.problem import Problem
from monro.population.problem.validation import find_impossible_subjects, validate_initial_likelihood


class ClassProblem(NamedTuple):
    """The problem of one class. Its `observed_subjects` lack those whose data are impossible in that class."""

    problem: Problem
    # The indices of its coordinates in the mixture's theta, and of its random effects among the mixture's.
    coordinate_indices: IntArray
    effect_indices: IntArray


def build_class_problems(problem: Problem) -> list[ClassProblem]:
    """Return the problem of each class of the mixture of `problem`. Raise if a subject is impossible in them all."""
    parameterisation, class_problems = problem.parameterisation, []
    for model in problem.event_table.model.class_models:
        with problem.compilation.measure_block():
            event_table = EventTable(
                _fix_unused_parameters(model), problem.event_table.dataset, parent=problem.event_table
            )
        class_problem = Problem(event_table, problem.workers, problem.tolerance)
        class_problem.compilation, class_layout = problem.compilation, class_problem.parameterisation
        if model.dynamics.states or not problem.is_continuous:  # Otherwise every value has a density.
            impossible_subjects = find_impossible_subjects(class_problem)
            class_problem.observed_subjects = np.setdiff1d(class_problem.observed_subjects, impossible_subjects)
        coordinate_indices = np.array([parameterisation.names.index(name) for name in class_layout.names], np.int64)
        effect_indices = np.array(
            [parameterisation.effect_names.index(name) for name in class_layout.effect_names], np.int64
        )
        class_problems.append(ClassProblem(class_problem, coordinate_indices, effect_indices))
    possible_subjects = np.concatenate([x.problem.observed_subjects for x in class_problems])
    if not np.isin(problem.observed_subjects, possible_subjects).all():
        validate_initial_likelihood(problem)
    return class_problems


def _fix_unused_parameters(model: Model) -> Model:
    """Return `model` without the coordinates and random effects that only other classes use, and without priors."""
    symbols, ids = set(find_symbols(model.formulas)), model.parameter_index.ids
    unused_names = {parameter.name for parameter in model.parameters if parameter.symbol not in symbols}
    model = replace(model, priors=()).fixing(unused_names)
    # The coordinates of a block, or of a shared value, describe it only as a whole.
    groups = [block.names for block in model.blocks]
    groups += [tuple(name for label in group for name in ids[label].names) for group in model.shared]
    linked_names = {
        name for group in merge_overlapping_groups(groups) if not unused_names.issuperset(group) for name in group
    }
    return model.fixing(
        {x.label: 0.0 for x in ids.values() if x.kind == "sd" and x.names[0] in unused_names - linked_names}
    )
