"""Local proposals for subjects whose conditional distribution is far from normal.

A subject who absorbs about as fast as it eliminates has an individual flip-flop: two thin ridges at right angles. No
draw near one reaches the other, so no Monte Carlo error would show that it is missing.
"""

from __future__ import annotations

import numpy as np

from monro.optimisation.arrays import Array, Mask
from monro.optimisation.random_key import RandomKey
from monro.population.problem.problem import COMPARISON_TOLERANCE
from monro.population.sampling.buffers import LOCAL_PROPOSAL_COUNT
from monro.population.sampling.mode_search import LOG_DENSITY_ROW, LOG_MASS_ROW, LOG_PROPOSAL_ROW, POINT_ROW
from monro.population.sampling.sampler import Sampler

# A point needs a local proposal if it has this fraction of the mass, draws there would have this many times the mean
# weight, and together these would add this much to the weights' relative variance.
_MIN_MASS, _MIN_WEIGHT, _MIN_VARIANCE = 3e-4, 5.0, 0.5
_MAX_ROUNDS = 3


def update_local_proposals(sampler: Sampler, key: RandomKey, is_selected: Mask | None = None) -> None:
    """Search the modes of the selected subjects (default: all), and add local proposals where they are needed."""
    if is_selected is None:
        if np.array_equal(sampler.mode_search_thetas, sampler.thetas):
            return
        sampler.mode_search_thetas = sampler.thetas.copy()
    mask = np.ones(len(sampler.subjects), bool) if is_selected is None else is_selected
    # Where some subjects need local proposals, the searches of others will have missed their modes by chance.
    for round_index in range(_MAX_ROUNDS if sampler.parameterisation.effect_count else 0):
        covered_count = (sampler.arrays.local_proposal_index >= 0).sum()
        _run_mode_search(sampler, mask, key.derive_key(round_index))
        if (sampler.arrays.local_proposal_index >= 0).sum() == covered_count:
            break


def _run_mode_search(sampler: Sampler, is_selected: Mask, key: RandomKey) -> None:
    d, unit_batches, proposal_batches = sampler.parameterisation.effect_count, [], []
    for units, reports in sampler.search_modes(is_selected, sampler.problem.create_settings(COMPARISON_TOLERANCE), key):
        needs_proposals = _find_uncovered_points(reports).any(axis=1)
        if needs_proposals.any():
            units, reports = units[needs_proposals], reports[needs_proposals]
            unit_batches.append(units)
            proposal_batches.append(_select_local_proposals(reports, d))
            best_lanes = reports[:, LOG_DENSITY_ROW].argmax(axis=1)
            sampler.arrays.mode[units] = reports[np.arange(len(units)), POINT_ROW : POINT_ROW + d, best_lanes]
    if unit_batches:
        sampler.add_local_proposals(np.concatenate(unit_batches), np.concatenate(proposal_batches))


def _find_uncovered_points(reports: Array) -> Mask:
    log_total = np.fmax.reduce(reports[:, LOG_MASS_ROW], axis=1, keepdims=True)
    log_masses = reports[:, LOG_MASS_ROW] - log_total
    log_weights = reports[:, LOG_DENSITY_ROW] - log_total - reports[:, LOG_PROPOSAL_ROW]
    is_uncovered: Mask = (log_masses > np.log(_MIN_MASS)) & (log_weights > np.log(_MIN_WEIGHT))
    is_uncovered &= log_masses + log_weights > np.log(_MIN_VARIANCE)
    return is_uncovered


def _select_local_proposals(reports: Array, d: int) -> Array:
    """Select the point with the largest mass, and then each time the point that those so far cover worst."""
    unit_count, lane_count = len(reports), reports.shape[2]
    units, points = np.arange(unit_count), reports[:, POINT_ROW : POINT_ROW + d].mT
    proposals = np.empty((unit_count, LOCAL_PROPOSAL_COUNT, d + 1, d))
    log_coverage = np.full((unit_count, lane_count), -np.inf)
    log_masses, log_densities = np.nan_to_num(reports[:, LOG_MASS_ROW], nan=-np.inf), reports[:, LOG_DENSITY_ROW]
    lanes = log_masses.argmax(axis=1)
    for index in range(LOCAL_PROPOSAL_COUNT):
        lower = np.tril(reports[units, POINT_ROW + d :, lanes].reshape(unit_count, d, d))
        precision = lower + np.tril(lower, -1).mT
        # The factor of the inverse, without forming an inverse that rounding may leave indefinite.
        upper = np.linalg.cholesky(precision[:, ::-1, ::-1])[:, ::-1, ::-1]
        proposals[:, index, 0], proposals[:, index, 1:] = points[units, lanes], np.linalg.inv(upper).mT
        offsets = points - points[units, lanes, None]
        distances = ((offsets @ precision) * offsets).sum(axis=2)
        log_student = (log_densities - log_masses)[units, lanes, None] - (2 + d / 2) * np.log1p(distances / 4)
        log_coverage = np.logaddexp(log_coverage, log_student)
        lanes = np.nan_to_num(log_masses + log_densities - log_coverage, nan=-np.inf).argmax(axis=1)
    return proposals
