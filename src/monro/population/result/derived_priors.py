"""Priors that summarise a fit, for the fit of a later study."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from monro.errors import InputError
from monro.models import Model, ParameterId
from monro.models.priors import InverseWishartPrior, NormalPrior, Prior

if TYPE_CHECKING:
    from monro.population.result.fit_data import FitData


def derive_priors(fit: FitData, names: Sequence[str] | None) -> list[Prior]:
    """See `Fit.build_priors`."""
    model, index = fit.model, fit.model.parameter_index
    if not fit.arrived:
        raise InputError(f"Priors are built from a maximum, but the verdict on this fit is {fit.verdict!r}. Resume it.")
    names = fit.free if names is None else [names] if isinstance(names, str) else names
    labels = list(dict.fromkeys(index.get_source(model.resolve_name(name)) for name in names))
    if undetermined := [label for label in labels if not fit.estimates[label].se > 0]:
        raise InputError(
            f"The fit has no standard error for {', '.join(undetermined)}, so it gives no prior for that. "
            "List the parameters that are to have one, as in fit.build_priors(['cl', 'sd(cl)'])."
        )
    covariance, positions = fit.covariance, {label: position for position, label in enumerate(fit.free)}
    priors: list[Prior] = []
    for sd_labels, correlations in _iterate_wishart_blocks(model, labels):
        # With df vectors, a log variance has the variance 2 / df.
        df = 2 / max(float(covariance[positions[label], positions[label]]) for label in sd_labels)
        matrix = np.eye(len(sd_labels))
        for (i, j), label in correlations.items():
            matrix[i, j] = matrix[j, i] = fit.values[label]
        priors.append(InverseWishartPrior({x: fit.values[x] for x in sd_labels}, df=df, correlation=matrix))
        labels = [label for label in labels if label not in (*sd_labels, *correlations.values())]
    if not labels:
        return priors
    selected = covariance[np.ix_(*[[positions[label] for label in labels]] * 2)]
    sds = np.sqrt(selected.diagonal())
    transforms = [index.get_transform(label) for label in labels]
    normal = NormalPrior(
        # The position of an SD is twice its logarithm.
        {x: (fit.values[x], sd / (2 if index.ids[x].kind == "sd" else 1)) for x, sd in zip(labels, sds, strict=True)},
        correlation=selected / np.outer(sds, sds),
        bounds={p.name: (p.low, p.high) for p in transforms if math.isfinite(p.low) or math.isfinite(p.high)},
    )
    return [normal, *priors]


def _iterate_wishart_blocks(
    model: Model, labels: Sequence[str]
) -> Iterator[tuple[list[str], dict[tuple[int, int], str]]]:
    """Yield the SDs among `labels` of each matrix whose entries are all estimated, and its correlations by position."""
    index, single_labels = model.parameter_index, [x for x in labels if ParameterId.parse_label(x).kind == "sd"]
    for block in model.blocks:
        sources = [index.get_source(label) for label in (*block.sd_labels, *block.labels)]
        single_labels = [label for label in single_labels if label not in sources]
        sd_labels = [label for label in block.sd_labels if label in labels]
        is_unconstrained = sources == [*block.sd_labels, *block.labels] and index.fixed.isdisjoint(sources)
        if is_unconstrained and sd_labels:
            pairs = [(block.sd_labels[i], block.sd_labels[j]) for i, j in block.pairs]
            correlations = {
                (sd_labels.index(first), sd_labels.index(second)): label
                for (first, second), label in zip(pairs, block.labels, strict=True)
                if first in sd_labels and second in sd_labels
            }
            yield sd_labels, correlations
    yield from (([label], {}) for label in single_labels)
