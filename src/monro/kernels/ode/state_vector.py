"""One interface to all of a model's states, whichever solver holds each of them."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from monro.compiler import Expr, Value, is_finite, sum_terms
from monro.kernels.clock import Clock
from monro.kernels.event_table import DataFeatures
from monro.kernels.ode.adaptive import AdaptiveOdeSolver
from monro.kernels.ode.linear import LinearOdeSolver
from monro.kernels.ode_structure import OdeStructure
from monro.kernels.workspace import StateValues, Workspace, clear_cells, load_cells, store_cells
from monro.models.columns import TIME
from monro.models.dynamics import State


class StateVector:
    """`linear_solver` or `adaptive_solver` is None if the model has no state of that type."""

    def __init__(
        self,
        workspace: Workspace,
        clock: Clock,
        states: Sequence[State],
        structure: OdeStructure,
        features: DataFeatures,
        output_symbols: Collection[Expr],
    ) -> None:
        self._workspace, self._clock, self._structure = workspace, clock, structure
        self.states = states
        self.steady_state_excluded = (
            structure.find_steady_state_excluded(features.dosed_states) if features.has_steady_state else set()
        )
        self.infusion_rates = workspace.allocate_cells(features.infused_states)
        self.linear_solver: LinearOdeSolver | None = None
        self.adaptive_solver: AdaptiveOdeSolver | None = None
        if structure.linear_states:
            self.linear_solver = LinearOdeSolver(workspace, structure, self.infusion_rates)
        if structure.integrated_states:
            self.adaptive_solver = AdaptiveOdeSolver(
                workspace,
                clock,
                states,
                structure,
                self.linear_solver,
                self.infusion_rates,
                self.steady_state_excluded,
                output_symbols,
            )

    def compute_initial_amounts(self, time: Expr) -> StateValues:
        return dict(enumerate(self._workspace.load_expressions((state.initial for state in self.states), {TIME: time})))

    def reset_states(self, time: Expr) -> None:
        """Stop all infusions, and set the states to their initial values at `time`."""
        clear_cells(self.infusion_rates)
        self.invalidate_cache()
        self.set_amounts(self.compute_initial_amounts(time))
        if self.adaptive_solver:
            self.adaptive_solver.reset_controller()

    def invalidate_cache(self) -> None:
        """Discard what was computed from the rate constants. Call this after they have changed."""
        if self.linear_solver:
            self.linear_solver.invalidate_cache()

    def compute_amounts(self, state_indices: Iterable[int] | None = None) -> StateValues:
        """Return the current amounts of these states; by default, of all states."""
        requested = range(len(self.states)) if state_indices is None else list(state_indices)
        amounts: StateValues = {}
        if self.linear_solver:
            amounts |= self.linear_solver.compute_amounts(i for i in requested if i in self.linear_solver.modal_amounts)
        if self.adaptive_solver:
            amounts |= load_cells({i: cell for i, cell in self.adaptive_solver.amounts.items() if i in requested})
        return amounts

    def set_amounts(self, amounts: Mapping[int, Value]) -> None:
        if self.linear_solver:
            self.linear_solver.set_amounts(amounts)
        if self.adaptive_solver:
            store_cells(self.adaptive_solver.amounts, {i: amounts[i] for i in self.adaptive_solver.amounts})

    def add_amount(self, state: int, amount: Expr) -> None:
        if self.adaptive_solver and state in self.adaptive_solver.amounts:
            self.adaptive_solver.amounts[state].add(amount)
        elif self.linear_solver:
            self.linear_solver.add_amount(state, amount)

    def limit_step_size(self, mask: Expr) -> None:
        """Call this when a dose has started or ended in the lanes of `mask`."""
        if self.adaptive_solver:
            self.adaptive_solver.limit_step_size(mask)

    def advance_by(self, duration: Expr) -> None:
        if self.adaptive_solver:
            self.adaptive_solver.advance_by(duration)
        # If there are forcing states, the adaptive solver has advanced the linear states too.
        if self.linear_solver and not self._structure.forcing_states:
            self.linear_solver.advance_by(duration, shared=self._clock.shared)

    def check_finite(self) -> None:
        """Record a failure in the lanes in which a linear state is not finite."""
        if self.linear_solver:
            self._workspace.record_failure(~is_finite(sum_terms(load_cells(self.linear_solver.modal_amounts).values())))
