"""Named parts of a flat vector, addressed in the same way from NumPy and from a compiled kernel."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monro.compiler import Buffer, Expr, FunctionBuilder, Index
from monro.compiler.linalg import iterate_indices

FloatArray: TypeAlias = NDArray[np.float64]
InexactArray: TypeAlias = NDArray[np.inexact]  # float64 or complex128
Shape: TypeAlias = tuple[int, ...]

_Part = TypeVar("_Part")


class NamedParts(Generic[_Part]):
    """The parts of a `BufferLayout` as attributes: arrays in NumPy, buffers in a kernel."""

    def __init__(self, parts: dict[str, _Part]) -> None:
        self.__dict__ = parts

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> _Part: ...


class BufferLayout:
    """Named arrays stored consecutively in one vector of `size` elements."""

    def __init__(self, **shapes: Shape) -> None:
        self.shapes, self.size = shapes, 0
        self.offsets: dict[str, int] = {}
        self._slices: dict[str, slice] = {}
        for name, shape in shapes.items():
            self.offsets[name] = self.size
            self.size += math.prod(shape)
            self._slices[name] = slice(self.offsets[name], self.size)

    def get_part(self, vector: FloatArray, name: str) -> FloatArray:
        """Return a view of one part of the last axis of `vector`."""
        part, shape = vector[..., self._slices[name]], self.shapes[name]
        return part if len(shape) == 1 else part.reshape(vector.shape[:-1] + shape)

    def split_vector(self, vector: FloatArray) -> NamedParts[FloatArray]:
        """Return views of all parts of the last axis of `vector`."""
        return NamedParts({name: self.get_part(vector, name) for name in self.shapes})

    def pack_parts(self, *leading_shape: int, **parts: ArrayLike) -> FloatArray:
        """Return a new array of shape (*leading_shape, size). Omitted parts are zero."""
        vector = np.zeros((*leading_shape, self.size))
        for name, part in parts.items():
            self.get_part(vector, name)[...] = part
        return vector

    def split_buffer(self, buffer: Buffer, first_index: Index = 0) -> NamedParts[Buffer]:
        """Return the parts of a kernel's `buffer`, each starting at `first_index` of its first axis."""
        return NamedParts(
            {
                name: buffer + (self.offsets[name] + first_index * math.prod(shape[1:]))
                for name, shape in self.shapes.items()
            }
        )

    @property
    def labels(self) -> list[str]:
        return [label for name, shape in self.shapes.items() for label in format_element_labels(name, shape)]


def format_element_labels(name: str, shape: Shape) -> list[str]:
    """Return `name[i, j]` for every index of `shape`, in row-major order."""
    return [f"{name}{list(index) if index else ''}" for index in itertools.product(*map(range, shape))]


def emit_copy(f: FunctionBuilder, source: Buffer, target: Buffer, count: Index, *, unrolled: bool = False) -> None:
    for index in iterate_indices(f, count, unrolled=unrolled):
        target[index] = source[index]


def emit_increment(buffer: Buffer, index: Index, increment: Expr) -> None:
    buffer[index] = buffer[index] + increment
