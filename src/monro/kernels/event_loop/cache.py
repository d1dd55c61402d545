"""The subroutine that computes the workspace's cached expressions from the covariates and occasions that apply."""

from __future__ import annotations

from monro.compiler import FLOATS, DualBuffer, Expr, Value, convert_to_expr, sort_topologically, substitute_nodes, where
from monro.kernels.dosing.event_times import EventTimes
from monro.kernels.event_loop.observations import make_sd_floor_symbol
from monro.kernels.event_table import DataFeatures
from monro.kernels.lowering import ANCHOR_TIME, make_slope_symbol, make_status_symbol
from monro.kernels.workspace import MAX_DOSE, ROW_TIME, TIME_SCALE, TOLERANCE, Cell, Workspace
from monro.models import Model
from monro.models.mixture import CLASS_INDEX


def list_shared_symbols(model: Model, features: DataFeatures) -> list[Expr]:
    """Return the symbols whose values `CacheUpdater` reads from the data and the settings."""
    return [
        ANCHOR_TIME,
        *(column.symbol for column in model.columns),
        *(make_slope_symbol(column.name) for column in model.columns),
        *map(make_status_symbol, features.switched_states),
        *map(make_sd_floor_symbol, range(len(model.observations))),
    ]


class CacheUpdater:
    """The values apply from `first_row` to `last_row`: at one row, or in the interval between consecutive rows."""

    def __init__(self, workspace: Workspace, model: Model, features: DataFeatures, pass_count: int) -> None:
        self._workspace, self._model, self._features, self._pass_count = workspace, model, features, pass_count
        self._subroutine = workspace.add_subroutine(
            "update_cache", subject=int, first_row=int, last_row=int, inputs=FLOATS, settings=FLOATS
        )
        self._row_cells = [workspace.allocate_cell(shared=True) for _ in range(2) if model.dynamics.event_conditions]
        self._update_time = workspace.allocate_cell(shared=True) if features.switched_states else None
        self._has_invariants = workspace.allocate_cell(shared=True) if features.has_varying_covariates else None
        if self._has_invariants:
            self._has_invariants.set(0.0)

    def set_time(self, time: Expr) -> None:
        """Set the time at which the following updates read a compartment's status between two rows."""
        if self._update_time:
            self._update_time.set(time)

    def update_cache(self, first_row: Expr, last_row: Expr) -> None:
        f = self._workspace.f
        for cell, row in zip(self._row_cells, (first_row, last_row), strict=False):
            cell.set(row)
        self._workspace.call_subroutine(
            self._subroutine,
            subject=f.scalars["subject"],
            first_row=first_row,
            last_row=last_row,
            inputs=f.buffers["inputs"],
            settings=f.buffers["settings"],
        )

    def repeat_update(self) -> None:
        """Update the cache for the same rows as last time, after an event between them."""
        self.update_cache(*(convert_to_expr(cell.get(), "int") for cell in self._row_cells))

    def emit_subroutine(self, event_times: EventTimes | None) -> None:
        """Call this last, when the set of cached expressions is complete."""
        workspace = self._workspace
        with workspace.open_subroutine(self._subroutine):
            cached = workspace.cached_expressions
            invariants = self._emit_invariants(self._has_invariants) if self._has_invariants else {}
            varying = [x for x in cached if x not in invariants]
            symbol_values = self._load_symbol_values()
            if event_times:
                event_times.update_times(symbol_values | workspace.load_variables())
            symbol_values |= {node: cell.get() for node, cell in invariants.items()}
            values = substitute_nodes(varying, symbol_values | workspace.load_variables())
            for node, value in zip(varying, values, strict=True):
                cached[node].set(value)

    def _emit_invariants(self, is_done: Cell) -> dict[Expr, Cell]:
        """Compute the largest subexpressions of parameters without occasions in a subject's first update only."""
        workspace, cached = self._workspace, self._workspace.cached_expressions
        invariant, nodes = {x.symbol for x in self._model.parameters if not x.between}, list(cached)
        for node in sort_topologically(list(cached)):
            if node.op == "constant" or (node.args and invariant.issuperset(node.args) and node.kind == "float"):
                invariant.add(node)
            else:
                nodes += node.args
        nodes = [x for x in dict.fromkeys(nodes) if x in invariant and workspace.depends_on_parameters(x)]
        cells = {node: cached.get(node) or workspace.allocate_cell() for node in nodes}
        with workspace.f.emit_if(is_done.get() == 0):
            is_done.set(1.0)
            for cell, value in zip(cells.values(), substitute_nodes(nodes, self._load_symbol_values()), strict=True):
                cell.set(value)
        return cells

    def _load_symbol_values(self) -> dict[Expr, Value]:
        workspace, model, f = self._workspace, self._model, self._subroutine
        subject, first_row, last_row = (f.scalars[name] for name in ("subject", "first_row", "last_row"))
        row, settings = last_row if self._features.uses_next_row else first_row, f.buffers["settings"]
        values: dict[Expr, Value] = {
            TIME_SCALE: workspace.read_table("time_scale", subject),
            MAX_DOSE: workspace.read_table("max_dose", subject),
            TOLERANCE: settings[0],
            ROW_TIME: workspace.read_table("row_time", row),
        }
        for endpoint in range(len(model.observations)):
            values[make_sd_floor_symbol(endpoint)] = settings[1 + endpoint]
        for index, column in enumerate(model.columns):
            source_row = {None: row, "next": last_row}.get(column.interpolation, first_row)
            values[column.symbol] = value = workspace.read_table("covariates", source_row * len(model.columns) + index)
            if column.interpolation == "linear":
                values[ANCHOR_TIME] = anchor_time = workspace.read_table("clock_time", first_row)
                duration = workspace.read_table("clock_time", last_row) - anchor_time
                change = workspace.read_table("covariates", last_row * len(model.columns) + index) - value
                values[make_slope_symbol(column.name)] = where(duration > 0, change / duration, 0.0)
        for index, state in enumerate(switched_states := self._features.switched_states):
            assert self._update_time
            position = first_row * len(switched_states) + index
            is_on_between_rows = workspace.read_table("on_time", position) <= self._update_time.get()
            is_on = where(first_row == last_row, workspace.read_table("is_on", position) != 0, is_on_between_rows)
            values[make_status_symbol(state)] = convert_to_expr(is_on)
        effect_count = sum(len(parameter.between) for parameter in model.parameters)
        input_indices = (workspace.read_table("occasions", row * effect_count + i) for i in range(effect_count))
        inputs = DualBuffer(f.buffers["inputs"], f.tape, self._pass_count)
        for index, parameter in enumerate(model.parameters):
            occasion_effects = (inputs[next(input_indices)] for _ in parameter.between)
            normal_value = sum(occasion_effects, inputs[index])
            values[parameter.symbol] = parameter.convert_to_natural(normal_value)
        if model.mixture:
            values[CLASS_INDEX] = inputs[len(model.parameters)]
        return values
