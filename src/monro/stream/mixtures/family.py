"""The interface between online EM and a family of mixture distributions.

Three vectors describe an estimate:

- *Statistics*: the running means of the complete-data statistics (the *moments*), then the constants they refer to.
- *Parameters*: the result of the M-step. The reported *values* come first, then terms precomputed for the E-step.
- *Local coordinates*: displacements, scaled so that the complete-data information is the identity. In them EM is
  gradient ascent with step size 1, independent of the data's units.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from monro.compiler import Buffer, Expr, FunctionBuilder
from monro.stream.buffers import BufferLayout, FloatArray, Shape
from monro.stream.mixtures.rows import WeightedRows

# Added to denominators, so that the ratios of an empty component stay finite.
TINY = 1e-100


class PartShapes(NamedTuple):
    """The named parts of the statistics (`moments`, `constants`) and of the parameters (`values`, `precomputed`)."""

    moments: dict[str, Shape]
    constants: dict[str, Shape]
    values: dict[str, Shape]
    precomputed: dict[str, Shape]


class IncompleteRow(NamedTuple):
    """A row with missing values in a kernel. `target` and `covariance_sums` have `stride` elements between entries."""

    source: Buffer
    target: Buffer
    stride: Expr
    missing_columns: Buffer
    missing_count: Expr
    covariance_sums: Buffer
    covariance_weight: Expr
    workspace: Buffer


class Completion(NamedTuple):
    """The conditional means (rows, columns) and packed covariances of incomplete rows, given one latent value."""

    means: FloatArray
    covariances: FloatArray
    is_missing: NDArray[np.bool_]


@dataclass(frozen=True)
class MixtureFamily(ABC):
    """Mixtures of `component_count` components, for rows of `column_count` real numbers."""

    component_count: int
    column_count: int

    # Whether the family implements `emit_completion` and `compute_completion_terms`.
    allows_missing_values: ClassVar[bool] = False

    @property
    @abstractmethod
    def shapes(self) -> PartShapes:
        """The names of the values are the keys of `estimates_`."""

    @cached_property
    def moment_layout(self) -> BufferLayout:
        return BufferLayout(**self.shapes.moments)

    @cached_property
    def statistic_layout(self) -> BufferLayout:
        return BufferLayout(**self.shapes.moments, **self.shapes.constants)

    @cached_property
    def value_layout(self) -> BufferLayout:
        return BufferLayout(**self.shapes.values)

    @cached_property
    def parameter_layout(self) -> BufferLayout:
        return BufferLayout(**self.shapes.values, **self.shapes.precomputed)

    @property
    def latent_count(self) -> int:
        """The number of values of the latent variable."""
        return self.component_count

    @property
    def coordinate_count(self) -> int:
        """The number of local coordinates: one more than the free parameters, since the weights are renormalised."""
        return self.moment_layout.size

    @property
    def second_moment_count(self) -> int:
        """The size of a component's part "second" of the moments, to which missing values add their covariance."""
        return self.shapes.moments.get("second", (0, 0))[1]

    @property
    def min_component_rows(self) -> int:
        """The number of rows that a component needs in order not to collapse."""
        return 1

    @property
    def has_correlations(self) -> bool:
        """Whether a component has a full covariance matrix."""
        return False

    @property
    def is_unrolled(self) -> bool:
        """Whether kernels unroll their loops over the columns."""
        return self.column_count <= 12

    @abstractmethod
    def emit_log_joint(self, f: FunctionBuilder, parameters: Buffer, row: Buffer, latent: Expr) -> Expr:
        """Return log p(row, latent), without the base measure."""

    @abstractmethod
    def emit_moments(
        self, f: FunctionBuilder, parameters: Buffer, row: Buffer, latent: Expr, responsibility: Expr, sums: Buffer
    ) -> None:
        """Add the complete-data statistics of `row`, times `responsibility`, to `sums`."""

    @abstractmethod
    def emit_m_step(self, f: FunctionBuilder, statistics: Buffer, parameters: Buffer, penalty_weight: Expr) -> None:
        """Write `parameters`. `penalty_weight` is 1 if the log-density includes the penalty, otherwise 0."""

    def emit_completion(self, f: FunctionBuilder, parameters: Buffer, row: IncompleteRow, latent: Expr) -> Expr:
        """Write the conditional means of the missing values, and add their weighted conditional covariance.

        Return the log-density of the observed values minus that of the completed row.
        """
        raise NotImplementedError

    def compute_completion_terms(
        self, parameters: FloatArray, completion: Completion, row_weights: FloatArray, latent: int
    ) -> tuple[FloatArray, FloatArray]:
        """Return the conditional means of the scores, and the weighted sum of their conditional covariances."""
        raise NotImplementedError

    def compute_log_base_measure(self, rows: FloatArray) -> FloatArray | float:
        """Return the term of each row's log-density that depends on no parameter."""
        return 0.0

    @abstractmethod
    def compute_scores(
        self, parameters: FloatArray, rows: FloatArray, latent: int
    ) -> tuple[NDArray[np.intp], FloatArray]:
        """Return the local coordinates that `latent` affects, and the complete-data scores (rows, coordinates)."""

    @abstractmethod
    def compute_gradient(self, parameters: FloatArray, expected_statistics: FloatArray) -> FloatArray:
        """Return the mean score in local coordinates, from the result of an E-step at `parameters`."""

    @abstractmethod
    def compute_value_changes(self, parameters: FloatArray, steps: FloatArray) -> FloatArray:
        """Return the first-order change (steps, values) for local `steps` of shape (steps, coordinates)."""

    @abstractmethod
    def build_statistics(self, values: FloatArray, template: FloatArray) -> FloatArray | None:
        """Invert the M-step, with the variance floors of the statistics `template`; None if `values` is invalid."""

    @abstractmethod
    def generate_starts(self, rows: WeightedRows, rng: np.random.Generator) -> Iterator[FloatArray]:
        """Yield initial statistics indefinitely."""

    def reorder_statistics(self, statistics: FloatArray, order: NDArray[np.intp]) -> FloatArray:
        """Return `statistics` (..., statistics) in which latent value `order[i]` has become latent value i."""
        parts = vars(self.statistic_layout.split_vector(statistics))
        reordered = {name: part.take(order, axis=statistics.ndim - 1) for name, part in parts.items()}
        return self.statistic_layout.pack_parts(*statistics.shape[:-1], **reordered)

    def centre_statistics(self, statistics: FloatArray, reference: FloatArray | None = None) -> FloatArray:
        """Return the moments (..., statistics) about the anchors of `reference`, by default about their own means."""
        return statistics

    @abstractmethod
    def draw_rows(self, parameters: FloatArray, latent: int, row_count: int, rng: np.random.Generator) -> FloatArray:
        """Return random rows, conditional on `latent`."""

    def find_collapsed_components(self, parameters: FloatArray, row_count: float) -> NDArray[np.bool_]:
        """Return a mask of the components with almost no rows or no variance."""
        return self.parameter_layout.get_part(parameters, "weights") * row_count < self.min_component_rows - 0.5

    def count_singular_components(self, parameters: FloatArray, row_count: float) -> int:
        """Return the number of components whose likelihood only a floor keeps finite."""
        return 0

    def build_positivity_mask(self) -> NDArray[np.bool_]:
        """Return a mask of the values that are bounded below by zero."""
        return self.value_layout.pack_parts(weights=1) > 0

    def select_label_order(self, parameters: FloatArray, responsibilities: FloatArray) -> NDArray[np.intp]:
        """Return the canonical order for `reorder_statistics`: that of the components' first rows."""
        is_member = responsibilities > 0.5
        first_rows: NDArray[np.intp] = np.where(is_member.any(axis=1), is_member.argmax(axis=1), is_member.shape[1])
        return first_rows.argsort(kind="stable")

    def compute_weight_changes(self, parameters: FloatArray, steps: FloatArray) -> FloatArray:
        weights = self.parameter_layout.get_part(parameters, "weights")
        unnormalised = np.sqrt(weights) * steps
        total: FloatArray = unnormalised.sum(axis=-1, keepdims=True)
        return unnormalised - weights * total


@lru_cache(maxsize=64)
def intern_family(family: MixtureFamily) -> MixtureFamily:
    """Return the first instance that equals `family`, whose layouts and indices are already computed."""
    return family
