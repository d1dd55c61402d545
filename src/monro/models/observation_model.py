"""The interface of observation models: frozen dataclasses whose fields are expressions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from monro.compiler import Expr, Value, convert_to_expr, find_symbols, where
from monro.errors import DataError, ModelError
from monro.models.columns import DV
from monro.models.error_terms import CorrelatedError
from monro.models.expression_tree import collect_expressions

if TYPE_CHECKING:
    from monro.data import Dataset

FloatArray: TypeAlias = NDArray[np.float64]
IndexArray: TypeAlias = NDArray[np.int64]
# A quantity, and the Fisher information that one observation carries about it.
InformationTerm: TypeAlias = tuple[Expr, Expr]
# Evaluates an expression of an observation model on a set of rows.
RowEvaluator: TypeAlias = Callable[[Value], FloatArray]


@dataclass(frozen=True, eq=False)
class ObservationModel(ABC):
    """The distribution of one endpoint's observations, conditional on the individual parameters.

    Code outside `monro.models` tests these capabilities, never the class.

    Attributes
    ----------
    expression_fields
        The fields that accept a number or an expression. Construction converts them to expressions.
    can_be_censored
        Whether a row may have a non-zero CENS.
    has_likelihood
        False for a bare prediction.
    has_generator
        Whether the class defines how observations are generated. See also `can_be_simulated`.
    has_optional_prediction
        Whether a NaN `prediction` is valid, and so does not indicate a numerical failure.
    is_continuous
        Whether DV is a measurement with a `location` and a `residual_sd`.
    is_discrete
        Whether DV is a count or a category, so that the likelihood is a probability.
    is_time_to_event
        Whether rows record events and censoring times.
    is_log_scale
        Whether the residual error is additive on the log scale, so that its SD has no unit.
    is_additive_normal
        Whether DV is the prediction plus a normal error.
    """

    expression_fields: ClassVar[tuple[str, ...]] = ()
    can_be_censored: ClassVar[bool] = False
    has_likelihood: ClassVar[bool] = True
    has_generator: ClassVar[bool] = True
    has_optional_prediction: ClassVar[bool] = False
    is_continuous: ClassVar[bool] = False
    is_discrete: ClassVar[bool] = False
    is_time_to_event: ClassVar[bool] = False
    is_log_scale: ClassVar[bool] = False
    is_additive_normal: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name in self.expression_fields:
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, convert_to_expr(value))

    @property
    @abstractmethod
    def prediction(self) -> Expr:
        """The value that is reported as PRED or IPRED."""

    @property
    def distribution_name(self) -> str:
        """The name of the distribution family in `mo.observe`."""
        return type(self).__name__

    @property
    def location(self) -> Expr:
        """The prediction, on the scale where the residual error is additive."""
        return self.prediction

    @property
    def residual_sd(self) -> Expr:
        """The scale of the residual error around `location`. It is 1 unless `is_continuous`."""
        return convert_to_expr(1)

    @property
    def gaussian_sd(self) -> Expr | None:
        """The signed SD if the error is an untruncated normal, on any scale; otherwise None."""
        return None

    @property
    def correlated_error(self) -> CorrelatedError | None:
        """How the residual depends on earlier ones, if it does. `location` and `residual_sd` are then conditional."""
        return None

    @property
    def structural_expressions(self) -> list[Expr]:
        """The arguments, without those that only describe the residual error."""
        return collect_expressions(self)

    @property
    def carried_state(self) -> Expr | None:
        """The value of the symbol `PREVIOUS` at this endpoint's next observation, or None if it is unused."""
        return None

    @property
    def time_invariant_names(self) -> list[str]:
        """The parameters and covariates that must be constant within a subject."""
        return []

    @property
    def can_be_simulated(self) -> bool:
        """Whether observations can be generated: the class has a generator, and no argument depends on DV."""
        return self.has_generator and DV not in set(find_symbols(collect_expressions(self)))

    def log_density(self) -> Expr:
        """Build the log likelihood of an uncensored row.

        Returns
        -------
        Expr
            The log density or log probability of DV, constants included.

        Raises
        ------
        ModelError
            For a bare prediction.
        """
        raise ModelError(
            "The model returns a bare prediction, which has no likelihood. "
            "Return an observation model, such as mo.observe.Normal(prediction, sd=a)."
        )

    def log_censored_probability(self) -> Expr:
        """Build the log likelihood of a row with a non-zero CENS.

        Returns
        -------
        Expr
            The log probability of the censoring interval.
        """
        return self.log_density()

    def log_likelihood(self, censored: bool) -> Expr:
        """Build the log likelihood of one row.

        Parameters
        ----------
        censored
            Whether the row has a non-zero CENS.

        Returns
        -------
        Expr
            `log_censored_probability()` or `log_density()`.
        """
        return self.log_censored_probability() if censored else self.log_density()

    def compute_information_terms(self, censored: bool) -> list[InformationTerm]:
        """Approximate one row's Fisher information. It scales steps and proposals, never a reported standard error.

        Parameters
        ----------
        censored
            Whether the row has a non-zero CENS.

        Returns
        -------
        list[InformationTerm]
            Pairs (x, w) such that the information is about the sum of `w * outer(grad(x), grad(x))`.
        """
        return [(self.log_likelihood(censored), convert_to_expr(1))]

    def draw_observations(self, evaluate: RowEvaluator, rng: np.random.Generator) -> FloatArray:
        """Draw one observation per row.

        Parameters
        ----------
        evaluate
            Returns the values of an expression on the rows.
        rng
            The random number generator.

        Returns
        -------
        FloatArray
            Values in the unit of DV; NaN where an argument is outside its domain.

        Raises
        ------
        ModelError
            If the model has no distribution of DV at a given time.
        """
        raise ModelError(f"A {self.distribution_name} endpoint has no observation to draw at a given time.")

    def log_tail_probabilities(self, evaluate: RowEvaluator, censored: bool) -> tuple[FloatArray, FloatArray]:
        """Compute the tail probabilities from which quantile residuals follow.

        Parameters
        ----------
        evaluate
            Returns the values of an expression on the rows.
        censored
            Whether the rows have a non-zero CENS.

        Returns
        -------
        tuple[FloatArray, FloatArray]
            The log probabilities of an outcome strictly below, and strictly above, each row's value or interval.
            NaN if the distribution function is unknown.
        """
        return evaluate(np.nan), evaluate(np.nan)

    def list_categories(self, max_count: int) -> list[float]:
        """List the possible values of a categorical outcome.

        Parameters
        ----------
        max_count
            The largest number of values with which a bounded count is treated as categorical.

        Returns
        -------
        list[float]
            The values of DV, lowest category first; empty if the outcome is not categorical.
        """
        return []

    def convert_to_residual_scale(self, dv: FloatArray) -> FloatArray:
        """Transform observations to the scale on which residuals are decorrelated.

        Parameters
        ----------
        dv
            Observed or simulated values, in the unit of DV.

        Returns
        -------
        FloatArray
            Logarithms if `is_log_scale`, ranks for ordered categories, otherwise `dv` itself.
        """
        return dv

    def validate_rows(self, dataset: Dataset, rows: IndexArray) -> None:
        """Check that the observations are in the support of the distribution.

        Parameters
        ----------
        dataset
            The data.
        rows
            The indices of this endpoint's observation records.

        Raises
        ------
        DataError
            For the first invalid row, with its line, column and value.
        """
        if not self.can_be_censored:
            remedy = f"{self.distribution_name} observations cannot be censored. Set it to 0, and give them no lloq."
            dataset.reject_rows(rows[dataset.censored[rows] != 0], "CENS", remedy, dataset.censored)


@dataclass(frozen=True, eq=False)
class Prediction(ObservationModel):
    """A bare expression returned by a model function. It can be predicted but not fitted.

    Parameters
    ----------
    value
        The prediction, in the unit of DV.
    """

    value: Expr

    has_likelihood: ClassVar[bool] = False
    has_generator: ClassVar[bool] = False

    @property
    def prediction(self) -> Expr:
        """The `value` argument."""
        return self.value


def has_valid_column(dataset: Dataset, name: str) -> bool:
    """Return whether the symbol `name` is a readable column. An invalid column is reported when it is read."""
    try:
        dataset.labels(name)
    except DataError:
        return False
    return True


def log_power(exponent: Expr, log_base: Expr) -> Expr:
    """Return exponent * log_base, which is 0 for an exponent of 0 even if `log_base` is infinite."""
    return where(exponent == 0, 0, exponent * log_base)
