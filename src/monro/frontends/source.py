"""Python source for a model whose graph was edited: a new signature and leading statements around the user's body.

The source is parsed here, and never executed.
"""

from __future__ import annotations

import ast
import builtins
import io
import itertools
import json
import math
import symtable
import textwrap
import tokenize
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from monro.formatting import format_number
from monro.models import CorrelationBlock, Model
from monro.models.columns import Column
from monro.models.parameter_id import format_sd_label
from monro.models.parameters import Parameter
from monro.models.priors import GaussianPenalty, Prior

_IMPORTS = {"np": "import numpy as np", "numpy": "import numpy", "math": "import math", "monro": "import monro"}
# Scale -> the declarations without and with a random effect.
_DECLARATIONS = {
    "identity": ("Real", "Normal"),
    "log": ("Positive", "LogNormal"),
    "shifted log": ("Real", "LogNormal"),
    "logit": ("Fraction", "LogitNormal"),
}
_INDENT = "    "


class GeneratedModelFile(NamedTuple):
    """The `text` of a model file, and the global names in it whose definitions the user must add."""

    text: str
    undefined_names: list[str]


def collect_source_names(source: str) -> set[str]:
    """Return the variable names in the first function of `source`."""
    function = _parse_function(source)
    return {node.id for node in ast.walk(function) if isinstance(node, ast.Name)} if function else set()


def generate_model_source(model: Model, leading_statements: Sequence[str]) -> str:
    """Return `model.source` with the current arguments and starting values, and `leading_statements` before its body.

    If the source is unavailable, return a comment that lists the arguments and the statements.
    """
    function = _parse_function(model.source)
    declarations = {column.name: _format_column(column) for column in model.columns}
    declarations |= {parameter.name: _format_parameter(parameter) for parameter in model.parameters}
    if function is None:
        heading = f"The source of {model.name} is not known. Give it these arguments, and start it with these lines."
        arguments = [f"{declaration}," for declaration in declarations.values()]
        comment_lines = [heading, *arguments, *leading_statements, f"Decorate it with {_format_decorator(model)}"]
        comment_lines += _format_trailing_statements(model)[2:]
        return "".join(f"# {line}\n" for line in comment_lines)
    original_arguments = _format_original_arguments(function.args)
    # Arguments without a default come first, then declared covariates, then parameters.
    arguments = sorted(
        (original_arguments | declarations).values(),
        key=lambda text: ("=" in text, "=mo.Categorical" not in text and "=mo.Covariate" not in text),
    )
    indent, docstring_lines, body_lines = _split_function_body(model.source, function)
    lines = [
        _format_decorator(model),
        f"def {model.name}(",
        *(f"{_INDENT}{argument}," for argument in arguments),
        "):",
        *docstring_lines,
        *(indent + statement for statement in leading_statements),
        *body_lines,
        *_format_trailing_statements(model),
    ]
    return "\n".join(lines) + "\n"


def generate_model_file(model: Model) -> GeneratedModelFile:
    """Return the source of `model` at its current starting values, with the imports that it needs."""
    if _parse_function(model.source) is None:
        return GeneratedModelFile(model.source, [])
    global_names = _find_global_names(model.source)
    header_lines = [_IMPORTS[name] for name in global_names if name in _IMPORTS] + ["import monro as mo"]
    # A name that monro also exports, such as pk, may be the user's function, so it is not imported.
    undefined_names = [name for name in global_names if name not in _IMPORTS]
    if undefined_names:
        header_lines.append(f"\n# Copy from the original model file the definitions of: {', '.join(undefined_names)}")
    return GeneratedModelFile("\n".join([*header_lines, "", "", generate_model_source(model, [])]), undefined_names)


def _parse_function(source: str) -> ast.FunctionDef | None:
    try:
        return next((node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)), None)
    except (SyntaxError, ValueError):
        return None


def _format_original_arguments(arguments: ast.arguments) -> dict[str, str]:
    """Return each argument's text. A covariate that no formula uses is not in the model, so it keeps this text."""
    defaults = [*[None] * (len(arguments.args) - len(arguments.defaults)), *arguments.defaults, *arguments.kw_defaults]
    return {
        argument.arg: argument.arg if default is None else f"{argument.arg}={ast.unparse(default)}"
        for argument, default in zip((*arguments.args, *arguments.kwonlyargs), defaults, strict=True)
    }


def _split_function_body(source: str, function: ast.FunctionDef) -> tuple[str, list[str], list[str]]:
    """Return the body's indentation, the lines of its docstring, and its remaining lines with their comments."""
    lines, first_statement = source.split("\n"), function.body[0]
    indent = lines[first_statement.lineno - 1].encode()[: first_statement.col_offset].decode()
    if indent.strip():  # The body is on the signature's line.
        return _INDENT, [], textwrap.indent("\n".join(map(ast.unparse, function.body)), _INDENT).split("\n")
    signature_end = next(
        token.start[0]
        for token in tokenize.generate_tokens(io.StringIO(source).readline)
        if token.type == tokenize.NEWLINE and token.start[0] >= function.lineno
    )
    docstring_end = first_statement.end_lineno if ast.get_docstring(function) else signature_end
    return indent, lines[signature_end:docstring_end], lines[docstring_end : function.end_lineno]


def _find_global_names(source: str) -> list[str]:
    """Return the global names that the functions in `source` read, other than `mo` and the builtins."""

    def collect_globals(table: symtable.SymbolTable) -> set[str]:
        names = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
        return names.union(*map(collect_globals, table.get_children()))

    function_tables = symtable.symtable(source, "model", "exec").get_children()
    names = {name for table in function_tables for name in collect_globals(table)}
    return sorted(names - {"mo", *dir(builtins)})


def format_string_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else ascii(text)


