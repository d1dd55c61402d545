"""The sample loop of an adaptive filter, vectorised across the taps, and the updates of LMS and normalised LMS.

A complex vector is stored as two planes, real and imaginary. A traced number is a tuple of one or two parts.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, TypeAlias

from monro.compiler import LANE_INDEX, Buffer, Expr, FunctionBuilder, Index, Value, lane_sum, maximum, where
from monro.compiler.linalg import iterate_indices
from monro.stream.buffers import BufferLayout, Shape, emit_copy
from monro.stream.inputs import MAX_MAGNITUDE

LANE_COUNT = 8
# LMS has diverged when its output power exceeds the maximum desired power so far by this factor.
_DIVERGENCE_POWER_RATIO = 1e8
# The default regularisation of NLMS, as a fraction of the mean input power.
_RELATIVE_REGULARISATION = 1e-3

FilterAlgorithm: TypeAlias = Literal["lms", "nlms", "rls"]
Number: TypeAlias = tuple[Expr, ...]


def multiply_numbers(a: Number, b: Number) -> Number:
    return (a[0] * b[0],) if len(a) == 1 else (a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0])


def conjugate_number(number: Number) -> Number:
    return (number[0], *(-part for part in number[1:]))


def scale_number(number: Number, factor: Value) -> Number:
    return tuple(part * factor for part in number)


def compute_squared_modulus(number: Number) -> Expr:
    return sum((part * part for part in number[1:]), number[0] * number[0])


@dataclass(frozen=True)
class FilterSpec:
    """What determines a filter's kernel and memory layout. `plane_count` is 1 if it is real, 2 if complex."""

    algorithm: FilterAlgorithm
    tap_count: int
    plane_count: int

    @property
    def block_count(self) -> int:
        return -(-self.tap_count // LANE_COUNT)

    def __reduce__(self) -> tuple[Callable[..., FilterSpec], tuple[object, ...]]:
        return get_filter_spec, (self.algorithm, self.tap_count, self.plane_count)

    @cached_property
    def state_layout(self) -> BufferLayout:
        """`settings` is (step or forgetting factor, regularisation). `RlsKernelBuilder` describes the parts of RLS.

        `signal_level` is the sum of the input energies for NLMS, and otherwise the maximum desired power.
        """
        padded_length = self.block_count * LANE_COUNT
        vectors: dict[str, Shape] = {"weights": (self.plane_count, padded_length)}
        scalars = ["signal_level", "sample_count"]
        if self.algorithm == "rls":
            vectors["inverse_correlation"] = (self.plane_count, self.tap_count, padded_length)
            vectors["prior_means"] = (self.plane_count, padded_length)
            vectors |= dict.fromkeys(("peak_powers", "prior_precisions", "prior_times"), (padded_length,))
            scalars += ["desired_envelope", "activity", "removal_time"]
        else:
            vectors["inverse_correlation"] = (self.plane_count, 0, padded_length)
        return BufferLayout(**vectors, settings=(2,), **dict.fromkeys(scalars, (1,)))


@lru_cache(maxsize=32)
def get_filter_spec(algorithm: FilterAlgorithm, tap_count: int, plane_count: int) -> FilterSpec:
    """Return the cached instance, so that equal filters share one layout."""
    return FilterSpec(algorithm, tap_count, plane_count)


class FilterKernelBuilder(ABC):
    """Emits a kernel that filters and adapts over `row_count` rows, stopping before one that is not finite or diverges.

    Row i's regressor starts at `inputs[i * row_stride]`, and may be read up to one block past its end. Imaginary parts
    are at `plane_stride` from the real ones in `inputs`, and interleaved in `desired` and `outputs`.
    """

    def __init__(self, f: FunctionBuilder, spec: FilterSpec) -> None:
        self.f, self.spec, self.state = f, spec, spec.state_layout.split_buffer(f.buffers["state"])
        self.planes, self.padded_length = range(spec.plane_count), spec.block_count * LANE_COUNT
        self.is_short = spec.block_count <= 4
        self.step_or_forgetting, self.regularisation = self.state.settings[0], self.state.settings[1]
        self.signal_level = f.create_variable(self.state.signal_level[0], shared=True)
        self.sample_count = f.create_variable(self.state.sample_count[0], shared=True)
        # A short filter's weights stay in registers.
        self.weights = f.allocate_buffer(spec.plane_count * self.padded_length) if self.is_short else self.state.weights

    def iterate_blocks(self) -> Iterator[Index]:
        return iterate_indices(self.f, self.spec.block_count, unrolled=self.is_short)

    def load_block(self, vector: Buffer, block: Index, plane_stride: Index | None = None) -> Number:
        stride = self.padded_length if plane_stride is None else plane_stride
        return tuple((vector + plane * stride).lanes[block] for plane in self.planes)

    def store_block(self, vector: Buffer, block: Index, value: Number) -> None:
        for plane in self.planes:
            (vector + plane * self.padded_length).lanes[block] = value[plane]

    def add_to_weights(self, block: Index, increment: Number) -> None:
        weights = self.load_block(self.weights, block)
        self.store_block(self.weights, block, tuple(weights[plane] + increment[plane] for plane in self.planes))

    def load_regressor(self, row: Buffer, block: Index) -> Number:
        """Return one block of `row`, with zeros past the last tap."""
        parts = self.load_block(row, block, self.f.scalars["plane_stride"])
        if self.spec.tap_count % LANE_COUNT == 0 or (isinstance(block, int) and block < self.spec.block_count - 1):
            return parts
        return tuple(where(block * LANE_COUNT + LANE_INDEX < self.spec.tap_count, part, 0) for part in parts)

    def emit_tap_sum(self, compute_term: Callable[[Index], Number], part_count: int) -> Number:
        accumulators = [self.f.create_variable(0.0) for _ in range(part_count)]
        for block in self.iterate_blocks():
            for accumulator, part in zip(accumulators, compute_term(block), strict=True):
                if isinstance(block, int) and block == 0:
                    accumulator.set(part)
                else:
                    accumulator.add(part)
        return tuple(lane_sum(accumulator.get()) for accumulator in accumulators)

    def emit_inner_product(self, row: Buffer, vector: Buffer, part_count: int) -> Number:
        """Return the first `part_count` parts of `row @ vector`, with no conjugate."""

        def compute_block_product(block: Index) -> Number:
            return multiply_numbers(self.load_regressor(row, block), self.load_block(vector, block))[:part_count]

        return self.emit_tap_sum(compute_block_product, part_count)

    def emit_sample_loop(self) -> None:
        f, spec = self.f, self.spec
        register_count = spec.plane_count * spec.block_count if self.is_short else 0
        emit_copy(f, self.state.weights.lanes, self.weights.lanes, register_count, unrolled=True)
        for i in iterate_indices(f, f.scalars["row_count"] + 1):
            self.emit_maintenance()
            f.break_if(i == f.scalars["row_count"])
            self.emit_sample_update(f.buffers["inputs"] + i * f.scalars["row_stride"], i * spec.plane_count)
        emit_copy(f, self.weights.lanes, self.state.weights.lanes, register_count, unrolled=True)
        self.state.signal_level[0], self.state.sample_count[0] = self.signal_level.get(), self.sample_count.get()

    def emit_sample_update(self, row: Buffer, output_offset: Index) -> None:
        f, algorithm = self.f, self.spec.algorithm
        desired = tuple(f.buffers["desired"][output_offset + plane] for plane in self.planes)
        output = self.emit_inner_product(row, self.weights, self.spec.plane_count)
        (energy,) = self.emit_tap_sum(lambda block: (compute_squared_modulus(self.load_regressor(row, block)),), 1)
        desired_power, output_power = compute_squared_modulus(desired), compute_squared_modulus(output)
        if algorithm == "nlms":
            signal_level = self.signal_level.get() + energy
        else:
            signal_level = maximum(self.signal_level.get(), desired_power)
        is_valid = (energy < MAX_MAGNITUDE**2) & (desired_power < MAX_MAGNITUDE**2) & (output_power < MAX_MAGNITUDE**3)
        if algorithm == "lms":
            is_valid &= output_power <= _DIVERGENCE_POWER_RATIO * signal_level
        f.break_if(~is_valid)
        output = self.emit_update_preparation(row, output)
        error = tuple(desired[plane] - output[plane] for plane in self.planes)
        for plane in self.planes:
            f.buffers["outputs"][output_offset + plane] = output[plane]
        self.signal_level.set(signal_level)
        self.sample_count.add(1.0)
        self.emit_weight_update(row, error, energy, desired_power)

    def emit_maintenance(self) -> None:  # noqa: B027  # An optional hook.
        """Emit what runs before each sample and after the last one."""

    def emit_update_preparation(self, row: Buffer, output: Number) -> Number:
        """Emit the part of the update that does not use the desired value, and return the sample's output."""
        return output

    @abstractmethod
    def emit_weight_update(self, row: Buffer, error: Number, energy: Expr, desired_power: Expr) -> None: ...


class LmsKernelBuilder(FilterKernelBuilder):
    def emit_weight_update(self, row: Buffer, error: Number, energy: Expr, desired_power: Expr) -> None:
        step = self.step_or_forgetting
        if self.spec.algorithm == "nlms":
            step = step / (self.compute_nlms_regularisation(self.signal_level.get()) + energy)
        for block in self.iterate_blocks():
            direction = scale_number(conjugate_number(self.load_regressor(row, block)), step)
            self.add_to_weights(block, multiply_numbers(direction, error))

    def compute_nlms_regularisation(self, energy_sum: Expr) -> Expr:
        """A setting of 0 selects the default, which is proportional to the mean input power."""
        default = _RELATIVE_REGULARISATION / self.spec.tap_count * energy_sum / self.sample_count.get() + 1e-200
        return where(self.regularisation > 0, self.regularisation, default)
