"""An exact change of parameters that centres and scales the covariates in a factor such as `cl * (1 + b * YEAR)`.

There the ridge between cl and b is a hyperbola, which no linear change straightens. With Z the standardised covariate
and m its mean in SDs, the same product is `cl' * (1 + c * Z)`, where w = 1 - c m, cl = cl' w and b = c / (SD w). A
positive cl needs a positive w, so w is then the parameter in place of c.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monro.compiler import Expr, Value
from monro.frozen import frozen_dataclass
from monro.kernels import EventTable
from monro.models import Model
from monro.models.parameters import Parameter
from monro.optimisation.arrays import Array
from monro.population.problem.linear_predictors import (
    MAX_SCALE,
    JacobianSample,
    find_relative_coefficients,
    screen_relative_coefficients,
)
from monro.population.problem.parameterisation import Parameterisation

# The distance of a covariate's mean from zero, in SDs, up to which the hyperbola is as good as straight.
_MAX_MEAN_RATIO = 2.0
_COMPLEX_STEP = 1e-100


@frozen_dataclass(eq=False)
class _Factor:
    """One `scale * (1 + sum(coefficient * covariate))`. The indices are among the free typical values."""

    scale_index: int
    # The covariate that is furthest from zero is first.
    coefficient_indices: list[int]
    sds: Array
    mean_ratios: Array
    # Whether w is the parameter in place of the first coefficient.
    has_positive_multiplier: bool

    def compute_user_terms(self, values: Sequence[Any], sds: Any, mean_ratios: Any) -> tuple[Any, list[Any]]:
        """Return w and the user's coefficients, from the natural `values` of the new ones: arrays or expressions."""
        first, *others = values
        remainder = 1 - sum(value * ratio for value, ratio in zip(others, mean_ratios[1:], strict=True))
        multiplier = first if self.has_positive_multiplier else remainder - first * mean_ratios[0]
        if self.has_positive_multiplier:
            first = (remainder - multiplier) / mean_ratios[0]
        return multiplier, [value / (sd * multiplier) for value, sd in zip([first, *others], sds, strict=True)]


class RelativeCentring:
    """`event_table` is for the equivalent model, whose parameters are in the order of the `user`'s."""

    def __init__(self, event_table: EventTable, user: Parameterisation, sample: JacobianSample | None) -> None:
        self.event_table, self._user = event_table, user
        self._factors = _select_factors(user, sample) if sample else []
        # Which of the user's parameters are nonlinear functions of the new ones.
        self.is_changed = np.zeros(len(user.names), bool)
        for factor in self._factors:
            self.is_changed[[factor.scale_index, *factor.coefficient_indices, *self._find_scaled_variance(factor)]] = (
                True
            )
        if self._factors:
            self.event_table = EventTable(self._build_equivalent_model(), event_table.dataset)

    def convert_to_position(self, position: NDArray[Any]) -> NDArray[Any]:
        """Return the user's parameters for those of the equivalent model, both on the reported scale."""
        result = position.copy() if self._factors else position
        for factor in self._factors:
            multiplier, coefficients = self._compute_terms(factor, position)
            result[..., factor.coefficient_indices] = np.stack(coefficients, axis=-1)
            if self._user.coordinates.is_log[factor.scale_index]:
                result[..., factor.scale_index] += np.log(multiplier)
            else:
                result[..., factor.scale_index] *= multiplier
            for index in self._find_scaled_variance(factor):
                result[..., index] += np.log(multiplier**2)
        return result

    def compute_jacobian(self, position: Array) -> Array:
        """Return the derivatives of `convert_to_position` at one point."""
        steps = 1j * _COMPLEX_STEP * np.eye(len(position))
        jacobian: Array = self.convert_to_position(position + steps).imag.T / _COMPLEX_STEP
        return jacobian

    def compute_effect_scales(self, position: Array) -> Array:
        """Return the factor from each random effect of the equivalent model to the user's."""
        scales = np.ones(self._user.effect_count)
        for factor in self._factors:
            if self._find_scaled_variance(factor):
                scales[self._user.active_indices[factor.scale_index]] *= self._compute_terms(factor, position)[0]
        return scales

    def _compute_terms(self, factor: _Factor, position: NDArray[Any]) -> tuple[Any, list[Any]]:
        values = [position[..., index] for index in factor.coefficient_indices]
        if factor.has_positive_multiplier:
            values[0] = np.exp(values[0])
        return factor.compute_user_terms(values, factor.sds, factor.mean_ratios)

    def _find_scaled_variance(self, factor: _Factor) -> list[int]:
        """A normal random effect scales with its mean. Return the index of its variance, if there is one."""
        user, parameter = self._user, self._user.free_parameters[factor.scale_index]
        if parameter.scale != "identity" or not parameter.sd:
            return []
        return [
            user.variances.start + int(user.variance_membership[:, user.active_indices[factor.scale_index]].argmax())
        ]

    def _build_equivalent_model(self) -> Model:
        """The covariates' moments are fixed parameters, so that the compiled code does not depend on the data."""
        parameters, constants = list(self._user.free_parameters), []
        replacements: dict[Expr, Value] = {}
        for factor in self._factors:
            scale, coefficients = parameters[factor.scale_index], [parameters[i] for i in factor.coefficient_indices]
            sds, mean_ratios = (
                [
                    Parameter(f"<{label} for {coefficient.name}>", "identity", float(value), fixed=("value",))
                    for coefficient, value in zip(coefficients, values, strict=True)
                ]
                for label, values in (("SD", factor.sds), ("mean", factor.mean_ratios))
            )
            constants += sds + mean_ratios
            multiplier, formulas = factor.compute_user_terms(
                *([parameter.symbol for parameter in group] for group in (coefficients, sds, mean_ratios))
            )
            replacements |= {p.symbol: formula for p, formula in zip(coefficients, formulas, strict=True)}
            replacements[scale.symbol] = replacements.get(scale.symbol, scale.symbol) * multiplier

            level = _compute_initial_level(factor, self._user)
            sd = scale.sd * abs(level) if scale.scale == "identity" else scale.sd
            parameters[factor.scale_index] = replace(scale, start=scale.start * level, sd=sd)
            for index, sd in zip(factor.coefficient_indices, factor.sds.tolist(), strict=True):
                parameters[index] = replace(parameters[index], start=parameters[index].start * sd / level)
            if factor.has_positive_multiplier:
                parameters[factor.coefficient_indices[0]] = Parameter(coefficients[0].name, "log", 1 / level, low=0.0)
        model, by_name = self._user.model, {parameter.name: parameter for parameter in parameters}
        declarations = (*(by_name.get(parameter.name, parameter) for parameter in model.parameters), *constants)
        return replace(model.substitute_symbols(replacements), parameters=declarations)


