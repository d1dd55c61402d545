"""monro simulate, monro forecast and monro predict."""

import inspect
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from monro.cli.data_options import (
    DataFile,
    OptionalDataFile,
    ParsedReadOptions,
    add_reading_options,
    load_model_with_data,
    read_data,
)
from monro.cli.output import SeedOption, ThreadsOption
from monro.cli.parsing import (
    Assignments,
    parse_assignments,
    parse_lloq,
    parse_number_or_text,
    parse_pairs,
    validate_output_paths,
)
from monro.errors import InputError

if TYPE_CHECKING:
    from monro.models import Model
    from monro.population.result.fit import Fit

SourceArgument = Annotated[
    str, typer.Argument(metavar="FIT|MODEL.py", help="A saved fit, or a model at its starting values.")
]
OutputOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the CSV here, not to standard output.")]
ParameterValuesOption = Annotated[
    Assignments, typer.Option("--set", metavar="NAME=VALUE ...", help="Override parameter values.")
]
LloqOption = Annotated[
    list[str] | None,
    typer.Option(metavar="[ENDPOINT=]LIMIT", help="A lower limit of quantification: a number or a column."),
]
TimesOption = Annotated[str | None, typer.Option(metavar="LIST", help="Sample times, as 1,2,4 or FROM:TO:STEP.")]
QuantityOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME ...", help="Add these quantities of the model, such as cl, to each row."),
]

_MAX_TIME_COUNT = 1_000_000


def _parse_times(text: str) -> list[float]:
    """Parse comma-separated numbers and FROM:TO:STEP ranges, which include TO."""
    times: list[float] = []
    for item in text.split(","):
        try:
            first, *range_fields = map(float, item.split(":"))
            last, step = range_fields or (first, 1.0)
            time_count = int((last - first) / step + 1e-9) + 1
        except (ValueError, ArithmeticError):
            time_count = 0
        if time_count < 1:
            raise InputError(f"--times holds {item!r}; give numbers or increasing ranges, as in 0.5,1,2:24:2.")
        if len(times) + time_count > _MAX_TIME_COUNT:
            raise InputError(f"--times has more than {_MAX_TIME_COUNT:,} times. Use a larger step.")
        # Rounding to 15 digits makes 3 * 0.1 equal to 0.3.
        times += [float(f"{first + step * index:.15g}") for index in range(time_count)]
    return times


def load_source(path: str) -> "tuple[Model, Fit | None]":
    from monro.population.simulation.loading import describe_verdict, load_model_and_fit

    with redirect_stdout(sys.stderr):  # A model file may print, which would corrupt the CSV.
        model, fit = load_model_and_fit(path)
    if fit and not fit.arrived:
        print(f"Note: {describe_verdict(fit)}", file=sys.stderr)
    return model, fit


