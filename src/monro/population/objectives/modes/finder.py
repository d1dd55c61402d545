"""Runs the compiled mode search on NumPy arrays, for several values of theta at once."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from monro.compiler import (
    FLOATS,
    INTS,
    AdjointMemory,
    Buffer,
    CompileTarget,
    Expr,
    Kernel,
    ModuleBuilder,
    PointerTable,
    Tangents,
    allocate_aligned_zeros,
    compile_static_module,
    get_current_target,
)
from monro.frozen import frozen_dataclass
from monro.kernels import EventTable, compile_subject_kernel
from monro.kernels.event_loop.runner import supports_adjoints
from monro.models.observation_model import ObservationModel
from monro.optimisation.arrays import Array, IntArray
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.modes.linearisation import RESULT_PAIR_SIZE
from monro.population.objectives.modes.memory import (
    BLOCK_WIDTH,
    COMPONENT_COUNT,
    DISTANCE,
    IS_DEFINITE,
    IS_MULTIMODAL,
    IS_ON_KINK,
    LOG_DENSITY,
    PLANE_COUNT,
    ModeKernelBuilder,
    ModeRows,
    ScratchArrays,
    SharedArrays,
    Sizes,
    count_blocks,
    count_mode_rows,
    count_prior_rows,
)
from monro.population.objectives.modes.planes import PLANE_ROW_COUNT
from monro.population.objectives.modes.reverse_mode import prefers_reverse_mode
from monro.population.objectives.modes.search import Detail, Thoroughness
from monro.population.problem.problem import COMPARISON_TOLERANCE, LikelihoodSettings, Problem
from monro.population.sampling.input_basis import find_input_basis

# In conditional SDs: the range of the step at which a search ends, which is a multiple of any ODE solver's tolerance.
_MIN_TOLERANCE, _MAX_TOLERANCE, _SOLVER_NOISE = 1e-6, 1e-2, 20
# The floats of one thread's cache of blocks.
_MAX_CACHE_SIZE = 1 << 20
# The starts of a thorough search: the number from the prior, and their SD; the values of u to which single effects of
# the mode are set, and the number of those effects.
_RANDOM_START_COUNT, _RANDOM_START_SD, _AXIS_START, _MAX_AXIS_COUNT = 6, 1.5, 1.5, 10
_INTEGER_SCRATCH = ScratchArrays._fields[: ScratchArrays._fields.index("inputs")]


class SearchArguments(NamedTuple):
    """Those of `find_mode`."""

    last_mode: Buffer
    last_means: Buffer
    tolerance: Expr
    detail: Expr
    thoroughness: Expr
    stores_model: Expr


class SubjectTask(Hashable, Protocol):
    """What is computed for each subject and theta. It must be hashable, because it keys the compiled code."""

    @property
    def has_frozen_weights(self) -> bool:
        """See `ModeKernelBuilder`."""

    @property
    def is_linearised(self) -> bool:
        """Whether the task searches for no mode. It then needs the kernel with pairs."""

    @property
    def uses_hessian(self) -> bool:
        """Whether the task differentiates the Hessian."""

    @property
    def precision_term_count(self) -> int:
        """See `Sizes`."""

    def list_terms(self, observation_model: ObservationModel, censored: bool) -> Sequence[Expr]:
        """Return the values that a row is informative about, each followed by that information."""

    def emit_task(self, builder: ModeKernelBuilder, arguments: SearchArguments, output: Buffer) -> None:
        """Find the mode, and write any further results to the rows of `output`."""


@frozen_dataclass(eq=False)
class Modes:
    """The subjects' `ModeRows` at one theta, whose active inputs have these `means`.

    An infeasible subject has the log density -inf, and keeps its last model.
    """

    rows: Array  # (subjects, rows, stride)
    means: Array
    effect_count: int

    def _get_rows(self) -> ModeRows[Array]:
        limits = accumulate(map(int, count_mode_rows(self.effect_count)), initial=0)
        return ModeRows(*(self.rows[:, first:stop] for first, stop in pairwise(limits)))

    @property
    def log_densities(self) -> Array:
        """The log-likelihood at the mode, minus half the squared Mahalanobis distance of its effects from zero."""
        return self.rows[:, 0, LOG_DENSITY]

    @property
    def distances(self) -> Array:
        """The length of the last Newton step, in conditional SDs. Above `MAX_DISTANCE`, no mode was found."""
        return self.rows[:, 0, DISTANCE]

    @property
    def is_definite(self) -> Array:
        """0 where the log density's Hessian was found indefinite. There `curvatures` is the Gauss-Newton matrix."""
        return self.rows[:, 0, IS_DEFINITE]

    @property
    def is_on_kink(self) -> Array:
        """1 where the log-likelihood has no gradient at the mode."""
        return self.rows[:, 0, IS_ON_KINK]

    @property
    def is_multimodal(self) -> Array:
        """1 where the last thorough search found another mode of similar height."""
        return self.rows[:, 0, IS_MULTIMODAL]

    @property
    def effects(self) -> Array:
        """(subjects, d), as deviations from the population's centre."""
        return self._get_rows().effects[:, 0, : self.effect_count]

    @property
    def curvatures(self) -> Array:
        """(subjects, d, d): minus the log-likelihood's Hessian. It is very large across a kink that the mode is on."""
        return self._get_rows().curvature[:, :, : self.effect_count]


