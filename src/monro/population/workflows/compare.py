"""Comparison of fits of the same data, by information criteria and likelihood-ratio tests."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NotRequired, TypeAlias, TypedDict, cast

from monro.errors import InputError
from monro.formatting import escape_unprintable
from monro.population.result.fit import Fit
from monro.population.result.parts import ARRIVED
from monro.population.result.saving import load
from monro.population.result.settings import APPROXIMATION_NAMES, EXACT_OBJECTIVE
from monro.population.workflows.criteria import compute_corrected_bic
from monro.population.workflows.likelihood_ratio import build_null_distribution, find_added_labels
from monro.population.workflows.nesting import (
    find_differing_covariates,
    find_irregular_mixture_reason,
    has_nested_formulas,
    has_nested_parameters,
)
from monro.population.workflows.result import TextTable, WorkflowResult, format_error, format_p_value
from monro.storage.schema import JsonObject, map_fields

if TYPE_CHECKING:
    import pandas as pd

FitSource: TypeAlias = Fit | str | os.PathLike[str]


class ComparisonRow(TypedDict):
    """One fit of a comparison.

    Attributes
    ----------
    fit
        The fit's name.
    verdict
        The fit's verdict.
    parameters
        The number of estimated parameters.
    minus_2_log_likelihood
        -2LL.
    minus_2_log_likelihood_error
        Its Monte Carlo standard error.
    difference
        -2LL minus that of the first fit.
    difference_error
        Its Monte Carlo standard error.
    aic
        Akaike's information criterion.
    bic
        The Bayesian information criterion, with the penalty log(subjects).
    bicc
        The BIC corrected for mixed models.
    objective
        The approximate method that -2LL is a value of. It is absent for the exact likelihood.
    penalty
        What the priors add to -2LL. It is absent without priors; with them, `bic` and `bicc` are NaN.
    """

    fit: str
    verdict: str
    parameters: int
    minus_2_log_likelihood: float
    minus_2_log_likelihood_error: float
    difference: float
    difference_error: float
    aic: float
    bic: float
    bicc: float
    objective: NotRequired[str]
    penalty: NotRequired[float]


class LikelihoodRatioTest(TypedDict):
    """The test of one nested pair of fits.

    Attributes
    ----------
    smaller
        The name of the reduced model's fit.
    larger
        The name of the full model's fit.
    added
        The parameters that only the full model estimates.
    fall
        The decrease in -2LL from the reduced to the full model, with the penalty of any priors.
    error
        The Monte Carlo standard error of `fall`.
    df
        The difference in the number of estimated parameters.
    null_law
        The null distribution, as text.
    p
        The p-value, or NaN if the full model fits significantly worse.
    p_low
        The p-value at `fall + 2 * error`.
    p_high
        The p-value at `fall - 2 * error`.
    """

    smaller: str
    larger: str
    added: list[str]
    fall: float
    error: float
    df: int
    null_law: str
    p: float
    p_low: float
    p_high: float


@dataclass(frozen=True, repr=False)
class Comparison(WorkflowResult):
    """The result of `compare`.

    Attributes
    ----------
    data
        The fingerprint of the fitted data.
    fits
        One row per fit, with differences from the first.
    tests
        One likelihood-ratio test per nested pair.
    remarks
        The warnings that `notes` returns.
    """

    workflow = "comparison"
    _stored_fields = map_fields("data", "fits", "tests", "remarks")

    data: str
    fits: list[ComparisonRow]
    tests: list[LikelihoodRatioTest]
    remarks: list[str]

    @property
    def table(self) -> pd.DataFrame:
        """The rows of `fits`, indexed by name."""
        import pandas as pd

        return pd.DataFrame(self.fits).set_index("fit")

    @property
    def sound(self) -> bool:
        """Whether every fit arrived."""
        return all(row["verdict"] == ARRIVED for row in self.fits)

    @property
    def _has_priors(self) -> bool:
        return any("penalty" in row for row in self.fits)

    @property
    def objective(self) -> str:
        return self.fits[0].get("objective", EXACT_OBJECTIVE)

    @property
    def _has_errors(self) -> bool:
        return any(format_error(row["difference_error"]) for row in self.fits)

    def _build_summary(self) -> JsonObject:
        return {"fits": self.fits, "tests": self.tests}

    def format_headline(self) -> str:
        legend = "; ± is the numerical error" if self._has_errors else ""
        return f"Comparison of {len(self.fits)} fits{self._method_phrase}. Lower is better{legend}."

    def format_tables(self) -> list[TextTable]:
        fit_table: TextTable = [("fit", "parameters", "-2LL", "difference", "AIC", "BIC", "BICc", "verdict")]
        for index, row in enumerate(self.fits):
            deviance = f"{row['minus_2_log_likelihood']:.2f}"
            difference = f"{row['difference']:+z.2f}{format_error(row['difference_error'])}" if index else ""
            criteria = ("" if math.isnan(x) else f"{x:.2f}" for x in (row["aic"], row["bic"], row["bicc"]))
            fit_table.append((row["fit"], str(row["parameters"]), deviance, difference, *criteria, row["verdict"]))
        range_headings = ["p within error"] if self._has_errors else []
        test_table: TextTable = [("test", "adds", "-2LL decrease", "p", *range_headings, "null distribution")]
        test_table += [
            (
                f"{test['smaller']} within {test['larger']}",
                ", ".join(test["added"]),
                f"{test['fall']:z.2f}{format_error(test['error'])}",
                format_p_value(test["p"]),
                *(f"{format_p_value(test['p_low'])} to {format_p_value(test['p_high'])}" for _ in range_headings),
                test["null_law"],
            )
            for test in self.tests
        ]
        return [fit_table, test_table] if self.tests else [fit_table]

    def notes(self) -> list[str]:
        return self.remarks


def compare(*fits: FitSource | Sequence[FitSource] | Mapping[str, FitSource], nested: bool | None = None) -> Comparison:
    """Compare fits of the same data by -2LL, AIC, BIC and corrected BIC, and test the nested pairs.

    Parameters
    ----------
    *fits
        Two or more fits or paths of saved fits; or one list of them; or one dict from names to them.
    nested
        True treats every pair with different numbers of parameters as nested, and False none. By default a pair is
        nested if one model estimates all of the other's parameters, by name, and more, and a numerical check finds
        no difference between their formulas.

    Returns
    -------
    Comparison
        The criteria of each fit, and a likelihood-ratio test of each nested pair of arrived fits.

    Raises
    ------
    InputError
        If there are fewer than two fits, their observations, doses or objectives differ, or one models an endpoint as
        discrete and another as continuous.
    """
    named_fits = _load_named_fits(fits)
    (first_name, first_fit), *_ = named_fits.items()
    for name, fit in named_fits.items():
        _validate_comparable(first_name, first_fit, name, fit)
    notes = [
        f"{name} did not arrive, so its -2LL may be too high, and it is excluded from the tests."
        for name, fit in named_fits.items()
        if not fit.arrived
    ]
    tests, nested_pair_count = [], 0
    arrived_fits = {name: fit for name, fit in named_fits.items() if fit.arrived}
    for (reduced_name, reduced), (full_name, full) in itertools.permutations(arrived_fits.items(), 2):
        is_nested = has_nested_parameters(reduced.model, full.model) if nested is None else nested
        if not is_nested or len(reduced.free) >= len(full.free):
            continue
        nested_pair_count += 1
        formulas_are_nested = nested or has_nested_formulas(reduced, full)
        if reason := _find_untestable_reason(reduced, full, formulas_are_nested):
            notes.append(f"There is no test of {reduced_name} within {full_name}: {reason}")
            continue
        test, test_notes = _run_likelihood_ratio_test(reduced_name, reduced, full_name, full)
        tests.append(test)
        notes += test_notes
        if formulas_are_nested is None:
            notes.append(
                f"{reduced_name} and {full_name} differ in structure, so nesting is inferred from the parameters' "
                "names. The test is valid only if the formulas are nested too."
            )
    if len(arrived_fits) > 1 and not nested_pair_count and nested is not False:
        notes.append("By their parameters, no model is nested in another, so there is no test. Use AIC or BICc.")
    rows = [_build_row(name, fit, first_fit) for name, fit in named_fits.items()]
    return Comparison(first_fit.data.fingerprint(), rows, tests, notes)


def _load_named_fits(arguments: Sequence[FitSource | Sequence[FitSource] | Mapping[str, FitSource]]) -> dict[str, Fit]:
    sources: Sequence[FitSource] | Mapping[str, FitSource]
    if len(arguments) == 1 and isinstance(arguments[0], Mapping | list | tuple):
        sources = arguments[0]
    else:
        sources = cast("Sequence[FitSource]", arguments)  # A collection is accepted only as the sole argument.
    if len(sources) < 2:
        raise InputError("A comparison requires two or more fits.")
    if isinstance(sources, Mapping):
        return {str(name): load(source) for name, source in sources.items()}
    names = [source.model.name if isinstance(source, Fit) else os.fspath(source) for source in sources]
    return {
        f"{name} ({number})" if names.count(name) > 1 else name: load(source)
        for number, (name, source) in enumerate(zip(names, sources, strict=True), 1)
    }


def _describe_data(name: str, fit: Fit) -> str:
    return f"{name} has {fit.subjects:,} subjects and {fit.observations:,} observations from {fit.data.source}"


def _validate_comparable(first_name: str, first_fit: Fit, second_name: str, second_fit: Fit) -> None:
    if first_fit.data.fingerprint() != second_fit.data.fingerprint():
        has_equal_counts = first_fit.subjects == second_fit.subjects and (
            first_fit.observations == second_fit.observations
        )
        detail = ", with other values, times, doses or order" if has_equal_counts else ""
        raise InputError(
            escape_unprintable(
                "These fits are of different data, so their likelihoods cannot be compared: "
                f"{_describe_data(first_name, first_fit)}, and {_describe_data(second_name, second_fit)}{detail}. "
                "Fit both models to one data set."
            )
        )
    if first_fit.objective != second_fit.objective:
        first, second = (APPROXIMATION_NAMES.get(fit.objective, "exact") for fit in (first_fit, second_fit))
        raise InputError(
            escape_unprintable(
                f"{first_name} has the {first} objective and {second_name} the {second} objective, so their values of "
                "-2LL cannot be compared. Fit both with one method (--method), or leave it at the default for both."
            )
        )
    first_models = dict(first_fit.model.observations)
    for endpoint, second_model in second_fit.model.observations:
        pair = (first_models.get(endpoint, second_model), second_model)
        if any(model.is_continuous for model in pair) and any(model.is_discrete for model in pair):
            raise InputError(
                escape_unprintable(
                    f"One of {first_name} and {second_name} models the observations as discrete and the other as "
                    "continuous. A probability cannot be compared with a density: use the same kind of observation "
                    "model in both."
                )
            )


def _find_untestable_reason(reduced: Fit, full: Fit, formulas_are_nested: bool | None) -> str | None:
    if covariates := find_differing_covariates(reduced, full):
        return f"their data have different values of {', '.join(covariates)}. Fit both to one data set."
    if reason := find_irregular_mixture_reason(reduced, full):
        return reason
    if set(reduced.model.priors) != set(full.model.priors):
        return "they have different priors. Give both the same priors, or use AIC."
    if formulas_are_nested is False:
        return (
            "their formulas differ with the added parameters at 0, at 1 or where the smaller model fixes them. "
            "Use AIC or BICc, or, if you know that they are nested, --nested (nested=True)."
        )
    return None


def _compute_difference_error(first_fit: Fit, second_fit: Fit) -> float:
    return math.hypot(first_fit.minus_2_log_likelihood_error, second_fit.minus_2_log_likelihood_error)


def _build_row(name: str, fit: Fit, reference: Fit) -> ComparisonRow:
    row: ComparisonRow = {
        "fit": name,
        "verdict": fit.verdict,
        "parameters": len(fit.free),
        "minus_2_log_likelihood": fit.minus_2_log_likelihood,
        "minus_2_log_likelihood_error": fit.minus_2_log_likelihood_error,
        "difference": fit.minus_2_log_likelihood - reference.minus_2_log_likelihood,
        "difference_error": 0.0 if fit is reference else _compute_difference_error(fit, reference),
        "aic": fit.aic,
        "bic": fit.bic,
        "bicc": compute_corrected_bic(fit),
    }
    if fit.objective != EXACT_OBJECTIVE:
        row["objective"] = fit.objective
    if fit.model.priors:
        row["penalty"] = fit.penalty
    return row


def _run_likelihood_ratio_test(
    reduced_name: str, reduced: Fit, full_name: str, full: Fit
) -> tuple[LikelihoodRatioTest, list[str]]:
    """Return the test and the warnings that qualify it."""
    deviance_decrease = reduced.penalised_deviance - full.penalised_deviance
    mc_error = _compute_difference_error(reduced, full)
    null_distribution = build_null_distribution(reduced.model, full.model)
    added_labels = find_added_labels(reduced.model, full.model)
    p_value, p_low, p_high = null_distribution.compute_p_value_range(deviance_decrease, mc_error)
    notes = []
    if deviance_decrease < -0.5 - 3 * mc_error:
        p_value = p_low = p_high = math.nan
        notes.append(
            f"{full_name} fits worse than {reduced_name}, though it is larger. Either they are not nested, or it is at "
            "a lower local maximum: start it from the smaller model's estimates."
        )
    parameter_index = full.model.parameter_index
    bounded_labels = [
        label
        for label in added_labels
        if parameter_index.ids[label].kind == "typical"
        and label not in reduced.model.starts
        and parameter_index.get_transform(label).scale != "identity"
    ]
    if bounded_labels:
        notes.append(
            f"If {reduced_name} is {full_name} with {', '.join(bounded_labels)} at a bound, as when an error term or a "
            "compartment is omitted, the p-value is only approximate. Fix a single such term at 0 in the smaller "
            "model, and the test accounts for the boundary."
        )
    if unidentified := [label for fit in (reduced, full) for group in fit.inseparable for label in group]:
        notes.append(
            f"The data do not determine {', '.join(dict.fromkeys(unidentified))}, so the test of {reduced_name} within "
            f"{full_name} may have the wrong degrees of freedom."
        )
    test: LikelihoodRatioTest = {
        "smaller": reduced_name,
        "larger": full_name,
        "added": added_labels,
        "fall": deviance_decrease,
        "error": mc_error,
        "df": null_distribution.df,
        "null_law": str(null_distribution),
        "p": p_value,
        "p_low": p_low,
        "p_high": p_high,
    }
    return test, notes
