"""In a linear oral model, the absorption rate can be exchanged with a disposition rate, and leave every curve the same.

Only the assumed distribution of the random effects then tells such *images* apart, and each is a local maximum. An
exchange with a distribution rate is decided by the likelihood. The exchange with the terminal rate (flip-flop) is not,
because the likelihood often favours the implausible side: on the theophylline data, by 6 in -2LL, a volume of 2 litres.
The user chooses that side, through the starting values.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from monro.compiler import Expr, compute_reachability, convert_to_expr, evaluate_graph, find_symbols
from monro.kernels import EventTable
from monro.models.dynamics import State
from monro.models.mixture import CLASS_INDEX
from monro.optimisation.arrays import Array, Mask
from monro.population.estimation.state_flows import compute_state_flows
from monro.population.problem.problem import Problem

_MAX_ITERATIONS, _MAX_STEP, _DIFFERENCE_STEP = 12, 3.0, 1e-6
# Gauss-Newton stops at this step, and has found an image if no residual (a relative error) exceeds the second.
_MIN_STEP, _MAX_RESIDUAL = 0.02, 0.05
# The equation for the absorption rate outweighs the others, so that the search cannot stay where it starts.
_ABSORPTION_WEIGHT = 10.0
# The scale of an unbounded parameter with no random effect, such as a coefficient: it moves only if it must.
_COEFFICIENT_SCALE = 0.01
# Bounds on the log variances at an image, whose map is singular where two rates are equal.
_MAX_LOG_VARIANCE_CHANGE = 2.0


class FlipFlopDetector:
    """Analyses the linear system of the first dosed subject. If there is none with one depot, it finds nothing."""

    def __init__(self, problem: Problem) -> None:
        self._parameterisation = problem.parameterisation
        dataset, model = problem.event_table.dataset, problem.event_table.model
        self._states, self._rate_matrix = _find_oral_system(problem.event_table)
        if not self._states:
            return
        symbols = {state.symbol for state in self._states}
        predictions = [endpoint.prediction for endpoint in model.observation_models]
        self._predictions = [prediction for prediction in predictions if symbols & set(find_symbols([prediction]))]
        bioavailability = self._states[0].bioavailability
        self._dose = convert_to_expr(1.0) if bioavailability is None else bioavailability
        self._constants = dict.fromkeys(find_symbols([self._dose, *self._predictions]), np.ones(()))
        self._constants[CLASS_INDEX] = np.zeros(())  # The first class stands for a mixture.
        first_dose = dataset.is_dose.argmax()
        self._indices, self._scales = self._select_coordinates()
        self._rates: dict[bytes, tuple[float, Array]] = {}
        self._constants |= {column.symbol: column.read_values(dataset)[first_dose] for column in model.columns}

    @property
    def has_distribution_phase(self) -> bool:
        """Whether there is a disposition rate besides the terminal one."""
        return len(self._states) > 2

    def has_slow_absorption(self, theta: Array) -> bool:
        """Return whether a typical subject absorbs more slowly than it eliminates; False if there is no flip-flop."""
        if not self._states:
            return False
        absorption_rate, disposition_rates = self._compute_rates(theta)
        return bool(absorption_rate < disposition_rates.min())

    def find_flipped_maxima(self, thetas: Sequence[Array]) -> Mask:
        """Return which maxima are on the side that the user did not choose.

        Slow absorption is chosen by starting on that side, and nearer to a maximum that is there than to any other.
        """
        is_slow = np.array([self.has_slow_absorption(theta) for theta in thetas])
        if is_slow.all() or not is_slow.any():
            return np.zeros(len(thetas), bool)
        start, indices, scales = self._parameterisation.initial_theta, self._indices, self._scales
        nearest = np.argmin([np.sum(((theta - start)[indices] * scales) ** 2) for theta in thetas])
        is_flipped: Mask = is_slow != (is_slow[nearest] and self.has_slow_absorption(start))
        return is_flipped

    def construct_images(self, theta: Array) -> list[Array]:
        """Return the thetas that have the same typical curve, with absorption at one of the disposition rates."""
        if not self._states or not self._predictions:
            return []
        absorption_rate, disposition_rates = self._compute_rates(theta)
        rates = np.append(disposition_rates, absorption_rate)
        if not (rates > 0).all():
            return []
        # A transfer function of this order is determined by its values at twice as many points.
        count = 2 * len(rates)
        frequencies = rates.min() / 2 * (4 * rates.max() / rates.min()) ** (np.arange(count) / (count - 1))
        images = (self._solve_image(theta, rate, frequencies) for rate in disposition_rates)
        return [image for image in images if image is not None]

    def _select_coordinates(self) -> tuple[list[int], Array]:
        """Return the typical values that the curve depends on, and the scale on which each moves."""
        parameters = self._parameterisation.free_parameters
        symbols = set(find_symbols([*self._rate_matrix, self._dose, *self._predictions]))
        indices = [index for index, parameter in enumerate(parameters) if parameter.symbol in symbols]
        is_free = [parameters[index].scale != "identity" or parameters[index].sd > 0 for index in indices]
        return indices, np.where(is_free, 1.0, _COEFFICIENT_SCALE)

    def _bind_symbols(self, thetas: Array) -> dict[Expr, Array]:
        inputs, parameters = (
            self._parameterisation.compute_typical_inputs(thetas),
            self._parameterisation.model.parameters,
        )
        return self._constants | {
            p.symbol: p.convert_to_natural(inputs[:, index]) for index, p in enumerate(parameters)
        }

    def _evaluate_system(self, values: dict[Expr, Array], count: int) -> tuple[Array, Array]:
        """Return minus the rate matrices (count, states, states), and the fractions of a dose that are absorbed."""
        results = np.empty((len(self._rate_matrix) + 1, count))
        for index, result in enumerate(evaluate_graph([*self._rate_matrix, self._dose], values)):
            results[index] = result
        return -results[:-1].T.reshape(count, len(self._states), -1), results[-1]

    def _compute_rates(self, theta: Array) -> tuple[float, Array]:
        if (key := theta.tobytes()) not in self._rates:
            matrix = self._evaluate_system(self._bind_symbols(theta[None]), 1)[0][0]
            matrix[~np.isfinite(matrix)] = 0.0
            self._rates[key] = matrix[0, 0], np.linalg.eigvals(matrix[1:, 1:]).real
        return self._rates[key]

    def _compute_response(self, thetas: Array, frequencies: Array) -> tuple[Array, Array]:
        """Return each theta's log absorption rate, and its predictions at the Laplace transforms of the amounts."""
        values, identity = self._bind_symbols(thetas), np.eye(len(self._states))
        matrices, doses = self._evaluate_system(values, len(thetas))
        amounts = np.linalg.solve(matrices + frequencies[:, None, None, None] * identity, identity[0]) * doses[:, None]
        values |= {state.symbol: amounts[..., index] for index, state in enumerate(self._states)}
        return np.log(matrices[:, 0, 0]), np.concatenate(evaluate_graph(self._predictions, values)).T

    def _solve_image(self, theta: Array, absorption_rate: float, frequencies: Array) -> Array | None:
        indices, scales = self._indices, self._scales
        offsets = np.zeros((1 + len(indices), len(theta)))
        offsets[np.arange(1, len(offsets)), indices] = _DIFFERENCE_STEP * scales
        image, target, first_jacobian = theta.copy(), None, None
        for _ in range(_MAX_ITERATIONS):
            log_rates, responses = self._compute_response(image + offsets, frequencies)
            target = responses[0] if target is None else target
            # A relative error that is linear in the logarithm of a positive response, and defined for any other.
            errors = np.arcsinh(responses / np.abs(target) * 1e3) - np.arcsinh(np.sign(target) * 1e3)
            residuals = np.column_stack([_ABSORPTION_WEIGHT * (log_rates - np.log(absorption_rate)), errors])
            if not np.isfinite(residuals).all():
                return None
            jacobian = (residuals[1:] - residuals[0]).T / _DIFFERENCE_STEP
            first_jacobian = jacobian if first_jacobian is None else first_jacobian
            step = -np.linalg.lstsq(jacobian, residuals[0], 1e-5)[0]
            image[indices] += step * scales / max(np.abs(step).max(initial=0) / _MAX_STEP, 1)
            if np.abs(step).max(initial=0) < _MIN_STEP:
                break
        if (
            first_jacobian is None
            or np.abs(residuals[0] + jacobian @ step * (np.abs(step).max(initial=0) < _MIN_STEP)).max() > _MAX_RESIDUAL
        ):
            return None
        # The derivatives of the image with respect to theta carry the variances over.
        derivatives = np.linalg.lstsq(jacobian[1:], first_jacobian[1:], 1e-5)[0] * np.outer(scales, 1 / scales)
        return self._map_variances(image, indices, derivatives)

    def _map_variances(self, image: Array, indices: Sequence[int], derivatives: Array) -> Array:
        parameterisation = self._parameterisation
        effects, covariance = parameterisation.active_indices[indices], parameterisation.compute_covariance(image)
        is_random = (effects >= 0) & (effects < parameterisation.effect_count)
        derivatives, effects = derivatives[is_random][:, is_random], effects[is_random]
        variances = covariance.diagonal().copy()
        variances[effects] = ((derivatives @ covariance[np.ix_(effects, effects)]) * derivatives).sum(axis=1)
        changes = parameterisation.estimate_log_variances(variances) - image[parameterisation.variances]
        image[parameterisation.variances] += np.clip(changes, -_MAX_LOG_VARIANCE_CHANGE, _MAX_LOG_VARIANCE_CHANGE)
        image[parameterisation.correlations] = 0
        return parameterisation.coordinates.clip_parameters(image)


def _find_oral_system(event_table: EventTable) -> tuple[list[State], list[Expr]]:
    """Return the one depot and the states of the linear system that it feeds, and their row-major rate matrix."""
    dataset, model, states = event_table.dataset, event_table.model, event_table.model.dynamics.states
    routes = (labels.codes[dataset.is_dose] for labels in (dataset.compartment, dataset.route))
    if len(states) < 2 or not dataset.is_dose.any() or any(np.ptp(codes) for codes in routes):
        return [], []
    rates, has_flow = compute_state_flows(states)
    depots = np.flatnonzero(~has_flow.any(axis=0) & (has_flow.sum(axis=1) == 1))
    if len(depots) != 1:
        return [], []
    reachability, central = compute_reachability(has_flow, reflexive=True), has_flow[depots[0]].argmax()
    members = [depots[0], *np.flatnonzero(reachability[central] & reachability[:, central])]
    matrix = [rates[source][target] for target in members for source in members]
    constants = {*(column.symbol for column in model.columns), *(parameter.symbol for parameter in model.parameters)}
    return ([states[index] for index in members], matrix) if set(find_symbols(matrix)) <= constants else ([], [])
