"""A traced log-density as frozen data, and the derivatives that the update rules need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from monro.compiler import (
    Expr,
    compute_derivatives,
    convert_to_expr,
    decode_graph,
    encode_graph,
    exp,
    find_symbols,
    is_constant,
    log,
    make_symbol,
    maximum,
)
from monro.storage.schema import JsonObject, Schema, map_fields
from monro.stream.buffers import BufferLayout, FloatArray
from monro.stream.recursive.declarations import ParameterField, VectorField, expand_parameters
from monro.stream.recursive.kinks import build_excess_terms

# Prefixes of symbol names. They are stored in state files.
THETA_PREFIX, ROW_PREFIX, STATISTIC_PREFIX = "theta", "row", "mean"

_DATA_SCHEMA = Schema(VectorField, "field", map_fields("name", "shape", "is_complex"))
_PARAMETER_SCHEMA = Schema(
    ParameterField,
    "unknown",
    map_fields(
        "name", "shape", "is_complex", start="starts", low="lower_bounds", high="upper_bounds", are_weights="is_simplex"
    ),
)

LowerTriangle: TypeAlias = dict[tuple[int, int], Expr]
_Field = TypeVar("_Field", bound=VectorField)


def make_symbols(prefix: str, count: int) -> list[Expr]:
    return [make_symbol(f"{prefix} {i}") for i in range(count)]


class DensityDerivatives(NamedTuple):
    """One row's `log_density`, and for each latent value its probability, score and negative Hessian."""

    log_density: Expr
    responsibilities: list[Expr]
    scores: list[list[Expr]]
    curvatures: list[LowerTriangle]
    has_variable_curvature: bool  # Whether `curvatures` depend on theta.

    def compute_expectation(self, values: Iterable[Expr]) -> Expr:
        return convert_to_expr(sum(weight * value for weight, value in zip(self.responsibilities, values, strict=True)))

    def average_matrices(self, matrices: Sequence[LowerTriangle]) -> LowerTriangle:
        return {key: self.compute_expectation(matrix[key] for matrix in matrices) for key in matrices[0]}

    def build_complete_outer(self) -> LowerTriangle:
        keys = self.curvatures[0]
        return self.average_matrices([{(i, j): score[i] * score[j] for i, j in keys} for score in self.scores])


