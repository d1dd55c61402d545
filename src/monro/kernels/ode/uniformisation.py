"""The action of a sparse matrix exponential on a vector, as a series whose cost is linear in the non-zero entries.

exp(A t) = exp(-s t) exp(B t), where B = A + s I and the shift s is the fastest decay rate. For compartments B has no
negative entry, so its Taylor series has no cancellation however long t is, and every amount has a small relative error.
If all rates of a chain are equal, the series ends after one term per state. Inflows are additional constant states.
"""

from collections.abc import Sequence
from functools import cache, reduce
from itertools import pairwise
from typing import NamedTuple

from monro.compiler import (
    FLOATS,
    Buffer,
    DualBuffer,
    Expr,
    convert_to_expr,
    detach,
    exp,
    floor,
    lane_max,
    sqrt,
    sum_terms,
    where,
)
from monro.kernels.ode.steps import INTERIOR_NODE_COUNT
from monro.kernels.ode_structure import OdeStructure
from monro.kernels.workspace import StateValues, Workspace, load_cells, select_max, select_min

# Limits on an interval times the norm of B: against overflow, and against cancellation if B has a negative entry.
_MAX_EXPONENT, _MAX_ALTERNATING_EXPONENT = 500.0, 2.0
_MAX_SHIFT_EXPONENT = 1e4  # An interval times the shift occurs only in powers, up to the length of a chain.
_TERMS_PER_ITERATION = 2  # Halves the loads and stores.
_MIN_OPERATION_COUNT = 10  # The latency of a term.


class _Stage(NamedTuple):
    """A range of terms, which ends when the states that the next stage omits have converged."""

    rows: dict[int, StateValues]  # The entries of B, by indices into a vector.
    min_term_count: int
    norm: Expr

    @property
    def operation_count(self) -> int:
        """The approximate cost of one term."""
        return max(sum(len(row) + 2 for row in self.rows.values()), _MIN_OPERATION_COUNT)


def _shift_matrix(structure: OdeStructure) -> tuple[Expr, dict[tuple[int, int], Expr]]:
    """Return s and the entries of B that are not identically zero."""
    diagonal = {i: structure.matrix.get((i, i), convert_to_expr(0.0)) for i in structure.linear_states}
    shifted = {(i, j): x for (i, j), x in structure.matrix.items() if i != j}
    shift, *other_rates = dict.fromkeys(-x for x in diagonal.values())
    if not other_rates:
        return shift, shifted
    shift = detach(reduce(select_max, other_rates, shift))
    return shift, shifted | {(i, i): x + shift for i, x in diagonal.items()}


