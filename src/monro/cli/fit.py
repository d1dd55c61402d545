"""`monro fit`, `monro resume` and `monro show`."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from monro.cli.data_options import (
    OptionalDataFile,
    ParsedReadOptions,
    add_reading_options,
    load_model_with_data,
)
from monro.cli.output import JsonOption, SeedOption, ThreadsOption, print_json
from monro.cli.parsing import Assignments, parse_assignments, validate_output_paths
from monro.errors import InputError

if TYPE_CHECKING:
    from monro.population.result.fit import Fit


def _validate_fit_path(path: Path) -> Path:
    if path.suffix.lower() == ".py":
        raise InputError(f"{path} is a model, and a fit is needed. Create one: monro fit {path} DATA --save run.fit")
    return path


FitFileArgument = Annotated[
    Path, typer.Argument(metavar="FIT", callback=_validate_fit_path, help="A fit saved by `monro fit --save`.")
]
ModelFileArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL.py", help="A Python file, of which MODEL.py:NAME selects a model; or a NONMEM control stream."
    ),
]
SaveOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Save the fit to this file, also after Ctrl-C.")]
IterationsOption = Annotated[
    int | None, typer.Option(help="The maximum number of iterations: by default 200, or 2000 for classic.")
]
MethodOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Exact: auto (default), quadrature, newton or classic (both SAEM). Approximate: fo, foce, focei, laplace.",
    ),
]
CovarianceOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The source of standard errors: information (the default), sandwich or scores."),
]
CheckExactOption = Annotated[
    bool | None,
    typer.Option(
        "--check-exact/--no-check-exact",
        help="Whether an approximate method measures its distance to the exact maximum, as it does by default.",
    ),
]


def register_commands(app: typer.Typer) -> None:
    app.command("fit")(add_reading_options(fit_model))
    app.command("resume")(resume_fit)
    app.command("show")(print_saved_fit)


def fit_model(
    model: ModelFileArgument,
    reading: ParsedReadOptions,
    data: OptionalDataFile = None,
    start: Annotated[Assignments, typer.Option(metavar="NAME=VALUE ...", help="Starting values.")] = None,
    fix: Annotated[
        Assignments, typer.Option(metavar="NAME[=VALUE] ...", help="Fix parameters, by default at their starts.")
    ] = None,
    seed: SeedOption = 1,
    threads: ThreadsOption = None,
    method: MethodOption = None,
    covariance: CovarianceOption = None,
    check_exact: CheckExactOption = None,
    gain: Annotated[
        str | None, typer.Option(metavar="SCHEDULE", help="Run SAEM with this gain, such as power:1,0.7,0.")
    ] = None,
    iterations: IterationsOption = None,
    starts: Annotated[
        int | None, typer.Option(help="The number of starts of the global search; 0 optimises locally from yours.")
    ] = None,
    tolerance: Annotated[float | None, typer.Option(help="The ODE solver's relative tolerance.")] = None,
    save: SaveOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fit a population model by maximum likelihood. The exit status is 1 if the maximum was not reached."""
    from monro.population.estimation.fitting import fit

    validate_output_paths([model, data], fit=save)
    passed_options = _drop_absent_options(
        method=method,
        covariance=covariance,
        check_exact=check_exact,
        gain=gain,
        iterations=iterations,
        starts=starts,
        tolerance=tolerance,
    )
    start_values = parse_assignments("--start", start)
    fixed_names = [argument for argument in fix or () if "=" not in argument]
    fixed_values = parse_assignments("--fix", [argument for argument in fix or () if "=" in argument])

    def run_fit() -> "Fit":
        loaded_model, dataset = load_model_with_data(model, data, reading)
        prepared_model = loaded_model.fixing(fixed_names).starting_at(start_values).fixing(fixed_values)
        return fit(prepared_model, dataset, seed=seed, threads=threads, **passed_options)

    _print_fit_and_exit(run_fit, save, as_json)


def resume_fit(
    fit: FitFileArgument,
    method: MethodOption = None,
    covariance: CovarianceOption = None,
    check_exact: CheckExactOption = None,
    iterations: IterationsOption = None,
    threads: ThreadsOption = None,
    save: SaveOption = None,
    as_json: JsonOption = False,
) -> None:
    """Continue from a saved fit's estimates. The method and the other options default to that fit's."""
    from monro.population.result.saving import load

    validate_output_paths([], fit=save)  # The output may overwrite the input fit.
    options = _drop_absent_options(method=method, covariance=covariance, check_exact=check_exact, iterations=iterations)
    _print_fit_and_exit(lambda: load(fit).resume(threads=threads, **options), save, as_json)


def print_saved_fit(fit: FitFileArgument, as_json: JsonOption = False) -> None:
    """Print a saved fit's results again."""
    from monro.population.result.saving import load

    _print_fit_and_exit(lambda: load(fit), None, as_json)


def _drop_absent_options(**options: object) -> dict[str, Any]:
    """Return the options that were given. The Python function validates them, and has the defaults of the others."""
    return {name: value for name, value in options.items() if value is not None}


def _print_fit_and_exit(get_fit: Callable[[], "Fit"], save_path: Path | None, as_json: bool) -> NoReturn:
    """Save and print the fit, also if it was interrupted. The exit status is 0 if it arrived and 1 otherwise."""
    from monro.population.result.fit import Interrupted

    try:
        with redirect_stdout(sys.stderr):  # Output from a model file must not corrupt the JSON.
            fit = get_fit()
    except Interrupted as interruption:
        fit = interruption.fit
    try:
        if save_path:
            fit.save(save_path)
    finally:
        if as_json:
            print_json(fit.summary())
        else:
            print(fit)
    raise typer.Exit(0 if fit.arrived else 1)
