"""The text of the listing. It has the tags and phrases by which NONMEM's tools find the results."""

from __future__ import annotations

import math
import textwrap
import time
from collections.abc import Iterator, Sequence

import numpy as np

import monro
from monro.data.columns import FloatArray
from monro.formatting import escape_unprintable
from monro.frontends.nonmem.parameter_map import ParameterValues
from monro.frontends.nonmem.stream import StreamProblem
from monro.nonmem.elements import convert_to_sd_form, flatten_sd_form, flatten_values, unflatten_values
from monro.nonmem.output_files import LISTING_SIGNATURE
from monro.nonmem.raw_files import StepPosition, format_goal, format_method_title
from monro.nonmem.steps import LOG_TWO_PI, MATRIX_NAMES, StepResult
from monro.population.result.parts import NOT_ARRIVED

_LINE_WIDTH, _BANNER_MARGIN, _VALUES_PER_LINE = 120, 20, 12
_MISSING_VALUE = " ........."


def _format_time() -> str:
    return time.strftime("%a %b %d %H:%M:%S UTC %Y", time.gmtime())


def format_paragraphs(texts: Sequence[str]) -> str:
    lines = (
        textwrap.fill(escape_unprintable(x), _LINE_WIDTH, initial_indent=" ", subsequent_indent="   ") for x in texts
    )
    return "".join(f"{line}\n" for line in lines)


def format_opening(stream_text: str, notes: Sequence[str]) -> str:
    """Tools read the version in the last line to select a parser."""
    echo = "\n".join(stream_text.splitlines())
    return (
        f"{_format_time()}\n{LISTING_SIGNATURE} {monro.__version__}, in the layout of NONMEM 7.5. NONMEM was not run.\n"
        f"{echo}\n\nNM-TRAN MESSAGES\n \n ACCEPTED BY MONRO, AND NOT USED:\n"
        f"{format_paragraphs(notes or ['Nothing.'])} \n"
        "1NONLINEAR MIXED EFFECTS MODEL PROGRAM (NONMEM) VERSION 7.5.0\n"
        " THAT IS THE VERSION OF THE LAYOUT ONLY. ALL RESULTS WERE COMPUTED BY MONRO.\n"
    )


def format_problem(problem: StreamProblem, number: int) -> str:
    records, specification = problem.records, problem.specification
    return (
        f" \n PROBLEM NO.:{number:10d}\n {escape_unprintable(specification.title)}\n"
        f"0DATA CHECKOUT RUN:              NO\n NO. OF DATA RECS IN DATA SET:{len(records):9d}\n \n"
        f" TOT. NO. OF OBS RECS:{records.is_observed.sum():9d}\n TOT. NO. OF INDIVIDUALS:{records.is_first.sum():9d}\n"
        f"0LENGTH OF THETA:{len(specification.thetas):4d}\n"
        f"0COVARIANCE STEP OMITTED:        {'NO' if specification.covariance else 'YES'}\n"
    )


def format_subproblem(problem_number: int, subproblem: int) -> str:
    return f"1\n PROBLEM NO.:{problem_number:12d}      SUBPROBLEM NO.:{subproblem:12d}\n \n SIMULATION STEP PERFORMED\n"


def format_ending(verdict: str, warnings: Sequence[str], checksums: str, cpu_seconds: float) -> str:
    text = f"1\n MONRO VERDICT OF THE RUN: {verdict}\n{format_paragraphs([f'WARNING: {x}' for x in warnings])}"
    text += f" \n FILES WRITTEN BY MONRO:\n{checksums} \n"
    return f"{text} #CPUT: Total CPU Time in Seconds,{cpu_seconds:13.3f}\nStop Time:\n{_format_time()}\n"


