"""Variables that keep their value from row to row, and the rules that update them, as frozen data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

from monro.compiler import Expr, find_symbols
from monro.errors import ModelError
from monro.formatting import format_quoted
from monro.frozen import frozen_dataclass
from monro.models.columns import CENSORED, DV, LIMIT

RowSelection: TypeAlias = Literal["rows", "doses", "observations", "other"]
OBSERVATION_SYMBOLS = frozenset({DV, CENSORED, LIMIT})
# The types of row. An observation is OBSERVATION_ROW + its endpoint's index. An ADDITIONAL_DOSE (ADDL) has no row.
OTHER_ROW, DOSE_ROW, ADDITIONAL_DOSE, OBSERVATION_ROW = range(4)


@frozen_dataclass(eq=False)
class CarriedVariable:
    """A variable that is constant between rows. The fields after `symbol` are the arguments of `carried`."""

    symbol: Expr
    initial: Expr
    reset: bool = False


@frozen_dataclass(eq=False)
class Update:
    """After each selected row, `variable` becomes `formula`. `on` and `endpoint` are the arguments of `update`.

    If `on` is "event", it does so where the condition `event`, a result of `after`, begins to hold.
    """

    variable: Expr
    formula: Expr
    on: RowSelection | Literal["event"] = "rows"
    endpoint: str | None = None
    event: Expr | None = None

    @property
    def uses_observation(self) -> bool:
        return not OBSERVATION_SYMBOLS.isdisjoint(find_symbols([self.formula]))

    def list_row_types(self, labels: Sequence[str | None]) -> Sequence[int]:
        """Return the types of the selected rows, in a model whose endpoints have these `labels`."""
        if self.endpoint is not None:
            if self.endpoint not in labels:
                names = ", ".join(format_quoted(label) for label in labels if label is not None)
                remedy = f"It has {names}." if names else "It returns no dict of endpoints, so omit endpoint=."
                raise ModelError(f"endpoint={self.endpoint!r} is not an endpoint of the model. {remedy}")
            return [OBSERVATION_ROW + labels.index(self.endpoint)]
        observations = range(OBSERVATION_ROW, OBSERVATION_ROW + len(labels))
        return {
            "rows": [OTHER_ROW, DOSE_ROW, *observations],
            "doses": [DOSE_ROW, ADDITIONAL_DOSE],
            "observations": [*observations],
            "other": [OTHER_ROW],
            "event": [],
        }[self.on]
