"""The Python front end: traces a function, or executes a file that defines one, to obtain a `Model`."""

from __future__ import annotations

import ast
import inspect
import io
import linecache
import runpy
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import TypeAlias, overload

from monro.compiler import CARET_ERROR_MESSAGE, Expr
from monro.errors import ModelError
from monro.keywords import KeywordError
from monro.models import Model, ModelBuilder
from monro.models.columns import DV, TIME, CategoricalCovariate, Column
from monro.models.correlation import CorrelationSpec
from monro.models.parameters import Parameter, Real
from monro.models.priors import Prior
from monro.models.shared_values import SharedSpec

ModelFunction: TypeAlias = Callable[..., object]


class LocatedModelError(ModelError):
    """A `ModelError` whose message already contains the file and line of the user's code."""


@overload
def model(function: ModelFunction, /) -> Model: ...
@overload
def model(
    *,
    correlated: CorrelationSpec = (),
    shared: SharedSpec = (),
    priors: Prior | Sequence[Prior] = (),
    start_time: float | str | None = None,
) -> Callable[[ModelFunction], Model]: ...
def model(
    function: ModelFunction | None = None,
    /,
    *,
    correlated: CorrelationSpec = (),
    shared: SharedSpec = (),
    priors: Prior | Sequence[Prior] = (),
    start_time: float | str | None = None,
) -> Model | Callable[[ModelFunction], Model]:
    """Convert a function to a `Model`, as `@mo.model` or `@mo.model(...)`.

    The function is called once, with symbols as arguments, to record its formulas.

    Parameters
    ----------
    function
        An argument with no default is a data column (`TIME` and `DV` are the time and the observation), and one with
        a default such as `mo.LogNormal(1.0)` is a parameter. It returns an observation model from `mo.observe`, or a
        dict that maps endpoint labels to them.
    correlated
        Blocks of parameters whose random effects are correlated, as in `[("cl", "v")]`, or a dict that maps each
        block to its starting correlation. The default starting correlation is 0. `"cl|OCC"` is the effect of an
        occasion. Blocks may overlap, and effects that are in no block together are uncorrelated.
    shared
        SDs or correlations that are one parameter. An entry is `"sd(cl,v)"`, `"corr(ka,cl,v)"`, a tuple of labels
        such as `("sd(cl)", "sd(v|OCC)")`, or a tuple of blocks with one covariance matrix, such as
        `(("cl1", "v1"), ("cl2", "v2"))`.
    priors
        Results of `mo.NormalPrior`, `mo.LogNormalPrior` or `mo.InverseWishartPrior`.
    start_time
        Where each subject's clock starts: a number in the unit of TIME, or "first row". The default is the first
        row, or 0 in a model with an `Event`.

    Returns
    -------
    Model or Callable
        The model, or a decorator if `function` is omitted.

    Raises
    ------
    ModelError
        If the function raises an exception or does not define a valid model. The message gives the file and the line.
    """

    def create_model(model_function: ModelFunction) -> Model:
        code = inspect.unwrap(model_function).__code__
        with locate_errors(code.co_filename, code.co_firstlineno):
            return _trace_function(model_function, correlated, shared, priors, start_time)

    return create_model if function is None else create_model(function)


def _trace_function(
    function: ModelFunction,
    correlated: CorrelationSpec,
    shared: SharedSpec,
    priors: Prior | Sequence[Prior],
    start_time: float | str | None,
) -> Model:
    source = _read_source(function)
    _reject_caret_powers(source)
    builder = ModelBuilder(function.__name__)
    signature = inspect.signature(function)
    arguments = {name: _add_argument(builder, argument) for name, argument in signature.parameters.items()}
    with builder.record_states():
        observations, variables = _call_model_function(function, arguments)
    return builder.build_model(
        observations,
        correlated=correlated,
        shared=shared,
        priors=priors,
        start_time=start_time,
        source=source,
        variables=variables,
    )


def _call_model_function(function: ModelFunction, arguments: Mapping[str, object]) -> tuple[object, dict[str, object]]:
    """Return the function's result and its final local variables, which show the parameters that it has reassigned."""
    code, previous_hook, frames = inspect.unwrap(function).__code__, sys.getprofile(), list[FrameType]()

    def capture_frame(frame: FrameType, event: str, argument: object) -> None:
        if frame.f_code is code:
            frames.append(frame)  # A frame with a reference keeps its variables after it returns.
            sys.setprofile(previous_hook)

    if previous_hook is None or callable(previous_hook):  # The hook of a compiled profiler could not be restored.
        sys.setprofile(capture_frame)
    try:
        result = function(**arguments)
    finally:
        if sys.getprofile() is capture_frame:
            sys.setprofile(previous_hook)
    return result, dict(frames[0].f_locals) if frames else {}


