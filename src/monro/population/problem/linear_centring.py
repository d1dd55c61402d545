"""An exact linear change of parameters that centres, decorrelates and scales a model's covariates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from monro.compiler import Expr, Value, sum_terms
from monro.kernels import EventTable
from monro.models import Model, ParameterId
from monro.models.correlation import CorrelationBlock
from monro.models.parameters import Parameter
from monro.optimisation.arrays import Array, Mask
from monro.population.problem.linear_predictors import (
    MAX_SCALE,
    JacobianSample,
    find_design_columns,
    find_regression_design,
    read_observed_covariates,
)
from monro.population.problem.parameterisation import Parameterisation

# A coefficient is left as it is if its variance inflation factor is under this, and its covariate is well scaled. The
# engine then needs no help, and a boundary stays a single coordinate's.
_MAX_VARIANCE_INFLATION = 25.0
# A design column with a smaller relative residual is exactly collinear, which no change of parameters mends.
_COLLINEAR_RESIDUAL = 1e-10
_DIFFERENCE_STEP = 1e-5
# The exponential of a larger logarithm overflows, or loses its digits.
MAX_LOG_VALUE = 700.0


class Design(NamedTuple):
    """Indices of the free typical values, and a matrix with a column for each; see `find_design_columns`."""

    # In order of preference as intercepts.
    order: list[int]
    coefficients: list[int]
    matrix: Array


class LinearCentring:
    """`event_table` is for the equivalent model. `user` is the given model's parameterisation, and `sample` its own.

    Without a `design`, the sample gives one.
    """

    def __init__(
        self, event_table: EventTable, user: Parameterisation, sample: JacobianSample | None, design: Design | None
    ) -> None:
        self.user = self._internal = user
        self.event_table = event_table
        parameters = self.user.free_parameters
        # These map the fitted model's typical values, and its random effects, to the user's.
        self.typical_transform, self.effect_transform = np.eye(len(parameters)), np.eye(self.user.effect_count)
        transformed = self._orthogonalise_coefficients(design or _find_coefficients(sample, parameters))
        # Column k is what the user's typical values gain per unit of bounded parameter k, on its natural scale.
        self._natural_transform = self._centre_bounded_coefficients(sample)
        if not transformed and not self._natural_transform.any():
            return
        joint = {index for index in transformed if self._can_transform_effect(index)}
        for index in joint:
            rows = np.flatnonzero(self.typical_transform[:, index])
            effects = self.user.active_indices
            self.effect_transform[effects[rows], effects[index]] = self.typical_transform[rows, index]
        transform = self.typical_transform * np.isin(np.arange(len(parameters)), transformed) + self._natural_transform
        model = _build_equivalent_model(event_table.model, parameters, transform, transformed, joint)
        self._internal = Parameterisation(EventTable(model, event_table.dataset))
        theta = self._transform_theta(self.user.initial_theta, self.user, self._internal, is_inverse=True)
        model = self._internal.build_model(theta)
        self.event_table = EventTable(model, event_table.dataset)

    @property
    def is_unchanged(self) -> Mask:
        """Whether each of the user's parameters is a coordinate of the fitted model too."""
        if self._internal is self.user:
            return np.ones(len(self.user.names), bool)
        is_unchanged = np.full(
            len(self.user.names), (self.effect_transform == np.eye(len(self.effect_transform))).all()
        )
        is_unchanged[self.user.typical] = (self.typical_transform == np.eye(len(self.typical_transform))).all(axis=1)
        is_unchanged[self.user.typical] &= ~self._natural_transform.any(axis=1)
        return is_unchanged

    def convert_to_position(self, theta: Array) -> Array:
        """Return the user's parameters, on the reported scale, for the fitted model's `theta`."""
        if self._internal is not self.user:
            theta = self._transform_theta(theta, self._internal, self.user)
        return self.user.convert_to_reported(theta)

    def compute_position_jacobian(self, theta: Array) -> Array:
        """Return the derivatives of `convert_to_position` at one theta."""
        jacobian, typical = np.eye(len(theta)), self.user.typical
        if self.user.reparameterised_blocks or (self.user.model.blocks and self._internal is not self.user):
            steps = jacobian * _DIFFERENCE_STEP
            differences = self.convert_to_position(theta + steps) - self.convert_to_position(theta - steps)
            jacobian = differences.T / (2 * _DIFFERENCE_STEP)
        jacobian[typical, typical] = self.typical_transform
        if self._natural_transform.any():
            jacobian[typical, typical] += (
                self._natural_transform * self._internal.compute_natural_derivatives(theta)[typical]
            )
        return jacobian

    def _transform_theta(
        self, theta: Array, source: Parameterisation, target: Parameterisation, is_inverse: bool = False
    ) -> Array:
        typical, effects = (
            np.linalg.inv(x) if is_inverse else x for x in (self.typical_transform, self.effect_transform)
        )
        result, max_log = theta.copy(), np.inf if is_inverse else MAX_LOG_VALUE
        values, offsets = theta[..., source.typical], np.zeros(())
        if self._natural_transform.any():
            is_used = self._natural_transform.any(axis=0)
            offsets = (
                source.convert_to_natural(theta)[..., source.typical][..., is_used]
                @ self._natural_transform[:, is_used].T
            )
        result[..., source.typical] = (values - offsets) @ typical.T if is_inverse else values @ typical.T + offsets
        result[..., self.user.coordinates.is_log] = np.clip(
            result[..., self.user.coordinates.is_log], -max_log, max_log
        )
        if (effects != np.eye(len(effects))).any():
            covariance = effects @ source.compute_covariance(theta) @ effects.T
            result[..., source.typical.stop : source.correlations.stop] = target.estimate_covariance_coordinates(
                covariance
            )
        return result

    def _orthogonalise_coefficients(self, linear_design: Design) -> list[int]:
        """Set `typical_transform` by Gram-Schmidt on the design columns. Return the indices of those that change."""
        parameters, transform = self.user.free_parameters, self.typical_transform
        order, coefficients, design = linear_design
        regressors, transformed = [index for index in order if index not in coefficients], []
        is_well_conditioned = _find_well_conditioned(design[:, regressors + coefficients])[len(regressors) :]
        for index, can_stay in zip(coefficients, is_well_conditioned.tolist(), strict=True):
            if can_stay:
                regressors.append(index)
                continue
            column = design[:, index]
            # The columns that share a predictor with it. A random coefficient is centred on random ones if it can be.
            related = [other for other in regressors if np.abs(design[:, other]) @ np.abs(column) > 0]
            related = [other for other in related if parameters[other].sd or not parameters[index].sd] or related
            basis = design @ transform[:, related]
            weights = np.linalg.lstsq(basis, column)[0]
            residual, norm = np.linalg.norm(column - basis @ weights), np.linalg.norm(column)
            if residual <= _COLLINEAR_RESIDUAL * norm:
                continue
            scale = residual / np.sqrt(np.count_nonzero(np.abs(basis).sum(axis=1)))
            is_collinear = norm**2 > _MAX_VARIANCE_INFLATION * residual**2
            if is_collinear or not (parameters[index].sd or 1 / MAX_SCALE < scale < MAX_SCALE):
                transform[:, index] = (transform[:, index] - is_collinear * transform[:, related] @ weights) / scale
                transformed.append(index)
            regressors.append(index)
        return transformed

    def _centre_bounded_coefficients(self, sample: JacobianSample | None) -> Array:
        """A coefficient that is declared positive is linear on its natural scale. It stays, and its intercepts move."""
        parameters, transform = self.user.free_parameters, np.zeros(self.typical_transform.shape)
        if sample is None:
            return transform
        is_candidate = np.array([p.scale != "identity" and not p.has_random_effect for p in parameters], bool)
        is_identity = self.typical_transform == np.eye(len(parameters))
        is_candidate &= is_identity.all(axis=0) & is_identity.all(axis=1)
        if not is_candidate.any() or not self._has_uncentred_data():
            return transform
        natural = [_remove_bounds(p) if x else p for p, x in zip(parameters, is_candidate, strict=True)]
        _, coefficients, design = _find_coefficients(
            sample.remove_bounds(parameters, is_candidate), natural, is_candidate
        )
        for index in np.flatnonzero(is_candidate & np.isin(np.arange(len(parameters)), coefficients)):
            column = design[:, index]
            related = self.typical_transform[:, ~is_candidate & (np.abs(column) @ np.abs(design) > 0)]
            shifts = related @ np.linalg.lstsq(design @ related, column)[0]
            residual, norm = np.linalg.norm(column - design @ shifts), np.linalg.norm(column)
            if _COLLINEAR_RESIDUAL * norm < residual < norm / np.sqrt(_MAX_VARIANCE_INFLATION):
                transform[:, index] = -shifts
        return transform

    def _has_uncentred_data(self) -> bool:
        table = self.event_table
        columns = [table.dataset.time[table.rows], *read_observed_covariates(table)]
        return any(x.sum() ** 2 > (1 - 1 / _MAX_VARIANCE_INFLATION) * len(x) * (x @ x) for x in columns)

    def _can_transform_effect(self, index: int) -> bool:
        """Return whether a coefficient's random effect can be centred too: their covariance must be unconstrained."""
        model, parameters = self.user.model, self.user.free_parameters
        names = {parameters[row].name for row in np.flatnonzero(self.typical_transform[:, index])}
        return not (parameters[index].between or parameters[index].groups) and any(
            names <= set(block.names)
            and not (block.fixed or block.level)
            and not any(label in group for group in model.shared for label in (*block.labels, *block.sd_labels))
            and not any(p.is_sd_fixed for p in model.parameters if p.name in block.names)
            for block in model.blocks
        )


