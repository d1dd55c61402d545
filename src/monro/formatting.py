"""Formatting of numbers, user-supplied text and tables for messages, terminals and notebooks."""

import math
from collections.abc import Container, Iterable, Sequence

MAX_LISTED_ITEMS = 8
_MAX_QUOTED_LENGTH = 60


def format_number(number: float) -> str:
    """Return the shortest text that parses back to `number`: 2.0 is "2"."""
    return repr(float(number) + 0.0).removesuffix(".0")


def format_significant(value: float, digits: int = 4) -> str:
    """Return `value` to `digits` significant digits, or "" for NaN. Large values below 1e7 get no exponent."""
    if math.isnan(value):
        return ""
    if 10 ** (digits - 1) <= abs(value) < 1e7:
        return f"{value:.0f}"
    return f"{value:#.{digits}g}".rstrip(".") if value else "0"


def escape_unprintable(text: str) -> str:
    """Return `text` with unprintable characters backslash-escaped, so that it contains no terminal control codes."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_quoted(text: str) -> str:
    """Return the repr of `text`, truncated with an ellipsis if it is long."""
    return repr(text if len(text) <= _MAX_QUOTED_LENGTH else text[: _MAX_QUOTED_LENGTH - 3] + "...")


def format_count(count: int, noun: str) -> str:
    """Return `count` and the singular or plural of `noun`: "1 row", "2,000 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_list(items: Sequence[object], count: int = 0) -> str:
    """Return the first `MAX_LISTED_ITEMS` items and the number omitted. `count` is the total if `items` is a prefix."""
    listed = ", ".join(escape_unprintable(str(item)) for item in items[:MAX_LISTED_ITEMS])
    omitted_count = (count or len(items)) - MAX_LISTED_ITEMS
    return f"{listed} and {omitted_count:,} more" if omitted_count > 0 else listed


def format_aligned_rows(rows: Iterable[Sequence[str]], right_aligned: Container[int] = ()) -> list[str]:
    """Return one line per row, padded into columns. `right_aligned` contains column indices."""
    columns = []
    for index, column in enumerate(zip(*(map(escape_unprintable, row) for row in rows), strict=True)):
        width = max(map(len, column))
        columns.append([cell.rjust(width) if index in right_aligned else cell.ljust(width) for cell in column])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def format_html_elements(tag: str, *texts: str) -> str:
    """Return one `tag` element per text, with the text escaped."""
    import html  # Its table of entities is slow to load.

    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)


def format_html_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return an HTML table with escaped cells."""
    body = "".join(f"<tr>{format_html_elements('td', *row)}</tr>" for row in rows)
    return f"<table><thead><tr>{format_html_elements('th', *header)}</tr></thead><tbody>{body}</tbody></table>"