class UniformisedSeries:
    """A vector has `dimension` slots: the linear states in order, then the inflow of each of `inflow_states`.

    The same terms give the forcing states at each of `fractions` of `duration`. The caller sets these cells.
    """

    def __init__(self, workspace: Workspace, structure: OdeStructure, inflow_states: Sequence[int]) -> None:
        self._workspace, self._structure, self._inflow_states = workspace, structure, inflow_states
        states = structure.linear_states
        self._state_count, self.dimension = len(states), len(states) + len(inflow_states)
        self.forcing_indices = {state: states.index(state) for state in structure.forcing_states}
        self._shift, self._matrix = _shift_matrix(structure)
        # The terms of a chain usually end early, and the slower states downstream continue without it.
        downstream_states = [i for i in states if i not in structure.chain_states]
        self._stages = [self._build_stage(states, structure.chain_states or states)]
        if structure.chain_states and downstream_states:
            self._stages.append(self._build_stage(downstream_states, states))
        self.min_term_count, norm = self._stages[-1].min_term_count, self._stages[-1].norm
        self.operations_per_term = self._stages[0].operation_count
        self.max_rate = select_max(abs(self._shift), norm)
        block_entries = [x for (i, j), x in self._matrix.items() if i != j and structure.reachability[j, i]]
        is_alternating = reduce(select_min, block_entries, self._shift * bool(inflow_states)) < 0
        max_exponent = where(is_alternating, _MAX_ALTERNATING_EXPONENT, _MAX_EXPONENT)
        self._inverse_range = norm / max_exponent + self.max_rate * (1 / _MAX_SHIFT_EXPONENT)

        self.duration = workspace.allocate_cell()
        self.fractions = [
            workspace.allocate_cell(shared=True) for _ in range(INTERIOR_NODE_COUNT if self.forcing_indices else 0)
        ]
        self._node_sums = [workspace.allocate_cells(self.forcing_indices) for _ in self.fractions]
        self._terms_slot = workspace.allocate_slots(2 * self.dimension)
        self.subroutine = workspace.add_subroutine("apply_series", source=FLOATS, target=FLOATS)
        with workspace.open_subroutine(self.subroutine):
            self._emit_series(*(workspace.view_slots(self.subroutine.buffers[name]) for name in ("source", "target")))

    def _build_stage(self, states: Sequence[int], converging_states: Sequence[int]) -> _Stage:
        structure, matrix = self._structure, self._matrix
        indices = {state: index for index, state in enumerate(structure.linear_states) if state in states}
        rows = {
            index: {indices[j]: x for (i, j), x in matrix.items() if i == state and j in indices}
            for state, index in indices.items()
        }
        for index, state in enumerate(self._inflow_states, self._state_count):
            if state in indices:
                rows[indices[state]][index], rows[index] = convert_to_expr(1.0), {index: self._shift}
        # An entry outside the diagonal blocks only scales its target, so it does not limit the series' convergence.
        column_norms = [
            sum_terms(abs(matrix[i, j]) for i in block if (i, j) in matrix)
            for block in structure.blocks
            for j in block
            if j in converging_states
        ]
        has_inflow = any(state in converging_states for state in self._inflow_states)
        norm = reduce(select_max, dict.fromkeys([*column_norms, abs(self._shift) * has_inflow]))
        # State n of a chain first occurs in term n, and each order of derivatives needs one more term.
        path_length = structure.compute_path_length(converging_states)
        feeds_downstream = len(converging_states) < len(structure.linear_states)
        min_term_count = max(path_length + has_inflow + feeds_downstream, 1) + self._workspace.tangents.order
        return _Stage(rows, min_term_count, norm)

    def count_intervals(self, duration: Expr) -> Expr:
        """Return the number of equal intervals that bring `duration` within the series' range in all lanes."""
        ratios = detach(duration * self._workspace.load_expression(self._inverse_range))
        return floor(lane_max(select_max(ratios, 0.0))) + 1

    def _count_terms(self, stage: _Stage, duration: Expr) -> Expr:
        """Return the last term of `stage` for all lanes: a Poisson quantile, with less than 1e-14 beyond it."""
        means = detach(abs(duration) * self._workspace.load_expression(stage.norm))
        deviation = sqrt(lane_max(where(means < 2 * _MAX_EXPONENT, means, 0.0)))
        return stage.min_term_count + deviation * (deviation + 7.5) + 8.5 * sqrt(sqrt(deviation))

    def estimate_cost(self, duration: Expr) -> Expr:
        """Return the cost of `apply`, in terms that include all states."""
        counts = [convert_to_expr(0.0), *(self._count_terms(stage, duration) for stage in self._stages)]
        return sum_terms(
            (stop - start) * (stage.operation_count / self.operations_per_term)
            for stage, (start, stop) in zip(self._stages, pairwise(counts), strict=True)
        )

    def apply(self, source: Buffer, target: Buffer) -> None:
        """Write exp(A * duration) @ source to the target. The two vectors may alias."""
        self._workspace.call_subroutine(self.subroutine, source=source, target=target)

    def compute_node_amounts(self) -> list[StateValues]:
        """Return the forcing states at each of `fractions`, after a call of `apply`."""
        decays = [self._compute_decay(self.duration.get() * fraction.get()) for fraction in self.fractions]
        return [
            {state: decay * x for state, x in load_cells(sums).items()}
            for decay, sums in zip(decays, self._node_sums, strict=True)
        ]

    def _compute_decay(self, duration: Expr) -> Expr:
        return exp(-self._workspace.load_expression(self._shift) * duration)

    def _view_vectors(self) -> tuple[DualBuffer, DualBuffer]:
        """Return the latest term, and the sum of all terms so far."""
        terms = self._workspace.view_slots(self._workspace.get_buffer(self._terms_slot))
        return terms, terms + self.dimension

    def _emit_series(self, source: DualBuffer, target: DualBuffer) -> None:
        f = self._workspace.f
        terms, sums = self._view_vectors()
        with f.emit_for(self.dimension) as i:
            terms[i] = sums[i] = source[i]
        for cells in self._node_sums:
            for state, cell in cells.items():
                cell.set(source[self.forcing_indices[state]])
        term_counts = [f.emit_value(self._count_terms(stage, self.duration.get())) for stage in self._stages]
        term_index = f.create_variable(0.0, shared=True)
        powers = [f.create_variable(1.0, shared=True) for _ in self.fractions]
        for stage, term_count in zip(self._stages, term_counts, strict=True):
            with f.emit_loop():
                f.break_if(term_index.get() >= term_count)
                duration, scales, weights = self.duration.get(), [], []
                for _ in range(_TERMS_PER_ITERATION):
                    term_index.add(1.0)
                    scales.append(duration * (1 / term_index.get()))
                    for power, fraction in zip(powers, self.fractions, strict=True):
                        power.set(power.get() * fraction.get())
                    weights.append([power.get() for power in powers])
                self._add_terms(stage, scales, weights)
        decay = f.emit_value(self._compute_decay(self.duration.get()))
        with f.emit_for(self._state_count) as i:
            target[i] = decay * sums[i]
        for index in range(self._state_count, self.dimension):
            target[index] = source[index]

    def _add_terms(self, stage: _Stage, scales: Sequence[Expr], weights: Sequence[Sequence[Expr]]) -> None:
        """Add one term per element of `scales`. Each value is loaded at its first use, which avoids register spills."""
        (terms, sums), load_entry = self._view_vectors(), cache(self._workspace.load_expression)
        scales_entries = len({x for row in stage.rows.values() for x in row.values()}) <= len(stage.rows)

        @cache
        def compute_term(offset: int, i: int) -> Expr:
            if offset < 0:
                return terms[i]
            entry_scale, sum_scale = (scales[offset], 1.0) if scales_entries else (1.0, scales[offset])
            products = (entry_scale * load_entry(x) * compute_term(offset - 1, j) for j, x in stage.rows[i].items())
            return sum_scale * sum_terms(products)

        forcing_states = {index: state for state, index in self.forcing_indices.items()}
        for i in sorted(stage.rows):
            _, *new_terms = (compute_term(offset, i) for offset in range(-1, len(scales)))
            terms[i] = new_terms[-1]
            sums[i] = sum_terms([sums[i], *new_terms])
            for node, cells in enumerate(self._node_sums if i in forcing_states else ()):
                cell = cells[forcing_states[i]]
                cell.set(sum_terms([cell.get(), *(w[node] * x for w, x in zip(weights, new_terms, strict=True))]))