def find_regression_coefficients(event_table: EventTable, parameters: Sequence[Parameter]) -> Design | None:
    """Return the design if the graph alone shows it; see `find_regression_design`."""
    order = _order_intercepts(parameters)
    result = find_regression_design(event_table, [parameters[index] for index in order])
    return _restore_order(order, *result) if result else None


def _find_coefficients(
    sample: JacobianSample | None, parameters: Sequence[Parameter], is_last: Mask | None = None
) -> Design:
    order = _order_intercepts(parameters, is_last)
    result = find_design_columns(sample.derivatives[order]) if sample else None
    return _restore_order(order, *result) if result else Design(order, [], np.zeros((0, len(order))))


def _order_intercepts(parameters: Sequence[Parameter], is_last: Mask | None = None) -> list[int]:
    """Intercepts tend to have a random effect or a bounded scale, and to be declared first."""
    return sorted(
        range(len(parameters)),
        key=lambda i: (is_last is not None and is_last[i], not parameters[i].sd, parameters[i].scale == "identity"),
    )


def _restore_order(order: list[int], coefficients: list[int], matrix: Array) -> Design:
    return Design(order, [order[index] for index in coefficients], matrix[:, np.argsort(order)])


def _find_well_conditioned(design: Array) -> Mask:
    """Return the columns that are well scaled and not collinear with any set of the columns before them."""
    if not design.size:
        return np.zeros(design.shape[1], bool)
    diagonal, squares = np.linalg.qr(design, "raw")[0].diagonal(), (design * design).sum(axis=0)
    min_residuals = np.append(diagonal**2, np.zeros(len(squares) - len(diagonal)))
    is_scaled = (min_residuals > len(design) / MAX_SCALE**2) & (squares < MAX_SCALE**2 * (design != 0).sum(axis=0))
    is_well_conditioned: Mask = is_scaled & (squares < _MAX_VARIANCE_INFLATION * min_residuals)
    return is_well_conditioned


