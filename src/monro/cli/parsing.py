"""Argument parsing, argument validation and help formatting for all commands."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

from monro.errors import InputError

if TYPE_CHECKING:
    from typer._click import Context, HelpFormatter
    from typer.models import CommandFunctionType

# The values of a repeatable NAME=VALUE option; None if it is absent.
Assignments = list[str] | None


class ListOptionCommand(TyperCommand):
    """A command whose options take several values if their metavar ends in " ..."."""

    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:
        """Expand `--rates 0.7 0.5` to `--rates 0.7 --rates 0.5`, since the parser has no variadic options.

        A list of values ends at the next option or existing file.
        """
        list_options = {
            name for parameter in self.params if (parameter.metavar or "").endswith(" ...") for name in parameter.opts
        }
        expanded: list[str] = []
        current_option = None
        for argument in args:
            if argument.startswith("--") or argument in ctx.help_option_names:
                name = argument.partition("=")[0]
                current_option = name if name in list_options else None
            elif current_option and expanded[-1] != current_option:
                if _is_file(argument):
                    current_option = None
                else:
                    expanded.append(current_option)
            expanded.append(argument)
        return super().parse_args(ctx, expanded)

    def collect_usage_pieces(self, ctx: Context) -> list[str]:
        arguments = [parameter for parameter in self.params if isinstance(parameter, TyperArgument)]
        pieces = [str(argument.metavar) if argument.required else f"[{argument.metavar}]" for argument in arguments]
        return [*pieces, "[OPTIONS]"]

    def format_options(self, ctx: Context, formatter: HelpFormatter) -> None:
        """List arguments without their Python types, and options under their `rich_help_panel` headings."""
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, TyperArgument):
                sections["Arguments"].append((str(parameter.metavar), parameter.help or ""))
            elif record := parameter.get_help_record(ctx):
                heading = parameter.rich_help_panel if isinstance(parameter, TyperOption) else None
                sections.setdefault(heading or "Options", []).append(record)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


class CommandGroup(TyperGroup):
    """Lists each command with its complete first sentence, which Typer would truncate at the line width."""

    def format_commands(self, ctx: Context, formatter: HelpFormatter) -> None:
        rows = [
            (name, command.get_short_help_str(1000)) for name, command in self.commands.items() if not command.hidden
        ]
        with formatter.section("Commands"):
            formatter.write_dl(rows)


class App(typer.Typer):
    """A Typer application with plain-text help and options that take several values."""

    def __init__(self, help: str | None = None, epilog: str | None = None) -> None:
        super().__init__(
            cls=CommandGroup,
            help=help,
            epilog=epilog,
            no_args_is_help=True,
            rich_markup_mode=None,
            add_completion=False,
            pretty_exceptions_enable=False,
            context_settings={"help_option_names": ["-h", "--help"]},
        )

    def command(self, *arguments: Any, **settings: Any) -> Callable[[CommandFunctionType], CommandFunctionType]:
        """Forward to `typer.Typer.command`, whose parameters vary between releases, with `ListOptionCommand`."""
        return super().command(*arguments, **settings, cls=ListOptionCommand)

    def remove_parameters(self) -> None:
        """Keep only the commands' names and descriptions, since Typer converts every parameter even to list them."""
        for command in self.registered_commands:
            command.help, command.callback = command.help or inspect.getdoc(command.callback), lambda: None


def parse_pairs(
    option: str, arguments: Assignments, syntax: str = "NAME=VALUE", *, allow_empty: bool = False
) -> list[tuple[str, str]]:
    """Split each of the `arguments` of `option` into (name, value). An error message shows the expected `syntax`."""
    pairs = []
    for argument in arguments or ():
        name, separator, value = map(str.strip, argument.partition("="))
        if not (name and separator and (value or allow_empty)):
            raise InputError(f"{option} {argument!r} must be {syntax}.")
        pairs.append((name, value))
    return pairs


def parse_number_or_text(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def parse_lloq(arguments: list[str] | None) -> float | str | dict[str, float | str] | None:
    """Parse the arguments of --lloq: one limit, or ENDPOINT=LIMIT pairs."""
    if arguments and len(arguments) == 1 and "=" not in arguments[0]:
        return parse_number_or_text(arguments[0])
    return {endpoint: parse_number_or_text(value) for endpoint, value in parse_pairs("--lloq", arguments)} or None


def parse_assignments(option: str, arguments: Assignments) -> dict[str, float]:
    """Parse the NAME=NUMBER `arguments` of `option`."""
    syntax, values = 'NAME=NUMBER, as in cl=2.5 or "sd(cl)=0.3"', {}
    for name, text in parse_pairs(option, arguments, syntax):
        try:
            values[name] = float(text)
        except ValueError:
            raise InputError(f"{option} {f'{name}={text}'!r} must be {syntax}.") from None
    return values


def validate_output_paths(
    inputs: Iterable[object],
    *outputs: Path | None,
    fit: Path | None = None,
    model: Path | None = None,
    journal: Path | None = None,
) -> None:
    """Raise before any computation if an output is protected, or is one of `inputs` or another output.

    `fit` is an output that receives a saved fit, `model` a generated model, and `journal` a job's tasks.
    """
    if not any((*outputs, fit, model, journal)):
        return
    from monro.storage.archive import define_archive_output, read_archive_header
    from monro.storage.guard import MODEL_OUTPUT, check_replaceable, check_writable, is_same_file, register_fit_data

    used_paths = [Path(os.path.expanduser(_remove_model_name(source))) for source in inputs if source]
    if any(path and path.is_file() for path in (*outputs, fit, model)):
        for path in filter(Path.is_file, used_paths):
            if header := read_archive_header(path, "fit"):
                with suppress(LookupError, TypeError):  # Loading the fit will report a newer or damaged header.
                    register_fit_data(path, header["data"])
    for path in filter(None, (*outputs, fit, model, journal)):
        if any(is_same_file(path, used) for used in used_paths):
            raise InputError(f"Writing {path} would overwrite another file of this command. Choose another name.")
        used_paths.append(path)
        if path is journal:
            check_writable(path)
        elif path is model:
            check_replaceable(path, MODEL_OUTPUT)
        else:
            check_replaceable(path, define_archive_output("fit") if path is fit else None)


def _remove_model_name(argument: object) -> str:
    """Return `MODEL.py` for `MODEL.py:NAME`, and any other argument as text."""
    return re.sub(r"(?<=\.py):\w+$", "", str(argument))


def _is_file(argument: str) -> bool:
    path = _remove_model_name(argument)
    return os.path.exists(path) and not os.path.isdir(path)  # Unlike `isfile`, this accepts a pipe.
