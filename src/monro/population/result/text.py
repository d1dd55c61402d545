"""A fit as text for a terminal, and as HTML for a notebook."""

from __future__ import annotations

import math
import textwrap

from monro.formatting import (
    escape_unprintable,
    format_aligned_rows,
    format_html_elements,
    format_html_table,
    format_significant,
)
from monro.models.parameter_id import format_sd_label
from monro.population.result.class_text import format_class_notes
from monro.population.result.fit_data import FitData
from monro.population.result.parts import ExactDistance, OtherMaximum
from monro.population.result.settings import APPROXIMATION_NAMES

_EXACT_ROUTES = {"closed form": "in closed form", "quadrature": "by adaptive quadrature", "saem": "by SAEM"}
# A standard error with a larger relative Monte Carlo error gets a note.
_MAX_SE_ERROR = 0.08
# A maximum whose -2LL is higher by more than this has under a thousandth of the likelihood.
_MAX_COMPETING_EXCESS = 2 * math.log(1000)
_MAX_LISTED_PARAMETERS = 6
_LINE_WIDTH = 100
# A smaller error rounds to zero at the two decimals of -2LL.
MIN_PRINTED_ERROR = 0.005


def format_estimate_table(fit: FitData) -> list[tuple[str, ...]]:
    """Return the header and a row per parameter. The last column has flags and no heading."""
    # The route decides which numerical error there is to show.
    errors: dict[str, dict[str, str]] = {}
    if fit.route == "saem":
        errors["MC error"] = {
            label: f"{estimate.mc_error:.2g}" for label, estimate in fit.estimates.items() if estimate.mc_error >= 0
        }
    if distances := _get_exact_distances(fit):
        errors["to exact"] = {label: f"{distance:+z.2f} SE" for label, distance in distances.items()}
    index = fit.model.parameter_index
    inseparable = {label for group in fit.inseparable for label in group}
    shrinkages = {format_sd_label(name): value for name, value in fit.shrinkage.items()}
    rows: list[tuple[str, ...]] = [("parameter", "estimate", "SE", "RSE", "95% interval", *errors, "shrinkage", "")]
    for label, estimate in fit.estimates.items():
        flags = {
            "fixed": label in fit.model.fixed,
            f"same as {index.get_source(label)}": label in index.sources,
            "prior": any(label in prior.labels for prior in fit.model.priors),
            "boundary": label in fit.boundary,
            "not separable": label in inseparable,
        }
        shrinkage = math.nan if label in fit.boundary else shrinkages.get(label, math.nan)
        interval = f"{format_significant(estimate.low, 3)} to {format_significant(estimate.high, 3)}"
        rows.append(
            (
                label,
                format_significant(estimate.value),
                format_significant(estimate.se, 3),
                f"{estimate.se / abs(estimate.value):.1%}" if estimate.se < 100 * abs(estimate.value) else "",
                "" if math.isnan(estimate.low) else interval,
                *(cells.get(label, "") for cells in errors.values()),
                "" if math.isnan(shrinkage) else f"{round(100 * shrinkage)}%",
                ", ".join(flag for flag, is_set in flags.items() if is_set),
            )
        )
    return rows


def describe_method(fit: FitData) -> str:
    """Return the route, what -2LL and the verdict refer to, and the source of the standard errors if it is unusual."""
    if name := APPROXIMATION_NAMES.get(fit.objective):
        text = f"{name}. The verdict and -2LL are about this approximation to the likelihood."
    else:
        text = f"exact maximum {'penalised ' * bool(fit.model.priors)}likelihood, {_EXACT_ROUTES[fit.route]}."
    if fit.model.priors:
        text += " The estimates, their intervals and the verdict are about -2LL plus the priors' penalty."
    return text + f" Standard errors are from the {fit.settings.covariance}." * (
        fit.settings.covariance != "information"
    )


