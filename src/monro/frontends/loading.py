"""Selection of a model file's format by its suffix."""

from __future__ import annotations

import os
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from monro.errors import InputError, ModelError
from monro.frontends.python import PythonFormat
from monro.models import Model

if TYPE_CHECKING:
    from monro.data import Dataset, DataSource, LloqSpec, ReadOptions


class ModelFormat(Protocol):
    """A model language. To add one, implement this with `ModelBuilder` and list it in `MODEL_FORMATS`."""

    suffixes: tuple[str, ...]  # Lower case, with the dot.
    description: str  # Completes the sentence "Give ..." in an error message.

    def read_model(self, path: str, name: str | None) -> Model:
        """Return the model `name` of the existing file `path`, or its only model. Raises `ModelError`."""


class ControlStreamFormat:
    """The `ModelFormat` of NONMEM control streams. The front end is imported only when one is read."""

    suffixes: tuple[str, ...] = (".mod", ".ctl", ".nmctl", ".con", ".nm", ".txt")
    description = "a NONMEM control stream (.mod or .ctl)"

    def read_model(self, path: str, name: str | None) -> Model:
        """Return the model of the first problem."""
        from monro.frontends.nonmem.stream import read_control_stream

        if name is not None:
            raise ModelError(f"The models of a control stream have no names. Give {path} without :{name}.")
        return read_control_stream(path).problems[0].model


MODEL_FORMATS: tuple[ModelFormat, ...] = (PythonFormat(), ControlStreamFormat())


def load_model(source: Model | str | os.PathLike[str]) -> Model:
    """Read a model file. A Python file is executed like a script; nothing in a control stream is executed.

    Parameters
    ----------
    source
        The path of a `.py` file that defines one model, or `FILE.py:NAME` to select one of several; or the path of
        a NONMEM control stream, whose data file must exist. A `Model` is returned unchanged.

    Returns
    -------
    Model
        The model.

    Raises
    ------
    ModelError
        If the file does not exist, raises an exception, or does not define the requested model. The message gives
        the file and the line.
    """
    if isinstance(source, Model):
        return source
    if hasattr(source, "fitted_model"):  # `Fit` is in a higher layer.
        raise ModelError("A fit is not a model. Give fit.fitted_model, which starts at the estimates, or fit.model.")
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"{source!r} is not a model. Put @mo.model above the function, or give the path of its file.")
    path, name = _split_model_name(str(source))
    is_file = Path(path).is_file()
    for model_format in MODEL_FORMATS:
        if is_file and path.lower().endswith(model_format.suffixes):
            return model_format.read_model(path, name)
    problem = f"{path} is not a Python file or a control stream" if is_file else f"There is no model file {path}"
    raise ModelError(f"{problem}. Give {' or '.join(model_format.description for model_format in MODEL_FORMATS)}.")


def is_control_stream(source: object) -> bool:
    """Return whether `source` is a path with the suffix of a NONMEM control stream, and not a saved fit."""
    if not (isinstance(source, str | os.PathLike) and str(source).lower().endswith(ControlStreamFormat.suffixes)):
        return False
    return not zipfile.is_zipfile(source)


def load_model_and_data(
    source: Model | str | os.PathLike[str], data: DataSource | None, lloq: LloqSpec, reading: ReadOptions
) -> tuple[Model, Dataset]:
    """Return a model, and `data` as it reads them. For a control stream, the default is the file of $DATA."""
    from monro.data import read

    if is_control_stream(source) and Path(str(source)).is_file():
        from monro.frontends.nonmem.binding import load_stream

        model, dataset = load_stream(str(source), data, reading)
        return model, read(dataset, lloq=lloq, **(reading if data is None else {}))
    model = load_model(source)
    if data is None:
        raise InputError("The data are missing. Give a data set; only the path of a control stream names its own.")
    return model, read_model_data(model, data, lloq, reading)


def read_model_data(
    model: Model, data: DataSource, lloq: LloqSpec, reading: ReadOptions, *, is_design: bool = False
) -> Dataset:
    """Read `data` for `model`, which matters only if it is from a control stream. See also `read_design`."""
    from monro.data.reader import read, read_design

    if model.stream_binding:
        from monro.frontends.nonmem.binding import bind_data

        data, reading = bind_data(model, data, reading), {}
    return read_design(data, lloq, reading) if is_design else read(data, lloq=lloq, **reading)


def _split_model_name(source: str) -> tuple[str, str | None]:
    """Return the path and the name in `FILE.SUFFIX:NAME`, or `source` and None if it has another form."""
    path, _, name = source.rpartition(":")
    has_name = name.isidentifier() and any(path.endswith(model_format.suffixes) for model_format in MODEL_FORMATS)
    return (path, name) if has_name else (source, None)