def _format_column(column: Column) -> str:
    arguments = list(map(format_string_literal, column.levels))
    arguments += [f'interpolation="{column.interpolation}"'] if column.interpolation else []
    declaration = "Categorical" if column.levels else "Covariate"
    return f"{column.name}=mo.{declaration}({', '.join(arguments)})" if arguments else column.name


def _find_declarable_start(parameter: Parameter) -> float:
    """Return the starting value, or an interior one if it is on a bound that a declaration rejects."""
    allows_bound = parameter.is_value_fixed and not parameter.has_random_effect
    is_declarable = allows_bound or parameter.low < parameter.start < parameter.high
    return parameter.start if is_declarable else float(parameter.convert_to_natural(0.0))


def _format_parameter(parameter: Parameter) -> str:
    # Values are exact: with collinear parameters, rounding each of them changes the likelihood without limit.
    arguments = [format_number(_find_declarable_start(parameter))]
    if parameter.has_random_effect:
        arguments.append(f"sd={format_number(parameter.sd)}")
    if parameter.scale == "logit" and (parameter.low, parameter.high) != (0, 1):
        arguments += [f"low={format_number(parameter.low)}", f"high={format_number(parameter.high)}"]
    if parameter.scale == "shifted log":
        arguments.append(f"{'low' if parameter.bound_side < 0 else 'high'}={format_number(parameter.single_bound)}")
    for option, sds in (("between", parameter.between), ("groups", parameter.groups)):
        if sds:
            arguments.append(f"{option}={{{', '.join(_format_entries(dict(sds)))}}}")
    if parameter.is_value_fixed:
        arguments.append("fixed=True")
    if parameter.is_sd_fixed and parameter.sd:
        arguments.append("fixed_sd=True")
    declaration = _DECLARATIONS[parameter.scale][parameter.has_random_effect]
    return f"{parameter.name}=mo.{declaration}({', '.join(arguments)})"


def _format_entries(values: Mapping[str, float]) -> list[str]:
    return [f"{format_string_literal(key)}: {format_number(value)}" for key, value in values.items()]


def _format_correlation_block(block: CorrelationBlock) -> str:
    # The decorator takes one starting value per block. A trailing statement sets those of a larger block.
    start = block.starts[0] if len(block.names) == 2 else 0.0
    effects = [name if block.level is None else f"{name}|{block.level}" for name in block.names]
    return f"({_format_string_literals(effects)}): {format_number(start)}"


def _format_string_literals(texts: Sequence[str]) -> str:
    return ", ".join(map(format_string_literal, texts))


def _format_prior(prior: Prior) -> str:
    def format_pairs(pairs: Mapping[str, Sequence[float]]) -> str:
        entries = [
            f"{format_string_literal(label)}: ({', '.join(_format_float(x) for x in pair)})"
            for label, pair in pairs.items()
        ]
        return f"{{{', '.join(entries)}}}"

    if isinstance(prior, GaussianPenalty):
        pairs = zip(prior.centres, prior.sds, strict=True)
        function, arguments = "NormalPrior", [format_pairs(dict(zip(prior.labels, pairs, strict=True)))]
        if bounds := {
            x: pair for x, pair in zip(prior.labels, prior.bounds, strict=True) if any(map(math.isfinite, pair))
        }:
            arguments.append(f"bounds={format_pairs(bounds)}")
    else:
        sds = ", ".join(_format_entries(dict(zip(prior.labels, prior.sds, strict=True))))
        function, arguments = "InverseWishartPrior", [f"{{{sds}}}", f"df={format_number(prior.df)}"]
        if prior.correlation_parameters:
            arguments.append(f"correlation_parameters=[{_format_string_literals(prior.correlation_parameters)}]")
    if any(prior.correlations):
        indices = range(len(prior.labels))
        entries = dict(zip(itertools.combinations(indices, 2), prior.correlations, strict=True))
        arguments.append(f"correlation={[[entries.get((min(i, j), max(i, j)), 1) for j in indices] for i in indices]}")
    return f"mo.{function}({', '.join(arguments)})"


def _format_float(value: float) -> str:
    return format_number(value) if math.isfinite(value) else f'float("{value}")'


def _format_decorator(model: Model) -> str:
    options = []
    if model.blocks:
        options.append("correlated={" + ", ".join(map(_format_correlation_block, model.blocks)) + "}")
    if model.shared:
        options.append(f"shared=[{', '.join(f'({_format_string_literals(group)})' for group in model.shared)}]")
    default_start_time = 0.0 if model.event_models else None
    if model.start_time != default_start_time:
        options.append("start_time=" + ('"first row"' if model.start_time is None else format_number(model.start_time)))
    return f"@mo.model({', '.join(options)})" if options else "@mo.model"


def _format_trailing_statements(model: Model) -> list[str]:
    """Return the lines that set the starting values, and fix the parameters, that a declaration cannot."""
    starts = {p.name: p.start for p in model.parameters if _find_declarable_start(p) != p.start}
    for block in model.blocks:
        if len(block.names) > 2:
            starts |= zip(block.labels, block.starts, strict=True)
    declarable_labels = {
        label for parameter in model.parameters for label in (parameter.name, format_sd_label(parameter.name))
    }
    lines, assignment = [], f"{model.name} = {model.name}"
    if starts:
        lines += [f"{assignment}.starting_at({{", *(f"{_INDENT}{entry}," for entry in _format_entries(starts)), "})"]
    if fixed_labels := sorted(model.fixed - declarable_labels):
        lines.append(f"{assignment}.fixing([{_format_string_literals(fixed_labels)}])")
    if model.priors:
        lines += [f"{assignment}.with_priors([", *(f"{_INDENT}{_format_prior(x)}," for x in model.priors), "])"]
    return ["", "", *lines] if lines else []
