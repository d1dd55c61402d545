"""The result of a model search."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypedDict

from monro.formatting import format_count, format_significant
from monro.keywords import guard_keywords
from monro.models import Model
from monro.population.result.parts import ARRIVED
from monro.population.result.settings import EXACT_OBJECTIVE
from monro.population.workflows.covariate_search import CovariateSearch, format_effect_label, write_model_file
from monro.population.workflows.fit_summary import FitSummary, has_arrived
from monro.population.workflows.model_search.library import Structure
from monro.population.workflows.result import TextTable, WorkflowResult, format_interval
from monro.storage.schema import JsonObject, map_fields

if TYPE_CHECKING:
    import pandas as pd

SCREENED = "screened"


class CandidateModel(TypedDict):
    """One model that a search tried.

    Attributes
    ----------
    compartments
        The number of compartments, from 1 to 3.
    absorption
        "none" for boluses and infusions, "first-order", "zero-order" or "transit".
    lag
        Whether absorption starts after a lag.
    elimination
        "linear", "saturable" or "mixed".
    residual
        "additive", "proportional", "combined" (the root of a sum of squares), "summed" or "log-normal".
    effects
        The parameters that have a random effect.
    correlated
        The blocks of correlated random effects.
    verdict
        The verdict of its full fit, or "screened" if it had none.
    minus_2_log_likelihood
        -2LL. That of a screen is an estimate at values short of the maximum, and is infinite if the screen failed.
    bicc
        The corrected BIC, from that -2LL.
    difference_se
        The standard error of its difference in BICc from the selected model, from the variation between subjects. It is
        NaN for a screen that ended far from the best.
    close
        Whether its BICc exceeds the selected model's by at most 6, or by at most 1.645 times `difference_se`.
    """

    compartments: int
    absorption: str
    lag: bool
    elimination: str
    residual: str
    effects: list[str]
    correlated: list[list[str]]
    verdict: str
    minus_2_log_likelihood: float
    bicc: float
    difference_se: float
    close: bool


def get_structure(candidate: CandidateModel) -> Structure:
    return Structure(candidate["compartments"], candidate["absorption"], candidate["lag"], candidate["elimination"])


@guard_keywords
@dataclass(frozen=True, repr=False)
class ModelSearch(WorkflowResult):
    """The result of `search_models`.

    Attributes
    ----------
    data
        The fingerprint of the data.
    stored_model
        The selected model, in the form of `Model.to_dict`.
    candidates
        Every model that was tried: the selected one, the other arrived fits by BICc, and then the rest.
    last
        The summary of the selected model's fit, with any covariate effects.
    bicc
        The corrected BIC of that fit.
    stored_covariate_search
        The covariate search, in the form of `CovariateSearch.to_dict`, or None.
    assumptions
        What the search assumed about the data, one paragraph each.
    """

    workflow = "model search"
    _stored_fields = map_fields(
        "data", "stored_model", "candidates", "last", "bicc", "stored_covariate_search", "assumptions"
    )

    data: str
    stored_model: JsonObject
    candidates: list[CandidateModel]
    last: FitSummary
    bicc: float
    stored_covariate_search: JsonObject | None
    assumptions: list[str]

    @cached_property
    def model(self) -> Model:
        """The selected model, starting at its estimates. It prints as its source."""
        return Model.from_dict(self.stored_model)

    @property
    def best(self) -> CandidateModel:
        """The selected candidate, before any covariate effects."""
        return self.candidates[0]

    @property
    def contenders(self) -> list[CandidateModel]:
        """The best candidate of each other structure that the data do not clearly rule out."""
        return [x for x in self.list_structure_leaders() if x["close"] and x is not self.best]

    @cached_property
    def covariate_search(self) -> CovariateSearch | None:
        """The search for covariate effects on the best candidate, if one was requested."""
        stored = self.stored_covariate_search
        return CovariateSearch.get_schema().build_instance(stored) if stored else None

    @property
    def table(self) -> pd.DataFrame:
        """The `candidates`, numbered from 1."""
        import pandas as pd

        rows = [{**x, **_format_names(x)} for x in self.candidates]
        return pd.DataFrame(rows, pd.RangeIndex(1, len(rows) + 1, name="candidate"))

    @property
    def sound(self) -> bool:
        """Whether the selected model's fit arrived, and any covariate search is sound."""
        return has_arrived(self.last) and (self.covariate_search is None or self.covariate_search.sound)

    @property
    def objective(self) -> str:
        return EXACT_OBJECTIVE

    def write_model(self, path: str | os.PathLike[str]) -> None:
        """Write the selected model as a Python file for `monro fit`.

        Parameters
        ----------
        path
            The output file. A model that monro wrote is replaced, unless it has been edited since.

        Raises
        ------
        InputError
            If `path` is not writable or is any other file.
        """
        write_model_file(self.model, path)

    def list_structure_leaders(self) -> list[CandidateModel]:
        """Return one candidate per structure: its best arrived fit, or else its best other result.

        Returns
        -------
        list[CandidateModel]
            In the order of `candidates`, without structures that have no finite BICc.
        """
        leaders: dict[Structure, CandidateModel] = {}
        for candidate in self.candidates:
            if math.isfinite(candidate["bicc"]):
                leaders.setdefault(get_structure(candidate), candidate)
        return list(leaders.values())

    def _format_source(self) -> str:
        return str(self.model)

    def _build_summary(self) -> JsonObject:
        return {
            "best": self.best,
            "verdict": self.last["verdict"],
            "minus_2_log_likelihood": self.last["deviance"],
            "bicc": self.bicc,
            "estimates": {
                label: dict(zip(("value", "se", "low", "high"), estimate, strict=True))
                for label, estimate in self.last["estimates"].items()
            },
            "contenders": self.contenders,
            "candidates": self.candidates,
            "covariates": self.covariate_search.chosen if self.covariate_search else [],
            "source": str(self.model),
        }

    def format_headline(self) -> str:
        best, fit_count = self.best, sum(candidate["verdict"] != SCREENED for candidate in self.candidates)
        effects = ", ".join(map(format_effect_label, self.covariate_search.chosen)) if self.covariate_search else ""
        return (
            f"Model search screened {format_count(len(self.candidates), 'model')}, fitted {fit_count} in full, and "
            f"selected {get_structure(best).format_description()}, with {best['residual']} residual error"
            f"{f' and {effects}' if effects else ''}. -2LL {self.last['deviance']:.2f}, BICc {self.bicc:.2f}."
        )

    def format_tables(self) -> list[TextTable]:
        ranking: TextTable = [
            (
                "compartments",
                "absorption",
                "elimination",
                "residual",
                "random effects",
                "correlated",
                "BICc - best",
                "SE",
                "fit",
                "",
            )
        ]
        for candidate in self.list_structure_leaders():
            verdict = candidate["verdict"]
            status = "selected" if candidate is self.best else "close" * candidate["close"]
            ranking.append(
                (
                    str(candidate["compartments"]),
                    candidate["absorption"] + ", lag" * candidate["lag"],
                    candidate["elimination"],
                    candidate["residual"],
                    *_format_names(candidate).values(),
                    f"{candidate['bicc'] - self.best['bicc']:z.{0 if verdict == SCREENED else 1}f}",
                    f"{candidate['difference_se']:.1f}" if candidate["difference_se"] > 0 else "",
                    verdict,
                    status,
                )
            )
        estimates: TextTable = [("parameter", "estimate", "SE", "95% interval")]
        estimates += [
            (label, format_significant(value), format_significant(se, 3), format_interval(low, high))
            for label, (value, se, low, high) in self.last["estimates"].items()
        ]
        return [ranking, *(self.covariate_search.format_tables()[:1] if self.covariate_search else []), estimates]

    def notes(self) -> list[str]:
        notes, best = [], self.best
        if not has_arrived(self.last):
            notes.append(f"The fit of this model did not arrive, so do not rely on it. {self.last['explanation']}")
        descriptions = []
        for candidate in self.contenders:
            structure, decrease = get_structure(candidate), best["bicc"] - candidate["bicc"]
            subject = f"The model with {structure.format_description()}"
            if candidate["verdict"] not in (ARRIVED, SCREENED):
                notes.append(f"{subject} may be as good or better, but its fit did not arrive.")
            elif decrease > 0:
                notes.append(
                    f"{subject} has a BICc lower by {decrease:.1f} (SE {candidate['difference_se']:.1f}), but is not "
                    "clearly better than a simpler structure."
                )
            else:
                descriptions.append(structure.format_description())
        if descriptions:
            notes.append(f"The data do not clearly rule out: {'; '.join(descriptions)}.")
        if names := self.last["inseparable"]:
            notes.append(f"The data do not determine {', '.join(names)}.")
        notes += self.assumptions + (self.covariate_search.notes() if self.covariate_search else [])
        return [*notes, "The intervals take the selected model as known. Check it against the data in a report."]


def _format_names(candidate: CandidateModel) -> dict[str, str]:
    return {"effects": " ".join(candidate["effects"]), "correlated": " ".join(map("+".join, candidate["correlated"]))}
