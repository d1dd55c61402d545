"""monro report."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from monro.cli.decisions import DosesOption, SpacingsOption
from monro.cli.fit import FitFileArgument
from monro.cli.output import JsonOption, SeedOption, ThreadsOption, print_json
from monro.cli.parsing import parse_lloq, validate_output_paths
from monro.cli.report_options import (
    LabelOption,
    LogOption,
    ShownColumnsOption,
    UnitOption,
    parse_page_options,
    validate_page_suffix,
)
from monro.cli.simulation import LloqOption
from monro.errors import InputError


def run_report(
    fit: FitFileArgument,
    out: Annotated[Path | None, typer.Option(metavar="PAGE.html", help="The default is FIT's name with .html.")] = None,
    tables: Annotated[Path | None, typer.Option(metavar="DIRECTORY", help="Also write the tables here as CSV.")] = None,
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="Stratify a check and demographics.")] = None,
    covariates: ShownColumnsOption = None,
    log: LogOption = None,
    unit: UnitOption = None,
    label: LabelOption = None,
    add: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="A saved bootstrap or other job.")] = None,
    interval: Annotated[
        tuple[float, float] | None, typer.Option(metavar="START END", help="Add the subjects' exposure over this time.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Add target attainment and the best regimen, as in `monro dose`.")
    ] = None,
    dose: DosesOption = None,
    every: SpacingsOption = None,
    lloq: LloqOption = None,
    replicates: Annotated[int | None, typer.Option(help="Simulated studies: 1000, or fewer for large data.")] = None,
    seed: SeedOption = 1,
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write one self-contained HTML page on a saved fit: verdict, estimates, data, plots and model."""
    from monro.population.diagnostics.diagnosis import diagnose
    from monro.report.decision_sections import compute_decisions
    from monro.report.fit_report import write_report, write_tables

    validate_page_suffix("--out", out)
    if (target or dose or every) and not (target and dose):
        raise InputError("Target attainment needs both --target and --dose, and --every for a steady state.")
    page_path, workflow_paths = out or fit.with_suffix(".html"), add or []
    validate_output_paths([fit, *workflow_paths], page_path)
    diagnosis = diagnose(fit, replicates=replicates, seed=seed, lloq=parse_lloq(lloq), threads=threads)
    options = parse_page_options(by, covariates, log, unit, label)
    decisions = compute_decisions(diagnosis, interval, target, dose or [], every or [], by)
    sections = []
    if workflow_paths or decisions:
        from monro.report.workflows import workflow_sections  # It imports every workflow.

        sections = workflow_sections(diagnosis.fit, [*workflow_paths, *decisions])
    write_report(diagnosis, page_path, sections=sections, **options)
    if tables:
        write_tables(diagnosis, tables)
    if as_json:
        checks = [asdict(finding) | {"verdict": finding.verdict} for finding in diagnosis.findings]
        print_json({"page": str(page_path), "verdict": diagnosis.fit.verdict, "checks": checks})
    else:
        typer.echo(f"{diagnosis}\nWrote {page_path}.")


def register_commands(app: typer.Typer) -> None:
    app.command("report")(run_report)
