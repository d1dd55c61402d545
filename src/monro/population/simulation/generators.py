"""Random generators, keyed by seed and purpose."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import cast

import numpy as np
from numpy.random.bit_generator import ISeedSequence
from numpy.typing import DTypeLike, NDArray

from monro.population.simulation.array_types import FloatArray
from monro.validation import validate_integer

_POOL_SIZE, _WORD_MASK = 4, 2**32 - 1


def create_generator(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    """Return a generator that is independent of `default_rng(seed)` and of any other `purpose` or `counters`.

    The bytes of `purpose` are part of the seed, so changing the text changes seeded results.
    """
    return np.random.default_rng([validate_integer("seed", seed, 0), int.from_bytes(purpose.encode()), *counters])


class _SeedState(ISeedSequence):
    """The precomputed result of `SeedSequence.generate_state` for PCG64."""

    def __init__(self, state: NDArray[np.uint64]) -> None:
        self._state = state

    def generate_state(self, n_words: int, dtype: DTypeLike = np.uint32) -> NDArray[np.uint64]:
        return self._state


def create_generators(seed: int, purpose: str, counters: range) -> list[np.random.Generator]:
    """Return `create_generator(seed, purpose, counter)` for each of `counters`, which must be under 2**32.

    `SeedSequence` takes longer than simulating a subject, so this applies its hash function to all counters at once.
    """
    keys = seed, int.from_bytes(purpose.encode())
    words = [key >> shift & _WORD_MASK for key in keys for shift in range(0, max(key.bit_length(), 1), 32)]
    entropy = np.zeros((max(len(words) + 1, _POOL_SIZE), len(counters)), np.uint32)
    entropy[: len(words)], entropy[len(words)] = np.array(words)[:, None], counters
    hash_words = _create_word_hash(0x43B0D7E5, 0x931E8875)
    pool = [*map(hash_words, entropy[:_POOL_SIZE]), *entropy[_POOL_SIZE:]]
    for source, target in product(range(len(pool)), range(_POOL_SIZE)):
        if source != target:
            mixed = np.uint32(0xCA01F9DD) * pool[target] - np.uint32(0x4973F715) * hash_words(pool[source])
            pool[target] = mixed ^ mixed >> 16
    state_words = np.stack([*map(_create_word_hash(0x8B51F9DD, 0x58F38DED), pool[:_POOL_SIZE] * 2)], axis=1)
    states = state_words.astype("<u4").view("<u8").astype(np.uint64)
    return [np.random.Generator(np.random.PCG64(cast(np.random.SeedSequence, _SeedState(state)))) for state in states]


def _create_word_hash(constant: int, multiplier: int) -> Callable[[NDArray[np.uint32]], NDArray[np.uint32]]:
    """Return the hash function of `SeedSequence`, whose `constant` advances at each call."""

    def hash_words(words: NDArray[np.uint32]) -> NDArray[np.uint32]:
        nonlocal constant
        previous, constant = constant, constant * multiplier & _WORD_MASK
        words = (words ^ np.uint32(previous)) * np.uint32(constant)
        return words ^ words >> np.uint32(16)

    return hash_words


class ColumnwiseGenerator:
    """A substitute for `np.random.Generator` on (rows, replicates) arrays, with a separate generator per column."""

    def __init__(self, generators: Sequence[np.random.Generator]) -> None:
        self._generators = generators

    def random(self, shape: tuple[int, int]) -> FloatArray:
        transposed = np.empty(shape[::-1])
        for generator, column in zip(self._generators, transposed, strict=True):
            generator.random(out=column)
        return transposed.T

    def uniform(self, low: float, high: float, shape: tuple[int, int]) -> FloatArray:
        return low + (high - low) * self.random(shape)

    def __getattr__(self, distribution: str) -> Callable[..., FloatArray]:
        """Forward any other distribution. All of its arguments must be (rows, replicates) arrays."""
        return lambda *arguments: np.transpose(
            [
                getattr(generator, distribution)(*(argument[:, column] for argument in arguments))
                for column, generator in enumerate(self._generators)
            ]
        )


class StratifiedGenerator:
    """A substitute for `np.random.Generator` whose rows all get the same `count` stratified values, in random order."""

    def __init__(self, generator: np.random.Generator, count: int) -> None:
        self._generator, self._count = generator, count

    def uniform(self, low: float, high: float, shape: tuple[int, int]) -> FloatArray:
        """Return (1, count) values, which broadcast to all rows."""
        strata = self._generator.permutation(self._count)[None]
        return low + (high - low) * (strata + self._generator.random(self._count)) / self._count
