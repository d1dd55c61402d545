"""The options that describe a trial's design, shared by `monro trial`, `monro live` and `monro analyse-trial`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from monro.errors import InputError

if TYPE_CHECKING:
    from monro.allocation import Design, Looks

_Result = TypeVar("_Result")
SignificanceLevelOption = Annotated[
    float | None, typer.Option(help="The significance level of the tests.  [default: that of the design]")
]


def _make_option(text: str, metavar: str | None = None, panel: str = "Design") -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel=panel)


def _make_look_option(text: str, metavar: str | None = None) -> Any:
    return _make_option(text, metavar, "Interim looks")


def _parse_variables(arguments: list[str] | None) -> list[tuple[str, list[str] | None]]:
    parts = [argument.partition("=") for argument in arguments or ()]
    return [(name, levels.split(",") if separator else None) for name, separator, levels in parts]


@dataclass(frozen=True)
class DesignOptions:
    """Each field is an option of the commands that `add_design_options` decorates."""

    rule: Annotated[
        str,
        _make_option(
            "dbcd, erade, step-size, rpw, bhs, drop-the-loser, thompson, fair, blocks or minimisation. Settings follow "
            "a colon: dbcd:exponent=4, erade:alpha=0.7, rpw:balls=3, thompson:clip=0.05,power=0.5, "
            "blocks:size=3/6,ratio=1:2, minimisation:probability=0.9."
        ),
    ]
    target: Annotated[
        str | None, _make_option("rsihr, neyman, urn or fixed:2,1.  [default: rsihr; neyman for normal outcomes]")
    ] = None
    floor: Annotated[
        list[float] | None,
        _make_option("The minimum target proportion: one for all arms, or one per arm.", "PROPORTION ..."),
    ] = None
    gain: Annotated[
        str | None, _make_option("The gain schedule of step-size allocation.  [default: power:1,0.7,2]")
    ] = None
    burn_in: Annotated[
        int | None,
        _make_option(
            "Patients per arm before the rule applies.  [default: 2 to 10 if the rule needs estimates, else 0]",
            "PER_ARM",
        ),
    ] = None
    arms: Annotated[list[str] | None, _make_option("The arms' names, control first.", "NAME ...")] = None
    better: Annotated[str, _make_option("Which outcomes are better: higher or lower.")] = "higher"
    sided: Annotated[int, _make_option("2, or 1 to test only whether an arm is better than the control.")] = 2
    level: Annotated[float, _make_option("The significance level, over all looks and comparisons.")] = 0.05
    comparisons: Annotated[
        str | None,
        _make_option("global, or control for each arm against it.  [default: control with --looks or --sided 1]"),
    ] = None
    control_share: Annotated[
        float | None, _make_option("A fixed allocation probability of the control, with three or more arms.")
    ] = None
    strata: Annotated[
        list[str] | None,
        _make_option("The stratification factors, as in site=north,south sex=F,M.", "NAME=LEVEL,LEVEL ..."),
    ] = None
    covariates: Annotated[
        list[str] | None,
        _make_option("Further variables of the analysis: a numeric one's name, or NAME=LEVEL,LEVEL.", "NAME ..."),
    ] = None
    events: Annotated[
        float | None, _make_option("The events at which a time-to-event trial ends: a number, or a fraction.")
    ] = None
    looks: Annotated[
        list[float] | None,
        _make_look_option(
            "The number of equally spaced looks, the last at the end; or their fractions, outcomes or events.",
            "K ...",
        ),
    ] = None
    efficacy: Annotated[
        str | None,
        _make_look_option(
            "obrien-fleming, pocock, power:RHO, hsd:GAMMA, none or posterior:THRESHOLD. monro trial calibrates a "
            "posterior threshold that is not given.  [default: obrien-fleming]"
        ),
    ] = None
    futility: Annotated[
        str | None,
        _make_look_option(
            "Drop an arm below a z value (0, or -0.5,0.5 by look), conditional-power:0.1 or posterior:0.1."
        ),
    ] = None
    max_arms: Annotated[
        list[int] | None,
        _make_look_option("The number of best arms that continue with the control: one, or one per look.", "N ..."),
    ] = None
    stop: Annotated[
        str | None, _make_look_option("End when any arm is better, or when all are decided.  [default: any]")
    ] = None

    def build_design(self, patient_count: int, outcome: str, default_arm_count: int = 2) -> "Design":
        from monro.allocation import Design, parse_rule

        return Design(
            parse_rule(self.rule, self.target, self.floor, self.gain),
            patient_count,
            self.arms or default_arm_count,
            outcome.lower(),
            self.burn_in,
            better=self.better.lower(),
            sided=self.sided,
            level=self.level,
            comparisons=self.comparisons,
            control_share=self.control_share,
            looks=self._build_looks(),
            strata=_parse_variables(self.strata),
            covariates=_parse_variables(self.covariates),
            events=self.events,
        )

    def _build_looks(self) -> "Looks | None":
        from monro.allocation import Looks

        values = {name: getattr(self, name) for name in ("efficacy", "futility", "max_arms", "stop")}
        settings = {name: value for name, value in values.items() if value}
        if not self.looks:
            if settings:
                raise InputError(f"--{min(settings).replace('_', '-')} needs --looks, such as --looks 3.")
            return None
        is_count = len(self.looks) == 1 and self.looks[0].is_integer()
        return Looks(int(self.looks[0]) if is_count else self.looks, **settings)


def expand_options(command: Callable[..., _Result], parameter_name: str, options_class: type) -> Callable[..., _Result]:
    """Replace the parameter `parameter_name` of `command` by one option for each field of `options_class`."""
    signature, option_parameters = inspect.signature(command), inspect.signature(options_class).parameters

    @functools.wraps(command)
    def call_command(**arguments: Any) -> _Result:
        options = options_class(**{name: arguments.pop(name) for name in option_parameters})
        return command(**arguments, **{parameter_name: options})

    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for original in signature.parameters.values()
        for parameter in (option_parameters.values() if original.name == parameter_name else [original])
    ]
    # Typer reads both attributes, and the stubs declare no __signature__ on a wrapper.
    call_command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call_command


def add_design_options(command: Callable[..., _Result]) -> Callable[..., _Result]:
    return expand_options(command, "design_options", DesignOptions)