def _add_argument(builder: ModelBuilder, argument: inspect.Parameter) -> Expr | CategoricalCovariate:
    """Declare `argument` according to its default value, and return the symbolic value to pass for it."""
    name, default = argument.name, argument.default
    if argument.kind not in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY):
        raise ModelError(f"The argument {argument} is variadic or positional-only. Use named arguments.")
    if default is argument.empty:
        row_symbol = {"TIME": TIME, "DV": DV}.get(name.upper())
        return builder.add_covariate(name) if row_symbol is None else row_symbol
    if isinstance(default, Column) and default.levels:
        return builder.add_categorical_covariate(name, default.levels, default.interpolation)
    if isinstance(default, Column):
        return builder.add_covariate(name, default.interpolation)
    if isinstance(default, Parameter):
        return builder.add_parameter(name, default)
    if isinstance(default, int | float):
        return builder.add_parameter(name, Real(default, fixed=True))
    raise ModelError(f"{name}={default!r} is not a parameter. Write, for example, {name}=mo.LogNormal(1.0).")


def _reject_caret_powers(source: str) -> None:
    """Raise `ModelError` for `^` after a literal: Python evaluates 10^3 to 9 before tracing can see it."""
    with suppress(SyntaxError):  # The source of a lambda is an incomplete statement.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitXor) and isinstance(node.left, ast.Constant):
                raise ModelError(f"{ast.unparse(node)}: {CARET_ERROR_MESSAGE}")


def _read_source(function: ModelFunction) -> str:
    try:
        return textwrap.dedent(inspect.getsource(function))
    except OSError:  # Defined at an interactive prompt.
        return ""


@contextmanager
def locate_errors(filename: str, fallback_line: int | None) -> Iterator[None]:
    """Convert any exception of the user's code to a `ModelError` at its innermost line in `filename`."""
    try:
        yield
    except (LocatedModelError, MemoryError):
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename]
        line_number = frames[-1].lineno if frames else fallback_line
        if isinstance(error, SyntaxError):
            line_number, cause = error.lineno, f"SyntaxError: {error.msg}"
        elif isinstance(error, ModelError | KeywordError):
            cause = str(error)
        else:
            cause = f"{type(error).__name__}: {error}{_format_hint(error)}"
        location = f"{filename}, line {line_number}" if line_number else filename
        source_line = linecache.getline(filename, line_number or 0).strip()
        raise LocatedModelError(f"{location}: {cause}\n    {source_line}".rstrip()) from error


def _format_hint(error: Exception) -> str:
    """Return a sentence to append for an undefined name, otherwise ""."""
    if isinstance(error, NameError):
        return ". A column of the data must be an argument with no default; functions are mo.exp, mo.log and so on."
    return ""


class PythonFormat:
    """The `ModelFormat` of Python files."""

    suffixes: tuple[str, ...] = (".py",)
    description = "a Python file (.py) with a function under @mo.model"

    def read_model(self, path: str, name: str | None) -> Model:
        """Execute the file `path`, and return its global `name` or its only model."""
        linecache.checkcache(path)
        directory = str(Path(path).resolve().parent)
        sys.path.insert(0, directory)  # Like a script, it may import modules from its directory.
        try:
            with locate_errors(path, None):
                namespace = runpy.run_path(path)
        finally:
            sys.path.remove(directory)
        for value in namespace.values():
            # Python flushes a script's files at exit, but may discard the buffers of these.
            if isinstance(value, io.IOBase):
                with suppress(ValueError):  # It is closed or detached.
                    value.flush()
        models = {key: value for key, value in namespace.items() if isinstance(value, Model)}
        if not models:
            raise ModelError(f"{path} has no model. Put @mo.model above the function.")
        first_name = next(iter(models))
        if name in models or (name is None and len(set(models.values())) == 1):
            return models[name or first_name]
        raise ModelError(f"{path} has the models {', '.join(models)}. Choose one, as in {path}:{first_name}.")
