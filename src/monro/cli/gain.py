"""`monro gain`: the theoretical behaviour of a gain schedule."""

from typing import TYPE_CHECKING, Annotated

import typer

from monro.cli.output import JsonOption, print_json
from monro.errors import InputError

if TYPE_CHECKING:
    from monro.approximation import Moments, Rate, Recommendation, Review, Schedule


def register_commands(app: typer.Typer) -> None:
    app.command("gain")(analyse_schedule)


def analyse_schedule(
    scale: Annotated[float | None, typer.Option(help="A in the gain A (n + N0)^-G.  [default: 1]")] = None,
    exponent: Annotated[float | None, typer.Option(help="G; 0 is a constant gain.  [default: 0.7]")] = None,
    offset: Annotated[float | None, typer.Option(help="N0.  [default: 0]")] = None,
    schedule: Annotated[
        str | None, typer.Option(help="Instead of those three; for example geometric:1,0.5 or warmup:50:power:1,1.")
    ] = None,
    drift: Annotated[float, typer.Option(help="The change in the mean direction per unit of error.")] = 1.0,
    noise: Annotated[float, typer.Option(help="The SD of a direction.")] = 1.0,
    steps: Annotated[int, typer.Option(help="The length of the run.")] = 1000,
    as_json: JsonOption = False,
) -> None:
    """Analyse a gain schedule: its convergence conditions, rate, unstable steps and exact error."""
    from monro.approximation import Linear, Power, exact_moments, limiting_rate, parse_schedule, recommend

    power_options = {"scale": scale, "exponent": exponent, "offset": offset}
    power_arguments = {name: value for name, value in power_options.items() if value is not None}
    if schedule is not None and power_arguments:
        raise InputError(f"Pass --schedule or --{next(iter(power_arguments))}, not both.")
    gain_schedule = Power(**power_arguments) if schedule is None else parse_schedule(schedule)
    problem = Linear(drift, noise)
    review, rate = gain_schedule.review(steps, drift), limiting_rate(gain_schedule, problem)
    # An adaptive rule's gains depend on the noise, so it has no exact moments.
    moments = None if gain_schedule.adaptive else exact_moments(gain_schedule, problem, steps)
    print_analysis = _print_analysis_json if as_json else _print_analysis_table
    print_analysis(gain_schedule, review, rate, moments, recommend(problem, steps))


def _print_analysis_json(
    schedule: "Schedule", review: "Review", rate: "Rate", moments: "Moments | None", recommendation: "Recommendation"
) -> None:
    step_ranges = {"overshooting": review.overshooting, "amplifying": review.amplifying, "unstable": review.unstable}
    print_json(
        {
            "schedule": schedule.to_dict(),
            "sum_diverges": schedule.sum_diverges,
            "squares_converge": schedule.squares_converge,
            "consequence": schedule.consequence,
            "variance": moments and moments.variance,
            "retained": moments and moments.retained,
            "regime": rate.regime,
            "limit": {"constant": rate.covariance, "exponent": rate.exponent},
            **{name: [[steps.start, steps[-1]] for steps in ranges] for name, ranges in step_ranges.items()},
            "peak": review.peak,
            "memory": review.memory,
            "recommended": {
                "schedule": recommendation.schedule.to_dict(),
                "average": recommendation.average,
                "error": recommendation.error,
            },
        }
    )


def _print_analysis_table(
    schedule: "Schedule", review: "Review", rate: "Rate", moments: "Moments | None", recommendation: "Recommendation"
) -> None:
    from rich.console import Console
    from rich.table import Table

    variance = retained = "depends on the run"
    if moments:
        variance, retained = f"{moments.variance:.6g} (SD {moments.variance**0.5:.4g})", f"{moments.retained:.6g}"
    table = Table(show_header=False, box=None, pad_edge=False)
    table.add_column(no_wrap=True)
    for row in (
        ("Gain", str(schedule)),
        ("Gains sum to infinity", "yes" if schedule.sum_diverges else "no"),
        ("Squares have a finite sum", "yes" if schedule.squares_converge else "no"),
        ("Consequence", schedule.consequence),
        ("Regime", str(rate)),
        ("Asymptotic variance", rate.variance_formula),
        (f"Variance at step {review.steps:,}", variance),
        ("Starting error retained", retained),
        *review.format_rows(),
        ("Recommended", str(recommendation)),
    ):
        table.add_row(*row)
    Console(markup=False, highlight=False).print(table)
