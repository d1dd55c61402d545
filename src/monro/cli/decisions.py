"""The commands quantities, exposure, forest, attainment and dose."""

import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

from monro.cli.data_options import ParsedReadOptions, add_reading_options, read_data
from monro.cli.fit import FitFileArgument
from monro.cli.option_groups import Command, add_option_group
from monro.cli.output import JsonOption, SeedOption, ThreadsOption, print_json
from monro.cli.parsing import Assignments, parse_number_or_text, parse_pairs, validate_output_paths
from monro.cli.simulation import OutputOption, SourceArgument, load_source
from monro.cli.workflows import CsvOption, LevelOption
from monro.errors import InputError

if TYPE_CHECKING:
    from monro.population.decisions.attainment import Attainment
    from monro.population.decisions.dose_choice import DoseChoice
    from monro.population.decisions.dosing import CohortOptions, DosingOptions
    from monro.population.decisions.forest import CovariateEffects

    ParsedDosingOptions: TypeAlias = DosingOptions
    ParsedCohortOptions: TypeAlias = CohortOptions
else:
    # Typer evaluates a command's annotations, which must not import the engine.
    ParsedDosingOptions = ParsedCohortOptions = dict

_Pair = tuple[float, float] | None
IntervalOption = Annotated[_Pair, typer.Option(metavar="START END", help="The time over which exposure is measured.")]
OfOption = Annotated[str | None, typer.Option(metavar="NAME", help="The endpoint or the quantity to measure.")]
ThresholdOption = Annotated[str | None, typer.Option(metavar="LEVEL", help="For TIME_ABOVE: a number or a column.")]
TargetOption = Annotated[str, typer.Option(metavar="TEXT", help='For example "CMIN > 10 and CMAX < 40".')]
DosesOption = Annotated[list[float] | None, typer.Option(metavar="AMOUNT ...", help="The candidate doses.")]
SpacingsOption = Annotated[list[float] | None, typer.Option(metavar="TIME ...", help="The dosing intervals.")]
PerOption = Annotated[str | None, typer.Option(metavar="COLUMN", help="Multiply the dose by this covariate.")]
DurationOption = Annotated[float | None, typer.Option(help="The infusion duration; by default the data's.")]
CompartmentOption = Annotated[str | None, typer.Option(help="The dosed compartment; by default the data's.")]
RouteOption = Annotated[str | None, typer.Option(help="The administration route; by default the data's.")]
SteadyOption = Annotated[bool, typer.Option("--steady", help="Start --interval at steady state.")]
SubjectsOption = Annotated[int | None, typer.Option(help="The number of simulated subjects.")]
CovariatesOption = Annotated[
    Assignments,
    typer.Option(metavar="NAME=VALUES ...", help="A value, or a comma-separated list of equally frequent ones."),
]
ByOption = Annotated[str | None, typer.Option(metavar="COLUMN", help="The covariate that defines subgroups.")]
BinsOption = Annotated[list[float] | None, typer.Option(metavar="VALUE ...", help="Where to cut --by.")]
UncertaintyOption = Annotated[
    str, typer.Option(metavar="fit|none|FILE", help="The source of intervals: FILE is a saved bootstrap or resampling.")
]
PlotOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the plot: .png, .svg or .pdf.")]


def register_commands(app: typer.Typer) -> None:
    app.command("quantities")(run_quantities)
    app.command("exposure")(run_exposure)
    app.command("forest")(_add_options(run_forest, dosing=_parse_dosing_options))
    groups: dict[str, Callable[..., object]] = {"dosing": _parse_dosing_options, "cohort": _parse_cohort_options}
    app.command("attainment")(_add_options(run_attainment, **groups))
    app.command("dose")(add_reading_options(_add_options(run_dose_choice, **groups)))


def _add_options(command: Command, **parsers: Callable[..., object]) -> Command:
    """Replace each named parameter of `command` by the parameters of its parser."""
    for name, parser in parsers.items():
        command = add_option_group(command, name, list(inspect.signature(parser).parameters.values()), parser)
    return command