@np.errstate(all="ignore")
def format_step(result: StepResult, position: StepPosition, iwres: FloatArray | None) -> str:
    """`iwres` has the individual weighted residuals, if they give the shrinkage of every EPS."""
    step, fit, uncertainty = result.step, result.fit, result.uncertainty
    method = f"exact likelihood, by {fit.route}" if fit.objective == "exact" else fit.route
    lines = [
        *("1", " ", f" #TBLN:{position.table:7d}", f" #METH: {format_method_title(step)}", " "),
        f" ESTIMATION STEP OMITTED:                 {'YES' if step.is_evaluation else 'NO'}",
        f" MONRO METHOD: {method}",
        *(" ", " #TERM:", *_iterate_termination(result), " "),
        f" MONRO VERDICT: {result.verdict}",
        format_paragraphs([result.explanation]),
    ]
    if result.has_objective:
        lines += [*_iterate_shrinkage(result, iwres), *_iterate_constants(result)]
    lines += [" #TERE:", f" Elapsed estimation  time in seconds:{result.seconds:9.2f}"]
    if uncertainty:
        lines.append(" Elapsed covariance  time in seconds:     0.00")
    if result.covariance_note:
        lines += ["0COVARIANCE STEP ABORTED"] * (uncertainty is None) + [format_paragraphs([result.covariance_note])]
    lines += _format_banner(result, format_goal(step), "#OBJT:")
    lines.append(f" #OBJV:{'*' * 44}{result.objective:13.3f}       {'*' * 50}")
    lines += _format_banner(result, "FINAL PARAMETER ESTIMATE")
    lines += _iterate_parameters(result.values, flatten_values(result.values), flatten_sd_form(result.values))
    if uncertainty:
        suffix, has_error = (
            f" ({MATRIX_NAMES[fit.settings.covariance]})" * (step.method == "auto"),
            uncertainty.standard_errors > 0,
        )
        errors = (np.where(has_error, x, np.nan) for x in (uncertainty.standard_errors, uncertainty.sd_form_errors))
        lines += [
            *_format_banner(result, f"STANDARD ERROR OF ESTIMATE{suffix}"),
            *_iterate_parameters(result.values, *errors),
        ]
        lines += _iterate_estimate_matrices(result, suffix)
    return "".join(f"{line.rstrip(chr(10))}\n" for line in lines)


def _iterate_termination(result: StepResult) -> Iterator[str]:
    if result.verdict == NOT_ARRIVED:
        yield "0MINIMIZATION TERMINATED"
    elif result.step.method == "auto":
        yield f" {'EXPECTATION ONLY PROCESS' if result.step.is_evaluation else 'OPTIMIZATION'} WAS COMPLETED"
    elif not result.step.is_evaluation:
        yield "0MINIMIZATION SUCCESSFUL"
    if result.fit.boundary and not result.step.is_evaluation:
        yield "0PARAMETER ESTIMATE IS NEAR ITS BOUNDARY"
        yield format_paragraphs([f"On a bound: {', '.join(result.fit.boundary)}."])


def _format_statistic(label: str, values: FloatArray, specifier: str = "12.4E") -> str:
    return f" {label:<14}" + "".join(format(x, specifier) for x in values.tolist())


def _iterate_shrinkage(result: StepResult, iwres: FloatArray | None) -> Iterator[str]:
    """Use NONMEM's definitions, which count every subject that has an observation."""
    is_observed, variance_ratios = result.fit.observed_subjects, {}
    etas = (result.etas.means if result.step.method == "auto" else result.etas.modes)[is_observed]
    if etas.size and len(etas) > 1 and result.reports_etas:
        variances, means, errors = (
            result.values.omega.diagonal(),
            etas.mean(axis=0),
            etas.std(axis=0) / len(etas) ** 0.5,
        )
        yield _format_statistic("ETABAR:", means)
        yield _format_statistic("SE:", errors)
        yield _format_statistic("N:", np.full(len(means), len(etas)), "12d")
        scores = np.nan_to_num(np.abs(means) / errors)
        yield " \n" + _format_statistic("P VAL.:", np.array([math.erfc(x / 2**0.5) for x in scores])) + "\n "
        conditional_variances = result.etas.covariances[is_observed].mean(axis=0).diagonal()
        variance_ratios["ETA"] = np.where(variances > 0, etas.var(axis=0, ddof=1) / variances, 1)
        variance_ratios["EBV"] = np.where(variances > 0, 1 - conditional_variances / variances, 1)
    if iwres is not None and np.isfinite(iwres).sum() > 1:
        variance_ratios["EPS"] = np.full(len(result.values.sigma), np.nanvar(iwres, ddof=1))
    for name, ratios in variance_ratios.items():
        yield _format_statistic(f"{name}SHRINKSD(%)", 100 * (1 - np.sqrt(np.clip(ratios, 0, 1))))
        yield _format_statistic(f"{name}SHRINKVR(%)", 100 * (1 - np.clip(ratios, 0, 1)))


