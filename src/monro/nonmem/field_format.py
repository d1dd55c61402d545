"""The FORMAT option of $TABLE and $ESTIMATION: a separator, then a Fortran edit descriptor."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from monro.data.columns import FloatArray
from monro.formatting import format_quoted
from monro.frontends.nonmem.records import Line

_PATTERN = re.compile(r"([S,TCQ]?)(?:(?:1P,?)?(?:ES?|([FG]))(\d\d?)\.(\d\d?)(?:E\d)?(?::\d+)?)?", re.IGNORECASE)
_SEPARATORS = {"S": " ", ",": ",", "T": "\t", "C": ",", "Q": ","}


@dataclass(frozen=True)
class FieldFormat:
    """`width` is 0 if the fields are not padded. A number that is wider than its field is written in full."""

    separator: str
    width: int
    conversion: str  # For the % operator, such as ".4E".

    @property
    def number(self) -> str:
        return f"%{self.width or ''}{self.conversion}"

    def join_fields(self, fields: Sequence[str]) -> str:
        return " " * bool(self.width) + self.separator.join(fields) + "\n"

    def format_labels(self, labels: Sequence[str]) -> str:
        return self.join_fields([*(label.ljust(self.width) for label in labels[:-1]), *labels[-1:]])

    def format_rows(self, rows: FloatArray, specifiers: Sequence[str]) -> str:
        """`specifiers` has the % specifier of each column."""
        # Adding 0 removes the sign of a zero. R and pandas both read NaN and Inf.
        text = (self.join_fields(specifiers) * len(rows)) % tuple((rows + 0.0).ravel().tolist())
        return text.replace("NAN", "NaN").replace("nan", "NaN").replace("INF", "Inf")


def parse_field_format(text: str | None, default: str, line: Line) -> FieldFormat:
    if not (match := _PATTERN.fullmatch(text or default)):
        raise line.build_error(
            f"FORMAT={format_quoted(text or '')} is not supported. Give a separator (s, t, c or a comma) and a "
            f"descriptor of type 1PE, 1PG or F, as in FORMAT={default}."
        )
    if not match[3]:
        return parse_field_format(match[1] + default[1:], default, line)
    separator, kind = match[1].upper() or "S", (match[2] or "E").upper()
    return FieldFormat(_SEPARATORS[separator], int(match[3]) * (separator not in "CQ"), f".{int(match[4])}{kind}")
