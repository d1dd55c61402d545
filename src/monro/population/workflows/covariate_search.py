"""Stepwise covariate search: forward selection by likelihood-ratio tests, then backward elimination."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypedDict, Unpack, cast

from monro.errors import InputError
from monro.formatting import format_list, format_significant
from monro.frontends.source import generate_model_file
from monro.keywords import guard_keywords
from monro.models import Model
from monro.population.result.fit import Fit
from monro.population.result.parts import ARRIVED
from monro.population.result.saving import load
from monro.population.workflows.covariate_candidates import CovariateSpec, build_candidate_effects
from monro.population.workflows.covariate_effects import apply_effects_with_source, format_effect_assignments
from monro.population.workflows.fit_summary import FitSummary, get_objective, summarise_fit
from monro.population.workflows.job import Job, JobOptions
from monro.population.workflows.refit import require_arrival
from monro.population.workflows.refit_options import RefitOptions
from monro.population.workflows.result import TextTable, WorkflowResult, format_error, format_interval, format_p_value
from monro.population.workflows.stepwise_selection import CovariateTest, StepwiseSelector, SubsetFit
from monro.storage.archive import open_atomic_writer
from monro.storage.guard import MODEL_OUTPUT
from monro.storage.schema import JsonObject, map_fields
from monro.validation import validate_fraction, validate_integer

if TYPE_CHECKING:
    import pandas as pd

MAX_CANDIDATE_COUNT = 1000


class SelectedEffect(TypedDict):
    """One effect in the model that a covariate search selected.

    Attributes
    ----------
    parameter
        The parameter that the effect shifts.
    covariate
        The covariate's name in the model.
    form
        "power", "linear" or "categorical".
    coefficients
        The names of the effect's coefficients.
    """

    parameter: str
    covariate: str
    form: str
    coefficients: list[str]


@guard_keywords
@dataclass(frozen=True, repr=False)
class CovariateSearch(WorkflowResult):
    """The result of `covariate_search`.

    Attributes
    ----------
    data
        The fingerprint of the fitted data.
    stored_model
        The selected model, in the form of `Model.to_dict`.
    chosen
        The selected effects.
    formulas
        The Python assignments that apply the selected effects, one per parameter.
    steps
        Every test, in order.
    first
        The summary of the base model's fit.
    last
        The summary of the selected model's fit.
    forward
        The significance level for adding an effect.
    backward
        The significance level for retaining an effect.
    """

    workflow = "covariate search"
    _stored_fields = map_fields(
        "data", "stored_model", "chosen", "formulas", "steps", "first", "last", "forward", "backward"
    )

    data: str
    stored_model: JsonObject
    chosen: list[SelectedEffect]
    formulas: list[str]
    steps: list[CovariateTest]
    first: FitSummary
    last: FitSummary
    forward: float
    backward: float

    @cached_property
    def model(self) -> Model:
        """The selected model, starting at its estimates. It prints as its source."""
        return Model.from_dict(self.stored_model)

    @property
    def effects(self) -> list[tuple[str, str]]:
        """The selected (parameter, covariate) pairs."""
        return [(effect["parameter"], effect["covariate"]) for effect in self.chosen]

    @property
    def table(self) -> pd.DataFrame:
        """The tests of `steps`, indexed by step number."""
        import pandas as pd

        return pd.DataFrame(self.steps).set_index("step")

    @property
    def sound(self) -> bool:
        """Whether every fit arrived in the last forward and the last backward step, which determine the model."""
        last_steps = {test["direction"]: test["step"] for test in self.steps}.values()
        return all(test["verdict"] == ARRIVED for test in self.steps if test["step"] in last_steps)

    def write_model(self, path: str | os.PathLike[str]) -> None:
        """Write the selected model as a Python file for `monro fit`.

        Parameters
        ----------
        path
            The output file. A model that this method wrote is replaced, unless it has been edited since.

        Raises
        ------
        InputError
            If `path` is not writable or is any other file, or if the model is from a control stream.
        """
        write_model_file(self.model, path)

    def _format_source(self) -> str:
        return str(self.model)

    @property
    def _has_priors(self) -> bool:
        return "penalty" in self.first

    @property
    def objective(self) -> str:
        return get_objective(self.first)

    def _build_summary(self) -> JsonObject:
        return {
            "model": self.model.name,
            "chosen": self.chosen,
            "minus_2_log_likelihood": self.last["deviance"],
            "estimates": {
                label: dict(zip(("value", "se", "low", "high"), estimate, strict=True))
                for label, estimate in self.last["estimates"].items()
            },
            "steps": self.steps,
            "source": str(self.model),
        }

    def format_headline(self) -> str:
        effects = ", ".join(map(format_effect_label, self.chosen))
        headline = (
            f"Covariate search of {self.model.name}{self._method_phrase}, adding at p < {self.forward:g} and "
            f"retaining at p < {self.backward:g}, selected {effects or 'no effect'}."
        )
        if effects:
            headline += f" -2LL decreased from {self.first['deviance']:.2f} to {self.last['deviance']:.2f}."
        return headline

    def format_tables(self) -> list[TextTable]:
        test_table: TextTable = [("step", "effect", "form", "screen", "-2LL decrease", "df", "p", "")]
        test_table += [
            (
                f"{test['step']} {test['direction']}",
                format_effect_label(test),
                test["form"],
                "" if math.isnan(test["screen"]) else f"{abs(test['screen']):.1f}",
                "" if math.isnan(test["fall"]) else f"{test['fall']:z.2f}{format_error(test['error'])}",
                str(test["df"]),
                format_p_value(test["p"]),
                test["decision"] or (test["verdict"] if test["verdict"] != ARRIVED else ""),
            )
            for test in self.steps
        ]
        coefficient_table: TextTable = [("coefficient", "estimate", "SE", "95% interval")]
        for name in (name for effect in self.chosen for name in effect["coefficients"]):
            value, se, low, high = self.last["estimates"][name]
            cells = (format_significant(value), format_significant(se, 3), format_interval(low, high))
            coefficient_table.append((name, *cells))
        return [test_table, coefficient_table] if self.chosen else [test_table]

    def notes(self) -> list[str]:
        notes = []
        if undecided_tests := [test for test in self.steps if test["verdict"] != ARRIVED]:
            notes.append(
                f"{len(undecided_tests):,} of {len(self.steps):,} tests had a fit that did not arrive, and are "
                f"undecided: {_format_test_list(undecided_tests)}."
            )
        if marginal_tests := [test for test in self.steps if test["close"]]:
            notes.append(
                "Within numerical error of the threshold, so the decision is uncertain: "
                f"{_format_test_list(marginal_tests)}."
            )
        if self.chosen:
            notes.append("The effects were selected on these data, so their sizes and significance are overstated.")
        if undefined_names := generate_model_file(self.model).undefined_names:
            notes.append(f"To run its source in another file, copy the definitions of {', '.join(undefined_names)}.")
        return notes


def validate_python_source(model: Model) -> None:
    """Raise `InputError` if `model` cannot be written as a Python file, because it is from a control stream."""
    if model.stream_binding:
        raise InputError(
            f"The model {model.name} is from a control stream, so it has no Python file to write. Add the selected "
            "effects to the stream, or search from a fit of the model that `monro convert` writes."
        )


def write_model_file(model: Model, path: str | os.PathLike[str]) -> None:
    validate_python_source(model)
    with open_atomic_writer(path, MODEL_OUTPUT) as file:
        file.write(generate_model_file(model).text.encode())


def format_effect_label(effect: SelectedEffect | CovariateTest) -> str:
    return f"{effect['covariate']} on {effect['parameter']}"


def _format_test_list(tests: Sequence[CovariateTest]) -> str:
    return format_list([f"{format_effect_label(test)} (step {test['step']})" for test in tests])


def covariate_search(
    fit: Fit | str | os.PathLike[str],
    parameters: str | Sequence[str] | CovariateSpec,
    covariates: str | Sequence[str] | None = None,
    *,
    forward: float = 0.05,
    backward: float = 0.01,
    shortlist: int = 3,
    seed: int = 1,
    **job_options: Unpack[JobOptions],
) -> CovariateSearch:
    """Select covariate effects by forward selection and then backward elimination.

    Parameters
    ----------
    fit
        The base model's fit, which must have arrived, or its path.
    parameters
        One or more parameters, on each of which every one of `covariates` is a candidate. Alternatively, a dict of
        candidates such as `{"cl": ["WT", "SEX"], "v": "WT"}`. There may be up to 1,000 candidates.
    covariates
        One or more columns, each with an optional form as in `add_covariates`. Omit it if `parameters` is a dict.
    forward
        The p-value below which an effect is added.
    backward
        The p-value below which an added effect is retained.
    shortlist
        The number of candidates, ranked by a score test, that a forward step fits first. The others are fitted if
        none of these is significant, so the score test alone excludes no candidate.
    seed
        The random seed, a non-negative integer.
    **job_options
        `workers`, `executor`, `scheduler`, `save` and `progress`; see `JobOptions`.

    Returns
    -------
    CovariateSearch
        The selected model and every test.

    Raises
    ------
    InputError
        If the fit did not arrive, a candidate is invalid as in `add_covariates`, an argument is out of range, `save`
        belongs to another job, or the executor fails.
    """
    parent = load(fit)
    if hasattr(parameters, "items") != (covariates is None):
        raise InputError("Specify parameters and covariates, or else one dict of both, as in {'cl': ['WT', 'SEX']}.")
    if covariates is None:
        specification = cast(CovariateSpec, parameters)  # Checked by `items`, which also accepts a pandas Series.
    else:
        specification = dict.fromkeys([parameters] if isinstance(parameters, str) else parameters, covariates)
    model, data = parent.fitted_model, parent.data
    candidates = build_candidate_effects(model, data, specification)
    validate_integer("candidates", len(candidates), 1, MAX_CANDIDATE_COUNT)
    forward = validate_fraction("forward", forward)
    backward = validate_fraction("backward", backward)
    shortlist = validate_integer("shortlist", shortlist, 1, MAX_CANDIDATE_COUNT)
    seed = validate_integer("seed", seed, 0)
    require_arrival(parent, "A covariate search")
    refit_options = RefitOptions.from_settings(parent.settings)
    shared_arguments = (model, data, refit_options, seed)
    key_options = ([effect.format_shift() for effect in candidates], forward, backward, shortlist)
    with Job(CovariateSearch.workflow, shared_arguments, key_options, len(candidates), job_options) as job:
        selector = StepwiseSelector(job, candidates, SubsetFit((), summarise_fit(parent), model.starts))
        while selector.run_forward_step(forward, shortlist):
            pass
        while selector.run_backward_step(backward):
            pass
        effects, final_summary, final_values = selector.current
        selected_effects = [
            SelectedEffect(
                parameter=effect.parameter,
                covariate=effect.column.name,
                form=effect.form,
                coefficients=list(effect.coefficients),
            )
            for effect in effects
        ]
        return job.record_result(
            CovariateSearch(
                data=data.fingerprint(),
                stored_model=apply_effects_with_source(model, effects, final_values).to_dict(),
                chosen=selected_effects,
                formulas=format_effect_assignments(model, effects),
                steps=selector.tests,
                first=summarise_fit(parent),
                last=final_summary,
                forward=forward,
                backward=backward,
            )
        )
