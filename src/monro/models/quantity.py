"""A named formula of a model, which is reported but does not affect the likelihood."""

from __future__ import annotations

from typing import Literal

from monro.compiler import Expr
from monro.frozen import frozen_dataclass


@frozen_dataclass(eq=False)
class Quantity:
    """`origin` is "named" for an argument of `name_quantities`, and "variable" for a variable of a control stream.

    It is "parameter" for an argument of `pk`, and for a parameter to which the model function has applied covariates.
    """

    name: str
    formula: Expr
    origin: Literal["named", "parameter", "variable"]
