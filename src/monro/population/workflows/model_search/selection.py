"""The order in which models are screened, and the choice of those that get a full fit."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from monro.data import Dataset
from monro.data.options import format_option
from monro.errors import DataError
from monro.formatting import escape_unprintable
from monro.kernels import EventTable
from monro.models.parameter_id import format_sd_label
from monro.population.problem.data_checks import validate_design, validate_observations
from monro.population.workflows.fit_summary import has_arrived
from monro.population.workflows.job import Job
from monro.population.workflows.model_search.comparison import CLOSE_EXCESS, Evidence, list_admissible_models
from monro.population.workflows.model_search.layout import Layout
from monro.population.workflows.model_search.library import (
    ADDITIVE,
    COMBINED,
    LIBRARY,
    LOG_NORMAL,
    NO_ABSORPTION,
    PROPORTIONAL,
    SUMMED,
    ModelSpec,
    Structure,
)
from monro.population.workflows.model_search.neighbours import (
    ABSORPTION_STEP,
    COMPARTMENT_STEP,
    ELIMINATION_STEP,
    MIN_DEVIANCE_DECREASE,
    Outcome,
    list_neighbours,
)
from monro.population.workflows.model_search.screening import (
    IMAGE_EXCESS,
    FullFit,
    Screen,
    ScreenTask,
    fit_model,
    screen_model,
)
from monro.population.workflows.model_search.source import build_model
from monro.population.workflows.model_search.starts import (
    Values,
    derive_initial_values,
    derive_neighbour_values,
    find_renamed_parameters,
    measure_scales,
)

# The rest are differences in BICc. A structure within this of the best gets the best one's statistical model too.
_REVISITED_EXCESS = 12.0
# The same for a special case of the best, which may have lost only because its screen stalled.
_REVISITED_SPECIAL_CASE_EXCESS = 50.0
# The usual error of a screen.
_SCREEN_ERROR = 1.0
_MAX_FINALIST_COUNT, _MAX_FINAL_ROUNDS = 3, 3
# A term is tested if its Wald or score statistic is within this factor of the penalty that is at stake.
_STATISTIC_FACTOR = 2.5
_MAX_MERGE_COUNT = 2
# In BICc, an effect with an SD of 0 may cost nothing, or less than nothing. It would make the full fit slow.
_MIN_EFFECT_COST = 1.5


@dataclass(frozen=True)
class ScreenedModel:
    spec: ModelSpec
    screen: Screen
    bicc: float
    # What the search minimises: `bicc`, with the penalty of `ModelSelector._compute_penalty`.
    score: float


def create_spec(structure: Structure, layout: Layout) -> ModelSpec:
    """Return `structure` with a combined error, and an independent random effect on every parameter."""
    return ModelSpec(structure, structure.list_parameters(bool(layout.intravenous)))


class ModelSelector:
    """A local search of `structures` by BICc. Each round is a set of independent tasks of `job`."""

    def __init__(self, job: Job, data: Dataset, structures: Sequence[Structure], layouts: Sequence[Layout]) -> None:
        self._job, self._data, self._requested_structures, self._layouts = job, data, structures, layouts
        self._scales = measure_scales(data)
        self._sizes = len(np.unique(data.subject[data.observed])), int(data.observed.sum())
        self._is_positive = bool((data.dv[data.observed] > 0).all())
        self._round_number, self._is_searching_image = 0, False
        self.layout = layouts[0]
        self.screened: dict[ModelSpec, ScreenedModel] = {}
        self.fits: dict[ModelSpec, FullFit] = {}

    @property
    def best(self) -> ScreenedModel:
        specs = [spec for spec in self.screened if spec.is_image or not self._is_searching_image]
        return self.screened[list_admissible_models(self._collect_leaders(specs))[0]]

    def search_models(self) -> None:
        """Go on from `screen_first_models`, through the structures and their statistical models."""
        self.search_structures()
        structure: Structure | None = None
        while structure != (structure := self.best.spec.structure):
            self._search_statistical_models()
            self._revisit_structures()
            if structure != self.best.spec.structure:
                self.search_structures()
        self._search_image()

    def _search_statistical_models(self) -> None:
        self._repeat_steps(self._screen_constants, self._screen_residuals, self._screen_correlations)

    def _search_image(self) -> None:
        """Search again from the best structure's other maximum. Only the statistical model separates the two."""
        first = self.list_first_models()[self.best.spec.structure]
        if values := first.screen.get("image"):
            spec, limit = replace(first.spec, is_image=True), first.screen["deviance"] + IMAGE_EXCESS
            (image,) = self._run_screens("other maximum", [ScreenTask(self.layout, spec, [values], limit)])
            if image.screen["wald"]:
                self.screened[spec], self._is_searching_image = image, True
                self._search_statistical_models()
                self._is_searching_image = False

    def _list_structures(self, layout: Layout) -> list[Structure]:
        return [structure for structure in self._requested_structures if layout.allows_structure(structure)]

    def _run_screens(self, label: str, tasks: Sequence[ScreenTask]) -> list[ScreenedModel]:
        self._round_number += 1
        keyed_tasks = {f"screen {self._round_number}.{index}: {x.spec.key}": x for index, x in enumerate(tasks)}
        screens = self._run_screen_tasks(label, keyed_tasks)
        models = []
        for task, screen in zip(tasks, screens, strict=True):
            bicc = screen["deviance"] + task.spec.compute_penalty(*self._sizes)
            models.append(ScreenedModel(task.spec, screen, bicc, screen["deviance"] + self._compute_penalty(task.spec)))
        return models

    def _run_screen_tasks(self, label: str, tasks: Mapping[str, ScreenTask]) -> list[Screen]:
        return self._job.run_tasks(screen_model, {key: (x,) for key, x in tasks.items()}, f"model search, {label}")

    def _compute_penalty(self, spec: ModelSpec) -> float:
        """Return BICc's penalty, but with a cost for each random effect even if subjects have many observations."""
        subject_count, observation_count = self._sizes
        shortfall = max(_MIN_EFFECT_COST - math.log(subject_count**2 / observation_count), 0)
        return spec.compute_penalty(*self._sizes) - shortfall * len(spec.constant)

    def screen_first_models(self) -> None:
        """Screen the simplest structures with and without absorption, and select the layout."""
        tasks = []
        for layout in self._layouts:
            structures = self._list_structures(layout)
            table = EventTable(build_model(create_spec(structures[0], layout), layout, {}), self._data)
            validate_design(table)
            validate_observations(table)
            for has_absorption in (False, True):
                for structure in [x for x in structures if (x.absorption != NO_ABSORPTION) == has_absorption][:1]:
                    spec = create_spec(structure, layout)
                    tasks.append(ScreenTask(layout, spec, [derive_initial_values(spec, self._scales)], math.inf))
        results = list(zip((task.layout for task in tasks), self._run_screens("first models", tasks), strict=True))
        # A model without absorption is the same in both layouts.
        self.layout = min(results, key=lambda x: (x[1].spec.structure.absorption == NO_ABSORPTION, x[1].bicc))[0]
        self.screened = {model.spec: model for layout, model in results if layout is self.layout}
        if math.isinf(self.best.bicc):
            raise DataError(
                f"No model could be fitted to {escape_unprintable(self._data.source)}. Check that DV is a "
                "concentration after the doses; `monro data FILE` shows how the file was read."
            )
        if self.best.spec.structure.absorption != NO_ABSORPTION and not self.layout.route.rate_codes:
            self._validate_absorbed_route()

    def _validate_absorbed_route(self) -> None:
        """Raise `DataError` if the columns of the doses do not allow for the absorption that the samples show."""
        data, layout = self._data, self.layout
        has_mixed_doses = layout.route.has_boluses and layout.route.has_infusions
        if has_mixed_doses and not layout.intravenous and not layout.is_extravascular:
            remedy = (
                "The concentrations show absorption, but no column separates this infusion from the doses without a "
                "rate. If the infusions are intravenous, give the two routes different values in a column ADM. If they "
                "are absorbed too, give their doses a CMT that differs from the samples'."
            )
            is_infusion = data.is_dose & ((data.rate > 0) | (data.duration > 0))
            data.reject_rows(np.flatnonzero(is_infusion), "RATE" if (data.rate > 0).any() else "DUR", remedy)
        if layout.rejects_depot:
            remedy = (
                "The concentrations show absorption, but the doses have the CMT of the samples. Give the doses "
                f"another CMT, or use {format_option('drop', data.roles['CMT'])}."
            )
            data.reject_rows(np.flatnonzero(data.is_dose), "CMT", escape_unprintable(remedy))

    def _screen_models(self, label: str, specs: Iterable[ModelSpec], values: Values | None = None) -> None:
        """Screen those of `specs` that are new, from the best model's estimates and any other `values`."""
        best, tasks = self.best, []
        for spec in dict.fromkeys(x for x in specs if x not in self.screened):
            estimates = best.screen["values"] | (values or {})
            starts = derive_neighbour_values(spec, best.spec.structure, estimates, self._scales)
            has_new_structure = spec.structure != best.spec.structure
            if has_new_structure and (known := self._find_best_model([spec.structure])):
                correlations = {label: value for label, value in starts[0].items() if label.startswith("corr(")}
                (own_start,) = derive_neighbour_values(spec, spec.structure, known.screen["values"], self._scales)
                starts = [own_start | correlations, starts[0]]
            elif spec.structure.compartments < best.spec.structure.compartments and (peer := self._find_peer(spec)):
                # The compartment that is removed may have distorted every other estimate.
                starts += derive_neighbour_values(spec, peer.spec.structure, peer.screen["values"], self._scales)
            limit = best.score - self._compute_penalty(spec)
            image_limit = math.inf if has_new_structure else -math.inf
            if spec.structure.extends(best.spec.structure):
                # The images of an extension that gains nothing only move its spare part, where draws are slow.
                image_limit = best.screen["deviance"] - CLOSE_EXCESS
            tasks.append(ScreenTask(self.layout, spec, starts, limit, image_limit))
        self.screened |= {model.spec: model for model in self._run_screens(label, tasks)}

    def _find_best_model(self, structures: Container[Structure]) -> ScreenedModel | None:
        models = [x for x in self.screened.values() if x.spec.structure in structures and math.isfinite(x.bicc)]
        return min(models, key=lambda model: model.bicc, default=None)

    def _find_peer(self, spec: ModelSpec) -> ScreenedModel | None:
        """Return the best model that differs from the structure of `spec` in its absorption alone."""
        disposition = spec.structure.compartments, spec.structure.elimination
        return self._find_best_model([x for x in LIBRARY if (x.compartments, x.elimination) == disposition])

    def _repeat_steps(self, *steps: Callable[[], None]) -> None:
        """Cycle through `steps` until none of them screens a new model."""
        model_count = 0
        while model_count != (model_count := len(self.screened)):
            for step in steps:
                step()

    def search_structures(self, changes_elimination: bool = True) -> None:
        def screen_neighbours(step: str) -> None:
            first_models = self.list_first_models()
            outcomes = {x: Outcome(model.screen["deviance"], model.bicc) for x, model in first_models.items()}
            structures = list_neighbours(step, self.best.spec.structure, self._list_structures(self.layout), outcomes)
            self._screen_models(step, map(self._transfer_spec, structures))

        # The elimination steps need an ODE solver, so they wait until the others have finished.
        other_steps = [partial(screen_neighbours, step) for step in (COMPARTMENT_STEP, ABSORPTION_STEP)]
        elimination_steps = [partial(screen_neighbours, ELIMINATION_STEP)] * changes_elimination
        self._repeat_steps(partial(self._repeat_steps, *other_steps), partial(self._repeat_steps, *elimination_steps))

    def list_first_models(self) -> dict[Structure, ScreenedModel]:
        """Return each structure's first screen. Their statistical models are mostly the same."""
        return {model.spec.structure: model for model in reversed(self.screened.values())}

    def _transfer_spec(self, structure: Structure) -> ModelSpec:
        """Return the best model's specification for `structure`. A new parameter has a random effect."""
        spec, parameters = self.best.spec, create_spec(structure, self.layout).parameters
        renamed = find_renamed_parameters(spec.structure, structure)
        blocks = tuple(tuple(renamed.get(name, name) for name in block) for block in spec.blocks)
        # After transit compartments, `ka` has another meaning.
        constant = tuple(x for x in spec.constant if x != "ka" or structure.absorption == spec.structure.absorption)
        return spec.replace_fields(structure=structure, parameters=parameters, constant=constant, blocks=blocks)

    def _revisit_structures(self) -> None:
        """Give the best model's statistical model to the structures that were near it under the same conditions."""
        first_models = self.list_first_models()
        reference = first_models.pop(self.best.spec.structure)
        structures = [
            structure
            for structure, model in first_models.items()
            if model.bicc - reference.bicc
            < (_REVISITED_SPECIAL_CASE_EXCESS if reference.spec.structure.extends(structure) else _REVISITED_EXCESS)
            and (
                len(model.spec.parameters) <= len(reference.spec.parameters)
                or model.screen["deviance"] < reference.screen["deviance"] - MIN_DEVIANCE_DECREASE
            )
        ]
        self._screen_models("close structures", map(self._transfer_spec, structures))

    def _screen_residuals(self) -> None:
        best = self.best
        variants = [x for x in self.screened if (x.structure, x.is_image) == (best.spec.structure, best.spec.is_image)]
        if any(spec.residual != best.spec.residual for spec in variants):
            return
        threshold = _STATISTIC_FACTOR * math.log(self._sizes[1])
        needs_additive, needs_proportional = (best.screen["wald"].get(name, 0) > threshold for name in "ab")
        is_tested = {
            COMBINED: True,
            ADDITIVE: not needs_proportional,
            PROPORTIONAL: not needs_additive,
            SUMMED: min(best.screen["wald"].get(name, math.inf) for name in "ab") > 1,
            LOG_NORMAL: self._is_positive and needs_proportional,
        }
        self._screen_models("residual errors", [replace(best.spec, residual=x) for x in is_tested if is_tested[x]])

    def _screen_correlations(self) -> None:
        """Screen the unions of two blocks or effects that have the highest score statistics."""
        best = self.best
        spec, penalty = best.spec, math.log(self._sizes[0])
        groups = [*spec.blocks, *((x,) for x in spec.effects if x not in itertools.chain(*spec.blocks))]
        # The score of a correlation with an effect whose SD may be 0 is noise.
        groups = [x for x in groups if all(best.screen["wald"][format_sd_label(name)] > 1 for name in x)]
        merges = []
        for first, second in itertools.combinations(groups, 2):
            roots = [
                root
                for left, right, root in best.screen["pair_scores"]
                if (left in first) != (right in first) and (left in second) != (right in second)
            ]
            blocks = (*(x for x in spec.blocks if x not in (first, second)), first + second)
            merges.append((float(np.mean(np.square(roots))), spec.replace_fields(blocks=blocks)))
        merges.sort(key=lambda merge: -merge[0])
        specs = [merged for statistic, merged in merges[:_MAX_MERGE_COUNT] if statistic > 0.7 * penalty]
        # A correlation that joins a block starts at 0, where the block's other values might be impossible.
        values = {x: value / 2 for x, value in best.screen["values"].items() if x.startswith("corr(")}
        self._screen_models("correlations", specs, values)

    def _screen_constants(self) -> None:
        """Screen the removal of the random effects that have small Wald statistics: all at once, and then fewer."""
        best = self.best
        spec, wald = best.spec, best.screen["wald"]

        def remove_effects(names: Sequence[str]) -> ModelSpec:
            return spec.replace_fields(constant=(*spec.constant, *names))

        def compute_saving(name: str) -> float:
            return self._compute_penalty(spec) - self._compute_penalty(remove_effects([name]))

        ratios = {x: wald[format_sd_label(x)] / compute_saving(x) for x in spec.effects}
        names = [x for x in sorted(ratios, key=ratios.__getitem__) if ratios[x] < 1][: len(spec.effects) - 1]
        self._screen_models("random effects", [reduced := remove_effects(names)])
        increase = self.screened[reduced].screen["deviance"] - best.screen["deviance"]
        # The Wald statistics may understate what an effect is worth.
        if names and increase > compute_saving(names[-1]) + _SCREEN_ERROR:
            self._screen_models("random effects", [remove_effects(names[:-1])], best.screen["values"])
        if self.best is best:
            self._screen_models("random effects", [remove_effects(names[:1])])

    def fit_finalists(self) -> None:
        """Fit the selected model and those that its screen may have misplaced, until an arrived fit is selected."""
        for _ in range(_MAX_FINAL_ROUNDS):
            leaders = self.list_leaders()
            specs = list_admissible_models(leaders)
            if not specs or specs[0] in self.fits:
                return
            limit = leaders[specs[0]].bicc + CLOSE_EXCESS
            finalists = [x for x in specs if x not in self.fits and leaders[x].bicc <= limit][:_MAX_FINALIST_COUNT]
            self._fit_models("fit", finalists, 0)
            lowest = min((self.fits[spec]["bicc"] for spec in self.list_arrived_specs()), default=math.inf)
            # The comparison is false for an arrived fit, and true for a failed one, whose BICc is NaN.
            self._fit_models("refit", [spec for spec in finalists if not self.fits[spec]["bicc"] >= lowest], 1)

    def list_arrived_specs(self) -> list[ModelSpec]:
        return [spec for spec, fit in self.fits.items() if has_arrived(fit["summary"])]

    def list_leaders(self) -> dict[ModelSpec, Evidence]:
        """Return each structure's arrived fit, or else its best screened model that has had no fit."""
        unfitted = [
            spec for spec, model in self.screened.items() if spec not in self.fits and math.isfinite(model.bicc)
        ]
        return self._collect_leaders([*self.list_arrived_specs(), *unfitted])

    def _collect_leaders(self, specs: Iterable[ModelSpec]) -> dict[ModelSpec, Evidence]:
        leaders: dict[Structure, ModelSpec] = {}
        for spec in sorted(specs, key=lambda spec: (spec not in self.fits, self.screened[spec].score)):
            leaders.setdefault(spec.structure, spec)
        return {spec: self.collect_evidence(spec) for spec in leaders.values()}

    def collect_evidence(self, spec: ModelSpec) -> Evidence:
        if fit := self.fits.get(spec):
            return Evidence(fit["bicc"], fit["deviances"])
        return Evidence(self.screened[spec].bicc, self.screened[spec].screen.get("deviances", []))

    def get_values(self, spec: ModelSpec) -> Values:
        return self.fits[spec]["values"] if spec in self.fits else self.screened[spec].screen["values"]

    def _fit_models(self, label: str, specs: Sequence[ModelSpec], attempt: int) -> None:
        tasks = {f"{label}: {spec.key}": (self.layout, spec, self.get_values(spec), attempt) for spec in specs}
        self.fits |= zip(specs, self._job.run_tasks(fit_model, tasks, "model search, full fits"), strict=True)
