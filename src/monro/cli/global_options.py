"""The application without its commands: the description and `--version`."""

import importlib
from typing import Annotated

import typer

from monro.cli.parsing import App


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print("monro", importlib.import_module("monro").__version__)
        raise typer.Exit


VersionOption = Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")]


def _parse_global_options(version: VersionOption = False) -> None:
    """Estimation by stochastic approximation: population models, streams and adaptive trials."""


def create_root_app() -> App:
    app = App(epilog="For a first fit, run: monro example")
    app.callback()(_parse_global_options)
    return app
