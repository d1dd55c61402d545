"""The power and precision of a planned study, by repeated simulation and estimation."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NotRequired, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from monro.compiler import WorkerPool
from monro.data import Dataset, DataSource, LloqSpec
from monro.errors import InputError
from monro.formatting import format_significant
from monro.frontends import read_model_data
from monro.kernels import DEFAULT_TOLERANCE, EventTable
from monro.models import Model
from monro.models.columns import normalise_label
from monro.population.problem.data_checks import validate_design
from monro.population.result.settings import METHODS, validate_choice
from monro.population.simulation.generators import create_generator
from monro.population.simulation.history import DerivedColumn
from monro.population.simulation.history_detection import detect_derived_columns
from monro.population.simulation.loading import ModelOrFit, load_model_and_fit, load_own_data
from monro.population.simulation.regimen import MAX_RECORD_COUNT
from monro.population.simulation.regimen_covariates import validate_regimen_covariates
from monro.population.simulation.result import Simulation
from monro.population.simulation.simulator import PopulationSimulator
from monro.population.workflows.constraints import fix_parameters
from monro.population.workflows.fit_summary import (
    HIGH,
    LOW,
    MIN_ARRIVED_FRACTION,
    SE,
    VALUE,
    FitSummary,
    collect_estimates,
    describe_unconverged_fits,
    get_objective,
    get_penalised_deviance,
    has_arrived,
    summarise_failure,
)
from monro.population.workflows.job import MAX_REPLICATE_COUNT, Job, JobOptions
from monro.population.workflows.likelihood_ratio import build_null_distribution
from monro.population.workflows.nesting import count_distinct_classes
from monro.population.workflows.refit import refit_model, require_arrival, resolve_free_label
from monro.population.workflows.refit_options import RefitOptions
from monro.population.workflows.result import TextTable, WorkflowResult
from monro.storage.schema import JsonObject, map_fields
from monro.validation import validate_fraction, validate_integer

if TYPE_CHECKING:
    import pandas as pd

_MAX_STUDY_SIZE_COUNT = 100


class SimulatedStudy(TypedDict):
    """The fits of one simulated data set.

    Attributes
    ----------
    full
        The fit of the full model.
    null
        The fit under the null hypothesis. It is absent if there is no test or the simulation failed.
    p
        The likelihood-ratio p-value, or NaN unless both fits arrived.
    """

    full: FitSummary
    null: NotRequired[FitSummary]
    p: float


class PrecisionRow(TypedDict):
    """The sampling properties of one estimate at one study size, on the reported scale.

    Attributes
    ----------
    subjects
        The study size.
    parameter
        The parameter's label.
    truth
        The true value.
    bias
        The mean estimate minus `truth`.
    bias_error
        The Monte Carlo standard error of `bias`.
    sd
        The SD of the estimates.
    rmse
        The root mean square error.
    median_se
        The median of the fits' standard errors.
    coverage
        The fraction of fits whose 95% interval contains `truth`. A fit with no interval counts as not covering.
    """

    subjects: int
    parameter: str
    truth: float
    bias: float
    bias_error: float
    sd: float
    rmse: float
    median_se: float
    coverage: float


@dataclass(frozen=True, repr=False)
class PowerAnalysis(WorkflowResult):
    """The result of `power`.

    Attributes
    ----------
    model
        The model's name.
    truth
        The true value of each estimated parameter, on the reported scale.
    test
        The tested parameters and their null values. It is empty if there is no test.
    null_law
        The null distribution of the test statistic, as text.
    alpha
        The significance level.
    subjects
        The study sizes, in ascending order.
    studies
        For each study size, the fits of every replicate.
    """

    workflow = "power"
    _stored_fields = map_fields("model", "truth", "test", "null_law", "alpha", "subjects", "studies")

    model: str
    truth: dict[str, float]
    test: dict[str, float]
    null_law: str
    alpha: float
    subjects: list[int]
    studies: list[list[SimulatedStudy]]

    @property
    def power(self) -> list[dict[str, float]]:
        """One row per study size, with the counts `subjects`, `replicates` and `arrived`.

        With a test, a row also has `power`, as a fraction, and its Clopper-Pearson 95% limits `low` and `high`. A study
        in which either fit did not arrive counts as not significant.
        """
        rows = []
        for subject_count, studies in zip(self.subjects, self.studies, strict=True):
            arrived_count = sum(has_arrived(_select_limiting_fit(study)) for study in studies)
            row: dict[str, float] = {"subjects": subject_count, "replicates": len(studies), "arrived": arrived_count}
            if self.test:
                rejection_count = sum(study["p"] < self.alpha for study in studies)
                row["power"] = rejection_count / len(studies)
                row["low"], row["high"] = _compute_binomial_interval(rejection_count, len(studies))
            rows.append(row)
        return rows

    @property
    def precision(self) -> list[PrecisionRow]:
        """One row per study size and parameter, over the full-model fits that arrived."""
        rows = []
        for subject_count, studies in zip(self.subjects, self.studies, strict=True):
            fits = [study["full"] for study in studies if has_arrived(study["full"])]
            rows += [_compute_precision(fits, subject_count, label, truth) for label, truth in self.truth.items()]
        return rows

    @property
    def table(self) -> pd.DataFrame:
        """`precision`, indexed by study size and parameter."""
        import pandas as pd

        return pd.DataFrame(self.precision).set_index(["subjects", "parameter"])

    @property
    def sound(self) -> bool:
        """Whether at least 90% of the studies arrived at every size."""
        return all(row["arrived"] >= MIN_ARRIVED_FRACTION * row["replicates"] for row in self.power)

    @property
    def _has_priors(self) -> bool:
        return any("penalty" in study["full"] for studies in self.studies for study in studies)

    @property
    def objective(self) -> str:
        return get_objective(*(study["full"] for studies in self.studies for study in studies))

    def _build_summary(self) -> JsonObject:
        test = {"test": self.test, "alpha": self.alpha, "null_law": self.null_law} if self.test else {}
        return {"model": self.model, **test, "power": self.power, "precision": self.precision}

    def format_headline(self) -> str:
        qualifier = " at each size" if len(self.subjects) > 1 else ""
        fitted = f", fitted{self._method_phrase}" if self._method_phrase else ""
        headline = f"{len(self.studies[0]):,} simulated studies of {self.model}{qualifier}{fitted}."
        if self.test:
            hypothesis = ", ".join(f"{label} = {value:g}" for label, value in self.test.items())
            headline += f" Likelihood-ratio test of {hypothesis} at p < {self.alpha:g}, by {self.null_law}."
        return headline

    def format_tables(self) -> list[TextTable]:
        power_table: TextTable = [("subjects", "arrived", *(("power", "95% interval") if self.test else ()))]
        for row in self.power:
            power_cells = (f"{row['power']:.1%}", f"{row['low']:.1%} to {row['high']:.1%}") if self.test else ()
            power_table.append((str(row["subjects"]), f"{row['arrived']} of {row['replicates']}", *power_cells))
        precision_header = ("subjects", "parameter", "truth", "bias", "SD", "RSE", "median SE", "95% coverage")
        return [power_table, [precision_header, *map(_format_precision_row, self.precision)]]

    def notes(self) -> list[str]:
        consequence = "count as not significant" if self.test else "are not in the table"
        notes = []
        for subject_count, studies in zip(self.subjects, self.studies, strict=True):
            description = f"studies of {subject_count:,} subjects"
            notes += describe_unconverged_fits(list(map(_select_limiting_fit, studies)), description, consequence)
            fits = [study["full"] for study in studies if has_arrived(study["full"])]
            if degenerate_fits := [fit for fit in fits if fit["boundary"] or fit["inseparable"]]:
                labels = dict.fromkeys(
                    label for fit in degenerate_fits for label in fit["boundary"] + fit["inseparable"]
                )
                notes.append(
                    f"In {len(degenerate_fits):,} of the {description}, an estimate was on the boundary or not "
                    f"determined ({', '.join(labels)}). It has no interval there, which lowers its coverage."
                )
        if self.test and all(self.truth[label] == value for label, value in self.test.items()):
            notes.append("The tested values are the true ones, so this power is the rate of false positives.")
        return notes


def _select_limiting_fit(study: SimulatedStudy) -> FitSummary:
    """Return a fit of `study` that did not arrive, if there is one."""
    return study.get("null", study["full"]) if has_arrived(study["full"]) else study["full"]


def _compute_binomial_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Return the Clopper-Pearson 95% interval."""
    from scipy.special import betaincinv

    failure_count = trial_count - success_count
    low = float(betaincinv(success_count, failure_count + 1, 0.025)) if success_count else 0.0
    high = float(betaincinv(success_count + 1, failure_count, 0.975)) if failure_count else 1.0
    return low, high


