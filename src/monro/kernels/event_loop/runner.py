"""Compiles and caches subject kernels, and runs them on NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monro.compiler import (
    LANE_COUNT,
    NO_TANGENTS,
    AdjointMemory,
    CompiledModule,
    Kernel,
    ModuleBuilder,
    Tangents,
    Value,
    WorkerPool,
    compile_static_module,
    convert_to_expr,
    get_current_target,
)
from monro.kernels.event_loop.interface import KernelKey
from monro.kernels.event_table import EventTable
from monro.models.observation_model import ObservationModel

if TYPE_CHECKING:
    from monro.kernels.exposure.scanner import ExposureFormulas

DEFAULT_TOLERANCE = 1e-6

# The expressions to record for a sample, given its observation model and whether it is censored.
RecordSelector = Callable[[ObservationModel, bool], Sequence[Value]]


class KernelOutput(NamedTuple):
    """Where the solver failed, the log-likelihood is -inf and the subject's recorded values are NaN.

    With tangents, `log_likelihood` and `recorded` have an axis of components before the draws.
    """

    log_likelihood: NDArray[np.float64]  # (subjects, draws)
    failed: NDArray[np.bool_]  # (subjects, draws)
    recorded: NDArray[np.float64]  # (rows, record_width, draws)


@lru_cache(maxsize=64)
def _compile_module(key: KernelKey) -> CompiledModule:
    return compile_static_module(_build_module, key)


def _build_module(key: KernelKey) -> ModuleBuilder:
    from monro.kernels.event_loop.module import build_subject_module  # A cached kernel saves twenty imports.

    return build_subject_module(key)


class SubjectKernel:
    """The compiled event loop for one event table.

    `kernel` has `SUBJECT_KERNEL_SIGNATURE`, and other kernels can call it through its address. It needs a workspace of
    `workspace_size` floats, and records `record_width` values per row.
    """

    def __init__(self, event_table: EventTable, key: KernelKey) -> None:
        self.event_table, self.lane_count, self.record_width = event_table, key.lane_count, key.record_width
        self.tangents = key.tangents
        self._key, kernels = key, _compile_module(key)
        self._kernels = kernels
        self.kernel, self.range_kernel = kernels["run_subject"], kernels["run_subjects"]
        self.workspace_size = kernels.sizes["workspace"] + event_table.schedule_capacity * kernels.sizes["schedule"]

    @property
    def module(self) -> ModuleBuilder:
        return _build_module(self._key)

    @property
    def reverse_kernel(self) -> Kernel:
        """With adjoints, it must follow each call of `kernel`, whose `workspace` is the array of an `AdjointMemory`.

        Before it, the caller replaces `out` and `record` by their adjoints, and `inputs` by zeros, to which it adds.
        """
        return self._kernels["propagate_adjoints"]

    def allocate_adjoint_memory(self) -> AdjointMemory:
        return AdjointMemory(self.workspace_size, self._kernels.sizes["record"])

    def select_subjects(self, indices: NDArray[np.int64]) -> SubjectKernel:
        """Return the same machine code for `event_table.select_subjects(indices)`."""
        return SubjectKernel(self.event_table.select_subjects(indices), self._key)

    def run_subjects(
        self,
        inputs: NDArray[np.float64],
        *,
        tolerance: float = DEFAULT_TOLERANCE,
        sd_floors: ArrayLike = 0.0,
        recording: bool = True,
        workers: WorkerPool | None = None,
    ) -> KernelOutput:
        """Evaluate every subject at every draw of `inputs`, which broadcasts to (subjects, input_count, draws).

        `tolerance` is the ODE solver's, and `sd_floors` has one addition to the residual SD per endpoint. With
        tangents, `inputs` broadcasts to (subjects, input_count, components, draws).
        """
        table, lane_count = self.event_table, self.lane_count
        subject_count, row_count, draw_count = len(table.dataset.ids), len(table.rows), np.shape(inputs)[-1]
        components = (self.tangents.component_count,) if self.tangents.count else ()
        inputs = np.broadcast_to(inputs, (subject_count, table.input_count, *components, draw_count))
        settings = np.array([tolerance, *np.broadcast_to(sd_floors, len(table.model.observations))], float)
        block_count, record_width = -(-draw_count // lane_count), self.record_width * recording
        out = np.empty((subject_count, 2, *components, draw_count))
        recorded = np.empty((row_count, record_width, *components, draw_count))
        block_inputs = np.empty((subject_count, table.input_count, *components, lane_count))
        block_out = np.empty((subject_count, 2, *components, lane_count))
        block_record = recorded if draw_count == lane_count else np.empty((*recorded.shape[:-1], lane_count))
        kernel = self.range_kernel.bind_arguments(
            event_table=table.pointer_table,
            row_starts=table.row_starts,
            input_count=table.input_count,
            recording=recording,
            inputs=block_inputs,
            settings=settings,
            out=block_out,
            record=block_record,
        )

        def run_chunk(first: int, stop: int) -> None:
            workspace = np.empty(self.workspace_size)
            subjects, rows = slice(first, stop), slice(table.row_starts[first], table.row_starts[stop])
            for block in range(block_count):
                active_count = min(lane_count, draw_count - block * lane_count)
                draws = slice(block * lane_count, block * lane_count + active_count)
                block_inputs[subjects, ..., :active_count] = inputs[subjects, ..., draws]
                # Unused lanes repeat the first, so that they need no additional solver steps.
                block_inputs[subjects, ..., active_count:] = block_inputs[subjects, ..., :1]
                kernel(first=first, stop=stop, workspace=workspace)
                out[subjects, ..., draws] = block_out[subjects, ..., :active_count]
                recorded[rows, ..., draws] = block_record[rows, ..., :active_count]

        (workers or WorkerPool(1)).run_chunks(run_chunk, subject_count, cost_key=(self.kernel.address, block_count))
        failed = (out[:, 1, 0] if components else out[:, 1]) != 0
        if failed.any():
            np.copyto(np.moveaxis(recorded, 0, -2), np.nan, where=failed[table.dataset.subject[table.rows]])
        return KernelOutput(out[:, 0], failed, recorded)


def supports_adjoints(event_table: EventTable) -> bool:
    """The cycles of an ODE's steady state must continue until the second derivatives converge, which needs pairs."""
    return not (event_table.uses_ode_solver and event_table.features.has_steady_state)


