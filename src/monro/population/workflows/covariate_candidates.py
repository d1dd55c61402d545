"""Covariate effects, and their construction from specifications such as "WT:power"."""

from __future__ import annotations

import keyword
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from monro.compiler import Expr, log, make_symbol
from monro.data import Dataset
from monro.data.headings import RESERVED_COLUMNS, find_heading, normalise_heading
from monro.data.missing_codes import find_missing_codes
from monro.errors import DataError, InputError, ModelError
from monro.formatting import escape_unprintable, format_number
from monro.frontends.source import collect_source_names
from monro.keywords import format_suggestion
from monro.models import Model
from monro.models.columns import CategoricalCovariate, Column
from monro.models.parameters import Parameter
from monro.population.problem.data_checks import reject_missing_codes

POWER, LINEAR, CATEGORICAL = FORMS = ("power", "linear", "categorical")
MAX_LEVEL_COUNT = 20
# Up to this many consecutive integers may be category codes or quantities, so the user must choose the form.
_MAX_AMBIGUOUS_VALUE_COUNT = 6
# Signs are spelled out in coefficient names, so that -1 and 1, or <65 and >65, differ. A hyphen in a word is no sign.
_SIGN_WORDS = {r"(?<!\w)-|-(?!\w)": "minus", r"\+": "plus", "<=|≤": "to", ">=|≥": "from", "<": "below", ">": "above"}

# Parameter name -> one or more covariates, each "COLUMN" or "COLUMN:FORM".
CovariateSpec: TypeAlias = Mapping[str, str | Sequence[str]]


@dataclass(frozen=True)
class CovariateEffect:
    """A shift of `parameter` on its normal scale.

    By `form`, the shift is `beta * log(x / centre)`, `beta * (x - centre)`, or one coefficient per non-reference level.
    """

    parameter: str
    column: Column
    form: str
    centre: float
    coefficients: tuple[str, ...]

    @property
    def label(self) -> str:
        """The name in task keys, which are part of the file format."""
        return f"{self.column.name} on {self.parameter}"

    def build_shift(self) -> Expr:
        coefficients, covariate = [make_symbol(name) for name in self.coefficients], self.column.symbol
        if self.form == CATEGORICAL:
            return CategoricalCovariate(self.column).effect(*coefficients)
        return coefficients[0] * (log(covariate / self.centre) if self.form == POWER else covariate - self.centre)

    def compute_regressors(self, data: Dataset) -> NDArray[np.float64]:
        """Return the design matrix of the shift, of shape (records, coefficients)."""
        values = self.column.read_values(data)[:, None]
        if self.form == CATEGORICAL:
            return np.asarray(values == np.arange(1, len(self.column.levels)), float)
        return np.log(values / self.centre) if self.form == POWER else values - self.centre

    def format_shift(self) -> str:
        """Return the shift as Python source. This text is also hashed into the job key of a covariate search."""
        name = self.column.name
        if self.form == CATEGORICAL:
            return f"{name}.effect({', '.join(self.coefficients)})"
        if self.form == POWER:
            return f"{self.coefficients[0]} * mo.log({self._format_ratio()})"
        operator = "+" if self.centre < 0 else "-"
        centred = f"({name} {operator} {format_number(abs(self.centre))})" if self.centre else name
        return f"{self.coefficients[0]} * {centred}"

    def format_factor(self) -> str:
        """Return the exponential of the shift as Python source."""
        if self.form == POWER:
            return f"({self._format_ratio()}) ** {self.coefficients[0]}"
        return f"mo.exp({self.format_shift()})"

    def _format_ratio(self) -> str:
        return f"{self.column.name} / {format_number(self.centre)}"