def _compute_mean(values: NDArray[np.float64] | NDArray[np.bool_]) -> float:
    return float(values.mean()) if len(values) else math.nan


def _compute_precision(fits: Sequence[FitSummary], subject_count: int, label: str, truth: float) -> PrecisionRow:
    values, errors, low, high = (collect_estimates(fits, label, component) for component in (VALUE, SE, LOW, HIGH))
    finite_errors = errors[np.isfinite(errors)]
    sd = float(values.std(ddof=1)) if len(values) > 1 else math.nan
    return PrecisionRow(
        subjects=subject_count,
        parameter=label,
        truth=float(truth),
        bias=_compute_mean(values) - truth,
        bias_error=sd / math.sqrt(len(values) or 1),
        sd=sd,
        rmse=_compute_mean((values - truth) ** 2) ** 0.5,
        median_se=float(np.median(finite_errors)) if len(finite_errors) else math.nan,
        coverage=_compute_mean((low <= truth) & (truth <= high)),
    )


def _format_precision_row(row: PrecisionRow) -> tuple[str, ...]:
    has_sd = not math.isnan(row["sd"])
    return (
        str(row["subjects"]),
        row["parameter"],
        format_significant(row["truth"]),
        f"{format_significant(row['bias'], 2)} ± {format_significant(row['bias_error'], 2)}" if has_sd else "",
        format_significant(row["sd"], 3),
        f"{row['sd'] / abs(row['truth']):.1%}" if has_sd and row["truth"] else "",
        format_significant(row["median_se"], 3),
        f"{row['coverage']:.0%}" if has_sd else "",
    )


