"""Text formatting of allocation results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from monro.formatting import format_aligned_rows


class TextResult:
    """A result that a notebook displays as its `str`."""

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        return {"text/plain": str(self)}


def format_decimals(values: ArrayLike | None, decimal_count: int, mc_errors: ArrayLike = 0.0) -> str:
    """Format one or more numbers, followed by the largest of `mc_errors` unless it is 0. None and NaN give a dash."""
    if values is None:
        return "-"
    text = ", ".join(
        "-" if np.isnan(value) else f"{round(value, decimal_count) + 0.0:.{decimal_count}f}"
        for value in np.ravel(values)
    )
    max_error = float(np.nan_to_num(mc_errors).max())
    return text + (f" +- {max(max_error, 10.0**-decimal_count):.{decimal_count}f}" if max_error else "")


def format_text_table(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(format_aligned_rows(rows))


def format_warnings(warnings: Iterable[str]) -> list[str]:
    return [f"Warning: {warning}" for warning in warnings]