def describe_exact_distance(fit: FitData) -> str:
    """Return how far an approximate method's estimates are from the exact maximum, or "" if that is not measured."""
    if (exact := fit.exact_distance) is None:
        is_missing = fit.objective in APPROXIMATION_NAMES and fit.settings.check_exact and fit.arrived
        return "The distance to the exact maximum could not be measured." if is_missing and fit.free else ""
    text = f"The exact -2LL at these estimates is {_format_deviance(exact)}."
    quantity = "the penalised -2LL" if fit.model.priors else "it"
    if not exact.is_local:
        text += f" At the exact maximum {quantity} is more than {exact.decrease:.2f} lower;"
        text += " the search for it did not arrive."
    elif distances := _get_exact_distances(fit):
        label = max(distances, key=lambda x: abs(distances[x]))
        error = f", MC error {exact.error:.2f}" if exact.error >= MIN_PRINTED_ERROR else ""
        text += (
            f" At the exact maximum {quantity} is {exact.decrease:.2f} lower, and the estimates differ by up to "
            f"{abs(distances[label]):.2f} standard errors ({label}{error})."
        )
    return text + " The default method finds that maximum." * (exact.is_local and is_far_from_exact(fit))


def is_far_from_exact(fit: FitData) -> bool:
    """Return whether the estimates would fail the arrival criterion on the exact likelihood."""
    is_distant = any(abs(distance) > fit.arrival.tolerance for distance in _get_exact_distances(fit).values())
    return fit.exact_distance is not None and (is_distant or not fit.exact_distance.is_local)


def _get_exact_distances(fit: FitData) -> dict[str, float]:
    distances = fit.exact_distance.distances if fit.exact_distance else {}
    return {label: distance for label, distance in distances.items() if math.isfinite(distance)}


def _format_deviance(exact: ExactDistance) -> str:
    error = exact.minus_2_log_likelihood_error
    return f"{exact.minus_2_log_likelihood:.2f}" + f" ± {error:.2f}" * (error >= MIN_PRINTED_ERROR)


def format_likelihood_line(fit: FitData) -> str:
    if math.isnan(fit.minus_2_log_likelihood):
        return "-2LL was not measured."
    line = f"{APPROXIMATION_NAMES.get(fit.objective, '')} -2LL {fit.minus_2_log_likelihood:.2f}".lstrip()
    if fit.route == "saem":
        line += f" (MC error {fit.minus_2_log_likelihood_error:.2f})"
    elif fit.minus_2_log_likelihood_error >= MIN_PRINTED_ERROR:
        line += f" (numerical error {fit.minus_2_log_likelihood_error:.2f})"
    if fit.model.priors:
        line += f"   penalty {fit.penalty:z.2f}   AIC {fit.aic:.2f}"
    else:
        line += f"   AIC {fit.aic:.2f}   BIC {fit.bic:.2f}"
    line += f"   NONMEM's OFV {fit.nonmem_objective:.2f}"
    return line + " (of log DV)" * any(endpoint.is_log_scale for endpoint in fit.model.observation_models)


def format_notes(fit: FitData) -> list[str]:
    """Return what a reader must know beyond the verdict."""
    notes = format_class_notes(fit)
    if fit.boundary:
        notes.append(
            f"On the boundary: {', '.join(fit.boundary)}. The likelihood is highest at the edge of the allowed range, "
            "so there is no standard error; the others' standard errors take that value as known."
        )
    for group in fit.inseparable:
        predicate = f"cannot separate {', '.join(group)}" if len(group) > 1 else f"do not determine {group[0]}"
        notes.append(
            f"The data {predicate}: other values fit as well, so no standard error is given. Fix one, or simplify."
        )
    irregular = [x for x in fit.free if math.isnan(fit.estimates[x].se) and not math.isnan(fit.estimates[x].low)]
    if irregular := [label for label in irregular if label not in fit.boundary]:
        notes.append(
            f"No standard error is given for {', '.join(irregular)}: the curvature of the likelihood does not measure "
            "the uncertainty there. The interval comes from the likelihood itself."
        )
    notes += [_describe_other_maximum(fit, other) for other in fit.other_maxima]
    if fit.route != "saem":  # Any draws served only the search for a start.
        return notes
    if fit.arrived and fit.se_error > _MAX_SE_ERROR:
        notes.append(f"The standard errors are rough: the worst has a Monte Carlo error of {fit.se_error:.0%}.")
    if fit.failed_draws:
        notes.append(f"The solver failed on {fit.failed_draws:,} of {fit.draws:,} draws, which got weight zero.")
    return notes


