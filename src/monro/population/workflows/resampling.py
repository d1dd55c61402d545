"""Sampling importance resampling (SIR): parameter uncertainty from the likelihood, without refits."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Unpack

import numpy as np
from numpy.typing import NDArray

from monro.errors import InputError
from monro.formatting import format_significant
from monro.keywords import guard_keywords
from monro.models import Model
from monro.population.estimation.bound_starts import move_inside_bounds
from monro.population.result.fit import Fit
from monro.population.result.saving import load
from monro.population.simulation.generators import create_generator
from monro.population.workflows.fit_summary import (
    LOW,
    FitSummary,
    compute_fit_digest,
    get_objective,
    get_penalised_deviance,
    summarise_fit,
)
from monro.population.workflows.job import MAX_REPLICATE_COUNT, Job, JobOptions
from monro.population.workflows.refit import require_arrival
from monro.population.workflows.refit_options import RefitOptions
from monro.population.workflows.resampling_proposal import (
    StudentProposal,
    compute_effective_size,
    compute_mixture_log_densities,
    normalise_weights,
)
from monro.population.workflows.resampling_target import (
    PointEvaluation,
    ResamplingTarget,
    compute_log_targets,
    evaluate_points,
)
from monro.population.workflows.result import TextTable, WorkflowResult, format_interval
from monro.storage.schema import JsonObject, map_fields
from monro.validation import validate_fraction, validate_integer

if TYPE_CHECKING:
    import pandas as pd

# The effective number of draws beyond each limit that `sound` requires. At the 95% level it is 400 in all.
_MIN_TAIL_DRAWS = 10
_POINTS_PER_TASK = 50
# A round has this many tasks, or this fraction of the earlier rounds' if that is more.
_MIN_ROUND_TASKS, _ROUND_GROWTH = 4, 1 / 3
_MAX_FAILED_FRACTION = 0.01
# A Monte Carlo error in -2LL beyond which the weights are too skewed for the effective size to measure their noise.
_MAX_DEVIANCE_ERROR = 2.0
# The first proposal's largest scale in a logarithm or logit, about which the data may say next to nothing.
_MAX_INITIAL_SCALE = 2.0


@guard_keywords
@dataclass(frozen=True, repr=False)
class Resampling(WorkflowResult):
    """The result of `resample_parameters`: a weighted sample of parameter values.

    Attributes
    ----------
    model
        The model's name.
    origin
        The digest of the original fit.
    parent
        The summary of the original fit.
    values
        For each sample, the values of `labels` on the natural scale.
    weights
        The samples' importance weights, which sum to 1.
    deviance_changes
        Each sample's -2LL, with any penalty, minus the fit's. It is NaN where it could not be computed.
    deviance_errors
        The Monte Carlo standard errors of the samples' -2LL.
    level
        The level of the intervals, as a fraction.
    seed
        The random seed.
    """

    workflow = "resampling"
    _stored_fields = map_fields(
        "model", "origin", "parent", "values", "weights", "deviance_changes", "deviance_errors", "level", "seed"
    )

    model: str
    origin: str
    parent: FitSummary
    values: list[list[float]]
    weights: list[float]
    deviance_changes: list[float]
    deviance_errors: list[float]
    level: float
    seed: int

    @property
    def labels(self) -> list[str]:
        """The estimated parameters, in the order of the columns of `values`."""
        return list(self.parent["estimates"])

    @cached_property
    def _weighted_sample(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The values and weights of the samples whose weight is positive."""
        weights = np.array(self.weights)
        return np.array(self.values)[weights > 0], weights[weights > 0]

    @property
    def effective_size(self) -> float:
        """The number of independent draws that the weighted samples are worth. Noise in the likelihood lowers it."""
        return compute_effective_size(np.array(self.weights))

    @property
    def deviance_error(self) -> float:
        """The weighted root mean square of `deviance_errors`."""
        return math.sqrt(np.array(self.weights) @ np.nan_to_num(self.deviance_errors, posinf=0) ** 2)

    def list_parameter_draws(self, fit: Fit) -> dict[str, NDArray[np.float64]]:
        """Return equally weighted draws: the samples, resampled by their weights with replacement.

        Parameters
        ----------
        fit
            The fit that was resampled.

        Returns
        -------
        dict[str, numpy.ndarray]
            Estimated parameter -> its draws on the natural scale, as many as there are samples, in random order.

        Raises
        ------
        InputError
            If this is the result of another fit.

        Warns
        -----
        UserWarning
            If the result is not `sound`.
        """
        if self.origin != compute_fit_digest(fit):
            raise InputError("The resampling was computed from another fit. Run it on this fit.")
        for fault in self._list_faults():
            warnings.warn(fault, stacklevel=2)
        (values, weights), rng = self._weighted_sample, create_generator(self.seed, "resampled draws")
        # Systematic resampling adds less noise than independent draws do.
        positions = (rng.random() + rng.permutation(len(self.weights))) / len(self.weights)
        draws = values[np.minimum(np.searchsorted(weights.cumsum(), positions), len(values) - 1)]
        return dict(zip(self.labels, draws.T, strict=True))

    @cached_property
    def estimates(self) -> dict[str, dict[str, float]]:
        """Parameter -> its statistics, on the reported scale.

        `value` and `se_information` are the original fit's estimate and standard error. `se`, `median`, `low` and
        `high` are those of the weighted sample, and `low_error` and `high_error` the limits' Monte Carlo errors. The
        interval of an estimate on a bound starts at that bound.
        """
        (values, weights), rows = self._weighted_sample, {}
        for column, (label, (value, information_se, *_)) in zip(
            values.T, self.parent["estimates"].items(), strict=True
        ):
            (low, low_error), (median, _), (high, high_error), (upper, upper_error), (lower, lower_error) = (
                _estimate_quantile(column, weights, probability)
                for probability in ((1 - self.level) / 2, 0.5, (1 + self.level) / 2, self.level, 1 - self.level)
            )
            if label in self.parent["boundary"] and value <= column.min():
                low, low_error, high, high_error = value, 0.0, upper, upper_error
            elif label in self.parent["boundary"] and value >= column.max():
                low, low_error, high, high_error = lower, lower_error, value, 0.0
            rows[label] = {
                "value": value,
                "se": math.sqrt(weights @ (column - weights @ column) ** 2),
                "low": low,
                "high": high,
                "median": median,
                "low_error": low_error,
                "high_error": high_error,
                "se_information": information_se,
            }
        return rows

    @property
    def table(self) -> pd.DataFrame:
        """`estimates`, with one row per parameter."""
        import pandas as pd

        return pd.DataFrame.from_dict(self.estimates, orient="index").rename_axis("parameter")

    @property
    def sound(self) -> bool:
        """Whether the effective size is enough for `level`, the likelihood was computed well, and no sample beat it."""
        return not self._list_faults()

    def _list_faults(self) -> list[str]:
        faults, min_size = [], round(2 * _MIN_TAIL_DRAWS / (1 - self.level))
        changes, errors = np.array(self.deviance_changes), np.array(self.deviance_errors)
        if self.effective_size < min_size:
            faults.append(
                f"The effective sample size {self.effective_size:,.0f} is below the {min_size:,} that "
                f"{100 * self.level:g}% intervals need, so they and their errors are unreliable, and may be too "
                "narrow. Raise max_samples (--max-samples) or effective_size (--effective-size), or use a "
                "profile or a bootstrap."
            )
        if self.deviance_error > _MAX_DEVIANCE_ERROR:
            faults.append(
                f"The Monte Carlo error of {self.deviance_error:.1f} in -2LL is above {_MAX_DEVIANCE_ERROR:g}, so the "
                "effective sample size may be overstated. Use a profile or a bootstrap."
            )
        if (failed_count := int(np.isnan(changes).sum())) > _MAX_FAILED_FRACTION * len(changes):
            faults.append(
                f"The likelihood could not be computed for {failed_count:,} samples. They have weight zero, so the "
                "intervals may be too narrow."
            )
        upper_limits = np.nan_to_num(changes + 0.5 + 5 * np.hypot(errors, self.parent["error"]), nan=np.inf)
        if upper_limits.min() < 0:
            faults.append(
                f"One sample's -2LL is lower than the fit's by {-changes[upper_limits.argmin()]:.1f}, so the fit is "
                "not at the highest maximum. Search for that with `monro multistart`."
            )
        return faults

    def notes(self) -> list[str]:
        notes = self._list_faults()
        if self.parent["boundary"]:
            notes.append(f"On the boundary, where the interval is one-sided: {', '.join(self.parent['boundary'])}.")
        return notes

    @property
    def _has_priors(self) -> bool:
        return "penalty" in self.parent

    @property
    def objective(self) -> str:
        return get_objective(self.parent)

    def _build_summary(self) -> JsonObject:
        return {
            "model": self.model,
            "samples": len(self.weights),
            "effective_size": self.effective_size,
            "deviance_error": self.deviance_error,
            "level": self.level,
            "seed": self.seed,
            "estimates": self.estimates,
        }

    def format_headline(self) -> str:
        noise = f" The weights allow for a Monte Carlo error of {self.deviance_error:.2f} in each -2LL."
        return (
            f"Importance resampling of {self.model}{self._method_phrase}: {len(self.weights):,} samples, with an "
            f"effective size of {self.effective_size:,.0f}.{noise * (self.deviance_error > 0)}"
        )

    def format_tables(self) -> list[TextTable]:
        interval_heading = f"{100 * self.level:g}% interval"
        table: TextTable = [
            ("parameter", "estimate", "median", "SE", interval_heading, "its MC errors", "fit's 95% interval")
        ]
        table += [
            (
                label,
                format_significant(row["value"]),
                format_significant(row["median"]),
                format_significant(row["se"], 3),
                format_interval(row["low"], row["high"]),
                ", ".join(format_significant(row[key], 2) for key in ("low_error", "high_error")),
                format_interval(*self.parent["estimates"][label][LOW:]),
            )
            for label, row in self.estimates.items()
        ]
        return [table]


