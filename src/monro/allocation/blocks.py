"""Permuted blocks, of a fixed or a random size."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self, TypeAlias

from monro.allocation.arm_statistics import ExprRow, normalise_weights
from monro.allocation.rules import DesignParameters, RatioRule, RuleContext, validate_ratio
from monro.compiler import Expr, floor, maximum, minimum, sum_terms, where
from monro.errors import InputError
from monro.validation import set_frozen_fields, validate_integer

# The latest block's first position and the index of its size, then the same for the earlier blocks.
_BlockSequence: TypeAlias = "tuple[int, int, _BlockSequence] | None"


@dataclass(frozen=True, init=False)
class PermutedBlocks(RatioRule):
    """Permuted-block randomisation: each block has the arms in a fixed ratio, in random order.

    Parameters
    ----------
    size
        The number of patients in a block: a multiple of the number of arms, or of the sum of `ratio`. None gives twice
        that number. Given several sizes, each block takes one at random, which makes its end hard to predict.
    ratio
        The allocation ratio, as one positive integer per arm. None gives equal numbers.

    Raises
    ------
    InputError
        If a size or a part of `ratio` is not a positive integer.
    """

    # A unit is one copy of the ratio. With random sizes, the state is the number of units in the blocks so far.

    size: int | tuple[int, ...] | None
    ratio: tuple[int, ...] | None

    def __init__(self, size: int | Iterable[int] | None = None, ratio: Iterable[int] | None = None) -> None:
        values = size if isinstance(size, Iterable) and not isinstance(size, str) else [size]
        sizes = () if size is None else tuple(validate_integer("The block size", value, 2) for value in values)
        set_frozen_fields(self, size=sizes[0] if len(sizes) == 1 else sizes or None, ratio=validate_ratio(ratio))

    @property
    def is_path_independent(self) -> bool:
        return not isinstance(self.size, tuple)

    @property
    def _sizes(self) -> tuple[int, ...]:
        assert self.size is not None
        return self.size if isinstance(self.size, tuple) else (self.size,)

    def resolve_defaults(self, arm_count: int, is_binary: bool) -> Self:
        unit_size = sum(self._list_parts(arm_count))
        resolved = replace(self, size=self.size or 2 * unit_size)
        for size in resolved._sizes:
            if size % unit_size:
                reason = self._format_ratio().lstrip(", ") or f"{arm_count} arms"
                raise InputError(f"The block size is {size}; with {reason} it must be a multiple of {unit_size}.")
        return resolved

    def build_initial_state(self, design: DesignParameters) -> list[float]:
        return [] if self.is_path_independent else [0.0]

    def _count_free_slots(self, context: RuleContext, unit_count: Expr) -> ExprRow:
        pairs = zip(self._list_parts(context.arm_count), context.statistics.assigned_counts, strict=True)
        free_counts = [context.design.burn_in_per_arm + unit_count * part - n for part, n in pairs]
        if context.eligible_arms is None:
            return free_counts
        # If an arm is dropped during a stratum's burn-in, the others take its slots and exceed their own.
        return context.mask_ineligible([maximum(n, 0) for n in free_counts])

    def update_before_assignment(self, context: RuleContext, uniform_draw: Expr) -> ExprRow:
        if self.is_path_independent:
            return []
        (unit_count,), size_index = context.state, floor(uniform_draw * len(self._sizes))
        size = sum_terms(where(size_index == k, size, 0) for k, size in enumerate(self._sizes))
        is_full = sum_terms(self._count_free_slots(context, unit_count)) <= 0
        return [unit_count + where(is_full, floor(size / sum(self._list_parts(context.arm_count)) + 0.5), 0)]

    def compute_probabilities(self, context: RuleContext) -> ExprRow:
        design, statistics, parts = context.design, context.statistics, self._list_parts(context.arm_count)
        units_per_block = self._sizes[0] // sum(parts)
        if not self.is_path_independent:
            (unit_count,) = context.state
        elif context.eligible_arms is None:
            block_index = floor((statistics.enrolled_count - design.burn_in_length + 0.5) / self._sizes[0])
            unit_count = (block_index + 1) * units_per_block
        else:
            block_indices = [
                where(is_eligible, floor((n - design.burn_in_per_arm + 0.5) / (part * units_per_block)), math.inf)
                for is_eligible, n, part in zip(context.eligible_arms, statistics.assigned_counts, parts, strict=True)
            ]
            unit_count = (reduce(minimum, block_indices) + 1) * units_per_block
        free_counts = self._count_free_slots(context, unit_count)
        return context.restrict_probabilities(free_counts) if context.eligible_arms else normalise_weights(free_counts)

    def __str__(self) -> str:
        return f"permuted blocks of {' or '.join(map(str, self._sizes))}{self._format_ratio()}"


def infer_size_draws(
    rule: PermutedBlocks, design: DesignParameters, arms: Sequence[int], eligible_arms: Sequence[Sequence[bool]]
) -> dict[int, float]:
    """Return, by position, draws of block sizes under which the longest prefix of one stratum's `arms` is possible."""
    parts, sizes = rule._list_parts(design.arm_count), rule._sizes
    counts = [-design.burn_in_per_arm] * design.arm_count
    sequences: dict[int, _BlockSequence] = {0: None}  # By the number of units.
    for position, (arm, is_eligible) in enumerate(zip(arms, eligible_arms, strict=True)):
        if position >= design.burn_in_length:
            candidates: dict[int, _BlockSequence] = {}
            for unit_count, sequence in sequences.items():
                if any(unit_count * part > n for part, n, x in zip(parts, counts, is_eligible, strict=True) if x):
                    candidates[unit_count] = sequence
                else:
                    candidates |= {unit_count + x // sum(parts): (position, k, sequence) for k, x in enumerate(sizes)}
            sequences = {n: x for n, x in candidates.items() if n * parts[arm] > counts[arm] or not is_eligible[arm]}
            if not sequences:
                sequences = candidates
                break
        counts[arm] += 1
    draws, sequence = {}, next(iter(sequences.values()))
    while sequence:
        position, size_index, sequence = sequence
        draws[position] = (size_index + 0.5) / len(sizes)
    return draws
