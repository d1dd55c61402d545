"""Random keys that are passed explicitly, so that a draw depends on its purpose and not on the calls before it."""

from __future__ import annotations

from hashlib import blake2b

from numpy.random import Generator, default_rng


class RandomKey:
    """A seed of 63 bits. Use a key for one set of draws, and derive a child key for each further purpose."""

    def __init__(self, source: int | RandomKey, labels: tuple[str | int, ...] = ()) -> None:
        self._source, self._labels = source, labels

    @property
    def bits(self) -> int:
        """The seed. It is hashed on first use, which a deterministic objective never makes."""
        if isinstance(source := self._source, RandomKey):
            digest = blake2b("/".join(map(str, (source.bits, *self._labels))).encode(), digest_size=8).digest()
            self._source = source = int.from_bytes(digest) >> 1
        return source

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RandomKey) and self.bits == other.bits

    def __hash__(self) -> int:
        return self.bits

    def derive_key(self, *labels: str | int) -> RandomKey:
        """Return the independent key for `labels`, such as a stage, a start index and an iteration."""
        return RandomKey(self, labels)

    def create_generator(self) -> Generator:
        """Return a new NumPy generator, which starts in the same state at every call."""
        return default_rng(self.bits)
