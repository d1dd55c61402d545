"""Structural analysis of a model's equations: which states are linear, and which need numerical integration."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from itertools import permutations

import numpy as np
from numpy.typing import NDArray

from monro.compiler import (
    AffineForm,
    Expr,
    combine_affine_forms,
    compute_reachability,
    find_symbols,
    is_constant,
    make_constant,
    sort_topologically,
)
from monro.frozen import frozen_dataclass
from monro.models.columns import TIME
from monro.models.dynamics import Dynamics, time_after_dose

# Above these sizes a stiff matrix exponential costs more than numerical integration. Forcing needs it at every stage.
MAX_LINEAR_STATE_COUNT, MAX_FORCING_BLOCK_SIZE = 48, 16
# Eigenvalues are computed in closed form, as the roots of at most a cubic.
MAX_MODAL_BLOCK_SIZE = 3
# More eigenvalues than this along one path are rarely well separated, and their eigenvectors are slow to compile.
MAX_COUPLED_MODE_COUNT = 8


@frozen_dataclass(eq=False)
class OdeStructure:
    """States are given by index. The linear states x satisfy dx/dt = `matrix` @ x + `production`."""

    blocks: tuple[tuple[int, ...], ...]  # Strongly connected sets of linear states, upstream blocks first.
    matrix: Mapping[tuple[int, int], Expr]  # Non-zero entries only, as in `production`.
    production: Mapping[int, Expr]
    reachability: NDArray[np.bool_]  # [i, j] is true if state j affects state i, directly or indirectly.
    has_modes: bool  # Whether the eigenvalues of `matrix` have a closed form and are not identically equal.
    chain_states: tuple[int, ...]  # Upstream linear states whose rates are probably similar, as in absorption.
    forcing_states: tuple[int, ...]  # The linear states that occur in the equations of integrated states.
    integrated_states: tuple[int, ...]

    @property
    def linear_states(self) -> list[int]:
        return [state for block in self.blocks for state in block]

    def compute_path_length(self, states: Collection[int]) -> int:
        """Return the most transfers by which one of the linear `states` is first reached, over any series of blocks."""
        lengths: dict[int, int] = {}
        for block in self.blocks:
            adjacency = np.array([[i == j or (i, j) in self.matrix for j in block] for i in block])
            diameter = next(n for n in range(len(block)) if np.linalg.matrix_power(adjacency, n).all())
            entry_length = max((lengths[j] + 1 for i, j in self.matrix if i in block and j not in block), default=0)
            lengths |= dict.fromkeys(block, entry_length + diameter)
        return max(lengths[i] for i in states)

    def find_steady_state_excluded(self, dosed_states: Collection[int]) -> set[int]:
        """Return the states that a steady-state dose does not set: integrals, and states unconnected to the doses."""
        reachability = self.reachability
        is_dosed = np.isin(np.arange(len(reachability)), list(dosed_states))
        is_periodic = is_dosed | (reachability.diagonal() & reachability[:, is_dosed].any(axis=1))
        return set(np.flatnonzero(~is_periodic & ~reachability[is_periodic].any(axis=0)).tolist())


def _find_affine_form(root: Expr, state_symbols: Collection[Expr]) -> AffineForm | None:
    """Return `root` as an affine function of the states with time-invariant coefficients, or None if it is not one."""
    forms: dict[Expr, AffineForm | None] = {}
    invariant_nodes: set[Expr] = set()
    for node in sort_topologically([root]):
        if node in state_symbols or node is TIME or node is time_after_dose:
            forms[node] = {node: make_constant(1)} if node in state_symbols else None
        elif all(a in invariant_nodes for a in node.args):
            invariant_nodes.add(node)
            forms[node] = {None: node}
        else:
            is_invariant = [a in invariant_nodes for a in node.args]
            forms[node] = combine_affine_forms(node, [forms[a] for a in node.args], is_invariant)
    return forms[root]


def _find_blocks(linear_states: Sequence[int], reachability: NDArray[np.bool_]) -> tuple[tuple[int, ...], ...]:
    """Return the strongly connected components that contain `linear_states`, in topological order."""
    closure = reachability | np.eye(len(reachability), dtype=bool)
    upstream_first = sorted(linear_states, key=lambda state: closure[state].sum())
    return tuple(dict.fromkeys(tuple(np.flatnonzero(closure[i] & closure[:, i]).tolist()) for i in upstream_first))


def _find_chain_states(
    linear_states: Sequence[int],
    singletons: Collection[int],
    repeated_states: list[int],
    reachability: NDArray[np.bool_],
) -> tuple[int, ...]:
    """Return `repeated_states` and those upstream. Failing that, two or more one-way states that feed the others."""
    if repeated_states:
        return tuple(j for j in linear_states if j in repeated_states or reachability[repeated_states, j].any())
    chain_states = tuple(
        j
        for j in singletons
        if any(reachability[i, j] and reachability[i, i] for i in linear_states if i != j)
        and all(k in singletons for k in linear_states if reachability[j, k])
    )
    return chain_states if len(chain_states) > 1 else ()


@lru_cache(maxsize=64)
def analyse_ode_system(dynamics: Dynamics) -> OdeStructure:
    structure = _partition_states(dynamics, has_linear_transit=True)
    transit_states = {index for index, state in enumerate(dynamics.states) if state.transit is not None}
    # Transit absorption has a closed form for each mode, which the adaptive solver cannot evaluate within a step.
    is_solvable = structure.has_modes and not structure.forcing_states and transit_states <= {*structure.linear_states}
    # A cycle of three states often has complex eigenvalues, for which the quadrature is slower than that solver.
    is_solvable &= not any(
        {(i, j), (j, k), (k, i)} <= structure.matrix.keys()
        for block in structure.blocks
        for i, j, k in permutations(block[:3], 3)
    )
    return structure if is_solvable or not transit_states else _partition_states(dynamics, has_linear_transit=False)


def _partition_states(dynamics: Dynamics, has_linear_transit: bool) -> OdeStructure:
    states = dynamics.states
    state_indices = {state.symbol: index for index, state in enumerate(states)}
    dependencies = np.zeros((len(states), len(states)), bool)
    for index, state in enumerate(states):
        dependencies[index, [state_indices[x] for x in find_symbols([state.derivative]) if x in state_indices]] = True
    reachability = compute_reachability(dependencies)

    forms = [
        _find_affine_form(state.derivative, state_indices)
        if state.closed_form and (has_linear_transit or state.transit is None)
        else None
        for state in states
    ]
    is_integrated = np.array([form is None for form in forms], bool)
    is_integrated |= reachability[:, is_integrated].any(axis=1)
    linear_states = np.flatnonzero(~is_integrated).tolist()
    terms = {(i, key): x for i in linear_states for key, x in (forms[i] or {}).items() if not is_constant(x, 0)}
    matrix = {(i, state_indices[key]): x for (i, key), x in terms.items() if key is not None}
    production = {i: x for (i, key), x in terms.items() if key is None}

    blocks = _find_blocks(linear_states, reachability)
    singletons = [block[0] for block in blocks if len(block) == 1]
    repeated_states = [
        i
        for i in singletons
        if any(i != j and reachability[i, j] and matrix.get((i, i)) is matrix.get((j, j)) for j in singletons)
    ]
    chain_states = _find_chain_states(linear_states, singletons, repeated_states, reachability)
    is_coupled = (reachability | reachability.T)[np.ix_(linear_states, linear_states)]
    has_modes = (
        not repeated_states
        and all(len(block) <= MAX_MODAL_BLOCK_SIZE for block in blocks)
        and bool((is_coupled.sum(axis=1) <= MAX_COUPLED_MODE_COUNT).all())
    )
    forcing_states = tuple(state for state in linear_states if dependencies[is_integrated, state].any())
    if len(linear_states) > MAX_LINEAR_STATE_COUNT or (
        forcing_states and max(map(len, blocks)) > MAX_FORCING_BLOCK_SIZE
    ):
        return OdeStructure((), {}, {}, reachability, True, (), (), tuple(range(len(states))))
    integrated_states = tuple(np.flatnonzero(is_integrated).tolist())
    return OdeStructure(
        blocks, matrix, production, reachability, has_modes, chain_states, forcing_states, integrated_states
    )
