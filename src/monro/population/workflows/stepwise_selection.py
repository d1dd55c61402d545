"""The forward and backward steps of a covariate search."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

from monro.data import Dataset
from monro.models import Model
from monro.population.simulation.generators import create_generator
from monro.population.workflows.covariate_candidates import CovariateEffect
from monro.population.workflows.covariate_effects import apply_effects
from monro.population.workflows.covariate_screening import compute_score_statistics
from monro.population.workflows.fit_summary import FitSummary, get_penalised_deviance, has_arrived
from monro.population.workflows.job import Job
from monro.population.workflows.likelihood_ratio import create_chi_square
from monro.population.workflows.refit import refit_model
from monro.population.workflows.refit_options import RefitOptions

FORWARD, BACKWARD = "forward", "backward"
ADDED, REMOVED = "added", "removed"


class CovariateTest(TypedDict):
    """The likelihood-ratio test of one effect at one step of a covariate search.

    Attributes
    ----------
    step
        The step's number, from 1.
    direction
        "forward" or "backward".
    parameter
        The parameter that the effect shifts.
    covariate
        The covariate's name in the model.
    form
        "power", "linear" or "categorical".
    screen
        The score statistic that predicted `fall`, or NaN.
    fall
        -2LL without the effect minus -2LL with it.
    error
        The Monte Carlo standard error of `fall`.
    df
        The number of the effect's coefficients.
    p
        The p-value, or NaN if the fit did not arrive.
    close
        Whether `fall` is within two Monte Carlo errors of the significance threshold.
    verdict
        The verdict of the fit with the effect added or removed.
    decision
        "added", "removed" or "".
    """

    step: int
    direction: str
    parameter: str
    covariate: str
    form: str
    screen: float
    fall: float
    error: float
    df: int
    p: float
    close: bool
    verdict: str
    decision: str


class SubsetFit(NamedTuple):
    """The fit of the base model with a subset of the candidate effects."""

    effects: tuple[CovariateEffect, ...]
    summary: FitSummary
    values: dict[str, float]


class _Move(NamedTuple):
    """The addition or removal of one effect."""

    test: CovariateTest
    destination: SubsetFit

    @property
    def significance(self) -> tuple[float, float]:
        """A sort key that is larger for a stronger effect. The decrease in -2LL breaks ties of underflowed p-values."""
        return -self.test["p"], self.test["fall"]


class StepwiseSelector:
    """The current model of a search and the tests so far. `job` shares (base model, data, refit options, seed).

    The journal caches each subset of effects, so it is fitted once, from the estimates of the model then current.
    """

    def __init__(self, job: Job, candidates: Sequence[CovariateEffect], base_fit: SubsetFit) -> None:
        self._job = job
        self._candidates = candidates
        self._base_fit = base_fit
        self._step_number = 0
        self.current = base_fit
        self.tests: list[CovariateTest] = []

    def run_forward_step(self, significance_level: float, shortlist_size: int) -> bool:
        """Add the most significant effect, and return whether there was one."""
        included = self.current.effects
        excluded = [effect for effect in self._candidates if effect not in included]
        if not excluded:
            return False
        self._step_number += 1
        task = {f"screen {_format_subset_key(included)}": (included, self.current.values, excluded)}
        (task_result,) = self._job.run_tasks(_run_screening, task, f"step {self._step_number}, screen")
        statistics = dict(zip(excluded, task_result, strict=True))

        def compute_rank_key(effect: CovariateEffect) -> tuple[float, float]:
            return create_chi_square(len(effect.coefficients)).compute_p_value(statistics[effect]), -statistics[effect]

        unranked = [effect for effect in excluded if math.isnan(statistics[effect])]
        ranked = sorted((effect for effect in excluded if effect not in unranked), key=compute_rank_key)
        for batch in (ranked[:shortlist_size] + unranked, ranked[shortlist_size:]):
            moves = self._evaluate_moves(FORWARD, batch, statistics, significance_level)
            if significant_moves := [move for move in moves if move.test["p"] < significance_level]:
                self._apply_move(max(significant_moves, key=lambda move: move.significance), ADDED)
                return True
        return False

    def run_backward_step(self, significance_level: float) -> bool:
        """Remove the least significant effect if it is not significant, and return whether one was removed."""
        self._step_number += 1
        moves = self._evaluate_moves(BACKWARD, self.current.effects, {}, significance_level)
        if insignificant_moves := [move for move in moves if move.test["p"] >= significance_level]:
            self._apply_move(min(insignificant_moves, key=lambda move: move.significance), REMOVED)
        return bool(insignificant_moves)

    def _apply_move(self, move: _Move, decision: str) -> None:
        move.test["decision"] = decision
        self.current = move.destination

    def _evaluate_moves(
        self,
        direction: str,
        effects: Sequence[CovariateEffect],
        score_statistics: Mapping[CovariateEffect, float],
        significance_level: float,
    ) -> list[_Move]:
        """Fit the current model with each of `effects` toggled, and append the tests to `self.tests`."""
        current = self.current
        subsets = [
            tuple(other for other in self._candidates if (other in current.effects) != (other == effect))
            for effect in effects
        ]
        tasks = {_format_subset_key(subset): (subset, current.values) for subset in subsets if subset}
        progress_label = f"step {self._step_number}, {direction}"
        task_results = dict(zip(tasks, self._job.run_tasks(_fit_subset, tasks, progress_label), strict=True))
        moves = []
        for effect, subset in zip(effects, subsets, strict=True):
            destination = SubsetFit(subset, *task_results[_format_subset_key(subset)]) if subset else self._base_fit
            sign = 1 if direction == FORWARD else -1
            deviance_decrease = (
                get_penalised_deviance(current.summary) - get_penalised_deviance(destination.summary)
            ) * sign
            mc_error = math.hypot(current.summary["error"], destination.summary["error"])
            df = len(effect.coefficients)
            p_value = p_low = p_high = math.nan
            if has_arrived(destination.summary):
                p_value, p_low, p_high = create_chi_square(df).compute_p_value_range(deviance_decrease, mc_error)
            test: CovariateTest = {
                "step": self._step_number,
                "direction": direction,
                "parameter": effect.parameter,
                "covariate": effect.column.name,
                "form": effect.form,
                "screen": score_statistics.get(effect, math.nan),
                "fall": deviance_decrease,
                "error": mc_error,
                "df": df,
                "p": p_value,
                "close": p_low < significance_level < p_high,
                "verdict": destination.summary["verdict"],
                "decision": "",
            }
            moves.append(_Move(test, destination))
        self.tests += [move.test for move in moves]
        return moves


def _format_subset_key(effects: Sequence[CovariateEffect]) -> str:
    return "; ".join(effect.label for effect in effects)


def _build_subset_model(base_model: Model, effects: Sequence[CovariateEffect], starts: dict[str, float]) -> Model:
    model = apply_effects(base_model, effects)
    return model.starting_at({label: value for label, value in starts.items() if label in model.starts})


def _fit_subset(
    base_model: Model,
    data: Dataset,
    refit_options: RefitOptions,
    seed: int,
    effects: Sequence[CovariateEffect],
    starts: dict[str, float],
) -> tuple[FitSummary, dict[str, float]]:
    """Return the fit's summary, and the values of all its parameters."""
    rng = create_generator(seed, f"search {_format_subset_key(effects)}")
    summary, fitted_model = refit_model(_build_subset_model(base_model, effects, starts), data, refit_options, rng)
    return summary, fitted_model.starts


def _run_screening(
    base_model: Model,
    data: Dataset,
    refit_options: RefitOptions,
    seed: int,
    included_effects: Sequence[CovariateEffect],
    estimates: dict[str, float],
    candidates: Sequence[CovariateEffect],
) -> list[float]:
    try:
        model = _build_subset_model(base_model, included_effects, estimates)
        return compute_score_statistics(model, data, refit_options, seed, included_effects, candidates)
    except (ValueError, ArithmeticError):  # Unranked candidates are all fitted.
        return [math.nan] * len(candidates)
