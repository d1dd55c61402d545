"""The options of a record: their tokens, their abbreviated names and their values."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from monro.formatting import format_quoted
from monro.frontends.nonmem.records import Line, Record
from monro.keywords import format_suggestion

_MIN_ABBREVIATION_LENGTH = 3
NUMBER_PATTERN = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[ED][+-]?\d+)?"
_QUOTED = r"""'[^'\n]*'|"[^"\n]*\""""
_GROUP = r"\((?:[^()]|\([^()]*\))*+\)"
# The values of FORMAT and DELIM may contain commas, and that of IGNORE may be one.
_TOKEN = re.compile(
    rf"(?P<name>(?:[LR]|ID)?FORMAT|DELIM|GRD|MUM)\s*=\s*(?P<value>{_QUOTED}|\S+)|{_QUOTED}|{_GROUP}|=|[^\s,=()]+|[()]",
    re.IGNORECASE,
)


class Token(NamedTuple):
    text: str
    line: Line


@dataclass(frozen=True)
class Option:
    """`spelling` or `spelling=value`. A value keeps its parentheses, and loses its quotes."""

    name: str  # The full name, or "" if `spelling` is not an option of the record.
    spelling: str
    value: str | None
    line: Line

    def __str__(self) -> str:
        return self.spelling + ("" if self.value is None else f"={self.value}")

    def parse_integer(self, low: float = 0, high: float = math.inf) -> int:
        number = parse_number((self.value or "").strip("() \n"))
        if number is None or not (number.is_integer() and low <= number <= high):
            bounds = f"from {low:g}" + (f" to {high:g}" if high < math.inf else "")
            raise self.line.build_error(f"{format_quoted(str(self))} needs an integer {bounds}.")
        return int(number)


class OptionNames:
    """The options of a record. In `flags` and `valued`, `A|B` makes B a synonym of A; an earlier name has priority."""

    def __init__(self, flags: str = "", valued: str = "") -> None:
        self._names = {x: item.split("|")[0] for item in f"{flags} {valued}".split() for x in item.split("|")}
        self.valued = {item.split("|")[0] for item in valued.split()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def find_name(self, spelling: str, *, has_value: bool = False) -> str:
        """Return the option that `spelling` abbreviates, or "". With `has_value`, one with a value is preferred."""
        if (key := spelling.upper()) in self._names:
            return self._names[key]
        matches = [
            name for x, name in self._names.items() if len(key) >= _MIN_ABBREVIATION_LENGTH and x.startswith(key)
        ]
        return min(matches, key=lambda name: (name in self.valued) != has_value, default="")


def parse_number(text: str) -> float | None:
    """Return the value of a finite Fortran constant, or None."""
    if not re.fullmatch(NUMBER_PATTERN, text, re.IGNORECASE | re.ASCII):
        return None
    return number if math.isfinite(number := float(text.upper().replace("D", "E"))) else None


def remove_quotes(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def split_tokens(records: Iterable[Record], pattern: re.Pattern[str] = _TOKEN) -> list[Token]:
    """Return the matches of `pattern` in `records`, which may span lines."""
    tokens = []
    for record in records:
        text = "\n".join(line.text.removesuffix("&") for line in record.lines)
        position = line_index = 0
        for match in pattern.finditer(text):
            line_index, position = line_index + text.count("\n", position, match.start()), match.start()
            parts = (match["name"], "=", match["value"]) if match.lastgroup == "value" else (match[0],)
            tokens += [Token(part, record.lines[line_index]) for part in parts]
    return tokens


def group_options(tokens: Sequence[Token], names: OptionNames) -> Iterator[Option]:
    """Yield the options in `tokens`. The equals sign is optional after a name that takes a value."""
    remaining = list(reversed(tokens))
    while remaining:
        text, line = remaining.pop()
        if text in ("(", ")", "="):
            raise line.build_error(f"{format_quoted(text)} is unexpected here. Check the parentheses and the options.")
        next_text = remaining[-1].text if remaining else ""
        name, value = names.find_name(text, has_value=next_text == "="), None
        if next_text == "=":
            remaining.pop()
            if not remaining:
                raise line.build_error(f"{format_quoted(text + '=')} has no value. Give it one.")
        if next_text == "=" or (name in names.valued and remaining):
            value = remove_quotes(remaining.pop().text)
        yield Option(name, text, value, line)


def parse_options(records: Sequence[Record], names: OptionNames) -> list[Option]:
    """Return the options of `records`. Raises `ModelError` for one that is not in `names`."""
    options = list(group_options(split_tokens(records), names))
    for option in options:
        validate_option(option, records[0].name, names)
    return options


def validate_option(option: Option, record_name: str, names: OptionNames) -> None:
    if not option.name:
        remedy = format_suggestion(option.spelling, names) or " Remove it, or start a comment with a semicolon."
        raise option.line.build_error(f"${record_name} has no option {format_quoted(option.spelling)}.{remedy}")
    if option.name in names.valued and option.value is None:
        raise option.line.build_error(f"{option.name} has no value. Write {option.name}=VALUE.")


def reject_options(options: Iterable[Option], remedies: Mapping[str, str]) -> None:
    """Raise `ModelError` for an option in `remedies`, unless its value is 0."""
    for option in options:
        if option.name in remedies and option.value != "0":
            raise option.line.build_error(f"{format_quoted(str(option))} is not supported. {remedies[option.name]}")


def expand_number_list(text: str, last: int, line: Line) -> list[int]:
    """Return the integers of a list such as `1,4`, `1:LAST` or `4 TO 10 BY 3`, none of which exceeds `last`."""
    numbers: list[int] = []
    pattern = r"(\d{1,6})(?:\s*(?::|TO)\s*(\d{1,6})(?:\s*BY\s*(-?[1-9]\d{0,5}))?)?"
    for item in filter(None, map(str.strip, text.upper().replace("LAST", str(last)).split(","))):
        match = re.fullmatch(pattern, item)
        if not match or max(int(match[1]), int(match[2] or 0), len(numbers)) > last:
            raise line.build_error(f"{format_quoted(item)} must be a number up to {last}, or a range such as 1:4.")
        first, stop, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if step < 0:
            first, stop = max(first, stop), min(first, stop)
        numbers += range(first, stop + 1, abs(step)) if first <= stop else range(first, stop - 1, -abs(step))
    return numbers
