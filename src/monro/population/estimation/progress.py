"""A line on standard error that shows how far a long fit has come."""

from __future__ import annotations

import math

from monro.optimisation.driver import TraceEntry
from monro.progress import StatusLine


class Progress(StatusLine):
    """A callback for a `Trace`."""

    def __call__(self, iteration: int, entry: TraceEntry) -> None:
        if self.is_due:
            distance = f", about {entry.distance:.2g} SE from the maximum" if math.isfinite(entry.distance) else ""
            self.print_line(f"{self.elapsed_seconds:.0f} s, iteration {iteration}: {entry.phase}{distance}")
