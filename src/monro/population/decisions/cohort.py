"""Simulated subjects who can be given any candidate regimen."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from monro.compiler import WorkerPool
from monro.data import Dataset, read
from monro.data.dataset import EVID_SAMPLE
from monro.data.headings import normalise_heading
from monro.errors import InputError, ModelError
from monro.formatting import format_number
from monro.frontends import read_model_data
from monro.kernels import EventTable
from monro.keywords import format_suggestion
from monro.models import Model
from monro.models.columns import DV
from monro.models.parameter_id import format_sd_label
from monro.population.decisions.analyte import select_analyte
from monro.population.decisions.dosing import Candidate, PopulationOptions, find_dose_covariates, validate_dosed_model
from monro.population.decisions.solver import ExposureSolver
from monro.population.decisions.uncertainty import ParameterUncertainty
from monro.population.problem.class_probabilities import ClassProbabilities, choose_classes
from monro.population.problem.data_checks import validate_design
from monro.population.result.classes import CLASS_HEADING
from monro.population.result.fit import Fit
from monro.population.result.individuals import find_first_dose_rows, list_dose_symbols
from monro.population.simulation.array_types import BoolArray, FloatArray
from monro.population.simulation.design import create_design
from monro.population.simulation.distributions import PopulationDistribution, build_population
from monro.population.simulation.generators import create_generator
from monro.population.simulation.history_detection import detect_derived_columns
from monro.population.simulation.loading import inherit_dose_items
from monro.population.simulation.regimen import build_schedule_columns, plan_regimen
from monro.population.simulation.regimen_plan import RegimenPlan, defer_regimen
from monro.validation import validate_finite_array, validate_integer

ALL_SUBJECTS = "all"
MAX_SUBJECT_COUNT = 1_000_000
_MAX_NUMERIC_LEVELS, _MAX_LEVELS = 12, 100
# The number of (draw, subject) pairs whose inputs and metrics are in memory at once.
_CHUNK_ITEM_COUNT = 2**18


class Cohort:
    """Subjects with the covariates of `options`, and with stratified random effects that all regimens share.

    `first` is any of the regimens. `used_names` are the covariates that the caller needs besides the model's.

    Attributes
    ----------
    event_table
        The model for all subjects, on one dose of `first`.
    """

    def __init__(
        self,
        model: Model,
        fit: Fit | None,
        first: Candidate,
        options: PopulationOptions,
        used_names: Collection[str],
        workers: WorkerPool,
    ) -> None:
        validate_dosed_model(model)
        reject_feedback(model, fit)
        self._model, self._fit, self._workers, self._options = model, fit, workers, options
        like, self._seed = options.get("like"), validate_integer("seed", options.get("seed", 1), 0)
        like = fit if like is None else like
        source_data = like.data if isinstance(like, Fit) else None if like is None else read(like)
        self._source_data = source_data and _spread_dose_covariates(model, source_data)
        self._dosed_data = fit.data if fit else source_data
        self.subject_count = validate_integer("subjects", options.get("subjects"), 1, MAX_SUBJECT_COUNT)
        self.analyte = select_analyte(model, fit.data if fit else None, options.get("of"), options.get("threshold"))
        extra_names = [*used_names, *(x for x in map(options.get, ("per", "by", "threshold")) if isinstance(x, str))]
        self._covariates = _expand_covariates(
            model, options.get("covariates") or {}, extra_names, self.subject_count, self._seed
        )
        plan = self._plan_regimen(first, is_abridged=True)
        self._covariate_table = plan.covariates
        self.event_table = EventTable(model, create_design(model, self._read_plan(plan)).data, "samples")
        validate_design(self.event_table)

    def _plan_regimen(self, candidate: Candidate, is_abridged: bool = False) -> RegimenPlan:
        candidate.validate_steady_state(self._model, self.analyte.formula)
        if data := self._dosed_data:
            candidate = candidate.inherit_route(data, np.flatnonzero(data.is_dose))
        schedule = build_schedule_columns(
            candidate.dose, np.array([candidate.window.end]), candidate.every, candidate.doses, candidate.at,
            candidate.is_steady, candidate.list_dose_columns(),
        )  # fmt: skip
        if is_abridged:
            rows = np.union1d(schedule["AMT"].argmax(), np.flatnonzero(schedule["EVID"] == EVID_SAMPLE))
            schedule = {name: values[rows] for name, values in schedule.items()}

        def plan_subjects(covariates: Mapping[str, ArrayLike]) -> RegimenPlan:
            return plan_regimen(
                schedule, candidate.per, self.subject_count, self._source_data, self._seed, covariates, is_balanced=True
            )

        plan, given_keys = plan_subjects(self._covariates), set(map(normalise_heading, self._covariates))
        dose_covariates = {
            name: covariate.compute_value(np.ravel(candidate.dose)[-1], plan.dose_scales)
            for name, covariate in find_dose_covariates(self._model, data, candidate.per).items()
            if normalise_heading(name) not in given_keys
        }
        if dose_covariates and len(np.unique(candidate.dose)) > 1:
            raise InputError(f"The model's covariate {next(iter(dose_covariates))} needs a regimen with one amount.")
        return plan_subjects({**self._covariates, **dose_covariates}) if dose_covariates else plan

    def _read_plan(self, plan: RegimenPlan) -> Dataset:
        design: Dataset = defer_regimen(plan)
        if self._model.stream_binding:
            design = read_model_data(self._model, design, None, {}, is_design=True)
        return inherit_dose_items(design, self._fit)

    def create_solver(self, candidate: Candidate) -> ExposureSolver:
        design = self._read_plan(self._plan_regimen(candidate))
        return ExposureSolver(self._model, design, self.analyte, candidate.window, can_group=True)

    def read_covariates(self, names: Sequence[str]) -> dict[str, FloatArray]:
        """Return name -> a number for each subject."""
        return {name: self._covariate_table.covariate(name) for name in names}

    @cached_property
    def _uniforms(self) -> FloatArray:
        """(subjects, dimensions): a Latin hypercube for the class, the subject's effects and its groups' effects."""
        count = 1 + self.event_table.input_count + len(self._model.parameter_index.grouped_parameters)
        rng, ranks = create_generator(self._seed, "cohort"), np.tile(np.arange(self.subject_count), (count, 1))
        uniforms: FloatArray = (rng.permuted(ranks, axis=1) + rng.random(ranks.shape)) / self.subject_count
        return uniforms.T

    @cached_property
    def _normals(self) -> FloatArray:
        """The effects' columns of `_uniforms`, as normal deviates. Importing SciPy would take longer than this."""
        normals: FloatArray = np.vectorize(NormalDist().inv_cdf, [float])(self._uniforms[:, 1:])
        return normals

    def _draw_inputs(self, populations: PopulationDistribution) -> FloatArray:
        """Return (populations, subjects, inputs). Each subject is from new groups."""
        normals, model = self._normals, self._model
        shape = (len(populations.natural_values), self.subject_count, len(populations.input_indices))
        inputs = populations.compute_kernel_inputs(np.broadcast_to(normals[:, : shape[2]], shape))
        grouped = [(index, parameter) for index, parameter in enumerate(model.parameters) if parameter.groups]
        for (index, parameter), group_normals in zip(grouped, normals.T[::-1], strict=False):
            labels = [format_sd_label(parameter.name, level) for level, _ in parameter.groups]
            sds = np.linalg.norm([[values[x] for x in labels] for values in populations.natural_values], axis=1)
            inputs[..., index] += np.outer(sds, group_normals)
        if model.mixture:
            logarithms = ClassProbabilities(self.event_table).compute_logarithms(populations.typical_inputs)
            inputs[..., self.event_table.class_input] = choose_classes(np.exp(logarithms), self._uniforms[:, 0])
        return inputs

    @cached_property
    def _inputs(self) -> FloatArray:
        return self._draw_inputs(build_population(self.event_table))

    def compute_metrics(self, candidate: Candidate) -> dict[str, FloatArray]:
        """Return name -> each subject's value, at the model's population values."""
        metrics = self.create_solver(candidate).compute_metrics(self._inputs, self._workers)
        return {name: values[0] for name, values in metrics.items()}

    def draw_populations(self, uncertainty: ParameterUncertainty) -> PopulationDistribution:
        return uncertainty.draw_populations(self.event_table, self._seed)

    def iterate_uncertain_metrics(
        self, candidate: Candidate, populations: PopulationDistribution
    ) -> Iterator[tuple[dict[str, FloatArray], dict[str, BoolArray]]]:
        """Yield the (draws, subjects) metrics and the subgroups, for consecutive chunks of `populations`."""
        solver, chunk_size = self.create_solver(candidate), max(_CHUNK_ITEM_COUNT // self.subject_count, 1)
        for first in range(0, len(populations.natural_values), chunk_size):
            inputs = self._draw_inputs(populations.select_replicates(slice(first, first + chunk_size)))
            yield solver.compute_metrics(inputs, self._workers), self._find_subgroups(inputs)

    @cached_property
    def subgroups(self) -> dict[str, BoolArray]:
        """Label -> a mask of the subjects. All subjects come first."""
        return {label: mask for label, mask in self._find_subgroups(self._inputs[0]).items() if mask.any()}

    def _find_subgroups(self, inputs: FloatArray) -> dict[str, BoolArray]:
        by, bins = self._options.get("by"), self._options.get("bins")
        groups = {ALL_SUBJECTS: np.ones(self.subject_count, bool)}
        if by is None:
            if bins is not None:
                raise InputError("bins divides a covariate. Name it with by= (--by).")
            return groups
        if by == CLASS_HEADING and self._model.mixture:
            classes = inputs[..., self.event_table.class_input]
            return groups | {f"{by} = {name}": classes == index for index, name in enumerate(self._model.mixture.names)}
        labels = self._covariate_table.labels(by)
        is_numeric = all(level.lstrip("-")[:1].isdigit() for level in labels.levels)
        if bins is None and (len(labels.levels) <= _MAX_NUMERIC_LEVELS or not is_numeric):
            if len(labels.levels) > _MAX_LEVELS:
                raise InputError(f"by={by!r} has {len(labels.levels):,} categories, and the limit is {_MAX_LEVELS}.")
            return groups | {f"{by} = {level}": labels.codes == code for code, level in enumerate(labels.levels)}
        values = self._covariate_table.covariate(by)
        tertiles = [float(f"{x:.3g}") for x in np.quantile(values, [1 / 3, 2 / 3])]
        edges = np.unique(tertiles if bins is None else validate_finite_array("bins", bins))
        if not 0 < len(edges) < _MAX_LEVELS:
            raise InputError(f"bins has {len(edges):,} values; give from 1 to {_MAX_LEVELS - 1}.")
        texts = list(map(format_number, edges.tolist()))
        names = [f"{by} < {texts[0]}", *(f"{a} <= {by} < {b}" for a, b in pairwise(texts)), f"{by} >= {texts[-1]}"]
        return groups | {name: np.searchsorted(edges, values, "right") == index for index, name in enumerate(names)}


def _spread_dose_covariates(model: Model, dataset: Dataset) -> Dataset:
    """Return `dataset` with the first dose's value on all rows, for each covariate that acts only on doses."""
    symbols, rows = list_dose_symbols(model), find_first_dose_rows(dataset)[dataset.subject]
    keys = {normalise_heading(column.name) for column in model.columns if column.symbol in symbols}
    columns = {x: dataset.columns[x].take(rows) for x in dataset.covariate_headings if normalise_heading(x) in keys}
    return replace(dataset, columns={**dataset.columns, **{x: y for x, y in columns.items() if not y.is_empty().any()}})


def reject_feedback(model: Model, fit: Fit | None) -> None:
    """Raise `ModelError` if the states depend on earlier observations, since a candidate regimen has none."""
    names = {x.name for x in detect_derived_columns(model, fit.data)} if fit else set()
    symbols = {DV, *(column.symbol for column in model.columns if column.name in names)}
    if not symbols.isdisjoint(model.dynamics.trace_inputs(model.dynamics.state_formulas)):
        raise ModelError(
            f"The states of the model {model.name} depend on earlier observations, so exposure depends on the sampling "
            "times. Simulate a design with samples, and give that to compute_exposure."
        )


def _expand_covariates(
    model: Model, covariates: Mapping[str, object], extra_names: Sequence[str], subject_count: int, seed: int
) -> dict[str, ArrayLike]:
    """Return a value of each covariate for each subject. A model's occasions and groups need none from the user."""
    occasions = [name for parameter in model.parameters for name in parameter.occasion_columns]
    placeholders = [*occasions, *model.parameter_index.group_columns]
    names = [*(column.name for column in model.columns), *extra_names]
    for name, values in covariates.items():
        if normalise_heading(name) not in map(normalise_heading, [*names, *placeholders]):
            raise InputError(
                f"Neither the model nor the target uses the covariate {name!r}.{format_suggestion(name, names)}"
            )
        if np.ndim(np.asarray(values)) > 1 or not np.size(np.asarray(values)):
            raise InputError(f"The covariate {name} must be one value, or a list of values.")
    used_keys = set(map(normalise_heading, [*names, *covariates]))
    values = {name: 1 for name in placeholders if normalise_heading(name) not in used_keys} | dict(covariates)
    # Lists that were cycled together would be confounded. One with a value per subject keeps its order.
    expanded: dict[str, ArrayLike] = {name: np.resize(np.asarray(x), subject_count) for name, x in values.items()}
    rng = create_generator(seed, "cohort covariates")
    cycled = [name for name, x in values.items() if 1 < np.size(np.asarray(x)) != subject_count]
    return expanded | {name: rng.permutation(np.asarray(expanded[name])) for name in cycled[1:]}