def _estimate_quantile(
    values: NDArray[np.float64], weights: NDArray[np.float64], probability: float
) -> tuple[float, float]:
    """Return a weighted quantile, and its standard error by Woodruff's method."""

    def compute_quantiles(probabilities: Sequence[float]) -> NDArray[np.float64]:
        return np.asarray(np.quantile(values, np.clip(probabilities, 0, 1), weights=weights, method="inverted_cdf"))

    (quantile,) = compute_quantiles([probability])
    margin = 2 * float(np.linalg.norm(weights * ((values <= quantile) - probability)))
    return float(quantile), float(np.ptp(compute_quantiles([probability - margin, probability + margin])) / 4)


def resample_parameters(
    fit: Fit | str | os.PathLike[str],
    effective_size: int = 1000,
    *,
    max_samples: int = 10_000,
    level: float = 0.95,
    seed: int = 1,
    **job_options: Unpack[JobOptions],
) -> Resampling:
    """Estimate the parameters' joint uncertainty by sampling importance resampling (SIR).

    Samples from an adaptive proposal are weighted by their likelihood under Jeffreys' measure. Nothing is refitted.

    Parameters
    ----------
    fit
        A fit that arrived, or the path of one.
    effective_size
        Sampling stops after the round in which the effective sample size reaches this. With the `save` file of a
        smaller job, only the new samples are evaluated.
    max_samples
        The limit on the number of samples, from 50 to 100,000.
    level
        The level of the intervals, as a fraction.
    seed
        The random seed, a non-negative integer.
    **job_options
        `workers`, `executor`, `scheduler`, `save` and `progress`; see `JobOptions`.

    Returns
    -------
    Resampling
        The weighted samples, their effective size, and the statistics of each estimated parameter.

    Raises
    ------
    InputError
        If the fit did not arrive or leaves a parameter undetermined, an argument is out of range, `save` belongs to
        another job, or the executor fails.
    """
    parent = load(fit)
    effective_size = validate_integer("effective_size", effective_size, 1, MAX_REPLICATE_COUNT)
    max_samples = validate_integer("max_samples", max_samples, _POINTS_PER_TASK, MAX_REPLICATE_COUNT)
    level = validate_fraction("level", level)
    seed = validate_integer("seed", seed, 0)
    require_arrival(parent, "Importance resampling")
    refit_options = RefitOptions.from_settings(parent.settings)
    shared_arguments = (_build_central_model(parent), parent.data, refit_options, parent.route, seed)
    target, summary = ResamplingTarget(*shared_arguments), summarise_fit(parent)
    with Job(Resampling.workflow, shared_arguments, None, max_samples // _POINTS_PER_TASK, job_options) as job:
        points, evaluations, weights = _run_rounds(job, target, effective_size, max_samples, seed)
        with np.errstate(all="ignore"):
            values = target.preconditioner.convert_to_values(points)
        return job.record_result(
            Resampling(
                model=parent.model.name,
                origin=compute_fit_digest(parent),
                parent=summary,
                values=values.tolist(),
                weights=weights.tolist(),
                deviance_changes=[x["deviance"] - get_penalised_deviance(summary) for x in evaluations],
                deviance_errors=[x["error"] for x in evaluations],
                level=level,
                seed=seed,
            )
        )


def _build_central_model(fit: Fit) -> Model:
    """Return the fitted model, moved off any bound. Raise if the likelihood does not confine every parameter."""
    if not fit.free:
        raise InputError(f"The model {fit.model.name} has no estimated parameter to resample.")
    at_estimates = fit.fitted_model.starting_at({label: fit.values[label] for label in fit.free})
    model = move_inside_bounds(at_estimates, fit.data)
    has_moved = {label: model.starts[label] != at_estimates.starts[label] for label in fit.free}
    if undetermined := [x for x in fit.free if math.isnan(fit.estimates[x].se) and not has_moved[x]]:
        raise InputError(
            f"The fit has no standard error for {', '.join(undetermined)}, so there is no distribution to resample. "
            "Fix or remove what the data do not determine and fit again, or use a profile."
        )
    return model


def _create_initial_proposal(target: ResamplingTarget) -> StudentProposal:
    is_bounded = target.preconditioner.fitted.coordinates.is_bounded
    precision = target.information + np.diag(is_bounded / _MAX_INITIAL_SCALE**2)
    return StudentProposal(target.centre, np.linalg.inv(np.linalg.cholesky(precision)).T.astype(float))


def _run_rounds(
    job: Job, target: ResamplingTarget, effective_size: int, max_samples: int, seed: int
) -> tuple[NDArray[np.float64], list[PointEvaluation], NDArray[np.float64]]:
    """Return the points of all the rounds, their evaluations and their weights.

    The rounds do not depend on `effective_size` or `max_samples`, so a longer job begins with a shorter one's tasks.
    """
    proposals, counts = [_create_initial_proposal(target)], list[int]()
    points, evaluations = np.empty((0, len(target.centre))), list[PointEvaluation]()
    while True:
        first, rng = len(points), create_generator(seed, "resampling", len(counts))
        round_size = _POINTS_PER_TASK * max(_MIN_ROUND_TASKS, int(_ROUND_GROWTH * first / _POINTS_PER_TASK))
        points = np.concatenate([points, proposals[-1].draw_points(round_size, rng)])[:max_samples]
        counts.append(len(points) - first)
        batches = {
            start: points[start : start + _POINTS_PER_TASK] for start in range(first, len(points), _POINTS_PER_TASK)
        }
        tasks = {f"{start}+{len(batch)}": (start, batch) for start, batch in batches.items()}
        for results in job.run_tasks(evaluate_points, tasks, f"resampling, round {len(counts)}"):
            evaluations += results
        log_weights = compute_log_targets(evaluations) - compute_mixture_log_densities(proposals, counts, points)
        if np.isneginf(log_weights).all():
            raise InputError(f"The likelihood is zero or undefined at all {len(points):,} samples. Use a profile.")
        weights = normalise_weights(log_weights)
        if len(points) == max_samples or compute_effective_size(weights) >= effective_size:
            return points, evaluations, weights
        proposals.append(proposals[-1].adapt_to_sample(points, weights))
