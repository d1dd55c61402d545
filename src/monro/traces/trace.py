"""The iterates of one run, with what its files say about them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monro.approximation import Arrival, ScheduleLike, check_trace
from monro.errors import InputError
from monro.keywords import reject_unknown_names
from monro.validation import validate_positive

# The default tolerance, in standard errors, as for monro's own fits.
_STANDARD_ERROR_FRACTION = 0.25


@dataclass(frozen=True, eq=False)
class Trace:
    """The result of `read_trace`.

    Attributes
    ----------
    source
        The file, and the table within it.
    names
        The parameters.
    iterates
        One row per recorded iteration, and one column per parameter.
    iterations
        The number of each row. A run with negative numbers, as in NONMEM's burn-in, is renumbered from 0.
    gains
        The gain that led to each row, or None if the file has none.
    standard_errors
        The statistical standard error of each parameter; NaN if the files have none.
    ignored_columns
        The headings of the columns that were not taken as parameters, iteration numbers or gains.
    """

    source: str
    names: tuple[str, ...]
    iterates: NDArray[np.float64]
    iterations: NDArray[np.int64]
    gains: NDArray[np.float64] | None
    standard_errors: NDArray[np.float64]
    ignored_columns: tuple[str, ...]

    def check_convergence(
        self, *, gains: ScheduleLike | ArrayLike | None = None, tolerance: float | Mapping[str, float] | None = None
    ) -> Arrival:
        """Apply `monro.approximation.check_trace` to the iterates.

        Parameters
        ----------
        gains
            A schedule or an array, as for `check_trace`. It replaces the file's gains.
        tolerance
            The largest accepted distance in the parameters' units: one number, or name -> number. The default is a
            quarter of the standard error where that is known, and otherwise that of `check_trace`.

        Returns
        -------
        Arrival
            The verdict, with one distance for each of `names`.

        Raises
        ------
        InputError
            If `gains` is invalid, or `tolerance` is not positive or has an unknown name.
        """
        limits = dict(zip(self.names, _STANDARD_ERROR_FRACTION * self.standard_errors, strict=True))
        if tolerance is not None:
            specified = tolerance if isinstance(tolerance, Mapping) else dict.fromkeys(self.names, tolerance)
            reject_unknown_names(specified, self.names, "The tolerance is for an unknown parameter,", InputError)
            limits |= {name: validate_positive(f"The tolerance of {name}", value) for name, value in specified.items()}
        return check_trace(
            self.iterates,
            gains=self.gains if gains is None else gains,
            iterations=self.iterations,
            tolerance=list(limits.values()),
            names=self.names,
        )