def _iterate_constants(result: StepResult) -> Iterator[str]:
    count, objective = int(result.is_normal.sum()), result.fit.nonmem_objective
    yield f" \n TOTAL DATA POINTS NORMALLY DISTRIBUTED (N):{count:13d}"
    yield f" N*LOG(2PI) CONSTANT TO OBJECTIVE FUNCTION:{count * LOG_TWO_PI:#22.17G}"
    yield f" OBJECTIVE FUNCTION VALUE WITHOUT CONSTANT:{objective:#22.17G}"
    yield f" OBJECTIVE FUNCTION VALUE WITH CONSTANT:   {objective + count * LOG_TWO_PI:#22.17G}"
    verb = "CONTAINS" if "LNTWOPI" in result.step.options else "DOES NOT CONTAIN"
    yield f" REPORTED OBJECTIVE FUNCTION {verb} CONSTANT\n "


def _format_banner(result: StepResult, title: str, tag: str = "") -> list[str]:
    def frame_text(text: str, start: str = "") -> str:
        return (
            f" {start.ljust(_BANNER_MARGIN, '*')}{text.center(_LINE_WIDTH - 2 * _BANNER_MARGIN)}{'*' * _BANNER_MARGIN}"
        )

    rule, method = " " + "*" * _LINE_WIDTH, format_method_title(result.step).upper()
    return ["1", rule, frame_text(""), frame_text(method), frame_text(title, tag), frame_text(""), rule, " "]


def _wrap_fields(fields: Sequence[str], start: str = " ") -> str:
    lines = ("".join(fields[first : first + _VALUES_PER_LINE]) for first in range(0, len(fields), _VALUES_PER_LINE))
    return start.ljust(7) + ("\n" + " " * 8).join(lines) + "\n "


def _format_values(values: FloatArray, start: str = " ") -> str:
    return _wrap_fields([_MISSING_VALUE if math.isnan(x) else f"{x + 0.0:10.2E}" for x in values.tolist()], start)


def _iterate_triangle(labels: Sequence[str], matrix: FloatArray) -> Iterator[str]:
    yield _wrap_fields([f"  {label:<8}" for label in labels])
    for index, label in enumerate(labels):
        yield f" {label}\n{_format_values(matrix[index, : index + 1], '+')}"


def _iterate_parameters(template: ParameterValues, elements: FloatArray, sd_form: FloatArray) -> Iterator[str]:
    values = unflatten_values(elements, template)
    yield " THETA - VECTOR OF FIXED EFFECTS PARAMETERS   *********\n "
    yield _wrap_fields([f"  TH{index + 1:2d}".ljust(10) for index in range(len(values.theta))])
    yield _format_values(values.theta)
    for kind, (_, omega, sigma) in (("COV", values), ("CORR", unflatten_values(sd_form, template))):
        for name, effects, matrix in (("OMEGA", "ETAS  ********", omega), ("SIGMA", "EPSILONS  ****", sigma)):
            if matrix.size:
                yield f" {name} - {kind} MATRIX FOR RANDOM EFFECTS - {effects[: -1 if kind == 'CORR' else None]}\n "
                yield from _iterate_triangle([f"{effects[:3]}{k + 1}" for k in range(len(matrix))], matrix)


def _iterate_estimate_matrices(result: StepResult, suffix: str) -> Iterator[str]:
    """Here the order is THETA, OMEGA, SIGMA."""
    uncertainty, (theta, omega, sigma) = result.uncertainty, result.values
    assert uncertainty
    indices = unflatten_values(np.arange(float(len(uncertainty.covariance))), result.values)
    order, labels = list(indices.theta), [f"TH{index + 1:2d}" for index in range(len(theta))]
    for prefix, matrix in (("OM", indices.omega), ("SG", indices.sigma)):
        digits = 1 + (max(len(omega), len(sigma)) > 9)
        for row, column in zip(*np.triu_indices(len(matrix)), strict=True):
            order.append(matrix[row, column])
            labels.append(f"{prefix}{row + 1:0{digits}d}{column + 1:0{digits}d}")
    selection, has_error = np.ix_(*[np.array(order, np.int64)] * 2), uncertainty.standard_errors > 0
    matrices = {"COVARIANCE": uncertainty.covariance, "CORRELATION": convert_to_sd_form(uncertainty.covariance)}
    for name, matrix in (matrices | {"INVERSE COVARIANCE": uncertainty.inverse}).items():
        yield from _format_banner(result, f"{name} MATRIX OF ESTIMATE{suffix}")
        yield from _iterate_triangle(labels, np.where(np.outer(has_error, has_error), matrix, np.nan)[selection])
    yield from _format_banner(result, f"EIGENVALUES OF COR MATRIX OF ESTIMATE{suffix}")
    yield _wrap_fields([f"{index + 1:7d}   " for index in range(len(uncertainty.eigenvalues))])
    yield _format_values(uncertainty.eigenvalues)
