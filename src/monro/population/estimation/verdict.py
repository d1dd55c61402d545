"""The explanation of a fit's verdict."""

from __future__ import annotations

import math

import numpy as np

from monro.approximation import Arrival, Verdict
from monro.optimisation.diagnostics import MAX_PRINTED_VALUE, ConvergenceDiagnostics
from monro.optimisation.driver import Trace

_MAX_LISTED_PARAMETERS = 6


def explain_verdict(diagnostics: ConvergenceDiagnostics, arrival: Arrival, trace: Trace, is_frozen: bool) -> str:
    """Return the sentences under the verdict. `is_frozen` says that the check was not allowed to move the estimate."""
    if arrival.arrived:
        bound = max(math.ceil(100 * arrival.bound), 1) / 100
        return f"Every estimate is within {bound} standard errors of the maximum."
    names = diagnostics.constraints.coordinates.names
    distances, margins = np.abs(diagnostics.step) / diagnostics.scale, 2 * diagnostics.step_error / diagnostics.scale
    items = [
        f"{names[index]} {_format_distance(distances[index], margins[index])}"
        for index in np.argsort(-distances - margins)
        if distances[index] + margins[index] >= arrival.tolerance
    ]
    sentences = []
    if items:
        omitted = f" and {len(items) - _MAX_LISTED_PARAMETERS} more" if len(items) > _MAX_LISTED_PARAMETERS else ""
        sentences.append(f"Standard errors from the maximum: {', '.join(items[:_MAX_LISTED_PARAMETERS])}{omitted}.")
    if reason := diagnostics.failure_reason:
        sentences.append(f"{reason[0].upper()}{reason[1:]}.")
    sentences += [_choose_advice(arrival, trace, is_frozen), "Do not rely on these estimates or their standard errors."]
    return " ".join(sentences)


def _format_distance(distance: float, margin: float) -> str:
    error = f" (±{float(f'{margin:.1g}'):g})" if margin else ""
    return f"{distance:.2g}{error}" if distance < MAX_PRINTED_VALUE else "unknown"


def _choose_advice(arrival: Arrival, trace: Trace, is_frozen: bool) -> str:
    if arrival.verdict is Verdict.STALLED:
        return f"The gains decayed too fast. {arrival.advice}"
    if arrival.verdict is Verdict.NOISE_FLOOR:
        return "The gain does not shrink, so noise keeps the estimate away. Let it decay, as n^-0.7 does."
    if trace.remaining_iterations <= 0 and len(trace.entries) > 1:
        return "All the iterations were used: raise the limit, or start from these estimates."
    if is_frozen:
        return "Fit from these values to reach it."
    return "Start again from these estimates or other values, or fix the parameters that are worst determined."
