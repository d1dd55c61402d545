"""The table of a design's boundaries, as a protocol states them."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from statistics import NormalDist

from monro.allocation.design import Design
from monro.allocation.display import TextResult, format_decimals, format_text_table
from monro.storage.schema import JsonObject


@dataclass(frozen=True)
class Boundaries(TextResult):
    """The boundaries of a design, with one entry per look. Under a posterior criterion they are probabilities.

    Attributes
    ----------
    outcome_counts
        The number of observed outcomes.
    efficacy
        The smallest z statistic, or absolute value if two-sided, that rejects; infinite if none does.
    efficacy_after_rejections
        Entry i has the lower boundaries that apply once i + 1 other arms have been rejected (Holm's procedure).
    futility
        An arm below this is dropped. None where no arm is dropped for futility.
    spent_level
        The cumulative type I error, over all comparisons. None under a posterior threshold.
    count_unit
        `"events"` if the `outcome_counts` are numbers of events, and otherwise `"outcomes"`.
    """

    outcome_counts: tuple[int, ...]
    efficacy: tuple[float, ...]
    efficacy_after_rejections: tuple[tuple[float, ...], ...]
    futility: tuple[float | None, ...]
    spent_level: tuple[float, ...] | None
    count_unit: str = "outcomes"

    def to_dict(self) -> JsonObject:
        """Return the result as JSON data.

        Returns
        -------
        dict
            The entry `boundaries` of `monro trial --json`.
        """
        return asdict(self)

    def __str__(self) -> str:
        return format_text_table(format_boundary_rows(self))


def format_boundary_rows(boundaries: Boundaries) -> list[list[str]]:
    """Return a header, and one row per look."""

    def format_column(values: tuple[float | None, ...], decimal_count: int = 4) -> list[str]:
        return [format_decimals(None if value == math.inf else value, decimal_count) for value in values]

    columns = {
        "Look": [str(k + 1) for k in range(len(boundaries.efficacy))],
        boundaries.count_unit.capitalize(): [f"{count:,}" for count in boundaries.outcome_counts],
        "Efficacy": format_column(boundaries.efficacy, 4 if boundaries.spent_level else 6),
        **{f"With {k} rejected": format_column(row) for k, row in enumerate(boundaries.efficacy_after_rejections, 1)},
    }
    if any(value is not None for value in boundaries.futility):
        columns["Futility"] = format_column(boundaries.futility)
    if boundaries.spent_level:
        columns["Level spent"] = format_column(boundaries.spent_level, 6)
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def tabulate_boundaries(design: Design) -> Boundaries:
    """Compute the efficacy and futility boundaries at each look of a design.

    Parameters
    ----------
    design
        The design. Without looks it has one, at the end.

    Returns
    -------
    Boundaries
        The boundaries, and the type I error spent by each look.
    """
    schedule, compute_probability = design.look_schedule, NormalDist().cdf
    efficacy, *later = (tuple(schedule.compute_efficacy_boundaries(n)) for n in range(schedule.comparison_count, 0, -1))
    futility = tuple(
        None if z == -math.inf else compute_probability(z) if schedule.has_posterior_futility else z
        for z in schedule.compute_futility_boundaries()
    )
    if schedule.has_posterior_efficacy:
        return Boundaries(
            tuple(schedule.outcome_counts),
            tuple(map(compute_probability, efficacy)),
            (),
            futility,
            None,
            design.count_unit,
        )
    tail_count = schedule.comparison_count * design.sided
    spent = (
        tail_count * schedule.spending.compute_spent_level(design.level / tail_count, t) for t in schedule.fractions
    )
    return Boundaries(tuple(schedule.outcome_counts), efficacy, tuple(later), futility, tuple(spent), design.count_unit)