class Priors(NamedTuple):
    """What the search needs of each theta."""

    inputs: Array  # (thetas, kernel inputs)
    rows: Array  # (thetas, rows, stride); see `PriorRows`.

    def get_matrices(self, index: int) -> tuple[Array, Array]:
        """Return L and its inverse for one theta."""
        rows, d = self.rows[index], self.rows.shape[1] // 3
        return rows[1 : 1 + d, :d], rows[1 + 2 * d :, :d]


def build_search_module(task: SubjectTask, is_reverse_mode: bool = False) -> ModuleBuilder:
    """Its entry point runs `task` on a range of units. Unit i is theta i // `subject_count` and that remainder."""
    module = ModuleBuilder(BLOCK_WIDTH)
    builder = ModeKernelBuilder(
        module,
        {},
        task.has_frozen_weights,
        is_reverse_mode,
        "run_units",
        subjects=INTS,
        tolerance=float,
        **dict.fromkeys(("first", "stop", "subject_count", "detail", "thoroughness", "stores_modes", "row_count"), int),
        **dict.fromkeys(("inputs", "priors", "last_modes", "last_means", "modes", "outputs"), FLOATS),
    )
    f, scratch, d = builder.function, builder.scratch, builder.effect_count
    buffers, scalars, input_count = f.buffers, f.scalars, builder.sizes.input_count
    prior_row_count, mode_row_count = sum(count_prior_rows(d)), sum(count_mode_rows(d))
    with f.emit_for(scalars["first"], scalars["stop"]) as unit:
        point, index = unit // scalars["subject_count"], unit % scalars["subject_count"]
        scratch.subject[0] = buffers["subjects"][index]
        builder.select_directions(scalars["detail"] == Detail.MODEL.value)
        with f.emit_if((unit == scalars["first"]) | (index == 0)):
            prior = builder.get_row(buffers["priors"], point * prior_row_count)
            builder.copy_rows(scratch.prior, prior, prior_row_count)
            with f.emit_for(input_count) as k:
                value = buffers["inputs"][point * input_count + k]
                scratch.inputs.lanes[k * COMPONENT_COUNT], scratch.gradient_inputs.lanes[2 * k] = value, value
        last_mode = builder.get_row(buffers["last_modes"], index * mode_row_count)
        search_options = (scalars[name] for name in ("tolerance", "detail", "thoroughness", "stores_modes"))
        output = builder.get_row(buffers["outputs"], unit * scalars["row_count"])
        last_means = builder.get_row(buffers["last_means"], unit)
        task.emit_task(builder, SearchArguments(last_mode, last_means, *search_options), output)
        with f.emit_if(scalars["stores_modes"] != 0):
            builder.copy_rows(builder.get_row(buffers["modes"], unit * mode_row_count), scratch.mode, mode_row_count)
    return module