def _compute_initial_level(factor: _Factor, user: Parameterisation) -> float:
    """Return 1 / w at the starting values: the factor's value at the covariates' means."""
    return 1 + float(user.initial_theta[factor.coefficient_indices] @ (factor.sds * factor.mean_ratios))


def _select_factors(user: Parameterisation, sample: JacobianSample) -> list[_Factor]:
    """Return the factors that have an uncentred or badly scaled covariate."""
    parameters, coupled_names = user.free_parameters, {name for block in user.model.blocks for name in block.names}
    coupled_names |= {user.model.parameter_index.ids[x].names[0] for group in user.model.shared for x in group}
    candidates = [i for i, p in enumerate(parameters) if p.scale == "identity" and not p.has_random_effect]
    if not candidates:
        return []
    is_possible = screen_relative_coefficients(sample, candidates)
    factors: list[_Factor] = []
    used_indices: set[int] = set()
    for scale_index, scale in enumerate(parameters):
        has_rigid_effect = (
            bool(scale.between or scale.groups) or (bool(scale.sd) and scale.is_sd_fixed) or scale.name in coupled_names
        )
        if scale_index in used_indices or not (
            scale.scale == "log" or (scale.scale == "identity" and not has_rigid_effect)
        ):
            continue
        if not (possible := [i for i in compress(candidates, is_possible[scale_index]) if i not in used_indices]):
            continue
        for indices, covariates in find_relative_coefficients(sample, scale_index, scale.scale == "log", possible):
            sds = covariates.std(axis=1)
            mean_ratios = covariates.mean(axis=1) / sds
            is_uncentred = np.abs(mean_ratios).max() > _MAX_MEAN_RATIO
            order = np.argsort(-np.abs(mean_ratios), kind="stable")
            factor = _Factor(
                scale_index,
                [indices[index] for index in order],
                sds[order],
                mean_ratios[order] * is_uncentred,
                bool(is_uncentred and scale.scale == "log"),
            )
            level = _compute_initial_level(factor, user)
            can_start = level > 0 if factor.has_positive_multiplier else level != 0
            if can_start and (is_uncentred or (np.abs(np.log(sds)) > np.log(MAX_SCALE)).any()):
                factors.append(factor)
                used_indices |= {scale_index, *indices}
    return factors
