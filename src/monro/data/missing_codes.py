"""Numbers, such as -99, that a file uses for a missing value."""

import numpy as np

from monro.data.columns import BoolArray, FloatArray

_NINES = (99, 999, 9999, 99_999, 999_999, 9_999_999, 99.9, 999.9, 99.99, 999.99)
_LONG_CODES = (*_NINES, *(-code for code in _NINES))
# These are also ordinary values, as of a centred covariate or a study day.
_SHORT_CODES = (-1, -9)
# A long code is this many times further from 0 than every other value with its sign. A short code is in a column whose
# other values are positive, by this many times their median spacing.
_MIN_GAP_RATIO = 4


def find_missing_codes(values: FloatArray) -> BoolArray:
    """Return a mask of the values that are a conventional code, and are far outside the range of the others."""
    is_long, is_short = np.abs(values) >= min(_NINES), np.isin(values, _SHORT_CODES)
    is_long[is_long] = np.isin(values[is_long], _LONG_CODES)
    if not is_long.any() and (not is_short.any() or ((values < 0) & ~is_short).any()):
        return is_long
    others = np.unique(values[~is_long & ~is_short & ~np.isnan(values)])
    is_code: BoolArray = is_long & (values < _MIN_GAP_RATIO * others.min(initial=0))
    if (others > 0).any():
        is_code |= is_long & (values > _MIN_GAP_RATIO * others[-1])
        if others[0] >= 0:  # As in a category that is coded 0 and 1.
            is_code |= is_short & (values < -_MIN_GAP_RATIO * others[-1]) & (others % 1 == 0).all()
    if len(others) > 2 and others[0] > _MIN_GAP_RATIO * np.median(np.diff(others)):
        is_code |= is_short
    return is_code


def find_missing_observations(dv: FloatArray) -> BoolArray:
    """As `find_missing_codes`, for observations. They may be skewed or noisy, so only -99 and lower are codes."""
    is_low = dv <= -min(_NINES)
    return is_low & find_missing_codes(dv) if is_low.any() else is_low
