"""The vector theta that is estimated, and what it means.

theta holds the free typical values on their normal scales, then log variances, then logits of partial correlations,
then the log variances between groups, so every theta is a valid model.

The kernel's *active* inputs are the random effects, followed by the free parameters that
have none (*fixed-effect-only* parameters). Scores and information are first computed for the *moment coordinates*: the
active inputs' means and the entries of the covariance matrix. `compute_jacobian` carries them to theta.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from monro.errors import ModelError
from monro.kernels import EventTable
from monro.models import EffectId, Model
from monro.models.parameter_id import format_sd_label
from monro.models.shared_values import group_equal_blocks
from monro.optimisation.arrays import Array, IntArray, make_symmetric
from monro.optimisation.coordinates import CoordinateKind, Coordinates
from monro.population.problem.correlations import compute_correlation_logits, create_correlations
from monro.population.problem.discontinuities import find_discontinuous_parameters

MAX_EFFECT_COUNT = 200
_TYPICAL_KINDS = {
    "identity": CoordinateKind.REAL,
    "log": CoordinateKind.LOG,
    "shifted log": CoordinateKind.LOG,
    "logit": CoordinateKind.LOGIT,
}
# By whether the effect has no unit.
_VARIANCE_KINDS = {False: CoordinateKind.LOG_VARIANCE, True: CoordinateKind.UNITLESS_LOG_VARIANCE}
# Central differences with respect to a correlation's logit.
_COVARIANCE_STEP = 1e-4
_TINY_VARIANCE = 1e-200


class Parameterisation:
    """The layout of theta for one model and data set. In its methods, theta may have leading axes unless noted.

    `labels` are the names of the coordinates in messages, if they are not the model's.
    """

    def __init__(self, event_table: EventTable, labels: Sequence[str] | None = None) -> None:
        model = self.model = event_table.model
        fixed, starts, parameters = model.fixed, model.starts, model.parameters

        # For each effect: its identifier, its kernel input and its parameter.
        effects = [(EffectId(p.name), index, p) for index, p in enumerate(parameters) if p.sd]
        effects += [
            (EffectId(p.name, level, occasion), index, p)
            for p in parameters
            for level, _ in p.between
            for occasion, index in enumerate(event_table.occasion_inputs[p.name, level], 1)
        ]
        self.effect_count = len(effects)
        if self.effect_count > MAX_EFFECT_COUNT:
            raise ModelError(
                f"A subject has {self.effect_count} random effects, counting each occasion's, and the limit is "
                f"{MAX_EFFECT_COUNT}. Merge occasions, or let fewer parameters vary between them."
            )
        self.effect_names = [effect_id.label for effect_id, _, _ in effects]
        typical_inputs = [index for index, p in enumerate(parameters) if p.name not in fixed]
        input_indices = [index for _, index, _ in effects]
        without_effect = [index for index in typical_inputs if not parameters[index].sd]
        in_threshold, piecewise_constant = find_discontinuous_parameters(model, without_effect)
        input_indices += [index for index in without_effect if index not in piecewise_constant]
        # For each active input: its index among the kernel's inputs, and its parameter.
        self.input_indices = np.array(input_indices, np.int64)
        self.active_count = len(input_indices)
        self.active_parameters = [p for _, _, p in effects] + [parameters[i] for i in input_indices[len(effects) :]]
        self._initial_inputs = np.zeros(event_table.input_count)
        self._initial_inputs[: len(parameters)] = [p.convert_to_normal(p.start) for p in parameters]

        self._typical_indices = np.array(typical_inputs, np.int64)
        self.free_parameters = [parameters[index] for index in typical_inputs]
        self.typical = slice(0, len(self.free_parameters))
        # For each free typical value, its index among the active inputs; -1 if it has no derivative to measure.
        active_indices = [input_indices.index(i) if i in input_indices else -1 for i in typical_inputs]
        self.active_indices = np.array(active_indices, np.int64)
        # The coordinates of the free typical values that are the means of effects, and of the others.
        effect_means = [i for i, index in enumerate(active_indices) if 0 <= index < self.effect_count]
        self.effect_means = np.array(effect_means, np.int64)
        self.fixed_effect_only = (self.active_indices >= self.effect_count).nonzero()[0]

        get_source = model.parameter_index.get_source
        sd_labels = [get_source(effect_id.sd_id.label) for effect_id, _, _ in effects]
        free_sds = [label for label in dict.fromkeys(sd_labels) if label not in fixed]
        self.variances = slice(self.typical.stop, self.typical.stop + len(free_sds))
        # Element [k, j] is 1 where effect j has free variance k. A parameter's occasions share one, as shared SDs do.
        membership = [[float(label == other) for other in sd_labels] for label in free_sds]
        self.variance_membership = np.array(membership).reshape(len(free_sds), self.effect_count)
        self._fixed_log_variances = np.array([2 * np.log(starts[label]) * (label in fixed) for label in sd_labels])
        is_unitless = self.variance_membership @ np.array([p.scale != "identity" for _, _, p in effects], float) > 0

        self.names = [p.name for p in self.free_parameters] + free_sds
        self._blocks = []
        for copies in group_equal_blocks(model.blocks, model.parameter_index):
            effect_indices = [
                [self.effect_names.index(EffectId(name, block.level, effect_id.occasion).label) for name in block.names]
                for block in copies
                for effect_id, _, _ in effects
                if (effect_id.name, effect_id.level) == (block.names[0], block.level)
            ]
            free_labels = dict.fromkeys(get_source(label) for label in copies[0].labels if label not in fixed)
            self._blocks.append(create_correlations(copies[0], effect_indices, len(self.names), len(free_labels)))
            self.names += free_labels
        self.correlations = slice(self.variances.stop, len(self.names))
        group_sds = {format_sd_label(p.name, level): p for p in parameters for level, _ in p.groups}
        group_sds = {label: p for label, p in group_sds.items() if label not in fixed}
        self.names += group_sds
        self.group_variances = slice(self.correlations.stop, len(self.names))
        self.initial_theta = np.concatenate(
            [
                self._initial_inputs[self._typical_indices],
                [2 * np.log(starts[label]) for label in free_sds],
                *(block.initial_logits for block in self._blocks),
                [2 * np.log(starts[label]) for label in group_sds],
            ]
        )
        kinds = [
            CoordinateKind.NEGATED_LOG if p.bound_side > 0 else _TYPICAL_KINDS[p.scale] for p in self.free_parameters
        ]
        kinds += [_VARIANCE_KINDS[x] for x in is_unitless.tolist()]
        kinds += [CoordinateKind.CORRELATION] * (self.correlations.stop - len(kinds))
        kinds += [_VARIANCE_KINDS[p.scale != "identity"] for p in group_sds.values()]
        discontinuous = [typical_inputs.index(index) for index in in_threshold]
        # A coefficient that starts at 0 may be in the units of the observations.
        magnitude = np.abs(event_table.dataset.dv[event_table.rows])
        default_magnitude = float(np.fmax.reduce(magnitude, initial=1.0))
        self.coordinates = Coordinates(
            labels or self.names, kinds, self.initial_theta, discontinuous, default_magnitude
        )

        # The blocks whose coordinates are not those of `convert_to_reported`, as a pair's is.
        self.reparameterised_blocks = [block for block in self._blocks if len(block.initial_matrix) > 2]
        self._identity = np.eye(self.effect_count)
        pattern = self._identity.astype(bool)
        for partials in self._blocks:
            pattern[partials.rows, partials.columns] = True
        # The entries of the covariance matrix that are not structural zeros.
        self.entry_rows, self.entry_columns = pattern.nonzero()
        # The entries on and under the diagonal, and their transposes. Both have the same row in the Jacobian.
        self.lower_entries = (self.entry_rows >= self.entry_columns).nonzero()[0]
        self.upper_entries = np.lexsort((self.entry_rows, self.entry_columns))[self.lower_entries]
        self.distinct_moments = np.concatenate([np.arange(self.active_count), self.active_count + self.lower_entries])
        self.moment_count = self.active_count + len(self.entry_rows)
        self._constant_jacobian = np.zeros((self.moment_count, len(self.names)))
        differentiable = (self.active_indices >= 0).nonzero()[0]
        self._constant_jacobian[self.active_indices[differentiable], differentiable] = 1
        self._entry_membership = (
            self.variance_membership[:, self.entry_rows] + self.variance_membership[:, self.entry_columns]
        ).T / 2
        steps = np.eye(len(self.names))[self.correlations] * _COVARIANCE_STEP
        self._jacobian_offsets = np.concatenate([np.zeros((1, len(self.names))), steps, -steps])

    def compute_typical_inputs(self, theta: Array) -> Array:
        """Return the kernel's inputs for a subject whose random effects are zero."""
        inputs = np.empty((*theta.shape[:-1], len(self._initial_inputs)))
        inputs[...] = self._initial_inputs
        inputs[..., self._typical_indices] = theta[..., self.typical]
        return inputs

    def compute_effect_sds(self, theta: Array) -> Array:
        sds: Array = np.exp((theta[..., self.variances] @ self.variance_membership + self._fixed_log_variances) * 0.5)
        return sds

    def compute_covariance(self, theta: Array) -> Array:
        """Return the covariance matrix of a subject's random effects."""
        sds = self.compute_effect_sds(theta)[..., None]
        return self._join_blocks(sds, [x.compute_matrix(theta[..., x.coordinates]) for x in self._blocks]) * sds.mT

    def list_lower_entries(self) -> tuple[IntArray, IntArray]:
        """Return the rows and the columns of the covariance's entries that are on or below the diagonal."""
        return self.entry_rows[self.lower_entries], self.entry_columns[self.lower_entries]

    def compute_covariance_factor(self, theta: Array) -> Array:
        """Return L such that L L' is `compute_covariance`. It is triangular in some order of each block's names."""
        sds = self.compute_effect_sds(theta)[..., None]
        return self._join_blocks(sds, [x.compute_factor(theta[..., x.coordinates]) for x in self._blocks])

    def compute_reported_correlation(self, reported: Array) -> Array:
        """Return the effects' correlation matrix at one point on the reported scale. It may be indefinite."""
        matrix = np.eye(self.effect_count)
        for block in self._blocks:
            matrix[block.rows, block.columns] = block.fill_matrix(np.tanh(reported[block.coordinates] / 2))
        return matrix

    def _join_blocks(self, sds: Array, matrices: Sequence[Array]) -> Array:
        """Return `sds` (..., effects, 1) times the identity, with the blocks' `matrices` in their positions."""
        result = sds * self._identity
        for block, matrix in zip(self._blocks, matrices, strict=True):
            result[..., block.rows, block.columns] = sds[..., block.rows, 0] * matrix[..., None, :, :]
        return result

    def compute_jacobian(self, theta: Array) -> Array:
        """Return the derivatives of the moment coordinates with respect to one theta: (moments, parameters)."""
        jacobian, count = self._constant_jacobian.copy(), self.correlations.stop - self.correlations.start
        entries = self.compute_covariance(theta + self._jacobian_offsets)[:, self.entry_rows, self.entry_columns].T
        jacobian[self.active_count :, self.variances] = entries[:, :1] * self._entry_membership
        if count:
            differences = entries[:, 1 : 1 + count] - entries[:, 1 + count :]
            jacobian[self.active_count :, self.correlations] = differences / (2 * _COVARIANCE_STEP)
        return jacobian

    def compute_hessian_correction(self, theta: Array, jacobian: Array, moment_score: Array) -> Array | None:
        """Return what the covariances' curvature in theta adds to the Hessian, or None if there are none.

        It does not vanish at a maximum that has a correlation on its bound.
        """
        if not self._blocks:
            return None
        correction = np.zeros((len(self.names), len(self.names)))
        weighted = (moment_score[:, None] * jacobian)[self.active_count :]
        correction[self.variances] = self._entry_membership.T @ weighted
        correction[:, self.variances] = correction[self.variances].T
        correction -= np.diag(weighted.sum(axis=0) * self.coordinates.is_variance)
        if not self.reparameterised_blocks:
            return correction  # A pair's covariance is linear in its correlation.
        weights, sds = np.zeros((self.effect_count, self.effect_count)), self.compute_effect_sds(theta)
        weights[self.entry_rows, self.entry_columns] = moment_score[self.active_count :]
        weights = make_symmetric(weights) * np.outer(sds, sds)
        for block in self.reparameterised_blocks:
            hessian = block.compute_hessian(theta[block.coordinates], weights[block.rows, block.columns].sum(axis=0))
            correction[block.coordinates, block.coordinates] = hessian
        return correction

    def estimate_log_variances(self, mean_squares: Array) -> Array:
        """Return the free log variances, given each effect's mean square."""
        membership = self.variance_membership
        log_variances: Array = np.log(mean_squares @ membership.T / membership.sum(axis=1) + _TINY_VARIANCE)
        return log_variances

    def estimate_covariance_coordinates(self, moments: Array) -> Array:
        """Return the log variances and correlation logits that match the effects' second `moments`: EM's M-step."""
        diagonal, logits = np.maximum(np.diagonal(moments, axis1=-2, axis2=-1), _TINY_VARIANCE), []
        correlation = moments / np.sqrt(diagonal[..., :, None] * diagonal[..., None, :])
        log_variances = self.estimate_log_variances(diagonal)
        ratios = diagonal / np.exp(log_variances @ self.variance_membership + self._fixed_log_variances)
        for block in self._blocks:
            # Each copy counts in proportion to its moments, in units of its SDs.
            variances = ratios[..., block.rows]
            scales = np.sqrt(variances / variances.sum(axis=-3, keepdims=True))
            pooled = (correlation[..., block.rows, block.columns] * scales * scales.mT).sum(axis=-3)
            logits.append(block.compute_logits(pooled))
        return np.concatenate([log_variances, *logits], axis=-1)

    def convert_to_reported(self, theta: Array) -> Array:
        """Return theta with full correlations in place of partial ones: the scale on which intervals are symmetric."""
        reported = theta.copy()
        for block in self.reparameterised_blocks:
            matrix = block.compute_matrix(theta[..., block.coordinates])
            correlations = matrix[..., block.free_rows, block.free_columns]
            reported[..., block.coordinates] = compute_correlation_logits(correlations)
        return reported

    def convert_to_natural(self, reported: Array) -> Array:
        """Return the values that users see: typical values, SDs and correlations."""
        values = reported.copy()
        for index, parameter in enumerate(self.free_parameters):
            if parameter.scale != "identity":
                values[..., index] = parameter.convert_to_natural(reported[..., index])
        for variances in (self.variances, self.group_variances):
            if variances.stop > variances.start:
                values[..., variances] = np.exp(reported[..., variances] * 0.5)
        for block in self._blocks:
            correlations = np.tanh(reported[..., block.coordinates] / 2)
            values[..., block.coordinates] = np.maximum(correlations, block.min_correlation)
        return values

    def compute_natural_derivatives(self, reported: Array) -> Array:
        """Return the derivative of each element of `convert_to_natural` at one point."""
        values = self.convert_to_natural(reported)
        typical = [p.compute_natural_derivative(x) for p, x in zip(self.free_parameters, reported, strict=False)]
        derivatives = values / 2
        derivatives[self.typical], derivatives[self.correlations] = typical, (1 - values[self.correlations] ** 2) / 2
        return derivatives

    def build_model(self, theta: Array) -> Model:
        """Return the model whose starting values are one theta."""
        values = self.convert_to_natural(self.convert_to_reported(theta))
        return self.model.starting_at(dict(zip(self.names, values, strict=True)))
