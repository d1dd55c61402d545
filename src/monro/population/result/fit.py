"""The result of a fit."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Unpack

from monro.keywords import guard_keywords
from monro.models.priors import Prior
from monro.optimisation.driver import REFINEMENT_PHASE, SCORING_PHASE
from monro.population.result.derived_priors import derive_priors
from monro.population.result.fit_data import FitData
from monro.population.result.settings import FitOptions
from monro.population.result.text import format_fit_html, format_fit_text


@guard_keywords
class Fit(FitData):
    """The estimates of a population model, with their uncertainty and the verdict. Printing it gives a table."""

    def build_priors(self, labels: Sequence[str] | None = None) -> list[Prior]:
        """Return priors that summarise this fit, for `Model.with_priors` in a later study.

        Each SD, and each block whose entries are all estimated, gets an inverse Wishart prior whose `df` gives the
        standard error of its least precise SD. The other parameters get one correlated normal prior, on the scales of
        their intervals.

        Parameters
        ----------
        labels
            The parameters that are to have a prior. By default, all that were estimated.

        Returns
        -------
        list
            The priors, whose modes are the estimates.

        Raises
        ------
        InputError
            If the fit did not arrive, or one of the parameters has no standard error.
        """
        return derive_priors(self, labels)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, data, settings and results to one file, which `monro.load` opens.

        Parameters
        ----------
        path
            The file. An earlier fit is replaced only once the new one is complete.

        Raises
        ------
        InputError
            If `path` cannot be written, or is another kind of file.
        """
        from monro.population.result.saving import save_fit

        save_fit(self, path)

    def resume(self, **options: Unpack[FitOptions]) -> Fit:
        """Continue from these estimates with the next seed. A run that stopped during annealing anneals again.

        Parameters
        ----------
        **options
            Options of `fit`. `method`, `covariance`, `check_exact` and `tolerance` default to this fit's, except that
            `"classic"` continues as `"newton"`.

        Returns
        -------
        Fit
            A new result.

        Raises
        ------
        InputError
            If an option is invalid.
        """
        from monro.population.estimation.fitting import fit

        is_annealed = SCORING_PHASE in self.history.phases or REFINEMENT_PHASE in self.history.phases
        defaults = self.settings.build_refit_options(
            starts=0 if is_annealed else self.settings.starts, seed=(self.settings.seed + 1) % 2**63
        )
        return fit(self.fitted_model, self.data, **(defaults | options))

    def __repr__(self) -> str:
        return format_fit_text(self)

    def _repr_html_(self) -> str:
        return format_fit_html(self)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a fit.

    Attributes
    ----------
    fit
        The progress so far, with the verdict `"interrupted"`.
    """

    def __init__(self, fit: Fit) -> None:
        super().__init__()
        self.fit = fit
