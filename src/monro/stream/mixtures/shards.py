"""Passes over rows that are split into shards. Each shard is one task, which returns a summary of bounded size."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monro.errors import DataError, InputError
from monro.executors import translate_executor_errors
from monro.stream import inputs, repeats
from monro.stream.buffers import FloatArray
from monro.stream.mixtures.engine import EMEngine, EMIterate
from monro.stream.mixtures.family import TINY, MixtureFamily
from monro.stream.mixtures.rows import SampleSize, WeightedRows

# Each call returns all the chunks of one shard.
ReadShard: TypeAlias = Callable[[], Iterable[ArrayLike]]
ShardsLike: TypeAlias = "str | os.PathLike[str] | Sequence[str | os.PathLike[str] | ReadShard]"
# Converts a chunk, given the expected number of columns, if that is known.
ConvertRows: TypeAlias = Callable[[ArrayLike, int | None], FloatArray]

# Separates the keys from the random numbers of a user who simulates the rows with the same seed.
_KEY_STREAM = 0x6B657973

_Summary = TypeVar("_Summary")


def get_column_names(X: ArrayLike) -> list[str] | None:
    names = getattr(X, "columns", None)
    return list(names) if names is not None and all(isinstance(name, str) for name in names) else None


def require_same_columns(names: list[str] | None, expected: list[str] | None) -> None:
    if names is not None and expected is not None and names != expected:
        raise DataError(f"X has the columns {names}, but the estimator was fitted on {expected}.")


def apply_weights(values: FloatArray, sample_weight: ArrayLike) -> tuple[FloatArray, FloatArray]:
    """Return the rows of positive weight, and their weights. A weight whose square could underflow counts as 0."""
    weights = inputs.convert_sample_weight(sample_weight, len(values))
    is_used = weights > TINY
    return (values, weights) if is_used.all() else (values[is_used], weights[is_used])


@dataclass(frozen=True)
class Shard:
    """`read` can have a method `locate_error`, which adds a file's line and column to a `RowError`."""

    read: ReadShard
    convert_rows: ConvertRows
    weight_column: int | str | None = None

    def iterate_chunks(self) -> Iterator[tuple[WeightedRows, list[str] | None]]:
        """Yield the validated chunks that are not empty, with the names of their columns."""
        column_count, first_names = None, None
        try:
            for chunk in self.read():
                names, weights = get_column_names(chunk), None
                if self.weight_column is not None:
                    chunk, weights, names = _split_weight_column(chunk, self.weight_column, names)
                require_same_columns(names, first_names)
                values = self.convert_rows(chunk, column_count)
                column_count, first_names = values.shape[1], first_names or names
                rows = WeightedRows.create(values) if weights is None else WeightedRows(*apply_weights(values, weights))
                if len(rows):
                    yield rows, first_names
        except inputs.RowError as error:
            if (locate_error := getattr(self.read, "locate_error", None)) is None:
                raise
            raise locate_error(error) from None


def _split_weight_column(
    chunk: ArrayLike, column: int | str, names: list[str] | None
) -> tuple[ArrayLike, ArrayLike, list[str] | None]:
    table = inputs.convert_to_array(chunk, "X")
    inputs.require_matrix(table, "X", None)
    index = names.index(column) if isinstance(column, str) and names and column in names else column
    if isinstance(index, str) or not -table.shape[1] <= index < table.shape[1]:
        raise InputError(f"weight_column is {column!r}, and the chunk's columns are {names or table.shape[1]}.")
    index %= table.shape[1]
    return np.delete(table, index, axis=1), table[:, index].real, names and names[:index] + names[index + 1 :]


def map_shards(
    executor: Executor | None, task: Callable[[int, Shard], _Summary | None], shards: Sequence[Shard]
) -> Iterator[_Summary]:
    """Yield `task(index, shard)` in order, except for the None of a shard with no rows."""
    if executor is None:
        yield from (x for x in map(task, range(len(shards)), shards) if x is not None)
        return
    with translate_executor_errors():
        yield from (x for x in executor.map(task, range(len(shards)), shards) if x is not None)