def compile_subject_kernel(
    event_table: EventTable,
    record: RecordSelector | None = None,
    with_likelihood: bool = True,
    *,
    lane_count: int = LANE_COUNT,
    tangents: Tangents = NO_TANGENTS,
    is_resumable: bool = False,
    exposure: ExposureFormulas | None = None,
) -> SubjectKernel:
    """Return the kernel for the model and data features of `event_table`. Equal kernels compile once per process.

    `record(observation_model, censored)` gives the expressions to record at each row. Without `with_likelihood`, the
    log-likelihood is 0. Callers with one draw per subject pass `lane_count=1`, which avoids unused lanes.

    With `tangents`, each input and result is a value followed by its derivatives. The caller seeds those of the inputs.
    A kernel that `is_resumable` is for `ResumableRun`. With `exposure`, `record` may return its statistics.
    """
    model, features = event_table.model, event_table.features
    if tangents.has_adjoints and not supports_adjoints(event_table):
        raise ValueError("A kernel that iterates to a steady state cannot have adjoints.")
    outputs = []
    for endpoint, censored in features.sample_types:
        observation_model = model.observation_models[endpoint]
        log_density = observation_model.log_likelihood(censored) if with_likelihood else 0.0
        recorded = record(observation_model, censored) if record else ()
        outputs.append(tuple(map(convert_to_expr, (log_density, *recorded))))
    key = KernelKey(
        model.structure(),
        features,
        tuple(outputs),
        lane_count,
        tangents,
        get_current_target(),
        is_resumable,
        exposure,
        model,
    )
    return SubjectKernel(event_table, key)
