"""`monro run`, `monro audit` and `monro convert`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from monro.cli.output import JsonOption, SeedOption, ThreadsOption, print_json

ControlArgument = Annotated[Path, typer.Argument(metavar="CONTROL", help="A NONMEM control stream.")]


def register_commands(app: typer.Typer) -> None:
    app.command("run")(run_stream)
    app.command("audit")(audit_run)
    app.command("convert")(convert_stream)


def run_stream(
    control: ControlArgument,
    evaluate: Annotated[
        bool, typer.Option("--evaluate", help="Only evaluate the objective at the initial values, as MAXEVAL=0 does.")
    ] = False,
    output_directory: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write. The default is the stream's directory.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Also replace outputs that monro did not write, such as NONMEM's.")
    ] = False,
    starts: Annotated[
        int | None,
        typer.Option(help="The starts of a global search, as in fit. By default METHOD=0 and 1 first search locally."),
    ] = None,
    seed: SeedOption = 1,
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a NONMEM control stream, and write NONMEM's output files. The exit status is 1 if a fit did not arrive."""
    from monro.nonmem.run import run_control_stream
    from monro.population.result.parts import NOT_ARRIVED

    run = run_control_stream(
        control,
        evaluate=evaluate,
        output_directory=output_directory,
        overwrite=overwrite,
        starts=starts,
        seed=seed,
        threads=threads,
    )
    for label, messages in (("Note:", run.notes), ("Warning:", run.warnings)):
        for message in messages:
            print(label, message, file=sys.stderr)
    if as_json:
        print_json(run.summary())
    else:
        print(run)
    raise typer.Exit(int(run.verdict == NOT_ARRIVED))


def audit_run(
    control: ControlArgument,
    ext: Annotated[
        Path | None, typer.Option(metavar="FILE", help="NONMEM's .ext file, if it is not beside the stream.")
    ] = None,
    seed: SeedOption = 1,
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a NONMEM run's distances to its own minimum and to the exact one. The exit status is 1 if not arrived."""
    from monro.nonmem.audit import audit_nonmem_run

    audit = audit_nonmem_run(control, ext=ext, seed=seed, threads=threads)
    if as_json:
        print_json(audit.summary())
    else:
        print(audit)
    raise typer.Exit(0 if audit.fit.arrived else 1)


def convert_stream(
    control: ControlArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="MODEL.py", help="The model file. The default is named after the stream.")
    ] = None,
) -> None:
    """Write a NONMEM control stream as a Python model and a data file with the same likelihood."""
    from monro.nonmem.convert import convert_control_stream

    conversion = convert_control_stream(control, out)
    print(f"Wrote {conversion.model_path}, and its data in {conversion.data_path}.")
    print(f"In that directory, fit it with: {conversion.command}")