def _build_equivalent_model(
    model: Model, parameters: Sequence[Parameter], transform: Array, transformed: Sequence[int], joint: set[int]
) -> Model:
    """Return the model in the new parameters, with arbitrary starting values for those that changed.

    A `transformed` coefficient whose effect is not `joint` with its intercept's is split in two: a typical value,
    which is centred, and an effect with mean zero, which is not. The entries of `transform` are fixed parameters, so
    that the compiled code does not depend on the data.
    """
    declarations: dict[str, list[Parameter]] = {}
    replacements: dict[Expr, Value] = {}
    effect_names: dict[str, str] = {}
    for row, parameter in enumerate(parameters):
        constants = {
            column: Parameter(f"<{parameter.name} per {parameters[column].name}>", "identity", entry, fixed=("value",))
            for column in range(len(parameters))
            if (entry := float(transform[row, column]))
        }
        if not constants:
            continue
        offset = sum_terms([constant.symbol * parameters[column].symbol for column, constant in constants.items()])
        unbounded = replace(_remove_bounds(parameter), start=0.0)
        if row not in transformed:
            declared, replacements[parameter.symbol] = [parameter], parameter.shift_normal_value(offset)
        elif row in joint or not parameter.has_random_effect:
            declared, replacements[parameter.symbol] = [unbounded], parameter.convert_to_natural(offset)
        else:
            effect = replace(unbounded, name=f"<effect:{parameter.name}>", fixed=("value", *parameter.fixed))
            declared, effect_names[parameter.name] = [Parameter(parameter.name, "identity", 0.0), effect], effect.name
            replacements[parameter.symbol] = parameter.convert_to_natural(offset + effect.symbol)
        declarations[parameter.name] = [*declared, *constants.values()]
    return replace(
        model.substitute_symbols(replacements),
        parameters=tuple(new for old in model.parameters for new in declarations.get(old.name, [old])),
        blocks=tuple(_rename_block(block, effect_names) for block in model.blocks),
        shared=tuple(_rename_labels(group, effect_names) for group in model.shared),
    )


def _remove_bounds(parameter: Parameter) -> Parameter:
    return replace(parameter, scale="identity", low=-np.inf, high=np.inf)


def _rename_block(block: CorrelationBlock, new_names: Mapping[str, str]) -> CorrelationBlock:
    names = tuple(new_names.get(name, name) for name in block.names)
    return replace(block, names=names, fixed=_rename_labels(block.fixed, new_names))


def _rename_labels(labels: Sequence[str], new_names: Mapping[str, str]) -> tuple[str, ...]:
    ids = map(ParameterId.parse_label, labels)
    return tuple(replace(old, names=tuple(new_names.get(name, name) for name in old.names)).label for old in ids)
