"""Extends intervals over an exchanged image that is not a maximum of its own.

Such an image is a shoulder of the likelihood. It can fit nearly as well as the maximum, and lie beyond the first point
at which a profile reaches its critical value.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from monro.optimisation.arrays import Array
from monro.optimisation.objective import S
from monro.optimisation.profiling import optimise_other_coordinates
from monro.optimisation.random_key import RandomKey
from monro.optimisation.range_scan import INTERVAL_DEVIANCE
from monro.population.estimation.inference import Inference
from monro.population.estimation.maximum import MeasuredMaximum
from monro.population.problem.preconditioning import Preconditioner


def cover_images(
    inference: Inference,
    maximum: MeasuredMaximum[S],
    other_maxima: Sequence[Array],
    preconditioner: Preconditioner,
    key: RandomKey,
) -> Inference:
    """Return `inference` with limits that cover each image of `maximum` that led to none of `other_maxima`."""
    problem, objective, theta = maximum.route.problem, maximum.objective, maximum.theta
    detector, typical = maximum.route.detector, problem.parameterisation.typical
    if inference.inseparable_groups or not detector.has_distribution_phase:
        return inference
    for image in detector.construct_images(theta):
        distances = np.linalg.norm((np.array([theta, *other_maxima]) - image)[:, typical], axis=1)
        if distances.argmin() or detector.has_slow_absorption(image) != detector.has_slow_absorption(theta):
            continue
        # An SD may be at zero on one side only, and scoring is slow to leave it.
        is_collapsed = objective.coordinates.is_variance & maximum.diagnostics.constraints.is_near_bound
        start = np.where(is_collapsed, np.maximum(objective.coordinates.initial_theta, theta), theta)
        start[typical] = image[typical]
        index = np.argsort(np.abs(image - theta)[typical])[-1:]
        points = optimise_other_coordinates(
            objective, maximum.state, maximum.diagnostics.constraints, start[None], index, key
        )
        excess = objective.compare_points(theta, points, maximum.state, "precise", key).changes[0]
        # The image mirrors the maximum, so each side is as wide as the maximum's opposite one, unless that is open.
        widths = np.abs(inference.limits - inference.estimates)
        offsets = np.where(np.isinf(widths[::-1]), widths, widths[::-1])
        offsets = np.fmin(offsets, INTERVAL_DEVIANCE**0.5 * inference.standard_errors) * [[-1], [1]]
        position = preconditioner.convert_to_position(points[0])
        inference = replace(inference, limits=inference.extend_limits(position, position + offsets, excess))
    return inference
