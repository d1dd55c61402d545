"""Settings of a command that affect the whole process. Most shorten its start-up and exit."""

import atexit
import gc
import os
import warnings


def configure_process() -> None:
    # A command's user needs the message of a warning, not its source line.
    vars(warnings)["formatwarning"] = lambda message, *_: f"Note: {message}\n"
    # The matrices are small and monro has its own worker threads, so OpenBLAS threads would only busy-wait.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports create many objects and no garbage. Collecting, during the run and at exit, takes a tenth of a small fit.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
