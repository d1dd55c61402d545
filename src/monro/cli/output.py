"""The options and the JSON output that all commands share."""

import json
import math
from collections.abc import Mapping
from typing import Annotated

import typer

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
SeedOption = Annotated[int, typer.Option(help="The random seed. Equal seeds give equal results.")]
ThreadsOption = Annotated[int | None, typer.Option(help="The default is one per core. Results do not depend on it.")]


def print_json(result: Mapping[str, object]) -> None:
    """Print `result` as strict JSON, in which NaN and infinities are null."""
    print(json.dumps(_convert_to_json(result), indent=2, allow_nan=False))


def _convert_to_json(value: object) -> object:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
