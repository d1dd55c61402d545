"""A control stream and its problems."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from monro.compiler import Expr
from monro.data import Dataset
from monro.data.columns import FloatArray, TableColumn
from monro.data.sources import read_text
from monro.errors import ModelError
from monro.formatting import escape_unprintable
from monro.frontends.nonmem.data_file import DataItems, read_items
from monro.frontends.nonmem.declarations import get_initial_values
from monro.frontends.nonmem.event_records import DataRecords
from monro.frontends.nonmem.limits import MAX_STREAM_BYTES
from monro.frontends.nonmem.lowering import LoweredProblem, lower_problem
from monro.frontends.nonmem.outputs import OutputModel, lower_outputs
from monro.frontends.nonmem.parameter_map import ParameterMap, ParameterValues
from monro.frontends.nonmem.records import split_problems
from monro.frontends.nonmem.requests import EstimationStep
from monro.frontends.nonmem.specification import Specification, parse_specification
from monro.models import Model


@dataclass(frozen=True, eq=False)
class StreamProblem:
    """One problem. Its data are read, and its model is built, when they are first needed.

    Attributes
    ----------
    specification
        The parsed records, with the requests `estimation_steps`, `covariance`, `simulation` and `tables`.
    text
        The whole control stream.
    """

    specification: Specification
    text: str = field(repr=False)
    _items: DataItems | None = field(default=None, repr=False)

    @cached_property
    def records(self) -> DataRecords:
        """The retained records. `get_values` returns an item, also one that NM-TRAN generates."""
        layout = self.specification.layout
        return DataRecords(self._items or read_items(layout, layout.find_path()), self.specification.compartments)

    @cached_property
    def _lowered(self) -> LoweredProblem:
        return lower_problem(self.specification, self.records, self.text)

    @property
    def model(self) -> Model:
        """The likelihood, starting at the initial values."""
        return self._lowered.model

    @property
    def dataset(self) -> Dataset:
        """The data set of `model`. It has one record for each of `records`, in their order."""
        return self._lowered.dataset

    @property
    def parameter_map(self) -> ParameterMap:
        return self._lowered.parameter_map

    @property
    def initial_values(self) -> ParameterValues:
        return get_initial_values(self.specification)

    @property
    def objective_offset(self) -> float:
        """NONMEM's objective minus -2LL, without a prior's terms. `Fit.nonmem_objective` includes both."""
        return -self._lowered.normal_count * math.log(math.tau)

    @property
    def notes(self) -> tuple[str, ...]:
        """What the problem contains that has no effect, each with its line."""
        return (*self.specification.notes, *self._lowered.notes)

    @cached_property
    def _frozen_problem(self) -> StreamProblem:
        return self.set_frozen_variances(True).replace_data(self.records.items)

    def set_frozen_variances(self, is_frozen: bool) -> StreamProblem:
        return replace(self, specification=replace(self.specification, freezes_variances=is_frozen))

    def prepare_step(self, step: EstimationStep) -> tuple[StreamProblem, Model, str]:
        """Return the problem, the model and the `method` of `fit` that have the objective of `step`.

        The model needs the `dataset` and the `parameter_map` of the returned problem. Raises `ModelError` if monro has
        no such objective.
        """
        if self._lowered.has_interaction and not step.has_interaction and step.method in ("laplace", "auto"):
            return self._frozen_problem.prepare_step(step)
        model = replace(self.model, priors=()) if step.options.get("NOPRIOR") == "1" else self.model
        if not self.parameter_map.effect_labels:
            return self, model, "laplace"  # Without random effects it is exact, and needs no sampler.
        if step.method in ("fo", "foce", "focei") and self._lowered.is_truncated:
            raise step.line.build_error("This method cannot take YLO or YUP. Use METHOD=1 LAPLACIAN.")
        if step.method in ("fo", "foce", "focei") and self._lowered.normal_count < self.records.is_observed.sum():
            raise step.line.build_error(
                "Y is a likelihood on some observations, which this method cannot take. Use METHOD=1 LAPLACIAN."
            )
        if self._lowered.has_interaction and step.method == "fo" and step.has_interaction:
            raise step.line.build_error(
                "METHOD=0 with INTERACTION is not supported if a residual variance has an ETA. Use METHOD=1, or give "
                "NOINTERACTION."
            )
        return self, model, step.method

    def find_variable_names(self) -> dict[Expr, str]:
        """Return the stream's names for the nodes of `model` that are the values of variables."""
        return self._lowered.find_variable_names()

    def lower_outputs(self, names: Sequence[str], *, is_simulation: bool = False) -> OutputModel:
        """Return the formulas of variables and items, such as "Y", "IPRED", "F_FLAG", "DV", "ETA1" or "A(2)".

        With `is_simulation`, ICALL is 4. Raises `ModelError` for a name that is unknown or not supported.
        """
        return lower_outputs(self.specification, self.records, names, "simulation" if is_simulation else "table")

    def replace_items(self, values: Mapping[str, FloatArray]) -> StreamProblem:
        """Return the problem on the same records with other values, by label, as after a simulation."""
        labels, items = self.specification.layout.labels, self.records.items
        columns = {**items.columns, **{labels[label]: TableColumn(column) for label, column in values.items()}}
        return self.replace_data(replace(items, columns=columns))

    def replace_data(self, items: DataItems) -> StreamProblem:
        return replace(self, _items=items)


@dataclass(frozen=True, eq=False)
class ControlStream:
    """`notes` concerns the file as a whole; each problem has its own."""

    path: str
    text: str = field(repr=False)
    problems: tuple[StreamProblem, ...]
    notes: tuple[str, ...]


def parse_control_stream(text: str, path: str) -> ControlStream:
    """Parse `text`. `path` is for messages, and its directory is where $DATA starts."""
    notes: list[str] = []
    specifications: list[Specification] = []
    for records in split_problems(text, path, notes):
        specifications.append(parse_specification(records, specifications))
    return ControlStream(path, text, tuple(StreamProblem(x, text) for x in specifications), tuple(notes))


def read_control_stream(path: str | os.PathLike[str]) -> ControlStream:
    """Read and parse a file. Raises `ModelError` with the file and the line, or `DataError` if it cannot be read."""
    is_too_large = Path(path).is_file() and Path(path).stat().st_size > MAX_STREAM_BYTES
    if is_too_large or len(text := read_text(path)) > MAX_STREAM_BYTES:
        name = escape_unprintable(os.fsdecode(path))
        raise ModelError(f"{name} exceeds the limit of {MAX_STREAM_BYTES:,} bytes. Give a control stream.")
    return parse_control_stream(text, os.fsdecode(path))