def build_candidate_effects(model: Model, data: Dataset, specification: CovariateSpec) -> list[CovariateEffect]:
    """Return the distinct effects in `specification`, validated against `model` and `data`."""
    parameters = {parameter.name: parameter for parameter in model.parameters}
    used_names = {*parameters, *(column.name for column in model.columns), *collect_source_names(model.source), "mo"}
    columns = {_resolve_heading(data, column.name): column for column in model.columns}
    effects: dict[tuple[str, str], CovariateEffect] = {}
    for name, covariates in specification.items():
        if name not in parameters:
            problem = f"The model {model.name} has no parameter {name!r}. It has {', '.join(parameters)}."
            raise ModelError(problem + format_suggestion(str(name), parameters))
        parameter = parameters[name]
        if parameter.start in (parameter.low, parameter.high):
            raise ModelError(f"{name} is fixed at a bound, where a covariate cannot shift it.")
        for covariate in [covariates] if isinstance(covariates, str) else covariates:
            covariate_name, requested_form = _parse_covariate(covariate, data)
            heading = _resolve_heading(data, covariate_name)
            if heading not in columns:
                _reject_reserved_column(data, heading)
                argument_name = _choose_argument_name(data, heading, used_names)
                columns[heading] = Column(argument_name, _choose_levels(data, heading, requested_form))
                used_names.add(argument_name)
            column = columns[heading]
            form, centre = _choose_form_and_centre(data, column, requested_form, parameter)
            if (name, heading) not in effects:
                coefficients = _allocate_coefficient_names(name, column, used_names)
                effects[name, heading] = CovariateEffect(name, column, form, centre, coefficients)
            elif effects[name, heading].form != form:
                raise InputError(f"{escape_unprintable(heading)} is specified in two forms for {name}. Use only one.")
    if not effects:
        raise InputError("Specify at least one parameter and one covariate.")
    return list(effects.values())


def _parse_covariate(text: str, data: Dataset) -> tuple[str, str]:
    """Split "COLUMN:FORM" into its parts. The form is "" if `text` has none, or is itself a heading."""
    name, colon, form = text.rpartition(":")
    if not colon or text in data.columns:
        return text.strip(), ""
    form = form.strip().lower()
    if form not in FORMS:
        raise InputError(f"{text!r} names no known form. After the colon, write one of {', '.join(FORMS)}.")
    return name.strip(), form


def _resolve_heading(data: Dataset, name: str) -> str:
    if name.upper() not in data.roles and normalise_heading(name) not in map(normalise_heading, data.columns):
        covariates = ", ".join(data.covariate_headings) or "none"
        problem = f"{data.source}: there is no column {name!r}. The covariates are: {covariates}."
        raise DataError(escape_unprintable(problem + format_suggestion(name, data.covariate_headings)))
    return data.roles.get(name.upper()) or find_heading(name, data.columns, data.source)


def _reject_reserved_column(data: Dataset, heading: str) -> None:
    for role, role_heading in data.roles.items():
        if role_heading == heading and role in RESERVED_COLUMNS:
            raise DataError(
                f"Column {escape_unprintable(heading)} is the {RESERVED_COLUMNS[role][0]} ({role}), not a covariate. "
                "To use it as one, copy it to a column with another name."
            )


def _replace_invalid_characters(text: str) -> str:
    """Return `text` with only identifier characters, in the NFKC form to which Python's parser converts names."""
    characters = unicodedata.normalize("NFKC", text)
    replaced = "".join(character if f"_{character}".isidentifier() else "_" for character in characters)
    return re.sub("_+", "_", replaced).strip("_")


def _format_level_suffix(level: str) -> str:
    for pattern, word in _SIGN_WORDS.items():
        level = re.sub(pattern, f" {word} ", level)
    return f"_{_replace_invalid_characters(level)}"


def _make_unique_name(name: str, used_names: set[str]) -> str:
    while name in used_names or keyword.iskeyword(name):
        name += "_"
    return name


def _allocate_coefficient_names(parameter_name: str, column: Column, used_names: set[str]) -> tuple[str, ...]:
    """Return one new name per coefficient, and add them to `used_names`."""
    stem, names = f"beta_{parameter_name}_{column.name.rstrip('_')}", []
    for suffix in [_format_level_suffix(level) for level in column.levels[1:]] or [""]:
        names.append(_make_unique_name(stem + suffix, used_names))
        used_names.add(names[-1])
    return tuple(names)


