"""The observation models that a model function can return."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from monro.compiler import Expr, Value, convert_to_expr
from monro.keywords import guard_exports
from monro.models.continuous import LogNormal, Normal, Student
from monro.models.discrete import Bernoulli, Binomial, NegativeBinomial, Ordered, Poisson
from monro.models.events import Event
from monro.models.observation_model import ObservationModel, Prediction

__all__ = [
    "Bernoulli",
    "Binomial",
    "Event",
    "LogDensity",
    "LogNormal",
    "NegativeBinomial",
    "Normal",
    "ObservationModel",
    "Ordered",
    "Poisson",
    "Prediction",
    "Student",
]


@dataclass(frozen=True, eq=False)
class LogDensity(ObservationModel):
    """A user-defined density. It can be fitted but not simulated.

    Parameters
    ----------
    formula
        The natural logarithm of the density or probability, in terms of the model function's `DV` argument. Include
        the constants if -2LL is to be compared with other observation models.
    predicted
        The prediction, in the unit of DV. Without it, predictions are NaN.
    """

    formula: Value
    predicted: Value | None = None

    expression_fields: ClassVar[tuple[str, ...]] = ("formula", "predicted")
    has_generator: ClassVar[bool] = False
    has_optional_prediction: ClassVar[bool] = True

    @property
    def prediction(self) -> Expr:
        """The `predicted` argument, or NaN."""
        return convert_to_expr(float("nan") if self.predicted is None else self.predicted)

    def log_density(self) -> Expr:
        return convert_to_expr(self.formula)


guard_exports(__name__, __all__)