def power(
    source: ModelOrFit,
    design: DataSource | None = None,
    *,
    test: str | Sequence[str] | Mapping[str, float] = (),
    subjects: int | Sequence[int] | None = None,
    replicates: int = 200,
    at: Mapping[str, float] | None = None,
    alpha: float = 0.05,
    lloq: LloqSpec = None,
    method: str | None = None,
    seed: int = 1,
    **job_options: Unpack[JobOptions],
) -> PowerAnalysis:
    """Estimate the power and precision of a planned study by simulating and fitting it repeatedly.

    Parameters
    ----------
    source
        A fit, whose estimates are the true values; a model, whose starting values are; or the path of either.
    design
        A data set or a `regimen`; it needs no DV. The default is the fit's data.
    test
        The parameters that are 0 under the null hypothesis, or a dict of their null values on the reported scale.
    subjects
        One or more study sizes; the default is that of `design`. Its subjects are repeated as often as the size
        allows, and the remainder are drawn without replacement.
    replicates
        The number of studies per size: at least 2, and at most 100,000 over all sizes.
    at
        True values that override those of `source`, on the reported scale.
    alpha
        The significance level of the test, as a fraction.
    lloq
        The lower limit of quantification, in the unit of DV, as in `simulate`.
    method
        The method that fits each study, as in `fit`. The default is the fit's, or `"auto"` for a model.
    seed
        The random seed, a non-negative integer.
    **job_options
        `workers`, `executor`, `scheduler`, `save` and `progress`; see `JobOptions`.

    Returns
    -------
    PowerAnalysis
        The power at each size, and the bias, SD and interval coverage of each estimate.

    Raises
    ------
    InputError
        If a model has no `design`, the fit did not arrive, a tested parameter is unknown or fixed, the design cannot
        be simulated, an argument is out of range, `save` belongs to another job, or the executor fails.
    """
    source_model, fit = load_model_and_fit(source)
    model, _ = load_model_and_fit(source_model, at)
    if design is None and (design := load_own_data(source, fit)) is None:
        raise InputError("A model has no data. Specify a design: a data set, or monro.regimen(...).")
    if fit:
        require_arrival(fit, "A planned study")
    data = read_model_data(model, design, lloq, {}, is_design=True)
    validate_regimen_covariates(data, model, lloq)
    max_size = MAX_RECORD_COUNT * len(data.ids) // len(data)
    requested_sizes = np.ravel(len(data.ids) if subjects is None else subjects).tolist()
    sizes = sorted({validate_integer("subjects", size, 2, max_size) for size in requested_sizes})
    size_count = validate_integer("the number of sizes", len(sizes), 1, _MAX_STUDY_SIZE_COUNT)
    replicates = validate_integer("replicates", replicates, 2, MAX_REPLICATE_COUNT // size_count)
    alpha = validate_fraction("alpha", alpha)
    seed = validate_integer("seed", seed, 0)
    refit_options = RefitOptions.from_settings(fit.settings) if fit else RefitOptions()
    if method is not None:
        validate_choice("method", method, METHODS)
        refit_options = replace(refit_options, method=method)
    if not isinstance(test, Mapping):
        test = dict.fromkeys([test] if isinstance(test, str) else test, 0.0)
    null_values = {resolve_free_label(model, name): float(value) for name, value in test.items()}
    if count_distinct_classes(model.fixing(null_values), data) != count_distinct_classes(model, data):
        raise InputError(
            "Under test=, the mixture has fewer classes, for which no chi-square distribution holds. Omit test=, and "
            "compare the BIC of the two models on replicates from monro.simulate."
        )
    null_distribution = (
        str(build_null_distribution(_build_null_model(model, null_values), model)) if null_values else ""
    )
    derived_columns = detect_derived_columns(model, data, *([fit.data] if fit else []))
    # These raise once for an error that every replicate would have.
    validate_design(EventTable(model, _simulate_study(model, data, derived_columns, lloq, 1).dataset()))
    if isinstance(lloq, Mapping):
        lloq = {normalise_label(endpoint): limit for endpoint, limit in lloq.items()}
    shared_arguments = (model, data, refit_options, null_values, lloq, seed)
    # A true SD of 0 is simulated as a negligible one. A fit would not move from there, so it starts from `source`.
    zero_sds = set(map(model.resolve_name, model.find_zero_sds(at or {})))
    sd_starts = {label: source_model.starts[label] for label in model.free if label in zero_sds}
    tasks = {
        f"{size} {index}": (sd_starts, derived_columns, size, index) for size in sizes for index in range(replicates)
    }
    key_options = [sd_starts, [column.name for column in derived_columns]] if derived_columns else sd_starts or None
    with Job(PowerAnalysis.workflow, shared_arguments, key_options, len(tasks), job_options) as job:
        studies = job.run_tasks(_run_study, tasks)
        studies_by_size = [studies[offset : offset + replicates] for offset in range(0, len(studies), replicates)]
        truth = {label: 0.0 if label in zero_sds else model.starts[label] for label in model.free}
        return job.record_result(
            PowerAnalysis(model.name, truth, null_values, null_distribution, alpha, sizes, studies_by_size)
        )


def _build_null_model(model: Model, null_values: dict[str, float]) -> Model:
    for label, value in null_values.items():
        transform = model.parameter_index.get_transform(label)
        if value == 0 and transform.has_random_effect and transform.low >= 0:
            raise InputError(f"{label} cannot be 0. Specify its value under the null hypothesis, as in {label}=1.")
    return fix_parameters(model, null_values)


def _simulate_study(
    model: Model, design: Dataset, derived_columns: list[DerivedColumn], lloq: LloqSpec, seed: int
) -> Simulation:
    simulator = PopulationSimulator(model, design, DEFAULT_TOLERANCE, derived_columns)
    return simulator.simulate_replicates(1, seed, WorkerPool(1), lloq=lloq)


def _run_study(
    model: Model,
    design: Dataset,
    refit_options: RefitOptions,
    null_values: dict[str, float],
    lloq: LloqSpec,
    seed: int,
    sd_starts: dict[str, float],
    derived_columns: list[DerivedColumn],
    subject_count: int,
    replicate_index: int,
) -> SimulatedStudy:
    rng = create_generator(seed, "power", subject_count, replicate_index)
    design_size = len(design.ids)
    copy_count, remainder = divmod(subject_count, design_size)
    subjects = np.append(np.tile(np.arange(design_size), copy_count), rng.choice(design_size, remainder, replace=False))
    try:
        data = _simulate_study(model, design.take(subjects), derived_columns, lloq, int(rng.integers(2**62))).dataset()
    except InputError as error:
        return {"full": summarise_failure(error), "p": math.nan}
    full_fit, fitted_model = refit_model(model.starting_at(sd_starts), data, refit_options, rng)
    if not null_values:
        return {"full": full_fit, "p": math.nan}
    null_model = _build_null_model(fitted_model, null_values)
    null_fit, _ = refit_model(null_model, data, refit_options, rng)
    both_arrived = has_arrived(full_fit) and has_arrived(null_fit)
    deviance_decrease = (
        get_penalised_deviance(null_fit) - get_penalised_deviance(full_fit) if both_arrived else math.nan
    )
    p_value = build_null_distribution(null_model, model).compute_p_value(deviance_decrease)
    return {"full": full_fit, "null": null_fit, "p": p_value}
