"""Mixtures of subpopulations: each subject belongs to one of several classes, which is not observed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass

from monro.compiler import Expr, Value, convert_to_expr, make_symbol, where
from monro.errors import ModelError
from monro.models.columns import normalise_label
from monro.models.observation_model import ObservationModel

# The subject's class, as an index into `Mixture.names`. The name is stored in saved fits.
CLASS_INDEX = make_symbol("<class>")

# `ModelBuilder.add_mixture` of the model that is being traced.
ACTIVE_DECLARER: ContextVar[Callable[[Mapping[str, Value]], ClassVariable]] = ContextVar("active_mixture_declarer")


@dataclass(frozen=True, eq=False)
class Mixture:
    """The classes of a model.

    Attributes
    ----------
    names
        The classes' names.
    weights
        For each class, a formula that is proportional to its probability.
    reference_classes
        Each subject's class in an earlier fit of the same data. If given, a fit names its classes to agree with these,
        and not with the starting values.
    """

    names: tuple[str, ...]
    weights: tuple[Expr, ...]
    reference_classes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if len(set(self.names)) < max(len(self.names), 2):
            raise ModelError(
                f"A mixture needs two or more different classes, as in mo.mixture(slow=p, fast=1 - p). "
                f"It has {list(self.names)}."
            )


class ClassVariable:
    """A subject's class inside a model function, as `mo.mixture` returns it. `group == "slow"` is a condition.

    Parameters
    ----------
    names
        The classes' names.
    """

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names

    def __eq__(self, name: str | float) -> Expr:  # type: ignore[override]  # Builds a condition, as `Expr` does.
        if (label := normalise_label(name)) not in self._names:
            raise ModelError(f"{name!r} is not one of the mixture's classes: {list(self._names)}.")
        return CLASS_INDEX == self._names.index(label)  # noqa: SIM300  # An int on the left would be typed as bool.

    def __ne__(self, name: str | float) -> Expr:  # type: ignore[override]  # Builds a condition, as `Expr` does.
        return ~(self == name)

    @property
    def number(self) -> Expr:
        """The class's position among the arguments of `mo.mixture`, from 1: NONMEM's MIXNUM."""
        return CLASS_INDEX + 1

    def select(self, /, **values: Value) -> Expr:
        """Return the value of the subject's class.

        Parameters
        ----------
        **values
            An expression or a number for each class, by name.

        Returns
        -------
        Expr
            The selected value.

        Raises
        ------
        ModelError
            Unless the keywords are exactly the classes' names.
        """
        if set(values) != set(self._names):
            raise ModelError(f"select needs a value for each of {list(self._names)}, and it has {list(values)}.")
        if any(isinstance(value, ObservationModel) for value in values.values()):
            raise ModelError(
                "select takes formulas, not observation models. Select the arguments of one observation model, as in "
                "mo.observe.Normal(group.select(...), sd=group.select(...))."
            )
        selected = convert_to_expr(values[self._names[0]])
        for name in self._names[1:]:
            selected = where(self == name, values[name], selected)
        return selected

    def __bool__(self) -> bool:
        return bool(CLASS_INDEX)  # Raises the error that explains `mo.where`.

    def __repr__(self) -> str:
        return f"The class of a mixture (write group == {self._names[0]!r}, or group.select(...))"


def mixture(**probabilities: Value) -> ClassVariable:
    """Declare that each subject belongs to one of several classes, which the data do not record.

    Parameters
    ----------
    **probabilities
        Each class's probability, by name. They are divided by their sum. They may depend on parameters without a
        random effect, and on covariates that are constant within a subject.

    Returns
    -------
    ClassVariable
        The subject's class, which supports `== name`, `!= name` and `.select(...)`.

    Raises
    ------
    ModelError
        If there are fewer than two classes, the model already has a mixture, or no model function is running.
    """
    if (declare_mixture := ACTIVE_DECLARER.get(None)) is None:
        raise ModelError("mo.mixture can be called only inside a function under @mo.model.")
    return declare_mixture(probabilities)
