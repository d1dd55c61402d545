"""Runs a kernel that pauses wherever an update needs an observation, so that the caller can simulate it."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from monro.kernels.event_loop.runner import SubjectKernel


class ResumableRun:
    """One evaluation of a resumable `kernel` at the (subjects, input_count, draws) `inputs`.

    Each subject and block of lanes has its own workspace, so no event is computed twice.
    """

    def __init__(self, kernel: SubjectKernel, inputs: NDArray[np.float64], tolerance: float) -> None:
        table, lane_count = kernel.event_table, kernel.lane_count
        subject_count, _, self._draw_count = inputs.shape
        block_count = -(-self._draw_count // lane_count)
        self._table, self._block_shape = table, (block_count, lane_count)
        self._out = np.zeros((block_count, subject_count, 2, lane_count))
        self._record = np.empty((block_count, len(table.rows), kernel.record_width, lane_count))
        settings = np.array([tolerance, *[0.0] * len(table.model.observations)])
        self._calls = [
            kernel.range_kernel.bind_arguments(
                event_table=table.pointer_table,
                row_starts=table.row_starts,
                first=0,
                stop=subject_count,
                input_count=table.input_count,
                recording=1,
                inputs=block_inputs,
                settings=settings,
                out=out,
                record=record,
                workspace=np.zeros(subject_count * kernel.workspace_size),
            )
            for block_inputs, out, record in zip(self._split_draws(inputs), self._out, self._record, strict=True)
        ]

    def _split_draws(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Map (a, b, draws) to (blocks, a, b, lanes). Unused lanes repeat the last draw."""
        draws = np.minimum(np.arange(np.prod(self._block_shape)), self._draw_count - 1).reshape(self._block_shape)
        return np.ascontiguousarray(np.moveaxis(values.take(draws, axis=2), 2, 0))

    def _join_draws(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Invert `_split_draws`."""
        shape = *values.shape[1:3], np.prod(self._block_shape)
        return np.moveaxis(values, 0, 2).reshape(shape)[..., : self._draw_count]

    def advance_subjects(self) -> None:
        """Run each subject through the next sample whose observation an update uses, or to its end."""
        for call in self._calls:
            call()

    def get_recorded(self, samples: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return (samples, record_width, draws) for samples that have been run; NaN where the solver has failed."""
        subjects = self._table.dataset.subject[self._table.rows[samples]]
        return self._join_draws(np.where(self._out[:, subjects, 1:] != 0, np.nan, self._record[:, samples]))

    def set_observations(
        self, samples: NDArray[np.int64], dv: NDArray[np.float64], censored: NDArray[np.int64]
    ) -> None:
        """Give the (samples, draws) DV and CENS of the `samples` at which their subjects have paused."""
        subjects = self._table.dataset.subject[self._table.rows[samples]]
        self._out[:, subjects] = self._split_draws(np.stack([dv, censored], axis=1))
