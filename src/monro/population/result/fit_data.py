"""The fields of a fit, and the statistics and tables that follow from them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from monro.approximation import Arrival
from monro.data import Dataset
from monro.models import Model
from monro.population.result.classes import build_class_columns, summarise_classes
from monro.population.result.groups import build_group_tables, get_shifts_by_name
from monro.population.result.individuals import build_individual_columns, read_baseline_covariates
from monro.population.result.parts import ARRIVED, ClassRemoval, Effects, Estimate, ExactDistance, History, OtherMaximum
from monro.population.result.precision import (
    compute_condition_number,
    compute_estimate_correlations,
    compute_variation_coefficients,
)
from monro.population.result.settings import Settings, encode_settings, get_objective_name
from monro.storage.schema import JsonObject

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class FitData:
    """The content of a `Fit`.

    Attributes
    ----------
    model
        The model at its starting values.
    fitted_model
        The model at the estimates.
    data
        The data set that was fitted.
    settings
        The options of the run.
    verdict
        `"arrived"`, `"not arrived"` or `"interrupted"`.
    explanation
        How far the estimates are from the maximum, and what to try if that is too far.
    arrival
        The evidence for the verdict, with distances in standard errors.
    estimates
        Every parameter's `Estimate`, by label: `"cl"`, `"sd(cl)"`, `"sd(cl|OCC)"`, `"corr(cl,v)"`.
    free
        The labels of the parameters that were estimated.
    position
        The `free` parameters on the scales of their intervals: typical values on their normal scales, log variances,
        and twice the inverse hyperbolic tangent of correlations.
    covariance
        The covariance matrix of `position`.
    minus_2_log_likelihood
        -2LL at the estimates, with all constants. For an approximate method it is that method's value.
    minus_2_log_likelihood_error
        Its numerical error: with SAEM, the Monte Carlo standard error.
    se_error
        The largest Monte Carlo error of a standard error, as a fraction of it.
    boundary
        The labels of the parameters whose maximum is on a bound.
    inseparable
        The groups of labels that the data cannot tell apart.
    other_maxima
        The different maxima at which other starts ended.
    effects
        The subjects' conditional distributions.
    history
        The path of the estimates; `trace` has it as a table.
    draws
        The number of draws of a subject's effects, over the run.
    failed_draws
        The number of those on which the solver failed.
    seconds
        Elapsed time: `"compile"`, `"estimate"` (everything after it) and `"kernel"` (the part of that in machine code).
    versions
        The versions of the software, once the fit has been saved.
    route
        How the likelihood was computed: exactly by `"closed form"`, `"quadrature"` or `"saem"`, or approximately by
        `"fo"`, `"foce"`, `"focei"` or `"laplace"`.
    exact_distance
        For an approximate method, the distance to the maximum of the exact likelihood. None if it was not measured.
    penalty
        What the priors add to -2LL at the estimates: twice the decrease in their log density from its mode.
    prior_parameters
        The effective number of parameters that the priors determine, and not the data.
    class_removals
        For a mixture, how it fits without each class. Empty if it was not measured, as with `starts=0`.
    """

    model: Model
    fitted_model: Model
    data: Dataset
    settings: Settings
    verdict: str
    explanation: str
    arrival: Arrival
    estimates: Mapping[str, Estimate]
    free: tuple[str, ...]
    position: NDArray[np.float64]
    covariance: NDArray[np.float64]
    minus_2_log_likelihood: float
    minus_2_log_likelihood_error: float
    se_error: float
    boundary: tuple[str, ...]
    inseparable: tuple[tuple[str, ...], ...]
    other_maxima: tuple[OtherMaximum, ...]
    effects: Effects
    history: History
    draws: int
    failed_draws: int
    seconds: Mapping[str, float]
    versions: Mapping[str, str] = field(default_factory=dict)
    route: str = "saem"
    exact_distance: ExactDistance | None = None
    penalty: float = 0.0
    prior_parameters: float = 0.0
    class_removals: tuple[ClassRemoval, ...] = ()

    @property
    def objective(self) -> str:
        """The function that was maximised, which the verdict is about: `"exact"`, or the approximate method."""
        return get_objective_name(self.settings.method)

    @property
    def penalised_deviance(self) -> float:
        """-2LL plus `penalty`: the value that was minimised, which the standard errors and the verdict are about."""
        return self.minus_2_log_likelihood + self.penalty

    @property
    def arrived(self) -> bool:
        """Whether every estimate is within 0.25 standard errors of the maximum."""
        return self.verdict == ARRIVED

    @property
    def values(self) -> dict[str, float]:
        """The estimates by label."""
        return {label: estimate.value for label, estimate in self.estimates.items()}

    @property
    def observations(self) -> int:
        """The number of observations."""
        return int(self.data.observed.sum())

    @cached_property
    def observed_subjects(self) -> NDArray[np.bool_]:
        """Whether each subject of `data.ids` has an observation."""
        return np.bincount(self.data.subject[self.data.observed], minlength=len(self.data.ids)) > 0

    @property
    def subjects(self) -> int:
        """The number of subjects that have an observation."""
        return int(self.observed_subjects.sum())

    @property
    def aic(self) -> float:
        """Akaike's information criterion. With priors, it counts the parameters that the data determine."""
        return self.minus_2_log_likelihood + 2 * (len(self.free) - self.prior_parameters)

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, with the number of subjects as the sample size. NaN with priors."""
        if self.model.priors:
            return math.nan
        return self.minus_2_log_likelihood + len(self.free) * math.log(self.subjects)

    @property
    def nonmem_objective(self) -> float:
        """-2LL on NONMEM's scale, where a log-normal error is a normal error on log DV.

        It omits log(2 pi) for each uncensored normal or log-normal observation, and the Jacobian 2 log(DV) for each
        log-normal one. Any other row is a likelihood (F_FLAG), which keeps its constants. Priors are included, as in
        `$PRIOR NWPRI`.
        """
        from monro.kernels import match_endpoints

        rows = np.flatnonzero(self.data.observed)
        endpoints, omitted = match_endpoints(self.model, self.data, rows), 0.0
        for endpoint, observation_model in enumerate(self.model.observation_models):
            dv = self.data.dv[rows[(endpoints == endpoint) & (self.data.censored[rows] == 0)]]
            if observation_model.is_additive_normal or observation_model.is_log_scale:
                omitted += len(dv) * math.log(2 * math.pi)
            if observation_model.is_log_scale:
                omitted += 2 * float(np.log(dv).sum())
        return self.penalised_deviance + sum(prior.nonmem_offset for prior in self.model.priors) - omitted

    @cached_property
    def influential_effects(self) -> NDArray[np.bool_]:
        """Whether each random effect can affect each subject's observations, in the shape of `effects.modes`.

        In a mixture, that is in the subject's most probable class.
        """
        from monro.kernels import EventTable
        from monro.population.result.influence import InfluenceAnalysis

        analyses = (InfluenceAnalysis(EventTable(model, self.data)) for model in self.model.class_models)
        by_class = np.array([analysis.find_influential_effects(self.effects.names) for analysis in analyses])
        classes = self.effects.classes
        is_influential: NDArray[np.bool_] = by_class[0 if classes is None else classes, np.arange(len(self.data.ids))]
        return is_influential

    @property
    def classes(self) -> pd.DataFrame:
        """For a mixture, each subject's most probable class `MIXCLASS`, and its posterior probabilities `p(name)`.

        A model without a mixture has no columns here.
        """
        import pandas as pd

        columns = build_class_columns(self.model, self.effects.class_probabilities)
        return pd.DataFrame(columns, index=pd.Index(self.data.ids, name="ID"))

    @property
    def unsupported_classes(self) -> list[str]:
        """The classes of a mixture whose removal would lower the BIC."""
        return [x.name for x in self.class_removals if x.increase < x.parameter_count * math.log(self.subjects)]

    @property
    def shrinkage(self) -> dict[str, float]:
        """For each random effect: 1 - (root mean square of the subjects' modes) / (the population's SD).

        It counts the subjects whose observations the effect can affect, and is NaN if there are none.
        """
        is_counted = self.influential_effects
        with np.errstate(invalid="ignore"):
            mean_squares = (self.effects.modes**2).sum(axis=0, where=is_counted) / is_counted.sum(axis=0)
        shrinkage = 1 - np.sqrt(mean_squares / self.effects.population.diagonal())
        return dict(zip(self.effects.names, shrinkage.tolist(), strict=True))

    @property
    def cv(self) -> dict[str, float]:
        """For each SD of a log-normal parameter: the coefficient of variation sqrt(exp(sd**2) - 1), as a fraction."""
        return compute_variation_coefficients(self.fitted_model, self.estimates)

    @property
    def correlations(self) -> pd.DataFrame:
        """The correlation matrix of the estimates that have a standard error."""
        import pandas as pd

        labels, matrix = compute_estimate_correlations(self.free, self.estimates, self.covariance)
        return pd.DataFrame(matrix, index=labels, columns=labels)

    @property
    def condition_number(self) -> float:
        """The largest eigenvalue of `correlations` over the smallest; NaN if no estimate has a standard error."""
        return compute_condition_number(compute_estimate_correlations(self.free, self.estimates, self.covariance)[1])

    @property
    def table(self) -> pd.DataFrame:
        """The estimates, with a row per parameter and a column per field of `Estimate`."""
        import pandas as pd

        rows = {label: asdict(estimate) for label, estimate in self.estimates.items()}
        return pd.DataFrame.from_dict(rows, orient="index")

    @property
    def individuals(self) -> pd.DataFrame:
        """Each subject's parameters and derived quantities at the conditional mode, with its baseline covariates.

        A parameter that cannot affect a subject's observations is NaN. A subject with none has the typical values.
        The estimated effects of a subject's groups are included, and those of its occasions are not.
        """
        import pandas as pd

        is_reported = self.influential_effects | ~self.observed_subjects[:, None]
        modes = dict(zip(self.effects.names, np.where(is_reported, self.effects.modes, np.nan).T, strict=True))
        shifts = get_shifts_by_name(self.model, self.effects.groups)
        normal_values = {
            x.name: x.convert_to_normal(x.start) + modes.get(x.name, np.zeros(1)) + shifts.get(x.name, 0)
            for x in self.fitted_model.parameters
        }
        read_covariates = partial(read_baseline_covariates, self.model, self.data)
        columns = build_individual_columns(
            self.fitted_model, read_covariates, normal_values, self.effects.classes, (len(self.data.ids),)
        )
        return pd.DataFrame(columns, index=pd.Index(self.data.ids, name="ID"))

    @property
    def groups(self) -> dict[str, pd.DataFrame]:
        """For each level above the subject, outermost first, a table with a row per group.

        It has the number of `subjects`; each parameter's typical value in the group, on its natural scale; and the
        conditional `mean` and `sd` of the group's own effect, on the normal scale.
        """
        return build_group_tables(self.fitted_model, self.effects.groups)

    @property
    def group_counts(self) -> dict[str, int]:
        """For each level above the subject, outermost first, the number of groups that have an observation."""
        return {level.name: level.observed_count for level in self.effects.groups.levels} if self.effects.groups else {}

    @property
    def trace(self) -> pd.DataFrame:
        """The path of the estimates, with a row per iteration."""
        import pandas as pd

        history = self.history
        columns = {
            "phase": history.phases,
            "gain": history.gains,
            "-2LL": history.deviances,
            "distance": history.distances,
        }
        table = pd.concat([pd.DataFrame(columns), pd.DataFrame(history.values, columns=list(self.free))], axis=1)
        return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="iteration"))

    def summary(self) -> JsonObject:
        """Return the main results as JSON data.

        Returns
        -------
        dict
            What `monro fit --json` prints.
        """
        return {
            "model": self.model.name,
            "route": self.route,
            "objective": self.objective,
            "verdict": self.verdict,
            "explanation": self.explanation,
            "distance_bound": self.arrival.bound,
            "minus_2_log_likelihood": self.minus_2_log_likelihood,
            "minus_2_log_likelihood_error": self.minus_2_log_likelihood_error,
            "penalty": self.penalty,
            "nonmem_objective": self.nonmem_objective,
            "exact_distance": asdict(self.exact_distance) if self.exact_distance else None,
            "aic": self.aic,
            "bic": self.bic,
            "estimates": {label: asdict(estimate) for label, estimate in self.estimates.items()},
            "se_error": self.se_error,
            "fixed": [label for label in self.estimates if label in self.model.fixed],
            "shared": self.model.shared,
            "boundary": self.boundary,
            "inseparable": self.inseparable,
            "other_maxima": [asdict(other) for other in self.other_maxima],
            "shrinkage": self.shrinkage,
            "cv": self.cv,
            "condition_number": self.condition_number,
            **summarise_classes(self.model, self.effects, self.observed_subjects, self.class_removals),
            "subjects": self.subjects,
            "observations": self.observations,
            **({"groups": self.group_counts} if self.group_counts else {}),
            "iterations": len(self.history.phases),
            "draws": self.draws,
            "failed_draws": self.failed_draws,
            "conventions": dict(self.data.conventions),
            "settings": encode_settings(self.settings),
            "seconds": dict(self.seconds),
        }
