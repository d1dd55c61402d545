"""The text of NONMEM's raw output files: .ext, .phi, .cov, .cor and .coi."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from monro.data.columns import FloatArray
from monro.frontends.nonmem.parameter_map import ParameterValues
from monro.frontends.nonmem.requests import EstimationStep
from monro.nonmem.elements import (
    convert_to_sd_form,
    flatten_sd_form,
    flatten_values,
    list_element_names,
    list_triangle_names,
)
from monro.nonmem.field_format import FieldFormat, parse_field_format
from monro.nonmem.steps import StepResult
from monro.traces.nonmem import FIRST_RESULT_ROW

RAW_SUFFIXES = (".ext", ".phi", ".cov", ".cor", ".coi")
NO_STANDARD_ERROR = 1e10
_NOT_ARRIVED_CODE = 134  # NONMEM's code for a search that stopped short of the requested precision.
_OBJECTIVE_SPECIFIER = "%#21.17G"
_METHOD_TITLES = {
    "fo": "First Order",
    "foce": "First Order Conditional Estimation",
    "focei": "First Order Conditional Estimation",
    "laplace": "Laplacian Conditional Estimation",
    "SAEM": "Stochastic Approximation Expectation-Maximization",
    "ITS": "Iterative Two Stage",
    "IMP": "Importance Sampling",
    "IMPMAP": "Importance Sampling assisted by MAP Estimation",
    "DIRECT": "Direct Sampling",
}


class StepPosition(NamedTuple):
    """Each number is from 1, except that `subproblem` is 0 without a simulation."""

    table: int
    problem: int
    subproblem: int


def format_method_title(step: EstimationStep) -> str:
    """Return NONMEM's name of the requested method, by which its tools recognise a table."""
    if step.method == "auto":
        return "Objective Function Evaluation by " * step.is_evaluation + _METHOD_TITLES[step.nonmem_method]
    return (
        _METHOD_TITLES[step.method] + " with Interaction" * step.has_interaction + " (Evaluation)" * step.is_evaluation
    )


def format_goal(step: EstimationStep) -> str:
    return f"{'FINAL' if step.method == 'auto' else 'MINIMUM'} VALUE OF OBJECTIVE FUNCTION"


def parse_raw_format(step: EstimationStep) -> FieldFormat:
    return parse_field_format(step.options.get("FORMAT"), "s1PE12.5", step.line)


def iterate_raw_tables(result: StepResult, position: StepPosition, mus: FloatArray | None) -> Iterator[tuple[str, str]]:
    """Yield (suffix, text). With the (subjects, ETAs) `mus`, the .phi file has PHI = MU + ETA."""
    field_format, values = parse_raw_format(result.step), result.values
    names = list_element_names(values if values.sigma.size else values._replace(sigma=np.zeros((1, 1))))
    start = f"TABLE NO. {position.table:5d}: {format_method_title(result.step)}: "
    end = f"Problem={position.problem} Subproblem={position.subproblem} "
    end += "Superproblem1=0 Iteration1=0 Superproblem2=0 Iteration2=0\n"

    def format_table(keys: list[str], labels: list[str], rows: FloatArray) -> str:
        specifiers = [f"%{field_format.width or ''}.15g"] * len(keys) + [field_format.number] * len(labels)
        header = field_format.format_labels([*keys, *labels, "OBJ"])
        return header + field_format.format_rows(rows, [*specifiers, _OBJECTIVE_SPECIFIER])

    rows = np.array([[number, *elements, objective] for number, elements, objective in _iterate_ext_rows(result)])
    yield ".ext", f"{start}Goal Function={format_goal(result.step)}: {end}" + format_table(["ITERATION"], names, rows)
    if result.has_objective and result.problem.specification.eta_count:
        yield ".phi", start + end + format_table(["SUBJECT_NO", "ID"], *_build_phi_table(result, mus))
    if uncertainty := result.uncertainty:
        matrices = uncertainty.covariance, convert_to_sd_form(uncertainty.covariance), uncertainty.inverse
        for suffix, matrix in zip(RAW_SUFFIXES[2:], matrices, strict=True):
            lines = [
                field_format.join_fields(
                    [name.ljust(field_format.width), *(field_format.number % x for x in row + 0.0)]
                )
                for name, row in zip(names, _insert_sigma(matrix, values), strict=True)
            ]
            yield suffix, start + end + field_format.format_labels(["NAME", *names]) + "".join(lines)


