"""What the quadrature kernels need from a model: a subject's log-likelihood given its effects, and its derivatives."""

from __future__ import annotations

from typing import Literal, Protocol, TypeAlias

from monro.compiler import FLOATS, INTS, Kernel, PointerTable, Signature
from monro.optimisation.arrays import Array

# With d effects and n active inputs, each function writes to `out`:
#   "values":     (blocks, lanes), the log-likelihood at each node. It may overwrite `weights`.
#   "gradients":  (blocks, n, lanes), its gradient. Where a weight is negligible the gradient may be NaN.
#   "hessians":   the same; and to `curvatures`, the sum over the nodes of `weights` times the Hessian.
#   "linearised": at the one point `effects` (d,): the gradient (d,), then the effects' rows of the Gauss-Newton matrix
#                 (d, n); and to `curvatures`, that whole matrix.
IntegrandFunction: TypeAlias = Literal["values", "gradients", "hessians", "linearised"]
INTEGRAND_SIGNATURE: Signature = {
    "data": INTS,
    "subject": int,
    "settings": FLOATS,  # The ODE tolerance, then the SD floor of each endpoint.
    "inputs": FLOATS,  # (input_count,) for a subject whose effects are zero.
    "block_count": int,
    "effects": FLOATS,  # (blocks, d, lanes)
    "weights": FLOATS,  # (blocks, lanes)
    "out": FLOATS,
    "curvatures": FLOATS,  # For the whole data set, in the integrand's own layout.
    "workspace": FLOATS,
}
# Derivatives are ignored at a node with less than this fraction of the subject's likelihood.
NEGLIGIBLE_WEIGHT = 1e-18


class Integrand(Protocol):
    """The conditional log-likelihoods of one problem's subjects."""

    @property
    def data(self) -> PointerTable: ...

    @property
    def curvature_size(self) -> int:
        """The number of floats in `curvatures`."""

    @property
    def is_log_concave(self) -> bool:
        """Whether the log-likelihood is concave in linear predictors, given any parameters of dispersion."""

    def reload_covariates(self) -> None:
        """Read the covariates again, which have changed in place."""

    def get_function(self, name: IntegrandFunction) -> tuple[Kernel, int]:
        """Return a kernel with `INTEGRAND_SIGNATURE`, compiled on first use, and the size of its workspace."""

    def sum_curvatures(self, curvatures: Array, subject_count: int) -> Array:
        """Return the (n, n) sum over the subjects that wrote to `curvatures`, which began as zeros."""
