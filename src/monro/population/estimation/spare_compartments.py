"""Whether the data need each peripheral compartment of a disposition system.

A compartment that they do not need can act as part of the elimination (no return), of the central volume (instant
return) or of another compartment (equal rates). So none of the system's parameters is determined, although the
curvature at any one of those points shows only some of them to be flat.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from monro.compiler import Expr, find_symbols
from monro.frozen import frozen_dataclass
from monro.models.parameter_id import ParameterId
from monro.optimisation.arrays import Mask
from monro.optimisation.objective import S
from monro.optimisation.profiling import PROFILE_OPTIONS, optimise_other_coordinates
from monro.optimisation.random_key import RandomKey
from monro.optimisation.range_scan import INTERVAL_DEVIANCE
from monro.population.estimation.inference import Inference
from monro.population.estimation.maximum import MeasuredMaximum
from monro.population.estimation.state_flows import compute_state_flows
from monro.population.problem.parameterisation import Parameterisation

# A rate whose logarithm has a smaller standard error is over two of them from zero.
_MAX_DETERMINED_ERROR = 0.5
# Subtracted from the logarithm of an inflow to disconnect its compartment.
_DISCONNECTING_OFFSET = 12.0
_OPTIONS = replace(PROFILE_OPTIONS, max_iterations=15, target_decrease=0.1)


@frozen_dataclass(eq=False)
class SpareCompartment:
    """With coordinate `inflow_index` at zero, the deviance is only `increase` higher."""

    inflow_index: int
    increase: float
    # The coordinates of the whole disposition system, with their SDs and correlations.
    members: Mask

    def describe(self, names: Sequence[str]) -> str:
        return (
            f"The data do not need the compartment that {names[self.inflow_index]} feeds: without it, -2LL is only "
            f"{max(self.increase, 0):.1f} higher. Remove one compartment, or fix its parameters."
        )


def find_spare_compartments(
    maximum: MeasuredMaximum[S], inference: Inference, key: RandomKey
) -> Iterator[SpareCompartment]:
    """Yield, for each disposition system that has one, a compartment whose absence is inside the 95% intervals."""
    objective, theta, state = maximum.objective, maximum.theta, maximum.state
    for inflow_indices, is_peripheral, members in _find_disposition_systems(maximum.route.problem.parameterisation):
        is_peripheral &= objective.coordinates.is_log
        if (inference.standard_errors[is_peripheral] < _MAX_DETERMINED_ERROR).all():
            continue
        # The smallest inflow is the likeliest to be spare.
        indices = np.array(sorted(inflow_indices, key=lambda index: theta[index]))
        for index in indices[objective.coordinates.is_log[indices]]:
            start = theta - _DISCONNECTING_OFFSET * (np.arange(len(theta)) == index)
            points = optimise_other_coordinates(
                objective, state, maximum.diagnostics.constraints, start[None], index[None], key, _OPTIONS
            )
            increase = float(objective.compare_points(theta, points, state, "precise", key).changes[0])
            if increase < INTERVAL_DEVIANCE:
                yield SpareCompartment(int(index), increase, members)
                break


def _find_disposition_systems(parameterisation: Parameterisation) -> Iterator[tuple[list[int], Mask, Mask]]:
    """For each state that has peripheral ones, yield their inflows' coordinates, all of theirs, and the system's."""
    model = parameterisation.model
    if len(states := model.dynamics.states) < 2:
        return
    rates, has_flow = compute_state_flows(states)
    predictions = [endpoint.prediction for endpoint in model.observation_models]
    observed = set(find_symbols(predictions))
    is_peripheral = (has_flow == has_flow.T).all(axis=1) & (has_flow.sum(axis=1) == 1)
    is_peripheral &= [state.symbol not in observed for state in states]

    def find_coordinates(formulas: list[Expr]) -> set[int]:
        symbols = set(find_symbols(formulas))
        return {index for index, p in enumerate(parameterisation.free_parameters) if p.symbol in symbols}

    shared = find_coordinates(predictions)
    for central in np.flatnonzero(has_flow[:, is_peripheral].any(axis=1) & ~is_peripheral):
        peripherals = np.flatnonzero(has_flow[central] & is_peripheral)
        inflows = [find_coordinates([rates[central][x]]) for x in peripherals]
        outflows = [find_coordinates([rates[x][central]]) for x in peripherals]
        system = find_coordinates([rates[central][central]]).union(*outflows)
        names = {parameterisation.names[index] for index in system}
        members = [not names.isdisjoint(ParameterId.parse_label(label).names) for label in parameterisation.names]
        if inflow_indices := sorted(set().union(*inflows) - shared):
            peripheral_indices = list(set().union(*inflows, *outflows) - shared)
            yield inflow_indices, np.isin(np.arange(len(members)), peripheral_indices), np.array(members)
