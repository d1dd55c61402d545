"""The options that describe a trial's scenario, shared by `monro trial` and `monro compare-trials`."""

import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

import typer

from monro.cli.parsing import parse_pairs
from monro.cli.trial_options import DesignOptions
from monro.errors import InputError

if TYPE_CHECKING:
    from monro.allocation import Design, Scenario


def _parse_level_values(option: str, arguments: list[str] | None) -> list[tuple[str, list[float]]]:
    syntax, pairs = "NAME=NUMBER,NUMBER, as in site=1,3", []
    for name, text in parse_pairs(option, arguments, syntax):
        try:
            pairs.append((name, [float(part) for part in text.split(",")]))
        except ValueError:
            raise InputError(f"{option} {f'{name}={text}'!r} must be {syntax}.") from None
    return pairs


@dataclass(frozen=True)
class ScenarioOptions:
    """Each field is an option; see `expand_options`."""

    rates: Annotated[list[float] | None, typer.Option(metavar="P1 P2 ...", help="Each arm's success rate.")] = None
    means: Annotated[list[float] | None, typer.Option(metavar="M1 M2 ...", help="Or each arm's normal mean.")] = None
    sds: Annotated[list[float] | None, typer.Option(metavar="S1 S2 ...", help="The SDs for --means.")] = None
    medians: Annotated[
        list[float] | None, typer.Option(metavar="T1 T2 ...", help="Or each arm's median time to the event.")
    ] = None
    accrual: Annotated[float | None, typer.Option(help="The patients enrolled per unit of time, for --medians.")] = None
    follow_up: Annotated[
        float | None, typer.Option(help="The longest time from the last enrolment to the end, for --medians.")
    ] = None
    trend: Annotated[
        list[float] | None,
        typer.Option(metavar="CHANGE ...", help="The change from the first patient to the last: one, or one per arm."),
    ] = None
    delay: Annotated[float, typer.Option(help="The mean number of patients enrolled while an outcome is pending.")] = 0
    fixed_delay: Annotated[bool, typer.Option("--fixed-delay", help="Make the delay constant, not exponential.")] = (
        False
    )
    missing: Annotated[float, typer.Option(help="The fraction of outcomes that are missing at random.")] = 0.0
    dropout: Annotated[
        list[float] | None,
        typer.Option(
            metavar="P ...", help="The probability of dropout, per unit of time for --medians: one, or one per arm."
        ),
    ] = None
    prevalences: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=P,P ...", help="The relative frequencies of a factor's levels.  [default: equal]"),
    ] = None
    baseline_effects: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=X,X ...", help="The effect of each level, or of one SD, on the log odds, mean or log hazard."
        ),
    ] = None

    def build_scenario(self) -> "Scenario":
        from monro.allocation import Scenario

        kind_count = sum(map(bool, (self.rates, self.means, self.medians)))
        if kind_count != 1 or bool(self.means) != bool(self.sds) or bool(self.medians) == (self.accrual is None):
            raise InputError(
                "Give either --rates P1 P2 ... (binary outcomes), or --means and --sds (normal outcomes), or "
                "--medians and --accrual (time-to-event outcomes)."
            )
        return Scenario(
            self.rates or None,
            self.means or None,
            self.sds or None,
            self.trend or 0.0,
            self.delay,
            self.fixed_delay,
            self.missing,
            dropout=self.dropout or None,
            medians=self.medians or None,
            accrual=self.accrual,
            follow_up=self.follow_up,
            prevalences=_parse_level_values("--prevalences", self.prevalences),
            baseline_effects=_parse_level_values("--baseline-effects", self.baseline_effects),
        )


def build_calibrated_design(
    design_options: DesignOptions, patients: int | None, scenario: "Scenario", seed: int, threads: int | None
) -> "Design":
    """Return the design for the arms and outcomes of `scenario`, whose control calibrates a posterior threshold."""
    from monro.allocation import calibrate_threshold
    from monro.allocation.design import MAX_PATIENT_COUNT
    from monro.allocation.evaluation import make_null_scenario

    is_calibrated = (design_options.efficacy or "").lower() == "posterior"
    if is_calibrated:
        if patients is None:
            raise InputError("The calibration of a posterior threshold needs --patients; or give posterior:THRESHOLD.")
        design_options = replace(design_options, efficacy="posterior:1")
    # With --power the size is ignored, and the largest suits any burn-in and looks.
    patient_count = MAX_PATIENT_COUNT if patients is None else patients
    design = design_options.build_design(patient_count, scenario.outcome, scenario.arm_count)
    if is_calibrated:
        null_scenario = make_null_scenario(scenario, float(scenario.initial_means[0]), scenario.trend[0])
        design = calibrate_threshold(design, null_scenario, seed=seed, threads=threads)
        print(f"Calibrated the posterior threshold under {null_scenario}.", file=sys.stderr)
    return design
