"""The memory of a kernel with adjoints: a header, the kernel's workspace, and the stack of its records."""

import numpy as np

from monro.compiler.runtime.kernel import allocate_aligned_zeros

# The header's integers, in floats from its beginning: where the stack starts, the last position at which a record
# fits, the end of the records, and the largest end so far.
START, LIMIT, TOP, PEAK = range(4)
ADJOINT_HEADER_SIZE = 8
# The operating system commits only the pages that are written.
_INITIAL_STACK_SIZE = 1 << 23


class AdjointMemory:
    """For one thread."""

    def __init__(self, workspace_size: int, max_record_size: int) -> None:
        self._start = (2 + workspace_size // ADJOINT_HEADER_SIZE) * ADJOINT_HEADER_SIZE
        self._max_record_size = max_record_size
        self._allocate_array(self._start + _INITIAL_STACK_SIZE)

    def _allocate_array(self, limit: int) -> None:
        self.array = allocate_aligned_zeros(limit + self._max_record_size)
        self._header = self.array[:ADJOINT_HEADER_SIZE].view(np.int64)
        self._header[[START, LIMIT, TOP]] = self._start, limit, self._start

    def grow_stack(self) -> bool:
        """Replace `array` if the stack has overflowed, and return whether it has: the adjoints were then wrong."""
        if has_overflowed := bool(self._header[PEAK] > self._header[LIMIT]):
            self._allocate_array(2 * int(self._header[PEAK]))
        return has_overflowed
