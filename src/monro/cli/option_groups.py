"""Options that several commands share, and that each receives as one argument."""

import functools
import inspect
from collections.abc import Callable, Sequence

Command = Callable[..., None]


def add_option_group(
    command: Command, name: str, options: Sequence[inspect.Parameter], parse_options: Callable[..., object]
) -> Command:
    """Replace the parameter `name` of `command` by `options`. It receives `parse_options` of their values."""
    signature = inspect.signature(command, eval_str=True)

    @functools.wraps(command)
    def call_command(**arguments: object) -> None:
        group = parse_options(**{option.name: arguments.pop(option.name) for option in options})
        command(**arguments, **{name: group})

    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != name]
    parameters += [option.replace(kind=inspect.Parameter.KEYWORD_ONLY) for option in options]
    # Typer reads both attributes, and the stubs declare no __signature__ on a wrapper.
    call_command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call_command
