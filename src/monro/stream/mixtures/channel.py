"""row = channel * symbol + noise, with an unknown symbol and noise from a mixture of circular normal distributions.

A row interleaves the real and imaginary parts of the antennas. The latent value is component * len(symbols) + symbol.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from monro.compiler import Buffer, Expr, FunctionBuilder, Index, log, maximum
from monro.compiler.linalg import emit_dot_product, emit_sum, iterate_indices
from monro.stream.buffers import FloatArray, emit_copy, emit_increment
from monro.stream.mixtures.family import TINY, MixtureFamily, PartShapes
from monro.stream.mixtures.rows import WeightedRows

# The minimum noise variance, as a fraction of the received power.
_RELATIVE_FLOOR = 1e-10
# The M-step alternates between the channel and the variances. They are weakly coupled, so a few iterations suffice.
_M_STEP_ITERATIONS = 4


@dataclass(frozen=True)
class ChannelFamily(MixtureFamily):
    """The moments are the means of |symbol|^2, |row|^2 and row * conj(symbol), weighted by responsibility."""

    symbols: tuple[complex, ...]

    @property
    def antenna_count(self) -> int:
        return self.column_count // 2

    @property
    def latent_count(self) -> int:
        return self.component_count * len(self.symbols)

    @property
    def coordinate_count(self) -> int:
        return self.value_layout.size

    @cached_property
    def _mean_symbol_power(self) -> float:
        return float(np.mean(np.abs(self.symbols) ** 2))

    @cached_property
    def rotations(self) -> NDArray[np.complex128]:
        """The rotations that map the constellation onto itself. The channel is identifiable only up to them."""
        points = np.array(self.symbols)
        ratios: NDArray[np.complex128] = points / points[np.abs(points).argmax()]
        mismatches = np.abs(ratios[:, None, None] * points[:, None] - points).min(axis=2).max(axis=1)
        return ratios[np.flatnonzero(mismatches < 1e-6 * math.sqrt(self._mean_symbol_power))]

    @property
    def shapes(self) -> PartShapes:
        scalars = (self.component_count,)
        constants = {"symbols": (1, 2 * len(self.symbols)), "floor": (1,)}
        return PartShapes(
            moments={
                "zeroth": scalars,
                "symbol_power": scalars,
                "received_power": scalars,
                "correlation": (self.component_count, self.column_count),
            },
            constants=constants,
            values={"weights": scalars, "variances": scalars, "channel": (1, self.column_count)},
            precomputed={**constants, "offsets": scalars, "precisions": scalars},
        )

    def _decode_latent(self, parameters: Buffer, latent: Expr) -> tuple[Expr, Expr, Expr]:
        """Return the noise component, and the real and imaginary parts of the symbol."""
        symbol = self.parameter_layout.split_buffer(parameters).symbols + 2 * (latent % len(self.symbols))
        return latent // len(self.symbols), symbol[0], symbol[1]

    def emit_log_joint(self, f: FunctionBuilder, parameters: Buffer, row: Buffer, latent: Expr) -> Expr:
        model = self.parameter_layout.split_buffer(parameters)
        k, real, imaginary = self._decode_latent(parameters, latent)

        def emit_squared_error(i: Index) -> Expr:
            a, b = model.channel[2 * i], model.channel[2 * i + 1]
            return (row[2 * i] - (a * real - b * imaginary)) ** 2 + (row[2 * i + 1] - (a * imaginary + b * real)) ** 2

        offset, precision = model.offsets[k], model.precisions[k]
        squared_error = emit_sum(f, emit_squared_error, self.antenna_count, shared=False, unrolled=self.is_unrolled)
        return offset - precision * squared_error

    def emit_moments(
        self, f: FunctionBuilder, parameters: Buffer, row: Buffer, latent: Expr, responsibility: Expr, sums: Buffer
    ) -> None:
        k, real, imaginary = self._decode_latent(parameters, latent)
        moments = self.moment_layout.split_buffer(sums, k)
        emit_increment(moments.zeroth, 0, responsibility)
        emit_increment(moments.symbol_power, 0, responsibility * (real * real + imaginary * imaginary))
        row_power = emit_dot_product(f, row, row, self.column_count, unrolled=self.is_unrolled)
        emit_increment(moments.received_power, 0, responsibility * row_power)
        for i in iterate_indices(f, self.antenna_count, unrolled=self.is_unrolled):
            a, b = responsibility * row[2 * i], responsibility * row[2 * i + 1]
            emit_increment(moments.correlation, 2 * i, a * real + b * imaginary)
            emit_increment(moments.correlation, 2 * i + 1, b * real - a * imaginary)

    def emit_m_step(self, f: FunctionBuilder, statistics: Buffer, parameters: Buffer, penalty_weight: Expr) -> None:
        moments, model = self.statistic_layout.split_buffer(statistics), self.parameter_layout.split_buffer(parameters)
        component_count, column_count = self.component_count, self.column_count
        emit_copy(f, moments.symbols, model.symbols, 2 * len(self.symbols) + 1)  # The floor follows the symbols.
        for k in iterate_indices(f, component_count):
            model.precisions[k] = 1.0
        for _ in iterate_indices(f, _M_STEP_ITERATIONS):
            denominator = emit_dot_product(f, moments.symbol_power, model.precisions, component_count) + TINY
            for i in iterate_indices(f, column_count):
                column = moments.correlation + i
                numerator = emit_dot_product(f, column, model.precisions, component_count, left_stride=column_count)
                model.channel[i] = numerator / denominator
            channel_power = emit_dot_product(f, model.channel, model.channel, column_count)
            for k in iterate_indices(f, component_count):
                cross_term = emit_dot_product(f, moments.correlation + k * column_count, model.channel, column_count)
                squared_error = moments.received_power[k] - 2 * cross_term + channel_power * moments.symbol_power[k]
                variance = squared_error / (self.antenna_count * (moments.zeroth[k] + TINY))
                variance = model.variances[k] = maximum(variance, moments.floor[0])
                model.precisions[k] = 1 / variance
        total_mass = emit_sum(f, lambda k: moments.zeroth[k] + TINY, component_count)
        for k in iterate_indices(f, component_count):
            weight = model.weights[k] = (moments.zeroth[k] + TINY) / total_mass
            model.offsets[k] = log(weight / len(self.symbols)) - self.antenna_count * log(math.pi * model.variances[k])

    def _compute_channel_scale(self, parameters: FloatArray) -> float:
        """Return the change in the channel per unit of its local coordinates."""
        model = self.parameter_layout.split_vector(parameters)
        return 1 / math.sqrt(2 * self._mean_symbol_power * model.weights @ model.precisions)

    def compute_scores(
        self, parameters: FloatArray, rows: FloatArray, latent: int
    ) -> tuple[NDArray[np.intp], FloatArray]:
        model, (k, symbol_index) = self.parameter_layout.split_vector(parameters), divmod(latent, len(self.symbols))
        symbol, precision, antenna_count = self.symbols[symbol_index], model.precisions[k], self.antenna_count
        errors = rows.view(complex) - model.channel.view(complex) * symbol
        variance_scores = ((np.abs(errors) ** 2).sum(axis=1) * precision - antenna_count) / math.sqrt(antenna_count)
        channel_scores = errors * (2 * symbol.conjugate() * precision * self._compute_channel_scale(parameters))
        noise_scores = np.column_stack([np.ones(len(rows)), variance_scores]) / math.sqrt(model.weights[k])
        indices = np.r_[k, self.component_count + k, 2 * self.component_count : self.coordinate_count]
        return indices, np.hstack([noise_scores, channel_scores.view(float)])

    def compute_gradient(self, parameters: FloatArray, expected_statistics: FloatArray) -> FloatArray:
        model = self.parameter_layout.split_vector(parameters)
        moments = self.statistic_layout.split_vector(expected_statistics)
        signal_power = np.sum(model.channel**2) * moments.symbol_power
        squared_errors = moments.received_power - 2 * moments.correlation @ model.channel[0] + signal_power
        variance_scores = squared_errors * model.precisions - self.antenna_count * moments.zeroth
        error_correlations = moments.correlation - moments.symbol_power[:, None] * model.channel
        return self.value_layout.pack_parts(
            weights=(moments.zeroth - model.weights) / np.sqrt(model.weights),
            variances=variance_scores / np.sqrt(self.antenna_count * model.weights),
            channel=2 * model.precisions @ error_correlations * self._compute_channel_scale(parameters),
        )

    def compute_value_changes(self, parameters: FloatArray, steps: FloatArray) -> FloatArray:
        model, step_parts = self.parameter_layout.split_vector(parameters), self.value_layout.split_vector(steps)
        return self.value_layout.pack_parts(
            len(steps),
            weights=self.compute_weight_changes(parameters, step_parts.weights),
            variances=step_parts.variances * model.variances / np.sqrt(self.antenna_count * model.weights),
            channel=step_parts.channel * self._compute_channel_scale(parameters),
        )

    def build_statistics(self, values: FloatArray, template: FloatArray) -> FloatArray | None:
        model = self.value_layout.split_vector(values)
        if min(model.weights.min(), model.variances.min()) <= 0:
            return None
        floor = self.statistic_layout.get_part(template, "floor")
        return self._pack_statistics(model.weights, model.variances, model.channel[0], floor)

    def _pack_statistics(
        self, weights: FloatArray, variances: FloatArray, channel: FloatArray, floor: FloatArray | float
    ) -> FloatArray:
        symbol_power = weights * self._mean_symbol_power
        return self.statistic_layout.pack_parts(
            zeroth=weights,
            symbol_power=symbol_power,
            received_power=weights * variances * self.antenna_count + symbol_power * (channel @ channel),
            correlation=np.outer(symbol_power, channel),
            symbols=np.array(self.symbols).view(float),
            floor=floor,
        )

    def generate_starts(self, rows: WeightedRows, rng: np.random.Generator) -> Iterator[FloatArray]:
        """Use the principal component of the rows without impulses, at phases from the golden-ratio sequence."""
        row_powers = (rows.values**2).sum(axis=1)
        inliers = rows.values.view(complex)[row_powers <= 4 * np.median(row_powers)]
        eigenvalues, eigenvectors = np.linalg.eigh(inliers.T @ inliers.conj() / len(inliers))
        power = max(eigenvalues[-1], 1e-60)
        weights, variance_ratios = 0.1 ** np.arange(self.component_count), 20.0 ** np.arange(self.component_count)
        variances = power / len(self.symbols) / 2 * variance_ratios
        for attempt in itertools.count():
            phase = np.exp(2j * math.pi * (attempt * (math.sqrt(5) - 1) / 2 % 1) / len(self.rotations))
            channel = eigenvectors[:, -1] * phase * math.sqrt(power / self._mean_symbol_power)
            yield self._pack_statistics(
                weights / weights.sum(), variances, channel.view(float), _RELATIVE_FLOOR * power
            )

    def draw_rows(self, parameters: FloatArray, latent: int, row_count: int, rng: np.random.Generator) -> FloatArray:
        model, (k, symbol_index) = self.parameter_layout.split_vector(parameters), divmod(latent, len(self.symbols))
        signal = (model.channel.view(complex) * self.symbols[symbol_index]).view(float)
        return rng.normal(signal, math.sqrt(model.variances[k] / 2), (row_count, self.column_count))

    def find_collapsed_components(self, parameters: FloatArray, row_count: float) -> NDArray[np.bool_]:
        model = self.parameter_layout.split_vector(parameters)
        return super().find_collapsed_components(parameters, row_count) | (model.variances < 2 * model.floor)

    def build_positivity_mask(self) -> NDArray[np.bool_]:
        return self.value_layout.pack_parts(weights=1, variances=1) > 0

    def select_label_order(self, parameters: FloatArray, responsibilities: FloatArray) -> NDArray[np.intp]:
        """Sort the noise components by variance, and rotate the first antenna's phase nearest to zero."""
        model, points = self.parameter_layout.split_vector(parameters), np.array(self.symbols)
        rotation = self.rotations[(self.rotations * model.channel[0].view(complex)[0]).real.argmax()]
        symbol_order = np.abs(rotation * points[:, None] - points).argmin(axis=1)
        order: NDArray[np.intp] = np.argsort(model.variances)[:, None] * len(points) + symbol_order
        return order.ravel()

    def reorder_statistics(self, statistics: FloatArray, order: NDArray[np.intp]) -> FloatArray:
        """Apply the permutation of the noise components, and the rotation, that are nearest to `order`."""
        components, symbol_indices = np.divmod(order.reshape(self.component_count, -1), len(self.symbols))
        component_order, points = components.mean(axis=1).argsort().argsort(), np.array(self.symbols)
        mismatches = np.abs(self.rotations[:, None, None] * points - points[symbol_indices]).sum(axis=(1, 2))
        parts = vars(self.statistic_layout.split_vector(statistics)).copy()
        for name in self.shapes.moments:
            parts[name] = parts[name].take(component_order, axis=statistics.ndim - 1)
        parts["correlation"] = (parts["correlation"].view(complex) * self.rotations[mismatches.argmin()]).view(float)
        return self.statistic_layout.pack_parts(*statistics.shape[:-1], **parts)