@add_reading_options
def run_simulate(
    source: SourceArgument,
    reading: ParsedReadOptions,
    data: Annotated[Path | None, typer.Argument(metavar="DATA", help="The design; by default the fit's data.")] = None,
    times: TimesOption = None,
    dose: Annotated[float | None, typer.Option(help="With --times, a new regimen's dose.")] = None,
    every: Annotated[float | None, typer.Option(help="The dosing interval.")] = None,
    doses: Annotated[int | None, typer.Option(help="The number of doses; by default until the last sample.")] = None,
    steady: Annotated[bool, typer.Option("--steady", help="Start at steady state.")] = False,
    per: Annotated[str | None, typer.Option(metavar="COLUMN", help="Multiply the dose by this covariate.")] = None,
    duration: Annotated[float | None, typer.Option(help="The infusion duration.")] = None,
    cmt: Annotated[str | None, typer.Option(help="The dosed compartment.")] = None,
    subjects: Annotated[int | None, typer.Option(help="The number of subjects, resampled from the data.")] = None,
    covariate: Annotated[Assignments, typer.Option(metavar="NAME=VALUE ...", help="A value for all subjects.")] = None,
    values: ParameterValuesOption = None,
    replicates: Annotated[int, typer.Option(help="The number of replicates of the design.")] = 1,
    no_residual: Annotated[bool, typer.Option("--no-residual", help="DV is the individual prediction.")] = False,
    no_variability: Annotated[bool, typer.Option("--no-variability", help="Every random effect is 0.")] = False,
    uncertainty: Annotated[bool, typer.Option("--uncertainty", help="Include the estimates' uncertainty.")] = False,
    quantity: QuantityOption = None,
    lloq: LloqOption = None,
    summary: Annotated[bool, typer.Option("--summary", help="Write the mean and percentiles by time.")] = False,
    records: Annotated[bool, typer.Option("--records", help="Write a data set with doses, ready to fit.")] = False,
    seed: SeedOption = 1,
    threads: ThreadsOption = None,
    out: OutputOption = None,
) -> None:
    """Simulate observations as CSV: on the fit's design, on DATA, or with --times on a new regimen."""
    from monro.export import write_csv
    from monro.population.simulation.loading import load_own_data
    from monro.population.simulation.regimen import regimen
    from monro.population.simulation.result import iterate_table_chunks
    from monro.population.simulation.simulator import simulate

    validate_output_paths([source, data], out)
    if records and (summary or replicates != 1):
        raise InputError("--records writes one data set, so it cannot be combined with --summary or --replicates.")
    if reading and not data:
        raise InputError(f"--{next(iter(reading)).replace('_', '-')} is for reading DATA, and none was given.")
    model, fit = load_source(source)
    design = read_data(data, reading, parse_lloq(lloq), model) if data else load_own_data(source, fit)
    regimen_options = {"dose": dose, "every": every, "doses": doses, "steady": steady or None, "per": per}
    regimen_options |= {"duration": duration, "cmt": cmt, "subjects": subjects, "covariate": bool(covariate) or None}
    if times is not None:
        covariates = {name: parse_number_or_text(value) for name, value in parse_pairs("--covariate", covariate)}
        if reserved_names := [name for name in covariates if name in inspect.signature(regimen).parameters]:
            raise InputError(f"--covariate cannot be named {reserved_names[0]!r}. Write it in upper case.")
        design = regimen(
            dose, times=_parse_times(times), every=every, doses=doses, steady=steady, per=per, duration=duration,
            rate=None, cmt=cmt, adm=None, subjects=subjects, like=design, seed=seed, **covariates,
        )  # fmt: skip
    elif unused_options := [name for name, value in regimen_options.items() if value is not None]:
        raise InputError(
            f"--{unused_options[0]} describes a new regimen, which also needs --times, as in --times 0:24:1."
        )
    elif design is None:
        raise InputError("A model has no data of its own. Give DATA, or a regimen such as --dose 100 --times 0:24:1.")
    simulation = simulate(
        fit or model, design, replicates=replicates, seed=seed, at=parse_assignments("--set", values),
        residual=not no_residual, variability=not no_variability, uncertainty=uncertainty, lloq=parse_lloq(lloq),
        quantities=quantity or None, threads=threads,
    )  # fmt: skip
    if summary:
        write_csv(simulation.summary(), out)
    elif records:
        write_csv(simulation.records(), out)
    else:
        write_csv(iterate_table_chunks(simulation), out)


@add_reading_options
def run_forecast(
    source: SourceArgument,
    data: DataFile,
    reading: ParsedReadOptions,
    times: TimesOption = None,
    level: Annotated[float, typer.Option(help="The intervals' probability.")] = 0.9,
    draws: Annotated[int, typer.Option(help="The number of draws of each individual's parameters.")] = 2000,
    values: ParameterValuesOption = None,
    quantity: QuantityOption = None,
    seed: SeedOption = 1,
    threads: ThreadsOption = None,
    out: OutputOption = None,
) -> None:
    """Forecast individuals from their observations, with intervals, at DATA's sample rows and at --times."""
    from monro.export import write_csv
    from monro.population.simulation.forecast import forecast

    validate_output_paths([source, data], out)
    model, fit = load_source(source)
    table = forecast(
        fit or model, read_data(data, reading, model=model), times=_parse_times(times) if times else None, level=level,
        draws=draws, seed=seed, at=parse_assignments("--set", values), quantities=quantity or None, threads=threads,
    )  # fmt: skip
    write_csv(table, out)


@add_reading_options
def run_predict(
    source: SourceArgument,
    reading: ParsedReadOptions,
    data: OptionalDataFile = None,
    values: ParameterValuesOption = None,
    tolerance: Annotated[float, typer.Option(help="The ODE solver's relative tolerance.")] = 1e-8,
    threads: ThreadsOption = None,
    out: OutputOption = None,
) -> None:
    """Print ID, TIME and PRED for every sample row, at a model's starting values or a fit's estimates."""
    from monro.export import write_csv
    from monro.frontends import is_control_stream
    from monro.population.simulation.predict import predict

    validate_output_paths([source, data], out)
    if is_control_stream(source):
        model, dataset = load_model_with_data(source, data, reading)
    else:
        model, _ = load_source(source)
        if data is None:
            raise InputError("DATA is missing. Give a data set; only a control stream names its own.")
        dataset = read_data(data, reading, model=model)
    table = predict(model, dataset, start=parse_assignments("--set", values), tolerance=tolerance, threads=threads)
    write_csv(table, out)


def register_commands(app: typer.Typer) -> None:
    app.command("simulate")(run_simulate)
    app.command("forecast")(run_forecast)
    app.command("predict")(run_predict)
