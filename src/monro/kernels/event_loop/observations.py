"""The actions at a sample: accumulate the log-likelihood, and record the requested expressions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from monro.compiler import (
    DualBuffer,
    Expr,
    Value,
    convert_to_expr,
    find_symbols,
    lane_any,
    log,
    make_symbol,
    substitute_nodes,
    where,
)
from monro.kernels.clock import Clock
from monro.kernels.event_loop.interface import RECORD_DENSITIES
from monro.kernels.ode.state_vector import StateVector
from monro.kernels.workspace import Workspace
from monro.models.columns import CENSORED, DV, LIMIT, PREVIOUS, SD_FLOOR
from monro.models.observation_model import ObservationModel

_ROW_ARRAY_NAMES = {DV: "dv", CENSORED: "censored", LIMIT: "limit"}
# Beyond this value or its reciprocal, the product of SDs is moved into the sum, before it or its derivatives can
# underflow or overflow. By the order of the derivatives.
_MAX_PRODUCTS = (1e280, 1e200, 1e100)


def make_sd_floor_symbol(endpoint: int) -> Expr:
    return make_symbol(f"<sd floor {endpoint}>")


def _iterate_terms(expression: Expr, sign: int = 1) -> Iterator[tuple[int, Expr]]:
    """Yield (sign, term) for each term of a sum or difference."""
    if expression.op in ("add", "subtract"):
        yield from _iterate_terms(expression.args[0], sign)
        yield from _iterate_terms(expression.args[1], sign if expression.op == "add" else -sign)
    else:
        yield sign, expression


class ObservationAccumulator:
    """Holds the log-likelihood as sum - log(product of residual SDs): a logarithm per row would double a row's cost."""

    def __init__(
        self,
        workspace: Workspace,
        clock: Clock,
        state_vector: StateVector,
        observation_models: Sequence[ObservationModel],
        record_width: int,
        pass_count: int,
        is_resumable: bool,
    ) -> None:
        self._is_resumable = is_resumable
        self._workspace, self._clock, self._state_vector = workspace, clock, state_vector
        self._record_width, self._pass_count = record_width, pass_count
        self._carried_states = {
            endpoint: convert_to_expr(observation_model.carried_state)
            for endpoint, observation_model in enumerate(observation_models)
            if observation_model.carried_state is not None
        }
        self._previous_values = workspace.allocate_cells(self._carried_states)
        self._sum, self._sd_product = workspace.allocate_cell(), workspace.allocate_cell()
        self._has_sd_product = False
        self._sum.set(0.0)
        self._sd_product.set(1.0)
        self._recorded_row_count = (
            workspace.allocate_cell(shared=True) if is_resumable else workspace.f.create_variable(0, shared=True)
        )

    def evaluate_update(self, formulas: Sequence[Expr], row: Expr, time: Expr) -> list[Expr]:
        """Return the values of `formulas` after `row`. A resumable kernel has the row's DV and CENS in `out`."""
        f = self._workspace.f
        out = DualBuffer(f.buffers["out"], f.tape, self._pass_count)
        observation = {DV: out[0], CENSORED: out[1]} if self._is_resumable else {}
        return self._evaluate_formulas(substitute_nodes(formulas, observation), None, row, time)

    def _evaluate_formulas(self, formulas: Sequence[Expr], endpoint: int | None, row: Expr, time: Expr) -> list[Expr]:
        used_symbols = set(find_symbols(formulas))
        states = self._state_vector.states
        amounts = self._state_vector.compute_amounts(
            i for i, state in enumerate(states) if state.symbol in used_symbols
        )
        bindings: dict[Expr, Value] = {states[i].symbol: amount for i, amount in amounts.items()}
        bindings |= self._clock.get_bindings(time=time)
        for symbol, name in _ROW_ARRAY_NAMES.items():
            if symbol in used_symbols:
                bindings[symbol] = self._workspace.read_table(name, row)
        if endpoint is not None and endpoint in self._previous_values:
            bindings[PREVIOUS] = self._previous_values[endpoint].get()
        return self._workspace.load_expressions(formulas, bindings)

    def reset_carried_states(self, row: Expr, time: Expr) -> None:
        for endpoint, cell in self._previous_values.items():
            cell.set(self._evaluate_formulas([self._carried_states[endpoint]], endpoint, row, time)[0])

    def add_sample(
        self, endpoint: int, log_density: Expr, recorded: Sequence[Expr], row: Expr, time: Expr, is_observed: Expr
    ) -> None:
        """Record the expressions `recorded`, and add `log_density` to the log-likelihood if `is_observed`."""
        formulas = [log_density, self._carried_states.get(endpoint, convert_to_expr(0)), *recorded]
        log_density, *other_formulas = substitute_nodes(formulas, {SD_FLOOR: make_sd_floor_symbol(endpoint)})
        remainder, sd = self._split_log_density(log_density)
        remainder_value, sd_value, carried_value, *recorded_values = self._evaluate_formulas(
            [remainder, sd, *other_formulas], endpoint, row, time
        )
        self._sum.add(where(is_observed, remainder_value, 0.0))
        if sd.op != "constant":
            self._accumulate_sd(where(is_observed, sd_value, 1.0))
        if self._record_width:
            self._record_row(recorded_values, (remainder_value, sd_value))
        if endpoint in self._previous_values:
            self._previous_values[endpoint].set_where(is_observed, carried_value)

    def _record_row(self, values: Sequence[Expr], density_parts: tuple[Expr, Expr]) -> None:
        f = self._workspace.f
        with f.emit_if(f.scalars["recording"] != 0):
            row = DualBuffer(f.buffers["record"], f.tape, self._pass_count)
            index = convert_to_expr(self._recorded_row_count.get(), "int")
            row += index * self._record_width
            for j in range(self._record_width):
                row[j] = values[j] if j < len(values) else 0.0
            if not self._workspace.tangents.count:
                with f.emit_if(f.scalars["recording"] == RECORD_DENSITIES):
                    out = DualBuffer(f.buffers["out"], f.tape, self._pass_count)
                    for j, part in enumerate(density_parts):
                        out[2 * (1 + index) + j] = part
        self._recorded_row_count.add(1)

    def _split_log_density(self, log_density: Expr) -> tuple[Expr, Expr]:
        """Return (remainder, sd) such that `log_density` is remainder - log(sd)."""
        # Time-invariant terms come first, so that their partial sum is cached.
        terms = sorted(_iterate_terms(log_density), key=lambda term: self._workspace.is_time_varying(term[1]))
        sd = convert_to_expr(1.0)
        for index, (sign, term) in enumerate(terms):
            if sign < 0 and term.op == "log" and self._workspace.is_time_varying(term):
                sd = terms.pop(index)[1].args[0]
                break
        remainder = convert_to_expr(0.0)
        for sign, term in terms:
            remainder = remainder + term if sign > 0 else remainder - term
        return remainder, sd

    def _accumulate_sd(self, sd: Expr) -> None:
        self._has_sd_product = True
        previous_product = self._sd_product.get()
        product = previous_product * sd
        self._sd_product.set(product)
        max_product = _MAX_PRODUCTS[self._workspace.tangents.order]
        is_out_of_range = ~((product > 1 / max_product) & (product < max_product))
        with self._workspace.f.emit_if(lane_any(is_out_of_range)):
            self._sum.add(where(is_out_of_range, -log(previous_product) - log(sd), 0.0))
            self._sd_product.set(where(is_out_of_range, 1.0, product))

    def compute_log_likelihood(self) -> Expr:
        """Return the subject's log-likelihood, or -inf in the lanes that have failed."""
        log_likelihood = self._sum.get() - (log(self._sd_product.get()) if self._has_sd_product else 0.0)
        return where(self._workspace.failed.get() == 0, log_likelihood, -math.inf)
