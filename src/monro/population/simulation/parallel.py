"""Parallel loops over blocks of replicates or of subjects."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from monro.compiler import WorkerPool

_Result = TypeVar("_Result")


def map_blocks(process_block: Callable[[int], _Result], block_count: int, workers: WorkerPool) -> list[_Result]:
    """Return `process_block(index)` for each index, or raise the exception of the lowest index that has one.

    Block 0 runs alone: it compiles the kernels. A block may use `workers.run_chunks` too.
    """
    indices = range(block_count)
    return [*map(process_block, indices[:1]), *workers.map_items(process_block, indices[1:])]
