"""Write a control stream as a Python model, with the data file that the model needs."""

from __future__ import annotations

import csv
import io
import keyword
import os
import re
import shlex
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from monro.compiler import Expr, find_symbols
from monro.data import Dataset, read
from monro.data.columns import FloatArray
from monro.data.dataset import EVID_OTHER
from monro.data.headings import UNSUPPORTED_COLUMNS, find_role
from monro.errors import InputError, ModelError
from monro.formatting import escape_unprintable, format_number
from monro.frontends import load_model
from monro.frontends.graph_source import generate_function_body
from monro.frontends.nonmem.stream import StreamProblem, read_control_stream
from monro.frontends.source import generate_model_file
from monro.kernels import EventTable, compile_subject_kernel
from monro.models import Model
from monro.models.columns import DV, TIME
from monro.nonmem.steps import choose_estimator
from monro.nonmem.variables import TABLE_TOLERANCE
from monro.storage.archive import open_atomic_writer
from monro.storage.guard import MODEL_OUTPUT, OutputKind, check_replaceable

_DATA_OUTPUT = OutputKind("a converted data set", is_rewrite=lambda path, head: True)
_DOSE_ITEMS = ("AMT", "RATE", "SS", "II", "ADDL")
# Besides the reserved names, the reader gives a meaning to headings like these.
_MEANINGFUL_HEADING = re.compile(r"DOSE|DAY|DAT[E123]|C|.*(BLQ|BQL|LOQ|CENS).*", re.IGNORECASE)
_COMPARED_POINT_COUNT, _MAX_RELATIVE_ERROR = 4, 1e-5


@dataclass(frozen=True)
class Conversion:
    """The result of `convert_control_stream`.

    Attributes
    ----------
    model_path
        The Python file.
    data_path
        Its data file: the records that the stream retains, with the columns that its code derives.
    conventions
        The `conventions` with which the data file must be read: `"monro"`, the default, or `"nonmem"`.
    command
        The command that fits the model by the stream's last method.
    """

    model_path: Path
    data_path: Path
    conventions: str
    command: str


def convert_control_stream(
    path: str | os.PathLike[str], model_path: str | os.PathLike[str] | None = None
) -> Conversion:
    """Write the first problem of a NONMEM control stream as a Python model and a data file with the same likelihood.

    Before anything is written, each subject's likelihood under the new files is compared with the stream's.

    Parameters
    ----------
    path
        The control stream.
    model_path
        The Python file. Default: the stream's path with the suffix `.py`. For `run1.py`, the data are in
        `run1_data.csv`.

    Returns
    -------
    Conversion
        The files, and how to fit them.

    Raises
    ------
    InputError
        If the stream is invalid or cannot be converted, or a file exists that is not an unedited conversion.
    """
    problem = read_control_stream(path := Path(path).expanduser()).problems[0]
    model_path = path.with_suffix(".py") if model_path is None else Path(model_path).expanduser()
    if model_path.suffix != ".py":
        raise InputError(f"{model_path} is not a Python file. Give a name that ends in .py.")
    data_path = model_path.with_name(f"{model_path.stem}_data.csv")
    check_replaceable(model_path, MODEL_OUTPUT)
    check_replaceable(data_path, _DATA_OUTPUT)
    steps, request = problem.specification.estimation_steps, problem.specification.covariance
    problem, model, method = problem.prepare_step(steps[-1]) if steps else (problem, problem.model, "auto")
    if len(model.observations) == 1:
        model = replace(model, observations=((None, model.observation_models[0]),))
    headings = {column.symbol: _choose_heading(column.name) for column in model.columns}
    source, data_text = _generate_source(problem, model, headings), _format_data(problem, model, headings)
    conventions = _find_conventions(problem, source, data_text)

    command = ["monro", "fit", model_path.name, data_path.name]
    command += ["--conventions", conventions] * (conventions != "monro") + ["--method", method] * (method != "auto")
    estimator = choose_estimator(problem, model)[0] if request else "information"
    command += ["--covariance", estimator] * (estimator != "information")
    comments = [
        f"Converted from {path.name}: {problem.specification.title}".strip(" :"),
        f"Fit it with: {shlex.join(command)}",
    ]
    comments += ["Without --conventions nonmem, the likelihood differs from the stream's."] * (conventions != "monro")
    # In the first two lines of a Python file, a comment could declare an encoding.
    header = "".join(f"# {escape_unprintable(re.sub('coding(?=[:=])', 'coding ', comment))}\n" for comment in comments)
    for target, kind, text in ((data_path, _DATA_OUTPUT, data_text), (model_path, MODEL_OUTPUT, f"{header}\n{source}")):
        with open_atomic_writer(target, kind) as file:
            file.write(text.encode())
    return Conversion(model_path, data_path, conventions, shlex.join(command))


def _choose_heading(name: str) -> str:
    """A covariate must be only that to the reader, whatever its name."""
    has_meaning = find_role(name) or name in UNSUPPORTED_COLUMNS or _MEANINGFUL_HEADING.fullmatch(name)
    return f"ITEM_{name}" if has_meaning or keyword.iskeyword(name) else name


