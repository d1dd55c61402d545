"""Whether DV holds logarithms: a second search, on its exponential, has a likelihood of the same observations."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from monro.data import Dataset
from monro.errors import DataError
from monro.formatting import escape_unprintable
from monro.optimisation.arrays import Array, Mask
from monro.population.workflows.job import Job
from monro.population.workflows.model_search.layout import Layout
from monro.population.workflows.model_search.library import LINEAR, Structure
from monro.population.workflows.model_search.screening import Screen, ScreenTask, screen_model
from monro.population.workflows.model_search.selection import ModelSelector

_BASES = (math.e, 10.0)
# The ratio of the highest to the lowest concentration of any study is within these limits.
_MIN_CONCENTRATION_RATIO, _MAX_CONCENTRATION_RATIO = 2.0, 1e12
# In BICc: a search that is this far behind on the same structures is not continued.
_DROPPED_EXCESS = 50.0


def _find_transformed_rows(data: Dataset, layout: Layout) -> Mask:
    """Pre-dose samples recorded as 0 are placeholders on either scale."""
    return data.observed & (data.time > (layout.predose.time if layout.predose else -math.inf))


def _exponentiate_observations(data: Dataset, layout: Layout, base: float) -> tuple[Dataset, Array]:
    """Return the data with `base ** DV`, in an arbitrary unit, and the Jacobian's term in each subject's -2LL."""
    is_transformed = _find_transformed_rows(data, layout)
    logarithms = math.log(base) * np.where(is_transformed, data.dv - data.dv[is_transformed].max(), 0)
    terms = -2 * (logarithms + math.log(math.log(base))) * (is_transformed & (data.censored == 0))
    jacobian_terms = np.bincount(data.subject, terms).astype(float)[np.unique(data.subject[data.observed])]
    return data.with_dv(np.where(is_transformed, np.exp(logarithms), data.dv)), jacobian_terms


def screen_logarithmic_model(data: Dataset, seed: int, base: float, task: ScreenTask) -> Screen:
    """Screen a model of `base ** DV`. The deviances of the task and of the result are those of DV itself."""
    concentrations, jacobian_terms = _exponentiate_observations(data, task.layout, base)
    offset = float(jacobian_terms.sum())
    task = task._replace(deviance_limit=task.deviance_limit - offset, image_limit=task.image_limit - offset)
    screen = screen_model(concentrations, seed, task)
    screen["deviance"] += offset
    if "deviances" in screen:
        screen["deviances"] = (screen["deviances"] + jacobian_terms).tolist()
    return screen


class _LogarithmSelector(ModelSelector):
    def __init__(
        self, job: Job, data: Dataset, structures: Sequence[Structure], layouts: Sequence[Layout], base: float
    ) -> None:
        concentrations, _ = _exponentiate_observations(data, layouts[0], base)
        super().__init__(job, concentrations, structures, [replace(x, min_sd=0.0) for x in layouts])
        self._base = base

    def _run_screen_tasks(self, label: str, tasks: Mapping[str, ScreenTask]) -> list[Screen]:
        arguments = {f"base {self._base:.3g} {key}": (self._base, task) for key, task in tasks.items()}
        return self._job.run_tasks(screen_logarithmic_model, arguments, "model search, DV as a logarithm")


def _start_rivals(
    job: Job, data: Dataset, structures: Sequence[Structure], layouts: Sequence[Layout]
) -> Iterator[ModelSelector]:
    """Yield a search with its first models, for each base that the range of DV allows."""
    values = data.dv[_find_transformed_rows(data, layouts[0])]
    for base in _BASES if len(values) else ():
        if math.log(_MIN_CONCENTRATION_RATIO, base) < np.ptp(values) < math.log(_MAX_CONCENTRATION_RATIO, base):
            rival = _LogarithmSelector(job, data, structures, layouts, base)
            with suppress(DataError):
                rival.screen_first_models()
                yield rival


def compare_with_logarithms(
    job: Job, data: Dataset, structures: Sequence[Structure], layouts: Sequence[Layout], selector: ModelSelector
) -> list[str]:
    """Raise `DataError` if DV is better explained as a logarithm, and return a note if the data cannot tell."""
    rival = min(_start_rivals(job, data, structures, layouts), key=lambda x: x.best.bicc, default=None)
    if rival is None:
        return []
    rival.search_structures(changes_elimination=False)
    first_models, evidence = selector.list_first_models(), selector.collect_evidence(selector.best.spec)
    peer_bicc = min((first_models[x].bicc for x in rival.list_first_models() if x in first_models), default=math.inf)
    # The other eliminations and the statistical models are slow, so they are tried only where they could decide.
    if rival.best.bicc < peer_bicc + _DROPPED_EXCESS and evidence.is_close_to(rival.collect_evidence(rival.best.spec)):
        rival.search_models()
    rival_evidence = rival.collect_evidence(rival.best.spec)
    if not rival_evidence.is_close_to(evidence):
        return []
    difference_se = rival_evidence.compute_difference_se(evidence)
    comparison = f"BICc {rival_evidence.bicc - evidence.bicc:+.1f}, SE {difference_se:.1f}"
    has_won = not evidence.is_close_to(rival_evidence)
    # Saturated elimination imitates the linear decline of a logarithm, so it must be clearly better than that.
    if has_won or rival.best.spec.structure.elimination == LINEAR != selector.best.spec.structure.elimination:
        raise DataError(
            f"In {escape_unprintable(data.source)}, the column {escape_unprintable(data.roles['DV'])} seems to hold "
            f"logarithms: as the logarithm of a concentration, it fits {'clearly better' if has_won else 'as well'} "
            f"({comparison}). The search needs the concentrations, and tries a log-normal residual error itself. If "
            "these are concentrations, give --no-check-logarithms (check_logarithms=False)."
        )
    return [
        f"DV was taken as a concentration, but fits about as well as the logarithm of one ({comparison}). If it holds "
        "logarithms, the estimates are wrong, so search again with the concentrations."
    ]