def _choose_argument_name(data: Dataset, heading: str, used_names: set[str]) -> str:
    """Return a new model argument name that resolves to `heading` and no other: "Weight (kg)" becomes Weight."""
    heading_without_unit = _replace_invalid_characters(re.sub(r"[(\[].*", "", heading))
    for spelling in (heading, heading_without_unit, normalise_heading(heading)):
        name = _make_unique_name(unicodedata.normalize("NFKC", spelling), used_names)
        matches = [other for other in data.columns if normalise_heading(other) == normalise_heading(name)]
        if name.isidentifier() and (name == heading or matches == [heading]) and name.upper() not in ("TIME", "DV"):
            return name
    raise DataError(f"Column {heading!r} cannot be an argument of a model. Rename it with letters and digits only.")


def _count_level_observations(data: Dataset, heading: str) -> Counter[str]:
    """Return the number of observations of each level that occurs. Levels that differ only in case are merged."""
    labels = data.labels(heading)
    code_counts = np.bincount(labels.codes[data.observed], minlength=len(labels.levels))
    first_spellings: dict[str, str] = {}
    level_counts: Counter[str] = Counter()
    for code in np.flatnonzero(np.bincount(labels.codes)):
        level = labels.levels[code]
        level_counts[first_spellings.setdefault(level.casefold(), level)] += int(code_counts[code])
    return level_counts


def _choose_levels(data: Dataset, heading: str, requested_form: str) -> tuple[str, ...]:
    """Return a categorical covariate's levels with the reference first, or () for a continuous covariate."""
    level_counts = _count_level_observations(data, heading)
    levels, name = list(level_counts), escape_unprintable(heading)
    is_text = bool(np.isnan(data.columns[heading].numbers).all())
    if not requested_form and not is_text:
        values = np.unique(data.covariate(heading))
        if 2 < len(values) <= _MAX_AMBIGUOUS_VALUE_COUNT and (np.diff(values) == 1).all() and values[0] in (0, 1):
            raise DataError(
                f"Column {name} holds {', '.join(levels)}, which may be categories or quantities. Specify which: "
                f"{name}:categorical or {name}:linear."
            )
    is_categorical = requested_form == CATEGORICAL if requested_form else is_text or len(levels) == 2
    if not is_categorical:
        return ()
    if len(levels) > MAX_LEVEL_COUNT:
        raise DataError(
            f"Column {name} has {len(levels):,} levels, and a categorical covariate may have at most "
            f"{MAX_LEVEL_COUNT}. Merge some."
        )
    # The coefficient of a 0/1 flag is the effect of a 1, whichever level is more frequent.
    reference = "0" if levels == ["0", "1"] else max(levels, key=lambda level: level_counts[level])
    return (reference, *(level for level in levels if level != reference))


def _choose_form_and_centre(
    data: Dataset, column: Column, requested_form: str, parameter: Parameter
) -> tuple[str, float]:
    """Return the effect's form, and the median of the subjects' mean values to three significant digits."""
    values = column.read_values(data)
    observed_values = values[data.observed] if data.observed.any() else values
    if np.ptp(observed_values) == 0:
        constant = repr(column.levels[int(observed_values[0])]) if column.levels else format_number(observed_values[0])
        raise DataError(
            f"{escape_unprintable(data.source)}: column {column.name} is constant (always {constant}), so its effect "
            "cannot be estimated. Omit it."
        )
    if requested_form and (requested_form == CATEGORICAL) != bool(column.levels):
        kind = "categorical" if column.levels else "continuous"
        raise InputError(f"{column.name} is {kind} elsewhere in this model, so it cannot also be {requested_form}.")
    if column.levels:
        return CATEGORICAL, 0.0
    reject_missing_codes(data, column.name, values, find_missing_codes(values))
    if requested_form == POWER and values.min() <= 0:
        row = int(values.argmin())
        raise DataError(
            f"{data.where(row)}: column {column.name} holds {format_number(values[row])}, and a power needs values "
            f"above 0. Use {column.name}:linear."
        )
    subject_means = np.add.reduceat(values, data.starts[:-1]) / np.diff(data.starts)
    default_form = POWER if parameter.scale == "log" and values.min() > 0 else LINEAR
    return requested_form or default_form, float(f"{np.median(subject_means):.3g}")
