"""A model's inputs from the data: covariates, and the symbols for the values of the current row."""

from __future__ import annotations

from dataclasses import field
from typing import TYPE_CHECKING, Literal, TypeAlias, cast, get_args

import numpy as np
from numpy.typing import NDArray

from monro.compiler import Expr, Value, convert_to_expr, make_symbol, where
from monro.errors import ModelError
from monro.formatting import format_number
from monro.frozen import frozen_dataclass

if TYPE_CHECKING:
    from monro.data import Dataset

# These names are stored in saved fits. They are not identifiers, so they cannot collide with a parameter's.
TIME = make_symbol("<time>")
DV = make_symbol("<dv>")
CENSORED = make_symbol("<censored>")  # 1: the true value is below DV; -1: above it.
LIMIT = make_symbol("<limit>")  # The other bound of a censored value's interval, or NaN.
PREVIOUS = make_symbol("<previous>")  # The observation model's `carried_state` at the endpoint's previous observation.
SD_FLOOR = make_symbol("<sd floor>")  # Added to a residual SD in early iterations; 0 in every reported likelihood.

Interpolation: TypeAlias = Literal["previous", "next", "linear"]


@frozen_dataclass
class Column:
    """A covariate. With `levels` it is categorical, and the value of its symbol is the level's index.

    `interpolation` gives its value between rows. None is the data set's `covariates_between_rows`.
    """

    name: str
    levels: tuple[str, ...] = ()
    interpolation: Interpolation | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        choices = [x for x in get_args(Interpolation) if not (self.levels and x == "linear")]
        if self.interpolation not in (None, *choices):
            problem = f"interpolation={self.interpolation!r} is not possible{' for categories' * bool(self.levels)}"
            raise ModelError(f"{problem}; give one of {', '.join(map(repr, choices))}.")

    @property
    def symbol(self) -> Expr:
        """The covariate's leaf in the expression graph."""
        return make_symbol(self.name)

    def read_values(self, dataset: Dataset) -> NDArray[np.float64]:
        """Return the value of `symbol` on each record. Raises `DataError` for a label that is not in `levels`."""
        values = self._read_level_indices(dataset) if self.levels else dataset.covariate(self.name)
        if self.interpolation is None:
            return values
        from monro.data.interpolation import interpolate_column

        return interpolate_column(dataset, self.name, values, self.interpolation)

    def _read_level_indices(self, dataset: Dataset) -> NDArray[np.float64]:
        labels = dataset.labels(self.name)
        index_by_code = np.array([self.find_level_index(level) for level in labels.levels], float)
        level_indices: NDArray[np.float64] = index_by_code[labels.codes]
        if (level_indices < 0).any():
            from monro.data import CellError

            row = int(level_indices.argmin())
            remedy = f"The model's categories are {list(self.levels)}. Correct it, or add it to mo.Categorical(...)."
            raise CellError(dataset.where(row), self.name, labels.levels[labels.codes[row]], remedy)
        return level_indices

    def find_level_index(self, level: str) -> int:
        """Return the index of `level`, else that of its only case-insensitive match, else -1."""
        if level in self.levels:
            return self.levels.index(level)
        matches = [index for index, candidate in enumerate(self.levels) if candidate.casefold() == level.casefold()]
        return matches[0] if len(matches) == 1 else -1


def normalise_label(value: str | float) -> str:
    """Return a category or endpoint label as the data reader formats it: 2.0 is "2"."""
    try:
        return value.strip() if isinstance(value, str) else format_number(value)
    except TypeError:
        raise ModelError(f"{value!r} cannot be a label; use a string or a number.") from None


class CategoricalCovariate:
    """The value of a `mo.Categorical` argument inside a model function. `FORM == "syrup"` is a condition.

    Parameters
    ----------
    column
        The covariate's name and levels.
    """

    def __init__(self, column: Column) -> None:
        self._column = column

    def __eq__(self, level: str | float) -> Expr:  # type: ignore[override]  # Builds a condition, as `Expr` does.
        level_index = self._column.find_level_index(normalise_label(level))
        if level_index < 0:
            raise ModelError(f"{level!r} is not one of the categories of {self._column.name}: {self._column.levels}.")
        return self._column.symbol == level_index

    def __ne__(self, level: str | float) -> Expr:  # type: ignore[override]  # Builds a condition, as `Expr` does.
        return ~(self == level)

    def effect(self, *coefficients: Value) -> Expr:
        """Return the coefficient of the row's level (treatment coding).

        Parameters
        ----------
        *coefficients
            One expression or number for each level after the reference, in order.

        Returns
        -------
        Expr
            0 at the reference level, otherwise that level's coefficient.

        Raises
        ------
        ModelError
            If the number of coefficients is not one less than the number of levels.
        """
        other_levels = self._column.levels[1:]
        if len(coefficients) != len(other_levels):
            raise ModelError(f"{self._column.name}.effect needs one coefficient for each of {list(other_levels)}.")
        effect = convert_to_expr(0)
        for level, coefficient in zip(other_levels, coefficients, strict=True):
            effect = where(self == level, coefficient, effect)
        return effect

    def __bool__(self) -> bool:
        return bool(self._column.symbol)  # Raises the error that explains `mo.where`.

    def __repr__(self) -> str:
        name = self._column.name
        return f"The category {name} (write {name} == {self._column.levels[1]!r}, or {name}.effect(...))"


if TYPE_CHECKING:

    class CategoricalDeclaration(CategoricalCovariate, Column):
        """A `Column` as a default value, which is a `CategoricalCovariate` inside the model function."""

else:
    CategoricalDeclaration = Column


def Covariate(*, interpolation: Interpolation) -> Expr:
    """Declare how a numeric covariate changes between rows. The argument's name is the data column's.

    Parameters
    ----------
    interpolation
        "previous" keeps a row's value until the next row, "next" takes the next row's, and "linear" joins them by a
        straight line in time. Empty cells are filled in the same way. It overrides the data's
        `covariates_between_rows`.

    Returns
    -------
    Expr
        The default value for an argument of a model function.

    Raises
    ------
    ModelError
        If `interpolation` is none of those.
    """
    return cast(Expr, Column("", (), interpolation))  # The model function receives the column's symbol.


def Categorical(
    reference: str | float, *others: str | float, interpolation: Literal["previous", "next"] | None = None
) -> CategoricalDeclaration:
    """Declare a categorical covariate. The argument's name is the data column's.

    Parameters
    ----------
    reference
        The reference level, as a string or a number.
    *others
        The other levels. A value in the data that is not a level is an error.
    interpolation
        Whether the previous or the next row's level applies between rows. The default is the data's
        `covariates_between_rows`.

    Returns
    -------
    CategoricalDeclaration
        The default value for an argument of a model function. Inside the function, the argument supports
        `== level`, `!= level` and `.effect(...)`.

    Raises
    ------
    ModelError
        If there are fewer than two levels, or a level is repeated.
    """
    levels = tuple(normalise_label(level) for level in (reference, *others))
    if len(set(levels)) < max(len(levels), 2):
        raise ModelError(f"mo.Categorical needs two or more different levels, the reference first; it has {levels}.")
    return cast(CategoricalDeclaration, Column("", levels, interpolation))  # The same class at run time.
