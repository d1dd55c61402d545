"""Fixing of parameters, also at correlations that the others' starting values do not allow."""

from __future__ import annotations

from collections.abc import Mapping

from monro.errors import ModelError
from monro.models import Model, ParameterId


def fix_parameters(model: Model, values: Mapping[str, float]) -> Model:
    """Return `model` with each label in `values` fixed. Any one correlation of a block may be among them."""
    for label, value in values.items():
        if ParameterId.parse_label(label).kind == "correlation":
            model = _fix_correlation(model, model.resolve_name(label), value)
        else:
            model = model.fixing({label: value})
    return model


def _fix_correlation(model: Model, label: str, value: float) -> Model:
    try:
        return model.fixing({label: value})
    except ModelError:  # With the other correlations at their starting values, the matrix is not positive definite.
        block = next(block for block in model.blocks if label in block.labels)
        return model.starting_at({other: 0 for other in block.labels if other not in block.fixed}).fixing(
            {label: value}
        )
