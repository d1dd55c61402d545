"""Null distributions of likelihood-ratio tests between nested models."""

from __future__ import annotations

import math
from dataclasses import dataclass

from monro.models import Model, ParameterId


@dataclass(frozen=True)
class ChiSquareMixture:
    """A mixture of chi-square distributions. `components` has (degrees of freedom, weight) pairs in ascending order."""

    components: tuple[tuple[int, float], ...]

    @property
    def df(self) -> int:
        """The largest degrees of freedom, which is the number of tested parameters."""
        return self.components[-1][0]

    def compute_p_value(self, deviance_decrease: float) -> float:
        from scipy.special import chdtrc

        if math.isnan(deviance_decrease):
            return math.nan
        if deviance_decrease <= 0:
            return 1.0
        return float(sum(weight * chdtrc(df, deviance_decrease) for df, weight in self.components if df))

    def compute_p_value_range(self, deviance_decrease: float, mc_error: float) -> tuple[float, float, float]:
        """Return the p-value, and its lower and upper limits over ± 2 Monte Carlo errors."""
        p_value, low, high = (self.compute_p_value(deviance_decrease + multiple * mc_error) for multiple in (0, 2, -2))
        return p_value, low, high

    def __str__(self) -> str:
        return " + ".join(f"{weight:.3g} chi2({df})" if weight < 1 else f"chi2({df})" for df, weight in self.components)


def create_chi_square(df: int) -> ChiSquareMixture:
    return ChiSquareMixture(((df, 1.0),))


def collect_free_ids(model: Model) -> set[ParameterId]:
    """Return the estimated parameters, independent of the order of names in a correlation."""
    return {model.parameter_index.ids[label].sort_names() for label in model.free}


def find_added_labels(reduced: Model, full: Model) -> list[str]:
    """Return the labels of the parameters that `full` estimates and `reduced` does not."""
    reduced_ids = collect_free_ids(reduced)
    return [label for label in full.free if full.parameter_index.ids[label].sort_names() not in reduced_ids]


def build_null_distribution(reduced: Model, full: Model) -> ChiSquareMixture:
    """Return the asymptotic distribution of the decrease in -2LL from `reduced` to `full`, if `reduced` is true.

    A parameter whose null value is a bound, such as a variance of 0, is estimated there about half the time. One such
    parameter gives an equal mixture of two chi-squares (Self and Liang, 1987; Stram and Lee, 1994). Several
    uncorrelated ones give a binomial mixture. Several with correlations have no closed form, and get the equal
    mixture, which bounds the p-value from above.
    """
    df, added_labels = len(full.free) - len(reduced.free), find_added_labels(reduced, full)
    if len(added_labels) != df:  # Parameters were renamed, so only the number of SDs indicates a boundary.
        boundary_count = int(_count_sds(full) > _count_sds(reduced))
    else:
        boundary_count = sum(_is_null_on_boundary(label, reduced, full) for label in added_labels)
        if any(full.parameter_index.ids[label].kind == "correlation" for label in added_labels):
            boundary_count = min(boundary_count, 1)
    return ChiSquareMixture(
        tuple(
            (df - boundary_count + interior_count, math.comb(boundary_count, interior_count) / 2**boundary_count)
            for interior_count in range(boundary_count + 1)
        )
    )


def _count_sds(model: Model) -> int:
    return sum(parameter_id.kind == "sd" for parameter_id in model.parameter_index.ids.values())


def _is_null_on_boundary(label: str, reduced: Model, full: Model) -> bool:
    if label not in reduced.starts:
        return full.parameter_index.ids[label].kind == "sd"
    transform = full.parameter_index.get_transform(label)
    return reduced.starts[label] in (transform.low, transform.high)
