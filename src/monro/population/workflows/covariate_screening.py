"""Score tests that predict each candidate effect's decrease in -2LL from conditional moments, without a fit.

By Fisher's and Louis' identities, a shift of a subject's mean has the score P E(effects) and the information
P - P Var(effects) P, where P is the population's precision matrix. Unlike a regression on conditional modes, this
accounts for shrinkage.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from monro.compiler import WorkerPool
from monro.data import Dataset
from monro.kernels import EventTable
from monro.models import Model
from monro.population.estimation.fitting import evaluate
from monro.population.problem.problem import Problem
from monro.population.result.settings import EXACT_OBJECTIVE
from monro.population.sampling.conditional import draw_conditional_effects
from monro.population.workflows.covariate_candidates import CovariateEffect
from monro.population.workflows.refit_options import RefitOptions

_DRAW_COUNT = 256


class _Regressor(NamedTuple):
    random_effect_index: int
    subject_values: NDArray[np.float64]


def compute_score_statistics(
    model: Model,
    data: Dataset,
    refit_options: RefitOptions,
    seed: int,
    included_effects: Sequence[CovariateEffect],
    candidates: Sequence[CovariateEffect],
) -> list[float]:
    """Return one statistic per candidate. `model` has `included_effects` and starts at its estimates.

    The statistic is NaN for a time-varying covariate, for a parameter with no random effect, in a mixture, and with
    group effects, which make the subjects dependent.
    """
    problem = Problem(EventTable(model, data), WorkerPool(1), refit_options.tolerance)
    parameterisation, subjects = problem.parameterisation, problem.observed_subjects
    random_effect_names = parameterisation.effect_names
    is_unsupported = model.mixture or model.parameter_index.group_levels
    if is_unsupported or not any(effect.parameter in random_effect_names for effect in candidates):
        return [math.nan] * len(candidates)
    if refit_options.objective == EXACT_OBJECTIVE:
        draws = draw_conditional_effects(problem, _DRAW_COUNT, seed)[subjects]
        means = draws.mean(axis=2)
        draws -= means[:, :, None]
        covariances = draws @ draws.transpose(0, 2, 1) / _DRAW_COUNT
    else:
        method, tolerance = refit_options.method, refit_options.tolerance
        effects = evaluate(model, data, method=method, check_exact=False, threads=1, tolerance=tolerance).effects
        means, covariances = effects.means[subjects], effects.covariances[subjects]
    precision = np.linalg.inv(parameterisation.compute_covariance(parameterisation.initial_theta))
    scores = means @ precision
    information = precision - precision @ covariances @ precision

    def build_regressors(effect: CovariateEffect) -> list[_Regressor]:
        values = effect.compute_regressors(data)
        if effect.parameter not in random_effect_names or (values != values[data.starts[data.subject]]).any():
            return []
        index = random_effect_names.index(effect.parameter)
        return [_Regressor(index, column) for column in values[data.starts[subjects]].T]

    # The typical values and the included effects are nuisance parameters, re-estimated with each candidate.
    nuisance_regressors = [
        _Regressor(index, np.ones(len(means)))
        for index, name in enumerate(random_effect_names)
        if name in parameterisation.names
    ]
    nuisance_regressors += [regressor for effect in included_effects for regressor in build_regressors(effect)]
    baseline = _compute_joint_statistic(nuisance_regressors, scores, information)
    statistics = [
        _compute_joint_statistic(nuisance_regressors + regressors, scores, information) - baseline
        if regressors
        else math.nan
        for regressors in map(build_regressors, candidates)
    ]
    # A negative statistic means that the estimated information is indefinite.
    return [statistic if statistic > -1e-6 else math.nan for statistic in statistics]


def _compute_joint_statistic(
    regressors: Sequence[_Regressor], scores: NDArray[np.float64], information: NDArray[np.float64]
) -> float:
    """Return the score statistic, from `scores` (subjects, effects) and `information` (subjects, effects, effects)."""
    if not regressors:
        return 0.0
    indices = [regressor.random_effect_index for regressor in regressors]
    design = np.array([regressor.subject_values for regressor in regressors]).T
    total_information = np.einsum("ia,iab,ib->ab", design, information[:, indices][:, :, indices], design)
    # Scaling to a unit diagonal makes the rank cut-off independent of the covariates' units.
    scale = np.sqrt(np.abs(total_information.diagonal())) + 1e-150
    score = (design * scores[:, indices]).sum(axis=0) / scale
    return float(score @ np.linalg.pinv(total_information / np.outer(scale, scale), rcond=1e-8, hermitian=True) @ score)
