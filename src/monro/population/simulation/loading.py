"""Load an argument that is either a model or a fit, and apply what a fit knows of its data to a design."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

from monro.data import Dataset
from monro.data.headings import normalise_heading
from monro.frontends import is_control_stream, load_model, load_model_and_data
from monro.models import Model
from monro.population.result.fit import Fit
from monro.population.result.saving import load
from monro.population.simulation.regimen_plan import get_covariate_table

ModelOrFit: TypeAlias = Model | Fit | str | os.PathLike[str]

_MODEL_PATH = re.compile(r"\.py(:\w+)?$", re.IGNORECASE)
# An SD of 0 becomes this multiple of its previous value. Removing the effect would change the other effects' draws.
_ZERO_SD_FACTOR = 1e-12


def load_model_and_fit(source: ModelOrFit, at: Mapping[str, float] | None = None) -> tuple[Model, Fit | None]:
    """Return the model with the values in `at` applied, and the fit if `source` is one.

    A path is a model if it ends in `.py`, `.py:NAME` or the suffix of a control stream, and otherwise a saved fit.
    """
    is_model_path = is_control_stream(source) or _MODEL_PATH.search(str(source))
    if isinstance(source, Fit) or (isinstance(source, str | os.PathLike) and not is_model_path):
        fit = load(source)
        return _set_values(fit.fitted_model, at or {}), fit
    return _set_values(load_model(source), at or {}), None


def describe_verdict(fit: Fit) -> str:
    """Return the warning for a result that is computed from a fit which has not arrived."""
    return f"The fit's verdict is {fit.verdict!r}. Do not rely on its estimates."


def load_own_data(source: ModelOrFit, fit: Fit | None) -> Dataset | None:
    """Return the data of a fit or of a control stream. Any other model has none."""
    if not isinstance(source, Fit) and is_control_stream(source):
        return load_model_and_data(source, None, None, {})[1]
    return fit.data if fit else None


def inherit_dose_items(design: Dataset, fit: Fit | None) -> Dataset:
    """Return `design` with the dose items of the fit's data, which the few doses of one patient may not reveal."""
    fit_keys = set(map(normalise_heading, fit.data.dose_item_headings if fit else ()))
    headings = [heading for heading in get_covariate_table(design).columns if normalise_heading(heading) in fit_keys]
    if not headings or set(headings) <= set(design.dose_item_headings):
        return design
    return replace(design, dose_item_headings=(*design.dose_item_headings, *headings))


def _set_values(model: Model, values: Mapping[str, float]) -> Model:
    zero_sds = {name: _ZERO_SD_FACTOR * model.starts[model.resolve_name(name)] for name in model.find_zero_sds(values)}
    return model.starting_at({**values, **zero_sds})
