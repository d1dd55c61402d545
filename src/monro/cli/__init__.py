"""The command line. Commands import their dependencies when they run, to keep start-up fast."""

import importlib
import io
import os
import sys
from typing import TYPE_CHECKING

from monro.cli.process import configure_process
from monro.errors import InputError

if TYPE_CHECKING:
    import typer

# Each module has `register_commands(app)`, which adds these commands.
COMMAND_MODULES = {
    "fit": "fit resume show",
    "nonmem": "run audit convert",
    "report": "report",
    "simulation": "simulate forecast predict",
    "search": "search",
    "workflows": "compare bootstrap profile resample covariates multistart power",
    "decisions": "quantities exposure forest attainment dose",
    "data": "data",
    "gain": "gain",
    "trace": "trace",
    "stream": "stream",
    "trial": "trial",
    "trial_comparison": "compare-trials",
    "live": "live analyse-trial analyze-trial diagnose-trial",
    "example": "example",
}


def build_app(command: str | None = None) -> "typer.Typer":
    """Build the application from the module that defines `command`, or from all modules if none does."""
    from monro.cli.global_options import create_root_app  # After `configure_process`, Typer imports faster.

    app = create_root_app()
    module_names = [name for name, commands in COMMAND_MODULES.items() if command in commands.split()]
    for name in module_names or COMMAND_MODULES:
        importlib.import_module(f"monro.cli.{name}").register_commands(app)
    if command in ("-h", "--help", "--version"):
        app.remove_parameters()
    return app


def main(arguments: list[str] | None = None) -> None:
    """Run a command. If `arguments` is None, use `sys.argv` and apply process-wide settings."""
    if arguments is None:
        configure_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Non-ASCII names must be printable in any locale.
    command = next(iter(sys.argv[1:] if arguments is None else arguments), "--help")
    try:
        try:
            build_app(command)(args=arguments, prog_name="monro")
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. Redirect, because Python flushes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (InputError, OSError) as error:
        message = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else error
        print("Error:", message, file=sys.stderr)
        sys.exit(2)
