"""The options for reading a data set, declared once for every command that takes one.

@app.command()
@add_reading_options
def fit(data: DataFile, reading: ParsedReadOptions, seed: int = 1) -> None:
    dataset = read_data(data, reading)
"""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, cast

import typer

from monro.cli.option_groups import add_option_group
from monro.cli.parsing import parse_lloq, parse_pairs

if TYPE_CHECKING:
    from monro.data import Dataset, LloqSpec, ReadOptions
    from monro.models import Model

DataFile = Annotated[Path, typer.Argument(metavar="DATA", help="A data set: text, Excel, SAS or Parquet.")]
OptionalDataFile = Annotated[
    Path | None,
    typer.Argument(metavar="DATA", help="A data set: text, Excel, SAS or Parquet. A control stream has its own."),
]
# A forward reference, so that `--help` does not import NumPy.
ParsedReadOptions: TypeAlias = Annotated["ReadOptions", "supplied by add_reading_options"]

# Option name -> (metavar, help text).
_REPEATABLE_OPTIONS = {
    "column": ("NAME=HEADING", "Use the column HEADING as NAME, as in DV=LNDV."),
    "drop": ("HEADING", "Give this column no reserved meaning."),
    "ignore": ("CONDITION", "Remove the rows where this is true, as in DVID=2."),
    "lloq": ("[ENDPOINT=]LIMIT", "Censor values below this number or column, BLQ cells and flagged rows."),
    "keep": ("CONDITION", 'Keep only the rows where this is true, as in "WT>=40".'),
}
_SINGLE_OPTIONS = {
    "names": ("LIST", "The columns' names in order, as in ID,TIME,AMT,CONC=DV; they replace any header."),
    "conventions": ("monro|nonmem|monolix", "Follow one program's rules throughout."),
    "covariates_between_rows": ("previous|next", "Which row's value a covariate has between two rows."),
    "empty_cells": ("missing|zero", "What an empty DV or covariate is."),
    "dose_with_dv": ("dose|both", "What a row with both AMT and DV is."),
    "repeated_ids": ("same|new", "Whether a recurring ID is the same subject."),
    "unsorted_times": ("sort|reset", "What to do where time decreases."),
    "date_order": ("dmy|mdy|ymd|ydm", "The order of a date's fields."),
    "separator": ("MARK", "One of , ; | tab space."),
    "decimal": ("MARK", "The decimal mark: . or ,"),
    "comment": ("MARK", "Skip the rows that start with this. none: read those that start with #, @ or C."),
    "encoding": ("NAME", "The encoding of a text file, such as cp1251."),
    "sheet": ("NAME", "The sheet of a workbook."),
}


def add_reading_options(command: Callable[..., None], *option_names: str) -> Callable[..., None]:
    """Replace the `reading` parameter of `command` by the options in `option_names` (default: all of them).

    `command` receives the options that the user supplied as one dict, in `reading`. An option that it declares itself
    is not added.
    """
    signature = inspect.signature(command, eval_str=True)
    option_parameters = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                value_type,
                typer.Option("--" + name.replace("_", "-"), metavar=metavar, help=text, rich_help_panel="Reading data"),
            ],
        )
        for options, value_type in ((_REPEATABLE_OPTIONS, list[str] | None), (_SINGLE_OPTIONS, str | None))
        for name, (metavar, text) in options.items()
        if (name in option_names or not option_names) and name not in signature.parameters
    ]
    return add_option_group(command, "reading", option_parameters, _parse_reading_options)


def _parse_reading_options(**arguments: object) -> dict[str, object]:
    reading = {name: value for name, value in arguments.items() if value}
    if isinstance(mappings := reading.pop("column", None), list | tuple):
        reading["columns"] = dict(parse_pairs("--column", list(mappings), "NAME=HEADING, as in DV=LNDV"))
    if isinstance(limits := reading.get("lloq"), list | tuple):
        reading["lloq"] = parse_lloq(list(limits))
    return reading


def separate_lloq(reading: ParsedReadOptions) -> "tuple[LloqSpec, ReadOptions]":
    """Return --lloq, and the other options for reading."""
    options: dict[str, Any] = dict(reading)
    return options.pop("lloq", None), cast("ReadOptions", options)


def load_model_with_data(model_path: str, data: Path | None, reading: ParsedReadOptions) -> "tuple[Model, Dataset]":
    """Load a command's model file and its data set, which a control stream may name itself."""
    from monro.frontends import is_control_stream, load_model, load_model_and_data

    if data is None or is_control_stream(model_path):
        return load_model_and_data(model_path, data, *separate_lloq(reading))
    return load_model(model_path), read_data(data, reading)


def read_data(
    path: Path, reading: ParsedReadOptions, simulated_lloq: "LloqSpec" = None, model: "Model | None" = None
) -> "Dataset":
    """Read a command's data set, and print the audit's warnings to standard error.

    `simulated_lloq` is the --lloq of a command that simulates on the data set. A `model` from a control stream
    reads them as that stream does.
    """
    from monro.data.reader import read, read_design

    if model and model.stream_binding:
        from monro.frontends import read_model_data

        lloq, options = separate_lloq(reading)
        return read_model_data(model, path, lloq, options)
    dataset = read(path, **reading) if simulated_lloq is None else read_design(path, simulated_lloq, reading)
    for note in dataset.notes:
        if note.kind == "warnings" and note.topic != "no_dv":
            print(f"Note: {note}", file=sys.stderr)
    return dataset
