"""The classes of a fitted mixture, as table columns and as JSON data."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from monro.models import Model
from monro.population.result.parts import ClassRemoval, Effects
from monro.storage.schema import JsonObject

CLASS_HEADING = "MIXCLASS"


def build_class_name_column(model: Model, classes: NDArray[np.number] | None) -> dict[str, NDArray[np.generic]]:
    """Return the column of the names of `classes`, which are indices (-1 if unknown); without a mixture, no column."""
    if model.mixture is None or classes is None:
        return {}
    return {CLASS_HEADING: np.array([*model.mixture.names, None], object)[classes.astype(np.int64)]}


def build_class_columns(model: Model, probabilities: NDArray[np.float64] | None) -> dict[str, NDArray[np.generic]]:
    """Return the columns of `Fit.classes`, for `Effects.class_probabilities`."""
    if model.mixture is None or probabilities is None:
        return {}
    indices = np.where(np.isnan(probabilities[:, 0]), -1, probabilities.argmax(axis=1))
    columns = build_class_name_column(model, indices)
    return columns | {f"p({name})": x for name, x in zip(model.mixture.names, probabilities.T, strict=True)}


def summarise_classes(
    model: Model, effects: Effects, is_observed: NDArray[np.bool_], removals: Sequence[ClassRemoval]
) -> JsonObject:
    """Return the key `classes` of `Fit.summary`; without a mixture, no key."""
    if model.mixture is None or effects.class_probabilities is None:
        return {}
    sizes, increases = effects.class_probabilities[is_observed].sum(axis=0), {x.name: x.increase for x in removals}
    return {
        "classes": {
            name: {"subjects": size, "increase_if_removed": increases.get(name)}
            for name, size in zip(model.mixture.names, sizes.tolist(), strict=True)
        }
    }