def _insert_sigma(array: FloatArray, values: ParameterValues, fill_value: float = 0.0) -> FloatArray:
    """Return the elements' vector or matrix with the SIGMA(1,1) that NONMEM writes for a problem without SIGMA."""
    for axis in () if values.sigma.size else range(array.ndim):
        array = np.insert(array, len(values.theta), fill_value, axis)
    return array


def _iterate_iterations(result: StepResult) -> Iterator[tuple[ParameterValues, float]]:
    """Yield the values and the objective of each iteration that has one. Readers require the initial values first."""
    fit, history, offset = result.fit, result.fit.history, result.objective - result.fit.penalised_deviance
    is_measured, initial = np.isfinite(history.deviances), np.array([result.model.starts[x] for x in fit.free])
    points = list(zip(history.values[is_measured], history.deviances[is_measured] + offset, strict=True))
    if not (points and np.allclose(points[0][0], initial, atol=0)):
        points.insert(0, (initial, np.nan))
    for point, objective in points:
        changes = fit.model.parameter_index.expand_shared(dict(zip(fit.free, point.tolist(), strict=True)))
        yield result.problem.parameter_map.convert_to_nonmem(fit.values | changes), objective
    yield result.values, result.objective


def _iterate_ext_rows(result: StepResult) -> Iterator[tuple[int, FloatArray, float]]:
    values, uncertainty = result.values, result.uncertainty
    elements = _insert_sigma(flatten_values(values), values)

    def pad_row(row: list[float] | FloatArray) -> FloatArray:
        return np.pad(row, (0, len(elements)))[: len(elements)]

    if not result.step.is_evaluation:
        for number, (iterate, objective) in enumerate(_iterate_iterations(result)):
            yield number, _insert_sigma(flatten_values(iterate), values), objective
    elif result.step.method == "auto":
        yield 0, elements, result.objective
    yield FIRST_RESULT_ROW, elements, result.objective
    if uncertainty:
        errors, eigenvalues = _insert_sigma(uncertainty.standard_errors, values), uncertainty.eigenvalues
        yield FIRST_RESULT_ROW - 1, np.where(errors > 0, errors, NO_STANDARD_ERROR), 0
        yield FIRST_RESULT_ROW - 2, pad_row(eigenvalues), 0
        with np.errstate(divide="ignore"):
            condition_number = eigenvalues[-1] / eigenvalues[0]
        yield FIRST_RESULT_ROW - 3, pad_row([condition_number, *eigenvalues[[0, -1]]]), 0
    yield FIRST_RESULT_ROW - 4, _insert_sigma(flatten_sd_form(values), values), 0
    if uncertainty:
        has_value = (errors > 0) | (np.arange(len(errors)) < len(values.theta))
        sd_form_errors = _insert_sigma(uncertainty.sd_form_errors, values)
        yield FIRST_RESULT_ROW - 5, np.where(has_value, sd_form_errors, NO_STANDARD_ERROR), 0
    yield FIRST_RESULT_ROW - 6, _insert_sigma(result.is_fixed.astype(float), values, 1), 0
    if not result.step.is_evaluation:
        yield FIRST_RESULT_ROW - 7, pad_row([0 if result.fit.arrived else _NOT_ARRIVED_CODE]), 0


def _build_phi_table(result: StepResult, mus: FloatArray | None) -> tuple[list[str], FloatArray]:
    records, (modes, means, covariances) = result.problem.records, result.etas
    subject_count, eta_count = modes.shape
    centres = means + (0 if mus is None else mus) if result.step.method == "auto" else modes
    prefixes = ("ETA", "ETC") if mus is None else ("PHI", "PHC")
    labels = [f"{prefixes[0]}({index + 1})" for index in range(eta_count)] + list_triangle_names(prefixes[1], eta_count)
    moments = np.hstack([centres, covariances[:, *np.tril_indices(eta_count)]]) * result.reports_etas
    keys = np.arange(subject_count) + 1, records.get_values("ID")[records.is_first]
    return labels, np.column_stack([*keys, moments, result.individual_objectives])
