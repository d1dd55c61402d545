"""The interface of allocation rules, the biased coins with a target, and complete randomisation.

A rule's methods build expressions. Simulation, exact evaluation, re-randomisation and live trials all compile the same
expressions.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from monro.allocation.arm_statistics import (
    ArmStatistics,
    ExprRow,
    PatientResponse,
    normalise_weights,
    select_row,
)
from monro.allocation.targets import Target, TargetLike, convert_to_target, estimate_target_proportions, resolve_target
from monro.compiler import Expr, Value, make_constant, sum_terms, where
from monro.errors import InputError
from monro.validation import set_frozen_fields, validate_integer, validate_real


class DesignParameters(Protocol):
    """The part of a `Design` that a rule may read."""

    @property
    def patients(self) -> int: ...

    @property
    def arm_count(self) -> int: ...

    @property
    def is_binary(self) -> bool: ...

    @property
    def strata(self) -> Sized: ...

    @property
    def burn_in_per_arm(self) -> int: ...

    @property
    def burn_in_length(self) -> int: ...


@dataclass(frozen=True)
class RuleContext:
    """A rule's inputs. `state` is the rule's state vector; `read_table(i)` loads entry i of its lookup table.

    `eligible_arms` is false for a dropped arm and for a control with a fixed share, or None if the design has neither.
    The caller removes the probability of ineligible arms, so only a rule that forces balance must read it.
    With strata, `statistics` and `state` are those of the patient's stratum, and `total_enrolled_count` is over all.
    """

    design: DesignParameters
    statistics: ArmStatistics
    state: ExprRow = ()
    read_table: Callable[[Expr], Expr] | None = None
    eligible_arms: ExprRow | None = None
    total_enrolled_count: Expr | None = None

    @property
    def arm_count(self) -> int:
        return self.statistics.arm_count

    def mask_ineligible(self, values: ExprRow) -> ExprRow:
        """Return `values` with 0 for each ineligible arm."""
        if self.eligible_arms is None:
            return values
        return [where(is_eligible, value, 0) for is_eligible, value in zip(self.eligible_arms, values, strict=True)]

    def restrict_probabilities(self, probabilities: ExprRow) -> ExprRow:
        """Return `probabilities` conditional on an eligible arm; equal ones if no eligible arm has any."""
        if self.eligible_arms is None:
            return probabilities
        weights = self.mask_ineligible([where(p < 0, 0, p) for p in probabilities])
        return normalise_weights(select_row(sum_terms(weights) == 0, self.eligible_arms, weights))


class Rule(ABC):
    """The immutable base class of the rules that choose the next patient's arm.

    A design calls these methods when it is compiled. A subclass implements `compute_probabilities`, and overrides the
    state methods if it needs more than the per-arm statistics.
    """

    @property
    def is_path_independent(self) -> bool:
        """Whether the probabilities depend on the counts only, not on their order. Exact evaluation requires this."""
        return True

    def needs_estimates(self, is_binary: bool) -> bool:
        """Report whether the rule uses parameter estimates.

        Parameters
        ----------
        is_binary
            True for binary outcomes, False for normal ones.

        Returns
        -------
        bool
            True if a design has a burn-in by default.
        """
        return False

    def resolve_defaults(self, arm_count: int, is_binary: bool) -> Self:
        """Validate the rule against a design.

        Parameters
        ----------
        arm_count
            The number of arms.
        is_binary
            True for binary outcomes, False for normal ones.

        Returns
        -------
        Rule
            The rule with its design-dependent defaults filled in.

        Raises
        ------
        InputError
            If the rule does not support `arm_count` or the outcome type.
        """
        return self

    def build_initial_state(self, design: DesignParameters) -> list[float]:
        """Build the state vector before the first patient.

        Parameters
        ----------
        design
            The design that uses the rule.

        Returns
        -------
        list of float
            The state; empty for a stateless rule.
        """
        return []

    def build_lookup_table(self, design: DesignParameters) -> NDArray[np.float64]:
        """Build the constants that the compiled rule loads by index.

        Parameters
        ----------
        design
            The design that uses the rule.

        Returns
        -------
        ndarray
            A vector with at least one entry.
        """
        return np.zeros(1)

    def update_before_assignment(self, context: RuleContext, uniform_draw: Expr) -> ExprRow:
        """Apply a random event that precedes an assignment.

        Parameters
        ----------
        context
            The design, the per-arm statistics and the current state.
        uniform_draw
            A uniform random number in (0, 1).

        Returns
        -------
        sequence of Expr
            The new state.
        """
        return context.state

    @abstractmethod
    def compute_probabilities(self, context: RuleContext) -> ExprRow:
        """Compute the allocation probabilities of the next patient.

        Parameters
        ----------
        context
            The design, the per-arm statistics and the current state.

        Returns
        -------
        sequence of Expr
            One probability per arm.
        """

    def compute_nominal_probabilities(self, context: RuleContext) -> ExprRow:
        """Compute the allocation that the rule aims at now, without any term that forces balance.

        Tests weight a patient's outcome by these. A rule that corrects its own past assignments overrides this method.

        Parameters
        ----------
        context
            The design, the per-arm statistics and the current state.

        Returns
        -------
        sequence of Expr
            One probability per arm; by default the result of `compute_probabilities`.
        """
        return self.compute_probabilities(context)

    def update_after_assignment(self, context: RuleContext, arm_indicators: ExprRow) -> ExprRow:
        """Apply an assignment.

        Parameters
        ----------
        context
            The design, the per-arm statistics and the state, all before the assignment.
        arm_indicators
            Per arm, whether the patient was assigned to it.

        Returns
        -------
        sequence of Expr
            The new state.
        """
        return context.state

    def update_after_response(self, context: RuleContext, response: PatientResponse) -> ExprRow:
        """Apply an observed outcome.

        Parameters
        ----------
        context
            The design, the per-arm statistics and the state, none of which includes `response` yet.
        response
            The outcome, with its patient and arm.

        Returns
        -------
        sequence of Expr
            The new state.
        """
        return context.state


def validate_ratio(ratio: Iterable[int] | None) -> tuple[int, ...] | None:
    """Return an allocation ratio in its lowest terms."""
    if ratio is None:
        return None
    values = ratio if isinstance(ratio, Iterable) and not isinstance(ratio, str) else [ratio]
    parts = [validate_integer("A part of the allocation ratio", value, 1, 1000) for value in values]
    return tuple(part // math.gcd(*parts) for part in parts)


class RatioRule(Rule):
    """A rule that uses no outcome, and allocates in a fixed `ratio`; None is equal allocation."""

    ratio: tuple[int, ...] | None

    def _list_parts(self, arm_count: int) -> tuple[int, ...]:
        if self.ratio is not None and len(self.ratio) != arm_count:
            raise InputError(f"The allocation ratio is {self.ratio}; give one integer for each of {arm_count} arms.")
        return self.ratio or (1,) * arm_count

    def _format_ratio(self) -> str:
        return f", ratio {':'.join(map(str, self.ratio))}" if self.ratio else ""

    def resolve_defaults(self, arm_count: int, is_binary: bool) -> Self:
        self._list_parts(arm_count)
        return self

    def compute_nominal_probabilities(self, context: RuleContext) -> ExprRow:
        parts = self._list_parts(context.arm_count)
        return [make_constant(part / sum(parts)) for part in parts]


@dataclass(frozen=True, init=False)
class FairCoin(RatioRule):
    """Complete randomisation: every patient has the same probabilities.

    Parameters
    ----------
    ratio
        The allocation ratio, as one positive integer per arm. None gives equal probabilities.
    """

    ratio: tuple[int, ...] | None

    def __init__(self, ratio: Iterable[int] | None = None) -> None:
        set_frozen_fields(self, ratio=validate_ratio(ratio))

    def compute_probabilities(self, context: RuleContext) -> ExprRow:
        return self.compute_nominal_probabilities(context)

    def __str__(self) -> str:
        return f"complete randomisation{self._format_ratio()}" if self.ratio else "fair coin"


def compute_quota_probabilities(quota: Value, statistics: ArmStatistics) -> ExprRow:
    """Return the probabilities that bring every arm to `quota` patients in random order."""
    scale = 1 / (quota * statistics.arm_count - statistics.enrolled_count)
    return [(quota - n) * scale for n in statistics.assigned_counts]


@dataclass(frozen=True, init=False)
class BiasedCoin(Rule):
    """A rule that biases each assignment so that the allocation proportions converge to an estimated `target`."""

    target: Target

    def needs_estimates(self, is_binary: bool) -> bool:
        return True

    def resolve_defaults(self, arm_count: int, is_binary: bool) -> Self:
        return replace(self, target=resolve_target(self.target, arm_count, is_binary))

    def compute_nominal_probabilities(self, context: RuleContext) -> ExprRow:
        return context.restrict_probabilities(estimate_target_proportions(self.target, context.statistics))


@dataclass(frozen=True, init=False)
class DBCD(BiasedCoin):
    """Hu and Zhang's doubly adaptive biased coin design.

    An arm's probability is proportional to `target * (target / proportion) ** exponent`, where `proportion` is the
    fraction of the enrolled patients that it has.

    Parameters
    ----------
    target
        A `Target`, or the `weights` of one.
    exponent
        The strength of the correction towards the target, in [0, 51). 0 assigns by the estimated target itself.

    Raises
    ------
    InputError
        If `target` is invalid or `exponent` is out of range.
    """

    exponent: float

    def __init__(self, target: TargetLike = None, exponent: float = 2.0) -> None:
        # A larger exponent could overflow; its limit is ERADE with alpha 0.
        set_frozen_fields(
            self,
            target=convert_to_target(target),
            exponent=validate_real("The exponent", exponent, at_least=0, below=51),
        )

    def compute_probabilities(self, context: RuleContext) -> ExprRow:
        statistics = context.statistics
        targets = estimate_target_proportions(self.target, statistics)
        weights = [
            target * (target * (statistics.enrolled_count / n)) ** self.exponent
            for target, n in zip(targets, statistics.assigned_counts, strict=True)
        ]
        probabilities = normalise_weights(context.mask_ineligible(weights))
        if context.design.burn_in_length:
            return probabilities
        is_empty = context.mask_ineligible([n == 0 for n in statistics.assigned_counts])
        return select_row(sum_terms(is_empty) > 0, normalise_weights(is_empty), probabilities)

    def __str__(self) -> str:
        return f"DBCD (exponent {self.exponent:g}, target {self.target})"


@dataclass(frozen=True, init=False)
class ERADE(BiasedCoin):
    """The efficient randomised adaptive design.

    An arm above its target has the probability `alpha * target`. The remainder is divided equally among the arms below
    their targets.

    Parameters
    ----------
    target
        A `Target`, or the `weights` of one.
    alpha
        The degree of randomisation, in [0, 1). 0 never assigns to an arm that is above its target.

    Raises
    ------
    InputError
        If `target` is invalid or `alpha` is out of range.
    """

    alpha: float

    def __init__(self, target: TargetLike = None, alpha: float = 0.5) -> None:
        set_frozen_fields(
            self, target=convert_to_target(target), alpha=validate_real("ERADE's alpha", alpha, at_least=0, below=1)
        )

    def compute_probabilities(self, context: RuleContext) -> ExprRow:
        statistics = context.statistics
        targets, counts = (
            self.compute_nominal_probabilities(context),
            context.mask_ineligible(statistics.assigned_counts),
        )
        total = statistics.enrolled_count if context.eligible_arms is None else sum_terms(counts)
        excesses, tolerance = [n - target * total for n, target in zip(counts, targets, strict=True)], 1e-12 * total
        above_target = [excess > tolerance for excess in excesses]
        below_target = [excess < -tolerance for excess in excesses]
        reduced = [where(is_above, self.alpha * p, p) for is_above, p in zip(above_target, targets, strict=True)]
        above_sum = sum_terms(where(is_above, p, 0) for is_above, p in zip(above_target, targets, strict=True))
        increment = (1 - self.alpha) * above_sum / sum_terms(below_target)
        return [where(is_below, p + increment, p) for is_below, p in zip(below_target, reduced, strict=True)]

    def __str__(self) -> str:
        return f"ERADE (alpha {self.alpha:g}, target {self.target})"
