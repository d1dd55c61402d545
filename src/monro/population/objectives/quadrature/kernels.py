"""Compiled: one subject's integral over its effects, with nodes that adapt to it. The same for every model.

The effects are b = L u, with L L' their covariance, so that the prior of u is standard normal. A subject's nodes are
u = m + inverse(R') z, where z are a rule's nodes, and m and R R' are the mean and precision of u given the data.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from monro.compiler import (
    FLOATS,
    INTS,
    LANE_INDEX,
    Buffer,
    CompileTarget,
    Expr,
    Kernel,
    ModuleBuilder,
    Value,
    compile_static_module,
    convert_to_expr,
    exp,
    extract_lane,
    is_finite,
    lane_max,
    lane_min,
    lane_sum,
    log,
    sqrt,
    sum_terms,
    where,
)
from monro.compiler.linalg import emit_cholesky, emit_forward_substitution
from monro.kernels.workspace import select_max
from monro.population.objectives.quadrature.integrand import INTEGRAND_SIGNATURE, NEGLIGIBLE_WEIGHT
from monro.population.objectives.quadrature.rules import BLOCK_SIZE

# An array of expressions.
_Matrix: TypeAlias = NDArray[np.object_]

_COMMON_SIGNATURE = {
    **dict.fromkeys(("first", "stop", "active_count", "input_count"), int),
    # The addresses of the integrand's functions.
    **dict.fromkeys(("values_address", "derivatives_address", "linearised_address"), int),
    **dict.fromkeys(("subjects", "data"), INTS),
    **dict.fromkeys(("settings", "curvatures", "workspace", "integrand_workspace"), FLOATS),
    # For each theta: L (d, d), the kernel's inputs, and for "integrate" the rows that `_predict_posterior` reads.
    "points": FLOATS,
}
# The nodes are accepted if the mean and covariance of z are within this squared distance of 0 and the identity.
_MAX_MISMATCH, _MAX_PASSES = 0.05, 8
# With a larger squared mean of z, or a smaller conditional variance, the moments are unreliable and the mode is sought.
_MAX_SQUARED_SHIFT, _MIN_RESOLVED_VARIANCE = 2.0, 0.2
# The floors of the pivots of that covariance, and of a precision of u.
_MIN_VARIANCE, _MIN_PRECISION = 0.05, 0.02
# The mode search: its step lengths by lane, of which the first is none, and its longest nominal step in prior SDs.
_STEP_LENGTHS, _MAX_STEP, _MAX_SEARCH_ITERATIONS = (0.0, 3.0, 1.5, 1.0, 0.5, 0.2, 0.04, 0.004), 2.0, 60
# The squared Newton step, in conditional SDs, at which a search for the centre of the nodes ends.
_CENTRING_TOLERANCE = 0.01


def count_score_rows(d: int, n: int) -> int:
    """Return the length of a subject's score: the n active inputs, then (u u' - I) / 2 in its lower triangle."""
    return n + d * (d + 1) // 2


def count_workspace_floats(d: int, n: int, block_count: int) -> int:
    m = count_score_rows(d, n)
    return 2 * BLOCK_SIZE + d + d * n + BLOCK_SIZE * (m + m * m + block_count * (2 * d + 1 + max(n, 1)))


def _make_array(elements: object, *shape: int) -> _Matrix:
    return np.array(elements, object).reshape(shape)


def _load_array(buffer: Buffer, *shape: int) -> _Matrix:
    return _make_array([buffer[index] for index in range(math.prod(shape))], *shape)


def _store_array(buffer: Buffer, values: _Matrix) -> None:
    for index, value in enumerate(values.ravel().tolist()):
        buffer[index] = value


def _sum_squares(values: _Matrix) -> Expr:
    return sum_terms((values * values).flat)


class _SubjectFunction:
    """Builds a function with `_COMMON_SIGNATURE`, and what such functions share."""

    def __init__(self, module: ModuleBuilder, name: str, d: int, **signature: type) -> None:
        self.f = f = module.add_function(name, **_COMMON_SIGNATURE, **signature)
        self.d, self.n, self.identity = d, f.scalars["active_count"], np.eye(d).astype(object)
        # The gradient (d,) and the effects' rows of the Gauss-Newton matrix (d, n).
        self.linearisation = f.buffers["workspace"]
        self.free_memory = (self.linearisation + (d + d * self.n)).advance_to_cache_line()

    def call_integrand(self, address: str, subject: Expr, point: Buffer, **arguments: Buffer | Value) -> None:
        f = self.f
        defaults: dict[str, Buffer | Value] = {name: f.buffers[name] for name in ("data", "settings", "curvatures")}
        defaults |= {"subject": subject, "inputs": point + self.d**2, "block_count": 1, "weights": point}
        workspace = f.buffers["integrand_workspace"]
        f.call_address(f.scalars[address], INTEGRAND_SIGNATURE, workspace=workspace, **defaults | arguments)

    def invert_cholesky(self, matrix: _Matrix, min_pivot: float) -> tuple[_Matrix, _Matrix]:
        """Return the lower Cholesky factor of `matrix` and its inverse. Pivots are raised to `min_pivot`."""
        f, d = self.f, self.d
        buffer, column = f.allocate_buffer(d * d), f.allocate_buffer(d)
        emit_cholesky(
            f,
            lambda i, j: convert_to_expr(matrix[int(i), int(j)]),
            buffer,
            d,
            select_pivot=lambda _, pivot, __: select_max(pivot, min_pivot),
            unrolled=True,
        )
        factor, inverse = 0 * self.identity, 0 * self.identity
        for j in range(d):
            _store_array(column, self.identity[j])
            emit_forward_substitution(f, buffer, column, d, unrolled=True)
            for i in range(j, d):
                factor[i, j], inverse[i, j] = buffer[i * d + j], column[i]
        return factor, inverse

    def linearise_subject(self, subject: Expr, point: Buffer, u: _Matrix) -> tuple[_Matrix, _Matrix]:
        """Return the gradient and the Gauss-Newton precision of the log conditional density at `u`."""
        d, effects, factor = self.d, self.f.allocate_buffer(self.d), _load_array(point, self.d, self.d)
        _store_array(effects, factor @ u)
        self.call_integrand("linearised_address", subject, point, effects=effects, out=self.linearisation)
        rows = _make_array([_load_array(self.linearisation + (d + j * self.n), d) for j in range(d)], d, d)
        return factor.T @ _load_array(self.linearisation, d) - u, factor.T @ rows @ factor + self.identity

    def search_mode(self, subject: Expr, point: Buffer, mode: Buffer, precision: Buffer, tolerance: Value) -> Expr:
        """Move `mode` uphill by Gauss-Newton steps, with a line search across the lanes. Return its log density."""
        f, d = self.f, self.d
        effects, values = f.allocate_buffer(d * BLOCK_SIZE), f.allocate_buffer(2 * BLOCK_SIZE)
        lengths = sum_terms(where(lane == LANE_INDEX, x, 0.0) for lane, x in enumerate(_STEP_LENGTHS))
        log_density = f.create_variable(-math.inf, shared=True)
        with f.emit_for(_MAX_SEARCH_ITERATIONS) as iteration:
            u = _load_array(mode, d)
            gradient, matrix = self.linearise_subject(subject, point, u)
            _store_array(precision, matrix)
            _, inverse = self.invert_cholesky(matrix, 1.0)
            whitened = inverse @ gradient
            step = inverse.T @ whitened
            is_last = _sum_squares(whitened) < tolerance
            with f.emit_if(is_last & (iteration > 0)):
                _store_array(mode, u + step)
                f.break_if(True)
            norm = sqrt(_sum_squares(step))
            scaled = lengths * _MAX_STEP / select_max(norm, _MAX_STEP)
            trials = _make_array([u[j] + where(is_finite(norm), scaled * step[j], 0) for j in range(d)], d)
            _store_array(effects.lanes, _load_array(point, d, d) @ trials)
            self.call_integrand(
                "values_address", subject, point, effects=effects, out=values, weights=values + BLOCK_SIZE
            )
            densities = select_max(values.lanes[0] - _sum_squares(trials) / 2, -math.inf)
            log_density.set(lane_max(densities))
            best = lane_min(where(densities == lane_max(densities), LANE_INDEX, BLOCK_SIZE - 1))
            _store_array(mode, _make_array([extract_lane(x, best) for x in trials], d))
            f.break_if((best == 0) | is_last)
        return log_density.get()


def _add_mode_search(module: ModuleBuilder, d: int) -> None:
    """Replace each start in `modes` (subjects, starts, d + d * d + 1) by a mode, its precision and its log density."""
    builder = _SubjectFunction(module, "search_modes", d, start_count=int, tolerance=float, modes=FLOATS)
    f, start_count = builder.f, builder.f.scalars["start_count"]
    with f.emit_for(f.scalars["first"], f.scalars["stop"]) as unit, f.emit_for(start_count) as start:
        row, subject = f.buffers["modes"] + (unit * start_count + start) * (d + d * d + 1), f.buffers["subjects"][unit]
        row[d + d * d] = builder.search_mode(subject, f.buffers["points"], row, row + d, f.scalars["tolerance"])


def _add_linearisation(module: ModuleBuilder, d: int) -> None:
    """At each mean, write the Gauss-Newton `rows` A (d, n), and to `swept` the precision's inverse times L' A."""
    builder = _SubjectFunction(module, "linearise", d, posteriors=FLOATS, rows=FLOATS, swept=FLOATS)
    f, n, point = builder.f, builder.n, builder.f.buffers["points"]
    with f.emit_for(f.scalars["first"], f.scalars["stop"]) as unit:
        mean = _load_array(f.buffers["posteriors"] + unit * (d + d * d), d)
        _, inverse = builder.invert_cholesky(builder.linearise_subject(f.buffers["subjects"][unit], point, mean)[1], 1)
        transform = inverse.T @ inverse @ _load_array(point, d, d).T
        with f.emit_for(n) as k:
            column = _make_array([builder.linearisation[d + j * n + k] for j in range(d)], d)
            for j, value in enumerate(transform @ column):
                f.buffers["rows"][(unit * d + j) * n + k] = column[j]
                f.buffers["swept"][(unit * d + j) * n + k] = value


class _IntegrationBuilder(_SubjectFunction):
    """Adds "integrate", whose items are groups of subjects, so that sums do not depend on the threads.

    It writes `log_likelihoods` (subjects, points) and the last point's `posteriors` (subjects, d + d * d), a mean and a
    precision. From `order` 1 it writes `scores` (subjects, m), and at 2 the lower triangle of `covariances` (groups, m,
    m), the summed conditional covariances of the complete-data scores.
    """

    def __init__(self, module: ModuleBuilder, d: int) -> None:
        signature: dict[str, type] = {
            **dict.fromkeys(("subject_count", "group_size", "point_count", "max_block_count", "order"), int),
            **dict.fromkeys(("levels", "block_starts"), INTS),
            **dict.fromkeys(("rules", "previous_posteriors", "previous_rows"), FLOATS),
            **dict.fromkeys(("log_likelihoods", "posteriors", "scores", "covariances"), FLOATS),
        }
        super().__init__(module, "integrate", d, **signature)
        f, n, capacity = self.f, self.n, self.f.scalars["max_block_count"]
        self._m = m = n + count_score_rows(d, 0)
        self._deviations = self.free_memory.lanes
        self._products = self._deviations + m
        self._nodes = self._products + m * m
        self._effects = self._nodes + capacity * d
        self._weights = self._effects + capacity * d
        self._gradients = self._weights + capacity
        self._mean, self._precision = f.allocate_buffer(d), f.allocate_buffer(d * d)
        with f.emit_for(f.scalars["first"], f.scalars["stop"]) as group:
            self._emit_group(group)

    def _emit_group(self, group: Expr) -> None:
        f, d, m, order = self.f, self.d, self._m, self.f.scalars["order"]
        group_size, point_count = f.scalars["group_size"], f.scalars["point_count"]
        with f.emit_if(order == 2), f.emit_for(m * m) as index:
            self._products[index] = 0.0
        with f.emit_for(group * group_size, (group + 1) * group_size) as unit:
            f.break_if(unit >= f.scalars["subject_count"])
            subject, level = f.buffers["subjects"][unit], f.buffers["levels"][unit]
            first_block = f.buffers["block_starts"][level]
            block_count = f.buffers["block_starts"][level + 1] - first_block
            rule = f.buffers["rules"].lanes + first_block * (d + 1)
            with f.emit_for(point_count) as index:
                point = f.buffers["points"] + index * (2 * d * d + d + self.n + f.scalars["input_count"])
                self._predict_posterior(unit, point)
                log_likelihood, scale = self._adapt_nodes(subject, point, rule, block_count, index == point_count - 1)
                f.buffers["log_likelihoods"][unit * point_count + index] = log_likelihood
                with f.emit_if((order > 0) & is_finite(log_likelihood)):
                    self._differentiate_integral(unit, subject, point, block_count, scale)
            posterior = f.buffers["posteriors"] + unit * (d + d * d)
            _store_array(posterior, np.concatenate([_load_array(self._mean, d), _load_array(self._precision, d * d)]))
        with f.emit_if(order == 2), f.emit_for(m * m) as index:
            f.buffers["covariances"][group * m * m + index] = lane_sum(self._products[index])

    def _predict_posterior(self, unit: Expr, point: Buffer) -> None:
        """Combine the new prior with the normal likelihood that the previous posterior implies.

        After the inputs, `point` has M (d, d) and s (d,), for which the previous u is s + M u, and the change in each
        active input that is no effect.
        """
        f, d, n = self.f, self.d, self.n
        previous, move = (
            f.buffers["previous_posteriors"] + unit * (d + d * d),
            point + (d * d + f.scalars["input_count"]),
        )
        mean, precision = _load_array(previous, d), _load_array(previous + d, d, d)
        transform, shift = _load_array(move, d, d), _load_array(move + d * d, d)
        sums = [f.create_variable(0.0, shared=True) for _ in range(d)]
        with f.emit_for(d, n) as k:
            for j, total in enumerate(sums):
                total.add(f.buffers["previous_rows"][(unit * d + j) * n + k] * move[d * d + d + k])
        slopes = transform.T @ (precision @ (mean - shift) + shift)
        slopes -= _load_array(point, d, d).T @ _make_array([total.get() for total in sums], d)
        predicted = transform.T @ (precision - self.identity) @ transform + self.identity
        _, inverse = self.invert_cholesky(predicted, _MIN_PRECISION)
        _store_array(self._mean, inverse.T @ (inverse @ slopes))
        _store_array(self._precision, predicted)

    def _adapt_nodes(
        self, subject: Expr, point: Buffer, rule: Buffer, block_count: Expr, is_last_point: Expr
    ) -> tuple[Expr, Expr]:
        """Repeat the rule until it matches the moments that it gives. Return the log integral, and 1 / sum(weights)."""
        f, d = self.f, self.d
        log_likelihood, scale = f.create_variable(0.0, shared=True), f.create_variable(0.0, shared=True)
        has_searched = f.create_variable(False, shared=True)
        with f.emit_for(1, _MAX_PASSES + 1) as pass_count:
            centre = _load_array(self._mean, d)
            factor, inverse = self.invert_cholesky(_load_array(self._precision, d, d), _MIN_PRECISION)
            with f.emit_for(block_count) as block:
                u = centre + inverse.T @ _load_array(rule + block * (d + 1), d)
                _store_array(self._nodes + block * d, u)
                _store_array(self._effects + block * d, _load_array(point, d, d) @ u)
            arguments: dict[str, Buffer | Value] = {
                "effects": self._effects,
                "out": self._weights,
                "weights": self._gradients,
            }
            self.call_integrand("values_address", subject, point, block_count=block_count, **arguments)
            peak, total, mean, covariance = self._weigh_nodes(rule, block_count)
            is_feasible = is_finite(peak)
            log_likelihood.set(where(is_feasible, peak + log(total * math.prod(inverse.diagonal())), -math.inf))
            scale.set(1 / total)

            mismatch = _sum_squares(mean) + _sum_squares(covariance - self.identity) / 2
            is_finished = (is_feasible & (mismatch < _MAX_MISMATCH)) | (pass_count == _MAX_PASSES)
            f.break_if(is_finished & ~is_last_point)
            covariance_factor, whitening = self.invert_cholesky(covariance, _MIN_VARIANCE)
            root = factor @ whitening.T
            _store_array(self._mean, centre + inverse.T @ mean)
            _store_array(self._precision, root @ root.T)
            with f.emit_if(~is_feasible):
                # Try the prior, ever wider. The last pass leaves the prior itself.
                width = where(pass_count == _MAX_PASSES, 1.0, (convert_to_expr(pass_count) + 1) / 2)
                _store_array(self._mean, np.zeros(d, object))
                _store_array(self._precision, self.identity * _make_array([1 / width**2], 1))
            f.break_if(is_finished)
            is_far = _sum_squares(mean) > _MAX_SQUARED_SHIFT
            for pivot in covariance_factor.diagonal():
                is_far |= pivot * pivot < _MIN_RESOLVED_VARIANCE
            with f.emit_if(is_feasible & is_far & ~has_searched.get()):
                self.search_mode(subject, point, self._mean, self._precision, _CENTRING_TOLERANCE)
                has_searched.set(True)
        return log_likelihood.get(), scale.get()

    def _weigh_nodes(self, rule: Buffer, block_count: Expr) -> tuple[Expr, Expr, _Matrix, _Matrix]:
        """Turn log-likelihoods into weights. Return their log scale and sum, and the mean and covariance of z."""
        f, d, weights = self.f, self.d, self._weights
        peaks = f.create_variable(-math.inf)
        with f.emit_for(block_count) as block:
            log_prior = -_sum_squares(_load_array(self._nodes + block * d, d)) / 2
            weights[block] = log_weight = select_max(weights[block] + log_prior + rule[block * (d + 1) + d], -math.inf)
            peaks.set(select_max(peaks.get(), log_weight))
        peak = f.emit_value(lane_max(peaks.get()))
        # The moments of (1, z).
        sums = {(i, j): f.create_variable(0.0) for i in range(d + 1) for j in range(i + 1)}
        with f.emit_for(block_count) as block:
            weights[block] = weight = exp(weights[block] - peak)
            z = [1.0, *_load_array(rule + block * (d + 1), d)]
            for (i, j), variable in sums.items():
                variable.add(weight * z[i] * z[j])
        total, moments = lane_sum(sums[0, 0].get()), np.empty((d + 1, d + 1), object)
        for (i, j), variable in sums.items():
            moments[i, j] = moments[j, i] = lane_sum(variable.get()) * (1 / total)
        return peak, total, moments[0, 1:], moments[1:, 1:] - moments[1:, :1] @ moments[:1, 1:]

    def _differentiate_integral(self, unit: Expr, subject: Expr, point: Buffer, block_count: Expr, scale: Expr) -> None:
        """Apply Fisher's identity, and the covariance of Louis', with the nodes fixed."""
        f, d, n, m, weights = self.f, self.d, self.n, self._m, self._weights
        scores, deviations = f.buffers["scores"] + unit * m, self._deviations
        with f.emit_for(block_count) as block:
            weights[block] = weights[block] * scale
        arguments: dict[str, Buffer | Value] = {"effects": self._effects, "weights": weights, "out": self._gradients}
        self.call_integrand("derivatives_address", subject, point, block_count=block_count, **arguments)

        def load_gradient(block: Expr, j: Expr) -> Expr:
            return where(weights[block] > NEGLIGIBLE_WEIGHT, self._gradients[block * n + j], 0)

        def load_prior_scores(block: Expr) -> list[Expr]:
            u = _load_array(self._nodes + block * d, d)
            return [(u[i] * u[j] - float(i == j)) / 2 for i in range(d) for j in range(i + 1)]

        with f.emit_for(n) as j:
            total = f.create_variable(0.0)
            with f.emit_for(block_count) as block:
                total.add(weights[block] * load_gradient(block, j))
            scores[j] = lane_sum(total.get())
        totals = [f.create_variable(0.0) for _ in range(count_score_rows(d, 0))]
        with f.emit_for(block_count) as block:
            for total, value in zip(totals, load_prior_scores(block), strict=True):
                total.add(weights[block] * value)
        for index, total in enumerate(totals):
            scores[n + index] = lane_sum(total.get())

        with f.emit_if(f.scalars["order"] == 2), f.emit_for(block_count) as block:
            with f.emit_for(n) as j:
                deviations[j] = load_gradient(block, j) - scores[j]
            for index, value in enumerate(load_prior_scores(block)):
                deviations[n + index] = value - scores[n + index]
            with f.emit_for(m) as j:
                weighted, row = weights[block] * deviations[j], self._products + j * m
                with f.emit_for(j + 1) as k:
                    row[k] = row[k] + weighted * deviations[k]


def build_quadrature_module(effect_count: int) -> ModuleBuilder:
    module = ModuleBuilder(BLOCK_SIZE, inline_math=True)
    _IntegrationBuilder(module, effect_count)
    _add_linearisation(module, effect_count)
    _add_mode_search(module, effect_count)
    return module


@lru_cache(maxsize=8)
def compile_quadrature_kernels(effect_count: int, target: CompileTarget) -> Mapping[str, Kernel]:
    """Return "integrate", "linearise" and "search_modes" for `target`, which must be the current one."""
    return compile_static_module(build_quadrature_module, effect_count)