@dataclass(frozen=True)
class ShardSummary:
    """What a first pass finds. `sample` has the rows with the smallest random `keys`: a uniform sample, shuffled."""

    sample: WeightedRows
    keys: FloatArray
    capacity: int
    size: SampleSize
    bucket_counts: NDArray[np.int64]
    column_names: list[str] | None

    def combine(self, other: ShardSummary) -> ShardSummary:
        require_same_columns(other.column_names, self.column_names)
        inputs.require_matrix(other.sample.values, "X", self.sample.values.shape[1])
        candidates = np.flatnonzero(other.keys < (self.keys[-1] if len(self.keys) == self.capacity else 1))
        sample = WeightedRows.concatenate([self.sample, other.sample.take(candidates)])
        combined = replace(self, sample=sample, keys=np.append(self.keys, other.keys[candidates]))
        return replace(
            combined.truncate(), size=self.size + other.size, bucket_counts=self.bucket_counts + other.bucket_counts
        )

    def truncate(self) -> ShardSummary:
        selected = np.argsort(self.keys, kind="stable")[: self.capacity]
        return replace(self, sample=self.sample.take(selected), keys=self.keys[selected])


def count_rows(rows: WeightedRows) -> NDArray[np.int64]:
    repeats.count_rows(bucket_counts := np.zeros(repeats.BUCKET_COUNT, np.int64), rows.values)
    return bucket_counts


def summarise_shard(choose_capacity: Callable[[int], int], seed: int, index: int, shard: Shard) -> ShardSummary | None:
    """`choose_capacity` gives the size of the sample for a number of columns."""
    rng, summary = np.random.default_rng([seed, index, _KEY_STREAM]), None
    for rows, names in shard.iterate_chunks():
        capacity = choose_capacity(rows.values.shape[1]) if summary is None else summary.capacity
        chunk_summary = ShardSummary(rows, rng.random(len(rows)), capacity, rows.size, count_rows(rows), names)
        summary = chunk_summary.truncate() if summary is None else summary.combine(chunk_summary)
    return summary


def _run_shard_e_step(
    family: MixtureFamily, statistics: FloatArray, index: int, shard: Shard
) -> tuple[EMIterate, int] | None:
    engine, iterate, row_count = EMEngine(family), None, 0
    for rows, _ in shard.iterate_chunks():
        inputs.require_matrix(rows.values, "X", family.column_count)
        chunk_iterate, row_count = engine.run_e_step(statistics, [rows]), row_count + len(rows)
        iterate = chunk_iterate if iterate is None else iterate.pool_rows(chunk_iterate)
    return None if iterate is None else (iterate, row_count)


def run_sharded_pass(
    executor: Executor | None, shards: Sequence[Shard], row_count: int, family: MixtureFamily, statistics: FloatArray
) -> EMIterate:
    """Make an E-step on all the shards, which must still have `row_count` rows."""
    results = list(map_shards(executor, partial(_run_shard_e_step, family, statistics), shards))
    if (pass_row_count := sum(count for _, count in results)) != row_count:
        raise DataError(
            f"The first pass had {row_count:,} rows and a later one {pass_row_count:,}; each call of read must return "
            "all the rows."
        )
    return reduce(EMIterate.pool_rows, (iterate for iterate, _ in results))


def create_readers(
    shards: ShardsLike, columns: Sequence[str] | None, weight_column: int | str | None
) -> list[ReadShard]:
    """Return a reader for each function, each file, and each file of each directory in `shards`."""
    from monro.stream.table_reader import ChunkReader, create_file_readers  # It imports pyarrow.

    sources = [shards] if isinstance(shards, str | os.PathLike) else list(shards)
    functions = [source for source in sources if callable(source)]
    paths = [source for source in sources if isinstance(source, str | os.PathLike)]
    if not sources or len(functions) + len(paths) < len(sources):
        raise InputError("shards must be a directory, or a list of paths or of functions that return chunks of rows.")
    if (paths and isinstance(weight_column, int)) or (columns and not paths) or isinstance(columns, str):
        raise InputError("columns is a list of the headings of files, and for files weight_column is a heading too.")
    template = ChunkReader("", columns or (), weight_heading=None if weight_column is None else str(weight_column))
    return [*functions, *(create_file_readers(paths, template) if paths else ())]