def _generate_source(problem: StreamProblem, model: Model, headings: Mapping[Expr, str]) -> str:
    used_symbols = set(find_symbols([*model.formulas, *model.dynamics.event_conditions]))
    is_first = problem.records.is_first
    row_names = {symbol: name for symbol, name in ((TIME, "TIME"), (DV, "DV")) if symbol in used_symbols}
    arguments = {**row_names, **headings, **{parameter.symbol: parameter.name for parameter in model.parameters}}
    body = generate_function_body(model, arguments, problem.find_variable_names())
    columns = []
    for column in model.columns:
        # NONMEM carries a covariate backward.
        changes = bool(model.dynamics.states) and np.diff(column.read_values(problem.dataset))[~is_first[1:]].any()
        columns.append(replace(column, name=headings[column.symbol], interpolation="next" if changes else None))
    name = re.sub(r"\W", "_", model.name, flags=re.ASCII)
    name = (
        name
        if name.isidentifier() and not keyword.iskeyword(name) and name not in ("mo", "abs", "float")
        else f"model_{name}"
    )
    source = "\n    ".join([f"def {name}({', '.join(arguments.values())}):", *body])
    return generate_model_file(replace(model, name=name, columns=tuple(columns), source=source)).text


def _format_data(problem: StreamProblem, model: Model, headings: Mapping[Expr, str]) -> str:
    records, dataset = problem.records, problem.dataset
    ids = records.get_values("ID")
    has_unique_ids = len(np.unique(ids)) == records.is_first.sum()
    columns = {"ID": ids if has_unique_ids else np.cumsum(records.is_first).astype(float)}
    if records.compartments or TIME in set(find_symbols(model.formulas)):
        columns["TIME"] = records.get_values("TIME")
    if records.compartments:
        columns["EVID"] = records.get_values("EVID")
        columns |= {x: np.where(records.is_dose, records.get_values(x), 0) for x in _DOSE_ITEMS if x in records}
        if "CMT" in records:
            numbers = records.compartment_numbers
            is_needed = records.is_dose | (numbers < 0) | ((records.evid == EVID_OTHER) & (numbers != 0))
            columns["CMT"] = np.where(is_needed, numbers, np.nan)
    columns |= {"MDV": (~records.is_observed).astype(float), "DV": np.where(records.is_observed, dataset.dv, np.nan)}
    columns |= {level: records.get_values(level) for level in problem.specification.levels.values()}
    columns |= {headings[column.symbol]: column.read_values(dataset) for column in model.columns}
    cells = {
        name: ["" if np.isnan(x) else format_number(x) for x in values.tolist()] for name, values in columns.items()
    }
    if len(model.observations) > 1:
        cells["DVID"] = [(*dataset.endpoint.levels, "")[code] for code in dataset.endpoint.codes.tolist()]
    if dataset.route.levels:
        cells["ADM"] = [(*dataset.route.levels, "")[code] for code in dataset.route.codes.tolist()]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([cells, *zip(*cells.values(), strict=True)])
    return text.getvalue()


def _find_conventions(problem: StreamProblem, source: str, data_text: str) -> str:
    """Return the first conventions under which the two texts have the likelihood of `problem`."""
    expected = _compute_log_likelihoods(problem.model, problem.dataset)
    with tempfile.TemporaryDirectory() as directory:
        (model_path := Path(directory, "model.py")).write_text(source, "utf-8")
        (data_path := Path(directory, "data.csv")).write_text(data_text, "utf-8")
        for conventions in ("monro", "nonmem"):
            try:
                actual = _compute_log_likelihoods(load_model(model_path), read(data_path, conventions=conventions))
            except InputError as error:
                reason = str(error).replace(directory + os.sep, "the converted ")
                continue
            tolerance = _MAX_RELATIVE_ERROR
            if actual.shape == expected.shape and np.allclose(actual, expected, tolerance, tolerance, equal_nan=True):
                return conventions
            reason = "the likelihoods differ."
    raise ModelError(
        f"{problem.specification.get_line().location}: this stream cannot be converted, since {reason} "
        "Use the stream itself as the model file."
    )


def _compute_log_likelihoods(model: Model, dataset: Dataset) -> FloatArray:
    """Return (subjects, points) conditional log-likelihoods near the initial values, in each class."""
    table, point_count = EventTable(model, dataset), _COMPARED_POINT_COUNT * len(model.class_models)
    inputs = np.zeros((table.input_count, point_count))
    for index, parameter in enumerate(model.parameters):
        centre = parameter.convert_to_normal(parameter.start)
        scale = parameter.sd / 2 if parameter.sd else 0.0 if parameter.is_value_fixed else 0.01 * abs(centre)
        inputs[index] = centre + scale * np.random.default_rng(index).standard_normal(point_count)
    if table.class_input is not None:
        inputs[table.class_input] = np.arange(point_count) % len(model.class_models)
    kernel = compile_subject_kernel(table, lane_count=1)
    return kernel.run_subjects(inputs, tolerance=TABLE_TOLERANCE, recording=False).log_likelihood
