"""Structured identifiers of estimates and random effects. No other module parses or formats their labels."""

from __future__ import annotations

import re
from typing import Literal

from monro.frozen import frozen_dataclass

# In a level such as "STUDY/SITE", whose groups are the combinations of several columns.
LEVEL_SEPARATOR = "/"
_SD_LABEL = re.compile(r"sd\(([^|]*)(?:\|(.*))?\)", re.DOTALL)
_CORRELATION_LABEL = re.compile(r"corr\(([^|]*)(?:\|(.*))?\)", re.DOTALL)
_OCCASION_EFFECT_LABEL = re.compile(r"([^|]*)\|(.*)\[(\d+)\]", re.DOTALL)


@frozen_dataclass
class ParameterId:
    """Identifies one population parameter: `cl`, `sd(cl)`, `sd(cl|OCC)`, `corr(cl,v)` or `corr(cl,v|OCC)`.

    Attributes
    ----------
    kind
        A typical value, the SD of a random effect, or the correlation of two random effects.
    names
        The model parameters concerned: two for a correlation, otherwise one.
    level
        The column of an SD or a correlation between occasions, or of an SD between groups, otherwise None.
    """

    kind: Literal["typical", "sd", "correlation"]
    names: tuple[str, ...]
    level: str | None = None

    @classmethod
    def parse_label(cls, label: str) -> ParameterId:
        """Return the identifier whose `label` is this text. Text of no other form names a typical value."""
        if match := _SD_LABEL.fullmatch(label):
            return cls("sd", (match[1],), match[2])
        if match := _CORRELATION_LABEL.fullmatch(label):
            return cls("correlation", tuple(match[1].split(",")), match[2])
        return cls("typical", (label,))

    @property
    def label(self) -> str:
        """The name in results, options and stored files."""
        names = ",".join(self.names)
        if self.kind == "typical":
            return names
        function = "sd" if self.kind == "sd" else "corr"
        return f"{function}({names})" if self.level is None else f"{function}({names}|{self.level})"

    def sort_names(self) -> ParameterId:
        """Return the identifier with sorted `names`, so that `corr(v,cl)` and `corr(cl,v)` compare equal."""
        return ParameterId(self.kind, tuple(sorted(self.names)), self.level)


@frozen_dataclass
class EffectId:
    """Identifies one random effect of a subject: `cl`, or `cl|OCC[1]` for one occasion.

    Attributes
    ----------
    name
        The model parameter.
    level
        The occasion column, or None for the between-subject effect.
    occasion
        The occasion's number within the subject, from 1, or None for the between-subject effect.
    """

    name: str
    level: str | None = None
    occasion: int | None = None

    @classmethod
    def parse_label(cls, label: str) -> EffectId:
        """Return the identifier whose `label` is this text."""
        match = _OCCASION_EFFECT_LABEL.fullmatch(label)
        return cls(match[1], match[2], int(match[3])) if match else cls(label)

    @property
    def label(self) -> str:
        """The name in results and stored files."""
        return self.name if self.level is None else f"{self.name}|{self.level}[{self.occasion}]"

    @property
    def sd_id(self) -> ParameterId:
        """The SD of this effect, which all occasions of one level share."""
        return ParameterId("sd", (self.name,), self.level)


def format_sd_label(name: str, level: str | None = None) -> str:
    """Return `sd(name)`, or `sd(name|level)` for an occasion column."""
    return ParameterId("sd", (name,), level).label


def split_labels(text: str) -> list[str]:
    """Return the labels in a comma-separated list. The comma inside `corr(cl,v)` is not a separator."""
    return [label.strip() for label in re.split(r",(?![^(]*\))", text) if label.strip()]