def _parse_dosing_options(
    per: PerOption = None,
    duration: DurationOption = None,
    cmt: CompartmentOption = None,
    adm: RouteOption = None,
    interval: IntervalOption = None,
    steady: SteadyOption = False,
    of: OfOption = None,
    threshold: ThresholdOption = None,
    seed: SeedOption = 1,
    threads: ThreadsOption = None,
) -> ParsedDosingOptions:
    options: DosingOptions = {"per": per, "duration": duration, "cmt": cmt, "adm": adm, "interval": interval, "of": of}
    options |= {"steady": steady or None, "threshold": _parse_threshold(threshold), "seed": seed, "threads": threads}
    return options


def _parse_cohort_options(
    subjects: SubjectsOption = None,
    covariate: CovariatesOption = None,
    by: ByOption = None,
    bins: BinsOption = None,
) -> ParsedCohortOptions:
    covariates = _parse_lists("--covariate", covariate) or None
    return {"subjects": subjects, "covariates": covariates, "by": by, "bins": bins or None}


def _parse_uncertainty(text: str) -> bool | str:
    return text == "fit" if text in ("fit", "none") else text


def _parse_lists(option: str, arguments: Assignments) -> dict[str, list[float | str]]:
    return {
        name: [parse_number_or_text(x.strip()) for x in text.split(",")]
        for name, text in parse_pairs(option, arguments)
    }


def _parse_values(option: str, arguments: Assignments) -> dict[str, float | str]:
    return {name: parse_number_or_text(text) for name, text in parse_pairs(option, arguments)}


def _parse_threshold(text: str | None) -> float | str | None:
    return None if text is None else parse_number_or_text(text)


def _validate_outputs(inputs: list[object], csv: Path | None, plot: Path | None) -> None:
    validate_output_paths(inputs, csv, plot)
    if plot:
        from monro.report.figure_files import get_figure_format

        get_figure_format(plot)


def _write_result(
    result: "Attainment | CovariateEffects | DoseChoice",
    csv: Path | None,
    plot: Path | None,
    as_json: bool,
    **keys: object,
) -> None:
    from monro.export import write_csv

    if as_json:
        print_json({**keys, "rows": result.rows, "notes": result.notes()})
    else:
        print(result)
    if csv:
        write_csv(result.table, csv)
    if plot:
        from monro.report.figure_files import write_figure
        from monro.report.plots.decisions import plot_decision

        write_figure(plot_decision(result), plot)


def run_quantities(
    fit: FitFileArgument,
    covariate: Annotated[Assignments, typer.Option(metavar="NAME=VALUE ...", help="By default the median.")] = None,
    uncertainty: UncertaintyOption = "fit",
    level: LevelOption = 0.95,
    out: OutputOption = None,
) -> None:
    """Print the derived quantities of a typical subject as CSV, with standard errors and intervals."""
    from monro.export import write_csv
    from monro.population.decisions.typical import estimate_quantities

    validate_output_paths([fit, uncertainty], out)
    table = estimate_quantities(
        fit, covariates=_parse_values("--covariate", covariate),
        uncertainty=_parse_uncertainty(uncertainty), level=level,
    )  # fmt: skip
    if table.empty:
        print("Note: the model has no derived quantities. Name some with mo.name_quantities.", file=sys.stderr)
    write_csv(table.assign(**{name: x for name, x in table.attrs["reference"].items() if name not in table}), out)


def run_exposure(
    fit: FitFileArgument,
    interval: IntervalOption = None,
    steady: Annotated[bool, typer.Option("--steady", help="Repeat each subject's last dose to steady state.")] = False,
    every: Annotated[float | None, typer.Option(help="With --steady, the dosing interval.")] = None,
    of: OfOption = None,
    threshold: ThresholdOption = None,
    all_metrics: Annotated[bool, typer.Option("--all", help="Add CMIN and CAVG.")] = False,
    threads: ThreadsOption = None,
    out: OutputOption = None,
) -> None:
    """Print each subject's AUC, CMAX and TMAX at its conditional mode, as CSV."""
    from monro.export import write_csv
    from monro.population.decisions.exposure import compute_exposure

    validate_output_paths([fit], out)
    table = compute_exposure(
        fit, interval, steady=steady, every=every, of=of,
        threshold=_parse_threshold(threshold), threads=threads,
    )  # fmt: skip
    if of is None and re.search("^the endpoint| without its |dosed amount", table.attrs["analyte"]):
        print(f"Note: this is the exposure of {table.attrs['analyte']}. --of selects another.", file=sys.stderr)
    write_csv(table if all_metrics else table.drop(columns=["CMIN", "CAVG"]), out)