def format_fit_text(fit: FitData) -> str:
    rows = format_estimate_table(fit)
    table = format_aligned_rows(rows, right_aligned=range(1, len(rows[0]) - 1))
    paragraphs = (
        f"Method: {describe_method(fit)}",
        f"Verdict: {fit.verdict}. {fit.explanation}",
        *_list_footnotes(fit),
    )
    method, verdict, *notes = (textwrap.fill(escape_unprintable(paragraph), _LINE_WIDTH) for paragraph in paragraphs)
    headline = escape_unprintable(_format_headline(fit))
    return "\n".join([headline, method, verdict, "", *table, "", format_likelihood_line(fit), *notes])


def format_fit_html(fit: FitData) -> str:
    import html  # Its table of entities is slow to load.

    headline = format_html_elements("p", _format_headline(fit), f"Method: {describe_method(fit)}")
    verdict = f"<p>{format_html_elements('b', f'Verdict: {fit.verdict}.')} {html.escape(fit.explanation)}</p>"
    header, *rows = format_estimate_table(fit)
    notes = format_html_elements("p", format_likelihood_line(fit), *_list_footnotes(fit))
    return f"<div>{headline}{verdict}{format_html_table(header, rows)}{notes}</div>"


def _list_footnotes(fit: FitData) -> list[str]:
    return [*filter(None, [describe_exact_distance(fit)]), *format_notes(fit)]


def _format_headline(fit: FitData) -> str:
    groups = "".join(f"{count:,} groups by {level}, " for level, count in fit.group_counts.items())
    sizes = f"{fit.subjects:,} subjects, {fit.observations:,} observations, {len(fit.free)} parameters"
    return f"{fit.model.name}: {groups}{sizes}"


def list_remote_maximum_notes(fit: FitData) -> list[str]:
    """Return those of `format_notes` that describe a maximum too poor to compete with the estimates."""
    return [_describe_other_maximum(fit, x) for x in fit.other_maxima if x.excess > _MAX_COMPETING_EXCESS]


def _describe_other_maximum(fit: FitData, other: OtherMaximum) -> str:
    estimates = fit.estimates
    differing = [
        label for label in fit.free if abs(other.values[label] - estimates[label].value) > 2 * estimates[label].se
    ]
    labels = (differing or fit.free)[:_MAX_LISTED_PARAMETERS]
    values = ", ".join(f"{label} {format_significant(other.values[label], 3)}" for label in labels)
    subset = f" on {other.subjects} of the subjects" if other.subjects < fit.subjects else ""
    quantity = "penalised -2LL" if fit.model.priors else "-2LL"
    note = f"Another start ended at a different maximum ({values}), with {quantity} {other.excess:+.1f}{subset}."
    if other.mirrored:
        note += " It is the mirror image (flip-flop), with absorption and elimination swapped. " + (
            "Oral data cannot tell the two apart, so the side of your starting values was kept; start there to get "
            "the other."
            if other.excess < 0
            else "To fit that side, start there with starts=0."
        )
    elif fit.model.mixture and other.excess < 0:
        note += (
            " It has the classes' names exchanged and is not clearly better, so the names of your starting values were "
            "kept; start there to get the other."
        )
    return note
