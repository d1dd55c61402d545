"""What a reader must know about the classes of a fitted mixture."""

from __future__ import annotations

import math

from monro.formatting import format_count
from monro.population.result.fit_data import FitData


def format_class_notes(fit: FitData) -> list[str]:
    """Return a sentence with the sizes of the classes; without a mixture or its posteriors, none."""
    mixture, probabilities = fit.model.mixture, fit.effects.class_probabilities
    if mixture is None or probabilities is None or math.isnan(probabilities.sum()):
        return []
    probabilities = probabilities[fit.observed_subjects]
    classes, items = probabilities.argmax(axis=1), []
    for index, name in enumerate(mixture.names):
        members = probabilities[classes == index, index]
        certainty = f" (mean probability {members.mean():.2f})" if len(members) else ""
        items.append(f"{name} for {format_count(len(members), 'subject')}{certainty}")
    return [f"The most probable class is {', '.join(items)}."]