@cache
def _compile_search(task: SubjectTask, is_reverse_mode: bool, target: CompileTarget) -> Kernel:
    """`target` is the current one, and keys the cache."""
    return compile_static_module(build_search_module, task, is_reverse_mode)["run_units"]


def list_starts(effect_count: int, stride: int) -> Array:
    """Return the rows of u from which a thorough search starts. NaN stands for the element of the best mode so far."""
    axis_count = min(effect_count, _MAX_AXIS_COUNT)
    draws = _RANDOM_START_SD * RandomKey(0).create_generator().normal(size=(_RANDOM_START_COUNT // 2, effect_count))
    axes = np.where(np.eye(axis_count, effect_count), _AXIS_START, np.nan)
    starts = np.concatenate([np.zeros((1, effect_count)), draws, -draws, axes, -axes])
    return np.pad(starts, ((0, 0), (0, stride - effect_count)))


class ModeFinder:
    """Runs `task` for subjects of `problem`. The SD floor of `settings` applies too.

    `event_table` replaces the problem's. It has the same rows and inputs.

    The compiled code's active inputs are the `basis_size` independent ones of `InputBasis`. `expand_rows` gives the
    derivatives in the others, such as covariate coefficients, which then cost no pass through the event loop.
    """

    def __init__(
        self, problem: Problem, settings: LikelihoodSettings, task: SubjectTask, event_table: EventTable | None = None
    ) -> None:
        table, parameterisation = event_table or problem.event_table, problem.parameterisation
        self.problem, self._task, self._thread_local = problem, task, threading.local()
        self._basis = find_input_basis(problem.event_table, parameterisation)
        d, n = parameterisation.effect_count, len(self._basis.independent)
        needs_pairs = task.is_linearised or not supports_adjoints(table)
        state_count = len(table.model.dynamics.states)
        is_reverse_mode = not needs_pairs and prefers_reverse_mode(d, n, state_count, task.uses_hessian)
        second_order = Tangents(1, has_adjoints=True) if is_reverse_mode else Tangents(2, pairs=((0, 1),))
        with problem.compilation.measure_block():
            gradient_kernel, kernel = (
                compile_subject_kernel(
                    table, task.list_terms, not task.has_frozen_weights, lane_count=BLOCK_WIDTH, tangents=tangents
                )
                for tangents in (Tangents(1), second_order if d else Tangents(1))
            )
            self._kernel = _compile_search(task, is_reverse_mode, get_current_target())
        # The stride does not depend on the basis, so that modes stay valid as starts if the covariates change.
        self.stride = stride = BLOCK_WIDTH * max(-(-parameterisation.active_count // BLOCK_WIDTH), 1)
        self.basis_size = n
        solver_noise = _SOLVER_NOISE * settings.ode_tolerance * table.uses_ode_solver
        self.tolerance = min(max(solver_noise, _MIN_TOLERANCE), _MAX_TOLERANCE)
        self.gradient_kernel, self.hessian_kernel = gradient_kernel, kernel  # These keep the machine code alive.
        pairs = [(j, k) for k in range(n) for j in range(min(k + 1, d))]
        block_count = max(count_blocks(len(pairs)), 1)
        directions = np.zeros((2, block_count * BLOCK_WIDTH), np.int64)
        directions[:, : len(pairs)] = np.transpose(pairs)
        self._term_count = int(problem.observation_counts.max()) * kernel.record_width // 2
        record_size, starts = self._term_count * RESULT_PAIR_SIZE, list_starts(d, stride)
        sd_floors = settings.sd_floor * problem.typical_magnitudes
        self._sizes = Sizes(
            effect_count=d,
            active_count=n,
            stride=stride,
            input_count=table.input_count,
            terms_per_row=kernel.record_width // 2,
            precision_term_count=task.precision_term_count,
            pair_count=len(pairs),
            effect_pair_count=d * (d + 1) // 2,
            slot_count=min(block_count, 1 + _MAX_CACHE_SIZE // (1 + record_size)),
            record_size=record_size,
            start_count=len(starts),
            settings_count=1 + len(sd_floors),
            gradient_kernel=gradient_kernel.kernel.address,
            hessian_kernel=kernel.kernel.address,
            reverse_kernel=kernel.reverse_kernel.address if is_reverse_mode else 0,
        )
        self._shared = SharedArrays(
            np.array(self._sizes, np.int64),
            table.pointer_table.addresses,
            table.row_starts,
            parameterisation.input_indices[self._basis.independent],
            directions[0],
            directions[1],
            np.array(
                [settings.ode_tolerance, *sd_floors, max(settings.ode_tolerance, COMPARISON_TOLERANCE), *sd_floors]
            ),
            starts,
        )

    def create_modes(self, subject_count: int) -> Modes:
        """Return models from which any search starts at zero effects."""
        d, means = self._sizes.effect_count, np.zeros(self.problem.parameterisation.active_count)
        return Modes(np.zeros((subject_count, int(sum(count_mode_rows(d))), self.stride)), means, d)

    def expand_rows(self, rows: Array, subjects: IntArray) -> Array:
        """Return the derivatives in all the active inputs, from `rows` (..., subjects, any, `basis_size` or more)."""
        (independent, dependent, weights), rows = self._basis, rows[..., : self.basis_size]
        if not dependent.size:
            return rows
        expanded = np.empty((*rows.shape[:-1], self.basis_size + dependent.size))
        expanded[..., independent], expanded[..., dependent] = rows, rows @ weights[subjects].mT
        return expanded

    def _compute_last_means(self, priors: Priors, subjects: IntArray, last: Modes) -> Array:
        """Return (thetas, subjects, stride): independent means that, with the others of `priors`, act as `last`'s."""
        independent, dependent, weights = self._basis
        means = np.zeros((len(priors.rows), len(subjects), self.stride))
        means[..., : self.basis_size] = last.means[independent]
        if dependent.size:
            changes = priors.inputs[:, self.problem.parameterisation.input_indices[dependent]] - last.means[dependent]
            means[..., : self.basis_size] -= (changes @ weights[subjects]).swapaxes(0, 1)
        return means

    def build_priors(self, thetas: Array) -> Priors:
        parameterisation, d = self.problem.parameterisation, self._sizes.effect_count
        inputs, factors = (
            parameterisation.compute_typical_inputs(thetas),
            parameterisation.compute_covariance_factor(thetas),
        )
        rows, sds = np.zeros((len(thetas), 1 + 3 * d, self.stride)), np.abs(factors).max(axis=2, initial=0)[:, :, None]
        rows[:, 0, : self._sizes.active_count] = inputs[:, parameterisation.input_indices[self._basis.independent]]
        rows[:, 1 : 1 + d, :d], rows[:, 1 + d : 1 + 2 * d, :d] = factors, factors.mT
        rows[:, 1 + 2 * d :, :d] = np.linalg.inv(factors / sds) / sds.mT
        return Priors(inputs, rows)

    def find_modes(
        self,
        priors: Priors,
        subjects: IntArray,
        last: Modes,
        row_count: int,
        detail: Detail,
        *,
        thoroughness: Thoroughness = Thoroughness.NONE,
    ) -> tuple[Modes, Array]:
        """Return the modes at one theta, and the task's output (subjects, `row_count`, stride).

        Unless every active input is an effect, `detail` must be `MODEL`.
        """
        modes = np.empty_like(last.rows)
        outputs = self._run_units(priors, subjects, last, row_count, detail, thoroughness, self.tolerance, modes)
        means = priors.inputs[0, self.problem.parameterisation.input_indices]
        return Modes(modes, means, last.effect_count), outputs[0]

    def run_task(
        self,
        priors: Priors,
        subjects: IntArray,
        last: Modes,
        row_count: int,
        detail: Detail,
        *,
        thoroughness: Thoroughness = Thoroughness.NONE,
        tolerance: float = 0.0,
    ) -> Array:
        """Return the task's output (thetas, subjects, `row_count`, stride). `tolerance` can loosen the search's."""
        tolerance = max(tolerance, self.tolerance)
        return self._run_units(priors, subjects, last, row_count, detail, thoroughness, tolerance, None)

    def _run_units(
        self,
        priors: Priors,
        subjects: IntArray,
        last: Modes,
        row_count: int,
        detail: Detail,
        thoroughness: Thoroughness,
        tolerance: float,
        modes: Array | None,
    ) -> Array:
        outputs = np.zeros((len(priors.rows), len(subjects), row_count, self.stride))
        kernel = self._kernel.bind_arguments(
            subjects=subjects,
            subject_count=len(subjects),
            tolerance=tolerance,
            detail=detail,
            thoroughness=thoroughness,
            stores_modes=modes is not None,
            row_count=row_count,
            inputs=priors.inputs,
            priors=priors.rows,
            last_modes=last.rows,
            last_means=self._compute_last_means(priors, subjects, last),
            modes=outputs if modes is None else modes,
            outputs=outputs,
        )

        def run_chunk(first: int, stop: int) -> None:
            scratch, adjoint_memory = self._get_memory()
            kernel(first=first, stop=stop, memory=scratch)
            if adjoint_memory and adjoint_memory.grow_stack():
                self._thread_local.memory = PointerTable([*scratch.arrays[:-1], adjoint_memory.array]), adjoint_memory
                outputs.reshape(-1, row_count, self.stride)[first:stop] = 0
                run_chunk(first, stop)

        unit_count, cost_key = len(priors.rows) * len(subjects), (self._kernel.address, detail, thoroughness)
        self.problem.workers.run_chunks(run_chunk, unit_count, cost_key=cost_key)
        return outputs

    def _get_memory(self) -> tuple[PointerTable, AdjointMemory | None]:
        """Return the calling thread's table, and in reverse mode the owner of its last array."""
        memory: tuple[PointerTable, AdjointMemory | None] | None = getattr(self._thread_local, "memory", None)
        if memory is None:
            scratch, adjoint_memory = self._allocate_scratch(), None
            if self._sizes.reverse_kernel:
                adjoint_memory = self.hessian_kernel.allocate_adjoint_memory()
                scratch = scratch._replace(adjoint_memory=adjoint_memory.array)
            memory = self._thread_local.memory = PointerTable([*self._shared, *scratch]), adjoint_memory
        return memory

    def _allocate_scratch(self) -> ScratchArrays[np.ndarray]:
        sizes, row, term_count = self._sizes, self.stride, self._term_count
        d, slot_count = sizes.effect_count, sizes.slot_count
        float_counts = {
            "inputs": sizes.input_count * COMPONENT_COUNT * BLOCK_WIDTH,
            "gradient_inputs": sizes.input_count * 2 * BLOCK_WIDTH,
            "gradient_record": sizes.record_size // 2,
            "extra_output": RESULT_PAIR_SIZE,
            "outputs": slot_count * RESULT_PAIR_SIZE,
            "records": slot_count * sizes.record_size,
            "workspace": max(self.gradient_kernel.workspace_size, self.hessian_kernel.workspace_size),
            "prior": int(sum(count_prior_rows(d))) * row,
            "mode": int(sum(count_mode_rows(d))) * row,
            "gauss_newton": sizes.active_count * row,
            "hessian": d * row,
            "planes": PLANE_COUNT * PLANE_ROW_COUNT * row,
            "vectors": 4 * row,
            **dict.fromkeys(("term_values", "term_weights", "term_variances"), term_count),
            **dict.fromkeys(("term_gradients", "weight_gradients", "term_rows"), term_count * row),
            **dict.fromkeys(("factor", "best_factor"), d * d),
            **dict.fromkeys(("matrices", "products"), 2 * d * row),
        }
        # Each of the other arrays is one integer, or one row.
        integers = [np.zeros(slot_count if name == "slot_blocks" else 1, np.int64) for name in _INTEGER_SCRATCH]
        counts = [
            -(-float_counts.get(name, row) // BLOCK_WIDTH) * BLOCK_WIDTH
            for name in ScratchArrays._fields[len(integers) :]
        ]
        floats = allocate_aligned_zeros(sum(counts) + BLOCK_WIDTH)
        arrays = (floats[first:stop] for first, stop in pairwise(accumulate(counts, initial=0)))
        return ScratchArrays(*integers, *arrays)
