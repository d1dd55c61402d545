"""The library of structures, and the specification of one candidate model."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Self

from monro.models.parameter_id import format_sd_label

NO_ABSORPTION, FIRST_ORDER, ZERO_ORDER, TRANSIT = ABSORPTIONS = ("none", "first-order", "zero-order", "transit")
LINEAR, SATURABLE, MIXED = ELIMINATIONS = ("linear", "saturable", "mixed")
COMPARTMENT_COUNTS = (1, 2, 3)
ADDITIVE, PROPORTIONAL, COMBINED, SUMMED, LOG_NORMAL = "additive", "proportional", "combined", "summed", "log-normal"

RESIDUAL_PARAMETERS = {
    ADDITIVE: ("a",),
    PROPORTIONAL: ("b",),
    COMBINED: ("a", "b"),
    SUMMED: ("a", "b"),
    LOG_NORMAL: ("b",),
}
# The clearance and the volume of each peripheral compartment.
PERIPHERAL_PARAMETERS = (("q", "vp"), ("q2", "vp2"))
_ABSORPTION_PARAMETERS = {
    NO_ABSORPTION: (),
    FIRST_ORDER: ("ka",),
    ZERO_ORDER: ("duration",),
    TRANSIT: ("mtt", "transit", "ka"),
}
_ELIMINATION_PARAMETERS = {LINEAR: ("cl",), SATURABLE: ("vmax", "km"), MIXED: ("cl", "vmax", "km")}


@dataclass(frozen=True)
class Structure:
    """A structural model. Only first-order and zero-order absorption may have a lag."""

    compartments: int
    absorption: str
    lag: bool
    elimination: str

    @property
    def has_depot(self) -> bool:
        return self.absorption in (FIRST_ORDER, TRANSIT)

    def extends(self, other: Structure) -> bool:
        """Return whether `other` is another structure, to which this one tends as parameters go to 0 or infinity."""
        absorptions = (NO_ABSORPTION, self.absorption, FIRST_ORDER if self.has_depot else NO_ABSORPTION)
        return (
            other != self
            and other.compartments <= self.compartments
            and ELIMINATIONS.index(other.elimination) <= ELIMINATIONS.index(self.elimination)
            and other.absorption in absorptions
            and (not other.lag or self.lag or self.absorption == TRANSIT)
        )

    def list_parameters(self, has_two_routes: bool) -> tuple[str, ...]:
        """Return the names of the parameters. The bioavailability `f` needs an intravenous route as its reference."""
        return (
            *["f"] * (has_two_routes and self.absorption != NO_ABSORPTION),
            *["tlag"] * self.lag,
            *_ABSORPTION_PARAMETERS[self.absorption],
            *_ELIMINATION_PARAMETERS[self.elimination],
            "v",
            *itertools.chain(*PERIPHERAL_PARAMETERS[: self.compartments - 1]),
        )

    def format_description(self) -> str:
        absorption = "no" if self.absorption == NO_ABSORPTION else self.absorption
        return (
            f"{self.compartments} compartment{'s' * (self.compartments > 1)}, {absorption} absorption"
            f"{' after a lag' * self.lag}, {self.elimination} elimination"
        )


LIBRARY = tuple(
    Structure(compartments, absorption, lag, elimination)
    for elimination, compartments, absorption in itertools.product(ELIMINATIONS, COMPARTMENT_COUNTS, ABSORPTIONS)
    for lag in ((False, True) if absorption in (FIRST_ORDER, ZERO_ORDER) else (False,))
)


@dataclass(frozen=True)
class ModelSpec:
    """A structure with its statistical model.

    Each of `parameters` has a random effect unless it is in `constant`. `blocks` are disjoint groups of correlated
    effects. All names are in the order of `parameters`, so equal models have equal specifications.
    """

    structure: Structure
    parameters: tuple[str, ...]
    residual: str = COMBINED
    constant: tuple[str, ...] = ()
    blocks: tuple[tuple[str, ...], ...] = ()
    # Whether it starts at the second-best maximum of its structure, with absorption and distribution exchanged.
    is_image: bool = False

    @property
    def effects(self) -> tuple[str, ...]:
        return tuple(name for name in self.parameters if name not in self.constant)

    @property
    def key(self) -> str:
        """The name of this model's tasks in a journal."""
        blocks = " ".join(map("+".join, self.blocks))
        return "; ".join(
            [
                self.structure.format_description(),
                self.residual,
                " ".join(self.effects),
                blocks,
                *["image"] * self.is_image,
            ]
        )

    def list_sd_labels(self) -> list[str]:
        return [format_sd_label(name) for name in self.effects]

    def replace_fields(
        self,
        *,
        structure: Structure | None = None,
        parameters: tuple[str, ...] | None = None,
        constant: tuple[str, ...] | None = None,
        blocks: tuple[tuple[str, ...], ...] | None = None,
    ) -> Self:
        """Return a copy with these fields, in which `constant` and `blocks` are reduced to what remains valid."""
        names = parameters or self.parameters
        constant = tuple(name for name in names if name in (self.constant if constant is None else constant))
        reduced_blocks = [
            tuple(name for name in names if name in block and name not in constant)
            for block in (self.blocks if blocks is None else blocks)
        ]
        return replace(
            self,
            structure=structure or self.structure,
            parameters=names,
            constant=constant,
            blocks=tuple(sorted(block for block in reduced_blocks if len(block) > 1)),
        )

    def compute_penalty(self, subject_count: int, observation_count: int) -> float:
        """Return BICc minus -2LL, which `compute_corrected_bic` can give only after a full fit."""
        subject_level_count = 2 * len(self.effects) + sum(math.comb(len(block), 2) for block in self.blocks)
        observation_level_count = len(self.constant) + len(RESIDUAL_PARAMETERS[self.residual])
        return subject_level_count * math.log(subject_count) + observation_level_count * math.log(observation_count)
