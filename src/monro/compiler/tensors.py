"""Small arrays inside kernels, with one element per lane, and sums of products over them in Einstein's notation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import reduce
from operator import mul

from monro.compiler.codegen.function import FunctionBuilder
from monro.compiler.codegen.memory import Buffer
from monro.compiler.graph.expression import Expr, Index, Value
from monro.frozen import frozen_dataclass


@frozen_dataclass(eq=False)
class Tensor:
    """A strided view of `buffer`. Sizes, strides and the offset are integers or shared expressions."""

    buffer: Buffer
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    offset: Index = 0

    @classmethod
    def create_contiguous(cls, buffer: Buffer, *shape: Index) -> Tensor:
        """Return the row-major view of the start of `buffer`."""
        return cls(buffer, shape, tuple(reduce(mul, shape[axis + 1 :], 1) for axis in range(len(shape))))

    def __getitem__(self, key: Index | slice | tuple[Index | slice, ...]) -> Tensor:
        """Return a view, as NumPy would. A slice has no step and no negative bound."""
        items = key if isinstance(key, tuple) else (key,)
        shape, strides, offset = [], [], self.offset
        for item, size, stride in zip(items, self.shape, self.strides, strict=False):
            first = item if not isinstance(item, slice) else 0 if item.start is None else item.start
            offset = offset + first * stride
            if isinstance(item, slice):
                shape.append((size if item.stop is None else item.stop) - first)
                strides.append(stride)
        return Tensor(self.buffer, (*shape, *self.shape[len(items) :]), (*strides, *self.strides[len(items) :]), offset)

    def split_axis(self, outer_size: int, inner_size: int) -> Tensor:
        """Return the view whose first two axes are this one's first."""
        strides = (self.strides[0] * inner_size, *self.strides)
        return Tensor(self.buffer, (outer_size, inner_size, *self.shape[1:]), strides, self.offset)

    def get(self, *indices: Index) -> Expr:
        return self.buffer[self[indices].offset]

    def set(self, value: Value, *indices: Index) -> None:
        self.buffer[self[indices].offset] = value

    def add(self, value: Value, *indices: Index) -> None:
        self.set(self.get(*indices) + value, *indices)


def iterate_grid(f: FunctionBuilder, sizes: Sequence[Index]) -> Iterator[tuple[Index, ...]]:
    """Yield the indices of nested compiled loops once, or not at all if one of `sizes` is the integer 0."""
    if any(isinstance(size, int) and size == 0 for size in sizes):
        return
    with ExitStack() as loops:
        yield tuple(
            0 if isinstance(size, int) and size == 1 else loops.enter_context(f.emit_for(size)) for size in sizes
        )


def emit_fill(f: FunctionBuilder, tensor: Tensor, value: Value = 0.0) -> None:
    """Set every element of `tensor` to `value`."""
    for indices in iterate_grid(f, tensor.shape):
        tensor.set(value, *indices)


def emit_contraction(f: FunctionBuilder, subscripts: str, *operands: Tensor) -> Expr:
    """Return the sum over all indices of the product of `operands`, such as the trace for `"ab,ba"`."""
    labels = subscripts.split(",")
    sizes = {
        label: size for axes, x in zip(labels, operands, strict=True) for label, size in zip(axes, x.shape, strict=True)
    }
    total = f.create_variable(0.0)
    for indices in iterate_grid(f, list(sizes.values())):
        index = dict(zip(sizes, indices, strict=True))
        total.add(
            reduce(mul, (x.get(*(index[label] for label in axes)) for axes, x in zip(labels, operands, strict=True)))
        )
    return total.get()


def emit_einsum(
    f: FunctionBuilder, subscripts: str, *operands: Tensor, out: Tensor, scale: Value = 1.0, accumulate: bool = False
) -> None:
    """Write `scale * np.einsum(subscripts, *operands)` to `out`, or add it if `accumulate`."""
    inputs, output = subscripts.split("->")
    labels = inputs.split(",")
    summed = ",".join("".join(label for label in axes if label not in output) for axes in labels)
    for indices in iterate_grid(f, out.shape):
        index = dict(zip(output, indices, strict=True))
        views = [
            x[tuple(index.get(label, slice(None)) for label in axes)] for axes, x in zip(labels, operands, strict=True)
        ]
        (out.add if accumulate else out.set)(scale * emit_contraction(f, summed, *views), *indices)


def emit_projection(f: FunctionBuilder, basis: Tensor, vectors: Tensor) -> None:
    """Remove from `vectors` (count, length) their components along the orthonormal `basis`, one after another."""
    for axis, index in iterate_grid(f, (basis.shape[0], vectors.shape[0])):
        component = emit_contraction(f, "j,j", basis[axis], vectors[index])
        emit_einsum(f, "j->j", basis[axis], out=vectors[index], scale=-component, accumulate=True)
