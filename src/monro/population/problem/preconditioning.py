"""The exact change of parameters between the user's model and the well-conditioned one that the engine fits.

With a covariate such as a calendar year, intercept and coefficient are correlated to six digits, which no finite
difference, damping or trust region survives. The engine therefore fits an equivalent model whose covariates are
centred, and results are mapped back. The two have the same likelihood and the same order of parameters.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from monro.kernels import EventTable
from monro.optimisation.arrays import Array
from monro.population.problem.linear_centring import LinearCentring, find_regression_coefficients
from monro.population.problem.linear_predictors import sample_jacobian
from monro.population.problem.parameterisation import Parameterisation
from monro.population.problem.relative_centring import RelativeCentring


class Preconditioner:
    """`event_table` is for the model that is fitted, `fitted` is its parameterisation, and `user` the user's model's.

    Covariate effects are sought around the starting values, or around `values` if those make the formulas degenerate.
    With `is_linear`, factors such as `1 + b * X` are left as they are.
    """

    def __init__(
        self, event_table: EventTable, values: Mapping[str, float] | None = None, is_linear: bool = False
    ) -> None:
        self.user = centred = Parameterisation(event_table)
        # A regression has no factor to centre, and shows its design without a sample of its derivatives.
        design = find_regression_coefficients(event_table, self.user.free_parameters)
        sample = None if design else sample_jacobian(event_table, self.user.free_parameters, values or {})
        self._relative = RelativeCentring(event_table, self.user, None if is_linear else sample)
        # Whether each of the user's parameters is a nonlinear function of the fitted model's.
        self.is_nonlinear = self._relative.is_changed
        if self.is_nonlinear.any():
            changed_names = np.array(self.user.names)[self.is_nonlinear]
            values = {name: value for name, value in (values or {}).items() if name not in changed_names}
            centred = Parameterisation(self._relative.event_table)
            sample = sample_jacobian(self._relative.event_table, centred.free_parameters, values)
        self._linear = LinearCentring(self._relative.event_table, centred, sample, design)
        self.event_table = fitted_table = self._linear.event_table
        self.fitted = self.user if fitted_table is event_table else Parameterisation(fitted_table, self.user.names)
        # Whether each of the user's parameters is a coordinate of the fitted model too.
        self.is_unchanged = self._linear.is_unchanged & ~self.is_nonlinear

    def convert_to_position(self, theta: Array) -> Array:
        """Return the user's parameters, on the reported scale, for the fitted model's `theta`."""
        return self._relative.convert_to_position(self._linear.convert_to_position(theta))

    def convert_to_values(self, theta: Array) -> Array:
        """Return the user's parameters, on the natural scale, for the fitted model's `theta`."""
        return self.user.convert_to_natural(self.convert_to_position(theta))

    def compute_position_jacobian(self, theta: Array) -> Array:
        """Return the derivatives of `convert_to_position` at one theta."""
        jacobian = self._linear.compute_position_jacobian(theta)
        if not self.is_nonlinear.any():
            return jacobian
        return self._relative.compute_jacobian(self._linear.convert_to_position(theta)) @ jacobian

    def compute_effect_transform(self, theta: Array) -> Array:
        """Return the matrix that maps the fitted model's random effects to the user's."""
        scales = self._relative.compute_effect_scales(self._linear.convert_to_position(theta))
        return scales[:, None] * self._linear.effect_transform
