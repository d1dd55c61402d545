"""Rate-limited progress output on standard error."""

import sys
from time import monotonic

# A run shorter than this prints nothing.
INITIAL_DELAY_SECONDS = 2.0
_INTERACTIVE_INTERVAL_SECONDS = 0.2
_LOG_INTERVAL_SECONDS = 10.0


class StatusLine:
    """Overwrites one line in a terminal or notebook, and appends lines at a longer interval to any other stream."""

    def __init__(self) -> None:
        self._is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._start_time = monotonic()
        self._next_update_seconds = INITIAL_DELAY_SECONDS
        self._printed_width = 0

    @property
    def elapsed_seconds(self) -> float:
        """The time since construction."""
        return monotonic() - self._start_time

    @property
    def is_due(self) -> bool:
        """Whether the update interval has elapsed, so that the caller should call `print_line`."""
        return self.elapsed_seconds >= self._next_update_seconds

    def print_line(self, line: str) -> None:
        """Print `line` and restart the update interval."""
        print(line.ljust(self._printed_width), end="\r" if self._is_interactive else "\n", file=sys.stderr, flush=True)
        interval = _INTERACTIVE_INTERVAL_SECONDS if self._is_interactive else _LOG_INTERVAL_SECONDS
        self._next_update_seconds = self.elapsed_seconds + interval
        self._printed_width = len(line) if self._is_interactive else 0

    def clear_line(self) -> None:
        """Erase the line from a terminal or notebook."""
        if self._printed_width:
            print(" " * self._printed_width, end="\r", file=sys.stderr, flush=True)
        self._printed_width = 0
