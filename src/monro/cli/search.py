"""monro search."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from monro.cli.data_options import DataFile, ParsedReadOptions, add_reading_options, read_data
from monro.cli.output import JsonOption, SeedOption
from monro.cli.parsing import validate_output_paths
from monro.cli.workflows import (
    CsvOption,
    JournalOption,
    NameList,
    SchedulerOption,
    WorkersOption,
    print_result_and_exit,
    split_names,
)
from monro.errors import InputError


def register_commands(app: typer.Typer) -> None:
    app.command("search")(add_reading_options(run_model_search))


def run_model_search(
    data: DataFile,
    reading: ParsedReadOptions,
    out: Annotated[Path | None, typer.Option(metavar="MODEL.py", help="Write the selected model.")] = None,
    save_fit: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the selected model's fit.")] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="PAGE.html", help="Write the report of that fit, with the search.")
    ] = None,
    covariates: Annotated[
        NameList, typer.Option(metavar="COLUMN ...", help="Then search for the effects of these covariates.")
    ] = None,
    compartments: Annotated[NameList, typer.Option(metavar="N ...", help="Only these of 1, 2 and 3.")] = None,
    absorption: Annotated[
        NameList, typer.Option(metavar="KIND ...", help="Only these of none, first-order, zero-order and transit.")
    ] = None,
    elimination: Annotated[
        NameList, typer.Option(metavar="KIND ...", help="Only these of linear, saturable and mixed.")
    ] = None,
    check_logarithms: Annotated[
        bool, typer.Option(help="Stop if DV is better explained as the logarithm of a concentration.")
    ] = True,
    seed: SeedOption = 1,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    save: JournalOption = None,
    csv: CsvOption = None,
    as_json: JsonOption = False,
) -> None:
    """Select a pharmacokinetic model for a data set, with no model file and no starting values."""
    from monro.population.estimation.fitting import fit
    from monro.population.workflows.model_search.library import ABSORPTIONS, COMPARTMENT_COUNTS, ELIMINATIONS
    from monro.population.workflows.model_search.search import search_models

    counts = split_names(compartments)
    if not all(count.isdecimal() for count in counts):
        raise InputError(f"--compartments {','.join(counts)} must be integers from 1 to 3, as in 1,2.")
    if out and out.suffix != ".py":
        raise InputError(f"The model is a Python file. Give --out {out}.py, and --report for a web page.")
    validate_output_paths([data], csv, report, fit=save_fit, model=out, journal=save)
    dataset = read_data(data, reading)
    result = search_models(
        dataset,
        covariates=split_names(covariates),
        compartments=[int(count) for count in counts] or COMPARTMENT_COUNTS,
        absorption=split_names(absorption) or ABSORPTIONS,
        elimination=split_names(elimination) or ELIMINATIONS,
        check_logarithms=check_logarithms,
        seed=seed,
        workers=workers,
        scheduler=scheduler,
        save=save,
    )
    if out:
        result.write_model(out)
        print(f"Wrote {out}.{' Fit it with the same options for reading data.' * bool(reading)}", file=sys.stderr)
    has_failed = False
    if save_fit or report:
        final_fit = fit(result.model, dataset, starts=0, seed=seed)
        has_failed = not final_fit.arrived
        if save_fit:
            final_fit.save(save_fit)
            print(f"Saved the selected model's fit as {save_fit}. Verdict: {final_fit.verdict}.", file=sys.stderr)
        if report:
            from monro.report.fit_report import write_report
            from monro.report.workflows import workflow_sections

            write_report(final_fit, report, sections=workflow_sections(final_fit, [result]))
            print(f"Wrote {report}.", file=sys.stderr)
    print_result_and_exit(result, csv, as_json, has_failed)
