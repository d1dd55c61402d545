"""Rejection of a regimen's unknown covariates. `regimen` takes any keyword for one, so only a model can tell."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from monro.data import Dataset, LloqSpec
from monro.data.headings import normalise_heading
from monro.errors import InputError
from monro.keywords import KeywordError, find_nearest_name, format_suggestion
from monro.models import Model

# Above this similarity to a keyword, a name is a misspelling of it.
_MIN_KEYWORD_SIMILARITY = 0.8
# A shorter keyword resembles ordinary covariates: FAT and at, SPEED and seed.
_MIN_DISTINCTIVE_LENGTH = 5


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Regimen(Dataset):
    """A design from `regimen`, with the origin of its covariates."""

    keywords: tuple[str, ...]  # Those of `regimen`.
    unknown_names: tuple[str, ...]  # The covariates given as keywords, except `per` and the columns of `like`.
    copied_names: tuple[str, ...]  # The covariates that `like` supplies.


def reject_misspelt_keywords(names: Iterable[str], keywords: Collection[str]) -> None:
    """Raise for a covariate name that resembles one of `keywords`, unless it is in upper case."""
    for name in names:
        if not name.isupper() and (keyword := find_nearest_name(name, keywords, _MIN_KEYWORD_SIMILARITY)):
            raise KeywordError(
                f"regimen() has no keyword {name!r}. Did you mean {keyword!r}? For a covariate, write {name.upper()}."
            )


def validate_regimen_covariates(design: Dataset, model: Model, lloq: LloqSpec = None) -> None:
    """Raise `InputError` for a covariate of a regimen that `model` does not use, unless it can only be a label.

    A label is in upper case, and resembles neither a keyword nor a covariate that the model still needs. Where the
    model takes a covariate from `like`, a number could be meant to replace it, so a label must be text.
    """
    if not isinstance(design, Regimen) or design.observed.any():
        return
    model_names = [column.name for column in model.columns]
    model_names += [column for parameter in model.parameters for column in parameter.occasion_columns]
    model_names += model.parameter_index.group_columns
    limits = lloq.values() if isinstance(lloq, Mapping) else [lloq]
    used_keys = set(map(normalise_heading, [*model_names, *(x for x in limits if isinstance(x, str))]))
    copied_keys = set(map(normalise_heading, design.copied_names))
    given_keys = set(map(normalise_heading, design.covariate_headings)) - copied_keys
    needed_names = [name for name in model_names if normalise_heading(name) not in given_keys]
    long_keywords = [keyword for keyword in design.keywords if len(keyword) >= _MIN_DISTINCTIVE_LENGTH]
    for name in design.unknown_names:
        if normalise_heading(name) in used_keys:
            continue
        is_text = design.columns[name].is_text().any()
        keyword = None if name == "DOSE" else find_nearest_name(name, long_keywords, _MIN_KEYWORD_SIMILARITY)
        could_replace_copy = not is_text and not copied_keys.isdisjoint(map(normalise_heading, needed_names))
        if name.isupper() and not (keyword or could_replace_copy or find_nearest_name(name, needed_names)):
            continue
        suggestion = format_suggestion(name, needed_names) or format_suggestion(name, design.keywords)
        raise InputError(
            f"The regimen has {name}=, which is neither a keyword of regimen() nor a covariate of the model "
            f"{model.name}.{suggestion} The model's covariates are: {', '.join(model_names) or 'none'}. For a label of "
            "the subjects, use a distinct name in upper case and text values, as in ARM='low'."
        )