@dataclass(frozen=True, eq=False)
class TracedDensity:
    """`log_joints` has log p(row, latent) for each latent value, in the symbols "theta i" and "row i".

    For online EM on sufficient statistics, `statistics` has those of each latent value consecutively, and `m_step` has
    each free parameter in the symbols "mean i". Otherwise both are empty.
    """

    data_fields: tuple[VectorField, ...]
    parameters: tuple[ParameterField, ...]
    log_joints: tuple[Expr, ...]
    statistics: tuple[Expr, ...] = ()
    m_step: tuple[Expr, ...] = ()

    @cached_property
    def free_count(self) -> int:
        """The length of theta."""
        return sum(parameter.free_count for parameter in self.parameters)

    @cached_property
    def column_count(self) -> int:
        return sum(field.size for field in self.data_fields)

    @property
    def statistic_count(self) -> int:
        return len(self.statistics) // len(self.log_joints)

    @cached_property
    def _identity_key(self) -> tuple[object, ...]:
        """Equal for equal densities: nodes are interned, so their ids are valid while the density is alive."""
        graphs = (self.log_joints, self.statistics, self.m_step)
        return self.data_fields, self.parameters, *(tuple(map(id, roots)) for roots in graphs)

    def __hash__(self) -> int:
        return hash(self._identity_key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TracedDensity) and self._identity_key == other._identity_key

    def __reduce__(self) -> tuple[Callable[[JsonObject], TracedDensity], tuple[JsonObject]]:
        return TracedDensity.from_dict, (self.to_dict(),)

    @cached_property
    def initial_theta(self) -> FloatArray:
        return np.array([start for parameter in self.parameters for start in parameter.starts[: parameter.free_count]])

    @cached_property
    def _value_offset(self) -> FloatArray:
        return np.array(expand_parameters(self.parameters, [0.0] * self.free_count))

    @cached_property
    def jacobian(self) -> FloatArray:
        """The constant derivative (free parameters, values) of `compute_values`."""
        unit_vectors: list[list[float]] = np.eye(self.free_count).tolist()
        unit_values: FloatArray = np.array([expand_parameters(self.parameters, vector) for vector in unit_vectors])
        return unit_values - self._value_offset

    def compute_values(self, theta: FloatArray) -> FloatArray:
        """Return the reported values: `theta` with the last element of each simplex inserted."""
        return self._value_offset + theta @ self.jacobian

    @cached_property
    def labels(self) -> list[str]:
        return [label for parameter in self.parameters for label in parameter.labels]

    @cached_property
    def bounds(self) -> tuple[FloatArray, FloatArray]:
        """The lower and upper bounds of the reported values."""
        return (
            np.concatenate([parameter.lower_bounds for parameter in self.parameters]),
            np.concatenate([parameter.upper_bounds for parameter in self.parameters]),
        )

    def compute_distances_to_bound(self, theta: FloatArray) -> FloatArray:
        """Return each reported value's distance to its nearer bound; negative outside the bounds."""
        (low, high), values = self.bounds, self.compute_values(theta)
        return np.minimum(values - low, high - values)

    @cached_property
    def term_layout(self) -> BufferLayout:
        """The terms of one row. Only the lower triangles of the matrices are filled.

        `observed` and `complete` are the negative Hessians of the observed-data and the complete-data log-density.
        `outer` and `complete_outer` are the outer products of the corresponding scores.
        """
        size = self.free_count
        matrices = dict.fromkeys(("observed", "outer", "complete", "complete_outer"), (size, size))
        return BufferLayout(
            log_density=(1,), score=(size,), **matrices, statistics=(self.statistic_count,), kink_excess=self.kink_shape
        )

    @cached_property
    def kink_indices(self) -> list[int]:
        """The parameters in which the log-density is piecewise linear."""
        curvatures = self.derivatives.curvatures[0]
        return [i for i in range(self.free_count) if not self.has_latent and is_constant(curvatures[i, i], 0)]

    @property
    def kink_shape(self) -> tuple[int, int]:
        """The shape of `kink_excess`; see `build_excess_terms`."""
        return (self.free_count, self.free_count) if self.kink_indices else (0, 0)

    @property
    def has_latent(self) -> bool:
        return len(self.log_joints) > 1

    @property
    def derivatives(self) -> DensityDerivatives:
        return _build_derivatives(self)

    def build_term_expressions(self) -> dict[int, Expr]:
        """Return the terms by index in `term_layout`, from Fisher's identity and Louis' formula."""
        size, offsets, derivatives = self.free_count, self.term_layout.offsets, self.derivatives
        scores = [derivatives.compute_expectation(by_latent) for by_latent in zip(*derivatives.scores, strict=True)]
        terms = {offsets["log_density"]: derivatives.log_density} | dict(enumerate(scores, offsets["score"]))
        complete_outers = derivatives.build_complete_outer()
        for (i, j), complete in derivatives.average_matrices(derivatives.curvatures).items():
            complete_outer, outer = complete_outers[i, j], scores[i] * scores[j]
            observed = complete - (complete_outer - outer) if self.has_latent else complete
            entries = {"observed": observed, "outer": outer, "complete": complete, "complete_outer": complete_outer}
            terms |= {offsets[name] + i * size + j: entry for name, entry in entries.items()}
        for i in range(self.statistic_count):
            statistics = self.statistics[i :: self.statistic_count]
            terms[offsets["statistics"] + i] = derivatives.compute_expectation(statistics)
        excess_terms = build_excess_terms(make_symbols(THETA_PREFIX, size), scores, self.kink_indices)
        return terms | {offsets["kink_excess"] + i * size + j: term for (i, j), term in excess_terms.items()}

    def to_dict(self) -> JsonObject:
        return {
            "data": [_DATA_SCHEMA.extract_fields(field) for field in self.data_fields],
            "unknowns": [_PARAMETER_SCHEMA.extract_fields(parameter) for parameter in self.parameters],
            "joints": encode_graph(self.log_joints),
            "statistics": encode_graph(self.statistics),
            "maximiser": encode_graph(self.m_step),
        }

    @classmethod
    def from_dict(cls, stored: JsonObject) -> TracedDensity:
        def decode_roots(key: str) -> tuple[Expr, ...]:
            encoded_nodes, root_indices = stored[key]
            nodes = decode_graph(encoded_nodes)
            return tuple(nodes[index] for index in root_indices)

        return cls(
            tuple(_decode_field(_DATA_SCHEMA, field) for field in stored["data"]),
            tuple(_decode_field(_PARAMETER_SCHEMA, parameter) for parameter in stored["unknowns"]),
            decode_roots("joints"),
            decode_roots("statistics"),
            decode_roots("maximiser"),
        )


@lru_cache(maxsize=32)
def _build_derivatives(density: TracedDensity) -> DensityDerivatives:
    log_joints, latent_count = density.log_joints, len(density.log_joints)
    log_density, responsibilities = log_joints[0], [convert_to_expr(1.0)]
    if density.has_latent:
        max_log_joint = maximum(*log_joints)
        ratios = [exp(log_joint - max_log_joint) for log_joint in log_joints]
        normaliser = sum(ratios[1:], ratios[0])
        log_density = max_log_joint + log(normaliser)
        responsibilities = [ratio * (1 / normaliser) for ratio in ratios]
    theta = make_symbols(THETA_PREFIX, density.free_count)
    # Indexed by parameter, then by latent value.
    scores = [compute_derivatives(log_joints, symbol) for symbol in theta]
    curvatures: list[LowerTriangle] = [{} for _ in log_joints]
    for j, symbol in enumerate(theta):
        hessians = compute_derivatives([score for by_latent in scores[j:] for score in by_latent], symbol)
        for index, hessian in enumerate(hessians):
            curvatures[index % latent_count][j + index // latent_count, j] = -hessian
    is_variable = not set(theta).isdisjoint(find_symbols(entry for matrix in curvatures for entry in matrix.values()))
    scores_by_latent = [list(by_parameter) for by_parameter in zip(*scores, strict=True)]
    return DensityDerivatives(log_density, responsibilities, scores_by_latent, curvatures, is_variable)


def _decode_field(schema: Schema[_Field], stored: JsonObject) -> _Field:
    return schema.build_instance({key: tuple(item) if isinstance(item, list) else item for key, item in stored.items()})