def run_forest(
    fit: FitFileArgument,
    dosing: ParsedDosingOptions,
    dose: Annotated[float | None, typer.Option(help="Add the effects on the exposure to this dose.")] = None,
    every: Annotated[float | None, typer.Option(help="The dosing interval.")] = None,
    values: Annotated[
        Assignments, typer.Option(metavar="NAME=VALUES ...", help="The values to show: WT=50,100.")
    ] = None,
    reference: Annotated[Assignments, typer.Option(metavar="NAME=VALUE ...", help="By default the median.")] = None,
    uncertainty: UncertaintyOption = "fit",
    level: LevelOption = 0.95,
    csv: CsvOption = None,
    plot: PlotOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compute the effects of covariates on parameters and exposure, for a forest plot."""
    from monro.population.decisions.forest import compute_covariate_effects

    _validate_outputs([fit, uncertainty], csv, plot)
    result = compute_covariate_effects(
        fit, dose=dose, every=every, values=_parse_lists("--values", values), level=level,
        reference=_parse_values("--reference", reference), uncertainty=_parse_uncertainty(uncertainty), **dosing,
    )  # fmt: skip
    _write_result(result, csv, plot, as_json, reference=result.reference)


def run_attainment(
    source: SourceArgument,
    target: TargetOption,
    dosing: ParsedDosingOptions,
    cohort: ParsedCohortOptions,
    dose: DosesOption = None,
    every: SpacingsOption = None,
    uncertainty: UncertaintyOption = "none",
    level: LevelOption = 0.95,
    csv: CsvOption = None,
    plot: PlotOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compute the probability of target attainment for each dose, dosing interval and subgroup."""
    from monro.population.decisions.attainment import compute_attainment

    _validate_outputs([source, uncertainty], csv, plot)
    model, fit = load_source(source)
    result = compute_attainment(
        fit or model, target, dose=dose or None, every=every or None, uncertainty=_parse_uncertainty(uncertainty),
        level=level, **dosing, **cohort,
    )  # fmt: skip
    _write_result(result, csv, plot, as_json, target=result.target)


def run_dose_choice(
    source: SourceArgument,
    target: TargetOption,
    dosing: ParsedDosingOptions,
    cohort: ParsedCohortOptions,
    reading: ParsedReadOptions,
    dose: DosesOption = None,
    dose_range: Annotated[
        _Pair, typer.Option("--range", metavar="LOW HIGH", help="Search these doses instead.")
    ] = None,
    every: SpacingsOption = None,
    probability: Annotated[float | None, typer.Option(help="Find the lowest dose that reaches this.")] = None,
    patient: Annotated[Path | None, typer.Option(metavar="DATA", help="One person's doses and samples.")] = None,
    start: Annotated[float | None, typer.Option(help="The TIME of the patient's first new dose.")] = None,
    uncertainty: UncertaintyOption = "none",
    level: LevelOption = 0.95,
    csv: CsvOption = None,
    plot: PlotOption = None,
    as_json: JsonOption = False,
) -> None:
    """Choose the dose and the dosing interval that best meet a target, for a population or for one patient."""
    from monro.population.decisions.dose_choice import choose_dose

    _validate_outputs([source, uncertainty, patient], csv, plot)
    if reading and not patient:
        raise InputError(f"--{next(iter(reading)).replace('_', '-')} is for reading --patient, and none was given.")
    model, fit = load_source(source)
    result = choose_dose(
        fit or model, target, dose=dose or None, dose_range=dose_range, every=every or None, probability=probability,
        patient=read_data(patient, reading, model=model) if patient else None, start=start,
        uncertainty=_parse_uncertainty(uncertainty), level=level, **dosing, **cohort,
    )  # fmt: skip
    keys = {"target": result.target, "dose": result.dose, "every": result.every, "probability": result.probability}
    _write_result(result, csv, plot, as_json, **keys)
