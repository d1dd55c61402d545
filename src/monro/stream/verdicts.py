"""Convergence thresholds of streams, and the verdicts for faults that the distance to the maximum cannot show."""

from dataclasses import replace

from monro.approximation import Arrival, Verdict

# In standard errors. An estimate uniform within this distance of the maximum-likelihood one still has 94% coverage.
STREAM_TOLERANCE = 0.5
# The fraction of a correction to an estimate that is counted as the correction's error.
CORRECTION_RELATIVE_ERROR = 0.1


def override_verdict(arrival: Arrival, verdict: Verdict, explanation: str, advice: str) -> Arrival:
    return replace(arrival, verdict=verdict, explanation=explanation, advice=advice)


def add_advice_unless_arrived(arrival: Arrival, advice: str) -> Arrival:
    return arrival if arrival.arrived else replace(arrival, advice=advice)


def flag_indefinite_information(arrival: Arrival) -> Arrival:
    explanation = "The information matrix is not positive definite, so the estimate is not a maximum of the likelihood."
    advice = "The rows may not identify this many parameters."
    return override_verdict(arrival, Verdict.STILL_MOVING, explanation, advice)


def flag_constant_gain(arrival: Arrival) -> Arrival:
    explanation = "The gain does not decay, so the estimate tracks a moving target and keeps fluctuating."
    return override_verdict(arrival, Verdict.NOISE_FLOOR, explanation, "For a constant target, use a decaying gain.")


def flag_non_random_order(arrival: Arrival, evidence: str) -> Arrival:
    advice = "Shuffle the rows or pass them all to fit; if the source itself changes, track it with a constant gain."
    return override_verdict(arrival, Verdict.STILL_MOVING, format_order_warning(evidence), advice)


def format_order_warning(evidence: str) -> str:
    return f"The stream is far from random order: {evidence}."
