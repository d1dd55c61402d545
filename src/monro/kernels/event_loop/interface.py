"""What identifies a subject kernel, and how it is called. A cached kernel needs no code generator besides this."""

from __future__ import annotations

from dataclasses import field
from typing import TYPE_CHECKING

from monro.compiler import FLOATS, INTS, CompileTarget, Expr, Signature, Tangents
from monro.frozen import frozen_dataclass
from monro.kernels.event_table import DataFeatures
from monro.models import Model

if TYPE_CHECKING:
    from monro.kernels.exposure.scanner import ExposureFormulas

# In a kernel with tangents, `inputs`, `out` and `record` have an axis of components before their lanes.
SUBJECT_KERNEL_SIGNATURE: Signature = {
    "event_table": INTS,  # `EventTable.pointer_table`
    "subject": int,
    "lane_count": int,  # The first lanes, whose results are needed. Those of the others may be left as they were.
    "inputs": FLOATS,  # (input_count, lanes)
    "settings": FLOATS,  # The ODE tolerance, then the SD floor of each endpoint.
    "out": FLOATS,  # (2, lanes): the log-likelihood, and 1 where the solver failed.
    "record": FLOATS,  # (the subject's rows, record_width, lanes)
    "recording": int,  # `record` is written only if this is not 0. See also `RECORD_DENSITIES`.
    "workspace": FLOATS,
}
# The level of `recording` that also writes each row's log density to `out`, as a remainder and an SD.
RECORD_DENSITIES = 2


@frozen_dataclass
class KernelKey:
    """Everything that the generated code depends on. Expressions are interned, so equal ones are identical."""

    model_structure: str
    features: DataFeatures
    outputs: tuple[tuple[Expr, ...], ...]
    lane_count: int
    tangents: Tangents
    target: CompileTarget
    is_resumable: bool
    exposure: ExposureFormulas | None
    model: Model = field(compare=False)

    @property
    def record_width(self) -> int:
        return max((len(expressions) - 1 for expressions in self.outputs), default=0)
