"""Pocock and Simon's minimisation."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Self

from monro.allocation.arm_statistics import ExprRow
from monro.allocation.rules import DesignParameters, RatioRule, RuleContext, validate_ratio
from monro.compiler import Expr, make_constant, maximum, minimum, sum_terms, where
from monro.errors import InputError
from monro.validation import set_frozen_fields, validate_positive, validate_real

MAX_VIRTUAL_ARM_COUNT = 24
# Imbalances this close are tied, so that the rounding of fractional weights decides nothing.
_TIE_TOLERANCE = 1e-9


@dataclass(frozen=True, init=False)
class Minimisation(RatioRule):
    """Pocock and Simon's minimisation, which balances the arms within each level of each factor of a design's `strata`.

    The arm that would leave the least imbalance, summed over the patient's levels, gets `probability`. The other arms
    share the remainder, and ties are broken at random. With no strata this is Efron's biased coin.

    Parameters
    ----------
    probability
        The probability of the arm with the least imbalance, in [0.5, 1).
    imbalance
        The measure of the arms' counts within a level: `"variance"` or `"range"`.
    weights
        One positive weight per factor, in the order of `strata`. None weights them equally.
    ratio
        The allocation ratio, as one positive integer per arm. An arm is then split into that many virtual arms, which
        are balanced equally, so that every patient's unconditional probabilities follow the ratio.

    Raises
    ------
    InputError
        If a value is out of range.
    """

    # The state is the draw that selects a virtual arm, then per factor the virtual arms' counts in the patient's level.

    probability: float
    imbalance: str
    weights: tuple[float, ...] | None
    ratio: tuple[int, ...] | None

    def __init__(
        self,
        probability: float = 0.8,
        imbalance: str = "variance",
        weights: Iterable[float] | None = None,
        ratio: Iterable[int] | None = None,
    ) -> None:
        if imbalance not in ("variance", "range"):
            raise InputError(f"The imbalance is {imbalance!r}; it must be 'variance' or 'range'.")
        if weights is not None:
            values = weights if isinstance(weights, Iterable) and not isinstance(weights, str) else [weights]
            weights = tuple(validate_positive("A factor's weight", value) for value in values)
        set_frozen_fields(
            self,
            probability=validate_real("The probability of minimisation", probability, at_least=0.5, below=1),
            imbalance=imbalance,
            weights=weights,
            ratio=validate_ratio(ratio),
        )

    @property
    def is_path_independent(self) -> bool:
        return False

    def resolve_defaults(self, arm_count: int, is_binary: bool) -> Self:
        if sum(self._list_parts(arm_count)) > MAX_VIRTUAL_ARM_COUNT:
            raise InputError(f"The ratio of {self} must add up to at most {MAX_VIRTUAL_ARM_COUNT}; round it.")
        return super().resolve_defaults(arm_count, is_binary)

    def _list_owners(self, arm_count: int) -> list[int]:
        """Return the arm of each virtual arm."""
        return [k for k, part in enumerate(self._list_parts(arm_count)) for _ in range(part)]

    def build_initial_state(self, design: DesignParameters) -> list[float]:
        return [0.0] * (1 + max(len(design.strata), 1) * len(self._list_owners(design.arm_count)))

    def list_state_factors(self, design: DesignParameters) -> list[int]:
        """List the factor by whose level each entry of the state is stored.

        Parameters
        ----------
        design
            The design that uses the rule. It has one or more factors.

        Returns
        -------
        list of int
            An index into `design.strata` per entry.
        """
        return [0, *(factor for factor in range(len(design.strata)) for _ in self._list_owners(design.arm_count))]

    def update_before_assignment(self, context: RuleContext, uniform_draw: Expr) -> ExprRow:
        return [uniform_draw, *context.state[1:]]

    def _compute_virtual_probabilities(self, context: RuleContext) -> list[Expr]:
        owners, counts = self._list_owners(context.arm_count), context.state[1:]
        rows = [counts[start : start + len(owners)] for start in range(0, len(counts), len(owners))]
        weights = self.weights or (1.0,) * len(rows)
        is_eligible = [
            context.eligible_arms[k] if context.eligible_arms else make_constant(True, "bool") for k in owners
        ]

        def compute_imbalance(row: ExprRow, candidate: int) -> Expr:
            if self.imbalance == "variance":
                return row[candidate]  # The variance after the assignment increases linearly with this count.
            pairs = [(is_eligible[j], n + 1 if j == candidate else n) for j, n in enumerate(row)]
            largest = reduce(maximum, (where(condition, n, -math.inf) for condition, n in pairs))
            return largest - reduce(minimum, (where(condition, n, math.inf) for condition, n in pairs))

        imbalances = [
            where(
                condition,
                sum_terms(w / max(weights) * compute_imbalance(row, j) for w, row in zip(weights, rows, strict=True)),
                math.inf,
            )
            for j, condition in enumerate(is_eligible)
        ]
        is_best = [imbalance <= reduce(minimum, imbalances) + _TIE_TOLERANCE for imbalance in imbalances]
        other_probability = (1 - self.probability) / maximum(sum_terms(is_eligible) - 1, 1)
        best_probability = other_probability + (self.probability - other_probability) / sum_terms(is_best)
        return [
            where(condition, where(has_least, best_probability, other_probability), 0)
            for condition, has_least in zip(is_eligible, is_best, strict=True)
        ]

    def compute_probabilities(self, context: RuleContext) -> ExprRow:
        pairs = list(
            zip(self._list_owners(context.arm_count), self._compute_virtual_probabilities(context), strict=True)
        )
        return [sum_terms(p for owner, p in pairs if owner == k) for k in range(context.arm_count)]

    def update_after_assignment(self, context: RuleContext, arm_indicators: ExprRow) -> ExprRow:
        (uniform_draw, *counts), owners = context.state, self._list_owners(context.arm_count)
        probabilities, increments = self._compute_virtual_probabilities(context), []
        for k, is_arm in enumerate(arm_indicators):
            parts = [p for owner, p in zip(owners, probabilities, strict=True) if owner == k]
            index = sum_terms(uniform_draw * sum_terms(parts) >= sum_terms(parts[:j]) for j in range(1, len(parts)))
            increments += [is_arm & (index == j) for j in range(len(parts))]
        return [uniform_draw, *(n + increments[j % len(owners)] for j, n in enumerate(counts))]

    def __str__(self) -> str:
        weights = f", weights {', '.join(f'{weight:g}' for weight in self.weights)}" if self.weights else ""
        return f"minimisation ({self.imbalance}, probability {self.probability:g}{weights}){self._format_ratio()}"
